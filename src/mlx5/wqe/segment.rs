//! The 16-byte segments that WQEs are built from.

use std::fmt;

use crate::mlx5::shim::swap_index;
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
    TagList = 0x28,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ControlFlags: u8 {
        const SOLICITED = 0x02;
        const SIGNALLED = 0x08;
        const FENCE = 0x80;
    }
}

/// A WQE's block index and opcode as they lie in memory, from its second byte on.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Opening(pub(crate) u32);

impl Opening {
    /// Half the index space, which is further than any two WQEs of a ring are apart.
    const FAR: u16 = 0x8000;
    /// A bit that no opcode has.
    const HIDDEN: u8 = 0x80;

    /// The slot's mark for a no-op of the ring's own. No CQE's counter equals it, so the poll
    /// finds it without a test on its straight path.
    pub(crate) fn hidden(block: u32) -> Self {
        Self(u32::from((block as u16 ^ Self::FAR).to_be()) | u32::from(Self::HIDDEN) << 16)
    }

    #[inline(always)]
    pub(crate) fn is_hidden(self) -> bool {
        self.opcode() & Self::HIDDEN != 0
    }

    #[inline(always)]
    pub(crate) fn opcode(self) -> u8 {
        (self.0 >> 16) as u8
    }

    /// The block index in the byte order of a CQE's counter.
    #[inline(always)]
    pub(crate) fn counter(self) -> u16 {
        self.0 as u16
    }

    pub(crate) fn block(self) -> u16 {
        u16::from_be(self.counter()) ^ if self.is_hidden() { Self::FAR } else { 0 }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ControlSegment {
    /// The opening, then the QP's number and the WQE's size.
    first: u64,
    flags_and_immediate: u64,
}

impl ControlSegment {
    pub(crate) const UNITS_OFFSET: usize = 7;
    pub(crate) const FLAGS_OFFSET: usize = 11;

    /// What bytes one to seven of a QP's control segments have in common.
    pub(crate) fn queue_word(number: QpNumber) -> u64 {
        u64::from(number.get() << 8).to_be() >> 8
    }

    #[inline(always)]
    pub(crate) fn new(
        block: u32,
        opcode: Opcode,
        queue_word: u64,
        units: u32,
        flags: ControlFlags,
        immediate: u32,
    ) -> Self {
        // The opcode and the size are nearly always constants, and so make one.
        let shape = ((opcode as u64) << 32 | u64::from(units as u8)).to_be() >> 8;
        Self {
            first: swap_index(u64::from(block as u16) | (queue_word | shape)) << 8,
            flags_and_immediate: (u64::from(flags.bits()) << 32 | u64::from(immediate)).to_be(),
        }
    }

    #[inline(always)]
    pub(crate) fn opening(self) -> Opening {
        Opening((self.first >> 8) as u32)
    }
}

impl fmt::Debug for ControlSegment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queue_and_size = u64::from_be(self.first) as u32;
        let opening = self.opening();
        let rest = u64::from_be(self.flags_and_immediate);
        f.debug_struct("Control")
            .field("opcode", &format_args!("{:#04x}", opening.opcode()))
            .field("block", &opening.block())
            .field("qp", &(queue_and_size >> 8))
            .field("units", &(queue_and_size & 0x3f))
            .field("flags", &ControlFlags::from_bits_retain((rest >> 32) as u8))
            .field("immediate", &(rest as u32))
            .finish()
    }
}

/// A run of registered local memory.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct DataSegment {
    /// One word, so that it takes one store.
    len_and_key: u64,
    address: u64,
}

impl DataSegment {
    /// Ends a receive's list early. Under any other key, a length of zero means 2 GiB.
    pub(crate) const END: Self = Self {
        len_and_key: 0x100_u64.to_be(),
        address: 0,
    };

    #[inline(always)]
    pub(crate) fn new(address: u64, len: u32, key: LocalKey) -> Self {
        Self {
            len_and_key: u64::from(len.to_be()) | u64::from(key.get()).to_be(),
            address: address.to_be(),
        }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> u32 {
        u32::from_be(self.len_and_key as u32)
    }

    #[inline(always)]
    pub(crate) fn is_empty(self) -> bool {
        self.len_and_key as u32 == 0
    }

    #[inline(always)]
    pub(crate) fn address(self) -> u64 {
        u64::from_be(self.address)
    }

    /// The same memory from `offset` on, for `len` bytes.
    #[inline(always)]
    pub(crate) fn part(mut self, offset: u64, len: u32) -> Self {
        self.set_len(len);
        self.address = (self.address() + offset).to_be();
        self
    }

    #[inline(always)]
    pub(crate) fn set_len(&mut self, len: u32) {
        self.len_and_key = self.len_and_key >> 32 << 32 | u64::from(len.to_be());
    }
}

impl fmt::Debug for DataSegment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} bytes at {:#x}, key {:#x}",
            self.len(),
            self.address(),
            u64::from_be(self.len_and_key) as u32
        )
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RemoteSegment([u64; 2]);

impl RemoteSegment {
    #[inline(always)]
    pub(crate) fn new(address: u64, key: RemoteKey) -> Self {
        Self([address.to_be(), (u64::from(key.get()) << 32).to_be()])
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct AtomicSegment([u64; 2]);

impl AtomicSegment {
    #[inline(always)]
    pub(crate) fn new(swap_or_add: u64, compare: u64) -> Self {
        Self([swap_or_add.to_be(), compare.to_be()])
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct XrcSegment([u32; 4]);

impl XrcSegment {
    #[inline(always)]
    pub(crate) fn new(srq: SrqNumber) -> Self {
        Self([srq.get().to_be(), 0, 0, 0])
    }
}

#[inline(always)]
pub(crate) fn inline_header(len: usize) -> u32 {
    (len as u32 | 1 << 31).to_be()
}
