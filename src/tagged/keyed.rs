//! A hash table of queues that never grows or rehashes, so that no operation has a slow day.

use std::hash::{BuildHasher, RandomState};
use std::iter;

use super::lists::{Links, List, Slab, Slot};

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

struct Queue {
    key: Pattern,
    members: List,
    /// The next queue of the same bucket.
    next: Option<Slot>,
}

/// A first-in, first-out queue of slots for each pattern. A long queue does not slow its neighbours.
pub(super) struct KeyedQueues {
    buckets: Box<[Option<Slot>]>,
    queues: Slab<Queue>,
    links: Links,
    /// Peers choose tags, but cannot choose which of them collide.
    seed: u64,
}

impl KeyedQueues {
    /// Queues that hold at most `members` of a slab's `slots` at once.
    pub(super) fn new(slots: usize, members: usize) -> Self {
        Self {
            buckets: vec![None; (2 * members).next_power_of_two()].into(),
            queues: Slab::new(members),
            links: Links::new(slots),
            seed: RandomState::new().hash_one(0),
        }
    }

    #[inline]
    fn bucket(&self, key: Pattern) -> usize {
        const GOLDEN_RATIO: u128 = 0x9e37_79b9_7f4a_7c15;
        let fold = |word: u64| {
            let product = u128::from(word) * GOLDEN_RATIO;
            (product >> 64) as u64 ^ product as u64
        };
        fold(fold(key.tag ^ self.seed) ^ key.mask) as usize & (self.buckets.len() - 1)
    }

    /// The queue of `key`, and the one before it in its bucket.
    #[inline]
    fn find(&self, bucket: usize, key: Pattern) -> Option<(Option<Slot>, Slot)> {
        let first = self.buckets[bucket].map(|queue| (None, queue));
        iter::successors(first, |&(_, queue)| {
            Some((Some(queue), self.queues[queue].next?))
        })
        .find(|&(_, queue)| self.queues[queue].key == key)
    }

    #[inline]
    pub(super) fn first(&self, key: Pattern) -> Option<Slot> {
        let (_, queue) = self.find(self.bucket(key), key)?;
        self.queues[queue].members.first()
    }

    #[inline]
    pub(super) fn push(&mut self, key: Pattern, slot: Slot) {
        let bucket = self.bucket(key);
        let queue = match self.find(bucket, key) {
            Some((_, queue)) => queue,
            None => {
                let queue = self.queues.insert(Queue {
                    key,
                    members: List::default(),
                    next: self.buckets[bucket],
                });
                *self.buckets[bucket].insert(queue)
            }
        };
        self.links.push(&mut self.queues[queue].members, slot);
    }

    /// `slot` is in the queue of `key`.
    #[inline]
    pub(super) fn remove(&mut self, key: Pattern, slot: Slot) {
        let bucket = self.bucket(key);
        let (previous, queue) = self.find(bucket, key).expect("the slot's queue");
        let members = &mut self.queues[queue].members;
        self.links.remove(members, slot);
        if members.is_empty() {
            let next = self.queues.remove(queue).next;
            match previous {
                Some(previous) => self.queues[previous].next = next,
                None => self.buckets[bucket] = next,
            }
        }
    }
}
