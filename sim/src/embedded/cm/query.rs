//! What an id reports of itself: its addresses, its route, and the attributes for its QP.

use std::mem::offset_of;
use std::net::SocketAddr;

use zerocopy::{FromZeros, IntoBytes};

use super::abi::*;
use super::commands::{QP_TYPE_RC, QP_TYPE_XRC_INITIATOR, QP_TYPE_XRC_TARGET, Request};
use super::connection::{Exchange, Stage};
use super::{ConnectionManager, DATAGRAM_QKEY, Id, State};
use crate::embedded::caller::zero_extended;
use crate::embedded::errno::*;
use crate::embedded::identity::ACK_DELAY;
use crate::embedded::identity::gid_of;
use crate::embedded::uverbs::abi::{AccessBits, QpMask};

const DEFAULT_PKEY: u16 = 0xffff;
const SELECT_EXACTLY: u8 = 2;
/// For management and data, primary, and usable in both directions.
const PATH_FLAGS: u32 = 0x2b;

fn path_record(cm: &ConnectionManager, id: &Id) -> PathRecord {
    const RATE_100_GBPS: u8 = 16;
    let mut record = PathRecord::new_zeroed();
    (record.sgid, record.dgid, record.pkey) = (
        cm.gid(id.local, id.source),
        cm.gid(id.remote, id.destination),
        DEFAULT_PKEY,
    );
    // On RoCE the GID is the address itself, even the unspecified one of an id that is only bound.
    if let Some(destination) = id
        .destination
        .filter(|_| cm.identity(id.local).is_some_and(|near| near.ethernet))
    {
        record.dgid = gid_of(destination.ip());
    }
    if let (Some(route), Some(near)) = (id.route, cm.identity(id.local)) {
        let path = cm.path(id);
        (record.slid, record.dlid) = (near.lid.to_be_bytes(), path.dlid.to_be_bytes());
        (record.flow_label, record.hop_limit) = (path.flow_label.to_be_bytes(), path.hop_limit);
        (record.traffic_class, record.reversible) = (path.traffic_class, 1);
        if !near.ethernet {
            (record.rate, record.path_count) = (RATE_100_GBPS, 1);
        }
        (record.mtu, record.life) = (route.mtu.into(), route.packet_life);
        [
            record.mtu_selector,
            record.rate_selector,
            record.life_selector,
        ] = [SELECT_EXACTLY; 3];
    }
    record
}

pub(super) fn route(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    request.needs_room(offset_of!(RouteResponse, device_index))?;
    let command: IdWithResponse = request.decode()?;
    let id = cm.usable(request.file, command.id)?;
    let mut response = RouteResponse::new_zeroed();
    (response.source, response.destination) =
        (encode_address(id.source), encode_address(id.destination));
    if let Some(card) = cm.identity(id.local) {
        (response.node_guid, response.device_index, response.port) =
            (card.guid.to_be_bytes(), card.index, 1);
        (response.paths[0], response.path_count) = (path_record(cm, id), id.route.is_some().into());
    }
    request.respond(command.response, &response)
}

fn service_id(id: &Id, address: Option<SocketAddr>) -> [u8; 8] {
    (u64::from(id.port_space) << 16 | u64::from(address.map_or(0, |address| address.port())))
        .to_be_bytes()
}

pub(super) fn query(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    const ADDRESSES: u32 = 0;
    const PATH: u32 = 1;
    const GIDS: u32 = 2;
    let IdWithResponse {
        response: out,
        id,
        argument: what,
    } = request.decode()?;
    let id = cm.usable(request.file, id)?;
    if what == PATH {
        request.needs_room(offset_of!(PathResponse, flags))?;
        let response = path_response(cm, id);
        // Kernels from before late 2026 leave out a path that would fit exactly.
        let whole = id.route.is_some() && request.out_len > size_of::<PathResponse>();
        let len = if whole {
            size_of::<PathResponse>()
        } else {
            offset_of!(PathResponse, flags)
        };
        return request.respond(out, &response.as_bytes()[..len]);
    }
    require(what == ADDRESSES || what == GIDS, ENOSYS)?;
    request.needs_room(offset_of!(AddressResponse, device_index))?;
    let mut response = AddressResponse::new_zeroed();
    if let Some(card) = cm.identity(id.local) {
        (response.node_guid, response.device_index) = (card.guid.to_be_bytes(), card.index);
        (response.port, response.pkey) = (1, DEFAULT_PKEY);
    }
    let pkey = response.pkey;
    let encode = |interface, address| match what {
        ADDRESSES => encode_address(address),
        _ => {
            let (gid, service) = (cm.gid(interface, address), service_id(id, address));
            zero_extended(
                GidAddress {
                    family: AF_IB,
                    pkey,
                    flow: 0,
                    gid,
                    service,
                    mask_and_scope: [0; 16],
                }
                .as_bytes(),
            )
        }
    };
    (response.source, response.destination) = (
        encode(id.local, id.source),
        encode(id.remote, id.destination),
    );
    (response.source_size, response.destination_size) = (
        address_size(&response.source),
        address_size(&response.destination),
    );
    request.respond(out, &response)
}

fn path_response(cm: &ConnectionManager, id: &Id) -> PathResponse {
    let path = path_record(cm, id);
    let record = WirePathRecord {
        service: service_id(id, id.destination),
        dgid: path.dgid,
        sgid: path.sgid,
        dlid: path.dlid,
        slid: path.slid,
        flow_and_hops: (u32::from_be_bytes(path.flow_label) << 8 | u32::from(path.hop_limit))
            .to_be_bytes(),
        traffic_class: path.traffic_class,
        reversible: 0x80,
        pkey: path.pkey,
        qos_and_sl: 0,
        mtu: SELECT_EXACTLY << 6 | path.mtu as u8,
        rate: SELECT_EXACTLY << 6 | path.rate,
        life: SELECT_EXACTLY << 6 | path.life & 0x3f,
        rest: [0; 7],
    };
    PathResponse {
        path_count: id.route.is_some().into(),
        reserved1: 0,
        flags: PATH_FLAGS,
        reserved2: 0,
        record,
    }
}

/// The record that the kernel picks from those of `RDMA_OPTION_IB_PATH`.
pub(super) fn primary_path(paths: &[u8]) -> Result<WirePathRecord> {
    const HEADER: usize = offset_of!(PathResponse, record) - offset_of!(PathResponse, flags);
    let mut paths = paths.chunks_exact(HEADER + size_of::<WirePathRecord>());
    require(paths.remainder().is_empty(), EINVAL)?;
    let primary = paths.find(|path| zero_extended::<u32>(path) == PATH_FLAGS);
    Ok(zero_extended(&primary.ok_or(EINVAL)?[HEADER..]))
}

const INIT: u32 = 1;
const READY_TO_RECEIVE: u32 = 2;
const READY_TO_SEND: u32 = 3;
const ERROR: u32 = 6;

pub(super) fn qp_attributes(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    request.needs_room(size_of::<QpAttr>())?;
    let IdWithResponse {
        response,
        id,
        argument: state,
    } = request.decode()?;
    require(state <= ERROR, EINVAL)?;
    cm.on_device(request.file, id)?;
    let id = &cm.ids[id];
    require(id.is_datagram() || id.state != State::Listening, EINVAL)?;
    let mut attr = QpAttr {
        state,
        ..QpAttr::new_zeroed()
    };
    let mask = match &id.exchange {
        Some(exchange) if !id.is_datagram() => negotiated(cm, id, exchange, &mut attr)?,
        // Before a handshake, and for datagrams, the answer is that for INIT whatever state was asked for.
        _ => {
            attr.port = 1;
            attr.qkey = if id.is_datagram() { DATAGRAM_QKEY } else { 0 };
            QpMask::PKEY_INDEX
                | QpMask::PORT
                | if id.is_datagram() {
                    QpMask::QKEY
                } else {
                    QpMask::ACCESS
                }
        }
    };
    if state == READY_TO_RECEIVE {
        attr.rq_psn = id.psn;
    }
    attr.mask = (mask | QpMask::STATE).bits();
    request.respond(response, &attr)
}

fn negotiated(
    cm: &ConnectionManager,
    id: &Id,
    exchange: &Exchange,
    attr: &mut QpAttr,
) -> Result<QpMask> {
    use Stage::*;
    let knows_peer = matches!(
        exchange.stage,
        RequestReceived | ReplySent | ReplyReceived | Established
    );
    require(
        knows_peer || exchange.stage == RequestSent && attr.state == INIT,
        EINVAL,
    )?;
    let route = id.route.ok_or(EINVAL)?;
    let requests = matches!(id.qp_type, QP_TYPE_RC | QP_TYPE_XRC_INITIATOR);
    let responds = matches!(id.qp_type, QP_TYPE_RC | QP_TYPE_XRC_TARGET);
    match attr.state {
        INIT => {
            let mut access = AccessBits::REMOTE_WRITE;
            access.set(
                AccessBits::REMOTE_READ | AccessBits::REMOTE_ATOMIC,
                exchange.responder_resources > 0,
            );
            (attr.access, attr.port) = (access.bits(), 1);
            Ok(QpMask::ACCESS | QpMask::PKEY_INDEX | QpMask::PORT)
        }
        READY_TO_RECEIVE => {
            let mut mask = QpMask::PATH | QpMask::PATH_MTU | QpMask::DEST_QPN | QpMask::RQ_PSN;
            (attr.path, attr.path_mtu, attr.dest_qpn) =
                (cm.path(id), route.mtu.into(), exchange.peer_qpn);
            if responds {
                mask |= QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER;
                attr.max_dest_rd_atomic = exchange.responder_resources;
            }
            Ok(mask)
        }
        READY_TO_SEND => {
            let mut mask = QpMask::SQ_PSN;
            attr.sq_psn = exchange.peer_psn;
            if requests {
                mask |= QpMask::RETRY_COUNT | QpMask::RNR_RETRY | QpMask::MAX_RD_ATOMIC;
                (attr.retry_count, attr.rnr_retry) = (exchange.retry_count, exchange.rnr_retry);
                attr.max_rd_atomic = exchange.initiator_depth;
            }
            if requests || responds {
                mask |= QpMask::TIMEOUT;
                attr.timeout = id
                    .options
                    .ack_timeout
                    .unwrap_or(route.ack_timeout(ACK_DELAY));
            }
            Ok(mask)
        }
        _ => Err(EINVAL),
    }
}
