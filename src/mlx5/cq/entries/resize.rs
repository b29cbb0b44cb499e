//! Following the card from one ring to another.
//!
//! The card ends the old ring with a marker, which takes a CQE number, and numbers its next CQE as
//! if nothing had happened. So each CQE that waits before the marker moves to the next higher
//! number in the new ring, and the poller skips one number.

use std::ptr::{self, NonNull};

use super::{CqLayout, CqeReader, Mark};
use crate::mlx5::cq::CompletionRing;
use crate::mlx5::cqe::{CQE_BYTES, Cqe, CqeOpcode, op_own};

const MARKER: CqeOpcode = CqeOpcode(0x5);

impl CqLayout {
    pub(crate) fn entries(&self) -> u32 {
        self.entries
    }

    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    /// Readies the ring that is to follow this one. It has the same record and stride.
    ///
    /// # Safety
    /// As for [`new`](Self::new). Nobody polls until the resize has ended or failed.
    pub(crate) unsafe fn successor(&self, ring: NonNull<u8>, entries: u32) -> Self {
        // The card must not see the higher consumer index before it has written the marker.
        let mut unseen = 0_u32;
        let (record, start) = (NonNull::from(&mut unseen).cast(), self.published() + 1);
        Self {
            record: self.record,
            // SAFETY: the ring is as `new` asks, and no copy of the layout keeps that record.
            ..unsafe { Self::new(ring, entries, self.stride, record, start) }
        }
    }

    /// Stores a copy of a CQE as number `index`, with the message that it holds.
    ///
    /// # Safety
    /// Nobody else uses that entry. `message` is the half that precedes the CQE, if it has one.
    unsafe fn store(&self, index: u32, mut cqe: Cqe, message: Option<&[u8]>) {
        cqe.op_own = cqe.op_own & !op_own::OWNER | self.owner_bit(index);
        let to = self.cqe(index);
        // SAFETY: the entry is the caller's, and has a first half if the old ring's had.
        unsafe {
            if let Some(message) = message {
                let half = to.cast::<u8>().sub(CQE_BYTES);
                ptr::copy_nonoverlapping(message.as_ptr(), half.as_ptr(), message.len());
            }
            to.write(cqe);
        }
    }
}

impl Mark {
    /// The same place in the ring that a resize has made.
    pub(crate) fn after_resize(self) -> Self {
        Self(self.0 + 1)
    }
}

impl CompletionRing {
    /// Moves the waiting CQEs to `next`, and says whether it has reached the marker.
    ///
    /// # Safety
    /// `next` is this ring's [`successor`](CqLayout::successor), to which the card has turned. Nobody
    /// else reads it yet, and no poll comes before [`turn_to`](Self::turn_to).
    pub(crate) unsafe fn move_cqes(&mut self, next: &CqLayout) -> bool {
        self.cqes.uncover();
        // SAFETY: nothing is published here.
        while let Some(cqe) = unsafe { self.cqes.peek() } {
            if cqe.opcode() == MARKER {
                return true;
            }
            let is_in_first_half = cqe.op_own & op_own::FORMAT == op_own::DATA_IN_PRECEDING_64;
            let message = self.cqes.message_in(cqe).filter(|_| is_in_first_half);
            // SAFETY: the card writes only numbers above the marker's, and never laps the record.
            unsafe { next.store(self.cqes.index.wrapping_add(1), *cqe, message) };
            self.cqes.advance();
        }
        false
    }

    /// Polls `next` from now on.
    ///
    /// # Safety
    /// [`move_cqes`](Self::move_cqes) has filled it, and it outlives this poller or the next resize.
    pub(crate) unsafe fn turn_to(&mut self, next: CqLayout) {
        next.publish(next.published() + 1);
        // SAFETY: this is the only poller (rule 4).
        self.cqes = unsafe { CqeReader::new(next) };
        self.set_covered(self.is_covered);
    }
}
