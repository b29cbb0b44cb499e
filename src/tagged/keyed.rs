//! A hash table of queues that never grows or rehashes, so that no operation stalls.

use std::hash::{BuildHasher, RandomState};

use super::lists::Slot;

/// The tags that a receive takes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Pattern {
    /// It has no bit outside the mask.
    pub(super) tag: u64,
    pub(super) mask: u64,
}

impl Pattern {
    pub(super) fn new(tag: u64, mask: u64) -> Self {
        Self {
            tag: tag & mask,
            mask,
        }
    }

    pub(super) fn takes(self, tag: u64) -> bool {
        tag & self.mask == self.tag
    }
}

/// One member of a queue, which is a ring.
#[derive(Clone, Copy)]
#[repr(align(32))]
struct Node {
    key: Pattern,
    previous: Slot,
    next: Slot,
    /// In a queue's first member: the first of the bucket's next queue.
    chain: Option<Slot>,
}

/// What points at a queue's first member, or would if there were one.
#[derive(Clone, Copy)]
enum Anchor {
    Bucket(usize),
    Chain(Slot),
}

/// A first-in, first-out queue of slots for each pattern. A long queue does not slow its neighbours.
pub(super) struct KeyedQueues {
    buckets: Box<[Option<Slot>]>,
    nodes: Box<[Node]>,
    /// Peers choose tags, but cannot choose which of them collide.
    seed: u64,
}

impl KeyedQueues {
    /// Queues that hold about `members` of a slab's `slots` at most.
    pub(super) fn new(slots: usize, members: usize) -> Self {
        let unused = |slot| Node {
            key: Pattern::default(),
            previous: slot,
            next: slot,
            chain: None,
        };
        Self {
            buckets: vec![None; (4 * members).next_power_of_two()].into(),
            nodes: Slot::all(slots).map(unused).collect(),
            seed: RandomState::new().hash_one(0),
        }
    }

    /// Tags that count up get neighbouring buckets, and so share cache lines.
    #[inline]
    fn bucket(&self, key: Pattern) -> usize {
        const GOLDEN_RATIO: u128 = 0x9e37_79b9_7f4a_7c15;
        const RUN: u64 = 256;
        let fold = |word: u64| {
            let product = u128::from(word) * GOLDEN_RATIO;
            (product >> 64) as u64 ^ product as u64
        };
        let start = fold(fold((key.tag / RUN) ^ self.seed) ^ key.mask);
        start.wrapping_add(key.tag % RUN) as usize & (self.buckets.len() - 1)
    }

    #[inline]
    fn find(&self, key: Pattern) -> (Anchor, Option<Slot>) {
        let bucket = self.bucket(key);
        let (mut anchor, mut first) = (Anchor::Bucket(bucket), self.buckets[bucket]);
        while let Some(other) = first.filter(|it| self.nodes[it.index()].key != key) {
            (anchor, first) = (Anchor::Chain(other), self.nodes[other.index()].chain);
        }
        (anchor, first)
    }

    #[inline]
    fn set(&mut self, anchor: Anchor, first: Option<Slot>) {
        match anchor {
            Anchor::Bucket(bucket) => self.buckets[bucket] = first,
            Anchor::Chain(other) => self.nodes[other.index()].chain = first,
        }
    }

    #[inline]
    pub(super) fn first(&self, key: Pattern) -> Option<Slot> {
        self.find(key).1
    }

    #[inline]
    pub(super) fn push(&mut self, key: Pattern, slot: Slot) {
        let (previous, next) = match self.find(key) {
            (_, Some(first)) => {
                let last = std::mem::replace(&mut self.nodes[first.index()].previous, slot);
                self.nodes[last.index()].next = slot;
                (last, first)
            }
            (anchor, None) => {
                self.set(anchor, Some(slot));
                (slot, slot)
            }
        };
        self.nodes[slot.index()] = Node {
            key,
            previous,
            next,
            chain: None,
        };
    }

    /// `slot` is in a queue.
    #[inline]
    pub(super) fn remove(&mut self, slot: Slot) {
        let node = self.nodes[slot.index()];
        let (anchor, first) = self.find(node.key);
        if node.next == slot {
            return self.set(anchor, node.chain);
        }
        self.nodes[node.previous.index()].next = node.next;
        self.nodes[node.next.index()].previous = node.previous;
        if first == Some(slot) {
            self.nodes[node.next.index()].chain = node.chain;
            self.set(anchor, Some(node.next));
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
            let key = |tag| Pattern::new(tag, !0);
            let (mut queues, mut members) = (KeyedQueues::new(24, 1), Vec::new());
            for (id, tag) in steps {
                let slot = Slot::from_id(id).unwrap();
                if let Some(at) = members.iter().position(|&(other, _)| other == slot) {
                    queues.remove(members.remove(at).0);
                } else {
                    queues.push(key(tag), slot);
                    members.push((slot, tag));
                }
                for tag in 0..12 {
                    let oldest = members.iter().find(|member| member.1 == tag);
                    prop_assert_eq!(queues.first(key(tag)), oldest.map(|member| member.0));
                }
            }
        }
    }
}
