//! The reliable transports' timers, which the card takes as five-bit codes.

use std::time::Duration;

/// How long a sender waits for an acknowledgement before it resends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AckTimeout(u8);

impl AckTimeout {
    /// Waits for ever, so a dead peer is never noticed.
    pub const NEVER: Self = Self(0);

    /// The shortest time-out that is not below `duration`, or the longest, about 2.4 hours.
    #[must_use]
    pub fn at_least(duration: Duration) -> Self {
        (1..31)
            .map(Self)
            .find(|code| code.duration() >= Some(duration))
            .unwrap_or(Self(31))
    }

    /// The time-out of 4.096 µs × 2^`code`. Zero is [`Self::NEVER`], and past 31 there is none.
    #[must_use]
    pub const fn from_code(code: u8) -> Option<Self> {
        if code < 32 { Some(Self(code)) } else { None }
    }

    /// InfiniBand's code for it.
    #[must_use]
    pub const fn code(self) -> u8 {
        self.0
    }

    /// Its length, unless it is [`Self::NEVER`].
    #[must_use]
    pub fn duration(self) -> Option<Duration> {
        (self != Self::NEVER).then(|| Duration::from_nanos(4096 << self.0))
    }
}

impl Default for AckTimeout {
    /// 67 ms.
    fn default() -> Self {
        Self(14)
    }
}

/// How long a receiver with no buffer posted tells the sender to wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RnrTimer(u8);

impl RnrTimer {
    /// The shortest wait that is not below `duration`, or the longest, 655 ms.
    #[must_use]
    pub fn at_least(duration: Duration) -> Self {
        (1..32)
            .map(Self)
            .find(|code| code.duration() >= duration)
            .unwrap_or(Self(0))
    }

    /// The wait with InfiniBand's `code`, up to 31. Zero is the longest.
    #[must_use]
    pub const fn from_code(code: u8) -> Option<Self> {
        if code < 32 { Some(Self(code)) } else { None }
    }

    /// InfiniBand's code for it.
    #[must_use]
    pub const fn code(self) -> u8 {
        self.0
    }

    /// Its length.
    #[must_use]
    pub fn duration(self) -> Duration {
        // In tens of microseconds the codes run 1, 2, 3, 4, 6, 8, 12 and so on; 0 stands for 32.
        let steps = match self.0 {
            0 => 1 << 16,
            1 => 1,
            even if even % 2 == 0 => 1 << (even / 2),
            odd => 3 << (odd / 2 - 1),
        };
        Duration::from_micros(10 * steps)
    }
}

impl Default for RnrTimer {
    /// 0.64 ms.
    fn default() -> Self {
        Self(12)
    }
}

/// How often a sender tries again when the receiver has no buffer posted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum RnrRetry {
    /// Up to six times.
    Times(u8),
    /// Until it has one, which makes a slow receiver hold the sender back.
    #[default]
    Forever,
}

impl RnrRetry {
    pub(crate) const fn code(self) -> u8 {
        match self {
            Self::Times(times) => times,
            Self::Forever => 7,
        }
    }

    pub(crate) const fn from_code(code: u8) -> Self {
        if code < 7 {
            Self::Times(code)
        } else {
            Self::Forever
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_have_the_lengths_that_infiniband_gives_them() {
        for (code, micros) in [
            (1, 10),
            (2, 20),
            (3, 30),
            (5, 60),
            (12, 640),
            (31, 491_520),
            (0, 655_360),
        ] {
            let duration = Duration::from_micros(micros);
            assert_eq!(RnrTimer(code).duration(), duration);
            assert_eq!(RnrTimer::at_least(duration), RnrTimer(code));
        }
        assert_eq!(
            AckTimeout::at_least(Duration::from_millis(67)),
            AckTimeout(14)
        );
        assert_eq!(AckTimeout::at_least(Duration::ZERO), AckTimeout(1));
        assert_eq!(AckTimeout::at_least(Duration::MAX), AckTimeout(31));
    }
}
