//! The layout of work queue entries.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use super::cqe::Syndrome;
use super::{Gid, Mac, Mkey, Rule};

/// A send ring's unit, in bytes.
pub(super) const BLOCK: usize = 64;
/// The unit of a WQE's size, in bytes.
pub(super) const SEGMENT: usize = 16;
/// No WQE is longer: its size field has six bits.
pub(super) const MAX_WQE: usize = 1024;

/// The operations of a send queue.
pub(super) mod opcode {
    pub const NOP: u8 = 0x00;
    pub const SEND_INVALIDATE: u8 = 0x01;
    pub const WRITE: u8 = 0x08;
    pub const WRITE_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMMEDIATE: u8 = 0x0b;
    pub const SEGMENTED_SEND: u8 = 0x0e;
    pub const READ: u8 = 0x10;
    pub const COMPARE_SWAP: u8 = 0x11;
    pub const FETCH_ADD: u8 = 0x12;
    pub const UMR: u8 = 0x25;
    pub const TAG_LIST: u8 = 0x28;
    pub const MULTI_PACKET: u8 = 0x29;
}

/// Declares structures that are read from, or written as, bytes at any alignment.
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident: $size:literal { $($(#[$field_doc:meta])* $field:ident: $kind:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(
            Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable,
            zerocopy::KnownLayout, zerocopy::Unaligned,
        )]
        #[repr(C)]
        pub(super) struct $name {
            $($(#[$field_doc])* pub $field: $kind,)*
        }

        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}
pub(super) use layouts;

layouts! {
    /// The start of every send WQE. Its first eight bytes are the doorbell.
    Control: 16 {
        modifier: u8,
        index: U16,
        opcode: u8,
        qp_and_size: U32,
        signature: u8,
        stream: [u8; 2],
        flags: u8,
        /// Immediate data, or the key to invalidate or change.
        immediate: U32,
    }

    /// A pointer to registered memory.
    DataSegment: 16 {
        byte_count: U32,
        key: U32,
        address: U64,
    }

    RemoteSegment: 16 {
        address: U64,
        key: U32,
        reserved: U32,
    }

    AtomicSegment: 16 {
        swap_or_add: U64,
        compare: U64,
    }

    XrcSegment: 16 {
        srq: U32,
        reserved: [u8; 12],
    }

    AddressVector: 48 {
        /// On DC, this and the next word are the access key.
        qkey: U32,
        access_key_low: U32,
        /// Bit 31 says that the vector has its full length.
        destination_qp: U32,
        rate_and_level: u8,
        path_bits: u8,
        /// The LID, or the UDP source port of RoCE v2.
        lid: U16,
        reserved_too: [u8; 4],
        mac: Mac,
        traffic_class: u8,
        hop_limit: u8,
        /// Bit 30 asks for a GRH, bits 20 to 27 index the source GID, and the rest is the flow label.
        route: U32,
        gid: Gid,
    }

    /// Followed at once by the inline headers, or by a VLAN tag to insert.
    EthernetSegment: 14 {
        parser_offsets: [u8; 4],
        checksums: u8,
        parser_flags: u8,
        segment_size: U16,
        metadata: U32,
        inline_size: U16,
    }

    /// The start of a shared receive queue's entry.
    SrqLink: 16 {
        reserved: U16,
        next: U16,
        reserved_too: [u8; 12],
    }
}

impl Control {
    pub const SOLICITED: u8 = 0x02;
    pub const SIGNALLED: u8 = 0x08;
    /// The field that holds the fence mode.
    pub const ANY_FENCE: u8 = 0xe0;

    pub fn qp(&self) -> u32 {
        self.qp_and_size.get() >> 8
    }

    /// The WQE's size in bytes.
    pub fn len(&self) -> usize {
        (self.qp_and_size.get() & 0x3f) as usize * SEGMENT
    }

    pub fn blocks(&self) -> u16 {
        self.len().div_ceil(BLOCK) as u16
    }
}

impl DataSegment {
    /// The key that ends a short scatter list.
    const END: u32 = 0x100;
    /// In the byte count: the data follows in the WQE.
    pub const INLINE: u32 = 1 << 31;

    pub fn key(&self) -> Mkey {
        Mkey(self.key.get())
    }

    pub fn is_end(&self) -> bool {
        self.key.get() == Self::END
    }

    /// The length, where 0 stands for 2 GiB.
    pub fn len(&self) -> u64 {
        match self.byte_count.get() & !Self::INLINE {
            0 => 1 << 31,
            count => count as u64,
        }
    }
}

/// Why a request did not complete well.
pub(super) enum Setback {
    Failed(Syndrome),
    /// The WQE breaks a rule.
    Malformed(Rule, String),
}

impl From<Syndrome> for Setback {
    fn from(syndrome: Syndrome) -> Self {
        Self::Failed(syndrome)
    }
}

/// One element of a gather list.
pub(super) enum Piece<'a> {
    Inline(&'a [u8]),
    Pointer(&'a DataSegment),
}

/// The segments of a WQE that have not been read yet.
#[derive(Clone, Copy)]
pub(super) struct Segments<'a>(pub &'a [u8]);

impl<'a> Segments<'a> {
    fn cut_short(what: &str) -> Setback {
        Setback::Malformed(Rule::WqeSize, format!("it ends inside its {what}"))
    }

    pub fn take<T: FromBytes + Immutable + KnownLayout + Unaligned>(
        &mut self,
        what: &str,
    ) -> Result<&'a T, Setback> {
        match T::ref_from_prefix(self.0) {
            Ok((segment, rest)) => {
                self.0 = rest;
                Ok(segment)
            }
            Err(_) => Err(Self::cut_short(what)),
        }
    }

    /// Takes `len` bytes and the padding up to the next segment.
    pub fn take_bytes(&mut self, len: usize, what: &str) -> Result<&'a [u8], Setback> {
        let Some((bytes, rest)) = self.0.split_at_checked(len) else {
            return Err(Self::cut_short(what));
        };
        // The WQE ends on a segment boundary, so whatever is left over is padding.
        self.0 = rest.split_at(rest.len() % SEGMENT).1;
        Ok(bytes)
    }

    pub fn next_piece(&mut self) -> Result<Option<Piece<'a>>, Setback> {
        let &[a, b, c, d, ref rest @ ..] = self.0 else {
            return Ok(None);
        };
        let count = u32::from_be_bytes([a, b, c, d]);
        if count & DataSegment::INLINE == 0 {
            return Ok(Some(Piece::Pointer(self.take("data segment")?)));
        }
        self.0 = rest;
        Ok(Some(Piece::Inline(self.take_bytes(
            (count & !DataSegment::INLINE) as usize,
            "inline data",
        )?)))
    }

    /// The rest, as a list of places to write to.
    pub fn scatter_list(self) -> Result<&'a [DataSegment], Setback> {
        let list =
            <[DataSegment]>::ref_from_bytes(self.0).map_err(|_| Self::cut_short("data segment"))?;
        if list
            .iter()
            .any(|segment| segment.byte_count.get() & DataSegment::INLINE != 0)
        {
            return Err(Setback::Malformed(
                Rule::Segment,
                "it asks for a result in inline data".into(),
            ));
        }
        Ok(list)
    }
}
