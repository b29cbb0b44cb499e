//! What has to hold on every path through a function. Each rule is a small state machine.

use std::collections::{BTreeSet, HashSet};
use std::hash::Hash;

use anyhow::{Result, anyhow, bail, ensure};

use super::listing::{Access, Architecture, Barrier, Effect, Function};

/// The next state, or what is wrong.
type Step<S> = Result<S, &'static str>;

/// Runs `step` along every path, and gives the instructions that any path reached.
fn walk<'a, S: Copy + Eq + Hash>(
    function: &Function<'a>,
    start: S,
    mut step: impl FnMut(S, Effect<'a>) -> Step<S>,
) -> Result<HashSet<usize>> {
    let indices = function.index_by_address();
    let (mut seen, mut waiting) = (HashSet::new(), vec![(0, start)]);
    while let Some((index, state)) = waiting.pop() {
        let Some(instruction) = function.instructions.get(index) else {
            continue;
        };
        if !seen.insert((index, state)) {
            continue;
        }
        let effect = match instruction.effect {
            Effect::Jump(to) if !indices.contains_key(&to) => Effect::Leave,
            effect => effect,
        };
        let next = step(state, effect).map_err(|fault| {
            let (name, address, text) = (function.name, instruction.address, instruction.text);
            anyhow!("{name}, at {address:x} `{text}`: {fault}")
        })?;
        if let Effect::Jump(to) | Effect::Branch(to) = effect {
            waiting.extend(indices.get(&to).map(|&index| (index, next)));
        }
        if !matches!(effect, Effect::Jump(_) | Effect::Leave | Effect::Trap) {
            waiting.push((index + 1, next));
        }
    }
    Ok(seen.into_iter().map(|(index, _)| index).collect())
}

/// How far a path has got towards publishing a doorbell record.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Record {
    Untouched,
    Stored,
    /// Behind the barrier, with or without stores that have yet to be published.
    Fenced {
        has_stored: bool,
    },
    Published,
}

impl Record {
    /// A record is 32 bits, released after `barrier`. On x86-64 that barrier has no instruction.
    fn after(self, effect: Effect, architecture: Architecture, barrier: Option<Barrier>) -> Self {
        let barrier = barrier.filter(|_| architecture == Architecture::Aarch64);
        match effect {
            Effect::Barrier(found) if Some(found) == barrier => Self::Fenced {
                has_stored: matches!(self, Self::Stored | Self::Fenced { has_stored: true }),
            },
            Effect::Store(Access {
                bytes: 4,
                is_ordered,
                ..
            }) if barrier.is_none() || matches!(self, Self::Fenced { .. }) && is_ordered => {
                Self::Published
            }
            Effect::Store(_) => Self::Stored,
            _ => self,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doorbell {
    Plain,
    Burst,
}

/// Checks record, barrier, register, barrier, and gives the kinds of doorbell that it found.
///
/// An arm's record follows no WQE, so `before_record` is `None` for one.
pub fn doorbells(
    function: &Function,
    architecture: Architecture,
    before_record: Option<Barrier>,
) -> Result<BTreeSet<Doorbell>> {
    #[derive(Clone, Copy, PartialEq, Eq, Hash)]
    enum State<'a> {
        Before(Record),
        Opened,
        Plain,
        /// The last store of a burst, and how many of its block's four have been made.
        Burst(Access<'a>, u8),
    }
    use State::{Before, Burst, Opened, Plain};
    const FENCE: Effect = Effect::Barrier(Barrier::Doorbell);

    let mut kinds = BTreeSet::new();
    let reached = walk(function, Before(Record::Untouched), |state, effect| {
        Ok(match (state, effect) {
            (Before(Record::Published), FENCE) => Opened,
            (Before(_), FENCE) => Err("the last store was not a record behind its barrier")?,
            (Before(record), _) => Before(record.after(effect, architecture, before_record)),
            (Opened, Effect::Store(store)) if store.bytes == 8 => Plain,
            (Opened | Burst(_, 4), Effect::Store(store)) if store.bytes == 16 => Burst(store, 1),
            (Burst(last, count @ ..4), Effect::Store(store)) => {
                let offset = last.offset + 16;
                if store != (Access { offset, ..last }) {
                    Err("a burst does not ascend by 16 bytes")?;
                }
                Burst(store, count + 1)
            }
            (_, Effect::Store(_)) => Err("a doorbell is one 64-bit store, or a burst of blocks")?,
            (Plain | Burst(_, 4), FENCE) => {
                kinds.insert(match state {
                    Plain => Doorbell::Plain,
                    _ => Doorbell::Burst,
                });
                Before(Record::Untouched)
            }
            (_, FENCE) => Err("the doorbell is missing, or ends inside a block")?,
            (_, Effect::Call(_) | Effect::Leave) => Err("the doorbell has not been flushed")?,
            _ => state,
        })
    })?;
    let is_fence = |index: usize| function.instructions[index].effect == FENCE;
    ensure!(
        !(0..function.instructions.len()).any(|it| is_fence(it) && !reached.contains(&it)),
        "{}: a doorbell lies behind a jump table",
        function.name
    );
    Ok(kinds)
}

/// Checks that a call which stores anything ends by publishing a record, and that some call does.
pub fn ends_with_record(
    function: &Function,
    architecture: Architecture,
    barrier: Barrier,
) -> Result<()> {
    let mut publishes = false;
    walk(function, Record::Untouched, |record, effect| {
        match (record, effect) {
            (Record::Published, Effect::Leave) => publishes = true,
            (Record::Stored | Record::Fenced { has_stored: true }, Effect::Leave) => {
                Err("the last store was not a record behind its barrier")?;
            }
            // An unsignalled request empties its slot, and leaves its CQE and the 32-bit index alone.
            (Record::Untouched | Record::Fenced { has_stored: false }, Effect::Store(store))
                if barrier == Barrier::Loads && store.bytes == 8 =>
            {
                return Ok(Record::Untouched);
            }
            _ => {}
        }
        Ok(record.after(effect, architecture, Some(barrier)))
    })?;
    ensure!(publishes, "{} never publishes a record", function.name);
    Ok(())
}

/// Checks that no part of a WQE has sunk below its doorbell. Exactly `stores` follow the flush: the
/// register's half, and the result if that is returned in memory.
pub fn ends_with_doorbell(function: &Function, stores: u8) -> Result<()> {
    let step = |(fences, made): (u8, u8), effect| match effect {
        Effect::Barrier(Barrier::Doorbell) => Ok((fences % 2 + 1, 0)),
        Effect::Store(_) if fences == 2 && made == stores => Err("another store follows the flush"),
        Effect::Store(_) if fences == 2 => Ok((fences, made + 1)),
        Effect::Leave if fences == 2 && made < stores => Err("too few stores follow the flush"),
        _ => Ok((fences, made)),
    };
    walk(function, (0, 0), step).map(drop)
}

/// The function that takes the CQEs which a poll does not inline.
pub const SLOW_POLL: &str = "::next_slowly";

/// On aarch64, only a CQE's last byte is acquired on its own.
fn acquires_a_byte(effect: Effect) -> bool {
    matches!(effect, Effect::Load(load) if load.bytes == 1 && load.is_ordered)
}

/// Checks that a poll begins with a CQE's last byte, and loads nothing wider until that has been
/// tested and, on aarch64, fenced.
pub fn owner_before_body(function: &Function, architecture: Architecture) -> Result<()> {
    #[derive(Clone, Copy, PartialEq, Eq, Hash)]
    enum State {
        Start,
        OwnerLoaded,
        Fenced,
        /// The CQE is the slow poll's, which is held to this rule itself.
        HandedOver,
    }

    // The poller's own fields come through the first argument, which is saved across calls.
    let poller = match architecture {
        Architecture::X86_64 => "rdi",
        Architecture::Aarch64 => "x0",
    };
    let copies = function.instructions.iter().filter_map(|it| {
        let (to, from) = it.text.strip_prefix("mov")?.split_once(',')?;
        (from.trim() == poller).then_some(to.trim())
    });
    let own: Vec<_> = copies.chain([poller]).collect();
    let mut reads_body = false;
    walk(function, State::Start, |state, effect| {
        Ok(match (state, effect, architecture) {
            (State::Start, _, _) | (_, _, Architecture::Aarch64) if acquires_a_byte(effect) => {
                State::OwnerLoaded
            }
            (State::OwnerLoaded, Effect::Barrier(Barrier::Loads), Architecture::Aarch64)
            | (State::OwnerLoaded, Effect::Branch(_), Architecture::X86_64) => State::Fenced,
            (_, Effect::Call(callee), _) if callee.contains(SLOW_POLL) => State::HandedOver,
            (State::Fenced, Effect::Load(_), _) => {
                reads_body = true;
                state
            }
            (State::HandedOver, _, _) => state,
            (_, Effect::Load(load), _) if load.bytes > 1 && !own.contains(&load.base) => {
                Err("a load comes before the owner bit's barrier")?
            }
            _ => state,
        })
    })?;
    ensure!(reads_body, "{} never gets past its barrier", function.name);
    Ok(())
}

/// Checks that the slow poll goes on to another CQE only once it has published a record, and that it
/// does go on. This is for aarch64, since an owner byte's load is like any other on x86-64.
pub fn publishes_between_cqes(function: &Function) -> Result<()> {
    let mut goes_on = false;
    walk(function, None, |record: Option<Record>, effect| {
        if !acquires_a_byte(effect) {
            let barrier = Some(Barrier::Loads);
            return Ok(record.map(|it| it.after(effect, Architecture::Aarch64, barrier)));
        }
        match record {
            None => {}
            Some(Record::Published) => goes_on = true,
            Some(_) => Err("the last store was not a record behind its barrier")?,
        }
        Ok(Some(Record::Untouched))
    })?;
    ensure!(goes_on, "{} never passes over a CQE", function.name);
    Ok(())
}

/// Looks at every instruction, since no walk follows a jump table.
pub fn has_no_locked_instruction(function: &Function) -> Result<()> {
    let mut instructions = function.instructions.iter();
    if let Some(locked) = instructions.find(|it| it.effect == Effect::Locked) {
        let (name, address, text) = (function.name, locked.address, locked.text);
        bail!("{name}, at {address:x} `{text}`: a locked instruction, or a needless fence");
    }
    Ok(())
}
