//! A tag header and its data, as the body of a send WQE.

#![allow(unsafe_code)]

use zerocopy::transmute;

use super::memory::Piece;
use crate::mlx5::lease::Lease;
use crate::mlx5::payload::{InlineSource, Memory, Payload, PayloadLimits, Source};
use crate::mlx5::shim::ring_write_bytes;
use crate::mlx5::tm::TagHeader;
use crate::mlx5::wqe::{
    DS_BYTES, DS_PER_WQEBB, InlineHeader, WQEBB_BYTES, WqeWriter, inline_capacity, inline_ds,
};
use crate::types::Refusal;
use crate::types::refusal::unlikely;

/// The DS of a header that is inline by itself.
const HEADER_DS: u32 = inline_ds(TagHeader::BYTES);

#[inline(always)]
fn check_inline(len: usize, limits: PayloadLimits) -> Result<(), Refusal> {
    let limit = limits.max_inline;
    match len > limit as usize {
        true => Err(unlikely(Refusal::InlineTooLong { len, limit })),
        false => Ok(()),
    }
}

/// Begins an inline segment of a header and `more` bytes, and gives the offset of those in the WQE.
///
/// # Safety
/// The WQE has room for [`HEADER_DS`] from `first` on.
#[inline(always)]
unsafe fn put_header(wqe: WqeWriter, first: u32, header: TagHeader, more: usize) -> usize {
    // The segment's length shifts the header by half a word, so the words are put together here.
    let length: u32 = transmute!(InlineHeader::new(TagHeader::BYTES + more));
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    let (opcode, context) = (header.opcode as u32, header.context.to_be());
    let (tag, rest) = (header.tag.to_be(), (first as usize + 1) * DS_BYTES);
    // SAFETY: these 20 bytes are within `HEADER_DS`.
    unsafe {
        wqe.put(first, [pair(length, opcode), pair(context, tag as u32)]);
        wqe.put_bytes(rest, &((tag >> 32) as u32).to_le_bytes());
    }
    rest + size_of::<u32>()
}

/// A header and a copy of the data, both in the WQE itself.
pub(super) struct Copied<'a>(pub(super) TagHeader, pub(super) &'a [u8]);

impl Source for Copied<'_> {}
impl InlineSource for Copied<'_> {}

impl Payload for Copied<'_> {
    type Returned = ();

    #[inline(always)]
    fn byte_len(&self) -> u64 {
        (TagHeader::BYTES + self.1.len()) as u64
    }

    /// The usual one has its control segment and all the rest in one WQEBB.
    #[inline(always)]
    fn is_unusual(&self, _: PayloadLimits) -> bool {
        self.1.len() > inline_capacity(DS_PER_WQEBB - 1) as usize - TagHeader::BYTES
    }

    #[inline(always)]
    fn measure(&self, limits: PayloadLimits) -> Result<u32, Refusal> {
        let len = self.byte_len() as usize;
        check_inline(len, limits).map(|()| inline_ds(len))
    }

    #[inline(always)]
    unsafe fn write(&self, _: PayloadLimits, wqe: WqeWriter, first: u32) {
        // SAFETY: `measure` counted this inline segment. No WQEBB straddles the end of the ring.
        unsafe {
            let offset = put_header(wqe, first, self.0, self.1.len());
            match offset + self.1.len() <= WQEBB_BYTES {
                true => ring_write_bytes(wqe.wqebb(0).cast().add(offset), self.1),
                false => wqe.put_bytes(offset, self.1),
            }
        }
    }

    #[inline(always)]
    fn lease(self) -> Lease {
        Lease::nothing()
    }

    #[inline(always)]
    fn hand_back(self) {}
}

/// A header in the WQE itself, and then the caller's bytes where they are.
pub(super) struct Headed(pub(super) TagHeader, pub(super) Piece);

impl Source for Headed {}

impl Payload for Headed {
    type Returned = Piece;

    #[inline(always)]
    fn byte_len(&self) -> u64 {
        TagHeader::BYTES as u64 + self.1.byte_len()
    }

    #[inline(always)]
    fn is_unusual(&self, limits: PayloadLimits) -> bool {
        self.1.is_unusual(limits)
    }

    #[inline(always)]
    fn measure(&self, limits: PayloadLimits) -> Result<u32, Refusal> {
        // It takes as much room as this many inline bytes.
        check_inline(inline_capacity(HEADER_DS + 1) as usize, limits)?;
        Ok(HEADER_DS + self.1.measure(limits)?)
    }

    #[inline(always)]
    unsafe fn write(&self, limits: PayloadLimits, wqe: WqeWriter, first: u32) {
        // SAFETY: `measure` counted the inline segment, and the piece after it.
        unsafe {
            put_header(wqe, first, self.0, 0);
            self.1.write(limits, wqe, first + HEADER_DS);
        }
    }

    #[inline(always)]
    fn lease(self) -> Lease {
        self.1.into_lease()
    }

    #[inline(always)]
    fn hand_back(self) -> Piece {
        self.1
    }
}
