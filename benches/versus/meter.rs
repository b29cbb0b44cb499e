//! The one method by which every loop is measured.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::Pid;

#[cfg(target_arch = "x86_64")]
pub mod cpu {
    use std::arch::asm;
    use std::arch::x86_64::{_mm_mfence, _rdtsc};

    /// While the flag is set, the thread gets a SIGTRAP after each instruction.
    #[inline(always)]
    pub fn set_trap_flag() {
        // SAFETY: the stack ends as it began, and SIGTRAP has a handler.
        unsafe { asm!("pushfq", "or qword ptr [rsp], 0x100", "popfq") }
    }

    #[inline(always)]
    pub fn clear_trap_flag() {
        // SAFETY: the stack ends as it began.
        unsafe { asm!("pushfq", "and qword ptr [rsp], -0x101", "popfq") }
    }

    #[inline(always)]
    pub fn load_fence() {
        // SAFETY: `lfence` only waits.
        unsafe { asm!("lfence", options(nostack, preserves_flags)) }
    }

    #[inline(always)]
    pub fn drain_stores() {
        // SAFETY: every x86-64 has SSE2.
        unsafe { _mm_mfence() }
    }

    #[inline(always)]
    pub fn ticks() -> u64 {
        // SAFETY: every x86-64 has the counter.
        unsafe { _rdtsc() }
    }
}

/// `main` stops before any of these is called.
#[cfg(not(target_arch = "x86_64"))]
pub mod cpu {
    pub use std::process::{
        abort as drain_stores, abort as set_trap_flag, abort as clear_trap_flag,
        abort as load_fence,
    };

    pub fn ticks() -> u64 {
        std::process::abort()
    }
}

static STEPS: AtomicU64 = AtomicU64::new(0);

/// The addresses that were stepped through, while a profile is taken.
static TRACE: OnceLock<Vec<AtomicUsize>> = OnceLock::new();
static TRACED: AtomicUsize = AtomicUsize::new(0);
static IS_TRACING: AtomicBool = AtomicBool::new(false);

extern "C" fn count_step(_signal: i32, info: *mut libc::siginfo_t, _context: *mut libc::c_void) {
    STEPS.fetch_add(1, Ordering::Relaxed);
    if IS_TRACING.load(Ordering::Relaxed)
        && let Some(trace) = TRACE.get()
        && let Some(place) = trace.get(TRACED.fetch_add(1, Ordering::Relaxed))
    {
        // SAFETY: the kernel passes a valid `siginfo_t`, which for a trap has the next instruction.
        place.store(unsafe { (*info).si_addr() }.addr(), Ordering::Relaxed);
    }
}

/// Runs `work`, and gives the address of each instruction that it counted.
pub fn trace<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Vec<usize>)> {
    let trace = TRACE.get_or_init(|| (0..1 << 22).map(|_| AtomicUsize::new(0)).collect());
    IS_TRACING.store(true, Ordering::Relaxed);
    let result = work();
    IS_TRACING.store(false, Ordering::Relaxed);
    let steps = trace.get(..TRACED.swap(0, Ordering::Relaxed));
    let steps = steps.context("the row is too long to profile")?.iter();
    Ok((
        result?,
        steps.map(|it| it.load(Ordering::Relaxed)).collect(),
    ))
}

static STOPPED_AT: AtomicU64 = AtomicU64::new(u64::MAX);

/// Ends the reading, for work that is measured only up to some point.
#[inline(never)]
pub extern "C" fn stop() {
    cpu::clear_trap_flag();
    cpu::load_fence();
    STOPPED_AT.store(cpu::ticks(), Ordering::Relaxed);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Meter {
    Off,
    Instructions,
    Ticks,
}

impl Meter {
    pub fn install() -> Result<()> {
        let handler = SigHandler::SigAction(count_step);
        let action = SigAction::new(handler, SaFlags::empty(), SigSet::empty());
        // SAFETY: the handler touches only atomics.
        unsafe { sigaction(Signal::SIGTRAP, &action) }?;
        Ok(())
    }

    /// The cost of `work`, plus the [`overhead`](Self::overhead).
    #[inline(never)]
    pub fn read(self, work: &mut dyn FnMut()) -> u64 {
        let work = black_box(work);
        match self {
            Self::Off => {
                work();
                0
            }
            Self::Instructions => {
                cpu::set_trap_flag();
                work();
                cpu::clear_trap_flag();
                STEPS.swap(0, Ordering::Relaxed)
            }
            Self::Ticks => {
                STOPPED_AT.store(u64::MAX, Ordering::Relaxed);
                cpu::drain_stores();
                cpu::load_fence();
                let start = cpu::ticks();
                cpu::load_fence();
                work();
                cpu::load_fence();
                cpu::ticks().min(STOPPED_AT.load(Ordering::Relaxed)) - start
            }
        }
    }

    /// What it reads for a loop that does nothing.
    pub fn overhead(self) -> f64 {
        self.least_cost(|| {})
    }

    /// What it reads for a loop that does nothing but [`stop`] it.
    pub fn overhead_to_stop(self) -> f64 {
        self.least_cost(|| stop())
    }

    fn least_cost(self, empty: fn()) -> f64 {
        let samples = if self == Self::Ticks { 32 } else { 1 };
        let empty = black_box(empty);
        let was_tracing = IS_TRACING.swap(false, Ordering::Relaxed);
        let readings: Vec<_> = (0..samples * samples)
            .map(|_| self.read(&mut || empty()))
            .collect();
        IS_TRACING.store(was_tracing, Ordering::Relaxed);
        least_mean(&readings, samples)
    }
}

/// The least mean of `run` readings in a row. The mean evens out the clock's coarse steps, and the
/// least leaves out the runs that something interrupted.
pub fn least_mean(readings: &[u64], run: usize) -> f64 {
    let sums = readings.chunks_exact(run).map(|it| it.iter().sum::<u64>());
    sums.min().expect("at least one run") as f64 / run as f64
}

pub static NS_PER_TICK: LazyLock<f64> = LazyLock::new(|| {
    // The tightest of several brackets, in case the thread is descheduled inside one.
    let both_clocks = || {
        let brackets = (0..8).map(|_| (cpu::ticks(), Instant::now(), cpu::ticks()));
        (brackets.min_by_key(|(before, _, after)| after - before)).expect("eight brackets")
    };
    let (first_tick, start, _) = both_clocks();
    std::thread::sleep(Duration::from_millis(20));
    let (last_tick, end, _) = both_clocks();
    (end - start).as_nanos() as f64 / (last_tick - first_tick) as f64
});

/// The first two CPUs that the caller may run on, if there are two.
pub fn two_cpus() -> Result<Option<[usize; 2]>> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let mut cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
    Ok(cpus.next().zip(cpus.next()).map(Into::into))
}

pub fn pin_this_thread(cpu: usize) {
    let mut only = CpuSet::new();
    (only.set(cpu))
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &only))
        .expect("the CPU is one of those allowed");
}

/// Spins, and gives the CPU away once it seems that the other thread has none.
pub fn spin_until(done: impl Fn() -> bool) {
    let mut spins = 0_u32;
    while !done() {
        spins = spins.saturating_add(1);
        if spins > 100_000 {
            std::thread::yield_now();
        }
    }
}
