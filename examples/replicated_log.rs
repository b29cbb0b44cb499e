//! A three-way replicated log on its worst day, rehearsed on the software card.
//!
//! A writer copies each record into the memory of three replicas with RDMA writes, and acknowledges
//! it once two of them hold it. Meanwhile the seed partitions the network, loses packets and tears
//! writes. Then the writer loses power and one replica is lost with it. The log is recovered from
//! the other two, and must hold every record that was acknowledged.
//!
//! ```sh
//! cargo run --example replicated_log                      # 100 seeds
//! cargo run --example replicated_log -- --bug             # prints a seed that loses a record
//! cargo run --example replicated_log -- --bug --seed 5    # that day again
//! ```
//!
//! It all runs in one thread, on a clock of its own, so a seed always gives the same day.

#![forbid(unsafe_code)]

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use fastrand::Rng;
use mlx5_direct::sim::{Card, Fabric, Fault, Impairment, Profile};
use mlx5_direct::{
    Access, AckTimeout, CompletionQueue, Device, Error, Pool, ProtectionDomain, QpOptions,
    QueuePair, Region,
};

const REPLICAS: usize = 3;
const RECORDS: usize = 64;
/// A record takes three packets. Its last four bytes are a checksum of the rest.
const RECORD_BYTES: usize = 3000;
/// How many writes a replica may have outstanding.
const DEPTH: usize = 4;
/// The writer looks at its links at least this often.
const TICK: Duration = Duration::from_micros(200);

#[derive(Parser)]
struct Args {
    /// Rehearse only this seed
    #[arg(long, conflicts_with = "seeds")]
    seed: Option<u64>,
    /// Rehearse this many seeds, from 0
    #[arg(long, default_value_t = 100)]
    seeds: u64,
    /// Plant a bug: acknowledge a record as soon as one replica holds it
    #[arg(long)]
    bug: bool,
}

fn main() -> Result<()> {
    let Args { seed, seeds, bug } = Args::parse();
    let copies = if bug { 1 } else { 2 };
    let totals = match seed {
        Some(seed) => search([seed], copies)?,
        None => search(0..seeds, copies)?,
    };
    println!(
        "no record lost: {} acknowledged, {} reconnections, {} torn records found at recovery",
        totals.acknowledged, totals.reconnections, totals.torn
    );
    Ok(())
}

#[derive(Debug, Default, PartialEq)]
struct Totals {
    acknowledged: usize,
    reconnections: usize,
    torn: usize,
}

/// Stops at the first seed that goes wrong, and names it.
fn search(seeds: impl IntoIterator<Item = u64>, copies: usize) -> Result<Totals> {
    let mut totals = Totals::default();
    for seed in seeds {
        rehearse(seed, copies, &mut totals).with_context(|| format!("seed {seed}"))?;
    }
    Ok(totals)
}

// The log.

fn record(index: usize) -> Vec<u8> {
    let mut bytes = vec![0; RECORD_BYTES - 4];
    Rng::with_seed(index as u64).fill(&mut bytes);
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// A host that only lends its memory.
struct Replica {
    card: Card,
    log: Region,
    qp: QueuePair,
}

impl Replica {
    fn new(card: Card) -> Result<Self> {
        let device = Device::open_sim(&card)?;
        let (pd, cq) = (device.create_pd()?, device.create_cq(256)?);
        let options = QpOptions::default().access(Access::REMOTE_WRITE);
        Ok(Self {
            card,
            log: pd.create_region(RECORDS * RECORD_BYTES, Access::REMOTE_WRITE)?,
            qp: pd.create_qp(&options, &cq, &cq)?,
        })
    }

    /// The records up to the first that is not whole, and whether that one is torn and not just missing.
    fn recover(&self) -> Result<(Vec<Vec<u8>>, bool)> {
        let mut records = Vec::new();
        for index in 0..RECORDS {
            let mut bytes = vec![0; RECORD_BYTES];
            self.log.read_at(index * RECORD_BYTES, &mut bytes)?;
            let (body, checksum) = bytes.split_at(RECORD_BYTES - 4);
            if checksum != crc32fast::hash(body).to_le_bytes() {
                return Ok((records, body.iter().any(|&byte| byte != 0)));
            }
            records.push(bytes);
        }
        Ok((records, false))
    }
}

/// The writer's connection to one replica.
struct Link {
    qp: QueuePair,
    /// How many records have been posted, and how many of them have completed with success.
    posted: usize,
    confirmed: usize,
    failed: bool,
}

impl Link {
    /// A failed write may have landed whole, in part or not at all, so everything unconfirmed goes again.
    ///
    /// Real hosts would exchange their endpoints through rdma_cm or a socket.
    fn connect(&mut self, replica: &mut Replica) -> Result<()> {
        self.qp.reset()?;
        replica.qp.reset()?;
        self.qp.connect(&replica.qp.endpoint()?)?;
        replica.qp.connect(&self.qp.endpoint()?)?;
        (self.posted, self.failed) = (self.confirmed, false);
        Ok(())
    }
}

struct Writer {
    cq: CompletionQueue,
    pool: Pool,
    links: Vec<Link>,
    /// How many replicas must hold a record before it is acknowledged.
    copies: usize,
    reconnections: usize,
}

impl Writer {
    fn new(pd: &ProtectionDomain, replicas: &mut [Replica], copies: usize) -> Result<Self> {
        let cq = pd.device().create_cq(64)?;
        let mut options = QpOptions::default()
            .send_depth(DEPTH as u32)
            .receive_depth(0);
        // A replica that is silent for 2 ms is given up.
        options.connection.ack_timeout = AckTimeout::at_least(Duration::from_micros(250));
        let mut links = Vec::new();
        for replica in replicas {
            let mut link = Link {
                qp: pd.create_qp(&options, &cq, &cq)?,
                posted: 0,
                confirmed: 0,
                failed: false,
            };
            link.connect(replica)?;
            links.push(link);
        }
        Ok(Self {
            cq,
            pool: pd.create_pool(REPLICAS * DEPTH, RECORD_BYTES)?,
            links,
            copies,
            reconnections: 0,
        })
    }

    /// How many records the log's users have been told are safe.
    fn acknowledged(&self) -> usize {
        let mut confirmed: Vec<_> = self.links.iter().map(|link| link.confirmed).collect();
        confirmed.sort_unstable();
        confirmed[REPLICAS - self.copies]
    }

    /// Keeps every link busy, and waits for one completion.
    fn work(&mut self, replicas: &mut [Replica]) -> Result<()> {
        let end = RECORDS.min(self.acknowledged() + DEPTH);
        for (id, (link, replica)) in (0..).zip(self.links.iter_mut().zip(replicas)) {
            if link.failed && link.qp.outstanding() == 0 {
                link.connect(replica)?;
                self.reconnections += 1;
            }
            while !link.failed && link.posted < end.min(link.confirmed + DEPTH) {
                let mut buffer = self.pool.take().context("a buffer for each write")?;
                buffer.set(&record(link.posted))?;
                let place = replica.log.remote().slice(link.posted * RECORD_BYTES..)?;
                link.qp.sender().write(id, buffer, place)?;
                link.posted += 1;
            }
        }
        let done = match self.cq.wait_timeout(TICK) {
            Err(Error::TimedOut { .. }) => return Ok(()),
            waited => waited?,
        };
        let link = &mut self.links[done.id() as usize];
        match done.status() {
            Ok(()) => link.confirmed += 1,
            Err(_) => link.failed = true,
        }
        Ok(())
    }
}

// The worst day.

/// Breaks or mends something between the writer and one replica.
fn meddle(rng: &mut Rng, writer: &Card, replica: &Card) -> Result<()> {
    let sound = Impairment::none().delay(Duration::from_micros(rng.u64(1..10)));
    match rng.u8(..10) {
        0 => writer.impair_paths_with(replica, Impairment::partition()),
        // Writes land, and their acknowledgements are lost.
        1 => replica.impair_path_to(writer, Impairment::partition()),
        2 => writer.impair_paths_with(replica, sound.loss(0.2)),
        3 => replica.inject(Fault::TornWrite)?,
        4 => replica.inject(Fault::UnacknowledgedWrite)?,
        _ => writer.impair_paths_with(replica, sound),
    }
    Ok(())
}

fn rehearse(seed: u64, copies: usize, totals: &mut Totals) -> Result<()> {
    let (fabric, mut rng) = (Fabric::stepped(seed), Rng::with_seed(seed));
    let card = fabric.add_card(Profile::roce());
    let mut replicas = (0..REPLICAS)
        .map(|_| Replica::new(fabric.add_card(Profile::roce())))
        .collect::<Result<Vec<_>>>()?;
    let mut writer = Writer::new(
        &Device::open_sim(&card)?.create_pd()?,
        &mut replicas,
        copies,
    )?;

    let last = rng.usize(1..=RECORDS);
    while writer.acknowledged() < last {
        ensure!(fabric.now() < Duration::from_secs(10), "the log is stuck");
        if rng.u8(..8) == 0 {
            let victim = &replicas[rng.usize(..REPLICAS)];
            meddle(&mut rng, &card, &victim.card)?;
        }
        writer.work(&mut replicas)?;
    }

    card.inject(Fault::PowerLoss)?;
    let lost = rng.usize(..REPLICAS);
    replicas.remove(lost);
    fabric.run_until_idle();

    let mut log = Vec::new();
    for replica in &replicas {
        let (records, torn) = replica.recover()?;
        totals.torn += usize::from(torn);
        log = std::cmp::max_by_key(log, records, Vec::len);
    }
    let acknowledged = writer.acknowledged();
    ensure!(
        log.len() >= acknowledged,
        "{acknowledged} records were acknowledged, and without replica {lost} only {} are left",
        log.len()
    );
    let is_right = |(index, found): (usize, &Vec<u8>)| *found == record(index);
    ensure!(
        log.iter().enumerate().all(is_right),
        "a recovered record is wrong"
    );
    ensure!(fabric.violations().is_empty(), "{:?}", fabric.violations());
    totals.acknowledged += acknowledged;
    totals.reconnections += writer.reconnections;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_copies_lose_nothing_and_a_seed_repeats() -> Result<()> {
        let totals = search(0..30, 2)?;
        assert!(totals.reconnections > 30 && totals.torn > 0, "{totals:?}");
        assert_eq!(search([7], 2)?, search([7], 2)?);
        Ok(())
    }

    #[test]
    fn the_search_finds_a_log_that_acknowledges_too_early() -> Result<()> {
        let found = search(0..30, 1).expect_err("a lost record");
        let (seed, loss) = (found.to_string(), found.root_cause().to_string());
        println!("{seed}: {loss}");
        assert!(loss.contains("were acknowledged"), "{found:#}");

        let seed = seed.trim_start_matches("seed ").parse()?;
        let again = search([seed], 1).expect_err("the same day");
        assert_eq!(again.root_cause().to_string(), loss);
        Ok(())
    }
}
