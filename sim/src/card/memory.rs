//! The card's view of memory.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};

/// Turns the addresses that a card is given into pointers of this process.
///
/// # Safety
///
/// What `resolve` returns must be valid for reads, and for writes when `write` is set, until the
/// [`Network`](super::Network) call that asked for it returns. No Rust reference may cover it then.
pub unsafe trait Memory: Send + Sync {
    /// Returns a nonempty run of at most `len` contiguous bytes that starts at `address`, or `None`
    /// where nothing is pinned. `len` is never 0.
    fn resolve(&self, address: u64, len: usize, write: bool) -> Option<NonNull<[u8]>>;
}

/// Where a ring or the bytes of a memory key lie, in the addresses of the card's [`Memory`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Region {
    /// Contiguous addresses.
    Range {
        /// The first byte.
        address: u64,
        /// The size in bytes.
        len: u64,
    },
    /// A list of pages.
    Pages {
        /// Each page's address. Bits below the page size are ignored.
        pages: Vec<u64>,
        /// The logarithm of the page size in bytes.
        page_shift: u8,
        /// Where in the first page the region starts, in bytes.
        offset: u64,
    },
}

impl Region {
    /// The size in bytes. A page size that no address space holds counts as nothing.
    pub(super) fn len(&self) -> u64 {
        match self {
            Self::Range { len, .. } => *len,
            Self::Pages {
                pages,
                page_shift,
                offset,
            } => {
                let page = 1u64.checked_shl(u32::from(*page_shift)).unwrap_or(0);
                page.saturating_mul(pages.len() as u64)
                    .saturating_sub(*offset)
            }
        }
    }

    /// The address of the byte at `at`, and how many contiguous bytes start there.
    fn locate(&self, at: u64) -> Option<(u64, u64)> {
        match self {
            Self::Range { address, len } if at < *len => Some((address.checked_add(at)?, len - at)),
            Self::Range { .. } => None,
            Self::Pages {
                pages,
                page_shift,
                offset,
            } => {
                let size = 1u64.checked_shl(u32::from(*page_shift))?;
                let at = at.checked_add(*offset)?;
                let page = pages.get((at >> page_shift) as usize)?;
                let within = at & (size - 1);
                Some((page & !(size - 1) | within, size - within))
            }
        }
    }
}

/// An access at this address, or this offset of a region, found no memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Unpinned(pub u64);

/// A card's access to its memory.
pub(super) struct Dma(pub Arc<dyn Memory>);

impl Dma {
    fn run(&self, address: u64, len: u64, write: bool) -> Result<(*mut u8, usize), Unpinned> {
        match self.0.resolve(address, len as usize, write) {
            Some(run) if !run.is_empty() => Ok((run.as_ptr().cast(), run.len().min(len as usize))),
            _ => Err(Unpinned(address)),
        }
    }

    fn run_in(
        &self,
        region: &Region,
        at: u64,
        len: u64,
        write: bool,
    ) -> Result<(*mut u8, usize), Unpinned> {
        match region.locate(at) {
            Some((address, room)) => self.run(address, len.min(room), write),
            None => Err(Unpinned(at)),
        }
    }

    /// Copies bytes out of a ring.
    pub fn read(&self, region: &Region, at: u64, into: &mut [u8]) -> Result<(), Unpinned> {
        let mut done = 0;
        while done < into.len() {
            let left = (into.len() - done) as u64;
            let (start, len) = self.run_in(region, at + done as u64, left, false)?;
            // SAFETY: `Memory` vouches for `len` readable bytes, and `len` fits what is left of `into`.
            unsafe { ptr::copy(start, into.as_mut_ptr().add(done), len) };
            done += len;
        }
        Ok(())
    }

    /// Writes a ring entry so that whoever sees its last byte sees the rest, and the payload too.
    pub fn publish(&self, region: &Region, at: u64, entry: &[u8]) -> Result<(), Unpinned> {
        let mut done = 0;
        while done < entry.len() {
            let left = entry.len() - done;
            let (start, len) = self.run_in(region, at + done as u64, left as u64, true)?;
            let plain = if len == left { len - 1 } else { len };
            // SAFETY: `Memory` vouches for `len` writable bytes, and `len` fits what is left of `entry`.
            unsafe {
                ptr::copy(entry.as_ptr().add(done), start, plain);
                if plain < len {
                    // Release: a poller that acquires the owner byte must not read an older body.
                    AtomicU8::from_ptr(start.add(plain))
                        .store(entry[done + plain], Ordering::Release);
                }
            }
            done += len;
        }
        Ok(())
    }

    fn with_word<T>(
        &self,
        address: u64,
        write: bool,
        act: impl FnOnce(&AtomicU32) -> T,
    ) -> Result<T, Unpinned> {
        let (start, len) = self.run(address, 4, write)?;
        if len < 4 || !start.addr().is_multiple_of(4) {
            return Err(Unpinned(address));
        }
        // SAFETY: the four bytes are aligned, and `Memory` keeps them valid for longer than `act` runs.
        Ok(act(unsafe { AtomicU32::from_ptr(start.cast()) }))
    }

    /// Reads a word of a doorbell record.
    pub fn record(&self, address: u64) -> Result<u32, Unpinned> {
        // Acquire: the entries that the word counts must not be read, or overwritten, before it.
        self.with_word(address, false, |word| {
            u32::from_be(word.load(Ordering::Acquire))
        })
    }

    /// Takes a word of a doorbell record and leaves all ones, unless it already holds that.
    pub fn take_record(&self, address: u64) -> Result<Option<u32>, Unpinned> {
        self.with_word(address, true, |word| {
            // Only the card stores all ones, so what the swap takes is never that.
            let fresh = word.load(Ordering::Relaxed) != u32::MAX;
            fresh.then(|| u32::from_be(word.swap(u32::MAX, Ordering::Acquire)))
        })
    }

    /// Appends `len` bytes of `region` to `buffer`.
    pub fn map(
        &self,
        region: &Region,
        at: u64,
        len: u64,
        buffer: &mut Buffer,
    ) -> Result<(), Unpinned> {
        let mut done = 0;
        while done < len {
            let (start, run) =
                self.run_in(region, at.saturating_add(done), len - done, buffer.writable)?;
            buffer.runs.push((start, run));
            buffer.len += run;
            done += run as u64;
        }
        Ok(())
    }
}

/// Scattered bytes, through which a message moves from memory to memory with no copy between.
///
/// Its pointers are good only during one call into the network. It is not `Send`, and the network
/// is, so the compiler keeps it from being stored there.
#[derive(Clone)]
pub(super) struct Buffer<'a> {
    runs: Vec<(*mut u8, usize)>,
    len: usize,
    writable: bool,
    borrowed: PhantomData<&'a [u8]>,
}

impl<'a> Buffer<'a> {
    /// An empty buffer, to be read from.
    pub fn source() -> Self {
        Self {
            runs: Vec::new(),
            len: 0,
            writable: false,
            borrowed: PhantomData,
        }
    }

    /// An empty buffer, to be written to or read from.
    pub fn sink() -> Self {
        Self {
            runs: Vec::new(),
            len: 0,
            writable: true,
            borrowed: PhantomData,
        }
    }

    /// A source that holds `bytes`.
    pub fn of(bytes: &'a [u8]) -> Self {
        let mut buffer = Self::source();
        buffer.push(bytes);
        buffer
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Appends the card's own bytes, after which the buffer is only a source.
    pub fn push(&mut self, bytes: &'a [u8]) {
        self.writable = false;
        self.runs.push((bytes.as_ptr().cast_mut(), bytes.len()));
        self.len += bytes.len();
    }

    /// Drops up to `count` bytes from the front.
    pub fn skip(&mut self, mut count: usize) {
        for (start, len) in &mut self.runs {
            let cut = count.min(*len);
            *start = start.wrapping_add(cut);
            *len -= cut;
            self.len -= cut;
            count -= cut;
        }
    }

    /// Copies the first bytes out, as many as both sides have.
    pub fn read(&self, into: &mut [u8]) {
        let mut sink = Buffer::sink();
        sink.runs.push((into.as_mut_ptr(), into.len()));
        sink.fill(self);
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.read(&mut bytes);
        bytes
    }

    /// Copies the first bytes of `source` in, as many as both sides have.
    pub fn fill(&self, source: &Buffer) {
        assert!(self.writable, "a source was used as a sink");
        let (mut to, mut to_done, mut from, mut from_done) = (0, 0, 0, 0);
        while to < self.runs.len() && from < source.runs.len() {
            let ((target, room), (origin, available)) = (self.runs[to], source.runs[from]);
            let count = (room - to_done).min(available - from_done);
            // SAFETY: each run came from `Memory` during this call or from a borrow that still lasts,
            // the sink's runs are writable, and `count` stays within both. The two may overlap.
            unsafe { ptr::copy(origin.add(from_done), target.add(to_done), count) };
            to_done += count;
            from_done += count;
            if to_done == room {
                (to, to_done) = (to + 1, 0);
            }
            if from_done == available {
                (from, from_done) = (from + 1, 0);
            }
        }
    }

    /// Inverts the last byte, as a broken card would.
    pub fn corrupt(&self) {
        let mut last = self.clone();
        last.skip(self.len.saturating_sub(1));
        let mut byte = [0];
        last.read(&mut byte);
        last.fill(&Buffer::of(&[!byte[0]]));
    }
}
