//! Equal buffers in one registration.

use std::collections::VecDeque;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use arrayvec::ArrayVec;

use super::buffer::{Buffer, Descriptor};
use super::pool_key::{PoolKey, PoolMemory};
use super::registration::{Mapper, NotRegistered, Registration};
use crate::mlx5::lease::free_list::{FreeList, Orphan, Unfilled};
use crate::mlx5::wqe::MAX_MESSAGE;
use crate::os::lock;
use crate::types::{Access, Error, Result, setters};
use crate::verbs::ProtectionDomain;
use crate::verbs::memory::Placement;

const CREATE: &str = "create a pool";

/// The card may pad a message to the end of a cache line, so no two buffers share one.
const CACHE_LINE: usize = if cfg!(target_arch = "aarch64") {
    128
} else {
    64
};

/// How to make a [`Pool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolOptions {
    /// How many buffers.
    pub count: usize,
    /// The capacity of each, from one byte to 1 GiB.
    pub buffer_size: usize,
    /// What each buffer's address is a multiple of: a power of two, raised to a cache line.
    /// 4096 suits `O_DIRECT`.
    pub alignment: usize,
    /// Lets a peer that is given the key read **every** buffer of the pool. Off by default.
    pub remote_read: bool,
    /// Lets the card's PCIe accesses pass each other, which some processors need for full
    /// bandwidth. On by default: a buffer is seen only after its completion, which passes nothing.
    pub relaxed_ordering: bool,
    /// The page size and the NUMA node: ordinary pages on any node by default.
    pub placement: Placement,
}

impl PoolOptions {
    /// `count` buffers of `buffer_size` bytes.
    pub const fn new(count: usize, buffer_size: usize) -> Self {
        Self {
            count,
            buffer_size,
            alignment: CACHE_LINE,
            remote_read: false,
            relaxed_ordering: true,
            placement: Placement::new(),
        }
    }

    setters!(alignment: usize, remote_read: bool, relaxed_ordering: bool, placement: Placement);

    /// The alignment, the distance between buffers, and the bytes that they span.
    fn layout(&self) -> Result<(usize, usize, usize)> {
        for (field, value) in [("count", self.count), ("buffer_size", self.buffer_size)] {
            if value == 0 {
                return Err(Error::invalid(CREATE, field, "is zero"));
            }
        }
        if !self.alignment.is_power_of_two() {
            return Err(Error::invalid(CREATE, "alignment", "is not a power of two"));
        }
        Error::check_limit(CREATE, "buffer_size", self.buffer_size, MAX_MESSAGE)?;
        Error::check_limit(CREATE, "alignment", self.alignment, MAX_MESSAGE)?;
        Error::check_limit(CREATE, "count", self.count, u32::MAX)?;
        let alignment = self.alignment.max(CACHE_LINE);
        let stride = self.buffer_size.next_multiple_of(alignment);
        Ok((alignment, stride, stride * self.count))
    }

    /// The count has passed `layout`.
    fn reserve(&self) -> Result<Unfilled<Descriptor>> {
        Unfilled::new(self.count as u32).map_err(|_| Error::NoMemory {
            operation: CREATE,
            reason: format!(
                "{} buffers need {} bytes of bookkeeping each, which the heap does not have",
                self.count,
                size_of::<Descriptor>()
            ),
        })
    }

    pub(super) fn access(&self) -> Access {
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, self.remote_read);
        access.set(Access::RELAXED_ORDERING, self.relaxed_ordering);
        access
    }
}

/// Registered buffers of one size.
///
/// One thread takes buffers, and any thread gives one back by dropping it. Neither allocates,
/// locks or counts references. A pool that is dropped early lives on until its last buffer is gone.
pub struct Pool {
    free: ManuallyDrop<FreeList<Descriptor>>,
}

impl ProtectionDomain {
    /// Allocates and registers `count` buffers of `buffer_size` bytes.
    pub fn create_pool(&self, count: usize, buffer_size: usize) -> Result<Pool> {
        self.create_pool_with(&PoolOptions::new(count, buffer_size))
    }

    /// Allocates and registers a pool.
    pub fn create_pool_with(&self, options: &PoolOptions) -> Result<Pool> {
        let (alignment, _, bytes) = options.layout()?;
        let slack = alignment.saturating_sub(options.placement.alignment());
        let (memory, untouched) = options.placement.map(
            CREATE,
            (self.device().info(), self.device().capabilities()),
            bytes + slack,
        )?;
        let pool = self.pool_in(memory, options, Mapper::Library)?;
        untouched.settle()?;
        Ok(pool)
    }

    /// Makes a pool from memory that the caller owns, such as a `Vec<u8>` or a `memmap2::MmapMut`.
    /// The memory is dropped with the pool's last buffer. It is refused where
    /// [`register`](Self::register) would refuse it.
    pub fn create_pool_in<M>(
        &self,
        memory: M,
        options: &PoolOptions,
    ) -> Result<Pool, NotRegistered<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        if options.placement != Placement::new() {
            let error = Error::invalid(CREATE, "placement", "cannot apply to the caller's memory");
            return Err(NotRegistered { error, memory });
        }
        self.pool_in(memory, options, Mapper::Caller)
    }

    fn pool_in<M: AsMut<[u8]> + Send + 'static>(
        &self,
        memory: M,
        options: &PoolOptions,
        mapper: Mapper,
    ) -> Result<Pool, NotRegistered<M>> {
        let mut unfilled = match options.layout().and_then(|_| options.reserve()) {
            Ok(unfilled) => unfilled,
            Err(error) => return Err(NotRegistered { error, memory }),
        };
        let registration = Registration::owned(self, memory, options.access(), mapper, |memory| {
            let (alignment, _, bytes) = options.layout()?;
            let start = memory.as_ptr().addr().wrapping_neg() % alignment;
            Error::check_limit(
                CREATE,
                "the aligned size of the buffers",
                start + bytes,
                memory.len(),
            )?;
            Ok(&mut memory[start..start + bytes])
        })?;
        let stride = registration.len() / options.count;
        let memory = Arc::new(PoolMemory::new(
            registration,
            options,
            unfilled.descriptors(),
        ));
        // SAFETY: a descriptor is `repr(C)`, and begins with its node.
        let free = unsafe {
            unfilled.fill(memory, self.identity(), |memory, node| {
                let offset = node.index() as usize * stride;
                Descriptor::new(
                    node,
                    memory.registration.segment(offset, options.buffer_size),
                )
            })
        };
        Ok(Pool {
            free: ManuallyDrop::new(free),
        })
    }
}

impl Pool {
    /// A free buffer, whose length is its capacity and whose bytes are what it last held.
    ///
    /// Buffers that came back last go out first, while they are still in the cache. The cost does
    /// not depend on the pool's size, or on the order in which buffers come back.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Buffer> {
        // SAFETY: the free list gives the only hold.
        Some(unsafe { Buffer::taken(self.free.take()?) })
    }

    fn memory(&self) -> &Arc<PoolMemory> {
        // SAFETY: every pool keeps a `PoolMemory`.
        unsafe { self.free.kept() }
    }

    /// The domain whose queues can use its buffers.
    pub fn domain(&self) -> &ProtectionDomain {
        self.memory().registration.domain()
    }

    /// The one run of memory that holds all of its buffers, for an interface that registers memory
    /// in its own way, as io_uring does. The buffers lie at equal distances, by [`Buffer::index`].
    pub fn extent(&self) -> NonNull<[u8]> {
        self.memory().registration.bytes()
    }

    /// The pool's key in its own domain.
    pub fn key(&self) -> PoolKey {
        PoolKey::own(self.memory())
    }

    /// Registers the pool in a further domain, such as another card's, and gives its key there.
    /// The registration lasts as long as the pool's memory, so a second call gives the same one.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register_in(&self, domain: &ProtectionDomain) -> Result<PoolKey> {
        PoolKey::registered(self.memory(), domain)
    }

    /// How many buffers it has, free or not.
    pub fn count(&self) -> usize {
        self.free.count() as usize
    }

    /// How many buffers are free.
    pub fn available(&self) -> usize {
        self.free.available() as usize
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("count", &self.count())
            .field("available", &self.available())
            .finish()
    }
}

/// Pools that were dropped with buffers out. They belong to the process, since a buffer may outlive
/// every handle of its device. No buffer's drop comes here.
static ORPHANS: Mutex<VecDeque<Orphan>> = Mutex::new(VecDeque::new());

/// Frees what is left of dropped pools whose buffers are all back: a little bookkeeping, or all of
/// the memory if the last buffer's drop raced with its pool's. Each call looks at the next few, so
/// that its cost does not grow with their number.
pub(super) fn free_orphaned_pools() {
    const EACH_CALL: usize = 16;
    let next: ArrayVec<_, EACH_CALL> = {
        let mut orphans = lock(&ORPHANS);
        let count = orphans.len().min(EACH_CALL);
        orphans.drain(..count).collect()
    };
    next.into_iter().for_each(free_or_keep);
}

fn free_or_keep(orphan: Orphan) {
    // A caller's memory may hold pools of its own, so it is dropped outside the lock.
    if let Err(orphan) = orphan.try_free() {
        lock(&ORPHANS).push_back(orphan);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        free_or_keep(unsafe { ManuallyDrop::take(&mut self.free) }.close());
        free_orphaned_pools();
    }
}
