//! One card as a PCI function: what loads from and stores to BAR0 do.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use super::command_queue::{self, LOG_SLOT_SIZE, LOG_SLOTS};
use super::config::{Class, ConfigSpace};
use super::events::EventType;
use super::firmware::Firmware;
use super::layout::Layout;
use super::layout::function::{EqDoorbell, Eqe, InitSegment};
use super::memory::GuestMemory;
use crate::card::{CommandError, Doorbells, Link, Network, Profile, UarPage};

const PAGE_SIZE: u64 = 4096;
/// The places in a UAR page where the kernel reports its progress in an event queue.
const EQ_DOORBELLS: [usize; 2] = [0x40, 0x48];
/// The only revision of the command interface that Linux accepts.
const COMMAND_INTERFACE: u16 = 5;

pub struct Function {
    pub config: ConfigSpace,
    pub memory: Arc<GuestMemory>,
    pub firmware: Firmware,
    registers: InitSegment,
}

impl Function {
    pub fn new(network: &mut Network, profile: Profile) -> Result<Self, CommandError> {
        let memory = Arc::new(GuestMemory::default());
        let card = network.add_card(profile.clone(), memory.clone(), Doorbells::Trapped);
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        network.step_real_time(card, now.as_nanos() as i64);
        let [major, minor, subminor] = profile.model.firmware;
        Ok(Self {
            config: ConfigSpace::new(
                profile.model.part_id,
                match profile.link {
                    Link::InfiniBand => Class::INFINIBAND,
                    Link::Ethernet => Class::ETHERNET,
                },
            ),
            firmware: Firmware::new(network, card, profile, memory.clone())?,
            memory,
            registers: InitSegment::zeroed()
                .with(InitSegment::FIRMWARE_MAJOR, major)
                .with(InitSegment::FIRMWARE_MINOR, minor)
                .with(InitSegment::FIRMWARE_SUBMINOR, subminor)
                .with(InitSegment::COMMAND_INTERFACE, COMMAND_INTERFACE),
        })
    }

    pub fn load(&mut self, network: &Network, offset: u64, data: &mut [u8]) {
        let registers = &mut self.registers;
        // The kernel takes a counter that stands still for dead firmware.
        let health = registers.get(InitSegment::HEALTH_COUNTER);
        if offset == InitSegment::HEALTH_COUNTER.byte() as u64 & !3 {
            registers.set(InitSegment::HEALTH_COUNTER, health % 0xff_fffe + 1);
        }
        registers.set(InitSegment::CLOCK, network.clock_ticks(self.firmware.card));
        registers.set(
            InitSegment::REAL_TIME,
            network.real_time(self.firmware.card),
        );
        registers.set(InitSegment::LOG_QUEUE_SIZE, LOG_SLOTS);
        registers.set(InitSegment::LOG_QUEUE_STRIDE, LOG_SLOT_SIZE);
        match registers
            .bytes()
            .get(offset as usize..)
            .and_then(|rest| rest.get(..data.len()))
        {
            Some(bytes) => data.copy_from_slice(bytes),
            None => data.fill(0),
        }
    }

    pub fn store(&mut self, network: &mut Network, offset: u64, data: &[u8]) {
        let (page, at) = ((offset / PAGE_SIZE) as u32, (offset % PAGE_SIZE) as usize);
        if page == 0 {
            self.store_register(network, at, data);
        } else if EQ_DOORBELLS.contains(&at)
            && let Some(doorbell) = EqDoorbell::parse(data)
        {
            self.firmware.events.ring(&doorbell);
        } else {
            network.uar_write(self.firmware.card, UarPage(page), at, data);
        }
    }

    fn store_register(&mut self, network: &mut Network, at: usize, data: &[u8]) {
        let writable =
            InitSegment::QUEUE_ADDRESS_HIGH.byte()..InitSegment::COMMAND_DOORBELL.byte() + 4;
        if at < writable.start || at + data.len() > writable.end {
            return;
        }
        self.registers.bytes_mut()[at..][..data.len()].copy_from_slice(data);
        let slots = self.registers.get(InitSegment::COMMAND_DOORBELL);
        self.registers.set(InitSegment::COMMAND_DOORBELL, 0);
        for slot in (0..1 << LOG_SLOTS).filter(|slot| slots >> slot & 1 != 0) {
            self.run_command(network, slot);
        }
    }

    fn run_command(&mut self, network: &mut Network, slot: u32) {
        let high = u64::from(self.registers.get(InitSegment::QUEUE_ADDRESS_HIGH));
        let low_page = u64::from(self.registers.get(InitSegment::QUEUE_PAGE_LOW));
        let queue = (high << 32) + low_page * PAGE_SIZE;
        let done = EventType::CommandDone
            .entry()
            .with(Eqe::COMMAND_SLOTS, 1 << slot);
        // Chosen beforehand, because the kernel polls for the command that creates this queue.
        let subscriber = self.firmware.events.subscriber(&done);
        let served = command_queue::serve(&self.memory, queue, slot, |command| {
            self.firmware.execute(network, command)
        });
        match (served, subscriber) {
            (Err(error), _) => tracing::warn!(%error, "the command queue is out of reach"),
            (Ok(()), Some(subscriber)) => self.firmware.events.post(subscriber, done),
            (Ok(()), None) => {}
        }
    }
}
