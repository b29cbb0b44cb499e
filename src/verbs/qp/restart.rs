//! Draining a queue pair, and starting it again.

use std::time::Duration;

use super::{QueuePair, Receiver, Sender};
use crate::mlx5::cqe::Cqe;
use crate::types::{Error, QpAttributes, QpState, Result};
use crate::verbs::waiting::until;

const RESET: &str = "reset a QP";
/// How long a reset waits for the card to finish the quiet requests.
const QUIET_TIMEOUT: Duration = Duration::from_secs(5);

impl QueuePair {
    /// Moves the queue pair to the error state, in which every outstanding request completes: as
    /// [`Cause::Flushed`](crate::Cause::Flushed) unless it had finished. What is staged is never sent.
    /// Poll until [`outstanding`](Self::outstanding) is zero.
    pub fn drain(&mut self) -> Result<()> {
        self.sender.drain()
    }

    /// Moves the queue pair to RESET, where it takes no requests. [`connect`](super::QpHandle::connect),
    /// [`activate`](super::QpHandle::activate) and [`initialise`](super::QpHandle::initialise) start
    /// it again, with a new [`endpoint`](super::QpHandle::endpoint).
    ///
    /// Nothing may be outstanding, so [`drain`](Self::drain) and poll first. A receive that it took
    /// from an SRQ, and that is polled after this, has QP number zero and
    /// [`NO_CONTEXT`](crate::Completion::NO_CONTEXT). On a tag-matching SRQ, `connect` is refused
    /// until those have been polled.
    pub fn reset(&mut self) -> Result<()> {
        self.sender.reset(&mut self.receiver)
    }
}

impl Sender {
    /// Whether a poll has yet to pass a request of the caller's that the card has been told of.
    pub(crate) fn has_rung_requests(&self) -> bool {
        self.ring.occupied_by_caller() as usize > self.ring.staged_ops().count()
    }

    /// As [`QueuePair::drain`]. It drains the receiving half too.
    pub fn drain(&mut self) -> Result<()> {
        // A flush before the error state lets what has succeeded unsignalled be reported so. It would
        // also send what is staged, which has to wait until the card can only flush it.
        if !self.ring.has_staged() {
            self.flush();
        }
        self.handle
            .modify(&QpAttributes::for_state(QpState::Error))?;
        self.flush();
        Ok(())
    }

    /// As [`QueuePair::reset`], for halves that have been split.
    pub fn reset(&mut self, receiver: &mut Receiver) -> Result<()> {
        if self.handle != receiver.handle {
            return Err(Error::invalid(
                RESET,
                "the halves",
                "belong to different QPs",
            ));
        }
        if self.options().loans != 0 {
            let reason = "has loans, whose keys a reset would bring back to life: make a new one";
            return Err(Error::invalid(RESET, "the QP", reason));
        }
        let outstanding = self.outstanding() + receiver.outstanding();
        if outstanding != 0 {
            let reason =
                format!("has {outstanding} requests outstanding: drain it and poll them first");
            return Err(Error::invalid(RESET, "the QP", reason));
        }
        self.await_quiet_requests()?;
        self.handle.reset(|| {
            self.ring.rewind();
            receiver.ring.rewind();
        })
    }

    /// Each keeps its slot until a CQE has been polled for it, so a reset must not cancel that CQE.
    fn await_quiet_requests(&mut self) -> Result<()> {
        match self.ring.has_staged() {
            true => self.drain()?,
            false => self.flush(),
        }
        let Some(queues) = self.handle.queues() else {
            return Ok(());
        };
        until(self.device(), RESET, QUIET_TIMEOUT, || {
            let Some(last) = self.ring.last_wqe_counter() else {
                return Ok(true);
            };
            queues.send_cq.known_failure()?;
            let ends_last = |cqe: Cqe| {
                cqe.opcode().is_send_side()
                    && (cqe.user_index(), cqe.wqe_counter.get())
                        == (queues.memory.user_index(), last)
            };
            Ok(queues.send_cq.unpolled().any(ends_last))
        })
    }
}
