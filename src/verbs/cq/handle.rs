//! The control path's side of a completion queue: its budget, and the queues that feed it.

mod modify;

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::CqOptions;
use super::budget::{Budget, Reservation};
use crate::mlx5::completion::Completion;
use crate::mlx5::cq::{CompletionRing, CqLayout, Mark};
use crate::mlx5::cqe::Cqe;
use crate::mlx5::user_index::{PollerKey, UserIndex};
use crate::os::lock;
use crate::os::mapping::RingMemory;
use crate::types::{CqNumber, Error, Result};
use crate::uverbs_ioctl::{Channel, CqRequest, CreatedCq, Handle, UserHandle, kind};
use crate::verbs::Device;
use crate::verbs::departures::Departures;
use crate::verbs::queue_memory::QueueMemory;

/// A queue pair or shared receive queue that completes on a CQ.
pub(crate) trait Member: Send + Sync {
    /// Makes the card let go of the queue for good, if the kernel can.
    fn stop(&self);

    fn is_stopped(&self) -> bool;

    /// Nobody will poll the CQ with that key again.
    fn lose_poller(&self, _cq: PollerKey) {}

    /// Fails the requests that would have completed on the CQ with that key.
    ///
    /// # Safety
    /// The caller is that CQ's poller, and no CQE there names the member, which has stopped.
    /// `cq_is_still` says that the CQ has failed and that the same holds for all of its members.
    unsafe fn abandon(&self, cq: PollerKey, cq_is_still: bool, out: &mut VecDeque<Completion>);
}

/// Whose CQEs a CQ gets.
pub(super) enum Serves {
    /// Any queues that its budget has room for.
    Queues,
    /// One frame queue, which has sized the ring and reads it by itself. Nobody else gets a handle.
    FrameQueue { entries: u32, compression: bool },
}

/// What is left of a queue that the card has let go of, and that CQEs before the mark may name.
struct Parked {
    mark: Mark,
    /// The most that there can be of those CQEs.
    cqes: u32,
    remains: Remains,
}

enum Remains {
    Gone {
        _kept: Arc<dyn Send + Sync>,
    },
    /// A QP that lives on after a reset, and the place after the last receive that it took before.
    Reset(Arc<QueueMemory>, Mark),
}

#[derive(Default)]
struct Members {
    /// In order, so that a failure stops them alike in every run.
    live: BTreeMap<UserIndex, Weak<dyn Member>>,
    parked: VecDeque<Parked>,
    /// The sum of their `cqes`.
    parked_cqes: u64,
    departures: Vec<Weak<Departures>>,
}

impl Members {
    /// The most CQEs of dropped queues that can be waiting.
    fn left_behind(&self, layout: &CqLayout) -> u32 {
        let last_mark = self.parked.back().map(|parked| parked.mark);
        let unpolled = last_mark.map_or(0, |mark| layout.unpolled_before(mark));
        self.parked_cqes.min(unpolled.into()) as u32
    }
}

/// The ring that the card writes to. A resize replaces it.
struct CurrentRing {
    memory: ManuallyDrop<Arc<RingMemory>>,
    layout: CqLayout,
}

struct Shared {
    kernel: CreatedCq,
    channel: Channel,
    /// Apart from the ring, which it outlives.
    record: ManuallyDrop<RingMemory>,
    /// Whoever needs `members` too locks that first.
    ring: Mutex<CurrentRing>,
    key: PollerKey,
    budget: Budget,
    /// Once its `CompletionQueue` has been dropped, the control path polls, and discards.
    orphaned_poller: Mutex<Option<CompletionRing>>,
    members: Mutex<Members>,
    has_stopped_member: AtomicBool,
    device: Device,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.kernel.object.destroy().is_ok() {
            // SAFETY: the card has let go, and the fields are not used again.
            unsafe {
                ManuallyDrop::drop(&mut lock(&self.ring).memory);
                ManuallyDrop::drop(&mut self.record);
            }
        }
    }
}

/// Names a completion queue, for creating queues on it from any thread. It cannot poll.
#[derive(Clone)]
pub struct CqHandle(Arc<Shared>);

impl CqHandle {
    /// The size of ring that has at least that capacity.
    fn entries_for(operation: &'static str, device: &Device, capacity: u32) -> Result<u32> {
        let of_card = device.capabilities().max_cq_entries.saturating_add(1);
        let largest = 1 << of_card.min(CqLayout::MAX_ENTRIES).ilog2();
        Error::check_limit(
            operation,
            "capacity",
            capacity,
            Budget::capacity_of(largest),
        )?;
        Ok(Budget::entries_for(capacity))
    }

    fn ring(&self) -> MutexGuard<'_, CurrentRing> {
        lock(&self.0.ring)
    }

    pub(super) fn create(
        device: &Device,
        options: &CqOptions,
        serves: Serves,
    ) -> Result<(Self, CompletionRing)> {
        const OPERATION: &str = "create a CQ";
        let context = device.context();
        let entries = Self::entries_for(OPERATION, device, options.capacity)?;
        let (entries, compression) = match serves {
            Serves::Queues => (entries, false),
            Serves::FrameQueue {
                entries,
                compression,
            } => (entries, compression),
        };
        let stride = options.entry_size as usize;
        let memory = RingMemory::new(OPERATION, entries as usize * stride)?;
        let record = RingMemory::new(OPERATION, 0)?;
        // SAFETY: the memory is that big. The handles keep it for as long as they keep the layout.
        let layout = unsafe { CqLayout::new(memory.at(0), entries, stride, record.record(0), 0) };
        let channel = context.create_channel()?;
        let request = CqRequest {
            ring: memory.at(0).as_ptr(),
            record: record.record(0).as_ptr(),
            entries,
            cqe_size: stride as u32,
            compression,
            uar_page_id: device.registers().plain().1,
            vector: options.vector,
            channel: Some(&channel),
            user_handle: UserHandle::unique(),
        };
        // SAFETY: the memory is freed only after the CQ is destroyed.
        let kernel = unsafe { context.create_cq(&request) }?;
        let (key, queues) = device.user_indices().new_poller();
        let shared = Shared {
            kernel,
            channel,
            record: ManuallyDrop::new(record),
            ring: Mutex::new(CurrentRing {
                memory: ManuallyDrop::new(Arc::new(memory)),
                layout,
            }),
            key,
            budget: Budget::new(entries),
            orphaned_poller: Mutex::new(None),
            members: Mutex::default(),
            has_stopped_member: AtomicBool::new(false),
            device: device.clone(),
        };
        // SAFETY: the poller keeps this handle, and so the memory and the table.
        Ok((Self(Arc::new(shared)), unsafe {
            CompletionRing::new(layout, key, queues)
        }))
    }

    /// The card's number for it, as in [`AsyncEvent::CqError`](crate::AsyncEvent::CqError).
    pub fn number(&self) -> CqNumber {
        self.0.kernel.number
    }

    /// The most that the depths of its queues may add up to. No use of them can then overrun it.
    pub fn capacity(&self) -> u32 {
        self.0.budget.capacity()
    }

    /// The part of the capacity that no queue has taken.
    pub fn unreserved(&self) -> u32 {
        self.free_parked();
        self.0.budget.unreserved()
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
        let members = lock(&self.0.members);
        let left_behind = members.left_behind(&self.ring().layout);
        self.0.budget.reserve(operation, entries, left_behind)
    }

    pub(in crate::verbs) fn admit(&self, index: UserIndex, member: Weak<dyn Member>) {
        lock(&self.0.members).live.insert(index, member);
    }

    pub(in crate::verbs) fn watch_departures(&self, departures: Weak<Departures>) {
        let watched = &mut lock(&self.0.members).departures;
        if watched.len() == watched.capacity() {
            watched.retain(|it| it.strong_count() != 0);
        }
        watched.push(departures);
    }

    pub(super) fn advance_departures(&self) {
        let watched = lock(&self.0.members).departures.clone();
        (watched.iter().filter_map(Weak::upgrade)).for_each(|it| it.advance_all());
    }

    /// Keeps `remains` until the poller has passed every CQE that is in the ring now. If they are a
    /// member's, that leaves, and gives back the room that those CQEs do not take.
    pub(in crate::verbs) fn park(
        &self,
        member: Option<(UserIndex, &Reservation)>,
        remains: Arc<dyn Send + Sync>,
    ) {
        let mut members = lock(&self.0.members);
        let layout = self.ring().layout;
        let mark = layout.mark(members.parked.back().map(|parked| parked.mark));
        let cqes = member.map_or(0, |(index, reservation)| {
            members.live.remove(&index);
            reservation.release().min(layout.unpolled_before(mark))
        });
        members.parked_cqes += u64::from(cqes);
        members.parked.push_back(Parked {
            mark,
            cqes,
            remains: Remains::Gone { _kept: remains },
        });
    }

    /// Has the receives that a QP in RESET took from its SRQ complete as no QP's.
    pub(in crate::verbs) fn disown_receives(&self, memory: &Arc<QueueMemory>) {
        let mut members = lock(&self.0.members);
        let layout = self.ring().layout;
        let is_its = |(cqe, _): &(Cqe, Mark)| {
            cqe.user_index() == memory.user_index() && !cqe.opcode().is_send_side()
        };
        if let Some((_, end)) = layout.unpolled_with_ends().filter(is_its).last() {
            memory.entry().disown_until(self.key(), end);
            let mark = layout.mark(members.parked.back().map(|parked| parked.mark));
            members.parked.push_back(Parked {
                mark,
                cqes: 0,
                remains: Remains::Reset(Arc::clone(memory), end),
            });
        }
    }

    pub(in crate::verbs) fn free_parked(&self) {
        // Each of these may hold a caller's memory, whose drop may come back here, so each is
        // dropped once its lock has been released.
        let discarded = (lock(&self.0.orphaned_poller).as_mut()).map(CompletionRing::take_all);
        drop(discarded);
        loop {
            let mut members = lock(&self.0.members);
            let passed = (members.parked).pop_front_if(|it| self.ring().layout.has_passed(it.mark));
            let Some(passed) = passed else { return };
            members.parked_cqes -= u64::from(passed.cqes);
            if let Remains::Reset(memory, end) = &passed.remains {
                memory.entry().stop_disowning(self.key(), *end);
            }
            drop(members);
        }
    }

    /// Copies of the CQEs that wait to be polled. A poll on another thread may hide those that it takes.
    pub(in crate::verbs) fn unpolled(&self) -> impl Iterator<Item = Cqe> {
        let ring = self.ring();
        // A resize may replace the ring while it is being read.
        let memory = Arc::clone(&ring.memory);
        ring.layout.unpolled().inspect(move |_| _ = &memory)
    }

    pub(in crate::verbs) fn is_empty(&self) -> bool {
        self.ring().layout.is_empty()
    }

    pub(in crate::verbs) fn has_poller(&self) -> bool {
        lock(&self.0.orphaned_poller).is_none()
    }

    pub(super) fn lose_poller(&self, poller: CompletionRing) {
        *lock(&self.0.orphaned_poller) = Some(poller);
        let live: Vec<_> = lock(&self.0.members).live.values().cloned().collect();
        (live.iter().filter_map(Weak::upgrade)).for_each(|member| member.lose_poller(self.key()));
        self.advance_departures();
        self.free_parked();
    }

    pub(in crate::verbs) fn downgrade(&self) -> WeakCq {
        WeakCq(Arc::downgrade(&self.0))
    }

    pub(in crate::verbs) fn note_stopped_member(&self) {
        self.0.has_stopped_member.store(true, Ordering::Release);
        // No CQE will wake a sleeper, who now has requests to take back.
        self.device().context().alarm().raise();
    }

    /// Fails if a fatal event of the device or this CQ has been read. It makes no system call.
    pub(crate) fn known_failure(&self) -> Result<()> {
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
    pub(super) fn stopped_members(
        &self,
        failed: bool,
    ) -> (BTreeMap<UserIndex, Arc<dyn Member>>, bool) {
        if !failed && !self.0.has_stopped_member.load(Ordering::Acquire) {
            return (BTreeMap::new(), false);
        }
        let live = lock(&self.0.members).live.clone();
        let upgrade = |(&index, member): (_, &Weak<_>)| Some((index, member.upgrade()?));
        let mut stopped: BTreeMap<_, Arc<dyn Member>> = live.iter().filter_map(upgrade).collect();
        if failed {
            stopped.values().for_each(|member| member.stop());
        }
        stopped.retain(|_, member| member.is_stopped());
        // A member that is being dropped, or that leaked, may still be running.
        let still = failed && stopped.len() == live.len();
        (stopped, still)
    }
}

/// Names a CQ without keeping it.
pub(crate) struct WeakCq(Weak<Shared>);

impl WeakCq {
    pub(crate) fn upgrade(&self) -> Option<CqHandle> {
        self.0.upgrade().map(CqHandle)
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.0.strong_count() != 0
    }
}

impl PartialEq for WeakCq {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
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
