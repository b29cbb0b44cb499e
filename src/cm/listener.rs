//! The accepting side.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::devices::{Domains, Ends};
use super::handshakes::Handshakes;
use super::link::Side;
use super::options::{MAX_ACCEPT_DATA, MAX_REJECT_DATA, private_data};
use super::{Connection, Link, Options, failure, mtu};
use crate::types::{Error, PortNumber, Result};
use crate::uverbs_ioctl::cm::{CmEvent, CmId, Parameters, Service};
use crate::verbs::ProtectionDomain;
use crate::verbs::qp::QpHandle;
use crate::verbs::waiting::{Deadline, FOREVER, Sources, Waitable, block};

/// A bound port, and the requests that arrive on it.
#[derive(Debug)]
pub(super) struct Port {
    id: CmId,
    pub(super) local: SocketAddr,
    domains: Domains,
    removed: bool,
}

impl Port {
    pub(super) fn bind(
        service: Service,
        address: impl ToSocketAddrs,
        options: &Options,
    ) -> Result<Self> {
        super::first_success("listen", address.to_socket_addrs(), options, |local| {
            let id = options.create_id(service)?;
            id.bind(local)
                .map_err(|error| failure::of_binding(error, local))?;
            let mut domains = Domains::new(options)?;
            let route = id.route()?;
            if route.device.is_some() {
                // Else every request would be turned away unseen.
                domains.require("listen", &id, local)?;
            }
            id.listen(options.backlog)?;
            Ok(Self {
                id,
                local: route.local.unwrap_or(local),
                domains,
                removed: false,
            })
        })
    }

    /// `None` for a request that cannot be served. Dropping its id rejects it.
    fn take(&mut self, id: u32, terms: Parameters) -> Result<Option<Request>> {
        let id = self.id.adopt(id)?;
        let Some(ends) = self.domains.locate(&id)? else {
            return Ok(None);
        };
        if let Some(asked) = ends.mtu.filter(|_| id.service() == Service::Connected) {
            let limit = ends.pd.device().port(ends.port)?.active_mtu;
            if asked > limit {
                let complaint = mtu::complaint(asked, limit);
                tracing::warn!(peer = %ends.peer, complaint, "rejected a peer");
                // It fails if the peer has withdrawn.
                let _ = id.reject(&complaint.bytes().collect());
                return Ok(None);
            }
        }
        Ok(Some(Request {
            id: Arc::new(id),
            ends,
            terms: Box::new(terms),
        }))
    }
}

impl Waitable for Port {
    type Output = Request;
    const OPERATION: &'static str = "wait for a request";

    fn attempt(&mut self) -> Result<Option<Request>> {
        self.domains.check_device(Self::OPERATION)?;
        while !self.removed {
            match self.id.next_event()? {
                None => return Ok(None),
                Some(CmEvent::Request { id, parameters }) => match self.take(id, parameters) {
                    Ok(None) => {}
                    Ok(request) => return Ok(request),
                    Err(error) => failure::pass_over_if_the_peers(error)?,
                },
                Some(event) => self.removed = event == CmEvent::DeviceRemoved,
            }
        }
        Err(Error::DeviceRemoved {
            operation: Self::OPERATION,
        })
    }

    fn sources(&self) -> Sources<'_> {
        self.domains.sources(&self.id)
    }
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

/// Listens for connections, like `std::net::TcpListener`. RDMA's ports are apart from TCP's.
///
/// Its descriptor is readable while [`try_request`](Self::try_request) has something to read.
/// Dropping it rejects the waiting requests, and leaves its connections as they are.
#[derive(Debug)]
#[doc(alias("rdma_bind_addr", "rdma_listen"))]
pub struct Listener {
    port: Port,
    options: Options,
    /// Kept here so that a dropped future does not lose them.
    handshakes: Handshakes,
    /// Whether the last attempt to accept left the port's requests for later.
    is_holding_back: bool,
}

impl Listener {
    /// Listens on an address of an RDMA device, or on all of them with `0.0.0.0` or `[::]`.
    pub fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(address, &Options::default())
    }

    /// As [`bind`](Self::bind), with the options that [`accept`](Self::accept) will use. If they
    /// name a device, requests that arrive by another are rejected.
    pub fn bind_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        private_data("listen", &options.private_data, MAX_ACCEPT_DATA)?;
        let port = Port::bind(Service::Connected, address, options)?;
        Ok(Self {
            port,
            options: options.clone(),
            handshakes: Handshakes::new()?,
            is_holding_back: false,
        })
    }

    /// The address that it listens on, with the port that the kernel chose for port 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.port.local
    }

    /// Waits for a peer and accepts it. Peers that fail in the handshake are passed over.
    ///
    /// Connections that arrive by one device share a protection domain. A peer that is slow to
    /// confirm does not hold up the others: up to [`Options::backlog`](field@Options::backlog)
    /// handshakes overlap, and a later call returns those that finish later.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&mut self) -> Result<Connection> {
        self.accept_timeout(FOREVER)
    }

    /// As [`accept`](Self::accept), but fails with [`Error::TimedOut`] once `timeout` has passed.
    pub fn accept_timeout(&mut self, timeout: Duration) -> Result<Connection> {
        block(self, timeout)
    }

    /// As [`accept`](Self::accept). It is cancel safe: the next call carries the handshakes on.
    #[cfg(feature = "tokio")]
    pub async fn accept_async(&mut self) -> Result<Connection> {
        crate::verbs::waiting::suspend(self, FOREVER).await
    }

    /// Starts a handshake. Silent peers give way to it, so that they cannot use up the card or the process.
    fn answer(&mut self, request: &Request) -> Result<()> {
        let options = &self.options;
        self.handshakes.trim(options.backlog.max(2) as usize - 1);
        loop {
            let side = Side::Accepting(request.terms.clone());
            match Connection::prepare(Arc::clone(&request.id), request.ends.clone(), side, options)
            {
                Ok(prepared) => {
                    return (self.handshakes).start(
                        prepared,
                        request.id.timebase(),
                        options.timeout,
                    );
                }
                Err(error) if self.handshakes.make_room_after(&error) => {}
                Err(error) => return failure::pass_over_if_the_peers(error),
            }
        }
    }

    /// Waits for a request, for the caller to look at before it accepts or rejects.
    pub fn request(&mut self) -> Result<Request> {
        block(&mut self.port, FOREVER)
    }

    /// As [`request`](Self::request), but fails with [`Error::TimedOut`] once `timeout` has passed.
    pub fn request_timeout(&mut self, timeout: Duration) -> Result<Request> {
        block(&mut self.port, timeout)
    }

    /// As [`request`](Self::request). It is cancel safe.
    #[cfg(feature = "tokio")]
    pub async fn request_async(&mut self) -> Result<Request> {
        crate::verbs::waiting::suspend(&mut self.port, FOREVER).await
    }

    /// The next request, without waiting.
    pub fn try_request(&mut self) -> Result<Option<Request>> {
        self.port.attempt()
    }
}

impl Waitable for Listener {
    type Output = Connection;
    const OPERATION: &'static str = "accept";

    fn attempt(&mut self) -> Result<Option<Connection>> {
        loop {
            if let Some(connection) = self.handshakes.next_established()? {
                return Ok(Some(connection));
            }
            self.is_holding_back = self
                .handshakes
                .head_start()
                .is_some_and(|end| !end.has_passed());
            if self.is_holding_back {
                return Ok(None);
            }
            match self.port.attempt() {
                Ok(Some(request)) => self.answer(&request)?,
                Ok(None) => return Ok(None),
                Err(error) if self.handshakes.make_room_after(&error) => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn sources(&self) -> Sources<'_> {
        self.handshakes.add_to(if self.is_holding_back {
            Sources::without_device(self.port.id.timebase())
                .or_at(self.handshakes.head_start().unwrap_or(&Deadline::NEVER))
        } else {
            self.port.sources()
        })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.port.as_fd()
    }
}

/// A peer that asks for a connection. Dropping it rejects the peer, and so does an error.
#[derive(Debug)]
#[doc(alias("rdma_get_request", "rdma_reject"))]
pub struct Request {
    pub(super) id: Arc<CmId>,
    ends: Ends,
    terms: Box<Parameters>,
}

impl Request {
    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.ends.peer
    }

    /// The address that the peer asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.ends.local
    }

    /// The peer's private data, which the wire pads with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.terms.private_data
    }

    /// The listener's protection domain on the device that the request came by.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.ends.pd
    }

    /// The port that the request came by.
    pub fn port(&self) -> PortNumber {
        self.ends.port
    }

    /// Accepts, and waits for the peer to confirm.
    pub fn accept(self, options: &Options) -> Result<Connection> {
        let mut connection = self.prepare(options)?;
        connection.establish()?;
        Ok(connection)
    }

    /// As [`accept`](Self::accept). Dropping the future rejects the peer.
    #[cfg(feature = "tokio")]
    pub async fn accept_async(self, options: &Options) -> Result<Connection> {
        let mut connection = self.prepare(options)?;
        connection.establish_async().await?;
        Ok(connection)
    }

    /// Makes the connection's QP and CQs, and sends nothing yet. Post receives, then call
    /// [`Connection::establish`] or [`Connection::start`].
    pub fn prepare(self, options: &Options) -> Result<Connection> {
        Connection::prepare(self.id, self.ends, Side::Accepting(self.terms), options)
    }

    /// As [`prepare`](Self::prepare), for a new RC QP that the caller made. Of `options`, only
    /// the private data and the two time-outs count.
    pub fn prepare_qp(self, qp: &QpHandle, options: &Options) -> Result<Link> {
        Link::new(self.id, self.ends, Side::Accepting(self.terms), qp, options)
    }

    /// Refuses, with up to [`MAX_REJECT_DATA`] bytes for the peer's [`Error::Rejected`].
    pub fn reject(self, data: &[u8]) -> Result<()> {
        self.reject_within(data, MAX_REJECT_DATA)
    }

    pub(super) fn reject_within(self, data: &[u8], limit: usize) -> Result<()> {
        match self.id.reject(&private_data("reject", data, limit)?) {
            // The peer has withdrawn, which comes to the same.
            Err(error) if error.errno() == Some(libc::EINVAL) => Ok(()),
            other => other,
        }
    }
}
