//! Completion queues.

#![allow(unsafe_code)]

mod budget;
mod handle;
mod in_place;
mod wait;

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;

pub(crate) use budget::Reservation;
pub use handle::CqHandle;
use handle::Serves;
pub(crate) use handle::{Member, WeakCq};
pub use in_place::{ReceiveSource, Shown};
pub use wait::Wake;

use crate::mlx5::completion::Completion;
use crate::mlx5::cq::CompletionRing;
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
/// dropped queue pair's, for at most one lap of the ring. Dropping a completion is a few plain stores for a
/// plain [`Buffer`](crate::Buffer), and a locked instruction for a frozen one or a region. The last
/// hold on a region, a list or a dropped pool frees it, which may block.
///
/// Dropping it fails the queue pairs that would take messages for nobody: those that take an SRQ's
/// receives on it, and RC ones that have receives outstanding on it. An SRQ gets its entries back.
///
/// Its descriptor becomes readable when a completion arrives after [`arm`](Self::arm).
#[doc(alias = "ibv_cq")]
pub struct CompletionQueue {
    pub(crate) ring: ManuallyDrop<CompletionRing>,
    handle: CqHandle,
}

impl Device {
    /// Creates a completion queue for queues whose depths add up to at most `capacity`. Its entries
    /// have the size of the processor's cache lines.
    #[doc(alias = "ibv_create_cq")]
    pub fn create_cq(&self, capacity: u32) -> Result<CompletionQueue> {
        let entry_size = match crate::os::cache_line() {
            128.. => CqeSize::Bytes128,
            _ => CqeSize::Bytes64,
        };
        self.create_cq_with(&CqOptions::new(capacity).entry_size(entry_size))
    }

    /// As [`create_cq`](Self::create_cq), with options.
    #[doc(alias = "ibv_create_cq_ex", alias = "mlx5dv_create_cq")]
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn create_cq_with(&self, options: &CqOptions) -> Result<CompletionQueue> {
        self.create_cq_for(options, Serves::Queues)
    }

    /// The CQ of a frame queue. `entries` is a power of two.
    pub(crate) fn create_frame_cq(
        &self,
        entries: u32,
        compression: bool,
    ) -> Result<CompletionQueue> {
        self.create_cq_for(
            &CqOptions::new(0),
            Serves::FrameQueue {
                entries,
                compression,
            },
        )
    }

    fn create_cq_for(&self, options: &CqOptions, serves: Serves) -> Result<CompletionQueue> {
        let (handle, ring) = CqHandle::create(self, options, serves)?;
        Ok(CompletionQueue {
            ring: ManuallyDrop::new(ring),
            handle,
        })
    }
}

impl CompletionQueue {
    /// The most completions that one call to [`poll_each`](Self::poll_each) takes.
    pub const MAX_BATCH: usize = POLL_BATCH as usize;

    /// The next completion, if there is one.
    ///
    /// A card that has been removed completes nothing, so call
    /// [`check_health`](Self::check_health) now and then.
    #[doc(alias = "ibv_poll_cq", alias = "ibv_start_poll")]
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        self.ring.poll()
    }

    /// Gives `each` up to `most` completions, and at most [`MAX_BATCH`](Self::MAX_BATCH), then
    /// tells the card once. It returns how many there were.
    #[inline(always)]
    #[doc(alias("ibv_next_poll", "ibv_end_poll"))]
    pub fn poll_each(&mut self, most: usize, each: impl FnMut(Completion)) -> usize {
        self.ring.poll_each(most, each)
    }

    /// Whether a poll may give something.
    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        self.ring.is_ready()
    }

    /// A handle for other threads.
    pub fn handle(&self) -> CqHandle {
        self.handle.clone()
    }

    /// Fails if the device or this queue has failed. It makes a system call.
    ///
    /// After a failure it stops the queue pairs, and the next polls give back every outstanding
    /// request, as [`Cause::Stopped`](crate::Cause::Stopped) unless it had completed. It also frees
    /// what dropped queue pairs left behind, and flushes the [connections](crate::cm) whose peers have gone.
    pub fn check_health(&mut self) -> Result<()> {
        self.look_for_gone_peers();
        self.check_device_and_queues()
    }

    fn check_device_and_queues(&mut self) -> Result<()> {
        let verdict = self
            .device()
            .check_health()
            .and_then(|()| self.known_failure());
        let failed = self.known_failure().is_err();
        self.handle.advance_departures();
        let (mut stopped, still) = self.handle.stopped_members(failed);
        if failed {
            self.ring.salvage_ring();
        } else if !stopped.is_empty() {
            // A queue's last CQEs come before the requests that it has left, so it waits its turn.
            (self.handle.unpolled()).for_each(|cqe| drop(stopped.remove(&cqe.user_index())));
        }
        for member in stopped.values() {
            // SAFETY: this is the poller, and it has taken every CQE that names the member.
            unsafe { member.abandon(self.handle.key(), still, self.ring.salvaged()) };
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
        // SAFETY: the field is not used again.
        self.handle
            .lose_poller(unsafe { ManuallyDrop::take(&mut self.ring) });
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionQueue")
            .field(&self.handle)
            .finish()
    }
}
