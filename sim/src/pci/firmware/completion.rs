//! Commands on completion queues.

use super::{Firmware, ring};
use crate::card::{
    CommandError, CqConfig, CqNumber, CqeSize, MiniCqeFormat, Moderation, Network, Region, UarPage,
};
use crate::pci::command::{Answer, Command, Outcome, Refusal, no_such, refuse_if, unimplemented};
use crate::pci::events::EqNumber;
use crate::pci::layout::Layout;
use crate::pci::layout::queues::CqCommand;

impl Firmware {
    pub(super) fn create_cq(&mut self, network: &mut Network, command: &Command) -> Outcome {
        let input: CqCommand = command.parse()?;
        let compression = mini_cqe_format(&input)?;
        if let Some(format) = compression {
            network.check_compression(self.card, entry_size(&input)?, format)?;
        }
        let events = EqNumber(input.get(CqCommand::EQ));
        if !self.events.contains(events) {
            return Err(no_such("event queue", events.0));
        }
        let config = CqConfig {
            ring: cq_ring(command, &input),
            log_size: input.get(CqCommand::LOG_SIZE),
            entry_size: entry_size(&input)?,
            record: input.get(CqCommand::RECORD),
            uar: UarPage(input.get(CqCommand::UAR)),
            ignore_overrun: input.get(CqCommand::IGNORE_OVERRUN),
        };
        let cq = network.create_cq(self.card, config)?;
        network.moderate_cq(cq, moderation(&input))?;
        if let Some(format) = compression {
            network.compress(cq, format);
        }
        self.cq_events.insert(cq, events);
        Answer::created(cq)
    }

    pub(super) fn destroy_cq(&mut self, network: &mut Network, cq: CqNumber) -> Outcome {
        network.destroy_cq(cq)?;
        self.cq_events.remove(&cq);
        Answer::done()
    }
}

pub fn modify(network: &mut Network, command: &Command) -> Outcome {
    const RESIZE: u16 = 1;
    const PERIOD_AND_COUNT: u32 = 0b11;
    let input: CqCommand = command.parse()?;
    if command.modifier() != RESIZE {
        refuse_if(
            input.get(CqCommand::FIELDS) != PERIOD_AND_COUNT,
            "changes to a completion queue other than its size and moderation",
        )?;
        return Answer::after(network.moderate_cq(command.number(), moderation(&input)));
    }
    let (ring, log_size) = (cq_ring(command, &input), input.get(CqCommand::LOG_SIZE));
    Answer::after(network.resize_cq(command.number(), ring, log_size, entry_size(&input)?))
}

fn moderation(input: &CqCommand) -> Moderation {
    Moderation {
        count: input.get(CqCommand::MODERATION_COUNT),
        period: input.get(CqCommand::MODERATION_PERIOD),
    }
}

fn cq_ring(command: &Command, input: &CqCommand) -> Region {
    ring::<CqCommand>(
        command,
        input.get(CqCommand::LOG_PAGE_SIZE),
        input.get(CqCommand::PAGE_OFFSET),
    )
}

fn entry_size(input: &CqCommand) -> Result<CqeSize, Refusal> {
    match input.get(CqCommand::ENTRY_SIZE) {
        0 => Ok(CqeSize::Bytes64),
        1 => Ok(CqeSize::Bytes128),
        _ => Err(unimplemented("padded completions")),
    }
}

fn mini_cqe_format(input: &CqCommand) -> Result<Option<MiniCqeFormat>, Refusal> {
    if !input.get(CqCommand::COMPRESSION) {
        return Ok(None);
    }
    refuse_if(
        input.get(CqCommand::ENHANCED_COMPRESSION),
        "enhanced compression",
    )?;
    match input.get(CqCommand::MINI_CQE_FORMAT) {
        0 => Ok(Some(MiniCqeFormat::Hash)),
        1 => Ok(Some(MiniCqeFormat::Checksum)),
        3 => Ok(Some(MiniCqeFormat::ChecksumAndStride)),
        _ => Err(unimplemented("flow tags in mini-CQEs")),
    }
}

/// Applies a new queue's `ts_format`. It is kept with the CQ, from whose flags Linux derives it.
pub(super) fn choose_stamps(
    network: &mut Network,
    cq: CqNumber,
    format: u8,
) -> Result<(), CommandError> {
    const REAL_TIME: u8 = 2;
    if format == REAL_TIME {
        network.stamp_in_real_time(cq)
    } else {
        Ok(())
    }
}
