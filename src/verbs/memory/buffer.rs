//! A pool's buffers, exclusive or frozen.

use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering, fence};
use std::{fmt, slice};

use crate::mlx5::lease::{Header, Lease, OwnerKind};
use crate::mlx5::payload::{Memory, Source, Target, unless_empty};
use crate::mlx5::wqe::DataSegment;
use crate::types::remote::bounded;
use crate::types::{OutOfBounds, RemoteKey, RemoteSlice};

/// All that is known of one buffer, in one cache line. Its segments are ready to be copied into a
/// WQE. The cells belong to the buffer's exclusive holder.
#[repr(C, align(64))]
pub(super) struct Descriptor {
    pub(super) header: Header,
    /// The first `len` bytes.
    window: UnsafeCell<DataSegment>,
    whole: DataSegment,
    /// Where the receive in flight starts. It is zero at all other times.
    landing: Cell<u32>,
    /// The holders of a frozen buffer, or zero.
    sharers: AtomicU32,
    remote_key: RemoteKey,
    remotely_readable: bool,
    /// The pool has been dropped, and waits for this buffer.
    pub(super) orphaned: AtomicBool,
}

// SAFETY: the cells are touched by one holder at a time, and the header's state orders the holders.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    pub(super) fn new(whole: DataSegment, remote_key: RemoteKey, remotely_readable: bool) -> Self {
        Self {
            header: Header::new(OwnerKind::Pooled, release),
            window: whole.into(),
            whole,
            landing: Cell::new(0),
            sharers: AtomicU32::new(0),
            remote_key,
            remotely_readable,
            orphaned: AtomicBool::new(false),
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
        self.sharers.load(Ordering::Relaxed) != 0
    }

    /// What a receive of `len` bytes wrote. The card's count is not trusted to fit.
    #[inline(always)]
    pub(super) fn received(&self, len: usize) -> &[u8] {
        let offset = self.landing.get() as usize;
        // SAFETY: a landing offset is within the buffer, whose receive has completed.
        unsafe {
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

    fn remote(&self) -> Option<RemoteSlice> {
        let window = self.window();
        self.remotely_readable
            .then(|| RemoteSlice::new(window.address(), window.len().into(), self.remote_key))
    }
}

/// Ends a hold on a buffer that is frozen, was frozen, or has lost its pool.
unsafe fn release(header: NonNull<Header>) {
    // SAFETY: the caller holds the descriptor.
    let descriptor = unsafe { header.cast::<Descriptor>().as_ref() };
    if descriptor.is_frozen() {
        // Every sharer's reads come before the next holder's writes.
        if descriptor.sharers.fetch_sub(1, Ordering::Release) != 1 {
            return;
        }
        fence(Ordering::Acquire);
    }
    // SAFETY: this was the last hold.
    let give_back = || unsafe { Header::set_free(header) };
    if descriptor.orphaned.load(Ordering::Relaxed) {
        super::pool::free_orphans_after(|_| give_back());
    } else {
        give_back();
    }
}

/// A registered buffer from a [`Pool`](crate::Pool). Dropping it, on any thread, gives it back.
///
/// It derefs to its first [`len`](slice::len) bytes, which are what a send, write or read moves.
/// A receive may fill its whole [`capacity`](Self::capacity), and leaves its length at what arrived.
pub struct Buffer(pub(super) Lease);

impl Buffer {
    /// # Safety
    /// The caller is the pool's one taker, and the descriptor is free.
    #[inline(always)]
    pub(super) unsafe fn take(descriptor: &Descriptor) -> Self {
        descriptor.header.take();
        descriptor.landing.set(0);
        // SAFETY: nobody else holds the descriptor.
        unsafe {
            *descriptor.window.get() = descriptor.whole;
            Self(Lease::from_raw(NonNull::from(descriptor).cast()))
        }
    }

    /// # Safety
    /// The lease is of the pooled kind, and not frozen.
    #[inline(always)]
    pub(super) unsafe fn returned(lease: Lease, received: Option<usize>) -> Self {
        let mut buffer = Self(lease);
        let offset = buffer.descriptor().landing.replace(0) as usize;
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
        self.descriptor().landing.set(offset);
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
        self.descriptor().sharers.store(1, Ordering::Relaxed);
        self.descriptor().header.manage();
        Frozen(self.0)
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
        // The other clones' reads come before the writes that this allows.
        match self
            .descriptor()
            .sharers
            .compare_exchange(1, 0, Ordering::Acquire, Ordering::Relaxed)
        {
            Ok(_) => Ok(Buffer(self.0)),
            Err(_) => Err(self),
        }
    }

    /// How a peer can read these bytes, if the pool allows that. The key opens the whole pool.
    pub fn remote(&self) -> Option<RemoteSlice> {
        self.descriptor().remote()
    }
}

impl Clone for Frozen {
    #[inline]
    fn clone(&self) -> Self {
        // Forgotten clones could otherwise wrap the count and free a buffer that is in use.
        if self.descriptor().sharers.fetch_add(1, Ordering::Relaxed) > u32::MAX / 2 {
            std::process::abort();
        }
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
