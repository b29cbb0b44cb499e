//! The public handles: the device, protection domains, memory and queues.

mod address;
mod clock;
pub(crate) mod connect;
mod conversion;
pub mod cq;
mod datagram;
pub mod dc;
mod departures;
mod device;
mod endpoint;
mod gid;
pub mod loan;
pub mod memory;
pub mod qp;
pub(crate) mod queue_memory;
mod reckoning;
mod registers;
pub mod srq;
mod user_indices;
pub(crate) mod waiting;
pub(crate) mod wire;
mod xrc;

pub use address::{AddressHandle, Recipient};
pub use clock::{Clock, PtpTime, Timestamp};
pub use connect::ConnectOptions;
pub use conversion::Converter;
pub use datagram::{Datagram, DatagramSource, ReceivedRoute};
pub(crate) use device::WeakDevice;
pub use device::{Device, ProtectionDomain};
pub use endpoint::Endpoint;
pub use gid::GidChoice;
pub use xrc::{XrcDomain, XrcOpen};
