//! Capacities, floods and back-pressure.

use mlx5_direct::sim::Profile;
use mlx5_direct::tagged::{ANY, EXACT, TagMode, TagRefusal};

use super::{BIG, EAGER_LIMIT, HUB, LONG, Star, in_each_mode, options, stepped};
use crate::harness::{Outcome, filled};

#[test]
fn a_full_endpoint_refuses_and_hands_the_buffer_back() -> Outcome {
    in_each_mode(options().sends(2).receives(3), 1, |star, _| {
        (0..2).for_each(|id| star[1].send(id, 1, 8));
        let (buffer, peer) = (filled(&mut star[1].pool, b"kept"), star[1].peers[0]);
        let refused = star[1].endpoint.send(2, peer, 1, buffer).unwrap_err();
        assert_eq!(refused.reason, TagRefusal::Full { limit: 2 });
        (0..3).for_each(|id| _ = star[1].recv(id + 5, 1, EXACT, BIG));
        let refused = star[1]
            .endpoint
            .recv(3, 1, EXACT, refused.buffer)
            .unwrap_err();
        assert_eq!(refused.reason, TagRefusal::Full { limit: 3 });
        assert_eq!(*refused.buffer, *b"kept");
        drop(star.sent(1, 0));
        Ok(star[1].endpoint.send(2, peer, 1, refused.buffer)?)
    })
}

#[test]
fn a_flood_waits_at_its_sender_while_other_messages_and_fins_get_through() -> Outcome {
    const FLOOD: u64 = 200;
    in_each_mode(options().peers(2).credits(4), 2, |star, _| {
        (0..FLOOD).for_each(|id| star[1].send(id, 1, EAGER_LIMIT));
        (0..4).for_each(|id| drop(star.sent(1, id)));
        star.until_waiting(HUB, 4);
        star.check_link(2);
        // The flooder's own FINs pass its queued sends, from the card and from software.
        for waits in [false, true] {
            star[HUB].send(700, 2, LONG);
            if waits {
                star.until_waiting(1, 1);
            }
            star[1].recv(701, 2, EXACT, BIG);
            drop(star.expect(1, 701, 700, LONG));
            assert_eq!(star.sent(HUB, 700).status(), Ok(()));
        }
        for id in 0..FLOOD {
            assert!(star[HUB].counts().waiting <= 4);
            star[HUB].recv(id, 1, EXACT, BIG);
            drop(star.expect(HUB, id, id, EAGER_LIMIT));
        }
        (4..FLOOD).for_each(|id| assert_eq!(star.sent(1, id).status(), Ok(())));
        Ok(())
    })
}

#[test]
fn one_free_credit_keeps_a_peer_going() -> Outcome {
    in_each_mode(options().credits(8).send_depth(1), 1, |star, _| {
        for id in 0..7 {
            star[1].send(id, 1, 8);
            drop(star.sent(1, id));
        }
        (0..10).for_each(|_| star.check_link(1));
        assert_eq!(star[HUB].counts().waiting, 7);
        Ok(())
    })
}

#[test]
fn the_buffers_for_unexpected_messages_take_the_stated_memory() -> Outcome {
    stepped(0, Profile::infiniband(), options(), 0, |_, rig| {
        let pinned_by = |options| {
            let before = rig.a.card().pinned_bytes();
            let _endpoint = rig.a.pd.create_tag_endpoint(options)?;
            anyhow::Ok((rig.a.card().pinned_bytes() - before) as usize)
        };
        let [small, large] = [1008, 4080].map(|limit| options().credits(16).eager_limit(limit));
        assert_eq!(large.unexpected_memory(), (4 * 16 + 64) * 4096);
        assert_eq!(
            pinned_by(&large)? - pinned_by(&small)?,
            large.unexpected_memory() - small.unexpected_memory()
        );
        Ok(())
    })
}

/// Has the spoke send an empty message for each tag, as fast as the hub's `each` takes them.
fn stream(star: &mut Star, tags: impl IntoIterator<Item = u64>, mut each: impl FnMut(&mut Star)) {
    let (peer, mut tags) = (star[1].peers[0], tags.into_iter().peekable());
    while tags.peek().is_some() || star[1].counts().sends != 0 {
        for tag in tags.by_ref().take(100) {
            let empty = filled(&mut star[1].pool, &[]);
            star[1]
                .endpoint
                .send(tag, peer, tag, empty)
                .expect("a send");
        }
        star.until(|star| {
            while let Some(event) = star[1].endpoint.poll() {
                drop(event.into_result().expect("a success"));
            }
            each(star);
            (star[1].counts().sends == 0).then_some(())
        });
        star.run_card();
        each(star);
    }
}

#[test]
fn a_hundred_thousand_receives_pass_through_a_list_of_127() -> Outcome {
    const COUNT: u64 = 100_000;
    let options = options().receives(COUNT as u32).credits(256);
    stepped(0, Profile::infiniband(), options, 1, |star, rig| {
        let hub = &mut star[HUB];
        assert!(matches!(
            hub.endpoint.mode(),
            TagMode::Offloaded { list_size: 127, .. }
        ));
        let scratch = rig.a.pd.create_region(BIG, Default::default())?;
        for tag in 0..COUNT {
            hub.endpoint
                .recv(tag, tag, EXACT, scratch.clone().part(..)?)?;
        }
        assert_eq!(hub.counts().offloaded, 127);
        star.run_card();
        // The newest half, which only software holds, and then the rest as it moves to the card.
        let order = || (COUNT / 2..COUNT).rev().chain(0..COUNT / 2);
        let mut expected = order();
        stream(star, order(), |star| {
            while let Some(event) = star[HUB].endpoint.poll() {
                let done = event.into_result().expect("a success");
                assert_eq!(Some(done.id()), expected.next());
                assert_eq!(done.envelope().map(|it| it.tag), Some(done.id()));
            }
            star.run_card();
        });
        let counts = star[HUB].counts();
        assert_eq!((expected.next(), counts.receives), (None, 0));
        assert!(counts.card_matches > COUNT / 4, "{counts:?}");
        Ok(())
    })
}

#[test]
fn the_card_still_matches_past_16_384_and_65_536_unexpected_messages() -> Outcome {
    stepped(
        0,
        Profile::infiniband(),
        options().credits(256),
        1,
        |star, _| {
            // The second run is a whole lap of the card's count with nothing on the list.
            for (matches, unexpected) in (1..).zip([16_385, 65_536]) {
                let mut seen = 0;
                stream(star, 0..unexpected, |star| {
                    while star[HUB].endpoint.probe(0, ANY).is_some() {
                        star[HUB].recv(seen, seen, EXACT, 0);
                        drop(star.expect(HUB, seen, 0, 0));
                        seen += 1;
                    }
                });
                assert_eq!(seen, unexpected);
                star[HUB].recv(1, 7, EXACT, BIG);
                star.run_card();
                star[1].send(2, 7, 8);
                drop((star.expect(HUB, 1, 2, 8), star.sent(1, 2)));
                assert_eq!(star[HUB].counts().card_matches, matches);
            }
            Ok(())
        },
    )
}
