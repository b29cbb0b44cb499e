//! The memory of a send or receive, which passes between the endpoint and the card.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::{fmt, hint, mem, slice};

use crate::mlx5::completion::Completion;
use crate::mlx5::lease::{Lease, OwnerKind};
use crate::mlx5::payload::{Memory, Target, unless_empty};
use crate::mlx5::shim;
use crate::mlx5::wqe::DataSegment;
use crate::types::LocalKey;
use crate::verbs::ProtectionDomain;
use crate::verbs::memory::{Buffer, Frozen, Held, Part, Region};

/// What a tagged send takes: a [`Buffer`], a [`Frozen`] one, or a [`Part`] of either or of a [`Region`].
pub trait TagSource: Lent {}

/// What a tagged receive fills: a [`Buffer`], or a [`Part`] of a buffer or of a [`Region`].
pub trait TagTarget: Lent {}

/// Host memory in one piece. This trait is not nameable outside the crate.
pub trait Lent: Memory {
    /// Whether it is a pool's, which no peer writes.
    fn is_pooled(&self) -> bool;

    /// The bytes that a send takes, with the key of the domain that it [is in](Self::is_in).
    fn source(&self) -> DataSegment;

    /// The bytes that a receive may fill.
    #[inline]
    fn target(&self) -> DataSegment {
        self.source()
    }

    fn is_in(&self, domain: &ProtectionDomain) -> bool;
}

/// No bytes, at an address that an empty slice may have.
const EMPTY: DataSegment = DataSegment::new(1, 0, LocalKey::new(0));

#[inline]
fn only_segment(memory: &impl Memory) -> DataSegment {
    memory.segments().first().copied().unwrap_or(EMPTY)
}

/// A part may have been given another domain's key, so this takes that of the `whole`.
#[inline]
fn within<M>(part: &Part<M>, whole: DataSegment) -> DataSegment {
    whole.part(part.address() - whole.address(), part.len() as u32)
}

impl Lent for Buffer {
    #[inline]
    fn is_pooled(&self) -> bool {
        true
    }

    #[inline]
    fn source(&self) -> DataSegment {
        let mut segment = self.target();
        segment.set_len(self.len() as u32);
        segment
    }

    #[inline]
    fn target(&self) -> DataSegment {
        self.landing()[0]
    }

    #[inline]
    fn is_in(&self, domain: &ProtectionDomain) -> bool {
        Self::is_in(self, domain)
    }
}

impl Lent for Frozen {
    #[inline]
    fn is_pooled(&self) -> bool {
        true
    }

    #[inline]
    fn source(&self) -> DataSegment {
        only_segment(self)
    }

    #[inline]
    fn is_in(&self, domain: &ProtectionDomain) -> bool {
        Self::is_in(self, domain)
    }
}

macro_rules! lent_part {
    ($kind:ident, pooled: $is_pooled:literal, $part:ident => $source:expr) => {
        impl Lent for Part<$kind> {
            #[inline]
            fn is_pooled(&self) -> bool {
                $is_pooled
            }

            #[inline]
            fn source(&self) -> DataSegment {
                let $part = self;
                $source
            }

            #[inline]
            fn is_in(&self, domain: &ProtectionDomain) -> bool {
                self.get_ref().domain() == domain
            }
        }

        impl TagSource for Part<$kind> {}
    };
}

lent_part!(Buffer, pooled: true, part => within(part, part.get_ref().target()));
lent_part!(Frozen, pooled: true, part => within(part, part.get_ref().source()));
lent_part!(Region, pooled: false, part => only_segment(part));

impl TagSource for Buffer {}
impl TagSource for Frozen {}
impl TagTarget for Buffer {}
impl TagTarget for Part<Buffer> {}
impl TagTarget for Part<Region> {}

/// The bytes that a send takes, if they can be had as a slice.
#[inline(always)]
pub(super) fn bytes_of(source: &impl TagSource) -> Option<&[u8]> {
    let segment = source.source();
    // SAFETY: the segment lies in a buffer that `source` holds, which nothing writes while it is borrowed.
    source
        .is_pooled()
        .then(|| unsafe { slice_at(segment.address(), segment.len()) })
}

/// # Safety
/// As for `slice::from_raw_parts`.
#[inline(always)]
unsafe fn slice_at<'a>(address: u64, len: u32) -> &'a [u8] {
    // SAFETY: no slice is at address zero. Saying so spares an `Option` of it a test.
    unsafe {
        hint::assert_unchecked(address != 0);
        slice::from_raw_parts(ptr::with_exposed_provenance(address as usize), len as usize)
    }
}

/// The range of some memory that an operation uses. The unsafe code here rests on three rules:
///
/// 1. While the lease holds anything, it holds the memory that the range lies in.
/// 2. It holds nothing while the card may write there: a post takes it, and its completion gives it back.
/// 3. Only a receive's span is written. That is of a [`TagTarget`], so never of a frozen buffer.
pub(super) struct Span {
    lease: Lease,
    address: u64,
    len: u32,
    key: LocalKey,
}

impl Default for Span {
    #[inline]
    fn default() -> Self {
        Self::new(EMPTY, Lease::nothing())
    }
}

impl Span {
    #[inline(always)]
    fn new(segment: DataSegment, lease: Lease) -> Self {
        Self {
            lease,
            address: segment.address(),
            len: segment.len(),
            key: segment.key(),
        }
    }

    #[inline(always)]
    pub(super) fn of_source(source: impl TagSource) -> Self {
        Self::new(source.source(), source.into_lease())
    }

    /// For a source whose bytes have been posted as a copy. The card never sees it, so it needs no key.
    #[inline(always)]
    pub(super) fn of_copied(source: impl TagSource) -> Self {
        Self {
            key: EMPTY.key(),
            ..Self::of_source(source)
        }
    }

    #[inline(always)]
    pub(super) fn of_target(target: impl TagTarget) -> Self {
        Self::new(target.target(), target.into_landing_lease())
    }

    #[inline(always)]
    pub(super) fn len(&self) -> u32 {
        self.len
    }

    #[inline(always)]
    pub(super) fn segment(&self) -> DataSegment {
        DataSegment::new(self.address, self.len, self.key)
    }

    /// Where `len` bytes from `at` on begin, after checking that they are inside.
    #[inline(always)]
    fn start_of(&self, at: u32, len: usize) -> *mut u8 {
        assert!(at as usize + len <= self.len() as usize, "past a span");
        ptr::with_exposed_provenance_mut(self.address as usize + at as usize)
    }

    /// The first `len` bytes, where they can be had as a slice.
    #[inline(always)]
    pub(super) fn bytes(&self, len: u32) -> Option<&[u8]> {
        let is_sliceable = self.lease.kind() == Some(OwnerKind::Pooled) && len <= self.len();
        // SAFETY: the bytes are a pool's (rule 1), which no peer writes, nor the card now (rule 2).
        is_sliceable.then(|| unsafe { slice_at(self.address, len) })
    }

    /// Copies `bytes` into a receive's span, from `at` on.
    #[inline(always)]
    pub(super) fn write(&mut self, at: u32, bytes: &[u8]) {
        let to = self.start_of(at, bytes.len());
        if self.lease.is_exclusive() {
            // SAFETY: this is the only hold on a buffer, which has those bytes (rule 1).
            unsafe { shim::ring_write_bytes(NonNull::new_unchecked(to), bytes) }
        } else {
            self.write_racing(at, bytes);
        }
    }

    /// For a region, which peers may be reading and writing.
    #[inline(never)]
    fn write_racing(&mut self, at: u32, bytes: &[u8]) {
        assert!(self.lease.kind().is_some(), "a receive has its memory");
        // SAFETY: the bytes are held (rule 1), and no slice shows them (rule 3).
        unsafe { shim::racy_copy(self.start_of(at, bytes.len()), bytes.as_ptr(), bytes.len()) };
        // A peer that reads a flag which the caller stores next must find these bytes too.
        shim::ring_before_record();
    }

    /// Copies out what the card has put at the start of a receive's span.
    pub(super) fn read(&self, into: &mut [u8]) {
        assert!(self.lease.kind().is_some(), "a receive has its memory");
        // SAFETY: the bytes are held (rule 1), and `into` is another's.
        unsafe { shim::racy_copy(into.as_mut_ptr(), self.start_of(0, into.len()), into.len()) };
    }

    /// Moves the memory to a new span.
    #[inline(always)]
    pub(super) fn take(&mut self) -> Self {
        Self {
            lease: mem::replace(&mut self.lease, Lease::nothing()),
            ..*self
        }
    }

    /// Takes the memory out, to post the span's first `len` bytes.
    #[inline(always)]
    pub(super) fn lend(&mut self, len: u32) -> Piece {
        Piece {
            lease: mem::replace(&mut self.lease, Lease::nothing()),
            segment: DataSegment::new(self.address, len.min(self.len), self.key),
        }
    }

    /// Puts back what a queue refused.
    #[inline]
    pub(super) fn restore(&mut self, piece: Piece) {
        self.lease = piece.lease;
    }

    /// Takes back the memory that it lent to the request which `completion` ends, if it lent any.
    #[inline(always)]
    pub(super) fn reclaim(&mut self, completion: Completion) {
        if completion.lease.kind().is_some() {
            // What it replaces is nothing (rule 2).
            mem::forget(mem::replace(&mut self.lease, completion.lease));
        }
    }

    #[inline(always)]
    pub(super) fn into_lease(self) -> Lease {
        self.lease
    }

    /// The whole memory. A buffer that has `received` a message ends where that does.
    #[inline]
    pub(super) fn into_held(self, received: Option<u32>) -> Option<Held> {
        Held::new(self.lease, received.map(|len| len as usize))
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {} bytes", self.lease.kind(), self.len())
    }
}

/// Some of a span, for one request. The default has no bytes.
pub(super) struct Piece {
    lease: Lease,
    segment: DataSegment,
}

impl Default for Piece {
    fn default() -> Self {
        Span::default().lend(0)
    }
}

impl Memory for Piece {
    #[inline(always)]
    fn segments(&self) -> &[DataSegment] {
        unless_empty(&self.segment)
    }

    #[inline(always)]
    fn is_host_memory(&self) -> bool {
        true
    }

    #[inline(always)]
    fn into_lease(self) -> Lease {
        self.lease
    }
}

impl Target for Piece {}

/// Copies a short message, for which a call would cost more than the copy.
#[inline(always)]
pub(super) fn copy_short(to: &mut [u8], from: &[u8]) {
    let to = NonNull::from(&mut to[..from.len()]);
    // SAFETY: `to` is an exclusive borrow of as many bytes.
    unsafe { shim::ring_write_bytes(to.cast(), from) }
}
