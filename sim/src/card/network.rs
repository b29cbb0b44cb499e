//! The cards, their clock, and the order in which they work.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use super::compression::Compression;
use super::cq::Cq;
use super::cqe::Garbage;
use super::doorbell::Uar;
use super::error::{CommandError, Result};
use super::inject::Faults;
use super::memory::{Dma, Unpinned};
use super::mkey::Key;
use super::qp::Qp;
use super::srq::Srq;
use super::steering::Steering;
use super::table::Table;
use super::wire::Wire;
use super::{
    CardId, CounterSet, CqNumber, Defect, Doorbells, Event, EventKind, Gid, GidEntry, Memory,
    PdNumber, Port, Profile, QpNumber, Rule, SrqNumber, UarPage, Violation, XrcdNumber,
};

/// A driver that breaks a rule once tends to break it for ever, so later violations are dropped.
const MAX_VIOLATIONS: usize = 1024;

/// Posting a receive rings no doorbell, so failed queues are looked at this often when idle...
const FLUSH_INTERVAL: Duration = Duration::from_millis(2);
/// ...and after this many steps when busy.
const FLUSH_STEPS: u32 = 4096;

/// What belongs to one card rather than to an object.
pub(super) struct Card {
    pub profile: Profile,
    pub dma: Dma,
    pub doorbells: Doorbells,
    pub port: Port,
    /// How far the real-time clock is ahead of the network's time, in nanoseconds.
    pub real_time_offset: i64,
    pub gids: Vec<Option<GidEntry>>,
    pub uars: BTreeMap<UarPage, Uar>,
    pub gsi: Option<QpNumber>,
    pub multicast: BTreeSet<(Gid, QpNumber)>,
    pub captured: Option<VecDeque<(Duration, Vec<u8>)>>,
    pub faults: Faults,
}

impl Card {
    pub fn has(&self, defect: Defect) -> bool {
        !self.profile.defects.is_empty() && self.profile.defects.contains(&defect)
    }
}

pub(super) struct Cards(pub Vec<Card>);

impl Cards {
    pub fn get(&self, card: CardId) -> Result<&Card> {
        self.0
            .get(card.0 as usize)
            .ok_or(CommandError::NoSuchObject("card"))
    }

    pub fn get_mut(&mut self, card: CardId) -> Result<&mut Card> {
        self.0
            .get_mut(card.0 as usize)
            .ok_or(CommandError::NoSuchObject("card"))
    }

    pub fn ids(&self) -> impl Iterator<Item = CardId> + use<> {
        (0..self.0.len() as u32).map(CardId)
    }
}

impl Index<CardId> for Cards {
    type Output = Card;

    fn index(&self, card: CardId) -> &Card {
        &self.0.as_slice()[card.0 as usize]
    }
}

impl IndexMut<CardId> for Cards {
    fn index_mut(&mut self, card: CardId) -> &mut Card {
        &mut self.0.as_mut_slice()[card.0 as usize]
    }
}

/// Something that has work to do now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Task {
    Queue(QpNumber),
    /// A tag list with completions that it has put off.
    Tags(SrqNumber),
    /// Traffic that was delayed, and is due.
    Wire,
}

/// Several cards and the fabric between them.
pub struct Network {
    pub(super) cards: Cards,
    pub(super) pds: Table<PdNumber, ()>,
    pub(super) xrcds: Table<XrcdNumber, ()>,
    pub(super) keys: Table<u32, Key>,
    pub(super) cqs: Table<CqNumber, Cq>,
    pub(super) srqs: Table<SrqNumber, Srq>,
    pub(super) qps: Table<QpNumber, Qp>,
    pub(super) counters: Table<CounterSet, u32>,
    pub(super) steering: Steering,
    pub(super) wire: Wire,
    pub(super) compression: Compression,
    pub(super) ready: Vec<Task>,
    pub(super) timers: BTreeSet<(Duration, QpNumber)>,
    /// When moderation must let each completion queue's event go.
    pub(super) held_events: BTreeSet<(Duration, CqNumber)>,
    /// Failed queues that must flush receives posted from now on.
    pub(super) flushing: BTreeSet<QpNumber>,
    /// How many DC connections have been opened.
    pub(super) dc_connections: u64,
    pub(super) rng: fastrand::Rng,
    pub(super) garbage: Garbage,
    now: Duration,
    steps_since_flush: u32,
    events: VecDeque<Event>,
    violations: Vec<Violation>,
}

const _: () = {
    const fn assert_send<T: Send>() {}
    assert_send::<Network>();
};

impl Network {
    /// An empty network. The seed decides the order of work and the garbage in completions.
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            cards: Cards(Vec::new()),
            // Numbers start far apart and fill all three bytes, so that mixing or cutting them shows.
            pds: Table::new("protection domain", 0x11),
            xrcds: Table::new("XRC domain", 0x31),
            keys: Table::new("memory key", 0xa1a2),
            cqs: Table::new("completion queue", 0x03_d4e5),
            srqs: Table::new("shared receive queue", 0x51_5253),
            qps: Table::new("queue pair", 0x0a_1b2c),
            counters: Table::new("counter set", 1),
            steering: Steering::new(),
            wire: Wire::default(),
            compression: Compression::default(),
            ready: Vec::new(),
            timers: BTreeSet::new(),
            held_events: BTreeSet::new(),
            flushing: BTreeSet::new(),
            dc_connections: 0,
            garbage: Garbage::new(&mut rng),
            rng,
            now: Duration::ZERO,
            steps_since_flush: 0,
            events: VecDeque::new(),
            violations: Vec::new(),
        }
    }

    /// Adds a card with one port, cabled to every other card of its link type.
    pub fn add_card(
        &mut self,
        profile: Profile,
        memory: Arc<dyn Memory>,
        doorbells: Doorbells,
    ) -> CardId {
        let id = CardId(self.cards.0.len() as u32);
        let port = Port::new(id, profile.link);
        self.cards.0.push(Card {
            gids: port.initial_gids(&profile),
            profile,
            dma: Dma(memory),
            doorbells,
            port,
            real_time_offset: 0,
            uars: BTreeMap::new(),
            gsi: None,
            multicast: BTreeSet::new(),
            captured: None,
            faults: Faults::default(),
        });
        self.reroute();
        id
    }

    /// The card's profile.
    pub fn profile(&self, card: CardId) -> Result<&Profile> {
        Ok(&self.cards.get(card)?.profile)
    }

    /// Lets the numbers of destroyed QPs and SRQs rest before they are given out again, as Linux
    /// needs. Its connection manager rejects a QP number that it saw moments ago as stale, and
    /// `mlx5_ib` erases an SRQ's number from its table only after the card has freed it.
    #[cfg(feature = "pci")]
    pub fn rest_numbers(&mut self) {
        (self.qps.rest, self.srqs.rest) = (Some(4096), Some(256));
    }

    /// Chooses the number of the next queue pair or Ethernet queue. While others exist, it must be
    /// free and a little above the lowest of theirs.
    pub fn set_next_qp_number(&mut self, number: QpNumber) -> Result<()> {
        self.qps.set_next(number)
    }

    /// Chooses the number of the next completion queue, under the same conditions.
    pub fn set_next_cq_number(&mut self, number: CqNumber) -> Result<()> {
        self.cqs.set_next(number)
    }

    /// Allocates a protection domain.
    pub fn alloc_pd(&mut self, card: CardId) -> Result<PdNumber> {
        let limit = self.profile(card)?.limits.protection_domains;
        self.pds.insert(card, limit, ())
    }

    /// Frees a protection domain that no queue uses.
    pub fn dealloc_pd(&mut self, pd: PdNumber) -> Result<()> {
        self.pds.remove(pd)
    }

    /// Allocates an XRC domain.
    pub fn alloc_xrcd(&mut self, card: CardId) -> Result<XrcdNumber> {
        self.cards.get(card)?;
        self.xrcds.insert(card, u32::MAX, ())
    }

    /// Frees an XRC domain that no queue uses.
    pub fn dealloc_xrcd(&mut self, domain: XrcdNumber) -> Result<()> {
        self.xrcds.remove(domain)
    }

    /// Allocates queue counters.
    pub fn alloc_counters(&mut self, card: CardId) -> Result<CounterSet> {
        self.cards.get(card)?;
        self.counters.insert(card, u32::from(u8::MAX), 0)
    }

    /// How many arrivals found no buffer, modulo 2^32.
    pub fn out_of_buffer(&self, counters: CounterSet) -> Result<u32> {
        self.counters.get(counters).copied()
    }

    /// Frees queue counters.
    pub fn dealloc_counters(&mut self, counters: CounterSet) -> Result<()> {
        self.counters.remove(counters).map(drop)
    }

    /// Does one small piece of work and says whether there was any.
    pub fn step(&mut self) -> bool {
        self.steps_since_flush += 1;
        if self.ready.is_empty() || self.steps_since_flush >= FLUSH_STEPS {
            self.steps_since_flush = 0;
            self.find_receives_to_flush();
            if self.write_sessions() {
                return true;
            }
        }
        let choice = match self.ready.len() {
            0 => return false,
            1 => 0,
            count => self.rng.usize(..count),
        };
        match self.ready.swap_remove(choice) {
            Task::Queue(qp) => self.run_queue(qp),
            Task::Tags(srq) => self.run_tags(srq),
            Task::Wire => self.run_wire(),
        }
        true
    }

    /// Steps until nothing is left but timers, and says whether there was any work.
    pub fn run_until_idle(&mut self) -> bool {
        let worked = self.step();
        while worked && self.step() {}
        worked
    }

    /// Moves the clock forward, never back. Its origin is the face's choice.
    pub fn set_time(&mut self, now: Duration) {
        self.now = self.now.max(now);
        self.raise_held_events();
        while let Some(&(due, qp)) = self.timers.first()
            && due <= self.now
        {
            self.cancel_timer(qp);
            self.qps[qp].progress.requester.timer_expired = true;
            self.schedule(qp);
        }
        self.schedule_wire();
    }

    /// The time last set.
    pub fn time(&self) -> Duration {
        self.now
    }

    /// When there will be work even without a doorbell.
    ///
    /// A failed queue flushes receives that are posted later, and nothing announces those. A face
    /// that polls finds them by stepping; one that traps doorbells is given a deadline to look again.
    pub fn next_deadline(&self) -> Option<Duration> {
        if !self.ready.is_empty() || !self.compression.is_idle() {
            return Some(self.now);
        }
        let trapped =
            |&qp: &QpNumber| self.cards[self.qps[qp].card].doorbells == Doorbells::Trapped;
        let flush = self
            .flushing
            .iter()
            .any(trapped)
            .then(|| self.now.saturating_add(FLUSH_INTERVAL));
        let timer = self
            .timers
            .first()
            .map(|&(due, _)| due)
            .filter(|&due| due != Duration::MAX);
        let event = self.held_events.first().map(|&(due, _)| due);
        let arrival = self.wire.next_arrival();
        [flush, timer, event, arrival].into_iter().flatten().min()
    }

    /// Whether the next deadline is that of a sender whose receiver was not ready. Only those can go on for ever.
    pub fn retries_next(&self) -> bool {
        self.timers.first().is_some_and(|&(due, qp)| {
            self.qps[qp].progress.requester.paused && self.next_deadline() == Some(due)
        })
    }

    /// The oldest event.
    pub fn take_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The violations since the last call, or the first 1,024 of them.
    pub fn take_violations(&mut self) -> Vec<Violation> {
        std::mem::take(&mut self.violations)
    }

    pub(super) fn schedule(&mut self, number: QpNumber) {
        let qp = &mut self.qps[number];
        if !qp.scheduled {
            qp.scheduled = true;
            self.ready.push(Task::Queue(number));
        }
    }

    /// Sets the one timer of a requester, which waits for an answer or for its receiver to be ready.
    pub(super) fn start_timer(&mut self, qp: QpNumber, delay: Duration) {
        self.cancel_timer(qp);
        let due = self.now.saturating_add(delay);
        self.qps[qp].timer = Some(due);
        self.timers.insert((due, qp));
    }

    pub(super) fn cancel_timer(&mut self, qp: QpNumber) {
        if let Some(due) = self.qps[qp].timer.take() {
            self.timers.remove(&(due, qp));
        }
    }

    pub(super) fn raise(&mut self, card: CardId, kind: EventKind) {
        if !self.cards[card].faults.removed {
            self.events.push_back(Event { card, kind });
        }
    }

    pub(super) fn violate(&mut self, card: CardId, rule: Rule, detail: String) {
        if self.violations.len() < MAX_VIOLATIONS {
            let violation = Violation { card, rule, detail };
            tracing::warn!(%violation, "software broke a rule of the card");
            self.violations.push(violation);
        }
    }

    /// Passes on the result of a memory access, and records its failure.
    pub(super) fn pinned<T>(
        &mut self,
        card: CardId,
        what: &str,
        access: std::result::Result<T, Unpinned>,
    ) -> Option<T> {
        match access {
            Ok(value) => Some(value),
            Err(Unpinned(address)) => {
                self.violate(
                    card,
                    Rule::UnpinnedMemory,
                    format!("{what} at {address:#x}"),
                );
                None
            }
        }
    }
}
