//! The UMR WQEs that bind and invalidate a type 2 memory window.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::types::QpNumber;

bitflags::bitflags! {
    /// What the peer may do through a window.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct WindowRights: u8 {
        const READ = 0x10;
        const WRITE = 0x20;
    }
}

/// It follows the control segment, and says which fields of the key change.
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct UmrControl {
    flags: u8,
    reserved: [u8; 3],
    /// The size of the list of memory that follows the key context.
    list_ds: U16,
    list_offset: U16,
    mask: U64,
    more_reserved: [u8; 32],
}

impl UmrControl {
    const ONLY_IF_OF_THIS_QP: u8 = 0x08;
    const HAS_LIST_OFFSET: u8 = 0x10;
    const ONLY_IF_FREE: u8 = 0x20;
    const LIST_IS_INLINE: u8 = 0x80;

    const LEN: u64 = 1;
    const START: u64 = 1 << 6;
    const TAG: u64 = 1 << 13;
    const QP: u64 = 1 << 14;
    const RIGHTS: u64 = 0xf << 18;
    const FREE: u64 = 1 << 29;

    /// A list has one data segment, and is padded to a whole WQEBB.
    pub(crate) const LIST_DS: u32 = 4;

    #[inline]
    fn new(condition: u8, list_ds: u32, mask: u64) -> Self {
        Self {
            flags: Self::LIST_IS_INLINE | Self::HAS_LIST_OFFSET | condition,
            list_ds: (list_ds as u16).into(),
            mask: (Self::FREE | Self::TAG | Self::QP | mask).into(),
            ..Self::new_zeroed()
        }
    }

    #[inline]
    pub(crate) fn bind() -> Self {
        let mask = Self::START | Self::LEN | Self::RIGHTS;
        Self::new(Self::ONLY_IF_FREE, Self::LIST_DS, mask)
    }

    #[inline]
    pub(crate) fn invalidate() -> Self {
        Self::new(Self::ONLY_IF_OF_THIS_QP, 0, 0)
    }
}

/// The first half of a key's new context. The second has no field that these requests change.
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct KeyContext {
    status: u8,
    reserved: u8,
    rights: u8,
    more_reserved: u8,
    qp_and_tag: U32,
    flags_and_domain: [u8; 8],
    start: U64,
    len: U64,
}

impl KeyContext {
    /// Of both halves.
    pub(crate) const DS: u32 = 4;

    #[inline]
    pub(crate) fn bound(qp: QpNumber, tag: u8, rights: WindowRights, start: u64, len: u32) -> Self {
        Self {
            rights: rights.bits(),
            qp_and_tag: (qp.get() << 8 | u32::from(tag)).into(),
            start: start.into(),
            len: u64::from(len).into(),
            ..Self::new_zeroed()
        }
    }

    /// Free, of no QP, and with the tag zero.
    #[inline]
    pub(crate) fn free() -> Self {
        Self {
            status: 0x40,
            qp_and_tag: 0xffff_ff00.into(),
            ..Self::new_zeroed()
        }
    }
}
