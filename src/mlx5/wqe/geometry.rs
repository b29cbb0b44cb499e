//! How big rings and their entries are.

use super::{DS_BYTES, DS_PER_WQEBB, NextSegment, WQEBB_BYTES, ds_of, inline_capacity, inline_ds};

/// The shape of a send ring.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SendGeometry {
    /// The requests that the ring takes.
    pub(crate) depth: u32,
    /// The ring has one more place, so that a full queue can still be flushed with a no-op.
    pub(crate) has_spare: bool,
    /// A power of two, with room for `depth` of the longest WQE, so posts only count requests.
    pub(crate) wqebbs: u32,
    pub(crate) wqebbs_each: u32,
    pub(crate) max_inline: u32,
    pub(crate) max_segments: u32,
}

impl SendGeometry {
    /// A WQE's size field has six bits.
    pub(crate) const MAX_DS: u32 = 63;
    /// Half of what a 16-bit counter can tell apart.
    pub(crate) const MAX_WQEBBS: u32 = 1 << 15;
    /// An atomic has its operands and one data segment after the header.
    pub(crate) const MIN_DATA_DS: u32 = 2;
    /// The least depth that gets a spare place. A CQ keeps that share of its entries for them.
    pub(crate) const SPARE_DEPTH: u32 = 8;

    /// `header_ds` precede the data of the transport's longest request. The result is rounded up
    /// to what whole WQEBBs hold, within `max_ds`. The caller has checked that the asks fit.
    pub(crate) fn new(
        depth: u32,
        header_ds: u32,
        max_inline: u32,
        max_segments: u32,
        max_ds: u32,
    ) -> Self {
        let data_ds = (inline_ds(max_inline as usize).max(max_segments)).max(Self::MIN_DATA_DS);
        let wqebbs_each = (header_ds + data_ds).div_ceil(DS_PER_WQEBB);
        let data_ds = (wqebbs_each * DS_PER_WQEBB).min(max_ds) - header_ds;
        Self {
            depth,
            has_spare: false,
            wqebbs: match depth {
                0 => 0,
                _ => (depth * wqebbs_each).next_power_of_two(),
            },
            wqebbs_each,
            max_inline: inline_capacity(data_ds),
            max_segments: data_ds,
        }
    }

    /// Adds the spare place, if the ring is deep enough for one and it fits in `max_wqebbs`.
    pub(crate) fn with_spare(self, max_wqebbs: u32) -> Self {
        let wqebbs = (self.depth * self.wqebbs_each + 1).next_power_of_two();
        if self.depth < Self::SPARE_DEPTH || wqebbs > max_wqebbs {
            return self;
        }
        Self {
            has_spare: true,
            wqebbs,
            ..self
        }
    }

    /// The most WQEs that can be outstanding.
    pub(crate) fn places(self) -> u32 {
        self.depth + u32::from(self.has_spare)
    }

    pub(crate) fn bytes(self) -> usize {
        self.wqebbs as usize * WQEBB_BYTES
    }

    pub(crate) fn slots(self) -> u32 {
        self.places().next_power_of_two()
    }
}

/// The shape of a receive ring, private or shared.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ReceiveGeometry {
    /// A power of two, or zero when there is no ring.
    pub(crate) entries: u32,
    /// The size of a WQE, which is a power of two.
    pub(crate) stride_ds: u32,
    /// What precedes a WQE's data segments.
    pub(crate) header_ds: u32,
}

impl ReceiveGeometry {
    /// Half of what a 16-bit counter can tell apart.
    pub(crate) const MAX_ENTRIES: u32 = 1 << 15;

    pub(crate) fn private(depth: u32, max_segments: u32) -> Self {
        if depth == 0 {
            return Self::default();
        }
        let stride_ds = max_segments.max(1).next_power_of_two();
        Self {
            // The send ring follows this one, and must start on a WQEBB.
            entries: depth.next_power_of_two().max(DS_PER_WQEBB / stride_ds),
            stride_ds,
            header_ds: 0,
        }
    }

    /// One entry of a shared ring is always spare.
    pub(crate) fn shared(depth: u32, max_segments: u32) -> Self {
        let header_ds = ds_of::<NextSegment>();
        Self {
            entries: (depth + 1).next_power_of_two(),
            stride_ds: (header_ds + max_segments.max(1)).next_power_of_two(),
            header_ds,
        }
    }

    #[inline]
    pub(crate) fn max_segments(self) -> u32 {
        self.stride_ds - self.header_ds
    }

    pub(crate) fn stride(self) -> usize {
        self.stride_ds as usize * DS_BYTES
    }

    pub(crate) fn bytes(self) -> usize {
        self.entries as usize * self.stride()
    }
}
