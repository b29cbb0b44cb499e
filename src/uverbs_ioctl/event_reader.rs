//! Reads a device's events on behalf of the tasks that await its queues.
//!
//! One task does it for each runtime, so that an event which concerns no sleeper wakes none.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, Id};
use tokio::task::JoinHandle;

use super::Context;
use crate::os::lock;

/// The task ends when this is dropped, with the device.
#[derive(Debug)]
pub(super) struct EventReader {
    runtime: Id,
    task: JoinHandle<()>,
}

impl Drop for EventReader {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Context {
    /// Starts the reader in the current runtime, unless it has one.
    pub(crate) fn read_events_in(self: &Arc<Self>, runtime: &Handle) -> io::Result<()> {
        let readers = &mut *lock(&self.events.readers);
        readers.retain(|reader| !reader.task.is_finished());
        if self.has_failed() || readers.iter().any(|reader| reader.runtime == runtime.id()) {
            return Ok(());
        }
        let (fd, context) = (Arc::clone(&self.events.fd), Arc::downgrade(self));
        // The kernel reports the end of a removed device's events as an error.
        let interest = Interest::READABLE | Interest::ERROR;
        // SAFETY: the `AsyncFd` shares the ownership of the descriptor, so it stays open.
        let fd = unsafe { AsyncFd::register_with_interest(fd, interest) }?;
        let task = runtime.spawn(async move {
            while let Ok(mut readable) = fd.ready(interest).await {
                readable.clear_ready();
                if context
                    .upgrade()
                    .is_none_or(|it| it.check_health(drop).is_err())
                {
                    return;
                }
            }
        });
        readers.push(EventReader {
            runtime: runtime.id(),
            task,
        });
        Ok(())
    }
}
