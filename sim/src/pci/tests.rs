//! The device as QEMU sees it, in the cases that a sound kernel never brings about.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use nix::sys::eventfd::{EfdFlags, EventFd};
use tempfile::TempDir;
use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_IRQ_SET_DATA_EVENTFD, VFIO_PCI_BAR0_REGION_INDEX as BAR0,
    VFIO_PCI_MSIX_IRQ_INDEX as MSIX,
};
use vfio_user::Client;

use super::Server;
use super::command::{Opcode, Status};
use super::events::EventType;
use super::layout::Layout;
use super::layout::ethernet::SqCommand;
use super::layout::function::{
    CommandIn, CommandOut, CommandSlot, CreateEqIn, EqDoorbell, Eqe, InitSegment, Mailbox,
};
use super::layout::queues::{CqCommand, WorkQueue};
use crate::{Profile, Rule};

const MEMORY_SIZE: u64 = 1 << 20;
const COMMAND_QUEUE: u64 = 0x1000;
const MAILBOX: u64 = 0x2000;
const EQ_RING: u64 = 0x3000;
const CQ_RING: u64 = 0x4000;
const SQ_RING: u64 = 0x5000;
const CQ_RECORD: u64 = 0x6000;
const SQ_RECORD: u64 = 0x6040;

/// Plays QEMU and the guest's kernel.
struct Guest {
    client: Client,
    memory: File,
    server: Server,
    _sockets: TempDir,
}

impl Guest {
    fn new() -> Self {
        let sockets = TempDir::new().unwrap();
        let server = Server::start(vec![Profile::infiniband()], sockets.path()).unwrap();
        let mut client = Client::new(&server.sockets()[0]).unwrap();
        let memory = tempfile::tempfile().unwrap();
        memory.set_len(MEMORY_SIZE).unwrap();
        client
            .dma_map(0, 0, MEMORY_SIZE, memory.as_raw_fd())
            .unwrap();
        let mut guest = Self {
            client,
            memory,
            server,
            _sockets: sockets,
        };
        guest.store(
            InitSegment::QUEUE_ADDRESS_HIGH.byte() as u64,
            &COMMAND_QUEUE.to_be_bytes(),
        );
        guest
    }

    fn store(&mut self, offset: u64, bytes: &[u8]) {
        self.client.region_write(BAR0, offset, bytes).unwrap();
    }

    fn put(&self, address: u64, bytes: &[u8]) {
        self.memory.write_all_at(bytes, address).unwrap();
    }

    fn get<L: Layout>(&self, address: u64) -> L {
        let mut value = L::zeroed();
        self.memory
            .read_exact_at(value.bytes_mut(), address)
            .unwrap();
        value
    }

    fn submit(&mut self, slot: CommandSlot) -> CommandSlot {
        self.put(
            COMMAND_QUEUE,
            slot.with(CommandSlot::OWNED_BY_FIRMWARE, true).bytes(),
        );
        self.store(
            InitSegment::COMMAND_DOORBELL.byte() as u64,
            &1u32.to_be_bytes(),
        );
        let slot: CommandSlot = self.get(COMMAND_QUEUE);
        assert!(!slot.get(CommandSlot::OWNED_BY_FIRMWARE));
        slot
    }

    /// Runs a command that fits one mailbox, and gives the number it made or its status.
    fn run(&mut self, code: u16, number: u32, parts: &[&[u8]]) -> Result<u32, u8> {
        let mut input = parts.concat();
        input.resize(input.len().max(CommandIn::SIZE), 0);
        let header = CommandIn::zeroed()
            .with(CommandIn::OPCODE, code)
            .with(CommandIn::NUMBER, number);
        self.put(MAILBOX, Mailbox::zeroed().bytes());
        self.put(MAILBOX, &input[CommandIn::SIZE..]);
        let slot = CommandSlot::zeroed()
            .with(CommandSlot::INPUT_LENGTH, input.len() as u32)
            .with(CommandSlot::INPUT_START, header.bytes().try_into().unwrap())
            .with(CommandSlot::INPUT_MAILBOX, MAILBOX);
        let output = CommandOut::parse(&self.submit(slot).get(CommandSlot::OUTPUT_START)).unwrap();
        match output.get(CommandOut::STATUS) {
            0 => Ok(output.get(CommandOut::NUMBER)),
            status => Err(status),
        }
    }

    fn create(&mut self, opcode: Opcode, input: &impl Layout, ring: u64) -> u32 {
        self.run(opcode as u16, 0, &[input.bytes(), &ring.to_be_bytes()])
            .unwrap()
    }

    /// Makes a send queue ready, and gives its number and the address of its BlueFlame register.
    fn send_queue(&mut self) -> (u32, u64) {
        let uar = self.run(Opcode::AllocUar as u16, 0, &[]).unwrap();
        let eq = self.create(Opcode::CreateEq, &CreateEqIn::zeroed(), EQ_RING);
        let cq = CqCommand::zeroed()
            .with(CqCommand::LOG_SIZE, 4)
            .with(CqCommand::UAR, uar)
            .with(CqCommand::EQ, eq)
            .with(CqCommand::RECORD, CQ_RECORD);
        let cq = self.create(Opcode::CreateCq, &cq, CQ_RING);
        let queue = WorkQueue::zeroed()
            .with(WorkQueue::LOG_SIZE, 4)
            .with(WorkQueue::UAR, uar)
            .with(WorkQueue::RECORD, SQ_RECORD);
        let sq = SqCommand::zeroed()
            .with(SqCommand::CQ, cq)
            .with(SqCommand::QUEUE, queue);
        let sq = self.create(Opcode::CreateSq, &sq, SQ_RING);
        let ready = SqCommand::zeroed().with(SqCommand::STATE, 1);
        self.run(Opcode::ModifySq as u16, sq, &[ready.bytes()])
            .unwrap();
        (sq, u64::from(uar) * 4096 + 0x800)
    }
}

#[test]
fn what_the_card_lacks_is_refused_and_it_goes_on() {
    const CREATE_UCTX: u16 = 0xa04;
    let mut guest = Guest::new();
    assert_eq!(
        guest.run(CREATE_UCTX, 0, &[]),
        Err(Status::BadOperation as u8)
    );
    assert_eq!(
        guest.run(Opcode::CreateQp as u16, 0, &[]),
        Err(Status::BadInputLength as u8)
    );
    assert_eq!(
        guest.run(Opcode::DestroyQp as u16, 7, &[]),
        Err(Status::BadResource as u8)
    );
    let compressed = CqCommand::zeroed().with(CqCommand::COMPRESSION, true);
    assert_eq!(
        guest.run(Opcode::CreateCq as u16, 0, &[compressed.bytes()]),
        Err(Status::BadParameter as u8)
    );
    assert_eq!(guest.run(Opcode::Nop as u16, 0, &[]), Ok(0));
}

#[test]
fn a_mailbox_outside_the_guest_fails_the_delivery() {
    let slot = CommandSlot::zeroed()
        .with(CommandSlot::INPUT_LENGTH, 64)
        .with(CommandSlot::INPUT_MAILBOX, MEMORY_SIZE - 8);
    assert_ne!(
        Guest::new().submit(slot).get(CommandSlot::DELIVERY_STATUS),
        0
    );
}

#[test]
fn random_commands_are_all_answered() {
    let mut guest = Guest::new();
    guest.send_queue();
    let mut rng = fastrand::Rng::with_seed(1);
    let codes: Vec<u16> = (0..0x1000)
        .filter(|code| Opcode::from_code(*code).is_some())
        .collect();
    for code in codes.iter().flat_map(|code| [*code; 12]) {
        let density = rng.u8(..);
        let input: Vec<u8> = (0..528)
            .map(|_| if rng.u8(..) < density { rng.u8(..) } else { 0 })
            .collect();
        // Any answer will do. `run` fails if the card has panicked.
        guest.run(code, rng.u32(..32), &[&input]).ok();
    }
}

#[test]
fn a_full_event_queue_holds_events_back_until_there_is_room() {
    let mut guest = Guest::new();
    let two_entries = CreateEqIn::zeroed()
        .with(CreateEqIn::LOG_SIZE, 1)
        .with(CreateEqIn::EVENT_MASK, 1 << EventType::CommandDone as u8);
    let eq = guest.create(Opcode::CreateEq, &two_entries, EQ_RING);
    for _ in 0..3 {
        guest.run(Opcode::Nop as u16, 0, &[]).unwrap();
    }
    let first_lap = EventType::CommandDone.entry().with(Eqe::COMMAND_SLOTS, 1);
    assert_eq!(guest.get::<Eqe>(EQ_RING), first_lap);

    let consumed = EqDoorbell::zeroed()
        .with(EqDoorbell::EQ, eq as u8)
        .with(EqDoorbell::CONSUMED, 1);
    guest.store(16 * 4096 + 0x40, consumed.bytes());
    assert_eq!(guest.get::<Eqe>(EQ_RING), first_lap.with(Eqe::OWNER, true));

    // The interrupts fired while the vector had no descriptor, and are not lost.
    let interrupt = EventFd::from_flags(EfdFlags::EFD_NONBLOCK).unwrap();
    let flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER;
    guest
        .client
        .set_irqs(MSIX, flags, 0, 1, &[interrupt.as_raw_fd()])
        .unwrap();
    assert_eq!(interrupt.read(), Ok(1));
}

#[test]
fn bursts_are_held_against_the_ring_and_the_record() {
    let rules_broken = |record: u32, spoil: fn(&mut [u8; 64])| {
        let mut guest = Guest::new();
        let (sq, register) = guest.send_queue();
        let mut nop = [0; 64];
        nop[4..8].copy_from_slice(&(sq << 8 | 4).to_be_bytes());
        guest.put(SQ_RING, &nop);
        guest.put(SQ_RECORD + 4, &record.to_be_bytes());
        spoil(&mut nop);
        for (at, word) in (register..).step_by(8).zip(nop.chunks(8)) {
            guest.store(at, word);
        }
        guest
            .server
            .violations()
            .iter()
            .map(|violation| violation.rule)
            .collect::<Vec<_>>()
    };
    assert_eq!(rules_broken(1, |_| ()), []);
    assert_eq!(
        rules_broken(1, |burst| burst[63] = 1),
        [Rule::BlueFlameContents]
    );
    assert_eq!(rules_broken(0, |_| ()), [Rule::DoorbellBeforeRecord]);
}

#[test]
fn a_taken_socket_is_named_and_a_dropped_server_frees_it() {
    let sockets = TempDir::new().unwrap();
    let start = || Server::start(vec![Profile::roce(); 2], sockets.path());
    let server = start().unwrap();
    let error = start().unwrap_err().to_string();
    assert!(error.contains("card0.sock"), "{error}");
    assert!(server.sockets().iter().all(|socket| socket.exists()));
    drop(server);
    let next = start().unwrap();
    Client::new(&next.sockets()[1]).unwrap();
}
