//! The `write` commands for queue pairs, address handles and multicast.

structs! {
    Capacity = "ib_uverbs_qp_cap" {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    CreateQp = "ib_uverbs_ex_create_qp" {
        user_handle: u64, pd_handle: u32, send_cq_handle: u32, recv_cq_handle: u32,
        srq_handle: u32, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32, sq_sig_all: u8, qp_type: u8, is_srq: u8, reserved: u8,
        comp_mask: u32, create_flags: u32, rwq_ind_tbl_handle: u32, source_qpn: u32,
    }
    QpResponse = "ib_uverbs_create_qp_resp" {
        qp_handle: u32, qpn: u32, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32,
        max_recv_sge: u32, max_inline_data: u32, reserved: u32,
    }
    CreateQpResponse = "ib_uverbs_ex_create_qp_resp" {
        base: QpResponse, comp_mask: u32, response_length: u32,
    }
    OpenQp = "ib_uverbs_open_qp" {
        response: u64, user_handle: u64, pd_handle: u32, qpn: u32, qp_type: u8, reserved: [u8; 7],
    }
    DestroyQp = "ib_uverbs_destroy_qp" { response: u64, qp_handle: u32, reserved: u32 }
    DestroyQpResponse = "ib_uverbs_destroy_qp_resp" { events_reported: u32 }

    Destination = "ib_uverbs_qp_dest" {
        dgid: [u8; 16], flow_label: u32, dlid: u16, reserved: u16, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    ModifyQp = "ib_uverbs_modify_qp" {
        dest: Destination, alt_dest: Destination, qp_handle: u32, attr_mask: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, pkey_index: u16,
        alt_pkey_index: u16, qp_state: u8, cur_qp_state: u8, path_mtu: u8, path_mig_state: u8,
        en_sqd_async_notify: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8,
        port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8, alt_port_num: u8, alt_timeout: u8,
        reserved: [u8; 2],
    }
    ExtendedModifyQp = "ib_uverbs_ex_modify_qp" { base: ModifyQp, rate_limit: u32, reserved: u32 }
    ExtendedModifyQpResponse = "ib_uverbs_ex_modify_qp_resp" { comp_mask: u32, response_length: u32 }
    QueryQp = "ib_uverbs_query_qp" { response: u64, qp_handle: u32, attr_mask: u32 }
    QueryQpResponse = "ib_uverbs_query_qp_resp" {
        dest: Destination, alt_dest: Destination, max_send_wr: u32, max_recv_wr: u32,
        max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, pkey_index: u16, alt_pkey_index: u16,
        qp_state: u8, cur_qp_state: u8, path_mtu: u8, path_mig_state: u8, sq_draining: u8,
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8,
        retry_cnt: u8, rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, sq_sig_all: u8,
        reserved: [u8; 5],
    }

    GlobalRoute = "ib_uverbs_global_route" {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
        reserved: u8,
    }
    Address = "ib_uverbs_ah_attr" {
        grh: GlobalRoute, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8, reserved: u8,
    }
    CreateAh = "ib_uverbs_create_ah" {
        response: u64, user_handle: u64, pd_handle: u32, reserved: u32, attr: Address,
    }
    CreateAhResponse = "ib_uverbs_create_ah_resp" { ah_handle: u32 }
    DestroyAh = "ib_uverbs_destroy_ah" { ah_handle: u32 }

    AttachMulticast = "ib_uverbs_attach_mcast" {
        gid: [u8; 16], qp_handle: u32, mlid: u16, reserved: u16,
    }
    DetachMulticast = "ib_uverbs_detach_mcast" {
        gid: [u8; 16], qp_handle: u32, mlid: u16, reserved: u16,
    }
}

constants! {
    qp_type: u8 = "IB_UVERBS_QPT_" {
        RC = 2, UC = 3, UD = 4, RAW_PACKET = 8, XRC_INI = 9, XRC_TGT = 10, DRIVER = 0xff,
    }
    create: u32 = "IB_UVERBS_QP_CREATE_" {
        BLOCK_MULTICAST_LOOPBACK = 1 << 1, SCATTER_FCS = 1 << 8, CVLAN_STRIPPING = 1 << 9,
        PCI_WRITE_END_PADDING = 1 << 11, SQ_SIG_ALL = 1 << 12,
    }
}

/// `IB_QP_CREATE_SOURCE_QPN` of the kernel's `ib_verbs.h`, which no uapi header has.
pub(crate) const CREATE_SOURCE_QPN: u32 = 1 << 10;
