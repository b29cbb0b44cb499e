//! `cargo xtask vm-test`: the scenarios of `xtask/scenarios`, in as few boots as they allow.

pub mod programs;
mod scenario;

use std::ffi::OsString;
use std::fs::Permissions;
use std::num::NonZeroUsize;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use anyhow::{Result, anyhow, ensure};

use self::scenario::Scenario;
use crate::process::workspace;
use crate::vm::command::{CardLog, Setting, pass_through};
use crate::vm::{Exit, Guest, Kernel, Link};

const BOOT_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Args {
    /// The scenarios to run [default: all]
    #[arg(value_name = "SCENARIO")]
    names: Vec<String>,
    /// Make the slow runs instead of the quick ones: the other kernels, and more combinations
    #[arg(long)]
    full: bool,
    /// Boot this kernel for every run
    #[arg(long, ignore_case = true)]
    kernel: Option<Kernel>,
    /// Only the runs on this link type
    #[arg(long, ignore_case = true)]
    link: Option<Link>,
    /// Print the runs instead of making them
    #[arg(long)]
    list: bool,
    /// How many guests run at a time
    #[arg(long, short, value_name = "N", default_value = "1")]
    jobs: NonZeroUsize,
    /// Print all output as it comes, not only that of failures
    #[arg(long, short)]
    verbose: bool,
    /// Print the guests' consoles on standard error
    #[arg(long)]
    console: bool,
    #[command(flatten)]
    card_log: CardLog,
    /// Arguments for the scenarios' scripts, such as the name of one test of `suite`
    #[arg(last = true)]
    arguments: Vec<OsString>,
}

/// One scenario in one setting.
struct Run<'a> {
    scenario: &'a Scenario,
    setting: Setting,
}

impl fmt::Display for Run<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let machine = &self.setting.machine;
        write!(
            f,
            "{} [{} {}",
            self.scenario.name,
            machine.kernel,
            machine.link()
        )?;
        if let Some(profile) = &machine.profile {
            write!(f, " {profile}")?;
        }
        for (applies, word) in [
            (machine.no_blueflame, " no-blueflame"),
            (machine.real_time_clock, " real-time-clock"),
            (machine.late_doorbells, " late-doorbells"),
            (self.setting.user, " user"),
        ] {
            f.write_str(if applies { word } else { "" })?;
        }
        for (name, value) in &self.setting.env {
            write!(f, " {}={}", name.display(), value.display())?;
        }
        f.write_str("]")
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    args.card_log.install();
    env::set_current_dir(workspace())?;
    let scenarios = scenario::load(Path::new("xtask/scenarios"))?;
    let mut runs = select(&scenarios, &args)?;
    if args.list {
        runs.iter().for_each(|run| println!("{run}"));
        return Ok(ExitCode::SUCCESS);
    }

    let directory = tempfile::Builder::new()
        .prefix("mlx5-programs-")
        .permissions(Permissions::from_mode(0o755))
        .tempdir()?;
    let programs = &directory.path().canonicalize()?;
    let needs = runs.iter().flat_map(|run| {
        let packages = &run.setting.machine.packages;
        run.scenario.needs.iter().map(move |need| (need, packages))
    });
    programs::build(&needs.collect(), programs)?;
    for Run { setting, .. } in &mut runs {
        setting.machine.shares.push(programs.clone());
        setting.machine.console = args.console;
    }

    let mut boots: Vec<_> = runs
        .chunk_by(|a, b| a.setting.machine == b.setting.machine)
        .collect();
    boots.sort_by_key(|runs| runs.len());
    let boots = Mutex::new(boots);
    let runner = Runner {
        args: &args,
        programs,
        results: Mutex::default(),
    };
    thread::scope(|scope| {
        for _ in 0..args.jobs.get() {
            scope.spawn(|| {
                let next = || boots.lock().expect("no panic under the lock").pop();
                std::iter::from_fn(next).for_each(|runs| runner.run_all(runs));
            });
        }
    });

    let Results { passed, failed } = runner.results.into_inner()?;
    failed.iter().for_each(|name| println!("FAILED {name}"));
    println!("vm-test: {passed} passed, {} failed", failed.len());
    Ok(if failed.is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// The runs that `args` ask for, ordered by machine, and in each those that spoil the guest last.
fn select<'a>(scenarios: &'a [Scenario], args: &Args) -> Result<Vec<Run<'a>>> {
    let known: Vec<_> = scenarios
        .iter()
        .map(|scenario| scenario.name.as_str())
        .collect();
    for name in &args.names {
        ensure!(
            known.contains(&name.as_str()),
            "no scenario is called {name:?}; there are {}",
            known.join(", ")
        );
    }
    let mut runs: Vec<Run> = Vec::new();
    for scenario in scenarios
        .iter()
        .filter(|scenario| args.names.is_empty() || args.names.contains(&scenario.name))
    {
        for setting in scenario.settings(args.full) {
            let mut setting = setting.clone();
            setting.machine.kernel = args.kernel.unwrap_or(setting.machine.kernel);
            let repeated = runs
                .iter()
                .any(|run| run.scenario.name == scenario.name && run.setting == setting);
            if !repeated && args.link.is_none_or(|link| link == setting.machine.link()) {
                runs.push(Run { scenario, setting });
            }
        }
    }
    ensure!(
        !runs.is_empty(),
        "nothing to run: try --full, or another --link"
    );
    runs.sort_by_key(|run| (run.setting.machine.clone(), run.scenario.spoils_guest));
    Ok(runs)
}

#[derive(Default)]
struct Results {
    passed: usize,
    failed: Vec<String>,
}

struct Runner<'a> {
    args: &'a Args,
    programs: &'a Path,
    results: Mutex<Results>,
}

impl Runner<'_> {
    /// Makes runs that share a machine, which is booted again only after one has spoiled it.
    fn run_all(&self, runs: &[Run]) {
        let mut rest = runs;
        while let Some(first) = rest.first() {
            match Guest::boot(&first.setting.machine, BOOT_TIMEOUT) {
                Ok(guest) => rest = self.run_while_fit(guest, rest),
                Err(error) => {
                    println!("{error:#}");
                    return rest
                        .iter()
                        .for_each(|run| self.record(run, Err(anyhow!("no guest"))));
                }
            }
        }
    }

    /// Returns the runs that are left.
    fn run_while_fit<'r>(&self, mut guest: Guest, mut runs: &'r [Run<'r>]) -> &'r [Run<'r>] {
        while let Some(run) = runs.split_off_first() {
            let start = Instant::now();
            let mut output = Vec::new();
            let exit = guest.run(&run.setting.job(self.command(run)), |stream, bytes| {
                if self.args.verbose {
                    return pass_through(stream, bytes);
                }
                output.extend_from_slice(bytes);
                Ok(())
            });
            let output = String::from_utf8_lossy(&output);
            match exit {
                Ok(Exit::SUCCESS) if run.scenario.spoils_guest || runs.is_empty() => {
                    self.record(run, guest.power_off().map(|()| start.elapsed()));
                    break;
                }
                Ok(Exit::SUCCESS) => self.record(run, Ok(start.elapsed())),
                Ok(exit) => {
                    self.record(run, Err(anyhow!("{exit}\n{output}{}", guest.console())));
                    if run.scenario.spoils_guest {
                        break;
                    }
                }
                Err(error) => {
                    self.record(
                        run,
                        Err(anyhow!(
                            "{error:#}\n--- the scenario's output ---\n{output}"
                        )),
                    );
                    break;
                }
            }
        }
        runs
    }

    fn command(&self, run: &Run) -> Vec<OsString> {
        let mut argv: Vec<OsString> = vec!["bash".into(), "xtask/scenarios/support/run.sh".into()];
        argv.extend([self.programs.into(), run.scenario.script.clone().into()]);
        argv.extend_from_slice(&self.args.arguments);
        argv
    }

    fn record(&self, run: &Run, result: Result<Duration>) {
        let mut results = self.results.lock().expect("no panic under the lock");
        match result {
            Ok(time) => {
                println!("ok     {run} {:.0} s", time.as_secs_f32());
                results.passed += 1;
            }
            Err(error) => {
                println!("FAILED {run}: {error:#}");
                results.failed.push(run.to_string());
            }
        }
    }
}
