//! A finished request, by value.

use std::fmt;
use std::mem::MaybeUninit;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::cqe::{Cqe, CqeOpcode, ErrorCodes, FrameInfo, PacketFields, RawQp, TagFields};
use super::lease::Lease;
use super::slot::Posted;
use super::tm::UnexpectedCount;
use crate::types::{Cause, Failure, Op, QpNumber, RemoteKey};

bitflags::bitflags! {
    /// Which of a completion's fields mean something.
    #[derive(Clone, Copy)]
    struct Has: u8 {
        /// It succeeded, and had a CQE of its own.
        const TIMESTAMP = 1;
        /// Its memory holds a message.
        const MESSAGE = 1 << 1;
        const IMMEDIATE = 1 << 2;
        const INVALIDATED_KEY = 1 << 3;
        const TAG_HEADER = 1 << 4;
        /// An [`Op::TagMatched`] notice came before it.
        const NOTICE = 1 << 5;
        const FRAME = 1 << 6;
        /// The card checks the checksums of that frame's queue.
        const VERDICTS = 1 << 7;
    }
}

/// Sixteen bytes of a CQE. As two numbers they stay in registers, where an array goes by the stack.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Words(u64, u64);

impl Words {
    #[inline]
    fn of(bytes: [u8; 16]) -> Self {
        let [first, second]: [[u8; 8]; 2] = transmute!(bytes);
        Self(u64::from_ne_bytes(first), u64::from_ne_bytes(second))
    }
}

/// An enum whose spare values an `Option` around it cannot use. `Option<Completion>` then goes by the
/// lease, which the poll has just tested for null. That saves 30 instructions a poll.
#[derive(Clone, Copy)]
struct Opaque<T: Copy>(MaybeUninit<T>);

impl<T: Copy> Opaque<T> {
    #[inline]
    fn new(value: T) -> Self {
        Self(MaybeUninit::new(value))
    }

    #[inline]
    fn get(self) -> T {
        // SAFETY: `new` is the only constructor.
        unsafe { self.0.assume_init() }
    }
}

/// What is kept of the CQE, in the card's byte order, since few callers read all of it.
/// After a time-out these bytes hold the connection's two GIDs instead.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
struct Details {
    /// [`PacketFields`], or in tag matching [`TagFields`].
    fields: Words,
    timestamp: U64,
    byte_count: U32,
    immediate: U32,
}

/// The result of one request, with the memory that it held.
///
/// Dropping it returns a buffer to its pool.
#[must_use = "a completion may report a failure"]
#[doc(alias = "ibv_wc")]
#[repr(C)]
pub struct Completion {
    id: u64,
    pub(crate) lease: Lease,
    context: u64,
    details: Details,
    /// The QP's number. After a failure its top byte is the vendor syndrome.
    qp_word: U32,
    op: Opaque<Op>,
    has: Has,
    cause: Opaque<Option<Cause>>,
}

const _: () = assert!(size_of::<Option<Completion>>() <= 64);

/// The constructors. Each kind of CQE becomes a completion in one of these.
impl Completion {
    /// A success that no CQE describes.
    #[inline]
    pub(crate) fn new(Posted { id, lease }: Posted, op: Op, qp_word: U32, context: u64) -> Self {
        Self {
            id,
            lease,
            context,
            details: Details {
                fields: Words(0, 0),
                timestamp: U64::ZERO,
                byte_count: U32::ZERO,
                immediate: U32::ZERO,
            },
            qp_word,
            op: Opaque::new(op),
            has: Has::empty(),
            cause: Opaque::new(None),
        }
    }

    /// The CQE that follows `new`'s request is its own.
    #[inline]
    pub(crate) fn stamped(mut self, cqe: &Cqe) -> Self {
        self.details.timestamp = cqe.timestamp;
        self.has |= Has::TIMESTAMP;
        self
    }

    /// A successful receive, whose CQE [has a packet](CqeOpcode::has_packet).
    #[inline]
    pub(crate) fn received(request: Posted, cqe: &Cqe, context: u64) -> Self {
        /// By the low bits of the opcode.
        static KINDS: [(Op, Has); 8] = {
            let message = Has::MESSAGE.union(Has::TIMESTAMP);
            let mut kinds = [(Op::Receive, message); 8];
            kinds[CqeOpcode::WRITE_IMMEDIATE.0 as usize] =
                (Op::WriteReceived, Has::IMMEDIATE.union(Has::TIMESTAMP));
            kinds[CqeOpcode::SEND_IMMEDIATE.0 as usize].1 = message.union(Has::IMMEDIATE);
            kinds[CqeOpcode::SEND_INVALIDATE.0 as usize].1 = message.union(Has::INVALIDATED_KEY);
            kinds
        };
        let (op, has) = KINDS[usize::from(cqe.opcode().0) % KINDS.len()];
        let mut done = Self::new(request, op, cqe.qp_word, context);
        done.has = has;
        done.details.fields = Words::of(transmute!(cqe.packet));
        done.details.byte_count = cqe.byte_count;
        done.details.immediate = cqe.immediate;
        done.details.timestamp = cqe.timestamp;
        done
    }

    /// Makes a receive one of a raw packet QP, whose CQEs do not have its number.
    #[inline]
    pub(crate) fn on_raw_qp(mut self, qp: RawQp) -> Self {
        self.qp_word = qp.number;
        self.has |= Has::FRAME;
        self.has.set(Has::VERDICTS, qp.checks_checksums);
        self
    }

    #[inline]
    pub(crate) fn with_op(mut self, op: Op) -> Self {
        self.op = Opaque::new(op);
        self
    }

    /// Adds what a tag-matching CQE says: a match's header, or a list operation's count.
    #[inline]
    pub(crate) fn with_tag_fields(mut self, fields: TagFields) -> Self {
        let is_match = matches!(
            self.op.get(),
            Op::TagMatched | Op::TagReceive | Op::TagRendezvous
        );
        self.has.set(Has::TAG_HEADER, is_match);
        self.details.fields = Words::of(transmute!(fields));
        self
    }

    pub(crate) fn announced(mut self) -> Self {
        self.has |= Has::NOTICE;
        self
    }

    /// Makes it a failure that the driver found.
    #[inline]
    pub(crate) fn failed(mut self, cause: Cause) -> Self {
        self.qp_word = self.queue_pair().get().into();
        self.has &= Has::TAG_HEADER | Has::NOTICE;
        self.cause = Opaque::new(Some(cause));
        self
    }

    /// Makes it a failure that the card reported.
    pub(crate) fn failed_on_card(self, codes: ErrorCodes) -> Self {
        let mut done = self.failed(codes.cause());
        done.qp_word |= U32::new(u32::from(codes.vendor) << 24);
        done
    }

    /// Adds the local and the remote GID to a time-out.
    pub(crate) fn on_path(mut self, gids: [[u8; 16]; 2]) -> Self {
        if self.cause() == Some(Cause::RetriesExhausted) {
            self.details = transmute!(gids);
        }
        self
    }

    /// For a CQE that fits no request.
    pub(crate) fn malformed(cqe: &Cqe) -> Self {
        let nothing = Posted::without_memory(u64::MAX);
        Self::new(nothing, Op::Unknown, cqe.qp_word, Self::NO_CONTEXT).failed(Cause::Malformed)
    }

    /// The same completion, with the memory moved into it from this one.
    #[inline]
    pub(crate) fn moved(&mut self) -> Self {
        Self {
            lease: std::mem::replace(&mut self.lease, Lease::nothing()),
            ..*self
        }
    }
}

impl Completion {
    /// The [`context`](Self::context) of a receive that a queue pair took from an SRQ before it
    /// was dropped.
    pub const NO_CONTEXT: u64 = u64::MAX;

    /// The id that the request was posted with.
    #[doc(alias = "wr_id")]
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The queue pair's [`context`](field@crate::QpOptions::context), such as its place in a table.
    ///
    /// On an XRC or tag-matching SRQ it is zero, because the card need not say whose queue a
    /// receive came by. Use [`queue_pair`](Self::queue_pair) there.
    #[doc(alias = "qp_context")]
    #[inline]
    pub fn context(&self) -> u64 {
        self.context
    }

    /// The kind of request.
    #[doc(alias = "ibv_wc_read_opcode")]
    #[inline]
    pub fn op(&self) -> Op {
        self.op.get()
    }

    #[inline]
    pub(crate) fn cause(&self) -> Option<Cause> {
        self.cause.get()
    }

    /// Whether the request succeeded.
    #[inline]
    pub fn is_ok(&self) -> bool {
        self.cause().is_none()
    }

    /// Success, or what failed and why.
    #[doc(alias = "ibv_wc_status", alias = "ibv_wc_status_str")]
    #[inline]
    pub fn status(&self) -> Result<(), Failure> {
        let Some(cause) = self.cause() else {
            return Ok(());
        };
        Err(Failure {
            id: self.id,
            op: self.op.get(),
            queue_pair: self.queue_pair(),
            cause,
            vendor_syndrome: (self.qp_word.get() >> 24) as u8,
            gids: match (cause, self.has.is_empty()) {
                (Cause::RetriesExhausted, true) => transmute!(self.details),
                _ => [[0; 16]; 2],
            },
        })
    }

    /// The local queue pair that did the work.
    #[doc(alias = "ibv_wc_read_qp_num")]
    #[inline]
    pub fn queue_pair(&self) -> QpNumber {
        QpNumber::new(self.qp_word.get() & 0xff_ffff)
    }

    /// What the card found in the frame, for a successful receive on a raw packet QP.
    #[inline]
    pub fn frame(&self) -> Option<FrameInfo> {
        (self.has.contains(Has::FRAME))
            .then(|| self.packet().frame(self.has.contains(Has::VERDICTS)))
    }

    #[inline]
    pub(crate) fn packet(&self) -> PacketFields {
        transmute!(self.details.fields)
    }

    #[inline]
    fn tag_fields(&self) -> TagFields {
        transmute!(self.details.fields)
    }

    /// The length of the message that a successful receive has left in its memory.
    #[inline]
    pub(crate) fn message_len(&self) -> Option<usize> {
        (self.has.contains(Has::MESSAGE)).then(|| self.details.byte_count.get() as usize)
    }

    /// The card's stamp, if the request succeeded and had a CQE of its own.
    #[inline]
    pub(crate) fn ticks(&self) -> Option<u64> {
        (self.has.contains(Has::TIMESTAMP)).then(|| self.details.timestamp.get())
    }

    /// The bytes that arrived, for a successful receive of any kind; otherwise zero. On UD this
    /// includes the 40 bytes that precede each datagram.
    #[doc(alias = "ibv_wc_read_byte_len")]
    #[inline]
    pub fn byte_len(&self) -> usize {
        match self.cause() {
            None => self.details.byte_count.get() as usize,
            Some(_) => 0,
        }
    }

    /// The length of a message that failed its tagged receive as [`Cause::LocalLength`], if the card
    /// told it.
    #[inline]
    pub fn needed_len(&self) -> Option<usize> {
        let overflowed = self.cause() == Some(Cause::LocalLength) && self.tag().is_some();
        Some(self.details.byte_count.get() as usize).filter(|&len| overflowed && len != 0)
    }

    /// The peer's immediate data.
    #[doc(alias = "ibv_wc_read_imm_data")]
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        (self.has.contains(Has::IMMEDIATE)).then(|| self.details.immediate.get())
    }

    /// The key that the peer's send invalidated.
    #[doc(alias = "ibv_wc_read_invalidated_rkey")]
    #[inline]
    pub fn invalidated_key(&self) -> Option<RemoteKey> {
        (self.has.contains(Has::INVALIDATED_KEY))
            .then(|| RemoteKey::new(self.details.immediate.get()))
    }

    /// The tag that the sender used, for a matched receive.
    #[doc(alias = "ibv_wc_read_tm_info")]
    #[inline]
    pub fn tag(&self) -> Option<u64> {
        (self.has.contains(Has::TAG_HEADER)).then(|| self.tag_fields().tag.get())
    }

    /// The context word of the sender's header, for a matched receive.
    #[inline]
    pub fn tag_context(&self) -> Option<u32> {
        (self.has.contains(Has::TAG_HEADER)).then(|| self.tag_fields().context.get())
    }

    /// Whether an [`Op::TagMatched`] notice came before this completion.
    #[inline]
    pub fn was_announced(&self) -> bool {
        self.has.contains(Has::NOTICE)
    }

    /// The unexpected messages that the card had seen when it did this list operation.
    #[inline]
    pub fn unexpected_count(&self) -> Option<UnexpectedCount> {
        let is_listed = matches!(self.op.get(), Op::TagAdd | Op::TagRemove | Op::TagSync);
        (is_listed && matches!(self.cause(), None | Some(Cause::AlreadyMatched)))
            .then(|| UnexpectedCount::new(self.tag_fields().unexpected_count()))
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id)
            .field("op", &self.op.get())
            .field("cause", &self.cause())
            .field("queue_pair", &self.queue_pair())
            .field("context", &self.context)
            .field("byte_len", &self.byte_len())
            .finish_non_exhaustive()
    }
}
