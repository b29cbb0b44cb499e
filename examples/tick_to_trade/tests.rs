use etherparse::{SlicedPacket, TransportSlice, VlanId};
use mlx5_direct::sim::InlineHeaders;

use super::*;

const V4: &str = "233.252.0.1:30001";
const V6: &str = "[ff0e::db8:0:1]:30001";

/// The report's lines but the timings, and the number in each order that the card sent.
fn trade(file: &[u8], group: &str, mode: InlineHeaders) -> Result<(Vec<String>, Vec<u64>)> {
    let (path, mut report) = (tempfile::NamedTempFile::new()?, Vec::new());
    std::fs::write(&path, file)?;
    let card = Fabric::new().add_card(Profile::roce().inline_headers(mode));
    card.capture_frames(true);
    replay(&card, path.path(), group.parse()?, &mut report)?;
    assert_eq!(card.fabric().violations(), []);
    let number = |frame: &Vec<u8>| match SlicedPacket::from_ethernet(frame)?.transport {
        Some(TransportSlice::Udp(udp))
            if udp.destination_port() == 9000 && udp.payload().starts_with(b"BUY ") =>
        {
            Ok(u64::from_be_bytes(udp.payload()[4..].try_into()?))
        }
        _ => bail!("{frame:?} is no order"),
    };
    let report = String::from_utf8(report)?;
    let notes = report
        .lines()
        .filter(|it| !it.starts_with("tick "))
        .map(Into::into);
    Ok((
        notes.collect(),
        card.take_frames()
            .iter()
            .map(number)
            .collect::<Result<_>>()?,
    ))
}

#[test]
fn a_replayed_feed_is_answered_and_its_gaps_are_reported() -> Result<()> {
    for (group, mode) in [
        (V4, InlineHeaders::NotRequired),
        (V6, InlineHeaders::Layer2),
    ] {
        let file = tempfile::NamedTempFile::new()?;
        capture::generate(file.path(), group.parse()?)?;
        let (notes, orders) = trade(&std::fs::read(&file)?, group, mode)?;
        assert_eq!(orders, [1, 2, 3, 6, 7, 9, 10]);
        assert_eq!(
            notes[..3],
            [
                "gap: ticks 4 to 5 are missing",
                "ignored tick 6: late or repeated",
                "gap: ticks 8 to 8 are missing"
            ]
        );
        assert!(notes[3].contains("bad_checksum: 1"));
        assert_eq!(
            notes[4],
            "7 orders, 3 ticks missing, 0 frames dropped by the ring"
        );
    }
    Ok(())
}

#[test]
fn a_snapped_big_endian_cooked_capture_that_is_cut_short_is_replayed() -> Result<()> {
    for group in [V4, V6] {
        let mut file = [0xa1b2_3c4d_u32, 0x2_0004, 0, 0, 96, 113]
            .map(u32::to_be_bytes)
            .concat();
        for sequence in 1..=3 {
            let frame = frames::tick(group.parse()?, VlanId::try_new(7).ok(), sequence)?;
            let (record, len) = (
                [&[0, 0], &frame[..frame.len() - 9]].concat(),
                frame.len() as u32 + 2,
            );
            file.extend([[1, 2, len - 9, len].map(u32::to_be_bytes).concat(), record].concat());
        }
        let (notes, orders) = trade(&file[..file.len() - 5], group, InlineHeaders::NotRequired)?;
        assert_eq!(orders, [1, 2]);
        assert!(
            notes[0].starts_with("2 frames were snapped") && notes[1].contains("cut short"),
            "{notes:?}"
        );
    }
    Ok(())
}
