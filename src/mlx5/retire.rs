//! From one CQE to the request that it ends: every case, including those that the poll inlines.

use std::ptr::{self, NonNull};

use super::completion::{Completion, Origin};
use super::cqe::{CQE, Cqe, Remark, TagCode, last_byte};
use super::lease::Lease;
use super::route::{Mode, PollerKey, ReceiveView, Route, SendView, Side};
use super::shared_receive_ring::count_returned;
use super::shim::{self, Ordering};
use super::slot::{Occupied, Slot};
use super::tm;
use super::wqe::{DataSegment, Opening, UNIT};
use crate::types::{Cause, Op, QpNumber};

/// What a look at a CQE gave.
pub(crate) struct Step {
    pub(crate) completion: Option<Completion>,
    /// A CQE that ends several requests stays in the ring until the last.
    pub(crate) consumed: bool,
}

impl Step {
    pub(crate) const SKIP: Self = Self {
        completion: None,
        consumed: true,
    };

    pub(crate) fn last(completion: Completion) -> Self {
        Self {
            completion: Some(completion),
            consumed: true,
        }
    }

    pub(crate) fn malformed(cqe: Cqe) -> Self {
        let nothing = (u64::MAX, Lease::nothing());
        Self::last(Completion::new(
            nothing,
            Origin::Tagged(Op::Unknown),
            Some(Cause::Malformed),
            cqe,
        ))
    }
}

/// The oldest request of a send queue that the poller has not taken.
pub(crate) struct Oldest<'a> {
    side: &'a Side<SendView>,
    request: Occupied<'a>,
    pub(crate) opening: Opening,
    pub(crate) list_note: &'a shim::AtomicU32,
}

impl<'a> Oldest<'a> {
    /// # Safety
    /// The caller is the side's poller.
    #[inline(always)]
    pub(crate) unsafe fn of(side: &'a Side<SendView>) -> Option<Self> {
        let tail = side.tail.load(Ordering::Relaxed);
        // SAFETY: the caller's promise.
        let (slot, request) = unsafe {
            let slot = side.view().slot(tail);
            (slot, slot.request.occupied()?)
        };
        let opening = Opening(slot.opening.load(Ordering::Relaxed));
        Some(Self {
            side,
            request,
            opening,
            list_note: &slot.list_note,
        })
    }

    #[inline(always)]
    pub(crate) fn take(self) -> (u64, Lease) {
        let request = self.request.take();
        let tail = &self.side.tail;
        // The sender reuses the slot and the WQE once it sees this.
        tail.store(tail.load(Ordering::Relaxed) + 1, Ordering::Release);
        request
    }
}

/// # Safety
/// `at` is a CQE that software owns, in a ring of `stride`-byte entries whose poller is the caller
/// and has that key. `route` is the one that the CQE names.
pub(crate) unsafe fn step(
    at: NonNull<u8>,
    stride: usize,
    cqe: Cqe,
    route: &Route,
    key: PollerKey,
) -> Step {
    use last_byte::*;
    let sent = matches!(cqe.opcode(), REQUEST | REQUEST_ERROR);
    let received = matches!(
        cqe.opcode(),
        WRITE_IMMEDIATE | SEND | SEND_IMMEDIATE | SEND_INVALIDATE | NO_PACKET | RECEIVE_ERROR
    );
    let owner = if sent {
        route.send.owner()
    } else {
        route.receive.owner()
    };
    let modes = [Mode::Private, Mode::Shared, Mode::Tagged, Mode::Retired];
    let mode = modes
        .into_iter()
        .find(|&mode| key.owner(mode) == owner)
        .filter(|_| sent || received);
    // SAFETY: a mode was found, so the side is this poller's.
    unsafe {
        match (mode, sent) {
            (Some(Mode::Private), true) => send(&route.send, cqe),
            (Some(Mode::Tagged), true) => tm::failed_operation(&route.send, cqe),
            (Some(Mode::Retired), true) => skip_retired_sends(&route.send, cqe),
            (Some(Mode::Retired), false) => skip_retired_receive(route.receive.view(), cqe),
            (Some(Mode::Private | Mode::Shared), false) => {
                receive(at, stride, cqe, route.receive.view(), Origin::Received)
            }
            (Some(Mode::Tagged), false) => tagged(at, stride, cqe, route, key),
            (Some(Mode::Shared), true) | (None, _) => Step::malformed(cqe),
        }
    }
}

/// # Safety
/// The caller is the side's poller.
unsafe fn send(side: &Side<SendView>, mut cqe: Cqe) -> Step {
    // SAFETY: the caller's promise.
    let Some(oldest) = (unsafe { Oldest::of(side) }) else {
        return Step::malformed(cqe);
    };
    // No QP is made so that the card may put a response in the CQE.
    if cqe.last_byte & last_byte::DATA != 0 && cqe.opcode() == last_byte::REQUEST {
        return Step::malformed(cqe);
    }
    let opening = oldest.opening;
    let consumed = u32::from(opening.block()) == cqe.entry();
    // The requests before a failed one succeeded. Of those before a flushed one, nobody can tell.
    let cause = (cqe.opcode() == last_byte::REQUEST_ERROR)
        .then(|| cqe.cause())
        .filter(|&cause| consumed || cause == Cause::Flushed);
    if cause == Some(Cause::RetriesExhausted) {
        cqe.head = side.path();
    }
    let remark = if consumed {
        Remark::NONE
    } else {
        Remark::UNSIGNALLED
    };
    let request = oldest.take();
    let completion = (!opening.is_hidden()).then(|| {
        Completion::new(request, Origin::Sent(opening.opcode()), cause, cqe).remarked(remark)
    });
    Step {
        completion,
        consumed,
    }
}

/// The QP is destroyed, so the buffers that this CQE ends can go back to their pools now.
///
/// # Safety
/// The caller is the side's poller.
unsafe fn skip_retired_sends(side: &Side<SendView>, cqe: Cqe) -> Step {
    // SAFETY: the caller's promise.
    while let Some(oldest) = unsafe { Oldest::of(side) } {
        let last = u32::from(oldest.opening.block()) == cqe.entry();
        if !oldest.request.is_cheap_to_drop() {
            break;
        }
        drop(oldest.take());
        if last {
            break;
        }
    }
    Step::SKIP
}

/// As `skip_retired_sends`.
///
/// # Safety
/// The caller is the view's poller.
unsafe fn skip_retired_receive(view: ReceiveView, cqe: Cqe) -> Step {
    // SAFETY: the caller's promise.
    let request = unsafe { view.slot(cqe.entry()).occupied() };
    drop(
        request
            .filter(Occupied::is_cheap_to_drop)
            .map(Occupied::take),
    );
    Step::SKIP
}

/// # Safety
/// As for `step`, and the view is the route's.
unsafe fn receive(
    at: NonNull<u8>,
    stride: usize,
    cqe: Cqe,
    view: ReceiveView,
    origin: Origin,
) -> Step {
    // SAFETY: the card names each entry in one CQE only, so no other poller empties this slot.
    let request = unsafe { view.slot(cqe.entry()).occupied() };
    let Some(request) = request.filter(|_| cqe.opcode() != last_byte::NO_PACKET) else {
        return Step::malformed(cqe);
    };
    let cause = if cqe.opcode() == last_byte::RECEIVE_ERROR {
        Some(cqe.cause())
    } else {
        // SAFETY: the slot is still full, so its WQE and its memory are the card's.
        unsafe { copy_out(at, stride, cqe, view) }.err()
    };
    let request = request.take();
    if let Some(lane) = view.returned {
        // SAFETY: the lane lives as long as the view.
        count_returned(unsafe { lane.as_ref() });
    }
    Step::last(Completion::new(request, origin, cause, cqe).remarked(view.remark))
}

/// The common case of `copy_out`: a message in the first half of its CQE that fits the receive's
/// first segment. It says whether this was that case.
///
/// # Safety
/// As for `receive`.
#[inline(always)]
pub(crate) unsafe fn copy_to_first_segment(at: NonNull<u8>, cqe: Cqe, view: ReceiveView) -> bool {
    let len = cqe.byte_count() as usize;
    // SAFETY: as in `receive` and `copy_out`.
    unsafe {
        if len > CQE / 2 || view.slot(cqe.entry()).occupied().is_none() {
            return false;
        }
        let segment = segment_of(view, cqe, 0);
        let fits = len <= segment.len() as usize;
        if fits {
            let to = ptr::with_exposed_provenance_mut(segment.address() as usize);
            shim::racy_copy(to, at.as_ptr(), len);
        }
        fits
    }
}

/// # Safety
/// The CQE's slot is full, and its list has not ended before `index`.
#[inline(always)]
unsafe fn segment_of(view: ReceiveView, cqe: Cqe, index: u32) -> DataSegment {
    let wqe = ((cqe.entry() & view.slot_mask) as usize) << view.geometry.stride_shift;
    let offset = wqe + (view.geometry.header_units + index) as usize * UNIT;
    // SAFETY: a ring with a full slot has memory, and the poster wrote this list up to its end.
    unsafe { shim::ring_read(view.ring.unwrap_unchecked().add(offset)) }
}

/// Does the scatter that the card left to software by putting a small message in the CQE.
///
/// # Safety
/// As for `receive`, and the CQE's slot is full.
unsafe fn copy_out(
    at: NonNull<u8>,
    stride: usize,
    cqe: Cqe,
    view: ReceiveView,
) -> Result<(), Cause> {
    let (mut from, room) = match cqe.last_byte & last_byte::DATA {
        0 => return Ok(()),
        last_byte::DATA_IN_FIRST_32 => (at, CQE / 2),
        // SAFETY: the entry has a first half.
        last_byte::DATA_IN_PRECEDING_64 if stride > CQE => (unsafe { at.sub(CQE) }, CQE),
        _ => return Err(Cause::Malformed),
    };
    let mut left = cqe.byte_count() as usize;
    if left > room {
        return Err(Cause::Malformed);
    }
    for index in 0..view.geometry.max_segments() {
        // SAFETY: the caller's promise, and the loop ends with the list.
        let segment = unsafe { segment_of(view, cqe, index) };
        let len = left.min(segment.len() as usize);
        if len == 0 {
            break;
        }
        // SAFETY: the request owns the segment's memory. A peer may be writing a region.
        unsafe {
            shim::racy_copy(
                ptr::with_exposed_provenance_mut(segment.address() as usize),
                from.as_ptr(),
                len,
            );
            from = from.add(len);
        }
        left -= len;
    }
    if left == 0 {
        Ok(())
    } else {
        Err(Cause::LocalLength)
    }
}

/// # Safety
/// As for `step`, and the route's receive side is this poller's, in tagged mode.
unsafe fn tagged(at: NonNull<u8>, stride: usize, cqe: Cqe, route: &Route, key: PollerKey) -> Step {
    // SAFETY: the caller's promise; a tagged view has entries.
    unsafe {
        let view = route.receive.view();
        let entries = view.tags.unwrap_unchecked().as_ref();
        let failed = cqe.opcode() == last_byte::RECEIVE_ERROR;
        match cqe.tag_code() {
            Some(TagCode::Unexpected) => {
                receive(at, stride, cqe, view, Origin::Tagged(Op::Unexpected))
            }
            Some(TagCode::Untagged) => receive(at, stride, cqe, view, Origin::Received),
            Some(TagCode::ListOperation)
                if !failed && route.send.owner() == key.owner(Mode::Tagged) =>
            {
                tm::finished_operation(&route.send, entries, cqe)
            }
            Some(code) if code != TagCode::ListOperation => entries.matched(code, cqe),
            _ if failed || !cqe.is_tag_matching() => {
                receive(at, stride, cqe, view, Origin::Received)
            }
            _ => Step::malformed(cqe),
        }
    }
}

/// Fails every request of a send queue that the card will never finish.
///
/// # Safety
/// The caller is the side's poller, the card has let go of the queue, and no CQE names it.
pub(crate) unsafe fn abandon_sends(
    side: &Side<SendView>,
    queue_pair: QpNumber,
    out: &mut impl Extend<Completion>,
) {
    // SAFETY: the caller's promise. The count keeps a busy sender from holding the poller here.
    for _ in 0..=unsafe { side.view() }.slot_mask {
        // SAFETY: the caller's promise.
        let Some(oldest) = (unsafe { Oldest::of(side) }) else {
            break;
        };
        let (opening, note) = (oldest.opening, oldest.list_note);
        let origin = tm::origin_of(opening, note);
        let request = oldest.take();
        out.extend(origin.map(|origin| {
            Completion::new(
                request,
                origin,
                Some(Cause::Stopped),
                Cqe::blank(queue_pair),
            )
        }));
    }
}

/// Fails every request of a receive queue and its tag list that the card will never finish.
///
/// # Safety
/// The caller is the view's only poller, the card has let go of the queue, and no CQE names it.
pub(crate) unsafe fn abandon_receives(
    view: ReceiveView,
    queue_pair: QpNumber,
    out: &mut impl Extend<Completion>,
) {
    let mut fail =
        |slot: &Slot, origin| {
            // SAFETY: the caller's promise.
            let request = unsafe { slot.occupied() }.map(Occupied::take);
            out.extend(request.map(|it| {
                Completion::new(it, origin, Some(Cause::Stopped), Cqe::blank(queue_pair))
            }));
        };
    // SAFETY: the caller's promise keeps the view alive.
    unsafe {
        (0..=view.slot_mask).for_each(|entry| fail(view.slot(entry), Origin::Received));
        if let Some(entries) = view.tags {
            entries
                .as_ref()
                .slots()
                .for_each(|slot| fail(slot, Origin::Tagged(Op::TagReceive)));
        }
    }
}
