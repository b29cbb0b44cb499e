//! The receiving end, which serves every peer.

use std::collections::VecDeque;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, Weak};

use super::{DcAddress, DcKey, DcTargetOptions};
use crate::mlx5::completion::Completion;
use crate::mlx5::user_index::{Mode, PollerKey, QueueState};
use crate::mlx5::wqe::SendGeometry;
use crate::os::lock;
use crate::types::{Error, QpAttributes, QpNumber, QpState, Result};
use crate::uverbs_ioctl::{KernelQp, ScatterToCqe};
use crate::verbs::ProtectionDomain;
use crate::verbs::connect::LocalPath;
use crate::verbs::cq::{CqHandle, Member};
use crate::verbs::queue_memory::{QueueMemory, QueuePlan, Receives};
use crate::verbs::srq::SrqHandle;

const CREATE: &str = "create a DC target";

struct Shared {
    kernel: Mutex<KernelQp>,
    /// It has no rings: only its user index, and its SRQ's room in the CQ.
    memory: ManuallyDrop<Arc<QueueMemory>>,
    srq: SrqHandle,
    cq: CqHandle,
    _domain: ProtectionDomain,
}

/// Takes messages from any number of peers into an [`Srq`](crate::Srq), and serves their reads,
/// writes and atomics. No peer can make it fail.
///
/// A completion does not say who sent the message, so put that in the message. A message that is too
/// long, or whose sender stops half way, fails its receive and nothing else: post the buffer again.
///
/// Dropping it, or the [`CompletionQueue`](crate::CompletionQueue) that it completes on, shuts the
/// peers out.
#[doc(alias = "MLX5DV_DCTYPE_DCT", alias = "DCT")]
pub struct DcTarget {
    shared: Arc<Shared>,
    address: DcAddress,
}

impl ProtectionDomain {
    /// Creates a DC target, which is ready at once. It takes `srq`'s receives, which complete on `cq`.
    pub fn create_dc_target(
        &self,
        options: &DcTargetOptions,
        srq: &SrqHandle,
        cq: &CqHandle,
    ) -> Result<DcTarget> {
        let (device, connection) = (self.device(), &options.connection);
        if srq.protection_domain().device() != device {
            return Err(Error::invalid(
                CREATE,
                "the SRQ",
                "belongs to another open device",
            ));
        }
        if srq.cq().is_some() {
            return Err(Error::invalid(
                CREATE,
                "the SRQ",
                "is an XRC or tag-matching one",
            ));
        }
        let path = LocalPath::resolve(self.context(), connection)?;
        let local = path.endpoint(QpNumber::new(0), connection)?;
        let plan = QueuePlan {
            operation: CREATE,
            send: SendGeometry::default(),
            send_mode: Mode::Plain,
            send_cq: cq,
            receives: Receives::Shared(srq.feed(CREATE, cq)?),
            receive_cq: cq,
            send_ring_apart: false,
            windows: None,
        };
        let memory = QueueMemory::new(device, plan)?;
        memory.entry().receive.set_context(options.context);
        let (key, user_index) = (
            options.key.unwrap_or_else(DcKey::random),
            memory.user_index(),
        );
        let kernel = self.context().create_dc_target(
            self.handle(),
            srq.kernel_handle(),
            cq.kernel_handle(),
            user_index.for_card(),
            key.get(),
            match srq.scatters_to_cqe() {
                true => ScatterToCqe::Receives,
                false => ScatterToCqe::Off,
            },
        )?;
        let shared = Arc::new(Shared {
            kernel: Mutex::new(kernel),
            memory: ManuallyDrop::new(memory),
            srq: srq.clone(),
            cq: cq.clone(),
            _domain: self.clone(),
        });
        cq.admit(user_index, Arc::downgrade(&shared) as Weak<dyn Member>);
        let mut kernel = lock(&shared.kernel);
        kernel.modify(&QpAttributes {
            port: Some(connection.port),
            partition_index: Some(connection.partition_index),
            access: Some(connection.access),
            ..QpAttributes::for_state(QpState::Init)
        })?;
        kernel.start_dc_target(&QpAttributes {
            // The card takes only the local half of this.
            address: Some(path.address(&local, connection)?),
            mtu: Some(local.mtu),
            rnr_timer: Some(connection.rnr_timer),
            ..QpAttributes::for_state(QpState::ReadyToReceive)
        })?;
        let address = DcAddress {
            target: kernel.number(),
            key,
            lid: local.lid,
            gid: local.gid,
            mtu: local.mtu,
        };
        drop(kernel);
        Ok(DcTarget { shared, address })
    }
}

impl DcTarget {
    /// What a peer gives to [`DcPool::add_peer`](super::DcPool::add_peer). It includes the key.
    pub fn address(&self) -> DcAddress {
        self.address
    }

    /// The queue that it takes receives from.
    pub fn srq(&self) -> &SrqHandle {
        &self.shared.srq
    }
}

impl Member for Shared {
    /// A target has neither RESET nor an error state. The kernel drains it before destroying it, which
    /// completes any receive that it is filling.
    fn stop(&self) {
        if lock(&self.kernel).destroy().is_ok() {
            self.memory.state().set(QueueState::Stopped);
        }
    }

    fn is_stopped(&self) -> bool {
        self.memory.state().get() == QueueState::Stopped
    }

    /// It would go on acknowledging messages that nobody gets.
    fn lose_poller(&self, _cq: PollerKey) {
        self.stop();
    }

    unsafe fn abandon(&self, cq: PollerKey, cq_is_still: bool, out: &mut VecDeque<Completion>) {
        if cq_is_still {
            // SAFETY: the caller polls that CQ, which has failed and whose members have stopped.
            unsafe { self.srq.abandon_from(cq, out) }
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.stop();
        // If the kernel refuses, CQEs may still name the user index, which then leaks.
        if self.is_stopped() {
            // SAFETY: the field is not used again.
            let memory = unsafe { ManuallyDrop::take(&mut self.memory) };
            memory.entry().receive.set_context(Completion::NO_CONTEXT);
            memory.park([&self.cq; 2], &memory);
        }
    }
}

impl fmt::Debug for DcTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DcTarget").field(&self.address).finish()
    }
}
