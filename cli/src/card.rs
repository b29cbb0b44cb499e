//! Which card a subcommand uses, and how it waits for it.

use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::{Result, anyhow, bail};
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{
    Completion, CompletionQueue, ConnectOptions, Device, Error, GidChoice, PortNumber, PortState,
};

/// How long a working card may stay silent.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args, Clone, Debug)]
pub struct DeviceArg {
    /// A card's name, interface or PCI address, or `sim` for the software card (`sim-ib` for
    /// InfiniBand) [default: the machine's first card with an active port]
    #[arg(short, long, value_name = "NAME|sim")]
    pub device: Option<String>,
}

#[derive(clap::Args, Clone, Debug)]
pub struct PathArgs {
    /// The card's port
    #[arg(long, default_value_t = 1)]
    port: u8,
    /// The local GID: `auto`, an index, an IP address or an interface
    #[arg(long, default_value = "auto")]
    gid: GidChoice,
}

impl PathArgs {
    pub fn connection(&self) -> ConnectOptions {
        ConnectOptions {
            port: PortNumber::new(self.port),
            gid: self.gid.clone(),
            ..ConnectOptions::default()
        }
    }
}

impl DeviceArg {
    /// The software card that the argument names, if it names one.
    pub fn profile(&self) -> Option<Profile> {
        let name = self
            .device
            .as_ref()?
            .trim()
            .to_lowercase()
            .replace('_', "-");
        match name.as_str() {
            "sim" | "sim-roce" | "sim-eth" => Some(Profile::roce().tag_matching(true)),
            "sim-ib" | "sim-infiniband" => Some(Profile::infiniband()),
            _ => None,
        }
    }

    /// The named card, or every card of the machine.
    pub fn open_all(&self) -> Result<Vec<Device>> {
        let devices = match (self.profile(), &self.device) {
            (Some(profile), _) => {
                Device::open_sim(&Fabric::new().add_card(profile)).map(|device| vec![device])
            }
            (None, Some(name)) => Device::open(name).map(|device| vec![device]),
            (None, None) => Device::list()
                .and_then(|all| all.iter().map(|info| Device::open(&info.name)).collect()),
        };
        devices.map_err(|error| match error {
            Error::NoDevice(_) => {
                anyhow!("{error}\nTo run on the software card instead, pass `--device sim`.")
            }
            other => other.into(),
        })
    }

    /// The named card, or the first that has an active port.
    pub fn open(&self) -> Result<Device> {
        let devices = self.open_all()?;
        let is_active = |device: &&Device| {
            device
                .port(PortNumber::FIRST)
                .is_ok_and(|port| port.state == PortState::Active)
        };
        let device = devices.iter().find(is_active).or(devices.first());
        device
            .cloned()
            .ok_or_else(|| anyhow!("no card was found; pass `--device sim` for the software card"))
    }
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
    pub fn idle(&mut self, check_health: impl FnOnce() -> mlx5_direct::Result<()>) -> Result<()> {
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
            self.idle(|| cq.check_health())?;
        }
    }
}
