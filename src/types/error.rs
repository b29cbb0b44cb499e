//! The library's error.

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use nix::errno::Errno;

use super::{
    BadRemoteSlice, CqNumber, Failure, OutOfBounds, PartlyPosted, QpFault, QpNumber, QpState,
    Refusal, Refused, RejectReason,
};

/// The result of a control-path call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a control-path call failed. Its text says what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The kernel or the card's firmware refused a command.
    #[error("cannot {operation}: {}{}", io::Error::from_raw_os_error(*errno), advice(*errno))]
    Kernel {
        /// What was being done.
        operation: &'static str,
        /// The kernel's error number.
        errno: i32,
    },
    /// A size or count is more than the device or the library allows.
    #[error("cannot {operation}: {field} is {asked}, over the limit of {limit}")]
    OverLimit {
        /// What was being done.
        operation: &'static str,
        /// The argument that is too large.
        field: &'static str,
        /// Its value.
        asked: u64,
        /// The largest value allowed.
        limit: u64,
    },
    /// An argument makes no sense, alone or with the others.
    #[error("cannot {operation}: {field} {reason}")]
    InvalidArgument {
        /// What was being done.
        operation: &'static str,
        /// The argument at fault.
        field: &'static str,
        /// What is wrong with it, as the rest of a sentence that begins with `field`.
        reason: String,
    },
    /// The card, the port or the kernel lacks a feature.
    #[error("{what} is not supported: {why}")]
    Unsupported {
        /// The feature.
        what: &'static str,
        /// What lacks it.
        why: String,
    },
    /// The queue pair's state does not allow the operation.
    #[error("cannot {operation}: the QP is in {state}, and must be in {needed}")]
    WrongState {
        /// What was being done.
        operation: &'static str,
        /// The state that it is in.
        state: QpState,
        /// A state that allows the operation.
        needed: QpState,
    },
    /// There is no usable device.
    #[error("{0}")]
    NoDevice(Missing),
    /// Pinning more memory would pass `RLIMIT_MEMLOCK`.
    #[error(
        "cannot {operation}: pinning {asked} more bytes, with {pinned} pinned already, passes the \
         locked-memory limit of {limit} bytes; raise it with `ulimit -l unlimited`, `memlock` in \
         /etc/security/limits.conf, systemd's `LimitMEMLOCK=infinity` or docker's \
         `--ulimit memlock=-1`"
    )]
    Memlock {
        /// What was being done.
        operation: &'static str,
        /// The bytes that the call would pin.
        asked: u64,
        /// The bytes that the process had pinned before.
        pinned: u64,
        /// The process's limit, in bytes.
        limit: u64,
        /// The kernel's error number.
        errno: i32,
    },
    /// There are too few huge pages, or there is too little memory on the chosen NUMA node.
    #[error("cannot {operation}: {reason}")]
    NoMemory {
        /// What was being done.
        operation: &'static str,
        /// What is short, and how to get more.
        reason: String,
    },
    /// The process lacks `CAP_NET_RAW`.
    #[error(
        "cannot {operation}: it needs CAP_NET_RAW in the initial user namespace; run as root, or \
         grant it with `setcap cap_net_raw+ep PROGRAM` or docker's `--cap-add NET_RAW`"
    )]
    NeedsNetRaw {
        /// What was being done.
        operation: &'static str,
    },
    /// The kernel refuses `write` commands once the process has forked or changed credentials.
    #[error(
        "cannot {operation}: the kernel refuses write commands on a descriptor that was opened \
         before a fork or a change of credentials; open it afterwards, or for verbs use \
         `Transport::Ioctl`"
    )]
    CredentialsChanged {
        /// What was being done.
        operation: &'static str,
    },
    /// The device was opened by the process that this one was forked from.
    #[error("cannot {operation}: the device was opened before a fork; open it again in the child")]
    Forked {
        /// What was being done.
        operation: &'static str,
    },
    /// The device was removed, or failed for good.
    #[error(
        "cannot {operation}: the device was removed or has failed; drop its handles and open it again"
    )]
    DeviceRemoved {
        /// What was being done.
        operation: &'static str,
    },
    /// A completion queue overran or could not be written, and is dead.
    #[error("CQ {0} has failed: drop it with its queue pairs, and look in `dmesg` for the reason")]
    CqFailed(CqNumber),

    /// A queue pair is in the error state.
    #[error("QP {queue_pair} has failed: {fault}; {}", match has_loans {
        true => "reclaim its loans or drop it, and make a new one",
        false => "drain it and reset it, or drop it",
    })]
    QpFailed {
        /// Its number.
        queue_pair: QpNumber,
        /// What put it there.
        fault: QpFault,
        /// Whether it was made with [`loans`](field@crate::QpOptions::loans), and so cannot be reset.
        has_loans: bool,
    },

    /// A queue refused a post.
    #[error("post refused: {0}")]
    Refused(Refusal),

    /// A request completed with an error.
    #[error(transparent)]
    Failed(Failure),

    /// The address is on no RDMA device, or is reached through none.
    #[error(
        "{address} is not on an RDMA device, nor reached through one: use an address of a ConnectX \
         port's own interface, as listed by `mlx5-direct devices`; loopback addresses do not work"
    )]
    NoRdmaDevice {
        /// The address.
        address: IpAddr,
        /// The kernel's error number.
        errno: i32,
    },
    /// There is no route to the peer, or it does not answer, or its host has restarted.
    ///
    /// `errno` is `ECONNRESET` if the peer's host has forgotten a connection, and `ECONNABORTED` if
    /// it may have, because it was silent for long enough, cannot be asked, and the connection has
    /// been idle since. It is `ENOTCONN` if a keep-alive got no answer, and `EACCES` if it was refused.
    #[error("cannot reach {peer}: {}", why_unreachable(*errno))]
    Unreachable {
        /// The peer.
        peer: SocketAddr,
        /// The kernel's error number.
        errno: i32,
    },
    /// The peer's host answered that nothing listens on the port.
    #[error(
        "nothing listens on {peer}: start the server, and note that RDMA ports are not TCP ports"
    )]
    NoListener {
        /// The peer.
        peer: SocketAddr,
    },
    /// The peer refused the connection.
    #[error("{peer} rejected the connection: {reason}")]
    Rejected {
        /// The peer.
        peer: SocketAddr,
        /// Why.
        reason: RejectReason,
        /// What its program gave with the rejection, padded with zeros.
        private_data: Vec<u8>,
    },
    /// The connection has ended.
    #[error("the connection to {peer} is closed")]
    Disconnected {
        /// The peer.
        peer: SocketAddr,
    },
    /// A connection failed before all that was sent on it was known to have arrived.
    #[error("some of what was sent may not have arrived: {reason}")]
    Undelivered {
        /// What ended the connection.
        reason: String,
    },
    /// A tagged operation was refused or failed. Match on its own error to tell which.
    #[error("{reason}")]
    Tagged {
        /// The text of that error.
        reason: String,
    },
    /// A blocking call ran out of time.
    #[error("cannot {operation}: timed out")]
    TimedOut {
        /// What was being done.
        operation: &'static str,
    },
}

/// What stands between the process and a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Missing {
    /// The machine has no ConnectX card.
    Card,
    /// A kernel module is not loaded.
    Module(&'static str),
    /// The modules are loaded, but the card offers no RDMA device here.
    RdmaDevice,
    /// The device's node does not exist.
    Node(PathBuf),
    /// The process may not open the device's node.
    Permission(PathBuf),
    /// No device goes by this name.
    Name {
        /// The name that was asked for.
        asked: String,
        /// The devices that exist.
        available: Vec<String>,
    },
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Card => write!(
                f,
                "no ConnectX card found: no PCI device has vendor id 15b3"
            ),
            Self::Module(name) => {
                write!(
                    f,
                    "the kernel module {name} is not loaded: run `modprobe {name}`"
                )
            }
            Self::RdmaDevice => write!(
                f,
                "the card has no RDMA device under /sys/class/infiniband: look in `dmesg` for \
                 mlx5_core errors, and at `rdma system` if this is a network namespace"
            ),
            Self::Node(path) => write!(
                f,
                "{0} does not exist: check udev, or give the container `--device {0}`",
                path.display()
            ),
            Self::Permission(path) => write!(
                f,
                "no permission to open {0}: run `chmod 666 {0}`, as rdma-core's udev rules do, \
                 or give the container `--device {0}`",
                path.display()
            ),
            Self::Name { asked, available } => {
                write!(
                    f,
                    "no mlx5 device is named {asked:?}; there are: {}",
                    available.join(", ")
                )
            }
        }
    }
}

fn advice(errno: i32) -> &'static str {
    match Errno::from_raw(errno) {
        Errno::EBUSY => "; destroy what still uses the object first",
        Errno::ENOMEM => "; the host or the card is out of resources, or `ulimit -l` is too low",
        Errno::EFAULT => "; the memory is not mapped, not writable, or cannot be pinned",
        Errno::EMFILE => "; raise `ulimit -n`",
        Errno::ENFILE => "; raise the `fs.file-max` sysctl",
        Errno::EOPNOTSUPP => "; the card or its firmware lacks the feature",
        Errno::EPROTONOSUPPORT => "; the kernel is too old for this command",
        Errno::EINVAL | Errno::EIO | Errno::EREMOTEIO => "; `dmesg` may have the reason",
        Errno::ETIMEDOUT | Errno::EHOSTUNREACH | Errno::ENETUNREACH => {
            "; check the link, and that the peer's address answers `ping` from the chosen GID"
        }
        _ => "",
    }
}

fn why_unreachable(errno: i32) -> String {
    match errno {
        libc::ECONNRESET => {
            "its host has forgotten the connection, as after a restart; connect again".into()
        }
        libc::ECONNABORTED => {
            "its host was silent for long enough to have restarted, and this peer \
            could not be asked whether it did; connect again"
                .into()
        }
        libc::ENOTCONN => {
            "its queue pair did not answer a keep-alive, as after a restart of its host or in an \
            outage; connect again"
                .into()
        }
        libc::EACCES => {
            "its queue pair refused a keep-alive, which is a write of no bytes; have it allow \
            writes, or set neither `Options::keepalive` nor `Options::peer_timeout`"
                .into()
        }
        _ => format!(
            "{}; check the link and the route, that the address answers `ping`, and that its host \
             has RDMA on that interface",
            io::Error::from_raw_os_error(errno)
        ),
    }
}

impl Error {
    /// The kernel's error number, if the kernel gave the error.
    #[must_use]
    pub fn errno(&self) -> Option<i32> {
        match self {
            Self::Kernel { errno, .. }
            | Self::Memlock { errno, .. }
            | Self::NoRdmaDevice { errno, .. }
            | Self::Unreachable { errno, .. } => Some(*errno),
            Self::NoMemory { .. } => Some(libc::ENOMEM),
            Self::NeedsNetRaw { .. } => Some(libc::EPERM),
            Self::CredentialsChanged { .. } | Self::NoDevice(Missing::Permission(_)) => {
                Some(libc::EACCES)
            }
            Self::NoDevice(Missing::Node(_)) => Some(libc::ENOENT),
            Self::DeviceRemoved { .. } => Some(libc::EIO),
            _ => None,
        }
    }

    /// `operation` completes "cannot ...", here and in the other constructors.
    pub(crate) fn kernel(operation: &'static str, errno: Errno) -> Self {
        Self::Kernel {
            operation,
            errno: errno as i32,
        }
    }

    pub(crate) fn io(operation: &'static str, error: &io::Error) -> Self {
        Self::kernel(operation, errno_of(error))
    }

    pub(crate) fn invalid(
        operation: &'static str,
        field: &'static str,
        reason: impl Into<String>,
    ) -> Self {
        Self::InvalidArgument {
            operation,
            field,
            reason: reason.into(),
        }
    }

    pub(crate) fn unsupported(what: &'static str, why: impl Into<String>) -> Self {
        Self::Unsupported {
            what,
            why: why.into(),
        }
    }

    /// Fails with [`Error::OverLimit`] if `asked` is more than `limit`.
    pub(crate) fn check_limit(
        operation: &'static str,
        field: &'static str,
        asked: impl TryInto<u64>,
        limit: impl TryInto<u64>,
    ) -> Result<()> {
        let asked = asked.try_into().unwrap_or(u64::MAX);
        let limit = limit.try_into().unwrap_or(u64::MAX);
        if asked > limit {
            return Err(Self::OverLimit {
                operation,
                field,
                asked,
                limit,
            });
        }
        Ok(())
    }
}

pub(crate) fn errno_of(error: &io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EINVAL, Errno::from_raw)
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match (&error, error.errno()) {
            (_, Some(errno)) => io::Error::from_raw_os_error(errno).kind(),
            (Error::OverLimit { .. } | Error::InvalidArgument { .. }, _) => {
                io::ErrorKind::InvalidInput
            }
            (Error::Unsupported { .. }, _) => io::ErrorKind::Unsupported,
            (Error::NoDevice(_), _) => io::ErrorKind::NotFound,
            (Error::NoListener { .. } | Error::Rejected { .. }, _) => {
                io::ErrorKind::ConnectionRefused
            }
            (Error::Disconnected { .. }, _) => io::ErrorKind::NotConnected,
            (Error::TimedOut { .. }, _) => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// The buffer goes back to its pool.
impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        Self::Refused(refused.reason)
    }
}

/// The buffer goes back to its pool.
impl<T> From<PartlyPosted<T>> for Error {
    fn from(refused: PartlyPosted<T>) -> Self {
        Self::Refused(refused.reason)
    }
}

impl From<OutOfBounds> for Error {
    fn from(range: OutOfBounds) -> Self {
        Self::Refused(Refusal::OutOfBounds(range))
    }
}

impl From<BadRemoteSlice> for Error {
    fn from(fault: BadRemoteSlice) -> Self {
        Self::invalid(
            "read a remote slice",
            "the bytes",
            format!("are wrong: {fault}"),
        )
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<Refusal> for Error {
    fn from(reason: Refusal) -> Self {
        Self::Refused(reason)
    }
}
