//! Loom models of the rings that ship. `docs/ordering.md` says what each one shows.
//!
//! The library's own `src/mlx5` is compiled here, on this crate's `shim`. It is reached through
//! the link `driver`, which `cargo package` follows.

#![allow(unsafe_code)]

// The library lints these sources, as the public items that they are there.
#[allow(unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[path = "../driver/mlx5/mod.rs"]
mod mlx5;

#[allow(unused, clippy::all)]
#[path = "../driver/types/mod.rs"]
mod types;

mod card;
mod explore;
mod models;
mod rig;
mod shim;

pub use explore::{CardKind, Model};
pub use models::models;
