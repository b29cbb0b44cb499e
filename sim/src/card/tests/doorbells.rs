//! Each rule about WQEs and doorbells, broken in turn.

use super::rig::*;

/// The rules broken by what `act` does with a two-block NOP.
fn judge(act: impl FnOnce(&mut Rig, &mut Qp, Vec<u8>)) -> Vec<Rule> {
    let mut rig = Rig::new();
    let (mut qp, _far) = rig.pair(Transport::Rc);
    let wqe = Rig::wqe(&qp, 0, SIGNALLED, 0, &pattern(112));
    act(&mut rig, &mut qp, wqe);
    rig.broken_rules()
}

#[test]
fn a_bad_control_segment_is_named_and_fails_its_request() {
    for (byte, value, rule) in [
        (2, 1, Rule::ControlIndex),
        (4, 0xff, Rule::ControlQpNumber),
        (7, 0, Rule::WqeSize),
        (7, 9, Rule::WqeSize),
        (3, 0x77, Rule::Opcode),
    ] {
        let rules = judge(|rig, qp, mut wqe| {
            wqe[byte] = value;
            rig.stage(qp, &wqe);
            rig.net.uar_touched(qp.node.card, qp.node.uar);
            assert_eq!(rig.statuses(qp)[0], 2);
        });
        assert_eq!(rules, [rule]);
    }
    let cut_short = judge(|rig, qp, _| rig.post(qp, SEND, &[inline(&[0; 20])[..16].into()]));
    assert_eq!(cut_short, [Rule::WqeSize]);
}

#[test]
fn bursts_must_repeat_the_ring_ascend_and_alternate() {
    let twice = |second: usize| {
        judge(|rig, qp, _| {
            for offset in [0x800, second] {
                let wqe = Rig::wqe(qp, 0, SIGNALLED, 0, &pattern(112));
                rig.stage(qp, &wqe);
                rig.store_to_uar(qp.node, offset, &wqe);
            }
        })
    };
    assert_eq!(
        (twice(0x900), twice(0x800)),
        (vec![], vec![Rule::BlueFlameHalves])
    );

    let stores = |stores: &[(usize, std::ops::Range<usize>)]| {
        judge(|rig, qp, wqe| {
            rig.stage(qp, &wqe);
            stores
                .iter()
                .for_each(|(offset, part)| rig.store_to_uar(qp.node, *offset, &wqe[part.clone()]));
        })
    };
    assert_eq!(
        stores(&[(0x800, 0..64), (0x840, 0..64)]),
        [Rule::BlueFlameContents]
    );
    assert_eq!(
        stores(&[(0x800, 0..8), (0x810, 16..24), (0x808, 8..16)]),
        [Rule::BlueFlameOrder]
    );
    assert_eq!(
        stores(&[(0x800, 0..64), (0x900, 0..8)]),
        [Rule::BlueFlameOrder]
    );
    assert_eq!(stores(&[(0x800, 0..4)]), [Rule::DoorbellWidth]);
}

#[test]
fn doorbells_and_records_must_agree() {
    assert_eq!(
        judge(|rig, qp, wqe| rig.store_to_uar(qp.node, 0x800, &wqe[..8])),
        [Rule::DoorbellBeforeRecord]
    );
    assert_eq!(
        judge(|rig, _, wqe| rig.store_to_uar(rig.b, 0x800, &wqe[..8])),
        [Rule::DoorbellTarget]
    );
    let early = judge(|rig, qp, wqe| {
        rig.set_state(qp, QpState::Reset);
        rig.post_wqe(qp, &wqe);
    });
    assert_eq!(early, [Rule::SendBeforeReady]);
    let arming = judge(|rig, qp, _| {
        rig.set_record(qp.cq.record + 4, 3u32 << 28);
        rig.store_to_uar(qp.node, 0x20, &u64::from(qp.cq.number.0).to_be_bytes());
    });
    assert_eq!(arming, [Rule::CqArm]);
}

#[test]
fn a_slot_is_not_free_until_a_completion_says_so() {
    let rules = judge(|rig, qp, _| {
        for _ in 0..65 {
            assert_eq!(rig.broken_rules(), []);
            rig.post_with(qp, 0, 0, 0, &[]);
        }
    });
    assert_eq!(rules, [Rule::RingOverrun]);

    let mut rig = Rig::new();
    let (mut near, far) = rig.pair(Transport::Rc);
    rig.set_record(far.record, 17u32);
    rig.post(&mut near, SEND, &[]);
    assert_eq!(rig.broken_rules(), [Rule::RingOverrun]);
}

#[test]
fn the_write_combining_probe_succeeds_only_with_blueflame() {
    for blueflame in [true, false] {
        let mut rig = Rig::with(
            Profile::infiniband().blueflame(blueflame),
            Doorbells::Trapped,
            1,
        );
        let (mut qp, _far) = rig.pair(Transport::Umr);
        let mut wqe = padded(Rig::wqe(&qp, 0, 0, 0, &[]), 64);
        rig.stage(&mut qp, &wqe);
        // The burst arrives late and slowly: the next NOP is already in the ring.
        let next = Rig::wqe(&qp, 0, SIGNALLED, 0, &[]);
        rig.stage(&mut qp, &next);
        wqe[11] = SIGNALLED;
        rig.store_to_uar(qp.node, 0x800, &wqe[..8]);
        assert_eq!(rig.statuses(&mut qp), NONE);
        rig.store_to_uar(qp.node, 0x808, &wqe[8..]);
        assert_eq!(rig.statuses(&mut qp).len(), usize::from(blueflame));
    }
}

#[test]
fn one_touch_of_a_polled_page_finds_every_doorbell() {
    let mut rig = Rig::with(Profile::infiniband(), Doorbells::Polled, 1);
    let mut qps = [rig.pair(Transport::Rc).0, rig.pair(Transport::Rc).0];
    // The second queue's first arming request is all zeros, like a new record.
    for qp in &mut qps {
        rig.stage(qp, &Rig::wqe(qp, 0, SIGNALLED, 0, &[]));
    }
    rig.set_record(qps[1].cq.record + 4, 0u32);
    rig.net.uar_touched(rig.a.card, rig.a.uar);
    assert_eq!(qps.each_mut().map(|qp| rig.statuses(qp)), [[0], [0]]);
    assert_eq!(rig.events(), [EventKind::Completion(qps[1].cq.number)]);
}
