//! Sending and receiving many frames in one call.

#![allow(unsafe_code)]

use crate::mlx5::completion::Completion;
use crate::mlx5::frame::{FrameSource, HeaderMemory};
use crate::mlx5::payload::Target;
use crate::mlx5::receive_ring::ReceiveRing;
use crate::mlx5::request::Request;
use crate::types::refusal::unlikely;
use crate::types::{Refusal, Refused};
use crate::verbs::cq::CompletionQueue;
use crate::verbs::memory::{Buffer, BufferList, Frozen, Part, Pool, Region, raw};
use crate::verbs::qp::{Batch, Receiver, Sender, SharedSender};

macro_rules! header_memory {
    ($($type:ty = $is_still:literal),*) => {$(
        impl HeaderMemory for $type {
            const IS_STILL: bool = $is_still;
        }
    )*};
}

header_memory!(Buffer = true, Frozen = true, Part<Buffer> = true, Part<Frozen> = true);
// A peer may be writing a region, and a list or a raw segment may lie in one.
header_memory!(Part<Region> = false, BufferList = false, raw::Segment = false);

macro_rules! send_frame {
    ($($type:ty: $receiver:ty),*) => {$(
        impl $type {
            /// Sends `source` as one Ethernet frame. [`Request::frame`] has the options.
            #[inline(always)]
            pub fn send_frame<S: FrameSource>(self: $receiver, id: u64, source: S) -> Result<(), Refused<S::Returned>> {
                self.post(Request::frame(id, source))
            }
        }
    )*};
}

send_frame!(Sender: &mut Self, Batch<'_>: &mut Self, SharedSender: &Self);

impl Receiver {
    /// Posts receives, each with its id, tells the card once, and returns how many. It draws no more
    /// from `targets` than the queue has room for.
    ///
    /// A refused target comes back in the error, and those before it have been posted.
    #[inline(always)]
    pub fn recv_many<T: Target>(
        &mut self,
        targets: &mut impl Iterator<Item = (u64, T)>,
    ) -> Result<usize, Refused<T>> {
        /// Tells the card of the earlier receives after a refusal or a panic too.
        struct Unpublished<'a>(&'a mut ReceiveRing);
        impl Drop for Unpublished<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.publish();
            }
        }

        let Unpublished(ring) = &mut Unpublished(&mut self.ring);
        let mut count = 0;
        while ring.has_room()
            && let Some((id, target)) = targets.next()
        {
            ring.write(id, target)?;
            count += 1;
        }
        Ok(count)
    }

    /// Posts buffers of `pool`, all with that id, until the queue is full or the pool is empty. It
    /// tells the card once, and returns how many.
    #[inline]
    pub fn fill(&mut self, id: u64, pool: &mut Pool) -> Result<usize, Refusal> {
        self.recv_many(&mut std::iter::from_fn(|| Some((id, pool.take()?))))
            .map_err(|refused| refused.reason)
    }

    /// For a frame that a health check took out of the ring before the poll came to it.
    #[cold]
    fn post_again(&mut self, frame: Completion) {
        let id = frame.id();
        // A stopped queue has given its buffers back already, and would hold on to this one.
        if frame.queue_pair() == self.number()
            && !self.handle.is_stopped()
            && let Some(buffer) = frame.into_buffer()
        {
            drop(self.recv(id, buffer));
        }
    }
}

impl CompletionQueue {
    /// Shows `each` up to `most` completions, and returns how many. Each frame of `receiver` is lent
    /// where it landed, and its receive is then posted again, so a ring that was filled once stays
    /// full. That is cheapest when the ring has no empty place. The card is told once for each run
    /// of frames.
    ///
    /// `each` sees this queue's other completions too, in order: sends, failures and other queue
    /// pairs' receives. Their memory is dropped afterwards. To keep a buffer, use [`poll`](Self::poll).
    ///
    /// It refuses a receiver that is not a raw packet QP's, or that completes on another queue.
    #[inline(always)]
    pub fn poll_frames(
        &mut self,
        receiver: &mut Receiver,
        most: usize,
        mut each: impl FnMut(&Completion),
    ) -> Result<usize, Refusal> {
        let Some(route) = receiver.handle.frame_route(self) else {
            return Err(unlikely(Refusal::NoFramesHere));
        };
        let route = std::ptr::from_ref(route);
        let mut left = most;
        while left != 0 && self.ring.has_more() {
            // SAFETY: the receiver keeps its own route alive, and completes on this queue.
            left -= unsafe {
                self.ring
                    .lend_frames(&*route, &mut receiver.ring, left, &mut each)
            };
            if left != 0
                && let Some(other) = self.poll()
            {
                each(&other);
                left -= 1;
                if other.frame().is_some() {
                    receiver.post_again(other);
                }
            }
        }
        Ok(most - left)
    }
}
