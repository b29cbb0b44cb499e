//! Sends, and the order in which a peer's send queue takes messages, reads, FINs and credits.

use super::endpoint::TagEndpoint;
use super::engine::Engine;
use super::event::{Envelope, PeerFault, TagCompletion, TagRefusal, TagRefused};
use super::lists::Slot;
use super::memory::{Span, TagSource};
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
        let reason = 'refused: {
            let has_room = engine.operations.sends != engine.options.sends;
            let Some(to) = engine.peers.get_mut(peer).filter(|_| has_room) else {
                break 'refused engine.refuse_send(peer);
            };
            let (goes_now, limit) = (to.takes_message(), to.eager_limit);
            if !goes_now && !to.is_connected() {
                break 'refused engine.refuse_send(peer);
            } else if *source.domain() != engine.domain {
                break 'refused TagRefusal::WrongDomain;
            } else if len <= limit as usize {
                let span = Span::of_source(source);
                let (slot, send) =
                    (engine.operations).begin_send(id, Stage::Sending, envelope, span);
                if !(goes_now && to.post_eager(slot, &mut send.completion).is_ok()) {
                    unlikely(engine).queue(peer.slot(), slot);
                }
            } else if let Some(window) = engine.windows.take() {
                let span = Span::of_source(source);
                let (slot, send) =
                    (engine.operations).begin_send(id, Stage::Binding, envelope, span);
                send.window = Some(window);
                engine.begin_offer(peer.slot(), slot, goes_now);
            } else {
                break 'refused TagRefusal::NotReadable { len, limit };
            }
            return Ok(());
        };
        Err(TagRefused {
            reason,
            buffer: source,
        })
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

impl Peer {
    /// Spends a credit on an eager send that is in no list.
    #[inline(always)]
    fn post_eager(&mut self, slot: Slot, send: &mut TagCompletion) -> Result<(), Refusal> {
        let (header, purpose) = (TagHeader::eager(send.tag, 0), Purpose::Operation(slot));
        let (span, len) = (&mut send.span, send.len);
        if len as usize <= TagEndpoint::MAX_INJECT
            && let Some(bytes) = span.bytes(len)
        {
            let copied = self.outbox.send(purpose, Copied(header, bytes));
            copied.map_err(|refused| refused.reason)?;
        } else if let Err(refused) = self.outbox.send(purpose, Headed(header, span.lend(len))) {
            span.restore(refused.buffer);
            return Err(refused.reason);
        }
        self.allowance.spend();
        Ok(())
    }
}

impl Engine {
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
            _ => peer.post_eager(slot, &mut send.completion),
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
        let Some(peer) = self.peers.of(&completion) else {
            return;
        };
        let purpose = peer.outbox.complete(completion.id());
        if peer.contact == Contact::Never && matches!(completion.op(), Op::Send | Op::Read) {
            peer.contact = Contact::Recent;
        }
        let (id, is_unserved) = (peer.id, peer.unserved);
        if let Purpose::Operation(slot) = purpose {
            let operations = &mut self.operations;
            let operation = &mut operations.slab[slot];
            operation.completion.span.reclaim(completion);
            match operation.stage {
                Stage::Sending => {
                    let appended = operations.done.append(slot, operation);
                    operations.slab.chain(appended);
                }
                Stage::Fetching => self.acknowledge(id.slot(), slot),
                _ => self.on_unbound(id.slot(), slot),
            }
        }
        if is_unserved {
            self.serve(id.slot());
        }
    }

    #[cold]
    pub(super) fn on_request_failed(&mut self, completion: Completion) {
        let Some(peer) = self.peers.of(&completion) else {
            return;
        };
        let (peer, purpose) = (peer.id.slot(), peer.outbox.complete(completion.id()));
        let fault = (completion.status()).map_or_else(PeerFault::Card, |()| PeerFault::Stopped);
        let error = self.fail_peer(peer, fault);
        // A send whose unbind has failed has arrived, and ends with the peer's other offers.
        let is_loss = purpose != Purpose::Upkeep && completion.op() != Op::Invalidate;
        self.peers[peer].undelivered |= is_loss;
        if let (Purpose::Operation(slot), true) = (purpose, is_loss) {
            let operation = &mut self.operations.slab[slot];
            operation.completion.span.reclaim(completion);
            match operation.stage {
                Stage::Fetching => self.fail_receive(slot, error),
                _ => self.operations.fail_send(slot, error),
            }
        }
        self.wind_down(peer);
    }
}
