//! Management datagrams, as far as the subnet administrator needs them.

layouts! {
    /// A whole datagram. The record fields apply to the subnet administration class.
    Mad[0x800] {
        CLASS: u8 = 0x8,
        IS_RESPONSE: bool = 0x18,
        METHOD: u8 = 0x19 / 7,
        STATUS: u16 = 0x20,
        ATTRIBUTE: u16 = 0x80,
        PATH: PathRecord = 0x1c0,
        MEMBER: MemberRecord = 0x1c0,
    }

    PathRecord[0x200] {
        DESTINATION_GID: [u8; 16] = 0x40,
        SOURCE_GID: [u8; 16] = 0xc0,
        DESTINATION_LID: u16 = 0x140,
        SOURCE_LID: u16 = 0x150,
        REVERSIBLE: bool = 0x188,
        PKEY: u16 = 0x190,
        MTU: Selected = 0x1b0,
        RATE: Selected = 0x1b8,
        PACKET_LIFE: Selected = 0x1c0,
    }

    /// A port's membership of a multicast group.
    MemberRecord[0x1a0] {
        GROUP: [u8; 16] = 0x0,
        QKEY: u32 = 0x100,
        LID: u16 = 0x120,
        MTU: Selected = 0x130,
        PKEY: u16 = 0x140,
        RATE: Selected = 0x150,
        PACKET_LIFE: Selected = 0x158,
    }

    /// A value, and whether it is meant as a bound or exactly.
    Selected[0x8] {
        SELECTOR: u8 = 0x0 / 2,
        VALUE: u8 = 0x2 / 6,
    }
}
