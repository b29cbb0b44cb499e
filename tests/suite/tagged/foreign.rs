//! Peers that are a bare queue pair: they know no credits, and may send anything.

use mlx5_direct::sim::{Profile, Quirks};
use mlx5_direct::tagged::{ANY, EXACT, PeerFault, PeerId, PeerTerms, TagError};
use mlx5_direct::{
    BadTagHeader, Cause, PoolOptions, QpOptions, RendezvousHeader, TagHeader, TagOpcode,
};

use super::{BIG, EAGER_LIMIT, HUB, LONG, Star, in_each_mode, options, shares_only, stepped};
use crate::harness::{ALL_ACCESS, End, Outcome, Rig, connect, filled, pattern};

pub const FOREIGN: PeerTerms = PeerTerms::foreign(EAGER_LIMIT as u32);

pub struct Stranger {
    pub end: End,
    pub peer: PeerId,
}

impl Stranger {
    pub fn new(star: &mut Star, rig: &Rig, terms: PeerTerms) -> anyhow::Result<Self> {
        let end = (rig.b).end(&QpOptions::default().send_depth(256).access(ALL_ACCESS))?;
        let hub = &mut star[HUB].endpoint;
        let peer = hub.create_peer()?;
        connect(&end.qp, hub.queue_pairs(peer)?.0)?;
        hub.start(peer, terms)?;
        Ok(Self { end, peer })
    }

    pub fn send(&mut self, bytes: &[u8]) -> Outcome {
        let buffer = filled(&mut self.end.pool, bytes);
        Ok(self.end.qp.sender().send(0, buffer)?)
    }

    fn flood(&mut self, count: u64) -> Outcome {
        let sender = self.end.qp.sender();
        Ok((0..count).try_for_each(|id| sender.send_inline(0, &eager(1, id, 8)))?)
    }

    /// The next message to the stranger.
    pub fn message(&mut self, star: &mut Star) -> Vec<u8> {
        self.end.post_receive(1);
        let done = star.until(|_| self.end.cq.poll().filter(|done| done.id() == 1));
        done.data().to_vec()
    }
}

fn message(opcode: TagOpcode, context: u32, tag: u64, rest: &[u8]) -> Vec<u8> {
    [
        &TagHeader {
            opcode,
            context,
            tag,
        }
        .to_bytes(),
        rest,
    ]
    .concat()
}

fn eager(tag: u64, id: u64, len: usize) -> Vec<u8> {
    message(TagOpcode::Eager, 0, tag, &pattern(id, len))
}

#[test]
fn both_kinds_of_message_pass_both_ways_on_the_standard_headers() -> Outcome {
    in_each_mode(options(), 0, |star, rig| {
        let mut stranger = Stranger::new(star, rig, FOREIGN)?;
        star[HUB].peers.push(stranger.peer);
        star[HUB].send(1, 0x0102_0304_0506_0708, 5);
        let header = [3, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8];
        assert_eq!(
            stranger.message(star),
            [&header[..], &pattern(1, 5)].concat()
        );
        drop(star.sent(HUB, 1));

        // A FIN comes with or without the rendezvous header.
        for fin_len in [16, 32] {
            star[HUB].send(2, 6, LONG);
            let mut request = stranger.message(star);
            assert_eq!((request.len(), request[0]), (32, 1));
            let mut target = stranger.end.buffer();
            target.set_len(LONG)?;
            let source = RendezvousHeader::parse(&request[16..])?.0.remote();
            stranger.end.qp.sender().read(3, target, source)?;
            let read = star.until(|_| stranger.end.cq.poll().filter(|done| done.id() == 3));
            assert_eq!(read.into_buffer().as_deref(), Some(&pattern(2, LONG)[..]));
            request[0] = 2;
            stranger.send(&request[..fin_len])?;
            assert_eq!(star.sent(HUB, 2).status(), Ok(()));
        }

        let mut readable =
            (rig.b.pd).create_pool_with(&PoolOptions::new(1, BIG).remote_read(true))?;
        let source = filled(&mut readable, &pattern(4, LONG));
        let remote = source.remote().expect("a readable buffer");
        let (address, key, len) = (remote.address(), remote.key(), LONG as u32);
        let source = RendezvousHeader { address, key, len }.to_bytes();
        (5..7).for_each(|id| _ = star[HUB].recv(id, 0, ANY, BIG));
        stranger.send(&message(
            TagOpcode::Rendezvous,
            77,
            8,
            &[&source[..], b"metadata"].concat(),
        ))?;
        stranger.send(&eager(9, 3, EAGER_LIMIT))?;
        assert_eq!(
            stranger.message(star),
            message(TagOpcode::Finished, 77, 8, &source)
        );
        drop((
            star.expect(HUB, 5, 4, LONG),
            star.expect(HUB, 6, 3, EAGER_LIMIT),
        ));
        Ok(())
    })
}

#[test]
fn a_lone_foreign_peers_flood_is_slowed_and_loses_nothing() -> Outcome {
    let limited = shares_only(4).peers(1).borrowable_memory(150 * 256);
    let most = limited.waiting_memory() as u32 / 256;
    in_each_mode(limited, 0, |star, rig| {
        let mut stranger = Stranger::new(star, rig, FOREIGN)?;
        stranger.flood(250)?;
        star.held_back(HUB, stranger.peer);
        for id in 0..250 {
            assert!(star[HUB].counts().waiting <= most);
            star[HUB].recv(id, 1, EXACT, BIG);
            drop(star.expect(HUB, id, id, 8));
        }
        assert_eq!(star[HUB].counts().held_back, 0);
        Ok(())
    })
}

#[test]
fn a_foreign_flood_among_other_peers_fails_its_sender_alone() -> Outcome {
    in_each_mode(
        shares_only(4).borrowable_memory(10 * 256),
        1,
        |star, rig| {
            let mut stranger = Stranger::new(star, rig, FOREIGN)?;
            stranger.flood(250)?;
            assert_eq!(star.fault(HUB, stranger.peer), PeerFault::Flooded);
            // Its share of eight blocks, and the ten that it could borrow.
            assert_eq!(star[HUB].counts().waiting, 18);
            (0..4).for_each(|id| star[1].send(id, 2, EAGER_LIMIT));
            star.until_waiting(HUB, 22);
            for id in 0..18 {
                star[HUB].recv(id, 1, EXACT, BIG);
                drop(star.expect(HUB, id, id, 8));
            }
            Ok(())
        },
    )
}

/// The stranger does what 0.1.0 does: it spends one credit on each message, and takes no more back
/// than it has spent.
#[test]
fn a_peer_that_only_counts_credits_gets_the_same_room() -> Outcome {
    in_each_mode(options().credits(4), 0, |star, rig| {
        let terms = PeerTerms::from_bytes(b"m5t\x01\0\0\x01\0\0\0\0\x04")?;
        let (mut stranger, mut credits) = (Stranger::new(star, rig, terms)?, 4);
        for id in 0..100 {
            if credits == 0 {
                let (header, _) = TagHeader::parse(&stranger.message(star)).map(|it| (it.0, ()))?;
                assert_eq!(header.tag.to_be_bytes(), *b"m5credit");
                credits = header.context;
                assert!((1..=4).contains(&credits));
            }
            stranger.send(&eager(1, id, 8))?;
            credits -= 1;
        }
        star.until_waiting(HUB, 100);
        Ok(())
    })
}

#[test]
fn a_bad_message_fails_its_sender_alone() -> Outcome {
    let short = |len| PeerFault::Malformed(BadTagHeader::Short(len));
    let credits = u64::from_be_bytes(*b"m5credit");
    let cases = [
        (vec![], short(0)),
        (vec![3; 15], short(15)),
        (vec![9; 40], PeerFault::Malformed(BadTagHeader::Opcode(9))),
        (message(TagOpcode::Rendezvous, 0, 1, &[0; 15]), short(15)),
        (
            message(TagOpcode::NoTag, 0, 1, b"text"),
            PeerFault::Untagged,
        ),
        (
            message(TagOpcode::NoTag, 1, credits, &[]),
            PeerFault::Credits,
        ),
        (message(TagOpcode::Finished, 0, 1, &[]), PeerFault::StrayFin),
        (
            message(TagOpcode::Finished, !0, 1, &[]),
            PeerFault::StrayFin,
        ),
        (
            eager(1, 0, EAGER_LIMIT + 1),
            PeerFault::EagerTooLong {
                limit: EAGER_LIMIT as u32,
            },
        ),
    ];
    in_each_mode(options(), 1, |star, rig| {
        for (bytes, fault) in &cases {
            let mut stranger = Stranger::new(star, rig, FOREIGN)?;
            stranger.send(bytes)?;
            assert_eq!(star.fault(HUB, stranger.peer), *fault);
            star[HUB].endpoint.remove_peer(stranger.peer)?;
            star.check_link(1);
        }
        Ok(())
    })
}

#[test]
fn a_fin_cannot_end_a_rendezvous_with_another_peer() -> Outcome {
    in_each_mode(options(), 0, |star, rig| {
        let [mut owner, mut thief] = [
            Stranger::new(star, rig, FOREIGN)?,
            Stranger::new(star, rig, FOREIGN)?,
        ];
        star[HUB].peers.push(owner.peer);
        star[HUB].send(1, 1, LONG);
        let mut fin = owner.message(star);
        fin[0] = TagOpcode::Finished as u8;
        thief.send(&fin)?;
        assert_eq!(star.fault(HUB, thief.peer), PeerFault::StrayFin);
        owner.send(&fin)?;
        assert_eq!(star.sent(HUB, 1).status(), Ok(()));
        Ok(())
    })
}

#[test]
fn a_peer_that_overdraws_its_credits_fails_alone() -> Outcome {
    in_each_mode(shares_only(4), 1, |star, rig| {
        let terms = star[HUB].endpoint.terms();
        let mut stranger = Stranger::new(star, rig, terms)?;
        (0..40).try_for_each(|id| stranger.send(&eager(1, id, EAGER_LIMIT)))?;
        star.held_back(HUB, stranger.peer);
        assert_eq!(star.fault(HUB, stranger.peer), PeerFault::Credits);
        star.check_link(1);
        assert_eq!(star[HUB].counts().waiting, 4);
        Ok(())
    })
}

#[test]
fn a_foreign_peer_that_overflows_a_listed_receive_fails_alone() -> Outcome {
    let survivable = Quirks::SURVIVABLE_EAGER_OVERFLOW;
    for (quirks, needed) in [Quirks::empty(), survivable, !survivable, Quirks::all()]
        .into_iter()
        .flat_map(|quirks| [(quirks, 1025), (quirks, BIG - 16)])
    {
        stepped(
            0,
            Profile::infiniband().quirks(quirks),
            options(),
            1,
            |star, rig| {
                let (mut stranger, capacity) = (Stranger::new(star, rig, FOREIGN)?, 1024);
                star[HUB].recv(1, 1, EXACT, capacity);
                star.run_card();
                stranger.send(&eager(1, 0, needed))?;
                let done = star.received(HUB, 1);
                match (done.status(), star.fault(HUB, stranger.peer)) {
                    (Err(error), PeerFault::EagerTooLong { .. }) if quirks.contains(survivable) => {
                        assert_eq!(error, TagError::Truncated { needed, capacity });
                    }
                    (Err(error), fault @ PeerFault::Card(failure))
                        if !quirks.contains(survivable) =>
                    {
                        assert_eq!(error, TagError::PeerFailed(fault));
                        assert_eq!(failure.cause, Cause::MatchCancelled);
                    }
                    other => panic!("{other:?} with {quirks:?}"),
                }
                assert_eq!(done.envelope().map(|it| it.peer), Some(stranger.peer));
                assert!(done.into_buffer().is_some());
                star.check_link(1);
                Ok(())
            },
        )?;
    }
    Ok(())
}

/// Whatever a peer sends, each receive completes once and the other peers go on.
#[test]
fn garbage_harms_only_its_sender() -> Outcome {
    stepped(0, Profile::infiniband(), options(), 1, |star, rig| {
        for seed in 0..200 {
            let mut stranger = Stranger::new(star, rig, FOREIGN)?;
            let mut bytes = pattern(seed, seed as usize % 50 + 1);
            bytes[0] = (seed / 50) as u8;
            // Some of the rendezvous have a length that fits, and so are read.
            bytes
                .iter_mut()
                .skip(28)
                .take(seed as usize % 4)
                .for_each(|byte| *byte = 0);
            let handle = star[HUB].recv(1, 0, ANY, [BIG, 300, BIG][seed as usize % 3]);
            star.run_card();
            stranger.send(&bytes)?;
            for _ in 0..3 {
                star.run_card();
                star[HUB].endpoint.probe(0, ANY);
            }
            star[HUB].endpoint.remove_peer(stranger.peer)?;
            star[HUB].endpoint.cancel(handle);
            assert!(star.received(HUB, 1).into_buffer().is_some(), "seed {seed}");
            star.check_link(1);
        }
        Ok(())
    })
}
