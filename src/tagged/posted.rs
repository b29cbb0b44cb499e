//! The receives that wait for a message.
//!
//! Most messages are for the oldest receive, which needs no search. So the newest receives are
//! indexed only when a search needs them.

use super::keyed::{KeyedQueues, Pattern, Shape};
use super::lists::{Links, List, Slot, Table, reserved};
use crate::types::Result;

/// The most receives that a search may have to index first.
const MAX_UNINDEXED: u64 = 64;

/// Receives by pattern. Finding those that take a message costs one look-up for each shape in use.
struct ByPattern {
    queues: KeyedQueues,
    /// Each shape, with the number of receives that have it.
    shapes: Vec<(Shape, u32)>,
}

impl ByPattern {
    fn new(slots: usize, members: usize) -> Result<Self> {
        Ok(Self {
            queues: KeyedQueues::new(slots, members)?,
            shapes: reserved(members)?,
        })
    }

    fn position(&self, shape: Shape) -> Option<usize> {
        self.shapes.iter().position(|&(other, _)| other == shape)
    }

    fn push(&mut self, posted: &Table<Posted>, slot: Slot) {
        let pattern = posted[slot].pattern;
        (self.queues).push(pattern, slot, |other| posted[other].pattern == pattern);
        match self.position(pattern.shape()) {
            Some(at) => self.shapes[at].1 += 1,
            None => self.shapes.push((pattern.shape(), 1)),
        }
    }

    fn remove(&mut self, shape: Shape, slot: Slot) {
        self.queues.remove(slot);
        let at = self.position(shape).expect("the receive's shape");
        self.shapes[at].1 -= 1;
        if self.shapes[at].1 == 0 {
            self.shapes.swap_remove(at);
        }
    }

    /// For each shape, the oldest receive that takes such a message.
    fn takers(&self, posted: &Table<Posted>, tag: u64, peer: Slot) -> impl Iterator<Item = Slot> {
        self.shapes.iter().filter_map(move |&(shape, _)| {
            let pattern = shape.fitted_to(tag, peer);
            (self.queues).first(pattern, |other| posted[other].pattern == pattern)
        })
    }
}

/// Who matches for a receive.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Place {
    /// Software, on an endpoint that has no list.
    #[default]
    NoList,
    /// Software for good, since the receive does not suit the card.
    Software,
    /// Software, until the card's list can take it.
    Candidate,
    Listed,
}

#[derive(Clone, Copy, Default)]
struct Posted {
    pattern: Pattern,
    age: u64,
    place: Place,
    indexed: bool,
}

/// Every receive that no message has taken, as far as software knows.
pub(super) struct Receives {
    posted: Table<Posted>,
    next_age: u64,
    /// All of them, oldest first.
    by_age: List,
    age_links: Links,
    /// No receive from this one on is indexed.
    first_unindexed: Option<Slot>,
    unlisted: ByPattern,
    listed: ByPattern,
    /// The receives of these two places, oldest first.
    software: List,
    candidates: List,
    place_links: Links,
}

impl Receives {
    pub(super) fn new(slots: usize, receives: usize, list_size: usize) -> Result<Self> {
        Ok(Self {
            posted: Table::new(slots)?,
            next_age: 0,
            by_age: List::default(),
            age_links: Links::new(slots)?,
            first_unindexed: None,
            unlisted: ByPattern::new(slots, receives)?,
            listed: ByPattern::new(slots, list_size)?,
            software: List::default(),
            candidates: List::default(),
            place_links: Links::new(slots)?,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_age.is_empty()
    }

    #[inline(always)]
    pub(super) fn post(&mut self, slot: Slot, pattern: Pattern, place: Place) {
        let age = self.next_age;
        self.next_age += 1;
        *self.posted.entry(slot) = Posted {
            pattern,
            age,
            place,
            indexed: false,
        };
        self.age_links.push(&mut self.by_age, slot);
        match place {
            Place::Software => self.place_links.push(&mut self.software, slot),
            Place::Candidate => self.place_links.push(&mut self.candidates, slot),
            Place::NoList | Place::Listed => {}
        }
        match self.first_unindexed {
            None => self.first_unindexed = Some(slot),
            Some(oldest) if age - self.age(oldest) >= MAX_UNINDEXED => self.index(oldest),
            Some(_) => {}
        }
    }

    /// `slot` is the first that is not indexed.
    #[inline(never)]
    fn index(&mut self, slot: Slot) {
        self.first_unindexed = self.age_links.after(slot);
        self.posted[slot].indexed = true;
        match self.posted[slot].place {
            Place::Listed => self.listed.push(&self.posted, slot),
            _ => self.unlisted.push(&self.posted, slot),
        }
    }

    fn index_all(&mut self) {
        while let Some(slot) = self.first_unindexed {
            self.index(slot);
        }
    }

    #[inline(never)]
    fn unindex(&mut self, slot: Slot) {
        let Posted { pattern, place, .. } = self.posted[slot];
        match place {
            Place::Listed => self.listed.remove(pattern.shape(), slot),
            _ => self.unlisted.remove(pattern.shape(), slot),
        }
    }

    #[inline(always)]
    pub(super) fn withdraw(&mut self, slot: Slot) {
        let Posted { place, indexed, .. } = self.posted[slot];
        if indexed {
            self.unindex(slot);
        } else if self.first_unindexed == Some(slot) {
            self.first_unindexed = self.age_links.after(slot);
        }
        self.age_links.remove(&mut self.by_age, slot);
        match place {
            Place::Software => self.place_links.remove(&mut self.software, slot),
            Place::Candidate => self.place_links.remove(&mut self.candidates, slot),
            Place::NoList | Place::Listed => {}
        }
    }

    /// It stays valid after the receive is withdrawn.
    #[inline(always)]
    pub(super) fn pattern(&self, slot: Slot) -> Pattern {
        self.posted[slot].pattern
    }

    #[inline(always)]
    fn age(&self, slot: Slot) -> u64 {
        self.posted[slot].age
    }

    /// The oldest receive that takes such a message. A listed one counts, since it may have reached
    /// the card too late for the message.
    #[inline(always)]
    pub(super) fn find(&mut self, tag: u64, peer: Slot) -> Option<Slot> {
        let oldest = self.by_age.first()?;
        if self.pattern(oldest).takes(tag, peer) {
            return Some(oldest);
        }
        self.search(tag, peer)
    }

    #[inline(never)]
    fn search(&mut self, tag: u64, peer: Slot) -> Option<Slot> {
        self.index_all();
        let listed = self.listed.takers(&self.posted, tag, peer);
        let takers = listed.chain(self.unlisted.takers(&self.posted, tag, peer));
        takers.min_by_key(|&slot| self.age(slot))
    }

    /// A candidate that overlaps no older unlisted receive. Only the oldest and the newest are
    /// considered, so that the cost does not depend on how many there are.
    #[inline]
    pub(super) fn next_for_card(&mut self) -> Option<Slot> {
        let oldest = self.candidates.first()?;
        let is_younger = |other| self.age(other) > self.age(oldest);
        if self.software.first().is_none_or(is_younger) {
            return Some(oldest);
        }
        [oldest, self.candidates.last()?]
            .into_iter()
            .find(|&slot| self.overlaps_nothing_older(slot))
    }

    /// A receive from one peer, or with a mask bit that this one's lacks, would take a search, and
    /// counts as an overlap.
    #[inline(never)]
    fn overlaps_nothing_older(&mut self, slot: Slot) -> bool {
        self.index_all();
        let (Posted { pattern, age, .. }, unlisted) = (self.posted[slot], &self.unlisted);
        let is_coarser = |shape: Shape| !shape.by_peer && shape.mask & !pattern.mask == 0;
        let any_peer = Slot::FIRST;
        (unlisted.shapes.iter()).all(|&(shape, _)| is_coarser(shape))
            && (unlisted.takers(&self.posted, pattern.tag, any_peer)).all(|it| self.age(it) >= age)
    }

    /// Notes that a candidate has gone to the card.
    #[inline]
    pub(super) fn mark_listed(&mut self, slot: Slot) {
        self.place_links.remove(&mut self.candidates, slot);
        if self.posted[slot].indexed {
            self.unindex(slot);
            self.listed.push(&self.posted, slot);
        }
        self.posted[slot].place = Place::Listed;
    }
}
