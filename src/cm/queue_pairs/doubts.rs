//! What becomes of a link's QPs when the probes doubt its peer, or give it up.

use std::sync::MutexGuard;

use super::Unflushed;
use crate::cm::keepalive::{Keepalives, PeerTest};
use crate::os::lock;
use crate::types::{Cause, Psn, Result};
use crate::uverbs_ioctl::hangups::Connected;
use crate::uverbs_ioctl::peer_hosts::{Loss, TestAdvice};
use crate::verbs::qp::WeakQp;

impl Unflushed {
    pub(in crate::cm) fn loss(&self) -> Option<Loss> {
        self.loss.get().copied()
    }

    pub(in crate::cm) fn peer_test(&self) -> MutexGuard<'_, PeerTest> {
        lock(&self.peer_test)
    }

    /// Gives the peer up if that has happened, since no completion tells of it.
    pub(in crate::cm) fn notice_failed_keepalive(&self) {
        let mut test = self.peer_test();
        let Some(outcome) = test.posted.and_then(|posted| {
            // The handshake's QP is the first.
            let qp = lock(&self.qps).first()?.upgrade()?;
            qp.outcome_of(posted)
        }) else {
            return;
        };
        // The lock stays held, so that whoever finds nothing posted also finds the loss.
        test.posted = None;
        match outcome {
            Ok(()) => {}
            Err(Cause::RetriesExhausted) => self.lose_peer(Loss::IgnoresKeepalive),
            Err(_) => self.lose_peer(Loss::RefusesKeepalive),
        }
    }

    fn wake_owner(&self) -> Result<()> {
        let waker = self.id.wake_readers()?;
        *lock(&self.waker) = Some(waker);
        Ok(())
    }

    /// The next PSN of each QP in each direction. A packet that arrives proves the peer's QP to be there,
    /// and one that leaves either does so too or fails ours.
    fn progress(&self) -> Vec<Psn> {
        let qps: Vec<_> = lock(&self.qps).iter().filter_map(WeakQp::upgrade).collect();
        (qps.iter().filter_map(|qp| qp.query().ok()))
            .flat_map(|qp| [qp.attributes.send_psn, qp.attributes.receive_psn])
            .flatten()
            .collect()
    }

    fn is_peer_tested(&self) -> bool {
        let is_periodic = self.peer_test().when == Keepalives::Periodically;
        is_periodic || self.progress() != *lock(&self.progress_at_doubt)
    }
}

impl Connected for Unflushed {
    fn flush_if_hung_up(&self) {
        let is_flushed = lock(&self.qps).is_empty();
        if !is_flushed && self.has_ended() {
            // The link tries again when it reads the event.
            let _ = self.flush();
        }
    }

    fn doubt_peer(&self) {
        *lock(&self.progress_at_doubt) = self.progress();
    }

    fn test_peer(&self, advice: TestAdvice) {
        self.notice_failed_keepalive();
        let when = self.peer_test().when;
        let is_wanted = match advice {
            TestAdvice::AsBefore | TestAdvice::HoldBack => false,
            TestAdvice::TestNow => when >= Keepalives::OnSchedule,
            TestAdvice::LastResort => when >= Keepalives::AsLastResort && !self.is_peer_tested(),
        };
        let test = &mut *self.peer_test();
        test.is_requested = is_wanted || test.is_requested && advice != TestAdvice::HoldBack;
        if !test.is_requested {
            // A waker holds one of this host's ports.
            lock(&self.waker).take_if(|_| self.loss().is_none());
        } else if is_wanted || lock(&self.waker).is_none() {
            // Only the sender's owner can post. If it cannot be woken, the next round tries again.
            let _ = self.wake_owner();
        }
    }

    fn lose_peer(&self, loss: Loss) {
        if loss == Loss::MayHaveRestarted && self.is_peer_tested() {
            // A last resort that has not been posted yet could now only do harm.
            let test = &mut *self.peer_test();
            test.is_requested &= test.when != Keepalives::AsLastResort;
            return;
        }
        // A peer that has disconnected is not lost, however long that event has lain unread.
        if self.has_ended() || self.loss.set(loss).is_err() {
            return self.flush_if_hung_up();
        }
        // The link tries again when it wakes.
        let _ = self.flush();
        if self.wake_owner().is_err() {
            // This has an event too, though only once the kernel has given up resending.
            let _ = self.id.disconnect();
        }
    }
}
