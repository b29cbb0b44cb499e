//! Queues and pools that come and go while another thread polls.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use mlx5_direct::{Cause, QpOptions, Refusal, Request};

use super::{RaiseOnDrop, post_when_room};
use crate::harness::{ALL_ACCESS, Outcome, filled, on_any_card, on_embedded_card, until};

const SHORT_LIVED: u64 = u64::MAX - 1;

#[test]
fn qps_are_created_on_and_dropped_from_a_polled_cq() -> Outcome {
    on_any_card(|rig| {
        let options = QpOptions::default().send_depth(8).receive_depth(8);
        let mut cq = rig.a.device.create_cq(64)?;
        let (handle, pd) = (cq.handle(), &rig.a.pd);
        let mut steady = pd.create_qp(&options, &cq, &cq)?;
        connect_to_itself(&steady)?;
        let (room, has_ended) = (cq.unreserved(), AtomicBool::new(false));
        let mut pool = pd.create_pool(32, 64)?;

        thread::scope(|threads| {
            let churn = threads.spawn(|| -> Outcome {
                let _end = RaiseOnDrop(&has_ended);
                for round in 0..40 {
                    // A dropped QP keeps its room until the poller has passed its CQEs.
                    until(|| (handle.unreserved() >= 16).then_some(()));
                    let mut qp = pd.create_qp(&options, &handle, &handle)?;
                    connect_to_itself(&qp)?;
                    // This pool is dropped with its buffers still posted.
                    let mut own_pool = pd.create_pool(4, 64)?;
                    for _ in 0..4 {
                        qp.receiver().recv(SHORT_LIVED, until(|| pool.take()))?;
                        qp.sender()
                            .send(SHORT_LIVED, filled(&mut own_pool, b"brief"))?;
                    }
                    until(|| (qp.outstanding() <= 8 - round % 9).then_some(()));
                }
                Ok(())
            });
            let (mut posted, mut polled) = (0, 0);
            until(|| {
                let is_last = has_ended.load(Ordering::Acquire);
                posted += u64::from(!is_last && steady.sender().post(Request::nop(posted)).is_ok());
                while let Some(done) = cq.poll() {
                    assert_eq!(done.status(), Ok(()));
                    if done.id() == SHORT_LIVED {
                        assert!(matches!(done.data(), b"" | b"brief"));
                    } else {
                        assert_eq!(done.id(), polled, "the steady QP lost a completion");
                        polled += 1;
                    }
                }
                (is_last && polled == posted).then_some(())
            });
            churn.join().expect("no panic")
        })?;
        assert_eq!((cq.unreserved(), pool.available()), (room, pool.count()));
        Ok(())
    })
}

fn connect_to_itself(qp: &mlx5_direct::QpHandle) -> mlx5_direct::Result<()> {
    qp.connect(&qp.endpoint()?)
}

#[test]
fn a_card_that_is_removed_under_posting_threads_gives_every_buffer_back_once() -> Outcome {
    on_embedded_card(|rig| {
        let (mut a, _b) = rig.pair_with(&QpOptions::default().send_depth(16).access(ALL_ACCESS))?;
        let region = rig.b.pd.create_region(64, ALL_ACCESS)?;
        let (sender, remote) = (&a.qp.split().0.into_shared(), region.remote());
        let mut pools = [rig.a.pd.create_pool(32, 64)?, rig.a.pd.create_pool(32, 64)?];

        let mut polled = 0;
        let mut take_completions = |cq: &mut mlx5_direct::CompletionQueue| {
            while let Some(done) = cq.poll() {
                let cause = done.status().err().map(|failure| failure.cause);
                assert!(matches!(
                    cause,
                    None | Some(Cause::Stopped | Cause::Flushed)
                ));
                polled += 1;
            }
            polled
        };
        let posted: u64 = thread::scope(|threads| {
            let posters = pools.each_mut().map(|pool| {
                threads.spawn(move || {
                    let mut post = || {
                        post_when_room(until(|| pool.take()), |buffer| {
                            match sender.write(0, buffer, remote) {
                                Err(refused) if refused.reason == Refusal::Stopped => Ok(false),
                                posted => posted.map(|()| true),
                            }
                        })
                    };
                    (0..).take_while(|_| post()).count() as u64
                })
            });
            until(|| (take_completions(&mut a.cq) >= 200).then_some(()));
            rig.a.card().remove();
            until(|| {
                a.cq.check_health().expect_err("the card has gone");
                take_completions(&mut a.cq);
                posters.iter().all(|it| it.is_finished()).then_some(())
            });
            posters.map(|it| it.join().expect("no panic")).iter().sum()
        });
        a.cq.check_health().expect_err("the card has gone");
        assert_eq!(take_completions(&mut a.cq), posted);
        assert_eq!(pools.map(|pool| pool.available()), [32, 32]);
        Ok(())
    })
}
