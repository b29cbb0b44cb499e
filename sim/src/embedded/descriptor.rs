//! The real descriptors behind simulated files.
//!
//! Each is a datagram socket connected to itself. One descriptor then serves both ends, so nothing of ours stays open
//! once the caller has closed an event channel, and the socket's abstract name says which simulated file it is.

use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use nix::sys::socket::{MsgFlags, recv, send};

const NAME_PREFIX: &[u8] = b"mlx5-sim:";

/// Tells one open device file from every other in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FileId(u64);

impl FileId {
    pub fn fresh() -> Self {
        Self(unique())
    }
}

/// A number that depends on no seed, since abstract socket names are shared between processes.
fn unique() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(std::process::id())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Uverbs,
    RdmaCm,
    AsyncEvents,
    Completions,
}

/// What a descriptor's name says of it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Label {
    pub file: FileId,
    pub serial: u64,
}

#[derive(Debug)]
pub(super) struct Descriptor(UnixDatagram);

impl Descriptor {
    pub fn new(file: FileId, role: Role) -> io::Result<Self> {
        let name = [
            NAME_PREFIX,
            &[role as u8],
            &file.0.to_ne_bytes(),
            &unique().to_ne_bytes(),
        ]
        .concat();
        let address = SocketAddr::from_abstract_name(name)?;
        let socket = UnixDatagram::bind_addr(&address)?;
        socket.connect_addr(&address)?;
        Ok(Self(socket))
    }

    /// Recognises a descriptor that was made for `role`.
    pub fn recognise(fd: OwnedFd, role: Role) -> Option<(Self, Label)> {
        let socket = UnixDatagram::from(fd);
        let address = socket.local_addr().ok()?;
        let numbers = address
            .as_abstract_name()?
            .strip_prefix(NAME_PREFIX)?
            .strip_prefix(&[role as u8])?;
        let (file, serial) = numbers.split_first_chunk()?;
        let label = Label {
            file: FileId(u64::from_ne_bytes(*file)),
            serial: u64::from_ne_bytes(*serial.first_chunk()?),
        };
        Some((Self(socket), label))
    }

    /// A second reference to the socket, with its label.
    pub fn duplicate(&self, role: Role) -> io::Result<(Self, Label)> {
        Self::recognise(self.0.try_clone()?.into(), role)
            .ok_or_else(|| io::ErrorKind::InvalidInput.into())
    }

    /// Queues one message for the reader. False if the socket is full.
    pub fn push(&self, message: &[u8]) -> bool {
        send(
            self.0.as_raw_fd(),
            message,
            MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL,
        )
        .is_ok()
    }

    /// Takes back the oldest unread message.
    pub fn pop(&self) -> Option<Vec<u8>> {
        let mut message = [0; 16];
        let len = recv(self.0.as_raw_fd(), &mut message, MsgFlags::MSG_DONTWAIT).ok()?;
        (len > 0).then(|| message[..len].to_vec())
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<Descriptor> for OwnedFd {
    fn from(descriptor: Descriptor) -> Self {
        descriptor.0.into()
    }
}

/// The kernel's side of an event descriptor: a queue with no limit, of which the socket holds the front.
#[derive(Debug)]
pub(super) struct EventQueue {
    socket: Descriptor,
    overflow: VecDeque<Vec<u8>>,
}

impl EventQueue {
    pub fn new(socket: Descriptor) -> Self {
        Self {
            socket,
            overflow: VecDeque::new(),
        }
    }

    /// Queues an event. True if it has to wait for room.
    pub fn post(&mut self, event: &[u8]) -> bool {
        self.overflow.push_back(event.to_vec());
        self.refill()
    }

    /// Moves waiting events into the socket as the reader makes room. True if some still wait.
    pub fn refill(&mut self) -> bool {
        while self
            .overflow
            .front()
            .is_some_and(|event| self.socket.push(event))
        {
            self.overflow.pop_front();
        }
        !self.overflow.is_empty()
    }

    /// Drops the unread events that `stale` picks, and counts them.
    pub fn discard(&mut self, stale: impl Fn(&[u8]) -> bool) -> u32 {
        let mut unread: VecDeque<_> = std::iter::from_fn(|| self.socket.pop()).collect();
        unread.append(&mut self.overflow);
        let before = unread.len();
        unread.retain(|event| !stale(event));
        let discarded = before - unread.len();
        self.overflow = unread;
        self.refill();
        discarded as u32
    }

    /// Wakes the reader with end-of-file, which is as near as a socket comes to the kernel's EIO.
    pub fn hang_up(&mut self) {
        self.discard(|_| true);
        self.socket.push(&[]);
        // It fails only on a socket that is not connected.
        let _ = self.socket.0.shutdown(Shutdown::Both);
    }
}
