//! A wait for room ends, even if only quiet requests make it.

use mlx5_direct::{BufferList, Inline, Op, QpOptions, Refusal, Request, Sender};

use super::{all_ready, on_stepped_card, settle};
use crate::harness::{ALL_ACCESS, Outcome, PATIENCE, filled};

#[test]
fn however_a_queue_was_found_full_the_poll_that_makes_room_says_so_once() -> Outcome {
    on_stepped_card(|rig| {
        let region = rig.b.pd.create_region(64, ALL_ACCESS)?;
        let write = |id| Request::write(id, Inline(b"x"), region.remote()).quiet();
        for (way, depth) in (0..5).flat_map(|way| [1, 2, 8, 31].map(|depth| (way, depth))) {
            let options = QpOptions::default().access(ALL_ACCESS).context(7);
            let (mut a, _b) = rig.pair_with(&options.send_depth(depth))?;
            let (mut sender, _receiver) = a.qp.split();
            let mut ids = 100..;
            let mut next = || write(ids.next().expect("an id"));
            match way {
                0 => while sender.post(next()).is_ok() {},
                1 => while sender.post_many(&mut [next()].into_iter())? != 0 {},
                2 => {
                    while sender.room() != 0 {
                        sender.post(next())?;
                    }
                }
                // Each CQE is then a no-op's.
                3 => {
                    while sender.post(next()).is_ok() {
                        sender.flush();
                    }
                }
                _ => {
                    let shared = sender.into_shared();
                    while shared.post(next()).is_ok() {}
                    sender = shared.into_sender().expect("the only clone");
                }
            }
            settle(rig);
            let told: Vec<_> = (all_ready(&mut a.cq).iter())
                .map(|done| {
                    (
                        done.op(),
                        done.status(),
                        done.id(),
                        done.context(),
                        done.queue_pair(),
                    )
                })
                .collect();
            assert_eq!(
                told,
                [(Op::RoomToSend, Ok(()), 0, 7, sender.number())],
                "way {way}"
            );
            // Without another refusal, quiet requests are quiet.
            for _ in 0..100 {
                sender.post(next())?;
                settle(rig);
                assert!(a.cq.poll().is_none());
            }
        }
        Ok(())
    })
}

#[test]
fn a_flush_tells_of_room_only_for_the_quiet_requests_behind_it() -> Outcome {
    on_stepped_card(|rig| {
        for is_quiet in [false, true] {
            let (mut a, _b) = rig.pair_with(&QpOptions::default().send_depth(8))?;
            let sender: &mut Sender = a.qp.sender();
            sender.post(Request::nop(0).unsignalled())?;
            sender.flush();
            settle(rig);
            // This leaves the flush's no-op as the oldest request.
            assert_eq!(a.cq.poll().map(|done| done.id()), Some(0));
            let nop = || match is_quiet {
                true => Request::nop(1).quiet(),
                false => Request::nop(1),
            };
            let refused = std::iter::repeat_with(|| sender.post(nop())).find_map(Result::err);
            assert_eq!(refused.map(|it| it.reason), Some(Refusal::Full));
            settle(rig);
            let ops: Vec<_> = all_ready(&mut a.cq).iter().map(|done| done.op()).collect();
            match is_quiet {
                true => assert_eq!(ops, [Op::RoomToSend]),
                false => assert_eq!(ops, [Op::Nop; 7]),
            }
        }
        Ok(())
    })
}

#[test]
fn a_run_that_only_a_flush_is_in_the_way_of_is_told_of_room() -> Outcome {
    on_stepped_card(|rig| {
        let (mut a, _b) = rig.pair_with(&QpOptions::default().access(ALL_ACCESS).send_depth(8))?;
        let region = rig.b.pd.create_region(64, ALL_ACCESS)?;
        let (remotes, mut list) = ([region.remote(); 8], BufferList::with_capacity(8));
        (0..8).try_for_each(|_| list.push(filled(&mut a.pool, b"piece")))?;
        a.qp.sender().post(Request::nop(1).unsignalled())?;
        let mut woken_by = Vec::new();
        while let Err(refused) = a.qp.sender().write_run(2, list, &remotes) {
            list = refused.buffer;
            woken_by.push(a.cq.wait_timeout(PATIENCE)?.op());
        }
        assert_eq!(woken_by, [Op::Nop, Op::RoomToSend]);
        Ok(())
    })
}
