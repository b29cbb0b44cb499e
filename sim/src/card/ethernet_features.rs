//! The parts of the Ethernet fast path that a card may lack.

use super::{Link, Profile};

bitflags::bitflags! {
    /// What an Ethernet port offers beyond RSS and flow counters, which every one has.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct EthernetFeatures: u32 {
        /// Enhanced multi-packet sends: several frames in one WQE.
        const MULTI_PACKET_SEND = 1;
        /// Striding receive queues, with 512 or more strides in a WQE.
        const STRIDING = 1 << 1;
        /// A striding WQE may have as few as 8 strides.
        const FEW_STRIDES = 1 << 2;
        /// Compression of 64-byte CQEs, whose mini-CQEs carry the hash or the checksum.
        const COMPRESSION = 1 << 3;
        /// Compression of 128-byte CQEs too.
        const COMPRESSION_128 = 1 << 4;
        /// A mini-CQE may carry the first stride beside the checksum.
        const STRIDE_INDEX = 1 << 5;
    }
}

impl Profile {
    /// Chooses what an Ethernet port offers, in place of what the profile had.
    #[must_use]
    pub fn ethernet_features(mut self, features: EthernetFeatures) -> Self {
        self.ethernet_features = features;
        self
    }

    /// What the port offers, which on InfiniBand is nothing.
    pub(crate) fn ethernet(&self) -> EthernetFeatures {
        match self.link {
            Link::Ethernet => self.ethernet_features,
            Link::InfiniBand => EthernetFeatures::empty(),
        }
    }
}
