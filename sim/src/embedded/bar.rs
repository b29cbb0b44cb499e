//! The pages of a card that a program maps: its UARs and its clocks. They are plain shared memory.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use memmap2::MmapRaw;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::pins::page_size;
use super::uverbs::abi::ClockInfo;
use crate::card::UarPage;

/// The CQ doorbell, and both halves of the two send registers.
const DOORBELLS: [usize; 5] = [0x20, 0x800, 0x900, 0xa00, 0xb00];
const UAR_SIZE: usize = 4096;

/// UAR numbers start here, which leaves the pages below for the clocks.
const FIRST_UAR: u64 = 16;

#[derive(Clone, Copy, Debug)]
pub(super) enum Page {
    RawClock,
    ClockInfo,
    Uar(UarPage),
}

#[derive(Debug)]
pub(super) struct Bar {
    file: File,
    map: MmapRaw,
    page_size: usize,
    /// The card's time when its tick counter was zero.
    epoch: Duration,
    clock_khz: u64,
    published_ticks: u64,
}

impl Bar {
    pub fn new(uar_pages: u32, clock_khz: u32, epoch: Duration) -> io::Result<Self> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create(c"mlx5-sim", flags)?);
        file.set_len((FIRST_UAR + u64::from(uar_pages)) * page_size())?;
        // Safe code can get the descriptor, and must not be able to cut mapped pages off.
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
        let map = MmapRaw::map_raw(&file)?;
        let mut bar = Self {
            file,
            map,
            page_size: page_size() as usize,
            epoch,
            clock_khz: clock_khz.into(),
            published_ticks: 0,
        };
        bar.publish_clock_info(0);
        Ok(bar)
    }

    fn offset(&self, page: Page) -> usize {
        self.page_size
            * match page {
                Page::RawClock => 0,
                Page::ClockInfo => 1,
                Page::Uar(UarPage(number)) => number as usize,
            }
    }

    pub fn share(&self, page: Page) -> io::Result<(OwnedFd, u64)> {
        Ok((self.file.try_clone()?.into(), self.offset(page) as u64))
    }

    /// Where our own mapping has the page.
    pub fn address(&self, page: Page) -> usize {
        self.map.as_mut_ptr().expose_provenance() + self.offset(page)
    }

    fn word(&self, page: Page, offset: usize) -> &AtomicU64 {
        let offset = self.offset(page) + offset;
        assert!(offset.is_multiple_of(8) && offset < self.map.len());
        // SAFETY: the word is aligned and inside a mapping that lives as long as `self`; we only use it atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    pub fn clear(&self, uar: UarPage) {
        for offset in (0..UAR_SIZE).step_by(8) {
            self.word(Page::Uar(uar), offset).store(0, Relaxed);
        }
    }

    /// Says whether any doorbell of the page has rung, and clears them. Every doorbell names a queue, so none is zero.
    pub fn take_doorbells(&self, uar: UarPage) -> bool {
        let mut rung = false;
        for offset in DOORBELLS {
            let doorbell = self.word(Page::Uar(uar), offset);
            // Acquire: the card must not read a doorbell record from before the doorbell that it has just erased.
            rung |= doorbell.load(Relaxed) != 0 && doorbell.swap(0, Acquire) != 0;
        }
        rung
    }

    pub fn set_clock(&mut self, ticks: u64, real_time: u64) {
        /// How far `real_time_h` lies past `internal_timer_h` in the initialisation segment.
        const REAL_TIME: usize = 0x40;
        self.word(Page::RawClock, 0).store(ticks.to_be(), Relaxed);
        self.word(Page::RawClock, REAL_TIME)
            .store(real_time.to_be(), Relaxed);
        if ticks.wrapping_sub(self.published_ticks) >= self.clock_khz * 1000 {
            self.publish_clock_info(ticks);
        }
    }

    /// Moves the point from which readers convert ticks, before their 64-bit product can overflow.
    fn publish_clock_info(&mut self, ticks: u64) {
        const SHIFT: u32 = 23;
        const COUNTER_MASK: u64 = (1 << 41) - 1;
        let multiplier = (1_000_000 << SHIFT) / self.clock_khz;
        let scaled = u128::from(ticks) * u128::from(multiplier);
        let fields = [
            (
                offset_of!(ClockInfo, nanos),
                (self.epoch.as_nanos() + (scaled >> SHIFT)) as u64,
            ),
            (offset_of!(ClockInfo, cycles), ticks),
            (
                offset_of!(ClockInfo, fraction),
                scaled as u64 & ((1 << SHIFT) - 1),
            ),
            (
                offset_of!(ClockInfo, mult),
                zerocopy::transmute!([multiplier as u32, SHIFT]),
            ),
            (offset_of!(ClockInfo, mask), COUNTER_MASK),
        ];
        let sequence = self.word(Page::ClockInfo, offset_of!(ClockInfo, sequence));
        let [count, _]: [u32; 2] = zerocopy::transmute!(sequence.load(Relaxed));
        sequence.store(zerocopy::transmute!([count.wrapping_add(1), 0]), Relaxed);
        // A reader that sees a new field must also see the odd sequence, and try again.
        fence(Release);
        for (offset, value) in fields {
            self.word(Page::ClockInfo, offset).store(value, Relaxed);
        }
        // Release: a reader that sees the even sequence sees every new field.
        sequence.store(zerocopy::transmute!([count.wrapping_add(2), 0]), Release);
        self.published_ticks = ticks;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_page_cannot_be_cut_off() -> io::Result<()> {
        let (descriptor, _) = Bar::new(1, 1000, Duration::ZERO)?.share(Page::ClockInfo)?;
        let refusal = File::from(descriptor)
            .set_len(0)
            .expect_err("a sealed file");
        assert_eq!(refusal.kind(), io::ErrorKind::PermissionDenied);
        Ok(())
    }
}
