//! UAR pages, and the doorbells and BlueFlame bursts written to them.

use std::collections::BTreeSet;

use zerocopy::{FromZeros, IntoBytes};

use super::cq::ArmRequest;
use super::error::{CommandError, Result};
use super::qp::{MASK_24, Qp};
use super::wqe::{BLOCK, Control, MAX_WQE, opcode};
use super::{
    BLUEFLAME_REGISTER_SIZE, CardId, CqNumber, Network, QpEvent, QpNumber, QpState, Rule,
    Transport, UarPage,
};

const FIRST_PAGE: u32 = 16;
const PAGE_SIZE: usize = 4096;
const ARM_REGISTER: usize = 0x20;
const SEND_REGISTERS: usize = 0x800;
const HALF: usize = BLUEFLAME_REGISTER_SIZE / 2;
const WORD: usize = 8;

/// The last doorbell on a register, and what has followed it.
struct Burst {
    qp: QpNumber,
    index: u16,
    /// Its offset in the page.
    start: usize,
    /// The doorbell before it used the same half.
    same_half: bool,
    /// The WQE's size in whole blocks, in bytes.
    len: usize,
    /// The WQE as it lay in the ring. Empty if it had already run, so its slot may have been reused.
    wqe: Vec<u8>,
    written: usize,
    /// It has broken a rule, and the rest of it is not judged.
    spoilt: bool,
}

#[derive(Default)]
pub(super) struct Uar {
    pub queues: BTreeSet<QpNumber>,
    pub cqs: BTreeSet<CqNumber>,
    registers: [Option<Burst>; (PAGE_SIZE - SEND_REGISTERS) / BLUEFLAME_REGISTER_SIZE],
}

impl Uar {
    pub fn forget(&mut self, qp: QpNumber) {
        self.queues.remove(&qp);
        // The register's next owner may start with either half.
        for register in &mut self.registers {
            register.take_if(|burst| burst.qp == qp);
        }
    }

    fn register(&mut self, offset: usize) -> &mut Option<Burst> {
        &mut self.registers[(offset - SEND_REGISTERS) / BLUEFLAME_REGISTER_SIZE]
    }
}

impl Network {
    /// Allocates the lowest free UAR page.
    pub fn alloc_uar(&mut self, card: CardId) -> Result<UarPage> {
        let card = self.cards.get_mut(card)?;
        let count = card.uars.len() as u32;
        if count >= card.profile.limits.uar_pages {
            return Err(CommandError::LimitExceeded("UAR page"));
        }
        let end = FIRST_PAGE + count;
        let dense = card
            .uars
            .last_key_value()
            .is_none_or(|(last, _)| last.0 < end);
        let gap = || {
            (FIRST_PAGE..)
                .zip(card.uars.keys())
                .find(|(number, page)| page.0 != *number)
        };
        let page = UarPage(if dense {
            end
        } else {
            gap().map_or(end, |(number, _)| number)
        });
        card.uars.insert(page, Uar::default());
        Ok(page)
    }

    /// Frees a UAR page.
    pub fn dealloc_uar(&mut self, card: CardId, page: UarPage) -> Result<()> {
        self.cards
            .get_mut(card)?
            .uars
            .remove(&page)
            .map(drop)
            .ok_or(CommandError::NoSuchObject("UAR page"))
    }

    pub(super) fn uar(&mut self, card: CardId, page: UarPage) -> Result<&mut Uar> {
        self.cards
            .get_mut(card)?
            .uars
            .get_mut(&page)
            .ok_or(CommandError::NoSuchObject("UAR page"))
    }

    /// Some doorbell (send or arm) hit this polled page: looks at the records of its queues.
    pub fn uar_touched(&mut self, card: CardId, page: UarPage) {
        if self.is_removed(card) {
            return;
        }
        let Ok(uar) = self.uar(card, page) else {
            return;
        };
        let (queues, cqs) = (
            std::mem::take(&mut uar.queues),
            std::mem::take(&mut uar.cqs),
        );
        for &qp in &queues {
            // Software clears a record only after the reset, so it means nothing in that state.
            if self.qps[qp].state != QpState::Reset {
                self.ring(qp);
            }
        }
        for &cq in &cqs {
            let word = self.cards[card]
                .dma
                .take_record(self.cqs[cq].config.record + 4);
            if let Some(Some(word)) = self.pinned(card, "completion queue's record", word) {
                self.arm_cq(cq, ArmRequest(word));
            }
        }
        if let Ok(uar) = self.uar(card, page) {
            (uar.queues, uar.cqs) = (queues, cqs);
        }
    }

    /// A trapped store to a UAR page. Stores to event queue registers are left to the face.
    pub fn uar_write(&mut self, card: CardId, page: UarPage, offset: usize, bytes: &[u8]) {
        let is_doorbell =
            (ARM_REGISTER..ARM_REGISTER + WORD).contains(&offset) || offset >= SEND_REGISTERS;
        if !is_doorbell || self.cards.get(card).is_err() || self.is_removed(card) {
            return;
        }
        let (words, rest) = bytes.as_chunks::<WORD>();
        let room = if offset < SEND_REGISTERS {
            WORD
        } else {
            PAGE_SIZE.saturating_sub(offset)
        };
        if !rest.is_empty() || !offset.is_multiple_of(WORD) || bytes.len() > room {
            return self.violate(
                card,
                Rule::DoorbellWidth,
                format!("{} bytes at {offset:#x}", bytes.len()),
            );
        }
        for (i, &word) in words.iter().enumerate() {
            let offset = offset + i * WORD;
            let Ok(uar) = self.uar(card, page) else {
                return self.violate(
                    card,
                    Rule::DoorbellTarget,
                    format!("page {} is not allocated", page.0),
                );
            };
            if offset == ARM_REGISTER {
                self.arm_doorbell(card, page, u64::from_be_bytes(word));
                continue;
            }
            let last = uar.register(offset).take();
            let burst = if offset.is_multiple_of(HALF) {
                self.send_doorbell(card, page, offset, word, last)
            } else {
                self.continue_burst(card, offset, word, last)
            };
            if let Ok(uar) = self.uar(card, page) {
                *uar.register(offset) = burst;
            }
        }
    }

    fn arm_doorbell(&mut self, card: CardId, page: UarPage, word: u64) {
        let (request, number) = (
            ArmRequest((word >> 32) as u32),
            CqNumber(word as u32 & MASK_24),
        );
        let Some(cq) = self
            .cqs
            .on(card, number)
            .ok()
            .filter(|cq| cq.config.uar == page)
        else {
            let detail = format!("page {} has no completion queue {:#x}", page.0, number.0);
            return self.violate(card, Rule::DoorbellTarget, detail);
        };
        // Stores to the card are posted, so the record may be newer than the doorbell, but never older.
        let record = self.cards[card].dma.record(cq.config.record + 4);
        if let Some(record) = self.pinned(card, "completion queue's record", record)
            && ArmRequest(record).precedes(request)
        {
            let detail = format!(
                "completion queue {:#x} has {record:#x} in its record, {:#x} in its doorbell",
                number.0, request.0
            );
            self.violate(card, Rule::CqArm, detail);
        }
        self.arm_cq(number, request);
    }

    fn send_doorbell(
        &mut self,
        card: CardId,
        page: UarPage,
        offset: usize,
        word: [u8; WORD],
        last: Option<Burst>,
    ) -> Option<Burst> {
        if let Some(last) = &last
            && !last.spoilt
            && (WORD + 1..last.len).contains(&last.written)
        {
            let detail = format!(
                "a burst for queue {:#x} stopped after {} of {} bytes",
                last.qp.0, last.written, last.len
            );
            self.violate(card, Rule::BlueFlameOrder, detail);
        }
        let mut control = Control::new_zeroed();
        control.as_mut_bytes()[..WORD].copy_from_slice(&word);
        let (qp, index) = (QpNumber(control.qp()), control.index.get());
        if !self
            .uar(card, page)
            .is_ok_and(|uar| uar.queues.contains(&qp))
        {
            self.violate(
                card,
                Rule::DoorbellTarget,
                format!("page {} has no send queue {:#x}", page.0, qp.0),
            );
            return None;
        }
        self.ring(qp);
        let mut burst = Burst {
            qp,
            index,
            start: offset,
            same_half: last.is_some_and(|last| last.start == offset),
            len: usize::from(control.blocks()) * BLOCK,
            wqe: Vec::new(),
            written: WORD,
            spoilt: matches!(
                self.qps[qp].state,
                QpState::Reset | QpState::Init | QpState::Rtr
            ),
        };
        if burst.spoilt {
            return Some(burst);
        }
        let progress = &self.qps[qp].progress;
        let (posted, sent) = (progress.posted, progress.sent);
        if (posted.wrapping_sub(index.wrapping_add(control.blocks())) as i16) < 0 {
            let detail = format!(
                "queue {:#x} rang for the WQE at {index} with its record at {posted}",
                qp.0
            );
            self.violate(card, Rule::DoorbellBeforeRecord, detail);
        } else if index.wrapping_sub(sent) < posted.wrapping_sub(sent) {
            let queue = &mut self.qps[qp];
            let is_probe = control.opcode == opcode::NOP
                && matches!(queue.config.transport, Transport::Umr | Transport::Ethernet)
                && queue.ethernet.tis.is_none();
            if is_probe {
                // If stores are delivered late, the record counts later NOPs too. Running those from
                // the ring, ahead of their bursts, would fail the probe by chance.
                queue.progress.posted = index.wrapping_add(1);
            }
            let mut wqe = [0; MAX_WQE];
            if self.read_blocks(qp, index, &mut wqe[..burst.len]) {
                burst.wqe = wqe[..control.len()].to_vec();
                self.compare(card, &mut burst, 0, word);
            }
        }
        Some(burst)
    }

    fn continue_burst(
        &mut self,
        card: CardId,
        offset: usize,
        mut word: [u8; WORD],
        last: Option<Burst>,
    ) -> Option<Burst> {
        let Some(mut burst) = last else {
            self.violate(
                card,
                Rule::BlueFlameOrder,
                format!("a burst starts at {offset:#x}"),
            );
            return None;
        };
        if burst.spoilt {
            return Some(burst);
        }
        let at = burst.written;
        burst.written += WORD;
        if offset != burst.start + at || at >= burst.len || burst.len > HALF {
            let detail = format!(
                "a store to {offset:#x} follows {at} bytes of a {}-byte burst at {:#x}",
                burst.len, burst.start
            );
            self.violate(card, Rule::BlueFlameOrder, detail);
            burst.spoilt = true;
            return Some(burst);
        }
        if at == WORD {
            if burst.same_half {
                self.violate(
                    card,
                    Rule::BlueFlameHalves,
                    format!(
                        "queue {:#x} used the half at {:#x} again",
                        burst.qp.0, burst.start
                    ),
                );
            }
            self.answer_probe(card, &burst, &mut word);
        }
        self.compare(card, &mut burst, at, word);
        Some(burst)
    }

    /// Linux tests for write combining with NOPs that ask for a completion in the burst alone: one
    /// arrives only if the card ran the burst rather than the ring.
    fn answer_probe(&mut self, card: CardId, burst: &Burst, word: &mut [u8; WORD]) {
        const OPCODE: usize = std::mem::offset_of!(Control, opcode);
        const FLAGS: usize = std::mem::offset_of!(Control, flags);
        let flags = &mut word[FLAGS - WORD];
        if burst.wqe.get(OPCODE) != Some(&opcode::NOP)
            || burst.wqe[FLAGS] | Control::SIGNALLED != *flags
            || burst.wqe[FLAGS] == *flags
        {
            return;
        }
        *flags = burst.wqe[FLAGS];
        if self.cards[card].profile.blueflame {
            self.complete_nop(burst.qp, burst.index);
        }
    }

    fn compare(&mut self, card: CardId, burst: &mut Burst, at: usize, word: [u8; WORD]) {
        if let Some(ring) = burst.wqe.get(at..at + WORD)
            && ring != word
        {
            let detail = format!(
                "queue {:#x}, WQE {}, byte {at}: {word:02x?}, but the ring has {ring:02x?}",
                burst.qp.0, burst.index
            );
            self.violate(card, Rule::BlueFlameContents, detail);
            burst.spoilt = true;
        }
    }

    /// Takes up whatever the queue's record now counts.
    fn ring(&mut self, qp: QpNumber) {
        let Qp {
            card,
            state,
            ref progress,
            ..
        } = self.qps[qp];
        let before = progress.posted;
        self.read_send_record(qp);
        if self.qps[qp].progress.posted == before {
            return;
        }
        if matches!(state, QpState::Reset | QpState::Init | QpState::Rtr) {
            self.violate(
                card,
                Rule::SendBeforeReady,
                format!("queue {:#x} is in state {state:?}", qp.0),
            );
        } else {
            self.schedule(qp);
        }
    }

    pub(super) fn read_send_record(&mut self, number: QpNumber) {
        let qp = &mut self.qps[number];
        let card = qp.card;
        let (Some(log_size), false) = (qp.config.log_send_size, self.cards[card].faults.removed)
        else {
            return;
        };
        let record = self.cards[card].dma.record(qp.config.record + 4);
        let Ok(posted) = record else {
            self.pinned(card, "send queue's record", record);
            return self.fail_qp(number, Some(QpEvent::Fatal));
        };
        let (posted, size, progress) = (posted as u16, 1u16 << log_size, &mut qp.progress);
        if posted == progress.posted {
            return;
        }
        let (before, sent, reported) = (progress.posted, progress.sent, progress.reported);
        let possible = (before.wrapping_sub(sent)..=size).contains(&posted.wrapping_sub(sent));
        if possible {
            progress.posted = posted;
        }
        // Only a completion frees a slot, however far the card has really got.
        if (!possible || posted.wrapping_sub(reported) > size) && qp.state != QpState::Error {
            let detail = format!(
                "the record of send queue {:#x} went from {before} to {posted}, with {size} blocks and completions up to {reported}",
                number.0
            );
            self.violate(card, Rule::RingOverrun, detail);
            self.fail_qp(number, Some(QpEvent::Fatal));
        }
    }
}
