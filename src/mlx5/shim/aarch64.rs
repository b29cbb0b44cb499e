//! Barriers for aarch64. Rust's fences cover the inner-shareable domain, and the card is outside it.

use std::arch::asm;
use std::ptr::NonNull;

pub(super) type Vector = std::arch::aarch64::uint64x2_t;

/// # Safety
/// The 16 aligned bytes from `OFFSET` on are ring memory that nobody is writing.
#[inline(always)]
pub(super) unsafe fn load<const OFFSET: usize>(wqebb: NonNull<u8>) -> Vector {
    // SAFETY: the bytes are mapped, and nobody is writing them.
    unsafe { wqebb.add(OFFSET).cast().read() }
}

/// Keeps the card from seeing a record that counts a WQE before it can see that WQE.
#[inline(always)]
pub(crate) fn ring_before_record() {
    // SAFETY: a barrier only orders accesses.
    unsafe { asm!("dmb oshst", options(nostack, preserves_flags)) }
}

/// Keeps a write-combined doorbell from overtaking the record that the card then reads.
#[inline(always)]
pub(crate) fn record_before_doorbell() {
    // SAFETY: a barrier only orders accesses.
    unsafe { asm!("dsb st", options(nostack, preserves_flags)) }
}

/// Keeps a doorbell from waiting in a write-combining buffer, where the next one could pass it.
#[inline(always)]
pub(crate) fn flush_doorbell() {
    // SAFETY: a barrier only orders accesses.
    unsafe { asm!("dsb st", options(nostack, preserves_flags)) }
}

/// Keeps a CQE's body from being read before the owner bit says that the card has written it.
#[inline(always)]
pub(crate) fn owner_before_body() {
    // SAFETY: a barrier only orders accesses.
    unsafe { asm!("dmb oshld", options(nostack, preserves_flags)) }
}

/// Keeps the card from overwriting a CQE that is still being read.
#[inline(always)]
pub(crate) fn body_before_release() {
    // SAFETY: a barrier only orders accesses.
    unsafe { asm!("dmb oshld", options(nostack, preserves_flags)) }
}

/// Keeps two threads that each store a word, and then load the other's, from both seeing the old values.
#[inline(always)]
pub(crate) fn store_before_load() {
    // SAFETY: a barrier only orders accesses.
    unsafe { asm!("dmb ish", options(nostack, preserves_flags)) }
}

/// Copies bytes that the card or another thread may be writing. The compiler cannot see the
/// accesses, so a race gives a mix of old and new bytes and nothing worse.
///
/// # Safety
/// Both ranges are mapped, and no Rust reference to `to` is in use.
#[inline]
pub(crate) unsafe fn racy_copy(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: both ranges are mapped, and the loops touch exactly `len` bytes of each range.
    unsafe {
        asm!(
            "2: cmp {len}, #16",
            "b.lo 3f",
            "ldp {low}, {high}, [{from}], #16",
            "stp {low}, {high}, [{to}], #16",
            "sub {len}, {len}, #16",
            "b 2b",
            "3: cbz {len}, 4f",
            "ldrb {low:w}, [{from}], #1",
            "strb {low:w}, [{to}], #1",
            "sub {len}, {len}, #1",
            "b 3b",
            "4:",
            to = inout(reg) to => _,
            from = inout(reg) from => _,
            len = inout(reg) len => _,
            low = out(reg) _,
            high = out(reg) _,
            options(nostack),
        );
    }
}

/// Starts to fetch a cache line. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(at: *const u8) {
    // SAFETY: a prefetch cannot fault.
    unsafe { asm!("prfm pldl1keep, [{}]", in(reg) at, options(readonly, nostack, preserves_flags)) }
}

#[inline(always)]
pub(super) fn or_low(vector: Vector, bits: u64) -> Vector {
    use std::mem::transmute;
    // SAFETY: any 16 bytes are both a vector and two words.
    unsafe {
        let [low, high] = transmute::<Vector, [u64; 2]>(vector);
        transmute::<[u64; 2], Vector>([low | bits, high])
    }
}

#[inline(always)]
pub(super) fn from_words(low: u64, high: u64) -> Vector {
    // SAFETY: any two words are a vector.
    unsafe { std::mem::transmute([low, high]) }
}

/// Zeros cost nothing here.
#[inline(always)]
pub(super) fn any_bits() -> (u32, Vector) {
    (0, from_words(0, 0))
}
