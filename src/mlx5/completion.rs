//! A finished request, by value.

use std::fmt;

use zerocopy::big_endian::U32;
use zerocopy::{FromZeros, transmute};

use super::cqe::{Cqe, CqeSummary, ErrorCodes, FrameInfo, PacketFields, RawQp, TagFields};
use super::lease::Lease;
use super::shim::{self, Segment};
use super::slot::Posted;
use super::status::{Has, Status};
use super::tm::UnexpectedCount;
use crate::types::{Cause, Failure, Op, QpNumber, RemoteKey};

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
    status: Status,
    // The rest is kept as the CQE has it, since few callers read all of it. A poll holds each
    // `Segment` in a vector register. After a time-out all but the QP's number is the two GIDs.
    /// Or a frame's QP number, or the syndrome of [`Cause::Unknown`].
    immediate: U32,
    /// [`PacketFields`], or in tag matching [`TagFields`].
    fields: Segment,
    /// A [`CqeSummary`]. After a failure the top byte of its QP word is the vendor syndrome.
    summary: Segment,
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
            status: Status::new(op, Has::empty()),
            immediate: U32::ZERO,
            fields: Segment::ZERO,
            summary: Segment::ZERO,
        }
        .with_summary(CqeSummary {
            qp_word,
            ..CqeSummary::new_zeroed()
        })
    }

    /// A success that `cqe` ends. That may be a later request's.
    #[inline]
    pub(crate) fn ended_by(request: Posted, op: Op, cqe: &Cqe, context: u64) -> Self {
        let mut done = Self::new(request, op, U32::ZERO, context).with_summary(cqe.summary());
        let (immediate, fields) = shim::any_bits();
        (done.immediate, done.fields) = (transmute!(immediate), fields);
        done
    }

    /// The CQE that ended it is its own.
    #[inline]
    pub(crate) fn stamped(self) -> Self {
        self.with(Has::TIMESTAMP)
    }

    /// A successful receive, with the status that [`Status::of_receive`] gave for its CQE.
    #[inline]
    pub(crate) fn received(request: Posted, status: Status, cqe: &Cqe, context: u64) -> Self {
        let mut done =
            Self::new(request, Op::Receive, U32::ZERO, context).with_summary(cqe.summary());
        done.status = status;
        done.immediate = cqe.immediate;
        done.fields = Segment::from_bytes(transmute!(cqe.packet));
        done
    }

    #[inline]
    fn with(mut self, has: Has) -> Self {
        self.status = self.status.with(has);
        self
    }

    #[inline]
    fn with_summary(mut self, summary: CqeSummary) -> Self {
        self.summary = Segment::from_bytes(transmute!(summary));
        self
    }

    #[inline]
    fn with_qp_word(self, qp_word: U32) -> Self {
        let summary = self.summary();
        self.with_summary(CqeSummary { qp_word, ..summary })
    }

    /// Makes a receive one of a raw packet QP, whose CQEs do not have its number.
    #[inline]
    pub(crate) fn on_raw_qp(mut self, qp: RawQp) -> Self {
        let mut has = Has::FRAME;
        has.set(Has::VERDICTS, qp.checks_checksums);
        self.immediate = qp.number;
        self.with(has)
    }

    /// Adds what a tag-matching CQE says: a match's header, or a list operation's count.
    #[inline]
    pub(crate) fn with_tag_fields(mut self, fields: TagFields) -> Self {
        self.fields = Segment::from_bytes(transmute!(fields));
        match self.op() {
            Op::TagMatched | Op::TagReceive | Op::TagRendezvous => self.with(Has::TAG_HEADER),
            _ => self,
        }
    }

    /// Makes it no QP's, because the one that took it may have another peer by now.
    pub(crate) fn disowned(mut self) -> Self {
        let vendor_syndrome = self.summary().qp_word & U32::new(0xff << 24);
        self.context = Self::NO_CONTEXT;
        self.with_qp_word(vendor_syndrome)
    }

    #[inline]
    pub(crate) fn announced(self) -> Self {
        self.with(Has::NOTICE)
    }

    /// Makes it a failure that the driver found.
    #[inline]
    pub(crate) fn failed(mut self, cause: Cause) -> Self {
        let qp_word = self.queue_pair().get().into();
        self.status = self.status.failed(cause);
        if let Cause::Unknown(syndrome) = cause {
            self.immediate = U32::from_bytes([syndrome; 4]);
        }
        self.with_qp_word(qp_word)
    }

    /// Makes it a failure that the card reported.
    pub(crate) fn failed_on_card(self, codes: ErrorCodes) -> Self {
        let qp_word = self.queue_pair().get() | u32::from(codes.vendor) << 24;
        self.failed(codes.cause()).with_qp_word(qp_word.into())
    }

    /// Adds the local and the remote GID to a time-out.
    pub(crate) fn on_path(mut self, [local, remote]: [[u8; 16]; 2]) -> Self {
        if self.cause() != Some(Cause::RetriesExhausted) {
            return self;
        }
        let (qp_word, remote): (_, CqeSummary) = (self.summary().qp_word, transmute!(remote));
        (self.fields, self.immediate) = (Segment::from_bytes(local), remote.qp_word);
        (self.with_summary(CqeSummary { qp_word, ..remote })).with(Has::PATH)
    }

    /// What `on_path` has added, or zeros.
    #[inline]
    fn path(&self) -> [[u8; 16]; 2] {
        let remote = CqeSummary {
            qp_word: self.immediate,
            ..self.summary()
        };
        match self.has(Has::PATH) {
            true => [self.fields.bytes(), transmute!(remote)],
            false => [[0; 16]; 2],
        }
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

    #[inline]
    fn has(&self, has: Has) -> bool {
        self.status.has(has)
    }

    #[inline]
    fn summary(&self) -> CqeSummary {
        transmute!(self.summary.bytes())
    }
}

impl Completion {
    /// The [`context`](Self::context) of a receive that a queue pair took from an SRQ before it
    /// was dropped or reset.
    pub const NO_CONTEXT: u64 = u64::MAX;

    /// The id that the request was posted with.
    #[doc(alias = "wr_id")]
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The queue pair's [`context`](field@crate::QpOptions::context), such as its place in a table.
    ///
    /// On an XRC or tag-matching SRQ it is [`NO_CONTEXT`](Self::NO_CONTEXT), because the card need not
    /// say whose queue a receive came by. Use [`queue_pair`](Self::queue_pair) there.
    #[doc(alias = "qp_context")]
    #[inline]
    pub fn context(&self) -> u64 {
        self.context
    }

    /// The kind of request.
    #[doc(alias = "ibv_wc_read_opcode")]
    #[inline]
    pub fn op(&self) -> Op {
        self.status.op()
    }

    #[inline]
    pub(crate) fn cause(&self) -> Option<Cause> {
        self.status.cause(self.immediate.to_bytes()[0])
    }

    /// Whether the request succeeded.
    #[inline]
    pub fn is_ok(&self) -> bool {
        self.status.is_ok()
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
            op: self.op(),
            queue_pair: self.queue_pair(),
            cause,
            vendor_syndrome: (self.summary().qp_word.get() >> 24) as u8,
            gids: self.path(),
        })
    }

    /// The local queue pair that did the work, or zero for an SRQ's receive from before its reset.
    #[doc(alias = "ibv_wc_read_qp_num")]
    #[inline]
    pub fn queue_pair(&self) -> QpNumber {
        let word = match self.has(Has::FRAME) {
            true => self.immediate,
            false => self.summary().qp_word,
        };
        QpNumber::new(word.get() & 0xff_ffff)
    }

    /// What the card found in the frame, for a successful receive on a raw packet QP.
    #[inline]
    pub fn frame(&self) -> Option<FrameInfo> {
        self.has(Has::FRAME)
            .then(|| self.packet().frame(self.has(Has::VERDICTS)))
    }

    #[inline]
    pub(crate) fn packet(&self) -> PacketFields {
        transmute!(self.fields.bytes())
    }

    #[inline]
    fn tag_fields(&self) -> TagFields {
        transmute!(self.fields.bytes())
    }

    /// The length of the message that a successful receive has left in its memory.
    #[inline]
    pub(crate) fn message_len(&self) -> Option<usize> {
        self.has(Has::MESSAGE)
            .then(|| self.summary().byte_count.get() as usize)
    }

    /// The card's stamp, if the request succeeded and had a CQE of its own.
    #[inline]
    pub(crate) fn ticks(&self) -> Option<u64> {
        self.has(Has::TIMESTAMP)
            .then(|| self.summary().timestamp.get())
    }

    /// The bytes that arrived, for a successful receive of any kind; otherwise zero. On UD this
    /// includes the 40 bytes that precede each datagram.
    #[doc(alias = "ibv_wc_read_byte_len")]
    #[inline]
    pub fn byte_len(&self) -> usize {
        match self.has(Has::LENGTH) {
            true => self.summary().byte_count.get() as usize,
            false => 0,
        }
    }

    /// The length of a message that failed its tagged receive as [`Cause::LocalLength`], if the card
    /// told it.
    #[inline]
    pub fn needed_len(&self) -> Option<usize> {
        let overflowed = self.cause() == Some(Cause::LocalLength) && self.tag().is_some();
        Some(self.summary().byte_count.get() as usize).filter(|&len| overflowed && len != 0)
    }

    /// The peer's immediate data.
    #[doc(alias = "ibv_wc_read_imm_data")]
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.has(Has::IMMEDIATE).then(|| self.immediate.get())
    }

    /// The key that the peer's send invalidated.
    #[doc(alias = "ibv_wc_read_invalidated_rkey")]
    #[inline]
    pub fn invalidated_key(&self) -> Option<RemoteKey> {
        self.has(Has::INVALIDATED_KEY)
            .then(|| RemoteKey::new(self.immediate.get()))
    }

    /// The tag that the sender used, for a matched receive.
    #[doc(alias = "ibv_wc_read_tm_info")]
    #[inline]
    pub fn tag(&self) -> Option<u64> {
        self.has(Has::TAG_HEADER)
            .then(|| self.tag_fields().tag.get())
    }

    /// The context word of the sender's header, for a matched receive.
    #[inline]
    pub fn tag_context(&self) -> Option<u32> {
        self.has(Has::TAG_HEADER)
            .then(|| self.tag_fields().context.get())
    }

    /// Whether an [`Op::TagMatched`] notice came before this completion.
    #[inline]
    pub fn was_announced(&self) -> bool {
        self.has(Has::NOTICE)
    }

    /// The unexpected messages that the card had seen when it did this list operation.
    #[inline]
    pub fn unexpected_count(&self) -> Option<UnexpectedCount> {
        let is_listed = matches!(self.op(), Op::TagAdd | Op::TagRemove | Op::TagSync);
        (is_listed && matches!(self.cause(), None | Some(Cause::AlreadyMatched)))
            .then(|| UnexpectedCount::new(self.tag_fields().unexpected_count()))
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id)
            .field("op", &self.op())
            .field("cause", &self.cause())
            .field("queue_pair", &self.queue_pair())
            .field("context", &self.context)
            .field("byte_len", &self.byte_len())
            .finish_non_exhaustive()
    }
}
