//! Connects the peers of a tag endpoint.
//!
//! A peer has two QPs. The handshake joins the connecting side's receiving QP to the accepting
//! side's sending one, and the private data names the other two. That way round, each receiving
//! QP is ready before the other side learns that it may send.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};

use super::{Event, Link, Options, Request, Resolver, Route, State};
use crate::tagged::{PeerId, PeerTerms, TagEndpoint};
use crate::types::{Error, QpNumber, Result};
use crate::verbs::qp::QpHandle;
use crate::verbs::waiting::{Deadline, block};

/// The bytes at the start of the private data that a tag endpoint uses: its [`PeerTerms`], with the
/// eager limit, and its second QP's number, big-endian. The caller's data follows.
pub const TAG_DATA: usize = PeerTerms::SIZE + 4;

/// The connection behind one peer of a [`TagEndpoint`], which its calls take as an argument.
///
/// Call [`next_event`](Self::next_event) whenever its descriptor is readable: that is what tells
/// the endpoint when the peer goes. Dropping it disconnects. Once it has been established,
/// [`TagEndpoint::remove_peer`] is left to the caller, since messages may still wait there.
#[derive(Debug)]
pub struct TagLink {
    link: Link,
    peer: PeerId,
    /// The connecting side's sending QP, until the answer has named its counterpart.
    unconnected: Option<QpHandle>,
    was_established: bool,
}

/// Adds a peer to `endpoint` by connecting to a listener that calls [`Request::accept_tagged`].
/// Of `options`, the source, the private data, the time-out and the type of service count.
pub fn connect_tagged(
    address: impl ToSocketAddrs,
    endpoint: &mut TagEndpoint,
    options: &Options,
) -> Result<TagLink> {
    let options = &Options {
        pd: Some(endpoint.protection_domain().clone()),
        ..options.clone()
    };
    super::first_success("connect", address.to_socket_addrs(), |peer| {
        let deadline = options.deadline();
        let route = block(&mut Resolver::start(peer, options)?, deadline.left())?;
        route
            .start_tagged(endpoint, options)?
            .established_by(endpoint, deadline)
    })
}

impl Route {
    /// Adds a peer to `endpoint` and sends the request, without waiting. [`Event::Established`] follows.
    pub fn start_tagged(self, endpoint: &mut TagEndpoint, options: &Options) -> Result<TagLink> {
        with_new_peer(endpoint, |endpoint, peer, sending, receiving| {
            let mut link = self.prepare_qp(&receiving, &introduce(endpoint, &sending, options))?;
            link.start()?;
            Ok(TagLink {
                link,
                peer,
                unconnected: Some(sending),
                was_established: false,
            })
        })
    }
}

impl Request {
    /// Adds the peer that called [`connect_tagged`] to `endpoint`, and waits for it to confirm.
    /// Of `options`, only the private data and the time-out count.
    pub fn accept_tagged(self, endpoint: &mut TagEndpoint, options: &Options) -> Result<TagLink> {
        self.start_tagged(endpoint, options)?
            .established_by(endpoint, options.deadline())
    }

    /// As [`accept_tagged`](Self::accept_tagged), without waiting. [`Event::Established`] follows.
    pub fn start_tagged(self, endpoint: &mut TagEndpoint, options: &Options) -> Result<TagLink> {
        let (terms, remote) = read_introduction(self.private_data())?;
        with_new_peer(endpoint, |endpoint, peer, sending, receiving| {
            let mut link = self.prepare_qp(&sending, &introduce(endpoint, &receiving, options))?;
            link.connect_alongside(&receiving, remote)?;
            link.start()?;
            // Its messages may arrive ahead of its confirmation.
            endpoint.start(peer, terms)?;
            Ok(TagLink {
                link,
                peer,
                unconnected: None,
                was_established: false,
            })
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
    /// The peer, for the endpoint's sends.
    pub fn peer(&self) -> PeerId {
        self.peer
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
        let event = self.link.next_event();
        self.follow(endpoint, event)
    }

    /// Ends the connection, and with it the endpoint's peer.
    pub fn disconnect(&mut self, endpoint: &mut TagEndpoint) -> Result<()> {
        self.check_endpoint(endpoint)?;
        let told = self.link.disconnect();
        self.follow(endpoint, Ok(())).and(told)
    }

    fn check_endpoint(&self, endpoint: &TagEndpoint) -> Result<()> {
        if self.state() == State::Closed {
            Ok(())
        } else {
            endpoint.queue_pairs(self.peer).map(drop)
        }
    }

    fn established_by(mut self, endpoint: &mut TagEndpoint, deadline: Deadline) -> Result<Self> {
        let handshake = self.link.establish_within(deadline.left());
        self.follow(endpoint, handshake).map(|()| self)
    }

    /// Brings the endpoint in line with the link, after a step with that `outcome`.
    fn follow<T>(&mut self, endpoint: &mut TagEndpoint, outcome: Result<T>) -> Result<T> {
        let outcome = outcome.and_then(|value| self.finish_connecting(endpoint).map(|()| value));
        self.was_established |=
            outcome.is_ok() && self.unconnected.is_none() && self.state() != State::Connecting;
        if outcome.is_err() {
            // The first error is the one to report.
            let _ = self.link.disconnect();
        }
        if self.state() == State::Closed {
            // Either fails only if the peer has been removed already.
            let _ = if self.was_established {
                endpoint.disconnect(self.peer)
            } else {
                endpoint.remove_peer(self.peer)
            };
        }
        outcome
    }

    fn finish_connecting(&mut self, endpoint: &mut TagEndpoint) -> Result<()> {
        let is_established = self.state() == State::Established;
        let Some(sending) = self.unconnected.take_if(|_| is_established) else {
            return Ok(());
        };
        let (terms, remote) = read_introduction(self.link.private_data())?;
        self.link.connect_alongside(&sending, remote)?;
        endpoint.start(self.peer, terms)
    }
}

impl AsFd for TagLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.as_fd()
    }
}
