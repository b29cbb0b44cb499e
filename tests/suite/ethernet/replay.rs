//! A feed that is replayed by the fabric's clock, and a wire that mistreats frames.

use std::iter;
use std::time::Duration;

use mlx5_direct::Inline;
use mlx5_direct::sim::{Fabric, Impairment, Profile};

use super::Wire;
use crate::harness::{Outcome, on_fabric};

#[test]
fn frames_are_injected_and_captured_with_their_times() -> Outcome {
    on_fabric(Fabric::stepped(1), Profile::roce(), |rig| {
        let (mut wire, card) = (Wire::new(rig)?, rig.a.card());
        let (fabric, clock) = (card.fabric(), rig.a.device.clock()?);
        let frame = wire.packet.frame(1, 30);
        card.capture_frames(true);
        let times = [250, 900, 2_000_000].map(Duration::from_micros);
        for time in times.into_iter().rev() {
            card.inject_frame_at(time, &frame);
        }
        for time in times {
            let stamp = wire.to.cq.wait()?.timestamp().expect("a stamp");
            let stamped = Duration::from_nanos(clock.time(stamp).as_nanos()) - fabric.epoch();
            assert!(
                stamped.abs_diff(time) < Duration::from_nanos(50),
                "{stamped:?}"
            );

            fabric.advance(Duration::from_micros(5));
            let sent = fabric.now();
            wire.to.qp.sender().send_frame(1, Inline(&frame))?;
            wire.to.cq.wait()?.status()?;
            assert_eq!(card.take_timed_frames(), [(sent, frame.clone())]);
        }

        (0..2).for_each(|_| card.inject_frame(&frame));
        let [first, second] = [(); 2].map(|()| wire.to.cq.poll()?.timestamp());
        assert!(first.expect("a stamp").ticks() < second.expect("a stamp").ticks());
        Ok(())
    })
}

#[test]
fn frames_are_lost_doubled_and_reordered() -> Outcome {
    on_fabric(Fabric::stepped(1), Profile::roce(), |rig| {
        let mut wire = Wire::new(rig)?;
        let bad = (Impairment::none().loss(0.2).duplication(0.2))
            .reordering(0.2, Duration::from_millis(1));
        rig.b.card().impair_path_to(rig.a.card(), bad);
        let frames: Vec<_> = (0..50).map(|seed| wire.packet.frame(seed, 30)).collect();
        for frame in &frames {
            wire.from.qp.sender().send_frame(1, Inline(frame))?;
        }
        rig.a.card().fabric().run_until_idle();
        let arrived: Vec<_> = iter::from_fn(|| wire.to.cq.poll())
            .map(|done| frames.iter().position(|frame| frame == done.data()))
            .collect();
        let copies = |nth| arrived.iter().filter(|&&it| it == Some(nth)).count();
        assert!((0..3).all(|count| (0..50).any(|nth| copies(nth) == count)));
        assert!(!arrived.is_sorted() && !arrived.contains(&None));
        Ok(())
    })
}
