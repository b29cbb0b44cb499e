//! A queue pair leaves its shared receive queue while a message is on its way in.

use std::time::Duration;

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{
    Access, Cause, Completion, ConnectOptions, InlineParts, Op, QpOptions, QpType, QueuePair,
    RendezvousHeader, SrqOptions, TagHeader, TagOpcode, TagSrqOptions,
};

use super::refused;
use crate::harness::{Outcome, connect, expect, is_readable, on_any_card, on_fabric};

fn check(leave: impl Fn(QueuePair) -> anyhow::Result<Option<QueuePair>>) -> Outcome {
    on_fabric(Fabric::stepped(1), Profile::infiniband(), |rig| {
        let fabric = rig.a.card().fabric();
        let options = TagSrqOptions::new(7);
        let mut cq = rig.b.device.create_cq(1024)?;
        let mut srq = rig.b.pd.create_tag_srq(&options, &cq)?;
        // The card fetches the payload by itself only for a QP with no send queue.
        let receiving = QpOptions::default().send_depth(0).srq(&srq);
        let qp = rig.b.pd.create_qp(&receiving, &cq, &cq)?;
        let mut peer = (rig.a).end(&QpOptions::default().access(Access::REMOTE_READ))?;
        connect(&peer.qp, &qp)?;
        let mut pool = rig.b.pd.create_pool(1, 4096)?;
        srq.list.add(1, 5, !0, pool.take().expect("a buffer"))?;
        fabric.run_until_idle();

        let payload = rig.a.pd.create_region(4096, Access::REMOTE_READ)?;
        let header = TagHeader {
            opcode: TagOpcode::Rendezvous,
            ..TagHeader::eager(5, 0)
        };
        let source = RendezvousHeader {
            address: payload.remote().address(),
            key: payload.remote().key(),
            len: 4096,
        };
        let request = InlineParts(&[&header.to_bytes(), &source.to_bytes()]);
        peer.qp.sender().send(2, request)?;
        let notice = loop {
            assert!(fabric.step(), "the request never matched");
            if let Some(notice) = cq.poll() {
                break notice;
            }
        };
        assert_eq!(notice.op(), Op::TagMatched);

        let _kept = leave(qp)?;
        fabric.run_until_idle();
        let receive = cq.poll().expect("the receive that the QP had taken");
        let failure = receive.status().expect_err("no payload");
        assert_eq!((failure.id, failure.cause), (1, Cause::MatchCancelled));
        drop(receive);
        assert_eq!(pool.available(), 1);
        assert!(!is_readable(&rig.b.device, Duration::ZERO));
        Ok(())
    })
}

#[test]
fn a_dropped_qp_gives_back_the_receive_that_it_was_filling() -> Outcome {
    check(|_dropped| Ok(None))
}

#[test]
fn a_reset_qp_gives_back_the_receive_that_it_was_filling() -> Outcome {
    check(|mut qp| {
        qp.reset()?;
        Ok(Some(qp))
    })
}

#[test]
fn receives_from_before_a_reset_are_not_the_next_peers() -> Outcome {
    on_any_card(|rig| {
        let mut srq = rig.b.pd.create_srq(&SrqOptions::new(8))?;
        let mut server = rig.b.end(&QpOptions::default().srq(&srq).context(5))?;
        let capacity = server.cq.capacity();
        // Whether the CQ is resized, and whether it has a health check, with those receives in it.
        for (resizes, checks) in [(false, false), (true, false), (false, true), (false, false)] {
            srq.fill(0, &mut server.pool)?;
            for client in 0..3 {
                server.qp.reset()?;
                let mut peer = rig.a.end(&QpOptions::default())?;
                connect(&peer.qp, &server.qp)?;
                for id in 0..2 {
                    peer.qp.sender().send_inline(id, &[client])?;
                    expect(&mut peer.cq, id).status()?;
                }
            }
            if resizes {
                server.cq.resize(4 * capacity)?;
            }
            let (old, new) = ((0, Completion::NO_CONTEXT), (server.qp.number().get(), 5));
            for (client, owner) in [(0, old), (0, old), (1, old), (1, old), (2, new), (2, new)] {
                if checks {
                    server.cq.check_health()?;
                }
                let done = expect(&mut server.cq, 0);
                assert_eq!(done.data(), [client]);
                assert_eq!((done.queue_pair().get(), done.context()), owner);
            }
        }
        Ok(())
    })
}

#[test]
fn on_a_tag_matching_srq_they_are_polled_before_the_next_peer_comes() -> Outcome {
    on_fabric(Fabric::new(), Profile::infiniband(), |rig| {
        let mut cq = rig.b.device.create_cq(1024)?;
        let mut srq = rig.b.pd.create_tag_srq(&TagSrqOptions::new(7), &cq)?;
        let mut qp = (rig.b.pd).create_qp(&QpOptions::default().srq(&srq), &cq, &cq)?;
        let mut peer = rig.a.end(&QpOptions::default())?;
        connect(&peer.qp, &qp)?;
        let buffer = rig.b.pd.create_pool(1, 4096)?.take().expect("a buffer");
        srq.list.add(1, 5, !0, buffer)?;
        rig.a.card().fabric().run_until_idle();
        (peer.qp.sender()).send_inline(2, &TagHeader::eager(5, 0).to_bytes())?;
        expect(&mut peer.cq, 2).status()?;
        qp.reset()?;
        let successor = rig.a.end(&QpOptions::default())?.qp.endpoint()?;
        refused(qp.connect(&successor), "poll its SRQ's CQ first");
        while cq.poll().is_some() {}
        Ok(qp.connect(&successor)?)
    })
}

#[test]
fn a_dropped_qps_receive_does_not_hold_up_an_xrc_target_with_its_number() -> Outcome {
    on_fabric(Fabric::new(), Profile::infiniband(), |rig| {
        let mut old = rig.b.end(&QpOptions::default())?;
        let mut peer = rig.a.end(&QpOptions::default())?;
        connect(&peer.qp, &old.qp)?;
        (old.qp.receiver()).recv(1, old.pool.take().expect("a buffer"))?;
        peer.qp.sender().send_inline(2, b"unpolled")?;
        expect(&mut peer.cq, 2).status()?;
        let number = old.qp.number();
        drop(old.qp);

        let domain = rig.b.device.create_xrc_domain()?;
        let _srq = (rig.b.pd).create_xrc_srq(&domain, &SrqOptions::new(1), &old.cq)?;
        rig.a.card().fabric().set_next_qp_number(number.get())?;
        let target = domain.create_target(&ConnectOptions::default())?;
        assert_eq!(target.number(), number);
        let initiator = rig.a.end(&QpOptions::new(QpType::XrcInitiator))?;
        Ok(connect(&initiator.qp, &target)?)
    })
}
