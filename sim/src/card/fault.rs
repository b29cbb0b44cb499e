//! Faults that a sound card meets, and defects that only a broken one has.

use super::{CqNumber, QpNumber};

/// A mishap to inject into one card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The port goes down. Packets in both directions are lost, so connections run out of retries.
    LinkDown,
    /// The port comes back, and a silent card answers again.
    LinkUp,
    /// The card stops sending to and answering other cards, rdma_cm included, with no event: to them it is a dead peer.
    Silence,
    /// The next `times` messages that need a receive buffer on this card find none.
    ReceiverNotReady {
        /// How many arrivals are turned away.
        times: u32,
    },
    /// The next `times` packets from this card are lost, acknowledgements and read responses included.
    /// Reliable connections recover while they have retries left.
    LosePackets {
        /// How many packets, datagrams or frames are lost.
        times: u32,
    },
    /// The next reliable request from this card fails as though its retries had run out.
    RetriesExhausted,
    /// The next write, read or atomic that this card serves fails its access check.
    RemoteAccessError,
    /// The next request that this card executes fails its local protection check.
    LocalProtectionError,
    /// The queue pair fails with a fatal event. With `None`, the seed picks a working one.
    QpFatal(Option<QpNumber>),
    /// The completion queue fails with an error event. With `None`, the seed picks a working one.
    CqError(Option<CqNumber>),
    /// The card disappears: one fatal event, then no completion and no memory access ever again.
    Removal,
    /// The card has this defect from now on.
    Break(Defect),
    /// The next RDMA write that this card serves lands whole, immediate data included, and still fails.
    ///
    /// Its queue pair answers nothing more until it is reset, so the sender runs out of retries.
    UnacknowledgedWrite,
    /// Of the next RDMA write to this card that spans two 64-byte lines, only the first part lands.
    ///
    /// The seed picks the line at which it ends. Its queue pair then falls silent, as after
    /// [`UnacknowledgedWrite`](Self::UnacknowledgedWrite).
    TornWrite,
    /// The card's host loses power: it falls [silent](Self::Silence), and all its queue pairs fail.
    ///
    /// No peer hears of the connections that it had, even after [`LinkUp`](Self::LinkUp) has brought it back.
    PowerLoss,
}

/// A way in which a card is broken, to show that a check can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Defect {
    /// Changes a byte of each connected send that lands in a queue pair's own receive queue.
    CorruptSend,
    /// Changes a byte of each RDMA write.
    CorruptWrite,
    /// Changes a byte of each RDMA read.
    CorruptRead,
    /// Changes a byte of each datagram.
    CorruptDatagram,
    /// Changes a byte of each message that lands in a plain shared receive queue.
    CorruptSrq,
    /// Changes a byte of each message that lands in an XRC shared receive queue.
    CorruptXrc,
    /// Changes a byte of each payload that the card fetches for a rendezvous.
    CorruptRendezvous,
    /// Gives each tagged message to the newest list entry, whatever its tag.
    WrongTagMatch,
    /// Reports every queue pair as ready to send.
    WrongQueryState,
    /// Loops multicast back to a sender that asked not to have it.
    IgnoreBlockLoopback,
    /// Matches no flow table entry.
    IgnoreFlowRules,
}
