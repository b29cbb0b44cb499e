//! The plain values that commands take and return. All of them are public.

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

mod address;
mod device;
mod event;
mod flow;
mod port;
mod qp;
mod timers;

pub use address::{
    AddressAttributes, Gid, GidEntry, GidIndex, GidType, GlobalRoute, Lid, MacAddress,
};
pub use device::{
    Capabilities, DeviceInfo, EthernetCapabilities, Guid, TagCapabilities, Transport,
};
pub use event::AsyncEvent;
pub use flow::{FlowRule, IpMatch, Masked, PortMatch};
pub use port::{LinkLayer, Mtu, PortInfo, PortNumber, PortState};
pub use qp::{Access, Psn, QpAttributes, QpFlags, QpState, QpType, QueueKey};
pub use timers::{AckTimeout, RnrRetry, RnrTimer};

pub use super::ids::{CqNumber, LocalKey, QpNumber, RemoteKey, SrqNumber};
