//! Equal buffers in one registration.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use super::buffer::{Buffer, Descriptor};
use super::registration::{Mapper, NotRegistered, Registration};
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
    /// Lets the card's PCIe accesses pass each other. Off by default.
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
            relaxed_ordering: false,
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

    fn access(&self) -> Access {
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, self.remote_read);
        access.set(Access::RELAXED_ORDERING, self.relaxed_ordering);
        access
    }
}

struct PoolMemory {
    /// The buffers' descriptors, then one that is never free, which saves `take` a test.
    with_end: Vec<Descriptor>,
    _registration: Registration,
}

impl PoolMemory {
    fn descriptors(&self) -> &[Descriptor] {
        &self.with_end[..self.with_end.len() - 1]
    }
}

/// Registered buffers of one size.
///
/// One thread takes buffers, and any thread gives one back by dropping it. Neither allocates,
/// locks or counts references. A pool that is dropped early lives on until its last buffer is gone.
pub struct Pool {
    memory: ManuallyDrop<PoolMemory>,
    /// Where the next search starts, in `with_end`.
    cursor: *const Descriptor,
}

// SAFETY: the cursor points into the pool's own descriptors, which any thread may use.
unsafe impl Send for Pool {}
// SAFETY: a shared reference does not use the cursor.
unsafe impl Sync for Pool {}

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
        let describe = |index| {
            let whole = registration.segment(index * stride, options.buffer_size);
            Descriptor::new(whole, registration.remote_key(), options.remote_read)
        };
        let with_end: Vec<_> = (0..options.count).chain([0]).map(describe).collect();
        with_end[options.count].header.take();
        Ok(Pool {
            cursor: with_end.as_ptr(),
            memory: ManuallyDrop::new(PoolMemory {
                with_end,
                _registration: registration,
            }),
        })
    }
}

impl Pool {
    /// A free buffer, whose length is its capacity and whose bytes are what it last held.
    ///
    /// The search starts after the last buffer taken. It is one step when buffers come back in
    /// about the order in which they left, and a step for each buffer when there is none.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Buffer> {
        let mut found = self.cursor;
        // SAFETY: a free descriptor is not the last, so the cursor stays inside `with_end`.
        // `&mut self` is the one taker.
        unsafe {
            if !(*found).header.is_free() {
                found = self.search()?.as_ptr();
            }
            self.cursor = found.add(1);
            Some(Buffer::take(&*found))
        }
    }

    #[cold]
    fn search(&self) -> Option<NonNull<Descriptor>> {
        let (first, descriptors) = (self.memory.with_end.as_ptr(), self.memory.descriptors());
        let start = (self.cursor.addr() - first.addr()) / size_of::<Descriptor>();
        let index = (start..descriptors.len())
            .chain(0..start)
            .find(|&index| descriptors[index].header.is_free())?;
        NonNull::new(first.wrapping_add(index).cast_mut())
    }

    /// How many buffers it has, free or not.
    pub fn count(&self) -> usize {
        self.memory.descriptors().len()
    }

    /// Counts the free buffers, one by one.
    pub fn available(&self) -> usize {
        self.memory
            .descriptors()
            .iter()
            .filter(|descriptor| descriptor.header.is_free())
            .count()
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

/// A dropped pool. Its buffers before `first_out` are back for good.
pub(super) struct Orphan {
    memory: PoolMemory,
    first_out: usize,
}

impl Orphan {
    fn is_complete(&mut self) -> bool {
        let rest = &self.memory.descriptors()[self.first_out..];
        self.first_out += rest
            .iter()
            .take_while(|descriptor| descriptor.header.is_free())
            .count();
        self.first_out == self.memory.descriptors().len()
    }
}

/// They belong to the process, since a buffer may outlive every handle of its device.
static ORPHANS: Mutex<Vec<Orphan>> = Mutex::new(Vec::new());

/// Frees the dropped pools whose buffers are all back. The last buffer's drop calls this, unless it
/// raced with its pool's; then a later control-path call does.
pub(crate) fn free_orphaned_pools() {
    free_orphans_after(|_| {});
}

/// `change` runs under the same lock as the search, so the thread that completes a pool is the one
/// that frees it, and has done so when its drop returns.
pub(super) fn free_orphans_after(change: impl FnOnce(&mut Vec<Orphan>)) {
    let mut orphans = lock(&ORPHANS);
    change(&mut orphans);
    let complete: Vec<_> = orphans.extract_if(.., Orphan::is_complete).collect();
    drop(orphans);
    // A caller's memory may hold buffers of its own, so it is dropped outside the lock.
    drop(complete);
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let memory = unsafe { ManuallyDrop::take(&mut self.memory) };
        let mut orphan = Orphan {
            memory,
            first_out: 0,
        };
        if orphan.is_complete() {
            return;
        }
        for descriptor in &orphan.memory.descriptors()[orphan.first_out..] {
            descriptor.orphaned.store(true, Ordering::Relaxed);
            descriptor.header.manage();
        }
        free_orphans_after(|orphans| orphans.push(orphan));
    }
}
