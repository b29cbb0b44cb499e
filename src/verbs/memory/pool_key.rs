//! A pool's memory, and its key in each domain that it is registered in.

use std::fmt;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use super::buffer::Descriptor;
use super::registration::{Mapper, Registration};
use super::{Frozen, Part, PoolOptions};
use crate::mlx5::payload::Memory;
use crate::mlx5::wqe::DataSegment;
use crate::os::lock;
use crate::types::{Access, LocalKey, Refusal, Refused, RemoteKey, Result};
use crate::verbs::ProtectionDomain;

/// What lives until a pool, its buffers and its keys are all gone.
pub(super) struct PoolMemory {
    /// It owns the bytes.
    pub(super) registration: Registration,
    in_other_domains: Mutex<Vec<Registration>>,
    access: Access,
    stride: usize,
    /// They live only while the pool or one of its buffers does.
    descriptors: NonNull<Descriptor>,
}

// SAFETY: descriptors are `Sync`, and are not freed through this pointer.
unsafe impl Send for PoolMemory {}
// SAFETY: descriptors are `Sync`.
unsafe impl Sync for PoolMemory {}

impl PoolMemory {
    pub(super) fn new(
        registration: Registration,
        options: &PoolOptions,
        descriptors: NonNull<Descriptor>,
    ) -> Self {
        Self {
            stride: registration.len() / options.count,
            registration,
            in_other_domains: Mutex::default(),
            access: options.access(),
            descriptors,
        }
    }

    /// The key with which peers may read the whole pool, if they may.
    pub(super) fn readable_key(&self) -> Option<RemoteKey> {
        (self.access.contains(Access::REMOTE_READ)).then(|| self.registration.remote_key())
    }

    #[inline]
    fn offset_of(&self, address: usize) -> Option<usize> {
        let bytes = self.registration.bytes();
        Some(address.wrapping_sub(bytes.addr().get())).filter(|&offset| offset < bytes.len())
    }
}

impl Drop for PoolMemory {
    fn drop(&mut self) {
        for mut registration in lock(&self.in_other_domains).drain(..) {
            // That card may still write to the memory.
            if registration.destroy().is_err() {
                self.registration.leak_owner();
            }
        }
    }
}

/// A pool's key in one protection domain, from [`Pool::key`](crate::Pool::key) or
/// [`Pool::register_in`](crate::Pool::register_in). Any thread may use it, and it keeps the pool's
/// memory registered.
#[derive(Clone)]
pub struct PoolKey {
    memory: Arc<PoolMemory>,
    key: LocalKey,
}

impl PoolKey {
    pub(super) fn own(memory: &Arc<PoolMemory>) -> Self {
        Self {
            memory: Arc::clone(memory),
            key: memory.registration.local_key(),
        }
    }

    pub(super) fn registered(memory: &Arc<PoolMemory>, domain: &ProtectionDomain) -> Result<Self> {
        let mut others = lock(&memory.in_other_domains);
        let known = (others.iter().chain([&memory.registration])).find(|it| it.domain() == domain);
        let key = match known {
            Some(registration) => registration.local_key(),
            None => {
                let bytes = memory.registration.bytes();
                let access = (memory.access - Access::REMOTE_READ) | Access::LOCAL_WRITE;
                // SAFETY: the bytes are freed only after this is destroyed, and no peer can use it.
                let new =
                    unsafe { Registration::borrowed(domain, bytes, access, Mapper::Library) }?;
                let key = new.local_key();
                others.push(new);
                key
            }
        };
        let memory = Arc::clone(memory);
        Ok(Self { memory, key })
    }

    /// Readies a part of one of the pool's buffers for the queues of this key's domain, and only
    /// those. Its completion gives back the ordinary buffer.
    #[inline]
    pub fn apply<M>(&self, mut part: Part<M>) -> Result<Part<M>, Refused<Part<M>>>
    where
        Part<M>: Memory,
    {
        let (address, len) = (part.segment.address(), part.segment.len());
        // A dma-buf's addresses are its own offsets, and may equal those of buffers that others hold.
        let is_inside = part.is_host_memory() && self.memory.offset_of(address as usize).is_some();
        // An empty part names no memory, and may start at the pool's very end.
        if len != 0 && !is_inside {
            return Err(Refused {
                reason: Refusal::OtherPool,
                buffer: part,
            });
        }
        part.segment = DataSegment::new(address, len, self.key);
        Ok(part)
    }

    /// These very bytes, ready to post in this key's domain, if they lie in a frozen buffer of the
    /// pool. So does every slice of a `bytes::Bytes` that was made from a buffer, unless it is empty.
    pub fn find(&self, bytes: &[u8]) -> Option<Part<Frozen>> {
        let offset = self
            .memory
            .offset_of(bytes.first().map(std::ptr::from_ref)?.addr())?;
        let (index, start) = (offset / self.memory.stride, offset % self.memory.stride);
        // SAFETY: a slice of a pool's memory borrows from a holder of the buffer that it lies in.
        let frozen = unsafe { Frozen::share(self.memory.descriptors.add(index)) }?;
        self.apply(frozen.part(start..start + bytes.len()).ok()?)
            .ok()
    }
}

impl fmt::Debug for PoolKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PoolKey").field(&self.key).finish()
    }
}
