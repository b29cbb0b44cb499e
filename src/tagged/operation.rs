//! Sends and receives, from their post to the poll that returns them.

use std::mem;

use super::event::{Envelope, Event, TagCompletion, TagError};
use super::lists::{Links, List, Slab, Slot};
use super::memory::Window;
use super::peer::PeerId;
use crate::mlx5::tm::{RendezvousHeader, TagHandle};
use crate::verbs::memory::Buffer;

/// What a rendezvous request says besides its tag. The FIN repeats it.
#[derive(Clone, Copy)]
pub(super) struct Rendezvous {
    pub(super) context: u32,
    pub(super) source: RendezvousHeader,
}

/// A message that the card did not match, in the buffer that it arrived in.
pub(super) struct Body {
    pub(super) buffer: Buffer,
    /// `None` if the data follows the header.
    pub(super) rendezvous: Option<Rendezvous>,
}

pub(super) enum Stage {
    /// A receive that waits for a message, on the card's list or not.
    Pending,
    /// A listed receive whose removal races with the card's matching.
    Cancelling,
    /// A listed receive that software has matched. Its message waits for the removal.
    Claimed(Body),
    /// A receive that has a message, whose data is on its way.
    Filling,
    /// A receive whose read waits for room in the send queue, or is in that queue.
    Fetching(Rendezvous),
    /// A receive whose FIN waits for room in the send queue.
    Acknowledging(Rendezvous),
    /// A receive that is over.
    Received,
    /// A send that is queued, in the send queue, or over.
    Sending,
    /// A send whose peer may read it until the FIN.
    Offered,
    /// No operation, but the news of a peer's end. Its status has the fault.
    Notice(PeerId),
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

impl Operation {
    /// The message of a send, or of a receive that has one.
    pub(super) fn envelope(&self) -> Envelope {
        (self.completion.envelope).expect("an operation with a message")
    }
}

pub(super) struct Operations {
    pub(super) slab: Slab<Operation>,
    /// For a peer's sends and matched receives, and for `done`.
    pub(super) order: Links,
    /// For requests that a receive has yet to post: a removal, a read or a FIN.
    pub(super) work: Links,
    pub(super) done: List,
    pub(super) sends: u32,
    pub(super) receives: u32,
    next_serial: u64,
}

impl Operations {
    pub(super) fn new(slots: usize, first_serial: u64) -> Self {
        Self {
            slab: Slab::new(slots),
            order: Links::new(slots),
            work: Links::new(slots),
            done: List::default(),
            sends: 0,
            receives: 0,
            next_serial: first_serial,
        }
    }

    pub(super) fn new_serial(&mut self) -> u64 {
        self.next_serial = self.next_serial.wrapping_add(1);
        self.next_serial
    }

    #[inline(always)]
    pub(super) fn begin(
        &mut self,
        id: u64,
        stage: Stage,
        envelope: Option<Envelope>,
        window: Window,
    ) -> Slot {
        let serial = self.new_serial();
        self.slab.insert(Operation {
            serial,
            stage,
            entry: None,
            to_remove: false,
            completion: TagCompletion {
                id,
                status: Ok(()),
                envelope,
                window,
            },
        })
    }

    /// `slot` is in no list of `order`.
    #[inline]
    pub(super) fn report(&mut self, slot: Slot) {
        self.order.push(&mut self.done, slot);
    }

    #[inline(always)]
    pub(super) fn end_send(&mut self, slot: Slot, status: Result<(), TagError>) {
        let send = &mut self.slab[slot];
        send.stage = Stage::Sending;
        send.completion.status = status;
        self.report(slot);
    }

    #[inline]
    pub(super) fn next_event(&mut self) -> Option<Event> {
        let slot = self.order.pop(&mut self.done)?;
        let Operation {
            stage, completion, ..
        } = &mut self.slab[slot];
        let is_send = match (stage, &completion.status) {
            (&mut Stage::Notice(peer), &Err(TagError::PeerFailed(fault))) => {
                self.slab.discard(slot);
                return Some(Event::PeerFailed(peer, fault));
            }
            (Stage::Sending, _) => true,
            _ => false,
        };
        let window = mem::take(&mut completion.window);
        let completion = TagCompletion {
            window,
            ..*completion
        };
        self.slab.discard(slot);
        Some(if is_send {
            self.sends -= 1;
            Event::Sent(completion)
        } else {
            self.receives -= 1;
            Event::Received(completion)
        })
    }
}
