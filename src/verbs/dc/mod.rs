//! The dynamically connected transport: RC's operations, to any number of peers, with a few queues.
//!
//! A process receives on one [`DcTarget`], and tells its peers that target's [`DcAddress`]. It sends
//! through a [`DcPool`], whose initiators each serve one peer at a time. `docs/dc.md` has an example.

#![allow(unsafe_code)]

mod address;
mod growth;
mod options;
mod polling;
mod pool;
mod posting;
mod route;
mod target;
mod turns;

pub use address::{DcAddress, DcKey};
pub use options::{DcPoolOptions, DcTargetOptions};
pub use pool::{DcPeer, DcPool};
pub use target::DcTarget;

/// Runs the manual's example.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/dc.md")]
struct Manual;
