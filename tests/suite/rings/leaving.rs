//! Queue pairs and CQs that go while their completions are unpolled.

use std::time::Duration;

use mlx5_direct::{
    Access, Completion, CompletionQueue, Pool, QpOptions, QpState, QueuePair, Srq, SrqOptions,
};

use super::{all_ready, on_stepped_card, settle};
use crate::harness::{End, Outcome, Rig, connect, filled};

fn full_srq(rig: &Rig, depth: u32) -> anyhow::Result<(Srq, Pool)> {
    let mut srq = rig.b.pd.create_srq(&SrqOptions::new(depth))?;
    let mut pool = rig.b.pd.create_pool(depth as usize, 4096)?;
    srq.fill(0, &mut pool)?;
    Ok((srq, pool))
}

fn client_of(rig: &Rig, srq: &Srq, cq: &CompletionQueue) -> anyhow::Result<(End, QueuePair)> {
    let served = (rig.b.pd).create_qp(&QpOptions::default().srq(srq).context(1), cq, cq)?;
    let client = rig.a.end(&QpOptions::default())?;
    connect(&client.qp, &served)?;
    Ok((client, served))
}

#[test]
fn a_dead_clients_request_is_never_its_successors() -> Outcome {
    on_stepped_card(|rig| {
        let ((srq, _pool), mut cq) = (full_srq(rig, 4)?, rig.b.device.create_cq(512)?);
        let (mut alice, for_alice) = client_of(rig, &srq, &cq)?;
        alice.qp.sender().send_inline(0, b"delete my volume")?;
        settle(rig);
        let number = for_alice.number();
        drop(for_alice);
        let (_bob, for_bob) = client_of(rig, &srq, &cq)?;
        assert_ne!(for_bob.number(), number);
        let done = cq.poll().expect("her request");
        assert_eq!(done.data(), b"delete my volume");
        assert_eq!(
            (done.queue_pair(), done.context()),
            (number, Completion::NO_CONTEXT)
        );
        cq.check_health()?;
        assert_eq!(
            client_of(rig, &srq, &cq)?.1.number(),
            number,
            "it is free once polled"
        );
        Ok(())
    })
}

#[test]
fn dropping_a_cq_gives_its_srq_entries_back_in_either_order() -> Outcome {
    on_stepped_card(|rig| {
        let (mut srq, mut pool) = full_srq(rig, 4)?;
        for session in 0..10 {
            let cq = rig.b.device.create_cq(256)?;
            let (mut client, served) = client_of(rig, &srq, &cq)?;
            client.qp.sender().send_inline(0, b"unread")?;
            settle(rig);
            if session % 2 == 0 {
                drop((served, cq));
            } else {
                drop(cq);
                assert_eq!(served.state()?, QpState::Error, "it takes no more");
            }
            assert_eq!((srq.outstanding(), srq.fill(0, &mut pool)?), (3, 1));
        }
        Ok(())
    })
}

#[test]
fn a_qp_acknowledges_no_message_once_its_cq_has_been_dropped() -> Outcome {
    on_stepped_card(|rig| {
        let (mut client, mut server) = rig.pair()?;
        server.post_receive(1);
        drop(server.cq);
        client.qp.sender().send_inline(2, b"to nobody")?;
        let done = client.cq.wait_timeout(Duration::from_secs(60))?;
        assert!(!done.is_ok());
        Ok(())
    })
}

#[test]
fn a_qp_that_only_serves_memory_needs_no_cq() -> Outcome {
    on_stepped_card(|rig| {
        let options = QpOptions::default().access(Access::REMOTE_WRITE);
        let (mut client, server) = (rig.a.end(&options)?, rig.b.end(&options)?);
        connect(&client.qp, &server.qp)?;
        let region = rig.b.pd.create_region(8, Access::REMOTE_WRITE)?;
        drop(server.cq);
        (client.qp.sender()).write_inline(1, b"served", region.remote())?;
        Ok(client.cq.wait()?.status()?)
    })
}

#[test]
fn a_late_last_receive_event_costs_no_sleep_and_no_entry() -> Outcome {
    on_stepped_card(|rig| {
        let (card, fabric) = (rig.b.card(), rig.b.card().fabric());
        let ((mut srq, mut pool), mut cq) = (full_srq(rig, 2)?, rig.b.device.create_cq(256)?);
        let (mut client, served) = client_of(rig, &srq, &cq)?;
        let message = filled(&mut client.pool, &[1; 4096]);
        client.qp.sender().send(0, message)?;
        assert!((0..3).all(|_| fabric.step()), "the message is under way");
        card.hold_last_wqe_events(true);
        let before = fabric.now();
        drop(served);
        assert_eq!(fabric.now(), before);
        fabric.advance(Duration::from_secs(10));
        assert_eq!(card.live_objects().qps, 1);
        card.hold_last_wqe_events(false);
        settle(rig);
        assert_eq!(all_ready(&mut cq).len(), 1);
        cq.check_health()?;
        assert_eq!((card.live_objects().qps, srq.fill(0, &mut pool)?), (0, 1));
        Ok(())
    })
}

#[test]
fn reconnecting_needs_no_poll_until_the_room_is_really_gone() -> Outcome {
    on_stepped_card(|rig| {
        let (options, mut pool) = (QpOptions::default(), rig.a.pd.create_pool(512, 64)?);
        let mut cq =
            (rig.a.device).create_cq(options.send_cq_capacity() + options.receive_cq_capacity())?;
        let mut sessions = 0;
        let refusal = loop {
            let mut qp = match rig.a.pd.create_qp(&options, &cq, &cq) {
                Ok(qp) => qp,
                Err(error) => break error,
            };
            qp.receiver().recv(0, pool.take().expect("a free buffer"))?;
            qp.drain()?;
            settle(rig);
            sessions += 1;
        };
        assert!(
            sessions > 200 && refusal.to_string().contains("poll it"),
            "{sessions}: {refusal}"
        );
        assert!(cq.poll().is_none());
        rig.a.pd.create_qp(&options, &cq, &cq)?;
        assert_eq!(pool.available(), 512);
        Ok(())
    })
}
