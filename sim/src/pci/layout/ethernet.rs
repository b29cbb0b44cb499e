//! Ethernet queues, and the objects that steer frames to them.

use super::queues::WorkQueue;

layouts! {
    /// Creates, modifies or describes a send queue.
    SqCommand[0x880] {
        FLUSH_IN_ERROR: bool = 0x103,
        STATE: u8 = 0x108 / 4,
        TS_FORMAT: u8 = 0x11a / 2,
        USER_INDEX: u32 = 0x128 / 24,
        CQ: u32 = 0x148 / 24,
        TIS_COUNT: u16 = 0x200,
        TIS: u32 = 0x268 / 24,
        QUEUE: WorkQueue = 0x280,
    }

    /// Creates, modifies or describes a receive queue.
    RqCommand[0x880] {
        SET_COUNTER_SET: bool = 0xbc,
        SET_SCATTER_FCS: bool = 0xbd,
        SET_KEEP_VLAN: bool = 0xbe,
        SCATTER_FCS: bool = 0x102,
        KEEP_VLAN: bool = 0x103,
        SHARED: bool = 0x107,
        STATE: u8 = 0x108 / 4,
        FLUSH_IN_ERROR: bool = 0x10d,
        TS_FORMAT: u8 = 0x11a / 2,
        USER_INDEX: u32 = 0x128 / 24,
        CQ: u32 = 0x148 / 24,
        COUNTER_SET: u8 = 0x160,
        QUEUE: WorkQueue = 0x280,
    }

    /// A transport interface for sending: whose traffic a send queue carries.
    CreateTisIn[0x600] {
        TRANSPORT_DOMAIN: u32 = 0x228 / 24,
        UNDERLAY_QP: u32 = 0x248 / 24,
    }

    /// Creates or modifies a transport interface for receiving, where steering ends.
    TirCommand[0x880] {
        SET_LOOPBACK: bool = 0xbb,
        SET_HASH: bool = 0xbd,
        INDIRECT: bool = 0x123,
        RQ: u32 = 0x1e8 / 24,
        SYMMETRIC: bool = 0x200,
        RQ_TABLE: u32 = 0x208 / 24,
        HASH_FUNCTION: u8 = 0x220 / 4,
        /// Despite firmware's name for them, `self_lb_block`, a set bit lets frames loop back.
        MULTICAST_LOOPBACK: bool = 0x226,
        UNICAST_LOOPBACK: bool = 0x227,
        TRANSPORT_DOMAIN: u32 = 0x228 / 24,
        KEY: [u8; 40] = 0x240,
        HASHES_IPV6: bool = 0x380,
        HASHES_UDP: bool = 0x381,
        HASHED_FIELDS: u8 = 0x398,
    }

    /// Creates or modifies a table of receive queues. Its entries follow.
    RqTableCommand[0x880] {
        SIZE: u16 = 0x1d0,
    }

    RqTableEntry[0x20] {
        RQ: u32 = 0x8 / 24,
    }

    /// The start of every command on a flow table, a group or an entry.
    FlowCommand[0xc0] {
        TABLE_TYPE: u8 = 0x80,
        TABLE: u32 = 0xa8 / 24,
    }

    /// Creates or modifies a flow table.
    FlowTableCommand[0x120] {
        HAS_MISS_TABLE: bool = 0xc7,
        LEVEL: u8 = 0xc8,
        LOG_SIZE: u8 = 0xd8,
        MISS_TABLE: u32 = 0xe8 / 24,
    }

    CreateFlowGroupIn[0x1200] {
        FIRST_INDEX: u32 = 0xe0,
        LAST_INDEX: u32 = 0x120,
        MASK: Match = 0x200,
    }

    DestroyFlowGroupIn[0xe0] {
        GROUP: u32 = 0xc0,
    }

    /// Followed by the destinations, and then by the counters.
    SetFlowEntryIn[0x1a00] {
        INDEX: u32 = 0x100,
        GROUP: u32 = 0x220,
        TAG: u32 = 0x248 / 24,
        ACTION: u16 = 0x270,
        DESTINATIONS: u32 = 0x288 / 24,
        COUNTERS: u32 = 0x2a8 / 24,
        VALUE: Match = 0x400,
    }

    DeleteFlowEntryIn[0x120] {
        INDEX: u32 = 0x100,
    }

    Destination[0x40] {
        TYPE: u8 = 0x0,
        NUMBER: u32 = 0x8 / 24,
    }

    AllocFlowCounterIn[0x80] {
        BULK: u16 = 0x70,
    }

    QueryFlowCounterIn[0x100] {
        CLEAR: bool = 0xc0,
        BULK: u16 = 0xd0,
        COUNTER: u32 = 0xe0,
    }

    QueryFlowCounterOut[0x100] {
        FRAMES: u64 = 0x80,
        BYTES: u64 = 0xc0,
    }

    /// All that a flow entry can match on.
    Match[0x1000] {
        OUTER: [u8; 64] = 0x0,
        /// Tunnels, metadata and inner headers.
        OTHER: [u8; 448] = 0x200,
    }
}
