//! The `unsafe` layer for custom allocators: an address, a length and a key.
//!
//! A [`Segment`] goes wherever a buffer does, through the same rings. Its completion holds no memory.

use std::fmt;
use std::ptr::NonNull;

use super::registration::{self, Mapper};
use crate::mlx5::lease::Lease;
use crate::mlx5::payload::{Memory, Source, Target, unless_empty};
use crate::mlx5::wqe::DataSegment;
use crate::types::{Access, LocalKey, RemoteKey, RemoteSlice, Result};
use crate::verbs::ProtectionDomain;

/// Registered memory that the caller keeps alive for one request.
#[derive(Debug)]
pub struct Segment(DataSegment);

impl Segment {
    /// Names `len` bytes at `address`.
    ///
    /// # Safety
    /// `len` is below 2 GiB, and `key` is that of a live [`Registration`] which covers the bytes.
    /// From the post until its completion is polled, or until the queue pair's last handle is
    /// dropped and its completion queue is polled empty, the bytes stay allocated and are not
    /// written. If the request writes them, they are not read either.
    #[inline(always)]
    pub unsafe fn new(address: *mut u8, len: u32, key: LocalKey) -> Self {
        Self(DataSegment::new(
            address.expose_provenance() as u64,
            len,
            key,
        ))
    }
}

impl Memory for Segment {
    #[inline(always)]
    fn segments(&self) -> &[DataSegment] {
        unless_empty(&self.0)
    }

    #[inline(always)]
    fn is_host_memory(&self) -> bool {
        true
    }

    #[inline(always)]
    fn total_len(&self) -> u64 {
        self.0.len().into()
    }

    #[inline(always)]
    fn into_lease(self) -> Lease {
        Lease::nothing()
    }
}

impl Source for Segment {}
impl Target for Segment {}

/// The keys of memory that the caller manages. Dropping it deregisters.
pub struct Registration(registration::Registration);

impl Registration {
    /// Pins and registers `memory`. If `access` lets the card write, it must not be a shared
    /// mapping of a disk file.
    ///
    /// # Safety
    /// The memory stays allocated until this is deregistered. While `access` lets a peer write it,
    /// no Rust reference points into it.
    pub unsafe fn new(
        domain: &ProtectionDomain,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: the memory outlives the registration, and no reference overlaps a peer's writes.
        unsafe { registration::Registration::borrowed(domain, memory, access, Mapper::Caller) }
            .map(Self)
    }

    /// The key for [`Segment::new`].
    pub fn local_key(&self) -> LocalKey {
        self.0.local_key()
    }

    /// The key for peers.
    pub fn remote_key(&self) -> RemoteKey {
        self.0.remote_key()
    }

    /// What a peer needs to reach the memory.
    pub fn remote(&self) -> RemoteSlice {
        RemoteSlice::new(
            self.0.start().addr() as u64,
            self.0.len() as u64,
            self.remote_key(),
        )
    }

    /// Deregisters. After an error the card may still use the memory, which must then be leaked.
    pub fn deregister(mut self) -> Result<()> {
        self.0.destroy().map(drop)
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registration").field(&self.remote()).finish()
    }
}
