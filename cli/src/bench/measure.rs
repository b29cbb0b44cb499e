//! The timed loops of the end that measures, and the loops of the end that answers.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use mlx5_direct::{ConnectOptions, ProtectionDomain};

use super::control::Control;
use super::frames;
use super::plan::{Kind, Operation, Plan};
use super::traffic::{Tagged, Totals, Traffic, Verbs};
use crate::card::Spinner;
use crate::latency::Recorder;
use crate::report::Matches;

pub enum Measurement {
    Latency(Recorder),
    /// The time from the first post to the last completion.
    Stream(Duration),
    /// The same for raw frames, which may be lost.
    Frames(Duration, frames::Arrivals),
}

/// One end's card.
pub struct Station {
    pub pd: ProtectionDomain,
    pub connection: ConnectOptions,
    pub embedded: Option<mlx5_direct::sim::Card>,
}

impl Station {
    pub fn measure(
        &self,
        plan: Plan,
        control: &mut Control,
        bar: &ProgressBar,
    ) -> Result<(Measurement, Matches)> {
        let (pd, connection) = (&self.pd, self.connection.clone());
        match plan.op {
            Operation::Frames => Ok((frames::send(self, plan, control)?, Matches::default())),
            Operation::Tagged => self.run(
                Tagged::connect(pd, connection, plan, control)?,
                plan,
                control,
                |run| run.measure(bar),
            ),
            _ => self.run(
                Verbs::connect(pd, connection, plan, control)?,
                plan,
                control,
                |run| run.measure(bar),
            ),
        }
    }

    pub fn answer(&self, plan: Plan, control: &mut Control) -> Result<()> {
        let (pd, connection) = (&self.pd, self.connection.clone());
        match plan.op {
            Operation::Frames => return frames::receive(self, plan, control),
            Operation::Tagged => self.run(
                Tagged::connect(pd, connection, plan, control)?,
                plan,
                control,
                |run| run.answer(),
            ),
            _ => self.run(
                Verbs::connect(pd, connection, plan, control)?,
                plan,
                control,
                |run| run.answer(),
            ),
        }
        .map(drop)
    }

    /// Neither end starts before both are connected, or leaves before both are done.
    fn run<T: Traffic, R>(
        &self,
        traffic: T,
        plan: Plan,
        control: &mut Control,
        part: impl FnOnce(&mut Run<'_, T>) -> Result<R>,
    ) -> Result<(R, Matches)> {
        let mut run = Run {
            traffic,
            control,
            plan,
            spinner: Spinner::new(self.pd.device()),
            posted: 0,
            totals: Totals::default(),
        };
        run.control.meet()?;
        let result = part(&mut run)?;
        let ours = run.traffic.matches();
        Ok((result, ours + run.control.exchange(&ours)?))
    }
}

struct Run<'a, T> {
    traffic: T,
    control: &'a mut Control,
    plan: Plan,
    spinner: Spinner,
    posted: u64,
    totals: Totals,
}

impl<T: Traffic> Run<'_, T> {
    #[inline(always)]
    fn until(&mut self, done: impl Fn(Totals) -> bool) -> Result<()> {
        while !done(self.totals) {
            let before = self.totals;
            self.traffic.poll(&mut self.totals)?;
            if self.totals == before {
                self.spinner.idle(|| {
                    self.control.check_peer()?;
                    Ok(self.traffic.check_health()?)
                })?;
            } else {
                self.spinner.progressed();
            }
        }
        Ok(())
    }

    /// Waits for room, then posts.
    #[inline(always)]
    fn post(&mut self, count: u32) -> Result<()> {
        self.posted += u64::from(count);
        let needed = self.posted.saturating_sub(self.plan.depth.into());
        self.until(|totals| totals.sent >= needed)?;
        self.traffic.post(count)
    }

    fn finish_sends(&mut self) -> Result<()> {
        let posted = self.posted;
        self.until(|totals| totals.sent >= posted)
    }

    fn measure(&mut self, bar: &ProgressBar) -> Result<Measurement> {
        let Plan {
            kind,
            warmup,
            count,
            ..
        } = self.plan;
        if kind == Kind::Lat {
            self.ping_pong(warmup, bar)?;
            return self.ping_pong(count, bar).map(Measurement::Latency);
        }
        self.stream(warmup, bar)?;
        self.stream(count, bar).map(Measurement::Stream)
    }

    fn ping_pong(&mut self, count: u64, bar: &ProgressBar) -> Result<Recorder> {
        let mut times = Recorder::new();
        for _ in 0..count {
            let turn = self.posted + 1;
            let start = Instant::now();
            self.post(1)?;
            if self.plan.op == Operation::Read {
                self.finish_sends()?;
                times.record(start.elapsed());
            } else {
                self.until(|totals| totals.received >= turn)?;
                times.record(start.elapsed() / 2);
                self.finish_sends()?;
            }
            bar.inc(1);
        }
        Ok(times)
    }

    fn stream(&mut self, count: u64, bar: &ProgressBar) -> Result<Duration> {
        let (first, end) = (self.posted, self.posted + count);
        // The bar is touched a hundred times in all, which no rate can show.
        let (step, shown) = (count.div_ceil(100), bar.position());
        let mut next_step = first + step;
        let start = Instant::now();
        while self.posted < end {
            self.post((end - self.posted).min(self.plan.batch.into()) as u32)?;
            if self.posted >= next_step {
                bar.set_position(shown + self.posted - first);
                next_step = self.posted + step;
            }
        }
        self.finish_sends()?;
        let elapsed = start.elapsed();
        bar.set_position(shown + count);
        Ok(elapsed)
    }

    fn answer(&mut self) -> Result<()> {
        let total = self.plan.warmup + self.plan.count;
        match (self.plan.kind, self.plan.op) {
            // The card serves these by itself.
            (_, Operation::Read) | (Kind::Rate | Kind::Bw, Operation::Write) => Ok(()),
            (Kind::Rate | Kind::Bw, _) => self.until(|totals| totals.received >= total),
            (Kind::Lat, _) => {
                for turn in 1..=total {
                    self.until(|totals| totals.received >= turn)?;
                    self.post(1)?;
                }
                self.finish_sends()
            }
        }
    }
}
