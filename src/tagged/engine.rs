//! All of an endpoint but the queues that it polls and refills, so that it can deal with a message
//! while those lend it.

use std::sync::atomic::{AtomicU64, Ordering};

use super::credits::Budget;
use super::event::{Event, Failed, PeerFault, TagCompletion, TagError};
use super::lists::{Links, List, Slot, Table, reserved};
use super::offload::Offload;
use super::operation::{Operation, Operations, RoomNotice, Stage};
use super::options::TagOptions;
use super::peer::{PeerId, Peers};
use super::posted::Receives;
use super::sending::InjectedCopy;
use super::waiting::Waiting;
use super::windows::Windows;
use crate::mlx5::completion::Completion;
use crate::types::{Cause, Error, Failure, Op, Result};
use crate::verbs::ProtectionDomain;

/// A limit on the posted buffers that is none.
pub(super) const UNTHROTTLED: u32 = u32::MAX;

pub(super) struct Engine {
    pub(super) peers: Peers,
    pub(super) offload: Option<Offload>,
    pub(super) operations: Operations,
    pub(super) receives: Receives,
    pub(super) waiting: Waiting,
    pub(super) windows: Windows,
    pub(super) budget: Budget,
    /// The bytes of queued injections, by operation.
    pub(super) copies: Table<InjectedCopy>,
    /// The peers that wait for credits until the reserve grows, longest first.
    pub(super) starved: List,
    pub(super) starved_links: Links,
    /// The peers whose queue pairs have stopped since the CQ was last emptied.
    pub(super) stopping: Vec<Slot>,
    /// How many have been removed by the caller, but still have their places.
    pub(super) removed: usize,
    /// Those of them that have nothing under way any more.
    pub(super) to_free: Vec<Slot>,
    /// The most buffers to keep posted, which stands in for the credits of a lone foreign peer.
    pub(super) throttle: u32,
    pub(super) held_back: u32,
    /// A probe has found nothing since the connections were last tested, so its caller waits too.
    pub(super) has_probed_in_vain: bool,
    pub(super) card_matches: u64,
    pub(super) software_matches: u64,
    pub(super) failure: Option<Box<Error>>,
    /// Made beforehand, so that a cancel does not allocate.
    pub(super) cancelled: Failed,
    pub(super) domain: ProtectionDomain,
    pub(super) options: TagOptions,
}

impl Engine {
    pub(super) fn new(
        domain: &ProtectionDomain,
        options: &TagOptions,
        offload: Option<Offload>,
    ) -> Result<Self> {
        static CREATED: AtomicU64 = AtomicU64::new(0);
        let peers = options.peers as usize;
        // Each peer may have two notices to be polled, and the endpoint one.
        let slots = (options.receives + options.sends) as usize + 2 * peers + 1;
        let list_size = offload.as_ref().map_or(0, |offload| offload.capacity);
        Ok(Self {
            peers: Peers::new(peers)?,
            offload,
            operations: Operations::new(slots, CREATED.fetch_add(1, Ordering::Relaxed) << 44)?,
            receives: Receives::new(slots, options.receives as usize, list_size as usize)?,
            waiting: Waiting::new(options.waiting_blocks() as usize)?,
            windows: Windows::new(domain, options)?,
            budget: Budget::new(options),
            copies: Table::new(slots)?,
            starved: List::default(),
            starved_links: Links::new(peers)?,
            stopping: reserved(peers)?,
            removed: 0,
            to_free: reserved(peers)?,
            throttle: UNTHROTTLED,
            held_back: 0,
            has_probed_in_vain: false,
            card_matches: 0,
            software_matches: 0,
            failure: None,
            cancelled: TagError::Cancelled.into(),
            domain: domain.clone(),
            options: options.clone(),
        })
    }

    /// The next event that has been queued.
    #[inline(always)]
    pub(super) fn next_event(&mut self) -> Option<Event> {
        let operations = &mut self.operations;
        let operation = operations.slab.free_first(&mut operations.done)?;
        Some(match operation.stage {
            Stage::Received => {
                operations.receives -= 1;
                Event::Received(TagCompletion::take_from(&mut operation.outcome, true))
            }
            Stage::Sending => {
                operations.sends -= 1;
                Event::Sent(TagCompletion::take_from(&mut operation.outcome, false))
            }
            Stage::RoomToSend => {
                operations.room_notice = RoomNotice::Unwanted;
                Event::RoomToSend
            }
            // A call that made the event would keep every event in memory.
            _ => match take_notice(&mut self.peers, operation) {
                (peer, None) => Event::PeerHeldBack(peer),
                (peer, Some(&fault)) => Event::PeerFailed(peer, fault),
            },
        })
    }

    /// The card has done a list operation, or written a CQE that fits nothing.
    pub(super) fn on_list_operation(&mut self, completion: &Completion) {
        match (completion.status(), &mut self.offload) {
            (Ok(()), Some(offload)) if completion.op() == Op::TagSync => offload.confirm(),
            // After `Stopped` the list's receives follow, with their memory.
            (Err(failure @ Failure { cause, .. }), _)
                if !matches!(cause, Cause::AlreadyMatched | Cause::Stopped) =>
            {
                self.halt(failure.into());
            }
            _ => {}
        }
    }

    /// Edits the card's list, after anything that may call for that.
    #[inline(never)]
    pub(super) fn tend_list(&mut self) {
        if let Some(offload) = &mut self.offload
            && self.failure.is_none()
        {
            offload.tend(&mut self.operations, &mut self.receives);
        }
    }

    /// The most buffers that the card may have for messages that it does not match.
    #[inline(always)]
    pub(super) fn inbox_limit(&self) -> u32 {
        match &self.offload {
            Some(offload) if !offload.allows_arrivals() => 0,
            _ => self.throttle,
        }
    }

    /// Ends every connection, and every receive that has no other way to end.
    #[cold]
    pub(super) fn halt(&mut self, error: Error) {
        if self.failure.is_some() {
            return;
        }
        self.failure = Some(Box::new(error));
        for slot in self.peers.slots() {
            if self.peers.at(slot).is_some() {
                self.fail_peer(slot, PeerFault::Stopped);
            }
        }
        for slot in self.operations.slab.slots() {
            if let Stage::Pending | Stage::Cancelling | Stage::Claimed | Stage::Filling =
                self.operations.slab[slot].stage
            {
                self.fail_receive(slot, TagError::Stopped.into());
            }
        }
        self.wind_down_peers(false);
    }
}

/// The peer that a notice is about, with its fault if that is the news.
#[cold]
fn take_notice<'a>(peers: &'a mut Peers, notice: &Operation) -> (PeerId, Option<&'a PeerFault>) {
    let id = notice.envelope().peer;
    let peer = &mut peers[id.slot()];
    match notice.stage {
        Stage::HeldBack => {
            peer.hold_notice = None;
            (id, None)
        }
        Stage::PeerEnded => {
            peer.end_notice = None;
            (id, peer.fault())
        }
        _ => unreachable!("only what is over is reported"),
    }
}
