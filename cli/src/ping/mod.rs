//! `ping`: a tag-matched ping-pong between two QPs of one card.

mod endpoint;
mod list;

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use mlx5_direct::tagged::{TagMode, TagOptions};
use mlx5_direct::{Buffer, TagHeader};
use serde::Serialize;

use self::endpoint::OnEndpoints;
use self::list::OnList;
use crate::card::{DeviceArg, PathArgs};
use crate::latency::{Percentiles, Recorder};
use crate::payload::verify;
use crate::quantity;
use crate::report::{self, Matches, SIMULATED};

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
    #[serde(flatten)]
    matches: Matches,
    round_trip_ns: Percentiles,
}

/// How long it took, and the two messages as they arrived.
type RoundTrip = (Duration, [Buffer; 2]);

/// Two connected ends.
trait Game {
    /// Sends the payload of the first tag out, and that of the second back.
    fn round_trip(&mut self, tags: [u64; 2]) -> Result<RoundTrip>;

    fn matches(&self) -> Matches;
}

pub fn run(args: &Args) -> Result<Report> {
    let (device, connection) = (args.device.open()?, args.path.connection());
    let Args { count, size, .. } = *args;
    let limit =
        (device.port(connection.port)?.max_message_bytes as usize).saturating_sub(TagHeader::BYTES);
    ensure!(
        size <= limit,
        "--size is {size}, over the limit of {limit} bytes that a tagged message can carry"
    );
    let pd = device.create_pd()?;
    let options = TagOptions::default()
        .peers(1)
        .connection(connection.clone());
    // A card may offer a list that this port then refuses, which an endpoint finds out.
    let mode = pd.create_tag_endpoint(&options)?.mode();
    let mut game: Box<dyn Game> = match mode {
        TagMode::Software => Box::new(OnEndpoints::new(&pd, &options, size)?),
        _ => Box::new(OnList::new(&pd, connection, size)?),
    };

    let (mut times, mut payloads_verified) = (Recorder::new(), 0);
    for round in report::progress(count)
        .with_message("ping")
        .wrap_iter(0..count)
    {
        let tags = [round.wrapping_mul(2), round.wrapping_mul(2) + 1];
        let (time, messages) = game.round_trip(tags)?;
        times.record(time);
        for (tag, received) in tags.into_iter().zip(messages) {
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
        matches: game.matches(),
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
            "{} payloads verified, {}",
            self.payloads_verified, self.matches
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
