//! `/dev/infiniband/rdma_cm`: one host whose interfaces are the fabric's cards.
//!
//! No management datagram is ever sent. A command changes both ends of a connection at once, and the far
//! end's event waits for as long as the message would have taken.

pub(super) mod abi;
mod address;
mod commands;
mod connection;
mod ending;
mod multicast;
mod query;
mod transit;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use zerocopy::{FromZeros, IntoBytes};

use self::abi::{ConnParams, DatagramParams, EventResponse};
pub(super) use self::commands::{command_name, is_get_event};
use self::connection::Exchange;
use self::multicast::Membership;
pub(super) use self::transit::Path;
use super::caller::zero_extended;
use super::descriptor::{Descriptor, FileId};
use super::errno::{EINVAL, ENOENT, ENXIO, Errno, Result, require};
use super::identity::Identity;
use super::numbers::Table;

/// The queue key of every datagram service that rdma_cm resolves.
const DATAGRAM_QKEY: u32 = 0x0123_4567;

/// A card as the connection manager sees it.
#[derive(Clone, Debug)]
pub(super) struct Interface {
    pub identity: Arc<Identity>,
    pub up: bool,
    pub removed: bool,
    /// To each interface.
    pub paths: Vec<Path>,
}

#[derive(Debug, Default)]
pub(super) struct ConnectionManager {
    pub interfaces: Vec<Interface>,
    channels: BTreeMap<FileId, Channel>,
    ids: Table<Id>,
    /// The ids that hold each port of each port space.
    ports: BTreeMap<(u16, u16), Vec<u32>>,
    last_port: u16,
    /// Each id that has been established, after the number of its peer's QP.
    by_peer_qp: BTreeSet<(u32, u32)>,
    memberships: Table<Membership>,
    /// InfiniBand groups, in the order of their multicast LIDs.
    groups: Vec<[u8; 16]>,
    /// Connection requests that found the listener's backlog full.
    retrying: Vec<u32>,
    last_psn: u32,
    /// The events of messages that are on their way, by their time of arrival.
    in_transit: VecDeque<(Duration, Event)>,
    now: Duration,
    /// Decides which messages are lost.
    pub rng: fastrand::Rng,
}

/// An open rdma_cm file.
#[derive(Debug)]
struct Channel {
    descriptor: Arc<Descriptor>,
    ids: BTreeSet<u32>,
    events: VecDeque<Event>,
    readable: bool,
}

impl Channel {
    /// Keeps the descriptor readable exactly while events wait.
    fn edit<T>(&mut self, change: impl FnOnce(&mut VecDeque<Event>) -> T) -> T {
        let result = change(&mut self.events);
        match (self.readable, self.events.is_empty()) {
            (false, false) => self.readable = self.descriptor.push(&[1]),
            (true, true) => {
                self.descriptor.pop();
                self.readable = false;
            }
            _ => {}
        }
        result
    }

    fn extract(&mut self, wanted: impl Fn(&Event) -> bool) -> VecDeque<Event> {
        self.edit(|events| {
            let (taken, kept) = std::mem::take(events).into_iter().partition(wanted);
            *events = kept;
            taken
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum EventKind {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    RouteError = 3,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    MulticastJoin = 12,
    TimeWaitExit = 15,
}

#[derive(Debug)]
struct Event {
    kind: EventKind,
    /// The id that it counts against: for a connection request, the listener.
    owner: u32,
    /// How long the message that causes it takes.
    latency: Duration,
    response: EventResponse,
}

impl Event {
    fn new(kind: EventKind) -> Self {
        Self {
            kind,
            owner: 0,
            latency: Duration::ZERO,
            response: EventResponse {
                kind: kind as u32,
                ..EventResponse::new_zeroed()
            },
        }
    }

    fn failed(kind: EventKind, errno: Errno) -> Self {
        Self::new(kind).status(-errno.0)
    }

    fn after(self, latency: Duration) -> Self {
        Self { latency, ..self }
    }

    fn status(mut self, status: i32) -> Self {
        self.response.status = status;
        self
    }

    fn connection(mut self, params: &ConnParams, ece: [u32; 2]) -> Self {
        self.response.params = zero_extended(params.as_bytes());
        self.response.ece = ece;
        self
    }

    fn datagram(mut self, params: DatagramParams) -> Self {
        self.response.params = params;
        self
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Idle,
    Bound,
    AddressResolved,
    RouteResolved,
    Listening,
    Connecting,
    Disconnected,
    /// Its card was removed; it can only be destroyed.
    Closed,
}

#[derive(Clone, Copy, Debug, Default)]
struct Options {
    type_of_service: u8,
    ack_timeout: Option<u8>,
    reuse_address: bool,
    one_family: Option<bool>,
}

/// One `rdma_cm_id`.
#[derive(Debug)]
struct Id {
    file: FileId,
    uid: u64,
    port_space: u16,
    qp_type: u8,
    state: State,
    options: Options,
    source: Option<SocketAddr>,
    destination: Option<SocketAddr>,
    /// The interface that it is bound to, and the one that its destination resolved to.
    local: Option<usize>,
    remote: Option<usize>,
    route: Option<address::Route>,
    backlog: u32,
    psn: u32,
    exchange: Option<Exchange>,
    events_reported: u32,
}

impl Id {
    fn is_datagram(&self) -> bool {
        self.qp_type == commands::QP_TYPE_UD
    }
}

impl ConnectionManager {
    pub fn open(&mut self, file: FileId, descriptor: Arc<Descriptor>) {
        self.channels.insert(
            file,
            Channel {
                descriptor,
                ids: BTreeSet::new(),
                events: VecDeque::new(),
                readable: false,
            },
        );
    }

    pub fn close(&mut self, file: FileId) {
        // Listeners go first, so that no request that is being retried arrives meanwhile.
        let mut ids = Vec::from_iter(self.channel(file).ids.iter().copied());
        ids.sort_by_key(|&id| self.ids[id].state != State::Listening);
        for id in ids {
            // A listener takes its unannounced connections with it, and their numbers are free again.
            if self.owned(file, id).is_ok() {
                self.destroy(id);
            }
        }
        self.channels.remove(&file);
    }

    pub fn live_ids(&self) -> usize {
        self.ids.iter().count()
    }

    pub fn remove_interface(&mut self, interface: usize) {
        self.interfaces[interface].removed = true;
        let bound = self.ids.select(|id| id.local == Some(interface));
        for &id in &bound {
            self.report(id, Event::new(EventKind::DeviceRemoval));
            self.ids[id].state = State::Closed;
        }
        for id in bound {
            self.release(id);
        }
    }

    fn create(&mut self, file: FileId, uid: u64, port_space: u16, qp_type: u8) -> u32 {
        // Sequence numbers only have to differ between ids, and a fixed series keeps runs repeatable.
        self.last_psn = (self.last_psn + 0x9e_3779) & 0xff_ffff;
        let id = self.ids.insert(Id {
            file,
            uid,
            port_space,
            qp_type,
            state: State::Idle,
            options: Options::default(),
            source: None,
            destination: None,
            local: None,
            remote: None,
            route: None,
            backlog: 0,
            psn: self.last_psn,
            exchange: None,
            events_reported: 0,
        });
        self.channel(file).ids.insert(id);
        id
    }

    /// Lets go of everything that an id holds outside its file.
    fn release(&mut self, id: u32) {
        self.abandon_exchange(id);
        self.release_port(id);
        for membership in self.memberships.select(|membership| membership.id == id) {
            self.memberships.remove(membership);
        }
    }

    /// Destroys an id, and returns how many of its events were read.
    fn destroy(&mut self, id: u32) -> u32 {
        self.release(id);
        let Id {
            file,
            events_reported,
            ..
        } = self.ids[id];
        let mut unread = self.channel(file).extract(|event| event.owner == id);
        unread.extend(self.recall(id));
        self.channel(file).ids.remove(&id);
        self.ids.remove(id);
        for request in unread
            .iter()
            .filter(|event| event.kind == EventKind::ConnectRequest)
        {
            if self
                .owned(file, request.response.id)
                .is_ok_and(|child| child.uid == 0)
            {
                self.destroy(request.response.id);
            }
        }
        self.retry_requests();
        events_reported
    }

    fn channel(&mut self, file: FileId) -> &mut Channel {
        self.channels
            .get_mut(&file)
            .expect("ids do not outlive their file")
    }

    fn owned(&self, file: FileId, id: u32) -> Result<&Id> {
        let found = self.ids.get(id).ok_or(ENOENT)?;
        require(found.file == file, EINVAL)?;
        Ok(found)
    }

    fn usable(&self, file: FileId, id: u32) -> Result<&Id> {
        let found = self.owned(file, id)?;
        require(found.state != State::Closed, ENXIO)?;
        Ok(found)
    }

    fn on_device(&self, file: FileId, id: u32) -> Result<&Identity> {
        let local = self.usable(file, id)?.local.ok_or(EINVAL)?;
        Ok(&self.interfaces[local].identity)
    }

    /// Queues an event about `id`. As in the kernel, an id whose uid is zero hears nothing.
    fn report(&mut self, id: u32, event: Event) {
        let Id { uid, state, .. } = self.ids[id];
        if uid != 0 && state != State::Closed {
            self.enqueue(id, uid, id, event);
        }
    }

    fn enqueue(&mut self, owner: u32, uid: u64, subject: u32, mut event: Event) {
        (event.owner, event.response.uid, event.response.id) = (owner, uid, subject);
        self.send_event(event);
    }

    fn take_event(&mut self, file: FileId) {
        let Some(event) = self.channel(file).edit(VecDeque::pop_front) else {
            return;
        };
        self.ids[event.owner].events_reported += 1;
        match event.kind {
            EventKind::ConnectRequest => {
                self.ids[event.owner].backlog += 1;
                self.retry_requests();
            }
            EventKind::MulticastJoin => {
                if let Some(membership) = self.memberships.get_mut(event.response.id) {
                    membership.events_reported += 1;
                }
            }
            _ => {}
        }
    }
}
