//! Resizing a completion queue, and moderating its events.

use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::time::Duration;

use super::{CqHandle, CurrentRing, Remains};
use crate::os::lock;
use crate::os::mapping::RingMemory;
use crate::types::{Error, Result};
use crate::verbs::cq::CompletionQueue;
use crate::verbs::waiting::until;

/// The card writes the marker before it answers the command, so this is only a bound.
const MARKER_TIMEOUT: Duration = Duration::from_secs(5);
/// The card's field has 12 bits.
const MAX_MODERATION_MICROSECONDS: u16 = 0xfff;

impl CompletionQueue {
    /// Gives the queue at least that [`capacity`](CqHandle::capacity), which may be less than before.
    ///
    /// Its queue pairs go on running, and the completions that wait keep their order. It fails, and
    /// changes nothing, if the new capacity is less than its queues' depths add up to.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        const OPERATION: &str = "resize a CQ";
        let Self {
            ring: poller,
            handle,
        } = self;
        let (shared, device) = (&*handle.0, handle.device());
        device.context().check_not_forked(OPERATION)?;
        let entries = CqHandle::entries_for(OPERATION, device, capacity)?;
        handle.known_failure()?;
        handle.free_parked();
        let (mut members, mut current) = (lock(&shared.members), handle.ring());
        if entries == current.layout.entries() {
            return Ok(());
        }
        let left_behind = members.left_behind(&current.layout);
        shared.budget.check_ring(OPERATION, entries, left_behind)?;
        let stride = current.layout.stride();
        let memory = RingMemory::new(OPERATION, entries as usize * stride)?;
        // SAFETY: the memory is that big, and becomes the current ring once the card has it. `&mut self`
        // keeps polls out, and the lock every other reader.
        let (layout, moved) = unsafe {
            let layout = current.layout.successor(memory.at(0), entries);
            (shared.kernel).resize(memory.at(0).as_ptr(), entries, stride as u16)?;
            let moved = until(device, OPERATION, MARKER_TIMEOUT, || {
                Ok(poller.move_cqes(&layout))
            });
            poller.turn_to(layout);
            (layout, moved)
        };
        for parked in &mut members.parked {
            parked.mark = parked.mark.after_resize();
            if let Remains::Reset(memory, end) = &mut parked.remains {
                *end = end.after_resize();
                memory.entry().disown_until(shared.key, *end);
            }
        }
        shared.budget.set_entries(entries);
        let memory = ManuallyDrop::new(Arc::new(memory));
        let old = mem::replace(&mut *current, CurrentRing { memory, layout });
        // Without the marker the card may still write to the old ring, which then leaks.
        moved.map(|()| drop(ManuallyDrop::into_inner(old.memory)))
    }
}

impl CqHandle {
    /// Holds back the event of an armed queue until it has `count` new completions, or until `period`
    /// has passed since the first. A sleeper then wakes less often. Polls see no delay.
    ///
    /// The period is rounded up to whole microseconds, and is at most 4,095 of them. A zero in either
    /// turns moderation off, as it is on a new queue.
    #[doc(alias = "ibv_modify_cq")]
    pub fn moderate(&self, count: u16, period: Duration) -> Result<()> {
        let microseconds = u64::try_from(period.as_nanos().div_ceil(1000)).unwrap_or(u64::MAX);
        Error::check_limit(
            "moderate a CQ",
            "the period in microseconds",
            microseconds,
            MAX_MODERATION_MICROSECONDS,
        )?;
        self.0.kernel.moderate(count, microseconds as u16)
    }
}
