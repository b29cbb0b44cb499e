//! Handles, what their objects hold, and destroying them.

use std::collections::BTreeMap;

use super::flow::RuleId;
use super::{OpenFile, Session};
use crate::card::{
    CqNumber, CqeSize, FlowCounterId, Mkey, PdNumber, QpNumber, RqtNumber, SrqKind, SrqNumber,
    TirNumber, TisNumber, TransportDomain, UarPage, XrcdNumber,
};
use crate::embedded::caller::Caller;
use crate::embedded::errno::*;
use crate::embedded::events::{ChannelId, EventCounts, Source, Subscription};
use crate::embedded::inspect::{LiveObjects, QueueMemory, Ring};
use crate::embedded::pins::{Pin, page_size};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Pd,
    Cq,
    Qp,
    Srq,
    Ah,
    Mr,
    Window,
    Flow,
    Xrcd,
    Uar,
    Wq,
    IndirectionTable,
    Counters,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Cq {
    pub number: CqNumber,
    pub entry_size: CqeSize,
    pub real_time: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Srq {
    pub number: SrqNumber,
    pub kind: SrqKind,
    pub entries: u32,
    pub max_sge: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct IndirectionTable {
    pub number: RqtNumber,
    pub log_size: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Body {
    Pd(PdNumber),
    Cq(Cq),
    Qp(QpNumber),
    Srq(Srq),
    Ah,
    Mr,
    Window,
    Flow,
    Xrcd(XrcdNumber),
    Uar,
    Wq(QpNumber),
    IndirectionTable(IndirectionTable),
    RssQp(TirNumber),
    Counters(FlowCounterId),
}

impl Body {
    fn kind(&self) -> Kind {
        match self {
            Self::Pd(_) => Kind::Pd,
            Self::Cq(_) => Kind::Cq,
            Self::Qp(_) | Self::RssQp(_) => Kind::Qp,
            Self::Srq(_) => Kind::Srq,
            Self::Ah => Kind::Ah,
            Self::Mr => Kind::Mr,
            Self::Window => Kind::Window,
            Self::Flow => Kind::Flow,
            Self::Xrcd(_) => Kind::Xrcd,
            Self::Uar => Kind::Uar,
            Self::Wq(_) => Kind::Wq,
            Self::IndirectionTable(_) => Kind::IndirectionTable,
            Self::Counters(_) => Kind::Counters,
        }
    }
}

/// Something to give back when an object goes. They are released in the reverse of the order of their acquisition.
#[derive(Debug)]
pub(super) enum Resource {
    /// Keeps the object with this handle busy.
    Parent(u32),
    Pin(Pin),
    RecordPage(u64),
    Channel(ChannelId),
    Subscription(Source),
    Description(Source),
    Uar(UarPage),
    MapOffset(u32),
    StaticRegister(usize),
    Pd(PdNumber),
    XrcDomain(XrcdNumber),
    Key(Mkey),
    Cq(CqNumber),
    Srq(SrqNumber),
    QpHandle(QpNumber),
    EthernetQueue(QpNumber),
    TransportDomain(TransportDomain),
    Tis(TisNumber),
    Tir(TirNumber),
    QueueTable(RqtNumber),
    Rule(RuleId),
    FlowCounter(FlowCounterId),
    CounterBinding(FlowCounterId),
}

#[derive(Debug)]
pub(super) struct Object {
    body: Body,
    children: usize,
    resources: Vec<Resource>,
}

impl Object {
    pub fn new(body: Body, resources: Vec<Resource>) -> Self {
        Self {
            body,
            children: 0,
            resources,
        }
    }
}

impl OpenFile {
    pub fn count(&self, live: &mut LiveObjects) {
        live.files += 1;
        for (_, object) in self.objects.iter() {
            *match object.body {
                Body::Pd(_) => &mut live.pds,
                Body::Cq(_) => &mut live.cqs,
                Body::Qp(_) | Body::RssQp(_) => &mut live.qps,
                Body::Srq(_) => &mut live.srqs,
                Body::Ah => &mut live.ahs,
                Body::Mr => &mut live.mrs,
                Body::Window => &mut live.windows,
                Body::Flow => &mut live.flows,
                Body::Xrcd(_) => &mut live.xrcds,
                Body::Uar => &mut live.uars,
                Body::Wq(_) => &mut live.wqs,
                Body::IndirectionTable(_) => &mut live.indirection_tables,
                Body::Counters(_) => &mut live.counters,
            } += 1;
        }
    }
}

/// Declares lookups that keep what they find busy for as long as the object being created lives.
macro_rules! parents {
    ($($name:ident: $variant:ident($type:ty),)*) => {$(
        pub(super) fn $name(&mut self, handle: u32) -> Result<$type> {
            let Body::$variant(found) = self.parent(handle, Kind::$variant)? else { return Err(EINVAL) };
            Ok(found)
        }
    )*};
}

impl Session<'_> {
    parents! {
        parent_pd: Pd(PdNumber),
        parent_cq: Cq(Cq),
        parent_srq: Srq(Srq),
        parent_xrcd: Xrcd(XrcdNumber),
        parent_wq: Wq(QpNumber),
        parent_table: IndirectionTable(IndirectionTable),
        parent_counters: Counters(FlowCounterId),
    }

    pub(super) fn parent(&mut self, handle: u32, kind: Kind) -> Result<Body> {
        let found = self.find(handle, kind)?;
        self.file.objects[handle].children += 1;
        self.acquired.push(Resource::Parent(handle));
        Ok(found)
    }

    /// The handle that the object being created will have. Nothing can be created without a context and a card.
    pub(super) fn new_handle(&self) -> Result<u32> {
        self.context()?;
        Ok(self.file.objects.next_number())
    }

    fn find_even_if_removed(&self, handle: u32, kind: Kind) -> Result<&Object> {
        let object = self.file.objects.get(handle).ok_or(ENOENT)?;
        require(object.body.kind() == kind, EINVAL)?;
        Ok(object)
    }

    pub(super) fn find(&self, handle: u32, kind: Kind) -> Result<Body> {
        let object = self.find_even_if_removed(handle, kind)?;
        require(!self.device.removed, EIO)?;
        Ok(object.body)
    }

    pub(super) fn find_to_destroy(&mut self, handle: u32, kind: Kind) -> Result {
        let found = self.find_even_if_removed(handle, kind).map(drop);
        self.notes.unknown_handle |= found.is_err();
        found
    }

    /// Destroys an object, and says how many of its events were read.
    pub(super) fn destroy(&mut self, handle: u32, kind: Kind) -> Result<EventCounts> {
        self.find_to_destroy(handle, kind)?;
        let object = &self.file.objects[handle];
        require(object.children == 0, EBUSY)?;
        if let Body::Qp(number) = object.body {
            require(
                self.device
                    .qps
                    .get(&number)
                    .is_none_or(|qp| qp.groups.is_empty()),
                EBUSY,
            )?;
        }
        let resources = self
            .file
            .objects
            .remove(handle)
            .map(|object| object.resources);
        Ok(self.release(resources.unwrap_or_default()))
    }

    /// Frees everything that the file holds, children first. The handles stay, as they do after a card's removal.
    pub fn release_hardware(&mut self) {
        loop {
            let ready = self
                .file
                .objects
                .select(|object| object.children == 0 && !object.resources.is_empty());
            if ready.is_empty() {
                break;
            }
            for handle in ready {
                let resources = std::mem::take(&mut self.file.objects[handle].resources);
                self.release(resources);
            }
        }
        let resources = std::mem::take(&mut self.file.resources);
        self.release(resources);
    }

    pub(super) fn release(&mut self, resources: Vec<Resource>) -> EventCounts {
        let mut read = EventCounts::default();
        for resource in resources.into_iter().rev() {
            if let Err(errno) = self.release_one(resource, &mut read) {
                tracing::error!(?errno, "the software card kept an object that nothing uses");
            }
        }
        read
    }

    fn release_one(&mut self, resource: Resource, read: &mut EventCounts) -> Result {
        let Self {
            network,
            device,
            file,
            ..
        } = self;
        match resource {
            Resource::Parent(handle) => file.objects[handle].children -= 1,
            Resource::Pin(pin) => device.pins.unpin(pin),
            Resource::RecordPage(page) => {
                if let Some((pin, _)) = drop_hold(&mut file.record_pages, page, |(_, holds)| holds)
                {
                    device.pins.unpin(pin);
                }
            }
            Resource::Channel(channel) => device.events.release(channel),
            Resource::Subscription(source) => {
                let counts = device.events.unsubscribe(source);
                read.completions += counts.completions;
                read.asynchronous += counts.asynchronous;
            }
            Resource::Description(source) => _ = device.queue_memory.remove(&source),
            Resource::Uar(uar) => {
                if drop_hold(&mut device.uars, uar, |holds| holds).is_some() {
                    network.dealloc_uar(device.card, uar)?;
                }
            }
            Resource::MapOffset(index) => {
                _ = file.context.as_mut().ok_or(EINVAL)?.mappable.remove(index)
            }
            Resource::StaticRegister(index) => {
                file.context.as_mut().ok_or(EINVAL)?.register_users[index] -= 1
            }
            Resource::XrcDomain(domain) => {
                if drop_hold(&mut device.xrc_domains, domain, |domain| {
                    &mut domain.handles
                })
                .is_some()
                {
                    network.dealloc_xrcd(domain)?;
                }
            }
            Resource::QpHandle(number) => {
                if let Some(qp) = drop_hold(&mut device.qps, number, |qp| &mut qp.handles) {
                    device.queue_memory.remove(&Source::Qp(number));
                    qp.destroy(network, number)?;
                }
            }
            Resource::Pd(pd) => network.dealloc_pd(pd)?,
            Resource::Key(key) => network.destroy_mkey(key)?,
            Resource::Cq(cq) => network.destroy_cq(cq)?,
            Resource::Srq(srq) => network.destroy_srq(srq)?,
            Resource::EthernetQueue(queue) => network.destroy_qp(queue)?,
            Resource::TransportDomain(domain) => network.dealloc_transport_domain(domain)?,
            Resource::Tis(tis) => network.destroy_tis(tis)?,
            Resource::Tir(tir) => network.destroy_tir(tir)?,
            Resource::QueueTable(table) => network.destroy_rqt(table)?,
            Resource::FlowCounter(counter) => network.dealloc_flow_counter(counter)?,
            Resource::CounterBinding(counter) => {
                _ = drop_hold(&mut device.flow_counters, counter, |binding| {
                    &mut binding.rules
                })
            }
            Resource::Rule(rule) => device.steering.remove(network, rule)?,
        }
        Ok(())
    }

    pub(super) fn pin(&mut self, caller: Caller, address: u64, len: u64, writable: bool) -> Result {
        self.acquired.push(Resource::Pin(
            self.device.pins.pin(caller, address, len, writable)?,
        ));
        Ok(())
    }

    /// Pins a ring. The card takes its offset in a page only in 64ths of the page.
    pub(super) fn pin_ring(
        &mut self,
        caller: Caller,
        address: u64,
        len: u64,
        writable: bool,
    ) -> Result {
        self.pin(caller, address, len, writable)?;
        require(address.is_multiple_of(64), EINVAL)
    }

    /// Gives an object the ring that this command has pinned, and unpins the one that it had.
    pub(super) fn replace_ring(&mut self, handle: u32) {
        let is_ring = |resource: &&mut Resource| matches!(resource, Resource::Pin(_));
        let old = self.file.objects[handle].resources.iter_mut().find(is_ring);
        if let Some((old, new)) = old.zip(self.acquired.iter_mut().find(is_ring)) {
            std::mem::swap(old, new);
        }
        let replaced = std::mem::take(&mut self.acquired);
        self.release(replaced);
    }

    pub(super) fn pin_record(&mut self, caller: Caller, address: u64) -> Result {
        let page = address / page_size() * page_size();
        match self.file.record_pages.get_mut(&page) {
            Some((_, holds)) => *holds += 1,
            None => {
                _ = self.file.record_pages.insert(
                    page,
                    (self.device.pins.pin(caller, page, page_size(), true)?, 1),
                )
            }
        }
        self.acquired.push(Resource::RecordPage(page));
        Ok(())
    }

    /// Sends an object's events to its descriptors. Without an async descriptor of its own it gets the file's first.
    pub(super) fn subscribe(&mut self, source: Source, subscription: Subscription) {
        let asynchronous = subscription.asynchronous.or(self.file.default_events);
        self.device.events.subscribe(
            source,
            Subscription {
                asynchronous,
                ..subscription
            },
        );
        self.acquired.push(Resource::Subscription(source));
    }

    /// Records a CQ's or SRQ's memory for tests to find.
    pub(super) fn describe(&mut self, source: Source, memory: QueueMemory) {
        self.device.queue_memory.insert(source, memory);
        self.acquired.push(Resource::Description(source));
    }
}

pub(super) fn ring(address: u64, entries: u32, stride: u32) -> Option<Ring> {
    (entries > 0).then_some(Ring {
        address: address as usize,
        entries: entries as usize,
        stride: stride as usize,
    })
}

/// Counts one hold less on an entry, and takes the entry out with the last.
fn drop_hold<K: Ord, V>(
    map: &mut BTreeMap<K, V>,
    key: K,
    holds: impl FnOnce(&mut V) -> &mut usize,
) -> Option<V> {
    let holds = holds(map.get_mut(&key)?);
    *holds -= 1;
    if *holds == 0 { map.remove(&key) } else { None }
}
