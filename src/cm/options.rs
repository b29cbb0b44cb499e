//! How to connect or listen.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::types::{Access, Error, Result, setters};
use crate::uverbs_ioctl::cm::{CmId, CmOption, Manager, PrivateData, Service};
use crate::verbs::cq::CqHandle;
use crate::verbs::qp::QpOptions;
use crate::verbs::waiting::{Deadline, Timebase};
use crate::verbs::{ConnectOptions, Device, ProtectionDomain};

/// The most private data in a connection request.
pub const MAX_REQUEST_DATA: usize = 56;
/// The most private data in an acceptance.
pub const MAX_ACCEPT_DATA: usize = 196;
/// The most private data in a rejection.
pub const MAX_REJECT_DATA: usize = 148;

/// How to connect or listen. Nothing changes it, so one value serves any number of connections.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[doc(alias("rdma_set_option", "rdma_create_srq", "rdma_create_srq_ex"))]
pub struct Options {
    /// The domain of the QP, and so the device. By default it is the SRQ's, or else a new one on
    /// the device of the CQs, or on the device that the route leaves by.
    pub pd: Option<ProtectionDomain>,
    /// The QP's sizes, its SRQ, what the peer may do, and the timers and read depths.
    ///
    /// The route sets the rest of [`QpOptions::connection`](field@QpOptions::connection), and a
    /// value given for one of those is refused.
    pub qp: QpOptions,
    /// The CQ of the sends. Without one, each connection makes its own.
    pub send_cq: Option<CqHandle>,
    /// The CQ of the receives. Without one, each connection makes its own, unless the SRQ has one.
    pub receive_cq: Option<CqHandle>,
    /// What to tell the peer in the request or the acceptance. It arrives padded with zeros.
    pub private_data: Vec<u8>,
    /// The local address to connect from. By default the routing table chooses.
    pub source: Option<SocketAddr>,
    /// How long a blocking or awaited handshake or close may take: 30 s.
    pub timeout: Duration,
    /// How many requests may wait for a listener, and how many handshakes it overlaps: 1,024.
    pub backlog: u32,
    /// How long the peer's host may be silent, as after a loss of power, before the connection fails
    /// as [`Error::Unreachable`]: 15 s. Waits and health checks on the device ask the host's kernel five
    /// times in that time, and give up after nine rounds, at 24 to 30 s. They use no QP, and the
    /// peer's program sees nothing. `None` never asks.
    ///
    /// The answers also show a host that has restarted, if the peer uses this library, later than 0.1.0.
    /// Any other peer gets a [keep-alive](field@Self::keepalive) every 20 rounds, and sooner after a
    /// silence. The manual's page on connections says when that is possible.
    pub peer_timeout: Option<Duration>,
    /// How often a [`Connection`](super::Connection)'s waits and health checks send a keep-alive,
    /// besides those that [`peer_timeout`](field@Self::peer_timeout) calls for: never by default.
    ///
    /// That is a write of no bytes, which has no completion. If it fails, the connection fails as
    /// [`Error::Unreachable`]. So the peer's QP must allow writes. librdmacm's do, and so does one with
    /// this option, though only to regions that allow them.
    pub keepalive: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            pd: None,
            qp: QpOptions::default(),
            send_cq: None,
            receive_cq: None,
            private_data: Vec::new(),
            source: None,
            timeout: Duration::from_secs(30),
            backlog: 1024,
            peer_timeout: Some(Duration::from_secs(15)),
            keepalive: None,
        }
    }
}

impl Options {
    /// The defaults, on the caller's protection domain. This is also how to reach the embedded
    /// software card: the domain of such a card selects its fabric and its address.
    pub fn on(pd: &ProtectionDomain) -> Self {
        Self {
            pd: Some(pd.clone()),
            ..Self::default()
        }
    }

    setters!(qp: QpOptions, timeout: Duration, backlog: u32, peer_timeout: Option<Duration>, keepalive: Option<Duration>);

    /// Sets [`send_cq`](field@Self::send_cq).
    #[must_use]
    pub fn send_cq(self, cq: &CqHandle) -> Self {
        Self {
            send_cq: Some(cq.clone()),
            ..self
        }
    }

    /// Sets [`receive_cq`](field@Self::receive_cq).
    #[must_use]
    pub fn receive_cq(self, cq: &CqHandle) -> Self {
        Self {
            receive_cq: Some(cq.clone()),
            ..self
        }
    }

    /// Sets [`private_data`](field@Self::private_data).
    #[must_use]
    pub fn private_data(self, bytes: impl AsRef<[u8]>) -> Self {
        Self {
            private_data: bytes.as_ref().to_vec(),
            ..self
        }
    }

    /// Sets [`source`](field@Self::source), with any port.
    #[must_use]
    pub fn source(self, ip: impl Into<IpAddr>) -> Self {
        Self {
            source: Some(SocketAddr::new(ip.into(), 0)),
            ..self
        }
    }

    /// Sets what the peer may do to regions that allow it, which is nothing by default.
    #[must_use]
    pub fn access(self, access: Access) -> Self {
        Self {
            qp: self.qp.access(access),
            ..self
        }
    }

    /// Sets the IP type of service: the DSCP in its upper six bits. The connecting side's value
    /// holds in both directions.
    #[must_use]
    pub fn type_of_service(mut self, value: u8) -> Self {
        self.qp.connection.traffic_class = value;
        self
    }

    pub(super) fn given_pd(&self) -> Option<&ProtectionDomain> {
        self.pd
            .as_ref()
            .or(self.qp.srq.as_ref().map(|srq| srq.protection_domain()))
    }

    /// The device that the caller's objects tie the connection to.
    pub(super) fn device(&self) -> Option<&Device> {
        let cq = self.send_cq.as_ref().or(self.receive_cq.as_ref());
        self.given_pd()
            .map(ProtectionDomain::device)
            .or(cq.map(CqHandle::device))
    }

    /// When a handshake that starts now has to be over.
    pub(super) fn deadline(&self) -> Deadline {
        Deadline::after(self.timebase(), self.timeout)
    }

    pub(super) fn timebase(&self) -> Timebase {
        (self.device()).map_or(Timebase::Host, |device| device.context().timebase())
    }

    pub(super) fn create_id(&self, service: Service) -> Result<CmId> {
        #[cfg(feature = "sim")]
        let manager = self
            .sim_card()
            .map_or(Manager::Kernel, |card| Manager::Sim(card.fabric().clone()));
        #[cfg(not(feature = "sim"))]
        let manager = Manager::Kernel;
        let id = CmId::create(&manager, service)?;
        let connection = &self.qp.connection;
        if connection.traffic_class != 0 {
            id.set_option(CmOption::TypeOfService(connection.traffic_class))?;
        }
        // On RoCE the peer derives its own time-out from this one.
        if service == Service::Connected && connection.ack_timeout.duration().is_some() {
            id.set_option(CmOption::AckTimeout(connection.ack_timeout))?;
        }
        Ok(id)
    }

    #[cfg(feature = "sim")]
    fn sim_card(&self) -> Option<&mlx5_sim::Card> {
        self.device()?.context().sim_card()
    }

    /// The address to reach `peer` from, unless the routing table is to choose.
    pub(super) fn source_for(&self, peer: SocketAddr) -> Result<Option<SocketAddr>> {
        if let Some(source) = self.source.map(super::canonical) {
            if source.is_ipv4() != peer.is_ipv4() {
                let reason = format!("{} is of another IP family than {}", source.ip(), peer.ip());
                return Err(Error::invalid("connect", "source", reason));
            }
            return Ok(Some(source));
        }
        // The cards of a software fabric share no routing table.
        #[cfg(feature = "sim")]
        if let Some(card) = self.sim_card() {
            let ip = if peer.is_ipv4() {
                IpAddr::V4(card.ipv4())
            } else {
                IpAddr::V6(card.ipv6())
            };
            return Ok(Some(SocketAddr::new(ip, 0)));
        }
        Ok(None)
    }
}

pub(super) fn private_data(
    operation: &'static str,
    bytes: &[u8],
    limit: usize,
) -> Result<PrivateData> {
    Error::check_limit(operation, "private data", bytes.len(), limit)?;
    Ok(bytes.iter().copied().collect())
}

/// Refuses a setting that the route would override.
pub(super) fn check_left_to_route(operation: &'static str, given: &ConnectOptions) -> Result<()> {
    let default = ConnectOptions::default();
    let settings = [
        ("gid", given.gid != default.gid),
        ("mtu", given.mtu != default.mtu),
        ("psn", given.psn != default.psn),
        (
            "partition_index",
            given.partition_index != default.partition_index,
        ),
        (
            "service_level",
            given.service_level != default.service_level,
        ),
        ("flow_label", given.flow_label != default.flow_label),
        ("hop_limit", given.hop_limit != default.hop_limit),
        (
            "source_path_bits",
            given.source_path_bits != default.source_path_bits,
        ),
        ("static_rate", given.static_rate != default.static_rate),
        ("always_route", given.always_route),
    ];
    match settings.into_iter().find(|setting| setting.1) {
        Some((field, _)) => Err(Error::invalid(
            operation,
            field,
            "comes from the route; leave it at its default",
        )),
        None => Ok(()),
    }
}
