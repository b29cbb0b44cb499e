//! Flow steering: a chain of tables, one for each priority.

use std::collections::{BTreeMap, BTreeSet};

use super::abi::{CreateFlow, FlowHandle};
use super::flow_spec::Pattern;
use super::object::{Body, Kind, Resource};
use super::qp_request::QpType;
use super::write::Call;
use super::{Session, counters};
use crate::card::{
    CardId, Destination, FlowCounterId, FlowEntry, FlowGroupConfig, FlowGroupId, FlowTableId,
    FlowTableKind, Network, TirNumber,
};
use crate::embedded::caller::cleared_from;
use crate::embedded::errno::*;
use crate::embedded::numbers::Table;

const NORMAL: u32 = 0;
const ALL_LEFTOVERS: u32 = 1;
const MULTICAST_LEFTOVERS: u32 = 2;
const SNIFFER: u32 = 3;

const DONT_TRAP: u32 = 2;
const EGRESS: u32 = 4;

const LAST_PRIORITY: u16 = 15;
/// Each priority has two tables: first one whose rules let the frame go on, then one whose rules
/// keep it. These two come last.
const MULTICAST_LEVEL: usize = 32;
const LEFTOVERS_LEVEL: usize = 33;
/// The tables that copy frames stand apart from that chain.
const SNIFFER_LEVELS: [(usize, FlowTableKind); 2] = [
    (34, FlowTableKind::SniffReceived),
    (35, FlowTableKind::SniffSent),
];
const LOG_TABLE_SIZE: u8 = 16;

const MAX_SPECS: u8 = 10;
const LARGEST_SPEC: usize = 88;

/// What one rule does with a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Actions {
    tir: Option<TirNumber>,
    counter: Option<FlowCounterId>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct RuleId {
    level: usize,
    index: u32,
    actions: Actions,
}

/// The rules of one priority that have the same pattern. Each gets its own copy of a frame.
#[derive(Debug)]
struct Entry {
    pattern: Pattern,
    group: FlowGroupId,
    rules: Vec<Actions>,
    /// Linux turns counting off for the whole entry when any counter leaves it, and on again with
    /// the next counted rule (`del_sw_hw_rule` and `add_rule_fg` in `fs_core.c`).
    counts: bool,
}

impl Entry {
    fn names_counter_of(&self, actions: Actions) -> bool {
        (self.rules.iter()).any(|rule| rule.counter == actions.counter)
    }
}

#[derive(Debug)]
struct Level {
    table: FlowTableId,
    entries: Table<Entry>,
    by_match: BTreeMap<MatchKey, u32>,
}

impl Level {
    fn new(table: FlowTableId) -> Self {
        Self {
            table,
            entries: Table::default(),
            by_match: BTreeMap::new(),
        }
    }
}

/// The bits of a pattern's mask and value.
type MatchKey = [[u128; 4]; 2];

fn match_key(pattern: &Pattern) -> MatchKey {
    zerocopy::transmute!([pattern.mask, pattern.value])
}

#[derive(Debug, Default)]
pub(super) struct Steering {
    levels: Vec<Level>,
}

impl Steering {
    fn build(&mut self, network: &mut Network, card: CardId) -> Result {
        let mut levels: Vec<Level> = Vec::new();
        for level in (0..=LEFTOVERS_LEVEL).rev() {
            let table = network.create_flow_table(
                card,
                FlowTableKind::Receive,
                level as u8,
                LOG_TABLE_SIZE,
                levels.last().map(|next| next.table),
            )?;
            levels.push(Level::new(table));
        }
        network.set_root_flow_table(card, levels.last().map(|first| first.table))?;
        levels.reverse();
        for (_, kind) in SNIFFER_LEVELS {
            let table = network.create_flow_table(card, kind, 0, 0, None)?;
            network.set_root_flow_table(card, Some(table))?;
            levels.push(Level::new(table));
        }
        self.levels = levels;
        Ok(())
    }

    fn add(
        &mut self,
        network: &mut Network,
        card: CardId,
        level: usize,
        pattern: Pattern,
        actions: Actions,
    ) -> Result<RuleId> {
        if self.levels.is_empty() {
            self.build(network, card)?;
        }
        let Level {
            table,
            entries,
            by_match,
        } = &mut self.levels[level];
        let index = match by_match.get(&match_key(&pattern)) {
            Some(&index) => {
                let entry = &entries[index];
                // A rule with no tag shares the entry's.
                let tag_fits =
                    (pattern.tag).is_none_or(|tag| tag == entry.pattern.tag.unwrap_or(0));
                require(tag_fits && entry.pattern.drop == pattern.drop, EEXIST)?;
                index
            }
            None => {
                let index = entries.next_number();
                require(index < 1 << LOG_TABLE_SIZE, ENOSPC)?;
                let config = FlowGroupConfig {
                    indexes: index..=index,
                    mask: pattern.mask,
                    foreign_criteria: false,
                };
                let group = network.create_flow_group(*table, config)?;
                by_match.insert(match_key(&pattern), index);
                entries.insert(Entry {
                    pattern,
                    group,
                    rules: Vec::new(),
                    counts: false,
                })
            }
        };
        let entry = &mut entries[index];
        entry.counts |= actions.counter.is_some() && !entry.names_counter_of(actions);
        entry.rules.push(actions);
        self.program(network, level, index)?;
        Ok(RuleId {
            level,
            index,
            actions,
        })
    }

    pub fn remove(
        &mut self,
        network: &mut Network,
        RuleId {
            level,
            index,
            actions,
        }: RuleId,
    ) -> Result {
        let Level {
            table,
            entries,
            by_match,
        } = &mut self.levels[level];
        let entry = &mut entries[index];
        let place = entry.rules.iter().position(|&rule| rule == actions);
        entry.rules.remove(place.ok_or(EINVAL)?);
        entry.counts &= actions.counter.is_none() || entry.names_counter_of(actions);
        if !entry.rules.is_empty() {
            return self.program(network, level, index);
        }
        network.delete_flow_entry(*table, index)?;
        network.destroy_flow_group(entry.group)?;
        by_match.remove(&match_key(&entry.pattern));
        entries.remove(index);
        Ok(())
    }

    fn program(&self, network: &mut Network, level: usize, index: u32) -> Result {
        let Entry {
            pattern,
            group,
            rules,
            counts,
        } = &self.levels[level].entries[index];
        let tirs: BTreeSet<_> = rules.iter().filter_map(|rule| rule.tir).collect();
        let counters: BTreeSet<_> = rules.iter().filter_map(|rule| rule.counter).collect();
        let goes_on = level < MULTICAST_LEVEL && level.is_multiple_of(2);
        let onward = goes_on.then(|| Destination::Table(self.levels[level + 1].table));
        let destinations = tirs
            .into_iter()
            .map(Destination::Tir)
            .chain(onward)
            .collect();
        let entry = FlowEntry {
            group: *group,
            value: pattern.value,
            flow_tag: pattern.tag.unwrap_or(0),
            destinations,
            counters: counters.into_iter().filter(|_| *counts).collect(),
        };
        Ok(network.set_flow_entry(self.levels[level].table, index, entry)?)
    }
}

pub(super) fn create(session: &mut Session<'_>, call: &Call) -> Result {
    require(call.core.input.len() >= size_of::<CreateFlow>(), ENOSPC)?;
    let command: CreateFlow = session.decode(&call.core);
    require(command.comp_mask == 0, EINVAL)?;
    require(session.device.net_raw, EPERM)?;
    let (dont_trap, size) = (command.flags & DONT_TRAP != 0, usize::from(command.size));
    let leftovers = matches!(command.kind, ALL_LEFTOVERS | MULTICAST_LEFTOVERS);
    require(
        command.flags < 8 && !(dont_trap && leftovers) && command.reserved == [0; 2],
        EINVAL,
    )?;
    require(
        command.spec_count <= MAX_SPECS && size <= usize::from(command.spec_count) * LARGEST_SPEC,
        EINVAL,
    )?;
    let (specs, rest) = call.core.input[size_of::<CreateFlow>()..]
        .split_at_checked(size)
        .ok_or(ENOSPC)?;
    require(cleared_from(rest, 0), EOPNOTSUPP)?;
    let handle = session.new_handle()?;
    require(command.port == 1, EINVAL)?;
    let tir = match session.parent(command.qp, Kind::Qp)? {
        Body::RssQp(tir) => Some(tir),
        _ => {
            let (_, qp) = session.find_qp(command.qp)?;
            require(matches!(qp.kind, QpType::Ud | QpType::RawPacket), EINVAL)?;
            qp.ethernet.and_then(|queues| queues.tir)
        }
    };
    let mut pattern = Pattern::parse(specs, command.spec_count)?;
    session.notes.add(&pattern);

    let counter = pattern
        .counters
        .map(|handle| session.parent_counters(handle))
        .transpose()?;
    let described = counters::described(&call.driver)?;
    require(command.priority <= LAST_PRIORITY, ENOMEM)?;
    require(
        command.flags & !(DONT_TRAP | EGRESS) == 0 && !(leftovers && command.flags & EGRESS != 0),
        EINVAL,
    )?;
    let allowed_flags = if command.kind == NORMAL { DONT_TRAP } else { 0 };
    require(
        session.device.identity.ethernet
            && command.kind <= SNIFFER
            && command.flags & !allowed_flags == 0,
        EOPNOTSUPP,
    )?;
    let levels = match command.kind {
        NORMAL if pattern.multicast_only && !dont_trap => vec![MULTICAST_LEVEL],
        NORMAL => vec![2 * usize::from(command.priority) + usize::from(!dont_trap)],
        SNIFFER => {
            pattern = Pattern::default();
            SNIFFER_LEVELS.map(|(level, _)| level).to_vec()
        }
        _ => {
            pattern = Pattern::default();
            let multicast_bit = u8::from(command.kind == MULTICAST_LEFTOVERS);
            (
                pattern.mask.destination_mac[0],
                pattern.value.destination_mac[0],
            ) = (multicast_bit, multicast_bit);
            vec![LEFTOVERS_LEVEL]
        }
    };
    let tir = if pattern.drop {
        None
    } else {
        Some(tir.ok_or(EINVAL)?)
    };
    // The kernel builds the other kinds of rule afresh, without the caller's specifications.
    let counter = counter.filter(|_| command.kind == NORMAL);
    if let Some(counter) = counter {
        session.bind_counter(counter, described, &call.driver)?;
    }
    for level in levels {
        let rule = session.device.steering.add(
            session.network,
            session.device.card,
            level,
            pattern,
            Actions { tir, counter },
        )?;
        session.acquired.push(Resource::Rule(rule));
    }
    session.created = Some(Body::Flow);
    call.core.fill(&FlowHandle {
        comp_mask: 0,
        handle,
    })
}

pub(super) fn destroy(session: &mut Session<'_>, call: &Call) -> Result {
    let FlowHandle { comp_mask, handle } = session.request(call)?;
    require(comp_mask == 0, EINVAL)?;
    session.destroy(handle, Kind::Flow).map(drop)
}
