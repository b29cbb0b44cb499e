//! Commands on flow tables, and on the receive interfaces to which they lead.

use zerocopy::transmute;

use crate::card::{
    self, CardId, FlowCount, FlowEntry, FlowGroupConfig, FlowTableId, FlowTableKind, HashedFields,
    Layer3, Layer4, Network, QpNumber, RssConfig, TirConfig, TirTarget,
};
use crate::pci::command::{Answer, Command, Outcome, Refusal, refuse_if, unimplemented};
use crate::pci::layout::Layout;
use crate::pci::layout::ethernet::{
    AllocFlowCounterIn, CreateFlowGroupIn, DeleteFlowEntryIn, Destination, DestroyFlowGroupIn,
    FlowCommand, FlowTableCommand, Match, QueryFlowCounterIn, QueryFlowCounterOut, RqTableCommand,
    RqTableEntry, SetFlowEntryIn, TirCommand,
};

pub fn create_tir(network: &mut Network, card: CardId, command: &Command) -> Outcome {
    let input: TirCommand = command.parse()?;
    let config = TirConfig {
        domain: input.get(TirCommand::TRANSPORT_DOMAIN).into(),
        target: if input.get(TirCommand::INDIRECT) {
            TirTarget::Indirect(input.get(TirCommand::RQ_TABLE).into())
        } else {
            TirTarget::Direct(input.get(TirCommand::RQ).into())
        },
        rss: rss(&input),
        unicast_loopback: input.get(TirCommand::UNICAST_LOOPBACK),
        multicast_loopback: input.get(TirCommand::MULTICAST_LOOPBACK),
    };
    Answer::created(network.create_tir(card, config)?)
}

/// No source describes the card's other function, an XOR, so under that nothing is hashed.
fn rss(input: &TirCommand) -> Option<RssConfig> {
    const TOEPLITZ: u8 = 2;
    let (ipv6, udp) = (
        input.get(TirCommand::HASHES_IPV6),
        input.get(TirCommand::HASHES_UDP),
    );
    (input.get(TirCommand::HASH_FUNCTION) == TOEPLITZ).then(|| RssConfig {
        key: input.get(TirCommand::KEY),
        fields: HashedFields::from_bits_truncate(input.get(TirCommand::HASHED_FIELDS)),
        version: if ipv6 { Layer3::Ipv6 } else { Layer3::Ipv4 },
        transport: if udp { Layer4::Udp } else { Layer4::Tcp },
        symmetric: input.get(TirCommand::SYMMETRIC),
    })
}

pub fn modify_tir(network: &mut Network, command: &Command) -> Outcome {
    let input: TirCommand = command.parse()?;
    if input.get(TirCommand::SET_HASH) {
        network.set_tir_rss(command.number(), rss(&input))?;
    }
    if input.get(TirCommand::SET_LOOPBACK) {
        let (unicast, multicast) = (
            input.get(TirCommand::UNICAST_LOOPBACK),
            input.get(TirCommand::MULTICAST_LOOPBACK),
        );
        network.set_tir_loopback(command.number(), unicast, multicast)?;
    }
    Answer::done()
}

pub fn table_queues(command: &Command) -> Result<Vec<QpNumber>, Refusal> {
    let size = command.parse::<RqTableCommand>()?.get(RqTableCommand::SIZE);
    let entries = command
        .list::<RqTableCommand, RqTableEntry>()
        .take(size.into());
    Ok(entries
        .map(|entry| entry.get(RqTableEntry::RQ).into())
        .collect())
}

fn table_kind(command: &Command) -> Result<FlowTableKind, Refusal> {
    match command.parse::<FlowCommand>()?.get(FlowCommand::TABLE_TYPE) {
        0 => Ok(FlowTableKind::Receive),
        5 => Ok(FlowTableKind::SniffReceived),
        6 => Ok(FlowTableKind::SniffSent),
        other => Err(unimplemented(format_args!("flow tables of type {other}"))),
    }
}

/// The flow table that a command names.
pub fn table(command: &Command) -> Result<FlowTableId, Refusal> {
    table_kind(command)?;
    Ok(command
        .parse::<FlowCommand>()?
        .get(FlowCommand::TABLE)
        .into())
}

fn miss_table(input: &FlowTableCommand) -> Option<FlowTableId> {
    input
        .get(FlowTableCommand::HAS_MISS_TABLE)
        .then(|| input.get(FlowTableCommand::MISS_TABLE).into())
}

pub fn create_table(network: &mut Network, card: CardId, command: &Command) -> Outcome {
    let kind = table_kind(command)?;
    let input: FlowTableCommand = command.parse()?;
    let (level, log_size) = (
        input.get(FlowTableCommand::LEVEL),
        input.get(FlowTableCommand::LOG_SIZE),
    );
    Answer::created(network.create_flow_table(card, kind, level, log_size, miss_table(&input))?)
}

pub fn modify_table(network: &mut Network, command: &Command) -> Outcome {
    Answer::after(network.set_flow_table_miss(table(command)?, miss_table(&command.parse()?)))
}

pub fn create_group(network: &mut Network, command: &Command) -> Outcome {
    let input: CreateFlowGroupIn = command.parse()?;
    let mask = input.get(CreateFlowGroupIn::MASK);
    let config = FlowGroupConfig {
        indexes: input.get(CreateFlowGroupIn::FIRST_INDEX)
            ..=input.get(CreateFlowGroupIn::LAST_INDEX),
        mask: transmute!(mask.get(Match::OUTER)),
        foreign_criteria: mask.get(Match::OTHER).iter().any(|byte| *byte != 0),
    };
    Answer::created(network.create_flow_group(table(command)?, config)?)
}

pub fn destroy_group(network: &mut Network, command: &Command) -> Outcome {
    let group = command
        .parse::<DestroyFlowGroupIn>()?
        .get(DestroyFlowGroupIn::GROUP);
    Answer::after(network.destroy_flow_group(group.into()))
}

pub fn set_entry(network: &mut Network, command: &Command) -> Outcome {
    const DROP: u16 = 2;
    const FORWARD: u16 = 4;
    const COUNT: u16 = 8;
    let input: SetFlowEntryIn = command.parse()?;
    let count = match input.get(SetFlowEntryIn::ACTION) & !COUNT {
        DROP => 0,
        FORWARD => input.get(SetFlowEntryIn::DESTINATIONS),
        other => return Err(unimplemented(format_args!("flow actions {other:#x}"))),
    };
    let destinations = command
        .list::<SetFlowEntryIn, Destination>()
        .take(count as usize);
    let counters = command
        .list::<SetFlowEntryIn, Destination>()
        .skip(input.get(SetFlowEntryIn::DESTINATIONS) as usize)
        .take(input.get(SetFlowEntryIn::COUNTERS) as usize)
        .map(|counter| counter.get(Destination::NUMBER).into());
    let entry = FlowEntry {
        counters: counters.collect(),
        group: input.get(SetFlowEntryIn::GROUP).into(),
        value: transmute!(input.get(SetFlowEntryIn::VALUE).get(Match::OUTER)),
        flow_tag: input.get(SetFlowEntryIn::TAG),
        destinations: destinations.map(destination).collect::<Result<_, _>>()?,
    };
    Answer::after(network.set_flow_entry(table(command)?, input.get(SetFlowEntryIn::INDEX), entry))
}

pub fn delete_entry(network: &mut Network, command: &Command) -> Outcome {
    let index = command
        .parse::<DeleteFlowEntryIn>()?
        .get(DeleteFlowEntryIn::INDEX);
    Answer::after(network.delete_flow_entry(table(command)?, index))
}

fn destination(given: Destination) -> Result<card::Destination, Refusal> {
    const TABLE: u8 = 1;
    const TIR: u8 = 2;
    let number = given.get(Destination::NUMBER);
    match given.get(Destination::TYPE) {
        TABLE => Ok(card::Destination::Table(number.into())),
        TIR => Ok(card::Destination::Tir(number.into())),
        other => Err(unimplemented(format_args!(
            "flow destinations of type {other}"
        ))),
    }
}

pub fn allocate_counter(network: &mut Network, card: CardId, command: &Command) -> Outcome {
    let input: AllocFlowCounterIn = command.parse()?;
    refuse_if(
        input.get(AllocFlowCounterIn::BULK) != 0,
        "flow counters in bulk",
    )?;
    Answer::created(network.alloc_flow_counter(card)?)
}

pub fn query_counter(network: &mut Network, command: &Command) -> Outcome {
    let input: QueryFlowCounterIn = command.parse()?;
    refuse_if(
        input.get(QueryFlowCounterIn::BULK) != 0,
        "flow counters in bulk",
    )?;
    let count = network.flow_count(input.get(QueryFlowCounterIn::COUNTER).into())?;
    let output = QueryFlowCounterOut::zeroed()
        .with(QueryFlowCounterOut::FRAMES, count.frames)
        .with(QueryFlowCounterOut::BYTES, count.bytes);
    if input.get(QueryFlowCounterIn::CLEAR) {
        *count = FlowCount::default();
    }
    Answer::of(&output)
}
