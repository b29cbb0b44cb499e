//! How the entries of an SRQ or a tag list, which finish in any order, get back to their poster.

use crate::mlx5::ring::Ring;
use crate::mlx5::shim::{AtomicU32, AtomicU64, Ordering};
use crate::mlx5::slot::vacant_slots;

/// The numbers of free entries, from one poller to the poster. It has room for all of them.
#[repr(C, align(64))]
pub(crate) struct ReturnRing {
    /// Only the poller stores to this.
    returned: AtomicU64,
    entries: Ring<AtomicU32>,
    _storage: Box<[AtomicU32]>,
    taken: PostersLine,
}

/// Only the poster stores to this, so it has a cache line of its own.
#[repr(align(64))]
struct PostersLine(AtomicU64);

// SAFETY: `entries` points into `_storage`, and everything is atomic.
unsafe impl Send for ReturnRing {}
// SAFETY: everything that changes is atomic.
unsafe impl Sync for ReturnRing {}

impl ReturnRing {
    /// For a queue of `entries`, of which `free` are in the ring from the start.
    pub(crate) fn new(entries: u32, free: impl IntoIterator<Item = u32>) -> Self {
        let storage = vacant_slots(entries.next_power_of_two());
        let ring = Self {
            returned: AtomicU64::new(0),
            // SAFETY: the storage is on the heap, and lives as long as `entries`.
            entries: unsafe { Ring::over(&storage) },
            _storage: storage,
            taken: PostersLine(AtomicU64::new(0)),
        };
        free.into_iter().for_each(|entry| ring.give_back(entry));
        ring
    }

    #[inline]
    fn at(&self, count: u64) -> &AtomicU32 {
        // SAFETY: the entries are atomics, in this ring's own storage.
        unsafe { self.entries.get(count as usize) }
    }

    /// Called by the poller, once it has emptied the entry's slot.
    #[inline]
    pub(crate) fn give_back(&self, entry: u32) {
        let returned = self.returned.load(Ordering::Relaxed);
        self.at(returned).store(entry, Ordering::Relaxed);
        // The poller's reads of the slot and the WQE come before the poster's writes.
        self.returned.store(returned + 1, Ordering::Release);
    }

    /// How many entries wait for the poster.
    #[inline]
    pub(crate) fn len(&self) -> u64 {
        self.returned.load(Ordering::Relaxed) - self.taken.0.load(Ordering::Relaxed)
    }

    /// Called by the poster. It takes the oldest entry, unless there is none or `is_ready` says no.
    #[inline]
    pub(crate) fn take_if(&self, is_ready: impl FnOnce(u32) -> bool) -> Option<u32> {
        let taken = self.taken.0.load(Ordering::Relaxed);
        // Pairs with `give_back`.
        if self.returned.load(Ordering::Acquire) == taken {
            return None;
        }
        let entry = Some(self.at(taken).load(Ordering::Relaxed)).filter(|&it| is_ready(it))?;
        self.taken.0.store(taken + 1, Ordering::Relaxed);
        Some(entry)
    }
}
