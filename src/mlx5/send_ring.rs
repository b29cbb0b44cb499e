//! The posting half of a send queue.

mod batch;
mod burst;
mod layout;

use std::ptr::NonNull;

pub(crate) use batch::SendBatch;
pub(crate) use layout::{Cursor, SendLayout};

use super::doorbell::{Doorbell, Gate, Phase, Register};
use super::payload::{Payload, PayloadLimits, WqeWriter};
use super::request::{Addressing, Class, Operation, Request};
use super::route::SendView;
use super::shim::{self, AtomicU64, Ordering};
use super::wqe::{ControlFlags, ControlSegment, Opening, SendGeometry};
use crate::types::refusal::unlikely;
use crate::types::{QpNumber, Refusal, Refused};

/// What a send ring is made from.
pub(crate) struct SendParts {
    pub(crate) ring: NonNull<u8>,
    pub(crate) geometry: SendGeometry,
    pub(crate) view: SendView,
    pub(crate) tail: NonNull<AtomicU64>,
    pub(crate) gate: NonNull<Gate>,
    pub(crate) doorbell: Doorbell,
    pub(crate) number: QpNumber,
    pub(crate) classes: &'static [Class],
    pub(crate) signal_all: bool,
    pub(crate) start: Cursor,
}

/// Whether an admitted request has to be signalled, whatever the caller asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admission {
    Free,
    MustSignal,
}

/// The last WQE that was written but not rung for.
#[derive(Clone, Copy)]
struct Unrung {
    wqe: WqeWriter,
    /// Its size if it is the only one, and otherwise zero.
    lone_units: u32,
}

/// The first requests that need more than one comparison.
#[derive(Clone, Copy, Default)]
struct Limits {
    unsignalled: u64,
    /// The ring has no signal to force on a request that has one.
    signalled: u64,
}

pub(crate) struct SendRing {
    pub(crate) cursor: Cursor,
    /// A request of each class may go while the head is below its entry. That one comparison stands
    /// for a full ring, a stale tail, a due signal, staged work, the QP's state and its type.
    fast_until: [Limits; Class::COUNT],
    pub(crate) layout: SendLayout,
    pub(crate) doorbell: Doorbell,
    depth: u64,
    signal_due: u64,
    staged: Option<Unrung>,
    classes: &'static [Class],
    /// A bit for each of them, unless there is no queue.
    class_bits: u32,
    tail: NonNull<AtomicU64>,
    gate: NonNull<Gate>,
}

// SAFETY: the pointers lead to atomics, and to ring memory that only this value writes.
unsafe impl Send for SendRing {}
// SAFETY: a shared reference only reads this value and atomics.
unsafe impl Sync for SendRing {}

impl SendRing {
    /// # Safety
    /// The parts describe one queue, outlive the ring, and are used by no other producer.
    pub(crate) unsafe fn new(parts: SendParts) -> Self {
        let geometry = parts.geometry;
        let depth = u64::from(geometry.depth);
        Self {
            cursor: parts.start,
            fast_until: Default::default(),
            layout: SendLayout {
                ring: parts.ring,
                byte_mask: geometry.bytes().saturating_sub(1),
                view: parts.view,
                queue_word: ControlSegment::queue_word(parts.number),
                limits: PayloadLimits {
                    max_inline: geometry.max_inline,
                    max_segments: geometry.max_segments,
                    frames: Default::default(),
                },
                least_flags: if parts.signal_all {
                    ControlFlags::SIGNALLED
                } else {
                    ControlFlags::empty()
                },
            },
            doorbell: parts.doorbell,
            depth,
            signal_due: parts.start.head + depth / 2,
            staged: None,
            classes: parts.classes,
            class_bits: (parts.classes.iter().filter(|_| depth != 0))
                .fold(0, |bits, &class| bits | 1 << class as u32),
            tail: parts.tail,
            gate: parts.gate,
        }
    }

    /// The requests that the poller has taken.
    #[inline]
    pub(crate) fn tail(&self) -> u64 {
        // SAFETY: `new`'s promise. Acquiring puts the card's and the poller's reads of a WQE and
        // its slot before their reuse.
        unsafe { self.tail.as_ref() }.load(Ordering::Acquire)
    }

    /// The slots in use, with those of the ring's own no-ops.
    pub(crate) fn occupied(&self) -> u32 {
        self.cursor.head.saturating_sub(self.tail()) as u32
    }

    pub(crate) fn outstanding(&self) -> u32 {
        self.unless_all_hidden(self.tail(), self.occupied())
    }

    /// `count`, or zero if that many slots from `first` on hold only the ring's own no-ops. Those
    /// have no completion, so whoever waited for them would wait for ever.
    pub(crate) fn unless_all_hidden(&self, first: u64, count: u32) -> u32 {
        let mut slots = first..first + u64::from(count);
        if slots.all(|slot| self.opening(slot).is_hidden()) {
            0
        } else {
            count
        }
    }

    /// Where the last WQE starts, unless the poller has taken it.
    pub(crate) fn last_block_in_use(&self) -> Option<u16> {
        (self.occupied() != 0).then(|| self.opening(self.cursor.head - 1).block())
    }

    #[inline(always)]
    fn opening(&self, slot: u64) -> Opening {
        Opening(self.layout.slot(slot).opening.load(Ordering::Relaxed))
    }

    #[inline(always)]
    pub(crate) fn depth(&self) -> u64 {
        self.depth
    }

    /// A ring that carries on from where its last producer stopped. Nothing is staged.
    ///
    /// # Safety
    /// From now on only the result posts, and the parts outlive it.
    pub(crate) unsafe fn successor(&self, cursor: Cursor, doorbell: Doorbell) -> Self {
        Self {
            cursor,
            doorbell,
            fast_until: Default::default(),
            ..*self
        }
    }

    pub(crate) fn register(&self) -> Register {
        self.doorbell.register()
    }

    #[inline(always)]
    pub(crate) fn admits_at_once(&self, class: Class, head: u64, signalled: bool) -> bool {
        let limits = &self.fast_until[class as usize];
        head < if signalled {
            limits.signalled
        } else {
            limits.unsignalled
        }
    }

    /// Whether a request may skip admission and has data. Only such a post is inlined, so the size
    /// and the flags of its WQE are constants.
    #[inline(always)]
    fn goes_straight<O: Operation, P: Payload, A: Addressing>(
        &self,
        request: &Request<O, P, A>,
        head: u64,
        signal_by_default: bool,
    ) -> bool {
        let signalled = request.control.signalled.unwrap_or(signal_by_default);
        self.admits_at_once(Request::<O, P, A>::CLASS, head, signalled)
            && !request.payload.is_runt()
    }

    /// Finds room for the request numbered `head`.
    #[inline(always)]
    pub(crate) fn admit(&mut self, class: Class, head: u64) -> Result<Admission, Refusal> {
        if self.admits_at_once(class, head, false) {
            Ok(Admission::Free)
        } else {
            self.admit_and_ring_staged(class, head)
        }
    }

    #[cold]
    #[inline(never)]
    fn admit_and_ring_staged(&mut self, class: Class, head: u64) -> Result<Admission, Refusal> {
        let admission = self.admit_slowly(class, head)?;
        self.ring_staged();
        Ok(admission)
    }

    /// Whether the QP's type and state let it take this class.
    #[inline]
    pub(crate) fn permits(&self, class: Class) -> Result<(), Refusal> {
        if self.class_bits & 1 << class as u32 == 0 {
            return Err(unlikely(if self.depth == 0 {
                Refusal::NoQueue
            } else {
                Refusal::WrongQpType
            }));
        }
        // SAFETY: `new`'s promise.
        match unsafe { self.gate.as_ref() }.get() {
            Phase::Sending => Ok(()),
            Phase::Stopped => Err(unlikely(Refusal::Stopped)),
            Phase::Reset | Phase::Receiving => Err(unlikely(Refusal::NotReady)),
        }
    }

    #[inline]
    fn admit_slowly(&mut self, class: Class, head: u64) -> Result<Admission, Refusal> {
        self.permits(class)?;
        let last_free = self.tail() + self.depth - 1;
        if head > last_free {
            return Err(Refusal::Full);
        }
        // A full ring always ends in a signal, so it always drains.
        let admission = if head == last_free || head >= self.signal_due {
            self.signal_due = head + self.depth.div_ceil(2);
            Admission::MustSignal
        } else {
            Admission::Free
        };
        for &class in self.classes {
            self.fast_until[class as usize] = Limits {
                unsignalled: last_free.min(self.signal_due),
                signalled: last_free + 1,
            };
        }
        Ok(admission)
    }

    /// Checks a request, and writes it at `cursor` if `admit` finds room.
    #[inline(always)]
    fn place<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        cursor: &mut Cursor,
        request: Request<O, P, A>,
        signal_by_default: bool,
        admit: impl FnOnce(&mut Self, Class, u64) -> Result<Admission, Refusal>,
    ) -> Result<(WqeWriter, u32), Refused<P::Returned>> {
        let units = match request.measure(self.layout.limits) {
            Ok(units) => units,
            Err(reason) => return Err(request.refuse(reason)),
        };
        let admission = match admit(self, Request::<O, P, A>::CLASS, cursor.head) {
            Ok(admission) => admission,
            Err(reason) => return Err(unlikely(request).refuse(reason)),
        };
        let signalled = request.control.signalled.unwrap_or(signal_by_default)
            || admission == Admission::MustSignal;
        // SAFETY: the request was measured and admitted just above.
        let wqe = unsafe { self.layout.write(cursor, request, units, signalled) };
        Ok((wqe, units))
    }

    /// Writes one request and rings for it.
    #[inline(always)]
    pub(crate) fn post<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        if self.goes_straight(&request, self.cursor.head, true) {
            self.place_and_ring(request, |_, _, _| Ok(Admission::Free))
        } else {
            self.post_slowly(request.repacked())
        }
    }

    #[cold]
    #[inline(never)]
    fn post_slowly<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        self.place_and_ring(request, Self::admit)
    }

    #[inline(always)]
    fn place_and_ring<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
        admit: impl FnOnce(&mut Self, Class, u64) -> Result<Admission, Refusal>,
    ) -> Result<(), Refused<P::Returned>> {
        let mut cursor = self.cursor;
        let (wqe, units) = self.place(&mut cursor, request, true, admit)?;
        self.cursor = cursor;
        // SAFETY: the WQE is complete, as is every earlier one.
        unsafe { self.doorbell.ring(cursor.block, wqe, units) };
        Ok(())
    }

    /// Writes one request and leaves the doorbell for later.
    #[inline]
    pub(crate) fn stage<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        let mut cursor = self.cursor;
        let (wqe, units) = self.place(&mut cursor, request, true, Self::admit_slowly)?;
        self.cursor = cursor;
        self.staged = Some(Unrung {
            wqe,
            lone_units: if self.staged.is_none() { units } else { 0 },
        });
        // The next post takes the slow path, which rings for this one first.
        self.fast_until = Default::default();
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn ring_staged(&mut self) {
        if let Some(Unrung { wqe, lone_units }) = self.staged.take() {
            // SAFETY: staged WQEs are complete.
            unsafe { self.doorbell.ring(self.cursor.block, wqe, lone_units) }
        }
    }

    /// Makes sure that every request posted so far will complete.
    pub(crate) fn flush(&mut self) {
        self.ring_staged();
        if self.outstanding() == 0 || self.last_is_signalled() {
            return;
        }
        // A refusal means a stopped queue, which needs no signal: a full one ends in one already.
        if self.admit_slowly(Class::Any, self.cursor.head).is_err() {
            return;
        }
        // SAFETY: the no-op was admitted, and is complete once it is written.
        unsafe {
            let wqe = self.layout.write_hidden_nop(&mut self.cursor);
            self.doorbell.ring(self.cursor.block, wqe, 1);
        }
    }

    fn last_is_signalled(&self) -> bool {
        let opening = self.opening(self.cursor.head - 1);
        // SAFETY: only this producer writes the ring.
        unsafe { flags_of(self.layout.writer(opening.block().into())) }
            .contains(ControlFlags::SIGNALLED)
    }

    /// Starts again from block zero, as the card does after RESET. Every WQE has its CQE.
    pub(crate) fn rewind(&mut self) {
        self.cursor.block = 0;
        self.fast_until = Default::default();
        self.doorbell.clear_record();
    }
}

/// # Safety
/// The caller is the ring's producer.
#[inline(always)]
unsafe fn flags_of(wqe: WqeWriter) -> ControlFlags {
    // SAFETY: the caller's promise; the card never writes a send ring.
    ControlFlags::from_bits_retain(unsafe {
        shim::ring_read(wqe.unit(0).add(ControlSegment::FLAGS_OFFSET))
    })
}
