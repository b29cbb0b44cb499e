//! Rules that pick Ethernet frames for a raw packet QP.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use super::MacAddress;

/// A field that matches where it equals `value` in the bits of `mask`.
///
/// `value.into()` matches every bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Masked<T> {
    /// What to compare with.
    pub value: T,
    /// The bits that count.
    pub mask: T,
}

macro_rules! exact {
    ($($type:ty = $ones:expr;)*) => {$(
        impl From<$type> for Masked<$type> {
            fn from(value: $type) -> Self {
                Self { value, mask: $ones }
            }
        }
    )*};
}

exact! {
    u16 = u16::MAX;
    MacAddress = MacAddress::BROADCAST;
    Ipv4Addr = Ipv4Addr::BROADCAST;
    Ipv6Addr = Ipv6Addr::from_bits(u128::MAX);
}

/// The IP header of a [`FlowRule`]. An address of `None` matches any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IpMatch {
    /// IPv4 packets.
    V4 {
        /// The sender's address.
        source: Option<Masked<Ipv4Addr>>,
        /// The receiver's or the group's address.
        destination: Option<Masked<Ipv4Addr>>,
    },
    /// IPv6 packets.
    V6 {
        /// The sender's address.
        source: Option<Masked<Ipv6Addr>>,
        /// The receiver's or the group's address.
        destination: Option<Masked<Ipv6Addr>>,
    },
}

/// The UDP or TCP header of a [`FlowRule`]. A port of `None` matches any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PortMatch {
    /// UDP datagrams.
    Udp {
        /// The sender's port.
        source: Option<Masked<u16>>,
        /// The receiver's port.
        destination: Option<Masked<u16>>,
    },
    /// TCP segments.
    Tcp {
        /// The sender's port.
        source: Option<Masked<u16>>,
        /// The receiver's port.
        destination: Option<Masked<u16>>,
    },
}

/// Which frames to take from the kernel. A frame must match every field that is set, so the
/// default rule takes them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowRule {
    /// Where rules overlap, the lowest number wins. It goes up to [`Self::LOWEST_PRIORITY`]. The
    /// default is [`Self::BY_SPECIFICITY`].
    pub priority: u8,
    /// The receiver's MAC address.
    pub destination_mac: Option<Masked<MacAddress>>,
    /// The sender's MAC address.
    pub source_mac: Option<Masked<MacAddress>>,
    /// The 12-bit id in a VLAN tag. `None` matches tagged and untagged frames alike.
    pub vlan: Option<Masked<u16>>,
    /// The EtherType, after any VLAN tag.
    pub ether_type: Option<u16>,
    /// The IP version and addresses.
    pub ip: Option<IpMatch>,
    /// The transport protocol and ports.
    pub ports: Option<PortMatch>,
}

impl Default for FlowRule {
    fn default() -> Self {
        Self {
            priority: Self::BY_SPECIFICITY,
            destination_mac: None,
            source_mac: None,
            vlan: None,
            ether_type: None,
            ip: None,
            ports: None,
        }
    }
}

/// What a field adds to a rule's specificity: 2 if it is exact, and 1 if it is masked.
fn weight<T: Copy + PartialEq>(field: Option<Masked<T>>) -> u8
where
    Masked<T>: From<T>,
{
    field.map_or(0, |field| 1 + u8::from(field == field.value.into()))
}

impl FlowRule {
    /// The largest `priority`.
    pub const LOWEST_PRIORITY: u8 = 15;

    /// The `priority` with which a more specific rule wins, whichever process made it and whenever.
    pub const BY_SPECIFICITY: u8 = u8::MAX;

    /// The priority that the card gets. By specificity it is 12 for a rule that takes every frame,
    /// 6 for an address and a port, and 0 for one session on one VLAN.
    #[must_use]
    pub fn effective_priority(&self) -> u8 {
        const CATCH_ALL: u8 = 12;
        if self.priority != Self::BY_SPECIFICITY {
            return self.priority;
        }
        let vlan = self.vlan.map(|vlan| Masked {
            mask: vlan.mask | 0xf000,
            ..vlan
        });
        let link = weight(self.destination_mac) + weight(self.source_mac) + weight(vlan);
        let network = match self.ip {
            Some(IpMatch::V4 {
                source,
                destination,
            }) => 1 + weight(source) + weight(destination),
            Some(IpMatch::V6 {
                source,
                destination,
            }) => 1 + weight(source) + weight(destination),
            None => self.ether_type.is_some().into(),
        };
        let transport = self.ports.map_or(0, |ports| {
            let (PortMatch::Udp {
                source,
                destination,
            }
            | PortMatch::Tcp {
                source,
                destination,
            }) = ports;
            1 + weight(source) + weight(destination)
        });
        CATCH_ALL.saturating_sub(link + network + transport)
    }

    /// UDP datagrams to an address and port. An unspecified address or port 0 matches any.
    #[must_use]
    pub fn udp(to: SocketAddr) -> Self {
        let (ip, destination) = Self::split(to);
        Self {
            ip,
            ports: Some(PortMatch::Udp {
                source: None,
                destination,
            }),
            ..Self::default()
        }
    }

    /// TCP segments to an address and port. An unspecified address or port 0 matches any.
    #[must_use]
    pub fn tcp(to: SocketAddr) -> Self {
        let (ip, destination) = Self::split(to);
        Self {
            ip,
            ports: Some(PortMatch::Tcp {
                source: None,
                destination,
            }),
            ..Self::default()
        }
    }

    fn split(to: SocketAddr) -> (Option<IpMatch>, Option<Masked<u16>>) {
        use std::net::IpAddr::{V4, V6};
        let ip = to.ip().to_canonical();
        let named = !ip.is_unspecified();
        let ip = match ip {
            V4(ip) => IpMatch::V4 {
                source: None,
                destination: named.then(|| ip.into()),
            },
            V6(ip) => IpMatch::V6 {
                source: None,
                destination: named.then(|| ip.into()),
            },
        };
        (Some(ip), (to.port() != 0).then(|| to.port().into()))
    }
}
