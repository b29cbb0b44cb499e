//! The bytes that peers send. What parses must also print as the very same bytes.

use mlx5_direct::tagged::{PeerAddress, PeerTerms};
use mlx5_direct::{Endpoint, RemoteKey, RemoteSlice, RendezvousHeader, TagHeader};
use proptest::collection::vec;
use proptest::prelude::*;

/// A good message with a few bytes changed, and now and then its length, or else pure noise.
fn damaged(good: &[u8]) -> impl Strategy<Value = Vec<u8>> + use<> {
    let (good, size) = (good.to_vec(), good.len());
    let byte = prop_oneof![Just(0), Just(0xff), any::<u8>()];
    let len = prop_oneof![3 => Just(size), 1 => 0..2 * size];
    let near = (vec((0..size, byte), 0..6), len).prop_map(move |(damage, len)| {
        let mut bytes = good.clone();
        damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        bytes.resize(len, 0xff);
        bytes
    });
    prop_oneof![4 => near, 1 => vec(any::<u8>(), size), 1 => vec(any::<u8>(), 0..2 * size)]
}

fn peer_address() -> PeerAddress {
    let text = "qp=0x12 psn=0x34 lid=7 gid=fe80::1 mtu=1024 reads=16";
    let endpoint: Endpoint = text.parse().expect("an endpoint");
    PeerAddress {
        sending: endpoint,
        receiving: endpoint,
        terms: PeerTerms::foreign(4096),
    }
}

fn bound() -> impl Strategy<Value = usize> {
    prop_oneof![0..64usize, usize::MAX - 64..=usize::MAX, any::<usize>()]
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn tag_headers(bytes in damaged(&TagHeader::eager(7, 9).to_bytes())) {
        let parsed = TagHeader::parse(&bytes);
        prop_assert_eq!(parsed.is_ok(), bytes.len() >= TagHeader::BYTES && bytes[0] <= 3);
        if let Ok((header, rest)) = parsed {
            // Bytes 1 to 3 are reserved.
            let printed = [&header.to_bytes()[..], rest].concat();
            prop_assert_eq!((printed[0], &printed[4..]), (bytes[0], &bytes[4..]));
        }
    }

    #[test]
    fn rendezvous_headers(bytes in damaged(&[0xff; RendezvousHeader::BYTES]), start in bound(), end in bound()) {
        if let Ok((header, rest)) = RendezvousHeader::parse(&bytes) {
            prop_assert_eq!([&header.to_bytes()[..], rest].concat(), bytes.clone());
            check_slicing(header.remote(), start, end)?;
        }
    }

    #[test]
    fn remote_slices(
        bytes in damaged(&RemoteSlice::new(u64::MAX - 300, 200, RemoteKey::new(5)).to_bytes()),
        start in bound(),
        end in bound(),
    ) {
        if let Ok(remote) = RemoteSlice::from_bytes(&bytes) {
            prop_assert_eq!(&remote.to_bytes()[..], &bytes[..]);
            prop_assert!(remote.address().checked_add(remote.len()).is_some());
            check_slicing(remote, start, end)?;
        }
    }

    #[test]
    fn peer_addresses(bytes in damaged(&peer_address().to_bytes())) {
        if let Ok(address) = PeerAddress::from_bytes(&bytes) {
            prop_assert_eq!(&address.to_bytes()[..], &bytes[..]);
        }
    }
}

fn check_slicing(whole: RemoteSlice, start: usize, end: usize) -> Result<(), TestCaseError> {
    let part = whole.slice(start..end);
    prop_assert_eq!(part.is_ok(), start <= end && end as u64 <= whole.len());
    if let Ok(part) = part {
        let offset = part.address().wrapping_sub(whole.address());
        prop_assert_eq!((offset, part.len()), (start as u64, (end - start) as u64));
    }
    Ok(())
}
