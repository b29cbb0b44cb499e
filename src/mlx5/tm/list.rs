//! The poster's side of the tag list.

use std::ptr::NonNull;

use super::UnexpectedCount;
use super::entries::TagEntries;
use crate::mlx5::doorbell::WqeCopy;
use crate::mlx5::operation::Class;
use crate::mlx5::payload::Target;
use crate::mlx5::request::Control;
use crate::mlx5::rq::check_target;
use crate::mlx5::slot::{Posted, SendFlags, SendInfo};
use crate::mlx5::sq::SendRing;
use crate::mlx5::wqe::{
    ControlSegment, DataSegment, ListFlags, ListOpcode, ListSegment, Opcode, TagSegment, WqeWriter,
    ds_of,
};
use crate::types::refusal::unlikely;
use crate::types::{Op, Refusal, Refused};

/// Where the segments of a list operation lie, in DS. Only an addition has the last.
const LIST_DS: u32 = ds_of::<ControlSegment>();
const TAG_DS: u32 = LIST_DS + ds_of::<ListSegment>();
const DATA_DS: u32 = TAG_DS + ds_of::<TagSegment>();

/// Names one tagged receive, for removing it. It goes stale when that receive completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagHandle {
    entry: u32,
    generation: Generation,
}

/// What may accompany an addition to the tag list.
#[derive(Clone, Copy, Debug, Default)]
pub struct ListOptions {
    /// Asks for an [`Op::TagAdd`](crate::Op::TagAdd) notice.
    pub signalled: bool,
    /// Reports the unexpected messages that software has dealt with.
    pub handled: Option<UnexpectedCount>,
}

/// What only the poster knows of an entry.
///
/// A negative value names the receive that it holds, until that one's removal is posted. Any other
/// is the count of operations that must finish before the entry is offered to the card again, since
/// a removal that lost to a match still names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Generation(i64);

/// One operation on the list.
#[derive(Clone, Copy)]
struct ListOperation {
    id: u64,
    opcode: ListOpcode,
    entry: u32,
    options: ListOptions,
}

pub(crate) struct TagListRing {
    pub(crate) commands: SendRing,
    entries: NonNull<TagEntries>,
    /// The entry that the card fills next, because the last addition announced it.
    spare: u32,
    /// Keeps this list's generations negative, and apart from every other's.
    generation_bits: u64,
}

// SAFETY: the entries are shared through atomics, and their generations only through `&mut self`.
unsafe impl Send for TagListRing {}
// SAFETY: a shared reference gives access to nothing behind the pointer.
unsafe impl Sync for TagListRing {}

impl TagListRing {
    /// # Safety
    /// The entries outlive the ring (rule 1) and have no other poster (rule 2).
    pub(crate) unsafe fn new(commands: SendRing, entries: &TagEntries, serial: u32) -> Self {
        Self {
            commands,
            entries: entries.into(),
            spare: 0,
            generation_bits: 1 << 63 | u64::from(serial) << 43,
        }
    }

    #[inline]
    fn entries<'a>(&self) -> &'a TagEntries {
        // SAFETY: the entries outlive the ring (rule 1), and no borrow leaves its methods.
        unsafe { self.entries.as_ref() }
    }

    /// Reserves a place on the command queue, and says whether its operation must get a CQE.
    #[inline]
    fn reserve(&mut self, asks_for_cqe: bool) -> Result<bool, Refusal> {
        let commands = &mut self.commands;
        let room = commands.reserve(Class::TagList, commands.cursor.head)?;
        Ok(commands.queue.signals(&commands.cursor, asks_for_cqe, room))
    }

    /// Takes the entry that has been free for longest. One that an unfinished removal names holds
    /// back the others, but only until that removal's CQE, which is on its way, has been polled.
    #[inline]
    fn take_free_entry(&self, entries: &TagEntries) -> Result<u32, Refusal> {
        let is_unnamed = |index| {
            // SAFETY: only the poster touches a generation.
            let Generation(named_until) = unsafe { entries.get(index).generation.get() };
            named_until <= 0 || named_until as u64 <= self.commands.queue.tail()
        };
        (entries.returns.take_if(is_unnamed)).ok_or_else(|| unlikely(Refusal::TagListFull))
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
        let entries = self.entries();
        let admitted = check_target(&target, 1, false).and_then(|()| {
            Ok((
                self.reserve(options.signalled)?,
                self.take_free_entry(entries)?,
            ))
        });
        let (gets_cqe, next) = match admitted {
            Ok(admitted) => admitted,
            Err(reason) => {
                return Err(Refused {
                    reason,
                    buffer: target,
                });
            }
        };
        let index = std::mem::replace(&mut self.spare, next);
        let generation = Generation((self.generation_bits | self.commands.cursor.head) as i64);
        let segment = *target.landing().first().unwrap_or(&DataSegment::END);
        let entry = entries.get(index);
        // SAFETY: only the poster touches a generation.
        *unsafe { entry.generation.borrow_mut() } = generation;
        let lease = target.into_landing_lease();
        entry.fill(Posted { id, lease }, segment.len());
        let operation = ListOperation {
            id,
            opcode: ListOpcode::Add,
            // An addition names the entry after its own.
            entry: next,
            options,
        };
        let compared = TagSegment {
            // The card masks only the message's tag before it compares.
            tag: (tag & mask).into(),
            mask: mask.into(),
        };
        // SAFETY: the place was reserved, and has a whole WQEBB.
        unsafe {
            self.post(operation, gets_cqe, |wqe| {
                wqe.put(TAG_DS, compared);
                wqe.put_copy(DATA_DS, &segment);
                DATA_DS + ds_of::<DataSegment>()
            });
        }
        Ok(TagHandle {
            entry: index,
            generation,
        })
    }

    /// Always signalled: only the card knows whether a message has matched first.
    #[inline(always)]
    pub(crate) fn remove(
        &mut self,
        id: u64,
        handle: TagHandle,
        handled: Option<UnexpectedCount>,
    ) -> Result<(), Refusal> {
        let entry = self.entries().get(handle.entry);
        // SAFETY: only the poster touches a generation.
        let generation = unsafe { entry.generation.borrow_mut() };
        if *generation != handle.generation || entry.slot.is_vacant() {
            return Err(unlikely(Refusal::StaleTag));
        }
        self.post_signalled(id, ListOpcode::Remove, handle.entry, handled)?;
        *generation = Generation(self.commands.cursor.head as i64);
        Ok(())
    }

    #[inline]
    pub(crate) fn sync(&mut self, id: u64, handled: UnexpectedCount) -> Result<(), Refusal> {
        self.post_signalled(id, ListOpcode::Sync, 0, Some(handled))
    }

    #[inline(always)]
    fn post_signalled(
        &mut self,
        id: u64,
        opcode: ListOpcode,
        entry: u32,
        handled: Option<UnexpectedCount>,
    ) -> Result<(), Refusal> {
        self.reserve(true)?;
        let options = ListOptions {
            signalled: true,
            handled,
        };
        // SAFETY: the place was reserved. The card ignores the tag segment that ends the WQE.
        unsafe {
            self.post(
                ListOperation {
                    id,
                    opcode,
                    entry,
                    options,
                },
                true,
                |_| DATA_DS,
            )
        };
        Ok(())
    }

    /// Writes an operation and rings for it. `rest` writes what follows the list segment, and
    /// returns the WQE's size.
    ///
    /// # Safety
    /// The place at the cursor has been reserved (rule 2).
    #[inline(always)]
    unsafe fn post(
        &mut self,
        ListOperation {
            id,
            opcode,
            entry,
            options,
        }: ListOperation,
        gets_cqe: bool,
        rest: impl FnOnce(WqeWriter) -> u32,
    ) {
        // Copies, since after any store the originals would be loaded again.
        let (queue, mut cursor) = (self.commands.queue, self.commands.cursor);
        let mut list_flags = ListFlags::empty();
        list_flags.set(ListFlags::SIGNALLED, gets_cqe);
        list_flags.set(ListFlags::COUNT_IS_VALID, options.handled.is_some());
        let segment = ListSegment {
            opcode,
            flags: list_flags.bits(),
            entry: (entry as u16).into(),
            reserved: 0.into(),
            unexpected_count: options.handled.unwrap_or_default().get().into(),
            padding: 0.into(),
        };
        let (op, detail) = match opcode {
            ListOpcode::Add => (Op::TagAdd, 0),
            ListOpcode::Remove => (Op::TagRemove, entry as u16),
            ListOpcode::Sync => (Op::TagSync, 0),
        };
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::LIST_CQE, gets_cqe);
        flags.set(SendFlags::INTERNAL, !options.signalled);
        let info = SendInfo {
            detail,
            ..SendInfo::new(cursor.wqebb, op, flags)
        };
        let (place, wqe) = (cursor.head, queue.writer(cursor.wqebb));
        // SAFETY: the reserved place is the poster's (rule 2), and its WQE is complete when it is sealed.
        unsafe {
            let ds = rest(wqe);
            wqe.put(LIST_DS, segment);
            let last = queue.seal(
                &mut cursor,
                wqe,
                Control::new(id, op, Opcode::TagList),
                ds,
                gets_cqe,
            );
            let first = WqeCopy::of(wqe, ds);
            queue.fill(place, info, Posted::without_memory(id));
            self.commands.move_cursor(cursor, gets_cqe, false);
            (self.commands.doorbell).ring(queue.wqes, last, Some(first));
        }
    }
}
