//! 64-byte Ethernet frames in bursts of 32, with taking and returning their memory. The cost is
//! one frame's. As in a DPDK program, the work on a frame is inlined in the burst's loop.

use anyhow::{Result, ensure};
use mlx5_direct::ethernet::{FrameQueue, FrameQueueOptions};
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{CompletionQueue, Device, FlowRule, Request};

use super::Loop;
use super::Set::Other;
use super::program::{Program, Setup, first_word, post_nothing, stamp, theirs, versus};
use super::sends::numbered;
use super::traffic::Traffic::{Messages, Requests};
use crate::card::opcode::SEND;
use crate::meter::cpu;
use crate::probe::Probe;
use crate::stand_in::Transport::RawPacket;
use crate::workload::BURST;

pub const SENDING: Setup = Setup::sending(64).on(RawPacket).qps(2).depth(128);
pub const RECEIVING: Setup = Setup::receiving(64).on(RawPacket).qps(1).depth(256);

#[rustfmt::skip]
pub const ROWS: &[Loop] = &[
    versus!("frames_send_loop", Other, SENDING, Requests(SEND), reap_bursts, send_bursts, "frames_send"),
    versus!("frames_post_loop", Other, SENDING, Requests(SEND), reap, send, "frames_send"),
    versus!("frames_poll_loop", Other, RECEIVING, Messages, receive, post_nothing, "frames_recv"),
    Loop::new("frames_recv_loop", Other)
        .ours(|probe| receive_on_queue(probe, None, false))
        .libmlx5(|probe, peer| theirs(probe, peer, &RECEIVING, Messages, "frames_recv")),
    Loop::new("frames_recv_compressed", Other).ours(|probe| receive_on_queue(probe, None, true)),
    Loop::new("frames_recv_striding", Other).ours(|probe| receive_on_queue(probe, Some(256), false)),
    Loop::new("frames_recv_both", Other).ours(|probe| receive_on_queue(probe, Some(256), true)),
];

fn send_bursts(it: &mut Program) {
    for sender in &mut it.senders {
        let mut frames = (it.next..it.next + BURST).map(|id| numbered(&mut it.pool, id));
        let sent = sender.send_frames(BURST, &mut frames);
        assert!(matches!(sent, Ok(count) if count == BURST as usize));
        it.next += BURST;
    }
}

/// A burst's id is its length.
fn reap_bursts<const FENCED: bool>(cq: &mut CompletionQueue, program: &mut Program) {
    while let Some(done) = cq.poll() {
        if FENCED {
            cpu::load_fence();
        }
        assert!(done.is_ok());
        program.sum += done.id();
    }
}

/// The software card fills the queue between the measured turns, and so lays out the strides and
/// compresses the CQEs.
fn receive_on_queue(probe: &mut Probe, stride: Option<u32>, compression: bool) -> Result<()> {
    let card = Fabric::stepped(1).add_card(Profile::roce());
    let options = FrameQueueOptions::default().depth(256).max_frame(Some(64));
    let options = options.stride(stride).compression(compression);
    let mut queue = FrameQueue::new(&Device::open_sim(&card)?, &options)?;
    let _flow = queue.create_flow(&FlowRule::default())?;
    let (mut frame, mut word) = ([0; 64], 0);
    while probe.next_round(2 * BURST) {
        let mut sum = 0;
        for _ in 0..2 {
            for _ in 0..BURST {
                word += 2;
                stamp(&mut frame, word);
                card.inject_frame(&frame);
                sum += frame.len() as u64 + word;
            }
            card.fabric().run_until_idle();
        }
        ensure!(
            probe.measure(|| drain_queue(&mut queue)) == sum,
            "wrong sum of frames"
        );
    }
    Ok(())
}

#[inline(never)]
fn drain_queue(queue: &mut FrameQueue) -> u64 {
    let mut sum = 0;
    while queue.poll(BURST as usize, |frame| {
        sum += frame.len() as u64 + first_word(&frame)
    }) != 0
    {}
    sum
}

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
