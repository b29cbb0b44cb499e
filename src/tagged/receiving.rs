//! Receives, and the messages that software gives them.

use std::mem;

use super::endpoint::TagEndpoint;
use super::engine::Engine;
use super::event::{Envelope, PeerFault, TagError, TagRefusal, TagRefused};
use super::flow::CREDIT_TAG;
use super::keyed::Pattern;
use super::lists::Slot;
use super::memory::{TagTarget, Window};
use super::operation::Stage;
use super::peer::{Contact, PeerId};
use super::posted::Place;
use super::rendezvous::Rendezvous;
use super::store::Contents;
use crate::mlx5::completion::Completion;
use crate::mlx5::tm::{TagHeader, TagOpcode};
use crate::types::{Cause, Failure, Op};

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
        let closed = self.engine.failure.is_some().then_some(TagRefusal::Stopped);
        self.post_receive(id, Pattern::new(tag, mask, None), closed, target)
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
        let Some(sender) = self.engine.peers.get(peer) else {
            return Err(TagRefused {
                reason: TagRefusal::UnknownPeer,
                buffer: target,
            });
        };
        let closed = match self.engine.failure {
            Some(_) => Some(TagRefusal::Stopped),
            None => sender.is_quiet().then_some(TagRefusal::PeerFailed),
        };
        let pattern = Pattern::new(tag, mask, Some(peer.slot()));
        self.post_receive(id, pattern, closed, target)
    }

    /// `closed` says why no message can come any more, if that is so.
    #[inline(always)]
    fn post_receive<T: TagTarget>(
        &mut self,
        id: u64,
        pattern: Pattern,
        closed: Option<TagRefusal>,
        target: T,
    ) -> Result<ReceiveHandle, TagRefused<T>> {
        let engine = &mut self.engine;
        let (limit, message) = (engine.options.receives, engine.waiting.find(pattern));
        let reason = if engine.operations.receives == limit {
            TagRefusal::Full { limit }
        } else if *target.domain() != engine.domain {
            TagRefusal::WrongDomain
        } else if let (Some(reason), None) = (closed, message) {
            reason
        } else {
            let len = target.target_len();
            let operations = &mut engine.operations;
            operations.receives += 1;
            let slot = operations.begin(id, Stage::Pending, None, Window::new(len, target));
            let serial = operations.slab[slot].serial;
            match message {
                Some(message) => self.take_waiting(slot, message),
                None => engine.leave_pending(slot, pattern, len),
            }
            return Ok(ReceiveHandle { slot, serial });
        };
        Err(TagRefused {
            reason,
            buffer: target,
        })
    }

    #[inline(never)]
    fn take_waiting(&mut self, slot: Slot, message: Slot) {
        let engine = &mut self.engine;
        engine.software_matches += 1;
        engine.waiting.withdraw(message);
        let envelope = engine.waiting.store.envelope(message);
        if engine.waiting.store.rendezvous(message).is_some() {
            engine.assign(slot, envelope);
            engine.deliver(slot, message);
        } else {
            // First, so that it comes before any news of its peer that the release brings.
            let matched = &mut engine.peers[envelope.peer.slot()].matched;
            engine.operations.end_in_turn(slot, matched);
            engine.release(message, Some(slot));
        }
        self.refill();
    }

    /// Asks for a receive to end as [`TagError::Cancelled`]. It returns `false` if that is known to
    /// be too late, or was asked before.
    ///
    /// A message that the card is matching may still win. Either way the receive completes exactly
    /// once, and its completion has the outcome and the memory.
    pub fn cancel(&mut self, ReceiveHandle { slot, serial }: ReceiveHandle) -> bool {
        let engine = &mut self.engine;
        let receive = engine.operations.slab.values.get(slot);
        if !receive.is_some_and(|it| it.serial == serial && matches!(it.stage, Stage::Pending)) {
            return false;
        }
        match &mut engine.offload {
            Some(offload) if engine.operations.slab[slot].entry.is_some() => {
                engine.receives.withdraw(slot);
                engine.operations.slab[slot].stage = Stage::Cancelling;
                offload.queue_removal(&mut engine.operations, slot);
            }
            _ => engine.fail_receive(slot, TagError::Cancelled),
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
        let message = waiting.find(pattern)?;
        Some(waiting.store.envelope(message))
    }
}

impl Engine {
    /// Has a new receive of `len` bytes wait for its message.
    #[inline(always)]
    fn leave_pending(&mut self, slot: Slot, pattern: Pattern, len: usize) {
        if let Some(peer) = pattern.peer {
            (self.operations.order).push(&mut self.peers[peer].expected, slot);
        }
        if self.offload.is_none() {
            return self.receives.post(slot, pattern, Place::NoList);
        }
        self.offer_to_card(slot, pattern, len);
    }

    #[inline(never)]
    fn offer_to_card(&mut self, slot: Slot, pattern: Pattern, len: usize) {
        // The card cannot match on the sender.
        if pattern.peer.is_some() || len < self.options.smallest_offloaded() {
            return self.receives.post(slot, pattern, Place::Software);
        }
        self.receives.post(slot, pattern, Place::Candidate);
        self.tend_list();
    }

    /// Takes a pending receive out of the matching.
    #[inline(always)]
    pub(super) fn withdraw(&mut self, slot: Slot) {
        if let Some(peer) = self.receives.pattern(slot).peer {
            (self.operations.order).remove(&mut self.peers[peer].expected, slot);
        }
        self.receives.withdraw(slot);
    }

    /// Something has arrived in one of the endpoint's own buffers, or failed to.
    #[inline(always)]
    pub(super) fn on_arrival(&mut self, completion: &Completion) {
        let op = completion.op();
        // The card may not have counted a failed message. Too low a count only stops its matching,
        // but too high a count would let messages overtake.
        if op == Op::Unexpected
            && completion.is_ok()
            && let Some(offload) = &mut self.offload
        {
            offload.count_unexpected();
        }
        let Some(peer) = self.peers.of(completion) else {
            return;
        };
        peer.contact = Contact::Recent;
        let id = peer.id;
        if !completion.is_ok() || op == Op::WriteReceived {
            return self.on_bad_arrival(id.slot(), completion.status());
        }
        if let Err(fault) = self.read_message(id, completion.data()) {
            self.reject(id.slot(), fault);
        }
    }

    #[cold]
    fn on_bad_arrival(&mut self, peer: Slot, status: Result<(), Failure>) {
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

    #[inline(always)]
    fn read_message(&mut self, peer: PeerId, bytes: &[u8]) -> Result<(), PeerFault> {
        match TagHeader::parse(bytes) {
            Ok((header, data)) if header.opcode == TagOpcode::Eager => {
                self.on_message(peer, header.tag, Contents::Eager(data))
            }
            _ => self.read_other_message(peer, bytes),
        }
    }

    #[inline(never)]
    fn read_other_message(&mut self, peer: PeerId, bytes: &[u8]) -> Result<(), PeerFault> {
        let (header, rest) = TagHeader::parse(bytes).map_err(PeerFault::Malformed)?;
        match header.opcode {
            TagOpcode::Rendezvous => {
                let request = Rendezvous::parse(header, rest).map_err(PeerFault::Malformed)?;
                self.on_message(peer, header.tag, Contents::Rendezvous(request))
            }
            TagOpcode::Finished => self.on_fin(peer.slot(), header.context),
            TagOpcode::NoTag if header.tag == CREDIT_TAG => {
                self.peers[peer.slot()].allowance.regain(header.context)?;
                self.serve(peer.slot());
                Ok(())
            }
            TagOpcode::NoTag | TagOpcode::Eager => Err(PeerFault::Untagged),
        }
    }

    /// Gives a tagged message to the earliest receive that takes it, or keeps it for a later one.
    #[inline(always)]
    fn on_message(&mut self, id: PeerId, tag: u64, contents: Contents) -> Result<(), PeerFault> {
        let (peer, len) = (id.slot(), contents.len());
        let account = &mut self.peers[peer].account;
        account.count_arrival()?;
        let is_low = account.is_low();
        let envelope = Envelope { peer: id, tag, len };
        match self.receives.find(tag, peer) {
            None => {
                let message = self.keep(envelope, contents)?;
                self.waiting.push(message);
            }
            Some(slot) if self.operations.slab[slot].entry.is_some() => {
                self.claim(slot, envelope, contents)?;
            }
            Some(slot) => {
                self.software_matches += 1;
                self.withdraw(slot);
                match contents {
                    Contents::Eager(data) => {
                        if let Some(target) = self.operations.slab[slot].accept(envelope) {
                            target.write(0, data);
                        }
                        (self.operations).end_in_turn(slot, &mut self.peers[peer].matched);
                    }
                    Contents::Rendezvous(rendezvous) => {
                        self.assign(slot, envelope);
                        self.fetch(slot, rendezvous);
                    }
                }
            }
        }
        if is_low {
            self.balance(peer);
        }
        Ok(())
    }

    /// Gives a receive a message whose data is yet to come, and its place among that peer's.
    pub(super) fn assign(&mut self, slot: Slot, envelope: Envelope) {
        let receive = &mut self.operations.slab[slot];
        receive.stage = Stage::Filling;
        receive.completion.envelope = Some(envelope);
        (self.operations.order).push(&mut self.peers[envelope.peer.slot()].matched, slot);
    }

    /// Gives a receive the stored message that it has been assigned.
    #[inline(never)]
    pub(super) fn deliver(&mut self, slot: Slot, message: Slot) {
        match self.waiting.store.rendezvous(message) {
            Some(rendezvous) => {
                self.fetch(slot, rendezvous);
                self.release(message, None);
            }
            None => {
                self.end_receive(slot);
                self.release(message, Some(slot));
            }
        }
    }

    #[cold]
    pub(super) fn fail_receive(&mut self, slot: Slot, error: TagError) {
        let stage = mem::replace(&mut self.operations.slab[slot].stage, Stage::Filling);
        if let Stage::Pending = stage {
            self.withdraw(slot);
        }
        if let Some(offload) = &mut self.offload {
            offload.unlist(&mut self.operations, slot);
        }
        self.operations.slab[slot].fail(error);
        self.end_receive(slot);
        if let Stage::Claimed(message) = stage {
            self.release(message, None);
        }
    }

    /// Reports a receive that has no message or was assigned one, as soon as those that its peer's
    /// earlier messages took are over too.
    pub(super) fn end_receive(&mut self, slot: Slot) {
        let operations = &mut self.operations;
        let receive = &mut operations.slab[slot];
        receive.stage = Stage::Received;
        let Some(Envelope { peer, .. }) = receive.completion.envelope else {
            return operations.report(slot);
        };
        let matched = &mut self.peers[peer.slot()].matched;
        while let Some(first) = matched.first()
            && matches!(operations.slab[first].stage, Stage::Received)
        {
            operations.order.pop(matched);
            operations.report(first);
        }
    }
}
