//! The probes of one host, and what their answers say of its connections.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::keepalive_schedule::{Groups, KeepaliveSchedule};
use super::markers::{Marker, PeersMarker};
use super::way::{Progress, Way, with_port};
use super::{Finding, Loss, News, ROUNDS_PER_TIMEOUT, Serial, TestAdvice};
use crate::types::Error;
use crate::uverbs_ioctl::cm::{CmChannel, CmEvent, CmId, PrivateData, Service};
use crate::uverbs_ioctl::hangups::Connected;

/// What a probe may take from its start until its answer is read: a round each for its address, its
/// route and its request.
const ROUNDS_PER_PROBE: u32 = 3;
/// A host is lost after this many rounds without an answer. After an outage of the whole time-out, they
/// leave a round for the next probe to start, and time for its answer.
const SILENT_ROUNDS: u32 = ROUNDS_PER_TIMEOUT + 1 + ROUNDS_PER_PROBE;
/// No host is taken to restart in less.
const SHORTEST_RESTART: Duration = Duration::from_secs(5);
/// The rounds between missing a marker and failing its connections. A disconnect may be on its way:
/// a process that exits closes its descriptors one by one, and a lost message is sent again after 4.3 s.
const ROUNDS_OF_GRACE: u32 = 2;
/// The rounds that a connection's owner has to wake and post a test.
const ROUNDS_TO_TEST: u32 = 2;
/// The markers that a round asks for after one was missed, since a restart takes them all.
const BATCH: usize = 16;
const MOST_PROBES: usize = 4 * BATCH;
/// `IB_CM_REJ_INVALID_SERVICE_ID`. With a marker on the port, the reason is 28.
const NO_LISTENER: u32 = 8;

#[derive(Debug)]
struct Watched {
    connection: Weak<dyn Connected>,
    marker: PeersMarker,
    /// When its marker was last asked for, or else when it was established.
    probed_at: Duration,
    times_probed: usize,
    /// Set once its marker has been missed.
    grace: Option<u32>,
    doubt: Doubt,
}

/// Whether a connection that has no marker may have been lost to a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Doubt {
    None,
    /// Its host has been silent for long enough.
    Raised,
    /// The host is back, and the connection has these rounds left to carry something.
    Pending(u32),
}

#[derive(Debug)]
struct Probe {
    id: CmId,
    marker: Option<Marker>,
    started_at: Duration,
    /// When its latest step began.
    asked_at: Duration,
    /// Its connection request has left.
    is_sent: bool,
}

#[derive(Debug)]
pub(super) struct Host {
    way: Way,
    round: Duration,
    connections: BTreeMap<Serial, Watched>,
    /// Oldest first.
    probes: VecDeque<Probe>,
    /// Only the rounds in which it has a turn count.
    rounds_left: u32,
    /// When it last answered, or was excused.
    excused_at: Duration,
    /// When the first question since then was asked that has gone unanswered, and the last.
    unanswered: Option<[Duration; 2]>,
    /// These two say what has happened since its last turn.
    has_answered: bool,
    has_missed_marker: bool,
    keepalives: KeepaliveSchedule,
    pub(super) last_turn: Duration,
    pub(super) due: Duration,
}

impl Host {
    pub(super) fn new(way: Way, round: Duration, due: Duration) -> Self {
        Self {
            way,
            round,
            connections: BTreeMap::new(),
            probes: VecDeque::new(),
            // An outage may begin just before its first probe would have been answered.
            rounds_left: SILENT_ROUNDS + ROUNDS_PER_PROBE,
            excused_at: Duration::ZERO,
            unanswered: None,
            has_answered: false,
            has_missed_marker: false,
            keepalives: KeepaliveSchedule::default(),
            last_turn: Duration::ZERO,
            due,
        }
    }

    pub(super) fn add(
        &mut self,
        serial: Serial,
        way: Way,
        connection: Weak<dyn Connected>,
        marker: PeersMarker,
        now: Duration,
    ) {
        // A handshake is an answer too, and has the newest path.
        self.way = way;
        self.excuse(now);
        let watched = Watched {
            connection,
            marker,
            probed_at: now,
            times_probed: 0,
            grace: None,
            doubt: Doubt::None,
        };
        self.connections.insert(serial, watched);
    }

    pub(super) fn remove(&mut self, serial: Serial) {
        self.connections.remove(&serial);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    pub(super) fn probe_numbers(&self) -> impl Iterator<Item = u32> {
        self.probes.iter().map(|probe| probe.id.number())
    }

    /// It comes before the round's events are read, which may excuse the host.
    pub(super) fn begin_turn(&mut self, now: Duration) {
        if now - self.last_turn >= 2 * self.round {
            self.keepalives.note_missed_round();
        }
        (self.last_turn, self.rounds_left) = (now, self.rounds_left.saturating_sub(1));
    }

    /// Adds what it has found of the connections to `news`, and asks again for the rest.
    pub(super) fn end_turn(
        &mut self,
        channel: Option<&Arc<CmChannel>>,
        now: Duration,
        news: &mut News,
    ) {
        if channel.is_none() {
            self.excuse(now);
        }
        if self.rounds_left == 0 {
            let all = std::mem::take(&mut self.connections).into_values();
            return news.extend(all.map(|it| (it.connection, Finding::Lost(Loss::Silent))));
        }
        self.give_up_forgotten(news);
        self.weigh_silence(now, news);
        if let Some(channel) = channel {
            self.start_probes(channel, now);
        }
    }

    fn give_up_forgotten(&mut self, news: &mut News) {
        self.connections.retain(|_, watched| {
            let is_over = watched.grace == Some(0);
            if is_over {
                news.push((watched.connection.clone(), Finding::Lost(Loss::Forgotten)));
            }
            watched.grace = watched.grace.map(|rounds| rounds.saturating_sub(1));
            !is_over
        });
    }

    /// Deals with the connections that have no marker. They stay, since each may prove to be alive.
    fn weigh_silence(&mut self, now: Duration, news: &mut News) {
        for place in 0..self.probes.len() {
            let Probe {
                asked_at, is_sent, ..
            } = self.probes[place];
            if asked_at < now && self.has_asked_peer(is_sent) {
                self.note_unanswered(asked_at);
            }
        }
        // It goes by when they were asked, since the caller may have been away after the host was back.
        let is_long =
            (self.unanswered).is_some_and(|[first, last]| last - first >= SHORTEST_RESTART);
        let has_answered = std::mem::take(&mut self.has_answered);
        self.keepalives.end_round(has_answered);
        let advice = match has_answered {
            true => TestAdvice::AsBefore,
            false => TestAdvice::HoldBack,
        };
        for watched in (self.connections.values_mut()).filter(|it| it.marker.get().is_none()) {
            let mut tell = |finding| news.push((watched.connection.clone(), finding));
            let is_last_chance = watched.doubt == Doubt::Pending(ROUNDS_TO_TEST + 1) && !is_long;
            tell(Finding::Unmarked(match is_last_chance {
                true => TestAdvice::LastResort,
                false => advice,
            }));
            watched.doubt = match watched.doubt {
                Doubt::Raised if has_answered => {
                    Doubt::Pending(ROUNDS_PER_TIMEOUT + ROUNDS_TO_TEST)
                }
                Doubt::None | Doubt::Pending(_) if is_long => {
                    tell(Finding::Doubted);
                    Doubt::Raised
                }
                Doubt::Pending(1) => {
                    tell(Finding::Lost(Loss::MayHaveRestarted));
                    Doubt::None
                }
                Doubt::Pending(rounds) => Doubt::Pending(rounds - 1),
                unchanged => unchanged,
            };
        }
    }

    fn unmarked_in(&self, groups: Groups) -> impl Iterator<Item = &Watched> {
        (self.connections.iter())
            .filter(move |&(&serial, it)| groups.contains(serial) && it.marker.get().is_none())
            .map(|(_, watched)| watched)
    }

    pub(super) fn keepalive_awaits_answer(&self) -> bool {
        self.unmarked_in(self.keepalives.due()).next().is_some()
    }

    /// For between two rounds. `answered` has the numbers of the probes whose answers have come.
    pub(super) fn look_for_answer(&mut self, answered: &HashSet<u32>) {
        if self.probe_numbers().any(|it| answered.contains(&it)) {
            self.keepalives.release_due();
        }
    }

    pub(super) fn advise_keepalive_if_ready(&mut self, news: &mut News) {
        let ready = self.keepalives.take_ready();
        let finding = Finding::Unmarked(TestAdvice::TestNow);
        news.extend((self.unmarked_in(ready)).map(|it| (it.connection.clone(), finding)));
    }

    /// The markers that have waited longest, each with the port to ask for. They are noted as probed.
    fn choose_markers(&mut self, most: usize, now: Duration) -> Vec<(Marker, u16)> {
        let mut waiting = BTreeMap::new();
        for watched in self.connections.values().filter(|it| it.grace.is_none()) {
            if let Some(&marker) = watched.marker.get() {
                let port = marker.port_to_probe(watched.times_probed);
                waiting.entry(marker).or_insert((watched.probed_at, port));
            }
        }
        let mut chosen = Vec::from_iter(waiting.keys().copied());
        chosen.sort_by_key(|marker| waiting[marker].0);
        chosen.truncate(most);
        for watched in self.connections.values_mut() {
            if watched.marker.get().is_some_and(|it| chosen.contains(it)) {
                watched.probed_at = now;
                watched.times_probed += 1;
            }
        }
        Vec::from_iter(chosen.into_iter().map(|it| (it, waiting[&it].1)))
    }

    fn start_probes(&mut self, channel: &Arc<CmChannel>, now: Duration) {
        if self.is_empty() {
            return;
        }
        let most = if std::mem::take(&mut self.has_missed_marker) {
            BATCH
        } else {
            1
        };
        let markers = self.choose_markers(most, now);
        // Without a marker a probe is for port 0, on which nobody can listen.
        let unmarked = markers.is_empty().then_some((None, 0));
        // With a path, any address on the port will do. Ours needs no answer from IPoIB or the
        // subnet manager, whose failures leave a connection working.
        let address = self.way.path.map_or(self.way.peer, |_| self.way.local);
        let marked = markers.into_iter().map(|(it, port)| (Some(it), port));
        for (marker, port) in marked.chain(unmarked) {
            if self.probes.len() >= MOST_PROBES {
                self.probes.pop_front();
            }
            let to = with_port(address, port);
            match self.way.start(channel, Service::Probe, to, self.round) {
                Ok(id) => self.probes.push_back(Probe {
                    id,
                    marker,
                    started_at: now,
                    asked_at: now,
                    is_sent: false,
                }),
                Err(error) => self.note_error(&error, false, now, now),
            }
        }
    }

    /// Moves a probe on as far as the kernel has got.
    pub(super) fn react(&mut self, number: u32, event: CmEvent, now: Duration) {
        let Some(place) = self.probe_numbers().position(|it| it == number) else {
            return;
        };
        let probe = &mut self.probes[place];
        match (self.way).advance(&probe.id, event, PrivateData::new(), self.round) {
            Ok(None) => {}
            Ok(Some(Progress::Resolving)) => probe.asked_at = now,
            Ok(Some(Progress::Sent)) => (probe.asked_at, probe.is_sent) = (now, true),
            Ok(Some(Progress::Answered { reason, .. })) => {
                let Probe {
                    marker, started_at, ..
                } = *probe;
                tracing::debug!(peer = %self.way.peer.ip(), ?marker, ?reason, "a peer's host answered");
                self.probes.remove(place);
                self.probes.retain(|it| it.started_at >= started_at);
                if let (Some(marker), Some(NO_LISTENER)) = (marker, reason) {
                    self.miss(marker);
                }
                self.has_answered = true;
                self.keepalives.release_due();
                self.excuse(now);
            }
            Err(error) => {
                let Probe {
                    is_sent, asked_at, ..
                } = *probe;
                self.probes.remove(place);
                self.note_error(&error, is_sent, asked_at, now);
            }
        }
    }

    fn miss(&mut self, marker: Marker) {
        for watched in self.connections.values_mut() {
            if watched.marker.get() == Some(&marker) && watched.grace.is_none() {
                (watched.grace, self.has_missed_marker) = (Some(ROUNDS_OF_GRACE), true);
            }
        }
    }

    /// On RoCE, finding the peer's address already asks it, or its router.
    fn has_asked_peer(&self, is_sent: bool) -> bool {
        is_sent || self.way.path.is_none()
    }

    /// A probe that this host could not send says nothing of the peer.
    fn note_error(&mut self, error: &Error, was_sent: bool, asked_at: Duration, now: Duration) {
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
        if is_silence && self.has_asked_peer(was_sent) {
            self.note_unanswered(asked_at);
        } else {
            self.excuse(now);
        }
    }

    fn note_unanswered(&mut self, asked_at: Duration) {
        if asked_at >= self.excused_at {
            let [first, last] = self.unanswered.unwrap_or([asked_at; 2]);
            self.unanswered = Some([first.min(asked_at), last.max(asked_at)]);
        }
    }

    fn excuse(&mut self, now: Duration) {
        self.rounds_left = self.rounds_left.max(SILENT_ROUNDS);
        (self.excused_at, self.unanswered) = (now, None);
    }
}
