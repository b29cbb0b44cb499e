//! Has the C compiler compare our structs with the system's kernel headers.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::cm::abi as cm;
use super::uverbs::abi::*;

/// C assertions of each struct's size, and of the offsets of the listed fields.
macro_rules! assertions {
    ($($ours:ty = $theirs:ident { $($($field:ident).+ = $($c_field:ident).+),* })*) => {
        [$(
            format!("SAME(sizeof(struct {}), {});", stringify!($theirs), size_of::<$ours>()),
            $(format!("SAME(offsetof(struct {}, {}), {});", stringify!($theirs), stringify!($($c_field).+), offset_of!($ours, $($field).+)),)*
        )*].join("\n")
    };
}

#[test]
fn structs_agree_with_the_kernel_headers() {
    let assertions = assertions! {
        IoctlHeader = ib_uverbs_ioctl_hdr { attr_count = num_attrs, driver = driver_id }
        Attr = ib_uverbs_attr { flags = flags, data = data }
        ExtendedHeader = ib_uverbs_ex_cmd_hdr { driver_out_words = provider_out_words }
        AsyncEvent = ib_uverbs_async_event_desc { kind = event_type }
        Mlx5Context = mlx5_ib_alloc_ucontext_req_v2 { max_cqe_version = max_cqe_version, lib_caps = lib_caps }
        Mlx5ContextResponse = mlx5_ib_alloc_ucontext_resp { eth_min_inline = eth_min_inline, dynamic_bfregs = num_dyn_bfregs }
        DeviceResponse = ib_uverbs_query_device_resp { atomic_cap = atomic_cap, max_ah = max_ah, ack_delay = local_ca_ack_delay }
        DeviceResponseEx = ib_uverbs_ex_query_device_resp { raw_packet_caps = raw_packet_caps, tag_caps.max_ops = tm_caps.max_ops }
        PortResponse = ib_uverbs_query_port_resp { active_mtu = active_mtu, flags = flags }
        GidEntry = ib_uverbs_gid_entry { kind = gid_type, interface_index = netdev_ifindex }
        ClockInfo = mlx5_ib_clock_info { cycles = cycles, fraction = frac, mult = mult, mask = mask }
        OpenXrcd = ib_uverbs_open_xrcd { flags = oflags }
        RegisterMr = ib_uverbs_reg_mr { iova = hca_va, access = access_flags }
        CreateAh = ib_uverbs_create_ah { attr.dlid = attr.dlid, attr.hop_limit = attr.grh.hop_limit, attr.port = attr.port_num }
        Mlx5AhResponse = mlx5_ib_create_ah_resp { dmac = dmac }
        Multicast = ib_uverbs_attach_mcast { qp = qp_handle, mlid = mlid }
        CreateFlow = ib_uverbs_create_flow { priority = flow_attr.priority, port = flow_attr.port, flags = flow_attr.flags }
        CreateCqEx = ib_uverbs_ex_create_cq { channel = comp_channel, flags = flags }
        Mlx5CreateCq = mlx5_ib_create_cq { flags = flags, uar = uar_page_index }
        CreateSrq = ib_uverbs_create_srq { limit = srq_limit }
        CreateXsrq = ib_uverbs_create_xsrq { max_tags = max_num_tags, xrcd = xrcd_handle, cq = cq_handle }
        Mlx5CreateSrq = mlx5_ib_create_srq { user_index = uidx }
        ModifySrq = ib_uverbs_modify_srq { limit = srq_limit }
        CreateQpEx = ib_uverbs_ex_create_qp { fields.has_srq = is_srq, flags = create_flags, source_qpn = source_qpn }
        QpResponse = ib_uverbs_ex_create_qp_resp { response_length = response_length }
        Mlx5CreateQp = mlx5_ib_create_qp { user_index = uidx, sq_buffer = sq_buf_addr, reserved = reserved }
        OpenQp = ib_uverbs_open_qp { number = qpn, kind = qp_type }
        ModifyQpEx = ib_uverbs_ex_modify_qp { base.dest.sl = base.dest.sl, base.rnr_retry = base.rnr_retry, rate_limit = rate_limit }
        QueryQpResponse = ib_uverbs_query_qp_resp { qkey = qkey, state = qp_state, port = port_num, signal_all = sq_sig_all }
        cm::CreateId = rdma_ucm_create_id { port_space = ps, qp_type = qp_type }
        cm::BindIp = rdma_ucm_bind_ip { id = id }
        cm::Bind = rdma_ucm_bind { address = addr }
        cm::ResolveIp = rdma_ucm_resolve_ip { destination = dst_addr, id = id }
        cm::ResolveAddress = rdma_ucm_resolve_addr { destination_size = dst_size, destination = dst_addr }
        cm::PathRecord = ib_user_path_rec { mtu = mtu, traffic_class = traffic_class, life = packet_life_time }
        cm::RouteResponse = rdma_ucm_query_route_resp { source = src_addr, port = port_num, device_index = ibdev_index }
        cm::AddressResponse = rdma_ucm_query_addr_resp { pkey = pkey, destination = dst_addr, device_index = ibdev_index }
        cm::ConnParams = rdma_ucm_conn_param { data_len = private_data_len, initiator_depth = initiator_depth, valid = valid }
        cm::DatagramParams = rdma_ucm_ud_param { address = ah_attr, data_len = private_data_len }
        cm::Accept = rdma_ucm_accept { connect.id = id, connect.ece = ece }
        cm::Reject = rdma_ucm_reject { reason = reason, data = private_data }
        cm::JoinIp = rdma_ucm_join_ip_mcast { id = id }
        cm::Join = rdma_ucm_join_mcast { flags = join_flags, address = addr }
        cm::SetOption = rdma_ucm_set_option { name = optname }
        cm::EventResponse = rdma_ucm_event_resp { status = status, params = param, ece = ece }
        cm::QpAttr = ib_uverbs_qp_attr { path = ah_attr, pkey_index = pkey_index, port = port_num, rnr_retry = rnr_retry }
    };
    let headers = [
        "ib_user_verbs",
        "ib_user_ioctl_verbs",
        "rdma_user_ioctl_cmds",
        "mlx5-abi",
        "rdma_user_cm",
    ];
    let includes: String = headers
        .map(|name| format!("#include <rdma/{name}.h>\n"))
        .concat();
    let source = format!(
        "#include <stddef.h>\n{includes}#define SAME(a, b) _Static_assert(a == b, #a)\n{assertions}\n"
    );

    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("a C compiler");
    compiler
        .stdin
        .take()
        .unwrap()
        .write_all(source.as_bytes())
        .unwrap();
    assert!(compiler.wait().unwrap().success());
}
