//! The life and death of a queue pair's rings.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::mlx5::completion::Completion;
use crate::mlx5::doorbell::Phase;
use crate::mlx5::retire::{abandon_receives, abandon_sends};
use crate::mlx5::route::PollerKey;
use crate::types::{Error, QpAttributes, QpNumber, QpState};
use crate::uverbs_ioctl::KernelQp;
use crate::verbs::ProtectionDomain;
use crate::verbs::cq::CqHandle;
use crate::verbs::queue_memory::QueueMemory;
use crate::verbs::registers::RegisterLease;

/// What every queue pair but an XRC target has.
pub(super) struct Queues {
    pub(super) memory: Arc<QueueMemory>,
    pub(super) register: RegisterLease,
    pub(super) send_cq: CqHandle,
    pub(super) receive_cq: CqHandle,
    pub(super) domain: ProtectionDomain,
}

/// Makes the card let go of a QP's requests, and says whether it has.
///
/// The QP keeps its number, since a sender may still ring for it and must not reach a successor.
pub(in crate::verbs) fn stop_qp(kernel: &mut KernelQp) -> bool {
    match kernel.modify(&QpAttributes::for_state(QpState::Reset)) {
        Ok(()) => true,
        Err(Error::DeviceRemoved { .. }) => kernel.destroy().is_ok(),
        Err(error) => {
            tracing::warn!(%error, "cannot stop a QP, so its buffers stay with it");
            false
        }
    }
}

impl Queues {
    pub(super) fn cqs(&self) -> [&CqHandle; 2] {
        [&self.send_cq, &self.receive_cq]
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.memory.gate.get() == Phase::Stopped
    }

    pub(super) fn stop(&self, kernel: &mut KernelQp) {
        if !self.is_stopped() && stop_qp(kernel) {
            self.memory.gate.set(Phase::Stopped);
            self.cqs()
                .into_iter()
                .for_each(CqHandle::note_stopped_member);
        }
    }

    /// # Safety
    /// As for `Member::abandon`.
    pub(super) unsafe fn abandon(
        &self,
        number: QpNumber,
        cq: PollerKey,
        out: &mut VecDeque<Completion>,
    ) {
        // SAFETY: the caller's promise, for each side that is that CQ's.
        unsafe {
            if self.send_cq.key() == cq {
                abandon_sends(&self.memory.route().send, number, out);
            }
            if self.receive_cq.key() == cq {
                abandon_receives(self.memory.receive_view(), number, out);
            }
        }
    }

    /// Hands the memory of a destroyed QP to its CQs, which free it once they are done with it.
    pub(super) fn retire(&self) {
        let route = self.memory.route();
        route.send.retire(self.send_cq.key());
        // What it took from an SRQ belongs to that queue, and still completes.
        if self.memory.feed.is_none() {
            route.receive.retire(self.receive_cq.key());
        }
        self.cqs().into_iter().for_each(|cq| cq.park(&self.memory));
    }
}
