//! Our side of each single call, written as a user's crate would be.

use std::ptr;

use mlx5_direct::raw::Segment;
use mlx5_direct::tagged::Event;
use mlx5_direct::{
    Buffer, Cause, Completion, LocalKey, Pool, RemoteKey, RemoteSlice, Request, Sender,
    SharedSender, Source, Target, UnexpectedCount,
};

use crate::meter::cpu;
use crate::ours::{Endpoint, Verbs};
use crate::workload::{Arguments, BATCH, MESSAGE, ROUND, SPREAD, TAG_ROUND};

const ROOM: &str = "the queue has room";

pub type Loop<T> = fn(&mut T, &Arguments);

/// Where a request's memory comes from.
pub trait Memory: Source + Target {
    /// The distance between the memory of one request and the next.
    const STRIDE: u64;

    fn next(pool: &mut Pool, arguments: &Arguments, id: u64) -> Self;
}

/// A post takes a buffer from its pool, and the poll gives it back by dropping the completion.
impl Memory for Buffer {
    const STRIDE: u64 = MESSAGE as u64;

    #[inline(always)]
    fn next(pool: &mut Pool, _: &Arguments, _: u64) -> Self {
        pool.take().expect("a free buffer")
    }
}

impl Memory for Segment {
    const STRIDE: u64 = 1;

    #[inline(always)]
    fn next(_: &mut Pool, arguments: &Arguments, id: u64) -> Self {
        let address = ptr::with_exposed_provenance_mut((arguments.address + id) as usize);
        // SAFETY: the bytes are the pool's, which outlives the queues and lends no buffer meanwhile.
        unsafe { Segment::new(address, arguments.len, LocalKey::new(arguments.local_key)) }
    }
}

pub fn find<M: Memory>(name: &str) -> Option<Loop<Verbs>> {
    Some(match name {
        "send_inline8" => |verbs, arguments| send_inline8(&mut verbs.senders[0], arguments),
        "send_inline_any" => send_inline_any,
        "send_shared" => |verbs, arguments| {
            send_shared(verbs.shared.as_ref().expect("a shared sender"), arguments);
        },
        "write_one" => write_one::<M>,
        "write_spread" => write_spread::<M>,
        "write_batch" => write_batch::<M>,
        "write_batch_by_calls" => write_batch_by_calls::<M>,
        "recv" => recv::<M>,
        "srq_recv" => srq_recv::<M>,
        "tag_add" => tag_add::<M>,
        "tag_del" => tag_del,
        "tag_sync" => tag_sync,
        "poll_send" => poll::<Sent>,
        "poll_recv" | "poll_srq_recv" => poll::<Received>,
        "poll_match" => poll::<Matched>,
        "poll_send_batch" | "retire_batch" => poll_batch::<Sent>,
        "poll_recv_batch" => poll_batch::<Received>,
        "poll_send_lfence" => poll::<Fenced<Sent>>,
        "poll_recv_lfence" => poll::<Fenced<Received>>,
        "poll_match_lfence" => poll::<Fenced<Matched>>,
        "poll_send_batch_lfence" => poll_batch::<Fenced<Sent>>,
        "poll_recv_batch_lfence" => poll_batch::<Fenced<Received>>,
        "poll_empty" => poll_empty,
        "drain" => drain,
        _ => return None,
    })
}

pub fn find_tagged(name: &str) -> Option<Loop<Endpoint>> {
    Some(match name {
        "tagged_post" => tagged_post,
        "tagged_poll" => tagged_poll,
        _ => return None,
    })
}

#[inline(never)]
pub fn send_inline8(sender: &mut Sender, arguments: &Arguments) {
    for id in 0..ROUND {
        sender.send_inline(id, &arguments.payload[..8]).expect(ROOM);
    }
}

fn send_inline_any(verbs: &mut Verbs, arguments: &Arguments) {
    let sender = &mut verbs.senders[0];
    for id in 0..ROUND {
        let bytes = &arguments.payload[..arguments.inline_len as usize];
        sender.send_inline(id, bytes).expect(ROOM);
    }
}

#[inline(never)]
pub fn send_shared(sender: &SharedSender, arguments: &Arguments) {
    for id in 0..ROUND {
        sender.send_inline(id, &arguments.payload[..8]).expect(ROOM);
    }
}

#[inline(always)]
fn remote(arguments: &Arguments, id: u64) -> RemoteSlice {
    let key = RemoteKey::new(arguments.remote_key);
    RemoteSlice::new(arguments.remote_address + id, arguments.len.into(), key)
}

fn write_one<M: Memory>(verbs: &mut Verbs, arguments: &Arguments) {
    let (sender, pool) = (&mut verbs.senders[0], &mut verbs.pool);
    for id in 0..ROUND {
        let source = M::next(pool, arguments, id);
        sender.write(id, source, remote(arguments, id)).expect(ROOM);
    }
}

fn write_spread<M: Memory>(verbs: &mut Verbs, arguments: &Arguments) {
    for id in 0..ROUND {
        let source = M::next(&mut verbs.pool, arguments, id);
        let sender = &mut verbs.senders[(id * SPREAD) as usize];
        sender.write(id, source, remote(arguments, id)).expect(ROOM);
    }
}

fn write_batch<M: Memory>(verbs: &mut Verbs, arguments: &Arguments) {
    let (sender, pool) = (&mut verbs.senders[0], &mut verbs.pool);
    for first in (0..ROUND).step_by(BATCH as usize) {
        // The arguments are loaded once for each batch.
        let arguments = &Arguments {
            sum: 0.into(),
            ..*arguments
        };
        let write = |id| Request::write(id, M::next(pool, arguments, id), remote(arguments, id));
        let sent = sender.post_many(&mut (first..first + BATCH).map(write));
        assert!(matches!(sent, Ok(count) if count == BATCH as usize));
    }
}

fn write_batch_by_calls<M: Memory>(verbs: &mut Verbs, arguments: &Arguments) {
    let (sender, pool) = (&mut verbs.senders[0], &mut verbs.pool);
    for first in (0..ROUND).step_by(BATCH as usize) {
        // The arguments are loaded once for each batch.
        let arguments = &Arguments {
            sum: 0.into(),
            ..*arguments
        };
        let mut batch = sender.batch();
        for id in first..first + BATCH {
            let source = M::next(pool, arguments, id);
            batch.write(id, source, remote(arguments, id)).expect(ROOM);
        }
        batch.ring();
    }
}

fn recv<M: Memory>(verbs: &mut Verbs, arguments: &Arguments) {
    let (receiver, pool) = (&mut verbs.receivers[0], &mut verbs.pool);
    for id in 0..ROUND {
        receiver.recv(id, M::next(pool, arguments, id)).expect(ROOM);
    }
}

fn srq_recv<M: Memory>(verbs: &mut Verbs, arguments: &Arguments) {
    let (srq, pool) = (verbs.srq.as_mut().expect("an SRQ"), &mut verbs.pool);
    for id in 0..ROUND {
        srq.recv(id, M::next(pool, arguments, id)).expect(ROOM);
    }
}

fn tag_add<M: Memory>(verbs: &mut Verbs, arguments: &Arguments) {
    let (list, pool) = (verbs.list.as_mut().expect("a tag list"), &mut verbs.pool);
    verbs.handles.clear();
    let places = &mut verbs.handles.spare_capacity_mut()[..TAG_ROUND as usize];
    for (id, place) in (0..).zip(places) {
        let target = M::next(pool, arguments, id);
        place.write((list.add(id, arguments.tag + id, arguments.mask, target)).expect(ROOM));
    }
    // SAFETY: the loop has written that many. Like the C loops, it stores a handle and no length.
    unsafe { verbs.handles.set_len(TAG_ROUND as usize) };
}

fn tag_del(verbs: &mut Verbs, _: &Arguments) {
    let list = verbs.list.as_mut().expect("a tag list");
    for (id, &handle) in (0..).zip(&verbs.handles) {
        list.remove(id, handle).expect(ROOM);
    }
}

fn tag_sync(verbs: &mut Verbs, _: &Arguments) {
    let list = verbs.list.as_mut().expect("a tag list");
    list.sync(0, UnexpectedCount::default()).expect(ROOM);
}

/// What a poll reads of a completion, besides its status.
trait Reading {
    const COUNT: u64 = ROUND;

    fn read(done: &Completion) -> u64;

    #[inline(always)]
    fn checked(done: Completion) -> u64 {
        assert!(done.is_ok());
        Self::read(&done)
    }
}

struct Sent;
struct Received;
struct Matched;
/// Adds the `lfence` that libmlx5 has for each CQE.
struct Fenced<R>(R);

impl Reading for Sent {
    #[inline(always)]
    fn read(done: &Completion) -> u64 {
        done.id()
    }
}

impl Reading for Received {
    #[inline(always)]
    fn read(done: &Completion) -> u64 {
        done.id() + done.byte_len() as u64
    }
}

impl Reading for Matched {
    const COUNT: u64 = TAG_ROUND;

    #[inline(always)]
    fn read(done: &Completion) -> u64 {
        done.id() + done.byte_len() as u64 + done.tag().expect("a match")
    }
}

impl<R: Reading> Reading for Fenced<R> {
    const COUNT: u64 = R::COUNT;

    #[inline(always)]
    fn read(done: &Completion) -> u64 {
        cpu::load_fence();
        R::read(done)
    }
}

fn poll<R: Reading>(verbs: &mut Verbs, arguments: &Arguments) {
    for _ in 0..R::COUNT {
        let done = verbs.cq.poll().expect("a completion");
        arguments.add(R::checked(done));
    }
}

fn poll_batch<R: Reading>(verbs: &mut Verbs, arguments: &Arguments) {
    for _ in 0..R::COUNT / BATCH {
        let mut sum = 0;
        let taken = (verbs.cq).poll_each(BATCH as usize, |done| sum += R::checked(done));
        assert!(taken == BATCH as usize);
        arguments.add(sum);
    }
}

fn poll_empty(verbs: &mut Verbs, _: &Arguments) {
    for _ in 0..ROUND {
        assert!(verbs.cq.poll().is_none());
    }
}

/// Takes the completions of list operations, and of the receives that they removed.
fn drain(verbs: &mut Verbs, _: &Arguments) {
    while let Some(done) = verbs.cq.poll() {
        let cause = done.status().map_err(|failure| failure.cause);
        assert!(matches!(cause, Ok(()) | Err(Cause::Removed)), "{done:?}");
    }
}

fn tagged_post(ours: &mut Endpoint, arguments: &Arguments) {
    for id in 0..BATCH {
        let tag = arguments.tag + id;
        let target = ours.targets.take().expect("a free buffer");
        (ours.endpoint.recv(id, tag, arguments.mask, target)).expect(ROOM);
        let mut source = ours.sources.take().expect("a free buffer");
        (source.set(&arguments.payload[..arguments.inline_len as usize])).expect(ROOM);
        ours.endpoint.send(id, ours.peer, tag, source).expect(ROOM);
    }
}

fn tagged_poll(ours: &mut Endpoint, arguments: &Arguments) {
    while let Some(event) = ours.endpoint.poll() {
        arguments.add(match event {
            Event::Sent(done) if done.status().is_ok() => done.id(),
            Event::Received(done) if done.status().is_ok() => {
                let message = done.envelope().expect("a message");
                done.id() + message.len as u64 + message.tag
            }
            other => panic!("{other:?}"),
        });
    }
}
