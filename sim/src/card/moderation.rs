//! Interrupt moderation: holding a completion event back until more completions have come.
//!
//! The period runs from the first completion that is held, which is the latest that a real card may
//! raise the event. Completions themselves are never delayed.

use std::time::Duration;

use super::cq::ArmRequest;
use super::error::{Result, require};
use super::{CqNumber, Network};

/// When an armed completion queue raises its event. A zero in either field means at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moderation {
    /// After this many completions...
    pub count: u16,
    /// ...or this many microseconds, whichever comes first.
    pub period: u16,
}

impl Moderation {
    /// The longest period, in microseconds.
    pub const MAX_PERIOD: u16 = 0xfff;
}

/// An event that is due, and waits.
#[derive(Clone, Copy)]
pub(super) struct HeldEvent {
    request: ArmRequest,
    until: Duration,
}

impl Network {
    /// Changes a queue's moderation. An event that is being held keeps its deadline.
    pub fn moderate_cq(&mut self, cq: CqNumber, moderation: Moderation) -> Result<()> {
        require(
            moderation.period <= Moderation::MAX_PERIOD,
            "moderation period",
        )?;
        self.cqs.get_mut(cq)?.moderation = moderation;
        Ok(())
    }

    /// Raises the event that answers `request`, now or when the queue's moderation allows.
    pub(super) fn notify_moderated(&mut self, number: CqNumber, request: ArmRequest) {
        let now = self.time();
        let cq = &mut self.cqs[number];
        let Moderation { count, period } = cq.moderation;
        if period == 0 || cq.completions_since(request) >= count.into() {
            self.notify(number, request);
        } else if cq.held.is_none() {
            let until = now.saturating_add(Duration::from_micros(period.into()));
            cq.held = Some(HeldEvent { request, until });
            self.held_events.insert((until, number));
        }
    }

    pub(super) fn forget_held_event(&mut self, number: CqNumber) {
        if let Some(held) = self.cqs[number].held.take() {
            self.held_events.remove(&(held.until, number));
        }
    }

    /// Raises the events whose period has run out.
    pub(super) fn raise_held_events(&mut self) {
        while let Some(&(until, number)) = self.held_events.first()
            && until <= self.time()
            && let Some(held) = self.cqs[number].held
        {
            self.notify(number, held.request);
        }
    }
}
