//! The CPU cost of posting and polling: our safe API and raw layer, beside libmlx5 and a floor of
//! bare C. docs/performance.md has the method.

#![allow(unsafe_code)]

mod card;
mod chart;
mod frames;
mod growth;
mod guard;
mod loops;
mod measure;
mod meter;
mod ours;
mod peer;
mod report;
mod rows;
mod threads;
mod workload;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::meter::Meter;
use crate::peer::Peer;
use crate::report::Report;
use crate::rows::{EXTRA, MAIN, Row};

/// The CPU cost of posting and polling, beside libmlx5.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench versus --")]
struct Options {
    /// Measure only the rows whose names contain this. `two_threads` and `growth` count as rows.
    #[arg(conflicts_with = "record")]
    filter: Option<String>,
    /// Use the rdma-core in DIR/include and DIR/lib, not the installed one.
    #[arg(long, value_name = "DIR")]
    prefix: Option<PathBuf>,
    /// Print JSON.
    #[arg(long)]
    json: bool,
    /// Also draw the main rows in this SVG file.
    #[arg(long, value_name = "FILE", conflicts_with = "filter")]
    chart: Option<PathBuf>,
    /// How often to time each row; the least time counts. Zero only counts instructions.
    #[arg(long, default_value_t = 15)]
    passes: u32,
    /// Only compare our instruction counts with the baseline. It needs no libmlx5.
    #[arg(long, conflicts_with_all = ["record", "json", "chart", "prefix", "passes"])]
    check: bool,
    /// Only make our instruction counts the baseline.
    #[arg(long, conflicts_with_all = ["json", "chart", "prefix", "passes"])]
    record: bool,
    /// `cargo bench` passes this, and `cargo test` does not.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    fn selects(&self, name: &str) -> bool {
        (self.filter.as_ref()).is_none_or(|filter| name.contains(&filter.trim().to_lowercase()))
    }
}

fn compare(options: &Options, mut rows: Vec<Row>) -> Result<()> {
    // SAFETY: no thread has been started.
    let mut peer = unsafe { Peer::load(options.prefix.as_deref()) }?;
    eprintln!("Measuring beside {}.", peer.version);
    if meter::two_cpus()?.is_none() {
        eprintln!("There is one CPU, so the rows that need two are left out.");
        rows.retain(|row| row.handover().is_none());
    }
    let mut report = Report {
        rows: measure::rows(&rows, Some(&mut peer), options.passes)?,
        libmlx5: peer.version.clone(),
        contention: None,
        footprint: None,
    };
    if options.selects("two_threads") && options.passes != 0 {
        report.contention = threads::measure(&mut peer, options.passes)?;
        if report.contention.is_none() {
            eprintln!("Two CPUs were never free at once, so there is no figure for two threads.");
        }
    }
    if options.selects("growth") && options.passes != 0 {
        report.rows.extend(growth::rows()?);
        report.footprint = Some(growth::footprint()?);
    }
    if options.json {
        println!("{:#}", report.json());
    } else {
        print!("{report}");
    }
    if let Some(path) = &options.chart {
        fs::write(path, chart::svg(&report)?).context(path.display().to_string())?;
    }
    Ok(())
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    if !std::env::args_os().any(|argument| argument == "--bench") {
        eprintln!("Nothing to test: this runs under `cargo bench`.");
        return Ok(());
    }
    let options = Options::parse();
    ensure!(
        cfg!(target_arch = "x86_64"),
        "this benchmark counts instructions with the trap flag, which only x86-64 has"
    );
    Meter::install()?;
    let all = MAIN.iter().chain(EXTRA).copied();
    let mut rows: Vec<_> = all.filter(|row| options.selects(row.name)).collect();
    let guards = options.check || options.record;
    if guards {
        // A second thread changes no count.
        rows.retain(|row| row.handover().is_none());
    }
    let has_others = !guards && (options.selects("two_threads") || options.selects("growth"));
    ensure!(!rows.is_empty() || has_others, "no row has such a name");
    if !guards {
        return compare(&options, rows);
    }
    let table = measure::rows(&rows, None, 0)?;
    if options.record {
        guard::record(&table)
    } else {
        guard::check(&table)
    }
}
