//! Queue pairs.

#![allow(unsafe_code)]

mod handle;
mod options;
mod queues;
mod receiver;
mod sender;
mod shared_sender;

use std::ops::Deref;
use std::thread;
use std::time::{Duration, Instant};

pub use handle::{QpHandle, QpInfo};
pub use options::QpOptions;
pub(super) use queues::stop_qp;
pub use receiver::Receiver;
pub use sender::{Batch, Sender};
pub use shared_sender::SharedSender;

use self::options::CREATE;
use self::queues::Queues;
use super::queue_memory::{QueueMemory, QueuePlan, Receives};
use crate::mlx5::cqe::Remark;
use crate::mlx5::frame::FrameRules;
use crate::mlx5::route::Mode;
use crate::types::{Error, QpAttributes, QpFlags, QpState, QpType, Result};
use crate::uverbs_ioctl::{QpCapacity, QpRequest, ScatterToCqe};
use crate::verbs::ProtectionDomain;
use crate::verbs::cq::CqHandle;

/// A queue pair with both of its posting halves.
///
/// It derefs to its [`QpHandle`], which connects and queries it. When the last of its halves and
/// handles is dropped, the card stops, its completions that were not polled are discarded, and its
/// buffers go back to their pools: at once if its CQs are empty, and otherwise once they have been
/// polled, by the next health check at the latest.
#[derive(Debug)]
pub struct QueuePair {
    sender: Sender,
    receiver: Receiver,
}

impl ProtectionDomain {
    /// Creates a queue pair, which takes receives at once and sends once it is connected.
    ///
    /// The two CQs may be one. Each must have room for its queue's depth.
    pub fn create_qp(
        &self,
        options: &QpOptions,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
    ) -> Result<QueuePair> {
        let device = self.device();
        let send = options.send_geometry(device)?;
        let receives = match &options.srq {
            Some(srq) if srq.protection_domain().device() != device => {
                return Err(Error::invalid(
                    CREATE,
                    "the SRQ",
                    "belongs to another open device",
                ));
            }
            Some(srq) => Receives::Shared(srq.feed(CREATE, receive_cq)?),
            None => Receives::Own(options.receive_geometry(device)?),
        };
        let send_ring_apart = options.qp_type == QpType::RawPacket || options.source_qpn.is_some();
        let plan = QueuePlan {
            operation: CREATE,
            send,
            send_mode: Mode::Private,
            send_cq,
            receives,
            receive_cq,
            send_ring_apart,
        };
        let memory = QueueMemory::new(device, plan)?;
        let register = device
            .registers()
            .lend(options.blueflame && send.depth != 0)?;
        let granted = options.granted(send, memory.receive, register.is_blueflame());
        let request = QpRequest {
            qp_type: options.qp_type,
            pd: self.handle(),
            send_cq: send_cq.kernel_handle(),
            receive_cq: receive_cq.kernel_handle(),
            srq: options.srq.as_ref().map(|srq| srq.kernel_handle()),
            capacity: QpCapacity {
                send_depth: granted.send_depth,
                receive_depth: granted.receive_depth,
                send_segments: granted.send_segments,
                receive_segments: granted.receive_segments,
                max_inline: granted.max_inline,
            },
            rings: memory.kernel_rings(),
            user_index: memory.route_index().user_index(),
            uar_page_id: register.page_id(),
            scatter_to_cqe: if granted.scatter_to_cqe {
                ScatterToCqe::Receives
            } else {
                ScatterToCqe::Off
            },
            flags: options.flags,
            source_qpn: options.source_qpn,
        };
        // SAFETY: the handle frees the memory only after it has destroyed the QP.
        let kernel = unsafe { self.context().create_qp(&request) }?;
        let (classes, signal_all) = (
            options.send_shape().0,
            options.flags.contains(QpFlags::SIGNAL_ALL),
        );
        // SAFETY: these are the only rings, and each half keeps the handle that owns their memory.
        let (mut send_ring, receive_ring) = unsafe {
            (
                memory.send_ring(kernel.number(), register.register(), classes, signal_all),
                memory.receive_ring(),
            )
        };
        if options.qp_type == QpType::RawPacket {
            let card = device.capabilities().ethernet;
            send_ring.layout.limits.frames = FrameRules {
                inline_header: card.inline_header_bytes != 0,
                checksums: card.checksum,
            };
            let remark = Remark::frames_of(kernel.number(), card.checksum);
            // SAFETY: a raw packet QP has no SRQ, and nobody has its ring yet.
            unsafe { memory.remark_receives(receive_cq, remark) };
        }
        let queues = Queues {
            memory,
            register,
            send_cq: send_cq.clone(),
            receive_cq: receive_cq.clone(),
            domain: self.clone(),
        };
        let handle = QpHandle::with_queues(kernel, granted, queues);
        handle.initialise()?;
        Ok(QueuePair {
            sender: Sender {
                ring: send_ring,
                handle: handle.clone(),
            },
            receiver: Receiver {
                ring: receive_ring,
                handle,
            },
        })
    }
}

impl QueuePair {
    /// The half that posts sends, writes, reads and atomics.
    #[inline(always)]
    pub fn sender(&mut self) -> &mut Sender {
        &mut self.sender
    }

    /// The half that posts receives.
    #[inline(always)]
    pub fn receiver(&mut self) -> &mut Receiver {
        &mut self.receiver
    }

    /// Parts the halves, so that each can go to its own thread.
    pub fn split(self) -> (Sender, Receiver) {
        (self.sender, self.receiver)
    }

    /// Joins what [`split`](Self::split) parted. Halves of different queue pairs come back.
    #[allow(clippy::result_large_err)]
    pub fn reunite(sender: Sender, receiver: Receiver) -> Result<Self, (Sender, Receiver)> {
        if sender.handle == receiver.handle {
            Ok(Self { sender, receiver })
        } else {
            Err((sender, receiver))
        }
    }

    /// A handle for other threads. It keeps the queue pair alive.
    pub fn handle(&self) -> QpHandle {
        self.sender.handle.clone()
    }

    /// The requests that have been posted and not yet polled. Those of an SRQ do not count.
    pub fn outstanding(&self) -> u32 {
        self.sender.outstanding() + self.receiver.outstanding()
    }

    /// Moves the queue pair to the error state, in which every outstanding request completes: as
    /// [`Cause::Flushed`](crate::Cause::Flushed) unless it had finished. Poll until
    /// [`outstanding`](Self::outstanding) is zero.
    pub fn drain(&mut self) -> Result<()> {
        // First, so that what has succeeded unsignalled is more likely to be reported so.
        self.sender.flush();
        self.sender
            .handle
            .modify(&QpAttributes::for_state(QpState::Error))
    }

    /// Moves the queue pair to RESET, where it takes no requests. [`connect`](QpHandle::connect)
    /// and [`initialise`](QpHandle::initialise) start it again, with a new [`endpoint`](QpHandle::endpoint).
    ///
    /// Nothing may be outstanding, so [`drain`](Self::drain) and poll first.
    pub fn reset(&mut self) -> Result<()> {
        const OPERATION: &str = "reset a QP";
        // `mem::swap` can put another QP's half here.
        if self.sender.handle != self.receiver.handle {
            return Err(Error::invalid(
                OPERATION,
                "the halves",
                "belong to different QPs",
            ));
        }
        let outstanding = self.outstanding();
        if outstanding != 0 {
            let reason =
                format!("has {outstanding} requests outstanding: drain it and poll them first");
            return Err(Error::invalid(OPERATION, "the QP", reason));
        }
        self.await_own_no_ops(OPERATION)?;
        let Self { sender, receiver } = self;
        sender.handle.reset(|| {
            sender.ring.rewind();
            receiver.ring.rewind();
        })
    }

    /// A flush's no-op keeps its slot until its CQE is polled, so a reset must not cancel that CQE.
    fn await_own_no_ops(&self, operation: &'static str) -> Result<()> {
        const PATIENCE: Duration = Duration::from_secs(5);
        let start = Instant::now();
        while let Some(block) = self.sender.ring.last_block_in_use()
            && let Some(queues) = self.queues()
            && !queues.send_cq.holds_send(self.number(), block)
        {
            queues.send_cq.known_failure()?;
            if start.elapsed() > PATIENCE {
                return Err(Error::TimedOut { operation });
            }
            thread::sleep(Duration::from_micros(50));
        }
        Ok(())
    }
}

impl Deref for QueuePair {
    type Target = QpHandle;

    fn deref(&self) -> &QpHandle {
        &self.sender.handle
    }
}
