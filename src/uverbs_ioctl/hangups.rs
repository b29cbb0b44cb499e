//! Lets whoever waits on a bare CQ find out that a connection's peer has gone.
//!
//! rdma_cm tells only the connection's own descriptor, and nothing is flushed until someone acts on
//! that. So each device watches the descriptors of its connections, for the waits on its CQs.

use std::collections::HashMap;
use std::fmt::Debug;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::Context;
use super::peer_hosts::{Loss, TestAdvice};
use crate::os::lock;

/// A connection, as any thread may see it.
pub(crate) trait Connected: Debug + Send + Sync {
    /// Flushes its QPs if the peer has gone. It takes no event away from the connection's owner.
    fn flush_if_hung_up(&self);

    /// Notes how far its traffic has got, because the peer's host may be restarting.
    fn doubt_peer(&self);

    /// Called in each round if the peer has no marker. It follows up the last test of the peer's QP.
    /// If another is advised, it wakes its owner, provided that this can post one safely.
    fn test_peer(&self, advice: TestAdvice);

    /// Flushes its QPs and tells its owner, because the peer is lost.
    fn lose_peer(&self, loss: Loss);
}

/// Its descriptor is readable while a connection has had an event that [`serve`](Self::serve) has not seen.
#[derive(Debug)]
pub(crate) struct Hangups {
    epoll: Epoll,
    connections: Mutex<HashMap<RawFd, Weak<dyn Connected>>>,
}

impl Hangups {
    pub(super) fn new() -> Result<Self, Errno> {
        Ok(Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            connections: Mutex::default(),
        })
    }

    /// Watches `fd` until it is closed.
    pub(crate) fn watch(
        &self,
        fd: BorrowedFd<'_>,
        connection: Weak<dyn Connected>,
    ) -> Result<(), Errno> {
        // A closed descriptor's entry stays until its number is used again, which bounds the table.
        lock(&self.connections).insert(fd.as_raw_fd(), connection);
        // By edge, since the event stays unread for as long as the connection's owner likes.
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
        (self.epoll).add(fd, EpollEvent::new(flags, fd.as_raw_fd() as u64))
    }

    /// Looks at each connection that has had an event since the last call.
    pub(crate) fn serve(&self) {
        let mut ready = [EpollEvent::empty(); 32];
        let mut count = ready.len();
        while count == ready.len() {
            // With no time-out, nothing can interrupt it.
            count = self.epoll.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0);
            for event in &ready[..count] {
                if let Some(connection) = self.connection(event.data() as RawFd) {
                    connection.flush_if_hung_up();
                }
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.connections).is_empty()
    }

    fn connection(&self, fd: RawFd) -> Option<Arc<dyn Connected>> {
        lock(&self.connections).get(&fd)?.upgrade()
    }
}

impl Context {
    pub(crate) fn hangups(&self) -> &Hangups {
        &self.events.hangups
    }
}

impl AsFd for Hangups {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

impl AsRawFd for Hangups {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.0.as_raw_fd()
    }
}
