//! Each kind of request, and each kind of memory that one can carry.

use mlx5_direct::{
    Access, BufferList, Cause, ConnectOptions, Held, Inline, InlineParts, Op, QpOptions, QpType,
    Request, RnrRetry,
};

use super::{failure, on_stepped_card, ready_ids, settle};
use crate::harness::{ALL_ACCESS, Outcome, expect, filled, on_any_card, on_embedded_card, pattern};

#[test]
fn sends_and_writes_carry_immediate_data_on_rc_and_uc() -> Outcome {
    on_any_card(|rig| {
        for qp_type in [QpType::Rc, QpType::Uc] {
            let (mut a, mut b) =
                rig.pair_with(&QpOptions::new(qp_type).access(Access::REMOTE_WRITE))?;
            let region = rig.b.pd.create_region(3000, Access::REMOTE_WRITE)?;
            let message = pattern(1, 3000);
            (0..3).for_each(|id| b.post_receive(id));
            let mut batch = a.qp.sender().batch();
            batch.send(0, filled(&mut a.pool, &message))?;
            batch.post(
                Request::send(1, InlineParts(&[b"in", b"", b"line"])).immediate(0x0102_0304),
            )?;
            batch.post(
                Request::write(2, filled(&mut a.pool, &message), region.remote()).immediate(7),
            )?;
            batch.ring();
            let sent = [0, 1, 2].map(|id| expect(&mut a.cq, id).op());
            assert_eq!(sent, [Op::Send, Op::Send, Op::Write]);
            let [plain, marked, written] = [0, 1, 2].map(|id| expect(&mut b.cq, id));
            assert_eq!((plain.data(), plain.immediate()), (&*message, None));
            assert_eq!(
                (marked.data(), marked.immediate()),
                (&b"inline"[..], Some(0x0102_0304))
            );
            assert_eq!(
                (written.op(), written.immediate()),
                (Op::WriteReceived, Some(7))
            );
            assert_eq!((written.byte_len(), written.data()), (3000, &[][..]));
            let mut landed = vec![0; 3000];
            region.read_at(0, &mut landed)?;
            assert_eq!(landed, message);
        }
        Ok(())
    })
}

#[test]
fn uc_drops_a_message_that_finds_no_receive_and_carries_on() -> Outcome {
    on_stepped_card(|rig| {
        let (mut a, mut b) = rig.pair_with(&QpOptions::new(QpType::Uc))?;
        a.qp.sender().send_inline(1, b"lost")?;
        settle(rig);
        b.post_receive(0);
        a.qp.sender().send_inline(2, b"kept")?;
        settle(rig);
        assert_eq!(ready_ids(&mut a.cq), [1, 2]);
        assert_eq!(expect(&mut b.cq, 0).data(), b"kept");
        Ok(())
    })
}

#[test]
fn a_fenced_send_carries_what_the_read_before_it_fetched() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let theirs = rig.b.pd.create_region(4096, Access::REMOTE_READ)?;
        theirs.write_at(0, &pattern(2, 4096))?;
        let ours = rig.a.pd.create_region(4096, Access::empty())?;
        b.post_receive(0);
        let mut batch = a.qp.sender().batch();
        batch.read(1, ours.clone().part(..)?, theirs.remote())?;
        batch.post(Request::send(2, ours.part(..)?).fence())?;
        batch.ring();
        assert_eq!(expect(&mut b.cq, 0).data(), pattern(2, 4096));
        assert!(matches!(
            expect(&mut a.cq, 1).into_memory(),
            Some(Held::Region(_))
        ));
        Ok(())
    })
}

#[test]
fn atomics_return_the_old_value_in_the_hosts_byte_order() -> Outcome {
    use std::sync::atomic::Ordering::SeqCst;
    on_any_card(|rig| {
        let (mut a, _b) = rig.pair()?;
        let region = rig.b.pd.create_region(24, Access::REMOTE_ATOMIC)?;
        let (word, remote) = (region.atomic_u64(8)?, region.remote().slice(8..)?);
        word.store(0x1ff, SeqCst);
        let mut result = || filled(&mut a.pool, &[0; 8]);
        let mut batch = a.qp.sender().batch();
        batch.post(Request::fetch_add(0, result(), remote, 0x101))?;
        batch.post(Request::compare_swap(1, result(), remote, 0x1ff, 5))?;
        batch.post(Request::compare_swap(2, result(), remote, 0x300, u64::MAX))?;
        batch.post(Request::fetch_add(3, result(), remote, 3))?;
        batch.ring();
        let steps = [
            (Op::FetchAdd, 0x1ff),
            (Op::CompareSwap, 0x300),
            (Op::CompareSwap, 0x300),
            (Op::FetchAdd, u64::MAX),
        ];
        for (id, (op, old)) in (0..).zip(steps) {
            let done = expect(&mut a.cq, id);
            assert_eq!(done.op(), op);
            assert_eq!(
                done.into_buffer().as_deref(),
                Some(&u64::to_ne_bytes(old)[..])
            );
        }
        assert_eq!(word.load(SeqCst), 2);
        assert_eq!(
            (
                region.atomic_u64(0)?.load(SeqCst),
                region.atomic_u64(16)?.load(SeqCst)
            ),
            (0, 0)
        );
        Ok(())
    })
}

#[test]
fn a_send_invalidates_a_key_that_allows_it() -> Outcome {
    on_embedded_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        rig.b.card().set_invalidatable_regions(true);
        let region = rig.b.pd.create_region(8, Access::REMOTE_WRITE)?;
        let key = region.remote().key();
        b.post_receive(0);
        a.qp.sender().write_inline(1, b"before", region.remote())?;
        a.qp.sender()
            .post(Request::send_invalidate(2, Inline(b"done"), key))?;
        let done = expect(&mut b.cq, 0);
        assert_eq!(
            (done.data(), done.invalidated_key(), done.immediate()),
            (&b"done"[..], Some(key), None)
        );
        a.qp.sender().write_inline(3, b"after", region.remote())?;
        assert_eq!(
            [1, 2].map(|id| expect(&mut a.cq, id).op()),
            [Op::Write, Op::Send]
        );
        assert_eq!(failure(&mut a.cq), (3, Cause::RemoteAccess));
        Ok(())
    })
}

#[test]
fn lists_gather_and_scatter_in_order_past_empty_pieces() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) =
            rig.pair_with(&QpOptions::default().send_segments(3).receive_segments(3))?;
        // The short message arrives inside its CQE, so the driver does the scattering.
        for len in [20, 2000] {
            let message = pattern(3, len);
            let (mut source, mut target) =
                (BufferList::with_capacity(4), BufferList::with_capacity(4));
            for piece in [&message[..3], &[], &message[3..11], &message[11..]] {
                source.push(filled(&mut a.pool, piece))?;
            }
            for room in [5, 0, 10, len] {
                target.push(filled(&mut b.pool, &vec![0xee; room]))?;
            }
            b.qp.receiver().recv(0, target)?;
            a.qp.sender().send(1, source)?;
            let done = expect(&mut b.cq, 0);
            assert_eq!(done.byte_len(), len);
            let Some(Held::List(mut target)) = done.into_memory() else {
                panic!("a list")
            };
            let landed = target.drain().flat_map(|piece| match piece {
                Held::Buffer(buffer) => buffer.to_vec(),
                other => panic!("{other:?}"),
            });
            assert_eq!(
                landed.collect::<Vec<_>>(),
                [message, vec![0xee; 15]].concat()
            );
            expect(&mut a.cq, 1).status()?;
        }
        assert_eq!((a.pool.available(), b.pool.available()), (256, 256));
        Ok(())
    })
}

#[test]
fn a_part_moves_only_its_range_and_gives_the_whole_buffer_back() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        for len in [10, 100] {
            let source = pattern(4, 200);
            b.qp.receiver()
                .recv(0, filled(&mut b.pool, &[1; 4096]).part(16..)?)?;
            a.qp.sender()
                .send(1, filled(&mut a.pool, &source).part(50..50 + len)?)?;
            let done = expect(&mut b.cq, 0);
            assert_eq!(done.data(), &source[50..50 + len]);
            assert_eq!(
                done.into_buffer().as_deref(),
                Some(&*[&[1; 16], &source[50..50 + len]].concat())
            );
            assert_eq!(
                expect(&mut a.cq, 1).into_buffer().as_deref(),
                Some(&*source)
            );
        }
        assert_eq!(
            a.buffer().part(1..4097).unwrap_err().buffer.capacity(),
            4096
        );
        Ok(())
    })
}

#[test]
fn a_frozen_buffer_is_in_flight_on_several_qps_and_returns_with_the_last() -> Outcome {
    on_any_card(|rig| {
        let mut links = [rig.pair()?, rig.pair()?, rig.pair()?];
        let mut pool = rig.a.pd.create_pool(1, 1000)?;
        let frozen = filled(&mut pool, &pattern(5, 1000)).freeze();
        for (skip, (a, b)) in links.iter_mut().enumerate() {
            b.post_receive(0);
            a.qp.sender().send(1, frozen.clone().part(skip..)?)?;
        }
        drop(frozen.thaw().expect_err("three clones are in flight"));
        for (skip, (a, b)) in links.iter_mut().enumerate() {
            assert_eq!(expect(&mut b.cq, 0).data(), &pattern(5, 1000)[skip..]);
            assert_eq!(pool.available(), 0);
            let Some(Held::Frozen(clone)) = expect(&mut a.cq, 1).into_memory() else {
                panic!("a frozen buffer")
            };
            assert_eq!(clone.thaw().is_ok(), skip == 2);
        }
        assert_eq!(pool.available(), 1);
        Ok(())
    })
}

#[test]
fn a_staged_request_waits_for_its_ring_and_a_no_op_sends_nothing() -> Outcome {
    on_stepped_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        b.post_receive(0);
        a.qp.sender().post(Request::nop(1))?;
        a.qp.sender().stage(Request::send(2, Inline(b"order")))?;
        settle(rig);
        assert_eq!(
            (ready_ids(&mut a.cq), ready_ids(&mut b.cq)),
            (vec![1], vec![])
        );
        a.qp.sender().ring();
        settle(rig);
        assert_eq!(expect(&mut b.cq, 0).data(), b"order");
        a.qp.sender().ring();
        settle(rig);
        assert_eq!(ready_ids(&mut a.cq), [2]);
        Ok(())
    })
}

#[test]
fn staged_requests_go_in_order_with_the_next_ring_post_or_dropped_batch() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        for round in 0..3 {
            (0..2).for_each(|id| b.post_receive(id));
            let sender = a.qp.sender();
            sender.stage(Request::send(0, Inline(b"first")))?;
            let second = Request::send(1, Inline(b"second"));
            match round {
                0 => sender.stage(second).map(|()| sender.ring())?,
                1 => sender.post(second)?,
                _ => sender.batch().post(second)?,
            }
            for (id, text) in (0..).zip(["first", "second"]) {
                assert_eq!(expect(&mut b.cq, id).data(), text.as_bytes());
                expect(&mut a.cq, id).status()?;
            }
        }
        Ok(())
    })
}

#[test]
fn a_peer_gets_only_the_access_that_both_the_region_and_the_qp_grant() -> Outcome {
    on_any_card(|rig| {
        for (of_region, of_qp) in [
            (Access::REMOTE_READ, ALL_ACCESS),
            (ALL_ACCESS, Access::empty()),
        ] {
            let (mut a, _b) = rig.pair_with(&QpOptions::default().access(of_qp))?;
            let region = rig.b.pd.create_region(8, of_region)?;
            let mut batch = a.qp.sender().batch();
            batch.post(Request::nop(1))?;
            batch.write(2, filled(&mut a.pool, &[1; 8]), region.remote())?;
            batch.send(3, filled(&mut a.pool, b"behind it"))?;
            batch.ring();
            expect(&mut a.cq, 1).status()?;
            let (id, cause) = failure(&mut a.cq);
            assert!(
                id == 2 && matches!(cause, Cause::RemoteAccess | Cause::RemoteInvalidRequest),
                "{id}: {cause}"
            );
            assert_eq!(failure(&mut a.cq), (3, Cause::Flushed));
            assert_eq!(a.pool.available(), 256);
            let mut bytes = [9; 8];
            region.read_at(0, &mut bytes)?;
            assert_eq!(bytes, [0; 8]);
        }
        Ok(())
    })
}

#[test]
fn failures_name_their_request_and_their_cause() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let short = b.buffer().part(..99)?;
        b.qp.receiver().recv(1, short)?;
        a.qp.sender().send(2, filled(&mut a.pool, &[0; 100]))?;
        assert_eq!(failure(&mut b.cq), (1, Cause::LocalLength));
        assert_eq!(failure(&mut a.cq), (2, Cause::RemoteInvalidRequest));

        let (mut a, mut b) = rig.pair()?;
        let mut foreign = rig.a.device.create_pd()?.create_pool(1, 100)?;
        b.post_receive(0);
        a.qp.sender().send(3, filled(&mut foreign, &[0; 100]))?;
        assert_eq!(failure(&mut a.cq), (3, Cause::LocalProtection));

        let impatient = ConnectOptions {
            rnr_retry: RnrRetry::Times(1),
            ..ConnectOptions::default()
        };
        let (mut a, _b) = rig.pair_with(&QpOptions::default().connection(impatient))?;
        a.qp.sender().send_inline(4, b"no receive")?;
        assert_eq!(failure(&mut a.cq), (4, Cause::ReceiverNotReady));
        Ok(())
    })
}
