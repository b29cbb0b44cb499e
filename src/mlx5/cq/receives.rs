//! From a receive queue's CQE to the receive that it ends.
//!
//! Each unsafe function here needs its caller to be the poller of the side whose view it is given.

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use super::entries::CqeReader;
use super::{Polled, Step};
use crate::mlx5::completion::Completion;
use crate::mlx5::cqe::{Cqe, CqeOpcode, TagCode};
use crate::mlx5::ring::Ring;
use crate::mlx5::rq::{ReceiveQueue, ReturnRing};
use crate::mlx5::shim;
use crate::mlx5::slot::{Occupied, SendSlot, Slot};
use crate::mlx5::tm::{self, TagEntries};
use crate::mlx5::user_index::{ReceiveKind, ReceiveView, SendSide, Side};
use crate::mlx5::window::WindowKey;
use crate::types::{Cause, Op, QpNumber, RemoteKey};

/// A finished receive that is still in its slot. The poll either releases it or posts it again.
pub(crate) struct Unreleased<'a> {
    pub(super) view: &'a ReceiveView,
    pub(super) entry: u32,
    pub(super) request: Occupied<'a>,
    /// For an SRQ's entry.
    returns: Option<&'a ReturnRing>,
}

impl Unreleased<'_> {
    /// Gives the entry back to its poster. The completion then has the only hold on the memory.
    #[inline(always)]
    pub(super) fn release(self) {
        self.request.vacate();
        if let Some(returns) = self.returns {
            returns.give_back(self.view.queue.slots.position(self.entry as usize) as u32);
        }
    }
}

/// Finds the receive that a CQE names, and has `describe` make its completion.
#[inline(always)]
unsafe fn find<'a>(
    view: &'a ReceiveView,
    cqe: &Cqe,
    describe: impl FnOnce(&Occupied<'_>) -> Completion,
) -> Option<Polled<'a>> {
    let entry = cqe.entry();
    // SAFETY: the card names each entry in one CQE, so no other poller empties this slot (rule 3).
    let request = unsafe { view.queue.slot(entry).occupied() }?;
    let done = describe(&request);
    let (done, returns) = match view.kind {
        ReceiveKind::Private => (done, None),
        ReceiveKind::Frames(qp) => (done.on_raw_qp(qp), None),
        ReceiveKind::Shared(returns) | ReceiveKind::Tagged(returns, _) => {
            // SAFETY: the return ring lives as long as the view (rule 5).
            (done, Some(unsafe { returns.as_ref() }))
        }
    };
    Some(Polled {
        completion: ManuallyDrop::new(done),
        receive: Some(Unreleased {
            view,
            entry,
            request,
            returns,
        }),
    })
}

/// A receive whose CQE has a packet. It is `None` if the CQE fits no receive.
#[inline(always)]
pub(super) unsafe fn decode<'a>(
    cqes: &CqeReader,
    side: &Side<ReceiveView>,
    view: &'a ReceiveView,
    cqe: &Cqe,
) -> Option<Polled<'a>> {
    // SAFETY: the caller is the view's poller. The completion's copy of the request is dropped only
    // once the slot has given up its own.
    unsafe {
        if cqe.holds_data() && !scatter(cqes, &view.queue, cqe) {
            return None;
        }
        find(view, cqe, |request| {
            Completion::received(request.copy(), cqe, side.context())
        })
    }
}

/// Tells the QP's poster of the key that a send with invalidate has ended.
#[cold]
#[inline(never)]
unsafe fn record_invalidation(view: &ReceiveView, cqe: &Cqe) {
    if let Some(keys) = view.invalidated {
        // SAFETY: the table lives as long as the view (rule 5).
        unsafe { keys.as_ref() }.record(WindowKey(RemoteKey::new(cqe.immediate.get())));
    }
}

/// Any receive, good or failed.
#[inline(always)]
pub(super) unsafe fn decode_any<'a>(
    cqes: &CqeReader,
    side: &Side<ReceiveView>,
    view: &'a ReceiveView,
    cqe: &Cqe,
) -> Option<Polled<'a>> {
    // SAFETY: the caller is the view's poller.
    unsafe {
        if cqe.opcode() == CqeOpcode::SEND_INVALIDATE {
            record_invalidation(view, cqe);
        }
        if cqe.opcode().has_packet()
            && let Some(received) = decode(cqes, side, view, cqe)
        {
            return Some(received);
        }
        decode_failure(side, view, cqe)
    }
}

/// A receive that the card failed, or whose message `scatter` could not deliver.
#[cold]
unsafe fn decode_failure<'a>(
    side: &Side<ReceiveView>,
    view: &'a ReceiveView,
    cqe: &Cqe,
) -> Option<Polled<'a>> {
    let error = cqe.error();
    if error.is_none() && !cqe.opcode().has_packet() {
        return None;
    }
    // SAFETY: the caller is the view's poller. The completion's copy of the request is dropped only
    // once the slot has given up its own.
    let receive = unsafe {
        find(view, cqe, |it| {
            Completion::new(it.copy(), Op::Receive, cqe.qp_word, side.context())
        })
    }?;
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

/// Does the scatter that the card left to software by putting a small message in the CQE. It says
/// whether it could.
#[inline(never)]
unsafe fn scatter(cqes: &CqeReader, queue: &ReceiveQueue, cqe: &Cqe) -> bool {
    // SAFETY: the caller is the poller that the card has named this entry to (rule 3).
    let request = unsafe { queue.slot(cqe.entry()).occupied() };
    let (Some(mut message), Some(request), true) =
        (cqes.message_in(cqe), request, queue.cpu_may_write)
    else {
        return false;
    };
    // SAFETY: the slot is full, so its WQE is as it was posted, and it owns the memory that the WQE
    // names (rule 3). That is host memory (rule 7). A peer may be writing any but a pooled buffer.
    unsafe {
        let first = queue.first_segment(cqe.entry());
        let to = |address| ptr::with_exposed_provenance_mut(address as usize);
        if request.is_lone_buffer()
            && message.len() <= first.len() as usize
            && let Some(buffer) = NonNull::new(to(first.address()))
        {
            shim::ring_write_bytes(buffer, message);
            return true;
        }
        for segment in queue.segments(cqe.entry()) {
            let (share, rest) = message.split_at(message.len().min(segment.len() as usize));
            shim::racy_copy(to(segment.address()), share.as_ptr(), share.len());
            message = rest;
        }
    }
    message.is_empty()
}

/// Any CQE on the receive side of a tag-matching SRQ. `commands` is its command queue, with that
/// side's view if the CQE's user index is the SRQ's own.
#[inline(always)]
pub(super) unsafe fn decode_tagged<'a>(
    cqes: &CqeReader,
    (commands, command_slots): (&SendSide, Option<Ring<SendSlot>>),
    side: &Side<ReceiveView>,
    view: &'a ReceiveView,
    cqe: &Cqe,
) -> Option<Step<'a>> {
    let ReceiveKind::Tagged(_, entries) = view.kind else {
        return None;
    };
    // SAFETY: the entries live as long as the view (rule 5), and the caller is their one poller.
    unsafe {
        let entries = entries.as_ref();
        let op = match cqe.tag_code() {
            Some(TagCode::Unexpected) => Op::Unexpected,
            Some(TagCode::Untagged) => Op::Receive,
            Some(TagCode::ListOperation) if cqe.error().is_none() => {
                return tm::finished_operation(commands, command_slots?, entries, cqe);
            }
            Some(code) if code != TagCode::ListOperation => return entries.matched(code, cqe),
            _ if cqe.error().is_some() || !cqe.is_tag_matching() => Op::Receive,
            _ => return None,
        };
        let receive = decode_any(cqes, side, view, cqe)?;
        Some(Step::received(receive.map(|done| match done.op() {
            Op::Receive => done.with_op(op),
            _ => done,
        })))
    }
}

/// The card has let go of the queue, so the buffer that this CQE ends can go back to its pool.
pub(super) unsafe fn discard<'a>(view: &ReceiveView, cqe: &Cqe) -> Step<'a> {
    // SAFETY: the caller is the view's poller (rule 3).
    let request = unsafe { view.queue.slot(cqe.entry()).occupied() };
    drop((request.filter(Occupied::is_cheap_to_drop)).map(Occupied::take));
    Step::new(None, true)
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
