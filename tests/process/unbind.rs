//! The kernel takes the card away while it is busy.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, ensure};
use mlx5_direct::{Cause, Error, Op, QpOptions, Refusal, RemoteSlice, SrqOptions};

use crate::alone;
use crate::harness::{
    ALL_ACCESS, End, Outcome, PATIENCE, connect, named_device, on_any_card, skip, until,
};

/// Keeps the send queue full until a health check fails, then takes back what is out.
fn write_until_removed(end: &mut End, remote: RemoteSlice, progress: &AtomicU64) -> Outcome {
    let (start, mut posted, mut receives) = (Instant::now(), 0, 0);
    // The card may finish every write before it goes, but never this receive.
    end.post_receive(u64::MAX);
    let verdict = loop {
        while end.qp.sender().room() != 0 {
            let buffer = end.buffer();
            match end.qp.sender().write(posted, buffer, remote) {
                Ok(()) => posted += 1,
                // A waiter on another thread may learn of the removal first.
                Err(refused) if refused.reason == Refusal::Stopped => break,
                Err(refused) => return Err(refused.into()),
            }
        }
        let health = end.cq.check_health();
        while let Some(done) = end.cq.poll() {
            if done.op() == Op::Receive {
                // On RoCE the address goes first, which may fail the QP while the card still works.
                let cause = done.status().err().map(|it| it.cause);
                ensure!(
                    matches!(cause, Some(Cause::Stopped | Cause::Flushed)),
                    "{done:?}"
                );
                receives += 1;
            } else {
                ensure!(done.id() == progress.fetch_add(1, Ordering::Relaxed));
            }
            ensure!(done.into_buffer().is_some());
        }
        if let Err(error) = health {
            break error;
        }
        ensure!(start.elapsed() < 3 * PATIENCE, "no health check failed");
        thread::sleep(Duration::from_millis(5));
    };
    ensure!(matches!(verdict, Error::DeviceRemoved { .. }), "{verdict}");
    ensure!(progress.load(Ordering::Relaxed) == posted);
    ensure!(receives == 1);
    Ok(())
}

/// Sleeps on a CQ whose `count` receives get no message.
fn wait_until_removed(end: &mut End, count: usize) -> Outcome {
    for _ in 0..count {
        let done = end.cq.wait_timeout(3 * PATIENCE)?;
        ensure!(!done.is_ok() && done.into_buffer().is_some());
    }
    let last = end.cq.wait_timeout(PATIENCE);
    ensure!(matches!(last, Err(Error::DeviceRemoved { .. })), "{last:?}");
    Ok(())
}

#[test]
fn unbinding_a_busy_card_wakes_everyone_and_returns_every_buffer() -> Outcome {
    let _turn = alone();
    let Some(name) = named_device().filter(|_| env::var_os("MLX5_TEST_UNBIND").is_some()) else {
        return skip("it takes the card from the whole machine, so it needs MLX5_TEST_UNBIND");
    };
    let function = fs::canonicalize(format!("/sys/class/infiniband/{name}/device"))?;
    let address = function.file_name().context("a PCI address")?;
    on_any_card(|rig| {
        let options = QpOptions::default().send_depth(16).access(ALL_ACCESS);
        let (mut writer, _target) = rig.pair_with(&options)?;
        let region = rig.b.pd.create_region(4096, ALL_ACCESS)?;
        let (mut waiter, _silent) = rig.pair()?;
        let mut srq = rig.a.pd.create_srq(&SrqOptions::new(8))?;
        let mut sharer = rig.a.end(&QpOptions::default().srq(&srq))?;
        let other = rig.b.end(&QpOptions::default())?;
        connect(&sharer.qp, &other.qp)?;
        for id in 0..8 {
            waiter.post_receive(id);
            srq.recv(id, sharer.buffer())?;
        }

        let progress = AtomicU64::new(0);
        thread::scope(|scope| {
            let threads = [
                scope.spawn(|| write_until_removed(&mut writer, region.remote(), &progress)),
                scope.spawn(|| wait_until_removed(&mut waiter, 8)),
                scope.spawn(|| wait_until_removed(&mut sharer, 8)),
            ];
            until(|| (progress.load(Ordering::Relaxed) >= 64).then_some(()));
            fs::write(function.join("driver/unbind"), address.as_encoded_bytes())?;
            (threads.into_iter()).try_for_each(|thread| thread.join().expect("no panic"))
        })?;

        for end in [&writer, &waiter, &sharer] {
            assert_eq!(end.pool.available(), end.pool.count());
        }
        let late = rig.a.device.create_pd();
        ensure!(matches!(late, Err(Error::DeviceRemoved { .. })), "{late:?}");
        // The registers are gone, but ringing one must not fault.
        drop(writer.qp.sender().send_inline(0, b"to nobody"));
        Ok(rig.b.device.check_health()?)
    })
}
