//! Random traffic through stepped schedules, judged by the [reference](super::reference).
//!
//! `MLX5_TEST_OPERATIONS` sets the length of the run, and `MLX5_TEST_SEED` its first episode. The
//! low nine bits of an episode's seed are its quirks.

use std::collections::HashMap;
use std::env;

use anyhow::{Context, bail, ensure};
use mlx5_direct::sim::{Fabric, Fault, Profile, Quirks};
use mlx5_direct::tagged::{ANY, EXACT, Envelope, Event, ReceiveHandle, TagCompletion, TagError};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::reference::{History, Message, Pattern, Step};
use super::{BIG, EAGER_LIMIT, HUB, LONG, Node, Star, options, stepped};
use crate::harness::{Outcome, filled, pattern};

const SPOKES: usize = 3;
const MASKS: [u64; 6] = [EXACT, EXACT, EXACT, ANY, 1, 6];
/// The sends, receives, cancels and probes of one episode, before it winds down.
const EPISODE: u64 = 150;

/// Messages of this length go by `inject`.
const INJECTED: usize = 40;

/// A send or receive that has not completed.
struct Open {
    address: *const u8,
    /// A receive's place in the history, capacity and handle.
    receive: Option<(usize, usize, ReceiveHandle)>,
}

struct Episode<'a> {
    star: &'a mut Star,
    fabric: Fabric,
    rng: TestRng,
    histories: [History; 1 + SPOKES],
    /// By node and id.
    open: HashMap<(usize, u64), Open>,
    handles: Vec<(usize, usize, ReceiveHandle)>,
    operations: u64,
    /// How often a peer was reported held back.
    holds: u64,
    /// Operations may fail, so only their return is checked.
    faulty: bool,
}

impl Episode<'_> {
    fn below(&mut self, bound: usize) -> usize {
        self.rng.next_u32() as usize % bound
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn pattern(&mut self) -> Pattern {
        let (tag, mask) = (self.below(6) as u64, self.pick(&MASKS));
        Pattern::any_sender(tag, mask)
    }

    /// A pattern for a receive or probe at `to`, which now and then names `from`.
    fn wanted(&mut self, from: usize) -> Pattern {
        let from = (self.below(5) == 0).then_some(from);
        Pattern {
            from,
            ..self.pattern()
        }
    }

    /// The seed of a message's bytes, and the id of its send.
    fn message_id(to: usize, index: usize) -> u64 {
        (1 << 24 | to << 16 | index) as u64
    }

    fn send(&mut self, from: usize, to: usize, tag: u64, len: usize) {
        let (history, node) = (&mut self.histories[to], &mut self.star[from]);
        let id = Self::message_id(to, history.messages.len());
        let peer = node.peers[to.saturating_sub(1)];
        if len == INJECTED {
            if let Err(refusal) = node.endpoint.inject(peer, tag, &pattern(id, len)) {
                return assert!(self.faulty, "{refusal}");
            }
        } else {
            let buffer = filled(&mut node.pool, &pattern(id, len));
            let (address, receive) = (buffer.as_ptr(), None);
            if let Err(refused) = node.endpoint.send(id, peer, tag, buffer) {
                return assert!(self.faulty, "{refused}");
            }
            self.open.insert((from, id), Open { address, receive });
        }
        history.steps.push(Step::Sent(history.messages.len()));
        history.messages.push(Message { from, tag, len });
        history.taken_by.push(None);
        self.operations += 1;
    }

    fn recv(&mut self, at: usize, wanted: Pattern, capacity: usize) {
        let (history, node) = (&mut self.histories[at], &mut self.star[at]);
        let (index, buffer) = (history.receives.len(), filled(&mut node.pool, &[]));
        let address = buffer.as_ptr();
        let target = buffer.part(..capacity).expect("a part");
        let (id, Pattern { tag, mask, from }) = (index as u64, wanted);
        let posted = match from.map(|from| node.peers[from.saturating_sub(1)]) {
            Some(peer) => node.endpoint.recv_from(id, peer, tag, mask, target),
            None => node.endpoint.recv(id, tag, mask, target),
        };
        let handle = match posted {
            Ok(handle) => handle,
            Err(refused) => return assert!(self.faulty, "{refused}"),
        };
        history.steps.push(Step::Posted(index));
        history.receives.push(wanted);
        history.took.push(None);
        let receive = Some((index, capacity, handle));
        self.open
            .insert((at, index as u64), Open { address, receive });
        self.handles.push((at, index, handle));
        self.operations += 1;
    }

    fn cancel(&mut self, (at, index, handle): (usize, usize, ReceiveHandle)) {
        if self.star[at].endpoint.cancel(handle) {
            self.histories[at].steps.push(Step::CancelAsked(index));
        }
        self.operations += 1;
    }

    fn message_of(at: usize, Envelope { peer, tag, len, .. }: Envelope) -> Message {
        let from = if at == HUB { peer.index() + 1 } else { HUB };
        Message { from, tag, len }
    }

    fn probe(&mut self, at: usize, from: usize) {
        let (wanted, node) = (self.wanted(from), &mut self.star[at]);
        let seen = match wanted.from.map(|from| node.peers[from.saturating_sub(1)]) {
            Some(peer) => node.endpoint.probe_from(peer, wanted.tag, wanted.mask),
            None => node.endpoint.probe(wanted.tag, wanted.mask),
        };
        let seen = seen.map(|envelope| Self::message_of(at, envelope));
        self.histories[at].steps.push(Step::Probed(wanted, seen));
        self.operations += 1;
    }

    /// Says whether there was an event.
    fn poll(&mut self, at: usize) -> anyhow::Result<bool> {
        let done = match self.star[at].endpoint.poll() {
            None => return Ok(false),
            Some(Event::Sent(done) | Event::Received(done)) => done,
            Some(Event::PeerHeldBack(_)) => {
                self.holds += 1;
                return Ok(true);
            }
            Some(Event::RoomToSend) => return Ok(true),
            Some(_) if self.faulty => return Ok(true),
            Some(other) => bail!("{other:?}"),
        };
        let open = (self.open.remove(&(at, done.id()))).context("a second completion")?;
        match open.receive {
            Some((index, capacity, _)) => self.record(at, index, capacity, &done)?,
            None => ensure!(self.faulty || done.status().is_ok(), "{done:?}"),
        }
        let stopped = done.status() == Err(TagError::Stopped);
        let address = done.into_buffer().map(|buffer| buffer.as_ptr());
        ensure!(
            address == Some(open.address) || stopped,
            "the buffer did not come back"
        );
        Ok(true)
    }

    fn record(
        &mut self,
        at: usize,
        index: usize,
        capacity: usize,
        done: &TagCompletion,
    ) -> Outcome {
        let history = &mut self.histories[at];
        history.steps.push(Step::Completed(index));
        let Some(got) = done.envelope().map(|it| Self::message_of(at, it)) else {
            ensure!(
                self.faulty || done.status() == Err(TagError::Cancelled),
                "{done:?}"
            );
            return Ok(());
        };
        // A sender's messages of one tag complete in order, so this must be the first that is left.
        let message = (0..history.messages.len())
            .filter(|&it| history.taken_by[it].is_none())
            .find(|&it| {
                (history.messages[it].from, history.messages[it].tag) == (got.from, got.tag)
            })
            .context("a message that nobody sent")?;
        (history.took[index], history.taken_by[message]) = (Some(message), Some(index));
        let needed = history.messages[message].len;
        let right = match done.status() {
            Ok(()) => done.data() == pattern(Self::message_id(at, message), needed),
            Err(TagError::PeerFailed(_) | TagError::Stopped) => {
                ensure!(self.faulty);
                return Ok(());
            }
            Err(error) => needed > capacity && error == TagError::Truncated { needed, capacity },
        };
        ensure!(
            right && got.len == needed,
            "{done:?} is not message {message} of {needed} bytes"
        );
        Ok(())
    }

    fn act(&mut self, pace: usize) -> Outcome {
        let spoke = 1 + self.below(SPOKES);
        let (from, to) = self.pick(&[(spoke, HUB), (spoke, HUB), (spoke, HUB), (HUB, spoke)]);
        match self.below(20) {
            0..4 => {
                let len = self.pick(&[
                    0,
                    8,
                    INJECTED,
                    INJECTED,
                    100,
                    EAGER_LIMIT,
                    EAGER_LIMIT + 1,
                    1500,
                ]);
                let tag = self.pattern().tag;
                self.send(from, to, tag, len);
            }
            4..8 => {
                let capacity = self.pick(&[8, 200, EAGER_LIMIT, 1000, LONG, BIG, BIG, BIG]);
                let wanted = self.wanted(from);
                self.recv(to, wanted, capacity);
            }
            8 if !self.handles.is_empty() => {
                let back = self.below(self.handles.len().min(8));
                self.cancel(self.handles[self.handles.len() - 1 - back]);
            }
            9 if self.below(3) == 0 => self.probe(to, from),
            10 if self.below(20) == 0 => self.settle()?,
            11..15 => {
                let at = self.pick(&[from, to]);
                while self.poll(at)? && self.below(3) != 0 {}
            }
            _ => (0..=self.below(pace)).for_each(|_| _ = self.fabric.step()),
        }
        Ok(())
    }

    fn undelivered(&self, from: usize, to: usize) -> u32 {
        let History {
            messages, taken_by, ..
        } = &self.histories[to];
        let left = messages.iter().zip(taken_by);
        left.filter(|(it, taker)| it.from == from && taker.is_none())
            .count() as u32
    }

    /// Runs until nothing moves. Every message must then be waiting or complete, unless its sender has
    /// used its share and is known to be held back.
    fn settle(&mut self) -> Outcome {
        let mut still = 0;
        while still < 3 {
            still = if self.fabric.step() { 0 } else { still + 1 };
            self.fabric.run_until_idle();
            for at in 0..=SPOKES {
                while self.poll(at)? {
                    still = 0;
                }
            }
        }
        for (to, node) in self.star.iter().enumerate().filter(|_| !self.faulty) {
            let credits = node.endpoint.options().credits;
            let undelivered = (0..=SPOKES).map(|from| self.undelivered(from, to));
            let due: u32 = undelivered.clone().map(|it| it.min(credits)).sum();
            let (all, counts) = (undelivered.sum(), node.counts());
            ensure!(
                counts.waiting == all
                    || (due..all).contains(&counts.waiting)
                        && counts.held_back * self.holds as u32 != 0,
                "node {to} has {counts:?}, with {all} undelivered"
            );
        }
        Ok(())
    }

    fn cancel_all(&mut self) -> Outcome {
        let is_open =
            |&(at, index, _): &(usize, usize, _)| self.open.contains_key(&(at, index as u64));
        let open: Vec<_> = self.handles.iter().copied().filter(is_open).collect();
        open.into_iter().for_each(|receive| self.cancel(receive));
        self.settle()
    }

    fn take_all_messages(&mut self) -> Outcome {
        self.settle()?;
        while let Some(at) = self.star.iter().position(|node| node.counts().waiting != 0) {
            for _ in 0..self.star[at].counts().waiting {
                self.recv(at, Pattern::any_sender(0, ANY), BIG);
            }
            self.settle()?;
        }
        Ok(())
    }

    /// A receive that reached the list late must be the card's to match once software has caught up.
    fn check_that_the_card_resumes(&mut self) -> Outcome {
        self.send(1, HUB, 0, 8);
        self.fabric.run_until_idle();
        self.recv(HUB, Pattern::any_sender(1, EXACT), BIG);
        self.settle()?;
        self.take_all_messages()?;
        let before = self.star[HUB].counts().card_matches;
        self.send(2, HUB, 1, 8);
        self.settle()?;
        let matched = self.star[HUB].counts().card_matches - before;
        ensure!(
            matched == u64::from(self.star[HUB].is_offloaded()),
            "the card no longer matches"
        );
        Ok(())
    }

    fn run_to(&mut self, operations: u64) -> Outcome {
        let pace = self.pick(&[2, 6, 20]);
        while self.operations < operations {
            self.act(pace)?;
        }
        Ok(())
    }

    fn check_returns(&self) -> Outcome {
        ensure!(
            self.open.is_empty(),
            "{:x?} never completed",
            self.open.keys()
        );
        Ok(())
    }
}

/// Runs `script` on the cards and endpoints that `seed` stands for.
fn episode(seed: u64, script: impl FnOnce(&mut Episode) -> Outcome) -> Outcome {
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, [seed.to_le_bytes(); 4].as_flattened());
    let mut pick = |choices: &[u32]| choices[rng.next_u32() as usize % choices.len()];
    let offloaded = seed % 640 < 512;
    let profile = Profile::infiniband()
        .quirks(Quirks::from_bits_truncate((seed % 640) as u32))
        .tag_matching(offloaded)
        .rendezvous_offload(pick(&[0, 1, 1, 1]) == 1);
    let options = options()
        .peers(SPOKES as u32)
        .sends(256)
        .receives(256)
        .offload_threshold(0)
        .list_size(pick(&[1, 3, 7, 31]))
        .credits(pick(&[1, 2, 5, 16]))
        .borrowable_memory(pick(&[0, 0, 1024, 8192]) as usize)
        .send_depth(pick(&[1, 3, 16]));
    let outcome = stepped(seed, profile, options, SPOKES, |star, rig| {
        script(&mut Episode {
            star,
            fabric: rig.a.card().fabric().clone(),
            rng,
            histories: Default::default(),
            open: HashMap::new(),
            handles: Vec::new(),
            operations: 0,
            holds: 0,
            faulty: false,
        })
    });
    outcome.with_context(|| format!("MLX5_TEST_SEED={seed}"))
}

fn setting(name: &str, default: u64) -> anyhow::Result<u64> {
    let parse = |text: String| text.trim().replace(['_', ','], "").parse();
    env::var(name)
        .map_or(Ok(default), parse)
        .with_context(|| format!("{name} is no number"))
}

/// The seeds of a run, whose default is `episodes` long.
fn seeds(episodes: u64) -> anyhow::Result<impl Iterator<Item = u64>> {
    let count = setting("MLX5_TEST_OPERATIONS", episodes * EPISODE)?.div_ceil(EPISODE);
    let count = if crate::harness::named_device().is_some() {
        1
    } else {
        count
    };
    Ok((setting("MLX5_TEST_SEED", 0)?..).take(count as usize))
}

#[test]
fn every_outcome_is_one_that_the_reference_matcher_allows() -> Outcome {
    let (mut operations, mut by_card, mut by_software, mut holds) = (0, 0, 0, 0);
    for seed in seeds(640)? {
        episode(seed, |run| {
            run.run_to(EPISODE)?;
            run.take_all_messages()?;
            run.cancel_all()?;
            run.check_that_the_card_resumes()?;
            run.check_returns()?;
            for Node { endpoint, pool, .. } in run.star.iter() {
                ensure!(pool.available() == pool.count());
                ensure!(endpoint.statistics().sends + endpoint.statistics().held_back == 0);
                by_card += endpoint.statistics().card_matches;
                by_software += endpoint.statistics().software_matches;
            }
            operations += run.operations;
            holds += run.holds;
            run.histories.iter().try_for_each(History::check)
        })?;
    }
    println!("{operations} operations: {by_card} matches by the card, {by_software} in software");
    println!("{holds} peers were held back");
    Ok(())
}

#[test]
fn under_faults_every_operation_completes_once_and_no_data_is_wrong() -> Outcome {
    use Fault::*;
    let not_ready = ReceiverNotReady { times: 9 };
    let faults = [
        LinkDown,
        Silence,
        RetriesExhausted,
        RemoteAccessError,
        LocalProtectionError,
    ];
    let faults = [
        &faults[..],
        &[not_ready, QpFatal(None), CqError(None), Removal],
    ]
    .concat();
    seeds(200)?.try_for_each(|seed| {
        // A stride, so that a short run meets every mode.
        episode(seed * 13, |run| {
            run.faulty = true;
            for stage in 1..=3 {
                run.run_to(run.operations + EPISODE / 4)?;
                let (card, fault) = (run.below(2), run.pick(&faults));
                match run.below(4) {
                    // The card may have nothing left to fail.
                    0 | 1 => drop(run.fabric.cards()[card].inject(fault)),
                    2 => {
                        let peer = run.star[HUB].peers[stage - 1];
                        run.star[HUB].endpoint.disconnect(peer)?;
                    }
                    _ => {}
                }
                if run
                    .star
                    .iter_mut()
                    .all(|node| node.endpoint.check_health().is_err())
                {
                    break;
                }
            }
            run.settle()?;
            for node in run.star.iter_mut() {
                drop(node.endpoint.check_health());
                (node.peers.iter()).try_for_each(|&peer| node.endpoint.remove_peer(peer))?;
            }
            run.cancel_all()?;
            run.check_returns()
        })
        .with_context(|| format!("MLX5_TEST_SEED={seed} for this test"))
    })
}
