//! What becomes of the receives on the card's list.

use super::engine::Engine;
use super::event::{Envelope, PeerFault, TagError};
use super::lists::Slot;
use super::operation::Stage;
use super::peer::{Contact, PeerId};
use super::rendezvous::Rendezvous;
use super::store::Contents;
use crate::mlx5::completion::Completion;
use crate::mlx5::tm::{RendezvousHeader, TagHeader};
use crate::types::{Cause, Error, Failure, Op};

impl Engine {
    /// Software has matched a receive that reached the list too late for its message. The message
    /// waits in the store until the card has given the receive back.
    #[inline(never)]
    pub(super) fn claim(
        &mut self,
        slot: Slot,
        envelope: Envelope,
        contents: Contents,
    ) -> Result<(), PeerFault> {
        self.charge(envelope.peer.slot(), contents)?;
        let (message, _) = self.waiting.store.keep(envelope, contents);
        self.software_matches += 1;
        self.withdraw(slot);
        self.assign(slot, envelope);
        let receive = &mut self.operations.slab[slot];
        (receive.stage, receive.claim) = (Stage::Claimed, message);
        if let Some(offload) = &mut self.offload {
            offload.queue_removal(&mut self.operations, slot);
        }
        Ok(())
    }

    /// The card has news of a receive on its list.
    #[inline(always)]
    pub(super) fn on_listed(&mut self, completion: Completion) {
        if let Some(completion) = self.end_whole_match(completion) {
            self.on_listed_step(completion);
        }
    }

    /// Ends a receive that the card has matched and filled in one step, if nothing else bears on it.
    /// Otherwise it gives the completion back.
    #[inline(always)]
    fn end_whole_match(&mut self, completion: Completion) -> Option<Completion> {
        let operations = &mut self.operations;
        if completion.op() == Op::TagReceive
            && completion.is_ok()
            && let (Some(tag), Some(slot)) = (completion.tag(), Slot::from_id(completion.id()))
            && let (Some(peer), Some(offload)) = (self.peers.of(&completion), &mut self.offload)
            && (peer.matched.is_empty() && !peer.account.is_spent())
            && completion.byte_len() <= peer.eager_limit as usize
            && let Some(receive) = operations.slab.get_mut(slot)
            && (matches!(receive.stage, Stage::Pending) && receive.posted.pattern.takes_tag(tag))
            && receive.entry.take().is_some()
        {
            let (id, len) = (peer.id, completion.byte_len());
            receive.stage = Stage::Received;
            receive.set_envelope(Envelope { peer: id, tag, len });
            receive.outcome.span.reclaim(completion);
            self.receives.withdraw(&mut operations.slab, slot);
            operations.report(slot);
            (offload.listed, self.card_matches) = (offload.listed - 1, self.card_matches + 1);
            peer.contact = Contact::Recent;
            if peer.account.count_arrival() {
                self.balance(id.slot());
            }
            return None;
        }
        Some(completion)
    }

    #[inline(never)]
    fn on_listed_step(&mut self, completion: Completion) {
        let operations = &mut self.operations;
        // A stopped endpoint has given up its listed receives.
        let is_listed =
            |&slot: &Slot| (operations.slab.get(slot)).is_some_and(|it| it.entry.is_some());
        let slot = Slot::from_id(completion.id()).filter(is_listed);
        let (Some(slot), Some(offload)) = (slot, &mut self.offload) else {
            return;
        };
        let op = completion.op();
        let (failure, len) = match completion.needed_len() {
            Some(needed) => (None, needed),
            None => (completion.status().err(), completion.byte_len()),
        };
        let sender = self.peers.of(&completion).map(|peer| peer.id);
        let new_tag = completion.tag().filter(|_| !completion.was_announced());
        if op == Op::TagMatched {
            offload.forget_removal(operations, slot);
        } else {
            offload.unlist(operations, slot);
            operations.slab[slot].outcome.span.reclaim(completion);
        }
        if let Some(tag) = new_tag
            && let Err(error) = self.on_card_match(slot, tag, sender)
        {
            return self.halt(error);
        }
        let envelope = self.operations.slab[slot].outcome.envelope();
        match (failure, envelope) {
            (None, _) if op == Op::TagMatched => {}
            (None, Some(known)) if op == Op::TagRendezvous => self.on_request(slot, known, len),
            (None, Some(known)) => self.on_filled(slot, Envelope { len, ..known }),
            (None, None) => {
                self.fail_receive(slot, TagError::PeerFailed(PeerFault::Disconnected).into())
            }
            (Some(failure), _) => {
                self.on_entry_failed(slot, failure, envelope.map(|it| it.peer).or(sender));
            }
        }
        if let Some(Envelope { peer, .. }) = envelope {
            let sender = &self.peers[peer.slot()];
            if sender.account.is_low() || sender.unserved {
                self.balance(peer.slot());
            }
        }
    }

    /// `sender` is `None` if the peer has been removed since.
    #[inline(always)]
    fn on_card_match(&mut self, slot: Slot, tag: u64, sender: Option<PeerId>) -> Result<(), Error> {
        let slots = &mut self.operations.slab;
        let takes_tag = slots[slot].posted.pattern.takes_tag(tag);
        match slots[slot].stage {
            Stage::Pending if takes_tag => self.receives.withdraw(slots, slot),
            Stage::Cancelling if takes_tag => {}
            _ => {
                let why = "the card gave a message to the wrong receive; set `list_size` to zero";
                return Err(Error::unsupported("offloaded tag matching", why));
            }
        }
        slots[slot].stage = Stage::Filling;
        self.card_matches += 1;
        if let Some(peer) = sender {
            self.assign(slot, Envelope { peer, tag, len: 0 });
            let sender = &mut self.peers[peer.slot()];
            sender.contact = Contact::Recent;
            if sender.account.is_spent() {
                self.fail_peer(peer.slot(), PeerFault::Credits);
            } else {
                sender.account.count_arrival();
            }
        }
        Ok(())
    }

    /// The card has put a message's data in the receive's memory, or found it too long.
    #[inline(always)]
    fn on_filled(&mut self, slot: Slot, envelope: Envelope) {
        let peer = &mut self.peers[envelope.peer.slot()];
        peer.unconfirmed_fin |= envelope.len > peer.eager_limit as usize;
        let fits = self.operations.slab[slot].accept(envelope).is_some();
        self.end_receive(slot);
        if !fits {
            self.fail_peer(envelope.peer.slot(), self.eager_too_long());
        }
    }

    /// The card has put a rendezvous request of `len` bytes in the receive's memory.
    fn on_request(&mut self, slot: Slot, Envelope { peer, .. }: Envelope, len: usize) {
        let mut bytes = [0; TagHeader::BYTES + RendezvousHeader::BYTES];
        (self.operations.slab[slot].outcome.span).read(&mut bytes);
        let parsed = TagHeader::parse(bytes.get(..len).unwrap_or(&bytes))
            .and_then(|(header, rest)| Rendezvous::parse(header, rest));
        match parsed {
            Ok(rendezvous) => self.fetch(peer.slot(), slot, &rendezvous),
            Err(fault) => {
                let error = self.fail_peer(peer.slot(), PeerFault::Malformed(fault));
                self.fail_receive(slot, error);
            }
        }
    }

    /// The card has given a receive back unfilled.
    #[inline(never)]
    fn on_entry_failed(&mut self, slot: Slot, failure: Failure, sender: Option<PeerId>) {
        let error = match (failure.cause, self.operations.slab[slot].stage, sender) {
            (Cause::Removed, Stage::Claimed, _) => {
                return self.deliver(slot, self.operations.slab[slot].claim);
            }
            (Cause::Removed, ..) => self.cancelled.clone(),
            (.., Some(peer)) => self.fail_peer(peer.slot(), self.fault_of(failure)),
            (Cause::Stopped, ..) => TagError::Stopped.into(),
            _ => TagError::PeerFailed(self.fault_of(failure)).into(),
        };
        self.fail_receive(slot, error);
    }
}
