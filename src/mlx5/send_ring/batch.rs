//! Requests that go to the card together.

use super::{Cursor, SendLayout, SendRing, flags_of};
use crate::mlx5::payload::{Payload, WqeWriter};
use crate::mlx5::request::{Addressing, Operation, Request};
use crate::mlx5::shim;
use crate::mlx5::wqe::{ControlFlags, ControlSegment};
use crate::types::Refused;

/// Requests that share one doorbell. The cursor stays in registers until then, so forgetting a
/// batch leaks its buffers and sends nothing.
pub(crate) struct SendBatch<'a> {
    ring: &'a mut SendRing,
    /// A copy, which no store to the ring can be suspected of changing.
    layout: SendLayout,
    cursor: Cursor,
}

impl SendBatch<'_> {
    #[inline(always)]
    pub(crate) fn post<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        if !self.ring.goes_straight(&request, self.cursor.head, false) {
            self.cursor = self.ring.place_slowly(self.cursor, request.repacked())?;
            return Ok(());
        }
        let units = match request.measure(self.layout.limits) {
            Ok(units) => units,
            Err(reason) => return Err(request.refuse(reason)),
        };
        let signalled = request.control.signalled == Some(true);
        // SAFETY: the request was admitted and measured just above.
        unsafe { (self.layout).write(&mut self.cursor, request, units, signalled) };
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        (self.cursor.head - self.ring.cursor.head) as usize
    }

    /// Rings for what has been posted since the last call.
    #[inline(always)]
    pub(crate) fn ring(&mut self, signal_last: bool) {
        self.ring.ring_up_to(self.cursor, signal_last);
    }

    #[inline(always)]
    pub(crate) fn ring_out_of_line(&mut self) {
        self.ring.ring_out_of_line(self.cursor);
    }
}

impl SendRing {
    #[inline(always)]
    pub(crate) fn batch(&mut self) -> SendBatch<'_> {
        SendBatch {
            cursor: self.cursor,
            layout: self.layout,
            ring: self,
        }
    }

    /// Adds any request to a batch, and gives the cursor that follows it.
    #[cold]
    #[inline(never)]
    pub(super) fn place_slowly<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        mut cursor: Cursor,
        request: Request<O, P, A>,
    ) -> Result<Cursor, Refused<P::Returned>> {
        self.place(&mut cursor, request, false, Self::admit)?;
        Ok(cursor)
    }

    /// For a destructor. Only a short one is inlined into unwinding paths, and one that is not would
    /// keep the whole batch in memory.
    #[inline(never)]
    pub(super) fn ring_out_of_line(&mut self, end: Cursor) {
        self.ring_up_to(end, true);
    }

    /// Rings for a batch, whose cursor is `end`.
    #[inline(always)]
    pub(super) fn ring_up_to(&mut self, end: Cursor, signal_last: bool) {
        let count = end.head - self.cursor.head;
        if count == 0 {
            return;
        }
        let last_block = u16::from_be(self.opening(end.head - 1).counter());
        let wqe = self.layout.writer(last_block.into());
        self.cursor = end;
        // SAFETY: the card does not know of these WQEs yet, and all of them are complete.
        unsafe {
            if signal_last {
                let flags = flags_of(wqe) | ControlFlags::SIGNALLED;
                shim::ring_write(wqe.unit(0).add(ControlSegment::FLAGS_OFFSET), flags.bits());
            }
            if count == 1 {
                self.doorbell.ring(end.block, wqe, units_of(wqe));
            } else {
                self.doorbell.ring(end.block, wqe, 0);
            }
        }
    }
}

/// # Safety
/// The caller is the ring's producer, and has written this WQE.
#[inline(always)]
unsafe fn units_of(wqe: WqeWriter) -> u32 {
    // SAFETY: the caller's promise; the card never writes a send ring.
    unsafe { shim::ring_read::<u8>(wqe.unit(0).add(ControlSegment::UNITS_OFFSET)) }.into()
}
