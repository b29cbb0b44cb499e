//! Polling for a protocol that only reads its messages. Each is lent where the card has put it, which
//! may be in its CQE, and no completion is made for it.

use std::ptr::{self, NonNull};
use std::slice;

use super::sends::Oldest;
use super::{CompletionRing, Outlet, Step, Unpublished};
use crate::mlx5::completion::Completion;
use crate::mlx5::cqe::{Cqe, CqeKind, CqeOpcode, TagCode};
use crate::mlx5::rq::{self, ReceivePoster};
use crate::mlx5::shim::POLL_BATCH;
use crate::mlx5::user_index::Mode;
use crate::types::QpNumber;

/// A message whose receive has been posted again.
pub(crate) struct Message<'a> {
    pub(crate) bytes: &'a [u8],
    /// As [`Completion::context`].
    pub(crate) context: u64,
    pub(crate) queue_pair: QpNumber,
    /// A tag list has counted it, as [`Op::Unexpected`](crate::Op::Unexpected) says.
    pub(crate) is_unexpected: bool,
}

/// Each method is compiled into the case that calls it.
pub(crate) trait MessageReader {
    /// Whether its queue has a tag list.
    const MODE: Mode;

    fn on_message(&mut self, message: Message<'_>);

    /// A request of a send queue has succeeded.
    fn on_request(&mut self, completion: Completion);

    /// Any completion can come this way, a message's too. A receive is then not posted again.
    fn on_other(&mut self, completion: Completion);
}

impl CompletionRing {
    /// Gives `reader` up to `most` completions, and no more than the CQ keeps in reserve. It says
    /// whether there were any.
    #[inline(always)]
    pub(crate) fn poll_messages<R: MessageReader>(
        &mut self,
        poster: &mut impl ReceivePoster,
        most: u32,
        reader: &mut R,
    ) -> bool {
        if !self.is_ready() {
            return false;
        }
        // The card learns of a receive only after its message has been read, and after its CQE has
        // been given back, or the CQ could overrun. So the two are dropped in this order.
        let rq::Unpublished(poster) = &mut rq::Unpublished(poster);
        let Unpublished(ring) = &mut Unpublished(self);
        for _ in (0..most.min(POLL_BATCH)).rev() {
            // SAFETY: nothing is published until the reader has returned (rule 4).
            unsafe {
                let place = ring.cqes.place();
                if let Some((cqe, kind)) = ring.cqes.peek_kind() {
                    if kind.is_plain_request() {
                        if let Some(done) = ring.take_request(cqe, place) {
                            reader.on_request(done);
                            continue;
                        }
                    } else if let Some(message) = ring.lend(cqe, kind, R::MODE, *poster) {
                        reader.on_message(message);
                        continue;
                    }
                } else if ring.salvaged.is_empty() {
                    break;
                }
            }
            let mut outlet = Outlet::default();
            ring.next_slowly(&mut outlet);
            let Some(polled) = outlet.0 else { break };
            reader.on_other(polled.take());
        }
        true
    }

    /// # Safety
    /// `cqe` is the next CQE, which lies at `place`, and a successful request's.
    #[inline(always)]
    pub(super) unsafe fn take_request(
        &mut self,
        cqe: &Cqe,
        place: NonNull<Cqe>,
    ) -> Option<Completion> {
        // SAFETY: the table outlives the ring, and this is the poller with that key (rule 5).
        let oldest =
            unsafe { Oldest::if_plain(&self.queues.find(cqe.user_index()).send, self.key) }?;
        let (completion, step) = oldest.succeed(cqe);
        if step == Step::Consumed {
            // SAFETY: that is the next CQE's place.
            unsafe { self.cqes.advance_past(place) };
        }
        Some(completion)
    }

    /// Takes a CQE if it is that of a plain send into one of `poster`'s buffers.
    ///
    /// # Safety
    /// `cqe` is the next CQE. Neither it nor the poster is published while the message is used.
    #[inline(always)]
    unsafe fn lend<'a>(
        &mut self,
        cqe: &'a Cqe,
        kind: CqeKind,
        mode: Mode,
        poster: &mut impl ReceivePoster,
    ) -> Option<Message<'a>> {
        if kind.opcode() != CqeOpcode::SEND {
            return None;
        }
        let is_unexpected = mode == Mode::Tagged && cqe.has_code(TagCode::Unexpected);
        if mode == Mode::Tagged && !is_unexpected && !cqe.has_code(TagCode::Untagged) {
            return None;
        }
        // SAFETY: the table outlives the ring, and this is the poller with that key (rule 5). The card
        // names each entry in one CQE, so no other poller empties this slot, and its WQE is as it was
        // posted (rule 3). A lone buffer is host memory that only the card writes, and the card has
        // it again only once the poster is published.
        unsafe {
            let side = &self.queues.find(cqe.user_index()).receive;
            let (queue, entry) = (&side.view(self.key, mode)?.queue, cqe.entry());
            let request = queue.slot(entry).occupied()?;
            if queue.slots != poster.queue().slots || poster.queue().max_segments != 1 {
                return None;
            }
            let bytes = if kind.holds_data() {
                self.cqes.message_in(cqe)?
            } else {
                let (first, len) = (queue.first_segment(entry), cqe.byte_count.get());
                if !request.is_lone_buffer() || len > first.len() {
                    return None;
                }
                let start = ptr::with_exposed_provenance(first.address() as usize);
                slice::from_raw_parts(start, len as usize)
            };
            if poster.rewrite(entry, request).is_some() {
                return None;
            }
            self.cqes.advance();
            self.cqes.prefetch();
            Some(Message {
                bytes,
                context: side.context(),
                queue_pair: QpNumber::new(cqe.qp_word.get() & 0xff_ffff),
                is_unexpected,
            })
        }
    }
}
