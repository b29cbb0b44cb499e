//! The requester of a connection: sending packets, taking responses, and going back after a loss.
//!
//! Several requests are under way at once, as on a real card. So when one runs out of retries, those
//! behind it are flushed although they may have been executed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use zerocopy::big_endian::U32;

use super::connected::Work;
use super::cqe::{Completion, Kind, Syndrome};
use super::memory::Buffer;
use super::packet::{
    Body, Endpoint, Operation, Packet, Position, Psn, Refusal, Response, packet_count,
};
use super::send::Slot;
use super::{Defect, EventKind, Network, QpEvent, QpNumber, Transport};

/// The most packets that a requester leaves unacknowledged.
pub(super) const WINDOW: u32 = 256;
/// A long message asks for an acknowledgement after this many packets.
const ACK_INTERVAL: u32 = 64;
/// The RNR retry count that means for ever.
const ENDLESS: u8 = 7;

/// Who is told when a request ends.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    Wqe(Slot),
    /// The card made it, for its queue pair's oldest rendezvous.
    Rendezvous,
}

struct Request {
    origin: Origin,
    work: Arc<Work>,
    psn: Psn,
    /// The sequence numbers that it takes: its own packets, or those of a read's response.
    packets: u32,
    sent: u32,
    acknowledged: u32,
}

impl Request {
    fn fetches(&self) -> bool {
        self.work.header.operation.fetches()
    }

    /// Its first packet that the responder is not known to have executed.
    fn awaited(&self) -> Psn {
        self.psn.plus(self.acknowledged)
    }
}

/// A response that has reached the card.
pub(super) struct Answer {
    psn: Psn,
    response: Response,
    payload: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Requester {
    /// The requests under way, oldest first.
    requests: VecDeque<Request>,
    /// How many of them have been sent in full.
    cursor: usize,
    /// A request failed on this side. It says so once those before it have ended, and nothing passes it.
    failure: Option<(Origin, Syndrome)>,
    /// How many of the requests are reads or atomics.
    fetches: u32,
    /// The next WQE waits for an earlier request to end.
    pub blocked: bool,
    inbox: VecDeque<Answer>,
    /// Retries since the last progress, after a loss and after the receiver was not ready.
    retries: u8,
    rnr_retries: u8,
    /// It has gone back for a gap, so more signs of the same gap mean nothing.
    recovering: bool,
    /// It waits out the time that a receiver which was not ready has named.
    pub paused: bool,
    pub timer_expired: bool,
    /// Software waits to hear that the send queue has drained.
    pub draining: bool,
}

impl Requester {
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn fetches(&self) -> u32 {
        self.fetches
    }

    /// The end of the last WQE that is under way.
    pub fn last_wqe_end(&self) -> Option<u16> {
        match self.requests.back()?.origin {
            Origin::Wqe(slot) => Some(slot.end),
            Origin::Rendezvous => None,
        }
    }

    /// Whether a response or a timer needs attention.
    pub fn has_news(&self) -> bool {
        self.timer_expired || !self.inbox.is_empty()
    }

    fn may_send(&self, psn: Psn) -> bool {
        let outstanding = |oldest: &Request| psn.since(oldest.awaited());
        !self.paused && self.requests.front().map_or(0, outstanding) < WINDOW as i32
    }

    pub fn has_packet(&self) -> bool {
        self.requests
            .get(self.cursor)
            .is_some_and(|next| self.may_send(next.psn.plus(next.sent)))
    }

    /// Whether a new request, which would start at `psn`, could be sent now.
    pub fn has_room(&self, psn: Psn) -> bool {
        self.cursor == self.requests.len()
            && self.failure.is_none()
            && !self.blocked
            && self.may_send(psn)
    }

    fn go_back(&mut self) {
        for request in self.requests.iter_mut().take(self.cursor + 1) {
            request.sent = request.acknowledged;
        }
        self.cursor = 0;
    }
}

/// The time that an RNR timer code stands for.
fn rnr_delay(code: u8) -> Duration {
    let tens_of_microseconds = match code {
        0 => 1 << 16,
        1 => 1,
        even if even.is_multiple_of(2) => 1 << (even / 2),
        odd => 3 << ((odd - 3) / 2),
    };
    Duration::from_micros(10 * tens_of_microseconds)
}

impl Network {
    fn requester(&mut self, qp: QpNumber) -> &mut Requester {
        &mut self.qps[qp].progress.requester
    }

    /// Where a queue pair's packets go, if any card has its address.
    pub(super) fn destination(&self, qp: QpNumber) -> Option<Endpoint> {
        let queue = &self.qps[qp];
        if queue.config.transport == Transport::DcInitiator {
            return self.dc_destination(qp);
        }
        Some(Endpoint {
            card: queue.peer_card?,
            qp: QpNumber(queue.attributes.remote_qp),
        })
    }

    /// Gives a request its sequence numbers, and sends its first packet.
    pub(super) fn start_request(&mut self, qp: QpNumber, origin: Origin, work: Work) {
        let queue = &mut self.qps[qp];
        let psn = Psn::new(queue.attributes.send_psn);
        let packets = packet_count(work.len, queue.attributes.mtu);
        queue.attributes.send_psn = psn.plus(packets).get();
        let requester = &mut queue.progress.requester;
        requester.fetches += u32::from(work.header.operation.fetches());
        requester.requests.push_back(Request {
            origin,
            work: Arc::new(work),
            psn,
            packets,
            sent: 0,
            acknowledged: 0,
        });
        self.send_packet(qp);
    }

    /// Fails a request that comes after all those under way, as soon as they have ended.
    pub(super) fn fail_in_turn(&mut self, qp: QpNumber, origin: Origin, syndrome: Syndrome) {
        self.requester(qp).failure = Some((origin, syndrome));
        self.check_idle(qp);
    }

    /// Fails the request that is being sent, and forgets those behind it.
    fn fail_at_cursor(&mut self, qp: QpNumber, syndrome: Syndrome) {
        let requester = self.requester(qp);
        let origin = requester.requests[requester.cursor].origin;
        requester.requests.truncate(requester.cursor);
        self.fail_in_turn(qp, origin, syndrome);
    }

    fn fail_oldest(&mut self, qp: QpNumber, syndrome: Syndrome) {
        self.requester(qp).cursor = 0;
        self.fail_at_cursor(qp, syndrome);
    }

    /// Does what has waited for the last request to end.
    pub(super) fn check_idle(&mut self, qp: QpNumber) {
        let requester = self.requester(qp);
        if !requester.is_idle() {
            return;
        }
        if let Some((origin, syndrome)) = requester.failure.take() {
            self.end_request(qp, origin, Err(syndrome));
        } else if std::mem::take(&mut requester.draining) {
            let card = self.qps[qp].card;
            self.raise(card, EventKind::Qp(qp, QpEvent::SendQueueDrained));
        }
    }

    pub(super) fn send_packet(&mut self, qp: QpNumber) {
        let queue = &self.qps[qp];
        let (card, transport) = (queue.card, queue.config.transport);
        let (mtu, reliable) = (queue.attributes.mtu.into(), transport != Transport::Uc);
        let requester = &queue.progress.requester;
        let request = &requester.requests[requester.cursor];
        let (work, index, packets) = (request.work.clone(), request.sent, request.packets);
        let (psn, offset) = (request.psn.plus(index), index as usize * mtu);
        if reliable && self.cards[card].faults.retries_exhausted.strikes() {
            return self.fail_at_cursor(qp, Syndrome::RetriesExhausted);
        }

        let mut header = work.header;
        let (payload, sent) = match &mut header.operation {
            // After a loss, a read asks only for what is missing.
            Operation::Read(span) | Operation::Atomic(span, _) => {
                *span = span.part(offset, work.len);
                (Vec::new(), packets)
            }
            _ => match self.gather_part(&work, offset, (work.len - offset).min(mtu)) {
                Ok(payload) => (payload, index + 1),
                Err(syndrome) => return self.fail_at_cursor(qp, syndrome),
            },
        };
        let position = Position {
            first: index == 0 || header.operation.fetches(),
            last: sent == packets,
            wants_ack: reliable && (sent == packets || sent.is_multiple_of(ACK_INTERVAL)),
        };
        let requester = self.requester(qp);
        requester.requests[requester.cursor].sent = sent;
        requester.cursor += usize::from(position.last);

        if let Some(to) = self.destination(qp) {
            self.transmit(Packet {
                from: Endpoint { card, qp },
                to,
                transport,
                psn,
                body: Body::Request(header, position),
                payload,
            });
        }
        // An unreliable sender never learns what became of its packets.
        if !reliable && position.last {
            self.finish_oldest(qp, None);
        }
    }

    /// Starts the acknowledgement timer of a requester that can do nothing but wait.
    pub(super) fn await_answer(&mut self, qp: QpNumber) {
        let queue = &self.qps[qp];
        // Code 0 means for ever.
        let code = queue.attributes.timeout;
        if !queue.progress.requester.is_idle() && queue.timer.is_none() && code != 0 {
            self.start_timer(qp, Duration::from_nanos(4096 << code));
        }
    }

    pub(super) fn receive_response(&mut self, packet: Packet, response: Response) {
        let qp = packet.to.qp;
        if self.destination(qp) == Some(packet.from) && !self.requester(qp).is_idle() {
            self.requester(qp).inbox.push_back(Answer {
                psn: packet.psn,
                response,
                payload: packet.payload,
            });
            self.schedule(qp);
        }
    }

    /// Takes in one response or, if there is none, the timer's expiry.
    pub(super) fn take_news(&mut self, qp: QpNumber) {
        if self.take_answer(qp) {
            return;
        }
        let requester = self.requester(qp);
        requester.timer_expired = false;
        let was_paused = std::mem::take(&mut requester.paused);
        if self.qps[qp].is_dc_target() {
            return self.end_stalled_dc_connections(qp);
        }
        // A host that has not run the card for a while has lost no packet.
        if !was_paused && !self.is_behind(self.destination(qp)) {
            self.retry(qp);
        }
    }

    /// Takes in the oldest response, and says whether there was one.
    pub(super) fn take_answer(&mut self, qp: QpNumber) -> bool {
        let Some(answer) = self.requester(qp).inbox.pop_front() else {
            return false;
        };
        // One that is ahead of all that was sent belongs to an earlier connection.
        let unsent = Psn::new(self.qps[qp].attributes.send_psn);
        if answer.psn.since(unsent) > 0 || !self.acknowledge(qp, answer.psn) {
            return true;
        }
        match answer.response {
            Response::Ack => {}
            Response::Data => self.take_data(qp, &answer.payload),
            Response::OutOfSequence => self.recover(qp),
            Response::Refused(Refusal::NotReady(code)) => self.pause(qp, code),
            Response::Refused(Refusal::Failed(syndrome)) => self.fail_oldest(qp, syndrome),
        }
        true
    }

    /// Ends the requests before `psn`, and says whether that is now the oldest packet awaited.
    fn acknowledge(&mut self, qp: QpNumber, psn: Psn) -> bool {
        while let Some(oldest) = self.requester(qp).requests.front() {
            let count = psn.since(oldest.awaited());
            if count <= 0 {
                return count == 0;
            } else if oldest.fetches() {
                // The responder is past it, so its data was lost.
                self.recover(qp);
                break;
            }
            self.advance(qp, count as u32, None);
        }
        false
    }

    /// Counts more packets of the oldest request as done, and ends it with its last.
    fn advance(&mut self, qp: QpNumber, packets: u32, done: Option<Completion>) {
        self.cancel_timer(qp);
        let requester = self.requester(qp);
        (requester.retries, requester.rnr_retries) = (0, 0);
        (requester.recovering, requester.paused) = (false, false);
        requester.timer_expired = false;
        let oldest = &mut requester.requests[0];
        oldest.acknowledged = oldest.packets.min(oldest.acknowledged + packets);
        oldest.sent = oldest.sent.max(oldest.acknowledged);
        if oldest.acknowledged == oldest.packets {
            self.finish_oldest(qp, done);
        }
    }

    fn finish_oldest(&mut self, qp: QpNumber, done: Option<Completion>) {
        let requester = self.requester(qp);
        let Some(request) = requester.requests.pop_front() else {
            return;
        };
        requester.cursor = requester.cursor.saturating_sub(1);
        requester.fetches -= u32::from(request.fetches());
        requester.blocked = false;
        self.end_request(qp, request.origin, Ok(done));
        self.check_idle(qp);
    }

    fn end_request(
        &mut self,
        qp: QpNumber,
        origin: Origin,
        outcome: Result<Option<Completion>, Syndrome>,
    ) {
        match origin {
            Origin::Wqe(slot) => self.end_wqe(qp, slot, outcome),
            Origin::Rendezvous => self.end_transfer_step(qp, outcome.is_ok()),
        }
    }

    /// Puts the next piece of the oldest request's result in its place.
    fn take_data(&mut self, qp: QpNumber, payload: &[u8]) {
        let queue = &self.qps[qp];
        let oldest = &queue.progress.requester.requests[0];
        let (work, origin, mtu) = (oldest.work.clone(), oldest.origin, queue.attributes.mtu);
        let offset = oldest.acknowledged as usize * usize::from(mtu);
        if !oldest.fetches() || payload.len() != (work.len - offset).min(mtu.into()) {
            return self.fail_oldest(qp, Syndrome::BadResponse);
        }
        let (cq, scatter) = (queue.config.send_cq, queue.config.requester_scatter);
        let sink = match self.scatter_part(work.by, work.scatter_list(), offset, payload.len()) {
            Ok(sink) => sink,
            Err(syndrome) => return self.fail_oldest(qp, syndrome),
        };
        let last = offset + payload.len() == work.len;
        let (defect, signalled) = match origin {
            Origin::Wqe(slot) => (Defect::CorruptRead, slot.signalled),
            Origin::Rendezvous => (Defect::CorruptRendezvous, false),
        };
        let corrupt = last
            && matches!(work.header.operation, Operation::Read(_))
            && self.cards[work.by.card].has(defect);

        let data = Buffer::of(payload);
        let mut done = (last && signalled).then(|| self.completion(Kind::Requester, qp));
        let mut carried = false;
        if let (Some(done), Some(cq)) = (&mut done, cq) {
            done.cqe.byte_count = U32::new(work.len as u32);
            carried = offset == 0 && !corrupt && self.carry(cq, scatter, &data, done);
        }
        if !carried {
            sink.fill(&data);
        }
        if corrupt {
            sink.corrupt();
        }
        self.advance(qp, 1, done);
    }

    /// Goes back at the first sign of a gap, without waiting for the timer.
    fn recover(&mut self, qp: QpNumber) {
        let requester = self.requester(qp);
        if !requester.recovering && !requester.paused {
            self.retry(qp);
        }
    }

    /// Sends again from the oldest packet that is awaited, if a retry is left.
    fn retry(&mut self, qp: QpNumber) {
        self.cancel_timer(qp);
        let allowed = self.qps[qp].attributes.retry_count;
        let requester = self.requester(qp);
        if requester.is_idle() {
            return;
        } else if requester.retries >= allowed {
            return self.fail_oldest(qp, Syndrome::RetriesExhausted);
        }
        requester.retries += 1;
        (requester.recovering, requester.timer_expired) = (true, false);
        requester.go_back();
    }

    /// Waits for the receiver to post a buffer, if a retry is left.
    fn pause(&mut self, qp: QpNumber, code: u8) {
        let allowed = self.qps[qp].attributes.rnr_retry;
        let requester = self.requester(qp);
        if requester.paused {
            return;
        } else if allowed != ENDLESS && requester.rnr_retries >= allowed {
            return self.fail_oldest(qp, Syndrome::RnrRetriesExhausted);
        }
        requester.rnr_retries = requester.rnr_retries.saturating_add(1);
        (requester.retries, requester.recovering) = (0, false);
        (requester.paused, requester.timer_expired) = (true, false);
        requester.go_back();
        self.start_timer(qp, rnr_delay(code));
    }
}
