//! Creating endpoints, connecting and removing peers, and sleeping.

use std::thread;
use std::time::Duration;

use mlx5_direct::Error;
use mlx5_direct::sim::{Fabric, Fault, Profile};
use mlx5_direct::tagged::{
    ANY, EXACT, Event, PeerAddress, PeerTerms, TagError, TagMode, TagOptions, TagRefusal,
};

use super::{BIG, HUB, LONG, Node, Star, in_each_mode, options, stepped};
use crate::harness::{Outcome, PATIENCE, filled, is_readable, on_any_card, on_fabric, pattern};

#[test]
fn the_mode_follows_the_card_and_the_options() -> Outcome {
    let offloaded = |list_size, rendezvous| TagMode::Offloaded {
        list_size,
        rendezvous,
    };
    let card = || Profile::roce().tag_matching(true);
    for (profile, list_size, mode) in [
        (card(), 127, offloaded(127, true)),
        (card(), 5, offloaded(7, true)),
        (
            card().tag_list_size(15).rendezvous_offload(false),
            127,
            offloaded(15, false),
        ),
        (card(), 0, TagMode::Software),
        (Profile::roce(), 127, TagMode::Software),
    ] {
        stepped(0, profile, options().list_size(list_size), 1, |star, _| {
            assert_eq!(star[HUB].endpoint.mode(), mode);
            star.check_link(1);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_port_that_refuses_a_tag_list_matches_in_software() -> Outcome {
    let profile = Profile::roce().tag_matching(true);
    stepped(0, profile, options(), 0, |_, rig| {
        // The kernel gives the first, and makes the others of the firmware's refusals.
        for errno in [libc::EOPNOTSUPP, libc::EINVAL, libc::EIO] {
            rig.a.card().fabric().fail_next("CREATE_SRQ", errno);
            let endpoint = rig.a.pd.create_tag_endpoint(&options())?;
            assert_eq!(endpoint.mode(), TagMode::Software);
        }
        Ok(())
    })
}

#[test]
fn peers_agree_on_the_smaller_eager_limit_across_modes() -> Outcome {
    on_any_card(|rig| {
        let mut hub = Node::new(&rig.a, &options().eager_limit(2048))?;
        let mut spoke = Node::new(&rig.b, &options().eager_limit(100).list_size(0))?;
        hub.link(&mut spoke)?;
        let star = &mut Star {
            nodes: vec![hub, spoke],
            stepped: None,
        };
        for node in star.iter() {
            assert_eq!(node.endpoint.eager_limit(node.peers[0])?, 100);
        }
        star[HUB].send(1, 1, 2000);
        star[1].recv(2, 1, EXACT, BIG);
        drop((star.expect(1, 2, 1, 2000), star.sent(HUB, 1)));
        star.check_link(1);
        Ok(())
    })
}

#[test]
fn bad_options_name_their_field() -> Outcome {
    on_any_card(|rig| {
        let base = TagOptions::default;
        for (options, complaint) in [
            (base().peers(0), "peers is zero"),
            (base().credits(0), "credits is zero"),
            (base().receives(u32::MAX), "receives is 4294967295, over"),
            (
                base().eager_limit(u32::MAX),
                "eager_limit is 4294967295, over",
            ),
            (base().peers(1 << 16).credits(1 << 20), "peers × credits"),
            (base().borrowable_memory(usize::MAX), "borrowable_memory is"),
            (
                base().peers(1 << 11).credits(1 << 11).eager_limit(1 << 20),
                "waiting_memory() is",
            ),
        ] {
            let error = rig
                .a
                .pd
                .create_tag_endpoint(&options)
                .unwrap_err()
                .to_string();
            assert!(error.contains(complaint), "{error}");
        }
        Ok(())
    })
}

#[test]
fn the_largest_options_give_an_endpoint_or_an_error() -> Outcome {
    stepped(0, Profile::infiniband(), options(), 0, |_, rig| {
        let largest = options().receives(1 << 22).sends(1 << 20);
        for options in [largest.clone(), largest.borrowable_memory(1 << 37)] {
            match rig.a.pd.create_tag_endpoint(&options) {
                Ok(mut endpoint) => assert!(endpoint.poll().is_none()),
                Err(error) => assert_eq!(error.errno(), Some(libc::ENOMEM)),
            }
        }
        Ok(())
    })
}

#[test]
fn a_failure_at_each_step_of_set_up_leaves_nothing_behind() -> Outcome {
    let mut past_the_last = crate::harness::named_device().is_some();
    for nth in 1.. {
        on_fabric(Fabric::stepped(0), Profile::infiniband(), |rig| {
            // Not ENOMEM, which only costs a QP its BlueFlame register.
            rig.a.card().fabric().fail_command(nth, libc::ENOSPC);
            let star = Star::new(rig, &options(), 1);
            past_the_last = rig.a.card().fabric().cancel_failures() > 0;
            assert_eq!(star.is_ok(), past_the_last, "command {nth}");
            Ok(())
        })?;
        if past_the_last {
            break;
        }
    }
    Ok(())
}

#[test]
fn an_address_survives_its_byte_form_and_damage_is_refused() -> Outcome {
    in_each_mode(options(), 1, |star, _| {
        let address = star[HUB].endpoint.address(star[HUB].peers[0])?;
        let bytes = address.to_bytes();
        assert_eq!(PeerAddress::from_bytes(&bytes), Ok(address));
        assert_eq!(bytes[..PeerTerms::SIZE], *b"m5t\x01\0\0\x01\0\0\0\0\x20");
        for at in 0..bytes.len() {
            assert!(PeerAddress::from_bytes(&bytes[..at]).is_err());
            let mut damaged = bytes;
            damaged[at] ^= 0xff;
            assert!(PeerAddress::from_bytes(&damaged).map_or(true, |it| it.to_bytes() == damaged));
        }
        Ok(())
    })
}

#[test]
fn a_removed_peers_place_is_used_again_and_its_id_is_not() -> Outcome {
    in_each_mode(options().peers(1), 1, |star, _| {
        let refusal = |node: &mut Node, peer| {
            let buffer = filled(&mut node.pool, &[]);
            node.endpoint.send(0, peer, 0, buffer).unwrap_err().reason
        };
        let full = star[HUB].endpoint.create_peer();
        assert!(matches!(full, Err(Error::OverLimit { limit: 1, .. })));
        let [hub, spoke] = &mut star[..] else {
            unreachable!()
        };
        assert_eq!(refusal(hub, spoke.peers[0]), TagRefusal::UnknownPeer);
        let twice = hub.endpoint.start(hub.peers[0], spoke.endpoint.terms());
        assert!(twice.is_err_and(|error| error.to_string().contains("connected already")));
        for node in [&mut *hub, &mut *spoke] {
            let old = node.peers.remove(0);
            node.endpoint.remove_peer(old)?;
            let new = node.endpoint.create_peer()?;
            assert_eq!(new.index(), old.index());
            assert_eq!(refusal(node, old), TagRefusal::UnknownPeer);
            assert_eq!(refusal(node, new), TagRefusal::NotConnected);
            node.endpoint.remove_peer(new)?;
        }
        hub.link(spoke)?;
        star.check_link(1);
        Ok(())
    })
}

#[test]
fn waiting_threads_exchange_both_kinds_of_message() -> Outcome {
    const ROUNDS: u64 = 20;
    let len = |round| [8, LONG][round as usize % 2];
    in_each_mode(options().credits(2), 1, |star, _| {
        let idle = star[HUB].endpoint.wait_timeout(Duration::from_millis(1));
        assert!(matches!(idle, Err(Error::TimedOut { .. })));
        let exchange = |node: &mut Node| {
            for round in 0..ROUNDS {
                node.send(round, round, len(round));
                node.recv(round, 0, ANY, BIG);
                for _ in 0..2 {
                    let done = node.endpoint.wait_timeout(PATIENCE)?.into_result()?;
                    assert!(done.data() == pattern(round, len(round)));
                }
            }
            anyhow::Ok(())
        };
        let [hub, spoke] = &mut star[..] else {
            unreachable!()
        };
        thread::scope(|scope| {
            let other = scope.spawn(|| exchange(spoke));
            exchange(hub).and(other.join().expect("the other thread"))
        })
    })
}

/// On a stepped fabric no health check wakes the descriptor, so only the message can.
#[test]
fn the_descriptor_wakes_an_event_loop() -> Outcome {
    for options in [options(), options().list_size(0)] {
        stepped(0, Profile::infiniband(), options, 1, |star, _| {
            star[HUB].recv(1, 0, ANY, 8);
            star.run_card();
            star[HUB].endpoint.arm()?;
            assert!(star[HUB].endpoint.poll().is_none());
            star[1].send(2, 0, 8);
            assert!(!is_readable(&star[HUB].endpoint, Duration::ZERO));
            star.run_card();
            assert!(is_readable(&star[HUB].endpoint, Duration::ZERO));
            assert!(star[HUB].endpoint.poll().is_some());
            Ok(())
        })?;
    }
    Ok(())
}

/// One turn of an event loop that does no more than `arm` asks.
fn next_by_descriptor(node: &mut Node) -> mlx5_direct::Result<Event> {
    loop {
        node.endpoint.arm()?;
        if let Some(event) = node.endpoint.poll() {
            return Ok(event);
        }
        assert!(
            is_readable(&node.endpoint, PATIENCE),
            "nothing ended the sleep"
        );
    }
}

#[test]
fn an_event_loop_finds_a_dead_peer() -> Outcome {
    let options = options().keepalive(Some(Duration::from_millis(20)));
    in_each_mode(options, 1, |star, _| {
        star[HUB].send(1, 7, LONG);
        star.until_waiting(1, 1);
        star.nodes.pop();
        let outcome = next_by_descriptor(&mut star[HUB])?.into_result();
        assert!(
            matches!(outcome, Err(TagError::PeerFailed(_))),
            "{outcome:?}"
        );
        Ok(())
    })
}

#[test]
fn an_event_loop_gets_its_receive_back_and_then_the_failure_of_its_cq() -> Outcome {
    on_fabric(Fabric::new(), Profile::infiniband(), |rig| {
        let options = options().keepalive(Some(Duration::from_millis(20)));
        let mut node = Node::new(&rig.a, &options)?;
        node.recv(1, 0, ANY, 8);
        rig.a.card().inject(Fault::CqError(None))?;
        let outcome = next_by_descriptor(&mut node)?.into_result();
        assert!(matches!(outcome, Err(TagError::Stopped)), "{outcome:?}");
        let end = next_by_descriptor(&mut node);
        assert!(matches!(end, Err(Error::CqFailed(_))), "{end:?}");
        Ok(())
    })
}
