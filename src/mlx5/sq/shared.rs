//! The posting half of a send queue, for many producers.
//!
//! A producer claims its place with one compare-and-swap, and writes its WQE. A doorbell store
//! cannot be conditional, so only the holder of the *baton* rings. The baton goes with the oldest
//! request that has not been rung for: its holder rings for every finished request from there on,
//! and leaves the baton at the first unfinished one, or in the claim word if there is none.

use super::queue::FLUSH_DS;
use super::{Cursor, Room, SendRing};
use crate::mlx5::doorbell::{Doorbell, Register, Written};
use crate::mlx5::operation::{Addressing, Class, Operation};
use crate::mlx5::payload::Payload;
use crate::mlx5::request::Request;
use crate::mlx5::shim::{self, AtomicU32, AtomicU64, Ordering, Shared};
use crate::mlx5::slot::vacant_slots;
use crate::types::refusal::unlikely;
use crate::types::{Refusal, Refused};

/// A place in the queue, and the WQEBB at which its WQE starts.
#[derive(Clone, Copy)]
struct Place {
    head: u64,
    wqebb: u32,
}

impl Place {
    #[inline]
    fn holding(self, ds: u32) -> Written {
        let wqebb = self.wqebb;
        Written { wqebb, ds }
    }

    /// The place that follows a WQE of that size.
    #[inline]
    fn after(self, ds: u32) -> Self {
        Self {
            head: self.head + 1,
            wqebb: self.holding(ds).end(),
        }
    }
}

/// The next free place: 46 bits of head, 16 of WQEBB, and two flags.
#[derive(Clone, Copy, PartialEq, Eq)]
struct ClaimWord(u64);

impl ClaimWord {
    /// The baton lies there.
    const BATON: u64 = 1;
    /// The place before it has the no-op of a flush.
    const FLUSHED: u64 = 2;
    const WQEBB_SHIFT: u32 = 2;
    const HEAD_SHIFT: u32 = Self::WQEBB_SHIFT + u16::BITS;

    #[inline]
    fn new(place: Place) -> Self {
        Self(place.head << Self::HEAD_SHIFT | u64::from(place.wqebb as u16) << Self::WQEBB_SHIFT)
    }

    #[inline]
    fn with_baton(self) -> Self {
        Self(self.0 | Self::BATON)
    }

    fn without_baton(self) -> Self {
        Self(self.0 & !Self::BATON)
    }

    #[inline]
    fn has_baton(self) -> bool {
        self.0 & Self::BATON != 0
    }

    #[inline]
    fn flushed(self) -> Self {
        Self(self.0 | Self::FLUSHED)
    }

    #[inline]
    fn place(self) -> Place {
        Place {
            head: self.0 >> Self::HEAD_SHIFT,
            wqebb: u32::from((self.0 >> Self::WQEBB_SHIFT) as u16),
        }
    }
}

/// The requests from `from` up to `to`, in the bits that a [`ClaimWord`] keeps.
#[inline]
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

/// Where a request's writer and the baton's holder meet. Whichever comes second goes on ringing.
/// A writer leaves the size of its WQE here.
mod stamp {
    pub(super) const EMPTY: u32 = 0;
    pub(super) const BATON: u32 = u32::MAX;
}

/// A place that one producer has to fill and publish.
#[derive(Clone, Copy)]
struct Claim {
    at: Place,
    has_baton: bool,
    room: Room,
}

/// What every post writes. It is one pair of cache lines, so a change of producer costs one transfer.
#[repr(align(128))]
struct Contended {
    claims: AtomicU64,
    /// No doorbell will read the WQE of a place below this again.
    released: AtomicU64,
    /// Places below this have been both released and polled. It may be stale.
    reusable: AtomicU64,
    /// The head just after a recent signalled request. A stale one only brings a signal forward.
    signalled: AtomicU64,
    quiet: AtomicU64,
    /// It belongs to the baton's holder.
    doorbell: Shared<Doorbell>,
}

pub(crate) struct SharedSendRing {
    contended: Contended,
    /// As its last producer left it. Only its `queue` is used until `unshare`.
    ring: SendRing,
    stamps: Box<[AtomicU32]>,
    /// Binds were staged when it was shared, and nothing for the peer.
    has_staged_only_binds: bool,
}

// SAFETY: the doorbell passes from thread to thread with the baton (rule 6), and the rest is atomic.
unsafe impl Sync for SharedSendRing {}
// SAFETY: nothing in it belongs to one thread.
unsafe impl Send for SharedSendRing {}

impl SharedSendRing {
    /// What is staged stays so until the first post or flush.
    ///
    /// # Safety
    /// `ring` does not post again (rule 2).
    pub(crate) unsafe fn new(ring: &SendRing) -> Self {
        let Cursor {
            head,
            signalled,
            quiet,
            wqebb,
        } = ring.cursor;
        // A flush has to ring for what is staged, so that counts as not signalled.
        let signalled = signalled.wrapping_sub(ring.has_staged().into());
        Self {
            contended: Contended {
                claims: AtomicU64::new(ClaimWord::new(Place { head, wqebb }).with_baton().0),
                released: AtomicU64::new(head),
                reusable: AtomicU64::new(ring.queue.tail()),
                signalled: AtomicU64::new(signalled),
                quiet: AtomicU64::new(quiet),
                doorbell: Shared::new(ring.doorbell),
            },
            stamps: vacant_slots(ring.queue.places.next_power_of_two() as u32),
            has_staged_only_binds: ring.has_staged() && !ring.has_staged_for_peer(),
            ring: SendRing { ..*ring },
        }
    }

    /// Gives the ring back to one producer.
    ///
    /// # Safety
    /// This value does not post again (rule 2).
    pub(crate) unsafe fn unshare(&mut self) -> SendRing {
        let (tail, Place { head, wqebb }) = (self.ring.queue.tail(), self.claims().place());
        let unsignalled = distance(self.contended.signalled.load(Ordering::Relaxed), head);
        let head = tail + lead(tail, head);
        SendRing {
            cursor: Cursor {
                head,
                signalled: head.wrapping_sub(unsignalled),
                quiet: self.contended.quiet.load(Ordering::Relaxed),
                wqebb,
            },
            admitted_below: [0; Class::COUNT],
            // SAFETY: `&mut` excludes every producer.
            doorbell: unsafe { self.contended.doorbell.get() },
            ..self.ring
        }
    }

    pub(crate) fn register(&mut self) -> Register {
        // SAFETY: `&mut` excludes every producer.
        unsafe { self.contended.doorbell.get() }.register()
    }

    #[inline]
    fn claims(&self) -> ClaimWord {
        ClaimWord(self.contended.claims.load(Ordering::Relaxed))
    }

    #[inline]
    fn stamp(&self, at: Place) -> &AtomicU32 {
        &self.stamps[at.head as usize & (self.stamps.len() - 1)]
    }

    fn occupied(&self) -> u64 {
        lead(self.ring.queue.tail(), self.claims().place().head).min(self.ring.queue.places)
    }

    pub(crate) fn outstanding(&self) -> u32 {
        let quiet = self.contended.quiet.load(Ordering::Relaxed);
        self.ring.queue.outstanding(self.occupied(), quiet)
    }

    /// Writes one request, and rings for it unless an earlier producer will.
    #[inline(always)]
    pub(crate) fn post<O: Operation, P: Payload, A: Addressing>(
        &self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        let queue = &self.ring.queue;
        let claimed = request.measure(queue.limits).and_then(|ds| {
            let admit = |seen: ClaimWord| {
                let head = seen.place().head;
                (queue.admit(self.used_with(head))).or_else(|_| self.ask_and_admit(head))
            };
            let claim = self.claim(Request::<O, P, A>::CLASS, ds, admit, |next| next)?;
            Ok((claim, ds))
        });
        let (claim, ds) = match claimed {
            Ok(claimed) => claimed,
            Err(reason) => return Err(request.refuse(reason)),
        };
        // SAFETY: the claimed place is this producer's (rule 2). Payloads are sealed, so no
        // caller's code runs while later requests wait for it.
        unsafe {
            self.publish(claim, |cursor| {
                let asked = request.control.signalled.unwrap_or(true);
                let signalled = queue.signals(cursor, asked, claim.room);
                queue.write(queue.limits, cursor, request, ds, signalled).0
            })
        };
        Ok(())
    }

    /// Makes sure that every request posted so far will complete.
    pub(crate) fn flush(&self) {
        let queue = &self.ring.queue;
        let signalled = self.contended.signalled.load(Ordering::Relaxed);
        // Flushes that race add one no-op between them. A queue that held nothing else would
        // refuse a post, and then give no completion to end the wait for room.
        let admit = |seen: ClaimWord| {
            (seen != seen.flushed() && self.used_with(seen.place().head) <= queue.places)
                .then_some(Room::None)
                .ok_or(Refusal::Full)
        };
        if distance(signalled, self.claims().place().head) == 0 || self.occupied() == 0 {
            return;
        }
        match self.claim(Class::Any, FLUSH_DS, admit, ClaimWord::flushed) {
            // SAFETY: the claimed place is this producer's (rule 2).
            Ok(claim) => unsafe {
                self.publish(claim, |cursor| {
                    queue.write_internal(cursor, Request::nop(0))
                })
            },
            // A queue with no room ends in a signal already, but all of it may be staged.
            Err(Refusal::Full) if self.ring.has_staged() => self.ring_staged(),
            Err(_) => {}
        }
    }

    /// Rings for what was staged before the ring was shared, unless a producer has or is about to.
    #[cold]
    fn ring_staged(&self) {
        let seen = self.claims();
        if !seen.has_baton() || self.move_claims(seen, seen.without_baton()).is_err() {
            return;
        }
        // SAFETY: the doorbell comes with the baton (rule 6). If it has staged WQEs, nothing has been
        // posted since, so the ring's last staged WQE is the last of all.
        unsafe {
            let doorbell = self.contended.doorbell.borrow_mut();
            if doorbell.has_staged() {
                doorbell.ring_plainly(self.ring.queue.wqes, self.ring.staged);
            }
            if !self.lay_baton_down(seen.place()) {
                self.ring_for_others(seen.place());
            }
        }
    }

    /// Makes `next` the claim word, and takes the baton if it lies in the claim word. It fails
    /// with the word that it finds, unless that is `seen`.
    #[inline(always)]
    fn move_claims(&self, seen: ClaimWord, next: ClaimWord) -> Result<u64, u64> {
        // If the baton comes with the claim, so does the doorbell as its last holder left it.
        (self.contended.claims).compare_exchange(
            seen.0,
            next.0,
            Ordering::Acquire,
            Ordering::Relaxed,
        )
    }

    /// Reserves the next place. `admit` is told which that is, and `mark` may flag the word after it.
    #[inline(always)]
    fn claim(
        &self,
        class: Class,
        ds: u32,
        admit: impl Fn(ClaimWord) -> Result<Room, Refusal>,
        mark: impl Fn(ClaimWord) -> ClaimWord,
    ) -> Result<Claim, Refusal> {
        self.ring.queue.permits(class)?;
        let mut seen = self.claims();
        let mut has_given_way = false;
        loop {
            // Without the baton, another post is under way. One pause in each call bounds the cost.
            if !seen.has_baton() && !has_given_way {
                has_given_way = true;
                seen = self.give_way(seen);
            }
            let (at, has_baton) = (seen.place(), seen.has_baton());
            seen = match admit(seen) {
                Ok(room) => match self.move_claims(seen, mark(ClaimWord::new(at.after(ds)))) {
                    Ok(_) => {
                        return Ok(Claim {
                            at,
                            has_baton,
                            room,
                        });
                    }
                    Err(now) => ClaimWord(now),
                },
                // A head that the others have left behind looks like a full ring too.
                Err(full) => match self.claims() {
                    now if now.place().head == at.head => return Err(unlikely(full)),
                    now => now,
                },
            };
        }
    }

    /// Producers that take turns pass several cache lines for each request, so this lets the other
    /// post a run from its own cache. With no backlog, latency matters more than rate.
    #[cold]
    #[inline(never)]
    fn give_way(&self, seen: ClaimWord) -> ClaimWord {
        const BACKLOG: u64 = 16;
        let queue = &self.ring.queue;
        if queue.depth < BACKLOG || distance(queue.tail(), seen.place().head) < BACKLOG {
            return seen;
        }
        shim::back_off();
        self.claims()
    }

    /// The places that would be in use with a request at `head`. It is exact when that fills the queue.
    #[inline]
    fn used_with(&self, head: u64) -> u64 {
        // Pairs with `count_reusable`.
        let used = distance(self.contended.reusable.load(Ordering::Acquire), head) + 1;
        if used < self.ring.queue.depth {
            return used;
        }
        distance(self.count_reusable(), head) + 1
    }

    /// Follows a look that found the queue full, so that a wait for room ends.
    #[cold]
    #[inline(never)]
    fn ask_and_admit(&self, head: u64) -> Result<Room, Refusal> {
        // With a head that is out of date, `claim` tries again and refuses nothing.
        if self.claims().place().head != head {
            return Err(Refusal::Full);
        }
        self.ring.ask_for_room();
        // They may be what fills the queue, and their poster need not know that they are staged.
        if self.has_staged_only_binds {
            self.ring_staged();
        }
        self.ring.queue.admit(self.used_with(head))
    }

    /// The card can finish a WQE that its record counts while the ringer has yet to copy that WQE to
    /// the register, so a polled request's place is not free until it has been released.
    #[cold]
    #[inline(never)]
    fn count_reusable(&self) -> u64 {
        // Pairs with `ring_doorbell`.
        let released = self.contended.released.load(Ordering::Acquire);
        let tail = self.ring.queue.tail();
        let reusable = if distance(released, tail) < distance(tail, released) {
            released
        } else {
            tail
        };
        // A producer that trusts this count needs what came with it.
        self.contended.reusable.store(reusable, Ordering::Release);
        reusable
    }

    /// Has `write` fill a claimed place, and rings for it or leaves that to the baton's holder.
    ///
    /// # Safety
    /// `write` completes a WQE of the size that was claimed.
    #[inline(always)]
    unsafe fn publish(&self, claim: Claim, write: impl FnOnce(&mut Cursor) -> Written) {
        let Contended {
            signalled, quiet, ..
        } = &self.contended;
        let mut cursor = Cursor {
            head: claim.at.head,
            signalled: signalled.load(Ordering::Relaxed),
            quiet: 0,
            wqebb: claim.at.wqebb,
        };
        let ds = write(&mut cursor).ds;
        if cursor.signalled == cursor.head {
            signalled.store(cursor.head, Ordering::Relaxed);
        }
        if cursor.quiet != 0 {
            quiet.fetch_add(1, Ordering::Relaxed);
        }
        if !claim.has_baton && !self.stamp_written(claim.at, ds) {
            return;
        }
        let next = claim.at.after(ds);
        // SAFETY: this producer has the baton, so every earlier WQE is complete too (rule 6).
        unsafe {
            self.ring_doorbell(claim.at, ds, true);
            if !self.lay_baton_down(next) {
                self.ring_for_others(next);
            }
        }
    }

    /// Marks a WQE as complete, and says whether the baton was waiting there.
    #[inline(never)]
    fn stamp_written(&self, at: Place, ds: u32) -> bool {
        // Another core may write the record, and its barrier covers only its own stores.
        shim::ring_before_record();
        // The WQE goes to the baton's holder, or the doorbell comes from it.
        let has_baton = self.stamp(at).swap(ds, Ordering::AcqRel) == stamp::BATON;
        if has_baton {
            self.stamp(at).store(stamp::EMPTY, Ordering::Relaxed);
        }
        has_baton
    }

    /// # Safety
    /// The caller has the baton, `last` is a complete WQE, and so is every one before it.
    #[inline(always)]
    unsafe fn ring_doorbell(&self, last: Place, ds: u32, is_lone: bool) {
        /// A BlueFlame copy holds its place after the poll. A post that is refused meanwhile needs a
        /// later request's completion to end its wait, and one of two later ones may be a no-op.
        const LEAST_BLUEFLAME_DEPTH: u64 = 3;
        let (queue, wqe) = (&self.ring.queue, last.holding(ds));
        // The reads of each WQE so far come before its reuse.
        let release = || (self.contended.released).store(last.head + 1, Ordering::Release);
        // SAFETY: the doorbell comes with the baton (rule 6), and no place is reused until `release`.
        unsafe {
            let doorbell = self.contended.doorbell.borrow_mut();
            if is_lone && queue.depth >= LEAST_BLUEFLAME_DEPTH {
                doorbell.ring(queue.wqes, wqe, None);
                release();
            } else {
                unlikely(doorbell).let_go_and_ring(queue.wqes, wqe, release);
            }
        }
    }

    /// Leaves the baton for the next claim, unless there has been one since `next` was free.
    #[inline]
    fn lay_baton_down(&self, next: Place) -> bool {
        let lay_on = |word: ClaimWord| {
            let (claims, with_baton) = (&self.contended.claims, word.with_baton());
            // Pairs with `claim`.
            claims.compare_exchange(word.0, with_baton.0, Ordering::Release, Ordering::Relaxed)
        };
        let unclaimed = ClaimWord::new(next);
        match lay_on(unclaimed).map_err(ClaimWord) {
            Ok(_) => true,
            Err(now) => now == unclaimed.flushed() && lay_on(now).is_ok(),
        }
    }

    /// Rings for the requests that others have finished, until it can pass the baton on.
    ///
    /// # Safety
    /// The caller has the baton. `next` has been claimed, and all before it have been rung for.
    #[cold]
    #[inline(never)]
    unsafe fn ring_for_others(&self, mut next: Place) {
        loop {
            // Pairs with `stamp_written`, in both directions.
            let mut ds = self.stamp(next).swap(stamp::BATON, Ordering::AcqRel);
            if ds == stamp::EMPTY {
                return;
            }
            let (first, mut last) = (next, (next, ds));
            // No claim can lap the first of these before its doorbell, so this ends within one ring.
            while ds != stamp::EMPTY {
                self.stamp(next).store(stamp::EMPTY, Ordering::Relaxed);
                (last, next) = ((next, ds), next.after(ds));
                // Pairs with `stamp_written`.
                ds = self.stamp(next).load(Ordering::Acquire);
            }
            // SAFETY: the caller has the baton, and the stamps say that these WQEs are complete.
            unsafe { self.ring_doorbell(last.0, last.1, last.0.head == first.head) };
            if self.lay_baton_down(next) {
                return;
            }
        }
    }
}
