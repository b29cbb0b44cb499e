//! The posting half of a queue pair's own receive queue.

mod renew;

use std::ptr::NonNull;

pub(crate) use renew::Renewals;

use super::doorbell::{Gate, Phase, Record};
use super::payload::Target;
use super::refusal::{Refusal, Refused, unlikely};
use super::route::ReceiveView;
use super::shim;
use super::wqe::{DataSegment, UNIT};

/// Checks that `target` suits a receive WQE of `limit` segments, which is at least one.
#[inline(always)]
pub(crate) fn check_target(target: &impl Target, limit: u32) -> Result<(), Refusal> {
    let count = target.landing().len();
    if count > 1 && count > limit as usize {
        return Err(unlikely(Refusal::TooManySegments { count, limit }));
    }
    if target.is_writable() {
        Ok(())
    } else {
        Err(unlikely(Refusal::ReadOnly))
    }
}

/// Writes a receive's segments, and ends a list that is shorter than `limit`.
///
/// # Safety
/// `first` begins `limit` segments that the card has given back, and `check_target` has passed.
#[inline(always)]
pub(crate) unsafe fn write_segments(first: NonNull<u8>, segments: &[DataSegment], limit: u32) {
    // SAFETY: the caller's promise.
    unsafe {
        for (index, &segment) in segments.iter().enumerate() {
            shim::ring_write(first.add(index * UNIT), segment);
        }
        if segments.len() < limit as usize {
            shim::ring_write(first.add(segments.len() * UNIT), DataSegment::END);
        }
    }
}

pub(crate) struct ReceiveRing {
    /// The receives posted so far. It is wider than the card's count because 16-bit stores are slow.
    head: u32,
    /// Zero while the ring takes no posts.
    max_segments: u32,
    view: ReceiveView,
    record: Record,
    gate: NonNull<Gate>,
}

// SAFETY: the pointers lead to atomics, and to ring memory that only this value writes.
unsafe impl Send for ReceiveRing {}
// SAFETY: a shared reference only reads this value and atomics.
unsafe impl Sync for ReceiveRing {}

impl ReceiveRing {
    /// # Safety
    /// The parts describe one queue, outlive the ring, and are used by no other producer. The view
    /// has a slot even if the geometry has no entry.
    pub(crate) unsafe fn new(
        view: ReceiveView,
        record: Record,
        gate: NonNull<Gate>,
        head: u32,
    ) -> Self {
        Self {
            head,
            max_segments: 0,
            view,
            record,
            gate,
        }
    }

    #[inline(always)]
    pub(crate) fn post<T: Target>(&mut self, id: u64, target: T) -> Result<(), Refused<T>> {
        self.write(id, target)?;
        self.publish();
        Ok(())
    }

    /// Writes a receive that the card learns of at the next `publish`.
    #[inline(always)]
    pub(crate) fn write<T: Target>(&mut self, id: u64, target: T) -> Result<(), Refused<T>> {
        // SAFETY: `new`'s promise.
        let slot = unsafe { self.view.slot(self.head) };
        if !slot.is_vacant() {
            return Err(unlikely(Refused {
                reason: Refusal::Full,
                buffer: target,
            }));
        }
        // One test covers a closed ring and one whose lists need an end.
        if self.max_segments != 1
            && let Err(reason) = self.open()
        {
            return Err(Refused {
                reason,
                buffer: target,
            });
        }
        if let Err(reason) = check_target(&target, self.max_segments) {
            return Err(Refused {
                reason,
                buffer: target,
            });
        }
        let offset =
            ((self.head & self.view.slot_mask) as usize) << self.view.geometry.stride_shift;
        // SAFETY: an open ring has memory, and a vacant slot's WQE is ours.
        unsafe {
            write_segments(
                self.view.ring.unwrap_unchecked().add(offset),
                target.landing(),
                self.max_segments,
            )
        };
        slot.fill(id, target.into_landing_lease());
        self.head = self.head.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn publish(&mut self) {
        self.record.publish(self.head);
    }

    #[cold]
    #[inline(never)]
    fn open(&mut self) -> Result<(), Refusal> {
        if self.view.geometry.entries == 0 {
            return Err(Refusal::NoQueue);
        }
        // SAFETY: `new`'s promise.
        match unsafe { self.gate.as_ref() }.get() {
            Phase::Reset => return Err(Refusal::NotReady),
            Phase::Stopped => return Err(Refusal::Stopped),
            Phase::Receiving | Phase::Sending => {}
        }
        self.max_segments = self.view.geometry.max_segments();
        Ok(())
    }

    /// Counts the receives that have not been polled, in time linear in the depth.
    pub(crate) fn outstanding(&self) -> u32 {
        // SAFETY: `new`'s promise.
        (0..self.view.geometry.entries)
            .filter(|&entry| !unsafe { self.view.slot(entry) }.is_vacant())
            .count() as u32
    }

    /// Starts again from entry zero, as the card does after RESET. Nothing is outstanding.
    pub(crate) fn rewind(&mut self) {
        self.head = 0;
        self.max_segments = 0;
        self.publish();
    }
}
