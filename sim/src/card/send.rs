//! Running a send queue: fetching WQEs, completing and flushing.

use zerocopy::big_endian::{U16, U32};

use super::cqe::{Completion, Kind, Syndrome};
use super::packet::Psn;
use super::qp::Qp;
use super::requester::Origin;
use super::wqe::{BLOCK, Control, MAX_WQE, SEGMENT, Segments, Setback, opcode};
use super::{Network, QpEvent, QpNumber, QpState, Rule, Transport};

/// What the card remembers of a WQE until it ends. Indexes are in blocks.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    index: u16,
    pub end: u16,
    opcode: u8,
    pub signalled: bool,
}

/// One step of a queue pair's work.
#[derive(Clone, Copy)]
enum Job {
    /// Send a packet of a response.
    Reply,
    /// Take in a response, or a time-out.
    News,
    /// Send a packet of a request.
    Packet,
    Rendezvous,
    Wqe,
}

impl Qp {
    /// The index of the next WQE to fetch.
    fn fetched(&self) -> u16 {
        let under_way = self.progress.requester.last_wqe_end();
        under_way.unwrap_or(self.progress.sent)
    }

    fn sending_job(&self) -> Option<Job> {
        let (progress, requester) = (&self.progress, &self.progress.requester);
        let posted = self.fetched() != progress.posted;
        match self.state {
            _ if requester.has_packet() => Some(Job::Packet),
            QpState::Rts if !progress.transfers.is_empty() => {
                requester.is_idle().then_some(Job::Rendezvous)
            }
            QpState::Rts if posted => {
                let psn = Psn::new(self.attributes.send_psn);
                requester.has_room(psn).then_some(Job::Wqe)
            }
            QpState::SqError | QpState::Error if posted && self.flushes() => Some(Job::Wqe),
            _ => None,
        }
    }

    /// Whether a WQE must wait for the requests that are under way.
    fn holds_back(&self, control: &Control) -> bool {
        let requester = &self.progress.requester;
        let depth = 1 << self.attributes.log_initiator_depth;
        match control.opcode {
            opcode::NOP | opcode::UMR | opcode::TAG_LIST => !requester.is_idle(),
            _ if control.flags & Control::ANY_FENCE != 0 => requester.fetches() > 0,
            opcode::READ | opcode::COMPARE_SWAP | opcode::FETCH_ADD => requester.fetches() >= depth,
            _ => false,
        }
    }
}

impl Network {
    pub(super) fn schedule_if_busy(&mut self, number: QpNumber) {
        let qp = &self.qps[number];
        let replies = qp.progress.responder.has_reply();
        let requests = qp.progress.requester.has_news() || qp.sending_job().is_some();
        if !requests {
            self.await_answer(number);
        }
        if requests || replies {
            self.schedule(number);
        }
    }

    /// Does one of the things that a queue pair has to do. The seed picks which.
    pub(super) fn run_queue(&mut self, number: QpNumber) {
        let qp = &mut self.qps[number];
        qp.scheduled = false;
        if self.cards[qp.card].faults.removed {
            return;
        }
        let flushes = qp.state == QpState::Error && qp.flushes();
        let job = match (
            qp.sending_job(),
            qp.progress.requester.has_news().then_some(Job::News),
            qp.progress.responder.has_reply().then_some(Job::Reply),
        ) {
            (only, None, None) | (None, only, None) | (None, None, only) => only,
            (a, b, c) => self.rng.choice([a.or(b), b.or(c), c.or(a)]).flatten(),
        };
        match job {
            Some(Job::Reply) => _ = self.send_reply(number),
            Some(Job::News) => self.take_news(number),
            Some(Job::Packet) => self.send_packet(number),
            Some(Job::Rendezvous) => self.start_transfer_step(number),
            Some(Job::Wqe) => self.run_wqe(number),
            None => {}
        }
        if flushes && self.flush_receive(number) {
            self.schedule(number);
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
        let qp = &self.qps[number];
        let (state, index) = (qp.state, qp.fetched());
        let available = qp.progress.posted.wrapping_sub(index);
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

        let qp = &mut self.qps[number];
        if qp.holds_back(&control) {
            qp.progress.requester.blocked = true;
            return;
        }

        let slot = Slot {
            index,
            end: index.wrapping_add(blocks),
            opcode: control.opcode,
            signalled: control.flags & Control::SIGNALLED != 0,
        };
        let outcome = match state {
            QpState::Rts => self.execute(number, slot, &control, &wqe),
            _ => Err(Syndrome::Flushed.into()),
        };
        let syndrome = match outcome {
            Ok(()) => return,
            Err(Setback::Failed(syndrome)) => syndrome,
            Err(Setback::Malformed(rule, detail)) => {
                let detail = format!("queue {:#x}, WQE {index}: {detail}", number.0);
                self.violate(self.qps[number].card, rule, detail);
                Syndrome::LocalOperation
            }
        };
        self.fail_in_turn(number, Origin::Wqe(slot), syndrome);
    }

    /// Ends the oldest WQE. A read or an atomic brings the completion that it has begun.
    pub(super) fn end_wqe(
        &mut self,
        number: QpNumber,
        slot: Slot,
        outcome: Result<Option<Completion>, Syndrome>,
    ) {
        let Slot { index, opcode, .. } = slot;
        let qp = &mut self.qps[number];
        qp.progress.sent = slot.end;
        let working = |qp: &Qp| matches!(qp.state, QpState::Rts | QpState::Sqd);
        match outcome {
            Ok(_) if !slot.signalled => {}
            Ok(done) => {
                let done = done.unwrap_or_else(|| self.completion(Kind::Requester, number));
                self.complete_send(number, opcode, index, done);
            }
            Err(syndrome) => {
                let (user_index, transport) = (qp.config.user_index, qp.config.transport);
                if matches!(transport, Transport::Ud | Transport::Uc | Transport::Gsi)
                    && working(qp)
                {
                    qp.state = QpState::SqError;
                }
                let failure =
                    self.failure(Kind::RequesterError, number, user_index, index, syndrome);
                self.complete_send(number, opcode, index, failure);
                if working(&self.qps[number]) {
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
                ..
            } = self.qps[number];
            if state != QpState::Rts || !progress.requester.is_idle() {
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

    /// Runs a WQE to its end or, if it needs the other end of a connection, starts it.
    fn execute(
        &mut self,
        number: QpNumber,
        slot: Slot,
        control: &Control,
        wqe: &[u8; MAX_WQE],
    ) -> Result<(), Setback> {
        self.check_fence(number, control);
        let Qp {
            card,
            ref config,
            ref progress,
            ..
        } = self.qps[number];
        let transport = config.transport;
        if control.index.get() != slot.index {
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
        let room = progress.posted.wrapping_sub(slot.index) as usize * BLOCK;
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
                let work = self.parse_request(number, control, segments)?;
                self.start_request(number, Origin::Wqe(slot), work);
                return Ok(());
            }
            (_, Transport::DcInitiator) => {
                return self.start_dc_request(number, slot, control, segments);
            }
            (_, Transport::Ud | Transport::Gsi | Transport::Smi) => {
                self.send_datagram(number, control, segments)
            }
            (_, Transport::Ethernet) => self.send_frames(number, control, segments),
            (other, Transport::Umr | Transport::DcTarget) => {
                Err(Setback::bad_opcode(other, transport))
            }
        }?;
        self.end_wqe(number, slot, Ok(None));
        Ok(())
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
