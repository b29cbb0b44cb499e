//! The send WQE of a raw packet QP: an Ethernet segment, which holds the start of the frame if the
//! card demands that, and then the rest of the frame.

use std::mem::offset_of;
use std::{ptr, slice};

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::{DS_BYTES, DataSegment, Opcode, WqeWriter, ds_of, inline_ds};
use crate::mlx5::lease::Lease;
use crate::mlx5::operation::{Class, Operation};
use crate::mlx5::payload::{
    Inline, InlineParts, InlineSource, Memory, Payload, PayloadLimits, Source,
};
use crate::mlx5::request::Request;
use crate::mlx5::shim;
use crate::types::refusal::unlikely;
use crate::types::{EthernetCapabilities, Op, Refusal};

/// Two MAC addresses, a VLAN tag and an EtherType.
pub(crate) const SHORTEST_FRAME: usize = 18;
/// A multi-packet WQE has a control segment and an Ethernet segment, and then a DS for each frame.
pub(crate) const MULTI_PACKET_HEADER_DS: u32 = 2;
/// The IP checksum, and the UDP or TCP one.
const BOTH_CHECKSUMS: u8 = 0xc0;

#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct EthernetSegment {
    parser_offsets: U32,
    checksums: u8,
    parser_flags: u8,
    segment_size: U16,
    metadata: U32,
    header_len: U16,
    /// The inline header runs on from here, into the DS that follow.
    header_start: [u8; 2],
}

impl EthernetSegment {
    const HEADER_OFFSET: usize = offset_of!(Self, header_start);

    /// The segment's size with an inline header of `len` bytes.
    #[inline]
    pub(crate) const fn ds(len: usize) -> u32 {
        (Self::HEADER_OFFSET + len).div_ceil(DS_BYTES) as u32
    }

    /// The segment that the frames of a multi-packet WQE share.
    #[inline]
    pub(crate) fn for_frames(checksums: bool) -> Self {
        Self {
            checksums: if checksums { BOTH_CHECKSUMS } else { 0 },
            ..Self::new_zeroed()
        }
    }

    /// A segment whose header is `len` bytes, of which these are the first two.
    #[inline]
    pub(crate) fn with_header(len: usize, header_start: [u8; 2]) -> Self {
        Self {
            header_len: U16::new(len as u16),
            header_start,
            ..Self::new_zeroed()
        }
    }
}

/// What a card asks of the frames that it sends, and what it does for them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FrameRules {
    /// How many of a frame's first bytes the card looks for inside the WQE.
    pub(crate) inline_header: u8,
    pub(crate) checksums: bool,
    /// The most frames in a multi-packet WQE, or zero if there are no such WQEs.
    pub(crate) per_wqe: u8,
}

impl FrameRules {
    pub(crate) fn new(card: EthernetCapabilities, max_wqe_bytes: u32) -> Self {
        /// The card reports a WQE only once it has sent all of its frames.
        const MOST_PER_WQE: u32 = 32;
        let room = (max_wqe_bytes / DS_BYTES as u32).saturating_sub(MULTI_PACKET_HEADER_DS);
        let packs = card.multi_packet_send && card.inline_header_bytes == 0;
        Self {
            inline_header: card.inline_header_bytes,
            checksums: card.checksum,
            per_wqe: if packs {
                room.min(MOST_PER_WQE) as u8
            } else {
                0
            },
        }
    }

    #[inline]
    fn header_len(self, frame_len: u64) -> usize {
        frame_len.min(self.inline_header.into()) as usize
    }
}

/// A frame's bytes, as the CPU may read them (rule 7).
#[derive(Clone, Copy)]
pub enum FrameBytes<'a> {
    /// One segment that nothing is writing. As a copy it stays in registers while the WQE is stored.
    Lone(DataSegment),
    /// Memory that nothing is writing.
    Still(&'a [DataSegment]),
    /// Memory that a peer may be writing.
    Racy(&'a [DataSegment]),
    Slice(&'a [u8]),
    Slices(&'a [&'a [u8]]),
}

/// A source whose first bytes can be taken off. This trait is not nameable outside the crate.
pub trait Split: Payload {
    fn frame_bytes(&self) -> FrameBytes<'_>;

    /// Whether the CPU may read those bytes (rule 7). A list may hold a device's memory.
    fn is_readable(&self) -> bool;
}

/// What a frame can be sent from: every [`Source`] in host memory.
pub trait FrameSource: Source + Split {}

impl<S: Source + Split> FrameSource for S {}

/// Registered memory that the CPU may read a header from. This trait is not nameable outside the crate.
pub trait HeaderMemory: Memory {
    /// Whether nothing can be writing it.
    const IS_STILL: bool;
}

/// What a burst is made of: a [`Buffer`](crate::Buffer), a [`Frozen`](crate::Frozen) one, or a
/// [`Part`](crate::Part) of either. Each is one segment of a pool, unless it is empty.
pub trait BurstFrame: Source<Returned = Self> + HeaderMemory {}

impl<M: HeaderMemory> Split for M {
    #[inline]
    fn frame_bytes(&self) -> FrameBytes<'_> {
        match self.segments() {
            &[only] if M::IS_STILL => FrameBytes::Lone(only),
            list if M::IS_STILL => FrameBytes::Still(list),
            list => FrameBytes::Racy(list),
        }
    }

    #[inline]
    fn is_readable(&self) -> bool {
        self.is_host_memory()
    }
}

impl Split for Inline<'_> {
    #[inline]
    fn frame_bytes(&self) -> FrameBytes<'_> {
        FrameBytes::Slice(self.0)
    }

    #[inline]
    fn is_readable(&self) -> bool {
        true
    }
}

impl Split for InlineParts<'_> {
    #[inline]
    fn frame_bytes(&self) -> FrameBytes<'_> {
        FrameBytes::Slices(self.0)
    }

    #[inline]
    fn is_readable(&self) -> bool {
        true
    }
}

impl FrameBytes<'_> {
    /// The DS that hold what is left of a frame of `len` bytes once `header` are taken off.
    #[inline]
    fn ds_past(self, header: usize, len: usize) -> u32 {
        let segments = match self {
            Self::Lone(_) => return (len > header).into(),
            Self::Still(segments) | Self::Racy(segments) => segments,
            Self::Slice(_) | Self::Slices(_) => return inline_ds(len - header),
        };
        let mut end = 0;
        let reaches_past = |segment: &&DataSegment| {
            end += segment.len() as usize;
            end > header
        };
        segments.iter().filter(reaches_past).count() as u32
    }

    /// Writes the first `header` bytes into the Ethernet segment at DS number `first`, and the rest
    /// of the frame's `len` after that segment.
    ///
    /// # Safety
    /// The WQE has room from `first` on for the segment and for what `ds_past` counted.
    #[inline(always)]
    unsafe fn write_split(self, wqe: WqeWriter, first: u32, header: usize, len: usize) {
        let mut data_ds = first + EthernetSegment::ds(header);
        let mut offset = first as usize * DS_BYTES + EthernetSegment::HEADER_OFFSET;
        let header_end = offset + header;
        let mut split = |segment: DataSegment, share: usize, offset| {
            let mut from = ptr::with_exposed_provenance(segment.address() as usize);
            let mut copy = [const { std::mem::MaybeUninit::<u8>::uninit() }; 256];
            // SAFETY: the request holds the segment's memory, which is the host's (rule 7).
            // The share lies inside it, and a header has fewer than 256 bytes.
            unsafe {
                if matches!(self, Self::Racy(_)) {
                    shim::racy_copy(copy.as_mut_ptr().cast(), from, share);
                    from = copy.as_ptr().cast();
                }
                wqe.put_bytes(offset, slice::from_raw_parts(from, share));
            }
            // A segment of no bytes would mean 2 GiB.
            if let rest @ 1.. = segment.len() - share as u32 {
                // SAFETY: `ds_past` counted each segment that has bytes left.
                unsafe { wqe.put(data_ds, segment.part(share as u64, rest)) };
                data_ds += 1;
            }
        };
        let parts = match &self {
            Self::Slice(bytes) => slice::from_ref(bytes),
            Self::Slices(parts) => parts,
            // A header is never longer than its frame.
            &Self::Lone(segment) => return split(segment, header, offset),
            Self::Still(segments) | Self::Racy(segments) => {
                for &segment in *segments {
                    let share = (segment.len() as usize).min(header_end - offset);
                    split(segment, share, offset);
                    offset += share;
                }
                return;
            }
        };
        let mut rests = parts.iter().map(|part| {
            let (share, rest) = part.split_at(part.len().min(header_end - offset));
            // SAFETY: the shares add up to the header, which the segment has room for.
            unsafe { wqe.put_bytes(offset, share) };
            offset += share.len();
            rest
        });
        // SAFETY: `ds_past` counted this inline segment.
        unsafe { wqe.put_inline(data_ds, len - header, &mut rests) };
        // A frame that is all header has no inline segment, which would have drawn these.
        rests.for_each(drop);
    }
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

impl<S: FrameSource> Framed<S> {
    #[inline(always)]
    fn segment(&self, header_len: usize) -> EthernetSegment {
        EthernetSegment {
            checksums: if self.checksums { BOTH_CHECKSUMS } else { 0 },
            ..EthernetSegment::with_header(header_len, [0; 2])
        }
    }

    /// Writes the whole frame as the inline header, which keeps it in one piece on every card. It
    /// says at which byte of the WQE the frame starts.
    ///
    /// # Safety
    /// The WQE has room from DS number `first` on for the segment with a header of that length.
    pub(crate) unsafe fn write_as_header(&self, wqe: WqeWriter, first: u32) -> usize
    where
        S: InlineSource,
    {
        let len = self.byte_len() as usize;
        // SAFETY: the WQE has room for the segment, and nothing is left to follow it.
        unsafe {
            wqe.put(first, self.segment(len));
            self.source.frame_bytes().write_split(wqe, first, len, len);
        }
        first as usize * DS_BYTES + EthernetSegment::HEADER_OFFSET
    }
}

impl<S: FrameSource> Payload for Framed<S> {
    type Returned = S::Returned;
    const IS_FRAME: bool = true;

    #[inline]
    fn byte_len(&self) -> u64 {
        self.source.byte_len()
    }

    #[inline]
    fn is_unusual(&self, limits: PayloadLimits) -> bool {
        !matches!(limits.frames.inline_header.into(), 0 | SHORTEST_FRAME)
            || self.source.is_unusual(limits)
    }

    #[inline(always)]
    fn measure(&self, limits: PayloadLimits) -> Result<u32, Refusal> {
        // The limits are the same in every mode, so that a program runs alike on every card.
        let len = self.byte_len() as usize;
        if len < SHORTEST_FRAME {
            return Err(unlikely(Refusal::FrameTooShort { len }));
        }
        let whole = self.source.measure(limits)?;
        if self.checksums && !limits.frames.checksums {
            return Err(unlikely(Refusal::NoChecksumOffload));
        }
        Ok(match limits.frames.header_len(len as u64) {
            0 => ds_of::<EthernetSegment>() + whole,
            _ if !self.source.is_readable() => return Err(unlikely(Refusal::NotHostMemory)),
            header => EthernetSegment::ds(header) + self.source.frame_bytes().ds_past(header, len),
        })
    }

    #[inline(always)]
    unsafe fn write(&self, limits: PayloadLimits, wqe: WqeWriter, first: u32) {
        let len = self.byte_len();
        let header = limits.frames.header_len(len);
        let segment = self.segment(header);
        // SAFETY: the WQE has room for what `measure` counted with the same limits.
        unsafe {
            if header == 0 {
                (self.source).write(limits, wqe, first + ds_of::<EthernetSegment>());
                wqe.put(first, segment);
            } else {
                let bytes = self.source.frame_bytes();
                wqe.put(first, segment);
                bytes.write_split(wqe, first, header, len as usize);
            }
        }
    }

    #[inline]
    fn lease(self) -> Lease {
        self.source.lease()
    }

    #[inline]
    fn hand_back(self) -> S::Returned {
        self.source.hand_back()
    }
}

impl<S: FrameSource> Request<SendFrame, Framed<S>> {
    /// Sends `source` as one Ethernet frame, on a raw packet QP. It starts with the destination MAC
    /// address and has at least 18 bytes. The card adds the padding and the check sequence.
    #[inline]
    pub fn frame(id: u64, source: S) -> Self {
        let framed = Framed {
            source,
            checksums: false,
        };
        Self::new(id, Op::Send, Opcode::Send, SendFrame(()), framed)
    }

    /// Has the card fill in the IPv4 header's checksum and the UDP or TCP checksum.
    #[doc(alias = "IBV_SEND_IP_CSUM")]
    #[inline]
    pub fn offload_checksums(mut self) -> Self {
        self.payload.checksums = true;
        self
    }
}
