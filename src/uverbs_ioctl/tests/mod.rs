//! Records the ioctls that this thread makes, for the tests below.
#![allow(unsafe_code)]

mod golden;

use std::cell::RefCell;

use super::abi::ioctl::{Attribute, Header};

/// One ioctl as it entered the kernel.
#[derive(Debug)]
struct Call {
    header: Header,
    /// Each attribute, with the bytes that it holds or points at.
    attributes: Vec<(Attribute, Vec<u8>)>,
}

thread_local! {
    static CALLS: RefCell<Option<Vec<Call>>> = const { RefCell::new(None) };
}

pub(super) fn record(header: &Header, attributes: &[Attribute]) {
    let with_bytes = |attribute: &Attribute| {
        let len = usize::from(attribute.len);
        let bytes = if len <= 8 {
            attribute.data.to_ne_bytes()[..len].to_vec()
        } else {
            let start = std::ptr::with_exposed_provenance(attribute.data as usize);
            // SAFETY: the call under way borrows `len` initialised bytes there.
            unsafe { std::slice::from_raw_parts(start, len) }.to_vec()
        };
        (*attribute, bytes)
    };
    // A destructor may run after the thread's locals are gone.
    let _ = CALLS.try_with(|calls| {
        if let Some(calls) = &mut *calls.borrow_mut() {
            calls.push(Call {
                header: *header,
                attributes: attributes.iter().map(with_bytes).collect(),
            });
        }
    });
}

/// Runs `body`, and returns the ioctls that it made.
fn calls_of(body: impl FnOnce()) -> Vec<Call> {
    CALLS.set(Some(Vec::new()));
    body();
    CALLS.take().unwrap()
}
