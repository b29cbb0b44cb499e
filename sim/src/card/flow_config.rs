//! What creating Ethernet queues and steering rules takes.

use std::ops::RangeInclusive;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{
    CounterSet, CqNumber, FlowCounterId, FlowGroupId, FlowTableId, Mac, PdNumber, QpNumber, Region,
    RqtNumber, RssConfig, Strides, TirNumber, TisNumber, TransportDomain, UarPage,
};

/// A new Ethernet send queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SqConfig {
    /// Its protection domain.
    pub pd: PdNumber,
    /// The page of its doorbell.
    pub uar: UarPage,
    /// The ring.
    pub ring: Region,
    /// The logarithm of its number of 64-byte blocks.
    pub log_size: u8,
    /// The address of its doorbell record, whose second word counts sends.
    pub record: u64,
    /// Where it completes.
    pub cq: CqNumber,
    /// The index in its completions.
    pub user_index: u32,
    /// Its interface. A queue without one runs only NOP and UMR WQEs, on either kind of link.
    pub tis: Option<TisNumber>,
    /// In error it flushes its work. Otherwise it just stops.
    pub flush_in_error: bool,
}

/// A new cyclic Ethernet receive queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RqConfig {
    /// Its protection domain.
    pub pd: PdNumber,
    /// The ring.
    pub ring: Region,
    /// The logarithm of its number of entries.
    pub log_size: u8,
    /// The logarithm of an entry's size in bytes.
    pub log_stride: u8,
    /// How it cuts each entry's buffer up, if one entry takes many frames.
    pub strides: Option<Strides>,
    /// The address of its doorbell record, whose first word counts receives.
    pub record: u64,
    /// Where it completes.
    pub cq: CqNumber,
    /// The index in its completions.
    pub user_index: u32,
    /// In error it flushes its buffers. Otherwise it just stops.
    pub flush_in_error: bool,
    /// What it does to frames.
    pub options: RqOptions,
}

/// The settings of an Ethernet receive queue that can change later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RqOptions {
    /// Frames keep their four-byte check sequence.
    pub scatter_fcs: bool,
    /// The customer VLAN tag moves from the frame to the completion.
    pub strip_vlan: bool,
    /// Where it counts frames that found no buffer.
    pub counters: Option<CounterSet>,
}

/// The states of an Ethernet queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueState {
    /// New, or reset.
    Reset,
    /// Working.
    Ready,
    /// Failed.
    Error,
}

/// Where a receive interface puts its frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TirTarget {
    /// In one receive queue.
    Direct(QpNumber),
    /// In the queue of a table that the low bits of the hash choose.
    Indirect(RqtNumber),
}

/// A receive interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TirConfig {
    /// Its transport domain.
    pub domain: TransportDomain,
    /// Its queues.
    pub target: TirTarget,
    /// How it hashes frames. Without this, their hash is 0.
    pub rss: Option<RssConfig>,
    /// It takes unicast frames sent from its own domain.
    pub unicast_loopback: bool,
    /// It takes multicast frames sent from its own domain.
    pub multicast_loopback: bool,
}

/// A frame's outer headers, as the card matches them: `fte_match_set_lyr_2_4` in Linux.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct HeaderMatch {
    /// The source address.
    pub source_mac: Mac,
    /// The EtherType after any VLAN tags.
    pub ether_type: U16,
    /// The destination address.
    pub destination_mac: Mac,
    /// The first VLAN tag's priority, drop bit and identifier.
    pub vlan: U16,
    /// The IP protocol.
    pub ip_protocol: u8,
    /// The IP traffic class: DSCP and ECN.
    pub traffic_class: u8,
    /// The flags defined on this type, the IP version and nine TCP flags.
    pub flags: U16,
    /// The TCP source port.
    pub tcp_source_port: U16,
    /// The TCP destination port.
    pub tcp_destination_port: U16,
    /// The hop limit in the low byte, and the IPv4 header's length in words in the four bits above.
    pub hop_limit: U32,
    /// The UDP source port.
    pub udp_source_port: U16,
    /// The UDP destination port.
    pub udp_destination_port: U16,
    /// The source address. IPv4 takes the last four bytes.
    pub source_ip: [u8; 16],
    /// The destination address. IPv4 takes the last four bytes.
    pub destination_ip: [u8; 16],
}

impl HeaderMatch {
    /// In `flags`: the frame has a customer VLAN tag.
    pub const CUSTOMER_VLAN: u16 = 1 << 15;
    /// In `flags`: the frame has a service VLAN tag.
    pub const SERVICE_VLAN: u16 = 1 << 14;
    /// In `flags`: the packet is an IP fragment.
    pub const FRAGMENT: u16 = 1 << 13;
    /// In `flags`: where the four bits of the IP version start.
    pub const IP_VERSION_SHIFT: u16 = 9;
}

/// A new flow group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlowGroupConfig {
    /// The indexes of its entries. Lower indexes match first.
    pub indexes: RangeInclusive<u32>,
    /// The bits that its entries compare.
    pub mask: HeaderMatch,
    /// It also compares something that no frame here has, such as a tunnel's inner headers, so its
    /// entries never match.
    pub foreign_criteria: bool,
}

/// Where a matched frame goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// On to a table of a higher level.
    Table(FlowTableId),
    /// To a receive interface.
    Tir(TirNumber),
}

/// An entry of a flow table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlowEntry {
    /// Its group.
    pub group: FlowGroupId,
    /// What the masked headers must equal.
    pub value: HeaderMatch,
    /// The tag that the frame's completion reports.
    pub flow_tag: u32,
    /// Each gets a copy. With none, the frame is dropped.
    pub destinations: Vec<Destination>,
    /// Each counts the frame, even if it is dropped.
    pub counters: Vec<FlowCounterId>,
}

/// Which frames a flow table sees. Each kind has a root of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FlowTableKind {
    /// It decides where received frames go.
    Receive,
    /// It gets a copy of each frame from the wire.
    SniffReceived,
    /// It gets a copy of each frame that the card sends.
    SniffSent,
}
