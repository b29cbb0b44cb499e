//! Many threads on one send queue.

use std::thread;

use mlx5_direct::{Inline, QpOptions, Refusal, Request};

use crate::harness::{ALL_ACCESS, Outcome, expect, next, on_any_card, until};

#[test]
fn each_thread_keeps_its_order() -> Outcome {
    const THREADS: u64 = 3;
    const EACH: u64 = 300;
    on_any_card(|rig| {
        let options = QpOptions::default().send_depth(7).max_inline(200);
        let (mut a, mut b) = rig.pair_with(&options.receive_depth(128))?;
        (0..128).for_each(|id| b.post_receive(id));
        let sender = a.qp.split().0.into_shared();
        thread::scope(|threads| {
            for producer in 0..THREADS {
                let sender = sender.clone();
                threads.spawn(move || {
                    for id in (0..EACH).map(|serial| producer << 32 | serial) {
                        let message = id.to_le_bytes().repeat(1 + id as usize % 25);
                        until(|| match sender.send_inline(id, &message) {
                            Err(refused) if refused.reason == Refusal::Full => None,
                            posted => Some(posted),
                        })
                        .expect("only a full queue refuses");
                    }
                });
            }
            let mut expected = [0; THREADS as usize];
            for _ in 0..THREADS * EACH {
                let (sent, received) = (next(&mut a.cq), next(&mut b.cq));
                let id = sent.id();
                assert_eq!((sent.status(), received.status()), (Ok(()), Ok(())));
                assert_eq!(
                    received.data(),
                    id.to_le_bytes().repeat(1 + id as usize % 25)
                );
                assert_eq!(id as u32, expected[(id >> 32) as usize]);
                expected[(id >> 32) as usize] += 1;
                b.post_receive(0);
            }
        });
        assert_eq!(sender.outstanding(), 0);
        Ok(())
    })
}

#[test]
fn unsignalled_requests_cannot_wedge_it() -> Outcome {
    on_any_card(|rig| {
        for depth in [1, 2, 5, 8] {
            let options = QpOptions::default().access(ALL_ACCESS).send_depth(depth);
            let (mut a, b) = rig.pair_with(&options)?;
            let depth = u64::from(a.qp.options().send_depth);
            let region = rig.b.pd.create_region(8, ALL_ACCESS)?;
            let sender = a.qp.split().0.into_shared();
            let post =
                |id| sender.post(Request::write(id, Inline(b"x"), region.remote()).unsignalled());
            for _ in 0..3 {
                (0..depth).try_for_each(post)?;
                assert_eq!(post(depth).unwrap_err().reason, Refusal::Full);
                (0..depth).for_each(|id| drop(expect(&mut a.cq, id)));
            }
            post(77)?;
            (0..2 * depth).for_each(|_| sender.flush());
            assert!(sender.outstanding() <= 2, "only the first flush posts");
            drop(expect(&mut a.cq, 77));
            until(|| {
                assert!(a.cq.poll().is_none(), "the no-op has no completion");
                (sender.outstanding() == 0).then_some(())
            });
            drop(b);
        }
        Ok(())
    })
}

#[test]
fn it_takes_over_from_one_producer_and_hands_back() -> Outcome {
    on_any_card(|rig| {
        let (mut a, _b) = rig.pair()?;
        let (mut sender, _receiver) = a.qp.split();
        for round in (0..300).step_by(3) {
            sender.stage(Request::nop(round))?;
            let shared = sender.into_shared();
            shared.post(Request::nop(round + 1))?;
            let clone = shared.clone().into_sender().expect_err("two clones");
            drop(clone);
            sender = shared.into_sender().expect("the last clone");
            sender.post(Request::nop(round + 2))?;
            (round..round + 3).for_each(|id| drop(expect(&mut a.cq, id)));
        }
        Ok(())
    })
}

#[test]
fn a_refusal_hands_the_buffer_back_and_leaves_no_gap() -> Outcome {
    on_any_card(|rig| {
        let (mut a, b) = (
            rig.a.end(&QpOptions::default())?,
            rig.b.end(&QpOptions::default())?,
        );
        let buffer = a.buffer();
        let sender = a.qp.split().0.into_shared();
        let refused = sender.send(1, buffer).unwrap_err();
        assert_eq!(
            (refused.reason, refused.buffer.len()),
            (Refusal::NotReady, 4096)
        );
        crate::harness::connect(&sender, &b.qp)?;
        let too_long = sender.send_inline(2, &[0; 2000]).unwrap_err().reason;
        assert!(matches!(too_long, Refusal::InlineTooLong { len: 2000, .. }));
        sender.post(Request::nop(3))?;
        drop(expect(&mut a.cq, 3));
        Ok(())
    })
}

#[test]
fn a_flush_sends_staged_requests_that_fill_the_queue() -> Outcome {
    on_any_card(|rig| {
        let (mut a, _b) = rig.pair_with(&QpOptions::default().send_depth(4))?;
        let (mut sender, _receiver) = a.qp.split();
        let staged = (0..)
            .take_while(|&id| sender.stage(Request::nop(id)).is_ok())
            .count();
        let sender = sender.into_shared();
        sender.flush();
        (0..staged as u64).for_each(|id| drop(expect(&mut a.cq, id)));
        sender.post(Request::nop(9))?;
        drop(expect(&mut a.cq, 9));
        Ok(())
    })
}
