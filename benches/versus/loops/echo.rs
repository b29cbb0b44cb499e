//! Echo servers. peer/receives.c has libmlx5's.

use std::thread;

use anyhow::{Context, Result};
use mlx5_direct::cm::{self, Connection};
use mlx5_direct::verbs::cq::Shown;
use mlx5_direct::{Completion, CompletionQueue, Device, Inline, Op, Pool, Request, Sender, sim};

use super::Loop;
use super::Set::{Other, Whole};
use super::program::{
    FREE, Program, QP_TABLE, ROOM, Receives, Setup, drain, first_word, post_nothing, theirs, versus,
};
use super::traffic::Traffic::Echoes;
use crate::meter::cpu;
use crate::ours::null_card_on;
use crate::probe::Probe;
use crate::stand_in::StandIn;
use crate::workload::Link;

/// A longer message goes back in the buffer that it came in.
const MAX_INLINE: usize = 64;

const SHARED: Setup = Setup {
    receives: Receives::Shared,
    ..Setup::receiving(64).qps(64).depth(256)
};
pub const LEAN: Setup = SHARED.qps(8).depth(128);

pub const fn connections(len: u32) -> Setup {
    Setup {
        len,
        own_cqs: true,
        ..Setup::receiving(64).qps(8).depth(128)
    }
}

const fn over_connections<const LEN: u32>(name: &'static str) -> Loop {
    Loop::new(name, Whole)
        .ours(|probe| serve::<false>(probe, &connections(LEN)))
        .fenced(|probe| serve::<true>(probe, &connections(LEN)))
        .libmlx5(|probe, peer| theirs(probe, peer, &connections(LEN), Echoes, "echo"))
}

#[rustfmt::skip]
pub const ROWS: &[Loop] = &[
    over_connections::<64>("echo_64"),
    over_connections::<16>("echo_16"),
    over_connections::<1024>("echo_1k"),
    versus!("echo_srq", Whole, SHARED, Echoes, serve_shared, post_nothing, "echo_srq"),
    versus!("echo_lean", Other, LEAN, Echoes, serve_in_place, post_nothing, "echo_lean"),
];

/// A server's connections, with their receives posted.
pub struct Server {
    pub connections: Vec<Connection>,
    pub pool: Pool,
    _clients: Vec<Connection>,
    _card: sim::Card,
}

impl Server {
    pub fn new(setup: &Setup) -> Result<(Self, StandIn)> {
        let (card, domain) = null_card_on(Link::Ethernet)?;
        let far = Device::open_sim(&card.fabric().add_card(sim::Profile::roce()))?.create_pd()?;
        let mut options = cm::Options::on(&domain);
        options.qp = (options.qp.send_depth(setup.depth)).receive_depth(setup.depth);
        let mut listener = cm::Listener::bind_with((card.ipv4(), 0), &options)?;
        let address = listener.local_addr();
        let (connections, clients) = thread::scope(|threads| {
            let connect = |_| cm::connect_with(address, &cm::Options::on(&far));
            let clients = threads.spawn(move || (0..setup.qps).map(connect).collect());
            let accepted = (0..setup.qps).map(|_| listener.accept());
            let accepted: Result<Vec<_>, _> = accepted.collect();
            let clients: Result<Vec<_>, _> = clients.join().expect("the clients do not panic");
            (accepted, clients)
        });
        let (mut connections, mut pool) = (connections?, setup.create_pool(&domain)?);
        let mut stand_in = StandIn::of(&card, setup.transport);
        for connection in &mut connections {
            connection.receiver().fill(0, &mut pool)?;
            let sends = connection.send_cq().context("a CQ")?.handle();
            let receives = connection.receive_cq().context("a CQ")?.handle();
            stand_in.wire(connection.qp().number(), &sends, &receives)?;
        }
        let server = Self {
            connections,
            pool,
            _clients: clients?,
            _card: card,
        };
        Ok((server, stand_in))
    }
}

#[inline(never)]
fn on_completion(connection: &mut Connection, pool: &mut Pool, sum: &mut u64, done: Completion) {
    done.status().expect("a success");
    if done.op() != Op::Receive {
        return;
    }
    let message = done.data();
    *sum += message.len() as u64 + first_word(message);
    let buffer = if message.len() <= MAX_INLINE {
        connection.sender().send_inline(0, message).expect(ROOM);
        done.into_buffer().expect("its buffer")
    } else {
        let reply = done.into_buffer().expect("its buffer");
        connection.sender().send(0, reply).expect(ROOM);
        pool.take().expect(FREE)
    };
    connection.receiver().recv(0, buffer).expect(ROOM);
}

fn serve<const FENCED: bool>(probe: &mut Probe, setup: &Setup) -> Result<()> {
    let ((mut server, card), mut sum) = (Server::new(setup)?, 0);
    Echoes.play(probe, setup, card, &mut || {
        for connection in &mut server.connections {
            while let Some(done) = connection.poll() {
                if FENCED {
                    cpu::load_fence();
                }
                on_completion(connection, &mut server.pool, &mut sum, done);
            }
        }
        sum
    })
}

#[inline(never)]
fn on_shared_completion(program: &mut Program, done: Completion) {
    done.status().expect("a success");
    if done.op() != Op::Receive {
        return;
    }
    let message = done.data();
    program.sum += message.len() as u64 + first_word(message);
    let qp = program.qp_table[done.queue_pair().get() as usize % QP_TABLE];
    (program.senders[usize::from(qp)].send_inline(0, message)).expect(ROOM);
    let buffer = done.into_buffer().expect("its buffer");
    let srq = program.srq.as_mut().expect("an SRQ");
    srq.recv(0, buffer).expect(ROOM);
}

fn serve_shared<const FENCED: bool>(cq: &mut CompletionQueue, program: &mut Program) {
    drain::<FENCED, 1>(cq, program, on_shared_completion);
}

#[inline(never)]
fn on_lent(senders: &mut [Sender], sum: &mut u64, done: &Shown<'_>, message: &[u8]) {
    done.status().expect("a success");
    *sum += message.len() as u64 + first_word(message);
    let reply = Request::send(0, Inline(message));
    senders[done.context() as usize].inject(reply).expect(ROOM);
}

fn serve_in_place<const FENCED: bool>(cq: &mut CompletionQueue, it: &mut Program) {
    cq.poll_in_place(it.srq.as_mut().expect("an SRQ"), usize::MAX, |done| {
        if FENCED {
            cpu::load_fence();
        }
        on_lent(&mut it.senders, &mut it.sum, &done, done.data());
    });
}
