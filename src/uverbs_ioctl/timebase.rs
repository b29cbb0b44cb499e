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
    /// A software fabric with a clock of its own, whose cards work only while somebody waits.
    #[cfg(feature = "sim")]
    Stepped(mlx5_sim::Fabric),
}

impl Timebase {
    #[cfg(feature = "sim")]
    pub(crate) fn of_fabric(fabric: &mlx5_sim::Fabric) -> Self {
        if fabric.is_stepped() {
            Self::Stepped(fabric.clone())
        } else {
            Self::Host
        }
    }

    /// Whether time passes only while somebody waits.
    pub(crate) fn is_stepped(&self) -> bool {
        !matches!(self, Self::Host)
    }

    /// The time since some fixed moment.
    pub(crate) fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        match self {
            Self::Host => START.elapsed(),
            #[cfg(feature = "sim")]
            Self::Stepped(fabric) => fabric.now(),
        }
    }

    /// As `poll(2)`. It may return early.
    pub(crate) fn poll(
        &self,
        watched: &mut [PollFd<'_>],
        timeout: Option<Duration>,
    ) -> Result<(), Errno> {
        match self {
            Self::Host => poll(watched, timeout).map(drop),
            #[cfg(feature = "sim")]
            Self::Stepped(fabric) => {
                let (mut sleep, mut nap) = (fabric.sleep(timeout), Duration::ZERO);
                while !poll(watched, Some(nap))?
                    && let Some(next) = sleep.turn()
                {
                    nap = next;
                }
                Ok(())
            }
        }
    }

    /// Ends when `timeout` has passed, and never without one.
    #[cfg(feature = "tokio")]
    pub(crate) async fn elapse(&self, timeout: Option<Duration>) {
        match (self, timeout) {
            (Self::Host, Some(timeout)) => tokio::time::sleep(timeout).await,
            (Self::Host, None) => std::future::pending().await,
            #[cfg(feature = "sim")]
            (Self::Stepped(fabric), _) => {
                let mut sleep = fabric.sleep(timeout);
                // The runtime looks at the descriptors during each yield.
                tokio::task::yield_now().await;
                while let Some(nap) = sleep.turn() {
                    match nap {
                        Duration::ZERO => tokio::task::yield_now().await,
                        nap => tokio::time::sleep(nap).await,
                    }
                }
            }
        }
    }
}

/// Says whether anything but the time-out ended it.
fn poll(watched: &mut [PollFd<'_>], timeout: Option<Duration>) -> Result<bool, Errno> {
    // A longer one would overflow the kernel's `timespec`.
    const LONGEST: Duration = Duration::from_secs(1 << 30);
    match ppoll(watched, timeout.map(|it| it.min(LONGEST).into()), None) {
        Ok(ready) => Ok(ready > 0),
        Err(Errno::EINTR) => Ok(true),
        Err(errno) => Err(errno),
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
            return Timebase::of_fabric(card.fabric());
        }
        Timebase::Host
    }
}
