//! The endpoint: its creation and its poll.

use std::fmt;

use super::descriptor::Descriptor;
use super::engine::Engine;
use super::event::Event;
use super::health::Rounds;
use super::inbox::{Inbox, Spare};
use super::offload::Offload;
use super::options::{TagMode, TagOptions};
use crate::mlx5::completion::Completion;
use crate::mlx5::cq::{Message, MessageReader};
use crate::mlx5::user_index::Mode;
use crate::types::{Op, Result};
use crate::verbs::ProtectionDomain;
use crate::verbs::cq::CompletionQueue;
use crate::verbs::srq::{Srq, SrqOptions, TagSrq, TagSrqOptions};

/// The most completions that are dealt with before the first of their events is given.
const BATCH: u32 = 16;

/// Where an endpoint's receives and messages are, and who has matched them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagStatistics {
    /// The sends whose completions have not been polled, and the injected messages that are queued.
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
    /// The peers that may send nothing more until a waiting message is received.
    pub held_back: u32,
}

/// Sends and receives by tag, with many peers.
///
/// A message takes the earliest posted receive that matches it, and a receive takes the earliest
/// waiting message. The receives that one peer's messages take complete in the order in which they
/// were taken.
///
/// The endpoint works only inside its calls, so keep polling or waiting. Sending, receiving,
/// cancelling, probing and polling never allocate, lock or enter the kernel, with two exceptions.
/// The poll that finds a peer failed stops that peer's queue pairs, and a long send that finds all
/// [`windows`](field@TagOptions::windows) in use makes another.
///
/// Dropping it stops its queue pairs at once and discards what is pending, and the buffers go back
/// to their pools. [`close`](Self::close) first lets what was sent arrive.
pub struct TagEndpoint {
    pub(super) engine: Engine,
    pub(super) cq: CompletionQueue,
    pub(super) inbox: Inbox,
    pub(super) rounds: Rounds,
    pub(super) descriptor: Descriptor,
}

impl ProtectionDomain {
    /// Creates a tag endpoint, with a completion queue of its own. Its sends and receives take
    /// memory of this domain.
    pub fn create_tag_endpoint(&self, options: &TagOptions) -> Result<TagEndpoint> {
        options.check()?;
        let (cq, srq, offload) = create_queues(self, options)?;
        Ok(TagEndpoint {
            inbox: Inbox::new(self, options, srq)?,
            engine: Engine::new(self, options, offload)?,
            rounds: Rounds::new(self, options),
            descriptor: Descriptor::new(&cq)?,
            cq,
        })
    }
}

fn create_queues(
    domain: &ProtectionDomain,
    options: &TagOptions,
) -> Result<(CompletionQueue, Srq, Option<Offload>)> {
    /// The kernel's own refusal, and what it makes of the firmware's.
    const REFUSALS: [i32; 3] = [libc::EOPNOTSUPP, libc::EINVAL, libc::EIO];
    let (device, depth) = (domain.device(), Inbox::depth(domain, options));
    let sends = options.peers * options.queue_depth();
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
            Err(error) if error.errno().is_some_and(|it| REFUSALS.contains(&it)) => {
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
        match self.engine.offload.as_ref().zip(card) {
            Some((offload, card)) => TagMode::Offloaded {
                list_size: offload.capacity,
                rendezvous: card.rendezvous,
            },
            None => TagMode::Software,
        }
    }

    /// What it was created with.
    pub fn options(&self) -> &TagOptions {
        &self.engine.options
    }

    /// The domain whose memory it takes.
    pub fn protection_domain(&self) -> &ProtectionDomain {
        &self.engine.domain
    }

    /// Its counts, as of the last poll.
    pub fn statistics(&self) -> TagStatistics {
        let engine = &self.engine;
        TagStatistics {
            sends: engine.operations.sends,
            receives: engine.operations.receives,
            offloaded: engine.offload.as_ref().map_or(0, |offload| offload.listed),
            waiting: engine.waiting.len(),
            card_matches: engine.card_matches,
            software_matches: engine.software_matches,
            held_back: engine.held_back,
        }
    }

    /// Deals with what the card has reported, and gives the next event if there is one.
    ///
    /// A removed card and a dead, silent peer report nothing, so call
    /// [`check_health`](Self::check_health) now and then.
    #[inline]
    #[doc(alias = "ucp_worker_progress")]
    pub fn poll(&mut self) -> Option<Event> {
        if self.engine.operations.done.is_empty() {
            if !self.cq.is_ready() && self.engine.stopping.is_empty() {
                return None;
            }
            self.work_until_event();
        }
        self.engine.next_event()
    }

    #[inline(never)]
    fn work_until_event(&mut self) {
        while self.take_completions()
            && self.engine.operations.done.is_empty()
            && self.cq.is_ready()
        {}
        if !self.engine.stopping.is_empty() {
            self.catch_up();
        }
    }

    /// Deals with every completion that the card has written so far. Their events wait for a poll.
    #[inline(never)]
    pub(super) fn catch_up(&mut self) {
        loop {
            let stopped = self.engine.stopping.len();
            // A CQE may end several requests, but no more requests are outstanding than the CQ holds.
            for _ in 0..2 * self.cq.capacity() {
                if !self.take_completions() {
                    break;
                }
            }
            if self.engine.stopping.is_empty() {
                return;
            }
            self.engine.note_quiet(stopped);
        }
    }

    /// Deals with the next few completions, and says whether there were any.
    #[inline(always)]
    fn take_completions(&mut self) -> bool {
        match self.engine.offload {
            Some(_) => self.take_batch::<true>(),
            None => self.take_batch::<false>(),
        }
    }

    #[inline(never)]
    fn take_batch<const HAS_LIST: bool>(&mut self) -> bool {
        let (engine, Inbox { srq, spare, .. }) = (&mut self.engine, &mut self.inbox);
        let limit = if HAS_LIST {
            engine.inbox_limit()
        } else {
            engine.throttle
        };
        // Each message may lower the limit by one.
        let has_taken = match limit < Inbox::MAX_DEPTH + BATCH {
            true => take_one(&mut self.cq, engine, spare),
            false => (self.cq).poll_messages(srq, BATCH, &mut Reader::<HAS_LIST> { engine, spare }),
        };
        if has_taken {
            self.tend();
        }
        has_taken
    }

    /// Edits the card's list and posts spare buffers, after anything that may call for either.
    #[inline(always)]
    pub(super) fn tend(&mut self) {
        if self.engine.offload.is_some() {
            self.engine.tend_list();
        }
        self.refill();
    }

    #[inline(always)]
    pub(super) fn refill(&mut self) {
        if self.inbox.has_spare() && self.engine.failure.is_none() {
            self.inbox.refill(self.engine.inbox_limit());
        }
    }
}

/// Takes a completion with its memory, so that a buffer is posted again only if the limit allows.
#[cold]
#[inline(never)]
fn take_one(cq: &mut CompletionQueue, engine: &mut Engine, spare: &mut Spare) -> bool {
    cq.poll().map(|it| handle(engine, spare, it)).is_some()
}

struct Reader<'a, const HAS_LIST: bool> {
    engine: &'a mut Engine,
    spare: &'a mut Spare,
}

impl<const HAS_LIST: bool> MessageReader for Reader<'_, HAS_LIST> {
    const MODE: Mode = if HAS_LIST { Mode::Tagged } else { Mode::Plain };

    #[inline(always)]
    fn on_message(&mut self, message: Message<'_>) {
        self.engine.on_arrival::<HAS_LIST>(message);
    }

    #[inline(always)]
    fn on_request(&mut self, completion: Completion) {
        self.engine.on_request_done(completion);
    }

    #[inline(always)]
    fn on_other(&mut self, completion: Completion) {
        handle(self.engine, self.spare, completion);
    }
}

/// Deals with any completion that has its memory with it.
#[inline(never)]
fn handle(engine: &mut Engine, spare: &mut Spare, completion: Completion) {
    match completion.op() {
        Op::TagMatched | Op::TagReceive | Op::TagRendezvous => engine.on_listed(completion),
        Op::Receive | Op::Unexpected | Op::WriteReceived => {
            handle_receive(engine, spare, completion)
        }
        Op::Send | Op::Read | Op::Nop | Op::Bind | Op::Invalidate => match completion.is_ok() {
            true => engine.on_request_done(completion),
            false => engine.on_request_failed(completion),
        },
        // An outbox keeps its own count of its room.
        Op::RoomToSend => {}
        _ => engine.on_list_operation(&completion),
    }
}

#[inline(never)]
fn handle_receive(engine: &mut Engine, spare: &mut Spare, completion: Completion) {
    if completion.is_ok() && completion.op() != Op::WriteReceived {
        engine.on_arrival::<true>(Message {
            bytes: completion.data(),
            context: completion.context(),
            queue_pair: completion.queue_pair(),
            is_unexpected: completion.op() == Op::Unexpected,
        });
    } else {
        engine.on_bad_arrival(completion.queue_pair(), completion.status());
    }
    spare.take_back(completion);
}

impl fmt::Debug for TagEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TagEndpoint")
            .field("mode", &self.mode())
            .field("peers", &self.engine.peers.len())
            .field("statistics", &self.statistics())
            .finish_non_exhaustive()
    }
}
