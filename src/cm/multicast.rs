//! Joins a UD queue pair to an IP multicast group.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use super::datagram::check_datagram_qp;
use super::devices::{Domains, Ends, check_device};
use super::{DatagramTarget, Options, failure};
use crate::types::{Error, Gid, Result};
use crate::uverbs_ioctl::cm::{CmEvent, CmId, DatagramPeer, Service};
use crate::uverbs_ioctl::{Joiner, UserHandle};
use crate::verbs::qp::QpHandle;
use crate::verbs::waiting::{Sources, Waitable, block};

/// A queue pair's place in a multicast group, which it leaves when its last membership is dropped.
///
/// The kernel joins with the subnet manager on InfiniBand, and by IGMP or MLD on RoCE. Call
/// [`poll`](Self::poll) whenever the descriptor is readable.
#[derive(Debug)]
#[doc(alias(
    "rdma_join_multicast",
    "rdma_join_multicast_ex",
    "rdma_leave_multicast"
))]
pub struct Membership {
    id: CmId,
    ends: Ends,
    group: SocketAddr,
    /// The QP that receives, unless the membership is only for sending.
    qp: Option<QpHandle>,
    attached: Option<(Gid, Joiner)>,
    /// `None` until the join is complete.
    outcome: Option<Result<DatagramTarget>>,
}

impl Membership {
    /// Has `qp` receive the datagrams of `group`, through the interface that has the address
    /// `local`, and waits until it does. The QP is made from [`datagram_qp_options`](super::datagram_qp_options).
    pub fn join(group: IpAddr, local: IpAddr, qp: &QpHandle) -> Result<Self> {
        Self::start(group, local, qp)?.finish()
    }

    /// As [`join`](Self::join), but only to send: the switches deliver nothing to this port.
    pub fn join_to_send(group: IpAddr, local: IpAddr, qp: &QpHandle) -> Result<Self> {
        Self::begin(group, local, qp, true)?.finish()
    }

    /// As [`join`](Self::join), for a tokio runtime with I/O and time enabled.
    #[cfg(feature = "tokio")]
    pub async fn join_async(group: IpAddr, local: IpAddr, qp: &QpHandle) -> Result<Self> {
        Self::start(group, local, qp)?.finish_async().await
    }

    /// As [`join_to_send`](Self::join_to_send), for a tokio runtime with I/O and time enabled.
    #[cfg(feature = "tokio")]
    pub async fn join_to_send_async(group: IpAddr, local: IpAddr, qp: &QpHandle) -> Result<Self> {
        Self::begin(group, local, qp, true)?.finish_async().await
    }

    /// As [`join`](Self::join), without waiting.
    pub fn start(group: IpAddr, local: IpAddr, qp: &QpHandle) -> Result<Self> {
        Self::begin(group, local, qp, false)
    }

    fn begin(group: IpAddr, local: IpAddr, qp: &QpHandle, send_only: bool) -> Result<Self> {
        let [group, local] = [group, local].map(|ip| SocketAddr::new(ip.to_canonical(), 0));
        if !group.ip().is_multicast() {
            return Err(Error::invalid(
                Self::OPERATION,
                "group",
                format!("{} is not multicast", group.ip()),
            ));
        }
        if local.ip().is_unspecified() || local.is_ipv4() != group.is_ipv4() {
            let reason = "must be an address of the card, of the group's IP family";
            return Err(Error::invalid(Self::OPERATION, "local", reason));
        }
        let options = Options {
            pd: qp.protection_domain().cloned(),
            ..Options::default()
        };
        let id = options.create_id(Service::Datagram)?;
        id.bind(local)
            .map_err(|error| failure::of_binding(error, local))?;
        let ends = Domains::new(&options)?.require(Self::OPERATION, &id, local)?;
        check_datagram_qp(Self::OPERATION, qp, &ends.pd)?;
        id.join(group, send_only)?;
        Ok(Self {
            id,
            ends,
            group,
            qp: (!send_only).then(|| qp.clone()),
            attached: None,
            outcome: None,
        })
    }

    fn finish(mut self) -> Result<Self> {
        block(&mut self, Options::default().timeout)?;
        Ok(self)
    }

    #[cfg(feature = "tokio")]
    async fn finish_async(mut self) -> Result<Self> {
        crate::verbs::waiting::suspend(&mut self, Options::default().timeout).await?;
        Ok(self)
    }

    /// Where to send to the group, once the join is complete.
    pub fn target(&self) -> Option<&DatagramTarget> {
        self.outcome.as_ref()?.as_ref().ok()
    }

    /// Reads the kernel's news without waiting, and returns [`target`](Self::target).
    ///
    /// Once the join has failed, or has been lost to a change of subnet manager, every call fails.
    pub fn poll(&mut self) -> Result<Option<&DatagramTarget>> {
        while let Some(event) = self.id.next_event()? {
            if let Some(error) = failure::of_event(&event, Service::Datagram, self.group) {
                self.outcome = Some(Err(error));
            } else if let CmEvent::Resolved(peer) = event {
                self.outcome = Some(self.attach(&peer));
            }
        }
        if let Err(error) = check_device(Self::OPERATION, self.ends.pd.device()) {
            self.outcome = Some(Err(error));
        }
        let outcome = self.outcome.as_ref().map(Result::as_ref);
        outcome.transpose().map_err(Error::clone)
    }

    fn attach(&mut self, peer: &DatagramPeer) -> Result<DatagramTarget> {
        if let (Some(qp), Some(route), None) = (&self.qp, peer.address.route, self.attached) {
            let joiner = Joiner::Membership(UserHandle::unique());
            qp.join_multicast(route.destination, peer.address.lid, joiner)?;
            self.attached = Some((route.destination, joiner));
        }
        DatagramTarget::new(peer, &self.ends.pd)
    }
}

impl Waitable for Membership {
    type Output = ();
    const OPERATION: &'static str = "join a multicast group";

    fn attempt(&mut self) -> Result<Option<()>> {
        Ok(self.poll()?.map(drop))
    }

    fn sources(&self) -> Sources<'_> {
        Sources::of_device(self.ends.pd.device()).watching([self.id.watch()])
    }
}

impl AsFd for Membership {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let (Some(qp), Some((gid, joiner))) = (&self.qp, self.attached) {
            // It fails on a dead device.
            let _ = qp.leave_multicast(gid, joiner);
        }
    }
}
