//! A private copy of a port's link events, which leaves the device's own events to the program.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::Context;
use crate::os::lock;
use crate::types::{AsyncEvent, Error, PortNumber, PortState, Result};

/// How many changes are kept for a program that reads none.
const MAX_UNREAD: usize = 1024;

/// Hears of a change whenever any thread reads the device's events. It is readable until taken.
///
/// A failure of the device or of any CQ makes it readable too, since reading that event leaves the
/// device's own descriptor empty.
#[derive(Debug)]
pub(crate) struct PortWatch {
    port: PortNumber,
    /// The port's states, oldest first. One may repeat. It is `Some` while `ready` is readable.
    unread: Mutex<Option<VecDeque<bool>>>,
    ready: EventFd,
}

#[derive(Debug, Default)]
pub(super) struct PortWatches(Mutex<Vec<Weak<PortWatch>>>);

impl PortWatches {
    pub(super) fn tell(&self, event: Option<AsyncEvent>) {
        let (port, is_up) = match event {
            Some(AsyncEvent::PortActive(port)) => (Some(port), Some(true)),
            Some(AsyncEvent::PortDown(port)) => (Some(port), Some(false)),
            Some(AsyncEvent::DeviceFatal | AsyncEvent::CqError(_)) => (None, None),
            _ => return,
        };
        let watches = lock(&self.0);
        let live = watches.iter().filter_map(Weak::upgrade);
        live.filter(|it| port.is_none_or(|port| it.port == port))
            .for_each(|it| it.note(is_up));
    }
}

impl PortWatch {
    /// Makes it readable, and keeps the port's new state if there is one.
    fn note(&self, is_up: Option<bool>) {
        let mut guard = lock(&self.unread);
        let unread = guard.get_or_insert_default();
        unread.extend(is_up);
        if unread.len() > MAX_UNREAD {
            unread.pop_front();
        }
        // The counter has 64 bits, so this cannot fail.
        let _ = self.ready.write(1);
    }

    /// Whether the link was up after each change since the last call.
    pub(crate) fn take(&self) -> VecDeque<bool> {
        let mut unread = lock(&self.unread);
        if unread.is_some() {
            // The counter is not zero, so this cannot fail.
            let _ = self.ready.read();
        }
        unread.take().unwrap_or_default()
    }
}

impl AsFd for PortWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

impl Context {
    /// A link that is down already counts as a change.
    pub(crate) fn watch_port(&self, port: PortNumber) -> Result<Arc<PortWatch>> {
        let ready = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|errno| Error::kernel("watch a port", errno))?;
        let watch = Arc::new(PortWatch {
            port,
            unread: Mutex::default(),
            ready,
        });
        // What happened before now is not news.
        self.read_events()?;
        // Under the lock, a change that follows the query is also noted after it.
        let mut watches = lock(&self.events.port_watches.0);
        watches.retain(|it| it.strong_count() != 0);
        watches.push(Arc::downgrade(&watch));
        if self.query_port(port)?.state != PortState::Active {
            watch.note(Some(false));
        }
        Ok(watch)
    }
}
