//! Telling the card that there is work.

use std::ptr::NonNull;

use super::ring::Ring;
use super::shim::{self, Ordering};
use super::wqe::{DS_BYTES, DS_PER_WQEBB, WQEBB_BYTES, WqeWriter, Wqebb};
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
}

/// Where a finished WQE lies in its send ring.
#[derive(Clone, Copy, Default)]
pub(crate) struct Written {
    pub(crate) wqebb: u32,
    pub(crate) ds: u32,
}

impl Written {
    /// The WQEBB that follows it.
    #[inline]
    pub(crate) fn end(self) -> u32 {
        self.wqebb.wrapping_add(self.ds.div_ceil(DS_PER_WQEBB))
    }
}

/// A send ring's doorbell record and register. Only the newest copy may ring.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell {
    record: DoorbellRecord,
    register: Register,
    /// The longest WQE that goes by BlueFlame. It is zero while a fence is owed.
    blueflame_ds: u32,
    /// The count in the record.
    rung: u32,
    /// The place that follows a UMR, until the WQE that goes there has been given its fence.
    unfenced: Option<u16>,
}

impl Doorbell {
    /// `start` is the ring's first WQEBB.
    ///
    /// # Safety
    /// The register stays mapped while the result is used. If it has halves, nothing else uses it.
    pub(crate) unsafe fn new(record: DoorbellRecord, register: Register, start: u16) -> Self {
        Self {
            record,
            register,
            blueflame_ds: (register.half / DS_BYTES) as u32,
            rung: start.into(),
            unfenced: None,
        }
    }

    pub(crate) fn register(&self) -> Register {
        self.register
    }

    /// Whether the card has been told of every WQEBB below `end`.
    #[inline]
    pub(crate) fn has_rung_for(&self, end: u32) -> bool {
        self.rung == end & COUNTER_MASK
    }

    /// Starts again from WQEBB zero, as the card does after RESET.
    pub(crate) fn rewind(&mut self) {
        self.rung = 0;
        self.record.publish(0);
    }

    /// Has the WQE after `umr` wait for it, however and whenever that is posted. Without the fence a
    /// peer could learn a key before its bind has taken effect.
    ///
    /// # Safety
    /// `umr` is the last WQE that has been written, and has not been rung for.
    #[inline(always)]
    pub(crate) unsafe fn follow_with_fence(&mut self, wqes: Ring<Wqebb>, umr: Written) {
        // Only a plain doorbell looks for a missing fence, so that BlueFlame pays nothing for it.
        self.blueflame_ds = 0;
        if let Some(wqebb) = self.unfenced.replace(umr.end() as u16) {
            // SAFETY: that WQE is `umr` or an earlier one, and a doorbell for it would have fenced it.
            unsafe { WqeWriter::new(wqes, wqebb.into()).fence_after_umr() }
        }
    }

    /// # Safety
    /// The WQEs that end at `end` are complete (rule 6), and are about to be rung for.
    #[cold]
    #[inline(never)]
    unsafe fn add_fence(&mut self, wqes: Ring<Wqebb>, end: u32) {
        if let Some(wqebb) = self.unfenced.take_if(|wqebb| *wqebb != end as u16) {
            self.blueflame_ds = (self.register.half / DS_BYTES) as u32;
            // SAFETY: that WQE is among them.
            unsafe { WqeWriter::new(wqes, wqebb.into()).fence_after_umr() }
        }
    }

    /// Rings for every WQE up to and including `last`. A single WQE that fits goes by BlueFlame.
    ///
    /// # Safety
    /// Those WQEs are complete (rule 6), and nobody writes `last` before this returns.
    #[inline(always)]
    pub(crate) unsafe fn ring(&mut self, wqes: Ring<Wqebb>, last: Written) {
        let wqe = WqeWriter::new(wqes, last.wqebb);
        let by_blueflame = self.has_rung_for(last.wqebb) && Self::fits(last.ds, self.blueflame_ds);
        if !by_blueflame && unlikely(self.unfenced).is_some() {
            // SAFETY: those WQEs are complete (rule 6).
            unsafe { self.add_fence(wqes, last.end()) };
        }
        // SAFETY: the register is this queue's (rule 6), and a WQE that goes by BlueFlame fits its half.
        unsafe {
            self.ring_with(
                last,
                #[inline(always)]
                |register| {
                    if by_blueflame {
                        shim::blueflame_first(register, wqe.wqebb(0).cast(), last.ds);
                        for number in 1..last.ds.div_ceil(DS_PER_WQEBB) {
                            let to = register.add(number as usize * WQEBB_BYTES);
                            shim::blueflame_next(to, wqe.wqebb(number).cast());
                        }
                    } else {
                        shim::register_write(
                            unlikely(register),
                            shim::ring_read(wqe.wqebb(0).cast()),
                        );
                    }
                },
            )
        }
    }

    #[inline]
    pub(crate) fn fits_blueflame(&self, ds: u32) -> bool {
        Self::fits(ds, (self.register.half / DS_BYTES) as u32)
    }

    #[inline]
    fn fits(ds: u32, blueflame_ds: u32) -> bool {
        // A bare control segment gains nothing from BlueFlame.
        ds > 1 && ds <= blueflame_ds
    }

    /// Whether the next WQE follows a UMR, so that only `ring` may ring for it.
    pub(crate) fn owes_fence(&self) -> bool {
        self.unfenced.is_some()
    }

    /// As `ring`, where `write` stores the doorbell or the BlueFlame copy in the register.
    ///
    /// # Safety
    /// The WQEs up to and including `last` are complete (rule 6).
    #[inline(always)]
    pub(crate) unsafe fn ring_with(&mut self, last: Written, write: impl FnOnce(NonNull<u8>)) {
        self.rung = last.end() & COUNTER_MASK;
        self.record.publish(self.rung);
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
