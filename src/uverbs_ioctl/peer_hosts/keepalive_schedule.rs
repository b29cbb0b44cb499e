//! When a host's peers that have no marker get a keep-alive.
//!
//! A keep-alive that meets an outage fails its connection. So one that is due waits for the host's next
//! answer to a probe, and follows that as closely as it can. Only rounds in which the host has a turn count.

use super::ROUNDS_PER_TIMEOUT;

/// Spaces the keep-alives of a caller that is often away.
const FEWEST_ROUNDS_APART: u32 = ROUNDS_PER_TIMEOUT;
/// A restart can fit between two probes, so there is a keep-alive this often though all are answered.
const MOST_ROUNDS_APART: u32 = 4 * ROUNDS_PER_TIMEOUT;
/// A host that is silent for this long has been given up, so after that it is ours that cannot ask.
const MOST_ROUNDS_HELD: u32 = 3 * ROUNDS_PER_TIMEOUT;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Next {
    NotDue,
    AwaitsAnswer { rounds: u32 },
    Ready,
}

#[derive(Debug)]
pub(super) struct KeepaliveSchedule {
    /// Since the last keep-alive.
    rounds: u32,
    /// In that time the host has failed to answer, or a round was missed.
    is_unwatched: bool,
    next: Next,
}

impl KeepaliveSchedule {
    pub(super) fn new() -> Self {
        Self {
            rounds: FEWEST_ROUNDS_APART,
            is_unwatched: false,
            next: Next::NotDue,
        }
    }

    pub(super) fn note_missed_round(&mut self) {
        self.is_unwatched = true;
    }

    pub(super) fn end_round(&mut self, has_answered: bool) {
        if let Next::AwaitsAnswer { rounds } = self.next {
            self.next = match rounds + 1 {
                MOST_ROUNDS_HELD => Next::Ready,
                rounds => Next::AwaitsAnswer { rounds },
            };
            return;
        }
        self.rounds += 1;
        self.is_unwatched |= !has_answered;
        let is_back = self.is_unwatched && has_answered && self.rounds >= FEWEST_ROUNDS_APART;
        if is_back || self.rounds >= MOST_ROUNDS_APART {
            (self.rounds, self.next) = (0, Next::AwaitsAnswer { rounds: 0 });
        }
    }

    pub(super) fn awaits_answer(&self) -> bool {
        matches!(self.next, Next::AwaitsAnswer { .. })
    }

    pub(super) fn note_answer(&mut self) {
        if self.awaits_answer() {
            self.next = Next::Ready;
        }
    }

    /// Says once that the time for a keep-alive has come.
    pub(super) fn take_ready(&mut self) -> bool {
        let is_ready = self.next == Next::Ready;
        if is_ready {
            (self.next, self.is_unwatched) = (Next::NotDue, false);
        }
        is_ready
    }
}
