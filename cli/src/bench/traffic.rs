//! One end of each kind of traffic.

use anyhow::{Context, Result, ensure};
use mlx5_direct::tagged::{EXACT, Event, PeerAddress, PeerId, TagEndpoint, TagOptions};
use mlx5_direct::{
    Access, Buffer, CompletionQueue, ConnectOptions, Endpoint, Op, Pool, PoolOptions,
    ProtectionDomain, QpOptions, QueuePair, Region, RemoteSlice,
};

use super::control::Control;
use super::plan::{Kind, Operation, Plan};
use crate::report::Matches;

/// The messages that have finished so far.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub sent: u64,
    pub received: u64,
}

pub trait Traffic {
    /// Starts `count` messages, for which the queue has room.
    fn post(&mut self, count: u32) -> Result<()>;

    /// Counts what has finished, and posts receives again.
    fn poll(&mut self, totals: &mut Totals) -> Result<()>;

    fn check_health(&mut self) -> mlx5_direct::Result<()>;

    fn matches(&self) -> Matches {
        Matches::default()
    }
}

#[inline(always)]
fn take(pool: &mut Pool) -> Result<Buffer> {
    pool.take().context("a buffer has not come back")
}

/// Sends, writes or reads on an RC queue pair.
pub struct Verbs {
    plan: Plan,
    qp: QueuePair,
    cq: CompletionQueue,
    sources: Pool,
    inline: Vec<u8>,
    /// What the peer writes and reads.
    region: Region,
    remote: RemoteSlice,
    /// The ends of a write ping-pong see each other's turn in the message's last byte.
    marks_turns: bool,
    turn: u8,
    _receives: Pool,
}

impl Verbs {
    pub fn connect(
        pd: &ProtectionDomain,
        connection: ConnectOptions,
        plan: Plan,
        control: &mut Control,
    ) -> Result<Self> {
        let access = match plan.op {
            Operation::Write => Access::REMOTE_WRITE,
            Operation::Read => Access::REMOTE_READ,
            Operation::Send | Operation::Tagged | Operation::Frames => Access::empty(),
        };
        // More receives than the peer has sends, so that it does not meet an empty queue.
        let receives = if plan.op == Operation::Send {
            Plan::fitting_depth(4 * plan.depth, plan.size)
        } else {
            0
        };
        let inline = vec![0; if plan.inline { plan.size } else { 0 }];
        let options = QpOptions::default().connection(connection).access(access);
        let options = options
            .send_depth(plan.depth)
            .receive_depth(receives)
            .max_inline(inline.len() as u32);
        let cq = pd
            .device()
            .create_cq(options.send_cq_capacity() + options.receive_cq_capacity())?;
        let mut qp = pd.create_qp(&options, &cq, &cq)?;
        let mut pool = pd.create_pool(
            receives.max(1) as usize,
            if receives == 0 { 1 } else { plan.size },
        )?;
        for _ in 0..receives {
            qp.receiver().recv(0, take(&mut pool)?)?;
        }
        let region = pd.create_region(if access.is_empty() { 1 } else { plan.size }, access)?;
        let sources = pd.create_pool(plan.depth as usize, plan.size)?;
        let (endpoint, remote) = control.exchange(&(
            qp.endpoint()?.to_bytes().to_vec(),
            region.remote().to_bytes(),
        ))?;
        qp.connect(&Endpoint::from_bytes(&endpoint)?)?;
        let marks_turns = plan.kind == Kind::Lat && plan.op == Operation::Write;
        let remote = RemoteSlice::from_bytes(&remote)?;
        Ok(Self {
            plan,
            qp,
            cq,
            sources,
            inline,
            region,
            remote,
            marks_turns,
            turn: 0,
            _receives: pool,
        })
    }
}

impl Traffic for Verbs {
    #[inline]
    fn post(&mut self, count: u32) -> Result<()> {
        let (last, remote) = (self.plan.size - 1, self.remote);
        self.turn = self.turn.wrapping_add(1);
        let mut batch = self.qp.sender().batch();
        for _ in 0..count {
            match self.plan.op {
                Operation::Read => batch.read(0, take(&mut self.sources)?, remote)?,
                Operation::Write if self.plan.inline => {
                    self.inline[last] = self.turn;
                    batch.write_inline(0, &self.inline, remote)?;
                }
                Operation::Write => {
                    let mut source = take(&mut self.sources)?;
                    if self.marks_turns {
                        source[last] = self.turn;
                    }
                    batch.write(0, source, remote)?;
                }
                _ if self.plan.inline => batch.send_inline(0, &self.inline)?,
                _ => batch.send(0, take(&mut self.sources)?)?,
            }
        }
        Ok(())
    }

    #[inline]
    fn poll(&mut self, totals: &mut Totals) -> Result<()> {
        if self.marks_turns {
            let mut mark = [0];
            self.region.read_at(self.plan.size - 1, &mut mark)?;
            totals.received += u64::from(mark[0] == (totals.received + 1) as u8);
        }
        while let Some(done) = self.cq.poll() {
            done.status()?;
            if done.op() != Op::Receive {
                totals.sent += 1;
                continue;
            }
            ensure!(
                done.byte_len() == self.plan.size,
                "a message of {} bytes arrived",
                done.byte_len()
            );
            totals.received += 1;
            self.qp
                .receiver()
                .recv(0, done.into_buffer().context("a receive lost its buffer")?)?;
        }
        Ok(())
    }

    fn check_health(&mut self) -> mlx5_direct::Result<()> {
        self.cq.check_health()
    }
}

/// Messages through the tag endpoint, all with one tag.
pub struct Tagged {
    endpoint: TagEndpoint,
    peer: PeerId,
    size: usize,
    sources: Pool,
    receives: Pool,
}

impl Tagged {
    const TAG: u64 = 7;

    pub fn connect(
        pd: &ProtectionDomain,
        connection: ConnectOptions,
        plan: Plan,
        control: &mut Control,
    ) -> Result<Self> {
        let posted = Plan::fitting_depth(4 * plan.depth, plan.size);
        let options = TagOptions::default().peers(1).connection(connection);
        let options = options
            .sends(plan.depth)
            .receives(posted)
            .credits(2 * plan.depth.max(16));
        let mut endpoint = pd.create_tag_endpoint(&options.send_depth(plan.depth.max(16)))?;
        let sources = pd.create_pool_with(
            &PoolOptions::new(plan.depth as usize, plan.size).remote_read(true),
        )?;
        // The card is given only receives that hold any eager message.
        let capacity = plan.size.max(endpoint.options().eager_limit as usize);
        let mut receives = pd.create_pool(posted as usize, capacity)?;
        while let Some(buffer) = receives.take() {
            endpoint.recv(0, Self::TAG, EXACT, buffer)?;
        }
        let peer = endpoint.create_peer()?;
        let remote = control.exchange(&endpoint.address(peer)?.to_bytes().to_vec())?;
        endpoint.connect(peer, &PeerAddress::from_bytes(&remote)?)?;
        Ok(Self {
            endpoint,
            peer,
            size: plan.size,
            sources,
            receives,
        })
    }
}

impl Traffic for Tagged {
    #[inline]
    fn post(&mut self, count: u32) -> Result<()> {
        (0..count).try_for_each(|_| {
            Ok(self
                .endpoint
                .send(0, self.peer, Self::TAG, take(&mut self.sources)?)?)
        })
    }

    #[inline]
    fn poll(&mut self, totals: &mut Totals) -> Result<()> {
        while let Some(event) = self.endpoint.poll() {
            let received = matches!(event, Event::Received(_));
            let len = event.into_result()?.envelope().map(|envelope| envelope.len);
            ensure!(len == Some(self.size), "a message of {len:?} bytes arrived");
            if received {
                totals.received += 1;
                self.endpoint
                    .recv(0, Self::TAG, EXACT, take(&mut self.receives)?)?;
            } else {
                totals.sent += 1;
            }
        }
        Ok(())
    }

    fn check_health(&mut self) -> mlx5_direct::Result<()> {
        self.endpoint.check_health()
    }

    fn matches(&self) -> Matches {
        Matches::of(&self.endpoint)
    }
}
