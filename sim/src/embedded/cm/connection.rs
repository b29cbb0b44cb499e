//! The handshakes of `cm.c`: request, reply and ready; reject; and datagram service resolution.

use std::time::Duration;

use zerocopy::FromZeros;

use super::abi::{ConnParams, Connect, DatagramParams};
use super::commands::{
    QP_TYPE_RC, QP_TYPE_UC, QP_TYPE_UD, QP_TYPE_XRC_INITIATOR, QP_TYPE_XRC_TARGET,
};
use super::{ConnectionManager, DATAGRAM_QKEY, Event, EventKind, Id, State};
use crate::embedded::caller::zero_extended;
use crate::embedded::errno::*;

// The private data that each message carries. The receiver always gets all of it, padded with zeros.
const REQUEST_DATA: u8 = 56;
const REPLY_DATA: u8 = 196;
const REJECT_DATA: u8 = 148;
const DATAGRAM_REQUEST_DATA: u8 = 180;
const DATAGRAM_REPLY_DATA: u8 = 136;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RejectReason {
    Timeout = 4,
    NoListener = 8,
    StaleConnection = 10,
    ByConsumer = 28,
    VendorOption = 35,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Idle,
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    TimeWait,
}

/// One end of a handshake, with what it has learned of the other.
#[derive(Clone, Copy, Debug)]
pub(super) struct Exchange {
    pub stage: Stage,
    pub peer: Option<u32>,
    /// The request, which its sender keeps in case it has to try again.
    request: Connect,
    pub peer_qpn: u32,
    pub peer_psn: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
}

/// A message's parameters as its receiver sees them.
fn received(sent: &ConnParams, data_len: u8) -> ConnParams {
    ConnParams {
        qpn: sent.qpn & 0xff_ffff,
        qkey: 0,
        data: zero_extended(private_data(sent)),
        data_len,
        srq: (sent.srq != 0).into(),
        responder_resources: sent.initiator_depth,
        initiator_depth: sent.responder_resources,
        flow_control: sent.flow_control & 1,
        retry_count: sent.retry_count.min(7),
        rnr_retry: sent.rnr_retry.min(7),
        valid: 0,
    }
}

fn private_data(params: &ConnParams) -> &[u8] {
    &params.data[..params.data_len.into()]
}

fn datagram_data(data: &[u8], data_len: u8) -> DatagramParams {
    DatagramParams {
        data: zero_extended(data),
        data_len,
        ..DatagramParams::new_zeroed()
    }
}

impl Id {
    /// The type of the QP at the other end.
    fn far_qp_type(&self) -> u8 {
        match self.qp_type {
            QP_TYPE_XRC_INITIATOR => QP_TYPE_XRC_TARGET,
            other => other,
        }
    }

    /// A listener takes requests for its own type of QP, or for any if it has none.
    fn takes_qp_type_of(&self, requester: &Self) -> bool {
        self.qp_type == 0 || self.qp_type == requester.far_qp_type()
    }
}

impl Exchange {
    fn learn(&mut self, params: &ConnParams, psn: u32) {
        (self.peer_qpn, self.peer_psn, self.rnr_retry) = (params.qpn, psn, params.rnr_retry);
        self.set_depths(params);
    }

    fn set_depths(&mut self, params: &ConnParams) {
        (self.responder_resources, self.initiator_depth) =
            (params.responder_resources, params.initiator_depth);
    }
}

impl ConnectionManager {
    pub(super) fn stage(&self, id: u32) -> Option<Stage> {
        Some(self.ids[id].exchange.as_ref()?.stage)
    }

    pub(super) fn exchange(&mut self, id: u32) -> &mut Exchange {
        self.ids[id].exchange.as_mut().expect("the id has a stage")
    }

    /// The other end, if it exists and a message gets to it, and how long that takes.
    pub(super) fn send_to_peer(&mut self, id: u32) -> Option<(u32, Duration)> {
        let Id {
            local,
            remote,
            exchange,
            ..
        } = self.ids[id];
        let peer = exchange?.peer?;
        Some((peer, self.transit(local.unwrap_or(0), remote.unwrap_or(0))?))
    }

    pub(super) fn connect(&mut self, request: &Connect) -> Result {
        let id = &mut self.ids[request.id];
        let room = if id.is_datagram() {
            DATAGRAM_REQUEST_DATA
        } else {
            REQUEST_DATA
        };
        require(
            id.state == State::RouteResolved && request.params.data_len <= room,
            EINVAL,
        )?;
        require(
            matches!(
                id.qp_type,
                QP_TYPE_RC | QP_TYPE_UC | QP_TYPE_UD | QP_TYPE_XRC_INITIATOR
            ),
            EINVAL,
        )?;
        id.state = State::Connecting;
        id.exchange = Some(Exchange {
            stage: Stage::RequestSent,
            peer: None,
            request: *request,
            peer_qpn: 0,
            peer_psn: 0,
            responder_resources: request.params.responder_resources,
            initiator_depth: request.params.initiator_depth,
            retry_count: request.params.retry_count.min(7),
            rnr_retry: 0,
        });
        self.deliver_request(request.id);
        Ok(())
    }

    pub(super) fn retry_requests(&mut self) {
        for id in std::mem::take(&mut self.retrying) {
            if self.stage(id) == Some(Stage::RequestSent) {
                self.deliver_request(id);
            }
        }
    }

    fn deliver_request(&mut self, id: u32) {
        let Id {
            local: Some(local),
            remote: Some(remote),
            destination: Some(destination),
            port_space,
            ..
        } = self.ids[id]
        else {
            return;
        };
        let Some(there) = self.transit(local, remote) else {
            return self.time_out(id);
        };
        let refuse = |cm: &mut Self, reason| match cm.round_trip(there, local, remote) {
            Some(latency) => cm.receive_reject(id, reason, &[], latency),
            None => cm.time_out(id),
        };
        if let Some(stale) = self.connection_to_same_qp(id) {
            refuse(self, RejectReason::StaleConnection);
            // It is refused only to an id with no handshake.
            let _ = self.disconnect(stale);
            return;
        }
        let holders = self
            .port_holders(port_space, destination.port())
            .iter()
            .copied();
        let on_card = |listener: &Id| {
            listener.state == State::Listening && listener.local.is_none_or(|card| card == remote)
        };
        let listeners: Vec<_> = holders
            .filter(|&holder| on_card(&self.ids[holder]))
            .collect();
        match listeners
            .iter()
            .find(|&&listener| self.ids[listener].answers_for(destination))
        {
            Some(&listener) if !self.ids[listener].takes_qp_type_of(&self.ids[id]) => {
                refuse(self, RejectReason::ByConsumer)
            }
            Some(&listener) if self.ids[listener].backlog == 0 => self.retrying.push(id),
            Some(&listener) => self.announce_request(id, listener, there),
            None if listeners.is_empty() => refuse(self, RejectReason::NoListener),
            None => refuse(self, RejectReason::ByConsumer),
        }
    }

    /// A connection that the far end still has to the QP that `requester` names, which it knows by
    /// GUID and number. That is what is left when a host goes without a word and comes back.
    fn connection_to_same_qp(&self, requester: u32) -> Option<u32> {
        let asking = &self.ids[requester];
        let qpn = asking.exchange.as_ref()?.request.params.qpn & 0xff_ffff;
        let guid = |interface| self.identity(interface).map(|card| card.guid);
        let is_stale = |&id: &u32| {
            self.stage(id) == Some(Stage::Established)
                && guid(self.ids[id].remote) == guid(asking.local)
                && self.ids[id].local == asking.remote
        };
        let to_same_number = self.by_peer_qp.range((qpn, 0)..=(qpn, u32::MAX));
        let stale = to_same_number.map(|&(_, id)| id).find(is_stale);
        stale.filter(|_| !asking.is_datagram())
    }

    fn mark_established(&mut self, id: u32) {
        let exchange = self.exchange(id);
        exchange.stage = Stage::Established;
        let key = (exchange.peer_qpn, id);
        self.by_peer_qp.insert(key);
    }

    /// Makes the passive end's id, and tells the listener of it.
    fn announce_request(&mut self, active: u32, listener: u32, latency: Duration) {
        let Id {
            source,
            destination,
            local,
            remote,
            route,
            psn,
            port_space,
            ..
        } = self.ids[active];
        let Id { file, uid, .. } = self.ids[listener];
        let qp_type = self.ids[active].far_qp_type();
        let passive = self.create(file, 0, port_space, qp_type);
        self.ids[listener].backlog -= 1;
        self.exchange(active).peer = Some(passive);

        let sent = *self.exchange(active);
        let params = received(&sent.request.params, REQUEST_DATA);
        let mut exchange = Exchange {
            stage: Stage::RequestReceived,
            peer: Some(active),
            ..sent
        };
        exchange.learn(&params, psn);
        let id = &mut self.ids[passive];
        (id.state, id.exchange, id.route) = (State::Connecting, Some(exchange), route);
        (id.source, id.destination, id.local, id.remote) = (destination, source, remote, local);

        let event = Event::new(EventKind::ConnectRequest).after(latency);
        let event = if id.is_datagram() {
            event.datagram(datagram_data(
                private_data(&sent.request.params),
                DATAGRAM_REQUEST_DATA,
            ))
        } else {
            event.connection(&params, sent.request.ece)
        };
        self.enqueue(listener, uid, passive, event);
    }

    /// Replies to a request or, without parameters, confirms a reply. A failure rejects the connection.
    pub(super) fn accept(&mut self, command: &Connect) -> Result {
        let id = command.id;
        require(self.ids[id].state == State::Connecting, EINVAL)?;
        let result = match (self.ids[id].is_datagram(), command.params.valid != 0) {
            (true, true) => self.reply_with_service(id, &command.params),
            (true, false) => self.reply_with_service(id, &ConnParams::new_zeroed()),
            (false, true) => self.reply(command),
            (false, false) => self.confirm(id),
        };
        if result.is_err() {
            // The kernel reports the first failure, whether or not the rejection can still be sent.
            let _ = self.reject(id, RejectReason::ByConsumer, &[]);
        }
        result
    }

    fn reply_with_service(&mut self, id: u32, params: &ConnParams) -> Result {
        require(
            self.stage(id) == Some(Stage::RequestReceived)
                && params.data_len <= DATAGRAM_REPLY_DATA,
            EINVAL,
        )?;
        self.exchange(id).stage = Stage::Idle;
        if let Some((peer, latency)) = self
            .send_to_peer(id)
            .filter(|&(peer, _)| self.stage(peer) == Some(Stage::RequestSent))
        {
            self.exchange(peer).stage = Stage::Idle;
            let service = DatagramParams {
                qpn: params.qpn & 0xff_ffff,
                qkey: DATAGRAM_QKEY,
                address: self.path(&self.ids[peer]),
                ..datagram_data(private_data(params), DATAGRAM_REPLY_DATA)
            };
            self.report(
                peer,
                Event::new(EventKind::Established)
                    .after(latency)
                    .datagram(service),
            );
        }
        Ok(())
    }

    fn reply(&mut self, command: &Connect) -> Result {
        let id = command.id;
        require(
            self.stage(id) == Some(Stage::RequestReceived) && command.params.data_len <= REPLY_DATA,
            EINVAL,
        )?;
        self.exchange(id).stage = Stage::ReplySent;
        self.exchange(id).set_depths(&command.params);
        if let Some((peer, latency)) = self
            .send_to_peer(id)
            .filter(|&(peer, _)| self.stage(peer) == Some(Stage::RequestSent))
        {
            let (params, psn) = (
                ConnParams {
                    retry_count: 0,
                    ..received(&command.params, REPLY_DATA)
                },
                self.ids[id].psn,
            );
            self.exchange(peer).stage = Stage::ReplyReceived;
            self.exchange(peer).learn(&params, psn);
            self.report(
                peer,
                Event::new(EventKind::ConnectResponse)
                    .after(latency)
                    .connection(&params, command.ece),
            );
        }
        Ok(())
    }

    fn confirm(&mut self, id: u32) -> Result {
        require(self.stage(id) == Some(Stage::ReplyReceived), EINVAL)?;
        self.mark_established(id);
        match self.send_to_peer(id) {
            Some((peer, latency)) if self.stage(peer) == Some(Stage::ReplySent) => {
                self.establish_early(peer, latency)
            }
            _ => Ok(()),
        }
    }

    /// Completes the passive end's handshake: data that overtakes the confirmation does as well as the confirmation.
    pub(super) fn establish_early(&mut self, id: u32, latency: Duration) -> Result {
        require(self.stage(id) != Some(Stage::Established), EISCONN)?;
        require(self.stage(id) == Some(Stage::ReplySent), EINVAL)?;
        self.mark_established(id);
        self.report(id, Event::new(EventKind::Established).after(latency));
        Ok(())
    }

    pub(super) fn reject(&mut self, id: u32, reason: RejectReason, data: &[u8]) -> Result {
        use Stage::*;
        let datagram = self.ids[id].is_datagram();
        require(
            data.len()
                <= if datagram {
                    DATAGRAM_REPLY_DATA
                } else {
                    REJECT_DATA
                }
                .into(),
            EINVAL,
        )?;
        self.exchange_or_refuse(id)?.stage = match (self.stage(id), datagram) {
            (Some(RequestReceived), _) | (Some(RequestSent | ReplyReceived), false) => Idle,
            (Some(ReplySent), false) => TimeWait,
            _ => return Err(EINVAL),
        };
        if let Some((peer, latency)) = self.send_to_peer(id) {
            self.receive_reject(peer, reason, data, latency);
        }
        Ok(())
    }

    pub(super) fn exchange_or_refuse(&mut self, id: u32) -> Result<&mut Exchange> {
        self.ids[id].exchange.as_mut().ok_or(EINVAL)
    }

    fn receive_reject(&mut self, id: u32, reason: RejectReason, data: &[u8], latency: Duration) {
        use Stage::*;
        const SERVICE_UNSUPPORTED: i32 = 1;
        const SERVICE_REJECTED: i32 = 2;
        self.exchange(id).stage = match self.exchange(id).stage {
            RequestSent | RequestReceived | ReplySent => Idle,
            ReplyReceived | Established | DisconnectSent => TimeWait,
            Idle | DisconnectReceived | TimeWait => return,
        };
        let event = if self.ids[id].is_datagram() {
            let status = if reason == RejectReason::NoListener {
                SERVICE_UNSUPPORTED
            } else {
                SERVICE_REJECTED
            };
            Event::new(EventKind::Unreachable)
                .status(status)
                .datagram(datagram_data(data, DATAGRAM_REPLY_DATA))
        } else {
            let params = ConnParams {
                data: zero_extended(data),
                data_len: REJECT_DATA,
                ..ConnParams::new_zeroed()
            };
            Event::new(EventKind::Rejected)
                .status(reason as i32)
                .connection(&params, [0; 2])
        };
        self.report(id, event.after(latency));
    }
}
