//! A message's arrival at a tag-matching queue, and the order of its completions.

use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32, U64};

use super::cqe::{Completion, Kind, Syndrome};
use super::inbound::{Fragment, Sink};
use super::memory::Buffer;
use super::mkey::Accessor;
use super::network::Task;
use super::packet::Refusal;
use super::responder::Exchange;
use super::tag_list::Code;
use super::wqe::{DataSegment, layouts};
use super::{Defect, Network, QpEvent, QpNumber, Quirks, SrqNumber};

layouts! {
    /// The start of every message to a tag-matching queue.
    TagHeader: 16 {
        operation: u8,
        reserved: [u8; 3],
        context: U32,
        tag: U64,
    }
}

impl TagHeader {
    pub const RENDEZVOUS: u8 = 1;
    pub const FIN: u8 = 2;
    pub const EAGER: u8 = 3;
}

/// A list entry that a message has taken.
pub(super) struct Match {
    pub srq: SrqNumber,
    pub by: Accessor,
    pub index: u16,
    pub buffer: DataSegment,
    pub header: TagHeader,
    /// What the last completion says of the message.
    pub arrival: Completion,
}

impl Match {
    pub fn capacity(&self) -> usize {
        if self.buffer.is_end() {
            0
        } else {
            self.buffer.len() as usize
        }
    }
}

/// A match whose payload is arriving.
pub(super) struct Filling {
    pub matched: Match,
    /// The bytes at the start of the message that the buffer does not get.
    skip: usize,
    completes: Steps,
}

/// How a match is reported.
#[derive(Clone, Copy)]
enum Steps {
    One(Code),
    /// This code with its first packet, and another after its last.
    Two(Code),
}

/// The second step of a match. The last packet waits in the card until then, so that software which
/// reads the buffer after the first step does not find the whole message.
pub(super) struct Delivery {
    matched: Match,
    offset: usize,
    payload: Vec<u8>,
}

impl Network {
    /// The queue that serves a request, if it matches tags.
    pub(super) fn tag_list_of(&self, exchange: Exchange) -> Option<SrqNumber> {
        exchange.srq.filter(|&srq| self.srqs[srq].tags.is_some())
    }

    /// Matches a message at its first packet. A rendezvous that the card takes over needs no sink.
    pub(super) fn open_tagged(
        &mut self,
        exchange: Exchange,
        srq: SrqNumber,
        first: Fragment,
        mut arrival: Completion,
    ) -> Result<Option<Sink>, Refusal> {
        if self.lacks_untagged_buffers(srq) {
            return Err(self.not_ready(exchange));
        }
        if !self.has_quirk(srq, Quirks::LAGGING_DATA) {
            while self.deliver_next(srq) {}
        }
        let header = TagHeader::read_from_prefix(first.bytes).map(|(header, _)| header);
        let Some(header) = header
            .ok()
            .filter(|header| matches!(header.operation, TagHeader::EAGER | TagHeader::RENDEZVOUS))
        else {
            arrival.set_code(Code::Untagged);
            return Ok(Some(Sink::Receive(self.open_receive(exchange, arrival)?)));
        };

        let card = &self.cards[self.srqs[srq].card];
        let (quirks, broken) = (card.profile.quirks, card.has(Defect::WrongTagMatch));
        let tags = self.tags(srq);
        let found = if broken {
            tags.newest()
        } else {
            tags.find(header.tag.get(), quirks)
        };
        let Some((index, buffer)) = found.and_then(|index| Some((index, tags.claim(index)?)))
        else {
            arrival.set_code(Code::Unexpected);
            let mut receiving = self.open_receive(exchange, arrival)?;
            receiving.counted_by = Some(srq);
            self.tags(srq).begin_unexpected();
            return Ok(Some(Sink::Receive(receiving)));
        };

        let by = Accessor {
            pd: self.srqs[srq].config.pd,
            ..self.accessor(exchange.responder)
        };
        let matched = Match {
            srq,
            by,
            index,
            buffer,
            header,
            arrival,
        };
        let steps = |quirk, two, one| {
            if !first.last || quirks.contains(quirk) {
                Steps::Two(two)
            } else {
                Steps::One(one)
            }
        };
        let filling = if header.operation == TagHeader::EAGER {
            Some(Filling {
                matched,
                skip: size_of::<TagHeader>(),
                completes: steps(Quirks::TWO_STEP_EAGER, Code::Matched, Code::MatchedWithData),
            })
        } else {
            // Software must fetch what the card cannot, so the buffer gets the whole request.
            self.offload_rendezvous(matched, &Buffer::of(first.bytes))
                .map(|matched| Filling {
                    matched,
                    skip: 0,
                    completes: steps(
                        Quirks::TWO_STEP_SOFTWARE_RENDEZVOUS,
                        Code::MatchedForSoftware,
                        Code::MatchedWithRequest,
                    ),
                })
        };
        Ok(filling.map(Sink::Match))
    }

    /// Takes one packet of a matched message, and gives the sink back if more are to come.
    pub(super) fn fill_match(
        &mut self,
        exchange: Exchange,
        filling: Filling,
        fragment: Fragment,
    ) -> Result<Option<Sink>, Refusal> {
        let (matched, is_first) = (&filling.matched, fragment.offset == 0);
        let offset = fragment.offset.saturating_sub(filling.skip);
        let bytes = &fragment.bytes[filling.skip.saturating_sub(fragment.offset)..];
        let sink = match self.room_in_match(matched, offset, bytes.len()) {
            Ok(sink) => sink,
            Err(syndrome) => {
                if is_first {
                    self.report_match(matched, Code::Matched);
                }
                self.cancel_match(filling.matched, true);
                let why = if syndrome == Syndrome::LocalLength {
                    QpEvent::InvalidRequest
                } else {
                    QpEvent::Fatal
                };
                return Err(self.refuse(exchange, why));
            }
        };
        match filling.completes {
            Steps::One(code) => {
                let data = Some((&sink, &Buffer::of(bytes)));
                self.finish_match(filling.matched, code, bytes.len(), data);
                return Ok(None);
            }
            Steps::Two(code) if is_first => self.report_match(matched, code),
            Steps::Two(_) => {}
        }
        if !fragment.last {
            sink.fill(&Buffer::of(bytes));
            return Ok(Some(Sink::Match(filling)));
        }
        let srq = matched.srq;
        self.tags(srq).deliveries.push_back(Delivery {
            matched: filling.matched,
            offset,
            payload: bytes.to_vec(),
        });
        self.schedule_tags(srq);
        Ok(None)
    }

    /// `len` bytes of a match's buffer from `offset` on or, with the quirk, as many of them as exist.
    fn room_in_match(
        &mut self,
        matched: &Match,
        offset: usize,
        mut len: usize,
    ) -> Result<Buffer<'static>, Syndrome> {
        if self.has_quirk(matched.srq, Quirks::SURVIVABLE_EAGER_OVERFLOW) {
            len = len.min(matched.capacity().saturating_sub(offset));
        }
        self.scatter_part(matched.by, &[matched.buffer], offset, len)
    }

    fn deliver_next(&mut self, srq: SrqNumber) -> bool {
        let Some(Delivery {
            matched,
            offset,
            payload,
        }) = self.tags(srq).deliveries.pop_front()
        else {
            return false;
        };
        let (len, source) = (offset + payload.len(), Buffer::of(&payload));
        if self.is_removed(matched.by.card) {
            self.cancel_match(matched, false);
            return true;
        }
        match self.room_in_match(&matched, offset, payload.len()) {
            Ok(sink) if offset == 0 => {
                self.finish_match(matched, Code::DataArrived, len, Some((&sink, &source)));
            }
            Ok(sink) => {
                sink.fill(&source);
                self.finish_match(matched, Code::DataArrived, len, None);
            }
            // The key went between the two steps.
            Err(_) => {
                let qp = matched.by.qp;
                self.cancel_match(matched, true);
                self.fail_qp(qp, Some(QpEvent::Fatal));
            }
        }
        true
    }

    /// Frees the entry of a match that cannot finish, with a last completion if `report` is set.
    pub(super) fn cancel_match(&mut self, matched: Match, report: bool) {
        if report {
            self.finish_match(matched, Code::Cancelled, 0, None);
        } else {
            self.tags(matched.srq).release(matched.index);
        }
    }

    /// Writes the first of a match's two completions.
    pub(super) fn report_match(&mut self, matched: &Match, code: Code) {
        let kind = if code == Code::Matched {
            Kind::NoPacket
        } else {
            Kind::Send
        };
        let first = self.completion(kind, matched.by.qp);
        self.report_entry(matched, code, first);
    }

    /// Writes a match's last completion, after moving `data` from its source to its sink.
    pub(super) fn finish_match(
        &mut self,
        matched: Match,
        code: Code,
        len: usize,
        data: Option<(&Buffer, &Buffer)>,
    ) {
        let mut last = matched.arrival.clone();
        last.cqe.byte_count = U32::new(len as u32);
        if let Some((sink, source)) = data {
            let (cq, scatter) = (
                self.tags(matched.srq).cq,
                self.qps[matched.by.qp].config.responder_scatter,
            );
            if !self.carry_in_front(cq, scatter, source, &mut last) {
                sink.fill(source);
            }
        }
        self.tags(matched.srq).release(matched.index);
        self.report_entry(&matched, code, last);
    }

    fn report_entry(&mut self, matched: &Match, code: Code, mut completion: Completion) {
        completion.set_code(code);
        completion.cqe.tag_index = U16::new(matched.index);
        if !matches!(code, Code::DataArrived | Code::Cancelled) {
            completion.cqe.head = zerocopy::transmute!(matched.header);
        }
        if let Some((_, user_index)) = self.shared_destination(matched.srq, matched.by.qp) {
            completion.cqe.user_index = U32::new(user_index);
        }
        self.report_in_order(matched.srq, completion);
    }

    /// Writes a message's completion after those before it. With the quirk it waits a while, so that
    /// a failed removal can pass it.
    pub(super) fn report_in_order(&mut self, srq: SrqNumber, completion: Completion) {
        if self.has_quirk(srq, Quirks::FAILED_REMOVE_FIRST) {
            self.tags(srq).held.push_back(completion);
            self.schedule_tags(srq);
        } else {
            let cq = self.tags(srq).cq;
            self.complete(cq, completion);
        }
    }

    pub(super) fn write_held(&mut self, srq: SrqNumber) {
        while let Some(completion) = self.tags(srq).held.pop_front() {
            let cq = self.tags(srq).cq;
            self.complete(cq, completion);
        }
    }

    fn schedule_tags(&mut self, srq: SrqNumber) {
        let tags = self.tags(srq);
        if !(tags.scheduled || tags.held.is_empty() && tags.deliveries.is_empty()) {
            tags.scheduled = true;
            self.ready.push(Task::Tags(srq));
        }
    }

    pub(super) fn run_tags(&mut self, srq: SrqNumber) {
        self.tags(srq).scheduled = false;
        // Dawdling gives later messages and list operations the chance to get in between.
        let quirks = self.cards[self.srqs[srq].card].profile.quirks;
        let dawdles = quirks.intersects(Quirks::LAGGING_DATA | Quirks::FAILED_REMOVE_FIRST)
            && self.rng.u8(..4) > 0;
        if !dawdles {
            self.write_held(srq);
            self.deliver_next(srq);
        }
        self.schedule_tags(srq);
    }

    /// Settles the matches of a queue pair that stops: what has arrived is delivered, and the rest
    /// is cancelled, with a completion if `report` is set.
    pub(super) fn abandon_matches(&mut self, qp: QpNumber, report: bool) {
        let Some(srq) = self.qps[qp]
            .srq()
            .filter(|&srq| self.srqs[srq].tags.is_some())
        else {
            return;
        };
        while self.deliver_next(srq) {}
        let transfers = std::mem::take(&mut self.qps[qp].progress.transfers);
        for matched in transfers.into_iter().filter_map(|it| it.matched) {
            self.cancel_match(matched, report);
        }
        self.write_held(srq);
    }
}
