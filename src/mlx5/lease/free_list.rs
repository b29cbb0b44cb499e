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
use super::lanes::{Home, Lane, Memory, Node, Top};
use crate::mlx5::shim::thread::thread_pointer;
use crate::mlx5::shim::{AtomicU32, AtomicU64, Ordering, Shared};

/// The taker looks at other threads' lanes once in this many buffers. More often would fight those
/// threads for their cache lines, and less often would use more cold buffers.
const LOOK_INTERVAL: u32 = 16;

/// Free buffers that are the taker's, linked through their nodes.
#[derive(Clone, Copy, Default)]
struct Chain {
    first: u32,
    len: u32,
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

    /// Where the descriptors will be.
    pub(crate) fn descriptors(&mut self) -> NonNull<T> {
        NonNull::new(self.descriptors.as_mut_ptr()).expect("a vector is never at address zero")
    }

    /// Makes every buffer free, on the calling thread's lane. `kept` is dropped with the last one,
    /// and any holder can read `label`.
    ///
    /// # Safety
    /// `T` is `repr(C)`, and `describe` puts the node in its first field.
    pub(crate) unsafe fn fill<K: Send + Sync + 'static>(
        mut self,
        kept: K,
        label: usize,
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
                index_plus_one: index + 1,
                sharers: AtomicU32::new(0),
            };
            describe(&kept, node)
        }));
        let descriptors = self.descriptors();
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
                    label,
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
