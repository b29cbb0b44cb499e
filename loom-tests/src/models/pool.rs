//! Buffers on their way back to a pool, or to what is left of one.

use crate::explore::{keep, reached, spawn, until};
use crate::mlx5::window::{InvalidatedKeys, WindowKey};
use crate::rig::Home;
use crate::types::RemoteKey;

list! {
    returns_on_both_kinds_of_lane: SOFTWARE, 2;
    a_pool_moves_while_its_creator_drops: SOFTWARE, 3;
    the_last_sharer_gives_it_back: SOFTWARE, 3;
    thawing_races_a_sharer: SOFTWARE, 3;
    dropping_a_pool_races_its_buffers: SOFTWARE, 2, "freed by a drop", "left for a sweep";
    the_last_late_buffer_frees_the_pool: SOFTWARE, 3;
    a_loan_ends_on_the_pollers_thread: SOFTWARE, 3;
}

/// One thread gets the last private lane and two share, and each buffer is written again once.
fn returns_on_both_kinds_of_lane() {
    let pool = Home::with_buffers(3);
    let holders = [1, 2, 3].map(|byte| (pool.take(), byte));
    let [first, second, third] = holders.map(|(buffer, byte)| move || drop(buffer.holding(byte)));
    spawn(first).join();
    let threads = [spawn(second), spawn(third)];
    let buffers = [(); 3].map(|()| until(|| pool.try_take()));
    let mut bytes = buffers.each_ref().map(|buffer| buffer.byte());
    bytes.sort_unstable();
    assert_eq!(bytes, [1, 2, 3]);
    assert!(pool.try_take().is_none());
    threads.into_iter().for_each(|thread| thread.join());
}

/// The new taker finds what is on the old one's lane, while the old one still pushes there.
fn a_pool_moves_while_its_creator_drops() {
    let pool = Home::with_buffers(2);
    let buffer = pool.take();
    drop(pool.take().holding(1));
    let taker = spawn(move || {
        drop(pool.take());
        let buffers = [(); 2].map(|()| until(|| pool.try_take()));
        assert_eq!(buffers[0].byte() + buffers[1].byte(), 3);
    });
    drop(buffer.holding(2));
    taker.join();
    assert!(pool.is_free());
}

fn the_last_sharer_gives_it_back() {
    let pool = Home::with_buffers(1);
    let [ours, theirs] = pool.take().holding(1).shared();
    let sharer = spawn(move || assert_eq!(theirs.byte(), 1));
    drop(ours);
    drop(until(|| pool.try_take()).holding(2));
    sharer.join();
}

fn thawing_races_a_sharer() {
    let [ours, theirs] = Home::with_buffers(1).take().holding(1).shared();
    let sharer = spawn(move || assert_eq!(theirs.byte(), 1));
    if ours.thaw() {
        drop(ours.holding(2));
    }
    sharer.join();
}

/// Whoever frees the memory does so after every use of it, and somebody does.
fn dropping_a_pool_races_its_buffers() {
    let pool = Home::with_buffers(2);
    let buffer = pool.take();
    let holder = spawn(move || drop(buffer.holding(1)));
    pool.close_or_sweep();
    holder.join();
    reached(match pool.has_memory() {
        true => "left for a sweep",
        false => "freed by a drop",
    });
    pool.close_or_sweep();
    assert!(!pool.has_memory());
}

fn the_last_late_buffer_frees_the_pool() {
    let pool = Home::with_buffers(2);
    let (ours, theirs) = (pool.take(), pool.take());
    pool.close_or_sweep();
    let holder = spawn(move || drop(theirs.holding(1)));
    drop(ours.holding(2));
    holder.join();
    assert!(!pool.has_memory());
}

/// The poller has seen the peer's write, with the CQE that followed it. The lender has seen neither.
fn a_loan_ends_on_the_pollers_thread() {
    let key = WindowKey(RemoteKey::new(0x101));
    let keys = keep(InvalidatedKeys::new([key].into_iter()));
    let [lent, written] = Home::with_buffers(1).take().shared();
    let poller = spawn(move || {
        let written = written.holding(1);
        // SAFETY: the keys are kept until the model ends.
        unsafe { keys.table().record(key) };
        written
    });
    // SAFETY: the keys are kept until the model ends.
    let cell = unsafe { keys.table().cell(key) };
    until(|| cell.is_last(key).then_some(()));
    assert_eq!(lent.byte(), 1);
    drop(poller.join());
}
