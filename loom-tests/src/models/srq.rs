//! A shared receive queue's free list, with its poster, its pollers and the card on their own threads.

use std::convert::identity;

use crate::explore::{reached, spawn, until};
use crate::mlx5::route::{Mode, ReceiveView};
use crate::rig::{Buffer, Rig, next_success, post_when_room, user_index};

list! {
    srq_entry_reuse: BOTH, 3;
    srq_with_two_pollers: SOFTWARE, 3, "in order", "out of order";
}

/// Three receives go through a list of two entries, so the third relinks the first.
fn srq_entry_reuse() {
    let rig = Rig::<3>::new();
    let mut cq = rig.cq(0, 4);
    let (mut srq, lanes) = rig.srq(1);
    let view = ReceiveView {
        returned: Some(lanes.open(0)),
        ..srq.view
    };
    rig.open_receives(cq.key, 0, Mode::Shared, view);
    srq.receiver
        .post(0, rig.buffers[0].take(), identity)
        .unwrap();
    let card = spawn(move || {
        for id in 0..3 {
            cq.card
                .write(srq.card.take().fill(user_index(0), &[10 + id]));
        }
    });
    let poller = spawn(move || {
        for id in 0..3 {
            let done = next_success(&mut cq.poller);
            assert_eq!((done.id(), Buffer::of(done).byte()), (id.into(), 10 + id));
        }
    });

    for id in 1..3 {
        let buffer = rig.buffers[id].take();
        post_when_room(buffer, |buffer| {
            srq.receiver.post(id as u64, buffer, identity)
        });
    }
    card.join();
    poller.join();
}

/// Entries come back from two CQs in either order. Room that the count shows is there to post to.
fn srq_with_two_pollers() {
    let rig = Rig::<5>::new();
    let (mut srq, lanes) = rig.srq(3);
    for id in 0..3 {
        srq.receiver
            .post(id, rig.buffers[id as usize].take(), identity)
            .unwrap();
    }
    let cqs = [0, 1].map(|lane| {
        let mut cq = rig.cq(lane, 2);
        let view = ReceiveView {
            returned: Some(lanes.open(lane as usize)),
            ..srq.view
        };
        rig.open_receives(cq.key, lane, Mode::Shared, view);
        let cqe = srq.card.take().cqe(user_index(lane));
        cq.card.write(cqe.carrying(&[10 + lane as u8]));
        (lane, cq)
    });
    let pollers = cqs.map(|(lane, mut cq)| {
        spawn(move || {
            assert_eq!(next_success(&mut cq.poller).id(), lane.into());
            cq
        })
    });

    for id in 3..5 {
        until(|| (srq.receiver.outstanding() < 3).then_some(()));
        srq.receiver
            .post(id, rig.buffers[id as usize].take(), identity)
            .unwrap();
    }
    let [mut cq, _] = pollers.map(|poller| poller.join());
    // The list leads the card through each of the other receives once, in the order of their posts.
    for id in 2..5 {
        let landing = srq.card.take();
        if id == 4 {
            reached(if landing.counter == 0 {
                "in order"
            } else {
                "out of order"
            });
        }
        cq.card.write(landing.fill(user_index(0), &[10 + id]));
        let done = next_success(&mut cq.poller);
        assert_eq!((done.id(), Buffer::of(done).byte()), (id.into(), 10 + id));
    }
    assert_eq!(srq.receiver.outstanding(), 0);
}
