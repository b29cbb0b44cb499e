//! The parts of NVMe over Fabrics that the two examples speak. Every field is little-endian.

// Each example uses its own half.
#![allow(dead_code)]

use std::fmt;

use mlx5_direct::{RemoteKey, RemoteSlice};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

pub const DEFAULT_SUBSYSTEM: &str = "nqn.2014-08.org.example:mlx5-direct";
/// The unit of transfer limits, and the size of an Identify answer.
pub const PAGE: usize = 4096;
pub const ADMIN_QUEUE: u16 = 0;
pub const ADMIN_DEPTH: u16 = 32;
/// In a Connect on the admin queue, it asks for a new controller.
pub const ANY_CONTROLLER: u16 = 0xffff;

pub mod opcode {
    pub const FABRICS: u8 = 0x7f;

    pub const GET_LOG_PAGE: u8 = 0x02;
    pub const IDENTIFY: u8 = 0x06;
    pub const ABORT: u8 = 0x08;
    pub const SET_FEATURES: u8 = 0x09;
    pub const ASYNC_EVENT: u8 = 0x0c;
    pub const KEEP_ALIVE: u8 = 0x18;

    pub const FLUSH: u8 = 0x00;
    pub const WRITE: u8 = 0x01;
    pub const READ: u8 = 0x02;
}

/// The kinds of fabrics command.
pub mod fabrics {
    pub const SET_PROPERTY: u8 = 0;
    pub const CONNECT: u8 = 1;
    pub const GET_PROPERTY: u8 = 4;
}

/// A controller's registers, and their bits.
pub mod property {
    pub const CAPABILITIES: u32 = 0x00;
    pub const VERSION: u32 = 0x08;
    pub const CONFIGURATION: u32 = 0x14;
    pub const STATUS: u32 = 0x1c;

    pub const ENABLE: u32 = 1;
    pub const SHUTDOWN: u32 = 3 << 14;
    /// Commands of 64 bytes, and responses of 16.
    pub const ENTRY_SIZES: u32 = 6 << 16 | 4 << 20;
    pub const READY: u32 = 1;
    pub const SHUTDOWN_COMPLETE: u32 = 2 << 2;
}

pub mod identify {
    pub const NAMESPACE: u32 = 0;
    pub const CONTROLLER: u32 = 1;
    pub const ACTIVE_NAMESPACES: u32 = 2;
    pub const NAMESPACE_IDS: u32 = 3;
}

pub mod feature {
    pub const QUEUE_COUNT: u32 = 0x07;
    pub const ASYNC_EVENTS: u32 = 0x0b;
    pub const KEEP_ALIVE: u32 = 0x0f;
}

/// A command's status code and its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u16);

impl Status {
    pub const INVALID_OPCODE: Self = Self(0x01);
    pub const INVALID_FIELD: Self = Self(0x02);
    pub const INVALID_NAMESPACE: Self = Self(0x0b);
    pub const OUT_OF_SEQUENCE: Self = Self(0x0c);
    pub const WRONG_DATA_LENGTH: Self = Self(0x0f);
    pub const WRONG_DESCRIPTOR_TYPE: Self = Self(0x11);
    pub const WRONG_DATA_OFFSET: Self = Self(0x16);
    pub const BLOCK_OUT_OF_RANGE: Self = Self(0x80);
    pub const TOO_MANY_EVENT_REQUESTS: Self = Self(0x105);
    pub const INVALID_LOG_PAGE: Self = Self(0x109);
    pub const CONNECT_FORMAT: Self = Self(0x180);
    pub const CONTROLLER_BUSY: Self = Self(0x181);
    pub const CONNECT_PARAMETERS: Self = Self(0x182);
    pub const WRITE_FAULT: Self = Self(0x280);
    pub const READ_ERROR: Self = Self(0x281);

    const DO_NOT_RETRY: u16 = 0x4000;
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NVMe status {:#x}", self.0)
    }
}

impl std::error::Error for Status {}

/// Declares structures that can be read from and written to any bytes.
macro_rules! wire {
    ($($(#[$doc:meta])* $name:ident ($size:literal) { $($(#[$about:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C)]
        pub struct $name {
            $($(#[$about])* pub $field: $type,)*
        }
        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

wire! {
    /// The private data of a connection request. Each connection is one queue.
    QueueRequest(32) {
        format: U16,
        queue: U16,
        receive_depth: U16,
        send_depth_less_one: U16,
        controller: U16,
        reserved: [u8; 22],
    }

    /// Where a command's data is.
    Descriptor(16) {
        /// An address, or an offset into the data that follows the command.
        address: U64,
        /// With a key the length has three bytes, and without one four.
        len_and_key: [u8; 7],
        kind: u8,
    }

    Command(64) {
        opcode: u8,
        flags: u8,
        id: U16,
        /// A fabrics command has its kind here.
        namespace: U32,
        reserved: [u8; 16],
        data: Descriptor,
        /// Command dwords 10 to 15.
        words: [U32; 6],
    }

    Response(16) {
        result: U64,
        queue_head: U16,
        queue: U16,
        id: U16,
        status_and_phase: U16,
    }

    ConnectData(1024) {
        host_id: [u8; 16],
        controller: U16,
        reserved: [u8; 238],
        subsystem: [u8; 256],
        host: [u8; 256],
        reserved_at_end: [u8; 256],
    }

    /// Field names are the specification's.
    ControllerIdentity(4096) {
        vendor: [u8; 4],
        sn: [u8; 20],
        mn: [u8; 40],
        fr: [u8; 8],
        rab_and_ieee: [u8; 4],
        cmic: u8,
        mdts: u8,
        cntlid: U16,
        ver: U32,
        bytes_84_to_320: [u8; 236],
        kas: U16,
        bytes_322_to_512: [u8; 190],
        sqes: u8,
        cqes: u8,
        maxcmd: U16,
        nn: U32,
        bytes_520_to_525: [u8; 5],
        vwc: u8,
        bytes_526_to_536: [u8; 10],
        sgls: U32,
        bytes_540_to_768: [u8; 228],
        subnqn: [u8; 256],
        bytes_1024_to_1792: [u8; 768],
        ioccsz: U32,
        iorcsz: U32,
        icdoff_and_ctrattr: [u8; 3],
        msdbd: u8,
        rest: [u8; 2292],
    }

    BlockFormat(4) {
        metadata_bytes: U16,
        log_block_size: u8,
        performance: u8,
    }

    /// Field names are the specification's.
    NamespaceIdentity(4096) {
        nsze: U64,
        ncap: U64,
        nuse: U64,
        nsfeat_and_nlbaf: [u8; 2],
        flbas: u8,
        protection: [u8; 3],
        nmic: u8,
        bytes_31_to_128: [u8; 97],
        lbaf: [BlockFormat; 16],
        rest: [u8; 3904],
    }
}

/// What a [`Descriptor`] says.
#[derive(Clone, Copy)]
pub enum Data {
    /// In the host's memory. With `invalidate`, the response should end the key.
    Keyed {
        slice: RemoteSlice,
        invalidate: bool,
    },
    /// In the command's own message.
    InCapsule { offset: u64, len: u32 },
}

impl Descriptor {
    pub const IN_CAPSULE: u8 = 0x01;
    pub const KEYED: u8 = 0x40;
    pub const KEYED_WITH_INVALIDATE: u8 = 0x4f;

    /// `slice` is shorter than 16 MiB.
    pub fn keyed(slice: RemoteSlice, kind: u8) -> Self {
        let [len_and_key @ .., _] =
            (slice.len() | u64::from(slice.key().get()) << 24).to_le_bytes();
        Self {
            address: slice.address().into(),
            len_and_key,
            kind,
        }
    }

    pub fn decode(&self) -> Result<Data, Status> {
        let [a, b, c, key @ ..] = self.len_and_key;
        match self.kind {
            Self::IN_CAPSULE => Ok(Data::InCapsule {
                offset: self.address.get(),
                len: u32::from_le_bytes([a, b, c, key[0]]),
            }),
            Self::KEYED | Self::KEYED_WITH_INVALIDATE => Ok(Data::Keyed {
                slice: RemoteSlice::new(
                    self.address.get(),
                    u32::from_le_bytes([a, b, c, 0]).into(),
                    RemoteKey::new(u32::from_le_bytes(key)),
                ),
                invalidate: self.kind == Self::KEYED_WITH_INVALIDATE,
            }),
            _ => Err(Status::WRONG_DESCRIPTOR_TYPE),
        }
    }
}

impl Command {
    /// The only flags that fabrics allow: the data is given by a descriptor.
    pub const FLAGS: u8 = 0x40;
    /// In dword 12 of a write: it is on the disk before its response.
    pub const FORCE_UNIT_ACCESS: u32 = 1 << 30;

    /// A command with no data, and with `words` from dword 10 on.
    pub fn new(opcode: u8, namespace: u32, words: &[u32]) -> Self {
        let mut command = Self::new_zeroed();
        (command.opcode, command.flags) = (opcode, Self::FLAGS);
        command.namespace = namespace.into();
        command.data.kind = Descriptor::KEYED;
        for (word, &value) in command.words.iter_mut().zip(words) {
            word.set(value);
        }
        command
    }

    pub fn fabrics(kind: u8, words: &[u32]) -> Self {
        Self::new(opcode::FABRICS, kind.into(), words)
    }

    /// A read or a write of at least one block.
    pub fn transfer(opcode: u8, namespace: u32, first_block: u64, blocks: u32) -> Self {
        let (low, high) = (first_block as u32, (first_block >> 32) as u32);
        Self::new(opcode, namespace, &[low, high, blocks - 1])
    }

    /// Command dword `number`, from 10 to 15.
    pub fn word(&self, number: usize) -> u32 {
        self.words[number - 10].get()
    }

    pub fn fabrics_kind(&self) -> Option<u8> {
        (self.opcode == opcode::FABRICS).then_some(self.namespace.get() as u8)
    }
}

impl Response {
    pub fn set_outcome(&mut self, outcome: Result<u64, Status>) {
        match outcome {
            Ok(result) => self.result.set(result),
            Err(status) => (self.status_and_phase).set((status.0 | Status::DO_NOT_RETRY) << 1),
        }
    }

    pub fn outcome(&self) -> Result<u64, Status> {
        match self.status_and_phase.get() >> 1 & 0x7ff {
            0 => Ok(self.result.get()),
            status => Err(Status(status)),
        }
    }
}

/// `text`, cut or padded to a field's size.
pub fn padded<const SIZE: usize>(text: &str, padding: u8) -> [u8; SIZE] {
    std::array::from_fn(|at| *text.as_bytes().get(at).unwrap_or(&padding))
}

/// Checks an NVMe qualified name from the command line.
pub fn qualified_name(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        name if name.starts_with("nqn.") && name.len() <= 223 => Ok(name.to_owned()),
        _ => Err("a name starts with `nqn.` and has at most 223 bytes"),
    }
}
