//! What a request does and whom it is for: the segments between its control segment and its data.

use super::payload::Payload;
use super::wqe::ethernet::EthernetSegment;
use super::wqe::{
    AddressVector, AtomicSegment, Destination, RemoteSegment, WqeWriter, XrcSegment, ds_of,
};
use crate::types::refusal::unlikely;
use crate::types::{Refusal, RemoteSlice, SrqNumber};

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
    Dc,
    /// The Ethernet frames of a raw packet QP.
    Frame,
    /// The binds and invalidations of a QP that has loans, which need longer WQEs.
    Window,
    TagList,
}

impl Class {
    pub(crate) const COUNT: usize = Self::TagList as usize + 1;
}

/// The operation of a [`Request`](crate::Request). It is sealed: name it through [`Post`](super::request::Post).
pub trait Operation {
    const CLASS: Class;
    /// The size of its own segments, which follow the address.
    const DS: u32 = 0;

    /// Checks it against a payload of that many DS.
    #[inline]
    fn check(&self, _payload: &impl Payload, _ds: u32) -> Result<(), Refusal> {
        Ok(())
    }

    /// # Safety
    /// The WQE has room for `DS` from `first` on.
    #[inline]
    unsafe fn write(&self, _wqe: WqeWriter, _first: u32) {}
}

/// How a [`Request`](crate::Request) finds its peer. This trait is not nameable outside the crate.
pub trait Addressing {
    /// The class of every request so addressed, if it does not depend on the operation.
    const CLASS: Option<Class>;
    const DS: u32;

    /// # Safety
    /// The WQE has room for `DS` from `first` on.
    unsafe fn write(&self, wqe: WqeWriter, first: u32);
}

/// The operations and addresses that appear in a [`Request`](crate::Request)'s type.
pub mod shape {
    use super::{Destination, RemoteSlice};
    pub use crate::mlx5::wqe::ethernet::{Framed, SendFrame};

    /// A send, with or without immediate data.
    #[derive(Clone, Copy, Debug)]
    pub struct Send(pub(in crate::mlx5) ());
    /// A send that invalidates a key at the peer.
    #[derive(Clone, Copy, Debug)]
    pub struct SendInvalidate(pub(in crate::mlx5) ());
    /// A datagram of IP over InfiniBand.
    #[derive(Clone, Copy, Debug)]
    pub struct SendIpoib<'a>(
        pub(in crate::mlx5) &'a Destination,
        pub(in crate::mlx5) [u8; 4],
    );
    /// An RDMA write, with or without immediate data.
    #[derive(Clone, Copy, Debug)]
    pub struct Write(pub(in crate::mlx5) RemoteSlice);
    /// An RDMA read.
    #[derive(Clone, Copy, Debug)]
    pub struct Read(pub(in crate::mlx5) RemoteSlice);
    /// A compare-and-swap or a fetch-and-add.
    #[derive(Clone, Copy, Debug)]
    pub struct Atomic {
        pub(in crate::mlx5) remote: RemoteSlice,
        pub(in crate::mlx5) swap_or_add: u64,
        pub(in crate::mlx5) compare: u64,
    }
    /// A request that sends nothing.
    #[derive(Clone, Copy, Debug)]
    pub struct Nop(pub(in crate::mlx5) ());
    /// The peer is the one that the queue pair is connected to.
    #[derive(Clone, Copy, Debug)]
    pub struct Connected(pub(in crate::mlx5) ());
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
    /// The address, a DS of padding, and an Ethernet segment that holds the header.
    const DS: u32 = ds_of::<AddressVector>() + 1 + EthernetSegment::ds(4);

    #[inline]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        let Self(destination, [a, b, c, d]) = *self;
        let padding = first + ds_of::<AddressVector>();
        // SAFETY: these are the segments that `DS` counts.
        unsafe {
            wqe.put(first, destination.0);
            wqe.put(padding, 0_u128);
            wqe.put(padding + 1, EthernetSegment::with_header(4, [a, b]));
            wqe.put(padding + 2, u128::from(u16::from_le_bytes([c, d])));
        }
    }
}

impl Operation for Nop {
    const CLASS: Class = Class::Any;
}

#[inline]
fn fits(len: u64, remote: &RemoteSlice) -> Result<(), Refusal> {
    if len > remote.len() {
        return Err(unlikely(Refusal::RemoteTooShort {
            len,
            remote: remote.len(),
        }));
    }
    Ok(())
}

#[inline]
fn writable(payload: &impl Payload) -> Result<(), Refusal> {
    if payload.accepts_writes() {
        Ok(())
    } else {
        Err(unlikely(Refusal::ReadOnly))
    }
}

#[inline]
fn remote_segment(remote: &RemoteSlice) -> RemoteSegment {
    RemoteSegment::new(remote.address(), remote.key())
}

impl Operation for Write {
    const CLASS: Class = Class::Connected;
    const DS: u32 = ds_of::<RemoteSegment>();

    #[inline]
    fn check(&self, payload: &impl Payload, _ds: u32) -> Result<(), Refusal> {
        fits(payload.byte_len(), &self.0)
    }

    #[inline]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        // SAFETY: this is the segment that `DS` counts.
        unsafe { wqe.put(first, remote_segment(&self.0)) }
    }
}

impl Operation for Read {
    const CLASS: Class = Class::Reliable;
    const DS: u32 = ds_of::<RemoteSegment>();

    #[inline]
    fn check(&self, payload: &impl Payload, _ds: u32) -> Result<(), Refusal> {
        writable(payload)?;
        fits(payload.byte_len(), &self.0)
    }

    #[inline]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        // SAFETY: this is the segment that `DS` counts.
        unsafe { wqe.put(first, remote_segment(&self.0)) }
    }
}

impl Operation for Atomic {
    const CLASS: Class = Class::Reliable;
    const DS: u32 = ds_of::<RemoteSegment>() + ds_of::<AtomicSegment>();

    #[inline]
    fn check(&self, payload: &impl Payload, ds: u32) -> Result<(), Refusal> {
        let len = payload.byte_len();
        if ds != 1 || len != 8 {
            return Err(unlikely(Refusal::AtomicResultSize { len }));
        }
        if !self.remote.address().is_multiple_of(8) {
            return Err(unlikely(Refusal::AtomicMisaligned));
        }
        writable(payload)?;
        fits(len, &self.remote)
    }

    #[inline]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        let operands = AtomicSegment {
            swap_or_add: self.swap_or_add.into(),
            compare: self.compare.into(),
        };
        // SAFETY: these are the segments that `DS` counts.
        unsafe {
            wqe.put(first, remote_segment(&self.remote));
            wqe.put(first + ds_of::<RemoteSegment>(), operands);
        }
    }
}

impl Addressing for Connected {
    const CLASS: Option<Class> = None;
    const DS: u32 = 0;

    #[inline]
    unsafe fn write(&self, _wqe: WqeWriter, _first: u32) {}
}

impl Addressing for &Destination {
    const CLASS: Option<Class> = Some(Class::Datagram);
    const DS: u32 = ds_of::<AddressVector>();

    #[inline]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        // SAFETY: this is the segment that `DS` counts.
        unsafe { wqe.put_copy(first, &self.0) }
    }
}

impl Addressing for SrqNumber {
    const CLASS: Option<Class> = Some(Class::Xrc);
    const DS: u32 = ds_of::<XrcSegment>();

    #[inline]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        // SAFETY: this is the segment that `DS` counts.
        unsafe { wqe.put(first, XrcSegment::new(*self)) }
    }
}
