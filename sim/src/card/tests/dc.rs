//! DC initiators and targets.

use std::time::Duration;

use super::rig::*;

const KEY: u64 = 0x3132_3334_3536_3738;
const FETCH_ADD: u8 = 0x12;
const REMOTE_ABORTED: u8 = 0x22;

pub struct Target {
    pub qp: Qp,
    pub srq: Srq,
}

pub fn target(rig: &mut Rig, node: Node) -> Target {
    let srq = rig.srq(node, SrqKind::Basic);
    let qp = rig.qp(node, Transport::DcTarget, |config| {
        config.receive = Receive::Shared(srq.number);
        (config.log_send_size, config.send_cq, config.access_key) = (None, None, KEY);
    });
    rig.bring_up(&qp, &qp, &TO_RTS[..2], |_| {});
    Target { qp, srq }
}

pub fn initiator(rig: &mut Rig) -> Qp {
    let qp = rig.qp(rig.a, Transport::DcInitiator, |config| {
        config.receive = Receive::None
    });
    rig.bring_up(&qp, &qp, &TO_RTS, |changes| changes.retry_count = Some(7));
    qp
}

fn recover(rig: &mut Rig, qp: &mut Qp) {
    rig.set_state(qp, QpState::Reset);
    qp.posted = 0;
    rig.set_record(qp.record + 4, 0u32);
    rig.bring_up(qp, qp, &TO_RTS, |_| {});
}

fn vector(rig: &Rig, target: &Target, key: u64) -> Vec<u8> {
    let lid = rig.net.port(target.qp.node.card).unwrap().lid;
    let fields = [target.qp.number.0 | 1 << 31, lid.into()].map(u32::to_be_bytes);
    padded([&key.to_be_bytes(), fields.as_flattened()].concat(), 48)
}

/// Posts a buffer that takes a message of many packets.
fn post_long(rig: &mut Rig, target: &mut Target, slot: u16) -> u64 {
    let address = rig.alloc(8192);
    let segment = pointer(target.qp.node.key, address, 8192);
    rig.post_shared_at(&mut target.srq, slot, &segment);
    address
}

fn run_out_timers(rig: &mut Rig) {
    rig.net.run_until_idle();
    while rig.net.next_deadline().is_some() {
        rig.tick();
    }
}

#[test]
fn an_initiator_reaches_several_targets_in_order() {
    let mut rig = Rig::new();
    let mut targets = [rig.b, rig.a].map(|node| target(&mut rig, node));
    let mut qp = initiator(&mut rig);
    let mut buffers = Vec::new();
    for (byte, which) in [(1, 0), (2, 0), (3, 1), (4, 0)] {
        let target = &mut targets[which];
        buffers.push(rig.post_shared(target.qp.node, &mut target.srq));
        rig.post(&mut qp, SEND, &[vector(&rig, target, KEY), inline(&[byte])]);
    }
    assert_eq!(rig.statuses(&mut qp), [0; 4]);
    assert_eq!(
        buffers
            .iter()
            .map(|&at| rig.read(at, 1)[0])
            .collect::<Vec<_>>(),
        [1, 2, 3, 4]
    );
    let arrival = rig.one(&mut targets[1].qp.cq);
    assert_eq!(
        (arrival.len(), arrival.field(57, 3), arrival.field(33, 3)),
        (1, targets[1].qp.number.0.into(), Qp::USER_INDEX.into())
    );
    assert_eq!(rig.events(), []);
}

#[test]
fn a_bad_request_fails_its_initiator_and_spares_the_target() {
    type Request = fn(&Rig, &Target) -> (u8, [Vec<u8>; 2]);
    let cases: [(Request, u8, &[u8]); 3] = [
        (
            |rig, to| (SEND, [vector(rig, to, KEY ^ 1 << 40), inline(b"key")]),
            0x13,
            &[0],
        ),
        (
            |rig, to| {
                (
                    WRITE,
                    [
                        vector(rig, to, KEY),
                        [remote(Mkey(0x700), 0), inline(b"rkey")].concat(),
                    ],
                )
            },
            0x13,
            &[0],
        ),
        (
            |rig, to| (SEND, [vector(rig, to, KEY), pointer(rig.a.key, 0, 129)]),
            0x12,
            &[1, 0],
        ),
    ];
    for (request, status, received) in cases {
        let mut rig = Rig::new();
        let (node, mut qp) = (rig.b, initiator(&mut rig));
        let mut target = target(&mut rig, node);
        for _ in 0..3 {
            rig.post_shared(node, &mut target.srq);
        }
        let (opcode, segments) = request(&rig, &target);
        let good = [vector(&rig, &target, KEY), inline(b"good")];
        rig.post(&mut qp, opcode, &segments);
        rig.post(&mut qp, SEND, &good);
        assert_eq!(rig.statuses(&mut qp), [status, 5]);
        assert_eq!(
            (rig.state(&qp), rig.state(&target.qp)),
            (QpState::Error, QpState::Rtr)
        );

        recover(&mut rig, &mut qp);
        rig.post(&mut qp, SEND, &good);
        assert_eq!(rig.statuses(&mut qp), [0]);
        assert_eq!(rig.statuses(&mut target.qp), received);
        assert_eq!(rig.events(), []);
    }
}

#[test]
fn a_dead_target_flushes_the_requests_for_live_ones() {
    let mut rig = Rig::new();
    let [dead, mut live] = [rig.b; 2].map(|node| target(&mut rig, node));
    let mut qp = initiator(&mut rig);
    rig.net.destroy_qp(dead.qp.number).unwrap();
    rig.post_shared(rig.b, &mut live.srq);
    for target in [&dead, &live] {
        rig.post(&mut qp, SEND, &[vector(&rig, target, KEY)]);
    }
    run_out_timers(&mut rig);
    assert_eq!(
        (rig.statuses(&mut qp), rig.statuses(&mut live.qp)),
        (vec![0x15, 5], vec![])
    );
}

#[test]
fn initiators_share_a_target_over_a_bad_path() {
    for seed in 0..20 {
        let mut rig = Rig::with(Profile::infiniband(), Doorbells::Trapped, seed);
        let path = Impairment::none()
            .loss(0.03)
            .duplication(0.1)
            .reordering(0.1, Duration::from_micros(50));
        rig.net.impair(rig.a.card, rig.b.card, path);
        rig.net.impair(rig.b.card, rig.a.card, path);
        let mut targets = [rig.b; 2].map(|node| target(&mut rig, node));
        let mut qps = [(); 3].map(|()| initiator(&mut rig));
        let (message, counter) = (pattern(5000), rig.alloc(8));
        let source = rig.store(&message);
        let mut landed = Vec::new();
        for (slot, qp) in (0..).zip(&mut qps) {
            for target in &mut targets {
                let (to, copy, old) = (vector(&rig, target, KEY), rig.alloc(5000), rig.alloc(8));
                landed.extend([post_long(&mut rig, target, slot), copy]);
                let (local, far) = (rig.a.key, rig.b.key);
                let one = padded(1u64.to_be_bytes().into(), 16);
                rig.post(qp, SEND, &[to.clone(), pointer(local, source, 5000)]);
                rig.post(
                    qp,
                    READ,
                    &[to.clone(), remote(far, source), pointer(local, copy, 5000)],
                );
                rig.post(
                    qp,
                    FETCH_ADD,
                    &[to, remote(far, counter), one, pointer(local, old, 8)],
                );
            }
        }
        run_out_timers(&mut rig);
        for qp in &mut qps {
            assert_eq!(rig.statuses(qp), [0; 6], "seed {seed}");
        }
        for target in &mut targets {
            assert_eq!(rig.statuses(&mut target.qp), [0; 3], "seed {seed}");
        }
        assert!(landed.iter().all(|&at| rig.read(at, 5000) == message));
        assert_eq!(rig.read(counter, 8), 6u64.to_ne_bytes());
    }
}

#[test]
fn a_message_that_stops_halfway_gives_its_buffer_back() {
    type End = fn(&mut Rig, &mut Qp, &Target);
    let ends: [(End, &[u8]); 3] = [
        (|rig, _, _| run_out_timers(rig), &[REMOTE_ABORTED]),
        (
            |rig, qp, to| rig.post(qp, SEND, &[vector(rig, to, KEY)]),
            &[REMOTE_ABORTED, 0],
        ),
        (|rig, _, to| rig.set_state(&to.qp, QpState::Error), &[5]),
    ];
    for (end, statuses) in ends {
        let mut rig = Rig::new();
        let (node, mut qp) = (rig.b, initiator(&mut rig));
        let mut target = target(&mut rig, node);
        let buffer = post_long(&mut rig, &mut target, 0);
        post_long(&mut rig, &mut target, 1);
        let source = rig.store(&pattern(8192));
        let segments = [vector(&rig, &target, KEY), pointer(rig.a.key, source, 8192)];
        rig.post(&mut qp, SEND, &segments);
        while rig.read(buffer, 1) == [0] {
            assert!(rig.net.step());
        }
        recover(&mut rig, &mut qp);
        assert_eq!(rig.statuses(&mut target.qp), NONE);
        end(&mut rig, &mut qp, &target);
        assert_eq!(rig.statuses(&mut target.qp), statuses);
        assert_eq!(rig.net.next_deadline(), None);
    }
}

#[test]
fn a_card_without_dc_refuses_both_ends() {
    let mut rig = Rig::with(Profile::connectx4_lx(), Doorbells::Trapped, 1);
    for transport in [Transport::DcInitiator, Transport::DcTarget] {
        let created = rig
            .net
            .create_qp(rig.a.card, QpConfig::new(transport, rig.a.pd));
        assert_eq!(created, Err(CommandError::Unsupported("DC")));
    }
}
