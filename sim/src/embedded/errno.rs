//! The error numbers that the kernel answers with.

use std::io;

use crate::card::CommandError;

/// A positive error number. Not `nix`'s, because the kernel also leaks numbers that libc has no name for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Errno(pub i32);

pub(super) type Result<T = ()> = std::result::Result<T, Errno>;

macro_rules! errnos {
    ($($name:ident)*) => { $(pub(super) const $name: Errno = Errno(libc::$name);)* };
}

errnos!(EACCES EADDRINUSE EADDRNOTAVAIL EAFNOSUPPORT EAGAIN EBADF EBUSY EEXIST EFAULT EINVAL EIO EISCONN ENETUNREACH ENODATA
    ENODEV ENOENT ENOMEM ENOSPC ENOSYS ENOTTY ENXIO EOPNOTSUPP EPERM EPROTONOSUPPORT ETIMEDOUT);

/// The kernel's internal "not supported", which some paths return to userspace.
pub(super) const ENOTSUPP: Errno = Errno(524);

/// Refuses with `errno` unless `condition` holds.
pub(super) fn require(condition: bool, errno: Errno) -> Result {
    if condition { Ok(()) } else { Err(errno) }
}

impl From<Errno> for io::Error {
    fn from(errno: Errno) -> Self {
        Self::from_raw_os_error(errno.0)
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(EIO, Self)
    }
}

impl From<nix::Error> for Errno {
    fn from(error: nix::Error) -> Self {
        Self(error as i32)
    }
}

/// The translation that `mlx5_core` makes of the firmware's status codes.
impl From<CommandError> for Errno {
    fn from(error: CommandError) -> Self {
        tracing::debug!(%error, "the software card refused a command");
        match error {
            CommandError::Busy(_) => EBUSY,
            CommandError::LimitExceeded(_) => ENOMEM,
            _ => EINVAL,
        }
    }
}

/// The card's refusal of a test's request, with its reason.
pub(super) fn explain(error: CommandError) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, error)
}
