//! A WQE for each segment of one request's memory, with one doorbell, one CQE and one completion.

use super::{Cursor, SendRing};
use crate::mlx5::doorbell::Written;
use crate::mlx5::operation::{Addressing, Operation};
use crate::mlx5::payload::{Memory, RunPiece};
use crate::mlx5::request::Request;
use crate::mlx5::slot::{Posted, SendFlags, SendInfo};
use crate::types::refusal::unlikely;
use crate::types::{Op, Refusal, Refused};

impl SendRing {
    /// Posts a WQE for each segment of `memory`, with one doorbell, one CQE and one completion.
    /// `request` makes each WQE's request from its segment's index and the segment.
    #[inline(always)]
    pub(crate) fn post_run<M: Memory, O: Operation, A: Addressing>(
        &mut self,
        id: u64,
        memory: M,
        request: impl Fn(usize, RunPiece<'_>) -> Request<O, RunPiece<'_>, A>,
    ) -> Result<(), Refused<M>> {
        let mut cursor = self.cursor;
        let (last, op) = match self.write_run(&mut cursor, &memory, request) {
            Ok(written) => written,
            Err(reason) => {
                return Err(Refused {
                    reason,
                    buffer: memory,
                });
            }
        };
        let info = SendInfo {
            detail: (cursor.head - self.cursor.head) as u16,
            ..SendInfo::new(last.wqebb, op, SendFlags::RUN)
        };
        let lease = memory.into_lease();
        // SAFETY: the run's places were admitted, and `last` ends it.
        unsafe {
            (self.queue).fill(self.cursor.head, info, Posted { id, lease });
            self.ring_up_to(cursor, last);
        }
        Ok(())
    }

    /// After a refusal the WQEs that it has written are never rung for.
    #[inline(always)]
    fn write_run<O: Operation, A: Addressing>(
        &mut self,
        cursor: &mut Cursor,
        memory: &impl Memory,
        request: impl Fn(usize, RunPiece<'_>) -> Request<O, RunPiece<'_>, A>,
    ) -> Result<(Written, Op), Refusal> {
        let segments = memory.segments();
        let (count, class) = (segments.len(), Request::<O, RunPiece<'_>, A>::CLASS);
        let Some(first) = segments.first() else {
            return Err(unlikely(Refusal::UnevenRun));
        };
        self.reserve_run(class, count)?;
        let (queue, mut last) = (self.queue, Written::default());
        for (index, segment) in segments.iter().enumerate() {
            let request = request(index, RunPiece(segment));
            let ds = request.measure(queue.limits)?;
            // SAFETY: the run's last place was admitted for this class, and so were those before it.
            last = unsafe { queue.write_wqe(queue.limits, cursor, &request, ds, false) };
        }
        // SAFETY: the card has not been told of that WQE.
        unsafe { queue.writer(last.wqebb).signal() };
        cursor.signalled = cursor.head;
        Ok((last, request(0, RunPiece(first)).control.op))
    }
}
