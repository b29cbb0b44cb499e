//! Two hosts, all that a seed has made on them, and the choice of what happens next.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;

use mlx5_direct::sim::{Card, Fabric, Fault, Profile, Quirks};
use mlx5_direct::{
    Buffer, CompletionQueue, CqHandle, CqNumber, Device, Error, Flow, Frozen, Pool,
    ProtectionDomain, QpHandle, QpState, QpType, Receiver, Recipient, Region, RemoteSlice, Sender,
    Srq, SrqHandle, SrqNumber, TagHandle, TagList, UnexpectedCount, XrcDomain,
};

use crate::dice::Dice;
use crate::ledger::{Ledger, QueueId};

/// Which commands the kernel refuses.
#[derive(Clone, Copy, Debug)]
pub enum Failures {
    None,
    /// A few, for a third of the seeds.
    Random,
    Nth(u64),
}

/// The most commands that fail in one run, and so the most tries that anything needs to repeat.
pub const MOST_FAILURES: usize = 3;

/// How often each operation, outcome and mishap has been met.
#[derive(Default)]
pub struct Tally(BTreeMap<String, u64>);

impl Tally {
    pub fn count(&mut self, what: impl fmt::Display) {
        *self.0.entry(what.to_string()).or_default() += 1;
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(what, count)| format!("{what} {count}"))
    }
}

/// Every handle is an option, since it may have been dropped, or never made.
pub struct Host {
    pub card: Card,
    pub device: Option<Device>,
    pub pd: Option<ProtectionDomain>,
    pub pool: Option<Pool>,
    pub region: Option<Region>,
    /// It outlives the region, as a peer's copy would.
    pub remote: Option<RemoteSlice>,
    pub xrc: Option<XrcDomain>,
    /// A message that is sent again and again, with its number.
    pub frozen: Option<(usize, Frozen)>,
    /// All of the pool's free buffers, poisoned. So whatever the pool has, has just come back.
    pub spare: Vec<Buffer>,
}

pub struct Cq {
    pub host: usize,
    pub number: CqNumber,
    pub poller: Option<CompletionQueue>,
    pub handle: Option<CqHandle>,
    pub has_failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SrqKind {
    Plain,
    Xrc,
    Tagged,
}

pub struct SharedQueue {
    pub host: usize,
    pub kind: SrqKind,
    pub number: SrqNumber,
    /// Every CQ that it has ever fed.
    pub cqs: Vec<usize>,
    pub ring: Option<Srq>,
    pub handle: Option<SrqHandle>,
    pub receives: QueueId,
    pub list: Option<TagList>,
    pub listed: QueueId,
    pub tags: Vec<TagHandle>,
    pub unexpected: UnexpectedCount,
}

pub struct Qp {
    pub host: usize,
    pub qp_type: QpType,
    /// For sends, and for receives.
    pub cqs: [usize; 2],
    pub srq: Option<usize>,
    pub sender: Option<Sender>,
    pub receiver: Option<Receiver>,
    pub sends: QueueId,
    pub receives: QueueId,
    pub peer_host: usize,
    pub peer: Option<usize>,
    /// The XRC queue that it sends to.
    pub peer_srq: Option<usize>,
    pub xrc_target: Option<QpHandle>,
    pub recipient: Option<Recipient>,
    pub flow: Option<Flow>,
}

pub struct World<'a> {
    pub dice: Dice,
    pub fabric: Fabric,
    pub is_ethernet: bool,
    pub hosts: [Host; 2],
    pub cqs: Vec<Cq>,
    pub srqs: Vec<SharedQueue>,
    pub qps: Vec<Qp>,
    pub ledger: Ledger,
    pub tally: &'a mut Tally,
    /// To the driver these are forgotten, until the very end shows that they were all that leaked.
    pub forgotten: Vec<Box<dyn Any>>,
    pub commands_may_fail: bool,
    pub destroy_was_refused: bool,
    traced: bool,
}

impl<'a> World<'a> {
    pub fn new(seed: u64, failures: Failures, traced: bool, tally: &'a mut Tally) -> Self {
        let (mut dice, fabric) = (Dice(seed), Fabric::stepped(seed));
        let is_ethernet = dice.one_in(2);
        let profile = if is_ethernet {
            Profile::roce().tag_matching(true)
        } else {
            Profile::infiniband()
        };
        let quirks = dice.roll(0..1 << 16) * usize::from(dice.one_in(2));
        let profile = profile.quirks(Quirks::from_bits_truncate(quirks as u32));
        let hosts = [(); 2].map(|()| Host {
            card: fabric.add_card(profile.clone().blueflame(!dice.one_in(4))),
            device: None,
            pd: None,
            pool: None,
            region: None,
            remote: None,
            xrc: None,
            frozen: None,
            spare: Vec::new(),
        });
        // Dice of their own, so that the workload is the same up to the first failure.
        let mut fate = Dice(!seed);
        let doomed = match failures {
            Failures::Random if fate.one_in(3) => [(); MOST_FAILURES]
                .map(|()| fate.roll(10..200) as u64)
                .to_vec(),
            Failures::Nth(nth) => vec![nth],
            _ => Vec::new(),
        };
        for &nth in &doomed {
            fabric.fail_command(nth, fate.of(&[libc::ENOMEM, libc::ETIMEDOUT, libc::EINVAL]));
            fabric.start_command_log();
        }
        Self {
            dice,
            fabric,
            is_ethernet,
            hosts,
            cqs: Vec::new(),
            srqs: Vec::new(),
            qps: Vec::new(),
            ledger: Ledger::default(),
            tally,
            forgotten: Vec::new(),
            commands_may_fail: !doomed.is_empty(),
            destroy_was_refused: false,
            traced,
        }
    }

    pub fn trace(&self, what: fmt::Arguments<'_>) {
        if self.traced {
            println!("  {what}");
        }
    }

    /// The value, unless the call failed, for which there has to be a reason.
    pub fn tolerate<T>(&mut self, result: Result<T, Error>) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        self.trace(format_args!("error: {error}"));
        let has_reason = match error {
            Error::DeviceRemoved { .. } => self.hosts.iter().any(|host| host.card.is_removed()),
            Error::CqFailed(number) => self
                .cqs
                .iter()
                .any(|cq| cq.number == number && cq.has_failed),
            // A restart that was given up leaves one end there.
            Error::WrongState {
                state: QpState::Reset,
                ..
            } => true,
            Error::OverLimit { field, .. } => field.contains("CQ capacity"),
            _ if error.to_string().contains("completions of dropped queues") => self
                .qps
                .iter()
                .any(|qp| qp.sender.is_none() || qp.receiver.is_none()),
            _ if ["nobody can poll", "`CompletionQueue` was dropped"]
                .iter()
                .any(|words| error.to_string().contains(words)) =>
            {
                self.cqs.iter().any(|cq| cq.poller.is_none())
            }
            _ => (0..self.cqs.len()).any(|cq| self.is_dead(cq)),
        };
        assert!(has_reason || self.commands_may_fail, "{error}");
        if !has_reason {
            self.tally.count("refused-command");
        }
        None
    }

    /// Whether the card will write nothing more to that CQ.
    pub fn is_dead(&self, cq: usize) -> bool {
        self.cqs[cq].has_failed || self.hosts[self.cqs[cq].host].card.is_removed()
    }

    pub fn work(&mut self) {
        (0..2).for_each(|host| _ = self.open_host(host));
        for _ in 0..self.dice.roll(1..3) {
            self.add_link();
        }
        // Calm seeds get further into their rings, and wild ones pile fault on fault.
        let calm = self.dice.of(&[1, 2, 8]);
        for _ in 0..self.dice.roll(20..140) {
            match self.dice.roll(0..100) {
                0..28 => _ = self.post_sends(),
                28..42 => _ = self.post_receives(),
                42..50 => _ = self.edit_tag_list(),
                50..66 => self.step(),
                66..81 => _ = self.poll(),
                81..84 => _ = self.poll_frames(),
                84..88 => _ = self.check_health(),
                88 => _ = self.add_link(),
                _ if !self.dice.one_in(calm) => {}
                89..95 => self.inject(),
                95 => _ = self.restart(),
                _ => self.let_go_of_one(),
            }
            self.sweep();
        }
    }

    pub fn step(&mut self) {
        let steps = self.dice.of(&[1, 2, 5, 20, 50]);
        self.trace(format_args!("the cards take {steps} steps"));
        (0..steps).for_each(|_| _ = self.fabric.step());
    }

    fn inject(&mut self) {
        let (mut host, times) = (self.dice.roll(0..2), self.dice.roll(1..10) as u32);
        let mut fault = self.dice.of(&[
            Fault::LinkDown,
            Fault::LinkUp,
            Fault::Silence,
            Fault::ReceiverNotReady { times },
            Fault::LosePackets { times },
            Fault::RetriesExhausted,
            Fault::RemoteAccessError,
            Fault::LocalProtectionError,
            Fault::QpFatal(None),
            Fault::CqError(None),
            Fault::Removal,
        ]);
        if fault == Fault::CqError(None) {
            let Some(cq) = self.dice.find(&self.cqs, |cq| cq.handle.is_some()) else {
                return;
            };
            let cq = &mut self.cqs[cq];
            (host, cq.has_failed) = (cq.host, true);
            fault = Fault::CqError(Some(mlx5_direct::sim::CqNumber(cq.number.get())));
            self.tally.count("cq-error");
        } else if fault == Fault::Removal {
            self.tally.count("removal");
        }
        self.trace(format_args!("{fault:?} on host {host}"));
        let injected = self.hosts[host].card.inject(fault);
        assert!(
            injected.is_ok() || fault == Fault::QpFatal(None),
            "{injected:?}"
        );
    }
}
