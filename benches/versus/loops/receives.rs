//! Programs that read each message and post its buffer again. peer/receives.c has libmlx5's.

use mlx5_direct::{Completion, CompletionQueue, Datagram, Op};

use super::Loop;
use super::Set::Whole;
use super::program::{Program, ROOM, Setup, drain, first_word, post_nothing, versus};
use super::traffic::Traffic::{Messages, WritesWithImmediate};
use crate::stand_in::Transport;

const DATAGRAMS: Setup = Setup::receiving(64 + Datagram::HEADER_BYTES as u32).on(Transport::Ud);

#[rustfmt::skip]
pub const ROWS: &[Loop] = &[
    versus!("recv_64", Whole, Setup::receiving(64), Messages, messages, post_nothing, "recv"),
    versus!("recv_24_in_cqe", Whole, Setup::receiving(24), Messages, messages, post_nothing, "recv"),
    versus!("write_imm_recv", Whole, Setup::receiving(64), WritesWithImmediate, writes, post_nothing, "recv_imm"),
    versus!("ud_recv", Whole, DATAGRAMS, Messages, datagrams, post_nothing, "ud_recv"),
];

#[inline(always)]
fn post_again(program: &mut Program, done: Completion) {
    let id = done.id();
    let buffer = done.into_buffer().expect("its buffer");
    program.receivers[id as usize].recv(id, buffer).expect(ROOM);
}

#[inline(never)]
fn on_message(program: &mut Program, done: Completion) {
    done.status().expect("a success");
    assert!(done.op() == Op::Receive);
    let message = done.data();
    program.sum += message.len() as u64 + first_word(message);
    post_again(program, done);
}

#[inline(never)]
fn on_write(program: &mut Program, done: Completion) {
    done.status().expect("a success");
    assert!(done.op() == Op::WriteReceived);
    program.sum += done.byte_len() as u64 + u64::from(done.immediate().expect("immediate data"));
    post_again(program, done);
}

#[inline(never)]
fn on_datagram(program: &mut Program, done: Completion) {
    done.status().expect("a success");
    let message = done.datagram().expect("a receive").payload();
    program.sum += message.len() as u64 + first_word(message);
    post_again(program, done);
}

fn messages<const FENCED: bool>(cq: &mut CompletionQueue, program: &mut Program) {
    drain::<FENCED, 1>(cq, program, on_message);
}

fn writes<const FENCED: bool>(cq: &mut CompletionQueue, program: &mut Program) {
    drain::<FENCED, 1>(cq, program, on_write);
}

fn datagrams<const FENCED: bool>(cq: &mut CompletionQueue, program: &mut Program) {
    drain::<FENCED, 1>(cq, program, on_datagram);
}
