//! Finds a peer whose host has lost power or restarted, and so never says that it has gone.
//!
//! A probe is a connection request that the peer's kernel rejects, which shows the host to be there.
//! It is for the port of the peer's [marker](markers), and the reason shows whether that is there
//! too. So a probe needs no QP, no rights and no program at either end, and one serves many connections.
//!
//! Probes move on only in *rounds*, which whoever waits or checks health does when one is due. A host
//! is judged by rounds and not by time, so a caller that was away never blames the peer for it.

mod host;
mod keepalive_schedule;
mod markers;
mod way;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use self::host::Host;
pub(crate) use self::markers::Client;
use self::markers::{Exchange, Markers};
pub(crate) use self::way::Way;
use super::cm::{CmChannel, CmEvent, Manager};
use super::hangups::Connected;
use super::timebase::Timebase;
use crate::os::lock;
use crate::types::Result;

/// Each round starts a probe.
const ROUNDS_PER_TIMEOUT: u32 = 5;
/// The hosts that one round probes. Any more take turns. On RoCE each probe keeps an entry in the
/// kernel's neighbour table for five seconds, and by default that holds 1,024. A full one would look
/// like silence, and would stop the host's other traffic.
const HOSTS_PER_ROUND: usize = 256;
/// With no pause at all, a wait would never sleep.
const SHORTEST_ROUND: Duration = Duration::from_millis(1);
/// While a keep-alive is due, the first look for the answer that it waits for comes this long after the
/// round. Each further pause is twice the last.
const FIRST_LOOK: Duration = Duration::from_millis(10);
/// A server sleeps at most this often for its greeting to leave, for up to a millisecond each time.
const GREETING_SLEEPS: u32 = 10;

/// Why a connection's peer is given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loss {
    Silent,
    /// Its host answers, and its marker has gone.
    Forgotten,
    /// It has no marker, and has carried nothing since a silence that was long enough for a restart.
    MayHaveRestarted,
    /// Nothing has acknowledged the write that tested its QP.
    IgnoresKeepalive,
    /// Its QP is there, and has failed the write that tested it.
    RefusesKeepalive,
}

/// What a round says about testing the QP of a peer that has no marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TestAdvice {
    /// Its host answers, and nothing has changed.
    AsBefore,
    /// Its host has not answered, and a test that is sent into an outage fails its connection.
    HoldBack,
    /// A test is due. Its host has just answered, unless ours has long been unable to ask.
    TestNow,
    /// It is about to be lost as [`Loss::MayHaveRestarted`].
    LastResort,
}

/// What a round has found of one connection.
#[derive(Clone, Copy, Debug)]
enum Finding {
    Doubted,
    /// Its peer has no marker.
    Unmarked(TestAdvice),
    Lost(Loss),
}

type News = Vec<(Weak<dyn Connected>, Finding)>;

/// Numbers the connections in the order in which they were established. The oldest of those that share
/// a marker says which of its ports is next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Serial(u64);

/// The connections that share probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct HostKey {
    local: SocketAddr,
    peer: SocketAddr,
    /// On InfiniBand, where a bond can move an address to a card that lacks the older markers.
    peer_gid: Option<[u8; 16]>,
    round: Duration,
}

#[derive(Debug, Default)]
struct State {
    hosts: BTreeMap<HostKey, Host>,
    markers: Markers,
    /// Carries every marker, greeting and probe, so that none of them opens a descriptor.
    channel: Option<Arc<CmChannel>>,
    /// The probes' events that have been read, by the number of their ids. They wait for a round.
    probe_events: Vec<(u32, CmEvent)>,
    /// The next round of any host, or the next look for an answer.
    due: Option<Duration>,
    last_round: Duration,
    serial: Serial,
    /// Our marker and the channel go with the last.
    watches: usize,
}

/// The hosts that a device has connections to. By the host's clock, its descriptor is readable
/// while a round is due, or a look for an answer between two rounds.
#[derive(Debug)]
pub(crate) struct PeerHosts {
    timer: TimerFd,
    state: Mutex<State>,
    clock: Timebase,
    manager: Manager,
}

/// Keeps our marker up for one connection, and has its peer's host probed once it is established.
#[derive(Debug)]
pub(crate) struct HostWatch {
    hosts: Arc<PeerHosts>,
    way: Way,
    exchange: Exchange,
    probed_as: Option<(HostKey, Serial)>,
}

impl PeerHosts {
    pub(super) fn new(manager: Manager) -> Result<Self, Errno> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        Ok(Self {
            timer: TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?,
            state: Mutex::default(),
            clock: manager.timebase(),
            manager,
        })
    }

    /// For a client that is about to send its request.
    pub(crate) fn await_server(self: &Arc<Self>, way: Way, client: Client) -> HostWatch {
        self.watch(way, client, Markers::await_server)
    }

    /// For a server that is about to accept. The greeting has to leave now, since neither program
    /// need make a call after the handshake. That takes two steps of our own kernel's worker, which
    /// as a rule knows the client's address already. If it is slow, later calls carry on.
    pub(crate) fn greet_client(self: &Arc<Self>, way: Way, client: Client) -> HostWatch {
        let watch = self.watch(way, client, Markers::greet_client);
        for _ in 0..GREETING_SLEEPS {
            let mut state = lock(&self.state);
            state.read_events();
            let is_waiting = state.markers.has_yet_to_send(&watch.exchange);
            let Some(channel) = state.channel.clone().filter(|_| is_waiting) else {
                break;
            };
            drop(state);
            // Another thread may take the event, so look again soon. An interruption does no harm.
            let _ = poll(&mut [PollFd::new(channel.as_fd(), PollFlags::POLLIN)], 1u8);
        }
        watch
    }

    fn watch(
        self: &Arc<Self>,
        way: Way,
        client: Client,
        begin: impl FnOnce(&mut Markers, &Arc<CmChannel>, &Way, &mut Exchange) -> Result<()>,
    ) -> HostWatch {
        let (mut exchange, state) = (Exchange::new(client), &mut *lock(&self.state));
        state.watches += 1;
        self.open_channel(state);
        if let Some(channel) = &state.channel
            && let Err(error) = (state.markers.raise_ours(channel, &way))
                .and_then(|()| begin(&mut state.markers, channel, &way, &mut exchange))
        {
            tracing::debug!(%error, "a connection does without markers");
        }
        HostWatch {
            hosts: Arc::clone(self),
            way,
            exchange,
            probed_as: None,
        }
    }

    /// At the descriptor limit the connection goes on, and each round tries again.
    fn open_channel(&self, state: &mut State) {
        if state.channel.is_none() {
            state.channel = CmChannel::open(&self.manager).ok();
        }
    }

    /// Setting the timer also empties its descriptor.
    fn schedule(&self, state: &mut State, due: Option<Duration>) {
        /// A longer time would overflow the kernel's `timespec`.
        const LONGEST: Duration = Duration::from_secs(1 << 30);
        state.due = due;
        // Neither call fails on a timer that exists, for a time in range. Zero would stop it.
        let _ = match due.filter(|_| !self.clock.is_stepped()) {
            Some(due) => {
                let left = due.saturating_sub(self.clock.now());
                let left = left.clamp(Duration::from_nanos(1), LONGEST);
                (self.timer).set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty())
            }
            None => self.timer.unset(),
        };
    }

    /// The time to the next round by a stepped fabric's clock, which no descriptor can follow.
    pub(crate) fn stepped_time_left(&self) -> Option<Duration> {
        let due = self.clock.is_stepped().then(|| lock(&self.state).due)??;
        Some(due.saturating_sub(self.clock.now()))
    }

    /// Does the round that is due, or looks for an answer that a keep-alive awaits. If it is time
    /// for neither, it makes no system call.
    pub(crate) fn serve(&self) {
        let mut state = lock(&self.state);
        let Some(now) = (state.due).and_then(|due| Some(self.clock.now()).filter(|&it| it >= due))
        else {
            return;
        };
        let mut news = News::new();
        if state.hosts.values().any(|host| host.due <= now) {
            self.round(&mut state, now, &mut news);
        } else {
            state.look_for_answers();
        }
        (state.hosts.values_mut()).for_each(|host| host.advise_keepalive_if_ready(&mut news));
        let due = state.next_due(now);
        self.schedule(&mut state, due);
        // Each takes its QP's lock.
        drop(state);
        for (connection, finding) in news {
            if !matches!(finding, Finding::Unmarked(TestAdvice::AsBefore)) {
                tracing::debug!(?finding, "the probes have news of a peer");
            }
            let Some(connection) = connection.upgrade() else {
                continue;
            };
            match finding {
                Finding::Doubted => connection.doubt_peer(),
                Finding::Unmarked(advice) => connection.test_peer(advice),
                Finding::Lost(loss) => connection.lose_peer(loss),
            }
        }
    }

    fn round(&self, state: &mut State, now: Duration, news: &mut News) {
        state.last_round = now;
        self.open_channel(state);
        let mut turns = Vec::new();
        for (&key, host) in state.hosts.iter_mut().filter(|(_, host)| host.due <= now) {
            host.due = next_round(now, key.round);
            turns.push((host.last_turn, key));
        }
        turns.sort_unstable();
        turns.truncate(HOSTS_PER_ROUND);
        for &(_, key) in &turns {
            state
                .hosts
                .entry(key)
                .and_modify(|host| host.begin_turn(now));
        }
        state.advance_probes(now);
        state.markers.expire(now);
        for &(_, key) in &turns {
            let channel = state.channel.as_ref();
            (state.hosts.entry(key)).and_modify(|host| host.end_turn(channel, now, news));
        }
        state.hosts.retain(|_, host| !host.is_empty());
    }
}

/// Rounds fall on multiples of their length, so that all hosts share a wake-up.
fn next_round(now: Duration, round: Duration) -> Duration {
    let past = Duration::from_nanos((now.as_nanos() % round.as_nanos()) as u64);
    (now - past).saturating_add(round)
}

impl State {
    fn next_due(&self, now: Duration) -> Option<Duration> {
        let look = (self.hosts.values().any(Host::keepalive_awaits_answer))
            .then(|| now + (now - self.last_round).max(FIRST_LOOK));
        (self.hosts.values().map(|host| host.due).chain(look)).min()
    }

    /// Shows the hosts what has come since the last round. The probes move on only in the next, so that
    /// each round still finds one answer.
    fn look_for_answers(&mut self) {
        self.read_events();
        let answered: HashSet<u32> = (self.probe_events.iter())
            .filter(|(_, event)| matches!(event, CmEvent::Rejected { .. }))
            .map(|&(number, _)| number)
            .collect();
        (self.hosts.values_mut()).for_each(|host| host.look_for_answer(&answered));
    }

    /// Moves each greeting on as far as the kernel has got.
    fn read_events(&mut self) {
        while let Some(channel) = &self.channel {
            match channel.next_event() {
                Ok(Some((number, event))) => {
                    let other = self.markers.react(channel, number, event);
                    self.probe_events.extend(other.map(|event| (number, event)));
                }
                Ok(None) => break,
                // A channel is of no more use once the process has changed its user.
                Err(_) => self.channel = None,
            }
        }
    }

    /// The same for each probe.
    fn advance_probes(&mut self, now: Duration) {
        let owners: HashMap<u32, HostKey> = (self.hosts.iter())
            .flat_map(|(&key, host)| host.probe_numbers().map(move |number| (number, key)))
            .collect();
        self.read_events();
        while !self.probe_events.is_empty() {
            for (number, event) in self.probe_events.drain(..) {
                if let Some(host) = owners.get(&number).and_then(|key| self.hosts.get_mut(key)) {
                    host.react(number, event, now);
                }
            }
            self.read_events();
        }
    }
}

impl HostWatch {
    /// Ends the handshake. From now on `connection` is told once the peer's host has restarted, or
    /// has been silent for `timeout`.
    pub(crate) fn establish(&mut self, timeout: Duration, connection: Weak<dyn Connected>) {
        let (way, state) = (self.way, &mut *lock(&self.hosts.state));
        state.read_events();
        let now = self.hosts.clock.now();
        state.markers.end_handshake(&self.exchange, now);
        let round = (timeout / ROUNDS_PER_TIMEOUT).max(SHORTEST_ROUND);
        let key = HostKey {
            local: way.local,
            peer: way.peer,
            peer_gid: way.path.map(|path| path.destination().octets()),
            round,
        };
        state.serial.0 += 1;
        self.probed_as = Some((key, state.serial));
        let host = (state.hosts.entry(key))
            .or_insert_with(|| Host::new(way, round, next_round(now, round)));
        let marker = Arc::clone(&self.exchange.theirs);
        host.add(state.serial, way, connection, marker, now);
        let due = host.due;
        if state.due.is_none_or(|next| due < next) {
            self.hosts.schedule(state, Some(due));
        }
    }
}

impl Drop for HostWatch {
    /// It leaves the timer alone, which a forked child shares with its parent.
    fn drop(&mut self) {
        let state = &mut *lock(&self.hosts.state);
        state.markers.abandon(&self.exchange);
        if let Some((key, serial)) = self.probed_as
            && let Some(host) = state.hosts.get_mut(&key)
        {
            host.remove(serial);
            if host.is_empty() {
                state.hosts.remove(&key);
            }
        }
        state.watches -= 1;
        if state.watches == 0 {
            *state = State {
                due: state.due,
                ..State::default()
            };
        }
    }
}

impl AsFd for PeerHosts {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}

impl AsRawFd for PeerHosts {
    fn as_raw_fd(&self) -> RawFd {
        self.timer.as_fd().as_raw_fd()
    }
}
