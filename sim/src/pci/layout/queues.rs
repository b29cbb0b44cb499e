//! Memory keys, completion queues, queue pairs and shared receive queues.

layouts! {
    KeyContext[0x200] {
        FREE: bool = 0x1,
        MODE_HIGH: u8 = 0x3 / 3,
        UMR_ENABLED: bool = 0x10,
        ATOMIC: bool = 0x11,
        REMOTE_WRITE: bool = 0x12,
        REMOTE_READ: bool = 0x13,
        LOCAL_WRITE: bool = 0x14,
        MODE_LOW: u8 = 0x16 / 2,
        /// The low byte of the key, which software chooses.
        VARIANT: u8 = 0x38,
        /// The key spans the whole address space.
        LENGTH_64: bool = 0x60,
        SIGNATURE: bool = 0x61,
        REMOTE_INVALIDATE: bool = 0x67,
        PD: u32 = 0x68 / 24,
        START: u64 = 0x80,
        LENGTH: u64 = 0xc0,
        LOG_PAGE_SIZE: u8 = 0x1da / 6,
    }

    /// Followed by the page list.
    CreateKeyIn[0x880] {
        CONTEXT: KeyContext = 0x80,
    }

    /// Creates or changes a completion queue. The ring's page list follows.
    CqCommand[0x880] {
        /// Which fields a change sets, one bit for each.
        FIELDS: u32 = 0x60,
        /// 0 for entries of 64 bytes, 1 for 128.
        ENTRY_SIZE: u8 = 0x88 / 3,
        IGNORE_OVERRUN: bool = 0x8e,
        COMPRESSION: bool = 0x91,
        MINI_CQE_FORMAT: u8 = 0x92 / 2,
        ENHANCED_COMPRESSION: bool = 0x9f,
        PAGE_OFFSET: u8 = 0xd4 / 6,
        LOG_SIZE: u8 = 0xe3 / 5,
        UAR: u32 = 0xe8 / 24,
        MODERATION_PERIOD: u16 = 0x104 / 12,
        MODERATION_COUNT: u16 = 0x110,
        EQ: u32 = 0x120,
        LOG_PAGE_SIZE: u8 = 0x143 / 5,
        RECORD: u64 = 0x240,
    }

    /// The route to a connected QP's peer.
    AddressPath[0x160] {
        PKEY_INDEX: u16 = 0x10,
        GLOBAL: bool = 0x28,
        LID: u16 = 0x30,
        ACK_TIMEOUT: u8 = 0x40 / 5,
        GID_INDEX: u8 = 0x48,
        HOP_LIMIT: u8 = 0x58,
        TRAFFIC_CLASS: u8 = 0x64,
        FLOW_LABEL: u32 = 0x6c / 20,
        GID: [u8; 16] = 0x80,
        ETHERNET_PRIORITY: u8 = 0x121 / 3,
        SERVICE_LEVEL: u8 = 0x124 / 4,
        PORT: u8 = 0x128,
        MAC: [u8; 6] = 0x130,
    }

    QpContext[0x740] {
        STATE: u8 = 0x0 / 4,
        SERVICE: u8 = 0x8,
        RENDEZVOUS_OFFLOAD: bool = 0x1b,
        WQE_SIGNATURE: bool = 0x20,
        BLOCK_MULTICAST_LOOPBACK: bool = 0x21,
        PD: u32 = 0x28 / 24,
        MTU: u8 = 0x40 / 3,
        LOG_RQ_SIZE: u8 = 0x49 / 4,
        /// In units of 16 bytes.
        LOG_RQ_STRIDE: u8 = 0x4d / 3,
        NO_SQ: bool = 0x50,
        LOG_SQ_SIZE: u8 = 0x51 / 4,
        TS_FORMAT: u8 = 0x58 / 2,
        COUNTER_SET: u8 = 0x60,
        UAR: u32 = 0x68 / 24,
        USER_INDEX: u32 = 0x88 / 24,
        LOG_PAGE_SIZE: u8 = 0xa3 / 5,
        REMOTE_QP: u32 = 0xa8 / 24,
        PATH: AddressPath = 0xc0,
        LOG_READS_OUT: u8 = 0x388 / 3,
        RETRIES: u8 = 0x38d / 3,
        RNR_RETRIES: u8 = 0x390 / 3,
        SEND_PSN: u32 = 0x3c8 / 24,
        SEND_CQ: u32 = 0x3e8 / 24,
        LOG_READS_IN: u8 = 0x488 / 3,
        REMOTE_READ: bool = 0x490,
        REMOTE_WRITE: bool = 0x491,
        REMOTE_ATOMIC: bool = 0x492,
        PAGE_OFFSET: u8 = 0x494 / 6,
        RNR_TIMER: u8 = 0x4a3 / 5,
        RECEIVE_PSN: u32 = 0x4a8 / 24,
        XRC_DOMAIN: u32 = 0x4c8 / 24,
        RECEIVE_CQ: u32 = 0x4e8 / 24,
        RECORD: u64 = 0x500,
        QKEY: u32 = 0x540,
        RQ_TYPE: u8 = 0x565 / 3,
        SRQ: u32 = 0x568 / 24,
        REQUESTER_SCATTER: u8 = 0x630,
        RESPONDER_SCATTER: u8 = 0x638,
    }

    /// Creates a QP (a page list follows), changes its state, or answers a query.
    QpCommand[0x880] {
        SET_RNR_TIMER: bool = 0x99,
        SET_QKEY: bool = 0x9a,
        SET_PKEY_INDEX: bool = 0x9b,
        SET_REMOTE_WRITE: bool = 0x9c,
        SET_REMOTE_ATOMIC: bool = 0x9d,
        SET_REMOTE_READ: bool = 0x9e,
        SET_ALTERNATE_PATH: bool = 0x9f,
        ECE: u32 = 0xa0,
        CONTEXT: QpContext = 0xc0,
    }

    /// Creates or describes a DC target.
    DcTargetCommand[0x400] {
        USER_INDEX: u32 = 0xa8 / 24,
        CQ: u32 = 0xc8 / 24,
        COUNTER_SET: u8 = 0xe0,
        REMOTE_READ: bool = 0xec,
        REMOTE_WRITE: bool = 0xed,
        REMOTE_ATOMIC: bool = 0xee,
        SCATTER: u8 = 0x108,
        RNR_TIMER: u8 = 0x113 / 5,
        SRQ: u32 = 0x128 / 24,
        PD: u32 = 0x148 / 24,
        ACCESS_KEY: u64 = 0x180,
        MTU: u8 = 0x1c5 / 3,
        PORT: u8 = 0x1c8,
        PKEY_INDEX: u16 = 0x1d0,
        GID_INDEX: u8 = 0x1e8,
    }

    /// The answer to a QP's creation, or without the number to its change of state.
    QpAnswer[0x80] {
        NUMBER: u32 = 0x48 / 24,
        ECE: u32 = 0x60,
    }

    /// A ring and its doorbell record. The ring's page list follows.
    WorkQueue[0x600] {
        TYPE: u8 = 0x0 / 4,
        PAGE_OFFSET: u8 = 0x2b / 5,
        LIMIT: u16 = 0x30,
        PD: u32 = 0x48 / 24,
        UAR: u32 = 0x68 / 24,
        RECORD: u64 = 0x80,
        LOG_STRIDE: u8 = 0x10c / 4,
        LOG_PAGE_SIZE: u8 = 0x113 / 5,
        LOG_SIZE: u8 = 0x11b / 5,
        /// The logarithm of the strides in a WQE, less 9, modulo 16.
        LOG_STRIDES: u8 = 0x134 / 4,
        TWO_BYTE_SHIFT: bool = 0x138,
        /// The logarithm of a stride's size, in units of 64 bytes.
        LOG_STRIDE_SIZE: u8 = 0x13d / 3,
    }

    /// Creates, modifies or describes a plain shared receive queue, which firmware calls an RMP.
    RmpCommand[0x880] {
        SET_LIMIT: bool = 0xbf,
        STATE: u8 = 0x108 / 4,
        QUEUE: WorkQueue = 0x280,
    }

    /// Creates (a page list follows) or describes an XRC shared receive queue.
    XrcSrqCommand[0x880] {
        LOG_SIZE: u8 = 0x84 / 4,
        /// In units of 16 bytes.
        LOG_STRIDE: u8 = 0xa5 / 3,
        XRC_DOMAIN: u32 = 0xa8 / 24,
        PAGE_OFFSET: u8 = 0xc0 / 6,
        CQ: u32 = 0xc8 / 24,
        LOG_PAGE_SIZE: u8 = 0x102 / 6,
        USER_INDEX: u32 = 0x108 / 24,
        PD: u32 = 0x148 / 24,
        LIMIT: u16 = 0x160,
        RECORD: u64 = 0x1c0,
    }

    /// Creates or describes a tag-matching shared receive queue, which firmware calls an XRQ.
    XrqCommand[0xa80] {
        TAG_MATCHING: bool = 0x97,
        USER_INDEX: u32 = 0xa8 / 24,
        CQ: u32 = 0xc8 / 24,
        LOG_LIST_SIZE: u8 = 0x180 / 4,
        QUEUE: WorkQueue = 0x480,
    }

    ArmSrqIn[0x80] {
        LIMIT: u16 = 0x70,
    }
}
