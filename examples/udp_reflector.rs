//! Echoes UDP datagrams over IPv4, with a frame queue for each of several threads.
//!
//! `udp_reflector DEVICE PORT [--queues N] [--stride BYTES] [--compression]` takes that UDP port and
//! the next from the kernel, and runs until its standard input closes. It needs `CAP_NET_RAW`.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Result, ensure};
use clap::Parser;
use mlx5_direct::ethernet::{FrameQueue, FrameQueueOptions, Rss, RssKey};
use mlx5_direct::{Device, Error, FlowRule, QpOptions, QpType};

const BURST: usize = 32;
const LONGEST_FRAME: usize = 1514;

#[derive(Parser)]
struct Args {
    device: String,
    port: u16,
    #[arg(long, default_value_t = 2)]
    queues: usize,
    #[arg(long)]
    stride: Option<u32>,
    #[arg(long)]
    compression: bool,
}

/// Swaps the MAC addresses, the IP addresses and the ports, which changes no checksum. The frame
/// must have no VLAN tag and no IP options.
fn turn_round(frame: &mut [u8]) -> bool {
    let is_plain = frame.len() >= 42 && frame[12..15] == [0x08, 0x00, 0x45];
    if is_plain {
        for (start, len) in [(0, 6), (26, 4), (34, 2)] {
            frame[start..start + 2 * len].rotate_left(len);
        }
    }
    is_plain
}

/// Serves one queue, and says how many frames it took and how many of those were compressed.
fn reflect(mut queue: FrameQueue, stop: &AtomicBool) -> Result<(u64, u64)> {
    let (pd, mut cq) = (
        queue.device().create_pd()?,
        queue.device().create_cq(2 * BURST as u32)?,
    );
    let options = QpOptions::new(QpType::RawPacket)
        .send_depth(BURST as u32)
        .receive_depth(0);
    let (mut qp, mut pool) = (
        pd.create_qp(&options, &cq, &cq)?,
        pd.create_pool(BURST, LONGEST_FRAME)?,
    );
    qp.activate()?;
    let (mut replies, mut compressed) = (Vec::with_capacity(BURST), 0);
    while !stop.load(Ordering::Relaxed) {
        match queue.wait_timeout(Duration::from_millis(200)) {
            Err(Error::TimedOut { .. }) => continue,
            other => other?,
        }
        queue.poll(BURST, |frame| {
            compressed += u64::from(frame.timestamp().is_none());
            let mut reply = pool.take().expect("a buffer for each frame of a burst");
            if frame.info().is_verified() && reply.set(&frame).is_ok() && turn_round(&mut reply) {
                replies.push(reply);
            }
        });
        if qp.sender().send_frames(0, &mut replies.drain(..))? != 0 {
            // This gives the burst's buffers back to the pool.
            cq.wait()?.status()?;
        }
    }
    Ok((queue.frames(), compressed))
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(
        (1..u16::MAX).contains(&args.port),
        "the port must be from 1 to 65534"
    );
    let device = Device::open(&args.device)?;
    let options = FrameQueueOptions::default().depth(1024).spare_buffers(0);
    let options = options.stride(args.stride).compression(args.compression);
    let queues = (0..args.queues).map(|_| FrameQueue::new(&device, &options));
    let queues = queues.collect::<Result<Vec<_>, _>>()?;
    let rss = Rss::new(&queues, &RssKey::default())?;
    let take = |port| rss.create_counted_flow(&FlowRule::udp(SocketAddr::from(([0; 4], port))));
    let flows = [take(args.port)?, take(args.port + 1)?];
    println!("ready");

    let stop = &AtomicBool::new(false);
    let served: Vec<_> = thread::scope(|scope| {
        let spawn = |queue| {
            scope.spawn(move || reflect(queue, stop).inspect_err(|error| eprintln!("{error:#}")))
        };
        let threads: Vec<_> = queues.into_iter().map(spawn).collect();
        io::stdin().lines().map_while(Result::ok).for_each(drop);
        stop.store(true, Ordering::Relaxed);
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no panic"))
            .collect()
    });
    let mut taken = 0;
    for (index, outcome) in served.into_iter().enumerate() {
        let (frames, compressed) = outcome?;
        println!("queue {index}: {frames} frames, {compressed} compressed");
        taken += frames;
    }
    let steered = flows[0].counts()?.frames + flows[1].counts()?.frames;
    println!(
        "the rules counted {steered} frames, and the queues missed {}",
        steered.abs_diff(taken)
    );
    Ok(())
}
