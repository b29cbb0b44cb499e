//! Flow rules and subscriptions.

use std::any::Any;
use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use mlx5_direct::{Error, FlowRule, IpMatch, MacAddress, Masked, PortMatch, QpOptions};

use super::{NOBODY, Packet, Wire, active, arrives, listener, on_ethernet, raw, send};
use crate::harness::{End, Host, Outcome, Rig};

fn masked<T>(value: T, mask: T) -> Option<Masked<T>> {
    Some(Masked { value, mask })
}

/// Shows that `rule` takes the `taken` frames, and leaves the `left` ones to a rule behind it.
fn divides(rig: &Rig, rule: FlowRule, taken: &[Packet], left: &[Packet]) -> Outcome {
    let (mut from, mut to) = (active(&rig.b, &raw())?, listener(&rig.a, &raw())?);
    let mut behind = listener(&rig.a, &raw())?;
    let last = FlowRule {
        priority: FlowRule::LOWEST_PRIORITY,
        ..taken[0].rule()
    };
    let _flows = [
        behind.qp.create_flow(&last)?,
        to.qp.create_flow(&taken[0].narrow(rule))?,
    ];
    // One that strays shows up in front of a later one.
    for (packets, is_taken) in [(left, false), (taken, true), (left, false)] {
        for packet in packets {
            let frame = packet.frame(1, 30);
            send(&mut from, &frame);
            arrives(if is_taken { &mut to } else { &mut behind }, &frame);
        }
    }
    Ok(())
}

#[test]
fn rules_match_link_fields_under_their_masks() -> Outcome {
    on_ethernet(|rig| {
        let packet = Packet::unique();
        let to_mac = |to_mac| Packet { to_mac, ..packet };
        let vlan = |id| Packet {
            vlan: Some(id),
            ..packet
        };
        let v6 = packet.between("[2001:db8:1::2]:1", "[2001:db8:1::1]:2");
        let any = FlowRule::default();
        let (near, far) = (
            to_mac([2, 0, 0, 0, 0xff, 1]),
            to_mac([2, 0, 0, 1, 0xff, 0xfe]),
        );
        let destination_mac = Some(MacAddress::new(NOBODY).into());
        divides(
            rig,
            FlowRule {
                destination_mac,
                ..any
            },
            &[packet, vlan(3)],
            &[near, far],
        )?;
        let destination_mac = masked(
            MacAddress::new(NOBODY),
            MacAddress::new([0xff, 0xff, 0xff, 0xff, 0, 0]),
        );
        divides(
            rig,
            FlowRule {
                destination_mac,
                ..any
            },
            &[packet, near],
            &[far],
        )?;
        divides(
            rig,
            FlowRule {
                vlan: Some(7.into()),
                ..any
            },
            &[vlan(7)],
            &[packet, vlan(6), vlan(0x107)],
        )?;
        divides(
            rig,
            FlowRule {
                vlan: Some(0.into()),
                ..any
            },
            &[vlan(0)],
            &[packet, vlan(1)],
        )?;
        divides(
            rig,
            FlowRule {
                vlan: masked(0x123, 0xff0),
                ..any
            },
            &[vlan(0x120), vlan(0x12f)],
            &[packet, vlan(0x133)],
        )?;
        divides(
            rig,
            FlowRule {
                ether_type: Some(0x86dd),
                ..any
            },
            &[
                v6,
                Packet {
                    vlan: Some(2),
                    ..v6
                },
            ],
            &[packet],
        )
    })
}

#[test]
fn rules_match_addresses_and_ports_under_their_masks() -> Outcome {
    on_ethernet(|rig| {
        let packet = Packet::unique();
        let udp = |from, to| packet.between(from, to);
        let tcp = |packet| Packet {
            is_tcp: true,
            ..packet
        };
        let v4 = udp("198.51.100.2:10", "198.51.100.1:20");
        let v4_port = udp("198.51.100.2:11", "198.51.100.1:21");
        let v4_host = udp("203.0.113.2:10", "198.51.100.3:20");
        let v6 = udp("[2001:db8:1::2]:10", "[2001:db8:1::1]:20");
        let v6_port = udp("[2001:db8:1::2]:11", "[2001:db8:1::1]:21");
        let v6_host = udp("[2001:db8:2::2]:10", "[2001:db8:1::3]:20");
        for (it, port, host, other) in [(v4, v4_port, v4_host, v6), (v6, v6_port, v6_host, v4)] {
            divides(
                rig,
                FlowRule::udp(it.to),
                &[it],
                &[port, host, other, tcp(it)],
            )?;
            divides(
                rig,
                FlowRule::tcp(it.to),
                &[tcp(it)],
                &[tcp(port), tcp(host), it],
            )?;
            divides(
                rig,
                FlowRule::udp(SocketAddr::new(it.to.ip(), 0)),
                &[it, port],
                &[host],
            )?;
        }
        divides(
            rig,
            FlowRule::udp("0.0.0.0:20".parse()?),
            &[v4, v4_host],
            &[v4_port, v6],
        )?;
        divides(
            rig,
            FlowRule::udp("[::ffff:198.51.100.1]:20".parse()?),
            &[v4],
            &[v6],
        )?;
        let any = FlowRule::default();
        let source = masked(
            Ipv4Addr::new(198, 51, 100, 77),
            Ipv4Addr::new(255, 255, 255, 0),
        );
        let ip = Some(IpMatch::V4 {
            source,
            destination: None,
        });
        divides(
            rig,
            FlowRule { ip, ..any },
            &[v4, tcp(v4_port)],
            &[v4_host, v6],
        )?;
        let source = masked("2001:db8:1::77".parse()?, Ipv6Addr::from_bits(!0 << 80));
        let ip = Some(IpMatch::V6 {
            source,
            destination: None,
        });
        divides(
            rig,
            FlowRule { ip, ..any },
            &[v6, tcp(v6_port)],
            &[v6_host, v4],
        )?;
        let ports = Some(PortMatch::Udp {
            source: Some(10.into()),
            destination: None,
        });
        divides(
            rig,
            FlowRule { ports, ..any },
            &[v4, v6],
            &[v4_port, tcp(v4)],
        )?;
        let ports = Some(PortMatch::Udp {
            source: None,
            destination: masked(20, 0xfffe),
        });
        divides(
            rig,
            FlowRule { ports, ..any },
            &[v4, v6_port],
            &[udp("198.51.100.2:10", "198.51.100.1:22")],
        )
    })
}

#[test]
fn the_lowest_priority_number_wins_until_its_rule_is_dropped() -> Outcome {
    on_ethernet(|rig| {
        // By itself the kernel would put a rule for a multicast MAC address behind all others.
        for to_mac in [NOBODY, [1, 0, 0x5e, 0x7c, 0, 9]] {
            let packet = Packet {
                to_mac,
                ..Packet::unique()
            };
            let (mut from, mut ends, mut flows) = (active(&rig.b, &raw())?, Vec::new(), Vec::new());
            for (priority, names_mac) in [(9, true), (15, false), (0, true), (4, false)] {
                let end = listener(&rig.a, &raw())?;
                let destination_mac = names_mac.then(|| MacAddress::new(to_mac).into());
                flows.push(Some(end.qp.create_flow(&FlowRule {
                    priority,
                    destination_mac,
                    ..packet.rule()
                })?));
                ends.push(end);
            }
            for winner in [2, 3, 0, 1] {
                let frame = packet.frame(winner as u64, 30);
                send(&mut from, &frame);
                arrives(&mut ends[winner], &frame);
                flows[winner] = None;
            }
            send(&mut from, &packet.frame(9, 30));
            assert!(ends.iter_mut().all(|end| end.cq.poll().is_none()));
        }
        Ok(())
    })
}

#[test]
fn qps_with_equal_rules_each_get_a_copy() -> Outcome {
    on_ethernet(|rig| {
        let (mut wire, mut second) = (Wire::new(rig)?, listener(&rig.a, &raw())?);
        let _flow = second.qp.create_flow(wire.flow.rule())?;
        for seed in 0..2 {
            let frame = wire.packet.frame(seed, 30);
            send(&mut wire.from, &frame);
            arrives(&mut second, &frame);
            if seed == 0 {
                arrives(&mut wire.to, &frame);
                wire.flow = wire.to.qp.create_flow(&Packet::unique().rule())?;
            }
        }
        assert!(wire.to.cq.poll().is_none());
        Ok(())
    })
}

#[test]
fn a_rule_its_qp_and_their_memory_go_in_any_order() -> Outcome {
    on_ethernet(|rig| {
        let mut from = active(&rig.b, &raw())?;
        for order in 0..24 {
            let packet = Packet::unique();
            let End { qp, cq, pool } = listener(&rig.a, &raw().receive_depth(4))?;
            let flow = qp.create_flow(&packet.rule())?;
            let mut parts: Vec<Box<dyn Any>> =
                vec![Box::new(flow), Box::new(qp), Box::new(cq), Box::new(pool)];
            for place in [order % 4, order / 4 % 3, order / 12, 0] {
                drop(parts.remove(place));
                send(&mut from, &packet.frame(0, 30));
            }
        }
        Ok(())
    })
}

#[test]
fn a_bad_rule_is_refused_by_its_field() -> Outcome {
    on_ethernet(|rig| {
        let (end, any) = (rig.a.end(&raw())?, Packet::unique().rule());
        let v4 = FlowRule::udp("198.51.100.1:1".parse()?);
        for (rule, text) in [
            (
                FlowRule {
                    priority: 16,
                    ..any
                },
                "priority is 16, over the limit of 15",
            ),
            (
                FlowRule {
                    vlan: Some(4096.into()),
                    ..any
                },
                "vlan is 4096, over the limit of 4095",
            ),
            (
                FlowRule {
                    vlan: masked(1, 0xf000),
                    ..any
                },
                "vlan has no bit of the id",
            ),
            (
                FlowRule {
                    ether_type: Some(0x86dd),
                    ..v4
                },
                "ether_type contradicts",
            ),
        ] {
            let error = end.qp.create_flow(&rule).unwrap_err().to_string();
            assert!(error.contains(text), "{error}");
        }
        let error = rig
            .a
            .end(&QpOptions::default())?
            .qp
            .create_flow(&any)
            .unwrap_err();
        assert!(error.to_string().contains("not a raw packet QP"), "{error}");
        Ok(())
    })
}

fn interface(host: &Host) -> &str {
    &host.device.info().interfaces[0]
}

/// Whether this machine's kernel is a member of the group.
fn is_joined(group: SocketAddr) -> anyhow::Result<bool> {
    let (file, digits) = match group {
        SocketAddr::V4(it) => ("igmp", format!("{:08X}", it.ip().to_bits().to_be())),
        SocketAddr::V6(it) => ("igmp6", format!("{:032x}", it.ip().to_bits())),
    };
    match fs::read_to_string(format!("/proc/net/{file}")) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(false),
        text => Ok(text?.contains(&digits)),
    }
}

#[test]
fn a_subscription_takes_its_feed_and_holds_a_real_kernels_membership() -> Outcome {
    on_ethernet(|rig| {
        let is_real = rig.a.device.info().node.is_some();
        for (from, group, to_mac) in [
            (
                "198.51.100.2:1",
                "233.252.0.77:30077",
                [1, 0, 0x5e, 0x7c, 0, 77],
            ),
            (
                "[2001:db8:1::2]:1",
                "[ff0e::db8:0:77]:30077",
                [0x33, 0x33, 0, 0, 0, 0x77],
            ),
        ] {
            let packet = Packet {
                to_mac,
                ..Packet::unique().between(from, group)
            };
            let (mut from, mut to) = (active(&rig.b, &raw())?, listener(&rig.a, &raw())?);
            let as_typed = format!(" {} ", interface(&rig.a).to_uppercase());
            let subscription = to.qp.subscribe(packet.to, &as_typed)?;
            assert_eq!(*subscription.rule(), FlowRule::udp(packet.to));
            assert_eq!(is_joined(packet.to)?, is_real);
            let other_port = Packet {
                to: SocketAddr::new(packet.to.ip(), 30078),
                ..packet
            };
            send(&mut from, &other_port.frame(0, 30));
            send(&mut from, &packet.frame(1, 30));
            arrives(&mut to, &packet.frame(1, 30));
            drop(subscription);
            assert!(!is_joined(packet.to)?);
            send(&mut from, &packet.frame(2, 30));
            assert!(to.cq.poll().is_none());
        }
        Ok(())
    })
}

#[test]
fn a_subscription_needs_a_group_and_one_of_the_cards_interfaces() -> Outcome {
    on_ethernet(|rig| {
        let (end, own) = (rig.a.end(&raw())?, interface(&rig.a));
        for (group, name, text) in [
            ("198.51.100.1:1", own, "is not multicast"),
            ("233.252.0.78:1", "lo", own),
            ("233.252.0.78:1", "../net/lo", own),
            ("233.252.0.78:1", "", own),
        ] {
            let error = end.qp.subscribe(group.parse()?, name).unwrap_err();
            assert!(matches!(error, Error::InvalidArgument { .. }), "{error}");
            assert!(error.to_string().contains(text), "{error}");
        }
        Ok(())
    })
}
