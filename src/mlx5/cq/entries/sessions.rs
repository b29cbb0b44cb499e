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
use crate::mlx5::cqe::{CQE_BYTES, Cqe, MiniCqe, op_own};
use crate::mlx5::shim::{self, Ordering};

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
    /// Moves past the next completion and gives its CQE, whether it was compressed or not.
    ///
    /// # Safety
    /// The result is not used once an index past it has been published (rule 4).
    #[inline(always)]
    pub(in crate::mlx5::cq) unsafe fn take_expanded<'a>(
        &mut self,
        session: &'a mut Session,
    ) -> Option<&'a Cqe> {
        // SAFETY: the result is not used after a publication.
        unsafe { self.step::<true>(session) }
    }

    /// How many of the completions that wait to be polled pass the test.
    pub(in crate::mlx5::cq) fn count_expanded(
        &self,
        session: &Session,
        test: impl Fn(&Cqe) -> bool,
    ) -> u32 {
        let (mut ahead, mut session) = (Self { ..*self }, session.clone());
        // SAFETY: `&self` keeps the poller from publishing, and the copy writes nothing.
        let next = |_| unsafe { ahead.step::<false>(&mut session) }.map(&test);
        (0..self.entries()).map_while(next).map(u32::from).sum()
    }

    /// # Safety
    /// As for `take_expanded`.
    #[inline(always)]
    unsafe fn step<'a, const CONSUMES: bool>(
        &mut self,
        session: &'a mut Session,
    ) -> Option<&'a Cqe> {
        if !session.is_open() {
            // SAFETY: the result is not used after a publication.
            let cqe = unsafe { self.peek() }?;
            if !cqe.is_compressed() {
                self.advance();
                return Some(cqe);
            }
            session.title = *cqe;
            (session.taken, session.count) = (0, cqe.byte_count.get().clamp(1, self.entries()));
        }
        let place = session.taken as usize % MINIS;
        if place == 0 {
            let array = self.index.wrapping_add(u32::from(session.taken == 0));
            // SAFETY: the title's owner bit gave the poller the whole session (rule 4).
            session.minis = unsafe { shim::ring_read(self.layout.cqe(array).cast()) };
        }
        session.title.expand(session.minis[place]);
        session.taken += 1;
        if CONSUMES {
            // An array ends in part of a length, and a skipped entry has the last lap's owner bit.
            // Either could pass for a CQE on the next lap.
            let spent = op_own::UNWRITTEN & !op_own::OWNER | self.owner_bit;
            // SAFETY: the poller owns the entry until it publishes (rule 4).
            unsafe { shim::owner_byte(self.next.cast().add(offset_of!(Cqe, op_own))) }
                .store(spent, Ordering::Relaxed);
        }
        self.advance();
        Some(&session.title)
    }
}
