//! A card that only lends its memory, and comparisons of that memory with a golden case.

use std::ptr;

use anyhow::{Result, ensure};
use mlx5_direct::raw::Segment;
use mlx5_direct::sim::{Card, Fabric, Profile, QueueMemory};
use mlx5_direct::{
    BufferList, CompletionQueue, Device, LocalKey, ProtectionDomain, QpOptions, QpType, QueuePair,
};
use serde_json::Value;

/// Each case runs over both, so that a byte left unwritten cannot pass by luck.
pub const FILLS: [u8; 2] = [0xa5, 0x5a];

pub struct Bench {
    pub card: Card,
    pub pd: ProtectionDomain,
    pub cq: CompletionQueue,
}

impl Bench {
    /// `case` gives the QP or CQ number, if it needs one.
    pub fn new(fabric: Fabric, case: &Value, cq_capacity: u32) -> Result<Self> {
        Self::with_card(fabric, Profile::infiniband(), case, cq_capacity)
    }

    pub fn with_card(
        fabric: Fabric,
        profile: Profile,
        case: &Value,
        cq_capacity: u32,
    ) -> Result<Self> {
        let card = fabric.add_card(profile);
        let device = Device::open_sim(&card)?;
        if let Some(number) = case["qpn"].as_u64() {
            fabric.set_next_qp_number(number as u32)?;
        }
        if let Some(number) = case["cqn"].as_u64() {
            fabric.set_next_cq_number(number as u32)?;
        }
        Ok(Self {
            pd: device.create_pd()?,
            cq: device.create_cq(cq_capacity)?,
            card,
        })
    }

    /// A queue pair in RTS, connected to itself if its type has a peer.
    pub fn ready_qp(&self, options: &QpOptions) -> Result<QueuePair> {
        let qp = self.pd.create_qp(options, &self.cq, &self.cq)?;
        if options.qp_type.is_connected() {
            qp.connect(&qp.endpoint()?)?;
        } else {
            qp.activate()?;
        }
        Ok(qp)
    }
}

/// Plays the card's part for the `nth` request of `qp`, when each takes one block.
pub fn complete_send(cq: &QueueMemory, qp: &QueueMemory, nth: u32) {
    let ring = cq.ring.expect("a CQ has a ring");
    let mut cqe = [0; 64];
    cqe[32..36].copy_from_slice(&qp.user_index.expect("a user index").to_be_bytes());
    cqe[56..60].copy_from_slice(&qp.number.to_be_bytes());
    cqe[60..62].copy_from_slice(&(nth as u16).to_be_bytes());
    cqe[63] = (nth as usize / ring.entries % 2) as u8;
    let entry = ring.address + nth as usize % ring.entries * ring.stride;
    // SAFETY: the CQ is alive, and nothing else is using it.
    unsafe { ptr::with_exposed_provenance_mut::<[u8; 64]>(entry).write(cqe) };
}

/// A ring, record or UAR page of a live queue, as it was before the call under test.
pub struct Watch {
    name: &'static str,
    address: usize,
    before: Vec<u8>,
}

impl Watch {
    pub fn as_it_is(name: &'static str, address: usize, len: usize) -> Self {
        Self {
            name,
            address,
            before: read(address, len),
        }
    }

    pub fn filled(name: &'static str, address: usize, len: usize, fill: u8) -> Self {
        // SAFETY: the queue is alive, and the card is not looking.
        unsafe { ptr::with_exposed_provenance_mut::<u8>(address).write_bytes(fill, len) };
        Self::as_it_is(name, address, len)
    }

    /// Checks the bytes from `start` on, round the end, and that no others have changed. Bytes
    /// that libmlx5 left undefined may be anything, but in a record they belong to another ring.
    pub fn expect(&self, start: usize, golden: &str) -> Result<()> {
        let (name, len) = (self.name, self.before.len());
        let (mut now, mut before) = (read(self.address, len), self.before.clone());
        now.rotate_left(start % len);
        before.rotate_left(start % len);
        let written: String = now[..golden.len() / 2]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        for (at, (&now, &before)) in now.iter().zip(&before).enumerate() {
            let wanted = match golden.get(2 * at..2 * at + 2) {
                Some(".." | "??") if name != "record" => continue,
                Some("..") | None => before,
                Some(digits) => u8::from_str_radix(digits, 16)?,
            };
            ensure!(
                now == wanted,
                "{name} byte {at}:\n  ours {written}\n wants {golden}"
            );
        }
        Ok(())
    }
}

fn read(address: usize, len: usize) -> Vec<u8> {
    // SAFETY: the queue is alive, and nothing else is using it.
    unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance(address), len) }.to_vec()
}

/// The typed fields of a golden case. One that is missing is a fault of the test.
pub trait Fields {
    fn number(&self, name: &str) -> u32;
    fn wide(&self, name: &str) -> u64;
    fn text(&self, name: &str) -> &str;
    fn flag(&self, name: &str) -> bool;
    fn qp_type(&self) -> QpType;
    /// Its scatter or gather list, whose addresses no card will ever follow.
    fn list(&self) -> BufferList;
    /// The same, if it has exactly one segment.
    fn lone_segment(&self) -> Option<Segment>;
}

impl Fields for Value {
    fn number(&self, name: &str) -> u32 {
        self[name].as_u64().expect(name) as u32
    }

    fn wide(&self, name: &str) -> u64 {
        u64::from_str_radix(&self.text(name)[2..], 16).expect(name)
    }

    fn text(&self, name: &str) -> &str {
        self[name].as_str().expect(name)
    }

    fn flag(&self, name: &str) -> bool {
        self[name].as_bool().expect(name)
    }

    fn qp_type(&self) -> QpType {
        match self.text("qp_type") {
            "RC" => QpType::Rc,
            "UC" => QpType::Uc,
            "UD" => QpType::Ud,
            "XRC_SEND" => QpType::XrcInitiator,
            other => panic!("unknown QP type {other}"),
        }
    }

    fn list(&self) -> BufferList {
        let mut list = BufferList::with_capacity(4);
        for piece in self["sges"].as_array().expect("sges") {
            list.push(segment(piece)).expect("at most four segments");
        }
        list
    }

    fn lone_segment(&self) -> Option<Segment> {
        match self["sges"].as_array()?.as_slice() {
            [piece] => Some(segment(piece)),
            _ => None,
        }
    }
}

fn segment(piece: &Value) -> Segment {
    let address = ptr::without_provenance_mut(piece.wide("addr") as usize);
    let key = LocalKey::new(piece.number("lkey"));
    // SAFETY: these go only to a null fabric, which never reads a ring.
    unsafe { Segment::new(address, piece.number("length"), key) }
}
