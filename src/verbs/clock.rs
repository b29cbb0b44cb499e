//! The card's timestamps, and their conversion to its PTP time.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::Duration;

use memmap2::MmapRaw;

use crate::mlx5::completion::Completion;
use crate::mlx5::cqe::Remark;
use crate::types::Result;
use crate::verbs::Device;

/// A reading of one card's free-running counter. That card's [`Clock`] converts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Timestamp(u64);

impl Timestamp {
    /// The reading that [`ticks`](Self::ticks) gave.
    #[inline]
    pub const fn from_ticks(ticks: u64) -> Self {
        Self(ticks)
    }

    /// The count, which goes up at [`Capabilities::clock_khz`](crate::Capabilities::clock_khz).
    #[inline]
    pub const fn ticks(self) -> u64 {
        self.0
    }
}

/// A time on a card's PTP clock.
///
/// It is not the system's time. Under `ptp4l` it is usually TAI, which is ahead of UTC. With no
/// daemon it starts from the system's time when the driver loads, and drifts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PtpTime(u64);

impl PtpTime {
    /// The nanoseconds since the clock's epoch.
    #[inline]
    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    /// The time since `earlier`, unless that is later.
    #[inline]
    pub fn duration_since(self, earlier: Self) -> Option<Duration> {
        self.0.checked_sub(earlier.0).map(Duration::from_nanos)
    }
}

/// Seconds, with nine decimals.
impl fmt::Display for PtpTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = Duration::from_nanos(self.0);
        write!(f, "{}.{:09}", time.as_secs(), time.subsec_nanos())
    }
}

impl Completion {
    /// The card's stamp on this completion, for any kind of request.
    ///
    /// A failure has none. Nor has an unsignalled request, such as any but the last of a batch, since
    /// the card writes nothing for it: make it [`signalled`](crate::Request::signalled).
    #[inline(always)]
    pub fn timestamp(&self) -> Option<Timestamp> {
        (self.is_ok() && self.remark != Remark::UNSIGNALLED)
            .then(|| Timestamp(self.cqe.timestamp()))
    }
}

/// The line from ticks to nanoseconds that the kernel last published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Scale {
    nanos: u64,
    ticks: u64,
    /// The part of a nanosecond past `nanos`, shifted up.
    fraction: u64,
    multiplier: u32,
    shift: u32,
    /// The bits of the counter that the kernel follows.
    mask: u64,
}

/// The words of `struct mlx5_ib_clock_info`, up to the last that a conversion needs.
type Page = [AtomicU64; 6];

impl Scale {
    #[inline]
    fn read([sequence, fields @ ..]: &Page) -> Self {
        const UPDATING: u64 = 1;
        // The page is read-only, where only relaxed loads are allowed, so fences order them.
        loop {
            let before = sequence.load(Ordering::Relaxed);
            // The fields must be no older than the sequence number that vouches for them.
            fence(Ordering::Acquire);
            let [nanos, ticks, fraction, rate, mask] =
                fields.each_ref().map(|word| word.load(Ordering::Relaxed));
            // A field from the next update must come with a changed sequence number.
            fence(Ordering::Acquire);
            if before & UPDATING == 0 && sequence.load(Ordering::Relaxed) == before {
                return Self {
                    nanos,
                    ticks,
                    fraction,
                    multiplier: rate as u32,
                    shift: (rate >> 32) as u32,
                    mask,
                };
            }
            std::hint::spin_loop();
        }
    }

    #[inline]
    fn convert(self, stamp: Timestamp) -> PtpTime {
        // The counter wraps, so the stamp is taken to lie on the nearer side of the kernel's reading.
        let ahead = stamp.0.wrapping_sub(self.ticks) & self.mask;
        let ticks = if ahead > self.mask / 2 {
            (ahead | !self.mask) as i64
        } else {
            ahead as i64
        };
        let scaled = i128::from(ticks) * i128::from(self.multiplier) + i128::from(self.fraction);
        PtpTime((self.nanos).wrapping_add(scaled.wrapping_shr(self.shift) as u64))
    }
}

/// Converts a card's timestamps, with no system call and no lock. Clones share one page, which the
/// kernel keeps current as a PTP daemon steers the clock.
///
/// The kernel follows 41 bits of the counter, so convert a stamp within 2<sup>40</sup> ticks: 18
/// minutes at 1 GHz.
#[derive(Clone)]
pub struct Clock(Arc<(MmapRaw, Device)>);

impl Device {
    /// Maps the page that converts this card's timestamps.
    pub fn clock(&self) -> Result<Clock> {
        let page = self.context().map_clock_info()?;
        Ok(Clock(Arc::new((page, self.clone()))))
    }
}

impl Clock {
    #[inline]
    fn scale(&self) -> Scale {
        // SAFETY: the mapping is a whole page, lives as long as `self`, and is only read atomically.
        Scale::read(unsafe { &*self.0.0.as_ptr().cast() })
    }

    /// When the card made that stamp.
    #[inline]
    pub fn time(&self, stamp: Timestamp) -> PtpTime {
        self.scale().convert(stamp)
    }

    /// The time from one stamp to another, unless `earlier` is the later. A step of the clock in
    /// between does not show.
    #[inline]
    pub fn between(&self, earlier: Timestamp, later: Timestamp) -> Option<Duration> {
        let scale = self.scale();
        scale.convert(later).duration_since(scale.convert(earlier))
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Clock").field(&self.0.1).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::thread;

    use super::*;

    const MASK: u64 = (1 << 41) - 1;
    const NOW: u64 = 1_800_000_000_000_000_000;

    /// 2.5 ns a tick, half a nanosecond past `NOW`.
    fn at(ticks: u64) -> Scale {
        Scale {
            nanos: NOW,
            ticks,
            fraction: 1 << 23,
            multiplier: 5 << 23,
            shift: 24,
            mask: MASK,
        }
    }

    #[test]
    fn converts_on_both_sides_of_the_kernels_reading_and_of_the_wrap() {
        const FAR: i64 = (1 << 40) - 1;
        for reading in [0, 1, 1000, MASK - 1, MASK] {
            for lap in [1u64, 5] {
                for (ticks, nanos) in [
                    (0, 0),
                    (1, 3),
                    (2, 5),
                    (-1, -2),
                    (-2, -5),
                    (400_000_000, 1_000_000_000),
                    // These products pass 64 bits.
                    (FAR, (5 * FAR + 1) / 2),
                    (-FAR, (1 - 5 * FAR) / 2),
                ] {
                    let stamp = Timestamp((lap << 41 | reading).wrapping_add_signed(ticks));
                    let time = at(reading).convert(stamp);
                    assert_eq!(time.0, NOW.wrapping_add_signed(nanos), "{reading} {ticks}");
                }
            }
        }
    }

    #[test]
    fn a_reader_waits_out_an_update() {
        let page: Page = [1, 7, 0, 0, 0, 0].map(AtomicU64::new);
        let started = AtomicBool::new(false);
        thread::scope(|threads| {
            let reader = threads.spawn(|| {
                started.store(true, Ordering::Relaxed);
                Scale::read(&page)
            });
            while !started.load(Ordering::Relaxed) {
                thread::yield_now();
            }
            thread::sleep(Duration::from_millis(5));
            page[2].store(7, Ordering::Relaxed);
            page[0].store(2, Ordering::Release);
            let scale = reader.join().unwrap();
            assert_eq!((scale.nanos, scale.ticks), (7, 7));
        });
    }

    #[test]
    fn a_time_prints_as_seconds() {
        assert_eq!(PtpTime(NOW + 42).to_string(), "1800000000.000000042");
    }
}
