//! The layout of work queue entries. Every field is big-endian in memory.

mod address_vector;
pub(crate) mod ethernet;
mod geometry;
mod segment;
pub(crate) mod umr;
mod writer;

pub use address_vector::Destination;
pub(crate) use address_vector::{AddressVector, GlobalPath, LinkPath};
pub(crate) use geometry::{ReceiveGeometry, SendGeometry};
pub use segment::DataSegment;
pub(crate) use segment::{
    AtomicSegment, ControlFlags, ControlSegment, InlineHeader, ListFlags, ListOpcode, ListSegment,
    NextSegment, Opcode, QpField, RemoteSegment, TagSegment, XrcSegment,
};
pub use writer::WqeWriter;
pub(crate) use writer::Wqebb;

/// A WQE's size is counted in *DS*: units of the size of a data segment.
pub(crate) const DS_BYTES: usize = size_of::<DataSegment>();
/// A send ring is made of WQE basic blocks, and each WQE starts on one.
pub(crate) const WQEBB_BYTES: usize = size_of::<Wqebb>();
pub(crate) const DS_PER_WQEBB: u32 = ds_of::<Wqebb>();
/// The longest message that any ConnectX carries.
pub(crate) const MAX_MESSAGE: usize = 1 << 30;

/// The size of a segment, in DS.
#[inline]
pub(crate) const fn ds_of<T>() -> u32 {
    size_of::<T>().div_ceil(DS_BYTES) as u32
}

/// The DS of an inline segment that holds `len` bytes. No bytes take no segment.
#[inline]
#[allow(clippy::manual_div_ceil)]
pub(crate) const fn inline_ds(len: usize) -> u32 {
    if len == 0 {
        return 0;
    }
    ((size_of::<InlineHeader>() + len + (DS_BYTES - 1)) / DS_BYTES) as u32
}

/// The WQEBBs of a WQE. Here and above, `div_ceil` would spend three more instructions on sums
/// that cannot overflow.
#[inline]
#[allow(clippy::manual_div_ceil)]
pub(crate) const fn wqebbs_of(ds: u32) -> u32 {
    (ds + (DS_PER_WQEBB - 1)) / DS_PER_WQEBB
}

/// The most bytes that an inline segment of that many DS holds.
#[inline]
pub(crate) const fn inline_capacity(ds: u32) -> u32 {
    ds * DS_BYTES as u32 - size_of::<InlineHeader>() as u32
}
