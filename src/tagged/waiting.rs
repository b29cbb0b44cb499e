//! The messages that wait for a receive, with an index for each shape of receive that asks for them.
//!
//! A short queue that is received in order needs no index. The indexes are filled when a receive
//! passes over the oldest message or the queue grows long, and are kept up until it is empty again.

use super::event::Envelope;
use super::keyed::{KeyedQueues, Pattern, Shape};
use super::lists::{List, Slot};
use super::store::{Contents, Store};
use super::{ANY, EXACT};
use crate::types::Result;

/// The most messages that a search may have to index first, if its shape has an index.
const MAX_UNINDEXED: u32 = 64;

/// The shapes that always have an index.
const STANDARD: [Shape; 3] = [
    Shape {
        mask: EXACT,
        by_peer: false,
    },
    Shape {
        mask: EXACT,
        by_peer: true,
    },
    Shape {
        mask: ANY,
        by_peer: true,
    },
];

/// How many other shapes have one at a time.
const OTHER_SHAPES: usize = 5;

/// About how many steps of a scan cost as much as moving one message between indexes.
const STEPS_PER_MOVE: u64 = 16;

struct Index {
    shape: Shape,
    queues: KeyedQueues,
}

#[inline(always)]
fn takes(pattern: Pattern, store: &Store, message: Slot) -> bool {
    let envelope = store.envelope(message);
    pattern.takes(envelope.tag, envelope.peer.slot())
}

impl Index {
    #[inline]
    fn push(&mut self, store: &Store, message: Slot) {
        let envelope = store.envelope(message);
        let pattern = self.shape.fitted_to(envelope.tag, envelope.peer.slot());
        (self.queues).push(pattern, message, |other| takes(pattern, store, other));
    }
}

pub(super) struct Waiting {
    pub(super) store: Store,
    arrivals: List,
    len: u32,
    /// Whether every message is in the first `shapes` indexes. Otherwise none is in any.
    indexed: bool,
    indexes: Vec<Index>,
    shapes: usize,
    /// The indexes that have been given to a shape that is not standard.
    adoptions: usize,
    /// The messages that searches without an index have passed over since the last of those.
    scanned: u64,
}

impl Waiting {
    pub(super) fn new(blocks: usize) -> Result<Self> {
        let shapes = STANDARD.into_iter().chain([Shape::default(); OTHER_SHAPES]);
        let index = |shape| KeyedQueues::new(blocks, blocks).map(|queues| Index { shape, queues });
        Ok(Self {
            store: Store::new(blocks)?,
            arrivals: List::default(),
            len: 0,
            indexed: false,
            indexes: shapes.map(index).collect::<Result<_>>()?,
            shapes: STANDARD.len(),
            adoptions: 0,
            scanned: 0,
        })
    }

    pub(super) fn len(&self) -> u32 {
        self.len
    }

    /// Copies a message into the store, and queues it.
    #[inline(always)]
    pub(super) fn keep(&mut self, envelope: Envelope, contents: Contents) {
        let (message, record) = self.store.keep(envelope, contents);
        let appended = self.arrivals.append(message, record);
        self.store.records.chain(appended);
        self.len += 1;
        if self.indexed {
            self.index(message);
        } else if self.len > MAX_UNINDEXED {
            self.index_all();
        }
    }

    #[inline(never)]
    fn index(&mut self, message: Slot) {
        for index in &mut self.indexes[..self.shapes] {
            index.push(&self.store, message);
        }
    }

    #[inline(never)]
    fn index_all(&mut self) {
        self.indexed = true;
        (0..self.shapes).for_each(|at| self.fill(at));
    }

    fn fill(&mut self, at: usize) {
        for message in self.store.records.members(&self.arrivals) {
            self.indexes[at].push(&self.store, message);
        }
    }

    /// The earliest message that `pattern` takes.
    #[inline(always)]
    pub(super) fn find(&mut self, pattern: Pattern) -> Option<Slot> {
        let oldest = self.arrivals.first()?;
        if takes(pattern, &self.store, oldest) {
            return Some(oldest);
        }
        self.search(pattern.tag, pattern.mask, pattern.peer)
    }

    /// It takes a pattern's fields, which so stay in its caller's registers.
    #[inline(never)]
    fn search(&mut self, tag: u64, mask: u64, peer: Option<Slot>) -> Option<Slot> {
        let pattern = Pattern { tag, mask, peer };
        if !self.indexed {
            self.index_all();
        }
        let (shape, in_use) = (pattern.shape(), &self.indexes[..self.shapes]);
        let known = in_use.iter().position(|index| index.shape == shape);
        let Some(at) = known.or_else(|| self.adopt(shape)) else {
            return self.scan(pattern);
        };
        (self.indexes[at].queues).first(pattern, |message| takes(pattern, &self.store, message))
    }

    /// Gives a shape a free index. With none left, shapes take turns at losing theirs, but only
    /// once scans have cost as much as the change will.
    #[cold]
    fn adopt(&mut self, shape: Shape) -> Option<usize> {
        let at = STANDARD.len() + self.adoptions % OTHER_SHAPES;
        if at == self.shapes {
            self.shapes += 1;
        } else if self.scanned >= STEPS_PER_MOVE * u64::from(self.len) {
            for message in self.store.records.members(&self.arrivals) {
                self.indexes[at].queues.remove(message);
            }
        } else {
            return None;
        }
        (self.adoptions, self.scanned) = (self.adoptions + 1, 0);
        self.indexes[at].shape = shape;
        self.fill(at);
        Some(at)
    }

    #[cold]
    fn scan(&mut self, pattern: Pattern) -> Option<Slot> {
        (self.store.records.members(&self.arrivals))
            .inspect(|_| self.scanned += 1)
            .find(|&message| takes(pattern, &self.store, message))
    }

    /// Takes a message out of the queue. It stays in the store.
    #[inline(always)]
    pub(super) fn withdraw(&mut self, message: Slot) {
        self.store.records.remove(&mut self.arrivals, message);
        self.len -= 1;
        if self.indexed {
            self.unindex(message);
        }
    }

    #[inline(never)]
    fn unindex(&mut self, message: Slot) {
        for index in &mut self.indexes[..self.shapes] {
            index.queues.remove(message);
        }
        self.indexed = self.len != 0;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::PeerId;
    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        /// Sixteen shapes, so that some have an index, some lose theirs and some scan.
        #[test]
        fn a_search_finds_what_a_scan_would(
            steps in prop::collection::vec((0..5u8, 0..8u64, 0..8u64, 0..=3u64), 0..600),
        ) {
            let (mut waiting, mut plain) = (Waiting::new(600).unwrap(), Vec::new());
            for (action, tag, mask, peer) in steps {
                let peer = Slot::from_id(peer);
                if let (0..3, Some(peer)) = (action, peer) {
                    let envelope = Envelope { peer: PeerId::new(peer), tag, len: 0 };
                    waiting.keep(envelope, Contents::Eager(&[]));
                    plain.push((waiting.arrivals.last().unwrap(), tag, peer));
                    continue;
                }
                let pattern = Pattern::new(tag, if mask == 7 { EXACT } else { mask }, peer);
                let at = plain.iter().position(|&(_, tag, peer)| pattern.takes(tag, peer));
                prop_assert_eq!(waiting.find(pattern), at.map(|at| plain[at].0));
                if let (3, Some(at)) = (action, at) {
                    let message = plain.remove(at).0;
                    waiting.withdraw(message);
                    waiting.store.release(message, None);
                }
            }
        }
    }
}
