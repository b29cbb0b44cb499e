//! The cards of one server, and the lock and the clock that they share.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::administrator::Administrator;
use super::function::Function;
use super::layout::Layout;
use super::layout::mad::Mad;
use crate::card::{CardId, CommandError, Event, EventKind, Network, Profile, Violation};

/// A driver that breaks a rule in a loop must not exhaust our memory.
const MAX_VIOLATIONS: usize = 1000;

/// Retries that are due sooner wait this long. A sender may retry every 10 µs for ever, which would
/// otherwise take a core from the guest that has to post the receive.
const SHORTEST_NAP: Duration = Duration::from_millis(1);

pub struct Host {
    state: Mutex<State>,
    timer: Condvar,
    start: Instant,
}

struct State {
    network: Network,
    functions: Vec<Function>,
    administrator: Administrator,
    violations: Vec<Violation>,
    /// When the timer thread will wake by itself.
    alarm: Option<Duration>,
    stopped: bool,
}

impl Host {
    pub fn new(profiles: Vec<Profile>) -> Result<Self, CommandError> {
        let mut network = Network::new(0);
        network.rest_numbers();
        let functions = profiles
            .into_iter()
            .map(|profile| Function::new(&mut network, profile));
        let functions: Vec<_> = functions.collect::<Result<_, _>>()?;
        // Two cards are cabled back to back. More need a switch.
        if let [one, other] = &functions[..]
            && let (one, other) = (one.firmware.card, other.firmware.card)
            && network.profile(one)?.link == network.profile(other)?.link
        {
            network.cable(one, other);
        }
        let state = State {
            functions,
            network,
            administrator: Administrator::default(),
            violations: Vec::new(),
            alarm: None,
            stopped: false,
        };
        Ok(Self {
            state: Mutex::new(state),
            timer: Condvar::new(),
            start: Instant::now(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets the guest act on a card, and does all the work that follows before the guest goes on.
    /// Gives `None` once the server has stopped.
    pub fn access<T>(
        &self,
        card: CardId,
        act: impl FnOnce(&mut Function, &mut Network) -> T,
    ) -> Option<T> {
        let state = &mut *self.lock();
        if state.stopped {
            return None;
        }
        state.network.set_time(self.start.elapsed());
        let result = act(&mut state.functions[card.0 as usize], &mut state.network);
        state.settle();
        if let Some(deadline) = state.network.next_deadline()
            && state.alarm.is_none_or(|alarm| deadline < alarm)
        {
            state.alarm = Some(deadline);
            self.timer.notify_one();
        }
        Some(result)
    }

    /// Runs retries and other timed work until the server stops, and sleeps in between.
    pub fn keep_time(&self) {
        let mut state = self.lock();
        while !state.stopped {
            state.network.set_time(self.start.elapsed());
            state.settle();
            state.alarm = state.network.next_deadline();
            let nap = state.alarm.map_or(Duration::MAX, |alarm| {
                alarm.saturating_sub(state.network.time())
            });
            state = self
                .timer
                .wait_timeout(state, nap.max(SHORTEST_NAP))
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
    }

    pub fn stop(&self) {
        self.lock().stopped = true;
        self.timer.notify_one();
    }

    pub fn violations(&self) -> Vec<Violation> {
        self.lock().violations.clone()
    }
}

impl State {
    fn settle(&mut self) {
        self.network.run_until_idle();
        while let Some(Event { card, kind }) = self.network.take_event() {
            if let EventKind::SubnetRequest(request) = kind {
                self.administer(card, &request);
                self.network.run_until_idle();
            } else {
                self.functions[card.0 as usize].firmware.report(&kind);
            }
        }
        self.violations.extend(self.network.take_violations());
        self.violations.truncate(MAX_VIOLATIONS);
    }

    fn administer(&mut self, card: CardId, request: &[u8]) {
        let network = &self.network;
        let lid_of = |gid| {
            let mut cards = self.functions.iter().map(|function| function.firmware.card);
            let owner =
                cards.find(|card| network.gid(*card, 0).is_some_and(|entry| entry.gid == gid))?;
            network.port(owner).ok().map(|port| port.lid)
        };
        if let Some(response) =
            Mad::parse(request).and_then(|request| self.administrator.answer(&request, lid_of))
        {
            self.network
                .answer_from_subnet_manager(card, response.bytes());
        }
    }
}
