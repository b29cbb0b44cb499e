//! The way between two cards, and what can be wrong with it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::datagram::Datagram;
use super::network::Task;
use super::packet::{Body, Endpoint, Packet};
use super::{CardId, Network, QpNumber};

/// What is wrong with the path from one card to another. The default is nothing.
///
/// It applies to each packet, datagram and frame by itself, and the fabric's seed decides which are struck.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Impairment {
    delay: Duration,
    loss: f64,
    duplication: f64,
    reordering: f64,
    held_back: Duration,
}

#[track_caller]
fn checked(probability: f64) -> f64 {
    assert!(
        (0.0..=1.0).contains(&probability),
        "a probability lies between 0 and 1, and {probability} does not"
    );
    probability
}

impl Impairment {
    /// A sound path.
    pub fn none() -> Self {
        Self::default()
    }

    /// A path that passes nothing, not even rdma_cm's messages.
    pub fn partition() -> Self {
        Self::none().loss(1.0)
    }

    /// Makes everything take this long to arrive, in the order in which it was sent.
    #[must_use]
    pub fn delay(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    /// Loses this share of the traffic.
    ///
    /// # Panics
    ///
    /// Unless `probability` lies between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn loss(mut self, probability: f64) -> Self {
        self.loss = checked(probability);
        self
    }

    /// Delivers this share of the traffic twice.
    ///
    /// # Panics
    ///
    /// Unless `probability` lies between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn duplication(mut self, probability: f64) -> Self {
        self.duplication = checked(probability);
        self
    }

    /// Holds this share of the traffic back for up to `longest`, so that what follows overtakes it.
    ///
    /// # Panics
    ///
    /// Unless `probability` lies between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn reordering(mut self, probability: f64, longest: Duration) -> Self {
        (self.reordering, self.held_back) = (checked(probability), longest);
        self
    }
}

/// What travels between cards.
#[derive(Clone)]
pub(super) enum Traffic {
    Packet(Packet),
    Datagram(QpNumber, Datagram),
    /// To every queue pair in the group, except perhaps the sender.
    Multicast(Option<QpNumber>, Datagram),
    Frame(Vec<u8>),
}

struct InFlight {
    /// `None` for a frame from outside the fabric.
    from: Option<CardId>,
    to: CardId,
    traffic: Traffic,
}

#[derive(Default)]
struct Path {
    impairment: Impairment,
    /// When the last thing that keeps its place arrives. Nothing overtakes it when the delay shrinks.
    busy_until: Duration,
}

#[derive(Default)]
pub(super) struct Wire {
    paths: BTreeMap<(CardId, CardId), Path>,
    /// By the time of arrival, then in the order of sending.
    in_flight: BTreeMap<(Duration, u64), InFlight>,
    sent: u64,
    /// Something is due, and waits for its step.
    scheduled: bool,
}

impl Wire {
    pub fn next_arrival(&self) -> Option<Duration> {
        self.in_flight.first_key_value().map(|(key, _)| key.0)
    }
}

impl Network {
    /// Sets what is wrong with the path from one card to another. What is on its way still arrives.
    pub fn impair(&mut self, from: CardId, to: CardId, impairment: Impairment) {
        self.wire.paths.entry((from, to)).or_default().impairment = impairment;
    }

    /// The delay of the path from one card to another, and the share of its traffic that is lost.
    pub(crate) fn delay_and_loss(&self, from: CardId, to: CardId) -> (Duration, f64) {
        let path = self.wire.paths.get(&(from, to));
        let Impairment { delay, loss, .. } = path.map(|it| it.impairment).unwrap_or_default();
        (delay, if self.is_cut(from, to) { 1.0 } else { loss })
    }

    /// Whether a partition, or the silence of either card, stops all that `from` sends to `to`.
    pub fn is_cut(&self, from: CardId, to: CardId) -> bool {
        let path = self.wire.paths.get(&(from, to));
        path.is_some_and(|path| path.impairment.loss == 1.0)
            || from != to && (self.cards[from].faults.silent || self.cards[to].faults.silent)
    }

    /// Makes a frame arrive from outside the fabric at a time, or at once if that has passed.
    pub fn inject_frame_at(&mut self, card: CardId, time: Duration, frame: &[u8]) {
        self.deliver_at(time, None, card, Traffic::Frame(frame.to_vec()));
    }

    /// Sends a packet of a connection.
    pub(super) fn transmit(&mut self, packet: Packet) {
        let (from, to) = (packet.from.card, packet.to.card);
        if !self.cards[from].faults.loss.strikes() {
            self.send(from, to, Traffic::Packet(packet));
        }
    }

    pub(super) fn send(&mut self, from: CardId, to: CardId, traffic: Traffic) {
        let payload = match &traffic {
            Traffic::Packet(packet) => packet.payload.len(),
            Traffic::Datagram(_, datagram) | Traffic::Multicast(_, datagram) => datagram.len(),
            Traffic::Frame(_) => 0,
        };
        let mtu = self.cards[from].port.mtu.min(self.cards[to].port.mtu);
        if !self.linked(from, to) || from != to && payload > mtu.into() {
            return;
        }
        let now = self.time();
        let Some(path) = self.wire.paths.get_mut(&(from, to)) else {
            return self.deliver_at(now, Some(from), to, traffic);
        };
        let (impairment, rng) = (path.impairment, &mut self.rng);
        if rng.f64() < impairment.loss {
            return;
        }
        path.busy_until = path.busy_until.max(now.saturating_add(impairment.delay));
        let mut due = path.busy_until;
        if rng.f64() < impairment.reordering {
            let longest = u64::try_from(impairment.held_back.as_nanos()).unwrap_or(u64::MAX);
            due = due.saturating_add(Duration::from_nanos(rng.u64(..=longest)));
        }
        if rng.f64() < impairment.duplication {
            self.deliver_at(due, Some(from), to, traffic.clone());
        }
        self.deliver_at(due, Some(from), to, traffic);
    }

    /// Makes something arrive at a time: within this call, if that is now and nothing else is due first.
    fn deliver_at(&mut self, due: Duration, from: Option<CardId>, to: CardId, traffic: Traffic) {
        let (flight, now) = (InFlight { from, to, traffic }, self.time());
        if due <= now && !self.wire.scheduled {
            return self.arrive(flight);
        }
        self.wire.sent += 1;
        let key = (due.max(now), self.wire.sent);
        self.wire.in_flight.insert(key, flight);
    }

    pub(super) fn schedule_wire(&mut self) {
        let due = self.wire.next_arrival().is_some_and(|at| at <= self.time());
        if due && !std::mem::replace(&mut self.wire.scheduled, true) {
            self.ready.push(Task::Wire);
        }
    }

    /// Delivers the one thing that has been due for longest.
    pub(super) fn run_wire(&mut self) {
        self.wire.scheduled = false;
        if let Some((_, flight)) = self.wire.in_flight.pop_first() {
            self.schedule_wire();
            self.arrive(flight);
        }
    }

    /// Whether an answer from `peer` may only be late because the work that brings it has not been run.
    pub(super) fn is_behind(&self, peer: Option<Endpoint>) -> bool {
        let peer = peer.and_then(|peer| self.qps.on(peer.card, peer.qp).ok());
        self.wire.scheduled
            || peer.is_some_and(|peer| peer.scheduled && peer.progress.responder.has_reply())
    }

    fn arrive(&mut self, InFlight { from, to, traffic }: InFlight) {
        let card = &self.cards[to];
        if !card.port.up || card.faults.silent && from.is_some_and(|from| from != to) {
            return;
        }
        match traffic {
            Traffic::Packet(packet) => self.receive_packet(packet),
            Traffic::Datagram(qp, datagram) => self.receive_datagram(to, qp, &datagram),
            Traffic::Multicast(spared, datagram) => self.receive_multicast(to, spared, &datagram),
            Traffic::Frame(frame) => self.inject_frame(to, &frame),
        }
    }

    fn receive_packet(&mut self, packet: Packet) {
        let queue = self.qps.on(packet.to.card, packet.to.qp);
        if queue.is_ok_and(|queue| queue.config.transport == packet.transport.other_end()) {
            match packet.body {
                Body::Request(header, position) => self.receive_request(&packet, header, position),
                Body::Response(response) => self.receive_response(packet, response),
            }
        }
    }
}
