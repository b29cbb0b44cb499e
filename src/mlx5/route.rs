//! From a CQE's user index to the queue that it belongs to, with one load and one mask.

use std::io;
use std::ptr::NonNull;

use super::cqe::Remark;
use super::shim::{AtomicU32, AtomicU64, Ordering, ROUTES, Shared, SparseTable, summed};
use super::slot::{SendSlot, Slot};
use super::tm::TagEntries;
use super::wqe::ReceiveGeometry;

/// A completion queue's name in the table. It is not zero, and its low bits are clear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PollerKey(u32);

/// How a route's completions are taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Private = 0,
    Shared = 1,
    Tagged = 2,
    /// The queue is gone, and its last CQEs are to be skipped.
    Retired = 3,
}

impl PollerKey {
    pub(crate) fn new(serial: u32) -> Self {
        Self((serial % (u32::MAX >> 2) + 1) << 2)
    }

    /// What a route holds when this poller may use it in that mode. One comparison so proves both,
    /// and a CQE that names a stranger's route touches nothing.
    #[inline(always)]
    pub(crate) fn owner(self, mode: Mode) -> u32 {
        self.0 + mode as u32
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct SendView {
    pub(crate) slots: Option<NonNull<SendSlot>>,
    pub(crate) slot_mask: u64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ReceiveView {
    pub(crate) slots: Option<NonNull<Slot>>,
    pub(crate) slot_mask: u32,
    pub(crate) remark: Remark,
    /// Where this poller counts the entries that it returns to a shared ring.
    pub(crate) returned: Option<NonNull<AtomicU64>>,
    pub(crate) tags: Option<NonNull<TagEntries>>,
    pub(crate) ring: Option<NonNull<u8>>,
    pub(crate) geometry: ReceiveGeometry,
}

impl SendView {
    /// # Safety
    /// The view came from an open route, whose queue outlives `'a`.
    #[inline(always)]
    pub(crate) unsafe fn slot<'a>(self, request: u64) -> &'a SendSlot {
        // SAFETY: the caller's promise.
        unsafe { self.slot_pointer(request).as_ref() }
    }

    /// As `slot`, but it may be stepped to the slots that follow.
    ///
    /// # Safety
    /// The view came from an open route.
    #[inline(always)]
    pub(crate) unsafe fn slot_pointer(self, request: u64) -> NonNull<SendSlot> {
        let index = (request & self.slot_mask) as usize;
        // SAFETY: the caller's promise; the mask keeps the index in bounds.
        summed(unsafe { self.slots.unwrap_unchecked().add(index) })
    }
}

impl ReceiveView {
    /// # Safety
    /// The view came from an open route, whose queue outlives `'a`.
    #[inline(always)]
    pub(crate) unsafe fn slot<'a>(self, entry: u32) -> &'a Slot {
        // SAFETY: the caller's promise; the mask keeps the index in bounds.
        unsafe {
            let index = (entry & self.slot_mask) as usize;
            summed(self.slots.unwrap_unchecked().add(index)).as_ref()
        }
    }
}

/// One direction of a route. Each has its own pair of cache lines, since each may have its own poller.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Side<V> {
    owner: AtomicU32,
    /// The send requests that the poller has taken. Only the poller stores to it.
    pub(crate) tail: AtomicU64,
    view: Shared<V>,
    /// The local and the remote GID of a connection, for the text of a time-out.
    path: [AtomicU64; 4],
}

impl<V: Copy> Side<V> {
    /// # Safety
    /// The side is closed and no CQE names it. What `view` points to lives until `close`.
    pub(crate) unsafe fn open(&self, poller: PollerKey, mode: Mode, view: V) {
        // SAFETY: nobody reads a closed side's view.
        unsafe { self.view.set(view) };
        self.tail.store(0, Ordering::Relaxed);
        self.set_path([[0; 16]; 2]);
        // A poller that sees its key sees the view too.
        self.owner.store(poller.owner(mode), Ordering::Release);
    }

    pub(crate) fn set_path(&self, gids: [[u8; 16]; 2]) {
        let words: [u64; 4] = zerocopy::transmute!(gids);
        for (word, value) in self.path.iter().zip(words) {
            word.store(value, Ordering::Relaxed);
        }
    }

    pub(crate) fn path(&self) -> [u64; 4] {
        self.path
            .each_ref()
            .map(|word| word.load(Ordering::Relaxed))
    }

    /// Makes the poller skip this side's CQEs. It may still be taking one.
    pub(crate) fn retire(&self, poller: PollerKey) {
        // The poller may reach the view through this store alone.
        self.owner
            .store(poller.owner(Mode::Retired), Ordering::Release);
    }

    /// Called once the poller has passed the side's last CQE.
    pub(crate) fn close(&self) {
        self.owner.store(0, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(crate) fn owner(&self) -> u32 {
        // Pairs with `open`.
        self.owner.load(Ordering::Acquire)
    }

    /// # Safety
    /// `owner` has returned the caller's key.
    #[inline(always)]
    pub(crate) unsafe fn view(&self) -> V {
        // SAFETY: the view is only written while the side is closed.
        unsafe { self.view.get() }
    }
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Route {
    pub(crate) send: Side<SendView>,
    pub(crate) receive: Side<ReceiveView>,
}

// SAFETY: the views are published through `owner`, and point to atomics or to ring memory.
unsafe impl Sync for Route {}
// SAFETY: as above.
unsafe impl Send for Route {}

/// A place in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RouteIndex(pub(crate) u32);

impl RouteIndex {
    /// The 24 bits to give the kernel. They are byte-swapped so that a native load of the CQE's
    /// big-endian field is the entry's byte offset.
    pub(crate) fn user_index(self) -> u32 {
        u32::from_be(self.0 << 8)
    }
}

/// A device's routes.
pub(crate) struct RouteTable(SparseTable<Route>);

impl RouteTable {
    pub(crate) fn new() -> io::Result<Self> {
        // SAFETY: zero atomics, `None` pointers and zero sizes are the default route.
        unsafe { SparseTable::new() }.map(Self)
    }

    pub(crate) fn get(&self, index: RouteIndex) -> &Route {
        // SAFETY: the table lives as long as the borrow.
        unsafe { self.finder().find(index.0 << 8) }
    }

    pub(crate) fn finder(&self) -> RouteFinder {
        RouteFinder {
            first: self.0.first(),
            mask: (ROUTES as u32 - 1) << 8,
        }
    }
}

/// A poller's pointer to the table.
#[derive(Clone, Copy)]
pub(crate) struct RouteFinder {
    first: NonNull<Route>,
    /// A constant, but one in memory takes no register in the caller's loop.
    mask: u32,
}

impl RouteFinder {
    /// # Safety
    /// The table outlives `'a`.
    #[inline(always)]
    pub(crate) unsafe fn find<'a>(self, user_index_word: u32) -> &'a Route {
        let offset = (user_index_word & self.mask) as usize * size_of::<Route>() / 256;
        // SAFETY: the caller's promise; the mask keeps any word in bounds.
        unsafe { summed(self.first.byte_add(offset)).as_ref() }
    }
}
