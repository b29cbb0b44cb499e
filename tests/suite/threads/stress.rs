//! Every half on its own thread, with each message counted at both ends.

use std::time::Instant;
use std::{env, thread};

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{
    Buffer, CompletionQueue, Inline, Pool, QpOptions, Refused, Request, Sender, SharedSender,
    SrqOptions,
};

use super::{next_success, post_when_room};
use crate::harness::{Outcome, Rig, connect, named_device, on_any_card, on_fabric, until};

/// Two share a sender, whose peer has its own receive queue. The third's peer uses an SRQ.
const PRODUCERS: u64 = 3;
const DEPTH: u32 = 500;
const LONGEST: usize = 104;

/// A message's id is its serial number and its producer, and its bytes repeat that id.
fn id(producer: u64, serial: u64) -> u64 {
    serial * PRODUCERS + producer
}

fn with_message<T>(id: u64, use_it: impl FnOnce(&[u8]) -> T) -> T {
    let bytes = [id.to_le_bytes(); LONGEST / 8];
    use_it(bytes[..=(id % 13) as usize].as_flattened())
}

fn buffer_for(pool: &mut Pool, id: u64) -> Buffer {
    let mut buffer = until(|| pool.take());
    with_message(id, |bytes| buffer.set(bytes)).expect("a buffer that is big enough");
    buffer
}

/// Inline and from buffers in turn, and mostly unsignalled.
fn post_shared(sender: &SharedSender, mut pool: Pool, producer: u64, count: u64) {
    for id in (0..count).map(|serial| id(producer, serial)) {
        match id % 4 {
            0 => post_when_room(buffer_for(&mut pool, id), |buffer| sender.send(id, buffer)),
            _ => with_message(id, |bytes| {
                post_when_room((), |()| {
                    sender.post(Request::send(id, Inline(bytes)).unsignalled())
                });
            }),
        }
    }
    sender.flush();
}

/// In batches of up to 16, each cut short if the queue fills.
fn post_batches(sender: &mut Sender, mut pool: Pool, producer: u64, count: u64) {
    let mut serial = 0;
    while serial < count {
        until(|| (sender.room() != 0).then_some(()));
        let end = count.min(serial + u64::from(sender.room()).min(1 + serial % 16));
        let mut batch = sender.batch();
        for id in (serial..end).map(|serial| id(producer, serial)) {
            batch.send(id, buffer_for(&mut pool, id)).expect("room");
        }
        serial = end;
    }
}

fn refill(mut pool: Pool, count: u64, mut post: impl FnMut(Buffer) -> Result<(), Refused<Buffer>>) {
    for _ in 0..count {
        post_when_room(until(|| pool.take()), &mut post);
    }
}

/// Takes `each` completions for each producer, in that producer's order, and then finds no more.
fn count(cq: &mut CompletionQueue, each: u64, id_of: impl Fn(mlx5_direct::Completion) -> u64) {
    let mut serials = [0; PRODUCERS as usize];
    for _ in 0..each * PRODUCERS {
        let found = id_of(next_success(cq));
        let serial = &mut serials[(found % PRODUCERS) as usize];
        assert_eq!(found / PRODUCERS, *serial, "lost, doubled or reordered");
        *serial += 1;
    }
    assert_eq!(serials, [each; PRODUCERS as usize]);
    assert!(cq.poll().is_none());
}

fn stress(rig: &Rig, each: u64) -> Outcome {
    let options = QpOptions::default().max_inline(LONGEST as u32);
    let sending = options.clone().send_depth(DEPTH).receive_depth(0);
    let receiving = options.send_depth(0).receive_depth(DEPTH);
    let mut sent = rig.a.device.create_cq(4 * DEPTH)?;
    let mut received = rig.b.device.create_cq(4 * DEPTH)?;
    let mut srq = rig.b.pd.create_srq(&SrqOptions::new(DEPTH))?;
    let pair = |receiving: QpOptions| -> anyhow::Result<_> {
        let a = rig.a.pd.create_qp(&sending, &sent, &sent)?;
        let b = rig.b.pd.create_qp(&receiving, &received, &received)?;
        connect(&a, &b)?;
        Ok((a.split().0, b.split().1))
    };
    let (shared, mut receiver) = pair(receiving.clone())?;
    let (mut single, _on_srq) = pair(receiving.srq(&srq))?;
    let shared = &shared.into_shared();
    let pool = |host: &crate::harness::Host| host.pd.create_pool(2 * DEPTH as usize, LONGEST);
    let [first, second, third] = [pool(&rig.a)?, pool(&rig.a)?, pool(&rig.a)?];
    let [own_pool, srq_pool] = [pool(&rig.b)?, pool(&rig.b)?];

    thread::scope(|threads| {
        threads.spawn(move || post_shared(shared, first, 0, each));
        threads.spawn(move || post_shared(shared, second, 1, each));
        threads.spawn(|| post_batches(&mut single, third, 2, each));
        threads.spawn(|| refill(own_pool, 2 * each, |buffer| receiver.recv(0, buffer)));
        threads.spawn(|| refill(srq_pool, each, |buffer| srq.recv(0, buffer)));
        threads.spawn(|| count(&mut sent, each, |done| done.id()));
        count(&mut received, each, |done| {
            let id = u64::from_le_bytes(*done.data().first_chunk().expect("an id"));
            with_message(id, |bytes| assert_eq!(done.data(), bytes));
            id
        });
    });
    assert_eq!((receiver.outstanding(), srq.outstanding()), (0, 0));
    Ok(())
}

/// `MLX5_TEST_MESSAGES` sets how many.
#[test]
fn no_message_is_lost_doubled_or_reordered() -> Outcome {
    let messages = match env::var("MLX5_TEST_MESSAGES") {
        Ok(count) => count.trim().replace('_', "").parse()?,
        Err(_) if named_device().is_some() => 3_000,
        Err(_) => 30_000_u64,
    };
    let (each, start) = (messages.div_ceil(PRODUCERS), Instant::now());
    if named_device().is_some() {
        on_any_card(|rig| stress(rig, each))?;
    } else {
        on_fabric(Fabric::new(), Profile::roce(), |rig| stress(rig, each))?;
    }
    println!("{} messages in {:.1?}", each * PRODUCERS, start.elapsed());
    Ok(())
}
