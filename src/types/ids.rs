//! Numbers by which the card names its objects.
//!
//! This file imports nothing, so that the ring code can use it under loom.

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(transparent)]
        pub struct $name(u32);

        impl $name {
            /// Wraps a number that came from the card or from a peer.
            #[inline(always)]
            #[must_use]
            pub const fn new(value: u32) -> Self {
                Self(value)
            }

            /// The number itself, in host byte order.
            #[inline(always)]
            #[must_use]
            pub const fn get(self) -> u32 {
                self.0
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                write!(f, "{}({:#x})", stringify!($name), self.0)
            }
        }
    )*};
}

ids! {
    /// The 24-bit number by which peers address a queue pair.
    QpNumber,
    /// The 24-bit number by which XRC peers address a shared receive queue.
    SrqNumber,
    /// The card's 24-bit number for a completion queue.
    CqNumber,
    /// The key that lets this host's requests use a registered region.
    LocalKey,
    /// The key that lets a peer's requests use a registered region.
    RemoteKey,
}
