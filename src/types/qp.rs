//! A queue pair's type, state and attributes.

use std::fmt;

use bitflags::bitflags;

use super::{AckTimeout, AddressAttributes, Mtu, PortNumber, QpNumber, RnrRetry, RnrTimer};

/// A queue pair's transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpType {
    /// Reliable connected: every operation, in order, to one peer.
    #[default]
    Rc,
    /// Unreliable connected: sends and writes to one peer.
    Uc,
    /// Unreliable datagram: sends of one packet to any peer or group.
    Ud,
    /// The sending end of an XRC connection.
    XrcInitiator,
    /// The receiving end of an XRC connection.
    XrcTarget,
    /// Whole Ethernet frames.
    RawPacket,
    /// One of the initiators of a [`DcPool`](crate::verbs::dc::DcPool), which makes them itself.
    DcInitiator,
    /// A [`DcTarget`](crate::verbs::dc::DcTarget).
    DcTarget,
}

impl QpType {
    /// Whether such a QP talks to exactly one other.
    #[must_use]
    pub const fn is_connected(self) -> bool {
        !matches!(
            self,
            Self::Ud | Self::RawPacket | Self::DcInitiator | Self::DcTarget
        )
    }
}

impl fmt::Display for QpType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
            Self::XrcInitiator => "XRC initiator",
            Self::XrcTarget => "XRC target",
            Self::RawPacket => "raw packet",
            Self::DcInitiator => "DC initiator",
            Self::DcTarget => "DC target",
        })
    }
}

/// A queue pair's state, in the order of the kernel's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QpState {
    /// New or reset. It takes no requests.
    Reset,
    /// It takes receives, but no packets.
    Init,
    /// It receives (RTR).
    ReadyToReceive,
    /// It sends and receives (RTS).
    ReadyToSend,
    /// It receives, but starts no new sends (SQD).
    SendQueueDrained,
    /// A send failed on an unreliable QP, which still receives (SQE).
    SendQueueError,
    /// It flushes every request.
    Error,
}

impl QpState {
    /// Each state, with its short name and the operation that enters it.
    const ALL: [(Self, &str, &str); 7] = [
        (Self::Reset, "RESET", "move a QP to RESET"),
        (Self::Init, "INIT", "move a QP to INIT"),
        (Self::ReadyToReceive, "RTR", "move a QP to RTR"),
        (Self::ReadyToSend, "RTS", "move a QP to RTS"),
        (Self::SendQueueDrained, "SQD", "move a QP to SQD"),
        (Self::SendQueueError, "SQE", "move a QP to SQE"),
        (Self::Error, "ERR", "move a QP to ERR"),
    ];

    pub(crate) const fn code(self) -> u8 {
        self as u8
    }

    pub(crate) fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).map(|row| row.0)
    }

    pub(crate) fn entering(self) -> &'static str {
        Self::ALL[self as usize].2
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::ALL[*self as usize].1)
    }
}

bitflags! {
    /// Options that are fixed when a QP is created.
    ///
    /// One that does not fit the QP's type or the card is refused by name.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct QpFlags: u32 {
        /// The QP does not receive its own multicast.
        const BLOCK_MULTICAST_LOOPBACK = 1 << 1;
        /// Received frames keep their frame check sequence. Raw packet QPs only.
        const SCATTER_FCS = 1 << 8;
        /// Received frames lose their VLAN tag. Raw packet QPs only.
        const STRIP_VLAN = 1 << 9;
        /// The card may pad a received message to the end of its cache line.
        const PCI_END_PADDING = 1 << 11;
        /// Every send request gives a completion.
        const SIGNAL_ALL = 1 << 12;
    }

    /// What the card may do with a region, or let a peer do through a QP.
    ///
    /// The card may always read a region for local requests.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// Receives and reads may land in it.
        const LOCAL_WRITE = 1 << 0;
        /// A peer may write it.
        const REMOTE_WRITE = 1 << 1;
        /// A peer may read it.
        const REMOTE_READ = 1 << 2;
        /// A peer may run atomics on it.
        const REMOTE_ATOMIC = 1 << 3;
        /// The card's PCIe accesses to a region may pass each other, so only a completion shows
        /// that data has arrived.
        const RELAXED_ORDERING = 1 << 20;
    }
}

numbers! {
    /// The key that a datagram must carry for a UD QP to accept it.
    QueueKey(u32);
}

/// A 24-bit packet sequence number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Psn(u32);

impl Psn {
    /// Keeps the low 24 bits of `value`, as sequence numbers wrap.
    #[must_use]
    pub const fn new(value: u32) -> Self {
        Self(value & 0xFF_FFFF)
    }

    /// The number itself.
    #[must_use]
    pub const fn get(self) -> u32 {
        self.0
    }

    /// An unpredictable number, so that packets of an earlier connection do not fit a new one.
    #[must_use]
    pub fn random() -> Self {
        use std::hash::{BuildHasher, RandomState};
        Self::new(RandomState::new().hash_one(()) as u32)
    }
}

/// The attributes of a queue pair.
///
/// A modify applies exactly the fields that are set, and each change of state needs its own
/// set. A query sets those that the QP's type and state give a meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpAttributes {
    /// The state.
    pub state: Option<QpState>,
    /// The local port. Set on the way to INIT.
    pub port: Option<PortNumber>,
    /// The position in the port's partition key table. Set on the way to INIT.
    pub partition_index: Option<u16>,
    /// What the peer may do. Set on the way to INIT, on connected QPs.
    pub access: Option<Access>,
    /// Set on the way to INIT, on UD QPs.
    pub queue_key: Option<QueueKey>,
    /// The path to the peer. Set on the way to RTR.
    pub address: Option<AddressAttributes>,
    /// The path's MTU. Set on the way to RTR.
    pub mtu: Option<Mtu>,
    /// The peer's QP. Set on the way to RTR.
    pub remote_qp: Option<QpNumber>,
    /// The next sequence number expected. Set on the way to RTR.
    pub receive_psn: Option<Psn>,
    /// How many of the peer's reads and atomics this QP serves at once; zero forbids them.
    /// Set on the way to RTR. The card keeps a power of two, so a query rounds up, to at least 1.
    pub responder_depth: Option<u8>,
    /// How long the peer must wait after finding no receive posted. Set on the way to RTR.
    pub rnr_timer: Option<RnrTimer>,
    /// The next sequence number to send. Set on the way to RTS.
    pub send_psn: Option<Psn>,
    /// How long to wait for an acknowledgement. Set on the way to RTS.
    pub ack_timeout: Option<AckTimeout>,
    /// How often to resend after a time-out, up to 7. Set on the way to RTS.
    pub retry_count: Option<u8>,
    /// How often to resend when the peer has no receive posted. Set on the way to RTS.
    pub rnr_retry: Option<RnrRetry>,
    /// How many reads and atomics this QP has outstanding at once. Set on the way to RTS.
    /// A query rounds it like `responder_depth`.
    pub initiator_depth: Option<u8>,
    /// Whether to raise an event once the send queue has drained. Set on the way to SQD.
    pub notify_when_drained: Option<bool>,
}

impl QpAttributes {
    /// As a [`partition_index`](Self::partition_index): the first key that makes the port a full
    /// member, or failing that its first key.
    pub const FIRST_FULL_MEMBER: u16 = u16::MAX;

    /// A change of state and nothing else.
    #[must_use]
    pub fn for_state(state: QpState) -> Self {
        Self {
            state: Some(state),
            ..Self::default()
        }
    }
}
