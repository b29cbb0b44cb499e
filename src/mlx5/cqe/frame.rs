//! What a CQE says of a received Ethernet frame.

use zerocopy::big_endian::U32;

use super::PacketFields;
use crate::types::QpNumber;

/// What a frame's CQE does not say of its QP. It has a flow tag, or after an error the number of
/// the receive queue, in the place of the QP's number.
#[derive(Clone, Copy)]
pub(crate) struct RawQp {
    pub(crate) number: U32,
    pub(crate) checks_checksums: bool,
}

impl RawQp {
    pub(crate) fn new(number: QpNumber, checks_checksums: bool) -> Self {
        let number = number.get().into();
        Self {
            number,
            checks_checksums,
        }
    }
}

/// What the card made of one checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Checksum {
    /// It is right, or the sender left it out where the protocol allows that.
    Good,
    /// It is wrong. The card delivers such a frame all the same.
    Bad,
    /// The frame has no such header, or the card does not check.
    Unchecked,
}

/// The control information of an 802.1Q tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VlanTag(u16);

impl VlanTag {
    /// The 12-bit VLAN id.
    #[inline]
    pub const fn id(self) -> u16 {
        self.0 & 0xfff
    }

    /// The priority code point, from 0 to 7.
    #[inline]
    pub const fn priority(self) -> u8 {
        (self.0 >> 13) as u8
    }

    /// The drop-eligible indicator.
    #[inline]
    pub const fn drop_eligible(self) -> bool {
        self.0 & 0x1000 != 0
    }
}

/// What the card found in a received frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct FrameInfo {
    /// The IP header's checksum. IPv6 has none, so it is good there if the header is sound.
    pub ip_checksum: Checksum,
    /// The UDP or TCP checksum.
    pub transport_checksum: Checksum,
    /// The tag that [`QpFlags::STRIP_VLAN`](crate::QpFlags::STRIP_VLAN) took out of the frame.
    pub stripped_vlan: Option<VlanTag>,
}

impl FrameInfo {
    /// Whether this is UDP or TCP, and the card has found both of its checksums good.
    #[inline]
    pub fn is_verified(&self) -> bool {
        (self.ip_checksum, self.transport_checksum) == (Checksum::Good, Checksum::Good)
    }
}

const IP_IS_GOOD: u8 = 0x02;
const TRANSPORT_IS_GOOD: u8 = 0x04;
const IP_TYPE: u8 = 0x0c;
const TRANSPORT_TYPE: u8 = 0x70;

impl PacketFields {
    #[inline]
    pub(crate) fn has_good_checksums(self) -> bool {
        !self.verdicts & (IP_IS_GOOD | TRANSPORT_IS_GOOD) == 0
    }

    /// As [`FrameInfo::is_verified`], on a card that checks.
    #[inline]
    pub(crate) fn is_verified(self) -> bool {
        let has = |header| self.header_types & header != 0;
        self.has_good_checksums() && has(IP_TYPE) && has(TRANSPORT_TYPE)
    }

    #[inline]
    pub(crate) fn frame(self, is_checked: bool) -> FrameInfo {
        const VLAN_STRIPPED: u8 = 0x01;
        let (verdicts, headers) = (self.verdicts, self.header_types);
        let checksum = |header, is_good| {
            if headers & header == 0 || !is_checked {
                Checksum::Unchecked
            } else if verdicts & is_good != 0 {
                Checksum::Good
            } else {
                Checksum::Bad
            }
        };
        FrameInfo {
            ip_checksum: checksum(IP_TYPE, IP_IS_GOOD),
            transport_checksum: checksum(TRANSPORT_TYPE, TRANSPORT_IS_GOOD),
            stripped_vlan: (headers & VLAN_STRIPPED != 0).then(|| VlanTag(self.vlan.get())),
        }
    }
}
