//! From a receive queue's CQE to the receive that it ends.
//!
//! Each unsafe function here needs its caller to be the poller of the side whose view it is given.

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use super::entries::CqeReader;
use super::{Outlet, Polled, Step};
use crate::mlx5::completion::Completion;
use crate::mlx5::cqe::{Cqe, CqeOpcode, TagCode};
use crate::mlx5::rq::ReceiveQueue;
use crate::mlx5::shim;
use crate::mlx5::slot::{Occupied, Posted, Slot};
use crate::mlx5::status::Status;
use crate::mlx5::tm::{self, TagEntries};
use crate::mlx5::user_index::{Mode, PollerKey, ReceiveView, SendSide, Side};
use crate::mlx5::window::WindowKey;
use crate::mlx5::wqe::DataSegment;
use crate::types::refusal::unlikely;
use crate::types::{Cause, Op, QpNumber, RemoteKey};

/// A receive side with its view.
pub(super) type OpenSide<'a> = (&'a Side<ReceiveView>, &'a ReceiveView);

/// A finished receive that is still in its slot. The poll either releases it or posts it again.
pub(crate) struct Unreleased<'a> {
    pub(super) view: &'a ReceiveView,
    /// Its position in the queue.
    pub(super) entry: u32,
    pub(super) request: Occupied<'a>,
}

impl<'a> Unreleased<'a> {
    /// The receive that a CQE names.
    #[inline(always)]
    unsafe fn find(view: &'a ReceiveView, cqe: &Cqe) -> Option<Self> {
        let entry = view.queue.slots.position(cqe.entry() as usize) as u32;
        // SAFETY: the card names each entry in one CQE, so no other poller empties this slot (rule 3).
        let request = unsafe { view.queue.slot(entry).occupied() }?;
        Some(Self {
            view,
            entry,
            request,
        })
    }

    /// Pairs it with the completion that `describe` makes from a copy of its request.
    #[inline(always)]
    fn described(self, describe: impl FnOnce(Posted) -> Completion) -> Polled<'a> {
        // SAFETY: a `Polled` drops that copy only once the slot has given up its own.
        let done = describe(unsafe { self.request.copy() });
        Polled {
            completion: ManuallyDrop::new(self.view.describe(done)),
            receive: Some(self),
        }
    }

    /// Gives the entry back to its poster. The completion then has the only hold on the memory.
    #[inline(always)]
    pub(super) fn release(self) {
        self.request.vacate();
        if let Some(returns) = self.view.kind.returns {
            // SAFETY: the return ring lives as long as the view (rule 5).
            unsafe { returns.as_ref() }.give_back(self.entry);
        }
    }
}

/// A successful receive, with the `status` of its CQE. It is `None` for any other CQE.
#[inline(always)]
pub(super) unsafe fn decode<'a>(
    cqes: &CqeReader,
    (side, view): OpenSide<'a>,
    cqe: &Cqe,
    status: Status,
) -> Option<Polled<'a>> {
    // SAFETY: the caller is the view's poller.
    let receive = unsafe { Unreleased::find(view, cqe) }?;
    if !status.is_plain_receive() && !finish_delivery(cqes, unlikely(cqe), &receive) {
        return None;
    }
    Some(receive.described(|request| Completion::received(request, status, cqe, side.context())))
}

/// Tells a QP's lender of the key that a send has invalidated.
#[inline(always)]
pub(super) unsafe fn note_invalidation(view: &ReceiveView, cqe: &Cqe) {
    if let Some(keys) = view.invalidated {
        // SAFETY: the table lives as long as the view (rule 5).
        unsafe { keys.record(WindowKey(RemoteKey::new(cqe.immediate.get()))) };
    }
}

/// Does what the card has left to software, and says whether the CQE that names `receive` is then a
/// success. Doing it twice changes nothing.
#[inline(always)]
fn finish_delivery(cqes: &CqeReader, cqe: &Cqe, receive: &Unreleased<'_>) -> bool {
    let (view, entry) = (receive.view, receive.entry);
    if cqe.opcode() == CqeOpcode::SEND_INVALIDATE {
        // SAFETY: the caller is the view's poller.
        unsafe { note_invalidation(view, cqe) };
    } else if !cqe.opcode().has_packet() {
        return false;
    }
    // The card has left the scatter to software, if it has put a small message in the CQE.
    let Some(message) = cqes.message_in(cqe).filter(|_| view.queue.cpu_may_write) else {
        return !cqe.holds_data();
    };
    // SAFETY: the slot is full, so its WQE is as it was posted, and it owns the memory that the WQE
    // names (rule 3). That is host memory (rule 7). A peer may be writing any but a pooled buffer.
    unsafe {
        let first = view.queue.first_segment(entry);
        match NonNull::new(start_of(first)) {
            Some(buffer)
                if receive.request.is_lone_buffer() && message.len() <= first.len() as usize =>
            {
                shim::ring_write_bytes(buffer, message);
                true
            }
            _ => scatter_racily(&view.queue, entry, message),
        }
    }
}

/// Any receive, good or failed. It is reported as `op`, unless it is a write's.
#[inline(always)]
pub(super) unsafe fn decode_any<'a>(
    cqes: &CqeReader,
    side: OpenSide<'a>,
    cqe: &Cqe,
    op: Op,
    outlet: &mut Outlet<'a>,
) -> Option<Step> {
    let status = match Status::of_receive(cqe.kind()) {
        status if status.op() == Op::Receive => status.with_op(op),
        status => status,
    };
    // SAFETY: the caller is the view's poller.
    unsafe {
        match decode(cqes, side, cqe, status) {
            Some(received) => outlet.0 = Some(received),
            None => outlet.0 = Some(decode_failure(side, cqe, op)?),
        }
    }
    Some(Step::Consumed)
}

/// A receive that the card failed, or whose message could not be delivered.
#[cold]
#[inline(never)]
unsafe fn decode_failure<'a>((side, view): OpenSide<'a>, cqe: &Cqe, op: Op) -> Option<Polled<'a>> {
    let error = cqe.error();
    if error.is_none() && !cqe.opcode().has_packet() {
        return None;
    }
    // SAFETY: the caller is the view's poller.
    let receive = unsafe { Unreleased::find(view, cqe) }?;
    let receive =
        receive.described(|request| Completion::new(request, op, cqe.qp_word, side.context()));
    if let Some(codes) =
        error.filter(|it| it.cause() != Cause::Flushed && !view.survives(it.cause()))
    {
        side.note_failure(codes.syndrome);
    }
    Some(receive.map(|done| match error {
        Some(codes) => done.failed_on_card(codes),
        // SAFETY: the slot is still full (rule 3).
        None if unsafe { overflows(&view.queue, cqe) } => done.failed(Cause::LocalLength),
        None => done.failed(Cause::Malformed),
    }))
}

/// # Safety
/// The slot that the CQE names is full.
unsafe fn overflows(queue: &ReceiveQueue, cqe: &Cqe) -> bool {
    // SAFETY: a full slot's WQE is as it was posted (rule 3).
    let segments = unsafe { queue.segments(cqe.entry()) };
    u64::from(cqe.byte_count.get()) > segments.map(|segment| u64::from(segment.len())).sum()
}

#[inline]
pub(super) fn start_of(segment: DataSegment) -> *mut u8 {
    ptr::with_exposed_provenance_mut(segment.address() as usize)
}

/// # Safety
/// The entry's slot is full (rule 3), and its memory is the host's (rule 7).
#[cold]
#[inline(never)]
unsafe fn scatter_racily(queue: &ReceiveQueue, entry: u32, mut message: &[u8]) -> bool {
    // SAFETY: the WQE is as it was posted, and the slot owns the memory that it names.
    unsafe {
        for segment in queue.segments(entry) {
            let (share, rest) = message.split_at(message.len().min(segment.len() as usize));
            shim::racy_copy(start_of(segment), share.as_ptr(), share.len());
            message = rest;
        }
    }
    message.is_empty()
}

/// What a tag-matching SRQ gives for nearly every message: a match in one step, or a plain success
/// in an untagged receive. `status` is the CQE's.
#[inline(always)]
pub(super) unsafe fn decode_usual_tagged<'a>(
    (side, view): OpenSide<'a>,
    cqe: &Cqe,
    status: Status,
) -> Option<Polled<'a>> {
    if !status.is_plain_receive() {
        return unlikely(None);
    }
    // SAFETY: the entries live as long as the view (rule 5), and the caller is the poller of both.
    unsafe {
        let status = if cqe.has_code(TagCode::MatchedAndArrived) {
            let entries = view.kind.tags?.as_ref();
            return entries.matched_at_once(cqe, status).map(Polled::owned);
        } else if cqe.has_code(TagCode::Unexpected) && status.op() == Op::Receive {
            status.with_op(Op::Unexpected)
        } else if cqe.has_code(TagCode::Untagged) {
            status
        } else {
            return unlikely(None);
        };
        let describe = |request| Completion::received(request, status, cqe, side.context());
        Some(Unreleased::find(view, cqe)?.described(describe))
    }
}

/// Any CQE on the receive side of a tag-matching SRQ. `commands` is the send side of the same user
/// index, which is the command queue's if that is the SRQ's own.
#[inline(always)]
pub(super) unsafe fn decode_tagged<'a>(
    cqes: &CqeReader,
    (commands, poller): (&SendSide, PollerKey),
    side: OpenSide<'a>,
    cqe: &Cqe,
    outlet: &mut Outlet<'a>,
) -> Option<Step> {
    // SAFETY: the entries live as long as the view (rule 5), and the caller is their one poller.
    unsafe {
        let entries = side.1.kind.tags?.as_ref();
        if let Some(usual) = decode_usual_tagged(side, cqe, Status::of_receive(cqe.kind())) {
            outlet.0 = Some(usual);
            return Some(Step::Consumed);
        }
        let op = match cqe.tag_code() {
            Some(TagCode::Unexpected) => Op::Unexpected,
            Some(TagCode::Untagged) => Op::Receive,
            Some(TagCode::ListOperation) if cqe.error().is_none() => {
                let slots = *commands.side.view(poller, Mode::Tagged)?;
                return tm::finished_operation(commands, slots, entries, cqe, outlet);
            }
            Some(code) if code != TagCode::ListOperation => {
                return entries.matched(code, cqe, outlet);
            }
            _ if cqe.error().is_some() || !cqe.is_tag_matching() => Op::Receive,
            _ => return None,
        };
        decode_any(cqes, side, cqe, op, outlet)
    }
}

/// The card has let go of the queue, so the buffer that this CQE ends can go back to its pool.
pub(super) unsafe fn discard(view: &ReceiveView, cqe: &Cqe) -> Step {
    // SAFETY: the caller is the view's poller (rule 3).
    let request = unsafe { view.queue.slot(cqe.entry()).occupied() };
    drop((request.filter(Occupied::is_cheap_to_drop)).map(Occupied::take));
    Step::Consumed
}

/// Fails every request of a receive queue and its tag list that the card will never finish.
///
/// # Safety
/// The caller is the queue's only poller, the card has let go of the queue, and no CQE names it.
pub(crate) unsafe fn abandon_receives(
    queue: &ReceiveQueue,
    tags: Option<&TagEntries>,
    (queue_pair, context): (QpNumber, u64),
    out: &mut impl Extend<Completion>,
) {
    let untagged = (0..queue.slots.len()).map(|entry| (queue.slot(entry as u32), Op::Receive));
    let tagged = (tags.into_iter().flat_map(TagEntries::slots)).map(|slot| (slot, Op::TagReceive));
    out.extend(untagged.chain(tagged).filter_map(|(slot, op): (&Slot, _)| {
        // SAFETY: the caller is the only poller (rule 3).
        let request = unsafe { slot.occupied() }?.take();
        Some(Completion::new(request, op, queue_pair.get().into(), context).failed(Cause::Stopped))
    }));
}
