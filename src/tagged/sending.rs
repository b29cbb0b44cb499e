//! Sends, and the order in which a peer's send queue takes messages, reads, FINs and credits.

use super::endpoint::TagEndpoint;
use super::engine::Engine;
use super::event::{Envelope, PeerFault, TagError, TagRefusal, TagRefused};
use super::lists::{Slot, reserved};
use super::memory::{TagSource, Window};
use super::operation::Stage;
use super::options::TagOptions;
use super::outbox::{MAX_INLINE, Purpose};
use super::peer::{Contact, PeerId, State};
use crate::mlx5::completion::Completion;
use crate::mlx5::tm::TagHeader;
use crate::types::{Refusal, Result};
use crate::verbs::ProtectionDomain;
use crate::verbs::memory::{BufferList, Held, Pool};

/// The bytes of an injected message that has to wait.
pub(super) struct InjectedCopy([u8; TagEndpoint::MAX_INJECT]);

impl Default for InjectedCopy {
    fn default() -> Self {
        Self([0; _])
    }
}

/// What puts a header in front of the caller's bytes without copying them.
pub(super) struct Gathering {
    lists: Vec<BufferList>,
    headers: Pool,
}

impl Gathering {
    pub(super) fn new(domain: &ProtectionDomain, options: &TagOptions) -> Result<Self> {
        // One more may be on its way to a full queue.
        let in_flight = 1 + options.sends.min(options.peers * options.send_depth) as usize;
        let headers = domain.create_pool(in_flight, TagHeader::BYTES)?;
        let mut lists = reserved(in_flight)?;
        lists.resize_with(in_flight, || BufferList::with_capacity(2));
        Ok(Self { lists, headers })
    }

    fn gather(&mut self, header: &[u8], window: &mut Window) -> BufferList {
        const ENOUGH: &str = "a list and a header for each send in flight";
        let mut list = self.lists.pop().expect(ENOUGH);
        let mut first = self.headers.take().expect(ENOUGH);
        first.copy_from_slice(header);
        list.push(first).expect(ENOUGH);
        list.push(window.lend(window.len)).expect(ENOUGH);
        list
    }

    fn scatter(&mut self, mut list: BufferList, window: &mut Window) {
        window.memory = list.drain().last();
        self.lists.push(list);
    }
}

impl TagEndpoint {
    /// The longest message that [`inject`](Self::inject) takes, unless the eager limit is less.
    pub const MAX_INJECT: usize = MAX_INLINE - TagHeader::BYTES;

    /// Sends `source` to `peer`. It completes as [`Event::Sent`](super::Event::Sent).
    ///
    /// A message of up to the [eager limit](Self::eager_limit) completes once the peer's card has
    /// it. A longer one completes once a receive has taken it and the peer has read it, so its
    /// memory must allow remote reads. **The key that the peer then learns opens the source's whole
    /// pool or region to it, for as long as that is registered.**
    #[inline]
    #[doc(alias = "ucp_tag_send_nbx", alias = "fi_tsend", alias = "MPI_Isend")]
    pub fn send<S: TagSource>(
        &mut self,
        id: u64,
        peer: PeerId,
        tag: u64,
        source: S,
    ) -> Result<(), TagRefused<S>> {
        let (engine, len) = (&mut self.engine, source.source_len());
        let reason = match engine.admit_send(peer) {
            Err(reason) => reason,
            Ok(_) if *source.domain() != engine.domain => TagRefusal::WrongDomain,
            Ok(limit) if len > limit as usize && !source.is_readable() => {
                TagRefusal::NotReadable { len, limit }
            }
            Ok(_) => {
                engine.send(id, Envelope { peer, tag, len }, Window::new(len, source));
                return Ok(());
            }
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
    /// counts against [`TagOptions::sends`](field@TagOptions::sends) until a poll has posted it. If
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

impl Engine {
    /// The peer's eager limit, if a send to it can be queued.
    #[inline(always)]
    fn admit_send(&mut self, id: PeerId) -> Result<u32, TagRefusal> {
        match self.peers.get_mut(id) {
            Some(peer) if peer.is_connected() && self.operations.sends != self.options.sends => {
                Ok(peer.eager_limit)
            }
            _ => Err(self.refuse_send(id)),
        }
    }

    #[cold]
    fn refuse_send(&self, id: PeerId) -> TagRefusal {
        match self.peers.get(id).map(|peer| &peer.state) {
            None => TagRefusal::UnknownPeer,
            Some(_) if self.failure.is_some() => TagRefusal::Stopped,
            Some(State::Created) => TagRefusal::NotConnected,
            Some(State::Ended(_)) => TagRefusal::PeerFailed,
            Some(State::Connected) => TagRefusal::Full {
                limit: self.options.sends,
            },
        }
    }

    #[inline(always)]
    fn send(&mut self, id: u64, envelope: Envelope, window: Window) {
        self.operations.sends += 1;
        let slot = (self.operations).begin(id, Stage::Sending, Some(envelope), window);
        self.start_send(envelope.peer.slot(), slot);
    }

    #[inline(never)]
    fn start_send(&mut self, peer: Slot, slot: Slot) {
        if !self.peers[peer].takes_message() || self.post_send(peer, slot).is_err() {
            self.queue(peer, slot);
        }
    }

    #[inline(never)]
    fn queue_injection(&mut self, peer: PeerId, tag: u64, bytes: &[u8]) -> Result<(), TagRefusal> {
        let len = bytes.len();
        let limit = (self.admit_send(peer)?).min(TagEndpoint::MAX_INJECT as u32);
        if len > limit as usize {
            return Err(TagRefusal::TooLongToInject { len, limit });
        }
        self.operations.sends += 1;
        let envelope = Some(Envelope { peer, tag, len });
        let slot = (self.operations).begin(0, Stage::Injecting, envelope, Window::default());
        self.copies.entry(slot).0[..len].copy_from_slice(bytes);
        self.queue(peer.slot(), slot);
        Ok(())
    }

    #[inline(never)]
    fn queue(&mut self, peer: Slot, slot: Slot) {
        (self.operations.order).push(&mut self.peers[peer].queued, slot);
        self.serve(peer);
    }

    /// Posts a send that is in no list, and that the peer has a credit for.
    #[inline(always)]
    fn post_send(&mut self, at: Slot, slot: Slot) -> Result<(), Refusal> {
        let (peer, send) = (&mut self.peers[at], &mut self.operations.slab[slot]);
        let (Envelope { tag, len, .. }, purpose) = (send.envelope(), Purpose::Operation(slot));
        let window = &mut send.completion.window;
        let header = TagHeader::eager(tag, 0).to_bytes();
        if len > peer.eager_limit as usize {
            self.offer(at, slot)?;
        } else if len <= TagEndpoint::MAX_INJECT
            && let Some(bytes) = window.bytes(len)
        {
            peer.outbox.send_copy(purpose, &header, bytes)?;
        } else {
            let gathered = self.gathering.gather(&header, window);
            peer.outbox.send(purpose, gathered).map_err(|refused| {
                self.gathering.scatter(refused.buffer, window);
                refused.reason
            })?;
        }
        self.peers[at].allowance.spend();
        Ok(())
    }

    /// Posts the first of a peer's queued messages.
    fn post_queued(&mut self, at: Slot, slot: Slot) -> Result<(), Refusal> {
        let (peer, operations) = (&mut self.peers[at], &mut self.operations);
        operations.order.pop(&mut peer.queued);
        let posted = if let Stage::Injecting = operations.slab[slot].stage {
            let Envelope { tag, len, .. } = operations.slab[slot].envelope();
            (peer.inject(tag, &self.copies[slot].0[..len])).map(|()| operations.end_injection(slot))
        } else {
            self.post_send(at, slot)
        };
        posted.inspect_err(|_| (self.operations.order).push_front(&mut self.peers[at].queued, slot))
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
            } else if let Some(receive) = peer.replies.first() {
                self.post_reply(slot, receive)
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

    /// A request of a peer's send queue has completed.
    #[inline(always)]
    pub(super) fn on_request_done(&mut self, completion: Completion) {
        let Some(peer) = self.peers.of(&completion) else {
            return;
        };
        let (at, unserved) = (peer.id.slot(), peer.unserved);
        let purpose = peer.outbox.complete(completion.id());
        if !completion.is_ok() {
            return self.on_request_failed(at, purpose, completion);
        }
        if peer.contact == Contact::Never {
            peer.contact = Contact::Recent;
        }
        if let Purpose::Operation(slot) = purpose {
            self.take_back_memory(slot, completion);
            match self.operations.slab[slot].stage {
                Stage::Fetching(rendezvous) => self.reply(slot, Stage::Acknowledging(rendezvous)),
                _ => self.operations.report(slot),
            }
        }
        if unserved {
            self.serve(at);
        }
    }

    #[inline(always)]
    fn take_back_memory(&mut self, slot: Slot, completion: Completion) {
        let window = &mut self.operations.slab[slot].completion.window;
        match completion.into_memory() {
            None => {}
            Some(Held::List(list)) => self.gathering.scatter(list, window),
            lent => window.memory = lent,
        }
    }

    #[cold]
    fn on_request_failed(&mut self, peer: Slot, purpose: Purpose, completion: Completion) {
        let fault = (completion.status()).map_or_else(PeerFault::Card, |()| PeerFault::Stopped);
        let error = self.fail_peer(peer, fault);
        self.peers[peer].undelivered |= purpose != Purpose::Upkeep;
        if let Purpose::Operation(slot) = purpose {
            self.take_back_memory(slot, completion);
            match self.operations.slab[slot].stage {
                Stage::Fetching(_) => self.fail_receive(slot, error),
                _ => self.fail_send(slot, error),
            }
        }
        self.wind_down(peer);
    }

    /// Ends a send or an injected message that is in no list.
    pub(super) fn fail_send(&mut self, slot: Slot, error: TagError) {
        let send = &mut self.operations.slab[slot];
        if let Stage::Injecting = send.stage {
            return self.operations.end_injection(slot);
        }
        send.completion.status = Err(error);
        self.operations.report(slot);
    }
}
