//! Letting go of handles, and the checks that only the end of a run allows.

use std::any::Any;
use std::mem;

use mlx5_direct::sim::{Fault, LiveObjects};
use mlx5_direct::{QpAttributes, QpState, QpType};

use crate::ledger::QueueId;
use crate::memory::{self, BUFFER_SIZE, BUFFERS, BufferId, POISON, SCRATCH_AT};
use crate::world::{MOST_FAILURES, Qp, SrqKind, World};

pub struct End {
    pub commands: u64,
    /// A refused destroy or a forgotten batch left something for good.
    pub leaked: bool,
}

/// A place that may hold a handle.
pub trait Holder {
    fn is_held(&self) -> bool;
    fn release(&mut self) -> Box<dyn Any>;
    fn kind(&self) -> &'static str;
}

impl<T: 'static> Holder for Option<T> {
    fn is_held(&self) -> bool {
        self.is_some()
    }

    fn release(&mut self) -> Box<dyn Any> {
        Box::new(self.take())
    }

    fn kind(&self) -> &'static str {
        std::any::type_name::<T>()
    }
}

impl World<'_> {
    /// Drops or forgets a handle at random, and says whether there was one. Pools mostly stay to
    /// the last, since they show what has come back.
    fn let_go(&mut self, odds_of_forgetting: usize) -> bool {
        let mut holders: Vec<(usize, &mut dyn Holder)> = Vec::new();
        macro_rules! offer {
            ($list:ident: $($field:ident),*) => {
                for (at, item) in self.$list.iter_mut().enumerate() {
                    $(holders.push((at, &mut item.$field));)*
                }
            };
        }
        let pools_too = self.dice.one_in(30);
        for (at, host) in self.hosts.iter_mut().enumerate() {
            holders.extend([
                (at, &mut host.device as &mut dyn Holder),
                (at, &mut host.pd),
                (at, &mut host.region),
                (at, &mut host.xrc),
                (at, &mut host.frozen),
            ]);
            holders.extend(pools_too.then_some((at, &mut host.pool as &mut dyn Holder)));
        }
        offer!(cqs: poller, handle);
        offer!(srqs: ring, handle, list);
        offer!(qps: sender, receiver, xrc_target, recipient, flow);
        let Some(chosen) = self.dice.find(&holders, |(_, holder)| holder.is_held()) else {
            return false;
        };
        let (at, holder) = holders.swap_remove(chosen);
        let (kind, handle) = (holder.kind(), holder.release());
        if self.dice.one_in(odds_of_forgetting) {
            self.trace(format_args!("forget {kind} {at}"));
            self.tally.count("forgotten-handle");
            self.forgotten.push(handle);
        } else {
            self.trace(format_args!("drop {kind} {at}"));
            drop(handle);
        }
        self.note_dropped_queues();
        true
    }

    pub fn note_unwatched_queues(&mut self) {
        // A poller takes with it the completions that a health check had salvaged.
        for qp in &self.qps {
            for (queue, cq) in [qp.sends, qp.receives].into_iter().zip(qp.cqs) {
                self.ledger.queue(queue).dropped =
                    qp.sender.is_none() && qp.receiver.is_none() || !self.are_polled(&[cq]);
            }
        }
        for (at, srq) in self.srqs.iter().enumerate() {
            let mut users = self.qps.iter().filter(|qp| qp.srq == Some(at));
            let dropped = users.all(|qp| qp.sender.is_none() && qp.receiver.is_none())
                && (srq.ring.is_none() && srq.handle.is_none() && srq.list.is_none());
            for queue in [srq.receives, srq.listed] {
                self.ledger.queue(queue).dropped = dropped || !self.are_polled(&srq.cqs);
            }
        }
    }

    fn note_dropped_queues(&mut self) {
        self.note_unwatched_queues();
        if self.commands_may_fail {
            let log = self.fabric.take_command_log();
            self.fabric.start_command_log();
            let frees = |name: &str| {
                ["DESTROY", "DEALLOC", "DEREG", "CLOSE"]
                    .iter()
                    .any(|it| name.contains(it))
            };
            if let Some(refused) = log.iter().find(|it| it.errno.is_some() && frees(it.name)) {
                self.trace(format_args!("{refused:?}"));
                self.tally.count("refused-destroy");
                self.destroy_was_refused = true;
            }
        }
        for host in self.hosts.iter().filter(|_| self.destroy_was_refused) {
            if !host.card.is_removed() {
                memory::check_rings_are_mapped(&host.card);
            }
        }
    }

    /// Now and then a whole queue pair, which would seldom lose both halves one at a time.
    pub fn let_go_of_one(&mut self) {
        match self.dice.find(&self.qps, |qp| qp.sender.is_some()) {
            Some(at) if self.dice.one_in(2) => {
                self.trace(format_args!("drop QP {at}"));
                let qp = &mut self.qps[at];
                (qp.sender, qp.receiver, qp.flow) = (None, None, None);
                self.note_dropped_queues();
            }
            _ => _ = self.let_go(8),
        }
    }

    /// Does what a program does that wants all of its requests back.
    fn drain(&mut self) {
        self.trace(format_args!("drain everything"));
        for host in &self.hosts {
            host.card.inject(Fault::LinkUp).expect("a card");
        }
        let rounds = 2 + if self.commands_may_fail {
            MOST_FAILURES
        } else {
            0
        };
        for _ in 0..rounds {
            for qp in 0..self.qps.len() {
                if let Some(sender) = &mut self.qps[qp].sender {
                    sender.flush();
                }
                if let Some(handle) = self.handle_of(qp) {
                    // It is refused in RESET, and on a dead CQ, whose health check does the job.
                    _ = handle.modify(&QpAttributes::for_state(QpState::Error));
                }
            }
            self.fabric.run_until_idle();
            for cq in 0..self.cqs.len() {
                self.check_health_of(cq);
                self.poll_until_empty(cq);
            }
            self.sweep();
        }
        self.note_dropped_queues();
    }

    fn are_polled(&self, cqs: &[usize]) -> bool {
        cqs.iter().all(|&cq| self.cqs[cq].poller.is_some())
    }

    fn expect_open(&mut self, queue: QueueId, count: u32, name: &str) {
        let open = &self.ledger.queue(queue).open;
        assert_eq!(open.len(), count as usize, "{name} has {open:?} left");
    }

    fn check_that_requests_completed(&mut self) {
        for at in 0..self.qps.len() {
            let qp = &self.qps[at];
            if !self.are_polled(&qp.cqs) {
                continue;
            }
            let has_stopped = qp.cqs.iter().any(|&cq| self.is_dead(cq));
            let sends = qp.sender.as_ref().map(|it| (qp.sends, it.outstanding()));
            let receives = qp
                .receiver
                .as_ref()
                .map(|it| (qp.receives, it.outstanding()));
            for (queue, outstanding) in sends.into_iter().chain(receives) {
                // What follows a forgotten batch onto a stopped queue waits for the QP's drop.
                if !(has_stopped && self.ledger.queue(queue).was_disturbed) {
                    self.expect_open(queue, 0, &format!("QP {at}"));
                }
                assert_eq!(
                    outstanding, 0,
                    "QP {at} counts requests that it has not got"
                );
            }
        }
        for at in 0..self.srqs.len() {
            let (srq, name) = (&self.srqs[at], format!("SRQ {at}"));
            let (queues, counted) = (
                [srq.receives, srq.listed],
                srq.ring.as_ref().map(|it| it.outstanding()),
            );
            let has_user = |qp: &Qp| qp.srq == Some(at) && qp.sender.is_some();
            let has_stopped = srq.cqs.iter().all(|&cq| self.is_dead(cq))
                && (srq.kind != SrqKind::Plain || self.qps.iter().any(has_user));
            let Some(counted) = counted.filter(|_| self.are_polled(&srq.cqs)) else {
                continue;
            };
            if has_stopped && !self.destroy_was_refused {
                queues
                    .into_iter()
                    .for_each(|queue| self.expect_open(queue, 0, &name));
            }
            self.expect_open(queues[0], counted, &name);
        }
    }

    /// What a reliable queue pair reported as sent has arrived, if its receiver was there to see it.
    fn check_that_messages_arrived(&mut self) {
        let is_watched =
            |cqs: &[usize]| self.are_polled(cqs) && !cqs.iter().any(|&cq| self.is_dead(cq));
        let watched = self
            .qps
            .iter()
            .filter(|qp| match (qp.qp_type, qp.peer, qp.peer_srq) {
                (QpType::Rc, Some(peer), _) => {
                    // An SRQ's receive completes even if the QP that took it is dropped.
                    let peer = &self.qps[peer];
                    (peer.receiver.is_some() || peer.srq.is_some()) && is_watched(&peer.cqs[1..])
                }
                (QpType::XrcInitiator, _, Some(srq)) => is_watched(&self.srqs[srq].cqs),
                _ => false,
            });
        let watched: Vec<_> = watched.map(|qp| qp.sends).collect();
        for (number, message) in self.ledger.messages.iter().enumerate() {
            let sent = message
                .acknowledged
                .iter()
                .filter(|queue| watched.contains(queue));
            assert!(
                !message.is_awaited || sent.count() <= message.delivered as usize,
                "message {number} was sent but never arrived"
            );
        }
    }

    /// Each buffer is back, or if `may_leak`, is in a request that never completed.
    fn check_buffers(&mut self, may_leak: bool) {
        self.sweep();
        let held = self.ledger.held();
        for host in &self.hosts {
            host.spare.iter().for_each(memory::check_poison);
        }
        if self.hosts.iter().all(|host| host.pool.is_some()) {
            let spare = || self.hosts.iter().flat_map(|host| &host.spare);
            assert!(spare().all(|buffer| !held.contains(&BufferId::of(buffer))));
            assert_eq!(
                spare().count() + held.len(),
                2 * BUFFERS,
                "buffers are missing"
            );
            assert!(may_leak || held.is_empty(), "{held:?} never came back");
        }
    }

    pub fn end(mut self) -> End {
        if !self.dice.one_in(3) {
            self.drain();
            self.check_that_requests_completed();
            self.check_that_messages_arrived();
        }
        for region in self.hosts.iter().filter_map(|host| host.region.as_ref()) {
            let mut written = [0; BUFFER_SIZE];
            region.read_at(SCRATCH_AT, &mut written).expect("room");
            assert!(
                !written.contains(&POISON[0]),
                "the card read a buffer that had come back"
            );
        }
        while self.let_go(40) {
            self.sweep();
            match self.dice.roll(0..6) {
                0 => self.step(),
                1 => _ = self.poll(),
                2 => _ = self.check_health(),
                _ => {}
            }
        }
        // Whatever is forgotten or leaked is still running.
        self.sweep();
        self.fabric.run_until_idle();
        drop(mem::take(&mut self.forgotten));
        self.note_dropped_queues();
        self.sweep();
        self.fabric.run_until_idle();
        self.check_buffers(self.has_leaked());
        for host in &mut self.hosts {
            host.spare.clear();
            host.pool = None;
        }
        self.note_dropped_queues();
        assert_eq!(self.fabric.violations(), []);
        assert_eq!(
            self.fabric.unknown_destroys(),
            0,
            "a handle was destroyed twice"
        );
        if !self.has_leaked() {
            assert_eq!(self.fabric.live_objects(), LiveObjects::default());
        }
        self.tally.count("runs");
        End {
            commands: self.fabric.command_count(),
            leaked: self.has_leaked(),
        }
    }

    fn has_leaked(&self) -> bool {
        self.destroy_was_refused || self.ledger.has_forgotten_requests()
    }
}
