//! Every access that the rings make to shared memory, and the barriers between those accesses.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU8;
pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering};
use std::{io, ptr};

use memmap2::{MmapOptions, MmapRaw};
use volatile_register::WO;

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod arch;

pub(crate) use arch::{
    body_before_release, flush_doorbell, owner_before_body, racy_copy, record_before_doorbell,
    ring_before_record,
};

/// Entries in a device's route table.
pub(crate) const ROUTES: usize = 1 << 18;

/// The most completions that a poll takes before it publishes its consumer index.
pub(crate) const POLL_BATCH: u32 = 32;

/// The most completion queues that one shared receive queue can feed at a time.
pub(crate) const LANES: usize = 128;

/// A value whose accesses are ordered by an atomic elsewhere.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Shared<T>(std::cell::UnsafeCell<T>);

impl<T: Copy> Shared<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(value.into())
    }

    /// # Safety
    /// The last write happened before this read.
    #[inline(always)]
    pub(crate) unsafe fn get(&self) -> T {
        // SAFETY: the caller rules out a concurrent write.
        unsafe { *self.0.get() }
    }

    /// # Safety
    /// Every other access happened before this write, or happens after it.
    #[inline(always)]
    pub(crate) unsafe fn set(&self, value: T) {
        // SAFETY: the caller rules out a concurrent access.
        unsafe { *self.0.get() = value }
    }
}

/// Leaves a contended cache line to another core for about a microsecond.
#[cold]
pub(crate) fn back_off() {
    for _ in 0..32 {
        std::hint::spin_loop();
    }
}

/// [`ROUTES`] entries that take no memory until they are touched.
pub(crate) struct SparseTable<T>(MmapRaw, PhantomData<T>);

impl<T: Default> SparseTable<T> {
    /// # Safety
    /// All-zero bytes are `T::default()`, and `T` needs no drop.
    pub(crate) unsafe fn new() -> io::Result<Self> {
        let map = MmapOptions::new()
            .len(ROUTES * size_of::<T>())
            .no_reserve_swap()
            .map_anon()?;
        Ok(Self(map.into(), PhantomData))
    }

    pub(crate) fn first(&self) -> NonNull<T> {
        NonNull::new(self.0.as_mut_ptr().cast()).expect("a mapping is never at address zero")
    }
}

/// # Safety
/// `at` is aligned ring memory that the card has given back.
#[inline(always)]
pub(crate) unsafe fn ring_write<T: Copy>(at: NonNull<u8>, value: T) {
    // SAFETY: the caller's promise.
    unsafe { at.cast().write(value) }
}

/// # Safety
/// `bytes.len()` bytes from `at` are ring memory that the card has given back.
#[inline(always)]
pub(crate) unsafe fn ring_write_bytes(at: NonNull<u8>, bytes: &[u8]) {
    // SAFETY: the caller's promise; no reference ever points into a ring, so they cannot overlap.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), at.as_ptr(), bytes.len()) }
}

/// # Safety
/// `at` is aligned ring memory that nobody is writing, and any bytes are a valid `T`.
#[inline(always)]
pub(crate) unsafe fn ring_read<T: Copy>(at: NonNull<u8>) -> T {
    // SAFETY: the caller's promise.
    unsafe { at.cast().read() }
}

/// One word of a doorbell record.
///
/// # Safety
/// `at` is such a word, and stays mapped for `'a`.
#[inline(always)]
pub(crate) unsafe fn record_word<'a>(at: NonNull<u8>) -> &'a AtomicU32 {
    // SAFETY: the caller's promise; records are only ever accessed atomically.
    unsafe { AtomicU32::from_ptr(at.as_ptr().cast()) }
}

/// The last byte of a CQE, which the card writes after the others.
///
/// # Safety
/// `at` is such a byte, and stays mapped for `'a`.
#[inline(always)]
pub(crate) unsafe fn owner_byte<'a>(at: NonNull<u8>) -> &'a AtomicU8 {
    // SAFETY: the caller's promise.
    unsafe { AtomicU8::from_ptr(at.as_ptr()) }
}

/// One 64-bit store to a UAR register.
///
/// # Safety
/// `register` is an aligned register of a mapped UAR.
#[inline(always)]
pub(crate) unsafe fn register_write(register: NonNull<u8>, value: u64) {
    // SAFETY: the caller's promise.
    unsafe { register.cast::<WO<u64>>().as_ref().write(value) }
}

/// One 64-byte block of a BlueFlame burst: four 16-byte stores in ascending order.
///
/// # Safety
/// `register` is 64 aligned bytes of a BlueFlame register, and `block` a block of a send ring.
#[inline(always)]
pub(crate) unsafe fn register_write_block(register: NonNull<u8>, block: NonNull<u8>) {
    for unit in 0..4 {
        // SAFETY: the caller's promise.
        unsafe {
            let value = block.cast::<arch::Vector>().add(unit).read();
            register
                .cast::<WO<arch::Vector>>()
                .add(unit)
                .as_ref()
                .write(value);
        }
    }
}
