//! Polling several completions, and telling the card once.

use std::hint::black_box;
use std::ptr::NonNull;

use super::straight::{Peeked, Position};
use super::{CompletionLayout, CompletionRing};
use crate::mlx5::completion::Completion;
use crate::mlx5::shim::POLL_BATCH;

/// Runs ahead of the ring's cursor, but never past the end of its lap, so a step is one addition.
struct Ahead(NonNull<u8>);

impl Position for Ahead {
    #[inline(always)]
    fn cqe(&self) -> NonNull<u8> {
        self.0
    }

    #[inline(always)]
    fn use_up(&mut self, peeked: Peeked, layout: &CompletionLayout) {
        self.0 = peeked.next(layout);
    }
}

struct Batch<'a> {
    ring: &'a mut CompletionRing,
    ahead: Ahead,
}

impl Batch<'_> {
    /// Starts a run at the cursor, and says how many of `wanted` completions it is to take. Each
    /// uses up one CQE at most.
    #[inline(always)]
    fn start_run(&mut self, wanted: usize) -> usize {
        let ring = &mut *self.ring;
        let steps = wanted.min(ring.cursor.left_in_lap());
        (ring.after_run, self.ahead) = (wanted - steps, Ahead(ring.cursor.cqe()));
        steps
    }

    #[inline(always)]
    fn end_run(&mut self) {
        let ring = &mut *self.ring;
        ring.cursor.pass_up_to(self.ahead.0, &ring.reader.layout);
        self.ahead = Ahead(ring.cursor.cqe());
    }
}

/// Publishes even if the caller's closure panics, or the reserve would not cover the next batch.
impl Drop for Batch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.end_run();
        self.ring.publish();
    }
}

impl CompletionRing {
    /// Takes up to `most` completions, and no more than the CQ's budget keeps in reserve.
    #[inline(always)]
    pub(crate) fn poll_each(&mut self, most: usize, mut each: impl FnMut(Completion)) -> usize {
        if !self.cursor.peek().is_written() || most == 0 {
            return 0;
        }
        let most = most.min(POLL_BATCH as usize);
        let mut batch = Batch {
            ahead: Ahead(self.cursor.cqe()),
            ring: self,
        };
        let mut steps = batch.start_run(most);
        loop {
            // SAFETY: the run has a step left, so it is on the cursor's lap.
            let peeked = unsafe { batch.ring.cursor.peek_at(batch.ahead.0) };
            // SAFETY: this is the poller, and that is its next CQE.
            let done = match unsafe { batch.ring.reader.take(peeked, &mut batch.ahead) } {
                Some(done) => done,
                None => {
                    let wanted = batch.ring.after_run + steps;
                    // SAFETY: as above. Looking again saves a register across the calls in `take`.
                    if !unsafe { batch.ring.cursor.peek_at(batch.ahead.0) }.is_written() {
                        return most - wanted;
                    }
                    batch.end_run();
                    let done = batch.ring.next_slowly();
                    // This completion is a step too. If the compiler saw that the two cancel, it
                    // would move the count into every branch, and test it apart.
                    steps = black_box(batch.start_run(wanted - 1) + 1);
                    match done {
                        Some(done) => done.unpacked(),
                        None => return most - wanted,
                    }
                }
            };
            each(done);
            steps -= 1;
            if steps == 0 {
                if batch.ring.after_run == 0 {
                    return most;
                }
                batch.end_run();
                steps = batch.start_run(batch.ring.after_run);
            }
        }
    }
}
