//! Wakes every thread and task that sleeps on a device.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::lock;

/// How many times an [`Alarm`] has been raised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Raised(u64);

/// One thread reads a failure from the kernel, and this tells the others. So no sleep needs a timer.
#[derive(Debug)]
pub(crate) struct Alarm {
    /// Changed only under the lock of `threads`.
    raised: AtomicU64,
    threads: Mutex<Threads>,
    /// Readable while `Threads::to_wake` is not zero.
    bell: EventFd,
    #[cfg(feature = "tokio")]
    tasks: tokio::sync::Notify,
}

#[derive(Debug, Default)]
struct Threads {
    /// Those that fell asleep since it was last raised.
    asleep: u32,
    /// Those that fell asleep before.
    to_wake: u32,
}

/// A thread's sleep. Its descriptor becomes readable when the alarm is raised.
pub(crate) struct Sleeper<'a> {
    alarm: &'a Alarm,
    since: Raised,
}

impl Alarm {
    pub(crate) fn new() -> Result<Self, Errno> {
        Ok(Self {
            raised: AtomicU64::new(0),
            threads: Mutex::default(),
            bell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            #[cfg(feature = "tokio")]
            tasks: tokio::sync::Notify::new(),
        })
    }

    pub(crate) fn raised(&self) -> Raised {
        Raised(self.raised.load(Ordering::SeqCst))
    }

    /// Call it after the failure has been recorded where the sleepers will look.
    pub(crate) fn raise(&self) {
        let mut threads = lock(&self.threads);
        self.raised.fetch_add(1, Ordering::SeqCst);
        threads.to_wake += mem::take(&mut threads.asleep);
        if threads.to_wake != 0 {
            // It fails only when the counter is full.
            let _ = self.bell.write(1);
        }
        drop(threads);
        #[cfg(feature = "tokio")]
        self.tasks.notify_waiters();
    }

    /// `None` if it has been raised since `seen`, and so the thread must look again first.
    pub(crate) fn fall_asleep(&self, seen: Raised) -> Option<Sleeper<'_>> {
        let mut threads = lock(&self.threads);
        (self.raised() == seen).then(|| {
            threads.asleep += 1;
            Sleeper {
                alarm: self,
                since: seen,
            }
        })
    }

    /// Returns once it has been raised since `seen`.
    #[cfg(feature = "tokio")]
    pub(crate) async fn raised_since(&self, seen: Raised) {
        // Made first, since it hears every later `notify_waiters`.
        let notified = self.tasks.notified();
        if self.raised() == seen {
            notified.await;
        }
    }
}

impl AsFd for Sleeper<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.alarm.bell.as_fd()
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        let mut threads = lock(&self.alarm.threads);
        if self.alarm.raised() == self.since {
            threads.asleep -= 1;
            return;
        }
        threads.to_wake -= 1;
        if threads.to_wake == 0 {
            // The counter is not zero, so this cannot fail.
            let _ = self.alarm.bell.read();
        }
    }
}
