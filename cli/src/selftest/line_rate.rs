//! Multi-packet sends, striding queues, CQE compression and RSS.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use etherparse::PacketBuilder;
use mlx5_direct::ethernet::{Frame, FrameQueue, FrameQueueOptions, Rss, RssKey};
use mlx5_direct::{Access, Error, FlowRule, QpType};

use super::network::own_mac;
use super::rig::{End, Rig, require, skip, take};
use crate::payload;

const BURST: usize = 40;
/// Addresses that are set aside for documentation, and the discard port.
const FLOW: ([u8; 4], u16, [u8; 4], u16) = ([198, 51, 100, 2], 9, [198, 51, 100, 1], 9);

/// Sends frames to the card's own address. Those stay off the wire, and loop back between contexts.
struct Source {
    end: End,
    mac: [u8; 6],
}

impl Source {
    fn new(rig: &Rig) -> Result<Self> {
        let (rig, mac) = (rig.neighbour()?, own_mac(rig)?);
        let options = rig.options(QpType::RawPacket).access(Access::empty());
        let mut end = rig.active(&options.send_depth(BURST as u32))?;
        end.pool = rig.pd.create_pool(BURST, 1514)?;
        Ok(Self { end, mac })
    }

    fn frame(
        &self,
        (from, source_port, to, port): ([u8; 4], u16, [u8; 4], u16),
        seed: u64,
        len: usize,
    ) -> Result<Vec<u8>> {
        let mut frame = Vec::new();
        let headers = PacketBuilder::ethernet2(self.mac, self.mac).ipv4(from, to, 1);
        headers
            .udp(source_port, port)
            .write(&mut frame, &payload::bytes(seed, len))?;
        Ok(frame)
    }

    fn send(&mut self, frames: &[Vec<u8>]) -> Result<()> {
        let mut buffers = Vec::new();
        for frame in frames {
            let mut buffer = take(&mut self.end.pool)?;
            buffer.set(frame)?;
            buffers.push(buffer);
        }
        let sent = self
            .end
            .qp
            .sender()
            .send_frames(1, &mut buffers.into_iter())?;
        ensure!(
            sent == frames.len(),
            "the send queue took {sent} frames of {}",
            frames.len()
        );
        self.end.done.finish(1)
    }
}

fn queue(rig: &Rig, options: FrameQueueOptions) -> Result<FrameQueue> {
    let options = options
        .port(rig.connection.port)
        .max_frame(Some(1514))
        .spare_buffers(0);
    FrameQueue::new(&rig.device, &options).map_err(|error| match error {
        Error::NeedsNetRaw { .. } => skip(error),
        _ => error.into(),
    })
}

/// Shows `each` the queue's next frames, which must be those that were sent.
fn receive(
    rig: &Rig,
    queue: &mut FrameQueue,
    sent: &[Vec<u8>],
    mut each: impl FnMut(&Frame<'_>),
) -> Result<()> {
    let mut taken = Vec::new();
    while taken.len() < sent.len() {
        let waited = queue.wait_timeout(rig.patience);
        waited.with_context(|| format!("{} frames of {} came", taken.len(), sent.len()))?;
        // An odd number stops inside compressed sessions.
        queue.poll(7, |frame| {
            each(&frame);
            taken.push(frame.to_vec());
        });
    }
    ensure!(taken == sent, "a frame is corrupt or out of order");
    Ok(())
}

/// Sends bursts of mixed lengths through a queue until its rings have lapped. It says how many
/// frames there were, and how many of them had no stamp.
fn lap(rig: &Rig, options: FrameQueueOptions) -> Result<(u64, u64)> {
    let mut queue = queue(rig, options)?;
    let _flow = queue.create_flow(&FlowRule::udp(SocketAddr::from((FLOW.2, FLOW.3))))?;
    let (mut source, mut unstamped) = (Source::new(rig)?, 0);
    while queue.frames() <= queue.depth().into() {
        let frame = |n: usize| {
            source.frame(
                FLOW,
                queue.frames() + n as u64,
                [18, 22, 215, 1472, 600][n % 5],
            )
        };
        let frames = (0..BURST).map(frame).collect::<Result<Vec<_>>>()?;
        source.send(&frames)?;
        receive(rig, &mut queue, &frames, |frame| {
            unstamped += u64::from(frame.timestamp().is_none())
        })?;
    }
    Ok((queue.frames(), unstamped))
}

pub fn multi_packet(rig: &Rig) -> Result<String> {
    let card = rig.device.capabilities().ethernet;
    require(card.multi_packet_send, "multi-packet sends")?;
    require(
        card.inline_header_bytes == 0,
        "multi-packet sends on a port that demands inline headers",
    )?;
    let (frames, _) = lap(rig, FrameQueueOptions::default().depth(128))?;
    Ok(format!(
        "{frames} frames went in bursts of {BURST}, and arrived in order"
    ))
}

pub fn striding(rig: &Rig) -> Result<String> {
    let (frames, _) = lap(
        rig,
        FrameQueueOptions::default().depth(256).stride(Some(256)),
    )?;
    Ok(format!(
        "{frames} frames of 60 to 1,514 bytes lapped a ring of 256-byte strides"
    ))
}

pub fn compression(rig: &Rig) -> Result<String> {
    let card = rig.device.capabilities().ethernet;
    require(card.compression, "CQE compression")?;
    let options = FrameQueueOptions::default().depth(256).compression(true);
    let (mut frames, mut compressed) = lap(rig, options.clone())?;
    if card.striding {
        let more = lap(rig, options.stride(Some(256)))?;
        (frames, compressed) = (frames + more.0, compressed + more.1);
    }
    if compressed == 0 {
        return Err(skip(format!(
            "{frames} frames arrived, but the card chose to compress none"
        )));
    }
    Ok(format!(
        "{frames} frames arrived in order, {compressed} of them in compressed CQEs"
    ))
}

pub fn rss(rig: &Rig) -> Result<String> {
    // Two flows of Microsoft's "Verifying the RSS Hash Calculation", and their hashes.
    let vectors = [
        (
            ([66, 9, 149, 187], 2794, [161, 142, 100, 80], 1766),
            0x51cc_c178,
        ),
        (
            ([38, 27, 205, 30], 48228, [209, 142, 163, 6], 2217),
            0xafc7_327f,
        ),
    ];
    let options = FrameQueueOptions::default().depth(16);
    let mut queues = [queue(rig, options.clone())?, queue(rig, options)?];
    let (rss, mut source) = (Rss::new(&queues, &RssKey::MICROSOFT)?, Source::new(rig)?);
    for (flow, wanted) in vectors {
        let rule = rss.create_flow(&FlowRule {
            source_mac: Some(mlx5_direct::MacAddress::new(source.mac).into()),
            ..FlowRule::udp(SocketAddr::from((flow.2, flow.3)))
        });
        let (_rule, frames, mut hash) = (rule?, [source.frame(flow, 1, 30)?], None);
        source.send(&frames)?;
        receive(rig, &mut queues[rss.queue_of(wanted)], &frames, |frame| {
            hash = frame.hash()
        })
        .context("on the queue that the published hash chooses")?;
        ensure!(
            hash == Some(wanted),
            "a frame has the hash {hash:x?}, and not {wanted:x}"
        );
    }
    Ok("two flows had their published Toeplitz hashes, and went to the queues of those".into())
}
