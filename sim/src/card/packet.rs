//! The packets of the connected services. They never leave the process, so they have no byte layout.

use super::cqe::{Kind, Syndrome};
use super::dc::Greeting;
use super::mkey::Span;
use super::qp::MASK_24;
use super::{CardId, QpNumber, SrqNumber, Transport};

/// A packet sequence number: 24 bits that wrap.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Psn(u32);

impl Psn {
    pub fn new(number: u32) -> Self {
        Self(number & MASK_24)
    }

    pub fn get(self) -> u32 {
        self.0
    }

    pub fn plus(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }

    /// How far this is ahead of `other`. Half of all numbers count as behind, and give less than 0.
    pub fn since(self, other: Self) -> i32 {
        (self.0.wrapping_sub(other.0) << 8) as i32 >> 8
    }
}

/// One end of a connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Endpoint {
    pub card: CardId,
    pub qp: QpNumber,
}

#[derive(Clone)]
pub(super) struct Packet {
    pub from: Endpoint,
    pub to: Endpoint,
    pub transport: Transport,
    pub psn: Psn,
    pub body: Body,
    pub payload: Vec<u8>,
}

#[derive(Clone, Copy)]
pub(super) enum Body {
    Request(Header, Position),
    Response(Response),
}

/// What a request asks for. Each of its packets repeats it.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub operation: Operation,
    /// The shared receive queue that an XRC request names.
    pub srq: Option<SrqNumber>,
    /// The connection of a DC request.
    pub dc: Option<Greeting>,
    /// Immediate data, or the key to invalidate.
    pub immediate: u32,
    pub solicited: bool,
    pub service_level: u8,
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    /// With the kind of the completion that it causes.
    Send(Kind),
    Write(Span),
    WriteImmediate(Span),
    Read(Span),
    Atomic(Span, Atomic),
}

#[derive(Clone, Copy)]
pub(super) enum Atomic {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
}

impl Operation {
    /// Whether data comes back, so that an acknowledgement cannot stand in for its response.
    pub fn fetches(self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..))
    }
}

/// A request packet's place in its message.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub first: bool,
    pub last: bool,
    pub wants_ack: bool,
}

/// Every response also says that all packets before its own sequence number were executed.
#[derive(Clone, Copy)]
pub(super) enum Response {
    Ack,
    /// A piece of a read, or the result of an atomic.
    Data,
    /// A later packet arrived, and this one did not.
    OutOfSequence,
    Refused(Refusal),
}

/// Why a responder did not execute a packet.
#[derive(Clone, Copy)]
pub(super) enum Refusal {
    /// It has no buffer, and names the time to wait by this code.
    NotReady(u8),
    /// For good, with what the requester's completion will say.
    Failed(Syndrome),
}

/// How many packets carry a message of `len` bytes.
pub(super) fn packet_count(len: usize, mtu: u16) -> u32 {
    len.div_ceil(mtu.into()).max(1) as u32
}

impl Span {
    /// Up to `len` bytes from `offset` on.
    pub(super) fn part(self, offset: usize, len: usize) -> Self {
        Self {
            key: self.key,
            address: self.address.wrapping_add(offset as u64),
            len: self.len.saturating_sub(offset as u64).min(len as u64),
        }
    }
}
