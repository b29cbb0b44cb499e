//! The card's timestamps, and their conversion to its PTP time.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use memmap2::MmapRaw;

use crate::mlx5::completion::Completion;
use crate::types::Result;
use crate::uverbs_ioctl::ptp::PtpDevice;
use crate::verbs::Device;
use crate::verbs::conversion::{Converter, Scale};
use crate::verbs::reckoning::Reckoning;

/// A reading of one card's clock. The [`Clock`] of the same [`Device`] converts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Timestamp(u64);

impl Timestamp {
    /// The reading that [`ticks`](Self::ticks) gave.
    #[inline]
    pub const fn from_ticks(ticks: u64) -> Self {
        Self(ticks)
    }

    /// The count, which goes up at [`Capabilities::clock_khz`](crate::Capabilities::clock_khz).
    /// In real-time mode it is seconds in the high word and nanoseconds in the low one.
    #[inline]
    pub const fn ticks(self) -> u64 {
        self.0
    }
}

/// A time on a card's PTP clock.
///
/// It is not the system's time. Under `ptp4l` it is usually TAI, which is ahead of UTC. With no
/// daemon it starts from the system's time when the driver loads, and drifts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PtpTime(u64);

impl PtpTime {
    /// The time that [`as_nanos`](Self::as_nanos) gave.
    #[inline]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// The nanoseconds since the clock's epoch.
    #[inline]
    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    /// The time since `earlier`, unless that is later.
    #[inline]
    pub fn duration_since(self, earlier: Self) -> Option<Duration> {
        self.0.checked_sub(earlier.0).map(Duration::from_nanos)
    }
}

/// Seconds, with nine decimals.
impl fmt::Display for PtpTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = Duration::from_nanos(self.0);
        write!(f, "{}.{:09}", time.as_secs(), time.subsec_nanos())
    }
}

impl Completion {
    /// The card's stamp on this completion, for any kind of request.
    ///
    /// A failure has none. Nor has an unsignalled request, such as any but the last of a batch, since
    /// the card writes nothing for it: make it [`signalled`](crate::Request::signalled).
    #[inline(always)]
    pub fn timestamp(&self) -> Option<Timestamp> {
        self.ticks().map(Timestamp)
    }
}

/// The words of `struct mlx5_ib_clock_info`, up to the last that a conversion needs.
type Page = [AtomicU64; 6];

impl Scale {
    /// The scale, and the sequence number of the update that it belongs to.
    #[inline]
    fn read([sequence, fields @ ..]: &Page) -> (Self, u32) {
        const UPDATING: u64 = 1;
        // The page is read-only, where only relaxed loads are allowed, so fences order them.
        loop {
            let before = sequence.load(Ordering::Relaxed);
            // The fields must be no older than the sequence number that vouches for them.
            fence(Ordering::Acquire);
            let [nanos, ticks, fraction, rate, mask] =
                fields.each_ref().map(|word| word.load(Ordering::Relaxed));
            // A field from the next update must come with a changed sequence number.
            fence(Ordering::Acquire);
            if before & UPDATING == 0 && sequence.load(Ordering::Relaxed) == before {
                let scale = Self {
                    nanos,
                    ticks,
                    fraction,
                    multiplier: rate as u32,
                    shift: (rate >> 32) as u32,
                    mask,
                };
                return (scale, before as u32);
            }
            std::hint::spin_loop();
        }
    }
}

/// The page of the card's initialisation segment that holds its clocks.
struct Registers {
    page: MmapRaw,
    /// Where `internal_timer_h` lies.
    counter: usize,
}

impl Registers {
    /// How far `real_time_h` lies past `internal_timer_h`.
    const REAL_TIME: usize = 0x40;

    /// Reads a clock across PCIe, as two big-endian words.
    fn read(&self, past_counter: usize) -> u64 {
        let word = |at: usize| {
            let at = self.counter + past_counter + at;
            assert!(at.is_multiple_of(4) && at < self.page.len());
            // SAFETY: the word is aligned and inside the mapping, which lives as long as `self`.
            let word = unsafe { self.page.as_ptr().add(at).cast::<u32>().read_volatile() };
            // The low word must be read between the two readings of the high one.
            fence(Ordering::Acquire);
            u64::from(u32::from_be(word))
        };
        loop {
            let (high, low) = (word(0), word(4));
            if word(0) == high {
                return high << 32 | low;
            }
        }
    }
}

struct Shared {
    /// The kernel's conversion of the counter. Real-time stamps need none.
    scale: Option<MmapRaw>,
    registers: Option<Registers>,
    /// Tells the counter's lap, where there are no `registers`.
    reckoning: Option<Reckoning>,
    /// Takes the place of `registers`, once `now` has needed it.
    ptp_device: OnceLock<PtpDevice>,
    /// The sequence number of an update of the kernel's page, above the counter's lap at that update.
    lap: AtomicU64,
    device: Device,
}

/// Reads a card's clock and converts its timestamps, with no system call and no lock. It follows a
/// PTP daemon's steering. Clones are handles to the same one.
#[derive(Clone)]
pub struct Clock(Arc<Shared>);

impl Device {
    /// Maps this card's clock, and the page that converts its timestamps.
    ///
    /// A kernel with pages above 4 KiB does not map the clock. There this also waits for the stamp of
    /// a no-op on a QP of its own, to tell old stamps from new ones by.
    pub fn clock(&self) -> Result<Clock> {
        let counter = self.context().map_counter()?;
        self.clock_with(counter.map(|(page, counter)| Registers { page, counter }))
    }

    fn clock_with(&self, registers: Option<Registers>) -> Result<Clock> {
        /// No finished update has an odd sequence number.
        const NO_UPDATE: u64 = 1 << 32;
        let context = self.context();
        let scale = (!context.real_time_stamps()).then(|| context.map_clock_info());
        let scale = scale.transpose()?;
        let reckoning = (scale.is_some() && registers.is_none()).then(|| Reckoning::new(self));
        Ok(Clock(Arc::new(Shared {
            scale,
            registers,
            reckoning: reckoning.transpose()?,
            ptp_device: OnceLock::new(),
            lap: AtomicU64::new(NO_UPDATE),
            device: self.clone(),
        })))
    }
}

impl Clock {
    /// The conversion as it is now, for a burst of stamps.
    ///
    /// The first call after each of the kernel's updates reads the card's counter across PCIe.
    #[inline]
    pub fn converter(&self) -> Converter {
        let Some(page) = &self.0.scale else {
            return Converter::real_time();
        };
        // SAFETY: the mapping is a whole page, lives as long as `self`, and is only read atomically.
        let (scale, sequence) = Scale::read(unsafe { &*page.as_ptr().cast() });
        let known = self.0.lap.load(Ordering::Relaxed);
        let lap = if (known >> 32) as u32 == sequence {
            Some(known & u64::from(u32::MAX))
        } else {
            self.find_lap(scale, sequence)
        };
        Converter::free_running(scale, lap)
    }

    /// The kernel publishes only 41 bits of its reading, but stamps have the counter's whole width.
    /// It reads more than once a lap, so its reading is the last with those bits.
    #[cold]
    fn find_lap(&self, scale: Scale, sequence: u32) -> Option<u64> {
        let reading = match &self.0.registers {
            Some(registers) => {
                let now = registers.read(0);
                // A card that has gone reads as all ones, and once the kernel knows, as zero.
                Some(scale.reading_before(now)).filter(|&it| it <= now && now != u64::MAX)?
            }
            None => self.0.reckoning.as_ref()?.reading(scale),
        };
        let lap = reading.unbounded_shr(scale.mask.count_ones());
        let known = u64::from(sequence) << 32 | lap;
        self.0.lap.store(known, Ordering::Relaxed);
        Some(lap)
    }

    /// The card's time now. It costs three reads across PCIe.
    ///
    /// A kernel with pages above 4 KiB does not map the card's clock. There it is a system call on
    /// the card's `/dev/ptp` device, which the caller must be allowed to read.
    ///
    /// # Errors
    /// Without that permission, and once the card has been removed.
    #[doc(alias = "ibv_query_rt_values_ex")]
    pub fn now(&self) -> Result<PtpTime> {
        let Some(registers) = &self.0.registers else {
            return self.ask_kernel();
        };
        let real_time = self.0.scale.is_none();
        let ticks = registers.read(if real_time { Registers::REAL_TIME } else { 0 });
        if ticks == 0 || ticks == u64::MAX {
            self.0.device.check_health()?;
        }
        Ok(self.time(Timestamp(ticks)))
    }

    #[cold]
    fn ask_kernel(&self) -> Result<PtpTime> {
        let ptp_device = match self.0.ptp_device.get() {
            Some(open) => open,
            None => {
                let opened = self.0.device.context().open_ptp_device()?;
                self.0.ptp_device.get_or_init(|| opened)
            }
        };
        Ok(PtpTime(ptp_device.now()?.as_nanos() as u64))
    }

    /// When the card made that stamp.
    ///
    /// For a stamp of any age this takes the clock to have run at its present rate since.
    /// [`Converter::time`] refuses an old stamp instead, and is cheaper in a burst.
    #[inline]
    #[doc(alias = "ibv_wc_read_completion_wallclock_ns")]
    pub fn time(&self, stamp: Timestamp) -> PtpTime {
        self.converter().extrapolate(stamp)
    }

    /// The time from one stamp to another, unless `earlier` is the later. A step of the clock in
    /// between shows only in real-time mode.
    #[inline]
    pub fn between(&self, earlier: Timestamp, later: Timestamp) -> Option<Duration> {
        let converter = self.converter();
        let [earlier, later] = [earlier, later].map(|stamp| converter.extrapolate(stamp));
        later.duration_since(earlier)
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Clock").field(&self.0.device).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::thread;

    use super::*;

    const NOW: u64 = 1_800_000_000_000_000_000;

    #[test]
    fn a_reader_waits_out_an_update() {
        let page: Page = [1, 7, 0, 0, 0, 0].map(AtomicU64::new);
        let started = AtomicBool::new(false);
        thread::scope(|threads| {
            let reader = threads.spawn(|| {
                started.store(true, Ordering::Relaxed);
                Scale::read(&page).0
            });
            while !started.load(Ordering::Relaxed) {
                thread::yield_now();
            }
            thread::sleep(Duration::from_millis(5));
            page[2].store(7, Ordering::Relaxed);
            page[0].store(2, Ordering::Release);
            let scale = reader.join().unwrap();
            assert_eq!((scale.nanos, scale.ticks), (7, 7));
        });
    }

    #[test]
    fn the_ptp_device_agrees_with_the_mapped_clock() -> Result<()> {
        let Ok(name) = std::env::var("MLX5_TEST_DEVICE") else {
            eprintln!("skipped: only a real kernel has a PTP device");
            return Ok(());
        };
        let clock = Device::open(&name)?.clock()?;
        let readings = [clock.now()?, clock.ask_kernel()?, clock.now()?];
        assert!(readings.is_sorted(), "{readings:?}");
        Ok(())
    }

    #[test]
    fn without_the_counter_an_old_stamp_is_still_told_from_a_new_one() -> Result<()> {
        let fabric = mlx5_sim::Fabric::stepped(1);
        let device = Device::open_sim(&fabric.add_card(mlx5_sim::Profile::roce()))?;
        let lap = Duration::from_millis((1 << 41) / device.capabilities().clock_khz);
        fabric.advance(lap * 7 / 2);
        let (blind, seeing) = (device.clock_with(None)?, device.clock()?);
        let stamp = || Timestamp(seeing.0.registers.as_ref().unwrap().read(0));
        for laps in [0.0, 0.1, 0.3, 1.0, 0.45, 5.0, 0.9, 2.7] {
            let old = stamp();
            fabric.advance(lap.mul_f64(laps));
            let (converter, new) = (blind.converter(), stamp());
            assert_eq!(converter.time(new), Some(seeing.time(new)));
            assert_eq!(converter.time(old), seeing.converter().time(old));
            assert!(laps < 0.9 || converter.time(old).is_none());
            assert_eq!(blind.time(old), seeing.time(old));
        }
        Ok(())
    }

    #[test]
    fn a_time_prints_as_seconds() {
        assert_eq!(PtpTime(NOW + 42).to_string(), "1800000000.000000042");
    }
}
