//! More posting threads than BlueFlame registers.

use std::thread;

use mlx5_direct::{Device, QpOptions};

use super::{next_success, post_when_room};
use crate::harness::{Outcome, device_options, named_device, on_any_card, pattern, until};

#[test]
fn qps_beyond_the_registers_ring_plain_doorbells_and_no_burst_is_mixed() -> Outcome {
    const REGISTERS: usize = 3;
    const TWO_BLOCKS: usize = 100;
    on_any_card(|rig| {
        let options = device_options().blueflame_registers(REGISTERS as u32);
        let device = match named_device() {
            Some(name) => Device::open_with(&name, &options)?,
            None => Device::open_sim_with(rig.a.card(), &options)?,
        };
        let pd = device.create_pd()?;
        let options = QpOptions::default().max_inline(TWO_BLOCKS as u32);
        // The second round's QPs take over the first's registers.
        for round in 0..2 {
            let mut ends = Vec::new();
            for _ in 0..2 * REGISTERS {
                let cq = device.create_cq(1024)?;
                let qp = pd.create_qp(&options, &cq, &cq)?;
                qp.connect(&qp.endpoint()?)?;
                ends.push((qp, cq, pd.create_pool(2, TWO_BLOCKS)?));
            }
            let bursting = ends.iter().filter(|(qp, ..)| qp.options().blueflame);
            let has_write_combining = ends[0].0.options().blueflame;
            assert!(has_write_combining || named_device().is_some());
            assert_eq!(
                bursting.count(),
                REGISTERS * usize::from(has_write_combining)
            );

            thread::scope(|threads| {
                for (number, (mut qp, mut cq, mut pool)) in (0..).zip(ends) {
                    threads.spawn(move || {
                        // An odd count leaves the register on its other half.
                        for serial in 0..25 {
                            let message = pattern(round << 16 | number << 8 | serial, TWO_BLOCKS);
                            let buffer = until(|| pool.take());
                            post_when_room(buffer, |buffer| qp.receiver().recv(1, buffer));
                            post_when_room((), |()| qp.sender().send_inline(0, &message));
                            let mut done = [next_success(&mut cq), next_success(&mut cq)];
                            done.sort_by_key(|done| done.id());
                            assert_eq!(done[1].data(), message);
                        }
                    });
                }
            });
        }
        Ok(())
    })
}
