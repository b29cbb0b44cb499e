//! Polling any receive where it landed, and posting it again.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;

use super::receives::{Unreleased, note_invalidation, start_of};
use super::{CompletionRing, Polled, Unpublished};
use crate::mlx5::completion::Completion;
use crate::mlx5::cqe::Cqe;
use crate::mlx5::rq::{self, Posters, ReceivePoster, UnpublishedIfOne};
use crate::mlx5::shim::{self, POLL_BATCH};
use crate::mlx5::slot::Posted;
use crate::mlx5::status::{Has, Status};
use crate::mlx5::user_index::{Mode, ReceiveView};
use crate::types::refusal::unlikely;
use crate::types::{Cause, Op};

/// Drops a completion once it has been shown, unless its memory is lent from a slot or a backlog.
struct Showing<'a> {
    completion: &'a mut Completion,
    is_lent: bool,
}

impl Drop for Showing<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.is_lent {
            drop(unlikely(self).completion.moved());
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

/// What has become of a receive.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Rewritten,
    /// It is in its queue's backlog.
    Kept,
    /// Its completion has its memory.
    Released,
}

/// What the inlined part of a poll has found.
enum Usual<'a, R> {
    /// Its receive has been written to that queue again.
    Message(&'a [u8], NonNull<R>),
    Request,
    Nothing,
    /// It has taken nothing, and leaves the next completion to a call.
    Other,
}

/// Sees to it that a receive is posted again, if it is to be.
#[inline(always)]
fn post_again(
    mut receive: Unreleased<'_>,
    cause: Option<Cause>,
    poster: Option<&mut impl ReceivePoster>,
    keeps_all: bool,
) -> Fate {
    let (view, entry) = (receive.view, receive.entry);
    // A queue that has failed would flush the receive again, for ever.
    let is_alive = cause.is_none_or(|cause| view.outlives(cause));
    if let Some(poster) = poster.filter(|it| is_alive && view.queue.slots == it.queue().slots) {
        // SAFETY: the slot is of the poster's own queue, and the card has finished with it.
        match unsafe { poster.rewrite(entry, receive.request) } {
            None => return Fate::Rewritten,
            Some(request) => receive.request = request,
        }
    }
    let is_wanted = is_alive && (keeps_all || view.kind.frames.is_some());
    let is_kept = is_wanted && keep(view, entry);
    receive.release();
    if is_kept { Fate::Kept } else { Fate::Released }
}

impl CompletionRing {
    /// Posts up to `most` of the receives that other polls have kept for each of `posters`.
    #[inline(always)]
    fn post_backlogs<P: Posters + ?Sized>(&self, posters: &mut P, most: usize) {
        // That spares a walk over many receivers. An SRQ's backlog may be from a CQ that has gone.
        if !P::IS_ONE && !self.has_used_backlog {
            return;
        }
        for context in 0..posters.count() as u64 {
            // SAFETY: the backlog outlives its poster (rule 1), and is this poller's.
            unsafe {
                if let Some(poster) = posters.of_context(context)
                    && let Some(backlog) = poster.backlog(self.key)
                    && !backlog.as_ref().is_empty()
                {
                    backlog.as_ref().post_to(poster, most);
                }
            }
        }
    }

    /// Shows `each` up to `most` completions. The receives of `posters` are posted again, and those
    /// of other queues are kept for their turn: all of them if `keeps_all`, and otherwise frames.
    ///
    /// With a receive that is being posted again, `each` is given `Some`. If `apart` is set, that is
    /// the message, which then can stay in its CQE, and `apart` finds one that is in its buffer.
    #[inline(always)]
    pub(crate) fn poll_in_place<P: Posters + ?Sized>(
        &mut self,
        posters: &mut P,
        most: usize,
        keeps_all: bool,
        apart: Option<fn(&Completion) -> &[u8]>,
        mut each: impl FnMut(&mut Completion, Option<&[u8]>),
    ) -> usize {
        self.post_backlogs(posters, most);
        let mut left = most;
        while left != 0 && self.is_ready() {
            // The card learns of a receive only after `each` has read it. A lone queue is told of a
            // whole batch, after the CQ. Several are told of each receive, which the CQ's reserve covers.
            let UnpublishedIfOne(posters) = &mut UnpublishedIfOne(&mut *posters);
            let Unpublished(ring) = &mut Unpublished(&mut *self);
            let until = left.saturating_sub(POLL_BATCH as usize);
            while left != until {
                // Each case writes here at once, and so has its registers free for posting again.
                let mut place = MaybeUninit::uninit();
                // SAFETY: neither the CQ nor a poster is published until `each` has returned.
                let (lent, poster) =
                    match apart.map(|_| unsafe { ring.next_usual(*posters, &mut place) }) {
                        Some(Usual::Message(message, poster)) => (Some(message), Some(poster)),
                        Some(Usual::Request) => (None, None),
                        Some(Usual::Nothing) => return most - left,
                        Some(Usual::Other) | None => {
                            let fate = match apart {
                                Some(_) => ring.next_by_call(*posters, keeps_all, &mut place),
                                None => ring.next_in_place(*posters, keeps_all, &mut place),
                            };
                            let Some(fate) = fate else {
                                return most - left;
                            };
                            // SAFETY: it has been written. A lent buffer stays until `each` has returned.
                            let done = unsafe { &*place.as_ptr() };
                            let message = || apart.map_or(&[][..], |message_of| message_of(done));
                            let poster = posters.of_context(done.context());
                            (
                                (fate != Fate::Released).then(message),
                                poster
                                    .filter(|_| fate == Fate::Rewritten)
                                    .map(NonNull::from),
                            )
                        }
                    };
                // SAFETY: `posters` is not used again until this has been dropped.
                let _unpublished = (poster.filter(|_| !P::IS_ONE))
                    .map(|mut it| rq::Unpublished(unsafe { it.as_mut() }));
                // SAFETY: each case has written it.
                let completion = unsafe { place.assume_init_mut() };
                let showing = &mut Showing {
                    completion,
                    is_lent: lent.is_some(),
                };
                each(showing.completion, lent);
                left -= 1;
            }
        }
        most - left
    }

    /// Writes the next completion to `place`, and sees to it that a receive is posted again.
    #[inline(always)]
    fn next_in_place(
        &mut self,
        posters: &mut (impl Posters + ?Sized),
        keeps_all: bool,
        place: &mut MaybeUninit<Completion>,
    ) -> Option<Fate> {
        let fate = self.next(
            #[inline(always)]
            |cqes,
             Polled {
                 completion,
                 receive,
             },
             _| {
                let done = place.write(ManuallyDrop::into_inner(completion));
                cqes.prefetch();
                let Some(receive) = receive else {
                    return Fate::Released;
                };
                post_again(
                    receive,
                    done.cause(),
                    posters.of_context(done.context()),
                    keeps_all,
                )
            },
        )?;
        if fate == Fate::Kept {
            unlikely(self).has_used_backlog = true;
        }
        Some(fate)
    }

    #[cold]
    #[inline(never)]
    fn next_by_call(
        &mut self,
        posters: &mut (impl Posters + ?Sized),
        keeps_all: bool,
        place: &mut MaybeUninit<Completion>,
    ) -> Option<Fate> {
        self.next_in_place(posters, keeps_all, place)
    }

    /// Writes the next completion to `place`, if it is a plain request's, or that of a message which
    /// can be given apart.
    ///
    /// # Safety
    /// Neither the CQ nor the poster is published while the message is used.
    #[inline(always)]
    unsafe fn next_usual<'a, P: Posters + ?Sized>(
        &mut self,
        posters: &mut P,
        place: &mut MaybeUninit<Completion>,
    ) -> Usual<'a, P::Poster> {
        // SAFETY: the CQE is not published while it is used (rule 4).
        unsafe {
            let at = self.cqes.place();
            let Some((cqe, kind)) = self.cqes.peek_kind() else {
                return match self.salvaged.is_empty() {
                    true => Usual::Nothing,
                    false => Usual::Other,
                };
            };
            if kind.is_plain_request() {
                if let Some(done) = self.take_request(cqe, at) {
                    place.write(done);
                    return Usual::Request;
                }
            } else if let Some((message, poster)) =
                self.lend_any(cqe, Status::of_receive(kind), posters, place)
            {
                self.cqes.advance_past(at);
                self.cqes.prefetch();
                return Usual::Message(message, poster.into());
            }
        }
        Usual::Other
    }

    /// If a CQE is a successful receive's into a buffer of one of `posters`, this writes that receive
    /// again, and its completion, with no memory, to `place`.
    ///
    /// # Safety
    /// `cqe` is the next CQE. Neither it nor the poster is published while the message is used.
    #[inline(always)]
    unsafe fn lend_any<'a, 'p, P: Posters + ?Sized>(
        &self,
        cqe: &'a Cqe,
        status: Status,
        posters: &'p mut P,
        place: &mut MaybeUninit<Completion>,
    ) -> Option<(&'a [u8], &'p mut P::Poster)> {
        // SAFETY: the table outlives the ring, and this is the poller with that key (rule 5). The card
        // names each entry in one CQE, so no other poller empties this slot (rule 3). It has the
        // buffer again only once the poster is published.
        unsafe {
            let side = &self.queues.find(cqe.user_index()).receive;
            let view = side.view(self.key, Mode::Plain)?;
            if status.has(Has::INVALIDATED_KEY) {
                note_invalidation(view, cqe);
            }
            let context = side.context();
            let Some(poster) = posters.of_context(context) else {
                return unlikely(None);
            };
            if view.queue.slots != poster.queue().slots {
                return None;
            }
            let (queue, entry) = (&view.queue, cqe.entry());
            let first = queue.segment_at(entry, 0);
            let request = queue.slot(entry).occupied()?;
            if !request.is_lone_buffer() {
                return unlikely(None);
            }
            let (first, len) = (shim::ring_borrow(first), cqe.byte_count.get());
            let message = match len <= first.len() {
                true if status.has(Has::IN_BUFFER) => {
                    // A receive of no bytes has no address.
                    NonNull::slice_from_raw_parts(NonNull::new(start_of(*first))?, len as usize)
                        .as_ref()
                }
                true if status.has(Has::IN_CQE) => self.cqes.message_in(cqe)?,
                _ if unlikely(status).op() == Op::WriteReceived && !cqe.holds_data() => &[],
                _ => return None,
            };
            let received = Posted::without_memory(request.id());
            place.write(view.describe(Completion::received(received, status, cqe, context)));
            poster
                .rewrite(entry, request)
                .is_none()
                .then_some((message, poster))
        }
    }
}
