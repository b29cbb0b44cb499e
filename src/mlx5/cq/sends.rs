//! From a send queue's CQE to the requests that it ends.
//!
//! A CQE names one WQE, and ends that one and every WQE before it. So the poller gives back the
//! oldest request at each step, and consumes the CQE when it comes to the one that is named.
//!
//! Each unsafe function here needs its caller to be the side's poller, and `slots` to be its view.

use zerocopy::big_endian::U32;

use super::{Outlet, Step};
use crate::mlx5::completion::Completion;
use crate::mlx5::cqe::{Cqe, ErrorCodes};
use crate::mlx5::ring::Ring;
use crate::mlx5::shim::Ordering;
use crate::mlx5::slot::{Occupied, PackedInfo, Posted, SendFlags, SendInfo, SendSlot};
use crate::mlx5::user_index::{Mode, PollerKey, RoomAsk, SendSide};
use crate::types::{Cause, Op, QpNumber};

/// The oldest request of a send queue that the poller has not taken.
pub(crate) struct Oldest<'a> {
    side: &'a SendSide,
    tail: u64,
    slots: Ring<SendSlot>,
    slot: &'a SendSlot,
    request: Occupied<'a>,
    info: PackedInfo,
}

impl<'a> Oldest<'a> {
    #[inline(always)]
    pub(crate) unsafe fn of(side: &'a SendSide, slots: Ring<SendSlot>) -> Option<Self> {
        let tail = side.tail.load(Ordering::Relaxed);
        // SAFETY: the slots outlive the open side (rule 5), and only its poller empties them (rule 3).
        let (slot, request) = unsafe {
            let slot = slots.get(tail as usize);
            (slot, slot.request.occupied()?)
        };
        let info = slot.info();
        Some(Self {
            side,
            tail,
            slots,
            slot,
            request,
            info,
        })
    }

    /// The oldest request, if the queue is a live QP's of that poller, and the request has one place
    /// and a completion. A poll inlines only this case.
    #[inline(always)]
    pub(super) unsafe fn if_plain(side: &'a SendSide, poller: PollerKey) -> Option<Self> {
        // SAFETY: the caller is the poller with that key (rule 5).
        let oldest = unsafe { Self::of(side, *side.side.view(poller, Mode::Plain)?) }?;
        oldest.info().flags.is_empty().then_some(oldest)
    }

    #[inline(always)]
    pub(crate) fn info(&self) -> SendInfo {
        self.info.get()
    }

    #[inline]
    pub(crate) fn is_named_by(&self, cqe: &Cqe) -> bool {
        self.info().wqe_counter == cqe.wqe_counter
    }

    /// Changes what the slot says, for a later step on the same request.
    pub(crate) fn update(&self, info: SendInfo) {
        self.slot.set_info(info);
    }

    #[inline(always)]
    pub(crate) fn take(self) -> Posted {
        let (info, side) = (self.info(), self.side);
        let mut request = self.request.take();
        if info.flags.contains(SendFlags::BURST) {
            // SAFETY: this is the side's poller, and the burst's CQE has ended all of its places.
            request = unsafe { drop_frames(request, self.slots, self.tail, info.places()) };
        }
        let is_quiet = info.flags.contains(SendFlags::QUIET);
        side.free_places(
            self.tail + info.places(),
            u64::from(is_quiet) * info.places(),
        );
        request
    }

    /// Takes the request as a success.
    #[inline(always)]
    pub(crate) fn complete(self, qp_word: U32) -> Completion {
        let (op, context) = (self.info().op, self.side.side.context());
        Completion::new(self.take(), op, qp_word, context)
    }

    /// Takes the request as a success that `cqe` ends.
    #[inline(always)]
    pub(crate) fn end_by(self, cqe: &Cqe) -> Completion {
        let (op, context) = (self.info().op, self.side.side.context());
        Completion::ended_by(self.take(), op, cqe, context)
    }

    /// As `end_by`, where the CQE may name a later request.
    #[inline(always)]
    pub(super) fn succeed(self, cqe: &Cqe) -> (Completion, Step) {
        let named = self.info().wqe_counter;
        let done = self.end_by(cqe);
        match named == cqe.wqe_counter {
            true => (done.stamped(), Step::Consumed),
            false => (done, Step::Stays),
        }
    }
}

/// Gives back the memory of a burst that began with `first`, at place number `start`.
///
/// # Safety
/// The caller may empty the slots of those places (rule 3).
#[inline(never)]
unsafe fn drop_frames(first: Posted, slots: Ring<SendSlot>, start: u64, places: u64) -> Posted {
    let Posted { id, lease } = first;
    drop(lease);
    // SAFETY: the slots outlive the open side (rule 5), and this is their poller. Every frame of a
    // burst is in a pooled buffer.
    unsafe {
        for part in slots.stretch(start as usize + 1, places as usize - 1) {
            for slot in part {
                if let Some(frame) = slot.request.occupied() {
                    frame.take_memory().release_held();
                }
            }
        }
    }
    Posted::without_memory(id)
}

/// The next step of any CQE of a live queue.
#[inline(always)]
pub(super) unsafe fn decode(
    side: &SendSide,
    slots: Ring<SendSlot>,
    cqe: &Cqe,
    outlet: &mut Outlet<'_>,
) -> Option<Step> {
    // SAFETY: the caller is the side's poller (rule 5).
    let oldest = || unsafe { Oldest::of(side, slots) };
    if let Some(codes) = cqe.error() {
        return Some(fail(oldest()?, cqe, codes, outlet));
    }
    // No QP is made so that the card may put a response in the CQE.
    if cqe.holds_data() {
        return None;
    }
    let mut first = oldest()?;
    if first.info().flags.contains(SendFlags::QUIET) {
        let flags = first.info().flags;
        // SAFETY: the caller is the side's poller (rule 5).
        if unsafe { pass_quiet(side, slots, cqe) } {
            tell_of_room(side, flags, cqe, outlet);
            return Some(Step::Consumed);
        }
        first = oldest()?;
    }
    let (completion, step) = first.succeed(cqe);
    outlet.put(completion);
    Some(step)
}

/// A poster that has found its queue full may sleep until a completion, so it is given one.
/// `first` is of the first quiet request that `cqe` ended. One of the driver's is always alone.
#[inline(never)]
fn tell_of_room(side: &SendSide, first: SendFlags, cqe: &Cqe, outlet: &mut Outlet<'_>) {
    let least = match first.contains(SendFlags::INTERNAL) {
        true => RoomAsk::OfAny,
        false => RoomAsk::OfCallers,
    };
    if side.takes_room_ask(least) {
        let (notice, context) = (Posted::without_memory(0), side.side.context());
        outlet.put(Completion::new(
            notice,
            Op::RoomToSend,
            cqe.qp_word,
            context,
        ));
    }
}

/// Frees the places of the oldest requests for as long as they are quiet, and says whether it came
/// to the one that `cqe` names. They have no memory, and none is a run.
#[inline(never)]
unsafe fn pass_quiet(side: &SendSide, slots: Ring<SendSlot>, cqe: &Cqe) -> bool {
    let (first, named) = (side.tail.load(Ordering::Relaxed), cqe.wqe_counter);
    let (mut tail, mut is_named) = (first, false);
    while !is_named {
        // SAFETY: the slots outlive the open side (rule 5).
        let slot = unsafe { slots.get(tail as usize) };
        // SAFETY: only the side's poller empties them (rule 3).
        let Some(request) = (unsafe { slot.request.occupied() }) else {
            break;
        };
        let info = slot.info().get();
        if !info.flags.contains(SendFlags::QUIET) {
            break;
        }
        request.vacate();
        (tail, is_named) = (tail + info.places_unless_run(), info.wqe_counter == named);
    }
    side.free_places(tail, tail - first);
    is_named
}

#[cold]
fn fail(oldest: Oldest<'_>, cqe: &Cqe, codes: ErrorCodes, outlet: &mut Outlet<'_>) -> Step {
    let (side, info, is_flush) = (oldest.side, oldest.info(), codes.cause() == Cause::Flushed);
    let is_internal = info.flags.contains(SendFlags::INTERNAL);
    match (is_flush, is_internal && oldest.is_named_by(cqe)) {
        (true, _) => {}
        (false, true) => side.side.note_internal_failure(codes.syndrome),
        (false, false) => side.side.note_failure(codes.syndrome),
    }
    let earlier = Some(info.failure).filter(|&codes| codes != ErrorCodes::default());
    // No two WQEs of a ring are half the counter's range apart.
    let is_before_last = (cqe.wqe_counter.get().wrapping_sub(info.wqe_counter.get()) as i16) < 0;
    if is_before_last && info.flags.intersects(SendFlags::RUN | SendFlags::ANNOUNCED) {
        // The failed QP flushes the request's last WQE, so its CQE is still to come.
        let failure = earlier.unwrap_or(codes);
        oldest.update(SendInfo { failure, ..info });
        return Step::Consumed;
    }
    let consumed = oldest.is_named_by(cqe);
    // The requests before a failed one succeeded. Of those before a flushed one, nobody can tell.
    let failure = earlier.or((consumed || is_flush).then_some(codes));
    let done = oldest.complete(cqe.qp_word);
    match failure {
        Some(_) if is_internal => {}
        Some(codes) => outlet.put(done.failed_on_card(codes).on_path(side.path())),
        None if info.flags.contains(SendFlags::QUIET) => {}
        None => outlet.put(done),
    }
    Step::consumed_if(consumed)
}

/// The card has let go of the queue, so the buffers that this CQE ends can go back to their pools.
pub(super) unsafe fn discard(side: &SendSide, slots: Ring<SendSlot>, cqe: &Cqe) -> Step {
    // SAFETY: the caller is the side's poller (rule 5).
    while let Some(oldest) = unsafe { Oldest::of(side, slots) }
        && oldest.request.is_cheap_to_drop()
        && !oldest.info().flags.contains(SendFlags::BURST)
    {
        let is_last = oldest.is_named_by(cqe);
        drop(oldest.take());
        if is_last {
            break;
        }
    }
    Step::Consumed
}

/// Fails every request of a send queue that the card will never finish.
///
/// # Safety
/// The caller is the side's poller, the card has let go of the queue, and no CQE names it.
pub(crate) unsafe fn abandon_sends(
    side: &SendSide,
    slots: Ring<SendSlot>,
    queue_pair: QpNumber,
    out: &mut impl Extend<Completion>,
) {
    // SAFETY: the caller is the side's poller (rule 5).
    let requests = std::iter::from_fn(|| unsafe { Oldest::of(side, slots) });
    // The bound keeps a busy sender from holding the poller here.
    for oldest in requests.take(slots.len()) {
        let is_internal = oldest.info().flags.contains(SendFlags::INTERNAL);
        let done = oldest.complete(queue_pair.get().into());
        out.extend((!is_internal).then(|| done.failed(Cause::Stopped)));
    }
}
