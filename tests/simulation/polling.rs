//! Taking completions and buffers back.

use mlx5_direct::{Cause, Completion, Error, Op, QpType};

use crate::ledger::{QueueId, Request};
use crate::memory::{self, BufferId};
use crate::world::{Qp, World};

impl World<'_> {
    fn record(&mut self, cq: usize, done: Completion) {
        match self.judge(cq, &done) {
            Some(request) => request.check_memory(done),
            None => assert!(done.into_memory().is_none(), "a notice holds memory"),
        }
    }

    fn judge(&mut self, cq: usize, done: &Completion) -> Option<Request> {
        self.trace(format_args!("  {done:?}"));
        let (op, status) = (done.op(), done.status());
        match status {
            Ok(()) => self.tally.count(format_args!("{op:?}")),
            Err(failure) => self.tally.count(format_args!("{:?}", failure.cause)),
        }
        let request = self.ledger.completed(done);
        let queue = request.as_ref().map(|request| request.queue);
        assert!(
            queue.is_none_or(|queue| self.completes_on(queue, cq)),
            "a completion of {queue:?} came to CQ {cq}"
        );
        if let Some(srq) = self.srqs.iter_mut().find(|srq| Some(srq.receives) == queue)
            && (op, status) == (Op::Unexpected, Ok(()))
        {
            srq.unexpected = srq.unexpected.next();
        }
        request
    }

    fn completes_on(&self, queue: QueueId, cq: usize) -> bool {
        let is_qps = |qp: &Qp| {
            (qp.sends, qp.cqs[0]) == (queue, cq) || (qp.receives, qp.cqs[1]) == (queue, cq)
        };
        let mut srqs = self.srqs.iter().filter(|srq| srq.cqs.contains(&cq));
        self.qps.iter().any(is_qps) || srqs.any(|srq| [srq.receives, srq.listed].contains(&queue))
    }

    pub fn poll(&mut self) -> Option<()> {
        let cq = self.dice.find(&self.cqs, |cq| cq.poller.is_some())?;
        if self.dice.one_in(2) {
            return self.poll_until_empty(cq);
        }
        let (most, mut taken) = (self.dice.roll(1..6), Vec::new());
        self.trace(format_args!("poll CQ {cq} for {most}"));
        let count = self.cqs[cq]
            .poller
            .as_mut()?
            .poll_each(most, |done| taken.push(done));
        assert!(count == taken.len() && count <= most);
        taken.into_iter().for_each(|done| self.record(cq, done));
        Some(())
    }

    /// Polls a raw packet QP's frames in place, which posts their receives again.
    pub fn poll_frames(&mut self) -> Option<()> {
        let is_raw = |qp: &Qp| qp.qp_type == QpType::RawPacket && qp.receiver.is_some();
        let qp = self.dice.find(&self.qps, is_raw)?;
        let (cqs, queue) = (self.qps[qp].cqs, self.qps[qp].receives);
        // Nothing tells the caller whether a failing QP's receive was posted again.
        (!cqs.iter().any(|&cq| self.is_dead(cq))).then_some(())?;
        // Nor whether another receiver's frame was kept for its turn, or went back to its pool.
        let on_this_cq = |it: &&Qp| it.qp_type == QpType::RawPacket && it.cqs[1] == cqs[1];
        (self.qps.iter().filter(on_this_cq).count() == 1).then_some(())?;
        let mut poller = self.cqs[cqs[1]].poller.take()?;
        let mut receiver = self.qps[qp].receiver.take()?;
        self.trace(format_args!("poll the frames of QP {qp}"));
        self.ledger.queue(queue).ordered = false;
        let polled = poller.poll_frames(&mut receiver, self.dice.roll(1..9), |done| {
            let request = self.judge(cqs[1], done);
            // A frame that was too long fails only itself, so its buffer is posted again too.
            let is_lent = done
                .status()
                .map_or_else(|it| it.cause == Cause::LocalLength, |()| true);
            if let Some(lent) = request.filter(|it| it.queue == queue && is_lent) {
                self.tally.count("lent-frame");
                (self.ledger).posted(done.id(), queue, lent.purpose, lent.buffers);
            }
        });
        polled.expect("its own CQ");
        (self.cqs[cqs[1]].poller, self.qps[qp].receiver) = (Some(poller), Some(receiver));
        Some(())
    }

    pub fn poll_until_empty(&mut self, cq: usize) -> Option<()> {
        self.trace(format_args!("poll CQ {cq}"));
        while let Some(done) = self.cqs[cq].poller.as_mut()?.poll() {
            self.record(cq, done);
        }
        Some(())
    }

    pub fn check_health(&mut self) -> Option<()> {
        let cq = self.dice.find(&self.cqs, |cq| cq.poller.is_some())?;
        self.check_health_of(cq)
    }

    pub fn check_health_of(&mut self, cq: usize) -> Option<()> {
        let verdict = self.cqs[cq].poller.as_mut()?.check_health();
        self.trace(format_args!("the health of CQ {cq} is {verdict:?}"));
        match verdict {
            Ok(()) => assert!(!self.is_dead(cq), "CQ {cq} has failed unnoticed"),
            Err(Error::DeviceRemoved { .. } | Error::CqFailed(_)) => {
                assert!(self.is_dead(cq), "CQ {cq} failed by itself");
            }
            Err(error) => assert!(self.commands_may_fail, "{error}"),
        }
        Some(())
    }

    /// Collects and poisons the buffers that have come back, none of which a live queue may have.
    pub fn sweep(&mut self) {
        // A QP may have been made on a CQ whose poller was already gone.
        self.note_unwatched_queues();
        for host in &mut self.hosts {
            while let Some(buffer) = host.pool.as_mut().and_then(|pool| pool.take()) {
                if self.ledger.came_back(BufferId::of(&buffer)) {
                    self.tally.count("discarded");
                }
                host.spare.push(memory::poisoned(buffer));
            }
        }
    }
}
