//! The PCI face: the card as a vfio-user device, for Linux's own mlx5 drivers in QEMU.

use std::io;
use std::path::{Path, PathBuf};

use crate::{Profile, Violation};

/// Serves software cards to QEMU, one Unix socket each, until it is dropped.
#[derive(Debug)]
pub struct Server {
    sockets: Vec<PathBuf>,
}

impl Server {
    /// Starts one card for each profile, all on one fabric, with their sockets in `socket_dir`.
    pub fn start(_profiles: Vec<Profile>, _socket_dir: &Path) -> io::Result<Server> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The path to give to each of QEMU's `vfio-user-pci` devices, in the order of the profiles.
    pub fn sockets(&self) -> &[PathBuf] {
        &self.sockets
    }

    /// The rules that the guest's drivers have broken so far.
    pub fn violations(&self) -> Vec<Violation> {
        Vec::new()
    }
}
