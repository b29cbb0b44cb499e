//! Memory that is lent to one peer through a window.

use std::collections::HashSet;

use anyhow::Result;
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::verbs::loan::{Loan, Reclaimed};
use mlx5_direct::{
    Access, Buffer, BufferList, Cause, Held, Inline, Op, QpAttributes, QpOptions, QpState, QpType,
    Refusal, RemoteKey, RemoteSlice, Request, SrqOptions,
};

use super::{failure, refused};
use crate::harness::{
    ALL_ACCESS, End, Outcome, PATIENCE, Rig, connect, expect, filled, next, on_any_card,
    on_embedded_card, on_fabric, pattern,
};

mod announced;

const ANNOUNCE: u64 = 100;

fn lending(loans: u32) -> QpOptions {
    QpOptions::default().access(ALL_ACCESS).loans(loans)
}

/// A lender, and its peer.
fn pair(rig: &Rig, loans: u32) -> Result<(End, End)> {
    let (a, b) = (rig.a.end(&lending(loans))?, rig.b.end(&lending(0))?);
    connect(&a.qp, &b.qp)?;
    Ok((a, b))
}

/// Sends the loan's key with the bind's doorbell, and gives what the peer got.
fn announce(a: &mut End, b: &mut End, loan: Loan) -> Result<RemoteSlice> {
    b.post_receive(ANNOUNCE);
    a.qp.sender()
        .send_inline(ANNOUNCE, &loan.remote().to_bytes())?;
    expect(&mut a.cq, ANNOUNCE).status()?;
    Ok(RemoteSlice::from_bytes(expect(&mut b.cq, ANNOUNCE).data())?)
}

/// Lends 100 zeros for writing.
fn lend(a: &mut End, b: &mut End) -> Result<(Loan, RemoteSlice)> {
    let loan =
        a.qp.sender()
            .lend_for_writing(1, filled(&mut a.pool, &[0; 100]))?;
    Ok((loan, announce(a, b, loan)?))
}

/// The peer ends a loan, and the lender polls that.
fn give_back(a: &mut End, b: &mut End, key: RemoteKey) -> Outcome {
    a.post_receive(2);
    b.qp.sender()
        .post(Request::send_invalidate(3, Inline(b"done"), key))?;
    expect(&mut b.cq, 3).status()?;
    assert_eq!(expect(&mut a.cq, 2).invalidated_key(), Some(key));
    Ok(())
}

/// The loan's buffer, and whether it came at once.
fn reclaim(a: &mut End, loan: Loan) -> Result<(Buffer, bool)> {
    let (memory, at_once) = match a.qp.sender().reclaim(4, loan)? {
        Reclaimed::Now(memory) => (memory, true),
        Reclaimed::Later => {
            let done = next(&mut a.cq);
            assert_eq!((done.id(), done.op()), (4, Op::Invalidate));
            (done.into_memory(), false)
        }
    };
    match memory {
        Some(Held::Buffer(buffer)) => Ok((buffer, at_once)),
        other => panic!("{other:?} came back"),
    }
}

fn write_fails(b: &mut End, remote: RemoteSlice) -> Outcome {
    b.qp.sender().write_inline(5, b"defaced", remote)?;
    assert_eq!(failure(&mut b.cq), (5, Cause::RemoteAccess));
    Ok(())
}

#[test]
fn what_the_peer_wrote_comes_back_as_a_buffer_and_its_key_is_dead() -> Outcome {
    on_any_card(|rig| {
        for peer_ends_it in [true, false] {
            let (mut a, mut b) = pair(rig, 2)?;
            let (loan, remote) = lend(&mut a, &mut b)?;
            b.qp.sender()
                .write(6, filled(&mut b.pool, &pattern(1, 100)), remote)?;
            expect(&mut b.cq, 6).status()?;
            if peer_ends_it {
                give_back(&mut a, &mut b, remote.key())?;
            }
            let (buffer, at_once) = reclaim(&mut a, loan)?;
            assert_eq!((&buffer[..], at_once), (&*pattern(1, 100), peer_ends_it));
            assert_eq!(
                a.qp.sender().reclaim(4, loan).unwrap_err().reason,
                Refusal::StaleLoan
            );
            write_fails(&mut b, remote)?;
            assert_eq!(buffer[..], pattern(1, 100));
        }
        Ok(())
    })
}

#[test]
fn a_loan_opens_only_its_bytes_for_its_purpose_to_its_peer() -> Outcome {
    on_any_card(|rig| {
        let shifted = |it: RemoteSlice, by| {
            RemoteSlice::new(it.address().wrapping_add_signed(by), it.len(), it.key())
        };
        for abuse in ["before", "after", "write", "another peer"] {
            let (mut a, mut b) = pair(rig, 1)?;
            let frozen = filled(&mut a.pool, b"secret message secret").freeze();
            let loan = a.qp.sender().lend_for_reading(1, frozen.slice(7..14)?)?;
            let remote = announce(&mut a, &mut b, loan)?;
            b.qp.sender()
                .read(2, filled(&mut b.pool, &[0; 7]), remote)?;
            assert_eq!(
                expect(&mut b.cq, 2).into_buffer().as_deref(),
                Some(&b"message"[..])
            );

            let (_other, stranger) = pair(rig, 0)?;
            let (mut peer, remote) = match abuse {
                "before" => (b, shifted(remote, -1)),
                "after" => (b, shifted(remote, 1)),
                "write" => (b, remote),
                _ => (stranger, remote),
            };
            if abuse == "write" {
                write_fails(&mut peer, remote)?;
            } else {
                peer.qp
                    .sender()
                    .read(3, filled(&mut peer.pool, &[0; 7]), remote)?;
                assert_eq!(failure(&mut peer.cq), (3, Cause::RemoteAccess), "{abuse}");
            }
            assert_eq!(&*frozen, b"secret message secret");
        }

        let (mut a, mut b) = pair(rig, 1)?;
        let (_, for_writing) = lend(&mut a, &mut b)?;
        b.qp.sender()
            .read(3, filled(&mut b.pool, &[0; 7]), for_writing)?;
        assert_eq!(failure(&mut b.cq), (3, Cause::RemoteAccess));
        Ok(())
    })
}

#[test]
fn a_key_comes_round_only_after_255_loans_of_every_window() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = pair(rig, 2)?;
        let mut keys = Vec::new();
        for _ in 0..=2 * 255 {
            let loan =
                a.qp.sender()
                    .lend_for_writing(1, filled(&mut a.pool, b"x"))?;
            keys.push(loan.remote().key());
            reclaim(&mut a, loan)?;
        }
        assert_eq!(keys.pop(), Some(keys[0]));
        assert_eq!(keys.iter().collect::<HashSet<_>>().len(), 2 * 255);

        // The same bytes, under a later key of the same window.
        let (_, remote) = lend(&mut a, &mut b)?;
        write_fails(
            &mut b,
            RemoteSlice::new(remote.address(), remote.len(), keys[509]),
        )
    })
}

#[test]
fn an_invalidation_that_lay_unpolled_does_not_end_a_later_loan_of_that_key() -> Outcome {
    on_any_card(|rig| {
        let mut receives = rig.a.device.create_cq(128)?;
        let (cq, pool) = (rig.a.device.create_cq(128)?, rig.a.pd.create_pool(4, 100)?);
        let qp = rig.a.pd.create_qp(&lending(1), &cq, &receives)?;
        let (mut a, mut b) = (End { qp, cq, pool }, rig.b.end(&lending(0))?);
        connect(&a.qp, &b.qp)?;

        let (mut loan, first) = lend(&mut a, &mut b)?;
        a.post_receive(2);
        b.qp.sender()
            .post(Request::send_invalidate(3, Inline(b""), first.key()))?;
        expect(&mut b.cq, 3).status()?;
        for _ in 0..255 {
            reclaim(&mut a, loan)?;
            loan =
                a.qp.sender()
                    .lend_for_writing(1, filled(&mut a.pool, &[0; 100]))?;
        }
        let remote = announce(&mut a, &mut b, loan)?;
        assert_eq!(
            expect(&mut receives, 2).invalidated_key(),
            Some(remote.key())
        );
        assert!(!reclaim(&mut a, loan)?.1, "the key was still alive");
        write_fails(&mut b, remote)
    })
}

#[test]
fn a_peer_that_always_invalidates_is_believed_for_ever_through_an_srq() -> Outcome {
    on_any_card(|rig| {
        let mut srq = rig.a.pd.create_srq(&SrqOptions::new(4))?;
        let (mut a, mut b) = (rig.a.end(&lending(1).srq(&srq))?, rig.b.end(&lending(0))?);
        connect(&a.qp, &b.qp)?;
        for _ in 0..300 {
            let (loan, remote) = lend(&mut a, &mut b)?;
            srq.recv(2, a.buffer())?;
            b.qp.sender()
                .post(Request::send_invalidate(3, Inline(&[7; 40]), remote.key()))?;
            expect(&mut b.cq, 3).status()?;
            expect(&mut a.cq, 2).status()?;
            assert!(reclaim(&mut a, loan)?.1);
        }
        Ok(())
    })
}

#[test]
fn a_failed_qp_gives_its_loans_back_and_cannot_be_revived() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = pair(rig, 1)?;
        let (loan, _) = lend(&mut a, &mut b)?;
        a.qp.drain()?;
        assert_eq!(reclaim(&mut a, loan)?.0[..], [0; 100]);
        refused(a.qp.reset(), "loans");
        refused(
            a.qp.modify(&QpAttributes::for_state(QpState::Reset)),
            "RESET",
        );
        Ok(())
    })
}

#[test]
fn a_loan_lasts_until_its_qps_last_handle_and_does_not_pass_to_its_successor() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = pair(rig, 1)?;
        let (_, remote) = lend(&mut a, &mut b)?;
        let End { qp, mut cq, pool } = a;
        let handle = qp.handle();
        drop(qp);
        assert_eq!(pool.available(), pool.count() - 1);
        drop((handle, b));
        assert!(cq.poll().is_none());
        cq.check_health()?;
        assert_eq!(pool.available(), pool.count());

        // The embedded card gives the same QP number again.
        let (_successor, mut b) = pair(rig, 0)?;
        write_fails(&mut b, remote)
    })
}

#[test]
fn a_removed_card_gives_its_loans_back() -> Outcome {
    on_embedded_card(|rig| {
        let (mut a, mut b) = pair(rig, 1)?;
        let (loan, _) = lend(&mut a, &mut b)?;
        rig.a.card().remove();
        assert!(a.cq.check_health().is_err());
        assert!(reclaim(&mut a, loan)?.1);
        Ok(())
    })
}

#[test]
fn whatever_follows_a_bind_or_an_invalidation_is_fenced() -> Outcome {
    // The card reports a missing fence, which fails the test.
    on_embedded_card(|rig| {
        let (mut a, _b) = pair(rig, 9)?;
        let remote = rig.b.pd.create_region(64, ALL_ACCESS)?;
        let write = || Request::write(7, Inline(b"x"), remote.remote());
        for way in 0..7 {
            let (mut sender, receiver) = a.qp.split();
            let _ = sender.lend_for_reading(1, filled(&mut a.pool, b"lent"))?;
            match way {
                0 => sender.post(write())?,
                1 => sender.batch().post(write())?,
                2 => {
                    sender.ring();
                    sender.post(write())?;
                }
                3 => {
                    sender.stage(write())?;
                    let _ = sender.lend_for_reading(1, filled(&mut a.pool, b"lent"))?;
                    sender.flush();
                }
                4 => {
                    let mut forgotten = sender.batch();
                    forgotten.post(write())?;
                    std::mem::forget(forgotten);
                    sender.post(write())?;
                }
                5 => {
                    let armed = sender.arm(write())?;
                    sender.ring();
                    sender.post_many(&mut std::iter::empty().map(Request::nop))?;
                    sender.fire(&armed)?;
                }
                _ => {
                    let shared = sender.into_shared();
                    shared.post(write())?;
                    sender = shared.into_sender().expect("the only clone");
                }
            }
            expect(&mut a.cq, 7).status()?;
            a.qp = mlx5_direct::QueuePair::reunite(sender, receiver).expect("its own halves");
        }
        Ok(())
    })
}

#[test]
fn what_cannot_be_lent_is_refused_and_handed_back() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = pair(rig, 1)?;
        let empty = a.qp.sender().lend_for_reading(1, filled(&mut a.pool, b""));
        assert_eq!(
            empty.unwrap_err().reason,
            Refusal::LoanSegments { count: 0 }
        );
        let mut list = BufferList::with_capacity(2);
        list.push(filled(&mut a.pool, b"x").freeze())?;
        let frozen = a.qp.sender().lend_for_writing(1, list).unwrap_err();
        assert_eq!(frozen.reason, Refusal::ReadOnly);
        let mut list = frozen.buffer;
        list.push(filled(&mut a.pool, b"y"))?;
        let two = a.qp.sender().lend_for_reading(1, list).unwrap_err();
        assert_eq!(
            (two.reason, two.buffer.len()),
            (Refusal::LoanSegments { count: 2 }, 2)
        );

        let (loan, _) = lend(&mut a, &mut b)?;
        for end in [&mut a, &mut b] {
            let extra = end
                .qp
                .sender()
                .lend_for_reading(1, filled(&mut end.pool, b"kept"));
            let extra = extra.unwrap_err();
            assert_eq!(
                (extra.reason, &extra.buffer[..]),
                (Refusal::NoWindow, &b"kept"[..])
            );
        }
        assert_eq!(
            b.qp.sender().reclaim(4, loan).unwrap_err().reason,
            Refusal::StaleLoan
        );

        let mut idle = rig.a.end(&lending(1))?;
        let early = idle
            .qp
            .sender()
            .lend_for_reading(1, filled(&mut idle.pool, b"x"));
        assert_eq!(early.unwrap_err().reason, Refusal::NotReady);
        refused(
            rig.a.end(&QpOptions::new(QpType::Uc).loans(1)).map(drop),
            "loans",
        );
        refused(rig.a.end(&lending(1).send_depth(0)).map(drop), "loans");
        refused(rig.a.end(&lending(u32::MAX)).map(drop), "loans");
        refused(
            rig.a.end(&lending(1).access(Access::empty())).map(drop),
            "access",
        );
        Ok(())
    })
}

#[test]
fn a_full_queue_refuses_to_reclaim_and_the_loan_goes_on() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair_with(&lending(1).send_depth(2))?;
        let (loan, _) = lend(&mut a, &mut b)?;
        (0..2).try_for_each(|id| a.qp.sender().post(Request::nop(id)))?;
        assert_eq!(
            a.qp.sender().reclaim(4, loan).unwrap_err().reason,
            Refusal::Full
        );
        (0..2).try_for_each(|id| expect(&mut a.cq, id).status())?;
        reclaim(&mut a, loan).map(drop)
    })
}

#[test]
fn a_wait_ends_when_binds_alone_have_filled_the_queue() -> Outcome {
    on_any_card(|rig| {
        let mut a = rig.a.end(&lending(12).send_depth(8))?;
        let b = rig.b.end(&lending(0))?;
        connect(&a.qp, &b.qp)?;
        for _ in 0..12 {
            while let Err(refused) = a.qp.sender().lend_for_reading(1, filled(&mut a.pool, b"x")) {
                assert_eq!(refused.reason, Refusal::Full);
                assert_eq!(a.cq.wait_timeout(PATIENCE)?.op(), Op::RoomToSend);
            }
        }
        Ok(())
    })
}

#[test]
fn loans_make_no_system_call_and_a_failed_window_leaves_nothing_behind() -> Outcome {
    on_fabric(Fabric::new(), Profile::roce(), |rig| {
        let fabric = rig.a.card().fabric();
        let (mut a, mut b) = pair(rig, 3)?;
        assert_eq!(rig.a.card().live_objects().windows, 3);
        let commands = fabric.command_count();
        let (loan, _) = lend(&mut a, &mut b)?;
        reclaim(&mut a, loan)?;
        assert_eq!(fabric.command_count(), commands);

        fabric.fail_next("ALLOC_MW", libc::ENOMEM);
        refused(rig.a.end(&lending(2)).map(drop), "memory window");
        Ok(())
    })
}

#[test]
fn another_cards_loan_with_the_same_key_ends_nothing_here() -> Outcome {
    on_fabric(Fabric::new(), Profile::roce(), |one| {
        on_fabric(Fabric::new(), Profile::roce(), |other| {
            let ((mut a, mut b), (mut c, mut d)) = (pair(one, 1)?, pair(other, 1)?);
            let ((ours, remote), (theirs, _)) = (lend(&mut a, &mut b)?, lend(&mut c, &mut d)?);
            assert_eq!(ours.remote().key(), theirs.remote().key());
            let refused = a.qp.sender().reclaim(4, theirs).unwrap_err();
            assert_eq!(refused.reason, Refusal::StaleLoan);
            b.qp.sender().write_inline(5, b"still lent", remote)?;
            expect(&mut b.cq, 5).status()?;
            assert_eq!(&reclaim(&mut a, ours)?.0[..10], b"still lent");
            Ok(())
        })
    })
}

#[test]
fn a_shared_queue_that_is_full_of_staged_binds_makes_room() -> Outcome {
    on_any_card(|rig| {
        let options = (QpOptions::default().access(ALL_ACCESS).loans(4)).send_depth(4);
        let (mut a, b) = (rig.a.end(&options)?, rig.b.end(&options)?);
        connect(&a.qp, &b.qp)?;
        let (mut sender, _receiver) = a.qp.split();
        for id in 0..4 {
            let _ = sender.lend_for_reading(id, filled(&mut a.pool, b"lent"))?;
        }
        let shared = sender.into_shared();
        while let Err(refused) = shared.post(Request::nop(9)) {
            assert_eq!(refused.reason, Refusal::Full);
            assert_eq!(a.cq.wait_timeout(PATIENCE)?.op(), Op::RoomToSend);
        }
        while a.cq.wait_timeout(PATIENCE)?.id() != 9 {}
        Ok(())
    })
}
