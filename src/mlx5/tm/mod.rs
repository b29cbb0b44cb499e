//! The card's tag list, and the command queue that edits it.

mod entries;
mod header;
mod list;

pub(crate) use entries::{TagEntries, failed_operation, finished_operation};
pub use header::{BadTagHeader, RendezvousHeader, TagHeader, TagOpcode};
pub(crate) use list::TagListRing;
pub use list::{ListOptions, TagHandle};

/// A number of unexpected messages, modulo 2^16 as the card counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct UnexpectedCount(u16);

impl UnexpectedCount {
    /// A count of `value`.
    #[inline]
    pub const fn new(value: u16) -> Self {
        Self(value)
    }

    /// The count as a number.
    #[inline]
    pub const fn get(self) -> u16 {
        self.0
    }

    /// The count after one more message.
    #[inline]
    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }
}
