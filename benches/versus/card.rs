//! Plays the card for the single calls: it checks every WQE and writes the CQEs. It is never
//! measured.

use std::collections::VecDeque;
use std::ptr;

use anyhow::{Context, Result, bail, ensure};
use mlx5_direct::sim::QueueMemory;

use crate::workload::{Arguments, Link, MESSAGE, ROUND, Receives, Shape};

pub const BLOCK: usize = 64;
pub const UNIT: usize = 16;
pub const SEND_RECORD: usize = 4;
const SMALL_MESSAGE: usize = 8;

pub mod opcode {
    pub const WRITE: u8 = 0x08;
    pub const WRITE_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const READ: u8 = 0x10;
    pub const FETCH_ADD: u8 = 0x12;
    pub const TAG_LIST: u8 = 0x28;
    pub const MULTI_PACKET: u8 = 0x29;
}

/// The last byte of a CQE, less its owner bit.
pub mod ending {
    pub const REQUEST: u8 = 0x00;
    pub const WRITE_RECEIVED: u8 = 0x10;
    pub const RECEIVE: u8 = 0x20;
    pub const RECEIVE_WITH_DATA: u8 = 0x24;
    pub const NO_PACKET: u8 = 0x60;
}

/// What a tag-matching CQE reports.
pub mod tag_code {
    pub const UNTAGGED: u8 = 4;
    pub const ADDED: u8 = 5;
    pub const REMOVED: u8 = 6;
    pub const SYNCED: u8 = 7;
    pub const MATCHED: u8 = 0xa;
}

/// Where a queue lies. It mirrors `struct queue` in null_device.h.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Queue {
    pub ring: usize,
    pub send_ring: usize,
    pub record: usize,
    pub uar: usize,
    pub entries: u32,
    pub stride: u32,
    pub send_blocks: u32,
    pub number: u32,
    pub user_index: u32,
    pub live: u32,
}

impl Queue {
    pub fn of(memory: &QueueMemory) -> Self {
        Self {
            ring: memory.ring.map_or(0, |ring| ring.address),
            entries: memory.ring.map_or(0, |ring| ring.entries as u32),
            stride: memory.ring.map_or(0, |ring| ring.stride as u32),
            send_ring: memory.send_ring.map_or(0, |ring| ring.address),
            send_blocks: memory.send_ring.map_or(0, |ring| ring.entries as u32),
            record: memory.record.expect("a doorbell record"),
            uar: memory.uar.unwrap_or(0),
            number: memory.number,
            user_index: memory.user_index.unwrap_or(0),
            live: 1,
        }
    }

    pub fn entry(&self, index: u32) -> usize {
        self.ring + (index % self.entries * self.stride) as usize
    }

    pub fn record(&self, offset: usize) -> u32 {
        u32::from_be_bytes(load(self.record + offset))
    }
}

/// The queues of one fixture. A tag list's command QP comes first.
pub struct Queues {
    pub cq: Queue,
    pub srq: Option<Queue>,
    pub qps: Vec<Queue>,
}

pub fn load<const N: usize>(address: usize) -> [u8; N] {
    // SAFETY: the fixture keeps its memory alive, and no loop runs while the card does.
    unsafe { ptr::with_exposed_provenance::<[u8; N]>(address).read() }
}

pub fn store(address: usize, bytes: &[u8]) {
    // SAFETY: the driver has handed this memory to the card, and no loop runs while the card does.
    unsafe {
        ptr::with_exposed_provenance_mut::<u8>(address).copy_from(bytes.as_ptr(), bytes.len())
    }
}

/// The big-endian number in `bytes`.
pub fn number(bytes: &[u8]) -> u64 {
    (bytes.iter()).fold(0, |number, &byte| number << 8 | u64::from(byte))
}

pub struct Cqe(pub [u8; 64]);

impl Cqe {
    pub fn new(ending: u8, qp: &Queue, counter: u16, len: u32) -> Self {
        Self([0; 64])
            .with(32, &qp.user_index.to_be_bytes())
            .with(44, &len.to_be_bytes())
            .with(56, &qp.number.to_be_bytes())
            .with(60, &counter.to_be_bytes())
            .with(63, &[ending])
    }

    pub fn with(mut self, at: usize, bytes: &[u8]) -> Self {
        self.0[at..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    pub fn tagged(self, code: u8) -> Self {
        self.with(40, &[1, code])
    }
}

/// How many of each kind the card has seen in this step, which is also the next one's id.
#[derive(Default)]
struct Seen {
    requests: u64,
    additions: u64,
}

pub struct Card {
    queues: Queues,
    shape: Shape,
    wanted: Arguments,
    /// The distance between the memory of one request and the next.
    stride: u64,
    /// The memory of the latest request with each id.
    addresses: [u64; ROUND as usize],
    /// Whether an unsignalled request has a result too.
    reports_all: bool,
    cqes_written: u32,
    next_blocks: Vec<u16>,
    receives_taken: u16,
    next_shared_entry: u16,
    next_tag_entry: u16,
    /// The id and the entry of each listed receive, oldest first.
    tag_list: VecDeque<(u64, u16)>,
    /// The first byte of this round's first small message.
    salt: u8,
    sum: u64,
}

impl Card {
    pub fn new(
        queues: Queues,
        shape: &Shape,
        given: &Arguments,
        stride: u64,
        reports_all: bool,
    ) -> Self {
        Self {
            next_blocks: vec![0; queues.qps.len()],
            queues,
            shape: *shape,
            wanted: Arguments {
                address: given.address,
                local_key: given.local_key,
                len: given.len,
                ..Arguments::new(shape)
            },
            stride,
            addresses: [0; ROUND as usize],
            reports_all,
            cqes_written: 0,
            receives_taken: 0,
            next_shared_entry: 0,
            next_tag_entry: 0,
            tag_list: VecDeque::new(),
            salt: 0,
            sum: 0,
        }
    }

    /// Whether the polls have read all that the CQEs said, and told the card so.
    pub fn check_results(&self, sum: u64) -> Result<()> {
        ensure!(sum == self.sum, "the results differ from the CQEs");
        let polled = self.queues.cq.record(0);
        ensure!(polled == self.cqes_written & 0xff_ffff, "CQEs are left");
        Ok(())
    }

    fn expect(&mut self, result: u64) {
        self.sum = self.sum.wrapping_add(result);
    }

    fn complete(&mut self, mut cqe: Cqe) {
        let cq = &self.queues.cq;
        cqe.0[63] |= u8::from(self.cqes_written & cq.entries != 0);
        store(cq.entry(self.cqes_written), &cqe.0);
        self.cqes_written += 1;
    }

    /// Checks the address that request `id` named. A pool lends its buffers in an order of its own,
    /// so any of them will do, but for the one that the request before still has.
    fn check_address(&mut self, address: u64, id: u64) -> Result<()> {
        let offset = address.wrapping_sub(self.wanted.address);
        let is_right = if self.stride == 1 {
            offset == id
        } else {
            offset < ROUND * self.stride
                && offset.is_multiple_of(self.stride)
                && (id == 0 || self.addresses[id as usize - 1] != address)
        };
        ensure!(is_right, "request {id} has the wrong address {address:#x}");
        self.addresses[id as usize] = address;
        Ok(())
    }

    fn check_segment(&mut self, segment: &[u8], id: u64) -> Result<()> {
        let found = [&segment[..4], &segment[4..8]].map(number);
        let wanted = [self.wanted.len, self.wanted.local_key].map(u64::from);
        ensure!(found == wanted, "segment {found:x?}, not {wanted:x?}");
        self.check_address(number(&segment[8..16]), id)
    }

    /// Does all that the send queues' doorbell records count.
    pub fn execute(&mut self) -> Result<()> {
        let (mut seen, mut wqe) = (Seen::default(), Vec::new());
        for index in 0..self.queues.qps.len() {
            let (qp, mut block) = (self.queues.qps[index], self.next_blocks[index]);
            let end = qp.record(SEND_RECORD) as u16;
            let read = |block: u16| {
                load::<BLOCK>(qp.send_ring + (u32::from(block) % qp.send_blocks) as usize * BLOCK)
            };
            while block != end {
                let units = usize::from(read(block)[7]);
                let blocks = (units * UNIT).div_ceil(BLOCK) as u16;
                ensure!((1..=end.wrapping_sub(block)).contains(&blocks), "WQE size");
                wqe.clear();
                (0..blocks).for_each(|step| wqe.extend(read(block.wrapping_add(step))));
                wqe.truncate(units * UNIT);
                (self.execute_one(&qp, block, &wqe, &mut seen))
                    .with_context(|| format!("in the WQE {wqe:02x?}"))?;
                block = block.wrapping_add(blocks);
            }
            // Where QPs share a register, a later doorbell may have replaced this one.
            if block != self.next_blocks[index] && self.queues.qps.len() == 1 {
                let mut registers = (0x800..0x1000).step_by(0x100);
                let was_rung = registers.any(|at| load::<8>(qp.uar + at) == wqe[..8]);
                ensure!(was_rung, "no register has the last WQE's doorbell");
            }
            self.next_blocks[index] = block;
        }
        Ok(())
    }

    fn execute_one(&mut self, qp: &Queue, block: u16, wqe: &[u8], seen: &mut Seen) -> Result<()> {
        ensure!(number(&wqe[..3]) == u64::from(block), "wrong index");
        ensure!(number(&wqe[4..7]) == u64::from(qp.number), "wrong QP");
        let signalled = wqe[11] == 0x08;
        ensure!(signalled || wqe[11] == 0, "wrong flags");
        let id = seen.requests % ROUND;
        let is_callers = match wqe[3] {
            opcode::TAG_LIST => return self.edit_tag_list(qp, block, wqe, seen),
            opcode::SEND if self.shape.link != Link::InfiniBand => {
                self.check_frame(id, &wqe[UNIT..]).map(|()| true)?
            }
            opcode::SEND => self.send(id, &wqe[UNIT..])?,
            opcode::WRITE => {
                ensure!(wqe.len() == 3 * UNIT, "wrong size");
                let remote = [number(&wqe[16..24]), number(&wqe[24..28])];
                let wanted = [
                    self.wanted.remote_address + id,
                    self.wanted.remote_key.into(),
                ];
                ensure!(remote == wanted, "wrong remote memory");
                self.check_segment(&wqe[32..], id)?;
                true
            }
            _ => bail!("wrong opcode"),
        };
        if signalled {
            self.complete(Cqe::new(ending::REQUEST, qp, block, 0).with(56, &wqe[3..4]));
        }
        if is_callers && (signalled || self.reports_all) {
            self.expect(id);
        }
        seen.requests += u64::from(is_callers);
        Ok(())
    }

    fn check_frame(&mut self, id: u64, segments: &[u8]) -> Result<()> {
        const HEADER: usize = 18;
        let header_len = usize::from(self.shape.link == Link::EthernetInlineHeader) * HEADER;
        let address = number(&segments[segments.len() - 8..]).wrapping_sub(header_len as u64);
        self.check_address(address, id)?;
        let header = &load::<HEADER>(address as usize)[..header_len];
        let mut wanted = [&[0; 13], &[header.len() as u8][..], header].concat();
        wanted.resize(wanted.len().next_multiple_of(UNIT), 0);
        wanted.extend((self.wanted.len - header.len() as u32).to_be_bytes());
        wanted.extend(self.wanted.local_key.to_be_bytes());
        wanted.extend((address + header.len() as u64).to_be_bytes());
        ensure!(segments == wanted, "wrong frame");
        Ok(())
    }

    /// Says whether the send is the caller's, and not a tag endpoint's own.
    fn send(&mut self, id: u64, segment: &[u8]) -> Result<bool> {
        const EAGER: u8 = 3;
        let len = (number(&segment[..4]) ^ 1 << 31) as usize;
        ensure!(
            segment.len() == (4 + len).next_multiple_of(UNIT),
            "wrong size"
        );
        let mut data = &segment[4..][..len];
        if self.shape.receives == Receives::Endpoint {
            if data[0] != EAGER {
                return self.deliver_untagged(data).map(|()| false);
            }
            ensure!(number(&data[8..16]) == self.wanted.tag + id, "wrong tag");
            data = &data[16..];
            self.match_oldest(data.len() as u32)?;
        }
        let wanted = &self.wanted.payload[..self.wanted.inline_len as usize];
        ensure!(data == wanted, "wrong data");
        Ok(true)
    }

    fn edit_tag_list(&mut self, qp: &Queue, block: u16, wqe: &[u8], seen: &mut Seen) -> Result<()> {
        let entry = number(&wqe[18..20]) as u16;
        let code = match (wqe[16], wqe.len() / UNIT) {
            (0x10, 4) => {
                let id = seen.additions;
                seen.additions += 1;
                let pattern = [number(&wqe[32..40]), number(&wqe[40..48])];
                ensure!(
                    pattern == [self.wanted.tag + id, self.wanted.mask],
                    "wrong tag"
                );
                self.check_segment(&wqe[48..], id)?;
                // An addition names the entry after its own.
                self.tag_list.push_back((id, self.next_tag_entry));
                self.next_tag_entry = entry;
                tag_code::ADDED
            }
            (0x20, 3) => {
                let oldest = self.tag_list.pop_front().map(|(_, entry)| entry);
                ensure!(oldest == Some(entry), "wrong entry");
                tag_code::REMOVED
            }
            (0x00, 3) => tag_code::SYNCED,
            _ => bail!("wrong list operation"),
        };
        if wqe[17] & 0x80 != 0 {
            let succeeded = Cqe::new(ending::NO_PACKET, qp, block, 0).with(0, &[0x80]);
            self.complete(succeeded.tagged(code));
        }
        Ok(())
    }

    fn receiver(&self) -> &Queue {
        let has_command_qp = matches!(self.shape.receives, Receives::Tagged | Receives::Endpoint);
        &self.queues.qps[usize::from(has_command_qp)]
    }

    fn match_oldest(&mut self, len: u32) -> Result<()> {
        let (id, entry) = self.tag_list.pop_front().context("the tag list is empty")?;
        let tag = self.wanted.tag + id;
        let cqe = Cqe::new(ending::RECEIVE, self.receiver(), 0, len)
            .tagged(tag_code::MATCHED)
            .with(42, &entry.to_be_bytes())
            .with(0, &[3])
            .with(8, &tag.to_be_bytes());
        self.complete(cqe);
        self.expect(id + u64::from(len) + tag);
        Ok(())
    }

    /// Gives a message to each receive on the tag list.
    pub fn match_tags(&mut self) -> Result<()> {
        (0..self.tag_list.len()).try_for_each(|_| self.match_oldest(MESSAGE))
    }

    /// The counter and the data segment of the next posted receive.
    fn take_receive(&mut self) -> Option<(u16, [u8; UNIT])> {
        let queue = *self.queues.srq.as_ref().unwrap_or(self.receiver());
        let counter = self.receives_taken;
        if queue.record(0) as u16 == counter {
            return None;
        }
        self.receives_taken = counter.wrapping_add(1);
        if self.queues.srq.is_none() {
            return Some((counter, load(queue.entry(counter.into()))));
        }
        let entry = self.next_shared_entry;
        let wqe = queue.entry(entry.into());
        self.next_shared_entry = u16::from_be_bytes(load(wqe + 2));
        Some((entry, load(wqe + UNIT)))
    }

    fn deliver_untagged(&mut self, message: &[u8]) -> Result<()> {
        let (counter, segment) = self.take_receive().context("no untagged buffer")?;
        ensure!(
            message.len() as u64 <= number(&segment[..4]),
            "short buffer"
        );
        store(number(&segment[8..]) as usize, message);
        let cqe = Cqe::new(
            ending::RECEIVE,
            self.receiver(),
            counter,
            message.len() as u32,
        );
        self.complete(cqe.tagged(tag_code::UNTAGGED));
        Ok(())
    }

    fn fill_receives(&mut self, cqe: impl Fn(&Self, u64, u16) -> Cqe) -> Result<()> {
        let mut id = 0;
        while let Some((counter, segment)) = self.take_receive() {
            self.check_segment(&segment, id)?;
            let cqe = cqe(self, id, counter);
            self.expect(id + number(&cqe.0[44..48]));
            self.complete(cqe);
            id += 1;
        }
        Ok(())
    }

    /// Gives a message to each posted receive.
    pub fn deliver(&mut self) -> Result<()> {
        self.fill_receives(|card, _, at| Cqe::new(ending::RECEIVE, card.receiver(), at, MESSAGE))
    }

    /// Neighbouring messages agree where they overlap, as they do when the stride is one.
    fn small_message(&self, id: u64) -> [u8; SMALL_MESSAGE] {
        std::array::from_fn(|at| self.salt.wrapping_add((id as usize + at) as u8))
    }

    /// Gives each posted receive a message that lies in its CQE.
    pub fn deliver_small(&mut self) -> Result<()> {
        self.salt = self.salt.wrapping_add(1);
        self.fill_receives(|card, id, at| {
            let len = SMALL_MESSAGE as u32;
            Cqe::new(ending::RECEIVE_WITH_DATA, card.receiver(), at, len)
                .with(0, &card.small_message(id))
        })
    }

    pub fn check_small_copies(&mut self) -> Result<()> {
        let is_copied = |id| load(self.addresses[id as usize] as usize) == self.small_message(id);
        ensure!((0..ROUND).all(is_copied), "a message is not in its buffer");
        Ok(())
    }
}
