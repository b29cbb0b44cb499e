//! Receives, and the messages that software gives them.

use std::mem;

use super::endpoint::TagEndpoint;
use super::engine::Engine;
use super::event::{Envelope, Failed, PeerFault, TagRefusal, TagRefused};
use super::flow::CREDIT_TAG;
use super::keyed::Pattern;
use super::lists::Slot;
use super::memory::{Span, TagTarget};
use super::operation::Stage;
use super::peer::{Contact, PeerId};
use super::posted::{MAX_UNINDEXED, Place};
use super::rendezvous::Rendezvous;
use super::store::Contents;
use crate::mlx5::cq::Message;
use crate::mlx5::tm::{TagHeader, TagOpcode};
use crate::types::refusal::unlikely;
use crate::types::{Cause, Failure, QpNumber};

const EAGER: u8 = TagOpcode::Eager as u8;

/// Names one receive, for cancelling it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReceiveHandle {
    slot: Slot,
    serial: u64,
}

impl TagEndpoint {
    /// Posts a receive for the earliest message, from any peer, whose tag equals `tag` in the bits
    /// that `mask` sets. It completes as [`Event::Received`](super::Event::Received).
    #[inline]
    #[doc(alias = "ucp_tag_recv_nbx", alias = "fi_trecv", alias = "MPI_Irecv")]
    pub fn recv<T: TagTarget>(
        &mut self,
        id: u64,
        tag: u64,
        mask: u64,
        target: T,
    ) -> Result<ReceiveHandle, TagRefused<T>> {
        self.post_receive(id, Pattern::new(tag, mask, None), target)
    }

    /// As [`recv`](Self::recv), for the messages of one peer. Software matches it.
    ///
    /// It fails when that peer does. After that it is refused, unless a waiting message takes it.
    #[inline]
    pub fn recv_from<T: TagTarget>(
        &mut self,
        id: u64,
        peer: PeerId,
        tag: u64,
        mask: u64,
        target: T,
    ) -> Result<ReceiveHandle, TagRefused<T>> {
        if self.engine.peers.get(peer).is_none() {
            return Err(TagRefused {
                reason: TagRefusal::UnknownPeer,
                buffer: target,
            });
        }
        self.post_receive(id, Pattern::new(tag, mask, Some(peer.slot())), target)
    }

    #[inline(always)]
    fn post_receive<T: TagTarget>(
        &mut self,
        id: u64,
        pattern: Pattern,
        target: T,
    ) -> Result<ReceiveHandle, TagRefused<T>> {
        let engine = &mut self.engine;
        let limit = engine.options.receives;
        let reason = if engine.operations.receives == limit {
            TagRefusal::Full { limit }
        } else if !target.is_in(&engine.domain) {
            TagRefusal::WrongDomain
        } else if let Some(message) = engine.waiting.find(pattern) {
            return Ok(self.take_waiting(id, Span::of_target(target), message));
        } else if let Some(reason) = engine.closed_to(pattern) {
            reason
        } else {
            return Ok(engine.leave_pending(id, Span::of_target(target), pattern));
        };
        Err(TagRefused {
            reason,
            buffer: target,
        })
    }

    #[inline(always)]
    fn take_waiting(&mut self, id: u64, span: Span, message: Slot) -> ReceiveHandle {
        let engine = &mut self.engine;
        engine.software_matches += 1;
        engine.waiting.withdraw(message);
        let handle = ReceiveHandle {
            slot: Slot::FIRST,
            // No pending receive has it, so a cancel finds that it is too late.
            serial: engine.operations.next_serial(),
        };
        let store = &mut engine.waiting.store;
        let sender = store.envelope(message).peer.slot();
        let peer = &mut engine.peers[sender];
        if store.rendezvous(message).is_none() && peer.matched.is_empty() {
            let mut blocks = 0;
            // First, so that it comes before any news of its peer that the refund brings.
            (engine.operations).receive_at_once(
                id,
                span,
                #[inline(always)]
                |receive| blocks = store.release(message, Some(receive)).1,
            );
            if peer
                .account
                .refund(blocks, &mut engine.budget, !engine.starved.is_empty())
            {
                engine.follow_refund(sender);
            }
        } else {
            engine.receive_in_turn(id, span, message);
        }
        self.refill();
        handle
    }

    /// Asks for a receive to end as [`TagError::Cancelled`](super::TagError::Cancelled). It returns `false` if that is known to
    /// be too late, or was asked before.
    ///
    /// A message that the card is matching may still win. Either way the receive completes exactly
    /// once, and its completion has the outcome and the memory.
    pub fn cancel(&mut self, ReceiveHandle { slot, serial }: ReceiveHandle) -> bool {
        let engine = &mut self.engine;
        let receive = engine.operations.slab.get(slot);
        if !receive.is_some_and(|it| it.serial == serial && matches!(it.stage, Stage::Pending)) {
            return false;
        }
        match &mut engine.offload {
            Some(offload) if engine.operations.slab[slot].entry.is_some() => {
                engine.receives.withdraw(&mut engine.operations.slab, slot);
                engine.operations.slab[slot].stage = Stage::Cancelling;
                offload.queue_removal(&mut engine.operations, slot);
            }
            _ => engine.fail_receive(slot, engine.cancelled.clone()),
        }
        engine.tend_list();
        true
    }

    /// The waiting message that a [`recv`](Self::recv) with this tag and mask takes, if it is the
    /// endpoint's next call.
    pub fn probe(&mut self, tag: u64, mask: u64) -> Option<Envelope> {
        self.look_for(Pattern::new(tag, mask, None))
    }

    /// As [`probe`](Self::probe), for [`recv_from`](Self::recv_from).
    pub fn probe_from(&mut self, peer: PeerId, tag: u64, mask: u64) -> Option<Envelope> {
        self.engine.peers.get(peer)?;
        self.look_for(Pattern::new(tag, mask, Some(peer.slot())))
    }

    fn look_for(&mut self, pattern: Pattern) -> Option<Envelope> {
        self.catch_up();
        let waiting = &mut self.engine.waiting;
        let found = waiting.find(pattern);
        self.engine.has_probed_in_vain |= found.is_none();
        found.map(|message| waiting.store.envelope(message))
    }
}

impl Engine {
    /// Begins a receive for a stored message that has to be read, or to wait for its peer's earlier ones.
    #[inline(never)]
    fn receive_in_turn(&mut self, id: u64, span: Span, message: Slot) {
        let (slot, _) = self.operations.begin_receive(id, span);
        self.assign(slot, self.waiting.store.envelope(message));
        self.deliver(slot, message);
    }

    /// Why no message can come for such a receive any more, if that is so.
    #[inline(always)]
    fn closed_to(&self, pattern: Pattern) -> Option<TagRefusal> {
        if self.failure.is_some() {
            return Some(TagRefusal::Stopped);
        }
        (self.peers[pattern.peer?].is_quiet()).then_some(TagRefusal::PeerFailed)
    }

    /// Has a new receive wait for its message.
    #[inline(always)]
    fn leave_pending(&mut self, id: u64, span: Span, pattern: Pattern) -> ReceiveHandle {
        // Each call is compiled for its own place.
        if self.offload.is_none() {
            return self.leave_in(Place::NoList, id, span, pattern);
        }
        // The card cannot match on the sender.
        if pattern.peer.is_some() || span.len() < self.options.smallest_offloaded() {
            return self.leave_in(Place::Software, id, span, pattern);
        }
        let handle = self.leave_in(Place::Candidate, id, span, pattern);
        self.tend_list();
        handle
    }

    #[inline(always)]
    fn leave_in(&mut self, place: Place, id: u64, span: Span, pattern: Pattern) -> ReceiveHandle {
        let operations = &mut self.operations;
        let (slot, receive) = operations.begin_receive(id, span);
        let serial = receive.serial;
        let appended = self.receives.post((slot, receive), pattern, place);
        operations.slab.chain(appended);
        if let Some(peer) = pattern.peer {
            operations.work.push(&mut self.peers[peer].expected, slot);
        }
        if self.operations.receives > MAX_UNINDEXED {
            self.receives.index_all(&mut self.operations.slab);
        }
        ReceiveHandle { slot, serial }
    }

    /// Takes a pending receive out of the matching.
    #[inline(always)]
    pub(super) fn withdraw(&mut self, slot: Slot) {
        let operations = &mut self.operations;
        if let Some(peer) = operations.slab[slot].posted.pattern.peer {
            (operations.work).remove(&mut self.peers[peer].expected, slot);
        }
        self.receives.withdraw(&mut operations.slab, slot);
    }

    /// A message has arrived in one of the endpoint's own buffers.
    #[inline(always)]
    pub(super) fn on_arrival<const MAY_HAVE_LIST: bool>(&mut self, message: Message) {
        // The card may not have counted a failed message. Too low a count only stops its matching,
        // but too high a count would let messages overtake.
        if message.is_unexpected
            && let Some(offload) = &mut self.offload
        {
            offload.count_unexpected();
        }
        let bytes = message.bytes;
        let peer = match MAY_HAVE_LIST {
            true => self.peers.sender(message.context, message.queue_pair),
            false => self.peers.with_context(message.context),
        };
        let Some(peer) = peer else {
            return;
        };
        peer.contact = Contact::Recent;
        let id = peer.id;
        let eager = bytes.split_first_chunk::<{ TagHeader::BYTES }>();
        let Some((header @ [EAGER, ..], data)) = eager else {
            return self.on_other_message(id, bytes);
        };
        if peer.account.is_spent() {
            return self.reject(id.slot(), PeerFault::Credits);
        }
        let tag = u64::from_be_bytes(*header.last_chunk().expect("a header ends in its tag"));
        let is_low = peer.account.count_arrival();
        let operations = &mut self.operations;
        if peer.matched.is_empty()
            && let Some((slot, receive)) = self.receives.take_plain(&mut operations.slab, tag)
        {
            receive.stage = Stage::Received;
            let appended = operations.done.append(slot, receive);
            operations.slab.chain(appended);
            self.software_matches += 1;
            // Last, so that little has to outlive the call that a long copy makes.
            operations.slab[slot].fill(id, tag, data);
        } else if self.receives.is_empty() && peer.account.keeps_credits() {
            let (contents, len) = (Contents::Eager(data), data.len());
            peer.account.charge_credited(contents.blocks());
            self.waiting.keep(Envelope { peer: id, tag, len }, contents);
        } else {
            return self.match_eager(id, tag, data);
        }
        if is_low {
            unlikely(self).balance(id.slot());
        }
    }

    /// One of the endpoint's own buffers has come back with no message.
    #[cold]
    pub(super) fn on_bad_arrival(&mut self, queue_pair: QpNumber, status: Result<(), Failure>) {
        let Some(peer) = self.peers.owner_of(queue_pair).map(PeerId::slot) else {
            return;
        };
        match status {
            Ok(()) => self.reject(peer, PeerFault::Untagged),
            Err(failure) if failure.cause == Cause::Stopped => {}
            Err(failure) => _ = self.fail_peer(peer, self.fault_of(failure)),
        }
    }

    /// Fails a peer for a message that is thrown away. What follows would overtake it, so that is too.
    #[cold]
    fn reject(&mut self, peer: Slot, fault: PeerFault) {
        self.peers[peer].account.close();
        self.fail_peer(peer, fault);
    }

    pub(super) fn fault_of(&self, failure: Failure) -> PeerFault {
        match failure.cause {
            Cause::LocalLength => self.eager_too_long(),
            _ => PeerFault::Card(failure),
        }
    }

    pub(super) fn eager_too_long(&self) -> PeerFault {
        PeerFault::EagerTooLong {
            limit: self.options.eager_limit,
        }
    }

    #[inline(never)]
    fn match_eager(&mut self, peer: PeerId, tag: u64, data: &[u8]) {
        if let Err(fault) = self.match_message(peer, tag, Contents::Eager(data)) {
            self.reject(peer.slot(), fault);
        }
        if self.peers[peer.slot()].account.is_low() {
            self.balance(peer.slot());
        }
    }

    /// Deals with anything but an eager message.
    #[inline(never)]
    fn on_other_message(&mut self, peer: PeerId, bytes: &[u8]) {
        if let Err(fault) = self.read_other_message(peer, bytes) {
            self.reject(peer.slot(), fault);
        }
    }

    #[inline(always)]
    fn read_other_message(&mut self, peer: PeerId, bytes: &[u8]) -> Result<(), PeerFault> {
        let (header, rest) = TagHeader::parse(bytes).map_err(PeerFault::Malformed)?;
        match header.opcode {
            TagOpcode::Eager => unreachable!("`on_arrival` has taken it"),
            TagOpcode::Rendezvous => {
                let request = Rendezvous::parse(header, rest).map_err(PeerFault::Malformed)?;
                let account = &mut self.peers[peer.slot()].account;
                if account.is_spent() {
                    return Err(PeerFault::Credits);
                }
                let is_low = account.count_arrival();
                self.match_message(peer, header.tag, Contents::Rendezvous(request))?;
                if is_low {
                    self.balance(peer.slot());
                }
                Ok(())
            }
            TagOpcode::Finished => self.on_fin(peer.slot(), header.context),
            TagOpcode::NoTag if header.tag == CREDIT_TAG => {
                let sender = &mut self.peers[peer.slot()];
                sender.allowance.regain(header.context)?;
                if !sender.queued.is_empty() {
                    self.serve(peer.slot());
                }
                Ok(())
            }
            TagOpcode::NoTag => Err(PeerFault::Untagged),
        }
    }

    /// Gives a tagged message to the earliest receive that takes it, or keeps it for a later one.
    #[inline(always)]
    fn match_message(&mut self, id: PeerId, tag: u64, contents: Contents) -> Result<(), PeerFault> {
        let (peer, len) = (id.slot(), contents.len());
        let envelope = Envelope { peer: id, tag, len };
        match self.receives.find(&mut self.operations.slab, tag, peer) {
            None => {
                self.charge(peer, contents)?;
                self.waiting.keep(envelope, contents);
            }
            Some(slot) if self.operations.slab[slot].entry.is_some() => {
                self.claim(slot, envelope, contents)?;
            }
            Some(slot) => {
                self.software_matches += 1;
                self.withdraw(slot);
                match contents {
                    Contents::Eager(data) => {
                        self.operations.slab[slot].fill(id, tag, data);
                        (self.operations).end_in_turn(slot, &mut self.peers[peer].matched);
                    }
                    Contents::Rendezvous(rendezvous) => {
                        self.assign(slot, envelope);
                        self.fetch(peer, slot, &rendezvous);
                    }
                }
            }
        }
        Ok(())
    }

    /// Gives a receive a message whose data is yet to come, and its place among that peer's.
    #[inline(always)]
    pub(super) fn assign(&mut self, slot: Slot, envelope: Envelope) {
        let receive = &mut self.operations.slab[slot];
        receive.stage = Stage::Filling;
        receive.set_envelope(envelope);
        let appended = (self.peers[envelope.peer.slot()].matched).append(slot, receive);
        self.operations.slab.chain(appended);
    }

    /// Gives a receive the stored message that it has been assigned.
    #[inline(never)]
    pub(super) fn deliver(&mut self, slot: Slot, message: Slot) {
        match self.waiting.store.rendezvous(message) {
            Some(rendezvous) => {
                let peer = self.waiting.store.envelope(message).peer.slot();
                self.fetch(peer, slot, &rendezvous);
                self.release(message, None);
            }
            None => {
                self.end_receive(slot);
                self.release(message, Some(slot));
            }
        }
    }

    #[cold]
    pub(super) fn fail_receive(&mut self, slot: Slot, error: Failed) {
        let stage = mem::replace(&mut self.operations.slab[slot].stage, Stage::Filling);
        if let Stage::Pending = stage {
            self.withdraw(slot);
        }
        if let Some(offload) = &mut self.offload {
            offload.unlist(&mut self.operations, slot);
        }
        self.operations.slab[slot].fail(error);
        self.end_receive(slot);
        if let Stage::Claimed = stage {
            self.release(self.operations.slab[slot].claim, None);
        }
    }

    /// Reports a receive that has no message or was assigned one, as soon as those that its peer's
    /// earlier messages took are over too.
    pub(super) fn end_receive(&mut self, slot: Slot) {
        let operations = &mut self.operations;
        let receive = &mut operations.slab[slot];
        match receive.outcome.peer {
            Some(peer) => operations.end_matched(slot, &mut self.peers[peer.slot()].matched),
            None => {
                receive.stage = Stage::Received;
                operations.report(slot);
            }
        }
    }
}
