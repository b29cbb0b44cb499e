//! Finished receives that wait to be posted again.

use std::collections::VecDeque;

use super::{ReceivePoster, ReceiveQueue, Unpublished};
use crate::mlx5::lease::Lease;
use crate::mlx5::payload::{Memory, Target};
use crate::mlx5::shim::Shared;
use crate::mlx5::slot::Posted;
use crate::mlx5::wqe::DataSegment;

/// A poll in place can post only to the queue that it was given. It keeps other queues' receives
/// here, each in its own queue's backlog, until that queue's turn comes.
///
/// It belongs to the poller of one CQ, which is what each unsafe method needs its caller to be.
pub(crate) struct Backlog(Shared<Kept>);

struct Kept {
    /// Each with its number of segments.
    receives: VecDeque<(Posted, usize)>,
    segments: VecDeque<DataSegment>,
    limit: usize,
}

// SAFETY: only one poller touches the contents.
unsafe impl Sync for Backlog {}

impl Backlog {
    /// All of its memory is allocated here, and stays untouched until it is needed.
    pub(crate) fn new(depth: u32, max_segments: u32) -> Self {
        let limit = depth as usize;
        Self(Shared::new(Kept {
            receives: VecDeque::with_capacity(limit),
            segments: VecDeque::with_capacity(limit * max_segments as usize),
            limit,
        }))
    }

    /// It is full only if its queue is being refilled by hand, and so needs no more.
    #[inline]
    pub(crate) unsafe fn has_room(&self) -> bool {
        // SAFETY: the caller is the backlog's poller.
        let kept = unsafe { self.0.borrow() };
        kept.receives.len() < kept.limit
    }

    /// # Safety
    /// There is room, and `request` is that of `entry`, whose slot is still full.
    #[inline]
    pub(crate) unsafe fn keep(&self, queue: &ReceiveQueue, entry: u32, request: Posted) {
        // SAFETY: the caller is the backlog's poller, and the WQE is as it was posted (rule 3).
        let (kept, segments) = unsafe { (self.0.borrow_mut(), queue.segments(entry)) };
        let before = kept.segments.len();
        for segment in segments {
            kept.segments.push_back(segment);
        }
        (kept.receives).push_back((request, kept.segments.len() - before));
    }

    #[inline]
    pub(crate) unsafe fn is_empty(&self) -> bool {
        // SAFETY: the caller is the backlog's poller.
        unsafe { self.0.borrow() }.receives.is_empty()
    }

    /// Posts up to `most` of the receives to `ring`, which is their queue's poster.
    #[inline(never)]
    pub(crate) unsafe fn post_to(&self, ring: &mut impl ReceivePoster, most: usize) {
        let Unpublished(ring) = &mut Unpublished(ring);
        for _ in 0..most {
            // SAFETY: the caller is the backlog's poller.
            let kept = unsafe { self.0.borrow_mut() };
            let Some((Posted { id, lease }, count)) = kept.receives.pop_front() else {
                break;
            };
            if kept.segments.as_slices().0.len() < count {
                kept.segments.make_contiguous();
            }
            let segments = &kept.segments.as_slices().0[..count];
            // A queue that refuses has been refilled by hand or has stopped, so the memory goes home.
            let refused = ring.write(id, KeptReceive { lease, segments }).err();
            let lease = refused.map(|refused| refused.buffer.lease);
            for _ in 0..count {
                kept.segments.pop_front();
            }
            drop(lease);
        }
    }
}

struct KeptReceive<'a> {
    lease: Lease,
    segments: &'a [DataSegment],
}

impl Memory for KeptReceive<'_> {
    #[inline]
    fn segments(&self) -> &[DataSegment] {
        self.segments
    }

    /// It only goes back to its own queue, which took it once and so does not mind if it is not.
    #[inline(always)]
    fn is_host_memory(&self) -> bool {
        true
    }

    #[inline]
    fn into_lease(self) -> Lease {
        self.lease
    }
}

impl Target for KeptReceive<'_> {}
