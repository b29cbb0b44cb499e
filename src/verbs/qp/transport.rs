//! What is particular to each transport's queues.

use crate::mlx5::dc::DcDestination;
use crate::mlx5::operation::shape::{Connected, Nop, Send, SendIpoib, Write};
use crate::mlx5::operation::{Addressing, Class, Operation};
use crate::mlx5::payload::Inline;
use crate::mlx5::request::Request;
use crate::mlx5::wqe::Destination;
use crate::mlx5::wqe::ethernet::{EthernetSegment, SHORTEST_FRAME};
use crate::types::{Capabilities, QpType, SrqNumber};
use crate::verbs::qp::QpOptions;

#[derive(Clone, Copy)]
pub(super) struct Transport {
    /// The requests that it takes.
    pub(super) classes: &'static [Class],
    /// What precedes the data in the longest of them.
    pub(super) header_ds: u32,
    /// How far short of the card's limit on segments it stays. That limit fills the WQE of an RC read.
    pub(super) fewer_segments: u32,
    pub(super) has_receive_queue: bool,
    pub(super) can_scatter_to_cqe: bool,
    /// The kernel pins its send ring by itself.
    pub(super) send_ring_apart: bool,
}

const fn header_of<O: Operation, A: Addressing>() -> u32 {
    Request::<O, Inline<'_>, A>::HEADER_DS
}

const RC: Transport = Transport {
    classes: &[Class::Any, Class::Connected, Class::Reliable],
    header_ds: header_of::<Write, Connected>(),
    fewer_segments: 0,
    has_receive_queue: true,
    can_scatter_to_cqe: true,
    send_ring_apart: false,
};

const RC_WITH_BINDS: Transport = Transport {
    classes: &[Class::Any, Class::Connected, Class::Reliable, Class::Window],
    ..RC
};

const UC: Transport = Transport {
    classes: &[Class::Any, Class::Connected],
    ..RC
};

const UD: Transport = Transport {
    classes: &[Class::Any, Class::Datagram],
    header_ds: header_of::<Send, &Destination>(),
    can_scatter_to_cqe: false,
    ..RC
};

/// UD under another QP's number.
const IPOIB: Transport = Transport {
    classes: &[Class::Any, Class::Ipoib],
    header_ds: header_of::<SendIpoib<'_>, Connected>(),
    send_ring_apart: true,
    ..UD
};

const XRC_INITIATOR: Transport = Transport {
    classes: &[Class::Any, Class::Xrc],
    header_ds: header_of::<Write, SrqNumber>(),
    fewer_segments: SrqNumber::DS,
    has_receive_queue: false,
    can_scatter_to_cqe: false,
    ..RC
};

/// It takes no no-op, which would need a target. So its pool ends every doorbell with a signal.
const DC_INITIATOR: Transport = Transport {
    classes: &[Class::Dc],
    header_ds: header_of::<Write, &DcDestination>(),
    fewer_segments: <&DcDestination>::DS,
    ..XRC_INITIATOR
};

/// Its `header_ds` is only the control segment, until the card has said how much it wants inline.
const RAW_PACKET: Transport = Transport {
    classes: &[Class::Any, Class::Frame],
    header_ds: header_of::<Nop, Connected>(),
    send_ring_apart: true,
    ..UD
};

impl QpOptions {
    pub(super) fn transport(&self) -> Transport {
        match self.qp_type {
            QpType::Rc if self.takes_binds() => RC_WITH_BINDS,
            QpType::Rc => RC,
            QpType::Uc => UC,
            QpType::Ud if self.source_qpn.is_some() => IPOIB,
            QpType::Ud => UD,
            // The kernel refuses to create a target this way.
            QpType::XrcInitiator | QpType::XrcTarget => XRC_INITIATOR,
            QpType::DcInitiator | QpType::DcTarget => DC_INITIATOR,
            QpType::RawPacket => RAW_PACKET,
        }
    }

    /// What precedes the data in the longest request, on that card.
    pub(super) fn header_ds(&self, card: &Capabilities) -> u32 {
        let inline_header = usize::from(card.ethernet.inline_header_bytes).max(SHORTEST_FRAME);
        match self.qp_type {
            QpType::RawPacket => RAW_PACKET.header_ds + EthernetSegment::ds(inline_header),
            _ => self.transport().header_ds,
        }
    }
}
