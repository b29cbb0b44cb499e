//! Merges the A and B lines of a MoldUDP64 feed, and sends armed orders to an exchange over TCP.
//!
//! Each group has a sequence of its own. A message is a letter and a big-endian 64-bit order number:
//! `A` arms that order, `F` fires it at the 32-bit price that follows, `C` cancels it, and `Z` ends
//! the day. An order is `O`, its number and its price. When a link goes down the gateway sends `P`
//! and twelve zeros, which asks the exchange to pull its quotes.
//!
//! ```sh
//! order_gateway --device mlx5_0 --line ens1 --line ens1.7 --exchange 192.0.2.2:9000
//! ```

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Parser;
use mlx5_direct::ethernet::tcp::{Order, Session, SessionOptions};
use mlx5_direct::ethernet::{Feed, FeedEvent, FeedOptions};
use mlx5_direct::{Device, Error};

#[derive(Parser)]
struct Args {
    /// The card
    #[arg(long)]
    device: String,
    /// A line's interface, as `NAME`, or as `NAME@SOURCE` to take one source only
    #[arg(long, required = true)]
    line: Vec<String>,
    /// The first group, and the port of all
    #[arg(long, default_value = "233.252.0.1:30001")]
    first_group: std::net::SocketAddrV4,
    /// How many groups there are, at consecutive addresses
    #[arg(long, default_value_t = 200)]
    groups: u16,
    /// Where orders go
    #[arg(long)]
    exchange: SocketAddr,
}

/// Puts one group's messages in order, once each, whichever line brings them.
#[derive(Clone, Default)]
struct Sequencer {
    delivered: u64,
    /// Messages that came while an earlier one was missing.
    early: BTreeMap<u64, Vec<u8>>,
}

impl Sequencer {
    fn on_packet(
        &mut self,
        packet: &[u8],
        mut each: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        // Ten bytes name the session. The first message's number and a count follow.
        let Some((header, mut rest)) = packet.split_first_chunk::<20>() else {
            return Ok(());
        };
        let mut number = u64::from_be_bytes(header[10..18].try_into()?);
        while let Some((len, tail)) = rest.split_first_chunk()
            && let Some((message, tail)) = tail.split_at_checked(u16::from_be_bytes(*len).into())
        {
            if number == self.delivered + 1 {
                each(message)?;
                self.delivered = number;
                while let Some(message) = self.early.remove(&(self.delivered + 1)) {
                    each(&message)?;
                    self.delivered += 1;
                }
            } else if number > self.delivered {
                self.early.insert(number, message.into());
            }
            (number, rest) = (number.saturating_add(1), tail);
        }
        Ok(())
    }
}

struct Gateway {
    session: Session,
    armed: HashMap<[u8; 8], Order>,
    fired: u64,
    is_over: bool,
}

impl Gateway {
    fn on_message(&mut self, message: &[u8]) -> Result<()> {
        let Some((&[kind, ref number @ ..], price)) = message.split_first_chunk::<9>() else {
            return Ok(());
        };
        match (kind, price.first_chunk::<4>()) {
            (b'A', _) => drop(self.armed.insert(
                *number,
                self.session.arm(&[b"O", &number[..], &[0; 4]].concat())?,
            )),
            (b'F', Some(price)) => {
                if let Some(order) = self.armed.get_mut(number) {
                    order.bytes_mut()[9..].copy_from_slice(price);
                    self.session.fire(order)?;
                    self.armed.remove(number);
                    self.fired += 1;
                }
            }
            (b'C', _) => drop(self.armed.remove(number)),
            (b'Z', _) => self.is_over = true,
            _ => {}
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (device, mut feed) = (
        Device::open(&args.device)?,
        Feed::new(&FeedOptions::default())?,
    );
    let mut lines = Vec::new();
    for name in &args.line {
        let (interface, source) = match name.split_once('@') {
            Some((interface, source)) => (interface, Some(source.trim().parse::<IpAddr>()?)),
            None => (name.as_str(), None),
        };
        let line = feed.add_line(&device, interface)?;
        for index in 0..args.groups {
            let address = args.first_group.ip().to_bits().checked_add(index.into());
            let group = (
                Ipv4Addr::from_bits(address.context("too many groups")?),
                args.first_group.port(),
            );
            match source {
                Some(source) => feed.subscribe_source(line, group.into(), source, index.into())?,
                None => feed.subscribe(line, group.into(), index.into())?,
            };
        }
        lines.push(line);
    }
    let session = Session::connect(&device, args.exchange, &SessionOptions::default())?;
    println!(
        "connected from {} by {:?}",
        session.device().local(),
        session.device().path()
    );
    let mut pull = session.arm(b"P\0\0\0\0\0\0\0\0\0\0\0\0")?;
    let mut gateway = Gateway {
        session,
        armed: HashMap::new(),
        fired: 0,
        is_over: false,
    };
    let mut sequencers = vec![Sequencer::default(); args.groups.into()];

    while !gateway.is_over {
        let mut outcome = Ok(());
        let frames = feed.poll(32, |packet| {
            if outcome.is_ok() {
                let sequencer = &mut sequencers[packet.tag() as usize];
                outcome = sequencer.on_packet(packet.payload(), |it| gateway.on_message(it));
            }
        });
        outcome?;
        gateway.session.poll()?;
        while gateway.session.available() != 0 {
            gateway.session.recv(&mut [0; 512])?;
        }
        if frames != 0 {
            continue;
        }
        while let Some(event) = feed.next_event() {
            println!("{event:?}");
            match event {
                FeedEvent::LinkDown(line) if line == lines[0] => {
                    gateway.session.fire(&mut pull)?;
                }
                FeedEvent::Failed(_, error) => bail!(error),
                _ => {}
            }
        }
        // A gateway with a core of its own would spin instead.
        match feed.wait_timeout(Duration::from_millis(10)) {
            Ok(()) | Err(Error::TimedOut { .. }) => {}
            Err(error) => bail!(error),
        }
    }
    gateway.session.close(Duration::from_secs(60))?;
    for line in lines {
        println!("{line:?}: {:?}", feed.statistics(line)?);
    }
    println!(
        "{} orders fired, the last by {:?}",
        gateway.fired,
        gateway.session.device().path()
    );
    Ok(())
}
