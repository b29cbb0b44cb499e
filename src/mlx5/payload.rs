//! The local side of a request: what the card reads or writes.

use std::ptr::NonNull;

use super::frame::FrameRules;
use super::lease::Lease;
use super::refusal::{Refusal, unlikely};
use super::shim::{ring_write, ring_write_bytes};
use super::wqe::{BLOCK, DataSegment, INLINE_HEADER, UNIT, UNITS_PER_BLOCK, inline_header};

/// Writes one send WQE, following the ring round its end.
#[derive(Clone, Copy)]
pub struct WqeWriter {
    pub(crate) ring: NonNull<u8>,
    pub(crate) byte_mask: usize,
    pub(crate) start: usize,
}

impl WqeWriter {
    #[inline(always)]
    pub(crate) fn unit(self, unit: u32) -> NonNull<u8> {
        let offset = self.start + unit as usize * UNIT;
        // A WQE starts on a block, so its first block never wraps.
        let offset = if unit < UNITS_PER_BLOCK {
            offset
        } else {
            offset & self.byte_mask
        };
        // SAFETY: the offset is inside the ring.
        unsafe { self.ring.add(offset) }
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
        let in_first_block = offset + bytes.len() <= BLOCK;
        let at = if in_first_block {
            self.start + offset
        } else {
            (self.start + offset) & self.byte_mask
        };
        let to_end = self.byte_mask + 1 - at;
        // SAFETY: the caller's promise; each piece ends at or before the end of the ring.
        unsafe {
            if in_first_block || bytes.len() <= to_end {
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
    if segment.is_empty() {
        unlikely(&[])
    } else {
        std::slice::from_ref(segment)
    }
}

/// The data of a send WQE. This trait is not nameable outside the crate.
pub trait Payload: Sized {
    /// What a refused post hands back.
    type Returned;

    fn byte_len(&self) -> u64;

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
    fn byte_len(&self) -> u64 {
        self.segments()
            .iter()
            .map(|segment| u64::from(segment.len()))
            .sum()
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
        for (index, &segment) in self.segments().iter().enumerate() {
            // SAFETY: the caller made room for every segment.
            unsafe { wqe.put(first + index as u32, segment) }
        }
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

/// # Safety
/// The WQE has room for `len` bytes, the sum of `parts`, and their header from `first` on.
#[inline(always)]
unsafe fn write_inline(wqe: WqeWriter, first: u32, len: usize, parts: &[&[u8]]) {
    if len == 0 {
        return;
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
