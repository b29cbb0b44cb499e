//! What is refused names its cause, and loses no buffer.

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{
    Access, Buffer, BufferList, CqOptions, Error, PoolOptions, QpOptions, QpType, Refusal, Refused,
    Request, SrqNumber, SrqOptions, TagSrqOptions,
};

use super::refused;
use crate::harness::{ALL_ACCESS, Outcome, connect, expect, filled, on_any_card, on_fabric};

/// Checks that the error blames `field`, and gives its limit.
#[track_caller]
fn limit_of<T: std::fmt::Debug>(result: Result<T, Error>, field: &str) -> u32 {
    match refused(result, field) {
        Error::OverLimit { asked, limit, .. } if asked > limit => limit as u32,
        other => panic!("{other:?} is not about a limit"),
    }
}

/// Checks why a post was refused, and that its buffer is back as it was.
#[track_caller]
fn handed_back(result: Result<(), Refused<Buffer>>, reason: Refusal, bytes: &[u8]) -> Buffer {
    let refused = result.expect_err("a refusal");
    assert_eq!((refused.reason, &*refused.buffer), (reason, bytes));
    refused.buffer
}

#[test]
fn each_size_of_a_qp_works_at_its_stated_limit_and_is_refused_past_it() -> Outcome {
    type Setter = fn(QpOptions, u32) -> QpOptions;
    on_any_card(|rig| {
        let cq = rig.a.device.create_cq(33_000)?;
        for qp_type in [QpType::Rc, QpType::Ud] {
            for (field, set) in [
                ("send_depth", QpOptions::send_depth as Setter),
                ("receive_depth", QpOptions::receive_depth),
                ("max_inline", QpOptions::max_inline),
                ("send_segments", QpOptions::send_segments),
                ("receive_segments", QpOptions::receive_segments),
            ] {
                let small = QpOptions::new(qp_type).send_depth(1).receive_depth(1);
                let create = |size| rig.a.pd.create_qp(&set(small.clone(), size), &cq, &cq);
                let limit = limit_of(create(u32::MAX), field);
                assert_eq!(limit_of(create(limit + 1), field), limit);
                create(limit)?;
            }
        }
        assert_eq!(cq.unreserved(), cq.capacity());
        Ok(())
    })
}

#[test]
fn other_sizes_past_their_limits_are_refused_by_name() -> Outcome {
    on_any_card(|rig| {
        let (device, pd) = (&rig.a.device, &rig.a.pd);
        limit_of(device.create_cq(u32::MAX), "capacity");
        let vectors = device.capabilities().completion_vectors;
        limit_of(
            device.create_cq_with(&CqOptions::new(1).vector(vectors)),
            "vector",
        );
        let depth = limit_of(pd.create_srq(&SrqOptions::new(u32::MAX)), "depth");
        pd.create_srq(&SrqOptions::new(depth))?;
        let segments = limit_of(
            pd.create_srq(&SrqOptions::new(1).segments(u32::MAX)),
            "segments",
        );
        pd.create_srq(&SrqOptions::new(1).segments(segments))?;
        refused(pd.create_srq(&SrqOptions::new(0)), "depth is zero");
        limit_of(pd.create_pool(1, usize::MAX), "buffer_size");
        limit_of(pd.create_pool(usize::MAX, 1), "count");
        limit_of(pd.create_pool(u32::MAX as usize, 1 << 30), "length");
        limit_of(pd.create_region(usize::MAX, Access::empty()), "length");
        refused(pd.create_pool(0, 1), "count is zero");
        refused(
            pd.create_pool_with(&PoolOptions::new(1, 1).alignment(96)),
            "alignment",
        );
        refused(pd.create_region(0, Access::empty()), "len is zero");

        let cq = device.create_cq(100)?;
        let too_deep = QpOptions::default().send_depth(cq.capacity());
        assert_eq!(
            limit_of(pd.create_qp(&too_deep, &cq, &cq), "CQ capacity"),
            cq.capacity()
        );
        limit_of(
            pd.create_tag_srq(&TagSrqOptions::new(u32::MAX), &cq),
            "tags",
        );
        limit_of(
            pd.create_tag_srq(&TagSrqOptions::new(1).operations(u32::MAX), &cq),
            "operations",
        );
        refused(
            pd.create_tag_srq(&TagSrqOptions::new(1).untagged_depth(32), &cq),
            "untagged_depth",
        );
        assert_eq!(cq.unreserved(), cq.capacity());
        let foreign = rig.b.device.create_cq(256)?;
        refused(
            pd.create_qp(&QpOptions::default(), &foreign, &foreign),
            "another open device",
        );
        Ok(())
    })
}

#[test]
fn access_flags_that_only_the_kernel_knows_are_refused() -> Outcome {
    const ZERO_BASED: mlx5_direct::Access = mlx5_direct::Access::from_bits_retain(1 << 5);
    on_any_card(|rig| {
        refused(rig.a.pd.create_region(64, ZERO_BASED), "unknown bits 0x20");
        Ok(())
    })
}

#[test]
fn a_card_that_runs_out_says_so_and_recovers() -> Outcome {
    let profile = Profile::roce()
        .tag_matching(false)
        .limits(|limits| limits.queue_pairs = 4);
    on_fabric(Fabric::new(), profile, |rig| {
        let cq = rig.a.device.create_cq(4096)?;
        let create = || rig.a.pd.create_qp(&QpOptions::default(), &cq, &cq);
        let mut qps: Vec<_> = (0..8).map_while(|_| create().ok()).collect();
        assert_eq!(refused(create(), "create a QP").errno(), Some(libc::ENOMEM));
        qps.pop();
        create()?;
        refused(
            rig.a.pd.create_tag_srq(&TagSrqOptions::new(1), &cq),
            "tag matching is not supported",
        );

        rig.a
            .card()
            .set_memlock_limit(Some(rig.a.card().pinned_bytes()));
        let not_registered = refused(
            rig.a.pd.register(vec![7; 8192], Access::empty()),
            "ulimit -l",
        );
        assert_eq!(not_registered.memory, [7; 8192]);
        let limit = rig.a.card().pinned_bytes();
        assert!(matches!(
            not_registered.error,
            Error::Memlock { asked: 8192, limit: told, pinned, .. } if [told, pinned] == [limit; 2]
        ));
        Ok(())
    })
}

#[test]
fn a_full_ring_hands_the_buffer_back_and_takes_it_later() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair_with(&QpOptions::default().send_depth(3).receive_depth(4))?;
        (0..4).for_each(|id| b.post_receive(id));
        let spare = filled(&mut b.pool, b"spare");
        let spare = handed_back(b.qp.receiver().recv(4, spare), Refusal::Full, b"spare");
        let mut batch = a.qp.sender().batch();
        (0..3).try_for_each(|id| batch.send_inline(id, b"early"))?;
        let late = handed_back(
            batch.send(3, filled(&mut a.pool, b"late")),
            Refusal::Full,
            b"late",
        );
        batch.ring();
        assert_eq!(a.qp.sender().room(), 0);
        let late = handed_back(a.qp.sender().send(3, late), Refusal::Full, b"late");
        (0..3).try_for_each(|id| expect(&mut a.cq, id).status())?;
        a.qp.sender().send(3, late)?;
        (0..3).for_each(|id| assert_eq!(expect(&mut b.cq, id).data(), b"early"));
        assert_eq!(expect(&mut b.cq, 3).data(), b"late");
        b.qp.receiver().recv(4, spare)?;

        let mut srq = rig.b.pd.create_srq(&SrqOptions::new(2))?;
        (0..2).try_for_each(|id| srq.recv(id, b.buffer()))?;
        handed_back(
            srq.recv(2, filled(&mut b.pool, b"third")),
            Refusal::Full,
            b"third",
        );
        Ok(())
    })
}

#[test]
fn inline_data_fits_up_to_the_granted_size_and_no_further() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair_with(&QpOptions::default().max_inline(100))?;
        let limit = a.qp.options().max_inline;
        assert!(limit >= 100);
        let bytes = vec![9; limit as usize + 1];
        let error = refused(a.qp.sender().send_inline(1, &bytes), "max_inline");
        assert_eq!(
            error.reason,
            Refusal::InlineTooLong {
                len: bytes.len(),
                limit
            }
        );
        b.post_receive(2);
        a.qp.sender().send_inline(2, &bytes[1..])?;
        assert_eq!(expect(&mut b.cq, 2).data(), &bytes[1..]);
        Ok(expect(&mut a.cq, 2).status()?)
    })
}

#[test]
fn a_qp_in_the_wrong_state_hands_the_buffer_back() -> Outcome {
    on_any_card(|rig| {
        let options = QpOptions::default();
        let (mut a, mut b) = (rig.a.end(&options)?, rig.b.end(&options)?);
        let early = filled(&mut a.pool, b"early");
        let early = handed_back(a.qp.sender().send(1, early), Refusal::NotReady, b"early");
        assert!(Refusal::NotReady.to_string().contains("QP state"));
        a.qp.reset()?;
        let early = handed_back(a.qp.receiver().recv(1, early), Refusal::NotReady, b"early");
        refused(a.qp.activate(), "needs a peer");
        connect(&a.qp, &b.qp)?;
        let error = refused(a.qp.connect(&b.qp.endpoint()?), "the QP is in RTS");
        assert!(matches!(error, Error::WrongState { .. }));
        b.post_receive(2);
        a.qp.sender().send(2, early)?;
        assert_eq!(expect(&mut b.cq, 2).data(), b"early");
        Ok(())
    })
}

#[test]
fn a_request_that_does_not_fit_its_qp_or_its_target_is_handed_back() -> Outcome {
    on_any_card(|rig| {
        let (mut a, _b) = rig.pair()?;
        let region = rig.b.pd.create_region(16, ALL_ACCESS)?;
        let (remote, sender) = (region.remote(), a.qp.sender());
        let word = filled(&mut a.pool, &[8; 8]);
        let too_short = Refusal::RemoteTooShort { len: 8, remote: 7 };
        let word = handed_back(
            sender.write(0, word, remote.slice(..7)?),
            too_short,
            &[8; 8],
        );
        let word = handed_back(sender.read(0, word, remote.slice(..7)?), too_short, &[8; 8]);
        let request = Request::fetch_add(0, word, remote.slice(4..)?, 1);
        let word = handed_back(sender.post(request), Refusal::AtomicMisaligned, &[8; 8]);
        let request = Request::send(0, word).to_srq(SrqNumber::new(1));
        let word = handed_back(sender.post(request), Refusal::WrongQpType, &[8; 8]);
        let request = Request::fetch_add(0, filled(&mut a.pool, &[4; 4]), remote, 1);
        handed_back(
            sender.post(request),
            Refusal::AtomicResultSize { len: 4 },
            &[4; 4],
        );

        let limit = sender.options().send_segments;
        let mut list = BufferList::with_capacity(limit as usize + 1);
        (0..=limit).try_for_each(|_| list.push(filled(&mut a.pool, b"piece")))?;
        let mut error = refused(sender.send(0, list), "segments");
        assert_eq!(error.buffer.drain().count(), limit as usize + 1);
        error.buffer.push(word.freeze())?;
        assert_eq!(
            sender.read(0, error.buffer, remote).unwrap_err().reason,
            Refusal::ReadOnly
        );
        assert_eq!((a.qp.outstanding(), a.pool.available()), (0, 256));

        let (mut a, _b) = rig.pair_with(&QpOptions::new(QpType::Uc).receive_depth(0))?;
        let word = filled(&mut a.pool, &[8; 8]);
        let word = handed_back(
            a.qp.sender().read(0, word, remote),
            Refusal::WrongQpType,
            &[8; 8],
        );
        handed_back(a.qp.receiver().recv(0, word), Refusal::NoQueue, &[8; 8]);
        Ok(())
    })
}
