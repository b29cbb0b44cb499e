//! LIDs, GIDs, MAC addresses, and the path to a peer.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use super::PortNumber;
use crate::types::Error;

numbers! {
    /// A port's address within an InfiniBand subnet.
    #[derive(Default)]
    Lid(u16);
    /// A position in a port's GID table. On RoCE, positions change as addresses come and go.
    GidIndex(u8);
}

/// A port's global address. On RoCE v2 it is one of the interface's IP addresses.
///
/// It reads and prints as an IP address. It also reads 32 hexadecimal digits.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid([u8; 16]);

impl Gid {
    /// Wraps bytes in wire order.
    #[must_use]
    pub const fn new(octets: [u8; 16]) -> Self {
        Self(octets)
    }

    /// The bytes in wire order.
    #[must_use]
    pub const fn octets(self) -> [u8; 16] {
        self.0
    }

    /// The IP address with the same bytes, or the IPv4 address that they map.
    #[must_use]
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// Whether it maps an IPv4 address.
    #[must_use]
    pub fn is_ipv4(self) -> bool {
        self.to_ip().is_ipv4()
    }

    /// Whether it is all zeros.
    #[must_use]
    pub fn is_unspecified(self) -> bool {
        self == Self::default()
    }

    /// Whether it names a multicast group.
    #[must_use]
    pub fn is_multicast(self) -> bool {
        self.to_ip().is_multicast()
    }

    /// Whether routers do not forward it.
    #[must_use]
    pub fn is_link_local(self) -> bool {
        match self.to_ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }
}

impl From<Ipv6Addr> for Gid {
    fn from(ip: Ipv6Addr) -> Self {
        Self(ip.octets())
    }
}

impl From<Ipv4Addr> for Gid {
    fn from(ip: Ipv4Addr) -> Self {
        ip.to_ipv6_mapped().into()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => ip.into(),
            IpAddr::V6(ip) => ip.into(),
        }
    }
}

impl From<Gid> for IpAddr {
    fn from(gid: Gid) -> Self {
        gid.to_ip()
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

/// Reads `N` bytes of hexadecimal digits, whatever separates them.
fn parse_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    let digits = text
        .trim()
        .chars()
        .filter(|c| !matches!(c, ':' | '-' | '.'));
    let digits: Vec<u8> = digits
        .map(|c| Some(c.to_digit(16)? as u8))
        .collect::<Option<_>>()?;
    (digits.len() == 2 * N).then(|| std::array::from_fn(|i| digits[2 * i] << 4 | digits[2 * i + 1]))
}

impl FromStr for Gid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let ip = text.trim().trim_matches(['[', ']']).parse::<IpAddr>().ok();
        ip.map(Self::from)
            .or_else(|| parse_hex(text).map(Self))
            .ok_or_else(|| {
                let reason = format!("{text:?} is neither an IP address nor 32 hexadecimal digits");
                Error::invalid("read a GID", "text", reason)
            })
    }
}

/// An Ethernet address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MacAddress([u8; 6]);

impl MacAddress {
    /// `ff:ff:ff:ff:ff:ff`.
    pub const BROADCAST: Self = Self([0xFF; 6]);

    /// Wraps bytes in wire order.
    #[must_use]
    pub const fn new(octets: [u8; 6]) -> Self {
        Self(octets)
    }

    /// The bytes in wire order.
    #[must_use]
    pub const fn octets(self) -> [u8; 6] {
        self.0
    }
}

impl fmt::Display for MacAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl fmt::Debug for MacAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MacAddress({self})")
    }
}

impl FromStr for MacAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse_hex(text).map(Self).ok_or_else(|| {
            let reason = format!("{text:?} is not six pairs of hexadecimal digits");
            Error::invalid("read a MAC address", "text", reason)
        })
    }
}

/// The protocol that a GID's packets use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GidType {
    /// InfiniBand.
    InfiniBand,
    /// RoCE straight over Ethernet, which cannot be routed.
    RoceV1,
    /// RoCE over UDP and IP.
    RoceV2,
}

impl fmt::Display for GidType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// One entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// The port.
    pub port: PortNumber,
    /// The position in its table.
    pub index: GidIndex,
    /// The address.
    pub gid: Gid,
    /// Its protocol.
    pub gid_type: GidType,
    /// On RoCE, the index of the network interface that has the address.
    pub interface_index: Option<u32>,
    /// That interface's name.
    pub interface: Option<String>,
    /// Whether the address belongs to another network namespace than the calling thread's, such as
    /// the host's or another pod's. Such an entry names no interface, and is never the default.
    pub foreign: bool,
}

impl fmt::Display for GidEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} ({}", self.index, self.gid.to_ip(), self.gid_type)?;
        if let Some(interface) = &self.interface {
            write!(f, " on {interface}")?;
        } else if self.foreign {
            f.write_str(" in another network namespace")?;
        }
        f.write_str(")")
    }
}

/// The path to a peer, for a connected QP or an address handle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AddressAttributes {
    /// The local port.
    pub port: PortNumber,
    /// The peer's LID. RoCE ignores it.
    pub lid: Lid,
    /// The service level, up to 15. On RoCE it is the VLAN priority.
    pub service_level: u8,
    /// The low bits of the local LID to send from.
    pub source_path_bits: u8,
    /// InfiniBand's code for a rate limit. Zero is the port's full rate.
    pub static_rate: u8,
    /// Needed on RoCE, between InfiniBand subnets and for multicast.
    pub route: Option<GlobalRoute>,
}

/// The part of an address that goes in the global route header, or in RoCE v2's IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GlobalRoute {
    /// The peer's GID.
    pub destination: Gid,
    /// The local GID to send from.
    pub source_index: GidIndex,
    /// A 20-bit label. On RoCE v2 it picks the UDP source port, and so the path.
    pub flow_label: u32,
    /// The hop limit, or IPv4's time to live.
    pub hop_limit: u8,
    /// The traffic class, or IPv4's type of service.
    pub traffic_class: u8,
}

impl GlobalRoute {
    /// A route with a hop limit of 64, and no label or class.
    #[must_use]
    pub const fn new(destination: Gid, source_index: GidIndex) -> Self {
        Self {
            destination,
            source_index,
            flow_label: 0,
            hop_limit: 64,
            traffic_class: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_as_people_write_them() {
        let gid = Gid::from(Ipv4Addr::new(192, 0, 2, 1));
        for text in [
            " 192.0.2.1\n",
            "[::FFFF:192.0.2.1]",
            "0000:0000:0000:0000:0000:ffff:c000:0201",
            "00:00:00:00:00:00:00:00:00:00:ff:ff:c0:00:02:01",
            "00000000000000000000ffffC0000201",
            &gid.to_string(),
        ] {
            assert_eq!(text.parse(), Ok(gid), "{text}");
        }
        let mac = MacAddress::new([2, 0, 0xAB, 0, 0, 1]);
        for text in ["02-00-AB-00-00-01", "0200.ab00.0001", &mac.to_string()] {
            assert_eq!(text.parse(), Ok(mac), "{text}");
        }
        for text in ["", "192.0.2", "fe80::g", "é"] {
            assert!(
                text.parse::<Gid>().is_err() && text.parse::<MacAddress>().is_err(),
                "{text}"
            );
        }
    }
}
