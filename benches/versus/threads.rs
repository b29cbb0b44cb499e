//! Two threads that post 8-byte inline sends at the same time.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use mlx5_direct::Buffer;
use nix::sys::resource::{UsageWho, getrusage};

use crate::meter::{self, Meter};
use crate::ours;
use crate::peer::Peer;
use crate::workload::{Fixture, ROUND, Shape};

/// What the two threads post in one race, together.
const POSTS: u32 = 8192;
const RACES_IN_A_PASS: u32 = 20;
const ATTEMPTS: u32 = 5;
/// Threads that start further apart than this did not both have a CPU.
const FALSE_START: Duration = Duration::from_micros(5);

/// The 10th, 50th and 90th percentiles.
#[derive(Clone, Copy)]
pub struct Spread(pub [f64; 3]);

impl Spread {
    fn of(samples: impl Iterator<Item = f64>) -> Self {
        let mut samples: Vec<_> = samples.collect();
        samples.sort_by(f64::total_cmp);
        Self([1, 5, 9].map(|tenths| samples[samples.len() * tenths / 10]))
    }
}

/// Wall time for each post, in nanoseconds.
pub struct Contention {
    pub shared_sender: Spread,
    pub libmlx5: Spread,
    pub qp_per_thread: Spread,
    /// libmlx5's time over the shared sender's, in races that followed one another.
    pub speed_up: Spread,
    pub races: usize,
}

fn involuntary_switches() -> i64 {
    let usage = getrusage(UsageWho::RUSAGE_THREAD).expect("a thread's own usage");
    usage.involuntary_context_switches()
}

/// `None` unless both threads had a CPU throughout.
fn race(fixture: &mut dyn Fixture, cpus: [usize; 2]) -> Result<Option<f64>> {
    let (ready, posters) = (&AtomicU32::new(0), fixture.posters()?);
    let [(first, first_ran), (second, second_ran)] = thread::scope(|threads| {
        let [first, second] = posters;
        let runners = [(first, cpus[0]), (second, cpus[1])].map(|(mut post, cpu)| {
            threads.spawn(move || {
                meter::pin_this_thread(cpu);
                ready.fetch_add(1, Ordering::Relaxed);
                meter::spin_until(|| ready.load(Ordering::Relaxed) == 2);
                let (switches, start) = (involuntary_switches(), Instant::now());
                (0..u64::from(POSTS) / 2 / ROUND).for_each(|_| post());
                (start..Instant::now(), involuntary_switches() == switches)
            })
        });
        runners.map(|runner| runner.join().expect("every post is taken"))
    });
    fixture.card().execute()?;
    for _ in 0..u64::from(POSTS) / ROUND {
        fixture.run("poll_send", Meter::Off)?;
    }
    fixture.check_results()?;
    let start = first.start.min(second.start);
    let took = first.end.max(second.end) - start;
    let was_fair = first_ran && second_ran && first.start.max(second.start) - start < FALSE_START;
    Ok(was_fair.then(|| took.as_nanos() as f64 / f64::from(POSTS)))
}

fn fair_race(fixture: &mut dyn Fixture, cpus: [usize; 2]) -> Result<Option<f64>> {
    ((0..ATTEMPTS).find_map(|_| race(fixture, cpus).transpose())).transpose()
}

/// `None` if two CPUs were never free at once.
pub fn measure(peer: &mut Peer, passes: u32) -> Result<Option<Contention>> {
    let Some(cpus) = meter::two_cpus()? else {
        return Ok(None);
    };
    let shared = Shape {
        depth: POSTS,
        shared_sender: true,
        ..Shape::PLAIN
    };
    let apart = Shape {
        depth: POSTS / 2,
        queue_pairs: 2,
        ..Shape::PLAIN
    };
    let mut samples = Vec::new();
    for _ in 0..passes {
        let mut fixtures = [
            ours::fixture::<Buffer>(&shared)?,
            peer.fixture(&shared)?,
            ours::fixture::<Buffer>(&apart)?,
        ];
        for round in 0..=RACES_IN_A_PASS {
            let [ours, theirs, apart] = fixtures.each_mut().map(|it| fair_race(&mut **it, cpus));
            // The first round takes the page faults.
            if let (1.., Some(ours), Some(theirs), Some(apart)) = (round, ours?, theirs?, apart?) {
                samples.push([ours, theirs, apart, theirs / ours]);
            }
        }
    }
    let spread = |at: usize| Spread::of(samples.iter().map(|sample| sample[at]));
    Ok((!samples.is_empty()).then(|| Contention {
        shared_sender: spread(0),
        libmlx5: spread(1),
        qp_per_thread: spread(2),
        speed_up: spread(3),
        races: samples.len(),
    }))
}
