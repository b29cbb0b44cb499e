//! How the two ends of a connection tell each other where their markers are.
//!
//! A *marker* is a few listeners that take no request. A device keeps one while it has connections, on
//! ports that the kernel picks at random. A probe that finds any of them free shows that it has gone.
//!
//! The handshake has no room for a port that a program would not see. Nor can the port be guessed and
//! tried: another process's marker might answer, and its end would fail a healthy connection. So the
//! client listens during the handshake on a port that follows from its QP's number. The server sends
//! a *greeting* there ahead of its acceptance, and the client rejects that with one of its own.
//!
//! Any other peer sends no greeting, and its kernel refuses ours. No failure here fails a connection,
//! which then just has no marker to ask for.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::way::{Progress, Way, with_port};
use crate::types::{QpNumber, Result};
use crate::uverbs_ioctl::cm::{CmChannel, CmEvent, CmId, PrivateData, Service};

/// Clients listen from here up, above the ports that Linux hands out by default.
const FIRST_GREETING_PORT: u16 = 61_000;
/// How long a client goes on listening after a handshake that brought no greeting. The server's
/// kernel sends a lost one again every 4.3 s.
const LATEST_GREETING: Duration = Duration::from_secs(10);
const RESOLUTION_TIMEOUT: Duration = Duration::from_secs(5);
/// Has the kernel use its largest.
const ANY_BACKLOG: u32 = 0;
/// The last byte is the format's version.
const MAGIC: [u8; 8] = *b"mlx5dir\x01";

/// After a restart a new marker may get an old one's port, and would answer for it. Linux has 28,232
/// ports, so one gets all four less than once in 10^16 restarts, and a hundred between them once in 10^7.
const PORTS_PER_MARKER: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Marker([u16; PORTS_PER_MARKER]);

impl Marker {
    /// Its ports take turns.
    pub(super) fn port_to_probe(self, earlier_probes: usize) -> u16 {
        self.0[earlier_probes % PORTS_PER_MARKER]
    }
}

/// Where the marker of one connection's peer is, once that is known.
pub(super) type PeersMarker = Arc<OnceLock<Marker>>;

/// A connection's client end, by which both ends name the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Client {
    qp: QpNumber,
    port: u16,
}

impl Client {
    pub(crate) fn new(qp: QpNumber, port: u16) -> Self {
        Self { qp, port }
    }

    /// QPs are numbered for the whole card, so two processes seldom want the same port.
    fn greeting_port(self) -> u16 {
        let ports = u32::from(u16::MAX - FIRST_GREETING_PORT) + 1;
        FIRST_GREETING_PORT + (self.qp.get() % ports) as u16
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 8],
    client_qp: U32,
    client_port: U16,
    /// The sender's, or zeros if it has none.
    marker: [U16; PORTS_PER_MARKER],
}

fn encode(client: Client, marker: Option<Marker>) -> PrivateData {
    let greeting = Greeting {
        magic: MAGIC,
        client_qp: client.qp.get().into(),
        client_port: client.port.into(),
        marker: marker.map(|it| it.0.map(U16::new)).unwrap_or_default(),
    };
    greeting.as_bytes().iter().copied().collect()
}

fn decode(data: &[u8]) -> Option<(Client, Option<Marker>)> {
    let (greeting, _) = Greeting::read_from_prefix(data).ok()?;
    let qp = QpNumber::new(greeting.client_qp.get());
    let marker = Some(Marker(greeting.marker.map(U16::get))).filter(|it| !it.0.contains(&0));
    (greeting.magic == MAGIC).then(|| (Client::new(qp, greeting.client_port.get()), marker))
}

/// A client that has not been greeted yet.
#[derive(Debug)]
struct Awaiting {
    _listener: Arc<CmId>,
    theirs: PeersMarker,
    /// Set when the handshake is complete.
    expiry: Option<Duration>,
}

/// A server's greeting that has not been answered yet.
#[derive(Debug)]
struct Outgoing {
    id: CmId,
    way: Way,
    client: Client,
    theirs: PeersMarker,
    is_sent: bool,
}

/// One connection's part in the exchange.
#[derive(Debug)]
pub(super) struct Exchange {
    client: Client,
    /// On a server, the number of the greeting's id. Another may have it once that has been answered.
    greeting: Option<u32>,
    pub(super) theirs: PeersMarker,
}

impl Exchange {
    pub(super) fn new(client: Client) -> Self {
        Self {
            client,
            greeting: None,
            theirs: PeersMarker::default(),
        }
    }

    fn owns(&self, theirs: &PeersMarker) -> bool {
        Arc::ptr_eq(&self.theirs, theirs)
    }
}

#[derive(Debug, Default)]
pub(super) struct Markers {
    ours: Option<(Vec<CmId>, Marker)>,
    /// Clients that want the same port share its listener.
    listeners: HashMap<SocketAddr, Weak<CmId>>,
    awaiting: BTreeMap<Client, Awaiting>,
    outgoing: BTreeMap<u32, Outgoing>,
}

fn listen(channel: &Arc<CmChannel>, service: Service, address: SocketAddr) -> Result<CmId> {
    let id = channel.create_id(service)?;
    id.bind(address)?;
    id.listen(ANY_BACKLOG)?;
    Ok(id)
}

impl Markers {
    /// One serves all addresses: the kernel looks at the card and the port alone to decide between
    /// the two reasons that a probe tells apart.
    pub(super) fn raise_ours(&mut self, channel: &Arc<CmChannel>, way: &Way) -> Result<()> {
        if self.ours.is_some() {
            return Ok(());
        }
        let (mut listeners, mut ports) = (Vec::new(), [0; PORTS_PER_MARKER]);
        for port in &mut ports {
            let listener = listen(channel, Service::Marker, way.local)?;
            let route = listener.route()?;
            // ARP can bring a connection to another card than its address has. Probes take the same way.
            let is_found = route.device.is_some_and(|it| it.guid == way.card);
            let Some(bound) = route.local.filter(|_| is_found) else {
                return Ok(());
            };
            *port = bound.port();
            listeners.push(listener);
        }
        self.ours = Some((listeners, Marker(ports)));
        Ok(())
    }

    pub(super) fn await_server(
        &mut self,
        channel: &Arc<CmChannel>,
        way: &Way,
        exchange: &mut Exchange,
    ) -> Result<()> {
        let address = with_port(way.local, exchange.client.greeting_port());
        let listener = match self.listeners.get(&address).and_then(Weak::upgrade) {
            Some(shared) => shared,
            None => Arc::new(listen(channel, Service::Greeting, address)?),
        };
        self.listeners.insert(address, Arc::downgrade(&listener));
        let awaiting = Awaiting {
            _listener: listener,
            theirs: Arc::clone(&exchange.theirs),
            expiry: None,
        };
        self.awaiting.insert(exchange.client, awaiting);
        Ok(())
    }

    pub(super) fn greet_client(
        &mut self,
        channel: &Arc<CmChannel>,
        way: &Way,
        exchange: &mut Exchange,
    ) -> Result<()> {
        let to = with_port(way.peer, exchange.client.greeting_port());
        let id = way.start(channel, Service::Greeting, to, RESOLUTION_TIMEOUT)?;
        exchange.greeting = Some(id.number());
        let outgoing = Outgoing {
            id,
            way: *way,
            client: exchange.client,
            theirs: Arc::clone(&exchange.theirs),
            is_sent: false,
        };
        self.outgoing.insert(outgoing.id.number(), outgoing);
        Ok(())
    }

    fn greeting_of(&self, exchange: &Exchange) -> Option<&Outgoing> {
        (self.outgoing.get(&exchange.greeting?)).filter(|it| exchange.owns(&it.theirs))
    }

    pub(super) fn has_yet_to_send(&self, exchange: &Exchange) -> bool {
        self.greeting_of(exchange).is_some_and(|it| !it.is_sent)
    }

    /// Gives back an event that is none of its own.
    pub(super) fn react(
        &mut self,
        channel: &Arc<CmChannel>,
        number: u32,
        event: CmEvent,
    ) -> Option<CmEvent> {
        let ours = self.ours.as_ref().map(|&(_, marker)| marker);
        if let CmEvent::Request { id, parameters } = event {
            // Dropping it rejects what is not for us.
            let request = channel.take_request(id, Service::Greeting);
            let (client, marker) = decode(&parameters.private_data)?;
            learn(&self.awaiting.remove(&client)?.theirs, marker);
            // Without it, the server only lacks our marker.
            let _ = request.reject(&encode(client, ours));
            return None;
        }
        let Some(outgoing) = self.outgoing.get_mut(&number) else {
            return Some(event);
        };
        let data = encode(outgoing.client, ours);
        match (outgoing.way).advance(&outgoing.id, event, data, RESOLUTION_TIMEOUT) {
            Ok(None | Some(Progress::Resolving)) => {}
            Ok(Some(Progress::Sent)) => outgoing.is_sent = true,
            Ok(Some(Progress::Answered { data, .. })) => {
                let answer = decode(&data).filter(|&(client, _)| client == outgoing.client);
                learn(&outgoing.theirs, answer.and_then(|(_, marker)| marker));
                self.outgoing.remove(&number);
            }
            Err(error) => {
                tracing::debug!(%error, "a greeting failed");
                self.outgoing.remove(&number);
            }
        }
        None
    }

    /// Starts the time that is left for a late greeting.
    pub(super) fn end_handshake(&mut self, exchange: &Exchange, now: Duration) {
        let awaiting = self.awaiting.get_mut(&exchange.client);
        if let Some(awaiting) = awaiting.filter(|it| exchange.owns(&it.theirs)) {
            awaiting.expiry = Some(now.saturating_add(LATEST_GREETING));
        }
    }

    /// Frees the ports of the clients whose servers have evidently no greeting to send.
    pub(super) fn expire(&mut self, now: Duration) {
        (self.awaiting).retain(|_, it| it.expiry.is_none_or(|expiry| now < expiry));
    }

    pub(super) fn abandon(&mut self, exchange: &Exchange) {
        if let Some(number) = self.greeting_of(exchange).map(|it| it.id.number()) {
            self.outgoing.remove(&number);
        }
        if (self.awaiting.get(&exchange.client)).is_some_and(|it| exchange.owns(&it.theirs)) {
            self.awaiting.remove(&exchange.client);
        }
    }
}

fn learn(theirs: &PeersMarker, marker: Option<Marker>) {
    tracing::debug!(?marker, "learnt of a peer's marker");
    if let Some(marker) = marker {
        theirs.get_or_init(|| marker);
    }
}

#[cfg(test)]
mod tests {
    use mlx5_sim::{Fabric, Profile};

    use super::*;
    use crate::Device;

    #[test]
    fn a_marker_is_raised_only_on_the_card_that_probes_will_reach() -> Result<()> {
        let fabric = Fabric::stepped(1);
        let cards = [(); 2].map(|()| fabric.add_card(Profile::roce()));
        let (ours, other) = (Device::open_sim(&cards[0])?, Device::open_sim(&cards[1])?);
        let channel = CmChannel::open(&ours.context().peer_hosts().manager)?;
        let addresses = cards.each_ref().map(|card| (card.ipv4(), 0).into());
        let mut markers = Markers::default();
        for (device, is_raised) in [(other, false), (ours, true)] {
            markers.raise_ours(&channel, &Way::new(addresses, None, device.info().guid))?;
            assert_eq!(markers.ours.is_some(), is_raised);
        }
        Ok(())
    }

    /// Other releases read and write these bytes.
    #[test]
    fn a_greeting_keeps_its_format_and_nothing_else_passes_for_one() {
        let (client, marker) = (
            Client::new(QpNumber::new(0x12_3456), 0x8001),
            Marker([0x9abc, 0x8002, 0xc003, 0xee04]),
        );
        let bytes = encode(client, Some(marker));
        assert_eq!(
            &bytes[..],
            b"mlx5dir\x01\x00\x12\x34\x56\x80\x01\x9a\xbc\x80\x02\xc0\x03\xee\x04"
        );
        assert_eq!(client.greeting_port(), 61_078);
        assert_eq!(
            decode(&[&bytes[..], &[0; 120]].concat()),
            Some((client, Some(marker)))
        );
        assert_eq!(decode(&encode(client, None)), Some((client, None)));
        let partial = encode(client, Some(Marker([0x9abc, 0, 0, 0])));
        assert_eq!(decode(&partial), Some((client, None)));
        assert!((0..bytes.len()).all(|len| decode(&bytes[..len]).is_none()));
        assert_eq!(decode(&[0; 136]), None);
    }
}
