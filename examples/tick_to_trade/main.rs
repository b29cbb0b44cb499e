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
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use capture::{Station, udp_frame};
use clap::{Parser, Subcommand};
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

struct Strategy<W> {
    sender: Sender,
    us: Station,
    /// The order that is ready, and whom it is addressed to.
    order: Option<(SocketAddr, Armed)>,
    expected: Option<u64>,
    /// The number and the stamp of each tick whose order is with the card. Sends complete in order.
    answered: std::collections::VecDeque<(u64, Timestamp)>,
    missed: u64,
    report: W,
}

impl<W: Write> Strategy<W> {
    fn on_tick(&mut self, tick: Packet<'_>) -> Result<()> {
        let Some(number) = tick.payload().first_chunk() else {
            return Ok(writeln!(self.report, "ignored a datagram that is no tick")?);
        };
        let sequence = u64::from_be_bytes(*number);
        let expected = self.expected.unwrap_or(sequence);
        if sequence < expected {
            return Ok(writeln!(
                self.report,
                "ignored tick {sequence}: late or repeated"
            )?);
        }
        let order = match &mut self.order {
            Some((to, order)) if *to == tick.source() => order,
            stale => {
                let (exchange, vlan) = Station::sender_of(&tick)?;
                let frame = udp_frame(self.us, exchange, vlan, b"BUY ........")?;
                let order = self
                    .sender
                    .arm(Request::frame(0, Inline(&frame)).offload_checksums())?;
                &mut stale.insert((tick.source(), order)).1
            }
        };
        // The order goes out before anything is printed.
        order.patch(order.bytes().len() - number.len(), number);
        match self.sender.fire(order) {
            Ok(()) => self.answered.push_back((sequence, tick.timestamp())),
            Err(refusal) => writeln!(self.report, "no order for tick {sequence}: {refusal}")?,
        }
        self.expected = Some(sequence.saturating_add(1));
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
}

struct Engine<W> {
    feed: Feed,
    line: LineId,
    sent: CompletionQueue,
    clock: Clock,
    strategy: Strategy<W>,
    orders: u64,
}

impl<W: Write> Engine<W> {
    fn new(
        device: &Device,
        interface: &str,
        options: FeedOptions,
        us: Station,
        group: SocketAddr,
        report: W,
    ) -> Result<Self> {
        let mut feed = Feed::new(&options.depth(DEPTH))?;
        let line = feed.add_line(device, interface)?;
        feed.subscribe(line, group, 0)?;
        let sent = device.create_cq(DEPTH)?;
        let options = QpOptions::new(QpType::RawPacket)
            .send_depth(DEPTH)
            .receive_depth(0)
            .max_inline(128);
        let (sender, _) = device
            .create_pd()?
            .create_qp(&options, &sent, &sent)?
            .split();
        sender.activate()?;
        let answered = std::collections::VecDeque::with_capacity(DEPTH as usize);
        let strategy = Strategy {
            sender,
            us,
            order: None,
            expected: None,
            answered,
            missed: 0,
            report,
        };
        Ok(Self {
            feed,
            line,
            sent,
            clock: device.clock()?,
            strategy,
            orders: 0,
        })
    }

    /// Handles one burst of ticks and the orders that have left, and says whether there were ticks.
    fn poll(&mut self) -> Result<bool> {
        let (strategy, mut outcome) = (&mut self.strategy, Ok(()));
        let frames = self.feed.poll(32, |tick| {
            if outcome.is_ok() {
                outcome = strategy.on_tick(tick);
            }
        });
        while let Some(done) = self.sent.poll() {
            done.status()?;
            let ((sequence, tick), order) =
                (strategy.answered.pop_front().zip(done.timestamp())).context("a stamped order")?;
            let nanos = self
                .clock
                .between(tick, order)
                .unwrap_or_default()
                .as_nanos();
            writeln!(
                strategy.report,
                "tick {sequence} at {}: order sent {nanos} ns later",
                self.clock.time(tick)
            )?;
            self.orders += 1;
        }
        outcome.map(|()| frames != 0)
    }

    fn summarise(mut self) -> Result<()> {
        let (
            counts,
            Strategy {
                missed, mut report, ..
            },
        ) = (self.feed.statistics(self.line)?, self.strategy);
        if counts.discards.total() != 0 {
            writeln!(report, "discarded: {:?}", counts.discards)?;
        }
        let drops = counts.drops.map_or("uncounted".into(), |it| it.to_string());
        Ok(writeln!(
            report,
            "{} orders, {missed} ticks missing, {drops} frames dropped by the ring",
            self.orders
        )?)
    }
}

fn live(device: &str, interface: &str, group: SocketAddr, count: u64) -> Result<()> {
    /// The feed's events take a system call, so they are read only after this many empty polls.
    const IDLE_POLLS: u32 = 1 << 16;
    let (device, us) = (Device::open(device)?, Station::on(interface, group)?);
    let mut engine = Engine::new(
        &device,
        interface,
        FeedOptions::default(),
        us,
        group,
        io::stdout(),
    )?;
    println!("listening to {group} on {interface}");
    let mut idle = 0;
    while engine.orders < count {
        idle = if engine.poll()? {
            0
        } else {
            (idle + 1) % IDLE_POLLS
        };
        match (idle == IDLE_POLLS - 1)
            .then(|| engine.feed.next_event())
            .flatten()
        {
            Some(FeedEvent::Failed(_, error)) => bail!(error),
            Some(event) => println!("{event:?}"),
            None => {}
        }
    }
    engine.summarise()
}

fn replay(card: &Card, file: &Path, group: SocketAddr, report: impl Write) -> Result<()> {
    let ip: IpAddr = if group.is_ipv4() {
        card.ipv4().into()
    } else {
        card.ipv6().into()
    };
    let us = Station {
        mac: card.mac(),
        socket: (ip, group.port()).into(),
    };
    // The capture may be of any VLAN, and of jumbo frames.
    let options = FeedOptions::default()
        .any_vlan(true)
        .max_frame(Some(10 << 10));
    let mut engine = Engine::new(
        &Device::open_sim(card)?,
        card.interface_name(),
        options,
        us,
        group,
        report,
    )?;
    let remarks = capture::read(file, |frame| {
        card.inject_frame(frame);
        card.fabric().run_until_idle();
        while engine.poll()? {
            card.fabric().run_until_idle();
        }
        Ok(())
    });
    for remark in remarks.with_context(|| format!("cannot replay {file:?}"))? {
        writeln!(engine.strategy.report, "{remark}")?;
    }
    engine.summarise()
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
        Command::Generate { file } => capture::generate(&file, group),
    }
}
