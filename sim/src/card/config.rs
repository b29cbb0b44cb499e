//! What creating a memory key, a completion queue or a shared receive queue takes, and the port.

use super::{CqNumber, Gid, Mac, PdNumber, Region, UarPage, XrcdNumber};

/// The size in bytes of a BlueFlame register, both halves together.
pub const BLUEFLAME_REGISTER_SIZE: usize = 512;

/// The LID at which the subnet manager answers. No card has it.
pub const SUBNET_MANAGER_LID: u16 = 1;

/// How a face learns of doorbells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doorbells {
    /// It sees every store, and calls [`Network::uar_write`](super::Network::uar_write).
    Trapped,
    /// It polls plain memory, and calls [`Network::uar_touched`](super::Network::uar_touched).
    ///
    /// Doorbells overwrite each other there, so the card takes each arming request from the queue's
    /// record instead, and leaves all ones in that word to tell the next request from it.
    Polled,
}

/// The identity and state of a card's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    /// The node's and the port's GUID.
    pub guid: u64,
    /// The LID, or 0 on Ethernet.
    pub lid: u16,
    /// The permanent Ethernet address.
    pub mac: Mac,
    /// Whether the link is up.
    pub up: bool,
    /// The longest RDMA payload that it passes, in bytes.
    pub mtu: u16,
}

/// The protocol that a GID table entry speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE v1, straight over Ethernet.
    RoceV1,
    /// RoCE v2, over UDP. An IPv4-mapped GID means IPv4.
    RoceV2,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// The address.
    pub gid: Gid,
    /// Its protocol.
    pub kind: GidKind,
    /// The Ethernet address that goes with it.
    pub mac: Mac,
    /// Its VLAN.
    pub vlan: Option<u16>,
}

bitflags::bitflags! {
    /// What a memory key or a queue pair allows. Local reads are always allowed.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u8 {
        /// The card may write on behalf of local requests.
        const LOCAL_WRITE = 1;
        /// A peer may write.
        const REMOTE_WRITE = 1 << 1;
        /// A peer may read.
        const REMOTE_READ = 1 << 2;
        /// A peer may run atomics.
        const REMOTE_ATOMIC = 1 << 3;
    }
}

/// How a memory key turns its addresses into the card's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Translation {
    /// Addresses are used as they are: the kernel's own key.
    Physical,
    /// The key's first byte is the region's first. A UMR WQE may rewrite a page list.
    Direct(Region),
    /// Through other keys, which a UMR WQE names later: a memory window.
    Indirect,
}

/// A new memory key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MkeyConfig {
    /// Its protection domain.
    pub pd: PdNumber,
    /// The low byte of the key.
    pub variant: u8,
    /// Its rights.
    pub access: Access,
    /// The address by which requests name its first byte.
    pub start: u64,
    /// Its size in bytes, or `None` for the whole address space.
    pub len: Option<u64>,
    /// Where its bytes are.
    pub translation: Translation,
    /// It is unusable until a UMR WQE fills it in.
    pub free: bool,
    /// UMR WQEs may change it.
    pub umr: bool,
    /// A local or remote invalidation may free it.
    pub invalidate: bool,
}

/// The size of a completion queue's entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CqeSize {
    /// 64 bytes.
    Bytes64,
    /// 128 bytes, of which the completion is the second half.
    Bytes128,
}

/// A new completion queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CqConfig {
    /// The ring.
    pub ring: Region,
    /// The logarithm of its number of entries.
    pub log_size: u8,
    /// The size of an entry.
    pub entry_size: CqeSize,
    /// The address of its doorbell record.
    pub record: u64,
    /// The page through which it is armed.
    pub uar: UarPage,
    /// The card overwrites unread entries instead of failing.
    pub ignore_overrun: bool,
}

/// The kinds of shared receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SrqKind {
    /// Receives complete on the queue pair's completion queue, under its user index.
    Basic,
    /// Senders name it by number, through any target queue pair of its domain.
    Xrc {
        /// The domain.
        domain: XrcdNumber,
        /// Where its receives complete.
        cq: CqNumber,
        /// The index in its completions.
        user_index: u32,
    },
    /// It has a tag list too.
    TagMatching {
        /// Where its receives and list operations complete.
        cq: CqNumber,
        /// The index in its completions.
        user_index: u32,
        /// The logarithm of the number of list entries.
        log_list_size: u8,
    },
}

/// A new shared receive queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SrqConfig {
    /// Its kind.
    pub kind: SrqKind,
    /// The protection domain of its buffers.
    pub pd: PdNumber,
    /// The ring.
    pub ring: Region,
    /// The logarithm of its number of entries.
    pub log_size: u8,
    /// The logarithm of an entry's size in bytes.
    pub log_stride: u8,
    /// The address of its doorbell record.
    pub record: u64,
}

/// The live state of a shared receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SrqStatus {
    /// The armed limit, or 0.
    pub limit: u16,
    /// The buffers that the card has taken, modulo 2^16.
    pub consumed: u16,
}
