//! Queries of the device, its port and its GID table.

use std::mem::offset_of;

use zerocopy::{FromZeros, IntoBytes};

use super::Session;
use super::abi::*;
use super::ioctl::Attributes;
use super::methods::{gid_entry, gid_table, query_port};
use super::work_queue::{HashMask, LOG_MAX_TABLE, TOEPLITZ};
use super::write::Call;
use crate::card::{
    self, EthernetFeatures, GidKind, MAX_COMPRESSED, Moderation, SUBNET_MANAGER_LID, Strides,
};
use crate::embedded::caller::cleared_from;
use crate::embedded::errno::*;
use crate::embedded::identity::{ACK_DELAY, PKEYS};

const MELLANOX_OUI: u32 = 0x02c9;
const SEGMENT: u32 = 16;
/// A set of QP types, with the one bit.
const RAW_PACKET_QPS: u32 = 1 << 8;
/// The limit for WQs and their tables, which only memory bounds.
const MANY: u32 = 1 << 16;
const EDR: u8 = 32;

bitflags::bitflags! {
    struct Capabilities: u64 {
        const CHANGE_PHYSICAL_PORT = 1 << 5;
        const PORT_ACTIVE_EVENT = 1 << 10;
        const SYSTEM_IMAGE_GUID = 1 << 11;
        const RNR_NAK = 1 << 12;
        const WINDOWS = 1 << 17;
        const XRC = 1 << 20;
        const MEMORY_EXTENSIONS = 1 << 21;
        const WINDOWS_OF_TYPE_2B = 1 << 24;
        const RAW_CHECKSUM = 1 << 26;
        const FLOW_STEERING = 1 << 29;
        const RAW_SCATTER_FCS = 1 << 34;
        const END_PADDING = 1 << 36;
    }
}

pub(super) fn device(session: &mut Session<'_>, call: &Call) -> Result {
    session.context()?;
    session.request::<ResponseOnly>(call)?;
    call.core.fill(&session.device_attributes())
}

pub(super) fn device_extended(session: &mut Session<'_>, call: &Call) -> Result {
    const PAGING: u64 = 1;
    const VLAN_STRIPPING_FCS_AND_CHECKSUM: u32 = 0b111;
    session.context()?;
    let request: QueryDeviceEx = session.request(call)?;
    require(request.comp_mask == 0 && request.reserved == 0, EINVAL)?;
    require(
        !(1..8).contains(&call.driver.out_len) && cleared_from(&call.driver.input, 0),
        EINVAL,
    )?;
    let driver_response = driver_attributes(session, call.driver.out_len);
    call.driver
        .put(&driver_response.as_bytes()[..driver_response.response_length as usize])?;

    let profile = &session.device.profile;
    let mut response = DeviceResponseEx {
        base: session.device_attributes(),
        response_length: call.core.out_len.min(size_of::<DeviceResponseEx>()) as u32,
        timestamp_mask: u64::MAX >> 1,
        core_clock_khz: session.device.profile.model.clock_khz.into(),
        cap_flags: session.capabilities().bits(),
        raw_packet_caps: if session.device.identity.ethernet {
            VLAN_STRIPPING_FCS_AND_CHECKSUM
        } else {
            0
        },
        // dma-bufs rest on paging, which no transport offers for ordinary memory.
        odp_caps: [PAGING, 0, 0],
        cq_moderation_caps: [u16::MAX, Moderation::MAX_PERIOD, 0, 0],
        ..DeviceResponseEx::new_zeroed()
    };
    if session.device.identity.ethernet {
        response.rss_caps = [RAW_PACKET_QPS, MANY, 1 << LOG_MAX_TABLE, 0];
        response.max_wq_type_rq = MANY;
    }
    if let Some(log_size) = profile.log_tag_list_size {
        response.tag_caps = TagCaps {
            max_rendezvous_header: if profile.rendezvous_offload { 64 } else { 0 },
            max_tags: (1 << log_size) - 1,
            flags: profile.rendezvous_offload.into(),
            max_ops: 1 << profile.limits.log_queue_size,
            max_sge: 1,
            reserved: 0,
        };
    }
    call.core.fill(&response)
}

/// The driver's part, which ends after the last field that fits whole.
fn driver_attributes(session: &Session<'_>, room: usize) -> Mlx5DeviceResponse {
    const COMPRESSES_128: u32 = 1;
    const MULTI_PACKET_AND_ENHANCED: u32 = 0b110;
    const HASH_AND_CHECKSUM: u32 = 0b11;
    const CHECKSUM_AND_STRIDE: u32 = 0b100;
    const SCATTER_TO_CQE_FOR_DCT: u32 = 1 << 3;
    macro_rules! starts {
        ($($field:ident),*) => { [$(offset_of!(Mlx5DeviceResponse, $field),)* size_of::<Mlx5DeviceResponse>()] };
    }
    let ends = starts!(
        tso_caps,
        rss_caps,
        cqe_compression,
        pacing_caps,
        multi_packet_wqes,
        flags,
        parsing_caps,
        striding_caps,
        tunnel_caps,
        dci_streams,
        reserved,
        reg_c0
    );
    let response_length = ends.into_iter().rfind(|&end| end <= room).unwrap_or(0) as u32;
    let mut response = Mlx5DeviceResponse {
        response_length,
        flags: SCATTER_TO_CQE_FOR_DCT,
        ..Mlx5DeviceResponse::new_zeroed()
    };
    if session.device.identity.ethernet {
        response.rss_caps = [HashMask::all().bits(), TOEPLITZ.into()];
    }
    let features = session.device.profile.ethernet();
    let given = |feature, bits| if features.contains(feature) { bits } else { 0 };
    response.multi_packet_wqes = given(
        EthernetFeatures::MULTI_PACKET_SEND,
        MULTI_PACKET_AND_ENHANCED,
    );
    response.flags |= given(EthernetFeatures::COMPRESSION_128, COMPRESSES_128);
    if features.contains(EthernetFeatures::COMPRESSION) {
        let formats =
            HASH_AND_CHECKSUM | given(EthernetFeatures::STRIDE_INDEX, CHECKSUM_AND_STRIDE);
        response.cqe_compression = [MAX_COMPRESSED.into(), formats];
    }
    if features.contains(EthernetFeatures::STRIDING) {
        response.striding_caps = [
            (*Strides::LOG_SIZES.start()).into(),
            (*Strides::LOG_SIZES.end()).into(),
            features.log_min_strides().into(),
            Strides::LOG_MAX_COUNT.into(),
            RAW_PACKET_QPS,
            0,
        ];
    }
    response
}

pub(super) fn port(session: &mut Session<'_>, call: &Call) -> Result {
    session.context()?;
    let request: QueryPort = session.request(call)?;
    call.core.fill(&session.port_attributes(request.port)?)
}

pub(super) fn port_native(session: &mut Session<'_>, attributes: &Attributes) -> Result {
    session.context()?;
    let base = session.port_attributes(attributes.constant(query_port::PORT)?)?;
    attributes.fill(
        query_port::RESPONSE,
        &PortResponseEx {
            base,
            cap_flags2: 0,
            reserved: 0,
            active_speed: EDR.into(),
        },
    )
}

pub(super) fn gid_entry(session: &mut Session<'_>, attributes: &Attributes) -> Result {
    attributes.flags(gid_entry::OPTIONS, 0)?;
    let (port, index): (u32, u32) = (
        attributes.constant(gid_entry::PORT)?,
        attributes.constant(gid_entry::INDEX)?,
    );
    session.context()?;
    require(port == 1, EINVAL)?;
    attributes.fill(
        gid_entry::ENTRY,
        &session.encode_gid(index, session.gid(index)?),
    )
}

pub(super) fn gid_table(session: &mut Session<'_>, attributes: &Attributes) -> Result {
    attributes.flags(gid_table::OPTIONS, 0)?;
    let (size, room): (usize, _) = (
        attributes.constant(gid_table::ENTRY_SIZE)?,
        attributes.room(gid_table::ENTRIES),
    );
    require(size > 0 && room > 0 && room.is_multiple_of(size), EINVAL)?;
    session.context()?;
    let gids = &session.device.identity.gids;
    require(gids.len() <= room / size, EINVAL)?;
    let mut table = Vec::new();
    for (index, &entry) in (0..).zip(gids) {
        let end = table.len() + size;
        table.extend_from_slice(session.encode_gid(index, entry).as_bytes());
        table.resize(end, 0);
    }
    attributes.put(gid_table::ENTRIES, table.as_slice())?;
    attributes.put(gid_table::COUNT, &(gids.len() as u64))
}

impl Session<'_> {
    pub(super) fn gid(&self, index: u32) -> Result<card::GidEntry> {
        let identity = &self.device.identity;
        require(index < identity.gid_table_len.into(), EINVAL)?;
        identity.gids.get(index as usize).copied().ok_or(ENODATA)
    }

    fn encode_gid(&self, index: u32, entry: card::GidEntry) -> GidEntry {
        let identity = &self.device.identity;
        let kind = match entry.kind {
            GidKind::InfiniBand => 0,
            GidKind::RoceV1 => 1,
            GidKind::RoceV2 => 2,
        };
        GidEntry {
            gid: entry.gid,
            index,
            port: 1,
            kind,
            interface_index: if identity.ethernet {
                identity.interface_index
            } else {
                0
            },
        }
    }

    fn capabilities(&self) -> Capabilities {
        let ethernet_only = Capabilities::RAW_CHECKSUM
            | Capabilities::RAW_SCATTER_FCS
            | Capabilities::FLOW_STEERING;
        if self.device.identity.ethernet {
            Capabilities::all()
        } else {
            ethernet_only.complement()
        }
    }

    fn device_attributes(&self) -> DeviceResponse {
        const MULTICAST_GROUPS: u32 = 1 << 16;
        const QPS_PER_GROUP: u32 = 240;
        const ATOMIC_WITHIN_CARD: u32 = 1;
        let (identity, limits) = (&self.device.identity, self.device.profile.limits);
        let model = self.device.profile.model;
        let [major, minor, patch] = model.firmware.map(u64::from);
        let receive_sge = u32::from(limits.receive_wqe_size) / SEGMENT;
        let send_sge = (u32::from(limits.send_wqe_size.min(512)) / SEGMENT).saturating_sub(2);
        let read_depth = 1u32 << limits.log_read_depth;
        DeviceResponse {
            fw_ver: major << 32 | minor << 16 | patch,
            node_guid: identity.guid.to_be_bytes(),
            sys_image_guid: identity.guid.to_be_bytes(),
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            vendor_id: MELLANOX_OUI,
            vendor_part_id: model.part_id.into(),
            max_qp: limits.queue_pairs,
            // The kernel reckons with its own largest request, which takes four blocks.
            max_qp_wr: (1 << limits.log_queue_size) / 4,
            cap_flags: self.capabilities().bits() as u32,
            max_sge: send_sge.min(receive_sge),
            max_sge_rd: 30,
            max_cq: limits.completion_queues,
            max_cqe: (1 << limits.log_cq_size) - 1,
            max_mr: limits.memory_keys,
            max_mw: limits.memory_keys,
            max_pd: limits.protection_domains,
            max_qp_rd_atom: read_depth,
            max_res_rd_atom: read_depth.saturating_mul(limits.queue_pairs),
            max_qp_init_rd_atom: read_depth,
            atomic_cap: ATOMIC_WITHIN_CARD,
            max_mcast_grp: MULTICAST_GROUPS,
            max_mcast_qp_attach: QPS_PER_GROUP,
            max_total_mcast_qp_attach: MULTICAST_GROUPS * QPS_PER_GROUP,
            max_ah: i32::MAX as u32,
            max_srq: limits.shared_receive_queues,
            max_srq_wr: (1 << limits.log_srq_size) - 1,
            max_srq_sge: receive_sge.saturating_sub(1),
            max_pkeys: PKEYS,
            ack_delay: ACK_DELAY,
            ports: 1,
            ..DeviceResponse::new_zeroed()
        }
    }

    fn port_attributes(&self, port: u8) -> Result<PortResponse> {
        const CM_AND_IP_BASED_GIDS: u32 = 1 << 16 | 1 << 26;
        const CM_AND_EXTENDED_SPEEDS: u32 = 1 << 16 | 1 << 14;
        const GRH_REQUIRED: u8 = 1;
        const FOUR_LANES: u8 = 2;
        const MTU_4096: u8 = 5;
        const ACTIVE_AND_LINK_UP: (u8, u8) = (4, 5);
        const DOWN_AND_DISABLED: (u8, u8) = (1, 3);
        require(port == 1, EINVAL)?;
        let identity = &self.device.identity;
        let (state, phys_state) = if self.network.port(self.device.card)?.up {
            ACTIVE_AND_LINK_UP
        } else {
            DOWN_AND_DISABLED
        };
        let common = PortResponse {
            max_message: 1 << self.device.profile.limits.log_message_size,
            gid_table_len: identity.gid_table_len.into(),
            pkey_table_len: identity.pkey_table_len(),
            state,
            phys_state,
            max_mtu: MTU_4096,
            active_mtu: identity.mtu,
            active_width: FOUR_LANES,
            active_speed: EDR,
            ..PortResponse::new_zeroed()
        };
        Ok(if identity.ethernet {
            PortResponse {
                link_layer: 2,
                cap_flags: CM_AND_IP_BASED_GIDS,
                flags: GRH_REQUIRED,
                ..common
            }
        } else {
            PortResponse {
                link_layer: 1,
                cap_flags: CM_AND_EXTENDED_SPEEDS,
                lid: identity.lid,
                sm_lid: SUBNET_MANAGER_LID,
                max_vl: 3,
                subnet_timeout: 18,
                ..common
            }
        })
    }
}
