//! A pool's free buffers: one thread at a time takes them, and any thread gives them back.
//!
//! Each thread that gives buffers back has a *lane*: a stack that it alone pushes on, so a push
//! needs no locked instruction. The lane's [`Top`] counts its buffers. The taker pops its own
//! thread's lane directly. It never changes another thread's, but remembers the top that it last
//! saw there; the difference of the counts is the length of a [`Chain`] that is now the taker's.
//! Every step is of constant cost, and the buffer that came back last is the first to go out again.
//!
//! 1. A [`Node`]'s cells belong to its buffer's holder, and while it is free to the taker.
//! 2. Only a private lane's thread stores to its top. The shared lane's changes by compare-and-swap.
//! 3. A push is a holder's last access to its node and to the [`Home`].
//! 4. The nodes live until the last buffer is pushed, and the home until an [`Orphan`] has seen that.

use std::any::Any;
use std::collections::TryReserveError;
use std::ptr::NonNull;

use super::Header;
use crate::mlx5::shim::thread::{PRIVATE_LANES, thread_pointer};
use crate::mlx5::shim::{AtomicU32, AtomicU64, Ordering, Shared};

/// The taker looks at other threads' lanes once in this many buffers. More often would fight those
/// threads for their cache lines, and less often would use more cold buffers.
const LOOK_INTERVAL: u32 = 16;

/// A lane's wrapping count of buffers in the high half, and its top buffer's index in the low.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Top(u64);

impl Top {
    #[inline(always)]
    fn index(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    fn count(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    fn pushed(self, index: u32) -> Self {
        Self((self.0 | u64::from(u32::MAX)).wrapping_add(1 + u64::from(index)))
    }
}

#[repr(C, align(64))]
struct Lane {
    top: AtomicU64,
    /// The taker has collected everything from here down. Only the taker uses this.
    floor: Shared<Top>,
    home: NonNull<Home>,
}

impl Lane {
    /// How many buffers lie above the floor, and the top.
    ///
    /// # Safety
    /// The caller borrows the [`FreeList`], so no take is in progress.
    #[inline(always)]
    unsafe fn uncollected(&self) -> (u32, Top) {
        // The last holders' accesses come before the next ones'.
        let top = Top(self.top.load(Ordering::Acquire));
        // SAFETY: only a take writes the floor.
        let floor = unsafe { self.floor.get() };
        (top.count().wrapping_sub(floor.count()), top)
    }
}

/// What a pool's buffers find their way back to.
struct Home {
    /// The private lanes, and then the shared one.
    lanes: [Lane; PRIVATE_LANES + 1],
    /// Each private lane's thread, or zero. Lanes are claimed in order, and for good.
    threads: [AtomicU64; PRIVATE_LANES],
    /// Zero while the pool lives. Then [`Self::CLOSED`], and in the low half what the lanes' counts
    /// add up to once every buffer is back.
    closing: AtomicU64,
    /// A leaked box, which holds the nodes and the buffers' bytes.
    memory: Shared<Option<NonNull<dyn Any + Send + Sync>>>,
}

impl Home {
    const CLOSED: u64 = 1 << 32;

    fn shared_lane(&self) -> &Lane {
        &self.lanes[PRIVATE_LANES]
    }

    /// The lanes that have a thread, with that thread.
    #[inline(always)]
    fn claimed_lanes(&self) -> impl Iterator<Item = (u64, &Lane)> {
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
    fn missing(&self, closing: u64) -> u32 {
        self.lanes.iter().fold(closing as u32, |missing, lane| {
            // Every holder's accesses come before the memory is freed.
            missing.wrapping_sub(Top(lane.top.load(Ordering::Acquire)).count())
        })
    }

    /// # Safety
    /// The pool is closed, and nobody but the caller holds a buffer.
    unsafe fn take_memory(&self) -> Option<Box<dyn Any + Send + Sync>> {
        // SAFETY: only holders of buffers read the cell, and it gives up its box once.
        unsafe {
            let memory = self.memory.get()?;
            self.memory.set(None);
            Some(Box::from_raw(memory.as_ptr()))
        }
    }
}

/// The first field of a pooled buffer's descriptor.
#[repr(C)]
pub(crate) struct Node {
    header: Header,
    /// The lane that it last came back on. While the header names a thread, it is that thread's.
    lane: Shared<NonNull<Lane>>,
    /// While the buffer is free, the [`Top`] that it was pushed on. While it is out, the holder's
    /// [`offset`](Self::offset). The two share a word to keep a descriptor in one cache line.
    link: Shared<u64>,
    index: u32,
    /// The holders of a frozen buffer, or zero.
    sharers: AtomicU32,
}

// SAFETY: rule 1 gives the cells to one thread at a time, and the lanes' tops order those threads.
unsafe impl Send for Node {}
// SAFETY: the sharers of a frozen buffer only read the cells.
unsafe impl Sync for Node {}

impl Node {
    /// The buffer's place in its pool.
    #[inline(always)]
    pub(crate) fn index(&self) -> u32 {
        self.index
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

    /// What was given to [`Unfilled::fill`] to keep alive.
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
            top.store(below.pushed(node.index).0, Ordering::Release);
        }
    }

    /// Ends a hold on a buffer that is frozen, last came back on another thread, or has lost its pool.
    ///
    /// # Safety
    /// The caller gives up one hold.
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
        let (top, index, mut memory) = (&home.shared_lane().top, node.index, None);
        let mut below = top.load(Ordering::Relaxed);
        loop {
            // If another late buffer comes back after this count, the swap fails and we count again.
            if closing != 0 && memory.is_none() && home.missing(closing) == 1 {
                // SAFETY: the one buffer that is missing is the caller's.
                memory = unsafe { home.take_memory() };
            }
            // SAFETY: this is the only hold (rule 1).
            unsafe { node.link.set(below) };
            let pushed = Top(below).pushed(index).0;
            // This holder's accesses come before the next one's.
            match top.compare_exchange(below, pushed, Ordering::Release, Ordering::Relaxed) {
                Ok(_) => return drop(memory),
                Err(newer) => below = newer,
            }
        }
    }
}

/// Free buffers that are the taker's, linked through their nodes.
#[derive(Clone, Copy, Default)]
struct Chain {
    first: u32,
    len: u32,
}

struct Memory<T, K> {
    _descriptors: Vec<T>,
    kept: K,
}

/// The room for a free list. Everything that can fail is over once this exists.
pub(crate) struct Unfilled<T> {
    count: u32,
    descriptors: Vec<T>,
    set_aside: Vec<Chain>,
}

impl<T: Send + Sync + 'static> Unfilled<T> {
    pub(crate) fn new(count: u32) -> Result<Self, TryReserveError> {
        let (mut descriptors, mut set_aside) = (Vec::new(), Vec::new());
        descriptors.try_reserve_exact(count as usize)?;
        set_aside.try_reserve_exact((count / LOOK_INTERVAL) as usize)?;
        Ok(Self {
            count,
            descriptors,
            set_aside,
        })
    }

    /// Makes every buffer free, on the calling thread's lane. `kept` is dropped with the last one.
    ///
    /// # Safety
    /// `T` is `repr(C)`, and `describe` puts the node in its first field.
    pub(crate) unsafe fn fill<K: Send + Sync + 'static>(
        mut self,
        kept: K,
        mut describe: impl FnMut(&K, Node) -> T,
    ) -> FreeList<T> {
        let (thread, count) = (thread_pointer(), self.count);
        // The top that has the buffers from `index` on, lowest first.
        let top_from = |index: u32| match count - index {
            0 => 0,
            len => u64::from(len) << 32 | u64::from(index),
        };
        let home = NonNull::from(Box::leak(Box::<Home>::new_uninit())).cast::<Home>();
        // SAFETY: this only computes an address inside the allocation.
        let first_lane = unsafe { NonNull::new_unchecked(&raw mut (*home.as_ptr()).lanes).cast() };
        self.descriptors.extend((0..count).map(|index| {
            let node = Node {
                header: Header::with_state(thread),
                lane: Shared::new(first_lane),
                link: Shared::new(top_from(index + 1)),
                index,
                sharers: AtomicU32::new(0),
            };
            describe(&kept, node)
        }));
        let descriptors = NonNull::from(self.descriptors.as_slice()).cast();
        let memory: Box<dyn Any + Send + Sync> = Box::new(Memory {
            _descriptors: self.descriptors,
            kept,
        });
        let in_first_lane = |lane, value| AtomicU64::new(if lane == 0 { value } else { 0 });
        // SAFETY: the allocation is for a `Home`, and nothing has read it.
        unsafe {
            home.write(Home {
                lanes: std::array::from_fn(|lane| Lane {
                    top: in_first_lane(lane, top_from(0)),
                    floor: Shared::default(),
                    home,
                }),
                threads: std::array::from_fn(|lane| in_first_lane(lane, thread)),
                closing: AtomicU64::new(0),
                memory: Shared::new(Some(Box::leak(memory).into())),
            });
        }
        FreeList {
            thread,
            lane: first_lane,
            descriptors,
            chain: Chain::default(),
            set_aside: self.set_aside,
            set_aside_len: 0,
            count,
            home,
        }
    }
}

/// The taker's end. It leaks unless it is [closed](Self::close).
pub(crate) struct FreeList<T> {
    /// The last thread that took a buffer and has a lane, and that lane.
    thread: u64,
    lane: NonNull<Lane>,
    descriptors: NonNull<T>,
    chain: Chain,
    /// Chains that a warmer one interrupted. Each has at least `LOOK_INTERVAL` buffers, so this
    /// never outgrows its capacity.
    set_aside: Vec<Chain>,
    set_aside_len: u32,
    count: u32,
    home: NonNull<Home>,
}

// SAFETY: a take checks which thread it is on, and any thread may use the descriptors.
unsafe impl<T: Send + Sync> Send for FreeList<T> {}
// SAFETY: a shared reference only reads what a take writes.
unsafe impl<T: Send + Sync> Sync for FreeList<T> {}

impl<T> FreeList<T> {
    #[inline(always)]
    fn home<'a>(&self) -> &'a Home {
        // SAFETY: only an orphan frees the home (rule 4), and no caller keeps this past `close`.
        unsafe { self.home.as_ref() }
    }

    /// Gives the caller the only hold on buffer `index`, and returns the top that lay below it.
    ///
    /// # Safety
    /// The buffer is free, and is the taker's.
    #[inline(always)]
    unsafe fn unlink(&mut self, index: u32) -> (NonNull<T>, Top) {
        // SAFETY: only nodes' own indices are ever pushed, and the link is the taker's (rule 1).
        unsafe {
            let descriptor = self.descriptors.add(index as usize);
            let link = &descriptor.cast::<Node>().as_ref().link;
            let below = Top(link.get());
            link.set(0);
            (descriptor, below)
        }
    }

    /// The only hold on a buffer, or `None` if every buffer is out.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Option<NonNull<T>> {
        if self.thread == thread_pointer() {
            // SAFETY: the lane is this thread's, so no push is in progress (rule 2), and whatever
            // lies above its floor is free.
            unsafe {
                let lane = self.lane.as_ref();
                let top = Top(lane.top.load(Ordering::Relaxed));
                if top != lane.floor.get() {
                    let (descriptor, below) = self.unlink(top.index());
                    lane.top.store(below.0, Ordering::Relaxed);
                    return Some(descriptor);
                }
            }
        }
        self.take_from_chain()
    }

    #[cold]
    #[inline(never)]
    fn take_from_chain(&mut self) -> Option<NonNull<T>> {
        if self.chain.len.is_multiple_of(LOOK_INTERVAL) {
            self.choose_chain();
        }
        self.chain.len = self.chain.len.checked_sub(1)?;
        // SAFETY: the chain was not empty.
        let (descriptor, below) = unsafe { self.unlink(self.chain.first) };
        self.chain.first = below.index();
        Some(descriptor)
    }

    /// Prefers buffers that have just come back, and leaves the chain empty only if none is free.
    #[inline(never)]
    fn choose_chain(&mut self) {
        let (home, this_thread) = (self.home(), thread_pointer());
        // SAFETY: `&mut self` is the taker.
        let has_returns = |lane: &Lane| unsafe { lane.uncollected() }.0 != 0;
        let mut warm = Some(home.shared_lane()).filter(|lane| has_returns(lane));
        for (thread, lane) in home.claimed_lanes() {
            if thread == this_thread {
                (self.thread, self.lane) = (thread, lane.into());
            }
            if warm.is_none() && has_returns(lane) {
                warm = Some(lane);
            }
        }
        if let Some(lane) = warm {
            if self.chain.len != 0 {
                self.set_aside_len += self.chain.len;
                self.set_aside.push(self.chain);
            }
            // SAFETY: `&mut self` is the taker, whose cell the floor is.
            unsafe {
                let (len, top) = lane.uncollected();
                lane.floor.set(top);
                let first = top.index();
                self.chain = Chain { first, len };
            }
        } else if self.chain.len == 0 {
            self.chain = self.set_aside.pop().unwrap_or_default();
            self.set_aside_len -= self.chain.len;
        }
    }

    pub(crate) fn count(&self) -> u32 {
        self.count
    }

    pub(crate) fn available(&self) -> u32 {
        // SAFETY: this borrows the free list.
        let returned = |lane: &Lane| unsafe { lane.uncollected() }.0;
        self.chain.len + self.set_aside_len + self.home().lanes.iter().map(returned).sum::<u32>()
    }

    /// What was given to [`Unfilled::fill`] to keep alive.
    ///
    /// # Safety
    /// `K` is its type.
    pub(crate) unsafe fn kept<K>(&self) -> &K {
        // SAFETY: the memory is taken only once the list is closed.
        unsafe {
            let memory = self.home().memory.get().unwrap_unchecked();
            &memory.cast::<Memory<T, K>>().as_ref().kept
        }
    }

    /// Ends the taking. From here on, the last buffer to come back frees the memory.
    pub(crate) fn close(self) -> Orphan {
        for index in 0..self.count as usize {
            // SAFETY: the nodes live until the list is closed, below.
            let node = unsafe { self.descriptors.add(index).cast::<Node>().as_ref() };
            node.header.set_state(Header::MANAGED);
        }
        let home = self.home();
        let above_floors = self.count - self.chain.len - self.set_aside_len;
        let complete = home.lanes.iter().fold(above_floors, |sum, lane| {
            // SAFETY: `self` is the taker, whose cell the floor is.
            sum.wrapping_add(unsafe { lane.floor.get() }.count())
        });
        // The pool's last use of its nodes and lanes comes before they are counted and freed.
        (home.closing).store(Home::CLOSED | u64::from(complete), Ordering::Release);
        Orphan(self.home)
    }
}

/// The home of a pool that has been dropped. It leaks unless it is [freed](Self::try_free).
///
/// A buffer whose drop races with its pool's is pushed without a count. If that was the last one,
/// the memory is still here too.
pub(crate) struct Orphan(NonNull<Home>);

// SAFETY: the memory is `Send`, and the rest is read through atomics until no buffer is left.
unsafe impl Send for Orphan {}

impl Orphan {
    /// Frees the home, and the memory if it is still there, unless a buffer is out.
    pub(crate) fn try_free(self) -> Result<(), Self> {
        // SAFETY: only this function frees the home, and it uses up the orphan.
        let home = unsafe { self.0.as_ref() };
        if home.missing(home.closing.load(Ordering::Relaxed)) != 0 {
            return Err(self);
        }
        // SAFETY: every buffer has been pushed, which was its holder's last access (rule 3).
        drop(unsafe { (home.take_memory(), Box::from_raw(self.0.as_ptr())) });
        Ok(())
    }
}
