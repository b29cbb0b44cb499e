//! Receives, and the messages that take them.

use std::mem;

use super::endpoint::TagEndpoint;
use super::event::{Envelope, PeerFault, TagError, TagRefusal, TagRefused};
use super::keyed::Pattern;
use super::lists::Slot;
use super::memory::{TagTarget, Window};
use super::operation::{Body, Rendezvous, Stage};
use super::sending::CREDIT_TAG;
use crate::mlx5::completion::Completion;
use crate::mlx5::tm::{BadTagHeader, RendezvousHeader, TagHeader, TagOpcode};
use crate::types::{Cause, Error, Failure, Op};

/// Names one receive, for cancelling it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReceiveHandle {
    slot: Slot,
    serial: u64,
}

fn parse_rendezvous(header: TagHeader, rest: &[u8]) -> Result<Rendezvous, BadTagHeader> {
    Ok(Rendezvous {
        context: header.context,
        source: RendezvousHeader::parse(rest)?.0,
    })
}

impl TagEndpoint {
    /// Posts a receive for the earliest message, from any peer, whose tag equals `tag` in the bits
    /// that `mask` sets. It completes as [`Event::Received`](super::Event::Received).
    #[inline]
    pub fn recv<T: TagTarget>(
        &mut self,
        id: u64,
        tag: u64,
        mask: u64,
        target: T,
    ) -> Result<ReceiveHandle, TagRefused<T>> {
        let (pattern, limit) = (Pattern::new(tag, mask), self.options.receives);
        let message = self.waiting.find(pattern);
        let reason = if self.operations.receives == limit {
            TagRefusal::Full { limit }
        } else if self.failure.is_some() && message.is_none() {
            TagRefusal::Stopped
        } else {
            let window = Window::new(target.target_len(), target);
            return Ok(self.post_receive(id, pattern, window, message));
        };
        Err(TagRefused {
            reason,
            buffer: target,
        })
    }

    fn post_receive(
        &mut self,
        id: u64,
        pattern: Pattern,
        window: Window,
        message: Option<Slot>,
    ) -> ReceiveHandle {
        let suits_card = self.offload.is_some() && window.len >= self.options.smallest_offloaded();
        self.operations.receives += 1;
        let slot = self.operations.begin(id, Stage::Pending, None, window);
        let serial = self.operations.slab[slot].serial;
        match message {
            Some(message) => {
                let (envelope, body) = self.waiting.remove(message);
                self.match_in_software(slot, envelope, body);
                self.serve(envelope.peer.slot);
                self.tend();
            }
            None => {
                self.receives.post(slot, pattern, suits_card);
                self.tend();
                self.receives.settle(slot);
            }
        }
        ReceiveHandle { slot, serial }
    }

    /// Asks for a receive to end as [`TagError::Cancelled`]. It returns `false` if that is known to
    /// be too late, or was asked before.
    ///
    /// A message that the card is matching may still win. Either way the receive completes exactly
    /// once, and its completion has the outcome and the memory.
    pub fn cancel(&mut self, ReceiveHandle { slot, serial }: ReceiveHandle) -> bool {
        let receive = self.operations.slab.get(slot);
        if !receive.is_some_and(|it| it.serial == serial && matches!(it.stage, Stage::Pending)) {
            return false;
        }
        match &mut self.offload {
            Some(offload) if self.operations.slab[slot].entry.is_some() => {
                self.receives.withdraw(slot);
                self.operations.slab[slot].stage = Stage::Cancelling;
                offload.queue_removal(&mut self.operations, slot);
            }
            _ => self.fail_receive(slot, TagError::Cancelled),
        }
        self.tend();
        true
    }

    /// The waiting message that a [`recv`](Self::recv) with this tag and mask takes, if it is the
    /// endpoint's next call.
    pub fn probe(&mut self, tag: u64, mask: u64) -> Option<Envelope> {
        self.catch_up();
        let message = self.waiting.find(Pattern::new(tag, mask))?;
        Some(self.waiting.envelope(message))
    }

    /// Something has arrived in one of the endpoint's own buffers.
    pub(super) fn on_unmatched(&mut self, completion: Completion) {
        let (op, status) = (completion.op(), completion.status());
        let peer = self.peers.owner_of(completion.queue_pair());
        let Some(buffer) = completion.into_buffer() else {
            return;
        };
        if status.is_err_and(|failure| failure.cause == Cause::Stopped) {
            // Its place stays taken, so that nothing more is posted.
            return self.inbox.recycle(buffer);
        }
        self.inbox.count_arrival();
        // The card may not have counted a failed message. Too low a count only stops its matching,
        // but too high a count would let messages overtake.
        if let (Op::Unexpected, Ok(()), Some(offload)) = (op, status, &mut self.offload) {
            offload.count_unexpected();
        }
        let Some(peer) = peer else {
            return self.inbox.recycle(buffer);
        };
        let message = match status {
            Err(failure) => Err(self.fault_of(failure)),
            Ok(()) if op == Op::WriteReceived => Err(PeerFault::Untagged),
            Ok(()) => self.read_message(peer, &buffer),
        };
        match message {
            Ok(Some((envelope, rendezvous))) => {
                let body = Body { buffer, rendezvous };
                match self.receives.take(envelope.tag) {
                    Some(slot) => self.match_in_software(slot, envelope, body),
                    None => self.waiting.push(envelope, body),
                }
            }
            Ok(None) => self.inbox.recycle(buffer),
            Err(fault) => {
                self.inbox.recycle(buffer);
                self.fail_peer(peer, fault);
            }
        }
        self.serve(peer);
    }

    fn fault_of(&self, failure: Failure) -> PeerFault {
        match failure.cause {
            Cause::LocalLength => self.eager_too_long(),
            _ => PeerFault::Card(failure),
        }
    }

    fn eager_too_long(&self) -> PeerFault {
        PeerFault::EagerTooLong {
            limit: self.options.eager_limit,
        }
    }

    /// Acts on a FIN or on credits, and describes any other message.
    fn read_message(
        &mut self,
        slot: Slot,
        bytes: &[u8],
    ) -> Result<Option<(Envelope, Option<Rendezvous>)>, PeerFault> {
        let peer = &mut self.peers.slab[slot];
        // What follows a message that was thrown away would overtake it.
        if let Some(fault @ (PeerFault::Malformed(_) | PeerFault::Untagged | PeerFault::Credits)) =
            peer.fault()
        {
            return Err(fault);
        }
        let (header, rest) = TagHeader::parse(bytes).map_err(PeerFault::Malformed)?;
        let rendezvous = match header.opcode {
            TagOpcode::Finished => return self.on_fin(slot, header.context).map(|()| None),
            TagOpcode::NoTag if header.tag == CREDIT_TAG => {
                return peer.credits.regain(header.context).map(|()| None);
            }
            TagOpcode::NoTag => return Err(PeerFault::Untagged),
            TagOpcode::Eager => None,
            TagOpcode::Rendezvous => {
                Some(parse_rendezvous(header, rest).map_err(PeerFault::Malformed)?)
            }
        };
        peer.credits.count_arrival()?;
        let envelope = Envelope {
            peer: peer.id,
            tag: header.tag,
            len: rendezvous.map_or(rest.len(), |it| it.source.len as usize),
        };
        Ok(Some((envelope, rendezvous)))
    }

    /// Gives a receive its message, and its place among that peer's.
    fn assign(&mut self, slot: Slot, envelope: Envelope) {
        let receive = &mut self.operations.slab[slot];
        receive.stage = Stage::Filling;
        receive.completion.envelope = Some(envelope);
        (self.operations.order).push(&mut self.peers.slab[envelope.peer.slot].matched, slot);
    }

    fn match_in_software(&mut self, slot: Slot, envelope: Envelope, body: Body) {
        self.software_matches += 1;
        self.assign(slot, envelope);
        match &mut self.offload {
            Some(offload) if self.operations.slab[slot].entry.is_some() => {
                self.operations.slab[slot].stage = Stage::Claimed(body);
                offload.queue_removal(&mut self.operations, slot);
            }
            _ => self.deliver(slot, body),
        }
    }

    /// The receive has its memory.
    fn deliver(&mut self, slot: Slot, Body { buffer, rendezvous }: Body) {
        let peer = self.operations.slab[slot].envelope().peer;
        self.peers.slab[peer.slot].credits.count_release();
        match rendezvous {
            Some(rendezvous) => self.fetch(slot, rendezvous),
            None => {
                let data = &buffer[TagHeader::BYTES..];
                if self.measure(slot, data.len()) {
                    self.operations.slab[slot].completion.window.write(data);
                }
                self.end_receive(slot);
            }
        }
        self.inbox.recycle(buffer);
    }

    /// Notes the length of a receive's message, and says whether it fits.
    fn measure(&mut self, slot: Slot, needed: usize) -> bool {
        let completion = &mut self.operations.slab[slot].completion;
        let capacity = completion.window.len;
        if let Some(envelope) = &mut completion.envelope {
            envelope.len = needed;
        }
        if needed > capacity {
            completion.status = Err(TagError::Truncated { needed, capacity });
        }
        needed <= capacity
    }

    /// A message that does not fit is not read, but its sender still needs the FIN.
    fn fetch(&mut self, slot: Slot, rendezvous: Rendezvous) {
        let stage = if self.measure(slot, rendezvous.source.len as usize) {
            Stage::Fetching(rendezvous)
        } else {
            Stage::Acknowledging(rendezvous)
        };
        self.queue_reply(slot, stage);
    }

    pub(super) fn queue_reply(&mut self, slot: Slot, stage: Stage) {
        let receive = &mut self.operations.slab[slot];
        receive.stage = stage;
        let peer = &mut self.peers.slab[receive.envelope().peer.slot];
        self.operations.work.push(&mut peer.replies, slot);
    }

    /// The card has news of a receive on its list.
    pub(super) fn on_listed(&mut self, completion: Completion) {
        // A stopped endpoint has given up its listed receives.
        let is_listed =
            |&slot: &Slot| (self.operations.slab.get(slot)).is_some_and(|it| it.entry.is_some());
        let (Some(slot), Some(offload)) = (
            Slot::from_id(completion.id()).filter(is_listed),
            &mut self.offload,
        ) else {
            return;
        };
        let op = completion.op();
        let (status, len) = match completion.needed_len() {
            Some(needed) => (Ok(()), needed),
            None => (completion.status(), completion.byte_len()),
        };
        let sender = self.peers.owner_of(completion.queue_pair());
        let new_tag = completion.tag().filter(|_| !completion.was_announced());
        if op == Op::TagMatched {
            offload.forget_removal(&mut self.operations, slot);
        } else {
            offload.unlist(&mut self.operations, slot);
            self.operations.slab[slot].completion.window.memory = completion.into_memory();
        }
        if let Some(tag) = new_tag
            && let Err(error) = self.on_card_match(slot, tag, sender)
        {
            return self.halt(error);
        }
        let known = (self.operations.slab[slot].completion.envelope).map(|it| it.peer.slot);
        match (status, known) {
            (Ok(()), _) if op == Op::TagMatched => {}
            (Ok(()), Some(peer)) if op == Op::TagRendezvous => self.on_request(slot, peer, len),
            (Ok(()), Some(peer)) => {
                let fits = self.measure(slot, len);
                self.end_receive(slot);
                if !fits {
                    self.fail_peer(peer, self.eager_too_long());
                }
            }
            (Ok(()), None) => {
                self.fail_receive(slot, TagError::PeerFailed(PeerFault::Disconnected))
            }
            (Err(failure), _) if failure.cause == Cause::Removed => self.on_removed(slot),
            (Err(failure), _) => {
                let error = match known.or(sender) {
                    Some(peer) => self.fail_peer(peer, self.fault_of(failure)),
                    None if failure.cause == Cause::Stopped => TagError::Stopped,
                    None => TagError::PeerFailed(self.fault_of(failure)),
                };
                self.fail_receive(slot, error);
            }
        }
        if let Some(peer) = known {
            self.serve(peer);
        }
    }

    /// `sender` is `None` if the peer has been removed since.
    fn on_card_match(&mut self, slot: Slot, tag: u64, sender: Option<Slot>) -> Result<(), Error> {
        let receive = &mut self.operations.slab[slot];
        match receive.stage {
            Stage::Pending if self.receives.pattern(slot).takes(tag) => {
                self.receives.withdraw(slot)
            }
            Stage::Cancelling if self.receives.pattern(slot).takes(tag) => {}
            _ => {
                let why = "the card gave a message to the wrong receive; set `list_size` to zero";
                return Err(Error::unsupported("offloaded tag matching", why));
            }
        }
        receive.stage = Stage::Filling;
        self.card_matches += 1;
        if let Some(sender) = sender {
            let peer = &mut self.peers.slab[sender];
            let (id, counted) = (peer.id, peer.credits.count_arrival());
            peer.credits.count_release();
            self.assign(
                slot,
                Envelope {
                    peer: id,
                    tag,
                    len: 0,
                },
            );
            if let Err(fault) = counted {
                self.fail_peer(sender, fault);
            }
        }
        Ok(())
    }

    /// The card has put a rendezvous request of `len` bytes in the receive's memory.
    fn on_request(&mut self, slot: Slot, peer: Slot, len: usize) {
        let mut bytes = [0; TagHeader::BYTES + RendezvousHeader::BYTES];
        self.operations.slab[slot]
            .completion
            .window
            .read(&mut bytes);
        let parsed = TagHeader::parse(bytes.get(..len).unwrap_or(&bytes))
            .and_then(|(header, rest)| parse_rendezvous(header, rest));
        match parsed {
            Ok(rendezvous) => self.fetch(slot, rendezvous),
            Err(fault) => {
                let error = self.fail_peer(peer, PeerFault::Malformed(fault));
                self.fail_receive(slot, error);
            }
        }
    }

    fn on_removed(&mut self, slot: Slot) {
        match self.withdraw(slot) {
            Stage::Claimed(body) => self.deliver(slot, body),
            _ => self.fail_receive(slot, TagError::Cancelled),
        }
    }

    /// Takes a receive out of the matching, and gives the stage that it was at.
    fn withdraw(&mut self, slot: Slot) -> Stage {
        let stage = mem::replace(&mut self.operations.slab[slot].stage, Stage::Filling);
        if matches!(stage, Stage::Pending) {
            self.receives.withdraw(slot);
        }
        stage
    }

    pub(super) fn fail_receive(&mut self, slot: Slot, error: TagError) {
        if let Stage::Claimed(body) = self.withdraw(slot) {
            self.inbox.recycle(body.buffer);
        }
        if let Some(offload) = &mut self.offload {
            offload.unlist(&mut self.operations, slot);
        }
        self.operations.slab[slot].completion.status = Err(error);
        self.end_receive(slot);
    }

    /// Reports a receive, as soon as those that its peer's earlier messages took are over too.
    pub(super) fn end_receive(&mut self, slot: Slot) {
        let operations = &mut self.operations;
        let receive = &mut operations.slab[slot];
        receive.stage = Stage::Received;
        let completion = &mut receive.completion;
        let Some(Envelope { peer, len, .. }) = completion.envelope else {
            return operations.report(slot);
        };
        (completion.window).end_at(if completion.status.is_ok() { len } else { 0 });
        let matched = &mut self.peers.slab[peer.slot].matched;
        while let Some(first) = matched.first()
            && matches!(operations.slab[first].stage, Stage::Received)
        {
            operations.order.remove(matched, first);
            operations.report(first);
        }
    }
}
