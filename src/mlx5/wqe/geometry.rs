//! How big rings and their entries are.

use super::{BLOCK, INLINE_HEADER, UNIT, UNITS_PER_BLOCK};

/// The shape of a send ring.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SendGeometry {
    /// The requests that the ring takes.
    pub(crate) depth: u32,
    /// A power of two, with room for `depth` of the longest WQE, so posts only count requests.
    pub(crate) blocks: u32,
    pub(crate) blocks_each: u32,
    pub(crate) max_inline: u32,
    pub(crate) max_segments: u32,
}

impl SendGeometry {
    /// A WQE's size field has six bits.
    pub(crate) const MAX_UNITS: u32 = 63;
    /// Half of what a 16-bit counter can tell apart.
    pub(crate) const MAX_BLOCKS: u32 = 1 << 15;

    /// `header_units` precede the data of the QP type's longest request. The result is rounded up
    /// to what whole blocks hold, within `max_units`. The caller has checked that the asks fit.
    pub(crate) fn new(
        depth: u32,
        header_units: u32,
        max_inline: u32,
        max_segments: u32,
        max_units: u32,
    ) -> Self {
        let inline_units = (max_inline + INLINE_HEADER as u32).div_ceil(UNIT as u32);
        // An atomic has its operands and one data segment after the header.
        let data_units = inline_units.max(max_segments).max(2);
        let blocks_each = (header_units + data_units).div_ceil(UNITS_PER_BLOCK);
        let data_units = (blocks_each * UNITS_PER_BLOCK).min(max_units) - header_units;
        Self {
            depth,
            blocks: if depth == 0 {
                0
            } else {
                (depth * blocks_each).next_power_of_two()
            },
            blocks_each,
            max_inline: data_units * UNIT as u32 - INLINE_HEADER as u32,
            max_segments: data_units,
        }
    }

    pub(crate) fn bytes(self) -> usize {
        self.blocks as usize * BLOCK
    }

    pub(crate) fn slots(self) -> u32 {
        self.depth.next_power_of_two()
    }
}

/// The shape of a receive ring, private or shared.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ReceiveGeometry {
    /// A power of two, or zero when there is no ring.
    pub(crate) entries: u32,
    pub(crate) stride_shift: u32,
    /// A shared ring's WQEs begin with one unit that links them.
    pub(crate) header_units: u32,
}

impl ReceiveGeometry {
    /// Half of what a 16-bit counter can tell apart.
    pub(crate) const MAX_ENTRIES: u32 = 1 << 15;

    pub(crate) fn private(depth: u32, max_segments: u32) -> Self {
        if depth == 0 {
            return Self::default();
        }
        let stride = max_segments.max(1).next_power_of_two() * UNIT as u32;
        // The send ring follows this one and must start on a block.
        let entries = depth.next_power_of_two().max(BLOCK as u32 / stride);
        Self {
            entries,
            stride_shift: stride.ilog2(),
            header_units: 0,
        }
    }

    /// One entry of a shared ring is always spare.
    pub(crate) fn shared(depth: u32, max_segments: u32) -> Self {
        let stride = (max_segments.max(1) + 1).next_power_of_two() * UNIT as u32;
        Self {
            entries: (depth + 1).next_power_of_two(),
            stride_shift: stride.ilog2(),
            header_units: 1,
        }
    }

    #[inline(always)]
    pub(crate) fn max_segments(self) -> u32 {
        (1 << self.stride_shift) / UNIT as u32 - self.header_units
    }

    pub(crate) fn bytes(self) -> usize {
        (self.entries as usize) << self.stride_shift
    }
}
