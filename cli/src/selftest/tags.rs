//! Checks of tag matching.

use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mlx5_direct::tagged::{EXACT, Event, TagMode, TagOptions};
use mlx5_direct::{Access, Cause, Op, TagHeader, TagOpcode};

use super::rig::{Rig, cause, filled, require, take};
use super::tag_link::{CONTEXT, TagLink, steps};
use crate::payload::{self, verify};

pub fn list(rig: &Rig) -> Result<String> {
    let mut link = TagLink::new(rig)?;
    let long = Rig::BUFFER - TagHeader::BYTES;
    let mut seen = [""; 2];
    // Enough rounds to reuse every entry.
    for round in 0..4 {
        let (first, second, unwanted) = (round * 3 + 1, round * 3 + 2, round * 3 + 3);
        link.add(first)?;
        let handle = link.add(unwanted)?;
        link.add(second)?;
        link.srq.list.remove(0, handle)?;
        let removed = link.done.next()?;
        ensure!(
            (removed.id(), cause(&removed)) == (unwanted, Some(Cause::Removed)),
            "a removal gave {removed:?}"
        );
        link.done.finish(0)?;
        for (seen, (tag, len)) in seen.iter_mut().zip([(first, 8), (second, long)]) {
            link.send_eager(tag, len)?;
            *seen = steps(&link.expect_match(tag, len)?);
        }
        link.send_eager(unwanted, 8)?;
        let unexpected = link.done.next()?;
        ensure!(
            unexpected.op() == Op::Unexpected,
            "a message for a removed entry gave {unexpected:?}"
        );
        verify(unwanted, TagHeader::parse(unexpected.data())?.1, 8)?;
        let count = link.settle(round as u16 + 1)?;
        ensure!(
            u64::from(count) == round + 1,
            "the card counts {count} unexpected messages, not {}",
            round + 1
        );
    }
    Ok(format!(
        "add, match, remove and sync; 8 bytes match in {}, and {long} in {}",
        seen[0], seen[1]
    ))
}

pub fn require_rendezvous(rig: &Rig) -> Result<()> {
    require(
        rig.device
            .capabilities()
            .tag_matching
            .is_some_and(|tags| tags.rendezvous),
        "rendezvous offload",
    )
}

pub fn rendezvous(rig: &Rig) -> Result<String> {
    require_rendezvous(rig)?;
    let mut link = TagLink::new(rig)?;
    let source = rig
        .pd
        .register(payload::bytes(1, Rig::BUFFER), Access::REMOTE_READ)?;
    link.add(1)?;
    link.settle(0)?;
    link.post_rendezvous(1, source.remote())?;
    drop(link.expect_match(1, Rig::BUFFER)?);
    let both = [link.sender.done.next()?, link.sender.done.next()?];
    both.iter().try_for_each(|done| done.status())?;
    let fin = both
        .iter()
        .find(|done| done.op() == Op::Receive)
        .context("no FIN came")?;
    let header = TagHeader::parse(fin.data())?.0;
    ensure!(
        (header.opcode, header.context) == (TagOpcode::Finished, CONTEXT),
        "the FIN is {header:?}"
    );
    Ok(format!(
        "the card fetched {} bytes, and sent a FIN of {} with the context word",
        Rig::BUFFER,
        fin.byte_len()
    ))
}

pub fn endpoint(rig: &Rig) -> Result<String> {
    const SIZES: [usize; 3] = [8, 1000, Rig::BUFFER];
    let options = TagOptions::default()
        .peers(1)
        .eager_limit(1024)
        .connection(rig.connection.clone());
    let (mut near, mut far) = (
        rig.pd.create_tag_endpoint(&options)?,
        rig.pd.create_tag_endpoint(&options)?,
    );
    let (to_far, to_near) = (near.create_peer()?, far.create_peer()?);
    near.connect(to_far, &far.address(to_near)?)?;
    far.connect(to_near, &near.address(to_far)?)?;
    let mut pool = rig.pd.create_pool(16, Rig::BUFFER)?;
    for receive_first in [true, false] {
        for len in SIZES {
            // A message may pass its receive on the way to the card's list, and then tests only software.
            let by_card = far.statistics().card_matches;
            for _ in 0..100 {
                let (tag, mut target) = (len as u64, Some(take(&mut pool)?));
                if let Some(target) = target.take_if(|_| receive_first) {
                    far.recv(0, tag, EXACT, target)?;
                }
                near.send(0, to_far, tag, filled(&mut pool, tag, len)?)?;
                let (start, mut pending) = (Instant::now(), 2);
                while pending > 0 {
                    ensure!(
                        start.elapsed() < rig.patience,
                        "no completion came for {len} bytes"
                    );
                    if let Some(target) = target.take_if(|_| far.probe(tag, EXACT).is_some()) {
                        far.recv(0, tag, EXACT, target)?;
                    }
                    for event in [near.poll(), far.poll()].into_iter().flatten() {
                        let received = matches!(event, Event::Received(_));
                        let done = event.into_result()?;
                        if received {
                            verify(tag, done.data(), len)?;
                        }
                        pending -= 1;
                    }
                    thread::yield_now();
                }
                let is_cards = receive_first && far.mode() != TagMode::Software;
                if !is_cards || far.statistics().card_matches > by_card {
                    break;
                }
            }
        }
    }
    let matches = far.statistics();
    Ok(format!(
        "eager and rendezvous; the card matched {} and software {}",
        matches.card_matches, matches.software_matches
    ))
}
