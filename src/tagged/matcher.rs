//! The receives that wait for a message, and the messages that wait for a receive.

use std::iter;

use super::EXACT;
use super::event::Envelope;
use super::keyed::{KeyedQueues, Pattern};
use super::lists::{Links, List, Slab, Slot};

/// Receives by pattern. Finding those that take a tag costs one look-up for each mask in use.
struct ByPattern {
    queues: KeyedQueues,
    /// Each mask, with the number of receives that have it.
    masks: Vec<(u64, u32)>,
}

impl ByPattern {
    fn new(slots: usize, members: usize) -> Self {
        Self {
            queues: KeyedQueues::new(slots, members),
            masks: Vec::with_capacity(members),
        }
    }

    fn position(&self, mask: u64) -> Option<usize> {
        self.masks.iter().position(|&(other, _)| other == mask)
    }

    fn push(&mut self, pattern: Pattern, slot: Slot) {
        self.queues.push(pattern, slot);
        match self.position(pattern.mask) {
            Some(at) => self.masks[at].1 += 1,
            None => self.masks.push((pattern.mask, 1)),
        }
    }

    fn remove(&mut self, pattern: Pattern, slot: Slot) {
        self.queues.remove(slot);
        let at = self.position(pattern.mask).expect("the receive's mask");
        self.masks[at].1 -= 1;
        if self.masks[at].1 == 0 {
            self.masks.swap_remove(at);
        }
    }

    /// For each mask, the oldest receive that takes `tag`.
    fn takers(&self, tag: u64) -> impl Iterator<Item = Slot> {
        (self.masks.iter()).filter_map(move |&(mask, _)| self.queues.first(Pattern::new(tag, mask)))
    }
}

#[derive(Clone, Copy, Default)]
enum Place {
    /// In software for good.
    #[default]
    Software,
    /// In software until the card's list can take it.
    Candidate,
    Listed,
}

#[derive(Clone, Copy, Default)]
struct Posted {
    pattern: Pattern,
    age: u64,
    place: Place,
    /// Whether it can be found by its pattern. One that the card matches need never be.
    indexed: bool,
}

/// Every receive that no message has taken, as far as software knows.
pub(super) struct Receives {
    posted: Box<[Posted]>,
    unlisted: ByPattern,
    listed: ByPattern,
    /// The unlisted receives of each place, oldest first.
    software: List,
    candidates: List,
    /// The listed receives that have not been indexed, in the list's order.
    newly_listed: List,
    links: Links,
    next_age: u64,
}

impl Receives {
    pub(super) fn new(slots: usize, receives: usize, list_size: usize) -> Self {
        Self {
            posted: vec![Posted::default(); slots].into(),
            unlisted: ByPattern::new(slots, receives),
            listed: ByPattern::new(slots, list_size),
            software: List::default(),
            candidates: List::default(),
            newly_listed: List::default(),
            links: Links::new(slots),
            next_age: 0,
        }
    }

    /// Offer the receive to the card, and then call `settle`.
    #[inline]
    pub(super) fn post(&mut self, slot: Slot, pattern: Pattern, suits_card: bool) {
        let (place, list) = if suits_card {
            (Place::Candidate, &mut self.candidates)
        } else {
            (Place::Software, &mut self.software)
        };
        self.posted[slot.index()] = Posted {
            pattern,
            age: self.next_age,
            place,
            indexed: false,
        };
        self.next_age += 1;
        self.links.push(list, slot);
    }

    /// Indexes a new receive that the card has not taken.
    #[inline]
    pub(super) fn settle(&mut self, slot: Slot) {
        let posted = &mut self.posted[slot.index()];
        if !matches!(posted.place, Place::Listed) {
            posted.indexed = true;
            self.unlisted.push(posted.pattern, slot);
        }
    }

    #[inline]
    pub(super) fn withdraw(&mut self, slot: Slot) {
        let Posted {
            pattern,
            place,
            indexed,
            ..
        } = self.posted[slot.index()];
        let list = match place {
            Place::Listed if indexed => return self.listed.remove(pattern, slot),
            Place::Listed => &mut self.newly_listed,
            Place::Candidate => &mut self.candidates,
            Place::Software => &mut self.software,
        };
        self.links.remove(list, slot);
        if indexed {
            self.unlisted.remove(pattern, slot);
        }
    }

    /// It stays valid after the receive is withdrawn.
    pub(super) fn pattern(&self, slot: Slot) -> Pattern {
        self.posted[slot.index()].pattern
    }

    fn age(&self, slot: Slot) -> u64 {
        self.posted[slot.index()].age
    }

    /// Withdraws the oldest receive that takes `tag`. A listed one counts, since it may have reached
    /// the card too late for the message.
    pub(super) fn take(&mut self, tag: u64) -> Option<Slot> {
        while let Some(slot) = self.links.pop(&mut self.newly_listed) {
            let posted = &mut self.posted[slot.index()];
            posted.indexed = true;
            self.listed.push(posted.pattern, slot);
        }
        let takers = self.listed.takers(tag).chain(self.unlisted.takers(tag));
        let slot = takers.min_by_key(|&slot| self.age(slot))?;
        self.withdraw(slot);
        Some(slot)
    }

    /// A candidate that overlaps no older unlisted receive. Only the oldest and the newest are
    /// considered, so that the cost does not depend on how many there are.
    #[inline]
    pub(super) fn next_for_card(&self) -> Option<Slot> {
        let (oldest, newest) = (self.candidates.first()?, self.candidates.last()?);
        let is_younger = |other| self.age(other) > self.age(oldest);
        if self.software.first().is_none_or(is_younger) {
            return Some(oldest);
        }
        [oldest, newest]
            .into_iter()
            .find(|&slot| self.overlaps_nothing_older(slot))
    }

    /// A mask with a bit that this receive's lacks would take a search, and counts as an overlap.
    fn overlaps_nothing_older(&self, slot: Slot) -> bool {
        let Posted { pattern, age, .. } = self.posted[slot.index()];
        let unlisted = &self.unlisted;
        (unlisted.masks.iter()).all(|&(mask, _)| mask & !pattern.mask == 0)
            && (unlisted.takers(pattern.tag)).all(|other| self.age(other) >= age)
    }

    #[inline]
    pub(super) fn mark_listed(&mut self, slot: Slot) {
        self.withdraw(slot);
        let posted = &mut self.posted[slot.index()];
        (posted.place, posted.indexed) = (Place::Listed, false);
        self.links.push(&mut self.newly_listed, slot);
    }
}

/// Messages that no receive has taken, in order of arrival.
pub(super) struct Waiting<B> {
    messages: Slab<(Envelope, B)>,
    by_tag: KeyedQueues,
    arrivals: List,
    links: Links,
}

impl<B> Waiting<B> {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            messages: Slab::new(capacity),
            by_tag: KeyedQueues::new(capacity, capacity),
            arrivals: List::default(),
            links: Links::new(capacity),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.messages.len()
    }

    pub(super) fn push(&mut self, envelope: Envelope, body: B) {
        let slot = self.messages.insert((envelope, body));
        self.by_tag.push(Pattern::new(envelope.tag, EXACT), slot);
        self.links.push(&mut self.arrivals, slot);
    }

    pub(super) fn envelope(&self, slot: Slot) -> Envelope {
        self.messages[slot].0
    }

    pub(super) fn in_order(&self) -> impl Iterator<Item = Slot> {
        iter::successors(self.arrivals.first(), |&slot| self.links.after(slot))
    }

    /// The earliest message that `pattern` takes.
    pub(super) fn find(&self, pattern: Pattern) -> Option<Slot> {
        if pattern.mask == EXACT && !self.arrivals.is_empty() {
            return self.by_tag.first(pattern);
        }
        (self.in_order()).find(|&slot| pattern.takes(self.envelope(slot).tag))
    }

    pub(super) fn remove(&mut self, slot: Slot) -> (Envelope, B) {
        let (envelope, body) = self.messages.remove(slot);
        self.by_tag.remove(slot);
        self.links.remove(&mut self.arrivals, slot);
        (envelope, body)
    }
}
