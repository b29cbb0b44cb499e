//! The posting half of a queue pair's own receive queue.

mod renew;

use std::ptr::NonNull;
use std::sync::Arc;

pub(crate) use renew::Renewals;

use super::doorbell::{Gate, Phase, Record};
use super::lease::Lease;
use super::payload::{Target, for_each_segment};
use super::route::ReceiveView;
use super::shim;
use super::slot::Slot;
use super::wqe::{DataSegment, UNIT};
use crate::types::refusal::unlikely;
use crate::types::{Refusal, Refused};

/// What a post hands to a call that is not inlined. Given the target itself, that call would keep it
/// in memory on the inlined path too.
pub(crate) struct Receive<T> {
    pub(crate) id: u64,
    pub(crate) target: T,
}

/// The segment of a target that has exactly one, and may be written. Only such a post is inlined.
#[inline(always)]
pub(crate) fn lone_segment(target: &impl Target) -> Option<&DataSegment> {
    match target.landing() {
        [segment] if target.is_writable() => Some(segment),
        _ => None,
    }
}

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
        for_each_segment(segments, |index, segment| {
            shim::ring_write(first.add(index as usize * UNIT), segment);
        });
        if segments.len() < limit as usize {
            shim::ring_write(first.add(segments.len() * UNIT), DataSegment::END);
        }
    }
}

/// The slots that an inlined post looks at. Those of a ring that is closed, or whose lists need an
/// end, are one that is never vacant, so one test covers all three cases.
struct StraightSlots {
    slots: NonNull<Slot>,
    mask: u32,
}

impl StraightSlots {
    fn only(slot: &Slot) -> Self {
        Self {
            slots: slot.into(),
            mask: 0,
        }
    }
}

pub(crate) struct ReceiveRing {
    straight: StraightSlots,
    never_vacant: Arc<Slot>,
    /// The receives posted so far. It is wider than the card's count because 16-bit stores are slow.
    head: u32,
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
        let never_vacant = Arc::<Slot>::default();
        never_vacant.fill(0, Lease::nothing());
        Self {
            straight: StraightSlots::only(&never_vacant),
            never_vacant,
            head,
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
        let head = self.head;
        let entry = (head & self.straight.mask) as usize;
        // SAFETY: `new`'s promise. An open ring has memory, and a vacant slot's WQE is ours.
        unsafe {
            let slot = self.straight.slots.add(entry).as_ref();
            if slot.is_vacant()
                && let Some(&segment) = lone_segment(&target)
            {
                shim::ring_write(self.view.ring.unwrap_unchecked().add(entry * UNIT), segment);
                slot.fill(id, target.into_landing_lease());
                self.head = head.wrapping_add(1);
                return Ok(());
            }
        }
        self.write_slowly(Receive { id, target })
    }

    #[cold]
    #[inline(never)]
    fn write_slowly<T: Target>(
        &mut self,
        Receive { id, target }: Receive<T>,
    ) -> Result<(), Refused<T>> {
        // SAFETY: `new`'s promise.
        let slot = unsafe { self.view.slot(self.head) };
        let admitted = if slot.is_vacant() {
            self.open()
        } else {
            Err(Refusal::Full)
        };
        if let Err(reason) =
            admitted.and_then(|()| check_target(&target, self.view.geometry.max_segments()))
        {
            return Err(Refused {
                reason,
                buffer: target,
            });
        }
        let offset =
            ((self.head & self.view.slot_mask) as usize) << self.view.geometry.stride_shift;
        // SAFETY: an open ring has memory, and a vacant slot's WQE is ours.
        unsafe {
            let wqe = self.view.ring.unwrap_unchecked().add(offset);
            write_segments(wqe, target.landing(), self.view.geometry.max_segments());
        }
        slot.fill(id, target.into_landing_lease());
        self.head = self.head.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn publish(&mut self) {
        self.record.publish(self.head);
    }

    #[inline]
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
        if let (1, Some(slots)) = (self.view.geometry.max_segments(), self.view.slots) {
            self.straight = StraightSlots {
                slots,
                mask: self.view.slot_mask,
            };
        }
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
        self.straight = StraightSlots::only(&self.never_vacant);
        self.publish();
    }
}
