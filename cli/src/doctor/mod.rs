//! `doctor`: checks the machine's set-up, and gives the fix for each finding.

mod card;
mod host;

use std::fmt;
use std::path::Path;

use anyhow::Result;
use mlx5_direct::Device;
use serde::Serialize;

use self::host::Host;
use crate::card::DeviceArg;
use crate::report;

#[derive(clap::Args)]
#[command(mut_arg("device", |arg| arg.help("Check only this card, or `sim` for the software card")))]
pub struct Args {
    #[command(flatten)]
    device: DeviceArg,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// The driver works, but not all of it or not at its best.
    Warn,
    Fail,
}

#[derive(Debug, Serialize)]
struct Finding {
    name: &'static str,
    result: Verdict,
    detail: String,
    fix: Option<String>,
}

impl Finding {
    fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self {
            name,
            result: Verdict::Ok,
            detail: detail.into(),
            fix: None,
        }
    }

    fn warn(name: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            name,
            result: Verdict::Warn,
            detail: detail.into(),
            fix: Some(fix.into()),
        }
    }

    fn fail(name: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            result: Verdict::Fail,
            ..Self::warn(name, detail, fix)
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    simulated: bool,
    checks: Vec<Finding>,
}

pub fn run(args: &Args) -> Result<Report> {
    let host = Host::new(Path::new("/"));
    let (mut checks, mut devices) = (Vec::new(), Vec::new());
    if args.device.profile()?.is_some() {
        devices = args.device.open_all()?;
    } else {
        checks.extend(host.modules());
        checks.extend(host.nodes());
        // Each by itself, so that one card that will not open does not hide the others.
        let names = match &args.device.device {
            Some(name) => Ok(vec![name.clone()]),
            None => Device::list().map(|all| all.into_iter().map(|info| info.name).collect()),
        };
        let opened = names.map_or_else(
            |error| vec![Err(error)],
            |names| names.iter().map(|name| Device::open(name)).collect(),
        );
        let any_opens = opened.iter().any(Result::is_ok);
        let finding = if any_opens {
            Finding::warn
        } else {
            Finding::fail
        };
        for device in opened {
            match device {
                Ok(device) => devices.push(device),
                Err(error) => checks.push(finding(
                    "device",
                    error.to_string(),
                    "fit a ConnectX-4 or later and fix the findings above, or pass `--device sim` for the software card",
                )),
            }
        }
    }
    checks.extend([
        host::memlock(host::memlock_limit()?, host.can_lock_any_memory()),
        host.huge_pages(),
    ]);
    for device in &devices {
        checks.extend(card::examine(device));
        checks.push(host.numa(
            &device.info().name,
            device.info().numa_node,
            &host::allowed_cpus()?,
        ));
    }
    Ok(Report {
        simulated: devices.iter().any(|device| device.info().is_simulated()),
        checks,
    })
}

impl report::Report for Report {
    fn passed(&self) -> bool {
        self.checks
            .iter()
            .all(|finding| finding.result != Verdict::Fail)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding {
            name,
            result,
            detail,
            fix,
        } in &self.checks
        {
            let result = match result {
                Verdict::Ok => "ok",
                Verdict::Warn => "warn",
                Verdict::Fail => "FAIL",
            };
            writeln!(f, "{result:<5} {name:<11} {detail}")?;
            if let Some(fix) = fix {
                writeln!(f, "{:18}fix: {fix}", "")?;
            }
        }
        if self.simulated {
            writeln!(f, "The card is simulated.")?;
        }
        Ok(())
    }
}
