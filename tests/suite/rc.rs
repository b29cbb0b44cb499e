//! Sends, writes and reads on RC.

use mlx5_direct::{Access, Cause, Op, QpOptions, Refusal, Request};

use crate::harness::{Outcome, expect, filled, next, on_any_card, on_embedded_card, pattern};

#[test]
fn messages_of_every_size_arrive_whole() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        for len in [0, 1, 8, 31, 32, 33, 64, 65, 1023, 1024, 1025, 4096] {
            let (id, message) = (len as u64, pattern(len as u64, len));
            b.post_receive(id);
            a.qp.sender().send(id, filled(&mut a.pool, &message))?;
            assert_eq!(
                expect(&mut a.cq, id).into_buffer().as_deref(),
                Some(&*message)
            );
            let received = expect(&mut b.cq, id);
            assert_eq!(
                (received.op(), received.byte_len(), received.data()),
                (Op::Receive, len, &*message)
            );
            assert_eq!(received.into_buffer().as_deref(), Some(&*message));
        }
        assert_eq!((a.pool.available(), b.pool.available()), (256, 256));
        Ok(())
    })
}

#[test]
fn a_batch_writes_then_reads_and_returns_each_buffer_in_order() -> Outcome {
    on_any_card(|rig| {
        let (mut a, _b) = rig.pair()?;
        let region = rig
            .b
            .pd
            .create_region(16 * 100, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        let mut batch = a.qp.sender().batch();
        for id in 0..16 {
            batch.write(
                id,
                filled(&mut a.pool, &pattern(id, 100)),
                region.remote().slice(id as usize * 100..)?,
            )?;
        }
        batch.read(16, filled(&mut a.pool, &[0; 1600]), region.remote())?;
        batch.ring();
        for id in 0..16 {
            let done = expect(&mut a.cq, id);
            assert_eq!(done.op(), Op::Write);
            assert_eq!(done.into_buffer().as_deref(), Some(&*pattern(id, 100)));
        }
        let all: Vec<u8> = (0..16).flat_map(|id| pattern(id, 100)).collect();
        assert_eq!(expect(&mut a.cq, 16).into_buffer().as_deref(), Some(&*all));
        Ok(())
    })
}

#[test]
fn a_queue_full_of_unsignalled_requests_still_drains() -> Outcome {
    on_any_card(|rig| {
        for depth in [1, 2, 3, 7, 16] {
            let (mut a, _b) = rig.pair_with(&QpOptions::default().send_depth(depth))?;
            for _ in 0..3 {
                (0..depth.into())
                    .try_for_each(|id| a.qp.sender().post(Request::nop(id).unsignalled()))?;
                assert_eq!(
                    a.qp.sender().post(Request::nop(99)).unwrap_err().reason,
                    Refusal::Full
                );
                (0..depth.into()).for_each(|id| assert_eq!(expect(&mut a.cq, id).op(), Op::Nop));
            }
        }
        Ok(())
    })
}

#[test]
fn flush_completes_a_trailing_unsignalled_request_and_nothing_else() -> Outcome {
    on_any_card(|rig| {
        let (mut a, _b) = rig.pair()?;
        a.qp.sender().post(Request::nop(1).unsignalled())?;
        a.qp.sender().flush();
        a.qp.sender().post(Request::nop(2))?;
        assert_eq!([1, 2].map(|id| expect(&mut a.cq, id).op()), [Op::Nop; 2]);
        assert!(a.cq.poll().is_none());
        assert_eq!(a.qp.outstanding(), 0);
        Ok(())
    })
}

#[test]
fn a_removed_card_gives_every_buffer_back() -> Outcome {
    on_embedded_card(|rig| {
        let (mut a, _b) = rig.pair()?;
        a.post_receive(1);
        a.qp.sender()
            .send(2, filled(&mut a.pool, b"the peer has no receive for this"))?;
        rig.a.card().remove();
        let mut failed = [(); 2].map(|()| {
            next(&mut a.cq)
                .status()
                .map_err(|failure| (failure.id, failure.cause))
        });
        failed.sort_by_key(|status| status.err().map(|(id, _)| id));
        assert_eq!(failed, [Err((1, Cause::Stopped)), Err((2, Cause::Stopped))]);
        assert!(a.cq.wait().is_err());
        assert_eq!(a.pool.available(), 256);
        Ok(())
    })
}
