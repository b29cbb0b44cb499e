//! `ping`: a tag-matched ping-pong between two QPs of one card.

use std::fmt;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use mlx5_direct::{
    Buffer, CompletionQueue, ConnectOptions, ListOptions, Op, Pool, ProtectionDomain, QpOptions,
    QueuePair, TagHeader, TagSrq, TagSrqOptions,
};
use serde::Serialize;

use crate::card::{DeviceArg, PathArgs, Spinner};
use crate::latency::{Percentiles, Recorder};
use crate::payload::{payload, verify};
use crate::quantity;
use crate::report::{self, SIMULATED};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArg,
    /// How many round trips
    #[arg(short = 'n', long, short_alias = 'c', default_value = "1000", value_parser = quantity::count)]
    count: u64,
    /// The bytes of each payload, such as 64 or 4k
    #[arg(short, long, value_name = "BYTES", default_value = "64", value_parser = quantity::size)]
    size: usize,
    #[command(flatten)]
    path: PathArgs,
}

#[derive(Serialize)]
pub struct Report {
    device: String,
    simulated: bool,
    size: usize,
    round_trips: u64,
    /// Each round trip has two.
    payloads_verified: u64,
    matched_by_card: u64,
    round_trip_ns: Percentiles,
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

pub fn run(args: &Args) -> Result<Report> {
    play(
        &args.device.open()?,
        args.path.connection(),
        args.count,
        args.size,
    )
}

fn play(
    device: &mlx5_direct::Device,
    connection: ConnectOptions,
    count: u64,
    size: usize,
) -> Result<Report> {
    let limit =
        (device.port(connection.port)?.max_message_bytes as usize).saturating_sub(TagHeader::BYTES);
    ensure!(
        size <= limit,
        "--size is {size}, over the limit of {limit} bytes that a tagged message can carry"
    );
    let pd = device.create_pd()?;
    let mut near = Player::new(&pd, connection.clone(), size)?;
    let mut far = Player::new(&pd, connection, size)?;
    near.qp.connect(&far.qp.endpoint()?)?;
    far.qp.connect(&near.qp.endpoint()?)?;

    let (mut times, mut payloads_verified) = (Recorder::new(), 0);
    for round in report::progress(count)
        .with_message("ping")
        .wrap_iter(0..count)
    {
        let (out, back) = (round.wrapping_mul(2), round.wrapping_mul(2) + 1);
        far.expect(out)?;
        near.expect(back)?;
        let (ping, pong) = (near.compose(out)?, far.compose(back)?);
        let start = Instant::now();
        near.send(ping)?;
        let ping = far.receive(out)?;
        far.send(pong)?;
        let pong = near.receive(back)?;
        times.record(start.elapsed());
        for (tag, received) in [(out, ping), (back, pong)] {
            verify(tag, &received, size)?;
            payloads_verified += 1;
        }
    }
    Ok(Report {
        device: device.info().name.clone(),
        simulated: device.info().is_simulated(),
        size,
        round_trips: count,
        payloads_verified,
        matched_by_card: near.matched + far.matched,
        round_trip_ns: times.percentiles(),
    })
}

impl report::Report for Report {}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}: {} round trips of {} bytes",
            self.device, self.round_trips, self.size
        )?;
        writeln!(
            f,
            "{} payloads verified, {} matched by the card",
            self.payloads_verified, self.matched_by_card
        )?;
        writeln!(
            f,
            "{:10}{}\nround trip{}",
            "",
            Percentiles::heading(),
            self.round_trip_ns
        )?;
        if self.simulated {
            writeln!(f, "{SIMULATED}")?;
        }
        Ok(())
    }
}
