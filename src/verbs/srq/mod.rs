//! Shared receive queues: plain, XRC and tag-matching.

#![allow(unsafe_code)]

mod handle;
mod memory;
mod tags;

use std::fmt;
use std::ops::Deref;

pub use handle::{SrqHandle, SrqInfo};
pub(super) use memory::Feed;
pub use tags::{TagList, TagSrq, TagSrqOptions};

use self::handle::{Home, SrqPlan};
use crate::mlx5::payload::Target;
use crate::mlx5::shared_receive_ring::SharedReceiveRing;
use crate::mlx5::wqe::SendGeometry;
use crate::types::{Refused, Result, setters};
use crate::uverbs_ioctl::SrqKind;
use crate::verbs::cq::CqHandle;
use crate::verbs::{ProtectionDomain, XrcDomain};

/// How to make an [`Srq`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrqOptions {
    /// How many receives may be outstanding. Each CQ that it feeds needs that much capacity.
    pub depth: u32,
    /// The most segments in one receive's list: 1.
    pub segments: u32,
}

impl SrqOptions {
    /// A queue of that depth.
    pub const fn new(depth: u32) -> Self {
        Self { depth, segments: 1 }
    }

    setters!(segments: u32);
}

/// The one producer of a receive queue that many queue pairs share. It derefs to its [`SrqHandle`].
///
/// Posting is wait-free and uses no locked instruction, while any number of threads poll the CQs
/// that it feeds. It takes a fixed number of steps while entries come back in order, and otherwise
/// at most a step for each entry and each CQ.
///
/// A receive that a queue pair has taken completes even if that queue pair, or this
/// queue, is dropped before the completion is polled.
pub struct Srq {
    ring: SharedReceiveRing,
    handle: SrqHandle,
}

impl ProtectionDomain {
    /// Creates a shared receive queue for [`QpOptions::srq`](field@crate::QpOptions::srq).
    pub fn create_srq(&self, options: &SrqOptions) -> Result<Srq> {
        SrqPlan::new(self, options, None)?.create(SrqKind::Basic, None)
    }

    /// Creates a shared receive queue that the targets of `domain` deliver to, and that completes
    /// on `cq`. Senders name it by its [`number`](SrqHandle::number).
    pub fn create_xrc_srq(
        &self,
        domain: &XrcDomain,
        options: &SrqOptions,
        cq: &CqHandle,
    ) -> Result<Srq> {
        domain.check_device(handle::CREATE, self.device())?;
        let plan = SrqPlan::new(self, options, None)?;
        let memory = plan.home_memory(cq, SendGeometry::default())?;
        let kind = SrqKind::Xrc {
            domain: domain.handle(),
            cq: cq.kernel_handle(),
            user_index: memory.route_index().user_index(),
        };
        plan.create(
            kind,
            Some(Home {
                cq: cq.clone(),
                memory,
                xrc_domain: Some(domain.clone()),
            }),
        )
    }
}

impl Srq {
    /// Offers `target` for a message to any of the queue's QPs.
    #[inline(always)]
    pub fn recv<T: Target>(&mut self, id: u64, target: T) -> Result<(), Refused<T>> {
        self.ring
            .post(id, target, |reason| self.handle.explain(reason))
    }

    /// The receives that have been posted and not yet polled.
    pub fn outstanding(&self) -> u32 {
        (self.ring.outstanding()).saturating_sub(self.handle.given_back())
    }

    /// A handle for other threads. It keeps the queue alive.
    pub fn handle(&self) -> SrqHandle {
        self.handle.clone()
    }
}

impl Deref for Srq {
    type Target = SrqHandle;

    fn deref(&self) -> &SrqHandle {
        &self.handle
    }
}

impl fmt::Debug for Srq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Srq")
            .field("number", &self.number())
            .field("outstanding", &self.outstanding())
            .finish()
    }
}
