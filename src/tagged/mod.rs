//! Send and receive by tag, with many peers, in MPI's order.
//!
//! Start at [`TagEndpoint`].
//!
#![doc = include_str!("../../docs/tag-matching.md")]

mod address;
mod closing;
mod connecting;
mod credits;
mod descriptor;
mod ending;
mod endpoint;
mod engine;
mod event;
mod flow;
mod health;
mod inbox;
mod keyed;
mod listed;
mod lists;
mod memory;
mod offload;
mod operation;
mod options;
mod outbox;
mod payloads;
mod peer;
mod posted;
mod receiving;
mod rendezvous;
mod sending;
mod store;
mod waiting;
mod windows;

pub use address::{PeerAddress, PeerTerms};
pub use endpoint::{TagEndpoint, TagStatistics};
pub use event::{Envelope, Event, PeerFault, TagCompletion, TagError, TagRefusal, TagRefused};
pub(crate) use health::{Parting, PeerTie};
pub use memory::{TagSource, TagTarget};
pub use options::{TagMode, TagOptions};
pub use peer::PeerId;
pub use receiving::ReceiveHandle;

/// The mask of a receive that takes one tag only.
pub const EXACT: u64 = !0;

/// The mask of a receive that takes any tag.
pub const ANY: u64 = 0;
