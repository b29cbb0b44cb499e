//! Bytes that version 0.1.0 wrote, which every later version must read whole.

use std::num::NonZeroU32;

use mlx5_direct::tagged::PeerAddress;
use mlx5_direct::{Endpoint, RemoteKey, RemoteSlice};

use crate::harness::Outcome;

const ROCE: &[u8] =
    b"m5e\x01\0\0\x01\x04\0\x1f\x2e\x3d\0\0\x03\x10\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x07";
const ROCE_TEXT: &str = "qp=0x104 psn=0x1f2e3d lid=0 gid=192.0.2.7 mtu=1024 reads=16";
const INFINIBAND: &[u8] =
    b"m5e\x01\0\xab\xcd\xef\0\0\0\x01\x12\x34\x05\x04\xfe\x80\0\0\0\0\0\0\0\0\0\0\0\0\0\x09";
const INFINIBAND_TEXT: &str = "qp=0xabcdef psn=0x1 lid=4660 gid=fe80::9 mtu=4096 reads=4";

#[test]
fn an_endpoint_of_version_1_opens() -> Outcome {
    for (bytes, text) in [(ROCE, ROCE_TEXT), (INFINIBAND, INFINIBAND_TEXT)] {
        let endpoint = Endpoint::from_bytes(bytes)?;
        assert_eq!(endpoint, text.parse()?);
        assert_eq!(endpoint.to_bytes(), bytes);
    }
    Ok(())
}

#[test]
fn a_remote_slice_of_version_1_opens() -> Outcome {
    let bytes = b"\0\0\x7f\x01\x02\x03\x04\x05\0\0\0\x01\0\0\x10\0\x0a\x0b\x0c\x0d";
    let slice = RemoteSlice::new(0x7f01_0203_0405, 0x1_0000_1000, RemoteKey::new(0x0a0b_0c0d));
    assert_eq!(RemoteSlice::from_bytes(bytes)?, slice);
    assert_eq!(&slice.to_bytes(), bytes);
    Ok(())
}

#[test]
fn a_peer_address_of_version_1_opens() -> Outcome {
    let bytes = [b"m5t\x01\0\0\x10\0\0\0\0\x20", ROCE, INFINIBAND].concat();
    let address = PeerAddress::from_bytes(&bytes)?;
    assert_eq!(address.terms.eager_limit, 4096);
    assert_eq!(address.terms.credits, NonZeroU32::new(32));
    assert_eq!(address.sending, ROCE_TEXT.parse()?);
    assert_eq!(address.receiving, INFINIBAND_TEXT.parse()?);
    assert_eq!(address.to_bytes()[..], bytes);
    Ok(())
}
