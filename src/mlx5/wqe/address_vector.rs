//! The 48 bytes with which a datagram or a DC request names its destination.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::types::QpNumber;

/// The link-level part of a path.
#[derive(Clone, Copy, Debug)]
pub(crate) enum LinkPath {
    InfiniBand {
        lid: u16,
        source_path_bits: u8,
    },
    /// The UDP source port is zero on RoCE v1.
    Roce {
        mac: [u8; 6],
        udp_source_port: u16,
    },
}

/// The routed part of a path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GlobalPath {
    pub(crate) gid: [u8; 16],
    pub(crate) source_gid_index: u8,
    pub(crate) flow_label: u32,
    pub(crate) traffic_class: u8,
    pub(crate) hop_limit: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct AddressVector {
    /// A DC target's access key, or a queue key in the upper half.
    key: U64,
    queue_pair: U32,
    rate_and_level: u8,
    source_path_bits: u8,
    lid_or_udp_port: U16,
    reserved: [u8; 4],
    mac: [u8; 6],
    traffic_class: u8,
    hop_limit: u8,
    route: U32,
    gid: [u8; 16],
}

impl AddressVector {
    const EXTENDED: u32 = 1 << 31;
    const HAS_GRH: u32 = 1 << 30;

    /// `rate` is in the card's encoding.
    pub(crate) fn new(
        link: LinkPath,
        global: Option<GlobalPath>,
        service_level: u8,
        rate: u8,
    ) -> Self {
        let mut vector = Self::new_zeroed();
        let grh = match link {
            LinkPath::InfiniBand {
                lid,
                source_path_bits,
            } => {
                vector.rate_and_level = rate << 4 | service_level & 0xf;
                vector.source_path_bits = source_path_bits & 0x7f;
                vector.lid_or_udp_port = lid.into();
                Self::HAS_GRH
            }
            // RoCE always has a GRH, and its bit is reserved.
            LinkPath::Roce {
                mac,
                udp_source_port,
            } => {
                vector.rate_and_level = rate << 4 | (service_level & 0x7) << 1;
                vector.lid_or_udp_port = udp_source_port.into();
                vector.mac = mac;
                0
            }
        };
        if let Some(path) = global {
            vector.traffic_class = path.traffic_class;
            vector.hop_limit = path.hop_limit;
            vector.route =
                (grh | u32::from(path.source_gid_index) << 20 | path.flow_label & 0xf_ffff).into();
            vector.gid = path.gid;
        }
        vector
    }

    #[inline]
    pub(crate) fn destination(self, queue_pair: QpNumber, queue_key: u32) -> Destination {
        self.with_key(queue_pair, u64::from(queue_key) << 32)
    }

    #[inline]
    pub(crate) fn with_key(mut self, queue_pair: QpNumber, key: u64) -> Destination {
        self.key = key.into();
        self.queue_pair = (queue_pair.get() & 0xff_ffff | Self::EXTENDED).into();
        Destination(self)
    }
}

/// Where a datagram goes: a path, a queue pair and its key, ready to be copied into a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(16))]
pub struct Destination(pub(crate) AddressVector);
