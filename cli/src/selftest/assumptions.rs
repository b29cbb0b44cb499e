//! Probes of what HARDWARE.md assumes of queues. One fails only where the driver would be wrong.

use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{
    Access, Cause, Inline, Psn, QpAttributes, QpState, QpType, RemoteKey, RemoteSlice, Request,
    Wake,
};
use nix::poll::{PollFd, PollFlags, poll};

use super::rig::{End, Rig, cause, connect, filled};
use crate::payload::{self, verify};

/// Long enough for a card to do what it has been given.
const SETTLE: Duration = Duration::from_millis(100);

fn expect_flushed(end: &mut End, count: usize) -> Result<()> {
    for _ in 0..count {
        let done = end.done.next()?;
        ensure!(
            cause(&done) == Some(Cause::Flushed),
            "a request on a failed QP gave {done:?}"
        );
    }
    Ok(())
}

pub fn flush(rig: &Rig) -> Result<String> {
    let (mut near, _far) = rig.rc_pair()?;
    // The peer has no receives, so these stay outstanding.
    (0..3).try_for_each(|id| {
        near.qp
            .sender()
            .post(Request::send(id, Inline(b"stuck")).unsignalled())
    })?;
    near.post_receive(3)?;
    near.qp.modify(&QpAttributes::for_state(QpState::Error))?;
    expect_flushed(&mut near, 4).context("with unsignalled sends outstanding")?;
    near.qp.sender().send_inline(4, b"late")?;
    near.post_receive(5)?;
    expect_flushed(&mut near, 2).context("with requests posted after the error")?;
    Ok("a failed QP flushes unsignalled sends, and requests that are posted later".into())
}

pub fn drain(rig: &Rig) -> Result<String> {
    let (mut near, _far) = rig.rc_pair()?;
    near.qp.sender().post(Request::nop(1).unsignalled())?;
    thread::sleep(SETTLE);
    near.qp.drain()?;
    let done = near.done.next()?;
    Ok(format!(
        "a no-op rung just before ERR completes, {}",
        if done.is_ok() {
            "as a success"
        } else {
            "flushed"
        }
    ))
}

pub fn last_acknowledgement(rig: &Rig) -> Result<String> {
    let (mut near, mut far) = rig.rc_pair()?;
    far.post_receive(1)?;
    near.qp.sender().send_inline(1, b"last")?;
    far.done.finish(1)?;
    far.qp.drain()?;
    near.done
        .finish(1)
        .context("a message arrived, but its send failed")?;
    Ok("a move to ERR straight after a receive keeps that message's ACK".into())
}

pub fn arm(rig: &Rig) -> Result<String> {
    let (mut near, _far) = rig.rc_pair()?;
    let wakes = |end: &End, within: Duration| {
        anyhow::Ok(
            poll(
                &mut [PollFd::new(end.done.cq.as_fd(), PollFlags::POLLIN)],
                nix::poll::PollTimeout::try_from(within)?,
            )? > 0,
        )
    };
    // More events than the arm's two bits can number.
    for id in 0..6 {
        near.done.cq.arm(Wake::Any)?;
        near.qp.sender().post(Request::nop(id))?;
        ensure!(
            wakes(&near, rig.patience)?,
            "an armed CQ raised no event for completion {id}"
        );
        near.done.finish(id)?;
    }
    near.qp.sender().post(Request::nop(6))?;
    thread::sleep(SETTLE);
    near.done.cq.arm(Wake::Any)?;
    ensure!(
        wakes(&near, rig.patience)?,
        "an arm that came after its completion raised no event"
    );
    Ok("each arm gives an event, at once if a completion is unread".into())
}

pub fn full_cq(rig: &Rig) -> Result<String> {
    let depth = rig.device.create_cq(64)?.capacity();
    let (mut near, _far) = rig.pair(&rig.options(QpType::Rc).send_depth(depth).receive_depth(0))?;
    for _ in 0..3 {
        (0..depth.into()).try_for_each(|id| near.qp.sender().post(Request::nop(id)))?;
        thread::sleep(SETTLE);
        (0..depth.into()).try_for_each(|id| near.done.finish(id))?;
    }
    near.done.cq.check_health()?;
    Ok(format!(
        "a CQ holds its capacity of {depth} unread, over three laps"
    ))
}

pub fn empty_read(rig: &Rig) -> Result<String> {
    let options = rig.options(QpType::Rc);
    let (mut near, far) = (rig.end(&options)?, rig.end(&options.send_depth(0))?);
    connect(&near.qp, &far.qp)?;
    let region = rig
        .pd
        .register(payload::bytes(1, 100), Access::REMOTE_READ)?;
    near.qp
        .sender()
        .read(1, filled(&mut near.pool, 0, 100)?, region.remote())?;
    let done = near
        .done
        .expect(1)
        .context("a QP with no send queue did not answer a read")?;
    verify(
        1,
        &done.into_buffer().context("a read lost its buffer")?,
        100,
    )?;
    near.qp.sender().read(
        2,
        filled(&mut near.pool, 0, 0)?,
        RemoteSlice::new(0, 0, RemoteKey::new(0)),
    )?;
    near.done
        .finish(2)
        .context("a read of no bytes had its key checked; use `TagOptions::keepalive(None)`")?;
    Ok("a QP with no send queue answers reads, and a read of no bytes needs no key".into())
}

pub fn reconnect(rig: &Rig) -> Result<String> {
    let mut options = rig.options(QpType::Rc);
    options.connection.psn = Some(Psn::new(0x123));
    let ((mut near, mut far), (mut twin, mut far_twin)) =
        (rig.pair(&options)?, rig.pair(&options)?);
    near.deliver(&mut far, 1, 100)?;
    twin.deliver(&mut far_twin, 2, 100)
        .context("with the sequence numbers of another connection")?;
    for end in [&mut near, &mut far] {
        end.qp.reset()?;
        end.qp.initialise()?;
        end.qp.initialise().context("from INIT to INIT")?;
    }
    connect(&near.qp, &far.qp)?;
    near.deliver(&mut far, 3, 100).context("after RESET")?;
    Ok("two connections may share sequence numbers, INIT may be repeated, and RESET zeroes the counters".into())
}

pub fn datagram_error(rig: &Rig) -> Result<String> {
    let mut end = rig.active(&rig.options(QpType::Ud))?;
    let itself = end.qp.recipient(&end.qp.endpoint()?)?;
    end.qp
        .sender()
        .post(Request::send(1, filled(&mut end.pool, 1, Rig::BUFFER)?).to(&itself))?;
    let Some(cause) = cause(&end.done.next()?) else {
        return Ok("a datagram over the MTU completes as a success".into());
    };
    let state = end.qp.state()?;
    ensure!(
        state == QpState::SendQueueError,
        "a datagram over the MTU left its QP in {state}"
    );
    end.qp
        .modify(&QpAttributes::for_state(QpState::ReadyToSend))?;
    end.qp
        .sender()
        .post(Request::send(2, Inline(b"again")).to(&itself))?;
    end.done.finish(2).context("after RTS")?;
    Ok(format!(
        "a datagram over the MTU gives {cause:?} and SQE, from which RTS resumes"
    ))
}
