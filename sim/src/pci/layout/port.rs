//! The port: its contexts, addresses, registers and counters.

layouts! {
    /// Followed by the register.
    AccessRegisterIn[0x80] {
        REGISTER: u16 = 0x50,
    }

    /// PTYS.
    SpeedRegister[0x200] {
        ETHERNET_CAPABLE: u32 = 0x60,
        WIDTH_CAPABLE: u16 = 0x80,
        SPEED_CAPABLE: u16 = 0x90,
        ETHERNET_ALLOWED: u32 = 0xc0,
        ETHERNET_ACTIVE: u32 = 0x120,
        WIDTH_ACTIVE: u16 = 0x140,
        SPEED_ACTIVE: u16 = 0x150,
    }

    /// PMTU.
    MtuRegister[0x80] {
        MAX: u16 = 0x20,
        WANTED: u16 = 0x40,
        ACTIVE: u16 = 0x60,
    }

    /// PVLC.
    LaneRegister[0x80] {
        CAPABLE: u8 = 0x3c / 4,
    }

    /// PAOS.
    StatusRegister[0x80] {
        WANTED: u8 = 0x14 / 4,
        ACTIVE: u8 = 0x1c / 4,
    }

    NodeDescriptionRegister[0x200] {
        TEXT: [u8; 64] = 0x0,
    }

    /// An InfiniBand port, in the answer to a query and in the command that modifies it.
    HcaVport[0x1080] {
        PHYSICAL_STATE: u8 = 0x190 / 4,
        PORT_STATE: u8 = 0x198 / 4,
        VPORT_STATE: u8 = 0x19c / 4,
        SYSTEM_IMAGE_GUID: u64 = 0x1c0,
        PORT_GUID: u64 = 0x200,
        NODE_GUID: u64 = 0x240,
        CAPABILITIES: u32 = 0x280,
        CAPABILITIES_SELECT: u32 = 0x2a0,
        LID: u16 = 0x380,
        SUBNET_TIMEOUT: u8 = 0x39b / 5,
        SM_LID: u16 = 0x3a0,
    }

    /// Asks for an entry of the GID or P_Key table.
    QueryTableIn[0x80] {
        INDEX: u16 = 0x70,
    }

    QueryGidOut[0x100] {
        COUNT: u16 = 0x60,
        GID: [u8; 16] = 0x80,
    }

    QueryPkeyOut[0xa0] {
        PKEY: u16 = 0x90,
    }

    /// An Ethernet port.
    NicVport[0x800] {
        ROCE_ENABLED: bool = 0x1f,
        MTU: u16 = 0x130,
        SYSTEM_IMAGE_GUID: u64 = 0x140,
        PORT_GUID: u64 = 0x180,
        NODE_GUID: u64 = 0x1c0,
        MAC: [u8; 6] = 0x7b0,
    }

    ModifyNicVportIn[0x1000] {
        SET_MTU: bool = 0x79,
        SET_ROCE_ENABLED: bool = 0x7e,
        CONTEXT: NicVport = 0x800,
    }

    QueryVportStateOut[0x80] {
        WANTED_UP: bool = 0x7b,
        UP: bool = 0x7f,
    }

    SetRoceAddressIn[0x180] {
        INDEX: u16 = 0x40,
        GID: [u8; 16] = 0x80,
        HAS_VLAN: bool = 0x103,
        VLAN: u16 = 0x104 / 12,
        MAC: [u8; 6] = 0x110,
        VERSION: u8 = 0x158,
    }

    /// Attaches a QP to a multicast group, or detaches it.
    MulticastIn[0x100] {
        QP: u32 = 0x48 / 24,
        GROUP: [u8; 16] = 0x80,
    }

    QueryQueueCounterIn[0x100] {
        CLEAR: bool = 0xc0,
        SET: u8 = 0xf8,
    }

    QueryQueueCounterOut[0x800] {
        OUT_OF_BUFFER: u32 = 0x180,
    }

    /// Carries a management datagram to firmware, and the answer back.
    MadCommand[0x880] {
        MAD: super::mad::Mad = 0x80,
    }
}
