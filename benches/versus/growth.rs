//! What the control path costs as objects accumulate, and the memory that a QP takes.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mlx5_direct::sim::{Card, Fabric, Profile};
use mlx5_direct::tagged::TagOptions;
use mlx5_direct::verbs::dc::{DcPoolOptions, DcTargetOptions};
use mlx5_direct::{
    Access, AddressAttributes, ConnectOptions, Device, Error, FlowRule, PortNumber,
    ProtectionDomain, QpAttributes, QpOptions, QpState, QpType, QueuePair, SrqOptions,
    TagSrqOptions, cm,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::ours::null_card;

/// How many handles are made, and then dropped.
pub const COUNTS: [u32; 2] = [1000, 10_000];
pub const STEPS: [&str; 3] = ["create", "drop oldest", "drop newest"];
const MOST_PASSES: u32 = 3;

pub struct Growth {
    pub kind: &'static str,
    /// The mean for each step and count, unless the descriptors ran out. It includes the software card's half.
    pub ns: [[Option<f64>; COUNTS.len()]; STEPS.len()],
}

impl Growth {
    /// About 1 for a constant cost, and about 10 for one that follows the count.
    pub fn worst_ratio(&self) -> Option<f64> {
        let ratios = self.ns.iter().filter_map(|&[few, many]| Some(many? / few?));
        ratios.reduce(f64::max)
    }
}

/// One filling and emptying of a new card.
pub struct Trial {
    card: Card,
    device: Device,
    pd: ProtectionDomain,
    count: u32,
    newest_first: bool,
}

/// The mean ns of a create and of a drop.
type Means = (f64, f64);

impl Trial {
    fn new(profile: Profile, count: u32, newest_first: bool) -> Result<Self> {
        let card = Fabric::stepped(1).add_card(profile);
        let device = Device::open_sim(&card)?;
        let pd = device.create_pd()?;
        Ok(Self {
            card,
            device,
            pd,
            count,
            newest_first,
        })
    }

    fn run<T, E>(&self, mut create: impl FnMut() -> Result<T, E>) -> Result<Means>
    where
        anyhow::Error: From<E>,
    {
        self.run_with(&mut (), |()| Ok(create()?), |_| Ok(()), dropped)
    }

    /// For handles that belong to an `owner`, or that are used before they go. The use is not timed.
    fn run_with<O, T>(
        &self,
        owner: &mut O,
        mut create: impl FnMut(&mut O) -> Result<T>,
        make_use: impl FnMut(&mut T) -> Result<()>,
        mut destroy: impl FnMut(&mut O, T) -> Result<()>,
    ) -> Result<Means> {
        let mean_since = |start: Instant| start.elapsed().as_nanos() as f64 / f64::from(self.count);
        let mut alive = Vec::with_capacity(self.count as usize);
        let start = Instant::now();
        for _ in 0..self.count {
            alive.push(create(owner)?);
        }
        let creation = mean_since(start);
        alive.iter_mut().try_for_each(make_use)?;
        self.card.fabric().run_until_idle();
        if self.newest_first {
            alive.reverse();
        }
        let start = Instant::now();
        (alive.into_iter()).try_for_each(|handle| destroy(owner, handle))?;
        Ok((creation, mean_since(start)))
    }

    /// QPs that share a CQ.
    fn qps(
        &self,
        options: &QpOptions,
        make_use: impl FnMut(&mut QueuePair) -> Result<()>,
    ) -> Result<Means> {
        let cq = self.device.create_cq(16 * self.count)?;
        let create = |_: &mut ()| Ok(self.pd.create_qp(options, &cq, &cq)?);
        self.run_with(&mut (), create, make_use, dropped)
    }
}

fn dropped<T>(_: &mut (), handle: T) -> Result<()> {
    drop(handle);
    Ok(())
}

fn shallow(qp_type: QpType) -> QpOptions {
    QpOptions::new(qp_type).send_depth(4).receive_depth(4)
}

fn qp_with_unpolled_completion(it: &Trial) -> Result<Means> {
    let mut pool = it.pd.create_pool(it.count as usize, 64)?;
    let means = it.qps(&shallow(QpType::Rc), |qp| {
        qp.receiver().recv(0, pool.take().context("a buffer")?)?;
        Ok(qp.modify(&QpAttributes::for_state(QpState::Error))?)
    })?;
    ensure!(pool.available() == it.count as usize, "buffers were lost");
    Ok(means)
}

/// They are connected, since only then does a drop involve the last-receive event.
fn qp_on_srq(it: &Trial) -> Result<Means> {
    let srq = it.pd.create_srq(&SrqOptions::new(64))?;
    it.qps(&shallow(QpType::Rc).srq(&srq), |qp| {
        Ok(qp.connect(&qp.endpoint()?)?)
    })
}

/// A pool that goes while one of its buffers is out. The create includes that, and the drop is the buffer's.
fn pool_before_buffer(it: &Trial) -> Result<Means> {
    it.run(|| it.pd.create_pool(1, 64)?.take().context("a buffer"))
}

fn address_handle(it: &Trial) -> Result<Means> {
    let path = AddressAttributes {
        lid: it.device.port(PortNumber::FIRST)?.lid,
        ..AddressAttributes::default()
    };
    it.run(|| it.pd.create_address_handle(&path))
}

fn flow(it: &Trial) -> Result<Means> {
    let cq = it.device.create_cq(16)?;
    let qp = it.pd.create_qp(&shallow(QpType::RawPacket), &cq, &cq)?;
    let mut port = 0;
    it.run(|| {
        port += 1;
        qp.create_flow(&FlowRule::udp(SocketAddr::from((
            Ipv4Addr::new(192, 0, 2, 1),
            port,
        ))))
    })
}

fn xrc_srq(it: &Trial) -> Result<Means> {
    let (domain, cq) = (
        it.device.create_xrc_domain()?,
        it.device.create_cq(16 * it.count)?,
    );
    it.run(|| it.pd.create_xrc_srq(&domain, &SrqOptions::new(4), &cq))
}

fn xrc_target(it: &Trial) -> Result<Means> {
    let domain = it.device.create_xrc_domain()?;
    it.run(|| domain.create_target(&ConnectOptions::default()))
}

fn tag_srq(it: &Trial) -> Result<Means> {
    let options = TagSrqOptions::new(1).untagged_depth(63);
    let cq = it.device.create_cq(options.cq_capacity() * it.count)?;
    it.run(|| it.pd.create_tag_srq(&options, &cq))
}

fn tag_peer(it: &Trial) -> Result<Means> {
    let options = TagOptions::default().peers(it.count).credits(2);
    it.run_with(
        &mut it
            .pd
            .create_tag_endpoint(&options.send_depth(8).eager_limit(64))?,
        |endpoint| Ok(endpoint.create_peer()?),
        |_| Ok(()),
        |endpoint, peer| Ok(endpoint.remove_peer(peer)?),
    )
}

fn dc_target(it: &Trial) -> Result<Means> {
    let (srq, cq) = (
        it.pd.create_srq(&SrqOptions::new(4))?,
        it.device.create_cq(16 * it.count)?,
    );
    it.run(|| {
        it.pd
            .create_dc_target(&DcTargetOptions::default(), &srq, &cq)
    })
}

fn dc_peer(it: &Trial) -> Result<Means> {
    let (srq, options) = (
        it.pd.create_srq(&SrqOptions::new(4))?,
        DcPoolOptions::default(),
    );
    let cq = it.device.create_cq(2 * options.cq_capacity())?;
    let target = it
        .pd
        .create_dc_target(&DcTargetOptions::default(), &srq, &cq)?;
    it.run_with(
        &mut it.pd.create_dc_pool(&options, cq)?,
        |pool| Ok(pool.add_peer(&target.address(), 0)?),
        |_| Ok(()),
        |pool, peer| Ok(pool.remove_peer(peer)?),
    )
}

/// The two ends of a connection count as two handles, and share the time of the handshake.
fn connection_end(it: &Trial) -> Result<Means> {
    let cq = it.device.create_cq(32 * it.count)?;
    let options = cm::Options::on(&it.pd).qp(shallow(QpType::Rc));
    let options = options.send_cq(&cq).receive_cq(&cq);
    let mut listener = cm::Listener::bind_with((it.card.ipv4(), 0), &options)?;
    let mut other_end = None;
    it.run(|| {
        if let Some(server) = other_end.take() {
            return Ok(server);
        }
        let mut client = cm::Route::resolve(listener.local_addr(), &options)?.prepare(&options)?;
        client.start()?;
        let mut server = listener.request()?.prepare(&options)?;
        server.start()?;
        client.establish()?;
        server.establish()?;
        other_end = Some(server);
        anyhow::Ok(client)
    })
}

pub type Kind = (&'static str, fn(&Trial) -> Result<Means>);

#[rustfmt::skip]
pub const KINDS: &[Kind] = &[
    ("pd", |it| it.run(|| it.device.create_pd())),
    ("cq", |it| it.run(|| it.device.create_cq(4))),
    ("qp", |it| it.qps(&shallow(QpType::Rc), |_| Ok(()))),
    ("qp_with_unpolled_completion", qp_with_unpolled_completion),
    ("qp_on_srq", qp_on_srq),
    ("srq", |it| it.run(|| it.pd.create_srq(&SrqOptions::new(4)))),
    ("region", |it| it.run(|| it.pd.create_region(64, Access::empty()))),
    ("registration", |it| it.run(|| it.pd.register(vec![0_u8; 64], Access::empty()).map_err(|no| no.error))),
    ("pool", |it| it.run(|| it.pd.create_pool(1, 64))),
    ("pool_before_buffer", pool_before_buffer),
    ("address_handle", address_handle),
    ("flow", flow),
    ("xrc_domain", |it| it.run(|| it.device.create_xrc_domain())),
    ("xrc_srq", xrc_srq),
    ("xrc_target", xrc_target),
    ("tag_srq", tag_srq),
    ("tag_peer", tag_peer),
    ("dc_target", dc_target),
    ("dc_peer", dc_peer),
    ("connection_end", connection_end),
];

fn growth(&(kind, run): &Kind, passes: u32) -> Result<Growth> {
    let profile = if kind == "flow" {
        Profile::roce()
    } else {
        Profile::infiniband()
    };
    let mut ns = [[None; COUNTS.len()]; STEPS.len()];
    for (column, count) in COUNTS.into_iter().enumerate() {
        for newest_first in (0..passes).flat_map(|_| [false, true]) {
            let (create, drop) = match run(&Trial::new(profile.clone(), count, newest_first)?) {
                Err(error) if error.downcast_ref().and_then(Error::errno) == Some(libc::EMFILE) => {
                    break;
                }
                other => other.with_context(|| format!("{count} of {kind}"))?,
            };
            for (step, mean) in [(0, create), (1 + usize::from(newest_first), drop)] {
                let least: &mut Option<f64> = &mut ns[step][column];
                *least = Some(least.map_or(mean, |it| it.min(mean)));
            }
        }
    }
    Ok(Growth { kind, ns })
}

pub fn rows(kinds: &[Kind], passes: u32) -> Result<Vec<Growth>> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    (kinds
        .iter()
        .map(|kind| growth(kind, passes.min(MOST_PASSES))))
    .collect()
}

/// In bytes: pinned memory, the heap and the handle.
pub struct Footprint {
    pub default_qp: usize,
    pub smallest_qp: usize,
    pub send_slot: usize,
    pub receive_slot: usize,
}

fn heap_in_use() -> usize {
    // SAFETY: it only reads the allocator's counts.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

fn qp_bytes(options: &QpOptions) -> Result<usize> {
    const QPS: usize = 256;
    let (card, domain) = null_card()?;
    let each = options.send_cq_capacity() + options.receive_cq_capacity();
    let cq = domain.device().create_cq(each * QPS as u32)?;
    let pinned_before = card.pinned_bytes();
    let create = |_| domain.create_qp(options, &cq, &cq);
    let qps = (0..QPS).map(create).collect::<Result<Vec<_>, _>>()?;
    let pinned = (card.pinned_bytes() - pinned_before) as usize;
    // The software card shares our heap. Once it is removed, what the drop frees is the driver's.
    card.remove();
    let heap = heap_in_use();
    drop(qps);
    Ok((pinned + heap - heap_in_use()) / QPS)
}

pub fn footprint() -> Result<Footprint> {
    const MORE: u32 = 256;
    let deep = |sends, receives| {
        qp_bytes(
            &QpOptions::default()
                .send_depth(sends)
                .receive_depth(receives),
        )
    };
    let base = deep(MORE, MORE)?;
    let per_slot = |bytes: usize| (bytes - base + MORE as usize / 2) / MORE as usize;
    Ok(Footprint {
        default_qp: qp_bytes(&QpOptions::default())?,
        smallest_qp: deep(1, 1)?,
        send_slot: per_slot(deep(2 * MORE, MORE)?),
        receive_slot: per_slot(deep(MORE, 2 * MORE)?),
    })
}
