//! Which card a subcommand uses, and how it waits for it.

use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::{Context, Result, anyhow, bail};
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{
    Completion, CompletionQueue, ConnectOptions, Device, Error, GidChoice, PortNumber, PortState,
};

use crate::quantity;
use crate::report::remark;

/// How long a working card may stay silent.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args, Clone, Debug)]
pub struct DeviceArg {
    /// A card's name, interface or PCI address, or a software card: `sim`, `sim-ib`, `sim:cx4lx`,
    /// `sim:cx5`, `sim:cx6dx`, `sim:cx6-ib` or `sim:vf` [default: the first card with an active port]
    #[arg(short, long, value_name = "NAME|sim")]
    pub device: Option<String>,
}

#[derive(clap::Args, Clone, Debug)]
pub struct PathArgs {
    /// The card's port
    #[arg(long, default_value_t = 1, value_parser = quantity::narrow::<u8>)]
    port: u8,
    /// The local GID: `auto`, an index, an IP address or an interface
    #[arg(long, default_value = "auto")]
    gid: GidChoice,
}

impl PathArgs {
    pub fn connection(&self) -> ConnectOptions {
        ConnectOptions::default()
            .port(PortNumber::new(self.port))
            .gid(self.gid.clone())
    }
}

impl DeviceArg {
    /// The software card that the argument names, if it names one.
    pub fn profile(&self) -> Result<Option<Profile>> {
        let name = self.device.as_deref().unwrap_or_default().trim();
        Ok(match name.to_lowercase().replace('_', "-").as_str() {
            "sim" | "sim-roce" | "sim-eth" => Some(Profile::roce()),
            "sim-ib" | "sim-infiniband" => Some(Profile::infiniband()),
            name => name.strip_prefix("sim:").map(str::parse).transpose()?,
        })
    }

    /// The named card, or every card of the machine that opens. There is at least one.
    pub fn open_all(&self) -> Result<Vec<Device>> {
        let devices = match (self.profile()?, &self.device) {
            (Some(profile), _) => {
                Device::open_sim(&Fabric::new().add_card(profile)).map(|device| vec![device])
            }
            (None, Some(name)) => Device::open(name).map(|device| vec![device]),
            (None, None) => Device::list()
                .and_then(|all| open_each(all.iter().map(|info| info.name.as_str()), Device::open)),
        };
        devices.map_err(|error| match error {
            Error::NoDevice(_) => {
                anyhow!("{error}\nTo run on the software card instead, pass `--device sim`.")
            }
            other => other.into(),
        })
    }

    /// The named card, or the first that has an active port with an address of this network namespace.
    pub fn open(&self) -> Result<Device> {
        let trouble = |device: &Device| {
            let (port, gids) = (
                device.port(PortNumber::FIRST),
                device.gids(PortNumber::FIRST),
            );
            (
                !gids.is_ok_and(|table| GidChoice::Auto.pick(&table).is_ok()),
                !port.is_ok_and(|port| port.state == PortState::Active),
            )
        };
        let best = self.open_all()?.into_iter().min_by_key(trouble);
        best.context("no card was found; pass `--device sim` for the software card")
    }
}

/// Opens what it can, and remarks on the rest. It fails only if nothing opens.
fn open_each<'a, T>(
    names: impl Iterator<Item = &'a str>,
    open: impl Fn(&str) -> mlx5_direct::Result<T>,
) -> mlx5_direct::Result<Vec<T>> {
    let (mut opened, mut failures) = (Vec::new(), Vec::new());
    for name in names {
        match open(name) {
            Ok(device) => opened.push(device),
            Err(error) => failures.push((name, error)),
        }
    }
    let fatal = failures.pop_if(|_| opened.is_empty());
    for (name, error) in failures {
        remark(format_args!("warning: skipped {name}: {error}"));
    }
    fatal.map_or(Ok(opened), |(_, error)| Err(error))
}

/// Paces a loop that polls: it spins on a real card, gives way to a software one, and gives up on
/// one that has failed or stays silent.
pub struct Spinner {
    simulated: bool,
    empty_polls: u32,
    silent_since: Option<Instant>,
}

impl Spinner {
    pub fn new(device: &Device) -> Self {
        Self {
            simulated: device.info().is_simulated(),
            empty_polls: 0,
            silent_since: None,
        }
    }

    /// Called after a poll that gave something.
    #[inline]
    pub fn progressed(&mut self) {
        (self.empty_polls, self.silent_since) = (0, None);
    }

    /// Called after a poll that gave nothing. Now and then it calls `check_health`.
    #[inline]
    pub fn idle(&mut self, check_health: impl FnOnce() -> Result<()>) -> Result<()> {
        // Rarely enough that no system call falls inside a measured round trip.
        let polls_between_checks = if self.simulated { 1 << 10 } else { 1 << 22 };
        if self.simulated {
            thread::yield_now()
        } else {
            hint::spin_loop()
        }
        self.empty_polls += 1;
        if self.empty_polls < polls_between_checks {
            return Ok(());
        }
        self.empty_polls = 0;
        check_health()?;
        if self.silent_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            bail!("nothing completed for {PATIENCE:?}: run `mlx5-direct doctor`");
        }
        Ok(())
    }

    /// The next completion, which has to be a success.
    #[inline]
    pub fn next(&mut self, cq: &mut CompletionQueue) -> Result<Completion> {
        loop {
            if let Some(done) = cq.poll() {
                self.progressed();
                done.status()?;
                return Ok(done);
            }
            self.idle(|| Ok(cq.check_health()?))?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_that_will_not_open_hides_no_other() {
        let failure = Error::TimedOut { operation: "open" };
        let open = |name: &str| name.parse::<u8>().map_err(|_| failure.clone());
        assert_eq!(
            open_each(["bad", "1", "bad", "2"].into_iter(), open),
            Ok(vec![1, 2])
        );
        assert_eq!(open_each(["bad"].into_iter(), open), Err(failure.clone()));
    }
}
