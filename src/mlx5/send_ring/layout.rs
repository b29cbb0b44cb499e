//! Writing one request into a send ring and its slot.

use std::ptr::NonNull;

use crate::mlx5::lease::Lease;
use crate::mlx5::payload::{Payload, PayloadLimits, WqeWriter};
use crate::mlx5::request::{Addressing, Control, Operation, Request};
use crate::mlx5::route::SendView;
use crate::mlx5::shim::{self, Ordering};
use crate::mlx5::slot::SendSlot;
use crate::mlx5::wqe::{BLOCK, ControlFlags, ControlSegment, Opcode, Opening, UNITS_PER_BLOCK};

/// Where the next request goes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    /// The requests posted so far.
    pub(crate) head: u64,
    /// The blocks written so far. The card sees the low 16 bits.
    pub(crate) block: u32,
}

/// A cursor in any form.
pub(crate) trait Place {
    fn block(&self) -> u32;

    fn slot<'a>(&self, layout: &'a SendLayout) -> &'a SendSlot;

    /// Moves past one request of that many blocks.
    fn advance(&mut self, blocks: u32);
}

impl Place for Cursor {
    #[inline(always)]
    fn block(&self) -> u32 {
        self.block
    }

    #[inline(always)]
    fn slot<'a>(&self, layout: &'a SendLayout) -> &'a SendSlot {
        layout.slot(self.head)
    }

    #[inline(always)]
    fn advance(&mut self, blocks: u32) {
        self.block = self.block.wrapping_add(blocks);
        self.head += 1;
    }
}

/// The unchanging facts that a post needs.
#[derive(Clone, Copy)]
pub(crate) struct SendLayout {
    pub(super) ring: NonNull<u8>,
    pub(super) byte_mask: usize,
    pub(super) view: SendView,
    pub(super) queue_word: u64,
    pub(crate) limits: PayloadLimits,
    /// What an unsignalled request gets all the same.
    pub(super) least_flags: ControlFlags,
}

impl SendLayout {
    #[inline(always)]
    pub(crate) fn writer(&self, block: u32) -> WqeWriter {
        let start = (block as usize * BLOCK) & self.byte_mask;
        WqeWriter {
            // SAFETY: the offset is inside the ring.
            first: shim::summed(unsafe { self.ring.add(start) }),
            ring: self.ring,
            byte_mask: self.byte_mask,
            start,
        }
    }

    #[inline(always)]
    pub(crate) fn slot(&self, request: u64) -> &SendSlot {
        // SAFETY: the slots live as long as the ring.
        unsafe { self.view.slot(request) }
    }

    /// Writes the control segment and the slot of the WQE at `cursor`, and moves past it.
    ///
    /// # Safety
    /// The request at `cursor` was admitted, and `units` is within the ring's longest WQE.
    /// `wqe` is the cursor's writer.
    #[inline(always)]
    pub(crate) unsafe fn seal(
        &self,
        cursor: &mut impl Place,
        wqe: WqeWriter,
        control: Control,
        units: u32,
        lease: Lease,
    ) {
        let segment = ControlSegment::new(
            cursor.block(),
            control.opcode,
            self.queue_word,
            units,
            control.flags,
            control.immediate,
        );
        let slot = cursor.slot(self);
        slot.opening.store(segment.opening().0, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { wqe.put(0, segment) };
        slot.request.fill(control.id, lease);
        cursor.advance(units.div_ceil(UNITS_PER_BLOCK));
    }

    /// Writes a whole request at `cursor`, and moves past it.
    ///
    /// # Safety
    /// The request at `cursor` was admitted in its class, and `units` is what `measure` returned.
    #[inline(always)]
    pub(crate) unsafe fn write<O: Operation, P: Payload, A: Addressing>(
        &self,
        cursor: &mut impl Place,
        request: Request<O, P, A>,
        units: u32,
        signalled: bool,
    ) -> WqeWriter {
        let wqe = self.writer(cursor.block());
        let mut control = request.control;
        control.flags |= if signalled {
            ControlFlags::SIGNALLED
        } else {
            self.least_flags
        };
        // SAFETY: the caller's promise.
        unsafe {
            request.write_body(self.limits, wqe);
            self.seal(cursor, wqe, control, units, request.payload.lease());
        }
        wqe
    }

    /// Writes a signalled no-op that has no completion at `cursor`, and moves past it.
    ///
    /// # Safety
    /// The request at `cursor` was admitted.
    pub(crate) unsafe fn write_hidden_nop(&self, cursor: &mut Cursor) -> WqeWriter {
        let wqe = self.writer(cursor.block);
        let segment = ControlSegment::new(
            cursor.block,
            Opcode::Nop,
            self.queue_word,
            1,
            ControlFlags::SIGNALLED,
            0,
        );
        // SAFETY: the caller's promise.
        unsafe { wqe.put(0, segment) };
        let slot = self.slot(cursor.head);
        slot.opening
            .store(Opening::hidden(cursor.block).0, Ordering::Relaxed);
        slot.request.fill(0, Lease::nothing());
        cursor.head += 1;
        cursor.block = cursor.block.wrapping_add(1);
        wqe
    }
}
