//! The receives that wait for a message.
//!
//! Most messages are for the oldest receive, which needs no search. So while there are few, receives are
//! indexed only when a search needs them.

use std::{cmp, iter};

use super::keyed::{KeyedQueues, Pattern, Shape};
use super::lists::{Appended, Links, List, Slot, Table, reserved};
use super::operation::Operation;
use crate::types::Result;

/// The most receives that a search may have to index first.
pub(super) const MAX_UNINDEXED: u32 = 64;

type Slots = Table<Operation>;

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

    fn push(&mut self, slots: &Slots, slot: Slot) {
        let pattern = slots[slot].posted.pattern;
        (self.queues).push(pattern, slot, |other| {
            slots[other].posted.pattern == pattern
        });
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

    /// The oldest receive that takes such a message. It is a plain loop, since whether the compiler
    /// inlines an iterator's closures here changes with unrelated code.
    #[inline(always)]
    fn oldest_taker(&self, slots: &Slots, tag: u64, peer: Slot) -> Option<Slot> {
        let mut oldest = None;
        for &(shape, _) in &self.shapes {
            let pattern = shape.fitted_to(tag, peer);
            let first =
                (self.queues).first(pattern, |other| slots[other].posted.pattern == pattern);
            oldest = older(slots, oldest, first);
        }
        oldest
    }
}

#[inline]
fn older(slots: &Slots, a: Option<Slot>, b: Option<Slot>) -> Option<Slot> {
    match (a, b) {
        (Some(a), Some(b)) => Some(cmp::min_by_key(a, b, |&slot| slots[slot].serial)),
        _ => a.or(b),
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

/// What the matching knows of a receive. The pattern stays valid after it is withdrawn.
#[derive(Clone, Copy, Default)]
pub(super) struct Posted {
    pub(super) pattern: Pattern,
    place: Place,
    indexed: bool,
    /// It is in no list or index but that by age.
    is_plain: bool,
}

/// Every receive that no message has taken, as far as software knows.
pub(super) struct Receives {
    /// All of them, oldest first. The indexed ones come before the rest.
    by_age: List,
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
            by_age: List::default(),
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

    /// With more than [`MAX_UNINDEXED`] pending, `index_all` must follow.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        (slot, receive): (Slot, &mut Operation),
        pattern: Pattern,
        place: Place,
    ) -> Appended {
        receive.posted = Posted {
            pattern,
            place,
            indexed: false,
            is_plain: place == Place::NoList && pattern.peer.is_none(),
        };
        match place {
            Place::Software => self.place_links.push(&mut self.software, slot),
            Place::Candidate => self.place_links.push(&mut self.candidates, slot),
            Place::NoList | Place::Listed => {}
        }
        self.by_age.append(slot, receive)
    }

    /// Withdraws the oldest receive, if it takes `tag` from any peer and only software knows of it.
    #[inline(always)]
    pub(super) fn take_plain<'a>(
        &mut self,
        slots: &'a mut Slots,
        tag: u64,
    ) -> Option<(Slot, &'a mut Operation)> {
        let slot = self.by_age.first()?;
        let receive = &mut slots[slot];
        (receive.posted.is_plain && receive.posted.pattern.takes_tag(tag)).then(|| {
            self.by_age.advance(receive);
            (slot, receive)
        })
    }

    #[inline(never)]
    pub(super) fn index_all(&mut self, slots: &mut Slots) {
        let newest_first =
            iter::successors(self.by_age.last(), |&it| slots.before(&self.by_age, it));
        let mut next = (newest_first.take_while(|&it| !slots[it].posted.indexed)).last();
        while let Some(slot) = next {
            let posted = &mut slots[slot].posted;
            (posted.indexed, posted.is_plain) = (true, false);
            match posted.place {
                Place::Listed => self.listed.push(slots, slot),
                _ => self.unlisted.push(slots, slot),
            }
            next = slots.after(slot);
        }
    }

    #[inline(never)]
    fn unindex(&mut self, Posted { pattern, place, .. }: &Posted, slot: Slot) {
        match place {
            Place::Listed => self.listed.remove(pattern.shape(), slot),
            _ => self.unlisted.remove(pattern.shape(), slot),
        }
    }

    #[inline(always)]
    pub(super) fn withdraw(&mut self, slots: &mut Slots, slot: Slot) {
        slots.remove(&mut self.by_age, slot);
        let posted = &slots[slot].posted;
        if posted.indexed {
            self.unindex(posted, slot);
        }
        match posted.place {
            Place::Software => self.place_links.remove(&mut self.software, slot),
            Place::Candidate => self.place_links.remove(&mut self.candidates, slot),
            Place::NoList | Place::Listed => {}
        }
    }

    /// The oldest receive that takes such a message. A listed one counts, since it may have reached
    /// the card too late for the message.
    #[inline(always)]
    pub(super) fn find(&mut self, slots: &mut Slots, tag: u64, peer: Slot) -> Option<Slot> {
        let oldest = self.by_age.first()?;
        if slots[oldest].posted.pattern.takes(tag, peer) {
            return Some(oldest);
        }
        self.search(slots, tag, peer)
    }

    #[inline(never)]
    fn search(&mut self, slots: &mut Slots, tag: u64, peer: Slot) -> Option<Slot> {
        if !slots[self.by_age.last()?].posted.indexed {
            self.index_all(slots);
        }
        let listed = self.listed.oldest_taker(slots, tag, peer);
        older(slots, listed, self.unlisted.oldest_taker(slots, tag, peer))
    }

    /// A candidate that overlaps no older unlisted receive. Only the oldest and the newest are
    /// considered, so that the cost does not depend on how many there are.
    #[inline]
    pub(super) fn next_for_card(&mut self, slots: &mut Slots) -> Option<Slot> {
        let oldest = self.candidates.first()?;
        let is_younger = |other: Slot| slots[other].serial > slots[oldest].serial;
        if self.software.first().is_none_or(is_younger) {
            return Some(oldest);
        }
        [oldest, self.candidates.last()?]
            .into_iter()
            .find(|&slot| self.overlaps_nothing_older(slots, slot))
    }

    /// A receive from one peer, or with a mask bit that this one's lacks, would take a search, and
    /// counts as an overlap.
    #[inline(never)]
    fn overlaps_nothing_older(&mut self, slots: &mut Slots, slot: Slot) -> bool {
        self.index_all(slots);
        let (pattern, age) = (slots[slot].posted.pattern, slots[slot].serial);
        let is_coarser = |shape: Shape| !shape.by_peer && shape.mask & !pattern.mask == 0;
        let (unlisted, any_peer) = (&self.unlisted, Slot::FIRST);
        (unlisted.shapes.iter()).all(|&(shape, _)| is_coarser(shape))
            && (unlisted.oldest_taker(slots, pattern.tag, any_peer))
                .is_none_or(|it| slots[it].serial >= age)
    }

    /// Notes that a candidate has gone to the card.
    #[inline]
    pub(super) fn mark_listed(&mut self, slots: &mut Slots, slot: Slot) {
        self.place_links.remove(&mut self.candidates, slot);
        if slots[slot].posted.indexed {
            self.unindex(&slots[slot].posted, slot);
            self.listed.push(slots, slot);
        }
        slots[slot].posted.place = Place::Listed;
    }
}
