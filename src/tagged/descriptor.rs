//! What an event loop sleeps on.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::types::{Error, Result};
use crate::verbs::cq::CompletionQueue;

/// Readable when the endpoint's CQ is, or when a health check is due. A dead peer completes nothing,
/// so the CQ alone would never end the sleep.
pub(super) struct Descriptor {
    either: Epoll,
    timer: TimerFd,
}

impl Descriptor {
    pub(super) fn new(cq: &CompletionQueue) -> Result<Self> {
        let make = || -> Result<Self, Errno> {
            let either = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
            let channel = cq.watch().map(|it| it.fd);
            for fd in channel.into_iter().chain([timer.as_fd()]) {
                either.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            }
            Ok(Self { either, timer })
        };
        make().map_err(|errno| Error::kernel("create a tag endpoint", errno))
    }

    /// Clears the timer, and sets it again.
    pub(super) fn wake_in(&self, time: Duration) {
        // Zero would stop it. The call does not fail on a timer that exists, for a time in range.
        let time = Expiration::OneShot(time.max(Duration::from_nanos(1)).into());
        let _ = self.timer.set(time, TimerSetTimeFlags::empty());
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.either.0.as_fd()
    }
}
