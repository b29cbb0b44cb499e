//! Buffers as [`Bytes`]. Each is frozen first, so that [`PoolKey::find`](super::PoolKey::find) can
//! make it postable again. It goes back to its pool with the last slice of it.

use bytes::Bytes;

use super::{Buffer, Frozen, Part};

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        buffer.freeze().into()
    }
}

impl From<Frozen> for Bytes {
    fn from(frozen: Frozen) -> Self {
        Self::from_owner(frozen)
    }
}

impl From<Part<Frozen>> for Bytes {
    fn from(part: Part<Frozen>) -> Self {
        Self::from_owner(part)
    }
}
