//! Resizing a CQ, and moderating its events.

use libc::{EINVAL, ENOMEM, EOPNOTSUPP};
use mlx5_sim::Profile;

use crate::support::*;

const RESIZE_MARKER: u8 = 5;

fn connected(context: &Context, cq: Queue) -> Queue {
    let qp = context.qp(RC, cq);
    context.connect(qp);
    qp
}

fn complete(context: &Context, qp: Queue, indexes: std::ops::Range<u32>) {
    for index in indexes {
        context.post_send(qp, index, NOP, &[]);
        context.settle();
    }
}

/// Returns the entries granted.
fn resize(context: &Context, cq: Queue, entries: u32, ring: u64) -> Answer<u32> {
    poke(ring, &[0xf0; 4096]);
    let request = bytes![cq.handle, entries, ring, 64u64];
    context
        .call(19, &request, 8)
        .map(|response| at(&response, 0))
}

fn is_pinned(context: &Context, address: u64) -> bool {
    context
        .card
        .is_pinned(address as usize..address as usize + 1)
}

#[test]
fn a_resize_ends_the_old_ring_and_goes_on_one_entry_later() {
    let context = Context::stepped(Profile::infiniband());
    let (cq, ring) = (context.cq(-1).unwrap(), context.page());
    let qp = connected(&context, cq);
    complete(&context, qp, 0..3);
    assert_eq!(resize(&context, cq, 40, ring), Ok(63));
    assert_eq!(
        [cq.ring, ring].map(|ring| is_pinned(&context, ring)),
        [false, true]
    );
    let described = context.card.cqs()[0].ring.unwrap();
    assert_eq!((described.address as u64, described.entries), (ring, 64));

    complete(&context, qp, 3..4);
    assert_eq!(completions(cq), [0, 0, 0, RESIZE_MARKER]);
    let kinds = [3, 4, 5].map(|index| peek::<u8>(ring + index * 64 + 63) >> 4);
    assert_eq!(kinds, [15, 0, 15]);
    context.destroy(27, qp).unwrap();
    context.destroy(20, cq).unwrap();
    assert_eq!(
        (
            context.card.pinned_bytes(),
            context.card.fabric().violations()
        ),
        (0, vec![])
    );
}

#[test]
fn a_resize_that_is_refused_or_needless_keeps_the_old_ring() {
    let context = Context::stepped(Profile::infiniband());
    let (cq, ring) = (context.cq(-1).unwrap(), context.page());
    let qp = connected(&context, cq);
    complete(&context, qp, 0..4);
    assert_eq!(resize(&context, cq, 9, ring), Ok(15));
    for entries in [0, 3, 1 << 22] {
        assert_eq!(resize(&context, cq, entries, ring), Err(EINVAL));
    }
    context
        .card
        .set_memlock_limit(Some(context.card.pinned_bytes()));
    assert_eq!(resize(&context, cq, 31, ring), Err(ENOMEM));
    complete(&context, qp, 4..5);
    assert_eq!(
        (completions(cq), is_pinned(&context, ring)),
        (vec![0; 5], false)
    );
}

fn moderate(context: &Context, cq: Queue, mask: u32, count: u16, period: u16) -> Answer<()> {
    context
        .call_extended(57, &bytes![cq.handle, mask, count, period, 0u32], &[], 0)
        .map(drop)
}

#[test]
fn moderation_delays_the_event_and_not_the_completion() {
    let context = Context::stepped(Profile::infiniband());
    let (channel, fabric) = (context.channel(), context.card.fabric());
    let cq = context.cq(channel.number()).unwrap();
    let qp = connected(&context, cq);
    assert_eq!(moderate(&context, cq, 0, 3, 100), Err(EINVAL));
    assert_eq!(moderate(&context, cq, 2, 3, 100), Err(EOPNOTSUPP));
    assert_eq!(moderate(&context, cq, 1, 3, 4096), Err(EINVAL));
    moderate(&context, cq, 1, 3, 1000).unwrap();

    context.arm(cq, 0, 0);
    context.post_send(qp, 0, NOP, &[]);
    while completions(cq).is_empty() {
        fabric.step();
    }
    assert_eq!(channel.read(), None);
    context.settle();
    assert!(channel.read().is_some());
}
