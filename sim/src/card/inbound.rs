//! A send or a write as its packets arrive: where each goes, and what becomes of one that is cut off.

use zerocopy::big_endian::{U16, U32};

use super::cqe::{Completion, Kind, Syndrome};
use super::memory::Buffer;
use super::mkey::Span;
use super::packet::{Header, Operation, Position, Refusal};
use super::receive::{Message, Posted};
use super::responder::Exchange;
use super::tag_list::Code;
use super::tag_match::Filling;
use super::{Access, Defect, Mkey, Network, QpEvent, QpNumber, SrqKind, SrqNumber};

/// The unit in which a card writes to memory, and so the unit in which a write is torn.
const CACHE_LINE: u64 = 64;

/// A message of which some packets have arrived.
pub(super) struct Inbound {
    received: usize,
    sink: Sink,
}

impl Inbound {
    /// The posted buffer that it was filling.
    pub fn into_posted(self) -> Option<Posted> {
        match self.sink {
            Sink::Receive(receiving) => Some(receiving.posted),
            Sink::Memory { .. } | Sink::Match(_) => None,
        }
    }
}

/// Where a message's bytes go.
pub(super) enum Sink {
    /// Where a write says. One that a fault has struck is cut off after so many bytes.
    Memory {
        cut_after: Option<usize>,
    },
    Receive(Receiving),
    Match(Filling),
}

/// A posted buffer that a send has taken.
pub(super) struct Receiving {
    posted: Posted,
    arrival: Completion,
    /// The tag list that will count it as unexpected.
    pub counted_by: Option<SrqNumber>,
}

/// One packet's share of a message.
#[derive(Clone, Copy)]
pub(super) struct Fragment<'a> {
    pub offset: usize,
    pub bytes: &'a [u8],
    pub last: bool,
}

impl Network {
    /// Takes in one packet of a send or a write.
    pub(super) fn take_payload(
        &mut self,
        exchange: Exchange,
        header: Header,
        position: Position,
        bytes: &[u8],
    ) -> Result<(), Refusal> {
        let inbound = self.responder(exchange).inbound.take();
        let fragment = Fragment {
            offset: inbound.as_ref().map_or(0, |inbound| inbound.received),
            bytes,
            last: position.last,
        };
        let sink = match inbound {
            Some(inbound) => Some(inbound.sink),
            None => self.open_message(exchange, header, fragment)?,
        };
        let unfinished = match (sink, header.operation) {
            (None, _) => None,
            (
                Some(Sink::Memory { cut_after }),
                Operation::Write(span) | Operation::WriteImmediate(span),
            ) => self.take_write(exchange, header, span, fragment, cut_after)?,
            (Some(Sink::Receive(receiving)), Operation::Send(_)) => {
                self.take_send(receiving, fragment)?
            }
            (Some(Sink::Match(filling)), Operation::Send(_)) => {
                self.fill_match(exchange, filling, fragment)?
            }
            (Some(sink), _) => {
                self.keep_inbound(exchange, fragment.offset, sink);
                return Err(self.refuse(exchange, QpEvent::InvalidRequest));
            }
        };
        if let Some(sink) = unfinished {
            self.keep_inbound(exchange, fragment.offset + bytes.len(), sink);
        } else if let (Operation::Send(Kind::SendInvalidate), Some(by)) =
            (header.operation, self.responder_accessor(exchange))
        {
            self.invalidate(by, Mkey(header.immediate));
        }
        Ok(())
    }

    fn keep_inbound(&mut self, exchange: Exchange, received: usize, sink: Sink) {
        self.responder(exchange).inbound = Some(Inbound { received, sink });
        if !self.qps[exchange.responder].can_receive() {
            // A completion that this packet caused overran its queue.
            self.abandon_inbound(exchange.responder, true);
        }
    }

    /// Finds a place for a message at its first packet. A rendezvous that the card takes over needs none.
    fn open_message(
        &mut self,
        exchange: Exchange,
        header: Header,
        first: Fragment,
    ) -> Result<Option<Sink>, Refusal> {
        let kind = match header.operation {
            Operation::Send(kind) => kind,
            Operation::Write(span) | Operation::WriteImmediate(span) => {
                self.serve(exchange, span, Access::REMOTE_WRITE)?;
                let cut_after = self.strike_write(exchange, span);
                return Ok(Some(Sink::Memory { cut_after }));
            }
            Operation::Read(_) | Operation::Atomic(..) => return Ok(None),
        };
        if kind == Kind::SendInvalidate {
            let by = self.responder_accessor(exchange);
            if !by.is_some_and(|by| self.can_invalidate(by, Mkey(header.immediate))) {
                return Err(self.refuse(exchange, QpEvent::AccessViolation));
            }
        }
        let arrival = self.message(exchange, kind, header);
        match self.tag_list_of(exchange) {
            Some(srq) => self.open_tagged(exchange, srq, first, arrival),
            None => Ok(Some(Sink::Receive(self.open_receive(exchange, arrival)?))),
        }
    }

    /// If a fault strikes this write, how many of its bytes land before its connection is cut.
    fn strike_write(&mut self, exchange: Exchange, span: Span) -> Option<usize> {
        let faults = &mut self.cards[self.qps[exchange.responder].card].faults;
        let first_line = CACHE_LINE - span.address % CACHE_LINE;
        let boundaries = span.len.saturating_sub(first_line).div_ceil(CACHE_LINE);
        if boundaries > 0 && faults.torn_write.strikes() {
            Some((first_line + self.rng.u64(..boundaries) * CACHE_LINE) as usize)
        } else {
            (span.len > 0 && faults.unacknowledged_write.strikes()).then_some(span.len as usize)
        }
    }

    /// What the responder's completion will say of a connected message.
    fn message(&mut self, exchange: Exchange, kind: Kind, header: Header) -> Completion {
        let mut arrival = self.arrival(kind, exchange.responder);
        let (sender, level) = (exchange.requester, u32::from(header.service_level & 0xf));
        arrival.cqe.source_lid = U16::new(self.cards[sender.card].port.lid);
        arrival.cqe.flags_and_source_qp = U32::new(level << 24 | sender.qp.0);
        if kind != Kind::Send {
            arrival.cqe.immediate = U32::new(header.immediate);
        }
        arrival.solicited = header.solicited;
        arrival
    }

    fn take_write(
        &mut self,
        exchange: Exchange,
        header: Header,
        span: Span,
        fragment: Fragment,
        cut_after: Option<usize>,
    ) -> Result<Option<Sink>, Refusal> {
        let (offset, end) = (fragment.offset, fragment.offset + fragment.bytes.len());
        let cut = cut_after.filter(|&cut| cut <= end);
        let part = span.part(offset, cut.unwrap_or(end) - offset);
        let Some(target) = self.remote_memory(exchange, part, Access::REMOTE_WRITE) else {
            return Err(self.refuse(exchange, QpEvent::AccessViolation));
        };
        let whole = fragment.last && cut.is_none_or(|cut| cut == end);
        // Immediate data comes with the last packet, so all the others have landed when it finds no buffer.
        let posted = match header.operation {
            Operation::WriteImmediate(_) if whole => {
                Some(self.take_buffer(exchange).inspect_err(|_| {
                    if offset > 0 {
                        self.keep_inbound(exchange, offset, Sink::Memory { cut_after });
                    }
                })?)
            }
            _ => None,
        };
        target.fill(&Buffer::of(fragment.bytes));
        if whole && self.cards[self.qps[exchange.responder].card].has(Defect::CorruptWrite) {
            target.corrupt();
        }
        if let Some(posted) = posted {
            let mut arrival = self.message(exchange, Kind::WriteImmediate, header);
            if self.tag_list_of(exchange).is_some() {
                arrival.set_code(Code::Untagged);
            }
            self.complete_receive(&posted, end, arrival);
        }
        self.responder(exchange).severed = cut.is_some();
        Ok((!fragment.last).then_some(Sink::Memory { cut_after }))
    }

    /// Takes the responder's next posted buffer for a send.
    pub(super) fn open_receive(
        &mut self,
        exchange: Exchange,
        arrival: Completion,
    ) -> Result<Receiving, Refusal> {
        Ok(Receiving {
            posted: self.take_buffer(exchange)?,
            arrival,
            counted_by: None,
        })
    }

    fn take_buffer(&mut self, exchange: Exchange) -> Result<Posted, Refusal> {
        let spare = self.responder(exchange).spare.take();
        spare
            .or_else(|| self.take_receive(exchange.responder, exchange.srq))
            .ok_or_else(|| self.not_ready(exchange))
    }

    pub(super) fn not_ready(&self, exchange: Exchange) -> Refusal {
        Refusal::NotReady(self.qps[exchange.responder].attributes.min_rnr_timer)
    }

    fn take_send(
        &mut self,
        receiving: Receiving,
        fragment: Fragment,
    ) -> Result<Option<Sink>, Refusal> {
        let (posted, payload) = (&receiving.posted, Buffer::of(fragment.bytes));
        let landed = if fragment.last {
            let defect = match posted.srq.map(|srq| self.srqs[srq].config.kind) {
                None => Some(Defect::CorruptSend),
                Some(SrqKind::Basic) => Some(Defect::CorruptSrq),
                Some(SrqKind::Xrc { .. }) => Some(Defect::CorruptXrc),
                Some(SrqKind::TagMatching { .. }) => None,
            };
            let arrival = receiving.arrival.clone();
            self.land_at(
                posted,
                fragment.offset,
                Message { payload, arrival },
                defect,
            )
        } else {
            match self.room_in(posted, fragment.offset, payload.len()) {
                Ok(sink) => {
                    sink.fill(&payload);
                    return Ok(Some(Sink::Receive(receiving)));
                }
                Err(syndrome) => Err(syndrome),
            }
        };
        if let Some(srq) = receiving.counted_by {
            self.tags(srq).end_unexpected(landed.is_ok());
        }
        match landed {
            Ok(()) => Ok(None),
            Err(Syndrome::LocalLength) => Err(Refusal::Failed(Syndrome::RemoteInvalidRequest)),
            Err(_) => Err(Refusal::Failed(Syndrome::RemoteOperation)),
        }
    }

    /// Drops an unreliable message that has lost a packet, and keeps its buffer for the next.
    pub(super) fn give_up_message(&mut self, exchange: Exchange) {
        let responder = self.responder(exchange);
        if let Some(Sink::Receive(receiving)) = responder.inbound.take().map(|it| it.sink) {
            responder.spare = Some(receiving.posted);
        }
    }

    /// Ends the message that a stopping queue pair was taking. Its buffer is flushed if `report` is
    /// set. Otherwise nothing is said, and a shared receive queue has lost that entry.
    pub(super) fn abandon_inbound(&mut self, qp: QpNumber, report: bool) {
        self.end_dc_connections(qp, report.then_some(Syndrome::Flushed));
        let responder = &mut self.qps[qp].progress.responder;
        let mut posted = responder.spare.take();
        match responder.inbound.take().map(|inbound| inbound.sink) {
            Some(Sink::Receive(receiving)) => {
                if let Some(srq) = receiving.counted_by {
                    self.tags(srq).end_unexpected(false);
                }
                posted = Some(receiving.posted);
            }
            Some(Sink::Match(filling)) => self.cancel_match(filling.matched, report),
            Some(Sink::Memory { .. }) | None => {}
        }
        if let Some(posted) = posted.filter(|_| report) {
            self.fail_receive(&posted, Syndrome::Flushed);
        }
    }

    /// Forgets the XRC messages that were filling a destroyed queue. Their next packets are refused.
    pub(super) fn abandon_srq(&mut self, srq: SrqNumber) {
        let filling = self.qps.select(|qp| {
            let sink = qp.progress.responder.inbound.as_ref().map(|it| &it.sink);
            matches!(sink, Some(Sink::Receive(receiving)) if receiving.posted.srq == Some(srq))
        });
        for qp in filling {
            self.abandon_inbound(qp, false);
        }
    }
}
