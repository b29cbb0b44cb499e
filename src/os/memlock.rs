//! Telling a locked-memory limit from the other causes of `ENOMEM`.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::page_size;
use crate::types::Error;

/// In bytes.
pub(crate) struct Memlock {
    pub(crate) limit: u64,
    pub(crate) pinned: u64,
}

impl Memlock {
    /// `None` if there is no limit.
    pub(crate) fn of_process() -> Option<Self> {
        let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
        (limit != RLIM_INFINITY).then(|| Self {
            limit,
            pinned: pinned_bytes().unwrap_or(0),
        })
    }

    /// Blames the locked-memory limit for the failure of a command that pins `asked` bytes, if the
    /// figures bear that out.
    pub(crate) fn blame(self, error: Error, asked: u64) -> Error {
        let Error::Kernel { operation, errno } = error else {
            return error;
        };
        let Self { limit, pinned } = self;
        // The kernel counts whole pages at each end, and a doorbell record's page.
        let slack = 3 * page_size() as u64;
        let over = pinned.saturating_add(asked).saturating_add(slack) > limit;
        if (errno == libc::ENOMEM && over) || (errno == libc::EPERM && limit == 0) {
            return Error::Memlock {
                operation,
                asked,
                pinned,
                limit,
                errno,
            };
        }
        error
    }
}

fn pinned_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmPin:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}
