//! UD: address handles, senders, replies and multicast.

use std::net::IpAddr;

use mlx5_direct::{
    AddressAttributes, BufferList, Completion, ConnectOptions, Datagram, Destination, Gid,
    GidChoice, GidType, Held, Inline, Lid, LinkLayer, Op, PortNumber, QpFlags, QpOptions, QpType,
    QueueKey, Refusal, Request,
};

use super::{datagram_end, link_layer, reachable_gids, refused};
use crate::harness::{End, Host, Outcome, expect, filled, next, on_any_card, pattern};

fn plain(host: &Host) -> anyhow::Result<End> {
    datagram_end(host, QpOptions::new(QpType::Ud))
}

fn send(end: &mut End, to: &Destination, bytes: &[u8]) -> Outcome {
    Ok(end
        .qp
        .sender()
        .post(Request::send(99, Inline(bytes)).to(to).unsignalled())?)
}

#[track_caller]
fn payload(done: &Completion) -> &[u8] {
    done.datagram().expect("a datagram").payload()
}

#[test]
fn datagrams_up_to_the_mtu_arrive_with_their_sender() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = (plain(&rig.a)?, plain(&rig.b)?);
        let (sender, link) = (a.qp.endpoint()?, link_layer(&rig.b)?);
        let to = a.qp.recipient(&b.qp.endpoint()?)?;
        let mut pool = rig.b.pd.create_pool(1, Datagram::HEADER_BYTES + 4096)?;
        for len in [0, 1, 33, sender.mtu.bytes() as usize] {
            let message = pattern(len as u64, len);
            b.qp.receiver()
                .recv(1, pool.take().expect("a free buffer"))?;
            a.qp.sender().post(
                Request::send(2, filled(&mut a.pool, &message))
                    .immediate(7)
                    .to(&to),
            )?;
            let done = expect(&mut b.cq, 1);
            assert_eq!((payload(&done), done.immediate()), (&*message, Some(7)));
            let source = done.datagram().expect("a datagram").source(link);
            assert_eq!((source.qp, source.lid), (sender.qp, sender.lid));
            assert_eq!(
                source.route.map(|route| route.source),
                (link == LinkLayer::Ethernet).then_some(sender.gid)
            );
            assert!(expect(&mut a.cq, 2).datagram().is_none());
        }
        assert_eq!(
            a.qp.sender()
                .send_inline(0, b"to nobody")
                .unwrap_err()
                .reason,
            Refusal::WrongQpType
        );
        refused(a.qp.connect(&b.qp.endpoint()?), "call `activate`");
        refused(
            rig.a.end(&QpOptions::default())?.qp.recipient(&sender),
            "is RC, not UD",
        );
        Ok(())
    })
}

#[test]
fn a_reply_goes_back_by_each_protocol_and_ip_family() -> Outcome {
    on_any_card(|rig| {
        let (link, theirs) = (link_layer(&rig.a)?, reachable_gids(&rig.b)?);
        let mut kinds = Vec::new();
        // One server, whose own GID is of one kind only, answers them all.
        let mut server = plain(&rig.b)?;
        for ours in reachable_gids(&rig.a)? {
            let kind = |gid: Gid, gid_type| (gid_type, gid.is_ipv4(), gid.is_link_local());
            let same = theirs
                .iter()
                .find(|it| kind(it.gid, it.gid_type) == kind(ours.gid, ours.gid_type));
            let Some(same) = same else { continue };
            let mut client = datagram_end(
                &rig.a,
                QpOptions::new(QpType::Ud).connection(ConnectOptions {
                    gid: GidChoice::Index(ours.index),
                    always_route: true,
                    service_level: 2,
                    traffic_class: 0x68,
                    flow_label: 0x54321,
                    ..ConnectOptions::default()
                }),
            )?;
            let to = client.qp.recipient(&mlx5_direct::Endpoint {
                gid: same.gid,
                ..server.qp.endpoint()?
            })?;
            server.post_receive(1);
            client.post_receive(2);
            send(&mut client, &to, b"question")?;
            let asked = expect(&mut server.cq, 1);
            let datagram = asked.datagram().expect("a datagram");
            let source = datagram.source(link);
            let route = source.route.expect("a network header");
            assert_eq!(
                (route.gid_type, route.source, route.destination),
                (ours.gid_type, ours.gid, same.gid)
            );
            let is_ipv4 =
                ours.gid_type == GidType::RoceV2 && matches!(route.source.to_ip(), IpAddr::V4(_));
            assert_eq!(
                (route.traffic_class & !3, route.flow_label),
                (0x68, if is_ipv4 { 0 } else { 0x54321 })
            );
            assert!(link == LinkLayer::Ethernet || source.service_level == 2);

            let back = server.qp.reply_recipient(&datagram)?;
            send(&mut server, &back, b"answer")?;
            let answered = expect(&mut client.cq, 2);
            assert_eq!(payload(&answered), b"answer");
            let route = answered
                .datagram()
                .and_then(|it| it.source(link).route)
                .expect("a network header");
            assert_eq!(
                (route.gid_type, route.source, route.destination),
                (ours.gid_type, same.gid, ours.gid)
            );
            kinds.push((ours.gid_type, is_ipv4));
        }
        let wanted: &[_] = match link {
            LinkLayer::InfiniBand => &[(GidType::InfiniBand, false)],
            _ => &[
                (GidType::RoceV1, false),
                (GidType::RoceV2, false),
                (GidType::RoceV2, true),
            ],
        };
        assert!(
            wanted.iter().all(|kind| kinds.contains(kind)),
            "only {kinds:?}"
        );
        Ok(())
    })
}

#[test]
fn a_reply_needs_no_global_route_and_a_list_can_keep_the_header_apart() -> Outcome {
    on_any_card(|rig| {
        let mut a = plain(&rig.a)?;
        let mut b = datagram_end(&rig.b, QpOptions::new(QpType::Ud).receive_segments(2))?;
        let mut list = BufferList::with_capacity(2);
        let region = rig
            .b
            .pd
            .create_region(Datagram::HEADER_BYTES, mlx5_direct::Access::empty())?;
        list.push(region.clone().part(..)?)?;
        list.push(filled(&mut b.pool, &[0; 8]))?;
        b.qp.receiver().recv(1, list)?;
        a.post_receive(2);
        let to = a.qp.recipient(&b.qp.endpoint()?)?;
        send(&mut a, &to, b"question")?;
        let (done, mut header) = (expect(&mut b.cq, 1), [0; Datagram::HEADER_BYTES]);
        region.read_at(0, &mut header)?;
        assert!(done.datagram().is_none() && done.datagram_in(&header[1..]).is_none());
        let back =
            b.qp.reply_recipient(&done.datagram_in(&header).expect("a datagram"))?;
        let Some(Held::List(mut list)) = done.into_memory() else {
            panic!("a list")
        };
        let Some(Held::Buffer(body)) = list.drain().last() else {
            panic!("a buffer")
        };
        send(&mut b, &back, &body)?;
        assert_eq!(payload(&expect(&mut a.cq, 2)), b"question");
        Ok(())
    })
}

#[test]
fn one_address_handle_reaches_many_qps_and_only_with_their_keys() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = (plain(&rig.a)?, plain(&rig.b)?);
        let other_key = QueueKey::new(0x2222);
        let connection = ConnectOptions {
            queue_key: other_key,
            ..ConnectOptions::default()
        };
        let mut c = datagram_end(&rig.b, QpOptions::new(QpType::Ud).connection(connection))?;
        let attributes = *a
            .qp
            .recipient(&b.qp.endpoint()?)?
            .address_handle()
            .attributes();
        let handle = rig.a.pd.create_address_handle(&attributes)?;
        for end in [&mut b, &mut c] {
            end.post_receive(1);
            for (key, text) in [(other_key, b"c"), (ConnectOptions::DEFAULT_QUEUE_KEY, b"b")] {
                send(&mut a, &handle.destination(end.qp.number(), key), text)?;
            }
        }
        assert_eq!(
            [
                payload(&expect(&mut b.cq, 1)),
                payload(&expect(&mut c.cq, 1))
            ],
            [b"b", b"c"]
        );

        let create = |attributes| rig.a.pd.create_address_handle(&attributes);
        refused(
            create(AddressAttributes {
                service_level: 16,
                ..attributes
            }),
            "service_level",
        );
        refused(
            create(AddressAttributes {
                port: PortNumber::new(9),
                ..attributes
            }),
            "port",
        );
        if link_layer(&rig.a)? == LinkLayer::Ethernet {
            refused(
                create(AddressAttributes {
                    route: None,
                    ..attributes
                }),
                "no global route",
            );
        }
        Ok(())
    })
}

/// A group that no other test uses at the same time, even on a shared card.
fn group(host: &Host, nth: u8) -> anyhow::Result<(Gid, Lid)> {
    Ok(match link_layer(host)? {
        LinkLayer::InfiniBand => (
            format!("ff12:401b:ffff::7:{nth}").parse()?,
            Lid::new(0xc070 + u16::from(nth)),
        ),
        _ => (format!("239.7.0.{nth}").parse()?, Lid::new(0)),
    })
}

#[test]
fn a_group_reaches_its_members_until_they_leave_and_they_can_reply() -> Outcome {
    on_any_card(|rig| {
        let (gid, lid) = group(&rig.a, 1)?;
        let (mut a, mut stays, mut leaves) = (plain(&rig.a)?, plain(&rig.b)?, plain(&rig.b)?);
        let (all, one) = (
            a.qp.multicast_recipient(gid, lid)?,
            a.qp.recipient(&leaves.qp.endpoint()?)?,
        );
        for member in [&mut stays, &mut leaves] {
            member.qp.attach_multicast(gid, lid)?;
            (0..2).for_each(|id| member.post_receive(id));
        }
        send(&mut a, &all, b"first")?;
        let [first, also] = [&mut stays, &mut leaves].map(|member| expect(&mut member.cq, 0));
        assert_eq!([payload(&first), payload(&also)], [b"first"; 2]);
        leaves.qp.detach_multicast(gid, lid)?;
        refused(leaves.qp.detach_multicast(gid, lid), "is not attached");
        send(
            &mut a,
            &all.address_handle()
                .multicast_destination(ConnectOptions::DEFAULT_QUEUE_KEY),
            b"second",
        )?;
        send(&mut a, &one, b"direct")?;
        assert_eq!(
            [
                payload(&expect(&mut stays.cq, 1)),
                payload(&expect(&mut leaves.cq, 1))
            ],
            [b"second", b"direct"]
        );

        let datagram = first.datagram().expect("a datagram");
        assert_eq!(
            datagram
                .source(link_layer(&rig.b)?)
                .route
                .map(|route| route.destination),
            Some(gid)
        );
        let back = stays.qp.reply_recipient(&datagram)?;
        a.post_receive(5);
        send(&mut stays, &back, b"heard")?;
        assert_eq!(payload(&expect(&mut a.cq, 5)), b"heard");
        refused(
            a.qp.multicast_recipient(a.qp.endpoint()?.gid, lid),
            "is not multicast",
        );
        Ok(())
    })
}

#[test]
fn with_loopback_blocked_a_sender_does_not_get_its_own_multicast() -> Outcome {
    on_any_card(|rig| {
        let (gid, lid) = group(&rig.a, 2)?;
        for (flags, first) in [
            (QpFlags::empty(), &b"group"[..]),
            (QpFlags::BLOCK_MULTICAST_LOOPBACK, b"direct"),
        ] {
            let (mut a, mut neighbour) = (
                datagram_end(&rig.a, QpOptions::new(QpType::Ud).flags(flags))?,
                plain(&rig.a)?,
            );
            let (all, itself) = (
                a.qp.multicast_recipient(gid, lid)?,
                a.qp.recipient(&a.qp.endpoint()?)?,
            );
            for member in [&mut a, &mut neighbour] {
                member.qp.attach_multicast(gid, lid)?;
                member.post_receive(1);
            }
            send(&mut a, &all, b"group")?;
            assert_eq!(payload(&expect(&mut neighbour.cq, 1)), b"group");
            send(&mut a, &itself, b"direct")?;
            let done = next(&mut a.cq);
            assert_eq!(
                (done.op(), payload(&done)),
                (Op::Receive, first),
                "{flags:?}"
            );
        }
        Ok(())
    })
}
