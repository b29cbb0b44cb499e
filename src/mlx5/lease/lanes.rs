//! How a buffer goes back to its pool. [`free_list`](super::free_list) has the design, and the rules
//! that the comments here cite.

use std::any::Any;
use std::ptr::NonNull;

use super::Header;
use crate::mlx5::shim::thread::{PRIVATE_LANES, thread_pointer};
use crate::mlx5::shim::{AtomicU32, AtomicU64, Ordering, Shared};

/// A lane's wrapping count of buffers in the high half, and its top buffer's index in the low.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Top(pub(super) u64);

impl Top {
    #[inline(always)]
    pub(super) fn index(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    pub(super) fn count(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    fn pushed(self, node: &Node) -> Self {
        // The first one that is added clears the low half, and carries into the count.
        Self((self.0 | u64::from(u32::MAX)).wrapping_add(node.index_plus_one.into()))
    }
}

#[repr(C, align(64))]
pub(super) struct Lane {
    pub(super) top: AtomicU64,
    /// The taker has collected everything from here down. Only the taker uses this.
    pub(super) floor: Shared<Top>,
    pub(super) home: NonNull<Home>,
    /// The same in every lane, since that is one load from a node.
    pub(super) label: usize,
}

impl Lane {
    /// How many buffers lie above the floor, and the top.
    ///
    /// # Safety
    /// The caller borrows the free list, so no take is in progress.
    #[inline(always)]
    pub(super) unsafe fn uncollected(&self) -> (u32, Top) {
        // The last holders' accesses come before the next ones'.
        let top = Top(self.top.load(Ordering::Acquire));
        // SAFETY: only a take writes the floor.
        let floor = unsafe { self.floor.get() };
        (top.count().wrapping_sub(floor.count()), top)
    }
}

/// What a pool's buffers find their way back to.
pub(super) struct Home {
    /// The private lanes, and then the shared one.
    pub(super) lanes: [Lane; PRIVATE_LANES + 1],
    /// Each private lane's thread, or zero. Lanes are claimed in order, and for good.
    pub(super) threads: [AtomicU64; PRIVATE_LANES],
    /// Zero while the pool lives. Then [`Self::CLOSED`], and in the low half what the lanes' counts
    /// add up to once every buffer is back.
    pub(super) closing: AtomicU64,
    /// A leaked box, which holds the nodes and the buffers' bytes.
    pub(super) memory: Shared<Option<NonNull<dyn Any + Send + Sync>>>,
}

impl Home {
    pub(super) const CLOSED: u64 = 1 << 32;

    pub(super) fn shared_lane(&self) -> &Lane {
        &self.lanes[PRIVATE_LANES]
    }

    /// The lanes that have a thread, with that thread.
    #[inline(always)]
    pub(super) fn claimed_lanes(&self) -> impl Iterator<Item = (u64, &Lane)> {
        let threads = self.threads.iter().map(|it| it.load(Ordering::Relaxed));
        threads.take_while(|&thread| thread != 0).zip(&self.lanes)
    }

    /// The lane of `thread`, which claims one if it has none and any is left.
    fn private_lane(&self, thread: u64) -> Option<&Lane> {
        let is_or_becomes_ours = |owner: &AtomicU64| match owner.load(Ordering::Relaxed) {
            0 => owner
                .compare_exchange(0, thread, Ordering::Relaxed, Ordering::Relaxed)
                .is_ok(),
            owner => owner == thread,
        };
        let lane = self.threads.iter().position(is_or_becomes_ours)?;
        Some(&self.lanes[lane])
    }

    /// How many buffers are still out, or more if some are being pushed.
    pub(super) fn missing(&self, closing: u64) -> u32 {
        self.lanes.iter().fold(closing as u32, |missing, lane| {
            // Every holder's accesses come before the memory is freed.
            missing.wrapping_sub(Top(lane.top.load(Ordering::Acquire)).count())
        })
    }

    /// # Safety
    /// The pool is closed, and nobody but the caller holds a buffer.
    pub(super) unsafe fn take_memory(&self) -> Option<Box<dyn Any + Send + Sync>> {
        // SAFETY: only holders of buffers read the cell, and it gives up its box once.
        unsafe {
            let memory = self.memory.get()?;
            self.memory.set(None);
            Some(Box::from_raw(memory.as_ptr()))
        }
    }
}

/// A pool's descriptors, and whatever else has to outlive its buffers.
pub(super) struct Memory<T, K> {
    pub(super) _descriptors: Vec<T>,
    pub(super) kept: K,
}

/// The first field of a pooled buffer's descriptor.
#[repr(C)]
pub(crate) struct Node {
    pub(super) header: Header,
    /// The lane that it last came back on. While the header names a thread, it is that thread's.
    pub(super) lane: Shared<NonNull<Lane>>,
    /// While the buffer is free, the [`Top`] that it was pushed on. While it is out, the holder's
    /// [`offset`](Self::offset). The two share a word to keep a descriptor in one cache line.
    pub(super) link: Shared<u64>,
    pub(super) index_plus_one: u32,
    /// The holders of a frozen buffer, or zero.
    pub(super) sharers: AtomicU32,
}

// SAFETY: rule 1 gives the cells to one thread at a time, and the lanes' tops order those threads.
unsafe impl Send for Node {}
// SAFETY: the sharers of a frozen buffer only read the cells.
unsafe impl Sync for Node {}

impl Node {
    /// The buffer's place in its pool.
    #[inline(always)]
    pub(crate) fn index(&self) -> u32 {
        self.index_plus_one - 1
    }

    /// A number that the holder keeps with the buffer. It is zero when the buffer is taken.
    ///
    /// # Safety
    /// The caller holds the buffer.
    #[inline(always)]
    pub(crate) unsafe fn offset(&self) -> usize {
        // SAFETY: rule 1.
        unsafe { self.link.get() as usize }
    }

    /// # Safety
    /// The caller is the buffer's only holder.
    #[inline(always)]
    pub(crate) unsafe fn set_offset(&self, offset: usize) {
        // SAFETY: rule 1.
        unsafe { self.link.set(offset as u64) }
    }

    /// What the free list was given as its label.
    ///
    /// # Safety
    /// The caller holds the buffer.
    #[inline(always)]
    pub(crate) unsafe fn label(&self) -> usize {
        // SAFETY: a held buffer keeps its home alive (rule 4).
        unsafe { self.lane.get().as_ref() }.label
    }

    /// What the free list was given to keep alive.
    ///
    /// # Safety
    /// The caller holds the buffer, and `T` and `K` are its free list's.
    pub(crate) unsafe fn kept<T: 'static, K>(&self) -> &K {
        // SAFETY: a held buffer keeps its home and the memory alive (rule 4).
        unsafe {
            let memory = self.lane.get().as_ref().home.as_ref().memory.get();
            &memory
                .unwrap_unchecked()
                .cast::<Memory<T, K>>()
                .as_ref()
                .kept
        }
    }

    #[inline(always)]
    pub(crate) fn is_frozen(&self) -> bool {
        self.sharers.load(Ordering::Relaxed) != 0
    }

    /// Makes the only holder the first of several.
    #[inline]
    pub(crate) fn freeze(&self) {
        self.sharers.store(1, Ordering::Relaxed);
        self.header.set_state(Header::MANAGED);
    }

    /// Counts one more holder of a frozen buffer.
    #[inline]
    pub(crate) fn share(&self) {
        // Forgotten clones could otherwise wrap the count and free a buffer that is in use.
        if self.sharers.fetch_add(1, Ordering::Relaxed) > u32::MAX / 2 {
            std::process::abort();
        }
    }

    /// Makes the caller the only holder, unless there are other sharers.
    pub(crate) fn thaw(&self) -> bool {
        // The other sharers' reads come before the writes that this allows.
        (self.sharers)
            .compare_exchange(1, 0, Ordering::Acquire, Ordering::Relaxed)
            .is_ok()
    }

    /// Gives a buffer back on the lane that its node names.
    ///
    /// # Safety
    /// The caller gives up the only hold, and that lane is the calling thread's.
    #[inline(always)]
    pub(super) unsafe fn push(node: NonNull<Self>) {
        // SAFETY: the node and its home live up to the last store (rule 4), and no other thread
        // stores to this top (rule 2).
        unsafe {
            let node = node.as_ref();
            let top = &node.lane.get().as_ref().top;
            let below = Top(top.load(Ordering::Relaxed));
            node.link.set(below.0);
            // This holder's accesses come before the next one's.
            top.store(below.pushed(node).0, Ordering::Release);
        }
    }

    /// Ends a hold on a buffer that is frozen, last came back on another thread, or has lost its pool.
    ///
    /// # Safety
    /// The caller gives up one hold.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn release(pointer: NonNull<Self>) {
        // SAFETY: a held node is live (rule 4).
        let node = unsafe { pointer.as_ref() };
        // Every sharer's reads come before the next holder's writes.
        if node.is_frozen() && node.sharers.fetch_sub(1, Ordering::AcqRel) != 1 {
            return;
        }
        // SAFETY: this is now the only hold (rule 1), and it keeps the home alive (rule 4).
        let home = unsafe { node.lane.get().as_ref().home.as_ref() };
        // The pool's last use of its nodes and lanes comes before they are counted and freed.
        let closing = home.closing.load(Ordering::Acquire);
        let thread = thread_pointer();
        if closing == 0
            && let Some(lane) = home.private_lane(thread)
        {
            node.header.set_state(thread);
            // SAFETY: this is the only hold, and the lane is this thread's.
            return unsafe {
                node.lane.set(lane.into());
                Self::push(pointer);
            };
        }
        node.header.set_state(Header::NO_LANE);
        let (top, mut memory) = (&home.shared_lane().top, None);
        let mut below = top.load(Ordering::Relaxed);
        loop {
            // If another late buffer comes back after this count, the swap fails and we count again.
            if closing != 0 && memory.is_none() && home.missing(closing) == 1 {
                // SAFETY: the one buffer that is missing is the caller's.
                memory = unsafe { home.take_memory() };
            }
            // SAFETY: this is the only hold (rule 1).
            unsafe { node.link.set(below) };
            let pushed = Top(below).pushed(node).0;
            // This holder's accesses come before the next one's.
            match top.compare_exchange(below, pushed, Ordering::Release, Ordering::Relaxed) {
                Ok(_) => return drop(memory),
                Err(newer) => below = newer,
            }
        }
    }
}
