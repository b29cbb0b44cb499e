//! A Debian guest in QEMU, whose unmodified mlx5 drivers bind to the software card.
//!
//! [`Guest::boot`] starts one from a [`Machine`], [`Guest::run`] runs a [`Job`] in it, and
//! [`Guest::power_off`] ends it. `docs/vm.md` describes what a job finds there.

pub mod agent;
mod cache;
pub mod command;
mod guest;
mod machine;
mod protocol;
mod qemu;

pub use cache::Root;
pub use guest::Guest;
pub use machine::{Kernel, Link, Machine, Packages};
pub use protocol::{Exit, Job, Stream};
