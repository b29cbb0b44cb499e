//! What the driver needs of Linux beyond RDMA: fork, network interfaces, and memory.

pub(crate) mod alarm;
pub(crate) mod backing;
pub(crate) mod fork;
pub(crate) mod interface;
pub(crate) mod kernel;
pub(crate) mod mapping;
pub(crate) mod memberships;
pub(crate) mod memlock;
pub(crate) mod namespace;
#[cfg(feature = "smoltcp")]
pub(crate) mod netlink;
pub(crate) mod placement;
pub(crate) mod sysfs;
pub(crate) mod watched;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No critical section leaves its state half changed, and a drop must not panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[allow(unsafe_code)]
pub(crate) fn page_size() -> usize {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The size of the processor's cache lines, or zero if the C library does not know it.
#[allow(unsafe_code)]
pub(crate) fn cache_line() -> usize {
    /// `_SC_LEVEL1_DCACHE_LINESIZE`, which libc declares only for glibc.
    const NAME: libc::c_int = 190;
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(NAME) }.try_into().unwrap_or(0)
}
