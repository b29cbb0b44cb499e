//! Takes a sequenced multicast feed, reports its gaps, answers each tick with an order, and prints
//! the time from the card's stamp on the tick to its stamp on the order.
//!
//! A tick is a UDP datagram that starts with a big-endian 64-bit sequence number. An order goes
//! back to the tick's sender, and is `BUY ` followed by that number.
//!
//! ```sh
//! cargo run --example tick_to_trade -- generate feed.pcap
//! cargo run --example tick_to_trade -- replay feed.pcap       # on the software card
//! tick_to_trade live ens1 --group 233.252.0.1:30001           # needs CAP_NET_RAW
//! ```

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, Subcommand};
use etherparse::{LinkSlice, NetSlice, PacketBuilder, SlicedPacket, TransportSlice, VlanId};
use mlx5_direct::sim::{Card, Fabric, Profile};
use mlx5_direct::{
    Clock, Completion, CompletionQueue, Device, Inline, PortNumber, QpOptions, QpType, Receiver,
    Request, Sender, Subscription, Timestamp,
};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapPacket, PcapReader, PcapWriter};

const DEPTH: u32 = 1024;
/// A jumbo frame fits, since a frame that does not would fail the queue.
const BUFFER: usize = 10 << 10;
const BURST: usize = 32;

#[derive(Parser)]
struct Args {
    /// The feed's group and port
    #[arg(long, global = true, default_value = "233.252.0.1:30001")]
    #[arg(value_parser = |text: &str| text.trim().parse::<SocketAddr>())]
    group: SocketAddr,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Trade on a card
    Live {
        /// The network interface that the feed arrives on
        interface: String,
        /// The card, if the interface is a VLAN or a bond on top of it
        #[arg(long)]
        device: Option<String>,
        /// Stop after this many orders
        #[arg(long, default_value_t = u64::MAX, hide_default_value = true)]
        count: u64,
    },
    /// Trade on the software card, with the frames of a pcap file
    Replay { file: PathBuf },
    /// Write a pcap file of a short feed, with gaps, a repeat and a damaged tick
    Generate { file: PathBuf },
}

/// One end of a datagram.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Station {
    mac: [u8; 6],
    socket: SocketAddr,
}

#[derive(Debug, PartialEq)]
struct Datagram<'a> {
    from: Station,
    to: Station,
    vlan: Option<VlanId>,
    payload: &'a [u8],
}

impl<'a> Datagram<'a> {
    fn parse(frame: &'a [u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ethernet(frame).ok()?;
        let (Some(LinkSlice::Ethernet2(link)), Some(TransportSlice::Udp(udp))) =
            (&packet.link, &packet.transport)
        else {
            return None;
        };
        let [from, to]: [IpAddr; 2] = match packet.net.as_ref()? {
            NetSlice::Ipv4(ip) => [ip.header().source(), ip.header().destination()].map(Into::into),
            NetSlice::Ipv6(ip) => [ip.header().source(), ip.header().destination()].map(Into::into),
            _ => return None,
        };
        let station = |mac, ip, port| Station {
            mac,
            socket: SocketAddr::new(ip, port),
        };
        Some(Self {
            from: station(link.source(), from, udp.source_port()),
            to: station(link.destination(), to, udp.destination_port()),
            vlan: packet.vlan_ids().first().copied(),
            payload: udp.payload(),
        })
    }

    fn write(&self, frame: &mut Vec<u8>) -> Result<()> {
        let (from, to) = (self.from.socket, self.to.socket);
        macro_rules! with_ip {
            ($link:expr) => {
                match (from.ip(), to.ip()) {
                    (IpAddr::V4(from), IpAddr::V4(to)) => {
                        $link.ipv4(from.octets(), to.octets(), 64)
                    }
                    (IpAddr::V6(from), IpAddr::V6(to)) => {
                        $link.ipv6(from.octets(), to.octets(), 64)
                    }
                    _ => bail!("{from} and {to} are of different IP versions"),
                }
            };
        }
        let link = PacketBuilder::ethernet2(self.from.mac, self.to.mac);
        let ip = match self.vlan {
            Some(id) => with_ip!(link.single_vlan(id)),
            None => with_ip!(link),
        };
        frame.clear();
        Ok(ip.udp(from.port(), to.port()).write(frame, self.payload)?)
    }
}

/// What decides, sends and reports.
struct Strategy<W> {
    sender: Sender,
    clock: Clock,
    us: Station,
    expected: Option<u64>,
    /// The stamps of the ticks whose orders are with the card. Sends complete in order.
    tick_stamps: VecDeque<Timestamp>,
    order: Vec<u8>,
    orders: u64,
    missed: u64,
    report: W,
}

impl<W: Write> Strategy<W> {
    fn on_completion(&mut self, done: &Completion) -> Result<()> {
        done.status()?;
        let stamp = done.timestamp().context("every request is signalled")?;
        match done.frame() {
            Some(frame) if frame.is_verified() => self.on_tick(done.data(), stamp),
            Some(_) => Ok(writeln!(
                self.report,
                "ignored a frame with a bad checksum"
            )?),
            None => self.on_order_sent(done.id(), stamp),
        }
    }

    fn on_tick(&mut self, frame: &[u8], stamp: Timestamp) -> Result<()> {
        let tick = Datagram::parse(frame).and_then(|it| Some((*it.payload.first_chunk()?, it)));
        let Some((number, tick)) = tick else {
            return Ok(writeln!(self.report, "ignored a frame that is no tick")?);
        };
        let sequence = u64::from_be_bytes(number);
        let expected = self.expected.unwrap_or(sequence);
        if sequence < expected {
            return Ok(writeln!(
                self.report,
                "ignored tick {sequence}: late or repeated"
            )?);
        }
        self.expected = Some(sequence.saturating_add(1));
        let mut payload = *b"BUY ........";
        payload[4..].copy_from_slice(&number);
        let order = Datagram {
            from: self.us,
            to: tick.from,
            vlan: tick.vlan,
            payload: &payload,
        };
        order.write(&mut self.order)?;
        // The order goes out before anything is printed.
        match self
            .sender
            .post(Request::frame(sequence, Inline(&self.order)))
        {
            Ok(()) => self.tick_stamps.push_back(stamp),
            Err(refused) => writeln!(self.report, "no order for tick {sequence}: {refused}")?,
        }
        if sequence > expected {
            self.missed = self.missed.saturating_add(sequence - expected);
            writeln!(
                self.report,
                "gap: ticks {expected} to {} are missing",
                sequence - 1
            )?;
        }
        Ok(())
    }

    fn on_order_sent(&mut self, sequence: u64, stamp: Timestamp) -> Result<()> {
        let tick = self
            .tick_stamps
            .pop_front()
            .context("an order has a tick")?;
        let latency = self
            .clock
            .between(tick, stamp)
            .context("an order follows its tick")?;
        self.orders += 1;
        let (time, nanos) = (self.clock.time(tick), latency.as_nanos());
        Ok(writeln!(
            self.report,
            "tick {sequence} at {time}: order sent {nanos} ns later"
        )?)
    }
}

struct Engine<W> {
    cq: CompletionQueue,
    receiver: Receiver,
    strategy: Strategy<W>,
    lost_before: u32,
    _feed: Subscription,
}

impl<W: Write> Engine<W> {
    fn new(
        device: &Device,
        interface: &str,
        group: SocketAddr,
        us: Station,
        report: W,
    ) -> Result<Self> {
        let (pd, cq) = (device.create_pd()?, device.create_cq(2 * DEPTH)?);
        let options = QpOptions::new(QpType::RawPacket)
            .send_depth(DEPTH)
            .receive_depth(DEPTH)
            .max_inline(128);
        let (sender, mut receiver) = pd.create_qp(&options, &cq, &cq)?.split();
        sender.activate()?;
        // The buffers stay in the ring from now on, and keep their pool alive.
        receiver.fill(0, &mut pd.create_pool(DEPTH as usize, BUFFER)?)?;
        Ok(Self {
            lost_before: device.port_out_of_buffer(PortNumber::FIRST)?,
            _feed: receiver.subscribe(group, interface)?,
            strategy: Strategy {
                sender,
                clock: device.clock()?,
                us,
                expected: None,
                tick_stamps: VecDeque::with_capacity(DEPTH as usize),
                order: Vec::with_capacity(128),
                orders: 0,
                missed: 0,
                report,
            },
            cq,
            receiver,
        })
    }

    /// Handles one burst, and says whether there was anything in it.
    fn poll(&mut self) -> Result<bool> {
        let mut outcome = Ok(());
        let count = self.cq.poll_frames(&mut self.receiver, BURST, |done| {
            if outcome.is_ok() {
                outcome = self.strategy.on_completion(done);
            }
        })?;
        outcome.map(|()| count != 0)
    }

    fn summarise(mut self) -> Result<()> {
        let lost = self.cq.device().port_out_of_buffer(PortNumber::FIRST)?;
        let Strategy {
            orders,
            missed,
            report,
            ..
        } = &mut self.strategy;
        Ok(writeln!(
            report,
            "{orders} orders, {missed} ticks missing, {} packets dropped by the port for want of a buffer",
            lost.wrapping_sub(self.lost_before)
        )?)
    }
}

/// The interface's MAC address, and its first IP address of the group's version.
fn station_on(interface: &str, group: SocketAddr) -> Result<Station> {
    let own =
        nix::ifaddrs::getifaddrs()?.filter(|it| it.interface_name.eq_ignore_ascii_case(interface));
    let addresses: Vec<_> = own.filter_map(|it| it.address).collect();
    let mac = addresses.iter().find_map(|it| it.as_link_addr()?.addr());
    let ip = addresses.iter().find_map(|it| match group {
        SocketAddr::V4(_) => Some(IpAddr::from(it.as_sockaddr_in()?.ip())),
        SocketAddr::V6(_) => Some(it.as_sockaddr_in6()?.ip().into()),
    });
    let (mac, ip) = mac
        .zip(ip)
        .with_context(|| format!("{interface} has no address to send orders from"))?;
    Ok(Station {
        mac,
        socket: SocketAddr::new(ip, group.port()),
    })
}

fn live(device: &str, interface: &str, group: SocketAddr, count: u64) -> Result<()> {
    let (device, us) = (Device::open(device)?, station_on(interface, group)?);
    let mut engine = Engine::new(&device, interface, group, us, io::stdout())?;
    println!("listening to {group} on {interface}");
    let mut checked = Instant::now();
    while engine.strategy.orders < count {
        // A card that has been removed completes nothing.
        if !engine.poll()? && checked.elapsed() > Duration::from_secs(1) {
            engine.cq.check_health()?;
            checked = Instant::now();
        }
    }
    engine.summarise()
}

fn replay(card: &Card, file: &Path, group: SocketAddr, report: impl Write) -> Result<()> {
    let open = || anyhow::Ok(PcapReader::new(File::open(file)?)?);
    let mut capture =
        open().with_context(|| format!("cannot read {} as a pcap file", file.display()))?;
    let link = capture.header().datalink;
    ensure!(
        link == DataLink::ETHERNET,
        "the capture's frames are {link:?}, not Ethernet"
    );
    let ip = if group.is_ipv4() {
        card.ipv4().into()
    } else {
        card.ipv6().into()
    };
    let us = Station {
        mac: card.mac(),
        socket: SocketAddr::new(ip, group.port()),
    };
    let mut engine = Engine::new(
        &Device::open_sim(card)?,
        card.interface_name(),
        group,
        us,
        report,
    )?;
    while let Some(packet) = capture.next_packet() {
        card.inject_frame(&packet?.data);
        while engine.poll()? {
            card.fabric().run_until_idle();
        }
    }
    engine.summarise()
}

fn exchange(group: SocketAddr) -> Station {
    let socket = if group.is_ipv4() {
        "198.51.100.1:9000"
    } else {
        "[2001:db8:1::1]:9000"
    };
    Station {
        mac: [2, 0, 0, 0, 1, 1],
        socket: socket.parse().expect("an address"),
    }
}

fn generate(file: &Path, group: SocketAddr) -> Result<()> {
    const DAMAGED: u64 = 8;
    let mac = match group.ip() {
        IpAddr::V4(ip) => 0x0100_5e00_0000 | u64::from(ip.to_bits() & 0x7f_ffff),
        IpAddr::V6(ip) => 0x3333_0000_0000 | u64::from(ip.to_bits() as u32),
    };
    let to = Station {
        mac: mac.to_be_bytes()[2..].try_into()?,
        socket: group,
    };
    let output = File::create(file).with_context(|| format!("cannot write {}", file.display()))?;
    let (mut capture, mut frame) = (PcapWriter::new(output)?, Vec::new());
    for (step, sequence) in (0..).zip([1u64, 2, 3, 6, 6, 7, DAMAGED, 9, 10]) {
        let payload = &[&sequence.to_be_bytes()[..], b"ACME 101.25"].concat();
        Datagram {
            from: exchange(group),
            to,
            vlan: None,
            payload,
        }
        .write(&mut frame)?;
        *frame.last_mut().context("a frame has bytes")? ^= u8::from(sequence == DAMAGED);
        let time = Duration::from_micros(100 * step);
        capture.write_packet(&PcapPacket::new(time, frame.len() as u32, &frame))?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let Args { mut group, command } = Args::parse();
    group.set_ip(group.ip().to_canonical());
    match command {
        Command::Live {
            interface,
            device,
            count,
        } => live(
            device.as_ref().unwrap_or(&interface),
            interface.trim(),
            group,
            count,
        ),
        Command::Replay { file } => {
            println!("These are the software card's times, which say nothing of a ConnectX.");
            replay(
                &Fabric::new().add_card(Profile::roce()),
                &file,
                group,
                io::stdout(),
            )
        }
        Command::Generate { file } => generate(&file, group),
    }
}

#[cfg(test)]
mod tests {
    use mlx5_direct::sim::InlineHeaders;

    use super::*;

    /// The report's lines, and the frames that the card sent.
    fn trade(
        made_for: &str,
        group: &str,
        mode: InlineHeaders,
    ) -> Result<(Vec<String>, Vec<Vec<u8>>)> {
        let (file, mut report) = (tempfile::NamedTempFile::new()?, Vec::new());
        let card = Fabric::new().add_card(Profile::roce().inline_headers(mode));
        card.capture_frames(true);
        generate(file.path(), made_for.parse()?)?;
        replay(&card, file.path(), group.parse()?, &mut report)?;
        assert_eq!(card.fabric().violations(), []);
        let lines = String::from_utf8(report)?.lines().map(Into::into).collect();
        Ok((lines, card.take_frames()))
    }

    #[test]
    fn a_replayed_feed_is_answered_and_its_gaps_are_reported() -> Result<()> {
        const ANSWERED: [u64; 7] = [1, 2, 3, 6, 7, 9, 10];
        for (group, mode) in [
            ("233.252.0.1:30001", InlineHeaders::NotRequired),
            ("[ff0e::db8:0:1]:30001", InlineHeaders::Layer2),
        ] {
            let (lines, frames) = trade(group, group, mode)?;
            let (timed, notes): (Vec<_>, Vec<_>) =
                lines.iter().partition(|it| it.starts_with("tick "));
            assert_eq!(
                notes,
                [
                    "gap: ticks 4 to 5 are missing",
                    "ignored tick 6: late or repeated",
                    "ignored a frame with a bad checksum",
                    "gap: ticks 8 to 8 are missing",
                    "7 orders, 3 ticks missing, 0 packets dropped by the port for want of a buffer",
                ]
            );
            assert_eq!(
                (timed.len(), frames.len()),
                (ANSWERED.len(), ANSWERED.len())
            );
            for ((sequence, line), frame) in ANSWERED.into_iter().zip(timed).zip(&frames) {
                let words: Vec<_> = line.split(' ').collect();
                assert_eq!(words[1], sequence.to_string());
                assert!(words[6].parse::<u64>()? > 0, "{line}");
                let order = Datagram::parse(frame).context("a datagram")?;
                assert_eq!(order.to, exchange(group.parse()?));
                assert_eq!(
                    order.payload,
                    [&b"BUY "[..], &sequence.to_be_bytes()].concat()
                );
            }
        }
        Ok(())
    }

    #[test]
    fn another_ports_feed_is_left_alone() -> Result<()> {
        let (lines, frames) = trade("233.252.0.1:1", "233.252.0.1:2", InlineHeaders::NotRequired)?;
        assert!(
            frames.is_empty() && lines[0].starts_with("0 orders"),
            "{lines:?}"
        );
        Ok(())
    }
}
