//! The way to a peer's host, and how a request of ours takes it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;

use crate::types::{Error, Guid, QpNumber, Result};
use crate::uverbs_ioctl::cm::{CmChannel, CmEvent, CmId, IbPath, Parameters, PrivateData, Service};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Way {
    /// Both have port 0.
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    /// On InfiniBand, a connection's own, so that the subnet manager is not asked.
    pub(super) path: Option<IbPath>,
    /// The card that the connection uses.
    pub(super) card: Guid,
}

/// What an event means for a request.
pub(super) enum Progress {
    Resolving,
    Sent,
    /// The reason is a rejection's. An acceptance has none.
    Answered {
        reason: Option<u32>,
        data: Vec<u8>,
    },
}

pub(super) fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

impl Way {
    /// From this side's address and the peer's.
    pub(crate) fn new(addresses: [SocketAddr; 2], path: Option<IbPath>, card: Guid) -> Self {
        let [local, peer] = addresses.map(|address| with_port(address, 0));
        Self {
            local,
            peer,
            path,
            card,
        }
    }

    /// Starts a request, whose events are for [`advance`](Self::advance).
    pub(super) fn start(
        &self,
        channel: &Arc<CmChannel>,
        service: Service,
        to: SocketAddr,
        timeout: Duration,
    ) -> Result<CmId> {
        let id = channel.create_id(service)?;
        id.resolve_address(Some(self.local), to, timeout)?;
        Ok(id)
    }

    /// Takes the step that follows `event`, if one does. The request carries `data`.
    pub(super) fn advance(
        &self,
        id: &CmId,
        event: CmEvent,
        data: PrivateData,
        timeout: Duration,
    ) -> Result<Option<Progress>> {
        let failed = |errno: Errno| Error::kernel("ask a peer's host", errno);
        Ok(Some(match event {
            CmEvent::AddressResolved => {
                match &self.path {
                    Some(path) => id.set_path(path)?,
                    None => id.resolve_route(timeout)?,
                }
                Progress::Resolving
            }
            CmEvent::RouteResolved => {
                // No connection has QP 0, so the peer takes none for a stale one.
                id.connect(&Parameters::datagram(QpNumber::new(0), data))?;
                Progress::Sent
            }
            CmEvent::Rejected {
                reason,
                private_data,
            } => Progress::Answered {
                reason: Some(reason),
                data: private_data.to_vec(),
            },
            CmEvent::Response(_) | CmEvent::Resolved(_) => Progress::Answered {
                reason: None,
                data: Vec::new(),
            },
            CmEvent::Failed(errno) => return Err(failed(errno)),
            _ => return Ok(None),
        }))
    }
}
