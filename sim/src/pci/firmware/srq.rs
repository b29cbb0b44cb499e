//! Commands on shared receive queues. Firmware has one set of commands for each of the three kinds.

use super::{Firmware, ring, work_ring};
use crate::card::{Network, SrqConfig, SrqKind, SrqNumber};
use crate::pci::command::{Answer, Command, Outcome, Refusal, no_such, refuse_if};
use crate::pci::layout::queues::{ArmSrqIn, RmpCommand, WorkQueue, XrcSrqCommand, XrqCommand};
use crate::pci::layout::{Field, Layout};

const READY: u8 = 1;

/// The command that created a queue, which has the shape of the answer to a query.
pub enum Description {
    Plain(RmpCommand),
    Xrc(XrcSrqCommand),
    TagMatching(XrqCommand),
}

impl Firmware {
    pub(super) fn create_rmp(&mut self, network: &mut Network, command: &Command) -> Outcome {
        let input: RmpCommand = command.parse()?;
        let config =
            self.srq_config::<RmpCommand>(command, &input.get(RmpCommand::QUEUE), SrqKind::Basic)?;
        self.create_srq(network, config, Description::Plain(input))
    }

    pub(super) fn create_xrq(&mut self, network: &mut Network, command: &Command) -> Outcome {
        let input: XrqCommand = command.parse()?;
        refuse_if(
            !input.get(XrqCommand::TAG_MATCHING),
            "an XRQ without a tag list",
        )?;
        let kind = SrqKind::TagMatching {
            cq: input.get(XrqCommand::CQ).into(),
            user_index: input.get(XrqCommand::USER_INDEX),
            log_list_size: input.get(XrqCommand::LOG_LIST_SIZE),
        };
        let config = self.srq_config::<XrqCommand>(command, &input.get(XrqCommand::QUEUE), kind)?;
        self.create_srq(network, config, Description::TagMatching(input))
    }

    pub(super) fn create_xrc_srq(&mut self, network: &mut Network, command: &Command) -> Outcome {
        type X = XrcSrqCommand;
        let input: X = command.parse()?;
        let config = SrqConfig {
            kind: SrqKind::Xrc {
                domain: input.get(X::XRC_DOMAIN).into(),
                cq: input.get(X::CQ).into(),
                user_index: input.get(X::USER_INDEX),
            },
            pd: self.pd(input.get(X::PD)),
            ring: ring::<X>(
                command,
                input.get(X::LOG_PAGE_SIZE),
                input.get(X::PAGE_OFFSET),
            ),
            log_size: input.get(X::LOG_SIZE),
            log_stride: input.get(X::LOG_STRIDE) + 4,
            record: input.get(X::RECORD),
        };
        self.create_srq(network, config, Description::Xrc(input))
    }

    fn srq_config<L: Layout>(
        &self,
        command: &Command,
        queue: &WorkQueue,
        kind: SrqKind,
    ) -> Result<SrqConfig, Refusal> {
        Ok(SrqConfig {
            kind,
            pd: self.pd(queue.get(WorkQueue::PD)),
            ring: work_ring::<L>(command, queue)?,
            log_size: queue.get(WorkQueue::LOG_SIZE),
            log_stride: queue.get(WorkQueue::LOG_STRIDE),
            record: queue.get(WorkQueue::RECORD),
        })
    }

    fn create_srq(
        &mut self,
        network: &mut Network,
        config: SrqConfig,
        description: Description,
    ) -> Outcome {
        let srq = network.create_srq(self.card, config)?;
        self.srqs.insert(srq, description);
        Answer::created(srq)
    }

    pub(super) fn query_srq(&self, network: &Network, srq: SrqNumber) -> Outcome {
        fn with_limit<L: Layout + Clone>(input: &L, queue: Field<L, WorkQueue>, limit: u16) -> L {
            input
                .clone()
                .with(queue, input.get(queue).with(WorkQueue::LIMIT, limit))
        }
        let limit = network.query_srq(srq)?.limit;
        match self
            .srqs
            .get(&srq)
            .ok_or_else(|| no_such("shared receive queue", srq.0))?
        {
            Description::Plain(input) => Answer::of(
                &with_limit(input, RmpCommand::QUEUE, limit).with(RmpCommand::STATE, READY),
            ),
            Description::Xrc(input) => Answer::of(&input.clone().with(XrcSrqCommand::LIMIT, limit)),
            Description::TagMatching(input) => {
                Answer::of(&with_limit(input, XrqCommand::QUEUE, limit))
            }
        }
    }

    pub(super) fn destroy_srq(&mut self, network: &mut Network, srq: SrqNumber) -> Outcome {
        network.destroy_srq(srq)?;
        self.srqs.remove(&srq);
        Answer::done()
    }
}

pub fn modify_rmp(network: &mut Network, command: &Command) -> Outcome {
    let input: RmpCommand = command.parse()?;
    refuse_if(
        !input.get(RmpCommand::SET_LIMIT),
        "changes to a shared receive queue but its limit",
    )?;
    Answer::after(network.arm_srq(
        command.number(),
        input.get(RmpCommand::QUEUE).get(WorkQueue::LIMIT),
    ))
}

pub fn arm(network: &mut Network, command: &Command) -> Outcome {
    Answer::after(network.arm_srq(
        command.number(),
        command.parse::<ArmSrqIn>()?.get(ArmSrqIn::LIMIT),
    ))
}
