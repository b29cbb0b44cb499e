//! Finds a peer whose host has lost power, and so says nothing.
//!
//! A probe is a connection request for port 0, on which nobody can listen. The peer's kernel rejects
//! it, and that shows the host to be there. So a probe needs no QP, no rights and no program at
//! either end, and one serves every connection to that host.
//!
//! Probes move on only in *rounds*, which whoever waits or checks health does when one is due. A host
//! is judged by rounds and not by time, so a caller that was away never blames the peer for it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::cm::{CmChannel, CmEvent, CmId, IbPath, Manager, Parameters, PrivateData, Service};
use super::hangups::Connected;
use super::timebase::Timebase;
use crate::os::lock;
use crate::types::{Error, QpNumber, Result};

/// Each round starts a probe.
const ROUNDS_PER_TIMEOUT: u32 = 5;
/// A host is lost after this many rounds without an answer. They allow for the first probe after an
/// outage, whose address and route may each take a round.
const SILENT_ROUNDS: u32 = ROUNDS_PER_TIMEOUT + 2;
/// The hosts that one round probes. Any more take turns. On RoCE each probe keeps an entry in the
/// kernel's neighbour table for five seconds, and by default that holds 1,024. A full one would look
/// like silence, and would stop the host's other traffic.
const HOSTS_PER_ROUND: usize = 256;
/// With no pause at all, a wait would never sleep.
const SHORTEST_ROUND: Duration = Duration::from_millis(1);

/// The connections that share probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct HostKey {
    local: SocketAddr,
    peer: SocketAddr,
    round: Duration,
}

#[derive(Debug)]
struct Host {
    connections: BTreeMap<u64, Weak<dyn Connected>>,
    /// On InfiniBand, the way there.
    path: Option<IbPath>,
    /// Oldest first.
    probes: VecDeque<Probe>,
    /// Only the rounds in which it has a turn count.
    rounds_left: u32,
    last_turn: Duration,
    due: Duration,
}

#[derive(Debug)]
struct Probe {
    id: CmId,
    /// Its connection request has left.
    is_sent: bool,
}

#[derive(Debug, Default)]
struct State {
    hosts: BTreeMap<HostKey, Host>,
    /// Carries every probe, so that a round opens no descriptor.
    channel: Option<Arc<CmChannel>>,
    /// The next round of any host.
    due: Option<Duration>,
    serial: u64,
}

/// The hosts that a device has connections to. By the host's clock, its descriptor is readable
/// while a round is due.
#[derive(Debug)]
pub(crate) struct PeerHosts {
    timer: TimerFd,
    state: Mutex<State>,
    clock: Timebase,
    manager: Manager,
}

/// Has one connection's host probed until it is dropped.
#[derive(Debug)]
pub(crate) struct HostWatch {
    hosts: Arc<PeerHosts>,
    key: HostKey,
    serial: u64,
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

    /// Tells `connection` once the host of `peer` has been silent for `timeout`.
    pub(crate) fn watch(
        self: &Arc<Self>,
        [mut local, mut peer]: [SocketAddr; 2],
        path: Option<IbPath>,
        timeout: Duration,
        connection: Weak<dyn Connected>,
    ) -> HostWatch {
        local.set_port(0);
        peer.set_port(0);
        let round = (timeout / ROUNDS_PER_TIMEOUT).max(SHORTEST_ROUND);
        let (key, state) = (HostKey { local, peer, round }, &mut *lock(&self.state));
        self.open_channel(state);
        state.serial += 1;
        let host = state.hosts.entry(key).or_insert_with(|| Host {
            connections: BTreeMap::new(),
            path,
            probes: VecDeque::new(),
            rounds_left: 0,
            last_turn: Duration::ZERO,
            due: next_round(self.clock.now(), round),
        });
        // A handshake is an answer too, and has the newest path.
        (host.path, host.rounds_left) = (path, SILENT_ROUNDS);
        host.connections.insert(state.serial, connection);
        let due = host.due;
        if state.due.is_none_or(|next| due < next) {
            self.schedule(state, Some(due));
        }
        HostWatch {
            hosts: Arc::clone(self),
            key,
            serial: state.serial,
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

    /// Does the round that is due, if one is. Otherwise it makes no system call.
    pub(crate) fn serve(&self) {
        let mut state = lock(&self.state);
        let Some(now) = (state.due).and_then(|due| Some(self.clock.now()).filter(|&it| it >= due))
        else {
            return;
        };
        let lost = self.round(&mut state, now);
        let due = state.hosts.values().map(|host| host.due).min();
        self.schedule(&mut state, due);
        // Each takes its QP's lock.
        drop(state);
        (lost.iter().filter_map(Weak::upgrade)).for_each(|connection| connection.lose_peer());
    }

    /// Returns the connections whose hosts it has given up.
    fn round(&self, state: &mut State, now: Duration) -> Vec<Weak<dyn Connected>> {
        let mut lost = Vec::new();
        if state.hosts.is_empty() {
            return lost;
        }
        self.open_channel(state);
        let State { hosts, channel, .. } = state;
        let mut turns = Vec::new();
        for (&key, host) in hosts.iter_mut().filter(|(_, host)| host.due <= now) {
            host.due = next_round(now, key.round);
            turns.push((host.last_turn, key));
        }
        turns.sort_unstable();
        turns.truncate(HOSTS_PER_ROUND);
        for (_, key) in &turns {
            hosts.entry(*key).and_modify(|host| {
                (host.last_turn, host.rounds_left) = (now, host.rounds_left.saturating_sub(1));
            });
        }
        // A channel is of no more use once the process has changed its user.
        channel.take_if(|channel| read_events(channel, hosts).is_err());
        for (_, key) in &turns {
            let host = hosts
                .get_mut(key)
                .expect("a host goes only after its round");
            match channel {
                None => host.excuse(),
                Some(_) if host.rounds_left == 0 => {
                    tracing::debug!(peer = %key.peer.ip(), "a peer's host is silent");
                    lost.extend(host.connections.values().cloned());
                    host.probes.clear();
                }
                Some(channel) => {
                    if let Err(error) = host.start_probe(key, channel) {
                        host.note_error(&error, false);
                    }
                }
            }
        }
        hosts.retain(|_, host| host.rounds_left != 0);
        channel.take_if(|_| hosts.is_empty());
        lost
    }
}

/// Rounds fall on multiples of their length, so that all hosts share a wake-up.
fn next_round(now: Duration, round: Duration) -> Duration {
    let past = Duration::from_nanos((now.as_nanos() % round.as_nanos()) as u64);
    (now - past).saturating_add(round)
}

/// Moves each probe on as far as the kernel has got.
fn read_events(channel: &CmChannel, hosts: &mut BTreeMap<HostKey, Host>) -> Result<()> {
    let owners: HashMap<u32, HostKey> = (hosts.iter())
        .flat_map(|(&key, host)| {
            host.probes
                .iter()
                .map(move |probe| (probe.id.number(), key))
        })
        .collect();
    while let Some((number, event)) = channel.next_event(Service::Connected)? {
        if let Some((key, host)) =
            (owners.get(&number)).and_then(|it| Some((it, hosts.get_mut(it)?)))
        {
            host.react(key, number, event);
        }
    }
    Ok(())
}

impl Host {
    fn start_probe(&mut self, key: &HostKey, channel: &Arc<CmChannel>) -> Result<()> {
        if self.probes.len() >= SILENT_ROUNDS as usize {
            self.probes.pop_front();
        }
        // With a path, any address on the port will do. Ours needs no answer from IPoIB or the
        // subnet manager, whose failures leave a connection working.
        let address = self.path.map_or(key.peer, |_| key.local);
        let id = channel.create_id(Service::Connected)?;
        id.resolve_address(Some(key.local), address, key.round)?;
        self.probes.push_back(Probe { id, is_sent: false });
        Ok(())
    }

    fn react(&mut self, key: &HostKey, number: u32, event: CmEvent) {
        let Some(place) = self.probes.iter().position(|it| it.id.number() == number) else {
            return;
        };
        let Probe { id: probe, is_sent } = &mut self.probes[place];
        let step = match (event, &self.path) {
            (CmEvent::AddressResolved, Some(path)) => probe.set_path(path),
            (CmEvent::AddressResolved, None) => probe.resolve_route(key.round),
            // No connection has QP 0, so the peer takes none for a stale one.
            (CmEvent::RouteResolved, _) => {
                let request = Parameters::datagram(QpNumber::new(0), PrivateData::new());
                probe.connect(&request).inspect(|()| *is_sent = true)
            }
            (CmEvent::Rejected { .. } | CmEvent::Response(_), _) => {
                tracing::debug!(peer = %key.peer.ip(), "a peer's host answered");
                self.probes.drain(..=place);
                return self.excuse();
            }
            (CmEvent::Failed(errno), _) => Err(Error::kernel("probe a peer's host", errno)),
            _ => Ok(()),
        };
        if let Err(error) = step {
            let was_sent = *is_sent;
            self.probes.remove(place);
            self.note_error(&error, was_sent);
        }
    }

    /// A probe that this host could not send says nothing of the peer. On RoCE, though, finding the
    /// peer's address already asks it, or its router.
    fn note_error(&mut self, error: &Error, was_sent: bool) {
        tracing::debug!(%error, "a probe failed");
        let is_silence = matches!(
            error.errno(),
            Some(
                libc::ETIMEDOUT
                    | libc::ENODATA
                    | libc::EHOSTUNREACH
                    | libc::ENETUNREACH
                    | libc::ENETDOWN
            )
        );
        if !is_silence || self.path.is_some() && !was_sent {
            self.excuse();
        }
    }

    fn excuse(&mut self) {
        self.rounds_left = SILENT_ROUNDS;
    }
}

impl Drop for HostWatch {
    /// It leaves the timer alone, which a forked child shares with its parent.
    fn drop(&mut self) {
        let State { hosts, channel, .. } = &mut *lock(&self.hosts.state);
        if let Some(host) = hosts.get_mut(&self.key) {
            host.connections.remove(&self.serial);
            if host.connections.is_empty() {
                hosts.remove(&self.key);
            }
        }
        channel.take_if(|_| hosts.is_empty());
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
