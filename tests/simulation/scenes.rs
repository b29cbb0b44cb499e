//! Mishaps that need more than the random workloads check, or that few seeds reach.

use std::mem;

use anyhow::Result;
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{Cause, Device, QpOptions, Refusal, Request, SrqOptions};

#[test]
fn a_stopped_srq_counts_no_receives_and_ends_a_loop_that_posts_them_again() -> Result<()> {
    let card = Fabric::stepped(0).add_card(Profile::infiniband());
    let device = Device::open_sim(&card)?;
    let (pd, mut cq) = (device.create_pd()?, device.create_cq(16)?);
    let (mut srq, mut pool) = (pd.create_srq(&SrqOptions::new(4))?, pd.create_pool(2, 64)?);
    let _qp = pd.create_qp(&QpOptions::default().send_depth(1).srq(&srq), &cq, &cq)?;
    srq.recv(0, pool.take().expect("a buffer"))?;
    card.remove();
    let refusal = (0..=srq.depth()).find_map(|_| {
        let done = cq.wait().expect("the receive");
        assert_eq!(done.status().map_err(|it| it.cause), Err(Cause::Stopped));
        assert_eq!(srq.outstanding(), 0);
        srq.recv(0, done.into_buffer().expect("its buffer")).err()
    });
    assert_eq!(refusal.map(|it| it.reason), Some(Refusal::Stopped));
    assert_eq!(pool.available(), 2);
    Ok(())
}

#[test]
fn a_cq_without_its_poller_is_never_overrun_by_queues_that_come_and_go() -> Result<()> {
    let fabric = Fabric::stepped(0);
    let device = Device::open_sim(&fabric.add_card(Profile::infiniband()))?;
    let (pd, cq) = (device.create_pd()?, device.create_cq(31)?.handle());
    let options = QpOptions::default().send_depth(1).receive_depth(16);
    let mut pool = pd.create_pool(16, 64)?;
    for _ in 0..20 {
        let mut qp = pd.create_qp(&options, &cq, &cq)?;
        assert_eq!(qp.receiver().fill(0, &mut pool)?, 16);
        qp.drain()?;
        fabric.run_until_idle();
    }
    assert_eq!(fabric.violations(), []);
    Ok(())
}

#[test]
fn a_stopped_srq_gives_no_receive_to_a_cq_that_only_takes_sends() -> Result<()> {
    let card = Fabric::stepped(0).add_card(Profile::infiniband());
    let device = Device::open_sim(&card)?;
    let (mut sends, mut receives) = (device.create_cq(1)?, device.create_cq(4)?);
    let pd = device.create_pd()?;
    let (mut srq, mut pool) = (pd.create_srq(&SrqOptions::new(4))?, pd.create_pool(1, 64)?);
    let _qp = pd.create_qp(
        &QpOptions::default().send_depth(1).srq(&srq),
        &sends,
        &receives,
    )?;
    card.remove();
    assert!(receives.check_health().is_err());
    srq.recv(7, pool.take().expect("a buffer"))?;
    assert!(sends.wait().is_err());
    assert_eq!(receives.wait()?.id(), 7);
    Ok(())
}

#[test]
fn a_forgotten_batch_leaves_a_stopped_sender_with_nothing_outstanding() -> Result<()> {
    let card = Fabric::stepped(0).add_card(Profile::infiniband());
    let device = Device::open_sim(&card)?;
    let mut cq = device.create_cq(256)?;
    let qp = device
        .create_pd()?
        .create_qp(&QpOptions::default(), &cq, &cq)?;
    qp.connect(&qp.endpoint()?)?;
    let (mut sender, _receiver) = qp.split();
    let mut batch = sender.batch();
    batch.send_inline(0, b"never rung for")?;
    mem::forget(batch);
    let shared = sender.into_shared();
    card.remove();
    assert!(cq.check_health().is_err());
    assert_eq!(shared.outstanding(), 0);
    let sender = shared.into_sender().expect("the only clone");
    assert_eq!(
        (sender.outstanding(), sender.room()),
        (0, sender.options().send_depth)
    );
    Ok(())
}

#[test]
fn a_dropped_qps_unpolled_cqes_do_not_hold_a_stopped_srqs_buffers_back() -> Result<()> {
    let card = Fabric::stepped(0).add_card(Profile::infiniband());
    let device = Device::open_sim(&card)?;
    let (mut old, mut current) = (device.create_cq(8)?, device.create_cq(8)?);
    let pd = device.create_pd()?;
    let (mut srq, mut pool) = (pd.create_srq(&SrqOptions::new(4))?, pd.create_pool(1, 64)?);
    let options = QpOptions::default().send_depth(1).srq(&srq);
    let mut dropped = pd.create_qp(&options, &old, &old)?;
    dropped.connect(&dropped.endpoint()?)?;
    dropped.sender().post(Request::nop(0))?;
    card.fabric().run_until_idle();
    drop(dropped);
    let _qp = pd.create_qp(&options, &current, &current)?;
    srq.recv(7, pool.take().expect("a buffer"))?;
    card.remove();
    assert!(old.check_health().is_err());
    assert_eq!(current.wait()?.id(), 7);
    Ok(())
}
