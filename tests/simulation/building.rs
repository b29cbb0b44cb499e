//! Making hosts, queues and connections. Any step may fail, and what was made so far stays.

use mlx5_direct::{
    Access, ConnectOptions, CqOptions, CqeSize, Device, DeviceOptions, FlowRule, MacAddress, Mtu,
    PoolOptions, QpFlags, QpHandle, QpOptions, QpType, QueuePair, RnrRetry, SrqOptions, TagSrq,
    TagSrqOptions, Transport, UnexpectedCount,
};

use crate::memory::{BUFFER_SIZE, BUFFERS, CONSTANT, REGION_SIZE, Watched};
use crate::world::{Cq, Qp, SharedQueue, SrqKind, World};

const ACCESS: Access = Access::REMOTE_READ
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_ATOMIC);

/// The address by which frames find a raw packet QP.
pub fn mac_of(qp: usize) -> [u8; 6] {
    [2, 0, 0, 0, 0x7f, qp as u8]
}

impl World<'_> {
    pub fn open_host(&mut self, host: usize) -> Option<()> {
        let card = self.hosts[host].card.clone();
        let transport = self.dice.of(&[Transport::Ioctl, Transport::Write]);
        let options = DeviceOptions::default()
            .transport(transport)
            .blueflame_registers(2);
        let device = self.tolerate(Device::open_sim_with(&card, &options))?;
        let pd = self.tolerate(device.create_pd())?;
        let options = PoolOptions::new(BUFFERS, BUFFER_SIZE);
        // Registering a caller's memory reads the process's maps, which is slow.
        let (pool, region) = if self.dice.one_in(8) {
            let pool = pd.create_pool_in(Watched::new(BUFFERS * BUFFER_SIZE, &card), &options);
            let region = pd.register(Watched::new(REGION_SIZE, &card), ACCESS);
            (pool.map_err(|it| it.error), region.map_err(|it| it.error))
        } else {
            (
                pd.create_pool_with(&options),
                pd.create_region(REGION_SIZE, ACCESS),
            )
        };
        let (pool, region) = (self.tolerate(pool), self.tolerate(region));
        let host = &mut self.hosts[host];
        host.remote = region.as_ref().map(|region| {
            region.write_at(0, &CONSTANT).expect("room");
            region.remote()
        });
        (host.device, host.pd, host.pool, host.region) = (Some(device), Some(pd), pool, region);
        self.sweep();
        Some(())
    }

    /// An old CQ, which may refuse, or a new one with no more room than it must have.
    fn some_cq(&mut self, host: usize, need: u32) -> Option<usize> {
        let has_room = |cq: &Cq| {
            cq.host == host && cq.handle.as_ref().is_some_and(|it| it.unreserved() >= need)
        };
        if let Some(cq) = self.dice.find(&self.cqs, has_room)
            && !self.dice.one_in(4)
        {
            return Some(cq);
        }
        let size = self.dice.of(&[CqeSize::Bytes64, CqeSize::Bytes128]);
        let options = CqOptions::new(need).entry_size(size);
        let created = self.hosts[host].device.as_ref()?.create_cq_with(&options);
        let poller = self.tolerate(created)?;
        self.cqs.push(Cq {
            host,
            number: poller.number(),
            handle: Some(poller.handle()),
            poller: Some(poller),
            has_failed: false,
        });
        Some(self.cqs.len() - 1)
    }

    fn some_srq(&mut self, host: usize, kind: SrqKind) -> Option<usize> {
        let fits = |srq: &SharedQueue| (srq.host, srq.kind) == (host, kind) && srq.handle.is_some();
        if let Some(srq) = self.dice.find(&self.srqs, fits) {
            return Some(srq);
        }
        let pd = self.hosts[host].pd.clone()?;
        let options = SrqOptions::new(self.dice.roll(1..9) as u32);
        let (ring, list, home) = match kind {
            SrqKind::Plain => (self.tolerate(pd.create_srq(&options))?, None, None),
            SrqKind::Xrc => {
                let cq = self.some_cq(host, options.depth)?;
                let (domain, handle) = (
                    self.hosts[host].xrc.as_ref()?,
                    self.cqs[cq].handle.as_ref()?,
                );
                let created = pd.create_xrc_srq(domain, &options, handle);
                (self.tolerate(created)?, None, Some(cq))
            }
            SrqKind::Tagged => {
                let options = TagSrqOptions::new(self.dice.of(&[1, 3, 7]))
                    .untagged_depth(TagSrq::MIN_UNTAGGED);
                (self.hosts[host].spare.len() > TagSrq::MIN_UNTAGGED as usize).then_some(())?;
                let cq = self.some_cq(host, options.cq_capacity())?;
                let created = pd.create_tag_srq(&options, self.cqs[cq].handle.as_ref()?);
                let TagSrq { untagged, list } = self.tolerate(created)?;
                (untagged, Some(list), Some(cq))
            }
        };
        let (srq, depth) = (self.srqs.len(), ring.depth());
        self.trace(format_args!(
            "SRQ {srq} is {kind:?}, on host {host} and CQ {home:?}"
        ));
        self.srqs.push(SharedQueue {
            host,
            kind,
            number: ring.number(),
            cqs: Vec::from_iter(home),
            handle: Some(ring.handle()),
            ring: Some(ring),
            receives: self.ledger.add_queue(false),
            list,
            listed: self.ledger.add_queue(false),
            tags: Vec::new(),
            unexpected: UnexpectedCount::new(0),
        });
        self.feed_srq(srq, depth as usize);
        Some(srq)
    }

    fn connection(&mut self) -> ConnectOptions {
        let mut options = ConnectOptions::default();
        (options.access, options.mtu) = (ACCESS, Mtu::from_bytes(256));
        options.retry_count = self.dice.of(&[0, 2, 7]);
        options.rnr_retry =
            self.dice
                .of(&[RnrRetry::Times(1), RnrRetry::Times(6), RnrRetry::Forever]);
        options
    }

    fn add_qp(&mut self, [host, peer_host]: [usize; 2], qp_type: QpType) -> Option<usize> {
        let kind = match (qp_type, self.dice.roll(0..4)) {
            (QpType::Rc | QpType::Ud, 0) => Some(SrqKind::Plain),
            (QpType::Rc, 1) => Some(SrqKind::Tagged),
            _ => None,
        };
        let srq = kind.and_then(|kind| self.some_srq(host, kind));
        // The card fetches a rendezvous by itself only on a QP that has no send queue.
        let only_receives = kind == Some(SrqKind::Tagged) && self.dice.one_in(2);
        let mut options = QpOptions::new(qp_type)
            .send_depth(if only_receives {
                0
            } else {
                self.dice.roll(1..13) as u32
            })
            .receive_depth(self.dice.roll(1..13) as u32)
            .send_segments(2)
            .max_inline(96)
            .scatter_to_cqe(!self.dice.one_in(3))
            .connection(self.connection());
        if self.dice.one_in(6) {
            options.flags = QpFlags::SIGNAL_ALL;
        }
        if let Some(srq) = srq {
            options = options.srq(self.srqs[srq].handle.as_ref()?);
        }
        let (sends, receives) = (options.send_cq_capacity(), options.receive_cq_capacity());
        let cqs = match srq.filter(|_| kind == Some(SrqKind::Tagged)) {
            Some(srq) => [self.some_cq(host, sends)?, self.srqs[srq].cqs[0]],
            None if self.dice.one_in(2) => [self.some_cq(host, sends + receives)?; 2],
            None => [self.some_cq(host, sends)?, self.some_cq(host, receives)?],
        };
        let [send_cq, receive_cq] = cqs.map(|cq| self.cqs[cq].handle.as_ref());
        let created = (self.hosts[host].pd.as_ref()?).create_qp(&options, send_cq?, receive_cq?);
        let (sender, receiver) = self.tolerate(created)?.split();
        if let Some(srq) = srq {
            self.srqs[srq].cqs.push(cqs[1]);
        }
        let qp = self.qps.len();
        self.trace(format_args!(
            "QP {qp} is {:?}, on host {host}, CQs {cqs:?} and SRQ {srq:?}",
            *sender
        ));
        self.tally.count(format_args!("{qp_type:?}"));
        self.qps.push(Qp {
            host,
            qp_type,
            cqs,
            srq,
            sender: Some(sender),
            receiver: Some(receiver),
            sends: self.ledger.add_queue(true),
            receives: self.ledger.add_queue(true),
            peer_host,
            peer: None,
            peer_srq: None,
            xrc_target: None,
            recipient: None,
            flow: None,
        });
        let count = self.dice.roll(0..13);
        self.feed_qp(qp, count);
        Some(qp)
    }

    /// Two queue pairs of a random type that send to each other, perhaps on one card.
    pub fn add_link(&mut self) -> Option<()> {
        use QpType::{RawPacket, Rc, Uc, Ud, XrcInitiator};
        let near = self.dice.roll(0..2);
        let far = if self.dice.one_in(5) { near } else { 1 - near };
        let qp_type = self
            .dice
            .of(&[Rc, Rc, Rc, Rc, Uc, Ud, XrcInitiator, RawPacket]);
        let qp_type = if qp_type == RawPacket && !self.is_ethernet {
            Rc
        } else {
            qp_type
        };
        let a = self.add_qp([near, far], qp_type)?;
        if qp_type == XrcInitiator {
            if self.hosts[far].xrc.is_none() {
                let created = self.hosts[far].device.as_ref()?.create_xrc_domain();
                self.hosts[far].xrc = self.tolerate(created);
            }
            self.qps[a].peer_srq = Some(self.some_srq(far, SrqKind::Xrc)?);
            let connection = self.connection();
            let created = self.hosts[far].xrc.as_ref()?.create_target(&connection);
            let target = self.tolerate(created)?;
            self.qps[a].xrc_target = Some(target.clone());
            return self.connect([self.handle_of(a)?, target]);
        }
        let b = self.add_qp([far, near], qp_type)?;
        (self.qps[a].peer, self.qps[b].peer) = (Some(b), Some(a));
        self.start(a, b)
    }

    pub fn handle_of(&self, qp: usize) -> Option<QpHandle> {
        let Qp {
            sender, receiver, ..
        } = &self.qps[qp];
        sender.as_deref().or(receiver.as_deref()).cloned()
    }

    fn connect(&mut self, [a, b]: [QpHandle; 2]) -> Option<()> {
        let (here, there) = (self.tolerate(a.endpoint())?, self.tolerate(b.endpoint())?);
        self.tolerate(a.connect(&there))?;
        self.tolerate(b.connect(&here))
    }

    fn start(&mut self, a: usize, b: usize) -> Option<()> {
        let handles = [self.handle_of(a)?, self.handle_of(b)?];
        if matches!(self.qps[a].qp_type, QpType::Rc | QpType::Uc) {
            return self.connect(handles);
        }
        for (qp, handle, peer) in [(a, &handles[0], &handles[1]), (b, &handles[1], &handles[0])] {
            self.tolerate(handle.activate())?;
            if self.qps[qp].qp_type == QpType::Ud {
                let peer = self.tolerate(peer.endpoint())?;
                self.qps[qp].recipient = self.tolerate(handle.recipient(&peer));
            } else if self.qps[qp].flow.is_none() {
                let rule = FlowRule {
                    destination_mac: Some(MacAddress::new(mac_of(qp)).into()),
                    ..FlowRule::default()
                };
                self.qps[qp].flow = self.tolerate(handle.create_flow(&rule));
                let count = self.dice.roll(0..13);
                self.feed_qp(qp, count);
            }
        }
        Some(())
    }

    /// Calls `act` on a queue pair that still has both halves.
    pub fn with_whole<T>(&mut self, qp: usize, act: impl FnOnce(&mut QueuePair) -> T) -> Option<T> {
        let Qp {
            sender, receiver, ..
        } = &mut self.qps[qp];
        (sender.is_some() && receiver.is_some()).then_some(())?;
        let mut whole =
            QueuePair::reunite(sender.take()?, receiver.take()?).expect("its own halves");
        let result = act(&mut whole);
        let halves = whole.split();
        (*sender, *receiver) = (Some(halves.0), Some(halves.1));
        Some(result)
    }

    /// Drains and resets both ends of a link, and starts them again.
    pub fn restart(&mut self) -> Option<()> {
        let a = self.dice.find(&self.qps, |qp| qp.peer.is_some())?;
        let b = self.qps[a].peer?;
        self.trace(format_args!("restart QPs {a} and {b}"));
        for qp in [a, b] {
            let drained = self.with_whole(qp, QueuePair::drain)?;
            self.tolerate(drained)?;
            self.fabric.run_until_idle();
            for cq in self.qps[qp].cqs {
                // A reset would wait for a CQE that such a CQ will not get.
                (!self.is_dead(cq)).then_some(())?;
                self.poll_until_empty(cq)?;
            }
            let reset = self.with_whole(qp, QueuePair::reset)?;
            self.tolerate(reset)?;
        }
        self.tally.count("reset");
        self.start(a, b)
    }
}
