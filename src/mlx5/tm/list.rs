//! The poster's side of the tag list.

use std::ptr::NonNull;

use super::UnexpectedCount;
use super::entries::{Entry, Note, TagEntries};
use crate::mlx5::lease::Lease;
use crate::mlx5::payload::{Target, WqeWriter};
use crate::mlx5::receive_ring::{Receive, check_target, lone_segment};
use crate::mlx5::request::{Class, Control};
use crate::mlx5::send_ring::{Admission, Cursor, SendRing};
use crate::mlx5::shim::{Ordering, summed};
use crate::mlx5::wqe::{ControlFlags, DataSegment, Opcode};
use crate::types::refusal::unlikely;
use crate::types::{Refusal, Refused};

/// Names one tagged receive, for removing it. It goes stale when that receive completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagHandle {
    entry: u32,
    tenancy: Tenancy,
}

/// What may accompany an addition to the tag list.
#[derive(Clone, Copy, Debug, Default)]
pub struct ListOptions {
    /// Asks for an [`Op::TagAdd`](crate::Op::TagAdd) notice.
    pub signalled: bool,
    /// Reports the unexpected messages that software has dealt with.
    pub handled: Option<UnexpectedCount>,
}

#[derive(Clone, Copy)]
enum ListOpcode {
    Sync = 0x00,
    Add = 0x10,
    Remove = 0x20,
}

/// The first half of the tag segment. `entry` has 16 bits.
#[inline(always)]
fn operation_segment(
    opcode: ListOpcode,
    signalled: bool,
    entry: u32,
    handled: Option<UnexpectedCount>,
) -> [u64; 2] {
    const WANT_CQE: u8 = 0x80;
    const COUNT_VALID: u8 = 0x40;
    let flags =
        if signalled { WANT_CQE } else { 0 } | if handled.is_some() { COUNT_VALID } else { 0 };
    let count = u64::from(handled.unwrap_or_default().get());
    let operation = u32::from_ne_bytes([opcode as u8, flags, 0, 0]) | entry.to_be();
    [u64::from(operation) | count.to_be(), 0]
}

/// What only the poster knows of an entry.
///
/// A negative value is the stamp of the receive that it holds, until that one's removal is posted.
/// Any other is the count of operations that must finish before the entry is offered to the card
/// again, since a removal that lost to a match still names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Tenancy(i64);

pub(crate) struct TagListRing {
    pub(crate) commands: SendRing,
    entries: NonNull<Entry>,
    mask: u32,
    /// The entry that the card fills next, because the last addition announced it.
    spare: u32,
    /// A count of finished operations that may be stale.
    finished: u64,
    /// Keeps this list's stamps negative, and apart from every other's.
    stamp_bits: u64,
}

/// What the caller says of an addition, besides its receive.
#[derive(Clone, Copy)]
struct Addition {
    tag: u64,
    mask: u64,
    options: ListOptions,
}

// SAFETY: the entries are shared through atomics.
unsafe impl Send for TagListRing {}
// SAFETY: a shared reference gives access to nothing behind the pointer.
unsafe impl Sync for TagListRing {}

impl TagListRing {
    /// # Safety
    /// The entries outlive the ring and have no other poster. `commands` has a block per request.
    pub(crate) unsafe fn new(
        commands: SendRing,
        entries: NonNull<TagEntries>,
        serial: u32,
    ) -> Self {
        // SAFETY: the caller's promise.
        let entries = unsafe { entries.as_ref() };
        Self {
            commands,
            entries: entries.first(),
            mask: entries.mask(),
            spare: 0,
            finished: 0,
            stamp_bits: 1 << 63 | u64::from(serial) << 43,
        }
    }

    /// # Safety
    /// `index` is no more than the mask, and the result does not outlive the ring.
    #[inline(always)]
    unsafe fn entry<'a>(&self, index: u32) -> &'a Entry {
        // SAFETY: the caller's promise, and `new`'s.
        unsafe { summed(self.entries.add(index as usize)).as_ref() }
    }

    #[inline(always)]
    fn is_free(&self, entry: &Entry) -> bool {
        // SAFETY: this is the poster.
        let Tenancy(named_until) = unsafe { entry.tenancy.get() };
        named_until <= self.finished as i64 && entry.slot.is_vacant()
    }

    fn find_spare(&mut self) -> Option<u32> {
        self.finished = self.commands.tail();
        (1..=self.mask)
            .map(|step| (self.spare + step) & self.mask)
            // SAFETY: the index is masked.
            .find(|&index| self.is_free(unsafe { self.entry(index) }))
    }

    #[inline(always)]
    pub(crate) fn add<T: Target>(
        &mut self,
        id: u64,
        tag: u64,
        mask: u64,
        target: T,
        options: ListOptions,
    ) -> Result<TagHandle, Refused<T>> {
        let addition = Addition { tag, mask, options };
        let (cursor, index) = (self.commands.cursor, self.spare);
        let next = (index + 1) & self.mask;
        // SAFETY: the index is masked. The operation was admitted, and the next entry is free.
        unsafe {
            if self
                .commands
                .admits_at_once(Class::TagList, cursor.head, options.signalled)
                && self.is_free(self.entry(next))
                && lone_segment(&target).is_some()
            {
                let receive = Receive { id, target };
                return Ok(self.post_addition(
                    cursor,
                    [index, next],
                    receive,
                    addition,
                    Admission::Free,
                ));
            }
        }
        self.add_slowly((Receive { id, target }, addition))
    }

    #[cold]
    #[inline(never)]
    fn add_slowly<T: Target>(
        &mut self,
        (receive, addition): (Receive<T>, Addition),
    ) -> Result<TagHandle, Refused<T>> {
        let (next, admission) = match self.admit_addition(&receive.target) {
            Ok(admitted) => admitted,
            Err(reason) => {
                return Err(Refused {
                    reason,
                    buffer: receive.target,
                });
            }
        };
        let (cursor, entries) = (self.commands.cursor, [self.spare, next]);
        // SAFETY: the operation was admitted, and the next entry is free.
        Ok(unsafe { self.post_addition(cursor, entries, receive, addition, admission) })
    }

    fn admit_addition(&mut self, target: &impl Target) -> Result<(u32, Admission), Refusal> {
        check_target(target, 1)?;
        let next = self.find_spare().ok_or(Refusal::TagListFull)?;
        Ok((next, self.admit()?))
    }

    /// # Safety
    /// The operation at `cursor` was admitted. `index` is the spare entry, and `next` is free.
    #[inline(always)]
    unsafe fn post_addition(
        &mut self,
        cursor: Cursor,
        [index, next]: [u32; 2],
        Receive { id, target }: Receive<impl Target>,
        Addition { tag, mask, options }: Addition,
        admission: Admission,
    ) -> TagHandle {
        let tenancy = Tenancy((self.stamp_bits | cursor.head) as i64);
        let signalled = options.signalled || admission == Admission::MustSignal;
        let mut note = Note::ADD;
        note.set(Note::REPORTED, options.signalled);
        note.set(Note::SIGNALLED, signalled);
        let wqe = self.commands.layout.writer(cursor.block);
        // SAFETY: the caller's promise. This is the poster, and an addition fills one block.
        unsafe {
            let segment = target.landing().first().unwrap_or(&DataSegment::END);
            let capacity = segment.len();
            wqe.put(3, *segment);
            self.spare = next;
            // The card masks only the message's tag before it compares.
            wqe.put(2, [(tag & mask).to_be(), mask.to_be()]);
            // An addition names the entry after its own.
            wqe.put(
                1,
                operation_segment(ListOpcode::Add, signalled, next, options.handled),
            );
            let entry = self.entry(index);
            entry.tenancy.set(tenancy);
            entry.fill(id, target.into_landing_lease(), capacity);
            self.ring(cursor, wqe, id, 4, note.bits());
        }
        TagHandle {
            entry: index,
            tenancy,
        }
    }

    /// Always signalled: only the card knows whether a message has matched first.
    #[inline(always)]
    pub(crate) fn remove(
        &mut self,
        id: u64,
        handle: TagHandle,
        handled: Option<UnexpectedCount>,
    ) -> Result<(), Refusal> {
        let index = handle.entry & self.mask;
        // SAFETY: the index is masked, and this is the poster.
        let (entry, tenancy) = unsafe {
            let entry = self.entry(index);
            (entry, entry.tenancy.get())
        };
        if tenancy != handle.tenancy || entry.slot.is_vacant() {
            return Err(unlikely(Refusal::StaleTag));
        }
        let cursor = self.commands.cursor;
        if !self
            .commands
            .admits_at_once(Class::TagList, cursor.head, true)
        {
            unlikely(&mut *self).admit()?;
        }
        // SAFETY: this is the poster, and the operation was admitted.
        unsafe {
            entry.tenancy.set(Tenancy((cursor.head + 1) as i64));
            self.signalled(cursor, id, ListOpcode::Remove, index, handled);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn sync(&mut self, id: u64, handled: UnexpectedCount) -> Result<(), Refusal> {
        self.admit()?;
        // SAFETY: the operation was admitted.
        unsafe { self.signalled(self.commands.cursor, id, ListOpcode::Sync, 0, Some(handled)) };
        Ok(())
    }

    #[inline(always)]
    fn admit(&mut self) -> Result<Admission, Refusal> {
        self.commands
            .admit(Class::TagList, self.commands.cursor.head)
    }

    /// # Safety
    /// The operation at `cursor` was admitted.
    #[inline(always)]
    unsafe fn signalled(
        &mut self,
        cursor: Cursor,
        id: u64,
        opcode: ListOpcode,
        entry: u32,
        handled: Option<UnexpectedCount>,
    ) {
        let mut note = Note::SIGNALLED | Note::REPORTED;
        note.set(Note::REMOVE, matches!(opcode, ListOpcode::Remove));
        let wqe = self.commands.layout.writer(cursor.block);
        // SAFETY: the caller's promise. The tag and mask that end the segment are ignored.
        unsafe {
            wqe.put(1, operation_segment(opcode, true, entry, handled));
            self.ring(cursor, wqe, id, 3, note.with_entry(entry));
        }
    }

    /// # Safety
    /// The operation at `cursor` was admitted, and all of it but the control segment is written.
    #[inline(always)]
    unsafe fn ring(&mut self, mut cursor: Cursor, wqe: WqeWriter, id: u64, units: u32, note: u32) {
        let layout = self.commands.layout;
        (layout.slot(cursor.head).list_note).store(note, Ordering::Relaxed);
        // The request for a CQE is in the tag segment, so the control flags stay clear.
        let control = Control {
            id,
            opcode: Opcode::TagList,
            flags: ControlFlags::empty(),
            immediate: 0,
            signalled: None,
        };
        // SAFETY: the caller's promise.
        unsafe {
            layout.seal(&mut cursor, wqe, control, units, Lease::nothing());
            self.commands.cursor = cursor;
            self.commands.doorbell.ring(cursor.block, wqe, units);
        }
    }
}
