//! Tables whose keys are handed out as the kernel's are: lowest free number first.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

#[derive(Debug)]
pub(super) struct Table<T> {
    slots: Vec<Option<T>>,
    free: BTreeSet<u32>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            free: BTreeSet::new(),
        }
    }
}

impl<T> Table<T> {
    /// The number that the next entry will get.
    pub fn next_number(&self) -> u32 {
        self.free
            .first()
            .copied()
            .unwrap_or(self.slots.len() as u32)
    }

    pub fn insert(&mut self, value: T) -> u32 {
        let number = self.next_number();
        match self.free.pop_first() {
            Some(_) => self.slots[number as usize] = Some(value),
            None => self.slots.push(Some(value)),
        }
        number
    }

    pub fn remove(&mut self, number: u32) -> Option<T> {
        let value = self.slots.get_mut(number as usize)?.take()?;
        self.free.insert(number);
        Some(value)
    }

    pub fn get(&self, number: u32) -> Option<&T> {
        self.slots.get(number as usize)?.as_ref()
    }

    pub fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.slots.get_mut(number as usize)?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..)
            .zip(&self.slots)
            .filter_map(|(number, slot)| Some((number, slot.as_ref()?)))
    }

    /// The numbers of the entries that `wanted` picks, for a caller that goes on to change the table.
    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<u32> {
        self.iter()
            .filter(|(_, value)| wanted(value))
            .map(|(number, _)| number)
            .collect()
    }
}

impl<T> Index<u32> for Table<T> {
    type Output = T;

    fn index(&self, number: u32) -> &T {
        self.get(number).expect("the number was looked up before")
    }
}

impl<T> IndexMut<u32> for Table<T> {
    fn index_mut(&mut self, number: u32) -> &mut T {
        self.get_mut(number)
            .expect("the number was looked up before")
    }
}
