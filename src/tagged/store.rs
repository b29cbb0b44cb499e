//! Copies of the messages that no receive could take at once, in blocks that never fragment.

use super::event::Envelope;
use super::lists::{Link, Slab, Slot, linked};
use super::memory::{Span, copy_short};
use super::operation::Operation;
use super::peer::PeerId;
use super::rendezvous::Rendezvous;
use crate::types::Result;

/// The unit in which messages are charged: a record with its places in the indexes, or this much data.
pub(super) const BLOCK: usize = 256;

/// The data that fits a message's record.
const IN_RECORD: usize = 32;

/// The blocks that an eager message of `len` bytes takes.
#[inline]
pub(super) fn blocks_for(len: usize) -> u64 {
    if len <= IN_RECORD {
        1
    } else {
        1 + len.div_ceil(BLOCK) as u64
    }
}

/// What follows the header of a message that has just arrived.
#[derive(Clone, Copy)]
pub(super) enum Contents<'a> {
    Eager(&'a [u8]),
    Rendezvous(Rendezvous),
}

impl Contents<'_> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Eager(data) => data.len(),
            Self::Rendezvous(rendezvous) => rendezvous.source.len as usize,
        }
    }

    #[inline]
    pub(super) fn blocks(&self) -> u64 {
        match self {
            Self::Eager(data) => blocks_for(data.len()),
            Self::Rendezvous(_) => 1,
        }
    }
}

#[derive(Clone, Copy)]
enum Body {
    /// The data is in the record.
    Short,
    /// The first block of the data.
    Long(Option<Slot>),
    Rendezvous(Rendezvous),
}

pub(super) struct Record {
    link: Link,
    envelope: Envelope,
    body: Body,
    short: [u8; IN_RECORD],
}

linked!(Record);

impl Default for Record {
    fn default() -> Self {
        let peer = PeerId::NOBODY;
        Self {
            envelope: Envelope {
                peer,
                tag: 0,
                len: 0,
            },
            link: Link::default(),
            body: Body::Short,
            short: [0; IN_RECORD],
        }
    }
}

struct Block {
    data: [u8; BLOCK],
    link: Link,
}

linked!(Block);

impl Default for Block {
    fn default() -> Self {
        Self {
            data: [0; BLOCK],
            link: Link::default(),
        }
    }
}

/// The [credits](super::credits) keep it within its capacity.
pub(super) struct Store {
    pub(super) records: Slab<Record>,
    blocks: Slab<Block>,
}

impl Store {
    pub(super) fn new(blocks: usize) -> Result<Self> {
        Ok(Self {
            records: Slab::new(blocks)?,
            blocks: Slab::new(blocks)?,
        })
    }

    #[inline(always)]
    pub(super) fn keep(&mut self, envelope: Envelope, contents: Contents) -> (Slot, &mut Record) {
        let (slot, record) = self.records.allocate();
        record.envelope = envelope;
        record.body = match contents {
            Contents::Eager(data) if data.len() <= IN_RECORD => {
                copy_short(&mut record.short, data);
                Body::Short
            }
            Contents::Eager(data) => Body::Long(chain(&mut self.blocks, data)),
            Contents::Rendezvous(rendezvous) => Body::Rendezvous(rendezvous),
        };
        (slot, record)
    }

    #[inline(always)]
    pub(super) fn envelope(&self, message: Slot) -> Envelope {
        self.records[message].envelope
    }

    #[inline(always)]
    pub(super) fn rendezvous(&self, message: Slot) -> Option<Rendezvous> {
        match self.records[message].body {
            Body::Rendezvous(rendezvous) => Some(rendezvous),
            _ => None,
        }
    }

    /// Frees a message, and gives its sender and the blocks that it took. An eager one first goes to
    /// `receive`, if there is one.
    #[inline(always)]
    pub(super) fn release(
        &mut self,
        message: Slot,
        receive: Option<&mut Operation>,
    ) -> (PeerId, u64) {
        let record = self.records.free(message);
        let Envelope { peer, len, .. } = record.envelope;
        let target = receive.and_then(|receive| receive.accept(record.envelope));
        match (&record.body, target) {
            (Body::Short, Some(target)) => target.write(0, &record.short[..len]),
            (&Body::Long(first), target) => {
                unchain(&mut self.blocks, first, len, target);
                return (peer, blocks_for(len));
            }
            _ => {}
        }
        (peer, 1)
    }
}

#[inline(never)]
fn chain(blocks: &mut Slab<Block>, data: &[u8]) -> Option<Slot> {
    data.chunks(BLOCK).rfold(None, |next, chunk| {
        let (slot, block) = blocks.allocate();
        block.data[..chunk.len()].copy_from_slice(chunk);
        block.link.next = next;
        Some(slot)
    })
}

#[inline(never)]
fn unchain(
    blocks: &mut Slab<Block>,
    mut next: Option<Slot>,
    len: usize,
    mut target: Option<&mut Span>,
) {
    let mut offset = 0;
    while let Some(slot) = next {
        let block = &blocks[slot];
        if let Some(target) = &mut target {
            target.write(offset as u32, &block.data[..BLOCK.min(len - offset)]);
        }
        (next, offset) = (block.link.next, offset + BLOCK);
        blocks.free(slot);
    }
}
