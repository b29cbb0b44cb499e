//! A pool of initiators, and its table of peers.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};

use super::route::{Route, RoutedQp};
use super::{DcAddress, DcPoolOptions};
use crate::mlx5::dc::{DcDestination, ParkedList, Parking};
use crate::types::{Cause, Error, QpAttributes, QpNumber, QpState, QpType, Result};
use crate::verbs::connect::{LocalPath, unconnected_transitions};
use crate::verbs::cq::{CompletionQueue, CqHandle};
use crate::verbs::qp::{QpOptions, QueuePair};
use crate::verbs::waiting::Deadline;
use crate::verbs::{AddressHandle, Endpoint, ProtectionDomain};

const CREATE: &str = "create a DC pool";
/// The most that a pool starts with, since a look for an idle one may visit them all.
const MAX_INITIATORS: u32 = 64;
const MAX_BACKLOG: u32 = 1 << 20;
/// Cards differ in the reads that a target serves at once, and the kernel does not report that limit.
const SAFE_READ_DEPTH: u8 = 16;

/// Names a peer of one [`DcPool`]. No other peer of any pool ever has the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DcPeer {
    pub(super) index: u32,
    pub(super) serial: NonZeroU64,
}

pub(super) struct Peer {
    pub(super) destination: DcDestination,
    /// `None` once it has been removed.
    pub(super) serial: Option<NonZeroU64>,
    pub(super) context: u64,
    /// It is open if its next request may go straight to the initiator that it holds.
    pub(super) route: Route,
    pub(super) held: Option<u16>,
    pub(super) parked: ParkedList,
    /// It is among the pool's `cancelled`.
    pub(super) is_cancelled: bool,
    /// It keeps the kernel from giving the source GID's index to another address.
    path: Option<AddressHandle>,
}

// The manual gives this figure.
const _: () = assert!(size_of::<Peer>() == 112);

pub(super) struct Initiator {
    pub(super) qp: RoutedQp,
    pub(super) holder: Option<u32>,
    /// It flushes whatever it is given, until it has been restarted.
    pub(super) has_failed: bool,
    /// A poll in place has shown a failure of it, and has yet to act on that.
    pub(super) is_failing: bool,
}

impl Initiator {
    pub(super) fn new(
        domain: &ProtectionDomain,
        options: &QpOptions,
        cq: &CqHandle,
        steps: &[QpAttributes; 3],
    ) -> Result<Self> {
        let qp = domain.create_qp_of_any_type(options, cq, cq)?;
        start(&qp, &steps[1..])?;
        Ok(Self {
            qp: RoutedQp::new(qp),
            holder: None,
            has_failed: false,
            is_failing: false,
        })
    }
}

/// A few initiators that reach any number of [`DcTarget`](super::DcTarget)s, with the CQ that they
/// complete on.
///
/// A peer holds an initiator until its requests have completed. While none is free, requests wait in
/// the pool's backlog, and peers take turns in the order in which they came. **Polling the pool is what
/// starts each turn**, so go on polling while anything is outstanding.
///
/// Each peer's requests are carried out, and complete, in the order of their posts. If one fails, so
/// do those of that peer that were posted before the failure was polled, as [`Cause::Flushed`]. Other
/// peers lose nothing, and later posts to that peer are tried afresh.
///
/// If stalled peers hold every initiator, so that no turn starts for 100 ms, the pool makes more.
///
/// Posting and polling neither allocate nor enter the kernel, except that a poll does that, and
/// restarts a failed initiator with four system calls.
#[doc(alias = "MLX5DV_DCTYPE_DCI", alias = "DCI")]
pub struct DcPool {
    pub(super) initiators: Vec<Initiator>,
    /// The place of each of them, by its QP's number.
    pub(super) by_number: HashMap<QpNumber, usize>,
    pub(super) peers: Vec<Peer>,
    /// The peers that have parked requests and hold no initiator.
    pub(super) line: VecDeque<u32>,
    /// The peers whose parked requests were given back. They get no turn until those have been polled,
    /// or a later request's completion could come first.
    pub(super) cancelled: Vec<u32>,
    pub(super) parking: Parking,
    /// The requests that never reached the card, and whose failures have yet to be polled.
    pub(super) given_back: u32,
    /// A request is parked, a peer is cancelled, or an initiator has failed.
    pub(super) needs_service: bool,
    /// The polls that may still go by without that service.
    pub(super) polls_to_service: u32,
    /// Where the next look for an idle initiator starts.
    pub(super) next_to_lend: usize,
    /// When it makes more initiators, unless a turn starts first.
    pub(super) growth_due: Option<Deadline>,
    pub(super) cq: CompletionQueue,
    /// What each initiator is made with.
    pub(super) each: QpOptions,
    pub(super) options: DcPoolOptions,
    /// INIT, RTR and RTS.
    pub(super) steps: [QpAttributes; 3],
    vacant_peers: Vec<u32>,
    path: LocalPath,
    local: Endpoint,
    pub(super) domain: ProtectionDomain,
}

impl ProtectionDomain {
    /// Creates a pool of DC initiators, which becomes the poller of `cq`. That needs the options'
    /// [`cq_capacity`](DcPoolOptions::cq_capacity), and may serve other queues too, such as a target.
    pub fn create_dc_pool(&self, options: &DcPoolOptions, cq: CompletionQueue) -> Result<DcPool> {
        for (field, value, limit) in [
            ("initiators", options.initiators, MAX_INITIATORS),
            ("depth", options.depth, u32::MAX),
            ("backlog", options.backlog, MAX_BACKLOG),
        ] {
            if value == 0 {
                return Err(Error::invalid(CREATE, field, "is zero"));
            }
            Error::check_limit(CREATE, field, value, limit)?;
        }
        let connection = &options.connection;
        let path = LocalPath::resolve(self.context(), connection)?;
        let local = path.endpoint(QpNumber::new(0), connection)?;
        let mut steps = unconnected_transitions(QpType::DcInitiator, local.psn, connection);
        let [_, receive, send] = &mut steps;
        // The card takes only the local half of this.
        receive.address = Some(path.address(&local, connection)?);
        receive.mtu = Some(local.mtu);
        let read_depth = SAFE_READ_DEPTH.min(self.device().capabilities().max_initiator_depth);
        send.initiator_depth = Some(connection.initiator_depth.unwrap_or(read_depth));
        send.ack_timeout = Some(connection.ack_timeout);
        send.retry_count = Some(connection.retry_count);
        send.rnr_retry = Some(connection.rnr_retry);

        let each = QpOptions::new(QpType::DcInitiator)
            .send_depth(options.depth)
            .max_inline(options.max_inline)
            .send_segments(options.segments)
            .connection(connection.clone());
        let wqebbs_each = each.send_geometry(self.device())?.wqebbs_each;
        let mut initiators = (0..options.initiators)
            .map(|_| Initiator::new(self, &each, &cq, &steps))
            .collect::<Result<Vec<_>>>()?;
        let first = initiators[0].qp.sender();
        let granted = (options.clone())
            .max_inline(first.options().max_inline)
            .segments(first.options().send_segments);
        let no_memory = || Error::NoMemory {
            operation: CREATE,
            reason: format!(
                "the heap has no room for a `backlog` of {} requests",
                options.backlog
            ),
        };
        // SAFETY: every initiator has that geometry, and the pool posts to no other ring.
        let parking = unsafe { Parking::new(options.backlog, &first.ring, wqebbs_each) };
        let parking = parking.ok_or_else(no_memory)?;
        let mut line = VecDeque::new();
        (line.try_reserve_exact(options.backlog as usize)).map_err(|_| no_memory())?;
        Ok(DcPool {
            parking,
            by_number: (initiators.iter().map(|it| it.qp.number()).zip(0..)).collect(),
            initiators,
            peers: Vec::new(),
            line,
            cancelled: Vec::new(),
            given_back: 0,
            needs_service: false,
            polls_to_service: 0,
            next_to_lend: 0,
            growth_due: None,
            cq,
            each,
            options: granted,
            steps,
            vacant_peers: Vec::new(),
            path,
            local,
            domain: self.clone(),
        })
    }
}

fn start(qp: &QueuePair, steps: &[QpAttributes]) -> Result<()> {
    steps.iter().try_for_each(|step| qp.modify(step))?;
    // A time-out would otherwise name the local port as the peer.
    if let Some(queues) = qp.queues() {
        queues.memory.entry().send.set_path(Default::default());
    }
    Ok(())
}

impl DcPool {
    /// Makes a target reachable. Its requests' completions give `context` as their
    /// [`context`](crate::Completion::context).
    ///
    /// It sends nothing, so a wrong address shows only when a request fails. It makes a system call,
    /// in which on RoCE the kernel looks up the next hop.
    #[doc(alias = "mlx5dv_wr_set_dc_addr")]
    pub fn add_peer(&mut self, address: &DcAddress, context: u64) -> Result<DcPeer> {
        const OPERATION: &str = "add a DC peer";
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        Error::check_limit(OPERATION, "target", address.target.get(), 0xFF_FFFF)?;
        if address.mtu != self.local.mtu {
            let (theirs, ours) = (address.mtu, self.local.mtu);
            let reason = format!(
                "has an MTU of {theirs} and the pool one of {ours}: give both the smaller, as `ConnectOptions::mtu`"
            );
            return Err(Error::invalid(OPERATION, "the target", reason));
        }
        let remote = Endpoint {
            lid: address.lid,
            gid: address.gid,
            ..self.local
        };
        let attributes = self.path.address(&remote, &self.options.connection)?;
        let path = self.domain.create_address_handle(&attributes)?;
        let serial = NonZeroU64::MIN.saturating_add(SERIALS.fetch_add(1, Ordering::Relaxed));
        let peer = Peer {
            destination: DcDestination(path.vector().with_key(address.target, address.key.get())),
            serial: Some(serial),
            context,
            route: Route::CLOSED,
            held: None,
            parked: ParkedList::default(),
            is_cancelled: false,
            path: Some(path),
        };
        let index = self.vacant_peers.pop().unwrap_or(self.peers.len() as u32);
        match self.peers.get_mut(index as usize) {
            Some(vacant) => *vacant = peer,
            None => self.peers.push(peer),
        }
        Ok(DcPeer { index, serial })
    }

    /// Gives up on a peer's outstanding requests, which complete as [`Cause::Flushed`] unless they had
    /// finished. Those of a peer that is alive but never posts a receive would wait for ever.
    pub fn cancel(&mut self, peer: DcPeer) -> Result<()> {
        let Some(state) = self.peer(peer) else {
            let reason = "has been removed, or belongs to another pool";
            return Err(Error::invalid(
                "cancel a DC peer's requests",
                "the peer",
                reason,
            ));
        };
        if let Some(held) = state.held.map(usize::from) {
            if !self.initiators[held].is_idle() {
                (self.initiators[held].qp).modify(&QpAttributes::for_state(QpState::Error))?;
                self.fail(held);
                self.post_parked(held, peer.index);
                return Ok(());
            }
            self.take_back(held);
        }
        if self.peers[peer.index as usize].parked.len() != 0 {
            self.line.retain(|&waiting| waiting != peer.index);
            self.fail_parked(peer.index, Cause::Flushed);
        }
        Ok(())
    }

    /// Does [`cancel`](Self::cancel), and forgets the peer.
    pub fn remove_peer(&mut self, peer: DcPeer) -> Result<()> {
        self.cancel(peer)?;
        if let Some(held) = self.peers[peer.index as usize].held {
            self.take_back(held.into());
        }
        let state = &mut self.peers[peer.index as usize];
        (state.serial, state.path) = (None, None);
        self.cancelled.retain(|&index| index != peer.index);
        self.vacant_peers.push(peer.index);
        Ok(())
    }

    #[inline]
    pub(super) fn peer(&self, peer: DcPeer) -> Option<&Peer> {
        (self.peers.get(peer.index as usize)).filter(|it| it.serial == Some(peer.serial))
    }

    /// Takes a failed initiator, whose requests have all been polled, through RESET to RTS.
    pub(super) fn restart(&mut self, index: usize) -> Result<()> {
        let initiator = &mut self.initiators[index];
        initiator.qp.reset()?;
        start(&initiator.qp, &self.steps)?;
        initiator.has_failed = false;
        Ok(())
    }

    /// The requests that have been posted and not yet polled, in the backlog or on the card. A quiet
    /// one counts only while it is in the backlog.
    pub fn outstanding(&self) -> u32 {
        let on_card: u32 = self.initiators.iter().map(|it| it.qp.outstanding()).sum();
        on_card + self.parking.len() + self.given_back
    }

    /// What it was created with, with the sizes that it was granted.
    pub fn options(&self) -> &DcPoolOptions {
        &self.options
    }

    /// Its CQ, for creating other queues on. Their completions come through the pool's polls.
    pub fn cq(&self) -> &CqHandle {
        &self.cq
    }

    /// As [`CompletionQueue::resize`].
    pub fn resize_cq(&mut self, capacity: u32) -> Result<()> {
        self.cq.resize(capacity)
    }
}

impl fmt::Debug for DcPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DcPool")
            .field("initiators", &self.initiators.len())
            .field("peers", &(self.peers.len() - self.vacant_peers.len()))
            .field("outstanding", &self.outstanding())
            .finish()
    }
}
