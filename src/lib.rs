//! A kernel-bypass driver for NVIDIA ConnectX cards.

mod error;
mod mlx5;
mod uverbs_ioctl;
mod verbs;

pub use error::{Error, Missing, Result};
pub use uverbs_ioctl::values::*;
pub use verbs::*;
