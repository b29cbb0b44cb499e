//! Posting and polling many requests in one call, across the ends of the rings.

use std::panic::{AssertUnwindSafe, catch_unwind};

use mlx5_direct::{CompletionQueue, CqOptions, CqeSize, Inline, Op, QpOptions, Refusal, Request};

use super::{on_stepped_card, ready_ids, settle};
use crate::harness::{ALL_ACCESS, Outcome, expect, filled, on_any_card, pattern};

/// Empty messages take the slow path, and the longest take three blocks.
fn message(id: u64) -> Vec<u8> {
    pattern(id, [8, 0, 150, 60, 1, 45, 100][id as usize % 7])
}

#[test]
fn a_burst_of_any_length_starts_at_any_slot_and_takes_what_fits() -> Outcome {
    on_any_card(|rig| {
        for depth in [1, 5, 8] {
            let options = QpOptions::default().send_depth(depth).max_inline(150);
            let (mut a, mut b) = rig.pair_with(&options)?;
            let mut first = 0;
            for offered in (0..=depth + 1).cycle().take(3 * depth as usize + 6) {
                let ids = first..first + u64::from(offered);
                let taken = first..first + u64::from(offered.min(depth));
                let messages: Vec<_> = ids.clone().map(message).collect();
                let mut requests =
                    (ids.zip(&messages)).map(|(id, it)| Request::send(id, Inline(it)));
                taken.clone().for_each(|id| b.post_receive(id));
                let count = a.qp.sender().post_many(&mut requests)?;
                assert_eq!(count, taken.clone().count());
                assert_eq!(requests.count(), offered as usize - count);
                for id in taken.clone() {
                    assert_eq!(expect(&mut b.cq, id).data(), message(id));
                    expect(&mut a.cq, id).status()?;
                }
                first = taken.end;
            }
        }
        Ok(())
    })
}

#[test]
fn a_burst_follows_what_is_staged_or_unsignalled_and_shares_its_room() -> Outcome {
    on_any_card(|rig| {
        let (mut a, _b) = rig.pair_with(&QpOptions::default().send_depth(6).access(ALL_ACCESS))?;
        let region = rig.b.pd.create_region(8, ALL_ACCESS)?;
        for round in 0..8 {
            let (sender, pool) = (a.qp.sender(), &mut a.pool);
            let mut writes = (0..)
                .map(|id| Request::write(id, filled(pool, &[round, id as u8]), region.remote()));
            sender.post(writes.next().expect("no end").unsignalled())?;
            sender.stage(writes.next().expect("no end"))?;
            assert_eq!(sender.post_many(&mut writes)?, 4);
            assert_eq!(sender.post_many(&mut writes)?, 0);
            assert_eq!(
                sender.post(Request::nop(0)).unwrap_err().reason,
                Refusal::Full
            );
            for id in 0..6 {
                let done = expect(&mut a.cq, id);
                assert_eq!((done.op(), done.is_ok()), (Op::Write, true));
                assert_eq!(done.into_buffer().as_deref(), Some(&[round, id as u8][..]));
            }
        }
        Ok(())
    })
}

#[test]
fn what_an_iterator_gave_before_it_panicked_reaches_the_card() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let two_ids = || (0..).inspect(|&id| assert!(id < 2, "the caller's own failure"));
        let mut targets = two_ids().map(|id| (id, b.pool.take().expect("a buffer")));
        let receives = AssertUnwindSafe(|| b.qp.receiver().recv_many(&mut targets).is_ok());
        assert!(catch_unwind(receives).is_err());
        let mut requests = two_ids().map(|id| Request::send(id, Inline(b"sent")));
        let sends = AssertUnwindSafe(|| a.qp.sender().post_many(&mut requests).is_ok());
        assert!(catch_unwind(sends).is_err());
        for id in 0..2 {
            assert_eq!(expect(&mut b.cq, id).data(), b"sent");
            expect(&mut a.cq, id).status()?;
        }
        Ok(())
    })
}

#[test]
fn a_batched_poll_takes_all_that_it_may_wherever_the_lap_ends() -> Outcome {
    const DEPTH: u64 = 40;
    on_stepped_card(|rig| {
        for size in [CqeSize::Bytes64, CqeSize::Bytes128] {
            let options = CqOptions::new(DEPTH as u32 + 8).entry_size(size);
            let mut cq = rig.a.device.create_cq_with(&options)?;
            let options = QpOptions::default()
                .send_depth(DEPTH as u32)
                .receive_depth(0);
            let mut qp = rig.a.pd.create_qp(&options, &cq, &cq)?;
            qp.connect(&qp.endpoint()?)?;
            for round in 0..200 {
                let (count, most) = (round * 7 % 30 + 1, [1, 3, 16, 100, 7][round as usize % 5]);
                for id in 0..count {
                    // Requests without a CQE, and the CQEs of `flush`, which have no request.
                    if (round + id) % 6 == 0 {
                        qp.sender().post(Request::nop(id).unsignalled())?;
                        if round % 2 == 0 {
                            qp.sender().flush();
                        }
                    } else {
                        qp.sender().post(Request::nop(id))?;
                    }
                }
                qp.sender().flush();
                settle(rig);
                assert_eq!(cq.poll_each(0, |done| panic!("{done:?}")), 0);
                let mut ids = Vec::new();
                loop {
                    let due = (count as usize - ids.len())
                        .min(most)
                        .min(CompletionQueue::MAX_BATCH);
                    assert_eq!(cq.poll_each(most, |done| ids.push(done.id())), due);
                    if due == 0 {
                        break;
                    }
                }
                assert!(ids.into_iter().eq(0..count));
            }
        }
        Ok(())
    })
}

#[test]
fn a_panic_in_a_batched_poll_loses_and_repeats_nothing() -> Outcome {
    on_stepped_card(|rig| {
        let (mut a, _b) = rig.pair_with(&QpOptions::default().send_depth(8))?;
        for round in 0..300 {
            (0..7).try_for_each(|id| a.qp.sender().post(Request::nop(id)))?;
            settle(rig);
            let last = round % 7;
            let poll = AssertUnwindSafe(|| {
                a.cq.poll_each(7, |done| {
                    if done.id() == last {
                        std::panic::resume_unwind(Box::new(()));
                    }
                })
            });
            assert!(catch_unwind(poll).is_err());
            assert!(ready_ids(&mut a.cq).into_iter().eq(last + 1..7));
        }
        Ok(())
    })
}
