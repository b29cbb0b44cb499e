//! What the byte forms of addresses have in common.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::types::{Error, Mtu, Result};

pub(crate) const MAX_24_BITS: u32 = 0xFF_FFFF;

/// The first bytes of a form, which say what it is.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) magic: [u8; 3],
    pub(crate) version: u8,
}

/// One kind of address.
pub(crate) struct Format {
    pub(crate) header: Header,
    /// Reading one, as an error names it.
    pub(crate) operation: &'static str,
    /// What an error says of bytes with another magic.
    pub(crate) mismatch: &'static str,
}

impl Format {
    /// Checks the length and the header of a `W`, which starts with one.
    pub(crate) fn read<W: FromBytes>(&self, bytes: &[u8]) -> Result<W> {
        let invalid = |field, reason: String| Error::invalid(self.operation, field, reason);
        let (Ok(wire), Ok((header, _))) =
            (W::read_from_bytes(bytes), Header::read_from_prefix(bytes))
        else {
            return Err(invalid(
                "length",
                format!("is {}, not {}", bytes.len(), size_of::<W>()),
            ));
        };
        if header.magic != self.header.magic {
            return Err(invalid("the bytes", self.mismatch.into()));
        }
        if header.version != self.header.version {
            return Err(invalid(
                "version",
                format!("is {}, not {}", header.version, self.header.version),
            ));
        }
        Ok(wire)
    }

    pub(crate) fn mtu(&self, code: u8) -> Result<Mtu> {
        Mtu::from_code(code).ok_or_else(|| {
            Error::invalid(
                self.operation,
                "mtu",
                format!("has the unknown code {code}"),
            )
        })
    }
}
