//! Querying a QP.

use zerocopy::FromZeros;

use super::Session;
use super::abi::{AccessBits, HandleWithResponse, QpDest, QueryQpResponse};
use super::qp_create::EthernetQueues;
use super::qp_modify::STATES;
use super::qp_request::{CreateFlags, QpType};
use super::write::Call;
use crate::card::{Address, QpState, QpStatus, QueueState};
use crate::embedded::errno::*;

/// The send capacities stay zero: the kernel does not know them for a user's QP.
pub(super) fn query(session: &mut Session<'_>, call: &Call) -> Result {
    let HandleWithResponse {
        handle,
        extra: mask,
        ..
    } = session.request(call)?;
    let (number, qp) = session.find_qp(handle)?;
    if qp.kind == QpType::DcTarget {
        return call.core.fill(&session.query_dc_target(number, mask)?);
    }
    let (kind, remembered, underlay) = (
        qp.kind,
        qp.state,
        qp.flags.contains(CreateFlags::SOURCE_QPN),
    );
    let state_only = QueryQpResponse {
        port: 1,
        ..QueryQpResponse::new_zeroed()
    };
    let (state, mut response) = match qp.ethernet {
        Some(queues) => (ethernet_state(session, queues, remembered)?, state_only),
        None => {
            let status = session.network.query_qp(number)?;
            // The kernel makes a QP with a source number out of the same queues as a raw packet QP.
            (
                status.state,
                if underlay {
                    state_only
                } else {
                    live_attributes(&status, kind, session.device.identity.ethernet)
                },
            )
        }
    };
    let qp = session.qp(number)?;
    qp.state = state;
    response.state = STATES
        .iter()
        .position(|&known| known == state)
        .ok_or(EINVAL)? as u8;
    response.current_state = response.state;
    response.dest.path_bits = qp.path_bits;
    (response.caps.max_recv_wr, response.caps.max_recv_sge) = (qp.receive_entries, qp.receive_sge);
    response.signal_all = qp.flags.contains(CreateFlags::SIGNAL_ALL).into();
    call.core.fill(&response)
}

fn ethernet_state(
    session: &Session<'_>,
    queues: EthernetQueues,
    remembered: QpState,
) -> Result<QpState> {
    let state = |queue: Option<_>| {
        queue
            .map(|queue| session.network.queue_state(queue))
            .transpose()
    };
    match (state(queues.receive)?, state(queues.send)?) {
        (Some(QueueState::Ready), Some(QueueState::Error)) => Ok(QpState::SqError),
        (None | Some(QueueState::Ready), _) => Ok(remembered),
        (Some(QueueState::Reset), None | Some(QueueState::Reset)) => Ok(QpState::Reset),
        (Some(QueueState::Error), None | Some(QueueState::Error)) => Ok(QpState::Error),
        _ => Err(EINVAL),
    }
}

fn live_attributes(status: &QpStatus, kind: QpType, ethernet: bool) -> QueryQpResponse {
    let attributes = &status.attributes;
    let has_port = status.state != QpState::Reset;
    QueryQpResponse {
        dest: if has_port && kind != QpType::Ud {
            destination(&attributes.address, ethernet)
        } else {
            QpDest::new_zeroed()
        },
        qkey: attributes.qkey,
        rq_psn: attributes.receive_psn,
        sq_psn: attributes.send_psn,
        dest_qpn: attributes.remote_qp,
        access: AccessBits::from_card(attributes.access).bits(),
        pkey_index: attributes.pkey_index,
        path_mtu: (attributes.mtu / 128).checked_ilog2().unwrap_or(0) as u8,
        max_rd_atomic: 1 << attributes.log_initiator_depth,
        max_dest_rd_atomic: 1 << attributes.log_responder_depth,
        min_rnr_timer: attributes.min_rnr_timer,
        port: has_port.into(),
        timeout: attributes.timeout,
        retry_count: attributes.retry_count,
        rnr_retry: attributes.rnr_retry,
        ..QueryQpResponse::new_zeroed()
    }
}

fn destination(address: &Address, ethernet: bool) -> QpDest {
    let route = address.global.unwrap_or_default();
    QpDest {
        dgid: route.gid,
        flow_label: route.flow_label,
        dlid: address.lid,
        sgid_index: route.source_index,
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class,
        // The kernel puts an Ethernet priority in a field that it does not read back.
        sl: if ethernet { 0 } else { address.service_level },
        is_global: (ethernet || address.global.is_some()).into(),
        port: 1,
        ..QpDest::new_zeroed()
    }
}
