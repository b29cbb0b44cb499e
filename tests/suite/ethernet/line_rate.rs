//! Bursts with one completion, frame queues in every mode, RSS and flow counters.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use mlx5_direct::ethernet::{
    Feed, FeedOptions, FrameQueue, FrameQueueOptions, KeptFrame, Rss, RssKey,
};
use mlx5_direct::sim::{EthernetFeatures, Fabric, Fault, Profile};
use mlx5_direct::{Cause, Error, FlowRule, Refusal};

use super::{Packet, Wire, active, arrives, listener, on_ethernet, raw, send};
use crate::harness::{Host, Outcome, PATIENCE, Rig, expect, filled, next, on_fabric};

/// A card that moves only when it is told to, so that the frames injected meanwhile are one burst.
fn on_stepped(profile: Profile, test: impl FnOnce(&Rig) -> Outcome) -> Outcome {
    on_fabric(Fabric::stepped(1), profile, test)
}

fn inject<'a>(host: &Host, frames: impl IntoIterator<Item = &'a Vec<u8>>) {
    (frames.into_iter()).for_each(|frame| host.card().inject_frame(frame));
    host.card().fabric().run_until_idle();
}

/// Plain and striding, each with and without compression.
fn modes() -> impl Iterator<Item = FrameQueueOptions> {
    let small = FrameQueueOptions::default()
        .depth(256)
        .max_frame(Some(1514));
    [
        (None, false),
        (None, true),
        (Some(256), false),
        (Some(256), true),
    ]
    .into_iter()
    .map(move |(stride, compression)| small.clone().stride(stride).compression(compression))
}

fn take(queue: &mut FrameQueue, count: usize) -> Vec<Vec<u8>> {
    let mut taken = Vec::new();
    while taken.len() < count {
        queue.wait_timeout(PATIENCE).expect("a frame");
        queue.poll(count - taken.len(), |frame| taken.push(frame.to_vec()));
    }
    taken
}

#[test]
fn bursts_of_every_size_lap_the_ring_and_give_their_memory_back() -> Outcome {
    on_ethernet(|rig| {
        let packet = Packet::unique();
        let mut queue = FrameQueue::new(
            &rig.a.device,
            &FrameQueueOptions::default().depth(128).max_frame(Some(256)),
        )?;
        let _flow = queue.create_flow(&packet.rule())?;
        let mut from = active(&rig.b, &raw().max_inline(0).send_depth(70))?;
        let mut pool = rig.b.pd.create_pool(128, 256)?;
        let depth = from.qp.options().send_depth as usize;
        for count in (1..=40).chain([69, 70, 100]) {
            let frames: Vec<_> = (0..count).map(|n| packet.frame(n as u64, 18 + n)).collect();
            let (sender, fits) = (from.qp.sender(), count.min(depth));
            let mut buffers = frames.iter().map(|frame| filled(&mut pool, frame));
            assert_eq!(sender.send_frames(count as u64, &mut buffers)?, fits);
            assert_eq!(
                (sender.send_frames(0, &mut buffers)?, buffers.len()),
                (0, count - fits)
            );
            assert_eq!(pool.available(), 128 - fits);
            assert!(expect(&mut from.cq, count as u64).into_memory().is_none());
            assert_eq!((pool.available(), from.qp.outstanding()), (128, 0));
            assert_eq!(take(&mut queue, fits), frames[..fits]);
        }
        Ok(())
    })
}

#[test]
fn a_refusal_or_a_panic_sends_the_frames_before_it() -> Outcome {
    on_ethernet(|rig| {
        let Wire {
            packet,
            mut from,
            mut to,
            flow: _flow,
        } = Wire::new(rig)?;
        let (frame, free) = (packet.frame(1, 30), from.pool.available());
        let mut blank = frame.clone();
        blank[24..26].fill(0);
        blank[40..42].fill(0);
        let frames = [&blank[..], &blank, &frame[..5], &frame].map(|it| filled(&mut from.pool, it));
        let mut frames = frames.into_iter();
        let refused = (from.qp.sender().send_frames_with_checksums(1, &mut frames)).unwrap_err();
        assert_eq!(
            (refused.posted, refused.reason),
            (2, Refusal::FrameTooShort { len: 5 })
        );
        drop((refused, frames, expect(&mut from.cq, 1)));
        let shared = filled(&mut from.pool, &frame).freeze();
        let mut frames = (0..9).map(|n| (n < 3).then(|| shared.clone()).expect("a planned panic"));
        assert!(
            catch_unwind(AssertUnwindSafe(|| from
                .qp
                .sender()
                .send_frames(2, &mut frames)))
            .is_err()
        );
        drop((shared, expect(&mut from.cq, 2)));
        (0..5).for_each(|_| arrives(&mut to, &frame));
        assert_eq!(from.pool.available(), free);
        Ok(())
    })
}

#[test]
fn a_burst_ends_at_the_first_none_of_its_iterator() -> Outcome {
    on_ethernet(|rig| {
        let packet = Packet::unique();
        let mut from = active(&rig.b, &raw())?;
        let mut pool = rig.b.pd.create_pool(8, 256)?;
        let frame = |n| (n != 2).then(|| filled(&mut pool, &packet.frame(n, 64)));
        let sent = from
            .qp
            .sender()
            .send_frames(7, &mut (0..5).map_while(frame))?;
        assert_eq!(sent, 2);
        drop(expect(&mut from.cq, 7));
        Ok(())
    })
}

#[test]
fn a_burst_that_fails_or_is_dropped_loses_no_memory() -> Outcome {
    for features in [EthernetFeatures::all(), EthernetFeatures::empty()] {
        on_stepped(Profile::roce().ethernet_features(features), |rig| {
            let (mut pool, frame) = (
                rig.b.pd.create_pool(100, 128)?,
                Packet::unique().frame(1, 30),
            );
            let mut ends = [
                active(&rig.b, &raw().send_depth(128))?,
                active(&rig.b, &raw().send_depth(128))?,
            ];
            rig.b.card().inject(Fault::LocalProtectionError)?;
            for (id, count) in [(1, 70), (2, 30)] {
                let mut frames = (0..count).map(|_| filled(&mut pool, &frame));
                ends[0].qp.sender().send_frames(id, &mut frames)?;
            }
            let causes = [(); 2].map(|()| {
                next(&mut ends[0].cq)
                    .status()
                    .map_err(|it| (it.id, it.cause))
            });
            assert_eq!(
                causes,
                [Err((1, Cause::LocalProtection)), Err((2, Cause::Flushed))]
            );
            let mut frames = (0..100).map(|_| filled(&mut pool, &frame));
            assert_eq!(ends[1].qp.sender().send_frames(3, &mut frames)?, 100);
            drop(ends);
            assert_eq!(pool.available(), 100);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn no_equal_rule_that_comes_and_goes_stops_a_count() -> Outcome {
    on_ethernet(|rig| {
        let (packet, mut from) = (Packet::unique(), active(&rig.b, &raw())?);
        let (mut counted, other) = (listener(&rig.a, &raw())?, listener(&rig.a, &raw())?);
        let flow = counted.qp.create_counted_flow(&packet.rule())?;
        let second = other.qp.create_counted_flow(&packet.rule()).map(drop);
        drop(other.qp.create_flow(&packet.rule())?);
        send(&mut from, &packet.frame(1, 30));
        arrives(&mut counted, &packet.frame(1, 30));
        assert_eq!(flow.counts()?.frames, 1);
        let refusal = second.unwrap_err().to_string();
        assert!(refusal.contains("remove that one first"), "{refusal}");
        drop(flow);
        let successor = other.qp.create_counted_flow(&packet.rule())?;
        assert_eq!(successor.counts()?.frames, 0);
        Ok(())
    })
}

#[test]
fn frames_come_in_order_over_many_laps_wherever_a_poll_stops() -> Outcome {
    for options in modes() {
        on_stepped(Profile::roce(), |rig| {
            let (packet, mut queue) = (Packet::unique(), FrameQueue::new(&rig.a.device, &options)?);
            let flow = queue.create_counted_flow(&packet.rule())?;
            let (mut waiting, mut unstamped, mut bytes) = (VecDeque::new(), 0, 0);
            for round in 0..120 {
                let len = |n: usize| [18, 22, 215, 1472, 300][(n * n + round) % 5];
                let burst: Vec<_> = (0..1 + round * 7 % 34)
                    .map(|n| packet.frame(n as u64, len(n)))
                    .collect();
                inject(&rig.a, &burst);
                bytes += burst
                    .iter()
                    .map(|frame| frame.len() as u64 + 4)
                    .sum::<u64>();
                waiting.extend(burst);
                while waiting.len() > round % 3 {
                    assert_eq!(queue.backlog() as usize, waiting.len());
                    queue.wait_timeout(PATIENCE)?;
                    queue.poll(1 + round % 11, |frame| {
                        assert_eq!(Some(frame.to_vec()), waiting.pop_front());
                        assert!(frame.info().is_verified() && frame.is_verified());
                        assert_eq!(frame.hash(), None);
                        unstamped += usize::from(frame.timestamp().is_none());
                    });
                }
            }
            assert_eq!(unstamped != 0, options.compression);
            let counts = flow.counts()?;
            assert_eq!(
                (counts.frames, counts.bytes),
                (queue.frames() + waiting.len() as u64, bytes)
            );
            // The drop comes inside a session, and the rule outlives the queue.
            let burst = vec![packet.frame(0, 18); 20];
            inject(&rig.a, &burst);
            assert_eq!(queue.poll(5, |_| {}), 5);
            drop(queue);
            inject(&rig.a, &burst);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_full_queue_does_not_overrun_and_a_panic_costs_it_one_frame() -> Outcome {
    for options in modes() {
        on_stepped(Profile::roce(), |rig| {
            let (packet, mut queue) = (Packet::unique(), FrameQueue::new(&rig.a.device, &options)?);
            let (_flow, depth) = (queue.create_flow(&packet.rule())?, queue.depth() as usize);
            let frames: Vec<_> = (0..depth as u64 + 9).map(|n| packet.frame(n, 22)).collect();
            for _ in 0..3 {
                inject(&rig.a, &frames);
                let poll = || queue.poll(8, |_| panic!("a planned panic"));
                assert!(catch_unwind(AssertUnwindSafe(poll)).is_err());
                assert_eq!(take(&mut queue, depth - 1), frames[1..depth]);
                assert_eq!(queue.poll(8, |_| {}), 0);
            }
            Ok(queue.check_health()?)
        })?;
    }
    Ok(())
}

#[test]
fn a_held_burst_stays_whole_until_the_next_poll_arm_or_wait() -> Outcome {
    for options in modes() {
        on_stepped(Profile::roce(), |rig| {
            let (packet, mut queue) = (Packet::unique(), FrameQueue::new(&rig.a.device, &options)?);
            let (_flow, depth) = (queue.create_flow(&packet.rule())?, queue.depth() as usize);
            let ends: [fn(&mut FrameQueue) -> bool; 4] = [
                |queue| queue.poll(8, |_| {}) == 0,
                |queue| queue.poll_and_hold(8, |_, _| {}) == 0,
                |queue| queue.arm().is_ok(),
                |queue| queue.wait_timeout(Duration::ZERO).is_err(),
            ];
            let frames: Vec<_> = (0..depth as u64).map(|n| packet.frame(n, 22)).collect();
            for end_hold in ends.into_iter().cycle().take(5) {
                inject(&rig.a, &frames);
                let mut burst = Vec::new();
                queue.poll_and_hold(usize::MAX, |bytes, _| burst.push(bytes));
                // The whole ring is held, so this finds no room.
                inject(&rig.a, [&packet.frame(999, 22)]);
                assert_eq!(burst, frames);
                assert!(end_hold(&mut queue));
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn kept_frames_stay_whole_and_never_starve_the_ring() -> Outcome {
    for options in modes() {
        on_stepped(Profile::roce(), |rig| {
            let packet = Packet::unique();
            let mut queue = FrameQueue::new(&rig.a.device, &options.spare_buffers(2))?;
            let flow = queue.create_flow(&packet.rule())?;
            let (mut kept, mut refused) = (Vec::<(Vec<u8>, KeptFrame)>::new(), 0);
            for round in 0..30 {
                let burst: Vec<_> = (0..40).map(|n| packet.frame(round * 40 + n, 100)).collect();
                inject(&rig.a, &burst);
                let taken = queue.poll(64, |frame| match (frame.to_vec(), frame.keep()) {
                    (copy, Ok(frame)) => kept.push((copy, frame)),
                    (_, Err(_)) => refused += 1,
                });
                assert_eq!(taken, 40);
                if round == 15 {
                    assert_eq!(queue.spare_buffers(), 0);
                    assert!(kept.drain(..).all(|(copy, frame)| copy == *frame));
                    assert_eq!(queue.spare_buffers(), 2);
                }
            }
            drop((flow, queue));
            assert!(refused != 0 && kept.len() >= 2);
            let check = move || kept.into_iter().all(|(copy, frame)| copy == *frame);
            assert!(std::thread::spawn(check).join().expect("no panic"));
            Ok(())
        })?;
    }
    Ok(())
}

/// Microsoft's "Verifying the RSS Hash Calculation": the hash of the addresses, and with the ports.
#[rustfmt::skip]
const VECTORS: [(&str, &str, u32, u32); 4] = [
    ("66.9.149.187:2794", "161.142.100.80:1766", 0x323e_8fc2, 0x51cc_c178),
    ("199.92.111.2:14230", "65.69.140.83:4739", 0xd718_262a, 0xc626_b0ea),
    ("38.27.205.30:48228", "209.142.163.6:2217", 0x8298_9176, 0xafc7_327f),
    ("[3ffe:2501:200:1fff::7]:2794", "[3ffe:2501:200:3::1]:1766", 0x2cc1_8cd5, 0x4020_7d3d),
];

#[test]
fn rss_gives_each_frame_its_published_hash_and_the_queue_of_that() -> Outcome {
    for options in modes() {
        on_stepped(Profile::roce(), |rig| {
            let queues = (0..3).map(|_| FrameQueue::new(&rig.a.device, &options));
            let mut queues = queues.collect::<Result<Vec<_>, _>>()?;
            let rss = Rss::new(&queues, &RssKey::default())?;
            for (from, to, of_addresses, with_ports) in VECTORS {
                let udp = Packet::unique().between(from, to);
                let addresses = FlowRule {
                    ports: None,
                    ..FlowRule::udp(udp.to)
                };
                for (packet, rule, hash) in [
                    (udp, FlowRule::udp(udp.to), with_ports),
                    (
                        Packet {
                            is_tcp: true,
                            ..udp
                        },
                        FlowRule::tcp(udp.to),
                        with_ports,
                    ),
                    (udp, addresses, of_addresses),
                ] {
                    let (_flow, mut hashes) = (rss.create_flow(&rule)?, Vec::new());
                    inject(&rig.a, &vec![packet.frame(1, 30); 10]);
                    queues[rss.queue_of(hash)].poll(32, |frame| hashes.push(frame.hash()));
                    assert_eq!(hashes, [Some(hash); 10]);
                }
            }
            let unversioned = rss.create_flow(&FlowRule::default()).unwrap_err();
            assert!(unversioned.to_string().contains("IP version"));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn compressed_frames_have_hashes_of_their_own_and_a_symmetric_key_ignores_direction() -> Outcome {
    on_stepped(Profile::roce(), |rig| {
        let mut queue = FrameQueue::new(&rig.a.device, &modes().last().expect("a mode"))?;
        let any = FlowRule::udp(SocketAddr::from(([0; 4], 0)));
        let _flow = Rss::new([&queue], &RssKey::SYMMETRIC)?.create_flow(&any)?;
        let both_ways = |(from, to, ..): (&str, &str, u32, u32)| {
            [(from, to), (to, from)].map(|(a, b)| Packet::unique().between(a, b).frame(0, 30))
        };
        inject(
            &rig.a,
            &VECTORS[..3]
                .iter()
                .copied()
                .flat_map(both_ways)
                .collect::<Vec<_>>(),
        );
        let mut seen = Vec::new();
        queue.poll(32, |frame| seen.push((frame.hash(), frame.timestamp())));
        seen.dedup();
        assert_eq!(seen.len(), 3);
        Ok(())
    })
}

#[test]
fn a_card_without_a_feature_falls_back_or_names_it() -> Outcome {
    on_stepped(
        Profile::roce().ethernet_features(EthernetFeatures::empty()),
        |rig| {
            let (device, options, packet) = (
                &rig.a.device,
                FrameQueueOptions::default(),
                Packet::unique(),
            );
            let refused = FrameQueue::new(device, &options.clone().stride(Some(256))).unwrap_err();
            assert!(
                matches!(refused, Error::Unsupported { .. })
                    && refused.to_string().contains("striding")
            );
            let mut queue = FrameQueue::new(device, &options.compression(true))?;
            let _flow = queue.create_flow(&packet.rule())?;
            inject(&rig.a, &vec![packet.frame(0, 30); 9]);
            assert_eq!(
                queue.poll(32, |frame| assert!(frame.timestamp().is_some())),
                9
            );
            Ok(())
        },
    )?;
    on_stepped(Profile::connectx4_lx(), |rig| {
        let (device, options, packet) = (
            &rig.a.device,
            FrameQueueOptions::default(),
            Packet::unique(),
        );
        for stride in [0, 32, 100, 1 << 14] {
            let refused =
                FrameQueue::new(device, &options.clone().stride(Some(stride))).unwrap_err();
            assert!(
                refused.to_string().contains("power of two from 64"),
                "{refused}"
            );
        }
        let mut queue = FrameQueue::new(device, &options.stride(Some(64)).compression(true))?;
        let (_flow, frames) = (
            queue.create_flow(&packet.rule())?,
            vec![packet.frame(0, 100); 20],
        );
        inject(&rig.a, &frames);
        assert_eq!(take(&mut queue, 20), frames);
        rig.a.card().inject(Fault::Removal)?;
        assert!(matches!(
            queue.wait_timeout(PATIENCE),
            Err(Error::DeviceRemoved { .. })
        ));
        Ok(())
    })
}

#[test]
fn strides_make_a_deep_ring_small_and_a_feed_can_use_them() -> Outcome {
    on_stepped(Profile::roce(), |rig| {
        let options = FrameQueueOptions::default()
            .max_frame(Some(1522))
            .spare_buffers(0);
        let bytes = |stride| {
            FrameQueue::new(&rig.a.device, &options.clone().stride(stride))
                .map(|it| it.buffer_bytes())
        };
        assert_eq!((bytes(None)?, bytes(Some(256))?), (3 << 20, 512 << 10));
        let mut feed = Feed::new(&FeedOptions::default().stride(Some(128)))?;
        let line = feed.add_line(&rig.a.device, &rig.a.device.info().interfaces[0])?;
        let packet = Packet::unique().between("198.51.100.2:1", "233.252.0.9:2");
        feed.subscribe(line, packet.to, 7)?;
        let frames: Vec<_> = (0..500)
            .map(|n| packet.frame(n, 18 + n as usize % 300))
            .collect();
        inject(&rig.a, &frames);
        assert_eq!(feed.statistics(line)?.backlog, 500);
        let mut taken = Vec::new();
        feed.poll(usize::MAX, |packet| taken.push(packet.frame().to_vec()));
        assert_eq!((taken, feed.statistics(line)?.drops), (frames, Some(0)));
        Ok(())
    })
}
