//! Numbered objects, with their owners and users.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use super::CardId;
use super::error::{CommandError, Result, require};

/// Object numbers are 24 bits wide.
const NUMBERS: usize = 1 << 24;

/// How far past the numbers in use the next one may be set.
const MAX_GAP: usize = 4096;

struct Slot<T> {
    card: CardId,
    users: u32,
    value: T,
}

/// The objects of one kind. The number freed last is given out first, so that software which
/// confuses an object with its successor is found out soon.
pub(super) struct Table<Id, T> {
    kind: &'static str,
    first: u32,
    slots: Vec<Option<Slot<T>>>,
    free: VecDeque<usize>,
    /// If set, the number freed first is given out instead, and only once so many are free.
    pub rest: Option<usize>,
    per_card: Vec<u32>,
    id: PhantomData<Id>,
}

impl<Id: Copy + From<u32> + Into<u32>, T> Table<Id, T> {
    pub fn new(kind: &'static str, first: u32) -> Self {
        Self {
            kind,
            first,
            slots: Vec::new(),
            free: VecDeque::new(),
            rest: None,
            per_card: Vec::new(),
            id: PhantomData,
        }
    }

    #[inline(always)]
    fn position(&self, id: Id) -> usize {
        id.into().wrapping_sub(self.first) as usize
    }

    #[inline(always)]
    fn slot(&self, id: Id) -> Result<&Slot<T>> {
        let (position, slots) = (self.position(id), self.slots.as_slice());
        match if position < slots.len() {
            &slots[position]
        } else {
            &None
        } {
            Some(slot) => Ok(slot),
            None => Err(CommandError::NoSuchObject(self.kind)),
        }
    }

    fn slot_mut(&mut self, id: Id) -> Result<&mut Slot<T>> {
        let position = self.position(id);
        self.slots
            .get_mut(position)
            .and_then(Option::as_mut)
            .ok_or(CommandError::NoSuchObject(self.kind))
    }

    /// Adds an object, unless its card already has `limit` of them.
    pub fn insert(&mut self, card: CardId, limit: u32, value: T) -> Result<Id> {
        let owner = card.0 as usize;
        if self.per_card.len() <= owner {
            self.per_card.resize(owner + 1, 0);
        }
        let reusable = self.free.len() > self.rest.unwrap_or(0);
        let exhausted = !reusable && self.first as usize + self.slots.len() >= NUMBERS - 1;
        if self.per_card[owner] >= limit || exhausted {
            return Err(CommandError::LimitExceeded(self.kind));
        }
        self.per_card[owner] += 1;
        let reused = match self.rest {
            None => self.free.pop_back(),
            Some(_) => self.free.pop_front_if(|_| reusable),
        };
        let position = reused.unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[position] = Some(Slot {
            card,
            users: 0,
            value,
        });
        Ok(Id::from(self.first + position as u32))
    }

    /// Chooses the next object's number: any in an empty table, else a free one near those in use.
    pub fn set_next(&mut self, id: Id) -> Result<()> {
        require(
            (2..NUMBERS - 1).contains(&(id.into() as usize)),
            "object number",
        )?;
        if self.free.len() == self.slots.len() {
            self.first = id.into();
            self.slots.clear();
            self.free.clear();
        }
        let (position, len) = (self.position(id), self.slots.len());
        require(
            position < len + MAX_GAP && self.slot(id).is_err(),
            "object number",
        )?;
        self.slots.resize_with(len.max(position + 1), || None);
        self.free.retain(|&free| free != position);
        self.free.extend((len..position).chain([position]));
        Ok(())
    }

    /// Removes an object that nothing holds.
    pub fn remove(&mut self, id: Id) -> Result<T> {
        self.slot(id)?;
        let position = self.position(id);
        let slot = self.slots[position]
            .take_if(|slot| slot.users == 0)
            .ok_or(CommandError::Busy(self.kind))?;
        self.free.push_back(position);
        self.per_card[slot.card.0 as usize] -= 1;
        Ok(slot.value)
    }

    pub fn get(&self, id: Id) -> Result<&T> {
        Ok(&self.slot(id)?.value)
    }

    pub fn get_mut(&mut self, id: Id) -> Result<&mut T> {
        Ok(&mut self.slot_mut(id)?.value)
    }

    /// The object, if it belongs to `card`.
    pub fn on(&self, card: CardId, id: Id) -> Result<&T> {
        match self.slot(id) {
            Ok(slot) if slot.card.0 == card.0 => Ok(&slot.value),
            _ => Err(CommandError::NoSuchObject(self.kind)),
        }
    }

    pub fn card(&self, id: Id) -> Result<CardId> {
        Ok(self.slot(id)?.card)
    }

    /// Counts one more user of an object, or one fewer.
    pub fn count_user(&mut self, id: Id, change: i32) {
        if let Ok(slot) = self.slot_mut(id) {
            slot.users = slot.users.saturating_add_signed(change);
        }
    }

    /// The numbers of the objects that pass a test.
    pub fn select(&self, test: impl Fn(&T) -> bool) -> Vec<Id> {
        (self.first..)
            .zip(&self.slots)
            .filter(|(_, slot)| slot.as_ref().is_some_and(|slot| test(&slot.value)))
            .map(|(number, _)| Id::from(number))
            .collect()
    }
}

/// For numbers that the card itself holds. Numbers from software go through `get` or `on`.
impl<Id: Copy + From<u32> + Into<u32>, T> Index<Id> for Table<Id, T> {
    type Output = T;

    fn index(&self, id: Id) -> &T {
        match &self.slots.as_slice()[self.position(id)] {
            Some(slot) => &slot.value,
            None => unreachable!("a {} went while the card held its number", self.kind),
        }
    }
}

impl<Id: Copy + From<u32> + Into<u32>, T> IndexMut<Id> for Table<Id, T> {
    fn index_mut(&mut self, id: Id) -> &mut T {
        let position = self.position(id);
        match &mut self.slots.as_mut_slice()[position] {
            Some(slot) => &mut slot.value,
            None => unreachable!("a {} went while the card held its number", self.kind),
        }
    }
}
