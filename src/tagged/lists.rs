//! Containers of fixed capacity. They reserve their memory when they are made, so a refusal is an
//! error and not an abort, and they touch it only as it is needed.

use std::iter;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use nix::errno::Errno;

use super::options::CREATE;
use crate::types::{Error, Result};

pub(super) fn out_of_memory() -> Error {
    Error::kernel(CREATE, Errno::ENOMEM)
}

/// An empty vector that takes `capacity` values without allocating again.
pub(super) fn reserved<T>(capacity: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    (values.try_reserve_exact(capacity)).map_err(|_| out_of_memory())?;
    Ok(values)
}

/// A place in a [`Slab`], and in the [`Table`]s beside it. They count from one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Slot(pub(super) NonZeroU32);

impl Slot {
    pub(super) const FIRST: Self = Self(NonZeroU32::MIN);

    /// A request id that names no slot.
    pub(super) const NO_ID: u64 = 0;

    #[inline]
    pub(super) fn id(self) -> u64 {
        self.0.get().into()
    }

    #[inline]
    pub(super) fn from_id(id: u64) -> Option<Self> {
        NonZeroU32::new(id.try_into().ok()?).map(Self)
    }

    #[inline]
    fn index(self) -> usize {
        self.0.get() as usize
    }
}

/// A value for each slot that has been used.
pub(super) struct Table<T>(Vec<T>);

impl<T: Default> Table<T> {
    pub(super) fn new(slots: usize) -> Result<Self> {
        // Place zero stays unused, which saves a subtraction at each access.
        let mut values = reserved(slots + 1)?;
        values.push(T::default());
        Ok(Self(values))
    }

    /// The value of a slot that may be in use for the first time.
    #[inline(always)]
    pub(super) fn entry(&mut self, slot: Slot) -> &mut T {
        if slot.index() >= self.0.len() {
            return self.grow_to(slot);
        }
        &mut self[slot]
    }

    #[cold]
    #[inline(never)]
    fn grow_to(&mut self, slot: Slot) -> &mut T {
        self.0.resize_with(slot.index() + 1, T::default);
        &mut self[slot]
    }
}

impl<T> Table<T> {
    #[inline]
    pub(super) fn get(&self, slot: Slot) -> Option<&T> {
        self.0.get(slot.index())
    }

    #[inline]
    pub(super) fn get_mut(&mut self, slot: Slot) -> Option<&mut T> {
        self.0.get_mut(slot.index())
    }

    /// Every slot that has been used.
    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> + use<T> {
        (1..self.0.len() as u64).filter_map(Slot::from_id)
    }
}

impl<T> Index<Slot> for Table<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, slot: Slot) -> &T {
        &self.0[slot.index()]
    }
}

impl<T> IndexMut<Slot> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, slot: Slot) -> &mut T {
        &mut self.0[slot.index()]
    }
}

/// Hands out the slots of a [`Table`]. A freed slot keeps its last value.
pub(super) struct Slab<T> {
    pub(super) values: Table<T>,
    /// A stack, so that the slot to be used next is the likeliest to be in the cache.
    free: Vec<Slot>,
}

impl<T: Default> Slab<T> {
    pub(super) fn new(capacity: usize) -> Result<Self> {
        Ok(Self {
            values: Table::new(capacity)?,
            free: reserved(capacity)?,
        })
    }

    /// The slots in use.
    pub(super) fn len(&self) -> usize {
        self.values.0.len() - 1 - self.free.len()
    }

    /// The caller keeps to the capacity.
    #[inline(always)]
    pub(super) fn allocate(&mut self) -> Slot {
        self.free.pop().unwrap_or_else(|| self.grow())
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> Slot {
        let values = &self.values.0;
        debug_assert!(values.len() < values.capacity(), "the slab is full");
        let slot = Slot::from_id(values.len() as u64).expect("the options limit every capacity");
        self.values.grow_to(slot);
        slot
    }

    #[inline(always)]
    pub(super) fn free(&mut self, slot: Slot) {
        self.free.push(slot);
    }
}

impl<T> Index<Slot> for Slab<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, slot: Slot) -> &T {
        &self.values[slot]
    }
}

impl<T> IndexMut<Slot> for Slab<T> {
    #[inline(always)]
    fn index_mut(&mut self, slot: Slot) -> &mut T {
        &mut self.values[slot]
    }
}

/// The ends of a queue whose members are chained through some [`Links`].
#[derive(Default)]
pub(super) struct List {
    first: Option<Slot>,
    /// It is stale while the list is empty.
    last: Option<Slot>,
}

impl List {
    #[inline]
    pub(super) fn first(&self) -> Option<Slot> {
        self.first
    }

    #[inline]
    pub(super) fn last(&self) -> Option<Slot> {
        self.first.and(self.last)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none()
    }
}

#[derive(Clone, Copy, Default)]
struct Link {
    /// It is stale in a list's first member, so that a pop touches no other.
    previous: Option<Slot>,
    next: Option<Slot>,
}

/// Chains each slot into at most one [`List`] at a time.
pub(super) struct Links(Table<Link>);

impl Links {
    pub(super) fn new(slots: usize) -> Result<Self> {
        Table::new(slots).map(Self)
    }

    #[inline(always)]
    pub(super) fn push(&mut self, list: &mut List, slot: Slot) {
        let previous = list.last.replace(slot);
        *self.0.entry(slot) = Link {
            previous,
            next: None,
        };
        match list.first.and(previous) {
            Some(previous) => self.0[previous].next = Some(slot),
            None => list.first = Some(slot),
        }
    }

    pub(super) fn push_front(&mut self, list: &mut List, slot: Slot) {
        let next = list.first.replace(slot);
        self.0.entry(slot).next = next;
        match next {
            Some(next) => self.0[next].previous = Some(slot),
            None => list.last = Some(slot),
        }
    }

    /// `slot` is a member of `list`.
    #[inline(always)]
    pub(super) fn remove(&mut self, list: &mut List, slot: Slot) {
        let Link { previous, next } = self.0[slot];
        if list.first == Some(slot) {
            list.first = next;
            return;
        }
        self.0[previous.expect("a member of the list")].next = next;
        match next {
            Some(next) => self.0[next].previous = previous,
            None => list.last = previous,
        }
    }

    #[inline(always)]
    pub(super) fn pop(&mut self, list: &mut List) -> Option<Slot> {
        let slot = list.first?;
        list.first = self.after(slot);
        Some(slot)
    }

    #[inline(always)]
    pub(super) fn after(&self, slot: Slot) -> Option<Slot> {
        self.0[slot].next
    }

    pub(super) fn members(&self, list: &List) -> impl Iterator<Item = Slot> + use<'_> {
        iter::successors(list.first, |&slot| self.after(slot))
    }
}
