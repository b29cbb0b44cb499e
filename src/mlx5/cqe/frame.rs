//! What a CQE says of a received Ethernet frame.

use super::Cqe;
use crate::types::QpNumber;

/// What the poll knows of a completion that its CQE does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Remark(u32);

impl Remark {
    pub(crate) const NONE: Self = Self(0);
    /// The request had no CQE, and came back with a later one's.
    pub(crate) const UNSIGNALLED: Self = Self(1 << 29);
    const CHECKED: u32 = 1 << 30;
    const FRAME: u32 = 1 << 31;

    /// For the receives of a raw packet QP. Their CQEs hold a flow tag, or after an error the
    /// number of the receive queue, in the place of the QP's number.
    pub(crate) fn frames_of(number: QpNumber, card_checks: bool) -> Self {
        Self(number.get() | Self::FRAME | if card_checks { Self::CHECKED } else { 0 })
    }

    #[inline(always)]
    pub(crate) fn raw_queue_pair(self) -> Option<QpNumber> {
        (self.0 & Self::FRAME != 0).then(|| QpNumber::new(self.0 & 0xff_ffff))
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
    #[inline(always)]
    pub fn is_verified(&self) -> bool {
        (self.ip_checksum, self.transport_checksum) == (Checksum::Good, Checksum::Good)
    }
}

impl Cqe {
    #[inline(always)]
    pub(crate) fn frame(&self, remark: Remark) -> FrameInfo {
        const IP_IS_GOOD: u8 = 0x02;
        const TRANSPORT_IS_GOOD: u8 = 0x04;
        const VLAN_STRIPPED: u8 = 0x01;
        const IP_TYPE: u8 = 0x0c;
        const TRANSPORT_TYPE: u8 = 0x70;
        let [.., verdicts, headers, vlan_high, vlan_low] = self.head[3].to_ne_bytes();
        let checksum = |header, is_good| {
            if headers & header == 0 || remark.0 & Remark::CHECKED == 0 {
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
            stripped_vlan: (headers & VLAN_STRIPPED != 0)
                .then(|| VlanTag(u16::from_be_bytes([vlan_high, vlan_low]))),
        }
    }
}
