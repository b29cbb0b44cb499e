//! The UMR WQEs that bind and invalidate a memory window.

use std::mem::offset_of;

use zerocopy::big_endian::{U16, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes, transmute};

use super::QpField;

bitflags::bitflags! {
    /// What the peer may do through a window.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct WindowRights: u8 {
        const READ = 0x10;
        const WRITE = 0x20;
    }
}

/// Where a bound window opens.
#[derive(Clone, Copy)]
pub(crate) enum Scope {
    /// On every QP of its protection domain: a type 1 window.
    Domain,
    /// On the QP that bound it: a type 2 window.
    QueuePair,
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
            mask: (Self::FREE | Self::TAG | mask).into(),
            ..Self::new_zeroed()
        }
    }

    #[inline]
    pub(crate) fn bind(scope: Scope) -> Self {
        let mask = Self::START | Self::LEN | Self::RIGHTS;
        match scope {
            Scope::Domain => Self::new(0, Self::LIST_DS, mask),
            Scope::QueuePair => Self::new(Self::ONLY_IF_FREE, Self::LIST_DS, mask | Self::QP),
        }
    }

    #[inline]
    pub(crate) fn invalidate(scope: Scope) -> Self {
        match scope {
            Scope::Domain => Self::new(0, 0, 0),
            Scope::QueuePair => Self::new(Self::ONLY_IF_OF_THIS_QP, 0, Self::QP),
        }
    }
}

/// The first half of a key's new context. The second has no field that these requests change.
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct KeyContext {
    /// A [`KeyOwner`].
    owner: u64,
    flags_and_domain: [u8; 8],
    start: U64,
    len: U64,
}

#[derive(FromZeros, IntoBytes)]
#[repr(C)]
struct KeyOwner {
    status: u8,
    reserved: u8,
    rights: u8,
    more_reserved: u8,
    /// It lies where a control segment has it, so a [`QpField`] fills it.
    qp_number: [u8; 3],
    tag: u8,
}

impl KeyOwner {
    #[inline]
    fn on(self, qp: QpField) -> u64 {
        const { assert!(offset_of!(Self, qp_number) == QpField::OFFSET) };
        qp.with(transmute!(self))
    }
}

impl KeyContext {
    /// Of both halves.
    pub(crate) const DS: u32 = 4;

    #[inline]
    pub(crate) fn bound(qp: QpField, tag: u8, rights: WindowRights, start: u64, len: u32) -> Self {
        let owner = KeyOwner {
            rights: rights.bits(),
            tag,
            ..KeyOwner::new_zeroed()
        };
        Self {
            owner: owner.on(qp),
            start: start.into(),
            len: u64::from(len).into(),
            ..Self::new_zeroed()
        }
    }

    /// Free, and of no QP.
    #[inline]
    pub(crate) fn free(tag: u8) -> Self {
        let owner = KeyOwner {
            status: 0x40,
            tag,
            ..KeyOwner::new_zeroed()
        };
        Self {
            owner: owner.on(QpField::none()),
            ..Self::new_zeroed()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The figures are those of libmlx5's `set_umr_control_seg`.
    #[test]
    fn a_type_1_window_is_bound_and_unbound_with_no_condition_and_no_qp() {
        let fields = |umr: UmrControl| (umr.flags, umr.list_ds.get(), umr.mask.get());
        assert_eq!(
            fields(UmrControl::bind(Scope::Domain)),
            (0x90, 4, 0x203c_2041)
        );
        assert_eq!(
            fields(UmrControl::invalidate(Scope::Domain)),
            (0x90, 0, 0x2000_2000)
        );
    }
}
