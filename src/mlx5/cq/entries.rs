//! How CQEs lie in a completion ring. Nothing else knows where the next one is, or whether it is written.

mod resize;
mod sessions;

use std::mem::offset_of;
use std::ptr::NonNull;

pub(super) use sessions::Session;

use crate::mlx5::cqe::{CQE_BYTES, Cqe, CqeKind, op_own};
use crate::mlx5::shim::{self, Ordering};
use crate::types::CqNumber;
use crate::types::refusal::unlikely;

/// The card sees 24 bits of the consumer index.
const INDEX_MASK: u32 = 0xff_ffff;
/// Where the arm word lies in a CQ's doorbell record. The consumer index comes first.
const ARM_WORD_OFFSET: usize = 4;
const ARM_REGISTER_OFFSET: usize = 0x20;

/// Where a completion ring lies. The control path keeps a copy, to watch the poller's progress.
#[derive(Clone, Copy)]
pub(crate) struct CqLayout {
    first: NonNull<Cqe>,
    stride: usize,
    entries: u32,
    record: NonNull<u8>,
}

// SAFETY: through a shared layout, only atomics are accessed and racy copies made.
unsafe impl Send for CqLayout {}
// SAFETY: no method writes a CQE or takes a reference to one.
unsafe impl Sync for CqLayout {}

/// A place in a ring that the poller has yet to reach, or has passed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark(pub(in crate::mlx5) u32);

/// # Safety
/// `cqe` lies in a mapped ring, or is the blank one that covers it.
#[inline]
unsafe fn load_op_own(cqe: NonNull<Cqe>) -> u8 {
    // SAFETY: the byte is mapped. Acquiring puts the card's writes of the CQE before our reads.
    unsafe { shim::owner_byte(cqe.cast().add(offset_of!(Cqe, op_own))) }.load(Ordering::Acquire)
}

impl CqLayout {
    /// Two laps must differ in the consumer index.
    pub(crate) const MAX_ENTRIES: u32 = INDEX_MASK.div_ceil(2);

    /// Readies a ring whose first CQE will be number `start`.
    ///
    /// # Safety
    /// The ring has `entries`, at most `MAX_ENTRIES`, of `stride` bytes; both are powers of two. The
    /// card does not know of it yet. It and the record outlive every copy of the layout (rule 1).
    pub(crate) unsafe fn new(
        ring: NonNull<u8>,
        entries: u32,
        stride: usize,
        record: NonNull<u8>,
        start: u32,
    ) -> Self {
        // SAFETY: a CQE is the last bytes of its entry.
        let first = unsafe { ring.add(stride - CQE_BYTES) }.cast();
        let layout = Self {
            first,
            stride,
            entries,
            record,
        };
        for index in (0..entries).map(|step| start.wrapping_add(step)) {
            // SAFETY: the byte lies in the ring, which nobody else is using yet.
            unsafe { shim::owner_byte(layout.cqe(index).cast().add(offset_of!(Cqe, op_own))) }
                .store(
                    op_own::UNWRITTEN ^ layout.owner_bit(index),
                    Ordering::Relaxed,
                );
        }
        layout.publish(start);
        layout
    }

    fn cqe(&self, index: u32) -> NonNull<Cqe> {
        // SAFETY: the masked index is inside the ring.
        unsafe { (self.first).byte_add((index & (self.entries - 1)) as usize * self.stride) }
    }

    /// The owner bit that the card gives CQE number `index`.
    fn owner_bit(&self, index: u32) -> u8 {
        u8::from(index & self.entries != 0)
    }

    #[inline]
    fn publish(&self, index: u32) {
        // The card may overwrite a CQE as soon as the index has passed it.
        shim::body_before_release();
        // SAFETY: the record is mapped (rule 1).
        unsafe { shim::record_word(self.record) }
            .store((index & INDEX_MASK).to_be(), Ordering::Release);
    }

    fn published(&self) -> u32 {
        // SAFETY: the record is mapped (rule 1). Acquiring puts the poller's use of a queue before its release.
        u32::from_be(unsafe { shim::record_word(self.record) }.load(Ordering::Acquire))
    }

    /// A place behind every CQE that the card wrote before this call. Any thread may ask. The search
    /// starts at `earlier`, so that asking again and again reads each CQE once.
    pub(crate) fn mark(&self, earlier: Option<Mark>) -> Mark {
        let start = self.published();
        let mut ahead = earlier.map_or(0, |mark| self.distance(start, mark));
        while ahead < self.entries {
            let index = start + ahead;
            // SAFETY: the ring is mapped (rule 1). If the card has lapped this entry, the load shows
            // the consumer index that let it.
            if unsafe { load_op_own(self.cqe(index)) } & op_own::OWNER == self.owner_bit(index) {
                ahead += 1;
                continue;
            }
            // The entry is either unwritten, or consumed and written again since the scan began.
            let polled = self.published().wrapping_sub(start) & INDEX_MASK;
            if polled <= ahead {
                break;
            }
            ahead = polled.min(self.entries);
        }
        Mark(start + ahead)
    }

    /// The CQEs from number `from` up to a mark, which are none if the mark is behind it.
    fn distance(&self, from: u32, Mark(to): Mark) -> u32 {
        Some(to.wrapping_sub(from) & INDEX_MASK)
            .filter(|&ahead| ahead <= self.entries)
            .unwrap_or(0)
    }

    /// The CQEs before a mark that the poller has yet to pass.
    pub(crate) fn unpolled_before(&self, mark: Mark) -> u32 {
        self.distance(self.published(), mark)
    }

    pub(crate) fn has_passed(&self, mark: Mark) -> bool {
        self.unpolled_before(mark) == 0
    }

    /// Whether the poller has passed every CQE that the card wrote before this call. One that races
    /// with the poller may be told no.
    pub(crate) fn is_empty(&self) -> bool {
        let index = self.published();
        // SAFETY: the ring is mapped (rule 1).
        let is_written =
            unsafe { load_op_own(self.cqe(index)) } & op_own::OWNER == self.owner_bit(index);
        // The card can have lapped the entry only if the index has moved.
        !is_written && self.published() == index
    }

    /// Copies of the CQEs that wait to be polled. Any thread may ask, though one that races with the
    /// poller may miss those that it takes.
    pub(crate) fn unpolled(self) -> impl Iterator<Item = Cqe> {
        self.unpolled_with_ends().map(|(cqe, _)| cqe)
    }

    /// The same, each with the place after it.
    pub(crate) fn unpolled_with_ends(self) -> impl Iterator<Item = (Cqe, Mark)> {
        let start = self.published();
        let waiting = self.distance(start, self.mark(None));
        // The bodies must not be read before the owner bits that `mark` saw.
        shim::owner_before_body();
        (start..start + waiting).map(move |index| {
            let mut bytes = [0u8; CQE_BYTES];
            // SAFETY: the ring is mapped (rule 1). The card may be rewriting a CQE that was just polled.
            unsafe {
                shim::racy_copy(
                    bytes.as_mut_ptr(),
                    self.cqe(index).cast().as_ptr(),
                    CQE_BYTES,
                )
            };
            (zerocopy::transmute!(bytes), Mark(index + 1))
        })
    }
}

/// The poller's place in a ring.
pub(super) struct CqeReader {
    next: NonNull<Cqe>,
    index: u32,
    /// The owner bit of this lap.
    owner_bit: u8,
    last: NonNull<Cqe>,
    pub(super) layout: CqLayout,
}

impl CqeReader {
    /// # Safety
    /// This is the ring's only poller (rule 4).
    pub(super) unsafe fn new(layout: CqLayout) -> Self {
        let index = layout.published();
        Self {
            next: layout.cqe(index),
            index,
            owner_bit: layout.owner_bit(index),
            last: layout.cqe(layout.entries - 1),
            layout,
        }
    }

    pub(super) fn entries(&self) -> u32 {
        self.layout.entries
    }

    /// Makes the ring seem empty until `uncover`, with no test in any poll: the reader watches an
    /// owner bit that never turns.
    pub(super) fn cover(&mut self) {
        (self.next, self.owner_bit) = (shim::blank_cqe().cast(), op_own::OWNER);
    }

    pub(super) fn uncover(&mut self) {
        self.next = self.layout.cqe(self.index);
        self.owner_bit = self.layout.owner_bit(self.index);
    }

    /// The CQEs from the next one up to a mark.
    pub(super) fn cqes_before(&self, mark: Mark) -> u32 {
        self.layout.distance(self.index, mark)
    }

    #[inline]
    pub(super) fn has_cqe(&self) -> bool {
        // SAFETY: the ring is mapped (rule 1), and the blank CQE is static.
        (unsafe { load_op_own(self.next) } ^ self.owner_bit) & op_own::OWNER == 0
    }

    /// The next CQE, if the card has written it.
    ///
    /// # Safety
    /// The result is not used once an index past it has been published (rule 4).
    #[inline]
    pub(super) unsafe fn peek<'a>(&self) -> Option<&'a Cqe> {
        // SAFETY: the result is used no longer than `peek_kind`'s may be.
        unsafe { self.peek_kind() }.map(|(cqe, _)| cqe)
    }

    /// As `peek`, with the last byte that told it so.
    ///
    /// # Safety
    /// As for `peek`.
    #[inline]
    pub(super) unsafe fn peek_kind<'a>(&self) -> Option<(&'a Cqe, CqeKind)> {
        let next = self.next;
        // SAFETY: the ring is mapped (rule 1), and the blank CQE is static.
        let last_byte = unsafe { load_op_own(next) } ^ self.owner_bit;
        (last_byte & op_own::OWNER == 0).then(|| {
            // The body and the message must not be read before the bit that says they are there.
            shim::owner_before_body();
            // SAFETY: the poller owns this CQE until it publishes (rule 4).
            (unsafe { shim::ring_borrow(next) }, CqeKind(last_byte))
        })
    }

    /// The message that the card has put in the next CQE, unless the CQE makes no sense.
    #[inline]
    pub(super) fn message_in<'a>(&self, cqe: &'a Cqe) -> Option<&'a [u8]> {
        let len = cqe.byte_count.get() as usize;
        let format = cqe.op_own & op_own::FORMAT;
        if format == op_own::DATA_IN_FIRST_32 {
            zerocopy::IntoBytes::as_bytes(cqe)[..CQE_BYTES / 2].get(..len)
        } else if unlikely(format) == op_own::DATA_IN_PRECEDING_64 && self.layout.stride > CQE_BYTES
        {
            // SAFETY: the entry has a first half, which the poller owns with the CQE (rule 4).
            unsafe { shim::ring_borrow::<[u8; CQE_BYTES]>(self.next.sub(1).cast()) }.get(..len)
        } else {
            None
        }
    }

    /// Moves past the CQE that `peek` gave.
    #[inline]
    pub(super) fn advance(&mut self) {
        // SAFETY: that is the next CQE.
        unsafe { self.advance_past(self.place()) }
    }

    /// Where the next CQE lies.
    #[inline]
    pub(super) fn place(&self) -> NonNull<Cqe> {
        self.next
    }

    /// As `advance`, for a caller that has kept the place in a register.
    ///
    /// # Safety
    /// `place` is that of the next CQE.
    #[inline]
    pub(super) unsafe fn advance_past(&mut self, place: NonNull<Cqe>) {
        self.index = self.index.wrapping_add(1);
        if place == self.last {
            self.next = unlikely(self.layout.first);
            self.owner_bit ^= op_own::OWNER;
        } else {
            // SAFETY: the CQE was not the ring's last.
            self.next = unsafe { place.byte_add(self.layout.stride) };
        }
    }

    /// Starts to fetch the next CQE, which a card that has written it has taken out of the cache.
    #[inline]
    pub(super) fn prefetch(&self) {
        shim::prefetch(self.next.as_ptr().cast());
    }

    /// Gives the card every CQE that has been passed.
    #[inline]
    pub(super) fn publish(&self) {
        self.layout.publish(self.index);
    }

    /// Asks for one event when a CQE arrives that has not been passed.
    ///
    /// # Safety
    /// `uar` is the mapped UAR page that the CQ was created with.
    pub(super) unsafe fn arm(
        &self,
        uar: NonNull<u8>,
        cq: CqNumber,
        sequence: u32,
        solicited: bool,
    ) {
        let word = (sequence & 3) << 28 | u32::from(solicited) << 24 | self.index & INDEX_MASK;
        // SAFETY: the record is mapped (rule 1).
        unsafe { shim::record_word(self.layout.record.add(ARM_WORD_OFFSET)) }
            .store(word.to_be(), Ordering::Relaxed);
        // The card reads the record if it has to recover a doorbell.
        shim::record_before_doorbell();
        let doorbell = u64::from(word) << 32 | u64::from(cq.get());
        // SAFETY: the page is mapped, and any number of CQs may share this register.
        unsafe { shim::register_write(uar.add(ARM_REGISTER_OFFSET), doorbell.to_be()) };
        // The arm must have left before the poll that follows it decides to sleep.
        shim::flush_doorbell();
    }
}
