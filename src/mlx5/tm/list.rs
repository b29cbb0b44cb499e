//! The poster's side of the tag list.

use std::ptr::NonNull;

use super::UnexpectedCount;
use super::entries::{Note, TagEntries};
use crate::mlx5::lease::Lease;
use crate::mlx5::payload::{Target, WqeWriter};
use crate::mlx5::receive_ring::check_target;
use crate::mlx5::refusal::{Refusal, Refused, unlikely};
use crate::mlx5::request::{Class, Control};
use crate::mlx5::send_ring::{Admission, SendRing};
use crate::mlx5::shim::Ordering;
use crate::mlx5::wqe::{ControlFlags, DataSegment, Opcode};

/// Names one tagged receive, for removing it. It goes stale when that receive completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagHandle {
    entry: u32,
    stamp: u64,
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

/// The first half of the tag segment.
#[inline(always)]
fn operation_segment(
    opcode: ListOpcode,
    signalled: bool,
    entry: u32,
    handled: Option<UnexpectedCount>,
) -> [u64; 2] {
    const WANT_CQE: u64 = 0x80;
    const COUNT_VALID: u64 = 0x40;
    let flags =
        if signalled { WANT_CQE } else { 0 } | if handled.is_some() { COUNT_VALID } else { 0 };
    let count = handled.unwrap_or_default().get();
    [
        ((opcode as u64) << 56 | flags << 48 | u64::from(entry) << 32 | u64::from(count)).to_be(),
        0,
    ]
}

/// What only the poster knows of an entry.
#[derive(Clone, Copy, Default)]
struct Tenancy {
    /// Matches the handle of the receive that the entry holds, until its removal is posted.
    stamp: u64,
    /// The entry must not be offered to the card again until this many operations have finished.
    /// A removal that lost to a match still names it.
    named_until: u64,
}

pub(crate) struct TagListRing {
    pub(crate) commands: SendRing,
    entries: NonNull<TagEntries>,
    tenancies: Box<[Tenancy]>,
    /// The entry that the card fills next, because the last addition announced it.
    spare: u32,
    /// A count of finished operations that may be stale.
    finished: u64,
    /// Keeps this list's stamps apart from every other's.
    first_stamp: u64,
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
        let count = unsafe { entries.as_ref() }.mask() as usize + 1;
        let tenancies = vec![Tenancy::default(); count].into();
        Self {
            commands,
            entries,
            tenancies,
            spare: 0,
            finished: 0,
            first_stamp: u64::from(serial) << 44 | 1,
        }
    }

    #[inline(always)]
    fn entries(&self) -> &TagEntries {
        // SAFETY: `new`'s promise.
        unsafe { self.entries.as_ref() }
    }

    #[inline(always)]
    fn tenancy(&mut self, entry: u32) -> &mut Tenancy {
        let index = (entry & self.entries().mask()) as usize;
        // SAFETY: there is a tenancy for each entry.
        unsafe { self.tenancies.get_unchecked_mut(index) }
    }

    #[inline(always)]
    fn is_free(&mut self, entry: u32) -> bool {
        self.entries().slot(entry).is_vacant() && self.tenancy(entry).named_until <= self.finished
    }

    #[cold]
    #[inline(never)]
    fn find_spare(&mut self) -> Option<u32> {
        self.finished = self.commands.tail();
        let (spare, mask) = (self.spare, self.entries().mask());
        (1..=mask)
            .map(|step| (spare + step) & mask)
            .find(|&entry| self.is_free(entry))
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
        let (next, admission) = match self.admit_addition(&target) {
            Ok(admitted) => admitted,
            Err(reason) => {
                return Err(unlikely(Refused {
                    reason,
                    buffer: target,
                }));
            }
        };
        let entry = std::mem::replace(&mut self.spare, next);
        let stamp = self.first_stamp.wrapping_add(self.commands.cursor.head);
        self.tenancy(entry).stamp = stamp;
        let segment = target
            .landing()
            .first()
            .copied()
            .unwrap_or(DataSegment::END);
        self.entries()
            .fill(entry, id, target.into_landing_lease(), segment.len());

        let mut note = Note::ADD;
        note.set(Note::REPORTED, options.signalled);
        note.set(
            Note::SIGNALLED,
            options.signalled || admission == Admission::MustSignal,
        );
        let wqe = self.wqe();
        // SAFETY: the operation was admitted, and fills one block.
        unsafe {
            // An addition names the entry after its own.
            wqe.put(
                1,
                operation_segment(
                    ListOpcode::Add,
                    note.contains(Note::SIGNALLED),
                    next,
                    options.handled,
                ),
            );
            // The card masks only the message's tag before it compares.
            wqe.put(2, [(tag & mask).to_be(), mask.to_be()]);
            wqe.put(3, segment);
            self.ring(wqe, id, 4, note.bits());
        }
        Ok(TagHandle { entry, stamp })
    }

    #[inline(always)]
    fn admit_addition(&mut self, target: &impl Target) -> Result<(u32, Admission), Refusal> {
        check_target(target, 1)?;
        let mut next = (self.spare + 1) & self.entries().mask();
        if !self.is_free(next) {
            next = self.find_spare().ok_or(Refusal::TagListFull)?;
        }
        Ok((next, self.admit()?))
    }

    /// Always signalled: only the card knows whether a message has matched first.
    #[inline(always)]
    pub(crate) fn remove(
        &mut self,
        id: u64,
        handle: TagHandle,
        handled: Option<UnexpectedCount>,
    ) -> Result<(), Refusal> {
        if self.tenancy(handle.entry).stamp != handle.stamp
            || self.entries().slot(handle.entry).is_vacant()
        {
            return Err(unlikely(Refusal::StaleTag));
        }
        self.admit()?;
        *self.tenancy(handle.entry) = Tenancy {
            stamp: 0,
            named_until: self.commands.cursor.head + 1,
        };
        let entry = handle.entry & self.entries().mask();
        // SAFETY: the operation was admitted.
        unsafe { self.signalled(id, ListOpcode::Remove, entry, Note::REMOVE, handled) };
        Ok(())
    }

    #[inline]
    pub(crate) fn sync(&mut self, id: u64, handled: UnexpectedCount) -> Result<(), Refusal> {
        self.admit()?;
        // SAFETY: the operation was admitted.
        unsafe { self.signalled(id, ListOpcode::Sync, 0, Note::empty(), Some(handled)) };
        Ok(())
    }

    #[inline(always)]
    fn admit(&mut self) -> Result<Admission, Refusal> {
        self.commands
            .admit(Class::TagList, self.commands.cursor.head)
    }

    #[inline(always)]
    fn wqe(&self) -> WqeWriter {
        self.commands.layout.writer(self.commands.cursor.block)
    }

    /// # Safety
    /// The operation was admitted.
    #[inline(always)]
    unsafe fn signalled(
        &mut self,
        id: u64,
        opcode: ListOpcode,
        entry: u32,
        note: Note,
        handled: Option<UnexpectedCount>,
    ) {
        let wqe = self.wqe();
        // SAFETY: the caller's promise. The tag and mask that end the segment are ignored.
        unsafe {
            wqe.put(1, operation_segment(opcode, true, entry, handled));
            self.ring(
                wqe,
                id,
                3,
                (note | Note::SIGNALLED | Note::REPORTED).with_entry(entry),
            );
        }
    }

    /// # Safety
    /// The operation was admitted, and all of it but the control segment is written.
    #[inline(always)]
    unsafe fn ring(&mut self, wqe: WqeWriter, id: u64, units: u32, note: u32) {
        let SendRing {
            layout,
            cursor,
            doorbell,
            ..
        } = &mut self.commands;
        layout
            .slot(cursor.head)
            .list_note
            .store(note, Ordering::Relaxed);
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
            layout.seal(cursor, control, units, Lease::nothing());
            doorbell.ring(cursor.block, wqe, units);
        }
    }
}
