//! 64-byte Ethernet frames in bursts of 32, with taking and returning their memory. The cost is
//! one frame's. As in a DPDK program, the work on a frame is inlined in the burst's loop.

use mlx5_direct::{CompletionQueue, Request};

use super::Loop;
use super::Set::Other;
use super::program::{Program, Setup, first_word, post_nothing, versus};
use super::sends::numbered;
use super::traffic::Traffic::{Messages, Requests};
use crate::card::opcode::SEND;
use crate::meter::cpu;
use crate::stand_in::Transport::RawPacket;
use crate::workload::BURST;

const SENDING: Setup = Setup::sending(64).on(RawPacket).qps(2).depth(128);
const RECEIVING: Setup = Setup::receiving(64).on(RawPacket).qps(1).depth(256);

#[rustfmt::skip]
pub const ROWS: &[Loop] = &[
    versus!("frames_send_loop", Other, SENDING, Requests(SEND), reap, send, "frames_send"),
    versus!("frames_recv_loop", Other, RECEIVING, Messages, receive, post_nothing, "frames_recv"),
];

fn send(it: &mut Program) {
    for sender in &mut it.senders {
        let frame = |id| Request::frame(id, numbered(&mut it.pool, id));
        let posted = sender.post_many(&mut (it.next..it.next + BURST).map(frame));
        assert!(matches!(posted, Ok(count) if count == BURST as usize));
        it.next += BURST;
    }
}

fn reap<const FENCED: bool>(cq: &mut CompletionQueue, program: &mut Program) {
    loop {
        let reaped = cq.poll_each(BURST as usize, |done| {
            if FENCED && done.id().is_multiple_of(BURST) {
                cpu::load_fence();
            }
            assert!(done.is_ok());
        });
        if reaped == 0 {
            break;
        }
        program.sum += reaped as u64;
    }
}

fn receive<const FENCED: bool>(cq: &mut CompletionQueue, program: &mut Program) {
    let (receiver, mut sum) = (&mut program.receivers[0], 0);
    loop {
        let taken = cq.poll_frames(receiver, BURST as usize, |done| {
            if FENCED {
                cpu::load_fence();
            }
            let frame = done.data();
            sum += frame.len() as u64 + first_word(frame);
        });
        if taken.expect("a queue of frames") == 0 {
            break;
        }
    }
    program.sum += sum;
}
