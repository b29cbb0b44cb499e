//! Memory windows: the requests that bind and invalidate one, and how a poller tells a poster that the
//! peer has invalidated one.

use super::lease::Lease;
use super::operation::{Class, Operation};
use super::payload::NoData;
use super::request::Request;
use super::ring::Ring;
use super::shim::{AtomicU32, Ordering, Segment};
use super::wqe::umr::{KeyContext, Scope, UmrControl, WindowRights};
use super::wqe::{ControlSegment, DataSegment, Opcode, QpField, WqeWriter, ds_of};
use crate::types::refusal::unlikely;
use crate::types::{Op, RemoteKey};

/// A window's key: the card's index for it, and below that a tag which each bind changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WindowKey(pub(crate) RemoteKey);

impl WindowKey {
    /// How many tags there are. Zero is left out, because an invalidation gives the window that tag.
    pub(crate) const TAGS: u8 = u8::MAX;

    #[inline]
    fn index(self) -> u32 {
        self.0.get() >> 8
    }

    #[inline]
    fn tag(self) -> u8 {
        self.0.get() as u8
    }

    #[inline]
    pub(crate) fn next(self) -> Self {
        let key = self.0.get();
        Self(RemoteKey::new(match self.tag() {
            Self::TAGS => unlikely(key) - u32::from(Self::TAGS - 1),
            _ => key + 1,
        }))
    }
}

/// Opens one segment.
pub(crate) struct Bind {
    scope: Scope,
    context: KeyContext,
    /// A [`DataSegment`]. As one, it would be taken apart for the context, and put together again.
    list: Segment,
}

impl Bind {
    /// The size of the whole WQE.
    pub(crate) const WQE_DS: u32 = ds_of::<ControlSegment>() + <Self as Operation>::DS;

    /// Gives the type 2 window that has `key` the `next` one, and opens it to the peer of `qp`.
    #[inline(always)]
    pub(crate) fn request(
        id: u64,
        [key, next]: [WindowKey; 2],
        qp: QpField,
        segment: &DataSegment,
        rights: WindowRights,
    ) -> Request<Self, NoData> {
        let (start, len) = (segment.address(), segment.len());
        let bind = Self {
            scope: Scope::QueuePair,
            context: KeyContext::bound(qp, next.tag(), rights, start, len),
            list: segment.vector(),
        };
        bind.of(id, key).quietly()
    }

    /// Gives the type 1 window that has `key` its next one, under which the segment can be read at
    /// the address `start`.
    #[inline(always)]
    pub(crate) fn type_1(
        id: u64,
        key: WindowKey,
        start: u64,
        segment: DataSegment,
    ) -> Request<Self, NoData> {
        let (tag, len) = (key.next().tag(), segment.len());
        let bind = Self {
            scope: Scope::Domain,
            context: KeyContext::bound(QpField::none(), tag, WindowRights::READ, start, len),
            list: segment.vector(),
        };
        bind.of(id, key)
    }

    #[inline(always)]
    fn of(self, id: u64, key: WindowKey) -> Request<Self, NoData> {
        Request::new(id, Op::Bind, Opcode::Umr, self, NoData(Lease::nothing()))
            .carrying(Opcode::Umr, key.0.get())
    }
}

impl Operation for Bind {
    const CLASS: Class = Class::Window;
    const DS: u32 = ds_of::<UmrControl>() + KeyContext::DS + UmrControl::LIST_DS;

    #[inline(always)]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        let context = first + ds_of::<UmrControl>();
        let list = context + KeyContext::DS;
        // SAFETY: these are the segments that `DS` counts.
        unsafe {
            wqe.put(first, UmrControl::bind(self.scope));
            wqe.put_plainly(context, self.context);
            wqe.put_copy(list, &self.list.bytes());
            wqe.put(list + 1, [0_u128; UmrControl::LIST_DS as usize - 1]);
        }
    }
}

/// Ends a bind.
pub(crate) struct Invalidate {
    scope: Scope,
    /// What the free window is left with.
    tag: u8,
}

impl Invalidate {
    /// For a type 2 window. Its completion gives `lent` back.
    #[inline(always)]
    pub(crate) fn request(id: u64, key: WindowKey, lent: Lease) -> Request<Self, NoData> {
        let (scope, tag) = (Scope::QueuePair, 0);
        Self { scope, tag }.of(id, key, lent)
    }

    /// For a type 1 window this is a bind of no bytes, so it too gives the window its next key.
    #[inline(always)]
    pub(crate) fn type_1(id: u64, key: WindowKey) -> Request<Self, NoData> {
        let (scope, tag) = (Scope::Domain, key.next().tag());
        Self { scope, tag }.of(id, key, Lease::nothing())
    }

    #[inline(always)]
    fn of(self, id: u64, key: WindowKey, lent: Lease) -> Request<Self, NoData> {
        Request::new(id, Op::Invalidate, Opcode::Umr, self, NoData(lent))
            .carrying(Opcode::Umr, key.0.get())
    }
}

impl Operation for Invalidate {
    const CLASS: Class = Class::Window;
    const DS: u32 = ds_of::<UmrControl>() + KeyContext::DS;

    #[inline(always)]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        // SAFETY: these are the segments that `DS` counts.
        unsafe {
            wqe.put(first, UmrControl::invalidate(self.scope));
            wqe.put(first + ds_of::<UmrControl>(), KeyContext::free(self.tag));
        }
    }
}

/// For each of a QP's windows, the last key that its peer has invalidated.
///
/// The poller of the receives writes it. A completion could not serve as the proof instead, since
/// safe code may keep one until its key comes round again.
pub(crate) struct InvalidatedKeys(Vec<KeyCell>);

/// A poller's pointer to the [`InvalidatedKeys`]: a hash table by the key's index, which a power of
/// two of cells leaves at least half empty.
#[derive(Clone, Copy)]
pub(crate) struct KeyTable(Ring<KeyCell>);

/// One window's part of the [`InvalidatedKeys`].
pub(crate) struct KeyCell {
    index: u32,
    invalidated: AtomicU32,
}

impl KeyCell {
    /// An index has 24 bits.
    const EMPTY: u32 = u32::MAX;

    #[inline]
    pub(crate) fn is_last(&self, key: WindowKey) -> bool {
        // Pairs with `record`.
        self.invalidated.load(Ordering::Acquire) == key.0.get()
    }
}

impl InvalidatedKeys {
    pub(crate) fn new(keys: impl ExactSizeIterator<Item = WindowKey>) -> Self {
        let mut indices = vec![KeyCell::EMPTY; (2 * keys.len()).next_power_of_two()];
        let mask = indices.len() - 1;
        for key in keys {
            let place = probe(key, |place| indices[place & mask]);
            indices[place & mask] = key.index();
        }
        let cell = |index| KeyCell {
            index,
            invalidated: AtomicU32::new(0),
        };
        Self(indices.into_iter().map(cell).collect())
    }

    pub(crate) fn table(&self) -> KeyTable {
        // SAFETY: there is at least one cell, and each use of the table says that they are alive.
        KeyTable(unsafe { Ring::over(&self.0) })
    }
}

/// Where the cell of that key's window lies, or else an empty one.
#[inline(always)]
fn probe(key: WindowKey, index_at: impl Fn(usize) -> u32) -> usize {
    let mut place = key.index() as usize;
    while index_at(place) != key.index() && index_at(unlikely(place)) != KeyCell::EMPTY {
        place += 1;
    }
    place
}

impl KeyTable {
    /// # Safety
    /// The [`InvalidatedKeys`] outlive `'a`.
    #[inline(always)]
    pub(crate) unsafe fn cell<'a>(self, key: WindowKey) -> &'a KeyCell {
        // SAFETY: the cells are alive, and are only ever shared.
        let cell = |place| unsafe { self.0.get(place) };
        cell(probe(key, |place| cell(place).index))
    }

    /// Called by the poller for a send with invalidate. A stranger's key lands in an empty cell.
    ///
    /// # Safety
    /// The [`InvalidatedKeys`] are alive.
    #[inline(always)]
    pub(crate) unsafe fn record(self, key: WindowKey) {
        /// Inlined, the search would take registers from every poll.
        #[cold]
        #[inline(never)]
        unsafe fn search<'a>(table: KeyTable, key: WindowKey) -> &'a KeyCell {
            // SAFETY: the keys outlive `'a`.
            unsafe { table.cell(key) }
        }
        // SAFETY: the cell is used only during this call.
        let cell = unsafe {
            match self.0.get(key.index() as usize) {
                first if first.index == key.index() => first,
                _ => search(self, key),
            }
        };
        // The peer's writes, which came before this CQE, come before the lender's reads.
        cell.invalidated.store(key.0.get(), Ordering::Release);
    }
}
