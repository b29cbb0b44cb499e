//! The PCI face: the card as a vfio-user device, for Linux's own mlx5 drivers in QEMU.
//!
//! Start a [`Server`], then QEMU with shared memory and one device for each socket:
//!
//! ```text
//! -machine q35,memory-backend=ram -object memory-backend-memfd,id=ram,size=1G,share=on
//! -device '{"driver":"vfio-user-pci","x-no-posted-writes":true,"socket":{"type":"unix","path":"SOCKET"}}'
//! ```
//!
//! `x-no-posted-writes` holds the guest still while the card takes a doorbell. The checks of a
//! doorbell against the ring and its record rest on that, and so does the kernel's test for write
//! combining, which gives the card only 100 ms.
//!
//! Every firmware command is a `tracing` event at the debug level, and every refusal a warning.

mod administrator;
mod command;
mod command_queue;
mod config;
mod events;
mod firmware;
mod function;
mod host;
mod layout;
mod memory;
#[cfg(test)]
mod tests;
mod vfio;

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io, thread};

use crate::card::{CardId, Profile, Violation};
use host::Host;

/// Serves software cards to QEMU, one Unix socket each, until it is dropped.
///
/// Each socket takes one connection, so a server lasts for one run of QEMU.
pub struct Server {
    host: Arc<Host>,
    sockets: Vec<PathBuf>,
}

impl Server {
    /// Starts one card for each profile, all on one fabric, with their sockets in `socket_dir`.
    ///
    /// # Errors
    ///
    /// If a socket cannot be made, as when `socket_dir` already holds one of its name.
    pub fn start(profiles: Vec<Profile>, socket_dir: &Path) -> io::Result<Server> {
        let cards = (0..profiles.len() as u32).map(CardId);
        let host = Arc::new(Host::new(profiles).map_err(io::Error::other)?);
        let mut server = Server {
            host: host.clone(),
            sockets: Vec::new(),
        };
        for card in cards {
            let socket = socket_dir.join(format!("card{}.sock", card.0));
            let listener = vfio::listen(&socket)?;
            server.sockets.push(socket);
            let mut connection = vfio::Connection {
                host: host.clone(),
                card,
            };
            thread::Builder::new()
                .name(format!("mlx5-sim card{}", card.0))
                .spawn(move || {
                    if let Err(error) = listener.run(&mut connection) {
                        tracing::debug!(card = card.0, %error, "the connection ended");
                    }
                })?;
        }
        thread::Builder::new()
            .name("mlx5-sim timer".into())
            .spawn(move || host.keep_time())?;
        Ok(server)
    }

    /// The path to give to each of QEMU's `vfio-user-pci` devices, in the order of the profiles.
    pub fn sockets(&self) -> &[PathBuf] {
        &self.sockets
    }

    /// The rules that the guest's drivers have broken so far, up to the first thousand.
    pub fn violations(&self) -> Vec<Violation> {
        self.host.violations()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.host.stop();
        for socket in &self.sockets {
            // Ends a thread that still waits for QEMU. One that serves it fails every request from
            // now on, and ends when QEMU does. Neither call matters if it fails.
            let _ = UnixStream::connect(socket);
            let _ = std::fs::remove_file(socket);
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("sockets", &self.sockets)
            .finish_non_exhaustive()
    }
}
