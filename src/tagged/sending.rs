//! Sends, and the order in which a peer's send queue takes messages, reads, FINs and credits.

use super::endpoint::TagEndpoint;
use super::engine::Engine;
use super::event::{Envelope, Outcome, PeerFault, TagRefusal, TagRefused};
use super::lists::Slot;
use super::memory::{Span, TagSource, bytes_of};
use super::operation::Stage;
use super::outbox::{MAX_INLINE, Purpose};
use super::payloads::{Copied, Headed};
use super::peer::{Contact, Peer, PeerId, State};
use crate::mlx5::completion::Completion;
use crate::mlx5::tm::TagHeader;
use crate::types::refusal::unlikely;
use crate::types::{Op, Refusal};

/// The bytes of an injected message that has to wait.
pub(super) struct InjectedCopy([u8; TagEndpoint::MAX_INJECT]);

impl Default for InjectedCopy {
    fn default() -> Self {
        Self([0; _])
    }
}

impl TagEndpoint {
    /// The longest message that [`inject`](Self::inject) takes, unless the eager limit is less.
    pub const MAX_INJECT: usize = MAX_INLINE - TagHeader::BYTES;

    /// Sends `source` to `peer`. It completes as [`Event::Sent`](super::Event::Sent).
    ///
    /// A message of up to the [eager limit](Self::eager_limit) completes once the peer's card has
    /// it. A longer one completes once a receive has taken it and the peer has read it. The
    /// peer can read those bytes and no others, and only until then.
    #[inline]
    #[doc(alias = "ucp_tag_send_nbx", alias = "fi_tsend", alias = "MPI_Isend")]
    pub fn send<S: TagSource>(
        &mut self,
        id: u64,
        peer: PeerId,
        tag: u64,
        source: S,
    ) -> Result<(), TagRefused<S>> {
        let (engine, len) = (&mut self.engine, source.source().len() as usize);
        let envelope = Envelope { peer, tag, len };
        if engine.operations.sends != engine.options.sends
            && let Some(to) = engine.peers.get_mut(peer)
            && (to.takes_message() && len <= to.eager_limit as usize)
            && source.is_in(&engine.domain)
        {
            let (bytes, operations) = (bytes_of(&source), &mut engine.operations);
            let slot = operations.slab.next_free();
            if len <= Self::MAX_INJECT
                && let Some(bytes) = bytes
            {
                // The doorbell comes first, and the books are kept while the card works.
                if to.post_copy(slot, tag, bytes).is_ok() {
                    let span = Span::of_copied(source);
                    operations.begin_send_at(slot, id, Stage::Sending, envelope, span);
                    return Ok(());
                }
            } else {
                let span = Span::of_source(source);
                let (_, send) = operations.begin_send_at(slot, id, Stage::Sending, envelope, span);
                if to.post_span(slot, tag, &mut send.outcome.span).is_err() {
                    unlikely(engine).queue(peer.slot(), slot);
                }
                return Ok(());
            }
        }
        engine.send_long_or_later(id, peer, tag, source)
    }

    /// Sends a copy of up to [`MAX_INJECT`](Self::MAX_INJECT) bytes to `peer`. It needs no buffer,
    /// and gives no event. Injected messages and sends keep their order.
    ///
    /// If the peer has no credit or its send queue no room, the copy waits in the endpoint, and
    /// counts against [`TagOptions::sends`](field@super::TagOptions::sends) until a poll has posted it.
    /// After [`TagRefusal::Full`], [`Event::RoomToSend`](super::Event::RoomToSend) tells of that. If
    /// the connection breaks, [`Event::PeerFailed`](super::Event::PeerFailed) tells.
    #[inline]
    #[doc(alias = "fi_tinject", alias = "send_inline")]
    pub fn inject(&mut self, peer: PeerId, tag: u64, bytes: &[u8]) -> Result<(), TagRefusal> {
        if let Some(peer) = self.engine.peers.get_mut(peer)
            && peer.takes_message()
            && bytes.len() <= Self::MAX_INJECT.min(peer.eager_limit as usize)
            && peer.inject(tag, bytes).is_ok()
        {
            return Ok(());
        }
        self.engine.queue_injection(peer, tag, bytes)
    }
}

/// Each spends a credit on an eager send.
impl Peer {
    #[inline(always)]
    fn post_copy(&mut self, send: Slot, tag: u64, bytes: &[u8]) -> Result<(), Refusal> {
        let message = Copied(TagHeader::eager(tag, 0), bytes);
        (self.outbox.send(Purpose::Operation(send), message)).map_err(|refused| refused.reason)?;
        self.allowance.spend();
        Ok(())
    }

    #[inline(always)]
    fn post_span(&mut self, send: Slot, tag: u64, span: &mut Span) -> Result<(), Refusal> {
        let message = Headed(TagHeader::eager(tag, 0), span.lend(span.len()));
        if let Err(refused) = self.outbox.send(Purpose::Operation(send), message) {
            span.restore(refused.buffer);
            return Err(refused.reason);
        }
        self.allowance.spend();
        Ok(())
    }
}

impl Engine {
    #[inline(never)]
    fn send_long_or_later<S: TagSource>(
        &mut self,
        id: u64,
        peer: PeerId,
        tag: u64,
        source: S,
    ) -> Result<(), TagRefused<S>> {
        let len = source.source().len() as usize;
        let (envelope, has_room) = (
            Envelope { peer, tag, len },
            self.operations.sends != self.options.sends,
        );
        let reason = match self.peers.get_mut(peer) {
            Some(to) if to.is_connected() && has_room => {
                let (goes_now, limit) = (to.takes_message(), to.eager_limit);
                if !source.is_in(&self.domain) {
                    TagRefusal::WrongDomain
                } else if len <= limit as usize {
                    let span = Span::of_source(source);
                    let (slot, _) =
                        (self.operations).begin_send(id, Stage::Sending, envelope, span);
                    self.queue(peer.slot(), slot);
                    return Ok(());
                } else if let Some(window) = self.windows.take() {
                    let span = Span::of_source(source);
                    let (slot, send) =
                        (self.operations).begin_send(id, Stage::Binding, envelope, span);
                    send.window = Some(window);
                    self.begin_offer(peer.slot(), slot, goes_now);
                    return Ok(());
                } else {
                    TagRefusal::NotReadable { len, limit }
                }
            }
            _ => self.refuse_send(peer),
        };
        Err(TagRefused {
            reason,
            buffer: source,
        })
    }

    #[cold]
    fn refuse_send(&mut self, id: PeerId) -> TagRefusal {
        match self.peers.get(id).map(|peer| &peer.state) {
            None => TagRefusal::UnknownPeer,
            Some(_) if self.failure.is_some() => TagRefusal::Stopped,
            Some(State::Created) => TagRefusal::NotConnected,
            Some(State::Ended(_)) => TagRefusal::PeerFailed,
            Some(State::Connected) => {
                self.operations.expect_sleeper();
                TagRefusal::Full {
                    limit: self.options.sends,
                }
            }
        }
    }

    #[inline(never)]
    fn queue_injection(&mut self, peer: PeerId, tag: u64, bytes: &[u8]) -> Result<(), TagRefusal> {
        let has_room = self.operations.sends != self.options.sends;
        let Some(to) = self.peers.get(peer).filter(|to| to.is_connected()) else {
            return Err(self.refuse_send(peer));
        };
        let (len, limit) = (
            bytes.len(),
            to.eager_limit.min(TagEndpoint::MAX_INJECT as u32),
        );
        if len > limit as usize {
            return Err(TagRefusal::TooLongToInject { len, limit });
        } else if !has_room {
            return Err(self.refuse_send(peer));
        }
        let (envelope, nothing) = (Envelope { peer, tag, len }, Span::default());
        let (slot, _) = (self.operations).begin_send(0, Stage::Injecting, envelope, nothing);
        self.operations.injections += 1;
        self.copies.entry(slot).0[..len].copy_from_slice(bytes);
        self.queue(peer.slot(), slot);
        Ok(())
    }

    #[inline(always)]
    fn begin_offer(&mut self, peer: Slot, slot: Slot, goes_now: bool) {
        if !(goes_now && self.offer(peer, slot).is_ok()) {
            self.queue(peer, slot);
        } else if self.peers[peer].unserved {
            // Its request was refused, and perhaps not for lack of room.
            self.serve(peer);
        }
    }

    #[inline(never)]
    fn queue(&mut self, peer: Slot, slot: Slot) {
        (self.operations.slab).push(&mut self.peers[peer].queued, slot);
        self.serve(peer);
    }

    /// Posts the first of a peer's queued messages.
    #[inline(never)]
    fn post_queued(&mut self, at: Slot, slot: Slot) -> Result<(), Refusal> {
        let (peer, operations) = (&mut self.peers[at], &mut self.operations);
        operations.slab.pop(&mut peer.queued);
        let send = &mut operations.slab[slot];
        let posted = match send.stage {
            Stage::Injecting => {
                let Envelope { tag, len, .. } = send.envelope();
                let bytes = &self.copies[slot].0[..len];
                (peer.inject(tag, bytes)).map(|()| operations.end_injection(slot))
            }
            Stage::Binding => self.offer(at, slot),
            _ => {
                let Outcome { span, tag, len, .. } = &mut send.outcome;
                match span.bytes(*len) {
                    Some(bytes) if bytes.len() <= TagEndpoint::MAX_INJECT => {
                        peer.post_copy(slot, *tag, bytes)
                    }
                    _ => peer.post_span(slot, *tag, span),
                }
            }
        };
        posted.inspect_err(|_| (self.operations.slab).push_front(&mut self.peers[at].queued, slot))
    }

    /// Posts what waits for a peer's send queue. Only messages need credits, and they go last, so
    /// that a peer which has run out still gets its reads, FINs and credits.
    #[inline(never)]
    pub(super) fn serve(&mut self, slot: Slot) {
        loop {
            let peer = &mut self.peers[slot];
            match peer.state {
                State::Ended(_) => return self.wind_down(slot),
                State::Created => return,
                State::Connected => peer.unserved = false,
            }
            let posted = if let Some(count) = peer.account.due(&self.budget) {
                self.post_credits(slot, count)
            } else if let Some(operation) = peer.replies.first() {
                self.post_reply(slot, operation)
            } else if let Some(send) = peer.queued.first().filter(|_| !peer.allowance.is_spent()) {
                self.post_queued(slot, send)
            } else if peer.account.is_spent() {
                // Others may have borrowed its room while its credits waited for a full queue.
                return self.review(slot);
            } else {
                return;
            };
            match posted {
                Ok(()) => {}
                Err(Refusal::Full) => return self.peers[slot].unserved = true,
                Err(refusal) => _ = self.fail_peer(slot, PeerFault::Refused(refusal)),
            }
        }
    }

    /// A request of a peer's send queue has succeeded.
    #[inline(always)]
    pub(super) fn on_request_done(&mut self, completion: Completion) {
        let Some(peer) = self.peers.with_context(completion.context()) else {
            return;
        };
        let slot = peer.outbox.complete(completion.id());
        if peer.contact == Contact::Never && matches!(completion.op(), Op::Send | Op::Read) {
            unlikely(&mut *peer).contact = Contact::Recent;
        }
        let operations = &mut self.operations;
        if let Some(slot) = slot {
            let operation = &mut operations.slab[slot];
            operation.outcome.span.reclaim(completion);
            if !matches!(operation.stage, Stage::Sending) {
                let peer = peer.id.slot();
                return self.on_rendezvous_step(peer, slot);
            }
            let appended = operations.done.append(slot, operation);
            operations.slab.chain(appended);
        } else {
            drop(unlikely(completion));
        }
        if peer.unserved {
            let peer = unlikely(peer).id.slot();
            self.serve(peer);
        }
    }

    #[cold]
    pub(super) fn on_request_failed(&mut self, completion: Completion) {
        let Some(peer) = self.peers.of(&completion) else {
            return;
        };
        let (peer, purpose) = (peer.id.slot(), peer.outbox.fail(completion.id()));
        let fault = (completion.status()).map_or_else(PeerFault::Card, |()| PeerFault::Stopped);
        let error = self.fail_peer(peer, fault);
        // A send whose unbind has failed has arrived, and ends with the peer's other offers.
        let is_loss = purpose != Purpose::Upkeep && completion.op() != Op::Invalidate;
        self.peers[peer].undelivered |= is_loss;
        if let (Purpose::Operation(slot), true) = (purpose, is_loss) {
            let operation = &mut self.operations.slab[slot];
            operation.outcome.span.reclaim(completion);
            match operation.stage {
                Stage::Fetching => self.fail_receive(slot, error),
                _ => self.operations.fail_send(slot, error),
            }
        }
        self.wind_down(peer);
    }
}
