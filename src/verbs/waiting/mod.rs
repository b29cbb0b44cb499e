//! Turns a non-blocking attempt into a blocking or an awaitable call.
//!
//! A sleep is one `ppoll`, or the runtime's `epoll_wait`, and afterwards only the descriptors that
//! woke it are read. It has no timer unless the caller asks for one: a failure of the device reaches
//! every sleeper through the device's [`Alarm`](crate::os::alarm::Alarm), and a round of probes
//! through the descriptor of its [`PeerHosts`](crate::uverbs_ioctl::peer_hosts::PeerHosts).

#[cfg(feature = "tokio")]
mod awaited;

use std::os::fd::AsFd;
use std::time::Duration;

use arrayvec::ArrayVec;
use nix::poll::{PollFd, PollFlags};

#[cfg(feature = "tokio")]
pub(crate) use self::awaited::suspend;
use crate::os::alarm::Raised;
use crate::os::watched::Watch;
use crate::types::{Error, Result};
pub(crate) use crate::uverbs_ioctl::timebase::{Deadline, Timebase};
use crate::verbs::Device;

/// The time-out of a wait that has none.
pub(crate) const FOREVER: Duration = Duration::MAX;
/// A connection has the most: two CQs and its link.
const MAX_WATCHES: usize = 3;

/// Something that can be tried again whenever one of its sources has news.
pub(crate) trait Waitable {
    type Output;
    /// What is being waited for, to complete "cannot ...".
    const OPERATION: &'static str;

    /// After `Ok(None)`, progress wakes one of the [`sources`](Self::sources). Each of those that
    /// a sleep has marked readable must have been emptied by then.
    fn attempt(&mut self) -> Result<Option<Self::Output>>;

    fn sources(&self) -> Sources<'_>;
}

/// What ends a sleep.
pub(crate) struct Sources<'a> {
    watches: ArrayVec<Watch<'a>, MAX_WATCHES>,
    device: Option<&'a Device>,
    timebase: Timebase,
    timer: Duration,
    hangups: bool,
}

impl<'a> Sources<'a> {
    /// A failure of the device or of one of its CQs. The sleep reads the device's events, so an
    /// attempt need only look at what is known.
    pub(crate) fn of_device(device: &'a Device) -> Self {
        Self {
            device: Some(device),
            ..Self::without_device(device.context().timebase())
        }
    }

    pub(crate) fn without_device(timebase: Timebase) -> Self {
        Self {
            watches: ArrayVec::new(),
            device: None,
            timebase,
            timer: FOREVER,
            hangups: false,
        }
    }

    /// Also, any of these descriptors being readable.
    pub(crate) fn watching(mut self, watches: impl IntoIterator<Item = Watch<'a>>) -> Self {
        self.watches.extend(watches);
        self
    }

    /// Also, flush the QP of any connection of the device whose peer goes.
    pub(crate) fn serving_hangups(self) -> Self {
        Self {
            hangups: true,
            ..self
        }
    }

    /// Also, that time coming.
    pub(crate) fn or_at(mut self, due: &Deadline) -> Self {
        self.timer = self.timer.min(due.left());
        self
    }

    /// On a stepped fabric, the time to the device's next round of probes.
    fn stepped_round(&self) -> Option<Duration> {
        self.device?.context().peer_hosts().stepped_time_left()
    }

    fn probe_if_stepped_round_is_due(&self) {
        if let (Some(device), Some(Duration::ZERO)) = (self.device, self.stepped_round()) {
            device.context().probe_peers();
        }
    }
}

/// What one wait remembers from sleep to sleep.
struct Wait {
    operation: &'static str,
    deadline: Deadline,
    alarms_seen: Raised,
    /// The last sleep had no time left, and only looked at the descriptors.
    is_over: bool,
}

impl Wait {
    fn new<W: Waitable>(waitable: &W, timeout: Duration) -> Self {
        Self {
            operation: W::OPERATION,
            deadline: Deadline::after(waitable.sources().timebase, timeout),
            alarms_seen: Raised::default(),
            is_over: false,
        }
    }

    /// How long the next sleep may be, if there is a limit.
    fn next_sleep(&mut self, sources: &Sources<'_>) -> Result<Option<Duration>> {
        let operation = self.operation;
        if let Some(device) = sources.device {
            device.context().check_not_forked(operation)?;
        }
        if self.is_over {
            return Err(Error::TimedOut { operation });
        }
        let left = self.deadline.left();
        self.is_over = left.is_zero();
        let limit = left
            .min(sources.timer)
            .min(sources.stepped_round().unwrap_or(FOREVER));
        Ok(Some(limit).filter(|&limit| limit != FOREVER))
    }

    fn sleep(&mut self, sources: &Sources<'_>) -> Result<()> {
        let limit = self.next_sleep(sources)?;
        let context = sources.device.map(Device::context);
        let mut sleeper = None;
        if let Some(alarm) = context.map(|context| context.alarm()) {
            sleeper = alarm.fall_asleep(self.alarms_seen);
            if sleeper.is_none() {
                (self.alarms_seen, self.is_over) = (alarm.raised(), false);
                return Ok(());
            }
        }
        // A failed device's descriptor is readable for ever.
        let events = context.filter(|context| !context.has_failed());
        let hangups = context
            .filter(|_| sources.hangups)
            .map(|context| context.hangups());
        let mut polled: ArrayVec<_, { MAX_WATCHES + 4 }> = (sources.watches.iter())
            .map(|watch| watch.fd)
            .chain(hangups.map(AsFd::as_fd))
            .chain(context.map(|context| context.peer_hosts().as_fd()))
            .chain(events.map(|context| context.async_fd()))
            .chain(sleeper.as_ref().map(AsFd::as_fd))
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        (sources.timebase.poll(&mut polled, limit))
            .map_err(|errno| Error::kernel(self.operation, errno))?;
        let mut woke = polled.iter().map(|fd| fd.any().unwrap_or(true));
        for watch in &sources.watches {
            if woke.next() == Some(true) {
                watch.mark_readable();
            }
        }
        if let Some(hangups) = hangups
            && woke.next() == Some(true)
        {
            hangups.serve();
        }
        if let Some(context) = context
            && woke.next() == Some(true)
        {
            context.probe_peers();
        }
        sources.probe_if_stepped_round_is_due();
        match events {
            Some(context) if woke.next() == Some(true) => context.read_events(),
            _ => Ok(()),
        }
    }
}

/// Sleeps until an attempt gives something, or fails with [`Error::TimedOut`].
pub(crate) fn block<W: Waitable>(waitable: &mut W, timeout: Duration) -> Result<W::Output> {
    if let Some(output) = waitable.attempt()? {
        return Ok(output);
    }
    let mut wait = Wait::new(waitable, timeout);
    loop {
        wait.sleep(&waitable.sources())?;
        if let Some(output) = waitable.attempt()? {
            return Ok(output);
        }
    }
}

/// Sleeps until `is_done`, for what the card does by itself and without waking anybody.
pub(crate) fn until(
    device: &Device,
    operation: &'static str,
    timeout: Duration,
    mut is_done: impl FnMut() -> Result<bool>,
) -> Result<()> {
    const FIRST_NAP: Duration = Duration::from_micros(20);
    const LONGEST_NAP: Duration = Duration::from_millis(10);
    let timebase = device.context().timebase();
    let (deadline, mut nap) = (Deadline::after(timebase.clone(), timeout), FIRST_NAP);
    while !is_done()? {
        device.context().check_not_forked(operation)?;
        if deadline.has_passed() {
            return Err(Error::TimedOut { operation });
        }
        (timebase.poll(&mut [], Some(nap))).map_err(|errno| Error::kernel(operation, errno))?;
        nap = LONGEST_NAP.min(2 * nap);
    }
    Ok(())
}
