//! What an endpoint keeps for each peer.

use std::fmt;

use super::address::PeerTerms;
use super::event::PeerFault;
use super::lists::{List, Slab, Slot};
use crate::types::QpNumber;
use crate::verbs::qp::{QpHandle, Sender};

/// Names one peer of one endpoint. It goes stale when the peer is removed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId {
    pub(super) slot: Slot,
    pub(super) serial: u64,
}

impl PeerId {
    /// A number below [`TagOptions::peers`](field@super::TagOptions::peers), for indexing a table.
    /// A new peer may get that of a removed one.
    pub fn index(self) -> usize {
        self.slot.index()
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerId({})", self.index())
    }
}

/// The two accounts between our endpoints. Each tagged message costs one credit, which comes back
/// once the message holds no buffer of the receiver's.
pub(super) struct Credits {
    /// What the peer granted at the start. It is zero for a foreign peer, which keeps no accounts.
    granted: u32,
    /// What is left of that.
    ours: u32,
    /// What the peer has left, counting messages that are still on their way.
    theirs: u32,
    /// What the peer has spent and can have back.
    owed: u32,
}

impl Credits {
    pub(super) fn new(offered: u32) -> Self {
        Self {
            granted: 0,
            ours: 0,
            theirs: offered,
            owed: 0,
        }
    }

    pub(super) fn agree(&mut self, terms: PeerTerms) {
        self.granted = terms.credits.map_or(0, Into::into);
        self.ours = self.granted;
    }

    pub(super) fn are_kept(&self) -> bool {
        self.granted != 0
    }

    pub(super) fn allow_send(&self) -> bool {
        self.ours != 0 || !self.are_kept()
    }

    pub(super) fn spend(&mut self) {
        self.ours = self.ours.saturating_sub(1);
    }

    pub(super) fn regain(&mut self, count: u32) -> Result<(), PeerFault> {
        if count == 0 || count > self.granted - self.ours {
            return Err(PeerFault::Credits);
        }
        self.ours += count;
        Ok(())
    }

    pub(super) fn count_arrival(&mut self) -> Result<(), PeerFault> {
        if self.theirs == 0 && self.are_kept() {
            return Err(PeerFault::Credits);
        }
        self.theirs = self.theirs.saturating_sub(1);
        Ok(())
    }

    pub(super) fn count_release(&mut self) {
        self.owed = self.owed.saturating_add(1);
    }

    /// Credits go back in halves, but down to one at a time when waiting messages hold the rest.
    /// So a peer never stalls while it has a buffer free here.
    pub(super) fn are_due(&self) -> bool {
        self.owed >= self.theirs.max(1) && self.are_kept()
    }

    pub(super) fn repay(&mut self) -> u32 {
        self.theirs = self.theirs.saturating_add(self.owed);
        std::mem::take(&mut self.owed)
    }
}

/// How far the end of a connection has got.
pub(super) struct Ending {
    pub(super) fault: PeerFault,
    /// The queue pairs have stopped, so the peer can read no source any more.
    pub(super) quiet: bool,
    /// The event that reports the end, once there is one.
    pub(super) notice: Option<Slot>,
    pub(super) removed: bool,
}

pub(super) enum State {
    Created,
    Connected,
    Ended(Ending),
}

pub(super) struct Peer {
    pub(super) id: PeerId,
    pub(super) state: State,
    pub(super) sending: Sender,
    pub(super) receiving: QpHandle,
    /// What the send queue still takes.
    pub(super) room: u32,
    pub(super) eager_limit: u32,
    pub(super) credits: Credits,
    /// Sends that wait for a credit, or for room.
    pub(super) queued: List,
    /// Sends that wait for their FIN.
    pub(super) offered: List,
    /// The receives that its messages have taken. They complete in this order.
    pub(super) matched: List,
    /// Those of them whose read or FIN waits for room.
    pub(super) replies: List,
}

impl Peer {
    pub(super) fn fault(&self) -> Option<PeerFault> {
        match &self.state {
            State::Ended(ending) => Some(ending.fault),
            _ => None,
        }
    }

    pub(super) fn awaits_answer(&self) -> bool {
        !(self.queued.is_empty() && self.offered.is_empty())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.sending.outstanding() == 0 && self.matched.is_empty() && !self.awaits_answer()
    }
}

pub(super) struct Peers {
    pub(super) slab: Slab<Peer>,
    /// Those that the caller has removed, but whose requests the card may still have.
    pub(super) removed: Vec<Slot>,
    /// Sorted.
    by_queue_pair: Vec<(QpNumber, Slot)>,
}

impl Peers {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            slab: Slab::new(capacity),
            removed: Vec::new(),
            by_queue_pair: Vec::new(),
        }
    }

    pub(super) fn insert(&mut self, make: impl FnOnce(Slot) -> Peer) -> PeerId {
        let slot = self.slab.insert_with(make);
        let peer = &self.slab[slot];
        for number in [peer.sending.number(), peer.receiving.number()] {
            let at = (self.by_queue_pair).partition_point(|&(other, _)| other < number);
            self.by_queue_pair.insert(at, (number, slot));
        }
        peer.id
    }

    pub(super) fn remove(&mut self, slot: Slot) {
        let peer = self.slab.remove(slot);
        for number in [peer.sending.number(), peer.receiving.number()] {
            if let Some(at) = self.position(number) {
                self.by_queue_pair.remove(at);
            }
        }
    }

    /// `None` if the caller has removed it.
    #[inline]
    pub(super) fn get(&self, id: PeerId) -> Option<&Peer> {
        self.slab.get(id.slot).filter(|peer| {
            peer.id == id && !matches!(peer.state, State::Ended(Ending { removed: true, .. }))
        })
    }

    #[inline]
    fn position(&self, queue_pair: QpNumber) -> Option<usize> {
        (self.by_queue_pair)
            .binary_search_by_key(&queue_pair, |&(number, _)| number)
            .ok()
    }

    #[inline]
    pub(super) fn owner_of(&self, queue_pair: QpNumber) -> Option<Slot> {
        Some(self.by_queue_pair[self.position(queue_pair)?].1)
    }
}
