//! The embedded face: Linux's uverbs and rdma_cm device files, played in-process.
//!
//! This is the level at which a driver meets the card. Tests of a program that uses the driver need only
//! [`Fabric`] and [`Card`].
//!
//! Commands are checked as Linux 6.12's `ib_uverbs`, `mlx5_ib` and `rdma_ucm` check them, and are refused with the same
//! errno. Descriptors that commands return are real ones, which the caller owns and reads one event at a time.

mod bar;
mod caller;
mod card;
mod cm;
mod descriptor;
mod errno;
mod events;
mod fabric;
mod file;
mod identity;
mod inspect;
mod kernel;
#[cfg(test)]
mod layout_tests;
mod numbers;
mod pins;
mod script;
mod sysfs;
mod time;
mod uverbs;

pub use self::card::Card;
pub use self::fabric::Fabric;
pub use self::file::{File, open_rdma_cm, open_uverbs};
pub use self::inspect::{LiveObjects, QueueMemory, Ring};
pub use self::script::{Command, Via};
pub use self::sysfs::read_sysfs;
pub use self::time::Sleep;
