//! A card's two clocks: the free-running counter, and the real-time clock of newer cards.

use super::error::{CommandError, Result};
use super::{CardId, CqNumber, Network};

const NANOS_PER_SECOND: u64 = 1_000_000_000;

impl Network {
    /// The card's free-running counter.
    pub fn clock_ticks(&self, card: CardId) -> u64 {
        let khz = self.cards[card].profile.model.clock_khz;
        (self.time().as_nanos() * u128::from(khz) / 1_000_000) as u64
    }

    /// The card's real-time clock: seconds in the high word, and nanoseconds in the low one.
    pub fn real_time(&self, card: CardId) -> u64 {
        let nanos =
            (self.time().as_nanos() as u64).wrapping_add_signed(self.cards[card].real_time_offset);
        (nanos / NANOS_PER_SECOND) << 32 | (nanos % NANOS_PER_SECOND)
    }

    /// Steps the real-time clock, and leaves the counter alone.
    pub fn step_real_time(&mut self, card: CardId, nanos: i64) {
        let offset = &mut self.cards[card].real_time_offset;
        *offset = offset.wrapping_add(nanos);
    }

    /// Stamps this queue's completions from the real-time clock.
    pub fn stamp_in_real_time(&mut self, cq: CqNumber) -> Result<()> {
        if !self.cards[self.cqs[cq].card].profile.real_time_clock {
            return Err(CommandError::Unsupported("real-time stamps"));
        }
        self.cqs[cq].real_time = true;
        Ok(())
    }

    /// The stamp of a completion that is written now.
    pub(super) fn stamp(&self, cq: CqNumber) -> u64 {
        let cq = &self.cqs[cq];
        if cq.real_time {
            self.real_time(cq.card)
        } else {
            self.clock_ticks(cq.card)
        }
    }
}
