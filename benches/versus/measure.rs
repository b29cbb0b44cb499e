//! Runs a row's rounds under a meter.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Context, Result};
use mlx5_direct::Buffer;
use mlx5_direct::raw::Segment;

use crate::loops::{Loop, Set};
use crate::meter::{self, Meter, NS_PER_TICK};
use crate::ours;
use crate::peer::Peer;
use crate::probe::{Notes, Probe};
use crate::rows::{Row, Step};
use crate::workload::{Column, Fixture};

/// Enough to bind symbols, fill caches and lap every ring.
pub const WARM_UP: usize = 16;
/// A time is the least mean of this many rounds in a row.
pub const RUN: usize = 32;
pub const RUNS_IN_A_PASS: usize = 8;

/// For one call. What was not measured is infinite.
#[derive(Clone, Copy)]
pub struct Cost {
    pub instructions: f64,
    pub ns: f64,
}

#[derive(Default)]
pub struct Measured {
    pub name: String,
    /// A single call has none.
    pub set: Option<Set>,
    pub costs: BTreeMap<Column, Cost>,
    pub notes: Notes,
    /// How many messages or calls of the safe column were counted.
    pub counted: u64,
}

impl Measured {
    fn add(&mut self, column: Column, meter: Meter, reading: f64) {
        let cost = self.costs.entry(column).or_insert(Cost {
            instructions: f64::INFINITY,
            ns: f64::INFINITY,
        });
        match meter {
            Meter::Ticks => cost.ns = cost.ns.min(reading * *NS_PER_TICK),
            _ => cost.instructions = reading,
        }
    }
}

/// One count, and then the timings.
fn meters(passes: u32) -> impl Iterator<Item = Meter> {
    std::iter::once(Meter::Instructions).chain(std::iter::repeat_n(Meter::Ticks, passes as usize))
}

fn play(fixture: &mut dyn Fixture, steps: &[Step], meter: Meter) -> Result<u64> {
    steps.iter().try_fold(0, |sum, step| {
        let reading = match *step {
            Step::Run(name) => fixture.run(name, Meter::Off)?,
            Step::Measure(name) => fixture.run(name, meter)?,
            Step::Card(work) => work(fixture.card()).map(|()| 0)?,
            Step::OtherThread => 0,
        };
        Ok(sum + reading)
    })
}

/// Two threads take turns at their halves of each round, so the card has a moment of its own.
fn play_on_two_threads(
    fixture: &mut dyn Fixture,
    halves: [(&[Step], usize); 2],
    meters: &[Meter],
) -> Result<Vec<u64>> {
    let shared = Mutex::new((fixture, vec![0; meters.len()], Ok(())));
    let turns = AtomicUsize::new(0);
    thread::scope(|threads| {
        for (half, (steps, cpu)) in halves.into_iter().enumerate() {
            let (shared, turns) = (&shared, &turns);
            threads.spawn(move || {
                meter::pin_this_thread(cpu);
                for (round, &meter) in meters.iter().enumerate() {
                    let is_due = || turns.load(Ordering::Acquire) == 2 * round + half;
                    meter::spin_until(|| is_due() || shared.is_poisoned());
                    let mut guard = shared.lock().expect("the other thread has not failed");
                    let (fixture, readings, verdict) = &mut *guard;
                    if verdict.is_ok() {
                        *verdict = play(*fixture, steps, meter).map(|it| readings[round] += it);
                    }
                    drop(guard);
                    turns.fetch_add(1, Ordering::Release);
                }
            });
        }
    });
    let (_, readings, verdict) = shared.into_inner().expect("no thread has failed");
    verdict.map(|()| readings)
}

/// The cost of one call in the meter's unit, on new queues.
fn measure(row: &Row, fixture: &mut dyn Fixture, meter: Meter) -> Result<f64> {
    let (run, runs) = match meter {
        Meter::Ticks => (RUN, RUNS_IN_A_PASS),
        _ => (1, 1),
    };
    let meters = [vec![Meter::Off; WARM_UP], vec![meter; run * runs]].concat();
    let readings = match row.handover() {
        Some(at) => {
            let [first, second] = meter::two_cpus()?.context("it needs two CPUs")?;
            let halves = [(&row.steps[..at], first), (&row.steps[at..], second)];
            play_on_two_threads(fixture, halves, &meters)?
        }
        None => {
            (meters.iter().map(|&meter| play(fixture, row.steps, meter))).collect::<Result<_>>()?
        }
    };
    fixture.check_results()?;
    let steps = row.steps.iter().filter(|it| matches!(it, Step::Measure(_)));
    let overhead = steps.count() as f64 * meter.overhead();
    Ok((meter::least_mean(&readings[WARM_UP..], run) - overhead) / row.calls as f64)
}

/// Counts each cell once, then times all of them in each pass, so that a busy moment costs no
/// column more than another. Without a peer, it measures our columns only.
pub fn rows(rows: &[Row], mut peer: Option<&mut Peer>, passes: u32) -> Result<Vec<Measured>> {
    let mut table: Vec<_> = (rows.iter())
        .map(|row| Measured {
            name: row.name.into(),
            counted: row.calls,
            ..Measured::default()
        })
        .collect();
    for meter in meters(passes) {
        for (row, measured) in rows.iter().zip(&mut table) {
            for &column in row.columns {
                let fixture = match (column, &mut peer) {
                    (Column::Safe, _) => ours::fixture::<Buffer>(&row.shape),
                    (Column::Raw, _) => ours::fixture::<Segment>(&row.shape),
                    (_, Some(peer)) => peer.fixture(&row.shape),
                    (_, None) => continue,
                };
                let reading = (fixture.and_then(|mut it| measure(row, &mut *it, meter)))
                    .with_context(|| format!("{} failed for {}", row.name, column.name()))?;
                measured.add(column, meter, reading);
            }
        }
    }
    Ok(table)
}

/// As [`rows`], for whole loops.
pub fn loops(rows: &[Loop], mut peer: Option<&mut Peer>, passes: u32) -> Result<Vec<Measured>> {
    let mut table: Vec<_> = (rows.iter())
        .map(|row| Measured {
            name: row.name.into(),
            set: Some(row.set),
            ..Measured::default()
        })
        .collect();
    for meter in meters(passes) {
        for (row, measured) in rows.iter().zip(&mut table) {
            for column in [Column::Safe, Column::Fenced, Column::Libmlx5] {
                let mut probe = Probe::new(meter);
                let outcome = match column {
                    Column::Safe => row.ours.map(|run| run(&mut probe)),
                    Column::Libmlx5 => (row.libmlx5.zip(peer.as_deref_mut()))
                        .map(|(run, peer)| run(&mut probe, peer)),
                    _ => (row.fenced.filter(|_| meter == Meter::Ticks)).map(|run| run(&mut probe)),
                };
                let Some(outcome) = outcome else { continue };
                let reading = (outcome.and_then(|()| probe.cost()))
                    .with_context(|| format!("{} failed for {}", row.name, column.name()))?;
                measured.add(column, meter, reading);
                if column == Column::Safe && meter == Meter::Instructions {
                    (measured.counted, measured.notes) = (probe.measured(), probe.notes);
                }
            }
        }
    }
    Ok(table)
}
