//! The local side of a request: what the card reads or writes.

use super::lease::Lease;
use super::wqe::ethernet::FrameRules;
use super::wqe::{DataSegment, SendGeometry, WqeWriter, inline_capacity, inline_ds};
use crate::types::Refusal;
use crate::types::refusal::unlikely;

/// What one send WQE can hold.
#[derive(Clone, Copy)]
pub struct PayloadLimits {
    pub(crate) max_inline: u32,
    pub(crate) max_segments: u32,
    pub(crate) frames: FrameRules,
}

impl PayloadLimits {
    #[inline(always)]
    pub(crate) fn with_header(mut self, bytes: usize) -> Self {
        self.frames.inline_header = bytes as u8;
        self
    }
}

/// Registered memory, as data segments. This trait is not nameable outside the crate.
pub trait Memory {
    /// The segments that a send, write or read uses. None is empty.
    fn segments(&self) -> &[DataSegment];

    /// The bytes of `segments`. A lone segment has this without a test for emptiness.
    #[inline]
    fn total_len(&self) -> u64 {
        match self.segments() {
            // A loop would index the list at run time, and so keep even this request in memory.
            [only] => only.len().into(),
            list => list.iter().map(|it| u64::from(it.len())).sum(),
        }
    }

    /// The segments that a receive fills. None is empty.
    #[inline]
    fn landing(&self) -> &[DataSegment] {
        self.segments()
    }

    /// Whether the card may write here. Only a list has to decide at run time.
    #[inline]
    fn is_writable(&self) -> bool {
        true
    }

    /// Whether the CPU can address all of it (rule 7). A wrong yes would have the driver use a
    /// device's address as a pointer, so each type says for itself.
    fn is_host_memory(&self) -> bool;

    fn into_lease(self) -> Lease;

    /// As `into_lease`, for a receive.
    #[inline]
    fn into_landing_lease(self) -> Lease
    where
        Self: Sized,
    {
        self.into_lease()
    }
}

/// A segment as a list that leaves it out when it is empty.
#[inline]
pub(crate) fn unless_empty(segment: &DataSegment) -> &[DataSegment] {
    &std::slice::from_ref(segment)[..usize::from(!segment.is_empty())]
}

/// The data of a send WQE. This trait is not nameable outside the crate.
pub trait Payload: Sized {
    /// What a refused post hands back.
    type Returned;
    /// Whether `write` stores each DS whole.
    const IS_IN_SEGMENTS: bool = false;
    /// Whether its shape depends on the inline header that the port demands.
    const IS_FRAME: bool = false;

    fn byte_len(&self) -> u64;

    /// Whether its WQE has an unusual shape. Such a post is not inlined, so that in the usual one
    /// the WQE's size is a constant.
    #[inline]
    fn is_unusual(&self, _limits: PayloadLimits) -> bool {
        self.byte_len() == 0
    }

    /// The DS that `write` will fill, if the payload is within the limits.
    fn measure(&self, limits: PayloadLimits) -> Result<u32, Refusal>;

    #[inline]
    fn accepts_writes(&self) -> bool {
        true
    }

    /// # Safety
    /// The WQE has room from DS number `first` on for what `measure` counted with these limits.
    unsafe fn write(&self, limits: PayloadLimits, wqe: WqeWriter, first: u32);

    fn lease(self) -> Lease;

    fn hand_back(self) -> Self::Returned;
}

impl<M: Memory> Payload for M {
    type Returned = M;
    const IS_IN_SEGMENTS: bool = true;

    #[inline]
    fn is_unusual(&self, _: PayloadLimits) -> bool {
        self.segments().is_empty()
    }

    #[inline]
    fn byte_len(&self) -> u64 {
        self.total_len()
    }

    #[inline(always)]
    fn measure(&self, limits: PayloadLimits) -> Result<u32, Refusal> {
        let (count, limit) = (self.segments().len(), limits.max_segments);
        // Every ring takes one segment, which lets the test vanish for plain buffers.
        if count > 1 && count > limit as usize {
            return Err(unlikely(Refusal::TooManySegments { count, limit }));
        }
        Ok(count as u32)
    }

    #[inline]
    fn accepts_writes(&self) -> bool {
        self.is_writable()
    }

    #[inline(always)]
    unsafe fn write(&self, _: PayloadLimits, wqe: WqeWriter, first: u32) {
        // SAFETY: `measure` counted a DS for each segment.
        unsafe {
            match self.segments() {
                [only] => wqe.put_copy(first, only),
                list => wqe.put_list(first, list),
            }
        }
    }

    #[inline]
    fn lease(self) -> Lease {
        self.into_lease()
    }

    #[inline]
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
#[doc(alias("IBV_SEND_INLINE", "ibv_wr_set_inline_data"))]
pub struct Inline<'a>(pub &'a [u8]);

/// Several runs of bytes that are copied into the request, one after another, during the post.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "ibv_wr_set_inline_data_list")]
pub struct InlineParts<'a>(pub &'a [&'a [u8]]);

/// [`Inline`] or [`InlineParts`]: a source that is copied, and so has no memory to give back.
pub trait InlineSource: Source<Returned = ()> {}

#[inline]
fn measure_inline(len: u64, limits: PayloadLimits) -> Result<u32, Refusal> {
    let (len, limit) = (len as usize, limits.max_inline);
    // What every ring takes needs no test, so that of a short constant length vanishes.
    if len > limit as usize && unlikely(len) > inline_capacity(SendGeometry::MIN_DATA_DS) as usize {
        return Err(unlikely(Refusal::InlineTooLong { len, limit }));
    }
    Ok(inline_ds(len))
}

impl Source for Inline<'_> {}
impl InlineSource for Inline<'_> {}

impl Payload for Inline<'_> {
    type Returned = ();

    #[inline]
    fn byte_len(&self) -> u64 {
        self.0.len() as u64
    }

    #[inline(always)]
    fn measure(&self, limits: PayloadLimits) -> Result<u32, Refusal> {
        measure_inline(self.byte_len(), limits)
    }

    #[inline(always)]
    unsafe fn write(&self, _: PayloadLimits, wqe: WqeWriter, first: u32) {
        // SAFETY: `measure` counted this inline segment.
        unsafe { wqe.put_inline_slice(first, self.0) }
    }

    #[inline]
    fn lease(self) -> Lease {
        Lease::nothing()
    }

    #[inline]
    fn hand_back(self) {}
}

impl Source for InlineParts<'_> {}
impl InlineSource for InlineParts<'_> {}

impl Payload for InlineParts<'_> {
    type Returned = ();

    #[inline]
    fn byte_len(&self) -> u64 {
        (self.0.iter()).fold(0, |sum, part| sum.saturating_add(part.len() as u64))
    }

    #[inline(always)]
    fn measure(&self, limits: PayloadLimits) -> Result<u32, Refusal> {
        measure_inline(self.byte_len(), limits)
    }

    #[inline(always)]
    unsafe fn write(&self, _: PayloadLimits, wqe: WqeWriter, first: u32) {
        // SAFETY: `measure` counted this inline segment.
        unsafe { wqe.put_inline(first, self.byte_len() as usize, self.0.iter().copied()) }
    }

    #[inline]
    fn lease(self) -> Lease {
        Lease::nothing()
    }

    #[inline]
    fn hand_back(self) {}
}

/// One segment of memory that another request's lease holds: a piece of a run.
pub(crate) struct RunPiece<'a>(pub(crate) &'a DataSegment);

impl Memory for RunPiece<'_> {
    #[inline]
    fn segments(&self) -> &[DataSegment] {
        std::slice::from_ref(self.0)
    }

    /// It may be anybody's.
    #[inline(always)]
    fn is_host_memory(&self) -> bool {
        false
    }

    #[inline]
    fn into_lease(self) -> Lease {
        Lease::nothing()
    }
}

impl Source for RunPiece<'_> {}
impl Target for RunPiece<'_> {}

/// The payload of a WQE that has none. Its request may hold memory all the same.
pub(crate) struct NoData(pub(crate) Lease);

impl Payload for NoData {
    type Returned = Lease;

    #[inline(always)]
    fn byte_len(&self) -> u64 {
        0
    }

    #[inline(always)]
    fn is_unusual(&self, _: PayloadLimits) -> bool {
        false
    }

    #[inline(always)]
    fn measure(&self, _: PayloadLimits) -> Result<u32, Refusal> {
        Ok(0)
    }

    #[inline(always)]
    unsafe fn write(&self, _: PayloadLimits, _: WqeWriter, _: u32) {}

    #[inline(always)]
    fn lease(self) -> Lease {
        self.0
    }

    #[inline(always)]
    fn hand_back(self) -> Lease {
        self.0
    }
}
