//! Patterns, and a hash table of queues by pattern that never grows or rehashes.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU32;

use zerocopy::FromZeros;

use super::lists::{Slot, Table, out_of_memory};
use crate::types::Result;

pub(super) const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// What a receive looks at: some bits of the tag, and perhaps the sender.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Shape {
    pub(super) mask: u64,
    pub(super) by_peer: bool,
}

impl Shape {
    /// The one pattern of this shape that takes such a message.
    #[inline]
    pub(super) fn fitted_to(self, tag: u64, peer: Slot) -> Pattern {
        Pattern::new(tag, self.mask, self.by_peer.then_some(peer))
    }
}

/// The messages that a receive takes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Pattern {
    /// It has no bit outside the mask.
    pub(super) tag: u64,
    pub(super) mask: u64,
    /// `None` takes any peer's.
    pub(super) peer: Option<Slot>,
}

impl Pattern {
    #[inline]
    pub(super) fn new(tag: u64, mask: u64, peer: Option<Slot>) -> Self {
        Self {
            tag: tag & mask,
            mask,
            peer,
        }
    }

    #[inline]
    pub(super) fn shape(self) -> Shape {
        Shape {
            mask: self.mask,
            by_peer: self.peer.is_some(),
        }
    }

    #[inline]
    pub(super) fn takes_tag(self, tag: u64) -> bool {
        tag & self.mask == self.tag
    }

    #[inline]
    pub(super) fn takes(self, tag: u64, peer: Slot) -> bool {
        self.takes_tag(tag) && self.peer.is_none_or(|wanted| wanted == peer)
    }
}

/// What points at a queue's first member, or would if there were one.
#[derive(Clone, Copy)]
enum Anchor {
    Bucket(u32),
    /// The first member of the bucket's previous queue.
    Chain(Slot),
}

/// One member of a queue, which is a ring.
#[derive(Clone, Copy)]
struct Node {
    previous: Slot,
    next: Slot,
    /// Only a queue's first member has one. With it, a removal needs no search.
    anchor: Option<Anchor>,
    /// In a queue's first member: the first of the bucket's next queue.
    chain: Option<Slot>,
}

impl Default for Node {
    fn default() -> Self {
        Self {
            previous: Slot::FIRST,
            next: Slot::FIRST,
            anchor: None,
            chain: None,
        }
    }
}

/// A first-in, first-out queue of slots for each pattern. A long queue does not slow its neighbours.
///
/// It stores no patterns. A search takes `has_key`, which says whether a member has the one in question.
pub(super) struct KeyedQueues {
    buckets: Box<[Option<NonZeroU32>]>,
    nodes: Table<Node>,
    /// Peers choose tags, but cannot choose which of them collide.
    seed: u64,
}

impl KeyedQueues {
    /// Queues that hold about `members` of a slab's `slots` at most.
    pub(super) fn new(slots: usize, members: usize) -> Result<Self> {
        let count = (2 * members).next_power_of_two();
        let buckets = <[Option<NonZeroU32>]>::new_box_zeroed_with_elems(count);
        Ok(Self {
            buckets: buckets.map_err(|_| out_of_memory())?,
            nodes: Table::new(slots)?,
            seed: RandomState::new().hash_one(0),
        })
    }

    /// Tags that count up get neighbouring buckets, and so share cache lines.
    #[inline(always)]
    fn bucket(&self, key: Pattern) -> u32 {
        const RUN: u64 = 256;
        let fold = |word: u64| {
            let product = u128::from(word) * u128::from(GOLDEN_RATIO);
            (product >> 64) as u64 ^ product as u64
        };
        let shape = key.mask ^ key.peer.map_or(0, Slot::id);
        let start = fold(fold((key.tag / RUN) ^ self.seed) ^ shape);
        start.wrapping_add(key.tag % RUN) as u32 & (self.buckets.len() - 1) as u32
    }

    #[inline(always)]
    fn find(&self, key: Pattern, has_key: impl Fn(Slot) -> bool) -> (Anchor, Option<Slot>) {
        let bucket = self.bucket(key);
        let mut anchor = Anchor::Bucket(bucket);
        let mut first = self.buckets[bucket as usize].map(Slot);
        while let Some(other) = first.filter(|&it| !has_key(it)) {
            (anchor, first) = (Anchor::Chain(other), self.nodes[other].chain);
        }
        (anchor, first)
    }

    /// Points `anchor` at `first`, and `first` back at it.
    #[inline(always)]
    fn attach(&mut self, anchor: Anchor, first: Option<Slot>) {
        match anchor {
            Anchor::Bucket(bucket) => self.buckets[bucket as usize] = first.map(|it| it.0),
            Anchor::Chain(other) => self.nodes[other].chain = first,
        }
        if let Some(first) = first {
            self.nodes[first].anchor = Some(anchor);
        }
    }

    #[inline]
    pub(super) fn first(&self, key: Pattern, has_key: impl Fn(Slot) -> bool) -> Option<Slot> {
        self.find(key, has_key).1
    }

    #[inline]
    pub(super) fn push(&mut self, key: Pattern, slot: Slot, has_key: impl Fn(Slot) -> bool) {
        let (anchor, first) = self.find(key, has_key);
        let last = first.map(|first| std::mem::replace(&mut self.nodes[first].previous, slot));
        *self.nodes.entry(slot) = Node {
            previous: last.unwrap_or(slot),
            next: first.unwrap_or(slot),
            anchor: None,
            chain: None,
        };
        match last {
            Some(last) => self.nodes[last].next = slot,
            None => self.attach(anchor, Some(slot)),
        }
    }

    /// `slot` is in a queue.
    #[inline]
    pub(super) fn remove(&mut self, slot: Slot) {
        let node = self.nodes[slot];
        let mut successor = node.chain;
        if node.next != slot {
            self.nodes[node.previous].next = node.next;
            self.nodes[node.next].previous = node.previous;
            if node.anchor.is_some() {
                self.attach(Anchor::Chain(node.next), node.chain);
                successor = Some(node.next);
            }
        }
        if let Some(anchor) = node.anchor {
            self.attach(anchor, successor);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// Twelve keys in four buckets, so that every chain is long.
        #[test]
        fn each_key_gives_its_oldest_member(steps in prop::collection::vec((1..=24u64, 0..12u64), 0..200)) {
            let key = |tag| Pattern::new(tag, !0, None);
            let (mut queues, mut members) = (KeyedQueues::new(24, 2).unwrap(), Vec::new());
            for (id, tag) in steps {
                let slot = Slot::from_id(id).unwrap();
                if let Some(at) = members.iter().position(|&(other, _)| other == slot) {
                    queues.remove(members.remove(at).0);
                } else {
                    queues.push(key(tag), slot, |other| members.contains(&(other, tag)));
                    members.push((slot, tag));
                }
                for tag in 0..12 {
                    let oldest = members.iter().find(|member| member.1 == tag);
                    let found = queues.first(key(tag), |other| members.contains(&(other, tag)));
                    prop_assert_eq!(found, oldest.map(|member| member.0));
                }
            }
        }
    }
}
