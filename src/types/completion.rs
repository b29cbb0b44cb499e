//! What a completion reports: the kind of request, and why it failed.

use std::fmt;
use std::net::Ipv6Addr;

use super::ids::QpNumber;

/// What a completion reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Op {
    /// A send of any kind.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// A compare-and-swap.
    CompareSwap,
    /// A fetch-and-add.
    FetchAdd,
    /// A no-op.
    Nop,
    /// A receive. On a tag-matching queue: a message with no tag, or a FIN, header included.
    Receive,
    /// A receive that a peer's write with immediate data used up. Its buffer is untouched.
    WriteReceived,
    /// A tagged message that matched nothing, header included. It counts as unexpected.
    Unexpected,
    /// A tagged receive has matched. **This is a notice:** its buffer follows in a
    /// [`TagReceive`](Self::TagReceive) or a [`TagRendezvous`](Self::TagRendezvous).
    TagMatched,
    /// A tagged receive, whose buffer holds the payload without the header.
    TagReceive,
    /// A tagged receive that matched a rendezvous which software has to finish. Its buffer holds
    /// the headers.
    TagRendezvous,
    /// The card has taken a signalled addition to the tag list. **This is a notice**, with the
    /// receive's id.
    TagAdd,
    /// A removal from the tag list.
    TagRemove,
    /// A report of the unexpected count.
    TagSync,
    /// No request: see [`Cause::Malformed`].
    Unknown,
    /// The start of a [loan](crate::verbs::loan), which has a completion only if it fails.
    Bind,
    /// The end of a loan. It has the memory that was lent, whether it succeeded or not.
    Invalidate,
    /// No request's own: a send queue was [full](crate::Refusal::Full), and
    /// [quiet](crate::Request::quiet) requests have now left it. Its id is zero.
    RoomToSend,
}

/// A failed request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The id that it was posted with.
    pub id: u64,
    /// Its kind.
    pub op: Op,
    /// The queue pair that it was posted to.
    pub queue_pair: QpNumber,
    /// Why it failed.
    pub cause: Cause,
    /// The card's own detail code, which NVIDIA's support can decode, or zero.
    pub vendor_syndrome: u8,
    pub(crate) gids: [[u8; 16]; 2],
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?} request {} on QP {} failed: {}",
            self.op, self.id, self.queue_pair, self.cause
        )?;
        let [local, remote] = self.gids.map(Ipv6Addr::from);
        if !remote.is_unspecified() {
            write!(f, " (local GID {local}, remote GID {remote})")?;
        }
        if self.vendor_syndrome != 0 {
            write!(f, " (vendor syndrome {:#04x})", self.vendor_syndrome)?;
        }
        Ok(())
    }
}

impl std::error::Error for Failure {}

/// Why a request failed: the card's syndrome, or the driver's own reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
#[repr(u8)]
pub enum Cause {
    /// Syndrome 0x01.
    #[error(
        "local length error: the message is longer than the receive buffer, the MTU of a datagram or the port's limit"
    )]
    LocalLength,
    /// Syndrome 0x02.
    #[error("local QP operation error: the card refused the request for this QP")]
    LocalOperation,
    /// Syndrome 0x04.
    #[error(
        "local protection error: the memory belongs to another protection domain, or its key does not allow this"
    )]
    LocalProtection,
    /// Syndrome 0x05. The peer may or may not have seen the request.
    #[error(
        "flushed: the QP is in the error state, after a failed request, a drain or a bad access by the peer; its `check_health` says which"
    )]
    Flushed,
    /// Syndrome 0x06.
    #[error("memory window bind error")]
    WindowBind,
    /// Syndrome 0x10.
    #[error("bad response: the peer answered with an unexpected packet")]
    BadResponse,
    /// Syndrome 0x11.
    #[error("local access error: a write with immediate data was not allowed here")]
    LocalAccess,
    /// Syndrome 0x12.
    #[error(
        "remote invalid request: the peer's receive is too short, or its QP does not allow the operation"
    )]
    RemoteInvalidRequest,
    /// Syndrome 0x13.
    #[error(
        "remote access error: check the remote key, the bounds, and the access that the peer's region and QP grant"
    )]
    RemoteAccess,
    /// Syndrome 0x14.
    #[error("remote operation error: the peer could not complete the request")]
    RemoteOperation,
    /// Syndrome 0x15.
    #[error(
        "retries exhausted: check that the peer is alive and connected to this QP, that the link is up, and \
         that both sides chose GIDs of one RoCE version, subnet and MTU"
    )]
    RetriesExhausted,
    /// Syndrome 0x16.
    #[error("receiver-not-ready retries exhausted: the peer has no receive posted")]
    ReceiverNotReady,
    /// Syndrome 0x22.
    #[error("the peer aborted the operation")]
    RemoteAborted,
    /// A syndrome that this driver does not know.
    #[error("unknown syndrome {0:#04x}")]
    Unknown(u8),
    /// The tagged receive was taken off the list before any message matched it.
    #[error("the tagged receive was removed")]
    Removed,
    /// A message matched the tagged receive, but the card gave up on its data.
    #[error(
        "the card gave up a matched message: its QP failed, or the message overflowed the receive"
    )]
    MatchCancelled,
    /// A removal lost to a match, so the receive completes in the usual way.
    #[error("the tagged receive had already matched")]
    AlreadyMatched,
    /// The device or the completion queue failed. The peer may or may not have seen the request.
    #[error("the device or the completion queue failed: `check_health` has the reason")]
    Stopped,
    /// The card wrote a CQE that fits no request. The completion's id means nothing.
    #[error("the card wrote a completion that fits no request")]
    Malformed,
}

impl Cause {
    pub(crate) fn from_syndrome(syndrome: u8) -> Self {
        match syndrome {
            0x01 => Self::LocalLength,
            0x02 => Self::LocalOperation,
            0x04 => Self::LocalProtection,
            0x05 => Self::Flushed,
            0x06 => Self::WindowBind,
            0x10 => Self::BadResponse,
            0x11 => Self::LocalAccess,
            0x12 => Self::RemoteInvalidRequest,
            0x13 => Self::RemoteAccess,
            0x14 => Self::RemoteOperation,
            0x15 => Self::RetriesExhausted,
            0x16 => Self::ReceiverNotReady,
            0x22 => Self::RemoteAborted,
            other => Self::Unknown(other),
        }
    }
}

/// What put a queue pair in the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum QpFault {
    /// One of its own requests failed.
    #[error("one of its requests failed ({0})")]
    Request(Cause),
    /// The peer used a wrong key, went out of bounds, or lacked the right to the memory.
    #[error("the peer made an access that its key, the bounds or the memory's rights do not allow")]
    PeerAccess,
    /// The peer asked for an operation that the QP does not allow, or sent a malformed one.
    #[error(
        "the peer asked for an operation that the QP's `access` does not allow, or a malformed one"
    )]
    PeerRequest,
    /// A drain, a disconnect or a call to `modify` did, or the drop of its SRQ's `CompletionQueue`.
    #[error("it was drained or disconnected")]
    Drained,
    /// The card did, and gave no other reason.
    #[error("the card stopped it, and `dmesg` may have the reason")]
    Card,
}
