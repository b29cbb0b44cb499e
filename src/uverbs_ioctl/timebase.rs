//! The clock that waits go by, and the one place where a thread sleeps.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, ppoll};

use super::Context;

/// Whose time passes while a call waits.
#[derive(Clone, Debug)]
pub(crate) enum Timebase {
    Host,
    #[cfg(feature = "sim")]
    Sim(#[allow(dead_code)] mlx5_sim::Fabric),
}

impl Timebase {
    /// The time since some fixed moment.
    pub(crate) fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }

    /// As `poll(2)`. It may return early.
    pub(crate) fn poll(
        &self,
        watched: &mut [PollFd<'_>],
        timeout: Option<Duration>,
    ) -> Result<(), Errno> {
        // A longer one would overflow the kernel's `timespec`.
        const LONGEST: Duration = Duration::from_secs(1 << 30);
        match ppoll(watched, timeout.map(|it| it.min(LONGEST).into()), None) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno),
        }
    }
}

/// When a wait gives up, or a timer is due.
#[derive(Clone, Debug)]
pub(crate) struct Deadline(Option<(Timebase, Duration)>);

impl Deadline {
    pub(crate) const NEVER: Self = Self(None);

    /// `Duration::MAX` means never.
    pub(crate) fn after(timebase: Timebase, timeout: Duration) -> Self {
        if timeout == Duration::MAX {
            return Self::NEVER;
        }
        let end = timebase.now().saturating_add(timeout);
        Self(Some((timebase, end)))
    }

    /// `Duration::MAX` if it never comes.
    pub(crate) fn left(&self) -> Duration {
        (self.0.as_ref()).map_or(Duration::MAX, |(timebase, end)| {
            end.saturating_sub(timebase.now())
        })
    }

    pub(crate) fn has_passed(&self) -> bool {
        self.left().is_zero()
    }
}

impl Context {
    pub(crate) fn timebase(&self) -> Timebase {
        #[cfg(feature = "sim")]
        if let Some(card) = self.sim_card() {
            return Timebase::Sim(card.fabric().clone());
        }
        Timebase::Host
    }
}
