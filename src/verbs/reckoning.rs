//! Following the card's counter by the host's clock, where the kernel does not map the counter.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::Device;
use super::conversion::Scale;
use super::qp::QpOptions;
use super::waiting::Timebase;
use crate::mlx5::request::Request;
use crate::types::{Error, QpType, Result};

/// Knows the counter to within a third of a lap of the kernel's bits, which is enough to tell the lap.
pub(super) struct Reckoning {
    timebase: Timebase,
    khz: u64,
    /// How far the counter is ahead of the host's clock, in ticks.
    lead: AtomicU64,
}

impl Reckoning {
    /// Starts from the stamp of a no-op, which sends nothing.
    pub(super) fn new(device: &Device) -> Result<Self> {
        const PATIENCE: Duration = Duration::from_secs(1);
        let (pd, mut cq) = (device.create_pd()?, device.create_cq(2)?);
        let options = QpOptions::new(QpType::Ud).send_depth(1).receive_depth(1);
        let mut qp = pd.create_qp(&options, &cq, &cq)?;
        qp.activate()?;
        qp.sender().post(Request::nop(0))?;
        let stamp = cq.wait_timeout(PATIENCE)?.timestamp();
        let stamp = stamp.ok_or_else(|| Error::unsupported("stamping a no-op", "it failed"))?;
        let mut reckoning = Self {
            timebase: device.context().timebase(),
            khz: device.capabilities().clock_khz,
            lead: AtomicU64::new(0),
        };
        reckoning.lead = stamp.ticks().wrapping_sub(reckoning.host_ticks()).into();
        Ok(reckoning)
    }

    fn host_ticks(&self) -> u64 {
        (self.timebase.now().as_micros() * u128::from(self.khz) / 1000) as u64
    }

    /// The whole width of the kernel's last reading of the counter. That is at most a third of a lap
    /// old. Starting again from it keeps the two clocks' drift from adding up.
    pub(super) fn reading(&self, scale: Scale) -> u64 {
        let host = self.host_ticks();
        let guess = host.wrapping_add(self.lead.load(Ordering::Relaxed));
        let reading = scale.reading_before(guess.wrapping_add(scale.mask / 2));
        self.lead
            .store(reading.wrapping_sub(host), Ordering::Relaxed);
        reading
    }
}
