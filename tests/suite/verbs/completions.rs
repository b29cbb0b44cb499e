//! Completion queues: both entry sizes, laps, and queue pairs that come and go.

use mlx5_direct::{CqOptions, CqeSize, QpOptions, QueuePair, Request};

use super::{on_stepped_card, ready_ids, settle};
use crate::harness::{Outcome, Rig, connect, expect, filled, next, on_any_card, pattern};

const SIZES: [CqeSize; 2] = [CqeSize::Bytes64, CqeSize::Bytes128];

/// A queue pair on `cq` that is connected to itself.
fn looped(rig: &Rig, cq: &mlx5_direct::CqHandle, depth: u32) -> anyhow::Result<QueuePair> {
    let qp = rig.a.pd.create_qp(
        &QpOptions::default().send_depth(depth).receive_depth(0),
        cq,
        cq,
    )?;
    qp.connect(&qp.endpoint()?)?;
    Ok(qp)
}

#[test]
fn small_messages_arrive_whole_at_both_entry_sizes_in_or_out_of_the_entry() -> Outcome {
    on_any_card(|rig| {
        for (size, scatter) in SIZES
            .into_iter()
            .flat_map(|size| [(size, true), (size, false)])
        {
            let mut cq = rig
                .b
                .device
                .create_cq_with(&CqOptions::new(256).entry_size(size))?;
            let mut qp =
                rig.b
                    .pd
                    .create_qp(&QpOptions::default().scatter_to_cqe(scatter), &cq, &cq)?;
            let (mut a, mut pool) = (
                rig.a.end(&QpOptions::default())?,
                rig.b.pd.create_pool(1, 128)?,
            );
            connect(&a.qp, &qp)?;
            for len in [0, 8, 32, 33, 64, 65] {
                let message = pattern(len as u64, len);
                qp.receiver().recv(1, filled(&mut pool, &[0xee; 128]))?;
                a.qp.sender().send_inline(2, &message)?;
                let mut buffer = expect(&mut cq, 1).into_buffer().expect("a buffer");
                assert_eq!(*buffer, *message, "{size:?}");
                buffer.set_len(128)?;
                assert_eq!(buffer[len..], [0xee; 128][len..], "{size:?}");
            }
        }
        Ok(())
    })
}

#[test]
fn the_card_delivers_inside_the_entry_up_to_its_size() -> Outcome {
    on_stepped_card(|rig| {
        for (size, most) in SIZES.into_iter().zip([32, 64]) {
            let mut cq = rig
                .b
                .device
                .create_cq_with(&CqOptions::new(256).entry_size(size))?;
            let mut qp = rig.b.pd.create_qp(&QpOptions::default(), &cq, &cq)?;
            let mut a = rig.a.end(&QpOptions::default())?;
            connect(&a.qp, &qp)?;
            for (len, in_entry) in [(most, true), (most + 1, false)] {
                // A region can be looked at while its receive is outstanding.
                let region = rig.b.pd.create_region(128, mlx5_direct::Access::empty())?;
                let first_byte = || {
                    let mut byte = [0];
                    region.read_at(0, &mut byte).map(|()| byte[0])
                };
                qp.receiver().recv(1, region.clone().part(..)?)?;
                a.qp.sender().send_inline(2, &vec![7; len])?;
                settle(rig);
                assert_eq!(first_byte()? == 0, in_entry, "{len} bytes at {size:?}");
                assert_eq!((ready_ids(&mut cq), first_byte()?), (vec![1], 7));
            }
        }
        Ok(())
    })
}

#[test]
fn a_new_cq_is_empty_and_so_is_each_of_three_laps() -> Outcome {
    on_any_card(|rig| {
        for size in SIZES {
            let mut cq = rig
                .a
                .device
                .create_cq_with(&CqOptions::new(1).entry_size(size))?;
            assert!(cq.poll().is_none());
            let mut qp = looped(rig, &cq, cq.capacity())?;
            let depth = u64::from(cq.capacity());
            // The ring has less than three times its capacity.
            for first in (0..9).map(|round| round * depth) {
                let mut batch = qp.sender().batch();
                (first..first + depth)
                    .try_for_each(|id| batch.post(Request::nop(id).signalled()))?;
                batch.ring();
                (first..first + depth).try_for_each(|id| expect(&mut cq, id).status())?;
                assert!(cq.poll().is_none());
            }
        }
        Ok(())
    })
}

#[test]
#[allow(unsafe_code)]
fn an_empty_poll_leaves_the_consumer_index_alone() -> Outcome {
    on_stepped_card(|rig| {
        let mut cq = rig.a.device.create_cq(4)?;
        let mut qp = looped(rig, &cq, 4)?;
        let record = rig.a.card().cqs()[0].record.expect("a record");
        // SAFETY: the CQ is alive, and only this thread uses it.
        let index =
            || u32::from_be(unsafe { std::ptr::with_exposed_provenance::<u32>(record).read() });
        assert_eq!((ready_ids(&mut cq), index()), (vec![], 0));
        qp.sender().post(Request::nop(1))?;
        settle(rig);
        assert_eq!(ready_ids(&mut cq), [1]);
        assert_eq!(
            (cq.poll().is_none(), cq.poll_each(8, drop), index()),
            (true, 0, 1)
        );
        Ok(())
    })
}

#[test]
fn many_qps_share_a_cq_and_each_completes_in_order() -> Outcome {
    on_any_card(|rig| {
        let mut cq = rig.a.device.create_cq(24 * 8)?;
        let mut qps = (0..24)
            .map(|_| looped(rig, &cq, 8))
            .collect::<Result<Vec<_>, _>>()?;
        for id in 0..8 {
            qps.iter_mut()
                .try_for_each(|qp| qp.sender().post(Request::nop(id)))?;
        }
        let mut done: Vec<_> = (0..24 * 8).map(|_| next(&mut cq)).collect();
        for qp in &qps {
            let own = done.extract_if(.., |it| it.is_ok() && it.queue_pair() == qp.number());
            assert!(own.map(|it| it.id()).eq(0..8));
        }
        Ok(())
    })
}

#[test]
fn dropping_a_qp_keeps_its_neighbours_completions_across_the_wrap() -> Outcome {
    on_stepped_card(|rig| {
        let mut cq = rig.a.device.create_cq(16)?;
        let mut kept = looped(rig, &cq, 8)?;
        // Each round moves the ring on by a number that shares no factor with its size.
        for round in 0..40 {
            let mut dropped = looped(rig, &cq, 8)?;
            for id in 0..7 {
                dropped.sender().post(Request::nop(100 + id))?;
                kept.sender().post(Request::nop(id))?;
                settle(rig);
            }
            kept.sender().post(Request::nop(7))?;
            settle(rig);
            drop(dropped);
            assert_eq!(
                ready_ids(&mut cq),
                [0, 1, 2, 3, 4, 5, 6, 7],
                "round {round}"
            );
        }
        Ok(())
    })
}

#[test]
fn a_qp_that_reuses_a_number_sees_nothing_of_the_last_one() -> Outcome {
    on_stepped_card(|rig| {
        let fabric = rig.a.card().fabric();
        let (mut cq, mut pool) = (rig.a.device.create_cq(64)?, rig.a.pd.create_pool(8, 64)?);
        let options = QpOptions::default().send_depth(4).receive_depth(4);
        let mut create = |first: u64| -> anyhow::Result<_> {
            fabric.set_next_qp_number(0x500)?;
            let mut qp = rig.a.pd.create_qp(&options, &cq, &cq)?;
            qp.connect(&qp.endpoint()?)?;
            for id in [first, first + 2] {
                qp.receiver()
                    .recv(id, pool.take().expect("a free buffer"))?;
                qp.sender().send(id + 1, filled(&mut pool, b"to itself"))?;
            }
            Ok(qp)
        };
        // The card finishes part of the work before the destroy, and has the rest in hand.
        let old = create(100)?;
        fabric.step();
        drop(old);
        let new = create(0)?;
        settle(rig);
        let mut ids = ready_ids(&mut cq);
        ids.sort_unstable();
        assert_eq!((new.number().get(), ids), (0x500, vec![0, 1, 2, 3]));
        cq.check_health()?;
        assert_eq!(pool.available(), 8);
        Ok(())
    })
}
