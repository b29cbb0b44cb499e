//! The QPs of one link, which are flushed together when it ends.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::os::lock;
use crate::types::{Error, Psn, QpAttributes, QpState, Result};
use crate::uverbs_ioctl::cm::CmId;
use crate::uverbs_ioctl::hangups::Connected;
use crate::uverbs_ioctl::peer_hosts::Loss;
use crate::verbs::Device;
use crate::verbs::qp::{QpHandle, WeakQp};

/// Those that have not been flushed yet.
#[derive(Debug)]
pub(super) struct Unflushed {
    id: Arc<CmId>,
    qps: Mutex<Vec<WeakQp>>,
    has_keepalive: AtomicBool,
    /// What `progress` gave when the peer was last doubted.
    progress_at_doubt: Mutex<Vec<Psn>>,
    loss: OnceLock<Loss>,
    /// Holds the event that has the link look at `loss`.
    waker: Mutex<Option<CmId>>,
}

impl Unflushed {
    pub(super) fn new(id: &Arc<CmId>) -> Arc<Self> {
        Arc::new(Self {
            id: Arc::clone(id),
            qps: Mutex::default(),
            has_keepalive: AtomicBool::new(false),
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

    /// Says whether something tests the peer's QP, and so settles whether its host has restarted.
    pub(super) fn set_keepalive(&self, has_keepalive: bool) {
        self.has_keepalive.store(has_keepalive, Ordering::Relaxed);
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
        self.has_keepalive.load(Ordering::Relaxed)
            || self.progress() != *lock(&self.progress_at_doubt)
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

    fn lose_peer(&self, loss: Loss) {
        if loss == Loss::MayHaveRestarted && self.is_peer_tested() {
            return;
        }
        // A peer that has disconnected is not lost, however long that event has lain unread.
        if self.has_ended() || self.loss.set(loss).is_err() {
            return self.flush_if_hung_up();
        }
        // The link tries again when it wakes.
        let _ = self.flush();
        match self.id.wake_readers() {
            Ok(waker) => *lock(&self.waker) = Some(waker),
            // This has an event too, though only once the kernel has given up resending.
            Err(_) => drop(self.id.disconnect()),
        }
    }
}
