//! Taps, which copy a port's traffic.

use mlx5_direct::Device;
use mlx5_direct::ethernet::{Tap, TapOptions};

use super::{Packet, Wire, active, on_ethernet, raw, send};
use crate::harness::{Outcome, PATIENCE};

#[test]
fn a_tap_sees_both_directions_and_takes_nothing() -> Outcome {
    on_ethernet(|rig| {
        let device: &Device = &rig.a.device;
        let mut tap = Tap::new(device, &TapOptions::default().depth(256))?;
        let mut wire = Wire::new(rig)?;
        let (inbound, outbound) = (wire.packet.frame(1, 40), Packet::unique().frame(2, 40));
        assert_eq!(wire.carry(&inbound).data(), inbound);
        send(&mut active(&rig.a, &raw())?, &outbound);
        let mut seen = Vec::new();
        while seen.len() < 2 {
            tap.wait_timeout(PATIENCE)?;
            tap.poll(32, |frame, _| {
                seen.extend([&inbound, &outbound].iter().position(|it| *it == frame))
            });
        }
        assert_eq!(seen, [0, 1]);
        Ok(())
    })
}
