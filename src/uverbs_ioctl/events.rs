//! Asynchronous events, and what they say about the device's health.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use zerocopy::{FromBytes, IntoBytes};

use super::abi::verbs;
use super::context::Context;
use super::ids::{CqNumber, QpNumber, SrqNumber};
use super::values::{AsyncEvent, PortNumber};
use crate::error::{Error, Result};

/// How long the kernel may take to destroy a removed device's objects.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(30);

/// Our name for an object in the kernel's events. None is used twice, so none can go stale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct UserHandle(pub(super) u64);

impl UserHandle {
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

#[derive(Debug)]
pub(super) struct Events {
    fd: OwnedFd,
    fatal: AtomicBool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The card's number for each live object.
    numbers: HashMap<UserHandle, u32>,
    /// Events that were read on the way to a health verdict.
    unread: VecDeque<AsyncEvent>,
}

impl Events {
    pub(super) fn new(fd: OwnedFd) -> Self {
        Self {
            fd,
            fatal: AtomicBool::new(false),
            state: Mutex::default(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn register(&self, user_handle: UserHandle, number: u32) {
        self.lock().numbers.insert(user_handle, number);
    }

    pub(super) fn unregister(&self, user_handle: UserHandle) {
        self.lock().numbers.remove(&user_handle);
    }

    /// Takes one event from the kernel, skipping those of objects that are gone.
    fn read(&self, state: &State) -> Result<Option<AsyncEvent>> {
        loop {
            let event = match read_event::<verbs::AsyncEvent>(&self.fd) {
                Ok(Some(raw)) => decode(raw, &state.numbers),
                Ok(None) => return Ok(None),
                // The kernel closes the queue once the device is gone.
                Err(Errno::EIO) if self.fatal.load(Ordering::Acquire) => return Ok(None),
                Err(Errno::EIO) => Some(AsyncEvent::DeviceFatal),
                Err(errno) => return Err(Error::kernel("read an asynchronous event", errno)),
            };
            if let Some(event) = event {
                tracing::debug!(?event, "asynchronous event");
                self.fatal
                    .fetch_or(event == AsyncEvent::DeviceFatal, Ordering::AcqRel);
                return Ok(Some(event));
            }
        }
    }
}

/// Reads one event from a non-blocking descriptor. The end of the file counts as EIO.
pub(super) fn read_event<T: FromBytes + IntoBytes>(fd: impl AsFd) -> Result<Option<T>, Errno> {
    let mut event = T::new_zeroed();
    loop {
        return match nix::unistd::read(&fd, event.as_mut_bytes()) {
            Ok(len) if len == size_of::<T>() => Ok(Some(event)),
            Ok(_) => Err(Errno::EIO),
            Err(Errno::EINTR) => continue,
            Err(Errno::EAGAIN) => Ok(None),
            Err(errno) => Err(errno),
        };
    }
}

/// The codes are `enum ib_event_type` of the kernel's `ib_verbs.h`.
fn decode(raw: verbs::AsyncEvent, numbers: &HashMap<UserHandle, u32>) -> Option<AsyncEvent> {
    let number = numbers.get(&UserHandle(raw.element)).copied();
    let qp = number.map(QpNumber::new);
    let srq = number.map(SrqNumber::new);
    let port = PortNumber::new(raw.element as u8);
    Some(match raw.event_type {
        0 => AsyncEvent::CqError(CqNumber::new(number?)),
        1 => AsyncEvent::QpFatal(qp?),
        2 => AsyncEvent::QpRequestError(qp?),
        3 => AsyncEvent::QpAccessError(qp?),
        4 => AsyncEvent::CommunicationEstablished(qp?),
        5 => AsyncEvent::SendQueueDrained(qp?),
        6 => AsyncEvent::PathMigrated(qp?),
        7 => AsyncEvent::PathMigrationFailed(qp?),
        8 => AsyncEvent::DeviceFatal,
        9 => AsyncEvent::PortActive(port),
        10 => AsyncEvent::PortDown(port),
        11 => AsyncEvent::LidChanged(port),
        12 => AsyncEvent::PartitionKeysChanged(port),
        13 => AsyncEvent::SubnetManagerChanged(port),
        14 => AsyncEvent::SrqError(srq?),
        15 => AsyncEvent::SrqLimitReached(srq?),
        16 => AsyncEvent::LastReceiveReached(qp?),
        17 => AsyncEvent::ClientReregister(port),
        18 => AsyncEvent::GidsChanged(port),
        code => AsyncEvent::Unknown(code),
    })
}

impl Context {
    /// Readable while the kernel holds an event. Those that [`Self::check_health`] set aside do
    /// not count.
    pub(crate) fn async_fd(&self) -> BorrowedFd<'_> {
        self.events.fd.as_fd()
    }

    /// The next event, without waiting.
    pub(crate) fn next_async_event(&self) -> Result<Option<AsyncEvent>> {
        let mut state = self.events.lock();
        match state.unread.pop_front() {
            Some(event) => Ok(Some(event)),
            None => self.events.read(&state),
        }
    }

    /// Fails with [`Error::DeviceRemoved`] after a fatal event. It empties the descriptor, shows
    /// each new event to `observe`, and keeps them all for [`Self::next_async_event`].
    pub(crate) fn check_health(&self, mut observe: impl FnMut(AsyncEvent)) -> Result<()> {
        let mut state = self.events.lock();
        while let Some(event) = self.events.read(&state)? {
            observe(event);
            state.unread.push_back(event);
        }
        if self.has_failed() {
            return Err(Error::DeviceRemoved {
                operation: "use the device",
            });
        }
        Ok(())
    }

    /// Whether a fatal event has been read. It makes no system call.
    pub(crate) fn has_failed(&self) -> bool {
        self.events.fatal.load(Ordering::Acquire)
    }

    /// Waits until the kernel has destroyed a removed device's objects, and says whether it has.
    ///
    /// Commands fail with EIO from the start of a removal, while the card may still write to
    /// memory. The fatal event comes when the async descriptor is torn down, and as our oldest
    /// object it goes after the queues.
    pub(super) fn await_teardown(&self) -> bool {
        let deadline = Instant::now() + TEARDOWN_TIMEOUT;
        while self.check_health(drop).is_ok() && Instant::now() < deadline {
            // Another thread may take the event, so look again soon. An interruption does no harm.
            let _ = poll(&mut [PollFd::new(self.async_fd(), PollFlags::POLLIN)], 20u8);
        }
        self.has_failed()
    }
}
