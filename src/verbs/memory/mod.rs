//! Registered memory, and the types through which it is lent to the card.

#![allow(unsafe_code)]

mod buffer;
#[cfg(feature = "bytes")]
mod bytes;
mod dma_buf;
mod held;
mod list;
mod part;
mod pool;
mod pool_key;
pub mod raw;
mod region;
mod registration;

pub use crate::os::placement::{NumaNode, Pages, Placement};
pub use buffer::{Buffer, Frozen};
pub use dma_buf::DmaBuf;
pub use held::Held;
pub use list::BufferList;
pub use part::Part;
pub use pool::{Pool, PoolOptions};
pub use pool_key::PoolKey;
pub use region::Region;
pub use registration::NotRegistered;
