//! What the checks are built from.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{
    Access, Buffer, Cause, Completion, CompletionQueue, ConnectOptions, CqOptions, CqeSize, Device,
    Pool, ProtectionDomain, QpHandle, QpOptions, QpType, QueuePair, sim,
};

use crate::payload;

/// Why a check cannot run here.
#[derive(Debug)]
pub struct Skip(String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Skip {}

pub fn skip(why: impl fmt::Display) -> anyhow::Error {
    Skip(why.to_string()).into()
}

pub fn require(offered: bool, what: &str) -> Result<()> {
    if offered {
        Ok(())
    } else {
        Err(skip(format!("the card has no {what}")))
    }
}

#[derive(Clone)]
pub enum Card {
    Named(String),
    Embedded(sim::Card),
}

impl Card {
    pub fn open(&self) -> mlx5_direct::Result<Device> {
        match self {
            Self::Named(name) => Device::open(name),
            Self::Embedded(card) => Device::open_sim(card),
        }
    }
}

#[derive(Clone)]
pub struct Rig {
    pub card: Card,
    pub device: Device,
    pub pd: ProtectionDomain,
    pub connection: ConnectOptions,
    /// How long to wait for one completion.
    pub patience: Duration,
}

/// A completion queue that gives up waiting.
pub struct Completions {
    pub cq: CompletionQueue,
    patience: Duration,
}

/// A queue pair with a CQ and buffers of its own.
pub struct End {
    pub qp: QueuePair,
    pub done: Completions,
    pub pool: Pool,
}

impl Rig {
    /// More than any MTU, and little enough for the default memlock limit.
    pub const BUFFER: usize = 8192;

    pub fn new(card: Card, connection: ConnectOptions, patience: Duration) -> Result<Self> {
        let device = card.open()?;
        Ok(Self {
            pd: device.create_pd()?,
            card,
            device,
            connection,
            patience,
        })
    }

    /// The same card through another context, as a second process would have it.
    pub fn neighbour(&self) -> Result<Self> {
        Self::new(self.card.clone(), self.connection.clone(), self.patience)
    }

    pub fn options(&self, qp_type: QpType) -> QpOptions {
        let options = QpOptions::new(qp_type).connection(self.connection.clone());
        options
            .send_depth(16)
            .receive_depth(16)
            .access(Access::REMOTE_READ | Access::REMOTE_WRITE)
    }

    pub fn completions(&self, options: CqOptions) -> Result<Completions> {
        Ok(Completions {
            cq: self.device.create_cq_with(&options)?,
            patience: self.patience,
        })
    }

    pub fn pool(&self) -> Result<Pool> {
        Ok(self.pd.create_pool(32, Self::BUFFER)?)
    }

    pub fn end(&self, options: &QpOptions) -> Result<End> {
        self.end_with(options, CqeSize::Bytes64)
    }

    pub fn end_with(&self, options: &QpOptions, entry_size: CqeSize) -> Result<End> {
        let capacity = options.send_cq_capacity() + options.receive_cq_capacity();
        let done = self.completions(CqOptions::new(capacity).entry_size(entry_size))?;
        Ok(End {
            qp: self.pd.create_qp(options, &done.cq, &done.cq)?,
            done,
            pool: self.pool()?,
        })
    }

    pub fn pair(&self, options: &QpOptions) -> Result<(End, End)> {
        let (near, far) = (self.end(options)?, self.end(options)?);
        connect(&near.qp, &far.qp)?;
        Ok((near, far))
    }

    pub fn rc_pair(&self) -> Result<(End, End)> {
        self.pair(&self.options(QpType::Rc))
    }

    /// A queue pair that has no peer, ready to send.
    pub fn active(&self, options: &QpOptions) -> Result<End> {
        let end = self.end(options)?;
        end.qp.activate()?;
        Ok(end)
    }
}

pub fn connect(near: &QpHandle, far: &QpHandle) -> Result<()> {
    near.connect(&far.endpoint()?)?;
    Ok(far.connect(&near.endpoint()?)?)
}

pub fn take(pool: &mut Pool) -> Result<Buffer> {
    pool.take().context("a buffer has not come back")
}

/// A buffer that holds the payload of `seed`.
pub fn filled(pool: &mut Pool, seed: u64, len: usize) -> Result<Buffer> {
    let mut buffer = take(pool)?;
    buffer.set(&payload::bytes(seed, len))?;
    Ok(buffer)
}

pub fn cause(done: &Completion) -> Option<Cause> {
    done.status().err().map(|failure| failure.cause)
}

impl Completions {
    /// The next completion, good or bad.
    pub fn next(&mut self) -> Result<Completion> {
        self.cq
            .wait_timeout(self.patience)
            .context("no completion came")
    }

    /// The next completion, which has to be that request's success.
    pub fn expect(&mut self, id: u64) -> Result<Completion> {
        let done = self.next()?;
        done.status()?;
        ensure!(
            done.id() == id,
            "request {} completed in the place of {id}",
            done.id()
        );
        Ok(done)
    }

    /// Waits for that request's success.
    pub fn finish(&mut self, id: u64) -> Result<()> {
        self.expect(id).map(drop)
    }
}

impl End {
    pub fn post_receive(&mut self, id: u64) -> Result<()> {
        Ok(self.qp.receiver().recv(id, take(&mut self.pool)?)?)
    }

    /// Sends the payload of `id` to `far`, and checks what arrives.
    pub fn deliver(&mut self, far: &mut Self, id: u64, len: usize) -> Result<()> {
        far.post_receive(id)?;
        self.qp
            .sender()
            .send(id, filled(&mut self.pool, id, len)?)?;
        self.done.finish(id)?;
        payload::verify(id, far.done.expect(id)?.data(), len)
    }
}
