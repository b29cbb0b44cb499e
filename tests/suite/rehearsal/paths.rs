//! Faults of the network and of whole hosts, as the driver's users meet them.

use std::collections::BTreeSet;
use std::time::Duration;

use mlx5_direct::cm::{self, Options};
use mlx5_direct::sim::{Fault, Impairment};
use mlx5_direct::{
    Access, Cause, Error, Inline, PortNumber, PortState, QpOptions, QpType, Request,
};

use super::{cause, connection, listen, stepped};
use crate::harness::{Outcome, filled, named_device, pattern, skip};

const MINUTE: Duration = Duration::from_secs(60);

#[test]
fn a_failed_write_may_have_landed_whole_or_in_part() -> Outcome {
    for (fault, whole) in [
        (Fault::UnacknowledgedWrite, true),
        (Fault::TornWrite, false),
    ] {
        stepped(1, |rig, _| {
            let (mut a, _b) = rig.pair()?;
            let region = rig.b.pd.create_region(4096, Access::REMOTE_WRITE)?;
            let (data, mut found) = (pattern(1, 4096), [0; 4096]);
            rig.b.card().inject(fault)?;
            (a.qp.sender()).write(1, filled(&mut a.pool, &data), region.remote())?;
            assert_eq!(cause(&a.cq.wait()?), Some(Cause::RetriesExhausted));
            region.read_at(0, &mut found)?;
            assert_eq!(found[..64], data[..64]);
            assert_eq!(found[..] == data, whole);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn packets_past_the_receivers_mtu_are_lost() -> Outcome {
    stepped(1, |rig, _| {
        let (mut a, mut b) = rig.pair()?;
        rig.b.card().limit_mtu(512);
        for (len, outcome) in [(512, None), (513, Some(Cause::RetriesExhausted))] {
            b.post_receive(1);
            (a.qp.sender()).send(2, filled(&mut a.pool, &pattern(1, len)))?;
            assert_eq!(cause(&a.cq.wait()?), outcome);
        }
        Ok(())
    })
}

/// The numbers that arrive, of 50 datagrams.
fn datagrams(seed: u64, impairment: Impairment) -> anyhow::Result<Vec<u8>> {
    let mut arrived = Vec::new();
    stepped(seed, |rig, fabric| {
        let options = QpOptions::new(QpType::Ud);
        let (mut a, mut b) = (rig.a.end(&options)?, rig.b.end(&options)?);
        a.qp.activate()?;
        b.qp.activate()?;
        b.qp.receiver().fill(1, &mut b.pool)?;
        let to = a.qp.recipient(&b.qp.endpoint()?)?;
        rig.a.card().impair_path_to(rig.b.card(), impairment);
        for number in 0..50 {
            (a.qp.sender()).post(Request::send(2, Inline(&[number])).to(&to))?;
        }
        fabric.run_until_idle();
        while let Some(done) = b.cq.poll() {
            arrived.extend(done.datagram().expect("a datagram").payload());
        }
        Ok(())
    })?;
    Ok(arrived)
}

#[test]
fn datagrams_are_lost_doubled_and_reordered_as_the_seed_says() -> Outcome {
    if named_device().is_some() {
        return skip("it needs a stepped fabric");
    }
    let (sound, all) = (Impairment::none(), Vec::from_iter(0..50));
    assert_eq!(datagrams(1, sound.delay(MINUTE))?, all);

    let thinned = datagrams(1, sound.loss(0.3))?;
    assert!(thinned.is_sorted() && (20..45).contains(&thinned.len()));
    assert_eq!(datagrams(1, sound.loss(0.3))?, thinned);
    assert_ne!(datagrams(2, sound.loss(0.3))?, thinned);

    let mut doubled = datagrams(1, sound.duplication(0.3))?;
    assert!(doubled.len() > 55);
    doubled.dedup();
    assert_eq!(doubled, all);

    let shuffled = datagrams(1, sound.reordering(0.3, MINUTE))?;
    assert!(!shuffled.is_sorted() && shuffled.len() == 50);
    assert_eq!(Vec::from_iter(BTreeSet::from_iter(shuffled)), all);
    Ok(())
}

#[test]
fn rdma_cm_does_not_cross_a_partition_or_reach_a_silent_card() -> Outcome {
    for fault in [None, Some(Fault::Silence), Some(Fault::PowerLoss)] {
        stepped(1, |rig, _| {
            let mut listener = listen(rig)?;
            let (mut server, client) = connection(rig, &mut listener)?;
            let (near, far) = (rig.b.card(), rig.a.card());
            match fault {
                Some(fault) => near.inject(fault)?,
                None => near.impair_path_to(far, Impairment::partition()),
            }
            drop(client);
            let refused = cm::connect_with(listener.local_addr(), &Options::on(&rig.b.pd));
            assert!(
                matches!(refused, Err(Error::Unreachable { .. })),
                "{refused:?}"
            );
            assert!(listener.try_request()?.is_none());
            assert!(server.next_event()?.is_none());

            drop(server);
            near.inject(Fault::LinkUp)?;
            near.impair_path_to(far, Impairment::none());
            connection(rig, &mut listener).map(drop)
        })?;
    }
    Ok(())
}

#[test]
fn a_host_that_comes_back_from_a_power_loss_has_forgotten_its_connections() -> Outcome {
    stepped(1, |rig, _| {
        let (mut server, client) = connection(rig, &mut listen(rig)?)?;
        rig.b.card().inject(Fault::PowerLoss)?;
        rig.b.card().inject(Fault::LinkUp)?;
        drop(client);
        assert!(server.next_event()?.is_none());
        server.sender().send_inline(1, b"anyone?")?;
        assert_eq!(cause(&server.wait()?), Some(Cause::RetriesExhausted));
        Ok(())
    })
}

#[test]
fn a_link_takes_its_peers_down_only_over_a_cable() -> Outcome {
    stepped(1, |rig, _| {
        let is_up = || anyhow::Ok(rig.b.device.port(PortNumber::FIRST)?.state == PortState::Active);
        rig.a.card().inject(Fault::LinkDown)?;
        assert!(is_up()?);
        rig.a.card().cable_to(rig.b.card());
        assert!(!is_up()?);
        rig.a.card().inject(Fault::LinkUp)?;
        assert!(is_up()?);
        rig.a.card().inject(Fault::LinkDown)?;
        rig.b.card().inject(Fault::LinkUp)?;
        assert!(!is_up()?);
        Ok(())
    })
}
