//! Ends a connection after what was sent has arrived.

use std::collections::VecDeque;

use super::{Connection, State};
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
        if matches!(
            failure.op,
            Op::Send | Op::Write | Op::CompareSwap | Op::FetchAdd
        ) {
            self.undelivered.get_or_insert(failure);
        }
    }
}

/// Waits until the peer's card has acknowledged every request.
struct Sends<'a> {
    connection: &'a mut Connection,
    /// The completions that it has taken and that hold something for the caller.
    results: VecDeque<Completion>,
}

impl Connection {
    /// Waits until every request that was posted has reached the peer, and then disconnects.
    ///
    /// It takes the completions of sends and writes. Those of receives, reads, atomics and reclaimed
    /// loans stay for [`wait`](Self::wait). It fails with the first request that fails, even
    /// a send, write or atomic that a poll, a wait or an earlier close has reported. It also fails after
    /// [`Options::timeout`](field@super::Options::timeout) if the peer has posted too few receives.
    /// It disconnects in each case.
    ///
    /// It refuses, and changes nothing, while requests are staged, or under way on a CQ that you gave.
    /// A loan's staged bind is no obstacle.
    pub fn close(&mut self) -> Result<()> {
        self.begin_closing()?;
        let timeout = self.timeout();
        let arrived = block(&mut Sends::of(self), timeout);
        arrived.and(self.disconnect())
    }

    /// As [`close`](Self::close). If the future is dropped, the connection stays open.
    #[cfg(feature = "tokio")]
    pub async fn close_async(&mut self) -> Result<()> {
        self.begin_closing()?;
        let timeout = self.timeout();
        let arrived = crate::verbs::waiting::suspend(&mut Sends::of(self), timeout).await;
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

impl<'a> Sends<'a> {
    fn of(connection: &'a mut Connection) -> Self {
        Self {
            connection,
            results: VecDeque::new(),
        }
    }

    /// Takes the completions that are there, and says whether that was all.
    fn have_arrived(&mut self) -> Result<bool> {
        if let Some(failure) = self.connection.failures.undelivered {
            return Err(failure.into());
        }
        while let Some(completion) = self.connection.send_cq().and_then(|cq| cq.poll()) {
            self.connection.failures.note(&completion);
            let status = completion.status();
            if matches!(
                completion.op(),
                Op::Read | Op::CompareSwap | Op::FetchAdd | Op::Invalidate
            ) {
                self.results.push_back(completion);
            }
            status?;
        }
        Ok(!self.connection.sender().has_rung_requests())
    }
}

impl Drop for Sends<'_> {
    fn drop(&mut self) {
        if let Some(cq) = self.connection.send_cq() {
            cq.ring.put_back(std::mem::take(&mut self.results));
        }
    }
}

impl Waitable for Sends<'_> {
    type Output = ();
    const OPERATION: &'static str = "close a connection";

    fn attempt(&mut self) -> Result<Option<()>> {
        if self.have_arrived()? {
            return Ok(Some(()));
        }
        let link = self.connection.check_known_link();
        let health = self
            .connection
            .send_cq()
            .map_or(Ok(()), |cq| cq.prepare_to_sleep());
        if self.have_arrived()? {
            return Ok(Some(()));
        }
        // After the peer's disconnect, the completions that follow say what arrived.
        if self.connection.state() == State::Closed {
            self.connection.with_link(|link| link.flush())?;
        } else {
            link?;
        }
        health.map(|()| None)
    }

    fn sources(&self) -> Sources<'_> {
        self.connection.send_sources()
    }
}
