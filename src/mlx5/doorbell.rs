//! Telling the card that there is work.

use std::ptr::NonNull;

use super::ring::Ring;
use super::shim::{self, Ordering, WqebbCopy};
use super::wqe::{DS_BYTES, DS_PER_WQEBB, WQEBB_BYTES, WqeWriter, Wqebb, wqebbs_of};
use crate::types::refusal::unlikely;

/// The card keeps 16 bits of a work queue's counter.
const COUNTER_MASK: u32 = 0xffff;

/// The word of a doorbell record that counts a work queue's posts.
#[derive(Clone, Copy)]
pub(crate) struct DoorbellRecord(NonNull<u8>);

impl DoorbellRecord {
    /// Where the send count lies in a QP's record. The receive count comes first.
    pub(crate) const SEND_OFFSET: usize = 4;

    /// # Safety
    /// `word` stays mapped while the result is used.
    pub(crate) unsafe fn new(word: NonNull<u8>) -> Self {
        Self(word)
    }

    /// Hands the card every WQE below `count`.
    #[inline]
    pub(crate) fn publish(self, count: u32) {
        // The card may fetch a WQE as soon as the record counts it.
        shim::ring_before_record();
        // SAFETY: the record is mapped (rule 1).
        unsafe { shim::record_word(self.0) }
            .store((count & COUNTER_MASK).to_be(), Ordering::Release);
    }
}

/// A send doorbell register in a UAR page.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Register {
    /// The half that the next doorbell goes to.
    pub(crate) next: NonNull<u8>,
    /// The size of a half, or zero for a register that QPs share and that takes plain doorbells.
    pub(crate) half: usize,
}

impl Register {
    /// Where a UAR's first send register lies.
    pub(crate) const FIRST_OFFSET: usize = 0x800;

    #[inline]
    fn blueflame_ds(self) -> u32 {
        (self.half / DS_BYTES) as u32
    }
}

/// Where a finished WQE lies in its send ring.
#[derive(Clone, Copy, Default)]
pub(crate) struct Written {
    /// As the card counts, in 16 bits.
    pub(crate) wqebb: u32,
    pub(crate) ds: u32,
}

impl Written {
    #[inline]
    fn wqebbs(self) -> u32 {
        wqebbs_of(self.ds)
    }

    /// The WQEBB that follows it, as the card counts.
    #[inline]
    pub(crate) fn end(self) -> u32 {
        (self.wqebb + self.wqebbs()) & COUNTER_MASK
    }
}

/// The start of a WQE that was stored a DS at a time, kept in registers for BlueFlame.
#[derive(Clone, Copy)]
pub(crate) struct WqeCopy {
    first: WqebbCopy,
    /// If it is only one DS, as a datagram's or a DC request's data segment is.
    second: Option<WqebbCopy>,
}

impl WqeCopy {
    /// # Safety
    /// The WQE is the poster's (rule 2), and all of its `ds` have been written.
    #[inline(always)]
    pub(crate) unsafe fn of(wqe: WqeWriter, ds: u32) -> Self {
        // SAFETY: only the poster writes those WQEBBs.
        let copy = |number, ds| unsafe { WqebbCopy::of_segments(wqe.wqebb(number).cast(), ds) };
        Self {
            first: copy(0, ds),
            second: (ds == DS_PER_WQEBB + 1).then(|| copy(1, 1)),
        }
    }
}

/// A send ring's doorbell record and register. Only the newest copy may ring.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell {
    record: DoorbellRecord,
    register: Register,
    /// The longest WQE that goes by BlueFlame. It is zero while a WQE is staged or a fence is owed,
    /// so that only a plain doorbell has to look for either.
    blueflame_ds: u32,
    /// The WQEs that have been staged since the last doorbell.
    staged: u32,
    /// The WQEBB that follows a UMR, until the WQE that goes there has been given its fence.
    /// Otherwise it is `NONE_UNFENCED`.
    unfenced: u32,
}

impl Doorbell {
    const NONE_UNFENCED: u32 = u32::MAX;

    /// # Safety
    /// The register stays mapped while the result is used. If it has halves, nothing else uses it.
    pub(crate) unsafe fn new(record: DoorbellRecord, register: Register) -> Self {
        Self {
            record,
            register,
            blueflame_ds: register.blueflame_ds(),
            staged: 0,
            unfenced: Self::NONE_UNFENCED,
        }
    }

    pub(crate) fn register(&self) -> Register {
        self.register
    }

    /// Notes a WQE that is left for a later doorbell.
    #[inline]
    pub(crate) fn stage(&mut self) {
        self.staged += 1;
        self.blueflame_ds = 0;
    }

    #[inline]
    pub(crate) fn has_staged(&self) -> bool {
        self.staged != 0
    }

    /// How many WQEs are staged.
    pub(crate) fn staged(&self) -> u32 {
        self.staged
    }

    /// Starts again from WQEBB zero, as the card does after RESET.
    pub(crate) fn rewind(&mut self) {
        // SAFETY: the register has the same user as before.
        *self = unsafe { Self::new(self.record, self.register) };
        self.record.publish(0);
    }

    /// Has the WQE after `umr` wait for it, however and whenever that is posted. Without the fence a
    /// peer could learn a key before its bind has taken effect.
    ///
    /// # Safety
    /// `umr` is the last WQE that has been staged.
    #[inline(always)]
    pub(crate) unsafe fn follow_with_fence(&mut self, wqes: Ring<Wqebb>, umr: Written) {
        if self.owes_fence() {
            // SAFETY: that WQE is `umr` or an earlier one, and a doorbell for it would have fenced it.
            unsafe { WqeWriter::new(wqes, unlikely(self.unfenced)).fence_after_umr() }
        }
        self.unfenced = umr.end();
    }

    /// Whether the next WQE follows a UMR, so that `ring_with` may not ring for it.
    #[inline]
    pub(crate) fn owes_fence(&self) -> bool {
        self.unfenced != Self::NONE_UNFENCED
    }

    #[inline]
    pub(crate) fn fits_blueflame(&self, ds: u32) -> bool {
        Self::fits(ds, self.register.blueflame_ds())
    }

    #[inline]
    fn fits(ds: u32, blueflame_ds: u32) -> bool {
        // A bare control segment gains nothing from BlueFlame.
        ds > 1 && ds <= blueflame_ds
    }

    /// Rings for one new WQE, and for what is staged. A lone WQE that fits goes by BlueFlame.
    ///
    /// # Safety
    /// Those WQEs are complete (rule 6), and nobody writes `last` before this returns.
    #[inline(always)]
    pub(crate) unsafe fn ring(&mut self, wqes: Ring<Wqebb>, last: Written, kept: Option<WqeCopy>) {
        if !Self::fits(last.ds, self.blueflame_ds) {
            // SAFETY: the WQEs are complete (rule 6).
            return unsafe { unlikely(self).ring_plainly(wqes, last) };
        }
        let wqe = WqeWriter::new(wqes, last.wqebb);
        // SAFETY: the register is this queue's (rule 6), and the WQE fits its half.
        unsafe {
            self.ring_with(
                last,
                #[inline(always)]
                |register| {
                    let first = || WqebbCopy::of_words(wqe.wqebb(0).cast(), last.ds);
                    kept.map_or_else(first, |it| it.first).store(register);
                    if last.ds <= DS_PER_WQEBB {
                        return;
                    }
                    // Most WQEs end in the second WQEBB, which as a loop's first turn costs 10 more.
                    let load =
                        |number| WqebbCopy::of_segments(wqe.wqebb(number).cast(), DS_PER_WQEBB);
                    let second = kept.and_then(|it| it.second).unwrap_or_else(|| load(1));
                    second.store(register.add(WQEBB_BYTES));
                    for number in 2..last.wqebbs() {
                        load(unlikely(number)).store(register.add(number as usize * WQEBB_BYTES));
                    }
                },
            )
        }
    }

    /// Rings for what is staged, which ends with `last`.
    ///
    /// # Safety
    /// As for `ring`.
    #[inline(always)]
    pub(crate) unsafe fn ring_staged(&mut self, wqes: Ring<Wqebb>, last: Written) {
        if self.staged == 1 && !self.owes_fence() {
            (self.staged, self.blueflame_ds) = (0, self.register.blueflame_ds());
        }
        // SAFETY: the WQEs are complete (rule 6).
        unsafe { self.ring(wqes, last, None) }
    }

    /// Rings for one new WQE if `is_lone`, or else for several, and for what is staged.
    ///
    /// # Safety
    /// As for `ring`.
    #[inline(always)]
    pub(crate) unsafe fn ring_for(&mut self, wqes: Ring<Wqebb>, last: Written, is_lone: bool) {
        // SAFETY: the WQEs are complete (rule 6). While BlueFlame is allowed, nothing is staged and
        // no fence is owed.
        unsafe {
            if is_lone {
                self.ring(wqes, last, None);
            } else if self.blueflame_ds != 0 {
                self.write_plain_doorbell(wqes, last, || {});
            } else {
                unlikely(self).ring_plainly(wqes, last);
            }
        }
    }

    /// Rings for any number of WQEs, up to and including `last`, with a plain doorbell.
    ///
    /// # Safety
    /// As for `ring`.
    #[inline(never)]
    pub(crate) unsafe fn ring_plainly(&mut self, wqes: Ring<Wqebb>, last: Written) {
        // SAFETY: the WQEs are complete (rule 6), and `last` stays as it is.
        unsafe { self.let_go_and_ring(wqes, last, || {}) }
    }

    /// As `ring_plainly`. It calls `let_go` once it has finished with the WQEs, and before the card
    /// can learn of them.
    ///
    /// # Safety
    /// Those WQEs are complete (rule 6), and nobody else writes them before `let_go` is called.
    #[inline(always)]
    pub(crate) unsafe fn let_go_and_ring(
        &mut self,
        wqes: Ring<Wqebb>,
        last: Written,
        let_go: impl FnOnce(),
    ) {
        (self.staged, self.blueflame_ds) = (0, self.register.blueflame_ds());
        // SAFETY: the WQEs are complete (rule 6). Those from the unfenced one on have not been rung for.
        unsafe {
            match self.unfenced {
                Self::NONE_UNFENCED => {}
                wqebb if wqebb == last.end() => self.blueflame_ds = 0,
                wqebb => {
                    self.unfenced = Self::NONE_UNFENCED;
                    WqeWriter::new(wqes, wqebb).fence_after_umr();
                }
            }
            self.write_plain_doorbell(wqes, last, let_go);
        }
    }

    /// # Safety
    /// As for `ring_with`.
    #[inline(always)]
    unsafe fn write_plain_doorbell(
        &mut self,
        wqes: Ring<Wqebb>,
        last: Written,
        let_go: impl FnOnce(),
    ) {
        // SAFETY: the register is this queue's, and the WQEs are complete (rule 6).
        unsafe {
            let doorbell = shim::ring_read(wqes.at(last.wqebb as usize).cast());
            let_go();
            self.ring_with(last, |register| shim::register_write(register, doorbell));
        }
    }

    /// Rings for the WQEs up to and including `last`, where `write` stores the doorbell or the
    /// BlueFlame copy in the register.
    ///
    /// # Safety
    /// Those WQEs are complete (rule 6). Nothing is staged, and no fence is owed to one of them.
    #[inline(always)]
    pub(crate) unsafe fn ring_with(&mut self, last: Written, write: impl FnOnce(NonNull<u8>)) {
        self.record.publish(last.end());
        // The card reads the record when the doorbell arrives.
        shim::record_before_doorbell();
        let register = self.register.next;
        write(register);
        // Otherwise this doorbell could linger, and the next, from another core, arrive first.
        shim::flush_doorbell();
        // SAFETY: the halves differ in one address bit, and neither is at address zero.
        self.register.next = unsafe {
            NonNull::new_unchecked(register.as_ptr().map_addr(|at| at ^ self.register.half))
        };
    }
}
