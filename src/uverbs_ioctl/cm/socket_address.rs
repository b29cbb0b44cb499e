//! Socket addresses as the connection manager's commands hold them.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, IntoBytes, transmute};

use crate::uverbs_ioctl::abi::cm::SocketAddress;

/// A `sockaddr_in6`. A `sockaddr_in` has its address where this has its flow label.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Raw {
    family: u16,
    port: U16,
    ipv4_or_flow: U32,
    ipv6: [u8; 16],
    scope: u32,
}

pub(super) fn encode(address: SocketAddr) -> SocketAddress {
    let port = address.port().into();
    transmute!(match address {
        SocketAddr::V4(v4) => Raw {
            family: libc::AF_INET as u16,
            port,
            ipv4_or_flow: v4.ip().to_bits().into(),
            ..Raw::new_zeroed()
        },
        SocketAddr::V6(v6) => Raw {
            family: libc::AF_INET6 as u16,
            port,
            ipv4_or_flow: v6.flowinfo().into(),
            ipv6: v6.ip().octets(),
            scope: v6.scope_id(),
        },
    })
}

/// The length of the C struct for `address`.
pub(super) fn size(address: SocketAddr) -> u16 {
    match address {
        SocketAddr::V4(_) => size_of::<libc::sockaddr_in>() as u16,
        SocketAddr::V6(_) => size_of::<libc::sockaddr_in6>() as u16,
    }
}

/// `None` for a family that is not IP.
pub(super) fn decode(bytes: &SocketAddress) -> Option<SocketAddr> {
    let raw: Raw = transmute!(*bytes);
    let (port, word) = (raw.port.get(), raw.ipv4_or_flow.get());
    match i32::from(raw.family) {
        libc::AF_INET => Some((Ipv4Addr::from_bits(word), port).into()),
        libc::AF_INET6 => {
            Some(SocketAddrV6::new(Ipv6Addr::from(raw.ipv6), port, word, raw.scope).into())
        }
        _ => None,
    }
}
