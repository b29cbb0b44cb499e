//! Send-side requests. Their shape is in their type, so a post compiles to straight-line stores.

use super::payload::{Inline, Payload, PayloadLimits, Source, Target, WqeWriter};
use super::wqe::{AtomicSegment, ControlFlags, Destination, Opcode, RemoteSegment, XrcSegment};
use crate::types::refusal::unlikely;
use crate::types::{Refusal, Refused, RemoteKey, RemoteSlice, SrqNumber};

/// A group of requests that a QP type either takes or refuses. The card would read the wrong
/// group's bytes as addresses and keys, so this check guards memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// What any send queue takes: the no-op.
    Any,
    /// Sends and writes on RC and UC.
    Connected,
    /// What only RC has.
    Reliable,
    Datagram,
    /// The datagrams of a QP that sends under another's number.
    Ipoib,
    Xrc,
    /// The Ethernet frames of a raw packet QP.
    Frame,
    TagList,
}

impl Class {
    pub(crate) const COUNT: usize = Self::TagList as usize + 1;
}

/// The operation of a [`Request`]. This trait is not nameable outside the crate.
pub trait Operation {
    const CLASS: Class;
    const UNITS: u32 = 0;

    #[inline(always)]
    fn check(&self, _payload: &impl Payload, _units: u32) -> Result<(), Refusal> {
        Ok(())
    }

    /// # Safety
    /// The WQE has room for `UNITS` from `first` on.
    #[inline(always)]
    unsafe fn write(&self, _wqe: WqeWriter, _first: u32) {}
}

/// How a [`Request`] finds its peer. This trait is not nameable outside the crate.
pub trait Addressing {
    /// The class of every request so addressed, if it does not depend on the operation.
    const CLASS: Option<Class>;
    const UNITS: u32;

    /// # Safety
    /// The WQE has room for `UNITS` after its control segment.
    unsafe fn write(&self, wqe: WqeWriter);
}

/// The operations and addresses that appear in a [`Request`]'s type.
pub mod shape {
    use super::{Destination, RemoteSlice};
    pub use crate::mlx5::frame::{Framed, SendFrame};

    /// A send, with or without immediate data.
    #[derive(Clone, Copy, Debug)]
    pub struct Send(pub(super) ());
    /// A send that invalidates a key at the peer.
    #[derive(Clone, Copy, Debug)]
    pub struct SendInvalidate(pub(super) ());
    /// A datagram of IP over InfiniBand.
    #[derive(Clone, Copy, Debug)]
    pub struct SendIpoib<'a>(pub(super) &'a Destination, pub(super) [u8; 4]);
    /// An RDMA write, with or without immediate data.
    #[derive(Clone, Copy, Debug)]
    pub struct Write(pub(super) RemoteSlice);
    /// An RDMA read.
    #[derive(Clone, Copy, Debug)]
    pub struct Read(pub(super) RemoteSlice);
    /// A compare-and-swap or a fetch-and-add.
    #[derive(Clone, Copy, Debug)]
    pub struct Atomic {
        pub(super) remote: RemoteSlice,
        pub(super) swap_or_add: u64,
        pub(super) compare: u64,
    }
    /// A request that sends nothing.
    #[derive(Clone, Copy, Debug)]
    pub struct Nop(pub(super) ());
    /// The peer is the one that the queue pair is connected to.
    #[derive(Clone, Copy, Debug)]
    pub struct Connected(pub(super) ());
}

use shape::{Atomic, Connected, Nop, Read, Send, SendInvalidate, SendIpoib, Write};

impl Operation for Send {
    const CLASS: Class = Class::Connected;
}

impl Operation for SendInvalidate {
    const CLASS: Class = Class::Reliable;
}

impl Operation for SendIpoib<'_> {
    const CLASS: Class = Class::Ipoib;
    const UNITS: u32 = 6;

    /// After the address come a unit of padding and an Ethernet segment, which holds the header.
    #[inline(always)]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        let Self(destination, [a, b, c, d]) = *self;
        let mut units = [[0u8; 16]; 3];
        units[1][12..].copy_from_slice(&[0, 4, a, b]);
        units[2][..2].copy_from_slice(&[c, d]);
        // SAFETY: the caller's promise.
        unsafe {
            Addressing::write(&destination, wqe);
            for (unit, bytes) in (first + 3..).zip(units) {
                wqe.put(unit, bytes);
            }
        }
    }
}

impl Operation for Nop {
    const CLASS: Class = Class::Any;
}

#[inline(always)]
fn fits(len: u64, remote: &RemoteSlice) -> Result<(), Refusal> {
    if len > remote.len() {
        return Err(unlikely(Refusal::RemoteTooShort {
            len,
            remote: remote.len(),
        }));
    }
    Ok(())
}

#[inline(always)]
fn writable(payload: &impl Payload) -> Result<(), Refusal> {
    if payload.accepts_writes() {
        Ok(())
    } else {
        Err(unlikely(Refusal::ReadOnly))
    }
}

#[inline(always)]
fn remote_segment(remote: &RemoteSlice) -> RemoteSegment {
    RemoteSegment::new(remote.address(), remote.key())
}

impl Operation for Write {
    const CLASS: Class = Class::Connected;
    const UNITS: u32 = 1;

    #[inline(always)]
    fn check(&self, payload: &impl Payload, _units: u32) -> Result<(), Refusal> {
        fits(payload.byte_len(), &self.0)
    }

    #[inline(always)]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        // SAFETY: the caller's promise.
        unsafe { wqe.put(first, remote_segment(&self.0)) }
    }
}

impl Operation for Read {
    const CLASS: Class = Class::Reliable;
    const UNITS: u32 = 1;

    #[inline(always)]
    fn check(&self, payload: &impl Payload, _units: u32) -> Result<(), Refusal> {
        writable(payload)?;
        fits(payload.byte_len(), &self.0)
    }

    #[inline(always)]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        // SAFETY: the caller's promise.
        unsafe { wqe.put(first, remote_segment(&self.0)) }
    }
}

impl Operation for Atomic {
    const CLASS: Class = Class::Reliable;
    const UNITS: u32 = 2;

    #[inline(always)]
    fn check(&self, payload: &impl Payload, units: u32) -> Result<(), Refusal> {
        let len = payload.byte_len();
        if units != 1 || len != 8 {
            return Err(unlikely(Refusal::AtomicResultSize { len }));
        }
        if !self.remote.address().is_multiple_of(8) {
            return Err(unlikely(Refusal::AtomicMisaligned));
        }
        writable(payload)?;
        fits(len, &self.remote)
    }

    #[inline(always)]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        // SAFETY: the caller's promise.
        unsafe {
            wqe.put(first, remote_segment(&self.remote));
            wqe.put(
                first + 1,
                AtomicSegment::new(self.swap_or_add, self.compare),
            );
        }
    }
}

impl Addressing for Connected {
    const CLASS: Option<Class> = None;
    const UNITS: u32 = 0;

    #[inline(always)]
    unsafe fn write(&self, _wqe: WqeWriter) {}
}

impl Addressing for &Destination {
    const CLASS: Option<Class> = Some(Class::Datagram);
    const UNITS: u32 = 3;

    #[inline(always)]
    unsafe fn write(&self, wqe: WqeWriter) {
        let units: [[u8; 16]; 3] = zerocopy::transmute!(self.0);
        for (unit, bytes) in (1..).zip(units) {
            // SAFETY: the caller's promise.
            unsafe { wqe.put(unit, bytes) }
        }
    }
}

impl Addressing for SrqNumber {
    const CLASS: Option<Class> = Some(Class::Xrc);
    const UNITS: u32 = 1;

    #[inline(always)]
    unsafe fn write(&self, wqe: WqeWriter) {
        // SAFETY: the caller's promise.
        unsafe { wqe.put(1, XrcSegment::new(*self)) }
    }
}

/// The parts of a request that go in its control segment and its slot.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Control {
    pub(crate) id: u64,
    pub(crate) opcode: Opcode,
    pub(crate) flags: ControlFlags,
    pub(crate) immediate: u32,
    /// `None` leaves the choice to whatever posts the request.
    pub(crate) signalled: Option<bool>,
}

/// One request for a send queue, with every option. Build it in the call that posts it.
///
/// Each request yields exactly one [`Completion`](crate::Completion) with its `id`, signalled or
/// not. Signalling only decides whether the card writes a CQE for it, or whether it comes back
/// with the next request that has one.
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<O, P, A = Connected> {
    pub(crate) control: Control,
    operation: O,
    pub(crate) payload: P,
    address: A,
}

impl<O, P> Request<O, P> {
    #[inline(always)]
    pub(super) fn new(id: u64, opcode: Opcode, operation: O, payload: P) -> Self {
        let control = Control {
            id,
            opcode,
            flags: ControlFlags::empty(),
            immediate: 0,
            signalled: None,
        };
        Self {
            control,
            operation,
            payload,
            address: Connected(()),
        }
    }

    /// Addresses the request to a shared receive queue behind an XRC target.
    #[inline(always)]
    pub fn to_srq(self, srq: SrqNumber) -> Request<O, P, SrqNumber> {
        self.addressed(srq)
    }

    #[inline(always)]
    fn addressed<A>(self, address: A) -> Request<O, P, A> {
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
    #[inline(always)]
    pub fn send(id: u64, source: P) -> Self {
        Self::new(id, Opcode::Send, Send(()), source)
    }

    /// Addresses a datagram, on a UD queue pair.
    #[inline(always)]
    pub fn to(self, destination: &Destination) -> Request<Send, P, &Destination> {
        self.addressed(destination)
    }
}

impl<P: Source> Request<SendInvalidate, P> {
    /// Sends `source`, and has the peer's card invalidate `key`.
    #[inline(always)]
    pub fn send_invalidate(id: u64, source: P, key: RemoteKey) -> Self {
        Self::new(id, Opcode::SendInvalidate, SendInvalidate(()), source)
            .carrying(Opcode::SendInvalidate, key.get())
    }
}

impl<'a, P: Source> Request<SendIpoib<'a>, P> {
    /// Sends IPoIB's four-byte `header` and then `source`. This is the only datagram that a UD
    /// queue pair with a [`source_qpn`](field@crate::QpOptions::source_qpn) can send.
    #[inline(always)]
    pub fn send_ipoib(id: u64, to: &'a Destination, header: [u8; 4], source: P) -> Self {
        Self::new(id, Opcode::Send, SendIpoib(to, header), source)
    }
}

impl<P: Source> Request<Write, P> {
    /// Writes `source` to the start of `remote`.
    #[inline(always)]
    pub fn write(id: u64, source: P, remote: RemoteSlice) -> Self {
        Self::new(id, Opcode::Write, Write(remote), source)
    }
}

impl<P: Target> Request<Read, P> {
    /// Fills the length of `target` from the start of `remote`.
    #[inline(always)]
    pub fn read(id: u64, target: P, remote: RemoteSlice) -> Self {
        Self::new(id, Opcode::Read, Read(remote), target)
    }
}

impl<P: Target> Request<Atomic, P> {
    /// Stores `swap` in the first eight bytes of `remote` if they equal `compare`. Their old value
    /// lands in `result`, which is eight bytes long.
    ///
    /// The card's atomics are atomic among themselves, but **not against the CPU's**.
    #[inline(always)]
    pub fn compare_swap(id: u64, result: P, remote: RemoteSlice, compare: u64, swap: u64) -> Self {
        Self::new(
            id,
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
    #[inline(always)]
    pub fn fetch_add(id: u64, result: P, remote: RemoteSlice, add: u64) -> Self {
        Self::new(
            id,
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
    #[inline(always)]
    pub fn nop(id: u64) -> Self {
        Self::new(id, Opcode::Nop, Nop(()), Inline(&[]))
    }
}

impl<P, A> Request<Send, P, A> {
    /// Adds a value that appears in the peer's completion. It travels big-endian.
    #[inline(always)]
    pub fn immediate(self, value: u32) -> Self {
        self.carrying(Opcode::SendImmediate, value)
    }
}

impl<P, A> Request<Write, P, A> {
    /// Adds a value that appears in a completion at the peer, and uses up one of its receives.
    #[inline(always)]
    pub fn immediate(self, value: u32) -> Self {
        self.carrying(Opcode::WriteImmediate, value)
    }
}

impl<O, P, A> Request<O, P, A> {
    #[inline(always)]
    fn carrying(mut self, opcode: Opcode, immediate: u32) -> Self {
        self.control.opcode = opcode;
        self.control.immediate = immediate;
        self
    }

    /// Holds the request back until earlier reads and atomics have finished.
    #[inline(always)]
    pub fn fence(mut self) -> Self {
        self.control.flags |= ControlFlags::FENCE;
        self
    }

    /// Wakes a peer that waits for solicited completions only.
    #[inline(always)]
    pub fn solicited(mut self) -> Self {
        self.control.flags |= ControlFlags::SOLICITED;
        self
    }

    /// Asks for a CQE even in the middle of a batch.
    #[inline(always)]
    pub fn signalled(mut self) -> Self {
        self.control.signalled = Some(true);
        self
    }

    /// Asks for no CQE. The request then completes with a later signalled one, or after
    /// [`Sender::flush`](crate::Sender::flush). The ring still signals one before it can fill.
    #[inline(always)]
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
    const HEADER_UNITS: u32 = 1 + A::UNITS + O::UNITS;

    /// The size of the WQE, if the request is sound.
    #[inline(always)]
    pub(crate) fn measure(&self, limits: PayloadLimits) -> Result<u32, Refusal> {
        let units = self.payload.units(limits)?;
        self.operation.check(&self.payload, units)?;
        Ok(Self::HEADER_UNITS + units)
    }

    /// Writes all that follows the control segment.
    ///
    /// # Safety
    /// The WQE has room for what `measure` returned.
    #[inline(always)]
    pub(crate) unsafe fn write_body(&self, limits: PayloadLimits, wqe: WqeWriter) {
        // SAFETY: the caller's promise.
        unsafe {
            // First, since after any store its length would be loaded and tested again.
            self.payload.write_within(limits, wqe, Self::HEADER_UNITS);
            self.address.write(wqe);
            self.operation.write(wqe, 1 + A::UNITS);
        }
    }

    /// The same request, moved field by field, for a call that is not inlined. Given the original,
    /// that call would keep it in memory on the inlined path too.
    #[inline(always)]
    pub(crate) fn repacked(self) -> Self {
        Self { ..self }
    }

    #[inline(always)]
    pub(crate) fn refuse(self, reason: Refusal) -> Refused<P::Returned> {
        Refused {
            reason,
            buffer: self.payload.hand_back(),
        }
    }
}
