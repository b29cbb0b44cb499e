//! Polling a run of frames whose buffers stay in their ring.

use std::mem::ManuallyDrop;
use std::ptr;

use super::CompletionRing;
use crate::mlx5::completion::{Completion, Origin};
use crate::mlx5::cqe::last_byte;
use crate::mlx5::receive_ring::{ReceiveRing, Renewals};
use crate::mlx5::route::Route;

/// Publishes even if the caller's closure panics. The frame that it had is then shown again.
struct Run<'a> {
    completions: &'a mut CompletionRing,
    receives: Renewals<'a>,
}

impl Drop for Run<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // In this order, so that no receive is with the card while its last CQE takes up room.
        self.completions.publish();
        self.receives.finish();
    }
}

impl CompletionRing {
    #[inline(always)]
    pub(crate) fn has_more(&self) -> bool {
        self.cursor.peek().is_written()
    }

    /// Shows `each` up to `most` successful receives of `route`, and posts each again. It stops at
    /// any other CQE, and returns how many it showed.
    ///
    /// # Safety
    /// `receives` is the ring of `route`, and completes on this one.
    #[inline(always)]
    pub(crate) unsafe fn lend_frames(
        &mut self,
        route: &Route,
        receives: &mut ReceiveRing,
        most: usize,
        each: &mut impl FnMut(&Completion),
    ) -> usize {
        // SAFETY: the caller is the side's poller.
        let remark = unsafe { route.receive.view() }.remark;
        let routes = self.reader.routes;
        let mut run = Run {
            completions: self,
            receives: receives.renewals(),
        };
        let mut left = most;
        while left != 0
            && let peeked = run.completions.cursor.peek()
            && peeked.ends_in(last_byte::SEND, 0)
        {
            // SAFETY: software owns the CQE, and the table outlives the ring. Only this poller empties
            // the route's slots, and the lent lease is never dropped.
            unsafe {
                let cqe = peeked.open();
                if !ptr::eq(routes.find(cqe.user_index_word), route) {
                    break;
                }
                let Some(request) = run.receives.view.slot(cqe.entry()).occupied() else {
                    break;
                };
                let frame = Completion::new(request.lend(), Origin::Received, None, cqe);
                each(&ManuallyDrop::new(frame.remarked(remark)));
                (run.completions.cursor).pass(peeked, &run.completions.reader.layout);
                run.receives.renew(cqe.entry(), request);
            }
            left -= 1;
        }
        most - left
    }
}
