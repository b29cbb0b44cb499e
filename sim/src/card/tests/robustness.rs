//! Nonsense in the rings, and faults at any moment, never panic or hang the card.

use std::time::Duration;

use super::rig::*;
use super::tags::Tagged;

const OPCODES: [u8; 14] = [
    0, 1, 8, 9, 0xa, 0xa, 0xa, 0xb, 0x10, 0x11, 0x12, 0x25, 0x28, 0x28,
];

/// A segment that is often nearly right.
fn segment(rng: &mut fastrand::Rng, keys: [Mkey; 2]) -> Vec<u8> {
    let (key, address) = (
        rng.choice(keys).unwrap(),
        rng.choice([0, 4090, UNPINNED - 4, u64::MAX]).unwrap(),
    );
    match rng.u8(..6) {
        0 => pointer(key, address, rng.u32(..5000)),
        1 => remote(key, address),
        2 => padded(
            vec![rng.u8(..3) << 4, rng.u8(..) & 0xc0, 0, rng.u8(..9)],
            16,
        ),
        3 => inline(&[&padded(vec![rng.u8(..4)], 16), &remote(key, address)[..]].concat()),
        4 => vec![0; 16],
        _ => std::iter::repeat_with(|| rng.u8(..)).take(16).collect(),
    }
}

#[test]
fn random_work_and_faults_end_in_an_idle_card() {
    let mut completions = 0;
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut t = Tagged::new(
            Profile::infiniband().quirks(Quirks::from_bits_truncate(rng.u32(..))),
            seed,
        );
        let (near, far) = t.rig.pair(
            rng.choice([Transport::Rc, Transport::Uc, Transport::Ud, Transport::Xrc])
                .unwrap(),
        );
        let (rig, mut qps) = (&mut t.rig, [t.sender, t.receiver, t.command, near, far]);
        let keys = [rig.a.key, rig.b.key];
        let bad = (Impairment::none().loss(0.1).duplication(0.2))
            .reordering(0.2, Duration::from_millis(100));
        if rng.bool() {
            rig.net.impair(rig.a.card, rig.b.card, bad);
            rig.net.impair(rig.b.card, rig.a.card, bad);
        }
        for _ in 0..40 {
            let qp = &mut qps[rng.usize(..5)];
            let body: Vec<u8> = (0..rng.usize(..9))
                .flat_map(|_| segment(&mut rng, keys))
                .collect();
            match rng.u8(..20) {
                0 => rig.set_record(
                    rng.choice([qp.record, qp.record + 4, qp.cq.record, t.srq.record])
                        .unwrap(),
                    rng.u16(..),
                ),
                1 => rig.store_to_uar(
                    qp.node,
                    rng.choice([0x20, 0x800, 0x808, 0xff8, 0x1000]).unwrap(),
                    &body,
                ),
                2 => {
                    let faults = [
                        Fault::CqError(None),
                        Fault::QpFatal(None),
                        Fault::LinkDown,
                        Fault::LinkUp,
                        Fault::Removal,
                        Fault::TornWrite,
                        Fault::UnacknowledgedWrite,
                        Fault::PowerLoss,
                        Fault::RetriesExhausted,
                    ];
                    rig.net
                        .inject(qp.node.card, rng.choice(faults).unwrap())
                        .ok();
                }
                3 => rig.set_state(qp, rng.choice([QpState::Reset, QpState::Error]).unwrap()),
                4..8 => rig.post_scatter(qp, &body),
                // Nonsense seldom gets onto the wire, so some requests are sound.
                8..17 => {
                    let (near, far) = (qp.node.key, keys[usize::from(qp.node.key == keys[0])]);
                    let local = pointer(near, 0, rng.u32(1..5000));
                    match rng.choice([SEND, WRITE, WRITE + 1, READ]).unwrap() {
                        SEND => rig.post(qp, SEND, &[local]),
                        opcode => rig.post(qp, opcode, &[remote(far, 8192), local]),
                    }
                    rig.post_receive(qp, 5000);
                }
                _ => rig.post(qp, rng.choice(OPCODES).unwrap(), &[body]),
            }
            for _ in 0..rng.u8(..3) {
                rig.net.step();
            }
            rig.net
                .set_time(rig.net.next_deadline().unwrap_or_default());
        }
        for qp in &mut qps {
            completions += rig.statuses(qp).len();
            rig.net.destroy_qp(qp.number).unwrap();
        }
        rig.net.destroy_srq(t.srq.number).unwrap();
        rig.net.set_time(rig.net.time() + Duration::from_secs(1));
        rig.broken_rules();
        assert_eq!(rig.net.next_deadline(), None, "seed {seed}");
    }
    assert!(
        completions > 1000,
        "only {completions} requests got as far as a completion"
    );
}
