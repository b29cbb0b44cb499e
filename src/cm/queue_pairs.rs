//! The QPs of one link, which are flushed together when it ends.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::devices::Ends;
use crate::os::lock;
use crate::os::namespace::Namespace;
use crate::types::{Error, QpAttributes, QpState, Result};
use crate::uverbs_ioctl::cm::CmId;
use crate::uverbs_ioctl::hangups::Connected;
use crate::uverbs_ioctl::peer_hosts::HostWatch;
use crate::verbs::Device;
use crate::verbs::qp::{QpHandle, WeakQp};

/// Those that have not been flushed yet.
#[derive(Debug)]
pub(super) struct Unflushed {
    id: Arc<CmId>,
    qps: Mutex<Vec<WeakQp>>,
    has_lost_peer: AtomicBool,
    /// Holds the event that has the link look at `has_lost_peer`.
    waker: Mutex<Option<CmId>>,
}

impl Unflushed {
    pub(super) fn new(id: &Arc<CmId>) -> Arc<Self> {
        Arc::new(Self {
            id: Arc::clone(id),
            qps: Mutex::default(),
            has_lost_peer: AtomicBool::new(false),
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

    /// While the result is kept, they are flushed if the peer's host is silent for `timeout`.
    pub(super) fn watch_host(
        self: &Arc<Self>,
        ends: &Ends,
        timeout: Duration,
    ) -> Result<HostWatch> {
        let context = ends.pd.context();
        let path = (!context.is_roce(ends.port))
            .then(|| self.id.path())
            .transpose()?;
        let connection = Arc::downgrade(self) as Weak<dyn Connected>;
        let mut addresses = [ends.local, ends.peer];
        // The kernel gives an accepted connection's addresses no scope, and binds none without.
        if let [SocketAddr::V6(local), SocketAddr::V6(peer)] = &mut addresses
            && local.ip().is_unicast_link_local()
            && local.scope_id() == 0
            && let Ok(namespace) = Namespace::current()
            && let Some(interface) = namespace.holder_of((*local.ip()).into())
        {
            local.set_scope_id(interface);
            peer.set_scope_id(interface);
        }
        Ok((context.peer_hosts()).watch(addresses, path, timeout, connection))
    }

    pub(super) fn has_lost_peer(&self) -> bool {
        self.has_lost_peer.load(Ordering::Acquire)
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
        // The kernel gives a connection's attributes only from its request until its end.
        let has_ended = |error: Error| error.errno() == Some(libc::EINVAL);
        let is_flushed = lock(&self.qps).is_empty();
        if !is_flushed && self.id.qp_attributes(QpState::Init).is_err_and(has_ended) {
            // The link tries again when it reads the event.
            let _ = self.flush();
        }
    }

    fn lose_peer(&self) {
        self.has_lost_peer.store(true, Ordering::Release);
        // The link tries again when it wakes.
        let _ = self.flush();
        match self.id.wake_readers() {
            Ok(waker) => *lock(&self.waker) = Some(waker),
            // This has an event too, though only once the kernel has given up resending.
            Err(_) => drop(self.id.disconnect()),
        }
    }
}
