//! Another device's memory, which the card reaches and the CPU never touches.

use std::fmt;
use std::ops::RangeBounds;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::Part;
use super::part::within_a_message;
use crate::mlx5::lease::{Header, HeapHeader, Lease, OwnerKind};
use crate::mlx5::payload::{Memory, Source, Target, unless_empty};
use crate::mlx5::wqe::DataSegment;
use crate::types::{Access, Refused, RemoteSlice, Result};
use crate::uverbs_ioctl::CreatedMr;
use crate::verbs::ProtectionDomain;

#[repr(C)]
struct Shared {
    header: HeapHeader,
    region: CreatedMr,
    /// The card's address for the first byte, which is its offset in the dma-buf.
    start: u64,
    len: usize,
    access: Access,
    domain: ProtectionDomain,
}

/// A registered range of a dma-buf, such as a GPU's memory. No call reads or writes its bytes.
///
/// Post a [`part`](Self::part) of it, or offer it to a peer by its [`remote`](Self::remote). Clones
/// name the same memory, and the key dies with the last of them, counting those that requests hold.
///
/// Any queue that its domain makes afterwards can receive into it, whatever its options. An older
/// one that has `scatter_to_cqe` on would leave small messages for the CPU to copy, and so refuses, as
/// [`Refusal::NotHostMemory`](crate::Refusal::NotHostMemory).
#[derive(Clone)]
pub struct DmaBuf(Arc<Shared>);

impl ProtectionDomain {
    /// Registers `len` bytes of a dma-buf from `offset` on, which peers may use as `access` allows.
    /// The kernel keeps the dma-buf, so the descriptor may be closed.
    ///
    /// From now on, the domain's new queues have [`scatter_to_cqe`](field@crate::QpOptions::scatter_to_cqe) off.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub fn register_dma_buf(
        &self,
        fd: impl AsFd,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<DmaBuf> {
        let (context, with_receives) = (self.context(), access | Access::LOCAL_WRITE);
        let region =
            context.register_dma_buf(self.handle(), fd.as_fd(), offset, len, with_receives)?;
        self.note_dma_buf();
        Ok(DmaBuf(Arc::new(Shared {
            header: HeapHeader::new(OwnerKind::DmaBuf, release),
            region,
            start: offset,
            len,
            access,
            domain: self.clone(),
        })))
    }
}

unsafe fn release(header: NonNull<Header>) {
    // SAFETY: the caller gives up a hold that `into_lease` made.
    drop(unsafe { DmaBuf::from_lease(Lease::from_raw(header)) });
}

impl DmaBuf {
    /// # Safety
    /// The lease is of the dma-buf kind.
    #[inline]
    pub(super) unsafe fn from_lease(lease: Lease) -> Self {
        // SAFETY: such a lease came from `into_lease`.
        Self(unsafe { Arc::from_raw(lease.into_raw().cast().as_ptr()) })
    }

    /// Its size in bytes, which is never zero.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// The domain whose queues can use it.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.0.domain
    }

    /// What it was registered to allow.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// What a peer needs to reach it.
    #[inline]
    pub fn remote(&self) -> RemoteSlice {
        RemoteSlice::new(self.0.start, self.len() as u64, self.0.region.remote_key)
    }

    /// A range of it, of at most 1 GiB. Clone it first to keep a handle.
    #[inline]
    pub fn part(self, range: impl RangeBounds<usize>) -> Result<Part<Self>, Refused<Self>> {
        let range = within_a_message(range, self.len());
        Part::new(self, range, |Self(shared), range| {
            let address = shared.start + range.start as u64;
            DataSegment::new(address, range.len() as u32, shared.region.local_key)
        })
    }
}

impl Memory for Part<DmaBuf> {
    #[inline(always)]
    fn segments(&self) -> &[DataSegment] {
        unless_empty(&self.segment)
    }

    #[inline(always)]
    fn is_host_memory(&self) -> bool {
        false
    }

    #[inline(always)]
    fn into_lease(self) -> Lease {
        let shared = Arc::into_raw(self.into_inner().0).cast_mut();
        // SAFETY: an `Arc` is not null, and the header comes first.
        unsafe { Lease::from_raw(NonNull::new_unchecked(shared).cast()) }
    }
}

impl Source for Part<DmaBuf> {}
impl Target for Part<DmaBuf> {}

impl fmt::Debug for DmaBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DmaBuf")
            .field("len", &self.len())
            .field("access", &self.access())
            .finish()
    }
}
