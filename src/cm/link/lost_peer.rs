//! A link's part in finding a peer whose host has lost power or restarted.

use std::net::SocketAddr;
use std::sync::{Arc, MutexGuard};

use super::{Link, State};
use crate::cm::keepalive::{Keepalives, PeerTest};
use crate::os::namespace::Namespace;
use crate::types::{Error, Result};
use crate::uverbs_ioctl::peer_hosts::{Client, Loss, Way};

impl Link {
    /// Begins to exchange markers with the peer. It comes just before the request or the acceptance.
    pub(super) fn introduce(&mut self) -> Result<()> {
        let (local, peer) = (self.ends.local, self.ends.peer);
        // A host cannot lose power without itself.
        if self.peer_timeout.is_none() || local.ip() == peer.ip() {
            return Ok(());
        }
        let context = self.ends.pd.context();
        let path = (!context.is_roce(self.ends.port)).then(|| self.id.path());
        let way = Way::new(
            with_scopes([local, peer]),
            path.transpose()?,
            self.ends.pd.device().info().guid,
        );
        let hosts = context.peer_hosts();
        self.host_watch = Some(match &self.theirs {
            None => hosts.await_server(way, Client::new(self.ours.qp, local.port())),
            Some(theirs) => hosts.greet_client(way, Client::new(theirs.qp, peer.port())),
        });
        Ok(())
    }

    /// Has the peer's host probed, once the handshake is complete.
    pub(super) fn watch_host(&mut self) {
        let connection = Arc::downgrade(&self.unflushed);
        let allows_writes = self.theirs.as_ref().is_some_and(|it| it.allows_writes);
        if let when @ Keepalives::OnSchedule = &mut self.peer_test().when
            && !allows_writes
        {
            *when = Keepalives::AsLastResort;
        }
        if let (Some(watch), Some(timeout)) = (&mut self.host_watch, self.peer_timeout) {
            watch.establish(timeout, connection);
        }
    }

    pub(in crate::cm) fn peer_test(&self) -> MutexGuard<'_, PeerTest> {
        self.unflushed.peer_test()
    }

    pub(in crate::cm) fn notice_failed_keepalive(&self) {
        self.unflushed.notice_failed_keepalive();
    }

    /// The failure of an open connection whose peer has been given up.
    pub(super) fn lost_peer(&self) -> Option<Error> {
        self.notice_failed_keepalive();
        let errno = match self.unflushed.loss()? {
            Loss::Silent => libc::ETIMEDOUT,
            Loss::Forgotten => libc::ECONNRESET,
            Loss::MayHaveRestarted => libc::ECONNABORTED,
            Loss::IgnoresKeepalive => libc::ENOTCONN,
            Loss::RefusesKeepalive => libc::EACCES,
        };
        let peer = self.ends.peer;
        (self.state != State::Closed).then_some(Error::Unreachable { peer, errno })
    }

    pub(super) fn notice_lost_peer(&mut self) -> Result<()> {
        self.lost_peer().map_or(Ok(()), |lost| Err(self.fail(lost)))
    }
}

/// The kernel gives an accepted connection's link-local addresses no scope, and binds none without.
fn with_scopes(mut addresses: [SocketAddr; 2]) -> [SocketAddr; 2] {
    if let [SocketAddr::V6(local), SocketAddr::V6(peer)] = &mut addresses
        && local.ip().is_unicast_link_local()
        && local.scope_id() == 0
        && let Ok(namespace) = Namespace::current()
        && let Some(interface) = namespace.holder_of((*local.ip()).into())
    {
        local.set_scope_id(interface);
        peer.set_scope_id(interface);
    }
    addresses
}
