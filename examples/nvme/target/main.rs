//! An NVMe over Fabrics target. It serves one file with `O_DIRECT`, on a thread for each core.
//!
//! ```sh
//! cargo run --example nvme_target -- /data/disk 192.0.2.1:4420 --mebibytes 1024
//! nvme connect -t rdma -a 192.0.2.1 -n nqn.2014-08.org.example:mlx5-direct    # on the host
//! ```
//!
//! It has no discovery service and no authentication: whoever reaches the port can use the file.

#![forbid(unsafe_code)]

#[path = "../protocol.rs"]
mod protocol;
mod server;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::thread;

use anyhow::Result;
use clap::Parser;
use mlx5_direct::cm;

use self::server::Subsystem;

#[derive(Parser)]
struct Args {
    /// The file or block device to serve
    file: PathBuf,
    /// The address and port to listen on. Hosts expect port 4420
    address: String,
    /// Create the file, or lengthen it, to this size
    #[arg(long)]
    mebibytes: Option<u32>,
    /// The name that hosts ask for
    #[arg(long, default_value = protocol::DEFAULT_SUBSYSTEM, value_parser = protocol::qualified_name)]
    subsystem: String,
    /// How many threads serve queues [default: one for each core]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let len = args.mebibytes.map(|mebibytes| u64::from(mebibytes) << 20);
    let subsystem = Subsystem::open(&args.subsystem, &args.file, len)?;
    let threads = args
        .threads
        .map_or_else(thread::available_parallelism, Ok)?;
    server::serve(cm::Listener::bind(args.address.trim())?, subsystem, threads)
}
