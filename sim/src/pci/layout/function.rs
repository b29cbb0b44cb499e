//! The PCI function itself: its registers, the command queue, event queues and start-up commands.

layouts! {
    /// The first page of BAR0, and the start of the second.
    InitSegment[0x8240] {
        FIRMWARE_MINOR: u16 = 0x0,
        FIRMWARE_MAJOR: u16 = 0x10,
        COMMAND_INTERFACE: u16 = 0x20,
        FIRMWARE_SUBMINOR: u16 = 0x30,
        QUEUE_ADDRESS_HIGH: u32 = 0x80,
        QUEUE_PAGE_LOW: u32 = 0xa0 / 20,
        LOG_QUEUE_SIZE: u8 = 0xb8 / 4,
        LOG_QUEUE_STRIDE: u8 = 0xbc / 4,
        COMMAND_DOORBELL: u32 = 0xc0,
        CLOCK: u64 = 0x8000,
        HEALTH_COUNTER: u32 = 0x8088 / 24,
        REAL_TIME: u64 = 0x8200,
    }

    /// One slot of the command queue.
    CommandSlot[0x200] {
        INPUT_LENGTH: u32 = 0x20,
        INPUT_MAILBOX: u64 = 0x40,
        INPUT_START: [u8; 16] = 0x80,
        OUTPUT_START: [u8; 16] = 0x100,
        OUTPUT_MAILBOX: u64 = 0x180,
        OUTPUT_LENGTH: u32 = 0x1c0,
        /// Why the command could not be read, or zero.
        DELIVERY_STATUS: u8 = 0x1f8 / 7,
        OWNED_BY_FIRMWARE: bool = 0x1ff,
    }

    /// One link of the chain that holds what does not fit in a slot.
    Mailbox[0x1200] {
        DATA: [u8; 512] = 0x0,
        NEXT: u64 = 0x1180,
    }

    /// The start of every command.
    CommandIn[0x80] {
        OPCODE: u16 = 0x0,
        USER: u16 = 0x10,
        MODIFIER: u16 = 0x30,
        /// The object that the command acts on, where it has one.
        NUMBER: u32 = 0x48 / 24,
    }

    /// The start of every answer.
    CommandOut[0x80] {
        STATUS: u8 = 0x0,
        /// The object that the command made, where it made one.
        NUMBER: u32 = 0x48 / 24,
    }

    QueryIssiOut[0x380] {
        CURRENT: u16 = 0x50,
        SUPPORTED: u32 = 0x360,
    }

    QueryAdapterOut[0x880] {
        IEEE_VENDOR: u32 = 0x148 / 24,
        BOARD_ID: [u8; 16] = 0x800,
    }

    /// An address in a page list.
    PageAddress[0x40] {
        ADDRESS: u64 = 0x0,
    }

    /// Followed by the ring's page list.
    CreateEqIn[0x880] {
        PAGE_OFFSET: u8 = 0xd4 / 6,
        LOG_SIZE: u8 = 0xe3 / 5,
        VECTOR: u16 = 0x134 / 12,
        LOG_PAGE_SIZE: u8 = 0x143 / 5,
        /// One bit for each event type below 64.
        EVENT_MASK: u64 = 0x2c0,
    }

    /// An event queue entry. Its type decides which of the overlapping fields apply.
    Eqe[0x200] {
        TYPE: u8 = 0x8,
        SUBTYPE: u8 = 0x18,
        COMMAND_SLOTS: u32 = 0x100,
        FAILED_CQ: u32 = 0x108 / 24,
        PORT: u8 = 0x140 / 4,
        CQ_SYNDROME: u8 = 0x158,
        QUEUE_TYPE: u8 = 0x1a0,
        /// The CQ, QP or other queue that the event is about.
        NUMBER: u32 = 0x1c8 / 24,
        OWNER: bool = 0x1ff,
    }

    /// What the kernel stores in an event queue's doorbell.
    EqDoorbell[0x20] {
        EQ: u8 = 0x0,
        CONSUMED: u32 = 0x8 / 24,
    }
}
