//! The `write` commands for devices, memory, CQs and SRQs.

use zerocopy::big_endian::U64;

structs! {
    CommandHeader = "ib_uverbs_cmd_hdr" { command: u32, in_words: u16, out_words: u16 }
    ExtendedHeader = "ib_uverbs_ex_cmd_hdr" {
        response: u64, provider_in_words: u16, provider_out_words: u16, cmd_hdr_reserved: u32,
    }
    AsyncEvent = "ib_uverbs_async_event_desc" { element: u64, event_type: u32, reserved: u32 }
    CompletionEvent = "ib_uverbs_comp_event_desc" { cq_handle: u64 }

    GetContext = "ib_uverbs_get_context" { response: u64 }
    GetContextResponse = "ib_uverbs_get_context_resp" { async_fd: u32, num_comp_vectors: u32 }

    QueryDevice = "ib_uverbs_ex_query_device" { comp_mask: u32, reserved: u32 }
    DeviceAttributes = "ib_uverbs_query_device_resp" {
        fw_ver: u64, node_guid: U64, sys_image_guid: U64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32,
        device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32,
        max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32, max_ee: u32,
        max_rdd: u32, max_mw: u32, max_raw_ipv6_qp: u32, max_raw_ethy_qp: u32, max_mcast_grp: u32,
        max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32, max_fmr: u32,
        max_map_per_fmr: u32, max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8, reserved: [u8; 4],
    }
    TagCapabilities = "ib_uverbs_tm_caps" {
        max_rndv_hdr_size: u32, max_num_tags: u32, flags: u32, max_ops: u32, max_sge: u32,
        reserved: u32,
    }
    QueryDeviceResponse = "ib_uverbs_ex_query_device_resp" {
        base: DeviceAttributes, comp_mask: u32, response_length: u32, odp_caps: [u64; 3],
        timestamp_mask: u64, hca_core_clock: u64, device_cap_flags_ex: u64, rss_caps: [u32; 4],
        max_wq_type_rq: u32, raw_packet_caps: u32, tm_caps: TagCapabilities,
        cq_moderation_caps: [u32; 2], max_dm_size: u64, xrc_odp_caps: u32, reserved: u32,
    }

    QueryPort = "ib_uverbs_query_port" { response: u64, port_num: u8, reserved: [u8; 7] }
    QueryPortResponse = "ib_uverbs_query_port_resp" {
        port_cap_flags: u32, max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32,
        gid_tbl_len: u32, pkey_tbl_len: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8,
        active_mtu: u8, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8,
        init_type_reply: u8, active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8,
        flags: u8, reserved: u8,
    }

    AllocPd = "ib_uverbs_alloc_pd" { response: u64 }
    AllocPdResponse = "ib_uverbs_alloc_pd_resp" { pd_handle: u32 }
    DeallocPd = "ib_uverbs_dealloc_pd" { pd_handle: u32 }

    RegMr = "ib_uverbs_reg_mr" {
        response: u64, start: u64, length: u64, hca_va: u64, pd_handle: u32, access_flags: u32,
    }
    RegMrResponse = "ib_uverbs_reg_mr_resp" { mr_handle: u32, lkey: u32, rkey: u32 }
    DeregMr = "ib_uverbs_dereg_mr" { mr_handle: u32 }

    AllocMw = "ib_uverbs_alloc_mw" { response: u64, pd_handle: u32, mw_type: u8, reserved: [u8; 3] }
    AllocMwResponse = "ib_uverbs_alloc_mw_resp" { mw_handle: u32, rkey: u32 }
    DeallocMw = "ib_uverbs_dealloc_mw" { mw_handle: u32 }

    OpenXrcd = "ib_uverbs_open_xrcd" { response: u64, fd: i32, oflags: i32 }
    OpenXrcdResponse = "ib_uverbs_open_xrcd_resp" { xrcd_handle: u32 }
    CloseXrcd = "ib_uverbs_close_xrcd" { xrcd_handle: u32 }

    CreateChannel = "ib_uverbs_create_comp_channel" { response: u64 }
    CreateChannelResponse = "ib_uverbs_create_comp_channel_resp" { fd: i32 }

    CreateCq = "ib_uverbs_create_cq" {
        response: u64, user_handle: u64, cqe: u32, comp_vector: u32, comp_channel: i32,
        reserved: u32,
    }
    CreateCqResponse = "ib_uverbs_create_cq_resp" { cq_handle: u32, cqe: u32 }
    DestroyCq = "ib_uverbs_destroy_cq" { response: u64, cq_handle: u32, reserved: u32 }
    DestroyCqResponse = "ib_uverbs_destroy_cq_resp" {
        comp_events_reported: u32, async_events_reported: u32,
    }

    CreateSrq = "ib_uverbs_create_xsrq" {
        response: u64, user_handle: u64, srq_type: u32, pd_handle: u32, max_wr: u32, max_sge: u32,
        srq_limit: u32, max_num_tags: u32, xrcd_handle: u32, cq_handle: u32,
    }
    CreateSrqResponse = "ib_uverbs_create_srq_resp" {
        srq_handle: u32, max_wr: u32, max_sge: u32, srqn: u32,
    }
    ModifySrq = "ib_uverbs_modify_srq" {
        srq_handle: u32, attr_mask: u32, max_wr: u32, srq_limit: u32,
    }
    QuerySrq = "ib_uverbs_query_srq" { response: u64, srq_handle: u32, reserved: u32 }
    QuerySrqResponse = "ib_uverbs_query_srq_resp" {
        max_wr: u32, max_sge: u32, srq_limit: u32, reserved: u32,
    }
    DestroySrq = "ib_uverbs_destroy_srq" { response: u64, srq_handle: u32, reserved: u32 }
    DestroySrqResponse = "ib_uverbs_destroy_srq_resp" { events_reported: u32 }
}

constants! {
    command: u32 = "IB_USER_VERBS_CMD_" {
        GET_CONTEXT = 0, QUERY_PORT = 2, ALLOC_PD = 3, DEALLOC_PD = 4, CREATE_AH = 5,
        DESTROY_AH = 8, REG_MR = 9, DEREG_MR = 13, ALLOC_MW = 14, DEALLOC_MW = 16,
        CREATE_COMP_CHANNEL = 17, CREATE_CQ = 18,
        DESTROY_CQ = 20, QUERY_QP = 25, MODIFY_QP = 26, DESTROY_QP = 27, ATTACH_MCAST = 30,
        DETACH_MCAST = 31, MODIFY_SRQ = 33, QUERY_SRQ = 34, DESTROY_SRQ = 35, OPEN_XRCD = 37,
        CLOSE_XRCD = 38, CREATE_XSRQ = 39, OPEN_QP = 40, FLAG_EXTENDED = 0x8000_0000,
    }
    extended: u32 = "IB_USER_VERBS_EX_CMD_" {
        QUERY_DEVICE = 1, CREATE_QP = 24, MODIFY_QP = 26, CREATE_FLOW = 50, DESTROY_FLOW = 51,
    }
    access: u32 = "IB_UVERBS_ACCESS_" {
        LOCAL_WRITE = 1, REMOTE_WRITE = 2, REMOTE_READ = 4, REMOTE_ATOMIC = 8,
        RELAXED_ORDERING = 1 << 20,
    }
    device: u64 = "IB_UVERBS_DEVICE_" {
        XRC = 1 << 20, MEM_MGT_EXTENSIONS = 1 << 21, MANAGED_FLOW_STEERING = 1 << 29,
        PCI_WRITE_END_PADDING = 1 << 36,
    }
    raw_packet: u32 = "IB_UVERBS_RAW_PACKET_CAP_" {
        CVLAN_STRIPPING = 1, SCATTER_FCS = 2, IP_CSUM = 4,
    }
    port: u8 = "IB_UVERBS_QPF_" { GRH_REQUIRED = 1 }
    srq_type: u32 = "IB_UVERBS_SRQT_" { BASIC = 0, XRC = 1, TM = 2 }
}
