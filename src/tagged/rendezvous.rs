//! Long messages: the sender offers its memory, and the receiver reads it and answers with a FIN.
//!
//! A source is open to its peer from [`Operations::offer`] to [`Operations::end_offer`]. Nothing else
//! tells a peer of memory, or gives offered memory back.

use super::engine::Engine;
use super::event::{Envelope, Failed, PeerFault};
use super::lists::{List, Slot};
use super::operation::{Operations, Stage};
use super::outbox::{Outbox, Purpose};
use super::peer::Peer;
use crate::mlx5::tm::{BadTagHeader, RendezvousHeader, TagHeader, TagOpcode};
use crate::types::{Refusal, RemoteKey};

/// A rendezvous's context word has its slot in the low bits, and some of its serial above them.
const SLOT_BITS: u32 = 23;

fn context_of(slot: Slot, serial: u64) -> u32 {
    (serial << SLOT_BITS | slot.id()) as u32
}

/// What a rendezvous request says besides its tag. The FIN repeats it.
#[derive(Clone, Copy)]
pub(super) struct Rendezvous {
    context: u32,
    pub(super) source: RendezvousHeader,
}

impl Rendezvous {
    pub(super) fn parse(header: TagHeader, rest: &[u8]) -> Result<Self, BadTagHeader> {
        Ok(Self {
            context: header.context,
            source: RendezvousHeader::parse(rest)?.0,
        })
    }

    #[inline(never)]
    fn send(self, outbox: &mut Outbox, opcode: TagOpcode, tag: u64) -> Result<(), Refusal> {
        let header = TagHeader {
            opcode,
            context: self.context,
            tag,
        };
        outbox.inject(
            Purpose::Message,
            &header.to_bytes(),
            &self.source.to_bytes(),
        )
    }
}

impl Operations {
    /// Tells a peer where to read a send, which is in no list.
    #[inline(never)]
    pub(super) fn offer(
        &mut self,
        peer: &mut Peer,
        slot: Slot,
        key: RemoteKey,
    ) -> Result<(), Refusal> {
        let send = &mut self.slab[slot];
        let window = &send.completion.window;
        let (address, len) = (window.address(), window.len());
        let request = Rendezvous {
            context: context_of(slot, send.serial),
            source: RendezvousHeader { address, key, len },
        };
        request.send(&mut peer.outbox, TagOpcode::Rendezvous, send.completion.tag)?;
        peer.allowance.spend();
        send.stage = Stage::Offered;
        self.slab.push(&mut peer.offered, slot);
        Ok(())
    }

    /// Ends a send whose peer has read it, or can read nothing any more.
    pub(super) fn end_offer(&mut self, offered: &mut List, slot: Slot, error: Option<Failed>) {
        self.slab.remove(offered, slot);
        let send = &mut self.slab[slot];
        (send.stage, send.completion.error) = (Stage::Sending, error);
        self.report(slot);
    }

    /// Leaks the sources that a peer which could not be stopped may still read.
    pub(super) fn abandon_offers(&mut self, offered: &mut List) {
        while let Some(slot) = self.slab.pop(offered) {
            std::mem::forget(self.slab[slot].completion.window.take());
        }
    }
}

impl Engine {
    pub(super) fn on_fin(&mut self, peer: Slot, context: u32) -> Result<(), PeerFault> {
        let (peer, operations) = (&mut self.peers[peer], &mut self.operations);
        let slot = Slot::from_id((context % (1 << SLOT_BITS)).into()).filter(|&slot| {
            operations.slab.get(slot).is_some_and(|send| {
                matches!(send.stage, Stage::Offered)
                    && send.envelope().peer == peer.id
                    && context_of(slot, send.serial) == context
            })
        });
        operations.end_offer(&mut peer.offered, slot.ok_or(PeerFault::StrayFin)?, None);
        Ok(())
    }

    /// Starts to read the message that a receive has been assigned. One that does not fit is not
    /// read, but its sender still needs the FIN.
    #[inline(never)]
    pub(super) fn fetch(&mut self, slot: Slot, rendezvous: Rendezvous) {
        let receive = &mut self.operations.slab[slot];
        let envelope = Envelope {
            len: rendezvous.source.len as usize,
            ..receive.envelope()
        };
        let stage = match receive.accept(envelope) {
            Some(_) => Stage::Fetching(rendezvous),
            None => Stage::Acknowledging(rendezvous),
        };
        receive.stage = stage;
        let peer = envelope.peer.slot();
        (self.operations.work).push(&mut self.peers[peer].replies, slot);
        self.serve(peer);
    }

    /// Posts the first of a peer's replies.
    pub(super) fn post_reply(&mut self, peer: Slot, slot: Slot) -> Result<(), Refusal> {
        let (peer, receive) = (&mut self.peers[peer], &mut self.operations.slab[slot]);
        let Envelope { tag, len, .. } = receive.envelope();
        match receive.stage {
            Stage::Fetching(Rendezvous { source, .. }) => {
                let window = &mut receive.completion.window;
                let purpose = Purpose::Operation(slot);
                let read = (peer.outbox).read(purpose, window.lend(len as u32), source.remote());
                read.map_err(|refused| {
                    window.restore(refused.buffer);
                    refused.reason
                })?;
                self.operations.work.pop(&mut peer.replies);
            }
            Stage::Acknowledging(rendezvous) => {
                rendezvous.send(&mut peer.outbox, TagOpcode::Finished, tag)?;
                self.operations.work.pop(&mut peer.replies);
                self.end_receive(slot);
            }
            _ => unreachable!("only a rendezvous needs a reply"),
        }
        Ok(())
    }
}
