//! Finding the UDP datagram in a frame.

use std::net::{IpAddr, SocketAddr};

use zerocopy::big_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::LineId;
use super::table::Key;
use crate::types::refusal::unlikely;
use crate::verbs::Timestamp;

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const CUSTOMER_VLAN: u16 = 0x8100;
const SERVICE_VLAN: u16 = 0x88a8;
/// The first byte of an IPv4 header that has no options.
const WITHOUT_OPTIONS: u8 = 0x45;
const UDP: u8 = 17;
const IPV6_FRAGMENT: u8 = 44;

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct EthernetHeader {
    _addresses: [u8; 12],
    ether_type: U16,
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct VlanHeader {
    control: U16,
    ether_type: U16,
}

#[derive(Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Ipv4Header {
    version_and_words: u8,
    _service_length_and_id: [u8; 5],
    flags_and_offset: U16,
    _time_to_live: u8,
    protocol: u8,
    _checksum: U16,
    source: [u8; 4],
    destination: [u8; 4],
}

#[derive(Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Ipv6Header {
    _flow_and_length: [u8; 6],
    next_header: u8,
    _hop_limit: u8,
    source: [u8; 16],
    destination: [u8; 16],
}

#[derive(Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct UdpHeader {
    source_port: U16,
    destination_port: U16,
    len: U16,
    _checksum: U16,
}

/// Those of the commonest frame: no VLAN tag, and IPv4 with no options.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct PlainHeaders {
    link: EthernetHeader,
    ip: Ipv4Header,
    _udp: UdpHeader,
}

/// Why a frame is not delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Discard {
    BadChecksum,
    Fragment,
    OtherVlan,
    Malformed,
    Unsubscribed,
}

/// The VLAN that a line takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Vlan {
    /// Zero is for untagged frames, and those whose tag only gives a priority.
    pub(super) id: u16,
    mask: u16,
}

impl Vlan {
    pub(super) const ANY: Self = Self { id: 0, mask: 0 };

    pub(super) fn only(id: u16) -> Self {
        Self { id, mask: 0xfff }
    }

    /// An untagged frame's `control` is zero.
    #[inline(always)]
    fn takes(&self, control: u16) -> bool {
        control & self.mask == self.id
    }
}

#[derive(Clone, Copy, Debug)]
enum IpHeader<'a> {
    V4(&'a Ipv4Header),
    V6(&'a Ipv6Header),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Datagram<'a> {
    ip: IpHeader<'a>,
    udp: &'a UdpHeader,
    payload: &'a [u8],
}

#[inline(always)]
fn take<T: FromBytes + Immutable + KnownLayout>(bytes: &[u8]) -> Result<(&T, &[u8]), Discard> {
    T::ref_from_prefix(bytes).map_err(|_| unlikely(Discard::Malformed))
}

impl<'a> Datagram<'a> {
    /// `then` is compiled into each kind of frame, where most of an address's tests fold away.
    #[inline(always)]
    pub(super) fn parse<T>(
        frame: &'a [u8],
        vlan: &Vlan,
        then: impl Fn(Self) -> Result<T, Discard>,
    ) -> Result<T, Discard> {
        // One test of the length serves all three headers of the commonest frame.
        if let Ok((PlainHeaders { link, ip, .. }, _)) = take(frame)
            && link.ether_type.get() == IPV4
            && ip.version_and_words == WITHOUT_OPTIONS
            && vlan.takes(0)
        {
            return then(Self::parse_ipv4(&frame[size_of::<EthernetHeader>()..])?);
        }
        let (link, mut rest) = take::<EthernetHeader>(unlikely(frame))?;
        let (mut ether_type, mut control) = (link.ether_type.get(), 0);
        if ether_type == CUSTOMER_VLAN {
            let tag: &VlanHeader;
            (tag, rest) = take(rest)?;
            (ether_type, control) = (tag.ether_type.get(), tag.control.get());
        }
        if !vlan.takes(control) {
            return Err(unlikely(Discard::OtherVlan));
        }
        match ether_type {
            IPV4 => then(Self::parse_ipv4(rest)?),
            IPV6 => then(Self::parse_ipv6(rest)?),
            CUSTOMER_VLAN | SERVICE_VLAN => Err(unlikely(Discard::OtherVlan)),
            _ => Err(unlikely(Discard::Malformed)),
        }
    }

    #[inline(always)]
    fn parse_ipv4(packet: &'a [u8]) -> Result<Self, Discard> {
        const MORE_FRAGMENTS_AND_OFFSET: U16 = U16::new(0x3fff);
        let (ip, mut rest) = take::<Ipv4Header>(packet)?;
        if ip.flags_and_offset & MORE_FRAGMENTS_AND_OFFSET != U16::ZERO {
            return Err(unlikely(Discard::Fragment));
        }
        if ip.version_and_words != WITHOUT_OPTIONS {
            let words = unlikely(ip.version_and_words).wrapping_sub(WITHOUT_OPTIONS);
            let past_options = rest.get(4 * usize::from(words)..).filter(|_| words <= 10);
            rest = past_options.ok_or(Discard::Malformed)?;
        }
        Self::parse_udp(ip.protocol, IpHeader::V4(ip), rest)
    }

    #[inline(always)]
    fn parse_ipv6(packet: &'a [u8]) -> Result<Self, Discard> {
        let (ip, rest) = take::<Ipv6Header>(packet)?;
        if ip.next_header == IPV6_FRAGMENT {
            return Err(unlikely(Discard::Fragment));
        }
        Self::parse_udp(ip.next_header, IpHeader::V6(ip), rest)
    }

    #[inline(always)]
    fn parse_udp(protocol: u8, ip: IpHeader<'a>, bytes: &'a [u8]) -> Result<Self, Discard> {
        let (udp, rest) = take::<UdpHeader>(bytes)?;
        // The length leaves out the padding of a short frame.
        let len = usize::from(udp.len.get()).wrapping_sub(size_of::<UdpHeader>());
        let (Some(payload), UDP) = (rest.get(..len), protocol) else {
            return Err(unlikely(Discard::Malformed));
        };
        Ok(Self { ip, udp, payload })
    }

    #[inline(always)]
    pub(super) fn to(&self) -> Key {
        match self.ip {
            IpHeader::V4(ip) => Key::ipv4(ip.destination, self.udp.destination_port),
            IpHeader::V6(ip) => Key::ipv6(ip.destination, self.udp.destination_port),
        }
    }

    #[inline]
    pub(super) fn source(&self) -> IpAddr {
        match self.ip {
            IpHeader::V4(ip) => ip.source.into(),
            IpHeader::V6(ip) => ip.source.into(),
        }
    }
}

/// A datagram of a [`Feed`](super::Feed), lent where the card put it.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    pub(super) datagram: Datagram<'a>,
    pub(super) frame: &'a [u8],
    pub(super) tag: u64,
    pub(super) line: LineId,
    /// In the CQE, so that it is read only if it is wanted.
    pub(super) stamp: &'a U64,
    pub(super) is_verified: bool,
}

impl<'a> Packet<'a> {
    /// What follows the UDP header.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        self.datagram.payload
    }

    /// The tag that its subscription was given.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The line that it came by.
    #[inline]
    pub fn line(&self) -> LineId {
        self.line
    }

    /// The sender's address and port.
    #[inline]
    pub fn source(&self) -> SocketAddr {
        SocketAddr::new(self.datagram.source(), self.datagram.udp.source_port.get())
    }

    /// When it arrived, by the clock of its line's card.
    #[inline]
    pub fn timestamp(&self) -> Timestamp {
        Timestamp::from_ticks(self.stamp.get())
    }

    /// The whole frame, from its destination MAC address on.
    #[inline]
    pub fn frame(&self) -> &'a [u8] {
        self.frame
    }

    /// Whether the card found its checksums good. That is always so, unless the feed has
    /// [`keep_bad_checksums`](field@super::FeedOptions::keep_bad_checksums).
    #[inline]
    pub fn is_verified(&self) -> bool {
        self.is_verified
    }
}

#[cfg(test)]
mod tests {
    use etherparse::{PacketBuilder, SlicedPacket, TransportSlice, VlanId};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_frame_is_read_as_etherparse_reads_it(
            is_ipv4: bool,
            len in 0..40usize,
            damage in prop::collection::vec((12..66usize, any::<u8>()), 0..3),
            kept in 0..400usize,
        ) {
            let link = PacketBuilder::ethernet2([2; 6], [1; 6]).single_vlan(VlanId::try_new(7).unwrap());
            let ip = if is_ipv4 { link.ipv4([9; 4], [233; 4], 1) } else { link.ipv6([9; 16], [255; 16], 1) };
            let mut frame = Vec::new();
            ip.udp(1, 2).write(&mut frame, &vec![5; len]).unwrap();
            let is_whole = damage.is_empty() && kept >= frame.len();
            for (at, byte) in damage {
                if let Some(target) = frame.get_mut(at) {
                    *target = byte;
                }
            }
            frame.truncate(kept);
            let ours = Datagram::parse(&frame, &Vlan::ANY, Ok);
            prop_assert!(ours.is_ok() || !is_whole);
            let theirs = SlicedPacket::from_ethernet(&frame).ok().and_then(|it| it.transport);
            if let (Ok(ours), Some(TransportSlice::Udp(theirs))) = (ours, theirs) {
                prop_assert_eq!(ours.payload, theirs.payload());
                prop_assert_eq!(ours.udp.destination_port.get(), theirs.destination_port());
            }
        }
    }
}
