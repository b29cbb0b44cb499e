//! UD, multicast and management datagrams.

use super::rig::*;

fn vector(address: Address, qp: u32, qkey: u32) -> Vec<u8> {
    let route = address.global.unwrap_or_default();
    let flags = u32::from(address.global.is_some()) << 30 | u32::from(route.source_index) << 20;
    let head = [qkey, 0, qp | 1 << 31, address.lid.into(), 0].map(u32::to_be_bytes);
    [
        head.as_flattened(),
        &address.mac,
        &[0, route.hop_limit],
        &flags.to_be_bytes(),
        &route.gid,
    ]
    .concat()
}

#[test]
fn a_datagram_follows_the_header_of_its_protocol() {
    for (profile, gid, description) in [
        (Profile::infiniband(), None, 0),
        (Profile::infiniband(), Some(0), 0x10),
        (Profile::roce(), Some(0), 0x10),
        (Profile::roce(), Some(1), 0x11),
        (Profile::roce(), Some(2), 0x12),
    ] {
        let mut rig = Rig::with(profile, Doorbells::Trapped, 1);
        let (mut near, mut far) = rig.pair(Transport::Ud);
        let (buffer, to) = (rig.post_receive(&mut far, 44), rig.address(rig.b, gid));
        rig.post(
            &mut near,
            SEND,
            &[vector(to, far.number.0, QKEY), inline(b"gram")],
        );
        let cqe = rig.one(&mut far.cq);
        assert_eq!(
            (cqe.len(), cqe.bytes[24], cqe.field(25, 3)),
            (44, description, near.number.0.into())
        );
        let (bytes, from) = (rig.read(buffer, 44), rig.address(rig.a, gid));
        assert_eq!(
            (&bytes[40..], cqe.field(22, 2)),
            (&b"gram"[..], from.lid.into())
        );
        match (description, from.global) {
            (0x12, _) => {
                let (header, _) = etherparse::Ipv4Header::from_slice(&bytes[20..]).unwrap();
                assert_eq!(
                    (header.source, header.header_checksum),
                    ([192, 0, 2, 1], header.calc_header_checksum())
                );
            }
            (_, Some(source)) => assert_eq!((bytes[0] >> 4, &bytes[8..24]), (6, &source.gid[..])),
            _ => {}
        }
    }
}

#[test]
fn a_datagram_needs_the_right_key_and_must_fit_a_packet() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.pair(Transport::Ud);
    let to = rig.address(rig.b, None);
    rig.post_receive(&mut far, 40);
    // The top bit stands for the sender's own key.
    for (qkey, received) in [(QKEY + 1, 0), (1 << 31, 1)] {
        rig.post(&mut near, SEND, &[vector(to, far.number.0, qkey)]);
        assert_eq!(rig.statuses(&mut far).len(), received);
    }
    rig.post(
        &mut near,
        SEND,
        &[vector(to, far.number.0, QKEY), pointer(rig.a.key, 0, 4097)],
    );
    assert_eq!(
        (rig.statuses(&mut near), rig.state(&near)),
        (vec![0, 0, 1], QpState::SqError)
    );
}

#[test]
fn multicast_reaches_members_and_spares_a_sender_that_blocks_it() {
    for (block, broken, own_copies) in [(false, false, 1), (true, false, 0), (true, true, 1)] {
        let mut rig = Rig::new();
        if broken {
            rig.net
                .inject(rig.a.card, Fault::Break(Defect::IgnoreBlockLoopback))
                .unwrap();
        }
        let mut qps = [rig.a, rig.a, rig.b, rig.b].map(|node| {
            rig.qp(node, Transport::Ud, |config| {
                config.block_multicast_loopback = block
            })
        });
        let gid = [0xff; 16];
        for qp in &mut qps {
            rig.bring_up(qp, qp, &TO_RTS, |_| {});
            rig.post_receive(qp, 40);
            rig.net.attach_multicast(qp.number, gid).unwrap();
        }
        rig.net.detach_multicast(qps[3].number, gid).unwrap();
        let group = Address {
            lid: 0xc001,
            global: Some(GlobalRoute {
                gid,
                ..GlobalRoute::default()
            }),
            ..Address::default()
        };
        rig.post(&mut qps[0], SEND, &[vector(group, 0xff_ffff, QKEY)]);
        assert_eq!(
            qps.each_mut().map(|qp| rig.statuses(qp).len()),
            [own_copies + 1, 1, 1, 0]
        );
    }
}

#[test]
fn a_source_number_replaces_the_senders_own() {
    let mut rig = Rig::new();
    let mut near = rig.qp(rig.a, Transport::Ud, |config| {
        config.source_qp = Some(QpNumber(0x55))
    });
    let mut far = rig.qp(rig.b, Transport::Ud, |_| {});
    rig.connect(&near, &far);
    let (buffer, to) = (rig.post_receive(&mut far, 44), rig.address(rig.b, None));
    let framing = [&[0; 29][..], &[2], b"in"].concat();
    rig.post(
        &mut near,
        SEND,
        &[vector(to, far.number.0, QKEY), framing, inline(b"to")],
    );
    assert_eq!(
        (rig.one(&mut far.cq).field(25, 3), rig.read(buffer + 40, 4)),
        (0x55, b"into".into())
    );
}

#[test]
fn management_datagrams_reach_queue_pair_one_and_the_subnet_manager() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.pair(Transport::Gsi);
    rig.post_receive(&mut far, 300);
    for lid in [rig.address(rig.b, None).lid, SUBNET_MANAGER_LID] {
        rig.post(
            &mut near,
            SEND,
            &[
                vector(
                    Address {
                        lid,
                        ..Address::default()
                    },
                    1,
                    0x8001_0000,
                ),
                inline(b"mad"),
            ],
        );
    }
    let cqe = rig.one(&mut far.cq);
    assert_eq!((cqe.field(25, 3), cqe.field(38, 2)), (1, 0xffff));
    assert_eq!(rig.events(), [EventKind::SubnetRequest(b"mad".into())]);

    let buffer = rig.post_receive(&mut far, 300);
    rig.net.answer_from_subnet_manager(rig.b.card, b"reply");
    assert_eq!(
        (rig.one(&mut far.cq).field(22, 2), rig.read(buffer + 40, 5)),
        (1, b"reply".into())
    );
}

#[test]
fn a_broken_card_spoils_datagrams() {
    let mut rig = Rig::with(
        Profile::infiniband().defect(Defect::CorruptDatagram),
        Doorbells::Trapped,
        1,
    );
    let (mut near, mut far) = rig.pair(Transport::Ud);
    let (buffer, to) = (rig.post_receive(&mut far, 42), rig.address(rig.b, None));
    rig.post(
        &mut near,
        SEND,
        &[vector(to, far.number.0, QKEY), inline(&[1, 1])],
    );
    assert_eq!(
        (rig.one(&mut far.cq).len(), rig.read(buffer + 40, 2)),
        (42, vec![1, 0xfe])
    );
}

#[test]
fn a_short_address_vector_is_reported() {
    let mut rig = Rig::new();
    let (mut near, far) = rig.pair(Transport::Ud);
    let mut short = vector(rig.address(rig.b, None), far.number.0, QKEY);
    short[8] = 0;
    rig.post(&mut near, SEND, &[short]);
    assert_eq!(rig.broken_rules(), [Rule::Segment]);
}
