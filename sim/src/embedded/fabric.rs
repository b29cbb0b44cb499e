//! The fabric: its cards, its thread, and the controls that span them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::errno::{Errno, explain};
use super::identity::MAX_CARDS;
use super::kernel::{Kernel, Mode};
use super::script::Trigger;
use super::{Card, Command, LiveObjects};
use crate::card::{CqNumber, Profile, QpNumber, Violation};

struct Shared {
    kernel: Mutex<Kernel>,
    /// How many callers want the lock. The fabric's thread stands back for them, since the mutex is not fair.
    waiting: AtomicUsize,
    stepped: bool,
}

impl Shared {
    /// A panic under the lock has already failed the test; handles that are dropped afterwards must still get in.
    fn lock(&self) -> MutexGuard<'_, Kernel> {
        self.kernel.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Software cards, the network between them, and the host that they are plugged into.
///
/// Clones share one fabric. Cards on different fabrics cannot reach each other.
#[derive(Clone)]
pub struct Fabric(Arc<Shared>);

impl Fabric {
    /// A fabric that works by itself, on a thread that ends with the last handle.
    ///
    /// # Panics
    ///
    /// If the thread cannot be started.
    pub fn new() -> Self {
        let fabric = Self::with_mode(Mode::Threaded(Instant::now()), 0);
        let shared = Arc::downgrade(&fabric.0);
        thread::Builder::new()
            .name("mlx5-sim".into())
            .spawn(move || run(&shared))
            .expect("cannot start the software fabric's thread");
        fabric
    }

    /// A fabric with no thread, which works only when it is told to and while one of the driver's calls waits.
    ///
    /// See [`step`](Self::step), [`run_until_idle`](Self::run_until_idle) and [`advance`](Self::advance).
    /// The seed decides the order of work, and time is simulated, so the same calls give the same results.
    pub fn stepped(seed: u64) -> Self {
        Self::with_mode(Mode::Stepped, seed)
    }

    /// A fabric that answers commands but never looks at a doorbell, and never writes to a ring, record or UAR.
    ///
    /// With [`Card::qps`], [`Card::srqs`] and [`Card::cqs`], a test can read the bytes that a driver wrote, and a
    /// benchmark can write completions itself.
    pub fn null() -> Self {
        Self::with_mode(Mode::Null, 0)
    }

    fn with_mode(mode: Mode, seed: u64) -> Self {
        Self(Arc::new(Shared {
            kernel: Mutex::new(Kernel::new(mode, seed)),
            waiting: AtomicUsize::new(0),
            stepped: mode == Mode::Stepped,
        }))
    }

    /// Whether it was made by [`stepped`](Self::stepped).
    pub fn is_stepped(&self) -> bool {
        self.0.stepped
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Kernel> {
        self.0.waiting.fetch_add(1, Relaxed);
        let mut kernel = self.0.lock();
        self.0.waiting.fetch_sub(1, Relaxed);
        if self.0.stepped {
            kernel.sleepers.note_this_thread();
        }
        kernel
    }

    /// Plugs in a card, cabled to every other card of its link type.
    ///
    /// # Panics
    ///
    /// Past 127 cards, if the process is out of descriptors, or if the profile allows no protection domain.
    pub fn add_card(&self, profile: Profile) -> Card {
        let mut kernel = self.lock();
        assert!(
            kernel.host.devices.len() < MAX_CARDS,
            "a software fabric holds at most {MAX_CARDS} cards"
        );
        Card::new(
            self.clone(),
            kernel
                .add_card(profile)
                .expect("cannot add a software card"),
        )
    }

    /// The cards, removed ones included, in the order in which they were added.
    pub fn cards(&self) -> Vec<Card> {
        self.lock()
            .host
            .devices
            .iter()
            .map(|device| Card::new(self.clone(), device.identity.clone()))
            .collect()
    }

    /// Does one small piece of work, and says whether there was any.
    ///
    /// When there is none, a stepped fabric moves its clock to the next timer, which the next step then serves. So
    /// `while fabric.step() {}` ends even while a sender is retrying without limit.
    pub fn step(&self) -> bool {
        let mut kernel = self.lock();
        let worked = kernel.work(1);
        if !worked {
            kernel.skip_to_timer();
        }
        worked
    }

    /// Works until nothing is left to do.
    ///
    /// A stepped fabric also waits out delays and time-outs, until each sender is done or has used up its retries.
    /// One whose receiver is still not ready after 64 retries is left waiting.
    pub fn run_until_idle(&self) {
        let mut rnr_retries = 0..64;
        let mut kernel = self.lock();
        loop {
            while kernel.work(usize::MAX) {}
            let gives_up = kernel.host.network.retries_next() && rnr_retries.next().is_none();
            if gives_up || !kernel.skip_to_timer() {
                break;
            }
        }
    }

    /// Says whether a stepped fabric does the work that has been rung for before it runs each command.
    ///
    /// A real card sends a request long before the next system call arrives. At first a stepped one does not, so a
    /// command that stops a queue always wins that race. Timers are not waited out.
    pub fn set_work_before_commands(&self, works: bool) {
        self.lock().works_before_commands = works;
    }

    /// Stops the fabric's thread. Once this returns, no card works until [`resume`](Self::resume) or a step.
    pub fn pause(&self) {
        self.lock().paused = true;
    }

    /// Lets the fabric's thread go on.
    pub fn resume(&self) {
        self.lock().paused = false;
    }

    /// Every rule that a driver has broken so far.
    pub fn violations(&self) -> Vec<Violation> {
        self.lock().violations().clone()
    }

    /// Like [`violations`](Self::violations), and forgets them.
    pub fn take_violations(&self) -> Vec<Violation> {
        std::mem::take(self.lock().violations())
    }

    /// How many commands have been issued: ioctls, writes and mmaps, on uverbs and rdma_cm files.
    ///
    /// Reading an rdma_cm event does not count, because how often a program polls for one depends on timing.
    pub fn command_count(&self) -> u64 {
        self.lock().script.count
    }

    /// Makes the `nth` command from now fail with `errno` and have no effect. The next command is the first.
    ///
    /// # Panics
    ///
    /// If `nth` is zero.
    pub fn fail_command(&self, nth: u64, errno: i32) {
        assert!(nth > 0, "commands are counted from 1");
        let script = &mut self.lock().script;
        script.failures.push((
            Trigger::Count(script.count.saturating_add(nth)),
            Errno(errno),
        ));
    }

    /// Makes the next command of this [name](Command::name) fail with `errno` and have no effect.
    pub fn fail_next(&self, name: &str, errno: i32) {
        self.lock()
            .script
            .failures
            .push((Trigger::Name(name.trim().into()), Errno(errno)));
    }

    /// Calls off the failures that have not struck yet, and says how many there were.
    pub fn cancel_failures(&self) -> usize {
        std::mem::take(&mut self.lock().script.failures).len()
    }

    /// Starts to log the commands that [`command_count`](Self::command_count) counts, from an empty log.
    pub fn start_command_log(&self) {
        self.lock().script.log = Some(Vec::new());
    }

    /// Ends the log and returns it.
    pub fn take_command_log(&self) -> Vec<Command> {
        self.lock().script.log.take().unwrap_or_default()
    }

    /// The kernel objects of all cards, and the rdma_cm ids.
    pub fn live_objects(&self) -> LiveObjects {
        self.lock().host.live_objects(None)
    }

    /// How often a program tried to destroy an object that did not exist: each is a double free.
    pub fn unknown_destroys(&self) -> u64 {
        self.lock().script.unknown_destroys
    }

    /// Runs out rdma_cm's timers, which otherwise never do.
    ///
    /// A connection or disconnection that waits for its peer fails with `ETIMEDOUT`, and a closed connection leaves
    /// its time-wait state.
    pub fn expire_cm_timers(&self) {
        self.lock().host.cm.expire_timers();
    }

    /// Chooses the number of the next QP, on whichever card.
    ///
    /// # Errors
    ///
    /// While other QPs exist, unless the number is free and a little above the lowest of theirs.
    pub fn set_next_qp_number(&self, number: u32) -> io::Result<()> {
        self.lock()
            .host
            .network
            .set_next_qp_number(QpNumber(number))
            .map_err(explain)
    }

    /// Chooses the number of the next CQ, on whichever card.
    ///
    /// # Errors
    ///
    /// As for [`set_next_qp_number`](Self::set_next_qp_number).
    pub fn set_next_cq_number(&self, number: u32) -> io::Result<()> {
        self.lock()
            .host
            .network
            .set_next_cq_number(CqNumber(number))
            .map_err(explain)
    }
}

impl Default for Fabric {
    fn default() -> Self {
        Self::new()
    }
}

/// Handles are equal when they share a fabric.
impl PartialEq for Fabric {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Fabric {}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").finish_non_exhaustive()
    }
}

/// The fabric's thread. No store can wake it, so it polls: eagerly after work, and ever more lazily without.
fn run(shared: &Weak<Shared>) {
    const BUDGET: usize = 64;
    const YIELDS: u32 = 200;
    const NAP_GROWTH: Duration = Duration::from_micros(10);
    const LONGEST_NAP: Duration = Duration::from_millis(1);
    let mut idle_rounds = 0u32;
    while let Some(fabric) = shared.upgrade() {
        let worked = fabric.waiting.load(Relaxed) == 0 && {
            let mut kernel = fabric.lock();
            !kernel.paused && kernel.work(BUDGET)
        };
        drop(fabric);
        idle_rounds = if worked {
            0
        } else {
            idle_rounds.saturating_add(1)
        };
        match idle_rounds.saturating_sub(YIELDS) {
            0 if worked => {}
            0 => thread::yield_now(),
            naps => thread::sleep((NAP_GROWTH * naps).min(LONGEST_NAP)),
        }
    }
}
