//! The card's stamps, on frames and on RDMA.

use std::thread;
use std::time::{Duration, Instant};

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{Clock, Completion, Inline, Request, Timestamp};

use super::{Wire, on_ethernet};
use crate::harness::{Outcome, expect, filled, next, on_any_card, on_fabric};

#[track_caller]
fn stamp(done: Completion) -> Timestamp {
    done.timestamp().expect("a stamp")
}

/// Two stamps lie as far apart as the CPU's clock allows, in ticks and in nanoseconds.
fn check_pace(clock: &Clock, khz: u64, mut take: impl FnMut() -> Timestamp) {
    let before = Instant::now();
    let first = take();
    let pause = Instant::now();
    thread::sleep(Duration::from_millis(20));
    let least = pause.elapsed();
    let second = take();
    let possible = least.mul_f64(0.95)..before.elapsed().mul_f64(1.05);
    let by_rate = Duration::from_nanos((second.ticks() - first.ticks()) * 1_000_000 / khz);
    let by_page = clock.between(first, second).expect("time goes forward");
    let by_times = clock.time(second).duration_since(clock.time(first));
    for apart in [by_rate, by_page, by_times.expect("time goes forward")] {
        assert!(
            possible.contains(&apart),
            "{apart:?} is not in {possible:?}"
        );
    }
    assert_eq!(clock.between(second, first), None);
}

#[test]
fn frames_are_stamped_in_both_directions() -> Outcome {
    on_ethernet(|rig| {
        let mut wire = Wire::new(rig)?;
        let frame = wire.packet.frame(1, 30);
        let khz = rig.a.device.capabilities().clock_khz;
        check_pace(&rig.a.device.clock()?, khz, || stamp(wire.carry(&frame)));
        check_pace(&rig.b.device.clock()?, khz, || {
            wire.from
                .qp
                .sender()
                .send_frame(1, Inline(&frame))
                .expect("room");
            stamp(expect(&mut wire.from.cq, 1))
        });
        Ok(())
    })
}

#[test]
fn rdma_completions_are_stamped_too() -> Outcome {
    on_any_card(|rig| {
        let ((mut a, mut b), device) = (rig.pair()?, &rig.a.device);
        let (clock, khz) = (device.clock()?, device.capabilities().clock_khz);
        check_pace(&clock, khz, || {
            b.post_receive(1);
            a.qp.sender().send_inline(2, b"tick").expect("room");
            stamp(expect(&mut a.cq, 2))
        });
        // A short message lies in its CQE, beside the stamp.
        for len in [32, 200] {
            check_pace(&clock, khz, || {
                a.post_receive(3);
                let buffer = filled(&mut b.pool, &vec![0xff; len]);
                b.qp.sender().send(4, buffer).expect("room");
                stamp(expect(&mut a.cq, 3))
            });
        }
        Ok(())
    })
}

#[test]
fn a_request_never_borrows_anothers_stamp() -> Outcome {
    on_any_card(|rig| {
        let (mut a, _b) = rig.pair()?;
        let mut batch = a.qp.sender().batch();
        batch.post(Request::nop(0))?;
        batch.post(Request::nop(1).signalled())?;
        batch.post(Request::nop(2))?;
        batch.post(Request::nop(3))?;
        batch.ring();
        a.qp.sender().post(Request::nop(4).unsignalled())?;
        a.qp.sender().flush();
        let stamped = [0, 1, 2, 3, 4].map(|id| expect(&mut a.cq, id).timestamp().is_some());
        assert_eq!(stamped, [false, true, false, true, false]);
        a.post_receive(5);
        a.qp.drain()?;
        assert_eq!(next(&mut a.cq).timestamp(), None);
        Ok(())
    })
}

#[test]
fn converting_asks_nothing_of_the_kernel_and_outlives_the_handles() -> Outcome {
    on_fabric(Fabric::new(), Profile::roce(), |rig| {
        let mut wire = Wire::new(rig)?;
        let stamp = stamp(wire.carry(&wire.packet.frame(1, 30)));
        let clock = mlx5_direct::Device::open_sim(rig.a.card())?.clock()?;
        let commands = rig.a.card().fabric().command_count();
        let time = Duration::from_nanos(clock.time(stamp).as_nanos());
        assert_eq!(rig.a.card().fabric().command_count(), commands);
        // Like a card that no daemon has set, it starts from the system's time.
        let now = std::time::UNIX_EPOCH.elapsed()?;
        assert!(
            now.abs_diff(time) < crate::harness::PATIENCE,
            "{time:?} at {now:?}"
        );
        Ok(())
    })
}
