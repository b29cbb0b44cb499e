//! When the QPs of a host's peers that have no marker are to be tested.
//!
//! A test that meets an outage fails its connection. So one that is *due* waits for the host's next
//! answer to a probe, and follows that as closely as it can.

use super::ROUNDS_PER_TIMEOUT;

/// Spaces the tests of a caller that is often away.
const FEWEST_TURNS_APART: u32 = ROUNDS_PER_TIMEOUT;
/// A restart can fit between two probes, so there is a test this often though all are answered.
const MOST_TURNS_APART: u32 = 4 * ROUNDS_PER_TIMEOUT;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum NextTest {
    NotDue,
    AwaitsAnswer,
    Ready,
}

#[derive(Debug)]
pub(super) struct TestSchedule {
    /// Since a test last became due.
    turns: u32,
    /// In that time the host has failed to answer, or has not been asked for a while.
    is_unwatched: bool,
    next: NextTest,
}

impl TestSchedule {
    pub(super) fn new() -> Self {
        Self {
            turns: FEWEST_TURNS_APART,
            is_unwatched: false,
            next: NextTest::NotDue,
        }
    }

    pub(super) fn note_unwatched(&mut self) {
        self.is_unwatched = true;
    }

    pub(super) fn take_turn(&mut self, has_answered: bool) {
        self.turns = self.turns.saturating_add(1);
        let spacing = match self.is_unwatched {
            true => FEWEST_TURNS_APART,
            false => MOST_TURNS_APART,
        };
        if !has_answered {
            (self.is_unwatched, self.next) = (true, NextTest::NotDue);
        } else if self.turns >= spacing {
            (self.turns, self.is_unwatched, self.next) = (0, false, NextTest::AwaitsAnswer);
        }
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.next == NextTest::AwaitsAnswer
    }

    pub(super) fn note_answer(&mut self) {
        if self.awaits_answer() {
            self.next = NextTest::Ready;
        }
    }

    /// Says once that the time for a test has come.
    pub(super) fn take_ready(&mut self) -> bool {
        let is_ready = self.next == NextTest::Ready;
        if is_ready {
            self.next = NextTest::NotDue;
        }
        is_ready
    }
}
