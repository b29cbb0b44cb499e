//! Many frames in one call, each way.

use std::panic::{AssertUnwindSafe, catch_unwind};

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{BufferList, Cause, Completion, Inline, Op, Refusal, Request};

use super::{Packet, Wire, active, arrives, listener, on_ethernet, raw, send};
use crate::harness::{End, Outcome, expect, filled, on_fabric, until};

/// Polls until `each` has seen `count` completions.
#[track_caller]
fn lend(end: &mut End, mut count: usize, mut each: impl FnMut(&Completion)) {
    until(|| {
        count -= (end.cq.poll_frames(end.qp.receiver(), count, &mut each)).expect("a raw QP");
        (count == 0).then_some(())
    });
}

#[test]
fn a_burst_takes_what_fits_and_leaves_the_rest() -> Outcome {
    on_ethernet(|rig| {
        let Wire {
            packet,
            mut to,
            flow: _flow,
            ..
        } = Wire::new(rig)?;
        let End {
            mut qp,
            mut cq,
            mut pool,
        } = active(&rig.b, &raw().send_depth(32))?;
        let frame = |id| packet.frame(id, 30 + id as usize);
        let mut frames = (0..80).map(|id| Request::frame(id, filled(&mut pool, &frame(id))));
        for ids in [0..32, 32..64, 64..80] {
            assert_eq!(qp.sender().post_many(&mut frames)?, ids.clone().count());
            assert_eq!(qp.sender().post_many(&mut frames)?, 0);
            for id in ids {
                assert_eq!(
                    expect(&mut cq, id).into_buffer().as_deref(),
                    Some(&frame(id)[..])
                );
                arrives(&mut to, &frame(id));
            }
        }
        Ok(())
    })
}

#[test]
fn a_refused_frame_ends_its_burst_and_those_before_it_are_sent() -> Outcome {
    on_ethernet(|rig| {
        let Wire {
            packet,
            mut from,
            mut to,
            flow: _flow,
        } = Wire::new(rig)?;
        let frame = packet.frame(1, 30);
        let frames = [&frame[..], &frame[..5], &frame].map(|it| filled(&mut from.pool, it));
        let mut frames = frames.into_iter().map(|it| Request::frame(0, it));
        let refused = from.qp.sender().post_many(&mut frames).unwrap_err();
        assert_eq!(
            (refused.reason, refused.buffer.len()),
            (Refusal::FrameTooShort { len: 5 }, 5)
        );
        assert_eq!((frames.len(), from.qp.outstanding()), (1, 1));
        drop(expect(&mut from.cq, 0));
        arrives(&mut to, &frame);
        Ok(())
    })
}

#[test]
#[allow(unsafe_code)]
fn the_card_hears_of_a_burst_only_at_its_end() -> Outcome {
    on_fabric(Fabric::null(), Profile::roce(), |rig| {
        let End {
            mut qp,
            mut pool,
            cq: _cq,
        } = active(&rig.a, &raw().receive_depth(16))?;
        let record = rig.a.card().qps()[0].record.expect("a record");
        let counts = || {
            // SAFETY: the QP is alive, and a null card touches none of its memory.
            unsafe { std::ptr::with_exposed_provenance::<[u32; 2]>(record).read() }
                .map(u32::from_be)
        };
        let mut targets = (0..20).map(|id| {
            assert_eq!(counts(), [0, 0]);
            (id, pool.take().expect("a buffer"))
        });
        assert_eq!(qp.receiver().recv_many(&mut targets)?, 16);
        assert_eq!(targets.size_hint().0, 4);
        let mut frames = (0..32).map(|id| {
            assert_eq!(counts(), [16, 0]);
            Request::frame(id, filled(&mut pool, &[0; 60]))
        });
        assert_eq!(qp.sender().post_many(&mut frames)?, 32);
        assert_eq!(counts(), [16, 32]);
        Ok(())
    })
}

#[test]
fn lent_frames_lap_a_ring_whether_or_not_it_is_full() -> Outcome {
    on_ethernet(|rig| {
        for posted in [8, 7, 3, 1] {
            let options = raw().receive_depth(8).receive_segments(2);
            let mut wire = Wire::ending_in(rig, active(&rig.a, &options)?)?;
            let to = &mut wire.to;
            for id in 0..posted {
                let buffer = to.buffer();
                to.qp.receiver().recv(id, buffer.part(id as usize..)?)?;
            }
            for lap in 0..5 {
                let frame = |id| wire.packet.frame(lap * 8 + id, 30 + id as usize);
                (0..posted).for_each(|id| send(&mut wire.from, &frame(id)));
                let (mut ids, number) = (0..posted, to.qp.number());
                lend(to, posted as usize, |done| {
                    let id = ids.next().expect("no more than were sent");
                    assert_eq!((done.id(), done.data()), (id, &frame(id)[..]));
                    assert_eq!(done.queue_pair(), number);
                    assert!(done.frame().is_some_and(|it| it.is_verified()));
                });
                assert_eq!(to.qp.outstanding(), posted as u32);
                assert_eq!(to.pool.available(), to.pool.count() - posted as usize);
            }
        }
        Ok(())
    })
}

#[test]
fn a_renewed_list_keeps_its_pieces() -> Outcome {
    on_ethernet(|rig| {
        let mut wire = Wire::ending_in(rig, active(&rig.a, &raw().receive_segments(2))?)?;
        let mut list = BufferList::with_capacity(2);
        for len in [42, 30] {
            list.push(filled(&mut wire.to.pool, &vec![0; len]))?;
        }
        wire.to.qp.receiver().recv(0, list)?;
        send(&mut wire.from, &wire.packet.frame(1, 30));
        lend(&mut wire.to, 1, |done| assert_eq!(done.byte_len(), 72));
        let frame = wire.packet.frame(2, 30);
        let Some(mlx5_direct::Held::List(mut list)) = wire.carry(&frame).into_memory() else {
            panic!("the list did not come back");
        };
        for (piece, wanted) in list.drain().zip([&frame[..42], &frame[42..]]) {
            assert!(matches!(piece, mlx5_direct::Held::Buffer(it) if *it == *wanted));
        }
        Ok(())
    })
}

#[test]
fn lending_shows_every_other_completion_in_its_place() -> Outcome {
    on_fabric(Fabric::new(), Profile::roce(), |rig| {
        let (card, pd) = (rig.a.card(), &rig.a.pd);
        let (mut cq, mut pool) = (rig.a.device.create_cq(512)?, pd.create_pool(8, 256)?);
        let (mine, theirs) = (Packet::unique(), Packet::unique());
        let mut qp = pd.create_qp(&raw().receive_depth(4), &cq, &cq)?;
        let mut other = pd.create_qp(&raw().receive_depth(4), &cq, &cq)?;
        let _flows = [
            qp.create_flow(&mine.rule())?,
            other.create_flow(&theirs.rule())?,
        ];
        qp.receiver().fill(1, &mut pool)?;
        other.receiver().fill(2, &mut pool)?;
        qp.activate()?;
        card.inject_frame(&mine.frame(0, 30));
        qp.sender().send_frame(3, Inline(&[2; 60]))?;
        card.fabric().run_until_idle();
        [mine, theirs, mine, mine]
            .iter()
            .for_each(|it| card.inject_frame(&it.frame(0, 30)));
        let mut seen = Vec::new();
        for (most, taken) in [(0, 0), (5, 5), (5, 1), (5, 0)] {
            let each = |done: &Completion| seen.push((done.id(), done.op()));
            assert_eq!(cq.poll_frames(qp.receiver(), most, each)?, taken);
        }
        let (frame, sent) = ((1, Op::Receive), (3, Op::Send));
        assert_eq!(seen, [frame, sent, frame, (2, Op::Receive), frame, frame]);
        assert_eq!(
            (qp.outstanding(), other.outstanding(), pool.available()),
            (4, 3, 0)
        );
        assert_eq!(cq.poll_frames(other.receiver(), 5, |_| {})?, 0);
        assert_eq!(
            other.outstanding(),
            4,
            "its frame is posted again at its turn"
        );

        qp.drain()?;
        card.fabric().run_until_idle();
        let flushed =
            |done: &Completion| assert_eq!(done.status().unwrap_err().cause, Cause::Flushed);
        assert_eq!(cq.poll_frames(qp.receiver(), 9, flushed)?, 4);
        assert_eq!((qp.outstanding(), pool.available()), (0, 4));
        Ok(())
    })
}

#[test]
fn lending_refuses_a_receiver_whose_frames_do_not_come_here() -> Outcome {
    on_ethernet(|rig| {
        let (mut rc, mut end, mut other) = (rig.pair()?.0, rig.a.end(&raw())?, rig.a.end(&raw())?);
        for refused in [
            rc.cq.poll_frames(rc.qp.receiver(), 1, |_| {}),
            other.cq.poll_frames(end.qp.receiver(), 1, |_| {}),
        ] {
            assert_eq!(refused, Err(Refusal::NoFramesHere));
        }
        Ok(())
    })
}

#[test]
fn a_panic_while_a_frame_is_lent_loses_no_later_frame_and_no_buffer() -> Outcome {
    on_fabric(Fabric::new(), Profile::roce(), |rig| {
        let (mut end, packet) = (listener(&rig.a, &raw().receive_depth(4))?, Packet::unique());
        let _flow = end.qp.create_flow(&packet.rule())?;
        let inject = |seed| rig.a.card().inject_frame(&packet.frame(seed, 30));
        (0..4).for_each(inject);
        let each = |done: &Completion| assert_ne!(done.data(), packet.frame(2, 30));
        assert!(catch_unwind(AssertUnwindSafe(|| lend(&mut end, 4, each))).is_err());
        (4..7).for_each(inject);
        (3..7).for_each(|seed| arrives(&mut end, &packet.frame(seed, 30)));
        assert_eq!(end.pool.available(), end.pool.count());
        Ok(())
    })
}

#[test]
fn a_removed_card_gives_back_what_was_lent_and_renewed() -> Outcome {
    on_fabric(Fabric::new(), Profile::roce(), |rig| {
        let (mut end, packet) = (listener(&rig.a, &raw().receive_depth(4))?, Packet::unique());
        let flow = end.qp.create_flow(&packet.rule())?;
        (0..2).for_each(|seed| rig.a.card().inject_frame(&packet.frame(seed, 30)));
        lend(&mut end, 1, |_| {});
        rig.a.card().remove();
        assert!(end.cq.check_health().is_err());
        let mut frames = 0;
        while end.qp.outstanding() != 0 || end.pool.available() != end.pool.count() {
            let each = |done: &Completion| frames += usize::from(done.is_ok());
            assert_ne!(end.cq.poll_frames(end.qp.receiver(), 8, each)?, 0);
        }
        assert_eq!(frames, 1);
        let counter = rig
            .a
            .device
            .port_out_of_buffer(mlx5_direct::PortNumber::FIRST);
        assert!(
            matches!(counter, Err(mlx5_direct::Error::DeviceRemoved { .. })),
            "{counter:?}"
        );
        Ok(flow.remove()?)
    })
}
