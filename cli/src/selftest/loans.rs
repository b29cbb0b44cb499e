//! Memory windows.

use anyhow::{Result, bail, ensure};
use mlx5_direct::verbs::loan::{Loan, Reclaimed};
use mlx5_direct::{Cause, Held, Inline, QpType, Request};

use super::rig::{End, Rig, cause, filled};
use crate::payload::verify;

const LEN: usize = 5000;

/// Lends a buffer, and has the peer fill it with the payload of `id`.
fn lend(near: &mut End, far: &mut End, id: u64) -> Result<Loan> {
    let loan = (near.qp.sender()).lend_for_writing(id, filled(&mut near.pool, !id, LEN)?)?;
    // This send shares the bind's doorbell, and its fence makes the key good before it arrives.
    near.deliver(far, id, 16)?;
    (far.qp.sender()).write(id, filled(&mut far.pool, id, LEN)?, loan.remote())?;
    far.done.finish(id)?;
    Ok(loan)
}

fn invalidate_remotely(near: &mut End, far: &mut End, id: u64, loan: Loan) -> Result<()> {
    near.post_receive(id)?;
    (far.qp.sender()).post(Request::send_invalidate(
        id,
        Inline(&[]),
        loan.remote().key(),
    ))?;
    far.done.finish(id)
}

/// Checks the buffer, and says whether it came back at once.
fn reclaim(near: &mut End, id: u64, loan: Loan) -> Result<bool> {
    let (memory, at_once) = match near.qp.sender().reclaim(!id, loan)? {
        Reclaimed::Now(memory) => (memory, true),
        Reclaimed::Later => loop {
            let done = near.done.next()?;
            done.status()?;
            if done.id() == !id {
                break (done.into_memory(), false);
            }
        },
    };
    let Some(Held::Buffer(buffer)) = memory else {
        bail!("a loan lost its buffer");
    };
    verify(id, &buffer, LEN).map(|()| at_once)
}

pub fn loan(rig: &Rig) -> Result<String> {
    // The peer ends it, we do, or both do. Each way leaves the window fit for the next loan.
    for (remotely, is_polled) in [(true, true), (false, false), (true, false)] {
        let (mut near, mut far) = rig.pair(&rig.options(QpType::Rc).loans(1))?;
        let mut old = None;
        for id in 1..=2 {
            let loan = lend(&mut near, &mut far, id)?;
            if remotely {
                invalidate_remotely(&mut near, &mut far, id, loan)?;
            }
            if is_polled {
                near.done.finish(id)?;
            }
            let at_once = reclaim(&mut near, id, loan)?;
            ensure!(
                at_once == is_polled,
                "a send with invalidate did not name its key"
            );
            old = Some(loan.remote());
        }
        far.qp
            .sender()
            .write_inline(3, b"late", old.expect("two loans"))?;
        let late = cause(&far.done.next()?);
        ensure!(
            late == Some(Cause::RemoteAccess),
            "a write with a dead key gave {late:?}"
        );
    }
    Ok("ended by the peer, by us and by both; the old key is dead".into())
}

/// A peer that could invalidate a key ahead of its bind would get a live buffer handed back.
pub fn early_invalidation(rig: &Rig) -> Result<String> {
    let (mut near, mut far) = rig.pair(&rig.options(QpType::Rc).loans(1))?;
    near.post_receive(1)?;
    let staged = (near.qp.sender()).lend_for_writing(2, filled(&mut near.pool, 0, LEN)?)?;
    (far.qp.sender()).post(Request::send_invalidate(
        3,
        Inline(&[]),
        staged.remote().key(),
    ))?;
    let (Some(theirs), Some(_)) = (cause(&far.done.next()?), cause(&near.done.next()?)) else {
        bail!("the card took a send that invalidates a key which was not yet bound");
    };
    Ok(format!(
        "invalidating a key before its bind fails: {theirs}"
    ))
}
