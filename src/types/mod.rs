//! Plain values: addresses, attributes, events and errors. None of them holds a resource.

/// Declares newtypes over an integer, shown in decimal.
macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident($type:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name($type);

        impl $name {
            /// Wraps a number.
            #[must_use]
            pub const fn new(value: $type) -> Self {
                Self(value)
            }

            /// The number itself.
            #[must_use]
            pub const fn get(self) -> $type {
                self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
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

mod address;
mod completion;
mod device;
pub(crate) mod error;
mod event;
mod flow;
mod ids;
mod port;
mod qp;
pub(crate) mod refusal;
mod reject;
pub(crate) mod remote;
mod timers;

pub use address::{
    AddressAttributes, Gid, GidEntry, GidIndex, GidType, GlobalRoute, Lid, MacAddress,
};
pub use completion::{Cause, Failure, Op, QpFault};
pub use device::{
    Capabilities, DeviceInfo, DeviceOptions, EthernetCapabilities, Guid, TagCapabilities, Transport,
};
pub use error::{Error, Missing, Result};
pub use event::AsyncEvent;
pub use flow::{FlowRule, IpMatch, Masked, PortMatch};
pub use ids::{CqNumber, LocalKey, QpNumber, RemoteKey, SrqNumber};
pub use port::{LinkLayer, Mtu, PortInfo, PortNumber, PortState};
pub use qp::{Access, Psn, QpAttributes, QpFlags, QpState, QpType, QueueKey};
pub use refusal::{PartlyPosted, Refusal, Refused};
pub use reject::RejectReason;
pub use remote::{BadRemoteSlice, OutOfBounds, RemoteSlice};
pub use timers::{AckTimeout, RnrRetry, RnrTimer};
