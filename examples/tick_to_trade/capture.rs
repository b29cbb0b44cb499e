//! Building frames, and reading and writing capture files.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use etherparse::{IpHeaders, LaxSlicedPacket, PacketBuilder, TransportSlice, VlanId};
use mlx5_direct::ethernet::Packet;
use pcap_file::DataLink;
use pcap_file::pcap::{PcapPacket, PcapReader, PcapWriter};
use pcap_file::pcapng::{Block, PcapNgReader};

/// One end of a datagram.
#[derive(Clone, Copy)]
pub struct Station {
    pub mac: [u8; 6],
    pub socket: SocketAddr,
}

impl Station {
    /// The interface's MAC address, and its first IP address of the group's version.
    pub fn on(interface: &str, group: SocketAddr) -> Result<Self> {
        let own = nix::ifaddrs::getifaddrs()?
            .filter(|it| it.interface_name.eq_ignore_ascii_case(interface));
        let addresses: Vec<_> = own.filter_map(|it| it.address).collect();
        let mac = addresses.iter().find_map(|it| it.as_link_addr()?.addr());
        let ip = addresses.iter().find_map(|it| match group {
            SocketAddr::V4(_) => Some(IpAddr::from(it.as_sockaddr_in()?.ip())),
            SocketAddr::V6(_) => Some(it.as_sockaddr_in6()?.ip().into()),
        });
        let (mac, ip) = mac
            .zip(ip)
            .with_context(|| format!("{interface} has no address to send orders from"))?;
        Ok(Self {
            mac,
            socket: (ip, group.port()).into(),
        })
    }

    pub fn sender_of(packet: &Packet<'_>) -> Result<(Self, Option<VlanId>)> {
        let vlan = LaxSlicedPacket::from_ethernet(packet.frame())?
            .vlan_ids()
            .first()
            .copied();
        Ok((
            Self {
                mac: packet.frame()[6..12].try_into()?,
                socket: packet.source(),
            },
            vlan,
        ))
    }
}

pub fn udp_frame(
    from: Station,
    to: Station,
    vlan: Option<VlanId>,
    payload: &[u8],
) -> Result<Vec<u8>> {
    let ip = match (from.socket.ip(), to.socket.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let header = etherparse::Ipv4Header::new(0, 64, 0.into(), from.octets(), to.octets())?;
            IpHeaders::Ipv4(header, Default::default())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let (source, destination) = (from.octets(), to.octets());
            let header = etherparse::Ipv6Header {
                source,
                destination,
                hop_limit: 64,
                ..Default::default()
            };
            IpHeaders::Ipv6(header, Default::default())
        }
        (from, to) => bail!("{from} and {to} are of different IP versions"),
    };
    let (link, mut frame) = (PacketBuilder::ethernet2(from.mac, to.mac), Vec::new());
    let ip = match vlan {
        Some(id) => link.single_vlan(id).ip(ip),
        None => link.ip(ip),
    };
    ip.udp(from.socket.port(), to.socket.port())
        .write(&mut frame, payload)?;
    Ok(frame)
}

/// A record as an Ethernet frame. `tcpdump -i any` writes Linux's cooked headers instead.
fn as_ethernet(link: DataLink, record: &[u8]) -> Option<Vec<u8>> {
    let (ether_type, packet): (&[u8], _) = match link {
        DataLink::ETHERNET => return Some(record.into()),
        DataLink::LINUX_SLL => (record.get(14..16)?, record.get(16..)?),
        DataLink::LINUX_SLL2 => (record.get(..2)?, record.get(20..)?),
        DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 if record.first()? >> 4 == 4 => {
            (&[8, 0], record)
        }
        DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => (&[0x86, 0xdd], record),
        _ => return None,
    };
    Some([&[2; 12], ether_type, packet].concat())
}

/// Fills a snapped frame up with zeros. Its UDP checksum no longer fits, so it gets a new one.
fn restore(frame: &mut Vec<u8>, missing: usize) -> Option<()> {
    frame.resize(frame.len() + missing.min(u16::MAX.into()), 0);
    let packet = LaxSlicedPacket::from_ethernet(frame).ok()?;
    let (Some(ip), Some(TransportSlice::Udp(udp))) = (&packet.net, &packet.transport) else {
        return None;
    };
    let checksum = match ip {
        etherparse::LaxNetSlice::Ipv4(ip) => udp
            .to_header()
            .calc_checksum_ipv4(&ip.header().to_header(), udp.payload()),
        etherparse::LaxNetSlice::Ipv6(ip) => udp
            .to_header()
            .calc_checksum_ipv6(&ip.header().to_header(), udp.payload()),
        _ => return None,
    };
    let at = udp.slice().as_ptr().addr() - frame.as_ptr().addr() + 6;
    drop(packet);
    frame[at..at + 2].copy_from_slice(&checksum.ok()?.to_be_bytes());
    Some(())
}

/// Gives `each` the frames of a pcap or pcapng file, and returns what a reader should know of it.
pub fn read(file: &Path, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<Vec<String>> {
    const PCAPNG: &[u8] = b"\x0a\x0d\x0d\x0a";
    let (mut snapped, mut foreign, mut damage) = (0, 0, None);
    let mut take = |link: Option<DataLink>, record: &[u8], original_len: u32| {
        let Some(mut frame) = link.and_then(|link| as_ethernet(link, record)) else {
            foreign += 1;
            return Ok(());
        };
        if let missing @ 1.. = (original_len as usize).saturating_sub(record.len()) {
            snapped += 1;
            restore(&mut frame, missing);
        }
        each(&frame)
    };
    let mut input = BufReader::new(File::open(file)?);
    if input.fill_buf()?.starts_with(PCAPNG) {
        let mut reader = PcapNgReader::new(input)?;
        while let Some(Ok((block, state))) = reader
            .next_block()
            .map(|it| it.map_err(|it| damage = Some(it.to_string())))
        {
            let link = |interface: u32| {
                state
                    .interfaces()
                    .get(interface as usize)
                    .map(|it| it.linktype)
            };
            match block {
                Block::EnhancedPacket(it) => {
                    take(link(it.interface_id), &it.data, it.original_len)?
                }
                Block::SimplePacket(it) => take(link(0), &it.data, it.original_len)?,
                Block::Packet(it) => take(link(it.interface_id.into()), &it.data, it.original_len)?,
                _ => {}
            }
        }
    } else {
        let mut reader =
            PcapReader::new(input).context("it is neither pcap nor pcapng; is it compressed?")?;
        // The top bits may give the length of a check sequence, which the datagram's own length leaves out.
        let link = DataLink::from(u32::from(reader.header().datalink) & 0xffff);
        // Tools disagree on the limits of a record's fields, so those are not checked.
        while let Some(Ok(it)) = reader
            .next_raw_packet()
            .map(|it| it.map_err(|it| damage = Some(it.to_string())))
        {
            take(Some(link), &it.data, it.orig_len)?;
        }
    }
    let remarks = [
        (snapped != 0)
            .then(|| format!("{snapped} frames were snapped, and were filled up with zeros")),
        (foreign != 0)
            .then(|| format!("{foreign} records were skipped: they are neither Ethernet nor IP")),
        damage.map(|why| {
            format!("the file is cut short or damaged, and was replayed up to there: {why}")
        }),
    ];
    Ok(remarks.into_iter().flatten().collect())
}

/// The frame of one tick from a made-up exchange.
pub fn tick(group: SocketAddr, vlan: Option<VlanId>, sequence: u64) -> Result<Vec<u8>> {
    let (mac, exchange) = match group.ip() {
        IpAddr::V4(ip) => (
            0x0100_5e00_0000 | u64::from(ip.to_bits() & 0x7f_ffff),
            "198.51.100.1:9000",
        ),
        IpAddr::V6(ip) => (
            0x3333_0000_0000 | u64::from(ip.to_bits() as u32),
            "[2001:db8:1::1]:9000",
        ),
    };
    let from = Station {
        mac: [2, 0, 0, 0, 1, 1],
        socket: exchange.parse()?,
    };
    let to = Station {
        mac: mac.to_be_bytes()[2..].try_into()?,
        socket: group,
    };
    udp_frame(
        from,
        to,
        vlan,
        &[&sequence.to_be_bytes()[..], b"ACME 101.25"].concat(),
    )
}

pub fn generate(file: &Path, group: SocketAddr) -> Result<()> {
    const DAMAGED: u64 = 8;
    let mut writer =
        PcapWriter::new(File::create(file).with_context(|| format!("cannot write {file:?}"))?)?;
    for (step, sequence) in (0..).zip([1, 2, 3, 6, 6, 7, DAMAGED, 9, 10]) {
        let mut frame = tick(group, None, sequence)?;
        *frame.last_mut().context("a frame has bytes")? ^= u8::from(sequence == DAMAGED);
        writer.write_packet(&PcapPacket::new(
            Duration::from_micros(100 * step),
            frame.len() as u32,
            frame,
        )?)?;
    }
    Ok(())
}
