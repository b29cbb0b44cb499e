//! Where a session's frames go, and how the kernel's tables say so.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage};

use crate::os::netlink::{Route, Tables};
use crate::os::watched::Watched;
use crate::types::{Error, MacAddress, Result};
use crate::verbs::Device;

pub(super) const OPERATION: &str = "open a TCP session";

/// The link layer of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// The source address of its frames.
    pub local_mac: MacAddress,
    /// The gateway's address, or the peer's.
    pub next_hop_mac: MacAddress,
    /// The id in their 802.1Q tag, if they have one.
    pub vlan: Option<u16>,
    /// The longest IP packet.
    pub mtu: usize,
}

impl Path {
    /// The Ethernet header for packets to `remote`.
    pub(super) fn header(&self, remote: IpAddr) -> ArrayVec<u8, 18> {
        let tag = self.vlan.map(|id| [0x8100, id]).into_iter().flatten();
        let ether_type = if remote.is_ipv4() { 0x0800 } else { 0x86dd };
        let addresses = [self.next_hop_mac, self.local_mac].map(MacAddress::octets);
        let words = tag.chain([ether_type]).flat_map(u16::to_be_bytes);
        addresses.into_iter().flatten().chain(words).collect()
    }
}

/// What the kernel knows of a session, and keeps for it.
#[derive(Debug)]
pub(super) struct KernelPath {
    pub(super) tables: Watched<Tables>,
    /// A socket that is bound and never listens. No other can take its port.
    _port: OwnedFd,
    local: IpAddr,
    remote: SocketAddr,
}

fn scope(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id(),
    }
}

fn reserve(local: SocketAddr) -> Result<(OwnedFd, u16), Errno> {
    let family = if local.is_ipv4() {
        AddressFamily::Inet
    } else {
        AddressFamily::Inet6
    };
    let fd = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    socket::bind(fd.as_raw_fd(), &SockaddrStorage::from(local))?;
    let bound: SockaddrStorage = socket::getsockname(fd.as_raw_fd())?;
    let port = (bound.as_sockaddr_in().map(|it| it.port()))
        .or(bound.as_sockaddr_in6().map(|it| it.port()));
    Ok((fd, port.ok_or(Errno::EAFNOSUPPORT)?))
}

impl KernelPath {
    /// Chooses and reserves what `local` leaves open, and waits for the next hop's address.
    pub(super) fn resolve(
        device: &Device,
        local: Option<SocketAddr>,
        remote: SocketAddr,
        timeout: Duration,
    ) -> Result<(Self, SocketAddr, Path)> {
        let unreachable = |errno: Errno| Error::Unreachable {
            peer: remote,
            errno: errno as i32,
        };
        let tables =
            Tables::open().map_err(|errno| Error::kernel("read the kernel's routes", errno))?;
        let from = local.map(|it| it.ip()).filter(|it| !it.is_unspecified());
        let route = tables
            .route(from, remote.ip(), scope(remote))
            .map_err(unreachable)?;
        // This keeps the scope of a link-local address.
        let mut address = remote;
        address.set_ip(route.source);
        address.set_port(local.map_or(0, |it| it.port()));
        let (fd, port) =
            reserve(address).map_err(|errno| Error::kernel("reserve a TCP port", errno))?;
        let kernel = Self {
            tables: Watched::new(tables),
            _port: fd,
            local: route.source,
            remote,
        };
        let start = Instant::now();
        loop {
            kernel.tables.get().have_changed();
            if let Some(path) = kernel.look_up(device)? {
                return Ok((kernel, SocketAddr::new(route.source, port), path));
            }
            let left = timeout.checked_sub(start.elapsed());
            let left = left.ok_or_else(|| unreachable(Errno::EHOSTUNREACH))?;
            kernel.tables.get().solicit(&route).map_err(unreachable)?;
            let changes = &mut [PollFd::new(kernel.tables.watch().fd, PollFlags::POLLIN)];
            device
                .context()
                .timebase()
                .poll(changes, Some(left))
                .map_err(|errno| Error::kernel(OPERATION, errno))?;
        }
    }

    fn unreachable(&self, errno: Errno) -> Error {
        Error::Unreachable {
            peer: self.remote,
            errno: errno as i32,
        }
    }

    fn route(&self) -> Result<Route> {
        let route =
            (self.tables.get()).route(Some(self.local), self.remote.ip(), scope(self.remote));
        route.map_err(|errno| self.unreachable(errno))
    }

    /// The path as it is now, unless the kernel lacks the next hop's address.
    pub(super) fn look_up(&self, device: &Device) -> Result<Option<Path>> {
        let (tables, route) = (self.tables.get(), self.route()?);
        let (name, local_mac) = tables
            .link(route.interface)
            .map_err(|errno| self.unreachable(errno))?;
        let interface = device
            .context()
            .find_interface(&name)
            .map_err(|error| match error {
                Error::InvalidArgument { reason, .. } => Error::invalid(
                    OPERATION,
                    "the route",
                    format!("leaves by another interface: {reason}"),
                ),
                other => other,
            })?;
        let next_hop = tables
            .neighbour(&route)
            .map_err(|errno| self.unreachable(errno))?;
        Ok(next_hop.map(|next_hop_mac| Path {
            local_mac,
            next_hop_mac,
            vlan: interface.vlan,
            mtu: route
                .mtu
                .map_or(interface.mtu, |mtu| mtu.min(interface.mtu)),
        }))
    }

    /// The kernel sees none of the session's traffic, so it checks the next hop only when asked.
    pub(super) fn solicit(&self) -> Result<()> {
        self.tables
            .get()
            .solicit(&self.route()?)
            .map_err(|errno| self.unreachable(errno))
    }
}
