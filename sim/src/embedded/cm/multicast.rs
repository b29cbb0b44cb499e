//! Joining and leaving multicast groups by IP address.

use std::net::IpAddr;

use zerocopy::FromZeros;

use super::abi::{DatagramParams, IdWithResponse, Join, sized_address};
use super::address::DEFAULT_HOP_LIMIT;
use super::commands::{PORT_SPACE_UDP, Request};
use super::{ConnectionManager, DATAGRAM_QKEY, Event, EventKind, State};
use crate::embedded::errno::*;
use crate::embedded::identity::gid_of;
use crate::embedded::uverbs::abi::AhAttr;

const FIRST_MULTICAST_LID: u16 = 0xc000;
const MULTICAST_QPN: u32 = 0xff_ffff;

#[derive(Debug)]
pub(super) struct Membership {
    pub id: u32,
    pub events_reported: u32,
}

/// The InfiniBand group of an IP group: IPoIB's mapping (RFC 4391), with a signature of its own for the UDP port space.
fn infiniband_group(ip: IpAddr, port_space: u16) -> [u8; 16] {
    let (family, group): (u128, u128) = match ip {
        IpAddr::V4(ip) => (0x40, (ip.to_bits() & 0x0fff_ffff).into()),
        IpAddr::V6(ip) => (0x60, ip.to_bits() & ((1 << 80) - 1)),
    };
    let signature = family << 8
        | if port_space == PORT_SPACE_UDP {
            0x01
        } else {
            0x1b
        };
    (0xff12 << 112 | signature << 96 | 0xffff << 80 | group).to_be_bytes()
}

pub(super) fn join(
    cm: &mut ConnectionManager,
    request: &mut Request<'_>,
    command: &Join,
) -> Result {
    const SEND_ONLY: u16 = 1;
    let group = sized_address(&command.address, command.size)?.ip();
    request.needs_room(4)?;
    require(command.flags <= SEND_ONLY, EINVAL)?;
    let card = cm.on_device(request.file, command.id)?;
    let id = &cm.ids[command.id];
    require(
        matches!(id.state, State::Bound | State::AddressResolved) && id.is_datagram(),
        EINVAL,
    )?;
    require(!group.is_unspecified(), EINVAL)?;
    let mut address = AhAttr {
        is_global: 1,
        port: 1,
        ..AhAttr::new_zeroed()
    };
    if card.ethernet {
        // Linux has no IPv6 multicast over RoCE v2, and its IGMP join checks the address.
        require(group.is_ipv4(), ENOTSUPP)?;
        require(group.is_multicast() || command.flags == SEND_ONLY, EINVAL)?;
        (address.dgid, address.hop_limit) = (gid_of(group), DEFAULT_HOP_LIMIT);
        address.sgid_index = card.routable_gid_index(cm.gid(id.local, id.source));
    } else {
        address.dgid = infiniband_group(group, id.port_space);
        let index = cm
            .groups
            .iter()
            .position(|&known| known == address.dgid)
            .unwrap_or(cm.groups.len());
        require(index < usize::from(u16::MAX - FIRST_MULTICAST_LID), ENOMEM)?;
        if index == cm.groups.len() {
            cm.groups.push(address.dgid);
        }
        address.dlid = FIRST_MULTICAST_LID + index as u16;
    }
    request.respond(command.response, &cm.memberships.next_number())?;
    let membership = cm.memberships.insert(Membership {
        id: command.id,
        events_reported: 0,
    });
    if cm.ids[command.id].uid != 0 {
        let params = DatagramParams {
            qpn: MULTICAST_QPN,
            qkey: DATAGRAM_QKEY,
            address,
            ..DatagramParams::new_zeroed()
        };
        cm.enqueue(
            command.id,
            command.uid,
            membership,
            Event::new(EventKind::MulticastJoin).datagram(params),
        );
    }
    Ok(())
}

pub(super) fn leave(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    request.needs_room(4)?;
    let IdWithResponse {
        response,
        id: membership,
        ..
    } = request.decode()?;
    let &Membership {
        id,
        events_reported,
    } = cm.memberships.get(membership).ok_or(ENOENT)?;
    cm.usable(request.file, id)?;
    cm.memberships.remove(membership);
    cm.channel(request.file)
        .extract(|event| event.kind == EventKind::MulticastJoin && event.response.id == membership);
    request.respond(response, &events_reported)
}
