//! Registered memory, and the types through which it is lent to the card.

#![allow(unsafe_code)]

mod backing;
mod buffer;
mod held;
mod list;
mod mapping;
mod part;
mod placement;
mod pool;
pub mod raw;
mod region;
mod registration;

pub use buffer::{Buffer, Frozen};
pub use held::Held;
pub use list::BufferList;
pub(crate) use mapping::RingMemory;
pub use part::Part;
pub use placement::{NumaNode, Pages, Placement};
pub(crate) use pool::free_orphaned_pools;
pub use pool::{Pool, PoolOptions};
pub use region::Region;
pub use registration::NotRegistered;
