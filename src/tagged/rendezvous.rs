//! Long messages: the sender offers its memory, and the receiver reads it and answers with a FIN.
//!
//! A long send binds a window to its source, tells the peer the key, and after the FIN unbinds the
//! window. The source is in its peer's `offered` list from the bind on, and leaves it only once the
//! window has been unbound or destroyed.

use std::mem;

use super::engine::Engine;
use super::event::{Failed, PeerFault};
use super::lists::Slot;
use super::operation::{Operation, Stage};
use super::outbox::{Outbox, Purpose};
use super::payloads::Copied;
use super::peer::Peer;
use crate::mlx5::tm::{BadTagHeader, RendezvousHeader, TagHeader, TagOpcode};
use crate::types::{Refusal, RemoteKey};

/// A rendezvous's context word has its slot in the low bits, and some of a serial number above them.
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
    pub(super) const NONE: Self = Self {
        context: 0,
        source: RendezvousHeader {
            address: 0,
            key: RemoteKey::new(0),
            len: 0,
        },
    };

    #[inline(always)]
    pub(super) fn parse(header: TagHeader, rest: &[u8]) -> Result<Self, BadTagHeader> {
        Ok(Self {
            context: header.context,
            source: RendezvousHeader::parse(rest)?.0,
        })
    }
}

/// The replies. Each is posted at once if the peer has been served, and otherwise by `post_reply`.
impl Operation {
    #[inline(always)]
    fn post_headers(&self, opcode: TagOpcode, outbox: &mut Outbox) -> Result<(), Refusal> {
        let (Rendezvous { context, source }, tag) = (self.rendezvous, self.outcome.tag);
        let header = TagHeader {
            opcode,
            context,
            tag,
        };
        outbox.inject(Purpose::Message, Copied(header, &source.to_bytes()))
    }

    #[inline(always)]
    fn post_request(&mut self, outbox: &mut Outbox) -> Result<(), Refusal> {
        self.post_headers(TagOpcode::Rendezvous, outbox)?;
        self.stage = Stage::Offered;
        Ok(())
    }

    #[inline(always)]
    fn post_read(&mut self, slot: Slot, outbox: &mut Outbox) -> Result<(), Refusal> {
        let (span, source) = (&mut self.outcome.span, self.rendezvous.source);
        let read = outbox.read(
            Purpose::Operation(slot),
            span.lend(source.len),
            source.remote(),
        );
        read.map_err(|refused| {
            span.restore(refused.buffer);
            refused.reason
        })
    }

    #[inline(always)]
    fn post_unbind(&mut self, slot: Slot, outbox: &mut Outbox) -> Result<(), Refusal> {
        (self.window.as_mut().expect("a long send's window")).unbind(slot, outbox)
    }
}

impl Peer {
    #[inline(always)]
    fn posts_at_once(&mut self, post: impl FnOnce(&mut Outbox) -> Result<(), Refusal>) -> bool {
        !self.unserved && post(&mut self.outbox).is_ok()
    }
}

impl Engine {
    /// Spends a credit on a long send that is in no list, opens its window and tells the peer.
    #[inline(never)]
    pub(super) fn offer(&mut self, at: Slot, slot: Slot) -> Result<(), Refusal> {
        let (peer, operations) = (&mut self.peers[at], &mut self.operations);
        let context = context_of(slot, operations.next_serial());
        let send = &mut operations.slab[slot];
        let window = send.window.as_mut().expect("a long send's window");
        send.rendezvous = Rendezvous {
            context,
            source: (self.windows).bind(window, send.outcome.span.segment(), &mut peer.outbox)?,
        };
        peer.allowance.spend();
        let appended = peer.offered.append(slot, send);
        if send.post_request(&mut peer.outbox).is_err() {
            // Replies go before messages, so no later one overtakes it.
            (send.stage, peer.unserved) = (Stage::Offering, true);
            operations.work.push(&mut peer.replies, slot);
        }
        operations.slab.chain(appended);
        Ok(())
    }

    /// A receive's read or a send's unbind has completed.
    #[inline(never)]
    pub(super) fn on_rendezvous_step(&mut self, peer: Slot, slot: Slot) {
        match self.operations.slab[slot].stage {
            Stage::Fetching => self.acknowledge(peer, slot),
            _ => self.on_unbound(peer, slot),
        }
        if self.peers[peer].unserved {
            self.serve(peer);
        }
    }

    #[inline(always)]
    fn on_unbound(&mut self, peer: Slot, slot: Slot) {
        let operations = &mut self.operations;
        operations.slab.remove(&mut self.peers[peer].offered, slot);
        let send = &mut operations.slab[slot];
        send.stage = Stage::Sending;
        self.windows.release(&mut send.window);
        let appended = operations.done.append(slot, send);
        operations.slab.chain(appended);
    }

    /// Ends the offers to a peer whose queue pairs have stopped, and says whether it could. Their
    /// windows would still open on other queue pairs, so they are destroyed first.
    pub(super) fn revoke_offers(&mut self, peer: Slot, error: &Failed) -> bool {
        let (peer, operations) = (&mut self.peers[peer], &mut self.operations);
        while let Some(slot) = peer.offered.first()
            && self.windows.destroy(&mut operations.slab[slot].window)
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
            let send = &mut self.operations.slab[slot];
            // A bind that may still run must not reach a new window with this one's index.
            if !(has_stopped && self.windows.destroy(&mut send.window)) {
                mem::forget((send.window.take(), send.outcome.span.take()));
            }
        }
    }

    #[inline(always)]
    pub(super) fn on_fin(&mut self, at: Slot, context: u32) -> Result<(), PeerFault> {
        let peer = &mut self.peers[at];
        if let Some(slot) = Slot::from_id((context % (1 << SLOT_BITS)).into())
            && let Some(send) = self.operations.slab.get_mut(slot)
            && (matches!(send.stage, Stage::Offered) && send.rendezvous.context == context)
            && send.outcome.peer == Some(peer.id)
        {
            send.stage = Stage::Unbinding;
            if !peer.posts_at_once(
                #[inline(always)]
                |outbox| send.post_unbind(slot, outbox),
            ) {
                self.queue_reply(at, slot);
            }
            return Ok(());
        }
        Err(PeerFault::StrayFin)
    }

    /// Starts to read the message that a receive has been assigned. One that does not fit is not
    /// read, but its sender still needs the FIN.
    #[inline(never)]
    pub(super) fn fetch(&mut self, at: Slot, slot: Slot, rendezvous: &Rendezvous) {
        let receive = &mut self.operations.slab[slot];
        (receive.rendezvous, receive.outcome.len) = (*rendezvous, rendezvous.source.len);
        if rendezvous.source.len > receive.outcome.span.len() {
            return self.acknowledge(at, slot);
        }
        receive.stage = Stage::Fetching;
        if !self.peers[at].posts_at_once(
            #[inline(always)]
            |outbox| receive.post_read(slot, outbox),
        ) {
            self.queue_reply(at, slot);
        }
    }

    /// Ends a receive whose read is over, with a FIN.
    #[inline(never)]
    fn acknowledge(&mut self, at: Slot, slot: Slot) {
        let (peer, receive) = (&mut self.peers[at], &mut self.operations.slab[slot]);
        if peer.posts_at_once(
            #[inline(always)]
            |outbox| receive.post_headers(TagOpcode::Finished, outbox),
        ) {
            self.operations.end_matched(slot, &mut peer.matched);
        } else {
            receive.stage = Stage::Acknowledging;
            self.queue_reply(at, slot);
        }
    }

    #[cold]
    #[inline(never)]
    fn queue_reply(&mut self, peer: Slot, slot: Slot) {
        (self.operations.work).push(&mut self.peers[peer].replies, slot);
        self.serve(peer);
    }

    /// Posts the first of a peer's replies.
    #[inline(never)]
    pub(super) fn post_reply(&mut self, peer: Slot, slot: Slot) -> Result<(), Refusal> {
        let (peer, operation) = (&mut self.peers[peer], &mut self.operations.slab[slot]);
        match operation.stage {
            Stage::Offering => operation.post_request(&mut peer.outbox)?,
            Stage::Fetching => operation.post_read(slot, &mut peer.outbox)?,
            Stage::Acknowledging => {
                operation.post_headers(TagOpcode::Finished, &mut peer.outbox)?;
                self.operations.end_matched(slot, &mut peer.matched);
            }
            Stage::Unbinding => operation.post_unbind(slot, &mut peer.outbox)?,
            _ => unreachable!("only a rendezvous needs a reply"),
        }
        self.operations.work.pop(&mut peer.replies);
        Ok(())
    }
}
