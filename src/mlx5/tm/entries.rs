//! The poller's side of the tag list.
//!
//! Each unsafe function here needs its caller to be the list's one poller.

use super::list::Generation;
use crate::mlx5::completion::Completion;
use crate::mlx5::cq::sends::Oldest;
use crate::mlx5::cq::{Outlet, Step};
use crate::mlx5::cqe::{Cqe, TagCode, TagFields};
use crate::mlx5::ring::Ring;
use crate::mlx5::rq::ReturnRing;
use crate::mlx5::shim::{AtomicU32, Ordering, Shared};
use crate::mlx5::slot::{Occupied, Posted, SendFlags, SendInfo, SendSlot, Slot, vacant_slots};
use crate::mlx5::status::Status;
use crate::mlx5::user_index::SendSide;
use crate::types::refusal::unlikely;
use crate::types::{Cause, Op};

/// What the first step of a match said, since the second repeats none of it.
#[derive(Clone, Copy)]
struct Announcement {
    header: TagFields,
    op: Op,
}

#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct Entry {
    pub(super) slot: Slot,
    /// The bytes that the receive holds. The card may report a longer message as a success.
    capacity: AtomicU32,
    /// Only the poster touches this.
    pub(super) generation: Shared<Generation>,
    /// Only the poller touches this.
    announced: Shared<Option<Announcement>>,
}

impl Entry {
    #[inline]
    pub(super) fn fill(&self, receive: Posted, capacity: u32) {
        // Filling the slot publishes this.
        self.capacity.store(capacity, Ordering::Relaxed);
        self.slot.fill(receive);
    }

    /// Whether the CQE's message fits its receive.
    #[inline]
    fn holds(&self, cqe: &Cqe) -> bool {
        cqe.byte_count.get() <= self.capacity.load(Ordering::Relaxed)
    }
}

/// A tag list's receives. The index of each is the card's.
pub(crate) struct TagEntries {
    /// Every free entry but the spare.
    pub(super) returns: ReturnRing,
    entries: Ring<Entry>,
    storage: Box<[Entry]>,
}

// SAFETY: slots are atomics, generations belong to the one poster, and announcements to the one poller.
unsafe impl Sync for TagEntries {}
// SAFETY: `entries` points into `storage`, which any thread may drop.
unsafe impl Send for TagEntries {}

impl TagEntries {
    /// `count` is a power of two, and one more than the list holds.
    pub(crate) fn new(count: u32) -> Self {
        let storage = vacant_slots(count);
        Self {
            returns: ReturnRing::new(count, 1..count),
            // SAFETY: the storage is on the heap, and lives as long as `entries`.
            entries: unsafe { Ring::over(&storage) },
            storage,
        }
    }

    /// The receives that the list holds.
    pub(crate) fn capacity(&self) -> u32 {
        self.storage.len() as u32 - 1
    }

    #[inline]
    pub(super) fn get(&self, index: u32) -> &Entry {
        // SAFETY: the entries are only ever shared, and are this value's own.
        unsafe { self.entries.get(index as usize) }
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.storage.iter().map(|entry| &entry.slot)
    }

    /// Takes an entry's receive, and gives the entry back to the poster.
    #[inline]
    fn take(&self, index: u32, receive: Occupied<'_>) -> Posted {
        let receive = receive.take();
        (self.returns).give_back(self.entries.position(index as usize) as u32);
        receive
    }

    /// A match that had no earlier step, and whose message is all there. `status` is its CQE's, which
    /// is a plain receive's.
    #[inline(always)]
    pub(crate) unsafe fn matched_at_once(&self, cqe: &Cqe, status: Status) -> Option<Completion> {
        let index = cqe.tag_entry();
        let entry = self.get(index);
        // SAFETY: only the list's poller empties a slot (rule 3), or touches an announcement.
        let (receive, announced) = unsafe { (entry.slot.occupied()?, entry.announced.borrow()) };
        if announced.is_some() || !entry.holds(cqe) {
            return unlikely(None);
        }
        Some(received(
            self.take(index, receive),
            status.with_op(Op::TagReceive),
            cqe,
        ))
    }

    /// Any step of a match, good or failed.
    #[inline(never)]
    pub(crate) unsafe fn matched(
        &self,
        code: TagCode,
        cqe: &Cqe,
        outlet: &mut Outlet<'_>,
    ) -> Option<Step> {
        let entry = self.get(cqe.tag_entry());
        // SAFETY: only the list's poller empties a slot (rule 3), or touches an announcement.
        let (receive, announced) =
            unsafe { (entry.slot.occupied()?, entry.announced.borrow_mut()) };
        let op = match (code, *announced) {
            (TagCode::Arrived, Some(earlier)) => earlier.op,
            (TagCode::MatchedRendezvous | TagCode::Rendezvous, _) => Op::TagRendezvous,
            _ => Op::TagReceive,
        };
        let error = cqe.error();
        if error.is_none() && matches!(code, TagCode::Matched | TagCode::MatchedRendezvous) {
            *announced = Some(Announcement {
                header: cqe.tag,
                op,
            });
            let notice = Posted::without_memory(receive.id());
            let notice =
                Completion::ended_by(notice, Op::TagMatched, cqe, Completion::NO_CONTEXT).stamped();
            return Some(outlet.put_last(notice.with_tag_fields(cqe.tag)));
        }
        let (fits, earlier) = (entry.holds(cqe), announced.take());
        let receive = self.take(cqe.tag_entry(), receive);
        let status = Status::of_receive(cqe.kind()).with_op(op);
        let nothing_received =
            |receive| Completion::new(receive, op, cqe.qp_word, Completion::NO_CONTEXT);
        let done = match error {
            Some(codes) => nothing_received(receive).failed_on_card(codes),
            None if code == TagCode::Cancelled => {
                nothing_received(receive).failed(Cause::MatchCancelled)
            }
            None if !fits => received(receive, status, cqe).failed(Cause::LocalLength),
            // A tag-matching queue's QPs are made so that the card puts no data in their CQEs.
            None if cqe.holds_data() => nothing_received(receive).failed(Cause::Malformed),
            None => received(receive, status, cqe),
        };
        Some(outlet.put_last(match earlier {
            Some(earlier) => done.with_tag_fields(earlier.header).announced(),
            None => done,
        }))
    }
}

#[inline(always)]
fn received(receive: Posted, status: Status, cqe: &Cqe) -> Completion {
    Completion::received(receive, status, cqe, Completion::NO_CONTEXT).with_tag_fields(cqe.tag)
}

/// Pairs an operation's CQE with the oldest operation that asked for one, since its counter is undefined.
pub(crate) unsafe fn finished_operation(
    commands: &SendSide,
    slots: Ring<SendSlot>,
    entries: &TagEntries,
    cqe: &Cqe,
    outlet: &mut Outlet<'_>,
) -> Option<Step> {
    let (oldest, info) = loop {
        // SAFETY: the list's poller is its command queue's too (rule 5).
        let oldest = unsafe { Oldest::of(commands, slots) }?;
        match oldest.info() {
            info if info.flags.contains(SendFlags::LIST_CQE) => break (oldest, info),
            _ => drop(oldest.take()),
        }
    };
    let (is_removal, index) = (info.op == Op::TagRemove, info.detail.into());
    let removed = is_removal && cqe.tag.removal_succeeded();
    if removed
        && !info.flags.contains(SendFlags::RECEIVE_RETURNED)
        // SAFETY: only the list's poller empties a slot (rule 3).
        && let Some(receive) = unsafe { entries.get(index).slot.occupied() }
    {
        let flags = info.flags | SendFlags::RECEIVE_RETURNED;
        oldest.update(SendInfo { flags, ..info });
        let done = Completion::new(
            entries.take(index, receive),
            Op::TagReceive,
            cqe.qp_word,
            Completion::NO_CONTEXT,
        );
        outlet.put(done.failed(Cause::Removed));
        return Some(Step::Stays);
    }
    let mut done = oldest.end_by(cqe).stamped().with_tag_fields(cqe.tag);
    if is_removal && !removed {
        done = done.failed(Cause::AlreadyMatched);
    }
    if !info.flags.contains(SendFlags::INTERNAL) {
        outlet.put(done);
    }
    Some(Step::Consumed)
}

/// Reports an error on the command queue. The list keeps its buffers, which may still match.
pub(crate) unsafe fn failed_operation(
    commands: &SendSide,
    slots: Ring<SendSlot>,
    cqe: &Cqe,
    outlet: &mut Outlet<'_>,
) -> Option<Step> {
    // SAFETY: the list's poller is its command queue's too (rule 5).
    let (codes, oldest) = (cqe.error()?, unsafe { Oldest::of(commands, slots) }?);
    let consumed = oldest.is_named_by(cqe);
    let is_reported = consumed || !oldest.info().flags.contains(SendFlags::INTERNAL);
    let done = oldest.complete(cqe.qp_word).failed_on_card(codes);
    if is_reported {
        outlet.put(done);
    }
    Some(Step::consumed_if(consumed))
}
