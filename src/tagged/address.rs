//! What two endpoints tell each other in order to connect.

use std::num::NonZeroU32;

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use crate::types::Result;
use crate::verbs::Endpoint;
use crate::verbs::wire::{Format, Header};

const FORMAT: Format = Format {
    header: Header {
        magic: *b"m5t",
        version: 1,
    },
    operation: "read a tag peer's description",
    mismatch: "are not those of a tag endpoint",
};

/// What an endpoint is prepared to receive from one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerTerms {
    /// The longest eager message, without its header.
    pub eager_limit: u32,
    /// How many messages may be on their way there. `None` marks a foreign peer, which knows the
    /// standard headers and nothing of credits.
    pub credits: Option<NonZeroU32>,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct TermsWire {
    header: Header,
    eager_limit: U32,
    credits: U32,
}

impl PeerTerms {
    /// The length of its byte form.
    pub const SIZE: usize = size_of::<TermsWire>();

    /// The terms of a peer that is not one of this library's endpoints.
    pub const fn foreign(eager_limit: u32) -> Self {
        Self {
            eager_limit,
            credits: None,
        }
    }

    /// Its byte form, which is versioned and the same on every architecture.
    #[must_use]
    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        zerocopy::transmute!(TermsWire {
            header: FORMAT.header,
            eager_limit: self.eager_limit.into(),
            credits: self.credits.map_or(0, NonZeroU32::get).into(),
        })
    }

    /// Reads what [`Self::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let wire: TermsWire = FORMAT.read(bytes)?;
        Ok(Self {
            eager_limit: wire.eager_limit.get(),
            credits: NonZeroU32::new(wire.credits.get()),
        })
    }
}

/// One side of a connection between two endpoints. Each sends its own to the other, by any means.
///
/// Each side's sending queue pair is connected to the other's receiving one, because the card
/// fetches a rendezvous by itself only on a queue pair that has no send queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerAddress {
    /// The queue pair that it sends on.
    pub sending: Endpoint,
    /// The queue pair that it wants messages on.
    pub receiving: Endpoint,
    /// What it is prepared to receive.
    pub terms: PeerTerms,
}

impl PeerAddress {
    /// The length of its byte form.
    pub const SIZE: usize = PeerTerms::SIZE + 2 * Endpoint::SIZE;

    /// Its byte form, which is versioned and the same on every architecture.
    #[must_use]
    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        let (terms, queue_pairs) = bytes.split_at_mut(PeerTerms::SIZE);
        terms.copy_from_slice(&self.terms.to_bytes());
        queue_pairs
            .copy_from_slice([self.sending.to_bytes(), self.receiving.to_bytes()].as_flattened());
        bytes
    }

    /// Reads what [`Self::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bytes: [u8; Self::SIZE] = FORMAT.read(bytes)?;
        let (terms, queue_pairs) = bytes.split_at(PeerTerms::SIZE);
        let (sending, receiving) = queue_pairs.split_at(Endpoint::SIZE);
        Ok(Self {
            terms: PeerTerms::from_bytes(terms)?,
            sending: Endpoint::from_bytes(sending)?,
            receiving: Endpoint::from_bytes(receiving)?,
        })
    }
}
