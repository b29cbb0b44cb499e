//! What creating and modifying a queue pair takes.

use super::{
    Access, CounterSet, CqNumber, Gid, Mac, PdNumber, QpNumber, Region, SrqNumber, UarPage,
    XrcdNumber,
};

/// The service of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Reliable connected.
    Rc,
    /// Unreliable connected.
    Uc,
    /// Unreliable datagram.
    Ud,
    /// XRC: a target when it has a domain, otherwise an initiator.
    Xrc,
    /// A DC initiator: a reliable sender whose every request names its target.
    DcInitiator,
    /// A DC target: it serves any initiator that has its access key, from a shared receive queue.
    DcTarget,
    /// Queue pair 0. What it sends goes nowhere.
    Smi,
    /// Queue pair 1, which gets every datagram sent to that number on its card.
    Gsi,
    /// The kernel's queue for UMR WQEs.
    Umr,
    /// An Ethernet send or receive queue, which only its own command creates.
    Ethernet,
}

/// Where a queue pair's receive buffers come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receive {
    /// It has none.
    None,
    /// Its own ring, at the start of its buffer.
    Own {
        /// The logarithm of the number of entries.
        log_size: u8,
        /// The logarithm of an entry's size in bytes.
        log_stride: u8,
    },
    /// A basic or tag-matching shared receive queue.
    Shared(SrqNumber),
    /// The shared receive queue of this domain that each message names.
    Xrc(XrcdNumber),
}

/// How much payload the card may deliver inside a completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scatter {
    /// None.
    #[default]
    Off,
    /// Up to 32 bytes.
    Bytes32,
    /// Up to 64 bytes, which needs 128-byte entries.
    Bytes64,
}

/// A new queue pair. [`QpConfig::new`] gives one with no queues, to fill in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QpConfig {
    /// Its service.
    pub transport: Transport,
    /// Its protection domain.
    pub pd: PdNumber,
    /// The page of its doorbell. Only a send queue needs one.
    pub uar: Option<UarPage>,
    /// Its own receive ring, followed at once by its send ring.
    pub ring: Region,
    /// The address of its doorbell record. Unused when it has no ring.
    pub record: u64,
    /// The logarithm of the send ring's number of 64-byte blocks, if it has one.
    pub log_send_size: Option<u8>,
    /// Its receive buffers.
    pub receive: Receive,
    /// Where its sends complete.
    pub send_cq: Option<CqNumber>,
    /// Where its receives complete, unless their shared queue says otherwise.
    pub receive_cq: Option<CqNumber>,
    /// The index in its completions.
    pub user_index: u32,
    /// Delivery of received messages in the completion.
    pub responder_scatter: Scatter,
    /// Delivery of read and atomic results in the completion.
    pub requester_scatter: Scatter,
    /// It does not get its own multicast.
    pub block_multicast_loopback: bool,
    /// The card fetches rendezvous payloads and sends FIN on it.
    pub rendezvous_offload: bool,
    /// The number that its datagrams give as their source, instead of its own.
    pub source_qp: Option<QpNumber>,
    /// Receive entries start with a 16-byte signature segment.
    pub signatures: bool,
    /// The key that requests to a DC target must carry.
    pub access_key: u64,
}

impl QpConfig {
    /// A queue pair with no queues and no options.
    pub fn new(transport: Transport, pd: PdNumber) -> Self {
        Self {
            transport,
            pd,
            uar: None,
            ring: Region::Range { address: 0, len: 0 },
            record: 0,
            log_send_size: None,
            receive: Receive::None,
            send_cq: None,
            receive_cq: None,
            user_index: 0xff_ffff,
            responder_scatter: Scatter::Off,
            requester_scatter: Scatter::Off,
            block_multicast_loopback: false,
            rendezvous_offload: false,
            source_qp: None,
            signatures: false,
            access_key: 0,
        }
    }
}

/// The states of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    /// New, or reset.
    Reset,
    /// Receives may be posted.
    Init,
    /// Ready to receive.
    Rtr,
    /// Ready to send.
    Rts,
    /// The send queue has drained and waits.
    Sqd,
    /// A send failed on an unreliable service. It still receives.
    SqError,
    /// Failed. All work is flushed.
    Error,
}

/// The global part of an [`Address`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GlobalRoute {
    /// The destination.
    pub gid: Gid,
    /// The source's index in the GID table.
    pub source_index: u8,
    /// The hop limit.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// The flow label.
    pub flow_label: u32,
}

/// A path to a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address {
    /// The destination on InfiniBand.
    pub lid: u16,
    /// The destination on Ethernet.
    pub mac: Mac,
    /// The service level, or the Ethernet priority.
    pub service_level: u8,
    /// The global route, which Ethernet requires.
    pub global: Option<GlobalRoute>,
}

macro_rules! attributes {
    ($($(#[$doc:meta])* $field:ident: $kind:ty,)*) => {
        /// The attributes of a queue pair. All are zero after a reset.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct QpAttributes {
            $($(#[$doc])* pub $field: $kind,)*
        }

        /// The attributes that a transition sets. The face knows which each transition takes.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct QpChanges {
            $($(#[$doc])* pub $field: Option<$kind>,)*
        }

        impl QpChanges {
            pub(super) fn apply(&self, attributes: &mut QpAttributes) {
                $(attributes.$field = self.$field.unwrap_or(attributes.$field);)*
            }
        }
    };
}

attributes! {
    /// What peers may do.
    access: Access,
    /// The index in the partition table.
    pkey_index: u16,
    /// The key that datagrams must carry.
    qkey: u32,
    /// The peer's port.
    address: Address,
    /// The peer's queue pair number.
    remote_qp: u32,
    /// The path MTU in bytes: 256, 512, 1024, 2048 or 4096.
    mtu: u16,
    /// The next packet sequence number to send.
    send_psn: u32,
    /// The next packet sequence number expected.
    receive_psn: u32,
    /// The time to wait for an acknowledgement: 4.096 µs times 2 to this power, or for ever if 0.
    timeout: u8,
    /// How often to send again after a time-out.
    retry_count: u8,
    /// How often to send again when the receiver is not ready. 7 means for ever.
    rnr_retry: u8,
    /// The code of the time that senders wait when this receiver is not ready.
    min_rnr_timer: u8,
    /// The logarithm of the reads and atomics that it may have outstanding.
    log_initiator_depth: u8,
    /// The logarithm of the reads and atomics that it serves at once.
    log_responder_depth: u8,
    /// Where it counts messages that found no buffer.
    counters: Option<CounterSet>,
}

/// The live state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpStatus {
    /// Its state.
    pub state: QpState,
    /// Its attributes, with the present sequence numbers.
    pub attributes: QpAttributes,
    /// The send blocks that the card has finished, modulo 2^16.
    pub send_counter: u16,
    /// The entries that the card has taken from its own receive ring, modulo 2^16.
    pub receive_counter: u16,
}
