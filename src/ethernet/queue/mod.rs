//! A receive queue for frames that keeps itself full.
#![allow(unsafe_code)]

mod frame;
mod options;
mod rss;

use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use frame::Buffers;
pub use frame::{Frame, KeptFrame};
pub use options::FrameQueueOptions;
pub(super) use rss::Spreader;
pub use rss::{Rss, RssKey};

use super::flow::{CountedFlow, Flow, Target};
use crate::mlx5::cq::{FrameReader, Stop, StrideGeometry};
use crate::mlx5::doorbell::DoorbellRecord;
use crate::os::lock;
use crate::os::mapping::RingMemory;
use crate::types::{Cause, Error, Failure, FlowRule, LinkLayer, Op, PortNumber, QpNumber, Result};
use crate::uverbs_ioctl::rss::{HashFields, Wq, WqRequest};
use crate::uverbs_ioctl::{Object, Steering, kind};
use crate::verbs::cq::{CompletionQueue, CqHandle, Wake};
use crate::verbs::memory::PoolOptions;
use crate::verbs::waiting::{Sources, Waitable, block};
use crate::verbs::{Device, ProtectionDomain};

const CREATE: &str = "create a frame queue";

/// What the card can reach of a queue. Rules keep it after the queue is gone.
struct WorkQueue {
    object: Object<Wq>,
    number: QpNumber,
    port: PortNumber,
    ring: ManuallyDrop<RingMemory>,
    /// The buffers, once the queue has been dropped.
    buffers: Mutex<Option<Buffers>>,
    cq: CqHandle,
    domain: ProtectionDomain,
}

impl Drop for WorkQueue {
    fn drop(&mut self) {
        if self.object.destroy().is_ok() {
            // SAFETY: the card has let go, and the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.ring) }
        } else {
            std::mem::forget(lock(&self.buffers).take());
        }
    }
}

/// The polling half of a work queue.
struct Poller {
    reader: FrameReader,
    buffers: ManuallyDrop<Buffers>,
    queue: Arc<WorkQueue>,
}

impl Drop for Poller {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        *lock(&self.queue.buffers) = Some(unsafe { ManuallyDrop::take(&mut self.buffers) });
    }
}

/// The fastest way to receive frames: a ring with its own buffers and its own CQ, for one thread.
///
/// It can [stride](field@FrameQueueOptions::stride) and
/// [compress](field@FrameQueueOptions::compression), and an [`Rss`] spreads traffic over several. It
/// only receives. A frame that finds it full is lost, and counts in [`Device::port_out_of_buffer`].
///
/// Its rules last until they are dropped, even if it goes first.
#[doc(alias = "ibv_wq")]
pub struct FrameQueue {
    poller: Poller,
    spreader: Arc<Spreader>,
    cq: CompletionQueue,
    geometry: StrideGeometry,
    frames: u64,
    /// The card has yet to get back the memory of frames that have been taken.
    is_holding: bool,
    /// What has happened to the card or the CQ.
    failure: Option<Error>,
}

impl FrameQueue {
    /// A full ring with no rule yet. It needs an Ethernet port and `CAP_NET_RAW`.
    #[doc(alias = "ibv_create_wq", alias = "mlx5dv_create_wq")]
    pub fn new(device: &Device, options: &FrameQueueOptions) -> Result<Self> {
        if device.port(options.port)?.link_layer != LinkLayer::Ethernet {
            return Err(Error::unsupported(
                "a frame queue",
                "the port is InfiniBand; use an Ethernet port",
            ));
        }
        let (ethernet, geometry) = (device.capabilities().ethernet, options.geometry(device)?);
        if options.strip_vlan && !ethernet.strip_vlan {
            return Err(Error::unsupported(
                "stripping VLAN tags",
                "the card lacks it",
            ));
        }
        let domain = device.create_pd()?;
        let cq = device.create_frame_cq(
            geometry.most_cqes(),
            options.compression && ethernet.compression,
        )?;
        let count = geometry.buffers as usize + options.spare_buffers as usize;
        let pool =
            PoolOptions::new(count, geometry.buffer_bytes() as usize).placement(options.placement);
        let buffers = Buffers::new(
            domain.create_pool_with(&pool)?,
            geometry.buffers,
            ethernet.checksum,
        );
        let ring = RingMemory::new(CREATE, geometry.buffers as usize * geometry.wqe_bytes())?;
        let request = WqRequest {
            pd: domain.handle(),
            cq: cq.kernel_handle(),
            ring: ring.at(0).as_ptr(),
            record: ring.record(0).as_ptr(),
            entries: geometry.buffers,
            wqe_bytes: geometry.wqe_bytes(),
            striding: geometry
                .is_striding()
                .then_some((geometry.stride_bytes, geometry.strides)),
            strip_vlan: options.strip_vlan,
        };
        // SAFETY: the work queue frees the ring and the buffers only after its object is destroyed,
        // and the poller keeps the work queue. No rule leads to the ring yet.
        let ((object, number), reader) = unsafe {
            let record = DoorbellRecord::new(ring.record(0));
            (
                device.context().create_wq(CREATE, &request)?,
                FrameReader::new(geometry, ring.at(0), record, |wqe| buffers.segment(wqe)),
            )
        };
        let queue = Arc::new(WorkQueue {
            object,
            number,
            port: options.port,
            ring: ManuallyDrop::new(ring),
            buffers: Mutex::new(None),
            cq: cq.handle(),
            domain,
        });
        let poller = Poller {
            reader,
            buffers: ManuallyDrop::new(buffers),
            queue,
        };
        let alone = vec![Arc::clone(&poller.queue)];
        let spreader = Spreader::new(CREATE, alone, 1, [HashFields::NONE], &RssKey::MICROSOFT)?;
        Ok(Self {
            poller,
            spreader,
            cq,
            geometry,
            frames: 0,
            is_holding: false,
            failure: None,
        })
    }

    /// Steers the frames that match `rule` into this queue, and away from the kernel.
    pub fn create_flow(&self, rule: &FlowRule) -> Result<Flow> {
        self.target().create_flow(rule)
    }

    /// As [`create_flow`](Self::create_flow), and has the card count the rule's frames.
    pub fn create_counted_flow(&self, rule: &FlowRule) -> Result<CountedFlow> {
        self.target().create_counted_flow(rule)
    }

    fn target(&self) -> Target {
        Target::Table(Arc::clone(&self.spreader), HashFields::NONE)
    }

    /// The rule must be dropped before the queue.
    pub(super) fn steer(&self, steering: Steering<'_>) -> Result<Object<kind::Flow>> {
        self.spreader.steer(HashFields::NONE, steering)
    }

    /// Takes up to `most` frames, lends each to `each`, and says how many it took. One that was
    /// [too long](Self::too_long) is taken but not lent. Their memory goes back to the card at the end.
    ///
    /// It never allocates or enters the kernel. A queue that has failed gives nothing, so call
    /// [`check_health`](Self::check_health) when it is idle.
    #[inline(always)]
    pub fn poll(&mut self, most: usize, each: impl FnMut(Frame<'_>)) -> usize {
        let taken = self.take(most, true, each);
        if taken == 0 {
            self.end_hold();
        }
        taken
    }

    /// As [`poll`](Self::poll), but `each` also gets the frame's bytes for as long as the queue stays
    /// borrowed, to gather a burst and work on it as a whole. Their memory goes back to the card at
    /// the next poll, arm or wait.
    #[inline(always)]
    pub fn poll_and_hold<'a>(
        &'a mut self,
        most: usize,
        mut each: impl FnMut(&'a [u8], Frame<'_>),
    ) -> usize {
        self.end_hold();
        self.is_holding = self.is_ready();
        if !self.is_holding {
            return 0;
        }
        self.take(
            most,
            false,
            #[inline(always)]
            |frame| {
                // SAFETY: the card gets these strides again only by a call that takes `&mut self`. A
                // buffer that is replaced meanwhile stays in the queue's pool, which nothing writes.
                each(unsafe { NonNull::from(frame.bytes()).as_ref() }, frame)
            },
        )
    }

    #[inline(always)]
    fn end_hold(&mut self) {
        if self.is_holding {
            self.is_holding = false;
            self.poller.reader.give_back(&mut self.cq.ring);
        }
    }

    #[inline(always)]
    fn take(&mut self, most: usize, gives_back: bool, mut each: impl FnMut(Frame<'_>)) -> usize {
        let Poller {
            reader, buffers, ..
        } = &mut self.poller;
        // SAFETY: the CQ and the buffers were made for this reader, and nothing else has them.
        let taken = unsafe {
            reader.poll(
                &mut self.cq.ring,
                &mut **buffers,
                (most, gives_back),
                #[inline(always)]
                |landed, buffers| each(Frame { landed, buffers }),
            )
        };
        self.frames += taken as u64;
        taken
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        self.poller.queue.cq.device()
    }

    /// The depth that it was given: at least what was asked for.
    pub fn depth(&self) -> u32 {
        self.geometry.most_cqes()
    }

    /// How many frames of `max_frame` bytes it takes to fill it. A buffer that is partly used counts for none.
    pub(super) fn fewest_frames(&self, max_frame: usize) -> u64 {
        let StrideGeometry {
            buffers,
            strides,
            stride_bytes,
        } = self.geometry;
        let whole_buffers = buffers - u32::from(self.geometry.is_striding());
        (whole_buffers * (strides / (max_frame as u32).div_ceil(stride_bytes).max(1)).max(1)).into()
    }

    /// The bytes of its buffers, spare ones included.
    pub fn buffer_bytes(&self) -> usize {
        self.poller.buffers.bytes()
    }

    /// How many more buffers kept frames may hold.
    pub fn spare_buffers(&self) -> usize {
        self.poller.buffers.spare()
    }

    /// How many frames polls have taken.
    pub fn frames(&self) -> u64 {
        self.frames
    }

    /// How many of those were longer than [`max_frame`](field@FrameQueueOptions::max_frame), and so lost.
    pub fn too_long(&self) -> u64 {
        self.poller.reader.too_long()
    }

    /// How many frames wait for a poll. It reads the CQE of each.
    pub fn backlog(&self) -> u32 {
        self.poller.reader.backlog(&self.cq.ring)
    }

    /// Whether a poll may give something.
    #[inline]
    pub(super) fn is_ready(&self) -> bool {
        self.poller.reader.is_ready(&self.cq.ring)
    }

    /// Why it has stopped, as far as is known without a system call.
    pub(super) fn known_failure(&self) -> Option<Error> {
        let of_ring = self.poller.reader.stop().map(|stop| {
            let (cause, vendor_syndrome) = match stop {
                Stop::Failed(codes) => (codes.cause(), codes.vendor),
                Stop::Malformed => (Cause::Malformed, 0),
            };
            Error::Failed(Failure {
                id: 0,
                op: Op::Receive,
                queue_pair: self.poller.queue.number,
                cause,
                vendor_syndrome,
                gids: Default::default(),
            })
        });
        of_ring.or_else(|| self.failure.clone())
    }

    fn note(&mut self, outcome: Result<()>) -> Result<()> {
        if let Err(error) = outcome {
            self.failure.get_or_insert(error);
        }
        self.known_failure().map_or(Ok(()), Err)
    }

    /// Fails if the queue, its CQ or its card has, and then it will receive nothing more. The frames
    /// that came before can still be polled. It enters the kernel.
    pub fn check_health(&mut self) -> Result<()> {
        let outcome = self.device().check_health();
        self.note(outcome).and_then(|()| self.recall_health())
    }

    /// As `check_health`, from the events that anyone has read so far.
    pub(super) fn recall_health(&mut self) -> Result<()> {
        let outcome = self.cq.known_failure();
        self.note(outcome)
    }

    /// Clears the descriptor, and has the next frame make it readable. Poll again before sleeping.
    pub fn arm(&mut self) -> Result<()> {
        self.end_hold();
        let outcome = self.cq.arm(Wake::Any);
        self.note(outcome)
    }

    /// Sleeps until a poll may give a frame. It fails with [`Error::TimedOut`], or if the queue has stopped.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<()> {
        block(self, timeout)
    }

    /// Waits for a frame, on a tokio runtime with I/O and time enabled. It is cancel safe.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&mut self) -> Result<()> {
        use crate::verbs::waiting::{FOREVER, suspend};
        suspend(self, FOREVER).await
    }
}

impl Waitable for FrameQueue {
    type Output = ();

    const OPERATION: &'static str = "wait for a frame";

    fn attempt(&mut self) -> Result<Option<()>> {
        self.end_hold();
        if self.is_ready() {
            return Ok(Some(()));
        }
        let outcome = self
            .cq
            .arm_for_sleep()
            .and_then(|()| self.cq.known_failure());
        match self.is_ready() {
            true => Ok(Some(())),
            false => self.note(outcome).map(|()| None),
        }
    }

    fn sources(&self) -> Sources<'_> {
        self.cq.sources()
    }
}

impl AsFd for FrameQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.cq.as_fd()
    }
}

impl fmt::Debug for FrameQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FrameQueue")
            .field("number", &self.poller.queue.number)
            .field("geometry", &self.geometry)
            .finish()
    }
}
