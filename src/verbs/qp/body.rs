//! A queue pair in the kernel with its rings, and how the two come to an end.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use crate::mlx5::completion::Completion;
use crate::mlx5::user_index::{PollerKey, QueueState};
use crate::os::lock;
use crate::types::{Error, QpAttributes, QpState, Result};
use crate::uverbs_ioctl::KernelQp;
use crate::verbs::connect::LocalPath;
use crate::verbs::cq::CqHandle;
use crate::verbs::queue_memory::QueueMemory;
use crate::verbs::registers::RegisterLease;
use crate::verbs::{Endpoint, ProtectionDomain};

/// What every queue pair but an XRC target has.
pub(crate) struct Queues {
    pub(crate) memory: Arc<QueueMemory>,
    pub(super) register: RegisterLease,
    pub(super) send_cq: CqHandle,
    pub(crate) receive_cq: CqHandle,
    pub(super) domain: ProtectionDomain,
}

impl Queues {
    pub(crate) fn cqs(&self) -> [&CqHandle; 2] {
        [&self.send_cq, &self.receive_cq]
    }
}

pub(super) struct Control {
    pub(super) kernel: KernelQp,
    /// What the peer has been told. Its PSN is random, so it is kept until a reset.
    pub(super) local: Option<(LocalPath, Endpoint)>,
    /// On RoCE the kernel stores this in one field of the card's and reports another.
    pub(super) service_level: Option<u8>,
    /// The state that this handle last put it in.
    pub(super) state: QpState,
    has_been_ready: bool,
    pub(super) has_been_reset: bool,
}

impl Control {
    pub(super) fn modify(&mut self, attributes: &QpAttributes) -> Result<()> {
        self.kernel.modify(attributes)?;
        if attributes.address.is_some() || attributes.state == Some(QpState::Reset) {
            self.service_level = attributes.address.map(|address| address.service_level);
        }
        self.state = attributes.state.unwrap_or(self.state);
        self.has_been_ready |= self.state == QpState::ReadyToReceive;
        Ok(())
    }
}

/// It may outlive its last handle, as a [`Departure`](crate::verbs::departures::Departure).
pub(crate) struct Body {
    /// First, since the kernel's QP has to go before its CQs and its domain.
    pub(super) control: Mutex<Control>,
    pub(crate) queues: Option<Queues>,
    cards_hold: Mutex<ManuallyDrop<Option<Arc<QueueMemory>>>>,
}

/// Makes the card let go of a QP's requests, and says whether it has.
///
/// The QP keeps its number, since a sender may still ring for it and must not reach a successor.
pub(crate) fn stop_qp(kernel: &mut KernelQp) -> bool {
    match kernel.modify(&QpAttributes::for_state(QpState::Reset)) {
        Ok(()) => true,
        Err(Error::DeviceRemoved { .. }) => kernel.destroy().is_ok(),
        Err(error) => {
            tracing::warn!(%error, "cannot stop a QP, so its buffers stay with it");
            false
        }
    }
}

impl Body {
    pub(super) fn new(kernel: KernelQp, queues: Option<Queues>) -> Arc<Self> {
        // The card may use the rings and their buffers until the QP is destroyed, so a refusal or
        // a panic on the way there leaks them.
        let hold = queues.as_ref().map(|it| Arc::clone(&it.memory));
        let control = Control {
            kernel,
            local: None,
            service_level: None,
            state: QpState::Reset,
            has_been_ready: false,
            has_been_reset: false,
        };
        Arc::new(Self {
            control: Mutex::new(control),
            queues,
            cards_hold: Mutex::new(ManuallyDrop::new(hold)),
        })
    }

    pub(crate) fn with_kernel<T>(&self, call: impl FnOnce(&mut KernelQp) -> T) -> T {
        call(&mut lock(&self.control).kernel)
    }

    pub(super) fn is_stopped(&self) -> bool {
        (self.queues.as_ref()).is_some_and(|it| it.memory.state().get() == QueueState::Stopped)
    }

    /// After a failure of the device or of one of its CQs.
    pub(super) fn stop(&self) {
        let (Some(queues), control) = (&self.queues, &mut *lock(&self.control)) else {
            return;
        };
        if !self.is_stopped() && stop_qp(&mut control.kernel) {
            queues.memory.state().set(QueueState::Stopped);
            queues
                .cqs()
                .into_iter()
                .for_each(CqHandle::note_stopped_member);
        }
    }

    /// Any of an XRC target's handles may have connected it.
    pub(crate) fn may_have_received(&self) -> bool {
        self.queues.is_none() || lock(&self.control).has_been_ready
    }

    /// Whether the last-receive event has come, or never will.
    pub(crate) fn has_left_srq(&self) -> bool {
        let has_failed =
            |queues: &Queues| queues.cqs().iter().any(|cq| cq.known_failure().is_err());
        self.with_kernel(|kernel| kernel.has_left_srq())
            || self.queues.as_ref().is_some_and(has_failed)
    }

    /// # Safety
    /// As for `Member::abandon`.
    pub(super) unsafe fn abandon(&self, cq: PollerKey, out: &mut VecDeque<Completion>) {
        if let Some(queues) = &self.queues {
            // SAFETY: the caller is that CQ's poller, the QP has stopped, and no CQE there names it.
            unsafe { (queues.memory).abandon(self.with_kernel(|it| it.number()), cq, out) }
        }
    }

    /// Kills the keys of its loans, and says whether it has. A window outlives its QP, and would
    /// open to the peer of the next QP with that number.
    pub(super) fn destroy_windows(&self) -> bool {
        let Some(windows) = self
            .queues
            .as_ref()
            .and_then(|it| it.memory.windows.as_ref())
        else {
            return true;
        };
        // First, or a bind that is still queued could reach the next window with the same index.
        let control = &mut *lock(&self.control);
        let is_still = self.is_stopped()
            || control.state == QpState::Reset
            || matches!(
                control.modify(&QpAttributes::for_state(QpState::Error)),
                Ok(()) | Err(Error::DeviceRemoved { .. })
            );
        is_still && windows.destroy().is_ok()
    }

    /// Destroys it, and hands its memory to its CQs, which free that once they are done with it.
    pub(crate) fn destroy(&self) {
        if let Some(memory) = self.destroy_in_kernel()
            && let Some(queues) = &self.queues
        {
            memory.retire();
            memory.park(queues.cqs(), &memory);
        }
    }

    /// Gives up the card's hold on the memory, unless the kernel refuses.
    pub(crate) fn destroy_in_kernel(&self) -> Option<Arc<QueueMemory>> {
        self.with_kernel(KernelQp::destroy).ok()?;
        lock(&self.cards_hold).take()
    }
}
