//! The tag endpoint.

mod closing;
mod exposure;
mod failure;
mod flow;
mod foreign;
mod libibverbs;
mod matching;
mod model;
mod one_peer;
mod reference;
mod set_up;

use std::thread;
use std::time::{Duration, Instant};

use mlx5_direct::Pool;
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::tagged::{
    ANY, Event, PeerFault, PeerId, ReceiveHandle, TagCompletion, TagEndpoint, TagMode, TagOptions,
    TagStatistics,
};

use crate::harness::{Host, Outcome, PATIENCE, Rig, filled, on_any_card, on_fabric, pattern};

const EAGER_LIMIT: usize = 256;
/// The capacity of a node's buffers, and so a size that the card's list takes.
const BIG: usize = 4096;
/// A size that needs a rendezvous.
const LONG: usize = 3000;
const HUB: usize = 0;

fn options() -> TagOptions {
    TagOptions::default()
        .peers(4)
        .eager_limit(EAGER_LIMIT as u32)
        .keepalive(Some(Duration::ZERO))
}

/// Each peer has its share alone, in which `credits` messages of the eager limit can wait.
fn shares_only(credits: u32) -> TagOptions {
    options().credits(credits).borrowable_memory(0)
}

/// An endpoint, with buffers that allow no remote access.
struct Node {
    endpoint: TagEndpoint,
    pool: Pool,
    peers: Vec<PeerId>,
}

impl Node {
    fn new(host: &Host, options: &TagOptions) -> anyhow::Result<Self> {
        Ok(Self {
            endpoint: host.pd.create_tag_endpoint(options)?,
            pool: host.pd.create_pool(256, BIG)?,
            peers: Vec::new(),
        })
    }

    fn link(&mut self, other: &mut Self) -> Outcome {
        let (near, far) = (self.endpoint.create_peer()?, other.endpoint.create_peer()?);
        self.endpoint.connect(near, &other.endpoint.address(far)?)?;
        other.endpoint.connect(far, &self.endpoint.address(near)?)?;
        self.peers.push(near);
        other.peers.push(far);
        Ok(())
    }

    /// Sends `pattern(id, len)` to the node's `nth` peer.
    #[track_caller]
    fn send_to(&mut self, nth: usize, id: u64, tag: u64, len: usize) {
        let buffer = filled(&mut self.pool, &pattern(id, len));
        (self.endpoint.send(id, self.peers[nth], tag, buffer)).expect("a send");
    }

    #[track_caller]
    fn send(&mut self, id: u64, tag: u64, len: usize) {
        self.send_to(0, id, tag, len);
    }

    #[track_caller]
    fn recv(&mut self, id: u64, tag: u64, mask: u64, capacity: usize) -> ReceiveHandle {
        let buffer = self.pool.take().expect("a free buffer");
        let target = buffer
            .part(..capacity)
            .expect("a buffer that is big enough");
        self.endpoint
            .recv(id, tag, mask, target)
            .expect("a receive")
    }

    fn counts(&self) -> TagStatistics {
        self.endpoint.statistics()
    }

    fn is_offloaded(&self) -> bool {
        self.endpoint.mode() != TagMode::Software
    }
}

/// A hub on one card, whose `n`th peer is node `n + 1` on the other. It derefs to the nodes.
struct Star {
    nodes: Vec<Node>,
    /// Set if the test must do the card's work.
    stepped: Option<Fabric>,
}

impl Star {
    fn new(rig: &Rig, options: &TagOptions, spokes: usize) -> anyhow::Result<Self> {
        let mut nodes = vec![Node::new(&rig.a, options)?];
        for _ in 0..spokes {
            let mut spoke = Node::new(&rig.b, options)?;
            nodes[HUB].link(&mut spoke)?;
            nodes.push(spoke);
        }
        Ok(Self {
            nodes,
            stepped: None,
        })
    }

    fn run_card(&self) {
        let fabric = self.stepped.as_ref().expect("a stepped fabric");
        fabric.run_until_idle();
    }

    /// Lets every node work, and keep its events, until `found` gives something.
    #[track_caller]
    fn until<T>(&mut self, mut found: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Instant::now();
        for round in 1.. {
            if let Some(value) = found(self) {
                return value;
            }
            if round % 64 == 0 {
                // A test that fails the endpoint looks at this itself.
                (self.iter_mut()).for_each(|node| drop(node.endpoint.check_health()));
            }
            match &self.stepped {
                Some(fabric) if round < 10_000 => fabric.run_until_idle(),
                None if start.elapsed() < PATIENCE => thread::sleep(Duration::from_micros(200)),
                _ => break,
            }
            (self.iter_mut()).for_each(|node| _ = node.endpoint.probe(0, ANY));
        }
        let counts: Vec<_> = self.iter().map(Node::counts).collect();
        panic!("nothing happened: {counts:#?}");
    }

    #[track_caller]
    fn until_waiting(&mut self, node: usize, messages: u32) {
        self.until(|star| (star[node].counts().waiting == messages).then_some(()));
    }

    #[track_caller]
    fn next(&mut self, node: usize) -> Event {
        self.until(|star| star[node].endpoint.poll())
    }

    #[track_caller]
    fn received(&mut self, node: usize, id: u64) -> TagCompletion {
        match self.next_completion(node) {
            Event::Received(done) if done.id() == id => done,
            other => panic!("{other:?} instead of receive {id}"),
        }
    }

    #[track_caller]
    fn sent(&mut self, node: usize, id: u64) -> TagCompletion {
        match self.next_completion(node) {
            Event::Sent(done) if done.id() == id => done,
            other => panic!("{other:?} instead of send {id}"),
        }
    }

    #[track_caller]
    fn fault(&mut self, node: usize, peer: PeerId) -> PeerFault {
        match self.next(node) {
            Event::PeerFailed(failed, fault) if failed == peer => fault,
            other => panic!("{other:?} instead of the end of {peer:?}"),
        }
    }

    #[track_caller]
    fn held_back(&mut self, node: usize, peer: PeerId) {
        match self.next(node) {
            Event::PeerHeldBack(held) if held == peer => {}
            other => panic!("{other:?} instead of {peer:?} being held back"),
        }
    }

    /// The next event that is about an operation.
    #[track_caller]
    fn next_completion(&mut self, node: usize) -> Event {
        let is_completion = |event: &Event| !matches!(event, Event::PeerHeldBack(_));
        self.until(|star| star[node].endpoint.poll().filter(is_completion))
    }

    /// The next event is that receive `id` has what `send` sent.
    #[track_caller]
    fn expect(&mut self, node: usize, id: u64, send: u64, len: usize) -> TagCompletion {
        let done = self.received(node, id);
        assert_eq!(done.status(), Ok(()));
        assert!(done.data() == pattern(send, len), "{done:?} is not {send}");
        done
    }

    /// A spoke's messages of both kinds still reach the hub, and its sends complete.
    #[track_caller]
    fn check_link(&mut self, spoke: usize) {
        for len in [8, LONG] {
            self[HUB].recv(900, 900, !0, BIG);
            self[spoke].send(901, 900, len);
            self.expect(HUB, 900, 901, len).into_buffer();
            assert_eq!(self.sent(spoke, 901).status(), Ok(()));
        }
    }
}

impl std::ops::Deref for Star {
    type Target = [Node];

    fn deref(&self) -> &[Node] {
        &self.nodes
    }
}

impl std::ops::DerefMut for Star {
    fn deref_mut(&mut self) -> &mut [Node] {
        &mut self.nodes
    }
}

/// Runs `test` on any card, with the card's list and without.
fn in_each_mode(
    options: TagOptions,
    spokes: usize,
    test: impl Fn(&mut Star, &Rig) -> Outcome,
) -> Outcome {
    on_any_card(|rig| {
        [options.clone(), options.clone().list_size(0)]
            .iter()
            .try_for_each(|options| test(&mut Star::new(rig, options, spokes)?, rig))
    })
}

/// Runs `test` on embedded cards that work only when the test says so.
fn stepped(
    seed: u64,
    profile: Profile,
    options: TagOptions,
    spokes: usize,
    test: impl FnOnce(&mut Star, &Rig) -> Outcome,
) -> Outcome {
    on_fabric(Fabric::stepped(seed), profile, |rig| {
        let mut star = Star::new(rig, &options, spokes)?;
        star.stepped = Some(rig.a.card().fabric().clone());
        test(&mut star, rig)
    })
}
