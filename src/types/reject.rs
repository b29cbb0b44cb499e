//! Why a peer refused a connection.

use std::fmt;

use super::Mtu;

/// Why the peer refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RejectReason {
    /// Its program rejected or dropped the request.
    Application,
    /// It gave up waiting for this side.
    Timeout,
    /// It is out of QPs or other resources.
    NoResources,
    /// It still has an earlier connection to the same QP number.
    StaleConnection,
    /// It does not have the GID that the request was sent to.
    InvalidGid,
    /// Its port cannot take the path's MTU.
    InvalidMtu,
    /// Another reason, by InfiniBand's code for it.
    Other(u32),
    /// The path's packets are larger than its port carries. A listener of this library says so.
    MtuTooLarge {
        /// The MTU of the path, which on RoCE follows the connecting side's interface.
        asked: Mtu,
        /// The MTU of the listener's port.
        limit: Mtu,
    },
}

impl fmt::Display for RejectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Application => "its program refused",
            Self::Timeout => "it gave up waiting for this side",
            Self::NoResources => "it is out of resources",
            Self::StaleConnection => "it still has an earlier connection to this QP; try again",
            Self::InvalidGid => {
                "it does not have that GID; compare the RoCE versions of both sides"
            }
            Self::InvalidMtu => "it cannot take the path's MTU; compare the MTUs of both sides",
            Self::MtuTooLarge { asked, limit } => {
                return write!(
                    f,
                    "the path's MTU is {} bytes, but the listener's port carries {}; give both \
                     interfaces the same MTU",
                    asked.bytes(),
                    limit.bytes()
                );
            }
            Self::Other(code) => return write!(f, "InfiniBand reject reason {code}"),
        })
    }
}
