//! A DC pool and its targets, with dma-bufs among their memory and CQs that are resized all the time.
//!
//! Every request must complete once, in its peer's order, with its memory. A message that succeeded
//! must arrive once, whole and in order, and one may fail only if something has struck its peer.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx5_direct::sim::{Card, Fabric, Fault, Impairment, Profile};
use mlx5_direct::verbs::dc::{DcAddress, DcKey, DcPeer, DcPool, DcPoolOptions, DcTarget};
use mlx5_direct::verbs::memory::DmaBuf;
use mlx5_direct::{
    Access, Cause, Completion, CompletionQueue, CqOptions, CqeSize, Device, Held, Inline, Pool,
    ProtectionDomain, Refusal, Request, Srq, SrqOptions,
};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::dice::Dice;
use crate::world::Tally;

pub const COVERAGE: &str = "sent arrived full from-dma-buf into-dma-buf resized refused-resize \
    cancelled lossy qp-fatal removal cq-error refused-command LocalProtection RemoteAccess RetriesExhausted Flushed Stopped";

const PEERS: usize = 7;
const RECEIVES: u32 = 6;
/// The room for one message, which is several packets.
const SLOT: usize = 6000;
const SOURCES: usize = 40;

/// A memfd that stands in for a device's memory, in slots of one message.
struct Slots {
    memory: DmaBuf,
    file: File,
    free: Vec<usize>,
}

impl Slots {
    fn new(pd: &ProtectionDomain, count: usize) -> Result<Self> {
        let file = File::from(memfd_create(c"slots", MFdFlags::empty())?);
        file.set_len((count * SLOT) as u64)?;
        Ok(Self {
            memory: pd.register_dma_buf(&file, 0, count * SLOT, Access::empty())?,
            file,
            free: (0..count).collect(),
        })
    }
}

struct Server {
    /// `None` once it has died.
    target: Option<DcTarget>,
    srq: Srq,
    cq: CompletionQueue,
    buffers: Pool,
    /// Where it receives, if not into its buffers.
    slots: Option<Slots>,
}

struct Sent {
    serial: u64,
    has_memory: bool,
    slot: Option<usize>,
}

struct Peer {
    name: DcPeer,
    server: usize,
    /// Its requests have a reason to fail.
    is_struck: bool,
    next_serial: u64,
    outstanding: VecDeque<Sent>,
    /// The requests below this were posted before a failure was polled, and so must fail.
    doomed_below: u64,
    /// The next serial at each cancellation, from which on requests are tried afresh.
    cancels: Vec<u64>,
    succeeded: Vec<u64>,
    arrived: Vec<u64>,
}

struct Cluster<'a> {
    dice: Dice,
    tally: &'a mut Tally,
    fabric: Fabric,
    card: Card,
    pool: DcPool,
    buffers: Pool,
    slots: Slots,
    peers: Vec<Peer>,
    servers: Vec<Server>,
    is_dead: bool,
}

/// A message names its peer and its serial, and its length and the rest follow from those.
fn message(peer: usize, serial: u64) -> Vec<u8> {
    let len = [3, 30, 44, 60, 700, SLOT][(serial as usize + peer) % 6];
    let head = [peer as u8, serial as u8, (serial >> 8) as u8];
    head.into_iter()
        .chain((3..len).map(|at| (at as u64 * 7 + serial) as u8))
        .collect()
}

pub fn run(seed: u64, tally: &mut Tally) -> Result<()> {
    let fabric = Fabric::stepped(seed);
    let mut cluster = Cluster::new(Dice(seed), &fabric, tally)?;
    for _ in 0..400 {
        cluster.act()?;
    }
    cluster.settle()?;
    drop(cluster);
    ensure!(fabric.violations().is_empty(), "{:?}", fabric.violations());
    ensure!(
        fabric.live_objects() == Default::default(),
        "{:?}",
        fabric.live_objects()
    );
    Ok(())
}

impl<'a> Cluster<'a> {
    fn new(mut dice: Dice, fabric: &Fabric, tally: &'a mut Tally) -> Result<Self> {
        let profile = if dice.one_in(2) {
            Profile::roce()
        } else {
            Profile::infiniband()
        };
        let card = fabric.add_card(profile.clone());
        let pd = Device::open_sim(&card)?.create_pd()?;
        let options = DcPoolOptions::default()
            .initiators(dice.of(&[1, 2, 3]))
            .depth(dice.of(&[1, 4, 9]))
            .backlog(dice.of(&[1, 5, 64]));
        let mut pool =
            pd.create_dc_pool(&options, pd.device().create_cq(options.cq_capacity())?)?;
        let mut servers = Vec::new();
        for _ in 0..3 {
            let far = fabric.add_card(profile.clone());
            if dice.one_in(4) {
                tally.count("lossy");
                card.impair_paths_with(&far, Impairment::none().loss(0.01).duplication(0.02));
            }
            let (pd, on_device) = (Device::open_sim(&far)?.create_pd()?, dice.one_in(2));
            let srq = pd.create_srq(&SrqOptions::new(RECEIVES).scatter_to_cqe(!on_device))?;
            let size = dice.of(&[CqeSize::Bytes64, CqeSize::Bytes128]);
            let cq = pd
                .device()
                .create_cq_with(&CqOptions::new(RECEIVES).entry_size(size))?;
            servers.push(Server {
                target: Some(pd.create_dc_target(&Default::default(), &srq, &cq)?),
                buffers: pd.create_pool(RECEIVES as usize, SLOT)?,
                slots: on_device
                    .then(|| Slots::new(&pd, RECEIVES as usize))
                    .transpose()?,
                srq,
                cq,
            });
        }
        let mut peers = Vec::new();
        for index in 0..PEERS {
            let (server, has_wrong_key) = (dice.roll(0..servers.len()), dice.one_in(8));
            let address = servers[server]
                .target
                .as_ref()
                .context("a target")?
                .address();
            let key = DcKey::new(address.key.get() ^ u64::from(has_wrong_key));
            peers.push(Peer {
                name: pool.add_peer(&DcAddress { key, ..address }, index as u64)?,
                server,
                is_struck: has_wrong_key,
                next_serial: 0,
                outstanding: VecDeque::new(),
                doomed_below: 0,
                cancels: Vec::new(),
                succeeded: Vec::new(),
                arrived: Vec::new(),
            });
        }
        Ok(Self {
            buffers: pd.create_pool(SOURCES, SLOT)?,
            slots: Slots::new(&pd, SOURCES)?,
            fabric: fabric.clone(),
            is_dead: false,
            dice,
            tally,
            card,
            pool,
            peers,
            servers,
        })
    }

    fn act(&mut self) -> Result<()> {
        let (peer, server) = (
            self.dice.roll(0..PEERS),
            self.dice.roll(0..self.servers.len()),
        );
        match self.dice.roll(0..100) {
            0..35 => self.post(peer)?,
            35..60 => (0..self.dice.roll(1..20)).for_each(|_| _ = self.fabric.step()),
            60..75 => self.reap()?,
            75..90 => self.receive(server)?,
            90..98 => self.resize(server)?,
            _ => self.strike(peer, server)?,
        }
        Ok(())
    }

    fn post(&mut self, index: usize) -> Result<()> {
        let peer = &mut self.peers[index];
        let (name, serial) = (peer.name, peer.next_serial);
        let (bytes, mut slot) = (message(index, serial), None);
        let has_memory = bytes.len() > 44 || self.dice.one_in(2);
        let refusal = if !has_memory {
            self.pool
                .post(name, Request::send(serial, Inline(&bytes)))
                .err()
                .map(|it| it.reason)
        } else if self.dice.one_in(2) {
            slot = self.slots.free.pop();
            let Some(start) = slot.map(|slot| slot * SLOT) else {
                return Ok(());
            };
            self.slots.file.write_all_at(&bytes, start as u64)?;
            self.tally.count("from-dma-buf");
            let part = self.slots.memory.clone().part(start..start + bytes.len())?;
            self.pool.send(name, serial, part).err().map(|it| it.reason)
        } else {
            let Some(mut buffer) = self.buffers.take() else {
                return Ok(());
            };
            buffer.set(&bytes)?;
            self.pool
                .send(name, serial, buffer)
                .err()
                .map(|it| it.reason)
        };
        if let Some(reason) = refusal {
            self.slots.free.extend(slot);
            self.tally.count("full");
            // A caller who is refused may wait for a completion, so one has to be on its way.
            let is_full = reason == Refusal::Full && self.pool.outstanding() != 0;
            ensure!(is_full || self.is_dead, "{reason}");
            return Ok(());
        }
        peer.next_serial += 1;
        peer.outstanding.push_back(Sent {
            serial,
            has_memory,
            slot,
        });
        Ok(())
    }

    fn reap(&mut self) -> Result<()> {
        for _ in 0..self.dice.roll(1..6) {
            let Some(done) = self.pool.poll() else { break };
            self.account(done)?;
        }
        Ok(())
    }

    fn account(&mut self, done: Completion) -> Result<()> {
        let peer = &mut self.peers[done.context() as usize];
        let cause = done.status().err().map(|failure| failure.cause);
        let at = peer
            .outstanding
            .iter()
            .position(|it| it.serial == done.id());
        let at = at.with_context(|| format!("{done:?} ends no request"))?;
        // Only what a dead card has left may come back out of order.
        ensure!(at == 0 || self.is_dead, "{done:?} is out of order");
        let sent = peer.outstanding.remove(at).context("a request")?;
        match cause {
            None => {
                ensure!(
                    sent.serial >= peer.doomed_below,
                    "{done:?} overtook a failure"
                );
                peer.succeeded.push(sent.serial);
                self.tally.count("sent");
            }
            Some(cause) => {
                ensure!(peer.is_struck, "{done:?} failed for another's fault");
                if !matches!(cause, Cause::Flushed | Cause::Stopped) {
                    let cancel = peer.cancels.iter().find(|&&at| at > sent.serial);
                    peer.doomed_below = *cancel.unwrap_or(&peer.next_serial);
                }
                self.tally.count(format_args!("{cause:?}"));
            }
        }
        self.slots.free.extend(sent.slot);
        match done.into_memory() {
            Some(Held::DmaBuf(_)) => ensure!(sent.slot.is_some()),
            Some(Held::Buffer(_)) => ensure!(sent.has_memory && sent.slot.is_none()),
            other => ensure!(other.is_none() && !sent.has_memory),
        }
        Ok(())
    }

    fn receive(&mut self, index: usize) -> Result<()> {
        let server = &mut self.servers[index];
        while let Some(done) = server.cq.poll() {
            let mut bytes = done.data().to_vec();
            if let Some(slots) = &mut server.slots {
                bytes = vec![0; done.byte_len()];
                slots
                    .file
                    .read_exact_at(&mut bytes, done.id() * SLOT as u64)?;
                slots.free.push(done.id() as usize);
                self.tally.count("into-dma-buf");
            }
            // A sender that is struck in the middle of a message fails its receive.
            if done.is_ok() {
                let (peer, serial) = (
                    bytes[0].into(),
                    u16::from_le_bytes([bytes[1], bytes[2]]).into(),
                );
                ensure!(bytes == message(peer, serial), "a message is damaged");
                let arrived = &mut self.peers[peer].arrived;
                ensure!(
                    arrived.last() < Some(&serial),
                    "{serial} came after {arrived:?}"
                );
                arrived.push(serial);
                self.tally.count("arrived");
            }
        }
        match &mut server.slots {
            Some(slots) => {
                for slot in slots.free.drain(..) {
                    let part = slots.memory.clone().part(slot * SLOT..(slot + 1) * SLOT)?;
                    server.srq.recv(slot as u64, part)?;
                }
            }
            None => _ = server.srq.fill(0, &mut server.buffers)?,
        }
        Ok(())
    }

    fn resize(&mut self, server: usize) -> Result<()> {
        let (capacity, is_refused) = (self.dice.of(&[30, 100, 700]), self.dice.one_in(6));
        if is_refused {
            self.fabric.fail_command(1, libc::ENOMEM);
        }
        let outcome = match self.dice.one_in(2) {
            true => self.servers[server].cq.resize(capacity),
            false => self.pool.resize_cq(capacity),
        };
        self.fabric.cancel_failures();
        ensure!(outcome.is_ok() || is_refused || self.is_dead, "{outcome:?}");
        self.tally.count(if outcome.is_ok() {
            "resized"
        } else {
            "refused-resize"
        });
        let period = Duration::from_micros(self.dice.of(&[0, 50]));
        Ok(self.servers[server]
            .cq
            .moderate(self.dice.of(&[1, 8]), period)?)
    }

    fn strike(&mut self, peer: usize, server: usize) -> Result<()> {
        let (what, fault) = match self.dice.roll(0..24) {
            0..8 => {
                let state = &mut self.peers[peer];
                state.is_struck = true;
                state.cancels.push(state.next_serial);
                self.tally.count("cancelled");
                let outcome = self.pool.cancel(self.peers[peer].name);
                ensure!(outcome.is_ok() || self.is_dead, "{outcome:?}");
                return Ok(());
            }
            8..11 => {
                self.servers[server].target = None;
                (self.peers.iter_mut()).for_each(|it| it.is_struck |= it.server == server);
                return Ok(());
            }
            11 | 12 => ("bad-request", Some(Fault::LocalProtectionError)),
            13..20 => {
                // It may strike a restart, which the next poll tries again.
                self.fabric
                    .fail_command(self.dice.roll(1..5) as u64, libc::ENOMEM);
                let done = self.pool.poll();
                let has_struck = self.fabric.cancel_failures() == 0;
                self.peers
                    .iter_mut()
                    .for_each(|it| it.is_struck |= has_struck);
                done.map_or(Ok(()), |done| self.account(done))?;
                if !has_struck {
                    return Ok(());
                }
                ("refused-command", None)
            }
            20 | 21 => ("qp-fatal", Some(Fault::QpFatal(None))),
            22 => ("cq-error", Some(Fault::CqError(None))),
            _ => ("removal", Some(Fault::Removal)),
        };
        self.tally.count(what);
        self.peers.iter_mut().for_each(|it| it.is_struck = true);
        if let Some(fault) = fault.filter(|_| !self.is_dead) {
            self.is_dead = matches!(fault, Fault::CqError(_) | Fault::Removal);
            // Every initiator may have failed already, which leaves none to strike.
            ensure!(self.card.inject(fault).is_ok() || !self.is_dead);
        }
        Ok(())
    }

    fn settle(&mut self) -> Result<()> {
        for round in 0.. {
            ensure!(round < 100_000, "requests never completed: {:?}", self.pool);
            (0..self.servers.len()).try_for_each(|server| self.receive(server))?;
            if self.peers.iter().all(|it| it.outstanding.is_empty()) {
                break;
            }
            ensure!(self.pool.check_health().is_err() == self.is_dead);
            self.fabric.step();
            self.reap()?;
        }
        ensure!(self.pool.outstanding() == 0 && self.pool.poll().is_none());
        for Peer {
            succeeded, arrived, ..
        } in &self.peers
        {
            let lost = succeeded.iter().find(|it| !arrived.contains(it));
            ensure!(lost.is_none(), "{lost:?} succeeded and never arrived");
        }
        let returned: Vec<_> = std::iter::from_fn(|| self.buffers.take()).collect();
        ensure!(
            (returned.len(), self.slots.free.len()) == (SOURCES, SOURCES),
            "memory is missing"
        );
        Ok(())
    }
}
