//! RC, UC and XRC requests, and what goes wrong with them.

use std::time::Duration;

use super::rig::*;

#[test]
fn a_send_gathers_and_scatters_on_both_links() {
    for profile in [Profile::infiniband(), Profile::roce()] {
        let mut rig = Rig::with(profile, Doorbells::Trapped, 1);
        let (mut near, mut far) = rig.pair(Transport::Rc);
        let data = pattern(9000);
        let (source, first, second) = (rig.store(&data), rig.alloc(10), rig.alloc(9000));
        rig.post_scatter(
            &mut far,
            &[
                pointer(rig.b.key, first, 10),
                pointer(rig.b.key, second, 9000),
            ]
            .concat(),
        );
        rig.net.set_time(Duration::from_secs(2));
        rig.post(
            &mut near,
            0x0b,
            &[inline(&data[..5]), pointer(rig.a.key, source + 5, 8995)],
        );

        let received = rig.one(&mut far.cq);
        assert_eq!(
            (received.kind(), received.len(), received.field(36, 4)),
            (3, 9000, 0x0102_0304)
        );
        assert_eq!(received.field(32, 4), u64::from(Qp::USER_INDEX));
        assert_eq!(received.field(48, 8), 312_500_000);
        assert_eq!([rig.read(first, 10), rig.read(second, 8990)].concat(), data);
        let sent = rig.one(&mut near.cq);
        assert_eq!(
            (sent.kind(), sent.field(56, 4)),
            (0, u64::from(0x0b << 24 | near.number.0))
        );
        // Nine packets from 0xfffffe.
        assert_eq!(
            rig.net.query_qp(far.number).unwrap().attributes.receive_psn,
            7
        );
    }
}

#[test]
fn writes_reads_and_atomics_move_the_right_bytes() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.pair(Transport::Rc);
    let (target, result) = (rig.alloc(8), rig.alloc(32));
    let (there, key) = (remote(rig.b.key, target), rig.a.key);
    let operands = |first: u64, second: u64| [first.to_be_bytes(), second.to_be_bytes()].concat();
    rig.post_scatter(&mut far, &[]);
    rig.post(
        &mut near,
        0x09,
        &[there.clone(), inline(&40u64.to_ne_bytes())],
    );
    rig.post(
        &mut near,
        0x12,
        &[there.clone(), operands(2, 0), pointer(key, result, 8)],
    );
    rig.post(
        &mut near,
        0x11,
        &[there.clone(), operands(9, 41), pointer(key, result + 8, 8)],
    );
    rig.post(
        &mut near,
        0x11,
        &[there.clone(), operands(7, 42), pointer(key, result + 16, 8)],
    );
    rig.post(&mut near, READ, &[there, pointer(key, result + 24, 8)]);
    assert_eq!(rig.statuses(&mut near), [0; 5]);
    assert_eq!(
        rig.read(result, 32),
        [40u64, 42, 42, 7].map(u64::to_ne_bytes).concat()
    );
    let notice = rig.one(&mut far.cq);
    assert_eq!((notice.kind(), notice.len()), (1, 8));

    rig.post(
        &mut near,
        0x12,
        &[
            remote(rig.b.key, target + 4),
            operands(1, 0),
            pointer(key, result, 8),
        ],
    );
    assert_eq!(rig.statuses(&mut near), [0x12]);
}

#[test]
fn small_payloads_arrive_in_the_completion_alone() {
    for (size, len, flag) in [
        (CqeSize::Bytes64, 32, 4),
        (CqeSize::Bytes64, 33, 0),
        (CqeSize::Bytes128, 8, 4),
        (CqeSize::Bytes128, 33, 8),
        (CqeSize::Bytes128, 64, 8),
        (CqeSize::Bytes128, 65, 0),
    ] {
        let mut rig = Rig::new();
        let [mut near, mut far] = [rig.a, rig.b].map(|node| {
            let cq = rig.cq(node, 2, size);
            rig.qp_on(node, cq, Transport::Rc, |config| {
                (config.responder_scatter, config.requester_scatter) =
                    (Scatter::Bytes64, Scatter::Bytes64);
            })
        });
        rig.connect(&near, &far);
        let data = pattern(len);
        let (source, received, fetched) = (
            rig.store(&data),
            rig.post_receive(&mut far, 100),
            rig.alloc(100),
        );
        rig.post(&mut near, SEND, &[inline(&data)]);
        rig.one(&mut near.cq);
        rig.post(
            &mut near,
            READ,
            &[
                remote(rig.b.key, source),
                pointer(rig.a.key, fetched, len as u32),
            ],
        );
        for (cqe, buffer) in [
            (rig.one(&mut far.cq), received),
            (rig.one(&mut near.cq), fetched),
        ] {
            assert_eq!(cqe.bytes[63] & 0xc, flag);
            assert_eq!(
                rig.read(buffer, len),
                if flag == 0 {
                    data.clone()
                } else {
                    vec![0; len]
                }
            );
            assert_eq!(cqe.bytes.starts_with(&data), flag == 4);
            assert_eq!(cqe.front.starts_with(&data), flag == 8);
        }
    }
}

#[test]
fn a_message_too_long_fails_both_ends_and_flushes_the_rest() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.pair(Transport::Rc);
    rig.post_receive(&mut far, 3);
    rig.post_receive(&mut far, 3);
    for _ in 0..3 {
        rig.post_with(&mut near, SEND, 0, 0, &inline(b"four"));
    }
    assert_eq!(rig.statuses(&mut near), [0x12, 5, 5]);
    assert_eq!(rig.statuses(&mut far), [1, 5]);

    rig.post(&mut near, 0, &[]);
    rig.post_receive(&mut far, 3);
    assert_eq!(
        (
            rig.one(&mut near.cq).counter(),
            rig.one(&mut far.cq).counter()
        ),
        (3, 2)
    );
}

#[test]
fn a_sender_waits_for_a_buffer_as_often_as_it_was_told() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.pair(Transport::Rc);
    rig.post(&mut near, SEND, &[]);
    rig.tick();
    assert_eq!(rig.net.time(), Duration::from_micros(640));
    rig.post_receive(&mut far, 1);
    assert_eq!(rig.statuses(&mut near), NONE);
    rig.tick();
    assert_eq!(rig.statuses(&mut near), [0]);
    assert_eq!(rig.net.next_deadline(), None);

    rig.post(&mut near, SEND, &[]);
    rig.tick();
    rig.tick();
    assert_eq!(rig.statuses(&mut near), [0x16]);
    assert_eq!(rig.state(&far), QpState::Rts);
}

#[test]
fn a_request_that_nobody_answers_runs_out_of_retries() {
    let mistakes: [fn(&mut QpChanges); 4] = [
        |changes| changes.send_psn = Some(5),
        |changes| changes.remote_qp = Some(77),
        |changes| changes.address.as_mut().unwrap().mac = [2; 6],
        |changes| {
            changes
                .address
                .as_mut()
                .unwrap()
                .global
                .as_mut()
                .unwrap()
                .source_index = 1
        },
    ];
    let faults = [
        Fault::LinkDown,
        Fault::Silence,
        Fault::Removal,
        Fault::QpFatal(None),
    ];
    for (mistake, fault) in mistakes
        .map(|mistake| (Some(mistake), None))
        .into_iter()
        .chain(faults.map(|fault| (None, Some(fault))))
    {
        let mut rig = Rig::with(Profile::roce(), Doorbells::Trapped, 1);
        let [mut near, far] = [rig.a, rig.b]
            .map(|node| rig.qp(node, Transport::Rc, |config| config.receive = Receive::None));
        rig.bring_up(&near, &far, &TO_RTS, mistake.unwrap_or(|_| {}));
        rig.bring_up(&far, &near, &TO_RTS, |_| {});
        if let Some(fault) = fault {
            rig.net.inject(rig.b.card, fault).unwrap();
        }
        rig.post(&mut near, WRITE, &[remote(rig.b.key, 0)]);
        (0..3).for_each(|_| rig.tick());
        assert_eq!(rig.statuses(&mut near), [0x15]);
        assert_eq!(rig.net.time(), Duration::from_nanos(3 * (4096 << 14)));
    }
}

#[test]
fn a_request_outlives_a_short_outage() {
    let mut rig = Rig::new();
    let (mut near, _far) = rig.pair(Transport::Rc);
    rig.net.inject(rig.a.card, Fault::LinkDown).unwrap();
    rig.post(&mut near, WRITE, &[remote(rig.b.key, 0)]);
    rig.tick();
    rig.net.inject(rig.a.card, Fault::LinkUp).unwrap();
    rig.tick();
    assert_eq!(rig.statuses(&mut near), [0]);
    assert_eq!(rig.events(), [EventKind::PortDown, EventKind::PortUp]);
}

#[test]
fn different_mtus_show_only_with_long_messages() {
    let mut rig = Rig::new();
    let [mut near, far] = [rig.a, rig.b].map(|node| rig.qp(node, Transport::Rc, |_| {}));
    rig.bring_up(&near, &far, &TO_RTS, |_| {});
    rig.bring_up(&far, &near, &TO_RTS[..2], |changes| changes.mtu = Some(256));
    for len in [256, 257] {
        rig.post(
            &mut near,
            WRITE,
            &[remote(rig.b.key, 0), pointer(rig.a.key, 0, len)],
        );
    }
    assert_eq!(rig.statuses(&mut near), [0, 0x12]);
    let events = [QpEvent::CommunicationEstablished, QpEvent::InvalidRequest];
    assert_eq!(
        rig.events(),
        events.map(|event| EventKind::Qp(far.number, event))
    );
}

#[test]
fn a_zero_length_segment_is_two_gibibytes() {
    let mut rig = Rig::new();
    let (mut near, _far) = rig.pair(Transport::Rc);
    rig.post(&mut near, SEND, &[pointer(rig.a.key, 0, 0)]);
    assert_eq!(rig.statuses(&mut near), [1]);

    let (mut near, mut far) = rig.pair(Transport::Rc);
    let buffer = rig.alloc(4);
    rig.post_scatter(&mut far, &pointer(rig.b.key, buffer, 0));
    rig.post(&mut near, SEND, &[inline(b"oops")]);
    assert_eq!(
        (rig.one(&mut far.cq).status(), rig.read(buffer, 4)),
        (0, b"oops".into())
    );
}

#[test]
fn an_unreliable_sender_hears_of_no_loss() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.pair(Transport::Uc);
    rig.post(&mut near, SEND, &[inline(b"lost")]);
    rig.post(&mut near, WRITE, &[remote(Mkey(7), 0), inline(b"refused")]);
    assert_eq!(rig.statuses(&mut near), [0, 0]);
    let buffer = rig.post_receive(&mut far, 4);
    rig.post(&mut near, SEND, &[inline(b"kept")]);
    assert_eq!(
        (rig.one(&mut far.cq).len(), rig.read(buffer, 4)),
        (4, b"kept".into())
    );

    rig.post(&mut near, READ, &[remote(rig.b.key, 0)]);
    assert_eq!(rig.statuses(&mut near), [0, 2]);
    assert_eq!(
        (rig.broken_rules(), rig.state(&near)),
        (vec![Rule::Opcode], QpState::SqError)
    );
}

#[test]
fn an_xrc_send_reaches_only_queues_of_the_targets_domain() {
    let mut rig = Rig::new();
    let mut cq = rig.cq(rig.b, 3, CqeSize::Bytes64);
    let domains = [(); 2].map(|()| rig.net.alloc_xrcd(rig.b.card).unwrap());
    let mut srqs = domains.map(|domain| {
        rig.srq(
            rig.b,
            SrqKind::Xrc {
                domain,
                cq: cq.number,
                user_index: Srq::USER_INDEX,
            },
        )
    });
    let mut near = rig.qp(rig.a, Transport::Xrc, |config| {
        config.receive = Receive::None
    });
    let far = rig.qp(rig.b, Transport::Xrc, |config| {
        config.receive = Receive::Xrc(domains[0])
    });
    rig.connect(&near, &far);
    let buffers = srqs.each_mut().map(|srq| rig.post_shared(rig.b, srq));
    for srq in &srqs {
        rig.post(
            &mut near,
            SEND,
            &[
                padded(srq.number.0.to_be_bytes().into(), 16),
                inline(b"xrc"),
            ],
        );
    }
    assert_eq!(rig.statuses(&mut near), [0, 0x12]);
    assert_eq!(rig.one(&mut cq).field(32, 4), u64::from(Srq::USER_INDEX));
    assert_eq!(buffers.map(|buffer| rig.read(buffer, 3)), [b"xrc", &[0; 3]]);
    assert_eq!(
        rig.net.dealloc_xrcd(domains[0]),
        Err(CommandError::Busy("XRC domain"))
    );

    rig.net
        .inject(rig.b.card, Fault::Break(Defect::CorruptXrc))
        .unwrap();
    let mut near = rig.qp(rig.a, Transport::Xrc, |config| {
        config.receive = Receive::None
    });
    let far = rig.qp(rig.b, Transport::Xrc, |config| {
        config.receive = Receive::Xrc(domains[1])
    });
    rig.connect(&near, &far);
    rig.post(
        &mut near,
        SEND,
        &[
            padded(srqs[1].number.0.to_be_bytes().into(), 16),
            inline(&[1, 1]),
        ],
    );
    assert_eq!(
        (rig.one(&mut cq).len(), rig.read(buffers[1], 2)),
        (2, vec![1, 0xfe])
    );
}

#[test]
fn injected_faults_fail_the_next_request() {
    for (at_sender, fault, status) in [
        (true, Fault::RetriesExhausted, 0x15),
        (true, Fault::LocalProtectionError, 4),
        (false, Fault::RemoteAccessError, 0x13),
    ] {
        let mut rig = Rig::new();
        let (mut near, _far) = rig.pair(Transport::Rc);
        rig.net
            .inject(if at_sender { rig.a.card } else { rig.b.card }, fault)
            .unwrap();
        rig.post(&mut near, WRITE, &[remote(rig.b.key, 0), inline(b"x")]);
        assert_eq!(rig.statuses(&mut near), [status]);
    }
    for (at_sender, fault) in [
        (true, Fault::LosePackets { times: 1 }),
        (false, Fault::ReceiverNotReady { times: 1 }),
    ] {
        let mut rig = Rig::new();
        let (mut near, mut far) = rig.pair(Transport::Rc);
        rig.net
            .inject(if at_sender { rig.a.card } else { rig.b.card }, fault)
            .unwrap();
        rig.post_receive(&mut far, 1);
        rig.post(&mut near, SEND, &[]);
        assert_eq!(rig.statuses(&mut far), NONE);
        rig.tick();
        assert_eq!(rig.statuses(&mut far), [0]);
    }
}

#[test]
fn a_removed_card_writes_nothing_more() {
    let mut rig = Rig::new();
    let (mut near, _far) = rig.pair(Transport::Rc);
    rig.post_receive(&mut near, 1);
    rig.post(&mut near, 0, &[]);
    rig.net.inject(rig.a.card, Fault::Removal).unwrap();
    rig.set_state(&near, QpState::Error);
    assert_eq!(
        (rig.statuses(&mut near), rig.events()),
        (vec![], vec![EventKind::DeviceFatal])
    );
    assert_eq!(rig.net.next_deadline(), None);
    rig.net.destroy_qp(near.number).unwrap();
}

#[test]
fn each_corrupting_defect_spoils_only_its_own_operation() {
    let defects = [
        Defect::CorruptSend,
        Defect::CorruptWrite,
        Defect::CorruptRead,
    ];
    for defect in defects {
        let mut rig = Rig::with(Profile::infiniband().defect(defect), Doorbells::Trapped, 1);
        let (mut near, mut far) = rig.pair(Transport::Rc);
        let (source, targets) = (
            rig.store(b"data"),
            [rig.post_receive(&mut far, 4), rig.alloc(4), rig.alloc(4)],
        );
        rig.post(&mut near, SEND, &[inline(b"data")]);
        rig.post(
            &mut near,
            WRITE,
            &[remote(rig.b.key, targets[1]), inline(b"data")],
        );
        rig.post(
            &mut near,
            READ,
            &[remote(rig.b.key, source), pointer(rig.a.key, targets[2], 4)],
        );
        assert_eq!(rig.statuses(&mut near), [0; 3]);
        assert_eq!(
            targets.map(|target| rig.read(target, 4) != b"data"),
            defects.map(|other| other == defect)
        );
    }
}

#[test]
fn counters_wrap_with_wqes_that_straddle_the_rings_end() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.pair(Transport::Rc);
    let (data, buffer) = (pattern(400), rig.alloc(400));
    // Seven blocks each, so every slot starts one.
    for round in 0..10_000u64 {
        rig.post_scatter(&mut far, &pointer(rig.b.key, buffer, 400));
        rig.post(&mut near, SEND, &[inline(&data)]);
        assert_eq!(rig.one(&mut near.cq).counter(), round * 7 % 65536);
        assert_eq!(
            (rig.one(&mut far.cq).counter(), &rig.read(buffer, 400)),
            (round, &data)
        );
    }
}

#[test]
fn a_held_last_wqe_event_comes_on_release_and_never_to_a_successor() {
    let mut rig = Rig::new();
    let srq = rig.srq(rig.b, SrqKind::Basic).number;
    let attached = |rig: &mut Rig| {
        rig.qp(rig.b, Transport::Rc, |config| {
            config.receive = Receive::Shared(srq)
        })
    };
    let (kept, destroyed) = (attached(&mut rig), attached(&mut rig));
    rig.net.hold_last_wqe_events(rig.b.card, true);
    rig.set_state(&kept, QpState::Error);
    rig.set_state(&destroyed, QpState::Error);
    rig.net.destroy_qp(destroyed.number).unwrap();
    assert_eq!(attached(&mut rig).number, destroyed.number);
    assert_eq!(rig.events(), []);
    rig.net.hold_last_wqe_events(rig.b.card, false);
    assert_eq!(
        rig.events(),
        [EventKind::Qp(kept.number, QpEvent::LastWqeReached)]
    );
}
