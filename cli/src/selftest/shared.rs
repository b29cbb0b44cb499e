//! Checks of queues that several parties share.

use std::os::fd::AsFd;
use std::thread;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{AsyncEvent, CqOptions, QpType, Request, SrqOptions, XrcOpen};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::rig::{End, Rig, connect, filled, require, take};
use crate::payload::{self, verify};

pub fn srq(rig: &Rig) -> Result<String> {
    const DEPTH: u32 = 7;
    let (mut srq, mut pool) = (rig.pd.create_srq(&SrqOptions::new(DEPTH))?, rig.pool()?);
    let options = rig.options(QpType::Rc);
    let mut pairs = Vec::new();
    for _ in 0..2 {
        let (near, far) = (rig.end(&options)?, rig.end(&options.clone().srq(&srq))?);
        connect(&near.qp, &far.qp)?;
        pairs.push((near, far));
    }
    let mut ids = 0..;
    for lap in 0..3 {
        let lap_ids: Vec<u64> = ids.by_ref().take(DEPTH as usize).collect();
        lap_ids
            .iter()
            .try_for_each(|&id| anyhow::Ok(srq.recv(id, take(&mut pool)?)?))?;
        if lap == 2 {
            srq.arm_limit(3)?;
        }
        for id in lap_ids {
            let ((near, far), len) = (&mut pairs[id as usize % 2], 1 + id as usize * 5);
            near.qp
                .sender()
                .send(id, filled(&mut near.pool, id, len)?)?;
            near.done.finish(id)?;
            verify(id, far.done.expect(id)?.data(), len)?;
        }
    }
    let (limit_reached, patience) = (
        AsyncEvent::SrqLimitReached(srq.number()),
        PollTimeout::try_from(rig.patience)?,
    );
    while rig.device.next_event()? != Some(limit_reached) {
        ensure!(
            poll(
                &mut [PollFd::new(rig.device.as_fd(), PollFlags::POLLIN)],
                patience
            )? > 0,
            "no limit event came"
        );
    }
    Ok("two QPs on two CQs, three laps of the list, and the limit event".into())
}

pub fn xrc(rig: &Rig) -> Result<String> {
    require(rig.device.capabilities().xrc, "XRC")?;
    let file = memfd_create("mlx5-direct-selftest", MFdFlags::MFD_CLOEXEC)?;
    let mut near = rig.end(&rig.options(QpType::XrcInitiator))?;
    let creator = rig
        .neighbour()?
        .device
        .open_xrc_domain(&file, XrcOpen::CreateNew)?;
    let created = creator.create_target(&rig.connection)?;
    connect(&near.qp, &created)?;

    let domain = rig.device.open_xrc_domain(&file, XrcOpen::Existing)?;
    let _opened = domain.open_target(created.number(), &rig.connection)?;
    drop((created, creator));
    let mut done = rig.completions(CqOptions::new(4))?;
    let mut srq = rig
        .pd
        .create_xrc_srq(&domain, &SrqOptions::new(4), &done.cq)?;
    srq.recv(1, take(&mut near.pool)?)?;
    near.qp
        .sender()
        .post(Request::send(1, filled(&mut near.pool, 1, 2000)?).to_srq(srq.number()))?;
    near.done.finish(1)?;
    verify(1, done.expect(1)?.data(), 2000)?;
    Ok("an opened target receives after its creator's context has closed".into())
}

pub fn sender(rig: &Rig) -> Result<String> {
    const EACH: u64 = 8;
    let (End { qp, mut done, .. }, mut far) = rig.rc_pair()?;
    (0..2 * EACH).try_for_each(|id| far.post_receive(id))?;
    let shared = qp.split().0.into_shared();
    thread::scope(|scope| {
        let post = |first| {
            let shared = shared.clone();
            scope.spawn(move || {
                (first..first + EACH).try_for_each(|id| {
                    shared.post(
                        Request::send(id, mlx5_direct::Inline(&payload::bytes(id, 40)))
                            .immediate(id as u32),
                    )
                })
            })
        };
        [post(0), post(EACH)]
            .into_iter()
            .try_for_each(|thread| anyhow::Ok(thread.join().ok().context("a thread panicked")??))
    })?;
    let mut next = [0, EACH];
    for receive in 0..2 * EACH {
        done.next()?.status()?;
        let message = far.done.expect(receive)?;
        let id = u64::from(
            message
                .immediate()
                .context("a message lost its immediate data")?,
        );
        let expected = &mut next[usize::from(id >= EACH)];
        ensure!(
            id == *expected,
            "message {id} arrived in the place of {expected}"
        );
        *expected += 1;
        verify(id, message.data(), 40)?;
    }
    Ok("two threads on one QP, each in its order".into())
}
