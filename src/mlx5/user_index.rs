//! From a CQE's user index to the queues that it belongs to, with one load and one mask.

use std::io;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use super::completion::Completion;
use super::cq::Mark;
use super::cqe::RawQp;
use super::ring::Ring;
use super::rq::{Backlog, ReceiveQueue, ReturnRing};
use super::shim::{
    AtomicU32, AtomicU64, Ordering, Shared, SparseTable, USER_INDICES, store_before_load,
};
use super::slot::SendSlot;
use super::tm::TagEntries;
use super::window::KeyTable;
use crate::types::Cause;
use crate::types::refusal::unlikely;

/// A completion queue's name in the table. It is not zero, and its low bits are clear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PollerKey(u32);

/// How a poller takes a side's CQEs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Plain = 0,
    /// The side is a tag-matching SRQ or its command queue.
    Tagged = 1,
    /// The queue is gone, and its last CQEs are to be skipped.
    Retired = 2,
    /// The QP was reset, and receives that it took from an SRQ before that may be waiting.
    Reset = 3,
}

impl PollerKey {
    pub(crate) fn new(serial: u32) -> Self {
        Self((serial % (u32::MAX >> 2) + 1) << 2)
    }

    #[inline]
    pub(crate) fn get(self) -> u32 {
        self.0
    }

    /// What a side holds when this poller may use it in that mode. One comparison so proves both,
    /// and a CQE that names a stranger's queue touches nothing.
    #[inline]
    fn owner(self, mode: Mode) -> u32 {
        self.0 | mode as u32
    }
}

/// A receive queue as a poller sees it.
#[derive(Clone, Copy)]
pub(crate) struct ReceiveView {
    pub(crate) queue: ReceiveQueue,
    pub(crate) kind: ReceiveKind,
    /// Only this poller uses it.
    pub(crate) backlog: NonNull<Backlog>,
    /// Of a QP that has loans.
    pub(crate) invalidated: Option<KeyTable>,
}

impl ReceiveView {
    /// Adds to a receive's completion what only the queue knows.
    #[inline(always)]
    pub(crate) fn describe(&self, done: Completion) -> Completion {
        match self.kind.frames {
            None => done,
            // As a branch this costs every other queue two instructions, and as a selection ten.
            Some(qp) => done.on_raw_qp(unlikely(qp)),
        }
    }

    /// Whether the QP takes more messages after a receive has failed so. On silicon a frame that is
    /// too long for its buffer uses up that receive and nothing more.
    #[inline]
    pub(crate) fn survives(&self, cause: Cause) -> bool {
        self.kind.frames.is_some() && cause == Cause::LocalLength
    }

    /// Whether the queue does. An SRQ outlives any of its QPs.
    #[inline]
    pub(crate) fn outlives(&self, cause: Cause) -> bool {
        self.kind.returns.is_some() || self.survives(cause)
    }
}

/// How a receive queue differs from a QP's own, which is the default.
#[derive(Clone, Copy, Default)]
pub(crate) struct ReceiveKind {
    /// Of a raw packet QP's queue.
    pub(crate) frames: Option<RawQp>,
    /// Where this poller gives an SRQ's entries back.
    pub(crate) returns: Option<NonNull<ReturnRing>>,
    /// Of an SRQ that has a tag list.
    pub(crate) tags: Option<NonNull<TagEntries>>,
}

impl ReceiveKind {
    /// That of an SRQ, with the mode in which its CQEs are taken.
    pub(crate) fn shared(returns: &ReturnRing, tags: Option<&TagEntries>) -> (Mode, Self) {
        let kind = Self {
            frames: None,
            returns: Some(returns.into()),
            tags: tags.map(NonNull::from),
        };
        (tags.map_or(Mode::Plain, |_| Mode::Tagged), kind)
    }
}

/// Beside a syndrome: the request that failed was the driver's own, so no completion says so.
const OF_INTERNAL: u32 = 1 << 8;

/// One direction of a [`TableEntry`], and what its poller needs of that queue.
#[repr(C)]
pub(crate) struct Side<V> {
    owner: AtomicU32,
    /// The syndrome of the error CQE that failed the queue, or zero. It may have `OF_INTERNAL` too.
    failure: AtomicU32,
    /// The user's value, for each completion.
    context: AtomicU64,
    view: Shared<MaybeUninit<V>>,
}

impl<V> Default for Side<V> {
    fn default() -> Self {
        Self {
            owner: AtomicU32::new(0),
            failure: AtomicU32::new(0),
            context: AtomicU64::new(0),
            view: Shared::new(MaybeUninit::uninit()),
        }
    }
}

impl<V: Copy> Side<V> {
    /// # Safety
    /// The side is closed and no CQE names it. What `view` points to lives until `close`.
    pub(crate) unsafe fn open(&self, poller: PollerKey, mode: Mode, view: V) {
        // SAFETY: nobody reads a closed side's view (rule 5).
        unsafe { self.view.borrow_mut() }.write(view);
        self.set_context(0);
        self.clear_failure();
        // A poller that sees its key sees the view too.
        self.owner.store(poller.owner(mode), Ordering::Release);
    }

    /// Makes the poller skip this side's CQEs. It may still be taking one.
    pub(crate) fn retire(&self, poller: PollerKey) {
        // The poller may reach the view through this store alone.
        (self.owner).store(poller.owner(Mode::Retired), Ordering::Release);
    }

    /// Called once the poller has passed the side's last CQE.
    pub(crate) fn close(&self) {
        self.owner.store(0, Ordering::Relaxed);
    }

    /// The view, if the side is that poller's and in that mode.
    ///
    /// # Safety
    /// The caller is that poller, and is done with the view before it passes the CQE (rule 5).
    #[inline]
    pub(crate) unsafe fn view(&self, poller: PollerKey, mode: Mode) -> Option<&V> {
        // Pairs with `open`.
        if self.owner.load(Ordering::Acquire) != poller.owner(mode) {
            return None;
        }
        // SAFETY: an open side's view is initialised, and is not written (rule 5).
        Some(unsafe { self.view.borrow().assume_init_ref() })
    }

    /// The view and its mode, by one look, since the control path may change the mode meanwhile.
    ///
    /// # Safety
    /// As for [`view`](Self::view).
    #[inline]
    pub(crate) unsafe fn view_in_any_mode(&self, poller: PollerKey) -> Option<(Mode, &V)> {
        // Pairs with `open`.
        let mode = match self.owner.load(Ordering::Acquire) ^ poller.get() {
            0 => Mode::Plain,
            1 => Mode::Tagged,
            2 => Mode::Retired,
            3 => Mode::Reset,
            _ => return None,
        };
        // SAFETY: an open side's view is initialised, and is not written (rule 5).
        Some((mode, unsafe { self.view.borrow().assume_init_ref() }))
    }

    #[inline]
    pub(crate) fn context(&self) -> u64 {
        self.context.load(Ordering::Relaxed)
    }

    pub(crate) fn set_context(&self, context: u64) {
        self.context.store(context, Ordering::Relaxed);
    }

    /// Why the queue failed, once the poller has met the CQE that says so.
    pub(crate) fn failure(&self) -> Option<Cause> {
        match self.failure.load(Ordering::Relaxed) {
            0 => None,
            syndrome => Some(Cause::from_syndrome(syndrome as u8)),
        }
    }

    pub(crate) fn note_failure(&self, syndrome: u8) {
        self.failure.store(syndrome.into(), Ordering::Relaxed);
    }

    /// The same, if that CQE was for a request of the driver's own.
    pub(crate) fn internal_failure(&self) -> Option<Cause> {
        let failure = self.failure.load(Ordering::Relaxed);
        (failure & OF_INTERNAL != 0).then(|| Cause::from_syndrome(failure as u8))
    }

    pub(crate) fn note_internal_failure(&self, syndrome: u8) {
        (self.failure).store(u32::from(syndrome) | OF_INTERNAL, Ordering::Relaxed);
    }

    pub(crate) fn clear_failure(&self) {
        self.note_failure(0);
    }
}

/// What a QP's state lets its posters do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QueueState {
    Reset,
    Receiving,
    Sending,
    /// The card has let go for good.
    Stopped,
}

/// A [`QueueState`] that the control path sets, and that posters read when their fast test fails.
#[derive(Default)]
pub(crate) struct SharedState(AtomicU32);

impl SharedState {
    #[inline]
    pub(crate) fn get(&self) -> QueueState {
        // A poller that sees a QP stopped sees its last CQEs too.
        match self.0.load(Ordering::Acquire) {
            0 => QueueState::Reset,
            1 => QueueState::Receiving,
            2 => QueueState::Sending,
            _ => QueueState::Stopped,
        }
    }

    pub(crate) fn set(&self, state: QueueState) {
        // Pairs with `get`.
        self.0.store(state as u32, Ordering::Release);
    }
}

/// Whose quiet requests tell a refused poster that they have made room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RoomAsk {
    /// The caller's own. A full queue has one of those that will give a CQE, and a caller that posts
    /// no quiet requests expects no such notice.
    OfCallers = 1,
    /// The driver's too, which may be all that is in the way.
    OfAny = 2,
}

/// The send side, with the progress that its poller reports to its poster.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct SendSide {
    pub(crate) side: Side<Ring<SendSlot>>,
    /// The places that the poller has freed.
    pub(crate) tail: AtomicU64,
    /// How many of those held quiet requests.
    pub(crate) quiet: AtomicU64,
    /// The strongest [`RoomAsk`] that the poller has yet to answer, or zero.
    room_ask: AtomicU32,
    pub(crate) state: SharedState,
    /// The local and the remote GID of a connection, for the text of a time-out.
    path: [AtomicU64; 4],
}

impl SendSide {
    /// # Safety
    /// As for [`Side::open`].
    pub(crate) unsafe fn open(&self, poller: PollerKey, mode: Mode, slots: Ring<SendSlot>) {
        self.tail.store(0, Ordering::Relaxed);
        self.quiet.store(0, Ordering::Relaxed);
        self.room_ask.store(0, Ordering::Relaxed);
        self.state.set(QueueState::Reset);
        self.set_path([[0; 16]; 2]);
        // SAFETY: the side is closed, and the slots live until it closes again.
        unsafe { self.side.open(poller, mode, slots) }
    }

    /// Called by the poller, once it has emptied the slots below `tail`, of which `quiet` more were quiet.
    #[inline(always)]
    pub(crate) fn free_places(&self, tail: u64, quiet: u64) {
        // The sender reuses the slots and the WQEs once it sees this.
        self.tail.store(tail, Ordering::Release);
        if quiet != 0 {
            (self.quiet).store(
                self.quiet.load(Ordering::Relaxed) + quiet,
                Ordering::Relaxed,
            );
        }
    }

    /// The places that the poller has freed.
    #[inline]
    pub(crate) fn freed(&self) -> u64 {
        // The card's and the poller's reads of a WQE and its slot come before their reuse, and the
        // note of a failure comes before the look at it.
        self.tail.load(Ordering::Acquire)
    }

    /// Has the next poll that frees only quiet requests give a completion. A poll that has just
    /// done so was too early, so the poster looks for room once more before it refuses.
    #[cold]
    pub(crate) fn ask_for_room(&self, ask: RoomAsk) {
        self.note_room_ask(ask);
        // Pairs with `takes_room_ask`: either the poster sees the room, or the poller sees the ask.
        store_before_load();
    }

    /// The same without the barrier, for a poster that is also the poller.
    #[inline]
    pub(crate) fn note_room_ask(&self, ask: RoomAsk) {
        // A poster that spins must not keep taking the line from the poller.
        if !self.is_room_asked(ask) {
            self.room_ask.store(ask as u32, Ordering::Relaxed);
        }
    }

    /// Whether that ask or a stronger one stands.
    #[inline]
    pub(crate) fn is_room_asked(&self, least: RoomAsk) -> bool {
        self.room_ask.load(Ordering::Relaxed) >= least as u32
    }

    /// Called by the poller after `free_places`. It owes a completion if this is true.
    #[inline]
    pub(crate) fn takes_room_ask(&self, least: RoomAsk) -> bool {
        // Pairs with `ask_for_room`.
        store_before_load();
        let is_asked = self.is_room_asked(least);
        if is_asked {
            // That completion also answers an ask that this overwrites.
            self.room_ask.store(0, Ordering::Relaxed);
        }
        is_asked
    }

    pub(crate) fn set_path(&self, gids: [[u8; 16]; 2]) {
        let words: [u64; 4] = zerocopy::transmute!(gids);
        for (word, value) in self.path.iter().zip(words) {
            word.store(value, Ordering::Relaxed);
        }
    }

    pub(crate) fn path(&self) -> [[u8; 16]; 2] {
        zerocopy::transmute!((self.path.each_ref()).map(|word| word.load(Ordering::Relaxed)))
    }
}

/// What one user index stands for. Each side has its own pair of cache lines, since each may have
/// its own poller.
#[derive(Default)]
#[repr(C)]
pub(crate) struct TableEntry {
    pub(crate) send: SendSide,
    pub(crate) receive: Side<ReceiveView>,
    /// In [`Mode::Reset`], the place after the last receive from before the reset.
    disowned_until: AtomicU32,
    /// The poller copies that here on reaching it, since a mark comes round again.
    reached: AtomicU32,
}

/// The control path calls the first two under the CQ's lock.
impl TableEntry {
    /// Has the poller disown the receives before `end`, which takes them off its inlined path.
    pub(crate) fn disown_until(&self, poller: PollerKey, end: Mark) {
        self.reached.store(!end.0, Ordering::Relaxed);
        self.disowned_until.store(end.0, Ordering::Relaxed);
        // A poller that sees the mode sees the mark, and may reach the view through this store alone.
        (self.receive.owner).store(poller.owner(Mode::Reset), Ordering::Release);
    }

    /// Undoes that once the poller has passed `end`, unless a later reset has moved the mark.
    pub(crate) fn stop_disowning(&self, poller: PollerKey, end: Mark) {
        if self.disowned_until.load(Ordering::Relaxed) == end.0 {
            // The poller may reach the view through this store alone.
            (self.receive.owner).store(poller.owner(Mode::Plain), Ordering::Release);
        }
    }

    /// Whether the poller's next CQE is from before the reset. `cqes_before` counts from it to a mark.
    pub(crate) fn is_disowned(&self, cqes_before: impl FnOnce(Mark) -> u32) -> bool {
        let end = self.disowned_until.load(Ordering::Relaxed);
        if self.reached.load(Ordering::Relaxed) == end {
            return false;
        }
        let left = cqes_before(Mark(end));
        if left <= 1 {
            self.reached.store(end, Ordering::Relaxed);
        }
        left != 0
    }
}

// SAFETY: the views are published through `owner` (rule 5), and the rest is atomic.
unsafe impl Sync for TableEntry {}
// SAFETY: an entry owns nothing, and its views are used only by their pollers (rule 5).
unsafe impl Send for TableEntry {}

/// A place in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct UserIndex(pub(crate) u32);

impl UserIndex {
    /// The 24 bits to give the kernel. They are byte-swapped, so that the CQE's big-endian field,
    /// read as it lies, is the entry's offset. That saves each poll two instructions.
    pub(crate) fn for_card(self) -> u32 {
        u32::from_be(self.0 << 8)
    }

    /// The inverse, for the field of a CQE. Any bytes give a place inside the table.
    #[inline]
    pub(crate) fn from_cqe(field: [u8; 4]) -> Self {
        Self(u32::from_ne_bytes(field) >> 8 & (USER_INDICES as u32 - 1))
    }
}

/// A device's queues, by user index.
pub(crate) struct QueueTable(SparseTable<TableEntry>);

impl QueueTable {
    pub(crate) fn new() -> io::Result<Self> {
        // SAFETY: an entry is atomics that default to zero and views that may be uninitialised.
        unsafe { SparseTable::new() }.map(Self)
    }

    pub(crate) fn get(&self, index: UserIndex) -> &TableEntry {
        // SAFETY: the table lives as long as the borrow.
        unsafe { self.finder().find(index) }
    }

    pub(crate) fn finder(&self) -> QueueFinder {
        QueueFinder(self.0.first())
    }
}

/// A poller's pointer to the table.
#[derive(Clone, Copy)]
pub(crate) struct QueueFinder(NonNull<TableEntry>);

impl QueueFinder {
    /// # Safety
    /// The table outlives `'a`.
    #[inline]
    pub(crate) unsafe fn find<'a>(self, index: UserIndex) -> &'a TableEntry {
        // SAFETY: the table has `USER_INDICES` entries, which are only ever shared.
        unsafe { self.0.add(index.0 as usize % USER_INDICES).as_ref() }
    }
}
