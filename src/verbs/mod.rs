//! Public handles: the device, protection domains, memory and queues.

mod address;
mod clock;
pub(crate) mod connect;
mod cq;
mod datagram;
mod device;
mod endpoint;
mod ethernet;
mod gid;
mod memory;
mod qp;
mod queue_memory;
mod registers;
mod routes;
mod srq;
pub(crate) mod waiting;
mod xrc;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use address::{AddressHandle, Recipient};
pub use clock::{Clock, PtpTime, Timestamp};
pub use connect::ConnectOptions;
pub use cq::{CompletionQueue, CqHandle, CqOptions, CqeSize, Wake};
pub use datagram::{Datagram, DatagramSource, ReceivedRoute};
pub use device::{Device, DeviceOptions, ProtectionDomain};
pub use endpoint::Endpoint;
pub use ethernet::{Flow, Subscription};
pub use gid::GidChoice;
pub use memory::{
    Buffer, BufferList, Frozen, Held, NotRegistered, NumaNode, Pages, Part, Placement, Pool,
    PoolOptions, Region, raw,
};
pub use qp::{Batch, QpHandle, QpInfo, QpOptions, QueuePair, Receiver, Sender, SharedSender};
pub use srq::{Srq, SrqHandle, SrqInfo, SrqOptions, TagList, TagSrq, TagSrqOptions};
pub use xrc::{XrcDomain, XrcOpen};

use crate::{BadRemoteSlice, Error, Failure, OutOfBounds, Refusal, Refused};

/// No critical section leaves its state half changed, and a drop must not panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Declares a chainable setter for each of the given fields of an options struct.
macro_rules! setters {
    ($($field:ident: $type:ty),*) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $field(mut self, $field: $type) -> Self {
            self.$field = $field;
            self
        }
    )*};
}
pub(crate) use setters;

/// The buffer goes back to its pool.
impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        Self::Refused(refused.reason)
    }
}

impl From<OutOfBounds> for Error {
    fn from(range: OutOfBounds) -> Self {
        Self::Refused(Refusal::OutOfBounds(range))
    }
}

impl From<BadRemoteSlice> for Error {
    fn from(fault: BadRemoteSlice) -> Self {
        Self::invalid(
            "read a remote slice",
            "the bytes",
            format!("are wrong: {fault}"),
        )
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<Refusal> for Error {
    fn from(reason: Refusal) -> Self {
        Self::Refused(reason)
    }
}
