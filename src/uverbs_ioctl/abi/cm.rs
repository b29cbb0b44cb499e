//! The commands of `/dev/infiniband/rdma_cm`.

use super::qp::Address;

/// A `sockaddr_in6`, or a `sockaddr_in` at the start of one.
pub(crate) type SocketAddress = [u8; 28];

structs! {
    Header = "rdma_ucm_cmd_hdr" { cmd: u32, r#in: u16, out: u16 }
    CreateId = "rdma_ucm_create_id" { uid: u64, response: u64, ps: u16, qp_type: u8, reserved: [u8; 5] }
    CreateIdResponse = "rdma_ucm_create_id_resp" { id: u32 }
    DestroyId = "rdma_ucm_destroy_id" { response: u64, id: u32, reserved: u32 }
    DestroyIdResponse = "rdma_ucm_destroy_id_resp" { events_reported: u32 }
    Migrate = "rdma_ucm_migrate_id" { response: u64, id: u32, fd: i32 }
    MigrateResponse = "rdma_ucm_migrate_resp" { events_reported: u32 }
    SetOption = "rdma_ucm_set_option" { optval: u64, id: u32, level: u32, optname: u32, optlen: u32 }

    Bind = "rdma_ucm_bind_ip" { response: u64, addr: SocketAddress, id: u32 }
    Listen = "rdma_ucm_listen" { id: u32, backlog: u32 }
    ResolveAddress = "rdma_ucm_resolve_ip" {
        src_addr: SocketAddress, dst_addr: SocketAddress, id: u32, timeout_ms: u32,
    }
    ResolveRoute = "rdma_ucm_resolve_route" { id: u32, timeout_ms: u32 }
    Query = "rdma_ucm_query" { response: u64, id: u32, option: u32 }
    PathRecord = "ib_user_path_rec" {
        dgid: [u8; 16], sgid: [u8; 16], dlid: u16, slid: u16, raw_traffic: u32, flow_label: u32,
        reversible: u32, mtu: u32, pkey: u16, hop_limit: u8, traffic_class: u8, numb_path: u8,
        sl: u8, mtu_selector: u8, rate_selector: u8, rate: u8, packet_life_time_selector: u8,
        packet_life_time: u8, preference: u8,
    }
    PathData = "ib_path_rec_data" { flags: u32, reserved: u32, path_rec: [u32; 16] }
    PathResponse = "rdma_ucm_query_path_resp" { num_paths: u32, reserved: u32 }
    RouteResponse = "rdma_ucm_query_route_resp" {
        node_guid: zerocopy::big_endian::U64, ib_route: [PathRecord; 2], src_addr: SocketAddress,
        dst_addr: SocketAddress, num_paths: u32, port_num: u8, reserved: [u8; 3], ibdev_index: u32,
        reserved1: u32,
    }

    ConnectionParameters = "rdma_ucm_conn_param" {
        qp_num: u32, qkey: u32, private_data: [u8; 256], private_data_len: u8, srq: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8,
        rnr_retry_count: u8, valid: u8,
    }
    DatagramParameters = "rdma_ucm_ud_param" {
        qp_num: u32, qkey: u32, ah_attr: Address, private_data: [u8; 256], private_data_len: u8,
        reserved: [u8; 7],
    }
    Connect = "rdma_ucm_connect" { conn_param: ConnectionParameters, id: u32, reserved: u32, ece: [u32; 2] }
    Accept = "rdma_ucm_accept" {
        uid: u64, conn_param: ConnectionParameters, id: u32, reserved: u32, ece: [u32; 2],
    }
    Reject = "rdma_ucm_reject" {
        id: u32, private_data_len: u8, reason: u8, reserved: [u8; 2], private_data: [u8; 256],
    }
    Disconnect = "rdma_ucm_disconnect" { id: u32 }

    InitQpAttributes = "rdma_ucm_init_qp_attr" { response: u64, id: u32, qp_state: u32 }
    QpAttributes = "ib_uverbs_qp_attr" {
        qp_attr_mask: u32, qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32,
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        ah_attr: Address, alt_ah_attr: Address, max_send_wr: u32, max_recv_wr: u32,
        max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32, pkey_index: u16,
        alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, reserved: [u8; 5],
    }

    Join = "rdma_ucm_join_mcast" {
        response: u64, uid: u64, id: u32, addr_size: u16, join_flags: u16, addr: [u8; 128],
    }

    GetEvent = "rdma_ucm_get_event" { response: u64 }
    Event = "rdma_ucm_event_resp" {
        uid: u64, id: u32, event: u32, status: i32, param: [u8; 304], reserved: u32, ece: [u32; 2],
    }
}

constants! {
    command: u32 = "RDMA_USER_CM_CMD_" {
        CREATE_ID = 0, DESTROY_ID = 1, BIND_IP = 2, RESOLVE_IP = 3, RESOLVE_ROUTE = 4,
        QUERY_ROUTE = 5, CONNECT = 6, LISTEN = 7, ACCEPT = 8, REJECT = 9, DISCONNECT = 10,
        INIT_QP_ATTR = 11, GET_EVENT = 12, SET_OPTION = 14, MIGRATE_ID = 18, QUERY = 19,
        JOIN_MCAST = 22,
    }
    port_space: u16 = "RDMA_PS_" { TCP = 0x106, UDP = 0x111, IB = 0x13f }
    option: u32 = "RDMA_OPTION_" { ID = 0, ID_TOS = 0, ID_ACK_TIMEOUT = 3, IB = 1, IB_PATH = 1 }
    query: u32 = "RDMA_USER_CM_QUERY_" { PATH = 1 }
    join: u16 = "RDMA_MC_JOIN_FLAG_" { FULLMEMBER = 0, SENDONLY_FULLMEMBER = 1 }
}
