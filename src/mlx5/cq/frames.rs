//! A ring of frames that has a CQ to itself, and that one thread both polls and refills.
//!
//! Each WQE is one buffer of equal *strides*. A frame starts on a stride and takes as many as it
//! needs, and the buffer is posted again once all are used. A plain ring has one stride to a buffer.

use std::ptr::{self, NonNull};
use std::slice;

use super::CompletionRing;
use super::entries::{CqeReader, Session};
use crate::mlx5::cqe::{Cqe, CqeOpcode, ErrorCodes};
use crate::mlx5::doorbell::DoorbellRecord;
use crate::mlx5::ring::Ring;
use crate::mlx5::shim;
use crate::mlx5::wqe::{DS_BYTES, DataSegment};
use crate::types::Cause;
use crate::types::refusal::unlikely;

/// The shape of a ring of frames.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StrideGeometry {
    /// A power of two.
    pub(crate) buffers: u32,
    /// How many each buffer has: a power of two, which is one for a plain ring.
    pub(crate) strides: u32,
    /// Below 64 KiB.
    pub(crate) stride_bytes: u32,
}

impl StrideGeometry {
    pub(crate) fn is_striding(self) -> bool {
        self.strides > 1
    }

    /// A striding WQE has a link header before its data segment, though a cyclic ring never uses it.
    fn header_ds(self) -> u32 {
        self.is_striding().into()
    }

    pub(crate) fn wqe_bytes(self) -> usize {
        DS_BYTES << self.header_ds()
    }

    pub(crate) fn buffer_bytes(self) -> u32 {
        self.strides * self.stride_bytes
    }

    /// Every CQE uses up at least a stride, so a CQ of this size cannot overrun.
    pub(crate) fn most_cqes(self) -> u32 {
        self.buffers * self.strides
    }
}

/// The owner of a ring's buffers.
///
/// # Safety
/// A buffer is initialised memory of the geometry's size. It stays allocated, and only the card
/// writes it, until it is replaced or the card has let go.
pub(crate) unsafe trait FrameBuffers {
    /// The card has finished with the buffer of WQE number `wqe`. A result takes that buffer's place.
    fn replacement(&mut self, wqe: u32) -> Option<DataSegment>;
}

/// A frame where the card put it.
pub(crate) struct Landed<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) cqe: &'a Cqe,
    /// The number of the WQE whose buffer it lies in.
    pub(crate) wqe: u32,
}

/// Why a ring of frames has stopped.
#[derive(Clone, Copy)]
pub(crate) enum Stop {
    Failed(ErrorCodes),
    /// A CQE did not fit its buffer.
    Malformed,
}

/// Where the next frame will land.
#[derive(Clone, Copy)]
struct Place {
    next: *const u8,
    /// The bytes from there to the end of the buffer. It is zero only inside a poll.
    left: u32,
    /// The number of that buffer's WQE.
    wqe: u32,
}

/// The WQEs, and how far the card has got in them.
struct Strides {
    place: Place,
    segments: Ring<DataSegment>,
    header_ds: u32,
    stride_bytes: u32,
    buffer_bytes: u32,
    /// A plain ring's CQEs do not count their one stride.
    implied: u32,
    buffers: u32,
    record: DoorbellRecord,
    too_long: u64,
    stop: Option<Stop>,
}

impl Strides {
    #[inline]
    fn segment(&self, wqe: u32) -> NonNull<DataSegment> {
        (self.segments).at(((wqe << self.header_ds) | self.header_ds) as usize)
    }

    #[inline]
    fn start(&mut self, wqe: u32) {
        // SAFETY: only this poller writes the WQEs.
        let address = unsafe { shim::ring_read(self.segment(wqe)) }.address();
        self.place = Place {
            next: ptr::with_exposed_provenance(address as usize),
            left: self.buffer_bytes,
            wqe,
        };
    }

    /// Readies a buffer that is used up to be posted again, and moves on to the next.
    #[inline(always)]
    fn recycle_if_used(&mut self, buffers: &mut impl FrameBuffers) {
        let Place { left: 0, wqe, .. } = self.place else {
            return;
        };
        if let Some(segment) = buffers.replacement(wqe) {
            // SAFETY: the card has finished with the WQE, and the record does not count it again yet.
            unsafe { shim::ring_write(self.segment(wqe), segment) };
        }
        self.start(wqe.wrapping_add(1));
    }

    fn publish(&self) {
        (self.record).publish(self.place.wqe.wrapping_add(self.buffers));
    }

    /// Notes a CQE that is no frame's, and says whether the ring goes on. Drivers disagree on the
    /// strides that an error uses, so after one nobody can tell where a striding ring stands.
    #[cold]
    fn survives(&mut self, cqe: &Cqe) -> bool {
        match cqe.error() {
            Some(codes) if codes.cause() == Cause::LocalLength && self.implied == 1 => {
                self.too_long += 1;
                self.place.left = 0;
            }
            codes => self.stop = Some(codes.map_or(Stop::Malformed, Stop::Failed)),
        }
        self.stop.is_none()
    }
}

pub(crate) struct FrameReader {
    session: Session,
    strides: Strides,
}

// SAFETY: the pointers lead to WQEs and buffers that only this value and the card use.
unsafe impl Send for FrameReader {}
// SAFETY: a shared reference only reads this value, and CQEs that the card has finished.
unsafe impl Sync for FrameReader {}

impl FrameReader {
    /// Posts every buffer. `buffer` gives that of each WQE.
    ///
    /// # Safety
    /// `wqes` is a zeroed ring of the geometry, which the card has not started on. It and the record
    /// outlive the result (rule 1), which is their only user. The buffers are a [`FrameBuffers`]'s.
    pub(crate) unsafe fn new(
        geometry: StrideGeometry,
        wqes: NonNull<u8>,
        record: DoorbellRecord,
        buffer: impl Fn(u32) -> DataSegment,
    ) -> Self {
        let header_ds = geometry.header_ds();
        let mut strides = Strides {
            place: Place {
                next: ptr::null(),
                left: 0,
                wqe: 0,
            },
            // SAFETY: the ring has that many DS.
            segments: unsafe { Ring::new(wqes.cast(), (geometry.buffers << header_ds) as usize) },
            header_ds,
            stride_bytes: geometry.stride_bytes,
            buffer_bytes: geometry.buffer_bytes(),
            implied: (!geometry.is_striding()).into(),
            buffers: geometry.buffers,
            record,
            too_long: 0,
            stop: None,
        };
        for wqe in 0..geometry.buffers {
            // SAFETY: the record counts no WQE yet.
            unsafe { shim::ring_write(strides.segment(wqe), buffer(wqe)) };
        }
        strides.start(0);
        strides.publish();
        Self {
            session: Session::none(),
            strides,
        }
    }

    pub(crate) fn too_long(&self) -> u64 {
        self.strides.too_long
    }

    pub(crate) fn stop(&self) -> Option<Stop> {
        self.strides.stop
    }

    /// Whether a poll may give something.
    #[inline]
    pub(crate) fn is_ready(&self, cq: &CompletionRing) -> bool {
        (self.session.is_open() || cq.cqes.has_cqe()) && self.strides.stop.is_none()
    }

    /// The frames that wait for a poll, long ones included.
    pub(crate) fn backlog(&self, cq: &CompletionRing) -> u32 {
        cq.cqes
            .count_expanded(&self.session, |cqe| match cqe.error() {
                Some(codes) => codes.cause() == Cause::LocalLength,
                None => !cqe.stride_count().is_filler(),
            })
    }

    /// Takes up to `most` frames, lends `each` those that fitted, and says how many it took.
    ///
    /// # Safety
    /// `cq` has this ring's CQEs and no others, and nothing else polls it. `buffers` owns the buffers.
    #[inline(always)]
    pub(crate) unsafe fn poll<B: FrameBuffers>(
        &mut self,
        cq: &mut CompletionRing,
        buffers: &mut B,
        most: usize,
        mut each: impl FnMut(Landed<'_>, &mut B),
    ) -> usize {
        if !self.is_ready(cq) {
            return 0;
        }
        let Refill {
            cqes,
            strides,
            buffers,
        } = &mut Refill {
            cqes: &mut cq.cqes,
            strides: &mut self.strides,
            buffers,
        };
        let mut wanted = most;
        while wanted != 0
            // SAFETY: nothing is published before the refill.
            && let Some(cqe) = unsafe { cqes.take_expanded(&mut self.session) }
        {
            let (count, Place { next, left, wqe }) = (cqe.stride_count(), strides.place);
            let span = (count.strides() | strides.implied) * strides.stride_bytes;
            let is_sound = cqe.opcode() == CqeOpcode::SEND && span <= left;
            if is_sound && !count.is_filler() && count.frame_len() <= span {
                (strides.place.next, strides.place.left) =
                    (next.wrapping_add(span as usize), left - span);
                // SAFETY: these strides lie in the buffer, and the CQE says that the card has finished
                // with them. It may be writing later ones, so no slice ever covers the whole buffer.
                let bytes = unsafe { slice::from_raw_parts(next, count.frame_len() as usize) };
                each(Landed { bytes, cqe, wqe }, buffers);
                wanted -= 1;
            } else if unlikely(is_sound) && count.is_filler() {
                (strides.place.next, strides.place.left) =
                    (next.wrapping_add(span as usize), left - span);
            } else if strides.survives(cqe) {
                wanted -= 1;
            } else {
                break;
            }
            strides.recycle_if_used(*buffers);
        }
        most - wanted
    }
}

/// Gives the card what a poll has used, when it is dropped, and so even if the caller's closure panics.
struct Refill<'a, B: FrameBuffers> {
    cqes: &'a mut CqeReader,
    strides: &'a mut Strides,
    buffers: &'a mut B,
}

impl<B: FrameBuffers> Drop for Refill<'_, B> {
    #[inline(always)]
    fn drop(&mut self) {
        self.strides.recycle_if_used(self.buffers);
        // In the other order, frames in the new strides could overrun a full CQ.
        self.cqes.publish();
        self.strides.publish();
    }
}
