//! A tag list and its untagged buffers, each fed by its own thread while a third polls.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use mlx5_direct::{
    Cause, InlineParts, ListOptions, Op, QpOptions, Refusal, TagHeader, TagSrq, TagSrqOptions,
    UnexpectedCount,
};

use super::{RaiseOnDrop, next_success, post_when_room};
use crate::harness::{Outcome, connect, on_any_card, until};

const TAGS: u64 = 300;

/// Each tag has one receive and one message, and every third receive is removed again at once.
#[test]
fn additions_removals_and_refills_race_messages_and_a_poller() -> Outcome {
    on_any_card(|rig| {
        let options = TagSrqOptions::new(3).untagged_depth(40);
        let mut cq = rig.b.device.create_cq(options.cq_capacity())?;
        let srq = rig.b.pd.create_tag_srq(&options, &cq)?;
        let on_srq = QpOptions::default().send_depth(0).srq(&srq);
        let (qp, mut peer) = (
            rig.b.pd.create_qp(&on_srq, &cq, &cq)?,
            rig.a.end(&QpOptions::default())?,
        );
        connect(&peer.qp, &qp)?;
        let TagSrq {
            mut untagged,
            mut list,
        } = srq;
        let (mut spares, mut buffers) =
            (rig.b.pd.create_pool(40, 64)?, rig.b.pd.create_pool(8, 64)?);
        let (added, unexpected) = (AtomicU64::new(0), AtomicU64::new(0));
        let (sent, has_ended) = (AtomicU64::new(0), AtomicBool::new(false));

        thread::scope(|threads| {
            threads.spawn(|| {
                until(|| {
                    while let Some(buffer) = spares.take() {
                        post_when_room(buffer, |buffer| untagged.recv(0, buffer));
                    }
                    has_ended.load(Ordering::Relaxed).then_some(())
                });
            });
            threads.spawn(|| {
                for tag in 0..TAGS {
                    // Every fifth message sets out before its receive is posted.
                    let wanted = tag + u64::from(tag % 5 != 0);
                    until(|| (added.load(Ordering::Relaxed) >= wanted).then_some(()));
                    let parts = [&TagHeader::eager(tag, 0).to_bytes()[..], &tag.to_le_bytes()];
                    let sender = peer.qp.sender();
                    sender.send(tag, InlineParts(&parts)).expect("room");
                    drop(next_success(&mut peer.cq));
                    sent.store(tag + 1, Ordering::Relaxed);
                }
            });
            threads.spawn(|| {
                for tag in 0..TAGS {
                    let handled = UnexpectedCount::new(unexpected.load(Ordering::Relaxed) as u16);
                    let options = ListOptions {
                        handled: Some(handled),
                        ..ListOptions::default()
                    };
                    let receive = post_when_room(until(|| buffers.take()), |buffer| {
                        list.add_with(tag, tag, !0, buffer, options)
                    });
                    added.store(tag + 1, Ordering::Relaxed);
                    if tag % 3 != 0 {
                        until(|| (sent.load(Ordering::Relaxed) > tag).then_some(()));
                    }
                    until(|| match list.remove(tag, receive) {
                        Ok(()) | Err(Refusal::StaleTag) => Some(()),
                        Err(reason) => {
                            assert_eq!(reason, Refusal::Full);
                            None
                        }
                    });
                }
            });

            let _end = RaiseOnDrop(&has_ended);
            let (mut receives, mut messages) = (Vec::new(), Vec::new());
            while receives.len() + messages.len() < 2 * TAGS as usize {
                let done = until(|| cq.poll());
                let payload = done.data().last_chunk().copied().map(u64::from_le_bytes);
                match (done.op(), done.status().map_err(|failure| failure.cause)) {
                    (Op::TagReceive, Ok(())) => {
                        assert_eq!([done.tag(), payload], [Some(done.id()); 2]);
                        receives.push(done.id());
                        messages.push(done.id());
                    }
                    (Op::TagReceive, Err(Cause::Removed)) => receives.push(done.id()),
                    (Op::Unexpected, Ok(())) => {
                        messages.push(payload.expect("a payload"));
                        unexpected.fetch_add(1, Ordering::Relaxed);
                    }
                    (Op::TagMatched, Ok(())) => {}
                    (Op::TagRemove, Ok(()) | Err(Cause::AlreadyMatched)) => {}
                    other => panic!("{other:?}"),
                }
            }
            for mut tags in [receives, messages] {
                tags.sort_unstable();
                assert!(tags.into_iter().eq(0..TAGS), "one was lost or doubled");
            }
        });
        assert_eq!(buffers.available(), buffers.count());
        Ok(())
    })
}
