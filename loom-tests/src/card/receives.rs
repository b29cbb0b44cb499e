//! The card's end of a receive ring, private or shared.

use std::ptr::NonNull;

use super::{CqeImage, address_in, field};
use crate::explore::until;
use crate::shim::{self, Memory, Ordering, card_read};

/// A receive that the card has taken from its ring.
#[derive(Clone, Copy)]
pub(crate) struct Landing {
    pub(crate) counter: u16,
    pub(super) buffer: NonNull<u8>,
}

impl Landing {
    /// Writes the message to the buffer, and gives the CQE that says so.
    pub(crate) fn fill(self, user_index: u32, message: &[u8]) -> CqeImage {
        // SAFETY: the shim refuses an address that is not a buffer's.
        unsafe { shim::ring_write_bytes(self.buffer, message) };
        shim::ring_before_record();
        self.cqe(user_index).byte_count(message.len() as u32)
    }

    pub(crate) fn cqe(self, user_index: u32) -> CqeImage {
        CqeImage::new(CqeImage::SEND, user_index, self.counter)
    }
}

pub(crate) struct CardReceiveQueue {
    ring: &'static Memory,
    record: &'static Memory,
    entries: u16,
    taken: u16,
    /// The record as the card last read it.
    known: u16,
    /// The head of a shared ring's list.
    linked: Option<u16>,
}

impl CardReceiveQueue {
    pub(crate) fn new(
        ring: &'static Memory,
        record: &'static Memory,
        entries: u16,
        start: u16,
        is_shared: bool,
    ) -> Self {
        Self {
            ring,
            record,
            entries,
            taken: start,
            known: start,
            linked: is_shared.then_some(0),
        }
    }

    pub(crate) fn take(&mut self) -> Landing {
        if self.taken == self.known {
            self.known = until(|| {
                Some(u32::from_be(self.record.word(0).load(Ordering::Acquire)) as u16)
                    .filter(|&count| count != self.taken)
            });
        }
        let counter = self.linked.unwrap_or(self.taken);
        self.taken = self.taken.wrapping_add(1);
        let entry = usize::from(counter % self.entries);
        let buffer = match &mut self.linked {
            None => address_in(&card_read::<16>(self.ring.at(entry * 16))),
            Some(next) => {
                let wqe = card_read::<32>(self.ring.at(entry * 32));
                *next = field(&wqe[2..4]) as u16;
                address_in(&wqe[16..])
            }
        };
        Landing { counter, buffer }
    }
}
