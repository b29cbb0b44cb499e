//! Plain shared receive queues.

use mlx5_direct::{AsyncEvent, BufferList, Cause, Op, QpOptions, QpType, Refusal, SrqOptions};

use super::{await_event, datagram_end, failure, on_stepped_card, ready_ids, refused, settle};
use crate::harness::{Outcome, connect, expect, filled, next, on_any_card, pattern};

#[test]
fn many_qps_on_two_cqs_share_one_srq() -> Outcome {
    on_any_card(|rig| {
        let (mut srq, mut pool) = (
            rig.b.pd.create_srq(&SrqOptions::new(8))?,
            rig.b.pd.create_pool(8, 256)?,
        );
        let mut cqs = [rig.b.device.create_cq(8)?, rig.b.device.create_cq(8)?];
        let mut sent = rig.a.device.create_cq(8)?;
        let link = |nth: usize| -> anyhow::Result<_> {
            let options = QpOptions::default().send_depth(0).srq(&srq);
            let receiver = rig.b.pd.create_qp(&options, &cqs[nth % 2], &cqs[nth % 2])?;
            let sender = rig.a.pd.create_qp(
                &QpOptions::default()
                    .send_depth(1)
                    .receive_depth(0)
                    .max_inline(200),
                &sent,
                &sent,
            )?;
            connect(&sender, &receiver)?;
            Ok((sender, receiver))
        };
        let mut links = (0..8).map(link).collect::<Result<Vec<_>, _>>()?;
        for len in [4, 200, 32] {
            (0..8).try_for_each(|id| srq.recv(id, pool.take().expect("a free buffer")))?;
            for (sender, receiver) in &mut links {
                sender
                    .sender()
                    .send_inline(0, &pattern(receiver.number().get().into(), len))?;
            }
            let mut ids = [1, 1, 0, 1, 0, 0, 1, 0].map(|cq| {
                let done = next(&mut cqs[cq]);
                assert_eq!(done.data(), pattern(done.queue_pair().get().into(), len));
                expect(&mut sent, 0)
                    .status()
                    .map(|()| done.id())
                    .expect("a success")
            });
            ids.sort_unstable();
            assert_eq!((ids, srq.outstanding()), ([0, 1, 2, 3, 4, 5, 6, 7], 0));
        }
        let own = links[0]
            .1
            .receiver()
            .recv(0, pool.take().expect("a free buffer"));
        assert_eq!(own.unwrap_err().reason, Refusal::NoQueue);
        Ok(())
    })
}

#[test]
fn datagrams_land_in_an_srq() -> Outcome {
    on_any_card(|rig| {
        let mut srq = rig.b.pd.create_srq(&SrqOptions::new(1))?;
        let mut a = datagram_end(&rig.a, QpOptions::new(QpType::Ud))?;
        let mut b = datagram_end(&rig.b, QpOptions::new(QpType::Ud).srq(&srq))?;
        srq.recv(1, b.buffer())?;
        let to = a.qp.recipient(&b.qp.endpoint()?)?;
        a.qp.sender()
            .post(mlx5_direct::Request::send(2, mlx5_direct::Inline(b"shared")).to(&to))?;
        assert_eq!(
            expect(&mut b.cq, 1).datagram().map(|it| it.payload()),
            Some(&b"shared"[..])
        );
        refused(
            rig.b.end(&QpOptions::new(QpType::Uc).srq(&srq)).map(drop),
            "only for RC and UD",
        );
        Ok(())
    })
}

#[test]
fn an_empty_piece_gives_a_message_no_room() -> Outcome {
    on_any_card(|rig| {
        let mut srq = rig.b.pd.create_srq(&SrqOptions::new(1).segments(2))?;
        let (mut a, mut b) = (
            rig.a.end(&QpOptions::default())?,
            rig.b.end(&QpOptions::default().srq(&srq))?,
        );
        connect(&a.qp, &b.qp)?;
        let mut list = BufferList::with_capacity(2);
        list.push(filled(&mut b.pool, &[]))?;
        list.push(filled(&mut b.pool, &[0; 99]))?;
        srq.recv(1, list)?;
        a.qp.sender().send(2, filled(&mut a.pool, &[1; 100]))?;
        assert_eq!(failure(&mut b.cq), (1, Cause::LocalLength));
        Ok(())
    })
}

#[test]
fn the_limit_raises_one_event_and_disarms() -> Outcome {
    on_any_card(|rig| {
        let mut srq = rig.b.pd.create_srq(&SrqOptions::new(10).segments(2))?;
        let (mut a, mut b) = (
            rig.a.end(&QpOptions::default())?,
            rig.b.end(&QpOptions::default().srq(&srq))?,
        );
        connect(&a.qp, &b.qp)?;
        (0..10).try_for_each(|id| srq.recv(id, b.buffer()))?;
        let info = srq.query()?;
        assert_eq!((info.depth, info.segments, info.limit), (10, 3, 0));
        refused(srq.arm_limit(11), "limit is 11, over the limit of 10");
        srq.arm_limit(8)?;
        let mut consume = |id| -> Outcome {
            a.qp.sender().send_inline(id, b"one fewer")?;
            Ok(expect(&mut b.cq, id).status()?)
        };
        (0..2).try_for_each(&mut consume)?;
        assert_eq!((srq.query()?.limit, rig.b.device.next_event()?), (8, None));
        consume(2)?;
        await_event(&rig.b.device, AsyncEvent::SrqLimitReached(srq.number()));
        consume(3)?;
        assert_eq!((srq.query()?.limit, rig.b.device.next_event()?), (0, None));
        Ok(())
    })
}

#[test]
fn a_dropped_qp_frees_one_entry_for_its_receive_and_none_for_its_send() -> Outcome {
    on_stepped_card(|rig| {
        let mut srq = rig.b.pd.create_srq(&SrqOptions::new(3))?;
        let (mut a, mut b) = (
            rig.a.end(&QpOptions::default())?,
            rig.b.end(&QpOptions::default().srq(&srq))?,
        );
        connect(&a.qp, &b.qp)?;
        (0..3).try_for_each(|id| srq.recv(id, b.buffer()))?;
        a.post_receive(9);
        a.qp.sender().send_inline(9, b"there")?;
        b.qp.sender().send_inline(9, b"back")?;
        settle(rig);
        drop(b.qp);
        let done = b.cq.poll().expect("the SRQ's receive");
        assert_eq!(
            (done.id(), done.op(), done.data()),
            (0, Op::Receive, &b"there"[..])
        );
        assert_eq!((ready_ids(&mut b.cq), srq.outstanding()), (vec![], 2));
        srq.recv(3, b.pool.take().expect("a free buffer"))?;
        let fourth = srq.recv(4, b.pool.take().expect("a free buffer"));
        assert_eq!(fourth.unwrap_err().reason, Refusal::Full);
        Ok(())
    })
}

#[test]
fn receives_are_taken_in_the_order_of_their_posts_after_completing_out_of_order() -> Outcome {
    on_stepped_card(|rig| {
        let mut srq = rig.b.pd.create_srq(&SrqOptions::new(7))?;
        let link = || -> anyhow::Result<_> {
            let (a, b) = (
                rig.a.end(&QpOptions::default())?,
                rig.b.end(&QpOptions::default().srq(&srq))?,
            );
            connect(&a.qp, &b.qp)?;
            Ok((a, b))
        };
        let (mut links, mut pool) = ([link()?, link()?], rig.b.pd.create_pool(7, 64)?);
        for _ in 0..3 {
            (0..7).try_for_each(|id| srq.recv(id, pool.take().expect("a free buffer")))?;
            for id in 0..7 {
                links[id % 2].0.qp.sender().send_inline(0, b"alternating")?;
                settle(rig);
            }
            assert_eq!(
                [1, 0].map(|nth| ready_ids(&mut links[nth].1.cq)),
                [vec![1, 3, 5], vec![0, 2, 4, 6]]
            );
        }
        Ok(())
    })
}
