//! The posting half of a queue pair's own receive queue, which the card takes in order.

use std::ptr::NonNull;

use super::{Backlog, ReceivePoster, ReceiveQueue};
use crate::mlx5::doorbell::DoorbellRecord;
use crate::mlx5::payload::Target;
use crate::mlx5::slot::Occupied;
use crate::mlx5::user_index::{PollerKey, QueueState, SharedState};
use crate::types::refusal::unlikely;
use crate::types::{Refusal, Refused};

/// This type is not nameable outside the crate.
pub struct ReceiveRing {
    /// The receives posted so far. The card sees the low 16 bits.
    head: u32,
    /// The QP has been seen in a state that takes receives, since its last reset.
    is_open: bool,
    queue: ReceiveQueue,
    record: DoorbellRecord,
    state: NonNull<SharedState>,
    poller: PollerKey,
    backlog: NonNull<Backlog>,
}

// SAFETY: the WQEs are written only through `&mut self` (rule 2), and the backlog only by a poller.
unsafe impl Send for ReceiveRing {}
// SAFETY: a shared reference only reads this value and atomics.
unsafe impl Sync for ReceiveRing {}

impl ReceiveRing {
    /// `backlog` is that of `poller`, on which the queue completes.
    ///
    /// # Safety
    /// The parts describe one queue and outlive the ring (rule 1), which is its only poster (rule 2).
    pub(crate) unsafe fn new(
        queue: ReceiveQueue,
        record: DoorbellRecord,
        state: &SharedState,
        (poller, backlog): (PollerKey, &Backlog),
        head: u32,
    ) -> Self {
        Self {
            head,
            is_open: false,
            queue,
            record,
            state: state.into(),
            poller,
            backlog: backlog.into(),
        }
    }

    #[cold]
    fn open(&mut self) -> Result<(), Refusal> {
        // SAFETY: the state outlives the ring (rule 1).
        match unsafe { self.state.as_ref() }.get() {
            _ if self.queue.max_segments == 0 => return Err(Refusal::NoQueue),
            QueueState::Reset => return Err(Refusal::NotReady),
            QueueState::Stopped => return Err(Refusal::Stopped),
            QueueState::Receiving | QueueState::Sending => self.is_open = true,
        }
        Ok(())
    }

    /// Counts the receives that have not been polled. They are the newest, so this can bisect.
    pub(crate) fn outstanding(&self) -> u32 {
        let (mut full, mut most) = (0, self.queue.slots.len() as u32);
        while full < most {
            let age = full + (most - full).div_ceil(2);
            match self.queue.slot(self.head.wrapping_sub(age)).is_vacant() {
                true => most = age - 1,
                false => full = age,
            }
        }
        full
    }

    /// Starts again from entry zero, as the card does after RESET. Nothing is outstanding.
    pub(crate) fn rewind(&mut self) {
        (self.head, self.is_open) = (0, false);
        self.publish();
    }
}

#[allow(private_interfaces)]
impl ReceivePoster for ReceiveRing {
    #[inline]
    fn queue(&self) -> &ReceiveQueue {
        &self.queue
    }

    #[inline]
    fn has_room(&mut self) -> bool {
        self.queue.slot(self.head).is_vacant()
    }

    #[inline(always)]
    fn write<T: Target>(&mut self, id: u64, target: T) -> Result<(), Refused<T>> {
        let refuse = |reason, buffer| Err(unlikely(Refused { reason, buffer }));
        if !self.is_open
            && let Err(reason) = self.open()
        {
            return refuse(reason, target);
        }
        // Read before the slot is, since nothing stays in a register across that load.
        let (queue, head) = (self.queue, self.head);
        if !queue.slot(head).is_vacant() {
            return refuse(Refusal::Full, target);
        }
        if let Err(reason) = queue.check(&target) {
            return refuse(reason, target);
        }
        // SAFETY: the slot is vacant (rule 2), and the target has been checked.
        unsafe { queue.put_target(head, id, target) };
        self.head = head.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    unsafe fn rewrite<'a>(&mut self, entry: u32, request: Occupied<'a>) -> Option<Occupied<'a>> {
        let head = self.head;
        // In a full ring the oldest entry is also the next, so its WQE and its slot stay as they are.
        if self.queue.slots.position((entry ^ head) as usize) != 0 {
            if !self.has_room() {
                return unlikely(Some(request));
            }
            // SAFETY: the head's slot is vacant (rule 2).
            unsafe { self.queue.move_receive(entry, request, head) };
        }
        self.head = head.wrapping_add(1);
        None
    }

    #[inline]
    fn publish(&mut self) {
        self.record.publish(self.head);
    }

    #[inline]
    fn backlog(&mut self, poller: PollerKey) -> Option<NonNull<Backlog>> {
        (poller == self.poller).then_some(self.backlog)
    }
}
