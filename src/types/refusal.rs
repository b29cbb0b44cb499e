//! Why a post was refused.

use std::fmt;

use super::remote::OutOfBounds;

/// Why a queue did not take a request. Nothing reached the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The queue holds as many requests as its depth.
    #[error(
        "the queue is full: ring for what is staged, poll its completion queue, then post again"
    )]
    Full,
    /// The queue pair is in a state that takes no such request.
    #[error(
        "wrong QP state: sends need a QP in RTS (call `connect` or `activate`), and receives one that has left RESET (a raw packet QP: one in RTR)"
    )]
    NotReady,
    /// The device or a completion queue has failed.
    #[error("the queue has stopped because its device or completion queue failed")]
    Stopped,
    /// The queue pair's type has no such operation, or needs another kind of address.
    #[error(
        "the request does not fit the QP type: reads, atomics and invalidation need RC or XRC, UD \
         needs `to` (`send_ipoib` with a source QPN), XRC needs `to_srq`, and frames go on raw \
         packet QPs, which take nothing else"
    )]
    WrongQpType,
    /// The queue pair was made without this queue.
    #[error("the QP has no such queue: its depth is zero, or it receives through an SRQ")]
    NoQueue,
    /// There is more inline data than the queue was made for.
    #[error(
        "{len} bytes of inline data exceed the QP's max_inline of {limit}: raise it, or post a buffer"
    )]
    InlineTooLong {
        /// The bytes given.
        len: usize,
        /// The queue's limit.
        limit: u32,
    },
    /// A list has more segments than the queue was made for.
    #[error("{count} segments exceed the queue's limit of {limit}")]
    TooManySegments {
        /// The segments given.
        count: usize,
        /// The queue's limit.
        limit: u32,
    },
    /// The card would have to write to a list that holds a frozen buffer.
    #[error("the list holds a frozen buffer, which the card must not write")]
    ReadOnly,
    /// The local side of a read, write or atomic is longer than the remote slice.
    #[error("{len} bytes do not fit the remote slice of {remote} bytes")]
    RemoteTooShort {
        /// The local length.
        len: u64,
        /// The remote slice's length.
        remote: u64,
    },
    /// A part does not lie inside its memory, or is longer than a message can be.
    #[error(transparent)]
    OutOfBounds(OutOfBounds),
    /// The queue pair has as many loans out as it was made for.
    #[error("no window is free for another loan: reclaim one, or raise `QpOptions::loans`")]
    NoWindow,
    /// The memory of a loan is empty, or is in several pieces.
    #[error("a loan needs one piece of memory that is not empty, and was given {count}")]
    LoanSegments {
        /// The pieces that are not empty.
        count: usize,
    },
    /// The loan has been reclaimed, or is another queue pair's.
    #[error("the loan has been reclaimed already, or belongs to another QP")]
    StaleLoan,
    /// A pool's key was given memory that is not that pool's.
    #[error("the memory is not from the pool that this key was made for")]
    OtherPool,
    /// An atomic's remote address is not a multiple of eight.
    #[error("an atomic's remote address must be a multiple of 8")]
    AtomicMisaligned,
    /// An atomic's result does not go to one segment of eight bytes.
    #[error(
        "an atomic's result needs one segment of exactly 8 bytes, not {len}: use `set_len` or `part`"
    )]
    AtomicResultSize {
        /// The local length.
        len: u64,
    },
    /// A frame is shorter than the link header that a card may demand.
    #[error("a frame of {len} bytes is too short: it needs 18, and the card pads it to 60")]
    FrameTooShort {
        /// The bytes given.
        len: usize,
    },
    /// The card cannot compute checksums.
    #[error("the card has no checksum offload: compute the checksums in software")]
    NoChecksumOffload,
    /// The receiver's frames do not arrive on this completion queue.
    #[error("`poll_frames` needs the receiver of a raw packet QP that receives on this CQ")]
    NoFramesHere,
    /// The queue may need the CPU to copy a message or a frame's header, and the memory is a device's.
    #[error(
        "the CPU cannot touch this memory: to receive into it, register it before making the QP or its SRQ, or turn their `scatter_to_cqe` off; a card that copies frames' headers cannot send frames from it"
    )]
    NotHostMemory,
    /// The peer has been removed, or is another pool's.
    #[error("the peer has been removed, or belongs to another DC pool")]
    UnknownPeer,
    /// A run has no pieces, an empty piece, or not one remote slice for each piece.
    #[error("a run needs at least one piece, none of them empty, and one remote slice for each")]
    UnevenRun,
    /// Every entry of the card's tag list is in use.
    #[error("the tag list is full: poll for matches, or remove an entry")]
    TagListFull,
    /// The tagged receive has completed, is being removed, or belongs to another list.
    #[error("the tag entry has completed, is being removed, or belongs to another list")]
    StaleTag,
    /// The request was armed by another sender.
    #[error("the request was armed for another send queue")]
    OtherQueue,
}

/// A refused post, with the memory that it would have taken.
pub struct Refused<T> {
    /// Why the queue refused.
    pub reason: Refusal,
    /// What was posted, untouched.
    pub buffer: T,
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused")
            .field("reason", &self.reason)
            .finish_non_exhaustive()
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "post refused: {}", self.reason)
    }
}

impl<T> std::error::Error for Refused<T> {}

impl<T> Refused<T> {
    #[inline]
    pub(crate) fn after(self, posted: usize) -> PartlyPosted<T> {
        let Self { reason, buffer } = self;
        PartlyPosted {
            posted,
            reason,
            buffer,
        }
    }
}

/// A call that posts many requests, and was refused one.
#[non_exhaustive]
pub struct PartlyPosted<T> {
    /// How many came before the refused one. The card has them.
    pub posted: usize,
    /// Why the queue refused.
    pub reason: Refusal,
    /// The refused request's memory, untouched.
    pub buffer: T,
}

impl<T> From<PartlyPosted<T>> for Refused<T> {
    #[inline]
    fn from(PartlyPosted { reason, buffer, .. }: PartlyPosted<T>) -> Self {
        Self { reason, buffer }
    }
}

impl<T> fmt::Debug for PartlyPosted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PartlyPosted")
            .field("posted", &self.posted)
            .field("reason", &self.reason)
            .finish_non_exhaustive()
    }
}

impl<T> fmt::Display for PartlyPosted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "post refused after {} others: {}",
            self.posted, self.reason
        )
    }
}

impl<T> std::error::Error for PartlyPosted<T> {}

/// Marks the branch that calls it as unlikely.
#[cold]
#[inline(always)]
pub(crate) fn unlikely<T>(value: T) -> T {
    value
}

/// The result of a call that is not inlined, field by field. Passed on whole, it would put the `Ok`
/// of the inlined path beside it in memory too, at three instructions a post.
#[inline(always)]
#[allow(clippy::needless_match)]
pub(crate) fn unpacked<T>(result: Result<(), Refused<T>>) -> Result<(), Refused<T>> {
    match result {
        Ok(()) => Ok(()),
        Err(Refused { reason, buffer }) => Err(Refused { reason, buffer }),
    }
}
