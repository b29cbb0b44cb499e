//! Sends through a DC pool, with their completions. peer/dc.c has libmlx5's.

use anyhow::{Result, ensure};
use mlx5_direct::verbs::dc::{DcAddress, DcKey, DcPeer, DcPool, DcPoolOptions};
use mlx5_direct::{Completion, Gid, Pool, PortNumber, QpNumber, sim};

use super::Loop;
use super::Set::Other;
use super::program::{ROOM, RUN, Setup, first_word, theirs};
use super::sends::numbered;
use super::traffic::Traffic::Requests;
use crate::card::number;
use crate::card::opcode::SEND;
use crate::ours::null_card_on;
use crate::probe::Probe;
use crate::stand_in::{StandIn, Transport};
use crate::workload::Link;

/// To the stand-in, a DC request has the parts of a datagram.
const FOUR_PEERS: Setup = Setup::sending(64).on(Transport::Ud);
const CLUSTER: u32 = 10_000;
/// The messages of one turn of the program.
const TURN: u64 = 64;

pub const ROWS: &[Loop] = &[
    Loop::new("dc_send", Other)
        .ours(steady)
        .libmlx5(|probe, peer| {
            let choose_dc = peer.function("program_choose_dc")?;
            // SAFETY: it only sets a flag.
            unsafe { choose_dc() };
            theirs(probe, peer, &FOUR_PEERS, Requests(SEND), "dc_send")
        }),
    // Each message goes to another peer, and finds an idle initiator.
    Loop::new("dc_send_scattered", Other).ours(|probe| scattered(probe, 64)),
    // Three in four find none, and wait in the backlog.
    Loop::new("dc_send_parked", Other).ours(|probe| scattered(probe, 16)),
];

struct Program {
    pool: DcPool,
    peers: Vec<DcPeer>,
    buffers: Pool,
    next: u64,
    sum: u64,
}

impl Program {
    /// Each peer's target has the peer's index for its number.
    fn new(initiators: u32, peers: u32) -> Result<(sim::Card, StandIn, Self)> {
        let (card, domain) = null_card_on(Link::InfiniBand)?;
        let options = (DcPoolOptions::default().initiators(initiators)).depth(FOUR_PEERS.depth);
        let cq = domain.device().create_cq(options.cq_capacity())?;
        let mut pool = domain.create_dc_pool(&options, cq)?;
        let port = domain.device().port(PortNumber::FIRST)?;
        let address = |index| DcAddress {
            target: QpNumber::new(index),
            key: DcKey::random(),
            lid: port.lid,
            gid: Gid::default(),
            mtu: port.active_mtu,
        };
        let peers = (0..peers).map(|index| pool.add_peer(&address(index), index.into()));
        let program = Self {
            peers: peers.collect::<Result<_, _>>()?,
            buffers: FOUR_PEERS.create_pool(&domain)?,
            pool,
            next: 0,
            sum: 0,
        };
        let stand_in = StandIn::of(&card, Transport::Ud);
        Ok((card, stand_in, program))
    }
}

/// The completion's drop gives its buffer back.
#[inline(never)]
fn on_sent(program: &mut Program, done: Completion) {
    done.status().expect("a success");
    program.sum += 1;
}

#[inline(never)]
fn reap(program: &mut Program) {
    while let Some(done) = program.pool.poll() {
        on_sent(program, done);
    }
}

#[inline(never)]
fn send_runs(it: &mut Program) {
    for &peer in &it.peers {
        for id in it.next..it.next + RUN {
            (it.pool.send(peer, id, numbered(&mut it.buffers, id))).expect(ROOM);
        }
        it.next += RUN;
    }
}

#[inline(never)]
fn send_one_to_each(it: &mut Program) {
    for id in it.next..it.next + TURN {
        let peer = it.peers[(id % u64::from(CLUSTER)) as usize];
        (it.pool.send(peer, id, numbered(&mut it.buffers, id))).expect(ROOM);
    }
    it.next += TURN;
}

fn steady(probe: &mut Probe) -> Result<()> {
    let (_card, card, mut program) = Program::new(FOUR_PEERS.qps, FOUR_PEERS.qps)?;
    Requests(SEND).play(probe, &FOUR_PEERS, card, &mut || {
        reap(&mut program);
        send_runs(&mut program);
        program.sum
    })
}

fn scattered(probe: &mut Probe, initiators: u32) -> Result<()> {
    let (_card, mut card, mut program) = Program::new(initiators, CLUSTER)?;
    while probe.next_round(TURN) {
        probe.measure(&mut || {
            send_one_to_each(&mut program);
            0
        });
        for _ in 0..TURN / u64::from(initiators) {
            card.execute(None, |wqe| {
                let target = number(&wqe.transport_segment()[9..12]);
                ensure!(
                    target == first_word(&wqe.payload()) % u64::from(CLUSTER),
                    "wrong peer"
                );
                Ok(())
            })?;
            probe.measure(&mut || {
                reap(&mut program);
                0
            });
        }
        ensure!(program.sum == program.next, "a completion is missing");
    }
    Ok(())
}
