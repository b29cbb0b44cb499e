//! The card's end of each ring. It reads and writes bytes by offset, with none of the driver's types.

mod completions;
mod receives;
mod sends;
mod tag_list;

use std::ptr::{self, NonNull};

pub(crate) use completions::{CardCq, CqeImage};
pub(crate) use receives::{CardReceiveQueue, Landing};
pub(crate) use sends::{CardSendQueue, Wqe};
pub(crate) use tag_list::CardTagList;

/// A big-endian field.
fn field(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// The memory that a data segment names.
fn address_in(segment: &[u8]) -> NonNull<u8> {
    NonNull::new(ptr::with_exposed_provenance_mut(
        field(&segment[8..16]) as usize
    ))
    .expect("the card read a data segment that had not been written")
}
