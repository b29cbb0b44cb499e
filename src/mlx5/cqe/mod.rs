//! The layout of a completion queue entry. Decoding cannot fail or panic.

mod frame;

use std::fmt;

pub(crate) use frame::Remark;
pub use frame::{Checksum, FrameInfo, VlanTag};
use zerocopy::{FromBytes, FromZeros};

use super::shim::swap_index;
use crate::types::Cause;
use crate::types::QpNumber;

/// The bytes of a CQE. In a 128-byte entry it is the second half.
pub(crate) const CQE: usize = 64;
pub(crate) const OWNER_OFFSET: usize = CQE - 1;
/// What a new ring's owner bytes hold: no valid opcode, and the wrong owner for the first lap.
pub(crate) const UNWRITTEN: u8 = 0xf1;

/// The fields of a CQE's last byte.
pub(crate) mod last_byte {
    pub(crate) const OWNER: u8 = 0x01;
    pub(crate) const SOLICITED: u8 = 0x02;
    pub(crate) const DATA_IN_FIRST_32: u8 = 0x04;
    pub(crate) const DATA_IN_PRECEDING_64: u8 = 0x08;
    pub(crate) const DATA: u8 = DATA_IN_FIRST_32 | DATA_IN_PRECEDING_64;
    pub(crate) const OPCODE: u8 = 0xf0;

    pub(crate) const REQUEST: u8 = 0x00;
    pub(crate) const WRITE_IMMEDIATE: u8 = 0x10;
    pub(crate) const SEND: u8 = 0x20;
    pub(crate) const SEND_IMMEDIATE: u8 = 0x30;
    pub(crate) const SEND_INVALIDATE: u8 = 0x40;
    pub(crate) const NO_PACKET: u8 = 0x60;
    pub(crate) const REQUEST_ERROR: u8 = 0xd0;
    pub(crate) const RECEIVE_ERROR: u8 = 0xe0;
}

/// What a tag-matching CQE reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TagCode {
    /// An entry matched, and its data is still to come.
    Matched,
    /// As `Matched`, for a rendezvous that software has to finish.
    MatchedRendezvous,
    /// The data of an entry that matched earlier.
    Arrived,
    MatchedAndArrived,
    /// The entry's buffer holds the headers of a rendezvous that software has to finish.
    Rendezvous,
    /// The card has given up on an entry that matched.
    Cancelled,
    Unexpected,
    Untagged,
    ListOperation,
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(crate) struct Cqe {
    /// Packet details, a tag header, or a small payload.
    pub(crate) head: [u64; 4],
    /// The user index, loaded natively.
    pub(crate) user_index_word: u32,
    immediate: u32,
    application: u16,
    tag_entry: u16,
    byte_count: u32,
    timestamp: u64,
    queue_pair: u32,
    /// Big-endian, as in the WQE.
    pub(crate) counter: u16,
    signature: u8,
    pub(crate) last_byte: u8,
}

impl Cqe {
    const TAG_MATCHING: u8 = 1;

    /// Stands in where the driver, not the card, ends a request.
    pub(crate) fn blank(queue_pair: QpNumber) -> Self {
        Self {
            queue_pair: queue_pair.get().to_be(),
            ..Self::new_zeroed()
        }
    }

    #[inline(always)]
    pub(crate) fn opcode(&self) -> u8 {
        self.last_byte & last_byte::OPCODE
    }

    #[inline(always)]
    pub(crate) fn byte_count(&self) -> u32 {
        u32::from_be(self.byte_count)
    }

    #[inline(always)]
    pub(crate) fn immediate(&self) -> u32 {
        u32::from_be(self.immediate)
    }

    #[inline(always)]
    pub(crate) fn timestamp(&self) -> u64 {
        u64::from_be(self.timestamp)
    }

    #[inline(always)]
    pub(crate) fn queue_pair(&self) -> QpNumber {
        QpNumber::new(u32::from_be(self.queue_pair) & 0xff_ffff)
    }

    #[inline(always)]
    pub(crate) fn entry(&self) -> u32 {
        swap_index(self.counter.into()) as u32
    }

    /// An error CQE keeps its two codes where others have the end of the timestamp.
    pub(crate) fn cause(&self) -> Cause {
        Cause::from_syndrome(self.timestamp() as u8)
    }

    #[inline(always)]
    pub(crate) fn vendor_syndrome(&self) -> u8 {
        (self.timestamp() >> 8) as u8
    }

    /// One of the first four words, as a number.
    #[inline(always)]
    pub(crate) fn word(&self, index: usize) -> u64 {
        u64::from_be(self.head[index])
    }

    #[inline(always)]
    pub(crate) fn is_whole_match(&self) -> bool {
        self.application == u16::from_ne_bytes([Self::TAG_MATCHING, 0xa])
    }

    pub(crate) fn is_tag_matching(&self) -> bool {
        self.application.to_ne_bytes()[0] == Self::TAG_MATCHING
    }

    pub(crate) fn tag_code(&self) -> Option<TagCode> {
        Some(match self.application.to_ne_bytes() {
            [Self::TAG_MATCHING, 1] => TagCode::Matched,
            [Self::TAG_MATCHING, 2] => TagCode::Arrived,
            [Self::TAG_MATCHING, 3] => TagCode::Unexpected,
            [Self::TAG_MATCHING, 4] => TagCode::Untagged,
            [Self::TAG_MATCHING, 5..=7] => TagCode::ListOperation,
            [Self::TAG_MATCHING, 9] => TagCode::MatchedRendezvous,
            [Self::TAG_MATCHING, 0xa] => TagCode::MatchedAndArrived,
            [Self::TAG_MATCHING, 0xb] => TagCode::Rendezvous,
            [Self::TAG_MATCHING, 0xc] => TagCode::Cancelled,
            _ => return None,
        })
    }

    #[inline(always)]
    pub(crate) fn tag_entry(&self) -> u32 {
        swap_index(self.tag_entry.into()) as u32
    }

    pub(crate) fn removal_succeeded(&self) -> bool {
        self.word(0) >> 63 == 1
    }

    #[inline(always)]
    pub(crate) fn unexpected_count(&self) -> u16 {
        (self.word(0) >> 16) as u16
    }
}

impl fmt::Debug for Cqe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Cqe");
        fields
            .field("opcode", &(self.opcode() >> 4))
            .field("qp", &self.queue_pair())
            .field("counter", &self.entry());
        if matches!(
            self.opcode(),
            last_byte::REQUEST_ERROR | last_byte::RECEIVE_ERROR
        ) {
            fields
                .field("cause", &self.cause())
                .field("vendor", &self.vendor_syndrome());
        } else {
            fields
                .field("bytes", &self.byte_count())
                .field("tag_code", &self.tag_code());
        }
        fields.finish()
    }
}
