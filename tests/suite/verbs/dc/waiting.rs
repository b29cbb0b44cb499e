//! Peers that stall, and callers that wait for a turn or for room.

use std::time::Duration;

use mlx5_direct::sim::Fabric;
use mlx5_direct::verbs::dc::DcPool;
use mlx5_direct::{Cause, Completion, Error, Inline, Op, Refusal, Request};
use tokio::time::timeout;

use super::{Server, done, drained, pool_of, sized, stepped};
use crate::harness::*;

#[test]
fn a_stalled_peer_holds_one_initiator_until_it_is_cancelled() -> Outcome {
    on_any_card(|rig| {
        let (stalled, server) = (Server::without_receives(&rig.b)?, Server::new(&rig.b)?);
        let mut pool = pool_of(&rig.a, &sized(2, 4))?;
        let slow = stalled.add_to(&mut pool, 0);
        let others = [1, 2, 3].map(|context| server.add_to(&mut pool, context));
        let mut requests = (0..).map(|id| Request::send(id, Inline(b"stuck")));
        assert_eq!(pool.post_many(slow, &mut requests)?, 4);
        for round in 0..5 {
            others
                .iter()
                .try_for_each(|&peer| pool.send_inline(peer, round, b"x"))?;
            others.iter().for_each(|_| assert!(done(&mut pool).is_ok()));
        }
        // One is on the card and one is in line when they are removed.
        let (second, third) = (stalled.add_to(&mut pool, 4), stalled.add_to(&mut pool, 5));
        pool.send_inline(second, 0, b"stuck")?;
        assert_eq!(pool.post_many(third, &mut requests)?, 4);
        [third, second]
            .into_iter()
            .try_for_each(|peer| pool.remove_peer(peer))?;
        pool.cancel(slow)?;
        let ends = drained(&mut pool);
        assert_eq!(ends.values().map(Vec::len).collect::<Vec<_>>(), [4, 1, 4]);
        assert!(
            ends.values()
                .flatten()
                .all(|end| end.1 == Some(Cause::Flushed))
        );

        let successor = server.add_to(&mut pool, 6);
        assert_eq!(
            pool.send_inline(second, 0, b"x").unwrap_err().reason,
            Refusal::UnknownPeer
        );
        pool.send_inline(successor, 0, b"x")?;
        assert_eq!(drained(&mut pool)[&6], [(0, None)]);
        Ok(())
    })
}

/// Seventy peers whose target has no receive, and then one whose target has.
fn stall(rig: &Rig) -> anyhow::Result<(DcPool, [Server; 2])> {
    let (stalled, server) = (Server::without_receives(&rig.b)?, Server::new(&rig.b)?);
    let mut pool = pool_of(&rig.a, &sized(3, 4))?;
    for context in 0..70 {
        let peer = stalled.add_to(&mut pool, context);
        (0..2).try_for_each(|id| pool.send_inline(peer, id, &[context as u8, id as u8]))?;
    }
    let healthy = server.add_to(&mut pool, HEALTHY);
    pool.send_inline(healthy, 0, b"healthy")?;
    Ok((pool, [stalled, server]))
}

const HEALTHY: u64 = 1000;

#[test]
fn any_number_of_stalled_peers_hold_up_no_other_and_lose_nothing() -> Outcome {
    type Waiter = fn(&mut DcPool, &Fabric) -> Completion;
    let waiters: [Waiter; 3] = [
        |pool, _| done(pool),
        |pool, _| {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build();
            runtime.unwrap().block_on(pool.wait_async()).unwrap()
        },
        |pool, fabric| loop {
            match pool.poll() {
                Some(done) => break done,
                None => fabric.advance(pool.poll_delay().unwrap_or(Duration::from_millis(1))),
            }
        },
    ];
    waiters.into_iter().try_for_each(|waiter| {
        stepped(|rig| {
            let (fabric, (mut pool, [mut stalled, _server])) = (rig.a.card().fabric(), stall(rig)?);
            let first = waiter(&mut pool, fabric);
            assert_eq!((first.status(), first.context()), (Ok(()), HEALTHY));
            assert!(
                fabric.now() < Duration::from_millis(600),
                "{:?}",
                fabric.now()
            );

            stalled.srq.fill(0, &mut stalled.buffers)?;
            let ends = drained(&mut pool);
            assert!(ends.len() == 70 && ends.values().all(|it| *it == [(0, None), (1, None)]));
            let mut arrived = Vec::from_iter(std::iter::from_fn(|| {
                Some(stalled.cq.poll()?.data().to_vec())
            }));
            arrived.sort_by_key(|message| message[0]);
            assert!(
                arrived
                    .into_iter()
                    .eq((0..70).flat_map(|peer| [[peer, 0], [peer, 1]]))
            );
            Ok(())
        })
    })
}

#[test]
fn stalled_peers_that_go_on_posting_do_not_keep_the_backlog() -> Outcome {
    stepped(|rig| {
        let (stalled, server) = (Server::without_receives(&rig.b)?, Server::new(&rig.b)?);
        let mut pool = pool_of(&rig.a, &sized(1, 8).backlog(4))?;
        let mut holders = Vec::new();
        for context in 0..12 {
            let newcomer = stalled.add_to(&mut pool, context);
            pool.send_inline(newcomer, 0, b"stuck")?;
            // It is in line, so these are parked too.
            for &holder in &holders {
                while pool.send_inline(holder, 0, b"stuck").is_ok() {}
            }
            holders.push(newcomer);
            let idle = pool.wait_timeout(Duration::from_millis(250));
            assert!(matches!(idle, Err(Error::TimedOut { .. })));
        }
        let healthy = server.add_to(&mut pool, HEALTHY);
        // Its share of an empty backlog.
        (0..2).try_for_each(|id| pool.send_inline(healthy, id, b"healthy"))?;
        assert_eq!(done(&mut pool).context(), HEALTHY);
        Ok(())
    })
}

#[test]
fn a_caller_that_is_slow_to_poll_makes_no_more_initiators() -> Outcome {
    stepped(|rig| {
        let (server, fabric) = (Server::new(&rig.b)?, rig.a.card().fabric());
        let mut pool = pool_of(&rig.a, &sized(1, 4))?;
        for context in 0..8 {
            let peer = server.add_to(&mut pool, context);
            pool.send_inline(peer, 0, b"x")?;
        }
        let before = fabric.live_objects();
        while pool.outstanding() != 0 {
            while pool.poll().is_some() {}
            assert!(pool.poll().is_none());
            fabric.advance(Duration::from_secs(1));
        }
        assert_eq!(fabric.live_objects(), before);
        Ok(())
    })
}

#[test]
fn an_awaited_wait_starts_each_turn_and_loses_nothing_when_it_is_cancelled() -> Outcome {
    on_any_card(|rig| {
        let mut server = Server::without_receives(&rig.b)?;
        let mut pool = pool_of(&rig.a, &sized(1, 4))?;
        for context in 0..3 {
            let peer = server.add_to(&mut pool, context);
            pool.send_inline(peer, context, b"x")?;
        }
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(async {
            assert!(
                timeout(Duration::from_millis(5), pool.wait_async())
                    .await
                    .is_err()
            );
            server.srq.fill(0, &mut server.buffers)?;
            let mut ids = Vec::new();
            while pool.outstanding() != 0 {
                let done = timeout(PATIENCE, pool.wait_async()).await??;
                assert_eq!((done.status(), done.context()), (Ok(()), done.id()));
                ids.push(done.id());
            }
            ids.sort_unstable();
            assert_eq!(ids, [0, 1, 2]);
            Ok(())
        })
    })
}

#[test]
fn busy_peers_leave_room_in_the_backlog_and_quiet_requests_end_a_turn() -> Outcome {
    stepped(|rig| {
        let server = Server::new(&rig.b)?;
        let mut pool = pool_of(&rig.a, &sized(1, 32).backlog(16))?;
        let peers = [0, 1, 2, 3].map(|context| server.add_to(&mut pool, context));
        let mut quiet = (0..).map(|id| Request::send(id, Inline(b"x")).quiet());
        let taken = [0, 1, 2].map(|at| pool.post_many(peers[at], &mut quiet).unwrap());
        assert_eq!(taken, [32, 8, 4]);
        pool.post(peers[3], Request::send(7, Inline(b"x")).unsignalled())?;
        assert_eq!(done(&mut pool).op(), Op::RoomToSend);
        let last = done(&mut pool);
        assert_eq!((last.status(), last.context(), last.id()), (Ok(()), 3, 7));
        Ok(())
    })
}

#[test]
fn a_sender_of_quiet_requests_can_sleep_until_it_has_room() -> Outcome {
    stepped(|rig| {
        let mut server = Server::new(&rig.b)?;
        let mut pool = pool_of(&rig.a, &sized(1, 4))?;
        let peers = [0, 1].map(|context| server.add_to(&mut pool, context));
        for id in 0..40 {
            let peer = peers[id as usize / 10 % 2];
            while pool
                .post(peer, Request::send(id, Inline(b"x")).quiet())
                .is_err()
            {
                assert_eq!(pool.wait()?.op(), Op::RoomToSend);
            }
        }
        (0..20).for_each(|_| assert_eq!(expect(&mut server.cq, 0).data(), b"x"));
        Ok(())
    })
}

#[test]
fn a_wait_for_room_ends_when_a_new_initiator_makes_it() -> Outcome {
    stepped(|rig| {
        let (stalled, server) = (Server::without_receives(&rig.b)?, Server::new(&rig.b)?);
        let mut pool = pool_of(&rig.a, &sized(1, 4))?;
        let peers = [stalled.add_to(&mut pool, 0), server.add_to(&mut pool, 1)];
        pool.send_inline(peers[0], 0, b"stuck")?;
        while (pool.post(peers[1], Request::send(1, Inline(b"x")).quiet())).is_ok() {}
        let done = pool.wait_timeout(PATIENCE)?;
        assert_eq!((done.op(), done.context()), (Op::RoomToSend, 1));
        Ok(())
    })
}
