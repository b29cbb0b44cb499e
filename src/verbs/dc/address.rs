//! What a peer needs in order to reach a target.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::types::{Error, Gid, Lid, Mtu, QpNumber, Result};
use crate::verbs::wire::{Format, Header, MAX_24_BITS};

const OPERATION: &str = "read a DC address";
const FORMAT: Format = Format {
    header: Header {
        magic: *b"m5d",
        version: 1,
    },
    operation: OPERATION,
    mismatch: "are not a DC address",
};

/// The secret that a target asks of every request. It travels in the clear, and `Debug` hides it.
#[doc(alias = "dct_access_key")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DcKey(u64);

impl DcKey {
    /// That key.
    pub const fn new(value: u64) -> Self {
        Self(value)
    }

    /// A key that nobody can guess.
    pub fn random() -> Self {
        Self(RandomState::new().hash_one(()))
    }

    /// The key itself.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl fmt::Debug for DcKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DcKey(..)")
    }
}

/// Where a target is, and its key. Send it to the peers by any means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DcAddress {
    /// The target's number.
    pub target: QpNumber,
    /// Its access key.
    pub key: DcKey,
    /// Its port's LID. Zero on RoCE.
    pub lid: Lid,
    /// The GID that it answers from.
    pub gid: Gid,
    /// Its MTU, which a pool must share, since nothing is negotiated.
    pub mtu: Mtu,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    header: Header,
    target: U32,
    key: U64,
    lid: U16,
    mtu: u8,
    gid: [u8; 16],
}

impl DcAddress {
    /// The length of its byte form.
    pub const SIZE: usize = size_of::<Wire>();

    /// Its byte form, which is versioned and the same on every architecture.
    #[must_use]
    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        zerocopy::transmute!(Wire {
            header: FORMAT.header,
            target: self.target.get().into(),
            key: self.key.0.into(),
            lid: self.lid.get().into(),
            mtu: self.mtu.code(),
            gid: self.gid.octets(),
        })
    }

    /// Reads what [`Self::to_bytes`] wrote.
    ///
    /// # Errors
    /// If the length, the version or a field is wrong.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let wire: Wire = FORMAT.read(bytes)?;
        Error::check_limit(OPERATION, "target", wire.target.get(), MAX_24_BITS)?;
        Ok(Self {
            target: QpNumber::new(wire.target.get()),
            key: DcKey(wire.key.get()),
            lid: Lid::new(wire.lid.get()),
            gid: Gid::new(wire.gid),
            mtu: FORMAT.mtu(wire.mtu)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: &[u8] = b"m5d\x01\0\0\x01\x04\x01\x02\x03\x04\x05\x06\x07\x08\0\x07\x03\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x07";

    #[test]
    fn the_byte_form_is_fixed() {
        let address = DcAddress {
            target: QpNumber::new(0x104),
            key: DcKey::new(0x0102_0304_0506_0708),
            lid: Lid::new(7),
            gid: "192.0.2.7".parse().unwrap(),
            mtu: Mtu::from_bytes(1024).unwrap(),
        };
        assert_eq!(address.to_bytes(), BYTES);
        assert_eq!(DcAddress::from_bytes(BYTES), Ok(address));
    }

    #[test]
    fn any_damaged_byte_is_refused_or_read_exactly() {
        for at in 0..DcAddress::SIZE {
            assert!(DcAddress::from_bytes(&BYTES[..at]).is_err());
            for byte in 0..=u8::MAX {
                let mut bytes = BYTES.to_vec();
                bytes[at] = byte;
                if let Ok(address) = DcAddress::from_bytes(&bytes) {
                    assert_eq!(address.to_bytes()[..], bytes);
                }
            }
        }
    }
}
