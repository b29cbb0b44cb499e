//! The local side of a request: what the card reads or writes.

use std::ptr::NonNull;

use super::frame::FrameRules;
use super::lease::Lease;
use super::shim::{ring_write, ring_write_bytes};
use super::wqe::{BLOCK, DataSegment, INLINE_HEADER, UNIT, UNITS_PER_BLOCK, inline_header};
use crate::types::Refusal;
use crate::types::refusal::unlikely;

const WORD: usize = size_of::<u64>();

/// Writes one send WQE, following the ring round its end.
#[derive(Clone, Copy)]
pub struct WqeWriter {
    /// `start` bytes into the ring.
    pub(crate) first: NonNull<u8>,
    pub(crate) ring: NonNull<u8>,
    pub(crate) byte_mask: usize,
    pub(crate) start: usize,
}

impl WqeWriter {
    #[inline(always)]
    pub(crate) fn unit(self, unit: u32) -> NonNull<u8> {
        let offset = unit as usize * UNIT;
        // SAFETY: a WQE starts on a block, so its first block never wraps.
        unsafe {
            if unit < UNITS_PER_BLOCK {
                self.first.add(offset)
            } else {
                self.ring.add((self.start + offset) & self.byte_mask)
            }
        }
    }

    /// # Safety
    /// The unit belongs to a WQE that the caller has room for.
    #[inline(always)]
    pub(crate) unsafe fn put<T: Copy>(self, unit: u32, segment: T) {
        const { assert!(size_of::<T>() <= UNIT) };
        // SAFETY: the caller's promise; units are aligned.
        unsafe { ring_write(self.unit(unit), segment) }
    }

    /// # Safety
    /// The bytes from `offset` on belong to a WQE that the caller has room for.
    #[inline(always)]
    pub(crate) unsafe fn put_bytes(self, offset: usize, bytes: &[u8]) {
        let at = (self.start + offset) & self.byte_mask;
        let to_end = self.byte_mask + 1 - at;
        // SAFETY: the caller's promise; each piece ends at or before the end of the ring.
        unsafe {
            if offset + bytes.len() <= BLOCK {
                ring_write_bytes(self.first.add(offset), bytes);
            } else if bytes.len() <= to_end {
                ring_write_bytes(self.ring.add(at), bytes);
            } else {
                let (before, after) = unlikely(bytes).split_at(to_end);
                ring_write_bytes(self.ring.add(at), before);
                ring_write_bytes(self.ring, after);
            }
        }
    }
}

/// What one send WQE can hold.
#[derive(Clone, Copy)]
pub struct PayloadLimits {
    pub(crate) max_inline: u32,
    pub(crate) max_segments: u32,
    pub(crate) frames: FrameRules,
}

/// Registered memory, as data segments. This trait is not nameable outside the crate.
pub trait Memory: Sized {
    /// The segments that a send, write or read uses. None is empty.
    fn segments(&self) -> &[DataSegment];

    /// The bytes of `segments`. A lone segment has this without a test for emptiness.
    #[inline(always)]
    fn total_len(&self) -> u64 {
        let mut len = 0;
        for_each_segment(self.segments(), |_, segment| {
            len += u64::from(segment.len())
        });
        len
    }

    /// The segments that a receive fills. None is empty.
    #[inline(always)]
    fn landing(&self) -> &[DataSegment] {
        self.segments()
    }

    /// Whether the card may write here. Only a list has to decide at run time.
    #[inline(always)]
    fn is_writable(&self) -> bool {
        true
    }

    fn into_lease(self) -> Lease;

    /// As `into_lease`, for a receive.
    #[inline(always)]
    fn into_landing_lease(self) -> Lease {
        self.into_lease()
    }
}

/// A segment as a list that leaves it out when it is empty.
#[inline(always)]
pub(crate) fn unless_empty(segment: &DataSegment) -> &[DataSegment] {
    &std::slice::from_ref(segment)[..usize::from(!segment.is_empty())]
}

/// A loop would index the list at run time, and so keep even a lone segment's request in memory.
#[inline(always)]
pub(crate) fn for_each_segment(segments: &[DataSegment], mut each: impl FnMut(u32, DataSegment)) {
    match *segments {
        [] => {}
        [only] => each(0, only),
        _ => (0..).zip(segments).for_each(|(index, &it)| each(index, it)),
    }
}

/// The data of a send WQE. This trait is not nameable outside the crate.
pub trait Payload: Sized {
    /// What a refused post hands back.
    type Returned;

    fn byte_len(&self) -> u64;

    /// Whether it is so short that its WQE lacks a segment. Such a post is not inlined.
    #[inline(always)]
    fn is_runt(&self) -> bool {
        self.byte_len() == 0
    }

    /// The units that `write` will fill.
    fn units(&self, limits: PayloadLimits) -> Result<u32, Refusal>;

    #[inline(always)]
    fn accepts_writes(&self) -> bool {
        true
    }

    /// # Safety
    /// The WQE has room for `units` from `first` on.
    unsafe fn write(&self, wqe: WqeWriter, first: u32);

    /// As `write`, for a payload whose form depends on the card.
    ///
    /// # Safety
    /// The WQE has room from `first` on for what `units` counted with these limits.
    #[inline(always)]
    unsafe fn write_within(&self, _limits: PayloadLimits, wqe: WqeWriter, first: u32) {
        // SAFETY: the caller's promise.
        unsafe { self.write(wqe, first) }
    }

    fn lease(self) -> Lease;

    fn hand_back(self) -> Self::Returned;
}

impl<M: Memory> Payload for M {
    type Returned = M;

    #[inline(always)]
    fn is_runt(&self) -> bool {
        self.segments().is_empty()
    }

    #[inline(always)]
    fn byte_len(&self) -> u64 {
        self.total_len()
    }

    #[inline(always)]
    fn units(&self, limits: PayloadLimits) -> Result<u32, Refusal> {
        let (count, limit) = (self.segments().len(), limits.max_segments);
        // Every ring takes one segment, which lets the test vanish for plain buffers.
        if count > 1 && count > limit as usize {
            return Err(unlikely(Refusal::TooManySegments { count, limit }));
        }
        Ok(count as u32)
    }

    #[inline(always)]
    fn accepts_writes(&self) -> bool {
        self.is_writable()
    }

    #[inline(always)]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        // SAFETY: the caller made room for every segment.
        for_each_segment(self.segments(), |index, it| unsafe {
            wqe.put(first + index, it)
        });
    }

    #[inline(always)]
    fn lease(self) -> Lease {
        self.into_lease()
    }

    #[inline(always)]
    fn hand_back(self) -> M {
        self
    }
}

/// What a send or write can carry: a [`Buffer`](crate::Buffer), a [`Frozen`](crate::Frozen) one, a
/// [`Part`](crate::Part), a [`BufferList`](crate::BufferList), [`Inline`] or [`InlineParts`] data,
/// or a [`raw::Segment`](crate::raw::Segment).
pub trait Source: Payload {}

/// What a receive, read or atomic can fill: a [`Buffer`](crate::Buffer), a [`Part`](crate::Part) of
/// a buffer or region, a [`BufferList`](crate::BufferList), or a [`raw::Segment`](crate::raw::Segment).
pub trait Target: Memory {}

/// Bytes that are copied into the request during the post, and need no registration.
#[derive(Clone, Copy, Debug)]
pub struct Inline<'a>(pub &'a [u8]);

/// Several runs of bytes that are copied into the request, one after another, during the post.
#[derive(Clone, Copy, Debug)]
pub struct InlineParts<'a>(pub &'a [&'a [u8]]);

macro_rules! inline_payload {
    ($name:ident, $this:ident => $parts:expr) => {
        impl Source for $name<'_> {}

        impl Payload for $name<'_> {
            type Returned = ();

            #[inline(always)]
            fn byte_len(&self) -> u64 {
                let $this = self;
                $parts
                    .iter()
                    .fold(0, |sum: u64, part| sum.saturating_add(part.len() as u64))
            }

            #[inline(always)]
            fn units(&self, limits: PayloadLimits) -> Result<u32, Refusal> {
                inline_units(self.byte_len() as usize, limits.max_inline)
            }

            #[inline(always)]
            unsafe fn write(&self, wqe: WqeWriter, first: u32) {
                let $this = self;
                // SAFETY: the caller's promise.
                unsafe { write_inline(wqe, first, self.byte_len() as usize, $parts) }
            }

            #[inline(always)]
            fn lease(self) -> Lease {
                Lease::nothing()
            }

            #[inline(always)]
            fn hand_back(self) {}
        }
    };
}

inline_payload!(Inline, this => &[this.0]);
inline_payload!(InlineParts, this => this.0);

#[inline(always)]
fn inline_units(len: usize, limit: u32) -> Result<u32, Refusal> {
    // Every ring has two units for data, which lets the test vanish for short constant lengths.
    if len > 2 * UNIT - INLINE_HEADER && len > limit as usize {
        return Err(unlikely(Refusal::InlineTooLong { len, limit }));
    }
    Ok(if len == 0 {
        0
    } else {
        (len + INLINE_HEADER).div_ceil(UNIT) as u32
    })
}

/// Writes the header and `bytes` as aligned 8-byte words, which a burst can load again without
/// waiting for the stores to reach the cache.
///
/// # Safety
/// As for `write_inline`, and the bytes are at least a word and end in the first block.
#[inline(always)]
unsafe fn write_inline_words(wqe: WqeWriter, first: u32, bytes: &[u8]) {
    // SAFETY: the caller's promise.
    let (front, back) = unsafe {
        let start = bytes.as_ptr();
        (*start.cast(), *start.add(bytes.len() - WORD).cast())
    };
    let header = u64::from(inline_header(bytes.len()));
    let (middle, rest) = bytes[INLINE_HEADER..].as_chunks::<WORD>();
    let offset = first as usize * UNIT + WORD;
    // SAFETY: the caller's promise; the last word ends within the last unit.
    unsafe {
        wqe.put(first, header | u64::from(u32::from_le_bytes(front)) << 32);
        if !rest.is_empty() {
            let word = u64::from_le_bytes(back) >> (8 * (WORD - rest.len()));
            ring_write(wqe.first.add(offset + size_of_val(middle)), word);
        }
        if !middle.is_empty() {
            ring_write_bytes(wqe.first.add(offset), middle.as_flattened());
        }
    }
}

/// # Safety
/// The WQE has room for `len` bytes, the sum of `parts`, and their header from `first` on.
#[inline(always)]
unsafe fn write_inline(wqe: WqeWriter, first: u32, len: usize, parts: &[&[u8]]) {
    if len == 0 {
        return;
    }
    if let [bytes] = parts
        && len >= WORD
        && first as usize * UNIT + INLINE_HEADER + len <= BLOCK
    {
        // SAFETY: the caller's promise.
        return unsafe { write_inline_words(wqe, first, bytes) };
    }
    let mut offset = first as usize * UNIT + INLINE_HEADER;
    // SAFETY: the caller's promise.
    unsafe {
        wqe.put(first, inline_header(len));
        for part in parts {
            wqe.put_bytes(offset, part);
            offset += part.len();
        }
    }
}
