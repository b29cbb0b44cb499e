//! The card's firmware: turns the kernel's commands into operations on the card, and the card's
//! events into entries of the kernel's event queues.

mod caps;
mod completion;
mod dc;
mod ethernet;
mod key;
mod port;
mod qp;
mod srq;
mod steering;

use std::collections::BTreeMap;
use std::sync::Arc;

use super::command::{Answer, Command, Opcode, Outcome, refuse_if};
use super::events::{EqNumber, EventQueues, EventType};
use super::layout::function::{Eqe, PageAddress, QueryAdapterOut, QueryIssiOut};
use super::layout::queues::{DcTargetCommand, QpContext, WorkQueue};
use super::layout::{Layout, padded};
use super::memory::GuestMemory;
use crate::card::{
    CardId, CommandError, CqFailure, CqNumber, EventKind, Network, PdNumber, Profile, QpEvent,
    QpNumber, Region, SrqNumber, TisNumber,
};

/// The revision of the commands' meaning. Tag matching needs 1.
const ISSI: u16 = 1;
const MELLANOX_OUI: u32 = 0x0002c9;
const BOARD_ID: &str = "MLX5_SIM";
const PORT: u8 = 1;

pub struct Firmware {
    pub card: CardId,
    pub events: EventQueues,
    profile: Profile,
    /// Stands for protection domain 0, which the kernel gives to queues that need none.
    no_pd: PdNumber,
    port: port::PortSettings,
    counters: port::Counters,
    cq_events: BTreeMap<CqNumber, EqNumber>,
    /// What the kernel has set, of which the card models only a part.
    qps: BTreeMap<QpNumber, QpContext>,
    dc_targets: BTreeMap<QpNumber, DcTargetCommand>,
    srqs: BTreeMap<SrqNumber, srq::Description>,
    queues: BTreeMap<QpNumber, ethernet::QueueKind>,
    /// The send interfaces that speak in the name of a UD queue pair.
    underlays: BTreeMap<TisNumber, QpNumber>,
}

impl Firmware {
    pub fn new(
        network: &mut Network,
        card: CardId,
        profile: Profile,
        memory: Arc<GuestMemory>,
    ) -> Result<Self, CommandError> {
        Ok(Self {
            card,
            events: EventQueues::new(memory),
            no_pd: network.alloc_pd(card)?,
            port: port::PortSettings::new(&profile),
            profile,
            counters: port::Counters::default(),
            cq_events: BTreeMap::new(),
            qps: BTreeMap::new(),
            dc_targets: BTreeMap::new(),
            srqs: BTreeMap::new(),
            queues: BTreeMap::new(),
            underlays: BTreeMap::new(),
        })
    }

    pub fn execute(&mut self, network: &mut Network, command: &Command) -> Answer {
        let opcode = command.opcode();
        let name = opcode.as_ref().ok().copied();
        let (card, modifier, number) = (self.card.0, command.modifier(), command.number::<u32>());
        match opcode.and_then(|opcode| self.dispatch(network, opcode, command)) {
            Ok(answer) => {
                tracing::debug!(
                    card,
                    command = name.map(tracing::field::debug),
                    modifier,
                    number
                );
                answer
            }
            Err(refusal) => {
                tracing::warn!(
                    card,
                    command = name.map(tracing::field::debug),
                    modifier,
                    number,
                    "refused: {}",
                    refusal.reason
                );
                Answer::refused(refusal.status)
            }
        }
    }

    fn dispatch(&mut self, network: &mut Network, opcode: Opcode, command: &Command) -> Outcome {
        use Opcode::*;
        let card = self.card;
        match opcode {
            EnableHca | InitHca | TeardownHca | SetIssi | Nop => Answer::done(),
            // The card keeps its state in this process and asks for no pages. Linux 6.1 still
            // hands over an empty list.
            QueryPages | ManagePages => Answer::done(),
            DisableHca => self.disable(),
            QueryIssi => Answer::of(
                &QueryIssiOut::zeroed()
                    .with(QueryIssiOut::CURRENT, ISSI)
                    .with(QueryIssiOut::SUPPORTED, 1 << ISSI),
            ),
            QueryAdapter => Answer::of(
                &QueryAdapterOut::zeroed()
                    .with(QueryAdapterOut::IEEE_VENDOR, MELLANOX_OUI)
                    .with(QueryAdapterOut::BOARD_ID, padded(BOARD_ID)),
            ),
            QueryHcaCap => caps::query(&self.profile, command),
            SetHcaCap => caps::set(command),
            CreateEq => self.events.create(command),
            DestroyEq => self.events.destroy(command.number()),

            AllocUar => Answer::created(network.alloc_uar(card)?),
            DeallocUar => Answer::after(network.dealloc_uar(card, command.number())),
            AllocPd => Answer::created(network.alloc_pd(card)?),
            DeallocPd => Answer::after(network.dealloc_pd(command.number())),
            AllocXrcDomain => Answer::created(network.alloc_xrcd(card)?),
            DeallocXrcDomain => Answer::after(network.dealloc_xrcd(command.number())),
            CreateKey => self.create_key(network, command),
            DestroyKey => key::destroy(network, command),

            CreateCq => self.create_cq(network, command),
            ModifyCq => completion::modify(network, command),
            DestroyCq => self.destroy_cq(network, command.number()),

            CreateQp => self.create_qp(network, command),
            ResetToInit | InitToInit | InitToRtr | RtrToRts | RtsToRts | SqErrorToRts | ToError
            | ToReset => self.modify_qp(network, opcode, command),
            QueryQp => self.query_qp(network, command.number()),
            DestroyQp => self.destroy_qp(network, command.number()),
            AttachMulticast | DetachMulticast => qp::change_membership(network, opcode, command),

            CreateDcTarget => self.create_dc_target(network, command),
            QueryDcTarget => self.query_dc_target(command.number()),
            DrainDcTarget => self.drain_dc_target(network, command.number()),
            DestroyDcTarget => self.destroy_dc_target(network, command.number()),

            CreateRmp => self.create_rmp(network, command),
            CreateXrcSrq => self.create_xrc_srq(network, command),
            CreateXrq => self.create_xrq(network, command),
            ModifyRmp => srq::modify_rmp(network, command),
            ArmXrcSrq | ArmXrq => srq::arm(network, command),
            QueryRmp | QueryXrcSrq | QueryXrq => self.query_srq(network, command.number()),
            DestroyRmp | DestroyXrcSrq | DestroyXrq => self.destroy_srq(network, command.number()),

            AccessRegister => self.access_register(network, command),
            QueryHcaVport => self.query_infiniband_port(network),
            ModifyHcaVport => self.modify_infiniband_port(command),
            QueryGid => self.query_gid(network, command),
            QueryPkey => port::query_pkey(command),
            Mad => port::answer_mad(command),
            QueryNicVport => self.query_ethernet_port(network),
            ModifyNicVport => self.modify_ethernet_port(command),
            QueryVportState => self.query_link(network),
            SetRoceAddress => self.set_roce_address(network, command),
            // The card counts no traffic, but the kernel's netdev asks whatever the capabilities say.
            QueryVportCounter => Answer::done(),
            AllocQueueCounter => self.counters.allocate(network, card),
            QueryQueueCounter => self.counters.query(network, command),
            DeallocQueueCounter => self.counters.free(network, command),

            AllocTransportDomain => Answer::created(network.alloc_transport_domain(card)?),
            DeallocTransportDomain => {
                Answer::after(network.dealloc_transport_domain(command.number()))
            }
            CreateTis => self.create_tis(network, command),
            // It sets the Ethernet priority, which a fabric without congestion ignores.
            ModifyTis => Answer::done(),
            DestroyTis => self.destroy_tis(network, command.number()),
            CreateSq => self.create_sq(network, command),
            CreateRq => self.create_rq(network, command),
            ModifySq => self.modify_sq(network, command),
            ModifyRq => self.modify_rq(network, command),
            QuerySq | QueryRq => self.query_queue(network, command.number()),
            DestroySq | DestroyRq => self.destroy_qp(network, command.number()),

            CreateTir => steering::create_tir(network, card, command),
            ModifyTir => steering::modify_tir(network, command),
            DestroyTir => Answer::after(network.destroy_tir(command.number())),
            CreateRqTable => {
                Answer::created(network.create_rqt(card, steering::table_queues(command)?)?)
            }
            ModifyRqTable => Answer::after(
                network.modify_rqt(command.number(), steering::table_queues(command)?),
            ),
            DestroyRqTable => Answer::after(network.destroy_rqt(command.number())),
            SetFlowRoot => {
                Answer::after(network.set_root_flow_table(card, Some(steering::table(command)?)))
            }
            CreateFlowTable => steering::create_table(network, card, command),
            ModifyFlowTable => steering::modify_table(network, command),
            DestroyFlowTable => {
                Answer::after(network.destroy_flow_table(steering::table(command)?))
            }
            CreateFlowGroup => steering::create_group(network, command),
            DestroyFlowGroup => steering::destroy_group(network, command),
            SetFlowEntry => steering::set_entry(network, command),
            DeleteFlowEntry => steering::delete_entry(network, command),
            AllocFlowCounter => steering::allocate_counter(network, card, command),
            QueryFlowCounter => steering::query_counter(network, command),
            DeallocFlowCounter => Answer::after(network.dealloc_flow_counter(command.number())),
        }
    }

    /// The driver has let go of the card, and may bind to it again.
    fn disable(&mut self) -> Outcome {
        self.events.clear();
        self.port = port::PortSettings::new(&self.profile);
        Answer::done()
    }

    fn pd(&self, number: u32) -> PdNumber {
        if number == 0 {
            self.no_pd
        } else {
            PdNumber(number)
        }
    }

    /// Tells the kernel of one of the card's events.
    pub fn report(&mut self, event: &EventKind) {
        let about = |kind: EventType, number: u32| kind.entry().with(Eqe::NUMBER, number);
        let port_change = |subtype| {
            EventType::PortChange
                .entry()
                .with(Eqe::SUBTYPE, subtype)
                .with(Eqe::PORT, PORT)
        };
        const PORT_DOWN: u8 = 1;
        const PORT_ACTIVE: u8 = 4;
        const CQ_OVERRUN: u8 = 1;
        const CQ_ACCESS: u8 = 2;
        let entry = match *event {
            EventKind::Completion(cq) => {
                if let Some(queue) = self.cq_events.get(&cq) {
                    self.events.post(*queue, about(EventType::Completion, cq.0));
                }
                return;
            }
            EventKind::CqError(cq, failure) => {
                let syndrome = if failure == CqFailure::Overrun {
                    CQ_OVERRUN
                } else {
                    CQ_ACCESS
                };
                EventType::CqError
                    .entry()
                    .with(Eqe::FAILED_CQ, cq.0)
                    .with(Eqe::CQ_SYNDROME, syndrome)
            }
            EventKind::Qp(qp, event) => {
                let kind = match event {
                    QpEvent::CommunicationEstablished => EventType::CommunicationEstablished,
                    QpEvent::SendQueueDrained => EventType::SendQueueDrained,
                    QpEvent::LastWqeReached => EventType::LastWqe,
                    QpEvent::Fatal => EventType::QueueFatal,
                    QpEvent::InvalidRequest => EventType::InvalidRequest,
                    QpEvent::AccessViolation => EventType::AccessViolation,
                };
                about(kind, qp.0).with(
                    Eqe::QUEUE_TYPE,
                    self.queues.get(&qp).map_or(0, |kind| kind.event_code()),
                )
            }
            EventKind::SrqLimit(srq) => about(EventType::SrqLimit, srq.0),
            EventKind::SrqError(srq) => about(EventType::SrqFatal, srq.0),
            EventKind::PortUp => port_change(PORT_ACTIVE),
            EventKind::PortDown => port_change(PORT_DOWN),
            // A card that is gone says nothing, and the subnet administrator is not the kernel's.
            EventKind::DeviceFatal | EventKind::SubnetRequest(_) => return,
        };
        if let Some(queue) = self.events.subscriber(&entry) {
            self.events.post(queue, entry);
        }
    }
}

/// The addresses in the page list that follows the fixed part `L` of a command.
fn pages<L: Layout>(command: &Command) -> Vec<u64> {
    command
        .list::<L, PageAddress>()
        .map(|page| page.get(PageAddress::ADDRESS))
        .collect()
}

/// A ring in that page list. Pages are counted in units of 4 KiB, the offset in 64ths of a page.
fn ring<L: Layout>(command: &Command, log_page_size: u8, page_offset: u8) -> Region {
    let page_shift = (12 + log_page_size).min(63);
    Region::Pages {
        pages: pages::<L>(command),
        page_shift,
        offset: u64::from(page_offset) << (page_shift - 6),
    }
}

/// The ring of a work queue whose context ends the fixed part `L` of a command.
fn work_ring<L: Layout>(
    command: &Command,
    queue: &WorkQueue,
) -> Result<Region, super::command::Refusal> {
    const LINKED_STRIDING: u8 = 2;
    refuse_if(
        queue.get(WorkQueue::TYPE) == LINKED_STRIDING,
        "striding queues in linked-list form",
    )?;
    Ok(ring::<L>(
        command,
        queue.get(WorkQueue::LOG_PAGE_SIZE),
        queue.get(WorkQueue::PAGE_OFFSET),
    ))
}
