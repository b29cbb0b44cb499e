//! What an endpoint keeps for each peer.

use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasherDefault, Hasher};
use std::num::{NonZeroU32, NonZeroU64};
use std::ops::{Index, IndexMut};
use std::sync::atomic::{AtomicU64, Ordering};

use super::credits::{Account, Allowance};
use super::event::{Failed, PeerFault};
use super::keyed::GOLDEN_RATIO;
use super::lists::{Link, List, Slab, Slot, linked};
use super::outbox::{Outbox, Purpose};
use super::payloads::Copied;
use crate::mlx5::completion::Completion;
use crate::mlx5::tm::TagHeader;
use crate::types::{QpNumber, Refusal, Result};
use crate::verbs::qp::QpHandle;
use crate::verbs::waiting::Deadline;

/// Names one peer of one endpoint. It goes stale when the peer is removed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(NonZeroU64);

impl PeerId {
    /// The bits below the slot tell a peer from every other in the process.
    const SERIAL_BITS: u32 = 47;

    pub(super) const NOBODY: Self = Self(NonZeroU64::MAX);

    pub(super) fn new(slot: Slot) -> Self {
        static CREATED: AtomicU64 = AtomicU64::new(0);
        let serial = CREATED.fetch_add(1, Ordering::Relaxed) % (1 << Self::SERIAL_BITS);
        let bits = NonZeroU64::new(slot.id() << Self::SERIAL_BITS | serial);
        Self(bits.expect("a peer's slot has 17 bits, and is not zero"))
    }

    #[inline(always)]
    pub(super) fn slot(self) -> Slot {
        NonZeroU32::new((self.0.get() >> Self::SERIAL_BITS) as u32).map_or(Slot::FIRST, Slot)
    }

    /// What its queue pairs' completions carry.
    #[inline(always)]
    pub(super) fn context(self) -> u64 {
        self.0.get()
    }

    /// A number below [`TagOptions::peers`](field@super::TagOptions::peers), for indexing a table.
    /// A new peer may get that of a removed one.
    #[inline]
    pub fn index(self) -> usize {
        self.slot().id() as usize - 1
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerId({})", self.index())
    }
}

/// Whether anything more can come from a peer that has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Silence {
    /// The kernel has refused to stop its queue pairs.
    Running,
    /// They have stopped, so it can read no source any more.
    Stopped,
    /// All that they had received has been dealt with too.
    Quiet,
}

/// How far the end of a connection has got.
pub(super) struct Ending {
    pub(super) fault: PeerFault,
    /// What its operations fail with.
    pub(super) error: Failed,
    pub(super) silence: Silence,
    /// Nothing of its is under way any more, and its end has been queued as an event unless it was removed.
    pub(super) is_over: bool,
    pub(super) removed: bool,
}

pub(super) enum State {
    Created,
    Connected,
    Ended(Ending),
}

/// What the keep-alive knows of a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Contact {
    /// Nothing has come from it, so its queue pairs may not be connected yet.
    Never,
    /// Something has come since the last round of tests.
    Recent,
    Silent,
}

pub(super) struct Peer {
    pub(super) id: PeerId,
    pub(super) state: State,
    pub(super) outbox: Outbox,
    pub(super) receiving: QpHandle,
    pub(super) eager_limit: u32,
    pub(super) allowance: Allowance,
    pub(super) account: Account,
    pub(super) contact: Contact,
    /// When its side must have connected, whether or not it has been heard from.
    pub(super) connects_by: Deadline,
    /// Whether nothing may be posted but through `serve`, which must also follow each completion:
    /// the send queue was full, or the peer is not connected.
    pub(super) unserved: bool,
    /// Something that was sent to it may not have arrived.
    pub(super) undelivered: bool,
    /// The card has sent it a FIN, whose arrival no completion reports.
    pub(super) unconfirmed_fin: bool,
    /// It may send nothing until a waiting message is received.
    pub(super) held_back: bool,
    /// What its messages took when that was last reported, until half of that has been received.
    pub(super) reported_use: Option<u64>,
    /// Its events that have not been polled: that it is held back, and that it has ended.
    pub(super) hold_notice: Option<Slot>,
    pub(super) end_notice: Option<Slot>,
    /// Sends that wait for a credit, or for room.
    pub(super) queued: List,
    /// Sends whose windows are open, or may be.
    pub(super) offered: List,
    /// The pending receives that take only its messages.
    pub(super) expected: List,
    /// The receives that its messages have taken, from the first that is not over. They complete in
    /// this order.
    pub(super) matched: List,
    /// The operations whose reply waits for room: a read or a FIN, or the request or the unbind of a
    /// send whose window is open.
    pub(super) replies: List,
}

impl Peer {
    fn queue_pairs(&self) -> [(QpNumber, PeerId); 2] {
        [self.outbox.number(), self.receiving.number()].map(|number| (number, self.id))
    }

    #[inline(always)]
    pub(super) fn is_connected(&self) -> bool {
        matches!(self.state, State::Connected)
    }

    /// Whether a new message may go straight to the send queue. Nothing waits for a peer that
    /// has a credit and has been served.
    #[inline(always)]
    pub(super) fn takes_message(&self) -> bool {
        !self.unserved && !self.allowance.is_spent()
    }

    /// Spends a credit on a copy of a short message.
    #[inline(always)]
    pub(super) fn inject(&mut self, tag: u64, bytes: &[u8]) -> Result<(), Refusal> {
        let message = Copied(TagHeader::eager(tag, 0), bytes);
        self.outbox.inject(Purpose::Message, message)?;
        self.allowance.spend();
        Ok(())
    }

    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        matches!(&self.state, State::Ended(it) if it.silence == Silence::Quiet)
    }

    #[inline]
    pub(super) fn is_removed(&self) -> bool {
        matches!(self.state, State::Ended(Ending { removed: true, .. }))
    }

    pub(super) fn fault(&self) -> Option<&PeerFault> {
        match &self.state {
            State::Ended(ending) => Some(&ending.fault),
            _ => None,
        }
    }

    /// What its operations fail with, once it has ended.
    pub(super) fn error(&self) -> Option<Failed> {
        match &self.state {
            State::Ended(ending) => Some(ending.error.clone()),
            _ => None,
        }
    }

    /// Whether some send waits for its credits, its FIN or its unbind.
    pub(super) fn awaits_answer(&self) -> bool {
        !(self.queued.is_empty() && self.offered.is_empty())
    }

    /// Whether no send to it, and no receive that it has taken, is under way.
    pub(super) fn is_idle(&self) -> bool {
        !self.outbox.awaits_completion() && self.matched.is_empty() && !self.awaits_answer()
    }
}

#[derive(Default)]
struct Seat {
    peer: Option<Peer>,
    link: Link,
}

linked!(Seat);

/// The card chooses QP numbers, and no peer does, so one multiplication spreads them well enough.
#[derive(Default)]
struct NumberHasher(u64);

impl Hasher for NumberHasher {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    #[inline]
    fn write_u32(&mut self, number: u32) {
        self.0 = (self.0 ^ u64::from(number)).wrapping_mul(GOLDEN_RATIO);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0.rotate_left(32)
    }
}

pub(super) struct Peers {
    seats: Slab<Seat>,
    /// It serves the receives of a tag-matching SRQ, whose completions have no context.
    by_queue_pair: HashMap<QpNumber, PeerId, BuildHasherDefault<NumberHasher>>,
    /// What that last gave, since messages come in runs.
    latest: Option<(QpNumber, PeerId)>,
}

impl Peers {
    pub(super) fn new(capacity: usize) -> Result<Self> {
        Ok(Self {
            seats: Slab::new(capacity)?,
            by_queue_pair: HashMap::default(),
            latest: None,
        })
    }

    /// The places that are taken, by removed peers too.
    pub(super) fn len(&self) -> usize {
        self.by_queue_pair.len() / 2
    }

    /// Every slot that may hold a peer.
    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> + use<> {
        self.seats.slots()
    }

    pub(super) fn insert(&mut self, make: impl FnOnce(PeerId) -> Result<Peer>) -> Result<PeerId> {
        let (slot, _) = self.seats.allocate();
        let peer = make(PeerId::new(slot)).inspect_err(|_| _ = self.seats.free(slot))?;
        self.by_queue_pair.extend(peer.queue_pairs());
        Ok(self.seats[slot].peer.insert(peer).id)
    }

    pub(super) fn remove(&mut self, slot: Slot) {
        for (number, _) in self[slot].queue_pairs() {
            self.by_queue_pair.remove(&number);
        }
        self.latest = None;
        self.seats.free(slot).peer = None;
    }

    #[inline(always)]
    pub(super) fn at(&self, slot: Slot) -> Option<&Peer> {
        self.seats.get(slot)?.peer.as_ref()
    }

    /// `None` if the caller has removed it.
    #[inline]
    pub(super) fn get(&self, id: PeerId) -> Option<&Peer> {
        (self.at(id.slot())).filter(|peer| peer.id == id && !peer.is_removed())
    }

    /// A peer that still has its place, removed or not.
    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.with_context(id.context())
    }

    #[inline(always)]
    pub(super) fn with_context(&mut self, context: u64) -> Option<&mut Peer> {
        let seat = (self.seats).get_by_id(context >> PeerId::SERIAL_BITS)?;
        match &mut seat.peer {
            Some(peer) if peer.id.context() == context => Some(peer),
            _ => None,
        }
    }

    /// The peer whose queue pair gave a completion, unless it has lost its place since.
    #[inline(always)]
    pub(super) fn of(&mut self, completion: &Completion) -> Option<&mut Peer> {
        self.sender(completion.context(), completion.queue_pair())
    }

    #[inline(always)]
    pub(super) fn sender(&mut self, context: u64, queue_pair: QpNumber) -> Option<&mut Peer> {
        let context = match context {
            Completion::NO_CONTEXT => self.owner_of(queue_pair)?.context(),
            context => context,
        };
        self.with_context(context)
    }

    #[inline(always)]
    pub(super) fn owner_of(&mut self, queue_pair: QpNumber) -> Option<PeerId> {
        match self.latest {
            Some((number, peer)) if number == queue_pair => Some(peer),
            _ => self.look_up(queue_pair),
        }
    }

    #[inline(never)]
    fn look_up(&mut self, queue_pair: QpNumber) -> Option<PeerId> {
        let peer = *self.by_queue_pair.get(&queue_pair)?;
        self.latest = Some((queue_pair, peer));
        Some(peer)
    }
}

impl Index<Slot> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, slot: Slot) -> &Peer {
        self.seats[slot].peer.as_ref().expect("a peer in use")
    }
}

impl IndexMut<Slot> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, slot: Slot) -> &mut Peer {
        self.seats[slot].peer.as_mut().expect("a peer in use")
    }
}
