//! Every access that the rings make to shared memory, and the barriers between those accesses.

use std::arch::asm;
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
pub(crate) mod thread;

pub(crate) use arch::{
    body_before_release, flush_doorbell, owner_before_body, racy_copy, record_before_doorbell,
    ring_before_record, swap_index,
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

/// Leaves a contended cache line to another core for about two microseconds on a recent x86-64.
#[cold]
pub(crate) fn back_off() {
    for _ in 0..80 {
        std::hint::spin_loop();
    }
}

/// The same pointer, with its sum done once. Otherwise the compiler keeps both terms for the first
/// access, and adds them up for the later ones all the same.
#[inline(always)]
#[allow(clippy::pointers_in_nomem_asm_block)]
pub(crate) fn summed<T>(pointer: NonNull<T>) -> NonNull<T> {
    let mut pointer = pointer.as_ptr();
    // SAFETY: no instruction is emitted, so the pointer stays as it is.
    unsafe {
        asm!("/* {} */", inout(reg) pointer, options(pure, nomem, nostack, preserves_flags));
        NonNull::new_unchecked(pointer)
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
    let (from, to, len) = (bytes.as_ptr(), at.as_ptr(), bytes.len());
    // Two moves that may overlap cost less than a call, when the length is not a constant.
    // SAFETY: the caller's promise; no reference ever points into a ring, so they cannot overlap.
    unsafe {
        match len {
            8..=16 => copy_both_ends::<8>(from, to, len),
            17..=32 => copy_both_ends::<16>(from, to, len),
            33..=64 => copy_both_ends::<32>(from, to, len),
            _ => ptr::copy_nonoverlapping(from, to, len),
        }
    }
}

/// # Safety
/// As for `copy_nonoverlapping`, and `len` is from `WIDTH` to twice that.
#[inline(always)]
unsafe fn copy_both_ends<const WIDTH: usize>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let (front, back): ([u8; WIDTH], [u8; WIDTH]) =
            (*from.cast(), *from.add(len - WIDTH).cast());
        *to.cast() = front;
        *to.add(len - WIDTH).cast() = back;
    }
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

/// One 64-bit store to a UAR register. It is atomic because queues on different threads share the
/// plain registers. The barriers on both sides keep the compiler from merging or moving it.
///
/// # Safety
/// `register` is an aligned register of a mapped UAR.
#[inline(always)]
pub(crate) unsafe fn register_write(register: NonNull<u8>, value: u64) {
    // SAFETY: the caller's promise.
    unsafe { AtomicU64::from_ptr(register.as_ptr().cast()) }.store(value, Ordering::Relaxed)
}

/// One 64-byte block of a BlueFlame burst: four 16-byte stores in ascending order. The card ignores
/// what follows a WQE, so the third and fourth repeat the one before unless `units` reaches them.
///
/// # Safety
/// `register` is 64 aligned bytes of a BlueFlame register, and `block` a block of a send ring.
#[inline(always)]
pub(crate) unsafe fn register_write_block(register: NonNull<u8>, block: NonNull<u8>, units: u32) {
    // SAFETY: the caller's promise.
    unsafe {
        let (first, second) = (arch::load::<0>(block), arch::load::<16>(block));
        let third = if units > 2 {
            arch::load::<32>(block)
        } else {
            second
        };
        let fourth = if units > 3 {
            arch::load::<48>(block)
        } else {
            third
        };
        let register = register.cast::<[WO<arch::Vector>; 4]>().as_ref();
        for (unit, value) in register.iter().zip([first, second, third, fourth]) {
            unit.write(value);
        }
    }
}
