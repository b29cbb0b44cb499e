//! The posting half of a shared receive queue.
//!
//! The card follows a linked list, whose last entry is the *spare*: vacant, and already named by
//! the link before it. A post fills the spare and links it to a free entry, which becomes the next
//! spare. The poster does all the linking. Pollers only give entries back, so they need no lock.

use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::OnceLock;

use zerocopy::big_endian::U16;

use super::{Backlog, ReceivePoster, ReceiveQueue, ReturnRing};
use crate::mlx5::doorbell::DoorbellRecord;
use crate::mlx5::payload::Target;
use crate::mlx5::shim::{self, AtomicU32, CQS_PER_SRQ, Ordering};
use crate::mlx5::slot::Occupied;
use crate::mlx5::user_index::PollerKey;
use crate::mlx5::wqe::NextSegment;
use crate::types::{Refusal, Refused};

/// What an SRQ has for one CQ that it feeds. Once that CQ is destroyed, another may take it over.
pub(crate) struct SrqFeed {
    pub(crate) returns: ReturnRing,
    pub(crate) backlog: Backlog,
    poller: AtomicU32,
}

/// An SRQ's feeds, in the order in which they were first needed.
pub(crate) struct SrqFeeds {
    /// The entries that have never been posted. With the first spare they are `depth` and one more,
    /// so the queue is full exactly when no entry is free.
    unused: ReturnRing,
    feeds: Box<[OnceLock<Box<SrqFeed>>]>,
    depth: u32,
    max_segments: u32,
}

impl SrqFeeds {
    pub(crate) fn new(depth: u32, max_segments: u32) -> Self {
        Self {
            unused: ReturnRing::new(depth, 1..=depth),
            feeds: (0..CQS_PER_SRQ).map(|_| OnceLock::new()).collect(),
            depth,
            max_segments,
        }
    }

    /// Gives feed number `index` to a poller. Those before it have been opened.
    pub(crate) fn open(&self, index: usize, poller: PollerKey) -> &SrqFeed {
        let feed = self.feeds[index].get_or_init(|| {
            Box::new(SrqFeed {
                returns: ReturnRing::new(self.depth + 1, None),
                backlog: Backlog::new(self.depth, self.max_segments),
                poller: AtomicU32::new(0),
            })
        });
        feed.poller.store(poller.get(), Ordering::Relaxed);
        feed
    }

    #[inline]
    fn opened(&self) -> impl Iterator<Item = &SrqFeed> {
        self.feeds.iter().map_while(|feed| Some(&**feed.get()?))
    }

    fn return_rings(&self) -> impl Iterator<Item = &ReturnRing> {
        (self.opened().map(|feed| &feed.returns)).chain([&self.unused])
    }
}

/// This type is not nameable outside the crate.
pub struct SharedReceiveRing {
    /// The receives posted so far. The card sees the low 16 bits.
    posted: u32,
    spare: u32,
    /// Where the last free entry came from, and so the next is likely to.
    source: NonNull<ReturnRing>,
    queue: ReceiveQueue,
    record: DoorbellRecord,
    feeds: NonNull<SrqFeeds>,
}

// SAFETY: the WQEs are written only through `&mut self` (rule 2), and a backlog only by its poller.
unsafe impl Send for SharedReceiveRing {}
// SAFETY: a shared reference only reads this value and atomics.
unsafe impl Sync for SharedReceiveRing {}

impl SharedReceiveRing {
    /// Chains the entries in order, since the card may look ahead.
    ///
    /// # Safety
    /// The parts describe one queue that the card does not know yet, and outlive the ring (rule 1),
    /// which is its only poster (rule 2). The queue has more entries than the feeds' depth.
    pub(crate) unsafe fn new(
        queue: ReceiveQueue,
        record: DoorbellRecord,
        feeds: &SrqFeeds,
        posted: u32,
    ) -> Self {
        let ring = Self {
            posted,
            spare: 0,
            source: NonNull::from(&feeds.unused),
            queue,
            record,
            feeds: feeds.into(),
        };
        for entry in 0..queue.slots.len() {
            let next = U16::new(queue.slots.position(entry + 1) as u16);
            // SAFETY: nothing has been posted, so every entry is free.
            unsafe { shim::ring_write(ring.link_of(entry as u32), next) }
        }
        ring
    }

    #[inline]
    fn feeds(&self) -> &SrqFeeds {
        // SAFETY: the feeds outlive the ring (rule 1).
        unsafe { self.feeds.as_ref() }
    }

    #[inline]
    fn source(&self) -> &ReturnRing {
        // SAFETY: a return ring lives as long as the feeds.
        unsafe { self.source.as_ref() }
    }

    /// Turns to a return ring that has an entry, if any does.
    #[cold]
    #[inline(never)]
    fn change_source(&mut self) -> bool {
        let found = self.feeds().return_rings().find(|ring| ring.len() != 0);
        (found.map(NonNull::from).map(|ring| self.source = ring)).is_some()
    }

    #[inline]
    fn take_free_entry(&mut self) -> Option<u32> {
        loop {
            match self.source().take_if(|_| true) {
                None if self.change_source() => {}
                taken => return taken,
            }
        }
    }

    /// Where an entry names the next.
    #[inline]
    fn link_of(&self, entry: u32) -> NonNull<U16> {
        // SAFETY: the next segment comes just before the data segments.
        unsafe {
            let header = self.queue.segment_at(entry, 0).cast::<NextSegment>().sub(1);
            header.byte_add(offset_of!(NextSegment, next)).cast()
        }
    }

    /// Links the spare to `next`, which takes its place. A caller finds `link` before its own stores,
    /// so that the WQE's address is worked out once.
    ///
    /// # Safety
    /// `link` is the spare's, which is filled before the next `publish`, and `next` is free by then.
    #[inline]
    unsafe fn advance(&mut self, link: NonNull<U16>, next: u32) {
        (self.spare, self.posted) = (next, self.posted.wrapping_add(1));
        // SAFETY: the card has not been told of the spare (rule 2).
        unsafe { shim::ring_write(link, U16::new(next as u16)) };
    }

    pub(crate) fn outstanding(&self) -> u32 {
        let free: u64 = self.feeds().return_rings().map(ReturnRing::len).sum();
        self.feeds().depth.saturating_sub(free as u32)
    }
}

#[allow(private_interfaces)]
impl ReceivePoster for SharedReceiveRing {
    #[inline]
    fn queue(&self) -> &ReceiveQueue {
        &self.queue
    }

    #[inline]
    fn has_room(&mut self) -> bool {
        self.source().len() != 0 || self.change_source()
    }

    #[inline(always)]
    fn write<T: Target>(&mut self, id: u64, target: T) -> Result<(), Refused<T>> {
        let checked = self.queue.check(&target);
        match checked.and_then(|()| self.take_free_entry().ok_or(Refusal::Full)) {
            // SAFETY: `next` came through a return ring, and the spare is free too (rule 2).
            Ok(next) => unsafe {
                let (queue, spare) = (self.queue, self.spare);
                self.advance(self.link_of(spare), next);
                queue.put_target(spare, id, target);
                Ok(())
            },
            Err(reason) => Err(Refused {
                reason,
                buffer: target,
            }),
        }
    }

    #[inline(always)]
    unsafe fn rewrite<'a>(&mut self, entry: u32, request: Occupied<'a>) -> Option<Occupied<'a>> {
        let entry = self.queue.slots.position(entry as usize) as u32;
        // SAFETY: the move empties `entry`, which so is free to be the spare (rule 2).
        unsafe {
            let (queue, link) = (self.queue, self.link_of(self.spare));
            queue.move_receive(entry, request, self.spare);
            self.advance(link, entry);
        }
        None
    }

    #[inline]
    fn publish(&mut self) {
        self.record.publish(self.posted);
    }

    #[inline]
    fn backlog(&mut self, poller: PollerKey) -> Option<NonNull<Backlog>> {
        let is_its = |feed: &&SrqFeed| feed.poller.load(Ordering::Relaxed) == poller.get();
        Some(NonNull::from(&self.feeds().opened().find(is_its)?.backlog))
    }
}
