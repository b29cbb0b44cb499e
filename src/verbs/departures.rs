//! Queue pairs that have been dropped, but that an SRQ is not yet done with.
//!
//! One that is destroyed in the middle of a message never completes the entry that it was filling,
//! so it first goes to the error state, and waits here for its last-receive event. Then it keeps its
//! number until its completions have been polled, so that none is taken for a successor's. No drop
//! sleeps for either: later control-path calls move things on.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::cq::{CqHandle, WeakCq};
use super::qp::{Body, stop_qp};
use super::waiting::Deadline;
use super::xrc::Hold;
use crate::os::lock;

/// What shows that a QP has let go of its SRQ.
pub(super) enum Awaits {
    Nothing,
    Event,
    /// For a handle to which the kernel sends no events.
    Time(Deadline),
}

impl Awaits {
    pub(super) fn is_over(&self, qp: &Body) -> bool {
        match self {
            Self::Nothing => true,
            Self::Event => qp.has_left_srq(),
            Self::Time(due) => due.has_passed(),
        }
    }
}

/// A dropped QP in the error state.
pub(crate) struct Departure {
    pub(super) qp: Arc<Body>,
    pub(super) awaits: Awaits,
    /// The kernel's SRQ or XRC domain, which has to outlive the QP.
    pub(super) _parent: Arc<dyn Send + Sync>,
    /// In a shared XRC domain, what keeps others from opening it.
    pub(super) _leaving: Option<Hold>,
}

/// The departures from one SRQ, or from one XRC domain's SRQs.
#[derive(Default)]
pub(crate) struct Departures {
    waiting: Mutex<VecDeque<Departure>>,
    /// Where those SRQs complete.
    cqs: Mutex<Vec<WeakCq>>,
}

impl Departures {
    /// How many unfinished departures a drop or a creation looks at. They take turns, so that
    /// neither call grows with their number.
    const GLANCE: usize = 2;

    /// Has `cq`'s health checks move the departures on.
    pub(super) fn complete_on(self: &Arc<Self>, cq: &CqHandle) {
        let (mut cqs, weak) = (lock(&self.cqs), cq.downgrade());
        if !cqs.contains(&weak) {
            cqs.retain(WeakCq::is_alive);
            cqs.push(weak);
            cq.watch_departures(Arc::downgrade(self));
        }
    }

    pub(super) fn cqs(&self) -> Vec<CqHandle> {
        lock(&self.cqs).iter().filter_map(WeakCq::upgrade).collect()
    }

    pub(super) fn add(&self, departure: Departure) {
        lock(&self.waiting).push_front(departure);
        self.glance();
    }

    pub(super) fn glance(&self) {
        self.advance(Self::GLANCE);
    }

    /// Finishes every departure whose event has come, and takes back the entries that have completed
    /// on a CQ whose poller is gone.
    pub(super) fn advance_all(&self) {
        let waiting = lock(&self.waiting).len();
        self.advance(waiting);
        self.cqs().iter().for_each(CqHandle::free_parked);
    }

    fn advance(&self, mut unfinished: usize) {
        // Finishing may drop a caller's memory, whose drop may come back here, so no lock is held.
        while unfinished != 0
            && let Some(departure) = { lock(&self.waiting).pop_front() }
        {
            if !departure.awaits.is_over(&departure.qp) {
                lock(&self.waiting).push_back(departure);
                unfinished -= 1;
            } else {
                self.finish(departure);
            }
        }
    }

    fn finish(&self, departure: Departure) {
        let qp = &departure.qp;
        let cqs = match &qp.queues {
            Some(queues) => vec![queues.receive_cq.clone()],
            None => self.cqs(),
        };
        // RESET makes the card let go as a destroy does, but keeps the number.
        if !qp.may_have_received() || cqs.iter().all(CqHandle::is_empty) || !qp.with_kernel(stop_qp)
        {
            return qp.destroy();
        }
        let held = Arc::new(HeldNumber(departure));
        match &held.0.qp.queues {
            Some(queues) => queues.memory.park(queues.cqs(), &held),
            None => (cqs.iter()).for_each(|cq| cq.park(None, Arc::clone(&held) as _)),
        }
        drop(held);
        cqs.iter().for_each(CqHandle::free_parked);
    }
}

/// A QP in RESET, which its CQs keep until their pollers have passed its last CQE.
struct HeldNumber(Departure);

impl Drop for HeldNumber {
    fn drop(&mut self) {
        self.0.qp.destroy_in_kernel();
    }
}

/// With the last handle gone nothing can be posted here, so an entry that never completes is no loss.
/// Another process guards its SRQs in a shared XRC domain by handles of its own to the targets.
impl Drop for Departures {
    fn drop(&mut self) {
        let waiting = std::mem::take(&mut *lock(&self.waiting));
        waiting
            .into_iter()
            .for_each(|departure| self.finish(departure));
    }
}
