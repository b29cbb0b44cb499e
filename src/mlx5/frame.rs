//! The send WQE of a raw packet QP: an Ethernet segment, which holds the start of the frame if the
//! card demands that, and then the rest of the frame.

use std::ptr;

use super::lease::Lease;
use super::payload::{
    Inline, InlineParts, Memory, Payload, PayloadLimits, Source, WqeWriter, for_each_segment,
};
use super::request::{Class, Operation, Request};
use super::shim;
use super::wqe::{INLINE_HEADER, Opcode, UNIT, inline_header};
use crate::types::Refusal;
use crate::types::refusal::unlikely;

/// Two MAC addresses, a VLAN tag and an EtherType.
pub(crate) const LINK_HEADER: usize = 18;
type LinkHeader = [u8; LINK_HEADER];

/// The checksum bits of an Ethernet segment: IP, and UDP or TCP.
const BOTH_CHECKSUMS: u8 = 0xc0;

/// What a card asks of the frames that it sends, and what it does for them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FrameRules {
    /// The card looks for the link header inside the WQE.
    pub(crate) inline_header: bool,
    pub(crate) checksums: bool,
}

/// A source whose first bytes can be taken off. This trait is not nameable outside the crate.
pub trait Split: Payload {
    /// The units that follow the Ethernet segment once that holds the link header.
    fn units_past_header(&self) -> u32;

    /// Writes what follows the link header, and returns that header.
    ///
    /// # Safety
    /// The source has a whole header, and the WQE has room for `units_past_header` from `first` on.
    unsafe fn write_past_header(&self, wqe: WqeWriter, first: u32) -> LinkHeader;
}

/// What a frame can be sent from: every [`Source`].
pub trait FrameSource: Source + Split {}

impl<S: Source + Split> FrameSource for S {}

/// Registered memory that the CPU may read a header from. This trait is not nameable outside the crate.
pub trait HeaderMemory: Memory {
    /// Whether nothing can be writing it.
    const IS_STILL: bool;
}

/// How many bytes of a piece of `len` bytes belong to a header of which `taken` are known.
#[inline(always)]
fn header_share(taken: usize, len: usize) -> usize {
    len.min(LINK_HEADER - taken)
}

impl<M: HeaderMemory> Split for M {
    #[inline(always)]
    fn units_past_header(&self) -> u32 {
        let (mut end, mut units) = (0, 0);
        for_each_segment(self.segments(), |_, segment| {
            end += segment.len() as usize;
            units += u32::from(end > LINK_HEADER);
        });
        units
    }

    #[inline(always)]
    unsafe fn write_past_header(&self, wqe: WqeWriter, mut unit: u32) -> LinkHeader {
        let (mut header, mut taken) = ([0; LINK_HEADER], 0);
        let is_whole = self.segments().len() == 1;
        for_each_segment(self.segments(), |_, segment| {
            let len = segment.len() as usize;
            // A constant length makes the copy two moves.
            let share = if is_whole {
                LINK_HEADER
            } else {
                header_share(taken, len)
            };
            let from = ptr::with_exposed_provenance(segment.address() as usize);
            // SAFETY: the request holds the segment's memory, and the share lies inside both it and
            // the header. The caller made room for each segment that has bytes left.
            unsafe {
                let to = header.as_mut_ptr().add(taken);
                if M::IS_STILL {
                    ptr::copy_nonoverlapping(from, to, share);
                } else {
                    shim::racy_copy(to, from, share);
                }
                // A segment of no bytes would mean 2 GiB.
                if len > share {
                    wqe.put(unit, segment.part(share as u64, (len - share) as u32));
                    unit += 1;
                }
            }
            taken += share;
        });
        header
    }
}

macro_rules! split_inline {
    ($name:ident, $this:ident => $parts:expr) => {
        impl Split for $name<'_> {
            #[inline(always)]
            fn units_past_header(&self) -> u32 {
                match self.byte_len() as usize - LINK_HEADER {
                    0 => 0,
                    rest => (rest + INLINE_HEADER).div_ceil(UNIT) as u32,
                }
            }

            #[inline(always)]
            unsafe fn write_past_header(&self, wqe: WqeWriter, first: u32) -> LinkHeader {
                let $this = self;
                // SAFETY: the caller's promise.
                unsafe { write_inline_past_header(wqe, first, $parts) }
            }
        }
    };
}

split_inline!(Inline, this => &[this.0]);
split_inline!(InlineParts, this => this.0);

/// # Safety
/// As for `Split::write_past_header`.
#[inline(always)]
unsafe fn write_inline_past_header(wqe: WqeWriter, first: u32, parts: &[&[u8]]) -> LinkHeader {
    let (mut header, mut taken, mut written) = ([0; LINK_HEADER], 0, 0);
    for part in parts {
        let (share, rest) = part.split_at(header_share(taken, part.len()));
        header[taken..][..share.len()].copy_from_slice(share);
        taken += share.len();
        if !rest.is_empty() {
            // SAFETY: the caller's promise.
            unsafe { wqe.put_bytes(first as usize * UNIT + INLINE_HEADER + written, rest) };
            written += rest.len();
        }
    }
    if written != 0 {
        // SAFETY: the caller's promise.
        unsafe { wqe.put(first, inline_header(written)) };
    }
    header
}

/// The sending of an Ethernet frame.
#[derive(Clone, Copy, Debug)]
pub struct SendFrame(());

impl Operation for SendFrame {
    const CLASS: Class = Class::Frame;
}

/// A source that is sent as one Ethernet frame.
#[derive(Debug)]
pub struct Framed<S> {
    source: S,
    checksums: bool,
}

impl<S: FrameSource> Payload for Framed<S> {
    type Returned = S::Returned;

    #[inline(always)]
    fn byte_len(&self) -> u64 {
        self.source.byte_len()
    }

    #[inline(always)]
    fn is_runt(&self) -> bool {
        if self.byte_len() <= LINK_HEADER as u64 {
            return true;
        }
        // SAFETY: a source is a runt only if it has no bytes. The compiler would test that again.
        unsafe { std::hint::assert_unchecked(!self.source.is_runt()) };
        false
    }

    #[inline(always)]
    fn units(&self, limits: PayloadLimits) -> Result<u32, Refusal> {
        // The limits are the same in both modes, so that a program runs alike on every card.
        let len = self.byte_len() as usize;
        if len < LINK_HEADER {
            return Err(unlikely(Refusal::FrameTooShort { len }));
        }
        let whole = self.source.units(limits)?;
        if self.checksums && !limits.frames.checksums {
            return Err(unlikely(Refusal::NoChecksumOffload));
        }
        Ok(if limits.frames.inline_header {
            2 + self.source.units_past_header()
        } else {
            1 + whole
        })
    }

    /// Writes the form that has no inline header.
    #[inline(always)]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        // SAFETY: the caller's promise.
        unsafe {
            self.source.write(wqe, first + 1);
            wqe.put(first, [self.offloads(), 0]);
        }
    }

    #[inline(always)]
    unsafe fn write_within(&self, limits: PayloadLimits, wqe: WqeWriter, first: u32) {
        // SAFETY: the caller made room for what `units` counted in this mode.
        unsafe {
            if limits.frames.inline_header {
                let [a, b, rest @ ..] = self.source.write_past_header(wqe, first + 2);
                let size_and_start = u64::from_ne_bytes([0, 0, 0, 0, 0, LINK_HEADER as u8, a, b]);
                wqe.put(first, [self.offloads(), size_and_start]);
                wqe.put(first + 1, u128::from_ne_bytes(rest));
            } else {
                self.write(wqe, first);
            }
        }
    }

    #[inline(always)]
    fn lease(self) -> Lease {
        self.source.lease()
    }

    #[inline(always)]
    fn hand_back(self) -> S::Returned {
        self.source.hand_back()
    }
}

impl<S> Framed<S> {
    /// The first half of the Ethernet segment.
    #[inline(always)]
    fn offloads(&self) -> u64 {
        let checksums = if self.checksums { BOTH_CHECKSUMS } else { 0 };
        u64::from_ne_bytes([0, 0, 0, 0, checksums, 0, 0, 0])
    }
}

impl<S: FrameSource> Request<SendFrame, Framed<S>> {
    /// Sends `source` as one Ethernet frame, on a raw packet QP. It starts with the destination MAC
    /// address and has at least 18 bytes. The card adds the padding and the check sequence.
    #[inline(always)]
    pub fn frame(id: u64, source: S) -> Self {
        let framed = Framed {
            source,
            checksums: false,
        };
        Self::new(id, Opcode::Send, SendFrame(()), framed)
    }

    /// Has the card fill in the IPv4 header's checksum and the UDP or TCP checksum.
    #[inline(always)]
    pub fn offload_checksums(mut self) -> Self {
        self.payload.checksums = true;
        self
    }
}
