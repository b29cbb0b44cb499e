//! Returning credits, and holding back the peers whose waiting messages leave no room for more.

use super::engine::{Engine, UNTHROTTLED};
use super::event::PeerFault;
use super::lists::Slot;
use super::operation::Stage;
use super::outbox::Purpose;
use super::payloads::Copied;
use super::peer::Peer;
use super::store::Contents;
use crate::mlx5::tm::{TagHeader, TagOpcode};
use crate::types::Refusal;
use crate::verbs::srq::TagSrq;

/// The tag of an untagged message whose context word returns credits.
pub(super) const CREDIT_TAG: u64 = u64::from_be_bytes(*b"m5credit");

impl Engine {
    #[inline(always)]
    pub(super) fn post_credits(&mut self, peer: Slot, count: u32) -> Result<(), Refusal> {
        let peer = &mut self.peers[peer];
        let header = TagHeader {
            opcode: TagOpcode::NoTag,
            context: count,
            tag: CREDIT_TAG,
        };
        (peer.outbox).inject(Purpose::Upkeep, Copied(header, &[]))?;
        peer.account.grant(count, &mut self.budget);
        Ok(())
    }

    /// Charges a peer for a message that goes into the store.
    #[inline(always)]
    pub(super) fn charge(&mut self, peer: Slot, contents: Contents) -> Result<(), PeerFault> {
        let account = &mut self.peers[peer].account;
        account.charge(contents.blocks(), &mut self.budget)?;
        if !account.keeps_credits() {
            self.review(peer);
        }
        Ok(())
    }

    /// Frees a stored message. An eager one first goes to `receive`, if there is one.
    pub(super) fn release(&mut self, message: Slot, receive: Option<Slot>) {
        let receive = receive.map(|slot| &mut self.operations.slab[slot]);
        let (peer, blocks) = self.waiting.store.release(message, receive);
        let has_starved = !self.starved.is_empty();
        if (self.peers[peer.slot()].account).refund(blocks, &mut self.budget, has_starved) {
            self.follow_refund(peer.slot());
        }
    }

    /// Hands out the room that a refund has made.
    #[inline(never)]
    pub(super) fn follow_refund(&mut self, peer: Slot) {
        let account = &self.peers[peer].account;
        match account.is_low() || !account.keeps_credits() {
            true => self.balance(peer),
            false => self.feed_starved(),
        }
    }

    /// Sees to a peer that is low on credits. Those that have waited for room come first.
    #[inline(never)]
    pub(super) fn balance(&mut self, peer: Slot) {
        self.peers[peer].account.repay(&mut self.budget);
        if !self.starved.is_empty() {
            self.feed_starved();
        }
        let Peer {
            unserved, account, ..
        } = &self.peers[peer];
        let due = account.due(&self.budget);
        if *unserved || due.is_some_and(|count| self.post_credits(peer, count).is_err()) {
            self.serve(peer);
        }
        self.review(peer);
    }

    #[inline(never)]
    pub(super) fn feed_starved(&mut self) {
        while let Some(peer) = self.starved.first()
            && self.peers[peer].account.room_in_messages(&self.budget) != 0
        {
            self.serve(peer);
            self.review(peer);
        }
    }

    /// Notes whether a peer is held back now, and tells the caller if that is news.
    #[inline(always)]
    pub(super) fn review(&mut self, slot: Slot) {
        let peer = &self.peers[slot];
        let has_credits = peer.account.keeps_credits() && !peer.account.is_spent();
        if !has_credits || peer.held_back || peer.reported_use.is_some() {
            self.review_closely(slot);
        }
    }

    #[inline(never)]
    fn review_closely(&mut self, slot: Slot) {
        let is_alone = self.peers.len() == 1;
        let peer = &mut self.peers[slot];
        let (account, is_connected) = (&peer.account, peer.is_connected());
        let held_back = if account.keeps_credits() {
            is_connected && account.is_spent() && account.room_in_messages(&self.budget) == 0
        } else {
            // A peer without credits can be slowed only by running out of buffers, which would stop
            // every other peer too.
            self.throttle = if is_connected && is_alone && account.used() != 0 {
                u32::try_from(account.room_in_messages(&self.budget)).unwrap_or(UNTHROTTLED)
            } else {
                UNTHROTTLED
            };
            self.throttle < TagSrq::MIN_UNTAGGED
        };
        // A slow receiver hears of it once, not for every message that it takes.
        peer.reported_use = (peer.reported_use).filter(|&then| account.used() > then / 2);
        if held_back && peer.reported_use.is_none() {
            peer.reported_use = Some(account.used());
            let announce = || self.operations.announce(Stage::HeldBack, Some(peer.id));
            peer.hold_notice.get_or_insert_with(announce);
        }
        if std::mem::replace(&mut peer.held_back, held_back) == held_back {
            return;
        }
        self.held_back = self.held_back + u32::from(held_back) - u32::from(!held_back);
        match (account.keeps_credits(), held_back) {
            (true, true) => self.starved_links.push(&mut self.starved, slot),
            (true, false) => self.starved_links.remove(&mut self.starved, slot),
            (false, _) => {}
        }
    }
}
