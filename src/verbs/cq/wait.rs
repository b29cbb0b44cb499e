//! Sleeping until a completion arrives.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use super::CompletionQueue;
use crate::mlx5::completion::Completion;
use crate::types::{Error, Result};

/// Another thread may take a fatal event off the device's descriptor, so no sleep is longer.
const HEALTH_INTERVAL: Duration = Duration::from_millis(200);

/// Which completions wake an armed queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wake {
    /// Any.
    #[default]
    Any,
    /// Failures, and messages that their sender marked as solicited.
    Solicited,
}

impl CompletionQueue {
    /// Clears the descriptor, and asks for it to become readable at the next completion.
    ///
    /// For an event loop: arm, **then** poll until empty, then sleep on the descriptor. In that
    /// order no wake-up is missed. One may be spurious.
    pub fn arm(&mut self, wake: Wake) -> Result<()> {
        self.device().context().check_owner("arm a CQ")?;
        while self.handle.channel().next_event()?.is_some() {
            self.ring.count_event();
        }
        let (uar, _) = self.handle.device().registers().plain();
        // SAFETY: the CQ was created on this UAR, which the device keeps mapped.
        unsafe {
            self.ring
                .arm(uar, self.handle.number(), wake == Wake::Solicited)
        };
        Ok(())
    }

    /// Sleeps until there is a completion.
    ///
    /// After a failure of the device or the queue, it gives back every outstanding request and then fails.
    pub fn wait(&mut self) -> Result<Completion> {
        self.wait_timeout(Duration::MAX)
    }

    /// As [`wait`](Self::wait), but fails with [`Error::TimedOut`] once `timeout` has passed.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Completion> {
        const OPERATION: &str = "wait for a completion";
        if let Some(completion) = self.poll() {
            return Ok(completion);
        }
        let start = Instant::now();
        loop {
            let armed = self.arm(Wake::Any);
            let health = self.check_health();
            if let Some(completion) = self.poll() {
                return Ok(completion);
            }
            health?;
            // A removal closes the channel before its event arrives, and the event frees the buffers.
            let closed = matches!(armed, Err(Error::DeviceRemoved { .. }));
            if !closed {
                armed?;
            }
            let left = timeout.saturating_sub(start.elapsed());
            if left.is_zero() {
                return Err(Error::TimedOut {
                    operation: OPERATION,
                });
            }
            let device = self.handle.device().context().async_fd();
            let mut watched = [device, self.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let watched = if closed {
                &mut watched[..1]
            } else {
                &mut watched[..]
            };
            match ppoll(watched, Some(left.min(HEALTH_INTERVAL).into()), None) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(Error::kernel(OPERATION, errno)),
            }
            if let Some(completion) = self.poll() {
                return Ok(completion);
            }
        }
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.channel().as_fd()
    }
}
