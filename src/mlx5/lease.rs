//! The one pointer through which a queue owns a request's memory.

use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use super::shim::{AtomicU32, Ordering};

/// What kind of owner a [`Header`] begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OwnerKind {
    Pooled,
    Region,
    List,
}

/// The first field of everything that can be lent to the card.
#[repr(C)]
pub(crate) struct Header {
    state: AtomicU32,
    pub(crate) kind: OwnerKind,
    release: unsafe fn(NonNull<Header>),
}

impl Header {
    /// In its pool.
    const FREE: u32 = 0;
    /// Out, and one store gives it back.
    const EXCLUSIVE: u32 = 1;
    /// Out, and `release` gives it back.
    const MANAGED: u32 = 2;

    pub(crate) fn new(kind: OwnerKind, release: unsafe fn(NonNull<Header>)) -> Self {
        let state = if kind == OwnerKind::Pooled {
            Self::FREE
        } else {
            Self::MANAGED
        };
        Self {
            state: AtomicU32::new(state),
            kind,
            release,
        }
    }

    #[inline(always)]
    pub(crate) fn is_free(&self) -> bool {
        // The last holder's accesses come before the next one's.
        self.state.load(Ordering::Acquire) == Self::FREE
    }

    /// Called by a pool's one taker, on a free buffer.
    #[inline(always)]
    pub(crate) fn take(&self) {
        self.state.store(Self::EXCLUSIVE, Ordering::Relaxed);
    }

    /// Makes the drop of an exclusive buffer call `release`. It may race with that drop.
    pub(crate) fn manage(&self) {
        let (from, to) = (Self::EXCLUSIVE, Self::MANAGED);
        let _ = self
            .state
            .compare_exchange(from, to, Ordering::Relaxed, Ordering::Relaxed);
    }

    /// Gives a buffer back to its pool, which may free the header at once.
    ///
    /// # Safety
    /// The caller is the last holder of `header`.
    #[inline(always)]
    pub(crate) unsafe fn set_free(header: NonNull<Self>) {
        // SAFETY: a held header is live up to this store, which pairs with `is_free`.
        unsafe {
            (*header.as_ptr())
                .state
                .store(Self::FREE, Ordering::Release)
        }
    }
}

/// Ownership of a request's memory, or of nothing for inline data and raw segments.
#[repr(transparent)]
pub struct Lease(NonNull<Header>);

// SAFETY: every owner behind a header may be released on any thread.
unsafe impl Send for Lease {}
// SAFETY: a shared lease only reads its header.
unsafe impl Sync for Lease {}

impl Lease {
    /// Not null, because a null slot is a vacant one.
    const NOTHING: NonNull<Header> = NonNull::without_provenance(NonZeroUsize::MIN);

    #[inline(always)]
    pub(crate) const fn nothing() -> Self {
        Self(Self::NOTHING)
    }

    /// # Safety
    /// The caller gives up one hold on `header`, or passes on what `into_raw` returned.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(header: NonNull<Header>) -> Self {
        Self(header)
    }

    #[inline(always)]
    pub(crate) fn into_raw(self) -> NonNull<Header> {
        ManuallyDrop::new(self).0
    }

    #[inline(always)]
    pub(crate) fn as_raw(&self) -> NonNull<Header> {
        self.0
    }

    #[inline(always)]
    fn header(&self) -> Option<&Header> {
        if self.0 == Self::NOTHING {
            return None;
        }
        // SAFETY: a held header is live.
        Some(unsafe { self.0.as_ref() })
    }

    #[inline(always)]
    pub(crate) fn kind(&self) -> Option<OwnerKind> {
        self.header().map(|header| header.kind)
    }

    /// Whether dropping this is one store, with no lock, free or system call.
    #[inline(always)]
    pub(crate) fn is_exclusive(&self) -> bool {
        self.header()
            .is_some_and(|it| it.state.load(Ordering::Relaxed) == Header::EXCLUSIVE)
    }
}

impl Drop for Lease {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        unsafe fn release(header: NonNull<Header>) {
            // SAFETY: the caller gives up its hold on a live header.
            unsafe { ((*header.as_ptr()).release)(header) }
        }

        if self.is_exclusive() {
            // SAFETY: an exclusive buffer has no other holder.
            unsafe { Header::set_free(self.0) }
        } else if self.0 != Self::NOTHING {
            // SAFETY: this lease is one hold.
            unsafe { release(self.0) }
        }
    }
}
