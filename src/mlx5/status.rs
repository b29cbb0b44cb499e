//! What a completion says of itself, in one word.

use super::cqe::{CqeKind, CqeOpcode};
use crate::types::{Cause, Op};

bitflags::bitflags! {
    /// Which of a completion's fields mean something.
    #[derive(Clone, Copy)]
    pub(super) struct Has: u16 {
        /// It succeeded, and had a CQE of its own.
        const TIMESTAMP = 1;
        /// It is a successful receive.
        const LENGTH = 1 << 1;
        /// Its memory holds a message.
        const MESSAGE = 1 << 2;
        const IMMEDIATE = 1 << 3;
        const INVALIDATED_KEY = 1 << 4;
        const TAG_HEADER = 1 << 5;
        /// An [`Op::TagMatched`] notice came before it.
        const NOTICE = 1 << 6;
        const FRAME = 1 << 7;
        /// The card checks the checksums of that frame's queue.
        const VERDICTS = 1 << 8;
        /// It timed out between two GIDs.
        const PATH = 1 << 9;
        /// Its CQE left work to the poller, or had no packet at all.
        const UNUSUAL_CQE = 1 << 10;
        /// The card has put its message in the receive's memory.
        const IN_BUFFER = 1 << 11;
        /// The card has put its message in the CQE.
        const IN_CQE = 1 << 12;
    }
}

/// An [`Op`] in the low byte, then [`Has`], and in the top byte zero, or a [`Cause`]'s variant plus one.
/// As three fields they would take a poll three registers and three stores.
#[derive(Clone, Copy)]
pub(crate) struct Status(u32);

impl Status {
    const HAS_SHIFT: u32 = 8;
    const CAUSE_SHIFT: u32 = 24;

    #[inline]
    pub(super) const fn new(op: Op, has: Has) -> Self {
        Self(op as u32).with(has)
    }

    /// That of a successful receive with such a CQE.
    #[inline]
    pub(crate) fn of_receive(kind: CqeKind) -> Self {
        static BY_KIND: [Status; CqeKind::COUNT] = {
            let mut all = [Status(0); CqeKind::COUNT];
            let mut index = 0;
            while index < CqeKind::COUNT {
                all[index] = Status::describe(CqeKind::from_index(index));
                index += 1;
            }
            all
        };
        BY_KIND[kind.index()]
    }

    const fn describe(kind: CqeKind) -> Self {
        let message = Self::new(Op::Receive, Has::MESSAGE).with(match kind.holds_data() {
            true => Has::IN_CQE,
            false => Has::IN_BUFFER,
        });
        let status = match kind.opcode() {
            CqeOpcode::WRITE_IMMEDIATE => Self::new(Op::WriteReceived, Has::IMMEDIATE),
            CqeOpcode::SEND => message,
            CqeOpcode::SEND_IMMEDIATE => message.with(Has::IMMEDIATE),
            CqeOpcode::SEND_INVALIDATE => message.with(Has::INVALIDATED_KEY).with(Has::UNUSUAL_CQE),
            _ => Self::new(Op::Receive, Has::UNUSUAL_CQE),
        };
        let status = status.with(Has::TIMESTAMP).with(Has::LENGTH);
        match kind.holds_data() {
            true => status.with(Has::UNUSUAL_CQE),
            false => status,
        }
    }

    /// Whether the CQE that `of_receive` was given has a packet, and needs nothing done for it.
    #[inline]
    pub(crate) fn is_plain_receive(self) -> bool {
        !self.has(Has::UNUSUAL_CQE)
    }

    #[inline]
    pub(super) const fn with(self, has: Has) -> Self {
        Self(self.0 | (has.bits() as u32) << Self::HAS_SHIFT)
    }

    #[inline]
    pub(crate) fn with_op(self, op: Op) -> Self {
        Self(self.0 & !0xff | op as u32)
    }

    #[inline]
    pub(super) fn failed(self, cause: Cause) -> Self {
        let kept = Self(0xff).with(Has::TAG_HEADER | Has::NOTICE);
        // SAFETY: a `Cause` is `repr(u8)`, so it begins with the number of its variant.
        let variant = unsafe { (&raw const cause).cast::<u8>().read() };
        Self(self.0 & kept.0 | (u32::from(variant) + 1) << Self::CAUSE_SHIFT)
    }

    #[inline]
    pub(super) fn has(self, has: Has) -> bool {
        self.0 & Self(0).with(has).0 != 0
    }

    #[inline]
    pub(crate) fn op(self) -> Op {
        // SAFETY: only an `Op` is ever put in the low byte.
        unsafe { std::mem::transmute(self.0 as u8) }
    }

    #[inline]
    pub(super) fn is_ok(self) -> bool {
        self.0 >> Self::CAUSE_SHIFT == 0
    }

    /// There is no room here for the syndrome of [`Cause::Unknown`], so the caller keeps that.
    #[inline]
    pub(super) fn cause(self, syndrome: u8) -> Option<Cause> {
        let variant = (self.0.checked_sub(1 << Self::CAUSE_SHIFT)? >> Self::CAUSE_SHIFT) as u8;
        // SAFETY: only `failed` sets the top byte, from a variant. Any byte may follow that number.
        Some(unsafe { std::mem::transmute::<[u8; 2], Cause>([variant, syndrome]) })
    }
}
