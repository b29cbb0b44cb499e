//! Closing after what was sent has arrived, and awaiting.

use std::thread;
use std::time::Duration;

use mlx5_direct::Error;
use mlx5_direct::sim::Profile;
use mlx5_direct::tagged::{ANY, EXACT, PeerFault};

use super::{BIG, HUB, LONG, Node, Star, in_each_mode, options, stepped};
use crate::harness::{Outcome, PATIENCE, pattern};

/// More than the credits and the send queue take at once.
const COUNT: u64 = 32;

fn len_of(id: u64) -> usize {
    [8, 200, LONG, 9][id as usize % 4]
}

fn send_all(node: &mut Node) -> Outcome {
    for id in 0..COUNT {
        match len_of(id) {
            len @ (8 | 9) => (node.endpoint).inject(node.peers[0], id, &pattern(id, len))?,
            len => node.send(id, id, len),
        }
    }
    Ok(())
}

fn both(star: &mut Star) -> (&mut Node, &mut Node) {
    let [hub, spoke] = &mut star[..] else {
        unreachable!()
    };
    (hub, spoke)
}

#[test]
fn all_that_was_sent_before_a_close_arrives() -> Outcome {
    in_each_mode(options().credits(2).send_depth(4), 1, |star, _| {
        let (hub, spoke) = both(star);
        send_all(spoke)?;
        (0..COUNT).for_each(|id| _ = hub.recv(id, 0, ANY, BIG));
        thread::scope(|scope| {
            let closing = scope.spawn(|| spoke.endpoint.close(PATIENCE));
            for id in 0..COUNT {
                let done = hub.endpoint.wait_timeout(PATIENCE)?.into_result()?;
                assert!(done.data() == pattern(id, len_of(id)));
            }
            anyhow::Ok(closing.join().expect("the other thread")?)
        })?;
        let events = std::iter::from_fn(|| spoke.endpoint.poll());
        let sent = events.filter_map(|event| event.into_result().ok()).count();
        assert_eq!(sent, COUNT as usize / 2);
        Ok(())
    })
}

#[test]
fn a_receiver_that_closes_at_once_still_sends_its_fins() -> Outcome {
    in_each_mode(options().send_depth(1), 1, |star, _| {
        (0..4).for_each(|id| star[1].send(id, id, LONG));
        star.until_waiting(HUB, 4);
        (0..4).for_each(|id| _ = star[HUB].recv(id, id, EXACT, BIG));
        let peer = star[HUB].peers[0];
        star[HUB].endpoint.close_peer(peer, PATIENCE)?;
        (0..4).for_each(|id| drop(star.expect(HUB, id, id, LONG)));
        assert_eq!(star.fault(HUB, peer), PeerFault::Disconnected);
        // The sender learns of the end before it has polled the FINs.
        let peer = star[1].peers[0];
        star[1].endpoint.disconnect(peer)?;
        (0..4).for_each(|id| assert_eq!(star.sent(1, id).status(), Ok(())));
        Ok(())
    })
}

#[test]
fn a_close_leaves_time_for_the_cards_own_fin() -> Outcome {
    in_each_mode(options(), 1, |star, _| {
        star[HUB].recv(1, 1, EXACT, BIG);
        star.check_link(1);
        star[1].send(2, 1, LONG);
        drop(star[HUB].endpoint.wait_timeout(PATIENCE)?.into_result()?);
        star[HUB].endpoint.close(PATIENCE)?;
        assert_eq!(star.sent(1, 2).status(), Ok(()));
        Ok(())
    })
}

#[test]
fn a_close_that_times_out_leaves_the_connection_working() -> Outcome {
    stepped(0, Profile::infiniband(), options(), 1, |star, _| {
        star[1].send(1, 1, LONG);
        star.until_waiting(HUB, 1);
        let closed = star[1].endpoint.close(Duration::from_millis(1));
        assert!(matches!(closed, Err(Error::TimedOut { .. })));
        star[HUB].recv(2, 1, EXACT, BIG);
        drop(star.expect(HUB, 2, 1, LONG));
        assert_eq!(star.sent(1, 1).status(), Ok(()));
        Ok(())
    })
}

#[test]
fn a_close_says_whether_a_dead_peer_got_everything() -> Outcome {
    for lost in [false, true] {
        in_each_mode(options(), 1, |star, _| {
            let peer = star[HUB].peers[0];
            star[HUB].endpoint.inject(peer, 1, b"heard")?;
            star.until_waiting(1, 1);
            star.nodes.pop();
            if lost {
                star[HUB].endpoint.inject(peer, 1, b"unheard")?;
            }
            match star[HUB].endpoint.close(PATIENCE) {
                Err(Error::Undelivered { reason }) if lost => assert!(reason.contains("retries")),
                Ok(()) if !lost => {}
                other => panic!("{other:?}"),
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn two_endpoints_on_one_thread_await_each_other() -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    in_each_mode(options().credits(2), 1, |star, _| {
        let (hub, spoke) = both(star);
        send_all(spoke)?;
        (0..COUNT).for_each(|id| _ = hub.recv(id, 0, ANY, BIG));
        let receiving = async {
            for id in 0..COUNT {
                // A future that is dropped after one poll loses nothing.
                let event = tokio::select! {
                    biased;
                    event = hub.endpoint.wait_async() => Some(event),
                    () = std::future::ready(()) => None,
                };
                let event = match event {
                    Some(event) => event?,
                    None => hub.endpoint.wait_async().await?,
                };
                assert!(event.into_result()?.data() == pattern(id, len_of(id)));
            }
            anyhow::Ok(hub.endpoint.close_async(PATIENCE).await?)
        };
        let closing = spoke.endpoint.close_async(PATIENCE);
        let (received, closed) = runtime.block_on(async { tokio::join!(receiving, closing) });
        received.and(Ok(closed?))
    })
}
