//! The card and the poller on a completion ring.

use std::ptr::NonNull;

use crate::explore::{keep, reached, spawn, until};
use crate::mlx5::completion::Completion;
use crate::mlx5::cq::CompletionRing;
use crate::mlx5::rq::{Posters, ReceivePoster, ReceiveRing};
use crate::rig::{Buffer, Rig, next_success, post_when_room, user_index};
use crate::shim::{AtomicU32, Ordering, Uar, ring_read};
use crate::types::CqNumber;

list! {
    owner_body_release: BOTH, 4;
    owner_body_release_in_batches: BOTH, 4;
    receive_slot_reuse: BOTH, 3;
    frames_in_place: BOTH, 3;
    frames_in_place_in_a_half_empty_ring: BOTH, 3;
    messages_apart_in_place: BOTH, 3;
    a_message_that_its_handler_may_take_is_not_borrowed: SOFTWARE, 2;
    another_queues_receive_waits_its_turn: SOFTWARE, 2;
    arming_races_a_completion: SILICON, 3, "found by the poll", "woken";
}

fn owner_body_release() {
    lap_the_ring(|poller, each| poller.poll().map(each).is_some());
}

fn owner_body_release_in_batches() {
    lap_the_ring(|poller, each| poller.poll_each(usize::MAX, each) != 0);
}

/// Four CQEs go through two entries. Every second one carries its message.
fn lap_the_ring(poll: fn(&mut CompletionRing, &mut dyn FnMut(Completion)) -> bool) {
    let rig = Rig::<4>::new();
    let mut cq = rig.cq(0, 2);
    let mut queue = rig.receive_queue(cq.key, 0, 4);
    for (id, home) in (0..).zip(rig.buffers) {
        queue.receiver.post(id, home.take()).unwrap();
    }
    let card = spawn(move || {
        for id in 0..4 {
            let landing = queue.card.take();
            cq.card.write(if id % 2 == 0 {
                landing.fill(user_index(0), &[10 + id])
            } else {
                landing.cqe(user_index(0)).carrying(&[10 + id])
            });
        }
    });

    let mut taken = 0;
    while taken < 4 {
        let mut each = |done: Completion| {
            assert_eq!((done.id(), done.byte_len()), (taken.into(), 1));
            assert_eq!(Buffer::of(done).byte(), 10 + taken);
            taken += 1;
        };
        until(|| poll(&mut cq.poller, &mut each).then_some(()));
    }
    assert!(cq.poller.poll().is_none());
    card.join();
}

/// The second receive takes the first one's WQE, which both the card and the poller read.
fn receive_slot_reuse() {
    let rig = Rig::<2>::new();
    let mut cq = rig.cq(0, 2);
    let mut queue = rig.receive_queue(cq.key, 0, 1);
    let card = spawn(move || {
        for id in 0..2 {
            let cqe = queue.card.take().cqe(user_index(0));
            cq.card.write(cqe.carrying(&[10 + id]));
        }
    });
    let poller = spawn(move || {
        for id in 0..2 {
            let done = next_success(&mut cq.poller);
            assert_eq!((done.id(), Buffer::of(done).byte()), (id.into(), 10 + id));
        }
    });

    for (id, home) in (0..).zip(rig.buffers) {
        post_when_room(home.take(), |buffer| queue.receiver.post(id, buffer));
    }
    card.join();
    poller.join();
}

fn frames_in_place() {
    reuse_one_buffer(1);
}

fn frames_in_place_in_a_half_empty_ring() {
    reuse_one_buffer(2);
}

/// The loop of `poll_frames`. The card writes each frame over the last, once that has been read.
fn reuse_one_buffer(entries: u32) {
    let rig = Rig::<1>::new();
    let mut cq = rig.cq(0, 2);
    let mut queue = rig.receive_queue(cq.key, 0, entries);
    queue.receiver.post(7, rig.buffers[0].take()).unwrap();
    let card = spawn(move || {
        for byte in 10..13 {
            cq.card
                .write(queue.card.take().fill(user_index(0), &[byte]));
        }
    });

    let mut expected = 10;
    while expected < 13 {
        let mut each = |shown: &mut Completion, _: Option<&[u8]>| {
            assert_eq!((shown.id(), Buffer::byte_in(shown)), (7, expected));
            expected += 1;
        };
        until(|| {
            (cq.poller
                .poll_in_place(&mut queue.receiver, 2, false, None, &mut each)
                != 0)
                .then_some(())
        });
    }
    card.join();
    assert_eq!(queue.receiver.outstanding(), 1);
}

/// The loop of `poll_in_place` on several receivers, which tells the card of each receive before its
/// CQE. The card writes over the buffer and over the CQE as soon as it may.
fn messages_apart_in_place() {
    struct Several(ReceiveRing);

    impl Posters for Several {
        const IS_ONE: bool = false;
        type Poster = ReceiveRing;

        fn count(&self) -> usize {
            1
        }

        fn of_context(&mut self, _: u64) -> Option<&mut ReceiveRing> {
            Some(&mut self.0)
        }
    }

    let rig = Rig::<1>::new();
    let mut cq = rig.cq(0, 2);
    let mut queue = rig.receive_queue(cq.key, 0, 1);
    queue.receiver.post(7, rig.buffers[0].take()).unwrap();
    let card = spawn(move || {
        for byte in 10..14 {
            let landing = queue.card.take();
            cq.card.write(match byte {
                10 => landing.cqe(user_index(0)).carrying(&[byte]),
                _ => landing.fill(user_index(0), &[byte]),
            });
        }
    });

    let (mut receivers, mut expected) = (Several(queue.receiver), 10);
    let never: fn(&Completion) -> &[u8] = |_| unreachable!("each message is lent");
    while expected < 14 {
        let mut each = |_: &mut Completion, lent: Option<&[u8]>| {
            let message = lent.expect("it is lent");
            // SAFETY: the message has a byte, and loom judges the read.
            assert_eq!(unsafe { ring_read(NonNull::from(&message[0])) }, expected);
            expected += 1;
        };
        until(|| {
            (cq.poller
                .poll_in_place(&mut receivers, 2, true, Some(never), &mut each)
                != 0)
                .then_some(())
        });
    }
    card.join();
}

/// The handler owns the memory of a receive that is not posted again, and may write or free it. So the
/// poll must make no slice of it.
fn a_message_that_its_handler_may_take_is_not_borrowed() {
    let rig = Rig::<1>::new();
    let mut cq = rig.cq(0, 2);
    let [mut first, mut second] = [0, 1].map(|index| rig.receive_queue(cq.key, index, 1));
    second.receiver.post(7, rig.buffers[0].take()).unwrap();
    let card = spawn(move || cq.card.write(second.card.take().fill(user_index(1), &[10])));

    let borrow: fn(&Completion) -> &[u8] = |_| panic!("a slice of the handler's memory");
    let each = |shown: &mut Completion, lent: Option<&[u8]>| {
        assert_eq!((lent, Buffer::byte_in(&shown.moved())), (None, 10))
    };
    until(|| {
        let shown = (cq.poller).poll_in_place(&mut first.receiver, 1, false, Some(borrow), each);
        (shown == 1).then_some(())
    });
    card.join();
}

/// A receive that another queue's poll has shown is posted again by its own.
fn another_queues_receive_waits_its_turn() {
    let rig = Rig::<1>::new();
    let mut cq = rig.cq(0, 2);
    let [mut first, mut second] = [0, 1].map(|index| rig.receive_queue(cq.key, index, 1));
    second.receiver.post(7, rig.buffers[0].take()).unwrap();
    let card = spawn(move || {
        for byte in [10, 11] {
            cq.card
                .write(second.card.take().fill(user_index(1), &[byte]));
        }
    });

    for (receiver, byte) in [(&mut first.receiver, 10), (&mut second.receiver, 11)] {
        let each = |shown: &mut Completion, _: Option<&[u8]>| {
            assert_eq!((shown.id(), Buffer::byte_in(shown)), (7, byte))
        };
        until(|| (cq.poller.poll_in_place(receiver, 1, true, None, each) == 1).then_some(()));
    }
    card.join();
}

/// Arm, poll, sleep: whenever the two completions arrive, the poller does not sleep for ever.
fn arming_races_a_completion() {
    let rig = Rig::<2>::new();
    let mut cq = rig.cq(0, 2);
    let mut queue = rig.receive_queue(cq.key, 0, 2);
    for home in rig.buffers {
        queue.receiver.post(0, home.take()).unwrap();
    }
    let (events, finished) = (keep(AtomicU32::new(0)), keep(AtomicU32::new(0)));
    let card = spawn(move || {
        let mut fired = 0;
        // An arm fires once, if it has the current number and its index is behind the card's.
        let mut fire_if_armed = |card: &crate::card::CardCq| {
            let arm = card.latest_arm();
            if arm.is_some_and(|(sequence, index)| sequence == fired && card.is_ahead_of(index)) {
                fired += 1;
                events.store(fired, Ordering::Release);
            }
        };
        for _ in 0..2 {
            cq.card.write(queue.card.take().fill(user_index(0), &[1]));
            fire_if_armed(&cq.card);
        }
        until(|| {
            fire_if_armed(&cq.card);
            (finished.load(Ordering::Relaxed) == 1).then_some(())
        });
    });

    let (mut taken, mut counted) = (0, 0);
    while taken < 2 {
        let fired = events.load(Ordering::Acquire);
        while counted < fired {
            cq.poller.count_event();
            counted += 1;
        }
        // SAFETY: the shim takes stores to this page.
        unsafe { cq.poller.arm(Uar::PAGE, CqNumber::new(5), false) };
        taken += std::iter::from_fn(|| cq.poller.poll()).count();
        if taken < 2 {
            until(|| (events.load(Ordering::Relaxed) > counted).then_some(()));
        }
        reached(if taken < 2 {
            "woken"
        } else {
            "found by the poll"
        });
    }
    finished.store(1, Ordering::Relaxed);
    card.join();
}
