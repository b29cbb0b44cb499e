//! `bench rate --op frames`: raw Ethernet frames a second, in bursts, into a frame queue.
//!
//! The frames go to the receiving port's own MAC address, so the two hosts must share a link. The
//! sender does not wait for the receiver, and the frames that find its ring full are reported as lost.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use etherparse::PacketBuilder;
use mlx5_direct::ethernet::{FrameQueue, FrameQueueOptions};
use mlx5_direct::{Device, FlowRule, MacAddress, QpOptions, QpType};
use serde::{Deserialize, Serialize};

use super::control::Control;
use super::measure::{Measurement, Station};
use super::plan::Plan;
use crate::card::Spinner;

/// Addresses that are set aside for benchmarks, and the discard port.
const FROM: [u8; 4] = [198, 18, 0, 1];
const TO: ([u8; 4], u16) = ([198, 18, 0, 2], 9);
const HEADERS: usize = 42;
/// A receiver that has seen frames takes this much silence for the end.
const QUIET: Duration = Duration::from_secs(1);

/// What the receiver saw.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Arrivals {
    /// All that it took, with the warm-up.
    pub frames: u64,
    /// Those between its two readings of the clock.
    pub timed: u64,
    pub time: Duration,
}

/// The address of the card's own interface.
fn own_mac(station: &Station) -> Result<[u8; 6]> {
    if let Some(card) = &station.embedded {
        return Ok(card.mac());
    }
    let own = station.pd.device().info().interfaces.first();
    let mut entries =
        nix::ifaddrs::getifaddrs()?.filter(|entry| Some(&entry.interface_name) == own);
    let mac = entries.find_map(|entry| entry.address?.as_link_addr()?.addr());
    mac.context("the card has no Ethernet interface in this network namespace")
}

/// Sends the plan's frames, and says how long those after the warm-up took and what arrived.
pub fn send(station: &Station, plan: Plan, control: &mut Control) -> Result<Measurement> {
    let (pd, device) = (&station.pd, station.pd.device());
    let mut cq = device.create_cq(2 * plan.depth)?;
    let options = QpOptions::new(QpType::RawPacket).connection(station.connection.clone());
    let mut qp = pd.create_qp(&options.send_depth(plan.depth).receive_depth(0), &cq, &cq)?;
    qp.activate()?;
    let from = own_mac(station)?;
    let (to, mut frame) = (control.exchange(&from)?, Vec::new());
    let headers = PacketBuilder::ethernet2(from, to)
        .ipv4(FROM, TO.0, 1)
        .udp(TO.1, TO.1);
    headers.write(&mut frame, &vec![0; plan.size - HEADERS])?;
    let mut pool = pd.create_pool(plan.depth as usize, plan.size)?;
    let mut buffers: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
    buffers
        .iter_mut()
        .try_for_each(|buffer| buffer.set(&frame))?;
    drop(buffers);
    control.receive::<bool>()?;

    let (mut spinner, mut time) = (Spinner::new(device), Duration::ZERO);
    for mut left in [plan.warmup, plan.count] {
        let start = Instant::now();
        while left != 0 || qp.outstanding() != 0 {
            let mut burst = (0..left.min(plan.batch.into())).map_while(|_| pool.take());
            left -= qp.sender().send_frames(0, &mut burst)? as u64;
            match cq.poll() {
                Some(done) => done.status().map(|()| spinner.progressed())?,
                None => spinner.idle(|| Ok(cq.check_health()?))?,
            }
        }
        time = start.elapsed();
    }
    Ok(Measurement::Frames(time, control.receive()?))
}

pub fn receive(station: &Station, plan: Plan, control: &mut Control) -> Result<()> {
    // The card loops frames back between contexts only.
    let device = &match &station.embedded {
        Some(card) => Device::open_sim(card)?,
        None => Device::open(&station.pd.device().info().name)?,
    };
    let options = FrameQueueOptions::default()
        .port(station.connection.port)
        .depth(4096);
    let options = options.max_frame(Some(plan.size)).spare_buffers(0);
    let mut queue = FrameQueue::new(
        device,
        &options.stride(plan.stride).compression(plan.compression),
    )?;
    let from = control.exchange(&own_mac(station)?)?;
    let _flow = queue.create_flow(&FlowRule {
        source_mac: Some(MacAddress::new(from).into()),
        ..FlowRule::udp(SocketAddr::from(TO))
    })?;
    control.send(&true)?;

    let (mut spinner, mut wrong) = (Spinner::new(device), 0u64);
    // When the warm-up ended, and how many frames had come by then.
    let (mut start, mut last) = (None, Instant::now());
    while queue.frames() < plan.warmup + plan.count {
        if queue.poll(64, |frame| {
            wrong += u64::from(frame.len() != plan.size || frame[12] != 0x08)
        }) != 0
        {
            spinner.progressed();
            last = Instant::now();
            if start.is_none() && queue.frames() >= plan.warmup {
                start = Some((last, queue.frames()));
            }
        } else if queue.frames() != 0 && last.elapsed() > QUIET {
            break;
        } else {
            let idle = spinner.idle(|| Ok(queue.check_health()?));
            idle.context(
                "no frame came: the ports must share a link, with an MTU that fits --size",
            )?;
        }
    }
    queue.check_health()?;
    ensure!(wrong == 0, "{wrong} frames were corrupt");
    let (start, before) = start.unwrap_or((last, queue.frames()));
    control.send(&Arrivals {
        frames: queue.frames(),
        timed: queue.frames() - before,
        time: last - start,
    })
}
