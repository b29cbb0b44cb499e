//! Telling a locked-memory limit from the other causes of `ENOMEM`.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::context::{Context, page_size};
use crate::error::Error;

/// In bytes.
struct Memlock {
    limit: u64,
    pinned: u64,
}

impl Context {
    /// Blames the locked-memory limit for the failure of a command that pins `asked` bytes, if the
    /// figures bear that out.
    pub(super) fn blame_memlock(&self, error: Error, asked: u64) -> Error {
        let Error::Kernel { operation, errno } = error else {
            return error;
        };
        let Some(Memlock { limit, pinned }) = self.memlock() else {
            return error;
        };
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

    /// `None` if there is no limit.
    fn memlock(&self) -> Option<Memlock> {
        #[cfg(feature = "sim")]
        if let Some(card) = self.sim_card() {
            return Some(Memlock {
                limit: card.memlock_limit()?,
                pinned: card.pinned_bytes(),
            });
        }
        let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
        (limit != RLIM_INFINITY).then(|| Memlock {
            limit,
            pinned: pinned_bytes().unwrap_or(0),
        })
    }
}

fn pinned_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmPin:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}
