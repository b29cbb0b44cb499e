//! A shared receive queue's control path.

use std::collections::VecDeque;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::memory::{Feed, SrqMemory};
use super::{Srq, SrqOptions};
use crate::mlx5::completion::Completion;
use crate::mlx5::cq::abandon_receives;
use crate::mlx5::tm::TagEntries;
use crate::mlx5::user_index::{Mode, PollerKey, QueueState, UserIndex};
use crate::mlx5::wqe::{ReceiveGeometry, SendGeometry};
use crate::os::lock;
use crate::types::{Error, Op, QpNumber, Refusal, Result, SrqNumber};
use crate::uverbs_ioctl::{Handle, KernelQp, Object, SrqKind, SrqRequest, kind};
use crate::verbs::cq::{CqHandle, Member};
use crate::verbs::departures::Departures;
use crate::verbs::qp::stop_qp;
use crate::verbs::queue_memory::{QueueMemory, QueuePlan, Receives};
use crate::verbs::registers::RegisterLease;
use crate::verbs::{ProtectionDomain, XrcDomain};

pub(super) const CREATE: &str = "create an SRQ";

/// What the card says of a shared receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrqInfo {
    /// How many receives may be outstanding.
    pub depth: u32,
    /// The most segments in one receive's list.
    pub segments: u32,
    /// The armed limit, or zero.
    pub limit: u32,
}

/// The one CQ of an XRC or tag-matching queue, and the user index by which its CQEs find it.
pub(super) struct Home {
    pub(super) cq: CqHandle,
    /// A tag-matching queue's command ring is here too.
    pub(super) memory: Arc<QueueMemory>,
    pub(super) xrc_domain: Option<XrcDomain>,
}

/// The hidden QP through which a tag list is edited.
pub(super) struct CommandQp {
    pub(super) kernel: KernelQp,
    pub(super) register: RegisterLease,
}

pub(super) struct Kernel {
    /// First, since it is attached to the queue.
    pub(super) command: Option<CommandQp>,
    srq: Object<kind::Srq>,
}

struct Shared {
    kernel: Mutex<Kernel>,
    number: SrqNumber,
    memory: Arc<SrqMemory>,
    home: Option<Home>,
    stopped: AtomicBool,
    domain: ProtectionDomain,
}

/// A queue whose memory exists, but which the kernel does not know yet.
pub(super) struct SrqPlan<'a> {
    domain: &'a ProtectionDomain,
    memory: Arc<SrqMemory>,
    segments: u32,
}

impl<'a> SrqPlan<'a> {
    pub(super) fn new(
        domain: &'a ProtectionDomain,
        options: &SrqOptions,
        tags: Option<TagEntries>,
    ) -> Result<Self> {
        let card = domain.device().capabilities();
        if options.depth == 0 {
            return Err(Error::invalid(CREATE, "depth", "is zero"));
        }
        Error::check_limit(
            CREATE,
            "depth",
            options.depth,
            card.max_srq_depth.min(ReceiveGeometry::MAX_ENTRIES - 1),
        )?;
        Error::check_limit(CREATE, "segments", options.segments, card.max_srq_segments)?;
        let segments = options.segments.max(1);
        Ok(Self {
            domain,
            memory: SrqMemory::new(
                CREATE,
                options.depth,
                segments,
                options.scatter_to_cqe && domain.allows_scatter_to_cqe(),
                tags,
            )?,
            segments,
        })
    }

    pub(super) fn home_memory(
        &self,
        cq: &CqHandle,
        commands: SendGeometry,
    ) -> Result<Arc<QueueMemory>> {
        let device = self.domain.device();
        let plan = QueuePlan {
            operation: CREATE,
            send: commands,
            send_mode: Mode::Tagged,
            send_cq: cq,
            receives: Receives::Shared(self.memory.feed(CREATE, device, cq)?),
            receive_cq: cq,
            send_ring_apart: false,
            windows: None,
        };
        let memory = QueueMemory::new(device, plan)?;
        // The card need not say which QP a receive came by, and zero could be any QP's context.
        memory.entry().receive.set_context(Completion::NO_CONTEXT);
        memory.entry().send.side.set_context(Completion::NO_CONTEXT);
        Ok(memory)
    }

    pub(super) fn create(self, kind: SrqKind, home: Option<Home>) -> Result<Srq> {
        let Self {
            domain,
            memory,
            segments,
        } = self;
        let request = SrqRequest {
            pd: domain.handle(),
            kind,
            ring: memory.ring.at(0).as_ptr(),
            record: memory.ring.record(0).as_ptr(),
            entries: memory.geometry.entries,
            max_segments: segments,
        };
        // SAFETY: this is the only ring, and the `Srq` keeps the handle that owns its memory.
        let ring = unsafe { memory.posting_ring() };
        // SAFETY: the handle frees the memory only after it has destroyed the queue.
        let created = unsafe { domain.context().create_srq(&request) }?;
        let shared = Arc::new(Shared {
            kernel: Mutex::new(Kernel {
                command: None,
                srq: created.object,
            }),
            number: created.number,
            memory,
            home,
            stopped: AtomicBool::new(false),
            domain: domain.clone(),
        });
        if let Some(home) = &shared.home {
            home.cq.admit(
                home.memory.user_index(),
                Arc::downgrade(&shared) as Weak<dyn Member>,
            );
        }
        Ok(Srq {
            ring,
            handle: SrqHandle {
                departures: Arc::default(),
                shared,
            },
        })
    }
}

/// Names a shared receive queue, for attaching queue pairs and querying it from any thread. It cannot post.
#[derive(Clone)]
pub struct SrqHandle {
    /// These keep `shared`, so they cannot be a part of it.
    departures: Arc<Departures>,
    shared: Arc<Shared>,
}

impl SrqHandle {
    /// The number by which XRC senders and events name it.
    #[doc(alias = "ibv_get_srq_num")]
    pub fn number(&self) -> SrqNumber {
        self.shared.number
    }

    /// How many receives may be outstanding.
    pub fn depth(&self) -> u32 {
        self.shared.memory.depth
    }

    /// The capacity that its receives take from each CQ that it feeds.
    pub fn cq_capacity(&self) -> u32 {
        self.shared.memory.cq_capacity()
    }

    /// The domain whose memory its receives may use.
    pub fn protection_domain(&self) -> &ProtectionDomain {
        &self.shared.domain
    }

    /// The CQ of a tag-matching or XRC queue. A plain one completes on each QP's receive CQ.
    pub fn cq(&self) -> Option<&CqHandle> {
        self.shared.home.as_ref().map(|home| &home.cq)
    }

    /// Whether it has a tag list.
    pub fn matches_tags(&self) -> bool {
        self.shared.memory.tags.is_some()
    }

    /// Whether its queue pairs may deliver small messages inside their CQEs.
    pub fn scatters_to_cqe(&self) -> bool {
        self.shared.memory.scatter_to_cqe
    }

    /// Asks the card for its limit.
    #[doc(alias = "ibv_query_srq")]
    pub fn query(&self) -> Result<SrqInfo> {
        self.departures.advance_all();
        let limit = self.kernel().srq.query()?.limit;
        Ok(SrqInfo {
            depth: self.depth(),
            segments: self.shared.memory.geometry.max_segments(),
            limit,
        })
    }

    /// Asks for one [`AsyncEvent::SrqLimitReached`](crate::AsyncEvent::SrqLimitReached) when fewer
    /// than `limit` receives remain.
    #[doc(alias = "ibv_modify_srq")]
    pub fn arm_limit(&self, limit: u32) -> Result<()> {
        Error::check_limit("set an SRQ's limit", "limit", limit, self.depth())?;
        self.kernel().srq.arm_limit(limit)
    }

    pub(super) fn kernel(&self) -> std::sync::MutexGuard<'_, Kernel> {
        lock(&self.shared.kernel)
    }

    /// Only an XRC queue is destroyed before its last handle goes, and no QP attaches to one.
    pub(in crate::verbs) fn kernel_handle(&self) -> Handle<kind::Srq> {
        self.kernel().srq.handle()
    }

    /// The receives that a health check has ended, which the ring still counts.
    pub(super) fn given_back(&self) -> u32 {
        self.shared.memory.given_back.load(Ordering::Relaxed)
    }

    /// A stopped queue looks full to its ring, but no poll will make room.
    #[cold]
    pub(super) fn explain(&self, reason: Refusal) -> Refusal {
        if reason == Refusal::Full && self.shared.memory.is_abandoned() {
            Refusal::Stopped
        } else {
            reason
        }
    }

    pub(super) fn tag_entries(&self) -> Option<&TagEntries> {
        self.shared.memory.tags.as_ref()
    }

    /// An XRC or tag-matching SRQ has one of its own.
    pub(in crate::verbs) fn user_index(&self) -> Option<UserIndex> {
        (self.shared.home.as_ref()).map(|home| home.memory.user_index())
    }

    /// Where a dropped queue pair waits, and what it has to keep meanwhile.
    pub(in crate::verbs) fn departures(&self) -> (&Arc<Departures>, Arc<dyn Send + Sync>) {
        (&self.departures, Arc::clone(&self.shared) as _)
    }

    /// The tie through which a new queue pair's receives reach `cq`.
    pub(in crate::verbs) fn feed(
        &self,
        operation: &'static str,
        cq: &CqHandle,
    ) -> Result<Arc<Feed>> {
        match &self.shared.home {
            Some(Home {
                xrc_domain: Some(_),
                ..
            }) => Err(Error::invalid(
                operation,
                "the SRQ",
                "is an XRC one, which senders name by its number",
            )),
            Some(home) if home.cq != *cq => Err(Error::invalid(
                operation,
                "the receive CQ",
                "must be the tag-matching SRQ's own",
            )),
            _ => {
                // One that has left makes room in the CQ for the new one.
                self.departures.glance();
                let feed = self
                    .shared
                    .memory
                    .feed(operation, self.shared.domain.device(), cq)?;
                self.departures.complete_on(cq);
                Ok(feed)
            }
        }
    }

    /// Gives the queue's buffers back, once every CQ that it feeds has called this.
    ///
    /// # Safety
    /// The caller polls that CQ, which has failed, and has taken every CQE since its members stopped.
    pub(in crate::verbs) unsafe fn abandon_from(
        &self,
        cq: PollerKey,
        out: &mut VecDeque<Completion>,
    ) {
        // SAFETY: that CQ is still, and the caller is its poller.
        unsafe { self.shared.abandon_from(cq, out) }
    }
}

impl Shared {
    unsafe fn abandon_from(&self, cq: PollerKey, out: &mut VecDeque<Completion>) {
        self.memory.when_still(cq, || {
            let earlier = out.len();
            // SAFETY: every CQ is still, and the lock that `when_still` holds admits one caller at a time.
            unsafe {
                abandon_receives(
                    &self.memory.queue(),
                    self.memory.tags.as_ref(),
                    (QpNumber::new(0), Completion::NO_CONTEXT),
                    out,
                )
            };
            let untagged = out.range(earlier..).filter(|done| done.op() == Op::Receive);
            (self.memory.given_back).fetch_add(untagged.count() as u32, Ordering::Relaxed);
        });
    }
}

impl Member for Shared {
    fn stop(&self) {
        let (kernel, Some(home)) = (&mut *lock(&self.kernel), &self.home) else {
            return;
        };
        let stopped = self.is_stopped()
            || match &mut kernel.command {
                Some(command) => stop_qp(&mut command.kernel),
                // Any target of the domain, in any process, can deliver to an XRC queue.
                None => home.xrc_domain.is_some() && kernel.srq.destroy().is_ok(),
            };
        if stopped {
            home.memory.state().set(QueueState::Stopped);
            self.stopped.store(true, Ordering::Release);
        }
    }

    fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Acquire)
    }

    unsafe fn abandon(&self, cq: PollerKey, cq_is_still: bool, out: &mut VecDeque<Completion>) {
        let Some(home) = &self.home else { return };
        // SAFETY: the caller polls that CQ, of which alone a queue with a home is a member.
        unsafe {
            home.memory.abandon(QpNumber::new(0), cq, out);
            if cq_is_still {
                self.abandon_from(cq, out);
            }
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // The card or a poller may use the rings and their buffers, so a refusal or a panic leaks them.
        let hold = ManuallyDrop::new((
            Arc::clone(&self.memory),
            self.home.as_ref().map(|home| Arc::clone(&home.memory)),
        ));
        let Kernel { command, srq } = &mut *lock(&self.kernel);
        let destroyed = command
            .as_mut()
            .is_none_or(|it| it.kernel.destroy().is_ok())
            && srq.destroy().is_ok();
        if !destroyed {
            return;
        }
        if let Some(home) = &self.home {
            home.memory.park([&home.cq; 2], &home.memory);
        }
        drop(ManuallyDrop::into_inner(hold));
    }
}

impl PartialEq for SrqHandle {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl Eq for SrqHandle {}

impl fmt::Debug for SrqHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SrqHandle").field(&self.number()).finish()
    }
}
