//! A card's names and addresses, which a host's configuration would give a real one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::card::{CardId, Gid, GidEntry, GidKind, Link, Mac, Port, Profile};

/// The card's partition keys. The kernel shows only the first on a RoCE port, but takes any index.
pub(super) const PKEYS: u16 = 128;
/// The smallest table that an InfiniBand port's firmware can report.
const INFINIBAND_GIDS: u16 = 8;
/// The exponent of the longest time that the card takes to acknowledge.
pub(super) const ACK_DELAY: u8 = 16;

/// Every card is on these two documentation subnets, a /24 and a /64.
const IPV4_SUBNET: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 0);
const IPV6_SUBNET: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0);
const LINK_LOCAL_PREFIX: u128 = 0xfe80 << 112;

/// The subnet's upper half stays empty, so that tests have addresses that nobody answers.
pub(super) const MAX_CARDS: usize = 127;

/// Far above the indexes of the host's own interfaces.
const FIRST_INTERFACE_INDEX: u32 = 1_000_000;

#[derive(Debug)]
pub(super) struct Identity {
    pub index: u32,
    pub name: String,
    pub interface_name: String,
    pub interface_index: u32,
    pub ethernet: bool,
    pub guid: u64,
    pub lid: u16,
    pub mac: Mac,
    pub ipv4: Ipv4Addr,
    pub ipv6: Ipv6Addr,
    /// The code of the port's active MTU.
    pub mtu: u8,
    /// The entries in use, which start the table.
    pub gids: Vec<GidEntry>,
    pub gid_table_len: u16,
}

impl Identity {
    pub fn new(CardId(index): CardId, profile: &Profile, port: Port) -> Self {
        const MTU_1024: u8 = 3;
        const MTU_4096: u8 = 5;
        let ethernet = profile.link == Link::Ethernet;
        let ipv4 = Ipv4Addr::from_bits(IPV4_SUBNET.to_bits() + index + 1);
        let ipv6 = Ipv6Addr::from_bits(IPV6_SUBNET.to_bits() + u128::from(index) + 1);
        let entry = |gid, kind| GidEntry {
            gid,
            kind,
            mac: port.mac,
            vlan: None,
        };
        let mut gids = if ethernet {
            // Linux lists each address twice, the link-local one first.
            let addresses = [link_local_gid(port.mac), gid_of(ipv4.into()), ipv6.octets()];
            addresses
                .iter()
                .flat_map(|&gid| [entry(gid, GidKind::RoceV1), entry(gid, GidKind::RoceV2)])
                .collect()
        } else {
            vec![entry(
                (LINK_LOCAL_PREFIX | u128::from(port.guid)).to_be_bytes(),
                GidKind::InfiniBand,
            )]
        };
        let gid_table_len = if ethernet {
            profile.limits.gids
        } else {
            INFINIBAND_GIDS
        };
        gids.truncate(gid_table_len.into());
        Self {
            index,
            name: profile
                .name
                .clone()
                .unwrap_or_else(|| format!("mlx5_sim{index}")),
            interface_name: format!("sim{index}"),
            interface_index: FIRST_INTERFACE_INDEX + index,
            ethernet,
            guid: profile.node_guid.unwrap_or(port.guid),
            lid: port.lid,
            mac: port.mac,
            ipv4,
            ipv6,
            // What fits an Ethernet interface's usual 1,500 bytes.
            mtu: if ethernet && !profile.jumbo_frames {
                MTU_1024
            } else {
                MTU_4096
            },
            gids,
            gid_table_len,
        }
    }

    pub fn has_address(&self, ip: IpAddr) -> bool {
        ip == self.ipv4
            || ip == self.ipv6
            || ip.is_ipv6() && self.ethernet && gid_of(ip) == link_local_gid(self.mac)
    }

    /// The index of an address's RoCE v2 entry.
    pub fn routable_gid_index(&self, gid: Gid) -> u8 {
        self.gids
            .iter()
            .position(|entry| entry.gid == gid && entry.kind == GidKind::RoceV2)
            .unwrap_or(0) as u8
    }

    pub fn pkey_table_len(&self) -> u16 {
        if self.ethernet { 1 } else { PKEYS }
    }
}

fn link_local_gid([a, b, c, d, e, f]: Mac) -> Gid {
    (LINK_LOCAL_PREFIX | u128::from(u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])))
        .to_be_bytes()
}

/// The MAC address from which a link-local GID was made.
pub(super) fn mac_of_link_local(gid: Gid) -> Mac {
    [gid[8] ^ 2, gid[9], gid[10], gid[13], gid[14], gid[15]]
}

pub(super) fn gid_of(ip: IpAddr) -> Gid {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

pub(super) fn ip_of(gid: Gid) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

/// Whether the host has a route to `ip`, be anyone there or not.
pub(super) fn is_on_link(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.to_bits() >> 8 == IPV4_SUBNET.to_bits() >> 8,
        IpAddr::V6(ip) => {
            ip.to_bits() >> 64 == IPV6_SUBNET.to_bits() >> 64 || ip.is_unicast_link_local()
        }
    }
}
