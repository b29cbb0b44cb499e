//! Everything of a shared receive queue that the card or a poller can reach.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use crate::mlx5::doorbell::Record;
use crate::mlx5::route::{Mode, PollerKey, ReceiveView};
use crate::mlx5::shared_receive_ring::{Lanes, SharedReceiveRing};
use crate::mlx5::shim::LANES;
use crate::mlx5::slot::{Slot, vacant_slots};
use crate::mlx5::tm::TagEntries;
use crate::mlx5::wqe::ReceiveGeometry;
use crate::os::lock;
use crate::os::mapping::RingMemory;
use crate::types::{Error, Result};
use crate::verbs::Device;
use crate::verbs::cq::{CqHandle, Reservation};

pub(super) struct SrqMemory {
    pub(super) ring: RingMemory,
    pub(super) geometry: ReceiveGeometry,
    pub(super) depth: u32,
    pub(super) tags: Option<TagEntries>,
    slots: Box<[Slot]>,
    lanes: Lanes,
    feeds: Mutex<Feeds>,
    /// Its buffers have been given back, so no queue pair may use it again.
    abandoned: AtomicBool,
    /// How many receives that has ended. No lane counts them, so their room never comes free.
    pub(super) given_back: AtomicU32,
}

#[derive(Default)]
struct Feeds {
    /// Each in the place of its lane.
    by_lane: Vec<Weak<Feed>>,
}

/// A shared receive queue's tie to one CQ: a lane, and room for all of its completions.
pub(crate) struct Feed {
    memory: Arc<SrqMemory>,
    cq: PollerKey,
    lane: usize,
    /// The CQ has failed, its members have stopped, and its CQEs have been taken.
    still: AtomicBool,
    _reservation: Reservation,
}

impl SrqMemory {
    pub(super) fn new(
        operation: &'static str,
        depth: u32,
        segments: u32,
        tags: Option<TagEntries>,
    ) -> Result<Arc<Self>> {
        let geometry = ReceiveGeometry::shared(depth, segments);
        let ring = RingMemory::new(operation, geometry.bytes())?;
        let slots = vacant_slots(geometry.entries);
        let memory = Arc::new(Self {
            ring,
            geometry,
            depth,
            tags,
            slots,
            lanes: Lanes::new(),
            feeds: Mutex::default(),
            abandoned: AtomicBool::new(false),
            given_back: AtomicU32::new(0),
        });
        // SAFETY: the ring is new.
        unsafe { SharedReceiveRing::link(memory.view()) };
        Ok(memory)
    }

    pub(super) fn view(&self) -> ReceiveView {
        ReceiveView {
            remark: Default::default(),
            slots: Some(NonNull::from(&*self.slots).cast()),
            slot_mask: self.geometry.entries - 1,
            returned: None,
            tags: self.tags.as_ref().map(NonNull::from),
            ring: Some(self.ring.at(0)),
            geometry: self.geometry,
        }
    }

    /// # Safety
    /// This is called once, and the memory outlives the ring.
    pub(super) unsafe fn posting_ring(&self) -> SharedReceiveRing {
        // SAFETY: the caller's promise.
        unsafe {
            SharedReceiveRing::new(
                self.view(),
                Record::new(self.ring.record(0)),
                NonNull::from(&self.lanes),
                self.depth,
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
        let mut feeds = lock(&self.feeds);
        if self.is_abandoned() {
            return Err(Error::invalid(
                operation,
                "the SRQ",
                "has stopped, because its CQs failed",
            ));
        }
        if let Some(feed) = feeds
            .live()
            .find(|feed| feed.cq == cq.key() && cq.device() == device)
        {
            return Ok(feed);
        }
        let lane = feeds
            .by_lane
            .iter()
            .position(|feed| feed.strong_count() == 0)
            .unwrap_or(feeds.by_lane.len());
        Error::check_limit(
            operation,
            "the number of CQs that the SRQ feeds",
            lane + 1,
            LANES,
        )?;
        let reservation = cq.reserve_now(operation, device, self.cq_capacity())?;
        let still = AtomicBool::new(false);
        let feed = Arc::new(Feed {
            memory: Arc::clone(self),
            cq: cq.key(),
            lane,
            still,
            _reservation: reservation,
        });
        let lanes = feeds.by_lane.len().max(lane + 1);
        feeds.by_lane.resize_with(lanes, Weak::new);
        feeds.by_lane[lane] = Arc::downgrade(&feed);
        Ok(feed)
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.abandoned.load(Ordering::Relaxed)
    }

    /// Notes that a CQ is still. Once all are, nothing can take a buffer, and `give_back` is called.
    pub(super) fn when_still(&self, cq: PollerKey, give_back: impl FnOnce()) {
        let feeds = lock(&self.feeds);
        // A CQ that only has the sends of one of its QPs must not be given its receives.
        let Some(feed) = feeds.live().find(|feed| feed.cq == cq) else {
            return;
        };
        feed.still.store(true, Ordering::Relaxed);
        if feeds.live().all(|feed| feed.still.load(Ordering::Relaxed)) {
            self.abandoned.store(true, Ordering::Relaxed);
            give_back();
        }
    }
}

impl Feeds {
    fn live(&self) -> impl Iterator<Item = Arc<Feed>> + '_ {
        self.by_lane.iter().filter_map(Weak::upgrade)
    }
}

impl Feed {
    /// How this CQ's poller takes the queue's completions.
    pub(in crate::verbs) fn route(&self) -> (Mode, ReceiveView) {
        let mode = if self.memory.tags.is_some() {
            Mode::Tagged
        } else {
            Mode::Shared
        };
        (
            mode,
            ReceiveView {
                returned: Some(self.memory.lanes.open(self.lane)),
                ..self.memory.view()
            },
        )
    }
}
