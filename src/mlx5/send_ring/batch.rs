//! Requests that go to the card together.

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
            let mut cursor = self.cursor;
            self.last_units = self.ring.place_slowly(&mut cursor, request.repacked())?;
            self.cursor = cursor;
            return Ok(());
        }
        let units = match request.measure(self.layout.limits) {
            Ok(units) => units,
            Err(reason) => return Err(request.refuse(reason)),
        };
        let signalled = request.control.signalled == Some(true);
        // SAFETY: the request was admitted and measured just above.
        unsafe { (self.layout).write(&mut self.cursor, request, units, signalled) };
        self.last_units = units;
        Ok(())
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
