//! Reads a device's events, serves its hang-ups and probes its peers, on behalf of the tasks that
//! await its queues.
//!
//! One task does each for a whole runtime, so that an event which concerns no sleeper wakes none.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, Id};
use tokio::task::JoinHandle;

use super::Context;
use crate::os::lock;

/// The tasks end when this is dropped, with the device.
#[derive(Debug)]
pub(super) struct EventReader {
    runtime: Id,
    tasks: [JoinHandle<()>; 3],
}

impl Drop for EventReader {
    fn drop(&mut self) {
        self.tasks.iter().for_each(JoinHandle::abort);
    }
}

impl Context {
    /// Starts the reader in the current runtime, unless it has one.
    pub(crate) fn read_events_in(self: &Arc<Self>, runtime: &Handle) -> io::Result<()> {
        let readers = &mut *lock(&self.events.readers);
        readers.retain(|reader| !reader.tasks.iter().all(JoinHandle::is_finished));
        if self.has_failed() || readers.iter().any(|reader| reader.runtime == runtime.id()) {
            return Ok(());
        }
        let hangups = Arc::clone(&self.events.hangups);
        let (context, connections) = (Arc::downgrade(self), Arc::clone(&hangups));
        let read_events = when_readable(Arc::clone(&self.events.fd), move || {
            (context.upgrade()).is_some_and(|context| context.check_health(drop).is_ok())
        })?;
        let serve_hangups = when_readable(hangups, move || {
            connections.serve();
            true
        })?;
        let hosts = Arc::clone(self.peer_hosts());
        let probe_peers = when_readable(Arc::clone(&hosts), move || {
            hosts.serve();
            true
        })?;
        readers.push(EventReader {
            runtime: runtime.id(),
            tasks: [
                runtime.spawn(read_events),
                runtime.spawn(serve_hangups),
                runtime.spawn(probe_peers),
            ],
        });
        Ok(())
    }
}

/// Calls `empty` after each arrival, for as long as it returns true.
fn when_readable<F: AsRawFd, E: Fn() -> bool>(
    file: Arc<F>,
    empty: E,
) -> io::Result<impl Future<Output = ()> + use<F, E>> {
    // The kernel reports the end of a removed device's events as an error.
    let interest = Interest::READABLE | Interest::ERROR;
    // SAFETY: the `AsyncFd` shares the ownership of the descriptor, so it stays open.
    let file = unsafe { AsyncFd::register_with_interest(file, interest) }?;
    Ok(async move {
        while let Ok(mut readable) = file.ready(interest).await {
            readable.clear_ready();
            if !empty() {
                return;
            }
        }
    })
}
