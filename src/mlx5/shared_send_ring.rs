//! The posting half of a send queue, for many producers.
//!
//! A producer claims its place with one compare-and-swap, and writes its WQE. A doorbell store
//! cannot be conditional, so only the holder of the *baton* rings. The baton goes with the oldest
//! request that has not been rung for: its holder rings for every finished request from there on,
//! and leaves the baton at the first unfinished one, or in the claim word if there is none.

use super::doorbell::Doorbell;
use super::payload::Payload;
use super::request::{Addressing, Class, Operation, Request};
use super::send_ring::{Admission, Cursor, SendRing};
use super::shim::{self, AtomicU32, AtomicU64, Ordering, Shared};
use super::slot::vacant_slots;
use super::wqe::UNITS_PER_BLOCK;
use crate::types::refusal::unlikely;
use crate::types::{Refusal, Refused};

/// The next free place, and whether the baton lies there: 47 bits of head, 16 of block, and a flag.
#[derive(Clone, Copy, PartialEq, Eq)]
struct ClaimWord(u64);

impl ClaimWord {
    const BATON: u64 = 1;
    const HEAD_SHIFT: u32 = 17;

    #[inline(always)]
    fn new(cursor: Cursor) -> Self {
        Self(cursor.head << Self::HEAD_SHIFT | u64::from(cursor.block as u16) << 1)
    }

    #[inline(always)]
    fn with_baton(self) -> Self {
        Self(self.0 | Self::BATON)
    }

    #[inline(always)]
    fn has_baton(self) -> bool {
        self.0 & Self::BATON != 0
    }

    #[inline(always)]
    fn cursor(self) -> Cursor {
        Cursor {
            head: self.0 >> Self::HEAD_SHIFT,
            block: u32::from((self.0 >> 1) as u16),
        }
    }
}

/// The requests from `from` up to `to`, in the bits that a [`ClaimWord`] keeps.
#[inline(always)]
fn distance(from: u64, to: u64) -> u64 {
    to.wrapping_sub(from) & (u64::MAX >> ClaimWord::HEAD_SHIFT)
}

/// How far the head is past the tail. It is behind once a health check has given back the requests
/// of a forgotten batch, which it never counted.
fn lead(tail: u64, head: u64) -> u64 {
    let ahead = distance(tail, head);
    if ahead <= distance(head, tail) {
        ahead
    } else {
        0
    }
}

#[inline(always)]
fn after(cursor: Cursor, units: u32) -> Cursor {
    Cursor {
        head: cursor.head + 1,
        block: cursor.block + units.div_ceil(UNITS_PER_BLOCK),
    }
}

/// Where a request's writer and the baton's holder meet. Whichever comes second goes on ringing.
/// A writer leaves the size of its WQE here.
mod stamp {
    pub(super) const EMPTY: u32 = 0;
    pub(super) const BATON: u32 = u32::MAX;
}

/// A place that one producer has to fill and publish.
#[derive(Clone, Copy)]
struct Claim {
    at: Cursor,
    has_baton: bool,
    admission: Admission,
}

/// What every post writes. It is one cache line, so a change of producer costs one transfer.
#[repr(align(128))]
struct Contended {
    claims: AtomicU64,
    /// The requests whose doorbell has been rung.
    rung: AtomicU64,
    /// A count of requests that have been both rung for and polled. It may be stale.
    reusable: AtomicU64,
    /// It belongs to the baton's holder.
    doorbell: Shared<Doorbell>,
}

pub(crate) struct SharedSendRing {
    contended: Contended,
    /// Only its unchanging facts are used.
    ring: SendRing,
    stamps: Box<[AtomicU32]>,
    /// A request is signalled if its number has all of these bits.
    signal_bits: u64,
    /// The head after a recent no-op, so that repeated flushes do not fill the ring.
    flushed: AtomicU64,
}

// SAFETY: the doorbell passes from thread to thread with the baton, and the rest is atomic.
unsafe impl Sync for SharedSendRing {}
// SAFETY: as above.
unsafe impl Send for SharedSendRing {}

impl SharedSendRing {
    /// # Safety
    /// `ring` does not post again, and its parts outlive the result.
    pub(crate) unsafe fn new(ring: &mut SendRing) -> Self {
        ring.ring_staged();
        let slots = ring.depth().next_power_of_two();
        Self {
            contended: Contended {
                claims: AtomicU64::new(ClaimWord::new(ring.cursor).with_baton().0),
                rung: AtomicU64::new(ring.cursor.head),
                reusable: AtomicU64::new(ring.tail()),
                doorbell: Shared::new(ring.doorbell),
            },
            flushed: AtomicU64::new(ring.tail()),
            stamps: vacant_slots(slots as u32),
            signal_bits: (slots / 2).saturating_sub(1),
            // SAFETY: the caller's promise.
            ring: unsafe { ring.successor(ring.cursor, ring.doorbell) },
        }
    }

    /// Gives the ring back to one producer.
    ///
    /// # Safety
    /// This value does not post again, and the ring's parts outlive the result.
    pub(crate) unsafe fn unshare(&mut self) -> SendRing {
        let (tail, doorbell) = (self.ring.tail(), self.doorbell());
        let Cursor { head, block } = self.claims().cursor();
        let head = tail + lead(tail, head);
        // SAFETY: the caller's promise.
        unsafe { self.ring.successor(Cursor { head, block }, doorbell) }
    }

    pub(crate) fn doorbell(&mut self) -> Doorbell {
        // SAFETY: `&mut` excludes every producer.
        unsafe { self.contended.doorbell.get() }
    }

    #[inline(always)]
    fn claims(&self) -> ClaimWord {
        ClaimWord(self.contended.claims.load(Ordering::Relaxed))
    }

    #[inline(always)]
    fn stamp(&self, at: Cursor) -> &AtomicU32 {
        &self.stamps[at.head as usize & (self.stamps.len() - 1)]
    }

    pub(crate) fn outstanding(&self) -> u32 {
        let tail = self.ring.tail();
        let claimed = lead(tail, self.claims().cursor().head).min(self.ring.depth()) as u32;
        // A place that is claimed but not written yet still has its last tenant's mark.
        if distance(
            self.contended.rung.load(Ordering::Relaxed),
            tail + u64::from(claimed),
        ) != 0
        {
            return claimed;
        }
        self.ring.unless_all_hidden(tail, claimed)
    }

    /// Writes one request, and rings for it unless an earlier producer will.
    #[inline(always)]
    pub(crate) fn post<O: Operation, P: Payload, A: Addressing>(
        &self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        let layout = &self.ring.layout;
        let claimed = request
            .measure(layout.limits)
            .and_then(|units| Ok((self.claim(Request::<O, P, A>::CLASS, units)?, units)));
        let (claim, units) = match claimed {
            Ok(claimed) => claimed,
            Err(reason) => return Err(unlikely(request).refuse(reason)),
        };
        let signalled =
            request.control.signalled.unwrap_or(true) || claim.admission == Admission::MustSignal;
        // SAFETY: the place is this producer's. Payloads are sealed, so no caller's code runs here.
        unsafe {
            layout.write(&mut { claim.at }, request, units, signalled);
            self.publish(claim, units);
        }
        Ok(())
    }

    /// Makes sure that every request posted so far will complete.
    pub(crate) fn flush(&self) {
        // A refusal means a stopped queue, which needs no signal: a full one ends in one already.
        if distance(
            self.flushed.load(Ordering::Relaxed),
            self.claims().cursor().head,
        ) != 0
            && self.outstanding() != 0
            && let Ok(claim) = self.claim(Class::Any, 1)
        {
            self.flushed.store(claim.at.head + 1, Ordering::Relaxed);
            // SAFETY: the place is this producer's.
            unsafe {
                self.ring.layout.write_hidden_nop(&mut { claim.at });
                self.publish(claim, 1);
            }
        }
    }

    #[inline(always)]
    fn claim(&self, class: Class, units: u32) -> Result<Claim, Refusal> {
        self.ring.permits(class)?;
        let mut seen = self.claims();
        let mut has_given_way = false;
        loop {
            // Without the baton, another post is under way. One pause in each call bounds the cost.
            if !seen.has_baton() && !has_given_way {
                has_given_way = true;
                seen = self.give_way(seen);
            }
            let at = seen.cursor();
            seen = if let Some(admission) = self.admit(at.head) {
                let claimed = ClaimWord::new(after(at, units));
                // If the baton comes with the claim, so does the doorbell as its last holder left it.
                match self.contended.claims.compare_exchange(
                    seen.0,
                    claimed.0,
                    Ordering::Acquire,
                    Ordering::Relaxed,
                ) {
                    Ok(_) => {
                        return Ok(Claim {
                            at,
                            has_baton: seen.has_baton(),
                            admission,
                        });
                    }
                    Err(now) => ClaimWord(now),
                }
            } else {
                // A head that the others have left behind looks like a full ring too.
                let now = self.claims();
                if now.cursor().head == at.head {
                    return Err(unlikely(Refusal::Full));
                }
                now
            };
        }
    }

    /// Producers that take turns pass several cache lines for each request, so this lets the other
    /// post a run from its own cache. With no backlog, latency matters more than rate.
    #[cold]
    #[inline(never)]
    fn give_way(&self, seen: ClaimWord) -> ClaimWord {
        const BACKLOG: u64 = 16;
        if self.ring.depth() < BACKLOG || distance(self.ring.tail(), seen.cursor().head) < BACKLOG {
            return seen;
        }
        shim::back_off();
        self.claims()
    }

    /// Finds room for the request numbered `head`.
    #[inline(always)]
    fn admit(&self, head: u64) -> Option<Admission> {
        // Pairs with `count_reusable`.
        let reusable = self.contended.reusable.load(Ordering::Acquire);
        let depth = self.ring.depth();
        let mut used = distance(reusable, head) + 1;
        if used >= depth {
            used = distance(self.count_reusable(), head) + 1;
        }
        // A full ring always ends in a signal, so it always drains.
        let is_due = used == depth || head & self.signal_bits == self.signal_bits;
        (used <= depth).then_some(if is_due {
            Admission::MustSignal
        } else {
            Admission::Free
        })
    }

    /// The card can finish a WQE that its record counts while the ringer has yet to copy that WQE to
    /// the register, so a polled request's place is not free until its doorbell has been rung.
    #[cold]
    #[inline(never)]
    fn count_reusable(&self) -> u64 {
        // Pairs with `ring_doorbell`.
        let rung = self.contended.rung.load(Ordering::Acquire);
        let tail = self.ring.tail();
        let reusable = if distance(rung, tail) < distance(tail, rung) {
            rung
        } else {
            tail
        };
        // A producer that trusts this count needs what came with it.
        self.contended.reusable.store(reusable, Ordering::Release);
        reusable
    }

    /// # Safety
    /// The claimed WQE is complete, and has that size.
    #[inline(always)]
    unsafe fn publish(&self, claim: Claim, units: u32) {
        if !claim.has_baton && !self.stamp_written(claim.at, units) {
            return;
        }
        let next = after(claim.at, units);
        // SAFETY: this producer has the baton, so every earlier WQE is complete too.
        unsafe {
            self.ring_doorbell(claim.at, next, units);
            if !self.lay_baton_down(next) {
                self.ring_for_others(next);
            }
        }
    }

    /// Marks a WQE as complete, and says whether the baton was waiting there.
    #[inline(never)]
    fn stamp_written(&self, at: Cursor, units: u32) -> bool {
        // Another core may write the record, and its barrier covers only its own stores.
        shim::ring_before_record();
        // The WQE goes to the baton's holder, or the doorbell comes from it.
        let has_baton = self.stamp(at).swap(units, Ordering::AcqRel) == stamp::BATON;
        if has_baton {
            self.stamp(at).store(stamp::EMPTY, Ordering::Relaxed);
        }
        has_baton
    }

    /// # Safety
    /// The caller has the baton, `last` is a complete WQE, and so is every one before it.
    #[inline(always)]
    unsafe fn ring_doorbell(&self, last: Cursor, end: Cursor, lone_units: u32) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut doorbell = self.contended.doorbell.get();
            doorbell.ring(end.block, self.ring.layout.writer(last.block), lone_units);
            self.contended.doorbell.set(doorbell);
        }
        // The reads of the WQE come before its reuse.
        self.contended.rung.store(end.head, Ordering::Release);
    }

    /// Leaves the baton for the next claim, unless there has been one since `next` was free.
    #[inline(always)]
    fn lay_baton_down(&self, next: Cursor) -> bool {
        let unclaimed = ClaimWord::new(next);
        // Pairs with `claim`.
        self.contended
            .claims
            .compare_exchange(
                unclaimed.0,
                unclaimed.with_baton().0,
                Ordering::Release,
                Ordering::Relaxed,
            )
            .is_ok()
    }

    /// Rings for the requests that others have finished, until it can pass the baton on.
    ///
    /// # Safety
    /// The caller has the baton. `next` has been claimed, and all before it have been rung for.
    #[cold]
    #[inline(never)]
    unsafe fn ring_for_others(&self, mut next: Cursor) {
        loop {
            // Pairs with `stamp_written`, in both directions.
            let mut units = self.stamp(next).swap(stamp::BATON, Ordering::AcqRel);
            if units == stamp::EMPTY {
                return;
            }
            let (first, first_units) = (next, units);
            let mut last = next;
            // No claim can lap `first` before its doorbell, so this ends within one ring.
            while units != stamp::EMPTY {
                self.stamp(next).store(stamp::EMPTY, Ordering::Relaxed);
                (last, next) = (next, after(next, units));
                // Pairs with `stamp_written`.
                units = self.stamp(next).load(Ordering::Acquire);
            }
            let lone_units = if last.head == first.head {
                first_units
            } else {
                0
            };
            // SAFETY: the caller's promise, and the stamps.
            unsafe { self.ring_doorbell(last, next, lone_units) };
            if self.lay_baton_down(next) {
                return;
            }
        }
    }
}
