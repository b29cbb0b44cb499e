//! Ends a connection after what was sent has arrived.

use super::{Connection, KEEPALIVE_ID, State};
use crate::mlx5::completion::Completion;
use crate::types::{Error, Failure, Op, Result};
use crate::verbs::waiting::{Sources, Waitable, block};

/// What a connection remembers of the failed completions that it has given out.
#[derive(Debug, Default)]
pub(super) struct Failures {
    /// A request has failed, and so has the QP.
    pub(super) any: bool,
    /// The first that may have left the peer without something that was meant for it.
    undelivered: Option<Failure>,
}

impl Failures {
    #[inline(always)]
    pub(super) fn note(&mut self, completion: &Completion) {
        if !completion.is_ok()
            && let Err(failure) = completion.status()
        {
            self.add(failure);
        }
    }

    #[cold]
    fn add(&mut self, failure: Failure) {
        self.any = true;
        let was_for_peer = match failure.op {
            Op::Send | Op::CompareSwap | Op::FetchAdd => true,
            Op::Write => failure.id != KEEPALIVE_ID,
            _ => false,
        };
        if was_for_peer {
            self.undelivered.get_or_insert(failure);
        }
    }
}

/// Waits until the peer's card has acknowledged every request.
struct Sends<'a>(&'a mut Connection);

impl Connection {
    /// Waits until every request that was posted has reached the peer, and then disconnects.
    ///
    /// It takes the completions of the sends, so first wait for any read whose result you need.
    /// Receives stay for [`wait`](Self::wait). It fails with the first request that fails, even
    /// a send, write or atomic that a poll, a wait or an earlier close has reported. It also fails after
    /// [`Options::timeout`](field@super::Options::timeout) if the peer has posted too few receives.
    /// It disconnects in each case.
    ///
    /// It refuses, and changes nothing, while requests are staged, or under way on a CQ that you gave.
    /// A loan's staged bind is no obstacle.
    pub fn close(&mut self) -> Result<()> {
        self.begin_closing()?;
        let timeout = self.timeout();
        let arrived = block(&mut Sends(self), timeout);
        arrived.and(self.disconnect())
    }

    /// As [`close`](Self::close). If the future is dropped, the connection stays open.
    #[cfg(feature = "tokio")]
    pub async fn close_async(&mut self) -> Result<()> {
        self.begin_closing()?;
        let timeout = self.timeout();
        let arrived = crate::verbs::waiting::suspend(&mut Sends(self), timeout).await;
        arrived.and(self.disconnect())
    }

    fn begin_closing(&mut self) -> Result<()> {
        let refuse = |reason| Err(Error::invalid(Sends::OPERATION, "the connection", reason));
        if self.sender().ring.has_staged_for_peer() {
            return refuse(
                "has staged requests: send them with `Sender::ring`, or `disconnect` to discard them",
            );
        }
        if self.send_cq().is_none() && self.sender().has_rung_requests() {
            return refuse(
                "has sends under way on a CQ of yours: call `Sender::flush`, and poll it first",
            );
        }
        // Staged binds alone need not run.
        if self.sender().has_rung_requests() {
            self.sender().flush();
        }
        Ok(())
    }
}

impl Sends<'_> {
    /// Takes the completions that are there, and says whether that was all.
    fn have_arrived(&mut self) -> Result<bool> {
        if let Some(failure) = self.0.failures.undelivered {
            return Err(failure.into());
        }
        while let Some(completion) = self.0.send_cq().and_then(|cq| cq.poll()) {
            self.0.failures.note(&completion);
            completion.status()?;
        }
        Ok(!self.0.sender().has_rung_requests())
    }
}

impl Waitable for Sends<'_> {
    type Output = ();
    const OPERATION: &'static str = "close a connection";

    fn attempt(&mut self) -> Result<Option<()>> {
        if self.have_arrived()? {
            return Ok(Some(()));
        }
        let link = self.0.check_known_link();
        let health = self.0.send_cq().map_or(Ok(()), |cq| cq.prepare_to_sleep());
        if self.have_arrived()? {
            return Ok(Some(()));
        }
        // After the peer's disconnect, the completions that follow say what arrived.
        if self.0.state() == State::Closed {
            self.0.with_link(|link| link.flush())?;
        } else {
            link?;
        }
        health.map(|()| None)
    }

    fn sources(&self) -> Sources<'_> {
        self.0.send_sources()
    }
}
