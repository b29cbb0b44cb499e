//! Raw frames: steering, offloads and loopback. etherparse builds the frames that they must equal.

use etherparse::{PacketBuilder, VlanId};

use super::rig::*;

fn ethernet() -> etherparse::PacketBuilderStep<etherparse::Ethernet2Header> {
    PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2])
}

fn udp(port: u16, vlan: Option<u16>) -> Vec<u8> {
    let ip = match vlan {
        Some(id) => ethernet().single_vlan(VlanId::try_new(id).unwrap()).ipv4(
            [192, 0, 2, 1],
            [192, 0, 2, 2],
            9,
        ),
        None => ethernet().ipv4([192, 0, 2, 1], [192, 0, 2, 2], 9),
    };
    let mut frame = Vec::new();
    ip.udp(7, port).write(&mut frame, &pattern(41)).unwrap();
    frame
}

fn framing(checksums: u8, segment_size: u8, headers: &[u8]) -> Vec<u8> {
    padded(
        [
            &[
                0,
                0,
                0,
                0,
                checksums,
                0,
                0,
                segment_size,
                0,
                0,
                0,
                0,
                0,
                headers.len() as u8,
            ],
            headers,
        ]
        .concat(),
        16,
    )
}

fn rig(profile: Profile) -> Rig {
    let mut rig = Rig::with(profile, Doorbells::Trapped, 1);
    rig.net.capture_frames(rig.a.card, true);
    rig
}

fn sender(rig: &mut Rig) -> (Qp, TransportDomain) {
    let (node, cq) = (rig.a, rig.cq(rig.a, 4, CqeSize::Bytes64));
    let (mut sq, domain) = (
        rig.queue(node, cq),
        rig.net.alloc_transport_domain(node.card).unwrap(),
    );
    let tis = Some(rig.net.create_tis(node.card, domain).unwrap());
    let ring = range(sq.ring + 1024, 4096);
    let config = SqConfig {
        pd: node.pd,
        uar: node.uar,
        ring,
        log_size: Qp::LOG_BLOCKS,
        record: sq.record,
        cq: sq.cq.number,
        user_index: 1,
        tis,
        flush_in_error: true,
    };
    sq.number = rig.net.create_sq(node.card, config).unwrap();
    rig.net
        .set_queue_state(sq.number, QueueState::Ready)
        .unwrap();
    (sq, domain)
}

/// A queue behind a new root table, which takes one UDP port and passes the rest to `miss`.
fn receiver(
    rig: &mut Rig,
    node: Node,
    domain: Option<TransportDomain>,
    port: u16,
    miss: Option<FlowTableId>,
    options: RqOptions,
) -> (Qp, TirNumber, FlowTableId) {
    let cq = rig.cq(node, 4, CqeSize::Bytes64);
    let (mut rq, net, card) = (rig.queue(node, cq), &mut rig.net, node.card);
    let config = RqConfig {
        pd: node.pd,
        ring: range(rq.ring, 1024),
        log_size: 4,
        log_stride: 6,
        strides: None,
        record: rq.record,
        cq: rq.cq.number,
        user_index: 2,
        flush_in_error: true,
        options,
    };
    rq.number = net.create_rq(card, config).unwrap();
    net.set_queue_state(rq.number, QueueState::Ready).unwrap();
    let domain = domain.unwrap_or_else(|| net.alloc_transport_domain(card).unwrap());
    let target = TirTarget::Indirect(net.create_rqt(card, vec![rq.number; 2]).unwrap());
    let tir = net
        .create_tir(
            card,
            TirConfig {
                domain,
                target,
                rss: None,
                unicast_loopback: false,
                multicast_loopback: false,
            },
        )
        .unwrap();
    let table = net
        .create_flow_table(
            card,
            crate::card::FlowTableKind::Receive,
            u8::from(miss.is_none()),
            4,
            miss,
        )
        .unwrap();
    let with_port = |port: u16| HeaderMatch {
        udp_destination_port: port.into(),
        ..HeaderMatch::default()
    };
    let group = net
        .create_flow_group(
            table,
            FlowGroupConfig {
                indexes: 0..=3,
                mask: with_port(0xffff),
                foreign_criteria: false,
            },
        )
        .unwrap();
    let entry = FlowEntry {
        group,
        value: with_port(port),
        flow_tag: port.into(),
        destinations: vec![Destination::Tir(tir)],
        counters: Vec::new(),
    };
    net.set_flow_entry(table, 1, entry).unwrap();
    net.set_root_flow_table(card, Some(table)).unwrap();
    (rq, tir, table)
}

#[test]
fn frames_follow_the_tables_and_a_full_queue_counts_its_drops() {
    let mut rig = rig(Profile::roce());
    let (b, counters) = (rig.b, rig.net.alloc_counters(rig.b.card).unwrap());
    let (mut second, _, table) = receiver(&mut rig, b, None, 20, None, RqOptions::default());
    let (mut first, _, root) = receiver(
        &mut rig,
        b,
        None,
        10,
        Some(table),
        RqOptions {
            counters: Some(counters),
            ..RqOptions::default()
        },
    );
    let buffers = [&mut first, &mut second].map(|rq| rig.post_receive(rq, 200));
    for port in [30, 20, 10, 10] {
        rig.net.inject_frame(b.card, &udp(port, None));
    }
    for (rq, buffer, port) in [(&mut first, buffers[0], 10), (&mut second, buffers[1], 20)] {
        let cqe = rig.one(&mut rq.cq);
        assert_eq!(
            (cqe.field(57, 3), rig.read(buffer, cqe.len() as usize)),
            (port.into(), udp(port, None))
        );
    }
    assert_eq!(rig.net.out_of_buffer(counters), Ok(1));

    rig.post_receive(&mut first, 200);
    rig.post_receive(&mut second, 200);
    rig.net.delete_flow_entry(root, 1).unwrap();
    rig.net.inject_frame(b.card, &udp(10, None));
    rig.net
        .inject(b.card, Fault::Break(Defect::IgnoreFlowRules))
        .unwrap();
    rig.net.inject_frame(b.card, &udp(20, None));
    assert_eq!(
        (rig.statuses(&mut first), rig.statuses(&mut second)),
        (vec![], vec![])
    );
    assert!(rig.net.set_flow_table_miss(table, Some(root)).is_err());
}

#[test]
fn checksums_are_filled_in_on_request_and_judged_on_arrival() {
    let mut rig = rig(Profile::roce());
    let (b, (mut sq, _)) = (rig.b, sender(&mut rig));
    let (mut rq, ..) = receiver(&mut rig, b, None, 10, None, RqOptions::default());
    let mut spoilt = udp(10, None);
    (spoilt[24], spoilt[40]) = (!spoilt[24], !spoilt[40]);
    for (checksums, verdicts) in [(0, 1), (0x40, 3), (0x80, 5), (0xc0, 7)] {
        rig.post_receive(&mut rq, 200);
        rig.post(
            &mut sq,
            SEND,
            &[framing(checksums, 0, &spoilt[..18]), inline(&spoilt[18..])],
        );
        let cqe = rig.one(&mut rq.cq);
        assert_eq!((cqe.bytes[28], cqe.bytes[29]), (verdicts, 0x28));
        let sent = rig.net.take_frame(rig.a.card).unwrap().1;
        assert_eq!(sent == udp(10, None), verdicts == 7);
        let sum: u64 = padded(sent[14..].into(), 2)
            .chunks(2)
            .map(|pair| u64::from(pair[0]) << 8 | u64::from(pair[1]))
            .sum();
        assert_eq!(cqe.field(20, 2) % 0xffff, sum % 0xffff);
    }
}

#[test]
fn a_queue_may_strip_the_vlan_tag_or_keep_the_check_sequence() {
    let mut rig = rig(Profile::roce());
    let b = rig.b;
    let (mut rq, ..) = receiver(
        &mut rig,
        b,
        None,
        10,
        None,
        RqOptions {
            strip_vlan: true,
            ..RqOptions::default()
        },
    );
    let buffer = rig.post_receive(&mut rq, 200);
    rig.net.inject_frame(b.card, &udp(10, Some(5)));
    let cqe = rig.one(&mut rq.cq);
    assert_eq!(
        (
            cqe.bytes[29] & 1,
            cqe.field(30, 2),
            rig.read(buffer, cqe.len() as usize)
        ),
        (1, 5, udp(10, None))
    );

    *rig.net.rq_options(rq.number).unwrap() = RqOptions {
        scatter_fcs: true,
        ..RqOptions::default()
    };
    let buffer = rig.post_receive(&mut rq, 200);
    rig.net.inject_frame(b.card, &udp(10, Some(5)));
    let len = rig.one(&mut rq.cq).len() as usize;
    // Any frame with a right check sequence leaves this residue.
    assert_eq!(
        (len, crc32fast::hash(&rig.read(buffer, len))),
        (udp(10, Some(5)).len() + 4, 0x2144_df1c)
    );
}

#[test]
fn a_domain_gets_its_own_frames_only_on_request() {
    let mut rig = rig(Profile::roce());
    let (a, (mut sq, domain)) = (rig.a, sender(&mut rig));
    let (mut rq, tir, _) = receiver(&mut rig, a, Some(domain), 10, None, RqOptions::default());
    rig.post_receive(&mut rq, 200);
    for (unicast, copies) in [(false, 0), (true, 1)] {
        rig.net.set_tir_loopback(tir, unicast, true).unwrap();
        rig.post(&mut sq, SEND, &[framing(0, 0, &[]), inline(&udp(10, None))]);
        assert_eq!(rig.statuses(&mut rq).len(), copies);
    }
}

#[test]
fn a_card_may_demand_inline_headers() {
    let mut rig = rig(Profile::roce().inline_headers(InlineHeaders::Layer2));
    let ((mut sq, _), frame) = (sender(&mut rig), udp(10, Some(5)));
    for inlined in [18, 14] {
        rig.post(
            &mut sq,
            SEND,
            &[framing(0, 0, &frame[..inlined]), inline(&frame[inlined..])],
        );
    }
    assert_eq!(
        (rig.statuses(&mut sq), rig.broken_rules()),
        (vec![0, 2], vec![Rule::InlineHeader])
    );
    assert_eq!(rig.net.queue_state(sq.number), Ok(QueueState::Error));
}

#[test]
fn one_wqe_can_insert_a_tag_carry_several_frames_or_be_cut_up() {
    let tcp = |sequence, payload: &[u8]| {
        let mut frame = Vec::new();
        ethernet()
            .ipv6([1; 16], [2; 16], 9)
            .tcp(1, 2, sequence, 100)
            .write(&mut frame, payload)
            .unwrap();
        frame
    };
    let mut rig = rig(Profile::roce());
    let ((mut sq, _), data) = (sender(&mut rig), pattern(150));
    rig.post(
        &mut sq,
        SEND,
        &[
            [&[0; 12][..], &[0x80, 0, 0, 5]].concat(),
            inline(&udp(10, None)),
        ],
    );
    rig.post(
        &mut sq,
        0x29,
        &[framing(0, 0, &[]), inline(&udp(1, None)), inline(&[3; 20])],
    );
    rig.post(
        &mut sq,
        0x0e,
        &[framing(0xc0, 100, &tcp(7, &data)[..74]), inline(&data)],
    );
    assert_eq!(rig.statuses(&mut sq), [0; 3]);
    let frames: Vec<_> = std::iter::from_fn(|| Some(rig.net.take_frame(rig.a.card)?.1)).collect();
    assert_eq!(
        frames,
        [
            udp(10, Some(5)),
            udp(1, None),
            padded(vec![3; 20], 60),
            tcp(7, &data[..100]),
            tcp(107, &data[100..])
        ]
    );
}

#[test]
fn mangled_frames_never_panic_the_card() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let mut rig = rig(Profile::roce());
        let (b, (mut sq, _)) = (rig.b, sender(&mut rig));
        let (mut rq, ..) = receiver(
            &mut rig,
            b,
            None,
            10,
            None,
            RqOptions {
                strip_vlan: true,
                ..RqOptions::default()
            },
        );
        let mut frame = udp(10, rng.bool().then_some(5));
        frame[rng.usize(12..28)] = rng.choice([0, 6, 0x4f, 0x81, 0xff]).unwrap();
        frame.truncate(rng.usize(..120));
        rig.post_receive(&mut rq, 200);
        rig.net.inject_frame(b.card, &frame);
        rig.post(
            &mut sq,
            rng.choice([SEND, 0x0e]).unwrap(),
            &[framing(0xc0, rng.u8(..9), &[]), inline(&frame)],
        );
        assert_eq!(rig.statuses(&mut sq).len(), 1);
        rig.broken_rules();
    }
}
