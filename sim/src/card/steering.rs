//! Receive steering: flow tables, and the interfaces and queue tables that they lead to.

use std::collections::BTreeMap;

use super::error::{CommandError, Result, require};
use super::flow_counter::FlowCount;
use super::frame::Headers;
use super::rss::FrameHash;
use super::table::Table;
use super::{
    CardId, Defect, Destination, FlowCounterId, FlowEntry, FlowGroupConfig, FlowGroupId,
    FlowTableId, FlowTableKind, HeaderMatch, Link, Network, QpNumber, RqtNumber, RssConfig,
    TirConfig, TirNumber, TirTarget, TisNumber, TransportDomain,
};

const UNLIMITED: u32 = u32::MAX;

struct FlowTable {
    kind: FlowTableKind,
    level: u8,
    log_size: u8,
    miss: Option<FlowTableId>,
    /// The last index of each group, by its first.
    groups: BTreeMap<u32, u32>,
    entries: BTreeMap<u32, FlowEntry>,
}

struct FlowGroup {
    table: FlowTableId,
    config: FlowGroupConfig,
}

/// One copy of a frame, and what its completion will say of the way there.
pub(super) struct Delivery {
    pub queue: QpNumber,
    pub flow_tag: u32,
    pub hash: FrameHash,
}

/// What the tables decide for a frame.
#[derive(Default)]
pub(super) struct Verdict {
    pub deliveries: Vec<Delivery>,
    pub counters: Vec<FlowCounterId>,
}

pub(super) struct Steering {
    domains: Table<TransportDomain, ()>,
    pub send_interfaces: Table<TisNumber, TransportDomain>,
    receive_interfaces: Table<TirNumber, TirConfig>,
    queue_tables: Table<RqtNumber, Vec<QpNumber>>,
    tables: Table<FlowTableId, FlowTable>,
    groups: Table<FlowGroupId, FlowGroup>,
    pub counters: Table<FlowCounterId, FlowCount>,
    roots: BTreeMap<(CardId, FlowTableKind), FlowTableId>,
}

fn bits(fields: HeaderMatch) -> [u128; 4] {
    zerocopy::transmute!(fields)
}

impl Steering {
    pub fn new() -> Self {
        Self {
            domains: Table::new("transport domain", 0x100),
            send_interfaces: Table::new("send interface", 0x200),
            receive_interfaces: Table::new("receive interface", 0x300),
            queue_tables: Table::new("receive queue table", 0x400),
            tables: Table::new("flow table", 0x500),
            groups: Table::new("flow group", 0x600),
            counters: Table::new("flow counter", 0x700),
            roots: BTreeMap::new(),
        }
    }

    fn count_entry_as_user(&mut self, entry: &FlowEntry, change: i32) {
        self.groups.count_user(entry.group, change);
        for &counter in &entry.counters {
            self.counters.count_user(counter, change);
        }
    }

    fn first_match<'a>(&self, table: &'a FlowTable, fields: HeaderMatch) -> Option<&'a FlowEntry> {
        let fields = bits(fields);
        table.entries.values().find(|entry| {
            let group = &self.groups[entry.group].config;
            let (mask, value) = (bits(group.mask), bits(entry.value));
            !group.foreign_criteria && (0..4).all(|i| (fields[i] ^ value[i]) & mask[i] == 0)
        })
    }
}

impl Network {
    /// Allocates a transport domain.
    pub fn alloc_transport_domain(&mut self, card: CardId) -> Result<TransportDomain> {
        self.cards.get(card)?;
        self.steering.domains.insert(card, UNLIMITED, ())
    }

    /// Frees a transport domain that no interface uses.
    pub fn dealloc_transport_domain(&mut self, domain: TransportDomain) -> Result<()> {
        self.steering.domains.remove(domain)
    }

    fn require_ethernet(&self, card: CardId) -> Result<()> {
        match self.profile(card)?.link {
            Link::Ethernet => Ok(()),
            Link::InfiniBand => Err(CommandError::Unsupported("Ethernet frames")),
        }
    }

    /// Creates a send interface. On InfiniBand, Linux makes one for a queue pair with a source number.
    pub fn create_tis(&mut self, card: CardId, domain: TransportDomain) -> Result<TisNumber> {
        self.steering.domains.on(card, domain)?;
        let tis = self
            .steering
            .send_interfaces
            .insert(card, UNLIMITED, domain)?;
        self.steering.domains.count_user(domain, 1);
        Ok(tis)
    }

    /// Destroys a send interface that no queue uses.
    pub fn destroy_tis(&mut self, tis: TisNumber) -> Result<()> {
        let domain = self.steering.send_interfaces.remove(tis)?;
        self.steering.domains.count_user(domain, -1);
        Ok(())
    }

    /// Creates a table of receive queues.
    pub fn create_rqt(&mut self, card: CardId, queues: Vec<QpNumber>) -> Result<RqtNumber> {
        self.require_ethernet(card)?;
        queues
            .iter()
            .try_for_each(|&queue| self.check_rq(card, queue))?;
        self.steering.queue_tables.insert(card, UNLIMITED, queues)
    }

    /// Replaces the queues of a table.
    pub fn modify_rqt(&mut self, rqt: RqtNumber, queues: Vec<QpNumber>) -> Result<()> {
        let card = self.steering.queue_tables.card(rqt)?;
        queues
            .iter()
            .try_for_each(|&queue| self.check_rq(card, queue))?;
        self.steering.queue_tables[rqt] = queues;
        Ok(())
    }

    /// Destroys a table of receive queues that no interface uses.
    pub fn destroy_rqt(&mut self, rqt: RqtNumber) -> Result<()> {
        self.steering.queue_tables.remove(rqt).map(drop)
    }

    /// Creates a receive interface.
    pub fn create_tir(&mut self, card: CardId, config: TirConfig) -> Result<TirNumber> {
        self.steering.domains.on(card, config.domain)?;
        match config.target {
            TirTarget::Direct(queue) => self.check_rq(card, queue)?,
            TirTarget::Indirect(rqt) => self.steering.queue_tables.on(card, rqt).map(drop)?,
        }
        let tir = self
            .steering
            .receive_interfaces
            .insert(card, UNLIMITED, config)?;
        self.count_tir_as_user(config, 1);
        Ok(tir)
    }

    fn count_tir_as_user(&mut self, config: TirConfig, change: i32) {
        self.steering.domains.count_user(config.domain, change);
        if let TirTarget::Indirect(rqt) = config.target {
            self.steering.queue_tables.count_user(rqt, change);
        }
    }

    /// Sets which frames of its own domain a receive interface takes.
    pub fn set_tir_loopback(
        &mut self,
        tir: TirNumber,
        unicast: bool,
        multicast: bool,
    ) -> Result<()> {
        let config = self.steering.receive_interfaces.get_mut(tir)?;
        (config.unicast_loopback, config.multicast_loopback) = (unicast, multicast);
        Ok(())
    }

    /// Sets how a receive interface hashes frames.
    pub fn set_tir_rss(&mut self, tir: TirNumber, rss: Option<RssConfig>) -> Result<()> {
        self.steering.receive_interfaces.get_mut(tir)?.rss = rss;
        Ok(())
    }

    /// Destroys a receive interface.
    pub fn destroy_tir(&mut self, tir: TirNumber) -> Result<()> {
        let config = self.steering.receive_interfaces.remove(tir)?;
        self.count_tir_as_user(config, -1);
        Ok(())
    }

    /// Checks that a table of `level` may pass frames to `next`. Rising levels rule out loops.
    fn check_next_table(&self, card: CardId, level: u8, next: Option<FlowTableId>) -> Result<()> {
        next.map_or(Ok(()), |next| {
            require(
                self.steering.tables.on(card, next)?.level > level,
                "the next table's level must be higher",
            )
        })
    }

    /// Creates a flow table. Unmatched frames go to `miss`, or are dropped.
    pub fn create_flow_table(
        &mut self,
        card: CardId,
        kind: FlowTableKind,
        level: u8,
        log_size: u8,
        miss: Option<FlowTableId>,
    ) -> Result<FlowTableId> {
        self.require_ethernet(card)?;
        require(log_size < 32, "flow table size")?;
        self.check_next_table(card, level, miss)?;
        let table = FlowTable {
            kind,
            level,
            log_size,
            miss,
            groups: BTreeMap::new(),
            entries: BTreeMap::new(),
        };
        self.steering.tables.insert(card, UNLIMITED, table)
    }

    /// Changes where unmatched frames go.
    pub fn set_flow_table_miss(
        &mut self,
        table: FlowTableId,
        miss: Option<FlowTableId>,
    ) -> Result<()> {
        self.check_next_table(
            self.steering.tables.card(table)?,
            self.steering.tables[table].level,
            miss,
        )?;
        self.steering.tables[table].miss = miss;
        Ok(())
    }

    /// Sets the table that frames meet first, among those of its kind.
    pub fn set_root_flow_table(&mut self, card: CardId, table: Option<FlowTableId>) -> Result<()> {
        match table {
            Some(table) => {
                let kind = self.steering.tables.on(card, table)?.kind;
                self.steering.roots.insert((card, kind), table)
            }
            None => self.steering.roots.remove(&(card, FlowTableKind::Receive)),
        };
        Ok(())
    }

    /// Destroys a flow table that has no groups.
    pub fn destroy_flow_table(&mut self, table: FlowTableId) -> Result<()> {
        self.steering.tables.remove(table)?;
        self.steering.roots.retain(|_, root| *root != table);
        Ok(())
    }

    /// Creates a flow group, whose indexes no other group of the table may have.
    pub fn create_flow_group(
        &mut self,
        table: FlowTableId,
        config: FlowGroupConfig,
    ) -> Result<FlowGroupId> {
        let Steering { tables, groups, .. } = &mut self.steering;
        let (card, first, last) = (
            tables.card(table)?,
            *config.indexes.start(),
            *config.indexes.end(),
        );
        require(
            first <= last && last < 1 << tables[table].log_size,
            "flow group indexes",
        )?;
        let before = tables[table].groups.range(..=last).next_back();
        require(
            before.is_none_or(|(_, &end)| end < first),
            "flow groups overlap",
        )?;
        let group = groups.insert(card, UNLIMITED, FlowGroup { table, config })?;
        tables[table].groups.insert(first, last);
        tables.count_user(table, 1);
        Ok(group)
    }

    /// Destroys a flow group that has no entries.
    pub fn destroy_flow_group(&mut self, group: FlowGroupId) -> Result<()> {
        let FlowGroup { table, config } = self.steering.groups.remove(group)?;
        self.steering.tables[table]
            .groups
            .remove(config.indexes.start());
        self.steering.tables.count_user(table, -1);
        Ok(())
    }

    /// Sets or replaces an entry.
    pub fn set_flow_entry(
        &mut self,
        table: FlowTableId,
        index: u32,
        entry: FlowEntry,
    ) -> Result<()> {
        let card = self.steering.tables.card(table)?;
        let group = self.steering.groups.get(entry.group)?;
        require(
            group.table == table && group.config.indexes.contains(&index),
            "flow index outside its group",
        )?;
        for destination in &entry.destinations {
            match *destination {
                Destination::Table(next) => {
                    self.check_next_table(card, self.steering.tables[table].level, Some(next))?
                }
                Destination::Tir(tir) => {
                    self.steering.receive_interfaces.on(card, tir).map(drop)?
                }
            }
        }
        for &counter in &entry.counters {
            self.steering.counters.on(card, counter)?;
        }
        self.steering.count_entry_as_user(&entry, 1);
        if let Some(replaced) = self.steering.tables[table].entries.insert(index, entry) {
            self.steering.count_entry_as_user(&replaced, -1);
        }
        Ok(())
    }

    /// Deletes an entry.
    pub fn delete_flow_entry(&mut self, table: FlowTableId, index: u32) -> Result<()> {
        let entry = self.steering.tables.get_mut(table)?.entries.remove(&index);
        let entry = entry.ok_or(CommandError::NoSuchObject("flow entry"))?;
        self.steering.count_entry_as_user(&entry, -1);
        Ok(())
    }

    /// Takes a frame through the tables. `sender` is the domain that it loops back from.
    pub(super) fn steer(
        &self,
        card: CardId,
        headers: &Headers,
        sender: Option<TransportDomain>,
    ) -> Verdict {
        let mut verdict = self.walk(card, FlowTableKind::Receive, headers, sender);
        // A frame that the card sends is not counted as received, unless it really loops back.
        if sender.is_some() && verdict.deliveries.is_empty() {
            verdict.counters.clear();
        }
        let sniffer = match sender {
            Some(_) => FlowTableKind::SniffSent,
            None => FlowTableKind::SniffReceived,
        };
        let copies = self.walk(card, sniffer, headers, None).deliveries;
        verdict.deliveries.extend(copies);
        verdict
    }

    fn walk(
        &self,
        card: CardId,
        kind: FlowTableKind,
        headers: &Headers,
        sender: Option<TransportDomain>,
    ) -> Verdict {
        let steering = &self.steering;
        let mut verdict = Verdict::default();
        // Each stop has the flow tag so far, and the level of the table before it.
        let mut stops: Vec<_> = steering
            .roots
            .get(&(card, kind))
            .map(|&root| (Destination::Table(root), 0, None))
            .into_iter()
            .collect();
        while let Some((destination, flow_tag, level)) = stops.pop() {
            match destination {
                Destination::Table(table) => {
                    // The table that an entry named may have gone, and another have its number.
                    let Some(table) = steering
                        .tables
                        .on(card, table)
                        .ok()
                        .filter(|table| Some(table.level) > level)
                    else {
                        continue;
                    };
                    let level = Some(table.level);
                    match steering
                        .first_match(table, headers.fields)
                        .filter(|_| !self.cards[card].has(Defect::IgnoreFlowRules))
                    {
                        Some(entry) => {
                            verdict.counters.extend(&entry.counters);
                            let flow_tag = if entry.flow_tag == 0 {
                                flow_tag
                            } else {
                                entry.flow_tag
                            };
                            stops.extend(
                                entry
                                    .destinations
                                    .iter()
                                    .map(|&next| (next, flow_tag, level)),
                            );
                        }
                        None => stops.extend(
                            table
                                .miss
                                .map(|next| (Destination::Table(next), flow_tag, level)),
                        ),
                    }
                }
                Destination::Tir(tir) => {
                    verdict
                        .deliveries
                        .extend(self.queue_behind(card, tir, headers, sender).map(
                            |(queue, hash)| Delivery {
                                queue,
                                flow_tag,
                                hash,
                            },
                        ))
                }
            }
        }
        verdict
    }

    fn queue_behind(
        &self,
        card: CardId,
        tir: TirNumber,
        headers: &Headers,
        sender: Option<TransportDomain>,
    ) -> Option<(QpNumber, FrameHash)> {
        let tir = self.steering.receive_interfaces.on(card, tir).ok()?;
        let loops_back = if headers.is_multicast() {
            tir.multicast_loopback
        } else {
            tir.unicast_loopback
        };
        if sender == Some(tir.domain) && !loops_back {
            return None;
        }
        let hash = tir.rss.map(|rss| rss.hash(headers)).unwrap_or_default();
        let queue = match tir.target {
            TirTarget::Direct(queue) => queue,
            TirTarget::Indirect(rqt) => {
                let queues = &self.steering.queue_tables[rqt];
                queues[(hash.value as usize).checked_rem(queues.len())?]
            }
        };
        Some((queue, hash))
    }
}
