//! Latency percentiles and histograms.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

/// Records times to three significant digits, without allocating.
pub struct Recorder(Histogram<u64>);

impl Recorder {
    pub fn new() -> Self {
        const LONGEST_NS: u64 = 3_600_000_000_000;
        Self(Histogram::new_with_max(LONGEST_NS, 3).expect("valid bounds"))
    }

    #[inline]
    pub fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_nanos() as u64);
    }

    pub fn percentiles(&self) -> Percentiles {
        let at = |quantile| self.0.value_at_quantile(quantile);
        Percentiles {
            min: self.0.min(),
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p99_9: at(0.999),
            p99_99: at(0.9999),
            max: self.0.max(),
        }
    }
}

/// In nanoseconds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Percentiles {
    min: u64,
    p50: u64,
    p90: u64,
    p99: u64,
    p99_9: u64,
    p99_99: u64,
    max: u64,
}

impl Percentiles {
    /// The line above what `Display` prints.
    pub fn heading() -> String {
        ["min", "p50", "p90", "p99", "p99.9", "p99.99", "max"]
            .map(|name| format!("{name:>11}"))
            .concat()
    }
}

impl fmt::Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            min,
            p50,
            p90,
            p99,
            p99_9,
            p99_99,
            max,
        } = *self;
        [min, p50, p90, p99, p99_9, p99_99, max]
            .into_iter()
            .try_for_each(|ns| write!(f, "{:>11.2?}", Duration::from_nanos(ns)))
    }
}
