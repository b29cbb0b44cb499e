//! Sends and receives, from their post to the poll that returns them.

use std::mem;

use super::event::{Envelope, TagCompletion, TagError};
use super::lists::{Links, List, Slab, Slot};
use super::memory::Window;
use super::peer::PeerId;
use super::rendezvous::Rendezvous;
use crate::mlx5::tm::TagHandle;
use crate::types::Result;

#[derive(Clone, Copy, Default)]
#[repr(u8)]
pub(super) enum Stage {
    /// A receive that is over. Once polled, its slot is free.
    #[default]
    Received,
    /// A send that is queued, in the send queue, or over.
    Sending,
    /// A receive that waits for a message, on the card's list or not.
    Pending,
    /// A listed receive whose removal races with the card's matching.
    Cancelling,
    /// A listed receive that software has matched. This stored message waits for its removal.
    Claimed(Slot),
    /// A receive that has a message, whose data is on its way.
    Filling,
    /// A receive whose read waits for room in the send queue, or is in that queue.
    Fetching(Rendezvous),
    /// A receive whose FIN waits for room in the send queue.
    Acknowledging(Rendezvous),
    /// A send whose peer may read it until the FIN.
    Offered,
    /// The copy of an injected message, which is queued.
    Injecting,
    /// No operation, but the news that a peer is held back.
    HeldBack(PeerId),
    /// No operation, but the news of a peer's end.
    PeerEnded(PeerId),
}

pub(super) struct Operation {
    /// Tells this use of the slot from every other, of any endpoint.
    pub(super) serial: u64,
    pub(super) stage: Stage,
    /// Set while the card's list holds the memory.
    pub(super) entry: Option<TagHandle>,
    /// Whether its removal from that list waits to be posted.
    pub(super) to_remove: bool,
    pub(super) completion: TagCompletion,
}

impl Default for Operation {
    fn default() -> Self {
        Self {
            serial: 0,
            stage: Stage::default(),
            entry: None,
            to_remove: false,
            completion: TagCompletion {
                id: 0,
                status: Ok(()),
                envelope: None,
                window: Window::default(),
            },
        }
    }
}

impl Operation {
    /// The message of a send, or of a receive that has one.
    #[inline(always)]
    pub(super) fn envelope(&self) -> Envelope {
        (self.completion.envelope).expect("an operation with a message")
    }

    /// Gives a receive that has its memory a message. If that fits, this is where it goes.
    #[inline(always)]
    pub(super) fn accept(&mut self, envelope: Envelope) -> Option<&mut Window> {
        let completion = &mut self.completion;
        completion.envelope = Some(envelope);
        let (needed, capacity) = (envelope.len, completion.window.len);
        if needed > capacity {
            self.fail(TagError::Truncated { needed, capacity });
            return None;
        }
        self.completion.window.end_at(needed);
        Some(&mut self.completion.window)
    }

    /// Notes the failure of a receive. One that had a message is left empty.
    #[cold]
    pub(super) fn fail(&mut self, error: TagError) {
        self.completion.status = Err(error);
        if self.completion.envelope.is_some() {
            self.completion.window.end_at(0);
        }
    }
}

pub(super) struct Operations {
    pub(super) slab: Slab<Operation>,
    /// For `done`, and for each peer's lists but its replies.
    pub(super) order: Links,
    /// For requests that a receive has yet to post: a removal, a read or a FIN.
    pub(super) work: Links,
    pub(super) done: List,
    pub(super) sends: u32,
    pub(super) receives: u32,
    next_serial: u64,
}

impl Operations {
    pub(super) fn new(slots: usize, first_serial: u64) -> Result<Self> {
        Ok(Self {
            slab: Slab::new(slots)?,
            order: Links::new(slots)?,
            work: Links::new(slots)?,
            done: List::default(),
            sends: 0,
            receives: 0,
            next_serial: first_serial,
        })
    }

    #[inline(always)]
    pub(super) fn begin(
        &mut self,
        id: u64,
        stage: Stage,
        envelope: Option<Envelope>,
        window: Window,
    ) -> Slot {
        let slot = self.slab.allocate();
        let operation = &mut self.slab[slot];
        self.next_serial = self.next_serial.wrapping_add(1);
        operation.serial = self.next_serial;
        operation.stage = stage;
        let completion = &mut operation.completion;
        (completion.id, completion.status, completion.envelope) = (id, Ok(()), envelope);
        // A free slot holds no memory, so there is nothing to drop.
        mem::forget(mem::replace(&mut completion.window, window));
        slot
    }

    /// `slot` is in no list of `order`.
    #[inline(always)]
    pub(super) fn report(&mut self, slot: Slot) {
        self.order.push(&mut self.done, slot);
    }

    /// Queues an event that ends no operation.
    pub(super) fn announce(&mut self, news: Stage) -> Slot {
        let slot = self.begin(0, news, None, Window::default());
        self.report(slot);
        slot
    }

    /// Takes back what `announce` queued.
    pub(super) fn retract(&mut self, slot: Slot) {
        self.order.remove(&mut self.done, slot);
        self.slab.free(slot);
    }

    /// Ends a receive that needs nothing more, behind its peer's `matched` ones if there are any.
    #[inline(always)]
    pub(super) fn end_in_turn(&mut self, slot: Slot, matched: &mut List) {
        self.slab[slot].stage = Stage::Received;
        let queue = if matched.is_empty() {
            &mut self.done
        } else {
            matched
        };
        self.order.push(queue, slot);
    }

    /// Frees the slot of an injected message that is no longer queued.
    pub(super) fn end_injection(&mut self, slot: Slot) {
        self.sends -= 1;
        self.slab.free(slot);
    }

    /// Frees the slot of an operation that has been polled.
    #[inline(always)]
    pub(super) fn take_completion(&mut self, slot: Slot) -> TagCompletion {
        self.slab.free(slot);
        let completion = &mut self.slab[slot].completion;
        let window = completion.window.take();
        TagCompletion {
            window,
            ..*completion
        }
    }
}
