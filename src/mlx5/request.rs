//! Send-side requests. Their shape is in their type, so a post compiles to straight-line stores.

use super::operation::shape::{
    Atomic, Connected, Nop, Read, Send, SendInvalidate, SendIpoib, Write,
};
use super::operation::{Addressing, Class, Operation};
use super::payload::{Inline, InlineSource, Payload, PayloadLimits, Source, Target};
use super::wqe::{ControlFlags, ControlSegment, Destination, Opcode, WqeWriter, ds_of};
use crate::types::{Op, Refusal, Refused, RemoteKey, RemoteSlice, SrqNumber};

/// The parts of a request that go in its control segment and its slot.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Control {
    pub(crate) id: u64,
    pub(crate) op: Op,
    pub(crate) opcode: Opcode,
    pub(crate) flags: ControlFlags,
    pub(crate) immediate: u32,
    /// `None` leaves the choice to whatever posts the request.
    pub(crate) signalled: Option<bool>,
    /// It has no completion unless it fails.
    pub(crate) quiet: bool,
}

impl Control {
    #[inline]
    pub(crate) fn new(id: u64, op: Op, opcode: Opcode) -> Self {
        Self {
            id,
            op,
            opcode,
            flags: ControlFlags::empty(),
            immediate: 0,
            signalled: None,
            quiet: false,
        }
    }
}

/// One request for a send queue, with every option. Build it in the call that posts it.
///
/// Each request yields exactly one [`Completion`](crate::Completion) with its `id`, signalled or
/// not. Signalling only decides whether the card writes a CQE for it, or whether it comes back
/// with the next request that has one. The exception is a [`quiet`](Self::quiet) request.
#[doc(alias = "ibv_send_wr")]
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
#[doc(alias("ibv_wr_send", "ibv_wr_rdma_write", "ibv_wr_rdma_read"))]
pub struct Request<O, P, A = Connected> {
    pub(crate) control: Control,
    operation: O,
    pub(crate) payload: P,
    address: A,
}

impl<O, P> Request<O, P> {
    #[inline]
    pub(crate) fn new(id: u64, op: Op, opcode: Opcode, operation: O, payload: P) -> Self {
        Self {
            control: Control::new(id, op, opcode),
            operation,
            payload,
            address: Connected(()),
        }
    }

    /// Addresses the request to a shared receive queue behind an XRC target.
    #[doc(alias = "ibv_wr_set_xrc_srqn")]
    #[inline]
    pub fn to_srq(self, srq: SrqNumber) -> Request<O, P, SrqNumber> {
        self.addressed(srq)
    }

    #[inline]
    pub(crate) fn addressed<A>(self, address: A) -> Request<O, P, A> {
        Request {
            control: self.control,
            operation: self.operation,
            payload: self.payload,
            address,
        }
    }
}

impl<P: Source> Request<Send, P> {
    /// Sends `source` into the peer's next receive.
    #[doc(alias = "IBV_WR_SEND")]
    #[inline]
    pub fn send(id: u64, source: P) -> Self {
        Self::new(id, Op::Send, Opcode::Send, Send(()), source)
    }

    /// Addresses a datagram, on a UD queue pair.
    #[doc(alias = "ibv_wr_set_ud_addr")]
    #[inline]
    pub fn to(self, destination: &Destination) -> Request<Send, P, &Destination> {
        self.addressed(destination)
    }
}

impl<P: Source> Request<SendInvalidate, P> {
    /// Sends `source`, and has the peer's card invalidate `key`.
    #[doc(alias = "IBV_WR_SEND_WITH_INV")]
    #[inline]
    pub fn send_invalidate(id: u64, source: P, key: RemoteKey) -> Self {
        Self::new(
            id,
            Op::Send,
            Opcode::SendInvalidate,
            SendInvalidate(()),
            source,
        )
        .carrying(Opcode::SendInvalidate, key.get())
    }
}

impl<'a, P: Source> Request<SendIpoib<'a>, P> {
    /// Sends IPoIB's four-byte `header` and then `source`. This is the only datagram that a UD
    /// queue pair with a [`source_qpn`](field@crate::QpOptions::source_qpn) can send.
    #[inline]
    pub fn send_ipoib(id: u64, to: &'a Destination, header: [u8; 4], source: P) -> Self {
        Self::new(id, Op::Send, Opcode::Send, SendIpoib(to, header), source)
    }
}

impl<P: Source> Request<Write, P> {
    /// Writes `source` to the start of `remote`.
    #[doc(alias = "IBV_WR_RDMA_WRITE")]
    #[inline]
    pub fn write(id: u64, source: P, remote: RemoteSlice) -> Self {
        Self::new(id, Op::Write, Opcode::Write, Write(remote), source)
    }
}

impl<P: Target> Request<Read, P> {
    /// Fills the length of `target` from the start of `remote`.
    #[doc(alias = "IBV_WR_RDMA_READ")]
    #[inline]
    pub fn read(id: u64, target: P, remote: RemoteSlice) -> Self {
        Self::new(id, Op::Read, Opcode::Read, Read(remote), target)
    }
}

impl<P: Target> Request<Atomic, P> {
    /// Stores `swap` in the first eight bytes of `remote` if they equal `compare`. Their old value
    /// lands in `result`, which is eight bytes long.
    ///
    /// The card's atomics are atomic among themselves, but **not against the CPU's**.
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
    #[inline]
    pub fn compare_swap(id: u64, result: P, remote: RemoteSlice, compare: u64, swap: u64) -> Self {
        Self::new(
            id,
            Op::CompareSwap,
            Opcode::CompareSwap,
            Atomic {
                remote,
                swap_or_add: swap,
                compare,
            },
            result,
        )
    }

    /// Adds `add` to the first eight bytes of `remote`. Their old value lands in `result`, which is
    /// eight bytes long.
    ///
    /// The card's atomics are atomic among themselves, but **not against the CPU's**.
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
    #[inline]
    pub fn fetch_add(id: u64, result: P, remote: RemoteSlice, add: u64) -> Self {
        Self::new(
            id,
            Op::FetchAdd,
            Opcode::FetchAdd,
            Atomic {
                remote,
                swap_or_add: add,
                compare: 0,
            },
            result,
        )
    }
}

impl Request<Nop, Inline<'static>> {
    /// Goes through the ring, the doorbell and the card but sends nothing, which keeps that path warm.
    #[inline]
    pub fn nop(id: u64) -> Self {
        Self::new(id, Op::Nop, Opcode::Nop, Nop(()), Inline(&[]))
    }
}

impl<P, A> Request<Send, P, A> {
    /// Adds a value that appears in the peer's completion. It travels big-endian.
    #[inline]
    pub fn immediate(self, value: u32) -> Self {
        self.carrying(Opcode::SendImmediate, value)
    }
}

impl<P, A> Request<Write, P, A> {
    /// Adds a value that appears in a completion at the peer, and uses up one of its receives.
    #[inline]
    pub fn immediate(self, value: u32) -> Self {
        self.carrying(Opcode::WriteImmediate, value)
    }
}

impl<O, P: InlineSource, A> Request<O, P, A> {
    /// Gives the request no completion unless it fails, and makes it unsignalled. It does not count
    /// as outstanding, but it takes up room until a poll has passed a later signalled request. After
    /// [`Refusal::Full`] that poll gives [`Op::RoomToSend`], so a wait for room ends.
    #[inline]
    pub fn quiet(self) -> Self {
        self.quietly()
    }
}

impl<O, P, A> Request<O, P, A> {
    /// As `quiet`. The request holds no memory.
    #[inline]
    pub(crate) fn quietly(mut self) -> Self {
        self.control.quiet = true;
        self.unsignalled()
    }

    #[inline]
    pub(crate) fn carrying(mut self, opcode: Opcode, immediate: u32) -> Self {
        self.control.opcode = opcode;
        self.control.immediate = immediate;
        self
    }

    /// Holds the request back until earlier reads and atomics have finished.
    #[doc(alias = "IBV_SEND_FENCE")]
    #[inline]
    pub fn fence(mut self) -> Self {
        self.control.flags |= ControlFlags::FENCE;
        self
    }

    /// Wakes a peer that waits for solicited completions only.
    #[doc(alias = "IBV_SEND_SOLICITED")]
    #[inline]
    pub fn solicited(mut self) -> Self {
        self.control.flags |= ControlFlags::SOLICITED;
        self
    }

    /// Asks for a CQE even in the middle of a batch.
    #[doc(alias = "IBV_SEND_SIGNALED")]
    #[inline]
    pub fn signalled(mut self) -> Self {
        self.control.signalled = Some(true);
        self
    }

    /// Asks for no CQE. The request then completes with a later signalled one, or after
    /// [`Sender::flush`](crate::Sender::flush). The queue still signals one in each half of its depth.
    #[inline]
    pub fn unsignalled(mut self) -> Self {
        self.control.signalled = Some(false);
        self
    }
}

impl<O: Operation, P: Payload, A: Addressing> Request<O, P, A> {
    /// These take no address, so one that was given an address is refused.
    pub(crate) const CLASS: Class = match (A::CLASS, O::CLASS) {
        (Some(_), Class::Any | Class::Ipoib | Class::Frame) => Class::TagList,
        (Some(class), _) | (None, class) => class,
    };
    /// What precedes the payload.
    pub(crate) const HEADER_DS: u32 = ds_of::<ControlSegment>() + A::DS + O::DS;

    /// The size of the WQE in DS, if the request is sound.
    #[inline(always)]
    pub(crate) fn measure(&self, limits: PayloadLimits) -> Result<u32, Refusal> {
        let ds = self.payload.measure(limits)?;
        self.operation.check(&self.payload, ds)?;
        Ok(Self::HEADER_DS + ds)
    }

    /// Writes all that follows the control segment.
    ///
    /// # Safety
    /// The WQE is the poster's (rule 2), and has room for what `measure` returned with these limits.
    #[inline(always)]
    pub(crate) unsafe fn write_body(&self, limits: PayloadLimits, wqe: WqeWriter) {
        // SAFETY: `measure` counted the header and the payload at these places.
        unsafe {
            // First, since after any store its length would be loaded and tested again.
            self.payload.write(limits, wqe, Self::HEADER_DS);
            self.write_header(wqe);
        }
    }

    /// Writes what lies between the control segment and the payload.
    ///
    /// # Safety
    /// The WQE is the poster's (rule 2), and has room for `HEADER_DS`.
    #[inline(always)]
    pub(crate) unsafe fn write_header(&self, wqe: WqeWriter) {
        let first = ds_of::<ControlSegment>();
        // SAFETY: `HEADER_DS` counts both at these places.
        unsafe {
            self.address.write(wqe, first);
            self.operation.write(wqe, first + A::DS);
        }
    }

    /// The same request, moved field by field for a call that is not inlined. Given the original, that
    /// call would keep it in memory on the inlined path too, at 10 instructions a post.
    #[inline(always)]
    pub(crate) fn moved(self) -> Self {
        Self { ..self }
    }

    #[inline]
    pub(crate) fn refuse(self, reason: Refusal) -> Refused<P::Returned> {
        Refused {
            reason,
            buffer: self.payload.hand_back(),
        }
    }
}

/// Any [`Request`], for code that wraps a post.
///
/// ```
/// use mlx5_direct::verbs::qp::Post;
/// use mlx5_direct::{Refused, Sender};
///
/// fn counted<R: Post>(sender: &mut Sender, posts: &mut u64, request: R) -> Result<(), Refused<R::Returned>> {
///     sender.post(request).inspect(|()| *posts += 1)
/// }
/// ```
pub trait Post: Sized {
    /// What a refused post hands back: the request's memory, or `()` for inline data.
    type Returned;
    #[doc(hidden)]
    type Operation: Operation;
    #[doc(hidden)]
    type Payload: Payload<Returned = Self::Returned>;
    #[doc(hidden)]
    type Addressing: Addressing;

    #[doc(hidden)]
    fn into_request(self) -> Request<Self::Operation, Self::Payload, Self::Addressing>;
}

impl<O: Operation, P: Payload, A: Addressing> Post for Request<O, P, A> {
    type Returned = P::Returned;
    type Operation = O;
    type Payload = P;
    type Addressing = A;

    #[inline]
    fn into_request(self) -> Self {
        self
    }
}
