//! The ping-pong on the card's tag list, where the card must match every message.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use mlx5_direct::{
    Buffer, CompletionQueue, ConnectOptions, ListOptions, Op, Pool, ProtectionDomain, QpOptions,
    QueuePair, TagHeader, TagSrq, TagSrqOptions,
};

use super::{Game, RoundTrip};
use crate::card::Spinner;
use crate::payload::payload;
use crate::report::Matches;

pub struct OnList {
    near: Player,
    far: Player,
}

impl OnList {
    pub fn new(pd: &ProtectionDomain, connection: ConnectOptions, size: usize) -> Result<Self> {
        let near = Player::new(pd, connection.clone(), size)?;
        let far = Player::new(pd, connection, size)?;
        near.qp.connect(&far.qp.endpoint()?)?;
        far.qp.connect(&near.qp.endpoint()?)?;
        Ok(Self { near, far })
    }
}

impl Game for OnList {
    fn round_trip(&mut self, [out, back]: [u64; 2]) -> Result<RoundTrip> {
        let Self { near, far } = self;
        far.expect(out)?;
        near.expect(back)?;
        let (ping, pong) = (near.compose(out)?, far.compose(back)?);
        let start = Instant::now();
        near.send(ping)?;
        let ping = far.receive(out)?;
        far.send(pong)?;
        let pong = near.receive(back)?;
        Ok((start.elapsed(), [ping, pong]))
    }

    fn matches(&self) -> Matches {
        Matches {
            matched_by_card: self.near.matched + self.far.matched,
            matched_in_software: 0,
        }
    }
}

/// One end of the ping-pong.
struct Player {
    qp: QueuePair,
    srq: TagSrq,
    cq: CompletionQueue,
    pool: Pool,
    spinner: Spinner,
    sends_in_flight: u32,
    matched: u64,
}

impl Player {
    fn new(pd: &ProtectionDomain, connection: ConnectOptions, size: usize) -> Result<Self> {
        let untagged = TagSrq::MIN_UNTAGGED;
        let list = TagSrqOptions::new(7)
            .untagged_depth(untagged)
            .port(connection.port)
            .gid(connection.gid.clone());
        let options = QpOptions::default().send_depth(16).connection(connection);
        let cq = pd
            .device()
            .create_cq(list.cq_capacity() + options.send_cq_capacity())?;
        let mut srq = pd.create_tag_srq(&list, &cq)?;
        // No message should land in these, but the card wants them there.
        let mut spare = pd.create_pool(untagged as usize, 256)?;
        while let Some(buffer) = spare.take() {
            srq.untagged.recv(0, buffer)?;
        }
        let qp = pd.create_qp(&options.srq(&srq), &cq, &cq)?;
        let pool = pd.create_pool(2, TagHeader::BYTES + size)?;
        Ok(Self {
            qp,
            srq,
            cq,
            pool,
            spinner: Spinner::new(pd.device()),
            sends_in_flight: 0,
            matched: 0,
        })
    }

    /// Posts a receive for `tag`, and waits until the card has it and the last send is done.
    fn expect(&mut self, tag: u64) -> Result<()> {
        while self.sends_in_flight > 0 {
            drop(self.next()?);
        }
        let buffer = self.pool.take().context("a buffer has not come back")?;
        self.srq.list.add_with(
            tag,
            tag,
            !0,
            buffer,
            ListOptions {
                signalled: true,
                handled: None,
            },
        )?;
        while self.next()?.op() != Op::TagAdd {}
        Ok(())
    }

    fn compose(&mut self, tag: u64) -> Result<Buffer> {
        let mut buffer = self.pool.take().context("a buffer has not come back")?;
        let (header, body) = buffer.split_at_mut(TagHeader::BYTES);
        header.copy_from_slice(&TagHeader::eager(tag, 0).to_bytes());
        body.iter_mut()
            .zip(payload(tag))
            .for_each(|(byte, value)| *byte = value);
        Ok(buffer)
    }

    fn send(&mut self, message: Buffer) -> Result<()> {
        self.qp.sender().send(0, message)?;
        self.sends_in_flight += 1;
        Ok(())
    }

    fn next(&mut self) -> Result<mlx5_direct::Completion> {
        let done = self.spinner.next(&mut self.cq)?;
        match done.op() {
            Op::Send => self.sends_in_flight -= 1,
            Op::TagAdd | Op::TagMatched | Op::TagReceive => {}
            other => bail!("the card did not match a message to its receive: it gave {other:?}"),
        }
        Ok(done)
    }

    fn receive(&mut self, tag: u64) -> Result<Buffer> {
        loop {
            let done = self.next()?;
            if done.op() == Op::TagReceive {
                ensure!(
                    (done.id(), done.tag()) == (tag, Some(tag)),
                    "message {tag} matched the wrong receive: {done:?}"
                );
                self.matched += 1;
                return done
                    .into_buffer()
                    .context("a receive came back without its buffer");
            }
        }
    }
}
