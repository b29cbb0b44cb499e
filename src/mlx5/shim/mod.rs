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
pub(crate) mod thread;

pub(crate) use arch::{
    body_before_release, flush_doorbell, owner_before_body, prefetch, racy_copy,
    record_before_doorbell, ring_before_record, store_before_load,
};

/// Entries in a device's user index table.
pub(crate) const USER_INDICES: usize = 1 << 18;

/// The most completions that a poll takes before it publishes its consumer index.
pub(crate) const POLL_BATCH: u32 = 32;

/// The most completion queues that one shared receive queue can feed at a time.
pub(crate) const CQS_PER_SRQ: usize = 128;

/// A value whose accesses are ordered by an atomic elsewhere.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Shared<T>(std::cell::UnsafeCell<T>);

impl<T> Shared<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(value.into())
    }

    /// # Safety
    /// The last write happened before this call, and the next happens after the borrow.
    #[inline]
    pub(crate) unsafe fn borrow(&self) -> &T {
        // SAFETY: no write overlaps the borrow.
        unsafe { &*self.0.get() }
    }

    /// # Safety
    /// Every other access happened before this call, or happens after the borrow.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn borrow_mut(&self) -> &mut T {
        // SAFETY: no other access overlaps the borrow.
        unsafe { &mut *self.0.get() }
    }
}

impl<T: Copy> Shared<T> {
    /// # Safety
    /// The last write happened before this read.
    #[inline]
    pub(crate) unsafe fn get(&self) -> T {
        // SAFETY: no write overlaps this read.
        unsafe { *self.borrow() }
    }

    /// # Safety
    /// Every other access happened before this write, or happens after it.
    #[inline]
    pub(crate) unsafe fn set(&self, value: T) {
        // SAFETY: no other access overlaps this write.
        unsafe { *self.borrow_mut() = value }
    }
}

/// Leaves a contended cache line to another core for about two microseconds on a recent x86-64.
#[cold]
pub(crate) fn back_off() {
    for _ in 0..80 {
        std::hint::spin_loop();
    }
}

/// [`USER_INDICES`] entries that take no memory until they are touched.
pub(crate) struct SparseTable<T>(MmapRaw, PhantomData<T>);

impl<T: Default> SparseTable<T> {
    /// # Safety
    /// All-zero bytes are `T::default()`, and `T` needs no drop.
    pub(crate) unsafe fn new() -> io::Result<Self> {
        let map = MmapOptions::new()
            .len(USER_INDICES * size_of::<T>())
            .no_reserve_swap()
            .map_anon()?;
        Ok(Self(map.into(), PhantomData))
    }

    pub(crate) fn first(&self) -> NonNull<T> {
        NonNull::new(self.0.as_mut_ptr().cast()).expect("a mapping is never at address zero")
    }
}

/// # Safety
/// `at` is ring memory that the card has given back.
#[inline]
pub(crate) unsafe fn ring_write<T: Copy>(at: NonNull<T>, value: T) {
    // SAFETY: nobody else is using that memory.
    unsafe { at.write(value) }
}

/// # Safety
/// `bytes.len()` bytes from `at` are ring memory that the card has given back.
#[inline(always)]
pub(crate) unsafe fn ring_write_bytes(at: NonNull<u8>, bytes: &[u8]) {
    let (from, to, len) = (bytes.as_ptr(), at.as_ptr(), bytes.len());
    // Two moves that may overlap cost less than a call, when the length is not a constant.
    // SAFETY: the card has given the destination back, so no slice that the caller holds overlaps it.
    unsafe {
        if len.wrapping_sub(8) > 64 - 8 {
            ptr::copy_nonoverlapping(from, to, len);
        } else if len > 32 {
            copy_both_ends::<32>(from, to, len);
        } else if len >= 16 {
            copy_both_ends::<16>(from, to, len);
        } else {
            copy_both_ends::<8>(from, to, len);
        }
    }
}

/// # Safety
/// As for `copy_nonoverlapping`, and `len` is from `WIDTH` to twice that.
#[inline(always)]
unsafe fn copy_both_ends<const WIDTH: usize>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: both copies lie inside the first `len` bytes.
    unsafe {
        ptr::copy_nonoverlapping(from, to, WIDTH);
        ptr::copy_nonoverlapping(from.add(len).sub(WIDTH), to.add(len).sub(WIDTH), WIDTH);
    }
}

/// # Safety
/// `at` is ring memory that nobody is writing, and any bytes are a valid `T`.
#[inline]
pub(crate) unsafe fn ring_read<T: Copy>(at: NonNull<T>) -> T {
    // SAFETY: nobody is writing that memory.
    unsafe { *ring_borrow(at) }
}

/// # Safety
/// As for `ring_read`, for all of `'a`.
#[inline]
pub(crate) unsafe fn ring_borrow<'a, T>(at: NonNull<T>) -> &'a T {
    // SAFETY: nobody writes that memory during the borrow.
    unsafe { at.as_ref() }
}

/// One word of a doorbell record.
///
/// # Safety
/// `at` is such a word, and stays mapped for `'a`.
#[inline(always)]
pub(crate) unsafe fn record_word<'a>(at: NonNull<u8>) -> &'a AtomicU32 {
    // SAFETY: the word stays mapped, and is only ever accessed atomically.
    unsafe { AtomicU32::from_ptr(at.as_ptr().cast()) }
}

/// The last byte of a CQE, which the card writes after the others.
///
/// # Safety
/// `at` is such a byte, and stays mapped for `'a`.
#[inline(always)]
pub(crate) unsafe fn owner_byte<'a>(at: NonNull<u8>) -> &'a AtomicU8 {
    // SAFETY: the byte stays mapped, and is only ever written atomically.
    unsafe { AtomicU8::from_ptr(at.as_ptr()) }
}

/// The 64 bytes of a CQE that are all zero for ever, and whose last may be given to `owner_byte`.
pub(crate) fn blank_cqe() -> NonNull<u8> {
    static BLANK: [AtomicU8; 64] = [const { AtomicU8::new(0) }; 64];
    NonNull::from(&BLANK).cast()
}

/// One 64-bit store to a UAR register. It is atomic because queues on different threads share the
/// plain registers. The barriers on both sides keep the compiler from merging or moving it.
///
/// # Safety
/// `register` is an aligned register of a mapped UAR.
#[inline(always)]
pub(crate) unsafe fn register_write(register: NonNull<u8>, value: u64) {
    // SAFETY: the register is mapped and aligned.
    unsafe { AtomicU64::from_ptr(register.as_ptr().cast()) }.store(value, Ordering::Relaxed)
}

/// A copy of a WQEBB, on its way to a BlueFlame register.
#[derive(Clone, Copy)]
pub(crate) struct WqebbCopy([arch::Vector; 4]);

impl WqebbCopy {
    /// Copies the first `ds` DS, which were each stored whole. The card ignores what follows a WQE,
    /// so the rest repeat the last of them.
    ///
    /// # Safety
    /// Nobody is writing `wqebb`.
    #[inline(always)]
    pub(crate) unsafe fn of_segments(wqebb: NonNull<u8>, ds: u32) -> Self {
        // SAFETY: the loads lie in the WQEBB.
        let load = |index| unsafe { wqebb.cast::<arch::Vector>().add(index).read() };
        let first = load(0);
        let second = if ds > 1 { load(1) } else { first };
        let third = if ds > 2 { load(2) } else { second };
        Self([first, second, third, if ds > 3 { load(3) } else { third }])
    }

    /// As `of_segments`, for a WQEBB that may have been stored in words.
    ///
    /// # Safety
    /// Nobody is writing `wqebb`.
    #[inline(always)]
    pub(crate) unsafe fn of_words(wqebb: NonNull<u8>, ds: u32) -> Self {
        // SAFETY: the loads lie in the WQEBB.
        unsafe {
            if ds > 4 {
                // Data that leaves the first WQEBB is never stored in words.
                return Self::of_segments(wqebb, ds);
            }
            let (first, second) = (wqebb.cast().read(), arch::load::<16>(wqebb));
            Self(match ds {
                ..=2 => [first, second, second, second],
                _ => [
                    first,
                    second,
                    arch::load::<32>(wqebb),
                    arch::load::<48>(wqebb),
                ],
            })
        }
    }

    /// Four 16-byte stores in ascending order.
    ///
    /// # Safety
    /// `register` is 64 aligned bytes of a BlueFlame register, which has one user (rule 6).
    #[inline(always)]
    pub(crate) unsafe fn store(self, register: NonNull<u8>) {
        // SAFETY: the register is mapped, and nobody else is using it.
        unsafe {
            let register = register.cast::<[WO<arch::Vector>; 4]>().as_ref();
            for (place, value) in register.iter().zip(self.0) {
                place.write(value);
            }
        }
    }
}

/// Copies a whole WQEBB to a BlueFlame register.
///
/// # Safety
/// `register` is 64 aligned bytes of a BlueFlame register, and nobody is writing `wqebb`.
#[inline(always)]
pub(crate) unsafe fn blueflame_next(register: NonNull<u8>, wqebb: NonNull<u8>) {
    // SAFETY: the load is the WQEBB, and the stores lie in those 64 bytes.
    unsafe { WqebbCopy::of_segments(wqebb, 4).store(register) }
}

/// Sixteen bytes of a WQE or a CQE, in a vector register.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Segment(arch::Vector);

impl Segment {
    // SAFETY: any bytes are a vector.
    pub(crate) const ZERO: Self = unsafe { std::mem::zeroed() };

    /// # Safety
    /// `at` is aligned, and nobody is writing it.
    #[inline(always)]
    pub(crate) unsafe fn load(at: NonNull<u128>) -> Self {
        // SAFETY: any bytes are a vector.
        unsafe { at.cast().read() }
    }

    #[inline(always)]
    pub(crate) fn from_bytes(bytes: [u8; 16]) -> Self {
        // SAFETY: any bytes are a vector.
        unsafe { std::mem::transmute(bytes) }
    }

    /// As `from_bytes`, for fields that have just been worked out. It puts them together in ordinary
    /// registers, where a vector would take three instructions for each.
    #[inline(always)]
    pub(crate) fn from_fields(bytes: [u8; 16]) -> Self {
        let [low, high]: [[u8; 8]; 2] = zerocopy::transmute!(bytes);
        Self(arch::from_words(
            u64::from_ne_bytes(low),
            u64::from_ne_bytes(high),
        ))
    }

    #[inline(always)]
    pub(crate) fn bytes(self) -> [u8; 16] {
        // SAFETY: a vector has no padding.
        unsafe { std::mem::transmute(self) }
    }

    /// Sets `bits` in the first word.
    #[inline(always)]
    pub(crate) fn or_low(self, bits: u64) -> Self {
        Self(arch::or_low(self.0, bits))
    }
}

/// Values for fields that nobody will read.
#[inline(always)]
pub(crate) fn any_bits() -> (u32, Segment) {
    let (word, vector) = arch::any_bits();
    (word, Segment(vector))
}
