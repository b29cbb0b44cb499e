//! The responder of a connection: keeping packets in sequence, serving reads and atomics, and answering.

use std::collections::VecDeque;

use super::cqe::Syndrome;
use super::inbound::Inbound;
use super::memory::Buffer;
use super::mkey::{Accessor, Span};
use super::packet::{
    Atomic, Body, Endpoint, Header, Operation, Packet, Position, Psn, Refusal, Response,
    packet_count,
};
use super::qp::Qp;
use super::receive::Posted;
use super::requester::WINDOW;
use super::{
    Access, EventKind, Network, QpEvent, QpNumber, QpState, Receive, SrqKind, SrqNumber, Transport,
};

/// Who takes part in a request that has reached its responder.
#[derive(Clone, Copy)]
pub(super) struct Exchange {
    pub requester: Endpoint,
    pub responder: QpNumber,
    /// The shared receive queue that serves it.
    pub srq: Option<SrqNumber>,
}

/// A response that has yet to leave.
struct Reply {
    exchange: Exchange,
    psn: Psn,
    content: Content,
}

enum Content {
    Bare(Response),
    /// What is left of a read. Memory is read as each packet leaves, so a later write can overtake it.
    Read(Span),
    Atomic([u8; 8]),
}

/// What a responder remembers of one connection.
#[derive(Default)]
pub(super) struct Responder {
    pub expected: Psn,
    /// It has asked for the expected packet again, and drops later ones without a word.
    complained: bool,
    /// The send or write whose last packet is still to come.
    pub inbound: Option<Inbound>,
    /// The buffer of an unreliable message that lost a packet. The next message takes it.
    pub spare: Option<Posted>,
    /// Responses leave in order, so these wait behind a read.
    replies: VecDeque<Reply>,
    /// The results of recent atomics, since one that is sent again must not run again.
    atomics: VecDeque<(Psn, [u8; 8])>,
    /// A fault has cut the connection: nothing more is executed or answered.
    pub severed: bool,
}

impl Responder {
    pub fn has_reply(&self) -> bool {
        !self.replies.is_empty()
    }

    pub fn forget_replies(&mut self) {
        self.replies.clear();
    }
}

impl Network {
    pub(super) fn responder(&mut self, exchange: Exchange) -> &mut Responder {
        let queue = &mut self.qps[exchange.responder];
        if queue.is_dc_target() {
            queue.progress.dc.responder(exchange.requester)
        } else {
            &mut queue.progress.responder
        }
    }

    /// The responses that wait to leave. A DC target's connections share one line.
    fn replies(&mut self, exchange: Exchange) -> &mut VecDeque<Reply> {
        &mut self.qps[exchange.responder].progress.responder.replies
    }

    pub(super) fn receive_request(&mut self, packet: &Packet, header: Header, position: Position) {
        let qp = packet.to.qp;
        let reliable = packet.transport != Transport::Uc;
        // The responses in its inbox came down the wire first.
        while self.take_answer(qp) {}
        if !self.qps[qp].can_receive() {
            return;
        }
        let exchange = Exchange {
            requester: packet.from,
            responder: qp,
            srq: header.srq.or(self.qps[qp].srq()),
        };
        let admitted = match header.dc {
            Some(greeting) => self.accept_dc(exchange, greeting),
            // A reliable request counts only if the answer would find its way back.
            None => !reliable || self.destination(qp) == Some(packet.from),
        };
        if !admitted {
            return;
        }
        let responder = self.responder(exchange);
        if responder.severed {
            return;
        }
        let (psn, expected) = (packet.psn, responder.expected);
        if !reliable {
            if psn != expected || position.first {
                self.give_up_message(exchange);
            }
        } else if psn.since(expected) < 0 {
            return self.answer_again(exchange, psn, header.operation, position);
        } else if psn != expected {
            if !std::mem::replace(&mut responder.complained, true) {
                self.reply(exchange, expected, Content::Bare(Response::OutOfSequence));
            }
            return;
        }

        self.note_first_packet(qp);
        let outcome = self.execute_packet(exchange, packet, header, position);
        let responder = self.responder(exchange);
        responder.complained = outcome.is_err();
        match outcome {
            Ok(packets) => {
                responder.expected = psn.plus(packets);
                if position.wants_ack && !header.operation.fetches() {
                    self.reply(exchange, psn.plus(1), Content::Bare(Response::Ack));
                }
            }
            Err(refusal) if reliable => {
                self.reply(exchange, psn, Content::Bare(Response::Refused(refusal)));
            }
            Err(_) => self.give_up_message(exchange),
        }
        if header.dc.is_some() {
            self.watch_dc_connection(exchange, matches!(outcome, Err(Refusal::Failed(_))));
        }
    }

    fn note_first_packet(&mut self, qp: QpNumber) {
        let queue = &mut self.qps[qp];
        if queue.state == QpState::Rtr
            && !queue.is_dc_target()
            && !std::mem::replace(&mut queue.progress.established, true)
        {
            let card = queue.card;
            self.raise(card, EventKind::Qp(qp, QpEvent::CommunicationEstablished));
        }
    }

    /// Executes the packet that was expected, and says how many sequence numbers it takes.
    fn execute_packet(
        &mut self,
        exchange: Exchange,
        packet: &Packet,
        header: Header,
        position: Position,
    ) -> Result<u32, Refusal> {
        let in_message = self.responder(exchange).inbound.is_some();
        let queue = &self.qps[exchange.responder];
        if header
            .dc
            .is_some_and(|greeting| greeting.access_key != queue.config.access_key)
        {
            return Err(Refusal::Failed(Syndrome::RemoteAccess));
        }
        let (mtu, len) = (queue.attributes.mtu, packet.payload.len());
        // Ends that disagree on the path MTU notice once a packet is too long, or too short, for this one.
        let misfit = len > mtu.into() || !position.last && len < mtu.into();
        let misdirected = header.srq.is_some_and(|srq| !self.serves_xrc(queue, srq));
        if misfit || misdirected || position.first == in_message {
            return Err(self.refuse(exchange, QpEvent::InvalidRequest));
        }
        match header.operation {
            Operation::Read(span) => {
                self.serve(exchange, span, Access::REMOTE_READ)?;
                self.reply(exchange, packet.psn, Content::Read(span));
                return Ok(packet_count(span.len as usize, mtu));
            }
            Operation::Atomic(span, atomic) => {
                let old = self.serve_atomic(exchange, span, atomic)?;
                let atomics = &mut self.responder(exchange).atomics;
                atomics.truncate(WINDOW as usize);
                atomics.push_front((packet.psn, old));
                self.reply(exchange, packet.psn, Content::Atomic(old));
            }
            _ => self.take_payload(exchange, header, position, &packet.payload)?,
        }
        Ok(1)
    }

    fn serves_xrc(&self, target: &Qp, srq: SrqNumber) -> bool {
        let kind = self.srqs.on(target.card, srq).map(|srq| srq.config.kind);
        matches!(kind, Ok(SrqKind::Xrc { domain, .. }) if target.config.receive == Receive::Xrc(domain))
    }

    /// Like a real card's, this is a read and a write, atomic only against other requests.
    fn serve_atomic(
        &mut self,
        exchange: Exchange,
        span: Span,
        atomic: Atomic,
    ) -> Result<[u8; 8], Refusal> {
        if !span.address.is_multiple_of(8) {
            return Err(self.refuse(exchange, QpEvent::InvalidRequest));
        }
        let target = self.serve(exchange, span, Access::REMOTE_ATOMIC)?;
        let mut old = [0; 8];
        target.read(&mut old);
        let value = u64::from_ne_bytes(old);
        let new = match atomic {
            Atomic::FetchAdd(operand) => Some(value.wrapping_add(operand)),
            Atomic::CompareSwap { compare, swap } => (value == compare).then_some(swap),
        };
        if let Some(new) = new {
            target.fill(&Buffer::of(&new.to_ne_bytes()));
        }
        Ok(old)
    }

    /// Answers a packet that was executed before. Only a read runs again.
    fn answer_again(
        &mut self,
        exchange: Exchange,
        psn: Psn,
        operation: Operation,
        position: Position,
    ) {
        let responder = self.responder(exchange);
        let (psn, content) = match operation {
            Operation::Read(span) => {
                // The requester has gone back, and will ask for the later ones again.
                self.replies(exchange).retain(|reply| match reply.content {
                    _ if reply.exchange.requester != exchange.requester => true,
                    Content::Read(_) => reply.psn.since(psn) < 0,
                    _ => reply.psn.since(psn) <= 0,
                });
                (psn, Content::Read(span))
            }
            Operation::Atomic(..) => match responder.atomics.iter().find(|old| old.0 == psn) {
                Some(&(_, old)) => (psn, Content::Atomic(old)),
                None => return,
            },
            _ if position.wants_ack => (psn.plus(1), Content::Bare(Response::Ack)),
            _ => return,
        };
        self.reply(exchange, psn, content);
    }

    /// Sends a response at once, unless it is a read's or must wait behind one.
    fn reply(&mut self, exchange: Exchange, psn: Psn, content: Content) {
        if self.responder(exchange).severed {
            return;
        }
        let replies = self.replies(exchange);
        let waits = !replies.is_empty() || matches!(content, Content::Read(_));
        replies.push_back(Reply {
            exchange,
            psn,
            content,
        });
        if waits {
            self.schedule(exchange.responder);
        } else {
            self.send_reply(exchange.responder);
        }
    }

    /// Sends the next packet of a queue pair's responses, and says whether there was one.
    pub(super) fn send_reply(&mut self, qp: QpNumber) -> bool {
        let queue = &mut self.qps[qp];
        let (card, transport) = (queue.card, queue.config.transport);
        let mtu = usize::from(queue.attributes.mtu);
        let Some(Reply {
            exchange,
            psn,
            content,
        }) = queue.progress.responder.replies.pop_front()
        else {
            return false;
        };
        let (response, payload) = match content {
            Content::Bare(response) => (response, Vec::new()),
            Content::Atomic(old) => (Response::Data, old.into()),
            Content::Read(span) => {
                match self.remote_memory(exchange, span.part(0, mtu), Access::REMOTE_READ) {
                    Some(source) => {
                        let rest = span.part(mtu, usize::MAX);
                        if rest.len > 0 {
                            self.replies(exchange).push_front(Reply {
                                exchange,
                                psn: psn.plus(1),
                                content: Content::Read(rest),
                            });
                        }
                        (Response::Data, source.to_vec())
                    }
                    // The key went in the middle of the read.
                    None => {
                        self.replies(exchange)
                            .retain(|reply| reply.exchange.requester != exchange.requester);
                        let refusal = self.refuse(exchange, QpEvent::AccessViolation);
                        (Response::Refused(refusal), Vec::new())
                    }
                }
            }
        };
        self.transmit(Packet {
            from: Endpoint { card, qp },
            to: exchange.requester,
            transport,
            psn,
            body: Body::Response(response),
            payload,
        });
        true
    }

    /// The responder rejects a request. A reliable one fails, and an unreliable one drops the packets.
    pub(super) fn refuse(&mut self, exchange: Exchange, why: QpEvent) -> Refusal {
        if self.qps[exchange.responder].config.transport != Transport::Uc {
            self.fail_responder(exchange.responder, Some(why));
        }
        Refusal::Failed(match why {
            QpEvent::AccessViolation => Syndrome::RemoteAccess,
            QpEvent::InvalidRequest => Syndrome::RemoteInvalidRequest,
            _ => Syndrome::RemoteOperation,
        })
    }

    /// Fails a queue pair over a request, after it has answered those before it.
    pub(super) fn fail_responder(&mut self, qp: QpNumber, event: Option<QpEvent>) {
        // A DC target ends only that connection, once the refusal is on its way.
        if self.qps[qp].is_dc_target() {
            return;
        }
        while self.send_reply(qp) {}
        let queue = &self.qps[qp];
        let card = queue.card;
        // One that is connected to itself fails as a requester, when the refusal has come round.
        if queue.progress.requester.is_idle() || self.destination(qp) != Some(Endpoint { card, qp })
        {
            self.fail_qp(qp, event);
        } else if let Some(event) = event {
            self.raise(card, EventKind::Qp(qp, event));
        }
    }

    /// On whose behalf the responder reaches memory. An XRC target borrows the named queue's domain.
    pub(super) fn responder_accessor(&self, exchange: Exchange) -> Option<Accessor> {
        let by = self.accessor(exchange.responder);
        match (self.qps[exchange.responder].config.receive, exchange.srq) {
            (Receive::Xrc(_), Some(srq)) => Some(Accessor {
                pd: self.srqs.on(by.card, srq).ok()?.config.pd,
                ..by
            }),
            _ => Some(by),
        }
    }

    /// Checks the whole of a write, read or atomic at its first packet, and gives the memory that it names.
    pub(super) fn serve(
        &mut self,
        exchange: Exchange,
        span: Span,
        right: Access,
    ) -> Result<Buffer<'static>, Refusal> {
        let queue = &self.qps[exchange.responder];
        if !queue.attributes.access.contains(right) {
            return Err(self.refuse(exchange, QpEvent::InvalidRequest));
        }
        let memory = if self.cards[queue.card].faults.remote_access.strikes() {
            None
        } else {
            self.remote_memory(exchange, span, right)
        };
        memory.ok_or_else(|| self.refuse(exchange, QpEvent::AccessViolation))
    }

    /// The responder's memory that a packet names, if its key allows that now.
    pub(super) fn remote_memory(
        &mut self,
        exchange: Exchange,
        span: Span,
        right: Access,
    ) -> Option<Buffer<'static>> {
        let by = self.responder_accessor(exchange)?;
        let mut buffer = if right == Access::REMOTE_READ {
            Buffer::source()
        } else {
            Buffer::sink()
        };
        // The key of an empty request is not checked.
        (span.len == 0 || self.reach(by, span, right, &mut buffer)).then_some(buffer)
    }
}
