//! A ring of frames that has a CQ to itself, and that one thread both polls and refills.
//!
//! Each WQE is one buffer of equal *strides*. A frame starts on a stride and takes as many as it
//! needs, and the buffer is posted again once all are used. A plain ring has one stride to a buffer.

use std::ptr::{self, NonNull};
use std::slice;

use super::CompletionRing;
use super::entries::{CqeReader, Session};
use crate::mlx5::cqe::{Cqe, CqeOpcode, ErrorCodes, StrideCount};
use crate::mlx5::doorbell::DoorbellRecord;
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
    pub(crate) fn wqe_bytes(self) -> usize {
        DS_BYTES << u32::from(self.is_striding())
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
    /// The card has finished with the buffer of the WQE whose number `wqe` gives. A result takes that
    /// buffer's place.
    fn replacement(&mut self, wqe: impl FnOnce() -> u32) -> Option<DataSegment>;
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

/// The WQEs, and how far the card has got in them.
struct Strides {
    /// Where the next frame will land.
    next: *const u8,
    /// The bytes from there to the end of a striding buffer. On a plain ring it stays zero.
    left: usize,
    /// What `left` starts from in each buffer.
    striding_bytes: usize,
    /// The frames of a plain ring are shorter than this. On a striding ring it is zero.
    plain_limit: usize,
    stride_bytes: usize,
    /// The bytes of all the WQEs before that buffer's, laps included.
    offset: usize,
    /// One less than the bytes of one lap.
    offset_mask: usize,
    wqe_bytes: usize,
    first_segment: NonNull<DataSegment>,
    record: DoorbellRecord,
    too_long: u64,
    stop: Option<Stop>,
}

impl Strides {
    /// The number of the WQE whose buffer the next frame will land in.
    #[inline]
    fn wqe(&self) -> u32 {
        (self.offset >> self.wqe_bytes.trailing_zeros()) as u32
    }

    /// The data segment of the WQE that starts `offset` bytes into the ring.
    #[inline]
    fn segment(&self, offset: usize) -> NonNull<DataSegment> {
        // SAFETY: the masked offset is that of a WQE of the ring.
        unsafe { self.first_segment.byte_add(offset & self.offset_mask) }
    }

    #[inline]
    fn start(&mut self, offset: usize) {
        self.offset = offset;
        // SAFETY: only this poller writes the WQEs.
        let address = unsafe { shim::ring_read(self.segment(offset)) }.address();
        self.next = ptr::with_exposed_provenance(address as usize);
        self.left = self.striding_bytes;
    }

    /// Uses up the strides of a frame, and says where it lies. It is `None` if no frame of that
    /// count can have landed next.
    #[inline(always)]
    fn land(&mut self, count: StrideCount) -> Option<(*const u8, usize)> {
        let start = self.next;
        if count.plain_len() < self.plain_limit {
            return Some((start, count.plain_len()));
        }
        let span = count.frame_strides() * self.stride_bytes;
        if count.frame_len() > span || !self.skip(span) {
            return unlikely(None);
        }
        Some((start, count.frame_len()))
    }

    /// Moves past that many bytes of a striding buffer, unless it has fewer left.
    #[inline(always)]
    fn skip(&mut self, span: usize) -> bool {
        let Some(left) = self.left.checked_sub(span) else {
            return false;
        };
        (self.next, self.left) = (self.next.wrapping_add(span), left);
        true
    }

    /// Deals with a CQE that brought no frame, and says how many frames were lost with it. It is
    /// `None` if the ring has stopped. Drivers disagree on the strides that an error uses, so after
    /// one nobody can tell where a striding ring stands.
    #[cold]
    fn pass_over(&mut self, cqe: &Cqe, count: StrideCount) -> Option<usize> {
        let is_filler = cqe.opcode() == CqeOpcode::SEND && count.is_filler();
        let takes_one_buffer = self.plain_limit != 0 && !cqe.is_compressed();
        match cqe.error() {
            Some(codes) if codes.cause() == Cause::LocalLength && takes_one_buffer => {
                self.too_long += 1;
                Some(1)
            }
            None if is_filler && self.skip(count.strides() * self.stride_bytes) => Some(0),
            codes => {
                self.stop = Some(codes.map_or(Stop::Malformed, Stop::Failed));
                None
            }
        }
    }

    /// Posts every buffer that has been used up.
    #[inline]
    fn publish(&self) {
        let end = self.offset.wrapping_add(self.offset_mask + 1);
        (self.record).publish((end >> self.wqe_bytes.trailing_zeros()) as u32);
    }
}

/// A CQE that has been read. Dropping this moves past it, and so does a panic of the caller's closure.
struct Taken<'a, B: FrameBuffers> {
    cqes: &'a mut CqeReader,
    strides: &'a mut Strides,
    buffers: &'a mut B,
}

impl<B: FrameBuffers> Drop for Taken<'_, B> {
    #[inline(always)]
    fn drop(&mut self) {
        let strides = &mut *self.strides;
        self.cqes.advance();
        if strides.left != 0 {
            return;
        }
        if let Some(segment) = self.buffers.replacement(|| strides.wqe()) {
            // SAFETY: the card has finished with the WQE, and the record does not count it again yet.
            unsafe { shim::ring_write(strides.segment(strides.offset), segment) };
        }
        strides.start(strides.offset.wrapping_add(strides.wqe_bytes));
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
        let (wqe_bytes, is_striding) = (geometry.wqe_bytes(), geometry.is_striding());
        let only_if = |condition, bytes: u32| if condition { bytes as usize } else { 0 };
        let mut strides = Strides {
            next: ptr::null(),
            left: 0,
            striding_bytes: only_if(is_striding, geometry.buffer_bytes()),
            plain_limit: only_if(!is_striding, geometry.stride_bytes + 1),
            stride_bytes: geometry.stride_bytes as usize,
            offset: 0,
            offset_mask: geometry.buffers as usize * wqe_bytes - 1,
            wqe_bytes,
            // SAFETY: the data segment ends its WQE.
            first_segment: unsafe { wqes.add(wqe_bytes - DS_BYTES) }.cast(),
            record,
            too_long: 0,
            stop: None,
        };
        for wqe in 0..geometry.buffers {
            // SAFETY: the record counts no WQE yet.
            unsafe { shim::ring_write(strides.segment(wqe as usize * wqe_bytes), buffer(wqe)) };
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
        (cq.cqes).count_expanded(&self.session, |cqe, count| match cqe.error() {
            Some(codes) => codes.cause() == Cause::LocalLength,
            None => !count.is_filler(),
        })
    }

    /// Takes up to `most` frames, lends `each` those that fitted, and says how many it took. If
    /// `gives_back`, their memory then goes to the card. Otherwise it stays as it is until a later
    /// poll does that, or [`give_back`](Self::give_back).
    ///
    /// # Safety
    /// `cq` has this ring's CQEs and no others, and nothing else polls it. `buffers` owns the buffers.
    #[inline(always)]
    pub(crate) unsafe fn poll<B: FrameBuffers>(
        &mut self,
        cq: &mut CompletionRing,
        buffers: &mut B,
        (most, gives_back): (usize, bool),
        mut each: impl FnMut(Landed<'_>, &mut B),
    ) -> usize {
        let Self { session, strides } = self;
        if most == 0 || strides.stop.is_some() {
            return unlikely(0);
        }
        // SAFETY: `Taken` advances, or the ring stops. Nothing is published before the refill.
        let Some((mut cqe, mut count)) = (unsafe { cq.cqes.next_expanded(session) }) else {
            return 0;
        };
        let Refill { cqes, strides, .. } = &mut Refill {
            cqes: &mut cq.cqes,
            strides,
            gives_back,
        };
        let mut wanted = most;
        loop {
            if let Some((start, len)) = strides.land(count) {
                let wqe = strides.wqe();
                // SAFETY: these strides lie in the buffer, and the CQE says that the card has finished
                // with them. It may be writing later ones, so no slice ever covers the whole buffer.
                let bytes = unsafe { slice::from_raw_parts(start, len) };
                let taken = Taken {
                    cqes,
                    strides,
                    buffers,
                };
                each(Landed { bytes, cqe, wqe }, taken.buffers);
                wanted -= 1;
            } else if let Some(lost) = strides.pass_over(cqe, count) {
                drop(Taken {
                    cqes,
                    strides,
                    buffers,
                });
                wanted -= lost;
            } else {
                break;
            }
            if wanted == 0 {
                break;
            }
            // SAFETY: `Taken` has advanced. Nothing is published before the refill.
            match unsafe { cqes.next_expanded(session) } {
                Some(next) => (cqe, count) = next,
                None => break,
            }
        }
        most - wanted
    }

    /// Gives the card the memory of every frame that has been taken. `cq` is the ring's.
    #[inline]
    pub(crate) fn give_back(&mut self, cq: &mut CompletionRing) {
        drop(Refill {
            cqes: &mut cq.cqes,
            strides: &mut self.strides,
            gives_back: true,
        });
    }
}

/// Gives the card what a poll has used, when it is dropped, and so even if the caller's closure panics.
struct Refill<'a> {
    cqes: &'a mut CqeReader,
    strides: &'a mut Strides,
    gives_back: bool,
}

impl Drop for Refill<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.gives_back {
            // In the other order, frames in the new strides could overrun a full CQ.
            self.cqes.publish();
            self.strides.publish();
        }
    }
}
