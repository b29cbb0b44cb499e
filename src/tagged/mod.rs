//! Send and receive by tag, with many peers, in MPI's order.
//!
//! Start at [`TagEndpoint`].
//!
#![doc = include_str!("../../docs/tag-matching.md")]

mod address;
mod connecting;
mod endpoint;
mod event;
mod inbox;
mod keyed;
mod lists;
mod matcher;
mod memory;
mod offload;
mod operation;
mod options;
mod peer;
mod receiving;
mod sending;

pub use address::{PeerAddress, PeerTerms};
pub use endpoint::{TagEndpoint, TagStatistics};
pub use event::{Envelope, Event, PeerFault, TagCompletion, TagError, TagRefusal, TagRefused};
pub use memory::{TagSource, TagTarget};
pub use options::{TagMode, TagOptions};
pub use peer::PeerId;
pub use receiving::ReceiveHandle;

/// The mask of a receive that takes one tag only.
pub const EXACT: u64 = !0;

/// The mask of a receive that takes any tag.
pub const ANY: u64 = 0;
