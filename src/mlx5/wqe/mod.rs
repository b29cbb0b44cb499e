//! The layout of work queue entries. Every field is big-endian in memory.

mod address_vector;
mod geometry;
mod segment;

pub use address_vector::Destination;
pub(crate) use address_vector::{AddressVector, GlobalPath, LinkPath};
pub(crate) use geometry::{ReceiveGeometry, SendGeometry};
pub use segment::DataSegment;
pub(crate) use segment::{
    AtomicSegment, ControlFlags, ControlSegment, Opcode, Opening, RemoteSegment, XrcSegment,
    inline_header,
};

/// WQEs are measured in units of this many bytes.
pub(crate) const UNIT: usize = 16;
/// A send ring is made of blocks of this many bytes.
pub(crate) const BLOCK: usize = 64;
pub(crate) const UNITS_PER_BLOCK: u32 = (BLOCK / UNIT) as u32;
/// Inline data follows a length word.
pub(crate) const INLINE_HEADER: usize = 4;
/// The longest message that any ConnectX carries.
pub(crate) const MAX_MESSAGE: usize = 1 << 30;
