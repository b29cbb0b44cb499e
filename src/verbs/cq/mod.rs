//! Completion queues.

#![allow(unsafe_code)]

mod handle;
mod wait;

use std::fmt;
use std::ops::Deref;

pub use handle::CqHandle;
pub(crate) use handle::{Member, Reservation};
pub use wait::Wake;

use crate::mlx5::completion::Completion;
use crate::mlx5::completion_ring::CompletionRing;
use crate::mlx5::shim::POLL_BATCH;
use crate::types::{Result, setters};
use crate::verbs::Device;

/// The size of a CQ's entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CqeSize {
    /// Messages of up to 32 bytes arrive inside the entry.
    #[default]
    Bytes64 = 64,
    /// Messages of up to 64 bytes arrive inside the entry. It suits 128-byte cache lines.
    Bytes128 = 128,
}

/// How to make a [`CompletionQueue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CqOptions {
    /// The sum of the depths of the queues that it has to serve.
    pub capacity: u32,
    /// The size of each entry.
    pub entry_size: CqeSize,
    /// The interrupt vector of its events, and so the core that handles them.
    pub vector: u32,
}

impl CqOptions {
    /// A CQ of at least that capacity.
    pub const fn new(capacity: u32) -> Self {
        Self {
            capacity,
            entry_size: CqeSize::Bytes64,
            vector: 0,
        }
    }

    setters!(entry_size: CqeSize, vector: u32);
}

/// The one poller of a completion queue.
///
/// It derefs to its [`CqHandle`], through which other threads can create queue pairs on it.
///
/// Polling is wait-free, whatever other threads do: it uses no locked instruction, and never
/// allocates or enters the kernel. A poll may pass over CQEs that give no completion, such as a
/// dropped queue pair's, for at most one lap of the ring. Dropping a completion is one store for a
/// plain [`Buffer`](crate::Buffer), and a locked instruction for a frozen one or a region. The last
/// hold on a region, a list or a dropped pool frees it, which may block.
///
/// Its descriptor becomes readable when a completion arrives after [`arm`](Self::arm).
pub struct CompletionQueue {
    pub(crate) ring: CompletionRing,
    handle: CqHandle,
}

impl Device {
    /// Creates a completion queue for queues whose depths add up to at most `capacity`.
    pub fn create_cq(&self, capacity: u32) -> Result<CompletionQueue> {
        self.create_cq_with(&CqOptions::new(capacity))
    }

    /// As [`create_cq`](Self::create_cq), with options.
    pub fn create_cq_with(&self, options: &CqOptions) -> Result<CompletionQueue> {
        let (handle, ring) = CqHandle::create(self, options)?;
        Ok(CompletionQueue { ring, handle })
    }
}

impl CompletionQueue {
    /// The most completions that one call to [`poll_each`](Self::poll_each) takes.
    pub const MAX_BATCH: usize = POLL_BATCH as usize;

    /// The next completion, if there is one.
    ///
    /// A card that has been removed completes nothing, so call
    /// [`check_health`](Self::check_health) now and then.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        self.ring.poll()
    }

    /// Gives `each` up to `most` completions, and at most [`MAX_BATCH`](Self::MAX_BATCH), then
    /// tells the card once. It returns how many there were.
    #[inline(always)]
    pub fn poll_each(&mut self, most: usize, each: impl FnMut(Completion)) -> usize {
        self.ring.poll_each(most, each)
    }

    /// A handle for other threads.
    pub fn handle(&self) -> CqHandle {
        self.handle.clone()
    }

    /// Fails if the device or this queue has failed. It makes a system call.
    ///
    /// After a failure it stops the queue pairs, and the next polls give back every outstanding
    /// request, as [`Cause::Stopped`](crate::Cause::Stopped) unless it had completed. It also frees
    /// what dropped queue pairs left behind.
    pub fn check_health(&mut self) -> Result<()> {
        let verdict = self
            .device()
            .check_health()
            .and_then(|()| self.known_failure());
        let failed = self.known_failure().is_err();
        let (stopped, still) = self.handle.stopped_members(failed);
        // A dropped QP's last CQEs keep its SRQ tied to this queue, and so from giving buffers back.
        if failed || !stopped.is_empty() {
            let key = self.handle.key();
            self.ring.salvage(|out| {
                for member in &stopped {
                    // SAFETY: this is the poller, and it has taken every CQE since the member stopped.
                    unsafe { member.abandon(key, still, out) };
                }
            });
        }
        self.handle.free_parked();
        verdict
    }
}

impl Deref for CompletionQueue {
    type Target = CqHandle;

    fn deref(&self) -> &CqHandle {
        &self.handle
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.handle.lose_poller();
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionQueue")
            .field(&self.handle)
            .finish()
    }
}
