//! The numbers by which objects are known.

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u32);

        impl From<u32> for $name {
            fn from(number: u32) -> Self {
                Self(number)
            }
        }

        impl From<$name> for u32 {
            fn from(id: $name) -> Self {
                id.0
            }
        }
    )*};
}

numbers! {
    /// A card, counted from 0 in the order in which cards were added.
    CardId,
    /// A 4 KiB doorbell page. Pages are numbered per card, from 16.
    UarPage,
    /// A protection domain.
    PdNumber,
    /// An XRC domain.
    XrcdNumber,
    /// A memory key: its index in the upper 24 bits, and a byte of the driver's choice.
    Mkey,
    /// A completion queue.
    CqNumber,
    /// A queue pair, or an Ethernet send or receive queue.
    QpNumber,
    /// A shared receive queue of any kind.
    SrqNumber,
    /// A transport domain, within which Ethernet frames do not loop back by default.
    TransportDomain,
    /// An Ethernet send interface (TIS).
    TisNumber,
    /// An Ethernet receive interface (TIR).
    TirNumber,
    /// A table of Ethernet receive queues (RQT).
    RqtNumber,
    /// A flow table.
    FlowTableId,
    /// A run of a flow table's entries that share a mask.
    FlowGroupId,
    /// A counter of the frames that match flow entries.
    FlowCounterId,
    /// A set of queue counters.
    CounterSet,
}

/// A port's global identifier, in network order.
pub type Gid = [u8; 16];

/// An Ethernet address.
pub type Mac = [u8; 6];
