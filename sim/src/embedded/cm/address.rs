//! Ports, addresses and routes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use zerocopy::FromZeros;

use super::abi::WirePathRecord;
use super::{ConnectionManager, Event, EventKind, Id, State};
use crate::embedded::errno::*;
use crate::embedded::identity::{Identity, gid_of, is_on_link};
use crate::embedded::uverbs::abi::AhAttr;

const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
pub(super) const DEFAULT_HOP_LIMIT: u8 = 64;

/// What route resolution settles. Both ends of a connection share it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub mtu: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub packet_life: u8,
}

impl Route {
    /// The exponent of a time that covers the round trip and the responder's delay.
    pub fn ack_timeout(self, ack_delay: u8) -> u8 {
        let round_trip = self.packet_life.saturating_add(1);
        let close = round_trip.abs_diff(ack_delay) <= 1;
        round_trip
            .max(ack_delay)
            .saturating_add(close.into())
            .min(31)
    }
}

/// rdma_cm treats the loopback address like the unspecified one.
pub(super) fn is_wildcard(address: SocketAddr) -> bool {
    address.ip().is_unspecified() || address.ip().is_loopback()
}

fn unspecified_like(address: SocketAddr) -> SocketAddr {
    let ip: IpAddr = if address.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    (ip, 0).into()
}

fn lacks_scope(address: SocketAddr) -> bool {
    matches!(address, SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0)
}

impl Id {
    fn one_family(&self, bound_to: SocketAddr) -> bool {
        self.options.one_family.unwrap_or(bound_to.is_ipv4())
    }

    /// Whether a listener takes requests that are sent to `address`.
    pub fn answers_for(&self, address: SocketAddr) -> bool {
        self.source.is_some_and(|source| {
            if is_wildcard(source) {
                !self.one_family(source) || source.is_ipv4() == address.is_ipv4()
            } else {
                source.ip() == address.ip()
            }
        })
    }
}

impl ConnectionManager {
    fn interface_with(&self, ip: IpAddr) -> Option<usize> {
        self.interfaces
            .iter()
            .position(|interface| !interface.removed && interface.identity.has_address(ip))
    }

    /// Whether a packet from one interface gets to the other.
    pub(super) fn reaches(&self, from: usize, to: usize) -> bool {
        let (a, b) = (&self.interfaces[from], &self.interfaces[to]);
        a.up && b.up
            && !b.removed
            && a.paths[to].loss < 1.0
            && a.identity.ethernet == b.identity.ethernet
    }

    pub(super) fn bind(&mut self, id: u32, mut address: SocketAddr) -> Result {
        require(
            self.ids[id].state == State::Idle && !lacks_scope(address),
            EINVAL,
        )?;
        let local = if is_wildcard(address) {
            None
        } else {
            Some(self.interface_with(address.ip()).ok_or(EADDRNOTAVAIL)?)
        };
        if address.port() == 0 {
            address.set_port(self.free_port(self.ids[id].port_space)?);
        } else {
            require(address.port() >= FIRST_UNPRIVILEGED_PORT, EACCES)?;
            self.check_port(id, address, self.ids[id].options.reuse_address)?;
        }
        let bound = &mut self.ids[id];
        (bound.state, bound.local) = (State::Bound, local);
        (bound.source, bound.destination) = (Some(address), Some(unspecified_like(address)));
        self.ports
            .entry((bound.port_space, address.port()))
            .or_default()
            .push(id);
        Ok(())
    }

    fn free_port(&mut self, port_space: u16) -> Result<u16> {
        let (first, last) = EPHEMERAL_PORTS.into_inner();
        let mut candidates = (self.last_port.max(first) + 1..=last).chain(EPHEMERAL_PORTS);
        self.last_port = candidates
            .find(|&port| !self.ports.contains_key(&(port_space, port)))
            .ok_or(EADDRNOTAVAIL)?;
        Ok(self.last_port)
    }

    pub(super) fn port_holders(&self, port_space: u16, port: u16) -> &[u32] {
        self.ports
            .get(&(port_space, port))
            .map_or(&[], Vec::as_slice)
    }

    fn check_port(&self, id: u32, address: SocketAddr, reuse: bool) -> Result {
        let wanting = &self.ids[id];
        for &other in self
            .port_holders(wanting.port_space, address.port())
            .iter()
            .filter(|&&other| other != id)
        {
            let holder = &self.ids[other];
            let Some(held) = holder.source else { continue };
            let apart = wanting.one_family(address)
                && holder.one_family(held)
                && address.is_ipv4() != held.is_ipv4();
            if !(apart || reuse && holder.options.reuse_address) {
                require(!is_wildcard(address) && !is_wildcard(held), EADDRNOTAVAIL)?;
                require(address.ip() != held.ip(), EADDRINUSE)?;
            }
        }
        Ok(())
    }

    pub(super) fn release_port(&mut self, id: u32) {
        let Some(source) = self.ids[id].source else {
            return;
        };
        let key = (self.ids[id].port_space, source.port());
        if let Some(holders) = self.ports.get_mut(&key) {
            holders.retain(|&holder| holder != id);
            if holders.is_empty() {
                self.ports.remove(&key);
            }
        }
    }

    pub(super) fn listen(&mut self, id: u32) -> Result {
        if self.ids[id].state != State::Bound {
            self.bind(id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        if self.ids[id].options.reuse_address {
            self.check_port(id, self.ids[id].source.ok_or(EINVAL)?, false)?;
            self.ids[id].options.reuse_address = false;
        }
        self.ids[id].state = State::Listening;
        Ok(())
    }

    pub(super) fn resolve_address(
        &mut self,
        id: u32,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> Result {
        if self.ids[id].state != State::Bound {
            self.bind(id, source.unwrap_or(unspecified_like(destination)))?;
        }
        self.ids[id].destination = Some(destination);
        let mut source = self.ids[id].source.ok_or(EINVAL)?;
        require(source.is_ipv4() == destination.is_ipv4(), EINVAL)?;
        let bound_to = self.ids[id].local;
        let (local, remote);
        if is_wildcard(destination) {
            let present = |interface: &super::Interface| !interface.removed;
            local = bound_to
                .or_else(|| self.interfaces.iter().position(present))
                .ok_or(ENODEV)?;
            remote = local;
            if bound_to.is_none() {
                source.set_ip(if source.is_ipv4() {
                    Ipv4Addr::LOCALHOST.into()
                } else {
                    Ipv6Addr::LOCALHOST.into()
                });
            }
        } else {
            require(
                is_on_link(destination.ip())
                    && self.interfaces.iter().any(|interface| !interface.removed),
                ENETUNREACH,
            )?;
            // Every card's address is local to this host, so without a source the destination's own card is used.
            let found = self.interface_with(destination.ip());
            let Some(found) = found.filter(|&found| {
                bound_to.is_none_or(|local| local == found || self.reaches(local, found))
            }) else {
                self.report(id, Event::failed(EventKind::AddressError, ETIMEDOUT));
                return Ok(());
            };
            (local, remote) = (bound_to.unwrap_or(found), found);
            if bound_to.is_none() {
                source.set_ip(destination.ip());
            }
        }
        let resolved = &mut self.ids[id];
        (resolved.state, resolved.source) = (State::AddressResolved, Some(source));
        (resolved.local, resolved.remote) = (Some(local), Some(remote));
        self.report(id, Event::new(EventKind::AddressResolved));
        Ok(())
    }

    pub(super) fn resolve_route(&mut self, id: u32) -> Result {
        const ROCE_PACKET_LIFE: u8 = 16;
        const INFINIBAND_PACKET_LIFE: u8 = 18;
        let Id {
            state: State::AddressResolved,
            source: Some(source),
            destination: Some(destination),
            local: Some(local),
            remote: Some(remote),
            options,
            ..
        } = self.ids[id]
        else {
            return Err(EINVAL);
        };
        let (near, far) = (
            &self.interfaces[local].identity,
            &self.interfaces[remote].identity,
        );
        let route = if near.ethernet {
            // A loopback address belongs to no interface, and RoCE needs one.
            require(!is_wildcard(source), ENODEV)?;
            Route {
                mtu: near.mtu,
                traffic_class: options.type_of_service,
                flow_label: (u32::from(source.port()) * 31 + u32::from(destination.port()))
                    & 0xf_ffff,
                packet_life: options
                    .ack_timeout
                    .and_then(|timeout| timeout.checked_sub(1))
                    .unwrap_or(ROCE_PACKET_LIFE),
            }
        } else if self.reaches(local, remote) {
            Route {
                mtu: near.mtu.min(far.mtu),
                traffic_class: 0,
                flow_label: 0,
                packet_life: INFINIBAND_PACKET_LIFE,
            }
        } else {
            self.report(id, Event::failed(EventKind::RouteError, ETIMEDOUT));
            return Ok(());
        };
        (self.ids[id].state, self.ids[id].route) = (State::RouteResolved, Some(route));
        self.report(id, Event::new(EventKind::RouteResolved));
        Ok(())
    }

    /// Takes the place of route resolution. The path alone says where messages go, whatever address
    /// was resolved. Only InfiniBand's are known here.
    pub(super) fn set_path(&mut self, id: u32, path: &WirePathRecord) -> Result {
        require(self.ids[id].state == State::AddressResolved, EINVAL)?;
        let has_lid = |interface: &super::Interface| {
            !interface.identity.ethernet && interface.identity.lid.to_be_bytes() == path.dlid
        };
        let remote = self.interfaces.iter().position(has_lid).ok_or(EINVAL)?;
        let routed = &mut self.ids[id];
        (routed.state, routed.remote) = (State::RouteResolved, Some(remote));
        routed.route = Some(Route {
            mtu: path.mtu & 0x3f,
            traffic_class: path.traffic_class,
            flow_label: u32::from_be_bytes(path.flow_and_hops) >> 8 & 0xf_ffff,
            packet_life: path.life & 0x3f,
        });
        self.report(id, Event::new(EventKind::RouteResolved));
        Ok(())
    }

    pub(super) fn identity(&self, interface: Option<usize>) -> Option<&Identity> {
        Some(&self.interfaces[interface?].identity)
    }

    /// The GID that stands for an end of a path: its IP address on RoCE, its port's GID on InfiniBand.
    pub(super) fn gid(&self, interface: Option<usize>, address: Option<SocketAddr>) -> [u8; 16] {
        match (self.identity(interface), address) {
            (Some(identity), Some(address)) if identity.ethernet => gid_of(address.ip()),
            (Some(identity), _) => identity.gids[0].gid,
            (None, _) => [0; 16],
        }
    }

    /// The address vector from an id to its peer.
    pub(super) fn path(&self, id: &Id) -> AhAttr {
        let mut path = AhAttr {
            port: 1,
            ..AhAttr::new_zeroed()
        };
        let (Some(near), Some(far), Some(route)) =
            (self.identity(id.local), self.identity(id.remote), id.route)
        else {
            return path;
        };
        if near.ethernet {
            (path.is_global, path.hop_limit) = (1, DEFAULT_HOP_LIMIT);
            (path.flow_label, path.traffic_class) = (route.flow_label, route.traffic_class);
            path.dgid = self.gid(id.remote, id.destination);
            path.sgid_index = near.routable_gid_index(self.gid(id.local, id.source));
        } else {
            path.dlid = far.lid;
        }
        path
    }
}
