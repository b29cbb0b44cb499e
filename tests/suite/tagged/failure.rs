//! Peers, lists and cards that fail.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use mlx5_direct::sim::{Defect, Fault, Profile};
use mlx5_direct::tagged::{ANY, EXACT, Event, PeerFault, TagError, TagRefusal};
use mlx5_direct::{Cause, Error};

use super::{BIG, HUB, LONG, Star, in_each_mode, options, shares_only, stepped};
use crate::harness::{Outcome, PATIENCE, filled};

/// The ids of the hub's next `count` events, which must all be failures that return their buffers.
#[track_caller]
fn failures(star: &mut Star, count: usize) -> BTreeSet<u64> {
    let failure = |_| match star.next(HUB) {
        Event::Sent(done) | Event::Received(done) if done.status().is_err() => {
            let id = done.id();
            assert!(done.into_buffer().is_some(), "{id} has no buffer");
            id
        }
        other => panic!("{other:?} is no failed operation"),
    };
    (0..count).map(failure).collect()
}

#[test]
fn a_dead_peer_fails_its_own_operations_and_no_others() -> Outcome {
    in_each_mode(shares_only(1).eager_limit(32), 2, |star, _| {
        let dead = star[HUB].peers[1];
        // One waits for its FIN and three for credits, so only a test of the connection can tell.
        (0..4).for_each(|id| star[HUB].send_to(1, id, 1, LONG));
        star[HUB].send_to(0, 4, 1, LONG);
        star[HUB].recv(5, 2, EXACT, BIG);
        star.until_waiting(2, 1);
        star.nodes.pop();

        assert_eq!(failures(star, 4), (0..4).collect());
        let PeerFault::Card(failure) = star.fault(HUB, dead) else {
            panic!("the card did not report it");
        };
        assert_eq!(failure.cause, Cause::RetriesExhausted);
        let buffer = filled(&mut star[HUB].pool, &[]);
        let refused = star[HUB].endpoint.send(6, dead, 1, buffer).unwrap_err();
        assert_eq!(refused.reason, TagRefusal::PeerFailed);

        star[1].recv(7, 1, EXACT, BIG);
        drop((star.expect(1, 7, 4, LONG), star.sent(HUB, 4)));
        star[1].send(8, 2, 8);
        drop(star.expect(HUB, 5, 8, 8));
        Ok(())
    })
}

#[test]
fn a_failed_peers_messages_wait_until_it_is_removed() -> Outcome {
    in_each_mode(options(), 1, |star, _| {
        let peer = star[HUB].peers[0];
        for (id, len) in (0..).zip([8, LONG, 9, 10]) {
            star[1].send(id, 1, len);
        }
        star.until_waiting(HUB, 4);
        star[HUB].endpoint.disconnect(peer)?;
        assert_eq!(star.fault(HUB, peer), PeerFault::Disconnected);
        (0..3).for_each(|id| _ = star[HUB].recv(id, 1, EXACT, BIG));
        drop(star.expect(HUB, 0, 0, 8));
        let lost = TagError::PeerFailed(PeerFault::Disconnected);
        assert_eq!(star.received(HUB, 1).status(), Err(lost));
        drop(star.expect(HUB, 2, 2, 9));
        star[HUB].endpoint.remove_peer(peer)?;
        assert_eq!(star[HUB].endpoint.probe(0, ANY), None);
        Ok(())
    })
}

#[test]
fn a_source_comes_back_only_once_its_peer_cannot_read_it() -> Outcome {
    stepped(0, Profile::infiniband(), options(), 1, |star, rig| {
        let peer = star[HUB].peers[0];
        star[HUB].send(1, 1, LONG);
        star.until_waiting(1, 1);
        rig.a.card().fabric().fail_command(2, libc::ENOMEM);
        star[HUB].endpoint.disconnect(peer)?;
        star.run_card();
        assert!(star[HUB].endpoint.poll().is_none());
        star[HUB].endpoint.check_health()?;
        assert_eq!(failures(star, 1), [1].into());
        star[1].recv(2, 1, EXACT, BIG);
        assert!(matches!(
            star.received(1, 2).status(),
            Err(TagError::PeerFailed(_))
        ));
        Ok(())
    })
}

#[test]
fn a_failed_card_gives_every_buffer_back() -> Outcome {
    for (list_size, removal) in [(7, true), (7, false), (0, true), (0, false)] {
        let options = options().credits(2).list_size(list_size);
        stepped(0, Profile::infiniband(), options, 1, |star, rig| {
            (0..10).for_each(|id| _ = star[HUB].recv(id, 1, EXACT, BIG));
            (10..12).for_each(|id| star[HUB].send(id, 1, LONG));
            star[1].send(30, 2, 8);
            star.until_waiting(HUB, 1);
            star[HUB].send(12, 1, 200);
            let fault = if removal {
                Fault::Removal
            } else {
                Fault::CqError(None)
            };
            rig.a.card().inject(fault)?;

            let (mut ids, mut notices) = (Vec::new(), 0);
            let error = loop {
                match star[HUB].endpoint.wait() {
                    Ok(Event::Sent(done) | Event::Received(done)) => {
                        assert!(done.status().is_err());
                        ids.push(done.id());
                        assert!(done.into_buffer().is_some());
                    }
                    Ok(_) => notices += 1,
                    Err(error) => break error,
                }
            };
            ids.sort_unstable();
            assert_eq!((ids, notices), ((0..13).collect(), 1));
            assert!(matches!(
                error,
                Error::DeviceRemoved { .. } | Error::CqFailed(_)
            ));
            assert_eq!(star[HUB].endpoint.check_health(), Err(error));
            // What had arrived is not lost.
            star[HUB].recv(20, 2, EXACT, BIG);
            let buffer = star.expect(HUB, 20, 30, 8).into_buffer().expect("a buffer");
            let refused = star[HUB].endpoint.recv(21, 0, ANY, buffer).unwrap_err();
            assert_eq!(refused.reason, TagRefusal::Stopped);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_card_that_matches_wrongly_stops_the_endpoint() -> Outcome {
    let broken = Profile::infiniband().defect(Defect::WrongTagMatch);
    stepped(0, broken, options(), 1, |star, _| {
        (1..=2).for_each(|tag| _ = star[HUB].recv(tag, tag, EXACT, BIG));
        star.run_card();
        star[1].send(3, 1, 8);
        (1..=2).for_each(|id| assert_eq!(star.received(HUB, id).status(), Err(TagError::Stopped)));
        assert_eq!(star.fault(HUB, star[HUB].peers[0]), PeerFault::Stopped);
        let error = star[HUB].endpoint.check_health().unwrap_err();
        assert!(error.to_string().contains("wrong receive"), "{error}");
        Ok(())
    })
}

#[test]
fn dropping_a_busy_endpoint_returns_its_buffers_to_their_pool() -> Outcome {
    in_each_mode(options().credits(2).list_size(7), 1, |star, _| {
        (0..10).for_each(|id| _ = star[HUB].recv(id, 1, EXACT, BIG));
        (0..10).for_each(|id| star[HUB].send(id, 1, [200, LONG][id as usize % 2]));
        let hub = star.nodes.remove(HUB);
        drop(hub.endpoint);
        assert_eq!(hub.pool.available(), hub.pool.count());
        Ok(())
    })
}

#[test]
fn a_dropped_endpoint_is_dead_to_its_peers_even_if_its_queue_pairs_live_on() -> Outcome {
    in_each_mode(options(), 1, |star, _| {
        star[1].send(1, 7, LONG);
        star.until_waiting(HUB, 1);
        let mut gone = star.nodes.remove(1);
        let (sending, receiving) = gone.endpoint.queue_pairs(gone.peers[0])?;
        let _alive = (sending.clone(), receiving.clone());
        drop(gone.endpoint);
        let reused: Vec<_> = std::iter::from_fn(|| gone.pool.take()).collect();
        assert_eq!(reused.len(), gone.pool.count());

        star[HUB].recv(2, 7, EXACT, BIG);
        star[HUB].send(3, 7, 8);
        assert_eq!(failures(star, 2), [2, 3].into());
        Ok(())
    })
}

#[test]
fn a_wait_that_always_has_an_event_finds_a_dead_peer() -> Outcome {
    let options = options().keepalive(Some(Duration::from_millis(20)));
    in_each_mode(options, 1, |star, _| {
        star[HUB].send(1, 7, LONG);
        star.until_waiting(1, 1);
        star.nodes.pop();
        let (hub, start) = (&mut star[HUB], Instant::now());
        while start.elapsed() < PATIENCE {
            let handle = hub.recv(2, 0, ANY, 8);
            hub.endpoint.cancel(handle);
            // This reads the CQ, as the polls of a server with real traffic do.
            hub.endpoint.probe(0, ANY);
            if let Event::Sent(done) = hub.endpoint.wait()? {
                assert!(matches!(done.status(), Err(TagError::PeerFailed(_))));
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        anyhow::bail!("the send to the dead peer is still pending")
    })
}

#[test]
fn an_endpoint_that_only_receives_finds_a_dead_peer() -> Outcome {
    in_each_mode(options(), 1, |star, _| {
        star.check_link(1);
        star[HUB].recv(1, 0, ANY, BIG);
        star.nodes.pop();
        let event = star[HUB].endpoint.wait_timeout(PATIENCE)?;
        assert!(matches!(event, Event::PeerFailed(_, PeerFault::Card(_))));
        assert_eq!(star[HUB].counts().receives, 1);
        Ok(())
    })
}

#[test]
fn an_endpoint_that_only_probes_finds_a_dead_peer() -> Outcome {
    stepped(0, Profile::infiniband(), options(), 1, |star, rig| {
        star.check_link(1);
        star.nodes.pop();
        let hub = &mut star[HUB];
        let mut events = Vec::new();
        for _ in 0..10 {
            assert_eq!(hub.endpoint.probe_from(hub.peers[0], 0, ANY), None);
            hub.endpoint.check_health()?;
            rig.a.card().fabric().advance(Duration::from_secs(1));
            events.extend(hub.endpoint.poll());
        }
        assert!(matches!(events[..], [Event::PeerFailed(..)]), "{events:?}");
        Ok(())
    })
}

#[test]
fn a_peer_that_has_never_spoken_has_a_minute_to_connect_and_is_then_tested() -> Outcome {
    let each_second = options().keepalive(Some(Duration::from_secs(1)));
    stepped(0, Profile::infiniband(), each_second, 2, |star, rig| {
        // The first spoke lives and says nothing, the second dies, and a third connects late.
        let mut late = super::Node::new(&rig.b, &options())?;
        star.nodes.pop();
        let hub = &mut star[HUB];
        let (near, far) = (hub.endpoint.create_peer()?, late.endpoint.create_peer()?);
        hub.endpoint.connect(near, &late.endpoint.address(far)?)?;
        hub.recv(1, 7, EXACT, BIG);
        let quiet = |waited| matches!(waited, Err(mlx5_direct::Error::TimedOut { .. }));
        assert!(quiet(hub.endpoint.wait_timeout(Duration::from_secs(55))));
        late.endpoint.connect(far, &hub.endpoint.address(near)?)?;

        let event = hub.endpoint.wait_timeout(Duration::from_secs(30))?;
        assert!(matches!(event, Event::PeerFailed(peer, _) if peer == hub.peers[1]));
        assert!(quiet(hub.endpoint.wait_timeout(Duration::from_secs(30))));
        star.check_link(1);
        Ok(())
    })
}

#[test]
fn another_domains_memory_is_refused_and_the_connection_lives() -> Outcome {
    in_each_mode(options(), 1, |star, rig| {
        let (other, peer) = (rig.a.pd.device().create_pd()?, star[HUB].peers[0]);
        let mut pool = other.create_pool(1, BIG)?;
        let region = other.create_region(BIG, mlx5_direct::Access::REMOTE_READ)?;
        let (hub, buffer) = (&mut star[HUB].endpoint, filled(&mut pool, &[0; 200]));
        let sent = hub.send(1, peer, 0, buffer).unwrap_err();
        let received = hub.recv(2, 0, ANY, sent.buffer).unwrap_err();
        let reasons = [
            sent.reason,
            received.reason,
            (hub.send(3, peer, 0, received.buffer.freeze()).unwrap_err()).reason,
            (hub.send(4, peer, 0, region.clone().part(..)?).unwrap_err()).reason,
            (hub.recv_from(5, peer, 0, ANY, region.part(..)?)
                .unwrap_err())
            .reason,
        ];
        assert_eq!(reasons, [TagRefusal::WrongDomain; 5]);
        star.check_link(1);
        Ok(())
    })
}

#[test]
fn an_endpoint_that_is_dropped_after_its_card_has_failed_frees_its_sources() -> Outcome {
    for fault in [Fault::Removal, Fault::CqError(None)] {
        stepped(0, Profile::infiniband(), options(), 1, |star, rig| {
            star[HUB].send(1, 7, LONG);
            star.until_waiting(1, 1);
            rig.a.card().inject(fault)?;
            // The device learns of it, but the endpoint has yet to.
            drop(rig.a.pd.device().check_health());
            let hub = star.nodes.remove(HUB);
            drop(hub.endpoint);
            assert_eq!(hub.pool.available(), hub.pool.count());
            Ok(())
        })?;
    }
    Ok(())
}
