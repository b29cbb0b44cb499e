//! The segments that WQEs are built from.

use std::fmt;
use std::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes, transmute};

use crate::mlx5::shim::Segment;
use crate::types::{LocalKey, QpNumber, RemoteKey, SrqNumber};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Opcode {
    Nop = 0x00,
    SendInvalidate = 0x01,
    Write = 0x08,
    WriteImmediate = 0x09,
    Send = 0x0a,
    SendImmediate = 0x0b,
    Read = 0x10,
    CompareSwap = 0x11,
    FetchAdd = 0x12,
    Umr = 0x25,
    TagList = 0x28,
    MultiPacket = 0x29,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ControlFlags: u8 {
        const SOLICITED = 0x02;
        const SIGNALLED = 0x08;
        /// Waits for an earlier UMR. The ordinary fence does that too, and excludes this one.
        const SMALL_FENCE = 0x20;
        const FENCE = 0x80;
    }
}

impl ControlFlags {
    /// Those of a WQE that has to wait for the UMR before it.
    #[inline]
    pub(crate) fn after_umr(self) -> Self {
        match self.contains(Self::FENCE) {
            true => self,
            false => self | Self::SMALL_FENCE,
        }
    }
}

/// The first segment of every send WQE. Its first eight bytes are also the doorbell.
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct ControlSegment {
    opcode_modifier: u8,
    /// The WQE's first WQEBB.
    wqe_index: U16,
    opcode: u8,
    qp_number: [u8; 3],
    ds: u8,
    signature: u8,
    stream: U16,
    pub(crate) flags: u8,
    immediate: U32,
}

/// A control segment's first word, with nothing in it but the QP's number.
#[derive(Clone, Copy)]
pub(crate) struct QpField(u64);

impl QpField {
    /// Where the number lies in the word.
    pub(super) const OFFSET: usize = offset_of!(ControlSegment, qp_number);

    /// What a key that is of no QP has.
    #[inline]
    pub(crate) fn none() -> Self {
        Self::new(QpNumber::new(0xff_ffff))
    }

    /// Adds the number to a word that has zeros in its place.
    #[inline]
    pub(super) fn with(self, word: u64) -> u64 {
        self.0 | word
    }

    #[inline]
    pub(crate) fn new(number: QpNumber) -> Self {
        let [_, qp_number @ ..] = number.get().to_be_bytes();
        let [first, _]: [u64; 2] = transmute!(ControlSegment {
            qp_number,
            ..ControlSegment::new_zeroed()
        });
        Self(first)
    }
}

impl ControlSegment {
    /// Moves the words of a segment that was made for WQEBB zero to another.
    #[inline]
    pub(crate) fn at([first, second]: [u64; 2], wqe_index: u16) -> [u64; 2] {
        let [index, _]: [u64; 2] = transmute!(Self {
            wqe_index: wqe_index.into(),
            ..Self::new_zeroed()
        });
        [first | index, second]
    }

    /// The segment of the WQE that starts at `wqebb`, which is below 2^16.
    #[inline(always)]
    pub(crate) fn encode(
        qp: QpField,
        wqebb: u32,
        opcode: Opcode,
        ds: u32,
        flags: ControlFlags,
        immediate: u32,
    ) -> [u8; 16] {
        debug_assert!(wqebb <= u16::MAX.into());
        // This part is most often a constant.
        let request = Segment::from_fields(transmute!(Self {
            opcode: opcode as u8,
            ds: ds as u8,
            flags: flags.bits(),
            immediate: immediate.into(),
            ..Self::new_zeroed()
        }));
        // A slot's counter is this same swapped word, and `wqe_index` lies a byte before it.
        let wqe_index = wqebb.to_be() >> (8 * (2 - offset_of!(Self, wqe_index)));
        request.or_low(qp.0 | u64::from(wqe_index)).bytes()
    }
}

/// A run of registered local memory.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C, align(16))]
pub struct DataSegment {
    len: U32,
    key: U32,
    address: U64,
}

impl DataSegment {
    /// Ends a receive's list early. Under any other key, a length of zero means 2 GiB.
    pub(crate) const END: Self = Self::new(0, 0, LocalKey::new(0x100));

    #[inline]
    pub(crate) const fn new(address: u64, len: u32, key: LocalKey) -> Self {
        Self {
            len: U32::new(len),
            key: U32::new(key.get()),
            address: U64::new(address),
        }
    }

    #[inline]
    pub(crate) fn len(self) -> u32 {
        self.len.get()
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.len == U32::ZERO
    }

    #[inline]
    pub(crate) fn address(self) -> u64 {
        self.address.get()
    }

    #[inline]
    pub(crate) fn key(self) -> LocalKey {
        LocalKey::new(self.key.get())
    }

    #[inline(always)]
    pub(crate) fn vector(&self) -> Segment {
        Segment::from_bytes(*zerocopy::transmute_ref!(self))
    }

    /// The same memory from `offset` on, for `len` bytes.
    #[inline]
    pub(crate) fn part(self, offset: u64, len: u32) -> Self {
        Self {
            len: len.into(),
            address: (self.address() + offset).into(),
            ..self
        }
    }

    #[inline]
    pub(crate) fn set_len(&mut self, len: u32) {
        self.len = len.into();
    }
}

impl fmt::Debug for DataSegment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, address, key) = (self.len(), self.address(), self.key.get());
        write!(f, "{len} bytes at {address:#x}, key {key:#x}")
    }
}

/// What precedes inline data: its length, with the top bit set.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct InlineHeader(U32);

impl InlineHeader {
    #[inline]
    pub(crate) fn new(len: usize) -> Self {
        Self(U32::new(len as u32 | 1 << 31))
    }
}

/// The peer's side of a read, write or atomic.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RemoteSegment {
    address: U64,
    key: U32,
    reserved: U32,
}

impl RemoteSegment {
    #[inline]
    pub(crate) fn new(address: u64, key: RemoteKey) -> Self {
        Self {
            address: address.into(),
            key: key.get().into(),
            reserved: U32::ZERO,
        }
    }
}

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct AtomicSegment {
    pub(crate) swap_or_add: U64,
    pub(crate) compare: U64,
}

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct XrcSegment {
    srq_number: U32,
    reserved: [u8; 12],
}

impl XrcSegment {
    #[inline]
    pub(crate) fn new(srq: SrqNumber) -> Self {
        Self {
            srq_number: srq.get().into(),
            reserved: [0; 12],
        }
    }
}

/// The first segment of an SRQ's WQE.
#[repr(C)]
pub(crate) struct NextSegment {
    reserved: [u8; 2],
    /// The entry that the card takes after this one.
    pub(crate) next: U16,
    signature_and_reserved: [u8; 12],
}

#[derive(Clone, Copy, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(u8)]
pub(crate) enum ListOpcode {
    Sync = 0x00,
    Add = 0x10,
    Remove = 0x20,
}

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    pub(crate) struct ListFlags: u8 {
        const COUNT_IS_VALID = 0x40;
        /// A list operation asks for its CQE here, and not in the control segment.
        const SIGNALLED = 0x80;
    }
}

/// The first half of a tag list operation.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct ListSegment {
    pub(crate) opcode: ListOpcode,
    pub(crate) flags: u8,
    /// The entry to remove, or the one that the addition after this one will fill.
    pub(crate) entry: U16,
    pub(crate) reserved: U16,
    pub(crate) unexpected_count: U16,
    pub(crate) padding: U64,
}

/// The second half. Only an addition's is read.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct TagSegment {
    pub(crate) tag: U64,
    pub(crate) mask: U64,
}
