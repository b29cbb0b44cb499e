//! Polling a pool, which is also what starts turns and restarts failed initiators.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::DcPool;
use super::turns::was_given_back;
use crate::mlx5::completion::Completion;
use crate::types::refusal::unlikely;
use crate::types::{QpNumber, Result};
use crate::verbs::cq::{ReceiveSource, Shown, Wake};
use crate::verbs::waiting::{Deadline, FOREVER, Sources, Waitable, block};

/// Out of line, so that the hashing stays out of a caller's loop.
#[cold]
#[inline(never)]
fn find(by_number: &HashMap<QpNumber, usize>, qp: QpNumber) -> Option<usize> {
    by_number.get(&qp).copied()
}

impl DcPool {
    /// A service looks at every initiator, so a CQ that is never empty gets one in as many polls.
    #[cold]
    #[inline(never)]
    fn serve_now_and_then(&mut self) {
        match self.polls_to_service.checked_sub(1) {
            Some(left) => self.polls_to_service = left,
            None => self.serve(),
        }
    }

    #[inline(always)]
    fn serve_if_needed(&mut self) {
        if self.needs_service {
            unlikely(self).serve();
        }
    }

    #[cold]
    #[inline(never)]
    fn fail_the_failing(&mut self) {
        for index in 0..self.initiators.len() {
            if std::mem::take(&mut self.initiators[index].is_failing) {
                self.fail(index);
            }
        }
    }

    #[inline(always)]
    fn noted(&mut self, done: Completion) -> Completion {
        if !done.is_ok() {
            self.note_failure(done.queue_pair(), done.op());
        }
        done
    }

    /// As [`CompletionQueue::poll`](crate::CompletionQueue::poll). Once it has given `None`, every
    /// request that can be on the card is there.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        if self.needs_service {
            self.serve_now_and_then();
        }
        match self.cq.poll() {
            Some(done) => Some(self.noted(done)),
            None => {
                self.serve_if_needed();
                None
            }
        }
    }

    /// As [`CompletionQueue::poll_in_place`](crate::CompletionQueue::poll_in_place), for a pool whose
    /// CQ also serves a target.
    #[inline(always)]
    pub fn poll_in_place(
        &mut self,
        queue: &mut (impl ReceiveSource + ?Sized),
        most: usize,
        mut each: impl FnMut(Shown<'_>),
    ) -> usize {
        if self.needs_service {
            self.serve_now_and_then();
        }
        // `each` cannot post to the pool, so its initiators' failures can wait till the end.
        let mut any_failed = false;
        let shown = self.cq.poll_in_place(queue, most, |shown| {
            if !shown.is_ok() {
                let qp = shown.queue_pair();
                if let Some(index) = find(&self.by_number, qp) {
                    (self.initiators[index].is_failing, any_failed) = (true, true);
                }
                let was_ours = was_given_back(qp, shown.op());
                self.given_back = self.given_back.saturating_sub(was_ours.into());
            }
            each(shown);
        });
        if any_failed {
            self.fail_the_failing();
        }
        self.serve_if_needed();
        shown
    }

    /// As [`CompletionQueue::arm`](crate::CompletionQueue::arm). Sleep no longer than
    /// [`poll_delay`](Self::poll_delay).
    pub fn arm(&mut self, wake: Wake) -> Result<()> {
        self.cq.arm(wake)
    }

    /// As [`CompletionQueue::check_health`](crate::CompletionQueue::check_health). After a failure the
    /// requests in the backlog come back too.
    pub fn check_health(&mut self) -> Result<()> {
        self.cq
            .check_health()
            .inspect_err(|_| self.fail_all_parked())
    }

    /// As [`CompletionQueue::wait`](crate::CompletionQueue::wait).
    pub fn wait(&mut self) -> Result<Completion> {
        self.wait_timeout(FOREVER)
    }

    /// As [`CompletionQueue::wait_timeout`](crate::CompletionQueue::wait_timeout).
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Completion> {
        block(self, timeout)
    }

    /// As [`CompletionQueue::wait_async`](crate::CompletionQueue::wait_async).
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&mut self) -> Result<Completion> {
        crate::verbs::waiting::suspend(self, FOREVER).await
    }
}

impl Waitable for DcPool {
    type Output = Completion;
    const OPERATION: &'static str = "wait for a completion";

    fn attempt(&mut self) -> Result<Option<Completion>> {
        if let Some(done) = self.poll() {
            return Ok(Some(done));
        }
        loop {
            let outcome = self.cq.attempt();
            match outcome {
                Ok(Some(done)) => return Ok(Some(self.noted(done))),
                // It may have passed the CQE of a quiet request, and so ended a turn.
                Ok(None) => self.serve_if_needed(),
                Err(_) if self.cq.known_failure().is_err() => self.fail_all_parked(),
                Err(_) => return outcome,
            }
            if !self.cq.is_ready() {
                return outcome;
            }
        }
    }

    fn sources(&self) -> Sources<'_> {
        let clock = self.domain.context().timebase();
        let due = Deadline::after(clock, self.poll_delay().unwrap_or(FOREVER));
        self.cq.sources().or_at(&due)
    }
}

impl AsFd for DcPool {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.cq.as_fd()
    }
}
