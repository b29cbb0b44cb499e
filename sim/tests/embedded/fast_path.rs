//! WQs, striding, compression, RSS and flow counters, through the uverbs commands.

use libc::{EBUSY, EINVAL, ENOSYS, EOPNOTSUPP};
use mlx5_sim::{EthernetFeatures, Profile, Rule};
use zerocopy::IntoBytes;

use crate::support::*;

const CQ_ENTRIES: u64 = 64;
const HASH: u8 = 1;
const CHECKSUM_AND_STRIDE: u8 = 4;
const IPV4_AND_UDP: u64 = 0xc3;
const TITLE: u8 = 0x2c;
const FILLER: u32 = 1 << 31;
/// Eight strides of 2 KiB: the smallest buffer that the card takes.
const STRIDES: [u32; 2] = [11, 3];
const BUFFER: u64 = 16 << 10;

/// The key of Microsoft's "Verifying the RSS Hash Calculation", as far as IPv4 uses it.
const KEY: [u8; 16] = *b"\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\x25\x3d\x43\xa3\x8f\xb0";
/// The source and its port, the destination and its port, and their hash.
type Flow = ([u8; 4], u16, [u8; 4], u16, u32);
/// Two of its flows.
const FLOWS: [Flow; 2] = [
    (
        [66, 9, 149, 187],
        2794,
        [161, 142, 100, 80],
        1766,
        0x51cc_c178,
    ),
    (
        [38, 27, 205, 30],
        48228,
        [209, 142, 163, 6],
        2217,
        0xafc7_327f,
    ),
];

fn frame(flow: usize, len: usize) -> Vec<u8> {
    let (source, source_port, destination, port, _) = FLOWS[flow];
    let mut frame = Vec::new();
    let ip = etherparse::PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(source, destination, 64);
    let payload = vec![len as u8; len - 42];
    ip.udp(source_port, port)
        .write(&mut frame, &payload)
        .unwrap();
    frame
}

/// A format of 0 asks for no compression.
fn cq(context: &Context, format: u8) -> Answer<Queue> {
    let (ring, record) = (context.page(), context.page());
    poke(ring, &[0xf0; CQ_ENTRIES as usize * 64]);
    let core = bytes![ring, CQ_ENTRIES as u32 - 1, 0u32, -1i32, 0u32];
    let driver = bytes![
        ring,
        record,
        64u32,
        [u8::from(format != 0), format],
        [2, context.uar as u16, 0, 0, 0]
    ];
    context
        .call(18, &[core, driver].concat(), 16)
        .map(|response| Queue {
            handle: at(&response, 0),
            number: at(&response, 8),
            ring,
            record,
        })
}

fn slot(cq: Queue, index: u64) -> [u8; 64] {
    peek(cq.ring + index % CQ_ENTRIES * 64)
}

fn word(bytes: &[u8], offset: usize) -> u32 {
    u32::from_be(at(bytes, offset))
}

fn set_state(context: &Context, wq: Queue, state: u32) -> Answer<()> {
    context
        .call_extended(53, &bytes![[1, wq.handle, state, 0, 0, 0]], &[0; 8], 0)
        .map(drop)
}

/// A ready WQ with all its entries posted, and where their buffers start.
fn wq(
    context: &Context,
    cq: Queue,
    entries: u32,
    strides: Option<[u32; 2]>,
) -> Answer<(Queue, u64)> {
    let (ring, record) = (context.page(), context.page());
    let core = bytes![0u64, ring, [context.pd, cq.handle, entries, 1, 0, 0]];
    let shift = 4 + u32::from(strides.is_some());
    let driver = bytes![
        ring,
        record,
        [entries, shift, 7, 0, strides.is_some().into()],
        strides.unwrap_or_default(),
        0u32
    ];
    let response = context.call_extended(52, &core, &driver, 24)?;
    let wq = Queue {
        handle: at(&response, 8),
        number: at(&response, 20),
        ring,
        record,
    };
    let len = if strides.is_some() { BUFFER } else { 4096 };
    let pages: Vec<_> = (0..len * u64::from(entries) / 4096)
        .map(|_| context.page())
        .collect();
    let (_, key) = context.register(pages[0], len * u64::from(entries), 1)?;
    for index in 0..u64::from(entries) {
        let segment = bytes![
            (len as u32).to_be(),
            key.to_be(),
            (pages[0] + index * len).to_be()
        ];
        poke(ring + ((index + 1) << shift) - 16, &segment);
    }
    poke(record, &entries.to_be_bytes());
    set_state(context, wq, 1)?;
    Ok((wq, pages[0]))
}

fn table(context: &Context, wqs: [Queue; 2]) -> u32 {
    let response = context.call_extended(55, &bytes![0u32, 1u32, wqs.map(|wq| wq.handle)], &[], 16);
    at(&response.unwrap(), 8)
}

fn rss_qp(context: &Context, table: u32, fields: u64) -> Answer<Queue> {
    let core = bytes![
        0u64,
        context.pd,
        [0u32; 8],
        [0, RAW, 0, 0],
        [1, 0, table, 0]
    ];
    let driver = bytes![fields, [1u8, 40], [0u8; 6], KEY, [0u8; 112], 0u64];
    // This command must have room for the driver's response.
    let mut response = [0u8; 48];
    let header = bytes![
        24 | EXTENDED,
        core.len() as u16 / 8,
        5u16,
        address_of(&mut response),
        driver.len() as u16 / 8,
        [1u16, 0, 0]
    ];
    write(&context.file, &[header, core, driver].concat())?;
    Ok(Queue {
        handle: at(&response, 0),
        number: at(&response, 4),
        ring: 0,
        record: 0,
    })
}

/// A rule for every frame, with one more specification if `spec` is not empty.
fn rule(context: &Context, qp: Queue, spec: &[u8], driver: &[u8]) -> Answer<u32> {
    let core = bytes![
        [0, qp.handle, 0],
        spec.len() as u16,
        0u16,
        [u8::from(!spec.is_empty()), 0, 0, 1],
        0u32,
        *spec
    ];
    context
        .call_extended(50, &core, driver, 8)
        .map(|response| at(&response, 4))
}

/// A card that sends every frame to one WQ.
fn receiver(format: u8, entries: u32, strides: Option<[u32; 2]>) -> (Context, Queue, Queue, u64) {
    let context = Context::stepped(Profile::roce());
    let cq = cq(&context, format).unwrap();
    let (wq, buffers) = wq(&context, cq, entries, strides).unwrap();
    let qp = rss_qp(&context, table(&context, [wq; 2]), IPV4_AND_UDP).unwrap();
    rule(&context, qp, &[], &[]).unwrap();
    (context, cq, wq, buffers)
}

fn burst(context: &Context, lens: impl IntoIterator<Item = usize>) {
    for len in lens {
        context.card.inject_frame(&frame(len % 2, len));
    }
    context.settle();
}

#[test]
fn the_hash_chooses_the_queue_and_comes_with_the_frame() {
    let context = Context::stepped(Profile::roce());
    let cqs = [(); 2].map(|()| cq(&context, 0).unwrap());
    let wqs = cqs.map(|cq| wq(&context, cq, 4, None).unwrap().0);
    let table = table(&context, wqs);
    assert_eq!(rss_qp(&context, table, 0).err(), Some(EINVAL));
    assert_eq!(rss_qp(&context, table, 0xf).err(), Some(EINVAL));
    let qp = rss_qp(&context, table, IPV4_AND_UDP).unwrap();
    assert_eq!((qp.number, context.query(qp)), (0, Err(ENOSYS)));
    rule(&context, qp, &[], &[]).unwrap();
    burst(&context, [64, 65]);
    for (cq, (.., hash)) in cqs.into_iter().zip(FLOWS) {
        assert_eq!(completions(cq), [2]);
        assert_eq!((word(&slot(cq, 0), 12), slot(cq, 0)[16]), (hash, 0x84));
    }
    let destroy = |command, handle: u32, room| {
        context
            .call_extended(command, &bytes![0u32, handle], &[], room)
            .err()
    };
    assert_eq!(
        [destroy(54, wqs[0].handle, 16), destroy(56, table, 0)],
        [Some(EBUSY); 2]
    );
}

#[test]
fn frames_take_strides_and_a_filler_closes_a_buffer() {
    let (context, cq, wq, buffers) = receiver(0, 2, Some(STRIDES));
    // The fourth frame does not fit the first buffer, and the last finds no buffer.
    burst(&context, [64, 4097, 4096, 9000, 6000, 64]);
    let seen = [0, 1, 2, 3, 4, 5].map(|index| {
        let cqe = slot(cq, index);
        (cqe[3], cqe[61], word(&cqe, 44))
    });
    #[rustfmt::skip]
    assert_eq!(seen, [
        (0, 0, 1 << 16 | 64), (0, 1, 3 << 16 | 4097), (0, 4, 2 << 16 | 4096), (0, 6, FILLER | 2 << 16),
        (1, 0, 5 << 16 | 9000), (1, 5, 3 << 16 | 6000),
    ]);
    assert_eq!(completions(cq).len(), 6);
    assert_eq!(peek::<[u8; 4097]>(buffers + 2048)[..], frame(1, 4097));
    assert_eq!(
        peek::<[u8; 6000]>(buffers + BUFFER + 5 * 2048)[..],
        frame(0, 6000)
    );

    // A buffer that is partly used is flushed too, and a reset starts again at its first stride.
    poke(wq.record, &3u32.to_be_bytes());
    burst(&context, [64]);
    set_state(&context, wq, 2).unwrap();
    context.settle();
    assert_eq!(
        (completions(cq)[6..].to_vec(), slot(cq, 7)[61]),
        (vec![2, 14], 2)
    );
    set_state(&context, wq, 0).unwrap();
    poke(wq.record, &1u32.to_be_bytes());
    set_state(&context, wq, 1).unwrap();
    burst(&context, [64]);
    assert_eq!(
        (slot(cq, 8)[63], slot(cq, 8)[3], slot(cq, 8)[61]),
        (0x20, 0, 0)
    );
}

#[test]
fn a_striding_buffer_of_the_wrong_size_breaks_a_rule() {
    let (context, cq, wq, _) = receiver(0, 2, Some(STRIDES));
    poke(wq.ring + 16, &2048u32.to_be_bytes());
    burst(&context, [64]);
    assert_eq!(completions(cq), [14, 14]);
    assert_eq!(
        context.card.fabric().take_violations()[0].rule,
        Rule::Segment
    );
}

#[test]
fn a_burst_is_one_session() {
    let (context, cq, _, _) = receiver(HASH, 128, None);
    burst(&context, [64]);
    assert_eq!((slot(cq, 0)[63], word(&slot(cq, 0), 44)), (0x20, 64));
    for (title, count) in [(1, 2), (3, 8), (11, 9), (20, 40)] {
        // Software has read the ring, and marked its slots as empty.
        poke(cq.record, &(title as u32).to_be_bytes());
        poke(cq.ring, &[0xf0; CQ_ENTRIES as usize * 64]);
        burst(&context, 100..100 + count as usize);
        let first = slot(cq, title);
        assert_eq!(
            (first[63], word(&first, 44), first[61]),
            (TITLE, count as u32, title as u8)
        );
        for index in 0..count {
            let array = slot(cq, title + (index / 8 * 8).max(1));
            let mini = &array[index as usize % 8 * 8..];
            assert_eq!(
                [word(mini, 0), word(mini, 4)],
                [FLOWS[index as usize % 2].4, 100 + index as u32]
            );
        }
        let mut skipped = (2..=count).filter(|&index| index % 8 != 0 || index == count);
        assert!(skipped.all(|index| slot(cq, title + index) == [0xf0; 64]));
    }
}

#[test]
fn a_session_ends_with_the_ring() {
    let (context, cq, _, _) = receiver(HASH, 128, None);
    burst(&context, [64; 60]);
    poke(cq.record, &60u32.to_be_bytes());
    burst(&context, [64; 17]);
    let titles = [60, 64].map(|index| (slot(cq, index)[63], word(&slot(cq, index), 44)));
    assert_eq!(titles, [(TITLE, 4), (TITLE | 1, 13)]);
}

#[test]
fn a_session_ends_at_another_kind_of_frame_and_at_another_buffer() {
    let (context, cq, _, _) = receiver(CHECKSUM_AND_STRIDE, 2, Some(STRIDES));
    let mut damaged = frame(0, 64);
    damaged[63] ^= 1;
    for frame in [frame(0, 64), frame(0, 3000), damaged] {
        context.card.inject_frame(&frame);
    }
    burst(&context, [6000, 4000, 64]);
    let heads = [0, 2, 3, 5].map(|index| (slot(cq, index)[63], slot(cq, index)[3]));
    assert_eq!(heads, [(TITLE, 0), (0x20, 0), (TITLE, 0), (TITLE, 1)]);
    let minis = |index| [0, 8].map(|at| (slot(cq, index)[at + 3], word(&slot(cq, index), at + 4)));
    assert_eq!(minis(1), [(0, 1 << 16 | 64), (1, 2 << 16 | 3000)]);
    assert_eq!(minis(4), [(4, 3 << 16 | 6000), (7, FILLER | 1 << 16)]);
    assert_eq!(minis(6), [(0, 2 << 16 | 4000), (2, 1 << 16 | 64)]);
}

#[test]
fn a_reset_leaves_no_completion_held_back() {
    let (context, cq, wq, _) = receiver(HASH, 4, None);
    (0..3).for_each(|_| context.card.inject_frame(&frame(0, 64)));
    set_state(&context, wq, 0).unwrap();
    assert_eq!((slot(cq, 0)[63], word(&slot(cq, 0), 44)), (TITLE, 3));
}

#[test]
fn compression_does_not_hide_an_overrun() {
    let (context, ..) = receiver(HASH, 128, None);
    burst(&context, [64; CQ_ENTRIES as usize]);
    assert_eq!(context.card.fabric().take_violations(), []);
    burst(&context, [64; 2]);
    assert_eq!(
        context.card.fabric().take_violations()[0].rule,
        Rule::CqOverrun
    );
}

#[test]
fn a_counter_counts_its_rules_frames_and_is_described_once() {
    let context = Context::stepped(Profile::roce());
    let (wq, _) = wq(&context, cq(&context, 0).unwrap(), 2, None).unwrap();
    let qp = rss_qp(&context, table(&context, [wq; 2]), IPV4_AND_UDP).unwrap();
    let counters = ioctl(&context.file, 15, 0, &[(0, 0, 1, 0)]).1[0].3;
    let read = || {
        let mut values = [0u64; 2];
        let attrs = [
            (0, 0, 1, counters),
            (1, 16, 1, address_of(values.as_mut_bytes())),
        ];
        ioctl(&context.file, 15, 2, &attrs).0.map(|()| values)
    };
    let destroy = || ioctl(&context.file, 15, 1, &[(0, 0, 1, counters)]).0;
    let spec = bytes![0x1003u32, 16u32, counters];
    // Bytes at index 0, and frames at index 1.
    let mut pairs = bytes![[1u32, 0, 0, 1]];
    let described = bytes![1u64, address_of(&mut pairs), 2u64];

    assert_eq!(
        (read(), rule(&context, qp, &spec, &[])),
        (Err(EINVAL), Err(EINVAL))
    );
    let first = rule(&context, qp, &spec, &described).unwrap();
    assert_eq!(rule(&context, qp, &spec, &described), Err(EINVAL));
    // The third frame finds no buffer.
    burst(&context, [60, 100, 200]);
    assert_eq!((read(), destroy()), (Ok([360 + 3 * 4, 3]), Err(EBUSY)));
    context
        .call_extended(51, &bytes![0u32, first], &[], 0)
        .unwrap();
    assert_eq!((read(), destroy()), (Err(EINVAL), Ok(())));
}

#[test]
fn a_card_refuses_what_its_profile_lacks() {
    let offers = |profile| {
        let context = Context::stepped(profile);
        let strides = |shape| wq(&context, cq(&context, 0).unwrap(), 2, Some(shape)).err();
        [
            cq(&context, HASH).err(),
            cq(&context, CHECKSUM_AND_STRIDE).err(),
            strides([6, 9]),
            strides(STRIDES),
            strides([6, 7]),
        ]
    };
    let (lacking, invalid) = (Some(EOPNOTSUPP), Some(EINVAL));
    assert_eq!(
        offers(Profile::connectx5()),
        [None, None, None, None, invalid]
    );
    assert_eq!(
        offers(Profile::connectx4_lx()),
        [None, lacking, None, invalid, invalid]
    );
    assert_eq!(offers(Profile::infiniband()), [lacking; 5]);
    assert_eq!(
        offers(Profile::roce().ethernet_features(EthernetFeatures::empty())),
        [lacking; 5]
    );
}

#[test]
fn only_a_card_that_offers_it_sends_several_frames_for_one_wqe() {
    const MULTI_PACKET: u32 = 0x29;
    for (features, frames, rules) in [
        (
            EthernetFeatures::MULTI_PACKET_SEND,
            vec![frame(0, 64), frame(1, 99)],
            vec![],
        ),
        (EthernetFeatures::empty(), vec![], vec![Rule::Opcode]),
    ] {
        let context = Context::stepped(Profile::roce().ethernet_features(features));
        let (qp, buffer) = (context.qp(RAW, context.cq(-1).unwrap()), context.page());
        for (state, mask) in [(1, 0x21), (2, 1), (3, 1)] {
            context.modify(qp, state, mask, |_| {}).unwrap();
        }
        let (_, key) = context.register(buffer, 4096, 0).unwrap();
        poke(buffer, &[frame(0, 64), frame(1, 99)].concat());
        let pointer =
            |offset: u64, len: u32| bytes![len.to_be(), key.to_be(), (buffer + offset).to_be()];
        context.card.capture_frames(true);
        context.post_send(
            qp,
            0,
            MULTI_PACKET,
            &[vec![0; 16], pointer(0, 64), pointer(64, 99)].concat(),
        );
        context.settle();
        let broken: Vec<_> = context
            .card
            .fabric()
            .take_violations()
            .iter()
            .map(|broken| broken.rule)
            .collect();
        assert_eq!((context.card.take_frames(), broken), (frames, rules));
    }
}
