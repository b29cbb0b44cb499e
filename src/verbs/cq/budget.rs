//! Sharing out a CQ's entries, so that no use of its queues can overrun it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::mlx5::shim::POLL_BATCH;
use crate::mlx5::wqe::SendGeometry;
use crate::types::{Error, Result};

/// A slot comes free before its CQE is published, and the kernel keeps one entry back.
const UNUSABLE: u32 = POLL_BATCH + 1;

/// The most CQEs that a queue of that depth can have waiting: one that is deep enough may have a spare place.
fn places(depth: u32) -> u32 {
    depth + u32::from(depth >= SendGeometry::SPARE_DEPTH)
}

/// The most places that queues can have whose depths add up to `depths`.
fn most_places(depths: u32) -> u32 {
    depths + depths / SendGeometry::SPARE_DEPTH
}

/// The sums over a CQ's live queues.
#[derive(Default)]
struct Reserved {
    depths: AtomicU32,
    places: AtomicU32,
}

pub(super) struct Budget {
    entries: AtomicU32,
    reserved: Arc<Reserved>,
}

impl Budget {
    /// The size of ring that has at least that capacity.
    pub(super) fn entries_for(capacity: u32) -> u32 {
        (most_places(capacity) + UNUSABLE).next_power_of_two()
    }

    pub(super) fn capacity_of(entries: u32) -> u32 {
        let usable = entries.saturating_sub(UNUSABLE);
        usable - (usable + 1) / (SendGeometry::SPARE_DEPTH + 1)
    }

    pub(super) fn new(entries: u32) -> Self {
        Self {
            entries: entries.into(),
            reserved: Arc::default(),
        }
    }

    pub(super) fn capacity(&self) -> u32 {
        Self::capacity_of(self.entries.load(Ordering::Relaxed))
    }

    pub(super) fn unreserved(&self) -> u32 {
        (self.capacity()).saturating_sub(self.reserved.depths.load(Ordering::Relaxed))
    }

    /// Checks that a ring of `entries` has room for the live queues, beside `left_behind` CQEs.
    pub(super) fn check_ring(
        &self,
        operation: &'static str,
        entries: u32,
        left_behind: u32,
    ) -> Result<()> {
        let depths = self.reserved.depths.load(Ordering::Relaxed);
        if depths > Self::capacity_of(entries) {
            let reason = format!("is below the {depths} that its queues' depths add up to");
            return Err(Error::invalid(operation, "capacity", reason));
        }
        self.check_places(operation, entries, left_behind)
    }

    fn check_places(&self, operation: &'static str, entries: u32, more: u32) -> Result<()> {
        if self.reserved.places.load(Ordering::Relaxed) + more + UNUSABLE > entries {
            let reason =
                "is taken up by the completions of dropped queues: poll it, then try again";
            return Err(Error::invalid(operation, "the CQ", reason));
        }
        Ok(())
    }

    /// Callers take turns with those of `reserve`.
    pub(super) fn set_entries(&self, entries: u32) {
        self.entries.store(entries, Ordering::Relaxed);
    }

    /// Takes room for a queue of that depth, beside `left_behind` CQEs of queues that are gone.
    /// Callers take turns.
    pub(super) fn reserve(
        &self,
        operation: &'static str,
        depth: u32,
        left_behind: u32,
    ) -> Result<Reservation> {
        let total = u64::from(self.reserved.depths.load(Ordering::Relaxed)) + u64::from(depth);
        let field = match left_behind {
            0 => "the CQ capacity that its queues' depths need",
            _ => {
                "the CQ capacity that its queues' depths need (poll it, in case dropped ones hold some)"
            }
        };
        Error::check_limit(operation, field, total, self.capacity())?;
        let entries = self.entries.load(Ordering::Relaxed);
        self.check_places(operation, entries, places(depth) + left_behind)?;
        self.reserved.depths.fetch_add(depth, Ordering::Relaxed);
        self.reserved
            .places
            .fetch_add(places(depth), Ordering::Relaxed);
        Ok(Reservation {
            reserved: Arc::clone(&self.reserved),
            depth: depth.into(),
        })
    }
}

/// Room in a CQ for one queue's completions.
pub(crate) struct Reservation {
    reserved: Arc<Reserved>,
    depth: AtomicU32,
}

impl Reservation {
    /// Gives the room back, and returns the most CQEs that the queue can have left there.
    pub(super) fn release(&self) -> u32 {
        let depth = self.depth.swap(0, Ordering::Relaxed);
        self.reserved.depths.fetch_sub(depth, Ordering::Relaxed);
        self.reserved
            .places
            .fetch_sub(places(depth), Ordering::Relaxed);
        places(depth)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_has_the_capacity_that_it_was_sized_for() {
        for capacity in 0..20_000 {
            let entries = Budget::entries_for(capacity);
            let granted = Budget::capacity_of(entries);
            assert!(granted >= capacity, "{capacity}");
            assert!(most_places(granted) + UNUSABLE <= entries);
            assert_eq!(Budget::entries_for(granted), entries);
        }
    }
}
