//! What the rings get in the place of `src/mlx5/shim`: the same names, seen by loom.

mod atomic;
mod memory;
mod register;
pub(crate) mod thread;
mod wait;

use std::io;
use std::ptr::NonNull;
pub(crate) use std::sync::atomic::Ordering;

pub(crate) use atomic::{AtomicPtr, AtomicU8, AtomicU32, AtomicU64};
use loom::sync::atomic::fence;
pub(crate) use memory::{
    Memory, blank_cqe, card_read, owner_byte, racy_copy, record_word, ring_borrow, ring_read,
    ring_write, ring_write_bytes,
};
pub(crate) use register::{
    Delivery, Uar, WqebbCopy, assert_doorbells_have_left, flush_doorbell, register_write,
};
pub(crate) use wait::{Thread, spawn, until, with_waker};

use crate::explore::{CardKind, card_kind};

pub(crate) const USER_INDICES: usize = 2;
pub(crate) const POLL_BATCH: u32 = 2;
pub(crate) const CQS_PER_SRQ: usize = 2;

/// Ends an execution.
pub(crate) fn forget_memory() {
    wait::forget();
    memory::forget();
    register::forget();
}

fn on_silicon() -> bool {
    card_kind() == CardKind::Silicon
}

/// What an ordering of Rust's does for the card.
fn towards_card(ordering: Ordering) -> Ordering {
    if on_silicon() {
        Ordering::Relaxed
    } else {
        ordering
    }
}

fn device_fence(ordering: Ordering) {
    if on_silicon() {
        fence(ordering);
    }
}

pub(crate) fn ring_before_record() {
    memory::show_own_stores();
    device_fence(Ordering::Release);
}

pub(crate) fn record_before_doorbell() {
    device_fence(Ordering::Release);
}

pub(crate) fn owner_before_body() {
    device_fence(Ordering::Acquire);
}

pub(crate) fn body_before_release() {
    device_fence(Ordering::Release);
}

pub(crate) fn store_before_load() {
    fence(Ordering::SeqCst);
}

/// A pause orders nothing.
pub(crate) fn back_off() {}

pub(crate) fn prefetch(_: *const u8) {}

#[derive(Clone, Copy)]
#[repr(align(16))]
pub(crate) struct Segment([u8; 16]);

impl Segment {
    pub(crate) const ZERO: Self = Self([0; 16]);

    pub(crate) fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    pub(crate) fn from_fields(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    pub(crate) fn bytes(self) -> [u8; 16] {
        self.0
    }

    pub(crate) fn or_low(self, bits: u64) -> Self {
        Self((u128::from_le_bytes(self.0) | u128::from(bits)).to_le_bytes())
    }
}

pub(crate) fn any_bits() -> (u32, Segment) {
    (u32::MAX, Segment([0xff; 16]))
}

pub(crate) struct Shared<T>(loom::cell::UnsafeCell<T>);

impl<T: Default> Default for Shared<T> {
    fn default() -> Self {
        Self(loom::cell::UnsafeCell::new(T::default()))
    }
}

impl<T> Shared<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::cell::UnsafeCell::new(value))
    }

    /// Loom sees the access where the borrow begins.
    pub(crate) unsafe fn borrow(&self) -> &T {
        // SAFETY: loom panics on a race.
        self.0.with(|value| unsafe { &*value })
    }

    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn borrow_mut(&self) -> &mut T {
        // SAFETY: loom panics on a race.
        self.0.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T: Copy> Shared<T> {
    pub(crate) unsafe fn get(&self) -> T {
        // SAFETY: loom panics on a race.
        self.0.with(|value| unsafe { *value })
    }

    pub(crate) unsafe fn set(&self, value: T) {
        // SAFETY: loom panics on a race.
        self.0.with_mut(|place| unsafe { *place = value });
    }
}

pub(crate) struct SparseTable<T>(Box<[T]>);

impl<T: Default> SparseTable<T> {
    pub(crate) unsafe fn new() -> io::Result<Self> {
        Ok(Self((0..USER_INDICES).map(|_| T::default()).collect()))
    }

    pub(crate) fn first(&self) -> NonNull<T> {
        NonNull::from(&*self.0).cast()
    }
}
