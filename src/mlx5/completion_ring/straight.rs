//! The part of a poll that is inlined: the common successes.

use std::ptr::NonNull;

use super::{CompletionLayout, INDEX_MASK};
use crate::mlx5::completion::{Completion, Origin};
use crate::mlx5::cqe::{Cqe, OWNER_OFFSET, Remark, last_byte};
use crate::mlx5::retire::{self, Oldest};
use crate::mlx5::route::{Mode, PollerKey, Route, RouteFinder};
use crate::mlx5::shared_receive_ring::count_returned;
use crate::mlx5::shim::{self, Ordering};
use crate::types::refusal::unlikely;

/// The bits of the last byte that tell one kind of received send from another.
const EITHER_SEND: u8 = last_byte::SEND ^ last_byte::SEND_IMMEDIATE | last_byte::SOLICITED;

/// Where the next CQE is.
pub(super) struct Cursor {
    cqe: NonNull<u8>,
    /// It never exceeds `INDEX_MASK`.
    pub(super) index: u32,
    /// The last byte of a plain receive on this lap, which makes that the cheapest kind to tell.
    plain_receive: u8,
    /// The index at which the next lap begins.
    next_lap: u32,
}

/// The CQE at a cursor, of which only the last byte has been read.
#[derive(Clone, Copy)]
pub(super) struct Peeked {
    pub(super) at: NonNull<u8>,
    /// The bits in which its last byte is not a plain receive's.
    difference: u8,
}

impl Peeked {
    #[inline(always)]
    pub(super) fn is_written(self) -> bool {
        self.difference & last_byte::OWNER == 0
    }

    /// # Safety
    /// The CQE is written.
    #[inline(always)]
    pub(super) unsafe fn open(self) -> Cqe {
        // The body and the message must not be read before the bit that says they are there.
        shim::owner_before_body();
        // SAFETY: the caller's promise.
        unsafe { shim::ring_read(self.at) }
    }

    /// The following CQE, or one stride past the last.
    #[inline(always)]
    pub(super) fn next(self, layout: &CompletionLayout) -> NonNull<u8> {
        // SAFETY: a ring does not end at the top of the address space.
        unsafe { NonNull::new_unchecked(self.at.as_ptr().wrapping_add(layout.stride)) }
    }

    /// Whether it is written, and its last byte is `wanted` but for the bits of `ignored`.
    #[inline(always)]
    pub(super) fn ends_in(self, wanted: u8, ignored: u8) -> bool {
        self.difference & !ignored == wanted ^ last_byte::SEND
    }
}

impl Cursor {
    pub(super) fn new(cqe: NonNull<u8>, index: u32, owner_bit: u8, entries: u32) -> Self {
        Self {
            cqe,
            index,
            plain_receive: last_byte::SEND | owner_bit,
            next_lap: (index + 1).next_multiple_of(entries) & INDEX_MASK,
        }
    }

    #[inline(always)]
    pub(super) fn peek(&self) -> Peeked {
        // SAFETY: the cursor points at a CQE.
        unsafe { self.peek_at(self.cqe) }
    }

    /// The CQEs from the cursor's to the end of the ring.
    #[inline(always)]
    pub(super) fn left_in_lap(&self) -> usize {
        (self.next_lap.wrapping_sub(self.index) & INDEX_MASK) as usize
    }

    /// # Safety
    /// `at` is the cursor's CQE, or a later one of the same lap.
    #[inline(always)]
    pub(super) unsafe fn peek_at(&self, at: NonNull<u8>) -> Peeked {
        let plain_receive = self.plain_receive;
        // SAFETY: the caller's promise. Acquiring puts the card's writes before our reads.
        let byte = unsafe { shim::owner_byte(at.add(OWNER_OFFSET)) }.load(Ordering::Acquire);
        Peeked {
            at,
            difference: byte ^ plain_receive,
        }
    }

    /// Moves past `peeked`, which is the CQE at the cursor.
    #[inline(always)]
    pub(super) fn pass(&mut self, peeked: Peeked, layout: &CompletionLayout) {
        self.move_to(peeked.next(layout), 1, layout);
    }

    /// Moves past the CQEs before `next`, which is on this lap or one stride past its end.
    #[inline(always)]
    pub(super) fn pass_up_to(&mut self, next: NonNull<u8>, layout: &CompletionLayout) {
        let bytes = next.addr().get() - self.cqe.addr().get();
        self.move_to(next, (bytes >> layout.stride_shift) as u32, layout);
    }

    #[inline(always)]
    fn move_to(&mut self, next: NonNull<u8>, passed: u32, layout: &CompletionLayout) {
        self.cqe = next;
        self.index += passed;
        if next.addr().get() == layout.end {
            self.cqe = unlikely(layout.first);
            // A ring's size divides 2^24, so only here can the index outgrow the card's.
            self.index = self.next_lap;
            self.next_lap = (self.next_lap + layout.entries) & INDEX_MASK;
            self.plain_receive ^= last_byte::OWNER;
        }
    }
}

/// Where a poll is in the ring.
pub(super) trait Position {
    fn cqe(&self) -> NonNull<u8>;

    /// Moves past `peeked`, which is that CQE.
    fn use_up(&mut self, peeked: Peeked, layout: &CompletionLayout);
}

/// A poll of one completion tells the card at once.
impl Position for Cursor {
    #[inline(always)]
    fn cqe(&self) -> NonNull<u8> {
        self.cqe
    }

    #[inline(always)]
    fn use_up(&mut self, peeked: Peeked, layout: &CompletionLayout) {
        self.pass(peeked, layout);
        layout.publish(self.index);
    }
}

/// What a poll needs and never changes.
pub(super) struct Reader {
    pub(super) key: PollerKey,
    /// The key in each mode that is inlined. As values in memory, they are tested in this order.
    private: u32,
    shared: u32,
    tagged: u32,
    pub(super) routes: RouteFinder,
    pub(super) layout: CompletionLayout,
}

impl Reader {
    pub(super) fn new(key: PollerKey, routes: RouteFinder, layout: CompletionLayout) -> Self {
        Self {
            key,
            private: key.owner(Mode::Private),
            shared: key.owner(Mode::Shared),
            tagged: key.owner(Mode::Tagged),
            routes,
            layout,
        }
    }

    /// The completion of `peeked`, or `None` if it is unwritten, or not a common success.
    ///
    /// Each kind moves `position` by itself, so that the caller's tests of the completion fold into
    /// the branch that made it.
    ///
    /// # Safety
    /// The caller is this ring's poller, and `peeked` is its next CQE, which is at `position`.
    #[inline(always)]
    pub(super) unsafe fn take(
        &self,
        mut peeked: Peeked,
        position: &mut impl Position,
    ) -> Option<Completion> {
        // SAFETY: the caller's promise.
        unsafe {
            if !peeked.ends_in(last_byte::SEND, EITHER_SEND) {
                if peeked.ends_in(last_byte::REQUEST, 0) {
                    return self.sent(peeked, position);
                }
                if !peeked.is_written() || !self.copy_small(peeked) {
                    return None;
                }
                // The same address, but no register has to keep it across the call.
                peeked.at = position.cqe();
            }
            self.received(peeked, position)
        }
    }

    /// # Safety
    /// The CQE is written. The rest of it may be read after this.
    #[inline(always)]
    unsafe fn route(&self, peeked: Peeked) -> &Route {
        // SAFETY: the caller's promise, and the table outlives the ring.
        unsafe {
            let word = peeked.open().user_index_word;
            self.routes.find(word)
        }
    }

    /// # Safety
    /// As for `take`.
    #[inline(always)]
    unsafe fn sent(&self, peeked: Peeked, position: &mut impl Position) -> Option<Completion> {
        // SAFETY: software owns the CQE, and the side is used only after it has shown this poller's key.
        let (oldest, cqe) = unsafe {
            let side = &self.route(peeked).send;
            if side.owner() != self.private {
                return None;
            }
            (Oldest::of(side)?, shim::ring_read::<Cqe>(peeked.at))
        };
        let opening = oldest.opening;
        let origin = Origin::Sent(opening.opcode());
        if opening.counter() == cqe.counter {
            let done = Completion::new(oldest.take(), origin, None, cqe);
            position.use_up(peeked, &self.layout);
            return Some(done);
        }
        if opening.is_hidden() {
            return None;
        }
        // An unsignalled request, which comes back ahead of the one that the CQE names.
        Some(Completion::new(oldest.take(), origin, None, cqe).remarked(Remark::UNSIGNALLED))
    }

    /// # Safety
    /// As for `take`, and the message is in its buffer.
    #[inline(always)]
    unsafe fn received(&self, peeked: Peeked, position: &mut impl Position) -> Option<Completion> {
        // SAFETY: as in `sent`. A shared side has a lane, and a tagged one has entries.
        unsafe {
            let side = &self.route(peeked).receive;
            let owner = side.owner();
            if owner == self.private {
                let (view, cqe) = (side.view(), shim::ring_read::<Cqe>(peeked.at));
                let request = view.slot(cqe.entry()).occupied()?.take();
                position.use_up(peeked, &self.layout);
                Some(Completion::new(request, Origin::Received, None, cqe).remarked(view.remark))
            } else if owner == self.shared {
                let (view, cqe) = (side.view(), shim::ring_read::<Cqe>(peeked.at));
                let request = view.slot(cqe.entry()).occupied()?.take();
                count_returned(view.returned.unwrap_unchecked().as_ref());
                position.use_up(peeked, &self.layout);
                Some(Completion::new(request, Origin::Received, None, cqe))
            } else if owner == self.tagged
                && let cqe = shim::ring_read::<Cqe>(peeked.at)
                && cqe.is_whole_match()
            {
                let done = (side.view().tags.unwrap_unchecked().as_ref()).whole_match(cqe)?;
                position.use_up(peeked, &self.layout);
                Some(done)
            } else {
                None
            }
        }
    }

    /// Copies a message out of its CQE if it has one and that is simple, and says whether it did.
    ///
    /// # Safety
    /// As for `take`.
    #[cold]
    #[inline(never)]
    unsafe fn copy_small(&self, peeked: Peeked) -> bool {
        if !peeked.ends_in(last_byte::SEND | last_byte::DATA_IN_FIRST_32, EITHER_SEND) {
            return false;
        }
        // SAFETY: as in `sent`.
        unsafe {
            let side = &self.route(peeked).receive;
            // A tag-matching queue's QPs are made so that the card puts no data in their CQEs.
            [self.private, self.shared].contains(&side.owner())
                && retire::copy_to_first_segment(peeked.at, shim::ring_read(peeked.at), side.view())
        }
    }
}
