//! The half of a queue pair that posts sends, writes, reads and atomics.

use std::fmt;
use std::ops::Deref;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use super::QpHandle;
use crate::mlx5::operation::{Addressing, Operation};
use crate::mlx5::payload::{Inline, InlineSource, Payload, Source, Target};
use crate::mlx5::request::{Post, Request};
use crate::mlx5::sq::{SendBatch, SendRing};
use crate::types::{PartlyPosted, Refused, RemoteSlice};
use crate::verbs::loan::Windows;

/// The shorthands for the commonest requests, on anything that has `post`.
macro_rules! shorthands {
    ($($receiver:tt)+) => {
        /// Sends `source` into the peer's next receive.
        #[inline(always)]
        pub fn send<S: Source>(self: $($receiver)+, id: u64, source: S) -> Result<(), Refused<S::Returned>> {
            self.post(Request::send(id, source))
        }

        /// Sends a copy of `bytes`, which must fit the QP's `max_inline`.
        #[inline(always)]
        pub fn send_inline(self: $($receiver)+, id: u64, bytes: &[u8]) -> Result<(), Refused<()>> {
            self.post(Request::send(id, Inline(bytes)))
        }

        /// Posts a request with inline data that has no completion unless it fails: see
        /// [`Request::quiet`].
        #[inline(always)]
        pub fn inject<O: Operation, S: InlineSource, A: Addressing>(self: $($receiver)+, request: Request<O, S, A>) -> Result<(), Refused<()>> {
            self.post(request.quiet())
        }

        /// Writes `source` to the start of `remote`.
        #[inline(always)]
        pub fn write<S: Source>(self: $($receiver)+, id: u64, source: S, remote: RemoteSlice) -> Result<(), Refused<S::Returned>> {
            self.post(Request::write(id, source, remote))
        }

        /// Writes a copy of `bytes`, which must fit the QP's `max_inline`, to the start of `remote`.
        #[inline(always)]
        pub fn write_inline(self: $($receiver)+, id: u64, bytes: &[u8], remote: RemoteSlice) -> Result<(), Refused<()>> {
            self.post(Request::write(id, Inline(bytes), remote))
        }

        /// Fills the length of `target` from the start of `remote`.
        #[inline(always)]
        pub fn read<T: Target>(self: $($receiver)+, id: u64, target: T, remote: RemoteSlice) -> Result<(), Refused<T>> {
            self.post(Request::read(id, target, remote))
        }
    };
}
pub(super) use shorthands;

/// The one producer of a send queue. It derefs to its [`QpHandle`].
///
/// A post moves its memory into the queue, and the request's completion moves it back. A refused
/// post hands it back at once. Posting is wait-free, uses no locked instruction, and never
/// allocates or enters the kernel.
#[repr(C)]
pub struct Sender {
    pub(crate) ring: SendRing,
    pub(in crate::verbs) windows: Option<Arc<Windows>>,
    pub(super) handle: QpHandle,
}

impl Sender {
    /// Posts one request and rings the doorbell. It is signalled unless it says otherwise.
    #[doc(alias = "ibv_post_send")]
    #[inline(always)]
    pub fn post<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: impl Post<Operation = O, Payload = P, Addressing = A>,
    ) -> Result<(), Refused<P::Returned>> {
        self.ring.post(request.into_request())
    }

    shorthands!(&mut Self);

    /// Starts a batch, whose requests share one doorbell and one CQE.
    #[doc(alias = "ibv_wr_start")]
    #[inline]
    pub fn batch(&mut self) -> Batch<'_> {
        Batch(self.ring.batch())
    }

    /// Posts requests of one shape with one doorbell, signals the last, and returns how many.
    /// It draws no more from `requests` than the queue has room
    /// for, so the rest stay there for the next call.
    ///
    /// A refused request's memory comes back in the error, and those before it have been sent.
    #[inline(always)]
    pub fn post_many<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        requests: &mut impl Iterator<
            Item = impl Post<Operation = O, Payload = P, Addressing = A, Returned = P::Returned>,
        >,
    ) -> Result<usize, Refused<P::Returned>> {
        Ok(self.post_counted(requests)?)
    }

    /// As [`post_many`](Self::post_many), and a refusal also says how many requests came before it.
    #[inline(always)]
    pub fn post_counted<R: Post>(
        &mut self,
        requests: &mut impl Iterator<Item = R>,
    ) -> Result<usize, PartlyPosted<R::Returned>> {
        self.ring.post_many(requests)
    }

    /// Does all of a post but the doorbell, so that [`ring`](Self::ring) has nothing else to do.
    /// The queue is in order, so a later post or [`flush`](Self::flush) sends what is staged too.
    /// Nothing else does.
    #[inline]
    pub fn stage<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: impl Post<Operation = O, Payload = P, Addressing = A>,
    ) -> Result<(), Refused<P::Returned>> {
        self.ring.stage(request.into_request())
    }

    /// Rings the doorbell for the staged requests, if there are any.
    #[inline(always)]
    pub fn ring(&mut self) {
        self.ring.ring_staged();
    }

    /// Makes sure that every request posted or staged so far will complete, by following an
    /// unsignalled one with a no-op that has no completion of its own.
    pub fn flush(&mut self) {
        self.ring.flush();
    }

    /// The requests that have been posted and not yet polled. A run counts as its pieces, and a quiet
    /// request does not count.
    pub fn outstanding(&self) -> u32 {
        self.ring.outstanding()
    }

    /// How many more requests the queue takes now. Polls give back the room of trailing unsignalled
    /// or quiet requests only after a [`flush`](Self::flush). After zero, a wait for room ends as it
    /// does after [`Refusal::Full`](crate::Refusal::Full).
    pub fn room(&self) -> u32 {
        self.ring.room() as u32
    }
}

impl Deref for Sender {
    type Target = QpHandle;

    #[inline]
    fn deref(&self) -> &QpHandle {
        &self.handle
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if let Some(queues) = self.handle.queues() {
            queues.register.remember(self.ring.register());
        }
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender")
            .field("qp", &self.handle)
            .field("outstanding", &self.outstanding())
            .finish()
    }
}

/// Requests that go to the card with one doorbell. Dropping the batch rings it.
///
/// Only the last is signalled, unless one asks otherwise; each still has its own completion.
///
/// Forgetting a batch sends nothing, and may leak its memory and that of the requests which take its places.
pub struct Batch<'a>(SendBatch<'a>);

// A shared reference only counts the requests, so a panic can leave nothing half changed.
impl RefUnwindSafe for Batch<'_> {}

impl Batch<'_> {
    /// Adds a request. A refusal leaves the earlier ones in the batch.
    #[inline(always)]
    pub fn post<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: impl Post<Operation = O, Payload = P, Addressing = A>,
    ) -> Result<(), Refused<P::Returned>> {
        self.0.post(request.into_request())
    }

    shorthands!(&mut Self);

    /// The requests in the batch.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Signals the last request and rings the doorbell.
    #[doc(alias = "ibv_wr_complete")]
    #[inline(always)]
    pub fn ring(self) {
        self.0.ring(true);
    }

    /// Rings without signalling the last request. The batch then completes with a later signalled
    /// one, or after [`Sender::flush`].
    #[inline(always)]
    pub fn ring_unsignalled(self) {
        self.0.ring(false);
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("len", &self.len()).finish()
    }
}
