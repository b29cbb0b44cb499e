//! Tagged messages between two endpoints, with both ends counted.
//!
//! The card is the whole software card, stepped between the measured parts, as it was when UCX was
//! counted. Its work leaves the caches cold, so these rows' times mean little.

use anyhow::{Context, Result, ensure};
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::tagged::{ANY, EXACT, Event, PeerId, TagEndpoint, TagOptions};
use mlx5_direct::{Device, Pool};

use super::Loop;
use super::Set::{Cliff, Other};
use super::program::{FREE, ROOM, RUN, first_word, stamp};
use crate::probe::Probe;

/// The least capacity of a receive, which is enough for the card's list.
const CAPACITY: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Matcher {
    Software,
    Card,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    /// The receives are posted first.
    Expected,
    /// They are posted first, but the messages come in the opposite order.
    Reversed,
    /// They are posted after the messages have arrived.
    Unexpected,
    /// As `Expected`, with `inject`.
    Injected,
}

use Flow::{Expected, Injected, Reversed, Unexpected};
use Matcher::{Card, Software};

#[rustfmt::skip]
pub const ROWS: &[Loop] = &[
    Loop::new("tagged_lean", Other).ours(|probe| exchange(probe, Software, Injected, 8)),
    Loop::new("tagged_8", Other).ours(|probe| exchange(probe, Software, Expected, 8)),
    Loop::new("tagged_1k", Other).ours(|probe| exchange(probe, Software, Expected, 1024)),
    Loop::new("tagged_unexpected_8", Other).ours(|probe| exchange(probe, Software, Unexpected, 8)),
    Loop::new("tagged_64k", Other).ours(|probe| exchange(probe, Software, Expected, 1 << 16)),
    Loop::new("tagged_reversed_8", Other).ours(|probe| exchange(probe, Software, Reversed, 8)),
    Loop::new("tagged_unexpected_1k", Other).ours(|probe| exchange(probe, Software, Unexpected, 1024)),
    Loop::new("tagged_card_8", Other).ours(|probe| exchange(probe, Card, Expected, 8)),
    Loop::new("tagged_card_1k", Other).ours(|probe| exchange(probe, Card, Expected, 1024)),
    Loop::new("tagged_card_unexpected_8", Other).ours(|probe| exchange(probe, Card, Unexpected, 8)),
    Loop::new("tagged_card_64k", Other).ours(|probe| exchange(probe, Card, Expected, 1 << 16)),
    Loop::new("tagged_from_peer_of_4", Cliff).ours(|probe| pick(probe, 4, true, EXACT)),
    Loop::new("tagged_from_peer_of_100k", Cliff).ours(|probe| pick(probe, 100_000, true, EXACT)),
    Loop::new("tagged_masked_of_4", Cliff).ours(|probe| pick(probe, 4, false, !0xff)),
    Loop::new("tagged_masked_of_100k", Cliff).ours(|probe| pick(probe, 100_000, false, !0xff)),
];

struct End {
    endpoint: TagEndpoint,
    peers: Vec<PeerId>,
    pool: Pool,
    /// Of the tags, lengths and first words that it has received, and the ids of its sends.
    sum: u64,
}

impl End {
    fn new(fabric: &Fabric, matcher: Matcher, options: &TagOptions, len: usize) -> Result<Self> {
        let card = fabric.add_card(Profile::infiniband().tag_matching(matcher == Card));
        let domain = Device::open_sim(&card)?.create_pd()?;
        Ok(Self {
            endpoint: domain.create_tag_endpoint(options)?,
            peers: Vec::new(),
            pool: domain.create_pool(RUN as usize, len.max(CAPACITY))?,
            sum: 0,
        })
    }

    fn connect(&mut self, other: &mut Self) -> Result<()> {
        let (near, far) = (self.endpoint.create_peer()?, other.endpoint.create_peer()?);
        self.endpoint.connect(near, &other.endpoint.address(far)?)?;
        other.endpoint.connect(far, &self.endpoint.address(near)?)?;
        self.peers.push(near);
        other.peers.push(far);
        Ok(())
    }

    #[inline(never)]
    fn receive(&mut self, tags: &[u64]) {
        for &tag in tags {
            let target = self.pool.take().expect(FREE);
            self.endpoint.recv(tag, tag, EXACT, target).expect(ROOM);
        }
    }

    #[inline(never)]
    fn send(&mut self, tags: &[u64], len: usize) {
        let peer = self.peers[0];
        for &tag in tags {
            let mut source = self.pool.take().expect(FREE);
            stamp(&mut source, tag);
            source.set_len(len).expect("a buffer that is long enough");
            self.endpoint.send(tag, peer, tag, source).expect(ROOM);
        }
    }

    /// The length is known only at run time.
    #[inline(never)]
    fn inject(&mut self, tags: &[u64], len: usize) {
        let (peer, mut message) = (self.peers[0], [0; TagEndpoint::MAX_INJECT]);
        for &tag in tags {
            stamp(&mut message, tag);
            (self.endpoint.inject(peer, tag, &message[..len])).expect(ROOM);
        }
    }

    #[inline(never)]
    fn poll(&mut self) {
        while let Some(event) = self.endpoint.poll() {
            self.sum += match event {
                Event::Sent(done) if done.status().is_ok() => done.id(),
                Event::Received(done) if done.status().is_ok() => {
                    let (message, data) = (done.envelope().expect("a message"), done.data());
                    message.tag + data.len() as u64 + first_word(data)
                }
                other => panic!("{other:?}"),
            };
        }
    }
}

/// Sixteen messages at a time, each with a tag of its own. Empty polls count too.
fn exchange(probe: &mut Probe, matcher: Matcher, flow: Flow, len: usize) -> Result<()> {
    let fabric = Fabric::stepped(0);
    let end = || End::new(&fabric, matcher, &TagOptions::default(), len);
    let (mut from, mut to) = (end()?, end()?);
    from.connect(&mut to)?;
    let (mut first, mut tag_sum) = (0, 0);
    while probe.next_round(RUN) {
        let tags: Vec<_> = (first..first + RUN).collect();
        let mut sent = tags.clone();
        if flow == Reversed {
            sent.reverse();
        }
        (first, tag_sum) = (first + RUN, tag_sum + tags.iter().sum::<u64>());
        if flow != Unexpected {
            probe.measure(|| to.receive(&tags));
            fabric.run_until_idle();
        }
        match flow {
            Injected => probe.measure(|| from.inject(&sent, len)),
            _ => probe.measure(|| from.send(&sent, len)),
        }
        // The second lap of a rendezvous sends its FIN.
        for _ in 0..if len > CAPACITY { 2 } else { 1 } {
            fabric.run_until_idle();
            probe.measure(|| to.poll());
            fabric.run_until_idle();
            probe.measure(|| from.poll());
        }
        if len > CAPACITY && matcher == Software {
            // The send ends with its unbind, which after the card's FIN the second lap has seen.
            fabric.run_until_idle();
            probe.measure(|| from.poll());
        }
        if flow == Unexpected {
            probe.measure(|| to.receive(&tags));
            probe.measure(|| to.poll());
        }
        ensure!(to.sum == 2 * tag_sum + first * len as u64, "wrong messages");
        ensure!(flow == Injected || from.sum == tag_sum, "wrong sends");
    }
    let by_card = to.endpoint.statistics().card_matches;
    let is_cards = matcher == Card && flow != Unexpected;
    ensure!(by_card == first * u64::from(is_cards), "wrong matcher");
    Ok(())
}

/// The receive and the poll for the newest of `waiting` messages. The others are another peer's, and
/// one of them has the same tag if the receive names its peer.
fn pick(probe: &mut Probe, waiting: u64, names_peer: bool, mask: u64) -> Result<()> {
    let fabric = Fabric::stepped(0);
    let options = TagOptions::default().borrowable_memory(32 << 20);
    let end = || End::new(&fabric, Software, &options, 8);
    let (mut hub, mut crowd, mut wanted) = (end()?, end()?, end()?);
    hub.connect(&mut crowd)?;
    hub.connect(&mut wanted)?;
    let deliver = |from: &mut End, hub: &mut End, tags: &[u64]| {
        from.inject(tags, 8);
        for end in [hub, from] {
            fabric.run_until_idle();
            end.endpoint.probe(0, ANY);
        }
    };
    let others: Vec<_> = (1..waiting).map(|number| number << 8).collect();
    (others.chunks(RUN as usize)).for_each(|tags| deliver(&mut crowd, &mut hub, tags));
    let (peer, mut tag) = (hub.peers[1], if names_peer { 0 } else { waiting << 8 });
    while probe.next_round(RUN) {
        for _ in 0..RUN {
            tag = if names_peer { tag % 0x300 } else { tag } + 0x100;
            deliver(&mut wanted, &mut hub, &[tag]);
            ensure!(u64::from(hub.endpoint.statistics().waiting) == waiting);
            let (mut target, before) = (hub.pool.take(), hub.sum);
            target.as_ref().context(FREE)?;
            probe.measure(|| {
                let (endpoint, target) = (&mut hub.endpoint, target.take().expect(FREE));
                match names_peer {
                    true => endpoint.recv_from(0, peer, tag, mask, target),
                    false => endpoint.recv(0, tag, mask, target),
                }
                .expect(ROOM);
                hub.poll();
            });
            ensure!(hub.sum - before == 2 * tag + 8, "wrong message");
        }
    }
    Ok(())
}
