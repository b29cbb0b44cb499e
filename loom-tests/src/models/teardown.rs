//! Queues that come and go while their CQ is polled.

use crate::card::CqeImage;
use crate::explore::{reached, spawn, until};
use crate::mlx5::cq::abandon_sends;
use crate::mlx5::payload::Inline;
use crate::mlx5::request::Request;
use crate::mlx5::rq::ReceivePoster;
use crate::mlx5::user_index::Mode;
use crate::mlx5::user_index::QueueState;
use crate::rig::{Buffer, QP, Rig, next_success, user_index};
use crate::types::Cause;

list! {
    dropping_a_polled_qp: SOFTWARE, 2, "delivered", "skipped";
    creating_a_qp_races_a_stray_cqe: SOFTWARE, 4, "closed", "retired";
    a_reset_waits_for_a_cqe: BOTH, 4;
    stopping_races_a_poll: SOFTWARE, 3;
    salvage_races_a_post: SOFTWARE, 3, "given back at once", "given back later";
}

/// A QP with a CQE in the ring is dropped, while a neighbour's CQEs lap that ring.
fn dropping_a_polled_qp() {
    const DROPPED: u64 = 9;
    let rig = Rig::<3>::new();
    let mut cq = rig.cq(0, 2);
    let mut dropped = rig.send_queue(cq.key, Mode::Plain, 1, 1);
    let mut neighbour = rig.receive_queue(cq.key, 1, 2);
    for id in 0..2 {
        let buffer = rig.buffers[id as usize].take();
        neighbour.receiver.post(id, buffer).unwrap();
    }
    let buffer = rig.buffers[2].take();
    dropped.sender.post(Request::send(DROPPED, buffer)).unwrap();
    cq.card
        .write(neighbour.card.take().fill(user_index(1), &[0]));
    dropped.card.execute(&mut cq.card);

    let card = spawn(move || {
        cq.card
            .write(neighbour.card.take().fill(user_index(1), &[1]))
    });
    let poller = spawn(move || {
        assert_eq!(next_success(&mut cq.poller).id(), 0);
        let mut id = next_success(&mut cq.poller).id();
        reached(if id == DROPPED {
            "delivered"
        } else {
            "skipped"
        });
        if id == DROPPED {
            id = next_success(&mut cq.poller).id();
        }
        assert_eq!(id, 1);
    });

    let side = &rig.entry(0).send.side;
    side.retire(cq.key);
    let mark = cq.layout.mark(None);
    until(|| cq.layout.has_passed(mark).then_some(()));
    side.close();
    dropped.slots.free();
    card.join();
    poller.join();
    assert!(rig.buffers.iter().all(|home| home.is_free()));
}

/// No post orders this CQE behind the table entry that it names, so the table entry has to order itself.
fn creating_a_qp_races_a_stray_cqe() {
    let rig = Rig::<0>::new();
    let mut cq = rig.cq(0, 2);
    cq.card
        .write(CqeImage::new(CqeImage::SEND, user_index(1), 0));
    let end = cq.layout.mark(None);
    let poller = spawn(move || match cq.poller.poll() {
        Some(done) => {
            assert_eq!(done.status().unwrap_err().cause, Cause::Malformed);
            reached("closed");
        }
        None => reached("retired"),
    });

    let queue = rig.receive_queue(cq.key, 1, 1);
    // The poller may first see the entry in any of the modes of a QP's life.
    rig.entry(1).disown_until(cq.key, end);
    rig.entry(1).stop_disowning(cq.key, end);
    rig.entry(1).receive.retire(cq.key);
    poller.join();
    queue.slots.free();
}

/// The thread that resets a QP looks into the ring for the CQE of its last no-op.
fn a_reset_waits_for_a_cqe() {
    let rig = Rig::<0>::new();
    let mut cq = rig.cq(0, 2);
    let mut queue = rig.send_queue(cq.key, Mode::Plain, 2, 1);
    queue.sender.post(Request::nop(0)).unwrap();
    let card = spawn(move || queue.card.execute(&mut cq.card));

    let last = queue.sender.last_wqe_counter().unwrap();
    until(|| cq.layout.unpolled().find(|cqe| cqe.wqe_counter == last));
    card.join();
}

/// Another thread stops a QP. A request that the card had finished is not reported as stopped.
fn stopping_races_a_poll() {
    let rig = Rig::<0>::new();
    let mut cq = rig.cq(0, 2);
    let mut queue = rig.send_queue(cq.key, Mode::Plain, 2, 1);
    for id in 0..2 {
        queue.sender.post(Request::send(id, Inline(b"x"))).unwrap();
    }
    // The kernel returns from the stop only once the card has let go.
    let state = &rig.entry(0).send.state;
    let stopper = spawn(move || {
        queue.card.execute(&mut cq.card);
        state.set(QueueState::Stopped);
    });

    until(|| (state.get() == QueueState::Stopped).then_some(()));
    let (side, slots) = (&rig.entry(0).send, queue.slots);
    cq.poller.salvage_ring();
    // SAFETY: this is the poller, and the card has let go.
    unsafe { abandon_sends(side, slots.ring(), QP, cq.poller.salvaged()) };
    let outcomes: Vec<_> = std::iter::from_fn(|| cq.poller.poll())
        .map(|done| (done.id(), done.cause()))
        .collect();
    assert_eq!(outcomes, [(0, None), (1, Some(Cause::Stopped))]);
    stopper.join();
}

/// The card has gone, so no CQE orders the poller behind a post that has not noticed.
fn salvage_races_a_post() {
    let rig = Rig::<1>::new();
    let mut cq = rig.cq(0, 2);
    let mut queue = rig.send_queue(cq.key, Mode::Plain, 2, 1);
    let (side, slots) = (&rig.entry(0).send, queue.slots);
    let mut salvage = move || {
        cq.poller.salvage_ring();
        // SAFETY: this is the poller, and there is no card.
        unsafe { abandon_sends(side, slots.ring(), QP, cq.poller.salvaged()) };
        let done = cq.poller.poll()?;
        assert_eq!((done.id(), done.cause()), (7, Some(Cause::Stopped)));
        assert_eq!(Buffer::of(done).byte(), 1);
        Some(())
    };
    let sender = spawn(move || {
        let buffer = rig.buffers[0].take().holding(1);
        queue.sender.post(Request::send(7, buffer)).unwrap();
    });

    let early = salvage();
    sender.join();
    assert_ne!(early, salvage(), "it comes back exactly once");
    reached(early.map_or("given back later", |()| "given back at once"));
}
