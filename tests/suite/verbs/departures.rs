//! A queue pair leaves its shared receive queue while a message is on its way in.

use std::time::Duration;

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{
    Access, Cause, InlineParts, Op, QpOptions, QueuePair, RendezvousHeader, TagHeader, TagOpcode,
    TagSrqOptions,
};

use super::is_readable;
use crate::harness::{Outcome, connect, on_fabric};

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
