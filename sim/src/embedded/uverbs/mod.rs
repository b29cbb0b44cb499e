//! `/dev/infiniband/uverbsN`: `ib_uverbs` with `mlx5_ib` behind it.

pub(super) mod abi;
mod address;
mod context;
mod counters;
mod cq;
mod dc;
mod dma_buf;
mod flow;
mod flow_spec;
mod ioctl;
mod memory;
mod methods;
mod object;
mod qp_create;
mod qp_modify;
mod qp_query;
mod qp_request;
mod query;
mod srq;
mod window;
mod work_queue;
mod write;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) use self::ioctl::{Ioctl, VERBS_IOCTL};
pub(super) use self::write::{write, write_name};

use self::object::{Body, Object, Resource};
use super::bar::Bar;
use super::cm::Interface;
use super::descriptor::FileId;
use super::errno::Result;
use super::events::{ChannelId, Events, Source};
use super::identity::Identity;
use super::inspect::QueueMemory;
use super::numbers::Table;
use super::pins::{Pin, Pins};
use super::script::Notes;
use crate::card::{
    CardId, CounterSet, FlowCounterId, Network, PdNumber, Profile, QpNumber, UarPage, XrcdNumber,
};

/// What the kernel keeps for a card, across all its open files.
pub(super) struct Device {
    pub card: CardId,
    pub identity: Arc<Identity>,
    pub pins: Arc<Pins>,
    pub bar: Bar,
    pub events: Events,
    pub counters: CounterSet,
    pub queue_memory: BTreeMap<Source, QueueMemory>,
    pub net_raw: bool,
    pub invalidatable_regions: bool,
    pub removed: bool,
    pub profile: Profile,
    /// The protection domain of XRC targets, which have none of the user's.
    kernel_pd: PdNumber,
    /// How many objects use each UAR. One outlives its handle while a queue rings through it.
    uars: BTreeMap<UarPage, usize>,
    xrc_domains: BTreeMap<XrcdNumber, memory::XrcDomain>,
    qps: BTreeMap<QpNumber, qp_create::Qp>,
    steering: flow::Steering,
    /// The counter sets that have rules.
    flow_counters: BTreeMap<FlowCounterId, counters::Binding>,
    last_key_variant: u8,
}

impl Device {
    pub fn new(
        network: &mut Network,
        card: CardId,
        profile: Profile,
        pins: Arc<Pins>,
        bar: Bar,
    ) -> Result<Self> {
        let identity = Arc::new(Identity::new(card, &profile, network.port(card)?));
        for (index, &entry) in (0..).zip(&identity.gids).filter(|_| identity.ethernet) {
            network.set_gid(card, index, Some(entry))?;
        }
        Ok(Self {
            card,
            identity,
            pins,
            bar,
            events: Events::default(),
            counters: network.alloc_counters(card)?,
            queue_memory: BTreeMap::new(),
            net_raw: true,
            invalidatable_regions: false,
            removed: false,
            profile,
            kernel_pd: network.alloc_pd(card)?,
            uars: BTreeMap::new(),
            xrc_domains: BTreeMap::new(),
            qps: BTreeMap::new(),
            steering: flow::Steering::default(),
            flow_counters: BTreeMap::new(),
            last_key_variant: 0,
        })
    }

    /// Tells the card of the doorbells that have rung, and says whether any had.
    pub fn take_doorbells(&self, network: &mut Network) -> bool {
        let mut rung = false;
        for &uar in self
            .uars
            .keys()
            .filter(|&&uar| self.bar.take_doorbells(uar))
        {
            network.uar_touched(self.card, uar);
            rung = true;
        }
        rung
    }
}

/// What the kernel keeps for one open file.
pub(super) struct OpenFile {
    pub card: CardId,
    id: FileId,
    context: Option<context::Context>,
    objects: Table<Object>,
    /// What the file holds outside any object.
    resources: Vec<Resource>,
    /// Doorbell records share their page's pin.
    record_pages: BTreeMap<u64, (Pin, usize)>,
    /// The first async event descriptor, which serves objects that name none.
    default_events: Option<ChannelId>,
}

impl OpenFile {
    pub fn new(id: FileId, card: CardId) -> Self {
        Self {
            card,
            id,
            context: None,
            objects: Table::default(),
            resources: Vec::new(),
            record_pages: BTreeMap::new(),
            default_events: None,
        }
    }
}

/// One command's view of the kernel.
///
/// A handler notes each thing that it acquires in `acquired`, and never cleans up: [`Session::run`] gives them to the
/// new object if the command succeeds, and releases them if it fails.
pub(super) struct Session<'a> {
    network: &'a mut Network,
    interfaces: &'a [Interface],
    device: &'a mut Device,
    file: &'a mut OpenFile,
    notes: &'a mut Notes,
    acquired: Vec<Resource>,
    created: Option<Body>,
}

impl<'a> Session<'a> {
    pub fn new(
        network: &'a mut Network,
        interfaces: &'a [Interface],
        device: &'a mut Device,
        file: &'a mut OpenFile,
        notes: &'a mut Notes,
    ) -> Self {
        Self {
            network,
            interfaces,
            device,
            file,
            notes,
            acquired: Vec::new(),
            created: None,
        }
    }

    pub fn run<T>(mut self, handler: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let result = handler(&mut self);
        let mut acquired = std::mem::take(&mut self.acquired);
        match (&result, self.created.take()) {
            (Ok(_), Some(body)) => _ = self.file.objects.insert(Object::new(body, acquired)),
            (Ok(_), None) => self.file.resources.append(&mut acquired),
            (Err(_), _) => _ = self.release(acquired),
        }
        result
    }
}
