//! Checks of what lets a program grow: DC, and CQs that are resized.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx5_direct::verbs::dc::{DcAddress, DcKey, DcPoolOptions, DcTargetOptions};
use mlx5_direct::{Access, Cause, CqOptions, CqeSize, QpType, Request, SrqOptions};

use super::rig::{Rig, cause, filled, take};
use crate::payload::verify;

pub fn dc(rig: &Rig) -> Result<String> {
    const LEN: usize = 5000;
    let has_atomics = rig.device.capabilities().atomics;
    let mut access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    access.set(Access::REMOTE_ATOMIC, has_atomics);
    let (mut srq, mut buffers) = (rig.pd.create_srq(&SrqOptions::new(4))?, rig.pool()?);
    srq.fill(0, &mut buffers)?;
    let mut arrivals = rig.completions(CqOptions::new(4))?;
    let options = DcTargetOptions::default().connection(rig.connection.clone());
    let target = (rig.pd).create_dc_target(&options.access(access), &srq, &arrivals.cq)?;
    let region = rig.pd.create_region(8 + LEN, access)?;

    // With one initiator, the good peer's requests wait for the bad peer's to fail.
    let options = (DcPoolOptions::default().initiators(1)).connection(rig.connection.clone());
    let cq = rig.device.create_cq(options.cq_capacity())?;
    let (mut pool, address) = (rig.pd.create_dc_pool(&options, cq)?, target.address());
    let key = DcKey::new(!address.key.get());
    let bad = pool.add_peer(&DcAddress { key, ..address }, 0)?;
    let (good, remote) = (pool.add_peer(&address, 0)?, region.remote());
    pool.send_inline(bad, 0, b"wrong key")?;
    pool.send(good, 1, filled(&mut buffers, 1, LEN)?)?;
    pool.write(good, 2, filled(&mut buffers, 2, LEN)?, remote.slice(8..)?)?;
    pool.read(good, 3, filled(&mut buffers, 0, LEN)?, remote.slice(8..)?)?;
    if has_atomics {
        pool.post(
            good,
            Request::fetch_add(4, take(&mut buffers)?.part(..8)?, remote, 1),
        )?;
    }
    // A bad peer that is slow to fail is overtaken, on a new initiator.
    let ends = (0..4 + u64::from(has_atomics)).map(|_| pool.wait_timeout(rig.patience));
    let mut ends = ends.collect::<Result<Vec<_>, _>>()?;
    ends.sort_by_key(|done| done.id() != 0);
    let refusal = cause(&ends.remove(0)).context("a wrong key was let in")?;
    ensure!(
        refusal != Cause::Flushed,
        "the wrong key's request was flushed"
    );
    for (id, done) in (1..).zip(ends) {
        done.status()?;
        ensure!(
            done.id() == id,
            "request {} completed in the place of {id}",
            done.id()
        );
        if id == 3 {
            verify(2, &done.into_buffer().context("no buffer came back")?, LEN)?;
        }
    }
    verify(1, arrivals.expect(0)?.data(), LEN)?;
    let mut counter = [0; 8];
    region.read_at(0, &mut counter)?;
    ensure!(
        (counter != [0; 8]) == has_atomics,
        "the atomic left {counter:?}"
    );
    Ok(format!(
        "a wrong key gave {refusal:?}, and the restarted initiator then did every operation"
    ))
}

pub fn cq_resize(rig: &Rig) -> Result<String> {
    let options = rig.options(QpType::Rc);
    for size in [CqeSize::Bytes64, CqeSize::Bytes128] {
        let (mut near, mut far) = (rig.end(&options)?, rig.end_with(&options, size)?);
        super::rig::connect(&near.qp, &far.qp)?;
        far.done.cq.moderate(4, Duration::from_micros(50))?;
        for (round, capacity) in (0..).zip([1000, 32].repeat(6)) {
            let (ids, len) = (round * 13..(round + 1) * 13, |id| 1 + id as usize % 13 * 6);
            for id in ids.clone() {
                far.post_receive(id)?;
                (near.qp.sender()).send(id, filled(&mut near.pool, id, len(id))?)?;
                near.done.finish(id)?;
            }
            far.done.cq.resize(capacity)?;
            for id in ids {
                verify(id, far.done.expect(id)?.data(), len(id))?;
            }
        }
        near.deliver(&mut far, 0, 100)?;
    }
    Ok("grown and shrunk with 13 completions waiting, moderated, with both entry sizes".into())
}
