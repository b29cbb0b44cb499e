//! Two cards, their memory, and the least driver that can work them.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

pub use crate::card::*;

/// Addresses wrap at this size, so that any address can be made to work.
const MEMORY: u64 = 1 << 24;
/// Addresses from here on are not pinned.
pub const UNPINNED: u64 = 1 << 60;
/// No completion.
pub const NONE: [u8; 0] = [];
pub const QKEY: u32 = 0x1111;
pub const SIGNALLED: u8 = 0x08;
pub const SEND: u8 = 0x0a;
pub const WRITE: u8 = 0x08;
pub const READ: u8 = 0x10;

struct Arena(MmapRaw);

// SAFETY: the mapping lives as long as the arena, and is only reached through raw pointers.
unsafe impl Memory for Arena {
    fn resolve(&self, address: u64, len: usize, _write: bool) -> Option<NonNull<[u8]>> {
        // Runs end at page boundaries, as they may in a guest.
        let len = len.min(4096 - address as usize % 4096);
        let start = NonNull::new(
            self.0
                .as_mut_ptr()
                .wrapping_add((address % MEMORY) as usize),
        )?;
        (address < UNPINNED).then(|| NonNull::slice_from_raw_parts(start, len))
    }
}

#[derive(Clone, Copy)]
pub struct Node {
    pub card: CardId,
    pub pd: PdNumber,
    pub uar: UarPage,
    /// Covers every address, with every right.
    pub key: Mkey,
}

pub struct Cq {
    pub number: CqNumber,
    pub ring: u64,
    pub record: u64,
    log_size: u8,
    stride: u64,
    pub consumed: u32,
}

pub struct Qp {
    pub node: Node,
    pub number: QpNumber,
    pub cq: Cq,
    pub ring: u64,
    pub record: u64,
    pub posted: u16,
    pub receives: u16,
}

impl Qp {
    pub const LOG_BLOCKS: u8 = 6;
    /// Sixteen receive entries of 64 bytes come first.
    const RECEIVE_RING: u64 = 1024;
    pub const USER_INDEX: u32 = 0x12_3456;
}

pub struct Srq {
    pub number: SrqNumber,
    pub ring: u64,
    pub record: u64,
    posted: u16,
}

impl Srq {
    pub const USER_INDEX: u32 = 0x65_4321;
}

/// A completion, and the 64 bytes before it.
pub struct Cqe {
    pub bytes: Vec<u8>,
    pub front: Vec<u8>,
}

impl Cqe {
    pub fn field(&self, at: usize, len: usize) -> u64 {
        self.bytes[at..at + len]
            .iter()
            .fold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    pub fn kind(&self) -> u8 {
        self.bytes[63] >> 4
    }

    pub fn len(&self) -> u64 {
        self.field(44, 4)
    }

    pub fn counter(&self) -> u64 {
        self.field(60, 2)
    }

    /// The syndrome, or 0 for success.
    pub fn status(&self) -> u8 {
        if self.kind() >= 13 { self.bytes[55] } else { 0 }
    }
}

pub fn pointer(key: Mkey, address: u64, len: u32) -> Vec<u8> {
    [
        &len.to_be_bytes()[..],
        &key.0.to_be_bytes(),
        &address.to_be_bytes(),
    ]
    .concat()
}

pub fn remote(key: Mkey, address: u64) -> Vec<u8> {
    [&address.to_be_bytes()[..], &key.0.to_be_bytes(), &[0; 4]].concat()
}

pub fn padded(mut bytes: Vec<u8>, unit: usize) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(unit), 0);
    bytes
}

pub fn inline(data: &[u8]) -> Vec<u8> {
    padded(
        [&(data.len() as u32 | 1 << 31).to_be_bytes(), data].concat(),
        16,
    )
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|i| (i % 251 + 1) as u8).collect()
}

pub fn range(address: u64, len: u64) -> Region {
    Region::Range { address, len }
}

pub fn key_config(pd: PdNumber) -> MkeyConfig {
    MkeyConfig {
        pd,
        variant: 0x42,
        access: Access::all(),
        start: 0,
        len: None,
        translation: Translation::Physical,
        free: false,
        umr: false,
        invalidate: false,
    }
}

pub struct Rig {
    pub net: Network,
    pub a: Node,
    pub b: Node,
    dma: memory::Dma,
    next: u64,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(Profile::infiniband(), Doorbells::Trapped, 1)
    }

    pub fn with(profile: Profile, doorbells: Doorbells, seed: u64) -> Self {
        let memory: Arc<dyn Memory> =
            Arc::new(Arena(MmapMut::map_anon(MEMORY as usize).unwrap().into()));
        let mut net = Network::new(seed);
        let [a, b] = [1, 2].map(|host| {
            let card = net.add_card(profile.clone(), memory.clone(), doorbells);
            if profile.link == Link::Ethernet {
                let mac = net.port(card).unwrap().mac;
                let (v6, v4) = (0xfe80 << 112 | host, 0xffff_c000_0200 | host);
                for (index, (gid, kind)) in (0..).zip([
                    (v6, GidKind::RoceV1),
                    (v6, GidKind::RoceV2),
                    (v4, GidKind::RoceV2),
                ]) {
                    net.set_gid(
                        card,
                        index,
                        Some(GidEntry {
                            gid: u128::to_be_bytes(gid),
                            kind,
                            mac,
                            vlan: None,
                        }),
                    )
                    .unwrap();
                }
            }
            let pd = net.alloc_pd(card).unwrap();
            Node {
                card,
                pd,
                uar: net.alloc_uar(card).unwrap(),
                key: net.create_mkey(card, key_config(pd)).unwrap(),
            }
        });
        Self {
            net,
            a,
            b,
            dma: memory::Dma(memory),
            next: 0x40_0000,
        }
    }

    pub fn alloc(&mut self, len: usize) -> u64 {
        self.next += len.next_multiple_of(64) as u64;
        self.next - len.next_multiple_of(64) as u64
    }

    pub fn store(&mut self, bytes: &[u8]) -> u64 {
        let address = self.alloc(bytes.len());
        self.write(address, bytes);
        address
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.dma
            .publish(&range(address, bytes.len() as u64), 0, bytes)
            .unwrap();
    }

    pub fn read(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.dma
            .read(&range(address, len as u64), 0, &mut bytes)
            .unwrap();
        bytes
    }

    pub fn set_record(&self, address: u64, value: impl Into<u32>) {
        self.write(address, &value.into().to_be_bytes());
    }

    pub fn cq(&mut self, node: Node, log_size: u8, entry_size: CqeSize) -> Cq {
        let stride = if entry_size == CqeSize::Bytes64 {
            64
        } else {
            128
        };
        let (ring, record) = (
            self.store(&vec![0xf0; (stride << log_size) as usize]),
            self.alloc(8),
        );
        let config = CqConfig {
            ring: range(ring, stride << log_size),
            log_size,
            entry_size,
            record,
            uar: node.uar,
            ignore_overrun: false,
        };
        Cq {
            number: self.net.create_cq(node.card, config).unwrap(),
            ring,
            record,
            log_size,
            stride,
            consumed: 0,
        }
    }

    /// The next completion that is there already.
    pub fn peek(&self, cq: &mut Cq) -> Option<Cqe> {
        let end = cq.ring + (u64::from(cq.consumed) % (1 << cq.log_size) + 1) * cq.stride;
        let cqe = Cqe {
            bytes: self.read(end - 64, 64),
            front: self.read(end - 128, 64),
        };
        if cqe.kind() == 15 || u32::from(cqe.bytes[63] & 1) != cq.consumed >> cq.log_size & 1 {
            return None;
        }
        cq.consumed += 1;
        self.set_record(cq.record, cq.consumed & 0xff_ffff);
        Some(cqe)
    }

    /// Every completion, once the card has done all that needs no timer.
    pub fn drain(&mut self, cq: &mut Cq) -> Vec<Cqe> {
        self.net.run_until_idle();
        std::iter::from_fn(|| self.peek(cq)).collect()
    }

    pub fn statuses(&mut self, qp: &mut Qp) -> Vec<u8> {
        self.drain(&mut qp.cq).iter().map(Cqe::status).collect()
    }

    #[track_caller]
    pub fn one(&mut self, cq: &mut Cq) -> Cqe {
        let mut all = self.drain(cq);
        assert_eq!(all.len(), 1);
        all.remove(0)
    }

    /// Lets the next timer run out.
    pub fn tick(&mut self) {
        self.net.run_until_idle();
        self.net.set_time(self.net.next_deadline().unwrap());
        self.net.run_until_idle();
    }

    pub fn events(&mut self) -> Vec<EventKind> {
        std::iter::from_fn(|| self.net.take_event())
            .map(|event| event.kind)
            .collect()
    }

    pub fn broken_rules(&mut self) -> Vec<Rule> {
        self.net.run_until_idle();
        self.net
            .take_violations()
            .iter()
            .map(|violation| violation.rule)
            .collect()
    }

    /// Memory for a queue that the caller creates.
    pub fn queue(&mut self, node: Node, cq: Cq) -> Qp {
        let ring = self.alloc(Qp::RECEIVE_RING as usize + (64 << Qp::LOG_BLOCKS));
        Qp {
            node,
            number: QpNumber(0),
            cq,
            ring,
            record: self.alloc(8),
            posted: 0,
            receives: 0,
        }
    }

    pub fn qp(
        &mut self,
        node: Node,
        transport: Transport,
        change: impl FnOnce(&mut QpConfig),
    ) -> Qp {
        let cq = self.cq(node, 7, CqeSize::Bytes128);
        self.qp_on(node, cq, transport, change)
    }

    pub fn qp_on(
        &mut self,
        node: Node,
        cq: Cq,
        transport: Transport,
        change: impl FnOnce(&mut QpConfig),
    ) -> Qp {
        let mut qp = self.queue(node, cq);
        let mut config = QpConfig {
            uar: Some(node.uar),
            record: qp.record,
            log_send_size: Some(Qp::LOG_BLOCKS),
            receive: Receive::Own {
                log_size: 4,
                log_stride: 6,
            },
            send_cq: Some(qp.cq.number),
            receive_cq: Some(qp.cq.number),
            user_index: Qp::USER_INDEX,
            ..QpConfig::new(transport, node.pd)
        };
        change(&mut config);
        let own = matches!(config.receive, Receive::Own { .. });
        config.ring = range(qp.ring + if own { 0 } else { Qp::RECEIVE_RING }, 1 << 20);
        qp.number = self.net.create_qp(node.card, config).unwrap();
        qp
    }

    pub fn address(&self, to: Node, gid: Option<u8>) -> Address {
        let port = self.net.port(to.card).unwrap();
        let global = gid.map(|index| GlobalRoute {
            gid: self.net.gid(to.card, index.into()).unwrap().gid,
            source_index: index,
            hop_limit: 64,
            ..GlobalRoute::default()
        });
        Address {
            lid: port.lid,
            mac: port.mac,
            service_level: 0,
            global,
        }
    }

    /// Takes a queue pair through `states`, aimed at `peer`.
    pub fn bring_up(
        &mut self,
        qp: &Qp,
        peer: &Qp,
        states: &[QpState],
        change: impl FnOnce(&mut QpChanges),
    ) {
        let roce = self.net.profile(qp.node.card).unwrap().link == Link::Ethernet;
        let mut changes = QpChanges {
            access: Some(Access::all()),
            qkey: Some(QKEY),
            address: Some(self.address(peer.node, roce.then_some(2))),
            remote_qp: Some(peer.number.0),
            mtu: Some(1024),
            send_psn: Some(0xff_fffe),
            receive_psn: Some(0xff_fffe),
            timeout: Some(14),
            retry_count: Some(2),
            rnr_retry: Some(2),
            min_rnr_timer: Some(12),
            ..QpChanges::default()
        };
        change(&mut changes);
        for &state in states {
            self.net.modify_qp(qp.number, state, &changes).unwrap();
        }
    }

    pub fn connect(&mut self, near: &Qp, far: &Qp) {
        self.bring_up(near, far, &TO_RTS, |_| {});
        self.bring_up(far, near, &TO_RTS, |_| {});
    }

    pub fn pair(&mut self, transport: Transport) -> (Qp, Qp) {
        let (near, far) = (
            self.qp(self.a, transport, |_| {}),
            self.qp(self.b, transport, |_| {}),
        );
        self.connect(&near, &far);
        (near, far)
    }

    pub fn set_state(&mut self, qp: &Qp, state: QpState) {
        self.net
            .modify_qp(qp.number, state, &QpChanges::default())
            .unwrap();
    }

    pub fn state(&self, qp: &Qp) -> QpState {
        self.net.query_qp(qp.number).unwrap().state
    }

    pub fn wqe(qp: &Qp, opcode: u8, flags: u8, immediate: u32, segments: &[u8]) -> Vec<u8> {
        let first = u32::from(qp.posted) << 8 | u32::from(opcode);
        let second = qp.number.0 << 8 | (1 + segments.len() as u32 / 16);
        [
            [first, second, flags.into(), immediate]
                .map(u32::to_be_bytes)
                .as_flattened(),
            segments,
        ]
        .concat()
    }

    /// Writes a WQE to the ring and counts it in the record.
    pub fn stage(&mut self, qp: &mut Qp, wqe: &[u8]) {
        for block in wqe.chunks(64) {
            self.write(
                qp.ring + Qp::RECEIVE_RING + 64 * (u64::from(qp.posted) % (1 << Qp::LOG_BLOCKS)),
                block,
            );
            qp.posted = qp.posted.wrapping_add(1);
        }
        self.set_record(qp.record + 4, qp.posted);
    }

    pub fn store_to_uar(&mut self, node: Node, offset: usize, bytes: &[u8]) {
        self.net.uar_write(node.card, node.uar, offset, bytes);
    }

    pub fn post_wqe(&mut self, qp: &mut Qp, wqe: &[u8]) {
        self.stage(qp, wqe);
        self.store_to_uar(qp.node, 0x800, &wqe[..8]);
    }

    /// Posts a signalled request.
    pub fn post(&mut self, qp: &mut Qp, opcode: u8, segments: &[Vec<u8>]) {
        self.post_with(qp, opcode, SIGNALLED, 0x0102_0304, &segments.concat());
    }

    pub fn post_with(
        &mut self,
        qp: &mut Qp,
        opcode: u8,
        flags: u8,
        immediate: u32,
        segments: &[u8],
    ) {
        self.post_wqe(qp, &Self::wqe(qp, opcode, flags, immediate, segments));
    }

    pub fn post_scatter(&mut self, qp: &mut Qp, segments: &[u8]) {
        let entry = [segments, &pointer(Mkey(0x100), 0, 0)].concat();
        self.write(
            qp.ring + 64 * u64::from(qp.receives % 16),
            &entry[..entry.len().min(64)],
        );
        qp.receives = qp.receives.wrapping_add(1);
        self.set_record(qp.record, qp.receives);
    }

    /// Posts a new buffer and gives its address.
    pub fn post_receive(&mut self, qp: &mut Qp, len: u32) -> u64 {
        let address = self.alloc(len as usize);
        self.post_scatter(qp, &pointer(qp.node.key, address, len));
        address
    }

    /// A shared receive queue of 64 entries, chained in order.
    pub fn srq(&mut self, node: Node, kind: SrqKind) -> Srq {
        let chain: Vec<u8> = (1..=64u32)
            .flat_map(|next| padded((next % 64).to_be_bytes().into(), 32))
            .collect();
        let (ring, record) = (self.store(&chain), self.alloc(8));
        let config = SrqConfig {
            kind,
            pd: node.pd,
            ring: range(ring, 2048),
            log_size: 6,
            log_stride: 5,
            record,
        };
        Srq {
            number: self.net.create_srq(node.card, config).unwrap(),
            ring,
            record,
            posted: 0,
        }
    }

    pub fn post_shared_at(&mut self, srq: &mut Srq, slot: u16, segment: &[u8]) {
        self.write(srq.ring + 32 * u64::from(slot) + 16, segment);
        srq.posted = srq.posted.wrapping_add(1);
        self.set_record(srq.record, srq.posted);
    }

    pub fn post_shared(&mut self, node: Node, srq: &mut Srq) -> u64 {
        let address = self.alloc(128);
        self.post_shared_at(srq, srq.posted % 64, &pointer(node.key, address, 128));
        address
    }
}

pub const TO_RTS: [QpState; 3] = [QpState::Init, QpState::Rtr, QpState::Rts];

impl Drop for Rig {
    /// A test must own up to every rule that it breaks.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.net.take_violations(), []);
        }
    }
}
