//! The connected services: a request's way to the responder, and what happens there.

use zerocopy::big_endian::{U16, U32};

use super::cqe::{Completion, Kind, Syndrome};
use super::memory::Buffer;
use super::mkey::{Accessor, Span};
use super::qp::{MASK_24, Qp};
use super::receive::{Message, Posted};
use super::tag_list::Code;
use super::wqe::{
    AtomicSegment, Control, DataSegment, RemoteSegment, Segments, Setback, XrcSegment, opcode,
};
use super::{
    Access, Defect, EventKind, Mkey, Network, QpEvent, QpNumber, QpState, Receive, SrqKind,
    SrqNumber, Transport,
};

/// A request that has reached its responder.
#[derive(Clone, Copy)]
pub(super) struct Exchange {
    pub requester: QpNumber,
    pub responder: QpNumber,
    /// The shared receive queue that serves it.
    pub srq: Option<SrqNumber>,
    /// The packets that it takes.
    pub packets: u32,
}

impl Network {
    pub(super) fn run_connected(
        &mut self,
        qp: QpNumber,
        control: &Control,
        mut segments: Segments,
        done: &mut Completion,
    ) -> Result<(), Setback> {
        let transport = self.qps[qp].config.transport;
        let reliable = !matches!(transport, Transport::Uc);
        let srq = match transport {
            Transport::Xrc => Some(SrqNumber(
                segments.take::<XrcSegment>("XRC segment")?.srq.get() & MASK_24,
            )),
            _ => None,
        };
        let (kind, writes) = match control.opcode {
            opcode::SEND => (Some(Kind::Send), false),
            opcode::SEND_IMMEDIATE => (Some(Kind::SendImmediate), false),
            opcode::SEND_INVALIDATE => (Some(Kind::SendInvalidate), false),
            opcode::WRITE => (None, true),
            opcode::WRITE_IMMEDIATE => (Some(Kind::WriteImmediate), true),
            opcode::READ | opcode::COMPARE_SWAP | opcode::FETCH_ADD if reliable => {
                return self.run_fetch(qp, srq, control, segments, done);
            }
            other => return Err(Setback::bad_opcode(other, transport)),
        };
        let remote: Option<&RemoteSegment> = if writes {
            Some(segments.take("remote address")?)
        } else {
            None
        };
        let mut payload = Buffer::source();
        self.gather(self.accessor(qp), segments, &mut payload)?;
        let len = payload.len();

        let outcome = self.transmit(qp, srq, len, false).and_then(|exchange| {
            let message = kind.map(|kind| {
                self.message(
                    exchange,
                    kind,
                    control.immediate.get(),
                    control.flags & Control::SOLICITED != 0,
                )
            });
            match (remote, message) {
                (Some(remote), message) => self.serve_write(exchange, remote, &payload, message)?,
                (None, Some(message)) => self.serve_send(exchange, payload, message)?,
                (None, None) => {}
            }
            self.acknowledge(exchange);
            Ok(())
        });
        if reliable {
            return outcome;
        }
        // An unreliable sender never learns what became of its packets.
        if outcome.is_err() {
            let attributes = &mut self.qps[qp].attributes;
            attributes.send_psn = attributes
                .send_psn
                .wrapping_add(packets(len, attributes.mtu))
                & MASK_24;
        }
        Ok(())
    }

    /// Runs a read or an atomic.
    fn run_fetch(
        &mut self,
        qp: QpNumber,
        srq: Option<SrqNumber>,
        control: &Control,
        mut segments: Segments,
        done: &mut Completion,
    ) -> Result<(), Setback> {
        let remote: &RemoteSegment = segments.take("remote address")?;
        let atomic: Option<&AtomicSegment> = match control.opcode {
            opcode::READ => None,
            _ => Some(segments.take("atomic segment")?),
        };
        let list = segments.scatter_list()?;
        let by = self.accessor(qp);
        let len: u64 = list.iter().map(DataSegment::len).sum();
        if len > self.max_message(by.card) || atomic.is_some() && len != 8 {
            return Err(Syndrome::LocalLength.into());
        }
        let sink = self.scatter(by, list, len as usize)?;
        let span = remote.span(len as usize);
        let exchange = self.transmit(qp, srq, len as usize, true)?;

        let mut old = [0; 8];
        let result = match atomic {
            None => self.serve(exchange, span, Access::REMOTE_READ)?,
            Some(_) if !span.address.is_multiple_of(8) => {
                return Err(self.refuse(exchange, QpEvent::InvalidRequest));
            }
            Some(operands) => {
                // Like a real card, this is a read and a write, atomic only against other requests.
                let target = self.serve(exchange, span, Access::REMOTE_ATOMIC)?;
                target.read(&mut old);
                let (value, operand) = (u64::from_ne_bytes(old), operands.swap_or_add.get());
                if control.opcode == opcode::FETCH_ADD {
                    target.fill(&Buffer::of(&value.wrapping_add(operand).to_ne_bytes()));
                } else if value == operands.compare.get() {
                    target.fill(&Buffer::of(&operand.to_ne_bytes()));
                }
                Buffer::of(&old)
            }
        };
        self.acknowledge(exchange);

        done.cqe.byte_count = U32::new(len as u32);
        let config = &self.qps[qp].config;
        let corrupt = atomic.is_none() && self.cards[by.card].has(Defect::CorruptRead);
        let carried = match config.send_cq {
            Some(cq) if control.flags & Control::SIGNALLED != 0 && !corrupt => {
                self.carry(cq, config.requester_scatter, &result, done)
            }
            _ => false,
        };
        if !carried {
            sink.fill(&result);
        }
        if corrupt {
            sink.corrupt();
        }
        Ok(())
    }

    /// Carries a request of `len` bytes to the other end of a connection.
    pub(super) fn transmit(
        &mut self,
        requester: QpNumber,
        xrc_srq: Option<SrqNumber>,
        len: usize,
        fetches: bool,
    ) -> Result<Exchange, Setback> {
        let near = &self.qps[requester];
        let reliable = !matches!(near.config.transport, Transport::Uc);
        let faults = &mut self.cards[near.card].faults;
        if reliable
            && (near.progress.timeouts > near.attributes.retry_count
                || faults.retries_exhausted.strikes())
        {
            return Err(Syndrome::RetriesExhausted.into());
        }
        let responder = QpNumber(near.attributes.remote_qp);
        let lost = faults.loss.strikes();
        let far = match near.peer_card {
            Some(card) if !lost && self.linked(near.card, card) => self.qps.on(card, responder),
            _ => return Err(Setback::NoAnswer),
        };
        let far = match far {
            Ok(far) if far.can_receive() && far.config.transport == near.config.transport => far,
            _ => return Err(Setback::NoAnswer),
        };
        // A reliable request counts only if it is the one expected and the answer finds its way back.
        let answered = far.attributes.remote_qp == requester.0
            && far.peer_card == Some(near.card)
            && far.attributes.receive_psn == near.attributes.send_psn;
        if reliable && !answered {
            return Err(Setback::NoAnswer);
        }

        let (mtu, far_mtu) = (near.attributes.mtu, far.attributes.mtu);
        let exchange = Exchange {
            requester,
            responder,
            srq: xrc_srq.or(far.srq()),
            packets: packets(len, mtu),
        };
        let misdirected = xrc_srq.is_some_and(|srq| !self.serves_xrc(far, srq));
        if matches!(far.state, QpState::Rtr) && !far.progress.established {
            let card = far.card;
            self.qps[responder].progress.established = true;
            self.raise(
                card,
                EventKind::Qp(responder, QpEvent::CommunicationEstablished),
            );
        }
        // Ends that disagree on the MTU notice once a packet is too long, or too short, for one of them.
        let misfit = mtu != far_mtu && len > mtu.min(far_mtu) as usize;
        if misfit && fetches {
            Err(Syndrome::BadResponse.into())
        } else if misfit || misdirected {
            Err(self.refuse(exchange, QpEvent::InvalidRequest))
        } else {
            Ok(exchange)
        }
    }

    fn serves_xrc(&self, target: &Qp, srq: SrqNumber) -> bool {
        let kind = self.srqs.on(target.card, srq).map(|srq| srq.config.kind);
        matches!(kind, Ok(SrqKind::Xrc { domain, .. }) if target.config.receive == Receive::Xrc(domain))
    }

    /// Moves both ends past a request that has been served.
    pub(super) fn acknowledge(&mut self, exchange: Exchange) {
        let sent = &mut self.qps[exchange.requester].attributes.send_psn;
        let next = sent.wrapping_add(exchange.packets) & MASK_24;
        *sent = next;
        self.qps[exchange.responder].attributes.receive_psn = next;
    }

    /// The responder rejects a request. A reliable one fails, and an unreliable one drops the packets.
    pub(super) fn refuse(&mut self, exchange: Exchange, why: QpEvent) -> Setback {
        if self.qps[exchange.responder].config.transport != Transport::Uc {
            self.fail_qp(exchange.responder, Some(why));
        }
        Setback::Failed(match why {
            QpEvent::AccessViolation => Syndrome::RemoteAccess,
            QpEvent::InvalidRequest => Syndrome::RemoteInvalidRequest,
            _ => Syndrome::RemoteOperation,
        })
    }

    /// On whose behalf the responder reaches memory. An XRC target borrows the named queue's domain.
    fn responder_accessor(&self, exchange: Exchange) -> Accessor {
        let by = self.accessor(exchange.responder);
        match (self.qps[exchange.responder].config.receive, exchange.srq) {
            (Receive::Xrc(_), Some(srq)) => Accessor {
                pd: self.srqs[srq].config.pd,
                ..by
            },
            _ => by,
        }
    }

    /// The responder's memory that a write, read or atomic names.
    pub(super) fn serve(
        &mut self,
        exchange: Exchange,
        span: Span,
        right: Access,
    ) -> Result<Buffer<'static>, Setback> {
        if !self.qps[exchange.responder]
            .attributes
            .access
            .contains(right)
        {
            return Err(self.refuse(exchange, QpEvent::InvalidRequest));
        }
        let by = self.responder_accessor(exchange);
        let mut buffer = if right == Access::REMOTE_READ {
            Buffer::source()
        } else {
            Buffer::sink()
        };
        // The key of an empty request is not checked.
        if self.cards[by.card].faults.remote_access.strikes()
            || span.len > 0 && !self.reach(by, span, right, &mut buffer)
        {
            return Err(self.refuse(exchange, QpEvent::AccessViolation));
        }
        Ok(buffer)
    }

    /// What the responder's completion will say of a connected message.
    pub(super) fn message(
        &mut self,
        exchange: Exchange,
        kind: Kind,
        immediate: u32,
        solicited: bool,
    ) -> Completion {
        let mut arrival = self.arrival(kind, exchange.responder);
        let near = &self.qps[exchange.requester];
        let level = (near.attributes.address.service_level & 0xf) as u32;
        arrival.cqe.source_lid = U16::new(self.cards[near.card].port.lid);
        arrival.cqe.flags_and_source_qp = U32::new(level << 24 | exchange.requester.0);
        if !matches!(kind, Kind::Send) {
            arrival.cqe.immediate = U32::new(immediate);
        }
        arrival.solicited = solicited;
        arrival
    }

    fn serve_write(
        &mut self,
        exchange: Exchange,
        remote: &RemoteSegment,
        payload: &Buffer,
        arrival: Option<Completion>,
    ) -> Result<(), Setback> {
        let target = self.serve(exchange, remote.span(payload.len()), Access::REMOTE_WRITE)?;
        let notice = match arrival {
            Some(arrival) => Some((self.take_buffer(exchange)?, arrival)),
            None => None,
        };
        target.fill(payload);
        if self.cards[self.qps[exchange.responder].card].has(Defect::CorruptWrite) {
            target.corrupt();
        }
        if let Some((posted, mut arrival)) = notice {
            if self.matches_tags(exchange) {
                arrival.set_code(Code::Untagged);
            }
            self.complete_receive(&posted, payload.len(), arrival);
        }
        Ok(())
    }

    pub(super) fn serve_send(
        &mut self,
        exchange: Exchange,
        payload: Buffer,
        arrival: Completion,
    ) -> Result<(), Setback> {
        let invalidates = arrival.cqe.kind_and_owner >> 4 == Kind::SendInvalidate as u8;
        let invalidation = invalidates.then(|| {
            (
                self.responder_accessor(exchange),
                Mkey(arrival.cqe.immediate.get()),
            )
        });
        if invalidation.is_some_and(|(by, key)| !self.can_invalidate(by, key)) {
            return Err(self.refuse(exchange, QpEvent::AccessViolation));
        }
        let message = Message { payload, arrival };
        match exchange.srq {
            Some(srq) if self.matches_tags(exchange) => {
                self.receive_tagged(exchange, srq, message)?
            }
            _ => self.receive_untagged(exchange, message)?,
        }
        if let Some((by, key)) = invalidation {
            self.invalidate(by, key);
        }
        Ok(())
    }

    /// Puts a message in the responder's next posted buffer.
    pub(super) fn receive_untagged(
        &mut self,
        exchange: Exchange,
        message: Message,
    ) -> Result<(), Setback> {
        let posted = self.take_buffer(exchange)?;
        let defect = match exchange.srq.map(|srq| self.srqs[srq].config.kind) {
            None => Some(Defect::CorruptSend),
            Some(SrqKind::Basic) => Some(Defect::CorruptSrq),
            Some(SrqKind::Xrc { .. }) => Some(Defect::CorruptXrc),
            Some(SrqKind::TagMatching { .. }) => None,
        };
        self.land(&posted, message, defect)
            .map_err(|syndrome| match syndrome {
                Syndrome::LocalLength => Syndrome::RemoteInvalidRequest.into(),
                _ => Syndrome::RemoteOperation.into(),
            })
    }

    fn take_buffer(&mut self, exchange: Exchange) -> Result<Posted, Setback> {
        match self.take_receive(exchange.responder, exchange.srq) {
            Some(posted) => Ok(posted),
            None => Err(Setback::NotReady(
                self.qps[exchange.responder].attributes.min_rnr_timer,
            )),
        }
    }
}

impl RemoteSegment {
    fn span(&self, len: usize) -> Span {
        Span {
            key: Mkey(self.key.get()),
            address: self.address.get(),
            len: len as u64,
        }
    }
}

fn packets(len: usize, mtu: u16) -> u32 {
    if len <= mtu as usize {
        1
    } else {
        len.div_ceil(mtu as usize) as u32
    }
}
