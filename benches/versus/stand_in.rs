//! The card of the whole loops, for either side. It reads WQEs and writes CQEs when a row tells it
//! to, between the measured parts, and leaves what to expect to the row.

use anyhow::{Context, Result, ensure};
use mlx5_direct::{CqHandle, QpNumber, sim};

use crate::card::{BLOCK, Cqe, Queue, SEND_RECORD, UNIT, ending, load, number, opcode, store};

/// The longest message that a card puts in a 64-byte CQE.
const IN_CQE: usize = 32;
const INLINE: u64 = 1 << 31;

/// It says what lies between a WQE's control segment and the rest, and mirrors program.h.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Transport {
    Rc,
    Ud,
    Xrc,
    RawPacket,
}

pub struct Wqe {
    /// The index of its QP in the stand-in.
    pub qp: usize,
    pub index: u16,
    pub bytes: Vec<u8>,
    transport: Transport,
}

impl Wqe {
    pub fn opcode(&self) -> u8 {
        self.bytes[3]
    }

    /// Itself, or for a multi-packet WQE the send that each of its frames stands for.
    fn requests(&self) -> Vec<Self> {
        let with = |bytes| Self { bytes, ..*self };
        if self.opcode() != opcode::MULTI_PACKET {
            return vec![with(self.bytes.clone())];
        }
        let (header, frames) = self.bytes.split_at(2 * UNIT);
        let send = |frame| with([&header[..3], &[opcode::SEND], &header[4..], frame].concat());
        frames.chunks(UNIT).map(send).collect()
    }

    pub fn is_signalled(&self) -> bool {
        self.bytes[11] & 0x08 != 0
    }

    pub fn immediate(&self) -> u32 {
        number(&self.bytes[12..16]) as u32
    }

    /// The address vector, the XRC segment or the Ethernet segment.
    pub fn transport_segment(&self) -> &[u8] {
        let len = match self.transport {
            Transport::Rc => 0,
            Transport::Ud => 3 * UNIT,
            Transport::Xrc | Transport::RawPacket => UNIT,
        };
        &self.bytes[UNIT..][..len]
    }

    /// The remote address and the atomic's operands, and then the data segments.
    pub fn segments(&self) -> (&[u8], &[u8]) {
        let rest = &self.bytes[UNIT + self.transport_segment().len()..];
        rest.split_at(match self.opcode() {
            opcode::WRITE | opcode::WRITE_IMMEDIATE | opcode::READ => UNIT,
            opcode::FETCH_ADD => 2 * UNIT,
            _ => 0,
        })
    }

    /// What the data segments hold or point to, as of now.
    pub fn payload(&self) -> Vec<u8> {
        let (mut payload, (_, mut rest)) = (Vec::new(), self.segments());
        if self.transport == Transport::RawPacket {
            // An inline header starts in the Ethernet segment's last two bytes.
            let (segment, start) = (&self.bytes[UNIT..], UNIT - 2);
            let end = start + number(&segment[start - 2..start]) as usize;
            payload.extend(&segment[start..end]);
            rest = &segment[end.next_multiple_of(UNIT)..];
        }
        while !rest.is_empty() {
            let count = number(&rest[..4]);
            let len = (count & !INLINE) as usize;
            if count & INLINE != 0 {
                payload.extend(&rest[4..][..len]);
                rest = &rest[(4 + len).next_multiple_of(UNIT)..];
            } else {
                let start = std::ptr::with_exposed_provenance(number(&rest[8..16]) as usize);
                // SAFETY: posted memory is the card's until its completion, which is yet to be written.
                payload.extend(unsafe { std::slice::from_raw_parts::<u8>(start, len) });
                rest = &rest[UNIT..];
            }
        }
        payload
    }

    /// Stores the start of the answer to a read or an atomic.
    pub fn answer(&self, bytes: &[u8]) -> Result<()> {
        scatter(self.segments().1, bytes)
    }
}

fn scatter(segment: &[u8], bytes: &[u8]) -> Result<()> {
    ensure!(bytes.len() as u64 <= number(&segment[..4]), "short buffer");
    store(number(&segment[8..16]) as usize, bytes);
    Ok(())
}

pub struct Cq {
    pub queue: Queue,
    pub written: u32,
}

pub struct Qp {
    pub queue: Queue,
    /// Indices into the stand-in's CQs.
    pub send_cq: usize,
    pub receive_cq: usize,
    next_wqebb: u16,
    receives_taken: u16,
}

struct Srq {
    queue: Queue,
    receives_taken: u16,
    next_entry: u16,
}

pub struct StandIn {
    pub qps: Vec<Qp>,
    pub cqs: Vec<Cq>,
    /// If there is one, it serves every QP.
    srq: Option<Srq>,
    transport: Transport,
    random: u64,
}

impl StandIn {
    /// Every QP begins on the first CQ.
    pub fn new(transport: Transport, cqs: Vec<Queue>, qps: Vec<Queue>, srq: Option<Queue>) -> Self {
        let qp = |queue| Qp {
            queue,
            send_cq: 0,
            receive_cq: 0,
            next_wqebb: 0,
            receives_taken: 0,
        };
        let cq = |queue| Cq { queue, written: 0 };
        Self {
            qps: qps.into_iter().map(qp).collect(),
            cqs: cqs.into_iter().map(cq).collect(),
            srq: srq.map(|queue| Srq {
                queue,
                receives_taken: 0,
                next_entry: 0,
            }),
            transport,
            random: 1,
        }
    }

    /// For the queues that a card of a null fabric has now. They must outlive its use.
    pub fn of(card: &sim::Card, transport: Transport) -> Self {
        let all = |queues: Vec<_>| queues.iter().map(Queue::of).collect();
        let srq = card.srqs().first().map(Queue::of);
        Self::new(transport, all(card.cqs()), all(card.qps()), srq)
    }

    /// Says where a QP completes, and makes it the last. Wiring each in turn sets their order.
    pub fn wire(&mut self, qp: QpNumber, sends: &CqHandle, receives: &CqHandle) -> Result<()> {
        let [send_cq, receive_cq] = [sends, receives].map(|cq| {
            let found = (self.cqs.iter()).position(|it| it.queue.number == cq.number().get());
            found.context("no such CQ")
        });
        let at = self.qps.iter().position(|it| it.queue.number == qp.get());
        let mut qp = self.qps.remove(at.context("no such QP")?);
        (qp.send_cq, qp.receive_cq) = (send_cq?, receive_cq?);
        self.qps.push(qp);
        Ok(())
    }

    /// The same sequence on both sides, and in every run.
    pub fn random_below(&mut self, limit: usize) -> usize {
        self.random = self.random * 48_271 % 0x7fff_ffff;
        self.random as usize % limit
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|at| items.swap(at, self.random_below(at + 1)));
    }

    /// The next WQE that the QP's doorbell record counts.
    pub fn next_wqe(&mut self, qp: usize) -> Result<Option<Wqe>> {
        let Qp {
            queue, next_wqebb, ..
        } = &mut self.qps[qp];
        let index = *next_wqebb;
        let posted = (queue.record(SEND_RECORD) as u16).wrapping_sub(index);
        if posted == 0 {
            return Ok(None);
        }
        let read = |step: u16| {
            let wqebb = u32::from(index.wrapping_add(step)) % queue.send_blocks;
            load::<BLOCK>(queue.send_ring + wqebb as usize * BLOCK)
        };
        let len = usize::from(read(0)[7]) * UNIT;
        let wqebbs = len.div_ceil(BLOCK) as u16;
        ensure!((1..=posted).contains(&wqebbs), "wrong WQE size");
        let bytes: Vec<_> = (0..wqebbs).flat_map(read).take(len).collect();
        ensure!(number(&bytes[1..3]) == u64::from(index), "wrong WQE index");
        ensure!(number(&bytes[4..7]) == u64::from(queue.number), "wrong QP");
        *next_wqebb = index.wrapping_add(wqebbs);
        Ok(Some(Wqe {
            qp,
            index,
            bytes,
            transport: self.transport,
        }))
    }

    pub fn write_cqe(&mut self, cq: usize, mut cqe: Cqe) -> Result<()> {
        let Cq { queue, written } = &mut self.cqs[cq];
        let unpolled = written.wrapping_sub(queue.record(0)) & 0xff_ffff;
        ensure!(unpolled < queue.entries, "the CQ has overrun");
        cqe.0[63] |= u8::from(*written & queue.entries != 0);
        store(queue.entry(*written) + queue.stride as usize - 64, &cqe.0);
        *written += 1;
        Ok(())
    }

    /// Writes the CQE of a request, if it asked for one.
    pub fn complete(&mut self, wqe: &Wqe) -> Result<()> {
        if !wqe.is_signalled() {
            return Ok(());
        }
        let len = match wqe.opcode() {
            opcode::READ | opcode::FETCH_ADD => number(&wqe.segments().1[..4]) as u32,
            _ => 0,
        };
        let qp = &self.qps[wqe.qp];
        let cqe = Cqe::new(ending::REQUEST, &qp.queue, wqe.index, len);
        self.write_cqe(qp.send_cq, cqe.with(56, &[wqe.opcode()]))
    }

    /// Shows `check` each new WQE, and completes it. The QPs take their turns in a random order, and
    /// `lagging` misses its own, so memory comes back in another order than it left.
    pub fn execute(
        &mut self,
        lagging: Option<usize>,
        mut check: impl FnMut(&Wqe) -> Result<()>,
    ) -> Result<()> {
        let mut order: Vec<_> = (0..self.qps.len()).collect();
        self.shuffle(&mut order);
        for qp in order.into_iter().filter(|&qp| Some(qp) != lagging) {
            while let Some(wqe) = self.next_wqe(qp)? {
                (wqe.requests().iter().try_for_each(&mut check))
                    .with_context(|| format!("in the WQE {:02x?}", wqe.bytes))?;
                self.complete(&wqe)?;
            }
        }
        Ok(())
    }

    /// The counter and the data segment of the QP's next receive.
    pub fn take_receive(&mut self, qp: usize) -> Result<(u16, [u8; UNIT])> {
        let qp = &mut self.qps[qp];
        let (queue, taken) = match &mut self.srq {
            Some(srq) => (srq.queue, &mut srq.receives_taken),
            None => (qp.queue, &mut qp.receives_taken),
        };
        let counter = *taken;
        ensure!(queue.record(0) as u16 != counter, "no receive is posted");
        *taken = counter.wrapping_add(1);
        let Some(srq) = &mut self.srq else {
            return Ok((counter, load(queue.entry(counter.into()))));
        };
        let (entry, wqe) = (srq.next_entry, queue.entry(srq.next_entry.into()));
        srq.next_entry = u16::from_be_bytes(load(wqe + 2));
        Ok((entry, load(wqe + UNIT)))
    }

    /// A message arrives: in its CQE if it is short and on RC, and otherwise in its buffer.
    pub fn deliver(&mut self, qp: usize, message: &[u8]) -> Result<()> {
        let (counter, segment) = self.take_receive(qp)?;
        let qp = &self.qps[qp];
        let cqe = |ending| Cqe::new(ending, &qp.queue, counter, message.len() as u32);
        let cqe = if self.transport == Transport::Rc && message.len() <= IN_CQE {
            cqe(ending::RECEIVE_WITH_DATA).with(0, message)
        } else {
            scatter(&segment, message)?;
            cqe(ending::RECEIVE)
        };
        self.write_cqe(qp.receive_cq, cqe)
    }

    /// A peer's write with immediate data arrives.
    pub fn deliver_write(&mut self, qp: usize, len: u32, immediate: u32) -> Result<()> {
        let (counter, _) = self.take_receive(qp)?;
        let qp = &self.qps[qp];
        let cqe = Cqe::new(ending::WRITE_RECEIVED, &qp.queue, counter, len);
        self.write_cqe(qp.receive_cq, cqe.with(36, &immediate.to_be_bytes()))
    }

    /// Whether every CQE has been polled, and the card told so.
    pub fn check_polled(&self) -> Result<()> {
        let is_polled = |cq: &Cq| cq.queue.record(0) == cq.written & 0xff_ffff;
        ensure!(self.cqs.iter().all(is_polled), "CQEs are left");
        Ok(())
    }
}
