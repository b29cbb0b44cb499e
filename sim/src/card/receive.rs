//! Posted receive buffers: taking one, filling it, and flushing the rest.

use zerocopy::IntoBytes;
use zerocopy::big_endian::{U16, U32};

use super::cqe::{Completion, Kind, Syndrome};
use super::memory::Buffer;
use super::mkey::Accessor;
use super::qp::Qp;
use super::wqe::{DataSegment, SEGMENT};
use super::{
    CqNumber, CqeSize, Defect, Network, QpEvent, QpNumber, Receive, Rule, Scatter, SrqNumber,
    Transport,
};

/// A receive entry that the card has taken.
pub(super) struct Posted {
    pub by: Accessor,
    pub srq: Option<SrqNumber>,
    pub cq: CqNumber,
    pub user_index: u32,
    /// The counter of a queue pair's own ring, or the slot of a shared one.
    pub counter: u16,
    /// The whole entry, of which the first `header` segments are not part of the scatter list.
    pub entry: Vec<DataSegment>,
    pub header: usize,
}

/// A message at its destination, with what its completion will say of the sender.
pub(super) struct Message<'a> {
    pub payload: Buffer<'a>,
    pub arrival: Completion,
}

/// Room for one receive entry.
pub(super) fn blank_entry(log_stride: u8) -> Vec<DataSegment> {
    vec![zerocopy::transmute!([0u8; SEGMENT]); (1 << log_stride) / SEGMENT]
}

impl Network {
    /// A good receive completion, with the fields that drivers read in every one.
    pub(super) fn arrival(&mut self, kind: Kind, qp: QpNumber) -> Completion {
        let mut arrival = self.completion(kind, qp);
        arrival.cqe.path_bits = 0;
        arrival.cqe.verdicts = 0;
        arrival.cqe.header_types = 0;
        arrival
    }

    /// Takes the next buffer for a message, or counts its absence.
    pub(super) fn take_receive(&mut self, qp: QpNumber, srq: Option<SrqNumber>) -> Option<Posted> {
        let posted = match srq {
            _ if self.cards[self.qps[qp].card].faults.not_ready.strikes() => None,
            Some(srq) => self.take_shared(srq, qp),
            None => self.take_own(qp),
        };
        if posted.is_none() {
            let queue = &self.qps[qp];
            let counters = queue
                .attributes
                .counters
                .or(queue.ethernet.options.counters);
            if let Some(Ok(count)) = counters.map(|counters| self.counters.get_mut(counters)) {
                *count = count.wrapping_add(1);
            }
        }
        posted
    }

    /// Whether a queue's own ring holds a buffer. A record that cannot be right fails the queue.
    fn has_own_receive(&mut self, number: QpNumber) -> bool {
        let Qp {
            card,
            ref config,
            ref progress,
            ..
        } = self.qps[number];
        let Receive::Own { log_size, .. } = config.receive else {
            return false;
        };
        let (record, taken) = (
            self.cards[card].dma.record(config.record),
            progress.received,
        );
        match self.pinned(card, "receive queue's record", record) {
            Some(posted) if (posted as u16).wrapping_sub(taken) <= 1 << log_size => {
                return posted as u16 != taken;
            }
            Some(posted) => {
                let detail = format!(
                    "receive queue {:#x} of {} entries is at {taken}, its record at {posted}",
                    number.0,
                    1 << log_size
                );
                self.violate(card, Rule::RingOverrun, detail);
            }
            None => {}
        }
        self.abandon_receives(number);
        false
    }

    fn abandon_receives(&mut self, qp: QpNumber) {
        self.fail_qp(qp, Some(QpEvent::Fatal));
        self.flushing.remove(&qp);
    }

    fn take_own(&mut self, number: QpNumber) -> Option<Posted> {
        if !self.has_own_receive(number) {
            return None;
        }
        let Qp {
            card,
            ref config,
            ref mut progress,
            ..
        } = self.qps[number];
        let (
            Receive::Own {
                log_size,
                log_stride,
            },
            Some(cq),
        ) = (config.receive, config.receive_cq)
        else {
            return None;
        };
        let counter = progress.received;
        progress.received = counter.wrapping_add(1);
        let mut posted = Posted {
            by: Accessor {
                card,
                pd: config.pd,
                qp: number,
            },
            srq: None,
            cq,
            user_index: config.user_index,
            counter,
            entry: blank_entry(log_stride),
            header: config.signatures as usize,
        };
        let at = (counter as u64 & ((1 << log_size) - 1)) << log_stride;
        let read = self.cards[card]
            .dma
            .read(&config.ring, at, posted.entry.as_mut_bytes());
        if self.pinned(card, "receive ring", read).is_none() {
            self.abandon_receives(number);
            return None;
        }
        Some(posted)
    }

    /// Puts a payload in its completion, if the queue pair allows that and it fits.
    pub(super) fn carry(
        &mut self,
        cq: CqNumber,
        allowed: Scatter,
        payload: &Buffer,
        completion: &mut Completion,
    ) -> bool {
        match (allowed, payload.len()) {
            (Scatter::Bytes32 | Scatter::Bytes64, 1..=32) => {
                completion.carry_in_cqe(payload);
                true
            }
            _ => self.carry_in_front(cq, allowed, payload, completion),
        }
    }

    pub(super) fn carry_in_front(
        &mut self,
        cq: CqNumber,
        allowed: Scatter,
        payload: &Buffer,
        completion: &mut Completion,
    ) -> bool {
        let fits = matches!((allowed, payload.len()), (Scatter::Bytes64, 1..=64))
            && self.cqs[cq].config.entry_size == CqeSize::Bytes128;
        if fits {
            completion.carry_in_front(payload, self.garbage.block());
        }
        fits
    }

    /// `len` bytes of a buffer, from `offset` on. Without them the receive fails, and as a rule its queue too.
    pub(super) fn room_in(
        &mut self,
        posted: &Posted,
        offset: usize,
        len: usize,
    ) -> Result<Buffer<'static>, Syndrome> {
        let (qp, list) = (posted.by.qp, posted.entry.split_at(posted.header).1);
        self.scatter_part(posted.by, list, offset, len)
            .inspect_err(|&syndrome| {
                self.fail_receive(posted, syndrome);
                // A frame that is too long only uses up its WQE: DPDK counts the error and goes on.
                let is_frame = self.qps[qp].config.transport == Transport::Ethernet;
                if !(is_frame && syndrome == Syndrome::LocalLength) {
                    self.fail_responder(qp, None);
                }
            })
    }

    /// Delivers a whole message to a buffer.
    pub(super) fn land(
        &mut self,
        posted: &Posted,
        message: Message,
        defect: Option<Defect>,
    ) -> Result<(), Syndrome> {
        self.land_at(posted, 0, message, defect)
    }

    /// Delivers the end of a message, whose first `offset` bytes are in the buffer already.
    pub(super) fn land_at(
        &mut self,
        posted: &Posted,
        offset: usize,
        mut message: Message,
        defect: Option<Defect>,
    ) -> Result<(), Syndrome> {
        let (qp, len) = (posted.by.qp, message.payload.len());
        let sink = self.room_in(posted, offset, len)?;
        let config = &self.qps[qp].config;
        // A datagram's source would be lost under its payload.
        let scatter = if (self.qps[qp].is_connected() || self.qps[qp].is_dc_target()) && offset == 0
        {
            config.responder_scatter
        } else {
            Scatter::Off
        };
        let corrupt = matches!(defect, Some(defect) if self.cards[posted.by.card].has(defect));
        if corrupt || !self.carry(posted.cq, scatter, &message.payload, &mut message.arrival) {
            sink.fill(&message.payload);
        }
        if corrupt {
            sink.corrupt();
        }
        self.complete_receive(posted, offset + len, message.arrival);
        Ok(())
    }

    pub(super) fn complete_receive(
        &mut self,
        posted: &Posted,
        len: usize,
        mut arrival: Completion,
    ) {
        arrival.cqe.user_index = U32::new(posted.user_index);
        arrival.cqe.wqe_counter = U16::new(posted.counter);
        arrival.cqe.byte_count = U32::new(len as u32);
        self.report_receive(posted, arrival);
    }

    pub(super) fn fail_receive(&mut self, posted: &Posted, syndrome: Syndrome) {
        let failure = self.failure(
            Kind::ResponderError,
            posted.by.qp,
            posted.user_index,
            posted.counter,
            syndrome,
        );
        self.report_receive(posted, failure);
    }

    fn report_receive(&mut self, posted: &Posted, completion: Completion) {
        match posted.srq {
            Some(srq) if self.srqs[srq].tags.is_some() => self.report_in_order(srq, completion),
            _ => self.complete(posted.cq, completion),
        }
    }

    /// Flushes one receive of a failed queue, and says whether there was one.
    pub(super) fn flush_receive(&mut self, qp: QpNumber) -> bool {
        let posted = if self.flushing.contains(&qp) {
            self.take_own(qp)
        } else {
            None
        };
        posted
            .map(|posted| self.fail_receive(&posted, Syndrome::Flushed))
            .is_some()
    }

    pub(super) fn find_receives_to_flush(&mut self) {
        if self.flushing.is_empty() {
            return;
        }
        for qp in self.flushing.clone() {
            if self.has_own_receive(qp) {
                self.schedule(qp);
            }
        }
    }
}
