//! The end of a peer. It goes in steps, so that nothing which had arrived is lost, and no memory is
//! given back while the peer can reach it:
//!
//! 1. Its queue pairs are stopped.
//! 2. The CQ is emptied of what they had received, FINs included. The peer is then *quiet*.
//! 3. Once the card has given its requests back too, the windows that were open to the peer are
//!    destroyed, and what still waits for it fails.
//! 4. Its end is reported, after the receives that its messages took.

use std::mem;

use super::endpoint::TagEndpoint;
use super::engine::Engine;
use super::event::{Failed, PeerFault, TagError};
use super::health::is_card_failure;
use super::keyed::Pattern;
use super::lists::Slot;
use super::operation::Stage;
use super::peer::{Ending, Peer, Silence, State};
use crate::types::{QpAttributes, QpState, Refusal};

impl Engine {
    /// Ends the connection, unless it has ended already, and gives the first reason.
    #[cold]
    pub(super) fn fail_peer(&mut self, slot: Slot, fault: PeerFault) -> Failed {
        let peer = &mut self.peers[slot];
        if let Some(first) = peer.error() {
            return first;
        }
        let error = Failed::new(TagError::PeerFailed(fault));
        peer.unserved = true;
        peer.state = State::Ended(Ending {
            fault,
            error: error.clone(),
            silence: Silence::Running,
            is_over: false,
            removed: false,
        });
        self.stop(slot, false);
        self.review(slot);
        self.wind_down(slot);
        error
    }

    /// Stops the queue pairs of a peer that has ended, unless a failure of the card has.
    fn stop(&mut self, slot: Slot, card_failed: bool) {
        let peer = &mut self.peers[slot];
        let is_running = matches!(&peer.state, State::Ended(it) if it.silence == Silence::Running);
        if is_running
            && (card_failed || stop_queue_pairs(peer))
            && let State::Ended(ending) = &mut peer.state
        {
            ending.silence = Silence::Stopped;
            self.stopping.push(slot);
        }
    }

    /// Tries again to stop the peers that have ended, and takes them as far as they can go.
    pub(super) fn wind_down_peers(&mut self, card_failed: bool) {
        for slot in self.peers.slots() {
            if self.peers.at(slot).is_some() {
                self.stop(slot, card_failed);
                self.wind_down(slot);
            }
        }
    }

    /// The CQ has been emptied since the first `count` stopping peers stopped.
    pub(super) fn note_quiet(&mut self, count: usize) {
        for at in 0..count {
            let slot = self.stopping[at];
            if let State::Ended(ending) = &mut self.peers[slot].state {
                ending.silence = Silence::Quiet;
            }
            self.wind_down(slot);
        }
        self.stopping.drain(..count);
    }

    /// Ends those of a failed peer's operations that the card has no part in any more.
    #[cold]
    pub(super) fn wind_down(&mut self, slot: Slot) {
        let Some(error) = self.peers[slot].error() else {
            return;
        };
        while let Some(operation) = (self.operations.work).pop(&mut self.peers[slot].replies) {
            match self.operations.slab[operation].stage {
                Stage::Fetching => self.fail_receive(operation, error.clone()),
                // Only its FIN is missing.
                Stage::Acknowledging => self.end_receive(operation),
                // A send, which ends with the peer's other offers.
                _ => continue,
            }
            self.peers[slot].undelivered = true;
        }
        let peer = &mut self.peers[slot];
        // A silent request that has failed says so before this completes.
        if peer.outbox.ends_in_silence()
            && (self.failure.is_some()
                || (peer.outbox.break_silence()).is_err_and(|it| it != Refusal::Full))
        {
            peer.outbox.forget_silence();
            peer.undelivered = true;
        }
        if !peer.is_quiet() || peer.outbox.awaits_completion() {
            return;
        }
        peer.undelivered |= !peer.queued.is_empty();
        if !self.revoke_offers(slot, &error) {
            return;
        }
        while let Some(send) = (self.operations.slab).pop(&mut self.peers[slot].queued) {
            self.windows.release(&mut self.operations.slab[send].window);
            self.operations.fail_send(send, error.clone());
        }
        if !self.peers[slot].expected.is_empty() {
            while let Some(receive) = self.peers[slot].expected.first() {
                self.fail_receive(receive, error.clone());
            }
            // They may have kept later receives off the list.
            self.tend_list();
        }
        let peer = &mut self.peers[slot];
        if let State::Ended(ending) = &mut peer.state
            && peer.matched.is_empty()
            && !mem::replace(&mut ending.is_over, true)
        {
            match ending.removed {
                true => self.to_free.push(slot),
                false => {
                    peer.end_notice =
                        Some(self.operations.announce(Stage::PeerEnded, Some(peer.id)))
                }
            }
        }
    }

    /// Forgets a peer that has ended, with its waiting messages and the news of it.
    pub(super) fn remove(&mut self, slot: Slot) {
        let peer = &mut self.peers[slot];
        if let State::Ended(ending) = &mut peer.state {
            ending.removed = true;
            self.to_free.extend(ending.is_over.then_some(slot));
        }
        for notice in [peer.hold_notice.take(), peer.end_notice.take()] {
            notice.inspect(|&notice| self.operations.retract(notice));
        }
        peer.account.close();
        while self.peers[slot].account.used() != 0
            && let Some(message) = self.waiting.find(Pattern::new(0, super::ANY, Some(slot)))
        {
            self.waiting.withdraw(message);
            self.release(message, None);
        }
        self.balance(slot);
        self.removed += 1;
    }

    /// Frees the places of the removed peers that have nothing under way.
    pub(super) fn free_removed(&mut self) {
        self.removed -= self.to_free.len();
        (self.to_free.drain(..)).for_each(|slot| self.peers.remove(slot));
    }
}

/// A link or the caller may hold handles that keep the queue pairs alive, so they are stopped here.
/// Otherwise they would go on acknowledging messages, and serving reads of memory that is given back.
impl Drop for TagEndpoint {
    fn drop(&mut self) {
        let Self { engine, cq, .. } = self;
        for slot in engine.peers.slots() {
            if let Some(peer) = engine.peers.at(slot) {
                // After a failure of the card they take no command, and the health check stops them.
                let has_stopped = peer.is_quiet()
                    || stop_queue_pairs(peer)
                    || is_card_failure(&cq.check_health());
                engine.drop_offers(slot, has_stopped);
            }
        }
    }
}

/// Says whether both are in the error state now.
fn stop_queue_pairs(peer: &Peer) -> bool {
    let error = QpAttributes::for_state(QpState::Error);
    peer.outbox.modify(&error).is_ok() & peer.receiving.modify(&error).is_ok()
}
