//! A pool's buffers, exclusive or frozen.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, slice};

use super::pool_key::PoolMemory;
use crate::mlx5::lease::Lease;
use crate::mlx5::lease::lanes::Node;
use crate::mlx5::payload::{Memory, Source, Target, unless_empty};
use crate::mlx5::wqe::DataSegment;
use crate::types::remote::bounded;
use crate::types::{OutOfBounds, RemoteSlice};
use crate::verbs::ProtectionDomain;

/// All that is known of one buffer, in one cache line. Its segments are ready to be copied into a
/// WQE. Whoever has a reference to one holds the buffer.
#[repr(C, align(64))]
pub(super) struct Descriptor {
    /// Its offset is where the receive in flight starts, and zero at all other times.
    node: Node,
    /// The first `len` bytes.
    window: UnsafeCell<DataSegment>,
    whole: DataSegment,
}

const _: () = assert!(size_of::<Descriptor>() == 64);

// SAFETY: only a buffer's exclusive holder writes the window, and the free list orders the holders.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    pub(super) fn new(node: Node, whole: DataSegment) -> Self {
        Self {
            node,
            window: whole.into(),
            whole,
        }
    }

    /// # Safety
    /// The lease is of the pooled kind.
    #[inline(always)]
    pub(super) unsafe fn of(lease: &Lease) -> &Self {
        // SAFETY: a pooled header begins a descriptor, which lives while it is held.
        unsafe { lease.as_raw().cast().as_ref() }
    }

    #[inline(always)]
    fn window(&self) -> &DataSegment {
        // SAFETY: the window changes only through `&mut Buffer`.
        unsafe { &*self.window.get() }
    }

    #[inline(always)]
    fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.whole.address() as usize)
    }

    #[inline(always)]
    pub(super) fn is_frozen(&self) -> bool {
        self.node.is_frozen()
    }

    /// What a receive of `len` bytes wrote. The card's count is not trusted to fit.
    #[inline(always)]
    pub(super) fn received(&self, len: usize) -> &[u8] {
        // SAFETY: the buffer is held, its receive has completed, and a landing offset is within it.
        unsafe {
            let offset = self.node.offset();
            slice::from_raw_parts(
                self.start().add(offset),
                len.min(self.whole.len() as usize - offset),
            )
        }
    }

    #[inline(always)]
    fn bytes(&self) -> &[u8] {
        // SAFETY: pool memory is initialised, and the card writes it only for a request that owns it.
        unsafe { slice::from_raw_parts(self.start(), self.window().len() as usize) }
    }

    #[inline]
    fn pool(&self) -> &PoolMemory {
        // SAFETY: the buffer is held, and every pool keeps a `PoolMemory`.
        unsafe { self.node.kept::<Self, Arc<PoolMemory>>() }
    }

    #[inline(always)]
    fn is_in(&self, domain: &ProtectionDomain) -> bool {
        // SAFETY: the buffer is held.
        unsafe { self.node.label() == domain.identity() }
    }

    fn remote(&self) -> Option<RemoteSlice> {
        let (window, key) = (self.window(), self.pool().readable_key()?);
        Some(RemoteSlice::new(window.address(), window.len().into(), key))
    }
}

/// A registered buffer from a [`Pool`](crate::Pool). Dropping it, on any thread, gives it back.
///
/// It derefs to its first [`len`](slice::len) bytes, which are what a send, write or read moves.
/// A receive may fill its whole [`capacity`](Self::capacity), and leaves its length at what arrived.
#[doc(alias("ibv_sge", "ibv_wr_set_sge"))]
pub struct Buffer(pub(super) Lease);

impl Buffer {
    /// # Safety
    /// The caller gives up the only hold on the descriptor.
    #[inline(always)]
    pub(super) unsafe fn taken(descriptor: NonNull<Descriptor>) -> Self {
        // SAFETY: nobody else holds the descriptor, which begins with its header.
        unsafe {
            *descriptor.as_ref().window.get() = descriptor.as_ref().whole;
            Self(Lease::from_raw(descriptor.cast()))
        }
    }

    /// # Safety
    /// The lease is of the pooled kind, and not frozen.
    #[inline(always)]
    pub(super) unsafe fn returned(lease: Lease, received: Option<usize>) -> Self {
        let mut buffer = Self(lease);
        let node = &buffer.descriptor().node;
        // SAFETY: a lease that is not frozen is the only hold.
        let offset = unsafe {
            let offset = node.offset();
            node.set_offset(0);
            offset
        };
        if let Some(len) = received {
            buffer.resize((offset + len).min(buffer.capacity()));
        }
        buffer
    }

    #[inline(always)]
    fn descriptor(&self) -> &Descriptor {
        // SAFETY: a buffer's lease is pooled.
        unsafe { Descriptor::of(&self.0) }
    }

    #[inline(always)]
    pub(super) fn whole(&self) -> DataSegment {
        self.descriptor().whole
    }

    /// `offset` is within the capacity.
    #[inline(always)]
    pub(super) fn land_at(self, offset: u32) -> Lease {
        // SAFETY: a `Buffer` is the only hold.
        unsafe { self.descriptor().node.set_offset(offset as usize) };
        self.0
    }

    #[inline(always)]
    fn resize(&mut self, len: usize) {
        let descriptor = self.descriptor();
        // SAFETY: `&mut self` is the only access.
        unsafe { (*descriptor.window.get()).set_len(len as u32) };
    }

    /// The most bytes that it can hold.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.whole().len() as usize
    }

    /// Sets the length, up to the capacity. Bytes that this uncovers keep their last contents.
    #[inline(always)]
    pub fn set_len(&mut self, len: usize) -> Result<(), OutOfBounds> {
        bounded(..len, self.capacity())?;
        self.resize(len);
        Ok(())
    }

    /// Makes the buffer a copy of `bytes`.
    #[inline]
    pub fn set(&mut self, bytes: &[u8]) -> Result<(), OutOfBounds> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    /// Makes the buffer read-only, so that clones of it can be in flight on several queue pairs.
    #[inline]
    pub fn freeze(self) -> Frozen {
        self.descriptor().node.freeze();
        Frozen(self.0)
    }

    /// Its place in its pool, from zero. It never changes.
    #[inline]
    pub fn index(&self) -> usize {
        self.descriptor().node.index() as usize
    }

    /// The domain whose queues can use it.
    #[inline]
    pub fn domain(&self) -> &ProtectionDomain {
        self.descriptor().pool().registration.domain()
    }

    /// Whether that is its [`domain`](Self::domain), in fewer loads.
    #[inline(always)]
    pub(crate) fn is_in(&self, domain: &ProtectionDomain) -> bool {
        self.descriptor().is_in(domain)
    }

    /// How a peer can read these bytes, if the pool allows that. The key opens the whole pool.
    pub fn remote(&self) -> Option<RemoteSlice> {
        self.descriptor().remote()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        self.descriptor().bytes()
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        let descriptor = self.descriptor();
        // SAFETY: as for `bytes`, and the buffer has no other holder.
        unsafe { slice::from_raw_parts_mut(descriptor.start(), descriptor.window().len() as usize) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len())
            .field("capacity", &self.capacity())
            .finish()
    }
}

impl Memory for Buffer {
    #[inline(always)]
    fn segments(&self) -> &[DataSegment] {
        unless_empty(self.descriptor().window())
    }

    #[inline(always)]
    fn is_host_memory(&self) -> bool {
        true
    }

    #[inline(always)]
    fn total_len(&self) -> u64 {
        self.descriptor().window().len().into()
    }

    #[inline(always)]
    fn landing(&self) -> &[DataSegment] {
        slice::from_ref(&self.descriptor().whole)
    }

    #[inline(always)]
    fn into_lease(self) -> Lease {
        self.0
    }
}

impl Source for Buffer {}
impl Target for Buffer {}

/// A read-only buffer that is cheap to clone. It goes back to its pool with its last clone.
pub struct Frozen(pub(super) Lease);

impl Frozen {
    /// One more clone, if the buffer is frozen.
    ///
    /// # Safety
    /// Somebody holds the buffer, and cannot freeze, thaw or drop it during this call.
    pub(super) unsafe fn share(descriptor: NonNull<Descriptor>) -> Option<Self> {
        // SAFETY: a held descriptor is live.
        let node = &unsafe { descriptor.as_ref() }.node;
        node.is_frozen().then(|| {
            node.share();
            // SAFETY: the count includes the new hold.
            Self(unsafe { Lease::from_raw(descriptor.cast()) })
        })
    }

    #[inline(always)]
    fn descriptor(&self) -> &Descriptor {
        // SAFETY: a frozen buffer's lease is pooled.
        unsafe { Descriptor::of(&self.0) }
    }

    #[inline(always)]
    pub(super) fn window(&self) -> DataSegment {
        *self.descriptor().window()
    }

    /// Makes the buffer writable again, unless it has other clones.
    pub fn thaw(self) -> Result<Buffer, Self> {
        if self.descriptor().node.thaw() {
            Ok(Buffer(self.0))
        } else {
            Err(self)
        }
    }

    /// Its place in its pool, from zero. It never changes.
    #[inline]
    pub fn index(&self) -> usize {
        self.descriptor().node.index() as usize
    }

    /// The domain whose queues can use it.
    #[inline]
    pub fn domain(&self) -> &ProtectionDomain {
        self.descriptor().pool().registration.domain()
    }

    /// Whether that is its [`domain`](Self::domain), in fewer loads.
    #[inline(always)]
    pub(crate) fn is_in(&self, domain: &ProtectionDomain) -> bool {
        self.descriptor().is_in(domain)
    }

    /// How a peer can read these bytes, if the pool allows that. The key opens the whole pool.
    pub fn remote(&self) -> Option<RemoteSlice> {
        self.descriptor().remote()
    }
}

impl Clone for Frozen {
    #[inline]
    fn clone(&self) -> Self {
        self.descriptor().node.share();
        // SAFETY: the count includes the new hold.
        Self(unsafe { Lease::from_raw(self.0.as_raw()) })
    }
}

impl Deref for Frozen {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        self.descriptor().bytes()
    }
}

impl AsRef<[u8]> for Frozen {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frozen").field("len", &self.len()).finish()
    }
}

impl Memory for Frozen {
    #[inline(always)]
    fn segments(&self) -> &[DataSegment] {
        unless_empty(self.descriptor().window())
    }

    #[inline(always)]
    fn is_host_memory(&self) -> bool {
        true
    }

    #[inline(always)]
    fn total_len(&self) -> u64 {
        self.descriptor().window().len().into()
    }

    #[inline(always)]
    fn is_writable(&self) -> bool {
        false
    }

    #[inline(always)]
    fn into_lease(self) -> Lease {
        self.0
    }
}

impl Source for Frozen {}
