//! Flow control between two of our endpoints.
//!
//! A credit lets a peer send one message. The sender only counts them. The receiver does the rest:
//! it sets aside room for the largest message behind each credit that is out, charges a message
//! that has to wait by its real size, and grants new credits whenever it can cover them. Room comes
//! from the peer's own share first, and then from a common reserve.

use super::address::PeerTerms;
use super::event::PeerFault;
use super::options::TagOptions;

/// The count of a side that keeps none. It never runs out.
const UNLIMITED: u64 = u64::MAX;

/// The sender's side: what the peer lets us send.
#[derive(Default)]
pub(super) struct Allowance {
    left: u64,
    /// What the peer granted at the start. It is zero for a foreign peer.
    window: u64,
}

impl Allowance {
    pub(super) fn new(terms: PeerTerms) -> Self {
        let window = terms.credits.map(|credits| credits.get().into());
        Self {
            left: window.unwrap_or(UNLIMITED),
            window: window.unwrap_or(0),
        }
    }

    #[inline(always)]
    pub(super) fn is_spent(&self) -> bool {
        self.left == 0
    }

    #[inline(always)]
    pub(super) fn spend(&mut self) {
        self.left -= 1;
    }

    pub(super) fn regain(&mut self, count: u32) -> Result<(), PeerFault> {
        if count == 0 || u64::from(count) > self.window.saturating_sub(self.left) {
            return Err(PeerFault::Credits);
        }
        self.left += u64::from(count);
        Ok(())
    }
}

/// The room for waiting messages, in [blocks](super::store::BLOCK).
pub(super) struct Budget {
    /// The most credits that a peer has at once.
    window: u64,
    /// What the largest message takes.
    largest: u64,
    /// What each peer can count on: a window of the largest messages.
    share: u64,
    /// What is left to borrow.
    reserve: u64,
}

impl Budget {
    pub(super) fn new(options: &TagOptions) -> Self {
        let (window, largest) = (options.credits.into(), options.largest_message_blocks());
        Self {
            window,
            largest,
            share: window * largest,
            reserve: options.borrowable_blocks(),
        }
    }
}

/// The receiver's side: what a peer may still send, and what its messages take here.
pub(super) struct Account {
    /// The peer's credits, counting those of messages that are on their way.
    credits: u64,
    /// Credits go back once no more than this many are out.
    low_water: u64,
    /// False for a foreign peer, and for any until its terms are known.
    keeps_credits: bool,
    /// The blocks of its messages in the store.
    used: u64,
    /// Its loan from the reserve, which covers what `used` and `credits` need beyond its share.
    borrowed: u64,
}

impl Account {
    pub(super) fn new(budget: &Budget) -> Self {
        Self {
            credits: UNLIMITED,
            low_water: budget.window / 2,
            keeps_credits: false,
            used: 0,
            borrowed: 0,
        }
    }

    /// Starts to count the peer's credits, less those of the messages that came ahead of its terms.
    pub(super) fn agree(&mut self, terms: PeerTerms, budget: &Budget) {
        if terms.credits.is_some() {
            self.keeps_credits = true;
            self.credits = budget.window.saturating_sub(UNLIMITED - self.credits);
        }
    }

    #[inline(always)]
    pub(super) fn keeps_credits(&self) -> bool {
        self.keeps_credits
    }

    #[inline(always)]
    pub(super) fn used(&self) -> u64 {
        self.used
    }

    #[inline(always)]
    pub(super) fn is_low(&self) -> bool {
        self.credits <= self.low_water
    }

    #[inline(always)]
    pub(super) fn is_spent(&self) -> bool {
        self.credits == 0
    }

    /// Refuses every further message.
    pub(super) fn close(&mut self) {
        self.credits = 0;
    }

    /// Uses up a credit, of which there is one, and says whether they are low now.
    #[inline(always)]
    pub(super) fn count_arrival(&mut self) -> bool {
        self.credits -= 1;
        self.is_low()
    }

    #[inline]
    fn needed(&self, budget: &Budget) -> u64 {
        let credits = if self.keeps_credits { self.credits } else { 0 };
        self.used + credits * budget.largest
    }

    #[inline]
    fn room(&self, budget: &Budget) -> u64 {
        budget.share + self.borrowed + budget.reserve - self.needed(budget)
    }

    /// How many more of the largest messages it could be promised room for.
    pub(super) fn room_in_messages(&self, budget: &Budget) -> u64 {
        self.room(budget) / budget.largest
    }

    /// Borrows or repays, so that the loan is just what is needed.
    fn settle(&mut self, budget: &mut Budget) {
        let loan = self.needed(budget).saturating_sub(budget.share);
        budget.reserve = budget.reserve + self.borrowed - loan;
        self.borrowed = loan;
    }

    /// Charges for a message that has to wait. The credit that it spent covers it.
    #[inline(always)]
    pub(super) fn charge_credited(&mut self, blocks: u64) {
        self.used += blocks;
    }

    /// The same for any peer. One that keeps no credits may have no room.
    #[inline(always)]
    pub(super) fn charge(&mut self, blocks: u64, budget: &mut Budget) -> Result<(), PeerFault> {
        if !self.keeps_credits && blocks > self.room(budget) {
            return Err(PeerFault::Flooded);
        }
        self.charge_credited(blocks);
        if !self.keeps_credits {
            self.settle(budget);
        }
        Ok(())
    }

    /// Undoes a charge. Says whether this peer may be waiting for the room, or one that `has_starved`.
    #[inline(always)]
    pub(super) fn refund(&mut self, blocks: u64, budget: &mut Budget, has_starved: bool) -> bool {
        let repaid = blocks.min(self.borrowed);
        (self.used, self.borrowed) = (self.used - blocks, self.borrowed - repaid);
        budget.reserve += repaid;
        self.is_low() || !self.keeps_credits || (has_starved && repaid != 0)
    }

    /// Gives back what was borrowed for credits that have been spent since.
    #[inline(always)]
    pub(super) fn repay(&mut self, budget: &mut Budget) {
        if self.borrowed != 0 {
            self.settle(budget);
        }
    }

    /// The credits to send now. They go in halves of the window, but down to one at a time as room
    /// runs out, so a peer never stalls while one more message would fit.
    pub(super) fn due(&self, budget: &Budget) -> Option<u32> {
        if !(self.is_low() && self.keeps_credits) {
            return None;
        }
        let count = (budget.window - self.credits).min(self.room_in_messages(budget));
        (count >= self.credits.max(1)).then_some(count as u32)
    }

    /// Notes that the credits which were due have been sent.
    pub(super) fn grant(&mut self, count: u32, budget: &mut Budget) {
        self.credits += u64::from(count);
        self.settle(budget);
    }
}
