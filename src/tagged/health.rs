//! Sleeping, and finding what no completion reports: a removed card, a dead peer, a dropped link.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::endpoint::TagEndpoint;
use super::engine::Engine;
use super::event::{Event, PeerFault};
use super::options::TagOptions;
use super::peer::{Contact, PeerId};
use crate::os::lock;
use crate::types::{Error, Result};
use crate::verbs::ProtectionDomain;
use crate::verbs::cq::Wake;
use crate::verbs::waiting::{Deadline, FOREVER, Sources, Waitable, block};

/// The bounds on the time between the health checks that waits make by themselves.
const CHECK_INTERVAL: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));

/// What becomes of a peer whose [`PeerTie`] is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Parting {
    /// The caller has never had it, so nobody else would free its place.
    Remove,
    Disconnect,
}

type Partings = Mutex<Vec<(PeerId, Parting)>>;

/// Ends a peer when its link is dropped, on whichever thread. The endpoint sees to that at its next
/// health check, or when it creates a peer.
#[derive(Debug)]
pub(crate) struct PeerTie {
    pub(crate) peer: PeerId,
    pub(crate) parting: Parting,
    endpoint: Weak<Partings>,
}

impl Drop for PeerTie {
    fn drop(&mut self) {
        if let Some(partings) = self.endpoint.upgrade() {
            lock(&partings).push((self.peer, self.parting));
        }
    }
}

/// The work that is done by the clock.
pub(super) struct Rounds {
    next_check: Deadline,
    /// Whether the descriptor's timer has been set for that.
    is_timer_set: bool,
    next_keepalive: Deadline,
    partings: Arc<Partings>,
}

pub(super) fn is_card_failure(verdict: &Result<()>) -> bool {
    matches!(
        verdict,
        Err(Error::DeviceRemoved { .. } | Error::CqFailed(_))
    )
}

pub(super) fn after(domain: &ProtectionDomain, time: Duration) -> Deadline {
    Deadline::after(domain.context().timebase(), time)
}

impl Rounds {
    pub(super) fn new(domain: &ProtectionDomain, options: &TagOptions) -> Self {
        Self {
            next_check: Self::next_check(domain, options),
            is_timer_set: false,
            next_keepalive: Self::next_keepalive(domain, options),
            partings: Arc::default(),
        }
    }

    fn next_keepalive(domain: &ProtectionDomain, options: &TagOptions) -> Deadline {
        after(domain, options.keepalive.unwrap_or(FOREVER))
    }

    fn next_check(domain: &ProtectionDomain, options: &TagOptions) -> Deadline {
        let (shortest, longest) = CHECK_INTERVAL;
        let period = options.keepalive.unwrap_or(FOREVER);
        after(domain, period.clamp(shortest, longest))
    }
}

impl TagEndpoint {
    pub(crate) fn tie(&self, peer: PeerId) -> PeerTie {
        PeerTie {
            peer,
            parting: Parting::Remove,
            endpoint: Arc::downgrade(&self.rounds.partings),
        }
    }

    /// Lets the keep-alive test a peer that has sent nothing, since its handshake is over.
    pub(crate) fn note_connected(&mut self, peer: PeerId) {
        if let Some(peer) = self.engine.peers.get_mut(peer) {
            peer.contact = Contact::Recent;
        }
    }

    /// Ends the peers whose links have been dropped.
    pub(super) fn part_with_peers(&mut self) {
        let partings = std::mem::take(&mut *lock(&self.rounds.partings));
        for (peer, parting) in partings {
            self.part_with(peer, parting);
        }
    }

    pub(crate) fn part_with(&mut self, peer: PeerId, parting: Parting) {
        // Either fails only if the peer has been removed already.
        let _ = match parting {
            Parting::Remove => self.remove_peer(peer),
            Parting::Disconnect => self.disconnect(peer),
        };
    }

    /// Fails if the device, the completion queue or the card's list has failed. The next polls then
    /// give back every pending operation. It makes a system call.
    ///
    /// It also looks for dead peers among those that something waits for, and frees removed ones.
    pub fn check_health(&mut self) -> Result<()> {
        let verdict = self.cq.check_health();
        self.follow_verdict(&verdict);
        self.part_with_peers();
        self.free_removed_peers();
        let Self { engine, rounds, .. } = self;
        if rounds.next_keepalive.has_passed() {
            rounds.next_keepalive = Rounds::next_keepalive(&engine.domain, &engine.options);
            engine.test_connections();
        }
        rounds.next_check = Rounds::next_check(&engine.domain, &engine.options);
        rounds.is_timer_set = false;
        engine.failure.as_deref().cloned().map_or(verdict, Err)
    }

    /// Stops the endpoint if the card has failed, and tries again to stop the peers that have.
    fn follow_verdict(&mut self, verdict: &Result<()>) {
        let card_failed = is_card_failure(verdict);
        if let (true, Err(error)) = (card_failed, verdict) {
            self.catch_up();
            self.engine.halt(error.clone());
            // What the last completions caused to be posted comes back only through another check.
            let _ = self.cq.check_health();
            self.catch_up();
        }
        self.engine.wind_down_peers(card_failed);
        if !self.engine.stopping.is_empty() {
            self.catch_up();
        }
    }

    /// Clears the descriptor, and asks for it to become readable when there is something to poll.
    ///
    /// For an event loop: arm, **then** poll until there is no event, then sleep on the descriptor.
    /// Any other call may make an event without a wake-up, so poll after those too.
    ///
    /// The descriptor also becomes readable when a [health check](Self::check_health) is due, at
    /// least once a second, and this call then makes it. It fails if the device has been removed, or
    /// once a failed endpoint has given back every operation.
    pub fn arm(&mut self) -> Result<()> {
        self.cq.arm(Wake::Any)?;
        self.check_health_if_due();
        let is_stepped = self.engine.domain.context().timebase().is_stepped();
        // No descriptor can follow a stepped fabric's clock.
        if !std::mem::replace(&mut self.rounds.is_timer_set, true) && !is_stepped {
            self.descriptor.wake_in(self.rounds.next_check.left());
        }
        self.final_failure()
    }

    /// A failure stays, for `final_failure` to report.
    #[inline]
    fn check_health_if_due(&mut self) {
        if self.rounds.next_check.has_passed() {
            let _ = self.check_health();
        }
    }

    fn final_failure(&self) -> Result<()> {
        match self.engine.failure.as_deref() {
            // Until then, requests that are being flushed still have events to come.
            Some(error) if self.engine.operations.is_empty() => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Sleeps until there is an event. Busy or idle, it checks the endpoint's health by itself, and
    /// after a failure it gives back every pending operation before it fails.
    pub fn wait(&mut self) -> Result<Event> {
        self.wait_timeout(FOREVER)
    }

    /// As [`wait`](Self::wait), but fails with [`Error::TimedOut`] once `timeout` has passed.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Event> {
        block(self, timeout)
    }

    /// As [`wait`](Self::wait), for a tokio runtime with I/O and time enabled.
    ///
    /// It is cancel safe: an event stays in the endpoint until the future returns it.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&mut self) -> Result<Event> {
        crate::verbs::waiting::suspend(self, FOREVER).await
    }

    /// One attempt of any wait. After `Ok(None)`, the endpoint's sources announce progress.
    pub(super) fn attempt_with<T>(
        &mut self,
        mut look: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<Option<T>> {
        // A busy endpoint never sleeps, so this goes by the clock.
        self.check_health_if_due();
        if let Some(found) = look(self) {
            return Ok(Some(found));
        }
        let verdict = self.cq.prepare_to_sleep();
        if verdict.is_err() {
            self.follow_verdict(&verdict);
        }
        if let Some(found) = look(self) {
            return Ok(Some(found));
        }
        verdict?;
        self.final_failure().map(|()| None)
    }
}

impl Engine {
    /// Tests the connection to each peer that something waits for, and that has no request under way.
    fn test_connections(&mut self) {
        let is_listening =
            std::mem::take(&mut self.has_probed_in_vain) || !self.receives.is_empty();
        for slot in self.peers.slots() {
            if !self.peers.at(slot).is_some_and(|peer| peer.is_connected()) {
                continue;
            }
            let peer = &mut self.peers[slot];
            let is_missed = match peer.contact {
                Contact::Never if !peer.connects_by.has_passed() => !peer.expected.is_empty(),
                Contact::Never | Contact::Silent => is_listening,
                Contact::Recent => false,
            };
            if peer.contact == Contact::Recent {
                peer.contact = Contact::Silent;
            }
            if (is_missed || peer.awaits_answer())
                && !peer.outbox.awaits_completion()
                && let Err(refusal) = peer.outbox.test_connection()
            {
                self.fail_peer(slot, PeerFault::Refused(refusal));
            }
        }
    }
}

impl Waitable for TagEndpoint {
    type Output = Event;
    const OPERATION: &'static str = "wait for a tagged message";

    fn attempt(&mut self) -> Result<Option<Event>> {
        self.attempt_with(Self::poll)
    }

    fn sources(&self) -> Sources<'_> {
        match self.engine.peers.len() {
            0 => self.cq.sources(),
            _ => self.cq.sources().or_at(&self.rounds.next_check),
        }
    }
}

/// See [`TagEndpoint::arm`].
impl AsFd for TagEndpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
