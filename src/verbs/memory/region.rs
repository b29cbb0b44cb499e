//! Memory that a peer may write.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::registration::{Mapper, NotRegistered, Registration};
use crate::mlx5::lease::{Header, HeapHeader, Lease, OwnerKind};
use crate::mlx5::shim;
use crate::mlx5::wqe::DataSegment;
use crate::types::remote::bounded;
use crate::types::{Access, Error, OutOfBounds, RemoteSlice, Result};
use crate::verbs::ProtectionDomain;
use crate::verbs::memory::Placement;

#[repr(C)]
struct Shared {
    header: HeapHeader,
    registration: Registration,
    access: Access,
}

/// Registered memory that peers and the card may write at any time, so it never yields a slice.
///
/// Copy in and out, use its atomics, or post a [`part`](Self::part) of it. Clones name the same
/// memory, and the key dies with the last of them, counting those that requests hold.
#[derive(Clone)]
pub struct Region(Arc<Shared>);

impl ProtectionDomain {
    /// Allocates and registers `len` zeroed bytes, which peers may use as `access` allows.
    pub fn create_region(&self, len: usize, access: Access) -> Result<Region> {
        self.create_region_with(len, access, Placement::new())
    }

    /// As [`create_region`](Self::create_region), on huge pages or on a chosen NUMA node.
    pub fn create_region_with(
        &self,
        len: usize,
        access: Access,
        placement: Placement,
    ) -> Result<Region> {
        const OPERATION: &str = "create a region";
        if len == 0 {
            return Err(Error::invalid(OPERATION, "len", "is zero"));
        }
        let (memory, untouched) = placement.map(
            OPERATION,
            (self.device().info(), self.device().capabilities()),
            len,
        )?;
        let registration = Registration::owned(self, memory, access, Mapper::Library, |memory| {
            Ok(&mut memory[..len])
        })?;
        untouched.settle()?;
        Ok(Region::new(registration, access))
    }

    /// Registers memory that the caller owns, such as a `Vec<u8>` or a `memmap2::MmapMut`, of any
    /// size. [`Region::into_inner`] gives it back.
    ///
    /// Mappings of tmpfs, hugetlbfs and memfd files work. A shared mapping of a disk file is refused.
    pub fn register<M>(&self, memory: M, access: Access) -> Result<Region, NotRegistered<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        let registration =
            Registration::owned(self, memory, access, Mapper::Caller, |memory| Ok(memory))?;
        Ok(Region::new(registration, access))
    }
}

unsafe fn release(header: NonNull<Header>) {
    // SAFETY: the caller gives up a hold that `into_lease` made.
    drop(unsafe { Region::from_lease(Lease::from_raw(header)) });
}

impl Region {
    fn new(registration: Registration, access: Access) -> Self {
        Self(Arc::new(Shared {
            header: HeapHeader::new(OwnerKind::Region, release),
            registration,
            access,
        }))
    }

    #[inline]
    pub(super) fn into_lease(self) -> Lease {
        // SAFETY: an `Arc` is not null, and the header comes first.
        unsafe { Lease::from_raw(NonNull::new_unchecked(Arc::into_raw(self.0).cast_mut()).cast()) }
    }

    /// # Safety
    /// The lease is of the region kind.
    #[inline]
    pub(super) unsafe fn from_lease(lease: Lease) -> Self {
        // SAFETY: such a lease came from `into_lease`.
        Self(unsafe { Arc::from_raw(lease.into_raw().cast().as_ptr()) })
    }

    #[inline]
    pub(super) fn segment(&self, offset: usize, len: usize) -> DataSegment {
        self.0.registration.segment(offset, len)
    }

    /// Its size in bytes, which is never zero.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.0.registration.len()
    }

    /// The domain whose queues can use it.
    #[inline]
    pub fn domain(&self) -> &ProtectionDomain {
        self.0.registration.domain()
    }

    /// What it was registered to allow.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// What a peer needs to reach it.
    #[inline]
    pub fn remote(&self) -> RemoteSlice {
        let registration = &self.0.registration;
        RemoteSlice::new(
            registration.start().addr() as u64,
            self.len() as u64,
            registration.remote_key(),
        )
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> Result<*mut u8, OutOfBounds> {
        bounded(offset..offset.saturating_add(len), self.len())?;
        Ok(self.0.registration.start().wrapping_add(offset))
    }

    /// Copies out the bytes from `offset` on. A write in progress may be seen in part.
    #[inline]
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<(), OutOfBounds> {
        let from = self.at(offset, into.len())?;
        // A flag that the caller saw the card write must not be newer than these bytes.
        shim::owner_before_body();
        // SAFETY: the range is inside the region, which no slice can overlap.
        unsafe { shim::racy_copy(into.as_mut_ptr(), from, into.len()) };
        Ok(())
    }

    /// Copies `bytes` in, from `offset` on.
    #[inline]
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<(), OutOfBounds> {
        let to = self.at(offset, bytes.len())?;
        // SAFETY: the range is inside the region, which no slice can overlap.
        unsafe { shim::racy_copy(to, bytes.as_ptr(), bytes.len()) };
        // A peer that reads a flag which the caller stores next must find these bytes too.
        shim::ring_before_record();
        Ok(())
    }

    /// The eight bytes at `offset`, for loads and stores that never tear.
    ///
    /// The card's atomics are **not** atomic against a read-modify-write by the CPU.
    #[inline]
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64> {
        const OPERATION: &str = "use a region's word";
        let word = self.at(offset, 8).map_err(|range| {
            Error::invalid(OPERATION, "offset", format!("is too large: {range}"))
        })?;
        if !word.cast::<AtomicU64>().is_aligned() {
            return Err(Error::invalid(
                OPERATION,
                "offset",
                "is not at a multiple of 8 bytes in memory",
            ));
        }
        // SAFETY: the word is aligned and inside the region, and all other access is by opaque copy.
        Ok(unsafe { AtomicU64::from_ptr(word.cast()) })
    }

    /// Deregisters, and gives back what [`ProtectionDomain::register`] took.
    ///
    /// It fails if a clone or a request still holds the region, if `M` is not that memory's type,
    /// or if the kernel refuses.
    pub fn into_inner<M: 'static>(mut self) -> Result<M, Self> {
        let shared =
            Arc::get_mut(&mut self.0).filter(|shared| shared.registration.is_owned_by::<M>());
        let owner = shared.and_then(|shared| shared.registration.destroy().ok()?);
        owner
            .and_then(|owner| owner.downcast().ok())
            .map(|memory| *memory)
            .ok_or(self)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("len", &self.len())
            .field("access", &self.access())
            .finish()
    }
}
