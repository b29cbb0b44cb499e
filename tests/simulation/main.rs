//! Random workloads on every QP type, while the software card injects faults.
//!
//! Seeds run in child processes, a few hundred to each. That lets a crash or a hang name its seed,
//! and ends the leaks that a refused destroy must cause. `docs/testing.md` has the usage.

mod building;
mod cluster;
mod dice;
mod ending;
mod ledger;
mod loans;
mod memory;
mod polling;
mod posting;
mod scenes;
mod sessions;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::process::Command;
use std::sync::Once;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use nix::unistd::alarm;

use sessions::Sessions;
use world::{Failures, Tally, World};

const SEEDS: &str = "MLX5_TEST_SEEDS";
const IS_WORKER: &str = "MLX5_TEST_WORKER";
/// A run takes milliseconds, so one that takes this long has hung.
const PATIENCE_SECONDS: u32 = 60;

/// What the default seeds have to meet, so that a change cannot quietly make them harmless.
const COVERAGE: &str = "Rc Uc Ud XrcInitiator RawPacket \
    Send Write Read FetchAdd Receive WriteReceived Unexpected TagMatched TagReceive TagAdd TagRemove TagSync \
    Flushed LocalLength LocalProtection RemoteAccess RetriesExhausted ReceiverNotReady Removed Stopped \
    removal cq-error refused-command refused-destroy forgotten-handle forgotten-batch discarded reset lent-frame";

#[test]
fn nothing_is_lost_under_random_faults() -> Result<()> {
    let met = in_workers(0..400, 200, |seed, tally| {
        run(seed, Failures::Random, tally);
    })?;
    check_coverage(&met, COVERAGE)
}

#[test]
fn connections_tags_and_futures_lose_nothing_under_random_faults() -> Result<()> {
    // In seed 369 a connection's receive CQ fails with unsignalled sends outstanding.
    let met = in_workers(300..400, 200, |seed, tally| {
        println!("\nrunning seed {seed}");
        alarm::set(PATIENCE_SECONDS);
        // Tokio's first runtime opens descriptors that it keeps.
        static FIRST_RUNTIME: Once = Once::new();
        FIRST_RUNTIME.call_once(|| drop(Sessions::new(seed, false, tally)));
        let before = open_descriptors();
        let mut sessions = Sessions::new(seed, is_traced(seed), tally);
        sessions.work();
        if !sessions.end() {
            assert_eq!(open_descriptors(), before, "descriptors were left open");
        }
    })?;
    check_coverage(&met, sessions::COVERAGE)
}

#[test]
fn no_loan_is_reachable_once_it_is_back_under_random_faults() -> Result<()> {
    let met = in_workers(0..200, 200, |seed, tally| {
        println!("\nrunning seed {seed}");
        alarm::set(PATIENCE_SECONDS);
        loans::Loans::run(seed, tally);
    })?;
    check_coverage(&met, loans::COVERAGE)
}

#[test]
fn dc_dma_bufs_and_resized_cqs_lose_nothing_under_random_faults() -> Result<()> {
    let met = in_workers(0..200, 200, |seed, tally| {
        println!("\nrunning seed {seed}");
        alarm::set(PATIENCE_SECONDS);
        cluster::run(seed, tally).unwrap();
    })?;
    check_coverage(&met, cluster::COVERAGE)
}

fn check_coverage(met: &BTreeMap<String, u64>, coverage: &str) -> Result<()> {
    if env::var(SEEDS).is_err() {
        for wanted in coverage.split(' ') {
            ensure!(met.contains_key(wanted), "no seed met {wanted}");
        }
    }
    Ok(())
}

#[test]
fn nothing_is_lost_when_each_command_fails_in_turn() -> Result<()> {
    let in_turn = |seed, tally: &mut Tally| {
        let commands = run(seed, Failures::None, tally);
        for nth in 1..=commands {
            run(seed, Failures::Nth(nth), tally);
        }
    };
    in_workers(0..2, 1, in_turn).map(drop)
}

/// One world from start to end. It returns how many commands that took.
fn run(seed: u64, failures: Failures, tally: &mut Tally) -> u64 {
    println!("\nrunning seed {seed} with command failures {failures:?}");
    alarm::set(PATIENCE_SECONDS);
    let before = open_descriptors();
    let mut world = World::new(seed, failures, is_traced(seed), tally);
    world.work();
    let end = world.end();
    if !end.leaked {
        assert_eq!(open_descriptors(), before, "descriptors were left open");
    }
    end.commands
}

fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").expect("procfs").count()
}

/// A seed that runs alone prints each action.
fn is_traced(seed: u64) -> bool {
    env::var(SEEDS).is_ok_and(|seeds| seeds == format!("{seed}..{}", seed + 1))
}

/// Reads `7` or `0..100_000`.
fn parse_seeds(text: &str) -> Result<Range<u64>> {
    let number = |text: &str| text.trim().replace(['_', ','], "").parse::<u64>();
    let seeds = match text.split_once("..") {
        Some((first, end)) => number(first).and_then(|first| Ok(first..number(end)?)),
        None => number(text).map(|seed| seed..seed.saturating_add(1)),
    };
    (seeds.ok().filter(|seeds| !seeds.is_empty()))
        .with_context(|| format!("{SEEDS} is {text:?}, not a seed or a range such as 0..1000"))
}

/// Has children run this test again for `step` seeds each, and adds up what they met. In such a
/// child it calls `each` for its seeds, and returns nothing.
fn in_workers(
    default: Range<u64>,
    step: u64,
    each: impl Fn(u64, &mut Tally),
) -> Result<BTreeMap<String, u64>> {
    let seeds = env::var(SEEDS).map_or(Ok(default), |text| parse_seeds(&text))?;
    if env::var(IS_WORKER).is_ok() {
        let mut tally = Tally::default();
        seeds.for_each(|seed| each(seed, &mut tally));
        tally.lines().for_each(|line| println!("met {line}"));
        return Ok(BTreeMap::new());
    }
    let mut total = BTreeMap::new();
    let test = thread::current().name().context("a test")?.to_owned();
    for first in seeds.clone().step_by(step as usize) {
        let end = seeds.end.min(first.saturating_add(step));
        let worker = Command::new(env::current_exe()?)
            .args([&test, "--exact", "--nocapture"])
            .env(IS_WORKER, "1")
            .env(SEEDS, format!("{first}..{end}"))
            .output()?;
        let said = String::from_utf8_lossy(&worker.stdout);
        ensure!(
            worker.status.success(),
            "{}: {}\nTo trace that seed alone, set {SEEDS} to it.\n{}\n{}",
            worker.status,
            said.rsplit("\nrunning ").next().unwrap_or_default(),
            String::from_utf8_lossy(&worker.stderr),
            "(SIGALRM means that it hung.)"
        );
        for line in said.lines().filter_map(|line| line.strip_prefix("met ")) {
            let (name, count) = line.split_once(' ').context("a tally")?;
            *total.entry(name.to_owned()).or_default() += count.parse::<u64>()?;
        }
    }
    ensure!(!total.is_empty(), "no worker ran {test}");
    println!("seeds {seeds:?} met {total:?}");
    Ok(total)
}
