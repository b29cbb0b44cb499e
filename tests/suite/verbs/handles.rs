//! Handles may be dropped, or forgotten, in any order.

use std::any::Any;
use std::mem;

use mlx5_direct::sim::{Card, Fabric, LiveObjects, Profile};
use mlx5_direct::{Access, ConnectOptions, Device, QpOptions, QpType, SrqOptions, TagSrqOptions};

use super::{on_stepped_card, settle};
use crate::harness::{Outcome, device_options, filled, named_device, skip};

type Handles = Vec<Box<dyn Any>>;

/// Makes the handles once for each order in which they can be dropped. The kernel must see one
/// destroy for each, and refuse none.
fn in_every_order(count: usize, make: impl Fn(Device) -> anyhow::Result<Handles>) -> Outcome {
    if named_device().is_some() {
        return skip("it needs the embedded card's count of objects");
    }
    let fabric = Fabric::stepped(0);
    let card: Card = fabric.add_card(Profile::infiniband());
    for order in 0..(1..=count).product::<usize>() {
        let mut handles = make(Device::open_sim_with(&card, &device_options())?)?;
        assert_eq!(handles.len(), count);
        fabric.start_command_log();
        (1..=count).rev().fold(order, |digits, left| {
            drop(handles.remove(digits % left));
            digits / left
        });
        let log = fabric.take_command_log();
        assert!(
            log.iter().all(|it| it.errno.is_none()),
            "order {order}: {log:?}"
        );
        // Closing the file would also free what had leaked.
        assert_eq!(
            log.iter().filter(|it| it.name == "DEALLOC_PD").count(),
            1,
            "order {order}"
        );
        assert_eq!(
            (fabric.live_objects(), card.pinned_bytes()),
            (LiveObjects::default(), 0),
            "order {order}"
        );
    }
    assert_eq!(
        (fabric.unknown_destroys(), fabric.violations()),
        (0, vec![])
    );
    Ok(())
}

#[test]
fn xrc_handles_go_in_every_order() -> Outcome {
    in_every_order(6, |device| {
        let (pd, cq, domain) = (
            device.create_pd()?,
            device.create_cq(1)?,
            device.create_xrc_domain()?,
        );
        let srq = pd.create_xrc_srq(&domain, &SrqOptions::new(1), &cq)?;
        let target = domain.create_target(&ConnectOptions::default())?;
        let opened = domain.open_target(target.number(), &ConnectOptions::default())?;
        Ok(vec![
            Box::new(domain),
            Box::new(srq),
            Box::new(cq),
            Box::new(pd),
            Box::new(target),
            Box::new(opened),
        ])
    })
}

#[test]
fn a_busy_qps_handles_go_in_every_order() -> Outcome {
    in_every_order(6, |device| {
        let (pd, cq) = (device.create_pd()?, device.create_cq(2)?);
        let (mut srq, mut pool) = (pd.create_srq(&SrqOptions::new(1))?, pd.create_pool(2, 64)?);
        let qp = pd.create_qp(&QpOptions::default().send_depth(1).srq(&srq), &cq, &cq)?;
        qp.connect(&qp.endpoint()?)?;
        let (mut sender, receiver) = qp.split();
        srq.recv(0, filled(&mut pool, b""))?;
        sender.send(1, filled(&mut pool, b"in flight"))?;
        Ok(vec![
            Box::new(pd),
            Box::new(cq),
            Box::new(srq),
            Box::new(pool),
            Box::new(sender),
            Box::new(receiver),
        ])
    })
}

#[test]
fn tag_and_datagram_handles_go_in_every_order() -> Outcome {
    in_every_order(5, |device| {
        let (pd, cq) = (device.create_pd()?, device.create_cq(512)?);
        let (mut srq, region) = (
            pd.create_tag_srq(&TagSrqOptions::new(1), &cq)?,
            pd.create_region(8, Access::empty())?,
        );
        srq.list.add(0, 0, 0, region.part(..)?)?;
        let attached = pd.create_qp(&QpOptions::default().send_depth(0).srq(&srq), &cq, &cq)?;
        let ud = pd.create_qp(&QpOptions::new(QpType::Ud), &cq, &cq)?;
        ud.attach_multicast("ff12::1".parse()?, mlx5_direct::Lid::new(0xc001))?;
        let recipient = ud.recipient(&ud.endpoint()?)?;
        Ok(vec![
            Box::new(cq),
            Box::new(srq.untagged),
            Box::new(srq.list),
            Box::new((attached, ud)),
            Box::new(recipient),
        ])
    })
}

#[test]
fn memory_stays_registered_while_the_card_can_reach_it() -> Outcome {
    on_stepped_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let buffer = b.buffer();
        let bytes = buffer.as_ptr_range();
        let is_pinned = || rig.b.card().is_pinned(bytes.start.addr()..bytes.end.addr());
        b.qp.receiver().recv(1, buffer)?;
        drop(b.pool);
        a.qp.sender().send_inline(2, &[7; 50])?;
        settle(rig);
        let done = b.cq.poll().expect("a completion");
        drop((b.qp, b.cq));
        assert_eq!((done.data(), is_pinned()), (&[7; 50][..], true));
        drop(done);
        assert!(!is_pinned());
        Ok(())
    })
}

#[test]
fn a_forgotten_batch_or_a_qp_that_will_not_die_keeps_its_buffers() -> Outcome {
    if named_device().is_some() {
        return skip("it needs the embedded card's fault injection");
    }
    let fabric = Fabric::stepped(0);
    let device = Device::open_sim(&fabric.add_card(Profile::roce()))?;
    let (pd, mut cq) = (device.create_pd()?, device.create_cq(256)?);
    let (mut qp, mut pool) = (
        pd.create_qp(&QpOptions::default(), &cq, &cq)?,
        pd.create_pool(2, 64)?,
    );
    qp.connect(&qp.endpoint()?)?;
    qp.receiver().recv(0, filled(&mut pool, b""))?;
    let mut batch = qp.sender().batch();
    batch.send(1, filled(&mut pool, b"never rung"))?;
    mem::forget(batch);
    fabric.fail_next("DESTROY_QP", libc::EBUSY);
    drop(qp);
    cq.check_health()?;
    assert_eq!((pool.available(), fabric.violations()), (0, vec![]));
    Ok(())
}
