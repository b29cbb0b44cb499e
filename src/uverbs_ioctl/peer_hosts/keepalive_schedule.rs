//! When a host's peers that have no marker get a keep-alive.
//!
//! A restart can fit between two probes, so each connection gets one now and then though all probes are
//! answered. The connections are dealt into *groups*, one for each round of that period, so that no call
//! has to wake them all. Only rounds in which the host has a turn count.
//!
//! A keep-alive that meets an outage fails its connection. So one that is due waits for the host's next
//! answer to a probe, and follows that as closely as it can.

use super::{ROUNDS_PER_TIMEOUT, Serial};

const ROUNDS_PER_PERIOD: u32 = 4 * ROUNDS_PER_TIMEOUT;
/// All groups are due after a silence or a missed round. This spaces that, for a caller that is often away.
const FEWEST_ROUNDS_APART: u32 = ROUNDS_PER_TIMEOUT;
/// A host that is silent for this long has been given up, so after that it is ours that cannot ask.
const MOST_ROUNDS_HELD: u32 = 3 * ROUNDS_PER_TIMEOUT;

/// A bit for each.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Groups(u32);

impl Groups {
    const ALL: Self = Self((1 << ROUNDS_PER_PERIOD) - 1);

    pub(super) fn contains(self, connection: Serial) -> bool {
        self.0 >> (connection.0 % u64::from(ROUNDS_PER_PERIOD)) & 1 != 0
    }
}

#[derive(Debug, Default)]
pub(super) struct KeepaliveSchedule {
    /// The number of the group whose round is next.
    next_group: u32,
    /// These wait for an answer.
    due: Groups,
    ready: Groups,
    unanswered_rounds: u32,
    /// The host has failed to answer, or a round was missed, since all groups were last due.
    is_unwatched: bool,
    rounds_until_all: u32,
}

impl KeepaliveSchedule {
    pub(super) fn note_missed_round(&mut self) {
        self.is_unwatched = true;
    }

    pub(super) fn end_round(&mut self, has_answered: bool) {
        self.due.0 |= 1 << self.next_group;
        self.next_group = (self.next_group + 1) % ROUNDS_PER_PERIOD;
        self.rounds_until_all = self.rounds_until_all.saturating_sub(1);
        if has_answered {
            self.unanswered_rounds = 0;
            if self.is_unwatched && self.rounds_until_all == 0 {
                (self.is_unwatched, self.rounds_until_all) = (false, FEWEST_ROUNDS_APART);
                self.due = Groups::ALL;
            }
        } else {
            self.is_unwatched = true;
            self.unanswered_rounds = self.unanswered_rounds.saturating_add(1);
            if self.unanswered_rounds >= MOST_ROUNDS_HELD {
                self.release_due();
            }
        }
    }

    pub(super) fn due(&self) -> Groups {
        self.due
    }

    /// For when the host has just answered.
    pub(super) fn release_due(&mut self) {
        self.ready.0 |= std::mem::take(&mut self.due).0;
    }

    /// The groups whose time has come.
    pub(super) fn take_ready(&mut self) -> Groups {
        std::mem::take(&mut self.ready)
    }
}
