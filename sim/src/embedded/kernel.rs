//! Everything behind a fabric's lock: the cards, and the kernel's state on top of them.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::cm::{ConnectionManager, Interface, Path};
use super::descriptor::FileId;
use super::identity::Identity;
use super::inspect::LiveObjects;
use super::pins::Pins;
use super::script::{Notes, Script};
use super::time::Sleepers;
use super::uverbs::{Device, OpenFile, Session};
use crate::card::{CardId, Doorbells, Event, EventKind, Network, Profile, Violation};

/// The time that passes with each step of a stepped fabric.
const STEP_TIME: Duration = Duration::from_nanos(100);

/// Where the clocks of a stepped fabric start, so that a seed repeats its timestamps too.
const STEPPED_EPOCH: Duration = Duration::from_secs(1_700_000_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    /// Time is the host's, counted from this instant.
    Threaded(Instant),
    Stepped,
    Null,
}

/// The part of the [`Kernel`] that commands act on.
pub(super) struct Host {
    pub network: Network,
    pub devices: Vec<Device>,
    pub files: BTreeMap<FileId, OpenFile>,
    pub cm: ConnectionManager,
}

pub(super) struct Kernel {
    pub host: Host,
    pub script: Script,
    pub paused: bool,
    pub works_before_commands: bool,
    pub sleepers: Sleepers,
    /// Work does not move a stepped clock past this time.
    pub horizon: Duration,
    mode: Mode,
    pub epoch: Duration,
    violations: Vec<Violation>,
}

impl Host {
    pub fn session<'a>(&'a mut self, id: FileId, notes: &'a mut Notes) -> Session<'a> {
        let file = self
            .files
            .get_mut(&id)
            .expect("a file is registered while it is open");
        let device = &mut self.devices[file.card.0 as usize];
        Session::new(&mut self.network, &self.cm.interfaces, device, file, notes)
    }

    pub fn live_objects(&self, card: Option<CardId>) -> LiveObjects {
        let mut live = LiveObjects::default();
        self.files
            .values()
            .filter(|file| card.is_none_or(|card| card == file.card))
            .for_each(|file| file.count(&mut live));
        live.cm_ids = if card.is_none() {
            self.cm.live_ids()
        } else {
            0
        };
        live
    }

    fn deliver(&mut self, Event { card, kind }: Event) {
        let index = card.0 as usize;
        if self.devices[index].removed {
            return;
        }
        self.devices[index].events.deliver(&kind);
        match kind {
            EventKind::PortUp | EventKind::PortDown => {
                self.cm.interfaces[index].up = kind == EventKind::PortUp
            }
            EventKind::DeviceFatal => {
                self.devices[index].removed = true;
                let users = self.files.iter().filter(|(_, file)| file.card == card);
                for file in users.map(|(&id, _)| id).collect::<Vec<_>>() {
                    self.session(file, &mut Notes::default()).release_hardware();
                }
                self.cm.remove_interface(index);
            }
            _ => {}
        }
    }
}

impl Kernel {
    pub fn new(mode: Mode, seed: u64) -> Self {
        let epoch = match mode {
            Mode::Threaded(_) => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            Mode::Stepped | Mode::Null => STEPPED_EPOCH,
        };
        let mut host = Host {
            network: Network::new(seed),
            devices: Vec::new(),
            files: BTreeMap::new(),
            cm: ConnectionManager::default(),
        };
        host.cm.rng.seed(seed);
        Self {
            host,
            script: Script::default(),
            paused: false,
            works_before_commands: false,
            sleepers: Sleepers::default(),
            horizon: Duration::MAX,
            mode,
            epoch,
            violations: Vec::new(),
        }
    }

    pub fn add_card(&mut self, profile: Profile) -> io::Result<Arc<Identity>> {
        // A card that believes that it sees every store leaves the doorbell records alone, as a null card must.
        let doorbells = if self.mode == Mode::Null {
            Doorbells::Trapped
        } else {
            Doorbells::Polled
        };
        let bar = super::bar::Bar::new(
            profile.limits.uar_pages,
            profile.model.clock_khz,
            self.epoch,
        )?;
        let pins = Arc::new(Pins::default());
        let card = self
            .host
            .network
            .add_card(profile.clone(), pins.clone(), doorbells);
        self.host
            .network
            .step_real_time(card, self.epoch.as_nanos() as i64);
        let device = Device::new(&mut self.host.network, card, profile, pins, bar)?;
        let identity = device.identity.clone();
        self.host.network.set_port_mtu(card, 128 << identity.mtu);
        self.host.devices.push(device);
        self.set_time(self.host.network.time());
        self.host.cm.interfaces.push(Interface {
            identity: identity.clone(),
            up: true,
            removed: false,
            paths: Vec::new(),
        });
        self.update_reach();
        Ok(identity)
    }

    pub fn violations(&mut self) -> &mut Vec<Violation> {
        self.violations
            .append(&mut self.host.network.take_violations());
        &mut self.violations
    }

    pub fn now(&self) -> Duration {
        match self.mode {
            Mode::Threaded(start) => start.elapsed(),
            Mode::Stepped | Mode::Null => self.host.network.time(),
        }
    }

    /// Lets the time of one piece of work pass on a stepped fabric.
    pub fn count_step(&mut self) {
        if self.mode == Mode::Stepped {
            self.sleepers.activity += 1;
            self.set_time(self.now().saturating_add(STEP_TIME).min(self.horizon));
        }
    }

    /// Tells rdma_cm what is wrong with the paths between the cards.
    pub fn update_reach(&mut self) {
        let Host { network, cm, .. } = &mut self.host;
        let cards = 0..cm.interfaces.len() as u32;
        for (from, interface) in cards.clone().zip(&mut cm.interfaces) {
            let path = |to| {
                let (delay, loss) = network.delay_and_loss(CardId(from), CardId(to));
                Path { delay, loss }
            };
            interface.paths = cards.clone().map(path).collect();
        }
    }

    pub fn set_time(&mut self, now: Duration) {
        self.host.network.set_time(now);
        self.host.cm.set_time(self.host.network.time());
        let Host {
            network, devices, ..
        } = &mut self.host;
        for Device { card, bar, .. } in devices {
            bar.set_clock(network.clock_ticks(*card), network.real_time(*card));
        }
    }

    fn take_doorbells(&mut self) -> bool {
        match self.mode {
            Mode::Null => return false,
            Mode::Threaded(start) => self.set_time(start.elapsed().max(self.host.network.time())),
            Mode::Stepped => {}
        }
        let Host {
            network, devices, ..
        } = &mut self.host;
        devices
            .iter()
            .fold(false, |rung, device| device.take_doorbells(network) | rung)
    }

    pub fn deliver_events(&mut self) {
        while let Some(event) = self.host.network.take_event() {
            self.host.deliver(event);
        }
        self.host
            .devices
            .iter_mut()
            .for_each(|device| device.events.refill());
    }

    /// Takes in the doorbells and does up to `budget` pieces of work. False if there was nothing to do.
    pub fn work(&mut self, budget: usize) -> bool {
        let mut worked = self.take_doorbells();
        if self.mode != Mode::Null {
            for _ in 0..budget {
                if !self.host.network.step() {
                    break;
                }
                worked = true;
                self.count_step();
            }
        }
        self.deliver_events();
        worked
    }

    /// When there will be work or an event even without a doorbell.
    pub fn next_deadline(&self) -> Option<Duration> {
        let Host { network, cm, .. } = &self.host;
        (network.next_deadline().into_iter().chain(cm.next_arrival())).min()
    }

    /// In a stepped fabric, moves the clock to the next timer. False if there is none.
    pub fn skip_to_timer(&mut self) -> bool {
        let deadline = self.next_deadline().filter(|_| self.mode == Mode::Stepped);
        deadline
            .map(|deadline| self.set_time(deadline.max(self.host.network.time())))
            .is_some()
    }

    /// Brings the cards up to date with the doorbells that were rung before a command.
    ///
    /// A real card is done with a few requests long before a system call arrives, so a running fabric catches up too.
    /// A stepped or paused one does no work unless asked, which leaves the order of things to the test.
    pub fn catch_up(&mut self) {
        const BUDGET: usize = 256;
        self.sleepers.activity += 1;
        self.work(match self.mode {
            Mode::Threaded(_) if !self.paused => BUDGET,
            Mode::Stepped if self.works_before_commands => usize::MAX,
            _ => 0,
        });
    }
}
