//! What a ring remembers about each request that the card holds.

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use super::lease::{Header, Lease};
use super::shim::{AtomicPtr, AtomicU32, AtomicU64, Ordering};

/// A request's id and memory. The poster fills it and the poller empties it; null means vacant.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Slot {
    id: AtomicU64,
    lease: AtomicPtr<Header>,
}

/// A slot that the poller has found full.
pub(crate) struct Occupied<'a> {
    slot: &'a Slot,
    lease: NonNull<Header>,
}

impl Slot {
    #[inline(always)]
    pub(crate) fn is_vacant(&self) -> bool {
        // The poller's last read of the id and the WQE comes before they are overwritten.
        self.lease.load(Ordering::Acquire).is_null()
    }

    #[inline(always)]
    pub(crate) fn fill(&self, id: u64, lease: Lease) {
        self.id.store(id, Ordering::Relaxed);
        // After a fatal event no CQE orders the poller behind this post, so the slot does.
        self.lease
            .store(lease.into_raw().as_ptr(), Ordering::Release);
    }

    /// # Safety
    /// No other thread may empty this slot until the result is gone.
    #[inline(always)]
    pub(crate) unsafe fn occupied(&self) -> Option<Occupied<'_>> {
        // Pairs with `fill`.
        let lease = NonNull::new(self.lease.load(Ordering::Acquire))?;
        Some(Occupied { slot: self, lease })
    }
}

impl Occupied<'_> {
    #[inline(always)]
    pub(crate) fn id(&self) -> u64 {
        self.slot.id.load(Ordering::Relaxed)
    }

    /// The id, and a copy of the lease that leaves the slot full.
    ///
    /// # Safety
    /// The copy is never dropped, and is not used once the slot has been emptied.
    #[inline(always)]
    pub(crate) unsafe fn lend(&self) -> (u64, Lease) {
        // SAFETY: the pointer came from `into_raw`, and the slot keeps the hold.
        (self.id(), unsafe { Lease::from_raw(self.lease) })
    }

    /// Empties the slot, after which the poster may reuse it and its WQE.
    #[inline(always)]
    pub(crate) fn take(self) -> (u64, Lease) {
        let id = self.id();
        // Pairs with `is_vacant`.
        self.slot.lease.store(ptr::null_mut(), Ordering::Release);
        // SAFETY: the pointer came from `into_raw`, and only one thread empties a slot.
        (id, unsafe { Lease::from_raw(self.lease) })
    }

    /// Whether the poll may drop this request's memory. Other owners wait for the control path.
    pub(crate) fn is_cheap_to_drop(&self) -> bool {
        // SAFETY: this is a borrowed view of the slot's lease, and is never dropped.
        let lease = ManuallyDrop::new(unsafe { Lease::from_raw(self.lease) });
        lease.kind().is_none() || lease.is_exclusive()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // SAFETY: `&mut` excludes the poller. Slots are leaked unless the card has let go.
        drop(unsafe { self.occupied() }.map(Occupied::take));
    }
}

/// A send ring's slot. Slots count requests, while the ring counts blocks.
#[derive(Default)]
#[repr(C, align(32))]
pub(crate) struct SendSlot {
    pub(crate) request: Slot,
    /// The WQE's [`Opening`](super::wqe::Opening).
    pub(crate) opening: AtomicU32,
    /// What a tag list operation did. Other requests leave it alone.
    pub(crate) list_note: AtomicU32,
}

pub(crate) fn vacant_slots<T: Default>(count: u32) -> Box<[T]> {
    (0..count).map(|_| T::default()).collect()
}
