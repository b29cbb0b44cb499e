//! The life of a peer: creation, connection, failure and removal.

use std::num::NonZeroU32;

use super::address::{PeerAddress, PeerTerms};
use super::endpoint::TagEndpoint;
use super::event::{PeerFault, TagError};
use super::lists::{List, Slot};
use super::memory::Window;
use super::operation::Stage;
use super::peer::{Credits, Ending, Peer, PeerId, State};
use super::sending::MAX_INLINE;
use crate::types::{Access, Error, QpAttributes, QpState, Result};
use crate::verbs::qp::{QpHandle, QpOptions};

const CONNECT: &str = "connect a tag peer";

impl TagEndpoint {
    /// Creates the two queue pairs for one more peer. Exchange its [`address`](Self::address) for the
    /// peer's, and [`connect`](Self::connect).
    ///
    /// A removed peer counts against [`TagOptions::peers`](field@super::TagOptions::peers) until
    /// the card has given its requests back.
    pub fn create_peer(&mut self) -> Result<PeerId> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.free_removed_peers();
        // No completion of a destroyed queue pair may remain when its number is used again.
        self.catch_up();
        if self.peers.slab.is_full() {
            let limit = u64::from(self.options.peers);
            return Err(Error::OverLimit {
                operation: "create a tag peer",
                field: "the number of peers",
                asked: limit + 1,
                limit,
            });
        }
        let (domain, cq, options) = (self.protection_domain(), &self.cq, &self.options);
        let shared = QpOptions::default()
            .srq(&self.inbox.srq)
            .connection(options.connection.clone())
            .access(options.connection.access | Access::REMOTE_READ);
        let receiving = domain.create_qp(&shared.clone().send_depth(0), cq, cq)?;
        let sending = shared
            .send_depth(options.send_depth)
            .send_segments(2)
            .max_inline(MAX_INLINE as u32);
        let (sending, _) = domain.create_qp(&sending, cq, cq)?.split();
        let serial = self.operations.new_serial();
        Ok(self.peers.insert(|slot| Peer {
            id: PeerId { slot, serial },
            state: State::Created,
            sending,
            receiving: receiving.handle(),
            room: self.options.send_depth,
            eager_limit: self.options.eager_limit,
            credits: Credits::new(self.options.credits),
            queued: List::default(),
            offered: List::default(),
            matched: List::default(),
            replies: List::default(),
        }))
    }

    fn peer(&self, operation: &'static str, id: PeerId) -> Result<&Peer> {
        self.peers.get(id).ok_or_else(|| {
            let reason = "was removed, or belongs to another endpoint";
            Error::invalid(operation, "the peer", reason)
        })
    }

    fn new_peer(&self, id: PeerId) -> Result<&Peer> {
        let peer = self.peer(CONNECT, id)?;
        let reason = match &peer.state {
            State::Created => return Ok(peer),
            State::Connected => "is connected already".into(),
            State::Ended(ending) => format!("has failed: {}", ending.fault),
        };
        Err(Error::invalid(CONNECT, "the peer", reason))
    }

    /// What this endpoint is prepared to receive from each peer.
    pub fn terms(&self) -> PeerTerms {
        PeerTerms {
            eager_limit: self.options.eager_limit,
            credits: NonZeroU32::new(self.options.credits),
        }
    }

    /// What the other side needs in order to [`connect`](Self::connect) to this peer's queue pairs.
    pub fn address(&self, peer: PeerId) -> Result<PeerAddress> {
        let peer = self.peer("describe a tag peer", peer)?;
        Ok(PeerAddress {
            sending: peer.sending.endpoint()?,
            receiving: peer.receiving.endpoint()?,
            terms: self.terms(),
        })
    }

    /// Connects a new peer to the other side's [`address`](Self::address). As with any queue pair,
    /// send only once the other side has connected too.
    pub fn connect(&mut self, peer: PeerId, remote: &PeerAddress) -> Result<()> {
        let local = self.new_peer(peer)?;
        local.receiving.connect(&remote.sending)?;
        local.sending.connect(&remote.receiving)?;
        self.start(peer, remote.terms)
    }

    /// A peer's sending and receiving queue pairs, for connecting them by other means before
    /// [`start`](Self::start). Both must allow remote reads. For a foreign peer that has one queue
    /// pair, connect the sending one alone.
    pub fn queue_pairs(&self, peer: PeerId) -> Result<(&QpHandle, &QpHandle)> {
        let peer = self.peer("get a tag peer's QPs", peer)?;
        Ok((&peer.sending, &peer.receiving))
    }

    /// Starts a new peer on the other side's [`terms`](Self::terms). Its
    /// [`queue_pairs`](Self::queue_pairs) must be connected before the next send or poll.
    pub fn start(&mut self, peer: PeerId, remote: PeerTerms) -> Result<()> {
        self.new_peer(peer)?;
        let local = &mut self.peers.slab[peer.slot];
        local.state = State::Connected;
        local.eager_limit = local.eager_limit.min(remote.eager_limit);
        local.credits.agree(remote);
        self.serve(peer.slot);
        Ok(())
    }

    /// The longest message that goes to `peer` without a rendezvous.
    pub fn eager_limit(&self, peer: PeerId) -> Result<u32> {
        Ok(self.peer("get a tag peer's eager limit", peer)?.eager_limit)
    }

    /// Ends the connection to a peer. Its pending operations fail, and
    /// [`Event::PeerFailed`](super::Event::PeerFailed) follows them.
    pub fn disconnect(&mut self, peer: PeerId) -> Result<()> {
        self.peer("disconnect a tag peer", peer)?;
        self.fail_peer(peer.slot, PeerFault::Disconnected);
        Ok(())
    }

    /// Disconnects a peer, **discards its waiting messages**, and forgets it. Its pending
    /// operations still complete, but no event reports its end.
    pub fn remove_peer(&mut self, peer: PeerId) -> Result<()> {
        self.disconnect(peer)?;
        self.peers.removed.push(peer.slot);
        if let State::Ended(ending) = &mut self.peers.slab[peer.slot].state {
            ending.removed = true;
            let operations = &mut self.operations;
            // Once it has been polled, the notice's slot may hold anything.
            if let Some(notice) = ending.notice
                && let Some(Stage::Notice(about)) = operations.slab.get(notice).map(|it| &it.stage)
                && *about == peer
            {
                operations.order.remove(&mut operations.done, notice);
                operations.slab.remove(notice);
            }
        }
        self.free_removed_peers();
        Ok(())
    }

    pub(super) fn free_removed_peers(&mut self) {
        if self.peers.removed.is_empty() {
            return;
        }
        self.catch_up();
        let discarded: Vec<_> = (self.waiting.in_order())
            .filter(|&message| (self.peers.get(self.waiting.envelope(message).peer)).is_none())
            .collect();
        for message in discarded {
            self.inbox.recycle(self.waiting.remove(message).1.buffer);
        }
        for slot in std::mem::take(&mut self.peers.removed) {
            if self.peers.slab[slot].is_idle() {
                self.peers.remove(slot);
            } else {
                self.peers.removed.push(slot);
            }
        }
        self.tend();
    }

    /// Ends the connection, unless it has ended already, and gives the first reason.
    #[cold]
    pub(super) fn fail_peer(&mut self, slot: Slot, fault: PeerFault) -> TagError {
        let peer = &mut self.peers.slab[slot];
        if let Some(first) = peer.fault() {
            return TagError::PeerFailed(first);
        }
        peer.state = State::Ended(Ending {
            fault,
            quiet: stop_queue_pairs(peer),
            notice: None,
            removed: false,
        });
        self.wind_down(slot);
        TagError::PeerFailed(fault)
    }

    /// Tries again to stop the queue pairs of failed peers, unless a failure of the card has.
    pub(super) fn wind_down_peers(&mut self, card_failed: bool) {
        for slot in self.peers.slab.slots() {
            let Some(peer) = self.peers.slab.get(slot) else {
                continue;
            };
            let State::Ended(Ending { quiet, .. }) = peer.state else {
                continue;
            };
            let quiet = quiet || card_failed || stop_queue_pairs(peer);
            if let State::Ended(ending) = &mut self.peers.slab[slot].state {
                ending.quiet = quiet;
            }
            self.wind_down(slot);
        }
    }

    /// Ends those of a failed peer's operations that the card has no part in any more.
    #[cold]
    pub(super) fn wind_down(&mut self, slot: Slot) {
        let Some(fault) = self.peers.slab[slot].fault() else {
            return;
        };
        let error = TagError::PeerFailed(fault);
        while let Some(receive) = (self.operations.work).pop(&mut self.peers.slab[slot].replies) {
            match self.operations.slab[receive].stage {
                Stage::Fetching(_) => self.fail_receive(receive, error),
                // Only its FIN is missing.
                _ => self.end_receive(receive),
            }
        }
        let (peer, operations) = (&mut self.peers.slab[slot], &mut self.operations);
        let State::Ended(ending) = &mut peer.state else {
            return;
        };
        if !ending.quiet || peer.room != self.options.send_depth {
            return;
        }
        for sends in [&mut peer.offered, &mut peer.queued] {
            while let Some(send) = operations.order.pop(sends) {
                operations.end_send(send, Err(error));
            }
        }
        if peer.matched.is_empty() && ending.notice.is_none() && !ending.removed {
            let notice = operations.begin(0, Stage::Notice(peer.id), None, Window::default());
            operations.slab[notice].completion.status = Err(error);
            operations.report(*ending.notice.insert(notice));
        }
    }
}

/// Says whether both are in the error state now.
fn stop_queue_pairs(peer: &Peer) -> bool {
    let error = QpAttributes::for_state(QpState::Error);
    peer.sending.modify(&error).is_ok() & peer.receiving.modify(&error).is_ok()
}
