//! Scatter and gather lists.

use std::fmt;
use std::ptr::NonNull;

use super::Held;
use super::buffer::Descriptor;
use crate::mlx5::lease::{Header, HeapHeader, Lease, OwnerKind};
use crate::mlx5::payload::{Memory, Source, Target};
use crate::mlx5::wqe::DataSegment;
use crate::types::refusal::unlikely;
use crate::types::{Refusal, Refused};

#[repr(C)]
struct Contents {
    header: HeapHeader,
    capacity: usize,
    segments: Vec<DataSegment>,
    leases: Vec<Lease>,
    writable: bool,
    is_host_memory: bool,
    /// Some piece has no segment or several, so the two vectors are out of step.
    is_uneven: bool,
}

/// Several pieces of memory that one request gathers from or scatters to, in order.
///
/// Only [`with_capacity`](Self::with_capacity) allocates, and only dropping the list frees, so
/// keep lists and reuse them. A [`Buffer`](crate::Buffer) in a list counts for its length, in
/// receives too.
#[doc(alias = "ibv_wr_set_sge_list")]
pub struct BufferList(Box<Contents>);

unsafe fn release(header: NonNull<Header>) {
    // SAFETY: the caller gives up the hold that `into_lease` made.
    drop(unsafe { BufferList::from_lease(Lease::from_raw(header)) });
}

/// # Safety
/// The vector has room for one more.
#[inline(always)]
unsafe fn push_in_room<T>(vector: &mut Vec<T>, value: T) {
    let (start, len) = (vector.as_mut_ptr(), vector.len());
    // SAFETY: that place is allocated, and is initialised before anything reads it.
    unsafe {
        vector.set_len(len + 1);
        start.add(len).write(value);
    }
}

impl BufferList {
    /// No WQE holds more segments than this.
    const MAX_CAPACITY: usize = 63;

    /// An empty list with room for `capacity` pieces, or for 63 if that is fewer.
    pub fn with_capacity(capacity: usize) -> Self {
        let capacity = capacity.min(Self::MAX_CAPACITY);
        Self(Box::new(Contents {
            header: HeapHeader::new(OwnerKind::List, release),
            capacity,
            segments: Vec::with_capacity(capacity),
            leases: Vec::with_capacity(capacity),
            writable: true,
            is_host_memory: true,
            is_uneven: false,
        }))
    }

    /// # Safety
    /// The lease is of the list kind.
    #[inline]
    pub(super) unsafe fn from_lease(lease: Lease) -> Self {
        // SAFETY: such a lease came from `into_lease`.
        Self(unsafe { Box::from_raw(lease.into_raw().cast().as_ptr()) })
    }

    /// Appends a buffer, a frozen buffer, a part or a raw segment.
    #[inline]
    pub fn push<M: Memory>(&mut self, piece: M) -> Result<(), Refused<M>> {
        let contents = &mut *self.0;
        let (pieces, segments) = (contents.leases.len(), piece.segments());
        let count = (pieces + 1).max(contents.segments.len() + segments.len());
        if count > contents.capacity {
            return Err(unlikely(Refused {
                reason: Refusal::TooManySegments {
                    count,
                    limit: contents.capacity as u32,
                },
                buffer: piece,
            }));
        }
        contents.writable &= piece.is_writable();
        contents.is_host_memory &= piece.is_host_memory();
        // SAFETY: both vectors were made with room for `capacity`, which `count` is within.
        unsafe {
            if let &[only] = segments {
                push_in_room(&mut contents.segments, only);
            } else {
                unlikely(&mut contents.segments).extend_from_slice(segments);
                contents.is_uneven = true;
            }
            push_in_room(&mut contents.leases, piece.into_lease());
        }
        Ok(())
    }

    /// The number of pieces.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.leases.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.leases.is_empty()
    }

    /// The bytes of piece number `index`, so that a list can be filled and posted again. It is `None`
    /// unless that piece is a [`Buffer`](super::Buffer) or a part of one, and no piece is empty.
    #[inline]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut [u8]> {
        let Contents {
            segments, leases, ..
        } = &*self.0;
        let (lease, segment) = (leases.get(index)?, segments.get(index)?);
        // SAFETY: the kind is checked first.
        let is_lone = lease.kind() == Some(OwnerKind::Pooled)
            && !unsafe { Descriptor::of(lease) }.is_frozen();
        let start = std::ptr::with_exposed_provenance_mut(segment.address() as usize);
        // SAFETY: the segment lies in that buffer, which the list alone holds, and no queue holds the list.
        (is_lone && !self.0.is_uneven)
            .then(|| unsafe { std::slice::from_raw_parts_mut(start, segment.len() as usize) })
    }

    /// Empties the list, and gives back the memory of its pieces in order. Raw segments have none.
    #[inline]
    pub fn drain(&mut self) -> impl Iterator<Item = Held> + '_ {
        self.forget_segments();
        self.0
            .leases
            .drain(..)
            .filter_map(|lease| Held::new(lease, None))
    }

    /// Empties the list, and drops its pieces.
    #[inline]
    pub fn clear(&mut self) {
        self.forget_segments();
        // The first piece goes back last, and so is the first to be taken again.
        while let Some(lease) = self.0.leases.pop() {
            lease.release_inline();
        }
    }

    #[inline]
    fn forget_segments(&mut self) {
        let contents = &mut *self.0;
        contents.segments.clear();
        (
            contents.writable,
            contents.is_host_memory,
            contents.is_uneven,
        ) = (true, true, false);
    }
}

impl fmt::Debug for BufferList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.0.segments).finish()
    }
}

impl Memory for BufferList {
    #[inline]
    fn segments(&self) -> &[DataSegment] {
        &self.0.segments
    }

    #[inline(always)]
    fn is_host_memory(&self) -> bool {
        self.0.is_host_memory
    }

    #[inline]
    fn is_writable(&self) -> bool {
        self.0.writable
    }

    #[inline]
    fn into_lease(self) -> Lease {
        // SAFETY: the header comes first, and the box is given up.
        unsafe { Lease::from_raw(NonNull::from(Box::leak(self.0)).cast()) }
    }
}

impl Source for BufferList {}
impl Target for BufferList {}
