//! The `write` commands for receive work queues, their tables, and the QPs that hash over those.

structs! {
    CreateWq = "ib_uverbs_ex_create_wq" {
        comp_mask: u32, wq_type: u32, user_handle: u64, pd_handle: u32, cq_handle: u32, max_wr: u32,
        max_sge: u32, create_flags: u32, reserved: u32,
    }
    CreateWqResponse = "ib_uverbs_ex_create_wq_resp" {
        comp_mask: u32, response_length: u32, wq_handle: u32, max_wr: u32, max_sge: u32, wqn: u32,
    }
    ModifyWq = "ib_uverbs_ex_modify_wq" {
        attr_mask: u32, wq_handle: u32, wq_state: u32, curr_wq_state: u32, flags: u32,
        flags_mask: u32,
    }
    DestroyWq = "ib_uverbs_ex_destroy_wq" { comp_mask: u32, wq_handle: u32 }
    DestroyWqResponse = "ib_uverbs_ex_destroy_wq_resp" {
        comp_mask: u32, response_length: u32, events_reported: u32, reserved: u32,
    }
    CreateTable = "ib_uverbs_ex_create_rwq_ind_table" { comp_mask: u32, log_ind_tbl_size: u32 }
    CreateTableResponse = "ib_uverbs_ex_create_rwq_ind_table_resp" {
        comp_mask: u32, response_length: u32, ind_tbl_handle: u32, ind_tbl_num: u32,
    }
    DestroyTable = "ib_uverbs_ex_destroy_rwq_ind_table" { comp_mask: u32, ind_tbl_handle: u32 }

    DriverCreateWq = "mlx5_ib_create_wq" {
        buf_addr: u64, db_addr: u64, rq_wqe_count: u32, rq_wqe_shift: u32, user_index: u32,
        flags: u32, comp_mask: u32, single_stride_log_num_of_bytes: u32,
        single_wqe_log_num_of_strides: u32, two_byte_shift_en: u32,
    }
    DriverModifyWq = "mlx5_ib_modify_wq" { comp_mask: u32, reserved: u32 }
    DriverCreateQp = "mlx5_ib_create_qp_rss" {
        rx_hash_fields_mask: u64, rx_hash_function: u8, rx_key_len: u8, reserved: [u8; 6],
        rx_hash_key: [u8; 128], comp_mask: u32, flags: u32,
    }
}

constants! {
    wq: u32 = "IB_UVERBS_" { WQT_RQ = 0, WQ_FLAGS_CVLAN_STRIPPING = 1, CREATE_QP_MASK_IND_TABLE = 1 }
    command: u32 = "IB_USER_VERBS_EX_CMD_" {
        CREATE_WQ = 52, MODIFY_WQ = 53, DESTROY_WQ = 54, CREATE_RWQ_IND_TBL = 55,
        DESTROY_RWQ_IND_TBL = 56,
    }
    id: u16 = "UVERBS_" {
        OBJECT_RWQ_IND_TBL = 11, OBJECT_WQ = 12, METHOD_RWQ_IND_TBL_DESTROY = 0,
        METHOD_WQ_DESTROY = 1, ATTR_DESTROY_RWQ_IND_TBL_HANDLE = 0, ATTR_DESTROY_WQ_HANDLE = 0,
        ATTR_DESTROY_WQ_RESP = 1,
    }
    driver: u32 = "MLX5_IB_" { CREATE_WQ_STRIDING_RQ = 1, CQE_RES_FORMAT_HASH = 1 }
    hash: u64 = "MLX5_RX_HASH_" {
        FUNC_TOEPLITZ = 1, SRC_IPV4 = 1, DST_IPV4 = 2, SRC_IPV6 = 4, DST_IPV6 = 8,
        SRC_PORT_TCP = 16, DST_PORT_TCP = 32, SRC_PORT_UDP = 64, DST_PORT_UDP = 128,
    }
}

// `IB_WQ_STATE` and `IB_WQS_RDY` of the kernel's `ib_verbs.h`, which no uapi header has.
pub(crate) const WQ_STATE: u32 = 1;
pub(crate) const WQ_READY: u32 = 1;
