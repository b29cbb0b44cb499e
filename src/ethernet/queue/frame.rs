//! Frames that are lent or kept, and the buffers that they lie in.

use std::fmt;
use std::ops::Deref;
use std::ptr::NonNull;

use crate::mlx5::cq::{FrameBuffers, Landed};
use crate::mlx5::cqe::{Cqe, FrameInfo};
use crate::mlx5::payload::Memory;
use crate::mlx5::wqe::DataSegment;
use crate::types::refusal::unlikely;
use crate::verbs::Timestamp;
use crate::verbs::memory::{Buffer, Frozen, Pool};

/// A queue's buffers. They are frozen only so that their holders are counted: the card writes them
/// all the same, so none is ever dereferenced as a whole.
pub(super) struct Buffers {
    /// One for each WQE.
    posted: Box<[Frozen]>,
    /// What takes the place of the buffer that is being read, since a frame in that is kept.
    reserved: Option<Frozen>,
    spares: Pool,
    checks_checksums: bool,
}

impl Buffers {
    /// `pool` has at least `count` buffers, which is a power of two.
    pub(super) fn new(mut pool: Pool, count: u32, checks_checksums: bool) -> Self {
        let all = std::iter::from_fn(|| pool.take().map(Buffer::freeze));
        Self {
            posted: all.take(count as usize).collect(),
            reserved: None,
            spares: pool,
            checks_checksums,
        }
    }

    fn place(&self, wqe: u32) -> usize {
        wqe as usize & (self.posted.len() - 1)
    }

    pub(super) fn segment(&self, wqe: u32) -> DataSegment {
        self.posted[self.place(wqe)].segments()[0]
    }

    pub(super) fn spare(&self) -> usize {
        self.spares.available()
    }

    pub(super) fn bytes(&self) -> usize {
        self.spares.extent().len()
    }

    #[inline(never)]
    fn replace(&mut self, wqe: u32) -> Option<DataSegment> {
        self.posted[self.place(wqe)] = self.reserved.take()?;
        Some(self.segment(wqe))
    }
}

// SAFETY: a posted buffer is a whole one of the pool's, and is held here until it is replaced.
unsafe impl FrameBuffers for Buffers {
    #[inline(always)]
    fn replacement(&mut self, wqe: impl FnOnce() -> u32) -> Option<DataSegment> {
        self.reserved.as_ref()?;
        unlikely(self).replace(wqe())
    }
}

/// A frame of a [`FrameQueue`](super::FrameQueue), lent where the card put it. It derefs to its
/// bytes, from the destination MAC address on.
pub struct Frame<'a> {
    pub(in crate::ethernet) landed: Landed<'a>,
    pub(super) buffers: &'a mut Buffers,
}

impl<'a> Frame<'a> {
    /// Its bytes, for as long as it is lent.
    #[inline(always)]
    pub fn bytes(&self) -> &'a [u8] {
        self.landed.bytes
    }

    /// The card's verdicts on its checksums, and its stripped VLAN tag.
    #[inline(always)]
    pub fn info(&self) -> FrameInfo {
        self.landed.cqe.packet.frame(self.buffers.checks_checksums)
    }

    /// When it arrived. A frame whose CQE the card has compressed has no stamp.
    #[inline(always)]
    pub fn timestamp(&self) -> Option<Timestamp> {
        self.landed.cqe.own_ticks().map(Timestamp::from_ticks)
    }

    /// Its Toeplitz hash, if it came through an [`Rss`](crate::ethernet::Rss) and that is not zero.
    #[inline(always)]
    pub fn hash(&self) -> Option<u32> {
        self.landed.cqe.rss_hash()
    }

    /// Keeps the frame past the poll, without a copy. It then holds its whole buffer, and one of
    /// the [`spare_buffers`](field@super::FrameQueueOptions::spare_buffers) takes that one's place.
    ///
    /// If none is free the frame comes back, to be copied. So kept frames never shrink the ring.
    #[inline]
    pub fn keep(self) -> Result<KeptFrame, Self> {
        if self.buffers.reserved.is_none() {
            let Some(spare) = self.buffers.spares.take() else {
                return Err(self);
            };
            self.buffers.reserved = Some(spare.freeze());
        }
        Ok(KeptFrame {
            _buffer: self.buffers.posted[self.buffers.place(self.landed.wqe)].clone(),
            bytes: self.landed.bytes.into(),
            cqe: *self.landed.cqe,
            checks_checksums: self.buffers.checks_checksums,
        })
    }

    /// As [`FrameInfo::is_verified`], for less than the whole of [`info`](Self::info) costs.
    #[inline(always)]
    pub fn is_verified(&self) -> bool {
        self.landed.cqe.packet.is_verified() && self.buffers.checks_checksums
    }

    /// Its stamp, on a queue that does not compress.
    #[inline(always)]
    pub(in crate::ethernet) fn card_stamp(&self) -> Timestamp {
        Timestamp::from_ticks(self.landed.cqe.timestamp.get())
    }
}

impl Deref for Frame<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        self.landed.bytes
    }
}

impl fmt::Debug for Frame<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frame").field("len", &self.len()).finish()
    }
}

/// A frame that holds its buffer. It may outlive its queue, and be dropped on any thread.
#[derive(Clone)]
pub struct KeptFrame {
    _buffer: Frozen,
    bytes: NonNull<[u8]>,
    cqe: Cqe,
    checks_checksums: bool,
}

// SAFETY: the bytes lie in the frozen buffer, which any thread may hold.
unsafe impl Send for KeptFrame {}
// SAFETY: nothing writes the bytes while the buffer is held.
unsafe impl Sync for KeptFrame {}

impl KeptFrame {
    /// As [`Frame::info`].
    #[inline]
    pub fn info(&self) -> FrameInfo {
        self.cqe.packet.frame(self.checks_checksums)
    }

    /// As [`Frame::timestamp`].
    #[inline]
    pub fn timestamp(&self) -> Option<Timestamp> {
        self.cqe.own_ticks().map(Timestamp::from_ticks)
    }

    /// As [`Frame::hash`].
    #[inline]
    pub fn hash(&self) -> Option<u32> {
        self.cqe.rss_hash()
    }
}

impl Deref for KeptFrame {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the card has finished with these strides. The buffer is replaced in its ring, and is
        // posted again only after its last holder has gone.
        unsafe { self.bytes.as_ref() }
    }
}

impl AsRef<[u8]> for KeptFrame {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for KeptFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeptFrame")
            .field("len", &self.len())
            .finish()
    }
}
