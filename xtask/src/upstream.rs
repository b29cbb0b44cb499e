//! `cargo xtask upstream`: rdma-core's own Python tests judge the card.

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::process::workspace;
use crate::vm::command::{CardLog, pass_through};
use crate::vm::{Exit, Guest, Job, Kernel, Link, Machine};

/// Generous, since the judge in the guest times each test by itself.
const TIMEOUT: Duration = Duration::from_secs(3600);
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain one of these [default: all]
    #[arg(value_name = "PATTERN")]
    patterns: Vec<String>,
    /// The kernel to boot
    #[arg(long, ignore_case = true, default_value_t = Machine::default().kernel)]
    kernel: Kernel,
    /// The link type [default: both, in turn]
    #[arg(long, ignore_case = true)]
    link: Option<Link>,
    /// Print the guest's console on standard error
    #[arg(long)]
    console: bool,
    #[command(flatten)]
    card_log: CardLog,
}

pub fn run(args: Args) -> Result<ExitCode> {
    args.card_log.install();
    env::set_current_dir(workspace())?;
    let judge = ["python3", "xtask/upstream/judge.py", "--"].into_iter();
    let job = Job {
        timeout: TIMEOUT,
        ..Job::new(judge.chain(args.patterns.iter().map(String::as_str)))
    };
    let mut verdict = ExitCode::SUCCESS;
    for link in args
        .link
        .map_or(vec![Link::Ib, Link::Eth], |link| vec![link])
    {
        let machine = Machine {
            kernel: args.kernel,
            link,
            console: args.console,
            ..Machine::default()
        };
        let mut guest = Guest::boot(&machine, BOOT_TIMEOUT)?;
        let exit = guest.run(&job, pass_through)?;
        guest.power_off()?;
        if exit != Exit::SUCCESS {
            eprintln!("upstream: the run on {link} failed: {exit}");
            verdict = ExitCode::FAILURE;
        }
    }
    Ok(verdict)
}
