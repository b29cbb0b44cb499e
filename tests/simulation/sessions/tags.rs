//! Tag endpoints, joined by hand and through rdma_cm.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mlx5_direct::cm::{self, State, TagLink};
use mlx5_direct::tagged::{ANY, Event, PeerId, ReceiveHandle, TagEndpoint, TagError, TagOptions};

use super::messages::Sender;
use super::{Sessions, TAGS_PORT, options_on};
use crate::memory::{BUFFER_SIZE, SHORTEST_MESSAGE};

const EAGER_LIMIT: u32 = 200;
const TAGS: usize = 3;

pub struct Endpoint {
    pub host: usize,
    pub handle: Option<TagEndpoint>,
    /// The numbers of the messages whose sends have not ended.
    pub sends: BTreeSet<usize>,
    /// Those that have not ended, by id, each with the one tag that it takes if it is choosy.
    pub receives: BTreeMap<u64, (ReceiveHandle, Option<u64>)>,
    next_receive: u64,
}

/// What one endpoint knows another as.
pub struct Peer {
    pub endpoint: usize,
    pub id: PeerId,
    /// Its counterpart at the other endpoint.
    pub far: Option<usize>,
    pub link: Option<TagLink>,
    /// Its messages may have been discarded, or taken by a receive that failed.
    pub may_lose: bool,
}

impl Sessions<'_> {
    pub(super) fn add_endpoint(&mut self, host: usize) -> Option<()> {
        let options = TagOptions::default()
            .peers(4)
            .sends(16)
            .receives(16)
            .eager_limit(EAGER_LIMIT)
            .credits(self.dice.of(&[2, 8]))
            .send_depth(self.dice.of(&[8, 16]))
            .list_size(self.dice.of(&[0, 3, 127]))
            .offload_threshold(0)
            // So that sends make windows too.
            .windows(2)
            // So that it does not take the clock to find a dead peer.
            .keepalive(Some(Duration::ZERO));
        let created = self.hosts[host].pd.as_ref()?.create_tag_endpoint(&options);
        let handle = Some(self.tolerate(created)?);
        self.endpoints.push(Endpoint {
            host,
            handle,
            sends: BTreeSet::new(),
            receives: BTreeMap::new(),
            next_receive: 0,
        });
        Some(())
    }

    fn endpoint_on(&mut self, host: usize) -> Option<usize> {
        let is_live = |it: &Endpoint| it.host == host && it.handle.is_some();
        if !self.endpoints.iter().any(is_live) {
            self.add_endpoint(host)?;
        }
        self.dice.find(&self.endpoints, is_live)
    }

    fn add_peer(&mut self, endpoint: usize, id: PeerId, far: Option<usize>, link: Option<TagLink>) {
        let at = self.peers.len();
        self.trace(format_args!(
            "peer {at} is of endpoint {endpoint}, and faces {far:?}"
        ));
        far.inspect(|&far| self.peers[far].far = Some(at));
        self.peers.push(Peer {
            endpoint,
            id,
            far,
            // A link that ends in its handshake removes its peer.
            may_lose: link.is_some(),
            link,
        });
    }

    pub(super) fn link_endpoints(&mut self) -> Option<()> {
        let host = self.dice.roll(0..2);
        let near = self.endpoint_on(host)?;
        if self.dice.one_in(3) {
            let far = self.endpoint_on(1 - host)?;
            return self.link_by_hand([near, far]);
        }
        // The private data tells the other side which peer this is.
        let options =
            options_on(self.hosts[host].pd.as_ref()?, false).private_data([self.peers.len() as u8]);
        let address = self.hosts[1 - host].address(TAGS_PORT);
        if self.dice.one_in(8) {
            let (endpoint, options) = (
                self.endpoints[near].handle.as_mut()?,
                options.private_data([u8::MAX]),
            );
            // Nobody accepts meanwhile, so it can only fail or be cancelled.
            let outcome = self
                .tasks
                .once(cm::connect_tagged_async(address, endpoint, &options));
            assert!(!matches!(outcome, Some(Ok(_))));
            self.tally.count("cancelled-tag-connect");
            return None;
        }
        let route = cm::Route::resolve(address, &options);
        let route = self.tolerate(route)?;
        let started = route.start_tagged(self.endpoints[near].handle.as_mut()?, &options);
        let link = self.tolerate(started)?;
        self.add_peer(near, link.peer(), None, Some(link));
        Some(())
    }

    fn link_by_hand(&mut self, pair: [usize; 2]) -> Option<()> {
        let [a, b] = self.endpoints.get_disjoint_mut(pair).ok()?;
        let (a, b) = (a.handle.as_mut()?, b.handle.as_mut()?);
        let linked = a.create_peer().and_then(|x| {
            let y = b.create_peer()?;
            a.connect(x, &b.address(y)?)?;
            b.connect(y, &a.address(x)?)?;
            Ok((x, y))
        });
        let (x, y) = self.tolerate(linked)?;
        self.add_peer(pair[0], x, None, None);
        self.add_peer(pair[1], y, Some(self.peers.len() - 1), None);
        Some(())
    }

    pub(super) fn advance_tag_links(&mut self) {
        (0..2).for_each(|host| _ = self.accept_tagged(host));
        for at in 0..self.peers.len() {
            if !self.dice.one_in(4) {
                self.follow_link(at);
            }
        }
    }

    fn accept_tagged(&mut self, host: usize) -> Option<()> {
        let request = self.hosts[host].tag_listener.as_mut()?.try_request();
        let request = self.tolerate(request)??;
        let (far, options) = (
            request.private_data()[cm::TAG_DATA],
            options_on(request.pd(), false),
        );
        let near = self.endpoint_on(host).filter(|_| far != u8::MAX)?;
        let started = request.start_tagged(self.endpoints[near].handle.as_mut()?, &options);
        let link = self.tolerate(started)?;
        self.add_peer(near, link.peer(), Some(far.into()), Some(link));
        Some(())
    }

    pub(super) fn follow_link(&mut self, at: usize) -> Option<()> {
        let peer = &mut self.peers[at];
        let link = peer
            .link
            .as_mut()
            .filter(|it| it.state() != State::Closed)?;
        if self.dice.one_in(3) {
            self.tasks.once(link.ready_async());
        }
        let event = link.next_event(self.endpoints[peer.endpoint].handle.as_mut()?);
        if self.tolerate(event)?? == cm::Event::Established {
            self.trace(format_args!("peer {at} is established"));
            self.tally.count("tag-link");
            self.peers[at].may_lose = false;
        }
        Some(())
    }

    /// Disconnects a peer or removes it, in any of the ways that there are.
    pub(super) fn end_peer(&mut self) -> Option<()> {
        let at = self.dice.find(&self.peers, |_| true)?;
        let (peer, remove) = (&mut self.peers[at], self.dice.one_in(2));
        let endpoint = self.endpoints[peer.endpoint].handle.as_mut()?;
        // Each fails for a peer that has been removed already.
        let _ = match &mut peer.link {
            Some(link) => link.disconnect(endpoint),
            None => endpoint.disconnect(peer.id),
        };
        if remove {
            peer.may_lose = true;
            let _ = endpoint.remove_peer(peer.id);
        }
        self.trace(format_args!("peer {at} is ended, and removed: {remove}"));
        Some(())
    }

    /// A close that succeeds vouches for all that was still under way.
    pub(super) fn close_peer(&mut self) -> Option<()> {
        let at = self.dice.find(&self.peers, |_| true)?;
        let (peer, timeout) = (&mut self.peers[at], Duration::from_secs(3600));
        let endpoint = &mut self.endpoints[peer.endpoint];
        // It fails for a peer that has been removed.
        let handle = endpoint
            .handle
            .as_mut()
            .filter(|it| it.eager_limit(peer.id).is_ok())?;
        let closed = match &mut peer.link {
            Some(link) => self.tasks.settle(&self.fabric, link.close_async(handle)),
            None => self
                .tasks
                .settle(&self.fabric, handle.close_peer_async(peer.id, timeout)),
        };
        if closed == Some(Ok(())) {
            self.tally.count("tag-closed");
            for (number, message) in self.messages.all.iter_mut().enumerate() {
                let is_under_way = message.is_injected || endpoint.sends.contains(&number);
                message.is_confirmed |= message.sender == Sender::Peer(at) && is_under_way;
            }
        }
        self.trace(format_args!("closing peer {at} gives {closed:?}"));
        self.tolerate(closed?)
    }

    fn inject_tagged(&mut self, at: usize) -> Option<()> {
        let handle = self.endpoints[self.peers[at].endpoint].handle.as_mut()?;
        let tag = self.dice.roll(0..TAGS) as u64;
        let (number, bytes) = self
            .messages
            .compose(Sender::Peer(at), tag, SHORTEST_MESSAGE);
        if handle.inject(self.peers[at].id, tag, &bytes).is_err() {
            self.messages.withdraw();
            return None;
        }
        self.messages.all[number].is_injected = true;
        self.tally.count("injected");
        self.trace(format_args!(
            "message {number} is injected to peer {at}: tag {tag}"
        ));
        Some(())
    }

    pub(super) fn send_tagged(&mut self) -> Option<()> {
        let at = self.dice.find(&self.peers, |peer| peer.far.is_some())?;
        if self.dice.one_in(4) {
            return self.inject_tagged(at);
        }
        let endpoint = &mut self.endpoints[self.peers[at].endpoint];
        let handle = endpoint.handle.as_mut()?;
        let mut buffer = self.hosts[endpoint.host].take_buffer()?;
        let (tag, len) = (
            self.dice.roll(0..TAGS) as u64,
            self.dice.roll(SHORTEST_MESSAGE..BUFFER_SIZE),
        );
        let (number, bytes) = self.messages.compose(Sender::Peer(at), tag, len);
        buffer.set(&bytes).expect("room");
        if handle
            .send(number as u64, self.peers[at].id, tag, buffer)
            .is_err()
        {
            self.messages.withdraw();
            return None;
        }
        endpoint.sends.insert(number);
        self.trace(format_args!(
            "message {number} goes to peer {at}: {len} bytes, tag {tag}"
        ));
        Some(())
    }

    pub(super) fn receive_tagged(&mut self) -> Option<()> {
        let at = self.dice.find(&self.endpoints, |it| it.handle.is_some())?;
        let tag = Some(self.dice.roll(0..2 * TAGS)).filter(|&tag| tag < TAGS);
        self.receive_tagged_at(at, tag.map(|tag| tag as u64))
    }

    pub(super) fn receive_tagged_at(&mut self, at: usize, tag: Option<u64>) -> Option<()> {
        let endpoint = &mut self.endpoints[at];
        let (handle, id) = (endpoint.handle.as_mut()?, endpoint.next_receive);
        let buffer = self.hosts[endpoint.host].take_buffer()?;
        let mask = tag.map_or(ANY, |_| u64::MAX);
        let receive = handle.recv(id, tag.unwrap_or(0), mask, buffer).ok()?;
        endpoint.receives.insert(id, (receive, tag));
        endpoint.next_receive += 1;
        self.trace(format_args!("endpoint {at} posts receive {id} for {tag:?}"));
        Some(())
    }

    pub(super) fn cancel_receive(&mut self) -> Option<()> {
        let at = self
            .dice
            .find(&self.endpoints, |it| !it.receives.is_empty())?;
        let endpoint = &mut self.endpoints[at];
        let (&id, &(receive, _)) = self.dice.of(&Vec::from_iter(&endpoint.receives));
        endpoint.handle.as_mut()?.cancel(receive);
        self.trace(format_args!("endpoint {at} cancels receive {id}"));
        Some(())
    }

    pub(super) fn poll_endpoint(&mut self) -> Option<()> {
        let at = self.dice.find(&self.endpoints, |it| it.handle.is_some())?;
        let handle = self.endpoints[at].handle.as_mut()?;
        let taken = match self.dice.roll(0..5) {
            0 => Some(handle.wait_timeout(Duration::ZERO)),
            1 => handle.check_health().err().map(Err),
            2 => self.tasks.once(handle.wait_async()),
            _ => handle.poll().map(Ok),
        };
        let event = self.tolerate(taken?)?;
        self.on_tag_event(at, event);
        Some(())
    }

    pub(super) fn on_tag_event(&mut self, at: usize, event: Event) {
        match event {
            Event::Sent(done) => {
                let (number, status) = (done.id() as usize, done.status());
                self.trace(format_args!(
                    "the send of message {number} gives {status:?}"
                ));
                assert!(
                    self.endpoints[at].sends.remove(&number),
                    "a send ended twice"
                );
                self.messages.all[number].is_confirmed |= status.is_ok();
            }
            Event::Received(done) => {
                let (id, status) = (done.id(), done.status());
                self.trace(format_args!(
                    "receive {id} of endpoint {at} gives {status:?}"
                ));
                let (_, wanted) =
                    (self.endpoints[at].receives.remove(&id)).expect("a receive that was posted");
                // The card may have been filling it when the endpoint stopped.
                self.hosts[self.endpoints[at].host].may_lose |= status == Err(TagError::Stopped);
                let Some(envelope) = done.envelope() else {
                    assert!(
                        matches!(status, Err(TagError::Cancelled | TagError::Stopped)),
                        "{status:?}"
                    );
                    return self.tally.count("tag-cancelled");
                };
                let peer =
                    (self.peers.iter_mut()).find(|it| (it.endpoint, it.id) == (at, envelope.peer));
                let peer = peer.expect("a message from a peer that exists");
                if status.is_err() {
                    peer.may_lose |= self.mishaps.host;
                    return;
                }
                assert!(wanted.is_none_or(|tag| tag == envelope.tag));
                (self.messages).receive(peer.far.map(Sender::Peer), envelope.tag, done.data());
                let is_eager = envelope.len <= EAGER_LIMIT as usize;
                self.tally.count(if is_eager {
                    "eager-received"
                } else {
                    "rendezvous-received"
                });
            }
            Event::PeerFailed(id, fault) => {
                self.trace(format_args!("{id:?} of endpoint {at} has failed: {fault}"));
                self.tally.count("tag-peer-failed");
            }
            _ => {}
        }
    }
}
