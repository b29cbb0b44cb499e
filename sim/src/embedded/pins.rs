//! The pages that live objects have pinned, which are all that a card can reach.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::MmapRaw;

use super::caller::Caller;
use super::errno::{EFAULT, EINVAL, ENOMEM, EPERM, Result, require};
use crate::card::Memory;

pub(super) fn page_size() -> u64 {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// One object's hold on a run of whole pages.
#[derive(Debug)]
pub(super) struct Pin {
    pages: Range<u64>,
    writable: bool,
    /// The card's own mapping of a dma-buf. Such pages are the exporter's, and count against no limit.
    mapping: Option<MmapRaw>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Holds {
    all: u32,
    writable: u32,
}

#[derive(Debug, Default)]
struct Ledger {
    /// The holds on the addresses from each key up to the next.
    steps: BTreeMap<u64, Holds>,
    /// Pages count once for each pin, as they do in the kernel.
    charged: u64,
    limit: Option<u64>,
}

impl Ledger {
    fn at(&self, address: u64) -> Holds {
        self.steps
            .range(..=address)
            .next_back()
            .map(|(_, holds)| *holds)
            .unwrap_or_default()
    }

    fn adjust(&mut self, pin: &Pin, by: i32) {
        let ends = [pin.pages.start, pin.pages.end];
        for end in ends {
            self.steps.insert(end, self.at(end));
        }
        for (_, holds) in self.steps.range_mut(pin.pages.clone()) {
            holds.all = holds.all.wrapping_add_signed(by);
            holds.writable = holds
                .writable
                .wrapping_add_signed(by * i32::from(pin.writable));
        }
        for end in ends {
            if self.at(end) == self.at(end.saturating_sub(1)) {
                self.steps.remove(&end);
            }
        }
        if pin.mapping.is_none() {
            let size = (pin.pages.end - pin.pages.start) as i64;
            self.charged = self.charged.wrapping_add_signed(i64::from(by) * size);
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Pins(Mutex<Ledger>);

impl Pins {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Checks what `ib_umem_get` checks, in its order. The `Caller` vouches that the pages outlast the pin.
    pub fn pin(&self, _: Caller, address: u64, len: u64, writable: bool) -> Result<Pin> {
        let page = page_size();
        let end = address
            .checked_add(len)
            .and_then(|end| end.checked_next_multiple_of(page))
            .ok_or(EINVAL)?;
        let pin = Pin {
            pages: address / page * page..end,
            writable,
            mapping: None,
        };
        let mut ledger = self.ledger();
        let size = end - pin.pages.start;
        require(ledger.limit != Some(0), EPERM)?;
        require(len > 0 && size / page <= u32::MAX.into(), EINVAL)?;
        require(
            ledger
                .limit
                .is_none_or(|limit| ledger.charged + size <= limit),
            ENOMEM,
        )?;
        require(is_accessible(&pin), EFAULT)?;
        ledger.adjust(&pin, 1);
        Ok(pin)
    }

    /// Holds the pages of a mapping, which lasts until they are unpinned.
    pub fn attach(&self, mapping: MmapRaw, writable: bool) -> Pin {
        let (start, page) = (mapping.as_ptr().addr() as u64, page_size());
        let pin = Pin {
            pages: start / page * page..(start + mapping.len() as u64).next_multiple_of(page),
            writable,
            mapping: Some(mapping),
        };
        self.ledger().adjust(&pin, 1);
        pin
    }

    pub fn unpin(&self, pin: Pin) {
        self.ledger().adjust(&pin, -1);
    }

    pub fn set_limit(&self, bytes: Option<u64>) {
        self.ledger().limit = bytes;
    }

    pub fn limit(&self) -> Option<u64> {
        self.ledger().limit
    }

    pub fn charged(&self) -> u64 {
        self.ledger().charged
    }

    pub fn overlaps(&self, range: Range<u64>) -> bool {
        let ledger = self.ledger();
        !range.is_empty()
            && (ledger.at(range.start).all > 0
                || ledger.steps.range(range).any(|(_, holds)| holds.all > 0))
    }
}

/// Whether the pages are mapped with the access that the pin needs.
///
/// Protection is probed by faulting pages in. Past 16 MiB only the last page and an even spread of the others are
/// tried, so that registering a huge region does not take as much real memory.
fn is_accessible(pin: &Pin) -> bool {
    const WHOLE_UP_TO: u64 = 16 << 20;
    const PROBES: u64 = 256;
    let Range { start, end } = pin.pages;
    let at = |address: u64| ptr::without_provenance_mut(address as usize);
    let advice = if pin.writable {
        libc::MADV_POPULATE_WRITE
    } else {
        libc::MADV_POPULATE_READ
    };
    // SAFETY: populating changes no contents, and fails on addresses that are not mapped.
    let populate =
        |address, len: u64| unsafe { libc::madvise(at(address), len as usize, advice) } == 0;
    // SAFETY: an asynchronous msync only looks the range up.
    if unsafe { libc::msync(at(start), (end - start) as usize, libc::MS_ASYNC) } != 0 {
        return false;
    }
    if end - start <= WHOLE_UP_TO {
        return populate(start, end - start);
    }
    let page = page_size();
    let stride = ((end - start) / PROBES).next_multiple_of(page);
    (start..end)
        .step_by(stride as usize)
        .chain([end - page])
        .all(|address| populate(address, page))
}

// SAFETY: only pinned pages resolve. Whoever pinned them promised to keep them mapped, and free of references while the
// card may use them, until the object is destroyed; that takes the fabric's lock, which is held during every call into
// the network.
unsafe impl Memory for Pins {
    fn resolve(&self, address: u64, len: usize, write: bool) -> Option<NonNull<[u8]>> {
        let ledger = self.ledger();
        let holds = ledger.at(address);
        if (if write { holds.writable } else { holds.all }) == 0 {
            return None;
        }
        let (&end, _) = ledger.steps.range(address + 1..).next()?;
        let start = NonNull::new(ptr::with_exposed_provenance_mut(address as usize))?;
        Some(NonNull::slice_from_raw_parts(
            start,
            len.min((end - address) as usize),
        ))
    }
}
