//! A loan that is made and announced in one call.

use mlx5_direct::{Cause, Inline, Op, QpOptions, Refusal, RemoteSlice, Request};

use super::{ANNOUNCE, lending, pair, reclaim};
use crate::harness::{
    Outcome, connect, expect, filled, next, on_any_card, on_embedded_card, pattern, until,
};

fn key_of(remote: RemoteSlice) -> impl AsRef<[u8]> {
    remote.to_bytes()
}

#[test]
fn a_client_that_polls_in_place_gets_each_buffer_back_at_once_at_any_depth() -> Outcome {
    on_any_card(|rig| {
        for depth in [2, 3, 7, 8, 128] {
            let mut a = rig.a.end(&lending(1).send_depth(depth).receive_depth(2))?;
            let mut b = rig.b.end(&QpOptions::default())?;
            connect(&a.qp, &b.qp)?;
            a.post_receive(2);
            for round in 0..150 {
                b.post_receive(ANNOUNCE);
                let mut buffer = filled(&mut a.pool, &[0; 100]);
                let loan = loop {
                    match a.qp.sender().lend_for_writing_and_send(1, buffer, key_of) {
                        Ok(loan) => break loan,
                        Err(refused) => {
                            assert_eq!(refused.reason, Refusal::Full);
                            assert_eq!(next(&mut a.cq).op(), Op::RoomToSend);
                            buffer = refused.buffer;
                        }
                    }
                };
                assert_eq!(a.qp.sender().outstanding(), 0);
                let remote = RemoteSlice::from_bytes(expect(&mut b.cq, ANNOUNCE).data())?;
                let block = pattern(round, 100);
                b.qp.sender()
                    .write(6, filled(&mut b.pool, &block), remote)?;
                // The longer answer does not fit its CQE.
                let answer = pattern(round, 4 + 60 * (round as usize % 2));
                (b.qp.sender()).post(Request::send_invalidate(3, Inline(&answer), remote.key()))?;
                expect(&mut b.cq, 6).status()?;
                expect(&mut b.cq, 3).status()?;
                until(|| {
                    let shown = a.cq.poll_in_place(a.qp.receiver(), 1, |done| {
                        assert_eq!(done.data(), answer);
                        assert_eq!(done.invalidated_key(), Some(remote.key()));
                    });
                    (shown == 1).then_some(())
                });
                let (buffer, at_once) = reclaim(&mut a, loan)?;
                assert_eq!((&buffer[..], at_once), (&*block, true));
            }
        }
        Ok(())
    })
}

#[test]
fn a_refusal_lends_and_sends_nothing() -> Outcome {
    on_embedded_card(|rig| {
        let (mut a, mut b) = pair(rig, 1)?;
        let (sender, buffer) = (a.qp.sender(), filled(&mut a.pool, b"lent"));
        let refused = (sender.lend_for_reading_and_send(1, buffer, |_| [0; 2000])).unwrap_err();
        assert!(matches!(
            refused.reason,
            Refusal::InlineTooLong { len: 2000, .. }
        ));
        assert_eq!(
            (&refused.buffer[..], sender.room()),
            (&b"lent"[..], sender.options().send_depth)
        );
        // The one window is still free, and this is the first message.
        let loan = sender.lend_for_reading_and_send(1, refused.buffer, key_of)?;
        let refused = sender.lend_for_reading_and_send(1, filled(&mut a.pool, b"more"), key_of);
        assert_eq!(refused.unwrap_err().reason, Refusal::NoWindow);
        b.post_receive(ANNOUNCE);
        let remote = RemoteSlice::from_bytes(expect(&mut b.cq, ANNOUNCE).data())?;
        assert_eq!(remote, loan.remote());
        b.qp.sender()
            .read(5, filled(&mut b.pool, &[0; 4]), remote)?;
        assert_eq!(
            expect(&mut b.cq, 5).into_buffer().as_deref(),
            Some(&b"lent"[..])
        );

        let too_shallow = rig
            .a
            .end(&lending(1).send_depth(1))
            .err()
            .expect("no room for both");
        assert!(too_shallow.to_string().contains("send depth of at least 2"));
        Ok(())
    })
}

#[test]
fn a_bind_that_fails_gives_one_completion_and_its_key_is_not_sent() -> Outcome {
    on_embedded_card(|rig| {
        let (mut a, mut b) = pair(rig, 2)?;
        b.post_receive(ANNOUNCE);
        a.qp.drain()?;
        let sender = a.qp.sender();
        let depth = sender.room();
        let loans = [1, 2]
            .map(|id| sender.lend_for_writing_and_send(id, filled(&mut a.pool, b"x"), key_of));
        for id in [1, 2] {
            let failure = next(&mut a.cq).status().unwrap_err();
            assert_eq!(
                (failure.id, failure.op, failure.cause),
                (id, Op::Send, Cause::Flushed)
            );
        }
        assert_eq!(
            (a.qp.sender().room(), a.qp.sender().outstanding()),
            (depth, 0)
        );
        for loan in loans {
            assert_eq!(&reclaim(&mut a, loan?)?.0[..], b"x");
        }
        assert!(a.cq.poll().is_none() && b.cq.poll().is_none());
        Ok(())
    })
}
