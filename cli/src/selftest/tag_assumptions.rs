//! Probes of what HARDWARE.md assumes of tag matching. One fails only where the driver would be wrong.

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Access, Cause, Op, QpState, QpType, RendezvousHeader, RnrRetry, TagHeader};

use super::rig::{Rig, cause};
use super::tag_link::{TagLink, UNTAGGED_SIZE, steps};
use super::tags::require_rendezvous;

fn is_unexpected(link: &mut TagLink, tag: u64) -> Result<bool> {
    link.send_eager(tag, 8)?;
    let done = link.next_final()?;
    done.status()?;
    Ok(done.op() == Op::Unexpected)
}

pub fn late_add(rig: &Rig) -> Result<String> {
    let mut link = TagLink::new(rig)?;
    link.add(1)?;
    link.settle(0)?;
    ensure!(
        is_unexpected(&mut link, 9)?,
        "a message matched another tag's entry"
    );
    link.add(2)?;
    link.settle(0)?;
    ensure!(
        is_unexpected(&mut link, 2)?,
        "an entry that was added while the counts differed matched; use `TagOptions::list_size(0)`"
    );
    let suspended = is_unexpected(&mut link, 1)?;
    link.settle(2 + u16::from(suspended))?;
    ensure!(
        !is_unexpected(&mut link, 2)?,
        "a late entry did not wake when the counts agreed"
    );
    Ok(format!(
        "a late entry waits for the counts to agree, and meanwhile older ones {}",
        if suspended { "wait too" } else { "match" }
    ))
}

pub fn order(rig: &Rig) -> Result<String> {
    let mut link = TagLink::new(rig)?;
    let [first, _, _] = [link.add(1)?, link.add(2)?, link.add(3)?];
    link.settle(0)?;
    let sent = [1, 8, 2, 9, 3];
    sent.iter().try_for_each(|&tag| link.post_eager(tag, 8))?;
    sent.iter()
        .try_for_each(|&tag| link.sender.done.finish(tag))?;
    link.srq.list.remove(0, first)?;
    let (mut arrived, mut removal) = (Vec::new(), None);
    while arrived.len() < sent.len() || removal.is_none() {
        let done = link.done.next()?;
        match done.op() {
            Op::TagRemove => removal = Some(cause(&done)),
            Op::Unexpected => arrived.push(TagHeader::parse(done.data())?.0.tag),
            _ if done.was_announced() => {}
            _ => arrived.push(
                done.tag()
                    .with_context(|| format!("a message gave {done:?}"))?,
            ),
        }
    }
    ensure!(
        arrived == sent,
        "messages sent as {sent:?} were reported as {arrived:?}"
    );
    ensure!(
        removal == Some(Some(Cause::AlreadyMatched)),
        "the removal of a matched entry gave {removal:?}"
    );
    Ok(
        "matches and unexpected messages are reported in order, and a removal after a match fails"
            .into(),
    )
}

pub fn overflow(rig: &Rig) -> Result<String> {
    const ROOM: usize = 128;
    let mut link = TagLink::new(rig)?;
    let region = rig.pd.create_region(4 * ROOM, Access::empty())?;
    link.srq.list.add(1, 1, !0, region.clone().part(..ROOM)?)?;
    link.settle(0)?;
    link.post_eager(1, 3 * ROOM)?;
    let done = link.next_final()?;
    let mut beyond = [0; 3 * ROOM];
    region.read_at(ROOM, &mut beyond)?;
    ensure!(
        beyond == [0; 3 * ROOM],
        "the card wrote past the end of a receive"
    );
    ensure!(
        done.id() == 1 && !done.is_ok(),
        "a message that overflowed its receive gave {done:?}"
    );
    let lives = link.qp.state()? == QpState::ReadyToSend;
    Ok(format!(
        "an eager overflow gives {:?}, and the QP {}",
        cause(&done).unwrap_or(Cause::Malformed),
        if lives { "lives" } else { "fails" }
    ))
}

pub fn failed_unexpected(rig: &Rig) -> Result<String> {
    let mut link = TagLink::new(rig)?;
    link.post_eager(1, 2 * UNTAGGED_SIZE)?;
    let done = link.done.next()?;
    ensure!(
        !done.is_ok() && done.id() == u64::MAX,
        "a message that overflowed its untagged buffer gave {done:?}"
    );
    let count = link.settle(0)?;
    ensure!(
        count == 0,
        "the card counted an unexpected message that failed, after which the endpoint matches in software"
    );
    Ok(
        "an unexpected message that overflows its buffer fails that buffer, and is not counted"
            .into(),
    )
}

pub fn abort(rig: &Rig) -> Result<String> {
    require_rendezvous(rig)?;
    let mut link = TagLink::new(rig)?;
    let unreadable = rig.pd.create_region(1000, Access::empty())?;
    link.add(1)?;
    link.settle(0)?;
    link.post_rendezvous(1, unreadable.remote())?;
    let done = link
        .next_final()
        .context("a match whose QP failed was never ended")?;
    let cause = cause(&done)
        .filter(|_| done.id() == 1)
        .with_context(|| format!("a rendezvous that cannot be read gave {done:?}"))?;
    Ok(format!("a match whose QP fails ends with {cause:?}"))
}

pub fn software_rendezvous(rig: &Rig) -> Result<String> {
    let mut link = TagLink::bare(rig, &rig.options(QpType::Rc), 4)?;
    link.post_untagged(64)?;
    let source = rig.pd.create_region(1000, Access::REMOTE_READ)?;
    link.add(1)?;
    link.settle(0)?;
    link.post_rendezvous(1, source.remote())?;
    let done = link.next_final()?;
    done.status()?;
    if done.op() == Op::TagReceive {
        return Ok("the card fetches a rendezvous even for a QP with a send queue".into());
    }
    let place = RendezvousHeader::parse(TagHeader::parse(done.data())?.1)?.0;
    ensure!(
        (done.op(), place.remote()) == (Op::TagRendezvous, source.remote()),
        "the receive gave {done:?}, holding {place:?}"
    );
    Ok(format!(
        "on a QP with a send queue the receive gets both headers, in {}",
        steps(&done)
    ))
}

pub fn few_buffers(rig: &Rig) -> Result<String> {
    let mut options = rig.options(QpType::Rc);
    options.connection.rnr_retry = RnrRetry::Times(2);
    let mut link = TagLink::bare(rig, &options, 0)?;
    link.post_untagged(1)?;
    link.post_eager(1, 8)?;
    let sent = link.sender.done.next()?;
    if cause(&sent) == Some(Cause::ReceiverNotReady) {
        return Ok("with one untagged buffer posted the receiver is not ready".into());
    }
    sent.status()?;
    link.done.finish(u64::MAX)?;
    Ok("one untagged buffer is enough".into())
}
