//! Turns a flow rule's specifications into the headers that the card compares.

use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::FlowSpecHeader;
use crate::card::HeaderMatch;
use crate::embedded::caller::{cleared_from, layouts, zero_extended};
use crate::embedded::errno::*;

layouts! {
    EthernetFilter { destination: [u8; 6], source: [u8; 6], ether_type: U16, vlan: U16 }
    Ipv4Filter { source: [u8; 4], destination: [u8; 4], protocol: u8, type_of_service: u8, unsupported: [u8; 2] }
    Ipv6Filter {
        source: [u8; 16], destination: [u8; 16], flow_label: [u8; 4], protocol: u8, traffic_class: u8, unsupported: [u8; 2],
    }
    PortFilter { destination: U16, source: U16 }
}

const ETHERNET: u32 = 0x20;
const IPV4: u32 = 0x30;
const IPV6: u32 = 0x31;
const TCP: u32 = 0x40;
const UDP: u32 = 0x41;
const INNER: u32 = 0x100;
const TAG: u32 = 0x1000;
const DROP: u32 = 0x1001;
const COUNT: u32 = 0x1003;

/// A rule's headers and actions.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pattern {
    pub mask: HeaderMatch,
    pub value: HeaderMatch,
    pub tag: Option<u32>,
    pub drop: bool,
    /// The handle of a counter set.
    pub counters: Option<u32>,
    /// The first specification asks for a multicast destination, which moves the rule behind all others.
    pub multicast_only: bool,
}

/// Splits a specification into its value and its mask. A mask may be longer than ours only by zeros.
fn filter<T: FromBytes + IntoBytes + Immutable>(body: &[u8]) -> Result<[T; 2]> {
    let len = body.len() / 2;
    let (value, mask) = (&body[..len], &body[len..2 * len]);
    require(
        len > 0 && len.is_multiple_of(4) && cleared_from(mask, size_of::<T>()),
        EINVAL,
    )?;
    Ok([zero_extended(value), zero_extended(mask)])
}

impl Pattern {
    pub fn parse(mut bytes: &[u8], count: u8) -> Result<Self> {
        let mut pattern = Self::default();
        let mut implied_type = None;
        for index in 0..count {
            let (header, _) = FlowSpecHeader::read_from_prefix(bytes).map_err(|_| EINVAL)?;
            let (spec, rest) = bytes.split_at_checked(header.size.into()).ok_or(EINVAL)?;
            require(header.reserved == 0, EINVAL)?;
            let body = spec.get(size_of::<FlowSpecHeader>()..).ok_or(EINVAL)?;
            pattern.add(header.kind, body, &mut implied_type)?;
            if index == 0 {
                pattern.multicast_only =
                    pattern.mask.destination_mac[0] & pattern.value.destination_mac[0] & 1 != 0
                        || header.kind == IPV4 && pattern.value.destination_ip[12] >> 4 == 0xe;
            }
            bytes = rest;
        }
        require(bytes.is_empty(), EINVAL)?;
        if let Some(ether_type) = implied_type {
            let agrees =
                pattern.mask.ether_type == 0xffff && pattern.value.ether_type == ether_type;
            let unset = pattern.mask.ether_type == 0 && pattern.value.ether_type == 0;
            require(unset || agrees, EINVAL)?;
            (pattern.value.ether_type, pattern.mask.ether_type) =
                (ether_type.into(), 0xffff.into());
        }
        // The steering core refuses a value with bits outside its mask.
        require(
            pattern
                .value
                .as_bytes()
                .iter()
                .zip(pattern.mask.as_bytes())
                .all(|(value, mask)| value & !mask == 0),
            EINVAL,
        )?;
        Ok(pattern)
    }

    fn sides(&mut self) -> [&mut HeaderMatch; 2] {
        [&mut self.value, &mut self.mask]
    }

    fn add(&mut self, kind: u32, body: &[u8], implied_type: &mut Option<u16>) -> Result {
        match kind {
            ETHERNET => {
                let filters: [EthernetFilter; 2] = filter(body)?;
                let tagged = filters[1].vlan != 0;
                for (side, filter) in self.sides().into_iter().zip(filters) {
                    (side.destination_mac, side.source_mac, side.ether_type) =
                        (filter.destination, filter.source, filter.ether_type);
                    if tagged {
                        (side.vlan, side.flags) =
                            (filter.vlan, side.flags | HeaderMatch::CUSTOMER_VLAN);
                    }
                }
            }
            IPV4 => {
                let filters: [Ipv4Filter; 2] = filter(body)?;
                require(filters[1].unsupported == [0; 2], EOPNOTSUPP)?;
                self.set_protocol(filters.map(|filter| filter.protocol))?;
                for (side, filter) in self.sides().into_iter().zip(filters) {
                    side.source_ip[12..].copy_from_slice(&filter.source);
                    side.destination_ip[12..].copy_from_slice(&filter.destination);
                    side.traffic_class = filter.type_of_service;
                }
                *implied_type = Some(0x0800);
            }
            IPV6 => {
                let filters: [Ipv6Filter; 2] = filter(body)?;
                require(
                    filters
                        .iter()
                        .all(|filter| u32::from_be_bytes(filter.flow_label) < 1 << 20),
                    EINVAL,
                )?;
                require(
                    filters[1].unsupported == [0; 2] && filters[1].flow_label == [0; 4],
                    EOPNOTSUPP,
                )?;
                self.set_protocol(filters.map(|filter| filter.protocol))?;
                for (side, filter) in self.sides().into_iter().zip(filters) {
                    (side.source_ip, side.destination_ip, side.traffic_class) =
                        (filter.source, filter.destination, filter.traffic_class);
                }
                *implied_type = Some(0x86dd);
            }
            TCP | UDP => {
                let filters: [PortFilter; 2] = filter(body)?;
                self.set_protocol([if kind == TCP { 6 } else { 17 }, 0xff])?;
                for (
                    side,
                    PortFilter {
                        source,
                        destination,
                    },
                ) in self.sides().into_iter().zip(filters)
                {
                    if kind == TCP {
                        (side.tcp_source_port, side.tcp_destination_port) = (source, destination);
                    } else {
                        (side.udp_source_port, side.udp_destination_port) = (source, destination);
                    }
                }
            }
            TAG if body.len() == 8 => {
                self.tag = Some(zero_extended(body));
                require(self.tag < Some(1 << 24), EINVAL)?;
            }
            COUNT if body.len() == 8 && self.counters.is_none() => {
                self.counters = Some(zero_extended(body))
            }
            DROP if body.is_empty() => self.drop = true,
            // Tunnels, IPsec, GRE and MPLS, and the inner headers of any of them.
            _ if matches!(
                kind & !INNER,
                ETHERNET | IPV4 | IPV6 | TCP | UDP | 0x34 | 0x50 | 0x51 | 0x60
            ) =>
            {
                return Err(EOPNOTSUPP);
            }
            _ => return Err(EINVAL),
        }
        Ok(())
    }

    /// Sets the IP protocol's value and mask, unless an earlier specification has said something else.
    fn set_protocol(&mut self, [value, mask]: [u8; 2]) -> Result {
        if self.mask.ip_protocol == 0 {
            (self.value.ip_protocol, self.mask.ip_protocol) = (value, mask);
        }
        require(
            mask == 0 || (self.value.ip_protocol, self.mask.ip_protocol) == (value, mask),
            EINVAL,
        )
    }
}
