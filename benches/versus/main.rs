//! The CPU cost of whole loops and of single calls, beside libmlx5. docs/performance.md has the
//! method.

#![allow(unsafe_code)]

mod calls;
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
mod probe;
mod profile;
mod report;
mod rows;
mod stand_in;
mod threads;
mod workload;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::loops::Loop;
use crate::measure::Measured;
use crate::meter::Meter;
use crate::peer::Peer;
use crate::report::Report;
use crate::rows::{EXTRA, MAIN, Row};
use crate::workload::Column;

/// The CPU cost of posting and polling, beside libmlx5.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench versus --")]
struct Options {
    /// Measure only the rows whose names contain this. `two_threads` and `growth` count as rows,
    /// and `growth_KIND` is one line of `growth`.
    #[arg(conflicts_with = "record")]
    filter: Option<String>,
    /// Use the rdma-core in DIR/include and DIR/lib, not the installed one.
    #[arg(long, value_name = "DIR")]
    prefix: Option<PathBuf>,
    /// Print JSON.
    #[arg(long)]
    json: bool,
    /// Also draw the whole loops in this SVG file.
    #[arg(long, value_name = "FILE", conflicts_with = "filter")]
    chart: Option<PathBuf>,
    /// How often to time each row; the least time counts. Zero only counts instructions.
    #[arg(long, default_value_t = 15)]
    passes: u32,
    /// Only count our instructions. It is quick, and needs no libmlx5.
    #[arg(long, conflicts_with_all = ["check", "record", "chart", "prefix", "passes"])]
    count: bool,
    /// Only show where the instructions of our side of this row go. It needs objdump.
    #[arg(long, value_name = "ROW", conflicts_with_all = ["filter", "count", "check", "record", "json", "chart", "prefix", "passes"])]
    profile: Option<String>,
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
        if let Some(row) = &self.profile {
            return name == row.trim().to_lowercase();
        }
        (self.filter.as_ref()).is_none_or(|filter| name.contains(&filter.trim().to_lowercase()))
    }

    /// A part of a kind's name selects nothing, since these rows are slow.
    fn growth_kinds(&self) -> Vec<growth::Kind> {
        let filter = self.filter.as_ref().map(|it| it.trim().to_lowercase());
        let named = filter.as_ref().and_then(|it| it.strip_prefix("growth_"));
        let mut kinds = growth::KINDS.to_vec();
        kinds.retain(|(name, _)| self.selects("growth") || named == Some(name));
        kinds
    }
}

/// A build for a few loops has no code for anything else.
const HAS_CALLS: bool = loops::ONLY.is_none();

fn measure(
    loops: &[Loop],
    rows: &[Row],
    mut peer: Option<&mut Peer>,
    passes: u32,
) -> Result<Vec<Measured>> {
    let mut table = measure::loops(loops, peer.as_deref_mut(), passes)?;
    if HAS_CALLS {
        table.extend(measure::rows(rows, peer, passes)?);
    }
    Ok(table)
}

fn print(options: &Options, report: &Report) {
    if options.json {
        println!("{:#}", report.json());
    } else {
        print!("{report}");
    }
}

fn compare(options: &Options, loops: &[Loop], mut rows: Vec<Row>) -> Result<()> {
    // SAFETY: no thread has been started.
    let mut peer = unsafe { Peer::load(options.prefix.as_deref()) }?;
    eprintln!("Measuring beside {}.", peer.version);
    if meter::two_cpus()?.is_none() {
        eprintln!("There is one CPU, so the rows that need two are left out.");
        rows.retain(|row| row.handover().is_none());
    }
    let mut report = Report {
        rows: measure(loops, &rows, Some(&mut peer), options.passes)?,
        libmlx5: peer.version.clone(),
        contention: None,
        growth: Vec::new(),
        footprint: None,
    };
    if HAS_CALLS && options.selects("two_threads") && options.passes != 0 {
        report.contention = threads::measure(&mut peer, options.passes)?;
        if report.contention.is_none() {
            eprintln!("Two CPUs were never free at once, so there is no figure for two threads.");
        }
    }
    if HAS_CALLS && options.passes != 0 {
        report.growth = growth::rows(&options.growth_kinds(), options.passes)?;
        report.footprint = options
            .selects("growth")
            .then(growth::footprint)
            .transpose()?;
    }
    print(options, &report);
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
    if options.check || options.record {
        guard::use_same_memcpy()?;
    }
    Meter::install()?;
    let mut loops = loops::all();
    loops.retain(|row| options.selects(row.name));
    let all = MAIN.iter().chain(EXTRA).copied();
    let mut rows: Vec<_> = all
        .filter(|row| HAS_CALLS && options.selects(row.name))
        .collect();
    let only_counts = options.check || options.record || options.count || options.profile.is_some();
    if only_counts {
        // A second thread changes no count.
        rows.retain(|row| row.handover().is_none());
        loops.retain(|row| row.ours.is_some());
    }
    let has_others = HAS_CALLS
        && !only_counts
        && (options.selects("two_threads") || !options.growth_kinds().is_empty());
    ensure!(
        !rows.is_empty() || !loops.is_empty() || has_others,
        "no row has such a name"
    );
    ensure!(
        HAS_CALLS || !(options.check || options.record),
        "the baseline is for the whole build: unset VERSUS_ONLY"
    );
    if !only_counts {
        return compare(&options, &loops, rows);
    }
    if options.profile.is_some() {
        rows.iter_mut()
            .for_each(|row| row.columns = &[Column::Safe]);
        let (table, steps) = meter::trace(|| measure(&loops, &rows, None, 0))?;
        print!("{}", profile::listing(&steps, table[0].counted)?);
        return Ok(());
    }
    let table = measure(&loops, &rows, None, 0)?;
    if options.record {
        guard::record(&table)
    } else if options.check {
        guard::check(&table)
    } else {
        let report = Report {
            rows: table,
            libmlx5: "no libmlx5".into(),
            contention: None,
            growth: Vec::new(),
            footprint: None,
        };
        print(&options, &report);
        Ok(())
    }
}
