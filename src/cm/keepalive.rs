//! Tests an idle connection's own QPs, for a peer that allows writes.

use std::time::Duration;

use crate::mlx5::payload::Inline;
use crate::mlx5::request::Request;
use crate::types::{RemoteKey, RemoteSlice};
use crate::verbs::qp::Sender;
use crate::verbs::waiting::Deadline;

/// The id of the failed completion with which a [keep-alive](field@super::Options::keepalive) finds its peer gone.
pub const KEEPALIVE_ID: u64 = u64::MAX;

#[derive(Debug)]
pub(super) struct Keepalive {
    period: Duration,
    pub(super) due: Deadline,
}

impl Keepalive {
    pub(super) fn new(sender: &Sender, period: Duration) -> Self {
        // With no pause at all, a wait would never sleep.
        let period = period.max(Duration::from_millis(1));
        Self {
            period,
            due: Deadline::after(sender.device().context().timebase(), period),
        }
    }

    pub(super) fn probe_if_due(&mut self, sender: &mut Sender) {
        if !self.due.has_passed() {
            return;
        }
        *self = Self::new(sender, self.period);
        // The doorbell would send it.
        if sender.ring.has_staged_for_peer() {
            return;
        }
        // Otherwise the caller's own requests are the test.
        if sender.is_idle() {
            // A write of no bytes needs neither a key nor a receive, and the peer's program never sees it.
            let nowhere = RemoteSlice::new(0, 0, RemoteKey::new(0));
            // It is refused only by a queue that has stopped.
            let _ = sender.post(
                Request::write(KEEPALIVE_ID, Inline(&[]), nowhere)
                    .quiet()
                    .unasked(),
            );
        }
        sender.flush();
    }
}
