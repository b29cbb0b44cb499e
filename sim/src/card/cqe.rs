//! The layout of completion queue entries.

use zerocopy::IntoBytes;
use zerocopy::big_endian::{U16, U32, U64};

use super::memory::Buffer;
use super::wqe::layouts;
use super::{Network, QpNumber};

layouts! {
    /// A completion, in version 1 of the format.
    Cqe: 64 {
        /// A tag header, a list operation's result, or what the card learned of a frame.
        head: [u8; 16],
        hash_type: u8,
        path_bits: u8,
        reserved: [u8; 2],
        checksum: U16,
        source_lid: U16,
        /// Bits 28 and 29 report a GRH, bits 24 to 27 the service level or the RoCE version.
        flags_and_source_qp: U32,
        verdicts: u8,
        header_types: u8,
        vlan: U16,
        user_index: U32,
        immediate: U32,
        application: u8,
        tag_code: u8,
        tag_index: U16,
        byte_count: U32,
        /// An error has its vendor code and its syndrome in the last two bytes.
        timestamp: U64,
        opcode_and_qp: U32,
        wqe_counter: U16,
        signature: u8,
        kind_and_owner: u8,
    }
}

/// The high nibble of a completion's last byte.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Requester = 0,
    WriteImmediate = 1,
    Send = 2,
    SendImmediate = 3,
    SendInvalidate = 4,
    Resize = 5,
    NoPacket = 6,
    RequesterError = 13,
    ResponderError = 14,
}

/// Why a request or a receive failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Syndrome {
    LocalLength = 0x01,
    LocalOperation = 0x02,
    LocalProtection = 0x04,
    Flushed = 0x05,
    Bind = 0x06,
    BadResponse = 0x10,
    RemoteInvalidRequest = 0x12,
    RemoteAccess = 0x13,
    RemoteOperation = 0x14,
    RetriesExhausted = 0x15,
    RnrRetriesExhausted = 0x16,
    /// The sender left in the middle of a message.
    RemoteAborted = 0x22,
}

impl Syndrome {
    /// The code that silicon puts beside it, from published error CQEs. Zero where none was found.
    pub fn vendor_code(self) -> u8 {
        match self {
            // Real cards also give 0x32 and 0x52 to 0x56, by causes that are not published.
            Self::LocalProtection => 0x51,
            Self::Flushed => 0xf9,
            // UCX takes this pair for an aborted message, and posts its buffer again.
            Self::RemoteAborted => 0x99,
            Self::RemoteInvalidRequest => 0x8a,
            Self::RemoteAccess => 0x88,
            Self::RemoteOperation => 0x89,
            Self::RetriesExhausted => 0x81,
            Self::RnrRetriesExhausted => 0x87,
            _ => 0,
        }
    }
}

/// A completion on its way to a ring.
#[derive(Clone)]
pub(super) struct Completion {
    pub cqe: Cqe,
    /// Payload for the first half of a 128-byte entry.
    pub front: Option<[u8; 64]>,
    pub solicited: bool,
    pub syndrome: Option<Syndrome>,
    /// The queue that received its frame. Only such completions are ever compressed.
    pub frame_queue: Option<QpNumber>,
}

impl Completion {
    /// Silicon sets it in most failures.
    const SOLICITED: u8 = 0x2;
    const PAYLOAD_IN_CQE: u8 = 0x4;
    const PAYLOAD_IN_FRONT: u8 = 0x8;

    /// Carries up to 32 bytes of payload over the first fields.
    pub fn carry_in_cqe(&mut self, payload: &Buffer) {
        payload.read(&mut self.cqe.as_mut_bytes()[..32]);
        self.cqe.kind_and_owner |= Self::PAYLOAD_IN_CQE;
    }

    /// Carries up to 64 bytes of payload in the first half of the entry.
    pub fn carry_in_front(&mut self, payload: &Buffer, mut garbage: [u8; 64]) {
        payload.read(&mut garbage);
        self.front = Some(garbage);
        self.cqe.kind_and_owner |= Self::PAYLOAD_IN_FRONT;
    }
}

/// Seeded noise for the fields that no source defines, cheap enough to use for every completion.
pub(super) struct Garbage {
    pool: Vec<[u8; 64]>,
    next: usize,
}

impl Garbage {
    /// Prime, so that a ring's slot does not get the same noise on every lap.
    const BLOCKS: usize = 251;

    pub fn new(rng: &mut fastrand::Rng) -> Self {
        let mut pool = vec![[0; 64]; Self::BLOCKS];
        rng.fill(pool.as_flattened_mut());
        Self { pool, next: 0 }
    }

    pub fn block(&mut self) -> [u8; 64] {
        self.next = (self.next + 1) % Self::BLOCKS;
        self.pool.as_slice()[self.next]
    }
}

impl Network {
    /// A completion with only what every good one defines. Its user index and the rest are garbage.
    pub(super) fn completion(&mut self, kind: Kind, qp: QpNumber) -> Completion {
        let mut cqe: Cqe = zerocopy::transmute!(self.garbage.block());
        // libmlx5 reads these two in every good completion, whatever its kind.
        cqe.application = 0;
        cqe.flags_and_source_qp = U32::ZERO;
        cqe.opcode_and_qp = U32::new(qp.0);
        cqe.kind_and_owner = (kind as u8) << 4;
        Completion {
            cqe,
            front: None,
            solicited: false,
            syndrome: None,
            frame_queue: None,
        }
    }

    /// A failure, of which only the identity, the counter and the syndrome can be trusted.
    pub(super) fn failure(
        &mut self,
        kind: Kind,
        qp: QpNumber,
        user_index: u32,
        counter: u16,
        syndrome: Syndrome,
    ) -> Completion {
        let mut cqe: Cqe = zerocopy::transmute!(self.garbage.block());
        cqe.user_index = U32::new(user_index);
        cqe.opcode_and_qp = U32::new(qp.0);
        cqe.wqe_counter = U16::new(counter);
        cqe.kind_and_owner = (kind as u8) << 4 | Completion::SOLICITED;
        // A failure wakes a queue that is armed for solicited completions only.
        Completion {
            cqe,
            front: None,
            solicited: true,
            syndrome: Some(syndrome),
            frame_queue: None,
        }
    }
}
