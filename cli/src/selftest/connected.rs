//! Checks of connected queue pairs.

use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use mlx5_direct::{Access, BufferList, CqeSize, Held, Op, QpState, QpType, Request};

use super::rig::{Rig, connect, filled, require, take};
use crate::payload::{self, verify};

/// Around what a CQE holds, and past any MTU.
const SIZES: [usize; 8] = [0, 1, 32, 33, 64, 65, 1000, Rig::BUFFER];

pub fn send(rig: &Rig) -> Result<String> {
    for entry_size in [CqeSize::Bytes64, CqeSize::Bytes128] {
        let options = rig.options(QpType::Rc);
        let (mut near, mut far) = (
            rig.end_with(&options, entry_size)?,
            rig.end_with(&options, entry_size)?,
        );
        connect(&near.qp, &far.qp)?;
        for len in SIZES {
            near.deliver(&mut far, len as u64, len)
                .with_context(|| format!("with CQEs of {} bytes", entry_size as u32))?;
        }
    }
    Ok(format!(
        "0 to {} bytes, with 64- and 128-byte CQEs",
        Rig::BUFFER
    ))
}

pub fn write(rig: &Rig) -> Result<String> {
    let (mut near, mut far) = rig.rc_pair()?;
    let region = rig.pd.create_region(Rig::BUFFER, Access::REMOTE_WRITE)?;
    for (id, len) in (0..).zip(SIZES) {
        far.post_receive(id)?;
        let source = filled(&mut near.pool, id, len)?;
        near.qp
            .sender()
            .post(Request::write(id, source, region.remote()).immediate(0xc0ffee))?;
        near.done.finish(id)?;
        let notice = far.done.expect(id)?;
        ensure!(
            (notice.op(), notice.immediate()) == (Op::WriteReceived, Some(0xc0ffee)),
            "the peer saw {notice:?}"
        );
        let mut written = vec![0; len];
        region.read_at(0, &mut written)?;
        verify(id, &written, len)?;
    }
    Ok(format!("0 to {} bytes, with immediate data", Rig::BUFFER))
}

pub fn read(rig: &Rig) -> Result<String> {
    let (mut near, _far) = rig.rc_pair()?;
    let region = rig
        .pd
        .register(payload::bytes(7, Rig::BUFFER), Access::REMOTE_READ)?;
    let mut batch = near.qp.sender().batch();
    for len in SIZES {
        batch.read(len as u64, filled(&mut near.pool, 0, len)?, region.remote())?;
    }
    batch.ring();
    for len in SIZES {
        verify(
            7,
            &near
                .done
                .expect(len as u64)?
                .into_buffer()
                .context("a read lost its buffer")?,
            len,
        )?;
    }
    Ok(format!("0 to {} bytes, in one batch", Rig::BUFFER))
}

pub fn atomics(rig: &Rig) -> Result<String> {
    require(rig.device.capabilities().atomics, "atomics")?;
    let (mut near, _far) = rig.pair(&rig.options(QpType::Rc).access(Access::REMOTE_ATOMIC))?;
    let region = rig.pd.create_region(8, Access::REMOTE_ATOMIC)?;
    region.atomic_u64(0)?.store(0x1ff, Ordering::SeqCst);
    near.qp.sender().post(Request::fetch_add(
        0x1ff,
        filled(&mut near.pool, 0, 8)?,
        region.remote(),
        1,
    ))?;
    near.qp.sender().post(
        Request::compare_swap(
            0x200,
            filled(&mut near.pool, 0, 8)?,
            region.remote(),
            0x200,
            7,
        )
        .fence(),
    )?;
    for old in [0x1ff_u64, 0x200] {
        let result = near
            .done
            .expect(old)?
            .into_buffer()
            .context("an atomic lost its buffer")?;
        ensure!(
            *result == old.to_ne_bytes(),
            "the old value {old:#x} came back as {:02x?}",
            &*result
        );
    }
    let word = region.atomic_u64(0)?.load(Ordering::SeqCst);
    ensure!(word == 7, "the word is {word:#x}, not 7");
    Ok("fetch-and-add and compare-and-swap, in the host's byte order".into())
}

pub fn inline(rig: &Rig) -> Result<String> {
    const LONGEST: usize = 300;
    let (mut near, mut far) = rig.pair(&rig.options(QpType::Rc).max_inline(LONGEST as u32))?;
    for len in (1..=LONGEST).step_by(5) {
        let id = len as u64;
        far.post_receive(id)?;
        near.qp.sender().send_inline(id, &payload::bytes(id, len))?;
        near.done.finish(id)?;
        verify(id, far.done.expect(id)?.data(), len)?;
    }
    let doorbells = if near.qp.options().blueflame {
        "by BlueFlame where they fit"
    } else {
        "with plain doorbells"
    };
    Ok(format!(
        "one to five blocks across the ring's end, {doorbells}"
    ))
}

pub fn lists(rig: &Rig) -> Result<String> {
    let (mut near, mut far) =
        rig.pair(&rig.options(QpType::Rc).send_segments(3).receive_segments(4))?;
    let message = payload::bytes(1, 600);
    let (mut gather, mut scatter) = (BufferList::with_capacity(3), BufferList::with_capacity(2));
    for piece in message.chunks(200) {
        let mut buffer = take(&mut near.pool)?;
        buffer.set(piece)?;
        gather.push(buffer)?;
    }
    for len in [50, 550] {
        scatter.push(filled(&mut far.pool, 0, len)?)?;
    }
    far.qp.receiver().recv(1, scatter)?;
    near.qp.sender().send(1, gather)?;
    near.done.finish(1)?;
    let Some(Held::List(mut scatter)) = far.done.expect(1)?.into_memory() else {
        bail!("a receive lost its list")
    };
    let pieces = scatter.drain().filter_map(|piece| {
        if let Held::Buffer(buffer) = piece {
            Some(buffer.to_vec())
        } else {
            None
        }
    });
    verify(1, &pieces.collect::<Vec<_>>().concat(), message.len())?;
    Ok("three pieces gathered, and scattered to two".into())
}

pub fn unreliable(rig: &Rig) -> Result<String> {
    let (mut near, mut far) = rig.pair(&rig.options(QpType::Uc).access(Access::empty()))?;
    SIZES
        .into_iter()
        .try_for_each(|len| near.deliver(&mut far, len as u64, len))?;
    Ok(format!("0 to {} bytes", Rig::BUFFER))
}

pub fn counter_wrap(rig: &Rig) -> Result<String> {
    const DEPTH: u64 = 1024;
    const REQUESTS: u64 = 65 * DEPTH;
    let (mut near, mut far) = rig.pair(&rig.options(QpType::Rc).send_depth(DEPTH as u32))?;
    for first in (0..REQUESTS).step_by(DEPTH as usize) {
        let mut batch = near.qp.sender().batch();
        (first..first + DEPTH).try_for_each(|id| batch.post(Request::nop(id)))?;
        batch.ring();
        (first..first + DEPTH).try_for_each(|id| near.done.finish(id))?;
    }
    near.deliver(&mut far, 1, 100)?;
    Ok(format!("{REQUESTS} no-ops, then a message"))
}

pub fn query(rig: &Rig) -> Result<String> {
    let options = rig.options(QpType::Rc);
    let (mut near, far) = (rig.end(&options)?, rig.end(&options)?);
    let is_in = |qp: &mlx5_direct::QpHandle, wanted| {
        let info = qp.query()?;
        ensure!(
            info.state == wanted,
            "a QP in {wanted} reports {}",
            info.state
        );
        Ok(info.attributes)
    };
    is_in(&near.qp, QpState::Init)?;
    connect(&near.qp, &far.qp)?;
    let live = is_in(&near.qp, QpState::ReadyToSend)?;
    let wanted = (
        Some(far.qp.number()),
        Some(near.qp.endpoint()?.psn),
        Some(far.qp.endpoint()?.psn),
    );
    ensure!(
        (live.remote_qp, live.send_psn, live.receive_psn) == wanted,
        "a connected QP reports {live:?}"
    );
    let closed = rig.pd.create_region(8, Access::empty())?;
    near.qp.sender().write_inline(1, &[0; 8], closed.remote())?;
    ensure!(
        !near.done.next()?.is_ok(),
        "a write without access succeeded"
    );
    is_in(&near.qp, QpState::Error)?;
    near.qp.reset()?;
    is_in(&near.qp, QpState::Reset)?;
    Ok("INIT, RTS with its peer and sequence numbers, ERR after a refused write, and RESET".into())
}

pub fn timestamps(rig: &Rig) -> Result<String> {
    require(rig.device.capabilities().clock_page, "clock page")?;
    let ((mut near, _far), clock) = (rig.rc_pair()?, rig.device.clock()?);
    let mut stamp = || {
        near.qp.sender().post(Request::nop(1))?;
        anyhow::Ok(
            clock.time(
                near.done
                    .expect(1)?
                    .timestamp()
                    .context("a completion has no timestamp")?,
            ),
        )
    };
    let pause = std::time::Duration::from_millis(20);
    let (start, first) = (Instant::now(), stamp()?);
    std::thread::sleep(pause);
    let (between, most) = (
        stamp()?
            .duration_since(first)
            .context("the card's clock went backwards")?,
        start.elapsed(),
    );
    ensure!(
        (pause * 9 / 10..most * 11 / 10).contains(&between),
        "the card counted {between:?} where the host saw {pause:?} to {most:?}"
    );
    // Not every kernel maps the card's clock.
    if let Ok(before) = clock.now() {
        let (stamped, after) = (stamp()?, clock.now()?);
        ensure!(
            (before..=after).contains(&stamped),
            "a stamp of {stamped} was made between readings of {before} and {after}"
        );
    }
    Ok(format!(
        "the card counted {between:.1?} across a pause of {pause:?}; its first stamp was {first}"
    ))
}
