//! Queue pairs.

#![allow(unsafe_code)]

mod body;
mod handle;
mod health;
mod options;
mod receiver;
mod restart;
mod runs;
mod sender;
mod shared_sender;
mod transport;

use std::ops::Deref;

pub(super) use body::{Body, stop_qp};
pub(crate) use handle::WeakQp;
pub use handle::{QpHandle, QpInfo};
pub(super) use handle::{XrcRole, XrcTarget};
pub use options::QpOptions;
pub use receiver::Receiver;
pub use sender::{Batch, Sender};
pub use shared_sender::SharedSender;

use self::body::Queues;
use self::options::CREATE;
use super::loan::Windows;
use super::queue_memory::{QueueMemory, QueuePlan, Receives};
use super::registers::RegisterLease;
use crate::mlx5::cqe::RawQp;
use crate::mlx5::operation::Class;
pub use crate::mlx5::payload::InlineSource;
pub use crate::mlx5::request::Post;
use crate::mlx5::sq::{SendRing, SendRules};
use crate::mlx5::user_index::Mode;
use crate::mlx5::wqe::ethernet::FrameRules;
use crate::types::{Error, QpFlags, QpType, Result};
use crate::uverbs_ioctl::{KernelQp, QpCapacity, QpRequest, ScatterToCqe};
use crate::verbs::ProtectionDomain;
use crate::verbs::cq::CqHandle;

/// A queue pair with both of its posting halves.
///
/// It derefs to its [`QpHandle`], which connects and queries it. When the last of its halves and
/// handles is dropped, the card stops, its completions that were not polled are discarded, and its
/// buffers go back to their pools: at once if its CQs are empty, and otherwise once they have been
/// polled, by the next health check at the latest.
#[doc(alias = "ibv_qp", alias = "ibv_destroy_qp")]
#[derive(Debug)]
// The send ring comes first here and in the sender, which saves a post an addition.
#[repr(C)]
pub struct QueuePair {
    sender: Sender,
    receiver: Receiver,
}

impl ProtectionDomain {
    /// Creates a queue pair, which takes receives at once and sends once it is connected.
    ///
    /// The two CQs may be one. Each must have room for its queue's depth.
    #[doc(alias = "ibv_create_qp", alias = "ibv_create_qp_ex")]
    pub fn create_qp(
        &self,
        options: &QpOptions,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
    ) -> Result<QueuePair> {
        if matches!(options.qp_type, QpType::DcInitiator | QpType::DcTarget) {
            let reason = "is DC: call `create_dc_pool` or `create_dc_target`";
            return Err(Error::invalid(CREATE, "type", reason));
        }
        self.create_qp_of_any_type(options, send_cq, receive_cq)
    }

    pub(super) fn create_qp_of_any_type(
        &self,
        options: &QpOptions,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
    ) -> Result<QueuePair> {
        let device = self.device();
        let scatters = options.scatter_to_cqe && self.allows_scatter_to_cqe();
        let options = &options.clone().scatter_to_cqe(scatters);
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
            None => Receives::Own {
                geometry: options.receive_geometry(device)?,
                scatter_to_cqe: options.scatters_to_cqe(),
            },
        };
        let transport = options.transport();
        let plan = QueuePlan {
            operation: CREATE,
            send,
            send_mode: Mode::Plain,
            send_cq,
            receives,
            receive_cq,
            send_ring_apart: transport.send_ring_apart,
            windows: Windows::for_qp(self, options)?,
        };
        let memory = QueueMemory::new(device, plan)?;
        let register = (device.registers()).lend(options.blueflame && send.depth != 0)?;
        let granted = options.granted(send, memory.receive, register.is_blueflame());
        // SAFETY: the memory is new. Each half keeps the handle, which has the memory and the register,
        // and gives them up only once the card has let go.
        let ((kernel, send_ring), receive_ring) = unsafe {
            let cqs = [send_cq, receive_cq];
            (
                self.create_qp_on(&granted, &memory, &register, cqs, transport.classes)?,
                memory.receive_ring(),
            )
        };
        if options.qp_type == QpType::RawPacket {
            let qp = RawQp::new(kernel.number(), device.capabilities().ethernet.checksum);
            // SAFETY: a raw packet QP has no SRQ, and nobody has its ring yet.
            unsafe { memory.receive_frames(qp) };
        }
        let windows = memory.windows.clone();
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
                windows,
                handle: handle.clone(),
            },
            receiver: Receiver {
                ring: receive_ring,
                handle,
            },
        })
    }

    /// Has the kernel make a QP whose sizes are `granted` on `memory`, and gives its send ring.
    ///
    /// # Safety
    /// No other QP has the memory. It and the register outlive the QP and the ring (rule 1).
    pub(super) unsafe fn create_qp_on(
        &self,
        granted: &QpOptions,
        memory: &QueueMemory,
        register: &RegisterLease,
        [send_cq, receive_cq]: [&CqHandle; 2],
        classes: &'static [Class],
    ) -> Result<(KernelQp, SendRing)> {
        let request = QpRequest {
            qp_type: granted.qp_type,
            pd: self.handle(),
            send_cq: send_cq.kernel_handle(),
            receive_cq: receive_cq.kernel_handle(),
            srq: granted.srq.as_ref().map(|srq| srq.kernel_handle()),
            capacity: QpCapacity {
                send_depth: granted.send_depth,
                receive_depth: granted.receive_depth,
                send_segments: granted.send_segments,
                receive_segments: granted.receive_segments,
                max_inline: granted.max_inline,
            },
            rings: memory.kernel_rings(),
            user_index: memory.user_index().for_card(),
            uar_page_id: register.page_id(),
            scatter_to_cqe: match granted.scatter_to_cqe {
                true => ScatterToCqe::Receives,
                false => ScatterToCqe::Off,
            },
            flags: granted.flags,
            source_qpn: granted.source_qpn,
        };
        let ethernet = self.device().capabilities().ethernet;
        let rules = SendRules {
            classes,
            signal_all: granted.flags.contains(QpFlags::SIGNAL_ALL),
            frames: FrameRules::new(ethernet, self.context().limits().max_send_wqe_size),
        };
        // SAFETY: the memory outlives the QP, and this is its only send ring.
        unsafe {
            let kernel = self.context().create_qp(&request)?;
            let ring = memory.send_ring(kernel.number(), register.register(), rules);
            Ok((kernel, ring))
        }
    }
}

impl QueuePair {
    /// The half that posts sends, writes, reads and atomics.
    #[inline]
    pub fn sender(&mut self) -> &mut Sender {
        &mut self.sender
    }

    /// The half that posts receives.
    #[inline]
    pub fn receiver(&mut self) -> &mut Receiver {
        &mut self.receiver
    }

    /// Both halves at once, as a handler that replies during a poll in place needs.
    #[inline]
    pub fn halves(&mut self) -> (&mut Sender, &mut Receiver) {
        (&mut self.sender, &mut self.receiver)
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
}

impl Deref for QueuePair {
    type Target = QpHandle;

    #[inline]
    fn deref(&self) -> &QpHandle {
        &self.sender.handle
    }
}
