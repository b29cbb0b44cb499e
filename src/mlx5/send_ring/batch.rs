//! Requests that go to the card together.

use std::mem::ManuallyDrop;

use super::{Cursor, SendLayout, SendRing, flags_of};
use crate::mlx5::payload::Payload;
use crate::mlx5::refusal::Refused;
use crate::mlx5::request::{Addressing, Operation, Request};
use crate::mlx5::shim;
use crate::mlx5::wqe::{ControlFlags, ControlSegment, UNITS_PER_BLOCK};

/// Requests that share one doorbell. The cursor stays in registers until then, so forgetting a
/// batch leaks its buffers and sends nothing.
pub(crate) struct SendBatch<'a> {
    ring: &'a mut SendRing,
    /// A copy, which no store to the ring can be suspected of changing.
    layout: SendLayout,
    cursor: Cursor,
    last_units: u32,
}

impl SendBatch<'_> {
    #[inline(always)]
    pub(crate) fn post<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        if !self.ring.goes_straight(&request, self.cursor.head, false) {
            return self.post_slowly(request);
        }
        // SAFETY: the request was admitted just above.
        unsafe { self.post_admitted(request) }
    }

    #[inline(always)]
    fn post_slowly<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        let mut cursor = self.cursor;
        self.last_units = self.ring.place_slowly(&mut cursor, request.repacked())?;
        self.cursor = cursor;
        Ok(())
    }

    /// # Safety
    /// The ring takes the request's class and has room, and nothing is staged.
    #[inline(always)]
    unsafe fn post_admitted<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        let units = match request.measure(self.layout.limits) {
            Ok(units) => units,
            Err(reason) => return Err(request.refuse(reason)),
        };
        let signalled = request.control.signalled == Some(true);
        // SAFETY: the caller's promise, and the request was measured just above.
        unsafe { (self.layout).write(&mut self.cursor, request, units, signalled) };
        self.last_units = units;
        Ok(())
    }

    /// # Safety
    /// As for `post_admitted`, for every request before number `end`. `inline_header` is the
    /// layout's, as a constant.
    #[inline(always)]
    unsafe fn fill<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        end: u64,
        inline_header: bool,
        requests: &mut impl Iterator<Item = Request<O, P, A>>,
    ) -> Result<usize, Refused<P::Returned>> {
        self.layout.limits.frames.inline_header = inline_header;
        while self.cursor.head < end
            && let Some(request) = requests.next()
        {
            if request.payload.is_runt() {
                self.post_slowly(request)?;
            } else {
                // SAFETY: the caller's promise.
                unsafe { self.post_admitted(request) }?;
            }
        }
        Ok(self.len())
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        (self.cursor.head - self.ring.cursor.head) as usize
    }

    /// Rings for what has been posted since the last call.
    #[inline(always)]
    pub(crate) fn ring(&mut self, signal_last: bool) {
        (self.ring).ring_batch(self.cursor, self.last_units, signal_last);
    }

    /// As `ring(true)`, for a destructor. Only a short one is inlined into unwinding paths, and one
    /// that is not would keep the whole batch in memory.
    #[inline(always)]
    pub(crate) fn ring_out_of_line(&mut self) {
        #[inline(never)]
        fn ring(ring: &mut SendRing, end: Cursor, last_units: u32) {
            ring.ring_batch(end, last_units, true);
        }

        ring(self.ring, self.cursor, self.last_units);
    }
}

impl SendRing {
    #[inline(always)]
    pub(crate) fn batch(&mut self) -> SendBatch<'_> {
        SendBatch {
            cursor: self.cursor,
            layout: self.layout,
            last_units: 0,
            ring: self,
        }
    }

    /// Posts as many of `requests` as there is room for, with one doorbell, and says how many. It
    /// always ends in a signal, so one admission serves all of them.
    #[inline(always)]
    pub(crate) fn post_burst<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        requests: &mut impl Iterator<Item = Request<O, P, A>>,
    ) -> Result<usize, Refused<P::Returned>> {
        /// Rings for the earlier requests after a refusal or a panic.
        struct Unrung<'a>(SendBatch<'a>);
        impl Drop for Unrung<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.ring_out_of_line();
            }
        }

        if let Err(reason) = self.permits(Request::<O, P, A>::CLASS) {
            return requests.next().map_or(Ok(0), |it| Err(it.refuse(reason)));
        }
        self.ring_staged();
        let end = self.tail() + self.depth;
        let mut unrung = Unrung(self.batch());
        let batch = &mut unrung.0;
        // The same loop twice, so that neither tests the card's rule for each frame.
        // SAFETY: the class is permitted, nothing is staged, and the ring has room up to `end`.
        let count = unsafe {
            if batch.layout.limits.frames.inline_header {
                batch.fill(end, true, requests)
            } else {
                batch.fill(end, false, requests)
            }
        }?;
        ManuallyDrop::new(unrung).0.ring(true);
        Ok(count)
    }

    /// Adds any request to a batch, and gives the size of its WQE.
    #[cold]
    #[inline(never)]
    fn place_slowly<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        cursor: &mut Cursor,
        request: Request<O, P, A>,
    ) -> Result<u32, Refused<P::Returned>> {
        Ok(self.place(cursor, request, false, Self::admit)?.1)
    }

    /// `end` is a batch's cursor, and `last_units` the size of its last WQE.
    #[inline(always)]
    fn ring_batch(&mut self, end: Cursor, last_units: u32, signal_last: bool) {
        let count = end.head - self.cursor.head;
        if count == 0 {
            return;
        }
        let last_block = end.block.wrapping_sub(last_units.div_ceil(UNITS_PER_BLOCK));
        let wqe = self.layout.writer(last_block);
        self.cursor = end;
        // SAFETY: the card does not know of these WQEs yet, and all of them are complete.
        unsafe {
            if signal_last {
                let flags = flags_of(wqe) | ControlFlags::SIGNALLED;
                shim::ring_write(wqe.unit(0).add(ControlSegment::FLAGS_OFFSET), flags.bits());
            }
            let lone_units = if count == 1 { last_units } else { 0 };
            self.doorbell.ring(end.block, wqe, lone_units);
        }
    }
}
