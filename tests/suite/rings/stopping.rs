//! Staged requests that must never leave, and the reasons that a QP gives for its failure.

use mlx5_direct::types::QpFault;
use mlx5_direct::{
    Cause, Error, Inline, QpHandle, QpOptions, QpType, RemoteSlice, Request, Sender,
};

use super::{all_ready, on_stepped_card, settle};
use crate::harness::{ALL_ACCESS, Outcome};

#[test]
fn nothing_that_stops_a_queue_or_posts_nothing_sends_what_is_staged() -> Outcome {
    let calls: [fn(Sender) -> Sender; 5] = [
        |sender| sender,
        |mut sender| {
            let mut none = (0..0).map(|id| Request::frame(id, Inline(&[0; 60])));
            assert_eq!(sender.post_many(&mut none).expect("no refusal"), 0);
            sender
        },
        |mut sender| {
            sender.batch().ring();
            drop(sender.batch());
            sender
        },
        |mut sender| {
            assert!(sender.send_frame(2, Inline(&[0; 5])).is_err());
            sender
        },
        |sender| sender.into_shared().into_sender().expect("the only clone"),
    ];
    for call in calls {
        on_stepped_card(|rig| {
            let card = rig.a.card();
            card.fabric().set_work_before_commands(true);
            card.capture_frames(true);
            let mut end = rig.a.end(&QpOptions::new(QpType::RawPacket))?;
            end.qp.activate()?;
            let (mut sender, _receiver) = end.qp.split();
            sender.stage(Request::frame(1, Inline(&[7; 60])).unsignalled())?;
            let mut sender = call(sender);
            sender.drain()?;
            settle(rig);
            assert_eq!(card.take_frames().len(), 0);
            let outcomes: Vec<_> = all_ready(&mut end.cq)
                .iter()
                .map(|it| (it.id(), it.status().unwrap_err().cause))
                .collect();
            assert_eq!(outcomes, [(1, Cause::Flushed)]);
            Ok(())
        })?;
    }
    Ok(())
}

fn fault_of(qp: &QpHandle) -> Option<QpFault> {
    match qp.check_health() {
        Ok(()) => None,
        Err(Error::QpFailed { fault, .. }) => Some(fault),
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn each_side_of_a_bad_access_has_its_own_reason() -> Outcome {
    on_stepped_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let region = rig.b.pd.create_region(64, ALL_ACCESS)?;
        let outside = RemoteSlice::new(1, 64, region.remote().key());
        assert_eq!([&a, &b].map(|end| fault_of(&end.qp)), [None; 2]);
        a.qp.sender().write_inline(1, b"stray", outside)?;
        settle(rig);
        let reasons = [
            Some(QpFault::Request(Cause::RemoteAccess)),
            Some(QpFault::PeerAccess),
        ];
        assert_eq!([&a, &b].map(|end| fault_of(&end.qp)), reasons);
        drop(all_ready(&mut a.cq));
        assert_eq!([&a, &b].map(|end| fault_of(&end.qp)), reasons);

        for end in [&mut a, &mut b] {
            end.qp.reset()?;
            end.qp.initialise()?;
            assert_eq!(fault_of(&end.qp), None);
            end.qp.drain()?;
            assert_eq!(fault_of(&end.qp), Some(QpFault::Drained));
        }
        Ok(())
    })
}

#[test]
fn a_failed_qp_advises_a_reset_only_if_it_takes_one() -> Outcome {
    on_stepped_card(|rig| {
        for loans in [0, 1] {
            let (mut a, _b) =
                rig.pair_with(&QpOptions::default().access(ALL_ACCESS).loans(loans))?;
            a.qp.drain()?;
            let advice = a.qp.check_health().unwrap_err().to_string();
            assert_eq!(
                advice.contains("reset it"),
                a.qp.reset().is_ok(),
                "{advice}"
            );
        }
        Ok(())
    })
}
