//! Memory that the card can reach, with whatever owns it.

use std::any::{Any, TypeId};
use std::ptr::NonNull;

use crate::mlx5::wqe::DataSegment;
use crate::os::backing::refuse_disk_file;
use crate::types::{Access, LocalKey, RemoteKey, Result};
use crate::uverbs_ioctl::CreatedMr;
use crate::verbs::ProtectionDomain;

/// The owner of some bytes. Nothing touches it again until the card has let go of them.
struct Owner(NonNull<dyn Any + Send>, TypeId);

impl Owner {
    fn into_box(self) -> Box<dyn Any + Send> {
        // SAFETY: the pointer came from a leaked box, and is used up here.
        unsafe { Box::from_raw(self.0.as_ptr()) }
    }
}

/// Who mapped some memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mapper {
    Library,
    /// It may be a file's.
    Caller,
}

pub(super) struct Registration {
    region: CreatedMr,
    bytes: NonNull<[u8]>,
    owner: Option<Owner>,
    domain: ProtectionDomain,
}

// SAFETY: the owner is `Send`, and a shared registration never touches it.
unsafe impl Send for Registration {}
// SAFETY: a shared registration gives only addresses and keys.
unsafe impl Sync for Registration {}

impl Registration {
    /// # Safety
    /// The card and its peers may use `bytes` as `access` allows until this is destroyed.
    pub(super) unsafe fn borrowed(
        domain: &ProtectionDomain,
        bytes: NonNull<[u8]>,
        access: Access,
        mapper: Mapper,
    ) -> Result<Self> {
        let writes = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        if mapper == Mapper::Caller && access.intersects(writes) {
            refuse_disk_file(bytes)?;
        }
        super::pool::free_orphaned_pools();
        let start = bytes.cast::<u8>().as_ptr();
        // Segments hold addresses, and buffers and the poll make pointers from them again.
        start.expose_provenance();
        // SAFETY: the card may use `bytes` until the region is destroyed, which is this function's contract.
        let region = unsafe {
            domain
                .context()
                .register_memory(domain.handle(), start, bytes.len(), access)
        }?;
        Ok(Self {
            region,
            bytes,
            owner: None,
            domain: domain.clone(),
        })
    }

    /// Registers what `select` picks from `memory`. A failure hands `memory` back.
    pub(super) fn owned<M: AsMut<[u8]> + Send + 'static>(
        domain: &ProtectionDomain,
        memory: M,
        access: Access,
        mapper: Mapper,
        select: impl FnOnce(&mut [u8]) -> Result<&mut [u8]>,
    ) -> Result<Self, NotRegistered<M>> {
        let owner = NonNull::from(Box::leak(Box::new(memory)));
        // SAFETY: nothing else can reach the leaked box, so this borrow may last until it is rebuilt.
        let bytes = select(unsafe { &mut *owner.as_ptr() }.as_mut()).map(NonNull::from);
        // SAFETY: the owner is freed only after the region is destroyed.
        match bytes.and_then(|bytes| unsafe {
            Self::borrowed(domain, bytes, access | Access::LOCAL_WRITE, mapper)
        }) {
            Ok(mut registration) => {
                registration.owner = Some(Owner(owner, TypeId::of::<M>()));
                Ok(registration)
            }
            Err(error) => Err(NotRegistered {
                error,
                // SAFETY: the borrow has ended, and the card never knew of the memory.
                memory: *unsafe { Box::from_raw(owner.as_ptr()) },
            }),
        }
    }

    #[inline]
    pub(super) fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.bytes.cast().as_ptr()
    }

    #[inline]
    pub(super) fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn local_key(&self) -> LocalKey {
        self.region.local_key
    }

    pub(super) fn remote_key(&self) -> RemoteKey {
        self.region.remote_key
    }

    /// `len` is at most the longest message.
    #[inline]
    pub(super) fn segment(&self, offset: usize, len: usize) -> DataSegment {
        DataSegment::new(
            (self.start().addr() + offset) as u64,
            len as u32,
            self.region.local_key,
        )
    }

    pub(super) fn is_owned_by<M: 'static>(&self) -> bool {
        self.owner
            .as_ref()
            .is_some_and(|owner| owner.1 == TypeId::of::<M>())
    }

    /// Makes sure that the owner is never dropped.
    pub(super) fn leak_owner(&mut self) {
        self.owner = None;
    }

    /// Deregisters, and gives up the owner.
    pub(super) fn destroy(&mut self) -> Result<Option<Box<dyn Any + Send>>> {
        self.region.object.destroy()?;
        Ok(self.owner.take().map(Owner::into_box))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // If the kernel refuses, the card may still write to the memory, so the owner leaks.
        drop(self.destroy());
    }
}

/// Memory that could not be registered, with the reason.
pub struct NotRegistered<M> {
    /// Why not.
    pub error: crate::Error,
    /// The memory, untouched.
    pub memory: M,
}

impl<M> std::fmt::Debug for NotRegistered<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("NotRegistered")
            .field("error", &self.error)
            .finish_non_exhaustive()
    }
}

impl<M> std::fmt::Display for NotRegistered<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.error.fmt(f)
    }
}

impl<M> std::error::Error for NotRegistered<M> {}

impl<M> From<NotRegistered<M>> for crate::Error {
    fn from(refused: NotRegistered<M>) -> Self {
        refused.error
    }
}
