//! The card's view of memory.
#![allow(unsafe_code)]

use std::ptr::NonNull;

/// Turns the addresses that a card is given into pointers of this process.
///
/// # Safety
///
/// What `resolve` returns must be valid for reads, and for writes when `write` is set, until the
/// [`Network`](super::Network) call that asked for it returns. No Rust reference may cover it then.
pub unsafe trait Memory: Send + Sync {
    /// Returns a nonempty run of at most `len` contiguous bytes that starts at `address`, or `None`
    /// where nothing is pinned. `len` is never 0.
    fn resolve(&self, address: u64, len: usize, write: bool) -> Option<NonNull<[u8]>>;
}

/// Where a ring or the bytes of a memory key lie, in the addresses of the card's [`Memory`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Region {
    /// Contiguous addresses.
    Range {
        /// The first byte.
        address: u64,
        /// The size in bytes.
        len: u64,
    },
    /// A list of pages.
    Pages {
        /// Each page's address. Bits below the page size are ignored.
        pages: Vec<u64>,
        /// The logarithm of the page size in bytes.
        page_shift: u8,
        /// Where in the first page the region starts, in bytes.
        offset: u64,
    },
}
