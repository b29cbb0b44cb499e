//! The connection manager's commands, on `/dev/infiniband/rdma_cm`.
//!
//! Each connection's id has a channel of its own, so that it can be waited on alone.
#![allow(unsafe_code)]

mod channel;
mod event;
mod socket_address;

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) use self::channel::{CmChannel, Manager};
use self::channel::{call, explain};
pub(crate) use self::event::{CmEvent, DatagramPeer, Parameters, PrivateData};
use super::abi::cm::{self as abi, command, option};
use super::abi::qp::ModifyQp;
use super::command::address;
use super::qp_state::{self, Mask};
use super::seam::DeviceFile;
use super::timebase::Timebase;
use crate::os::watched::Watch;
use crate::types::{AckTimeout, Error, Gid, Guid, Mtu, PortNumber, QpAttributes, QpState, Result};

/// What an id is for. The first two are the user's, each with a port space of its own. The others
/// watch [peers' hosts](super::peer_hosts), in the one port space that takes any type of QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    Connected,
    Datagram,
    /// A listener for a type of QP that no request can name, so the kernel rejects them all.
    Marker,
    /// A request for a UC connection, which hardly any program would listen for.
    Probe,
    /// A datagram look-up, or its listener.
    Greeting,
}

impl Service {
    /// What the kernel puts in each event of an id. Ours say how to decode it. With zero there are none.
    fn user_id(self) -> u64 {
        match self {
            Self::Marker => 0,
            Self::Connected | Self::Probe => 1,
            Self::Datagram | Self::Greeting => 2,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum CmOption {
    TypeOfService(u8),
    AckTimeout(AckTimeout),
}

/// What the kernel has resolved for an id so far.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) local: Option<SocketAddr>,
    pub(crate) peer: Option<SocketAddr>,
    /// `None` until the id is bound to a device.
    pub(crate) device: Option<RouteDevice>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RouteDevice {
    pub(crate) guid: Guid,
    pub(crate) port: PortNumber,
    pub(crate) gid: Gid,
    /// `None` until there is a path.
    pub(crate) mtu: Option<Mtu>,
}

/// An InfiniBand path record, as the subnet manager gave it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IbPath(abi::PathData);

impl IbPath {
    /// The port that it leads to. In the record, that follows the service id.
    pub(crate) fn destination(&self) -> Gid {
        let [_, _, a, b, c, d, ..] = self.0.path_rec;
        Gid::new(zerocopy::transmute!([a, b, c, d]))
    }
}

/// The counterpart of a socket. Dropping it rejects or disconnects its peer and leaves its groups.
#[derive(Debug)]
pub(crate) struct CmId {
    channel: Arc<CmChannel>,
    id: u32,
    destroyed: AtomicBool,
    service: Service,
}

fn destroy(file: &DeviceFile, id: u32) {
    // It fails in a forked child, as it should. In the owner, closing the file does the same.
    let _: Result<abi::DestroyIdResponse, _> =
        call(file, command::DESTROY_ID, |response| abi::DestroyId {
            response,
            id,
            reserved: 0,
        });
}

fn milliseconds(timeout: Duration) -> u32 {
    // The kernel refuses zero, and keeps the value in an int.
    timeout.as_millis().clamp(1, i32::MAX as u128) as u32
}

impl CmId {
    /// A new id on a channel of its own.
    pub(crate) fn create(manager: &Manager, service: Service) -> Result<Self> {
        CmChannel::open(manager)?.create_id(service)
    }

    fn new(channel: Arc<CmChannel>, id: u32, service: Service) -> Self {
        Self {
            channel,
            id,
            destroyed: AtomicBool::new(false),
            service,
        }
    }

    /// How its channel's events name it.
    pub(crate) fn number(&self) -> u32 {
        self.id
    }

    /// Makes its descriptor readable, for as long as the result is kept, with an event that means
    /// nothing. Only the kernel can add an event, and a loopback address resolves at once.
    pub(crate) fn wake_readers(&self) -> Result<Self> {
        // It takes a port, so it keeps out of the space of connections.
        let other = self.channel.create_id(Service::Datagram)?;
        other.resolve_address(None, (Ipv4Addr::LOCALHOST, 0).into(), Duration::ZERO)?;
        Ok(other)
    }

    /// Moves the id of a request to this listener onto its own descriptor, or else rejects it.
    pub(crate) fn adopt(&self, id: u32) -> Result<Self> {
        let fd = self.channel.file.get().as_fd().as_raw_fd();
        let channel = CmChannel::open(&self.channel.manager).and_then(|channel| {
            call(channel.file.get(), command::MIGRATE_ID, |response| {
                abi::Migrate { response, id, fd }
            })
            .map(|_: abi::MigrateResponse| channel)
            .map_err(|errno| explain("take a connection request", errno))
        });
        let channel = channel.inspect_err(|_| destroy(self.channel.file.get(), id))?;
        Ok(Self::new(channel, id, self.service))
    }

    pub(crate) fn watch(&self) -> Watch<'_> {
        self.channel.file.watch()
    }

    /// Whether a sleep has found an event that has not been read.
    pub(crate) fn may_have_events(&self) -> bool {
        self.channel.file.may_be_readable()
    }

    pub(crate) fn timebase(&self) -> Timebase {
        self.channel.manager.timebase()
    }

    pub(crate) fn service(&self) -> Service {
        self.service
    }

    fn ask<Request: IntoBytes + Immutable, Response: FromBytes + IntoBytes>(
        &self,
        operation: &'static str,
        cmd: u32,
        request: impl FnOnce(u64) -> Request,
    ) -> Result<Response> {
        tracing::debug!(id = self.id, operation, "connection manager command");
        call(self.channel.file.get(), cmd, request).map_err(|errno| explain(operation, errno))
    }

    fn tell(
        &self,
        operation: &'static str,
        cmd: u32,
        request: impl IntoBytes + Immutable,
    ) -> Result<()> {
        self.ask(operation, cmd, |_| request)
    }

    pub(crate) fn set_option(&self, value: CmOption) -> Result<()> {
        let (optname, bytes) = match value {
            CmOption::TypeOfService(tos) => (option::ID_TOS, [tos]),
            CmOption::AckTimeout(timeout) => (option::ID_ACK_TIMEOUT, [timeout.code()]),
        };
        let (optval, optlen) = (address(bytes.as_ptr()), bytes.len() as u32);
        let request = abi::SetOption {
            optval,
            id: self.id,
            level: option::ID,
            optname,
            optlen,
        };
        self.tell("set a connection option", command::SET_OPTION, request)
    }

    pub(crate) fn bind(&self, local: SocketAddr) -> Result<()> {
        let request = abi::Bind {
            response: 0,
            addr: socket_address::encode(local),
            id: self.id,
        };
        self.tell("bind an address", command::BIND_IP, request)
            .map_err(|error| match error {
                // The id was made a moment ago, so this EACCES is about the port.
                Error::CredentialsChanged { .. } if (1..1024).contains(&local.port()) => {
                    let operation = "bind a port below 1024 without CAP_NET_BIND_SERVICE";
                    Error::kernel(operation, Errno::EACCES)
                }
                other => other,
            })
    }

    pub(crate) fn listen(&self, backlog: u32) -> Result<()> {
        self.tell(
            "listen",
            command::LISTEN,
            abi::Listen {
                id: self.id,
                backlog,
            },
        )
    }

    /// Starts to find the local device for `peer`. An event gives the result.
    pub(crate) fn resolve_address(
        &self,
        local: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        let request = abi::ResolveAddress {
            src_addr: local.map(socket_address::encode).unwrap_or_default(),
            dst_addr: socket_address::encode(peer),
            id: self.id,
            timeout_ms: milliseconds(timeout),
        };
        self.tell("resolve an address", command::RESOLVE_IP, request)
    }

    /// Starts to find the path to the peer. An event gives the result.
    pub(crate) fn resolve_route(&self, timeout: Duration) -> Result<()> {
        let request = abi::ResolveRoute {
            id: self.id,
            timeout_ms: milliseconds(timeout),
        };
        self.tell("resolve a route", command::RESOLVE_ROUTE, request)
    }

    /// The path of an id that has one.
    pub(crate) fn path(&self) -> Result<IbPath> {
        /// Most kernels leave out a path that would fit exactly, so this has room for one more.
        #[derive(FromBytes, IntoBytes)]
        #[repr(C)]
        struct Paths(abi::PathResponse, [abi::PathData; 2]);
        let request = |response| abi::Query {
            response,
            id: self.id,
            option: abi::query::PATH,
        };
        let Paths(_, [path, _]) = self.ask("query a path", command::QUERY, request)?;
        Ok(IbPath(path))
    }

    /// Does for [`resolve_route`](Self::resolve_route), with a path that is known.
    pub(crate) fn set_path(&self, IbPath(path): &IbPath) -> Result<()> {
        let request = abi::SetOption {
            optval: address(std::ptr::from_ref(path)),
            id: self.id,
            level: option::IB,
            optname: option::IB_PATH,
            optlen: size_of_val(path) as u32,
        };
        self.tell("set a path", command::SET_OPTION, request)
    }

    pub(crate) fn route(&self) -> Result<Route> {
        let request = |response| abi::Query {
            response,
            id: self.id,
            option: 0,
        };
        let route: abi::RouteResponse = self.ask("query a route", command::QUERY_ROUTE, request)?;
        Ok(Route {
            local: socket_address::decode(&route.src_addr),
            peer: socket_address::decode(&route.dst_addr),
            // A GUID of zero is a real device's, so go by the port.
            device: (route.port_num != 0).then(|| RouteDevice {
                guid: Guid::new(route.node_guid.get()),
                port: PortNumber::new(route.port_num),
                gid: Gid::new(route.ib_route[0].sgid),
                mtu: Mtu::from_code(route.ib_route[0].mtu as u8),
            }),
        })
    }

    /// What the kernel would give a QP of this connection on its way into `state`, less any
    /// alternate path.
    pub(crate) fn qp_attributes(&self, state: QpState) -> Result<QpAttributes> {
        let qp_state = state.code().into();
        let request = |response| abi::InitQpAttributes {
            response,
            id: self.id,
            qp_state,
        };
        let raw: abi::QpAttributes = self.ask(
            "get a connection's QP attributes",
            command::INIT_QP_ATTR,
            request,
        )?;
        let fields = ModifyQp {
            dest: raw.ah_attr.into(),
            qkey: raw.qkey,
            rq_psn: raw.rq_psn,
            sq_psn: raw.sq_psn,
            dest_qp_num: raw.dest_qp_num,
            qp_access_flags: raw.qp_access_flags,
            pkey_index: raw.pkey_index,
            qp_state: state.code(),
            path_mtu: raw.path_mtu as u8,
            max_rd_atomic: raw.max_rd_atomic,
            max_dest_rd_atomic: raw.max_dest_rd_atomic,
            min_rnr_timer: raw.min_rnr_timer,
            port_num: raw.port_num,
            timeout: raw.timeout,
            retry_cnt: raw.retry_cnt,
            rnr_retry: raw.rnr_retry,
            ..Default::default()
        };
        Ok(qp_state::decode(
            &fields,
            Mask::from_bits_truncate(raw.qp_attr_mask),
        ))
    }

    pub(crate) fn connect(&self, parameters: &Parameters) -> Result<()> {
        let request = abi::Connect {
            conn_param: parameters.encode(),
            ece: parameters.ece.to_wire(),
            id: self.id,
            ..Default::default()
        };
        self.tell("send a connection request", command::CONNECT, request)
    }

    /// Answers a request with `parameters`, or with `None` confirms the answer to our own.
    pub(crate) fn accept(&self, parameters: Option<&Parameters>) -> Result<()> {
        let conn_param = parameters.map(Parameters::encode).unwrap_or_default();
        let request = abi::Accept {
            uid: self.service.user_id(),
            conn_param,
            ece: parameters.map_or([0; 2], |parameters| parameters.ece.to_wire()),
            id: self.id,
            ..Default::default()
        };
        self.tell("accept a connection", command::ACCEPT, request)
    }

    pub(crate) fn reject(&self, data: &PrivateData) -> Result<()> {
        let (private_data, private_data_len) = event::pad(data);
        let request = abi::Reject {
            id: self.id,
            private_data_len,
            private_data,
            ..Default::default()
        };
        self.tell("reject a connection", command::REJECT, request)
    }

    /// Ends a handshake at any stage by destroying the id. The descriptor stays, and is quiet.
    ///
    /// `reject` will not do once our own message is out: the kernel then goes on resending that,
    /// and the destroy blocks for minutes until it has given up.
    pub(crate) fn abort(&self) {
        if !self.destroyed.swap(true, Ordering::Relaxed) {
            destroy(self.channel.file.get(), self.id);
        }
    }

    /// Sends a disconnect request, or answers the peer's.
    pub(crate) fn disconnect(&self) -> Result<()> {
        self.tell(
            "disconnect",
            command::DISCONNECT,
            abi::Disconnect { id: self.id },
        )
    }

    /// Starts to join a multicast group, until the id is dropped. An event gives the result.
    pub(crate) fn join(&self, group: SocketAddr, send_only: bool) -> Result<()> {
        let mut addr = [0; 128];
        addr[..size_of::<abi::SocketAddress>()].copy_from_slice(&socket_address::encode(group));
        let addr_size = socket_address::size(group);
        let join_flags = if send_only {
            abi::join::SENDONLY_FULLMEMBER
        } else {
            abi::join::FULLMEMBER
        };
        let request = |response| abi::Join {
            response,
            uid: self.service.user_id(),
            id: self.id,
            addr_size,
            join_flags,
            addr,
        };
        self.ask("join a multicast group", command::JOIN_MCAST, request)
            .map(|_: abi::CreateIdResponse| ())
    }

    /// The next event, without waiting.
    pub(crate) fn next_event(&self) -> Result<Option<CmEvent>> {
        let event = self.channel.next_event()?;
        Ok(event.map(|(_, event)| event))
    }

    /// The same for a connection, which passes over the events of [`wake_readers`](Self::wake_readers).
    /// That id is on any card, and would tell of that card's removal.
    pub(crate) fn next_own_event(&self) -> Result<Option<CmEvent>> {
        loop {
            match self.channel.next_event()? {
                Some((number, _)) if number != self.id => {}
                event => return Ok(event.map(|(_, event)| event)),
            }
        }
    }
}

impl AsFd for CmId {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.file.as_fd()
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // Closing is not enough while a forked child holds a copy of the descriptor.
        self.abort();
    }
}
