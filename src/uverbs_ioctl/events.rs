//! Asynchronous events, and what they say about the device's health.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use zerocopy::{FromBytes, IntoBytes};

use super::abi::verbs;
use super::cm::Manager;
use super::context::Context;
use super::hangups::Hangups;
use super::peer_hosts::PeerHosts;
use crate::os::alarm::Alarm;
use crate::os::fork;
use crate::types::{AsyncEvent, CqNumber, Error, PortNumber, QpNumber, Result, SrqNumber};

/// How long the kernel may take to destroy a removed device's objects.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(30);
/// How many events are kept for a program that checks health but reads none.
const MAX_UNREAD: usize = 65_536;
const CQ_ERROR: u32 = 0;
const DEVICE_FATAL: u32 = 8;
const LAST_RECEIVE: u32 = 16;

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
    pub(super) fd: Arc<OwnedFd>,
    /// Readable while `State::unread` is not empty.
    set_aside: EventFd,
    /// Watches the other two, and `peer_hosts`.
    either: Epoll,
    fatal: AtomicBool,
    alarm: Alarm,
    pub(super) hangups: Arc<Hangups>,
    pub(super) peer_hosts: Arc<PeerHosts>,
    #[cfg(feature = "tokio")]
    pub(super) readers: Mutex<Vec<super::event_reader::EventReader>>,
    pub(super) port_watches: super::port_watch::PortWatches,
    origin: fork::Origin,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    objects: HashMap<UserHandle, LiveObject>,
    /// Events that were read on the way to a health verdict, by their turn.
    unread: BTreeMap<u64, verbs::AsyncEvent>,
    next_turn: u64,
}

#[derive(Debug)]
struct LiveObject {
    /// The card's number for it.
    number: u32,
    overran: bool,
    /// A QP takes no more receives from its SRQ, and has completed those that it had.
    reached_last_receive: bool,
    /// Where that event was put aside, so that dropping many QPs takes no search for each.
    last_receive_turn: Option<u64>,
    /// The event that put a QP in the error state.
    fault: Option<AsyncEvent>,
}

impl Events {
    pub(super) fn new(fd: OwnedFd, manager: Manager) -> Result<Self, Errno> {
        let peer_hosts = Arc::new(PeerHosts::new(manager)?);
        let set_aside = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let either = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for source in [fd.as_fd(), set_aside.as_fd(), peer_hosts.as_fd()] {
            either.add(source, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        Ok(Self {
            fd: Arc::new(fd),
            set_aside,
            either,
            fatal: AtomicBool::new(false),
            alarm: Alarm::new()?,
            hangups: Arc::new(Hangups::new()?),
            peer_hosts,
            #[cfg(feature = "tokio")]
            readers: Mutex::default(),
            port_watches: Default::default(),
            origin: fork::Origin::here(),
            state: Mutex::default(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn register(&self, user_handle: UserHandle, number: u32) {
        self.lock().objects.insert(
            user_handle,
            LiveObject {
                number,
                overran: false,
                reached_last_receive: false,
                last_receive_turn: None,
                fault: None,
            },
        );
    }

    pub(super) fn unregister(&self, user_handle: UserHandle) {
        self.lock().objects.remove(&user_handle);
    }

    /// Whether anyone has read this CQ's error event.
    pub(super) fn overran(&self, user_handle: UserHandle) -> bool {
        self.lock()
            .objects
            .get(&user_handle)
            .is_some_and(|object| object.overran)
    }

    /// Takes one event from the kernel, and remembers it if it is fatal to the device or a CQ.
    fn read(&self, state: &mut State) -> Result<Option<verbs::AsyncEvent>> {
        let raw = match read_event::<verbs::AsyncEvent>(&self.fd) {
            Ok(Some(raw)) => raw,
            Ok(None) => return Ok(None),
            // The kernel closes the queue once the device is gone.
            Err(Errno::EIO) if self.fatal.load(Ordering::Acquire) => return Ok(None),
            Err(Errno::EIO) => verbs::AsyncEvent {
                event_type: DEVICE_FATAL,
                ..Default::default()
            },
            Err(errno) => return Err(Error::kernel("read an asynchronous event", errno)),
        };
        let event = decode(raw, state);
        tracing::debug!(?event, "asynchronous event");
        self.fatal
            .fetch_or(raw.event_type == DEVICE_FATAL, Ordering::AcqRel);
        if let Some(object) = state.objects.get_mut(&UserHandle(raw.element)) {
            object.overran |= raw.event_type == CQ_ERROR;
            object.reached_last_receive |= raw.event_type == LAST_RECEIVE;
            if let Some(
                AsyncEvent::QpFatal(_)
                | AsyncEvent::QpRequestError(_)
                | AsyncEvent::QpAccessError(_),
            ) = event
            {
                object.fault = object.fault.or(event);
            }
        }
        if matches!(raw.event_type, DEVICE_FATAL | CQ_ERROR) {
            self.alarm.raise();
        }
        // Last, so that whoever it wakes finds a failure recorded.
        self.port_watches.tell(event);
        Ok(Some(raw))
    }

    fn put_aside(&self, state: &mut State, raw: verbs::AsyncEvent) {
        if state.unread.is_empty() {
            // The counter is zero, so this cannot fail.
            let _ = self.set_aside.write(1);
        } else if state.unread.len() == MAX_UNREAD {
            state.unread.pop_first();
        }
        state.next_turn += 1;
        state.unread.insert(state.next_turn, raw);
        if raw.event_type == LAST_RECEIVE
            && let Some(qp) = state.objects.get_mut(&UserHandle(raw.element))
        {
            qp.last_receive_turn = Some(state.next_turn);
        }
    }

    /// Whether a QP's last-receive event has been read since the last call. It is used up.
    pub(super) fn take_last_receive(&self, user_handle: UserHandle) -> bool {
        let state = &mut *self.lock();
        let Some(qp) = state.objects.get_mut(&user_handle) else {
            return false;
        };
        let reached = mem::take(&mut qp.reached_last_receive);
        if let Some(turn) = qp.last_receive_turn.take() {
            self.take_aside(state, turn);
        }
        reached
    }

    /// Gives `change` the event that put a QP in the error state, if one has been read.
    pub(super) fn with_fault<T: Default>(
        &self,
        qp: UserHandle,
        change: impl FnOnce(&mut Option<AsyncEvent>) -> T,
    ) -> T {
        (self.lock().objects.get_mut(&qp)).map_or_else(T::default, |qp| change(&mut qp.fault))
    }

    fn take_oldest(&self, state: &mut State) -> Option<verbs::AsyncEvent> {
        let turn = *state.unread.keys().next()?;
        self.take_aside(state, turn)
    }

    fn take_aside(&self, state: &mut State, turn: u64) -> Option<verbs::AsyncEvent> {
        let raw = state.unread.remove(&turn)?;
        if state.unread.is_empty() {
            // The counter is one, so this cannot fail.
            let _ = self.set_aside.read();
        }
        Some(raw)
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
fn decode(raw: verbs::AsyncEvent, state: &State) -> Option<AsyncEvent> {
    let number = state
        .objects
        .get(&UserHandle(raw.element))
        .map(|object| object.number);
    let qp = number.map(QpNumber::new);
    let srq = number.map(SrqNumber::new);
    let port = PortNumber::new(raw.element as u8);
    Some(match raw.event_type {
        CQ_ERROR => AsyncEvent::CqError(CqNumber::new(number?)),
        1 => AsyncEvent::QpFatal(qp?),
        2 => AsyncEvent::QpRequestError(qp?),
        3 => AsyncEvent::QpAccessError(qp?),
        4 => AsyncEvent::CommunicationEstablished(qp?),
        5 => AsyncEvent::SendQueueDrained(qp?),
        6 => AsyncEvent::PathMigrated(qp?),
        7 => AsyncEvent::PathMigrationFailed(qp?),
        DEVICE_FATAL => AsyncEvent::DeviceFatal,
        9 => AsyncEvent::PortActive(port),
        10 => AsyncEvent::PortDown(port),
        11 => AsyncEvent::LidChanged(port),
        12 => AsyncEvent::PartitionKeysChanged(port),
        13 => AsyncEvent::SubnetManagerChanged(port),
        14 => AsyncEvent::SrqError(srq?),
        15 => AsyncEvent::SrqLimitReached(srq?),
        LAST_RECEIVE => AsyncEvent::LastReceiveReached(qp?),
        17 => AsyncEvent::ClientReregister(port),
        18 => AsyncEvent::GidsChanged(port),
        code => AsyncEvent::Unknown(code),
    })
}

impl Context {
    /// The kernel's own event descriptor.
    pub(crate) fn async_fd(&self) -> BorrowedFd<'_> {
        self.events.fd.as_fd()
    }

    /// Readable while the kernel holds an event, [`Self::check_health`] has set one aside, or
    /// [`Self::probe_peers`] has work.
    pub(crate) fn pending_events_fd(&self) -> BorrowedFd<'_> {
        self.events.either.0.as_fd()
    }

    /// The next event, without waiting. Those of objects that are gone are skipped.
    pub(crate) fn next_async_event(&self) -> Result<Option<AsyncEvent>> {
        self.check_owner("read an asynchronous event")?;
        let state = &mut *self.events.lock();
        loop {
            let raw = match self.events.take_oldest(state) {
                Some(raw) => raw,
                None => match self.events.read(state)? {
                    Some(raw) => raw,
                    None => return Ok(None),
                },
            };
            if let Some(event) = decode(raw, state) {
                return Ok(Some(event));
            }
        }
    }

    /// Fails with [`Error::DeviceRemoved`] after a fatal event. It empties the descriptor, shows
    /// each new event to `observe`, and keeps the latest for [`Self::next_async_event`].
    pub(crate) fn check_health(&self, mut observe: impl FnMut(AsyncEvent)) -> Result<()> {
        self.check_owner("use the device")?;
        let state = &mut *self.events.lock();
        while let Some(raw) = self.events.read(state)? {
            if let Some(event) = decode(raw, state) {
                observe(event);
                self.events.put_aside(state, raw);
            }
        }
        if self.has_failed() {
            return Err(Error::DeviceRemoved {
                operation: "use the device",
            });
        }
        Ok(())
    }

    /// Empties the descriptor. A failure that it learns of is left for [`Self::has_failed`].
    pub(crate) fn read_events(&self) -> Result<()> {
        match self.check_health(drop) {
            Err(Error::DeviceRemoved { .. }) => Ok(()),
            other => other,
        }
    }

    pub(crate) fn peer_hosts(&self) -> &Arc<PeerHosts> {
        &self.events.peer_hosts
    }

    /// Probes the peers' hosts, if that is due. The caller holds no QP's lock.
    pub(crate) fn probe_peers(&self) {
        // A forked child would set its parent's timer.
        if self.events.origin.is_here() {
            self.events.peer_hosts.serve();
        }
    }

    /// Raised when the device or one of its CQs fails.
    pub(crate) fn alarm(&self) -> &Alarm {
        &self.events.alarm
    }

    /// As [`Self::check_owner`] with no system call, and so only for the C library's `fork`.
    pub(crate) fn check_not_forked(&self, operation: &'static str) -> Result<()> {
        if self.events.origin.is_here() {
            Ok(())
        } else {
            Err(Error::Forked { operation })
        }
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
