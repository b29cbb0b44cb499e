//! Telling the card that there is work.

use std::ptr::NonNull;

use super::payload::WqeWriter;
use super::shim::{self, AtomicU32, Ordering};
use super::wqe::{BLOCK, UNIT, UNITS_PER_BLOCK};
use crate::types::refusal::unlikely;

/// The word of a doorbell record that counts a ring's posts.
#[derive(Clone, Copy)]
pub(crate) struct Record(NonNull<u8>);

impl Record {
    /// Where the send count lies in a QP's record. The receive count comes first.
    pub(crate) const SEND_OFFSET: usize = 4;

    /// # Safety
    /// `word` stays mapped while the result is used.
    pub(crate) unsafe fn new(word: NonNull<u8>) -> Self {
        Self(word)
    }

    /// Hands the card every WQE below `count`.
    #[inline(always)]
    pub(crate) fn publish(self, count: u32) {
        // The card may fetch a WQE as soon as the record counts it.
        shim::ring_before_record();
        // SAFETY: `new`'s promise.
        unsafe { shim::record_word(self.0) }.store((count & 0xffff).to_be(), Ordering::Release);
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

/// A send ring's record and register. Only the newest copy may ring.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell {
    record: Record,
    register: Register,
    /// The longest WQE that goes by BlueFlame.
    burst_units: u32,
}

impl Doorbell {
    /// # Safety
    /// The register stays mapped while the result is used. If it has halves, nothing else uses it.
    pub(crate) unsafe fn new(record: Record, register: Register) -> Self {
        Self {
            record,
            register,
            burst_units: (register.half / UNIT) as u32,
        }
    }

    pub(crate) fn register(&self) -> Register {
        self.register
    }

    pub(crate) fn clear_record(&self) {
        self.record.publish(0);
    }

    /// Rings for the blocks below `end`, of which `last` is the final WQE. `lone_units` is its size
    /// if it is the only new WQE, and otherwise zero.
    ///
    /// # Safety
    /// Every WQE below `end` is complete.
    #[inline(always)]
    pub(crate) unsafe fn ring(&mut self, end: u32, last: WqeWriter, lone_units: u32) {
        self.record.publish(end);
        // The card reads the record when the doorbell arrives.
        shim::record_before_doorbell();
        let register = self.register.next;
        // SAFETY: a burst fits its half, and the WQE is the caller's.
        unsafe {
            // A bare control segment gains nothing from a burst.
            if lone_units > 1 && lone_units <= self.burst_units {
                shim::register_write_block(register, last.unit(0), lone_units);
                for block in 1..lone_units.div_ceil(UNITS_PER_BLOCK) {
                    let (to, unit) = (
                        register.add(block as usize * BLOCK),
                        block * UNITS_PER_BLOCK,
                    );
                    shim::register_write_block(to, last.unit(unit), UNITS_PER_BLOCK);
                }
            } else {
                shim::register_write(unlikely(register), shim::ring_read(last.unit(0)));
            }
        }
        // Otherwise this doorbell could linger, and the next, from another core, arrive first.
        shim::flush_doorbell();
        // SAFETY: the halves differ in one address bit, and neither is at address zero.
        self.register.next = unsafe {
            NonNull::new_unchecked(register.as_ptr().map_addr(|at| at ^ self.register.half))
        };
    }
}

/// What a QP's state lets its rings do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Reset,
    Receiving,
    Sending,
    Stopped,
}

/// A [`Phase`] that the control path sets and the rings read when their fast test fails.
#[derive(Default)]
pub(crate) struct Gate(AtomicU32);

impl Gate {
    #[inline]
    pub(crate) fn get(&self) -> Phase {
        // A poller that sees a QP stopped sees its last CQEs too.
        match self.0.load(Ordering::Acquire) {
            0 => Phase::Reset,
            1 => Phase::Receiving,
            2 => Phase::Sending,
            _ => Phase::Stopped,
        }
    }

    pub(crate) fn set(&self, phase: Phase) {
        // Pairs with `get`.
        self.0.store(phase as u32, Ordering::Release);
    }
}
