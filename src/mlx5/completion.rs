//! A finished request, by value.

use std::fmt;

use super::cqe::{Cqe, FrameInfo, Remark, last_byte};
use super::lease::Lease;
use super::tm::UnexpectedCount;
use super::wqe::Opcode;
use crate::types::{Cause, Failure, Op, QpNumber, RemoteKey};

/// What the poll knows of a request before anyone asks. The rest is decoded on demand.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// From the send ring, with the WQE's opcode.
    Sent(u8),
    Received,
    Tagged(Op),
    /// The last step of a match that a notice announced.
    Announced(Op),
}

/// The result of one request, with the memory that it held.
///
/// Dropping it returns a buffer to its pool.
#[must_use = "a completion may report a failure"]
// Small fields that shared a word would be packed together, and taken apart again by the caller.
#[repr(C)]
pub struct Completion {
    pub(crate) id: u64,
    pub(crate) cause: Option<Cause>,
    pub(crate) lease: Lease,
    /// This and the next follow from the rest. Where the completion is made they cost nothing.
    has_tag_header: bool,
    /// It comes last, since padding just before the CQE would be copied with it, out of alignment.
    byte_len: usize,
    /// After a time-out, the reserved first half holds the connection's GIDs.
    pub(crate) cqe: Cqe,
    pub(crate) origin: Origin,
    pub(crate) remark: Remark,
}

impl Completion {
    #[inline(always)]
    pub(crate) fn new(
        (id, lease): (u64, Lease),
        origin: Origin,
        cause: Option<Cause>,
        cqe: Cqe,
    ) -> Self {
        let mut done = Self {
            id,
            lease,
            origin,
            cause,
            remark: Remark::NONE,
            byte_len: 0,
            has_tag_header: false,
            cqe,
        };
        if done.has_packet() {
            done.byte_len = cqe.byte_count() as usize;
        }
        done.has_tag_header = done.reports_match();
        done
    }

    /// The same completion, moved field by field. A call that wrote straight to the poll's result
    /// would keep that in memory, and the inlined branches would have to store every field too.
    #[inline(always)]
    pub(crate) fn unpacked(self) -> Self {
        Self { ..self }
    }

    #[inline(always)]
    pub(crate) fn remarked(mut self, remark: Remark) -> Self {
        self.remark = remark;
        self
    }

    /// The id that the request was posted with.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The kind of request.
    #[inline(always)]
    pub fn op(&self) -> Op {
        const NOP: u8 = Opcode::Nop as u8;
        const WRITE: u8 = Opcode::Write as u8;
        const WRITE_IMMEDIATE: u8 = Opcode::WriteImmediate as u8;
        const READ: u8 = Opcode::Read as u8;
        const COMPARE_SWAP: u8 = Opcode::CompareSwap as u8;
        const FETCH_ADD: u8 = Opcode::FetchAdd as u8;
        match self.origin {
            Origin::Sent(NOP) => Op::Nop,
            Origin::Sent(WRITE | WRITE_IMMEDIATE) => Op::Write,
            Origin::Sent(READ) => Op::Read,
            Origin::Sent(COMPARE_SWAP) => Op::CompareSwap,
            Origin::Sent(FETCH_ADD) => Op::FetchAdd,
            Origin::Sent(_) => Op::Send,
            Origin::Received if self.cqe.opcode() == last_byte::WRITE_IMMEDIATE => {
                Op::WriteReceived
            }
            Origin::Received => Op::Receive,
            Origin::Tagged(op) | Origin::Announced(op) => op,
        }
    }

    /// Whether the request succeeded.
    #[inline(always)]
    pub fn is_ok(&self) -> bool {
        self.cause.is_none()
    }

    /// Success, or what failed and why.
    #[inline(always)]
    pub fn status(&self) -> Result<(), Failure> {
        let Some(cause) = self.cause else {
            return Ok(());
        };
        let from_card = matches!(
            self.cqe.opcode(),
            last_byte::REQUEST_ERROR | last_byte::RECEIVE_ERROR
        );
        Err(Failure {
            id: self.id,
            op: self.op(),
            queue_pair: self.queue_pair(),
            cause,
            vendor_syndrome: if from_card {
                self.cqe.vendor_syndrome()
            } else {
                0
            },
            gids: if cause == Cause::RetriesExhausted {
                zerocopy::transmute!(self.cqe.head)
            } else {
                [[0; 16]; 2]
            },
        })
    }

    /// The local queue pair that did the work.
    #[inline(always)]
    pub fn queue_pair(&self) -> QpNumber {
        (self.remark.raw_queue_pair()).unwrap_or_else(|| self.cqe.queue_pair())
    }

    /// What the card found in the frame, for a successful receive on a raw packet QP.
    #[inline(always)]
    pub fn frame(&self) -> Option<FrameInfo> {
        (self.is_ok() && self.remark.raw_queue_pair().is_some())
            .then(|| self.cqe.frame(self.remark))
    }

    /// Whether this ends a successful receive whose buffer now holds a message.
    #[inline(always)]
    pub(crate) fn has_message(&self) -> bool {
        self.is_ok()
            && matches!(
                self.op(),
                Op::Receive | Op::Unexpected | Op::TagReceive | Op::TagRendezvous
            )
    }

    #[inline(always)]
    fn has_packet(&self) -> bool {
        match self.origin {
            Origin::Sent(_) => false,
            Origin::Received => self.is_ok(),
            Origin::Tagged(_) | Origin::Announced(_) => self.has_message(),
        }
    }

    /// The bytes that arrived, for a successful receive of any kind; otherwise zero. On UD this
    /// includes the 40 bytes that precede each datagram.
    #[inline(always)]
    pub fn byte_len(&self) -> usize {
        self.byte_len
    }

    /// The length of a message that failed its tagged receive as [`Cause::LocalLength`], if the card
    /// told it.
    #[inline]
    pub fn needed_len(&self) -> Option<usize> {
        let overflowed = self.cause == Some(Cause::LocalLength)
            && matches!(self.op(), Op::TagReceive | Op::TagRendezvous)
            && self.cqe.opcode() != last_byte::RECEIVE_ERROR;
        overflowed.then(|| self.cqe.byte_count() as usize)
    }

    /// The peer's immediate data.
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        let carries = matches!(
            self.cqe.opcode(),
            last_byte::SEND_IMMEDIATE | last_byte::WRITE_IMMEDIATE
        );
        (carries && self.has_packet()).then(|| self.cqe.immediate())
    }

    /// The key that the peer's send invalidated.
    #[inline(always)]
    pub fn invalidated_key(&self) -> Option<RemoteKey> {
        (self.cqe.opcode() == last_byte::SEND_INVALIDATE && self.has_packet())
            .then(|| RemoteKey::new(self.cqe.immediate()))
    }

    #[inline(always)]
    fn reports_match(&self) -> bool {
        (self.is_ok() || self.was_announced() || self.needed_len().is_some())
            && matches!(
                self.op(),
                Op::TagMatched | Op::TagReceive | Op::TagRendezvous
            )
    }

    /// The tag that the sender used, for a matched receive.
    #[inline(always)]
    pub fn tag(&self) -> Option<u64> {
        self.has_tag_header.then(|| self.cqe.word(1))
    }

    /// The context word of the sender's header, for a matched receive.
    #[inline(always)]
    pub fn tag_context(&self) -> Option<u32> {
        self.has_tag_header.then(|| self.cqe.word(0) as u32)
    }

    /// Whether an [`Op::TagMatched`] notice came before this completion.
    #[inline(always)]
    pub fn was_announced(&self) -> bool {
        matches!(self.origin, Origin::Announced(_))
    }

    /// The unexpected messages that the card had seen when it did this list operation.
    #[inline(always)]
    pub fn unexpected_count(&self) -> Option<UnexpectedCount> {
        let listed = matches!(self.op(), Op::TagAdd | Op::TagRemove | Op::TagSync);
        (listed && self.cqe.opcode() == last_byte::NO_PACKET)
            .then(|| UnexpectedCount::new(self.cqe.unexpected_count()))
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id)
            .field("op", &self.op())
            .field("cause", &self.cause)
            .field("cqe", &self.cqe)
            .finish_non_exhaustive()
    }
}
