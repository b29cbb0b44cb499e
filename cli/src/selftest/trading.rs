//! Feeds and armed orders.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use etherparse::PacketBuilder;
use mlx5_direct::ethernet::{Feed, FeedOptions};
use mlx5_direct::{Access, Error, Inline, QpType, Request};

use super::network::own_mac;
use super::rig::{Rig, skip};
use crate::payload;

pub fn feed(rig: &Rig) -> Result<String> {
    /// A group of the range that is set aside for tests.
    const GROUP: [u8; 4] = [233, 252, 0, 251];
    const PORTS: [u16; 2] = [9, 10];
    let interface = (rig.device.info().interfaces.first())
        .ok_or_else(|| skip("the card has no interface here"))?;
    let mut feed = Feed::new(&FeedOptions::default().port(rig.connection.port).depth(16))?;
    let line = feed
        .add_line(&rig.device, interface)
        .map_err(|error| match error {
            Error::NeedsNetRaw { .. } | Error::Unsupported { .. } => skip(error),
            _ => error.into(),
        })?;
    for port in PORTS {
        feed.subscribe(line, SocketAddr::from((GROUP, port)), port.into())?;
    }
    // The card loops frames back between contexts only. Those to its own address stay off the wire.
    let options = rig
        .options(QpType::RawPacket)
        .access(Access::empty())
        .max_inline(128);
    let (mut sender, mac) = (rig.neighbour()?.active(&options)?, own_mac(rig)?);
    for (port, is_damaged) in [(PORTS[0], true), (PORTS[1], false), (PORTS[0], false)] {
        let mut frame = Vec::new();
        PacketBuilder::ethernet2(mac, mac)
            .ipv4([198, 51, 100, 2], GROUP, 1)
            .udp(1, port)
            .write(&mut frame, &payload::bytes(port.into(), 40))?;
        frame[60] ^= u8::from(is_damaged);
        sender.qp.sender().send_frame(1, Inline(&frame))?;
        sender.done.finish(1)?;
    }
    let mut taken = Vec::new();
    while taken.len() < PORTS.len() {
        feed.wait_timeout(rig.patience)
            .context("no datagram came")?;
        feed.poll(8, |packet| {
            taken.push((packet.tag(), packet.payload().to_vec()))
        });
        if let Some(event) = feed.next_event() {
            anyhow::bail!("the feed reports {event:?}");
        }
    }
    let sent = [PORTS[1], PORTS[0]].map(|port| (u64::from(port), payload::bytes(port.into(), 40)));
    ensure!(
        taken == sent,
        "a datagram is corrupt, or has another subscription's tag"
    );
    let counts = feed.statistics(line)?;
    ensure!(
        (
            counts.frames,
            counts.discards.bad_checksum,
            counts.drops.unwrap_or(0)
        ) == (3, 1, 0),
        "after three frames, one of them damaged, the counts are {counts:?}"
    );
    Ok(format!(
        "two subscriptions got their own datagrams, and a bad checksum was counted; the card {} drops",
        if counts.drops.is_some() {
            "counts"
        } else {
            "cannot count"
        }
    ))
}

pub fn armed_order(rig: &Rig) -> Result<String> {
    /// Orders of one to four WQEBBs go by BlueFlame, and longer ones by doorbell.
    const LENGTHS: [usize; 5] = [16, 100, 160, 230, 300];
    let (mut near, mut far) = rig.pair(&rig.options(QpType::Rc).max_inline(300))?;
    let arm = |len| {
        near.qp
            .sender()
            .arm(Request::send(1, Inline(&payload::bytes(1, len))))
    };
    let orders = LENGTHS
        .map(arm)
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?;
    // This fails if the post takes an armed order along.
    near.deliver(&mut far, 2, 64)?;
    for mut order in orders {
        for price in [7u64, 8] {
            far.post_receive(3)?;
            order.patch(8, &price.to_be_bytes());
            near.qp.sender().fire(&order)?;
            ensure!(
                far.done.expect(3)?.data() == order.bytes(),
                "a fired order is corrupt"
            );
            near.done.finish(1)?;
        }
    }
    Ok("orders of 16 to 300 bytes stayed back until fired, and arrived as patched".into())
}
