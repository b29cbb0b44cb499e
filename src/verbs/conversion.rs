//! The arithmetic that turns a card's stamp into nanoseconds.

use super::clock::{PtpTime, Timestamp};

const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// The line from ticks to nanoseconds that the kernel last published.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Scale {
    pub(super) nanos: u64,
    pub(super) ticks: u64,
    /// The part of a nanosecond past `nanos`, shifted up.
    pub(super) fraction: u64,
    pub(super) multiplier: u32,
    pub(super) shift: u32,
    /// The bits of the counter that the kernel follows.
    pub(super) mask: u64,
}

impl Scale {
    /// The last count up to `ticks` that has the bits of the kernel's reading.
    pub(super) fn reading_before(self, ticks: u64) -> u64 {
        ticks.wrapping_sub(ticks.wrapping_sub(self.ticks) & self.mask)
    }
}

/// Converts a burst of stamps with one look at the kernel's page. Take a new one from
/// [`Clock::converter`](super::Clock::converter) for each burst, to follow the PTP daemon.
#[derive(Clone, Copy, Debug)]
pub struct Converter {
    scale: Scale,
    /// The oldest stamp that it converts. The bits that are not `known_bits` mean nothing.
    oldest: u64,
    known_bits: u64,
    real_time: bool,
}

impl Converter {
    /// For stamps that are times already: seconds in the high word, nanoseconds in the low one.
    pub(super) fn real_time() -> Self {
        Self {
            scale: Scale::default(),
            oldest: 0,
            known_bits: 0,
            real_time: true,
        }
    }

    /// `lap` is how often the kernel's bits of the counter had wrapped at its reading. Without it,
    /// a stamp is taken to lie on the nearer side of that reading.
    #[inline]
    pub(super) fn free_running(scale: Scale, lap: Option<u64>) -> Self {
        let high_bits = lap.unwrap_or(0).wrapping_mul(scale.mask.wrapping_add(1));
        Self {
            scale,
            oldest: (scale.ticks & scale.mask | high_bits).wrapping_sub(scale.mask / 2),
            known_bits: lap.map_or(scale.mask, |_| u64::MAX),
            real_time: false,
        }
    }

    /// When the card made that stamp, or `None` if it is too old to convert: more than
    /// 2<sup>40</sup> ticks, which is 18 minutes at 1 GHz. A real-time stamp is never too old.
    #[inline(always)]
    pub fn time(&self, stamp: Timestamp) -> Option<PtpTime> {
        (self.past_oldest(stamp) <= self.scale.mask).then(|| self.extrapolate(stamp))
    }

    /// As [`time`](Self::time), taking the clock to have always run at its present rate.
    #[inline(always)]
    pub(super) fn extrapolate(&self, stamp: Timestamp) -> PtpTime {
        if self.real_time {
            let (seconds, nanos) = (stamp.ticks() >> 32, stamp.ticks() & 0xffff_ffff);
            return PtpTime::from_nanos(seconds * NANOS_PER_SECOND + nanos);
        }
        let scale = &self.scale;
        let ticks = self.past_oldest(stamp).wrapping_sub(scale.mask / 2) as i64;
        let scaled = i128::from(ticks) * i128::from(scale.multiplier) + i128::from(scale.fraction);
        PtpTime::from_nanos((scale.nanos).wrapping_add((scaled >> (scale.shift % 64)) as u64))
    }

    /// It is zero for every real-time stamp.
    #[inline(always)]
    fn past_oldest(&self, stamp: Timestamp) -> u64 {
        stamp.ticks().wrapping_sub(self.oldest) & self.known_bits
    }
}

#[cfg(test)]
mod tests {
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
            for (lap, known) in [(1u64, true), (5, true), (5, false)] {
                let converter = Converter::free_running(at(reading), known.then_some(lap));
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
                    let stamp = (lap << 41 | reading).wrapping_add_signed(ticks);
                    let time = converter.time(Timestamp::from_ticks(stamp));
                    let expected = PtpTime::from_nanos(NOW.wrapping_add_signed(nanos));
                    assert_eq!(time, Some(expected), "{reading} {ticks}");
                }
            }
        }
    }

    #[test]
    fn a_stamp_from_an_earlier_lap_is_not_taken_for_a_new_one() {
        let converter = Converter::free_running(at(1000), Some(5));
        let stamp = Timestamp::from_ticks(3 << 41 | 1000);
        assert_eq!(converter.time(stamp), None);
        assert_eq!(converter.extrapolate(stamp).as_nanos(), NOW - (5 << 41));
    }

    #[test]
    fn a_real_time_stamp_is_seconds_and_nanoseconds() {
        let stamp = Timestamp::from_ticks(1_800_000_000 << 32 | 42);
        let time = Converter::real_time().time(stamp);
        assert_eq!(time, Some(PtpTime::from_nanos(NOW + 42)));
    }
}
