//! What an endpoint reports.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::memory::Span;
use super::peer::PeerId;
use crate::mlx5::lease::Lease;
use crate::mlx5::tm::BadTagHeader;
use crate::types::refusal::unlikely;
use crate::types::{Failure, Refusal};
use crate::verbs::memory::{Buffer, Held};

/// What [`TagEndpoint::poll`](super::TagEndpoint::poll) gives.
#[derive(Debug)]
#[must_use = "an event may report a failure"]
#[non_exhaustive]
pub enum Event {
    /// A send has ended, and its memory is the caller's again.
    Sent(TagCompletion),
    /// A receive has ended.
    Received(TagCompletion),
    /// A peer has failed or been disconnected, and its pending operations have all completed. Its
    /// waiting messages stay until [`remove_peer`](super::TagEndpoint::remove_peer).
    PeerFailed(PeerId, PeerFault),
    /// So many of a peer's messages wait here that it may send no more until some are received.
    /// Nothing is lost, but a receive for a later message of that peer cannot complete meanwhile.
    ///
    /// It comes again only after half of what waited has been received.
    /// [`TagStatistics::held_back`](super::TagStatistics::held_back) has the present state.
    PeerHeldBack(PeerId),
    /// A send or an injection was refused as [`TagRefusal::Full`], and an injected message has left
    /// the endpoint since, which gives no event of its own. Try again.
    RoomToSend,
}

impl Event {
    /// The completion of a send or receive that succeeded, or else what went wrong.
    #[inline]
    pub fn into_result(self) -> Result<TagCompletion, TagError> {
        match self {
            Self::Sent(done) | Self::Received(done) => done.status().map(|()| done),
            Self::PeerFailed(_, fault) => Err(TagError::PeerFailed(fault)),
            Self::PeerHeldBack(peer) => Err(TagError::PeerHeldBack(peer)),
            Self::RoomToSend => Err(TagError::RoomToSend),
        }
    }
}

/// A message without its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Envelope {
    /// The sender of a message that arrived, or the destination of one that was sent.
    pub peer: PeerId,
    /// The tag that the sender used.
    pub tag: u64,
    /// The message's length in bytes. It is zero if the peer failed before that was known.
    pub len: usize,
}

/// A failure, which several operations may share. It keeps a completion small.
pub(super) type Failed = Arc<TagError>;

/// What there is to report of a send or receive.
pub(super) struct Outcome {
    pub(super) span: Span,
    pub(super) id: u64,
    /// With `tag` and `len`, the envelope.
    pub(super) peer: Option<PeerId>,
    pub(super) tag: u64,
    /// Any failure but a truncation, which shows as a `len` beyond the span's.
    pub(super) error: Option<Failed>,
    pub(super) len: u32,
}

impl Outcome {
    #[inline(always)]
    pub(super) fn envelope(&self) -> Option<Envelope> {
        Some(Envelope {
            peer: self.peer?,
            tag: self.tag,
            len: self.len as usize,
        })
    }

    /// Moves the memory and the error out.
    #[inline(always)]
    fn take(&mut self) -> Self {
        Self {
            span: self.span.take(),
            error: self.error.take(),
            ..*self
        }
    }
}

/// The result of one send or receive, with its memory. Dropping it returns a buffer to its pool.
#[must_use = "a completion may report a failure"]
pub struct TagCompletion {
    outcome: ManuallyDrop<Outcome>,
    is_receive: bool,
}

/// As one call, this is inlined where a panic unwinds too, so the caller can keep a completion in
/// registers. That saves a copy of it.
impl Drop for TagCompletion {
    #[inline(always)]
    fn drop(&mut self) {
        #[allow(unsafe_code)]
        // SAFETY: the field is not used again.
        let Outcome { span, error, .. } = unsafe { ManuallyDrop::take(&mut self.outcome) };
        release(span.into_lease(), error);
    }
}

#[inline(never)]
fn release(lease: Lease, error: Option<Failed>) {
    #[cold]
    #[inline(never)]
    fn release_failed(_: Lease, _: Failed) {}

    match error {
        Some(error) => release_failed(lease, error),
        None => lease.release_inline(),
    }
}

impl TagCompletion {
    /// It leaves `outcome` with no memory and no error.
    #[inline(always)]
    pub(super) fn take_from(outcome: &mut Outcome, is_receive: bool) -> Self {
        let outcome = ManuallyDrop::new(outcome.take());
        Self {
            outcome,
            is_receive,
        }
    }

    /// The id that the operation was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.outcome.id
    }

    /// Success, or what went wrong.
    #[inline]
    pub fn status(&self) -> Result<(), TagError> {
        let (needed, capacity) = (self.outcome.len as usize, self.outcome.span.len() as usize);
        match &self.outcome.error {
            Some(error) => Err(**unlikely(error)),
            None if needed > capacity => Err(unlikely(TagError::Truncated { needed, capacity })),
            None => Ok(()),
        }
    }

    /// The message's peer, tag and length. Only a receive that took no message has none.
    #[inline]
    pub fn envelope(&self) -> Option<Envelope> {
        self.outcome.envelope()
    }

    /// The message, if the operation succeeded and its memory is a buffer. Otherwise it is empty.
    #[inline]
    pub fn data(&self) -> &[u8] {
        match self.outcome.error {
            None => self
                .outcome
                .span
                .bytes(self.outcome.len)
                .unwrap_or_default(),
            Some(_) => &[],
        }
    }

    /// The operation's memory, whether it succeeded or failed. It is missing only after
    /// [`TagError::Stopped`], if the card would not let go of it.
    #[inline]
    pub fn into_memory(self) -> Option<Held> {
        let filled = if self.status().is_ok() {
            self.outcome.len
        } else {
            0
        };
        let has_message = self.is_receive && self.outcome.peer.is_some();
        let Outcome { span, .. } = ManuallyDrop::new(self).outcome.take();
        span.into_held(has_message.then_some(filled))
    }

    /// The operation's [`Buffer`], if it held one. After a receive it ends where the message does.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        match self.into_memory()? {
            Held::Buffer(buffer) => Some(buffer),
            _ => None,
        }
    }
}

impl fmt::Debug for TagCompletion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TagCompletion")
            .field("id", &self.outcome.id)
            .field("status", &self.status())
            .field("envelope", &self.envelope())
            .field("memory", &self.outcome.span)
            .finish()
    }
}

/// Why a send or receive failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TagError {
    /// The receive was cancelled before any message took it.
    #[error("the receive was cancelled")]
    Cancelled,
    /// The message was too long for the receive, and is gone. Its sender sees a success.
    #[error(
        "a message of {needed} bytes took a receive of {capacity}: post larger ones, or `probe` first"
    )]
    Truncated {
        /// The message's length.
        needed: usize,
        /// What the receive could hold.
        capacity: usize,
    },
    /// The connection to the message's peer has ended. A send may or may not have arrived.
    #[error("the peer has failed: {0}")]
    PeerFailed(PeerFault),
    /// The whole endpoint has failed.
    #[error("the tag endpoint has stopped: `check_health` has the reason")]
    Stopped,
    /// No operation has failed: this is what [`Event::into_result`] makes of [`Event::PeerHeldBack`].
    #[error(
        "{0:?} is held back, since its waiting messages fill their memory: receive them, or raise \
         `borrowable_memory`"
    )]
    PeerHeldBack(PeerId),
    /// No operation has failed: this is what [`Event::into_result`] makes of [`Event::RoomToSend`].
    #[error(
        "the event ends no operation: it says that a send which was refused can be tried again"
    )]
    RoomToSend,
}

/// What ended the connection to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PeerFault {
    /// This side disconnected or removed it, or its link has ended. The link says why.
    #[error("it was disconnected")]
    Disconnected,
    /// The card failed a request to it, or a message from it.
    #[error(transparent)]
    Card(Failure),
    /// Its queue pair refused a request.
    #[error("its QP refused a request: {0}")]
    Refused(Refusal),
    /// It sent a message that has no valid header.
    #[error("it sent a malformed header: {0}")]
    Malformed(BadTagHeader),
    /// It sent a message that has no tag, which no receive can take.
    #[error("it sent a message with no tag")]
    Untagged,
    /// It sent an eager message that fitted no buffer.
    #[error("it sent an eager message over the limit of {limit} bytes")]
    EagerTooLong {
        /// This endpoint's eager limit.
        limit: u32,
    },
    /// It sent a FIN that ends no rendezvous with it.
    #[error("it sent a FIN for no rendezvous")]
    StrayFin,
    /// It sent more messages than it had credits for, or returned credits that it did not owe.
    #[error("it broke the rules of credit: connect a foreign peer with `PeerTerms::foreign`")]
    Credits,
    /// The whole endpoint has failed.
    #[error("the tag endpoint has stopped: `check_health` has the reason")]
    Stopped,
    /// It keeps no credits, and sent a message for which there was no room to wait.
    #[error(
        "it sent more messages than may wait for a receive: post receives sooner, or raise \
         `borrowable_memory`"
    )]
    Flooded,
}

/// Why an endpoint did not take a send or receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TagRefusal {
    /// The endpoint holds as many of this kind as it was made for. An event tells when one has ended.
    #[error(
        "the endpoint holds its limit of {limit} such operations: poll or wait, then post again"
    )]
    Full {
        /// [`TagOptions::sends`](field@super::TagOptions::sends) or
        /// [`receives`](field@super::TagOptions::receives).
        limit: u32,
    },
    /// The peer was removed, or is another endpoint's.
    #[error("the peer was removed, or belongs to another endpoint")]
    UnknownPeer,
    /// The peer is not connected yet.
    #[error("the peer is not connected yet")]
    NotConnected,
    /// The connection to the peer has ended.
    #[error("the peer has failed: the `PeerFailed` event has the reason")]
    PeerFailed,
    /// The message needs a rendezvous, but every memory window is in use, and the kernel would not
    /// make another. Its reason is logged.
    #[error(
        "{len} bytes exceed the eager limit of {limit}, and the kernel would not make a memory window \
         for the peer to read them through: send again once an earlier long send has ended"
    )]
    NotReadable {
        /// The message's length.
        len: usize,
        /// The eager limit agreed with the peer.
        limit: u32,
    },
    /// The whole endpoint has failed.
    #[error("the tag endpoint has stopped: `check_health` has the reason")]
    Stopped,
    /// The memory is not of the endpoint's protection domain.
    #[error(
        "the memory belongs to another protection domain: make its pool or region with the \
         endpoint's `protection_domain`"
    )]
    WrongDomain,
    /// The message is too long for [`inject`](super::TagEndpoint::inject).
    #[error("{len} bytes exceed the {limit} that can be injected: send them from a buffer")]
    TooLongToInject {
        /// The message's length.
        len: usize,
        /// [`MAX_INJECT`](super::TagEndpoint::MAX_INJECT), or the eager limit if that is less.
        limit: u32,
    },
}

/// A refused send or receive, with the memory that it would have taken.
#[derive(thiserror::Error)]
#[error("post refused: {reason}")]
pub struct TagRefused<T> {
    /// Why the endpoint refused.
    pub reason: TagRefusal,
    /// What was posted, untouched.
    pub buffer: T,
}

impl<T> fmt::Debug for TagRefused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TagRefused({:?})", self.reason)
    }
}

macro_rules! converts_to_error {
    ($($fault:ty),*) => {$(
        impl From<$fault> for crate::Error {
            fn from(fault: $fault) -> Self {
                Self::Tagged { reason: fault.to_string() }
            }
        }
    )*};
}
converts_to_error!(BadTagHeader, PeerFault, TagError, TagRefusal);

/// The buffer goes back to its pool.
impl<T> From<TagRefused<T>> for crate::Error {
    fn from(refused: TagRefused<T>) -> Self {
        refused.reason.into()
    }
}
