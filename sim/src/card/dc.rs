//! DC: reliable connections that an initiator opens by itself, to whichever target a WQE names.
//!
//! An initiator has one connection at a time, and lets it end before it opens another. A target keeps a
//! [`Responder`] for each initiator. Between the two, packets behave as on RC. What differs is failure:
//! a bad request ends its own connection and fails its initiator, and the target serves the others.

use std::collections::BTreeMap;
use std::time::Duration;

use super::cqe::Syndrome;
use super::error::{self, CommandError, require};
use super::packet::{Endpoint, Psn};
use super::qp::MASK_24;
use super::requester::Origin;
use super::responder::{Exchange, Responder};
use super::send::Slot;
use super::wqe::{AddressVector, Control, Segments, Setback};
use super::{Address, CardId, Network, QpConfig, QpNumber, Receive, Transport};

/// How long a target waits for the rest of a message. No source gives a real card's time.
const PATIENCE: Duration = Duration::from_secs(10);

/// The target that a WQE names.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Target {
    address: Address,
    number: QpNumber,
    access_key: u64,
}

/// What each request says of its connection, so that any of them can open it.
#[derive(Clone, Copy)]
pub(super) struct Greeting {
    /// Counts the network's connections, which tells a late packet from a new connection's.
    serial: u64,
    first_psn: Psn,
    pub access_key: u64,
}

/// A target's side of a connection.
#[derive(Default)]
struct Connection {
    serial: u64,
    responder: Responder,
}

#[derive(Default)]
pub(super) struct DcState {
    /// An initiator's latest connection.
    opened: Option<(Target, Greeting)>,
    /// A target's connections, by their initiators.
    accepted: BTreeMap<Endpoint, Connection>,
    /// When it gives up on each initiator that is in the middle of a message.
    deadlines: BTreeMap<Endpoint, Duration>,
}

impl Transport {
    /// The service of the queue pair that takes this one's packets.
    pub(super) fn other_end(self) -> Self {
        match self {
            Self::DcInitiator => Self::DcTarget,
            Self::DcTarget => Self::DcInitiator,
            same => same,
        }
    }
}

impl DcState {
    pub fn responder(&mut self, initiator: Endpoint) -> &mut Responder {
        &mut self.accepted.entry(initiator).or_default().responder
    }
}

impl Network {
    pub(super) fn check_dc(&self, card: CardId, config: &QpConfig) -> error::Result<()> {
        let valid = match config.transport {
            Transport::DcInitiator => config.log_send_size.is_some(),
            Transport::DcTarget => matches!(config.receive, Receive::Shared(_)),
            _ => return Ok(()),
        };
        if !self.profile(card)?.dc {
            return Err(CommandError::Unsupported("DC"));
        }
        require(valid, "a DC queue pair's queues")
    }

    /// Starts an initiator's WQE, which is RC's with an address vector in front, or makes it wait.
    pub(super) fn start_dc_request(
        &mut self,
        initiator: QpNumber,
        slot: Slot,
        control: &Control,
        mut segments: Segments,
    ) -> Result<(), Setback> {
        let vector = AddressVector::take(&mut segments)?;
        let queue = &self.qps[initiator];
        if !matches!(queue.attributes.mtu, 256..=4096) {
            return Err(Syndrome::LocalOperation.into());
        }
        let target = Target {
            address: vector.address(self.cards[queue.card].profile.link),
            number: QpNumber(vector.destination_qp.get() & MASK_24),
            access_key: u64::from(vector.qkey.get()) << 32 | u64::from(vector.access_key_low.get()),
        };
        let Some(greeting) = self.connect_dc(initiator, target) else {
            self.qps[initiator].progress.requester.blocked = true;
            return Ok(());
        };
        let mut work = self.parse_request(initiator, control, segments)?;
        work.header.dc = Some(greeting);
        work.header.service_level = target.address.service_level;
        self.start_request(initiator, Origin::Wqe(slot), work);
        Ok(())
    }

    /// The connection on which a request for `target` goes, or `None` while one to another is in use.
    fn connect_dc(&mut self, initiator: QpNumber, target: Target) -> Option<Greeting> {
        let queue = &mut self.qps[initiator];
        if !queue.progress.requester.is_idle() {
            let (current, greeting) = queue.progress.dc.opened?;
            return (current == target).then_some(greeting);
        }
        self.dc_connections += 1;
        // A fresh sequence number keeps late answers on an earlier connection from counting for this one.
        let first_psn = Psn::new(self.rng.u32(..));
        queue.attributes.send_psn = first_psn.get();
        let greeting = Greeting {
            serial: self.dc_connections,
            first_psn,
            access_key: target.access_key,
        };
        queue.progress.dc.opened = Some((target, greeting));
        Some(greeting)
    }

    /// Where an initiator's packets go, if any card has that address.
    pub(super) fn dc_destination(&self, initiator: QpNumber) -> Option<Endpoint> {
        let queue = &self.qps[initiator];
        let (target, _) = queue.progress.dc.opened?;
        Some(Endpoint {
            card: self.route(queue.card, &target.address)?,
            qp: target.number,
        })
    }

    /// Finds or opens the connection of a packet that has reached a target. False if it has ended.
    pub(super) fn accept_dc(&mut self, exchange: Exchange, greeting: Greeting) -> bool {
        let state = &self.qps[exchange.responder].progress.dc;
        let known = state.accepted.get(&exchange.requester);
        let serial = known.map_or(0, |connection| connection.serial);
        if greeting.serial > serial {
            self.end_dc_connection(
                exchange.responder,
                exchange.requester,
                Some(Syndrome::RemoteAborted),
            );
            let mut connection = Connection {
                serial: greeting.serial,
                ..Connection::default()
            };
            connection.responder.expected = greeting.first_psn;
            let state = &mut self.qps[exchange.responder].progress.dc;
            state.accepted.insert(exchange.requester, connection);
        }
        // The aborted message's completion may have overrun its queue, which fails the target.
        greeting.serial >= serial && self.qps[exchange.responder].can_receive()
    }

    /// After a packet: ends its connection if it was `refused` for good, or notes an unfinished message.
    pub(super) fn watch_dc_connection(&mut self, exchange: Exchange, refused: bool) {
        if refused {
            self.end_dc_connection(
                exchange.responder,
                exchange.requester,
                Some(Syndrome::RemoteAborted),
            );
        }
        let deadline = self.time().saturating_add(PATIENCE);
        let unfinished = self.responder(exchange).inbound.is_some();
        let queue = &mut self.qps[exchange.responder];
        let deadlines = &mut queue.progress.dc.deadlines;
        if unfinished {
            deadlines.insert(exchange.requester, deadline);
        } else {
            deadlines.remove(&exchange.requester);
        }
        if deadlines.is_empty() {
            self.cancel_timer(exchange.responder);
        } else if queue.timer.is_none() {
            self.start_timer(exchange.responder, PATIENCE);
        }
    }

    /// Ends the connections whose initiators have gone silent in the middle of a message.
    pub(super) fn end_stalled_dc_connections(&mut self, target: QpNumber) {
        let now = self.time();
        for (initiator, deadline) in self.qps[target].progress.dc.deadlines.clone() {
            if deadline <= now {
                self.end_dc_connection(target, initiator, Some(Syndrome::RemoteAborted));
            }
        }
        if let Some(&next) = self.qps[target].progress.dc.deadlines.values().min() {
            self.start_timer(target, next - now);
        }
    }

    /// Drops a connection's later packets. A receive that it was filling completes with `syndrome`, if any.
    fn end_dc_connection(
        &mut self,
        target: QpNumber,
        initiator: Endpoint,
        syndrome: Option<Syndrome>,
    ) {
        let state = &mut self.qps[target].progress.dc;
        state.deadlines.remove(&initiator);
        let responder = state.responder(initiator);
        responder.severed = true;
        let posted = responder.inbound.take().and_then(|it| it.into_posted());
        if let Some((posted, syndrome)) = posted.zip(syndrome) {
            self.fail_receive(&posted, syndrome);
        }
    }

    /// Ends every connection of a target that stops.
    pub(super) fn end_dc_connections(&mut self, target: QpNumber, syndrome: Option<Syndrome>) {
        let accepted = &self.qps[target].progress.dc.accepted;
        for initiator in accepted.keys().copied().collect::<Vec<_>>() {
            self.end_dc_connection(target, initiator, syndrome);
        }
    }
}
