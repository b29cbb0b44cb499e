//! The subnet administrator, which rdma_cm and IPoIB ask for paths and multicast groups.

use super::layout::Layout;
use super::layout::mad::{Mad, MemberRecord, PathRecord, Selected};
use crate::card::Gid;

const ADMINISTRATION_CLASS: u8 = 3;
const GET: u8 = 0x01;
const SET: u8 = 0x02;
const DELETE: u8 = 0x15;
const PATH_RECORD: u16 = 0x35;
const MEMBER_RECORD: u16 = 0x38;

/// The status of a datagram whose method and attribute the receiver does not implement.
pub const UNSUPPORTED: u16 = 0x000c;
const NO_RESOURCES: u16 = 0x0100;
const NO_RECORDS: u16 = 0x0300;

/// The default partition, with full membership.
pub const DEFAULT_PKEY: u16 = 0xffff;
const EXACTLY: u8 = 2;
const MTU_4096: u8 = 5;
const RATE_100_GBPS: u8 = 16;
/// 4.096 µs times 2 to this power: about a second, since an emulated guest is slow to answer.
const PACKET_LIFE: u8 = 18;
/// What subnet managers give the IPoIB broadcast group, from which the others inherit it.
const IPOIB_QKEY: u32 = 0x0b1b;
const MULTICAST_LIDS: std::ops::Range<usize> = 0xc000..0xffff;

#[derive(Default)]
pub struct Administrator {
    /// Every group that was ever joined, in the order of their LIDs, with its Q_Key.
    groups: Vec<(Gid, u32)>,
}

impl Administrator {
    /// The response to `request`, if it is a request of the administrator's class.
    pub fn answer(&mut self, request: &Mad, lid_of: impl Fn(Gid) -> Option<u16>) -> Option<Mad> {
        if request.get(Mad::CLASS) != ADMINISTRATION_CLASS || request.get(Mad::IS_RESPONSE) {
            return None;
        }
        let method = request.get(Mad::METHOD);
        let response = request
            .clone()
            .with(Mad::IS_RESPONSE, true)
            .with(Mad::METHOD, if method == SET { GET } else { method });
        let filled = match (method, request.get(Mad::ATTRIBUTE)) {
            (GET, PATH_RECORD) => path(request.get(Mad::PATH), lid_of)
                .map(|path| response.clone().with(Mad::PATH, path))
                .ok_or(NO_RECORDS),
            (SET, MEMBER_RECORD) => self
                .join(request.get(Mad::MEMBER))
                .map(|member| response.clone().with(Mad::MEMBER, member))
                .ok_or(NO_RESOURCES),
            // The fabric floods multicast, so leaving a group changes no route.
            (DELETE, MEMBER_RECORD) => Ok(response.clone()),
            _ => Err(UNSUPPORTED),
        };
        Some(filled.unwrap_or_else(|status| response.with(Mad::STATUS, status)))
    }

    fn join(&mut self, request: MemberRecord) -> Option<MemberRecord> {
        let mut gid = request.get(MemberRecord::GROUP);
        if gid == [0; 16] {
            // The requester leaves the choice of a new group's address to us.
            gid = (0xff12_a01b_fe80 << 80 | self.groups.len() as u128).to_be_bytes();
        }
        let known = self.groups.iter().position(|(group, _)| *group == gid);
        let index = known.unwrap_or(self.groups.len());
        let lid = MULTICAST_LIDS.clone().nth(index)?;
        if known.is_none() {
            let qkey = request.get(MemberRecord::QKEY);
            self.groups
                .push((gid, if qkey == 0 { IPOIB_QKEY } else { qkey }));
        }
        let member = request
            .with(MemberRecord::GROUP, gid)
            .with(MemberRecord::QKEY, self.groups[index].1)
            .with(MemberRecord::LID, lid as u16)
            .with(MemberRecord::PKEY, DEFAULT_PKEY)
            .with(MemberRecord::MTU, exactly(MTU_4096))
            .with(MemberRecord::RATE, exactly(RATE_100_GBPS))
            .with(MemberRecord::PACKET_LIFE, exactly(PACKET_LIFE));
        Some(member)
    }
}

fn path(request: PathRecord, lid_of: impl Fn(Gid) -> Option<u16>) -> Option<PathRecord> {
    let source = lid_of(request.get(PathRecord::SOURCE_GID))?;
    let destination = lid_of(request.get(PathRecord::DESTINATION_GID))?;
    let path = request
        .with(PathRecord::SOURCE_LID, source)
        .with(PathRecord::DESTINATION_LID, destination)
        .with(PathRecord::REVERSIBLE, true)
        .with(PathRecord::PKEY, DEFAULT_PKEY)
        .with(PathRecord::MTU, exactly(MTU_4096))
        .with(PathRecord::RATE, exactly(RATE_100_GBPS))
        .with(PathRecord::PACKET_LIFE, exactly(PACKET_LIFE));
    Some(path)
}

fn exactly(value: u8) -> Selected {
    Selected::zeroed()
        .with(Selected::SELECTOR, EXACTLY)
        .with(Selected::VALUE, value)
}
