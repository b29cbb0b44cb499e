//! Long messages: the sender offers its memory, and the receiver reads it and answers with a FIN.
//!
//! A long send binds a window to its source, tells the peer the key, and after the FIN unbinds the
//! window. The source is in its peer's `offered` list from the bind on, and leaves it only once the
//! window has been unbound or destroyed.

use std::mem;

use super::engine::Engine;
use super::event::{Envelope, Failed, PeerFault};
use super::lists::Slot;
use super::operation::Stage;
use super::outbox::{Outbox, Purpose};
use crate::mlx5::tm::{BadTagHeader, RendezvousHeader, TagHeader, TagOpcode};
use crate::types::Refusal;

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

impl Engine {
    /// Spends a credit on a long send that is in no list, and opens its window. Its request is the
    /// peer's next reply, and so goes before any later message.
    #[inline(never)]
    pub(super) fn offer(&mut self, peer: Slot, slot: Slot) -> Result<(), Refusal> {
        let (peer, operations) = (&mut self.peers[peer], &mut self.operations);
        let send = &mut operations.slab[slot];
        let source = send.completion.span.segment();
        send.stage = Stage::Offering(Rendezvous {
            context: context_of(slot, send.serial),
            source: self.windows.bind(slot, source, &mut peer.outbox)?,
        });
        peer.allowance.spend();
        operations.slab.push(&mut peer.offered, slot);
        operations.work.push(&mut peer.replies, slot);
        Ok(())
    }

    /// Ends the offers to a peer whose queue pairs have stopped, and says whether it could. Their
    /// windows would still open on other queue pairs, so they are destroyed first.
    pub(super) fn revoke_offers(&mut self, peer: Slot, error: &Failed) -> bool {
        let (peer, operations) = (&mut self.peers[peer], &mut self.operations);
        while let Some(slot) = peer.offered.first()
            && self.windows.destroy(slot)
        {
            operations.slab.pop(&mut peer.offered);
            let send = &mut operations.slab[slot];
            if let Stage::Unbinding = mem::replace(&mut send.stage, Stage::Sending) {
                operations.report(slot);
            } else {
                peer.undelivered = true;
                operations.fail_send(slot, error.clone());
            }
        }
        peer.offered.is_empty()
    }

    /// For an endpoint that is being dropped. It leaks each source whose window cannot be closed.
    pub(super) fn drop_offers(&mut self, peer: Slot, has_stopped: bool) {
        while let Some(slot) = self.operations.slab.pop(&mut self.peers[peer].offered) {
            if !(has_stopped && self.windows.destroy(slot)) {
                self.windows.leak(slot);
                mem::forget(self.operations.slab[slot].completion.span.take());
            }
        }
    }

    pub(super) fn on_fin(&mut self, at: Slot, context: u32) -> Result<(), PeerFault> {
        let (peer, operations) = (&mut self.peers[at], &mut self.operations);
        let slot = Slot::from_id((context % (1 << SLOT_BITS)).into()).filter(|&slot| {
            operations.slab.get(slot).is_some_and(|send| {
                matches!(send.stage, Stage::Offered)
                    && send.envelope().peer == peer.id
                    && context_of(slot, send.serial) == context
            })
        });
        let slot = slot.ok_or(PeerFault::StrayFin)?;
        operations.slab[slot].stage = Stage::Unbinding;
        operations.work.push(&mut peer.replies, slot);
        self.serve(at);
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
        let (peer, operation) = (&mut self.peers[peer], &mut self.operations.slab[slot]);
        let Envelope { tag, len, .. } = operation.envelope();
        match operation.stage {
            Stage::Offering(rendezvous) => {
                rendezvous.send(&mut peer.outbox, TagOpcode::Rendezvous, tag)?;
                operation.stage = Stage::Offered;
                self.operations.work.pop(&mut peer.replies);
            }
            Stage::Unbinding => {
                self.windows.unbind(slot, &mut peer.outbox)?;
                self.operations.work.pop(&mut peer.replies);
            }
            Stage::Fetching(Rendezvous { source, .. }) => {
                let span = &mut operation.completion.span;
                let purpose = Purpose::Operation(slot);
                let read = (peer.outbox).read(purpose, span.lend(len as u32), source.remote());
                read.map_err(|refused| {
                    span.restore(refused.buffer);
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
