//! What kind of card to imitate.

use super::models::Model;
use super::{Defect, EthernetFeatures};

/// The kind of link that a card's one port has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// InfiniBand, routed by LID.
    InfiniBand,
    /// Ethernet with RoCE, routed by MAC address and GID.
    Ethernet,
}

/// How much of a frame an Ethernet WQE must carry inline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InlineHeaders {
    /// None, as on a ConnectX-5 and later.
    NotRequired,
    /// The layer 2 header, as on a ConnectX-4.
    Layer2,
}

/// The last header that a port demands inline, where that is more than layer 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InlineLayer {
    /// The IP header.
    Ip,
    /// The UDP or TCP header.
    Transport,
}

/// Sizes and counts that the card refuses to exceed. The defaults resemble a ConnectX-5.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The logarithm of the most blocks in a send queue, or entries in a receive queue.
    pub log_queue_size: u8,
    /// The logarithm of the most entries in a shared receive queue.
    pub log_srq_size: u8,
    /// The logarithm of the most entries in a completion queue.
    pub log_cq_size: u8,
    /// The logarithm of the most reads and atomics outstanding on a queue pair.
    pub log_read_depth: u8,
    /// The logarithm of the longest message in bytes.
    pub log_message_size: u8,
    /// The largest send WQE in bytes.
    pub send_wqe_size: u16,
    /// The largest receive WQE in bytes.
    pub receive_wqe_size: u16,
    /// The most queue pairs.
    pub queue_pairs: u32,
    /// The most completion queues.
    pub completion_queues: u32,
    /// The most shared receive queues.
    pub shared_receive_queues: u32,
    /// The most memory keys.
    pub memory_keys: u32,
    /// The most protection domains.
    pub protection_domains: u32,
    /// The most UAR pages.
    pub uar_pages: u32,
    /// The entries of an Ethernet port's GID table. A port with RoCE off, or in switchdev mode, has none.
    pub gids: u16,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            log_queue_size: 15,
            log_srq_size: 15,
            log_cq_size: 22,
            log_read_depth: 4,
            log_message_size: 30,
            send_wqe_size: 1024,
            receive_wqe_size: 512,
            queue_pairs: 1 << 17,
            completion_queues: 1 << 20,
            shared_receive_queues: 1 << 20,
            memory_keys: 1 << 22,
            protection_domains: 1 << 20,
            uar_pages: 8192 - 16,
            gids: 16,
        }
    }
}

bitflags::bitflags! {
    /// Other readings of tag matching, where public sources leave the card's behaviour open.
    /// Software that is right under every combination does not depend on the answer.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Quirks: u32 {
        /// An eager message longer than its matched buffer is cut short, and its completion reports
        /// the whole length. Otherwise the match is cancelled (codes 1 and 0xC) and the queue pair fails.
        const SURVIVABLE_EAGER_OVERFLOW = 1;
        /// While a late entry waits for the counts to agree, no entry matches. Otherwise only the
        /// late ones lie dormant.
        const SUSPEND_ALL_MATCHING = 1 << 1;
        /// A removal that lost to a match may complete before that match does.
        const FAILED_REMOVE_FIRST = 1 << 2;
        /// Every eager match completes in two steps. Otherwise only those longer than the path MTU do.
        const TWO_STEP_EAGER = 1 << 3;
        /// The second step of a match may lag behind the completions of later messages.
        const LAGGING_DATA = 1 << 4;
        /// A rendezvous that software must finish completes in two steps (codes 9 and 2) instead of
        /// one (code 0xB).
        const TWO_STEP_SOFTWARE_RENDEZVOUS = 1 << 5;
        /// A tag-matching queue takes no message until it has been given 33 untagged buffers.
        const NEEDS_33_BUFFERS = 1 << 6;
        /// The card's FIN is the 16-byte tag header alone, without the rendezvous header.
        const SHORT_FIN = 1 << 7;
        /// Completions carry the queue pair's user index instead of the tag-matching queue's.
        const QP_USER_INDEX = 1 << 8;
    }
}

/// The description of a card to imitate.
///
/// Start from a real card, such as [`Profile::connectx6_dx`], or from the plain
/// [`Profile::infiniband`] or [`Profile::roce`], and change it to see how a program copes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub(crate) name: Option<String>,
    pub(crate) node_guid: Option<u64>,
    pub(crate) model: Model,
    pub(crate) link: Link,
    pub(crate) real_time_clock: bool,
    pub(crate) ece_options: u32,
    pub(crate) jumbo_frames: bool,
    /// The start of an InfiniBand port's P_Key table.
    pub(crate) partition_keys: Vec<u16>,
    pub(crate) blueflame: bool,
    pub(crate) dc: bool,
    /// The logarithm of the tag list's size, when the card matches tags.
    pub(crate) log_tag_list_size: Option<u8>,
    pub(crate) rendezvous_offload: bool,
    pub(crate) inline_headers: InlineHeaders,
    pub(crate) inline_through: Option<InlineLayer>,
    pub(crate) ethernet_features: EthernetFeatures,
    pub(crate) limits: Limits,
    pub(crate) quirks: Quirks,
    pub(crate) defects: Vec<Defect>,
}

impl Profile {
    /// The rate of the clock that stamps completions, in kHz, on the two plain profiles.
    pub const CLOCK_KHZ: u32 = 156_250;

    /// A ConnectX-5 with an InfiniBand port.
    pub fn infiniband() -> Self {
        Self {
            name: None,
            node_guid: None,
            model: Model::GENERIC,
            link: Link::InfiniBand,
            real_time_clock: false,
            ece_options: 0,
            jumbo_frames: false,
            partition_keys: vec![0xffff],
            blueflame: true,
            dc: true,
            log_tag_list_size: Some(7),
            rendezvous_offload: true,
            inline_headers: InlineHeaders::NotRequired,
            inline_through: None,
            ethernet_features: EthernetFeatures::all(),
            limits: Limits::default(),
            quirks: Quirks::empty(),
            defects: Vec::new(),
        }
    }

    /// A ConnectX-5 with an Ethernet port and RoCE. Like every real Ethernet port that has been
    /// reported, it matches no tags, unless [`tag_matching`](Self::tag_matching) asks for that.
    pub fn roce() -> Self {
        Self {
            link: Link::Ethernet,
            log_tag_list_size: None,
            ..Self::infiniband()
        }
    }

    /// The kind of link that its port has.
    pub fn link(&self) -> Link {
        self.link
    }

    /// Names the device.
    #[must_use]
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Sets the node GUID. A virtual function that was given none has zero.
    #[must_use]
    pub fn node_guid(mut self, guid: u64) -> Self {
        self.node_guid = Some(guid);
        self
    }

    /// Says whether the card is in real-time mode, where it keeps the PTP time itself and can stamp
    /// completions with it. On the PCI face the guest cannot set that clock.
    #[must_use]
    pub fn real_time_clock(mut self, enabled: bool) -> Self {
        self.real_time_clock = enabled;
        self
    }

    /// Sets the options that the card offers in enhanced connection establishment (ECE), with their
    /// version in the top four bits. With zero it does not negotiate. They change nothing else.
    #[must_use]
    pub fn ece_options(mut self, offered: u32) -> Self {
        self.ece_options = offered;
        self
    }

    /// What the firmware answers when a QP is created with `asked`: all that it has, if asked at all.
    pub(crate) fn ece_at_creation(&self, asked: u32) -> u32 {
        if asked == 0 { 0 } else { self.ece_options }
    }

    /// What the firmware answers when a QP is modified with `asked`: what both sides have.
    pub(crate) fn ece_at_modification(&self, asked: u32) -> u32 {
        asked & self.ece_options
    }

    /// Says whether an Ethernet port's interface takes frames of 9,000 bytes, which raises RoCE's MTU
    /// from 1,024 to 4,096. It is for the embedded face: in a VM, `ip link set` does that.
    #[must_use]
    pub fn jumbo_frames(mut self, enabled: bool) -> Self {
        self.jumbo_frames = enabled;
        self
    }

    /// Sets the first entries of the P_Key table that the embedded face shows for an InfiniBand
    /// port. A key with its top bit clear makes the port a limited member.
    #[must_use]
    pub fn partition_keys(mut self, keys: &[u16]) -> Self {
        self.partition_keys = keys.to_vec();
        self
    }

    /// Says whether the card offers BlueFlame registers.
    #[must_use]
    pub fn blueflame(mut self, offered: bool) -> Self {
        self.blueflame = offered;
        self
    }

    /// Says whether the card offers DC, the dynamically connected transport.
    #[must_use]
    pub fn dc(mut self, offered: bool) -> Self {
        self.dc = offered;
        self
    }

    /// Says whether the card matches tags.
    #[must_use]
    pub fn tag_matching(mut self, offered: bool) -> Self {
        self.log_tag_list_size = offered.then(|| self.log_tag_list_size.unwrap_or(7));
        self
    }

    /// Makes the card match tags, with a list of at least `tags`. The size is rounded up to one
    /// less than a power of two, and is at most 32,767.
    #[must_use]
    pub fn tag_list_size(mut self, tags: u16) -> Self {
        self.log_tag_list_size = Some(tags.clamp(1, 0x7fff).ilog2() as u8 + 1);
        self
    }

    /// Says whether the card fetches rendezvous payloads by itself.
    #[must_use]
    pub fn rendezvous_offload(mut self, offered: bool) -> Self {
        self.rendezvous_offload = offered;
        self
    }

    /// Sets how much of a frame an Ethernet WQE must carry inline.
    #[must_use]
    pub fn inline_headers(mut self, mode: InlineHeaders) -> Self {
        self.inline_headers = mode;
        self
    }

    /// Has the port demand more headers inline, as a ConnectX-4 Lx can. Only the embedded face says so.
    #[must_use]
    pub fn inline_through(mut self, layer: InlineLayer) -> Self {
        self.inline_through = Some(layer);
        self.inline_headers(InlineHeaders::Layer2)
    }

    /// Changes the card's limits.
    #[must_use]
    pub fn limits(mut self, change: impl FnOnce(&mut Limits)) -> Self {
        change(&mut self.limits);
        self
    }

    /// Chooses among the readings of tag matching.
    #[must_use]
    pub fn quirks(mut self, quirks: Quirks) -> Self {
        self.quirks = quirks;
        self
    }

    /// Breaks the card in one more way.
    #[must_use]
    pub fn defect(mut self, defect: Defect) -> Self {
        self.defects.push(defect);
        self
    }
}
