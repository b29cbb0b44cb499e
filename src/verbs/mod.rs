//! Public handles.

mod connect;
mod endpoint;
mod gid;

pub use connect::ConnectOptions;
pub use endpoint::Endpoint;
pub use gid::GidChoice;
