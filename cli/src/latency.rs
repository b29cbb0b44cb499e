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

    /// The counts in ranges that grow by a factor of √2, from the first that has any.
    pub fn buckets(&self) -> Vec<Bucket> {
        let buckets = self
            .0
            .iter_log(64, std::f64::consts::SQRT_2)
            .map(|step| Bucket {
                up_to_ns: step.value_iterated_to(),
                count: step.count_since_last_iteration(),
            });
        buckets.skip_while(|bucket| bucket.count == 0).collect()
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

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Bucket {
    up_to_ns: u64,
    count: u64,
}

/// The bars are logarithmic, so that the tail shows.
pub fn draw_histogram(f: &mut fmt::Formatter<'_>, buckets: &[Bucket]) -> fmt::Result {
    const WIDTH: f64 = 50.0;
    let height = |bucket: &Bucket| (bucket.count as f64).ln_1p();
    let tallest = buckets.iter().map(height).fold(0.0, f64::max);
    writeln!(f, "\n{:>11}{:>10}  (log scale)", "up to", "count")?;
    buckets.iter().try_for_each(|bucket| {
        let bar = "#".repeat((WIDTH * height(bucket) / tallest).ceil() as usize);
        let line = format!(
            "{:>11.2?}{:>10}  {bar}",
            Duration::from_nanos(bucket.up_to_ns),
            bucket.count
        );
        writeln!(f, "{}", line.trim_end())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_and_buckets_account_for_every_sample() {
        let mut times = Recorder::new();
        (1..=1000).for_each(|ns| times.record(Duration::from_nanos(ns)));
        let Percentiles {
            min, p50, p99, max, ..
        } = times.percentiles();
        assert_eq!([min, p50, p99, max], [1, 500, 990, 1000]);
        assert_eq!(
            times
                .buckets()
                .iter()
                .map(|bucket| bucket.count)
                .sum::<u64>(),
            1000
        );
    }
}
