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
use crate::mlx5::rq::{Posters, ReceivePoster, SharedReceiveRing};
use crate::mlx5::wqe::SendGeometry;
use crate::types::{Refusal, Refused, Result, setters};
use crate::uverbs_ioctl::SrqKind;
use crate::verbs::cq::{CqHandle, ReceiveSource};
use crate::verbs::memory::Pool;
use crate::verbs::{ProtectionDomain, XrcDomain};

/// How to make an [`Srq`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrqOptions {
    /// How many receives may be outstanding. Each CQ that it feeds needs that much capacity.
    pub depth: u32,
    /// The most segments in one receive's list: 1.
    pub segments: u32,
    /// Whether its queue pairs may deliver small messages inside their CQEs. On by default, but
    /// always off once the domain has registered a [`DmaBuf`](crate::verbs::memory::DmaBuf). Off
    /// overrules their own option.
    pub scatter_to_cqe: bool,
}

impl SrqOptions {
    /// A queue of that depth.
    pub const fn new(depth: u32) -> Self {
        Self {
            depth,
            segments: 1,
            scatter_to_cqe: true,
        }
    }

    setters!(segments: u32, scatter_to_cqe: bool);
}

/// The one producer of a receive queue that many queue pairs share. It derefs to its [`SrqHandle`].
///
/// Posting is wait-free and uses no locked instruction, while any number of threads poll the CQs
/// that it feeds. It takes a fixed number of steps in whatever order entries come back, and at worst
/// one more for each of those CQs.
///
/// A receive that a queue pair has taken completes even if that queue pair, or this queue, is dropped
/// before the completion is polled. No new queue pair gets the old one's number until then, and the
/// completion's context is [`NO_CONTEXT`](crate::Completion::NO_CONTEXT).
#[doc(alias = "ibv_srq")]
pub struct Srq {
    ring: SharedReceiveRing,
    handle: SrqHandle,
}

impl ProtectionDomain {
    /// Creates a shared receive queue for [`QpOptions::srq`](field@crate::QpOptions::srq).
    #[doc(alias = "ibv_create_srq")]
    pub fn create_srq(&self, options: &SrqOptions) -> Result<Srq> {
        SrqPlan::new(self, options, None)?.create(SrqKind::Basic, None)
    }

    /// Creates a shared receive queue that the targets of `domain` deliver to, and that completes
    /// on `cq`. Senders name it by its [`number`](SrqHandle::number).
    #[doc(alias = "ibv_create_srq_ex")]
    pub fn create_xrc_srq(
        &self,
        domain: &XrcDomain,
        options: &SrqOptions,
        cq: &CqHandle,
    ) -> Result<Srq> {
        domain.check_device(handle::CREATE, self.device())?;
        let plan = SrqPlan::new(self, options, None)?;
        let memory = plan.home_memory(cq, SendGeometry::default())?;
        domain.departures().0.complete_on(cq);
        let kind = SrqKind::Xrc {
            domain: domain.handle(),
            cq: cq.kernel_handle(),
            user_index: memory.user_index().for_card(),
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
    #[doc(alias = "ibv_post_srq_recv")]
    #[inline(always)]
    pub fn recv<T: Target>(&mut self, id: u64, target: T) -> Result<(), Refused<T>> {
        self.ring.post(id, target).map_err(|refused| Refused {
            reason: self.handle.explain(refused.reason),
            ..refused
        })
    }

    /// Posts receives, each with its id, tells the card once, and returns how many. It draws no more
    /// from `targets` than the queue has room for.
    ///
    /// A refused target comes back in the error, and those before it have been posted.
    #[inline(always)]
    pub fn recv_many<T: Target>(
        &mut self,
        targets: &mut impl Iterator<Item = (u64, T)>,
    ) -> Result<usize, Refused<T>> {
        self.ring.post_many(targets)
    }

    /// Posts buffers of `pool`, all with that id, until the queue is full or the pool is empty. It
    /// tells the card once, and returns how many.
    #[inline]
    pub fn fill(&mut self, id: u64, pool: &mut Pool) -> Result<usize, Refusal> {
        self.ring.fill(id, || pool.take())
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

impl ReceiveSource for Srq {
    #[inline]
    fn posters(&mut self) -> &mut (impl Posters + ?Sized) {
        &mut self.ring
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
