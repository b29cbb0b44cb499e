//! The handshake and the life of one connection, apart from its queues.

mod bring_up;
mod lost_peer;

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use self::bring_up::check_qp;
use super::devices::{Ends, check_device};
use super::options::{MAX_ACCEPT_DATA, MAX_REQUEST_DATA, private_data};
use super::queue_pairs::Unflushed;
use super::{Options, failure};
use crate::os::watched::Watch;
use crate::types::{Access, Error, QpAttributes, QpNumber, Result};
use crate::uverbs_ioctl::KernelQp;
use crate::uverbs_ioctl::cm::{CmEvent, CmId, Parameters};
use crate::uverbs_ioctl::ece::Ece;
use crate::uverbs_ioctl::peer_hosts::HostWatch;
use crate::verbs::ProtectionDomain;
use crate::verbs::qp::{QpHandle, WeakQp};
use crate::verbs::waiting::{FOREVER, Sources, Waitable, block};

pub(super) const WAIT_FOR_EVENT: &str = "wait for a connection's event";

/// How far a connection has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// Its QP takes receives, and the peer has not been told.
    Prepared,
    /// The handshake is under way.
    Connecting,
    /// It carries traffic.
    Established,
    /// It has ended or failed, and its QP gives every request back.
    Closed,
}

/// A change in a connection. It needs no acknowledgement. A failure comes as an error instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event {
    /// The handshake is complete.
    Established,
    /// The peer has disconnected or died, or has answered this side's disconnect.
    Disconnected,
    /// The local address has moved to another device, as in a bond's failover. The connection
    /// stays on the old one.
    AddressChanged,
}

/// Which end this is.
#[derive(Debug)]
pub(super) enum Side {
    Connecting,
    /// With the terms of the peer's request.
    Accepting(Box<Parameters>),
}

/// The control side of a connection, whose QP may be in use on other threads.
///
/// When the peer goes, its QP is flushed by a wait on any CQ of the device, or by
/// [`next_event`](Self::next_event), which has something to read whenever its descriptor is
/// readable. That includes a peer whose host has restarted, or has been silent for
/// [`Options::peer_timeout`](field@Options::peer_timeout). Dropping it disconnects.
#[derive(Debug)]
pub struct Link {
    id: Arc<CmId>,
    ends: Ends,
    /// The QP that the handshake names.
    qp: WeakQp,
    /// It, and those connected alongside it, unless they are a tag endpoint's to destroy.
    kept: Option<Vec<QpHandle>>,
    unflushed: Arc<Unflushed>,
    ours: Parameters,
    theirs: Option<Parameters>,
    is_accepting: bool,
    state: State,
    /// The kernel's attributes for INIT, RTR and RTS, which it forgets when the peer disconnects.
    path: Option<Box<[QpAttributes; 3]>>,
    /// Why it closed, unless that was an orderly disconnect.
    failure: Option<Error>,
    timeout: Duration,
    peer_timeout: Option<Duration>,
    /// From the start of the handshake until it closes, unless the peer is on this host.
    host_watch: Option<HostWatch>,
}

impl Link {
    pub(super) fn new(
        id: Arc<CmId>,
        mut ends: Ends,
        side: Side,
        qp: &QpHandle,
        options: &Options,
    ) -> Result<Self> {
        let theirs = match side {
            Side::Connecting => None,
            Side::Accepting(request) => Some(*request),
        };
        let is_accepting = theirs.is_some();
        let (operation, room) = if is_accepting {
            ("accept", MAX_ACCEPT_DATA)
        } else {
            ("connect", MAX_REQUEST_DATA)
        };
        check_qp(operation, &ends, qp)?;
        let (card, given) = (qp.device().capabilities(), &qp.options().connection);
        let responder_depth = given.responder_depth.unwrap_or(card.max_responder_depth);
        let initiator_depth = given.initiator_depth.unwrap_or(card.max_initiator_depth);
        Error::check_limit(
            operation,
            "responder_depth",
            responder_depth,
            card.max_responder_depth,
        )?;
        Error::check_limit(
            operation,
            "initiator_depth",
            initiator_depth,
            card.max_initiator_depth,
        )?;
        let ours = Parameters {
            qp: qp.number(),
            has_srq: qp.options().srq.is_some(),
            responder_depth,
            initiator_depth,
            allows_writes: given.access.contains(Access::REMOTE_WRITE),
            retry_count: given.retry_count,
            rnr_retry: given.rnr_retry,
            ece: Ece::ours(qp.with_kernel(KernelQp::offered_ece)),
            private_data: private_data(operation, &options.private_data, room)?,
        };
        if let Some(pd) = qp.protection_domain() {
            ends.pd = pd.clone();
        }
        let unflushed = Unflushed::new(&id);
        unflushed.add(qp);
        let mut link = Self {
            id,
            ends,
            qp: qp.downgrade(),
            kept: Some(vec![qp.clone()]),
            unflushed,
            ours,
            theirs: None,
            is_accepting,
            state: State::Prepared,
            path: None,
            failure: None,
            timeout: options.timeout,
            peer_timeout: options.peer_timeout,
            host_watch: None,
        };
        if let Some(theirs) = theirs {
            link.agree(theirs);
        }
        Ok(link)
    }

    /// How far it has come, as of the last event that was read.
    pub fn state(&self) -> State {
        self.state
    }

    /// This side's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.ends.local
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.ends.peer
    }

    /// The protection domain of its QP, from which its pools and regions must come.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.ends.pd
    }

    /// The peer's private data, once it has arrived. The wire pads it with zeros, to 56 bytes in
    /// a request and 196 in an acceptance.
    pub fn private_data(&self) -> &[u8] {
        self.theirs
            .as_ref()
            .map_or(&[], |theirs| &theirs.private_data)
    }

    /// How many reads and atomics this side has in flight at once, as agreed with the peer.
    pub fn initiator_depth(&self) -> u8 {
        self.ours.initiator_depth
    }

    /// How many of the peer's reads and atomics this side serves at once, as agreed.
    pub fn responder_depth(&self) -> u8 {
        self.ours.responder_depth
    }

    /// The options of enhanced connection establishment (ECE) that the two cards agreed on. Only
    /// their firmware knows what the bits mean. It is zero if either does not negotiate.
    #[doc(alias = "ibv_query_ece")]
    pub fn ece_options(&self) -> u32 {
        self.path.as_ref().map_or(0, |_| self.ours.ece.options.0)
    }

    /// Sends the request or the acceptance, without waiting for the peer. [`Event::Established`] follows.
    ///
    /// A server first waits for its own kernel to find the way back, as a rule for far less than the
    /// limit of 10 ms.
    pub fn start(&mut self) -> Result<()> {
        if self.state != State::Prepared {
            return self.verdict();
        }
        self.state = State::Connecting;
        let started = if self.is_accepting {
            self.bring_up_first()
                .and_then(|()| self.introduce())
                .and_then(|()| self.blame_peer(self.id.accept(Some(&self.ours))))
        } else {
            self.introduce().and_then(|()| self.id.connect(&self.ours))
        };
        (started.and_then(|()| self.unflushed.watch_from(self.pd().device())))
            .map_err(|error| self.fail(error))
    }

    /// Does the handshake, and waits for it up to [`Options::timeout`](field@Options::timeout).
    pub fn establish(&mut self) -> Result<()> {
        self.establish_within(self.timeout)
    }

    /// As [`establish`](Self::establish). If the future is dropped, another call carries on.
    #[cfg(feature = "tokio")]
    pub async fn establish_async(&mut self) -> Result<()> {
        self.establish_async_within(self.timeout).await
    }

    pub(super) fn establish_within(&mut self, timeout: Duration) -> Result<()> {
        block(self, timeout).map_err(|error| self.fail(error))
    }

    #[cfg(feature = "tokio")]
    pub(super) async fn establish_async_within(&mut self, timeout: Duration) -> Result<()> {
        crate::verbs::waiting::suspend(self, timeout)
            .await
            .map_err(|error| self.fail(error))
    }

    /// Connects a further new RC QP to the peer's QP `remote`, on this connection's path and
    /// terms. It is flushed along with the first.
    ///
    /// The accepting side calls this before [`start`](Self::start), and the connecting side once
    /// established. The QP numbers travel in the private data.
    pub fn connect_alongside(&mut self, qp: &QpHandle, remote: QpNumber) -> Result<()> {
        const OPERATION: &str = "connect a further QP";
        self.verdict()?;
        if self.theirs.is_none() {
            return Err(Error::invalid(
                OPERATION,
                "the connection",
                "is not established yet",
            ));
        }
        check_qp(OPERATION, &self.ends, qp)?;
        self.unflushed.add(qp);
        if let Some(kept) = &mut self.kept {
            kept.push(qp.clone());
        }
        self.bring_up(qp, Some(remote))
    }

    /// The next change, without waiting. A failure closes the connection and is reported once;
    /// [`check_health`](Self::check_health) repeats it.
    pub fn next_event(&mut self) -> Result<Option<Event>> {
        self.pd().context().probe_peers();
        while let Some(event) = self.id.next_own_event()? {
            self.notice_lost_peer()?;
            match self.react(event) {
                Ok(None) => {}
                Ok(event) => return Ok(event),
                Err(error) => return Err(self.fail(error)),
            }
        }
        self.notice_failure().map(|()| None)
    }

    pub(super) fn next_event_unless_closed(&mut self) -> Result<Option<Event>> {
        match self.next_event()? {
            None => self.verdict().map(|()| None),
            event => Ok(event),
        }
    }

    /// Sleeps until the next change. Once the connection has closed, it fails as
    /// [`check_health`](Self::check_health) does.
    #[doc(alias = "rdma_get_cm_event")]
    pub fn wait_event(&mut self) -> Result<Event> {
        self.wait_event_timeout(FOREVER)
    }

    /// As [`wait_event`](Self::wait_event), but fails with [`Error::TimedOut`] once `timeout` has passed.
    pub fn wait_event_timeout(&mut self, timeout: Duration) -> Result<Event> {
        block(&mut NextEvent(self), timeout)
    }

    /// As [`wait_event`](Self::wait_event). It is cancel safe.
    #[cfg(feature = "tokio")]
    pub async fn wait_event_async(&mut self) -> Result<Event> {
        crate::verbs::waiting::suspend(&mut NextEvent(self), FOREVER).await
    }

    pub(super) fn watch(&self) -> Watch<'_> {
        self.id.watch()
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timeout
    }

    fn notice_failure(&mut self) -> Result<()> {
        if self.state == State::Closed {
            return Ok(());
        }
        check_device("use a connection", self.pd().device()).map_err(|error| self.fail(error))?;
        self.notice_lost_peer()
    }

    /// As [`check_health`](Self::check_health), with no system call unless a sleep has found an event.
    pub(super) fn check_known_health(&mut self) -> Result<()> {
        if self.id.may_have_events() {
            return self.check_health();
        }
        self.notice_failure().and_then(|()| self.verdict())
    }

    /// Reads all events, and fails if the connection has closed: with [`Error::Disconnected`]
    /// if either side ended it, as a [`Connection`](super::Connection) does when a request fails.
    pub fn check_health(&mut self) -> Result<()> {
        while self.next_event()?.is_some() {}
        self.verdict()
    }

    /// Ends the connection at once. Requests that have not completed come back flushed, so wait
    /// for those that must arrive first, as [`Connection::close`](super::Connection::close) does.
    /// Doing it again does nothing.
    pub fn disconnect(&mut self) -> Result<()> {
        // A caller that ends it on seeing its requests flushed must still be able to learn why they were.
        self.failure = self.failure.take().or_else(|| self.lost_peer());
        let flushed = self.flush();
        // It goes last, so that the peer hears of the disconnect before it misses the marker.
        let _host_watch = self.host_watch.take();
        match std::mem::replace(&mut self.state, State::Closed) {
            // Destroying the id tells the peer too.
            State::Established => self.id.disconnect().inspect_err(|_| self.id.abort())?,
            State::Prepared | State::Connecting => self.id.abort(),
            State::Closed => {}
        }
        flushed
    }

    /// Moves its QPs to the error state, unless they are there.
    pub(super) fn flush(&self) -> Result<()> {
        self.unflushed.flush()
    }

    pub(super) fn verdict(&self) -> Result<()> {
        if self.state != State::Closed {
            return Ok(());
        }
        Err(self.failure.clone().unwrap_or(Error::Disconnected {
            peer: self.ends.peer,
        }))
    }

    fn react(&mut self, event: CmEvent) -> Result<Option<Event>> {
        match (event, self.state) {
            (CmEvent::Response(theirs), State::Connecting) => {
                self.agree(theirs);
                self.bring_up_first()?;
                // The kernel sends the side that confirms no event of its own.
                self.blame_peer(self.id.accept(None))?;
            }
            (CmEvent::Established, State::Connecting) => {}
            (CmEvent::Disconnected, _) => {
                // The peer waits for this answer, but nothing is lost if it cannot be sent.
                let _ = self.disconnect();
                return Ok(Some(Event::Disconnected));
            }
            (_, State::Closed) => return Ok(None),
            (CmEvent::AddressChanged, _) => return Ok(Some(Event::AddressChanged)),
            (other, _) => {
                return failure::of_event(&other, self.id.service(), self.ends.peer)
                    .map_or(Ok(None), Err);
            }
        }
        self.state = State::Established;
        self.watch_host();
        Ok(Some(Event::Established))
    }

    /// Takes neither more reads than the peer will send, nor more than it will serve.
    fn agree(&mut self, theirs: Parameters) {
        self.ours.responder_depth = self.ours.responder_depth.min(theirs.responder_depth);
        self.ours.initiator_depth = self.ours.initiator_depth.min(theirs.initiator_depth);
        self.theirs = Some(theirs);
    }

    /// Lets whoever else has its QPs destroy them, which gives their room in the CQ back.
    pub(super) fn without_keeping_qps(mut self) -> Self {
        self.kept = None;
        self
    }

    /// In a handshake, the kernel's EINVAL means that the peer has withdrawn meanwhile.
    fn blame_peer<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| match error.errno() {
            Some(libc::EINVAL) => Error::Disconnected {
                peer: self.ends.peer,
            },
            _ => error,
        })
    }

    fn fail(&mut self, error: Error) -> Error {
        if self.state != State::Closed {
            self.failure = Some(error.clone());
            // The first error is the one to report.
            let _ = self.disconnect();
        }
        error
    }
}

/// Waits for the end of the handshake.
impl Waitable for Link {
    type Output = ();
    const OPERATION: &'static str = "establish a connection";

    fn attempt(&mut self) -> Result<Option<()>> {
        self.start()?;
        while self.state == State::Connecting && self.next_event()?.is_some() {}
        // A peer may send and disconnect before its confirmation arrives. Its data still counts.
        Ok((self.state != State::Connecting).then_some(()))
    }

    fn sources(&self) -> Sources<'_> {
        Sources::of_device(self.pd().device()).watching([self.id.watch()])
    }
}

struct NextEvent<'a>(&'a mut Link);

impl Waitable for NextEvent<'_> {
    type Output = Event;
    const OPERATION: &'static str = WAIT_FOR_EVENT;

    fn attempt(&mut self) -> Result<Option<Event>> {
        self.0.next_event_unless_closed()
    }

    fn sources(&self) -> Sources<'_> {
        self.0.sources()
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // If the peer cannot be told here, it is when the id is destroyed.
        let _ = self.disconnect();
    }
}
