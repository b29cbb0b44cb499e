//! What a benchmark prints.

use std::fmt;
use std::ops::Add;
use std::time::Duration;

use serde::Serialize;

use super::measure::Measurement;
use super::plan::{Kind, Operation, Plan};
use crate::latency::{Bucket, Percentiles, draw_histogram};
use crate::report::{self, Matches, SIMULATED};

#[derive(Serialize)]
pub struct Report {
    pub device: String,
    /// Whether either end's card is.
    pub simulated: bool,
    pub loopback: bool,
    /// A listener has none: its peer has the figures.
    pub results: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    plan: Plan,
    #[serde(flatten)]
    figures: Figures,
    /// Of tagged traffic: at both ends, and with the warm-up.
    #[serde(flatten)]
    matches: Option<Matches>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Figures {
    Latency {
        latency_ns: Percentiles,
        histogram: Vec<Bucket>,
    },
    Stream {
        messages_per_second: f64,
        gigabits_per_second: f64,
        /// For frames the figures above are the receiver's.
        #[serde(flatten)]
        sender: Option<FrameSender>,
    },
}

#[derive(Serialize)]
struct FrameSender {
    sent_per_second: f64,
    /// With the warm-up.
    lost: u64,
}

impl Figures {
    fn stream(plan: Plan, messages_per_second: f64, sender: Option<FrameSender>) -> Self {
        Self::Stream {
            messages_per_second,
            gigabits_per_second: messages_per_second * plan.size as f64 * 8e-9,
            sender,
        }
    }
}

fn rate(count: u64, time: Duration) -> f64 {
    count as f64 / time.as_secs_f64().max(1e-9)
}

impl Row {
    pub fn new(plan: Plan, measurement: Measurement, matches: Matches) -> Self {
        let figures = match measurement {
            Measurement::Latency(times) => Figures::Latency {
                latency_ns: times.percentiles(),
                histogram: times.buckets(),
            },
            Measurement::Stream(time) => Figures::stream(plan, rate(plan.count, time), None),
            Measurement::Frames(time, arrivals) => {
                let sender = FrameSender {
                    sent_per_second: rate(plan.count, time),
                    lost: (plan.warmup + plan.count).saturating_sub(arrivals.frames),
                };
                Figures::stream(plan, rate(arrivals.timed, arrivals.time), Some(sender))
            }
        };
        Self {
            plan,
            figures,
            matches: (plan.op == Operation::Tagged).then_some(matches),
        }
    }
}

impl report::Report for Report {}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(first) = self.results.first() else {
            return writeln!(f, "{}: done; the peer has the figures", self.device);
        };
        let path = if self.loopback {
            "in loopback"
        } else {
            "to the peer"
        };
        writeln!(
            f,
            "{} {path}: {} measured after {} to warm up",
            self.device, first.plan.count, first.plan.warmup
        )?;
        write!(f, "{:<7}{:>11}{:>7}", "op", "bytes", "inline")?;
        match first.plan.kind {
            Kind::Lat => writeln!(f, "{}", Percentiles::heading())?,
            Kind::Rate | Kind::Bw => writeln!(
                f,
                "{:>7}{:>7}{:>13}{:>11}",
                "depth", "batch", "messages/s", "Gb/s"
            )?,
        }
        for Row { plan, figures, .. } in &self.results {
            let op = format!("{:?}", plan.op).to_lowercase();
            write!(
                f,
                "{op:<7}{:>11}{:>7}",
                plan.size,
                if plan.inline { "yes" } else { "no" }
            )?;
            match figures {
                Figures::Latency { latency_ns, .. } => writeln!(f, "{latency_ns}")?,
                Figures::Stream {
                    messages_per_second,
                    gigabits_per_second,
                    sender,
                } => {
                    writeln!(
                        f,
                        "{:>7}{:>7}{messages_per_second:>13.0}{gigabits_per_second:>11.3}",
                        plan.depth, plan.batch
                    )?;
                    if let Some(FrameSender {
                        sent_per_second,
                        lost,
                    }) = sender
                    {
                        writeln!(
                            f,
                            "       as received; {sent_per_second:.0} frames/s were sent, and {lost} frames lost"
                        )?;
                    }
                }
            }
        }
        if let Some(matches) = self
            .results
            .iter()
            .filter_map(|row| row.matches)
            .reduce(Add::add)
        {
            writeln!(f, "tagged messages, with the warm-up: {matches}")?;
        }
        // A sweep's histograms would bury its table, and are in the JSON.
        if let [
            Row {
                figures: Figures::Latency { histogram, .. },
                ..
            },
        ] = &self.results[..]
        {
            draw_histogram(f, histogram)?;
        }
        if self.simulated {
            writeln!(f, "{SIMULATED}")?;
        }
        Ok(())
    }
}
