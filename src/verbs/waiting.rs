//! Turns a non-blocking attempt into a blocking or an awaitable call.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::mlx5::completion::Completion;
use crate::types::{Error, Result};
use crate::verbs::cq::CompletionQueue;

/// A device can fail without waking any of our descriptors, so no sleep is longer.
const HEALTH_INTERVAL: Duration = Duration::from_millis(200);
const MAX_DESCRIPTORS: usize = 3;

pub(crate) type Descriptors<'a> = ArrayVec<BorrowedFd<'a>, MAX_DESCRIPTORS>;

/// Something that can be tried again whenever one of its descriptors is readable.
pub(crate) trait Waitable {
    type Output;
    /// What is being waited for, to complete "cannot ...".
    const OPERATION: &'static str;

    /// After `Ok(None)`, progress makes a descriptor readable.
    fn attempt(&mut self) -> Result<Option<Self::Output>>;

    fn descriptors(&self) -> Descriptors<'_>;
}

/// When a wait gives up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub(crate) const NEVER: Self = Self(None);

    pub(crate) fn after(timeout: Duration) -> Self {
        Self(Instant::now().checked_add(timeout))
    }

    fn next_sleep(self, operation: &'static str) -> Result<Duration> {
        match self
            .0
            .map(|end| end.saturating_duration_since(Instant::now()))
        {
            Some(Duration::ZERO) => Err(Error::TimedOut { operation }),
            left => Ok(left.unwrap_or(Duration::MAX).min(HEALTH_INTERVAL)),
        }
    }
}

pub(crate) fn block<W: Waitable>(waitable: &mut W, deadline: Deadline) -> Result<W::Output> {
    loop {
        if let Some(output) = waitable.attempt()? {
            return Ok(output);
        }
        let sleep = deadline.next_sleep(W::OPERATION)?;
        let watched = waitable
            .descriptors()
            .into_iter()
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match ppoll(
            &mut watched.collect::<ArrayVec<_, MAX_DESCRIPTORS>>(),
            Some(sleep.into()),
            None,
        ) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(Error::kernel(W::OPERATION, errno)),
        }
    }
}

/// As [`block`]. An output is returned in the very poll that took it, so a dropped future loses none.
#[cfg(feature = "tokio")]
#[allow(unsafe_code)]
pub(crate) async fn suspend<W: Waitable>(
    waitable: &mut W,
    deadline: Deadline,
) -> Result<W::Output> {
    use std::task::Poll;

    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;

    loop {
        // A queue that is never empty must not starve the thread's other tasks.
        tokio::task::coop::consume_budget().await;
        if let Some(output) = waitable.attempt()? {
            return Ok(output);
        }
        let sleep = deadline.next_sleep(W::OPERATION)?;
        // Each sleep registers copies of its own, which ties no handle to one runtime and leaves
        // the caller free to watch the originals.
        let register = |fd: BorrowedFd<'_>| {
            let copy = fd.try_clone_to_owned()?;
            // SAFETY: the `AsyncFd` owns the copy, so it stays open and the same.
            Ok(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?)
        };
        let watched: std::io::Result<ArrayVec<_, MAX_DESCRIPTORS>> =
            waitable.descriptors().into_iter().map(register).collect();
        let watched = watched.map_err(|error| Error::io(W::OPERATION, &error))?;
        let readable = std::future::poll_fn(|context| {
            let ready = watched
                .iter()
                .any(|fd| fd.poll_read_ready(context).is_ready());
            if ready {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        });
        // Either way it is time for another attempt.
        let _ = tokio::time::timeout(sleep, readable).await;
    }
}

impl Waitable for CompletionQueue {
    type Output = Completion;
    const OPERATION: &'static str = "wait for a completion";

    fn attempt(&mut self) -> Result<Option<Completion>> {
        match self.wait_timeout(Duration::ZERO) {
            Err(Error::TimedOut { .. }) => Ok(None),
            other => other.map(Some),
        }
    }

    fn descriptors(&self) -> Descriptors<'_> {
        Descriptors::from_iter([std::os::fd::AsFd::as_fd(self)])
    }
}

#[cfg(feature = "tokio")]
impl CompletionQueue {
    /// As [`wait`](Self::wait), for a tokio runtime with I/O and time enabled.
    ///
    /// It is cancel safe: a completion stays in the queue until the future returns it.
    pub async fn wait_async(&mut self) -> Result<Completion> {
        suspend(self, Deadline::NEVER).await
    }
}
