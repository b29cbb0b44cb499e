//! What the kernel reports outside completions.

use super::{CqNumber, PortNumber, QpNumber, SrqNumber};

/// Something that happened to a device or one of its objects. It needs no acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AsyncEvent {
    /// The device was removed or has failed. No more completions will come.
    DeviceFatal,
    /// A CQ overran or could not be written, and is dead.
    CqError(CqNumber),
    /// A QP failed in a way that no completion can report.
    QpFatal(QpNumber),
    /// A QP failed on an invalid request from its peer.
    QpRequestError(QpNumber),
    /// A QP failed when its peer tried an access that it has no right to.
    QpAccessError(QpNumber),
    /// A QP in RTR received its first packet.
    CommunicationEstablished(QpNumber),
    /// A QP in SQD has finished its outstanding sends.
    SendQueueDrained(QpNumber),
    /// A QP moved to its alternate path.
    PathMigrated(QpNumber),
    /// A QP could not move to its alternate path.
    PathMigrationFailed(QpNumber),
    /// A failed QP will take no more receives from its SRQ.
    LastReceiveReached(QpNumber),
    /// An SRQ failed.
    SrqError(SrqNumber),
    /// An SRQ has fewer receives than its limit, which is now disarmed.
    SrqLimitReached(SrqNumber),
    /// A port became active.
    PortActive(PortNumber),
    /// A port lost its link.
    PortDown(PortNumber),
    /// A port's LID changed.
    LidChanged(PortNumber),
    /// A port's GID table changed.
    GidsChanged(PortNumber),
    /// A port's partition key table changed.
    PartitionKeysChanged(PortNumber),
    /// A port has another subnet manager.
    SubnetManagerChanged(PortNumber),
    /// The subnet manager asks for multicast groups to be joined again.
    ClientReregister(PortNumber),
    /// An event that this library does not know, with the kernel's code for it.
    Unknown(u32),
}
