//! Takes a sequenced multicast feed, reports its gaps, answers each tick with an armed order, and
//! prints the time from the card's stamp on the tick to its stamp on the order.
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

mod capture;
mod frames;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::{Parser, Subcommand};
use frames::{Route, Station};
use mlx5_direct::ethernet::{Armed, Feed, FeedEvent, FeedOptions, LineId, Packet};
use mlx5_direct::sim::{Card, Fabric, Profile};
use mlx5_direct::{
    Clock, CompletionQueue, Device, Inline, QpOptions, QpType, Request, Sender, Timestamp,
};

const DEPTH: u32 = 512;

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
    /// Trade on the software card, with the frames of a pcap or pcapng file
    Replay { file: PathBuf },
    /// Write a pcap file of a short feed, with gaps, a repeat and a damaged tick
    Generate { file: PathBuf },
}

struct Trader<W> {
    sender: Sender,
    sent: CompletionQueue,
    clock: Clock,
    us: Station,
    /// The order that is ready, and whom it is addressed to.
    order: Option<(SocketAddr, Armed)>,
    expected: Option<u64>,
    /// The number and the stamp of each tick whose order is with the card. Sends complete in order.
    answered: VecDeque<(u64, Timestamp)>,
    orders: u64,
    missed: u64,
    report: W,
}

impl<W: Write> Trader<W> {
    fn new(device: &Device, us: Station, report: W) -> Result<Self> {
        let (pd, sent) = (device.create_pd()?, device.create_cq(DEPTH)?);
        let options = QpOptions::new(QpType::RawPacket).max_inline(128);
        let options = options.send_depth(DEPTH).receive_depth(0);
        let (sender, _) = pd.create_qp(&options, &sent, &sent)?.split();
        sender.activate()?;
        Ok(Self {
            sender,
            sent,
            clock: device.clock()?,
            us,
            order: None,
            expected: None,
            answered: VecDeque::with_capacity(DEPTH as usize),
            orders: 0,
            missed: 0,
            report,
        })
    }

    fn on_tick(&mut self, tick: Packet<'_>) -> Result<()> {
        let report = &mut self.report;
        let Some(bytes) = tick.payload().first_chunk() else {
            return Ok(writeln!(report, "ignored a datagram that is no tick")?);
        };
        let number = u64::from_be_bytes(*bytes);
        let expected = self.expected.unwrap_or(number);
        if number < expected {
            return Ok(writeln!(report, "ignored tick {number}: late or repeated")?);
        }
        let order = match &mut self.order {
            Some((to, order)) if *to == tick.source() => order,
            stale => {
                let (mut route, _) = Route::of(tick.frame()).context("a tick is a datagram")?;
                (route.from, route.to) = (self.us, route.from);
                let frame = route.frame(b"BUY ........")?;
                let request = Request::frame(0, Inline(&frame)).offload_checksums();
                &mut stale.insert((tick.source(), self.sender.arm(request)?)).1
            }
        };
        // The order goes out before anything is printed.
        order.patch(order.bytes().len() - bytes.len(), bytes);
        match self.sender.fire(order) {
            Ok(()) => self.answered.push_back((number, tick.timestamp())),
            Err(refusal) => writeln!(report, "no order for tick {number}: {refusal}")?,
        }
        self.expected = Some(number.saturating_add(1));
        if number > expected {
            self.missed = self.missed.saturating_add(number - expected);
            let last = number - 1;
            writeln!(report, "gap: ticks {expected} to {last} are missing")?;
        }
        Ok(())
    }

    /// Handles one burst of ticks and the orders that have left, and says whether there were ticks.
    fn poll(&mut self, feed: &mut Feed) -> Result<bool> {
        let mut outcome = Ok(());
        let frames = feed.poll(32, |tick| {
            if outcome.is_ok() {
                outcome = self.on_tick(tick);
            }
        });
        let (clock, report) = (&self.clock, &mut self.report);
        while let Some(done) = self.sent.poll() {
            done.status()?;
            let (number, tick) = self.answered.pop_front().context("an order has a tick")?;
            let order = done.timestamp().context("an order has a stamp")?;
            let nanos = clock.between(tick, order).unwrap_or_default().as_nanos();
            let at = clock.time(tick);
            writeln!(report, "tick {number} at {at}: order sent {nanos} ns later")?;
            self.orders += 1;
        }
        outcome.map(|()| frames != 0)
    }

    fn summarise(mut self, feed: &mut Feed, line: LineId) -> Result<()> {
        let (counts, report) = (feed.statistics(line)?, &mut self.report);
        if counts.discards.total() != 0 {
            writeln!(report, "discarded: {:?}", counts.discards)?;
        }
        let totals = format!("{} orders, {} ticks missing", self.orders, self.missed);
        let drops = counts.drops.map_or("uncounted".into(), |it| it.to_string());
        writeln!(report, "{totals}, {drops} frames dropped by the ring")?;
        Ok(())
    }
}

/// The interface's MAC address, and its first IP address of the group's version.
fn station_on(interface: &str, group: SocketAddr) -> Result<Station> {
    let all = nix::ifaddrs::getifaddrs()?;
    let own = all.filter(|it| it.interface_name.eq_ignore_ascii_case(interface));
    let addresses: Vec<_> = own.filter_map(|it| it.address).collect();
    let mac = addresses.iter().find_map(|it| it.as_link_addr()?.addr());
    let ip = addresses.iter().find_map(|it| match group {
        SocketAddr::V4(_) => Some(IpAddr::from(it.as_sockaddr_in()?.ip())),
        SocketAddr::V6(_) => Some(it.as_sockaddr_in6()?.ip().into()),
    });
    let station = mac.zip(ip.map(|ip| (ip, group.port()).into()));
    station.with_context(|| format!("{interface} has no address to send orders from"))
}

fn live(device: &str, interface: &str, group: SocketAddr, count: u64) -> Result<()> {
    /// The feed's events take a system call, so they are read only once in this many empty polls.
    const IDLE_POLLS: u64 = 1 << 16;
    let device = Device::open(device)?;
    let mut trader = Trader::new(&device, station_on(interface, group)?, io::stdout())?;
    let mut feed = Feed::new(&FeedOptions::default().depth(DEPTH))?;
    let line = feed.add_line(&device, interface)?;
    feed.subscribe(line, group, 0)?;
    println!("listening to {group} on {interface}");
    let mut idle = 0;
    while trader.orders < count {
        idle = if trader.poll(&mut feed)? { 1 } else { idle + 1 };
        match (idle % IDLE_POLLS == 0).then(|| feed.next_event()) {
            Some(Some(FeedEvent::Failed(_, error))) => bail!(error),
            Some(Some(event)) => println!("{event:?}"),
            _ => {}
        }
    }
    trader.summarise(&mut feed, line)
}

fn replay(card: &Card, file: &Path, group: SocketAddr, report: impl Write) -> Result<()> {
    let (device, mut us) = (Device::open_sim(card)?, group);
    us.set_ip(match group {
        SocketAddr::V4(_) => card.ipv4().into(),
        SocketAddr::V6(_) => card.ipv6().into(),
    });
    let mut trader = Trader::new(&device, (card.mac(), us), report)?;
    // The capture may be of any VLAN, and of jumbo frames.
    let options = FeedOptions::default().depth(DEPTH).any_vlan(true);
    let mut feed = Feed::new(&options.max_frame(Some(10 << 10)))?;
    let line = feed.add_line(&device, card.interface_name())?;
    feed.subscribe(line, group, 0)?;
    let remarks = capture::read(file, |frame| {
        card.inject_frame(frame);
        card.fabric().run_until_idle();
        while trader.poll(&mut feed)? {
            card.fabric().run_until_idle();
        }
        Ok(())
    });
    for remark in remarks.with_context(|| format!("cannot replay {file:?}"))? {
        writeln!(trader.report, "{remark}")?;
    }
    trader.summarise(&mut feed, line)
}

fn main() -> Result<()> {
    let Args { mut group, command } = Args::parse();
    group.set_ip(group.ip().to_canonical());
    match command {
        Command::Live {
            interface,
            device,
            count,
        } => {
            let device = device.as_ref().unwrap_or(&interface);
            live(device, interface.trim(), group, count)
        }
        Command::Replay { file } => {
            println!("These are the software card's times, which say nothing of a ConnectX.");
            let card = Fabric::new().add_card(Profile::roce());
            replay(&card, &file, group, io::stdout())
        }
        Command::Generate { file } => capture::generate(&file, group),
    }
}
