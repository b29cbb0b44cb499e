//! Contexts, quiet sends, runs, polls in place, and the signalling rule.

use mlx5_direct::{
    BufferList, Cause, Completion, Inline, Op, QpOptions, QpType, Refusal, RemoteSlice, Request,
    SrqOptions,
};

use super::{all_ready, on_stepped_card, settle};
use crate::harness::{ALL_ACCESS, Outcome, connect, expect, filled, on_any_card, pattern, until};

#[test]
fn completions_give_their_qps_context() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair_with(&QpOptions::default().context(7))?;
        b.qp.set_context(9);
        b.post_receive(1);
        a.qp.sender().send_inline(2, b"hello")?;
        assert_eq!(expect(&mut a.cq, 2).context(), 7);
        assert_eq!((expect(&mut b.cq, 1).context(), b.qp.context()), (9, 9));
        assert!(size_of::<Option<Completion>>() <= 64);
        Ok(())
    })
}

#[test]
fn an_echo_in_place_with_quiet_replies_runs_for_many_laps() -> Outcome {
    on_any_card(|rig| {
        let options = QpOptions::default().send_depth(8).receive_depth(8);
        let (mut client, mut server) = rig.pair_with(&options)?;
        client.qp.receiver().fill(0, &mut client.pool)?;
        server.qp.receiver().fill(0, &mut server.pool)?;
        for round in 0..100 {
            let message = pattern(round, round as usize % 65);
            (client.qp.sender()).inject(Request::send(round, Inline(&message)))?;
            let (sender, receiver) = server.qp.halves();
            until(|| {
                let echoed = server.cq.poll_in_place(receiver, 8, |done| {
                    assert_eq!((done.status(), done.op()), (Ok(()), Op::Receive));
                    sender
                        .inject(Request::send(0, Inline(done.data())))
                        .expect("room");
                    assert!(done.into_completion().is_err(), "a lent receive stays");
                });
                (echoed == 1).then_some(())
            });
            until(|| {
                let check =
                    |done: mlx5_direct::verbs::cq::Shown<'_>| assert_eq!(done.data(), message);
                (client.cq.poll_in_place(client.qp.receiver(), 8, check) == 1).then_some(())
            });
        }
        assert_eq!(
            (
                client.qp.sender().outstanding(),
                client.qp.receiver().outstanding()
            ),
            (0, 8)
        );
        assert_eq!(server.pool.available(), server.pool.count() - 8);
        Ok(())
    })
}

#[test]
fn a_quiet_request_that_fails_is_reported_and_none_holds_up_a_reset() -> Outcome {
    on_stepped_card(|rig| {
        let (mut a, _b) = rig.pair()?;
        let region = rig.b.pd.create_region(64, ALL_ACCESS)?;
        let good = region.remote();
        a.qp.sender()
            .inject(Request::write(1, Inline(b"good"), good))?;
        settle(rig);
        let bad = RemoteSlice::new(good.address() + 4096, 64, good.key());
        a.qp.sender()
            .inject(Request::write(2, Inline(b"bad"), bad))?;
        settle(rig);
        let failures: Vec<_> = all_ready(&mut a.cq)
            .iter()
            .map(|it| (it.id(), it.status().unwrap_err().cause))
            .collect();
        assert_eq!(failures, [(2, Cause::RemoteAccess)]);

        let (mut a, _b) = rig.pair()?;
        a.qp.sender()
            .inject(Request::write(3, Inline(b"good"), good))?;
        a.qp.reset()?;
        assert!(a.cq.poll().is_none());
        assert_eq!(a.qp.sender().room(), 128);
        Ok(())
    })
}

#[test]
fn a_run_has_one_completion_and_can_be_posted_again() -> Outcome {
    on_any_card(|rig| {
        let (mut a, _b) = rig.pair_with(&QpOptions::default().access(ALL_ACCESS).send_depth(20))?;
        let region = rig.b.pd.create_region(16 * 100, ALL_ACCESS)?;
        let slice = |index: usize| region.remote().slice(index * 100..(index + 1) * 100);
        let remotes = (0..16).map(slice).collect::<Result<Vec<_>, _>>()?;
        let mut list = BufferList::with_capacity(16);
        (0..16).try_for_each(|_| list.push(filled(&mut a.pool, &[0; 100])))?;
        for round in 0..40 {
            let data = pattern(round, 1600);
            for (index, piece) in data.chunks(100).enumerate() {
                list.get_mut(index)
                    .expect("a buffer")
                    .copy_from_slice(piece);
            }
            a.qp.sender().write_run(round, list, &remotes)?;
            assert_eq!((a.qp.sender().outstanding(), a.qp.sender().room()), (16, 4));
            list = expect(&mut a.cq, round).into_list().expect("the list");
            let mut written = vec![0; 1600];
            region.read_at(0, &mut written)?;
            assert_eq!(written, data);
        }
        region.write_at(0, &pattern(99, 1600))?;
        a.qp.sender().read_run(99, list, &remotes)?;
        let mut list = expect(&mut a.cq, 99).into_list().expect("the list");
        assert_eq!(
            list.get_mut(15).expect("a buffer"),
            &pattern(99, 1600)[1500..]
        );
        let refused = a.qp.sender().write_run(0, list, &remotes[1..]).unwrap_err();
        assert_eq!(
            (refused.reason, refused.buffer.len()),
            (Refusal::UnevenRun, 16)
        );
        assert!(a.cq.poll().is_none());
        Ok(())
    })
}

#[test]
fn polls_make_room_for_a_long_run_behind_quiet_requests() -> Outcome {
    on_stepped_card(|rig| {
        let (mut a, _b) = rig.pair_with(&QpOptions::default().access(ALL_ACCESS).send_depth(16))?;
        let region = rig.b.pd.create_region(64, ALL_ACCESS)?;
        let remotes = [region.remote(); 12];
        let mut list = BufferList::with_capacity(12);
        (0..12).try_for_each(|_| list.push(filled(&mut a.pool, b"piece")))?;
        // Too few for a forced signal, and too many to leave room for the run.
        for _ in 0..6 {
            (a.qp.sender()).inject(Request::write(0, Inline(b"quiet"), remotes[0]))?;
        }
        let refused = a.qp.sender().write_run(1, list, &remotes).unwrap_err();
        assert_eq!(refused.reason, Refusal::Full);
        settle(rig);
        assert_eq!(a.cq.poll().map(|done| done.op()), Some(Op::RoomToSend));
        assert_eq!(a.qp.sender().room(), 16);
        a.qp.sender().write_run(1, refused.buffer, &remotes)?;
        settle(rig);
        assert_eq!(expect(&mut a.cq, 1).into_list().expect("a list").len(), 12);
        Ok(())
    })
}

#[test]
fn a_run_reports_its_first_failure_once_and_keeps_its_memory_until_its_last_cqe() -> Outcome {
    for failing in 0..4 {
        on_stepped_card(|rig| {
            let (mut a, _b) = rig.pair()?;
            let region = rig.b.pd.create_region(64, ALL_ACCESS)?;
            let mut remotes = [region.remote(); 4];
            remotes[failing] = RemoteSlice::new(1, 64, remotes[0].key());
            let mut list = BufferList::with_capacity(4);
            (0..4).try_for_each(|_| list.push(filled(&mut a.pool, b"piece")))?;
            a.qp.sender().write_run(1, list, &remotes)?;
            a.qp.sender().send_inline(2, b"after")?;
            settle(rig);
            let outcomes: Vec<_> = all_ready(&mut a.cq)
                .iter()
                .map(|it| (it.id(), it.status().unwrap_err().cause))
                .collect();
            assert_eq!(outcomes, [(1, Cause::RemoteAccess), (2, Cause::Flushed)]);
            assert_eq!(
                (a.qp.outstanding(), a.pool.available()),
                (0, a.pool.count())
            );
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_full_window_keeps_its_signalling_and_can_be_flushed() -> Outcome {
    for (depth, period) in [(64, 16), (100, 16), (128, 10), (8, 4)] {
        on_stepped_card(|rig| {
            let options = QpOptions::default().access(ALL_ACCESS).send_depth(depth);
            let (mut a, _b) = rig.pair_with(&options)?;
            let region = rig.b.pd.create_region(64, ALL_ACCESS)?;
            let (mut posted, mut polled, mut with_cqe) = (0, 0, 0);
            let total = 20 * period + 3;
            while polled < total {
                while posted < total && a.qp.sender().room() != 0 {
                    posted += 1;
                    let request = Request::write(posted, Inline(&[1; 64]), region.remote());
                    let request = if posted % period == 0 {
                        request
                    } else {
                        request.unsignalled()
                    };
                    a.qp.sender().post(request)?;
                    if posted == total {
                        assert_eq!(a.qp.sender().room(), 0);
                        a.qp.sender().flush();
                    }
                }
                settle(rig);
                polled += 1;
                with_cqe += u64::from(expect(&mut a.cq, polled).timestamp().is_some());
            }
            assert_eq!(with_cqe, 20, "at depth {depth}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_refusal_among_many_says_how_many_went() -> Outcome {
    on_stepped_card(|rig| {
        let (mut a, _b) = rig.pair()?;
        let messages: [&[u8]; 4] = [b"a", b"b", &[0; 500], b"c"];
        let mut requests = messages.into_iter().map(|it| Request::send(0, Inline(it)));
        let refused = a.qp.sender().post_counted(&mut requests).unwrap_err();
        assert!(matches!(
            refused.reason,
            Refusal::InlineTooLong { len: 500, .. }
        ));
        assert_eq!(
            (refused.posted, a.qp.outstanding(), requests.len()),
            (2, 2, 1)
        );
        Ok(())
    })
}

#[test]
fn two_srqs_and_a_private_queue_on_one_cq_each_stay_full() -> Outcome {
    on_stepped_card(|rig| {
        let (pd, mut cq) = (&rig.b.pd, rig.b.device.create_cq(1024)?);
        let mut pool = pd.create_pool(12, 256)?;
        let mut srqs = [(); 2].map(|()| pd.create_srq(&SrqOptions::new(4)).expect("an SRQ"));
        let own = QpOptions::default().receive_depth(4);
        let mut links = Vec::new();
        for options in [own.clone().srq(&srqs[0]), own.clone().srq(&srqs[1]), own] {
            let near = pd.create_qp(&options.context(links.len() as u64), &cq, &cq)?;
            let far = rig.a.end(&QpOptions::default())?;
            connect(&near, &far.qp)?;
            links.push((near, far));
        }
        for (id, srq) in (0..).zip(&mut srqs) {
            assert_eq!(srq.fill(id, &mut pool)?, 4);
        }
        // A part of a buffer is posted again as that part.
        while let Some(buffer) = pool.take() {
            links[2].0.receiver().recv(2, buffer.part(8..)?)?;
        }
        let mut seen = [0; 3];
        for round in 0..50 {
            let message = pattern(round, round as usize);
            for (_, far) in &mut links {
                (0..3)
                    .try_for_each(|_| far.qp.sender().inject(Request::send(0, Inline(&message))))?;
                assert!(far.cq.poll().is_none());
            }
            settle(rig);
            let mut each = |done: mlx5_direct::verbs::cq::Shown<'_>| {
                assert_eq!((done.data(), done.id()), (&message[..], done.context()));
                seen[done.id() as usize] += 1;
            };
            for srq in &mut srqs {
                cq.poll_in_place(srq, 100, &mut each);
            }
            cq.poll_in_place(links[2].0.receiver(), 100, &mut each);
        }
        assert_eq!(seen, [150; 3]);
        assert_eq!(srqs.each_ref().map(|srq| srq.outstanding()), [4, 4]);
        Ok(())
    })
}

#[test]
fn a_slice_of_receivers_stays_full_even_where_a_context_is_not_its_index() -> Outcome {
    on_stepped_card(|rig| {
        let (pd, mut cq) = (&rig.b.pd, rig.b.device.create_cq(1024)?);
        let mut pool = pd.create_pool(12, 256)?;
        let (mut senders, mut receivers, mut peers) = (Vec::new(), Vec::new(), Vec::new());
        for (id, context) in (0..).zip([0, 1, 0, 99]) {
            let options = QpOptions::default().receive_depth(4).context(context);
            let (near, far) = (
                pd.create_qp(&options, &cq, &cq)?,
                rig.a.end(&QpOptions::default())?,
            );
            connect(&near, &far.qp)?;
            let (sender, mut receiver) = near.split();
            (0..3).try_for_each(|_| receiver.recv(id, pool.take().expect("a buffer")))?;
            senders.push(sender);
            receivers.push(receiver);
            peers.push(far);
        }
        let mut seen = [0; 4];
        for round in 0..60 {
            let message = pattern(round, round as usize);
            for far in &mut peers {
                let send = || Request::send(0, Inline(&message));
                far.qp.sender().inject(send())?;
                far.qp.sender().inject(send().immediate(5))?;
                assert!(far.cq.poll().is_none());
            }
            settle(rig);
            let shown = cq.poll_in_place(&mut receivers, 100, |done| {
                assert_eq!(done.data(), message);
                let count = &mut seen[done.id() as usize];
                assert_eq!(done.immediate(), (*count % 2 == 1).then_some(5));
                *count += 1;
            });
            assert_eq!(shown, 8);
            assert_eq!([0, 1].map(|index| receivers[index].outstanding()), [3, 3]);
            // The others' receives are posted again at the next call.
            assert_eq!(cq.poll_in_place(&mut receivers, 100, |_| {}), 0);
        }
        assert_eq!(seen, [120; 4]);
        Ok(())
    })
}

#[test]
fn a_message_in_its_cqe_that_overflows_its_receive_fails_in_place_too() -> Outcome {
    on_stepped_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let short = b.buffer().part(..4)?;
        b.qp.receiver().recv(1, short)?;
        a.qp.sender().send_inline(2, b"too long")?;
        settle(rig);
        let shown = b.cq.poll_in_place(b.qp.receiver(), 8, |done| {
            assert_eq!(done.status().unwrap_err().cause, Cause::LocalLength);
            assert!(done.data().is_empty());
        });
        assert_eq!(shown, 1);
        Ok(())
    })
}

#[test]
fn a_receive_of_no_bytes_is_posted_again_in_place() -> Outcome {
    on_stepped_card(|rig| {
        let options = QpOptions::default().scatter_to_cqe(false);
        let (mut a, mut b) = rig.pair_with(&options)?;
        let empty = b.buffer().part(..0)?;
        b.qp.receiver().recv(1, empty)?;
        for _ in 0..3 {
            a.qp.sender().inject(Request::send(2, Inline(&[])))?;
            settle(rig);
            let shown = b.cq.poll_in_place(b.qp.receiver(), 8, |done| {
                assert_eq!(
                    (done.id(), done.status(), done.data()),
                    (1, Ok(()), &[][..])
                );
            });
            assert_eq!((shown, b.qp.receiver().outstanding()), (1, 1));
        }
        Ok(())
    })
}

#[test]
fn an_srq_gets_back_what_a_dropped_cq_had_kept_for_it() -> Outcome {
    on_stepped_card(|rig| {
        let (pd, mut other) = (&rig.b.pd, rig.b.end(&QpOptions::default())?);
        let (mut pool, mut srq) = (pd.create_pool(4, 64)?, pd.create_srq(&SrqOptions::new(4))?);
        srq.fill(0, &mut pool)?;
        let options = QpOptions::default().srq(&srq);
        let mut cq = rig.b.device.create_cq(512)?;
        let (near, mut far) = (
            pd.create_qp(&options, &cq, &cq)?,
            rig.a.end(&QpOptions::default())?,
        );
        connect(&near, &far.qp)?;
        far.qp.sender().send_inline(1, b"kept")?;
        settle(rig);
        assert_eq!(cq.poll_in_place(other.qp.receiver(), 8, |_| {}), 1);
        drop(near);
        settle(rig);
        cq.check_health()?;
        drop(cq);
        assert_eq!(srq.outstanding(), 3);

        let mut cq = rig.b.device.create_cq(512)?;
        let _near = pd.create_qp(&options, &cq, &cq)?;
        cq.poll_in_place(&mut srq, 8, |_| {});
        assert_eq!(srq.outstanding(), 4);
        Ok(())
    })
}

#[test]
fn an_xrc_read_of_the_most_segments_fits_512_bytes() -> Outcome {
    on_stepped_card(|rig| {
        let options = |segments| QpOptions::new(QpType::XrcInitiator).send_segments(segments);
        assert_eq!(rig.a.end(&options(29))?.qp.options().send_segments, 29);
        assert!(rig.a.end(&options(30)).is_err());
        Ok(())
    })
}
