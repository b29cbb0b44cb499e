//! The life of a peer: creation, connection and removal.

use std::num::NonZeroU32;

use super::address::{PeerAddress, PeerTerms};
use super::credits::{Account, Allowance};
use super::endpoint::TagEndpoint;
use super::engine::UNTHROTTLED;
use super::event::PeerFault;
use super::health::after;
use super::lists::List;
use super::outbox::{MAX_INLINE, Outbox};
use super::peer::{Contact, Peer, PeerId, State};
use crate::types::{Access, Error, Result};
use crate::verbs::qp::{QpHandle, QpOptions};
use crate::verbs::waiting::Deadline;

const CREATE: &str = "create a tag peer";
const CONNECT: &str = "connect a tag peer";

impl TagEndpoint {
    /// Creates the two queue pairs for one more peer. Exchange its [`address`](Self::address) for the
    /// peer's, and [`connect`](Self::connect).
    ///
    /// A removed peer counts against [`TagOptions::peers`](field@super::TagOptions::peers) until
    /// the card has given its requests back.
    pub fn create_peer(&mut self) -> Result<PeerId> {
        self.engine
            .failure
            .as_deref()
            .cloned()
            .map_or(Ok(()), Err)?;
        self.part_with_peers();
        self.free_removed_peers();
        // No completion of a destroyed queue pair may remain when its number is used again.
        self.catch_up();
        let (engine, cq) = (&mut self.engine, &self.cq);
        let (domain, options) = (&engine.domain, &engine.options);
        let peers = engine.peers.len() + 1;
        Error::check_limit(CREATE, "the number of peers", peers, options.peers)?;
        engine.windows.make_in_advance()?;
        let id = engine.peers.insert(|id| {
            let shared = QpOptions::default()
                .srq(&self.inbox.srq)
                .context(id.context())
                .connection(options.connection.clone())
                .access(options.connection.access | Access::REMOTE_READ);
            let receiving = domain.create_qp(&shared.clone().send_depth(0), cq, cq)?;
            let sending = QpOptions {
                send_depth: options.queue_depth(),
                max_inline: MAX_INLINE as u32,
                binds_windows: true,
                ..shared
            };
            let (sending, _) = domain.create_qp(&sending, cq, cq)?.split();
            Ok(Peer {
                id,
                state: State::Created,
                outbox: Outbox::new(sending, options.queue_depth()),
                receiving: receiving.handle(),
                eager_limit: options.eager_limit,
                allowance: Allowance::default(),
                account: Account::new(&engine.budget),
                contact: Contact::Never,
                connects_by: Deadline::NEVER,
                unserved: true,
                undelivered: false,
                unconfirmed_fin: false,
                held_back: false,
                reported_use: None,
                hold_notice: None,
                end_notice: None,
                queued: List::default(),
                offered: List::default(),
                expected: List::default(),
                matched: List::default(),
                replies: List::default(),
            })
        })?;
        // A foreign peer is no longer alone, so it must not hold up the buffers.
        engine.throttle = UNTHROTTLED;
        self.refill();
        Ok(id)
    }

    pub(super) fn peer(&self, operation: &'static str, id: PeerId) -> Result<&Peer> {
        self.engine.peers.get(id).ok_or_else(|| {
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
            eager_limit: self.engine.options.eager_limit,
            credits: NonZeroU32::new(self.engine.options.credits),
        }
    }

    /// What the other side needs in order to [`connect`](Self::connect) to this peer's queue pairs.
    pub fn address(&self, peer: PeerId) -> Result<PeerAddress> {
        let peer = self.peer("describe a tag peer", peer)?;
        Ok(PeerAddress {
            sending: peer.outbox.endpoint()?,
            receiving: peer.receiving.endpoint()?,
            terms: self.terms(),
        })
    }

    /// Connects a new peer to the other side's [`address`](Self::address). As with any queue pair,
    /// send only once the other side has connected too.
    pub fn connect(&mut self, peer: PeerId, remote: &PeerAddress) -> Result<()> {
        let local = self.new_peer(peer)?;
        local.receiving.connect(&remote.sending)?;
        local.outbox.connect(&remote.receiving)?;
        self.start(peer, remote.terms)
    }

    /// A peer's sending and receiving queue pairs, for connecting them by other means before
    /// [`start`](Self::start). Both must allow remote reads. For a foreign peer that has one queue
    /// pair, connect the sending one alone.
    pub fn queue_pairs(&self, peer: PeerId) -> Result<(&QpHandle, &QpHandle)> {
        let peer = self.peer("get a tag peer's QPs", peer)?;
        Ok((&peer.outbox, &peer.receiving))
    }

    /// Starts a new peer on the other side's [`terms`](Self::terms). Its
    /// [`queue_pairs`](Self::queue_pairs) must be connected before the next send or poll.
    pub fn start(&mut self, peer: PeerId, remote: PeerTerms) -> Result<()> {
        self.new_peer(peer)?;
        let engine = &mut self.engine;
        let local = &mut engine.peers[peer.slot()];
        local.state = State::Connected;
        local.connects_by = after(&engine.domain, engine.options.connect_timeout);
        local.eager_limit = local.eager_limit.min(remote.eager_limit);
        local.allowance = Allowance::new(remote);
        local.account.agree(remote, &engine.budget);
        engine.balance(peer.slot());
        Ok(())
    }

    /// The longest message that goes to `peer` without a rendezvous.
    pub fn eager_limit(&self, peer: PeerId) -> Result<u32> {
        Ok(self.peer("get a tag peer's eager limit", peer)?.eager_limit)
    }

    /// Ends the connection to a peer at once. Its pending operations fail, and
    /// [`Event::PeerFailed`](super::Event::PeerFailed) follows them.
    /// [`close_peer`](Self::close_peer) first lets them end.
    pub fn disconnect(&mut self, peer: PeerId) -> Result<()> {
        self.peer("disconnect a tag peer", peer)?;
        self.engine.fail_peer(peer.slot(), PeerFault::Disconnected);
        self.catch_up();
        self.tend();
        Ok(())
    }

    /// Disconnects a peer, **discards its waiting messages**, and forgets it. Its pending
    /// operations still complete, but no event reports its end.
    pub fn remove_peer(&mut self, peer: PeerId) -> Result<()> {
        self.disconnect(peer)?;
        self.engine.remove(peer.slot());
        self.free_removed_peers();
        Ok(())
    }

    pub(super) fn free_removed_peers(&mut self) {
        if self.engine.removed != 0 {
            self.catch_up();
            self.engine.free_removed();
        }
    }
}
