//! Requests that go to the card with one doorbell.

use std::mem::ManuallyDrop;

use super::{Cursor, SendRing};
use crate::mlx5::doorbell::Written;
use crate::mlx5::operation::{Addressing, Operation};
use crate::mlx5::payload::Payload;
use crate::mlx5::request::{Post, Request};
use crate::types::refusal::unlikely;
use crate::types::{PartlyPosted, Refusal, Refused};

/// The ring's own cursor moves only at the doorbell, so forgetting a batch leaks its buffers and
/// sends nothing. Dropping one rings it.
pub(crate) struct SendBatch<'a> {
    ring: &'a mut SendRing,
    cursor: Cursor,
    last: Written,
}

impl SendBatch<'_> {
    #[inline(always)]
    pub(crate) fn post<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        request: Request<O, P, A>,
    ) -> Result<(), Refused<P::Returned>> {
        let asked = request.control.signalled.unwrap_or(false);
        if self
            .ring
            .is_admitted(Request::<O, P, A>::CLASS, self.cursor.head)
            && self.ring.is_usual(&self.cursor, &request, asked)
        {
            // SAFETY: a usual request has been admitted.
            (self.last, _) = unsafe { self.ring.place(&mut self.cursor, request, asked) }?;
        } else {
            let cursor = Cursor { ..self.cursor };
            (self.cursor, self.last) =
                self.ring.place_unusual(unlikely(cursor), request.moved())?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        (self.cursor.head - self.ring.cursor.head) as usize
    }

    #[inline(always)]
    pub(crate) fn ring(self, signal_last: bool) {
        let batch = &mut *ManuallyDrop::new(self);
        batch.ring.end_batch(batch.cursor, batch.last, signal_last);
    }
}

impl Drop for SendBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        /// Takes copies, since a call that was given the batch would keep it out of registers.
        #[inline(never)]
        fn end(ring: &mut SendRing, [head, signalled, quiet]: [u64; 3], last: Written) {
            let wqebb = last.end();
            ring.end_batch(
                Cursor {
                    head,
                    signalled,
                    quiet,
                    wqebb,
                },
                last,
                true,
            );
        }
        let Cursor {
            head,
            signalled,
            quiet,
            ..
        } = self.cursor;
        end(self.ring, [head, signalled, quiet], self.last);
    }
}

impl SendRing {
    #[inline]
    pub(crate) fn batch(&mut self) -> SendBatch<'_> {
        SendBatch {
            cursor: self.cursor,
            last: Written::default(),
            ring: self,
        }
    }

    #[inline(never)]
    fn place_unusual<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        mut cursor: Cursor,
        request: Request<O, P, A>,
    ) -> Result<(Cursor, Written), Refused<P::Returned>> {
        let asked = request.control.signalled.unwrap_or(false);
        let (written, _) = match self.admit(&cursor, &request, asked) {
            // SAFETY: the request has just been admitted.
            Ok(signalled) => unsafe { self.place(&mut cursor, request, signalled) }?,
            Err(reason) => return Err(request.refuse(reason)),
        };
        Ok((cursor, written))
    }

    /// An empty batch rings for nothing, not even for what is staged.
    #[inline(always)]
    fn end_batch(&mut self, mut end: Cursor, last: Written, signal_last: bool) {
        if end.head == self.cursor.head {
            return;
        }
        if signal_last {
            // SAFETY: the card has not been told of the batch.
            unsafe { self.queue.writer(last.wqebb).signal() };
            end.signalled = end.head;
        }
        // SAFETY: `last` is the batch's last WQE.
        unsafe { self.ring_up_to(end, last) };
    }

    /// Posts as many of `requests` as there is room for, as one batch, and says how many.
    #[inline(always)]
    pub(crate) fn post_many<R: Post>(
        &mut self,
        requests: &mut impl Iterator<Item = R>,
    ) -> Result<usize, PartlyPosted<R::Returned>> {
        let class = Request::<R::Operation, R::Payload, R::Addressing>::CLASS;
        let mut batch = self.batch();
        // A request that is drawn has to be posted or handed back, so room comes first.
        while !matches!(
            batch.ring.reserve(class, batch.cursor.head),
            Err(Refusal::Full)
        ) && let Some(request) = requests.next()
        {
            (batch.post(request.into_request())).map_err(|refused| refused.after(batch.len()))?;
        }
        let posted = batch.len();
        batch.ring(true);
        Ok(posted)
    }
}
