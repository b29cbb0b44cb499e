//! The CPU cost of matching an exact tag, with 100 receives pending and with 100,000.
//!
//! Each timed message is polled, matched and copied, and its receive is posted again. The software
//! card and the sender work outside the timed region, so these are no wire latencies.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::tagged::{EXACT, PeerId, TagEndpoint, TagOptions};
use mlx5_direct::{Device, Pool};

const PENDING: [u64; 2] = [100, 100_000];
const BATCH: u64 = 32;
const BATCHES: usize = 4000;
const BUFFER: usize = 64;

/// Which of the pending receives the messages are for.
#[derive(Clone, Copy)]
enum Aim {
    /// The newest, which a search from the front would reach last.
    Newest,
    /// The oldest, which are on the card's list if there is one.
    Oldest,
    /// All over the table, so that the large one misses the cache.
    Scattered,
}

struct Pair {
    fabric: Fabric,
    sender: TagEndpoint,
    receiver: TagEndpoint,
    peer: PeerId,
    pool: Pool,
    pending: u64,
    sent: u64,
    times: Vec<Duration>,
}

impl Pair {
    fn new(pending: u64, list_size: u32) -> Result<Self> {
        let fabric = Fabric::stepped(0);
        let pd = Device::open_sim(&fabric.add_card(Profile::infiniband()))?.create_pd()?;
        let options = TagOptions::default()
            .peers(1)
            .receives(pending as u32)
            .credits(4 * BATCH as u32)
            .eager_limit(BUFFER as u32)
            .offload_threshold(0)
            .list_size(list_size);
        let mut sender = pd.create_tag_endpoint(&options)?;
        let mut receiver = pd.create_tag_endpoint(&options)?;
        let (peer, back) = (sender.create_peer()?, receiver.create_peer()?);
        sender.connect(peer, &receiver.address(back)?)?;
        receiver.connect(back, &sender.address(peer)?)?;
        let mut targets = pd.create_pool(pending as usize, BUFFER)?;
        for tag in 0..pending {
            receiver.recv(tag, tag, EXACT, targets.take().context("no buffer")?)?;
        }
        Ok(Self {
            pool: pd.create_pool(BATCH as usize, BUFFER)?,
            fabric,
            sender,
            receiver,
            peer,
            pending,
            sent: 0,
            times: Vec::new(),
        })
    }

    fn time_a_batch(&mut self, aim: Aim) -> Result<()> {
        const PRIME: u64 = 61_813;
        self.fabric.run_until_idle();
        for _ in 0..BATCH {
            let tag = match aim {
                Aim::Newest => self.pending - 1 - self.sent % BATCH,
                Aim::Oldest => self.sent % self.pending,
                Aim::Scattered => self.sent * PRIME % self.pending,
            };
            let mut buffer = self.pool.take().context("no buffer")?;
            buffer.set(&tag.to_le_bytes())?;
            self.sender.send(tag, self.peer, tag, buffer)?;
            self.sent += 1;
        }
        self.fabric.run_until_idle();
        while let Some(event) = self.sender.poll() {
            drop(event.into_result()?);
        }

        let start = Instant::now();
        for _ in 0..BATCH {
            let done = self.receiver.poll().context("no message")?.into_result()?;
            let tag = done.id();
            ensure!(done.data() == tag.to_le_bytes(), "a wrong match");
            let buffer = done.into_buffer().context("no buffer")?;
            self.receiver.recv(tag, tag, EXACT, buffer)?;
        }
        self.times.push(start.elapsed());
        Ok(())
    }

    fn median_ns(&mut self) -> f64 {
        self.times.sort_unstable();
        self.times[self.times.len() / 2].as_nanos() as f64 / BATCH as f64
    }
}

fn main() -> Result<()> {
    println!("ns a message, median of {BATCHES} batches of {BATCH}, on the software card");
    println!(
        "{:<36}{:>9}{:>9}{:>7}",
        "receives pending", PENDING[0], PENDING[1], "ratio"
    );
    for (name, list_size, aim) in [
        ("software, the newest receives", 0, Aim::Newest),
        ("software, the oldest receives", 0, Aim::Oldest),
        ("software, receives all over", 0, Aim::Scattered),
        ("card's list, the oldest receives", 63, Aim::Oldest),
    ] {
        let mut pairs = [
            Pair::new(PENDING[0], list_size)?,
            Pair::new(PENDING[1], list_size)?,
        ];
        // In turns, so that a change in the machine's load falls on both.
        for _ in 0..BATCHES {
            pairs
                .iter_mut()
                .try_for_each(|pair| pair.time_a_batch(aim))?;
        }
        for pair in &pairs {
            let by_card = pair.receiver.statistics().card_matches;
            ensure!(by_card == if list_size == 0 { 0 } else { pair.sent });
        }
        let [few, many] = pairs.map(|mut pair| pair.median_ns());
        println!("{name:<36}{few:>9.1}{many:>9.1}{:>7.2}", many / few);
    }
    Ok(())
}
