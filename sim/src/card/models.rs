//! Profiles of real cards.
//!
//! The figures are those that owners of the cards have published, mostly from `ibv_devinfo -v`.
//! Each profile names the ones that no report gave. No report gave the size of a BAR, of a WQE or
//! of a BlueFlame register.

use std::str::FromStr;

use super::{EthernetFeatures, InlineHeaders, Limits, Profile};

/// What tells one product from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Model {
    /// The PCI device id.
    pub part_id: u16,
    pub firmware: [u16; 3],
    pub clock_khz: u32,
}

impl Model {
    /// A ConnectX-5, with a firmware version that is no release of NVIDIA's.
    pub const GENERIC: Self = Self {
        part_id: 4119,
        firmware: [16, 35, 1000],
        clock_khz: Profile::CLOCK_KHZ,
    };
}

/// The limits on which every report agrees, with the three on which they differ.
fn reported_limits(queue_pairs: u32, protection_domains: u32, gids: u16) -> Limits {
    Limits {
        queue_pairs,
        protection_domains,
        gids,
        completion_queues: 1 << 24,
        memory_keys: 1 << 24,
        shared_receive_queues: 1 << 23,
        ..Limits::default()
    }
}

type Named = (&'static str, fn() -> Profile);

const NAMED: [Named; 7] = [
    ("roce", Profile::roce),
    ("ib", Profile::infiniband),
    ("cx4lx", Profile::connectx4_lx),
    ("cx5", Profile::connectx5),
    ("cx6dx", Profile::connectx6_dx),
    ("cx6-ib", Profile::connectx6_infiniband),
    ("vf", Profile::virtual_function),
];

impl Profile {
    /// A ConnectX-4 Lx on Ethernet, named `cx4lx`.
    ///
    /// Not from a report: it wants the Ethernet header inline, and has no enhanced multi-packet
    /// send, as DPDK's guide says. It strides and compresses, without the later additions to either.
    /// It has no DC.
    pub fn connectx4_lx() -> Self {
        Self {
            model: Model {
                part_id: 4117,
                firmware: [14, 27, 1016],
                clock_khz: 156_250,
            },
            limits: reported_limits(1 << 18, 1 << 24, 256),
            inline_headers: InlineHeaders::Layer2,
            ethernet_features: EthernetFeatures::STRIDING | EthernetFeatures::COMPRESSION,
            dc: false,
            ..Self::roce()
        }
    }

    /// A ConnectX-5 Ex on Ethernet, named `cx5`. Its clock is the slowest that was reported.
    pub fn connectx5() -> Self {
        Self {
            model: Model {
                part_id: 4121,
                firmware: [16, 32, 1010],
                clock_khz: 78_125,
            },
            limits: reported_limits(1 << 17, 1 << 23, 255),
            ..Self::roce()
        }
    }

    /// A ConnectX-6 Dx on Ethernet, named `cx6dx`. Its clock counts nanoseconds.
    ///
    /// No report said whether its [real-time clock](Self::real_time_clock) was on. Here it is off.
    /// Nor did any give its [ECE options](Self::ece_options).
    pub fn connectx6_dx() -> Self {
        Self {
            model: Model {
                part_id: 4125,
                firmware: [22, 36, 1010],
                clock_khz: 1_000_000,
            },
            ece_options: 0x3000_0002,
            limits: reported_limits(1 << 17, 1 << 23, 255),
            ..Self::roce()
        }
    }

    /// A ConnectX-6 on InfiniBand, named `cx6-ib`. It alone matches tags, with a list of 127.
    pub fn connectx6_infiniband() -> Self {
        Self {
            model: Model {
                part_id: 4123,
                firmware: [20, 37, 1700],
                clock_khz: 156_250,
            },
            limits: reported_limits(1 << 17, 1 << 23, 8),
            ..Self::infiniband()
        }
    }

    /// A virtual function with a node GUID of zero and a BAR of 1 MiB, named `vf`.
    ///
    /// Its report gave only the part, the firmware and the GUID. The rest is the ConnectX-6 Dx's,
    /// whose firmware it runs, and the BAR is the smallest that users of UCX have met.
    pub fn virtual_function() -> Self {
        const PAGES_OF_THE_BAR: u32 = 256;
        const PAGES_OF_REGISTERS: u32 = 16;
        let mut profile = Self::connectx6_dx().node_guid(0);
        profile.model.part_id = 4126;
        profile.model.firmware = [22, 41, 1000];
        profile.limits.uar_pages = PAGES_OF_THE_BAR - PAGES_OF_REGISTERS;
        profile
    }

    /// The names that [`str::parse`] takes.
    pub fn names() -> impl Iterator<Item = &'static str> {
        NAMED.into_iter().map(|(name, _)| name)
    }
}

/// A name that no profile has.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no profile is named {:?}; there are {}", .0, Profile::names().collect::<Vec<_>>().join(", "))]
pub struct UnknownProfile(String);

/// Reads one of [`Profile::names`], whatever its case, spaces, hyphens and underscores.
impl FromStr for Profile {
    type Err = UnknownProfile;

    fn from_str(text: &str) -> Result<Self, UnknownProfile> {
        let plain = |name: &str| name.to_lowercase().replace([' ', '-', '_'], "");
        NAMED
            .into_iter()
            .find(|(name, _)| plain(name) == plain(text.trim()))
            .map(|(_, profile)| profile())
            .ok_or_else(|| UnknownProfile(text.to_owned()))
    }
}
