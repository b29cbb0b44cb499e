//! The tag list at its extremes.

use mlx5_direct::{
    CompletionQueue, Error, InlineParts, ListOptions, Op, Pool, QpOptions, QueuePair, TagHeader,
    TagSrq, TagSrqOptions, UnexpectedCount,
};

use super::{on_stepped_card, ready_ids, settle};
use crate::harness::{End, Outcome, Rig, connect, expect, filled};

const UNTAGGED: u64 = 500;

/// A plain sender, and a receiver whose CQ is no bigger than the queue needs.
struct Link {
    sender: End,
    srq: TagSrq,
    cq: CompletionQueue,
    pool: Pool,
    _qp: QueuePair,
}

impl Link {
    fn new(rig: &Rig, tags: u32) -> anyhow::Result<Self> {
        let options =
            TagSrqOptions::new(tags).untagged_depth(UNTAGGED as u32 + TagSrq::MIN_UNTAGGED);
        let cq = rig.b.device.create_cq(options.cq_capacity())?;
        let mut srq = rig.b.pd.create_tag_srq(&options, &cq)?;
        let mut pool = rig
            .b
            .pd
            .create_pool((options.untagged_depth + tags) as usize, 2048)?;
        for _ in 0..options.untagged_depth {
            srq.untagged
                .recv(u64::MAX, pool.take().expect("a free buffer"))?;
        }
        let qp = rig
            .b
            .pd
            .create_qp(&QpOptions::default().send_depth(0).srq(&srq), &cq, &cq)?;
        let mut sender = QpOptions::default().send_depth(UNTAGGED as u32);
        sender.connection.mtu = mlx5_direct::Mtu::from_bytes(256);
        let sender = rig.a.end(&sender)?;
        connect(&sender.qp, &qp)?;
        Ok(Self {
            sender,
            srq,
            cq,
            pool,
            _qp: qp,
        })
    }

    fn send(&mut self, rig: &Rig, tags: impl IntoIterator<Item = u64>) -> Outcome {
        let mut batch = self.sender.qp.sender().batch();
        for tag in tags {
            batch.send(
                0,
                InlineParts(&[&TagHeader::eager(tag, 0).to_bytes(), b"body"]),
            )?;
        }
        batch.ring();
        settle(rig);
        ready_ids(&mut self.sender.cq);
        Ok(())
    }
}

#[test]
fn matching_goes_on_after_any_number_of_unexpected_messages() -> Outcome {
    on_stepped_card(|rig| {
        let (mut link, mut handled) = (Link::new(rig, 3)?, UnexpectedCount::new(0));
        for round in 0..=0x1_0000 / UNTAGGED + 1 {
            link.send(rig, (0..UNTAGGED).map(|_| 1))?;
            for _ in 0..UNTAGGED {
                let done = link.cq.poll().expect("an unexpected message");
                assert_eq!(done.op(), Op::Unexpected);
                link.srq
                    .untagged
                    .recv(u64::MAX, done.into_buffer().expect("a buffer"))?;
                handled = handled.next();
            }
            let options = ListOptions {
                signalled: true,
                handled: Some(handled),
            };
            link.srq
                .list
                .add_with(round, 2, !0, filled(&mut link.pool, b""), options)?;
            settle(rig);
            assert_eq!(
                expect(&mut link.cq, round).unexpected_count(),
                Some(handled)
            );
            link.send(rig, [2])?;
            let done = expect(&mut link.cq, round);
            assert_eq!((done.op(), done.data()), (Op::TagReceive, &b"body"[..]));
            // The card leaves garbage where such a CQE would name an untagged buffer.
            assert_eq!(link.srq.untagged.outstanding(), link.srq.depth());
        }
        Ok(())
    })
}

#[test]
fn a_full_list_with_every_notice_fits_its_cq_and_a_smaller_cq_is_refused() -> Outcome {
    const TAGS: u64 = 127;
    on_stepped_card(|rig| {
        let mut link = Link::new(rig, TAGS as u32)?;
        for tag in 0..TAGS {
            let options = ListOptions {
                signalled: true,
                handled: None,
            };
            link.srq
                .list
                .add_with(tag, tag, !0, filled(&mut link.pool, b""), options)?;
        }
        settle(rig);
        // A message of several packets is announced before its data is there.
        for tag in 0..TAGS {
            let message = [&TagHeader::eager(tag, 0).to_bytes()[..], &[tag as u8; 2000]].concat();
            link.sender
                .qp
                .sender()
                .send(0, filled(&mut link.sender.pool, &message))?;
        }
        link.send(rig, [])?;
        link.send(rig, (0..UNTAGGED).map(|_| TAGS))?;
        let ops: Vec<_> = std::iter::from_fn(|| link.cq.poll())
            .map(|done| done.status().map(|()| done.op()))
            .collect();
        let count = |op| ops.iter().filter(|&&it| it == Ok(op)).count() as u64;
        let counts = [Op::TagAdd, Op::TagMatched, Op::TagReceive, Op::Unexpected].map(count);
        assert_eq!(counts, [TAGS, TAGS, TAGS, UNTAGGED]);
        link.cq.check_health()?;

        let small = rig.b.device.create_cq(3 * TAGS as u32)?;
        let created = rig
            .b
            .pd
            .create_tag_srq(&TagSrqOptions::new(TAGS as u32), &small);
        assert!(matches!(created, Err(Error::OverLimit { .. })));
        Ok(())
    })
}
