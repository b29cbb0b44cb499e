//! Receive queues: a QP's own, which is cyclic, and the shared kind, which is a linked list.

mod backlog;
mod cyclic;
mod posters;
mod returns;
mod shared;

use std::ptr::NonNull;

pub(crate) use backlog::Backlog;
pub(crate) use cyclic::ReceiveRing;
pub(crate) use posters::{Posters, UnpublishedIfOne};
pub(crate) use returns::ReturnRing;
pub(crate) use shared::{SharedReceiveRing, SrqFeeds};

use super::payload::Target;
use super::ring::Ring;
use super::shim;
use super::slot::{Occupied, Posted, Slot};
use super::user_index::PollerKey;
use super::wqe::{DataSegment, ReceiveGeometry};
use crate::types::refusal::unlikely;
use crate::types::{Refusal, Refused};

/// A receive queue's WQEs and slots, as both its poster and its pollers see them.
#[derive(Clone, Copy)]
pub(crate) struct ReceiveQueue {
    /// An absent queue has one, which stays vacant.
    pub(crate) slots: Ring<Slot>,
    /// The first data segment of the first WQE.
    wqes: NonNull<DataSegment>,
    stride: usize,
    pub(crate) max_segments: u32,
    /// The card may leave a small message in its CQE, for the CPU to copy.
    pub(crate) cpu_may_write: bool,
}

// SAFETY: the pointers lead to atomics, and to WQEs that only an `unsafe fn` touches.
unsafe impl Send for ReceiveQueue {}
// SAFETY: safe methods only read this value and atomics.
unsafe impl Sync for ReceiveQueue {}

impl ReceiveQueue {
    /// # Safety
    /// `wqes` has the geometry's size, and `slots` has its entries. Both outlive every copy (rule 1).
    pub(crate) unsafe fn new(
        wqes: NonNull<u8>,
        slots: Ring<Slot>,
        geometry: ReceiveGeometry,
        cpu_may_write: bool,
    ) -> Self {
        assert_eq!(slots.len(), geometry.entries.max(1) as usize);
        Self {
            slots,
            // SAFETY: the header lies inside the first WQE.
            wqes: unsafe { wqes.cast().add(geometry.header_ds as usize) },
            stride: geometry.stride(),
            max_segments: geometry.max_segments(),
            cpu_may_write,
        }
    }

    #[inline]
    pub(crate) fn slot(&self, entry: u32) -> &Slot {
        // SAFETY: slots are atomics, and outlive the queue (rule 1).
        unsafe { self.slots.get(entry as usize) }
    }

    /// Where a data segment of an entry's WQE lies.
    #[inline]
    pub(crate) fn segment_at(&self, entry: u32, index: usize) -> NonNull<DataSegment> {
        debug_assert!(index < self.max_segments as usize);
        let offset = self.slots.position(entry as usize) * self.stride;
        // SAFETY: there is a WQE for each slot, with room for `max_segments`.
        unsafe { self.wqes.byte_add(offset).add(index) }
    }

    /// The first segment of a posted receive. It is empty if the receive has none.
    ///
    /// # Safety
    /// The entry's slot stays full, so nobody is writing its WQE (rule 3).
    #[inline]
    pub(crate) unsafe fn first_segment(&self, entry: u32) -> DataSegment {
        // SAFETY: a post writes at least the mark that ends the list.
        unsafe { shim::ring_read(self.segment_at(entry, 0)) }
    }

    /// The segments of a posted receive.
    ///
    /// # Safety
    /// As for `first_segment`, for as long as the result is used.
    #[inline]
    pub(crate) unsafe fn segments(&self, entry: u32) -> impl Iterator<Item = DataSegment> {
        (0..self.max_segments as usize)
            // SAFETY: the post wrote the WQE up to the mark at which this stops.
            .map(move |index| unsafe { shim::ring_read(self.segment_at(entry, index)) })
            .take_while(|segment| !segment.is_empty())
    }

    /// Checks that `target` suits this queue, which takes at least one segment.
    #[inline]
    fn check(&self, target: &impl Target) -> Result<(), Refusal> {
        check_target(target, self.max_segments, self.cpu_may_write)
    }

    /// Writes a WQE, with a mark after a list that does not fill it.
    ///
    /// # Safety
    /// The entry is free (rule 2), and there are no more than `max_segments`.
    #[inline(always)]
    unsafe fn put(&self, entry: u32, segments: impl IntoIterator<Item = DataSegment>) {
        let (first, mut count) = (self.segment_at(entry, 0), 0);
        // SAFETY: the WQE is the poster's (rule 2), and both kinds of store stay inside it.
        unsafe {
            for segment in segments {
                shim::ring_write(first.add(count), segment);
                count += 1;
            }
            if count < self.max_segments as usize {
                shim::ring_write(unlikely(first).add(count), DataSegment::END);
            }
        }
    }

    /// Posts `target` at a free entry.
    ///
    /// # Safety
    /// The entry is free (rule 2), and `check` has passed.
    #[inline(always)]
    unsafe fn put_target(&self, entry: u32, id: u64, target: impl Target) {
        let slot = self.slot(entry);
        // SAFETY: the entry is free, and `check` has bounded the list.
        unsafe { self.put(entry, target.landing().iter().copied()) };
        let lease = target.into_landing_lease();
        slot.fill(Posted { id, lease });
    }

    /// Moves a finished receive to a free entry, as it was posted.
    ///
    /// # Safety
    /// `request` is the slot of `from`, and `to` is another entry that is free (rule 2).
    #[inline(always)]
    unsafe fn move_receive(&self, from: u32, request: Occupied<'_>, to: u32) {
        // SAFETY: the old slot is full until the copy is done, and both WQEs are of one size.
        unsafe {
            match self.max_segments {
                1 => self.put(to, [self.first_segment(from)]),
                _ => self.put(to, self.segments(unlikely(from))),
            }
        }
        self.slot(to).fill(request.take());
    }
}

/// Checks that `target` suits a WQE of `limit` segments, which is at least one.
#[inline]
pub(crate) fn check_target(
    target: &impl Target,
    limit: u32,
    cpu_may_write: bool,
) -> Result<(), Refusal> {
    let count = target.landing().len();
    if count > 1 && count > limit as usize {
        return Err(unlikely(Refusal::TooManySegments { count, limit }));
    }
    if !target.is_writable() {
        return Err(unlikely(Refusal::ReadOnly));
    }
    if cpu_may_write && !target.is_host_memory() {
        return Err(unlikely(Refusal::NotHostMemory));
    }
    Ok(())
}

/// The poster of a receive queue of either kind. This trait is not nameable outside the crate.
#[allow(private_interfaces)]
pub trait ReceivePoster: Sized {
    fn queue(&self) -> &ReceiveQueue;

    fn has_room(&mut self) -> bool;

    /// Writes a receive that the card learns of at the next `publish`.
    fn write<T: Target>(&mut self, id: u64, target: T) -> Result<(), Refused<T>>;

    /// Writes a finished receive again, as it was posted, or gives it back if the queue cannot take it.
    ///
    /// # Safety
    /// `request` is the slot of `entry` in this queue, and the card has finished with it.
    unsafe fn rewrite<'a>(&mut self, entry: u32, request: Occupied<'a>) -> Option<Occupied<'a>>;

    /// Hands the card every receive that has been written.
    fn publish(&mut self);

    /// What that CQ's poller has kept for this queue, if the queue completes there.
    fn backlog(&mut self, poller: PollerKey) -> Option<NonNull<Backlog>>;

    #[inline(always)]
    fn post<T: Target>(&mut self, id: u64, target: T) -> Result<(), Refused<T>> {
        self.write(id, target)?;
        self.publish();
        Ok(())
    }

    /// Posts as many of `targets` as there is room for, tells the card once, and says how many.
    #[inline(always)]
    fn post_many<T: Target>(
        &mut self,
        targets: &mut impl Iterator<Item = (u64, T)>,
    ) -> Result<usize, Refused<T>> {
        let (Unpublished(ring), mut posted) = (&mut Unpublished(self), 0);
        while ring.has_room()
            && let Some((id, target)) = targets.next()
        {
            ring.write(id, target)?;
            posted += 1;
        }
        Ok(posted)
    }

    /// Posts what `take` gives, all with one id, until there is no more of it or of room.
    #[inline]
    fn fill<T: Target>(
        &mut self,
        id: u64,
        mut take: impl FnMut() -> Option<T>,
    ) -> Result<usize, Refusal> {
        let posted = self.post_many(&mut std::iter::from_fn(|| Some((id, take()?))));
        posted.map_err(|refused| refused.reason)
    }
}

/// Tells the card of the written receives when it is dropped, and so after a refusal or a panic too.
pub(crate) struct Unpublished<'a, R: ReceivePoster>(pub(crate) &'a mut R);

impl<R: ReceivePoster> Drop for Unpublished<'_, R> {
    #[inline]
    fn drop(&mut self) {
        self.0.publish();
    }
}
