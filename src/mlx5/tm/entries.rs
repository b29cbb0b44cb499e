//! The poller's side of the tag list.

use std::ptr::NonNull;

use super::list::Tenancy;
use crate::mlx5::completion::{Completion, Origin};
use crate::mlx5::cqe::{Cqe, TagCode, last_byte};
use crate::mlx5::lease::Lease;
use crate::mlx5::retire::{Oldest, Step};
use crate::mlx5::route::{SendView, Side};
use crate::mlx5::shim::{AtomicU32, Ordering, Shared, summed};
use crate::mlx5::slot::{Slot, vacant_slots};
use crate::mlx5::wqe::{Opcode, Opening};
use crate::types::{Cause, Op};

bitflags::bitflags! {
    /// What the poster tells the poller of a list operation. The entry's index is in the high half.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub(super) struct Note: u32 {
        const ADD = 1;
        const REMOVE = 1 << 1;
        /// The card writes a CQE for it.
        const SIGNALLED = 1 << 2;
        /// The caller expects a completion for it.
        const REPORTED = 1 << 3;
        /// The receive that it removed has been given back.
        const RETURNED = 1 << 4;
    }
}

impl Note {
    #[inline(always)]
    pub(super) fn with_entry(self, entry: u32) -> u32 {
        self.bits() | entry << 16
    }

    fn load(word: &AtomicU32) -> Self {
        Self::from_bits_retain(word.load(Ordering::Relaxed))
    }

    fn entry(self) -> u32 {
        self.bits() >> 16
    }

    fn origin(self) -> Origin {
        Origin::Tagged(match self {
            _ if self.contains(Self::ADD) => Op::TagAdd,
            _ if self.contains(Self::REMOVE) => Op::TagRemove,
            _ => Op::TagSync,
        })
    }
}

/// What the first step of a match said, since the second repeats none of it.
#[derive(Clone, Copy)]
struct Announcement {
    header: [u64; 2],
    op: Op,
}

#[derive(Default)]
#[repr(C, align(32))]
pub(super) struct Entry {
    pub(super) slot: Slot,
    /// The bytes that the receive holds. The card may report a longer message as a success.
    capacity: AtomicU32,
    /// Only the poster touches this.
    pub(super) tenancy: Shared<Tenancy>,
}

impl Entry {
    #[inline(always)]
    pub(super) fn fill(&self, id: u64, lease: Lease, capacity: u32) {
        // Filling the slot publishes this.
        self.capacity.store(capacity, Ordering::Relaxed);
        self.slot.fill(id, lease);
    }

    #[inline(always)]
    fn holds(&self, cqe: Cqe) -> bool {
        cqe.byte_count() <= self.capacity.load(Ordering::Relaxed)
    }
}

/// A tag list's receives. The index of each is the card's.
pub(crate) struct TagEntries {
    slots: Box<[Entry]>,
    mask: u32,
    /// Only the poller touches these.
    announced: Box<[Shared<Option<Announcement>>]>,
}

// SAFETY: slots are atomics, tenancies belong to the one poster, and announcements to the one poller.
unsafe impl Sync for TagEntries {}

impl TagEntries {
    /// `count` is a power of two, and one more than the list holds.
    pub(crate) fn new(count: u32) -> Self {
        assert!(count.is_power_of_two());
        Self {
            slots: vacant_slots(count),
            mask: count - 1,
            announced: vacant_slots(count),
        }
    }

    /// The receives that the list holds.
    pub(crate) fn capacity(&self) -> u32 {
        self.mask()
    }

    #[inline(always)]
    pub(super) fn mask(&self) -> u32 {
        self.mask
    }

    #[inline(always)]
    fn entry(&self, entry: u32) -> &Entry {
        // SAFETY: the length is a power of two.
        unsafe { summed(self.first().add((entry & self.mask) as usize)).as_ref() }
    }

    #[inline(always)]
    pub(super) fn slot(&self, entry: u32) -> &Slot {
        &self.entry(entry).slot
    }

    #[inline(always)]
    pub(super) fn first(&self) -> NonNull<Entry> {
        NonNull::from(&*self.slots).cast()
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().map(|entry| &entry.slot)
    }

    /// # Safety
    /// The caller is the list's poller.
    #[inline(always)]
    pub(crate) unsafe fn whole_match(&self, cqe: Cqe) -> Option<Completion> {
        let entry = self.entry(cqe.tag_entry());
        // SAFETY: the caller's promise.
        let request = unsafe { entry.slot.occupied() }.filter(|_| entry.holds(cqe))?;
        Some(Completion::new(
            request.take(),
            Origin::Tagged(Op::TagReceive),
            None,
            cqe,
        ))
    }

    /// Any step of a match, good or failed.
    ///
    /// # Safety
    /// The caller is the list's poller.
    pub(crate) unsafe fn matched(&self, code: TagCode, mut cqe: Cqe) -> Step {
        let announced = &self.announced[(cqe.tag_entry() & self.mask()) as usize];
        // SAFETY: the caller's promise.
        let (request, earlier) =
            unsafe { (self.slot(cqe.tag_entry()).occupied(), announced.get()) };
        let Some(request) = request else {
            return Step::malformed(cqe);
        };
        let op = match code {
            TagCode::Arrived => earlier.map_or(Op::TagReceive, |earlier| earlier.op),
            TagCode::MatchedRendezvous | TagCode::Rendezvous => Op::TagRendezvous,
            _ => Op::TagReceive,
        };
        let cause = if cqe.opcode() == last_byte::RECEIVE_ERROR {
            Some(cqe.cause())
        } else if matches!(code, TagCode::Matched | TagCode::MatchedRendezvous) {
            // SAFETY: the caller's promise.
            unsafe {
                announced.set(Some(Announcement {
                    header: [cqe.head[0], cqe.head[1]],
                    op,
                }))
            };
            let notice = (request.id(), Lease::nothing());
            return Step::last(Completion::new(
                notice,
                Origin::Tagged(Op::TagMatched),
                None,
                cqe,
            ));
        } else if code == TagCode::Cancelled {
            Some(Cause::MatchCancelled)
        } else if !self.entry(cqe.tag_entry()).holds(cqe) {
            Some(Cause::LocalLength)
        } else {
            // A tag-matching queue's QPs are made so that the card puts no data in their CQEs.
            (cqe.last_byte & last_byte::DATA != 0).then_some(Cause::Malformed)
        };
        let Some(earlier) = earlier else {
            return Step::last(Completion::new(
                request.take(),
                Origin::Tagged(op),
                cause,
                cqe,
            ));
        };
        [cqe.head[0], cqe.head[1]] = earlier.header;
        // SAFETY: the caller's promise.
        unsafe { announced.set(None) };
        Step::last(Completion::new(
            request.take(),
            Origin::Announced(op),
            cause,
            cqe,
        ))
    }
}

/// Pairs an operation's CQE with the oldest signalled operation, since its counter is undefined.
///
/// # Safety
/// The caller polls both the command queue and the list.
pub(crate) unsafe fn finished_operation(
    commands: &Side<SendView>,
    entries: &TagEntries,
    cqe: Cqe,
) -> Step {
    // SAFETY: the caller's promise.
    while let Some(oldest) = unsafe { Oldest::of(commands) } {
        let note = Note::load(oldest.list_note);
        if !note.contains(Note::SIGNALLED) {
            oldest.take();
            continue;
        }
        let removed = note.contains(Note::REMOVE) && cqe.removal_succeeded();
        if removed
            && !note.contains(Note::RETURNED)
            // SAFETY: the caller's promise.
            && let Some(receive) = unsafe { entries.slot(note.entry()).occupied() }
        {
            oldest
                .list_note
                .store((note | Note::RETURNED).bits(), Ordering::Relaxed);
            let completion = Completion::new(
                receive.take(),
                Origin::Tagged(Op::TagReceive),
                Some(Cause::Removed),
                cqe,
            );
            return Step {
                completion: Some(completion),
                consumed: false,
            };
        }
        let cause = (note.contains(Note::REMOVE) && !removed).then_some(Cause::AlreadyMatched);
        let completion = Completion::new(oldest.take(), note.origin(), cause, cqe);
        return Step {
            completion: note.contains(Note::REPORTED).then_some(completion),
            consumed: true,
        };
    }
    Step::malformed(cqe)
}

/// Reports an error on the command queue. The list keeps its buffers, which may still match.
///
/// # Safety
/// The caller is the command queue's poller.
pub(crate) unsafe fn failed_operation(commands: &Side<SendView>, cqe: Cqe) -> Step {
    // SAFETY: the caller's promise.
    let oldest =
        unsafe { Oldest::of(commands) }.filter(|_| cqe.opcode() == last_byte::REQUEST_ERROR);
    let Some(oldest) = oldest else {
        return Step::malformed(cqe);
    };
    let consumed = u32::from(oldest.opening.block()) == cqe.entry();
    let note = Note::load(oldest.list_note);
    let completion = Completion::new(oldest.take(), note.origin(), Some(cqe.cause()), cqe);
    Step {
        completion: (consumed || note.contains(Note::REPORTED)).then_some(completion),
        consumed,
    }
}

/// How a request that is still in a send ring would be reported, if its caller expects that.
pub(crate) fn origin_of(opening: Opening, note: &AtomicU32) -> Option<Origin> {
    if opening.opcode() == Opcode::TagList as u8 {
        let note = Note::load(note);
        note.contains(Note::REPORTED).then(|| note.origin())
    } else {
        (!opening.is_hidden()).then(|| Origin::Sent(opening.opcode()))
    }
}
