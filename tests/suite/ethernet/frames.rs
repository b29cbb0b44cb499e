//! Single frames: their sources, their offloads, and what is refused.

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{
    Access, BufferList, Cause, Checksum, Error, FrameInfo, Inline, InlineParts, LinkLayer, Op,
    PortNumber, QpAttributes, QpFlags, QpOptions, QpState, QpType, Refusal, Request, SrqNumber,
};

use super::{Packet, Wire, active, arrives, listener, on_ethernet, raw, send};
use crate::harness::{Outcome, expect, filled, next, on_any_card, on_fabric, skip, until};

const IP_CHECKSUM: usize = 24;

#[test]
fn a_frame_arrives_whole_and_both_buffers_come_back() -> Outcome {
    on_ethernet(|rig| {
        let Wire {
            packet,
            mut from,
            mut to,
            flow: _flow,
        } = Wire::new(rig)?;
        for len in [18, 19, 200, 1472] {
            let frame = packet.frame(len as u64, len);
            let buffer = filled(&mut from.pool, &frame);
            from.qp.sender().send_frame(3, buffer)?;
            let sent = expect(&mut from.cq, 3);
            assert_eq!(
                (sent.op(), sent.queue_pair(), sent.frame()),
                (Op::Send, from.qp.number(), None)
            );
            assert_eq!(sent.into_buffer().as_deref(), Some(&frame[..]));
            let received = expect(&mut to.cq, 7);
            assert_eq!(
                (received.op(), received.queue_pair()),
                (Op::Receive, to.qp.number())
            );
            assert_eq!(received.immediate(), None);
            assert_eq!(received.into_buffer().as_deref(), Some(&frame[..]));
        }
        Ok(())
    })
}

#[test]
fn every_kind_of_source_is_split_at_every_place_round_the_header() -> Outcome {
    on_ethernet(|rig| {
        let Wire {
            packet,
            mut from,
            mut to,
            flow: _flow,
        } = Wire::new(rig)?;
        let frame = packet.frame(1, 30);
        let (sender, pool) = (from.qp.sender(), &mut from.pool);
        for cut in 0..=20 {
            let (start, rest) = frame.split_at(cut);
            let (middle, end) = rest.split_at(3);
            let mut list = BufferList::with_capacity(3);
            for piece in [start, middle, end] {
                list.push(filled(pool, piece))?;
            }
            sender.send_frame(0, list)?;
            sender.send_frame(0, InlineParts(&[start, middle, &[], end]))?;
        }
        let padded = [&[0xee; 5], &frame[..]].concat();
        let region = rig.b.pd.register(padded.clone(), Access::empty())?;
        sender.send_frame(0, region.part(5..)?)?;
        sender.send_frame(0, filled(pool, &padded).part(5..padded.len())?)?;
        sender.send_frame(0, filled(pool, &padded).freeze().part(5..)?)?;
        sender.send_frame(0, filled(pool, &frame).freeze())?;
        for _ in 0..2 * 21 + 4 {
            drop(expect(&mut from.cq, 0));
            arrives(&mut to, &frame);
        }
        Ok(())
    })
}

#[test]
fn inline_frames_of_every_length_wrap_round_a_small_ring() -> Outcome {
    on_ethernet(|rig| {
        let mut wire = Wire::new(rig)?;
        wire.from = active(&rig.b, &raw().send_depth(2))?;
        let longest = wire.from.qp.options().max_inline as usize;
        for len in 60..=longest {
            let frame = wire.packet.frame(len as u64, len - 42);
            assert_eq!(wire.carry(&frame).data(), frame);
            wire.to.post_receive(7);
        }
        let refused = wire
            .from
            .qp
            .sender()
            .send_frame(0, Inline(&vec![0; longest + 1]));
        assert!(matches!(
            refused.unwrap_err().reason,
            Refusal::InlineTooLong { .. }
        ));
        Ok(())
    })
}

#[test]
fn a_short_frame_is_refused_by_name_and_the_shortest_is_padded() -> Outcome {
    on_ethernet(|rig| {
        let mut wire = Wire::new(rig)?;
        let mut frame = wire.packet.frame(0, 0);
        // An EtherType for experiments.
        frame[12..14].copy_from_slice(&[0x88, 0xb5]);
        let (sender, pool) = (wire.from.qp.sender(), &mut wire.from.pool);
        for len in [0, 1, 14, 17] {
            let refused = sender
                .send_frame(0, filled(pool, &frame[..len]))
                .unwrap_err();
            assert_eq!(refused.reason, Refusal::FrameTooShort { len });
            assert_eq!(*refused.buffer, frame[..len]);
            let refused = sender.send_frame(0, Inline(&frame[..len])).unwrap_err();
            assert!(refused.to_string().contains("needs 18"), "{refused}");
        }
        // Nothing is left for a data segment, whose length of zero would mean 2 GiB.
        sender.send_frame(0, filled(pool, &frame[..18]))?;
        sender.send_frame(0, Inline(&frame[..18]))?;
        for _ in 0..2 {
            drop(expect(&mut wire.from.cq, 0));
            let received = expect(&mut wire.to.cq, 7);
            let (start, padding) = received.data().split_at(18);
            assert_eq!(start, &frame[..18]);
            assert!(padding.iter().all(|&byte| byte == 0));
        }
        Ok(())
    })
}

#[test]
fn frames_and_rdma_requests_keep_to_their_own_types_of_qp() -> Outcome {
    on_ethernet(|rig| {
        let frame = || Request::frame(0, Inline(&[0; 60]));
        let mut end = rig.a.end(&raw())?;
        assert_eq!(
            end.qp.sender().post(frame()).unwrap_err().reason,
            Refusal::NotReady
        );
        end.qp.activate()?;
        let (mut rc, _peer) = rig.pair()?;
        let mut ud = active(&rig.a, &QpOptions::new(QpType::Ud))?;
        for refused in [
            end.qp.sender().send_inline(0, &[0; 60]),
            end.qp.sender().post(frame().to_srq(SrqNumber::new(1))),
            rc.qp.sender().post(frame()),
            ud.qp.sender().post(frame()),
        ] {
            assert_eq!(refused.unwrap_err().reason, Refusal::WrongQpType);
        }
        end.qp.sender().post(Request::nop(5))?;
        assert_eq!(expect(&mut end.cq, 5).op(), Op::Nop);
        Ok(())
    })
}

/// UDP and TCP over both IP versions, each with where its transport checksum lies.
fn protocols(packet: Packet) -> [(Packet, usize); 4] {
    let v6 = packet.between("[2001:db8:1::2]:4000", "[2001:db8:1::1]:4001");
    let tcp = |packet| Packet {
        is_tcp: true,
        ..packet
    };
    [(packet, 40), (tcp(packet), 50), (v6, 60), (tcp(v6), 70)]
}

#[test]
fn the_card_fills_in_checksums_only_when_asked() -> Outcome {
    on_ethernet(|rig| {
        let mut wire = Wire::new(rig)?;
        for (packet, checksum) in protocols(wire.packet) {
            let right = packet.frame(1, 33);
            let mut blank = right.clone();
            blank[checksum..][..2].fill(0);
            if packet.to.is_ipv4() {
                blank[IP_CHECKSUM..][..2].fill(0);
            }
            assert_eq!(wire.carry(&blank).data(), blank);
            let (sender, buffer) = (wire.from.qp.sender(), filled(&mut wire.from.pool, &blank));
            sender.post(Request::frame(2, buffer).offload_checksums())?;
            sender.post(Request::frame(2, Inline(&blank)).offload_checksums())?;
            for _ in 0..2 {
                drop(expect(&mut wire.from.cq, 2));
                arrives(&mut wire.to, &right);
            }
        }
        Ok(())
    })
}

#[test]
fn each_checksum_gets_its_own_verdict() -> Outcome {
    use Checksum::{Bad, Good, Unchecked};
    on_ethernet(|rig| {
        let mut wire = Wire::new(rig)?;
        let packet = wire.packet;
        let mut judge = |packet: Packet, spoil: &dyn Fn(&mut [u8])| {
            let mut frame = packet.frame(1, 33);
            spoil(&mut frame);
            let info: FrameInfo = wire.carry(&frame).frame().expect("a frame");
            (
                info.ip_checksum,
                info.transport_checksum,
                info.is_verified(),
            )
        };
        for (packet, checksum) in protocols(packet) {
            assert_eq!(judge(packet, &|_| {}), (Good, Good, true));
            assert_eq!(
                judge(packet, &|it| it[checksum + 8] ^= 1),
                (Good, Bad, false)
            );
        }
        let (ip, _, is_verified) = judge(packet, &|it| it[IP_CHECKSUM] ^= 1);
        assert_eq!((ip, is_verified), (Bad, false));
        assert_eq!(judge(packet, &|it| it[40..42].fill(0)), (Good, Good, true));
        let not_ip = judge(packet, &|it| it[12..14].copy_from_slice(&[0x88, 0xb5]));
        assert_eq!(not_ip, (Unchecked, Unchecked, false));
        Ok(())
    })
}

#[test]
fn rdma_completions_describe_no_frame() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        for len in [8, 200] {
            b.post_receive(1);
            let buffer = filled(&mut a.pool, &vec![0xff; len]);
            a.qp.sender().send(2, buffer)?;
            let received = expect(&mut b.cq, 1);
            assert_eq!(
                (received.frame(), received.queue_pair()),
                (None, b.qp.number())
            );
            assert_eq!(expect(&mut a.cq, 2).frame(), None);
        }
        Ok(())
    })
}

/// The CRC-32 of IEEE 802.3, a bit at a time.
fn check_sequence(frame: &[u8]) -> [u8; 4] {
    let shift = |crc: u32, _| crc >> 1 ^ if crc & 1 == 0 { 0 } else { 0xedb8_8320 };
    let add = |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift);
    (!frame.iter().fold(!0, add)).to_le_bytes()
}

#[test]
fn scatter_fcs_appends_the_check_sequence() -> Outcome {
    assert_eq!(check_sequence(b"123456789"), 0xcbf4_3926_u32.to_le_bytes());
    on_ethernet(|rig| {
        if !rig.a.device.capabilities().ethernet.scatter_fcs {
            return skip("the card cannot keep the check sequence");
        }
        let mut wire = Wire::ending_in(rig, listener(&rig.a, &raw().flags(QpFlags::SCATTER_FCS))?)?;
        let frame = wire.packet.frame(1, 100);
        assert_eq!(
            wire.carry(&frame).data(),
            [&frame[..], &check_sequence(&frame)].concat()
        );
        Ok(())
    })
}

#[test]
fn strip_vlan_moves_the_tag_into_the_completion() -> Outcome {
    on_ethernet(|rig| {
        for flags in [QpFlags::empty(), QpFlags::STRIP_VLAN] {
            let mut wire = Wire::ending_in(rig, listener(&rig.a, &raw().flags(flags))?)?;
            let plain = wire.packet.frame(1, 50);
            let mut tagged = Packet {
                vlan: Some(0xabc),
                ..wire.packet
            }
            .frame(1, 50);
            tagged[14] |= 5 << 5 | 1 << 4;
            let mut carry = |frame| {
                let done = wire.carry(frame);
                let tag = done.frame().expect("a frame").stripped_vlan;
                (
                    done.data().to_vec(),
                    tag.map(|it| (it.id(), it.priority(), it.drop_eligible())),
                )
            };
            assert_eq!(carry(&plain), (plain.clone(), None));
            let wanted = match flags {
                QpFlags::STRIP_VLAN => (plain.clone(), Some((0xabc, 5, true))),
                _ => (tagged.clone(), None),
            };
            assert_eq!(carry(&tagged), wanted);
        }
        Ok(())
    })
}

#[test]
fn a_frame_too_long_for_its_buffer_fails_alone_under_the_qps_own_number() -> Outcome {
    on_ethernet(|rig| {
        let mut wire = Wire::ending_in(rig, active(&rig.a, &raw())?)?;
        let mut small = rig.a.pd.create_pool(2, 64)?;
        wire.to.qp.receiver().fill(9, &mut small)?;
        send(&mut wire.from, &wire.packet.frame(1, 100));
        let done = next(&mut wire.to.cq);
        let failure = done.status().unwrap_err();
        assert_eq!(
            (failure.cause, failure.queue_pair),
            (Cause::LocalLength, wire.to.qp.number())
        );
        assert_eq!(
            (done.frame(), done.timestamp(), done.data()),
            (None, None, &[][..])
        );
        drop(done);

        let fitting = wire.packet.frame(2, 20);
        send(&mut wire.from, &fitting);
        assert_eq!(next(&mut wire.to.cq).data(), fitting);
        assert_eq!(small.available(), 2);
        Ok(())
    })
}

#[test]
fn a_drained_qp_gives_its_buffers_back_and_takes_no_frame_before_rtr() -> Outcome {
    on_ethernet(|rig| {
        let mut wire = Wire::new(rig)?;
        let frame = wire.packet.frame(1, 30);
        assert_eq!(wire.carry(&frame).data(), frame);
        let to = &mut wire.to;
        to.qp.drain()?;
        while to.qp.outstanding() != 0 {
            assert_eq!(next(&mut to.cq).status().unwrap_err().cause, Cause::Flushed);
        }
        assert_eq!(to.pool.available(), to.pool.count());
        to.qp.reset()?;
        to.qp.modify(&QpAttributes {
            port: Some(PortNumber::FIRST),
            ..QpAttributes::for_state(QpState::Init)
        })?;
        assert_eq!(
            to.qp.receiver().fill(7, &mut to.pool),
            Err(Refusal::NotReady)
        );
        to.qp
            .modify(&QpAttributes::for_state(QpState::ReadyToReceive))?;
        to.post_receive(7);
        to.qp.activate()?;
        assert_eq!(wire.carry(&frame).data(), frame);
        Ok(())
    })
}

#[test]
fn one_way_qps_and_a_shared_sender_carry_frames() -> Outcome {
    on_ethernet(|rig| {
        let mut wire = Wire::ending_in(rig, listener(&rig.a, &raw().send_depth(0))?)?;
        let mut from = active(&rig.b, &raw().receive_depth(0))?;
        let refusal = from.qp.create_flow(&wire.packet.rule()).unwrap_err();
        assert!(
            refusal.to_string().contains("receive depth of zero"),
            "{refusal}"
        );
        let frame = wire.packet.frame(1, 30);
        let frames = &mut [Request::frame(0, Inline(&frame))].into_iter();
        let refused = wire.to.qp.sender().post_many(frames).unwrap_err();
        assert_eq!(refused.reason, Refusal::NoQueue);
        let shared = from.qp.split().0.into_shared();
        shared.send_frame(4, Inline(&frame))?;
        drop(expect(&mut from.cq, 4));
        arrives(&mut wire.to, &frame);
        Ok(())
    })
}

#[test]
fn an_infiniband_port_or_a_missing_capability_says_what_to_do() -> Outcome {
    on_any_card(|rig| {
        let (device, pd) = (&rig.a.device, &rig.a.pd);
        let cq = device.create_cq(256)?;
        let created = pd.create_qp(&raw(), &cq, &cq);
        let is_infiniband = device.port(PortNumber::FIRST)?.link_layer == LinkLayer::InfiniBand;
        match (created, is_infiniband) {
            (Err(error @ Error::Unsupported { .. }), true) => {
                let text = error.to_string();
                assert!(
                    text.contains("InfiniBand") && text.contains("LINK_TYPE_P1=ETH"),
                    "{text}"
                );
            }
            (Err(error @ Error::NeedsNetRaw { .. }), false) => {
                assert!(!nix::unistd::geteuid().is_root());
                assert!(
                    error.to_string().contains("setcap cap_net_raw+ep"),
                    "{error}"
                );
            }
            (Ok(qp), false) => assert_eq!(qp.state()?, QpState::ReadyToReceive),
            (other, _) => panic!("{other:?}"),
        }
        Ok(())
    })
}

#[test]
fn both_the_qp_and_its_rules_need_net_raw() -> Outcome {
    on_fabric(Fabric::new(), Profile::roce(), |rig| {
        let end = rig.a.end(&raw())?;
        rig.a.card().set_net_raw(false);
        let qp = rig
            .a
            .pd
            .create_qp(&raw().send_depth(1).receive_depth(1), &end.cq, &end.cq);
        let flow = end.qp.create_flow(&Packet::unique().rule());
        let feed = end
            .qp
            .subscribe("233.252.0.1:1".parse()?, rig.a.card().interface_name());
        for error in [qp.unwrap_err(), flow.unwrap_err(), feed.unwrap_err()] {
            assert!(matches!(error, Error::NeedsNetRaw { .. }), "{error}");
            assert!(
                error.to_string().contains("setcap cap_net_raw+ep"),
                "{error}"
            );
        }
        Ok(())
    })
}

#[test]
fn frames_that_find_no_buffer_are_counted_for_the_whole_port() -> Outcome {
    on_ethernet(|rig| {
        let count = || rig.a.device.port_out_of_buffer(PortNumber::FIRST);
        let mut wires = Vec::new();
        for _ in 0..2 {
            wires.push(Wire::ending_in(rig, active(&rig.a, &raw())?)?);
        }
        let before = count()?;
        for wire in &mut wires {
            wire.to.post_receive(7);
            (0..4).for_each(|seed| send(&mut wire.from, &wire.packet.frame(seed, 30)));
            arrives(&mut wire.to, &wire.packet.frame(0, 30));
        }
        // Other tests may be losing packets on a card that they share.
        let lost = until(|| Some(count().unwrap().wrapping_sub(before)).filter(|&lost| lost >= 6));
        assert!(lost == 6 || rig.a.device.info().node.is_some(), "{lost}");
        let error = rig
            .a
            .device
            .port_out_of_buffer(PortNumber::new(9))
            .unwrap_err();
        assert!(error.to_string().contains("port"), "{error}");
        Ok(())
    })
}
