//! Programs that post requests and reap their completions. peer/sends.c has libmlx5's.

use mlx5_direct::{
    Buffer, BufferList, Completion, CompletionQueue, Held, Pool, RemoteSlice, Request, Sender,
    Source,
};

use super::Loop;
use super::Set::{Other, Whole};
use super::program::{FREE, Program, ROOM, RUN, Setup, drain, first_word, stamp, theirs, versus};
use super::traffic::Traffic::{Copies, Requests, WriteRuns};
use crate::card::opcode::{FETCH_ADD, READ, SEND, WRITE, WRITE_IMMEDIATE};
use crate::meter::cpu;
use crate::probe::Probe;
use crate::stand_in::Transport::{Ud, Xrc};

const SMALL: Setup = Setup::sending(64);
pub const BLOCKS: Setup = Setup::sending(4096);
const LISTS: Setup = Setup {
    send_segments: 2,
    ..SMALL
};

#[rustfmt::skip]
pub const ROWS: &[Loop] = &[
    versus!("send_buffer", Whole, SMALL, Requests(SEND), reap, send, "send_buffer"),
    versus!("send_inline_24", Whole, Setup::sending(24), Requests(SEND), reap, send_inline, "send_inline"),
    versus!("send_inline_64", Whole, SMALL, Requests(SEND), reap, send_inline, "send_inline"),
    versus!("write_4k", Whole, BLOCKS, Requests(WRITE), reap_runs, write, "write_4k"),
    versus!("read_4k", Whole, BLOCKS, Requests(READ), reap_reads, read, "read_4k"),
    versus!("write_4k_many", Whole, BLOCKS, Requests(WRITE), reap_each, write_many, "write_many"),
    versus!("write_imm_send", Whole, SMALL, Requests(WRITE_IMMEDIATE), reap, write_immediate, "write_imm"),
    versus!("send_list_of_2", Whole, LISTS, Requests(SEND), reap_lists, send_list, "send_list"),
    versus!("send_frozen_to_3", Whole, SMALL.qps(3), Copies, reap, send_frozen, "send_copies"),
    versus!("ud_send", Whole, SMALL.on(Ud), Requests(SEND), reap, send_datagram, "ud_send"),
    versus!("xrc_send", Whole, SMALL.on(Xrc), Requests(SEND), reap, send_xrc, "xrc_send"),
    versus!("fetch_add", Whole, Setup::sending(8), Requests(FETCH_ADD), reap_values, fetch_add, "fetch_add"),
    Loop::new("write_run_x16", Other)
        .ours(write_runs::<false>)
        .fenced(write_runs::<true>)
        .libmlx5(|probe, peer| theirs(probe, peer, &BLOCKS, WriteRuns, "write_run")),
];

/// The completion's drop gives its buffer back.
#[inline(never)]
fn on_sent(program: &mut Program, done: Completion) {
    done.status().expect("a success");
    program.sum += 1;
}

#[inline(never)]
fn on_fetched(program: &mut Program, done: Completion) {
    done.status().expect("a success");
    program.sum += first_word(&done.into_buffer().expect("its buffer"));
}

#[inline(never)]
fn on_list_sent(program: &mut Program, done: Completion) {
    done.status().expect("a success");
    let Some(Held::List(mut list)) = done.into_memory() else {
        panic!("no list came back");
    };
    list.clear();
    program.lists.push(list);
    program.sum += 1;
}

fn reap<const FENCED: bool>(cq: &mut CompletionQueue, program: &mut Program) {
    drain::<FENCED, 1>(cq, program, on_sent);
}

fn reap_runs<const FENCED: bool>(cq: &mut CompletionQueue, program: &mut Program) {
    drain::<FENCED, RUN>(cq, program, on_sent);
}

fn reap_reads<const FENCED: bool>(cq: &mut CompletionQueue, program: &mut Program) {
    drain::<FENCED, RUN>(cq, program, on_fetched);
}

fn reap_values<const FENCED: bool>(cq: &mut CompletionQueue, program: &mut Program) {
    drain::<FENCED, 1>(cq, program, on_fetched);
}

fn reap_lists<const FENCED: bool>(cq: &mut CompletionQueue, program: &mut Program) {
    drain::<FENCED, 1>(cq, program, on_list_sent);
}

fn reap_each<const FENCED: bool>(cq: &mut CompletionQueue, program: &mut Program) {
    let mut each = |done: Completion| {
        if FENCED && done.id().is_multiple_of(RUN) {
            cpu::load_fence();
        }
        on_sent(program, done);
    };
    while cq.poll_each(RUN as usize, &mut each) != 0 {}
}

/// Gives each QP a run of requests, numbered from `next` on.
#[inline(always)]
fn runs(senders: &mut [Sender], next: &mut u64, mut post: impl FnMut(&mut Sender, u64)) {
    for sender in senders {
        for id in *next..*next + RUN {
            post(sender, id);
        }
        *next += RUN;
    }
}

#[inline(always)]
pub fn numbered(pool: &mut Pool, id: u64) -> Buffer {
    let mut buffer = pool.take().expect(FREE);
    stamp(&mut buffer, id);
    buffer
}

/// Each request of a run has remote memory of its own.
#[inline(always)]
pub fn remote(first: &RemoteSlice, len: usize, id: u64) -> RemoteSlice {
    let len = len as u64;
    RemoteSlice::new(first.address() + id % RUN * len, len, first.key())
}

#[inline(always)]
pub fn write_one_signal_in_16(sender: &mut Sender, id: u64, source: impl Source, to: RemoteSlice) {
    let mut request = Request::write(id, source, to);
    if id % RUN != RUN - 1 {
        request = request.unsignalled();
    }
    assert!(sender.post(request).is_ok(), "{ROOM}");
}

fn send(it: &mut Program) {
    runs(&mut it.senders, &mut it.next, |sender, id| {
        sender.send(id, numbered(&mut it.pool, id)).expect(ROOM);
    });
}

fn send_inline(it: &mut Program) {
    runs(&mut it.senders, &mut it.next, |sender, id| {
        stamp(&mut it.message, id);
        sender.send_inline(id, &it.message[..it.len]).expect(ROOM);
    });
}

fn write(it: &mut Program) {
    runs(&mut it.senders, &mut it.next, |sender, id| {
        let source = numbered(&mut it.pool, id);
        write_one_signal_in_16(sender, id, source, remote(&it.remote, it.len, id));
    });
}

fn read(it: &mut Program) {
    runs(&mut it.senders, &mut it.next, |sender, id| {
        let target = it.pool.take().expect(FREE);
        let mut request = Request::read(id, target, remote(&it.remote, it.len, id));
        if id % RUN != RUN - 1 {
            request = request.unsignalled();
        }
        sender.post(request).expect(ROOM);
    });
}

fn write_many(it: &mut Program) {
    for sender in &mut it.senders {
        let to = |id| remote(&it.remote, it.len, id);
        let write = |id| Request::write(id, numbered(&mut it.pool, id), to(id));
        let posted = sender.post_many(&mut (it.next..it.next + RUN).map(write));
        assert!(matches!(posted, Ok(count) if count == RUN as usize));
        it.next += RUN;
    }
}

fn write_immediate(it: &mut Program) {
    runs(&mut it.senders, &mut it.next, |sender, id| {
        let to = remote(&it.remote, it.len, id);
        let request = Request::write(id, numbered(&mut it.pool, id), to);
        sender.post(request.immediate(id as u32)).expect(ROOM);
    });
}

fn send_list(it: &mut Program) {
    runs(&mut it.senders, &mut it.next, |sender, id| {
        let mut list = it.lists.pop().expect("a free list");
        list.push(numbered(&mut it.pool, id)).expect(ROOM);
        list.push(it.pool.take().expect(FREE)).expect(ROOM);
        sender.send(id, list).expect(ROOM);
    });
}

fn send_frozen(it: &mut Program) {
    for id in it.next..it.next + RUN {
        let message = numbered(&mut it.pool, id).freeze();
        for sender in &mut it.senders {
            sender.send(id, message.clone()).expect(ROOM);
        }
    }
    it.next += RUN;
}

fn send_datagram(it: &mut Program) {
    let to = it.recipient.as_ref().expect("a recipient");
    runs(&mut it.senders, &mut it.next, |sender, id| {
        let request = Request::send(id, numbered(&mut it.pool, id));
        sender.post(request.to(to)).expect(ROOM);
    });
}

fn send_xrc(it: &mut Program) {
    runs(&mut it.senders, &mut it.next, |sender, id| {
        let request = Request::send(id, numbered(&mut it.pool, id));
        sender.post(request.to_srq(it.remote_srq)).expect(ROOM);
    });
}

fn fetch_add(it: &mut Program) {
    runs(&mut it.senders, &mut it.next, |sender, id| {
        let (result, at) = (it.pool.take().expect(FREE), remote(&it.remote, it.len, id));
        (sender.post(Request::fetch_add(id, result, at, id))).expect(ROOM);
    });
}

#[inline(never)]
fn on_run_done(program: &mut Program, done: Completion) {
    done.status().expect("a success");
    program.lists.push(done.into_list().expect("its list"));
    program.sum += RUN;
}

/// Every run writes the same 16 buffers to the same places, as libmlx5's does.
fn write_runs<const FENCED: bool>(probe: &mut Probe) -> anyhow::Result<()> {
    let (_card, card, mut cq, mut it) = Program::new(&BLOCKS)?;
    let remotes: Vec<_> = (0..RUN).map(|id| remote(&it.remote, it.len, id)).collect();
    it.lists.clear();
    // A lagging QP has two runs in flight.
    for _ in 0..2 * it.senders.len() {
        let mut list = BufferList::with_capacity(RUN as usize);
        (0..RUN).try_for_each(|id| list.push(numbered(&mut it.pool, id)))?;
        it.lists.push(list);
    }
    WriteRuns.play(probe, &BLOCKS, card, &mut || {
        drain::<FENCED, 1>(&mut cq, &mut it, on_run_done);
        for sender in &mut it.senders {
            let list = it.lists.pop().expect(FREE);
            sender.write_run(0, list, &remotes).expect(ROOM);
        }
        it.sum
    })
}
