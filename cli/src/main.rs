//! The `mlx5-direct` command: list, check and measure ConnectX cards.

mod bench;
mod card;
mod devices;
mod doctor;
mod latency;
mod payload;
mod ping;
mod quantity;
mod report;
mod selftest;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgAction, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::report::Report;

#[derive(Parser)]
#[command(name = "mlx5-direct", version, about)]
struct Cli {
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    json: bool,
    /// Show control-path calls on standard error; twice for more
    #[arg(short, long, global = true, action = ArgAction::Count)]
    verbose: u8,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List cards with their ports, GIDs and capabilities
    Devices(devices::Args),
    /// Run a tag-matched ping-pong between two QPs of one card
    Ping(ping::Args),
    /// Check this machine's set-up, and say how to fix what is wrong
    Doctor(doctor::Args),
    /// Exercise every feature in loopback, and probe what the driver assumes of the card
    Selftest(selftest::Args),
    /// Measure latency, message rate or bandwidth, in loopback or between two hosts
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let level = [LevelFilter::WARN, LevelFilter::DEBUG, LevelFilter::TRACE]
        [usize::from(cli.verbose.min(2))];
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(io::stderr)
        .init();
    let passed = match &cli.command {
        Command::Devices(args) => print(devices::run(args), cli.json),
        Command::Ping(args) => print(ping::run(args), cli.json),
        Command::Bench(args) => print(bench::run(args), cli.json),
        Command::Selftest(args) => print(selftest::run(args), cli.json),
        Command::Doctor(args) => print(doctor::run(args), cli.json),
    };
    if passed {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// Prints a command's outcome, and says whether it passed.
fn print(outcome: Result<impl Report>, json: bool) -> bool {
    let mut out = io::stdout().lock();
    let written = match &outcome {
        Ok(report) if json => serde_json::to_writer_pretty(&mut out, report)
            .map_err(io::Error::from)
            .and_then(|()| writeln!(out)),
        Ok(report) => write!(out, "{report}"),
        Err(error) => {
            eprintln!("error: {error:#}");
            if json {
                writeln!(
                    out,
                    "{}",
                    serde_json::json!({ "error": format!("{error:#}") })
                )
            } else {
                Ok(())
            }
        }
    };
    match written {
        // A reader such as `head` has seen all that it wants.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            eprintln!("error: cannot write the report: {error}");
            false
        }
        _ => outcome.is_ok_and(|report| report.passed()),
    }
}
