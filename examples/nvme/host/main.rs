//! An NVMe over Fabrics host. It **overwrites** the start of a target's namespace, flushes, and
//! reads it back, with 64 commands in flight.
//!
//! ```sh
//! cargo run --example nvme_host -- 192.0.2.1:4420 --overwrite 4096
//! ```
//!
//! Each command lends its buffer to the target under a key of its own, so no data is copied and the
//! target can reach nothing else.

#![forbid(unsafe_code)]

mod client;
#[path = "../protocol.rs"]
mod protocol;
#[cfg(test)]
#[path = "../target/server/mod.rs"]
mod server;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, RandomState};
use std::iter;

use anyhow::{Result, ensure};
use clap::Parser;
use mlx5_direct::{Buffer, cm};

use self::client::{Disk, Payload};
use self::protocol::{Command, opcode};

#[derive(Parser)]
struct Args {
    /// The target's address and port
    address: String,
    /// How many transfers to write from the namespace's first block on. What was there is lost
    #[arg(long, value_name = "TRANSFERS")]
    overwrite: u32,
    /// The size of each transfer
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..=1024))]
    kibibytes: u32,
    /// The name of the target's subsystem
    #[arg(long, default_value = protocol::DEFAULT_SUBSYSTEM, value_parser = protocol::qualified_name)]
    subsystem: String,
    /// Which of its namespaces to use
    #[arg(long, default_value_t = 1)]
    namespace: u32,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let options = cm::Options::default();
    let mut disk = Disk::connect(
        args.address.trim(),
        &options,
        &args.subsystem,
        args.namespace,
    )?;
    overwrite_and_verify(&mut disk, args.overwrite, args.kibibytes as usize * 1024)?;
    let queue = &disk.queue;
    println!(
        "read and verified {} transfers, {} at a time; the target ended {} of {} loans",
        args.overwrite, queue.most_in_flight, queue.ended_by_target, queue.loans,
    );
    disk.shut_down()
}

fn overwrite_and_verify(disk: &mut Disk, transfers: u32, size: usize) -> Result<()> {
    ensure!(
        size.is_multiple_of(disk.block_size) && size <= disk.max_transfer,
        "a transfer must be a multiple of {} bytes, up to {}",
        disk.block_size,
        disk.max_transfer
    );
    let (namespace, blocks) = (disk.namespace, (size / disk.block_size) as u64);
    ensure!(
        u64::from(transfers) * blocks <= disk.blocks,
        "the namespace has room for only {} such transfers",
        disk.blocks / blocks
    );
    let command =
        |opcode, at: u64| Command::transfer(opcode, namespace, at * blocks, blocks as u32);
    // New contents for each run, so that an earlier run's blocks cannot pass.
    let run = RandomState::new();
    let contents = |at: u64| {
        let seed = run.hash_one(at) | 1;
        (1..=size as u64 / 8).map(move |word| seed.wrapping_mul(word).to_le_bytes())
    };
    let queue = &mut disk.queue;
    let mut pool = queue.pd().create_pool(queue.depth(), size)?;

    let write = |at, mut buffer: Buffer| {
        iter::zip(buffer.as_chunks_mut().0, contents(at)).for_each(|(to, word)| *to = word);
        (command(opcode::WRITE, at), Payload::ToTarget(buffer))
    };
    queue.pipeline(&mut pool, transfers.into(), write, |_, _| Ok(()))?;
    queue.execute(Command::new(opcode::FLUSH, namespace, &[]), Payload::None)?;

    let read = |at, buffer| (command(opcode::READ, at), Payload::FromTarget(buffer));
    queue.pipeline(&mut pool, transfers.into(), read, |at, bytes| {
        let is_right = bytes.as_chunks().0.iter().copied().eq(contents(at));
        ensure!(is_right, "transfer {at} came back wrong");
        Ok(())
    })
}
