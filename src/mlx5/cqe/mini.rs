//! What the CQEs of a frame queue have beyond others: strides, a hash, and compression.

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::{Cqe, op_own};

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
pub(crate) struct StrideCount(u32);

impl StrideCount {
    /// A filler uses up the rest of a buffer, and has no frame.
    #[inline]
    pub(crate) fn is_filler(self) -> bool {
        self.0 >> 31 == 1
    }

    #[inline]
    pub(crate) fn strides(self) -> u32 {
        self.0 >> 16 & 0x3fff
    }

    #[inline]
    pub(crate) fn frame_len(self) -> u32 {
        self.0 & 0xffff
    }
}

impl Cqe {
    /// Whether it is the title of a compressed session, or was expanded from one.
    #[inline]
    pub(crate) fn is_compressed(&self) -> bool {
        !self.op_own & op_own::FORMAT == 0
    }

    /// Turns a title into the CQE of one of its frames.
    #[inline]
    pub(crate) fn expand(&mut self, mini: MiniCqe) {
        self.as_mut_bytes().as_chunks_mut().0[HASH_WORD] = mini.hash.to_bytes();
        self.byte_count = mini.byte_count;
    }

    #[inline]
    pub(crate) fn stride_count(&self) -> StrideCount {
        StrideCount(self.byte_count.get())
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
