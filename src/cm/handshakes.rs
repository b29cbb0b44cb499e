//! The handshakes that a listener has answered and whose peers have yet to confirm.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::{Connection, failure};
use crate::os::fork::Origin;
use crate::os::watched::Watched;
use crate::types::{Error, Result};
use crate::verbs::waiting::{Deadline, Sources, Timebase, Waitable};

const OPERATION: &str = "accept";
/// How long a lone handshake runs before the next one starts beside it.
///
/// A prompt peer confirms well within this, so `accept` seldom makes a QP that its caller did not
/// ask for yet, and for which a shared CQ may have no room. The time halves with each slow peer, so
/// any number of them delay the others by twice this at most.
const HEAD_START: Duration = Duration::from_millis(50);

#[derive(Debug)]
struct Descriptors(Epoll);

impl AsFd for Descriptors {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

#[derive(Debug)]
struct Handshake {
    connection: Connection,
    expiry: Deadline,
    head_start: Deadline,
}

#[derive(Debug)]
pub(super) struct Handshakes {
    /// By order of arrival, which is also their order of expiry.
    running: BTreeMap<u64, Handshake>,
    /// Those of the running handshakes, each under its key.
    descriptors: Watched<Descriptors>,
    next_key: u64,
    origin: Origin,
}

fn refused(errno: Errno) -> Error {
    Error::kernel(OPERATION, errno)
}

impl Handshakes {
    pub(super) fn new() -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(refused)?;
        Ok(Self {
            running: BTreeMap::new(),
            descriptors: Watched::new(Descriptors(epoll)),
            next_key: 0,
            origin: Origin::here(),
        })
    }

    /// Sends the acceptance. A peer that has withdrawn is passed over.
    pub(super) fn start(
        &mut self,
        mut connection: Connection,
        timebase: Timebase,
        timeout: Duration,
    ) -> Result<()> {
        if let Err(error) = connection.start() {
            return failure::pass_over_if_the_peers(error);
        }
        let event = EpollEvent::new(EpollFlags::EPOLLIN, self.next_key);
        (self.descriptors.get().0.add(connection.watch().fd, event)).map_err(refused)?;
        let head_start = HEAD_START / (1 << self.running.len().min(31));
        let handshake = Handshake {
            connection,
            expiry: Deadline::after(timebase.clone(), timeout),
            head_start: Deadline::after(timebase, head_start),
        };
        self.running.insert(self.next_key, handshake);
        self.next_key += 1;
        Ok(())
    }

    /// When the newest handshake's head start ends.
    pub(super) fn head_start(&self) -> Option<&Deadline> {
        let (_, newest) = self.running.last_key_value()?;
        Some(&newest.head_start)
    }

    /// Gives up on the oldest until at most `limit` are left.
    pub(super) fn trim(&mut self, limit: usize) {
        while self.running.len() > limit {
            self.give_up_on_oldest();
        }
    }

    /// If `error` is a shortage, gives up on the oldest to relieve it. It says whether it did.
    pub(super) fn make_room_after(&mut self, error: &Error) -> bool {
        let is_shortage = matches!(error, Error::OverLimit { .. } | Error::Memlock { .. })
            || matches!(
                error.errno(),
                Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)
            );
        let can_help = is_shortage && !self.running.is_empty();
        if can_help {
            self.give_up_on_oldest();
        }
        can_help
    }

    /// The next connection whose peer has confirmed. Those that failed or ran out of time are dropped.
    pub(super) fn next_established(&mut self) -> Result<Option<Connection>> {
        // The kernel refuses a forked child's commands, so it would take each handshake for a failed
        // one, and out of the epoll set that it shares with its parent.
        if !self.origin.is_here() {
            return Err(Error::CredentialsChanged {
                operation: OPERATION,
            });
        }
        let mut ready = [EpollEvent::empty()];
        while !self.running.is_empty()
            && (self
                .descriptors
                .get()
                .0
                .wait(&mut ready, EpollTimeout::ZERO))
            .map_err(refused)?
                == 1
        {
            let key = ready[0].data();
            let Some(handshake) = self.running.get_mut(&key) else {
                break;
            };
            match handshake.connection.link_mut().attempt() {
                Ok(None) => {}
                Ok(Some(())) => return Ok(self.remove(key)),
                Err(error) => {
                    self.remove(key);
                    failure::pass_over_if_the_peers(error)?;
                }
            }
        }
        while self.oldest_expiry().is_some_and(Deadline::has_passed) {
            self.give_up_on_oldest();
        }
        Ok(None)
    }

    /// Adds what can end a handshake.
    pub(super) fn add_to<'a>(&'a self, sources: Sources<'a>) -> Sources<'a> {
        (sources.watching([self.descriptors.watch()]))
            .or_at(self.oldest_expiry().unwrap_or(&Deadline::NEVER))
    }

    fn oldest_expiry(&self) -> Option<&Deadline> {
        Some(&self.running.first_key_value()?.1.expiry)
    }

    fn give_up_on_oldest(&mut self) {
        let oldest = self.running.keys().next().copied();
        if let Some(connection) = oldest.and_then(|key| self.remove(key)) {
            tracing::debug!(peer = %connection.peer_addr(), "gave up on a silent peer");
        }
    }

    fn remove(&mut self, key: u64) -> Option<Connection> {
        let connection = self.running.remove(&key)?.connection;
        // It fails only for a descriptor that was never added.
        let _ = self.descriptors.get().0.delete(connection.watch().fd);
        Some(connection)
    }
}
