//! The fabric's clock, and the calls that wait by it.

use std::thread;
use std::time::Duration;

use mlx5_direct::cm::{self, Options};
use mlx5_direct::sim::Impairment;
use mlx5_direct::tagged::{ANY, Event, TagOptions};
use mlx5_direct::{Cause, Error};

use super::{cause, connection, listen, stepped};
use crate::harness::{Outcome, PATIENCE, expect, filled, named_device, pattern, skip};

const DAY: Duration = Duration::from_secs(24 * 3600);
const DELAY: Duration = Duration::from_millis(3);

#[test]
fn a_wait_does_the_cards_work_and_times_out_by_its_clock() -> Outcome {
    stepped(1, |rig, fabric| {
        let (mut a, mut b) = rig.pair()?;
        b.post_receive(1);
        let message = pattern(1, 4000);
        a.qp.sender().send(2, filled(&mut a.pool, &message))?;
        assert_eq!(b.cq.wait()?.data(), message);
        a.cq.wait()?.status()?;

        let start = fabric.now();
        assert!(matches!(
            b.cq.wait_timeout(DAY),
            Err(Error::TimedOut { .. })
        ));
        assert_eq!(fabric.now() - start, DAY);
        Ok(())
    })
}

#[test]
fn completions_carry_the_time_at_which_a_delayed_message_arrived() -> Outcome {
    const START: Duration = Duration::from_secs(5);
    stepped(1, |rig, fabric| {
        let (mut a, mut b) = rig.pair()?;
        let slow = Impairment::none().delay(DELAY);
        rig.a.card().impair_paths_with(rig.b.card(), slow);
        b.post_receive(1);
        fabric.advance(START);
        assert_eq!(fabric.now(), START);
        a.qp.sender().send_inline(2, b"tick")?;
        fabric.advance(DELAY - Duration::from_micros(1));
        assert!(b.cq.poll().is_none());
        fabric.advance(2 * DELAY);

        for (host, end, id, due) in [(&rig.b, &mut b, 1, DELAY), (&rig.a, &mut a, 2, 2 * DELAY)] {
            let stamp = expect(&mut end.cq, id).timestamp().expect("a stamp");
            let time = host.device.clock()?.time(stamp);
            let time = Duration::from_nanos(time.as_nanos()) - fabric.epoch();
            assert!(
                time.abs_diff(START + due) < Duration::from_micros(1),
                "{time:?}"
            );
        }
        Ok(())
    })
}

#[test]
fn a_sender_runs_out_of_retries_inside_its_wait() -> Outcome {
    stepped(1, |rig, fabric| {
        let (mut a, _b) = rig.pair()?;
        (rig.a.card()).impair_path_to(rig.b.card(), Impairment::partition());
        a.qp.sender().send_inline(1, b"tick")?;
        assert_eq!(cause(&a.cq.wait()?), Some(Cause::RetriesExhausted));
        // Eight time-outs of 67.1 ms.
        assert_eq!(fabric.now().as_millis(), 536);
        Ok(())
    })
}

#[test]
fn a_connection_that_nobody_accepts_times_out_by_the_fabrics_clock() -> Outcome {
    stepped(1, |rig, fabric| {
        let listener = listen(rig)?;
        let options = Options::on(&rig.b.pd).timeout(DAY);
        let refused = cm::connect_with(listener.local_addr(), &options);
        assert!(matches!(refused, Err(Error::TimedOut { .. })));
        assert_eq!(fabric.now(), DAY);
        Ok(())
    })
}

#[test]
fn a_tag_endpoint_waits_in_one_thread() -> Outcome {
    stepped(1, |rig, fabric| {
        let mut a = rig.a.pd.create_tag_endpoint(&TagOptions::default())?;
        let mut b = rig.b.pd.create_tag_endpoint(&TagOptions::default())?;
        let (near, far) = (a.create_peer()?, b.create_peer()?);
        a.connect(near, &b.address(far)?)?;
        b.connect(far, &a.address(near)?)?;
        b.recv(
            1,
            0,
            ANY,
            rig.b.pd.create_pool(1, 64)?.take().expect("a buffer"),
        )?;
        a.inject(near, 7, b"tick")?;
        assert_eq!(b.wait()?.into_result()?.data(), b"tick");

        // Only a keep-alive, sent by the fabric's clock, can find this out.
        (rig.a.card()).impair_paths_with(rig.b.card(), Impairment::partition());
        b.recv_from(
            2,
            far,
            0,
            ANY,
            rig.b.pd.create_pool(1, 64)?.take().expect("a buffer"),
        )?;
        let events = [b.wait_timeout(PATIENCE)?, b.wait_timeout(PATIENCE)?];
        assert!(
            events
                .iter()
                .any(|event| matches!(event, &Event::PeerFailed(peer, _) if peer == far))
        );
        assert!(fabric.now() > Duration::from_millis(500));
        Ok(())
    })
}

#[test]
fn the_tasks_of_one_runtime_share_the_clock() -> Outcome {
    if named_device().is_some() {
        return skip("it needs a stepped fabric");
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let run = || {
        let mut end = Duration::ZERO;
        stepped(1, |rig, fabric| {
            let slow = Impairment::none().delay(DELAY);
            rig.a.card().impair_paths_with(rig.b.card(), slow);
            let (mut listener, options) = (listen(rig)?, Options::on(&rig.b.pd));
            let address = listener.local_addr();
            let server = async {
                let mut server = listener.accept_async().await?;
                let buffer = rig.a.pd.create_pool(1, 64)?.take().expect("a buffer");
                server.receiver().recv(1, buffer)?;
                assert_eq!(server.wait_async().await?.data(), b"tick");
                anyhow::Ok(server)
            };
            let client = async {
                let mut client = cm::connect_async(address, &options).await?;
                client.sender().send_inline(2, b"tick")?;
                client.wait_async().await?.status()?;
                anyhow::Ok(client)
            };
            runtime.block_on(async { tokio::try_join!(server, client) })?;
            end = fabric.now();
            Ok(())
        })
        .map(|()| end)
    };
    let end = run()?;
    // The request and the reply, and then the message and its acknowledgement.
    assert!((4 * DELAY..5 * DELAY).contains(&end), "{end:?}");
    assert_eq!(run()?, end);
    Ok(())
}

#[test]
fn a_time_out_leaves_time_for_another_thread_to_act() -> Outcome {
    stepped(1, |rig, fabric| {
        let (mut server, mut client) = connection(rig, &mut listen(rig)?)?;
        let buffer = rig.a.pd.create_pool(1, 64)?.take().expect("a buffer");
        server.receiver().recv(1, buffer)?;
        thread::scope(|scope| {
            // This thread has used the fabric, so the other's wait must allow for it.
            let waiter = scope.spawn(|| server.wait_timeout(PATIENCE));
            while fabric.now() < Duration::from_millis(5) {
                thread::sleep(Duration::from_millis(1));
            }
            client.sender().send_inline(2, b"tick")?;
            assert_eq!(waiter.join().expect("no panic")?.data(), b"tick");
            Ok(())
        })
    })
}
