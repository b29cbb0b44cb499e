//! What the card understands of an Ethernet frame: its headers and their checksums.

use std::ops::Range;

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    EtherType, Ethernet2HeaderSlice, IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice, TcpHeaderSlice,
    UdpHeaderSlice,
};
use zerocopy::big_endian::{U16, U32};

use super::HeaderMatch;

/// Where a frame's first EtherType or VLAN tag starts.
pub(super) const TYPE_OFFSET: usize = 12;
pub(super) const VLAN_TAG: usize = 4;

const IPV4_CHECKSUM: usize = 10;
const TCP_CHECKSUM: usize = 16;
const UDP_CHECKSUM: usize = 6;

/// An IP version, numbered as in a CQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer3 {
    /// IPv6.
    Ipv6 = 1,
    /// IPv4.
    Ipv4 = 2,
}

/// A transport whose header the card reads, numbered as in a CQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer4 {
    /// TCP.
    Tcp = 1,
    /// UDP.
    Udp = 2,
}

/// The IP packet in a frame.
pub(super) struct Packet {
    pub version: Layer3,
    header: Range<usize>,
    /// What follows the IP header, without the frame's padding.
    body: Range<usize>,
    /// Known only if its whole header is there and the packet is no fragment.
    pub transport: Option<Layer4>,
}

impl Packet {
    /// Where that header ends in the frame, options included.
    pub fn end_of(&self, layer: super::InlineLayer, frame: &[u8]) -> usize {
        const UDP_HEADER: usize = 8;
        const TCP_DATA_OFFSET: usize = 12;
        let start = self.body.start;
        start
            + match (layer, self.transport) {
                (super::InlineLayer::Transport, Some(Layer4::Tcp)) => {
                    usize::from(frame[start + TCP_DATA_OFFSET] >> 4) * 4
                }
                (super::InlineLayer::Transport, Some(Layer4::Udp)) => UDP_HEADER,
                _ => 0,
            }
    }
}

pub(super) struct Headers {
    pub fields: HeaderMatch,
    /// The size of the layer 2 header, with its VLAN tags.
    pub link_len: usize,
    pub packet: Option<Packet>,
}

fn word(frame: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*frame.get(at..)?.first_chunk()?))
}

fn set_word(frame: &mut [u8], at: usize, value: u16) {
    frame[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// The Internet checksum, as a number. It is 0 over bytes that include a right checksum.
fn checksum(sum: Sum16BitWords) -> u16 {
    u16::from_be(sum.ones_complement())
}

impl Headers {
    /// Reads as many headers as are whole. `None` means too short to be a frame.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let ethernet = Ethernet2HeaderSlice::from_slice(frame).ok()?;
        let mut fields = HeaderMatch {
            source_mac: ethernet.source(),
            destination_mac: ethernet.destination(),
            ..HeaderMatch::default()
        };
        let (mut at, mut ether_type) = (TYPE_OFFSET, ethernet.ether_type());
        while matches!(
            ether_type,
            EtherType::VLAN_TAGGED_FRAME | EtherType::PROVIDER_BRIDGING
        ) && let (Some(tag), Some(inner)) = (word(frame, at + 2), word(frame, at + VLAN_TAG))
        {
            if at == TYPE_OFFSET {
                let customer = ether_type == EtherType::VLAN_TAGGED_FRAME;
                fields.flags |= if customer {
                    HeaderMatch::CUSTOMER_VLAN
                } else {
                    HeaderMatch::SERVICE_VLAN
                };
                fields.vlan = U16::new(tag);
            }
            (at, ether_type) = (at + VLAN_TAG, EtherType(inner));
        }
        fields.ether_type = U16::new(ether_type.0);
        let mut headers = Self {
            fields,
            link_len: at + 2,
            packet: None,
        };
        headers.packet = headers.parse_ip(frame, ether_type);
        Some(headers)
    }

    fn parse_ip(&mut self, frame: &[u8], ether_type: EtherType) -> Option<Packet> {
        let (start, fields) = (self.link_len, &mut self.fields);
        let (version, header_len, len, protocol, fragment) = match ether_type {
            EtherType::IPV4 => {
                let ip = Ipv4HeaderSlice::from_slice(&frame[start..]).ok()?;
                fields.source_ip[12..].copy_from_slice(&ip.source());
                fields.destination_ip[12..].copy_from_slice(&ip.destination());
                fields.traffic_class = ip.slice()[1];
                fields.hop_limit = U32::new(u32::from(ip.ihl()) << 12 | u32::from(ip.ttl()));
                (
                    Layer3::Ipv4,
                    ip.slice().len(),
                    usize::from(ip.total_len()),
                    ip.protocol(),
                    ip.is_fragmenting_payload(),
                )
            }
            EtherType::IPV6 => {
                let ip = Ipv6HeaderSlice::from_slice(&frame[start..]).ok()?;
                (fields.source_ip, fields.destination_ip) = (ip.source(), ip.destination());
                fields.traffic_class = ip.traffic_class();
                fields.hop_limit = U32::new(ip.hop_limit().into());
                let (header_len, mut protocol) = (ip.slice().len(), ip.next_header());
                let fragment = protocol == IpNumber::IPV6_FRAGMENTATION_HEADER;
                // DPDK matches a fragment header's own next header in the protocol field, and refuses
                // to match the fragment header's number there.
                if fragment && let Some(&next) = frame.get(start + header_len) {
                    protocol = IpNumber(next);
                }
                (
                    Layer3::Ipv6,
                    header_len,
                    header_len + usize::from(ip.payload_length()),
                    protocol,
                    fragment,
                )
            }
            _ => return None,
        };
        fields.ip_protocol = protocol.0;
        fields.flags |=
            if version == Layer3::Ipv4 { 4 } else { 6 } << HeaderMatch::IP_VERSION_SHIFT;
        let header = start..start + header_len;
        let body = header.end..(start + len).clamp(header.end, frame.len());

        // Ports steer even if the IP length is wrong, so they are read from the frame, not the body.
        let rest = &frame[header.end..];
        let transport = if fragment {
            fields.flags |= HeaderMatch::FRAGMENT;
            None
        } else if let (IpNumber::TCP, Ok(tcp)) = (protocol, TcpHeaderSlice::from_slice(rest)) {
            (fields.tcp_source_port, fields.tcp_destination_port) =
                (tcp.source_port().into(), tcp.destination_port().into());
            fields.flags |= word(rest, 12)? & 0x1ff;
            Some(Layer4::Tcp)
        } else if let (IpNumber::UDP, Ok(udp)) = (protocol, UdpHeaderSlice::from_slice(rest)) {
            (fields.udp_source_port, fields.udp_destination_port) =
                (udp.source_port().into(), udp.destination_port().into());
            Some(Layer4::Udp)
        } else {
            None
        };
        Some(Packet {
            version,
            header,
            body,
            transport,
        })
    }

    pub fn is_multicast(&self) -> bool {
        self.fields.destination_mac[0] & 1 != 0
    }
}

impl Packet {
    fn header_checksum(&self, frame: &[u8]) -> u16 {
        checksum(Sum16BitWords::new().add_slice(&frame[self.header.clone()]))
    }

    fn transport_checksum(&self, frame: &[u8], transport: Layer4) -> u16 {
        let addresses = match self.version {
            Layer3::Ipv4 => self.header.start + 12..self.header.start + 20,
            Layer3::Ipv6 => self.header.start + 8..self.header.end,
        };
        let protocol = if transport == Layer4::Tcp {
            IpNumber::TCP
        } else {
            IpNumber::UDP
        };
        let pseudo = Sum16BitWords::new()
            .add_slice(&frame[addresses])
            .add_2bytes([0, protocol.0])
            .add_4bytes((self.body.len() as u32).to_be_bytes());
        checksum(pseudo.add_slice(&frame[self.body.clone()]))
    }

    pub fn header_is_sound(&self, frame: &[u8]) -> bool {
        self.version == Layer3::Ipv6 || self.header_checksum(frame) == 0
    }

    pub fn transport_is_sound(&self, frame: &[u8]) -> bool {
        match self.transport {
            None => false,
            // Over IPv4, a UDP checksum is optional.
            Some(Layer4::Udp) if word(frame, self.body.start + UDP_CHECKSUM) == Some(0) => {
                self.version == Layer3::Ipv4
            }
            Some(transport) => self.transport_checksum(frame, transport) == 0,
        }
    }

    /// The ones' complement sum of the whole packet, from which Linux checks any protocol.
    pub fn sum(&self, frame: &[u8]) -> u16 {
        !checksum(Sum16BitWords::new().add_slice(&frame[self.header.start..self.body.end]))
    }

    pub fn set_header_checksum(&self, frame: &mut [u8]) {
        if self.version == Layer3::Ipv4 {
            let at = self.header.start + IPV4_CHECKSUM;
            set_word(frame, at, 0);
            set_word(frame, at, self.header_checksum(frame));
        }
    }

    pub fn set_transport_checksum(&self, frame: &mut [u8]) {
        let Some(transport) = self.transport else {
            return;
        };
        let at = self.body.start
            + if transport == Layer4::Tcp {
                TCP_CHECKSUM
            } else {
                UDP_CHECKSUM
            };
        set_word(frame, at, 0);
        let sum = self.transport_checksum(frame, transport);
        set_word(
            frame,
            at,
            if sum == 0 && transport == Layer4::Udp {
                0xffff
            } else {
                sum
            },
        );
    }

    /// Cuts a long TCP or UDP packet into frames with at most `size` bytes of payload each. Their
    /// checksums are still to be set.
    pub fn segment(&self, frame: &[u8], size: usize) -> Option<Vec<Vec<u8>>> {
        const FIN_AND_PUSH: u8 = 0x09;
        const WINDOW_REDUCED: u8 = 0x80;
        let (ip, at) = (self.header.start, self.header.end);
        let tcp = match self.transport? {
            Layer4::Tcp => Some(TcpHeaderSlice::from_slice(&frame[at..]).ok()?),
            Layer4::Udp => None,
        };
        let (headers, payload) =
            frame.split_at(at + tcp.as_ref().map_or(8, |tcp| tcp.slice().len()));
        let count = payload.len().div_ceil(size).max(1);
        let cut = |i: usize| {
            let mut piece = [
                headers,
                &payload[i * size..payload.len().min((i + 1) * size)],
            ]
            .concat();
            let (packet_len, body_len) = ((piece.len() - ip) as u16, (piece.len() - at) as u16);
            if self.version == Layer3::Ipv4 {
                set_word(&mut piece, ip + 2, packet_len);
                set_word(
                    &mut piece,
                    ip + 4,
                    word(frame, ip + 4).unwrap_or(0).wrapping_add(i as u16),
                );
            } else {
                set_word(&mut piece, ip + 4, body_len);
            }
            let Some(tcp) = &tcp else {
                set_word(&mut piece, at + 4, body_len);
                return piece;
            };
            let sequence = tcp.sequence_number().wrapping_add((i * size) as u32);
            piece[at + 4..at + 8].copy_from_slice(&sequence.to_be_bytes());
            piece[at + 13] &= !(if i + 1 < count { FIN_AND_PUSH } else { 0 }
                | if i > 0 { WINDOW_REDUCED } else { 0 });
            piece
        };
        Some((0..count).map(cut).collect())
    }
}
