//! The polling half of a completion queue.

mod frames;

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU8;

use super::completion::{Completion, Origin};
use super::cqe::{CQE, Cqe, OWNER_OFFSET, Remark, UNWRITTEN, last_byte};
use super::retire::{self, Oldest};
use super::route::{Mode, PollerKey, RouteFinder};
use super::shared_receive_ring::count_returned;
use super::shim::{self, Ordering, POLL_BATCH};
use crate::uverbs_ioctl::ids::{CqNumber, QpNumber};

/// The card sees 24 bits of the consumer index.
const INDEX_MASK: u32 = 0xff_ffff;
/// Where the arm word lies in a CQ's record. The consumer index comes first.
const ARM_WORD_OFFSET: usize = 4;
const ARM_REGISTER_OFFSET: usize = 0x20;

/// Where a completion ring lies. The control path keeps a copy, to watch the poller's progress.
#[derive(Clone, Copy)]
pub(crate) struct CompletionLayout {
    first: NonNull<u8>,
    stride: usize,
    entries: u32,
    record: NonNull<u8>,
}

// SAFETY: through a shared layout, only atomics are accessed.
unsafe impl Send for CompletionLayout {}
// SAFETY: as above.
unsafe impl Sync for CompletionLayout {}

/// A place in a ring that the poller has yet to reach, or has passed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark(u32);

impl CompletionLayout {
    /// Readies a ring whose first CQE will be number `start`.
    ///
    /// # Safety
    /// The ring has `entries`, a power of two, of `stride` bytes, and the card does not know of it
    /// yet. It and the record stay mapped while the layout or a copy is used.
    pub(crate) unsafe fn new(
        ring: NonNull<u8>,
        entries: u32,
        stride: usize,
        record: NonNull<u8>,
        start: u32,
    ) -> Self {
        // SAFETY: the caller's promise.
        let layout = Self {
            first: unsafe { ring.add(stride - CQE) },
            stride,
            entries,
            record,
        };
        for index in (0..entries).map(|step| start.wrapping_add(step)) {
            // SAFETY: the caller's promise.
            unsafe { shim::owner_byte(layout.cqe(index).add(OWNER_OFFSET)) }
                .store(UNWRITTEN ^ layout.parity(index), Ordering::Relaxed);
        }
        layout.publish(start);
        layout
    }

    fn cqe(&self, index: u32) -> NonNull<u8> {
        // SAFETY: the masked index is inside the ring.
        unsafe {
            self.first
                .add((index & (self.entries - 1)) as usize * self.stride)
        }
    }

    fn parity(&self, index: u32) -> u8 {
        u8::from(index & self.entries != 0)
    }

    #[inline(always)]
    fn publish(&self, index: u32) {
        // The card may overwrite a CQE as soon as the index has passed it.
        shim::body_before_release();
        // SAFETY: `new`'s promise.
        unsafe { shim::record_word(self.record) }
            .store((index & INDEX_MASK).to_be(), Ordering::Release);
    }

    fn published(&self) -> u32 {
        // SAFETY: `new`'s promise. Acquiring puts the poller's use of a route before its release.
        u32::from_be(unsafe { shim::record_word(self.record) }.load(Ordering::Acquire))
    }

    /// A place behind every CQE that the card wrote before this call. Any thread may ask.
    pub(crate) fn mark(&self) -> Mark {
        let start = self.published();
        let mut ahead = 0;
        while ahead < self.entries {
            let index = start + ahead;
            // SAFETY: `new`'s promise. If the card has lapped this entry, acquiring shows the
            // consumer index that let it.
            let byte = unsafe { shim::owner_byte(self.cqe(index).add(OWNER_OFFSET)) }
                .load(Ordering::Acquire);
            if byte & last_byte::OWNER == self.parity(index) {
                ahead += 1;
                continue;
            }
            // The entry is either unwritten, or consumed and written again since the scan began.
            let polled = self.published().wrapping_sub(start) & INDEX_MASK;
            if polled <= ahead {
                break;
            }
            ahead = polled.min(self.entries);
        }
        Mark(start + ahead)
    }

    /// Whether a CQE for that block of that QP's send ring waits to be polled. Any thread may ask,
    /// though one that races with the poller may be told no.
    pub(crate) fn holds_send(&self, queue_pair: QpNumber, block: u16) -> bool {
        let (start, Mark(end)) = (self.published(), self.mark());
        let waiting = (end.wrapping_sub(start) & INDEX_MASK).min(self.entries);
        // The bodies must not be read before the owner bytes that `mark` saw.
        shim::owner_before_body();
        (start..start + waiting).any(|index| {
            let mut bytes = [0u8; CQE];
            // SAFETY: `new`'s promise. The card may be rewriting an entry that has just been polled.
            unsafe { shim::racy_copy(bytes.as_mut_ptr(), self.cqe(index).as_ptr(), CQE) };
            let cqe: Cqe = zerocopy::transmute!(bytes);
            matches!(cqe.opcode(), last_byte::REQUEST | last_byte::REQUEST_ERROR)
                && (cqe.queue_pair(), cqe.entry()) == (queue_pair, block.into())
        })
    }

    pub(crate) fn has_passed(&self, mark: Mark) -> bool {
        let to_go = mark.0.wrapping_sub(self.published()) & INDEX_MASK;
        to_go == 0 || to_go > self.entries
    }
}

/// Looks like a ready CQE of no known kind. While the poller points here, every poll takes the slow
/// path, so the straight one needs no test for salvaged completions.
#[repr(align(64))]
struct Detour([AtomicU8; CQE]);
static DETOUR: Detour = Detour([const { AtomicU8::new(UNWRITTEN) }; CQE]);

pub(crate) struct CompletionRing {
    cqe: NonNull<u8>,
    /// The owner bit of this lap.
    parity: u8,
    index: u32,
    key: PollerKey,
    routes: RouteFinder,
    /// One stride past the last CQE.
    end: usize,
    layout: CompletionLayout,
    salvaged: VecDeque<Completion>,
    /// Counts events, since the card ignores an arm that carries an old number.
    arm_sequence: u32,
}

// SAFETY: the pointers lead to the ring and to routes that only this value polls.
unsafe impl Send for CompletionRing {}
// SAFETY: a shared reference gives access to nothing behind them.
unsafe impl Sync for CompletionRing {}

impl CompletionRing {
    /// # Safety
    /// The layout and the table outlive the ring, which is the only poller with this layout or key.
    pub(crate) unsafe fn new(
        layout: CompletionLayout,
        key: PollerKey,
        routes: RouteFinder,
    ) -> Self {
        let index = layout.published();
        Self {
            cqe: layout.cqe(index),
            parity: layout.parity(index),
            index,
            key,
            routes,
            end: layout.first.addr().get() + layout.entries as usize * layout.stride,
            layout,
            salvaged: VecDeque::new(),
            arm_sequence: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn poll(&mut self) -> Option<Completion> {
        let completion = self.next()?;
        self.layout.publish(self.index);
        Some(completion)
    }

    /// Takes up to `most` completions, and no more than the CQ's budget keeps in reserve.
    #[inline(always)]
    pub(crate) fn poll_each(&mut self, most: usize, mut each: impl FnMut(Completion)) -> usize {
        /// Publishes even if `each` panics, or the reserve would not cover the next batch.
        struct Publish<'a>(&'a mut CompletionRing);
        impl Drop for Publish<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.layout.publish(self.0.index);
            }
        }

        if self.ready().is_none() {
            return 0;
        }
        let ring = Publish(self);
        let most = most.min(POLL_BATCH as usize);
        let mut taken = 0;
        while taken < most
            && let Some(completion) = ring.0.next()
        {
            each(completion);
            taken += 1;
        }
        taken
    }

    /// The last byte of the next CQE, less its owner bit, if the card has written it.
    #[inline(always)]
    fn ready(&self) -> Option<u8> {
        // SAFETY: the cursor points at a CQE. Acquiring puts the card's writes before our reads.
        let byte = unsafe { shim::owner_byte(self.cqe.add(OWNER_OFFSET)) }.load(Ordering::Acquire)
            ^ self.parity;
        if byte & last_byte::OWNER != 0 {
            return None;
        }
        // The body and the message must not be read before the bit that says they are there.
        shim::owner_before_body();
        Some(byte)
    }

    #[inline(always)]
    fn consume(&mut self) {
        self.index = self.index.wrapping_add(1);
        let next = self.cqe.as_ptr().wrapping_add(self.layout.stride);
        if next.addr() == self.end {
            self.cqe = super::refusal::unlikely(self.layout.first);
            self.parity ^= 1;
        } else {
            // SAFETY: `next` is inside the ring.
            self.cqe = unsafe { NonNull::new_unchecked(next) };
        }
    }

    /// The common successes, with all else left to `next_slowly`.
    #[inline(always)]
    fn next(&mut self) -> Option<Completion> {
        const EITHER_SEND: u8 = last_byte::SEND ^ last_byte::SEND_IMMEDIATE | last_byte::SOLICITED;
        let byte = self.ready()?;
        // SAFETY: software owns the CQE, the table outlives the ring, and each side is used only
        // after it has shown this poller's key.
        unsafe {
            if byte == last_byte::REQUEST {
                let cqe: Cqe = shim::ring_read(self.cqe);
                let side = &self.routes.find(cqe.user_index_word).send;
                if side.owner() == self.key.owner(Mode::Private)
                    && let Some(oldest) = Oldest::of(side)
                {
                    let opening = oldest.opening;
                    let origin = Origin::Sent(opening.opcode());
                    if opening.counter() == cqe.counter {
                        self.consume();
                        return Some(Completion::new(oldest.take(), origin, None, cqe));
                    }
                    // An unsignalled request, which comes back ahead of the one that the CQE names.
                    if !opening.is_hidden() {
                        let done = Completion::new(oldest.take(), origin, None, cqe);
                        return Some(done.remarked(Remark::UNSIGNALLED));
                    }
                }
            } else if byte & !EITHER_SEND == last_byte::SEND {
                let cqe: Cqe = shim::ring_read(self.cqe);
                let side = &self.routes.find(cqe.user_index_word).receive;
                let owner = side.owner();
                if owner == self.key.owner(Mode::Private) {
                    if let Some(request) = side.view().slot(cqe.entry()).occupied() {
                        self.consume();
                        let done = Completion::new(request.take(), Origin::Received, None, cqe);
                        return Some(done.remarked(side.view().remark));
                    }
                } else if owner == self.key.owner(Mode::Shared) {
                    let view = side.view();
                    if let Some(request) = view.slot(cqe.entry()).occupied() {
                        let request = request.take();
                        count_returned(view.returned.unwrap_unchecked().as_ref());
                        self.consume();
                        return Some(Completion::new(request, Origin::Received, None, cqe));
                    }
                } else if owner == self.key.owner(Mode::Tagged)
                    && cqe.is_whole_match()
                    && let Some(completion) = side
                        .view()
                        .tags
                        .unwrap_unchecked()
                        .as_ref()
                        .whole_match(cqe)
                {
                    self.consume();
                    return Some(completion);
                }
            }
        }
        self.next_slowly()
    }

    #[cold]
    #[inline(never)]
    fn next_slowly(&mut self) -> Option<Completion> {
        if let Some(completion) = self.salvaged.pop_front() {
            if self.salvaged.is_empty() {
                self.leave_detour();
            }
            return Some(completion);
        }
        // One lap covers what was there at the call, however fast others add CQEs to be skipped.
        for _ in 0..self.layout.entries {
            self.ready()?;
            // SAFETY: software owns the CQE, and this is the ring's poller.
            let step = unsafe {
                let cqe: Cqe = shim::ring_read(self.cqe);
                retire::step(
                    self.cqe,
                    self.layout.stride,
                    cqe,
                    self.routes.find(cqe.user_index_word),
                    self.key,
                )
            };
            if step.consumed {
                self.consume();
            }
            if step.completion.is_some() {
                return step.completion;
            }
            // The caller publishes only for a completion, and counts only those against its batch.
            self.layout.publish(self.index);
        }
        None
    }

    fn leave_detour(&mut self) {
        self.cqe = self.layout.cqe(self.index);
        self.parity = self.layout.parity(self.index);
    }

    /// Empties the ring, then lets `abandon` fail what is left of queues that had stopped before
    /// this call. Later polls give all of those completions in order. This allocates.
    pub(crate) fn salvage(&mut self, abandon: impl FnOnce(&mut VecDeque<Completion>)) {
        let mut salvaged = std::mem::take(&mut self.salvaged);
        self.leave_detour();
        let mark = self.layout.mark();
        while !self.layout.has_passed(mark)
            && let Some(completion) = self.poll()
        {
            salvaged.push_back(completion);
        }
        abandon(&mut salvaged);
        if !salvaged.is_empty() {
            self.cqe = NonNull::from(&DETOUR.0).cast();
            self.parity = UNWRITTEN & last_byte::OWNER;
        }
        self.salvaged = salvaged;
    }

    /// Asks for one event when a completion arrives that has not been polled.
    ///
    /// # Safety
    /// `uar` is the mapped UAR page that the CQ was created with.
    pub(crate) unsafe fn arm(&mut self, uar: NonNull<u8>, number: CqNumber, solicited_only: bool) {
        let word = (self.arm_sequence & 3) << 28
            | u32::from(solicited_only) << 24
            | self.index & INDEX_MASK;
        // SAFETY: the record is mapped.
        unsafe { shim::record_word(self.layout.record.add(ARM_WORD_OFFSET)) }
            .store(word.to_be(), Ordering::Relaxed);
        // The card reads the record if it has to recover a doorbell.
        shim::record_before_doorbell();
        let doorbell = u64::from(word) << 32 | u64::from(number.get());
        // SAFETY: the caller's promise.
        unsafe { shim::register_write(uar.add(ARM_REGISTER_OFFSET), doorbell.to_be()) };
        // The arm must have left before the poll that follows it decides to sleep.
        shim::flush_doorbell();
    }

    /// Called once for each event read from the channel.
    pub(crate) fn count_event(&mut self) {
        self.arm_sequence = self.arm_sequence.wrapping_add(1);
    }
}
