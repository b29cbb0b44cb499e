//! Getting memory back from a completion.

use super::buffer::Descriptor;
use super::{Buffer, BufferList, DmaBuf, Frozen, Region};
use crate::mlx5::completion::Completion;
use crate::mlx5::lease::{Lease, OwnerKind};

/// The memory that a request held.
#[derive(Debug)]
#[non_exhaustive]
pub enum Held {
    /// A buffer, even if the request used only a part of it.
    Buffer(Buffer),
    /// One clone of a frozen buffer.
    Frozen(Frozen),
    /// One clone of a region.
    Region(Region),
    /// A list, with its pieces still in it.
    List(BufferList),
    /// One clone of a dma-buf.
    DmaBuf(DmaBuf),
}

impl Held {
    #[inline(always)]
    pub(crate) fn new(lease: Lease, received: Option<usize>) -> Option<Self> {
        // SAFETY: each arm has checked the kind.
        Some(unsafe {
            if lease.is_exclusive() {
                return Some(Self::Buffer(Buffer::returned(lease, received)));
            }
            match lease.kind()? {
                OwnerKind::Pooled if Descriptor::of(&lease).is_frozen() => {
                    Self::Frozen(Frozen(lease))
                }
                OwnerKind::Pooled => Self::Buffer(Buffer::returned(lease, received)),
                OwnerKind::Region => Self::Region(Region::from_lease(lease)),
                OwnerKind::DmaBuf => Self::DmaBuf(DmaBuf::from_lease(lease)),
                OwnerKind::List => Self::List(BufferList::from_lease(lease)),
            }
        })
    }
}

impl Completion {
    /// The message that arrived in a [`Buffer`]. It is empty for every other completion, and for
    /// receives into regions, lists and raw segments.
    #[inline(always)]
    pub fn data(&self) -> &[u8] {
        if let Some(len) = self.message_len()
            && self.lease.kind() == Some(OwnerKind::Pooled)
        {
            // SAFETY: the kind was checked.
            unsafe { Descriptor::of(&self.lease) }.received(len)
        } else {
            &[]
        }
    }

    /// The request's memory, whether it succeeded or failed. Inline data and raw segments have none.
    #[inline(always)]
    pub fn into_memory(self) -> Option<Held> {
        let received = self.message_len();
        Held::new(self.lease, received)
    }

    /// The request's [`BufferList`], if it held one, as a run does.
    #[inline]
    pub fn into_list(self) -> Option<BufferList> {
        // SAFETY: the kind was checked.
        (self.lease.kind() == Some(OwnerKind::List))
            .then(|| unsafe { BufferList::from_lease(self.lease) })
    }

    /// The request's [`Buffer`], if it held one. After a receive its length is the message's.
    #[inline(always)]
    pub fn into_buffer(self) -> Option<Buffer> {
        let received = self.message_len();
        if self.lease.is_exclusive() {
            // SAFETY: an exclusive lease is pooled and not frozen.
            Some(unsafe { Buffer::returned(self.lease, received) })
        } else {
            managed(self.lease, received)
        }
    }
}

#[cold]
fn managed(lease: Lease, received: Option<usize>) -> Option<Buffer> {
    match Held::new(lease, received)? {
        Held::Buffer(buffer) => Some(buffer),
        _ => None,
    }
}
