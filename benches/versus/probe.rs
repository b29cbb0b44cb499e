//! What a loop measures itself with.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::measure::{RUN, RUNS_IN_A_PASS, WARM_UP};
use crate::meter::Meter;

/// Enough for a lap of a ring of 64 that takes 16 requests in each round.
const COUNTED_ROUNDS: usize = 4;

/// Figures other than instructions and time, by name.
pub type Notes = BTreeMap<&'static str, f64>;

#[derive(Default)]
struct Round {
    cost: f64,
    messages: u64,
}

/// A loop either runs rounds, and costs their mean, or singles out calls, and costs their worst.
pub struct Probe {
    meter: Meter,
    overhead: f64,
    counted_rounds: usize,
    rounds: Vec<Round>,
    calls: Vec<f64>,
    pub notes: Notes,
}

impl Probe {
    pub fn new(meter: Meter) -> Self {
        Self {
            meter,
            overhead: meter.overhead(),
            counted_rounds: COUNTED_ROUNDS,
            rounds: Vec::new(),
            calls: Vec::new(),
            notes: Notes::new(),
        }
    }

    /// Says that all the work from now on ends its own reading, with [`stop`](crate::meter::stop).
    pub fn expect_stops(&mut self) {
        self.overhead = self.meter.overhead_to_stop();
    }

    /// For a loop that repeats itself only after that many rounds.
    pub fn count_rounds(&mut self, rounds: usize) {
        self.counted_rounds = rounds;
    }

    /// How many rounds make a mean, and how many means there are.
    fn plan(&self) -> (usize, usize) {
        match self.meter {
            Meter::Ticks => (RUN, RUNS_IN_A_PASS),
            _ => (self.counted_rounds, 1),
        }
    }

    /// Whether to play another round, whose cost is divided by `messages`. The first few only warm up.
    pub fn next_round(&mut self, messages: u64) -> bool {
        let (run, runs) = self.plan();
        let goes_on = self.rounds.len() < WARM_UP + run * runs;
        if goes_on {
            self.rounds.push(Round {
                cost: 0.0,
                messages,
            });
        }
        goes_on
    }

    fn read<T>(&self, meter: Meter, mut work: impl FnMut() -> T) -> (f64, T) {
        let mut result = None;
        // Overwriting without a drop keeps the test of the old value out of the reading.
        let reading = meter.read(&mut || std::mem::forget(result.replace(work())));
        let result = result.expect("the meter runs its work");
        (reading as f64 - self.overhead, result)
    }

    /// Adds the cost of `work` to this round's.
    pub fn measure<T>(&mut self, work: impl FnMut() -> T) -> T {
        let is_warm = self.rounds.len() > WARM_UP;
        let (cost, result) = self.read(if is_warm { self.meter } else { Meter::Off }, work);
        self.rounds.last_mut().expect("a round has begun").cost += cost;
        result
    }

    /// Measures one call, of which the row reports the worst.
    pub fn worst<T>(&mut self, call: impl FnMut() -> T) -> T {
        let (cost, result) = self.read(self.meter, call);
        self.calls.push(cost);
        result
    }

    /// Reports one more figure beside the row's cost.
    pub fn note(&mut self, name: &'static str, value: f64) {
        self.notes.insert(name, value);
    }

    /// How many messages or calls were measured.
    pub fn measured(&self) -> u64 {
        let rounds = self.rounds.iter().skip(WARM_UP);
        rounds.map(|round| round.messages).sum::<u64>() + self.calls.len() as u64
    }

    /// In the meter's unit.
    pub fn cost(&self) -> Result<f64> {
        ensure!(self.measured() != 0, "the loop measured nothing");
        if let Some(worst) = self.calls.iter().copied().reduce(f64::max) {
            return Ok(worst);
        }
        let means = self.rounds[WARM_UP..].chunks(self.plan().0).map(|run| {
            let messages: u64 = run.iter().map(|round| round.messages).sum();
            run.iter().map(|round| round.cost).sum::<f64>() / messages as f64
        });
        Ok(means.fold(f64::INFINITY, f64::min))
    }
}
