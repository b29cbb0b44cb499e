//! All that goes through a peer's send queue: messages, reads, FINs and credits.

use super::endpoint::TagEndpoint;
use super::event::{Envelope, PeerFault, TagRefusal, TagRefused};
use super::lists::Slot;
use super::memory::{TagSource, Window};
use super::operation::{Rendezvous, Stage};
use super::options::TagOptions;
use super::peer::{PeerId, State};
use crate::mlx5::completion::Completion;
use crate::mlx5::payload::InlineParts;
use crate::mlx5::tm::{TagHeader, TagOpcode};
use crate::types::{Op, Refusal, RemoteKey, RemoteSlice, Result};
use crate::verbs::ProtectionDomain;
use crate::verbs::memory::{BufferList, Held, Pool};
use crate::verbs::qp::Sender;

/// What a WQE of two blocks holds.
pub(super) const MAX_INLINE: usize = 92;

/// The tag of an untagged message whose context word returns credits.
pub(super) const CREDIT_TAG: u64 = u64::from_be_bytes(*b"m5credit");

/// A rendezvous's context word has its slot in the low bits, and some of its serial above them.
const SLOT_BITS: u32 = 23;

fn context_of(slot: Slot, serial: u64) -> u32 {
    (serial << SLOT_BITS | slot.id()) as u32
}

/// What puts a header in front of the caller's bytes without copying them.
pub(super) struct Gathering {
    lists: Vec<BufferList>,
    headers: Pool,
}

impl Gathering {
    pub(super) fn new(domain: &ProtectionDomain, options: &TagOptions) -> Result<Self> {
        let in_flight = options.sends.min(options.peers * options.send_depth);
        // A test of a connection borrows a header's buffer too.
        let headers = domain.create_pool((in_flight + options.peers) as usize, TagHeader::BYTES)?;
        let lists = (0..in_flight).map(|_| BufferList::with_capacity(2));
        Ok(Self {
            lists: lists.collect(),
            headers,
        })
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

fn send_rendezvous(
    sender: &mut Sender,
    opcode: TagOpcode,
    tag: u64,
    Rendezvous { context, source }: Rendezvous,
) -> Result<(), Refusal> {
    let header = TagHeader {
        opcode,
        context,
        tag,
    };
    let headers = InlineParts(&[&header.to_bytes(), &source.to_bytes()]);
    (sender.send(Slot::NO_ID, headers)).map_err(|refused| refused.reason)
}

impl TagEndpoint {
    /// Sends `source` to `peer`. It completes as [`Event::Sent`](super::Event::Sent).
    ///
    /// A message of up to the [eager limit](Self::eager_limit) completes once the peer's card has
    /// it. A longer one completes once a receive has taken it and the peer has read it, so its
    /// memory must allow remote reads. **The key that the peer then learns opens the source's whole
    /// pool or region to it, for as long as that is registered.**
    #[inline]
    pub fn send<S: TagSource>(
        &mut self,
        id: u64,
        peer: PeerId,
        tag: u64,
        source: S,
    ) -> Result<(), TagRefused<S>> {
        let len = source.source_len();
        if let Err(reason) = self.admit_send(peer, len, || source.is_readable()) {
            return Err(TagRefused {
                reason,
                buffer: source,
            });
        }
        self.queue_send(id, Envelope { peer, tag, len }, Window::new(len, source));
        Ok(())
    }

    #[inline]
    fn admit_send(
        &self,
        peer: PeerId,
        len: usize,
        is_readable: impl FnOnce() -> bool,
    ) -> Result<(), TagRefusal> {
        let peer = self.peers.get(peer).ok_or(TagRefusal::UnknownPeer)?;
        match peer.state {
            State::Connected => {}
            _ if self.failure.is_some() => return Err(TagRefusal::Stopped),
            State::Created => return Err(TagRefusal::NotConnected),
            State::Ended(_) => return Err(TagRefusal::PeerFailed),
        }
        let limit = peer.eager_limit;
        if len > limit as usize && !is_readable() {
            return Err(TagRefusal::NotReadable { len, limit });
        }
        let limit = self.options.sends;
        if self.operations.sends == limit {
            return Err(TagRefusal::Full { limit });
        }
        Ok(())
    }

    fn queue_send(&mut self, id: u64, envelope: Envelope, window: Window) {
        let (operations, peer) = (&mut self.operations, envelope.peer.slot);
        operations.sends += 1;
        let slot = operations.begin(id, Stage::Sending, Some(envelope), window);
        (operations.order).push(&mut self.peers.slab[peer].queued, slot);
        self.serve(peer);
    }

    /// Posts what waits for a peer's send queue. Only messages need credits, and they go last, so
    /// that a peer which has run out still gets its reads, FINs and credits.
    #[inline]
    pub(super) fn serve(&mut self, slot: Slot) {
        let peer = &self.peers.slab[slot];
        let is_served =
            peer.queued.is_empty() && peer.replies.is_empty() && !peer.credits.are_due();
        if !is_served || matches!(peer.state, State::Ended(_)) {
            self.post_all(slot);
        }
    }

    fn post_all(&mut self, slot: Slot) {
        loop {
            let peer = &self.peers.slab[slot];
            let posted = match peer.state {
                State::Ended(_) => return self.wind_down(slot),
                State::Created => return,
                State::Connected if peer.room == 0 => return,
                State::Connected if peer.credits.are_due() => self.post_credits(slot),
                State::Connected => match (peer.replies.first(), peer.queued.first()) {
                    (Some(receive), _) => self.post_reply(slot, receive),
                    (None, Some(send)) if peer.credits.allow_send() => self.post_send(slot, send),
                    (None, _) => return,
                },
            };
            match posted {
                Ok(()) => self.peers.slab[slot].room -= 1,
                Err(refusal) => _ = self.fail_peer(slot, PeerFault::Refused(refusal)),
            }
        }
    }

    fn post_credits(&mut self, peer: Slot) -> Result<(), Refusal> {
        let peer = &mut self.peers.slab[peer];
        let header = TagHeader {
            opcode: TagOpcode::NoTag,
            context: peer.credits.repay(),
            tag: CREDIT_TAG,
        };
        (peer.sending.send_inline(Slot::NO_ID, &header.to_bytes())).map_err(|it| it.reason)
    }

    fn post_reply(&mut self, peer: Slot, slot: Slot) -> Result<(), Refusal> {
        let (peer, receive) = (&mut self.peers.slab[peer], &mut self.operations.slab[slot]);
        let Envelope { tag, len, .. } = receive.envelope();
        match receive.stage {
            Stage::Fetching(Rendezvous { source, .. }) => {
                let window = &mut receive.completion.window;
                let read = (peer.sending).read(slot.id(), window.lend(len), source.remote());
                read.map_err(|refused| {
                    window.restore(refused.buffer);
                    refused.reason
                })?;
                self.operations.work.remove(&mut peer.replies, slot);
            }
            Stage::Acknowledging(rendezvous) => {
                send_rendezvous(&mut peer.sending, TagOpcode::Finished, tag, rendezvous)?;
                self.operations.work.remove(&mut peer.replies, slot);
                self.end_receive(slot);
            }
            _ => unreachable!("only a rendezvous needs a reply"),
        }
        Ok(())
    }

    fn post_send(&mut self, peer: Slot, slot: Slot) -> Result<(), Refusal> {
        let (peer, send) = (&mut self.peers.slab[peer], &mut self.operations.slab[slot]);
        let Envelope { tag, len, .. } = send.envelope();
        let window = &mut send.completion.window;
        let eager = len <= peer.eager_limit as usize;
        if eager {
            let header = TagHeader::eager(tag, 0).to_bytes();
            match (window.bytes(len)).filter(|_| header.len() + len <= MAX_INLINE) {
                Some(bytes) => (peer.sending.send(slot.id(), InlineParts(&[&header, bytes])))
                    .map_err(|refused| refused.reason)?,
                None => (peer.sending)
                    .send(slot.id(), self.gathering.gather(&header, window))
                    .map_err(|refused| {
                        self.gathering.scatter(refused.buffer, window);
                        refused.reason
                    })?,
            }
        } else {
            let rendezvous = Rendezvous {
                context: context_of(slot, send.serial),
                source: window.advertise(),
            };
            send_rendezvous(&mut peer.sending, TagOpcode::Rendezvous, tag, rendezvous)?;
            send.stage = Stage::Offered;
        }
        peer.credits.spend();
        self.operations.order.remove(&mut peer.queued, slot);
        if !eager {
            self.operations.order.push(&mut peer.offered, slot);
        }
        Ok(())
    }

    /// Reads no bytes from each peer that owes an answer and has no request under way. Its card
    /// answers that whatever its program is doing.
    pub(super) fn test_connections(&mut self) {
        for slot in self.peers.slab.slots() {
            let is_silent = self.peers.slab.get(slot).is_some_and(|peer| {
                matches!(peer.state, State::Connected)
                    && peer.room == self.options.send_depth
                    && peer.awaits_answer()
            });
            if is_silent
                && let Some(Ok(nothing)) = self.gathering.headers.take().map(|it| it.part(..0))
            {
                let (peer, nowhere) = (&mut self.peers.slab[slot], RemoteKey::new(0));
                let read =
                    (peer.sending).read(Slot::NO_ID, nothing, RemoteSlice::new(0, 0, nowhere));
                peer.room -= u32::from(read.is_ok());
            }
        }
    }

    pub(super) fn on_request_done(&mut self, completion: Completion) {
        let Some(peer) = self.peers.owner_of(completion.queue_pair()) else {
            return;
        };
        let status = (completion.status()).map_err(|it| self.fail_peer(peer, PeerFault::Card(it)));
        self.peers.slab[peer].room += 1;
        if let Some(slot) = Slot::from_id(completion.id()) {
            let (op, operation) = (completion.op(), &mut self.operations.slab[slot]);
            let window = &mut operation.completion.window;
            match completion.into_memory() {
                Some(Held::List(list)) => self.gathering.scatter(list, window),
                None => {}
                lent => window.memory = lent,
            }
            match (op, status, &operation.stage) {
                (Op::Read, Ok(()), &Stage::Fetching(rendezvous)) => {
                    self.queue_reply(slot, Stage::Acknowledging(rendezvous));
                }
                (Op::Read, Err(error), _) => self.fail_receive(slot, error),
                _ => self.operations.end_send(slot, status),
            }
        }
        self.serve(peer);
    }

    pub(super) fn on_fin(&mut self, peer: Slot, context: u32) -> Result<(), PeerFault> {
        let (peer, operations) = (&mut self.peers.slab[peer], &mut self.operations);
        let slot = Slot::from_id((context % (1 << SLOT_BITS)).into()).filter(|&slot| {
            operations.slab.get(slot).is_some_and(|send| {
                matches!(send.stage, Stage::Offered)
                    && send.envelope().peer == peer.id
                    && context_of(slot, send.serial) == context
            })
        });
        let slot = slot.ok_or(PeerFault::StrayFin)?;
        operations.order.remove(&mut peer.offered, slot);
        operations.end_send(slot, Ok(()));
        Ok(())
    }
}
