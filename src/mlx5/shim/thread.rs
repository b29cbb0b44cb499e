//! Telling threads apart, for the lanes on which they give buffers back.

use std::arch::asm;

/// How many threads get a lane of their own in each pool. Any more share one.
pub(crate) const PRIVATE_LANES: usize = 15;

/// The address of the calling thread's control block, which no other live thread has.
///
/// It is one instruction. A `thread_local!` is two, and a call in a shared library.
#[inline(always)]
pub(crate) fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: the ELF ABI for thread-local storage keeps this value here for the thread's life.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
    }
    pointer
}
