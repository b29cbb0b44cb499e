//! Reading and writing capture files.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapPacket, PcapReader, PcapWriter};
use pcap_file::pcapng::{Block, PcapNgReader};

use crate::frames::{Route, tick};

/// A record as an Ethernet frame. `tcpdump -i any` writes Linux's cooked headers instead.
fn as_ethernet(link: DataLink, record: &[u8]) -> Option<Vec<u8>> {
    let is_ip = matches!(link, DataLink::RAW | DataLink::IPV4 | DataLink::IPV6);
    let (ether_type, packet): (&[u8], _) = match link {
        DataLink::ETHERNET => return Some(record.into()),
        DataLink::LINUX_SLL => (record.get(14..16)?, record.get(16..)?),
        DataLink::LINUX_SLL2 => (record.get(..2)?, record.get(20..)?),
        _ if is_ip && record.first()? >> 4 == 4 => (&[8, 0], record),
        _ if is_ip => (&[0x86, 0xdd], record),
        _ => return None,
    };
    Some([&[2; 12], ether_type, packet].concat())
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
            frame.resize(frame.len() + missing.min(u16::MAX.into()), 0);
            // Its checksum no longer fits, so it is built again.
            let rebuilt = Route::of(&frame).and_then(|(route, data)| route.frame(data).ok());
            frame = rebuilt.unwrap_or(frame);
        }
        each(&frame)
    };
    let mut note = |why: &dyn ToString| damage = Some(why.to_string());
    let mut input = BufReader::new(File::open(file)?);
    if input.fill_buf()?.starts_with(PCAPNG) {
        let mut reader = PcapNgReader::new(input)?;
        while let Some(Ok((block, state))) =
            reader.next_block().map(|it| it.map_err(|it| note(&it)))
        {
            let (interface, record, len) = match block {
                Block::EnhancedPacket(it) => (it.interface_id, it.data, it.original_len),
                Block::SimplePacket(it) => (0, it.data, it.original_len),
                Block::Packet(it) => (it.interface_id.into(), it.data, it.original_len),
                _ => continue,
            };
            let interface = state.interfaces().get(interface as usize);
            take(interface.map(|it| it.linktype), &record, len)?;
        }
    } else {
        let reader = PcapReader::new(input);
        let mut reader = reader.context("it is neither pcap nor pcapng; is it compressed?")?;
        // The top bits may give the length of a check sequence, which the datagram's own length leaves out.
        let link = DataLink::from(u32::from(reader.header().datalink) & 0xffff);
        // Tools disagree on the limits of a record's fields, so those are not checked.
        while let Some(Ok(it)) = reader
            .next_raw_packet()
            .map(|it| it.map_err(|it| note(&it)))
        {
            take(Some(link), &it.data, it.orig_len)?;
        }
    }
    let counted = |count: u64, what| (count != 0).then(|| format!("{count} {what}"));
    let remarks = [
        counted(snapped, "frames were snapped, and filled up with zeros"),
        counted(foreign, "records were skipped: neither Ethernet nor IP"),
        damage.map(|why| format!("the replay ends where the file is cut short or damaged: {why}")),
    ];
    Ok(remarks.into_iter().flatten().collect())
}

pub fn generate(file: &Path, group: SocketAddr) -> Result<()> {
    const DAMAGED: u64 = 8;
    let output = File::create(file).with_context(|| format!("cannot write {file:?}"))?;
    let mut writer = PcapWriter::new(output)?;
    for (step, sequence) in (0..).zip([1, 2, 3, 6, 6, 7, DAMAGED, 9, 10]) {
        let (mut frame, time) = (
            tick(group, None, sequence)?,
            Duration::from_micros(100) * step,
        );
        *frame.last_mut().context("a frame has bytes")? ^= u8::from(sequence == DAMAGED);
        writer.write_packet(&PcapPacket::new(time, frame.len() as u32, frame)?)?;
    }
    Ok(())
}
