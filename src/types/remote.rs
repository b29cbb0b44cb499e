//! Memory that belongs to a peer.

use std::ops::{Bound, Range, RangeBounds};

use crate::types::RemoteKey;

/// A range that does not lie inside the memory that it was applied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the range {start}..{end} is not within the limit of {limit} bytes")]
pub struct OutOfBounds {
    /// The first byte asked for.
    pub start: usize,
    /// One past the last byte asked for.
    pub end: usize,
    /// The bytes that there are, or the most that one request can carry.
    pub limit: usize,
}

/// Resolves `range` within `limit` bytes.
#[inline(always)]
pub(crate) fn bounded(
    range: impl RangeBounds<usize>,
    limit: usize,
) -> Result<Range<usize>, OutOfBounds> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(&start) => start.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(limit),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= limit => Ok(start..end),
        _ => Err(OutOfBounds {
            start: start.unwrap_or(usize::MAX),
            end: end.unwrap_or(usize::MAX),
            limit,
        }),
    }
}

/// The address, length and key with which a peer reaches some registered memory.
///
/// It is a plain value: send [`to_bytes`](Self::to_bytes) to the peer. The key opens the whole
/// registration; the bounds guard against mistakes, not against a hostile peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteSlice {
    address: u64,
    len: u64,
    key: RemoteKey,
}

impl RemoteSlice {
    /// The size of the serialised form.
    pub const BYTES: usize = 20;

    /// Describes `len` bytes at `address` in a peer's memory.
    #[inline]
    pub const fn new(address: u64, len: u64, key: RemoteKey) -> Self {
        Self { address, len, key }
    }

    /// The address of the first byte, in the owner's address space.
    #[inline]
    pub const fn address(&self) -> u64 {
        self.address
    }

    /// The length in bytes.
    #[inline]
    pub const fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The key that grants access.
    #[inline]
    pub const fn key(&self) -> RemoteKey {
        self.key
    }

    /// A part of this slice.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, OutOfBounds> {
        let range = bounded(range, self.len as usize)?;
        let address = self.address.wrapping_add(range.start as u64);
        Ok(Self {
            address,
            len: range.len() as u64,
            key: self.key,
        })
    }

    /// The address (8 bytes), length (8) and key (4), each big-endian.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_be_bytes());
        bytes[16..].copy_from_slice(&self.key.get().to_be_bytes());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, BadRemoteSlice> {
        use zerocopy::big_endian::{U32, U64};

        #[derive(zerocopy::FromBytes)]
        #[repr(C)]
        struct Wire(U64, U64, U32);

        let Wire(address, len, key) = zerocopy::FromBytes::read_from_bytes(bytes)
            .map_err(|_| BadRemoteSlice::Size(bytes.len()))?;
        address
            .get()
            .checked_add(len.get())
            .ok_or(BadRemoteSlice::Overflow)?;
        Ok(Self::new(
            address.get(),
            len.get(),
            RemoteKey::new(key.get()),
        ))
    }
}

/// Bytes that are no [`RemoteSlice`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BadRemoteSlice {
    /// There are too few or too many.
    #[error("a remote slice takes 20 bytes, not {0}")]
    Size(usize),
    /// The slice would run past the end of the address space.
    #[error("the remote slice runs past the end of the address space")]
    Overflow,
}
