//! Holds our instruction counts to their baselines. It times nothing, and needs no libmlx5.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::measure::Measured;
use crate::report::geometric_mean;

const BASELINE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/versus/baseline.json");
const HOW_TO_RECORD: &str = "cargo bench --bench versus -- --record";
/// Has glibc copy as on a CPU with only AVX2. With AVX-512, a row that copies 1 KiB counts 6% fewer.
const SAME_MEMCPY: (&str, &str) = ("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-RTM");
/// Counts are exact, but for the seeds of hash tables and the version of the C library.
const SLACK: f64 = 1.03;
/// Another compiler moves single rows by more than any useful limit, so only their mean is held.
const OTHER_COMPILER_SLACK: f64 = 1.15;

/// Starts the program again if need be, since glibc picks its `memcpy` before `main`.
pub fn use_same_memcpy() -> Result<()> {
    let (name, value) = SAME_MEMCPY;
    if env::var_os(name).is_some_and(|it| it == value) {
        return Ok(());
    }
    let mut again = Command::new(env::current_exe()?);
    Err(again
        .args(env::args_os().skip(1))
        .env(name, value)
        .exec()
        .into())
}

fn compiler() -> Result<String> {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    let version = rustc
        .arg("--version")
        .output()
        .context("cannot run rustc")?;
    Ok(String::from_utf8(version.stdout)?.trim().into())
}

fn counts(table: &[Measured]) -> BTreeMap<String, f64> {
    let cells = table.iter().flat_map(|row| {
        let ours = row.costs.iter().filter(|(column, _)| column.is_ours());
        ours.map(|(column, cost)| {
            let rounded = (cost.instructions * 10.0).round() / 10.0;
            (format!("{} {}", row.name, column.name()), rounded)
        })
    });
    cells.collect()
}

pub fn record(table: &[Measured]) -> Result<()> {
    let baseline = json!({ "compiler": compiler()?, "instructions": counts(table) });
    Ok(fs::write(BASELINE, format!("{baseline:#}\n"))?)
}

pub fn check(table: &[Measured]) -> Result<()> {
    let baseline: Value = serde_json::from_slice(&fs::read(BASELINE).context(BASELINE)?)?;
    let (mut ratios, mut risen) = (Vec::new(), Vec::new());
    for (cell, now) in counts(table) {
        let before = (baseline["instructions"][&cell].as_f64())
            .with_context(|| format!("{cell} has no baseline: run `{HOW_TO_RECORD}`"))?;
        ensure!(
            now >= 1.0,
            "no instruction of {cell} was counted: the trap flag has no effect here"
        );
        println!("{cell:<28} {now:>8.1} instructions, baseline {before:>8.1}");
        ratios.push(now / before);
        if now > before * SLACK {
            risen.push(cell);
        }
    }
    let compiler = compiler()?;
    if baseline["compiler"] == compiler {
        ensure!(
            risen.is_empty(),
            "more instructions than the baseline in: {}. If that is the price of something, run \
             `{HOW_TO_RECORD}`",
            risen.join(", ")
        );
        return Ok(());
    }
    let mean = geometric_mean(&ratios);
    println!(
        "The baseline is for {}, and this is {compiler}, so SINGLE ROWS WERE NOT CHECKED. Their \
         geometric mean is {mean:.3} of the baseline's. Run `{HOW_TO_RECORD}` to move to this compiler.",
        baseline["compiler"]
    );
    ensure!(
        mean <= OTHER_COMPILER_SLACK,
        "that mean is over {OTHER_COMPILER_SLACK}"
    );
    Ok(())
}
