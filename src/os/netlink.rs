//! The kernel's routes, links and neighbours.

use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourFlags, NeighbourMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType};

use crate::types::MacAddress;
use crate::types::error::errno_of;

/// The kernel's choice for one destination.
#[derive(Debug)]
pub(crate) struct Route {
    pub(crate) source: IpAddr,
    pub(crate) interface: u32,
    /// The gateway, or the destination itself.
    pub(crate) next_hop: IpAddr,
    pub(crate) mtu: Option<usize>,
}

#[derive(Debug)]
pub(crate) struct Tables {
    requests: OwnedFd,
    /// Readable once a link, an address, a route or a neighbour has changed.
    changes: OwnedFd,
}

fn open(groups: u32) -> Result<OwnedFd, Errno> {
    let family = socket::AddressFamily::Netlink;
    let fd = socket::socket(
        family,
        SockType::Raw,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkRoute,
    )?;
    socket::bind(fd.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
    Ok(fd)
}

fn family(address: IpAddr) -> AddressFamily {
    match address {
        IpAddr::V4(_) => AddressFamily::Inet,
        IpAddr::V6(_) => AddressFamily::Inet6,
    }
}

fn ip(address: RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

fn mac(bytes: Vec<u8>) -> Option<MacAddress> {
    bytes.try_into().ok().map(MacAddress::new)
}

impl Route {
    fn neighbour(&self) -> NeighbourMessage {
        let mut message = NeighbourMessage::default();
        (message.header.family, message.header.ifindex) = (family(self.next_hop), self.interface);
        message
            .attributes
            .push(NeighbourAttribute::Destination(self.next_hop.into()));
        message
    }
}

impl Tables {
    pub(crate) fn open() -> Result<Self, Errno> {
        let groups = libc::RTMGRP_LINK
            | libc::RTMGRP_NEIGH
            | libc::RTMGRP_IPV4_IFADDR
            | libc::RTMGRP_IPV4_ROUTE
            | libc::RTMGRP_IPV6_IFADDR
            | libc::RTMGRP_IPV6_ROUTE;
        Ok(Self {
            requests: open(0)?,
            changes: open(groups as u32)?,
        })
    }

    /// Whether anything has changed since the last call.
    pub(crate) fn have_changed(&self) -> bool {
        let mut changed = false;
        // ENOBUFS says that some notices were lost.
        while let Ok(_) | Err(Errno::ENOBUFS) =
            socket::recv(self.changes.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT)
        {
            changed = true;
        }
        changed
    }

    /// Sends a request that has exactly one answer. An acknowledgement is `None`.
    fn ask(&self, request: Message, flags: u16) -> Result<Option<Message>, Errno> {
        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let (fd, mut bytes) = (self.requests.as_raw_fd(), vec![0; 1 << 15]);
        message.serialize(&mut bytes[..message.buffer_len()]);
        socket::send(fd, &bytes[..message.buffer_len()], MsgFlags::empty())?;
        // The kernel answers before the send returns.
        let len = socket::recv(fd, &mut bytes, MsgFlags::MSG_DONTWAIT)?;
        match NetlinkMessage::deserialize(&bytes[..len]).map(|it| it.payload) {
            Ok(NetlinkPayload::InnerMessage(answer)) => Ok(Some(answer)),
            Ok(NetlinkPayload::Error(error)) => error
                .code
                .map_or(Ok(None), |code| Err(Errno::from_raw(-code.get()))),
            _ => Err(Errno::EBADMSG),
        }
    }

    /// `scope` is the interface of a link-local address, or zero.
    pub(crate) fn route(
        &self,
        from: Option<IpAddr>,
        to: IpAddr,
        scope: u32,
    ) -> Result<Route, Errno> {
        let mut request = RouteMessage::default();
        let bits = if to.is_ipv4() { 32 } else { 128 };
        request.header.address_family = family(to);
        request.header.destination_prefix_length = bits;
        request.header.source_prefix_length = from.map_or(0, |_| bits);
        request
            .attributes
            .push(RouteAttribute::Destination(to.into()));
        request
            .attributes
            .extend(from.map(|it| RouteAttribute::Source(it.into())));
        request
            .attributes
            .extend((scope != 0).then_some(RouteAttribute::Oif(scope)));
        let Some(Message::NewRoute(answer)) = self.ask(Message::GetRoute(request), 0)? else {
            return Err(Errno::EBADMSG);
        };
        let (mut source, mut interface, mut gateway, mut mtu) = (from, None, None, None);
        for attribute in answer.attributes {
            match attribute {
                RouteAttribute::PrefSource(address) => source = source.or(ip(address)),
                RouteAttribute::Oif(index) => interface = Some(index),
                RouteAttribute::Gateway(address) => gateway = ip(address),
                RouteAttribute::Via(RouteVia::Inet6(address)) => gateway = Some(address.into()),
                RouteAttribute::Metrics(metrics) => {
                    mtu = metrics.iter().find_map(|it| match it {
                        RouteMetric::Mtu(mtu) => Some(*mtu as usize),
                        _ => None,
                    });
                }
                _ => {}
            }
        }
        Ok(Route {
            source: source.ok_or(Errno::EADDRNOTAVAIL)?,
            interface: interface.ok_or(Errno::ENETUNREACH)?,
            next_hop: gateway.unwrap_or(to),
            mtu,
        })
    }

    /// An interface's name and MAC address.
    pub(crate) fn link(&self, index: u32) -> Result<(String, MacAddress), Errno> {
        let mut request = LinkMessage::default();
        request.header.index = index;
        let Some(Message::NewLink(answer)) = self.ask(Message::GetLink(request), 0)? else {
            return Err(Errno::EBADMSG);
        };
        let (mut name, mut address) = (None, None);
        for attribute in answer.attributes {
            match attribute {
                LinkAttribute::IfName(text) => name = Some(text),
                LinkAttribute::Address(bytes) => address = mac(bytes),
                _ => {}
            }
        }
        name.zip(address).ok_or(Errno::EPFNOSUPPORT)
    }

    /// The next hop's MAC address. The kernel gives one only while its entry is valid.
    pub(crate) fn neighbour(&self, route: &Route) -> Result<Option<MacAddress>, Errno> {
        match self.ask(Message::GetNeighbour(route.neighbour()), 0) {
            Ok(Some(Message::NewNeighbour(answer))) => {
                Ok(answer.attributes.into_iter().find_map(|it| match it {
                    NeighbourAttribute::LinkLayerAddress(bytes) => mac(bytes),
                    _ => None,
                }))
            }
            Ok(_) | Err(Errno::ENOENT) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// Has the kernel find or confirm the next hop's address, as it would for traffic of its own.
    /// Without `CAP_NET_ADMIN` only such traffic will do: an empty datagram to the discard port.
    pub(crate) fn solicit(&self, route: &Route) -> Result<(), Errno> {
        const DISCARD: u16 = 9;
        let mut request = route.neighbour();
        request.header.flags = NeighbourFlags::Use;
        match self.ask(Message::NewNeighbour(request), NLM_F_CREATE | NLM_F_ACK) {
            Err(Errno::EPERM) => {}
            other => return other.map(drop),
        }
        let (any, to): (IpAddr, SocketAddr) = match route.next_hop {
            IpAddr::V4(ip) => ([0; 4].into(), (ip, DISCARD).into()),
            IpAddr::V6(ip) => (
                [0_u8; 16].into(),
                SocketAddrV6::new(ip, DISCARD, 0, route.interface).into(),
            ),
        };
        let sent = UdpSocket::bind((any, 0)).and_then(|socket| socket.send_to(&[], to));
        sent.map(drop).map_err(|error| errno_of(&error))
    }
}

impl AsFd for Tables {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.changes.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_route_to_loopback_is_by_its_interface() {
        let (tables, localhost) = (Tables::open().unwrap(), IpAddr::from([127, 0, 0, 1]));
        let route = tables.route(None, localhost, 0).unwrap();
        assert_eq!((route.source, route.next_hop), (localhost, localhost));
        assert_eq!(
            tables.link(route.interface),
            Ok(("lo".into(), MacAddress::default()))
        );
        assert_eq!(tables.link(i32::MAX as u32), Err(Errno::ENODEV));
    }
}
