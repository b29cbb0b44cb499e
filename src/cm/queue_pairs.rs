//! The QPs of one link, which are flushed together when it ends.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use super::keepalive::{Keepalives, PeerTest};
use crate::os::lock;
use crate::types::{Cause, Error, Psn, QpAttributes, QpState, Result};
use crate::uverbs_ioctl::cm::CmId;
use crate::uverbs_ioctl::hangups::Connected;
use crate::uverbs_ioctl::peer_hosts::{Loss, TestAdvice};
use crate::verbs::Device;
use crate::verbs::qp::{QpHandle, WeakQp};

/// Those that have not been flushed yet.
#[derive(Debug)]
pub(super) struct Unflushed {
    id: Arc<CmId>,
    qps: Mutex<Vec<WeakQp>>,
    peer_test: Mutex<PeerTest>,
    /// What `progress` gave when the peer was last doubted.
    progress_at_doubt: Mutex<Vec<Psn>>,
    loss: OnceLock<Loss>,
    /// Holds the event that has the link's owner look at `loss` and at the request for a keep-alive.
    waker: Mutex<Option<CmId>>,
}

impl Unflushed {
    pub(super) fn new(id: &Arc<CmId>) -> Arc<Self> {
        Arc::new(Self {
            id: Arc::clone(id),
            qps: Mutex::default(),
            peer_test: Mutex::default(),
            progress_at_doubt: Mutex::default(),
            loss: OnceLock::new(),
            waker: Mutex::default(),
        })
    }

    pub(super) fn add(&self, qp: &QpHandle) {
        lock(&self.qps).push(qp.downgrade());
    }

    /// From now on, a wait on any CQ of `device` flushes them when the peer goes.
    pub(super) fn watch_from(self: &Arc<Self>, device: &Device) -> Result<()> {
        let connection = Arc::downgrade(self) as Weak<dyn Connected>;
        (device
            .context()
            .hangups()
            .watch(self.id.watch().fd, connection))
        .map_err(|errno| Error::kernel("watch a connection", errno))
    }

    pub(super) fn loss(&self) -> Option<Loss> {
        self.loss.get().copied()
    }

    pub(super) fn peer_test(&self) -> MutexGuard<'_, PeerTest> {
        lock(&self.peer_test)
    }

    /// Gives the peer up if that has happened, since no completion tells of it.
    pub(super) fn notice_failed_keepalive(&self) {
        let mut test = self.peer_test();
        let Some(outcome) = test.posted.and_then(|posted| {
            // The handshake's QP is the first.
            let qp = lock(&self.qps).first()?.upgrade()?;
            qp.outcome_of(posted)
        }) else {
            return;
        };
        // The lock stays held, so that whoever finds nothing posted also finds the loss.
        test.posted = None;
        match outcome {
            Ok(()) => {}
            Err(Cause::RetriesExhausted) => self.lose_peer(Loss::IgnoresKeepalive),
            Err(_) => self.lose_peer(Loss::RefusesKeepalive),
        }
    }

    fn wake_owner(&self) -> Result<()> {
        let waker = self.id.wake_readers()?;
        *lock(&self.waker) = Some(waker);
        Ok(())
    }

    /// The next PSN of each QP in each direction. A packet that arrives proves the peer's QP to be there,
    /// and one that leaves either does so too or fails ours.
    fn progress(&self) -> Vec<Psn> {
        let qps: Vec<_> = lock(&self.qps).iter().filter_map(WeakQp::upgrade).collect();
        (qps.iter().filter_map(|qp| qp.query().ok()))
            .flat_map(|qp| [qp.attributes.send_psn, qp.attributes.receive_psn])
            .flatten()
            .collect()
    }

    fn is_peer_tested(&self) -> bool {
        let is_periodic = self.peer_test().when == Keepalives::Periodically;
        is_periodic || self.progress() != *lock(&self.progress_at_doubt)
    }

    /// The kernel gives a connection's attributes only from its request until its end.
    fn has_ended(&self) -> bool {
        (self.id.qp_attributes(QpState::Init))
            .is_err_and(|error| error.errno() == Some(libc::EINVAL))
    }

    /// A QP that the kernel refuses to flush stays for the next call.
    pub(super) fn flush(&self) -> Result<()> {
        // Held throughout, so that once the link has closed, no other thread is still flushing.
        let qps = &mut *lock(&self.qps);
        let (failed, mut result) = (QpAttributes::for_state(QpState::Error), Ok(()));
        qps.retain(
            |qp| match qp.upgrade().map_or(Ok(()), |qp| qp.modify(&failed)) {
                // After those failures the CQs give the buffers back instead.
                Ok(()) | Err(Error::DeviceRemoved { .. } | Error::CqFailed(_)) => false,
                Err(error) => {
                    result = Err(error);
                    true
                }
            },
        );
        result
    }
}

impl Connected for Unflushed {
    fn flush_if_hung_up(&self) {
        let is_flushed = lock(&self.qps).is_empty();
        if !is_flushed && self.has_ended() {
            // The link tries again when it reads the event.
            let _ = self.flush();
        }
    }

    fn doubt_peer(&self) {
        *lock(&self.progress_at_doubt) = self.progress();
    }

    fn test_peer(&self, advice: TestAdvice) {
        self.notice_failed_keepalive();
        let when = self.peer_test().when;
        let is_wanted = match advice {
            TestAdvice::AsBefore | TestAdvice::HoldBack => false,
            TestAdvice::Unwatched => when >= Keepalives::WhenUnwatched,
            TestAdvice::LastResort => when >= Keepalives::AsLastResort && !self.is_peer_tested(),
        };
        let test = &mut *self.peer_test();
        test.is_requested = is_wanted || test.is_requested && advice != TestAdvice::HoldBack;
        if is_wanted {
            // Only the sender's owner can post. If it cannot be woken, its next call does so.
            let _ = self.wake_owner();
        } else if !test.is_requested {
            lock(&self.waker).take_if(|_| self.loss().is_none());
        }
    }

    fn lose_peer(&self, loss: Loss) {
        if loss == Loss::MayHaveRestarted && self.is_peer_tested() {
            // A last resort that has not been posted yet could now only do harm.
            let test = &mut *self.peer_test();
            test.is_requested &= test.when != Keepalives::AsLastResort;
            return;
        }
        // A peer that has disconnected is not lost, however long that event has lain unread.
        if self.has_ended() || self.loss.set(loss).is_err() {
            return self.flush_if_hung_up();
        }
        // The link tries again when it wakes.
        let _ = self.flush();
        if self.wake_owner().is_err() {
            // This has an event too, though only once the kernel has given up resending.
            let _ = self.id.disconnect();
        }
    }
}
