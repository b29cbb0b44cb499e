//! A range of a buffer or a region, for one request.

use std::ops::{Range, RangeBounds};

use super::{Buffer, Frozen, Region};
use crate::mlx5::lease::Lease;
use crate::mlx5::payload::{Memory, Source, Target, unless_empty};
use crate::mlx5::wqe::{DataSegment, MAX_MESSAGE};
use crate::types::remote::bounded;
use crate::types::{OutOfBounds, Refusal, Refused};

/// A range of a [`Buffer`], a [`Frozen`] buffer, a [`Region`] or a [`DmaBuf`](super::DmaBuf).
/// The request holds all of that memory, and its completion gives all of it back.
#[derive(Clone, Debug)]
pub struct Part<M> {
    memory: M,
    pub(super) segment: DataSegment,
}

impl<M> Part<M> {
    #[inline(always)]
    pub(super) fn new(
        memory: M,
        range: Result<Range<usize>, OutOfBounds>,
        segment: impl FnOnce(&M, Range<usize>) -> DataSegment,
    ) -> Result<Self, Refused<M>> {
        match range {
            Ok(range) => Ok(Self {
                segment: segment(&memory, range),
                memory,
            }),
            Err(range) => Err(Refused {
                reason: Refusal::OutOfBounds(range),
                buffer: memory,
            }),
        }
    }

    /// The length of the range.
    #[inline]
    pub fn len(&self) -> usize {
        self.segment.len() as usize
    }

    /// Whether the range is empty.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.segment.is_empty()
    }

    pub(crate) fn address(&self) -> u64 {
        self.segment.address()
    }

    /// The whole memory, by reference.
    #[inline]
    pub fn get_ref(&self) -> &M {
        &self.memory
    }

    /// The whole memory.
    #[inline]
    pub fn into_inner(self) -> M {
        self.memory
    }
}

impl Buffer {
    /// A range of the buffer's capacity. After a receive into it, the buffer ends where the
    /// message does.
    #[inline]
    pub fn part(self, range: impl RangeBounds<usize>) -> Result<Part<Self>, Refused<Self>> {
        let range = bounded(range, self.capacity());
        Part::new(self, range, |buffer, range| {
            buffer.whole().part(range.start as u64, range.len() as u32)
        })
    }
}

impl Frozen {
    /// A range of the buffer's bytes.
    #[inline]
    pub fn part(self, range: impl RangeBounds<usize>) -> Result<Part<Self>, Refused<Self>> {
        let range = bounded(range, self.len());
        Part::new(self, range, |frozen, range| {
            frozen.window().part(range.start as u64, range.len() as u32)
        })
    }

    /// A range of a new clone, such as all but a header.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Part<Self>, OutOfBounds> {
        Part::slice_of(self, self.window(), range)
    }
}

impl Part<Frozen> {
    #[inline]
    fn slice_of(
        frozen: &Frozen,
        segment: DataSegment,
        range: impl RangeBounds<usize>,
    ) -> Result<Self, OutOfBounds> {
        let range = bounded(range, segment.len() as usize)?;
        Ok(Self {
            memory: frozen.clone(),
            segment: segment.part(range.start as u64, range.len() as u32),
        })
    }

    /// A range of this range, in a new clone of the buffer.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, OutOfBounds> {
        Self::slice_of(&self.memory, self.segment, range)
    }

    /// The bytes of the range.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let start = (self.segment.address() - self.memory.window().address()) as usize;
        &self.memory[start..][..self.len()]
    }
}

impl AsRef<[u8]> for Part<Frozen> {
    fn as_ref(&self) -> &[u8] {
        self.bytes()
    }
}

/// A range of `len` bytes that one message can carry.
#[inline]
pub(super) fn within_a_message(
    range: impl RangeBounds<usize>,
    len: usize,
) -> Result<Range<usize>, OutOfBounds> {
    let Range { start, end } = bounded(range, len)?;
    if end - start > MAX_MESSAGE {
        let limit = MAX_MESSAGE;
        return Err(OutOfBounds { start, end, limit });
    }
    Ok(start..end)
}

impl Region {
    /// A range of the region, of at most 1 GiB. Clone the region first to keep a handle.
    #[inline]
    pub fn part(self, range: impl RangeBounds<usize>) -> Result<Part<Self>, Refused<Self>> {
        let range = within_a_message(range, self.len());
        Part::new(self, range, |region, range| {
            region.segment(range.start, range.len())
        })
    }
}

impl Memory for Part<Buffer> {
    #[inline(always)]
    fn segments(&self) -> &[DataSegment] {
        unless_empty(&self.segment)
    }

    #[inline(always)]
    fn is_host_memory(&self) -> bool {
        true
    }

    #[inline(always)]
    fn into_lease(self) -> Lease {
        self.memory.into_lease()
    }

    #[inline(always)]
    fn into_landing_lease(self) -> Lease {
        let offset = self.segment.address() - self.memory.whole().address();
        self.memory.land_at(offset as u32)
    }
}

impl Memory for Part<Frozen> {
    #[inline(always)]
    fn segments(&self) -> &[DataSegment] {
        unless_empty(&self.segment)
    }

    #[inline(always)]
    fn is_host_memory(&self) -> bool {
        true
    }

    #[inline(always)]
    fn is_writable(&self) -> bool {
        false
    }

    #[inline(always)]
    fn into_lease(self) -> Lease {
        self.memory.into_lease()
    }
}

impl Memory for Part<Region> {
    #[inline(always)]
    fn segments(&self) -> &[DataSegment] {
        unless_empty(&self.segment)
    }

    #[inline(always)]
    fn is_host_memory(&self) -> bool {
        true
    }

    #[inline(always)]
    fn into_lease(self) -> Lease {
        self.memory.into_lease()
    }
}

impl Source for Part<Buffer> {}
impl Target for Part<Buffer> {}
impl Source for Part<Frozen> {}
impl Source for Part<Region> {}
impl Target for Part<Region> {}
