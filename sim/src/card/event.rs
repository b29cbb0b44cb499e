//! What a card tells its face.

use super::{CardId, CqNumber, QpNumber, SrqNumber};

/// Something that a card reports outside its completion queues.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The card that reports it.
    pub card: CardId,
    /// What happened.
    pub kind: EventKind,
}

/// The kinds of [`Event`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// An armed completion queue has a new entry.
    Completion(CqNumber),
    /// A completion queue failed, and takes no more entries.
    CqError(CqNumber, CqFailure),
    /// Something happened to a queue pair.
    Qp(QpNumber, QpEvent),
    /// An armed shared receive queue holds fewer buffers than its limit.
    SrqLimit(SrqNumber),
    /// A shared receive queue failed.
    SrqError(SrqNumber),
    /// The link came up.
    PortUp,
    /// The link went down.
    PortDown,
    /// The card is gone, and writes nothing more.
    DeviceFatal,
    /// The card sent this datagram to queue pair 1 of the subnet manager. The face may answer with
    /// [`Network::answer_from_subnet_manager`](super::Network::answer_from_subnet_manager).
    SubnetRequest(Vec<u8>),
}

/// Why a completion queue failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CqFailure {
    /// The card had a completion and no free entry.
    Overrun,
    /// The card could not reach the ring or its record.
    Access,
}

/// The asynchronous events of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpEvent {
    /// The first packet arrived while it was ready to receive but not to send.
    CommunicationEstablished,
    /// Its send queue has drained.
    SendQueueDrained,
    /// It is in error and will take no more buffers from its shared receive queue.
    LastWqeReached,
    /// It failed in a way that no completion can report.
    Fatal,
    /// The peer sent a request that it does not allow.
    InvalidRequest,
    /// The peer broke a memory key's bounds or rights.
    AccessViolation,
}
