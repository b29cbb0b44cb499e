//! Keeps a forked child's doorbells from the card.
//!
//! A child inherits the UAR pages, and its copy of a sender would ring for the parent's QP: a
//! BlueFlame burst carries a whole request. Testing for that would cost every post, and
//! `MADV_DONTFORK` would leave a hole for the child's next mapping to be rung into. So the child
//! gets scratch memory in their place.
#![allow(unsafe_code)]

use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::{iter, process, ptr};

use memmap2::MmapRaw;
use nix::errno::Errno;

/// A place in a list that only grows, so that a child can walk it without a lock.
#[derive(Debug, Default)]
struct Place {
    /// Zero while the place is vacant.
    len: AtomicUsize,
    /// Null unless the pages are mapped.
    start: AtomicPtr<u8>,
    next: AtomicPtr<Place>,
}

static NEWEST: AtomicPtr<Place> = AtomicPtr::new(ptr::null_mut());

static FORKS: AtomicUsize = AtomicUsize::new(0);

fn install_handler() -> Result<(), Errno> {
    static INSTALLED: OnceLock<i32> = OnceLock::new();
    // SAFETY: the handler takes no lock and does not allocate.
    let install = || unsafe { libc::pthread_atfork(None, None, Some(cover_in_child)) };
    match *INSTALLED.get_or_init(install) {
        0 => Ok(()),
        errno => Err(Errno::from_raw(errno)),
    }
}

/// The process that made a value whose descriptors a forked child would share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin(usize);

impl Origin {
    pub(crate) fn here() -> Self {
        // If this fails, so does opening any device.
        let _ = install_handler();
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// False in a child of the C library's `fork`. It makes no system call.
    pub(crate) fn is_here(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

fn places() -> impl Iterator<Item = &'static Place> {
    // SAFETY: the list holds only leaked boxes.
    let follow = |link: &AtomicPtr<Place>| unsafe { link.load(Ordering::SeqCst).as_ref() };
    iter::successors(follow(&NEWEST), move |place| follow(&place.next))
}

fn take_place(len: usize) -> &'static Place {
    let take = |place: &&Place| {
        (place.len)
            .compare_exchange(0, len, Ordering::SeqCst, Ordering::SeqCst)
            .is_ok()
    };
    places().find(take).unwrap_or_else(|| {
        let place: &Place = Box::leak(Box::default());
        place.len.store(len, Ordering::SeqCst);
        // The closure never declines.
        let _ = NEWEST.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |newest| {
            place.next.store(newest, Ordering::SeqCst);
            Some(ptr::from_ref(place).cast_mut())
        });
        place
    })
}

extern "C" fn cover_in_child() {
    const RIGHTS: i32 = libc::PROT_READ | libc::PROT_WRITE;
    const FLAGS: i32 = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    FORKS.fetch_add(1, Ordering::Relaxed);
    for place in places() {
        let start = place.start.load(Ordering::SeqCst);
        let len = place.len.load(Ordering::SeqCst);
        if !start.is_null()
            // SAFETY: a listed range is a live `DoorbellPages`, which is written to but never read.
            && unsafe { libc::mmap(start.cast(), len, RIGHTS, FLAGS, -1, 0) } == libc::MAP_FAILED
        {
            process::abort();
        }
    }
}

/// A mapping of doorbell registers that only this process can ring.
#[derive(Debug)]
pub(crate) struct DoorbellPages {
    mapping: MmapRaw,
    place: &'static Place,
}

impl DoorbellPages {
    pub(crate) fn new(mapping: MmapRaw) -> Result<Self, Errno> {
        install_handler()?;
        let place = take_place(mapping.len());
        place.start.store(mapping.as_mut_ptr(), Ordering::SeqCst);
        Ok(Self { mapping, place })
    }

    pub(crate) fn as_mut_ptr(&self) -> *mut u8 {
        self.mapping.as_mut_ptr()
    }
}

impl Drop for DoorbellPages {
    fn drop(&mut self) {
        // Before the unmapping, or a child could cover whatever is mapped there next.
        self.place.start.store(ptr::null_mut(), Ordering::SeqCst);
        self.place.len.store(0, Ordering::SeqCst);
    }
}
