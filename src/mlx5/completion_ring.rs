//! The polling half of a completion queue.

mod batch;
mod frames;
mod straight;

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU8;

use self::straight::{Cursor, Reader};
use super::completion::Completion;
use super::cqe::{CQE, Cqe, OWNER_OFFSET, UNWRITTEN, last_byte};
use super::retire;
use super::route::{PollerKey, RouteFinder};
use super::shim::{self, Ordering};
use crate::types::{CqNumber, QpNumber};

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
    stride_shift: u32,
    /// One stride past the last CQE.
    end: usize,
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
    /// Two laps must differ in the consumer index.
    pub(crate) const MAX_ENTRIES: u32 = INDEX_MASK.div_ceil(2);

    /// Readies a ring whose first CQE will be number `start`.
    ///
    /// # Safety
    /// The ring has `entries`, at most `MAX_ENTRIES`, of `stride` bytes; both are powers of two. The
    /// card does not know of it yet. It and the record stay mapped while the layout or a copy is used.
    pub(crate) unsafe fn new(
        ring: NonNull<u8>,
        entries: u32,
        stride: usize,
        record: NonNull<u8>,
        start: u32,
    ) -> Self {
        // SAFETY: the caller's promise.
        let first = unsafe { ring.add(stride - CQE) };
        let layout = Self {
            first,
            stride,
            stride_shift: stride.ilog2(),
            end: first.addr().get() + entries as usize * stride,
            entries,
            record,
        };
        for index in (0..entries).map(|step| start.wrapping_add(step)) {
            // SAFETY: the caller's promise.
            unsafe { shim::owner_byte(layout.cqe(index).add(OWNER_OFFSET)) }
                .store(UNWRITTEN ^ layout.parity(index), Ordering::Relaxed);
        }
        layout.publish(start & INDEX_MASK);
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

    fn cursor(&self, index: u32) -> Cursor {
        Cursor::new(self.cqe(index), index, self.parity(index), self.entries)
    }

    #[inline(always)]
    fn publish(&self, index: u32) {
        // The card may overwrite a CQE as soon as the index has passed it.
        shim::body_before_release();
        // SAFETY: `new`'s promise.
        unsafe { shim::record_word(self.record) }.store(index.to_be(), Ordering::Release);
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
    cursor: Cursor,
    reader: Reader,
    /// What a batch may take after its current run. Here it takes no register in the caller's loop.
    after_run: usize,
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
        Self {
            cursor: layout.cursor(layout.published()),
            reader: Reader::new(key, routes, layout),
            after_run: 0,
            salvaged: VecDeque::new(),
            arm_sequence: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn poll(&mut self) -> Option<Completion> {
        let (peeked, reader) = (self.cursor.peek(), &self.reader);
        if !peeked.is_written() {
            return None;
        }
        // SAFETY: this is the poller, and that is its next CQE.
        match unsafe { reader.take(peeked, &mut self.cursor) } {
            None => Some(self.poll_slowly()?.unpacked()),
            done => done,
        }
    }

    #[inline(always)]
    fn publish(&self) {
        self.reader.layout.publish(self.cursor.index);
    }

    #[cold]
    #[inline(never)]
    fn poll_slowly(&mut self) -> Option<Completion> {
        self.next_slowly().inspect(|_| self.publish())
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
        let Reader {
            key,
            routes,
            layout,
            ..
        } = self.reader;
        // One lap covers what was there at the call, however fast others add CQEs to be skipped.
        for _ in 0..layout.entries {
            let peeked = Some(self.cursor.peek()).filter(|it| it.is_written())?;
            // SAFETY: software owns the CQE, and this is the ring's poller.
            let step = unsafe {
                let cqe = peeked.open();
                retire::step(
                    peeked.at,
                    layout.stride,
                    cqe,
                    routes.find(cqe.user_index_word),
                    key,
                )
            };
            if step.consumed {
                self.cursor.pass(peeked, &layout);
            }
            if step.completion.is_some() {
                return step.completion;
            }
            // The caller publishes only for a completion, and counts only those against its batch.
            self.publish();
        }
        None
    }

    fn leave_detour(&mut self) {
        self.cursor = self.reader.layout.cursor(self.cursor.index);
    }

    /// Empties the ring, then lets `abandon` fail what is left of queues that had stopped before
    /// this call. Later polls give all of those completions in order. This allocates.
    pub(crate) fn salvage(&mut self, abandon: impl FnOnce(&mut VecDeque<Completion>)) {
        let mut salvaged = std::mem::take(&mut self.salvaged);
        self.leave_detour();
        let mark = self.reader.layout.mark();
        while !self.reader.layout.has_passed(mark)
            && let Some(completion) = self.poll()
        {
            salvaged.push_back(completion);
        }
        abandon(&mut salvaged);
        if !salvaged.is_empty() {
            let detour = NonNull::from(&DETOUR.0).cast();
            self.cursor = Cursor::new(detour, self.cursor.index, UNWRITTEN & last_byte::OWNER, 1);
        }
        self.salvaged = salvaged;
    }

    /// Asks for one event when a completion arrives that has not been polled.
    ///
    /// # Safety
    /// `uar` is the mapped UAR page that the CQ was created with.
    pub(crate) unsafe fn arm(&mut self, uar: NonNull<u8>, number: CqNumber, solicited_only: bool) {
        let word =
            (self.arm_sequence & 3) << 28 | u32::from(solicited_only) << 24 | self.cursor.index;
        // SAFETY: the record is mapped.
        unsafe { shim::record_word(self.reader.layout.record.add(ARM_WORD_OFFSET)) }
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
