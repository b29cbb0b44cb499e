//! Containers of fixed capacity. They reserve their memory when they are made, so a refusal is an
//! error and not an abort, and they touch it only as it is needed.

use std::num::NonZeroU32;
use std::ops::{Deref, DerefMut, Index, IndexMut};
use std::{iter, mem};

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

/// For a field that is stale until it is first set.
impl Default for Slot {
    fn default() -> Self {
        Self::FIRST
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

    /// An id that names no slot gives `None` or the default value.
    #[inline(always)]
    pub(super) fn get_by_id(&mut self, id: u64) -> Option<&mut T> {
        self.0.get_mut(id as usize)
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

/// Hands out the slots of a [`Table`]. A freed slot keeps its last value, but for its link.
pub(super) struct Slab<T> {
    values: Table<T>,
    /// The top of a stack, so that the slot to be used next is the likeliest to be in the cache.
    free: Option<Slot>,
}

impl<T: Default + Linked> Slab<T> {
    pub(super) fn new(capacity: usize) -> Result<Self> {
        Ok(Self {
            values: Table::new(capacity)?,
            free: None,
        })
    }

    /// The slot that `allocate` gives next. The caller keeps to the capacity.
    #[inline(always)]
    pub(super) fn next_free(&mut self) -> Slot {
        self.free.unwrap_or_else(|| self.grow())
    }

    #[inline(always)]
    pub(super) fn allocate(&mut self) -> (Slot, &mut T) {
        let slot = self.next_free();
        self.allocate_at(slot)
    }

    /// `slot` is what `next_free` has just given.
    #[inline(always)]
    pub(super) fn allocate_at(&mut self, slot: Slot) -> (Slot, &mut T) {
        let value = &mut self.values[slot];
        self.free = value.link_mut().next;
        (slot, value)
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> Slot {
        let values = &self.values.0;
        debug_assert!(values.len() < values.capacity(), "the slab is full");
        let slot = Slot::from_id(values.len() as u64).expect("the options limit every capacity");
        self.values.entry(slot);
        self.free = Some(slot);
        slot
    }

    /// Frees the first member of `list`, and gives its value for a last look.
    #[inline(always)]
    pub(super) fn free_first(&mut self, list: &mut List) -> Option<&mut T> {
        let slot = list.first?;
        let value = &mut self.values[slot];
        list.first = mem::replace(&mut value.link_mut().next, self.free.replace(slot));
        Some(value)
    }

    /// `slot` is in no list. It gives the value for a last look.
    #[inline(always)]
    pub(super) fn free(&mut self, slot: Slot) -> &mut T {
        let value = &mut self.values[slot];
        value.link_mut().next = self.free.replace(slot);
        value
    }
}

impl<T> Deref for Slab<T> {
    type Target = Table<T>;

    #[inline(always)]
    fn deref(&self) -> &Table<T> {
        &self.values
    }
}

impl<T> DerefMut for Slab<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Table<T> {
        &mut self.values
    }
}

/// The ends of a queue whose members are chained through a [`Table`] of [`Linked`] values.
#[derive(Default)]
pub(super) struct List {
    first: Option<Slot>,
    /// It is stale while the list is empty.
    last: Slot,
}

impl List {
    #[inline]
    pub(super) fn first(&self) -> Option<Slot> {
        self.first
    }

    #[inline]
    pub(super) fn last(&self) -> Option<Slot> {
        self.first.and(Some(self.last))
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// The first half of a push, for a caller that has the slot's value at hand.
    #[inline(always)]
    pub(super) fn append(&mut self, slot: Slot, value: &mut impl Linked) -> Appended {
        let previous = mem::replace(&mut self.last, slot);
        *value.link_mut() = Link {
            previous,
            next: None,
        };
        if self.first.is_none() {
            self.first = Some(slot);
            return Appended(None, slot);
        }
        Appended(Some(previous), slot)
    }

    /// Pops the first member, whose value is at hand.
    #[inline(always)]
    pub(super) fn advance(&mut self, first: &impl Linked) {
        self.first = first.link().next;
    }
}

/// The member that has yet to be told of its successor, and that successor.
#[must_use = "`Table::chain` finishes the push"]
pub(super) struct Appended(Option<Slot>, Slot);

#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    /// It is stale in a list's first member, so that a pop touches no other.
    previous: Slot,
    pub(super) next: Option<Slot>,
}

/// A value that can be in one [`List`] at a time.
pub(super) trait Linked {
    fn link(&self) -> Link;
    fn link_mut(&mut self) -> &mut Link;
}

/// Implements [`Linked`] for a type with a field `link`.
macro_rules! linked {
    ($name:ident) => {
        impl $crate::tagged::lists::Linked for $name {
            #[inline(always)]
            fn link(&self) -> Link {
                self.link
            }

            #[inline(always)]
            fn link_mut(&mut self) -> &mut Link {
                &mut self.link
            }
        }
    };
}
pub(super) use linked;

/// A further link for the slots of some slab.
#[derive(Default)]
pub(super) struct ExtraLink {
    link: Link,
}

linked!(ExtraLink);

pub(super) type Links = Table<ExtraLink>;

impl<T: Default + Linked> Table<T> {
    #[inline(always)]
    pub(super) fn push(&mut self, list: &mut List, slot: Slot) {
        let appended = list.append(slot, self.entry(slot));
        self.chain(appended);
    }

    #[inline(always)]
    pub(super) fn chain(&mut self, Appended(previous, slot): Appended) {
        if let Some(previous) = previous {
            self[previous].link_mut().next = Some(slot);
        }
    }

    pub(super) fn push_front(&mut self, list: &mut List, slot: Slot) {
        let next = list.first.replace(slot);
        self.entry(slot).link_mut().next = next;
        match next {
            Some(next) => self[next].link_mut().previous = slot,
            None => list.last = slot,
        }
    }

    /// `slot` is a member of `list`.
    #[inline(always)]
    pub(super) fn remove(&mut self, list: &mut List, slot: Slot) {
        if list.first == Some(slot) {
            list.first = self.after(slot);
        } else {
            self.remove_later(list, slot);
        }
    }

    #[inline]
    fn remove_later(&mut self, list: &mut List, slot: Slot) {
        let Link { previous, next } = self[slot].link();
        self[previous].link_mut().next = next;
        match next {
            Some(next) => self[next].link_mut().previous = previous,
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
        self[slot].link().next
    }

    pub(super) fn before(&self, list: &List, slot: Slot) -> Option<Slot> {
        Some(self[slot].link().previous).filter(|_| list.first != Some(slot))
    }

    pub(super) fn members(&self, list: &List) -> impl Iterator<Item = Slot> + use<'_, T> {
        iter::successors(list.first, |&slot| self.after(slot))
    }
}
