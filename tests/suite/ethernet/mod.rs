//! Raw packet QPs, flow rules and timestamps. Frames go from the second card to the first.

mod armed;
mod bursts;
mod feeds;
mod frames;
mod line_rate;
mod replay;
mod sessions;
mod steering;
mod taps;
mod timestamps;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU16, Ordering};

use etherparse::{PacketBuilder, VlanId};
use mlx5_direct::sim::{Fabric, InlineHeaders, Profile};
use mlx5_direct::{
    Completion, Error, Flow, FlowRule, Inline, LinkLayer, MacAddress, PortNumber, QpOptions, QpType,
};

use crate::harness::{
    End, Host, Outcome, Rig, expect, named_device, next, on_any_card, on_fabric, pattern, skip,
};

/// A locally administered address that no interface has.
const NOBODY: [u8; 6] = [2, 0, 0, 0, 0xff, 0xfe];

fn raw() -> QpOptions {
    QpOptions::new(QpType::RawPacket).max_inline(256)
}

/// Runs `test` on the named card if it allows raw frames, or in both of the embedded card's modes.
fn on_ethernet(test: impl Fn(&Rig) -> Outcome) -> Outcome {
    if named_device().is_none() {
        return [InlineHeaders::NotRequired, InlineHeaders::Layer2]
            .map(|mode| Profile::roce().inline_headers(mode))
            .into_iter()
            .try_for_each(|profile| on_fabric(Fabric::new(), profile, &test));
    }
    on_any_card(|rig| {
        if rig.a.device.port(PortNumber::FIRST)?.link_layer != LinkLayer::Ethernet {
            return skip("the port is not Ethernet");
        }
        match rig.a.end(&raw()).err().map(|error| error.downcast()) {
            Some(Ok(Error::NeedsNetRaw { .. })) => skip("it needs CAP_NET_RAW"),
            _ => test(rig),
        }
    })
}

/// For a test that injects frames or faults.
fn on_embedded_ethernet(test: impl FnOnce(&Rig) -> Outcome) -> Outcome {
    on_fabric(Fabric::new(), Profile::roce(), test)
}

fn active(host: &Host, options: &QpOptions) -> anyhow::Result<End> {
    let end = host.end(options)?;
    end.qp.activate()?;
    Ok(end)
}

/// A raw packet QP whose ring is full of receives with the id 7.
fn listener(host: &Host, options: &QpOptions) -> anyhow::Result<End> {
    let mut end = active(host, options)?;
    end.qp.receiver().fill(7, &mut end.pool)?;
    Ok(end)
}

/// The headers of a frame.
#[derive(Clone, Copy)]
struct Packet {
    from_mac: [u8; 6],
    to_mac: [u8; 6],
    vlan: Option<u16>,
    from: SocketAddr,
    to: SocketAddr,
    is_tcp: bool,
}

impl Packet {
    /// Tests share a real card, so each has a source MAC address and a port of its own.
    fn unique() -> Self {
        static SERIAL: AtomicU16 = AtomicU16::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let ([a, b], [c, d]) = (
            (std::process::id() as u16).to_be_bytes(),
            serial.to_be_bytes(),
        );
        Self {
            from_mac: [2, 1, a, b, c, d],
            to_mac: NOBODY,
            vlan: None,
            from: ([198, 51, 100, 2], 4000).into(),
            to: ([198, 51, 100, 1], 20_000 + serial).into(),
            is_tcp: false,
        }
    }

    fn between(self, from: &str, to: &str) -> Self {
        Self {
            from: from.parse().expect("an address"),
            to: to.parse().expect("an address"),
            ..self
        }
    }

    /// Takes this test's frames, and no others.
    fn rule(&self) -> FlowRule {
        self.narrow(FlowRule::default())
    }

    fn narrow(&self, rule: FlowRule) -> FlowRule {
        FlowRule {
            source_mac: Some(MacAddress::new(self.from_mac).into()),
            ..rule
        }
    }

    /// A frame with right checksums, and a payload of `len` bytes that differ with `seed`.
    fn frame(&self, seed: u64, len: usize) -> Vec<u8> {
        macro_rules! with_ip {
            ($link:expr) => {
                match (self.from, self.to) {
                    (SocketAddr::V4(from), SocketAddr::V4(to)) => {
                        $link.ipv4(from.ip().octets(), to.ip().octets(), 1)
                    }
                    (SocketAddr::V6(from), SocketAddr::V6(to)) => {
                        $link.ipv6(from.ip().octets(), to.ip().octets(), 1)
                    }
                    _ => panic!("two IP versions"),
                }
            };
        }
        let link = PacketBuilder::ethernet2(self.from_mac, self.to_mac);
        let ip = match self.vlan {
            Some(id) => with_ip!(link.single_vlan(VlanId::try_new(id).expect("12 bits"))),
            None => with_ip!(link),
        };
        let (mut frame, payload) = (Vec::new(), pattern(seed, len));
        let (from, to) = (self.from.port(), self.to.port());
        if self.is_tcp {
            ip.tcp(from, to, 1, 512).write(&mut frame, &payload)
        } else {
            ip.udp(from, to).write(&mut frame, &payload)
        }
        .expect("a frame");
        frame
    }
}

/// A sender, and a listener that takes all of its frames.
struct Wire {
    packet: Packet,
    from: End,
    to: End,
    flow: Flow,
}

impl Wire {
    fn new(rig: &Rig) -> anyhow::Result<Self> {
        Self::ending_in(rig, listener(&rig.a, &raw())?)
    }

    fn ending_in(rig: &Rig, to: End) -> anyhow::Result<Self> {
        let packet = Packet::unique();
        Ok(Self {
            packet,
            from: active(&rig.b, &raw())?,
            flow: to.qp.create_flow(&packet.rule())?,
            to,
        })
    }

    #[track_caller]
    fn carry(&mut self, frame: &[u8]) -> Completion {
        send(&mut self.from, frame);
        let done = next(&mut self.to.cq);
        assert_eq!(done.status(), Ok(()));
        done
    }
}

/// Sends a frame, and waits until the card has.
#[track_caller]
fn send(end: &mut End, frame: &[u8]) {
    let sender = end.qp.sender();
    sender.send_frame(1, Inline(frame)).expect("room");
    drop(expect(&mut end.cq, 1));
}

/// The next completion is of that frame.
#[track_caller]
fn arrives(end: &mut End, frame: &[u8]) {
    let done = next(&mut end.cq);
    assert_eq!((done.status(), done.data()), (Ok(()), frame));
}
