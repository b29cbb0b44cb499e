//! The cards and ports that people really have.

use std::time::Duration;

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{
    Access, ConnectOptions, Device, DeviceOptions, Error, QpOptions, QpType, Timestamp,
};

use crate::harness::{End, Outcome, PATIENCE, Rig, connect, expect, filled, next, on_fabric};

/// Sends one message, and gives the stamp of its arrival.
fn deliver(from: &mut End, to: &mut End) -> anyhow::Result<Timestamp> {
    to.post_receive(1);
    from.qp.sender().send_inline(2, b"hello")?;
    let arrival = expect(&mut to.cq, 1);
    assert_eq!(arrival.data(), b"hello");
    drop(expect(&mut from.cq, 2));
    Ok(arrival.timestamp().expect("a stamp"))
}

/// A message is stamped between two readings of the clock, which is near the system's time.
fn check_clock(rig: &Rig, ahead: Duration) -> Outcome {
    let ((mut a, mut b), clock) = (rig.pair()?, rig.b.device.clock()?);
    let before = clock.now()?;
    let stamp = deliver(&mut a, &mut b)?;
    let commands = rig.b.card().fabric().command_count();
    let (time, after) = (clock.time(stamp), clock.now()?);
    assert_eq!(clock.converter().time(stamp), Some(time));
    assert_eq!(rig.b.card().fabric().command_count(), commands);
    assert!(before <= time && time <= after, "{before} {time} {after}");
    let expected = std::time::UNIX_EPOCH.elapsed()? + ahead;
    assert!(Duration::from_nanos(time.as_nanos()).abs_diff(expected) < PATIENCE);
    Ok(())
}

#[test]
fn each_real_card_reports_its_own_figures_and_keeps_time() -> Outcome {
    for (name, part, khz, gids, tags) in [
        ("cx4lx", 4117, 156_250, 256, None),
        ("CX5", 4121, 78_125, 255, None),
        ("cx6dx", 4125, 1_000_000, 255, None),
        (" cx6_ib", 4123, 156_250, 8, Some(127)),
        ("vf", 4126, 1_000_000, 255, None),
        ("roce", 4119, 156_250, 16, None),
    ] {
        on_fabric(Fabric::new(), name.parse()?, |rig| {
            let card = rig.a.device.capabilities();
            assert_eq!((card.part_id, card.clock_khz), (part, khz));
            assert_eq!(card.tag_matching.map(|it| it.max_tags), tags);
            assert_eq!(card.guid.get() == 0, name == "vf");
            assert_eq!(rig.a.device.port(Default::default())?.gid_table_len, gids);
            check_clock(rig, Duration::ZERO)
        })?;
    }
    Ok(())
}

#[test]
fn a_real_time_card_follows_a_change_of_phase() -> Outcome {
    const HOUR: Duration = Duration::from_secs(3600);
    let profile = Profile::connectx6_dx().real_time_clock(true);
    on_fabric(Fabric::new(), profile, |rig| {
        rig.b.card().adjust_clock_phase(HOUR.as_nanos() as i64);
        check_clock(rig, HOUR)
    })
}

#[test]
fn xrc_on_a_real_time_card_names_the_option_that_it_needs() -> Outcome {
    let profile = Profile::connectx6_dx().real_time_clock(true);
    on_fabric(Fabric::new(), profile, |rig| {
        let initiator = QpOptions::new(QpType::XrcInitiator);
        let domain = rig.a.device.create_xrc_domain().unwrap_err().to_string();
        let qp = rig.a.end(&initiator).err().expect("a refusal").to_string();
        assert!(
            domain.contains("real_time_stamps(false)") && qp == domain,
            "{qp}"
        );
        let options = DeviceOptions::default().real_time_stamps(false);
        let device = Device::open_sim_with(rig.a.card(), &options)?;
        let (_domain, cq) = (device.create_xrc_domain()?, device.create_cq(256)?);
        device.create_pd()?.create_qp(&initiator, &cq, &cq)?;
        Ok(())
    })
}

#[test]
fn a_stamp_that_the_counter_has_lapped_is_refused_and_never_wraps() -> Outcome {
    const LAP: u64 = 1 << 41;
    on_fabric(Fabric::new(), Profile::connectx6_dx(), |rig| {
        let ((mut a, mut b), clock) = (rig.pair()?, rig.b.device.clock()?);
        let fresh = deliver(&mut a, &mut b)?;
        let old = Timestamp::from_ticks(fresh.ticks().wrapping_sub(LAP));
        assert_eq!(clock.converter().time(old), None);
        assert_eq!(clock.between(old, fresh), Some(Duration::from_nanos(LAP)));
        Ok(())
    })
}

#[test]
fn a_qp_that_finds_the_bar_full_rings_the_plain_doorbell() -> Outcome {
    // One page for the plain doorbell, and one with two BlueFlame registers.
    let profile = Profile::virtual_function().limits(|limits| limits.uar_pages = 2);
    on_fabric(Fabric::new(), profile, |rig| {
        let mut pairs = [rig.pair()?, rig.pair()?, rig.pair()?];
        let bursting = pairs.each_ref().map(|(a, _)| a.qp.options().blueflame);
        assert_eq!(bursting, [true, true, false]);
        pairs
            .iter_mut()
            .try_for_each(|(a, b)| deliver(a, b).map(drop))
    })
}

#[test]
fn the_default_partition_is_the_first_full_membership() -> Outcome {
    for (keys, default) in [
        (&[0xffff, 0x8001][..], 0),
        (&[0x7fff, 0, 0x8000, 0x8001, 0x8002], 3),
        (&[0, 0x7fff, 0x0001], 1),
    ] {
        on_fabric(
            Fabric::new(),
            Profile::infiniband().partition_keys(keys),
            |rig| {
                let chosen = ConnectOptions::default().partition_index(0);
                for (connection, index) in [(ConnectOptions::default(), default), (chosen, 0)] {
                    let (a, _b) = rig.pair_with(&QpOptions::default().connection(connection))?;
                    assert_eq!(a.qp.query()?.attributes.partition_index, Some(index));
                }
                Ok(())
            },
        )?;
    }
    Ok(())
}

#[test]
fn roce_refuses_a_service_level_that_it_cannot_carry() -> Outcome {
    for (profile, limit) in [(Profile::roce(), 7), (Profile::infiniband(), 15)] {
        on_fabric(Fabric::new(), profile, |rig| {
            let attempt = |qp_type, level| -> anyhow::Result<_> {
                let connection = ConnectOptions::default().service_level(level);
                let end = rig.a.end(&QpOptions::new(qp_type).connection(connection))?;
                Ok(match qp_type {
                    QpType::Ud => end.qp.recipient(&end.qp.endpoint()?).map(drop),
                    _ => end.qp.connect(&end.qp.endpoint()?),
                })
            };
            for qp_type in [QpType::Rc, QpType::Ud] {
                attempt(qp_type, limit)??;
                let refusal = attempt(qp_type, limit + 1)?;
                assert!(matches!(
                    refusal,
                    Err(Error::OverLimit {
                        field: "service_level",
                        ..
                    })
                ));
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_port_with_no_gid_table_is_not_told_to_add_an_address() -> Outcome {
    on_fabric(
        Fabric::new(),
        Profile::roce().limits(|it| it.gids = 0),
        |rig| {
            let error = rig.a.end(&QpOptions::default())?.qp.endpoint().unwrap_err();
            assert!(error.to_string().contains("switchdev"), "{error}");
            Ok(())
        },
    )
}

#[test]
fn failures_carry_the_vendor_codes_of_silicon() -> Outcome {
    on_fabric(Fabric::new(), Profile::connectx5(), |rig| {
        let (mut a, b) = (
            rig.a.end(&QpOptions::default())?,
            rig.b
                .end(&QpOptions::default().access(Access::REMOTE_WRITE))?,
        );
        connect(&a.qp, &b.qp)?;
        let read_only = rig.b.pd.create_region(64, Access::REMOTE_READ)?;
        for id in 0..2 {
            let source = filled(&mut a.pool, b"hello");
            a.qp.sender().write(id, source, read_only.remote())?;
        }
        let codes = [(); 2].map(|()| next(&mut a.cq).status().unwrap_err().vendor_syndrome);
        assert_eq!(codes, [0x88, 0xf9]);
        Ok(())
    })
}
