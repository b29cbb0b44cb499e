//! Ending connections after what was sent on them has arrived.

use std::time::Duration;

use super::endpoint::TagEndpoint;
use super::engine::Engine;
use super::event::PeerFault;
use super::lists::Slot;
use super::peer::{Peer, PeerId};
use crate::types::{Error, Result};
use crate::verbs::waiting::{Sources, Waitable, block};

/// A wait for one peer, or for all, to have nothing under way.
struct Closing<'a> {
    endpoint: &'a mut TagEndpoint,
    only: Option<Slot>,
    /// The peers that were busy at the last look at all of them. The next is due once each has been
    /// seen idle, so that a wake-up does not cost a visit to every peer.
    busy: Vec<Slot>,
}

impl TagEndpoint {
    /// Disconnects every peer once all that was sent has arrived: the sends, the injected messages,
    /// and the FINs of the receives that messages have taken. A rendezvous has arrived when the peer
    /// has received it, so that peer must go on polling.
    ///
    /// The events stay to be polled, and waiting messages to be received. It fails with
    /// [`Error::Undelivered`] if a peer has failed with something under way, and with
    /// [`Error::TimedOut`], having disconnected nobody, once `timeout` has passed.
    #[doc(alias = "ucp_worker_flush")]
    pub fn close(&mut self, timeout: Duration) -> Result<()> {
        block(&mut self.closing(None)?, timeout)
    }

    /// As [`close`](Self::close), for one peer.
    #[doc(alias = "ucp_ep_close")]
    pub fn close_peer(&mut self, peer: PeerId, timeout: Duration) -> Result<()> {
        block(&mut self.closing(Some(peer))?, timeout)
    }

    /// As [`close`](Self::close), for a tokio runtime with I/O and time enabled. Dropping the future
    /// leaves the endpoint as a time-out does.
    #[cfg(feature = "tokio")]
    pub async fn close_async(&mut self, timeout: Duration) -> Result<()> {
        crate::verbs::waiting::suspend(&mut self.closing(None)?, timeout).await
    }

    /// As [`close_async`](Self::close_async), for one peer.
    #[cfg(feature = "tokio")]
    pub async fn close_peer_async(&mut self, peer: PeerId, timeout: Duration) -> Result<()> {
        crate::verbs::waiting::suspend(&mut self.closing(Some(peer))?, timeout).await
    }

    fn closing(&mut self, only: Option<PeerId>) -> Result<Closing<'_>> {
        if let Some(peer) = only {
            self.peer(Closing::OPERATION, peer)?;
        }
        Ok(Closing {
            endpoint: self,
            only: only.map(PeerId::slot),
            busy: Vec::new(),
        })
    }
}

impl Waitable for Closing<'_> {
    type Output = ();
    const OPERATION: &'static str = "close a tag connection";

    fn attempt(&mut self) -> Result<Option<()>> {
        let (only, busy) = (self.only, &mut self.busy);
        let outcome = self.endpoint.attempt_with(|endpoint| {
            endpoint.catch_up();
            endpoint.engine.close_if_flushed(only, busy)
        });
        outcome?.transpose()
    }

    fn sources(&self) -> Sources<'_> {
        self.endpoint.sources()
    }
}

impl Engine {
    fn close_if_flushed(&mut self, only: Option<Slot>, busy: &mut Vec<Slot>) -> Option<Result<()>> {
        let is_idle = |slot: &mut Slot| self.peers.at(*slot).is_none_or(Peer::is_idle);
        while busy.pop_if(is_idle).is_some() {}
        if !busy.is_empty() {
            return None;
        }
        let is_wanted = |&slot: &Slot| self.peers.at(slot).is_some_and(|it| !it.is_removed());
        let slots: Vec<_> = match only {
            Some(slot) => [slot].into_iter().filter(is_wanted).collect(),
            None => self.peers.slots().filter(is_wanted).collect(),
        };
        busy.extend(slots.iter().filter(|&&slot| !self.flush(slot)));
        if !busy.is_empty() {
            return None;
        }
        let mut outcome = Ok(());
        for slot in slots {
            let error = self.fail_peer(slot, PeerFault::Disconnected);
            if self.peers[slot].undelivered {
                outcome = outcome.and(Err(Error::Undelivered {
                    reason: error.to_string(),
                }));
            }
        }
        Some(outcome)
    }

    /// Says whether the fate of all that was sent to a peer is known, and if not, sees to it that
    /// a completion will tell.
    fn flush(&mut self, slot: Slot) -> bool {
        let peer = &mut self.peers[slot];
        if !peer.is_idle() {
            return false;
        }
        let posted = if !peer.is_connected() {
            return true;
        } else if std::mem::take(&mut peer.unconfirmed_fin) {
            // The card's FINs have no completion, so give them a round trip's lead.
            peer.outbox.test_connection()
        } else if peer.outbox.ends_in_silence() {
            peer.outbox.break_silence()
        } else {
            return true;
        };
        if let Err(refusal) = posted {
            self.fail_peer(slot, PeerFault::Refused(refusal));
        }
        self.peers[slot].is_idle()
    }
}
