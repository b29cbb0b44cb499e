//! Ports and their links.

use std::fmt;

use super::Lid;

numbers! {
    /// A port of a device, counted from 1.
    PortNumber(u8);
}

impl PortNumber {
    /// Port 1, which is the only one on most devices: each connector is a device of its own.
    pub const FIRST: Self = Self(1);
}

impl Default for PortNumber {
    fn default() -> Self {
        Self::FIRST
    }
}

/// A port's logical state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// The link is up, but no subnet manager has configured it.
    Initializing,
    /// A subnet manager has configured it, but not yet activated it.
    Armed,
    /// It carries traffic.
    Active,
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Down => "down",
            Self::Initializing => "initializing",
            Self::Armed => "armed",
            Self::Active => "active",
        })
    }
}

/// What a port's cable speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinkLayer {
    /// InfiniBand, where peers are addressed by LID.
    InfiniBand,
    /// Ethernet, where RDMA is RoCE and peers are addressed by GID.
    Ethernet,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "Ethernet",
        })
    }
}

/// The most payload in one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mtu {
    /// 256 bytes.
    Bytes256 = 1,
    /// 512 bytes.
    Bytes512,
    /// 1,024 bytes, the most that fits a standard Ethernet frame.
    Bytes1024,
    /// 2,048 bytes.
    Bytes2048,
    /// 4,096 bytes.
    Bytes4096,
}

impl Mtu {
    const ALL: [Self; 5] = [
        Self::Bytes256,
        Self::Bytes512,
        Self::Bytes1024,
        Self::Bytes2048,
        Self::Bytes4096,
    ];

    /// The size in bytes.
    #[must_use]
    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// The MTU of exactly this size, if there is one.
    #[must_use]
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.bytes() == bytes)
    }

    pub(crate) const fn code(self) -> u8 {
        self as u8
    }

    pub(crate) fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.code() == code)
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

/// A port as it was when queried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// Which port this is.
    pub number: PortNumber,
    /// Whether it carries traffic.
    pub state: PortState,
    /// InfiniBand or Ethernet.
    pub link_layer: LinkLayer,
    /// The MTU in force. On RoCE it follows the interface's.
    pub active_mtu: Mtu,
    /// The largest MTU that the port can take.
    pub max_mtu: Mtu,
    /// Its base LID. Zero on Ethernet.
    pub lid: Lid,
    /// How many low bits of the LID select a path to this port (LMC).
    pub lid_mask_bits: u8,
    /// The subnet manager's LID. Zero on Ethernet.
    pub subnet_manager_lid: Lid,
    /// The size of the largest message.
    pub max_message_bytes: u32,
    /// The size of its GID table, most of which is empty.
    pub gid_table_len: u32,
    /// The size of its partition key table.
    pub partition_table_len: u16,
    /// Whether every address needs a [`GlobalRoute`](super::GlobalRoute), as on RoCE.
    pub global_route_required: bool,
    /// The link's nominal rate, or zero if it is unknown.
    pub megabits_per_second: u32,
}
