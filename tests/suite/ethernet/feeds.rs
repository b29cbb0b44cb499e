//! Feeds.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use mlx5_direct::ethernet::{Feed, FeedEvent, FeedOptions, LineId, Sharing};
use mlx5_direct::sim::Fault;
use mlx5_direct::{AsyncEvent, Error, FlowRule, PortNumber};

use super::{Packet, active, arrives, listener, on_embedded_ethernet, on_ethernet, raw, send};
use crate::harness::{Host, Outcome, PATIENCE, is_readable, pattern};

fn feed_on(host: &Host, options: FeedOptions) -> anyhow::Result<(Feed, LineId)> {
    let mut feed = Feed::new(&options.depth(16))?;
    let line = feed.add_line(&host.device, &host.device.info().interfaces[0])?;
    Ok((feed, line))
}

/// A datagram to a group, on a port that no other test has.
fn to_group(from: &str, group: &str) -> Packet {
    let unique = Packet::unique();
    let mut packet = unique.between(from, group);
    packet.to.set_port(unique.to.port());
    packet
}

fn tick() -> Packet {
    to_group("198.51.100.2:4000", "233.252.0.9:1")
}

/// The tag, the source and the payload of each datagram in the next `frames` frames.
fn take(feed: &mut Feed, mut frames: usize) -> Vec<(u64, SocketAddr, Vec<u8>)> {
    let mut taken = Vec::new();
    while frames != 0 {
        feed.wait_timeout(PATIENCE).expect("a frame");
        frames -= feed.poll(frames, |it| {
            taken.push((it.tag(), it.source(), it.payload().to_vec()))
        });
    }
    taken
}

fn inject(host: &Host, frame: &[u8]) {
    host.card().inject_frame(frame);
    host.card().fabric().run_until_idle();
}

#[test]
fn each_datagram_has_its_subscriptions_tag_and_its_source() -> Outcome {
    on_ethernet(|rig| {
        if rig.a.device.info().interfaces.is_empty() {
            return crate::harness::skip("the card has no interface here");
        }
        let ((mut feed, line), mut from) = (
            feed_on(&rig.a, FeedOptions::default())?,
            active(&rig.b, &raw())?,
        );
        let (v4, v6) = (tick(), to_group("[2001:db8::2]:4000", "[ff0e::db8:0:9]:1"));
        let named = Packet {
            from: "198.51.100.3:1".parse()?,
            ..v4
        };
        let any = feed.subscribe(line, v4.to, 1)?;
        feed.subscribe_source(line, v4.to, named.from.ip(), 2)?;
        feed.subscribe_source(line, v6.to, v6.from.ip(), u64::MAX)?;
        for (packet, tag, len) in [(v4, 1, 0), (named, 2, 3), (v6, u64::MAX, 150)] {
            send(&mut from, &packet.frame(tag, len));
            assert_eq!(take(&mut feed, 1), [(tag, packet.from, pattern(tag, len))]);
        }
        assert_eq!(
            (feed.unsubscribe(any)?, feed.unsubscribe(any)?),
            (true, false)
        );
        send(&mut from, &v4.frame(0, 9));
        send(&mut from, &named.frame(0, 9));
        assert_eq!(take(&mut feed, 2), [(2, named.from, pattern(0, 9))]);
        let counts = feed.statistics(line)?;
        assert_eq!(
            (counts.frames, counts.discards.unsubscribed, counts.drops),
            (5, 1, Some(0))
        );
        Ok(())
    })
}

#[test]
fn thousands_of_groups_arrive_on_two_lines() -> Outcome {
    on_embedded_ethernet(|rig| {
        const GROUPS: u32 = 1000;
        let (mut feed, a) = feed_on(&rig.a, FeedOptions::default().count_fragments(false))?;
        let b = feed.add_line(&rig.b.device, rig.b.card().interface_name())?;
        let group = |n: u32| SocketAddr::from((Ipv4Addr::from_bits(0xef00_0000 + n * 7), 30_001));
        for n in 0..GROUPS {
            feed.subscribe(a, group(n), n.into())?;
            feed.subscribe(b, group(n), n.into())?;
        }
        for n in (0..GROUPS).step_by(37) {
            let frame = Packet {
                to: group(n),
                ..tick()
            }
            .frame(0, 8);
            [&rig.a, &rig.b]
                .into_iter()
                .for_each(|host| inject(host, &frame));
            let mut seen = Vec::new();
            feed.poll(1, |it| seen.push((it.line(), it.tag())));
            assert_eq!(seen, [(a, n.into()), (b, n.into())]);
        }
        Ok(())
    })
}

#[test]
fn what_is_not_delivered_is_counted_by_cause() -> Outcome {
    on_embedded_ethernet(|rig| {
        let packet = tick();
        let changed = |at: usize, byte: u8| {
            let mut frame = packet.frame(0, 30);
            frame[at] = byte;
            frame
        };
        let on_vlan = |id| {
            Packet {
                vlan: Some(id),
                ..packet
            }
            .frame(0, 30)
        };
        let frames = [
            // A payload byte, since the checksum differs with the port and may have any value.
            changed(42, !pattern(0, 30)[0]),
            changed(20, 0x20),
            changed(38, 9),
            on_vlan(7),
            packet.frame(0, 2000),
            on_vlan(0),
        ];
        let lenient = FeedOptions::default()
            .keep_bad_checksums(true)
            .any_vlan(true)
            .max_frame(Some(4096));
        for (options, delivered, counted) in [
            (FeedOptions::default(), 1, [1; 5]),
            (lenient, 4, [0, 1, 1, 0, 0]),
        ] {
            let (mut feed, line) = feed_on(&rig.a, options)?;
            feed.subscribe(line, packet.to, 0)?;
            frames.iter().for_each(|frame| inject(&rig.a, frame));
            assert_eq!(take(&mut feed, frames.len()).len(), delivered);
            let it = feed.statistics(line)?.discards;
            assert_eq!(
                [
                    it.bad_checksum,
                    it.fragment,
                    it.malformed,
                    it.other_vlan,
                    it.too_long
                ],
                counted
            );
        }
        Ok(())
    })
}

#[test]
fn ipv6_fragments_are_counted() -> Outcome {
    on_embedded_ethernet(|rig| {
        const NEXT_HEADER: usize = 20;
        const PAYLOAD: usize = 54;
        let packet = to_group("[2001:db8::2]:4000", "[ff0e::db8:0:9]:1");
        let (mut feed, line) = feed_on(&rig.a, FeedOptions::default())?;
        feed.subscribe(line, packet.to, 0)?;
        // The first piece, and the last.
        for offset_and_more in [1, 40] {
            let mut frame = packet.frame(0, 40);
            frame[NEXT_HEADER] = 44;
            frame.copy_within(PAYLOAD..PAYLOAD + 8, PAYLOAD + 8);
            frame[PAYLOAD..][..8].copy_from_slice(&[17, 0, 0, offset_and_more, 0, 0, 0, 7]);
            inject(&rig.a, &frame);
        }
        assert_eq!(feed.poll(32, |_| panic!("a datagram")), 2);
        assert_eq!(feed.statistics(line)?.discards.fragment, 2);
        Ok(())
    })
}

#[test]
fn fragments_go_on_to_other_readers() -> Outcome {
    on_embedded_ethernet(|rig| {
        let (packet, mut other) = (tick(), listener(&rig.a, &raw())?);
        let _rest = other.qp.create_flow(&FlowRule::default())?;
        let (mut feed, line) = feed_on(&rig.a, FeedOptions::default())?;
        feed.subscribe(line, packet.to, 0)?;
        let mut fragment = packet.frame(0, 30);
        fragment[20] = 0x20;
        inject(&rig.a, &fragment);
        assert_eq!(take(&mut feed, 1), []);
        let counts = feed.statistics(line)?;
        assert_eq!((counts.discards.fragment, counts.drops), (1, Some(0)));
        arrives(&mut other, &fragment);
        Ok(())
    })
}

#[test]
fn a_card_that_cannot_copy_fragments_refuses_to_take_them() -> Outcome {
    on_embedded_ethernet(|rig| {
        let (mut feed, line) = feed_on(&rig.a, FeedOptions::default())?;
        // The rule is tried with its counter, and without.
        (1..=2).for_each(|nth| rig.a.card().fabric().fail_command(nth, libc::EOPNOTSUPP));
        let error = feed.subscribe(line, tick().to, 0).unwrap_err();
        assert!(
            error.to_string().contains("turn off `count_fragments`"),
            "{error}"
        );
        Ok(())
    })
}

#[test]
fn a_feed_neither_loses_to_the_first_priority_nor_takes_from_it() -> Outcome {
    on_ethernet(|rig| {
        if rig.a.device.info().interfaces.is_empty() {
            return crate::harness::skip("the card has no interface here");
        }
        let (packet, mut first) = (tick(), listener(&rig.a, &raw())?);
        let _rule = first.qp.create_flow(&FlowRule {
            priority: 0,
            ..packet.rule()
        })?;
        let (mut feed, line) = feed_on(&rig.a, FeedOptions::default())?;
        feed.subscribe(line, packet.to, 5)?;
        let mut from = active(&rig.b, &raw())?;
        send(&mut from, &packet.frame(1, 30));
        assert_eq!(take(&mut feed, 1), [(5, packet.from, pattern(1, 30))]);
        arrives(&mut first, &packet.frame(1, 30));
        assert_eq!(feed.statistics(line)?.drops, Some(0));
        Ok(())
    })
}

#[test]
fn only_a_feed_that_shares_with_the_kernel_lets_its_frames_reach_the_last_rule() -> Outcome {
    on_ethernet(|rig| {
        if rig.a.device.info().interfaces.is_empty() {
            return crate::harness::skip("the card has no interface here");
        }
        let mut from = active(&rig.b, &raw())?;
        for sharing in [Sharing::Programs, Sharing::Kernel, Sharing::Off] {
            let (packet, mut last) = (tick(), listener(&rig.a, &raw())?);
            let _rule = last.qp.create_flow(&FlowRule {
                priority: FlowRule::LOWEST_PRIORITY,
                ..packet.rule()
            })?;
            let (mut feed, line) = feed_on(&rig.a, FeedOptions::default().sharing(sharing))?;
            let key = feed.subscribe(line, packet.to, 5)?;
            send(&mut from, &packet.frame(1, 30));
            assert_eq!(take(&mut feed, 1), [(5, packet.from, pattern(1, 30))]);
            feed.unsubscribe(key)?;
            send(&mut from, &packet.frame(2, 30));
            if sharing == Sharing::Kernel {
                arrives(&mut last, &packet.frame(1, 30));
            }
            arrives(&mut last, &packet.frame(2, 30));
            assert_eq!(feed.statistics(line)?.drops, Some(0));
        }
        Ok(())
    })
}

#[test]
fn drops_are_not_denied_after_another_program_has_stopped_the_counter() -> Outcome {
    on_ethernet(|rig| {
        if rig.a.device.info().interfaces.is_empty() {
            return crate::harness::skip("the card has no interface here");
        }
        let (packet, mut from) = (tick(), active(&rig.b, &raw())?);
        let (mut feed, line) = feed_on(&rig.a, FeedOptions::default())?;
        let (mut other, other_line) = feed_on(&rig.a, FeedOptions::default())?;
        feed.subscribe(line, packet.to, 1)?;
        other.subscribe(other_line, packet.to, 2)?;
        drop(other);
        // One at a time, so that the last has been steered when this has it.
        let (mut witness, frame) = (listener(&rig.a, &raw())?, packet.frame(0, 30));
        let _equal = witness.qp.create_flow(&FlowRule::udp(packet.to))?;
        for _ in 0..17 {
            send(&mut from, &frame);
            arrives(&mut witness, &frame);
        }
        // The kernel keeps the port's count for 10 ms.
        std::thread::sleep(Duration::from_millis(30));
        let it = feed.statistics(line)?;
        assert_eq!(it.backlog, 16);
        assert!(matches!(it.drops, None | Some(1)), "{it:?}");
        Ok(())
    })
}

#[test]
fn without_its_counter_a_line_vouches_only_for_a_port_that_has_lost_nothing() -> Outcome {
    on_embedded_ethernet(|rig| {
        let packet = tick();
        let (mut feed, line) = feed_on(&rig.a, FeedOptions::default())?;
        let (mut other, other_line) = feed_on(&rig.a, FeedOptions::default())?;
        feed.subscribe(line, packet.to, 1)?;
        other.subscribe(other_line, packet.to, 2)?;
        drop(other);
        for (frames, drops) in [(16, Some(0)), (1, None)] {
            (0..frames).for_each(|_| inject(&rig.a, &packet.frame(0, 8)));
            assert_eq!(feed.statistics(line)?.drops, drops);
        }
        Ok(())
    })
}

#[test]
fn a_counter_that_stops_while_the_ring_is_full_or_after_it_was_hides_no_drop() -> Outcome {
    on_embedded_ethernet(|rig| {
        // Frames that are lost before the other feed goes, those lost after it, and good ones at the end.
        for [before, after, good] in [[0, 5, 0], [5, 0, 2], [5, 0, 5], [5, 5, 0]] {
            let packet = tick();
            let (mut feed, line) = feed_on(&rig.a, FeedOptions::default())?;
            let (mut other, other_line) = feed_on(&rig.a, FeedOptions::default())?;
            feed.subscribe(line, packet.to, 1)?;
            other.subscribe(other_line, packet.to, 2)?;
            for _ in 0..16 + before {
                inject(&rig.a, &packet.frame(0, 8));
                take(&mut other, 1);
            }
            drop(other);
            (0..after).for_each(|_| inject(&rig.a, &packet.frame(0, 8)));
            take(&mut feed, 16);
            (0..good).for_each(|_| inject(&rig.a, &packet.frame(0, 8)));
            for _ in 0..2 {
                assert_eq!(
                    feed.statistics(line)?.drops,
                    None,
                    "{before} {after} {good}"
                );
            }
        }
        Ok(())
    })
}

#[test]
fn two_full_rings_have_their_counts_again_once_the_counter_moves() -> Outcome {
    on_embedded_ethernet(|rig| {
        let packet = tick();
        let mut feeds = [
            feed_on(&rig.a, FeedOptions::default())?,
            feed_on(&rig.a, FeedOptions::default())?,
        ];
        for (feed, line) in &mut feeds {
            feed.subscribe(*line, packet.to, 1)?;
        }
        for (frames, drops) in [(21, None), (1, Some(5))] {
            (0..frames).for_each(|_| inject(&rig.a, &packet.frame(0, 8)));
            for (feed, line) in &mut feeds {
                take(feed, frames.min(16));
                assert_eq!(feed.statistics(*line)?.drops, drops);
            }
        }
        Ok(())
    })
}

#[test]
fn a_feed_takes_nothing_from_a_rule_of_any_default_priority_that_comes_later() -> Outcome {
    on_embedded_ethernet(|rig| {
        let (packet, (mut feed, line)) = (tick(), feed_on(&rig.a, FeedOptions::default())?);
        feed.subscribe(line, packet.to, 5)?;
        let mut reader = listener(&rig.a, &raw())?;
        for priority in 0..=FlowRule::default().effective_priority() {
            let _rule = reader.qp.create_flow(&FlowRule {
                priority,
                ..packet.rule()
            })?;
            inject(&rig.a, &packet.frame(priority.into(), 8));
            take(&mut feed, 1);
            arrives(&mut reader, &packet.frame(priority.into(), 8));
        }
        Ok(())
    })
}

#[test]
fn a_line_or_a_key_of_another_feed_is_refused() -> Outcome {
    on_embedded_ethernet(|rig| {
        let (mut ours, our_line) = feed_on(&rig.a, FeedOptions::default())?;
        let (mut theirs, their_line) = feed_on(&rig.a, FeedOptions::default())?;
        let packet = tick();
        ours.subscribe(our_line, packet.to, 1)?;
        let their_key = theirs.subscribe(their_line, packet.to, 2)?;
        for outcome in [
            ours.subscribe(their_line, tick().to, 3).map(drop),
            ours.unsubscribe(their_key).map(drop),
            ours.statistics(their_line).map(drop),
        ] {
            assert!(outcome.unwrap_err().to_string().contains("another feed's"));
        }
        inject(&rig.a, &packet.frame(0, 8));
        assert_eq!(take(&mut ours, 1)[0].0, 1);
        Ok(())
    })
}

#[test]
fn a_full_ring_reports_its_backlog_and_its_own_drops() -> Outcome {
    on_embedded_ethernet(|rig| {
        let ((mut slow, line), (mut quick, quick_line)) = (
            feed_on(&rig.a, FeedOptions::default())?,
            feed_on(&rig.a, FeedOptions::default())?,
        );
        let packet = tick();
        let key = slow.subscribe(line, packet.to, 1)?;
        quick.subscribe(quick_line, packet.to, 2)?;
        for _ in 0..21 {
            inject(&rig.a, &packet.frame(0, 8));
            assert_eq!(take(&mut quick, 1)[0].0, 2);
        }
        take(&mut slow, 3);
        slow.unsubscribe(key)?;
        let it = slow.statistics(line)?;
        assert_eq!((it.frames, it.backlog, it.drops), (3, 13, Some(5)));
        assert_eq!(quick.statistics(quick_line)?.drops, Some(0));
        assert_eq!(take(&mut slow, 13), []);
        Ok(())
    })
}

#[test]
fn earlier_rules_of_another_program_neither_take_a_feed_nor_lose_theirs() -> Outcome {
    on_ethernet(|rig| {
        if rig.a.device.info().interfaces.is_empty() {
            return crate::harness::skip("the card has no interface here");
        }
        let (packet, other) = (tick(), tick());
        let other = Packet {
            from_mac: packet.from_mac,
            ..other
        };
        let (mut greedy, mut equal) = (listener(&rig.a, &raw())?, listener(&rig.a, &raw())?);
        let _all = greedy.qp.create_flow(&packet.rule())?;
        let _same = equal.qp.create_flow(&FlowRule::udp(packet.to))?;
        let ((mut feed, line), mut from) = (
            feed_on(&rig.a, FeedOptions::default())?,
            active(&rig.b, &raw())?,
        );
        feed.subscribe(line, packet.to, 5)?;
        send(&mut from, &packet.frame(1, 30));
        send(&mut from, &other.frame(2, 30));
        assert_eq!(take(&mut feed, 1), [(5, packet.from, pattern(1, 30))]);
        arrives(&mut equal, &packet.frame(1, 30));
        arrives(&mut greedy, &other.frame(2, 30));
        Ok(())
    })
}

#[test]
fn each_field_that_a_rule_adds_raises_its_priority() {
    let group = FlowRule::udp("233.252.0.1:1".parse().unwrap());
    let rules = [
        FlowRule::default(),
        FlowRule::udp("0.0.0.0:0".parse().unwrap()),
        FlowRule::udp("233.252.0.1:0".parse().unwrap()),
        group,
        FlowRule {
            vlan: Some(7.into()),
            ..group
        },
    ];
    assert_eq!(rules.map(|it| it.effective_priority()), [12, 10, 8, 6, 4]);
}

#[test]
fn a_flap_and_a_removal_are_events_whoever_reads_the_devices() -> Outcome {
    on_embedded_ethernet(|rig| {
        let (mut feed, a) = feed_on(&rig.a, FeedOptions::default())?;
        let b = feed.add_line(&rig.b.device, rig.b.card().interface_name())?;
        let packet = tick();
        feed.subscribe(b, packet.to, 1)?;
        assert!(matches!(
            feed.wait_timeout(Duration::ZERO),
            Err(Error::TimedOut { .. })
        ));
        rig.b.card().inject(Fault::LinkDown)?;
        rig.b.card().inject(Fault::LinkUp)?;
        assert_eq!(
            rig.b.device.next_event()?,
            Some(AsyncEvent::PortDown(PortNumber::FIRST))
        );
        feed.wait_timeout(PATIENCE)?;
        let events: Vec<_> = std::iter::from_fn(|| feed.next_event()).collect();
        assert_eq!(events, [FeedEvent::LinkDown(b), FeedEvent::LinkUp(b)]);

        rig.a.card().remove();
        feed.wait_timeout(PATIENCE)?;
        assert!(
            matches!(feed.next_event(), Some(FeedEvent::Failed(line, Error::DeviceRemoved { .. })) if line == a)
        );
        while feed.poll(32, |_| panic!("a datagram")) != 0 {}
        assert_eq!((feed.next_event(), feed.statistics(a)?.frames), (None, 0));
        inject(&rig.b, &packet.frame(0, 8));
        assert_eq!(take(&mut feed, 1).len(), 1);

        rig.b.card().inject(Fault::LinkDown)?;
        let (mut late, line) = feed_on(&rig.b, FeedOptions::default())?;
        assert_eq!(late.next_event(), Some(FeedEvent::LinkDown(line)));
        Ok(())
    })
}

#[test]
fn a_failure_that_another_reader_takes_still_wakes_a_feed() -> Outcome {
    on_embedded_ethernet(|rig| {
        let (mut feed, line) = feed_on(&rig.a, FeedOptions::default())?;
        feed.arm();
        assert!(!is_readable(&feed, Duration::ZERO));
        rig.a.card().inject(Fault::CqError(None))?;
        rig.a.card().fabric().run_until_idle();
        while rig.a.device.next_event()?.is_some() {}
        assert!(is_readable(&feed, Duration::ZERO));
        assert!(matches!(feed.next_event(), Some(FeedEvent::Failed(it, _)) if it == line));
        assert!(!is_readable(&feed, Duration::ZERO));
        Ok(())
    })
}

/// Does `cause` once the feed's task is asleep.
async fn woken_by(feed: &mut Feed, cause: impl FnOnce() -> Outcome) -> Outcome {
    let (woken, caused) = tokio::join!(
        biased;
        tokio::time::timeout(PATIENCE, feed.wait_async()),
        async { cause() }
    );
    caused?;
    Ok(woken??)
}

#[test]
fn an_awaited_feed_wakes_for_frames_links_and_a_failed_ring() -> Outcome {
    for stride in [None, Some(256)] {
        on_embedded_ethernet(|rig| {
            let (mut feed, line) = feed_on(&rig.a, FeedOptions::default().stride(stride))?;
            let (packet, card) = (tick(), rig.a.card());
            feed.subscribe(line, packet.to, 1)?;
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            runtime.enable_all().build()?.block_on(async {
                for seed in 0..3 {
                    let arrive = || {
                        inject(&rig.a, &packet.frame(seed, 8));
                        Ok(())
                    };
                    woken_by(&mut feed, arrive).await?;
                    assert_eq!(
                        feed.poll(32, |it| assert_eq!(it.payload(), pattern(seed, 8))),
                        1
                    );
                }
                woken_by(&mut feed, || Ok(card.inject(Fault::LinkDown)?)).await?;
                assert_eq!(feed.next_event(), Some(FeedEvent::LinkDown(line)));

                woken_by(&mut feed, || Ok(card.inject(Fault::QpFatal(None))?)).await?;
                assert_eq!(feed.poll(32, |_| panic!("a datagram")), 0);
                assert!(matches!(feed.next_event(), Some(FeedEvent::Failed(it, _)) if it == line));
                assert!(matches!(feed.wait_async().await, Err(Error::Failed(_))));
                Ok(())
            })
        })?;
    }
    Ok(())
}

#[test]
fn a_bad_subscription_is_refused_and_leaves_no_rule() -> Outcome {
    on_embedded_ethernet(|rig| {
        let (mut feed, line) = feed_on(&rig.a, FeedOptions::default())?;
        feed.subscribe(line, "233.252.0.1:1".parse()?, 0)?;
        let before = rig.a.card().live_objects();
        for (group, source, complaint) in [
            ("233.252.0.1:1", None, "already"),
            ("[::ffff:233.252.0.1]:1", None, "already"),
            ("233.252.0.2:0", None, "needs a port"),
            ("192.0.2.1:1", None, "not multicast"),
            (
                "233.252.0.2:1",
                Some("2001:db8::1".parse::<IpAddr>()?),
                "could send",
            ),
        ] {
            let outcome = match source {
                None => feed.subscribe(line, group.parse()?, 0),
                Some(source) => feed.subscribe_source(line, group.parse()?, source, 0),
            };
            let text = outcome.expect_err(group).to_string();
            assert!(text.contains(complaint), "{text}");
        }
        assert_eq!(rig.a.card().live_objects(), before);
        Ok(())
    })
}
