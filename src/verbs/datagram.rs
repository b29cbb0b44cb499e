//! What a UD receive says about its message and its sender.

use std::net::Ipv4Addr;

use zerocopy::FromBytes;
use zerocopy::big_endian::U32;

use crate::mlx5::completion::Completion;
use crate::mlx5::cqe::PacketFields;
use crate::types::{Gid, GidType, Lid, LinkLayer, Op, QpNumber};

/// A global route header, or the IPv6 header of the same shape.
#[derive(FromBytes)]
#[repr(C)]
struct Grh {
    class_and_label: U32,
    _length_and_next: [u8; 3],
    hop_limit: u8,
    source: [u8; 16],
    destination: [u8; 16],
}

/// An IPv4 header fills the second half of the room, and the first half is undefined.
#[derive(FromBytes)]
#[repr(C)]
struct Ipv4Room {
    _undefined: [u8; 20],
    _version: u8,
    type_of_service: u8,
    _length_and_fragment: [u8; 6],
    time_to_live: u8,
    _protocol_and_checksum: [u8; 3],
    source: [u8; 4],
    destination: [u8; 4],
}

/// A message that a UD queue pair received. It borrows the receive's memory.
#[derive(Clone, Copy, Debug)]
pub struct Datagram<'a> {
    packet: PacketFields,
    header: &'a [u8; Datagram::HEADER_BYTES],
    payload: &'a [u8],
}

/// Where a [`Datagram`] came from. It can key a cache of [`Recipient`](crate::Recipient)s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DatagramSource {
    /// The sender's queue pair.
    pub qp: QpNumber,
    /// The sender's LID. Zero on RoCE.
    pub lid: Lid,
    /// The service level. On RoCE it is the VLAN priority, or zero without a VLAN.
    pub service_level: u8,
    /// The low bits of the local LID that it was sent to. Zero on RoCE.
    pub path_bits: u8,
    /// The VLAN that a RoCE packet was tagged with.
    pub vlan: Option<u16>,
    /// Its network header, which RoCE packets and multicast always have.
    pub route: Option<ReceivedRoute>,
}

/// The global route header or the IP header of a [`Datagram`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ReceivedRoute {
    /// The protocol that carried it.
    pub gid_type: GidType,
    /// The sender's GID. On RoCE v2, [`Gid::to_ip`] gives its IPv4 or IPv6 address.
    pub source: Gid,
    /// The local GID or the multicast group that it was sent to.
    pub destination: Gid,
    /// The traffic class, or IPv4's type of service.
    pub traffic_class: u8,
    /// The flow label. IPv4 has none, and gives zero.
    pub flow_label: u32,
    /// What was left of the hop limit.
    pub hop_limit: u8,
}

impl Completion {
    /// The datagram that a UD queue pair received into a [`Buffer`](crate::Buffer). It is `None`
    /// for failures, sends and other memory, and means nothing on other types of queue pair.
    #[inline]
    pub fn datagram(&self) -> Option<Datagram<'_>> {
        self.datagram_in(self.data())
    }

    /// As [`datagram`](Self::datagram), for a receive into a list, a region or a raw segment.
    /// `received` is what the card wrote there, or at least its first [`Datagram::HEADER_BYTES`].
    #[inline]
    pub fn datagram_in<'a>(&self, received: &'a [u8]) -> Option<Datagram<'a>> {
        let received = &received[..received.len().min(self.byte_len())];
        let (header, payload) = received.split_first_chunk()?;
        (self.op() == Op::Receive).then(|| Datagram {
            packet: self.packet(),
            header,
            payload,
        })
    }
}

impl<'a> Datagram<'a> {
    /// The bytes that every UD receive spends on a network header, whether or not there is one.
    pub const HEADER_BYTES: usize = 40;

    /// The message, without the header.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// The sender's queue pair.
    #[inline]
    pub fn source_qp(&self) -> QpNumber {
        QpNumber::new(self.packet.flags_and_qp.get() & 0xff_ffff)
    }

    /// All that is known of the sender. The card uses the same bits for different things on the two
    /// kinds of link, so this needs the port's [`link_layer`](crate::PortInfo::link_layer).
    pub fn source(&self, link: LinkLayer) -> DatagramSource {
        const HAS_GRH: u32 = 3 << 28;
        const HAS_VLAN: u8 = 1;
        let PacketFields {
            source_lid: lid,
            path_bits,
            flags_and_qp,
            header_types,
            vlan,
            ..
        } = self.packet;
        let level_or_protocol = (flags_and_qp.get() >> 24) as u8 & 0xf;
        if link == LinkLayer::InfiniBand {
            return DatagramSource {
                qp: self.source_qp(),
                lid: Lid::new(lid.get()),
                service_level: level_or_protocol,
                path_bits: path_bits & 0x7f,
                vlan: None,
                route: (flags_and_qp.get() & HAS_GRH != 0).then(|| self.grh(GidType::InfiniBand)),
            };
        }
        let tag = (header_types & HAS_VLAN != 0).then_some(vlan.get());
        DatagramSource {
            qp: self.source_qp(),
            lid: Lid::default(),
            service_level: tag.map_or(0, |tag| (tag >> 13) as u8),
            path_bits: 0,
            vlan: tag.map(|tag| tag & 0xfff),
            route: match level_or_protocol & 3 {
                0 => Some(self.grh(GidType::RoceV1)),
                1 => Some(self.grh(GidType::RoceV2)),
                2 => Some(self.ipv4()),
                _ => None,
            },
        }
    }

    fn grh(&self, gid_type: GidType) -> ReceivedRoute {
        let grh: Grh = zerocopy::transmute!(*self.header);
        ReceivedRoute {
            gid_type,
            source: Gid::new(grh.source),
            destination: Gid::new(grh.destination),
            traffic_class: (grh.class_and_label.get() >> 20) as u8,
            flow_label: grh.class_and_label.get() & 0xf_ffff,
            hop_limit: grh.hop_limit,
        }
    }

    fn ipv4(&self) -> ReceivedRoute {
        let ip: Ipv4Room = zerocopy::transmute!(*self.header);
        ReceivedRoute {
            gid_type: GidType::RoceV2,
            source: Ipv4Addr::from(ip.source).into(),
            destination: Ipv4Addr::from(ip.destination).into(),
            traffic_class: ip.type_of_service,
            flow_label: 0,
            hop_limit: ip.time_to_live,
        }
    }
}
