//! Commands on send and receive queues that are not part of a queue pair.

use super::completion::choose_stamps;
use super::{Firmware, work_ring};
use crate::card::{
    Network, QpChanges, QpConfig, QpNumber, QpState, QueueState, RqConfig, RqOptions, SqConfig,
    Strides, TisNumber, Transport,
};
use crate::pci::command::{Answer, Command, Outcome, Refusal, Status, no_such, refuse_if};
use crate::pci::layout::Layout;
use crate::pci::layout::ethernet::{CreateTisIn, RqCommand, SqCommand};
use crate::pci::layout::queues::WorkQueue;

const STATE_CODES: [(QueueState, u8); 3] = [
    (QueueState::Reset, 0),
    (QueueState::Ready, 1),
    (QueueState::Error, 3),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueueKind {
    Receive,
    Send,
    /// Sends datagrams in another queue pair's name. To the card it is a UD queue pair.
    Underlay,
}

impl QueueKind {
    /// How an event says that it is about a queue of this kind.
    pub fn event_code(self) -> u8 {
        if self == Self::Receive { 1 } else { 2 }
    }
}

impl Firmware {
    pub(super) fn create_tis(&mut self, network: &mut Network, command: &Command) -> Outcome {
        let input: CreateTisIn = command.parse()?;
        let tis = network.create_tis(self.card, input.get(CreateTisIn::TRANSPORT_DOMAIN).into())?;
        if let source @ 1.. = input.get(CreateTisIn::UNDERLAY_QP) {
            self.underlays.insert(tis, source.into());
        }
        Answer::created(tis)
    }

    pub(super) fn destroy_tis(&mut self, network: &mut Network, tis: TisNumber) -> Outcome {
        network.destroy_tis(tis)?;
        self.underlays.remove(&tis);
        Answer::done()
    }

    pub(super) fn create_sq(&mut self, network: &mut Network, command: &Command) -> Outcome {
        let input: SqCommand = command.parse()?;
        let queue = input.get(SqCommand::QUEUE);
        let config = SqConfig {
            pd: self.pd(queue.get(WorkQueue::PD)),
            uar: queue.get(WorkQueue::UAR).into(),
            ring: work_ring::<SqCommand>(command, &queue)?,
            log_size: queue.get(WorkQueue::LOG_SIZE),
            record: queue.get(WorkQueue::RECORD),
            cq: input.get(SqCommand::CQ).into(),
            user_index: input.get(SqCommand::USER_INDEX),
            tis: (input.get(SqCommand::TIS_COUNT) != 0).then(|| input.get(SqCommand::TIS).into()),
            flush_in_error: input.get(SqCommand::FLUSH_IN_ERROR),
        };
        let (sq, kind) = match config.tis.and_then(|tis| self.underlays.get(&tis)) {
            Some(source) => (
                network.create_qp(self.card, underlay(config, *source))?,
                QueueKind::Underlay,
            ),
            None => (network.create_sq(self.card, config)?, QueueKind::Send),
        };
        choose_stamps(
            network,
            input.get(SqCommand::CQ).into(),
            input.get(SqCommand::TS_FORMAT),
        )?;
        self.queues.insert(sq, kind);
        Answer::created(sq)
    }

    pub(super) fn create_rq(&mut self, network: &mut Network, command: &Command) -> Outcome {
        let input: RqCommand = command.parse()?;
        refuse_if(
            input.get(RqCommand::SHARED),
            "Ethernet queues with shared buffers",
        )?;
        let queue = input.get(RqCommand::QUEUE);
        let config = RqConfig {
            pd: self.pd(queue.get(WorkQueue::PD)),
            ring: work_ring::<RqCommand>(command, &queue)?,
            log_size: queue.get(WorkQueue::LOG_SIZE),
            log_stride: queue.get(WorkQueue::LOG_STRIDE),
            strides: strides(&queue),
            record: queue.get(WorkQueue::RECORD),
            cq: input.get(RqCommand::CQ).into(),
            user_index: input.get(RqCommand::USER_INDEX),
            flush_in_error: input.get(RqCommand::FLUSH_IN_ERROR),
            options: self.rq_options(&input),
        };
        let rq = network.create_rq(self.card, config)?;
        choose_stamps(
            network,
            input.get(RqCommand::CQ).into(),
            input.get(RqCommand::TS_FORMAT),
        )?;
        self.queues.insert(rq, QueueKind::Receive);
        Answer::created(rq)
    }

    fn rq_options(&self, input: &RqCommand) -> RqOptions {
        RqOptions {
            scatter_fcs: input.get(RqCommand::SCATTER_FCS),
            strip_vlan: !input.get(RqCommand::KEEP_VLAN),
            counters: self.counters.set(input.get(RqCommand::COUNTER_SET)),
        }
    }

    pub(super) fn modify_sq(&self, network: &mut Network, command: &Command) -> Outcome {
        let (sq, to) = (
            command.number(),
            state(command.parse::<SqCommand>()?.get(SqCommand::STATE))?,
        );
        if self.kind(sq)? != QueueKind::Underlay {
            return Answer::after(network.set_queue_state(sq, to));
        }
        let steps: &[QpState] = match (self.queue_state(network, sq)?, to) {
            (QueueState::Reset, QueueState::Ready) => &[QpState::Init, QpState::Rtr, QpState::Rts],
            (_, QueueState::Ready) => &[QpState::Rts],
            (_, QueueState::Reset) => &[QpState::Reset],
            (_, QueueState::Error) => &[QpState::Error],
        };
        let changes = QpChanges {
            mtu: Some(4096),
            ..QpChanges::default()
        };
        Answer::after(
            steps
                .iter()
                .try_for_each(|step| network.modify_qp(sq, *step, &changes)),
        )
    }

    pub(super) fn modify_rq(&self, network: &mut Network, command: &Command) -> Outcome {
        let (rq, input) = (command.number(), command.parse::<RqCommand>()?);
        network.set_queue_state(rq, state(input.get(RqCommand::STATE))?)?;
        let (given, options) = (self.rq_options(&input), network.rq_options(rq)?);
        if input.get(RqCommand::SET_SCATTER_FCS) {
            options.scatter_fcs = given.scatter_fcs;
        }
        if input.get(RqCommand::SET_KEEP_VLAN) {
            options.strip_vlan = given.strip_vlan;
        }
        if input.get(RqCommand::SET_COUNTER_SET) {
            options.counters = given.counters;
        }
        Answer::done()
    }

    /// The kernel reads only the state, which both kinds of queue keep in the same place.
    pub(super) fn query_queue(&self, network: &Network, queue: QpNumber) -> Outcome {
        let state = self.queue_state(network, queue)?;
        let code = STATE_CODES
            .iter()
            .find(|(known, _)| *known == state)
            .map_or(0, |(_, code)| *code);
        Answer::of(&SqCommand::zeroed().with(SqCommand::STATE, code))
    }

    fn kind(&self, queue: QpNumber) -> Result<QueueKind, Refusal> {
        self.queues
            .get(&queue)
            .copied()
            .ok_or_else(|| no_such("queue", queue.0))
    }

    fn queue_state(&self, network: &Network, queue: QpNumber) -> Result<QueueState, Refusal> {
        if self.kind(queue)? != QueueKind::Underlay {
            return Ok(network.queue_state(queue)?);
        }
        Ok(match network.query_qp(queue)?.state {
            QpState::Reset => QueueState::Reset,
            QpState::Rts => QueueState::Ready,
            _ => QueueState::Error,
        })
    }
}

fn strides(queue: &WorkQueue) -> Option<Strides> {
    const CYCLIC_STRIDING: u8 = 3;
    (queue.get(WorkQueue::TYPE) == CYCLIC_STRIDING).then(|| Strides {
        log_size: queue.get(WorkQueue::LOG_STRIDE_SIZE) + 6,
        log_count: match queue.get(WorkQueue::LOG_STRIDES) {
            code @ ..10 => code + 9,
            code => code - 7,
        },
        two_byte_shift: queue.get(WorkQueue::TWO_BYTE_SHIFT),
    })
}

fn state(code: u8) -> Result<QueueState, Refusal> {
    let state = STATE_CODES
        .iter()
        .find(|(_, known)| *known == code)
        .map(|(state, _)| *state);
    state.ok_or_else(|| Status::BadParameter.because(format!("a queue has no state {code}")))
}

fn underlay(sq: SqConfig, source: QpNumber) -> QpConfig {
    QpConfig {
        uar: Some(sq.uar),
        ring: sq.ring,
        record: sq.record,
        log_send_size: Some(sq.log_size),
        send_cq: Some(sq.cq),
        user_index: sq.user_index,
        source_qp: Some(source),
        ..QpConfig::new(Transport::Ud, sq.pd)
    }
}
