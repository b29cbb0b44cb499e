//! The uverbs structs, after Linux's `ib_user_verbs.h`, `ib_user_ioctl_verbs.h` and `mlx5-abi.h`.
//!
//! Many commands share a shape, such as a lone handle; they share a struct here too.

use crate::embedded::caller::layouts;

// Framing.
layouts! {
    IoctlHeader { length: u16, object: u16, method: u16, attr_count: u16, reserved1: u64, driver: u32, reserved2: u32 }
    Attr { id: u16, len: u16, flags: u16, reserved: u16, data: u64 }
    WriteHeader { command: u32, in_words: u16, out_words: u16 }
    ExtendedHeader { response: u64, driver_in_words: u16, driver_out_words: u16, reserved: u32 }
    AsyncEvent { element: u64, kind: u32, reserved: u32 }
}

// The device and its port.
layouts! {
    ResponseOnly { response: u64 }
    ContextResponse { async_fd: u32, comp_vectors: u32 }
    Mlx5Context {
        total_bfregs: u32, low_latency_bfregs: u32, flags: u32, comp_mask: u32, max_cqe_version: u8,
        reserved: [u8; 7], lib_caps: u64,
    }
    Mlx5ContextResponse {
        qp_table_size: u32, bf_reg_size: u32, total_bfregs: u32, cache_line_size: u32, max_sq_desc_size: u16,
        max_rq_desc_size: u16, max_send_wqebb: u32, max_recv_wr: u32, max_srq_recv_wr: u32, ports: u16,
        flow_action_flags: u16, comp_mask: u32, response_length: u32, cqe_version: u8, commands_with_driver_data: u8,
        eth_min_inline: u8, clock_info_versions: u8, core_clock_offset: u64, log_uar_size: u32, uars_per_page: u32,
        dynamic_bfregs: u32, dump_fill_mkey: u32,
    }
    DeviceResponse {
        fw_ver: u64, node_guid: [u8; 8], sys_image_guid: [u8; 8], max_mr_size: u64, page_size_cap: u64, vendor_id: u32,
        vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32, cap_flags: u32, max_sge: u32, max_sge_rd: u32,
        max_cq: u32, max_cqe: u32, max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32,
        max_res_rd_atom: u32, max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32, max_ee: u32,
        max_rdd: u32, max_mw: u32, max_raw_ipv6_qp: u32, max_raw_ethy_qp: u32, max_mcast_grp: u32,
        max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32, max_fmr: u32, max_map_per_fmr: u32,
        max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16, ack_delay: u8, ports: u8, reserved: u32,
    }
    QueryDeviceEx { comp_mask: u32, reserved: u32 }
    TagCaps { max_rendezvous_header: u32, max_tags: u32, flags: u32, max_ops: u32, max_sge: u32, reserved: u32 }
    DeviceResponseEx {
        base: DeviceResponse, comp_mask: u32, response_length: u32, odp_caps: [u64; 3], timestamp_mask: u64,
        core_clock_khz: u64, cap_flags: u64, rss_caps: [u32; 4], max_wq_type_rq: u32, raw_packet_caps: u32,
        tag_caps: TagCaps, cq_moderation_caps: [u16; 4], max_dm_size: u64, xrc_odp_caps: u32, reserved: u32,
    }
    Mlx5DeviceResponse {
        comp_mask: u32, response_length: u32, tso_caps: [u32; 2], rss_caps: [u64; 2], cqe_compression: [u32; 2],
        pacing_caps: [u32; 4], multi_packet_wqes: u32, flags: u32, parsing_caps: [u32; 2], striding_caps: [u32; 6],
        tunnel_caps: u32, dci_streams: [u8; 2], reserved: u16, reg_c0: [u32; 2],
    }
    QueryPort { response: u64, port: u8, reserved: [u8; 7] }
    PortResponse {
        cap_flags: u32, max_message: u32, bad_pkeys: u32, qkey_violations: u32, gid_table_len: u32,
        pkey_table_len: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8, active_mtu: u8, lmc: u8, max_vl: u8,
        sm_sl: u8, subnet_timeout: u8, init_type_reply: u8, active_width: u8, active_speed: u8, phys_state: u8,
        link_layer: u8, flags: u8, reserved: u8,
    }
    PortResponseEx { base: PortResponse, cap_flags2: u16, reserved: u16, active_speed: u32 }
    GidEntry { gid: [u8; 16], index: u32, port: u32, kind: u32, interface_index: u32 }
    ClockInfo { sequence: u32, reserved: u32, nanos: u64, cycles: u64, fraction: u64, mult: u32, shift: u32, mask: u64, overflow_period: u64 }
}

// Domains, memory and addresses.
layouts! {
    HandleOnly { handle: u32 }
    HandleWithResponse { response: u64, handle: u32, extra: u32 }
    OpenXrcd { response: u64, fd: i32, flags: i32 }
    RegisterMr { response: u64, start: u64, length: u64, iova: u64, pd: u32, access: u32 }
    MrResponse { handle: u32, lkey: u32, rkey: u32 }
    AllocWindow { response: u64, pd: u32, kind: u8, reserved: [u8; 3] }
    Mlx5AllocWindow { comp_mask: u32, entries: u8, reserved: [u8; 3] }
    WindowResponse { handle: u32, rkey: u32 }
    AhAttr {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8, reserved1: u8, dlid: u16,
        sl: u8, path_bits: u8, static_rate: u8, is_global: u8, port: u8, reserved2: u8,
    }
    CreateAh { response: u64, user_handle: u64, pd: u32, reserved: u32, attr: AhAttr }
    Mlx5AhResponse { response_length: u32, dmac: [u8; 6], reserved: [u8; 6] }
    Multicast { gid: [u8; 16], qp: u32, mlid: u16, reserved: u16 }
    CreateFlow {
        comp_mask: u32, qp: u32, kind: u32, size: u16, priority: u16, spec_count: u8, reserved: [u8; 2], port: u8,
        flags: u32,
    }
    FlowSpecHeader { kind: u32, size: u16, reserved: u16 }
    FlowHandle { comp_mask: u32, handle: u32 }
}

// Completion queues and shared receive queues.
layouts! {
    CreateCq { response: u64, user_handle: u64, entries: u32, vector: u32, channel: i32, reserved: u32 }
    CreateCqEx { user_handle: u64, entries: u32, vector: u32, channel: i32, comp_mask: u32, flags: u32, reserved: u32 }
    CqResponse { handle: u32, entries: u32, comp_mask: u32, response_length: u32 }
    Mlx5CreateCq {
        buffer: u64, record: u64, cqe_size: u32, compression: u8, compression_format: u8, flags: u16, uar: u16,
        reserved: [u8; 6],
    }
    ResizeCq { response: u64, handle: u32, entries: u32 }
    Mlx5ResizeCq { buffer: u64, cqe_size: u16, reserved: [u8; 6] }
    ModifyCq { handle: u32, mask: u32, count: u16, period: u16, reserved: u32 }
    CreateSrq { response: u64, user_handle: u64, pd: u32, max_wr: u32, max_sge: u32, limit: u32 }
    CreateXsrq {
        response: u64, user_handle: u64, kind: u32, pd: u32, max_wr: u32, max_sge: u32, limit: u32, max_tags: u32,
        xrcd: u32, cq: u32,
    }
    SrqResponse { handle: u32, max_wr: u32, max_sge: u32, number: u32 }
    Mlx5CreateSrq { buffer: u64, record: u64, flags: u32, reserved0: u32, user_index: u32, reserved1: u32 }
    ModifySrq { handle: u32, mask: u32, max_wr: u32, limit: u32 }
    QuerySrqResponse { max_wr: u32, max_sge: u32, limit: u32, reserved: u32 }
}

// Queue pairs.
layouts! {
    QpCaps { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline: u32 }
    QpFields {
        user_handle: u64, pd: u32, send_cq: u32, recv_cq: u32, srq: u32, caps: QpCaps, signal_all: u8, kind: u8,
        has_srq: u8, reserved: u8,
    }
    CreateQp { response: u64, fields: QpFields }
    CreateQpEx { fields: QpFields, comp_mask: u32, flags: u32, indirection_table: u32, source_qpn: u32 }
    QpResponse { handle: u32, number: u32, caps: QpCaps, reserved: u32, comp_mask: u32, response_length: u32 }
    Mlx5CreateQp {
        buffer: u64, record: u64, sq_blocks: u32, rq_entries: u32, rq_shift: u32, flags: u32, user_index: u32,
        bfreg: u32, sq_buffer: u64, ece: u32, dci_streams: [u8; 2], reserved: u16,
    }
    Mlx5QpResponse { bfreg: u32, ece: u32, rest: [u32; 8] }
    OpenQp { response: u64, user_handle: u64, xrcd: u32, number: u32, kind: u8, reserved: [u8; 7] }
    QpDest {
        dgid: [u8; 16], flow_label: u32, dlid: u16, reserved: u16, sgid_index: u8, hop_limit: u8, traffic_class: u8,
        sl: u8, path_bits: u8, static_rate: u8, is_global: u8, port: u8,
    }
    ModifyQp {
        dest: QpDest, alt_dest: QpDest, handle: u32, mask: u32, qkey: u32, rq_psn: u32, sq_psn: u32, dest_qpn: u32,
        access: u32, pkey_index: u16, alt_pkey_index: u16, state: u8, current_state: u8, path_mtu: u8,
        migration_state: u8, notify_drained: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8,
        port: u8, timeout: u8, retry_count: u8, rnr_retry: u8, alt_port: u8, alt_timeout: u8, reserved: [u8; 2],
    }
    ModifyQpEx { base: ModifyQp, rate_limit: u32, reserved: u32 }
    Mlx5ModifyQp { comp_mask: u32, max_burst: u32, typical_packet: u16, reserved: u16, ece: u32 }
    QueryQpResponse {
        dest: QpDest, alt_dest: QpDest, caps: QpCaps, qkey: u32, rq_psn: u32, sq_psn: u32, dest_qpn: u32, access: u32,
        pkey_index: u16, alt_pkey_index: u16, state: u8, current_state: u8, path_mtu: u8, migration_state: u8,
        draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port: u8, timeout: u8,
        retry_count: u8, rnr_retry: u8, alt_port: u8, alt_timeout: u8, signal_all: u8, reserved: [u8; 5],
    }
}

bitflags::bitflags! {
    /// The attributes that a QP modification names.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(in crate::embedded) struct QpMask: u32 {
        const STATE = 1;
        const CURRENT_STATE = 1 << 1;
        const NOTIFY_DRAINED = 1 << 2;
        const ACCESS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const PATH = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_COUNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const MIGRATION_STATE = 1 << 18;
        const CAPS = 1 << 19;
        const DEST_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }

    /// The rights of a memory region or a QP.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(in crate::embedded) struct AccessBits: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_ATOMIC = 1 << 3;
        const WINDOW_BIND = 1 << 4;
        const ZERO_BASED = 1 << 5;
        const ON_DEMAND = 1 << 6;
        const HUGE_PAGES = 1 << 7;
        const FLUSH = 3 << 8;
        /// Hints, such as relaxed ordering, that a card may ignore.
        const OPTIONAL = 0x3ff << 20;
    }
}
