//! The memory of a send or receive, which passes between the endpoint and the card.

use crate::mlx5::lease::Lease;
use crate::mlx5::payload::{Memory, Source, Target};
use crate::mlx5::tm::RendezvousHeader;
use crate::mlx5::wqe::DataSegment;
use crate::types::{Access, RemoteSlice};
use crate::verbs::ProtectionDomain;
use crate::verbs::memory::{Buffer, Frozen, Held, Part, Region};

/// What a tagged send takes: a [`Buffer`], a [`Frozen`] one, or a [`Part`] of either or of a [`Region`].
pub trait TagSource: Lent {}

/// What a tagged receive fills: a [`Buffer`], or a [`Part`] of a buffer or of a [`Region`].
pub trait TagTarget: Lent {}

/// This trait is not nameable outside the crate.
pub trait Lent {
    /// The bytes that a send takes.
    fn source_len(&self) -> usize;

    /// The bytes that a receive may fill.
    fn target_len(&self) -> usize {
        self.source_len()
    }

    fn is_readable(&self) -> bool;

    fn domain(&self) -> &ProtectionDomain;

    /// The whole memory, and where in it those bytes start.
    fn into_held(self) -> (Held, usize);
}

impl Lent for Buffer {
    #[inline]
    fn source_len(&self) -> usize {
        self.len()
    }

    #[inline]
    fn target_len(&self) -> usize {
        self.capacity()
    }

    #[inline]
    fn is_readable(&self) -> bool {
        self.remote().is_some()
    }

    #[inline]
    fn domain(&self) -> &ProtectionDomain {
        Self::domain(self)
    }

    #[inline]
    fn into_held(self) -> (Held, usize) {
        (Held::Buffer(self), 0)
    }
}

impl Lent for Frozen {
    #[inline]
    fn source_len(&self) -> usize {
        self.len()
    }

    #[inline]
    fn is_readable(&self) -> bool {
        self.remote().is_some()
    }

    #[inline]
    fn domain(&self) -> &ProtectionDomain {
        Self::domain(self)
    }

    #[inline]
    fn into_held(self) -> (Held, usize) {
        (Held::Frozen(self), 0)
    }
}

macro_rules! lent_part {
    ($kind:ident, $whole:ident => $start:expr, $readable:expr) => {
        impl Lent for Part<$kind> {
            #[inline]
            fn source_len(&self) -> usize {
                self.len()
            }

            #[inline]
            fn is_readable(&self) -> bool {
                let $whole = self.get_ref();
                $readable
            }

            #[inline]
            fn domain(&self) -> &ProtectionDomain {
                self.get_ref().domain()
            }

            #[inline]
            fn into_held(self) -> (Held, usize) {
                let (address, $whole) = (self.address(), self.into_inner());
                let offset = address as usize - $start;
                (Held::$kind($whole), offset)
            }
        }

        impl TagSource for Part<$kind> {}
    };
}

lent_part!(Buffer, whole => whole.as_ptr().addr(), whole.is_readable());
lent_part!(Frozen, whole => whole.as_ptr().addr(), whole.is_readable());
lent_part!(Region, whole => whole.remote().address() as usize, whole.access().contains(Access::REMOTE_READ));

impl TagSource for Buffer {}
impl TagSource for Frozen {}
impl TagTarget for Buffer {}
impl TagTarget for Part<Buffer> {}
impl TagTarget for Part<Region> {}

const INSIDE: &str = "a window lies inside its memory";

/// The range of some memory that an operation uses.
#[derive(Debug, Default)]
pub(super) struct Window {
    /// `None` while the card holds it.
    pub(super) memory: Option<Held>,
    offset: usize,
    pub(super) len: usize,
}

impl Window {
    #[inline]
    pub(super) fn new(len: usize, memory: impl Lent) -> Self {
        let (memory, offset) = memory.into_held();
        Self {
            memory: Some(memory),
            offset,
            len,
        }
    }

    /// The first `len` bytes, where they can be had as a slice.
    #[inline]
    pub(super) fn bytes(&self, len: usize) -> Option<&[u8]> {
        let whole: &[u8] = match self.memory.as_ref()? {
            Held::Buffer(buffer) => buffer,
            Held::Frozen(frozen) => frozen,
            _ => return None,
        };
        whole.get(self.offset..self.offset + len)
    }

    /// Makes a buffer end after the window's first `len` bytes.
    #[inline]
    pub(super) fn end_at(&mut self, len: usize) {
        if let Some(Held::Buffer(buffer)) = &mut self.memory {
            buffer.set_len(self.offset + len).expect(INSIDE);
        }
    }

    /// Copies `bytes` in, from `at` on. The window has been made to end after them.
    #[inline(always)]
    pub(super) fn write(&mut self, at: usize, bytes: &[u8]) {
        let start = self.offset + at;
        match &mut self.memory {
            Some(Held::Buffer(buffer)) => buffer[start..][..bytes.len()].copy_from_slice(bytes),
            Some(Held::Region(region)) => region.write_at(start, bytes).expect(INSIDE),
            _ => unreachable!("a receive has its buffer or region"),
        }
    }

    /// Moves the memory to a new window.
    #[inline(always)]
    pub(super) fn take(&mut self) -> Self {
        Self {
            memory: self.memory.take(),
            ..*self
        }
    }

    /// Copies out what the card has put at the start of a receive's window.
    pub(super) fn read(&mut self, into: &mut [u8]) {
        self.end_at(into.len());
        match &self.memory {
            Some(Held::Buffer(buffer)) => into.copy_from_slice(&buffer[self.offset..]),
            Some(Held::Region(region)) => region.read_at(self.offset, into).expect(INSIDE),
            _ => unreachable!("a receive has its buffer or region"),
        }
    }

    /// How a peer reads the window of a send that was checked to allow that.
    pub(super) fn advertise(&self) -> RendezvousHeader {
        let whole: Option<RemoteSlice> = match &self.memory {
            Some(Held::Buffer(buffer)) => buffer.remote(),
            Some(Held::Frozen(frozen)) => frozen.remote(),
            Some(Held::Region(region)) => Some(region.remote()),
            _ => None,
        };
        let whole = whole.expect("a rendezvous has readable memory");
        RendezvousHeader {
            address: whole.address() + self.offset as u64,
            key: whole.key(),
            len: self.len as u32,
        }
    }

    /// Takes the memory out, to post the window's first `len` bytes.
    #[inline]
    pub(super) fn lend(&mut self, len: usize) -> Piece {
        let range = self.offset..self.offset + len;
        match self.memory.take() {
            Some(Held::Buffer(buffer)) => Piece::Buffer(buffer.part(range).expect(INSIDE)),
            Some(Held::Frozen(frozen)) => Piece::Frozen(frozen.part(range).expect(INSIDE)),
            Some(Held::Region(region)) => Piece::Region(region.part(range).expect(INSIDE)),
            _ => unreachable!("memory is lent once at a time"),
        }
    }

    /// Puts back what a queue refused.
    pub(super) fn restore(&mut self, piece: Piece) {
        self.memory = Some(match piece {
            Piece::Buffer(part) => Held::Buffer(part.into_inner()),
            Piece::Frozen(part) => Held::Frozen(part.into_inner()),
            Piece::Region(part) => Held::Region(part.into_inner()),
        });
    }
}

/// A part of any kind. Queues refuse a frozen one as a target.
pub(super) enum Piece {
    Buffer(Part<Buffer>),
    Frozen(Part<Frozen>),
    Region(Part<Region>),
}

macro_rules! whichever {
    ($piece:expr, $method:ident) => {
        match $piece {
            Piece::Buffer(part) => part.$method(),
            Piece::Frozen(part) => part.$method(),
            Piece::Region(part) => part.$method(),
        }
    };
}

impl Memory for Piece {
    #[inline]
    fn segments(&self) -> &[DataSegment] {
        whichever!(self, segments)
    }

    #[inline]
    fn is_writable(&self) -> bool {
        whichever!(self, is_writable)
    }

    #[inline]
    fn into_lease(self) -> Lease {
        whichever!(self, into_lease)
    }

    #[inline]
    fn into_landing_lease(self) -> Lease {
        whichever!(self, into_landing_lease)
    }
}

impl Source for Piece {}
impl Target for Piece {}

/// The target of a read of no bytes.
pub(super) struct NoBytes;

impl Memory for NoBytes {
    fn segments(&self) -> &[DataSegment] {
        &[]
    }

    fn into_lease(self) -> Lease {
        Lease::nothing()
    }
}

impl Target for NoBytes {}
