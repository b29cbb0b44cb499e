//! Our queues, on a software card that only lends its memory.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail};
use mlx5_direct::sim::{self, Fabric, InlineHeaders, Profile};
use mlx5_direct::tagged::{PeerId, TagEndpoint, TagOptions};
use mlx5_direct::{
    CompletionQueue, Device, FrameSource, Pool, PoolOptions, ProtectionDomain, QpOptions, QpType,
    Receiver, Sender, SharedSender, Srq, SrqOptions, TagHandle, TagList, TagSrqOptions,
};

use crate::calls::{self, Loop, Memory};
use crate::card::{Card, Queue, Queues};
use crate::frames;
use crate::meter::Meter;
use crate::workload::{
    Arguments, BATCH, Fixture, Link, MESSAGE, Poster, ROUND, Receives, Shape, TAG_ROUND, TAGS,
};

/// A value in cache lines of its own, as it would be on its own thread's stack.
#[repr(align(128))]
pub struct Apart<T>(T);

impl<T> Deref for Apart<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Apart<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

pub struct Verbs {
    pub senders: Vec<Apart<Sender>>,
    pub shared: Option<SharedSender>,
    pub receivers: Vec<Receiver>,
    pub srq: Option<Srq>,
    pub list: Option<TagList>,
    pub handles: Vec<TagHandle>,
    pub cq: Apart<CompletionQueue>,
    pub pool: Pool,
}

/// A tag endpoint that is its own peer.
pub struct Endpoint {
    pub endpoint: TagEndpoint,
    pub peer: PeerId,
    pub sources: Pool,
    pub targets: Pool,
}

struct Ours<T> {
    state: T,
    arguments: Apart<Arguments>,
    card: Card,
    find: fn(&str) -> Option<Loop<T>>,
    posters: for<'a> fn(&'a mut T, &'a Arguments) -> Result<[Poster<'a>; 2]>,
}

pub fn null_card() -> Result<(sim::Card, ProtectionDomain)> {
    null_card_on(Link::InfiniBand)
}

pub fn null_card_on(link: Link) -> Result<(sim::Card, ProtectionDomain)> {
    let card = Fabric::null().add_card(match link {
        Link::InfiniBand => Profile::infiniband(),
        Link::Ethernet => Profile::roce(),
        Link::EthernetInlineHeader => Profile::roce().inline_headers(InlineHeaders::Layer2),
    });
    let domain = Device::open_sim(&card)?.create_pd()?;
    Ok((card, domain))
}

pub fn fixture<M: Memory + FrameSource>(shape: &Shape) -> Result<Box<dyn Fixture>> {
    let (card, domain) = null_card_on(shape.link)?;
    let mut arguments = Apart(Arguments::new(shape));
    if shape.receives == Receives::Endpoint {
        let state = Endpoint::new(&domain, &mut arguments)?;
        let stride = arguments.len.into();
        return Ok(Box::new(Ours {
            card: Card::new(queues_of(&card), shape, &arguments, stride, true),
            state,
            arguments,
            find: calls::find_tagged,
            posters: |_, _| bail!("a tag endpoint has one thread"),
        }));
    }
    let state = Verbs::new(&domain, shape, &mut arguments)?;
    Ok(Box::new(Ours {
        card: Card::new(queues_of(&card), shape, &arguments, M::STRIDE, true),
        state,
        arguments,
        find: |name| calls::find::<M>(name).or_else(|| frames::find::<M>(name)),
        posters: Verbs::posters,
    }))
}

/// A pool for one round, whose first buffer `arguments` then names.
fn named_pool(domain: &ProtectionDomain, count: u64, arguments: &mut Arguments) -> Result<Pool> {
    // A buffer shows its key only if peers may read it. The card's local and remote keys are equal.
    let options = PoolOptions::new(count as usize, arguments.len as usize).remote_read(true);
    let mut pool = domain.create_pool_with(&options)?;
    let all: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
    let first = (all.iter().filter_map(|buffer| buffer.remote()))
        .min_by_key(|it| it.address())
        .context("a readable pool")?;
    (arguments.address, arguments.local_key) = (first.address(), first.key().get());
    Ok(pool)
}

fn queues_of(card: &sim::Card) -> Queues {
    Queues {
        cq: Queue::of(&card.cqs()[0]),
        srq: card.srqs().first().map(Queue::of),
        qps: card.qps().iter().map(Queue::of).collect(),
    }
}

impl Verbs {
    fn new(domain: &ProtectionDomain, shape: &Shape, arguments: &mut Arguments) -> Result<Self> {
        let tags = TagSrqOptions::new(TAGS).operations(ROUND as u32);
        let is_tagged = shape.receives == Receives::Tagged;
        let capacity = 2 * shape.depth * shape.queue_pairs;
        let capacity = capacity + if is_tagged { tags.cq_capacity() } else { 0 };
        let cq = domain.device().create_cq(capacity)?;
        let (srq, list) = match shape.receives {
            Receives::Shared => (
                Some(domain.create_srq(&SrqOptions::new(shape.depth))?),
                None,
            ),
            Receives::Tagged => {
                let srq = domain.create_tag_srq(&tags, &cq)?;
                (Some(srq.untagged), Some(srq.list))
            }
            _ => (None, None),
        };
        let mut options = (QpOptions::default().send_depth(shape.depth)).receive_depth(shape.depth);
        if shape.link != Link::InfiniBand {
            options.qp_type = QpType::RawPacket;
        }
        options.srq = srq.as_ref().map(Srq::handle);
        let (mut senders, mut receivers) = (Vec::new(), Vec::new());
        for _ in 0..shape.queue_pairs {
            let qp = domain.create_qp(&options, &cq, &cq)?;
            match shape.link {
                Link::InfiniBand => qp.connect(&qp.endpoint()?)?,
                _ => qp.activate()?,
            }
            let (sender, receiver) = qp.split();
            senders.push(Apart(sender));
            receivers.push(receiver);
        }
        Ok(Self {
            shared: (senders.pop_if(|_| shape.shared_sender)).map(|it| it.0.into_shared()),
            senders,
            receivers,
            srq,
            list,
            handles: Vec::with_capacity(TAG_ROUND as usize),
            cq: Apart(cq),
            pool: named_pool(domain, if is_tagged { TAG_ROUND } else { ROUND }, arguments)?,
        })
    }

    fn posters<'a>(&'a mut self, arguments: &'a Arguments) -> Result<[Poster<'a>; 2]> {
        Ok(match (&self.shared, &mut self.senders[..]) {
            (Some(shared), _) => {
                [shared; 2].map(|it| Box::new(|| calls::send_shared(it, arguments)) as Poster)
            }
            (None, [first, second]) => {
                [first, second].map(|it| Box::new(|| calls::send_inline8(it, arguments)) as Poster)
            }
            _ => bail!("two threads need a shared sender or two QPs"),
        })
    }
}

impl Endpoint {
    fn new(domain: &ProtectionDomain, arguments: &mut Arguments) -> Result<Self> {
        let options = TagOptions::default();
        let mut endpoint = domain.create_tag_endpoint(&options)?;
        let peer = endpoint.create_peer()?;
        endpoint.connect(peer, &endpoint.address(peer)?)?;
        // The card matches only for receives that any eager message fits.
        arguments.len = options.eager_limit;
        Ok(Self {
            endpoint,
            peer,
            sources: domain.create_pool(BATCH as usize, MESSAGE as usize)?,
            targets: named_pool(domain, BATCH, arguments)?,
        })
    }
}

impl<T: Send> Fixture for Ours<T> {
    fn run(&mut self, name: &str, meter: Meter) -> Result<u64> {
        let run = (self.find)(name).with_context(|| format!("calls.rs has no {name}"))?;
        Ok(meter.read(&mut || run(&mut self.state, &self.arguments)))
    }

    fn posters(&mut self) -> Result<[Poster<'_>; 2]> {
        (self.posters)(&mut self.state, &self.arguments)
    }

    fn card(&mut self) -> &mut Card {
        &mut self.card
    }

    fn sum(&self) -> u64 {
        self.arguments.sum.load(Ordering::Relaxed)
    }
}
