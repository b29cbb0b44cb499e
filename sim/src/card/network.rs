//! The cards and the fabric between them.
#![allow(unused_variables)]

use std::sync::Arc;
use std::time::Duration;

use super::error::Result;
use super::*;

/// Several cards and the fabric between them.
pub struct Network {}

impl Network {
    /// An empty network. The seed decides the order of work and the garbage in completions.
    pub fn new(seed: u64) -> Self {
        Self {}
    }

    /// Adds a card with one port, cabled to every other card of its link type.
    pub fn add_card(
        &mut self,
        profile: Profile,
        memory: Arc<dyn Memory>,
        doorbells: Doorbells,
    ) -> CardId {
        CardId(0)
    }

    /// The card's profile.
    pub fn profile(&self, card: CardId) -> Result<&Profile> {
        Err(CommandError::Unsupported("this command"))
    }

    /// The card's port.
    pub fn port(&self, card: CardId) -> Result<Port> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Whether [`Fault::Removal`] has struck. Commands still work, so that a face can clean up.
    pub fn is_removed(&self, card: CardId) -> bool {
        false
    }

    /// Sets or clears a GID. InfiniBand starts with entry 0, Ethernet with none.
    pub fn set_gid(&mut self, card: CardId, index: u16, entry: Option<GidEntry>) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// An entry of the GID table.
    pub fn gid(&self, card: CardId, index: u16) -> Option<GidEntry> {
        None
    }

    /// Allocates the lowest free UAR page.
    pub fn alloc_uar(&mut self, card: CardId) -> Result<UarPage> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Frees a UAR page.
    pub fn dealloc_uar(&mut self, card: CardId, page: UarPage) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Allocates a protection domain.
    pub fn alloc_pd(&mut self, card: CardId) -> Result<PdNumber> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Frees a protection domain.
    pub fn dealloc_pd(&mut self, pd: PdNumber) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Allocates an XRC domain.
    pub fn alloc_xrcd(&mut self, card: CardId) -> Result<XrcdNumber> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Frees an XRC domain.
    pub fn dealloc_xrcd(&mut self, domain: XrcdNumber) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Creates a memory key.
    pub fn create_mkey(&mut self, card: CardId, config: MkeyConfig) -> Result<Mkey> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Destroys a memory key. Its low byte is ignored.
    pub fn destroy_mkey(&mut self, key: Mkey) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Creates a completion queue.
    pub fn create_cq(&mut self, card: CardId, config: CqConfig) -> Result<CqNumber> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Ends the old ring with a resize entry and goes on in a new one.
    pub fn resize_cq(
        &mut self,
        cq: CqNumber,
        ring: Region,
        log_size: u8,
        entry_size: CqeSize,
    ) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Destroys a completion queue.
    pub fn destroy_cq(&mut self, cq: CqNumber) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Creates a shared receive queue.
    pub fn create_srq(&mut self, card: CardId, config: SrqConfig) -> Result<SrqNumber> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Asks for one event when fewer than `limit` buffers are left.
    pub fn arm_srq(&mut self, srq: SrqNumber, limit: u16) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// The live state.
    pub fn query_srq(&self, srq: SrqNumber) -> Result<SrqStatus> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Destroys a shared receive queue.
    pub fn destroy_srq(&mut self, srq: SrqNumber) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Creates a queue pair, in reset.
    pub fn create_qp(&mut self, card: CardId, config: QpConfig) -> Result<QpNumber> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Makes a transition. Entering `Sqd` raises the drained event.
    pub fn modify_qp(&mut self, qp: QpNumber, to: QpState, changes: &QpChanges) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// The live state.
    pub fn query_qp(&self, qp: QpNumber) -> Result<QpStatus> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Destroys a queue pair or an Ethernet queue.
    pub fn destroy_qp(&mut self, qp: QpNumber) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Attaches a UD queue pair to a group.
    pub fn attach_multicast(&mut self, qp: QpNumber, group: Gid) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Detaches it.
    pub fn detach_multicast(&mut self, qp: QpNumber, group: Gid) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Delivers a datagram from the subnet manager to the card's queue pair 1.
    pub fn answer_from_subnet_manager(&mut self, card: CardId, datagram: &[u8]) {}

    /// Allocates queue counters.
    pub fn alloc_counters(&mut self, card: CardId) -> Result<CounterSet> {
        Err(CommandError::Unsupported("this command"))
    }

    /// How many arrivals found no buffer.
    pub fn out_of_buffer(&self, counters: CounterSet) -> Result<u32> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Frees queue counters.
    pub fn dealloc_counters(&mut self, counters: CounterSet) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Allocates a transport domain.
    pub fn alloc_transport_domain(&mut self, card: CardId) -> Result<TransportDomain> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Frees it.
    pub fn dealloc_transport_domain(&mut self, domain: TransportDomain) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Creates a send interface.
    pub fn create_tis(&mut self, card: CardId, domain: TransportDomain) -> Result<TisNumber> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Destroys it.
    pub fn destroy_tis(&mut self, tis: TisNumber) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Creates an Ethernet send queue, in reset.
    pub fn create_sq(&mut self, card: CardId, config: SqConfig) -> Result<QpNumber> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Creates an Ethernet receive queue, in reset.
    pub fn create_rq(&mut self, card: CardId, config: RqConfig) -> Result<QpNumber> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Moves an Ethernet queue to a state.
    pub fn set_queue_state(&mut self, queue: QpNumber, to: QueueState) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// An Ethernet queue's state.
    pub fn queue_state(&self, queue: QpNumber) -> Result<QueueState> {
        Err(CommandError::Unsupported("this command"))
    }

    /// An Ethernet receive queue's options, to read or change.
    pub fn rq_options(&mut self, queue: QpNumber) -> Result<&mut RqOptions> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Creates a table of receive queues.
    pub fn create_rqt(&mut self, card: CardId, queues: Vec<QpNumber>) -> Result<RqtNumber> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Replaces its queues.
    pub fn modify_rqt(&mut self, rqt: RqtNumber, queues: Vec<QpNumber>) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Destroys it.
    pub fn destroy_rqt(&mut self, rqt: RqtNumber) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Creates a receive interface.
    pub fn create_tir(&mut self, card: CardId, config: TirConfig) -> Result<TirNumber> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Sets which frames of its own domain it takes.
    pub fn set_tir_loopback(
        &mut self,
        tir: TirNumber,
        unicast: bool,
        multicast: bool,
    ) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Destroys it.
    pub fn destroy_tir(&mut self, tir: TirNumber) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Creates a receive flow table. Unmatched frames go to `miss`, or are dropped.
    pub fn create_flow_table(
        &mut self,
        card: CardId,
        level: u8,
        log_size: u8,
        miss: Option<FlowTableId>,
    ) -> Result<FlowTableId> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Changes where unmatched frames go.
    pub fn set_flow_table_miss(
        &mut self,
        table: FlowTableId,
        miss: Option<FlowTableId>,
    ) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Sets the table that frames meet first.
    pub fn set_root_flow_table(&mut self, card: CardId, table: Option<FlowTableId>) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Destroys it.
    pub fn destroy_flow_table(&mut self, table: FlowTableId) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Creates a flow group.
    pub fn create_flow_group(
        &mut self,
        table: FlowTableId,
        config: FlowGroupConfig,
    ) -> Result<FlowGroupId> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Destroys it.
    pub fn destroy_flow_group(&mut self, group: FlowGroupId) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Sets or replaces an entry.
    pub fn set_flow_entry(
        &mut self,
        table: FlowTableId,
        index: u32,
        entry: FlowEntry,
    ) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// Deletes an entry.
    pub fn delete_flow_entry(&mut self, table: FlowTableId, index: u32) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }

    /// A frame without its check sequence arrives from the wire.
    pub fn inject_frame(&mut self, card: CardId, frame: &[u8]) {}

    /// Starts or stops keeping the frames that leave the card.
    pub fn capture_frames(&mut self, card: CardId, capture: bool) {}

    /// The oldest captured frame.
    pub fn take_frame(&mut self, card: CardId) -> Option<Vec<u8>> {
        None
    }

    /// A trapped store to a UAR page.
    pub fn uar_write(&mut self, card: CardId, page: UarPage, offset: usize, bytes: &[u8]) {}

    /// Some doorbell (send or arm) hit this polled page: looks at the records of its queues.
    pub fn uar_touched(&mut self, card: CardId, page: UarPage) {}

    /// Does one small piece of work and says whether there was any.
    pub fn step(&mut self) -> bool {
        false
    }

    /// Steps until nothing is left but timers, and says whether there was any work.
    pub fn run_until_idle(&mut self) -> bool {
        false
    }

    /// Moves the clock forward. Its origin is the face's choice.
    pub fn set_time(&mut self, now: Duration) {}

    /// The time last set.
    pub fn time(&self) -> Duration {
        Duration::ZERO
    }

    /// The clock that stamps completions.
    pub fn clock_ticks(&self) -> u64 {
        0
    }

    /// When there will be work even without a doorbell.
    pub fn next_deadline(&self) -> Option<Duration> {
        None
    }

    /// The oldest event.
    pub fn take_event(&mut self) -> Option<Event> {
        None
    }

    /// The violations since the last call.
    pub fn take_violations(&mut self) -> Vec<Violation> {
        Vec::new()
    }

    /// Injects a fault.
    pub fn inject(&mut self, card: CardId, fault: Fault) -> Result<()> {
        Err(CommandError::Unsupported("this command"))
    }
}
