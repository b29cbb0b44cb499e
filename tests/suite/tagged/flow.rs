//! Capacities, floods and back-pressure.

use mlx5_direct::sim::Profile;
use mlx5_direct::tagged::{ANY, EXACT, Event, TagEndpoint, TagMode, TagOptions, TagRefusal};

use super::{BIG, EAGER_LIMIT, HUB, LONG, Star, in_each_mode, options, shares_only, stepped};
use crate::harness::{Outcome, PATIENCE, filled, pattern};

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
    in_each_mode(shares_only(4).peers(2), 2, |star, _| {
        (0..FLOOD).for_each(|id| star[1].send(id, 1, EAGER_LIMIT));
        (0..4).for_each(|id| drop(star.sent(1, id)));
        star.held_back(HUB, star[HUB].peers[0]);
        let counts = star[HUB].counts();
        assert_eq!((counts.waiting, counts.held_back), (4, 1));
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

/// Has a spoke inject 8-byte messages with the next tags until its endpoint is full for good.
fn flood(star: &mut Star, spoke: usize, tags: &mut std::ops::RangeFrom<u64>) {
    let peer = star[spoke].peers[0];
    loop {
        let first = tags.start;
        while (star[spoke].endpoint).inject(peer, tags.start, &tags.start.to_le_bytes()) == Ok(()) {
            tags.next();
        }
        let queued = star[spoke].counts().sends;
        for node in [HUB, spoke, HUB, spoke] {
            star.run_card();
            star[node].endpoint.probe(0, ANY);
        }
        if tags.start == first && star[spoke].counts().sends == queued {
            return;
        }
    }
}

#[test]
fn ten_thousand_short_messages_from_one_peer_can_be_received_last_first() -> Outcome {
    for options in [0, 127].map(|size| TagOptions::default().list_size(size)) {
        stepped(0, Profile::infiniband(), options, 2, |star, _| {
            let (mut tags, peer) = (0.., star[HUB].peers[0]);
            flood(star, 1, &mut tags);
            star.held_back(HUB, peer);
            let counts = star[HUB].counts();
            assert!(
                counts.waiting >= 10_000 && counts.held_back == 1,
                "{counts:?}"
            );
            let memory = star[HUB].endpoint.options().waiting_memory();
            assert!(counts.waiting as usize * 256 <= memory);

            // The other peer has its share still.
            (0..32).for_each(|id| star[2].send(id, !0, BIG));
            star.until_waiting(HUB, counts.waiting + 32);

            let waiting = u64::from(counts.waiting);
            for tag in (0..waiting).rev().chain(waiting..tags.start) {
                star[HUB].recv(tag, tag, EXACT, 8);
                assert_eq!(star.received(HUB, tag).data(), tag.to_le_bytes());
            }
            assert_eq!(star[HUB].counts().waiting, 32);
            assert_eq!(star[1].counts().sends, 0);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn what_one_peer_repays_goes_to_another_that_is_held_back() -> Outcome {
    let options = shares_only(2).borrowable_memory(100 * 256).sends(8);
    stepped(0, Profile::infiniband(), options, 2, |star, _| {
        for spoke in [1, 2] {
            flood(star, spoke, &mut (0..));
            star.held_back(HUB, star[HUB].peers[spoke - 1]);
        }
        let counts = star[HUB].counts();
        assert!((104..=108).contains(&counts.waiting) && counts.held_back == 2);
        let greedy = star[HUB].peers[0];
        star[HUB].endpoint.remove_peer(greedy)?;
        star.until(|star| (star[2].counts().sends == 0).then_some(()));
        assert_eq!(star[HUB].counts().held_back, 0);
        Ok(())
    })
}

#[test]
fn a_slow_receiver_hears_once_that_its_peer_is_held_back() -> Outcome {
    let options = shares_only(2).borrowable_memory(40 * 256).sends(8);
    stepped(0, Profile::infiniband(), options, 1, |star, _| {
        let (mut tags, mut notices) = (0.., 0);
        // It takes one message at a time, but once it catches up.
        for burst in [1, 1, 1, 1, 1, 40, 1, 1] {
            flood(star, 1, &mut tags);
            assert_eq!(star[HUB].counts().held_back, 1);
            (0..burst).for_each(|id| _ = star[HUB].recv(id, 0, ANY, 8));
            let events = std::iter::from_fn(|| star[HUB].endpoint.poll());
            notices += (events.filter(|it| matches!(it, Event::PeerHeldBack(_)))).count();
        }
        assert_eq!(notices, 2);
        Ok(())
    })
}

#[test]
fn injected_messages_keep_their_place_among_sends_and_give_no_event() -> Outcome {
    const LONGEST: usize = TagEndpoint::MAX_INJECT;
    in_each_mode(options().credits(4).send_depth(4), 1, |star, _| {
        let peer = star[1].peers[0];
        let too_long = star[1].endpoint.inject(peer, 0, &[0; LONGEST + 1]);
        let (len, limit) = (LONGEST + 1, LONGEST as u32);
        assert_eq!(too_long, Err(TagRefusal::TooLongToInject { len, limit }));
        for id in 0..=LONGEST as u64 {
            match id % 10 {
                9 => star[1].send(id, 1, id as usize),
                _ => (star[1].endpoint).inject(peer, 1, &pattern(id, id as usize))?,
            }
        }
        for id in 0..=LONGEST as u64 {
            star[HUB].recv(id, 1, EXACT, BIG);
            drop(star.expect(HUB, id, id, id as usize));
        }
        (0..7).for_each(|tens| drop(star.sent(1, 10 * tens + 9)));
        assert!(star[1].endpoint.poll().is_none());
        assert_eq!(star[1].counts().sends, 0);
        Ok(())
    })
}

#[test]
fn a_waiting_message_of_any_length_is_kept_whole() -> Outcome {
    in_each_mode(options().eager_limit(BIG as u32), 1, |star, _| {
        let lengths = [0, 32, 33, 255, 256, 257, 512, 1000, BIG - 1, BIG];
        (lengths.iter()).for_each(|&len| star[1].send(len as u64, len as u64, len));
        star.until_waiting(HUB, lengths.len() as u32);
        for len in lengths.into_iter().rev() {
            star[HUB].recv(1, len as u64, EXACT, len);
            drop(star.expect(HUB, 1, len as u64, len));
        }
        Ok(())
    })
}

#[test]
fn one_free_credit_keeps_a_peer_going() -> Outcome {
    in_each_mode(shares_only(8).send_depth(1), 1, |star, _| {
        for id in 0..7 {
            star[1].send(id, 1, EAGER_LIMIT);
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

/// Fills the spoke's endpoint with injections that have no credit, up to a refusal.
fn inject_until_full(star: &mut Star) {
    let peer = star[1].peers[0];
    let mut attempts = (0..100).map(|_| star[1].endpoint.inject(peer, 1, b"tick"));
    assert_eq!(
        attempts.find_map(Result::err),
        Some(TagRefusal::Full { limit: 3 })
    );
}

#[test]
fn a_wait_after_a_refused_injection_or_send_ends_when_there_is_room() -> Outcome {
    in_each_mode(options().credits(2).sends(3), 1, |star, _| {
        let peer = star[1].peers[0];
        inject_until_full(star);
        star.until(|star| (star[1].counts().sends == 0).then_some(()));
        let event = star[1].endpoint.wait_timeout(PATIENCE)?;
        assert!(matches!(event, Event::RoomToSend), "{event:?}");

        // Injections that were never refused give no event, until a send is refused behind them.
        for is_refused in [false, true] {
            while star[1].counts().sends != 3 {
                star[1].endpoint.inject(peer, 1, b"tick")?;
            }
            if is_refused {
                let source = filled(&mut star[1].pool, b"tock");
                let refused = star[1].endpoint.send(1, peer, 1, source).unwrap_err();
                assert_eq!(refused.reason, TagRefusal::Full { limit: 3 });
            }
            star.until(|star| (star[1].counts().sends == 0).then_some(()));
            let events: Vec<_> = std::iter::from_fn(|| star[1].endpoint.poll()).collect();
            match is_refused {
                true => assert!(matches!(events[..], [Event::RoomToSend]), "{events:?}"),
                false => assert!(events.is_empty(), "{events:?}"),
            }
        }
        Ok(())
    })
}

#[test]
fn a_wait_after_a_refused_injection_ends_when_the_peer_that_took_the_room_is_removed() -> Outcome {
    in_each_mode(options().credits(2).sends(3), 1, |star, _| {
        let peer = star[1].peers[0];
        inject_until_full(star);
        star[1].endpoint.remove_peer(peer)?;
        let event = star[1].endpoint.wait_timeout(PATIENCE)?;
        assert!(matches!(event, Event::RoomToSend), "{event:?}");
        Ok(())
    })
}
