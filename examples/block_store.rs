//! A block store. The server moves 4 KiB blocks between a file and pool buffers with `O_DIRECT`,
//! and acknowledges a write once it is synced. The client writes every block, then reads each
//! back and verifies it, with 64 requests in flight.
//!
//! ```sh
//! cargo run --example block_store -- serve /data/blocks 0.0.0.0:7471
//! cargo run --example block_store -- verify 192.0.2.1:7471
//! cargo run --example block_store -- sim target/blocks    # both ends, on the software card
//! ```
//!
//! Every message has its block's number as immediate data, so a block fills its buffer from the
//! first byte and is never copied. The length tells the rest:
//!
//! | Length | Request | Reply |
//! |---|---|---|
//! | 0 | Read it | It is on the disk |
//! | 4096 | Write this | This is it |
//! | Other | | The text of an error |

#![forbid(unsafe_code)]

use std::collections::HashSet;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::net::ToSocketAddrs;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, Subcommand};
use mlx5_direct::sim::{Card, Fabric, Profile};
use mlx5_direct::{Buffer, Cause, Device, Error, Op, Pool, PoolOptions, Request, cm};

const BLOCK: usize = 4096;
const DEPTH: usize = 64;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Parser)]
struct Args {
    /// How many blocks the store has, or the client uses
    #[arg(long, global = true, default_value_t = 4096)]
    blocks: u32,
    #[command(subcommand)]
    role: Role,
}

#[derive(Subcommand)]
enum Role {
    /// Serve a file, which is created or lengthened as needed
    Serve {
        file: PathBuf,
        address: String,
        /// Exit after this many clients
        #[arg(long, default_value_t = usize::MAX, hide_default_value = true)]
        clients: usize,
    },
    /// Overwrite a server's blocks, then read them back and verify them
    Verify { address: String },
    /// Do both in this process, on the software card, with a file that does not exist yet
    Sim { file: PathBuf },
}

fn main() -> Result<()> {
    let Args { blocks, role } = Args::parse();
    match role {
        Role::Serve {
            file,
            address,
            clients,
        } => {
            let store = Store::open(&file, blocks)?;
            store.listen(cm::Listener::bind(address.trim())?, clients)
        }
        Role::Verify { address } => verify(address.trim(), &cm::Options::default(), blocks),
        Role::Sim { file } => {
            File::create_new(&file).with_context(|| format!("cannot create {file:?}"))?;
            println!("on the software card, whose speed says nothing about a real one");
            simulate(&two_cards(), Store::open(&file, blocks)?, blocks)
        }
    }
}

fn two_cards() -> [Card; 2] {
    let fabric = Fabric::new();
    [(); 2].map(|()| fabric.add_card(Profile::roce()))
}

fn simulate([server, client]: &[Card; 2], store: Store, blocks: u32) -> Result<()> {
    let on = |card| anyhow::Ok(cm::Options::on(&Device::open_sim(card)?.create_pd()?));
    let listener = cm::Listener::bind_with((server.ipv4(), 0), &on(server)?)?;
    let address = listener.local_addr();
    let server = thread::spawn(move || store.listen(listener, 1));
    verify(address, &on(client)?, blocks)?;
    server.join().expect("the server does not panic")
}

struct Store {
    file: File,
    blocks: u32,
}

impl Store {
    fn open(path: &Path, blocks: u32) -> Result<Self> {
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .create(true)
            .custom_flags(libc::O_DIRECT);
        let file = options
            .open(path)
            .with_context(|| format!("cannot open {path:?} with O_DIRECT"))?;
        file.set_len(file.metadata()?.len().max(u64::from(blocks) * BLOCK as u64))?;
        // A new file's name has to be on the disk too.
        File::open(path.canonicalize()?.parent().context("no directory")?)?.sync_all()?;
        Ok(Self { file, blocks })
    }

    fn listen(&self, mut listener: cm::Listener, clients: usize) -> Result<()> {
        thread::scope(|scope| {
            for _ in 0..clients {
                let request = listener.request()?;
                scope.spawn(|| {
                    let client = request.peer_addr();
                    if let Err(error) = self.serve(request) {
                        eprintln!("{client}: {error:#}");
                    }
                });
            }
            Ok(())
        })
    }

    /// Each buffer takes a request, carries the reply, and then waits for the next request, so no
    /// queue can overflow, whatever the client does.
    fn serve(&self, request: cm::Request) -> Result<()> {
        let mut client = request.prepare(&cm::Options::default())?;
        let mut pool = client
            .pd()
            .create_pool_with(&PoolOptions::new(2 * DEPTH, BLOCK).alignment(BLOCK))?;
        while let Some(buffer) = pool.take() {
            client.receiver().recv(0, buffer)?;
        }
        client.establish()?;

        let mut replies = Vec::with_capacity(pool.count());
        loop {
            let mut next = match client.wait() {
                Err(Error::Disconnected { .. }) => return Ok(()),
                waited => Some(waited?),
            };
            let mut wrote = false;
            while let Some(done) = next.take().or_else(|| client.poll()) {
                match done.status() {
                    // The client has gone, and `wait` will say how.
                    Err(failure) if failure.cause == Cause::Flushed => continue,
                    status => status?,
                }
                let (op, block) = (done.op(), done.immediate());
                let mut buffer = done.into_buffer().context("a request without its buffer")?;
                if op == Op::Send {
                    client.receiver().recv(0, buffer)?;
                    continue;
                }
                let block = block.context("a request without a block number")?;
                wrote |= buffer.len() == BLOCK;
                if let Err(error) = self.execute(block, &mut buffer) {
                    buffer.set(error.to_string().as_bytes())?;
                }
                replies.push((block, buffer));
            }
            // One sync covers every write that has arrived. If it fails, none is acknowledged.
            if wrote {
                self.file.sync_data()?;
            }
            let mut batch = client.sender().batch();
            for (block, buffer) in replies.drain(..) {
                batch.post(Request::send(0, buffer).immediate(block))?;
            }
        }
    }

    /// Turns a request into its reply.
    fn execute(&self, block: u32, buffer: &mut Buffer) -> Result<()> {
        ensure!(
            block < self.blocks,
            "the store has only {} blocks",
            self.blocks
        );
        let offset = u64::from(block) * BLOCK as u64;
        match buffer.len() {
            0 => {
                buffer.set_len(BLOCK)?;
                self.file.read_exact_at(buffer, offset)?;
            }
            BLOCK => {
                self.file.write_all_at(buffer, offset)?;
                buffer.set_len(0)?;
            }
            other => bail!("a request of {other} bytes is neither a read nor a write"),
        }
        Ok(())
    }
}

fn verify(address: impl ToSocketAddrs, options: &cm::Options, blocks: u32) -> Result<()> {
    let mut server = cm::connect_with(address, options)?;
    let mut pool = server.pd().create_pool(2 * DEPTH, BLOCK)?;
    for buffer in iter::from_fn(|| pool.take()).take(DEPTH) {
        server.receiver().recv(0, buffer)?;
    }
    // New contents for each run, so that an earlier run's blocks cannot pass.
    let run = RandomState::new();
    let contents = |block: u32| {
        let seed = run.hash_one(block) | 1;
        (1..=BLOCK as u64 / 8).flat_map(move |word| seed.wrapping_mul(word).to_le_bytes())
    };

    let start = Instant::now();
    let fill = |block, buffer: &mut Buffer| {
        iter::zip(buffer.iter_mut(), contents(block)).for_each(|(to, byte)| *to = byte);
        Ok(())
    };
    exchange(&mut server, &mut pool, blocks, fill, |_, reply| {
        reply.is_empty()
    })?;
    println!(
        "wrote and synced {blocks} blocks in {:.2?}",
        start.elapsed()
    );

    let start = Instant::now();
    let ask = |_, buffer: &mut Buffer| Ok(buffer.set_len(0)?);
    exchange(&mut server, &mut pool, blocks, ask, |block, reply| {
        reply.iter().copied().eq(contents(block))
    })?;
    println!(
        "read and verified {blocks} blocks in {:.2?}",
        start.elapsed()
    );
    Ok(server.disconnect()?)
}

/// Makes one request for each block, `DEPTH` at a time, and checks each reply.
fn exchange(
    server: &mut cm::Connection,
    pool: &mut Pool,
    blocks: u32,
    prepare: impl Fn(u32, &mut Buffer) -> Result<()>,
    is_right: impl Fn(u32, &[u8]) -> bool,
) -> Result<()> {
    let (mut unsent, mut unanswered) = (0..blocks, HashSet::with_capacity(DEPTH));
    while !unsent.is_empty() || !unanswered.is_empty() {
        let mut batch = server.sender().batch();
        while unanswered.len() < DEPTH
            && let Some(mut buffer) = pool.take()
            && let Some(block) = unsent.next()
        {
            prepare(block, &mut buffer)?;
            batch.post(Request::send(block.into(), buffer).immediate(block))?;
            unanswered.insert(block);
        }
        batch.ring();

        let mut next = Some(server.wait_timeout(PATIENCE)?);
        while let Some(done) = next.take().or_else(|| server.poll()) {
            done.status()?;
            if done.op() == Op::Receive {
                let block = done.immediate().filter(|block| unanswered.remove(block));
                let block = block.context("a reply to no request")?;
                let reply = done.into_buffer().context("a reply without its buffer")?;
                if ![0, BLOCK].contains(&reply.len()) {
                    bail!(
                        "block {block}: the server says {:?}",
                        String::from_utf8_lossy(&reply)
                    );
                }
                ensure!(is_right(block, &reply), "block {block} came back wrong");
                server.receiver().recv(0, reply)?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use mlx5_direct::sim::{Defect, Fault};

    use super::*;

    /// Gives the outcome, and what the file then holds.
    fn run(stored: u32, used: u32, defect: Option<Defect>) -> (Result<()>, Vec<u8>) {
        // Unlike /tmp, the build directory is seldom on a tmpfs, which may refuse O_DIRECT.
        let program = std::env::current_exe().unwrap();
        let file = tempfile::NamedTempFile::new_in(program.parent().unwrap()).unwrap();
        let cards = two_cards();
        if let Some(defect) = defect {
            cards[0].inject(Fault::Break(defect)).unwrap();
        }
        let outcome = simulate(&cards, Store::open(file.path(), stored).unwrap(), used);
        assert_eq!(cards[0].fabric().violations(), []);
        (outcome, std::fs::read(file.path()).unwrap())
    }

    #[test]
    fn every_block_reaches_the_file_and_comes_back() {
        let (outcome, bytes) = run(300, 300, None);
        outcome.unwrap();
        let distinct: HashSet<_> = bytes.chunks(BLOCK).filter(|block| block[0] != 0).collect();
        assert_eq!((bytes.len(), distinct.len()), (300 * BLOCK, 300));
    }

    #[test]
    fn a_block_past_the_end_is_refused_and_not_written() {
        let (outcome, bytes) = run(10, 11, None);
        let error = outcome.unwrap_err().to_string();
        assert_eq!(
            error,
            r#"block 10: the server says "the store has only 10 blocks""#
        );
        assert_eq!(bytes.len(), 10 * BLOCK);
    }

    #[test]
    fn a_damaged_block_is_noticed() {
        let error = run(10, 10, Some(Defect::CorruptSend))
            .0
            .unwrap_err()
            .to_string();
        assert!(error.contains("came back wrong"), "{error}");
    }
}
