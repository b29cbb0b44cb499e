//! The layout of a completion queue entry. Decoding cannot fail or panic.

mod frame;
mod mini;

pub(crate) use frame::RawQp;
pub use frame::{Checksum, FrameInfo, VlanTag};
pub(crate) use mini::{MiniCqe, StrideCount};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::user_index::UserIndex;
use crate::types::{Cause, QpNumber};

/// The size of a CQE. In a 128-byte entry it is the second half.
pub(crate) const CQE_BYTES: usize = size_of::<Cqe>();

/// The bits of a CQE's last byte, below the opcode.
pub(crate) mod op_own {
    pub(crate) const OWNER: u8 = 0x01;
    pub(crate) const SOLICITED: u8 = 0x02;
    pub(crate) const DATA_IN_FIRST_32: u8 = 0x04;
    pub(crate) const DATA_IN_PRECEDING_64: u8 = 0x08;
    pub(crate) const FORMAT: u8 = DATA_IN_FIRST_32 | DATA_IN_PRECEDING_64;
    /// What a new ring holds: no valid opcode, and the wrong owner for the first lap.
    pub(crate) const UNWRITTEN: u8 = 0xf1;
}

/// What a CQE reports. Any four bits may turn up, so this is not an enum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CqeOpcode(pub(crate) u8);

impl CqeOpcode {
    pub(crate) const REQUEST: Self = Self(0x0);
    pub(crate) const WRITE_IMMEDIATE: Self = Self(0x1);
    pub(crate) const SEND: Self = Self(0x2);
    pub(crate) const SEND_IMMEDIATE: Self = Self(0x3);
    pub(crate) const SEND_INVALIDATE: Self = Self(0x4);
    pub(crate) const REQUEST_ERROR: Self = Self(0xd);
    pub(crate) const RECEIVE_ERROR: Self = Self(0xe);

    #[inline]
    pub(crate) fn is_send_side(self) -> bool {
        matches!(self, Self::REQUEST | Self::REQUEST_ERROR)
    }

    /// Whether it is a successful receive of any kind.
    #[inline]
    pub(crate) fn has_packet(self) -> bool {
        matches!(
            self,
            Self::WRITE_IMMEDIATE | Self::SEND | Self::SEND_IMMEDIATE | Self::SEND_INVALIDATE
        )
    }
}

/// A CQE's last byte: its opcode, and whether it holds data.
#[derive(Clone, Copy)]
pub(crate) struct CqeKind(pub(crate) u8);

impl CqeKind {
    /// The bits below the format say nothing of the kind.
    const SHIFT: u32 = op_own::FORMAT.trailing_zeros();
    pub(crate) const COUNT: usize = 256 >> Self::SHIFT;

    #[inline]
    pub(crate) const fn index(self) -> usize {
        self.0 as usize >> Self::SHIFT
    }

    pub(crate) const fn from_index(index: usize) -> Self {
        Self((index << Self::SHIFT) as u8)
    }

    #[inline]
    pub(crate) const fn opcode(self) -> CqeOpcode {
        CqeOpcode(self.0 >> 4)
    }

    /// Whether the card has put a message in the CQE, and not in its buffer.
    #[inline]
    pub(crate) const fn holds_data(self) -> bool {
        self.0 & op_own::FORMAT != 0
    }

    /// A successful request, with no response in the CQE.
    #[inline]
    pub(crate) fn is_plain_request(self) -> bool {
        self.0 & !(op_own::SOLICITED | op_own::OWNER) == CqeOpcode::REQUEST.0 << 4
    }
}

/// What a tag-matching CQE reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TagCode {
    /// An entry matched, and its data is still to come.
    Matched = 1,
    /// As `Matched`, for a rendezvous that software has to finish.
    MatchedRendezvous = 9,
    /// The data of an entry that matched earlier.
    Arrived = 2,
    MatchedAndArrived = 0xa,
    /// The entry's buffer holds the headers of a rendezvous that software has to finish.
    Rendezvous = 0xb,
    /// The card has given up on an entry that matched.
    Cancelled = 0xc,
    Unexpected = 3,
    Untagged = 4,
    /// Also 6 and 7.
    ListOperation = 5,
}

/// The first 16 bytes of a tag-matching CQE.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct TagFields {
    /// The top bit says that a removal succeeded. In a match this is the header's opcode.
    success: U32,
    /// A match has the header's context here, and a list operation the unexpected count and padding.
    pub(crate) context: U32,
    pub(crate) tag: U64,
}

impl TagFields {
    pub(crate) fn removal_succeeded(self) -> bool {
        self.success.get() >> 31 == 1
    }

    #[inline]
    pub(crate) fn unexpected_count(self) -> u16 {
        (self.context.get() >> 16) as u16
    }
}

/// The second 16 bytes of a receive's CQE, which describe the packet.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct PacketFields {
    hash_type: u8,
    pub(crate) path_bits: u8,
    reserved: U16,
    checksum: U16,
    pub(crate) source_lid: U16,
    /// The GRH bits, the service level and the sender's QP.
    pub(crate) flags_and_qp: U32,
    verdicts: u8,
    pub(crate) header_types: u8,
    pub(crate) vlan: U16,
}

/// Where an error CQE keeps its two codes: in the place of the timestamp.
#[derive(FromBytes)]
#[repr(C)]
struct ErrorFields {
    _reserved: [u8; 6],
    codes: ErrorCodes,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes)]
#[repr(C)]
pub(crate) struct ErrorCodes {
    pub(crate) vendor: u8,
    pub(crate) syndrome: u8,
}

impl ErrorCodes {
    pub(crate) fn cause(self) -> Cause {
        Cause::from_syndrome(self.syndrome)
    }
}

/// Three fields that follow each other in a CQE, and that a completion keeps together.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct CqeSummary {
    pub(crate) byte_count: U32,
    pub(crate) timestamp: U64,
    pub(crate) qp_word: U32,
}

/// A small message takes the place of the first two fields.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Cqe {
    pub(crate) tag: TagFields,
    pub(crate) packet: PacketFields,
    user_index: [u8; 4],
    /// Or the key that a send invalidated.
    pub(crate) immediate: U32,
    application: u8,
    application_op: u8,
    tag_entry: U16,
    pub(crate) byte_count: U32,
    pub(crate) timestamp: U64,
    /// Its low 24 bits are the QP's number, or a frame's flow tag.
    pub(crate) qp_word: U32,
    pub(crate) wqe_counter: U16,
    signature: u8,
    pub(crate) op_own: u8,
}

impl Cqe {
    const TAG_MATCHING: u8 = 1;

    #[inline]
    pub(crate) fn kind(&self) -> CqeKind {
        CqeKind(self.op_own)
    }

    #[inline]
    pub(crate) fn opcode(&self) -> CqeOpcode {
        self.kind().opcode()
    }

    #[inline]
    pub(crate) fn holds_data(&self) -> bool {
        self.kind().holds_data()
    }

    #[inline]
    pub(crate) fn summary(&self) -> CqeSummary {
        let from = &self.as_bytes()[std::mem::offset_of!(Self, byte_count)..];
        CqeSummary::read_from_prefix(from).expect("in the CQE").0
    }

    #[inline]
    pub(crate) fn user_index(&self) -> UserIndex {
        UserIndex::from_cqe(self.user_index)
    }

    /// The local QP's number. A frame's CQE has its flow tag here instead.
    pub(crate) fn queue_pair(&self) -> QpNumber {
        QpNumber::new(self.qp_word.get() & 0xff_ffff)
    }

    /// The receive queue entry that it ends.
    #[inline]
    pub(crate) fn entry(&self) -> u32 {
        self.wqe_counter.get().into()
    }

    /// What failed, if it is an error CQE.
    #[inline]
    pub(crate) fn error(&self) -> Option<ErrorCodes> {
        let fields: ErrorFields = transmute!(self.timestamp);
        matches!(
            self.opcode(),
            CqeOpcode::REQUEST_ERROR | CqeOpcode::RECEIVE_ERROR
        )
        .then_some(fields.codes)
    }

    pub(crate) fn is_tag_matching(&self) -> bool {
        self.application == Self::TAG_MATCHING
    }

    /// As a test of `tag_code`, with one comparison. It knows only one of a list operation's values.
    #[inline]
    pub(crate) fn has_code(&self, code: TagCode) -> bool {
        [self.application, self.application_op] == [Self::TAG_MATCHING, code as u8]
    }

    #[inline]
    pub(crate) fn tag_code(&self) -> Option<TagCode> {
        use TagCode::*;
        const ALL: [TagCode; 8] = [
            Matched,
            MatchedRendezvous,
            Arrived,
            MatchedAndArrived,
            Rendezvous,
            Cancelled,
            Unexpected,
            Untagged,
        ];
        match [self.application, self.application_op] {
            [Self::TAG_MATCHING, 5..=7] => Some(ListOperation),
            _ => ALL.into_iter().find(|&code| self.has_code(code)),
        }
    }

    #[inline]
    pub(crate) fn tag_entry(&self) -> u32 {
        self.tag_entry.get().into()
    }
}
