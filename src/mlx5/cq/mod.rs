//! The polling half of a completion queue.
//!
//! Every poll goes through [`CompletionRing::next`]. It inlines the two common cases, a successful
//! send and a successful receive, and leaves all others to a call.

mod entries;
mod frames;
mod in_place;
mod messages;
mod receives;
mod salvage;
pub(super) mod sends;

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use entries::CqeReader;
pub(crate) use entries::{CqLayout, Mark};
pub(crate) use frames::{FrameBuffers, FrameReader, Landed, Stop, StrideGeometry};
pub(crate) use messages::{Message, MessageReader};
use receives::Unreleased;
pub(crate) use receives::abandon_receives;
use sends::Oldest;
pub(crate) use sends::abandon_sends;

use super::completion::Completion;
use super::cqe::Cqe;
use super::shim::POLL_BATCH;
use super::status::Status;
use super::tm;
use super::user_index::{Mode, PollerKey, QueueFinder, TableEntry};
use crate::types::{CqNumber, Op};

/// What becomes of a CQE that has been looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Consumed,
    /// It ends several requests, and stays in the ring until the last.
    Stays,
}

impl Step {
    #[inline(always)]
    pub(super) fn consumed_if(is_last: bool) -> Self {
        if is_last { Self::Consumed } else { Self::Stays }
    }
}

/// Where the slow poll leaves its completion. Returned from call to call instead, that was copied
/// three times, at 50 instructions.
#[derive(Default)]
pub(crate) struct Outlet<'a>(Option<Polled<'a>>);

impl Outlet<'_> {
    #[inline(always)]
    pub(super) fn put(&mut self, completion: Completion) {
        self.0 = Some(Polled::owned(completion));
    }

    /// The CQE ends with this completion.
    #[inline(always)]
    pub(super) fn put_last(&mut self, completion: Completion) -> Step {
        self.put(completion);
        Step::Consumed
    }
}

/// A completion that has been decoded.
struct Polled<'a> {
    /// While `receive` is `Some`, its memory is a copy of what that slot holds.
    completion: ManuallyDrop<Completion>,
    receive: Option<Unreleased<'a>>,
}

impl Polled<'_> {
    #[inline(always)]
    fn owned(completion: Completion) -> Self {
        Self {
            completion: ManuallyDrop::new(completion),
            receive: None,
        }
    }

    #[inline(always)]
    fn map(self, change: impl FnOnce(Completion) -> Completion) -> Self {
        // No change drops or replaces the memory, or can panic.
        let completion = ManuallyDrop::new(change(ManuallyDrop::into_inner(self.completion)));
        Self { completion, ..self }
    }

    /// Takes the request's memory out of its queue.
    #[inline(always)]
    fn take(self) -> Completion {
        if let Some(receive) = self.receive {
            receive.release();
        }
        ManuallyDrop::into_inner(self.completion)
    }
}

pub(crate) struct CompletionRing {
    cqes: CqeReader,
    key: PollerKey,
    queues: QueueFinder,
    /// Completions that have no CQE, or have lost it. They follow whatever is in the ring.
    salvaged: VecDeque<Completion>,
    /// Some of those were put back, so the ring is [hidden](CqeReader::cover) until all have been given.
    is_covered: bool,
    /// Counts events, since the card ignores an arm that carries an old number.
    arm_sequence: u32,
    /// A poll in place has put a receive in a backlog.
    has_used_backlog: bool,
}

// SAFETY: the pointers lead to the ring, and to table entries that only this value polls (rule 5).
unsafe impl Send for CompletionRing {}
// SAFETY: a shared reference only loads an owner bit.
unsafe impl Sync for CompletionRing {}

impl CompletionRing {
    /// # Safety
    /// The layout and the table outlive the ring, which is the only poller with this layout or key.
    pub(crate) unsafe fn new(layout: CqLayout, key: PollerKey, queues: QueueFinder) -> Self {
        Self {
            // SAFETY: this is the only poller with the layout.
            cqes: unsafe { CqeReader::new(layout) },
            key,
            queues,
            salvaged: VecDeque::new(),
            is_covered: false,
            arm_sequence: 0,
            has_used_backlog: false,
        }
    }

    /// Whether a poll may give something.
    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        self.cqes.has_cqe() || !self.salvaged.is_empty()
    }

    /// Finds the next completion, and returns what `finish` makes of it. That is told whether there
    /// is a new index to publish. It is a closure so that it is compiled into each case, where most
    /// of its tests fold away.
    #[inline(always)]
    fn next<T>(&mut self, mut finish: impl FnMut(&CqeReader, Polled<'_>, bool) -> T) -> Option<T> {
        // SAFETY: only `finish` publishes, once the CQE has been decoded (rule 4). The table outlives
        // the ring, and this is the poller with that key (rule 5).
        unsafe {
            let place = self.cqes.place();
            if let Some((cqe, kind)) = self.cqes.peek_kind() {
                let queues = self.queues.find(cqe.user_index());
                if kind.is_plain_request() {
                    if let Some(oldest) = Oldest::if_plain(&queues.send, self.key) {
                        let (completion, step) = oldest.succeed(cqe);
                        if step == Step::Stays {
                            return Some(finish(&self.cqes, Polled::owned(completion), false));
                        }
                        self.cqes.advance_past(place);
                        return Some(finish(&self.cqes, Polled::owned(completion), true));
                    }
                } else if let Some(view) = queues.receive.view(self.key, Mode::Plain)
                    && let Some(polled) = receives::decode(
                        &self.cqes,
                        (&queues.receive, view),
                        cqe,
                        Status::of_receive(kind),
                    )
                {
                    self.cqes.advance_past(place);
                    return Some(finish(&self.cqes, polled, true));
                }
            } else if self.salvaged.is_empty() {
                return None;
            }
        }
        let mut outlet = Outlet::default();
        self.next_slowly(&mut outlet);
        Some(finish(&self.cqes, outlet.0?, true))
    }

    /// Takes any CQE, and passes over those that give no completion. One lap covers what was there
    /// at the call, however fast other threads add more.
    #[cold]
    #[inline(never)]
    fn next_slowly(&mut self, outlet: &mut Outlet<'_>) {
        let mut passed = 0;
        // SAFETY: nothing is published until the CQE has been decoded (rule 4).
        while let Some(cqe) = unsafe { self.cqes.peek() } {
            let step = (self.decode(cqe, outlet))
                .unwrap_or_else(|| outlet.put_last(Completion::malformed(cqe)));
            if step == Step::Consumed {
                self.cqes.advance();
            }
            if outlet.0.is_some() {
                return;
            }
            // A batch counts only completions against the CQ's reserve.
            self.cqes.publish();
            passed += 1;
            if passed == self.cqes.entries() {
                return;
            }
        }
        self.next_salvaged(outlet);
    }

    /// It is `None` if the CQE fits no request.
    #[inline(always)]
    fn decode<'a>(&self, cqe: &Cqe, outlet: &mut Outlet<'a>) -> Option<Step> {
        // SAFETY: the table outlives the ring, and this is the poller with that key (rule 5).
        unsafe {
            let queues = self.queues.find(cqe.user_index());
            let (send, receive) = (&queues.send, &queues.receive);
            let slots = |mode| send.side.view(self.key, mode).copied();
            if cqe.opcode().is_send_side() {
                if let Some(slots) = slots(Mode::Plain) {
                    sends::decode(send, slots, cqe, outlet)
                } else if let Some(slots) = slots(Mode::Tagged) {
                    tm::failed_operation(send, slots, cqe, outlet)
                } else {
                    Some(sends::discard(send, slots(Mode::Retired)?, cqe))
                }
            } else {
                match receive.view_in_any_mode(self.key)? {
                    (Mode::Tagged, view) => receives::decode_tagged(
                        &self.cqes,
                        (send, self.key),
                        (receive, view),
                        cqe,
                        outlet,
                    ),
                    (Mode::Retired, view) => Some(receives::discard(view, cqe)),
                    (mode, view) => {
                        let step = receives::decode_any(
                            &self.cqes,
                            (receive, view),
                            cqe,
                            Op::Receive,
                            outlet,
                        );
                        if mode == Mode::Reset {
                            self.disown_if_old(queues, outlet);
                        }
                        step
                    }
                }
            }
        }
    }

    /// For a receive of a QP that has been reset.
    #[cold]
    #[inline(never)]
    fn disown_if_old(&self, queues: &TableEntry, outlet: &mut Outlet<'_>) {
        if queues.is_disowned(|end| self.cqes.cqes_before(end)) {
            outlet.0 = (outlet.0.take()).map(|polled| polled.map(Completion::disowned));
        }
    }

    /// Takes one completion, and tells the card at once.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> Option<Completion> {
        self.next(
            #[inline(always)]
            |cqes, polled, consumed| {
                let completion = polled.take();
                if consumed {
                    cqes.publish();
                }
                completion
            },
        )
    }

    /// Takes up to `most` completions, and no more than the CQ keeps in reserve, and tells the card once.
    #[inline(always)]
    pub(crate) fn poll_each(&mut self, most: usize, mut each: impl FnMut(Completion)) -> usize {
        if !self.is_ready() {
            return 0;
        }
        let Unpublished(ring) = &mut Unpublished(self);
        let most = most.min(POLL_BATCH as usize);
        let mut left = most;
        while left != 0
            && let Some(completion) = ring.next(
                #[inline(always)]
                |_, polled, _| polled.take(),
            )
        {
            each(completion);
            left -= 1;
        }
        most - left
    }

    /// Asks for one event when a completion arrives that has not been polled.
    ///
    /// # Safety
    /// `uar` is the mapped UAR page that the CQ was created with.
    pub(crate) unsafe fn arm(&mut self, uar: NonNull<u8>, number: CqNumber, solicited_only: bool) {
        // SAFETY: `uar` is that page.
        unsafe {
            self.cqes
                .arm(uar, number, self.arm_sequence, solicited_only)
        }
    }

    /// Called once for each event read from the channel.
    pub(crate) fn count_event(&mut self) {
        self.arm_sequence = self.arm_sequence.wrapping_add(1);
    }
}

/// Publishes when it is dropped, and so even if the caller's closure panics. Otherwise the CQ's
/// reserve would not cover the next batch.
struct Unpublished<'a>(&'a mut CompletionRing);

impl Drop for Unpublished<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.cqes.publish();
    }
}
