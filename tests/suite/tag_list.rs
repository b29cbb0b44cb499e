//! The card's tag list.

use mlx5_direct::sim::{Fabric, Profile, Quirks};
use mlx5_direct::{
    Cause, Completion, CompletionQueue, InlineParts, ListOptions, Op, Pool, QpOptions, QueuePair,
    Refusal, TagHeader, TagSrq, TagSrqOptions, UnexpectedCount,
};

use crate::harness::{End, Outcome, Rig, connect, expect, next, on_any_card, on_fabric};

const EXACT: u64 = !0;

/// A plain sender, and a receiver with a list of seven tags.
struct Link {
    sender: End,
    srq: TagSrq,
    cq: CompletionQueue,
    pool: Pool,
    _qp: QueuePair,
}

fn link(rig: &Rig) -> anyhow::Result<Link> {
    link_with(rig, &TagSrqOptions::new(7).untagged_depth(64))
}

fn link_with(rig: &Rig, options: &TagSrqOptions) -> anyhow::Result<Link> {
    let cq = rig.b.device.create_cq(options.cq_capacity())?;
    let mut srq = rig.b.pd.create_tag_srq(options, &cq)?;
    let mut pool = rig.b.pd.create_pool(256, 256)?;
    for id in 1000..1064 {
        srq.untagged.recv(id, pool.take().expect("a free buffer"))?;
    }
    let qp = rig
        .b
        .pd
        .create_qp(&QpOptions::default().send_depth(0).srq(&srq), &cq, &cq)?;
    let sender = rig.a.end(&QpOptions::default())?;
    connect(&sender.qp, &qp)?;
    Ok(Link {
        sender,
        srq,
        cq,
        pool,
        _qp: qp,
    })
}

impl Link {
    fn send(&mut self, tag: u64, payload: &[u8]) -> Outcome {
        self.sender.qp.sender().send(
            0,
            InlineParts(&[&TagHeader::eager(tag, 9).to_bytes(), payload]),
        )?;
        Ok(next(&mut self.sender.cq).status()?)
    }

    fn add(&mut self, id: u64, tag: u64, mask: u64) -> Result<mlx5_direct::TagHandle, Refusal> {
        self.srq
            .list
            .add(id, tag, mask, self.pool.take().expect("a free buffer"))
            .map_err(|refused| refused.reason)
    }

    /// Waits until the card has done every list operation so far.
    fn settle(&mut self, handled: u16) -> Outcome {
        self.srq.list.sync(77, UnexpectedCount::new(handled))?;
        assert_eq!(
            expect(&mut self.cq, 77).unexpected_count(),
            Some(UnexpectedCount::new(handled))
        );
        Ok(())
    }
}

#[test]
fn a_message_takes_the_earliest_entry_that_matches_under_its_mask() -> Outcome {
    on_any_card(|rig| {
        let mut link = link(rig)?;
        link.add(1, 0x55, EXACT)?;
        link.add(2, 0x1ff, 0xf00)?;
        link.add(3, 0x123, EXACT)?;
        link.settle(0)?;
        for (id, tag) in [(2, 0x123), (3, 0x123), (1, 0x55)] {
            link.send(tag, &[id as u8; 5])?;
            let done = expect(&mut link.cq, id);
            assert_eq!(
                (done.op(), done.tag(), done.tag_context()),
                (Op::TagReceive, Some(tag), Some(9))
            );
            assert_eq!(done.data(), [id as u8; 5]);
            assert_eq!(done.context(), Completion::NO_CONTEXT);
        }
        Ok(())
    })
}

#[test]
fn matching_resumes_once_an_unexpected_message_is_reported() -> Outcome {
    on_any_card(|rig| {
        let mut link = link(rig)?;
        link.send(4, b"early")?;
        let done = expect(&mut link.cq, 1000);
        assert_eq!(
            (done.op(), done.context()),
            (Op::Unexpected, Completion::NO_CONTEXT)
        );
        assert_eq!(
            TagHeader::parse(done.data())?,
            (TagHeader::eager(4, 9), &b"early"[..])
        );
        link.add(1, 4, EXACT)?;
        link.settle(1)?;
        link.send(4, b"expected")?;
        assert_eq!(expect(&mut link.cq, 1).data(), b"expected");
        Ok(())
    })
}

#[test]
fn a_removal_returns_the_receive_and_frees_its_entry() -> Outcome {
    on_any_card(|rig| {
        let mut link = link(rig)?;
        let mut handles = (0..7)
            .map(|id| link.add(id, id, EXACT))
            .collect::<Result<Vec<_>, _>>()?;
        for round in 0..20 {
            assert_eq!(link.add(99, 99, EXACT), Err(Refusal::TagListFull));
            let id = round * 3 % 7;
            let handle = handles[id as usize];
            link.srq.list.remove(50, handle)?;
            assert_eq!(link.srq.list.remove(51, handle), Err(Refusal::StaleTag));
            let receive = next(&mut link.cq);
            assert_eq!(
                receive
                    .status()
                    .map_err(|failure| (failure.id, failure.cause)),
                Err((id, Cause::Removed))
            );
            assert!(receive.into_buffer().is_some());
            assert_eq!(expect(&mut link.cq, 50).op(), Op::TagRemove);
            handles[id as usize] = link.add(id, id, EXACT)?;
        }
        link.settle(0)?;
        for id in 0..7 {
            link.send(id, b"hit")?;
            assert_eq!(expect(&mut link.cq, id).data(), b"hit");
        }
        Ok(())
    })
}

#[test]
fn a_removal_that_loses_to_a_match_leaves_the_message() -> Outcome {
    on_any_card(|rig| {
        let mut link = link(rig)?;
        let handle = link.add(1, 8, EXACT)?;
        link.settle(0)?;
        link.send(8, b"first")?;
        link.srq.list.remove(2, handle)?;
        let mut done = [(); 2].map(|()| next(&mut link.cq));
        done.sort_by_key(|it| it.id());
        assert_eq!(done[0].data(), b"first");
        assert_eq!(
            done[1].status().map_err(|failure| failure.cause),
            Err(Cause::AlreadyMatched)
        );
        Ok(())
    })
}

#[test]
fn a_message_that_overflows_its_entry_is_never_a_success() -> Outcome {
    let survivable = Quirks::SURVIVABLE_EAGER_OVERFLOW;
    for (quirks, cause, needed) in [
        (Quirks::empty(), Cause::MatchCancelled, None),
        (survivable, Cause::LocalLength, Some(9)),
        (
            survivable | Quirks::TWO_STEP_EAGER,
            Cause::LocalLength,
            Some(9),
        ),
    ] {
        on_fabric(Fabric::new(), Profile::infiniband().quirks(quirks), |rig| {
            let mut link = link(rig)?;
            let small = link.pool.take().expect("a free buffer").part(..8)?;
            link.srq.list.add(1, 5, EXACT, small)?;
            link.settle(0)?;
            assert_eq!(link.send(5, &[1; 9]).is_ok(), needed.is_some());
            let mut done = next(&mut link.cq);
            if done.op() == Op::TagMatched {
                done = next(&mut link.cq);
            }
            assert_eq!(done.status().map_err(|failure| failure.cause), Err(cause));
            assert_eq!(
                (done.needed_len(), done.tag(), done.data()),
                (needed, Some(5), &[][..])
            );
            assert!(done.into_buffer().is_some());
            Ok(())
        })?;
    }
    Ok(())
}

/// The software card fills a match's WQE counter with garbage.
#[test]
fn matches_leave_the_untagged_buffers_alone() -> Outcome {
    on_any_card(|rig| {
        let mut link = link(rig)?;
        for id in 0..100 {
            link.add(id, id, EXACT)?;
            link.settle(0)?;
            link.send(id, b"hit")?;
            assert_eq!(expect(&mut link.cq, id).data(), b"hit");
            assert_eq!(link.srq.untagged.outstanding(), 64);
        }
        link.send(0, b"miss")?;
        assert_eq!(expect(&mut link.cq, 1000).op(), Op::Unexpected);
        Ok(())
    })
}

#[test]
fn a_full_list_with_three_completions_a_tag_fits_its_cq_or_is_refused() -> Outcome {
    let profile = Profile::infiniband().quirks(Quirks::TWO_STEP_EAGER);
    on_fabric(Fabric::new(), profile, |rig| {
        let options = TagSrqOptions::new(127).untagged_depth(64);
        let small = rig.b.device.create_cq(2 * 127 + 64)?;
        assert!(rig.b.pd.create_tag_srq(&options, &small).is_err());

        let mut link = link_with(rig, &options)?;
        let signalled = ListOptions {
            signalled: true,
            handled: None,
        };
        for id in 0..127 {
            let buffer = link.pool.take().expect("a free buffer");
            link.srq.list.add_with(id, id, EXACT, buffer, signalled)?;
        }
        rig.b.card().fabric().run_until_idle();
        (0..127 + 64).try_for_each(|tag| link.send(tag, b"x"))?;
        (0..3 * 127 + 64).try_for_each(|_| next(&mut link.cq).status())?;
        Ok(link.cq.check_health()?)
    })
}
