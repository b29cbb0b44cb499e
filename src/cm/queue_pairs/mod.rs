//! The QPs of one link, which are flushed together when it ends.

mod doubts;

use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::keepalive::PeerTest;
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
