//! CQEs, and the datagram and frame headers in them, through the real poll.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ptr;

use anyhow::Result;
use mlx5_direct::sim::{Card, Fabric, LiveObjects, Profile};
use mlx5_direct::{
    Buffer, BufferList, Completion, CompletionQueue, CqOptions, CqeSize, Device, LinkLayer,
    ListOptions, Op, Part, Pool, QpOptions, QpType, QueuePair, Request, SrqOptions, TagSrq,
    TagSrqOptions, UnexpectedCount,
};
use proptest::collection::vec;
use proptest::prelude::*;

const BUFFER_SIZE: usize = 64;
/// Each receive gets only the start of its buffer, and nothing may change the rest.
const LENT: usize = 48;
const CANARY: u8 = 0xc5;

/// Noise, with the fields that steer the poll made likely to mean something.
#[derive(Clone, Debug)]
struct Garbage {
    noise: Vec<u8>,
    /// Picks one of the user indices that are in use. Without it the noise names one.
    queue: Option<usize>,
    last_byte: u8,
    counter: u16,
    byte_count: u32,
    tag_code: Option<u8>,
    tag_entry: u16,
}

fn garbage() -> impl Strategy<Value = Garbage> {
    let index = || prop_oneof![4 => 0..8u16, 1 => any::<u16>()];
    let opcode = prop::sample::select(vec![0x00, 0x10, 0x20, 0x30, 0x40, 0x60, 0xd0, 0xe0]);
    let flags = prop::sample::select(vec![0, 0, 0, 2, 4, 4, 8, 8, 12]);
    let last_byte = prop_oneof![9 => (opcode, flags).prop_map(|(a, b)| a | b), 1 => any::<u8>()];
    let fields = (
        vec(any::<u8>(), 128),
        prop::option::weighted(0.9, 0..64usize),
        last_byte,
        index(),
        prop_oneof![4 => 0..70u32, 1 => any::<u32>()],
        prop::option::of(0..14u8),
        index(),
    );
    fields.prop_map(
        |(noise, queue, last_byte, counter, byte_count, tag_code, tag_entry)| Garbage {
            noise,
            queue,
            last_byte,
            counter,
            byte_count,
            tag_code,
            tag_entry,
        },
    )
}

/// Writes the start of the first lap of the card's first CQ.
fn write(card: &Card, entries: &[Garbage]) {
    let queues = [card.qps(), card.srqs()].concat();
    let indices: Vec<_> = queues.iter().filter_map(|it| it.user_index).collect();
    let ring = card.cqs()[0].ring.expect("a ring");
    assert!(entries.len() < ring.entries);
    for (place, garbage) in entries.iter().enumerate() {
        let mut entry = garbage.noise[..ring.stride].to_vec();
        let cqe = &mut entry[ring.stride - 64..];
        if let Some(queue) = garbage.queue {
            cqe[32..36].copy_from_slice(&indices[queue % indices.len()].to_be_bytes());
        }
        if let Some(code) = garbage.tag_code {
            cqe[40..42].copy_from_slice(&[1, code]);
        }
        cqe[42..44].copy_from_slice(&garbage.tag_entry.to_be_bytes());
        cqe[44..48].copy_from_slice(&garbage.byte_count.to_be_bytes());
        cqe[60..62].copy_from_slice(&garbage.counter.to_be_bytes());
        cqe[63] = garbage.last_byte & !1;
        let to = ptr::with_exposed_provenance_mut(ring.address + place * ring.stride);
        // SAFETY: the entry is inside a live CQ's ring, which a null fabric leaves to us.
        unsafe { ptr::copy_nonoverlapping(entry.as_ptr(), to, ring.stride) };
    }
}

/// Hands out ids and buffers.
struct Supply {
    pool: Pool,
    open: BTreeSet<u64>,
}

impl Supply {
    fn id(&mut self) -> u64 {
        let id = self.open.len() as u64;
        self.open.insert(id);
        id
    }

    fn part(&mut self, len: usize) -> Part<Buffer> {
        let buffer = self.pool.take().expect("a free buffer");
        buffer.part(..len).expect("room")
    }

    /// Puts requests of every kind that it takes on a queue pair.
    fn load(&mut self, qp: &mut QueuePair) -> Result<()> {
        match qp.options().qp_type {
            QpType::Rc => qp.connect(&qp.endpoint()?)?,
            _ => qp.activate()?,
        }
        if qp.options().srq.is_none() {
            let mut list = BufferList::with_capacity(2);
            list.push(self.part(3))?;
            list.push(self.part(20))?;
            qp.receiver().recv(self.id(), list)?;
            for len in [LENT, 1, LENT, LENT] {
                qp.receiver().recv(self.id(), self.part(len))?;
            }
        }
        if qp.options().qp_type == QpType::Rc {
            let remote = mlx5_direct::RemoteSlice::new(8, 64, mlx5_direct::RemoteKey::new(1));
            let mut batch = qp.sender().batch();
            batch.send(self.id(), self.part(LENT))?;
            batch.write_inline(self.id(), b"inline", remote)?;
            batch.read(self.id(), self.part(LENT), remote)?;
            batch.post(Request::fetch_add(self.id(), self.part(8), remote, 1))?;
            batch.ring_unsignalled();
            qp.sender().flush();
        }
        Ok(())
    }
}

/// Calls everything that decodes a part of the CQE.
fn inspect(done: &Completion, noise: &[u8]) {
    assert!(done.data().len() <= BUFFER_SIZE);
    let fields = (
        done.immediate(),
        done.invalidated_key(),
        done.needed_len(),
        done.frame(),
    );
    let tags = (done.tag(), done.tag_context(), done.unexpected_count());
    let status = done.status().map_err(|failure| failure.to_string());
    assert_eq!(status.is_ok(), done.is_ok(), "{done:?} {fields:?} {tags:?}");
    assert!(!format!("{done:?}{:?}", done.queue_pair()).is_empty());
    for datagram in [done.datagram(), done.datagram_in(noise)]
        .into_iter()
        .flatten()
    {
        assert!(datagram.payload().len() + 40 <= done.byte_len());
        for link in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
            assert_eq!(datagram.source(link).qp, datagram.source_qp());
        }
    }
}

fn feed(entries: &[Garbage], size: CqeSize, as_frames: bool, dropped: Option<usize>) -> Result<()> {
    let fabric = Fabric::null();
    let card = fabric.add_card(Profile::roce().tag_matching(true));
    let device = Device::open_sim(&card)?;
    let pd = device.create_pd()?;
    let mut cq = device.create_cq_with(&CqOptions::new(200).entry_size(size))?;
    let other: CompletionQueue = device.create_cq(16)?;
    let mut supply = Supply {
        pool: pd.create_pool(80, BUFFER_SIZE)?,
        open: BTreeSet::new(),
    };
    let all: Vec<_> = std::iter::from_fn(|| supply.pool.take()).collect();
    all.into_iter().for_each(|mut buffer| buffer.fill(CANARY));

    let mut srq = pd.create_srq(&SrqOptions::new(7))?;
    let mut xrc = pd.create_xrc_srq(&device.create_xrc_domain()?, &SrqOptions::new(7), &cq)?;
    let mut tags = pd.create_tag_srq(
        &TagSrqOptions::new(7).untagged_depth(TagSrq::MIN_UNTAGGED),
        &cq,
    )?;
    for round in 0..5 {
        for queue in [&mut srq, &mut xrc, &mut tags.untagged] {
            queue.recv(supply.id(), supply.part(LENT))?;
        }
        let options = ListOptions {
            signalled: round == 1,
            handled: None,
        };
        let entry = tags
            .list
            .add_with(supply.id(), round, !0, supply.part(LENT), options)?;
        if round % 2 == 0 {
            tags.list.remove(supply.id(), entry)?;
        }
    }
    tags.list.sync(supply.id(), UnexpectedCount::new(0))?;
    let small = |qp_type| {
        QpOptions::new(qp_type)
            .send_depth(8)
            .receive_depth(8)
            .receive_segments(2)
    };
    let mut qps = vec![
        pd.create_qp(&small(QpType::RawPacket), &cq, &cq)?,
        pd.create_qp(&small(QpType::Rc), &cq, &cq)?,
        pd.create_qp(&small(QpType::Ud), &cq, &cq)?,
        pd.create_qp(&small(QpType::Rc).srq(&srq), &cq, &cq)?,
        pd.create_qp(&small(QpType::Rc).srq(&tags), &cq, &cq)?,
    ];
    qps.iter_mut().try_for_each(|qp| supply.load(qp))?;
    // Its requests are another poller's, so no CQE here may end them.
    let mut stranger = pd.create_qp(&small(QpType::Rc), &other, &other)?;
    let ours = supply.open.clone();
    supply.load(&mut stranger)?;

    write(&card, entries);
    if let Some(qp) = dropped {
        qps.remove(qp);
    }
    let (mut open, mut seen) = (ours, 0);
    let mut each = |done: &Completion| {
        inspect(done, &entries[seen % entries.len()].noise);
        seen += 1;
        assert!(
            seen <= entries.len() + supply.open.len(),
            "the poll never ends"
        );
        let is_lent = as_frames && done.frame().is_some();
        match done.op() {
            Op::Unknown => assert!(!done.is_ok()),
            Op::TagAdd => {}
            Op::TagMatched => assert!(open.contains(&done.id()), "{done:?}"),
            // It is posted again under the same id.
            _ if is_lent => assert!(open.contains(&done.id()), "{done:?}"),
            _ => assert!(open.remove(&done.id()), "{done:?}"),
        }
    };
    if as_frames {
        while cq.poll_frames(qps[0].receiver(), 7, &mut each)? != 0 {}
    }
    std::iter::from_fn(|| cq.poll()).for_each(|done| each(&done));

    drop((qps, stranger, srq, xrc, tags, cq, other));
    let back: Vec<_> = std::iter::from_fn(|| supply.pool.take()).collect();
    assert_eq!(back.len(), supply.pool.count());
    // A frame's buffer may be posted again whole.
    let overrun = back
        .iter()
        .find(|it| it[LENT..].iter().any(|&byte| byte != CANARY));
    assert!(
        as_frames || overrun.is_none(),
        "{:x?}",
        overrun.map(|it| it.to_vec())
    );
    drop((back, supply, pd, device));
    assert_eq!(fabric.live_objects(), LiveObjects::default());
    Ok(())
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn each_request_ends_at_most_once_and_stays_inside_its_memory(
        entries in vec(garbage(), 1..40),
        size in prop::sample::select(vec![CqeSize::Bytes64, CqeSize::Bytes128]),
        as_frames in prop::bool::weighted(0.3),
        dropped in prop::option::of(1..5usize),
    ) {
        feed(&entries, size, as_frames, dropped).expect("a rig");
    }
}
