//! Paths, address handles and multicast groups.

use std::net::IpAddr;

use super::Session;
use super::abi::{AhAttr, CreateAh, Mlx5AhResponse, Multicast, QpDest};
use super::object::Body;
use super::qp_request::{CreateFlags, QpType};
use super::write::Call;
use crate::card::{Address, Gid, GidEntry, GidKind, GlobalRoute, Mac};
use crate::embedded::errno::*;
use crate::embedded::identity::{ip_of, is_on_link, mac_of_link_local};

/// The hop limit of the host's routes, which replaces the caller's.
const ROUTE_HOP_LIMIT: u8 = 64;

impl From<QpDest> for AhAttr {
    fn from(dest: QpDest) -> Self {
        let QpDest {
            dgid,
            flow_label,
            dlid,
            sgid_index,
            hop_limit,
            traffic_class,
            sl,
            path_bits,
            static_rate,
            is_global,
            port,
            ..
        } = dest;
        Self {
            dgid,
            flow_label,
            sgid_index,
            hop_limit,
            traffic_class,
            reserved1: 0,
            dlid,
            sl,
            path_bits,
            static_rate,
            is_global,
            port,
            reserved2: 0,
        }
    }
}

impl Session<'_> {
    /// Checks a path and, on Ethernet, finds the destination's MAC address.
    pub(super) fn resolve(&self, path: &AhAttr) -> Result<Address> {
        const SLOWEST_RATE: u8 = 2;
        const FASTEST_RATE: u8 = 23;
        let ethernet = self.device.identity.ethernet;
        require(path.port == 1 && (path.is_global != 0 || !ethernet), EINVAL)?;
        let mut address = Address {
            lid: path.dlid,
            mac: [0; 6],
            service_level: path.sl & 0xf,
            global: None,
        };
        if path.is_global != 0 {
            let source = self.gid(path.sgid_index.into())?;
            let mut route = GlobalRoute {
                gid: path.dgid,
                source_index: path.sgid_index,
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
                flow_label: path.flow_label & 0xf_ffff,
            };
            if ethernet {
                address = Address {
                    lid: 0,
                    mac: self.find_mac(&source, &mut route)?,
                    service_level: path.sl & 7,
                    global: None,
                };
            }
            address.global = Some(route);
        }
        require(
            matches!(path.static_rate, 0 | SLOWEST_RATE..=FASTEST_RATE),
            EINVAL,
        )?;
        Ok(address)
    }

    fn find_mac(&self, source: &GidEntry, route: &mut GlobalRoute) -> Result<Mac> {
        let [.., a, b, c, d] = route.gid;
        match ip_of(route.gid) {
            IpAddr::V4(ip) if ip.is_multicast() => Ok([0x01, 0x00, 0x5e, b & 0x7f, c, d]),
            IpAddr::V6(ip) if ip.is_multicast() => Ok([0x33, 0x33, a, b, c, d]),
            IpAddr::V6(ip) if ip.is_unicast_link_local() && source.kind == GidKind::RoceV1 => {
                Ok(mac_of_link_local(route.gid))
            }
            ip => {
                require(ip.is_ipv4() == ip_of(source.gid).is_ipv4(), EINVAL)?;
                require(is_on_link(ip), ENETUNREACH)?;
                let mut neighbours = self
                    .interfaces
                    .iter()
                    .filter(|interface| !interface.removed)
                    .map(|interface| &interface.identity);
                route.hop_limit = ROUTE_HOP_LIMIT;
                Ok(neighbours
                    .find(|card| card.ethernet && card.has_address(ip))
                    .ok_or(ETIMEDOUT)?
                    .mac)
            }
        }
    }
}

/// The handle is only an answer and a hold on its domain: the driver writes the address into each request.
pub(super) fn create_ah(session: &mut Session<'_>, call: &Call) -> Result {
    let command: CreateAh = session.request(call)?;
    let handle = session.new_handle()?;
    require(command.attr.port == 1, EINVAL)?;
    session.parent_pd(command.pd)?;
    let address = session.resolve(&command.attr)?;
    if session.device.identity.ethernet {
        let len = std::mem::offset_of!(Mlx5AhResponse, reserved);
        require(call.driver.out_len >= len, EINVAL)?;
        let response = Mlx5AhResponse {
            response_length: len as u32,
            dmac: address.mac,
            reserved: [0; 6],
        };
        call.driver
            .caller
            .write_within(call.driver.out, len, &response)?;
    }
    session.created = Some(Body::Ah);
    call.core.fill(&handle)
}

fn has_group(groups: &[(Gid, u16)], gid: Gid) -> bool {
    groups.iter().any(|(group, _)| *group == gid)
}

pub(super) fn attach(session: &mut Session<'_>, call: &Call) -> Result {
    let Multicast { gid, qp, mlid, .. } = session.request(call)?;
    let ethernet = session.device.identity.ethernet;
    let (number, qp) = session.find_qp(qp)?;
    if qp.groups.contains(&(gid, mlid)) {
        return Ok(());
    }
    require(
        ip_of(gid).is_multicast()
            && qp.kind == QpType::Ud
            && (ethernet || (0xc000..0xffff).contains(&mlid)),
        EINVAL,
    )?;
    require(!qp.flags.contains(CreateFlags::SOURCE_QPN), EOPNOTSUPP)?;
    if !has_group(&qp.groups, gid) {
        session.network.attach_multicast(number, gid)?;
    }
    session.qp(number)?.groups.push((gid, mlid));
    Ok(())
}

pub(super) fn detach(session: &mut Session<'_>, call: &Call) -> Result {
    let Multicast { gid, qp, mlid, .. } = session.request(call)?;
    let (number, qp) = session.find_qp(qp)?;
    qp.groups.remove(
        qp.groups
            .iter()
            .position(|&group| group == (gid, mlid))
            .ok_or(EINVAL)?,
    );
    if !has_group(&qp.groups, gid) {
        session.network.detach_multicast(number, gid)?;
    }
    Ok(())
}
