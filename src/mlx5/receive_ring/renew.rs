//! Posting a finished receive again, as it was.

use super::ReceiveRing;
use crate::mlx5::route::ReceiveView;
use crate::mlx5::shim;
use crate::mlx5::slot::Occupied;
use crate::mlx5::wqe::{DataSegment, UNIT};

impl ReceiveRing {
    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        // SAFETY: `new`'s promise.
        unsafe { self.view.slot(self.head) }.is_vacant()
    }

    /// Starts a run of renewals. Its count stays in a register until `Renewals::finish`.
    #[inline(always)]
    pub(crate) fn renewals(&mut self) -> Renewals<'_> {
        Renewals {
            view: self.view,
            head: self.head,
            ring: self,
        }
    }
}

pub(crate) struct Renewals<'a> {
    ring: &'a mut ReceiveRing,
    pub(crate) view: ReceiveView,
    head: u32,
}

impl Renewals<'_> {
    /// # Safety
    /// `request` is that of `entry`, which the card has finished, and the caller is its poller.
    #[inline(always)]
    pub(crate) unsafe fn renew(&mut self, entry: u32, request: Occupied<'_>) {
        // In a full ring the oldest entry is also the next, so its WQE and its slot stay as they are.
        if (entry ^ self.head) & self.view.slot_mask == 0
            // SAFETY: the caller's promise.
            || unsafe { self.ring.move_to(self.head, entry, request) }
        {
            self.head = self.head.wrapping_add(1);
        }
    }

    /// Hands the card the renewed receives.
    #[inline(always)]
    pub(crate) fn finish(&mut self) {
        self.ring.head = self.head;
        self.ring.publish();
    }
}

impl ReceiveRing {
    /// Says whether `head` was vacant, as it is unless the card has skipped an entry.
    ///
    /// # Safety
    /// As for `Renewals::renew`.
    #[cold]
    #[inline(never)]
    unsafe fn move_to(&self, head: u32, entry: u32, request: Occupied<'_>) -> bool {
        let view = self.view;
        let (id, lease) = request.take();
        // SAFETY: a ring with a full slot has memory. Both WQEs are ours while their slots are
        // vacant, and the old one is written up to its last segment or its end mark.
        unsafe {
            let slot = view.slot(head);
            if !slot.is_vacant() {
                return false;
            }
            let [from, to] = [entry, head].map(|index| {
                let offset = ((index & view.slot_mask) as usize) << view.geometry.stride_shift;
                view.ring.unwrap_unchecked().add(offset)
            });
            for offset in (0..view.geometry.max_segments() as usize).map(|index| index * UNIT) {
                let segment: DataSegment = shim::ring_read(from.add(offset));
                shim::ring_write(to.add(offset), segment);
                if segment.is_empty() {
                    break;
                }
            }
            slot.fill(id, lease);
        }
        true
    }
}
