//! Polling that lends each message, and posts its receive again.

use std::fmt;

use super::CompletionQueue;
use crate::mlx5::completion::Completion;
use crate::mlx5::cqe::FrameInfo;
use crate::mlx5::rq::Posters;
use crate::types::{Failure, Op, QpNumber, RemoteKey};
use crate::verbs::Datagram;
use crate::verbs::clock::Timestamp;

/// A completion that [`poll_in_place`](CompletionQueue::poll_in_place) shows.
pub struct Shown<'a> {
    /// It is not for the caller, since its `data` lacks a message that has stayed in its CQE.
    pub(crate) completion: &'a mut Completion,
    /// Its message, if its receive is being posted again.
    lent: Option<&'a [u8]>,
}

/// The methods that `Shown` has in common with `Completion`.
macro_rules! as_completion {
    ($($name:ident -> $result:ty),* $(,)?) => {$(
        #[doc = concat!("As [`Completion::", stringify!($name), "`].")]
        #[inline(always)]
        pub fn $name(&self) -> $result {
            self.completion.$name()
        }
    )*};
}

impl Shown<'_> {
    as_completion! {
        id -> u64,
        context -> u64,
        op -> Op,
        is_ok -> bool,
        status -> Result<(), Failure>,
        queue_pair -> QpNumber,
        byte_len -> usize,
        immediate -> Option<u32>,
        invalidated_key -> Option<RemoteKey>,
        frame -> Option<FrameInfo>,
        timestamp -> Option<Timestamp>,
    }

    /// The message that arrived for a [`Buffer`](crate::Buffer), where the card put it. A small one
    /// may be in its CQE.
    #[inline(always)]
    pub fn data(&self) -> &[u8] {
        self.lent.unwrap_or_else(|| self.completion.data())
    }

    /// As [`Completion::datagram`].
    #[inline]
    pub fn datagram(&self) -> Option<Datagram<'_>> {
        self.datagram_in(self.data())
    }

    /// As [`Completion::datagram_in`].
    #[inline]
    pub fn datagram_in<'a>(&self, received: &'a [u8]) -> Option<Datagram<'a>> {
        self.completion.datagram_in(received)
    }

    /// Takes the completion, and so its memory, unless it is a receive that is being posted again.
    #[inline]
    pub fn into_completion(self) -> Result<Completion, Self> {
        match self.lent {
            Some(_) => Err(self),
            None => Ok(self.completion.moved()),
        }
    }
}

impl fmt::Debug for Shown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.completion.fmt(f)
    }
}

/// Queues whose receives [`CompletionQueue::poll_in_place`] can post again: a
/// [`Receiver`](crate::Receiver), a slice or a `Vec` of them, or an [`Srq`](crate::Srq).
pub trait ReceiveSource {
    #[doc(hidden)]
    fn posters(&mut self) -> &mut (impl Posters + ?Sized);
}

impl CompletionQueue {
    /// Shows `each` up to `most` completions, and returns how many. Each receive is lent where it
    /// landed and then posted again as it was, so a queue that was filled once stays full.
    ///
    /// `queues` is a [`Receiver`](crate::Receiver), an [`Srq`](crate::Srq), or a slice of receivers in
    /// which each is at the index that its QP has as its [`context`](field@crate::QpOptions::context).
    /// Their receives go back to the card before this returns. Those of other queues on this CQ are
    /// shown too, and are posted again when it is their queue's turn here. The flushed receives of a
    /// failed QP are not.
    ///
    /// Any other completion is dropped afterwards, unless `each` [takes it](Shown::into_completion).
    #[inline(always)]
    pub fn poll_in_place(
        &mut self,
        queues: &mut (impl ReceiveSource + ?Sized),
        most: usize,
        each: impl FnMut(Shown<'_>),
    ) -> usize {
        self.show(queues.posters(), most, true, each)
    }

    /// As `poll_in_place`, but other queues' receives are kept only if `keeps_all`, or if they are frames.
    #[inline(always)]
    pub(crate) fn show(
        &mut self,
        posters: &mut (impl Posters + ?Sized),
        most: usize,
        keeps_all: bool,
        mut each: impl FnMut(Shown<'_>),
    ) -> usize {
        self.ring.poll_in_place(
            posters,
            most,
            keeps_all,
            Some(Completion::data),
            #[inline(always)]
            |completion, lent| each(Shown { completion, lent }),
        )
    }
}
