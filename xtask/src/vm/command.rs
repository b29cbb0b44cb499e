//! `cargo xtask vm`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::num::{NonZeroU32, ParseIntError};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use tracing_subscriber::filter::LevelFilter;

use super::{Exit, Guest, Job, Machine, Stream};

/// The exit code when the guest, not the program, failed.
const GUEST_FAILED: u8 = 125;

/// How a program is run: on which machine, as whom and for how long.
#[derive(Clone, Debug, PartialEq, Eq, clap::Args)]
pub struct Setting {
    #[command(flatten)]
    pub machine: Machine,
    /// Run the program as an ordinary user instead of root
    #[arg(long)]
    pub user: bool,
    /// Set a variable for the program; the host's are not passed on
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    pub env: Vec<(OsString, OsString)>,
    /// How long the boot may take, and then the program
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    pub timeout: Duration,
}

impl Setting {
    /// The job that runs `argv` this way.
    pub fn job(&self, argv: Vec<OsString>) -> Job {
        Job {
            env: self.env.clone(),
            user: self.user,
            timeout: self.timeout,
            ..Job::new(argv)
        }
    }
}

fn seconds(text: &str) -> Result<Duration, ParseIntError> {
    let seconds: NonZeroU32 = text.trim().trim_end_matches('s').parse()?;
    Ok(Duration::from_secs(seconds.get().into()))
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    setting: Setting,
    #[command(flatten)]
    card_log: CardLog,
    /// The program and its arguments: one of the guest's tools, or the path of a host program
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The switch for the cards' `tracing` events.
#[derive(clap::Args)]
pub struct CardLog {
    /// Print the card's log on standard error; `--card-log=trace` prints more
    #[arg(long, value_name = "LEVEL", num_args = 0..=1, require_equals = true, default_missing_value = "debug")]
    card_log: Option<LevelFilter>,
}

impl CardLog {
    /// Starts printing, if that was asked for.
    pub fn install(&self) {
        if let Some(level) = self.card_log {
            let log = tracing_subscriber::fmt()
                .with_max_level(level)
                .with_writer(io::stderr);
            log.with_timer(tracing_subscriber::fmt::time::uptime())
                .init();
        }
    }
}

fn variable(text: &str) -> Result<(OsString, OsString), &'static str> {
    let (name, value) = text
        .split_once('=')
        .filter(|(name, _)| !name.is_empty())
        .ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

/// Writes a job's output to the same stream of this process.
pub fn pass_through(stream: Stream, bytes: &[u8]) -> io::Result<()> {
    match stream {
        Stream::Stdout => io::stdout()
            .write_all(bytes)
            .and_then(|()| io::stdout().flush()),
        Stream::Stderr => io::stderr().write_all(bytes),
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    args.card_log.install();
    Ok(ExitCode::from(boot_and_run(args).unwrap_or_else(|error| {
        eprintln!("vm: {error:#}");
        GUEST_FAILED
    })))
}

fn boot_and_run(mut args: Args) -> Result<u8> {
    // A path outside /usr names a host program, whose directory the guest then has to see.
    let program = Path::new(&args.command[0]);
    if program.components().count() > 1
        && let Ok(program) = program.canonicalize()
        && (!program.starts_with("/usr")
            || program.starts_with("/usr/local")
            || program.starts_with("/usr/src"))
    {
        args.setting
            .machine
            .shares
            .extend(program.parent().map(Path::to_owned));
        args.command[0] = program.into();
    }
    let timeout = args.setting.timeout;
    let mut guest = Guest::boot(&args.setting.machine, timeout)?;
    let exit = guest.run(&args.setting.job(args.command), pass_through)?;
    match exit {
        Exit::Code(_) => {}
        Exit::Signal(_) => eprintln!("vm: the program was {exit}"),
        Exit::TimedOut => eprintln!(
            "vm: the program timed out after {timeout:?}\n{}",
            guest.console()
        ),
    }
    guest.power_off()?;
    Ok(exit.code())
}
