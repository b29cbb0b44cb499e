//! The hidden queue pair of a tag-matching SRQ.

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{GidChoice, GidIndex, Op, PortNumber, QpOptions, TagSrqOptions, UnexpectedCount};

use super::{reachable_gids, refused};
use crate::harness::{Outcome, expect, on_any_card, on_embedded_card, on_fabric};

#[test]
fn it_loops_back_through_each_of_the_ports_own_gids() -> Outcome {
    on_any_card(|rig| {
        let entries = reachable_gids(&rig.a)?;
        let choices = entries.iter().map(|entry| GidChoice::Index(entry.index));
        let mut cq = rig
            .a
            .device
            .create_cq(TagSrqOptions::new(1).cq_capacity())?;
        for gid in choices.chain([GidChoice::Auto]) {
            let mut srq = rig
                .a
                .pd
                .create_tag_srq(&TagSrqOptions::new(1).gid(gid), &cq)?;
            srq.list.sync(1, UnexpectedCount::new(0))?;
            assert_eq!(expect(&mut cq, 1).op(), Op::TagSync);
        }
        let create = |options: TagSrqOptions| rig.a.pd.create_tag_srq(&options, &cq);
        refused(
            create(TagSrqOptions::new(1).port(PortNumber::new(9))),
            "port",
        );
        refused(
            create(TagSrqOptions::new(1).gid(GidChoice::Index(GidIndex::new(200)))),
            "200 is not there",
        );
        assert_eq!(cq.unreserved(), cq.capacity());
        Ok(())
    })
}

#[test]
fn it_is_sized_from_the_operations_and_goes_with_the_srq() -> Outcome {
    on_embedded_card(|rig| {
        let (card, options) = (rig.a.card(), TagSrqOptions::new(3).operations(20));
        let cq = rig.a.device.create_cq(options.cq_capacity())?;
        card.fabric().start_command_log();
        let mut srq = rig.a.pd.create_tag_srq(&options, &cq)?;
        let log = card.fabric().take_command_log();
        let steps = log
            .iter()
            .map(|it| it.name)
            .filter(|name| name.contains("QP") || name.contains("SRQ"));
        assert_eq!(
            steps.collect::<Vec<_>>(),
            [
                "CREATE_SRQ",
                "CREATE_QP",
                "MODIFY_QP",
                "MODIFY_QP",
                "MODIFY_QP"
            ]
        );
        let [command] = card.qps()[..] else {
            panic!("one hidden QP")
        };
        assert_eq!(
            (command.ring, command.send_ring.map(|ring| ring.entries)),
            (None, Some(32))
        );
        assert_eq!(
            (0..)
                .take_while(|&id| srq.list.sync(id, UnexpectedCount::new(0)).is_ok())
                .count(),
            20
        );

        // While a user's QP is attached the list keeps working, whichever handles are gone.
        let attached =
            rig.a
                .pd
                .create_qp(&QpOptions::default().send_depth(0).srq(&srq), &cq, &cq)?;
        drop(srq);
        assert_eq!((card.live_objects().qps, card.live_objects().srqs), (2, 1));
        drop(attached);
        assert_eq!((card.live_objects().qps, card.live_objects().srqs), (0, 0));
        Ok(())
    })
}

#[test]
fn a_failure_at_any_step_undoes_the_earlier_ones() -> Outcome {
    [Profile::infiniband(), Profile::roce().tag_matching(true)]
        .into_iter()
        .try_for_each(|profile| {
            on_fabric(Fabric::new(), profile, |rig| {
                let (card, fabric, options) =
                    (rig.a.card(), rig.a.card().fabric(), TagSrqOptions::new(3));
                let mut cq = rig.a.device.create_cq(options.cq_capacity())?;
                let mut failed = Vec::new();
                let mut nth = 1;
                loop {
                    let (pinned, uars) = (card.pinned_bytes(), card.live_objects().uars);
                    fabric.start_command_log();
                    // Not ENOMEM, which only costs the QP its BlueFlame register.
                    fabric.fail_command(nth, libc::ENOSPC);
                    let created = rig.a.pd.create_tag_srq(&options, &cq);
                    let log = fabric.take_command_log();
                    if fabric.cancel_failures() > 0 {
                        created?.list.sync(1, UnexpectedCount::new(0))?;
                        break;
                    }
                    let step = log
                        .iter()
                        .find(|it| it.errno.is_some())
                        .expect("a failed command")
                        .name;
                    assert_eq!(
                        created.expect_err(step).errno(),
                        Some(libc::ENOSPC),
                        "{step}"
                    );
                    let live = card.live_objects();
                    assert_eq!(
                        (live.qps, live.srqs, card.pinned_bytes()),
                        (0, 0, pinned),
                        "{step}"
                    );
                    assert!(
                        cq.poll().is_none() && cq.unreserved() == cq.capacity(),
                        "{step}"
                    );
                    failed.push(step);
                    // The device keeps a new doorbell page, so the next attempt has fewer commands.
                    nth = if live.uars == uars { nth + 1 } else { 1 };
                }
                let times = |step| failed.iter().filter(|&&it| it == step).count();
                assert!(
                    times("CREATE_SRQ") > 0 && times("CREATE_QP") > 0 && times("MODIFY_QP") == 3,
                    "{failed:?}"
                );
                Ok(())
            })
        })
}
