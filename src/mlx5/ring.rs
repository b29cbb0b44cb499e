//! An array that is indexed by a free-running counter.

use std::ptr::NonNull;

/// Points to a power of two of `T`s. An index is masked, so none is out of bounds.
pub(crate) struct Ring<T> {
    first: NonNull<T>,
    mask: usize,
}

impl<T> Clone for Ring<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ring<T> {}

impl<T> PartialEq for Ring<T> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.first == other.first
    }
}

impl<T> Ring<T> {
    /// A `len` of zero is for a queue that a QP lacks. Nothing is ever posted to one.
    ///
    /// # Safety
    /// `first` begins `len` entries, which stay allocated while the result or a copy is used.
    pub(crate) unsafe fn new(first: NonNull<T>, len: usize) -> Self {
        assert!(len == 0 || len.is_power_of_two() && first.is_aligned());
        Self {
            first: if len == 0 { NonNull::dangling() } else { first },
            mask: len.saturating_sub(1),
        }
    }

    /// # Safety
    /// `entries` is not empty, and outlives every use of the result or a copy.
    pub(crate) unsafe fn over(entries: &[T]) -> Self {
        // SAFETY: a slice is that many entries, and the caller keeps it.
        unsafe { Self::new(NonNull::from(entries).cast(), entries.len()) }
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        self.mask + 1
    }

    /// The position in the array that `index` stands for.
    #[inline]
    pub(crate) fn position(self, index: usize) -> usize {
        index & self.mask
    }

    #[inline]
    pub(crate) fn at(self, index: usize) -> NonNull<T> {
        debug_assert_ne!(self.first, NonNull::dangling(), "the ring has no entries");
        // SAFETY: a position is below the length that `new` was given.
        unsafe { self.first.add(self.position(index)) }
    }

    /// `count` entries from `index` on, or a lap if that is fewer: those before the array's end, and
    /// those after its start. A loop over each part needs no mask.
    ///
    /// # Safety
    /// As for `get`.
    #[inline]
    pub(crate) unsafe fn stretch<'a>(self, index: usize, count: usize) -> [&'a [T]; 2] {
        // SAFETY: those are the entries that `new` was given, and nobody has one exclusively.
        let all = unsafe { NonNull::slice_from_raw_parts(self.first, self.len()).as_ref() };
        let (wrapped, ahead) = all.split_at(self.position(index));
        let before_end = count.min(ahead.len());
        let after_start = (count - before_end).min(wrapped.len());
        [&ahead[..before_end], &wrapped[..after_start]]
    }

    /// # Safety
    /// The entries are only ever shared, as slots are, and outlive `'a`.
    #[inline]
    pub(crate) unsafe fn get<'a>(self, index: usize) -> &'a T {
        // SAFETY: the entry is in bounds, and nobody has it exclusively.
        unsafe { self.at(index).as_ref() }
    }
}
