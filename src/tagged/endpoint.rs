//! The endpoint: its creation, its poll, and its failure.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::event::{Event, PeerFault, TagError};
use super::inbox::Inbox;
use super::matcher::{Receives, Waiting};
use super::offload::Offload;
use super::operation::{Body, Operations, Stage};
use super::options::{TagMode, TagOptions};
use super::peer::Peers;
use super::sending::Gathering;
use crate::mlx5::completion::Completion;
use crate::types::{Cause, Error, Op, Result};
use crate::verbs::ProtectionDomain;
use crate::verbs::cq::{CompletionQueue, Wake};
use crate::verbs::srq::{Srq, SrqOptions, TagSrq, TagSrqOptions};

/// The longest sleep between two health checks.
const HEALTH_INTERVAL: Duration = Duration::from_millis(200);

/// Where an endpoint's receives and messages are, and who has matched them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagStatistics {
    /// The sends whose completions have not been polled.
    pub sends: u32,
    /// The receives whose completions have not been polled.
    pub receives: u32,
    /// Those of them that are on the card's list.
    pub offloaded: u32,
    /// The messages that wait for a receive.
    pub waiting: u32,
    /// The messages that the card has matched so far.
    pub card_matches: u64,
    /// The messages that software has matched so far.
    pub software_matches: u64,
}

/// Sends and receives by tag, with many peers.
///
/// A message takes the earliest posted receive that matches it, and a receive takes the earliest
/// waiting message. The receives that one peer's messages take complete in the order in which they
/// were taken.
///
/// The endpoint works only inside its calls, so keep polling or waiting. Sending, receiving,
/// cancelling, probing and polling never allocate, lock or enter the kernel, except that the poll
/// which finds a peer failed stops that peer's queue pairs.
///
/// Dropping it discards what is pending, and the buffers go back to their pools.
pub struct TagEndpoint {
    pub(super) peers: Peers,
    pub(super) offload: Option<Offload>,
    pub(super) cq: CompletionQueue,
    pub(super) operations: Operations,
    pub(super) receives: Receives,
    pub(super) waiting: Waiting<Body>,
    pub(super) inbox: Inbox,
    pub(super) gathering: Gathering,
    pub(super) card_matches: u64,
    pub(super) software_matches: u64,
    pub(super) failure: Option<Error>,
    pub(super) options: TagOptions,
    last_keepalive: Instant,
}

impl ProtectionDomain {
    /// Creates a tag endpoint, with a completion queue of its own. Its sends and receives take
    /// memory of this domain.
    pub fn create_tag_endpoint(&self, options: &TagOptions) -> Result<TagEndpoint> {
        static CREATED: AtomicU64 = AtomicU64::new(0);
        options.check()?;
        let (cq, srq, offload) = create_queues(self, options)?;
        let slots = (options.receives + options.sends + options.peers) as usize;
        let list_size = offload.as_ref().map_or(0, |offload| offload.capacity);
        Ok(TagEndpoint {
            inbox: Inbox::new(self, options, srq)?,
            gathering: Gathering::new(self, options)?,
            peers: Peers::new(options.peers as usize),
            offload,
            cq,
            operations: Operations::new(slots, CREATED.fetch_add(1, Ordering::Relaxed) << 44),
            receives: Receives::new(slots, options.receives as usize, list_size as usize),
            waiting: Waiting::new(options.unexpected_buffers()),
            card_matches: 0,
            software_matches: 0,
            failure: None,
            options: options.clone(),
            last_keepalive: Instant::now(),
        })
    }
}

fn create_queues(
    domain: &ProtectionDomain,
    options: &TagOptions,
) -> Result<(CompletionQueue, Srq, Option<Offload>)> {
    let (device, depth) = (domain.device(), Inbox::depth(domain, options));
    let sends = options.peers * options.send_depth;
    if let Some(card) = (device.capabilities().tag_matching).filter(|_| options.list_size != 0) {
        let mut tagged = TagSrqOptions::new(options.list_size.min(card.max_tags))
            .untagged_depth(depth)
            .port(options.connection.port)
            .gid(options.connection.gid.clone());
        tagged.operations = tagged.operations.min(card.max_operations);
        let cq = device.create_cq(sends + tagged.cq_capacity())?;
        match domain.create_tag_srq(&tagged, &cq) {
            Ok(TagSrq { untagged, list }) => {
                return Ok((cq, untagged, Some(Offload::new(list, tagged.operations))));
            }
            // The capability is the card's, and need not hold for each kind of port.
            Err(error) if error.errno() == Some(libc::EOPNOTSUPP) => {
                tracing::info!(%error, "matching tags in software");
            }
            Err(error) => return Err(error),
        }
    }
    let srq = domain.create_srq(&SrqOptions::new(depth))?;
    Ok((device.create_cq(sends + srq.cq_capacity())?, srq, None))
}

impl TagEndpoint {
    /// Who matches its messages.
    pub fn mode(&self) -> TagMode {
        let card = self.cq.device().capabilities().tag_matching;
        match self.offload.as_ref().zip(card) {
            Some((offload, card)) => TagMode::Offloaded {
                list_size: offload.capacity,
                rendezvous: card.rendezvous,
            },
            None => TagMode::Software,
        }
    }

    /// What it was created with.
    pub fn options(&self) -> &TagOptions {
        &self.options
    }

    /// The domain whose memory it takes.
    pub fn protection_domain(&self) -> &ProtectionDomain {
        self.inbox.srq.protection_domain()
    }

    /// Its counts, as of the last poll.
    pub fn statistics(&self) -> TagStatistics {
        TagStatistics {
            sends: self.operations.sends,
            receives: self.operations.receives,
            offloaded: self.offload.as_ref().map_or(0, |offload| offload.listed),
            waiting: self.waiting.len() as u32,
            card_matches: self.card_matches,
            software_matches: self.software_matches,
        }
    }

    /// Deals with what the card has reported, and gives the next event if there is one.
    ///
    /// A removed card and a dead, silent peer report nothing, so call
    /// [`check_health`](Self::check_health) now and then.
    #[inline]
    pub fn poll(&mut self) -> Option<Event> {
        while self.operations.done.is_empty() {
            let completion = self.cq.poll()?;
            self.handle(completion);
        }
        self.operations.next_event()
    }

    /// Deals with every completion that the card has written so far. Their events wait for a poll.
    pub(super) fn catch_up(&mut self) {
        // A CQE may end several requests, but no more requests are outstanding than the CQ holds.
        for _ in 0..2 * self.cq.capacity() {
            let Some(completion) = self.cq.poll() else {
                return;
            };
            self.handle(completion);
        }
    }

    fn handle(&mut self, completion: Completion) {
        match completion.op() {
            Op::Send | Op::Read => self.on_request_done(completion),
            Op::Receive | Op::Unexpected | Op::WriteReceived => self.on_unmatched(completion),
            Op::TagMatched | Op::TagReceive | Op::TagRendezvous => self.on_listed(completion),
            op => match (completion.status(), &mut self.offload) {
                (Ok(()), Some(offload)) if op == Op::TagSync => offload.confirm(),
                // After `Stopped` the list's receives follow, with their memory.
                (Err(failure), _)
                    if !matches!(failure.cause, Cause::AlreadyMatched | Cause::Stopped) =>
                {
                    self.halt(failure.into());
                }
                _ => {}
            },
        }
        self.tend();
    }

    /// Edits the card's list and posts spare buffers, after anything that may call for either.
    #[inline]
    pub(super) fn tend(&mut self) {
        if self.failure.is_some() {
            return;
        }
        if let Some(offload) = &mut self.offload {
            offload.tend(&mut self.operations, &mut self.receives);
            if !offload.allows_arrivals() {
                return;
            }
        }
        self.inbox.refill();
    }

    /// Ends every connection, and every receive that has no other way to end.
    #[cold]
    pub(super) fn halt(&mut self, error: Error) {
        if self.failure.is_some() {
            return;
        }
        self.failure = Some(error);
        for slot in self.peers.slab.slots() {
            if self.peers.slab.get(slot).is_some() {
                self.fail_peer(slot, PeerFault::Stopped);
            }
        }
        for slot in self.operations.slab.slots() {
            if let Some(Stage::Pending | Stage::Cancelling | Stage::Claimed(_) | Stage::Filling) =
                self.operations.slab.get(slot).map(|it| &it.stage)
            {
                self.fail_receive(slot, TagError::Stopped);
            }
        }
        self.wind_down_peers(false);
    }

    /// Fails if the device, the completion queue or the card's list has failed. The next polls then
    /// give back every pending operation. It makes a system call.
    ///
    /// It also looks for dead peers among those that owe an answer, and frees removed ones.
    pub fn check_health(&mut self) -> Result<()> {
        let verdict = self.cq.check_health();
        let card_failed = matches!(
            verdict,
            Err(Error::DeviceRemoved { .. } | Error::CqFailed(_))
        );
        if let (true, Err(error)) = (card_failed, &verdict) {
            self.catch_up();
            self.halt(error.clone());
        }
        self.wind_down_peers(card_failed);
        self.free_removed_peers();
        if (self.options.keepalive).is_some_and(|period| self.last_keepalive.elapsed() >= period) {
            self.last_keepalive = Instant::now();
            self.test_connections();
        }
        self.failure.clone().map_or(verdict, Err)
    }

    /// Clears the descriptor, and asks for it to become readable when there is something to poll.
    ///
    /// For an event loop: arm, **then** poll until there is no event, then sleep on the descriptor.
    /// A receive, a cancel or a probe may make an event without a wake-up, so poll after those too.
    pub fn arm(&mut self) -> Result<()> {
        self.cq.arm(Wake::Any)
    }

    /// Sleeps until there is an event. It checks the endpoint's health by itself, and after a
    /// failure gives back every pending operation before it fails.
    pub fn wait(&mut self) -> Result<Event> {
        self.wait_timeout(Duration::MAX)
    }

    /// As [`wait`](Self::wait), but fails with [`Error::TimedOut`] once `timeout` has passed.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Event> {
        if let Some(event) = self.poll() {
            return Ok(event);
        }
        let start = Instant::now();
        loop {
            // After a failure, requests that are being flushed still have events to come.
            if let (Some(error), 0) = (&self.failure, self.operations.slab.len()) {
                return Err(error.clone());
            }
            let left = timeout.saturating_sub(start.elapsed());
            let slept = (self.cq.wait_timeout(left.min(HEALTH_INTERVAL)))
                .map(|completion| self.handle(completion));
            let is_due = |period| self.last_keepalive.elapsed() >= period;
            let mut health = Ok(());
            if slept.is_err() || self.options.keepalive.is_some_and(is_due) {
                health = self.check_health();
            }
            if let Some(event) = self.poll() {
                return Ok(event);
            }
            if slept.is_err() {
                health?;
            }
            match slept {
                Ok(()) | Err(Error::TimedOut { .. }) if !left.is_zero() => {}
                Ok(()) | Err(Error::TimedOut { .. }) => {
                    return Err(Error::TimedOut {
                        operation: "wait for a tagged message",
                    });
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// See [`TagEndpoint::arm`].
impl AsFd for TagEndpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.cq.as_fd()
    }
}

impl fmt::Debug for TagEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TagEndpoint")
            .field("mode", &self.mode())
            .field("peers", &self.peers.slab.len())
            .field("statistics", &self.statistics())
            .finish_non_exhaustive()
    }
}
