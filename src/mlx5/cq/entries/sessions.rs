//! Compressed CQEs, in the basic layout.
//!
//! A *session* of n completions takes n entries. The first holds a *title*, which is what they have
//! in common, with n for its byte count. Their mini CQEs lie eight to an entry, at one past the
//! title and then at each eighth. The card writes the title last, and leaves the other entries alone.
//!
//! So only a reader that has met the title can tell what is written. A CQ that compresses is
//! private to one frame queue, and no other thread looks at its ring.

use std::mem::offset_of;

use zerocopy::FromZeros;

use super::CqeReader;
use crate::mlx5::cqe::{CQE_BYTES, Cqe, MiniCqe, StrideCount};
use crate::mlx5::shim::{self, Ordering};
use crate::types::refusal::unlikely;

const MINIS: usize = CQE_BYTES / size_of::<MiniCqe>();

/// A copy of what is still needed of a session, whose entries go back to the card one by one.
#[derive(Clone)]
pub(in crate::mlx5::cq) struct Session {
    title: Cqe,
    minis: [MiniCqe; MINIS],
    taken: u32,
    count: u32,
}

impl Session {
    pub(in crate::mlx5::cq) fn none() -> Self {
        Self {
            title: Cqe::new_zeroed(),
            minis: FromZeros::new_zeroed(),
            taken: 0,
            count: 0,
        }
    }

    #[inline]
    pub(in crate::mlx5::cq) fn is_open(&self) -> bool {
        self.taken != self.count
    }
}

impl CqeReader {
    /// The next completion's CQE and byte count, whether it was compressed or not. If it is no
    /// frame's or filler's, the count is [`StrideCount::NONE`].
    ///
    /// # Safety
    /// The caller advances before it calls this again, and does not use the result once an index
    /// past it has been published (rule 4).
    #[inline(always)]
    pub(in crate::mlx5::cq) unsafe fn next_expanded<'a>(
        &self,
        session: &'a mut Session,
    ) -> Option<(&'a Cqe, StrideCount)> {
        // SAFETY: the result is not used after a publication.
        unsafe { self.step::<true>(session) }
    }

    /// How many of the completions that wait to be polled pass the test.
    pub(in crate::mlx5::cq) fn count_expanded(
        &self,
        session: &Session,
        test: impl Fn(&Cqe, StrideCount) -> bool,
    ) -> u32 {
        let (mut ahead, mut session) = (Self { ..*self }, session.clone());
        let next = |_| {
            // SAFETY: `&self` keeps the poller from publishing, and the copy writes nothing.
            let (cqe, count) = unsafe { ahead.step::<false>(&mut session) }?;
            ahead.advance();
            Some(u32::from(test(cqe, count)))
        };
        (0..self.entries()).map_while(next).sum()
    }

    /// # Safety
    /// As for `next_expanded`.
    #[inline(always)]
    unsafe fn step<'a, const CONSUMES: bool>(
        &self,
        session: &'a mut Session,
    ) -> Option<(&'a Cqe, StrideCount)> {
        if !session.is_open() {
            // SAFETY: the result is not used after a publication.
            let (cqe, kind) = unsafe { self.peek_kind() }?;
            if kind.is_frame() {
                return Some((cqe, cqe.stride_count()));
            } else if !unlikely(kind).is_title() {
                return Some((cqe, StrideCount::NONE));
            }
            session.title = *cqe;
            let count = cqe.byte_count.get().min(self.entries());
            (session.taken, session.count) = (0, count.max(1));
        }
        let taken = session.taken;
        session.taken += 1;
        let place = taken as usize % MINIS;
        if place == 0 {
            let array = unlikely(self).index.wrapping_add(u32::from(taken == 0));
            // SAFETY: the title's owner bit gave the poller the whole session (rule 4).
            session.minis = unsafe { shim::ring_read(self.layout.cqe(array).cast()) };
        }
        let count = session.title.expand(session.minis[place]);
        if CONSUMES {
            // An array ends in part of a length, and a skipped entry has the last lap's owner bit.
            // Either could pass for a CQE on the next lap, as this lap's owner bit cannot.
            // SAFETY: the poller owns the entry until it publishes (rule 4).
            unsafe { shim::owner_byte(self.next.cast().add(offset_of!(Cqe, op_own))) }
                .store(self.owner_bit, Ordering::Relaxed);
        }
        Some((&session.title, count))
    }
}
