//! What a device is and what it can do.

use std::fmt;
use std::path::PathBuf;

/// How commands reach the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Transport {
    /// The `RDMA_VERBS_IOCTL`, which still works after a fork or a change of credentials.
    #[default]
    Ioctl,
    /// The older `write` commands. UARs and GID queries have none, and use the ioctl anyway.
    Write,
}

/// How to open a [`Device`](crate::Device).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// How commands reach the kernel.
    pub transport: Transport,
    /// How many queue pairs may have a BlueFlame register at once, 128 by default. The others ring
    /// plain doorbells. Registers come from a BAR that all of the card's users share, and a queue
    /// pair that finds it full rings plain doorbells too.
    pub blueflame_registers: u32,
    /// Whether a card in real-time mode stamps completions with the time that it keeps. On by
    /// default. XRC needs it off, and converted stamps may then drift from the PTP clock.
    pub real_time_stamps: bool,
    /// Whether the GIDs of every network namespace count as the caller's own. Off by default. It
    /// suits a container that has the device's node, but no interface on the card.
    pub any_namespace: bool,
}

impl Default for DeviceOptions {
    fn default() -> Self {
        Self {
            transport: Transport::default(),
            blueflame_registers: 128,
            real_time_stamps: true,
            any_namespace: false,
        }
    }
}

impl DeviceOptions {
    setters!(transport: Transport, blueflame_registers: u32, real_time_stamps: bool, any_namespace: bool);
}

/// A card's globally unique identifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Guid(u64);

impl Guid {
    /// Wraps a GUID in host byte order.
    #[must_use]
    pub const fn new(value: u64) -> Self {
        Self(value)
    }

    /// The GUID in host byte order.
    #[must_use]
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d] = [48, 32, 16, 0].map(|shift| (self.0 >> shift) as u16);
        write!(f, "{a:04x}:{b:04x}:{c:04x}:{d:04x}")
    }
}

/// What can be known about a device without opening it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The kernel's name for it, such as `mlx5_0`.
    pub name: String,
    /// Its node under `/dev/infiniband`. An embedded software card has none.
    pub node: Option<PathBuf>,
    /// Its node GUID, which is zero on a virtual function that was given none.
    pub guid: Guid,
    /// The firmware's version.
    pub firmware: String,
    /// The board's identifier (PSID).
    pub board: String,
    /// Its PCI address, such as `0000:3b:00.0`, or a subfunction's name.
    pub bus_address: Option<String>,
    /// The NUMA node that it is attached to, if the firmware says.
    pub numa_node: Option<u32>,
    /// Its network interfaces in the caller's namespace: the function's own, then the bonds, VLANs
    /// and macvlans on them. One whose parent is in another namespace shows in the GID table only.
    pub interfaces: Vec<String>,
}

impl DeviceInfo {
    /// Whether this is the embedded software card.
    #[must_use]
    pub fn is_embedded(&self) -> bool {
        self.node.is_none()
    }

    /// Whether this is the software card, embedded or behind a virtual machine's PCI bus.
    #[must_use]
    pub fn is_simulated(&self) -> bool {
        self.is_embedded() || self.board == "MLX5_SIM"
    }

    /// Whether `name` is this device's name, node, PCI address or interface.
    ///
    /// Letter case, surrounding spaces and `-` for `_` make no difference. A node's directory
    /// and a PCI domain of zero may be left out.
    #[must_use]
    pub fn matches(&self, name: &str) -> bool {
        fn normal(name: &str) -> String {
            let name = name.trim().to_lowercase().replace('-', "_");
            name.trim_start_matches("/dev/infiniband/")
                .trim_start_matches("0000:")
                .to_owned()
        }
        let node = self.node.as_deref().and_then(|node| node.to_str());
        let names = [Some(self.name.as_str()), node, self.bus_address.as_deref()];
        let mut names = names
            .into_iter()
            .flatten()
            .chain(self.interfaces.iter().map(|s| &**s));
        names.any(|known| normal(known) == normal(name))
    }
}

/// A device's limits and features.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The firmware's major, minor and subminor version.
    pub firmware: [u16; 3],
    /// The node GUID.
    pub guid: Guid,
    /// The PCI device id, such as 4119 for a ConnectX-5.
    pub part_id: u32,
    /// How many ports it has.
    pub ports: u8,
    /// How many interrupt vectors its CQs can choose from.
    pub completion_vectors: u32,
    /// The most queue pairs.
    pub max_qps: u32,
    /// The most requests in one send or receive queue.
    pub max_queue_depth: u32,
    /// The most segments in one request.
    pub max_segments: u32,
    /// The most segments in one RDMA read.
    pub max_read_segments: u32,
    /// The most completion queues.
    pub max_cqs: u32,
    /// The most completions in one CQ.
    pub max_cq_entries: u32,
    /// The most shared receive queues.
    pub max_srqs: u32,
    /// The most receives in one SRQ.
    pub max_srq_depth: u32,
    /// The most segments in one SRQ receive.
    pub max_srq_segments: u32,
    /// The most registered regions.
    pub max_regions: u32,
    /// The most memory windows, and so the most loans.
    pub max_windows: u32,
    /// The size of the largest region.
    pub max_region_bytes: u64,
    /// The most protection domains.
    pub max_protection_domains: u32,
    /// The most reads and atomics that one QP can have outstanding.
    pub max_initiator_depth: u8,
    /// The most reads and atomics that one QP can serve at once.
    pub max_responder_depth: u8,
    /// The most multicast groups.
    pub max_multicast_groups: u32,
    /// Whether it has compare-and-swap and fetch-and-add.
    pub atomics: bool,
    /// Whether it has the XRC transport.
    pub xrc: bool,
    /// Whether it can send with invalidate.
    pub send_with_invalidate: bool,
    /// Whether it takes flow rules.
    pub flow_steering: bool,
    /// Whether it takes [`QpFlags::PCI_END_PADDING`](super::QpFlags::PCI_END_PADDING).
    pub pci_end_padding: bool,
    /// Whether it can write a 128-byte CQE as a whole cache line.
    pub cqe_padding: bool,
    /// The largest WQE that fits a BlueFlame burst. Zero if the kernel offers no BlueFlame.
    pub blueflame_bytes: u32,
    /// The rate of the clock that stamps completions.
    pub clock_khz: u64,
    /// The valid bits of a timestamp.
    pub timestamp_mask: u64,
    /// Whether the kernel keeps the page that converts timestamps to nanoseconds.
    pub clock_page: bool,
    /// Whether the card is in real-time mode, where it keeps the PTP time itself.
    pub real_time_clock: bool,
    /// The limits of its tag list, if it has one.
    pub tag_matching: Option<TagCapabilities>,
    /// What its raw packet QPs can do.
    pub ethernet: EthernetCapabilities,
}

/// The limits of a card's tag matching.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagCapabilities {
    /// The most entries in one list.
    pub max_tags: u32,
    /// The most list operations outstanding.
    pub max_operations: u32,
    /// The most segments in one tagged buffer.
    pub max_segments: u32,
    /// Whether the card completes a rendezvous by itself on RC.
    pub rendezvous: bool,
    /// The bytes of the longest rendezvous header.
    pub max_rendezvous_header: u32,
}

/// What a card's raw packet QPs can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EthernetCapabilities {
    /// Whether it computes and checks IP, UDP and TCP checksums.
    pub checksum: bool,
    /// Whether it takes [`QpFlags::SCATTER_FCS`](super::QpFlags::SCATTER_FCS).
    pub scatter_fcs: bool,
    /// Whether it takes [`QpFlags::STRIP_VLAN`](super::QpFlags::STRIP_VLAN).
    pub strip_vlan: bool,
    /// Whether it has enhanced multi-packet send WQEs.
    pub multi_packet_send: bool,
    /// Whether it has striding receive queues.
    pub striding: bool,
    /// The logarithms of the least and most bytes in a stride, and then of the strides in a buffer.
    pub(crate) stride_limits: [u8; 4],
    /// Whether it can compress the CQEs of received frames.
    pub compression: bool,
    /// The most queues that it can spread frames over.
    pub rss_queues: u32,
    /// How much of each frame it must find inside the WQE.
    pub inline_header_bytes: u8,
}
