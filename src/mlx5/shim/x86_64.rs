//! Barriers for x86-64, where ordinary memory is already ordered for the card.

use std::arch::asm;
use std::ptr::NonNull;

pub(super) type Vector = std::arch::x86_64::__m128i;

/// Loads a unit of a new WQE in halves, as it was stored. One load that spans two pending stores
/// has to wait for both to reach the cache, which would double the time of a post.
///
/// # Safety
/// The 16 bytes from `OFFSET` on are ring memory that nobody is writing.
#[inline(always)]
pub(super) unsafe fn load<const OFFSET: usize>(block: NonNull<u8>) -> Vector {
    let unit;
    // SAFETY: the caller's promise.
    unsafe {
        asm!(
            "movq {unit}, qword ptr [{block} + {offset}]",
            "movhps {unit}, qword ptr [{block} + {offset} + 8]",
            unit = out(xmm_reg) unit,
            block = in(reg) block.as_ptr(),
            offset = const OFFSET,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    unit
}

/// Turns the 16-bit index in the low bytes to or from big-endian, and keeps the other bytes. The
/// compiler would take the word apart for that.
#[inline(always)]
pub(crate) fn swap_index(mut word: u64) -> u64 {
    // SAFETY: it only swaps the low two bytes of a register.
    unsafe { asm!("rol {:x}, 8", inout(reg) word, options(pure, nomem, nostack)) };
    word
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

/// Copies bytes that the card or another thread may be writing. The compiler cannot see the
/// accesses, so a race gives a mix of old and new bytes and nothing worse.
///
/// # Safety
/// Both ranges are mapped, and no Rust reference to `to` is in use.
#[inline]
pub(crate) unsafe fn racy_copy(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller's promise; the ABI keeps the direction flag clear.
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
