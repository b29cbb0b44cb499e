//! Loom's atomics, whose drop has to come after every use, and which a thread can wait for.

use std::cell::Cell;
use std::rc::Rc;

use loom::sync::atomic;

use super::{Ordering, wait};

/// What an atomic can hold.
pub(crate) trait Word: Copy {
    const ZERO: Self;
    fn to_bits(self) -> u64;
    fn from_bits(bits: u64) -> Self;
}

macro_rules! integer_words {
    ($($type:ty),*) => {$(
        impl Word for $type {
            const ZERO: Self = 0;
            fn to_bits(self) -> u64 {
                self.into()
            }
            fn from_bits(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}
integer_words!(u8, u32, u64);

impl<T> Word for *mut T {
    const ZERO: Self = std::ptr::null_mut();
    fn to_bits(self) -> u64 {
        self.expose_provenance() as u64
    }
    fn from_bits(bits: u64) -> Self {
        std::ptr::with_exposed_provenance_mut(bits as usize)
    }
}

pub(crate) type AtomicU8 = Atomic<u8>;
pub(crate) type AtomicU32 = Atomic<u32>;
pub(crate) type AtomicU64 = Atomic<u64>;
pub(crate) type AtomicPtr<T> = Atomic<*mut T>;

pub(crate) struct Atomic<W> {
    atomic: atomic::AtomicU64,
    /// Loom compares a store only with the access before it, so a thread's own load would hide
    /// another's from it. A store here with each load has loom try the loads in both orders.
    loads: atomic::AtomicBool,
    newest: Rc<Cell<u64>>,
    is_freed: Cell<bool>,
    word: std::marker::PhantomData<fn(W) -> W>,
}

// SAFETY: loom runs all of a model's threads on one of the system's.
unsafe impl<W> Sync for Atomic<W> {}
// SAFETY: a model's threads share one of the system's, so nothing moves between those.
unsafe impl<W> Send for Atomic<W> {}

impl<W: Word> Atomic<W> {
    pub(crate) fn new(value: W) -> Self {
        Self {
            atomic: atomic::AtomicU64::new(value.to_bits()),
            loads: atomic::AtomicBool::new(false),
            newest: Rc::new(Cell::new(value.to_bits())),
            is_freed: Cell::new(false),
            word: std::marker::PhantomData,
        }
    }

    /// Loom may run other threads inside `access`, and one of them may free this atomic.
    fn access<T>(&self, access: impl FnOnce(&atomic::AtomicU64) -> T) -> T {
        let result = access(&self.atomic);
        assert!(!self.is_freed.get(), "a queue was used after it was freed");
        result
    }

    pub(crate) fn load(&self, ordering: Ordering) -> W {
        self.loads.store(true, Ordering::Relaxed);
        let seen = self.access(|it| it.load(ordering));
        wait::note_load(seen, &self.newest);
        W::from_bits(seen)
    }

    pub(crate) fn store(&self, value: W, ordering: Ordering) {
        self.access(|it| it.store(value.to_bits(), ordering));
        self.newest.set(value.to_bits());
    }

    pub(crate) fn swap(&self, value: W, ordering: Ordering) -> W {
        let old = self.access(|it| it.swap(value.to_bits(), ordering));
        self.newest.set(value.to_bits());
        W::from_bits(old)
    }

    pub(crate) fn fetch_add(&self, value: W, ordering: Ordering) -> W {
        let old = self.access(|it| it.fetch_add(value.to_bits(), ordering));
        self.newest.set(old + value.to_bits());
        W::from_bits(old)
    }

    pub(crate) fn fetch_sub(&self, value: W, ordering: Ordering) -> W {
        let old = self.access(|it| it.fetch_sub(value.to_bits(), ordering));
        self.newest.set(old - value.to_bits());
        W::from_bits(old)
    }

    pub(crate) fn compare_exchange(
        &self,
        from: W,
        to: W,
        success: Ordering,
        failure: Ordering,
    ) -> Result<W, W> {
        self.access(|it| it.compare_exchange(from.to_bits(), to.to_bits(), success, failure))
            .inspect(|_| self.newest.set(to.to_bits()))
            .map(W::from_bits)
            .map_err(W::from_bits)
    }
}

impl<W: Word> Default for Atomic<W> {
    fn default() -> Self {
        Self::new(W::ZERO)
    }
}

impl<W> Drop for Atomic<W> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.atomic.with_mut(|_| {});
        }
        // SAFETY: the field is ours. A plain store to a dying value could be left out.
        unsafe { self.is_freed.as_ptr().write_volatile(true) };
    }
}
