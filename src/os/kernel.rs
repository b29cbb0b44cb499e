//! Whether the running kernel is new enough.
//!
//! `docs/hosts.md` lists what each version brought.
#![allow(unsafe_code)]

use std::ptr;

use nix::errno::Errno;

use crate::types::{Error, Result};

pub(crate) fn too_old(lack: &str) -> Error {
    let why = format!("it lacks {lack}; use Linux 5.14 or later, such as RHEL 9's");
    Error::unsupported("this kernel", why)
}

/// Asks for the newest feature that the driver needs, since vendors' version numbers say little.
pub(crate) fn check() -> Result<()> {
    // SAFETY: a length of zero touches no memory. The kernel still checks that it knows the advice.
    let result = unsafe { libc::madvise(ptr::null_mut(), 0, libc::MADV_POPULATE_WRITE) };
    match Errno::result(result) {
        Err(Errno::EINVAL) => Err(too_old("MADV_POPULATE_WRITE")),
        _ => Ok(()),
    }
}
