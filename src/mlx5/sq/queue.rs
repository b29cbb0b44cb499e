//! What every way of posting to a send queue shares: admission, signalling, and writing a request.

use std::ptr::NonNull;

use crate::mlx5::doorbell::{WqeCopy, Written};
use crate::mlx5::operation::{Addressing, Class, Operation, shape};
use crate::mlx5::payload::{Inline, Payload, PayloadLimits};
use crate::mlx5::request::{Control, Request};
use crate::mlx5::ring::Ring;
use crate::mlx5::shim::Ordering;
use crate::mlx5::slot::{Posted, SendFlags, SendInfo, SendSlot};
use crate::mlx5::user_index::{QueueState, SendSide};
use crate::mlx5::wqe::ethernet::FrameRules;
use crate::mlx5::wqe::{ControlFlags, ControlSegment, QpField, SendGeometry, WqeWriter, Wqebb};
use crate::types::refusal::unlikely;
use crate::types::{QpNumber, Refusal};

/// What a transport and its options ask of a send queue.
#[derive(Clone, Copy)]
pub(crate) struct SendRules {
    /// The requests that it takes.
    pub(crate) classes: &'static [Class],
    pub(crate) signal_all: bool,
    pub(crate) frames: FrameRules,
}

/// How far a poster has got.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    /// The places taken so far: one for each WQE.
    pub(crate) head: u64,
    /// The head just after the last signalled request.
    pub(crate) signalled: u64,
    /// How many of the places went to quiet requests.
    pub(crate) quiet: u64,
    /// The WQEBBs written so far, as the card counts them, in 16 bits.
    pub(crate) wqebb: u32,
}

impl Cursor {
    /// Moves past the WQE at the cursor.
    #[inline(always)]
    pub(super) fn pass(&mut self, wqe: Written, signalled: bool, quiet: bool) {
        self.wqebb = wqe.end();
        self.head += 1;
        self.quiet += u64::from(quiet);
        if signalled {
            self.signalled = self.head;
        }
    }
}

/// What a queue has left once it has admitted a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Room {
    /// At least a place for a no-op.
    Some,
    None,
}

/// The facts of a send queue that never change.
#[derive(Clone, Copy)]
pub(crate) struct SendQueue {
    pub(crate) wqes: Ring<Wqebb>,
    pub(super) slots: Ring<SendSlot>,
    pub(crate) qp: QpField,
    /// No other queue of this process has had it, whereas a QP's number comes round again.
    pub(super) identity: u64,
    pub(crate) limits: PayloadLimits,
    /// A request is signalled once this many before it have not been.
    max_unsignalled: u64,
    pub(crate) depth: u64,
    /// The depth, and the spare place if there is one.
    pub(crate) places: u64,
    /// A bit for each class that it takes.
    classes: u32,
    side: NonNull<SendSide>,
}

// SAFETY: the pointers lead to atomics, and to WQEs that only an `unsafe fn` writes.
unsafe impl Send for SendQueue {}
// SAFETY: safe methods only read this value and atomics.
unsafe impl Sync for SendQueue {}

impl SendQueue {
    /// # Safety
    /// The rings have the geometry's sizes. They and `side` outlive every copy of the result (rule 1).
    pub(crate) unsafe fn new(
        wqes: Ring<Wqebb>,
        slots: Ring<SendSlot>,
        side: &SendSide,
        geometry: SendGeometry,
        number: QpNumber,
        rules: SendRules,
    ) -> Self {
        static QUEUES: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let depth = u64::from(geometry.depth);
        Self {
            wqes,
            slots,
            qp: QpField::new(number),
            identity: QUEUES.fetch_add(1, Ordering::Relaxed),
            limits: PayloadLimits {
                max_inline: geometry.max_inline,
                max_segments: geometry.max_segments,
                frames: rules.frames,
            },
            max_unsignalled: match rules.signal_all {
                true => 0,
                false => depth.saturating_sub(1) / 2,
            },
            depth,
            places: geometry.places().into(),
            classes: (rules.classes.iter().filter(|_| depth != 0))
                .fold(0, |bits, &class| bits | 1 << class as u32),
            side: side.into(),
        }
    }

    #[inline]
    pub(super) fn side(&self) -> &SendSide {
        // SAFETY: the table entry outlives the queue (rule 1).
        unsafe { self.side.as_ref() }
    }

    /// The places that the poller has freed.
    #[inline]
    pub(crate) fn tail(&self) -> u64 {
        self.side().freed()
    }

    /// How many of the `occupied` places will give a completion, if `quiet` quiet requests have been
    /// posted in all. It may be too high while the poller runs.
    #[inline]
    pub(crate) fn outstanding(&self, occupied: u64, quiet: u64) -> u32 {
        let waiting = quiet.saturating_sub(self.side().quiet.load(Ordering::Relaxed));
        occupied.saturating_sub(waiting) as u32
    }

    /// Whether the QP's type and state let it take this class.
    #[inline]
    pub(crate) fn permits(&self, class: Class) -> Result<(), Refusal> {
        if self.classes & 1 << class as u32 == 0 {
            return Err(unlikely(match self.depth {
                0 => Refusal::NoQueue,
                _ => Refusal::WrongQpType,
            }));
        }
        match self.side().state.get() {
            QueueState::Sending => Ok(()),
            QueueState::Stopped => Err(unlikely(Refusal::Stopped)),
            QueueState::Reset | QueueState::Receiving => Err(unlikely(Refusal::NotReady)),
        }
    }

    /// Admits a request that would bring the places in use to `used`.
    #[inline]
    pub(crate) fn admit(&self, used: u64) -> Result<Room, Refusal> {
        match used {
            _ if used > self.depth => Err(Refusal::Full),
            _ if used == self.places => Ok(Room::None),
            _ => Ok(Room::Some),
        }
    }

    /// The one signalling rule. Besides what the caller asks for, a request is signalled if half the
    /// depth has gone by without a signal, so a full queue always holds one and drains. So is a
    /// request that leaves no room, since no flush could follow it.
    #[inline]
    pub(crate) fn signals(&self, cursor: &Cursor, asked: bool, room: Room) -> bool {
        let unsignalled = cursor.head.wrapping_sub(cursor.signalled);
        asked || unsignalled >= self.max_unsignalled || room == Room::None
    }

    #[inline]
    pub(crate) fn writer(&self, wqebb: u32) -> WqeWriter {
        WqeWriter::new(self.wqes, wqebb)
    }

    /// Ends the WQE at `cursor` with its control segment, and moves past it. `signalled` is whether
    /// the card will write a CQE for it.
    ///
    /// # Safety
    /// The place at `cursor` was admitted, so the WQE is the poster's (rule 2), and it has `ds`.
    #[inline(always)]
    pub(crate) unsafe fn seal(
        &self,
        cursor: &mut Cursor,
        wqe: WqeWriter,
        control: Control,
        ds: u32,
        signalled: bool,
    ) -> Written {
        let wqebb = cursor.wqebb;
        let Control {
            opcode,
            flags,
            immediate,
            ..
        } = control;
        let segment = ControlSegment::encode(self.qp, wqebb, opcode, ds, flags, immediate);
        // SAFETY: the WQE is the poster's (rule 2).
        unsafe { wqe.put_copy(0, &segment) };
        let written = Written { wqebb, ds };
        cursor.pass(written, signalled, control.quiet);
        written
    }

    /// Records a request in the slot of place number `place`.
    ///
    /// # Safety
    /// That place was admitted, so its slot is the poster's (rule 2).
    #[inline]
    pub(crate) unsafe fn fill(&self, place: u64, info: SendInfo, request: Posted) {
        // SAFETY: slots are atomics, and outlive the queue (rule 1).
        let slot = unsafe { self.slots.get(place as usize) };
        slot.set_info(info);
        slot.request.fill(request);
    }

    /// What the slot of a place that is in use says.
    pub(super) fn info(&self, place: u64) -> SendInfo {
        // SAFETY: slots are atomics, and outlive the queue (rule 1).
        unsafe { self.slots.get(place as usize) }.info().get()
    }

    /// Writes a request's WQE at `cursor` and moves past it, but leaves its slot alone.
    ///
    /// # Safety
    /// The place at `cursor` was admitted for the request's class, and `ds` is its measure within
    /// `limits`, which are the queue's.
    #[inline(always)]
    pub(super) unsafe fn write_wqe<O: Operation, P: Payload, A: Addressing>(
        &self,
        limits: PayloadLimits,
        cursor: &mut Cursor,
        request: &Request<O, P, A>,
        ds: u32,
        signalled: bool,
    ) -> Written {
        let (wqe, mut control) = (self.writer(cursor.wqebb), request.control);
        control.flags.set(ControlFlags::SIGNALLED, signalled);
        // SAFETY: an admitted place has room for the longest WQE of any class that the queue takes.
        unsafe {
            request.write_body(limits, wqe);
            self.seal(cursor, wqe, control, ds, signalled)
        }
    }

    /// Writes a whole request at `cursor`, and moves past it. With it comes a copy for BlueFlame,
    /// where the compiler can make one from what it has just stored.
    ///
    /// # Safety
    /// As for `write_wqe`.
    #[inline(always)]
    pub(super) unsafe fn write<O: Operation, P: Payload, A: Addressing>(
        &self,
        limits: PayloadLimits,
        cursor: &mut Cursor,
        request: Request<O, P, A>,
        ds: u32,
        signalled: bool,
    ) -> (Written, Option<WqeCopy>) {
        let Control { id, op, quiet, .. } = request.control;
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::QUIET, quiet);
        let (place, info) = (cursor.head, SendInfo::new(cursor.wqebb, op, flags));
        let wqe = self.writer(cursor.wqebb);
        // SAFETY: the place was admitted for this request, and `ds` is its measure.
        unsafe {
            let written = self.write_wqe(limits, cursor, &request, ds, signalled);
            let first = P::IS_IN_SEGMENTS.then(|| WqeCopy::of(wqe, ds));
            let lease = request.payload.lease();
            self.fill(place, info, Posted { id, lease });
            (written, first)
        }
    }

    /// Writes a request of the driver's own at `cursor`, and moves past it. It is signalled, and
    /// gives no completion even if it fails.
    ///
    /// # Safety
    /// The place at `cursor` is free, the queue permits the request's class, and its payload is empty.
    pub(super) unsafe fn write_internal<O: Operation>(
        &self,
        cursor: &mut Cursor,
        request: Request<O, Inline<'static>>,
    ) -> Written {
        let (request, flags) = (request.quietly(), SendFlags::QUIET | SendFlags::INTERNAL);
        let info = SendInfo::new(cursor.wqebb, request.control.op, flags);
        let ds = Request::<O, Inline<'_>>::HEADER_DS;
        // SAFETY: the place is the poster's (rule 2), and a request without data is only its header.
        unsafe {
            self.fill(cursor.head, info, Posted::without_memory(0));
            self.write_wqe(self.limits, cursor, &request, ds, true)
        }
    }
}

/// The size of the no-op of a flush.
pub(super) const FLUSH_DS: u32 = Request::<shape::Nop, Inline<'_>>::HEADER_DS;
