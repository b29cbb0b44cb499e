//! Finds a UD queue pair by address and port.

use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::listener::Port;
use super::options::private_data;
use super::{Options, Request, Resolver, Route, failure};
use crate::mlx5::wqe::Destination;
use crate::types::{Error, QpNumber, QpType, QueueKey, Result};
use crate::uverbs_ioctl::cm::{CmEvent, DatagramPeer, Parameters, PrivateData, Service};
use crate::verbs::qp::{QpHandle, QpOptions};
use crate::verbs::waiting::{FOREVER, Sources, Waitable, block};
use crate::verbs::{AddressHandle, ProtectionDomain};

/// The queue key of every datagram service and multicast group (Linux's `RDMA_UDP_QKEY`).
pub const QUEUE_KEY: QueueKey = QueueKey::new(0x0123_4567);
/// The most private data in a service lookup.
pub const MAX_LOOKUP_DATA: usize = 180;
/// The most private data in a service's answer or rejection.
pub const MAX_ANSWER_DATA: usize = 136;

/// The options of a UD queue pair that can serve an address or join a group: it has [`QUEUE_KEY`].
pub fn datagram_qp_options() -> QpOptions {
    let mut options = QpOptions::new(QpType::Ud);
    options.connection.queue_key = QUEUE_KEY;
    options
}

pub(super) fn check_datagram_qp(
    operation: &'static str,
    qp: &QpHandle,
    pd: &ProtectionDomain,
) -> Result<()> {
    let options = qp.options();
    if options.qp_type != QpType::Ud || options.connection.queue_key != QUEUE_KEY {
        return Err(Error::invalid(
            operation,
            "the QP",
            "must be made from `cm::datagram_qp_options()`",
        ));
    }
    super::devices::check_same_device(operation, qp, pd)
}

/// Where to send datagrams for a service or a multicast group. It derefs to the [`Destination`]
/// that [`Request::to`](crate::Request::to) takes.
#[derive(Clone, Debug)]
pub struct DatagramTarget {
    destination: Destination,
    handle: AddressHandle,
    pd: ProtectionDomain,
    qp: QpNumber,
    private_data: Vec<u8>,
}

impl DatagramTarget {
    pub(super) fn new(peer: &DatagramPeer, pd: &ProtectionDomain) -> Result<Self> {
        let handle = pd.create_address_handle(&peer.address)?;
        let destination = handle.destination(peer.qp, peer.queue_key);
        Ok(Self {
            destination,
            handle,
            pd: pd.clone(),
            qp: peer.qp,
            private_data: peer.private_data.to_vec(),
        })
    }

    /// A protection domain on the device that the path leaves by: the caller's, if it gave one.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }

    /// The path.
    pub fn address_handle(&self) -> &AddressHandle {
        &self.handle
    }

    /// The QP that serves the address.
    pub fn qp(&self) -> QpNumber {
        self.qp
    }

    /// A service's private data, which the wire pads with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }
}

impl Deref for DatagramTarget {
    type Target = Destination;

    #[inline(always)]
    fn deref(&self) -> &Destination {
        &self.destination
    }
}

/// Asks an address for the UD queue pair that serves it, and waits for the answer.
pub fn lookup(address: impl ToSocketAddrs, options: &Options) -> Result<DatagramTarget> {
    super::first_success(
        Lookup::OPERATION,
        address.to_socket_addrs(),
        options,
        |peer| block(&mut Lookup::start(peer, options)?, options.timeout),
    )
}

/// As [`lookup`], for a tokio runtime with I/O and time enabled.
#[cfg(feature = "tokio")]
pub async fn lookup_async(
    address: impl tokio::net::ToSocketAddrs,
    options: &Options,
) -> Result<DatagramTarget> {
    super::first_success_async(Lookup::OPERATION, address, options, |peer| async move {
        crate::verbs::waiting::suspend(&mut Lookup::start(peer, options)?, options.timeout).await
    })
    .await
}

/// A [`lookup`] for an event loop. Call [`try_finish`](Self::try_finish) whenever its descriptor is readable.
#[derive(Debug)]
pub struct Lookup {
    resolver: Resolver,
    route: Option<Route>,
    data: PrivateData,
}

impl Lookup {
    /// Starts the lookup, without waiting.
    pub fn start(peer: SocketAddr, options: &Options) -> Result<Self> {
        let data = private_data(Self::OPERATION, &options.private_data, MAX_LOOKUP_DATA)?;
        Ok(Self {
            resolver: Resolver::start_for(Service::Datagram, peer, options)?,
            route: None,
            data,
        })
    }

    /// The answer, if it has come by now. A lookup gives one result.
    pub fn try_finish(&mut self) -> Result<Option<DatagramTarget>> {
        let route = match self.route.take() {
            Some(route) => route,
            None => {
                let Some(route) = self.resolver.try_finish()? else {
                    return Ok(None);
                };
                route
                    .id
                    .connect(&Parameters::datagram(QpNumber::new(0), self.data.clone()))?;
                route
            }
        };
        while let Some(event) = route.id.next_event()? {
            if let CmEvent::Resolved(peer) = &event {
                return DatagramTarget::new(peer, route.pd()).map(Some);
            }
            failure::of_event(&event, Service::Datagram, route.ends.peer).map_or(Ok(()), Err)?;
        }
        super::devices::check_device(Self::OPERATION, route.pd().device())?;
        self.route = Some(route);
        Ok(None)
    }
}

impl Waitable for Lookup {
    type Output = DatagramTarget;
    const OPERATION: &'static str = "look up a datagram service";

    fn attempt(&mut self) -> Result<Option<DatagramTarget>> {
        self.try_finish()
    }

    fn sources(&self) -> Sources<'_> {
        self.resolver.sources()
    }
}

impl AsFd for Lookup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.resolver.as_fd()
    }
}

/// Answers [`lookup`]s of an address and port. Those ports are apart from a [`Listener`](super::Listener)'s.
///
/// Its descriptor is readable while [`try_request`](Self::try_request) has something to read.
#[derive(Debug)]
pub struct DatagramListener(Port);

impl DatagramListener {
    /// Listens on an address of an RDMA device, or on all of them with `0.0.0.0` or `[::]`.
    pub fn bind(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        Port::bind(Service::Datagram, address, options).map(Self)
    }

    /// The address that it listens on, with the port that the kernel chose for port 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local
    }

    /// Waits for a lookup.
    pub fn request(&mut self) -> Result<DatagramRequest> {
        block(&mut self.0, FOREVER).map(DatagramRequest)
    }

    /// As [`request`](Self::request), but fails with [`Error::TimedOut`] once `timeout` has passed.
    pub fn request_timeout(&mut self, timeout: Duration) -> Result<DatagramRequest> {
        block(&mut self.0, timeout).map(DatagramRequest)
    }

    /// As [`request`](Self::request). It is cancel safe.
    #[cfg(feature = "tokio")]
    pub async fn request_async(&mut self) -> Result<DatagramRequest> {
        let request = crate::verbs::waiting::suspend(&mut self.0, FOREVER).await;
        request.map(DatagramRequest)
    }

    /// The next lookup, without waiting.
    pub fn try_request(&mut self) -> Result<Option<DatagramRequest>> {
        Ok(self.0.attempt()?.map(DatagramRequest))
    }
}

impl AsFd for DatagramListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A peer that asks which queue pair serves an address. Dropping it rejects the peer.
#[derive(Debug)]
pub struct DatagramRequest(Request);

impl DatagramRequest {
    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer_addr()
    }

    /// The peer's private data, which the wire pads with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.0.private_data()
    }

    /// The listener's protection domain on the device that the lookup came by.
    pub fn pd(&self) -> &ProtectionDomain {
        self.0.pd()
    }

    /// Names `qp`, which was made from [`datagram_qp_options`], with up to [`MAX_ANSWER_DATA`] bytes.
    pub fn answer(self, qp: &QpHandle, data: &[u8]) -> Result<()> {
        const OPERATION: &str = "answer a lookup";
        check_datagram_qp(OPERATION, qp, self.pd())?;
        let data = private_data(OPERATION, data, MAX_ANSWER_DATA)?;
        self.0
            .id
            .accept(Some(&Parameters::datagram(qp.number(), data)))
    }

    /// Refuses, with up to [`MAX_ANSWER_DATA`] bytes for the peer's [`Error::Rejected`].
    pub fn reject(self, data: &[u8]) -> Result<()> {
        self.0.reject_within(data, MAX_ANSWER_DATA)
    }
}
