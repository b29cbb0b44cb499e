//! The `mlx5-direct` command: list, check and measure ConnectX cards.

// These macros panic when their reader has gone.
#![deny(clippy::print_stderr, clippy::print_stdout)]

mod bench;
mod capture;
mod card;
mod devices;
mod doctor;
mod latency;
mod payload;
mod ping;
mod quantity;
mod report;
mod selftest;

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgAction, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::report::{Report, remark};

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
    /// Copy a port's frames, in both directions, to a pcapng file with the card's stamps
    Capture(capture::Args),
}

/// Joins the words that a shell makes of a list with a space after its commas, as in `--cpu 2, 3`.
fn join_lists(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut joined = Vec::<OsString>::new();
    for word in words {
        let is_option = word.as_encoded_bytes().starts_with(b"-");
        match joined.last_mut() {
            Some(list) if list.as_encoded_bytes().ends_with(b",") && !is_option => list.push(word),
            _ => joined.push(word),
        }
    }
    joined
}

fn print_json_error(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::json!({ "error": text }))
}

fn main() -> ExitCode {
    let words = join_lists(env::args_os());
    let cli = Cli::try_parse_from(&words).unwrap_or_else(|error| {
        if error.use_stderr() && words.iter().any(|word| word == "--json") {
            let text = error.to_string();
            drop(print_json_error(text.trim_start_matches("error: ").trim()));
        }
        error.exit()
    });
    let level = [LevelFilter::WARN, LevelFilter::DEBUG, LevelFilter::TRACE]
        [usize::from(cli.verbose.min(2))];
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .init();
    let passed = match &cli.command {
        Command::Devices(args) => print(devices::run(args), cli.json),
        Command::Ping(args) => print(ping::run(args), cli.json),
        Command::Bench(args) => print(bench::run(args), cli.json),
        Command::Selftest(args) => print(selftest::run(args), cli.json),
        Command::Capture(args) => print(capture::run(args, cli.json), cli.json),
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
            remark(format_args!("error: {error:#}"));
            if json {
                print_json_error(&format!("{error:#}"))
            } else {
                Ok(())
            }
        }
    };
    match written {
        // A reader such as `head` has seen all that it wants.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            remark(format_args!("error: cannot write the report: {error}"));
            false
        }
        _ => outcome.is_ok_and(|report| report.passed()),
    }
}
