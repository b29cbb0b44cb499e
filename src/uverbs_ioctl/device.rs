//! Queries of the device, its ports and their GIDs.

use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::abi::ioctl::{self, attribute, gid_entry, gid_table, gid_type, method, object};
use super::abi::mlx5;
use super::abi::rss::driver::CQE_RES_FORMAT_HASH;
use super::abi::verbs::{self, command, device, extended, raw_packet};
use super::command::{Command, Ioctl};
use super::context::Context;
use super::seam::DeviceFile;
use crate::os::namespace::Namespace;
use crate::os::sysfs::optional;
use crate::types::{
    Capabilities, Error, EthernetCapabilities, Gid, GidEntry, GidIndex, GidType, Guid, Lid,
    LinkLayer, Mtu, PortInfo, PortNumber, PortState, Result, TagCapabilities, Transport,
};

/// `IB_TM_CAP_RNDV_RC` of the kernel's `ib_verbs.h`.
const RENDEZVOUS_ON_RC: u32 = 1;

/// `IB_USER_VERBS_MAX_LOG_IND_TBL_SIZE`.
const LOG_LARGEST_TABLE: u32 = 13;

/// How much of a frame a card must find inside the WQE. The longest headers are assumed, options included.
fn inline_header_bytes(mode: u8) -> u8 {
    const ETHERNET_WITH_VLAN: u8 = 18;
    const IP: u8 = 60;
    const TCP: u8 = 60;
    match mode {
        mlx5::inline_mode::NONE => 0,
        mlx5::inline_mode::IP => ETHERNET_WITH_VLAN + IP,
        mlx5::inline_mode::TCP_UDP => ETHERNET_WITH_VLAN + IP + TCP,
        _ => ETHERNET_WITH_VLAN,
    }
}

pub(super) fn query_capabilities(
    file: &DeviceFile,
    transport: Transport,
    completion_vectors: u32,
    context: &mlx5::ContextResponse,
) -> Result<Capabilities, Errno> {
    let mut core = verbs::QueryDeviceResponse::default();
    let mut driver = mlx5::QueryDeviceResponse::default();
    Command::extended(extended::QUERY_DEVICE, &verbs::QueryDevice::default())
        .response(&mut core)
        .driver(&[], driver.as_mut_bytes())
        .run(file, transport)?;
    let (base, tags) = (core.base, core.tm_caps);
    let [stride_limits @ .., striding_qp_types, _] = driver.striding_rq_caps;
    let ([_, compression_formats], [_, _, largest_table, _]) =
        (driver.cqe_comp_caps, core.rss_caps);
    let has = |flag| core.device_cap_flags_ex & flag != 0;
    let depth = |depth: u32| depth.try_into().unwrap_or(u8::MAX);
    let firmware = |shift: u32| (base.fw_ver >> shift) as u16;
    Ok(Capabilities {
        firmware: [firmware(32), firmware(16), firmware(0)],
        guid: Guid::new(base.node_guid.get()),
        part_id: base.vendor_part_id,
        ports: base.phys_port_cnt,
        completion_vectors,
        max_qps: base.max_qp,
        max_queue_depth: base.max_qp_wr,
        max_segments: base.max_sge,
        max_read_segments: base.max_sge_rd,
        max_cqs: base.max_cq,
        max_cq_entries: base.max_cqe,
        max_srqs: base.max_srq,
        max_srq_depth: base.max_srq_wr,
        max_srq_segments: base.max_srq_sge,
        max_regions: base.max_mr,
        max_region_bytes: base.max_mr_size,
        max_windows: base.max_mw,
        max_protection_domains: base.max_pd,
        max_initiator_depth: depth(base.max_qp_init_rd_atom),
        max_responder_depth: depth(base.max_qp_rd_atom),
        max_multicast_groups: base.max_mcast_grp,
        atomics: base.atomic_cap != 0,
        xrc: has(device::XRC),
        send_with_invalidate: has(device::MEM_MGT_EXTENSIONS),
        flow_steering: has(device::MANAGED_FLOW_STEERING),
        pci_end_padding: has(device::PCI_WRITE_END_PADDING),
        cqe_padding: driver.flags & mlx5::device::QUERY_DEV_RESP_FLAGS_CQE_128B_PAD != 0,
        blueflame_bytes: context.bf_reg_size / 2,
        clock_khz: core.hca_core_clock,
        timestamp_mask: core.timestamp_mask,
        clock_page: context.clock_info_versions & 1 != 0,
        real_time_clock: context.comp_mask & mlx5::context::REAL_TIME_TS != 0,
        tag_matching: (tags.max_num_tags != 0).then_some(TagCapabilities {
            max_tags: tags.max_num_tags,
            max_operations: tags.max_ops,
            max_segments: tags.max_sge,
            rendezvous: tags.flags & RENDEZVOUS_ON_RC != 0,
            max_rendezvous_header: tags.max_rndv_hdr_size,
        }),
        ethernet: EthernetCapabilities {
            checksum: core.raw_packet_caps & raw_packet::IP_CSUM != 0,
            scatter_fcs: core.raw_packet_caps & raw_packet::SCATTER_FCS != 0,
            strip_vlan: core.raw_packet_caps & raw_packet::CVLAN_STRIPPING != 0,
            multi_packet_send: driver.mlx5_ib_support_multi_pkt_send_wqes
                & mlx5::device::SUPPORT_EMPW
                != 0,
            striding: striding_qp_types != 0,
            stride_limits: stride_limits.map(depth),
            compression: compression_formats & CQE_RES_FORMAT_HASH != 0,
            rss_queues: largest_table
                .checked_ilog2()
                .map_or(0, |log| 1 << log.min(LOG_LARGEST_TABLE)),
            inline_header_bytes: inline_header_bytes(context.eth_min_inline),
        },
    })
}

impl Context {
    pub(crate) fn check_port(&self, operation: &'static str, port: PortNumber) -> Result<()> {
        if port.get() == 0 {
            return Err(Error::invalid(
                operation,
                "port",
                "is 0, but ports count from 1",
            ));
        }
        Error::check_limit(operation, "port", port.get(), self.capabilities().ports)
    }

    pub(crate) fn query_port(&self, port: PortNumber) -> Result<PortInfo> {
        const OPERATION: &str = "query a port";
        self.check_port(OPERATION, port)?;
        let mut response = ioctl::PortResponse::default();
        match self.transport {
            Transport::Ioctl => {
                let mut call = Ioctl::new(object::DEVICE, method::QUERY_PORT);
                call.u64(attribute::QUERY_PORT_PORT_NUM, port.get())
                    .output(attribute::QUERY_PORT_RESP, &mut response);
                self.ioctl(OPERATION, &mut call)?;
            }
            Transport::Write => {
                let request = verbs::QueryPort {
                    port_num: port.get(),
                    ..Default::default()
                };
                let command = Command::plain(command::QUERY_PORT, &request);
                self.run(OPERATION, command.response(&mut response.legacy_resp))?;
            }
        }
        let info = decode_port(port, &response.legacy_resp);
        tracing::debug!(?info, "queried a port");
        Ok(info)
    }

    /// The GIDs that a port has now, in the order of their indices.
    pub(crate) fn query_gid_table(&self, port: PortNumber) -> Result<Vec<GidEntry>> {
        const OPERATION: &str = "query the GID table";
        self.check_port(OPERATION, port)?;
        // The kernel lists every port's entries, in an attribute whose length has 16 bits.
        let room = usize::from(u16::MAX) / size_of::<ioctl::GidEntry>();
        let mut entries = vec![ioctl::GidEntry::default(); room];
        let mut count = 0u64;
        let mut call = Ioctl::new(object::DEVICE, method::QUERY_GID_TABLE);
        call.u64(gid_table::ENTRY_SIZE, size_of::<ioctl::GidEntry>() as u64)
            .u32(gid_table::FLAGS, 0)
            .output(gid_table::RESP_ENTRIES, entries.as_mut_slice())
            .output(gid_table::RESP_NUM_ENTRIES, &mut count);
        self.ioctl(OPERATION, &mut call)?;
        entries.truncate(count as usize);
        entries.retain(|entry| entry.port_num == u32::from(port.get()));
        tracing::debug!(%port, count = entries.len(), "queried the GID table");
        let mut table: Vec<_> = entries.iter().filter_map(decode_gid).collect();
        self.name_interfaces(port, &mut table)?;
        Ok(table)
    }

    /// Names the interface of each RoCE entry that is the caller's, and marks the others.
    fn name_interfaces(&self, port: PortNumber, table: &mut [GidEntry]) -> Result<()> {
        let sorts = self.is_roce(port) && !self.any_namespace && !self.info().is_embedded();
        let here = sorts.then(Namespace::current).transpose()?;
        for entry in table {
            let Some(index) = entry.interface_index else {
                continue;
            };
            let attribute = format!("ports/{port}/gid_attrs/ndevs/{}", entry.index);
            let name = optional(self.sysfs.read(&attribute))?;
            entry.foreign = here.as_ref().is_some_and(|here| {
                let is_ours = |name| here.index(name) == Some(index) && here.owns(name, entry.gid);
                !name.as_deref().is_some_and(is_ours)
            });
            entry.interface = name.filter(|_| !entry.foreign);
            entry.interface_index.take_if(|_| entry.foreign);
        }
        Ok(())
    }

    /// The first entry of a port's P_Key table that makes it a full member, or else a limited one.
    /// Two limited members cannot talk, and the card drops their packets without a word.
    pub(super) fn full_member_partition(&self, port: PortNumber) -> Result<u16> {
        const FULL_MEMBER: u16 = 0x8000;
        if self.is_roce(port) {
            return Ok(0);
        }
        let mut limited = None;
        for index in 0..u16::MAX {
            let text = optional(self.sysfs.read(&format!("ports/{port}/pkeys/{index}")))?;
            let key = text.and_then(|it| u16::from_str_radix(it.strip_prefix("0x")?, 16).ok());
            match key {
                None => break,
                Some(0 | FULL_MEMBER) => {}
                Some(FULL_MEMBER..) => return Ok(index),
                Some(_) => limited = limited.or(Some(index)),
            }
        }
        Ok(limited.unwrap_or(0))
    }

    /// One entry of a port's GID table, without its interface's name, or `None` if it is empty.
    pub(crate) fn query_gid(&self, port: PortNumber, index: GidIndex) -> Result<Option<GidEntry>> {
        const OPERATION: &str = "query a GID";
        self.check_port(OPERATION, port)?;
        let entry = match self.raw_gid(port, index) {
            Ok(entry) => decode_gid(&entry),
            Err(Errno::ENODATA) => None,
            Err(errno) => return Err(self.explain(OPERATION, errno)),
        };
        tracing::debug!(%port, %index, ?entry, "queried a GID");
        Ok(entry)
    }

    /// Whether the kernel has cut this context off from its device.
    pub(super) fn is_disassociated(&self) -> bool {
        matches!(
            self.raw_gid(PortNumber::FIRST, GidIndex::new(0)),
            Err(Errno::EIO)
        )
    }

    /// GID queries have no `write` command.
    fn raw_gid(&self, port: PortNumber, index: GidIndex) -> Result<ioctl::GidEntry, Errno> {
        let mut entry = ioctl::GidEntry::default();
        Ioctl::new(object::DEVICE, method::QUERY_GID_ENTRY)
            .u64(gid_entry::PORT, port.get())
            .u64(gid_entry::GID_INDEX, index.get())
            .u32(gid_entry::FLAGS, 0)
            .output(gid_entry::RESP_ENTRY, &mut entry)
            .run(&self.file)?;
        Ok(entry)
    }
}

fn decode_gid(entry: &ioctl::GidEntry) -> Option<GidEntry> {
    // An address has eight bits for the index, so later entries are of no use.
    let index = GidIndex::new(entry.gid_index.try_into().ok()?);
    let gid_type = match entry.gid_type {
        gid_type::IB => GidType::InfiniBand,
        gid_type::ROCE_V1 => GidType::RoceV1,
        gid_type::ROCE_V2 => GidType::RoceV2,
        _ => return None,
    };
    Some(GidEntry {
        port: PortNumber::new(entry.port_num as u8),
        index,
        gid: Gid::new(entry.gid),
        gid_type,
        interface_index: (entry.netdev_ifindex != 0).then_some(entry.netdev_ifindex),
        interface: None,
        foreign: false,
    })
}

fn decode_port(number: PortNumber, raw: &verbs::QueryPortResponse) -> PortInfo {
    let lanes = match raw.active_width {
        1 => 1,
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 0,
    };
    let lane_rate = match raw.active_speed {
        1 => 2_500,
        2 => 5_000,
        4 | 8 => 10_000,
        16 => 14_000,
        32 => 25_000,
        64 => 50_000,
        128 => 100_000,
        _ => 0,
    };
    let link_layer = if raw.link_layer == 2 {
        LinkLayer::Ethernet
    } else {
        LinkLayer::InfiniBand
    };
    PortInfo {
        number,
        state: match raw.state {
            2 => PortState::Initializing,
            3 => PortState::Armed,
            4 | 5 => PortState::Active,
            _ => PortState::Down,
        },
        link_layer,
        // A RoCE port whose interface has an MTU too small for any of these reports none.
        active_mtu: Mtu::from_code(raw.active_mtu).unwrap_or(Mtu::Bytes256),
        max_mtu: Mtu::from_code(raw.max_mtu).unwrap_or(Mtu::Bytes256),
        lid: Lid::new(raw.lid),
        lid_mask_bits: raw.lmc,
        subnet_manager_lid: Lid::new(raw.sm_lid),
        max_message_bytes: raw.max_msg_sz,
        gid_table_len: raw.gid_tbl_len,
        partition_table_len: raw.pkey_tbl_len,
        global_route_required: link_layer == LinkLayer::Ethernet
            || raw.flags & verbs::port::GRH_REQUIRED != 0,
        megabits_per_second: lanes * lane_rate,
    }
}
