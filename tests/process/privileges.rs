//! Giving up root, and the locked-memory limit that then applies.

use anyhow::{bail, ensure};
use mlx5_direct::{Access, Device, DeviceOptions, Error, QpOptions, SrqOptions, Transport};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Uid, setuid};

use crate::harness::{Outcome, named_device, on_any_card, skip};
use crate::{alone, exchange, in_child};

const NOBODY: Uid = Uid::from_raw(65534);

/// Runs `test` with the device's name, in a process that may change its user for good.
fn as_root(test: impl FnOnce(&str) -> Outcome) -> Outcome {
    let _turn = alone();
    match named_device() {
        Some(name) if Uid::effective().is_root() => in_child(|| test(&name)),
        _ => skip("it needs root and a real kernel's device"),
    }
}

#[test]
fn a_device_opened_as_root_works_for_an_ordinary_user() -> Outcome {
    as_root(|_| {
        on_any_card(|rig| {
            let (mut a, mut b) = rig.pair()?;
            setuid(NOBODY)?;
            exchange(&mut a, &mut b, b"on queues made as root")?;
            let (mut c, mut d) = rig.pair()?;
            exchange(&mut c, &mut d, b"on queues made since")?;
            let region = rig.a.pd.register(vec![7u8; 4096], Access::REMOTE_WRITE)?;
            ensure!(region.into_inner::<Vec<u8>>().is_ok());
            a.post_receive(1);
            drop(a.qp);
            ensure!(a.pool.available() == a.pool.count(), "the QP has leaked");
            Ok(())
        })
    })
}

#[test]
fn write_commands_then_say_why_they_fail_and_nothing_is_stranded() -> Outcome {
    as_root(|name| {
        let options = DeviceOptions::default().transport(Transport::Write);
        let device = Device::open_with(name, &options)?;
        let region = (device.create_pd()?).register(vec![7u8; 4096], Access::empty())?;
        setuid(NOBODY)?;
        let refused = device.create_pd();
        ensure!(
            matches!(refused, Err(Error::CredentialsChanged { .. })),
            "{refused:?}"
        );
        ensure!(region.into_inner::<Vec<u8>>().is_ok());
        Ok(())
    })
}

#[test]
fn the_memlock_error_gives_the_limit_the_amount_and_the_remedy() -> Outcome {
    const LIMIT: u64 = 256 << 10;
    const MIB: u64 = 1 << 20;
    let check = |error: Option<Error>, expected_limit: u64, amount: u64| {
        let Some(error @ Error::Memlock { asked, limit, .. }) = &error else {
            bail!("asking for {amount} bytes under {expected_limit} gave {error:?}");
        };
        ensure!((*asked, *limit) == (amount, expected_limit), "{error}");
        let words = [&asked.to_string(), &limit.to_string(), "ulimit -l"];
        let text = error.to_string();
        ensure!(words.iter().all(|word| text.contains(word)), "{text}");
        Ok(())
    };
    as_root(|name| {
        let device = Device::open(name)?;
        let (pd, cq) = (device.create_pd()?, device.create_cq(1 << 15)?);
        // With their spare places, this ring and the CQ below each come to 1 MiB.
        let deep = QpOptions::default().send_depth(8191).receive_depth(0);
        setuid(NOBODY)?;
        for limit in [LIMIT, 0] {
            setrlimit(Resource::RLIMIT_MEMLOCK, limit, limit)?;
            check(pd.create_pool(256, 4096).err(), limit, MIB)?;
            check(device.create_cq(14_000).err(), limit, MIB)?;
            check(pd.create_qp(&deep, &cq, &cq).err(), limit, MIB)?;
            let srq = pd.create_srq(&SrqOptions::new(16_000));
            check(srq.err(), limit, MIB / 2)?;
            let refused = pd.register(vec![7u8; MIB as usize], Access::empty());
            let Err(refused) = refused else {
                bail!("a registration passed the limit");
            };
            ensure!(refused.memory == vec![7; MIB as usize]);
            check(Some(refused.error), limit, MIB)?;
        }
        ensure!(cq.unreserved() == cq.capacity());
        Ok(())
    })
}
