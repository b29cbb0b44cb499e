//! What the CQEs of a frame queue have beyond others: strides, a hash, and compression.

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::{Cqe, CqeKind, CqeOpcode, op_own};

/// Where a receive's CQE has its RSS hash.
const HASH_WORD: usize = 3;

/// What differs between the frames of a compressed session, in the hash format.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(crate) struct MiniCqe {
    hash: U32,
    byte_count: U32,
}

/// The byte count of a frame's CQE. Only a striding queue sets its high half.
#[derive(Clone, Copy)]
pub(crate) struct StrideCount(usize);

impl StrideCount {
    /// For a CQE that is no frame's or filler's. It fits no buffer.
    pub(crate) const NONE: Self = Self(u32::MAX as usize);

    const STRIDES: usize = 0x3fff;
    const FILLER: usize = 0x8000;

    /// A filler uses up the rest of a buffer, and has no frame.
    #[inline]
    pub(crate) fn is_filler(self) -> bool {
        self.0 >> 16 & Self::FILLER != 0
    }

    #[inline]
    pub(crate) fn strides(self) -> usize {
        self.0 >> 16 & Self::STRIDES
    }

    /// As `strides`, but a filler has more than any buffer does.
    #[inline]
    pub(crate) fn frame_strides(self) -> usize {
        self.0 >> 16 & (Self::STRIDES | Self::FILLER)
    }

    #[inline]
    pub(crate) fn frame_len(self) -> usize {
        self.0 & 0xffff
    }

    /// The length of a frame on a queue that does not stride.
    #[inline]
    pub(crate) fn plain_len(self) -> usize {
        self.0
    }
}

impl CqeKind {
    /// The CQE of one frame, or a filler.
    #[inline]
    pub(crate) fn is_frame(self) -> bool {
        self.0 & !op_own::SOLICITED == CqeOpcode::SEND.0 << 4
    }

    /// The title of a compressed session of those.
    #[inline]
    pub(crate) fn is_title(self) -> bool {
        self.0 & !op_own::SOLICITED == CqeOpcode::SEND.0 << 4 | op_own::FORMAT
    }
}

impl Cqe {
    /// Whether it is the title of a compressed session, or was expanded from one.
    #[inline]
    pub(crate) fn is_compressed(&self) -> bool {
        !self.op_own & op_own::FORMAT == 0
    }

    /// Gives a title the hash of one of its frames, and returns that frame's byte count.
    #[inline]
    pub(crate) fn expand(&mut self, mini: MiniCqe) -> StrideCount {
        self.as_mut_bytes().as_chunks_mut().0[HASH_WORD] = mini.hash.to_bytes();
        StrideCount(mini.byte_count.get() as usize)
    }

    #[inline]
    pub(crate) fn stride_count(&self) -> StrideCount {
        StrideCount(self.byte_count.get() as usize)
    }

    /// The card writes zero where it has hashed nothing.
    #[inline]
    pub(crate) fn rss_hash(&self) -> Option<u32> {
        let words: [U32; 4] = transmute!(self.tag);
        Some(words[HASH_WORD].get()).filter(|&hash| hash != 0)
    }

    /// A session has one stamp, which belongs to no frame in particular.
    #[inline]
    pub(crate) fn own_ticks(&self) -> Option<u64> {
        (!self.is_compressed()).then(|| self.timestamp.get())
    }
}
