//! The posting half of a send queue.
//!
//! Every post has three steps. It *reserves* a place, *writes* a WQE and a slot there through
//! [`SendQueue`], and *rings* the [`Doorbell`]. A batch rings once for many, a staged request rings
//! later, and the shared sender reserves by compare-and-swap.

mod announce;
#[cfg(not(loom_models))]
mod armed;
mod batch;
mod burst;
mod keepalive;
mod queue;
mod room;
mod run;
mod shared;

#[cfg(not(loom_models))]
pub use armed::{Armable, Armed};
pub(crate) use batch::SendBatch;
pub(crate) use keepalive::PostedKeepalive;
pub(crate) use queue::{Cursor, Room, SendQueue, SendRules};
pub(crate) use shared::SharedSendRing;

use super::doorbell::{Doorbell, Register, WqeCopy, Written};
use super::operation::{Addressing, Class, Operation};
use super::payload::{Payload, PayloadLimits};
use super::request::Request;
use super::wqe::ethernet::SHORTEST_FRAME;
use crate::types::refusal::{unlikely, unpacked};
use crate::types::{Op, Refusal, Refused};

/// A send queue with one producer.
pub(crate) struct SendRing {
    pub(super) cursor: Cursor,
    /// A request of each class is admitted while the head is below its entry. That one comparison
    /// stands for the room in the queue, the QP's state and its type.
    admitted_below: [u64; Class::COUNT],
    pub(crate) queue: SendQueue,
    pub(super) doorbell: Doorbell,
    /// The last WQE that was staged. It matters only until the next doorbell.
    staged: Written,
    /// The head just after the last keep-alive.
    keepalive_end: u64,
}

// SAFETY: the doorbell is rung only through `&mut self`, on whichever thread has the ring (rule 6).
unsafe impl Send for SendRing {}
// SAFETY: a shared reference only reads this value and atomics.
unsafe impl Sync for SendRing {}

impl SendRing {
    /// # Safety
    /// The doorbell is the queue's, `cursor` is where the queue stands, and from now on nothing else
    /// posts to it (rule 2).
    pub(crate) unsafe fn new(queue: SendQueue, doorbell: Doorbell, cursor: Cursor) -> Self {
        Self {
            cursor,
            admitted_below: [0; Class::COUNT],
            queue,
            doorbell,
            staged: Written::default(),
            keepalive_end: 0,
        }
    }

    /// The places in use. The tail is ahead of the head only if a health check has given back the
    /// requests of a forgotten batch.
    #[inline]
    pub(crate) fn occupied(&self) -> u32 {
        self.cursor.head.saturating_sub(self.queue.tail()) as u32
    }

    /// The places of the requests that will give a completion.
    #[inline]
    pub(crate) fn outstanding(&self) -> u32 {
        (self.queue).outstanding(self.occupied().into(), self.cursor.quiet)
    }

    /// Sets what the completions that have yet to be polled give as their context.
    #[inline]
    pub(crate) fn set_context(&self, context: u64) {
        self.queue.side().side.set_context(context);
    }

    pub(crate) fn register(&self) -> Register {
        self.doorbell.register()
    }

    #[inline]
    fn is_admitted(&self, class: Class, head: u64) -> bool {
        head < self.admitted_below[class as usize]
    }

    /// Admits a request to place number `head`.
    #[inline]
    pub(super) fn reserve(&mut self, class: Class, head: u64) -> Result<Room, Refusal> {
        if self.is_admitted(class, head) {
            return Ok(Room::Some);
        }
        self.reserve_slowly(class, head)
    }

    #[cold]
    #[inline(never)]
    fn reserve_slowly(&mut self, class: Class, head: u64) -> Result<Room, Refusal> {
        self.raise_limit(class)?;
        let mut room = self.room_at(head);
        if room.is_err() {
            self.ask_for_room();
            room = self.room_at(head);
        }
        // Binds may be what fills the queue, and their poster need not know that they are staged.
        if room.is_err() && !self.has_staged_for_peer() {
            self.ring_staged();
        }
        room
    }

    /// Looks at the QP's state and the poller's tail, and raises the class's limit.
    #[inline(always)]
    fn raise_limit(&mut self, class: Class) -> Result<(), Refusal> {
        self.queue.permits(class)?;
        let tail = self.queue.tail();
        if class != Class::Any || !self.doorbell.owes_fence() {
            self.admitted_below[class as usize] = tail + self.queue.places - 1;
        }
        Ok(())
    }

    /// Whether the place at the cursor is admitted. A stale limit does not take a post off the inlined
    /// path, since in a queue that is kept full every post finds one.
    #[inline(always)]
    fn look_for_room(&mut self, class: Class) -> bool {
        #[cold]
        #[inline(never)]
        fn look(ring: &mut SendRing, class: Class) -> bool {
            // The slower path finds a refusal again.
            ring.raise_limit(class).is_ok() && ring.is_admitted(class, ring.cursor.head)
        }
        self.is_admitted(class, self.cursor.head) || look(self, class)
    }

    /// Whether a request that is admitted at once has the usual shape, and is due no forced signal. Only
    /// such a post is inlined. Both kinds run the same code, but in this one most of it folds away,
    /// which saves about 20 instructions.
    #[inline(always)]
    fn is_usual<O: Operation, P: Payload, A: Addressing>(
        &self,
        cursor: &Cursor,
        request: &Request<O, P, A>,
        asked: bool,
    ) -> bool {
        !request.payload.is_unusual(self.queue.limits)
            && (asked || !self.queue.signals(cursor, false, Room::Some))
    }

    /// Reserves the place at `cursor` for any request, and says whether that is to be signalled.
    #[inline(always)]
    fn admit<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        cursor: &Cursor,
        request: &Request<O, P, A>,
        asked: bool,
    ) -> Result<bool, Refusal> {
        match self.reserve(Request::<O, P, A>::CLASS, cursor.head) {
            Ok(room) => Ok(self.queue.signals(cursor, asked, room)),
            // A fault of the request's own comes first, since no poll would mend it.
            Err(reason) => Err(request.measure(self.queue.limits).err().unwrap_or(reason)),
        }
    }

    /// Checks a request, and writes it at `cursor`.
    ///
    /// # Safety
    /// That place was admitted for the request's class.
    #[inline(always)]
    unsafe fn place<O: Operation, P: Payload, A: Addressing>(
        &self,
        cursor: &mut Cursor,
        request: Request<O, P, A>,
        signalled: bool,
    ) -> Result<(Written, Option<WqeCopy>), Refused<P::Returned>> {
        let limits = self.queue.limits;
        // SAFETY: the place was admitted for this request. The arms are the same, but in the first two
        // a frame's inline header is a constant, which saves a third of its post.
        unsafe {
            match limits.frames.inline_header.into() {
                0 if P::IS_FRAME => {
                    self.place_within(limits.with_header(0), cursor, request, signalled)
                }
                SHORTEST_FRAME if P::IS_FRAME => self.place_within(
                    limits.with_header(SHORTEST_FRAME),
                    cursor,
                    request,
                    signalled,
                ),
                _ => self.place_within(limits, cursor, request, signalled),
            }
        }
    }

    /// # Safety
    /// As for `place`, and the limits are the queue's.
    #[inline(always)]
    unsafe fn place_within<O: Operation, P: Payload, A: Addressing>(
        &self,
        limits: PayloadLimits,
        cursor: &mut Cursor,
        request: Request<O, P, A>,
        signalled: bool,
    ) -> Result<(Written, Option<WqeCopy>), Refused<P::Returned>> {
        match request.measure(limits) {
            // SAFETY: the place was admitted for this request, and `ds` is its measure.
            Ok(ds) => Ok(unsafe { self.queue.write(limits, cursor, request, ds, signalled) }),
            Err(reason) => Err(request.refuse(reason)),
        }
    }

    /// Rings for one new WQE, and for what is staged.
    ///
    /// # Safety
    /// `last` is the WQE just before the cursor, and has not been rung for.
    #[inline(always)]
    unsafe fn ring(&mut self, last: Written) {
        // SAFETY: the cursor only moves past complete WQEs, and this is their poster (rule 6).
        unsafe { self.doorbell.ring(self.queue.wqes, last, None) }
    }

    /// Moves the cursor to `end`, and rings for all that lies before it.
    ///
    /// # Safety
    /// The WQEs from the cursor to `end` are complete, and `last` is the last of them.
    #[inline(always)]
    unsafe fn ring_up_to(&mut self, end: Cursor, last: Written) {
        let is_lone = last.wqebb == std::mem::replace(&mut self.cursor, end).wqebb;
        // SAFETY: the WQEs are complete, and this is their poster (rule 6).
        unsafe { self.doorbell.ring_for(self.queue.wqes, last, is_lone) }
    }

    /// Writes one request and rings for it.
    #[inline(always)]
    pub(crate) fn post<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        self.submit::<true, O, P, A>(request)
    }

    /// Writes one request and leaves the doorbell for later.
    #[inline(always)]
    pub(crate) fn stage<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        self.submit::<false, O, P, A>(request)
    }

    #[inline(always)]
    fn submit<const RINGS: bool, O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        let asked = request.control.signalled.unwrap_or(true);
        if self.look_for_room(Request::<O, P, A>::CLASS)
            && self.is_usual(&self.cursor, &request, asked)
        {
            // SAFETY: a usual request has been admitted.
            return unsafe { self.submit_admitted::<RINGS, O, P, A>(request, asked) };
        }
        unpacked(unlikely(self).submit_unusual::<RINGS, O, P, A>(request.moved()))
    }

    #[inline(never)]
    fn submit_unusual<const RINGS: bool, O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        let (cursor, asked) = (self.cursor, request.control.signalled.unwrap_or(true));
        match self.admit(&cursor, &request, asked) {
            // SAFETY: the request has just been admitted.
            Ok(signalled) => unsafe { self.submit_admitted::<RINGS, O, P, A>(request, signalled) },
            Err(reason) => Err(request.refuse(reason)),
        }
    }

    /// # Safety
    /// The place at the cursor was admitted for the request's class.
    #[inline(always)]
    unsafe fn submit_admitted<const RINGS: bool, O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
        signalled: bool,
    ) -> Result<(), Refused<P::Returned>> {
        // Read before the stores, so that the WQE's address is worked out once.
        let (wqes, mut cursor, is_quiet) = (self.queue.wqes, self.cursor, request.control.quiet);
        // SAFETY: the place was admitted.
        let (last, first) = unsafe { self.place(&mut cursor, request, signalled) }?;
        self.move_cursor(cursor, signalled, is_quiet);
        if RINGS {
            // SAFETY: that WQE has just been written, and so has every one before it (rule 6).
            unsafe { self.doorbell.ring(wqes, last, first) };
        } else {
            self.staged = last;
            self.doorbell.stage();
        }
        Ok(())
    }

    /// Takes over a copy of the cursor that has passed one WQE. It stores only what that has changed.
    #[inline(always)]
    pub(super) fn move_cursor(&mut self, to: Cursor, signalled: bool, is_quiet: bool) {
        (self.cursor.head, self.cursor.wqebb) = (to.head, to.wqebb);
        if signalled {
            self.cursor.signalled = to.head;
        }
        self.cursor.quiet += u64::from(is_quiet);
    }

    /// As `stage`, for a request that changes a key.
    #[inline(always)]
    pub(crate) fn stage_umr<O: Operation, P: Payload>(
        &mut self,
        request: Request<O, P>,
    ) -> Result<(), Refused<P::Returned>> {
        self.stage(request)?;
        // An armed request leaves its short cut, which adds no fence, when this limit is down.
        self.admitted_below[Class::Any as usize] = 0;
        // SAFETY: that WQE has just been staged.
        unsafe { (self.doorbell).follow_with_fence(self.queue.wqes, self.staged) };
        Ok(())
    }

    /// Whether the card has let go of the QP for good.
    #[inline]
    pub(crate) fn has_stopped(&self) -> bool {
        self.queue.permits(Class::Any) == Err(Refusal::Stopped)
    }

    #[inline]
    pub(crate) fn has_staged(&self) -> bool {
        self.doorbell.has_staged()
    }

    /// What is staged, newest first. Each has one place.
    pub(crate) fn staged_ops(&self) -> impl Iterator<Item = Op> {
        let staged = self.doorbell.staged().min(self.occupied());
        (1..=u64::from(staged)).map(|age| self.queue.info(self.cursor.head - age).op)
    }

    /// Whether a doorbell would send the peer something. A bind stays on this card.
    pub(crate) fn has_staged_for_peer(&self) -> bool {
        self.staged_ops().any(|op| op != Op::Bind)
    }

    #[inline(always)]
    pub(crate) fn ring_staged(&mut self) {
        if self.has_staged() {
            // SAFETY: only `stage` moves the cursor without ringing.
            unsafe { self.doorbell.ring_staged(self.queue.wqes, self.staged) }
        }
    }

    /// Rings for what is staged, and follows an unsignalled request with a signalled no-op.
    pub(crate) fn flush(&mut self) {
        // A queue with no room ends in a signal, and one that permits no no-op has stopped.
        let needs_signal = self.cursor.signalled != self.cursor.head
            && (1..self.queue.places).contains(&self.occupied().into())
            && self.queue.permits(Class::Any).is_ok();
        if !needs_signal {
            return self.ring_staged();
        }
        // SAFETY: the place at the cursor is free (rule 2).
        unsafe {
            let last = self.queue.write_internal(&mut self.cursor, Request::nop(0));
            self.ring(last);
        }
    }

    /// How a CQE will name the last WQE, unless the poller has taken it. It follows a flush, and
    /// that WQE is a request by itself, as all quiet ones are on a QP without loans.
    pub(crate) fn last_wqe_counter(&self) -> Option<u16> {
        (self.occupied() != 0).then(|| self.queue.info(self.cursor.head - 1).wqe_counter.get())
    }

    /// Starts again from WQEBB zero, as the card does after RESET. Every WQE has its CQE.
    pub(crate) fn rewind(&mut self) {
        self.cursor.wqebb = 0;
        self.admitted_below = [0; Class::COUNT];
        self.doorbell.rewind();
    }
}
