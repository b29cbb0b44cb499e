//! Polling receives where they landed, and posting them again.

use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;

use super::receives::Unreleased;
use super::{CompletionRing, Polled, Unpublished};
use crate::mlx5::completion::Completion;
use crate::mlx5::rq::{self, ReceivePoster};
use crate::mlx5::shim::POLL_BATCH;
use crate::mlx5::user_index::ReceiveView;
use crate::types::Cause;
use crate::types::refusal::unlikely;

/// A completion that [`poll_in_place`](crate::CompletionQueue::poll_in_place) shows. It derefs to
/// the [`Completion`].
pub struct Shown<'a> {
    completion: &'a mut Completion,
    is_lent: bool,
}

impl Shown<'_> {
    /// Takes the completion, and so its memory, unless it is a receive that is being posted again.
    #[inline]
    pub fn into_completion(self) -> Result<Completion, Self> {
        match self.is_lent {
            true => Err(self),
            false => Ok(self.completion.moved()),
        }
    }
}

impl Deref for Shown<'_> {
    type Target = Completion;

    #[inline]
    fn deref(&self) -> &Completion {
        self.completion
    }
}

impl fmt::Debug for Shown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.completion.fmt(f)
    }
}

/// Drops a completion once it has been shown, unless its memory is lent from a slot or a backlog.
struct Showing<'a>(Shown<'a>);

impl Drop for Showing<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.0.is_lent {
            drop(unlikely(self).0.completion.moved());
        }
    }
}

/// Moves a receive to its own queue's backlog, and says whether there was room.
#[cold]
#[inline(never)]
fn keep(view: &ReceiveView, entry: u32) -> bool {
    // SAFETY: the backlog lives as long as the view, and is this poller's (rule 5). The slot is full,
    // and is vacated by the caller.
    unsafe {
        let backlog = view.backlog.as_ref();
        let request = view.queue.slot(entry).occupied();
        (request.filter(|_| backlog.has_room()))
            .map(|request| backlog.keep(&view.queue, entry, request.copy()))
            .is_some()
    }
}

/// Sees to it that a receive is posted again, and says whether it will be.
#[inline(always)]
fn post_again(
    mut receive: Unreleased<'_>,
    cause: Option<Cause>,
    poster: &mut impl ReceivePoster,
    keeps_all: bool,
) -> bool {
    let (view, entry) = (receive.view, receive.entry);
    // A queue that has failed would flush the receive again, for ever.
    let is_alive = cause.is_none_or(|cause| view.outlives(cause));
    if is_alive && view.queue.slots == poster.queue().slots {
        // SAFETY: the slot is of the poster's own queue, and the card has finished with it.
        match unsafe { poster.rewrite(entry, receive.request) } {
            None => return true,
            Some(request) => receive.request = request,
        }
    }
    let is_wanted = is_alive && (keeps_all || view.kind.frames.is_some());
    let is_kept = is_wanted && keep(view, entry);
    receive.release();
    is_kept
}

impl CompletionRing {
    /// Shows `each` up to `most` completions. The receives of `poster` are posted again, and those
    /// of other queues are kept for their turn: all of them if `keeps_all`, and otherwise frames.
    #[inline(always)]
    pub(crate) fn poll_in_place(
        &mut self,
        poster: &mut impl ReceivePoster,
        most: usize,
        keeps_all: bool,
        mut each: impl FnMut(Shown<'_>),
    ) -> usize {
        // SAFETY: the backlog outlives its poster (rule 1), and is this poller's.
        unsafe {
            if let Some(backlog) = poster.backlog(self.key)
                && !backlog.as_ref().is_empty()
            {
                backlog.as_ref().post_to(poster, most);
            }
        }
        let mut left = most;
        while left != 0 && self.is_ready() {
            // The card learns of a receive only after `each` has read it, and after its CQE has been
            // given back, or the CQ could overrun. So the two are dropped in this order.
            let rq::Unpublished(poster) = &mut rq::Unpublished(&mut *poster);
            let Unpublished(ring) = &mut Unpublished(&mut *self);
            let until = left.saturating_sub(POLL_BATCH as usize);
            while left != until {
                // Each case writes here at once, and so has its registers free for posting again.
                let mut place = MaybeUninit::uninit();
                let Some(is_lent) = ring.next(
                    #[inline(always)]
                    |cqes,
                     Polled {
                         completion,
                         receive,
                     },
                     _| {
                        let cause = place.write(ManuallyDrop::into_inner(completion)).cause();
                        cqes.prefetch();
                        match receive {
                            Some(receive) => post_again(receive, cause, *poster, keeps_all),
                            None => false,
                        }
                    },
                ) else {
                    return most - left;
                };
                // SAFETY: the closure has written it.
                let completion = unsafe { place.assume_init_mut() };
                let Showing(shown) = &mut Showing(Shown {
                    completion,
                    is_lent,
                });
                each(Shown {
                    completion: shown.completion,
                    is_lent,
                });
                left -= 1;
            }
        }
        most - left
    }
}
