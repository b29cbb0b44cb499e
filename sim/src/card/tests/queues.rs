//! Completion queues, shared receive queues and the queue pair's states.

use super::rig::*;

fn arm(rig: &mut Rig, qp: &Qp, sequence: u32, solicited: bool) {
    let word = sequence << 28 | u32::from(solicited) << 24 | qp.cq.consumed;
    rig.set_record(qp.cq.record + 4, word);
    rig.store_to_uar(
        qp.node,
        0x20,
        &[word, qp.cq.number.0].map(u32::to_be_bytes).concat(),
    );
}

#[test]
fn an_armed_queue_raises_one_event_for_each_sequence_number() {
    let mut rig = Rig::new();
    let (mut qp, _far) = rig.pair(Transport::Rc);
    let event = [EventKind::Completion(qp.cq.number)];
    arm(&mut rig, &qp, 0, false);
    assert_eq!(rig.events(), []);
    rig.post(&mut qp, 0, &[]);
    rig.post(&mut qp, 0, &[]);
    rig.net.run_until_idle();
    assert_eq!(rig.events(), event);
    arm(&mut rig, &qp, 0, false);
    assert_eq!(rig.events(), []);
    // Its completions are still unread.
    arm(&mut rig, &qp, 1, false);
    assert_eq!(rig.events(), event);
    arm(&mut rig, &qp, 3, false);
    assert_eq!(rig.broken_rules(), [Rule::CqArm]);
}

#[test]
fn solicited_arming_waits_for_a_solicited_message() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.pair(Transport::Rc);
    arm(&mut rig, &far, 0, true);
    for (flags, events) in [(0, 0), (2, 1)] {
        rig.post_receive(&mut far, 1);
        rig.post_with(&mut near, SEND, flags, 0, &[]);
        rig.one(&mut far.cq);
        assert_eq!(rig.events().len(), events);
    }
    arm(&mut rig, &far, 1, true);
    assert_eq!(rig.events(), []);
}

#[test]
fn overrunning_a_completion_queue_fails_it_and_its_queue_pairs() {
    let mut rig = Rig::new();
    let cq = rig.cq(rig.a, 1, CqeSize::Bytes64);
    let mut qp = rig.qp_on(rig.a, cq, Transport::Rc, |_| {});
    rig.bring_up(&qp, &qp, &TO_RTS, |_| {});
    (0..3).for_each(|_| rig.post(&mut qp, 0, &[]));
    assert_eq!(rig.broken_rules(), [Rule::CqOverrun]);
    assert_eq!(
        rig.events(),
        [
            EventKind::CqError(qp.cq.number, CqFailure::Overrun),
            EventKind::Qp(qp.number, QpEvent::Fatal)
        ]
    );
    assert_eq!(rig.statuses(&mut qp), [0, 0]);
}

#[test]
fn a_resized_queue_ends_with_a_marker_and_goes_on_in_the_new_ring() {
    let mut rig = Rig::new();
    let (mut qp, _far) = rig.pair(Transport::Rc);
    let ring = rig.alloc(256);
    rig.net
        .resize_cq(qp.cq.number, range(ring, 256), 2, CqeSize::Bytes64)
        .unwrap();
    rig.post(&mut qp, 0, &[]);
    assert_eq!(rig.one(&mut qp.cq).kind(), 5);
    assert_eq!(rig.read(ring + 64 + 57, 3), qp.number.0.to_be_bytes()[1..]);
}

#[test]
fn undefined_fields_hold_garbage_that_the_seed_decides() {
    let byte_count = |seed| {
        let mut rig = Rig::with(Profile::infiniband(), Doorbells::Trapped, seed);
        let (mut qp, _far) = rig.pair(Transport::Rc);
        rig.post(&mut qp, 0, &[]);
        rig.one(&mut qp.cq).len()
    };
    assert_eq!(byte_count(1), byte_count(1));
    assert_ne!(byte_count(1), byte_count(2));
}

fn shared_pair(rig: &mut Rig) -> (Qp, Qp, Srq) {
    let srq = rig.srq(rig.b, SrqKind::Basic);
    let near = rig.qp(rig.a, Transport::Rc, |_| {});
    let far = rig.qp(rig.b, Transport::Rc, |config| {
        config.receive = Receive::Shared(srq.number)
    });
    rig.connect(&near, &far);
    (near, far, srq)
}

#[test]
fn a_shared_queue_follows_its_links_and_reports_its_limit_once() {
    let mut rig = Rig::new();
    let (mut near, mut far, mut srq) = shared_pair(&mut rig);
    rig.write(srq.ring + 2, &[0, 9]);
    for slot in [0, 9, 10] {
        rig.post_shared_at(&mut srq, slot, &pointer(rig.b.key, 0, 8));
    }
    rig.net.arm_srq(srq.number, 2).unwrap();
    for (slot, events) in [
        (0, vec![]),
        (9, vec![EventKind::SrqLimit(srq.number)]),
        (10, vec![]),
    ] {
        rig.post(&mut near, SEND, &[]);
        assert_eq!(
            (rig.one(&mut far.cq).counter(), rig.events()),
            (slot, events)
        );
    }
    assert_eq!(
        rig.net.destroy_srq(srq.number),
        Err(CommandError::Busy("shared receive queue"))
    );
    rig.post_shared_at(&mut srq, 11, &pointer(rig.b.key, 0, 8));
    rig.set_state(&far, QpState::Error);
    assert_eq!(
        (rig.statuses(&mut far), rig.events()),
        (
            vec![],
            vec![EventKind::Qp(far.number, QpEvent::LastWqeReached)]
        )
    );
}

#[test]
fn a_chain_that_leaves_the_ring_or_loops_is_reported() {
    for next in [64, 0] {
        let mut rig = Rig::new();
        let (mut near, far, mut srq) = shared_pair(&mut rig);
        rig.write(srq.ring + 2, &[0, next]);
        for _ in 0..2 {
            rig.post_shared(rig.b, &mut srq);
            rig.post(&mut near, SEND, &[]);
        }
        assert_eq!(
            (rig.broken_rules(), rig.state(&far)),
            (vec![Rule::SrqChain], QpState::Error)
        );
    }
}

#[test]
fn a_drained_queue_holds_its_work_and_a_reset_one_starts_afresh() {
    let mut rig = Rig::new();
    let (mut qp, far) = rig.pair(Transport::Rc);
    rig.set_state(&qp, QpState::Sqd);
    rig.post(&mut qp, 0, &[]);
    assert_eq!(
        (rig.statuses(&mut qp), rig.events()),
        (
            vec![],
            vec![EventKind::Qp(qp.number, QpEvent::SendQueueDrained)]
        )
    );
    rig.set_state(&qp, QpState::Rts);
    assert_eq!(rig.statuses(&mut qp), [0]);

    rig.set_state(&qp, QpState::Reset);
    assert_eq!(
        rig.net
            .modify_qp(qp.number, QpState::Rts, &QpChanges::default()),
        Err(CommandError::BadState)
    );
    rig.bring_up(&qp, &far, &TO_RTS, |_| {});
    qp.posted = 0;
    rig.post(&mut qp, 0, &[]);
    assert_eq!(rig.one(&mut qp.cq).counter(), 0);
}

#[test]
fn limits_and_references_are_enforced() {
    let profile = Profile::infiniband()
        .tag_matching(false)
        .limits(|limits| limits.queue_pairs = 1);
    let mut rig = Rig::with(
        profile.defect(Defect::WrongQueryState),
        Doorbells::Trapped,
        1,
    );
    let (qp, card) = (rig.qp(rig.a, Transport::Rc, |_| {}), rig.a.card);
    assert_eq!(rig.state(&qp), QpState::Rts);
    let bare = |node: Node| QpConfig::new(Transport::Rc, node.pd);
    assert_eq!(
        rig.net.create_qp(card, bare(rig.a)),
        Err(CommandError::LimitExceeded("queue pair"))
    );
    assert_eq!(
        rig.net.create_qp(card, bare(rig.b)),
        Err(CommandError::NoSuchObject("protection domain"))
    );
    let kind = SrqKind::TagMatching {
        cq: qp.cq.number,
        user_index: 0,
        log_list_size: 1,
    };
    let srq = SrqConfig {
        kind,
        pd: rig.a.pd,
        ring: range(0, 64),
        log_size: 1,
        log_stride: 5,
        record: 0,
    };
    assert_eq!(
        rig.net.create_srq(card, srq),
        Err(CommandError::Unsupported("tag matching"))
    );
    assert_eq!(
        rig.net.destroy_cq(qp.cq.number),
        Err(CommandError::Busy("completion queue"))
    );

    rig.net.destroy_qp(qp.number).unwrap();
    rig.net.destroy_cq(qp.cq.number).unwrap();
    rig.net.set_next_qp_number(QpNumber(0x777)).unwrap();
    assert_eq!(rig.net.create_qp(card, bare(rig.a)), Ok(QpNumber(0x777)));
}

#[test]
fn a_broken_card_spoils_what_lands_in_a_shared_queue() {
    let mut rig = Rig::with(
        Profile::infiniband().defect(Defect::CorruptSrq),
        Doorbells::Trapped,
        1,
    );
    let (mut near, mut far, mut srq) = shared_pair(&mut rig);
    let buffer = rig.post_shared(rig.b, &mut srq);
    rig.post(&mut near, SEND, &[inline(&[1, 1])]);
    assert_eq!(
        (rig.one(&mut far.cq).len(), rig.read(buffer, 2)),
        (2, vec![1, 0xfe])
    );
}

#[test]
fn a_consumer_index_ahead_of_the_card_is_reported() {
    let mut rig = Rig::new();
    let (mut qp, _far) = rig.pair(Transport::Rc);
    qp.cq.consumed = 1;
    arm(&mut rig, &qp, 0, false);
    assert_eq!(rig.broken_rules(), [Rule::CqConsumerIndex]);
}
