//! Which receive a message takes, and what its completion says.

use mlx5_direct::sim::{Profile, Quirks};
use mlx5_direct::tagged::{ANY, EXACT, TagError, TagOptions};
use mlx5_direct::{Access, Held};

use super::{BIG, EAGER_LIMIT, HUB, LONG, in_each_mode, options, stepped};
use crate::harness::{Outcome, filled, pattern};

#[test]
fn a_completion_gives_the_buffer_length_sender_and_actual_tag() -> Outcome {
    in_each_mode(options(), 2, |star, _| {
        let sizes = [0, 1, 76, 77, EAGER_LIMIT, EAGER_LIMIT + 1, BIG];
        for (len, expected) in sizes
            .into_iter()
            .flat_map(|len| [(len, true), (len, false)])
        {
            let (spoke, tag) = (1 + len % 2, 0xabcd_0000_0000_0000 | len as u64);
            if !expected {
                star[spoke].send(2, tag, len);
                star.until_waiting(HUB, 1);
            }
            let hub = &mut star[HUB];
            let buffer = hub.pool.take().expect("a buffer");
            let address = buffer.as_ptr();
            hub.endpoint
                .recv(1, 0xabcd << 48 | 7, 0xffff << 48, buffer)?;
            if expected {
                star[spoke].send(2, tag, len);
            }
            let done = star.expect(HUB, 1, 2, len);
            let envelope = done.envelope().expect("a message");
            let sender = star[HUB].peers[spoke - 1];
            assert_eq!(
                (envelope.peer, envelope.tag, envelope.len),
                (sender, tag, len)
            );
            let buffer = done.into_buffer().expect("the buffer");
            assert_eq!((buffer.as_ptr(), buffer.len()), (address, len));
            let sent = star.sent(spoke, 2);
            assert_eq!(sent.status(), Ok(()));
            assert_eq!(sent.into_buffer().as_deref(), Some(&pattern(2, len)[..]));
        }
        Ok(())
    })
}

#[test]
fn a_message_takes_the_earliest_receive_whether_listed_or_not() -> Outcome {
    in_each_mode(options(), 1, |star, _| {
        star[HUB].recv(1, 5, EXACT, BIG);
        star[HUB].recv(2, 0, ANY, 8);
        star[HUB].recv(3, 5, EXACT, BIG);
        star[HUB].recv(4, 4, 0xe, BIG);
        for id in 1..=4 {
            star[1].send(id, 5, 8);
        }
        (1..=4).for_each(|id| drop(star.expect(HUB, id, id, 8)));
        Ok(())
    })
}

#[test]
fn a_receive_takes_the_earliest_waiting_message_which_probe_shows() -> Outcome {
    in_each_mode(options(), 1, |star, _| {
        assert_eq!(star[HUB].endpoint.probe(0, ANY), None);
        let messages = [(1, 8), (2, LONG), (3, 9), (2, 10)];
        for (id, (tag, len)) in (0..).zip(messages) {
            star[1].send(id, tag, len);
        }
        star.until_waiting(HUB, 4);
        assert_eq!(star[HUB].endpoint.probe(4, EXACT), None);
        for (tag, mask, id) in [(2, EXACT, 1), (2, 2, 2), (0, ANY, 0), (0, ANY, 3)] {
            let seen = star[HUB].endpoint.probe(tag, mask);
            star[HUB].recv(7, tag, mask, BIG);
            let done = star.expect(HUB, 7, id, messages[id as usize].1);
            assert_eq!(done.envelope(), seen);
        }
        Ok(())
    })
}

#[test]
fn a_short_message_does_not_complete_before_an_earlier_long_one() -> Outcome {
    in_each_mode(options(), 1, |star, _| {
        let len = |id| if id % 2 == 0 { LONG } else { 8 };
        (0..20).for_each(|id| _ = star[HUB].recv(id, 0, ANY, BIG));
        (0..20).for_each(|id| star[1].send(id, id, len(id)));
        (0..20).for_each(|id| drop(star.expect(HUB, id, id, len(id))));
        Ok(())
    })
}

#[test]
fn a_message_that_is_too_long_fails_its_receive_alone() -> Outcome {
    in_each_mode(options(), 1, |star, _| {
        for (needed, capacity) in [(9, 8), (1, 0), (LONG, 8), (LONG, LONG - 1)] {
            star[HUB].recv(1, 1, EXACT, capacity);
            star[1].send(2, 1, needed);
            let done = star.received(HUB, 1);
            assert_eq!(done.status(), Err(TagError::Truncated { needed, capacity }));
            assert_eq!(done.envelope().map(|it| it.len), Some(needed));
            assert_eq!(done.into_buffer().map(|it| it.len()), Some(0));
            assert_eq!(star.sent(1, 2).status(), Ok(()));
            star.check_link(1);
        }
        Ok(())
    })
}

#[test]
fn a_cancelled_receive_gives_its_buffer_back_and_takes_nothing() -> Outcome {
    in_each_mode(options(), 1, |star, _| {
        for capacity in [8, BIG] {
            let handle = star[HUB].recv(1, 3, EXACT, capacity);
            assert!(!star[1].endpoint.cancel(handle));
            assert!(star[HUB].endpoint.cancel(handle));
            assert!(!star[HUB].endpoint.cancel(handle));
            let done = star.received(HUB, 1);
            assert_eq!(
                (done.status(), done.envelope()),
                (Err(TagError::Cancelled), None)
            );
            assert!(done.into_buffer().is_some());
            star[HUB].recv(2, 3, EXACT, capacity);
            assert!(!star[HUB].endpoint.cancel(handle));
            star[1].send(5, 3, 8);
            drop(star.expect(HUB, 2, 5, 8));
        }
        Ok(())
    })
}

#[test]
fn exactly_one_of_a_cancel_and_a_match_wins() -> Outcome {
    let mut wins = [0; 2];
    for seed in 0..32 {
        let quirks = [Quirks::empty(), Quirks::all()][seed as usize % 2];
        let len = [8, LONG][seed as usize / 2 % 2];
        stepped(
            seed,
            Profile::infiniband().quirks(quirks),
            options(),
            1,
            |star, _| {
                let handle = star[HUB].recv(1, 3, EXACT, BIG);
                star.run_card();
                star[1].send(2, 3, len);
                assert!(star[HUB].endpoint.cancel(handle));
                assert!(
                    star[HUB].endpoint.poll().is_none(),
                    "the card has the buffer"
                );
                let done = star.received(HUB, 1);
                wins[usize::from(done.status().is_ok())] += 1;
                if done.status() == Err(TagError::Cancelled) {
                    star.until_waiting(HUB, 1);
                } else {
                    assert_eq!(done.data(), pattern(2, len));
                    assert_eq!(star[HUB].endpoint.probe(0, ANY), None);
                }
                assert!(done.into_buffer().is_some());
                assert_eq!(star[HUB].counts().receives, 0);
                Ok(())
            },
        )?;
    }
    assert!(
        crate::harness::named_device().is_some() || !wins.contains(&0),
        "{wins:?}"
    );
    Ok(())
}

#[test]
fn only_large_receives_that_pass_no_older_overlapping_one_are_offloaded() -> Outcome {
    for (threshold, smallest) in [(1000, 1000), (0, EAGER_LIMIT)] {
        let options = options().offload_threshold(threshold);
        stepped(0, Profile::infiniband(), options, 0, |star, _| {
            let hub = &mut star[HUB];
            let small = hub.recv(1, 0x10, 0xf0, smallest - 1);
            let mut offloaded = vec![hub.counts().offloaded];
            for tag in [0x13, 0x23] {
                hub.recv(tag, tag, EXACT, smallest);
                offloaded.push(hub.counts().offloaded);
            }
            hub.endpoint.cancel(small);
            offloaded.push(hub.counts().offloaded);
            assert_eq!(offloaded, [0, 0, 1, 2]);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_receive_that_reaches_the_card_late_gets_the_earlier_message() -> Outcome {
    for quirks in [Quirks::empty(), Quirks::all()] {
        stepped(
            0,
            Profile::infiniband().quirks(quirks),
            options(),
            1,
            |star, _| {
                star[1].send(1, 3, 8);
                star.run_card();
                (1..=3).for_each(|id| _ = star[HUB].recv(id, 3, EXACT, BIG));
                star[1].send(2, 3, LONG);
                star.run_card();
                drop((star.expect(HUB, 1, 1, 8), star.expect(HUB, 2, 2, LONG)));
                star.run_card();
                star[1].send(3, 3, 8);
                drop(star.expect(HUB, 3, 3, 8));
                let counts = star[HUB].counts();
                assert_eq!((counts.software_matches, counts.card_matches), (2, 1));
                Ok(())
            },
        )?;
    }
    Ok(())
}

#[test]
fn the_card_finishes_a_rendezvous_without_the_receiver_if_it_can() -> Outcome {
    for offered in [true, false] {
        let profile = Profile::infiniband().rendezvous_offload(offered);
        stepped(0, profile, options(), 1, |star, _| {
            star[HUB].recv(1, 3, EXACT, BIG);
            star.run_card();
            star[1].send(2, 3, LONG);
            star.run_card();
            // The FIN is answered with an unbind, and that ends the send.
            assert!(star[1].endpoint.poll().is_none());
            star.run_card();
            assert_eq!(star[1].endpoint.poll().is_some(), offered);
            drop(star.expect(HUB, 1, 2, LONG));
            assert_eq!(star[HUB].counts().card_matches, 1);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_rendezvous_holds_its_source_until_a_receive_has_it() -> Outcome {
    in_each_mode(options(), 1, |star, _| {
        star[1].send(1, 3, LONG);
        star[1].send(2, 4, 8);
        drop(star.sent(1, 2));
        star.until_waiting(HUB, 2);
        assert!(star[1].endpoint.poll().is_none());
        assert_eq!(star[1].pool.available(), star[1].pool.count() - 1);
        star[HUB].recv(5, 3, EXACT, BIG);
        drop(star.expect(HUB, 5, 1, LONG));
        assert_eq!(star.sent(1, 1).status(), Ok(()));
        Ok(())
    })
}

#[test]
fn parts_of_regions_and_frozen_buffers_carry_messages() -> Outcome {
    in_each_mode(options(), 1, |star, rig| {
        let (peer, bytes) = (star[1].peers[0], pattern(9, BIG));
        let source = rig.b.pd.create_region(BIG, Access::empty())?;
        source.write_at(0, &bytes)?;
        let frozen = filled(&mut star[1].pool, &bytes).freeze();
        for len in [0, 8, 200, LONG] {
            let target = rig.a.pd.create_region(BIG, Access::empty())?;
            let buffer = filled(&mut star[HUB].pool, b"head");
            star[HUB]
                .endpoint
                .recv(1, 0, ANY, target.clone().part(3..)?)?;
            star[HUB].endpoint.recv(2, 0, ANY, buffer.part(4..)?)?;
            star[1]
                .endpoint
                .send(3, peer, 0, frozen.clone().part(5..5 + len)?)?;
            star[1]
                .endpoint
                .send(4, peer, 0, source.clone().part(7..7 + len)?)?;

            assert!(matches!(
                star.received(HUB, 1).into_memory(),
                Some(Held::Region(_))
            ));
            let (mut landed, mut wanted) = (vec![1; BIG], vec![0; BIG]);
            wanted[3..3 + len].copy_from_slice(&bytes[5..5 + len]);
            target.read_at(0, &mut landed)?;
            assert!(landed == wanted);
            let buffer = star.received(HUB, 2).into_buffer().expect("the buffer");
            assert!(*buffer == [b"head", &bytes[7..7 + len]].concat());
            assert!(matches!(
                star.sent(1, 3).into_memory(),
                Some(Held::Frozen(_))
            ));
            assert!(matches!(
                star.sent(1, 4).into_memory(),
                Some(Held::Region(_))
            ));
        }
        assert!(frozen.thaw().is_ok());
        Ok(())
    })
}

#[test]
fn a_message_may_be_a_gibibyte() -> Outcome {
    const LEN: usize = TagOptions::MAX_MESSAGE;
    stepped(0, Profile::infiniband(), options(), 1, |star, rig| {
        // Pages that are only read stay unallocated, so this takes one gibibyte and not two.
        let source = rig.b.pd.create_region(LEN + 1, Access::empty())?;
        let target = rig.a.pd.create_region(LEN, Access::empty())?;
        assert!(source.clone().part(..).is_err());
        // The card fetches the first. The second waits, so software does.
        for id in [1, 2] {
            let marks = [0, LEN / 2, LEN - 1];
            marks
                .iter()
                .try_for_each(|&at| source.write_at(at, &[id as u8]))?;
            let peer = star[1].peers[0];
            if id == 2 {
                star[1]
                    .endpoint
                    .send(id, peer, 0, source.clone().part(..LEN)?)?;
                star.until_waiting(HUB, 1);
            }
            star[HUB]
                .endpoint
                .recv(id, 0, ANY, target.clone().part(..)?)?;
            if id == 1 {
                star.run_card();
                star[1]
                    .endpoint
                    .send(id, peer, 0, source.clone().part(..LEN)?)?;
            }
            let done = star.received(HUB, id);
            assert_eq!(
                (done.status(), done.envelope().map(|it| it.len)),
                (Ok(()), Some(1 << 30))
            );
            for at in marks {
                let mut byte = [0];
                target.read_at(at, &mut byte)?;
                assert_eq!(byte, [id as u8]);
            }
            assert_eq!(star.sent(1, id).status(), Ok(()));
        }
        assert_eq!(star[HUB].counts().card_matches, 1);
        Ok(())
    })
}
