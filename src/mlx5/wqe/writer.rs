//! Putting segments and inline data into a send ring.

use std::mem::offset_of;
use std::ptr::NonNull;

use zerocopy::{Immutable, IntoBytes};

use super::{
    ControlFlags, ControlSegment, DS_BYTES, DS_PER_WQEBB, DataSegment, InlineHeader, WQEBB_BYTES,
};
use crate::mlx5::ring::Ring;
use crate::mlx5::shim::{Segment, ring_read, ring_write, ring_write_bytes};

const WORD: usize = size_of::<u64>();
const HEADER: usize = size_of::<InlineHeader>();

/// A WQE basic block.
#[repr(C, align(64))]
pub(crate) struct Wqebb([u8; 64]);

/// Writes one send WQE, following the ring round its end.
///
/// Each unsafe method needs the part of the ring that it touches to be the poster's (rule 2).
#[derive(Clone, Copy)]
pub struct WqeWriter {
    ring: Ring<Wqebb>,
    index: usize,
    first: NonNull<Wqebb>,
}

impl WqeWriter {
    /// For the WQE that starts at that WQEBB.
    #[inline]
    pub(crate) fn new(ring: Ring<Wqebb>, wqebb: u32) -> Self {
        let index = ring.position(wqebb as usize);
        let first = ring.at(index);
        Self { ring, index, first }
    }

    #[inline]
    pub(crate) fn wqebb(self, number: u32) -> NonNull<Wqebb> {
        match number {
            0 => self.first,
            _ => self.ring.at(self.index + number as usize),
        }
    }

    /// Whether a WQE of that many DS ends before the ring does.
    #[inline]
    pub(crate) fn is_in_one_piece(self, ds: u32) -> bool {
        let last = self.index + (ds.saturating_sub(1) / DS_PER_WQEBB) as usize;
        last <= self.ring.position(usize::MAX)
    }

    #[inline]
    fn segment<T>(self, ds: u32) -> NonNull<T> {
        let offset = (ds % DS_PER_WQEBB) as usize * DS_BYTES;
        // SAFETY: the offset is inside the WQEBB.
        unsafe { self.wqebb(ds / DS_PER_WQEBB).byte_add(offset).cast() }
    }

    /// Stores a segment from DS number `ds` on. Each DS is one store, which BlueFlame can load at
    /// once. A load that spanned narrower stores would wait for them to reach the cache.
    #[inline(always)]
    pub(crate) unsafe fn put<T: IntoBytes + Immutable>(self, ds: u32, segment: T) {
        // SAFETY: those DS are the poster's (rule 2).
        unsafe { self.put_each(ds, &segment, Segment::from_fields) }
    }

    /// As `put`, for a segment that is ready in memory or in a vector.
    #[inline(always)]
    pub(crate) unsafe fn put_copy<T: IntoBytes + Immutable>(self, ds: u32, segment: &T) {
        // SAFETY: those DS are the poster's (rule 2).
        unsafe { self.put_each(ds, segment, Segment::from_bytes) }
    }

    /// As `put`, for a segment within one WQEBB of a WQE that never goes by BlueFlame. Its fields
    /// then need not be gathered into vectors.
    #[inline(always)]
    pub(crate) unsafe fn put_plainly<T: IntoBytes + Copy>(self, ds: u32, segment: T) {
        debug_assert!((ds % DS_PER_WQEBB) as usize * DS_BYTES + size_of::<T>() <= WQEBB_BYTES);
        // SAFETY: those DS are the poster's (rule 2).
        unsafe { ring_write(self.segment(ds), segment) }
    }

    #[inline(always)]
    unsafe fn put_each<T: IntoBytes + Immutable>(
        self,
        ds: u32,
        segment: &T,
        vector: impl Fn([u8; DS_BYTES]) -> Segment,
    ) {
        const { assert!(size_of::<T>().is_multiple_of(DS_BYTES)) };
        for (ds, bytes) in (ds..).zip(segment.as_bytes().as_chunks::<DS_BYTES>().0) {
            // SAFETY: this DS is the poster's (rule 2).
            unsafe { ring_write(self.segment(ds), vector(*bytes)) }
        }
    }

    /// Stores data segments from DS number `ds` on.
    #[inline(always)]
    pub(crate) unsafe fn put_list(self, ds: u32, list: &[DataSegment]) {
        let (start, mask) = (self.ring.at(0), self.ring.len() * WQEBB_BYTES - DS_BYTES);
        let mut offset = self.index * WQEBB_BYTES + ds as usize * DS_BYTES;
        for segment in list {
            // SAFETY: this DS is the poster's (rule 2), and the mask keeps it in the ring.
            unsafe { ring_write(start.byte_add(offset & mask).cast(), *segment) };
            offset += DS_BYTES;
        }
    }

    /// Stores bytes from `offset` bytes into the WQE on, which is past its control segment.
    #[inline]
    pub(crate) unsafe fn put_bytes(self, offset: usize, bytes: &[u8]) {
        let last = self.index + (offset + bytes.len() - 1) / WQEBB_BYTES;
        // SAFETY: these bytes are the poster's (rule 2), and the test keeps them before the ring's end.
        unsafe {
            if last <= self.ring.position(usize::MAX) {
                ring_write_bytes(self.first.cast().add(offset), bytes);
            } else {
                put_round_the_end(self.ring, self.index * WQEBB_BYTES + offset, bytes);
            }
        }
    }

    /// Stores an inline segment of `parts`, which are `len` bytes in all, from DS number `ds` on.
    #[inline(always)]
    pub(crate) unsafe fn put_inline<'a>(
        self,
        ds: u32,
        len: usize,
        parts: impl IntoIterator<Item = &'a [u8]>,
    ) {
        if len == 0 {
            return;
        }
        let mut offset = ds as usize * DS_BYTES + HEADER;
        // SAFETY: the segment is the poster's (rule 2).
        unsafe {
            ring_write(self.segment(ds), InlineHeader::new(len));
            for part in parts {
                self.put_bytes(offset, part);
                offset += part.len();
            }
        }
    }

    /// As `put_inline`, for one slice. A short one is stored in aligned words, which BlueFlame can
    /// load at once. Waiting for unaligned stores to reach the cache doubles the time of a post.
    #[inline(always)]
    pub(crate) unsafe fn put_inline_slice(self, ds: u32, bytes: &[u8]) {
        let fits = ds as usize * DS_BYTES + HEADER + bytes.len() <= WQEBB_BYTES;
        let (Some((front, rest)), Some(back), true) =
            (bytes.split_first_chunk(), bytes.last_chunk(), fits)
        else {
            // SAFETY: the segment is the poster's (rule 2).
            return unsafe { self.put_inline(ds, bytes.len(), [bytes]) };
        };
        let header: [u8; HEADER] = zerocopy::transmute!(InlineHeader::new(bytes.len()));
        let (words, end) = (self.segment::<u64>(ds), HEADER + bytes.len());
        // The bytes that are left for the last word come from the top of the slice's last eight.
        let last =
            u64::from_le_bytes(*back).wrapping_shr(8u32.wrapping_mul(end.wrapping_neg() as u32));
        // SAFETY: the segment is the poster's (rule 2). It ends in the first WQEBB, on a whole DS.
        // Each word that is read lies in the slice.
        unsafe {
            ring_write(words, zerocopy::transmute!([header, *front]));
            ring_write(words.add((end - 1) / WORD), last);
            // A constant bound, so that this is unrolled and does not become a call.
            for index in 0..WQEBB_BYTES / WORD {
                let Some([word @ .., _next]) = rest.get(index * WORD..=(index + 1) * WORD) else {
                    break;
                };
                ring_write(
                    words.add(1 + index),
                    word.as_ptr().cast::<u64>().read_unaligned(),
                );
            }
        }
    }

    /// Makes a WQE that has been written but not rung for wait for the UMR before it.
    #[inline]
    pub(crate) unsafe fn fence_after_umr(self) {
        // SAFETY: the card has not been told of the WQE, so it is still the poster's (rule 2).
        unsafe {
            let flags = self.segment::<u8>(0).add(offset_of!(ControlSegment, flags));
            let given = ControlFlags::from_bits_retain(ring_read(flags));
            ring_write(flags, given.after_umr().bits());
        }
    }

    /// Asks for a CQE, on a WQE that has been written but not rung for.
    #[inline]
    pub(crate) unsafe fn signal(self) {
        // SAFETY: the card has not been told of the WQE, so it is still the poster's (rule 2).
        unsafe {
            let flags = self.segment::<u8>(0).add(offset_of!(ControlSegment, flags));
            ring_write(flags, ring_read(flags) | ControlFlags::SIGNALLED.bits());
        }
    }
}

/// # Safety
/// The bytes from `offset` bytes into the ring on, taken round its end, are the poster's (rule 2).
#[cold]
unsafe fn put_round_the_end(ring: Ring<Wqebb>, offset: usize, bytes: &[u8]) {
    let (start, size) = (ring.at(0).cast::<u8>(), ring.len() * WQEBB_BYTES);
    let offset = offset % size;
    let (before, after) = bytes.split_at(bytes.len().min(size - offset));
    // SAFETY: each piece ends at or before the end of the ring.
    unsafe {
        ring_write_bytes(start.add(offset), before);
        ring_write_bytes(start, after);
    }
}
