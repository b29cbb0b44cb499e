//! Sending and receiving many frames in one call.

use crate::mlx5::completion::Completion;
use crate::mlx5::request::Request;
use crate::mlx5::rq::ReceivePoster;
use crate::mlx5::wqe::ethernet::{BurstFrame, FrameSource, HeaderMemory};
use crate::types::refusal::unlikely;
use crate::types::{PartlyPosted, Refusal, Refused};
use crate::verbs::cq::CompletionQueue;
use crate::verbs::memory::{Buffer, BufferList, Frozen, Part, Region, raw};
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

impl BurstFrame for Buffer {}
impl BurstFrame for Frozen {}
impl BurstFrame for Part<Buffer> {}
impl BurstFrame for Part<Frozen> {}

impl Sender {
    /// Sends a burst of Ethernet frames with one doorbell and **one completion**, and returns how many.
    /// It draws no more from `frames` than the queue has room for, and sends nothing if that is none.
    ///
    /// The frames share multi-packet WQEs if the card has those and demands no inline header. The poll
    /// that gives the completion drops their memory, which goes back to its pool. If the completion
    /// is a failure, any of the frames may have been sent.
    ///
    /// A refused frame comes back in the error, and those before it are a burst of their own.
    #[doc(alias = "MLX5_OPCODE_ENHANCED_MPSW", alias = "empw")]
    #[inline(always)]
    pub fn send_frames<F: BurstFrame>(
        &mut self,
        id: u64,
        frames: &mut impl Iterator<Item = F>,
    ) -> Result<usize, PartlyPosted<F>> {
        self.ring.post_burst(id, frames, false)
    }

    /// As [`send_frames`](Self::send_frames), and the card [fills in the checksums](Request::offload_checksums).
    #[inline(always)]
    pub fn send_frames_with_checksums<F: BurstFrame>(
        &mut self,
        id: u64,
        frames: &mut impl Iterator<Item = F>,
    ) -> Result<usize, PartlyPosted<F>> {
        self.ring.post_burst(id, frames, true)
    }
}

impl CompletionQueue {
    /// Shows `each` up to `most` completions, and returns how many. Each frame of `receiver` is lent
    /// where it landed, and its receive is then posted again, so a ring that was filled once stays
    /// full. That is cheapest when the ring has no empty place. A frame that was too long for its
    /// buffer is shown as a failure, and costs the ring nothing.
    ///
    /// `each` sees this queue's other completions too, in order. Another receiver's frames are posted
    /// again at that receiver's next turn here. The memory of all the rest is dropped afterwards, so to
    /// keep it, use [`poll_in_place`](Self::poll_in_place) or [`poll`](Self::poll).
    ///
    /// It refuses a receiver that is not a raw packet QP's, or that completes on another queue.
    #[inline(always)]
    pub fn poll_frames(
        &mut self,
        receiver: &mut Receiver,
        most: usize,
        mut each: impl FnMut(&Completion),
    ) -> Result<usize, Refusal> {
        if !receiver.is_raw() || receiver.ring.backlog(self.key()).is_none() {
            return Err(unlikely(Refusal::NoFramesHere));
        }
        Ok((self.ring).poll_in_place(&mut receiver.ring, most, false, None, |done, _| each(done)))
    }
}
