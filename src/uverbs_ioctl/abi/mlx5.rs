//! The mlx5 driver's own part of each command.

structs! {
    ContextRequest = "mlx5_ib_alloc_ucontext_req_v2" {
        total_num_bfregs: u32, num_low_latency_bfregs: u32, flags: u32, comp_mask: u32,
        max_cqe_version: u8, reserved0: u8, reserved1: u16, reserved2: u32, lib_caps: u64,
    }
    ContextResponse = "mlx5_ib_alloc_ucontext_resp" {
        qp_tab_size: u32, bf_reg_size: u32, tot_bfregs: u32, cache_line_size: u32,
        max_sq_desc_sz: u16, max_rq_desc_sz: u16, max_send_wqebb: u32, max_recv_wr: u32,
        max_srq_recv_wr: u32, num_ports: u16, flow_action_flags: u16, comp_mask: u32,
        response_length: u32, cqe_version: u8, cmds_supp_uhw: u8, eth_min_inline: u8,
        clock_info_versions: u8, hca_core_clock_offset: u64, log_uar_size: u32,
        num_uars_per_page: u32, num_dyn_bfregs: u32, dump_fill_mkey: u32,
    }
    QueryDeviceResponse = "mlx5_ib_query_device_resp" {
        comp_mask: u32, response_length: u32, tso_caps: [u32; 2], rss_caps: [u64; 2],
        cqe_comp_caps: [u32; 2], packet_pacing_caps: [u32; 4],
        mlx5_ib_support_multi_pkt_send_wqes: u32, flags: u32, sw_parsing_caps: [u32; 2],
        striding_rq_caps: [u32; 6], tunnel_offloads_caps: u32, dci_streams_caps: [u8; 2],
        reserved: u16,
    }
    AllocPdResponse = "mlx5_ib_alloc_pd_resp" { pdn: u32 }
    CreateCq = "mlx5_ib_create_cq" {
        buf_addr: u64, db_addr: u64, cqe_size: u32, cqe_comp_en: u8, cqe_comp_res_format: u8,
        flags: u16, uar_page_index: u16, reserved0: u16, reserved1: u32,
    }
    CreateCqResponse = "mlx5_ib_create_cq_resp" { cqn: u32, reserved: u32 }
    CreateSrq = "mlx5_ib_create_srq" {
        buf_addr: u64, db_addr: u64, flags: u32, reserved0: u32, uidx: u32, reserved1: u32,
    }
    CreateSrqResponse = "mlx5_ib_create_srq_resp" { srqn: u32, reserved: u32 }
    CreateQp = "mlx5_ib_create_qp" {
        buf_addr: u64, db_addr: u64, sq_wqe_count: u32, rq_wqe_count: u32, rq_wqe_shift: u32,
        flags: u32, uidx: u32, bfreg_index: u32, sq_buf_addr: u64, ece_options: u32,
        dci_streams: [u8; 2], reserved: u16,
    }
    CreateQpResponse = "mlx5_ib_create_qp_resp" {
        bfreg_index: u32, ece_options: u32, comp_mask: u32, tirn: u32, tisn: u32, rqn: u32,
        sqn: u32, reserved1: u32, tir_icm_addr: u64,
    }
    ModifyQp = "mlx5_ib_modify_qp" { comp_mask: u32, burst_info: [u32; 2], ece_options: u32 }
    ModifyQpResponse = "mlx5_ib_modify_qp_resp" {
        response_length: u32, dctn: u32, ece_options: u32, reserved: u32,
    }
    CreateAhResponse = "mlx5_ib_create_ah_resp" {
        response_length: u32, dmac: [u8; 6], reserved: [u8; 6],
    }
}

constants! {
    library: u64 = "MLX5_LIB_CAP_" { DYN_UAR = 2 }
    qp_flag: u32 = "MLX5_QP_FLAG_" {
        SCATTER_CQE = 1 << 1, TYPE_DCT = 1 << 4, TYPE_DCI = 1 << 5, UAR_PAGE_INDEX = 1 << 10,
    }
    cq_flag: u16 = "MLX5_IB_CREATE_CQ_FLAGS_" { UAR_PAGE_INDEX = 2, REAL_TIME_TS = 4 }
    context: u32 = "MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_" {
        CORE_CLOCK_OFFSET = 1, ECE = 4, REAL_TIME_TS = 16,
    }
    device: u32 = "MLX5_IB_" { SUPPORT_EMPW = 4, QUERY_DEV_RESP_FLAGS_CQE_128B_PAD = 2 }
    inline_mode: u8 = "MLX5_USER_INLINE_MODE_" { NONE = 1, IP = 3, TCP_UDP = 4 }
    mmap: u64 = "MLX5_IB_MMAP_" { CORE_CLOCK = 5, CLOCK_INFO = 7 }
    uar: u16 = "MLX5_IB_" {
        OBJECT_UAR = 0x1008, METHOD_UAR_OBJ_ALLOC = 0x1000, METHOD_UAR_OBJ_DESTROY = 0x1001,
        ATTR_UAR_OBJ_DESTROY_HANDLE = 0x1000,
    }
    alloc_uar: u16 = "MLX5_IB_ATTR_UAR_OBJ_ALLOC_" {
        HANDLE = 0x1000, TYPE = 0x1001, MMAP_OFFSET = 0x1002, MMAP_LENGTH = 0x1003,
        PAGE_ID = 0x1004,
    }
    uar_type: u64 = "MLX5_IB_UAPI_UAR_ALLOC_TYPE_" { BF = 0, NC = 1 }
}

/// `MLX5_LIB_CAP_4K_UAR`, whose tail is not a Rust name.
pub(crate) const LIBRARY_4K_UAR: u64 = 1;
/// `MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX`, which the headers of Linux 6.1 lack.
pub(crate) const CREATE_CQ_UAR_INDEX: u16 = 0x1002;
