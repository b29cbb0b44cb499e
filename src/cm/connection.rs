//! A connection with its queue pair and completion queues.

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::closing::Failures;
use super::devices::Ends;
use super::keepalive::{KeepaliveTimer, Keepalives};
use super::link::{Side, WAIT_FOR_EVENT};
use super::{Event, Link, Options, State};
use crate::mlx5::completion::Completion;
use crate::types::{Access, Error, Result};
use crate::uverbs_ioctl::cm::CmId;
use crate::verbs::cq::{CompletionQueue, CqHandle, Shown};
use crate::verbs::qp::{QpHandle, QueuePair, Receiver, Sender};
use crate::verbs::waiting::{FOREVER, Sources, Waitable, block};

/// A CQ that the connection made, if it did.
#[derive(Debug)]
struct OwnCq(Option<CompletionQueue>);

impl OwnCq {
    fn unless(
        given: Option<&CqHandle>,
        make: impl FnOnce() -> Result<CompletionQueue>,
    ) -> Result<(Self, CqHandle)> {
        Ok(match given {
            Some(handle) => (Self(None), handle.clone()),
            None => {
                let cq = make()?;
                let handle = cq.handle();
                (Self(Some(cq)), handle)
            }
        })
    }

    #[inline]
    fn if_ready(&mut self) -> Option<&mut CompletionQueue> {
        self.0.as_mut().filter(|cq| cq.is_ready())
    }
}

/// A reliable connection: a [`QueuePair`], the CQs that the caller did not give, and the [`Link`]
/// that it derefs to.
///
/// Its descriptor is the link's. Dropping it disconnects at once, and returns its buffers to
/// their pools.
#[derive(Debug)]
#[doc(alias(
    "rdma_cm_id",
    "rdma_disconnect",
    "rdma_ack_cm_event",
    "rdma_get_local_addr",
    "rdma_get_peer_addr",
    "rdma_get_src_port",
    "rdma_get_dst_port",
    "rdma_get_send_comp",
    "rdma_get_recv_comp"
))]
pub struct Connection {
    // In the order of their drops: the peer is told, the card stops, and the CQs are emptied.
    pub(super) link: Link,
    pub(super) qp: QueuePair,
    send_cq: OwnCq,
    receive_cq: OwnCq,
    pub(super) failures: Failures,
    pub(super) keepalive: Option<KeepaliveTimer>,
}

/// The parts of a [`Connection`], each of which can go to its own thread.
#[derive(Debug)]
#[non_exhaustive]
pub struct Parts {
    /// Keep it: dropping it disconnects. It goes on watching the peer's host, but only a whole
    /// connection can post a [keep-alive](field@Options::keepalive).
    pub link: Link,
    /// The queue pair.
    pub qp: QueuePair,
    /// The CQ of the sends, unless the caller gave one.
    pub send_cq: Option<CompletionQueue>,
    /// The CQ of the receives, unless the caller gave one.
    pub receive_cq: Option<CompletionQueue>,
}

impl Connection {
    pub(super) fn prepare(
        id: Arc<CmId>,
        ends: Ends,
        side: Side,
        options: &Options,
    ) -> Result<Self> {
        let pd = options.given_pd().unwrap_or(&ends.pd);
        let mut qp_options = options.qp.clone();
        qp_options.connection.port = ends.port;
        if options.keepalive.is_some() {
            qp_options.connection.access |= Access::REMOTE_WRITE;
        }
        // A depth past the limit is the QP's fault to name, so it must not fail the CQ first.
        let limit = pd.device().capabilities().max_queue_depth;
        let create = |capacity: u32| pd.device().create_cq(capacity);
        let receive_room = match qp_options.srq {
            Some(_) => qp_options.receive_cq_capacity(),
            None => qp_options.receive_cq_capacity().min(limit),
        };
        let given_receive_cq = options.receive_cq.as_ref().or(options
            .qp
            .srq
            .as_ref()
            .and_then(|srq| srq.cq()));
        let (send_cq, sends) = OwnCq::unless(options.send_cq.as_ref(), || {
            create(qp_options.send_cq_capacity().min(limit))
        })?;
        let (receive_cq, receives) = OwnCq::unless(given_receive_cq, || create(receive_room))?;
        let mut qp = pd.create_qp(&qp_options, &sends, &receives)?;
        let link = Link::new(id, ends, side, &qp, options)?;
        link.peer_test().when = Keepalives::of(qp.sender(), options.keepalive);
        Ok(Self {
            keepalive: options
                .keepalive
                .map(|period| KeepaliveTimer::new(qp.sender(), period)),
            link,
            qp,
            send_cq,
            receive_cq,
            failures: Failures::default(),
        })
    }

    /// The half that posts sends, writes, reads and atomics.
    #[inline(always)]
    pub fn sender(&mut self) -> &mut Sender {
        self.qp.sender()
    }

    /// The half that posts receives.
    #[inline(always)]
    pub fn receiver(&mut self) -> &mut Receiver {
        self.qp.receiver()
    }

    /// The queue pair, for its number, its granted sizes and its attributes.
    pub fn qp(&self) -> &QpHandle {
        &self.qp
    }

    /// The CQ of the sends, unless the caller gave one.
    pub fn send_cq(&mut self) -> Option<&mut CompletionQueue> {
        self.send_cq.0.as_mut()
    }

    /// The CQ of the receives, unless the caller gave one.
    pub fn receive_cq(&mut self) -> Option<&mut CompletionQueue> {
        self.receive_cq.0.as_mut()
    }

    /// Takes it apart.
    pub fn into_parts(self) -> Parts {
        let Self {
            link,
            qp,
            send_cq,
            receive_cq,
            ..
        } = self;
        link.peer_test().when = Keepalives::Never;
        Parts {
            link,
            qp,
            send_cq: send_cq.0,
            receive_cq: receive_cq.0,
        }
    }

    /// The next completion of its own CQs, if there is one.
    ///
    /// It never enters the kernel, so it cannot see the peer go: call
    /// [`check_health`](Self::check_health) now and then.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        loop {
            // Sends first: they cannot starve receives, since only the caller makes more of them.
            let cq = (self.send_cq.if_ready()).or_else(|| self.receive_cq.if_ready())?;
            if let Some(completion) = cq.poll() {
                self.failures.note(&completion);
                return Some(completion);
            }
        }
    }

    /// As [`CompletionQueue::poll_in_place`] on its own CQs, with its [`Sender`] for replies. The
    /// receives of an SRQ are not posted again.
    #[inline(always)]
    pub fn poll_in_place(
        &mut self,
        most: usize,
        mut each: impl FnMut(&mut Sender, Shown<'_>),
    ) -> usize {
        let ((sender, receiver), mut left) = (self.qp.halves(), most);
        while left != 0
            && let Some(cq) = (self.send_cq.if_ready()).or_else(|| self.receive_cq.if_ready())
        {
            left -= cq.show(&mut receiver.ring, left, false, |shown| {
                self.failures.note(shown.completion);
                each(sender, shown);
            });
        }
        most - left
    }

    /// Sleeps until one of its own CQs has a completion.
    ///
    /// When the connection ends, every outstanding request comes back once, flushed unless it
    /// had finished. After the last, this fails with [`Error::Disconnected`] or the failure.
    pub fn wait(&mut self) -> Result<Completion> {
        block(self, FOREVER)
    }

    /// As [`wait`](Self::wait), but fails with [`Error::TimedOut`] once `timeout` has passed.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Completion> {
        block(self, timeout)
    }

    /// As [`wait`](Self::wait), for a tokio runtime with I/O and time enabled.
    ///
    /// It is cancel safe: a completion stays in its queue until the future returns it.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&mut self) -> Result<Completion> {
        crate::verbs::waiting::suspend(self, FOREVER).await
    }

    /// See [`Link::start`].
    pub fn start(&mut self) -> Result<()> {
        self.link.start()
    }

    /// See [`Link::establish`].
    #[doc(alias("rdma_establish", "rdma_init_qp_attr"))]
    pub fn establish(&mut self) -> Result<()> {
        self.link.establish()
    }

    /// See [`Link::establish_async`].
    #[cfg(feature = "tokio")]
    pub async fn establish_async(&mut self) -> Result<()> {
        self.link.establish_async().await
    }

    pub(super) fn link_mut(&mut self) -> &mut Link {
        &mut self.link
    }

    /// See [`Link::next_event`]. It also posts a [keep-alive](field@Options::keepalive) that is due.
    pub fn next_event(&mut self) -> Result<Option<Event>> {
        self.with_link(Link::next_event)
    }

    /// See [`Link::wait_event`].
    pub fn wait_event(&mut self) -> Result<Event> {
        self.wait_event_timeout(FOREVER)
    }

    /// See [`Link::wait_event_timeout`].
    pub fn wait_event_timeout(&mut self, timeout: Duration) -> Result<Event> {
        block(&mut NextEvent(self), timeout)
    }

    /// See [`Link::wait_event_async`].
    #[cfg(feature = "tokio")]
    pub async fn wait_event_async(&mut self) -> Result<Event> {
        crate::verbs::waiting::suspend(&mut NextEvent(self), FOREVER).await
    }

    /// Fails once the connection has ended, or the device or one of its own CQs has failed. The
    /// next polls then give back every outstanding request. It makes system calls.
    pub fn check_health(&mut self) -> Result<()> {
        let link = self.check_link(Link::check_health);
        let cqs = self.check_cqs(CompletionQueue::check_health);
        cqs.unwrap_or(Ok(())).and(link)
    }

    /// Checks every CQ of its own, since that is what gives a stopped QP's requests back.
    fn check_cqs(&mut self, check: fn(&mut CompletionQueue) -> Result<()>) -> Option<Result<()>> {
        let verdict = self.own_cqs().map(check).reduce(Result::and)?;
        if verdict.is_err() {
            // The failed CQ has only now stopped the QP, perhaps after the other was checked.
            self.own_cqs().for_each(|cq| drop(cq.check_health()));
        }
        Some(verdict)
    }

    /// See [`Link::disconnect`].
    pub fn disconnect(&mut self) -> Result<()> {
        self.with_link(Link::disconnect)
    }

    pub(super) fn check_known_link(&mut self) -> Result<()> {
        self.check_link(Link::check_known_health)
    }

    /// What wakes a wait for its sends alone.
    pub(super) fn send_sources(&self) -> Sources<'_> {
        (self.link.sources()).watching(self.send_cq.0.as_ref().and_then(CompletionQueue::watch))
    }

    fn check_link(&mut self, check: fn(&mut Link) -> Result<()>) -> Result<()> {
        let has_failed = self.failures.any;
        self.with_link(|link| {
            if has_failed {
                // The peer may not know. If it cannot be told, the connection is closed all the same.
                let _ = link.disconnect();
            }
            check(link)
        })
    }

    /// Runs `action`, and does the part of the link's work that needs the sender.
    pub(super) fn with_link<T>(&mut self, action: impl FnOnce(&mut Link) -> T) -> T {
        let result = action(&mut self.link);
        match self.link.state() {
            State::Established => self.post_keepalive_if_due(),
            // The QP sends nothing now. The card flushes neither a staged request that it has not
            // heard of, nor an unsignalled one that it has finished, until a later one follows.
            State::Closed if self.link.flush().is_ok() => self.qp.sender().flush(),
            _ => {}
        }
        result
    }

    /// What wakes a wait for the link's events.
    fn link_sources(&self) -> Sources<'_> {
        match (&self.keepalive, self.link.state()) {
            (Some(keepalive), State::Established) => self.link.sources().or_at(&keepalive.due),
            _ => self.link.sources(),
        }
    }

    fn own_cqs(&mut self) -> impl Iterator<Item = &mut CompletionQueue> {
        self.send_cq.0.iter_mut().chain(&mut self.receive_cq.0)
    }

    /// The requests that are still to come out of its own CQs.
    fn owed(&mut self) -> u32 {
        let sends = if self.send_cq.0.is_some() {
            self.qp.sender().outstanding()
        } else {
            0
        };
        sends
            + if self.receive_cq.0.is_some() {
                self.qp.receiver().outstanding()
            } else {
                0
            }
    }
}

impl Waitable for Connection {
    type Output = Completion;
    const OPERATION: &'static str = "wait for a completion";

    fn attempt(&mut self) -> Result<Option<Completion>> {
        let mut verdicts: Option<(Result<()>, Result<()>)> = None;
        loop {
            if let Some(completion) = self.poll() {
                return Ok(Some(completion));
            }
            if let Some((cqs, link)) = verdicts {
                cqs?;
                // The requests of a closed connection are still to come back, flushed.
                if self.link.state() != State::Closed || self.owed() == 0 {
                    link?;
                } else {
                    self.with_link(|link| link.flush())?;
                }
                return Ok(None);
            }
            let Some(cqs) = self.check_cqs(CompletionQueue::prepare_to_sleep) else {
                let reason = "has no CQ of its own: wait on yours";
                return Err(Error::invalid(Self::OPERATION, "the connection", reason));
            };
            verdicts = Some((cqs, self.check_known_link()));
        }
    }

    fn sources(&self) -> Sources<'_> {
        let cqs = self.send_cq.0.iter().chain(&self.receive_cq.0);
        (self.link_sources()).watching(cqs.filter_map(CompletionQueue::watch))
    }
}

struct NextEvent<'a>(&'a mut Connection);

impl Waitable for NextEvent<'_> {
    type Output = Event;
    const OPERATION: &'static str = WAIT_FOR_EVENT;

    fn attempt(&mut self) -> Result<Option<Event>> {
        self.0.with_link(Link::next_event_unless_closed)
    }

    fn sources(&self) -> Sources<'_> {
        self.0.link_sources()
    }
}

impl Deref for Connection {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.as_fd()
    }
}
