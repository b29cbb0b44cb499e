//! Memory that the card can reach. The bytes are real, and a table beside them tells loom of each access.

use std::cell::{Cell, RefCell};
use std::ptr::{self, NonNull};

use loom::thread::{self, ThreadId};

use super::{AtomicU8, AtomicU32, Ordering, on_silicon, towards_card};
use crate::explore::keep;

/// The bytes that count as one place when loom looks for races.
struct Granule {
    accesses: loom::cell::UnsafeCell<()>,
    /// The thread that has stored here since its last barrier. A device need not see such a store.
    unfenced: Cell<Option<ThreadId>>,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[allow(dead_code)] [u8; 64]);

pub(crate) struct Memory {
    lines: Box<[Cell<Line>]>,
    granule: usize,
    granules: Box<[Granule]>,
    /// The last byte of each granule, if this is a completion ring.
    owners: Box<[AtomicU8]>,
    /// Its first words, if this is a doorbell record.
    words: Box<[AtomicU32]>,
}

thread_local! {
    static MEMORIES: RefCell<Vec<&'static Memory>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn forget() {
    MEMORIES.with_borrow_mut(Vec::clear);
}

impl Memory {
    fn with(count: usize, granule: usize, owners: usize, words: usize) -> &'static Self {
        let new_granule = |_| Granule {
            accesses: loom::cell::UnsafeCell::new(()),
            unfenced: Cell::new(None),
        };
        let memory = keep(Self {
            lines: vec![Cell::new(Line([0; 64])); (count * granule).div_ceil(64).max(1)].into(),
            granule,
            granules: (0..count).map(new_granule).collect(),
            owners: (0..owners).map(|_| AtomicU8::new(0)).collect(),
            words: (0..words).map(|_| AtomicU32::new(0)).collect(),
        });
        MEMORIES.with_borrow_mut(|all| all.push(memory));
        memory
    }

    pub(crate) fn new(entries: usize, stride: usize) -> &'static Self {
        Self::with(entries, stride, 0, 0)
    }

    pub(crate) fn completion_ring(entries: usize) -> &'static Self {
        Self::with(entries, 64, entries, 0)
    }

    pub(crate) fn record() -> &'static Self {
        Self::with(0, 1, 0, 2)
    }

    pub(crate) fn at(&self, offset: usize) -> NonNull<u8> {
        assert!(offset < size_of_val(&*self.lines));
        // SAFETY: the offset is inside the lines.
        unsafe { NonNull::from(&*self.lines).cast().add(offset) }
    }

    /// The card's own view of a record's word.
    pub(crate) fn word(&self, index: usize) -> &AtomicU32 {
        &self.words[index]
    }

    /// The card's own view of a CQE's last byte.
    pub(crate) fn owner(&self, entry: usize) -> &AtomicU8 {
        &self.owners[entry]
    }

    fn find(at: NonNull<u8>) -> Option<(&'static Self, usize)> {
        MEMORIES.with_borrow(|all| {
            all.iter().find_map(|&memory| {
                let offset = at.addr().get().checked_sub(memory.at(0).addr().get())?;
                (offset < size_of_val(&*memory.lines)).then_some((memory, offset))
            })
        })
    }

    /// The granules under `len` bytes at `at`, which have to lie in one memory.
    fn granules(at: NonNull<u8>, len: usize) -> &'static [Granule] {
        let (memory, offset) = Self::find(at).expect("an access outside every ring");
        &memory.granules[offset / memory.granule..(offset + len).div_ceil(memory.granule)]
    }
}

fn note_read(at: NonNull<u8>, len: usize) {
    for granule in Memory::granules(at, len) {
        granule.accesses.with(|_| {});
    }
}

fn note_write(at: NonNull<u8>, len: usize) {
    for granule in Memory::granules(at, len) {
        granule.accesses.with_mut(|_| {});
        if on_silicon() {
            granule.unfenced.set(Some(thread::current().id()));
        }
    }
}

/// A store barrier covers the stores of its own core, and no other's.
pub(super) fn show_own_stores() {
    if !on_silicon() {
        return;
    }
    let me = Some(thread::current().id());
    MEMORIES.with_borrow(|all| {
        let granules = all.iter().flat_map(|memory| &memory.granules);
        granules
            .filter(|granule| granule.unfenced.get() == me)
            .for_each(|granule| granule.unfenced.set(None));
    });
}

/// A read by the card, of what a CPU wrote.
pub(crate) fn card_read<const N: usize>(at: NonNull<u8>) -> [u8; N] {
    let granules = Memory::granules(at, N);
    assert!(
        granules.iter().all(|it| it.unfenced.get().is_none()),
        "the card read a store that no barrier has followed"
    );
    // SAFETY: the bytes have granules.
    unsafe { ring_read(at.cast()) }
}

pub(crate) unsafe fn ring_write<T: Copy>(at: NonNull<T>, value: T) {
    note_write(at.cast(), size_of::<T>());
    // SAFETY: the bytes have granules.
    unsafe { at.write(value) }
}

pub(crate) unsafe fn ring_write_bytes(at: NonNull<u8>, bytes: &[u8]) {
    note_write(at, bytes.len());
    // SAFETY: the bytes have granules.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), at.as_ptr(), bytes.len()) }
}

pub(crate) unsafe fn ring_read<T: Copy>(at: NonNull<T>) -> T {
    // SAFETY: the borrow ends here.
    unsafe { *ring_borrow(at) }
}

/// Loom sees the read where the borrow begins.
pub(crate) unsafe fn ring_borrow<'a, T>(at: NonNull<T>) -> &'a T {
    note_read(at.cast(), size_of::<T>());
    // SAFETY: the bytes have granules.
    unsafe { at.as_ref() }
}

pub(crate) unsafe fn racy_copy(to: *mut u8, from: *const u8, len: usize) {
    let [to, from] = [to, from.cast_mut()].map(|at| NonNull::new(at).expect("an address"));
    note_read(from, len);
    if Memory::find(to).is_some() {
        note_write(to, len);
    }
    // SAFETY: the source has granules, and the destination is the caller's own.
    unsafe { to.copy_from(from, len) }
}

/// The driver's view of a record's word. Only the card reads its stores for their own sake.
pub(crate) struct RecordWord(&'static AtomicU32);

impl RecordWord {
    pub(crate) fn load(&self, ordering: Ordering) -> u32 {
        self.0.load(ordering)
    }

    pub(crate) fn store(&self, value: u32, ordering: Ordering) {
        self.0.store(value, towards_card(ordering));
    }
}

pub(crate) unsafe fn record_word(at: NonNull<u8>) -> RecordWord {
    let (memory, offset) = Memory::find(at).expect("a record");
    RecordWord(memory.word(offset / 4))
}

/// The driver's view of a CQE's last byte.
pub(crate) struct OwnerByte(&'static AtomicU8);

impl OwnerByte {
    pub(crate) fn load(&self, ordering: Ordering) -> u8 {
        self.0.load(towards_card(ordering))
    }

    pub(crate) fn store(&self, value: u8, ordering: Ordering) {
        self.0.store(value, ordering);
    }
}

pub(crate) unsafe fn owner_byte(at: NonNull<u8>) -> OwnerByte {
    let (memory, offset) = Memory::find(at).expect("a completion ring");
    OwnerByte(memory.owner(offset / memory.granule))
}

pub(crate) fn blank_cqe() -> NonNull<u8> {
    Memory::completion_ring(1).at(0)
}
