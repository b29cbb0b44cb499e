//! The second world: connections by address, tag endpoints and futures, on two hosts.
//!
//! It is apart from the first because it knows no rings, only what these calls promise their users.

mod connections;
mod ending;
mod messages;
mod restart;
mod tags;
mod tasks;

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use mlx5_direct::cm::{Listener, Options};
use mlx5_direct::sim::{Card, Fabric, Fault, Profile};
use mlx5_direct::{
    Access, Buffer, Device, Error, Pool, PoolOptions, ProtectionDomain, QpOptions, QpState,
};

use self::connections::{Connecting, End};
use self::messages::Messages;
use self::tags::{Endpoint, Peer};
use self::tasks::Tasks;
use crate::dice::Dice;
use crate::memory::{BUFFER_SIZE, BUFFERS, POISON};
use crate::world::Tally;

/// What the default seeds have to meet.
pub const COVERAGE: &str = "accepted connected-by-future cancelled-connect cancelled-wait cancelled-close \
    message-received closed taken-apart learned-of-end Flushed \
    tag-link cancelled-tag-connect tag-closed injected eager-received rendezvous-received tag-cancelled tag-peer-failed endpoint-dropped \
    removal refused-command forgotten failed-keepalive";

const CONNECTIONS_PORT: u16 = 7471;
const TAGS_PORT: u16 = 7472;

/// Every handle is an option, since it may have been dropped.
struct Host {
    card: Card,
    device: Option<Device>,
    pd: Option<ProtectionDomain>,
    pool: Option<Pool>,
    /// All of the pool's free buffers, poisoned.
    spare: Vec<Buffer>,
    listener: Option<Listener>,
    tag_listener: Option<Listener>,
    /// Its card or one of its CQs has failed, perhaps with messages that it had acknowledged.
    may_lose: bool,
    /// Like librdmacm, it has no marker, probes nobody, and allows writes.
    is_foreign: bool,
}

/// What has gone wrong on purpose, and so which promises still hold.
#[derive(Default)]
struct Mishaps {
    /// A peer may have gone without a word.
    network: bool,
    /// A card has failed a request, a QP or itself, or the kernel a command.
    host: bool,
    /// A QP could not be stopped, so memory that its peer may read is rightly leaked.
    unstopped: bool,
    /// That fails a QP with receives on it, even in the middle of its handshake.
    cq_dropped: bool,
}

pub struct Sessions<'a> {
    dice: Dice,
    fabric: Fabric,
    hosts: [Host; 2],
    connecting: Vec<Connecting>,
    ends: Vec<End>,
    endpoints: Vec<Endpoint>,
    peers: Vec<Peer>,
    messages: Messages,
    mishaps: Mishaps,
    tasks: Tasks,
    tally: &'a mut Tally,
    traced: bool,
}

impl Host {
    fn new(card: Card, is_foreign: bool) -> Result<Self, Error> {
        let device = Device::open_sim(&card)?;
        let pd = device.create_pd()?;
        let pool = PoolOptions::new(BUFFERS, BUFFER_SIZE).remote_read(true);
        let listen = |port| Listener::bind_with((card.ipv4(), port), &options_on(&pd, is_foreign));
        Ok(Self {
            pool: Some(pd.create_pool_with(&pool)?),
            spare: Vec::new(),
            listener: Some(listen(CONNECTIONS_PORT)?),
            tag_listener: Some(listen(TAGS_PORT)?),
            may_lose: false,
            is_foreign,
            device: Some(device),
            pd: Some(pd),
            card,
        })
    }

    fn address(&self, port: u16) -> SocketAddr {
        (self.card.ipv4(), port).into()
    }

    /// Poisons the buffers that have come back, so that the card can use none unnoticed.
    fn sweep(&mut self) {
        while let Some(mut buffer) = self.pool.as_mut().and_then(Pool::take) {
            buffer.set(&POISON).expect("room");
            self.spare.push(buffer);
        }
    }

    fn take_buffer(&mut self) -> Option<Buffer> {
        let buffer = self.spare.pop()?;
        assert!(buffer[..] == POISON, "the card wrote to a free buffer");
        Some(buffer)
    }
}

fn options_on(pd: &ProtectionDomain, is_foreign: bool) -> Options {
    let options = Options::on(pd).qp(QpOptions::default().send_depth(8).receive_depth(8));
    match is_foreign {
        true => options.peer_timeout(None).access(Access::REMOTE_WRITE),
        false => options,
    }
}

impl<'a> Sessions<'a> {
    pub fn new(seed: u64, traced: bool, tally: &'a mut Tally) -> Self {
        let (mut dice, fabric) = (Dice(seed), Fabric::stepped(seed));
        let profile = dice.of(&[Profile::infiniband, Profile::roce, Profile::connectx6_dx])();
        let host = |is_foreign| {
            Host::new(fabric.add_card(profile.clone()), is_foreign).expect("a healthy card")
        };
        Self {
            hosts: [false, dice.one_in(4)].map(host),
            dice,
            fabric,
            connecting: Vec::new(),
            ends: Vec::new(),
            endpoints: Vec::new(),
            peers: Vec::new(),
            messages: Messages::default(),
            mishaps: Mishaps::default(),
            tasks: Tasks::new(),
            tally,
            traced,
        }
    }

    fn trace(&self, what: fmt::Arguments<'_>) {
        if self.traced {
            println!("  {what}");
        }
    }

    /// The value, unless the call failed, for which there has to be a reason.
    fn tolerate<T>(&mut self, result: Result<T, Error>) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        if !matches!(error, Error::TimedOut { .. }) {
            self.trace(format_args!("error: {error}"));
        }
        let has_reason = match error {
            // Peers come and go in every seed.
            Error::NoListener { .. }
            | Error::Rejected { .. }
            | Error::Disconnected { .. }
            | Error::Failed(_)
            | Error::Undelivered { .. }
            | Error::TimedOut { .. } => true,
            // A keep-alive fails for whatever would fail any other request.
            Error::Unreachable {
                errno: libc::ENOTCONN,
                ..
            } => self.hosts[1].is_foreign,
            Error::Unreachable {
                errno: libc::EACCES,
                ..
            } => self.hosts[1].is_foreign && self.mishaps.host,
            Error::Unreachable { .. } => self.mishaps.network,
            Error::WrongState {
                state: QpState::Error,
                ..
            } if self.mishaps.cq_dropped => true,
            Error::OverLimit { field, .. } => field.contains("peers"),
            _ => self.mishaps.host,
        };
        assert!(has_reason, "{error}");
        None
    }

    pub fn work(&mut self) {
        // Some seeds have no fault and drop little, so that the strictest promises get tested.
        let calm = self.dice.of(&[1, 3, 10, 1000]);
        for host in 0..2 {
            self.hosts[host].sweep();
            self.add_endpoint(host);
        }
        for round in 0..self.dice.roll(60..260) {
            // Links come first, so that the rest has something to work on.
            match self.dice.roll(0..if round < 16 { 24 } else { 100 }) {
                0..2 => _ = self.connect(),
                2..4 => _ = self.link_endpoints(),
                4..14 => self.advance_handshakes(),
                14..24 => self.advance_tag_links(),
                24..33 => _ = self.send(),
                33..40 => _ = self.post_receive(),
                40..50 => _ = self.poll_end(),
                50..60 => _ = self.send_tagged(),
                60..68 => _ = self.receive_tagged(),
                68..79 => _ = self.poll_endpoint(),
                79..81 if self.hosts[1].is_foreign => self.pause(),
                79..91 => self.step(),
                91 if self.dice.one_in(2) => _ = self.close(),
                91 => _ = self.close_peer(),
                92 => _ = self.cancel_receive(),
                _ if !self.dice.one_in(calm) => {}
                93 => _ = self.take_apart(),
                94 => _ = self.end_peer(),
                95..97 => self.inject(),
                _ => _ = self.let_go_of_one(),
            }
            self.hosts.iter_mut().for_each(Host::sweep);
        }
    }

    fn step(&mut self) {
        let steps = self.dice.of(&[1, 5, 20, 100]);
        self.trace(format_args!("the cards take {steps} steps"));
        (0..steps).for_each(|_| _ = self.fabric.step());
    }

    /// It is long enough for a restart, so keep-alives follow.
    fn pause(&mut self) {
        self.trace(format_args!("the programs pause"));
        self.fabric.advance(Duration::from_secs(6));
    }

    fn inject(&mut self) {
        if self.dice.one_in(3) {
            // The first world refuses destroys, after which a leak is the right outcome.
            let commands = "CREATE_QP CREATE_CQ MODIFY_QP MODIFY_QP CM_CONNECT CM_ACCEPT \
                            CM_MIGRATE_ID CM_QUERY_ROUTE CM_INIT_QP_ATTR CM_DISCONNECT";
            let command = self.dice.of(&Vec::from_iter(commands.split(' ')));
            self.trace(format_args!("the next {command} fails"));
            self.tally.count("refused-command");
            self.mishaps.host = true;
            self.mishaps.unstopped |= command == "MODIFY_QP";
            return self.fabric.fail_next(command, libc::ENOMEM);
        }
        let (host, times) = (self.dice.roll(0..2), self.dice.roll(1..10) as u32);
        let fault = self.dice.of(&[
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
            Fault::PowerLoss,
            Fault::Removal,
        ]);
        match fault {
            Fault::LinkDown | Fault::Silence => self.mishaps.network = true,
            Fault::LinkUp | Fault::ReceiverNotReady { .. } | Fault::LosePackets { .. } => {}
            Fault::PowerLoss => (self.mishaps.network, self.mishaps.host) = (true, true),
            Fault::CqError(_) => (self.hosts[host].may_lose, self.mishaps.host) = (true, true),
            Fault::Removal => {
                self.hosts[host].may_lose = true;
                (self.mishaps.network, self.mishaps.host) = (true, true);
                self.tally.count("removal");
            }
            _ => self.mishaps.host = true,
        }
        self.trace(format_args!("{fault:?} on host {host}"));
        let injected = self.hosts[host].card.inject(fault);
        assert!(
            injected.is_ok() || matches!(fault, Fault::QpFatal(_) | Fault::CqError(_)),
            "{injected:?}"
        );
    }
}
