//! A server that collects results from three workers by tag.
//!
//! Each worker sends a large block, which goes by rendezvous, and then a short summary. The server
//! takes the summaries first, from whoever is ready, and then each worker's block by its exact tag.
//! All four endpoints are in this process, on one card.
//!
//! ```sh
//! cargo run --example tagged -- sim
//! cargo run --example tagged -- mlx5_0
//! ```

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use mlx5_direct::Device;
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::tagged::{EXACT, PeerId, TagCompletion, TagEndpoint, TagOptions};

const WORKERS: u8 = 3;
const BLOCK_SIZE: usize = 256 << 10;

// A tag has the kind of message in its high half, and the worker in its low half.
const KIND_MASK: u64 = 0xffff_ffff << 32;
const SUMMARY: u64 = 1 << 32;
const BLOCK: u64 = 2 << 32;

#[derive(Parser)]
struct Args {
    /// The card, or `sim` for a software one
    device: String,
}

fn finish(endpoint: &mut TagEndpoint) -> Result<TagCompletion> {
    Ok(endpoint
        .wait_timeout(Duration::from_secs(60))?
        .into_result()?)
}

fn work(mut endpoint: TagEndpoint, server: PeerId, number: u8) -> Result<()> {
    let mut pool = endpoint.protection_domain().create_pool(2, BLOCK_SIZE)?;

    let mut block = pool.take().context("no buffer")?;
    block.fill(number);
    endpoint.send(0, server, BLOCK | u64::from(number), block)?;
    let mut summary = pool.take().context("no buffer")?;
    summary.set(format!("worker {number} is done").as_bytes())?;
    endpoint.send(1, server, SUMMARY | u64::from(number), summary)?;

    // The block comes back only when the server has read it.
    (0..2).try_for_each(|_| finish(&mut endpoint).map(drop))
}

fn serve(endpoint: &mut TagEndpoint) -> Result<()> {
    let mut pool = endpoint.protection_domain().create_pool(1, BLOCK_SIZE)?;
    for _ in 0..WORKERS {
        endpoint.recv(0, SUMMARY, KIND_MASK, pool.take().context("no buffer")?)?;
        let summary = finish(endpoint)?;
        let envelope = summary.envelope().context("no message")?;
        println!(
            "{:?}: {:?}",
            envelope.peer,
            String::from_utf8_lossy(summary.data())
        );

        let number = envelope.tag & !KIND_MASK;
        let buffer = summary.into_buffer().context("no buffer")?;
        endpoint.recv(1, BLOCK | number, EXACT, buffer)?;
        let block = finish(endpoint)?;
        ensure!(block.data().iter().all(|&byte| u64::from(byte) == number));
        println!(
            "{:?}: a block of {} bytes",
            envelope.peer,
            block.data().len()
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let device = match Args::parse().device.trim() {
        name if name.eq_ignore_ascii_case("sim") => {
            println!("on a software card");
            Device::open_sim(&Fabric::new().add_card(Profile::infiniband()))?
        }
        name => Device::open(name)?,
    };
    let pd = device.create_pd()?;
    let mut server = pd.create_tag_endpoint(&TagOptions::default().peers(WORKERS.into()))?;
    println!("matching: {:?}", server.mode());

    let mut workers = Vec::new();
    for number in 1..=WORKERS {
        let mut worker = pd.create_tag_endpoint(&TagOptions::default().peers(1))?;
        let (to_server, to_worker) = (worker.create_peer()?, server.create_peer()?);
        // Between hosts, the addresses travel as `PeerAddress::to_bytes`.
        worker.connect(to_server, &server.address(to_worker)?)?;
        server.connect(to_worker, &worker.address(to_server)?)?;
        workers.push(thread::spawn(move || work(worker, to_server, number)));
    }
    serve(&mut server)?;
    // The server's endpoint lives until the workers have had their FINs.
    (workers.into_iter())
        .try_for_each(|worker| worker.join().map_err(|_| anyhow!("a worker panicked"))?)
}
