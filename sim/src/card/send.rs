//! Running a send queue: fetching WQEs, retrying, completing and flushing.

use std::time::Duration;

use zerocopy::big_endian::{U16, U32};

use super::cqe::{Completion, Kind, Syndrome};
use super::qp::Qp;
use super::wqe::{BLOCK, Control, MAX_WQE, SEGMENT, Segments, Setback, opcode};
use super::{Network, QpEvent, QpNumber, QpState, Rule, Transport};

/// The RNR retry count that means for ever.
const ENDLESS: u8 = 7;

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

/// The time that a local acknowledgement time-out code stands for.
fn ack_timeout(code: u8) -> Duration {
    if code == 0 {
        Duration::MAX
    } else {
        Duration::from_nanos(4096 << code)
    }
}

impl Network {
    pub(super) fn schedule_if_busy(&mut self, number: QpNumber) {
        let qp = &self.qps[number];
        let progress = &qp.progress;
        let sends = progress.sent != progress.posted;
        let busy = match qp.state {
            QpState::Rts => sends || !progress.transfers.is_empty(),
            QpState::SqError | QpState::Error => sends && qp.flushes(),
            _ => false,
        };
        if busy {
            self.schedule(number);
        }
    }

    /// Runs or flushes one WQE.
    pub(super) fn run_queue(&mut self, number: QpNumber) {
        let qp = &mut self.qps[number];
        qp.scheduled = false;
        if self.cards[qp.card].faults.removed || qp.waiting_until.is_some() {
            return;
        }
        let sends = qp.progress.sent != qp.progress.posted;
        match qp.state {
            QpState::Rts if !qp.progress.transfers.is_empty() => self.run_transfer(number),
            QpState::Rts if sends => self.run_wqe(number),
            QpState::SqError | QpState::Error if qp.flushes() => {
                if sends {
                    self.run_wqe(number);
                }
                if self.flush_receive(number) {
                    self.schedule(number);
                }
            }
            _ => {}
        }
        self.schedule_if_busy(number);
    }

    /// Copies whole blocks out of a send ring, following its wrap.
    pub(super) fn read_blocks(&mut self, number: QpNumber, first: u16, into: &mut [u8]) -> bool {
        let Qp {
            card, ref config, ..
        } = self.qps[number];
        let ring = BLOCK << config.log_send_size.unwrap_or(0);
        let (dma, base) = (&self.cards[card].dma, config.receive_ring_len());
        let at = first as usize * BLOCK % ring;
        let read = if at + into.len() <= ring {
            dma.read(&config.ring, base + at as u64, into)
        } else {
            let mut blocks = into.chunks_mut(BLOCK).enumerate();
            blocks.try_for_each(|(i, block)| {
                dma.read(&config.ring, base + ((at + i * BLOCK) % ring) as u64, block)
            })
        };
        self.pinned(card, "send ring", read).is_some()
    }

    fn run_wqe(&mut self, number: QpNumber) {
        let Qp {
            state,
            ref progress,
            ..
        } = self.qps[number];
        let (index, available) = (progress.sent, progress.posted.wrapping_sub(progress.sent));
        let mut wqe = [0; MAX_WQE];
        let mut fetched = self.read_blocks(number, index, wqe.split_at_mut(BLOCK).0);
        let control: Control = zerocopy::transmute!(wqe.as_chunks::<SEGMENT>().0[0]);
        let blocks = control.blocks().clamp(1, available);
        if fetched && blocks > 1 {
            fetched = self.read_blocks(
                number,
                index.wrapping_add(1),
                &mut wqe[BLOCK..blocks as usize * BLOCK],
            );
        }
        if !fetched {
            self.fail_qp(number, Some(QpEvent::Fatal));
            let progress = &mut self.qps[number].progress;
            progress.sent = progress.posted;
            return;
        }

        let mut done = self.completion(Kind::Requester, number);
        let outcome = match state {
            QpState::Rts => self.execute(number, &control, &wqe, &mut done),
            _ => Err(Syndrome::Flushed.into()),
        };
        let Some(outcome) = self.settle(number, outcome) else {
            return;
        };
        let qp = &mut self.qps[number];
        qp.progress.sent = index.wrapping_add(blocks);
        match outcome {
            Ok(()) if control.flags & Control::SIGNALLED == 0 => {}
            Ok(()) => self.complete_send(number, control.opcode, index, done),
            Err(syndrome) => {
                let (user_index, transport) = (qp.config.user_index, qp.config.transport);
                if matches!(transport, Transport::Ud | Transport::Uc | Transport::Gsi)
                    && qp.state == QpState::Rts
                {
                    qp.state = QpState::SqError;
                }
                let failure =
                    self.failure(Kind::RequesterError, number, user_index, index, syndrome);
                self.complete_send(number, control.opcode, index, failure);
                if self.qps[number].state == QpState::Rts {
                    self.fail_qp(number, None);
                }
            }
        }
    }

    fn complete_send(&mut self, number: QpNumber, opcode: u8, index: u16, mut done: Completion) {
        let qp = &mut self.qps[number];
        qp.progress.reported = qp.progress.sent;
        // The byte above the user index is undefined here.
        done.cqe.user_index =
            U32::new(done.cqe.user_index.get() & 0xff00_0000 | qp.config.user_index);
        done.cqe.opcode_and_qp = U32::new((opcode as u32) << 24 | number.0);
        done.cqe.wqe_counter = U16::new(index);
        if let Some(cq) = qp.config.send_cq {
            self.complete(cq, done);
        }
    }

    /// Completes the unsignalled NOP at `index` all the same, if nothing but NOPs is ahead of it.
    pub(super) fn complete_nop(&mut self, number: QpNumber, index: u16) {
        let end = index.wrapping_add(1);
        loop {
            let Qp {
                state,
                ref progress,
                waiting_until,
                ..
            } = self.qps[number];
            if state != QpState::Rts || waiting_until.is_some() {
                return;
            } else if progress.sent == end {
                let done = self.completion(Kind::Requester, number);
                return self.complete_send(number, opcode::NOP, index, done);
            } else if progress.sent == progress.posted {
                return;
            }
            self.run_wqe(number);
        }
    }

    fn execute(
        &mut self,
        number: QpNumber,
        control: &Control,
        wqe: &[u8; MAX_WQE],
        done: &mut Completion,
    ) -> Result<(), Setback> {
        self.check_fence(number, control);
        let Qp {
            card,
            ref config,
            ref progress,
            ..
        } = self.qps[number];
        let transport = config.transport;
        if control.index.get() != progress.sent {
            return Err(Setback::Malformed(
                Rule::ControlIndex,
                format!("it carries index {}", control.index),
            ));
        }
        if control.qp() != number.0 {
            return Err(Setback::Malformed(
                Rule::ControlQpNumber,
                format!("it carries queue {:#x}", control.qp()),
            ));
        }
        let (len, card) = (control.len(), &mut self.cards[card]);
        let room = progress.posted.wrapping_sub(progress.sent) as usize * BLOCK;
        if len == 0 || len > room || len > card.profile.limits.send_wqe_size as usize {
            return Err(Setback::Malformed(
                Rule::WqeSize,
                format!("it claims {len} bytes, and {room} are posted"),
            ));
        }
        let segments = Segments(&wqe[SEGMENT..len]);
        match (control.opcode, transport) {
            (opcode::NOP, _) => Ok(()),
            (opcode::UMR, _) => self.run_umr(number, control, segments),
            (opcode::TAG_LIST, _) => self.run_list_operation(number, segments),
            _ if card.faults.local_protection.strikes() => Err(Syndrome::LocalProtection.into()),
            (_, Transport::Rc | Transport::Uc | Transport::Xrc) => {
                self.run_connected(number, control, segments, done)
            }
            (_, Transport::Ud | Transport::Gsi | Transport::Smi) => {
                self.send_datagram(number, control, segments)
            }
            (_, Transport::Ethernet) => self.send_frames(number, control, segments),
            (other, Transport::Umr) => Err(Setback::bad_opcode(other, transport)),
        }
    }

    /// Turns an attempt into the request's result, or into `None` and a timer for the next attempt.
    pub(super) fn settle(
        &mut self,
        number: QpNumber,
        attempt: Result<(), Setback>,
    ) -> Option<Result<(), Syndrome>> {
        let qp = &mut self.qps[number];
        let (attributes, progress) = (&qp.attributes, &mut qp.progress);
        let result = match attempt {
            Ok(()) => Ok(()),
            Err(Setback::Failed(syndrome)) => Err(syndrome),
            Err(Setback::Malformed(rule, detail)) => {
                let (card, detail) = (
                    qp.card,
                    format!("queue {:#x}, WQE {}: {detail}", number.0, progress.sent),
                );
                self.violate(card, rule, detail);
                Err(Syndrome::LocalOperation)
            }
            // The attempt itself failed the queue, which is connected to itself or shares a broken CQ.
            Err(_) if qp.state != QpState::Rts => Err(Syndrome::Flushed),
            Err(Setback::NoAnswer) => {
                progress.timeouts += 1;
                let delay = ack_timeout(attributes.timeout);
                self.wait(number, delay);
                return None;
            }
            Err(Setback::NotReady(_))
                if attributes.rnr_retry != ENDLESS && progress.refusals >= attributes.rnr_retry =>
            {
                Err(Syndrome::RnrRetriesExhausted)
            }
            Err(Setback::NotReady(code)) => {
                progress.refusals = progress.refusals.saturating_add(1);
                progress.timeouts = 0;
                self.wait(number, rnr_delay(code));
                return None;
            }
        };
        let progress = &mut self.qps[number].progress;
        (progress.timeouts, progress.refusals) = (0, 0);
        Some(result)
    }
}

impl Setback {
    pub(super) fn bad_opcode(opcode: u8, transport: Transport) -> Self {
        Self::Malformed(
            Rule::Opcode,
            format!("opcode {opcode:#04x} on a queue of type {transport:?}"),
        )
    }
}
