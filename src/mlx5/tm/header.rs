//! The headers that begin every message to a tag-matching queue.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use crate::types::{RemoteKey, RemoteSlice};

/// What kind of message a [`TagHeader`] begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TagOpcode {
    /// Not matched and not counted.
    NoTag = 0,
    /// A [`RendezvousHeader`] follows, and the receiver reads the data.
    Rendezvous = 1,
    /// The receiver has read a rendezvous's data.
    Finished = 2,
    /// The data follows.
    Eager = 3,
}

/// Bytes that are no tag or rendezvous header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BadTagHeader {
    /// The message ends inside the header.
    #[error("{0} bytes are too few for a 16-byte tag or rendezvous header")]
    Short(usize),
    /// The first byte is no [`TagOpcode`].
    #[error("unknown tag header opcode {0}")]
    Opcode(u8),
}

/// The first 16 bytes of a tagged message, in the format of libibverbs' `ibv_tmh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TagHeader {
    /// The kind of message.
    pub opcode: TagOpcode,
    /// The sender's own word, which the receiver's completion and a FIN repeat.
    pub context: u32,
    /// What the card matches on.
    pub tag: u64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct TagWire {
    opcode: u8,
    reserved: [u8; 3],
    context: U32,
    tag: U64,
}

impl TagHeader {
    /// The header's size.
    pub const BYTES: usize = 16;

    /// The header of a message that carries its data.
    #[inline]
    pub const fn eager(tag: u64, context: u32) -> Self {
        Self {
            opcode: TagOpcode::Eager,
            context,
            tag,
        }
    }

    /// The header as it travels.
    #[inline]
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let wire = TagWire {
            opcode: self.opcode as u8,
            reserved: [0; 3],
            context: self.context.into(),
            tag: self.tag.into(),
        };
        zerocopy::transmute!(wire)
    }

    /// Splits a message into its header and the rest.
    #[inline]
    pub fn parse(message: &[u8]) -> Result<(Self, &[u8]), BadTagHeader> {
        let (wire, rest) =
            TagWire::read_from_prefix(message).map_err(|_| BadTagHeader::Short(message.len()))?;
        let opcode = match wire.opcode {
            0 => TagOpcode::NoTag,
            1 => TagOpcode::Rendezvous,
            2 => TagOpcode::Finished,
            3 => TagOpcode::Eager,
            other => return Err(BadTagHeader::Opcode(other)),
        };
        Ok((
            Self {
                opcode,
                context: wire.context.get(),
                tag: wire.tag.get(),
            },
            rest,
        ))
    }
}

/// Where a rendezvous's data is, in the format of libibverbs' `ibv_rvh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RendezvousHeader {
    /// The data's address at the sender.
    pub address: u64,
    /// The key that lets the receiver read it.
    pub key: RemoteKey,
    /// Its length.
    pub len: u32,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RendezvousWire(U64, U32, U32);

impl RendezvousHeader {
    /// The header's size.
    pub const BYTES: usize = 16;

    /// The header as it travels.
    #[inline]
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        zerocopy::transmute!(RendezvousWire(
            self.address.into(),
            self.key.get().into(),
            self.len.into()
        ))
    }

    /// Splits what follows a tag header into this header and the rest.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<(Self, &[u8]), BadTagHeader> {
        let (RendezvousWire(address, key, len), rest) = RendezvousWire::read_from_prefix(bytes)
            .map_err(|_| BadTagHeader::Short(bytes.len()))?;
        Ok((
            Self {
                address: address.get(),
                key: RemoteKey::new(key.get()),
                len: len.get(),
            },
            rest,
        ))
    }

    /// The memory to read.
    #[inline]
    pub fn remote(self) -> RemoteSlice {
        RemoteSlice::new(self.address, self.len.into(), self.key)
    }
}
