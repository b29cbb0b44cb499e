//! The capacities of an endpoint.

use std::time::Duration;

use super::store::{BLOCK, blocks_for};
use crate::mlx5::tm::TagHeader;
use crate::mlx5::wqe::MAX_MESSAGE;
use crate::types::{Error, Result, setters};
use crate::verbs::ConnectOptions;

pub(super) const CREATE: &str = "create a tag endpoint";

/// The longest rendezvous request, which may land in any buffer that the card holds.
const MAX_REQUEST: usize = 64;

/// Buffers that no credit covers. FINs and credits pass through them, and they keep the queue above
/// [`TagSrq::MIN_UNTAGGED`](crate::TagSrq::MIN_UNTAGGED).
const UNCREDITED_BUFFERS: usize = 64;

/// A quarter of what the store's slots can name.
const MAX_WAITING_MEMORY: usize = BLOCK << 30;

/// Who matches an endpoint's messages. The API and the order are the same in each mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TagMode {
    /// The card matches for the receives in its list, and software for the others.
    Offloaded {
        /// How many receives the list holds.
        list_size: u32,
        /// Whether the card also fetches the data of a rendezvous that it matches.
        rendezvous: bool,
    },
    /// Software matches every message.
    Software,
}

/// How to make a [`TagEndpoint`](super::TagEndpoint). Every capacity is fixed from then on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagOptions {
    /// The most peers: 16.
    pub peers: u32,
    /// The most receives whose completions have not been polled: 1,024.
    pub receives: u32,
    /// The most sends whose completions have not been polled, over all peers: 1,024.
    pub sends: u32,
    /// The longest message that travels with its header: 4,096 bytes. Longer ones go by rendezvous.
    /// Two peers use the smaller of their limits.
    pub eager_limit: u32,
    /// How many messages each peer may have on their way here: 32. Each peer also has a share of
    /// memory in which that many of the longest eager messages, or more of shorter ones, can wait for
    /// a receive.
    pub credits: u32,
    /// How many requests each peer's send queue holds: 64. It may be up to 16,384, though a value above
    /// 8,192 counts as that.
    pub send_depth: u32,
    /// The size to ask of the card's list: 127. The card may give fewer, and zero asks for
    /// [`TagMode::Software`].
    pub list_size: u32,
    /// The smallest receive that is worth offloading: 1,024 bytes. One that is smaller than the
    /// eager limit is never offloaded either.
    pub offload_threshold: u32,
    /// How often a health check tests the connection to a silent peer that a send, a receive or a
    /// probe waits for: every second. With `None`, those wait for a dead peer until it is disconnected.
    pub keepalive: Option<Duration>,
    /// The port, the GID and the timers. Peers are allowed remote reads besides.
    pub connection: ConnectOptions,
    /// The bytes for waiting messages that peers may borrow beyond their shares: 2.5 MiB, which holds
    /// 10,240 messages of up to 32 bytes. A peer with no room left keeps its later sends at its own end.
    pub borrowable_memory: usize,
    /// How many memory windows to make with the first peer: 32. Each long send has one until it
    /// ends. A send that finds none free has the kernel make another, which the endpoint keeps.
    pub windows: u32,
    /// How long the other side has to connect, after this one has: a minute. Until then, or until it
    /// is heard from, only a send or a receive that names it has the [`keepalive`](field@Self::keepalive)
    /// test it, since a peer that has yet to connect fails that test as a dead one does.
    pub connect_timeout: Duration,
}

impl Default for TagOptions {
    fn default() -> Self {
        Self {
            peers: 16,
            receives: 1024,
            sends: 1024,
            eager_limit: 4096,
            credits: 32,
            send_depth: 64,
            list_size: 127,
            offload_threshold: 1024,
            keepalive: Some(Duration::from_secs(1)),
            connection: ConnectOptions::default(),
            borrowable_memory: 10_240 * BLOCK,
            windows: 32,
            connect_timeout: Duration::from_secs(60),
        }
    }
}

impl TagOptions {
    /// The longest message: 1 GiB.
    pub const MAX_MESSAGE: usize = MAX_MESSAGE;

    setters!(
        peers: u32,
        receives: u32,
        sends: u32,
        eager_limit: u32,
        credits: u32,
        send_depth: u32,
        list_size: u32,
        offload_threshold: u32,
        keepalive: Option<Duration>,
        connection: ConnectOptions,
        borrowable_memory: usize,
        windows: u32,
        connect_timeout: Duration
    );

    /// The most buffers that the endpoint has for the arrival of messages that the card does not
    /// match: `peers × credits + 64`. It makes no more than 8,192.
    pub fn unexpected_buffers(&self) -> usize {
        self.peers as usize * self.credits as usize + UNCREDITED_BUFFERS
    }

    /// The bytes of those buffers, each of which holds a header and an eager message. They are pinned.
    pub fn unexpected_memory(&self) -> usize {
        (self.unexpected_buffers()).saturating_mul(self.unexpected_buffer_size())
    }

    /// The most bytes that waiting messages are charged together: every peer's share, and the
    /// [`borrowable_memory`](field@Self::borrowable_memory). This memory is not pinned, and is touched only
    /// as it is needed.
    pub fn waiting_memory(&self) -> usize {
        (self.waiting_blocks() as usize).saturating_mul(BLOCK)
    }

    /// Each place of a send queue has room for a bind, so a ring holds no more than this.
    pub(super) fn queue_depth(&self) -> u32 {
        self.send_depth.min(8192)
    }

    pub(super) fn waiting_blocks(&self) -> u64 {
        let credits = u64::from(self.peers) * u64::from(self.credits);
        (credits.saturating_mul(self.largest_message_blocks()))
            .saturating_add(self.borrowable_blocks())
    }

    pub(super) fn borrowable_blocks(&self) -> u64 {
        (self.borrowable_memory / BLOCK) as u64
    }

    pub(super) fn largest_message_blocks(&self) -> u64 {
        blocks_for(self.unexpected_buffer_size() - TagHeader::BYTES)
    }

    pub(super) fn unexpected_buffer_size(&self) -> usize {
        MAX_REQUEST.max(TagHeader::BYTES + self.eager_limit as usize)
    }

    /// An eager message that overflows a listed receive may kill its sender's connection.
    #[inline]
    pub(super) fn smallest_offloaded(&self) -> u32 {
        (self.eager_limit.max(self.offload_threshold)).max(MAX_REQUEST as u32)
    }

    pub(super) fn check(&self) -> Result<()> {
        for (field, value, limit) in [
            ("peers", self.peers, 1 << 16),
            ("receives", self.receives, 1 << 22),
            ("sends", self.sends, 1 << 20),
            ("credits", self.credits, 1 << 20),
            ("send_depth", self.send_depth, 1 << 14),
        ] {
            if value == 0 {
                return Err(Error::invalid(CREATE, field, "is zero"));
            }
            Error::check_limit(CREATE, field, value, limit)?;
        }
        let credited = self.unexpected_buffers() - UNCREDITED_BUFFERS;
        Error::check_limit(CREATE, "peers × credits", credited, 1 << 22)?;
        Error::check_limit(CREATE, "eager_limit", self.eager_limit, 1 << 20)?;
        let limit = MAX_WAITING_MEMORY;
        Error::check_limit(CREATE, "borrowable_memory", self.borrowable_memory, limit)?;
        Error::check_limit(CREATE, "waiting_memory()", self.waiting_memory(), limit)
    }
}
