//! Everything of a shared receive queue that the card or a poller can reach.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering, fence};
use std::sync::{Arc, Mutex, Weak};

use crate::mlx5::doorbell::DoorbellRecord;
use crate::mlx5::ring::Ring;
use crate::mlx5::rq::{ReceiveQueue, SharedReceiveRing, SrqFeeds};
use crate::mlx5::shim::CQS_PER_SRQ;
use crate::mlx5::slot::{Slot, vacant_slots};
use crate::mlx5::tm::TagEntries;
use crate::mlx5::user_index::{Mode, PollerKey, ReceiveKind, ReceiveView};
use crate::mlx5::wqe::ReceiveGeometry;
use crate::os::lock;
use crate::os::mapping::RingMemory;
use crate::types::{Error, Result};
use crate::verbs::Device;
use crate::verbs::cq::{CqHandle, Reservation, WeakCq};

pub(super) struct SrqMemory {
    pub(super) ring: RingMemory,
    pub(super) geometry: ReceiveGeometry,
    pub(super) depth: u32,
    pub(super) tags: Option<TagEntries>,
    /// Any of its QPs may have the card put small messages in CQEs.
    pub(super) scatter_to_cqe: bool,
    slots: Box<[Slot]>,
    feeds: SrqFeeds,
    /// The CQ that has each of `feeds`, and its tie while any QP needs that.
    ties: Mutex<Vec<(WeakCq, Weak<Feed>)>>,
    /// Its buffers have been given back, so no queue pair may use it again.
    abandoned: AtomicBool,
    /// How many receives that has ended. Their entries never come free.
    pub(super) given_back: AtomicU32,
}

/// A shared receive queue's tie to one CQ, with room there for all of its completions.
pub(crate) struct Feed {
    memory: Arc<SrqMemory>,
    cq: PollerKey,
    index: usize,
    /// The CQ has failed, its members have stopped, and its CQEs have been taken.
    still: AtomicBool,
    _reservation: Reservation,
}

impl SrqMemory {
    pub(super) fn new(
        operation: &'static str,
        depth: u32,
        segments: u32,
        scatter_to_cqe: bool,
        tags: Option<TagEntries>,
    ) -> Result<Arc<Self>> {
        let geometry = ReceiveGeometry::shared(depth, segments);
        Ok(Arc::new(Self {
            ring: RingMemory::new(operation, geometry.bytes())?,
            geometry,
            depth,
            scatter_to_cqe: scatter_to_cqe && tags.is_none(),
            tags,
            slots: vacant_slots(geometry.entries),
            feeds: SrqFeeds::new(depth, geometry.max_segments()),
            ties: Mutex::default(),
            abandoned: AtomicBool::new(false),
            given_back: AtomicU32::new(0),
        }))
    }

    pub(super) fn queue(&self) -> ReceiveQueue {
        // SAFETY: both were made for the geometry, and whatever holds the result keeps them (rule 1).
        unsafe {
            ReceiveQueue::new(
                self.ring.at(0),
                Ring::over(&self.slots),
                self.geometry,
                self.scatter_to_cqe,
            )
        }
    }

    /// # Safety
    /// This is called once (rule 2), before the card knows of the queue. The memory outlives the ring.
    pub(super) unsafe fn posting_ring(&self) -> SharedReceiveRing {
        // SAFETY: the parts are one queue's, which has an entry more than its depth.
        unsafe {
            SharedReceiveRing::new(
                self.queue(),
                DoorbellRecord::new(self.ring.record(0)),
                &self.feeds,
                0,
            )
        }
    }

    /// A CQE for each buffer, and two for each tag: its match and its data.
    pub(super) fn cq_capacity(&self) -> u32 {
        self.depth + 2 * self.tags.as_ref().map_or(0, TagEntries::capacity)
    }

    /// The tie to `cq`, which is made if there is none.
    pub(super) fn feed(
        self: &Arc<Self>,
        operation: &'static str,
        device: &Device,
        cq: &CqHandle,
    ) -> Result<Arc<Feed>> {
        // This may free a parked feed and a caller's memory, so it comes before the lock.
        cq.free_parked();
        if !cq.has_poller() {
            let reason =
                "would keep the SRQ's entries for ever, because its `CompletionQueue` was dropped";
            return Err(Error::invalid(operation, "the receive CQ", reason));
        }
        let mut ties = lock(&self.ties);
        if self.is_abandoned() {
            return Err(Error::invalid(
                operation,
                "the SRQ",
                "has stopped, because its CQs failed",
            ));
        }
        let weak_cq = cq.downgrade();
        let own = ties.iter().position(|(owner, _)| *owner == weak_cq);
        if let Some(feed) = own.and_then(|index| ties[index].1.upgrade()) {
            return Ok(feed);
        }
        // A poller may use its feed at any time, so that passes on only once its CQ is gone.
        let index = (own.or_else(|| ties.iter().position(|(owner, _)| !owner.is_alive())))
            .unwrap_or(ties.len());
        // That CQ's last handle was released, after all that its poller did.
        fence(Ordering::Acquire);
        Error::check_limit(
            operation,
            "the number of CQs that the SRQ feeds",
            index + 1,
            CQS_PER_SRQ,
        )?;
        let feed = Arc::new(Feed {
            _reservation: cq.reserve_now(operation, device, self.cq_capacity())?,
            memory: Arc::clone(self),
            cq: cq.key(),
            index,
            still: AtomicBool::new(false),
        });
        self.feeds.open(index, cq.key());
        let tie = (weak_cq, Arc::downgrade(&feed));
        match ties.get_mut(index) {
            Some(place) => *place = tie,
            None => ties.push(tie),
        }
        Ok(feed)
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.abandoned.load(Ordering::Relaxed)
    }

    /// Notes that a CQ is still. Once all are, nothing can take a buffer, and `give_back` is called.
    pub(super) fn when_still(&self, cq: PollerKey, give_back: impl FnOnce()) {
        let ties = lock(&self.ties);
        let live = || ties.iter().filter_map(|(_, feed)| feed.upgrade());
        // A CQ that only has the sends of one of its QPs must not be given its receives.
        let Some(feed) = live().find(|feed| feed.cq == cq) else {
            return;
        };
        feed.still.store(true, Ordering::Relaxed);
        if live().all(|feed| feed.still.load(Ordering::Relaxed)) {
            self.abandoned.store(true, Ordering::Relaxed);
            give_back();
        }
    }
}

impl Feed {
    /// How this CQ's poller takes the queue's completions.
    pub(in crate::verbs) fn view(&self) -> (Mode, ReceiveView) {
        let feed = self.memory.feeds.open(self.index, self.cq);
        let backlog = NonNull::from(&feed.backlog);
        let (mode, kind) = ReceiveKind::shared(&feed.returns, self.memory.tags.as_ref());
        let queue = self.memory.queue();
        (
            mode,
            ReceiveView {
                queue,
                kind,
                backlog,
                invalidated: None,
            },
        )
    }
}
