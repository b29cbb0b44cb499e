//! Connecting, querying, draining and resetting.

use std::time::Duration;

use mlx5_direct::{
    Access, AckTimeout, Cause, ConnectOptions, Endpoint, Inline, LinkLayer, Mtu, PortNumber, Psn,
    QpAttributes, QpHandle, QpOptions, QpState, QpType, Request, RnrRetry, RnrTimer,
};

use super::{datagram_end, failure, link_layer, refused};
use crate::harness::{Outcome, connect, expect, filled, next, on_any_card};

/// The attributes that take `qp` to RTR, which a connected twin has just told us.
fn ready_to_receive(qp_type: QpType, twin: &QpAttributes) -> QpAttributes {
    let mut attributes = QpAttributes::for_state(QpState::ReadyToReceive);
    if qp_type.is_connected() {
        (attributes.address, attributes.mtu) = (twin.address, twin.mtu);
        (attributes.remote_qp, attributes.receive_psn) = (twin.remote_qp, twin.receive_psn);
        (attributes.responder_depth, attributes.rnr_timer) = (twin.responder_depth, twin.rnr_timer);
    }
    attributes
}

/// Takes `qp` from INIT through each state that a program can choose, as `observer` sees it.
fn walk(
    qp: &QpHandle,
    observer: &QpHandle,
    peer: &Endpoint,
    mut reset: impl FnMut() -> Outcome,
) -> Outcome {
    let qp_type = qp.options().qp_type;
    let query = |state| -> anyhow::Result<QpAttributes> {
        let info = observer.query()?;
        assert_eq!(
            (info.state, info.attributes.state),
            (state, Some(state)),
            "{qp_type}"
        );
        assert_eq!(info.options.qp_type, qp_type);
        Ok(info.attributes)
    };
    let init = query(QpState::Init)?;
    assert_eq!(
        (init.port, init.address, init.send_psn),
        (Some(PortNumber::FIRST), None, None)
    );
    assert_eq!(
        init.queue_key,
        (qp_type == QpType::Ud).then_some(ConnectOptions::DEFAULT_QUEUE_KEY)
    );
    if qp_type.is_connected() {
        qp.connect(peer)?;
    } else {
        qp.activate()?;
    }
    let sending = query(QpState::ReadyToSend)?;
    assert_eq!(sending.remote_qp, qp_type.is_connected().then_some(peer.qp));
    assert_eq!(
        sending.retry_count.is_some(),
        matches!(qp_type, QpType::Rc | QpType::XrcInitiator)
    );
    qp.modify(&QpAttributes::for_state(QpState::Error))?;
    assert_eq!(query(QpState::Error)?.remote_qp, sending.remote_qp);
    reset()?;
    assert_eq!(
        query(QpState::Reset)?,
        QpAttributes::for_state(QpState::Reset)
    );
    qp.initialise()?;
    qp.modify(&ready_to_receive(qp_type, &sending))?;
    let receiving = query(QpState::ReadyToReceive)?;
    assert_eq!(
        (receiving.address, receiving.send_psn),
        (sending.address, None)
    );

    reset()?;
    qp.initialise()?;
    qp.modify(&QpAttributes::for_state(QpState::Error))?;
    let never_ready = query(QpState::Error)?;
    // Of a target, which other handles can move, only the card knows, and it may keep an old peer.
    if qp_type != QpType::XrcTarget {
        assert_eq!(
            (
                never_ready.address,
                never_ready.remote_qp,
                never_ready.send_psn
            ),
            (None, None, None)
        );
    }
    Ok(())
}

#[test]
fn a_query_tells_the_live_state_of_every_type() -> Outcome {
    on_any_card(|rig| {
        let peer = rig.b.end(&QpOptions::default())?.qp.endpoint()?;
        for qp_type in [QpType::Rc, QpType::Uc, QpType::Ud, QpType::XrcInitiator] {
            let mut qp = rig.a.end(&QpOptions::new(qp_type))?.qp;
            let handle = qp.handle();
            walk(&handle, &handle, &peer, || Ok(qp.reset()?))?;
        }
        let (domain, options) = (rig.a.device.create_xrc_domain()?, ConnectOptions::default());
        for through_opened in [false, true] {
            let created = domain.create_target(&options)?;
            let opened = domain.open_target(created.number(), &options)?;
            let (qp, observer) = if through_opened {
                (&opened, &created)
            } else {
                (&created, &opened)
            };
            walk(qp, observer, &peer, || {
                Ok(qp.modify(&QpAttributes::for_state(QpState::Reset))?)
            })?;
        }
        Ok(())
    })
}

#[test]
fn a_query_gives_the_send_capacities_that_posts_really_have() -> Outcome {
    on_any_card(|rig| {
        let asked = QpOptions::default()
            .send_depth(5)
            .receive_depth(5)
            .max_inline(70)
            .send_segments(2);
        let (mut a, _b) = rig.pair_with(&asked)?;
        let granted = a.qp.query()?.options;
        let sizes = [
            granted.send_depth,
            granted.max_inline,
            granted.send_segments,
            granted.receive_depth,
        ];
        assert_eq!(sizes, [5, 92, 6, 8]);
        assert_eq!(
            (0..)
                .take_while(|&id| a.qp.sender().post(Request::nop(id)).is_ok())
                .count(),
            5
        );
        Ok(())
    })
}

#[test]
fn every_attribute_can_be_set_and_comes_back_from_the_card() -> Outcome {
    on_any_card(|rig| {
        let chosen = ConnectOptions {
            access: Access::REMOTE_READ | Access::REMOTE_WRITE,
            mtu: Mtu::from_bytes(512),
            responder_depth: Some(4),
            initiator_depth: Some(2),
            psn: Some(Psn::new(0xff_fffe)),
            ack_timeout: AckTimeout::at_least(Duration::from_secs(1)),
            retry_count: 5,
            rnr_timer: RnrTimer::at_least(Duration::from_millis(5)),
            rnr_retry: RnrRetry::Times(3),
            service_level: 3,
            traffic_class: 0x68,
            flow_label: 0x12345,
            hop_limit: 9,
            always_route: true,
            ..ConnectOptions::default()
        };
        let (mut a, mut b) = (
            rig.a
                .end(&QpOptions::default().connection(chosen.clone()))?,
            rig.b.end(&QpOptions::default())?,
        );
        // An endpoint travels as bytes or as text.
        a.qp.connect(&b.qp.endpoint()?.to_string().parse()?)?;
        b.qp.connect(&Endpoint::from_bytes(&a.qp.endpoint()?.to_bytes())?)?;
        let live = a.qp.query()?.attributes;
        assert_eq!(
            (live.access, live.mtu, live.send_psn),
            (Some(chosen.access), chosen.mtu, chosen.psn)
        );
        assert_eq!(
            (live.responder_depth, live.initiator_depth, live.retry_count),
            (Some(4), Some(2), Some(5))
        );
        assert_eq!(
            (live.ack_timeout, live.rnr_timer),
            (Some(chosen.ack_timeout), Some(chosen.rnr_timer))
        );
        assert_eq!(live.rnr_retry, Some(chosen.rnr_retry));
        let address = live.address.expect("a path");
        let route = address.route.expect("a global route");
        assert_eq!(
            (address.service_level, route.destination),
            (3, b.qp.endpoint()?.gid)
        );
        assert_eq!((route.traffic_class, route.flow_label), (0x68, 0x12345));
        // On RoCE the kernel takes the hop limit from its routing table.
        assert!(route.hop_limit == 9 || link_layer(&rig.a)? == LinkLayer::Ethernet);

        // The other side's defaults follow what this one can do.
        let defaults = b.qp.query()?.attributes;
        assert_eq!(
            (defaults.mtu, defaults.initiator_depth),
            (chosen.mtu, Some(4))
        );
        assert_eq!(
            (defaults.retry_count, defaults.rnr_retry),
            (Some(7), Some(RnrRetry::Forever))
        );
        b.post_receive(0);
        a.qp.sender().send(1, filled(&mut a.pool, &[0; 1500]))?;
        expect(&mut a.cq, 1).status()?;
        assert_eq!(
            a.qp.query()?.attributes.send_psn,
            Some(Psn::new(1)),
            "three packets on"
        );
        Ok(())
    })
}

#[test]
fn a_query_reports_the_errors_that_the_card_finds() -> Outcome {
    on_any_card(|rig| {
        let (mut a, b) = rig.pair()?;
        let closed = rig.b.pd.create_region(8, Access::empty())?;
        a.qp.sender().write_inline(1, b"denied", closed.remote())?;
        assert_eq!(failure(&mut a.cq), (1, Cause::RemoteAccess));
        assert_eq!(
            (a.qp.query()?.state, b.qp.query()?.state),
            (QpState::Error, QpState::Error)
        );

        // An unreliable QP loses only its send queue, and can have it back.
        let mut ud = datagram_end(&rig.a, QpOptions::new(QpType::Ud))?;
        let itself = ud.qp.recipient(&ud.qp.endpoint()?)?;
        let mut foreign = rig.a.device.create_pd()?.create_pool(1, 64)?;
        ud.post_receive(2);
        ud.qp
            .sender()
            .post(Request::send(3, filled(&mut foreign, b"wrong key")).to(&itself))?;
        assert_eq!(failure(&mut ud.cq), (3, Cause::LocalProtection));
        assert_eq!(ud.qp.state()?, QpState::SendQueueError);
        ud.qp
            .modify(&QpAttributes::for_state(QpState::ReadyToSend))?;
        ud.qp
            .sender()
            .post(Request::send(4, Inline(b"again")).to(&itself))?;
        assert!(
            [(); 2]
                .map(|()| next(&mut ud.cq))
                .iter()
                .all(|done| done.is_ok())
        );
        Ok(())
    })
}

#[test]
fn a_drained_qp_gives_everything_back_and_connects_again() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        for round in 0..3 {
            b.post_receive(0);
            a.qp.sender().send_inline(0, &[round; 50])?;
            assert_eq!(expect(&mut b.cq, 0).data(), [round; 50]);
            expect(&mut a.cq, 0).status()?;

            // The peer has no receive for these.
            (1..3).for_each(|id| a.post_receive(id));
            a.qp.sender()
                .post(Request::send(3, filled(&mut a.pool, b"stuck")).unsignalled())?;
            a.qp.sender()
                .stage(Request::send(4, filled(&mut a.pool, b"staged")))?;
            refused(a.qp.reset(), "4 requests outstanding");
            a.qp.drain()?;
            a.post_receive(5);
            a.qp.sender().send(6, filled(&mut a.pool, b"after"))?;
            let mut flushed = [(); 6].map(|()| failure(&mut a.cq));
            flushed.sort_by_key(|(id, _)| *id);
            assert_eq!(flushed, [1, 2, 3, 4, 5, 6].map(|id| (id, Cause::Flushed)));
            assert_eq!((a.qp.outstanding(), a.pool.available()), (0, 256));

            refused(
                a.qp.modify(&QpAttributes::for_state(QpState::Reset)),
                "QueuePair::reset",
            );
            a.qp.reset()?;
            b = rig.b.end(&QpOptions::default())?;
            connect(&a.qp, &b.qp)?;
        }
        Ok(())
    })
}

#[test]
fn a_qp_whose_last_request_was_unsignalled_drains_and_resets() -> Outcome {
    on_any_card(|rig| {
        let mut a = rig.a.end(&QpOptions::default())?;
        // The driver follows it with a no-op of its own, which nobody may be left waiting for.
        for (id, delivered) in (0..).zip([true, false, true, true, false]) {
            let mut b = rig.b.end(&QpOptions::default())?;
            connect(&a.qp, &b.qp)?;
            a.qp.sender()
                .post(Request::send(id, filled(&mut a.pool, b"quiet")).unsignalled())?;
            if delivered {
                b.post_receive(0);
                expect(&mut b.cq, 0).status()?;
            }
            a.qp.drain()?;
            assert_eq!((next(&mut a.cq).id(), a.qp.outstanding()), (id, 0));
            a.qp.reset()?;
        }
        assert!(a.cq.poll().is_none());
        assert_eq!((a.qp.sender().room(), a.pool.available()), (128, 256));
        Ok(())
    })
}

#[test]
fn a_transition_that_the_kernel_refuses_names_what_is_wrong() -> Outcome {
    on_any_card(|rig| {
        let a = rig.a.end(&QpOptions::default())?;
        refused(
            a.qp.modify(&QpAttributes::for_state(QpState::ReadyToSend)),
            "the QP is in INIT, and must be in RTR",
        );
        refused(
            a.qp.modify(&QpAttributes::for_state(QpState::ReadyToReceive)),
            "lack address, mtu",
        );
        let surplus = QpAttributes {
            retry_count: Some(1),
            ..QpAttributes::for_state(QpState::Init)
        };
        refused(a.qp.modify(&surplus), "must not have retry_count");
        let nowhere = Endpoint {
            lid: Default::default(),
            gid: Default::default(),
            ..a.qp.endpoint()?
        };
        refused(a.qp.connect(&nowhere), "the peer has no");
        assert_eq!(a.qp.state()?, QpState::Init);
        a.qp.connect(&a.qp.endpoint()?)?;
        refused(
            a.qp.modify(&QpAttributes::for_state(QpState::SendQueueDrained)),
            "the SQD state is not supported",
        );
        Ok(())
    })
}
