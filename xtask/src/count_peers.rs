//! `cargo xtask count-peers`: the instructions that UCX and DPDK run for a message, counted in the VM
//! by the programs of `benches/peers`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::process::{Checked, workspace};
use crate::vm::command::pass_through;
use crate::vm::{Exit, Guest, Job, Link, Machine, Packages, Stream};
use crate::vm_test::programs::compiler;

/// Debian builds UCX with its assertions and logging on, which would flatter us.
const UCX_PACKAGE: &str = "ucx=1.22";
/// As in `xtask/scenarios/dpdk.sh`, whose cache entry is then shared.
const DPDK_PACKAGES: [&str; 4] = [
    "librte-net-mlx5-25",
    "librte-mempool-ring25",
    "librte-bus-pci25",
    "libbsd-dev",
];
/// Each counted instruction is a signal, on an emulated processor.
const TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, ValueEnum)]
enum Peer {
    /// From conda-forge, which needs micromamba
    Ucx,
    /// From Debian
    Dpdk,
}

#[derive(clap::Args)]
pub struct Args {
    /// The peers to count
    #[arg(ignore_case = true, default_values = ["ucx", "dpdk"])]
    peers: Vec<Peer>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    env::set_current_dir(workspace())?;
    for peer in args.peers {
        print!("{}", table(&count(peer)?)?);
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs the peer's script in a guest, and returns what it printed.
fn count(peer: Peer) -> Result<String> {
    let directory = tempfile::Builder::new().prefix("mlx5-peers-").tempdir()?;
    let programs = directory.path().canonicalize()?;
    let mut machine = Machine {
        cards: 2,
        shares: vec![programs.clone()],
        ..Machine::default()
    };
    let script = match peer {
        Peer::Ucx => {
            let prefix = install_ucx()?;
            for source in ["benches/peers/ucx_messages.c", "benches/peers/ucx_tags.c"] {
                compiler(Path::new(source), &machine.packages, &programs)?
                    .arg("-isystem")
                    .arg(prefix.join("include"))
                    .arg("-L")
                    .arg(prefix.join("lib"))
                    .args(["-Xlinker", "-rpath", "-Xlinker"])
                    .arg(prefix.join("lib"))
                    .run()?;
            }
            machine.shares.push(prefix);
            "benches/peers/ucx.sh"
        }
        Peer::Dpdk => {
            machine.link = Link::Eth;
            machine.packages = Packages {
                whole: DPDK_PACKAGES.map(String::from).into(),
                bare: vec!["libdpdk-dev".into()],
            };
            compiler(
                Path::new("benches/peers/dpdk_frames.c"),
                &machine.packages,
                &programs,
            )?
            .run()?;
            "benches/peers/dpdk.sh"
        }
    };
    let runner = Path::new("xtask/scenarios/support/run.sh");
    let job = Job {
        timeout: TIMEOUT,
        ..Job::new([Path::new("bash"), runner, &programs, Path::new(script)])
    };
    let mut guest = Guest::boot(&machine, TIMEOUT)?;
    let mut output = Vec::new();
    let exit = guest.run(&job, |stream, bytes| {
        output.extend_from_slice(if matches!(stream, Stream::Stdout) {
            bytes
        } else {
            &[]
        });
        pass_through(Stream::Stderr, bytes)
    })?;
    guest.power_off()?;
    ensure!(exit == Exit::SUCCESS, "{script} failed: {exit}");
    Ok(String::from_utf8_lossy(&output).into_owned())
}

/// A conda environment cannot move once it is made, so it lives beside Cargo's output and not in the cache.
fn install_ucx() -> Result<PathBuf> {
    let prefix = workspace().join("target/conda-ucx");
    if !prefix.join("include/ucp/api/ucp.h").exists() {
        Command::new("micromamba")
            .args([
                "create",
                "--yes",
                "--quiet",
                "--override-channels",
                "--channel",
                "conda-forge",
                UCX_PACKAGE,
                "--prefix",
            ])
            .arg(&prefix)
            .run()?;
    }
    Ok(prefix.canonicalize()?)
}

/// Turns the lines `version TEXT` and `row NAME COUNT [ROUTINE]` into a Markdown table.
fn table(output: &str) -> Result<String> {
    let lines = |word: &'static str| {
        output
            .lines()
            .filter_map(move |line| line.strip_prefix(word))
    };
    let version = lines("version ")
        .next()
        .context("the peer gave no version")?;
    let mut table = format!("\n| {version} | Instructions | Routine |\n|---|--:|---|\n");
    for row in lines("row ") {
        let (name, rest) = row.split_once(' ').context("a row without a count")?;
        let (count, routine) = rest.split_once(' ').unwrap_or((rest, "rc_mlx5"));
        table += &format!("| {name} | {count} | {routine} |\n");
    }
    Ok(table)
}
