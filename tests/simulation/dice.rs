//! The seed's choices.

use std::ops::Range;

/// SplitMix64, so that a seed means the same with every version of every crate.
pub struct Dice(pub u64);

impl Dice {
    pub fn roll(&mut self, range: Range<usize>) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        range.start + (mixed ^ mixed >> 31) as usize % range.len()
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.roll(0..odds) == 0
    }

    pub fn of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.roll(0..choices.len())]
    }

    /// The index of one of the items that `fits`.
    pub fn find<T>(&mut self, items: &[T], fits: impl Fn(&T) -> bool) -> Option<usize> {
        let fitting: Vec<_> = (0..items.len()).filter(|&at| fits(&items[at])).collect();
        (!fitting.is_empty()).then(|| self.of(&fitting))
    }
}
