//! Carries commands out of the guest's slots and mailboxes, and answers back in.

use super::command::{Answer, Command};
use super::layout::Layout;
use super::layout::function::{CommandSlot, Mailbox};
use super::memory::{GuestMemory, Unmapped};

pub const LOG_SLOTS: u8 = 5;
pub const LOG_SLOT_SIZE: u8 = CommandSlot::SIZE.ilog2() as u8;

/// How much of a command or an answer lies in the slot itself.
const IN_SLOT: usize = 16;
const IN_MAILBOX: usize = 512;
/// Longer than the page list of the largest ring.
const MAX_LENGTH: u32 = 64 << 20;

/// Why a command never reached firmware.
#[derive(Clone, Copy, Debug)]
enum Undelivered {
    InputPointer = 5,
    OutputPointer = 4,
    InputLength = 7,
    OutputLength = 8,
}

/// Executes the command in one slot of the queue at `queue`, and hands the slot back.
pub fn serve(
    memory: &GuestMemory,
    queue: u64,
    index: u32,
    execute: impl FnOnce(&Command) -> Answer,
) -> Result<(), Unmapped> {
    let address = queue + (u64::from(index) << LOG_SLOT_SIZE);
    let mut slot: CommandSlot = memory.read(address)?;
    let delivered = read_input(memory, &slot)
        .and_then(|command| write_output(memory, &mut slot, execute(&command)));
    slot.set(
        CommandSlot::DELIVERY_STATUS,
        delivered.map_or_else(|cause| cause as u8, |()| 0),
    );
    memory.publish(address, &slot.with(CommandSlot::OWNED_BY_FIRMWARE, false))
}

fn read_input(memory: &GuestMemory, slot: &CommandSlot) -> Result<Command, Undelivered> {
    let len = slot.get(CommandSlot::INPUT_LENGTH);
    if len > MAX_LENGTH {
        return Err(Undelivered::InputLength);
    }
    if slot.get(CommandSlot::OUTPUT_LENGTH) > MAX_LENGTH {
        return Err(Undelivered::OutputLength);
    }
    let mut bytes = slot.get(CommandSlot::INPUT_START).to_vec();
    let mut next = slot.get(CommandSlot::INPUT_MAILBOX);
    while bytes.len() < len as usize {
        let mailbox: Mailbox = memory.read(next).map_err(|_| Undelivered::InputPointer)?;
        bytes.extend_from_slice(&mailbox.get(Mailbox::DATA));
        next = mailbox.get(Mailbox::NEXT);
    }
    bytes.truncate(len as usize);
    Ok(Command::new(bytes))
}

fn write_output(
    memory: &GuestMemory,
    slot: &mut CommandSlot,
    Answer(mut bytes): Answer,
) -> Result<(), Undelivered> {
    bytes.resize(
        IN_SLOT.max(slot.get(CommandSlot::OUTPUT_LENGTH) as usize),
        0,
    );
    let (start, rest) = bytes.split_first_chunk().ok_or(Undelivered::OutputLength)?;
    slot.set(CommandSlot::OUTPUT_START, *start);
    let mut next = slot.get(CommandSlot::OUTPUT_MAILBOX);
    for chunk in rest.chunks(IN_MAILBOX) {
        let mailbox = memory
            .write(next, chunk)
            .and_then(|()| memory.read::<Mailbox>(next));
        next = mailbox
            .map_err(|_| Undelivered::OutputPointer)?
            .get(Mailbox::NEXT);
    }
    Ok(())
}
