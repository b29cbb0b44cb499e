//! Who has which initiator.
//!
//! 1. **A peer's requests are on at most one initiator, which has no other peer's.** That keeps its
//!    order, and confines its failures. It keeps an idle initiator until another peer needs it.
//! 2. **While anyone is in line, every new request is parked.** So each holder drains, and then goes to
//!    the back of the line. A turn is all that the peer has parked, with one doorbell. Every route
//!    is closed meanwhile, so a post need not look at the line.
//! 3. **A peer has at most `depth` requests, parked or not.** So its parked ones always fit its ring.
//! 4. **A peer parks only fewer requests than the backlog has free entries.** So busy peers leave room
//!    for quiet ones.
//! 5. **A service that may give the backlog back comes before a poll looks at the CQ.** No event
//!    announces those completions, so a caller that slept after an empty poll would never get them.
//! 6. **A line that has stood still for too long gets [more initiators](super::growth).**

use super::DcPool;
use super::pool::Initiator;
use super::route::Route;
use crate::mlx5::completion::Completion;
use crate::mlx5::slot::Posted;
use crate::types::{Cause, Op, QpNumber};

/// What the completion of a request that never reached the card gives as its queue pair.
const NO_QP: QpNumber = QpNumber::new(0);

/// Whether a failure is of such a request. An SRQ's receive can have that number too.
pub(super) fn was_given_back(qp: QpNumber, op: Op) -> bool {
    qp == NO_QP && op != Op::Receive
}

impl Initiator {
    #[inline]
    pub(super) fn is_idle(&mut self) -> bool {
        self.qp.sender().ring.occupied() == 0
    }

    /// Whether a turn can start on it.
    fn is_free(&mut self) -> bool {
        self.holder.is_none() && !self.has_failed && self.is_idle()
    }
}

impl DcPool {
    /// Opens an initiator to a peer that has none open, if nobody is in line and it holds one or one is idle.
    #[inline]
    pub(super) fn open(&mut self, peer: u32) {
        let state = &self.peers[peer as usize];
        if state.parked.len() != 0 || state.is_cancelled || !self.line.is_empty() {
            return;
        }
        if let Some(held) = state.held.map(usize::from) {
            if !self.initiators[held].has_failed {
                self.let_in(peer, held);
            }
            return;
        }
        let (count, mut index) = (self.initiators.len(), self.next_to_lend);
        for _ in 0..count {
            let next = if index + 1 == count { 0 } else { index + 1 };
            let initiator = &mut self.initiators[index];
            let is_awaited = |holder: u32| self.peers[holder as usize].parked.len() != 0;
            if initiator.is_idle()
                && !initiator.has_failed
                && !initiator.holder.is_some_and(is_awaited)
            {
                self.next_to_lend = next;
                self.lend(index, peer);
                return self.let_in(peer, index);
            }
            index = next;
        }
    }

    #[inline]
    fn lend(&mut self, index: usize, peer: u32) {
        self.take_back(index);
        let (initiator, state) = (&mut self.initiators[index], &mut self.peers[peer as usize]);
        initiator.holder = Some(peer);
        initiator.qp.sender().ring.set_context(state.context);
        state.held = Some(index as u16);
    }

    #[inline]
    fn let_in(&mut self, peer: u32, initiator: usize) {
        let state = &mut self.peers[peer as usize];
        if let Some(serial) = state.serial {
            state.route = self.initiators[initiator].qp.route(serial);
        }
    }

    /// The first to join closes every holder (rule 2).
    #[inline]
    fn join_line(&mut self, peer: u32) {
        if self.line.is_empty() {
            for holder in self.initiators.iter().filter_map(|it| it.holder) {
                self.peers[holder as usize].route = Route::CLOSED;
            }
        }
        self.line.push_back(peer);
    }

    /// Parts an initiator from its holder, who joins the line if it has parked requests.
    #[inline]
    pub(super) fn take_back(&mut self, index: usize) {
        if let Some(holder) = self.initiators[index].holder.take() {
            let state = &mut self.peers[holder as usize];
            (state.held, state.route) = (None, Route::CLOSED);
            if state.parked.len() != 0 && !state.is_cancelled {
                self.join_line(holder);
            }
        }
    }

    /// Whether a peer may park another request (rules 3 and 4).
    pub(super) fn may_park(&mut self, peer: u32) -> bool {
        let state = &self.peers[peer as usize];
        let on_ring = |held: u16| {
            self.initiators[usize::from(held)]
                .qp
                .sender()
                .ring
                .occupied()
        };
        let parked = state.parked.len();
        state.held.map_or(0, on_ring) + parked < self.options.depth && parked < self.parking.room()
    }

    /// Called after each request that a peer parks.
    pub(super) fn note_parked(&mut self, peer: u32) {
        let state = &mut self.peers[peer as usize];
        state.route = Route::CLOSED;
        if state.held.is_none() && !state.is_cancelled && state.parked.len() == 1 {
            self.join_line(peer);
        }
        self.needs_service = true;
    }

    /// Restarts the failed initiators that have drained, and starts a turn on each idle one.
    #[inline(never)]
    pub(super) fn serve(&mut self) {
        while let Some(peer) = self.cancelled.pop_if(|_| self.given_back == 0) {
            let state = &mut self.peers[peer as usize];
            state.is_cancelled = false;
            if state.held.is_none() && state.parked.len() != 0 {
                self.join_line(peer);
            }
        }
        let (mut idle, mut failed, mut beyond_repair) = (0, 0, 0);
        for index in 0..self.initiators.len() {
            if self.initiators[index].is_idle() {
                self.take_back(index);
                match self.initiators[index].has_failed && self.restart(index).is_err() {
                    true => beyond_repair += 1,
                    false => idle += 1,
                }
            }
            failed += usize::from(self.initiators[index].has_failed);
        }
        if idle != 0 || self.line.is_empty() || beyond_repair == self.initiators.len() {
            self.growth_due = None;
        } else {
            idle = self.grow_if_stalled();
        }
        let mut index = 0;
        while idle != 0
            && let Some(peer) = self.line.pop_front()
        {
            while !self.initiators[index].is_free() {
                index += 1;
            }
            idle -= 1;
            self.lend(index, peer);
            self.post_parked(index, peer);
        }
        if self.line.is_empty() && self.parking.len() != 0 {
            self.extend_turns();
        }
        self.polls_to_service = self.initiators.len() as u32;
        if beyond_repair == self.initiators.len() {
            self.fail_all_parked();
            self.polls_to_service = 0; // Rule 5.
        }
        self.needs_service = failed != 0 || self.parking.len() != 0 || !self.cancelled.is_empty();
    }

    /// With nobody in line, holders need not drain first. A stalled one never would, and what it has
    /// parked would fill the backlog for good.
    #[inline(never)]
    fn extend_turns(&mut self) {
        for index in 0..self.initiators.len() {
            let initiator = &self.initiators[index];
            if let Some(holder) = initiator.holder.filter(|_| !initiator.has_failed)
                && let state = &self.peers[holder as usize]
                && state.parked.len() != 0
                && !state.is_cancelled
            {
                self.post_parked(index, holder);
            }
        }
    }

    pub(super) fn post_parked(&mut self, index: usize, peer: u32) {
        let ring = &mut self.initiators[index].qp.sender().ring;
        let state = &mut self.peers[peer as usize];
        // By rule 3 only a queue that has stopped refuses.
        if let Err(refused) = self.parking.post(&mut state.parked, ring) {
            self.give_back(peer, refused, Cause::Stopped);
            self.fail_parked(peer, Cause::Stopped);
        }
    }

    /// Called for each failed completion on the CQ.
    #[cold]
    #[inline(never)]
    pub(super) fn note_failure(&mut self, qp: QpNumber, op: Op) {
        if let Some(&index) = self.by_number.get(&qp) {
            self.fail(index);
        }
        self.given_back = self
            .given_back
            .saturating_sub(was_given_back(qp, op).into());
    }

    /// Closes an initiator that is in the error state. Its holder's parked requests must not overtake
    /// the one that failed, so they go to it too, and the card flushes them in order.
    pub(super) fn fail(&mut self, index: usize) {
        let initiator = &mut self.initiators[index];
        let had_failed = std::mem::replace(&mut initiator.has_failed, true);
        (self.needs_service, self.polls_to_service) = (true, 0); // Rule 5.
        if let Some(holder) = initiator.holder.filter(|_| !had_failed) {
            self.peers[holder as usize].route = Route::CLOSED;
            self.post_parked(index, holder);
        }
    }

    /// The peer is not in line.
    pub(super) fn fail_parked(&mut self, peer: u32, cause: Cause) {
        while let Some(request) = self.parking.withdraw(&mut self.peers[peer as usize].parked) {
            self.give_back(peer, request, cause);
        }
    }

    /// For when no initiator will ever be free.
    pub(super) fn fail_all_parked(&mut self) {
        let holders = self.initiators.iter().filter_map(|it| it.holder);
        for peer in holders
            .chain(self.line.drain(..))
            .chain(self.cancelled.iter().copied())
            .collect::<Vec<_>>()
        {
            self.fail_parked(peer, Cause::Stopped);
        }
    }

    /// Has a later poll report a request that never reached the card.
    fn give_back(&mut self, peer: u32, (request, op): (Posted, Op), cause: Cause) {
        let done = Completion::new(
            request,
            op,
            NO_QP.get().into(),
            self.peers[peer as usize].context,
        );
        self.cq.ring.salvaged().push_back(done.failed(cause));
        self.given_back += 1;
        let state = &mut self.peers[peer as usize];
        state.route = Route::CLOSED;
        if !std::mem::replace(&mut state.is_cancelled, true) {
            self.cancelled.push(peer);
        }
        self.needs_service = true;
    }
}
