//! Converting the card's stamps, in bursts of 32. The cost is one stamp's.

use std::hint::black_box;

use anyhow::{Result, ensure};
use mlx5_direct::ethernet::{FrameQueue, FrameQueueOptions};
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{Clock, Device, FlowRule, Timestamp};

use super::Loop;
use super::Set::Other;
use crate::probe::Probe;
use crate::workload::BURST;

pub const ROWS: &[Loop] = &[Loop::new("stamp_convert", Other).ours(convert)];

/// The card's counter runs free, which is the dearer of the two kinds of stamp.
fn convert(probe: &mut Probe) -> Result<()> {
    let card = Fabric::stepped(1).add_card(Profile::roce());
    let device = Device::open_sim(&card)?;
    let mut queue = FrameQueue::new(&device, &FrameQueueOptions::default().depth(64))?;
    let (_flow, clock) = (queue.create_flow(&FlowRule::default())?, device.clock()?);
    while probe.next_round(BURST) {
        (0..BURST).for_each(|_| card.inject_frame(&[0; 64]));
        card.fabric().run_until_idle();
        let mut stamps = Vec::new();
        queue.poll(usize::MAX, |frame| stamps.extend(frame.timestamp()));
        ensure!(stamps.len() == BURST as usize, "a frame was lost");
        let times = stamps.iter().map(|&stamp| clock.time(stamp).as_nanos());
        let sum = times.fold(0, u64::wrapping_add);
        let stamps = black_box(&stamps[..]);
        ensure!(
            probe.measure(|| add_times(&clock, stamps)) == sum,
            "wrong times"
        );
    }
    Ok(())
}

#[inline(never)]
fn add_times(clock: &Clock, stamps: &[Timestamp]) -> u64 {
    let converter = clock.converter();
    let time = |&stamp| converter.time(stamp).expect("a new stamp").as_nanos();
    stamps.iter().map(time).fold(0, u64::wrapping_add)
}
