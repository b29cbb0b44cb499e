//! What each side tells the other to connect two QPs by hand.

use std::fmt;
use std::str::FromStr;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::types::{Error, Gid, Lid, Mtu, Psn, QpNumber, Result};
use crate::verbs::wire::{Format, Header, MAX_24_BITS};

const OPERATION: &str = "read an endpoint";
const FORMAT: Format = Format {
    header: Header {
        magic: *b"m5e",
        version: 1,
    },
    operation: OPERATION,
    mismatch: "are not an endpoint's",
};

/// One end of a connection. Each side sends its own to the other, by any means.
///
/// It travels as [`Self::SIZE`] bytes, or as one line of text:
///
/// ```
/// use mlx5_direct::Endpoint;
///
/// let text = "qp=0x104 psn=0x1f2e3d lid=0 gid=192.0.2.7 mtu=1024 reads=16";
/// let endpoint: Endpoint = text.parse()?;
/// assert_eq!(Endpoint::from_bytes(&endpoint.to_bytes())?, endpoint);
/// # Ok::<(), mlx5_direct::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    /// The QP.
    pub qp: QpNumber,
    /// The sequence number of the first packet that it will send.
    pub psn: Psn,
    /// Its port's LID. Zero on RoCE.
    pub lid: Lid,
    /// The GID that it sends from.
    pub gid: Gid,
    /// The largest MTU that it will use. The connection takes the smaller of the two sides'.
    pub mtu: Mtu,
    /// How many of the peer's reads and atomics it serves at once.
    pub read_depth: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    header: Header,
    qp: U32,
    psn: U32,
    lid: U16,
    mtu: u8,
    read_depth: u8,
    gid: [u8; 16],
}

impl Endpoint {
    /// The length of its byte form.
    pub const SIZE: usize = size_of::<Wire>();

    /// Its byte form, which is versioned and the same on every architecture.
    #[must_use]
    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        zerocopy::transmute!(Wire {
            header: FORMAT.header,
            qp: self.qp.get().into(),
            psn: self.psn.get().into(),
            lid: self.lid.get().into(),
            mtu: self.mtu.code(),
            read_depth: self.read_depth,
            gid: self.gid.octets(),
        })
    }

    /// Reads what [`Self::to_bytes`] wrote.
    ///
    /// # Errors
    /// If the length, the version or a field is wrong.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let wire: Wire = FORMAT.read(bytes)?;
        Error::check_limit(OPERATION, "qp", wire.qp.get(), MAX_24_BITS)?;
        Error::check_limit(OPERATION, "psn", wire.psn.get(), MAX_24_BITS)?;
        Ok(Self {
            qp: QpNumber::new(wire.qp.get()),
            psn: Psn::new(wire.psn.get()),
            lid: Lid::new(wire.lid.get()),
            gid: Gid::new(wire.gid),
            mtu: FORMAT.mtu(wire.mtu)?,
            read_depth: wire.read_depth,
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            qp,
            lid,
            mtu,
            read_depth,
            ..
        } = self;
        let (psn, gid) = (self.psn.get(), self.gid.to_ip());
        write!(
            f,
            "qp={qp} psn={psn:#x} lid={lid} gid={gid} mtu={mtu} reads={read_depth}"
        )
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    /// Takes the fields in any order and letter case, apart by spaces or commas.
    fn from_str(text: &str) -> Result<Self> {
        const KEYS: [&str; 6] = ["qp", "psn", "lid", "gid", "mtu", "reads"];
        let text = text.to_lowercase();
        let words = text.split(|c: char| c.is_whitespace() || c == ',' || c == '=');
        let mut words = words.filter(|word| !word.is_empty());
        let mut values = [None; KEYS.len()];
        while let Some(key) = words.next() {
            let Some(index) = KEYS.iter().position(|known| *known == key) else {
                let reason = format!("has {key:?}, which is none of {}", KEYS.join(", "));
                return Err(Error::invalid(OPERATION, "the text", reason));
            };
            if values[index].is_some() {
                return Err(Error::invalid(OPERATION, KEYS[index], "is given twice"));
            }
            values[index] = words.next();
        }
        let value = |index: usize| {
            values[index].ok_or_else(|| Error::invalid(OPERATION, KEYS[index], "is missing"))
        };
        let number = |index: usize, limit: u32| {
            let (key, text) = (KEYS[index], value(index)?);
            let parsed = text
                .strip_prefix("0x")
                .map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16));
            let number = parsed
                .map_err(|_| Error::invalid(OPERATION, key, format!("{text:?} is not a number")))?;
            Error::check_limit(OPERATION, key, number, limit).map(|()| number)
        };
        Ok(Self {
            qp: QpNumber::new(number(0, MAX_24_BITS)?),
            psn: Psn::new(number(1, MAX_24_BITS)?),
            lid: Lid::new(number(2, u16::MAX.into())? as u16),
            gid: value(3)?.parse()?,
            mtu: Mtu::from_bytes(number(4, 4096)?).ok_or_else(|| {
                Error::invalid(OPERATION, "mtu", "must be 256, 512, 1024, 2048 or 4096")
            })?,
            read_depth: number(5, u8::MAX.into())? as u8,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const TEXT: &str = "qp=0x104 psn=0x1f2e3d lid=7 gid=192.0.2.7 mtu=1024 reads=16";

    #[test]
    fn both_forms_are_fixed() {
        let endpoint: Endpoint = TEXT.parse().unwrap();
        assert_eq!(endpoint.to_string(), TEXT);
        let bytes = b"m5e\x01\0\0\x01\x04\0\x1f\x2e\x3d\0\x07\x03\x10\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x07";
        assert_eq!(&endpoint.to_bytes(), bytes);
        let loose = " READS = 16, MTU=0x400,gid=::FFFF:192.0.2.7 lid=7 psn=0X1F2E3D qp=260\r\n";
        assert_eq!(loose.parse(), Ok(endpoint));
    }

    #[test]
    fn bad_text_names_its_fault() {
        for (from, to, complaint) in [
            ("qp=0x104", "", "qp is missing"),
            ("qp=0x104", "qp=0x1000000", "qp is 16777216, over the limit"),
            ("lid=7", "lid=7 lid=8", "lid is given twice"),
            ("lid=7", "lid=seven", "not a number"),
            ("1024", "1500", "mtu must be"),
            ("reads", "raeds", "\"raeds\""),
        ] {
            let error = TEXT
                .replace(from, to)
                .parse::<Endpoint>()
                .unwrap_err()
                .to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn damaged_bytes_are_refused_or_read_exactly(
            damage in prop::collection::vec((0..Endpoint::SIZE, any::<u8>()), 0..4),
            len in prop_oneof![Just(Endpoint::SIZE), 0..64usize],
        ) {
            let mut bytes = TEXT.parse::<Endpoint>().unwrap().to_bytes().to_vec();
            damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            bytes.resize(len, 0);
            if let Ok(endpoint) = Endpoint::from_bytes(&bytes) {
                prop_assert_eq!(&endpoint.to_bytes()[..], &bytes[..]);
                prop_assert_eq!(endpoint.to_string().parse(), Ok(endpoint));
            }
        }

        #[test]
        fn garbage_text_is_refused(text in "((qp|psn|gid|mtu)=|0x|[0-9]|\\PC| ){0,30}") {
            prop_assert!(text.parse::<Endpoint>().is_err());
        }
    }
}
