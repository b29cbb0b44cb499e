//! Our side of the rows that send and receive bursts of Ethernet frames.

use mlx5_direct::{FrameSource, Request};

use crate::calls::{Loop, Memory};
use crate::ours::Verbs;
use crate::workload::{Arguments, BURST, ROUND};

pub fn find<M: Memory + FrameSource>(name: &str) -> Option<Loop<Verbs>> {
    Some(match name {
        "send_frames" => send::<M>,
        "retire_frames" => retire,
        "offer_frames" => offer::<M>,
        "recv_frames" => receive,
        _ => return None,
    })
}

fn send<M: Memory + FrameSource>(verbs: &mut Verbs, arguments: &Arguments) {
    let (sender, pool) = (&mut verbs.senders[0], &mut verbs.pool);
    for first in (0..ROUND).step_by(BURST as usize) {
        let frame = |id| Request::frame(id, M::next(pool, arguments, id));
        let sent = sender.post_many(&mut (first..first + BURST).map(frame));
        assert!(matches!(sent, Ok(count) if count == BURST as usize));
    }
}

fn retire(verbs: &mut Verbs, arguments: &Arguments) {
    while let Some(done) = verbs.cq.poll() {
        assert!(done.is_ok());
        arguments.add(done.id());
    }
}

/// Fills the ring in the first round, after which it stays full.
fn offer<M: Memory>(verbs: &mut Verbs, arguments: &Arguments) {
    let targets = &mut (0..ROUND).map(|id| (id, M::next(&mut verbs.pool, arguments, id)));
    assert!(verbs.receivers[0].recv_many(targets).is_ok());
}

/// Polls each burst, and posts its buffers again.
fn receive(verbs: &mut Verbs, arguments: &Arguments) {
    let (cq, receiver) = (&mut verbs.cq, &mut verbs.receivers[0]);
    for _ in 0..ROUND / BURST {
        let mut sum = 0;
        let taken = cq.poll_frames(receiver, BURST as usize, |done| {
            assert!(done.is_ok());
            sum += done.id() + done.byte_len() as u64;
        });
        assert!(taken == Ok(BURST as usize));
        arguments.add(sum);
    }
}
