//! The queues and state of a typical program, on either side. peer/program.c is libmlx5's.

use anyhow::{Context, Result, ensure};
use mlx5_direct::{
    BufferList, Completion, CompletionQueue, ConnectOptions, Pool, ProtectionDomain, QpOptions,
    QpType, Receiver, Recipient, RemoteKey, RemoteSlice, Sender, Srq, SrqNumber, SrqOptions, sim,
};

use super::traffic::Traffic;
use crate::meter::cpu;
use crate::ours::null_card_on;
use crate::peer::Peer;
use crate::probe::Probe;
use crate::stand_in::{StandIn, Transport};
use crate::workload::Link;

pub const ROOM: &str = "the queue has room";
pub const FREE: &str = "a free buffer";

// As in program.h.
/// The requests that a QP gets in a row.
pub const RUN: u64 = 16;
/// The buffers beyond those that receives hold.
pub const SPARE_BUFFERS: u32 = 256;
pub const QP_TABLE: usize = 4096;
pub const REMOTE_ADDRESS: u64 = 0x7f00_1122_3000;
pub const REMOTE_KEY: u32 = 0x44_5566;
pub const REMOTE_SRQ: u32 = 0x77_8899;

/// Where receives are posted, if they are. Their queues are kept full.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Receives {
    None,
    Own,
    Shared,
}

/// It mirrors `struct setup`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Setup {
    pub transport: Transport,
    pub receives: Receives,
    pub qps: u32,
    pub depth: u32,
    /// Of a message, and of a buffer.
    pub len: u32,
    pub send_segments: u32,
    pub max_inline: u32,
    pub loans: u32,
    /// Whether each QP has two CQs of its own, as a connection does. Otherwise all share one.
    pub own_cqs: bool,
}

impl Setup {
    /// Four RC QPs on one CQ.
    pub const fn sending(len: u32) -> Self {
        Self {
            transport: Transport::Rc,
            receives: Receives::None,
            qps: 4,
            depth: 64,
            len,
            send_segments: 1,
            max_inline: 64,
            loans: 0,
            own_cqs: false,
        }
    }

    pub const fn receiving(len: u32) -> Self {
        Self {
            receives: Receives::Own,
            ..Self::sending(len)
        }
    }

    pub const fn on(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    pub const fn qps(self, qps: u32) -> Self {
        Self { qps, ..self }
    }

    pub const fn depth(self, depth: u32) -> Self {
        Self { depth, ..self }
    }

    pub fn create_pool(&self, domain: &ProtectionDomain) -> Result<Pool> {
        let posted = match self.receives {
            Receives::None => 0,
            Receives::Own => self.qps * self.depth,
            Receives::Shared => self.depth,
        };
        Ok(domain.create_pool((posted + SPARE_BUFFERS) as usize, self.len as usize)?)
    }
}

/// All that a handler may touch.
pub struct Program {
    pub senders: Vec<Sender>,
    /// A receive's id is the index of its QP.
    pub receivers: Vec<Receiver>,
    pub srq: Option<Srq>,
    /// The index of each QP, by the low bits of its number.
    pub qp_table: Box<[u8; QP_TABLE]>,
    pub pool: Pool,
    pub lists: Vec<BufferList>,
    pub recipient: Option<Recipient>,
    pub remote: RemoteSlice,
    pub remote_srq: SrqNumber,
    pub len: usize,
    /// What an inline send copies.
    pub message: [u8; 64],
    /// The number of the next message.
    pub next: u64,
    /// Of all that the handlers have seen; [`Traffic`] knows what it should be.
    pub sum: u64,
}

impl Program {
    pub fn new(setup: &Setup) -> Result<(sim::Card, StandIn, CompletionQueue, Self)> {
        let (card, domain) = null_card_on(match setup.transport {
            Transport::RawPacket => Link::Ethernet,
            _ => Link::InfiniBand,
        })?;
        let cq = domain.device().create_cq(2 * setup.depth * setup.qps)?;
        let mut program = Self {
            senders: Vec::new(),
            receivers: Vec::new(),
            srq: (setup.receives == Receives::Shared)
                .then(|| domain.create_srq(&SrqOptions::new(setup.depth)))
                .transpose()?,
            qp_table: Box::new([u8::MAX; QP_TABLE]),
            pool: setup.create_pool(&domain)?,
            lists: (0..SPARE_BUFFERS)
                .map(|_| BufferList::with_capacity(2))
                .collect(),
            recipient: None,
            remote: RemoteSlice::new(REMOTE_ADDRESS, setup.len.into(), RemoteKey::new(REMOTE_KEY)),
            remote_srq: SrqNumber::new(REMOTE_SRQ),
            len: setup.len as usize,
            message: [0; 64],
            next: 0,
            sum: 0,
        };
        let mut numbers = Vec::new();
        for index in 0..setup.qps {
            let mut options = QpOptions::new(match setup.transport {
                Transport::Rc => QpType::Rc,
                Transport::Ud => QpType::Ud,
                Transport::Xrc => QpType::XrcInitiator,
                Transport::RawPacket => QpType::RawPacket,
            });
            options = options.send_depth(setup.depth).max_inline(setup.max_inline);
            options = options.context(index.into());
            if setup.receives == Receives::Own {
                options = options.receive_depth(setup.depth);
            }
            if setup.loans != 0 {
                options = options
                    .loans(setup.loans)
                    .access(mlx5_direct::Access::REMOTE_WRITE);
            }
            options.send_segments = setup.send_segments;
            options.srq = program.srq.as_ref().map(Srq::handle);
            if setup.receives == Receives::None && setup.transport != Transport::Xrc {
                options = options.receive_depth(1);
            }
            let qp = domain.create_qp(&options, &cq, &cq)?;
            match setup.transport {
                Transport::Rc => qp.connect(&qp.endpoint()?)?,
                Transport::Xrc => {
                    // On another card, so that the stand-in does not see it.
                    let far = card.fabric().add_card(sim::Profile::infiniband());
                    let far = mlx5_direct::Device::open_sim(&far)?.create_xrc_domain()?;
                    qp.connect(&far.create_target(&ConnectOptions::default())?.endpoint()?)?;
                }
                Transport::Ud | Transport::RawPacket => qp.activate()?,
            }
            if setup.transport == Transport::Ud {
                program.recipient = Some(qp.recipient(&qp.endpoint()?)?);
            }
            let place = &mut program.qp_table[qp.number().get() as usize % QP_TABLE];
            ensure!(*place == u8::MAX, "two QP numbers collide");
            *place = index as u8;
            numbers.push(qp.number());
            let (sender, mut receiver) = qp.split();
            if setup.receives == Receives::Own {
                receiver.fill(index.into(), &mut program.pool)?;
            }
            program.senders.push(sender);
            program.receivers.push(receiver);
        }
        if let Some(srq) = &mut program.srq {
            for _ in 0..setup.depth {
                srq.recv(0, program.pool.take().context(FREE)?)?;
            }
        }
        let mut stand_in = StandIn::of(&card, setup.transport);
        (numbers.into_iter()).try_for_each(|qp| stand_in.wire(qp, &cq, &cq))?;
        Ok((card, stand_in, cq, program))
    }
}

#[inline(always)]
pub fn first_word(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().expect("a whole word"))
}

#[inline(always)]
pub fn stamp(bytes: &mut [u8], word: u64) {
    bytes[..8].copy_from_slice(&word.to_le_bytes());
}

/// Polls until the CQ is empty. One completion in `PER_CQE` has a CQE of its own.
#[inline(always)]
pub fn drain<const FENCED: bool, const PER_CQE: u64>(
    cq: &mut CompletionQueue,
    program: &mut Program,
    handler: impl Fn(&mut Program, Completion),
) {
    while let Some(done) = cq.poll() {
        if FENCED && done.id() % PER_CQE == 0 {
            cpu::load_fence();
        }
        handler(program, done);
    }
}

pub type Reap = fn(&mut CompletionQueue, &mut Program);
pub type Post = fn(&mut Program);

/// For a program that only answers.
pub fn post_nothing(_: &mut Program) {}

/// Runs our program, each of whose turns is to `reap` and then to `post`.
pub fn ours(
    probe: &mut Probe,
    setup: &Setup,
    traffic: Traffic,
    reap: Reap,
    post: Post,
) -> Result<()> {
    let (_card, card, mut cq, mut program) = Program::new(setup)?;
    traffic.play(probe, setup, card, &mut || {
        reap(&mut cq, &mut program);
        post(&mut program);
        program.sum
    })
}

/// Runs libmlx5's program, whose turn is the `TURN` of that name in peer/.
pub fn theirs(
    probe: &mut Probe,
    peer: &mut Peer,
    setup: &Setup,
    traffic: Traffic,
    name: &str,
) -> Result<()> {
    let mut program = peer.program(setup, name)?;
    let mut card = program.stand_in(setup.transport)?;
    if setup.own_cqs {
        for (index, qp) in card.qps.iter_mut().enumerate() {
            (qp.send_cq, qp.receive_cq) = (2 * index, 2 * index + 1);
        }
    }
    traffic.play(probe, setup, card, &mut || program.turn())
}

/// A row with all three sides. `$reap` is generic over whether it is fenced.
macro_rules! versus {
    ($name:literal, $set:expr, $setup:expr, $traffic:expr, $reap:ident, $post:expr, $turn:literal) => {{
        use $crate::loops::program::{ours, theirs};
        $crate::loops::Loop::new($name, $set)
            .ours(|probe| ours(probe, &$setup, $traffic, $reap::<false>, $post))
            .fenced(|probe| ours(probe, &$setup, $traffic, $reap::<true>, $post))
            .libmlx5(|probe, peer| theirs(probe, peer, &$setup, $traffic, $turn))
    }};
}
pub(super) use versus;
