//! The control path's side of a completion queue: its budget, and the queues that feed it.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::CqOptions;
use crate::mlx5::completion::Completion;
use crate::mlx5::completion_ring::{CompletionLayout, CompletionRing, Mark};
use crate::mlx5::route::{PollerKey, RouteIndex};
use crate::mlx5::shim::POLL_BATCH;
use crate::os::lock;
use crate::os::mapping::RingMemory;
use crate::types::{CqNumber, Error, QpNumber, Result};
use crate::uverbs_ioctl::{Channel, CqRequest, CreatedCq, Handle, UserHandle, kind};
use crate::verbs::Device;
use crate::verbs::queue_memory::QueueMemory;

/// A slot comes free before its CQE is published, and the kernel keeps one entry back.
const RESERVE: u32 = POLL_BATCH + 1;

/// A queue pair or shared receive queue that completes on a CQ.
pub(crate) trait Member: Send + Sync {
    /// Makes the card let go of the queue for good, if the kernel can.
    fn stop(&self);

    fn is_stopped(&self) -> bool;

    /// Fails the requests that would have completed on the CQ with that key.
    ///
    /// # Safety
    /// The caller is that CQ's poller, and has taken every CQE since the member stopped.
    /// `cq_is_still` says that the CQ has failed and that the same holds for all of its members.
    unsafe fn abandon(&self, cq: PollerKey, cq_is_still: bool, out: &mut VecDeque<Completion>);
}

/// Room in a CQ for one queue's completions.
pub(crate) struct Reservation {
    reserved: Arc<AtomicU32>,
    entries: u32,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.reserved.fetch_sub(self.entries, Ordering::Relaxed);
    }
}

#[derive(Default)]
struct Members {
    /// By user index, so that a failure stops them in the same order in every run.
    live: BTreeMap<u32, Weak<dyn Member>>,
    /// Destroyed queues that CQEs before the mark may still name.
    parked: VecDeque<(Mark, Arc<QueueMemory>)>,
    poller_is_gone: bool,
}

struct Shared {
    kernel: CreatedCq,
    channel: Channel,
    memory: ManuallyDrop<RingMemory>,
    layout: CompletionLayout,
    key: PollerKey,
    capacity: u32,
    reserved: Arc<AtomicU32>,
    members: Mutex<Members>,
    has_stopped_member: AtomicBool,
    device: Device,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.kernel.object.destroy().is_ok() {
            // SAFETY: the card has let go, and the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.memory) }
        }
    }
}

/// Names a completion queue, for creating queues on it from any thread. It cannot poll.
#[derive(Clone)]
pub struct CqHandle(Arc<Shared>);

impl CqHandle {
    pub(super) fn create(device: &Device, options: &CqOptions) -> Result<(Self, CompletionRing)> {
        const OPERATION: &str = "create a CQ";
        let context = device.context();
        let of_card = device.capabilities().max_cq_entries.saturating_add(1);
        let largest = 1 << of_card.min(CompletionLayout::MAX_ENTRIES).ilog2();
        Error::check_limit(
            OPERATION,
            "capacity",
            options.capacity,
            u32::saturating_sub(largest, RESERVE),
        )?;
        let entries = (options.capacity + RESERVE).next_power_of_two();
        let stride = options.entry_size as usize;
        let memory = RingMemory::new(OPERATION, entries as usize * stride)?;
        // SAFETY: the memory is that big, and lives as long as any handle.
        let layout =
            unsafe { CompletionLayout::new(memory.at(0), entries, stride, memory.record(0), 0) };
        let channel = context.create_channel()?;
        let request = CqRequest {
            ring: memory.at(0).as_ptr(),
            record: memory.record(0).as_ptr(),
            entries,
            cqe_size: stride as u32,
            uar_page_id: device.registers().plain().1,
            vector: options.vector,
            channel: Some(&channel),
            user_handle: UserHandle::unique(),
        };
        // SAFETY: the memory is freed only after the CQ is destroyed.
        let kernel = unsafe { context.create_cq(&request) }?;
        let (key, routes) = device.routes().new_poller();
        let shared = Shared {
            kernel,
            channel,
            memory: ManuallyDrop::new(memory),
            layout,
            key,
            capacity: entries - RESERVE,
            reserved: Arc::default(),
            members: Mutex::default(),
            has_stopped_member: AtomicBool::new(false),
            device: device.clone(),
        };
        // SAFETY: the poller keeps this handle, and so the memory and the table.
        Ok((Self(Arc::new(shared)), unsafe {
            CompletionRing::new(layout, key, routes)
        }))
    }

    /// The card's number for it, as in [`AsyncEvent::CqError`](crate::AsyncEvent::CqError).
    pub fn number(&self) -> CqNumber {
        self.0.kernel.number
    }

    /// The most that the depths of its queues may add up to. No use of them can then overrun it.
    pub fn capacity(&self) -> u32 {
        self.0.capacity
    }

    /// The part of the capacity that no queue has taken.
    pub fn unreserved(&self) -> u32 {
        self.free_parked();
        self.capacity() - self.0.reserved.load(Ordering::Relaxed)
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn key(&self) -> PollerKey {
        self.0.key
    }

    pub(crate) fn kernel_handle(&self) -> Handle<kind::Cq> {
        self.0.kernel.object.handle()
    }

    pub(super) fn channel(&self) -> &Channel {
        &self.0.channel
    }

    /// Budgets room for a new queue of `device`.
    pub(in crate::verbs) fn reserve(
        &self,
        operation: &'static str,
        device: &Device,
        entries: u32,
    ) -> Result<Reservation> {
        self.free_parked();
        self.reserve_now(operation, device, entries)
    }

    /// As `reserve`, but frees nothing first, so the caller may hold a lock.
    pub(in crate::verbs) fn reserve_now(
        &self,
        operation: &'static str,
        device: &Device,
        entries: u32,
    ) -> Result<Reservation> {
        if device != self.device() {
            return Err(Error::invalid(
                operation,
                "the CQ",
                "belongs to another open device",
            ));
        }
        self.known_failure()?;
        // The queues that wrote those CQEs may have given their room back already.
        if lock(&self.0.members).poller_is_gone && !self.0.layout.has_passed(self.0.layout.mark()) {
            return Err(Error::invalid(
                operation,
                "the CQ",
                "holds completions that nobody can poll, because its `CompletionQueue` was dropped",
            ));
        }
        let reserved = &self.0.reserved;
        let fits = |taken: u32| {
            taken
                .checked_add(entries)
                .filter(|&total| total <= self.capacity())
        };
        match reserved.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fits) {
            Ok(_) => Ok(Reservation {
                reserved: Arc::clone(reserved),
                entries,
            }),
            Err(taken) => Err(Error::OverLimit {
                operation,
                field: "the CQ capacity that its queues' depths need",
                asked: u64::from(taken) + u64::from(entries),
                limit: self.capacity().into(),
            }),
        }
    }

    pub(in crate::verbs) fn admit(&self, route: RouteIndex, member: Weak<dyn Member>) {
        lock(&self.0.members).live.insert(route.0, member);
    }

    /// Keeps a destroyed queue's memory until the poller has passed its last CQE.
    pub(in crate::verbs) fn park(&self, memory: &Arc<QueueMemory>) {
        let mut members = lock(&self.0.members);
        members.live.remove(&memory.route_index().0);
        members
            .parked
            .push_back((self.0.layout.mark(), Arc::clone(memory)));
        drop(members);
        self.free_parked();
    }

    pub(in crate::verbs) fn free_parked(&self) {
        loop {
            let mut members = lock(&self.0.members);
            let gone = members.poller_is_gone;
            let passed = members
                .parked
                .pop_front_if(|(mark, _)| gone || self.0.layout.has_passed(*mark));
            // Its requests may hold a caller's memory, whose drop may come back here.
            drop(members);
            if passed.is_none() {
                return;
            }
        }
    }

    pub(in crate::verbs) fn holds_send(&self, queue_pair: QpNumber, block: u16) -> bool {
        self.0.layout.holds_send(queue_pair, block)
    }

    pub(super) fn lose_poller(&self) {
        lock(&self.0.members).poller_is_gone = true;
        self.free_parked();
    }

    pub(in crate::verbs) fn note_stopped_member(&self) {
        self.0.has_stopped_member.store(true, Ordering::Release);
    }

    /// Fails if a fatal event of the device or this CQ has been read. It makes no system call.
    pub(in crate::verbs) fn known_failure(&self) -> Result<()> {
        if self.device().context().has_failed() {
            return Err(Error::DeviceRemoved {
                operation: "use a CQ",
            });
        }
        if self.0.kernel.object.has_failed() {
            Err(Error::CqFailed(self.number()))
        } else {
            Ok(())
        }
    }

    /// The members that have stopped, after trying to stop them all if the CQ has failed, and
    /// whether that worked for every one.
    pub(super) fn stopped_members(&self, failed: bool) -> (Vec<Arc<dyn Member>>, bool) {
        if !failed && !self.0.has_stopped_member.load(Ordering::Acquire) {
            return (Vec::new(), false);
        }
        let live: Vec<_> = lock(&self.0.members).live.values().cloned().collect();
        let mut stopped: Vec<_> = live.iter().filter_map(Weak::upgrade).collect();
        if failed {
            stopped.iter().for_each(|member| member.stop());
        }
        stopped.retain(|member| member.is_stopped());
        // A member that is being dropped, or that leaked, may still be running.
        let still = failed && stopped.len() == live.len();
        (stopped, still)
    }
}

impl PartialEq for CqHandle {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for CqHandle {}

impl fmt::Debug for CqHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CqHandle")
            .field("number", &self.number())
            .field("capacity", &self.capacity())
            .finish()
    }
}
