//! The connecting side, up to the point where it has a device and a path.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::devices::{Domains, Ends};
use super::link::Side;
use super::{Connection, Link, Options, failure};
use crate::types::{Error, PortNumber, Result};
use crate::uverbs_ioctl::cm::{CmEvent, CmId, Service};
use crate::verbs::ProtectionDomain;
use crate::verbs::qp::QpHandle;
use crate::verbs::waiting::{Sources, Waitable, block};

/// The kernel asks for a silent neighbour until the time is up, so this is how soon that shows.
const LONGEST_RESOLUTION: Duration = Duration::from_secs(5);

/// A search for the device and the path to a peer, for an event loop.
///
/// Call [`try_finish`](Self::try_finish) whenever its descriptor is readable, and drop it once
/// that has given a [`Route`]. The connection that follows has the same descriptor.
#[derive(Debug)]
pub struct Resolver {
    id: Arc<CmId>,
    peer: SocketAddr,
    domains: Domains,
    timeout: Duration,
    finished: bool,
}

impl Resolver {
    /// Starts the search, without waiting.
    pub fn start(peer: SocketAddr, options: &Options) -> Result<Self> {
        Self::start_for(Service::Connected, peer, options)
    }

    pub(super) fn start_for(service: Service, peer: SocketAddr, options: &Options) -> Result<Self> {
        let peer = super::canonical(peer);
        let source = options.source_for(peer)?;
        let id = options.create_id(service)?;
        if let Some(source) = source {
            id.bind(source)
                .map_err(|error| failure::of_binding(error, source))?;
        }
        // Half, so that the kernel's verdict arrives before the caller's time is up.
        let timeout = (options.timeout / 2).min(LONGEST_RESOLUTION);
        id.resolve_address(source, peer, timeout)
            .map_err(|error| failure::of_resolving(error, peer))?;
        Ok(Self {
            id: Arc::new(id),
            peer,
            domains: Domains::new(options)?,
            timeout,
            finished: false,
        })
    }

    /// The route, if it has been found by now. A search gives one result.
    pub fn try_finish(&mut self) -> Result<Option<Route>> {
        if self.finished {
            return Err(Error::invalid(
                Self::OPERATION,
                "the search",
                "has finished already",
            ));
        }
        let result = self.advance();
        self.finished = !matches!(result, Ok(None));
        result
    }

    fn advance(&mut self) -> Result<Option<Route>> {
        self.domains.check_device(Self::OPERATION)?;
        while let Some(event) = self.id.next_event()? {
            match event {
                CmEvent::AddressResolved => {
                    self.id
                        .resolve_route(self.timeout)
                        .map_err(|error| failure::of_resolving(error, self.peer))?;
                }
                CmEvent::RouteResolved => {
                    let ends = self.domains.require(Self::OPERATION, &self.id, self.peer)?;
                    return Ok(Some(Route {
                        id: Arc::clone(&self.id),
                        ends,
                    }));
                }
                other => {
                    failure::of_event(&other, self.id.service(), self.peer).map_or(Ok(()), Err)?
                }
            }
        }
        Ok(None)
    }
}

impl Waitable for Resolver {
    type Output = Route;
    const OPERATION: &'static str = "resolve an address";

    fn attempt(&mut self) -> Result<Option<Route>> {
        self.try_finish()
    }

    fn sources(&self) -> Sources<'_> {
        self.domains.sources(&self.id)
    }
}

impl AsFd for Resolver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

/// The way to a peer, which has not been asked anything yet.
#[derive(Debug)]
#[doc(alias(
    "rdma_resolve_addr",
    "rdma_resolve_route",
    "rdma_create_qp",
    "rdma_create_qp_ex"
))]
pub struct Route {
    pub(super) id: Arc<CmId>,
    pub(super) ends: Ends,
}

impl Route {
    /// Finds the route to `peer`, and waits for it.
    pub fn resolve(peer: SocketAddr, options: &Options) -> Result<Self> {
        block(&mut Resolver::start(peer, options)?, options.timeout)
    }

    /// As [`resolve`](Self::resolve), for a tokio runtime with I/O and time enabled.
    #[cfg(feature = "tokio")]
    pub async fn resolve_async(peer: SocketAddr, options: &Options) -> Result<Self> {
        crate::verbs::waiting::suspend(&mut Resolver::start(peer, options)?, options.timeout).await
    }

    /// A protection domain on the device that the route leaves by: the caller's, if it gave one.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.ends.pd
    }

    /// The port that the route leaves by.
    pub fn port(&self) -> PortNumber {
        self.ends.port
    }

    /// The address that the route starts from.
    pub fn local_addr(&self) -> SocketAddr {
        self.ends.local
    }

    /// Makes the connection's QP and CQs, and sends nothing yet. Post receives, then call
    /// [`Connection::establish`] or [`Connection::start`].
    pub fn prepare(self, options: &Options) -> Result<Connection> {
        Connection::prepare(self.id, self.ends, Side::Connecting, options)
    }

    /// As [`prepare`](Self::prepare), for a new RC QP that the caller made. Of `options`, only
    /// the private data and the two time-outs count.
    pub fn prepare_qp(self, qp: &QpHandle, options: &Options) -> Result<Link> {
        Link::new(self.id, self.ends, Side::Connecting, qp, options)
    }
}
