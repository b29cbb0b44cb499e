//! Tests the peer's QP, where probes of its host cannot tell whether that has restarted.

use std::time::Duration;

use super::Connection;
use crate::mlx5::sq::PostedKeepalive;
use crate::verbs::qp::Sender;
use crate::verbs::waiting::Deadline;

/// When a link's owner posts a keep-alive. Each includes the occasions of those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Keepalives {
    /// It does not have the sender.
    #[default]
    Never,
    /// Only for a connection that would otherwise be given up. The peer may refuse the write, or it
    /// may take a place that the caller counts on.
    AsLastResort,
    /// Now and then, and soon after the peer's host has been silent or unwatched.
    OnSchedule,
    Periodically,
}

impl Keepalives {
    pub(super) fn of(sender: &Sender, period: Option<Duration>) -> Self {
        match period {
            Some(_) => Self::Periodically,
            None if sender.ring.has_spare_place() => Self::OnSchedule,
            None => Self::AsLastResort,
        }
    }
}

/// What the probes and a link's owner tell each other.
#[derive(Debug, Default)]
pub(super) struct PeerTest {
    pub(super) when: Keepalives,
    pub(super) is_requested: bool,
    /// The keep-alive whose end has not been seen.
    pub(super) posted: Option<PostedKeepalive>,
}

/// Says when the next periodic keep-alive is due.
#[derive(Debug)]
pub(super) struct KeepaliveTimer {
    period: Duration,
    pub(super) due: Deadline,
}

impl KeepaliveTimer {
    pub(super) fn new(sender: &Sender, period: Duration) -> Self {
        // With no pause at all, a wait would never sleep.
        let period = period.max(Duration::from_millis(1));
        Self {
            period,
            due: Deadline::after(sender.device().context().timebase(), period),
        }
    }

    fn restart_if_due(&mut self, sender: &Sender) -> bool {
        let is_due = self.due.has_passed();
        if is_due {
            *self = Self::new(sender, self.period);
        }
        is_due
    }
}

impl Connection {
    /// For a connection that is established.
    pub(super) fn post_keepalive_if_due(&mut self) {
        let sender = self.qp.sender();
        let is_due = (self.keepalive.as_mut()).is_some_and(|timer| timer.restart_if_due(sender));
        if !is_due && !self.link.peer_test().is_requested {
            return;
        }
        // A caller that waits only for events never polls, and would leave the last one in the way.
        // No completion may be taken along with it, since `outstanding` would then miss that.
        if sender.ring.has_unpolled_keepalive()
            && sender.outstanding() == 0
            && let Some(cq) = self.send_cq()
        {
            cq.ring.salvage_ring();
        }
        // The last one may have failed since the link looked.
        self.link.notice_failed_keepalive();
        if let Some(posted) = self.sender().ring.post_keepalive() {
            let test = &mut *self.link.peer_test();
            (test.is_requested, test.posted) = (false, Some(posted));
        }
    }
}
