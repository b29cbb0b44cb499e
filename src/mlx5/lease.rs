//! The one pointer through which a queue owns a request's memory.

pub(crate) mod free_list;
pub(crate) mod lanes;

use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use self::lanes::Node;
use super::shim::thread::thread_pointer;
use super::shim::{AtomicU64, Ordering};

/// What kind of owner a [`Header`] begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OwnerKind {
    List,
    Region,
    DmaBuf,
    Pooled,
}

/// The first field of everything that can be lent to the card: of a [`Node`] or a [`HeapHeader`].
///
/// Its state is an [`OwnerKind`], or for a pooled buffer with one holder something greater: the
/// thread on which it last came back. So a drop needs one comparison to know that it can push.
#[repr(C)]
pub(crate) struct Header {
    state: AtomicU64,
}

impl Header {
    /// A pooled buffer that is frozen, was frozen, or has lost its pool.
    const MANAGED: u64 = OwnerKind::Pooled as u64;
    /// A pooled buffer that last came back on a thread with no lane of its own.
    const NO_LANE: u64 = Self::MANAGED + 1;

    fn with_state(state: u64) -> Self {
        let state = AtomicU64::new(state);
        Self { state }
    }

    #[inline(always)]
    fn state(&self) -> u64 {
        self.state.load(Ordering::Relaxed)
    }

    #[inline(always)]
    fn set_state(&self, state: u64) {
        self.state.store(state, Ordering::Relaxed);
    }

    #[inline(always)]
    fn kind(&self) -> OwnerKind {
        match self.state() {
            Self::MANAGED.. => OwnerKind::Pooled,
            state if state == OwnerKind::Region as u64 => OwnerKind::Region,
            state if state == OwnerKind::DmaBuf as u64 => OwnerKind::DmaBuf,
            _ => OwnerKind::List,
        }
    }
}

/// The first field of an owner that is not a pooled buffer.
#[repr(C)]
pub(crate) struct HeapHeader {
    header: Header,
    /// Ends one hold.
    release: unsafe fn(NonNull<Header>),
}

impl HeapHeader {
    pub(crate) fn new(kind: OwnerKind, release: unsafe fn(NonNull<Header>)) -> Self {
        assert_ne!(kind, OwnerKind::Pooled);
        let header = Header::with_state(kind as u64);
        Self { header, release }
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
        self.header().map(Header::kind)
    }

    /// Whether this is the only hold on a buffer whose pool lives, so that its drop frees nothing.
    #[inline(always)]
    pub(crate) fn is_exclusive(&self) -> bool {
        self.header().is_some_and(|it| it.state() > Header::MANAGED)
    }
}

impl Lease {
    /// Drops it, with no call if it is a buffer that last came back on this thread. It is for loops.
    #[inline(always)]
    pub(crate) fn release_inline(self) {
        if self.0 != Self::NOTHING {
            // SAFETY: it holds something.
            unsafe { self.release_held() }
        }
    }

    /// As `release_inline`.
    ///
    /// # Safety
    /// It holds something.
    #[inline(always)]
    pub(crate) unsafe fn release_held(self) {
        let header = self.into_raw();
        // SAFETY: a held header is live. One that names this thread begins a node with one holder and
        // this thread's lane.
        unsafe {
            match header.as_ref().state() == thread_pointer() {
                true => Node::push(header.cast()),
                false => release(crate::types::refusal::unlikely(header)),
            }
        }
    }
}

impl Drop for Lease {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0 != Self::NOTHING {
            // SAFETY: this lease is one hold.
            unsafe { release(self.0) }
        }
    }
}

/// Ends a hold.
///
/// Inlined, this makes the drop glue of a completion too large to inline where a panic unwinds, so
/// the completion stays in memory: a poll then measured 175 instructions instead of 61.
///
/// # Safety
/// The caller gives up one hold on `header`.
#[inline(never)]
unsafe fn release(header: NonNull<Header>) {
    // SAFETY: a held header is live. One that names a thread begins a node with one holder and that
    // thread's lane, and otherwise its kind says what it begins.
    unsafe {
        if header.as_ref().state() == thread_pointer() {
            return Node::push(header.cast());
        }
        match header.as_ref().kind() {
            OwnerKind::Pooled => Node::release(header.cast()),
            _ => (header.cast::<HeapHeader>().as_ref().release)(header),
        }
    }
}
