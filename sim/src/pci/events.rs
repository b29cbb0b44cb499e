//! Event queues, and the interrupts that announce their entries.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use super::command::{Answer, Command, Outcome, Status, no_such};
use super::config::VECTORS;
use super::layout::Layout;
use super::layout::function::{CreateEqIn, EqDoorbell, Eqe, PageAddress};
use super::memory::GuestMemory;

pub const LOG_MAX_QUEUES: u8 = 6;
const COUNTER_MASK: u32 = 0xff_ffff;

/// The types of event that the card raises.
#[derive(Clone, Copy, Debug)]
pub enum EventType {
    Completion = 0x00,
    CommunicationEstablished = 0x02,
    SendQueueDrained = 0x03,
    CqError = 0x04,
    QueueFatal = 0x05,
    PortChange = 0x09,
    CommandDone = 0x0a,
    InvalidRequest = 0x10,
    AccessViolation = 0x11,
    SrqFatal = 0x12,
    LastWqe = 0x13,
    SrqLimit = 0x14,
    DcTargetDrained = 0x1c,
}

impl EventType {
    pub fn entry(self) -> Eqe {
        Eqe::zeroed().with(Eqe::TYPE, self as u8)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EqNumber(pub u32);

impl From<u32> for EqNumber {
    fn from(number: u32) -> Self {
        Self(number)
    }
}

struct EventQueue {
    pages: Vec<u64>,
    page_shift: u8,
    log_size: u8,
    vector: usize,
    mask: u64,
    produced: u32,
    consumed: u32,
    /// Events that wait for the kernel to make room.
    waiting: VecDeque<Eqe>,
}

#[derive(Default)]
struct Vector {
    trigger: Option<File>,
    /// It fired while QEMU had given it no descriptor.
    pending: bool,
}

impl Vector {
    fn fire(&mut self) {
        let trigger = self.trigger.as_mut();
        self.pending = trigger.is_none_or(|event| event.write_all(&1u64.to_ne_bytes()).is_err());
    }
}

pub struct EventQueues {
    memory: Arc<GuestMemory>,
    queues: BTreeMap<EqNumber, EventQueue>,
    vectors: [Vector; VECTORS as usize],
}

impl EventQueues {
    pub fn new(memory: Arc<GuestMemory>) -> Self {
        Self {
            memory,
            queues: BTreeMap::new(),
            vectors: Default::default(),
        }
    }

    /// Gives a vector the eventfd that raises its interrupt, or takes it away.
    pub fn connect(&mut self, vector: usize, trigger: Option<File>) {
        if let Some(vector) = self.vectors.get_mut(vector) {
            vector.trigger = trigger;
            if vector.pending {
                vector.fire();
            }
        }
    }

    pub fn create(&mut self, command: &Command) -> Outcome {
        let input: CreateEqIn = command.parse()?;
        let pages = command.list::<CreateEqIn, PageAddress>();
        let queue = EventQueue {
            pages: pages.map(|page| page.get(PageAddress::ADDRESS)).collect(),
            page_shift: 12 + input.get(CreateEqIn::LOG_PAGE_SIZE),
            log_size: input.get(CreateEqIn::LOG_SIZE),
            vector: input.get(CreateEqIn::VECTOR).into(),
            mask: input.get(CreateEqIn::EVENT_MASK),
            produced: 0,
            consumed: 0,
            waiting: VecDeque::new(),
        };
        let covered = (queue.pages.len() as u128) << queue.page_shift
            >= (Eqe::SIZE as u128) << queue.log_size;
        if !covered || input.get(CreateEqIn::PAGE_OFFSET) != 0 || queue.vector >= self.vectors.len()
        {
            return Err(Status::BadParameter.because("the event queue's pages or vector"));
        }
        let number = (1..=1 << LOG_MAX_QUEUES)
            .map(EqNumber)
            .find(|number| !self.contains(*number));
        let number = number
            .ok_or_else(|| Status::LimitExceeded.because("no room for another event queue"))?;
        self.queues.insert(number, queue);
        Answer::created(number.0)
    }

    pub fn destroy(&mut self, number: EqNumber) -> Outcome {
        self.queues
            .remove(&number)
            .ok_or_else(|| no_such("event queue", number.0))?;
        Answer::done()
    }

    pub fn clear(&mut self) {
        self.queues.clear();
    }

    pub fn contains(&self, number: EqNumber) -> bool {
        self.queues.contains_key(&number)
    }

    /// The queue that asked for events like `entry`.
    pub fn subscriber(&self, entry: &Eqe) -> Option<EqNumber> {
        let bit = 1 << entry.get(Eqe::TYPE);
        self.queues
            .iter()
            .find(|(_, queue)| queue.mask & bit != 0)
            .map(|(number, _)| *number)
    }

    pub fn post(&mut self, number: EqNumber, entry: Eqe) {
        if let Some(queue) = self.queues.get_mut(&number) {
            queue.waiting.push_back(entry);
            self.deliver(number);
        }
    }

    /// The kernel has read a queue's entries.
    pub fn ring(&mut self, doorbell: &EqDoorbell) {
        let number = EqNumber(doorbell.get(EqDoorbell::EQ).into());
        if let Some(queue) = self.queues.get_mut(&number) {
            queue.consumed = doorbell.get(EqDoorbell::CONSUMED);
            self.deliver(number);
        }
    }

    /// Every entry interrupts, armed or not: Linux rearms a queue whenever it has read from it.
    fn deliver(&mut self, number: EqNumber) {
        let Some(queue) = self.queues.get_mut(&number) else {
            return;
        };
        let size = 1u32 << queue.log_size;
        while queue.produced.wrapping_sub(queue.consumed) & COUNTER_MASK < size
            && let Some(entry) = queue.waiting.pop_front()
        {
            let offset = u64::from(queue.produced % size) * Eqe::SIZE as u64;
            let page = queue.pages[(offset >> queue.page_shift) as usize];
            let address = page.wrapping_add(offset % (1 << queue.page_shift));
            let entry = entry.with(Eqe::OWNER, queue.produced & size != 0);
            if let Err(error) = self.memory.publish(address, &entry) {
                tracing::warn!(%error, "an event was lost");
            }
            queue.produced = queue.produced.wrapping_add(1);
            self.vectors[queue.vector].fire();
        }
    }
}
