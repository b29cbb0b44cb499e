//! How a connection or a handshake ends: by a disconnect, a time-out, a destroy or a loss of power.

use std::time::Duration;

use super::connection::{RejectReason, Stage};
use super::{ConnectionManager, Event, EventKind, Id, State};
use crate::embedded::errno::*;

impl ConnectionManager {
    /// Asks to disconnect, or answers the peer's asking. In any other stage it does nothing, and succeeds.
    pub(super) fn disconnect(&mut self, id: u32) -> Result {
        match self.exchange_or_refuse(id)?.stage {
            Stage::Established => {
                self.exchange(id).stage = Stage::DisconnectSent;
                let Id {
                    local: Some(local),
                    remote: Some(remote),
                    ..
                } = self.ids[id]
                else {
                    return Ok(());
                };
                let Some(there) = self.transit(local, remote) else {
                    self.time_out(id);
                    return Ok(());
                };
                let peer = self.exchange(id).peer;
                match peer.map(|peer| (peer, self.exchange(peer).stage)) {
                    Some((peer, Stage::ReplySent | Stage::Established | Stage::DisconnectSent)) => {
                        self.end_connection(peer, Stage::DisconnectReceived, 0, there);
                    }
                    // The peer's kernel answers for a connection that it no longer knows.
                    _ => match self.round_trip(there, local, remote) {
                        Some(latency) => self.end_connection(id, Stage::TimeWait, 0, latency),
                        None => self.time_out(id),
                    },
                }
            }
            Stage::DisconnectReceived => {
                self.exchange(id).stage = Stage::TimeWait;
                if let Some((peer, latency)) = self
                    .send_to_peer(id)
                    .filter(|&(peer, _)| self.stage(peer) == Some(Stage::DisconnectSent))
                {
                    self.end_connection(peer, Stage::TimeWait, 0, latency);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn end_connection(&mut self, id: u32, stage: Stage, status: i32, latency: Duration) {
        self.exchange(id).stage = stage;
        if self.ids[id].state == State::Connecting {
            self.ids[id].state = State::Disconnected;
            self.report(
                id,
                Event::new(EventKind::Disconnected)
                    .after(latency)
                    .status(status),
            );
        }
    }

    pub(super) fn time_out(&mut self, id: u32) {
        match self.stage(id) {
            Some(Stage::RequestSent | Stage::ReplySent) => {
                self.exchange(id).stage = Stage::Idle;
                self.report(id, Event::failed(EventKind::Unreachable, ETIMEDOUT));
            }
            Some(Stage::DisconnectSent) => {
                self.end_connection(id, Stage::TimeWait, -ETIMEDOUT.0, Duration::ZERO)
            }
            Some(Stage::TimeWait) => {
                self.exchange(id).stage = Stage::Idle;
                if self.ids[id].state == State::Disconnected {
                    self.report(id, Event::new(EventKind::TimeWaitExit));
                }
            }
            _ => {}
        }
    }

    /// Parts every connection of an interface from its peer, as a host that has lost power would.
    pub(in crate::embedded) fn forget_peers(&mut self, interface: usize) {
        let is_here = |id: &Id| id.local == Some(interface) && id.exchange.is_some();
        for id in self.ids.select(is_here) {
            if let Some(peer) = self.exchange(id).peer.take() {
                self.exchange(peer).peer = None;
            }
        }
    }

    /// Ends every wait for an answer as if its time had run out.
    pub(in crate::embedded) fn expire_timers(&mut self) {
        for id in self.ids.select(|id| id.exchange.is_some()) {
            self.time_out(id);
        }
    }

    /// Tells the peer what the kernel tells it when an id is destroyed or its process dies.
    pub(super) fn abandon_exchange(&mut self, id: u32) {
        self.retrying.retain(|&waiting| waiting != id);
        let Some(stage) = self.stage(id) else { return };
        let key = (self.exchange(id).peer_qpn, id);
        self.by_peer_qp.remove(&key);
        // Neither can be refused in these stages, except a datagram request, which is simply forgotten.
        let _ = match stage {
            Stage::RequestSent => self.reject(id, RejectReason::Timeout, &[]),
            Stage::RequestReceived | Stage::ReplySent | Stage::ReplyReceived => {
                self.reject(id, RejectReason::ByConsumer, &[])
            }
            _ => self.disconnect(id),
        };
        if let Some(peer) = self.ids[id]
            .exchange
            .take()
            .and_then(|exchange| exchange.peer)
        {
            self.exchange(peer).peer = None;
        }
    }
}
