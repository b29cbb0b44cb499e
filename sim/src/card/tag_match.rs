//! A message's arrival at a tag-matching queue, and the order of its completions.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, IntoBytes};

use super::connected::Exchange;
use super::cqe::{Completion, Kind, Syndrome};
use super::memory::Buffer;
use super::mkey::Accessor;
use super::network::Task;
use super::receive::Message;
use super::tag_list::Code;
use super::wqe::{DataSegment, Setback, layouts};
use super::{Defect, Network, QpEvent, QpNumber, Quirks, SrqNumber};

/// A payload up to this size waits in the card between the two steps of its match, so that software
/// which reads the buffer after the first step finds nothing there.
const HELD_PAYLOAD: usize = 64 << 10;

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

/// The second step of a match whose payload has reached the card.
pub(super) struct Delivery {
    matched: Match,
    len: usize,
    /// `None` if it is in the buffer already.
    payload: Option<Vec<u8>>,
}

impl Network {
    pub(super) fn matches_tags(&self, exchange: Exchange) -> bool {
        matches!(exchange.srq, Some(srq) if self.srqs[srq].tags.is_some())
    }

    pub(super) fn receive_tagged(
        &mut self,
        exchange: Exchange,
        srq: SrqNumber,
        mut message: Message,
    ) -> Result<(), Setback> {
        if self.lacks_untagged_buffers(srq) {
            return Err(Setback::NotReady(
                self.qps[exchange.responder].attributes.min_rnr_timer,
            ));
        }
        if !self.has_quirk(srq, Quirks::LAGGING_DATA) {
            while self.deliver_next(srq) {}
        }
        let mut header = TagHeader::new_zeroed();
        message.payload.read(header.as_mut_bytes());
        let whole = message.payload.len() >= size_of::<TagHeader>();
        if !whole || !matches!(header.operation, TagHeader::EAGER | TagHeader::RENDEZVOUS) {
            message.arrival.set_code(Code::Untagged);
            return self.receive_untagged(exchange, message);
        }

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
            message.arrival.set_code(Code::Unexpected);
            self.receive_untagged(exchange, message)?;
            self.tags(srq).count_unexpected();
            return Ok(());
        };

        let by = Accessor {
            pd: self.srqs[srq].config.pd,
            ..self.accessor(exchange.responder)
        };
        let Message {
            mut payload,
            arrival,
        } = message;
        let matched = Match {
            srq,
            by,
            index,
            buffer,
            header,
            arrival,
        };
        if header.operation == TagHeader::EAGER {
            payload.skip(size_of::<TagHeader>());
            let first = (exchange.packets > 1 || quirks.contains(Quirks::TWO_STEP_EAGER))
                .then_some(Code::Matched);
            return self.fill_match(exchange, matched, &payload, first, Code::MatchedWithData);
        }
        // Software must fetch what the card cannot, so the buffer gets the whole request.
        let Some(matched) = self.offload_rendezvous(matched, &payload) else {
            return Ok(());
        };
        let first = quirks
            .contains(Quirks::TWO_STEP_SOFTWARE_RENDEZVOUS)
            .then_some(Code::MatchedForSoftware);
        self.fill_match(exchange, matched, &payload, first, Code::MatchedWithRequest)
    }

    /// Delivers a matched payload: in two steps if there is a `first` code, else in one with `only`.
    fn fill_match(
        &mut self,
        exchange: Exchange,
        matched: Match,
        payload: &Buffer,
        first: Option<Code>,
        only: Code,
    ) -> Result<(), Setback> {
        let (srq, len) = (matched.srq, payload.len());
        let survivable = self.has_quirk(srq, Quirks::SURVIVABLE_EAGER_OVERFLOW);
        let kept = if survivable {
            len.min(matched.capacity())
        } else {
            len
        };
        let sink = match self.scatter(matched.by, &[matched.buffer], kept) {
            Ok(sink) => sink,
            Err(syndrome) => {
                self.report_match(&matched, Code::Matched);
                self.finish_match(matched, Code::Cancelled, 0, None);
                let why = if syndrome == Syndrome::LocalLength {
                    QpEvent::InvalidRequest
                } else {
                    QpEvent::Fatal
                };
                return Err(self.refuse(exchange, why));
            }
        };
        let Some(first) = first else {
            self.finish_match(matched, only, len, Some((&sink, payload)));
            return Ok(());
        };
        self.report_match(&matched, first);
        let held = (len <= HELD_PAYLOAD).then(|| payload.to_vec());
        if held.is_none() {
            sink.fill(payload);
        }
        self.tags(srq).deliveries.push_back(Delivery {
            matched,
            len,
            payload: held,
        });
        self.schedule_tags(srq);
        Ok(())
    }

    fn deliver_next(&mut self, srq: SrqNumber) -> bool {
        let Some(Delivery {
            matched,
            len,
            payload,
        }) = self.tags(srq).deliveries.pop_front()
        else {
            return false;
        };
        let Some(payload) = payload.filter(|_| !self.is_removed(matched.by.card)) else {
            self.finish_match(matched, Code::DataArrived, len, None);
            return true;
        };
        match self.scatter(matched.by, &[matched.buffer], len.min(matched.capacity())) {
            Ok(sink) => self.finish_match(
                matched,
                Code::DataArrived,
                len,
                Some((&sink, &Buffer::of(&payload))),
            ),
            // The key went between the two steps.
            Err(_) => {
                let qp = matched.by.qp;
                self.finish_match(matched, Code::Cancelled, 0, None);
                self.fail_qp(qp, Some(QpEvent::Fatal));
            }
        }
        true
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
        for transfer in std::mem::take(&mut self.qps[qp].progress.transfers) {
            match transfer.matched {
                Some(matched) if report => self.finish_match(matched, Code::Cancelled, 0, None),
                Some(matched) => self.tags(srq).release(matched.index),
                None => {}
            }
        }
        self.write_held(srq);
    }
}
