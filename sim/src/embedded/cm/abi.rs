//! The rdma_cm structs, after Linux's `rdma_user_cm.h` and `ib_user_sa.h`, and socket addresses.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use zerocopy::IntoBytes;

use crate::embedded::caller::{layouts, zero_extended};
use crate::embedded::errno::{EAFNOSUPPORT, EINVAL, Result};
use crate::embedded::uverbs::abi::{AhAttr, QpCaps};

layouts! {
    Header { command: u32, in_len: u16, out_len: u16 }
    CreateId { uid: u64, response: u64, port_space: u16, qp_type: u8, reserved: [u8; 5] }
    IdWithResponse { response: u64, id: u32, argument: u32 }
    IdWithArgument { id: u32, argument: u32 }
    BindIp { response: u64, address: [u8; 28], id: u32 }
    Bind { id: u32, size: u16, reserved: u16, address: [u8; 128] }
    ResolveIp { source: [u8; 28], destination: [u8; 28], id: u32, timeout_ms: u32 }
    ResolveAddress {
        id: u32, timeout_ms: u32, source_size: u16, destination_size: u16, reserved: u32, source: [u8; 128],
        destination: [u8; 128],
    }
    PathRecord {
        dgid: [u8; 16], sgid: [u8; 16], dlid: [u8; 2], slid: [u8; 2], raw_traffic: u32, flow_label: [u8; 4],
        reversible: u32, mtu: u32, pkey: u16, hop_limit: u8, traffic_class: u8, path_count: u8, sl: u8,
        mtu_selector: u8, rate_selector: u8, rate: u8, life_selector: u8, life: u8, preference: u8,
    }
    WirePathRecord {
        service: [u8; 8], dgid: [u8; 16], sgid: [u8; 16], dlid: [u8; 2], slid: [u8; 2], flow_and_hops: [u8; 4],
        traffic_class: u8, reversible: u8, pkey: u16, qos_and_sl: u16, mtu: u8, rate: u8, life: u8, rest: [u8; 7],
    }
    PathResponse { path_count: u32, reserved1: u32, flags: u32, reserved2: u32, record: WirePathRecord }
    RouteResponse {
        node_guid: [u8; 8], paths: [PathRecord; 2], source: [u8; 28], destination: [u8; 28], path_count: u32, port: u8,
        reserved1: [u8; 3], device_index: u32, reserved2: u32,
    }
    AddressResponse {
        node_guid: [u8; 8], port: u8, reserved1: u8, pkey: u16, source_size: u16, destination_size: u16,
        source: [u8; 128], destination: [u8; 128], device_index: u32, reserved2: u32,
    }
    GidAddress { family: u16, pkey: u16, flow: u32, gid: [u8; 16], service: [u8; 8], mask_and_scope: [u8; 16] }
    ConnParams {
        qpn: u32, qkey: u32, data: [u8; 256], data_len: u8, srq: u8, responder_resources: u8, initiator_depth: u8,
        flow_control: u8, retry_count: u8, rnr_retry: u8, valid: u8,
    }
    DatagramParams { qpn: u32, qkey: u32, address: AhAttr, data: [u8; 256], data_len: u8, reserved: [u8; 7] }
    Connect { params: ConnParams, id: u32, reserved: u32, ece: [u32; 2] }
    Accept { uid: u64, connect: Connect }
    Reject { id: u32, data_len: u8, reason: u8, reserved: [u8; 2], data: [u8; 256] }
    JoinIp { response: u64, uid: u64, address: [u8; 28], id: u32 }
    Join { response: u64, uid: u64, id: u32, size: u16, flags: u16, address: [u8; 128] }
    SetOption { value: u64, id: u32, level: u32, name: u32, len: u32 }
    EventResponse { uid: u64, id: u32, kind: u32, status: i32, params: DatagramParams, reserved: u32, ece: [u32; 2] }
    QpAttr {
        mask: u32, state: u32, current_state: u32, path_mtu: u32, migration_state: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qpn: u32, access: u32, path: AhAttr, alt_path: AhAttr, caps: QpCaps, pkey_index: u16,
        alt_pkey_index: u16, notify_drained: u8, draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port: u8, timeout: u8, retry_count: u8, rnr_retry: u8, alt_port: u8, alt_timeout: u8,
        reserved: [u8; 5],
    }
    Sockaddr4 { family: u16, port: [u8; 2], ip: [u8; 4], zero: [u8; 8] }
    Sockaddr6 { family: u16, port: [u8; 2], flow: [u8; 4], ip: [u8; 16], scope: u32 }
}

pub(super) const AF_IB: u16 = 27;
const AF_INET: u16 = libc::AF_INET as u16;
const AF_INET6: u16 = libc::AF_INET6 as u16;

/// The size that an address of this family has, or zero if rdma_cm does not know the family or it does not fit.
pub(super) fn address_size(bytes: &[u8]) -> u16 {
    let size = match zero_extended::<u16>(bytes) {
        AF_INET => size_of::<Sockaddr4>(),
        AF_INET6 => size_of::<Sockaddr6>(),
        AF_IB => size_of::<GidAddress>(),
        _ => 0,
    };
    if size <= bytes.len() { size as u16 } else { 0 }
}

/// Decodes an address that may be left out.
pub(super) fn optional_address(bytes: &[u8]) -> Result<Option<SocketAddr>> {
    match zero_extended::<u16>(bytes) {
        0 => Ok(None),
        AF_INET => {
            let address: Sockaddr4 = zero_extended(bytes);
            Ok(Some(
                (Ipv4Addr::from(address.ip), u16::from_be_bytes(address.port)).into(),
            ))
        }
        AF_INET6 => {
            let Sockaddr6 {
                port,
                flow,
                ip,
                scope,
                ..
            } = zero_extended(bytes);
            let (port, flow) = (u16::from_be_bytes(port), u32::from_be_bytes(flow));
            Ok(Some(
                SocketAddrV6::new(Ipv6Addr::from(ip), port, flow, scope).into(),
            ))
        }
        _ => Err(EAFNOSUPPORT),
    }
}

/// Decodes an address whose size the command states.
pub(super) fn sized_address(bytes: &[u8], stated: u16) -> Result<SocketAddr> {
    if stated == 0 || stated != address_size(bytes) {
        return Err(EINVAL);
    }
    optional_address(bytes)?.ok_or(EINVAL)
}

pub(super) fn encode_address<const N: usize>(address: Option<SocketAddr>) -> [u8; N] {
    match address {
        None => [0; N],
        Some(SocketAddr::V4(address)) => {
            let (port, ip) = (address.port().to_be_bytes(), address.ip().octets());
            zero_extended(
                Sockaddr4 {
                    family: AF_INET,
                    port,
                    ip,
                    zero: [0; 8],
                }
                .as_bytes(),
            )
        }
        Some(SocketAddr::V6(address)) => {
            let (port, flow, ip) = (
                address.port().to_be_bytes(),
                address.flowinfo().to_be_bytes(),
                address.ip().octets(),
            );
            zero_extended(
                Sockaddr6 {
                    family: AF_INET6,
                    port,
                    flow,
                    ip,
                    scope: address.scope_id(),
                }
                .as_bytes(),
            )
        }
    }
}
