//! The order in which a pool hands out buffers, on one thread and on many, and a pool's end.

use std::collections::HashSet;
use std::iter::from_fn;
use std::sync::{Arc, Barrier, mpsc};
use std::thread;

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{Access, Buffer, BufferList, Device, Pool, PoolOptions, ProtectionDomain};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::harness::Outcome;

fn domain() -> ProtectionDomain {
    let card = Fabric::new().add_card(Profile::roce());
    let device = Device::open_sim(&card).expect("a software card");
    device.create_pd().expect("a domain")
}

/// Runs `user` with a function that drops a buffer on another thread, and waits for that.
fn with_dropper<T>(user: impl FnOnce(&dyn Fn(Buffer)) -> T) -> T {
    let ((give, given), (done, is_done)) = (mpsc::channel::<Buffer>(), mpsc::channel());
    thread::spawn(move || given.into_iter().map(drop).try_for_each(|()| done.send(())));
    user(&|buffer| {
        give.send(buffer).expect("the thread lives");
        is_done.recv().expect("the thread lives");
    })
}

/// Takes every buffer, and checks that each comes once.
fn drain(pool: &mut Pool) -> Vec<Buffer> {
    let buffers: Vec<_> = from_fn(|| pool.take()).collect();
    let distinct: HashSet<_> = buffers.iter().map(|it| it.as_ptr()).collect();
    assert_eq!(
        (buffers.len(), distinct.len()),
        (pool.count(), pool.count())
    );
    buffers
}

#[test]
fn a_lightly_used_pool_reuses_a_few_buffers_even_after_a_burst() -> Outcome {
    let mut pool = domain().create_pool(512, 64)?;
    let mut buffers_used = |give_back: &dyn Fn(Buffer)| {
        drain(&mut pool).into_iter().for_each(give_back);
        let mut used = HashSet::new();
        for _ in 0..300 {
            let buffer = pool.take().expect("a free buffer");
            used.insert(buffer.as_ptr());
            give_back(buffer);
        }
        used.len()
    };
    assert_eq!(buffers_used(&drop), 1);
    assert!(with_dropper(buffers_used) <= 16);
    Ok(())
}

#[test]
fn more_threads_than_lanes_give_every_buffer_back() -> Outcome {
    const THREADS: usize = 24;
    let mut pool = domain().create_pool(THREADS * 8, 64)?;
    for _ in 0..3 {
        let (mut buffers, all_alive) = (drain(&mut pool), Barrier::new(THREADS));
        thread::scope(|threads| {
            for _ in 0..THREADS {
                let (share, all_alive) = (buffers.split_off(buffers.len() - 8), &all_alive);
                threads.spawn(move || (all_alive.wait(), drop(share)));
            }
        });
        assert_eq!(pool.available(), pool.count());
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_take_fails_only_when_every_buffer_is_out(
        count in 1..70_usize,
        steps in prop::collection::vec((0..5, 0..40_usize), 0..40),
    ) {
        let mut pool = domain().create_pool(count, 8).unwrap();
        with_dropper(|drop_elsewhere| {
            let mut out: Vec<Buffer> = Vec::new();
            for (step, number) in steps {
                let mut take = || out.extend(from_fn(|| pool.take()).take(number));
                match step {
                    0 => take(),
                    1 => thread::scope(|threads| drop(threads.spawn(take))),
                    _ => for _ in 0..number.min(out.len()) {
                        let buffer = out.swap_remove(number % out.len());
                        match step {
                            2 => drop(buffer),
                            3 => drop(buffer.freeze().clone()),
                            _ => drop_elsewhere(buffer),
                        }
                    },
                }
                assert_eq!(pool.available(), count - out.len());
                let distinct: HashSet<_> = out.iter().map(|it| it.as_ptr()).collect();
                assert_eq!(distinct.len(), out.len());
            }
        });
        drain(&mut pool);
    }
}

/// Memory whose drop shows in a count.
struct Counted(Vec<u8>, #[allow(dead_code)] Arc<()>);

impl AsMut<[u8]> for Counted {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

#[test]
fn each_pool_that_is_dropped_early_goes_with_its_last_buffer() -> Outcome {
    const POOLS: usize = 100;
    let (pd, alive) = (domain(), Arc::new(()));
    let mut held = Vec::new();
    for _ in 0..POOLS {
        let memory = Counted(vec![0; 1024], Arc::clone(&alive));
        let mut pool = pd.create_pool_in(memory, &PoolOptions::new(3, 64))?;
        held.push([pool.take(), pool.take()].map(|it| it.expect("a free buffer")));
    }
    with_dropper(|drop_elsewhere| {
        for (gone, [first, mut last]) in held.into_iter().enumerate() {
            drop_elsewhere(first);
            last.fill(1);
            assert_eq!(Arc::strong_count(&alive) - 1, POOLS - gone);
            drop(last);
            assert_eq!(Arc::strong_count(&alive) - 1, POOLS - gone - 1);
        }
    });
    Ok(())
}

#[test]
fn absurd_sizes_are_errors() {
    let pd = domain();
    let sizes = [1 << 44, 1 << 56, isize::MAX as usize, usize::MAX];
    for size in sizes {
        assert!(pd.create_pool(size, 1).is_err() && pd.create_pool(1, size).is_err());
        assert!(
            pd.create_region(size << 4 | 1 << 55, Access::empty())
                .is_err()
        );
        assert!(BufferList::with_capacity(size).is_empty());
    }
    let largest = PoolOptions::new(u32::MAX as usize, 1 << 30);
    assert!(pd.create_pool_with(&largest).is_err());
    let refused = pd.create_pool_in(vec![7; 64], &largest).unwrap_err();
    assert_eq!(refused.memory, [7; 64]);
}
