//! Completion queues: writing entries, and arming.

use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

use super::cqe::{Completion, Kind};
use super::error::{CommandError, Result, require};
use super::moderation::{HeldEvent, Moderation};
use super::{
    CardId, CqConfig, CqFailure, CqNumber, CqeSize, Doorbells, EventKind, Network, QpEvent,
    QpNumber, Region, Rule,
};

/// Consumer indexes have 24 bits.
const INDEX_MASK: u32 = 0xff_ffff;

/// The second word of a completion queue's record, and the first of its doorbell.
#[derive(Clone, Copy)]
pub(super) struct ArmRequest(pub u32);

impl ArmRequest {
    fn sequence(self) -> u32 {
        self.0 >> 28 & 3
    }

    fn solicited_only(self) -> bool {
        self.0 & 1 << 24 != 0
    }

    /// Whether this was plainly written before `other`.
    pub fn precedes(self, other: Self) -> bool {
        other.sequence() == (self.sequence() + 1) % 4 || is_ahead(other.0, self.0)
    }
}

/// Whether one 24-bit index is past another.
fn is_ahead(index: u32, other: u32) -> bool {
    (1..INDEX_MASK / 2).contains(&(index.wrapping_sub(other) & INDEX_MASK))
}

pub(super) struct Cq {
    pub card: CardId,
    pub config: CqConfig,
    pub failed: bool,
    /// Its completions are stamped from the real-time clock.
    pub real_time: bool,
    pub moderation: Moderation,
    pub held: Option<HeldEvent>,
    produced: u32,
    /// The consumer index as last read.
    consumed: u32,
    /// The index just past the last solicited completion, while that may be unread.
    solicited: Option<u32>,
    armed: Option<ArmRequest>,
    /// The sequence number of the request that raised the last event.
    answered: Option<u32>,
}

impl Cq {
    /// The completions that software had not read when it made `request`, and those since.
    pub fn completions_since(&self, request: ArmRequest) -> u32 {
        self.produced.wrapping_sub(request.0) & INDEX_MASK
    }

    fn unread(&self) -> u32 {
        self.produced.wrapping_sub(self.consumed) & INDEX_MASK
    }
}

impl CqeSize {
    fn bytes(self) -> u64 {
        match self {
            Self::Bytes64 => 64,
            Self::Bytes128 => 128,
        }
    }
}

impl Network {
    fn check_cq_ring(
        &self,
        card: CardId,
        ring: &Region,
        log_size: u8,
        entry_size: CqeSize,
    ) -> Result<()> {
        require(
            log_size <= self.profile(card)?.limits.log_cq_size.min(22),
            "completion queue size",
        )?;
        require(
            ring.len() >= entry_size.bytes() << log_size,
            "completion ring shorter than its entries",
        )
    }

    /// Creates a completion queue.
    pub fn create_cq(&mut self, card: CardId, config: CqConfig) -> Result<CqNumber> {
        self.check_cq_ring(card, &config.ring, config.log_size, config.entry_size)?;
        Self::check_record(config.record)?;
        let page = config.uar;
        self.uar(card, page)?;
        if self.cards[card].doorbells == Doorbells::Polled && !self.is_removed(card) {
            // A zeroed record reads as a first arming request, which a neighbour's doorbell would bring in.
            let taken = self.cards[card].dma.take_record(config.record + 4);
            self.pinned(card, "completion queue's record", taken);
        }
        let cq = Cq {
            card,
            config,
            failed: false,
            real_time: false,
            moderation: Moderation::default(),
            held: None,
            produced: 0,
            consumed: 0,
            solicited: None,
            armed: None,
            answered: None,
        };
        let number =
            self.cqs
                .insert(card, self.cards[card].profile.limits.completion_queues, cq)?;
        self.uar(card, page)?.cqs.insert(number);
        Ok(number)
    }

    /// The number of entries in a queue's present ring.
    pub fn cq_entries(&self, cq: CqNumber) -> Result<u32> {
        Ok(1 << self.cqs.get(cq)?.config.log_size)
    }

    /// Ends the old ring with a resize entry and goes on in a new one.
    pub fn resize_cq(
        &mut self,
        cq: CqNumber,
        ring: Region,
        log_size: u8,
        entry_size: CqeSize,
    ) -> Result<()> {
        self.check_cq_ring(self.cqs.card(cq)?, &ring, log_size, entry_size)?;
        self.write_sessions();
        self.read_consumer_index(cq);
        require(
            self.cqs[cq].unread() < 1 << log_size,
            "new size below the unread completions",
        )?;
        let marker = self.completion(Kind::Resize, QpNumber(0));
        // Without the marker, software could not tell where the old ring ends.
        if !self.write_entry(cq, marker) {
            return Err(CommandError::BadState);
        }
        let queue = &mut self.cqs[cq];
        // Software moves its unread entries up by one, and skips the marker without saying so.
        queue.consumed = queue.consumed.wrapping_add(1);
        queue.solicited = queue.solicited.map(|end| end.wrapping_add(1));
        queue.config = CqConfig {
            ring,
            log_size,
            entry_size,
            ..queue.config
        };
        Ok(())
    }

    /// Destroys a completion queue that no queue uses.
    pub fn destroy_cq(&mut self, cq: CqNumber) -> Result<()> {
        let Cq { card, config, .. } = self.cqs.remove(cq)?;
        self.forget_compression(cq);
        self.held_events.retain(|&(_, held)| held != cq);
        if let Ok(uar) = self.uar(card, config.uar) {
            uar.cqs.remove(&cq);
        }
        Ok(())
    }

    /// Writes a completion, unless compression holds it back for a moment.
    pub(super) fn complete(&mut self, number: CqNumber, completion: Completion) {
        if let Some(completion) = self.hold(number, completion) {
            self.complete_now(number, completion);
        }
    }

    /// How many free slots lie in a row before the end of the ring. A dead queue has none.
    pub(super) fn free_run(&mut self, number: CqNumber) -> u32 {
        self.read_consumer_index(number);
        let cq = &self.cqs[number];
        if cq.failed || self.is_removed(cq.card) {
            return 0;
        }
        let size = 1u32 << cq.config.log_size;
        size.saturating_sub(cq.unread())
            .min(size - cq.produced % size)
    }

    /// Fills the last 64 bytes of the slot that lies `ahead` of the next one to be written.
    pub(super) fn write_ahead(&mut self, number: CqNumber, ahead: u32, bytes: &[u8; 64]) -> bool {
        let Cq {
            card,
            ref config,
            produced,
            ..
        } = self.cqs[number];
        let slot = produced.wrapping_add(ahead) & ((1 << config.log_size) - 1);
        let at = u64::from(slot + 1) * config.entry_size.bytes() - bytes.len() as u64;
        let written = self.cards[card].dma.publish(&config.ring, at, bytes);
        self.pinned(card, "completion ring", written).is_some()
    }

    pub(super) fn skip_slots(&mut self, number: CqNumber, count: u32) {
        let cq = &mut self.cqs[number];
        cq.produced = cq.produced.wrapping_add(count);
    }

    /// Writes a completion, and raises the event that it is armed for.
    pub(super) fn complete_now(&mut self, number: CqNumber, completion: Completion) {
        let solicited = completion.solicited;
        if !self.write_entry(number, completion) {
            return;
        }
        let cq = &mut self.cqs[number];
        if solicited {
            cq.solicited = Some(cq.produced);
        }
        if let Some(request) = cq.armed
            && (solicited || !request.solicited_only() || cq.held.is_some())
        {
            self.notify_moderated(number, request);
        }
    }

    fn write_entry(&mut self, number: CqNumber, mut completion: Completion) -> bool {
        let cq = &self.cqs[number];
        let card = cq.card;
        if cq.unread() >= 1 << cq.config.log_size && !cq.config.ignore_overrun {
            self.make_room(number);
        }
        let stamp = self.stamp(number);
        let cq = &mut self.cqs[number];
        if cq.failed || self.cards[card].faults.removed {
            return false;
        }
        completion.cqe.timestamp = U64::new(match completion.syndrome {
            Some(syndrome) => {
                let codes = u16::from_be_bytes([syndrome.vendor_code(), syndrome as u8]);
                completion.cqe.timestamp.get() & !0xffff | u64::from(codes)
            }
            None => stamp,
        });
        let CqConfig {
            ref ring,
            log_size,
            entry_size,
            ..
        } = cq.config;
        completion.cqe.kind_and_owner |= (cq.produced >> log_size & 1) as u8;
        let at = (cq.produced & ((1 << log_size) - 1)) as u64 * entry_size.bytes();
        let dma = &self.cards[card].dma;
        let written = match entry_size {
            CqeSize::Bytes64 => dma.publish(ring, at, completion.cqe.as_bytes()),
            CqeSize::Bytes128 => {
                let front = completion.front.unwrap_or_else(|| self.garbage.block());
                dma.publish(
                    ring,
                    at,
                    [front, zerocopy::transmute!(completion.cqe)].as_flattened(),
                )
            }
        };
        cq.produced = cq.produced.wrapping_add(1);
        let written = self.pinned(card, "completion ring", written).is_some();
        if !written {
            self.fail_cq(number, CqFailure::Access);
        }
        written
    }

    /// The ring looked full: sees what software has read since, and fails the queue if that is nothing.
    fn make_room(&mut self, number: CqNumber) {
        self.read_consumer_index(number);
        let cq = &self.cqs[number];
        let size = 1 << cq.config.log_size;
        if cq.unread() >= size && !cq.failed && !self.is_removed(cq.card) {
            let detail = format!("completion queue {:#x} has {size} unread entries", number.0);
            self.violate(cq.card, Rule::CqOverrun, detail);
            self.fail_cq(number, CqFailure::Overrun);
        }
    }

    fn read_consumer_index(&mut self, number: CqNumber) {
        let Cq {
            card,
            produced,
            failed,
            ..
        } = self.cqs[number];
        if failed || self.is_removed(card) {
            return;
        }
        let record = self.cards[card].dma.record(self.cqs[number].config.record);
        let Some(index) = self.pinned(card, "completion queue's record", record) else {
            return self.fail_cq(number, CqFailure::Access);
        };
        if is_ahead(index, produced) {
            let detail = format!(
                "completion queue {:#x} is at {}, its consumer at {index}",
                number.0,
                produced & INDEX_MASK
            );
            self.violate(card, Rule::CqConsumerIndex, detail);
            return self.fail_cq(number, CqFailure::Overrun);
        }
        let cq = &mut self.cqs[number];
        if is_ahead(index, cq.consumed) {
            cq.consumed = index;
        }
        cq.solicited.take_if(|end| !is_ahead(*end, index));
    }

    /// Fails a completion queue, and with it every queue that completes there.
    pub(super) fn fail_cq(&mut self, number: CqNumber, failure: CqFailure) {
        let cq = &mut self.cqs[number];
        if std::mem::replace(&mut cq.failed, true) {
            return;
        }
        let card = cq.card;
        self.raise(card, EventKind::CqError(number, failure));
        let users = self.qps.select(|qp| {
            let shared = qp.srq().and_then(|srq| self.srqs[srq].completes_on());
            [
                qp.config.send_cq,
                qp.config.receive_cq,
                shared.map(|(cq, _)| cq),
            ]
            .contains(&Some(number))
        });
        for qp in users {
            self.fail_qp(qp, Some(QpEvent::Fatal));
        }
    }

    pub(super) fn arm_cq(&mut self, number: CqNumber, request: ArmRequest) {
        let cq = &mut self.cqs[number];
        // Software has not yet read the event that answered this sequence number.
        if cq.answered == Some(request.sequence()) {
            return;
        }
        let (card, expected) = (
            cq.card,
            cq.answered.map_or(0, |sequence| (sequence + 1) % 4),
        );
        let end = if request.solicited_only() {
            cq.solicited
        } else {
            Some(cq.produced)
        };
        let overtaken = is_ahead(request.0, cq.produced);
        // A request for any completion outranks one for solicited ones.
        cq.armed = cq
            .armed
            .filter(|armed| !armed.solicited_only())
            .or(Some(request));
        if end.is_some_and(|end| is_ahead(end, request.0)) {
            self.notify_moderated(number, request);
        }
        if request.sequence() != expected {
            let detail = format!(
                "completion queue {:#x} expects sequence {expected}, not {}",
                number.0,
                request.sequence()
            );
            self.violate(card, Rule::CqArm, detail);
        }
        if overtaken {
            let detail = format!(
                "completion queue {:#x} is armed at {}",
                number.0,
                request.0 & INDEX_MASK
            );
            self.violate(card, Rule::CqConsumerIndex, detail);
        }
    }

    pub(super) fn notify(&mut self, number: CqNumber, request: ArmRequest) {
        self.forget_held_event(number);
        let cq = &mut self.cqs[number];
        cq.armed = None;
        cq.answered = Some(request.sequence());
        let card = cq.card;
        self.raise(card, EventKind::Completion(number));
    }
}
