//! What a ring remembers about each request that the card holds.

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use zerocopy::big_endian::U16;

use super::cqe::ErrorCodes;
use super::lease::{Header, Lease};
use super::shim::{AtomicPtr, AtomicU64, Ordering};
use crate::types::Op;

/// A request's id, and the memory that it holds.
pub(crate) struct Posted {
    pub(crate) id: u64,
    pub(crate) lease: Lease,
}

impl Posted {
    #[inline]
    pub(crate) fn without_memory(id: u64) -> Self {
        let lease = Lease::nothing();
        Self { id, lease }
    }
}

/// Where a [`Posted`] waits. The poster fills it and the poller empties it; null means vacant.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Slot {
    id: AtomicU64,
    lease: AtomicPtr<Header>,
}

/// A slot that its poller has found full.
pub(crate) struct Occupied<'a> {
    slot: &'a Slot,
    lease: NonNull<Header>,
}

impl Slot {
    #[inline]
    pub(crate) fn is_vacant(&self) -> bool {
        // The poller's last read of the id and the WQE comes before they are overwritten.
        self.lease.load(Ordering::Acquire).is_null()
    }

    #[inline]
    pub(crate) fn fill(&self, Posted { id, lease }: Posted) {
        self.id.store(id, Ordering::Relaxed);
        // After a fatal event no CQE orders the poller behind this post, so the slot does.
        (self.lease).store(lease.into_raw().as_ptr(), Ordering::Release);
    }

    /// Holds memory for the request in an earlier slot, and filling that one publishes this.
    #[inline]
    pub(crate) fn hold(&self, lease: Lease) {
        (self.lease).store(lease.into_raw().as_ptr(), Ordering::Relaxed);
    }

    /// # Safety
    /// The caller is the one poller that may empty this slot (rule 3).
    #[inline]
    pub(crate) unsafe fn occupied(&self) -> Option<Occupied<'_>> {
        // Pairs with `fill`.
        let lease = NonNull::new(self.lease.load(Ordering::Acquire))?;
        Some(Occupied { slot: self, lease })
    }
}

impl Occupied<'_> {
    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.slot.id.load(Ordering::Relaxed)
    }

    /// A copy of the request that leaves the slot full.
    ///
    /// # Safety
    /// Only one of the copy and the slot's own is ever dropped.
    #[inline]
    pub(crate) unsafe fn copy(&self) -> Posted {
        Posted {
            id: self.id(),
            // SAFETY: the pointer came from `into_raw`, and its one hold is given up once.
            lease: unsafe { Lease::from_raw(self.lease) },
        }
    }

    /// Empties the slot without dropping its request. The poster may then reuse it and its WQE.
    #[inline]
    pub(crate) fn vacate(self) {
        // Pairs with `is_vacant`.
        self.slot.lease.store(ptr::null_mut(), Ordering::Release);
    }

    #[inline]
    pub(crate) fn take(self) -> Posted {
        // SAFETY: the slot gives up its own just below.
        let request = unsafe { self.copy() };
        self.vacate();
        request
    }

    /// As `take`, for a slot that only [holds](Slot::hold) memory.
    #[inline]
    pub(crate) fn take_memory(self) -> Lease {
        // SAFETY: the pointer came from `into_raw`, and the slot gives it up just below.
        let lease = unsafe { Lease::from_raw(self.lease) };
        self.vacate();
        lease
    }

    /// Whether the request holds one pooled buffer, which nobody else can be using.
    #[inline]
    pub(crate) fn is_lone_buffer(&self) -> bool {
        // SAFETY: the copy is never dropped.
        ManuallyDrop::new(unsafe { Lease::from_raw(self.lease) }).is_exclusive()
    }

    /// Whether the poll may drop this request's memory. Other owners wait for the control path.
    pub(crate) fn is_cheap_to_drop(&self) -> bool {
        self.is_lone_buffer() || self.lease == Lease::nothing().into_raw()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // SAFETY: `&mut` excludes the poller, and the card has let go of the memory (rule 1).
        drop(unsafe { self.occupied() }.map(Occupied::take));
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, PartialEq, Eq)]
    #[repr(transparent)]
    pub(crate) struct SendFlags: u8 {
        /// It has no completion unless it fails.
        const QUIET = 1;
        /// Nobody waits for it, even if it is flushed: a flush's no-op, a keep-alive, or an
        /// unsignalled tag addition.
        const INTERNAL = 1 << 1;
        /// It is a run, and `detail` counts its WQEs.
        const RUN = 1 << 2;
        /// It is a tag list operation that gets a CQE.
        const LIST_CQE = 1 << 3;
        /// It is a removal whose receive has been given back.
        const RECEIVE_RETURNED = 1 << 4;
        /// It is a bind and the send that announces its key, which have a place each.
        const ANNOUNCED = 1 << 5;
        /// It is a run of frames. Each of its slots holds one's memory, which the poll drops.
        const BURST = 1 << 6;
    }
}

/// What the poster tells the poller of a request on a send queue.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SendInfo {
    pub(crate) op: Op,
    pub(crate) flags: SendFlags,
    /// Where its last WQE starts, which is how a CQE names it.
    pub(crate) wqe_counter: U16,
    /// A run's number of WQEs, or a removal's tag entry.
    pub(crate) detail: u16,
    /// The codes of the error CQE of an earlier WQE of a run, or zeros.
    pub(crate) failure: ErrorCodes,
}

impl SendInfo {
    #[inline]
    pub(crate) fn new(wqebb: u32, op: Op, flags: SendFlags) -> Self {
        Self {
            op,
            flags,
            wqe_counter: U16::ZERO,
            detail: 0,
            failure: ErrorCodes::default(),
        }
        .at(wqebb)
    }

    /// The same, for a WQE that starts at `wqebb`, which is below 2^16. `self` is for WQEBB zero.
    #[inline]
    pub(crate) fn at(self, wqebb: u32) -> Self {
        const { assert!(std::mem::offset_of!(Self, wqe_counter) == 2) };
        debug_assert!(wqebb <= u16::MAX.into());
        PackedInfo(PackedInfo::from(self).0 | u64::from(wqebb.to_be())).get()
    }

    /// The places in its queue that the request takes. The first one's slot describes it.
    #[inline]
    pub(crate) fn places(self) -> u64 {
        match self.flags.contains(SendFlags::RUN) {
            true => self.detail.into(),
            false => self.places_unless_run(),
        }
    }

    #[inline]
    pub(crate) fn places_unless_run(self) -> u64 {
        1 + u64::from(self.flags.contains(SendFlags::ANNOUNCED))
    }
}

/// A [`SendInfo`] in one word. An `Option` around it cannot hide in the spare values of `op`, which
/// would cost each poll a test.
#[derive(Clone, Copy)]
pub(crate) struct PackedInfo(u64);

impl From<SendInfo> for PackedInfo {
    #[inline]
    fn from(info: SendInfo) -> Self {
        // SAFETY: a `SendInfo` is eight bytes with no padding.
        Self(unsafe { std::mem::transmute::<SendInfo, u64>(info) })
    }
}

impl PackedInfo {
    #[inline]
    pub(crate) fn get(self) -> SendInfo {
        // SAFETY: the bits are a `SendInfo`'s with any counter, or zeros, and zero is the first `Op`.
        unsafe { std::mem::transmute::<u64, SendInfo>(self.0) }
    }
}

/// A send queue's slot.
#[derive(Default)]
#[repr(C, align(32))]
pub(crate) struct SendSlot {
    pub(crate) request: Slot,
    info: AtomicU64,
}

impl SendSlot {
    /// Filling `request` afterwards publishes this.
    #[inline]
    pub(crate) fn set_info(&self, info: SendInfo) {
        self.info.store(PackedInfo::from(info).0, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn info(&self) -> PackedInfo {
        PackedInfo(self.info.load(Ordering::Relaxed))
    }
}

pub(crate) fn vacant_slots<T: Default>(count: u32) -> Box<[T]> {
    (0..count).map(|_| T::default()).collect()
}
