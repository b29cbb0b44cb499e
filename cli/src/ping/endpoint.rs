//! The ping-pong between two tag endpoints, for a card that has no tag list.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mlx5_direct::tagged::{EXACT, Event, PeerId, TagEndpoint, TagOptions};
use mlx5_direct::{Buffer, Pool, PoolOptions, ProtectionDomain};

use super::{Game, RoundTrip};
use crate::card::Spinner;
use crate::payload::payload;
use crate::report::Matches;

const NEAR: usize = 0;
const FAR: usize = 1;

pub struct OnEndpoints {
    ends: [TagEndpoint; 2],
    /// Each end's name for the other.
    peers: [PeerId; 2],
    sending: [bool; 2],
    pool: Pool,
    size: usize,
    spinner: Spinner,
}

impl OnEndpoints {
    pub fn new(pd: &ProtectionDomain, options: &TagOptions, size: usize) -> Result<Self> {
        let (mut near, mut far) = (
            pd.create_tag_endpoint(options)?,
            pd.create_tag_endpoint(options)?,
        );
        let (to_far, to_near) = (near.create_peer()?, far.create_peer()?);
        near.connect(to_far, &far.address(to_near)?)?;
        far.connect(to_near, &near.address(to_far)?)?;
        Ok(Self {
            ends: [near, far],
            peers: [to_far, to_near],
            sending: [false; 2],
            pool: pd.create_pool_with(&PoolOptions::new(4, size.max(1)).remote_read(true))?,
            size,
            spinner: Spinner::new(pd.device()),
        })
    }

    fn take(&mut self) -> Result<Buffer> {
        self.pool.take().context("a buffer has not come back")
    }

    fn compose(&mut self, tag: u64) -> Result<Buffer> {
        let mut buffer = self.take()?;
        buffer.set_len(self.size)?;
        buffer
            .iter_mut()
            .zip(payload(tag))
            .for_each(|(byte, value)| *byte = value);
        Ok(buffer)
    }

    /// Sends from one end, and waits until the other has the message.
    fn carry(&mut self, from: usize, tag: u64, message: Buffer) -> Result<Buffer> {
        self.ends[from].send(tag, self.peers[from], tag, message)?;
        self.sending[from] = true;
        loop {
            if let Some((end, received)) = self.poll()? {
                ensure!(end != from, "message {tag} came back to its sender");
                return Ok(received);
            }
        }
    }

    /// Lets both ends work, since each may owe the other credits or a FIN.
    fn poll(&mut self) -> Result<Option<(usize, Buffer)>> {
        for end in [FAR, NEAR] {
            let Some(event) = self.ends[end].poll() else {
                continue;
            };
            self.spinner.progressed();
            let is_receive = matches!(event, Event::Received(_));
            let done = event.into_result()?;
            if !is_receive {
                self.sending[end] = false;
                return Ok(None);
            }
            let tag = done.envelope().map(|envelope| envelope.tag);
            ensure!(
                tag == Some(done.id()),
                "message {tag:?} matched the receive for {}",
                done.id()
            );
            let buffer = done
                .into_buffer()
                .context("a receive came back without its buffer")?;
            return Ok(Some((end, buffer)));
        }
        self.spinner.idle(|| {
            Ok(self
                .ends
                .iter_mut()
                .try_for_each(TagEndpoint::check_health)?)
        })?;
        Ok(None)
    }
}

impl Game for OnEndpoints {
    fn round_trip(&mut self, [out, back]: [u64; 2]) -> Result<RoundTrip> {
        for (end, tag) in [(FAR, out), (NEAR, back)] {
            let target = self.take()?;
            self.ends[end].recv(tag, tag, EXACT, target)?;
        }
        let (ping, pong) = (self.compose(out)?, self.compose(back)?);
        let start = Instant::now();
        let received = [self.carry(NEAR, out, ping)?, self.carry(FAR, back, pong)?];
        let time = start.elapsed();
        while self.sending.contains(&true) {
            ensure!(self.poll()?.is_none(), "a message arrived that nobody sent");
        }
        Ok((time, received))
    }

    fn matches(&self) -> Matches {
        Matches::of(&self.ends[NEAR]) + Matches::of(&self.ends[FAR])
    }
}
