//! A UAR page. On silicon its stores wait in their core's write-combining buffer for a flush.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;

use loom::thread::{self, ThreadId};

use super::{AtomicU64, Ordering, on_silicon, ring_read};
use crate::explore::keep;

/// One doorbell or BlueFlame burst.
#[derive(Debug)]
pub(crate) struct Delivery {
    /// Where in the page it began.
    pub(crate) offset: usize,
    pub(crate) bytes: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Uar {
    combining: RefCell<Vec<(ThreadId, Delivery)>>,
    delivered: RefCell<Vec<Delivery>>,
    /// The first eight bytes of the latest delivery, or zero.
    latest: AtomicU64,
}

thread_local! {
    static UAR: Cell<Option<&'static Uar>> = const { Cell::new(None) };
}

pub(super) fn forget() {
    UAR.set(None);
}

impl Uar {
    /// Nothing is ever read or written at this address.
    pub(crate) const PAGE: NonNull<u8> =
        NonNull::without_provenance(std::num::NonZero::new(0x1000).unwrap());

    /// The execution's one page.
    pub(crate) fn map() -> &'static Self {
        let uar = keep(Self::default());
        UAR.set(Some(uar));
        uar
    }

    pub(crate) fn get() -> &'static Self {
        UAR.get().expect("a mapped UAR")
    }

    /// The doorbell that the card has seen last. The card's later reads do not pass this one.
    pub(crate) fn latest(&self) -> Option<[u8; 8]> {
        let word = self.latest.load(Ordering::Acquire);
        (word != 0).then(|| word.to_ne_bytes())
    }

    /// Everything that has arrived, in order.
    pub(crate) fn take_deliveries(&self) -> Vec<Delivery> {
        self.delivered.take()
    }

    fn store(&self, register: NonNull<u8>, bytes: &[u8]) {
        let offset = register.addr().get() - Self::PAGE.addr().get();
        let me = thread::current().id();
        let mut combining = self.combining.borrow_mut();
        match combining.last_mut() {
            Some((core, burst)) if *core == me && burst.offset + burst.bytes.len() == offset => {
                burst.bytes.extend(bytes);
            }
            _ => combining.push((
                me,
                Delivery {
                    offset,
                    bytes: bytes.to_vec(),
                },
            )),
        }
    }
}

pub(crate) unsafe fn register_write(register: NonNull<u8>, value: u64) {
    Uar::get().store(register, &value.to_ne_bytes());
}

/// Here every copy is of the whole WQEBB.
#[derive(Clone, Copy)]
pub(crate) struct WqebbCopy([u8; 64]);

impl WqebbCopy {
    pub(crate) unsafe fn of_segments(wqebb: NonNull<u8>, _ds: u32) -> Self {
        // SAFETY: the shim refuses an address that is not a ring's.
        Self(unsafe { ring_read(wqebb.cast()) })
    }

    pub(crate) unsafe fn of_words(wqebb: NonNull<u8>, ds: u32) -> Self {
        // SAFETY: the shim refuses an address that is not a ring's.
        unsafe { Self::of_segments(wqebb, ds) }
    }

    pub(crate) unsafe fn store(self, register: NonNull<u8>) {
        Uar::get().store(register, &self.0);
    }
}

pub(crate) fn flush_doorbell() {
    let (uar, me) = (Uar::get(), thread::current().id());
    let own: Vec<_> = (uar.combining.borrow_mut())
        .extract_if(.., |(core, _)| *core == me)
        .collect();
    for (_, delivery) in own {
        // The software card goes by the records.
        if on_silicon() {
            let first = *delivery.bytes.first_chunk().expect("eight bytes");
            uar.latest
                .store(u64::from_ne_bytes(first), Ordering::Relaxed);
        }
        uar.delivered.borrow_mut().push(delivery);
    }
}

pub(crate) fn assert_doorbells_have_left() {
    assert!(
        UAR.get()
            .is_none_or(|uar| uar.combining.borrow().is_empty()),
        "a doorbell is still in a write-combining buffer"
    );
}
