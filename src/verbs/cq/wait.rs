//! Sleeping until a completion arrives.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::CompletionQueue;
use crate::mlx5::completion::Completion;
use crate::os::alarm::Raised;
use crate::os::watched::Watch;
use crate::types::Result;
use crate::uverbs_ioctl::ChannelState;
use crate::verbs::waiting::{FOREVER, Sources, Waitable, block};

/// Which completions wake an armed queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wake {
    /// Any.
    #[default]
    Any,
    /// Failures, and messages that their sender marked as solicited.
    Solicited,
}

impl CompletionQueue {
    /// Clears the descriptor, and asks for it to become readable at the next completion.
    ///
    /// For an event loop: arm, **then** poll until empty, then sleep on the descriptor. In that
    /// order no wake-up is missed. One may be spurious.
    #[doc(alias = "ibv_req_notify_cq", alias = "ibv_get_cq_event")]
    #[doc(alias = "ibv_ack_cq_events")]
    pub fn arm(&mut self, wake: Wake) -> Result<()> {
        self.device().context().check_owner("arm a CQ")?;
        while self.take_event()? {}
        self.request_event(wake);
        Ok(())
    }

    fn take_event(&mut self) -> Result<bool> {
        let fired = self.handle.channel().next_event()?.is_some();
        if fired {
            self.ring.count_event();
        }
        Ok(fired)
    }

    /// Inlined, so that `cargo xtask machine-code` finds its doorbell in `arm`.
    #[inline(always)]
    fn request_event(&mut self, wake: Wake) {
        let (uar, _) = self.handle.device().registers().plain();
        // SAFETY: the CQ was created on this UAR, which the device keeps mapped.
        unsafe {
            self.ring
                .arm(uar, self.handle.number(), wake == Wake::Solicited)
        };
        if wake == Wake::Any {
            self.handle.channel().note_armed();
        }
    }

    /// Sleeps until there is a completion.
    ///
    /// After a failure of the device or the queue, it gives back every outstanding request and then
    /// fails. When the peer of a [connection](crate::cm) goes, that QP's requests come back flushed.
    pub fn wait(&mut self) -> Result<Completion> {
        self.wait_timeout(FOREVER)
    }

    /// As [`wait`](Self::wait), but fails with [`Error::TimedOut`](crate::Error::TimedOut) once
    /// `timeout` has passed.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Completion> {
        block(self, timeout)
    }

    /// As [`wait`](Self::wait), for a tokio runtime with I/O and time enabled.
    ///
    /// It is cancel safe: a completion stays in the queue until the future returns it.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&mut self) -> Result<Completion> {
        crate::verbs::waiting::suspend(self, FOREVER).await
    }

    /// Arms the queue, and fails if it is known to have failed. Poll once more before sleeping or
    /// giving up. It makes a system call only to take the event that ended the last sleep.
    pub(crate) fn prepare_to_sleep(&mut self) -> Result<()> {
        let has_had_failure = self.device().context().alarm().raised() != Raised::default();
        self.arm_for_sleep()?;
        if has_had_failure {
            return self.check_device_and_queues();
        }
        self.handle.free_parked();
        Ok(())
    }

    /// Arms the queue unless it is armed, and leaves its ring alone.
    pub(crate) fn arm_for_sleep(&mut self) -> Result<()> {
        self.device().context().check_not_forked(Self::OPERATION)?;
        if self.handle.channel().fd.may_be_readable()
            && let Err(error) = self.take_event()
            // A removal closes the channel before its event arrives, and the event frees the buffers.
            && self.handle.channel().state() != ChannelState::Closed
        {
            return Err(error);
        }
        if self.handle.channel().state() == ChannelState::Unarmed {
            self.request_event(Wake::Any);
        }
        Ok(())
    }

    /// A waiter that other peers keep busy never sleeps, and so has to look.
    fn serve_hangups_now_and_then(&self) {
        const EVERY: u32 = 64;
        if self.handle.channel().count_attempt().is_multiple_of(EVERY) {
            self.look_for_gone_peers();
        }
    }

    pub(super) fn look_for_gone_peers(&self) {
        let context = self.device().context();
        if context.check_not_forked(Self::OPERATION).is_ok() && !context.hangups().is_empty() {
            context.hangups().serve();
            context.probe_peers();
        }
    }

    /// The descriptor to sleep on, unless it has closed.
    pub(crate) fn watch(&self) -> Option<Watch<'_>> {
        let channel = self.handle.channel();
        (channel.state() != ChannelState::Closed).then(|| channel.fd.watch())
    }
}

impl Waitable for CompletionQueue {
    type Output = Completion;
    const OPERATION: &'static str = "wait for a completion";

    fn attempt(&mut self) -> Result<Option<Completion>> {
        self.serve_hangups_now_and_then();
        let mut health = None;
        loop {
            if let Some(completion) = self.poll() {
                return Ok(Some(completion));
            }
            match health {
                Some(Ok(())) => return Ok(None),
                Some(Err(error)) => return Err(error),
                None => health = Some(self.prepare_to_sleep()),
            }
        }
    }

    fn sources(&self) -> Sources<'_> {
        Sources::of_device(self.device())
            .watching(self.watch())
            .serving_hangups()
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.channel().fd.as_fd()
    }
}
