//! `devices`: cards, ports, GIDs and capabilities.

use std::fmt;

use anyhow::Result;
use mlx5_direct::{Device, PortNumber};
use serde::Serialize;

use crate::card::DeviceArg;
use crate::report;

#[derive(clap::Args)]
#[command(mut_arg("device", |arg| arg.help("Show only this card, or `sim` for the software card")))]
pub struct Args {
    #[command(flatten)]
    device: DeviceArg,
}

#[derive(Serialize)]
pub struct Report {
    devices: Vec<Card>,
}

#[derive(Serialize)]
struct Card {
    name: String,
    simulated: bool,
    guid: String,
    firmware: String,
    board: String,
    bus_address: Option<String>,
    numa_node: Option<u32>,
    interfaces: Vec<String>,
    ports: Vec<Port>,
    capabilities: Capabilities,
}

#[derive(Serialize)]
struct Port {
    number: u8,
    state: String,
    link_layer: String,
    megabits_per_second: u32,
    mtu: u32,
    lid: u16,
    gids: Vec<Gid>,
}

#[derive(Serialize)]
struct Gid {
    index: u8,
    address: String,
    #[serde(rename = "type")]
    kind: String,
    interface: Option<String>,
    /// It belongs to another network namespace.
    foreign: bool,
}

#[derive(Serialize)]
struct Capabilities {
    max_qps: u32,
    max_queue_depth: u32,
    max_segments: u32,
    max_cq_entries: u32,
    blueflame_bytes: u32,
    /// Zero without tag matching.
    max_tags: u32,
    features: Vec<&'static str>,
}

pub fn run(args: &Args) -> Result<Report> {
    Ok(Report {
        devices: args
            .device
            .open_all()?
            .iter()
            .map(describe)
            .collect::<Result<_>>()?,
    })
}

fn describe(device: &Device) -> Result<Card> {
    let (info, card) = (device.info().clone(), device.capabilities());
    let features = [
        ("BlueFlame", card.blueflame_bytes != 0),
        ("tag matching", card.tag_matching.is_some()),
        (
            "rendezvous offload",
            card.tag_matching.is_some_and(|tags| tags.rendezvous),
        ),
        ("atomics", card.atomics),
        ("XRC", card.xrc),
        ("flow steering", card.flow_steering),
        ("checksum offload", card.ethernet.checksum),
        ("timestamps", card.clock_page),
        ("real-time clock", card.real_time_clock),
    ];
    Ok(Card {
        simulated: info.is_simulated(),
        name: info.name,
        guid: info.guid.to_string(),
        firmware: info.firmware,
        board: info.board,
        bus_address: info.bus_address,
        numa_node: info.numa_node,
        interfaces: info.interfaces,
        ports: (1..=card.ports)
            .map(|port| describe_port(device, PortNumber::new(port)))
            .collect::<Result<_>>()?,
        capabilities: Capabilities {
            max_qps: card.max_qps,
            max_queue_depth: card.max_queue_depth,
            max_segments: card.max_segments,
            max_cq_entries: card.max_cq_entries,
            blueflame_bytes: card.blueflame_bytes,
            max_tags: card.tag_matching.map_or(0, |tags| tags.max_tags),
            features: features
                .into_iter()
                .filter_map(|(name, offered)| offered.then_some(name))
                .collect(),
        },
    })
}

fn describe_port(device: &Device, number: PortNumber) -> Result<Port> {
    let port = device.port(number)?;
    let gids = device.gids(number)?.into_iter().map(|entry| Gid {
        index: entry.index.get(),
        address: entry.gid.to_ip().to_string(),
        kind: entry.gid_type.to_string(),
        interface: entry.interface,
        foreign: entry.foreign,
    });
    Ok(Port {
        number: number.get(),
        state: port.state.to_string(),
        link_layer: port.link_layer.to_string(),
        megabits_per_second: port.megabits_per_second,
        mtu: port.active_mtu.bytes(),
        lid: port.lid.get(),
        gids: gids.collect(),
    })
}

impl report::Report for Report {}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.devices.iter().try_for_each(|card| card.fmt(f))
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            guid,
            firmware,
            board,
            ..
        } = self;
        writeln!(
            f,
            "{name}{}",
            if self.simulated { " (simulated)" } else { "" }
        )?;
        writeln!(
            f,
            "  card      GUID {guid}, firmware {firmware}, board {board}"
        )?;
        let numa_node = self.numa_node.map(|node| format!("NUMA node {node}"));
        let places: Vec<_> = self
            .bus_address
            .iter()
            .chain(&numa_node)
            .chain(&self.interfaces)
            .cloned()
            .collect();
        writeln!(f, "  place     {}", places.join(", "))?;
        let Capabilities {
            max_qps,
            max_queue_depth,
            max_segments,
            max_cq_entries,
            max_tags,
            features,
            ..
        } = &self.capabilities;
        writeln!(f, "  features  {}", features.join(", "))?;
        writeln!(
            f,
            "  limits    {max_qps} QPs, {max_queue_depth} deep, {max_segments} segments, {max_cq_entries} CQEs, {max_tags} tags"
        )?;
        for Port {
            number,
            state,
            link_layer,
            megabits_per_second,
            mtu,
            lid,
            gids,
        } in &self.ports
        {
            let rate = f64::from(*megabits_per_second) / 1000.0;
            let lid = if *lid == 0 {
                String::new()
            } else {
                format!(", LID {lid}")
            };
            writeln!(
                f,
                "  port {number:<4} {state}, {link_layer}, {rate} Gb/s, MTU {mtu}{lid}"
            )?;
            for Gid {
                index,
                address,
                kind,
                interface,
                foreign,
            } in gids
            {
                let line = format!(
                    "    GID {index:<3} {address:<28} {kind:<10} {}",
                    interface.as_deref().unwrap_or(if *foreign {
                        "(another namespace)"
                    } else {
                        ""
                    })
                );
                writeln!(f, "{}", line.trim_end())?;
            }
        }
        Ok(())
    }
}
