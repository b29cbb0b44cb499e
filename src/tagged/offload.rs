//! Keeps the card's list a copy of some of the oldest receives, and the card's count in step.
//!
//! An entry that is added while the card has counted more unexpected messages than software has
//! reported cannot match until the two counts agree. So an unexpected message may belong to a listed
//! receive, and no later message can take that receive until the first is reported. **The removal
//! of such a receive is therefore posted before any count that includes its message.**

use super::lists::{List, Slot};
use super::operation::Operations;
use super::posted::Receives;
use crate::mlx5::tm::{ListOptions, UnexpectedCount};
use crate::types::Refusal;
use crate::verbs::srq::TagList;

/// A count is reported at least this often, even while the list is empty.
const SYNC_INTERVAL: u64 = 1024;

/// The card's count has 16 bits, so arrivals pause when software's is this far past the last that
/// the card is known to have.
const MAX_UNCONFIRMED: u64 = 8192;

pub(super) struct Offload {
    list: TagList,
    pub(super) capacity: u32,
    /// The receives whose memory the list holds.
    pub(super) listed: u32,
    removals: List,
    /// The unexpected messages that have been matched in software, or put aside.
    handled: u64,
    /// The last count that was posted.
    reported: u64,
    /// The last count that the card is known to have.
    confirmed: u64,
    /// The count of the one report that may be outstanding by itself.
    syncing: Option<u64>,
    /// An addition asks for a notice this often, so that a full command queue always ends in a
    /// completion that resumes the work.
    notice_interval: u32,
    until_notice: u32,
}

impl Offload {
    pub(super) fn new(list: TagList, operations: u32) -> Self {
        Self {
            capacity: list.capacity(),
            list,
            listed: 0,
            removals: List::default(),
            handled: 0,
            reported: 0,
            confirmed: 0,
            syncing: None,
            notice_interval: operations / 4,
            until_notice: 0,
        }
    }

    /// Called for each unexpected message. Any removal that it causes is queued before the next `tend`.
    pub(super) fn count_unexpected(&mut self) {
        self.handled += 1;
    }

    pub(super) fn confirm(&mut self) {
        self.confirmed = self.syncing.take().unwrap_or(self.confirmed);
    }

    pub(super) fn allows_arrivals(&self) -> bool {
        self.handled - self.confirmed < MAX_UNCONFIRMED
    }

    pub(super) fn queue_removal(&mut self, operations: &mut Operations, slot: Slot) {
        operations.slab[slot].to_remove = true;
        operations.work.push(&mut self.removals, slot);
    }

    pub(super) fn forget_removal(&mut self, operations: &mut Operations, slot: Slot) {
        if std::mem::take(&mut operations.slab[slot].to_remove) {
            operations.work.remove(&mut self.removals, slot);
        }
    }

    /// Notes that the list no longer holds a receive's memory.
    pub(super) fn unlist(&mut self, operations: &mut Operations, slot: Slot) {
        self.forget_removal(operations, slot);
        self.listed -= u32::from(operations.slab[slot].entry.take().is_some());
    }

    fn count(&self) -> UnexpectedCount {
        UnexpectedCount::new(self.handled as u16)
    }

    /// Posts what is due, as far as the command queue has room.
    #[inline(always)]
    pub(super) fn tend(&mut self, operations: &mut Operations, receives: &mut Receives) {
        if self.removals.is_empty() || self.post_removals(operations).is_ok() {
            self.post_additions(operations, receives);
            self.post_report();
        }
    }

    #[inline(never)]
    fn post_removals(&mut self, operations: &mut Operations) -> Result<(), Refusal> {
        while let Some(slot) = self.removals.first() {
            let entry = operations.slab[slot].entry.expect("a listed receive");
            match self.list.remove(Slot::NO_ID, entry) {
                // The receive's own completion is on its way.
                Ok(()) | Err(Refusal::StaleTag) => self.forget_removal(operations, slot),
                Err(refusal) => return Err(refusal),
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn post_additions(&mut self, operations: &mut Operations, receives: &mut Receives) {
        while self.listed < self.capacity
            && let Some(slot) = receives.next_for_card(&mut operations.slab)
        {
            let receive = &mut operations.slab[slot];
            let (pattern, span) = (receive.posted.pattern, &mut receive.outcome.span);
            let options = ListOptions {
                signalled: self.until_notice == 0,
                handled: Some(self.count()),
            };
            let target = span.lend(span.len());
            match (self.list).add_with(slot.id(), pattern.tag, pattern.mask, target, options) {
                Ok(entry) => receive.entry = Some(entry),
                Err(refused) => return span.restore(refused.buffer),
            }
            receives.mark_listed(&mut operations.slab, slot);
            self.listed += 1;
            self.reported = self.handled;
            self.until_notice = (self.until_notice.checked_sub(1)).unwrap_or(self.notice_interval);
        }
    }

    #[inline(always)]
    fn post_report(&mut self) {
        let may_lie_dormant = self.listed != 0 && self.reported != self.handled;
        let due = may_lie_dormant || self.handled - self.confirmed >= SYNC_INTERVAL;
        if due && self.syncing.is_none() {
            self.sync();
        }
    }

    #[inline(never)]
    fn sync(&mut self) {
        if self.list.sync(Slot::NO_ID, self.count()).is_ok() {
            self.reported = self.handled;
            self.syncing = Some(self.handled);
        }
    }
}
