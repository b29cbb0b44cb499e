//! One producer, the card and the poller on a send ring.

use crate::card::{CardSendQueue, Wqe};
use crate::explore::{keep, reached, spawn, until};
use crate::mlx5::payload::Inline;
use crate::mlx5::request::Request;
use crate::mlx5::sq::{SendRing, SharedSendRing};
use crate::mlx5::user_index::Mode;
use crate::mlx5::wqe::SendGeometry;
use crate::rig::{Buffer, Rig, next_success, post_when_room};
use crate::types::Op;

list! {
    wqe_before_record: BOTH, 4;
    record_before_doorbell: SILICON, 4;
    send_slot_reuse: BOTH, 3;
    a_full_queue_is_flushed: BOTH, 2;
    quiet_requests_and_a_run_make_room: BOTH, 2;
    a_post_races_a_quiet_poll: SOFTWARE, 3, "refused", "admitted";
    a_count_of_room_races_a_quiet_poll: SOFTWARE, 3, "refused", "admitted";
    a_run_races_a_quiet_poll: SOFTWARE, 3, "refused", "admitted";
    a_shared_post_races_a_quiet_poll: SOFTWARE, 3, "refused", "admitted";
    buffer_reuse: BOTH, 3;
}

fn wqe_before_record() {
    post_in_every_way(CardSendQueue::fetch);
}

fn record_before_doorbell() {
    post_in_every_way(CardSendQueue::fetch_after_doorbell);
}

/// A BlueFlame WQE that wraps the ring, a batch, and a staged request.
fn post_in_every_way(fetch: fn(&mut CardSendQueue) -> Wqe) {
    const MESSAGES: [&[u8]; 4] = [&[1; 60], &[2], &[3], &[4]];
    let rig = Rig::<1>::new();
    let mut queue = rig.send_queue(rig.cq(0, 1).key, Mode::Plain, 4, 2);
    let card = spawn(move || {
        for message in MESSAGES {
            assert_eq!(fetch(&mut queue.card).message(), message);
        }
        queue.card
    });

    let send = |index: usize| Request::send(0, Inline(MESSAGES[index]));
    queue.sender.post(send(0)).unwrap();
    let mut batch = queue.sender.batch();
    batch.post(send(1)).unwrap();
    let buffer = rig.buffers[0].take().holding(3);
    batch.post(Request::send(0, buffer)).unwrap();
    batch.ring(true);
    queue.sender.stage(send(3)).unwrap();
    queue.sender.ring_staged();
    assert_eq!(card.join().check_doorbells(), 3);
}

/// Nothing asks for a signal, so the ring has to, and the third send takes the first one's place.
fn send_slot_reuse() {
    let rig = Rig::<0>::new();
    let mut cq = rig.cq(0, 4);
    let mut queue = rig.send_queue(cq.key, Mode::Plain, 2, 1);
    let send = |id: u64| Request::send(id, Inline(&b"abc"[id as usize..])).unsignalled();
    queue.sender.post(send(0)).unwrap();
    let card = spawn(move || {
        for id in 0..3 {
            assert_eq!(queue.card.execute(&mut cq.card), &b"abc"[id..]);
        }
    });
    let poller = spawn(move || {
        for id in 0..3 {
            assert_eq!(next_success(&mut cq.poller).id(), id);
        }
    });

    for id in 1..3 {
        post_when_room((), |()| queue.sender.post(send(id)));
    }
    queue.sender.flush();
    card.join();
    poller.join();
}

/// The no-op takes the spare place, while the poller may be freeing the others.
fn a_full_queue_is_flushed() {
    let rig = Rig::<0>::new();
    let mut cq = rig.cq(0, 4);
    let geometry = SendGeometry {
        has_spare: true,
        ..SendGeometry::new(3, 1, 0, 3, 4)
    };
    let mut queue = rig.send_queue_of(cq.key, Mode::Plain, geometry);
    for id in 0..3 {
        queue.sender.post(Request::nop(id).unsignalled()).unwrap();
    }
    let card = spawn(move || (0..4).for_each(|_| drop(queue.card.execute(&mut cq.card))));
    let poller =
        spawn(move || (0..3).for_each(|id| assert_eq!(next_success(&mut cq.poller).id(), id)));

    queue.sender.flush();
    card.join();
    poller.join();
    assert_eq!(queue.sender.outstanding(), 0);
}

/// Two quiet sends fill the ring. A run then takes a place that the poller has freed.
fn quiet_requests_and_a_run_make_room() {
    let rig = Rig::<1>::new();
    let mut cq = rig.cq(0, 4);
    let mut queue = rig.send_queue(cq.key, Mode::Plain, 2, 1);
    (queue
        .sender
        .post_many(&mut (0..2).map(|id| Request::send(id, Inline(b"q")).quiet())))
    .unwrap();
    let card = spawn(move || {
        for message in [b'q', b'q', 1] {
            assert_eq!(queue.card.execute(&mut cq.card), [message]);
        }
    });
    let poller = spawn(move || {
        let mut done = next_success(&mut cq.poller);
        // Once for each refusal of the run that it has seen.
        while done.op() == Op::RoomToSend {
            done = next_success(&mut cq.poller);
        }
        assert_eq!(done.id(), 9);
    });

    post_when_room(rig.buffers[0].take().holding(1), |buffer| {
        (queue.sender).post_run(9, buffer, |_, piece| Request::send(9, piece))
    });
    card.join();
    poller.join();
    assert_eq!(queue.sender.outstanding(), 0);
}

/// Quiet requests fill the ring, and a poll frees it while one more is posted in some way. A poster
/// that is refused sleeps until that poll gives something.
fn refuse_while_polling(is_refused: fn(&Rig<1>, &mut SendRing) -> bool) {
    let rig = Rig::<1>::new();
    let mut cq = rig.cq(0, 2);
    let mut queue = rig.send_queue(cq.key, Mode::Plain, 2, 1);
    for id in 0..2 {
        queue.sender.post(Request::nop(id).quiet()).unwrap();
        queue.card.execute(&mut cq.card);
    }
    let poller = spawn(move || cq.poller.poll().map(|done| done.op()));

    let is_refused = is_refused(&rig, &mut queue.sender);
    let told = poller.join();
    reached(if is_refused { "refused" } else { "admitted" });
    assert!(
        !is_refused || told == Some(Op::RoomToSend),
        "nothing ends the wait for room"
    );
}

fn a_post_races_a_quiet_poll() {
    refuse_while_polling(|_, sender| sender.stage(Request::nop(2)).is_err());
}

fn a_count_of_room_races_a_quiet_poll() {
    refuse_while_polling(|_, sender| sender.room() == 0);
}

fn a_run_races_a_quiet_poll() {
    refuse_while_polling(|rig, sender| {
        let buffer = rig.buffers[0].take().holding(1);
        (sender.post_run(9, buffer, |_, piece| Request::send(9, piece))).is_err()
    });
}

fn a_shared_post_races_a_quiet_poll() {
    refuse_while_polling(|_, sender| {
        // SAFETY: the sender does not post again.
        let shared = keep(unsafe { SharedSendRing::new(sender) });
        shared.post(Request::nop(2)).is_err()
    });
}

/// An unsignalled send's buffer comes back through a flush and its pool, and is written again.
fn buffer_reuse() {
    let rig = Rig::<1>::new();
    let mut cq = rig.cq(0, 2);
    let mut queue = rig.send_queue(cq.key, Mode::Plain, 4, 1);
    let card = spawn(move || {
        assert_eq!(queue.card.execute(&mut cq.card), [1]);
        assert_eq!(queue.card.execute(&mut cq.card), []);
    });
    let poller = spawn(move || {
        assert_eq!(Buffer::of(next_success(&mut cq.poller)).byte(), 1);
        assert!(cq.poller.poll().is_none(), "the no-op has no completion");
    });

    let buffer = rig.buffers[0].take().holding(1);
    let request = Request::send(0, buffer).unsignalled();
    queue.sender.post(request).unwrap();
    queue.sender.flush();
    drop(until(|| rig.buffers[0].try_take()).holding(2));
    card.join();
    poller.join();
}
