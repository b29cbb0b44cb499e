//! Containers of fixed capacity, which allocate only when they are made.

use std::iter;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

/// A place in a [`Slab`], and in the [`Links`] beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Slot(NonZeroU32);

impl Slot {
    /// A request id that names no slot.
    pub(super) const NO_ID: u64 = 0;

    pub(super) fn id(self) -> u64 {
        self.0.get().into()
    }

    pub(super) fn from_id(id: u64) -> Option<Self> {
        NonZeroU32::new(id.try_into().ok()?).map(Self)
    }

    pub(super) fn index(self) -> usize {
        self.0.get() as usize - 1
    }

    pub(super) fn all(count: usize) -> impl DoubleEndedIterator<Item = Self> {
        (1..=count as u64).filter_map(Self::from_id)
    }
}

pub(super) struct Slab<T> {
    values: Box<[Option<T>]>,
    /// A stack, so that the slot to be used next is the likeliest to be in the cache.
    free: Vec<Slot>,
}

impl<T> Slab<T> {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            values: iter::repeat_with(|| None).take(capacity).collect(),
            free: Slot::all(capacity).rev().collect(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.values.len() - self.free.len()
    }

    pub(super) fn is_full(&self) -> bool {
        self.free.is_empty()
    }

    /// Every slot, in use or not.
    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> + use<T> {
        Slot::all(self.values.len())
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, value: T) -> Slot {
        self.insert_with(|_| value)
    }

    #[inline(always)]
    pub(super) fn insert_with(&mut self, make: impl FnOnce(Slot) -> T) -> Slot {
        let slot = self.free.pop().expect("the caller keeps to the capacity");
        // With nothing to drop first, the value is built in its place.
        let place @ None = &mut self.values[slot.index()] else {
            unreachable!("a free slot is empty");
        };
        *place = Some(make(slot));
        slot
    }

    #[inline]
    pub(super) fn remove(&mut self, slot: Slot) -> T {
        let value = self.values[slot.index()].take().expect("a slot in use");
        self.free.push(slot);
        value
    }

    /// As `remove`, without copying the value out.
    #[inline(always)]
    pub(super) fn discard(&mut self, slot: Slot) {
        self.values[slot.index()] = None;
        self.free.push(slot);
    }

    #[inline]
    pub(super) fn get(&self, slot: Slot) -> Option<&T> {
        self.values.get(slot.index())?.as_ref()
    }
}

impl<T> Index<Slot> for Slab<T> {
    type Output = T;

    #[inline]
    fn index(&self, slot: Slot) -> &T {
        self.get(slot).expect("a slot in use")
    }
}

impl<T> IndexMut<Slot> for Slab<T> {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut T {
        self.values[slot.index()].as_mut().expect("a slot in use")
    }
}

/// The ends of a queue whose members are chained through some [`Links`].
#[derive(Default)]
pub(super) struct List {
    first: Option<Slot>,
    last: Option<Slot>,
}

impl List {
    pub(super) fn first(&self) -> Option<Slot> {
        self.first
    }

    pub(super) fn last(&self) -> Option<Slot> {
        self.last
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none()
    }
}

#[derive(Clone, Copy, Default)]
struct Link {
    previous: Option<Slot>,
    next: Option<Slot>,
}

/// Chains each slot into at most one [`List`] at a time.
pub(super) struct Links(Box<[Link]>);

impl Links {
    pub(super) fn new(slots: usize) -> Self {
        Self(vec![Link::default(); slots].into())
    }

    #[inline]
    pub(super) fn push(&mut self, list: &mut List, slot: Slot) {
        let previous = list.last.replace(slot);
        self.0[slot.index()] = Link {
            previous,
            next: None,
        };
        match previous {
            Some(previous) => self.0[previous.index()].next = Some(slot),
            None => list.first = Some(slot),
        }
    }

    /// `slot` is a member of `list`.
    #[inline]
    pub(super) fn remove(&mut self, list: &mut List, slot: Slot) {
        let Link { previous, next } = self.0[slot.index()];
        match previous {
            Some(previous) => self.0[previous.index()].next = next,
            None => list.first = next,
        }
        match next {
            Some(next) => self.0[next.index()].previous = previous,
            None => list.last = previous,
        }
    }

    #[inline]
    pub(super) fn pop(&mut self, list: &mut List) -> Option<Slot> {
        let slot = list.first?;
        self.remove(list, slot);
        Some(slot)
    }

    pub(super) fn after(&self, slot: Slot) -> Option<Slot> {
        self.0[slot.index()].next
    }
}
