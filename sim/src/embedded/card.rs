//! A handle on one software card.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::errno::explain;
use super::events::Source;
use super::identity::Identity;
use super::uverbs::Device;
use super::{Fabric, LiveObjects, QueueMemory};
use crate::card::{CardId, Fault, Impairment, Link, Network};

/// One software card with one port. It keeps its [`Fabric`] alive, and clones are handles on the same card.
#[derive(Clone, Debug)]
pub struct Card {
    fabric: Fabric,
    pub(super) identity: Arc<Identity>,
}

impl Card {
    pub(super) fn new(fabric: Fabric, identity: Arc<Identity>) -> Self {
        Self { fabric, identity }
    }

    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Network, &mut Device) -> T) -> T {
        let host = &mut self.fabric.lock().host;
        action(
            &mut host.network,
            &mut host.devices[self.identity.index as usize],
        )
    }

    /// The fabric that it is cabled to.
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// Its place among the fabric's cards, which is also the device index that rdma_cm reports.
    pub fn id(&self) -> CardId {
        CardId(self.identity.index)
    }

    /// The device's name: the profile's, or `mlx5_sim0`, `mlx5_sim1` and so on.
    pub fn name(&self) -> &str {
        &self.identity.name
    }

    /// The kind of its link.
    pub fn link(&self) -> Link {
        if self.identity.ethernet {
            Link::Ethernet
        } else {
            Link::InfiniBand
        }
    }

    /// The node's GUID, as a number.
    pub fn node_guid(&self) -> u64 {
        self.identity.guid
    }

    /// The port's LID, or 0 on Ethernet.
    pub fn lid(&self) -> u16 {
        self.identity.lid
    }

    /// The port's Ethernet address.
    pub fn mac(&self) -> [u8; 6] {
        self.identity.mac
    }

    /// The name of its network interface, which the real host does not have.
    pub fn interface_name(&self) -> &str {
        &self.identity.interface_name
    }

    /// The index of that interface.
    pub fn interface_index(&self) -> u32 {
        self.identity.interface_index
    }

    /// Its address in 192.0.2.0/24. No card has one from 192.0.2.128 up.
    pub fn ipv4(&self) -> Ipv4Addr {
        self.identity.ipv4
    }

    /// Its address in 2001:db8::/64.
    pub fn ipv6(&self) -> Ipv6Addr {
        self.identity.ipv6
    }

    /// Injects a fault or a defect. The events that it causes are delivered before this returns.
    ///
    /// # Errors
    ///
    /// If the fault names a queue that this card does not have, or there is none to pick.
    pub fn inject(&self, fault: Fault) -> io::Result<()> {
        let mut kernel = self.fabric.lock();
        kernel.catch_up();
        let result = kernel.host.network.inject(self.id(), fault);
        if fault == Fault::PowerLoss {
            kernel.host.cm.forget_peers(self.identity.index as usize);
        }
        kernel.update_reach();
        kernel.deliver_events();
        result.map_err(explain)
    }

    /// Pulls the card out, as unbinding its PCI device does.
    ///
    /// Every context gets a fatal event, nothing completes any more, and all memory is unpinned. Objects can still be
    /// destroyed; other commands fail with `EIO`.
    pub fn remove(&self) {
        // It can only be refused by a card that is gone already.
        let _ = self.inject(Fault::Removal);
    }

    /// With `true`, holds back every last-WQE-reached event. With `false`, delivers those that were held.
    ///
    /// The event says that a failed QP will take no more from its SRQ. Linux waits a minute for it. A QP that is
    /// destroyed first never gets it.
    pub fn hold_last_wqe_events(&self, hold: bool) {
        let mut kernel = self.fabric.lock();
        kernel.host.network.hold_last_wqe_events(self.id(), hold);
        kernel.deliver_events();
    }

    /// Sets what is wrong with the path from this card to another, in that direction alone.
    ///
    /// It replaces what was set before, so [`Impairment::none`] mends the path. What is on its way still arrives.
    ///
    /// # Panics
    ///
    /// If `to` is on another fabric.
    #[track_caller]
    pub fn impair_path_to(&self, to: &Card, impairment: Impairment) {
        assert!(
            self.fabric == to.fabric,
            "no path joins the cards of two fabrics"
        );
        let mut kernel = self.fabric.lock();
        kernel.catch_up();
        kernel.host.network.impair(self.id(), to.id(), impairment);
        kernel.update_reach();
    }

    /// As [`impair_path_to`](Self::impair_path_to), in both directions.
    #[track_caller]
    pub fn impair_paths_with(&self, other: &Card, impairment: Impairment) {
        self.impair_path_to(other, impairment);
        other.impair_path_to(self, impairment);
    }

    /// Makes the two cards the ends of one cable: when either link goes down, so does the other.
    ///
    /// Without this a card hangs on a switch, and its peers' links stay up.
    ///
    /// # Panics
    ///
    /// If `other` is on another fabric.
    #[track_caller]
    pub fn cable_to(&self, other: &Card) {
        assert!(
            self.fabric == other.fabric,
            "no cable joins the cards of two fabrics"
        );
        let mut kernel = self.fabric.lock();
        kernel.host.network.cable(self.id(), other.id());
        kernel.deliver_events();
    }

    /// Sets the longest RDMA payload that the port passes, as a switch or an interface with a smaller MTU would.
    ///
    /// Longer packets and datagrams are lost, in both directions. Queries and rdma_cm still report the MTU that the
    /// card started with.
    pub fn limit_mtu(&self, bytes: u16) {
        self.with(|network, _| network.set_port_mtu(self.id(), bytes));
    }

    /// Whether the card has been removed.
    pub fn is_removed(&self) -> bool {
        self.with(|_, device| device.removed)
    }

    /// Steps the real-time clock, as a PTP daemon's `ADJ_OFFSET` does. Linux leaves the page that converts the
    /// free-running counter as it was, and so does this.
    pub fn adjust_clock_phase(&self, nanos: i64) {
        let mut kernel = self.fabric.lock();
        kernel.host.network.step_real_time(self.id(), nanos);
        let now = kernel.host.network.time();
        kernel.set_time(now);
    }

    /// Grants or withholds `CAP_NET_RAW`, which raw packet QPs and flow rules need. It starts out granted.
    pub fn set_net_raw(&self, granted: bool) {
        self.with(|_, device| device.net_raw = granted);
    }

    /// Lets a peer's send invalidate the keys of regions that are registered from now on.
    ///
    /// Linux never allows that for a program's regions, only for memory windows and its own keys, so it starts out
    /// off. With it, a program on this card can stand in for a peer that has such keys.
    pub fn set_invalidatable_regions(&self, allowed: bool) {
        self.with(|_, device| device.invalidatable_regions = allowed);
    }

    /// Limits the bytes that may be pinned through this card, as `RLIMIT_MEMLOCK` does. At first there is no limit.
    pub fn set_memlock_limit(&self, bytes: Option<u64>) {
        self.with(|_, device| device.pins.set_limit(bytes));
    }

    /// That limit.
    pub fn memlock_limit(&self) -> Option<u64> {
        self.with(|_, device| device.pins.limit())
    }

    /// The bytes that count against the limit: whole pages, once for each object that pins them.
    pub fn pinned_bytes(&self) -> u64 {
        self.with(|_, device| device.pins.charged())
    }

    /// Whether the card can still reach any page that these addresses touch.
    pub fn is_pinned(&self, addresses: Range<usize>) -> bool {
        self.with(|_, device| {
            device
                .pins
                .overlaps(addresses.start as u64..addresses.end as u64)
        })
    }

    /// The kernel objects that programs hold on this card. After a removal, their handles count until destroyed.
    pub fn live_objects(&self) -> LiveObjects {
        self.fabric.lock().host.live_objects(Some(self.id()))
    }

    /// Makes a frame arrive from the wire, without its check sequence. Buffers posted before the call can take it.
    pub fn inject_frame(&self, frame: &[u8]) {
        let mut kernel = self.fabric.lock();
        kernel.catch_up();
        kernel.host.network.inject_frame(self.id(), frame);
        kernel.count_step();
        kernel.catch_up();
    }

    /// Makes a frame arrive when the [fabric's clock](Fabric::now) reaches `time`, or at once if it is past that.
    ///
    /// Its completion carries that time. On a stepped fabric it is 100 ns later for each step that is due before it.
    pub fn inject_frame_at(&self, time: Duration, frame: &[u8]) {
        let mut kernel = self.fabric.lock();
        kernel.catch_up();
        kernel.host.network.inject_frame_at(self.id(), time, frame);
        kernel.deliver_events();
    }

    /// Starts or stops keeping the frames that raw packet QPs send.
    pub fn capture_frames(&self, capture: bool) {
        self.with(|network, _| network.capture_frames(self.id(), capture));
    }

    /// The frames captured since the last call, oldest first.
    pub fn take_frames(&self) -> Vec<Vec<u8>> {
        let timed = self.take_timed_frames().into_iter();
        timed.map(|(_, frame)| frame).collect()
    }

    /// As [`take_frames`](Self::take_frames), each with the [time](Fabric::now) at which it left.
    pub fn take_timed_frames(&self) -> Vec<(Duration, Vec<u8>)> {
        self.with(|network, _| std::iter::from_fn(|| network.take_frame(self.id())).collect())
    }

    /// The memory of every live QP, by ascending number.
    pub fn qps(&self) -> Vec<QueueMemory> {
        self.queues(|source| matches!(source, Source::Qp(_)))
    }

    /// The memory of every live SRQ, by ascending number.
    pub fn srqs(&self) -> Vec<QueueMemory> {
        self.queues(|source| matches!(source, Source::Srq(_)))
    }

    /// The memory of every live CQ, by ascending number.
    pub fn cqs(&self) -> Vec<QueueMemory> {
        self.queues(|source| matches!(source, Source::Cq(_)))
    }

    fn queues(&self, wanted: impl Fn(&Source) -> bool) -> Vec<QueueMemory> {
        self.with(|_, device| {
            device
                .queue_memory
                .iter()
                .filter(|(source, _)| wanted(source))
                .map(|(_, memory)| *memory)
                .collect()
        })
    }
}

/// Handles are equal when they are on the same card.
impl PartialEq for Card {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.identity, &other.identity)
    }
}

impl Eq for Card {}
