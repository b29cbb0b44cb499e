//! The posting half of a shared receive queue.
//!
//! The card follows a linked list. Pollers only empty slots; the poster does all the linking, and
//! takes vacant entries in address order, which keeps the card's fetches sequential.

use std::ptr::NonNull;

use super::doorbell::Record;
use super::payload::Target;
use super::receive_ring::{Receive, check_target, lone_segment, write_segments};
use super::route::ReceiveView;
use super::shim::{self, AtomicU32, AtomicU64, LANES, Ordering};
use super::slot::{Slot, vacant_slots};
use super::wqe::UNIT;
use crate::types::{Refusal, Refused};

/// Where a WQE holds the index of the next.
const LINK_OFFSET: usize = 2;

#[derive(Default)]
#[repr(align(64))]
struct Lane(AtomicU64);

/// How many entries each poller has returned. With a count each, none needs a locked instruction.
pub(crate) struct Lanes {
    lanes: Box<[Lane]>,
    used: AtomicU32,
}

impl Lanes {
    pub(crate) fn new() -> Self {
        Self {
            lanes: vacant_slots(LANES as u32),
            used: AtomicU32::new(0),
        }
    }

    /// A lane for one poller at a time. Its count carries over from the last.
    pub(crate) fn open(&self, lane: usize) -> NonNull<AtomicU64> {
        self.used.fetch_max(lane as u32 + 1, Ordering::Relaxed);
        NonNull::from(&self.lanes[lane].0)
    }

    fn returned(&self) -> u64 {
        let used = self.used.load(Ordering::Relaxed) as usize;
        // A count that the poster sees comes with the vacant slots that it counts.
        self.lanes[..used]
            .iter()
            .map(|lane| lane.0.load(Ordering::Acquire))
            .sum()
    }
}

/// Counts one entry as returned, after its slot has been emptied.
#[inline(always)]
pub(crate) fn count_returned(lane: &AtomicU64) {
    // Pairs with `Lanes::returned`.
    lane.store(lane.load(Ordering::Relaxed) + 1, Ordering::Release);
}

/// An entry, as the distance of its slot from the first, which saves a post two multiplications.
#[derive(Clone, Copy)]
struct SlotOffset(u32);

impl SlotOffset {
    const STEP: u32 = size_of::<Slot>() as u32;

    #[inline(always)]
    fn of(entry: u32) -> Self {
        Self(entry * Self::STEP)
    }

    #[inline(always)]
    fn entry(self) -> u32 {
        self.0 / Self::STEP
    }
}

pub(crate) struct SharedReceiveRing {
    posted: u64,
    /// Posts may go while `posted` is below this.
    fast_until: u64,
    /// No more than that, and reached before the entries wrap. It is zero if WQEs have lists.
    straight_until: u64,
    /// The entry that the card expects next. It is vacant.
    spare: SlotOffset,
    max_segments: u32,
    view: ReceiveView,
    record: Record,
    depth: u64,
    /// What `posted` began at.
    start: u64,
    lanes: NonNull<Lanes>,
}

// SAFETY: the pointers lead to atomics, and to ring memory that only this value writes.
unsafe impl Send for SharedReceiveRing {}
// SAFETY: a shared reference only reads this value and atomics.
unsafe impl Sync for SharedReceiveRing {}

impl SharedReceiveRing {
    /// # Safety
    /// The parts describe one queue, outlive the ring, and are used by no other producer. `depth`
    /// is less than the geometry's entries.
    pub(crate) unsafe fn new(
        view: ReceiveView,
        record: Record,
        lanes: NonNull<Lanes>,
        depth: u32,
        start: u64,
    ) -> Self {
        let max_segments = view.geometry.max_segments();
        Self {
            posted: start,
            fast_until: 0,
            straight_until: 0,
            spare: SlotOffset::of(0),
            max_segments,
            view,
            record,
            depth: depth.into(),
            start,
            lanes,
        }
    }

    /// Chains a new ring's entries in order, since the card may look ahead.
    ///
    /// # Safety
    /// The view's ring is mapped, and the card does not know of it yet.
    pub(crate) unsafe fn link(view: ReceiveView) {
        for entry in 0..view.geometry.entries {
            // SAFETY: the caller's promise.
            unsafe { set_link(wqe(&view, entry), (entry + 1) & view.slot_mask) }
        }
    }

    /// `explain` may replace the reason for a refusal.
    #[inline(always)]
    pub(crate) fn post<T: Target>(
        &mut self,
        id: u64,
        target: T,
        explain: impl FnOnce(Refusal) -> Refusal,
    ) -> Result<(), Refused<T>> {
        let (offset, posted) = (self.spare.0 as usize, self.posted);
        let next = SlotOffset(self.spare.0 + SlotOffset::STEP);
        // SAFETY: `new`'s promise. Below that limit the next entry is inside the ring too. The spare
        // one is vacant, so its WQE is ours.
        unsafe {
            let slot = shim::summed(self.view.slots.unwrap_unchecked().byte_add(offset));
            if posted < self.straight_until
                && slot.add(1).as_ref().is_vacant()
                && let Some(&segment) = lone_segment(&target)
            {
                let ring = self.view.ring.unwrap_unchecked();
                let wqe = ring.add(offset * 2 * UNIT / size_of::<Slot>());
                shim::ring_write(wqe.add(UNIT), segment);
                set_link(wqe, next.entry());
                slot.as_ref().fill(id, target.into_landing_lease());
                self.publish(posted + 1, next);
                return Ok(());
            }
        }
        self.post_slowly(Receive { id, target }, explain)
    }

    #[cold]
    #[inline(never)]
    fn post_slowly<T: Target>(
        &mut self,
        Receive { id, target }: Receive<T>,
        explain: impl FnOnce(Refusal) -> Refusal,
    ) -> Result<(), Refused<T>> {
        let admitted = check_target(&target, self.max_segments)
            .and_then(|()| self.find_spare().ok_or(Refusal::Full));
        let next = match admitted {
            Ok(next) => next,
            Err(reason) => {
                return Err(Refused {
                    reason: explain(reason),
                    buffer: target,
                });
            }
        };
        // SAFETY: the spare entry is vacant, so its WQE is ours.
        unsafe {
            let wqe = wqe(&self.view, self.spare.entry());
            set_link(wqe, next);
            write_segments(wqe.add(UNIT), target.landing(), self.max_segments);
            self.view
                .slot(self.spare.entry())
                .fill(id, target.into_landing_lease());
        }
        self.publish(self.posted + 1, SlotOffset::of(next));
        if self.max_segments == 1 {
            let before_wrap = u64::from(self.view.slot_mask - next);
            self.straight_until = self.fast_until.min(self.posted + before_wrap);
        }
        Ok(())
    }

    #[inline(always)]
    fn publish(&mut self, posted: u64, spare: SlotOffset) {
        (self.posted, self.spare) = (posted, spare);
        self.record.publish(posted as u32);
    }

    fn find_spare(&mut self) -> Option<u32> {
        if self.posted >= self.fast_until {
            self.fast_until = self.taken_back() + self.depth;
        }
        if self.posted >= self.fast_until {
            return None;
        }
        (1..self.view.geometry.entries)
            .map(|step| (self.spare.entry() + step) & self.view.slot_mask)
            // SAFETY: `new`'s promise.
            .find(|&entry| unsafe { self.view.slot(entry) }.is_vacant())
    }

    fn taken_back(&self) -> u64 {
        // SAFETY: `new`'s promise.
        self.start + unsafe { self.lanes.as_ref() }.returned()
    }

    pub(crate) fn outstanding(&self) -> u32 {
        self.posted.saturating_sub(self.taken_back()) as u32
    }
}

/// # Safety
/// The view has a ring, and `entry` is inside it.
#[inline(always)]
unsafe fn wqe(view: &ReceiveView, entry: u32) -> NonNull<u8> {
    // SAFETY: the caller's promise.
    unsafe {
        view.ring
            .unwrap_unchecked()
            .add((entry as usize) << view.geometry.stride_shift)
    }
}

/// # Safety
/// The card has given `wqe` back.
#[inline(always)]
unsafe fn set_link(wqe: NonNull<u8>, next: u32) {
    // SAFETY: the caller's promise.
    unsafe { shim::ring_write(wqe.add(LINK_OFFSET), (next as u16).to_be()) }
}
