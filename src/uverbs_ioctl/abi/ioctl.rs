//! The ioctl framing, and the ids of its objects, methods and attributes.

use super::verbs::QueryPortResponse;

structs! {
    Header = "ib_uverbs_ioctl_hdr" {
        length: u16, object_id: u16, method_id: u16, num_attrs: u16, reserved1: u64,
        driver_id: u32, reserved2: u32,
    }
    Attribute = "ib_uverbs_attr" { attr_id: u16, len: u16, flags: u16, attr_data: u16, data: u64 }
    PortResponse = "ib_uverbs_query_port_resp_ex" {
        legacy_resp: QueryPortResponse, port_cap_flags2: u16, reserved: [u8; 6],
    }
    GidEntry = "ib_uverbs_gid_entry" {
        gid: [u8; 16], gid_index: u32, port_num: u32, gid_type: u32, netdev_ifindex: u32,
    }
}

constants! {
    rdma: u32 = "RDMA_" { VERBS_IOCTL = 0xC018_1B01, DRIVER_MLX5 = 1 }
    attribute: u16 = "UVERBS_ATTR_" {
        F_MANDATORY = 1, UHW_IN = 0x1000, UHW_OUT = 0x1001,
        CORE_IN = 0, CORE_OUT = 1, WRITE_CMD = 2,
        QUERY_PORT_PORT_NUM = 0, QUERY_PORT_RESP = 1,
        GET_CONTEXT_NUM_COMP_VECTORS = 0, GET_CONTEXT_CORE_SUPPORT = 1,
        ASYNC_EVENT_ALLOC_FD_HANDLE = 0,
        DESTROY_PD_HANDLE = 0, DESTROY_MR_HANDLE = 0, DESTROY_AH_HANDLE = 0,
        DESTROY_XRCD_HANDLE = 0, DESTROY_FLOW_HANDLE = 0, DESTROY_MW_HANDLE = 0,
        CREATE_COUNTERS_HANDLE = 0, DESTROY_COUNTERS_HANDLE = 0,
        READ_COUNTERS_HANDLE = 0, READ_COUNTERS_BUFF = 1,
        DESTROY_CQ_HANDLE = 0, DESTROY_CQ_RESP = 1,
        DESTROY_QP_HANDLE = 0, DESTROY_QP_RESP = 1,
        DESTROY_SRQ_HANDLE = 0, DESTROY_SRQ_RESP = 1,
    }
    object: u16 = "UVERBS_OBJECT_" {
        DEVICE = 0, PD = 1, CQ = 3, QP = 4, SRQ = 5, AH = 6, MR = 7, MW = 8, FLOW = 9,
        XRCD = 10, COUNTERS = 15, ASYNC_EVENT = 16,
    }
    method: u16 = "UVERBS_METHOD_" {
        INVOKE_WRITE = 0, QUERY_PORT = 2, GET_CONTEXT = 3, QUERY_GID_TABLE = 5, QUERY_GID_ENTRY = 6,
        ASYNC_EVENT_ALLOC = 0, PD_DESTROY = 0, MR_DESTROY = 1, AH_DESTROY = 0, XRCD_DESTROY = 0,
        FLOW_DESTROY = 0, CQ_CREATE = 0, CQ_DESTROY = 1, QP_CREATE = 0, QP_DESTROY = 1,
        SRQ_CREATE = 0, SRQ_DESTROY = 1, COUNTERS_CREATE = 0, COUNTERS_DESTROY = 1, COUNTERS_READ = 2,
        MW_DESTROY = 0,
    }
    gid_table: u16 = "UVERBS_ATTR_QUERY_GID_TABLE_" {
        ENTRY_SIZE = 0, FLAGS = 1, RESP_ENTRIES = 2, RESP_NUM_ENTRIES = 3,
    }
    gid_entry: u16 = "UVERBS_ATTR_QUERY_GID_ENTRY_" {
        PORT = 0, GID_INDEX = 1, FLAGS = 2, RESP_ENTRY = 3,
    }
    gid_type: u32 = "IB_UVERBS_GID_TYPE_" { IB = 0, ROCE_V1 = 1, ROCE_V2 = 2 }
    create_cq: u16 = "UVERBS_ATTR_CREATE_CQ_" {
        HANDLE = 0, CQE = 1, USER_HANDLE = 2, COMP_CHANNEL = 3, COMP_VECTOR = 4, RESP_CQE = 6,
        EVENT_FD = 7,
    }
    create_qp: u16 = "UVERBS_ATTR_CREATE_QP_" {
        HANDLE = 0, XRCD_HANDLE = 1, PD_HANDLE = 2, SRQ_HANDLE = 3, SEND_CQ_HANDLE = 4,
        RECV_CQ_HANDLE = 5, USER_HANDLE = 7, CAP = 8, TYPE = 9, FLAGS = 10, SOURCE_QPN = 11,
        EVENT_FD = 12, RESP_CAP = 13, RESP_QP_NUM = 14,
    }
    create_srq: u16 = "UVERBS_ATTR_CREATE_SRQ_" {
        HANDLE = 0, PD_HANDLE = 1, XRCD_HANDLE = 2, CQ_HANDLE = 3, USER_HANDLE = 4, MAX_WR = 5,
        MAX_SGE = 6, LIMIT = 7, MAX_NUM_TAGS = 8, TYPE = 9, EVENT_FD = 10, RESP_MAX_WR = 11,
        RESP_MAX_SGE = 12, RESP_SRQ_NUM = 13,
    }
}
