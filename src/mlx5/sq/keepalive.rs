//! The request with which the driver tests the peer's QP.

use super::SendRing;
use crate::mlx5::operation::shape::Write;
use crate::mlx5::payload::Inline;
use crate::mlx5::request::Request;
use crate::types::{RemoteKey, RemoteSlice};

/// Where a keep-alive is in its queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PostedKeepalive {
    pub(crate) place: u64,
    /// How its CQE names it.
    pub(crate) wqe_counter: u16,
}

impl SendRing {
    /// Posts a write of no bytes, which needs neither a key nor a receive, and has no completion.
    /// It does nothing while the last is unpolled, the queue is full or has stopped, or the doorbell
    /// would send something that is staged.
    pub(crate) fn post_keepalive(&mut self) -> Option<PostedKeepalive> {
        if self.has_unpolled_keepalive()
            || u64::from(self.occupied()) >= self.queue.places
            || self
                .queue
                .permits(Request::<Write, Inline<'_>>::CLASS)
                .is_err()
            || self.has_staged_for_peer()
        {
            return None;
        }
        let posted = PostedKeepalive {
            place: self.cursor.head,
            wqe_counter: self.cursor.wqebb as u16,
        };
        let request = Request::write(0, Inline(&[]), RemoteSlice::new(0, 0, RemoteKey::new(0)));
        // SAFETY: the place at the cursor is free (rule 2), and the queue takes writes.
        unsafe {
            let last = self.queue.write_internal(&mut self.cursor, request);
            self.ring(last);
        }
        self.keepalive_end = self.cursor.head;
        Some(posted)
    }

    pub(crate) fn has_unpolled_keepalive(&self) -> bool {
        self.queue.tail() < self.keepalive_end
    }

    /// The places in use, apart from a keep-alive's.
    #[inline]
    pub(crate) fn occupied_by_caller(&self) -> u64 {
        let tail = self.queue.tail();
        self.cursor
            .head
            .saturating_sub(tail + u64::from(tail < self.keepalive_end))
    }

    /// Whether a keep-alive leaves the caller the whole depth.
    pub(crate) fn has_spare_place(&self) -> bool {
        self.queue.places > self.queue.depth
    }
}
