//! Calls that are cheap as a rule, at the sizes and in the orders that could make them dear.

use std::hint::black_box;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Cause, CompletionQueue, QpOptions, SrqOptions, TagSrqOptions, UnexpectedCount};

use super::Loop;
use super::Set::Cliff;
use super::echo::{Server, connections};
use super::program::{FREE, Program, RUN, Setup};
use super::sends::{numbered, remote, write_one_signal_in_16};
use crate::card::{Cqe, ending, tag_code};
use crate::ours::null_card;
use crate::probe::Probe;
use crate::stand_in::{StandIn, Transport};
use crate::workload::TAGS;

/// How often a row tries its call.
const TRIES: usize = 300;

pub const ROWS: &[Loop] = &[
    Loop::new("worst_take_beside_8k", Cliff).ours(take_beside_posted_buffers),
    Loop::new("worst_take_of_64k", Cliff).ours(take_from_a_nearly_empty_pool),
    Loop::new("worst_srq_recv", Cliff).ours(srq_recv_behind_a_slow_poller),
    Loop::new("worst_tag_add", Cliff).ours(tag_add_to_a_nearly_full_list),
    Loop::new("full_window", Cliff).ours(full_window),
    Loop::new("connection_poll_empty", Cliff).ours(empty_connections),
];

/// 8,192 buffers stay out, while one at a time is taken from 256 more.
fn take_beside_posted_buffers(probe: &mut Probe) -> Result<()> {
    let (_card, domain) = null_card()?;
    let mut pool = domain.create_pool(8192 + 256, 64)?;
    let _posted: Vec<_> = (0..8192).map(|_| pool.take()).collect();
    let mut touched = std::collections::BTreeSet::new();
    for _ in 0..TRIES {
        touched.insert(probe.worst(|| pool.take()).context(FREE)?.as_ptr());
    }
    probe.note("buffers_touched_at_depth_1", touched.len() as f64);
    Ok(())
}

/// The only free buffer is far from the last one taken, on either side, or there is none.
fn take_from_a_nearly_empty_pool(probe: &mut Probe) -> Result<()> {
    const COUNT: usize = 1 << 16;
    let (_card, domain) = null_card()?;
    let mut pool = domain.create_pool(COUNT, 64)?;
    let mut out: Vec<_> = (0..COUNT).map(|_| pool.take()).collect();
    for at in [COUNT - 1, 0, COUNT / 2] {
        out[at] = None;
        out[at] = Some(probe.worst(|| pool.take()).context(FREE)?);
    }
    ensure!(probe.worst(|| pool.take()).is_none(), "a buffer too many");
    Ok(())
}

/// A full SRQ feeds two CQs, and 4,000 of its receives wait in the one that is not polled.
fn srq_recv_behind_a_slow_poller(probe: &mut Probe) -> Result<()> {
    const DEPTH: u32 = 4095;
    let (card, domain) = null_card()?;
    let mut srq = domain.create_srq(&SrqOptions::new(DEPTH))?;
    let mut pool = domain.create_pool(DEPTH as usize, 64)?;
    let cq = || domain.device().create_cq(4 * DEPTH);
    let (slow, mut quick) = (cq()?, cq()?);
    let options = QpOptions::default().srq(&srq.handle());
    let qp = |cq: &CompletionQueue| domain.create_qp(&options, cq, cq);
    let qps = [qp(&slow)?, qp(&quick)?];
    let mut card = StandIn::of(&card, Transport::Rc);
    for (qp, cq) in qps.iter().zip([&slow, &quick]) {
        qp.connect(&qp.endpoint()?)?;
        card.wire(qp.number(), cq, cq)?;
    }
    while let Some(buffer) = pool.take() {
        srq.recv(0, buffer)?;
    }
    (0..4000).try_for_each(|_| card.deliver(0, &[0; 64]))?;
    for turn in 0..TRIES {
        card.deliver(1, &[turn as u8; 64])?;
        let done = quick.poll().context("no completion")?;
        ensure!(done.data() == [turn as u8; 64], "wrong data");
        let mut buffer = done.into_buffer();
        probe.worst(|| srq.recv(0, buffer.take().expect("its buffer")))?;
    }
    Ok(())
}

/// One entry of a full list goes and another comes: at first the newest, and then any.
fn tag_add_to_a_nearly_full_list(probe: &mut Probe) -> Result<()> {
    let (card, domain) = null_card()?;
    let options = TagSrqOptions::new(TAGS).operations(256);
    let mut cq = domain.device().create_cq(options.cq_capacity())?;
    let mut srq = domain.create_tag_srq(&options, &cq)?;
    let mut pool = domain.create_pool(TAGS as usize, 64)?;
    let mut card = StandIn::of(&card, Transport::Rc);
    let mut handles = Vec::new();
    while let Some(buffer) = pool.take() {
        handles.push(srq.list.add(0, handles.len() as u64, !0, buffer)?);
    }
    srq.list.sync(0, UnexpectedCount::default())?;
    for turn in 0..2 * TRIES {
        let at = if turn < TRIES {
            handles.len() - 1
        } else {
            card.random_below(handles.len())
        };
        srq.list.remove(0, handles[at])?;
        acknowledge_list_operations(&mut card)?;
        while let Some(done) = cq.poll() {
            let cause = done.status().map_err(|failure| failure.cause);
            ensure!(matches!(cause, Ok(()) | Err(Cause::Removed)), "{done:?}");
        }
        let mut buffer = pool.take();
        let add = || srq.list.add(0, at as u64, !0, buffer.take().expect(FREE));
        handles[at] = probe.worst(add)?;
    }
    Ok(())
}

fn acknowledge_list_operations(card: &mut StandIn) -> Result<()> {
    while let Some(wqe) = card.next_wqe(0)? {
        let code = match wqe.bytes[16] {
            0x10 => tag_code::ADDED,
            0x20 => tag_code::REMOVED,
            _ => tag_code::SYNCED,
        };
        if wqe.bytes[17] & 0x80 != 0 {
            let cqe = Cqe::new(ending::NO_PACKET, &card.qps[0].queue, wqe.index, 0);
            card.write_cqe(0, cqe.with(0, &[0x80]).tagged(code))?;
        }
    }
    Ok(())
}

#[inline(always)]
fn write_next(it: &mut Program) {
    let source = numbered(&mut it.pool, it.next);
    let to = remote(&it.remote, it.len, it.next);
    write_one_signal_in_16(&mut it.senders[0], it.next, source, to);
    it.next += 1;
}

/// A writer fills its 64 slots, and then posts a write for each completion. It asks for one signal
/// in 16.
fn full_window(probe: &mut Probe) -> Result<()> {
    const WRITES: u64 = 64;
    let (_card, mut card, mut cq, mut it) = Program::new(&Setup::sending(4096).qps(1))?;
    (0..WRITES).for_each(|_| write_next(&mut it));
    let mut cqes = 0;
    while probe.next_round(WRITES) {
        let before = card.cqs[0].written;
        card.execute(None, |_| Ok(()))?;
        cqes = card.cqs[0].written - before;
        probe.measure(|| {
            while let Some(done) = cq.poll() {
                assert!(done.is_ok() && done.id() == it.next - WRITES);
                write_next(&mut it);
                it.sum += 1;
            }
        });
        ensure!(it.sum.is_multiple_of(WRITES), "writes did not complete");
        ensure!(cqes != 0, "the window is stuck");
    }
    probe.note("cqes_asked_for_64_writes", (WRITES / RUN) as f64);
    probe.note("cqes_for_64_writes", cqes.into());
    Ok(())
}

fn empty_connections(probe: &mut Probe) -> Result<()> {
    const LAPS: u64 = 16;
    let (mut server, _) = Server::new(&connections(64))?;
    while probe.next_round(LAPS * server.connections.len() as u64) {
        probe.measure(|| {
            for _ in 0..LAPS {
                for connection in black_box(&mut server.connections) {
                    assert!(connection.poll().is_none());
                }
            }
        });
    }
    Ok(())
}
