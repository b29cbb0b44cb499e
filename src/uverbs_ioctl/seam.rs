//! The one seam: a device file of the kernel, or of the embedded software card.
#![allow(unsafe_code)]

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;

use crate::types::error::errno_of;
use crate::types::{Error, Missing, Result};

/// An open `uverbsN` or `rdma_cm` node.
#[derive(Debug)]
pub(super) enum DeviceFile {
    Kernel(fs::File),
    #[cfg(feature = "sim")]
    Sim(mlx5_sim::embedded::File),
}

impl DeviceFile {
    pub(super) fn open(path: &Path) -> Result<Self> {
        match OpenOptions::new().read(true).write(true).open(path) {
            Ok(file) => Ok(Self::Kernel(file)),
            Err(error) => Err(match error.kind() {
                ErrorKind::NotFound => Error::NoDevice(Missing::Node(path.into())),
                ErrorKind::PermissionDenied => Error::NoDevice(Missing::Permission(path.into())),
                _ => Error::io("open the device", &error),
            }),
        }
    }

    /// # Safety
    /// `header` and every address in its attributes must be valid for what the method does.
    pub(super) unsafe fn ioctl(&self, request: u32, header: *mut u8) -> Result<(), Errno> {
        match self {
            Self::Kernel(file) => {
                // SAFETY: `header` and its attributes' addresses are valid for the method.
                Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), request as _, header) })
                    .map(drop)
            }
            #[cfg(feature = "sim")]
            // SAFETY: the embedded card touches only what the kernel would, which is valid.
            Self::Sim(file) => unsafe { file.ioctl(request, header) }.map_err(|e| errno_of(&e)),
        }
    }

    /// Sends one command, which the kernel takes whole or not at all.
    ///
    /// # Safety
    /// Every address in `command` must be valid for what the command does.
    pub(super) unsafe fn write(&self, command: &[u8]) -> Result<(), Errno> {
        match self {
            Self::Kernel(file) => nix::unistd::write(file, command).map(drop),
            #[cfg(feature = "sim")]
            // SAFETY: every address in `command` is valid for it, and the card uses no other.
            Self::Sim(file) => unsafe { file.write(command) }
                .map(drop)
                .map_err(|e| errno_of(&e)),
        }
    }

    pub(super) fn map(&self, offset: u64, len: usize, writable: bool) -> Result<MmapRaw, Errno> {
        let map = |fd: BorrowedFd<'_>, offset| {
            let mut options = MmapOptions::new();
            options.offset(offset).len(len);
            if writable {
                options.map_raw(&fd)
            } else {
                options.map_raw_read_only(&fd)
            }
        };
        match self {
            Self::Kernel(file) => map(file.as_fd(), offset),
            #[cfg(feature = "sim")]
            Self::Sim(file) => file
                .mmap(offset, len, writable)
                .and_then(|(fd, offset)| map(fd.as_fd(), offset)),
        }
        .map_err(|error| errno_of(&error))
    }
}

impl AsFd for DeviceFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Kernel(file) => file.as_fd(),
            #[cfg(feature = "sim")]
            Self::Sim(file) => file.as_fd(),
        }
    }
}

/// A device's directory under `/sys/class/infiniband`.
#[derive(Debug)]
pub(super) enum Sysfs {
    Kernel(PathBuf),
    #[cfg(feature = "sim")]
    Sim(mlx5_sim::Card),
}

impl Sysfs {
    /// The text of one attribute, without its newline.
    pub(super) fn read(&self, attribute: &str) -> io::Result<String> {
        let text = match self {
            Self::Kernel(directory) => fs::read_to_string(directory.join(attribute)),
            #[cfg(feature = "sim")]
            Self::Sim(card) => mlx5_sim::embedded::read_sysfs(card, attribute),
        };
        Ok(text?.trim().to_owned())
    }
}

pub(super) fn set_nonblocking(fd: impl AsFd) -> Result<()> {
    use nix::fcntl::{FcntlArg, OFlag, fcntl};
    fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
        .map(drop)
        .map_err(|errno| Error::kernel("make an event descriptor non-blocking", errno))
}
