//! Barriers for x86-64, where ordinary memory is already ordered for the card.

use std::arch::asm;
use std::ptr::NonNull;

pub(super) type Vector = std::arch::x86_64::__m128i;

/// Loads a DS of a new WQE in halves, as it was stored. One load that spans two pending stores
/// has to wait for both to reach the cache, which would double the time of a post.
///
/// # Safety
/// The 16 bytes from `OFFSET` on are ring memory that nobody is writing.
#[inline(always)]
pub(super) unsafe fn load<const OFFSET: usize>(wqebb: NonNull<u8>) -> Vector {
    let ds;
    // SAFETY: the bytes are mapped, and nobody is writing them.
    unsafe {
        asm!(
            "movq {ds}, qword ptr [{wqebb} + {offset}]",
            "movhps {ds}, qword ptr [{wqebb} + {offset} + 8]",
            ds = out(xmm_reg) ds,
            wqebb = in(reg) wqebb.as_ptr(),
            offset = const OFFSET,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    ds
}

/// Starts to fetch a cache line. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(at: *const u8) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: every x86-64 processor has SSE, and a prefetch cannot fault.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
}

#[inline(always)]
fn compiler_barrier() {
    // SAFETY: no instruction is emitted.
    unsafe { asm!("", options(nostack, preserves_flags)) }
}

#[inline(always)]
fn store_fence() {
    // SAFETY: `sfence` only orders stores.
    unsafe { asm!("sfence", options(nostack, preserves_flags)) }
}

/// Keeps the card from seeing a record that counts a WQE before it can see that WQE.
#[inline(always)]
pub(crate) fn ring_before_record() {
    compiler_barrier();
}

/// Keeps a write-combined doorbell from overtaking the record that the card then reads.
#[inline(always)]
pub(crate) fn record_before_doorbell() {
    store_fence();
}

/// Keeps a doorbell from waiting in a write-combining buffer, where the next one could pass it.
#[inline(always)]
pub(crate) fn flush_doorbell() {
    store_fence();
}

/// Keeps a CQE's body from being read before the owner bit says that the card has written it.
#[inline(always)]
pub(crate) fn owner_before_body() {
    compiler_barrier();
}

/// Keeps the card from overwriting a CQE that is still being read.
#[inline(always)]
pub(crate) fn body_before_release() {
    compiler_barrier();
}

/// Keeps two threads that each store a word, and then load the other's, from both seeing the old values.
#[inline(always)]
pub(crate) fn store_before_load() {
    // SAFETY: a barrier only orders accesses.
    unsafe { asm!("mfence", options(nostack, preserves_flags)) }
}

/// Copies bytes that the card or another thread may be writing. The compiler cannot see the
/// accesses, so a race gives a mix of old and new bytes and nothing worse.
///
/// # Safety
/// Both ranges are mapped, and no Rust reference to `to` is in use.
#[inline]
pub(crate) unsafe fn racy_copy(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: both ranges are mapped, and the ABI keeps the direction flag clear.
    unsafe {
        asm!(
            "rep movsb",
            inout("rdi") to => _,
            inout("rsi") from => _,
            inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
    }
}

#[inline(always)]
pub(super) fn or_low(vector: Vector, bits: u64) -> Vector {
    use std::arch::x86_64::{_mm_cvtsi64_si128, _mm_or_si128};
    // SAFETY: every x86-64 processor has SSE2, and the assembly has no instruction.
    unsafe {
        let mut low = _mm_cvtsi64_si128(bits as i64);
        // Otherwise the compiler takes the vector apart again, at five instructions a post.
        asm!("/* {} */", inout(xmm_reg) low, options(pure, nomem, nostack, preserves_flags));
        _mm_or_si128(vector, low)
    }
}

#[inline(always)]
pub(super) fn from_words(low: u64, high: u64) -> Vector {
    // SAFETY: every x86-64 processor has SSE2.
    unsafe { std::arch::x86_64::_mm_set_epi64x(high as i64, low as i64) }
}

/// Whatever two registers hold. For fields that nobody will read, it saves a poll clearing them.
#[inline(always)]
pub(super) fn any_bits() -> (u32, Vector) {
    let (word, vector);
    // SAFETY: no instruction is emitted, and any bits are valid for both.
    unsafe {
        asm!("/* {:e} {} */", out(reg) word, out(xmm_reg) vector, options(nomem, nostack, preserves_flags));
    }
    (word, vector)
}
