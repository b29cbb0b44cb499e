//! Sends and receives, from their post to the poll that returns them.

use std::mem;

use super::event::{Envelope, Failed, Outcome};
use super::lists::{Link, Links, List, Slab, Slot, linked};
use super::memory::Span;
use super::peer::PeerId;
use super::posted::Posted;
use super::rendezvous::Rendezvous;
use super::windows::Window;
use crate::mlx5::tm::TagHandle;
use crate::types::Result;
use crate::types::refusal::unlikely;

#[derive(Clone, Copy, Default)]
#[repr(u8)]
pub(super) enum Stage {
    /// A receive that is over. Once polled, its slot is free.
    #[default]
    Received,
    /// An eager send that is queued or in the send queue, or any send that is over.
    Sending,
    /// A long send that is queued. Its window is closed.
    Binding,
    /// A long send whose window is open, and whose request waits for room in the send queue.
    Offering,
    /// A receive that waits for a message, on the card's list or not.
    Pending,
    /// A listed receive whose removal races with the card's matching.
    Cancelling,
    /// A listed receive that software has matched. Its stored message waits for its removal.
    Claimed,
    /// A receive that has a message, whose data is on its way.
    Filling,
    /// A receive whose read waits for room in the send queue, or is in that queue.
    Fetching,
    /// A receive whose FIN waits for room in the send queue.
    Acknowledging,
    /// A send whose peer may read it until the FIN.
    Offered,
    /// A send that has had its FIN. Its unbind waits for room in the send queue, or is in that queue.
    Unbinding,
    /// The copy of an injected message, which is queued.
    Injecting,
    /// No operation, but the news that its peer is held back.
    HeldBack,
    /// No operation, but the news of its peer's end.
    PeerEnded,
    /// No operation, but the news that a refused send would be taken.
    RoomToSend,
}

pub(super) struct Operation {
    /// For the pending receives, the events, or one of a peer's lists of sends or matched receives.
    link: Link,
    /// Tells a receive from every other, of any endpoint. A later one has a greater.
    pub(super) serial: u64,
    pub(super) stage: Stage,
    pub(super) posted: Posted,
    /// Set while the card's list holds the memory.
    pub(super) entry: Option<TagHandle>,
    /// Whether its removal from that list waits to be posted.
    pub(super) to_remove: bool,
    /// The stored message of a claimed receive.
    pub(super) claim: Slot,
    /// The request of a long message.
    pub(super) rendezvous: Rendezvous,
    /// A long send's. It is declared first, so that it is destroyed before the source is freed.
    pub(super) window: Option<Box<Window>>,
    /// In a free slot it has neither memory nor an error.
    pub(super) outcome: Outcome,
}

linked!(Operation);

impl Default for Operation {
    fn default() -> Self {
        Self {
            link: Link::default(),
            serial: 0,
            stage: Stage::default(),
            posted: Posted::default(),
            entry: None,
            to_remove: false,
            claim: Slot::default(),
            rendezvous: Rendezvous::NONE,
            window: None,
            outcome: Outcome {
                span: Span::default(),
                id: 0,
                peer: None,
                tag: 0,
                error: None,
                len: 0,
            },
        }
    }
}

impl Operation {
    #[inline(always)]
    fn begin(&mut self, id: u64, stage: Stage, span: Span) {
        (self.stage, self.outcome.id) = (stage, id);
        // A free slot holds no memory, so there is nothing to drop.
        mem::forget(mem::replace(&mut self.outcome.span, span));
    }

    /// The message of a send, or of a receive that has one.
    #[inline(always)]
    pub(super) fn envelope(&self) -> Envelope {
        (self.outcome.envelope()).expect("an operation with a message")
    }

    #[inline(always)]
    pub(super) fn set_envelope(&mut self, Envelope { peer, tag, len }: Envelope) {
        let outcome = &mut self.outcome;
        (outcome.peer, outcome.tag, outcome.len) = (Some(peer), tag, len as u32);
    }

    /// Gives a receive a message. If that fits, this is where it goes.
    #[inline(always)]
    pub(super) fn accept(&mut self, envelope: Envelope) -> Option<&mut Span> {
        self.set_envelope(envelope);
        let span = &mut self.outcome.span;
        (envelope.len <= span.len() as usize).then_some(span)
    }

    /// Gives a receive that has its memory an eager message.
    #[inline(always)]
    pub(super) fn fill(&mut self, peer: PeerId, tag: u64, data: &[u8]) {
        let len = data.len();
        if let Some(target) = self.accept(Envelope { peer, tag, len }) {
            target.write(0, data);
        }
    }

    pub(super) fn fail(&mut self, error: Failed) {
        self.outcome.error = Some(error);
    }
}

/// How far [`Stage::RoomToSend`] has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RoomNotice {
    Unwanted,
    Wanted,
    Queued,
}

pub(super) struct Operations {
    pub(super) slab: Slab<Operation>,
    /// For what an operation waits for besides: a removal or a reply to be posted, or the one peer
    /// that a receive names.
    pub(super) work: Links,
    pub(super) done: List,
    pub(super) sends: u32,
    /// Those of the sends that are queued injections, and so end with no event.
    pub(super) injections: u32,
    pub(super) room_notice: RoomNotice,
    pub(super) receives: u32,
    next_serial: u64,
}

impl Operations {
    pub(super) fn new(slots: usize, first_serial: u64) -> Result<Self> {
        Ok(Self {
            slab: Slab::new(slots)?,
            work: Links::new(slots)?,
            done: List::default(),
            sends: 0,
            injections: 0,
            room_notice: RoomNotice::Unwanted,
            receives: 0,
            next_serial: first_serial,
        })
    }

    #[inline(always)]
    pub(super) fn next_serial(&mut self) -> u64 {
        self.next_serial = self.next_serial.wrapping_add(1);
        self.next_serial
    }

    #[inline(always)]
    fn begin(&mut self, id: u64, stage: Stage, span: Span) -> (Slot, &mut Operation) {
        let (slot, operation) = self.slab.allocate();
        operation.begin(id, stage, span);
        (slot, operation)
    }

    #[inline(always)]
    pub(super) fn begin_send(
        &mut self,
        id: u64,
        stage: Stage,
        envelope: Envelope,
        span: Span,
    ) -> (Slot, &mut Operation) {
        let slot = self.slab.next_free();
        self.begin_send_at(slot, id, stage, envelope, span)
    }

    /// `slot` is the slab's next.
    #[inline(always)]
    pub(super) fn begin_send_at(
        &mut self,
        slot: Slot,
        id: u64,
        stage: Stage,
        envelope: Envelope,
        span: Span,
    ) -> (Slot, &mut Operation) {
        self.sends += 1;
        let (slot, send) = self.slab.allocate_at(slot);
        send.begin(id, stage, span);
        send.set_envelope(envelope);
        (slot, send)
    }

    #[inline(always)]
    pub(super) fn begin_receive(&mut self, id: u64, span: Span) -> (Slot, &mut Operation) {
        self.receives += 1;
        let serial = self.next_serial();
        let (slot, receive) = self.begin(id, Stage::Pending, span);
        receive.serial = serial;
        receive.outcome.peer = None;
        (slot, receive)
    }

    /// Begins a receive that `fill` ends at once.
    #[inline(always)]
    pub(super) fn receive_at_once(
        &mut self,
        id: u64,
        span: Span,
        fill: impl FnOnce(&mut Operation),
    ) {
        self.receives += 1;
        let (slot, receive) = self.slab.allocate();
        receive.begin(id, Stage::Received, span);
        fill(receive);
        let appended = self.done.append(slot, receive);
        self.slab.chain(appended);
    }

    /// Whether every operation has been polled.
    pub(super) fn is_empty(&self) -> bool {
        self.sends == 0 && self.receives == 0
    }

    /// `slot` is in no list of the slab's.
    #[inline(always)]
    pub(super) fn report(&mut self, slot: Slot) {
        self.slab.push(&mut self.done, slot);
    }

    /// Queues an event that ends no operation.
    pub(super) fn announce(&mut self, news: Stage, peer: Option<PeerId>) -> Slot {
        let (slot, notice) = self.begin(0, news, Span::default());
        notice.outcome.peer = peer;
        self.report(slot);
        slot
    }

    /// Takes back what `announce` queued.
    pub(super) fn retract(&mut self, slot: Slot) {
        self.slab.remove(&mut self.done, slot);
        self.slab.free(slot);
    }

    /// Ends a receive that needs nothing more, behind its peer's `matched` ones if there are any.
    #[inline(always)]
    pub(super) fn end_in_turn(&mut self, slot: Slot, matched: &mut List) {
        let receive = &mut self.slab[slot];
        receive.stage = Stage::Received;
        let appended = match matched.is_empty() {
            true => self.done.append(slot, receive),
            false => unlikely(matched).append(slot, receive),
        };
        self.slab.chain(appended);
    }

    /// Ends a receive that is among its peer's `matched` ones, and reports those whose turn it is.
    #[inline(always)]
    pub(super) fn end_matched(&mut self, slot: Slot, matched: &mut List) {
        self.slab[slot].stage = Stage::Received;
        while let Some(first) = matched.first()
            && let receive = &mut self.slab[first]
            && matches!(receive.stage, Stage::Received)
        {
            matched.advance(receive);
            let appended = self.done.append(first, receive);
            self.slab.chain(appended);
        }
    }

    /// A send has been refused for lack of room, and the caller may now sleep until there is an event.
    pub(super) fn expect_sleeper(&mut self) {
        if self.injections != 0 && self.room_notice == RoomNotice::Unwanted {
            self.room_notice = RoomNotice::Wanted;
        }
    }

    /// Frees the slot of an injected message that is no longer queued.
    pub(super) fn end_injection(&mut self, slot: Slot) {
        (self.sends, self.injections) = (self.sends - 1, self.injections - 1);
        self.slab.free(slot);
        if self.room_notice == RoomNotice::Wanted {
            self.room_notice = RoomNotice::Queued;
            self.announce(Stage::RoomToSend, None);
        }
    }

    /// Ends a send or an injected message that is in no list.
    pub(super) fn fail_send(&mut self, slot: Slot, error: Failed) {
        let send = &mut self.slab[slot];
        if let Stage::Injecting = send.stage {
            return self.end_injection(slot);
        }
        send.stage = Stage::Sending;
        send.fail(error);
        self.report(slot);
    }
}
