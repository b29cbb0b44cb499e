//! A shared receive queue's free list, with its poster, its pollers and the card on their own threads.

use std::ptr::NonNull;

use crate::explore::{reached, spawn, until};
use crate::mlx5::completion::Completion;
use crate::mlx5::cq::{CompletionRing, Message, MessageReader};
use crate::mlx5::rq::{ReceivePoster, SharedReceiveRing};
use crate::mlx5::user_index::Mode;
use crate::rig::{Buffer, Rig, next_success, post_when_room, user_index};
use crate::shim::ring_read;

list! {
    srq_entry_reuse: BOTH, 3;
    srq_in_place_beside_a_poller: BOTH, 2;
    srq_messages_beside_a_poller: BOTH, 2;
    srq_with_two_pollers: SOFTWARE, 3, "in order", "out of order";
}

/// Three receives go through a list of two entries, so the third relinks the first.
fn srq_entry_reuse() {
    let rig = Rig::<3>::new();
    let mut cq = rig.cq(0, 4);
    let (mut srq, feeds) = rig.srq(1);
    rig.feed((srq.queue, feeds), cq.key, 0, None);
    srq.receiver.post(0, rig.buffers[0].take()).unwrap();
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
        post_when_room(buffer, |buffer| srq.receiver.post(id as u64, buffer));
    }
    card.join();
    poller.join();
}

/// Entries come back from two CQs in either order. Room that the count shows is there to post to.
fn srq_with_two_pollers() {
    let rig = Rig::<5>::new();
    let (mut srq, feeds) = rig.srq(3);
    for id in 0..3 {
        srq.receiver
            .post(id, rig.buffers[id as usize].take())
            .unwrap();
    }
    let cqs = [0, 1].map(|feed| {
        let mut cq = rig.cq(feed, 2);
        rig.feed((srq.queue, feeds), cq.key, feed, None);
        let cqe = srq.card.take().cqe(user_index(feed));
        cq.card.write(cqe.carrying(&[10 + feed as u8]));
        (feed, cq)
    });
    let pollers = cqs.map(|(feed, mut cq)| {
        spawn(move || {
            assert_eq!(next_success(&mut cq.poller).id(), feed.into());
            cq
        })
    });

    for id in 3..5 {
        until(|| (srq.receiver.outstanding() < 3).then_some(()));
        srq.receiver
            .post(id, rig.buffers[id as usize].take())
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

fn srq_in_place_beside_a_poller() {
    lent_beside_a_poller(|poller, srq, byte| {
        let each = |shown: &mut Completion, _: Option<&[u8]>| {
            assert_eq!((shown.id(), Buffer::byte_in(shown)), (0, byte))
        };
        poller.poll_in_place(srq, 1, true, None, each) == 1
    });
}

fn srq_messages_beside_a_poller() {
    struct Expecting(Option<u8>);

    impl MessageReader for Expecting {
        const MODE: Mode = Mode::Plain;

        fn on_message(&mut self, message: Message<'_>) {
            // SAFETY: the message has a byte, and loom judges the read.
            let byte = unsafe { ring_read(NonNull::from(&message.bytes[0])) };
            assert_eq!(Some(byte), self.0.take());
        }

        fn on_request(&mut self, completion: Completion) {
            self.on_other(completion);
        }

        fn on_other(&mut self, completion: Completion) {
            panic!("{completion:?} is no message");
        }
    }

    lent_beside_a_poller(|poller, srq, byte| {
        let mut reader = Expecting(Some(byte));
        poller.poll_messages(srq, 1, &mut reader);
        reader.0.is_none()
    });
}

/// One CQ's poller posts its entry again in place, while another's gives one back. `take` polls
/// once, and says whether it read that byte.
fn lent_beside_a_poller(take: fn(&mut CompletionRing, &mut SharedReceiveRing, u8) -> bool) {
    let rig = Rig::<3>::new();
    let (mut srq, feeds) = rig.srq(2);
    for id in 0..2 {
        (srq.receiver.post(id, rig.buffers[id as usize].take())).unwrap();
    }
    let [mut own, mut other] = [0, 1].map(|feed| {
        let cq = rig.cq(feed, 4);
        rig.feed((srq.queue, feeds), cq.key, feed, None);
        cq
    });
    let card = spawn(move || {
        own.card.write(srq.card.take().fill(user_index(0), &[10]));
        other.card.write(srq.card.take().fill(user_index(1), &[11]));
        own.card.write(srq.card.take().fill(user_index(0), &[12]));
    });
    let poller = spawn(move || assert_eq!(next_success(&mut other.poller).id(), 1));

    for byte in [10, 12] {
        until(|| take(&mut own.poller, &mut srq.receiver, byte).then_some(()));
    }
    post_when_room(rig.buffers[2].take(), |buffer| srq.receiver.post(2, buffer));
    card.join();
    poller.join();
    assert_eq!(srq.receiver.outstanding(), 2);
}
