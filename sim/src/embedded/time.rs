//! The fabric's clock, and waiting by it.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use super::Fabric;
use super::kernel::Kernel;

/// A sleep that finds nothing to do looks this many more times before it moves the clock, so that
/// the other tasks of an async runtime get to act on the last event.
const QUIET_TURNS: u32 = 4;
/// The longest that a sleep leaves the cards alone while another thread may ring a doorbell.
const NAP: Duration = Duration::from_millis(1);
/// A thread that has only just been started has not used the fabric yet. So a time-out first gives it
/// this fraction of its length in real time...
const GRACE_DIVISOR: u32 = 100;
/// ...up to this much in the fabric's whole life.
const TOTAL_GRACE: Duration = Duration::from_millis(300);

thread_local! {
    /// Lives as long as its thread.
    static THREAD: Arc<()> = Arc::new(());
}

/// Who waits on a stepped fabric, and who could end their wait.
#[derive(Default)]
pub(super) struct Sleepers {
    /// When each sleep that has a time-out ends.
    ends: Vec<Duration>,
    threads: Vec<Weak<()>>,
    /// Counts steps and commands.
    pub activity: u64,
    grace_used: Duration,
}

impl Sleepers {
    pub fn note_this_thread(&mut self) {
        // A thread that is past its destructors will post nothing more.
        let Ok(this) = THREAD.try_with(Arc::downgrade) else {
            return;
        };
        if !self.threads.iter().any(|thread| thread.ptr_eq(&this)) {
            self.threads.push(this);
        }
    }

    fn has_several_threads(&mut self) -> bool {
        self.threads.retain(|thread| thread.strong_count() > 0);
        self.threads.len() > 1
    }
}

/// One sleep of a driver on a stepped fabric, during which it does the cards' work.
///
/// The driver takes [turns](Self::turn), and looks at its descriptors after each.
#[derive(Debug)]
pub struct Sleep {
    fabric: Fabric,
    end: Option<Duration>,
    /// What is left of the real time that this sleep gives to threads which it cannot see.
    grace: Duration,
    activity_seen: u64,
    quiet_turns: u32,
    /// Where the clock stands after the nap that it is taking beside other threads.
    nap_end: Option<Duration>,
}

impl Sleep {
    /// Does a piece of work or moves the clock.
    ///
    /// Gives the real time for which to wait for the descriptors now, which is mostly zero, or `None` once the
    /// time-out has passed.
    pub fn turn(&mut self) -> Option<Duration> {
        let kernel = &mut *self.fabric.lock();
        let end = self.end.unwrap_or(Duration::MAX);
        if let Some(nap_end) = self.nap_end.take() {
            kernel.set_time(nap_end);
        }
        let now = kernel.host.network.time();
        if now >= end {
            return None;
        }
        kernel.step_until(end);
        let sleepers = &mut kernel.sleepers;
        if std::mem::replace(&mut self.activity_seen, sleepers.activity) != sleepers.activity {
            self.quiet_turns = 0;
        }
        if self.quiet_turns < QUIET_TURNS {
            self.quiet_turns += 1;
            return Some(Duration::ZERO);
        }

        let timer = kernel.next_deadline();
        let sleepers = &mut kernel.sleepers;
        // A sleep that is over may belong to a future that nobody polls.
        let time_out = sleepers.ends.iter().copied().filter(|&end| end > now).min();
        let Some(next) = timer.into_iter().chain(time_out).min() else {
            return Some(NAP);
        };
        if sleepers.has_several_threads() {
            // Nobody knows when another thread is done, so the clock runs no faster than the host's.
            let nap = next.saturating_sub(now).min(NAP);
            self.nap_end = Some(now + nap);
            return Some(nap);
        }
        if next == end && self.grace >= NAP && sleepers.grace_used < TOTAL_GRACE {
            self.grace -= NAP;
            sleepers.grace_used += NAP;
            return Some(NAP);
        }
        kernel.set_time(next);
        kernel.sleepers.activity += 1;
        Some(Duration::ZERO)
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        let sleepers = &mut self.fabric.lock().sleepers;
        sleepers.activity += 1;
        if let Some(at) = sleepers.ends.iter().position(|&end| Some(end) == self.end) {
            sleepers.ends.swap_remove(at);
        }
    }
}

impl Fabric {
    /// The time since the fabric was made: simulated on a stepped fabric, the host's on a running one.
    pub fn now(&self) -> Duration {
        self.lock().now()
    }

    /// What the cards' clocks read, as a time since 1970, when [`now`](Self::now) was zero.
    pub fn epoch(&self) -> Duration {
        self.lock().epoch
    }

    /// Lets time pass. A stepped fabric does all the work that falls due on the way, and a running one sleeps.
    pub fn advance(&self, time: Duration) {
        if !self.is_stepped() {
            return thread::sleep(time);
        }
        let mut kernel = self.lock();
        let end = kernel.now().saturating_add(time);
        while kernel.now() < end {
            if !kernel.step_until(end) {
                let timer = kernel.next_deadline();
                kernel.set_time(timer.map_or(end, |timer| timer.min(end)));
            }
        }
        kernel.deliver_events();
    }

    /// Starts a driver's sleep on a stepped fabric. Tests need only the driver's own blocking calls.
    pub fn sleep(&self, timeout: Option<Duration>) -> Sleep {
        let mut kernel = self.lock();
        let end = timeout.and_then(|timeout| kernel.now().checked_add(timeout));
        kernel.sleepers.ends.extend(end);
        Sleep {
            fabric: self.clone(),
            end,
            grace: timeout.unwrap_or_default() / GRACE_DIVISOR,
            activity_seen: kernel.sleepers.activity,
            quiet_turns: 0,
            nap_end: None,
        }
    }
}

impl Kernel {
    /// Does one piece of work without taking the clock past `end`, and says whether there was any.
    fn step_until(&mut self, end: Duration) -> bool {
        self.horizon = end;
        let worked = self.work(1);
        self.horizon = Duration::MAX;
        worked
    }
}
