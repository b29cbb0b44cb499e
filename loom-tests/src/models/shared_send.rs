//! Several producers on the shared sender.

use crate::card::CardSendQueue;
use crate::explore::{Thread, keep, reached, spawn};
use crate::mlx5::payload::Inline;
use crate::mlx5::request::Request;
use crate::mlx5::sq::SharedSendRing;
use crate::mlx5::user_index::Mode;
use crate::rig::{Cq, Rig, next_success, post_when_room};
use crate::types::{Refusal, Refused};

list! {
    two_producers: BOTH, 2, "a doorbell each", "a shared doorbell";
    a_place_waits_for_its_doorbell: SOFTWARE, 2, "held", "free";
    an_only_place_is_never_held: SOFTWARE, 3;
    racing_flushes_share_a_no_op: SOFTWARE, 2;
    two_producers_lap_the_ring: SOFTWARE, 2;
    producers_share_a_count_of_room: SOFTWARE, 1;
    three_producers: BOTH, 1, "a doorbell each", "a shared doorbell";
    a_full_ring_refuses_without_waiting: SOFTWARE, 1;
}

fn shared_ring(depth: u32, wqebbs_each: u32) -> (&'static SharedSendRing, CardSendQueue, Cq) {
    let rig = Rig::<0>::new();
    let cq = rig.cq(0, 4);
    let queue = rig.send_queue(cq.key, Mode::Plain, depth, wqebbs_each);
    // SAFETY: the sender ends here, and its parts are kept until the execution ends.
    let ring = keep(unsafe { SharedSendRing::new(&queue.sender) });
    (ring, queue.card, cq)
}

/// The tens of an id are its producer. Ids from 20 up take two WQEBBs.
fn message(id: u8) -> Vec<u8> {
    vec![id; if id >= 20 { 50 } else { 1 }]
}

fn send(ring: &SharedSendRing, id: u8) -> Result<(), Refused<()>> {
    ring.post(Request::send(id.into(), Inline(&message(id))))
}

/// The card runs one send, and the poller takes its completion.
fn execute_and_poll(card: &mut CardSendQueue, cq: &mut Cq) -> u8 {
    let sent = card.execute(&mut cq.card);
    assert_eq!(sent, message(sent[0]));
    assert_eq!(next_success(&mut cq.poller).id(), sent[0].into());
    sent[0]
}

fn assert_all_in_order(arrived: &[u8], producers: &[&[u8]]) {
    for &own in producers {
        let seen: Vec<_> = arrived
            .iter()
            .copied()
            .filter(|id| own.contains(id))
            .collect();
        assert_eq!(seen, own);
    }
}

fn produce(ring: &'static SharedSendRing, ids: &'static [u8]) -> Thread<()> {
    spawn(move || {
        for &id in ids {
            post_when_room((), |()| send(ring, id));
        }
    })
}

fn two_producers() {
    race_with_room(&[&[0, 1], &[20]]);
}

fn three_producers() {
    race_with_room(&[&[0], &[10], &[20]]);
}

/// This thread is the card. The ring has room, so no post may fail or wait.
fn race_with_room(producers: &[&'static [u8]]) {
    let (ring, mut card, mut cq) = shared_ring(4, 2);
    let post_all =
        |&ids: &&'static [u8]| spawn(move || ids.iter().for_each(|&id| send(ring, id).unwrap()));
    let threads: Vec<_> = producers.iter().map(post_all).collect();
    let wqes = [(); 3].map(|()| card.fetch());
    threads.into_iter().for_each(Thread::join);

    let arrived = wqes.map(|wqe| {
        let sent = wqe.message();
        assert_eq!(sent, message(sent[0]));
        card.complete(&wqe, &mut cq.card);
        assert_eq!(next_success(&mut cq.poller).id(), sent[0].into());
        sent[0]
    });
    assert_all_in_order(&arrived, producers);
    reached(match card.check_doorbells() {
        3 => "a doorbell each",
        _ => "a shared doorbell",
    });
}

/// Wherever a producer is parked, the others return: loom would fail one that spun.
fn a_full_ring_refuses_without_waiting() {
    let (ring, mut card, mut cq) = shared_ring(2, 1);
    let unsignalled = move |id| ring.post(Request::nop(id).unsignalled());
    let threads = [0, 1].map(|id| spawn(move || unsignalled(id)));
    let own = unsignalled(2);
    let posts = threads.map(Thread::join).into_iter().chain([own]);
    let refusals: Vec<_> = posts.filter_map(Result::err).map(|it| it.reason).collect();
    assert_eq!(refusals, [Refusal::Full]);

    for _ in 0..2 {
        card.execute(&mut cq.card);
    }
    for _ in 0..2 {
        drop(next_success(&mut cq.poller));
    }
    card.check_doorbells();
}

/// The card runs a WQE from the record alone, and its place is wanted again while the producer
/// that wrote it may still be copying it to the register. Only then is a post refused, and a
/// completion is still to come.
fn a_place_waits_for_its_doorbell() {
    let (ring, mut card, mut cq) = shared_ring(4, 1);
    let successor = spawn(move || {
        assert_eq!(execute_and_poll(&mut card, &mut cq), 0);
        (10..13).for_each(|id| send(ring, id).unwrap());
        let is_refused = send(ring, 13).is_err();
        reached(if is_refused { "held" } else { "free" });
        while ring.outstanding() != 0 {
            execute_and_poll(&mut card, &mut cq);
        }
        // A doorbell that they have shared holds none of their places.
        send(ring, 14).unwrap();
        assert_eq!(execute_and_poll(&mut card, &mut cq), 14);
        card
    });
    send(ring, 0).unwrap();
    successor.join().check_doorbells();
}

/// No later request could end a wait for the only place, so it is free as soon as it is polled.
fn an_only_place_is_never_held() {
    let (ring, mut card, mut cq) = shared_ring(1, 1);
    let successor = spawn(move || {
        for id in [0, 1] {
            assert_eq!(execute_and_poll(&mut card, &mut cq), id);
            send(ring, id + 1).unwrap();
        }
        assert_eq!(execute_and_poll(&mut card, &mut cq), 2);
        card
    });
    send(ring, 0).unwrap();
    successor.join().check_doorbells();
}

/// A queue that held only no-ops could refuse a post, and then give nothing to end its wait.
fn racing_flushes_share_a_no_op() {
    let (ring, mut card, mut cq) = shared_ring(4, 1);
    ring.post(Request::nop(1).unsignalled()).unwrap();
    let flushers = [(); 2].map(|()| spawn(move || ring.flush()));
    flushers.into_iter().for_each(Thread::join);
    (2..4).for_each(|id| send(ring, id).unwrap());
    (0..4).for_each(|_| drop(card.execute(&mut cq.card)));
    (1..4).for_each(|id| assert_eq!(next_success(&mut cq.poller).id(), id));
    card.check_doorbells();
}

/// Two producers take turns in one place.
fn two_producers_lap_the_ring() {
    const PRODUCERS: [&[u8]; 2] = [&[0], &[10]];
    let (ring, mut card, mut cq) = shared_ring(1, 1);
    let threads = PRODUCERS.map(|ids| produce(ring, ids));
    let arrived = [(); 2].map(|()| execute_and_poll(&mut card, &mut cq));
    threads.into_iter().for_each(Thread::join);
    assert_all_in_order(&arrived, &PRODUCERS);
    card.check_doorbells();
}

/// One producer counts the places that the poller has freed, and the other may trust that count.
fn producers_share_a_count_of_room() {
    const PRODUCERS: [&[u8]; 2] = [&[2], &[10]];
    let (ring, mut card, mut cq) = shared_ring(2, 1);
    (0..2).for_each(|id| send(ring, id).unwrap());
    let threads = PRODUCERS.map(|ids| spawn(move || send(ring, ids[0]).is_ok()));
    for id in 0..2 {
        assert_eq!(execute_and_poll(&mut card, &mut cq), id);
    }
    let posted = threads.map(Thread::join);
    for _ in posted.iter().filter(|&&posted| posted) {
        execute_and_poll(&mut card, &mut cq);
    }
    assert_eq!(ring.outstanding(), 0);
    card.check_doorbells();
}
