//! Connects the peers of a tag endpoint.
//!
//! A peer has two QPs. The handshake joins the connecting side's receiving QP to the accepting
//! side's sending one, and the private data names the other two. That way round, each receiving
//! QP is ready before the other side learns that it may send.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::{Event, Link, Options, Request, Resolver, Route, State};
use crate::tagged::{Parting, PeerId, PeerTerms, PeerTie, TagEndpoint};
use crate::types::{Error, QpNumber, Result};
use crate::verbs::qp::{QpHandle, WeakQp};
use crate::verbs::waiting::block;
#[cfg(feature = "tokio")]
use crate::verbs::waiting::suspend;

/// The bytes at the start of the private data that a tag endpoint uses: its [`PeerTerms`], with the
/// eager limit, and its second QP's number, big-endian. The caller's data follows.
pub const TAG_DATA: usize = PeerTerms::SIZE + 4;

/// The connection behind one peer of a [`TagEndpoint`], which its calls take as an argument.
///
/// Call [`next_event`](Self::next_event) whenever its descriptor is readable: that is what tells
/// the endpoint at once when the peer goes. Dropping it disconnects at once, and the endpoint learns
/// of that at its next health check. Once it has been established, [`TagEndpoint::remove_peer`] is
/// left to the caller, since messages may still wait there. Before that, its end frees the place.
#[derive(Debug)]
pub struct TagLink {
    link: Link,
    tie: PeerTie,
    /// The connecting side's sending QP, until the answer has named its counterpart.
    unconnected: Option<WeakQp>,
    /// A change that a wait has read, and that the endpoint has yet to follow.
    unread: Option<Result<Event>>,
}

fn on_domain_of(endpoint: &TagEndpoint, options: &Options) -> Options {
    Options {
        pd: Some(endpoint.protection_domain().clone()),
        ..options.clone()
    }
}

/// Adds a peer to `endpoint` by connecting to a listener that calls [`Request::accept_tagged`].
/// Of `options`, the source, the private data, the two time-outs and the type of service count.
pub fn connect_tagged(
    address: impl ToSocketAddrs,
    endpoint: &mut TagEndpoint,
    options: &Options,
) -> Result<TagLink> {
    let options = &on_domain_of(endpoint, options);
    super::first_success("connect", address.to_socket_addrs(), options, |peer| {
        let deadline = options.deadline();
        let route = block(&mut Resolver::start(peer, options)?, deadline.left())?;
        let mut link = route.start_tagged(endpoint, options)?;
        link.establish_within(endpoint, deadline.left())?;
        Ok(link)
    })
}

/// As [`connect_tagged`], for a tokio runtime with I/O and time enabled. Dropping the future
/// withdraws the request, and frees the peer's place.
#[cfg(feature = "tokio")]
pub async fn connect_tagged_async(
    address: impl tokio::net::ToSocketAddrs,
    endpoint: &mut TagEndpoint,
    options: &Options,
) -> Result<TagLink> {
    let options = &on_domain_of(endpoint, options);
    let mut attempt = async |peer| {
        let deadline = options.deadline();
        let route = suspend(&mut Resolver::start(peer, options)?, deadline.left()).await?;
        let mut link = route.start_tagged(endpoint, options)?;
        (link.establish_async_within(endpoint, deadline.left())).await?;
        Ok(link)
    };
    let mut attempts =
        super::attempts::Attempts::new("connect", tokio::net::lookup_host(address).await, options)?;
    loop {
        match attempt(attempts.peer).await {
            Ok(link) => return Ok(link),
            Err(error) => attempts.recover_async(error).await?,
        }
    }
}

impl Route {
    /// Adds a peer to `endpoint` and sends the request, without waiting. [`Event::Established`] follows.
    pub fn start_tagged(self, endpoint: &mut TagEndpoint, options: &Options) -> Result<TagLink> {
        with_new_peer(endpoint, |endpoint, peer, sending, receiving| {
            let mut link = self.prepare_qp(&receiving, &introduce(endpoint, &sending, options))?;
            link.start()?;
            let tie = endpoint.tie(peer);
            Ok(TagLink::new(link, tie, Some(sending)))
        })
    }
}

impl Request {
    /// Adds the peer that called [`connect_tagged`] to `endpoint`, and waits for it to confirm.
    /// Of `options`, only the private data and the two time-outs count.
    ///
    /// A server that must not wait for one slow client calls [`start_tagged`](Self::start_tagged).
    pub fn accept_tagged(self, endpoint: &mut TagEndpoint, options: &Options) -> Result<TagLink> {
        let mut link = self.start_tagged(endpoint, options)?;
        link.establish(endpoint).map(|()| link)
    }

    /// As [`accept_tagged`](Self::accept_tagged), for a tokio runtime with I/O and time enabled.
    /// Dropping the future ends the handshake, and frees the peer's place.
    #[cfg(feature = "tokio")]
    pub async fn accept_tagged_async(
        self,
        endpoint: &mut TagEndpoint,
        options: &Options,
    ) -> Result<TagLink> {
        let mut link = self.start_tagged(endpoint, options)?;
        link.establish_async(endpoint).await.map(|()| link)
    }

    /// As [`accept_tagged`](Self::accept_tagged), without waiting for the peer. [`Event::Established`] follows.
    pub fn start_tagged(self, endpoint: &mut TagEndpoint, options: &Options) -> Result<TagLink> {
        let (terms, remote) = read_introduction(self.private_data())?;
        with_new_peer(endpoint, |endpoint, peer, sending, receiving| {
            let mut link = self.prepare_qp(&sending, &introduce(endpoint, &receiving, options))?;
            link.connect_alongside(&receiving, remote)?;
            link.start()?;
            // Its messages may arrive ahead of its confirmation.
            endpoint.start(peer, terms)?;
            Ok(TagLink::new(link, endpoint.tie(peer), None))
        })
    }
}

/// Gives `connect` a new peer with its sending and receiving QP, and removes it again on failure.
fn with_new_peer(
    endpoint: &mut TagEndpoint,
    connect: impl FnOnce(&mut TagEndpoint, PeerId, QpHandle, QpHandle) -> Result<TagLink>,
) -> Result<TagLink> {
    let peer = endpoint.create_peer()?;
    let (sending, receiving) = endpoint.queue_pairs(peer)?;
    let (sending, receiving) = (sending.clone(), receiving.clone());
    connect(endpoint, peer, sending, receiving)
        .or_else(|error| endpoint.remove_peer(peer).and(Err(error)))
}

fn introduce(endpoint: &TagEndpoint, second: &QpHandle, options: &Options) -> Options {
    let (terms, number) = (
        endpoint.terms().to_bytes(),
        second.number().get().to_be_bytes(),
    );
    Options {
        private_data: [&terms[..], &number, &options.private_data].concat(),
        ..options.clone()
    }
}

fn read_introduction(data: &[u8]) -> Result<(PeerTerms, QpNumber)> {
    let (terms, rest) = data.split_at(PeerTerms::SIZE.min(data.len()));
    let terms = PeerTerms::from_bytes(terms)?;
    let number = rest
        .first_chunk()
        .map(|&bytes| u32::from_be_bytes(bytes))
        .filter(|number| number >> 24 == 0);
    let unnamed = || Error::invalid("connect a tag peer", "the private data", "names no QP");
    Ok((terms, QpNumber::new(number.ok_or_else(unnamed)?)))
}

impl TagLink {
    fn new(link: Link, tie: PeerTie, unconnected: Option<QpHandle>) -> Self {
        Self {
            link: link.without_keeping_qps(),
            tie,
            unconnected: unconnected.as_ref().map(QpHandle::downgrade),
            unread: None,
        }
    }

    /// The peer, for the endpoint's sends.
    pub fn peer(&self) -> PeerId {
        self.tie.peer
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.link.peer_addr()
    }

    /// How far it has come, as of the last event that was read.
    pub fn state(&self) -> State {
        self.link.state()
    }

    /// The peer's own private data, after the [`TAG_DATA`], padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.link.private_data().get(TAG_DATA..).unwrap_or_default()
    }

    /// The next change, without waiting. When the connection ends, so does the endpoint's peer;
    /// one that fails in the handshake is removed.
    pub fn next_event(&mut self, endpoint: &mut TagEndpoint) -> Result<Option<Event>> {
        // A wrong endpoint must not cost an event.
        self.check_endpoint(endpoint)?;
        let event = self.read_event();
        self.follow(endpoint, event)
    }

    fn read_event(&mut self) -> Result<Option<Event>> {
        match self.unread.take() {
            Some(change) => change.map(Some),
            None => self.link.next_event(),
        }
    }

    /// Sleeps until [`next_event`](Self::next_event) has a change or a failure to give, or fails with
    /// [`Error::TimedOut`]. The endpoint stays free for other threads and tasks meanwhile.
    pub fn ready(&mut self, timeout: Duration) -> Result<()> {
        if self.unread.is_none() {
            match self.link.wait_event_timeout(timeout) {
                Err(error @ Error::TimedOut { .. }) if self.state() != State::Closed => {
                    return Err(error);
                }
                change => self.unread = Some(change),
            }
        }
        Ok(())
    }

    /// As [`ready`](Self::ready) with no time-out, for a tokio runtime with I/O and time enabled.
    /// It is cancel safe, so it can stand beside [`TagEndpoint::wait_async`] in a `select!`.
    #[cfg(feature = "tokio")]
    pub async fn ready_async(&mut self) {
        if self.unread.is_none() {
            self.unread = Some(self.link.wait_event_async().await);
        }
    }

    /// Waits for the end of the handshake, up to [`Options::timeout`](field@Options::timeout).
    pub fn establish(&mut self, endpoint: &mut TagEndpoint) -> Result<()> {
        self.establish_within(endpoint, self.link.timeout())
    }

    /// As [`establish`](Self::establish). If the future is dropped, another call carries on.
    #[cfg(feature = "tokio")]
    pub async fn establish_async(&mut self, endpoint: &mut TagEndpoint) -> Result<()> {
        self.establish_async_within(endpoint, self.link.timeout())
            .await
    }

    /// Disconnects once all that was sent to the peer has arrived. It fails as
    /// [`TagEndpoint::close_peer`] does, with [`Options::timeout`](field@Options::timeout) as the
    /// limit, and disconnects then too.
    pub fn close(&mut self, endpoint: &mut TagEndpoint) -> Result<()> {
        let arrived = endpoint.close_peer(self.tie.peer, self.link.timeout());
        arrived.and(self.disconnect(endpoint))
    }

    /// As [`close`](Self::close), for a tokio runtime with I/O and time enabled. If the future is
    /// dropped, the connection stays open.
    #[cfg(feature = "tokio")]
    pub async fn close_async(&mut self, endpoint: &mut TagEndpoint) -> Result<()> {
        let arrived = (endpoint.close_peer_async(self.tie.peer, self.link.timeout())).await;
        arrived.and(self.disconnect(endpoint))
    }

    /// Ends the connection at once, and with it the endpoint's peer.
    pub fn disconnect(&mut self, endpoint: &mut TagEndpoint) -> Result<()> {
        self.check_endpoint(endpoint)?;
        let told = self.link.disconnect();
        self.follow(endpoint, Ok(())).and(told)
    }

    fn check_endpoint(&self, endpoint: &TagEndpoint) -> Result<()> {
        if self.state() == State::Closed {
            Ok(())
        } else {
            endpoint.queue_pairs(self.tie.peer).map(drop)
        }
    }

    fn establish_within(&mut self, endpoint: &mut TagEndpoint, timeout: Duration) -> Result<()> {
        self.check_endpoint(endpoint)?;
        let handshake = self.link.establish_within(timeout);
        self.follow(endpoint, handshake)
    }

    #[cfg(feature = "tokio")]
    async fn establish_async_within(
        &mut self,
        endpoint: &mut TagEndpoint,
        timeout: Duration,
    ) -> Result<()> {
        self.check_endpoint(endpoint)?;
        let handshake = self.link.establish_async_within(timeout).await;
        self.follow(endpoint, handshake)
    }

    /// Brings the endpoint in line with the link, after a step with that `outcome`.
    fn follow<T>(&mut self, endpoint: &mut TagEndpoint, outcome: Result<T>) -> Result<T> {
        let outcome = outcome.and_then(|value| self.finish_connecting(endpoint).map(|()| value));
        let is_past_handshake = self.unconnected.is_none() && self.state() != State::Connecting;
        if outcome.is_ok() && is_past_handshake && self.tie.parting == Parting::Remove {
            self.tie.parting = Parting::Disconnect;
            // The queue pair that answers its tests is connected by now, on either side.
            endpoint.note_connected(self.tie.peer);
        }
        if outcome.is_err() {
            // The first error is the one to report.
            let _ = self.link.disconnect();
        }
        if self.state() == State::Closed {
            endpoint.part_with(self.tie.peer, self.tie.parting);
        }
        outcome
    }

    fn finish_connecting(&mut self, endpoint: &mut TagEndpoint) -> Result<()> {
        let is_established = self.state() == State::Established;
        let Some(sending) = self.unconnected.take_if(|_| is_established) else {
            return Ok(());
        };
        let (terms, remote) = read_introduction(self.link.private_data())?;
        let peer = self.peer_addr();
        let sending = sending.upgrade().ok_or(Error::Disconnected { peer })?;
        self.link.connect_alongside(&sending, remote)?;
        endpoint.start(self.tie.peer, terms)
    }
}

impl AsFd for TagLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.as_fd()
    }
}
