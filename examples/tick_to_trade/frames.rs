//! The headers of a UDP datagram.

use std::net::IpAddr::{self, V4, V6};
use std::net::SocketAddr;

use anyhow::{Result, bail};
use etherparse::{LaxNetSlice, LaxSlicedPacket, PacketBuilder, TransportSlice, VlanId};

/// A MAC address, and an IP address with its port.
pub type Station = ([u8; 6], SocketAddr);

pub struct Route {
    pub from: Station,
    pub to: Station,
    pub vlan: Option<VlanId>,
}

impl Route {
    /// The route and the payload of a frame, if it is a datagram's.
    pub fn of(frame: &[u8]) -> Option<(Self, &[u8])> {
        let packet = LaxSlicedPacket::from_ethernet(frame).ok()?;
        let Some(TransportSlice::Udp(udp)) = &packet.transport else {
            return None;
        };
        let [from, to]: [IpAddr; 2] = match packet.net.as_ref()? {
            LaxNetSlice::Ipv4(it) => {
                [it.header().source(), it.header().destination()].map(Into::into)
            }
            LaxNetSlice::Ipv6(it) => {
                [it.header().source(), it.header().destination()].map(Into::into)
            }
            _ => return None,
        };
        let (macs, vlan) = (frame.as_chunks().0, packet.vlan_ids().first().copied());
        let from = (macs[1], (from, udp.source_port()).into());
        let to = (macs[0], (to, udp.destination_port()).into());
        Some((Self { from, to, vlan }, udp.payload()))
    }

    pub fn frame(&self, payload: &[u8]) -> Result<Vec<u8>> {
        let ((from_mac, from), (to_mac, to)) = (self.from, self.to);
        let link = PacketBuilder::ethernet2(from_mac, to_mac);
        let ip = match (self.vlan, from.ip(), to.ip()) {
            (None, V4(a), V4(b)) => link.ipv4(a.octets(), b.octets(), 64),
            (None, V6(a), V6(b)) => link.ipv6(a.octets(), b.octets(), 64),
            (Some(id), V4(a), V4(b)) => link.single_vlan(id).ipv4(a.octets(), b.octets(), 64),
            (Some(id), V6(a), V6(b)) => link.single_vlan(id).ipv6(a.octets(), b.octets(), 64),
            _ => bail!("{from} and {to} are of different IP versions"),
        };
        let mut frame = Vec::new();
        ip.udp(from.port(), to.port()).write(&mut frame, payload)?;
        Ok(frame)
    }
}

/// The frame of one tick from a made-up exchange.
pub fn tick(group: SocketAddr, vlan: Option<VlanId>, sequence: u64) -> Result<Vec<u8>> {
    let (mac, exchange) = match group.ip() {
        V4(ip) => (
            0x0100_5e00_0000 | u64::from(ip.to_bits() & 0x7f_ffff),
            "198.51.100.1",
        ),
        V6(ip) => (
            0x3333 << 32 | u64::from(ip.to_bits() as u32),
            "2001:db8:1::1",
        ),
    };
    let from = ([2, 0, 0, 0, 1, 1], SocketAddr::new(exchange.parse()?, 9000));
    let to = (mac.to_be_bytes()[2..].try_into()?, group);
    Route { from, to, vlan }.frame(&[&sequence.to_be_bytes()[..], b"ACME 101.25"].concat())
}
